"""Listing the files of a dataset's folder, and telling from their names what they are."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from clipstudy import cli
from clipstudy.cli import UserError
from clipstudy.manifests import SPLITS

# If a sample has several images, the first suffix in this order wins. Lossy formats come first, because masks and
# depth maps are saved without loss.
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".avif", ".webp", ".png", ".gif", ".bmp", ".tif", ".tiff", ".ppm", ".pgm")

# Matches a word such as "train" or "val" in a file's name, unless it is part of a longer word.
SPLIT_WORD = re.compile(f"(?i)(?<![a-z])({'|'.join(SPLITS)})(?![a-z])")

PARQUET_ADVICE = "If the data are in parquet files, first unpack them: `00_get_data.py parquet --source PATH --out DIR`"


def is_junk(name: str) -> bool:
    """Say whether a file or folder is hidden, or was added by macOS to an archive."""
    return name.startswith(".") or name == "__MACOSX"


def is_image(name: str) -> bool:
    """Say whether a file's name has the suffix of an image."""
    return name.lower().endswith(IMAGE_SUFFIXES)


def files_under(root: Path, folder: str = "") -> Iterator[str]:
    """Yield the path of every file in `root / folder`, relative to `root` and in sorted order.

    A study's work folder is skipped, because users may keep it inside the dataset.
    """
    for entry in sorted(os.scandir(root / folder), key=lambda entry: entry.name):
        if is_junk(entry.name):
            continue
        path = os.path.join(folder, entry.name)
        if not entry.is_dir():
            yield path
        elif not any(Path(entry).glob("manifests/*/*.npy")):
            yield from files_under(root, path)


def list_files(root: Path) -> list[str]:
    """Return all of `files_under(root)`. The progress shows only a count, because finding the total is the work."""
    return list(cli.progress(files_under(root), f"listing {root.name}", unit=" files"))


def load_json(path: Path) -> Any:
    """Read a JSON file that came with a dataset."""
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}") from None


def count_lines(path: Path) -> int:
    """Count the lines of a text file quickly, as the total of a progress bar."""
    count = 0
    with open(path, "rb") as file:
        while block := file.read(1 << 20):
            count += block.count(b"\n")
    return count

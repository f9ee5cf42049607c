"""Opening each image of a dataset once, to see that it can be read and to compute its fingerprint.

This takes hours for a large dataset, so no result is computed twice. Each result is stored under a key, which is a
hash of the image's file, that file's size and time, and the code that checks it.
"""

from __future__ import annotations

import array
import dataclasses
import functools
import hashlib
import itertools
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from clipstudy import current, files, imaging, loading, manifests
from clipstudy.files import Json

CHUNK = 256  # the number of images that a worker takes at a time
KEYS_FILE = "checks.npy"  # uint64 [3, rows]: the keys in sorted order, then each key's row, then its number of pixels
UNFINISHED_FOLDER = "checked"  # the results of a job that has not finished yet, one file for each chunk


class Check(NamedTuple):
    """The result of opening one image."""

    fingerprint: str = ""  # a manifests.FINGERPRINT, in hex
    pixels: int = 0
    error: str = ""
    key: int = 0


@dataclasses.dataclass
class CheckedChunk:
    """What a worker returns. torch's loader would slowly copy every element of a list, but leaves this class alone."""

    rows: list[Json]
    checks: list[Check]


def check_image(root: Path, row: Json, key: int) -> Check:
    """Decode one image, and compute its exact and its perceptual fingerprint."""
    try:
        image = imaging.decode_image(imaging.read_sample(root, row))
    except (OSError, ValueError) as error:
        return Check(error=str(getattr(error, "strerror", None) or error))
    fingerprint = imaging.pixel_hash(image) + imaging.look(image).tobytes()
    return Check(fingerprint.hex(), image.width * image.height, key=key)


def keys_of(root: Path, rows: list[Json], code: str) -> list[int]:
    """Return a 64-bit key for each row. It changes if the image's file or the checking code does."""
    paths = {row["path"] for row in rows}  # many rows may be in one tar
    states = {path: files.file_state(os.path.join(root, path)) for path in paths}
    keys = []
    for row in rows:
        about = (code, str(root), row["path"], row.get("offset"), row.get("size"), states[row["path"]])
        keys.append(int.from_bytes(hashlib.sha256(ascii(about).encode()).digest()[:8]))
    return keys


def stored_checks(folder: Path, keys: list[int]) -> dict[int, Check]:
    """Look up the results that the manifest in `folder` already has, by their keys."""
    try:
        sorted_keys, rows, pixels = manifests.mapped(folder / KEYS_FILE)
        fingerprints = np.asarray(np.memmap(folder / "fingerprints.bin", manifests.FINGERPRINT, "r"))
    except (OSError, ValueError, EOFError):  # a missing or damaged file only means that the images are opened again
        return {}
    if len(fingerprints) != len(rows):
        return {}

    positions = np.searchsorted(sorted_keys, np.array(keys, np.uint64)).clip(max=len(rows) - 1)
    found = {}
    for key, position in zip(keys, positions, strict=True):
        if int(sorted_keys[position]) == key:
            found[key] = Check(fingerprints[rows[position]].tobytes().hex(), int(pixels[position]), key=key)
    return found


def check_chunk(root: Path, folder: Path, code: str, numbered_rows: tuple[int, list[Json]]) -> CheckedChunk:
    """Check the images of one chunk. A full chunk's results are saved, so that a job that was stopped can continue."""
    number, rows = numbered_rows
    keys = keys_of(root, rows, code)
    saved = folder / UNFINISHED_FOLDER / f"checks-{files.digest([number, keys])}.json"
    if saved.exists():
        return CheckedChunk(rows, [Check(*fields) for fields in files.read_json(saved)["checks"]])

    known = stored_checks(folder, keys)
    checks = []
    for row, key in zip(rows, keys, strict=True):
        checks.append(known[key] if key in known else check_image(root, row, key))
    if len(rows) == CHUNK and not known.keys() >= set(keys):
        files.write_json(saved, {"checks": checks}, indent=None)
    return CheckedChunk(rows, checks)


def in_chunks(rows: Iterable[Json]) -> Iterator[list[Json]]:
    remaining = iter(rows)
    while chunk := list(itertools.islice(remaining, CHUNK)):
        yield chunk


def check_rows(root: Path, rows: Iterable[Json], folder: Path, workers: int) -> Iterator[tuple[Json, Check]]:
    """Yield each row with the result for its image, in order. `folder` is the manifest's folder."""
    check = functools.partial(check_chunk, root, folder, current.code_digest(check_image))
    for chunk in loading.load(check, enumerate(in_chunks(rows)), workers):
        yield from zip(chunk.rows, chunk.checks, strict=True)


class KeyTable:
    """Collects the keys of a new manifest's rows, for `stored_checks` to use the next time."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.keys = array.array("Q")
        self.pixels = array.array("I")

    def add(self, check: Check) -> None:
        if check.fingerprint:
            self.keys.append(check.key)
            self.pixels.append(check.pixels)

    def delete_old(self) -> None:
        """Delete the stored keys. They point into fingerprints.bin, so this must happen before that file changes."""
        (self.folder / KEYS_FILE).unlink(missing_ok=True)

    def save(self) -> None:
        """Store the keys, and delete the results of single chunks, which are no longer needed."""
        table = np.empty((3, len(self.keys)), np.uint64)
        order = np.argsort(self.keys, kind="stable")
        table[0] = np.asarray(self.keys)[order]
        table[1] = order
        table[2] = np.asarray(self.pixels)[order]
        manifests.save_array(self.folder / KEYS_FILE, table)
        shutil.rmtree(self.folder / UNFINISHED_FOLDER, ignore_errors=True)

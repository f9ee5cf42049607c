"""Noticing that a dataset has changed, and protecting the runs that were made from its old manifest."""

from __future__ import annotations

import hashlib
import itertools
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from clipstudy import cli, files, folders, imaging, manifests, splits
from clipstudy.cli import UserError
from clipstudy.files import Json

MOST_DIFFERENCES = 1_000_000  # between two manifests. More are not listed, as they would fill the memory
Images = Iterator[tuple[str, bytes]]  # each image's place, and the hash of its pixels


def digest_sources(flags: Json, paths: Iterable[Path], named_images: Iterable[str | Path]) -> str:
    """Hash the flags, and the path, size and time of every source file. No image is opened.

    The source files are those that are in or under `paths`, and the images that a table names.
    """
    summary = hashlib.sha256(repr(flags).encode())
    for path in itertools.chain(files_at(paths), named_images):
        summary.update(os.fsencode(f"{path} {files.file_state(path)}\n"))
    return summary.hexdigest()[:16]


def files_at(paths: Iterable[Path]) -> Iterator[str | Path]:
    """Yield each path that is a file, and all the files under each path that is a folder."""
    for path in paths:
        if path.is_dir():
            for name in cli.progress(folders.list_files(path), f"looking for changes in {path.name}", unit=" files"):
                yield os.path.join(path, name)
        else:
            yield path


def images_of(rows_file: str | Path, fingerprints_file: str | Path) -> Images:
    """Yield the place of each image of a manifest, and the hash of its pixels."""
    with open(rows_file, "rb") as lines, open(fingerprints_file, "rb") as fingerprints:
        for line in lines:
            pixel_hash = fingerprints.read(manifests.FINGERPRINT.itemsize)[: imaging.PIXEL_HASH_BYTES]
            yield imaging.describe(Path(), json.loads(line)), pixel_hash


def image_differences(old_images: Images, new_images: Images) -> list[str]:
    """Name the images that were added, removed or overwritten."""
    # An old image counts -1 and a new one +1. Both lists are read side by side, so an image that is in both soon
    # cancels out, and only the differences stay in memory.
    balance: dict[tuple[str, bytes], int] = {}
    for old, new in itertools.zip_longest(old_images, new_images):
        for image, sign in ((old, -1), (new, 1)):
            if image is None:
                continue
            total = balance.pop(image, 0) + sign
            if total:
                balance[image] = total
        if len(balance) > MOST_DIFFERENCES:
            return ["most of its images are different, or are in a different order"]

    only_old = {name for (name, _), total in balance.items() if total < 0}
    only_new = {name for (name, _), total in balance.items() if total > 0}
    changes = {"added": only_new - only_old, "removed": only_old - only_new, "overwritten": only_old & only_new}
    return [f"images were {verb}: {cli.listed(sorted(names))}" for verb, names in changes.items() if names]


def differences(old_header: Json, new_header: Json, old_images: Images, new_images: Images) -> list[str]:
    """Explain why a manifest's digest would change."""
    if old_header["checked"] and not new_header["checked"]:
        return ["its images were checked, and --skip-images is given"]
    if new_header["checked"] and not old_header["checked"]:
        return ["it was made with --skip-images"]

    causes = []
    for key, name in (("held_out", "the held-out classes"), ("natural", "the natural domain")):
        if old_header.get(key) != new_header.get(key):
            causes.append(f"{name} changed from {old_header.get(key)} to {new_header.get(key)}")
    causes += image_differences(old_images, new_images)
    return causes or ["the images are the same, but their split, classes, captions or order changed"]


def runs_made_from(folder: Path, digest: str) -> list[str]:
    """Name the runs that depend on the manifest in `folder`. A run that crashed before its first step does not."""
    names = []
    for config in sorted(folder.parents[1].glob("runs/*/config.json")):
        if splits.has_begun(config.parent) and folders.load_json(config)["data"].get(folder.name) == digest:
            names.append(config.parent.name)
    return names


def refuse_if_runs_depend(folder: Path, old_header: Json, new_header: Json, new_images: Images) -> None:
    """Refuse to replace a manifest that has runs. They could be neither continued nor compared with new runs."""
    runs = runs_made_from(folder, old_header["digest"])
    if not runs:
        return
    old_images = images_of(folder / "rows.jsonl", folder / "fingerprints.bin")
    causes = differences(old_header, new_header, old_images, new_images)
    raise UserError(
        f"{folder} would change, but runs were made from it ({cli.listed(runs, 2)}). It was left as it is, so "
        "`make report` and stages 02 to 06 still work with it. Restore the data and the flags, or start a new study "
        "in another --work (WORK= with Make). If you changed neither, the code now reads this dataset differently: "
        "either you edited it, or an upgrade fixed a bug that CHANGELOG.md describes. "
        f"The differences:{cli.listing(causes)}"
    )

"""Writing a manifest: a dataset's rows, their index and their fingerprints. docs/formats.md describes the files."""

from __future__ import annotations

import hashlib
import itertools
import json
import os
import struct
from collections.abc import Iterable
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from clipstudy import cli, current, files, image_checks, imaging, manifest_changes, manifests
from clipstudy.cli import UserError
from clipstudy.files import Json
from clipstudy.image_checks import Check

MAX_CAPTION_BYTES = 100_000
MANIFEST_FILES = {"rows.jsonl", "index.npy", "fingerprints.bin", "files.npy", "notes.json", "dropped.json"}


class Source(NamedTuple):
    """A dataset as a reader found it, before its images are checked."""

    root: Path
    rows: Iterable[Json]  # each has a `path` under the root. A row with an `error` cannot be used
    total: int | None  # the number of rows. None if the reader does not know it, and shows its own progress
    info: Json = {}  # goes into manifest.json
    notes: list[str] = []  # what the user should know before training on the dataset


class RowWriter:
    """Writes rows and fingerprints one at a time, and collects what the manifest's other files need."""

    def __init__(self, root: Path, info: Json, lines: IO[bytes], fingerprints: IO[bytes]) -> None:
        self.root = root
        self.lines = lines
        self.fingerprints = fingerprints
        self.domain_numbers = {name: number for number, name in enumerate(info.get("domains", []))}

        # The digest covers everything that a run depends on. The notice is only text for the report.
        self.content = hashlib.sha256(json.dumps(info | {"notice": None}, sort_keys=True).encode())

        # These are packed bytes, because a Python object for each of CC12M's rows would not fit in memory.
        self.index = bytearray()  # of manifests.INDEX
        self.file_states = bytearray()  # of manifests.FILE_STATE

        self.last_path = None
        self.count = 0
        self.pixels = 0
        self.empty_captions = 0

    def write(self, row: Json, check: Check) -> None:
        if row["path"] != self.last_path:  # a tar is one file with many rows
            size, modified = files.file_state(os.path.join(self.root, row["path"]))
            self.file_states += struct.pack("<qqq", self.count, size, modified)
            self.last_path = row["path"]

        line = json.dumps(row).encode() + b"\n"
        domain = self.domain_numbers[row["domain"]] if self.domain_numbers else -1
        is_training = row.get("split") != "test"
        self.index += struct.pack("<qiih?", self.lines.tell(), len(line), row.get("label", -1), domain, is_training)
        self.lines.write(line)

        fingerprint = bytes.fromhex(check.fingerprint)
        self.fingerprints.write(fingerprint)
        self.content.update(line + fingerprint[: imaging.PIXEL_HASH_BYTES])

        self.count += 1
        self.pixels += check.pixels
        if "caption" in row and not row["caption"].strip():
            self.empty_captions += 1


def clean_caption(row: Json) -> None:
    """Make a row's caption valid Unicode, and give the row an error if the caption is too long."""
    encoded = row["caption"].encode(errors="replace")  # JSON can hold half of a character
    row["caption"] = encoded.decode()
    if len(encoded) > MAX_CAPTION_BYTES:
        row["error"] = f"its caption is over the limit of {MAX_CAPTION_BYTES:,} bytes"


def require_usable_rows(name: str, count: int, errors: list[str], drop_unreadable: bool) -> None:
    """Refuse a dataset with no usable rows, or with broken samples that the user has not agreed to drop."""
    if errors and not (drop_unreadable and count):
        remedy = "Fix them, or pass --drop-unreadable" if count else "Check the dataset's path"
        raise UserError(f"{cli.counted(len(errors), 'sample')} cannot be used. {remedy}:{cli.listing(errors)}")
    if not count:
        raise UserError(f"found no images for {name}; docs/datasets.md shows the expected layout")


def write_manifest(folder: Path, source: Source, skip_images: bool, drop_unreadable: bool, workers: int) -> None:
    """Check the source's images and write its manifest into `folder`, which is WORK/manifests/NAME.

    An old manifest stays untouched if anything is refused. Call `mark_complete` afterwards.
    """
    root = Path(os.path.abspath(source.root))
    work = Path(os.path.abspath(folder)).parents[1]
    old_header = files.read_json_if_exists(folder / "manifest.json")
    key_table = image_checks.KeyTable(folder)
    errors = []

    checked: Iterable[tuple[Json, Check]]
    if skip_images:
        checked = zip(source.rows, itertools.repeat(Check()))
    else:
        checked = image_checks.check_rows(root, source.rows, folder, workers)
    if source.total is not None:
        checked = cli.progress(checked, f"checking {folder.name}", total=source.total, unit=" images")

    with files.atomic(folder / "rows.jsonl") as lines, files.atomic(folder / "fingerprints.bin") as fingerprints:
        writer = RowWriter(root, source.info, lines, fingerprints)
        for row, check in checked:
            if "caption" in row:
                clean_caption(row)
            error = row.get("error", check.error)
            if error:
                errors.append(f"{imaging.describe(root, row)}: {error}")
            else:
                writer.write(row, check)
                key_table.add(check)
        require_usable_rows(folder.name, writer.count, errors, drop_unreadable)

        content = writer.content.hexdigest()[:16]
        file_states = np.frombuffer(writer.file_states, manifests.FILE_STATE)
        header = source.info | {
            # Runs know their data by the digest, so it stays for as long as the content is the same.
            "digest": old_header["digest"] if old_header.get("content") == content else content,
            "content": content,
            "root": str(root.relative_to(work) if root.is_relative_to(work) else root),
            "first_file_bytes": int(file_states["size"][0]) or None,  # helps to recognise the dataset if it is moved
            "rows": writer.count,
            "pixels": writer.pixels,
            "checked": not skip_images,
            "dropped": len(errors),
            "empty_captions": writer.empty_captions,
        }
        if old_header and old_header["digest"] != header["digest"]:
            lines.flush()
            fingerprints.flush()
            new_images = manifest_changes.images_of(lines.name, fingerprints.name)
            manifest_changes.refuse_if_runs_depend(folder, old_header, header, new_images)
            # The old header describes the old files. If the job is killed, it must not be left beside the new ones.
            (folder / "manifest.json").unlink()
        key_table.delete_old()

    key_table.save()
    manifests.save_array(folder / "index.npy", np.frombuffer(writer.index, manifests.INDEX))
    manifests.save_array(folder / "files.npy", file_states)
    files.write_json(folder / "dropped.json", {"dropped": errors})
    files.write_json(folder / "manifest.json", header)
    cli.say(f"{folder}: {writer.count:,} rows, {writer.empty_captions:,} empty captions kept, {len(errors):,} dropped")


def mark_complete(folder: Path, notes: list[str], made_from: Json) -> None:
    """Show and store the notes, and then record what the manifest was made from. Until then, it is not up to date."""
    for note in notes:
        cli.warn(note)
    files.write_json(folder / "notes.json", {"notes": notes})  # `make inspect` shows them again
    header = files.read_json(folder / "manifest.json")
    files.write_json(folder / "manifest.json", header | {"made_from": made_from})


def is_up_to_date(folder: Path, made_from: Json) -> bool:
    """Say whether the manifest has all its files, and was made from the same sources by the same code."""
    return current.is_current(folder / "manifest.json", made_from) and set(os.listdir(folder)) >= MANIFEST_FILES

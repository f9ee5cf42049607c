"""Reading a manifest, which is stage 01's list of a dataset's images, and its image cache."""

from __future__ import annotations

import argparse
import contextlib
import functools
import io
import json
import os
import resource
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import open_clip
from PIL import Image

from clipstudy import (
    cli,
    files,
    imaging,
)
from clipstudy.cli import UserError, listing
from clipstudy.files import Json
from clipstudy.sequences import evenly

FINGERPRINT = np.dtype([("exact", "<u8"), ("look", "i1", 143)])  # of an image; see 01_build_captions.py
BASE_PREFIX = "base-"  # and the name that --base takes: a base set's manifest
FILE_STATE = np.dtype([("row", "<i8"), ("size", "<i8"), ("modified", "<i8")])  # of a file, and its first row
PLACE = np.dtype([("start", "<i8"), ("height", "<i4"), ("width", "<i4")])  # of an image, in a Cache
SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}  # what datasets call each
SPLITS |= dict.fromkeys(("val", "valid", "validation", "crossval"), "val")
FILES_COMPARED = 1_000_000  # before a run, by size and time; of more, an even sample
IMAGES_COMPARED = 500  # of the files that differ so, by their pixels: this many, and an even sample of as many


def mapped(path: Path) -> np.ndarray:
    """As a plain array, since NumPy's own class for a mapped file is slow to index."""
    return np.asarray(np.load(path, mmap_mode="r"))


class Cache(NamedTuple):
    """A dataset's images, end to end. The file is mapped, so every run on a machine reads one copy in its memory."""

    values: np.ndarray  # uint8
    places: np.ndarray  # [images] of PLACE

    def pixels(self, row: int) -> np.ndarray:
        """uint8 [h, w, 3]. An entry with a shape is raw pixels, and one without is an image file."""
        start, height, width = self.places[row].tolist()
        if height:
            return self.values[start : start + height * width * 3].reshape(height, width, 3)
        end = self.places["start"][row + 1] if row + 1 < len(self.places) else None
        return np.asarray(imaging.decode_image(self.values[start:end].tobytes()))


class Manifest:
    """A dataset's rows, read in place: memory does not grow with the rows that have been read."""

    def __init__(self, work: Path, name: str, data_root: Path | None = None) -> None:
        self.work, self.name, self.data_root = work, name, data_root
        self.folder = work / "manifests" / name
        command = f"base --name {name.removeprefix(BASE_PREFIX)}" if name.startswith(BASE_PREFIX) else name
        self.info = files.read_json(
            self.folder / "manifest.json",
            f"run 01_build_captions.py {command} first, or name the study's folder with --work",
        )
        self.index = mapped(self.folder / "index.npy")  # start, length, label, domain, train
        self.file = io.FileIO(self.folder / "rows.jsonl")
        self.cache = functools.cache(self.open_cache)
        self.archive = functools.lru_cache(most_open_archives())(io.FileIO)  # opening is slow on a network's disks

    def __reduce__(self) -> tuple[Any, ...]:
        return Manifest, (self.work, self.name, self.data_root)  # a spawned worker reopens the files

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, row: int) -> Json:
        entry = self.index[row]
        content: Json = json.loads(os.pread(self.file.fileno(), int(entry["length"]), int(entry["start"])))
        return content

    @functools.cached_property
    def root(self) -> Path:
        """The images' folder. Under --data-root, it is the longest tail of the old path that holds the same file."""
        built = Path(os.path.abspath(self.work / self.info["root"]))
        tails = [self.data_root.joinpath(*built.parts[i:]) for i in range(1, len(built.parts) + 1) if self.data_root]
        first, size = self[0]["path"], self.info["first_file_bytes"]
        for folder in [*tails, built]:
            if (folder / first).is_file() and size in (None, (folder / first).stat().st_size):
                if tails and folder is built:
                    cli.warn(f"{self.name} is not under {self.data_root}; reading it from {built}")
                return folder.absolute()
        where = f"{built} or under {self.data_root}" if self.data_root else built
        raise UserError(
            f"{self.name}'s first file, {first}, is not in {where}, or has changed. "
            "If the dataset moved, pass --data-root; if it changed, rerun 01_build_captions.py"
        )

    def cache_file(self, scaled: bool) -> Path:
        """Of the exact pixels, which stage 01 keeps if they fit in memory, or of its scaled-down JPEGs."""
        kind, content = "scaled" if scaled else "decoded", self.info.get("content", self.info["digest"])
        return self.work / "cache" / f"{self.name}-{self.info['digest']}" / f"{kind}-{content}.bin"

    def open_cache(self, scaled: bool) -> Cache | None:
        path = self.cache_file(scaled)
        if not (path.exists() and path.with_suffix(".npy").exists()):
            return None
        with contextlib.suppress(ValueError, EOFError):  # either file may be cut short
            cache = Cache(np.asarray(np.memmap(path, np.uint8, "r")), mapped(path.with_suffix(".npy")))
            last = cache.pixels(len(self) - 1)
            if scaled or self.is_as_checked(len(self) - 1, Image.fromarray(last)):
                return cache
        raise UserError(f"{path} is damaged: delete it, and rerun the command of 01_build_captions.py that made it")

    def pixels(self, row: int, scaled: bool = False) -> np.ndarray:
        """uint8 [h, w, 3], read-only."""
        cache = self.cache(scaled=scaled)
        return cache.pixels(row) if cache else np.asarray(self.read_image(row))

    def image(self, row: int) -> Image.Image:
        return Image.fromarray(self.pixels(row)) if self.cache(scaled=False) else self.read_image(row)

    def read_image(self, row: int) -> Image.Image:
        """From the dataset's own file."""
        sample = self[row]
        try:
            if "member" in sample:
                tar = self.archive(os.path.join(self.root, sample["path"]))
                return imaging.decode_image(os.pread(tar.fileno(), sample["size"], sample["offset"]))
            return imaging.decode_image(imaging.read_sample(self.root, sample))
        except (OSError, ValueError) as error:
            raise UserError(
                f"cannot read {imaging.describe(self.root, sample)}: {error}. "
                "Restore it, or give 01_build_captions.py --drop-unreadable and another --work"
            ) from error

    @functools.cached_property
    def fingerprints(self) -> np.ndarray:
        return np.memmap(self.folder / "fingerprints.bin", FINGERPRINT, "r")

    def is_as_checked(self, row: int, image: Image.Image) -> bool:
        return bool(imaging.pixel_hash(image) == self.fingerprints["exact"][row].tobytes())

    def suspect_rows(self) -> list[int]:
        """A row of each file that may have changed since stage 01, the likeliest first."""
        recorded = self.folder / "files.npy"
        if recorded.exists():
            states = evenly(mapped(recorded), FILES_COMPARED).tolist()
        else:  # a manifest without that record: only the pixels can tell
            states = [(row, None, None) for row in evenly(range(len(self)), FILES_COMPARED)]
        suspects = []
        for row, size, modified in states:
            size_now, modified_now = files.file_state(os.path.join(self.root, self[row]["path"]))
            if (size_now, modified_now) != (size, modified):
                same_size = size_now > 0 and size in (None, size_now)
                suspects.append((same_size, -modified_now, row))
        return [row for _, _, row in sorted(suspects)]

    def checked_image(self, row: int) -> Image.Image:
        """From its file, which must be as stage 01 found it."""
        image = self.read_image(row)
        if self.info["checked"] and not self.is_as_checked(row, image):
            raise UserError(
                f"{imaging.describe(self.root, self[row])} has changed since 01_build_captions.py checked it"
            )
        return image

    def require_unchanged(self) -> None:
        """A mere copy of a dataset has new times, so the pixels decide."""
        suspects, faults = self.suspect_rows() if self.info["checked"] else [], []
        for row in [*suspects[:IMAGES_COMPARED], *evenly(suspects[IMAGES_COMPARED:], IMAGES_COMPARED)]:
            try:
                self.checked_image(row)
            except UserError as error:
                faults.append(str(error))
        if faults:
            raise UserError(
                f"restore the images of {self.name}, or study the new ones in another --work (WORK= with Make):"
                f"{listing(sorted(faults))}"
            )


def open_bases(args: argparse.Namespace) -> list[Manifest]:
    """The base set that --base names, unless that is `none`."""
    return [] if args.base == "none" else [Manifest(args.work, BASE_PREFIX + args.base, args.data_root)]


@functools.cache
def most_open_archives() -> int:
    """A quarter of the files that a process may have open. That limit is raised, as CC12M has more tars."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(10_240, hard if hard > 0 else 10_240)), hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4


def caption(sample: Json, style: str) -> str:
    """Only the multi-domain dataset has aligned captions."""
    return str(sample.get(style, sample["caption"]))


def imagenet_classes() -> list[str]:
    renamed = {27: "eft", 638: "maillot", 744: "projectile", 836: "sunglass"}  # as in the authors' code
    return [renamed.get(label, name) for label, name in enumerate(open_clip.IMAGENET_CLASSNAMES)]


class DomainManifest(Manifest):
    """The manifest of the multi-domain dataset, with the held-out classes that the user named.

    The stages use its subclass common.Domains, which can hold out the classes of any fold.
    """

    def __init__(self, work: Path, data_root: Path | None = None) -> None:
        super().__init__(work, "domains", data_root)
        self.domains: list[str] = self.info["domains"]
        self.classes: list[str] = self.info["classes"]
        self.natural: str = self.info["natural"]
        self.fold = 0
        self.held_out = np.isin(self.classes, self.info["held_out"])  # [classes]

        # Each of these has an entry for every row.
        self.label = np.array(self.index["label"])
        self.domain = np.array(self.index["domain"])
        self.train = np.array(self.index["train"])

        self.counts = np.zeros((len(self.domains), len(self.classes), 2), int)  # each cell's test and training images
        np.add.at(self.counts, (self.domain, self.label, self.train.astype(int)), 1)

    def __reduce__(self) -> tuple[Any, ...]:
        return DomainManifest, (self.work, self.data_root)

    def rows(self, domain: str, train: bool) -> np.ndarray:
        """The rows of a domain's training images, or of its test images."""
        return np.flatnonzero((self.domain == self.domains.index(domain)) & (self.train == train))

    def held_out_rows(self, domain: str) -> np.ndarray:
        """The rows of a domain's held-out classes, in both the training and the test split."""
        return np.flatnonzero((self.domain == self.domains.index(domain)) & self.held_out[self.label])

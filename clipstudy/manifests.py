"""Reading a manifest, which is stage 01's list of a dataset's images, and reading its image cache."""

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
from PIL import Image

from clipstudy import cli, files, imaging
from clipstudy.cli import UserError
from clipstudy.files import Json
from clipstudy.sequences import evenly

BASE_PREFIX = "base-"  # `--base cc3m` means the manifest base-cc3m

# The records of a manifest's binary files.
INDEX = np.dtype([("start", "<i8"), ("length", "<i4"), ("label", "<i4"), ("domain", "<i2"), ("train", "?")])  # a row
FINGERPRINT = np.dtype([("exact", "<u8"), ("look", "i1", 143)])  # an image's imaging.pixel_hash and imaging.look
FILE_STATE = np.dtype([("row", "<i8"), ("size", "<i8"), ("modified", "<i8")])  # a file, and the first row in it
PLACE = np.dtype([("start", "<i8"), ("height", "<i4"), ("width", "<i4")])  # an image in a Cache

# The words that datasets use for their splits, and the split that each word means.
SPLITS = {
    "train": "train",
    "training": "train",
    "test": "test",
    "testing": "test",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "crossval": "val",
}

# Before a run starts, the dataset is compared with its manifest.
FILES_COMPARED = 1_000_000  # by size and time. Of a larger dataset, an evenly spaced sample is compared
IMAGES_COMPARED = 500  # of the files that differ, this many are decoded, and also an equally large sample of the rest


def mapped(path: Path) -> np.ndarray:
    """Map a .npy file into memory. The result is a plain array, because np.memmap is slow to index."""
    return np.asarray(np.load(path, mmap_mode="r"))


def save_array(path: Path, array: np.ndarray) -> None:
    with files.atomic(path) as file:
        np.save(file, array)


@functools.cache
def most_open_archives() -> int:
    """Return how many tars may stay open: a quarter of the process's limit on open files.

    That limit is raised first, because CC12M has more tars than the usual limit allows.
    """
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = min(10_240, hard_limit) if hard_limit > 0 else 10_240  # "no limit" is -1
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft_limit, wanted), hard_limit))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4


class Cache(NamedTuple):
    """A dataset's images, one after another. The file is mapped, so all runs on a machine share one copy in memory."""

    values: np.ndarray  # uint8
    places: np.ndarray  # [images] of PLACE

    def pixels(self, row: int) -> np.ndarray:
        """Return one image as uint8 [h, w, 3]. An entry with a height is raw pixels, and any other is an image file."""
        start, height, width = self.places[row].tolist()
        if height:
            return self.values[start : start + height * width * 3].reshape(height, width, 3)
        end = self.places["start"][row + 1] if row + 1 < len(self.places) else None
        return np.asarray(imaging.decode_image(self.values[start:end].tobytes()))


class Manifest:
    """A dataset's rows and images. `manifest[row]` reads one row from disk, so a large dataset needs little memory."""

    def __init__(self, work: Path, name: str, data_root: Path | None = None) -> None:
        self.work = work
        self.name = name
        self.data_root = data_root
        self.folder = work / "manifests" / name

        command = f"base --name {name.removeprefix(BASE_PREFIX)}" if name.startswith(BASE_PREFIX) else name
        remedy = f"run 01_build_captions.py {command} first, or name the study's folder with --work"
        self.info = files.read_json(self.folder / "manifest.json", remedy)
        self.index = mapped(self.folder / "index.npy")  # [rows] of INDEX
        self.file = io.FileIO(self.folder / "rows.jsonl")

        # Caches and tars stay open, because opening a file is slow on a network disk.
        self.cache = functools.cache(self.open_cache)
        self.archive = functools.lru_cache(most_open_archives())(io.FileIO)

    def __reduce__(self) -> tuple[Any, ...]:
        return Manifest, (self.work, self.name, self.data_root)  # a spawned worker reopens the files

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, row: int) -> Json:
        entry = self.index[row]
        line = os.pread(self.file.fileno(), int(entry["length"]), int(entry["start"]))
        content: Json = json.loads(line)
        return content

    @functools.cached_property
    def root(self) -> Path:
        """Find the folder that holds the images.

        If it was /old/data/pacs and --data-root is /new, the places tried are /new/old/data/pacs, /new/data/pacs,
        /new/pacs, /new, and lastly the old place. The first that holds the manifest's first file is used.
        """
        old_root = Path(os.path.abspath(self.work / self.info["root"]))
        new_roots = []
        if self.data_root:
            for start in range(1, len(old_root.parts) + 1):
                new_roots.append(self.data_root.joinpath(*old_root.parts[start:]))

        first_path = self[0]["path"]
        for folder in [*new_roots, old_root]:
            file = folder / first_path
            if file.is_file() and self.info["first_file_bytes"] in (None, file.stat().st_size):
                if new_roots and folder is old_root:
                    cli.warn(f"{self.name} is not under {self.data_root}; reading it from {old_root}")
                return folder.absolute()
        where = f"{old_root} or under {self.data_root}" if self.data_root else old_root
        raise UserError(
            f"{self.name}'s first file, {first_path}, is not in {where}, or has changed. "
            "If the dataset moved, pass --data-root; if it changed, rerun 01_build_captions.py"
        )

    # ---- Images

    def cache_file(self, scaled: bool) -> Path:
        """Return the path of the cache of scaled-down JPEGs, or of the cache of exact pixels."""
        kind = "scaled" if scaled else "decoded"
        return self.work / "cache" / f"{self.name}-{self.info['digest']}" / f"{kind}-{self.info['content']}.bin"

    def open_cache(self, scaled: bool) -> Cache | None:
        """Open a cache, or return None if there is none. Reading its last image shows that it is not cut short."""
        path = self.cache_file(scaled)
        places_path = path.with_suffix(".npy")
        if not (path.exists() and places_path.exists()):
            return None
        last_row = len(self) - 1
        with contextlib.suppress(ValueError, EOFError):
            cache = Cache(np.asarray(np.memmap(path, np.uint8, "r")), mapped(places_path))
            pixels = cache.pixels(last_row)
            if scaled or self.is_as_checked(last_row, Image.fromarray(pixels)):
                return cache
        raise UserError(f"{path} is damaged: delete it, and rerun the command of 01_build_captions.py that made it")

    def pixels(self, row: int, scaled: bool = False) -> np.ndarray:
        """Return a row's image as read-only uint8 [h, w, 3], from the cache if there is one."""
        cache = self.cache(scaled=scaled)
        return cache.pixels(row) if cache else np.asarray(self.read_image(row))

    def image(self, row: int) -> Image.Image:
        """Return a row's image at its full size, from the decoded cache if there is one."""
        return Image.fromarray(self.pixels(row)) if self.cache(scaled=False) else self.read_image(row)

    def read_image(self, row: int) -> Image.Image:
        """Read a row's image from the dataset's own file."""
        sample = self[row]
        try:
            if "member" in sample:
                tar = self.archive(os.path.join(self.root, sample["path"]))
                return imaging.decode_image(os.pread(tar.fileno(), sample["size"], sample["offset"]))
            return imaging.decode_image(imaging.read_sample(self.root, sample))
        except (OSError, ValueError) as error:
            raise UserError(
                f"cannot read {imaging.describe(self.root, sample)}: {error}. "
                "Restore it, or run 01_build_captions.py with --drop-unreadable and another --work"
            ) from error

    # ---- Whether the images are still those that stage 01 saw

    @functools.cached_property
    def fingerprints(self) -> np.ndarray:
        """Map the images' fingerprints into memory: [rows] of FINGERPRINT."""
        return np.memmap(self.folder / "fingerprints.bin", FINGERPRINT, "r")

    def is_as_checked(self, row: int, image: Image.Image) -> bool:
        """Say whether `image` has exactly the pixels that stage 01 saw for this row."""
        return bool(imaging.pixel_hash(image) == self.fingerprints["exact"][row].tobytes())

    def checked_image(self, row: int) -> Image.Image:
        """Read a row's image from its file, and refuse it if its pixels have changed since stage 01."""
        image = self.read_image(row)
        if self.info["checked"] and not self.is_as_checked(row, image):
            place = imaging.describe(self.root, self[row])
            raise UserError(f"{place} has changed since 01_build_captions.py checked it")
        return image

    def suspect_rows(self) -> list[int]:
        """Return one row of each file that may have changed since stage 01.

        The likeliest come first: files that are missing or have another size, and then the newest files.
        """
        record = self.folder / "files.npy"
        if record.exists():
            states = evenly(mapped(record), FILES_COMPARED).tolist()
        else:  # without the record, only the pixels can show a change
            states = [(row, None, None) for row in evenly(range(len(self)), FILES_COMPARED)]

        suspects = []
        for row, old_size, old_time in states:
            size, time = files.file_state(os.path.join(self.root, self[row]["path"]))
            if (size, time) != (old_size, old_time):
                has_same_size = size > 0 and old_size in (None, size)
                suspects.append((has_same_size, -time, row))
        return [row for _, _, row in sorted(suspects)]

    def require_unchanged(self) -> None:
        """Refuse a dataset whose images have changed. Copying a dataset changes its times, so the pixels decide."""
        if not self.info["checked"]:
            return
        suspects = self.suspect_rows()
        likeliest = suspects[:IMAGES_COMPARED]
        sample_of_rest = evenly(suspects[IMAGES_COMPARED:], IMAGES_COMPARED)
        errors = []
        for row in likeliest + sample_of_rest:
            try:
                self.checked_image(row)
            except UserError as error:
                errors.append(str(error))
        if errors:
            raise UserError(
                f"restore the images of {self.name}, or study the new ones in another --work (WORK= with Make):"
                f"{cli.listing(sorted(errors))}"
            )


def open_bases(args: argparse.Namespace) -> list[Manifest]:
    """Return the base set that --base names, as a list that is empty for `--base none`."""
    if args.base == "none":
        return []
    return [Manifest(args.work, BASE_PREFIX + args.base, args.data_root)]


def caption(sample: Json, style: str) -> str:
    """Return a sample's caption in a style. A base set has no aligned captions, so it always gives its usual ones."""
    return str(sample.get(style, sample["caption"]))


def imagenet_classes() -> list[str]:
    """Return the names of ImageNet's classes. Four differ from open_clip's, as they do in the authors' code."""
    import open_clip  # here, so that reading a manifest does not import torch

    renamed = {27: "eft", 638: "maillot", 744: "projectile", 836: "sunglass"}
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
        """Return the rows of a domain's training images, or of its test images."""
        return np.flatnonzero((self.domain == self.domains.index(domain)) & (self.train == train))

    def held_out_rows(self, domain: str) -> np.ndarray:
        """Return the rows of a domain's held-out classes, in both the training and the test split."""
        return np.flatnonzero((self.domain == self.domains.index(domain)) & self.held_out[self.label])

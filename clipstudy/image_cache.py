"""Writing a dataset's images into one file that training can read quickly. manifests.Cache reads that file.

The decoded cache holds the exact pixels of a small dataset. The scaled cache holds small JPEGs of a large one.
"""

from __future__ import annotations

import functools
import io
import itertools
from typing import NamedTuple

import numpy as np
from PIL import Image

from clipstudy import cli, files, hardware, imaging, loading, manifests
from clipstudy.manifests import Manifest
from clipstudy.sequences import chunks

MAX_DECODED_BYTES = 8e9  # the decoded cache takes as much disk as memory, so it is limited on large machines too
SHORT_SIDE = 256  # of an image in the scaled cache, in pixels
JPEG_QUALITY = 90


class Entry(NamedTuple):
    """One image in a cache: raw pixels with their height and width, or an image file with zeros for both."""

    data: bytes
    height: int = 0
    width: int = 0


def cache_entry(manifest: Manifest, scaled: bool, row: int) -> Entry:
    """Read one image, and put it in the form that the cache stores."""
    image = manifest.checked_image(row)  # training trusts the cache, so a changed file must be noticed here
    if not scaled:
        return Entry(image.tobytes(), image.height, image.width)
    scale = SHORT_SIDE / min(image.size)
    if scale >= 1:
        return Entry(imaging.read_sample(manifest.root, manifest[row]))
    size = (round(image.width * scale), round(image.height * scale))
    file = io.BytesIO()
    image.resize(size, Image.Resampling.BICUBIC).save(file, "JPEG", quality=JPEG_QUALITY)
    return Entry(file.getvalue())


def cache_entries(manifest: Manifest, scaled: bool, rows: range) -> list[Entry]:
    return [cache_entry(manifest, scaled, row) for row in rows]


def write_cache(manifest: Manifest, scaled: bool, workers: int) -> None:
    """Write a manifest's scaled or decoded cache, unless it exists."""
    path = manifest.cache_file(scaled)
    places_path = path.with_suffix(".npy")
    with files.lock(manifest.folder / ".lock", wait=True):
        if path.exists() and places_path.exists():
            return
        row_groups = chunks(range(len(manifest)), 64)
        entry_groups = loading.load(functools.partial(cache_entries, manifest, scaled), row_groups, workers)
        entries = itertools.chain.from_iterable(entry_groups)
        places = np.zeros(len(manifest), manifests.PLACE)
        with files.atomic(path) as file:
            for row, entry in enumerate(cli.progress(entries, "caching", total=len(manifest), unit=" images")):
                places[row] = (file.tell(), entry.height, entry.width)
                file.write(entry.data)
            manifests.save_array(places_path, places)


def update_decoded_cache(manifest: Manifest, memory_share: float, workers: int) -> None:
    """Keep the dataset decoded if it fits in this share of the memory. Delete its outdated decoded caches."""
    decoded_bytes = 3 * manifest.info["pixels"]  # 0 if the images were not opened
    fits = 0 < decoded_bytes <= min(memory_share * hardware.host_memory(), MAX_DECODED_BYTES)
    any_digest = "?" * 16
    for path in manifest.work.glob(f"cache/{manifest.name}-{any_digest}/decoded-*"):
        if not fits or path.with_suffix(".bin") != manifest.cache_file(scaled=False):
            path.unlink()
    if fits:
        write_cache(manifest, scaled=False, workers=workers)

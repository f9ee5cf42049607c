"""Test images for stages 04 and 05. A dataset of small images is resized once, and all of a study's runs share it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from clipstudy import cli, current, files, loading
from clipstudy.files import Json
from clipstudy.manifests import Manifest
from clipstudy.sequences import chunks
from clipstudy.superseded import delete_superseded

FEWEST_IMAGES = 1000  # resizing fewer takes no time worth saving
MOST_BYTES = 2**27  # of the resized images


def load_images(
    manifest: Manifest, batches: Sequence[np.ndarray], preprocess: Json, workers: int | None, device: torch.device
) -> Iterator[Tensor]:
    """Yield each batch of rows as a tower takes it. The result is the same as that of loading.load_images."""
    height, width = np.broadcast_to(preprocess["size"], 2).tolist()
    is_small = len(manifest) >= FEWEST_IMAGES and len(manifest) * height * width * 3 <= MOST_BYTES
    # A manifest's digest covers the pixels only if stage 01 checked the images.
    if not (is_small and manifest.info["checked"]):
        yield from loading.load_images(manifest, batches, preprocess, workers, device)
        return
    pixels = resized_pixels(manifest, preprocess)
    for rows in cli.progress(batches, f"images of {manifest.name}", unit=" batches"):
        yield loading.to_device(torch.from_numpy(pixels[rows]), device, preprocess)


def resized_pixels(manifest: Manifest, preprocess: Json) -> np.ndarray:
    """Return all the images as uint8 [rows, height, width, 3], from a file in WORK/cache that is made if needed."""
    name = f"{manifest.name}-{files.digest([manifest.info['content'], preprocess])}"
    path = manifest.work / "cache" / "resized" / f"{name}-{current.code_digest(resized_pixels)}.npy"
    with files.lock(path.with_name(f".{name}.lock"), wait=True):
        with contextlib.suppress(FileNotFoundError, ValueError, EOFError):  # it is missing, or cut short
            return np.asarray(np.load(path, mmap_mode="r"))
        images = loading.EvalImages(manifest, preprocess)
        batches = cli.progress(chunks(range(len(manifest)), 256), f"resizing {manifest.name}")
        pixels = torch.cat([images[rows] for rows in batches]).numpy()
        with files.atomic(path) as file:
            np.save(file, pixels)
        delete_superseded(path, f"{name}-*.npy")
        return pixels

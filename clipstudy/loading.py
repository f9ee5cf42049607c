"""Loading batches of images in worker processes, and moving them to the device."""

from __future__ import annotations

import dataclasses
import math
import signal
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import open_clip
import torch
from torch import Tensor
from torchvision.transforms import Compose

from clipstudy import cli, hardware, parallel
from clipstudy.cli import UserError
from clipstudy.files import Json
from clipstudy.manifests import Manifest
from clipstudy.sequences import chunks

MOST_HELD_BYTES = 200e6  # of a training set's resized images, if each process is to keep them in its memory


def to_device(images: Tensor, device: torch.device, preprocess: Json) -> Tensor:
    """Turn uint8 images [n, h, w, 3] into normalised floats [n, 3, h, w] on the device, with the channels last."""
    images = images.to(device, non_blocking=True).permute(0, 3, 1, 2)
    mean = torch.tensor(preprocess["mean"]).view(3, 1, 1).to(device, non_blocking=True)
    std = torch.tensor(preprocess["std"]).view(3, 1, 1).to(device, non_blocking=True)
    return images.float().div_(255).sub_(mean).div_(std)


class Batch(NamedTuple):
    """Training samples as they are loaded. A target that the run does not need is None."""

    images: Tensor  # uint8 [n, h, w, 3]
    tokens: Any = None  # [n, context]
    labels: Any = None  # [n]
    domains: Any = None  # [n]

    def select(self, numbers: Sequence[int]) -> Batch:
        """Copy some of the samples."""
        index = torch.tensor(numbers)
        parts: list[Any] = [None if part is None else part.index_select(0, index) for part in self]
        return Batch(*parts)

    def to(self, device: torch.device, preprocess: Json) -> Batch:
        """Normalise the images, and move all but the tokens to the device."""
        labels = None if self.labels is None else self.labels.to(device, non_blocking=True)
        domains = None if self.domains is None else self.domains.to(device, non_blocking=True)
        return Batch(to_device(self.images, device, preprocess), self.tokens, labels, domains)


def check_images(sources: Iterable[Manifest], image_cache: bool) -> None:
    """Check that a run's images are there, and are as stage 01 found them."""
    for manifest in sources:
        if image_cache:  # the images were checked when the cache was made
            if not manifest.cache(scaled=True):
                raise UserError(f"{manifest.name} has no image cache: run 01_build_captions.py cache {manifest.name}")
            continue
        _ = manifest.root  # it is looked for once here, and not by each worker
        if parallel.rank() == 0:
            manifest.require_unchanged()


def hold_if_small(
    read: Callable[[Sequence[int]], Batch], count: int, size: Sequence[int], workers: int | None, gpu: bool
) -> Batch | None:
    """Read all `count` samples into one batch. Returns None if images of this `size` would take too much memory."""
    if count * math.prod(size) * 3 > MOST_HELD_BYTES:
        return None
    pieces = chunks(range(count), 256)
    batches = []
    for batch in cli.progress(load(read, pieces, workers, gpu), "reading the images", total=len(pieces)):
        # A worker's batch is copied, because it takes shared memory and open files for as long as it is kept.
        batches.append(batch.select(range(len(batch.images))))
    wholes: list[Any] = [None if parts[0] is None else torch.cat(parts) for parts in zip(*batches, strict=True)]
    return Batch(*wholes)


def inference_batch(device: torch.device, preprocess: Json) -> int:
    """Choose how many images to score at a time. A CPU is fastest with the pixels of 16 images of 224 x 224."""
    pixels = math.prod(np.broadcast_to(preprocess["size"], 2).tolist())
    return 256 if device.type == "cuda" else min(256, max(16, 16 * 224**2 // pixels))


def eval_transform(preprocess: Json) -> Compose:
    """Build open_clip's own resizing and cropping, without its last two steps, which make a normalised tensor."""
    settings = open_clip.transform.PreprocessCfg(**preprocess)
    return Compose(open_clip.transform.image_transform_v2(settings, is_train=False).transforms[:-2])


class EvalImages:
    """A manifest's images as scoring sees them. images[rows] is uint8 [n, h, w, 3]."""

    def __init__(self, manifest: Manifest, preprocess: Json) -> None:
        self.manifest = manifest
        self.resize = eval_transform(preprocess)
        _ = manifest.root  # it is looked for once here, and not by each worker

    def __getitem__(self, rows: Sequence[int]) -> Tensor:
        return torch.from_numpy(np.stack([np.asarray(self.resize(self.manifest.image(row))) for row in rows]))


@dataclasses.dataclass
class ErrorsAsValues(torch.utils.data.Dataset[Any]):
    """Returns a user's error as a value. If a worker raised it, the user would get it wrapped in a traceback."""

    function: Callable[[Any], Any]

    def __getitem__(self, key: Any) -> Any:
        try:
            return self.function(key)
        except (UserError, OSError) as error:
            return UserError(str(error))


def ignore_sigterm(worker: int) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # schedulers signal the whole job, and the trainer must save first


def load(
    function: Callable[[Any], Any],
    keys: Iterable[Any],
    workers: int | None,
    gpu: bool = False,
    outlast_sigterm: bool = False,
) -> Generator[Any, None, None]:
    """Yield function(key) for each key, in order. Worker processes compute the results a little ahead.

    torch's loader notices a worker that is killed, for which multiprocessing's Pool would wait for ever.
    Whoever asks for workers that `outlast_sigterm` must close this iterator, or Python waits for them at exit.
    """
    if workers is None:
        workers = min(12, hardware.cores()) if gpu else 0
    loader = torch.utils.data.DataLoader(
        ErrorsAsValues(function),
        batch_size=None,
        sampler=keys,
        num_workers=workers,
        pin_memory=gpu,
        worker_init_fn=ignore_sigterm if outlast_sigterm else None,
        generator=torch.Generator(),
    )
    batches = iter(loader)
    try:
        for batch in batches:
            if isinstance(batch, UserError):
                raise batch
            yield batch
    finally:
        # torch has no public way to stop them, which is why pyproject.toml caps its version.
        if workers:
            batches._shutdown_workers()  # type: ignore[attr-defined]


def load_images(
    manifest: Manifest, batches: Sequence[np.ndarray], preprocess: Json, workers: int | None, device: torch.device
) -> Iterator[Tensor]:
    """Yield each batch of a manifest's rows as normalised images on the device."""
    loaded = load(EvalImages(manifest, preprocess).__getitem__, batches, workers, device.type == "cuda")
    for batch in cli.progress(loaded, f"images of {manifest.name}", total=len(batches), unit=" batches"):
        yield to_device(batch, device, preprocess)

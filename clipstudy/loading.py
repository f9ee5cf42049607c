"""Loading batches of images in worker processes, and moving them to the device."""

from __future__ import annotations

import dataclasses
import math
import signal
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import open_clip
import torch
from torch import Tensor
from torchvision.transforms import Compose

from clipstudy import (
    cli,
    hardware,
)
from clipstudy.cli import UserError
from clipstudy.files import Json
from clipstudy.manifests import Manifest


def to_device(images: Tensor, device: torch.device, preprocess: Json) -> Tensor:
    """uint8 [n, h, w, 3] -> normalised float [n, 3, h, w], channels last."""
    images = images.to(device, non_blocking=True).permute(0, 3, 1, 2)
    mean, std = (torch.tensor(preprocess[key]).view(3, 1, 1).to(device, non_blocking=True) for key in ("mean", "std"))
    return images.float().div_(255).sub_(mean).div_(std)


def inference_batch(device: torch.device, preprocess: Json) -> int:
    """Images at a time. A CPU is fastest on about as many pixels as 16 images of 224 have."""
    pixels = math.prod(np.broadcast_to(preprocess["size"], 2).tolist())
    return 256 if device.type == "cuda" else min(256, max(16, 16 * 224**2 // pixels))


def eval_transform(preprocess: Json) -> Compose:
    """open_clip's own resizing and cropping, short of making a normalised tensor."""
    settings = open_clip.transform.PreprocessCfg(**preprocess)
    return Compose(open_clip.transform.image_transform_v2(settings, is_train=False).transforms[:-2])


class EvalImages:
    """Rows of a manifest -> uint8 [n, h, w, 3]."""

    def __init__(self, manifest: Manifest, preprocess: Json) -> None:
        self.manifest, self.resize = manifest, eval_transform(preprocess)
        _ = manifest.root  # found once, not by each worker

    def __getitem__(self, rows: Sequence[int]) -> Tensor:
        return torch.from_numpy(np.stack([np.asarray(self.resize(self.manifest.image(row))) for row in rows]))


@dataclasses.dataclass
class FaultsAsValues(torch.utils.data.Dataset[Any]):
    """Raised in a worker, a fault that the user can mend would reach them wrapped in a traceback."""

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
) -> Iterator[Any]:
    """function(key) for each key, in order, made a little ahead by worker processes.

    torch's loader notices a worker that is killed, for which multiprocessing's Pool would wait for ever.
    Whoever asks for workers that `outlast_sigterm` must close this iterator, or Python waits for them at exit.
    """
    if workers is None:
        workers = min(12, hardware.cores()) if gpu else 0
    loader = torch.utils.data.DataLoader(
        FaultsAsValues(function),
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
    """Each batch of rows, as a tower takes it for inference."""
    loaded = load(EvalImages(manifest, preprocess).__getitem__, batches, workers, device.type == "cuda")
    for batch in cli.progress(loaded, manifest.name, total=len(batches)):
        yield to_device(batch, device, preprocess)

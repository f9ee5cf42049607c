"""Fitting a training step into memory, by computing some activations again in the backward pass."""

from __future__ import annotations

import contextlib
import functools
import math
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from clipstudy import hardware, parallel
from clipstudy.loading import Batch
from clipstudy.sequences import evenly

BLOCKS = ("Bottleneck", "ResidualAttentionBlock", "SwinTransformerBlock")
BYTES_PER_WEIGHT = 20  # the weight, its gradient, the gradient's copy for other processes, and AdamW's two moments
HEADROOM = 1.25  # for temporary tensors and fragmentation
CUDA_CONTEXT_BYTES = 0.5e9  # about what a process takes on a card before it has any tensor


@contextlib.contextmanager
def buffers_unchanged(module: nn.Module) -> Iterator[None]:
    """Undo what the forward passes in this block do to BatchNorm's running statistics."""
    norms = [part for part in module.modules() if isinstance(part, nn.BatchNorm2d)]
    buffers = [buffer for norm in norms for buffer in norm.buffers()]
    before = [buffer.clone() for buffer in buffers]
    yield
    for buffer, value in zip(buffers, before, strict=True):
        buffer.copy_(value)


def usual_length(samples: Any) -> int | None:
    """Count the tokens that 95 % of the captions stay within. That leaves room for the padding of a batch."""
    if "tokens" not in samples.kinds:
        return None
    lengths = [int(samples.target("tokens", number).argmax()) + 1 for number in evenly(range(len(samples)), 200)]
    return math.ceil(np.quantile(lengths, 0.95))


def kept_bytes(step_loss: Any, count: int, length: int | None) -> np.ndarray:
    """Measure what backpropagation keeps of `count` samples: [bytes for the images, bytes for the captions]."""
    model = step_loss.model
    targets = {kind: torch.zeros(count, dtype=torch.long) for kind in step_loss.method.targets}
    if "tokens" in targets:  # captions with nothing in common, which need the most memory
        targets["tokens"] = torch.arange(count * model.context_length).view(count, -1)
        targets["tokens"][:, length or model.context_length :] = 0
    batch = Batch(torch.zeros(count, *model.visual.image_size, 3, dtype=torch.uint8), **targets)

    kept: dict[int, Tensor] = {}  # by address, so that views of one tensor count once

    def keep(tensor: Tensor) -> None:
        kept[tensor.untyped_storage().data_ptr()] = tensor.detach()

    def total() -> int:
        return sum(tensor.untyped_storage().nbytes() for tensor in kept.values())

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda _: torch.empty(0)), buffers_unchanged(step_loss):
        texts = step_loss.text_side(batch.tokens)
        text_bytes = total()
        step_loss.image_side(batch, texts, 0)
    sizes = np.array([total() - text_bytes, text_bytes])
    kept.clear()
    return sizes


def activation_bytes(step_loss: Any, length: int | None = None) -> tuple[float, float]:
    """Measure the bytes kept for one image, and for one caption of `length` tokens (default: the longest possible)."""
    image, text = kept_bytes(step_loss, 3, length) - kept_bytes(step_loss, 2, length)  # the weights cancel out
    return float(image), float(text)


def available(device: torch.device) -> float:
    """Estimate the bytes that this process may use."""
    if device.type != "cuda":
        return 0.8 * hardware.host_memory() / hardware.sharers()
    free, total = torch.cuda.mem_get_info(device)
    # Other runs on this card may not have started yet, so what is free now can be more than this run's share.
    share = total / int(os.environ.get("CLIPSTUDY_RUNS_PER_GPU", 1)) - CUDA_CONTEXT_BYTES
    return float(min(share, free + torch.cuda.memory_reserved(device)))


def choose_recompute(step_loss: Any, memory: float, length: int | None = None) -> str:
    """Choose the least recomputation with which a step fits in `memory` bytes. `step_loss` is stage 03's StepLoss."""
    image, text = activation_bytes(step_loss, length)
    weights = BYTES_PER_WEIGHT * sum(parameter.numel() for parameter in step_loss.parameters())
    room = (memory - weights) / HEADROOM
    samples = step_loss.args.batch_size // parallel.world_size()
    if samples * (image + text) <= room:
        return "never"
    if step_loss.args.micro_batch * max(image, text) <= room:
        return "micro-batches"
    return "blocks"


def fit(step_loss: Any, length: int | None) -> None:
    """Settle a --recompute of "auto", alike on all processes, and prepare the model for the choice."""
    args = step_loss.args
    if args.recompute == "auto":
        memory = min(parallel.exchange(available(step_loss.device)))
        args.recompute = choose_recompute(step_loss, memory, length)
    if args.recompute == "blocks":
        for module in step_loss.modules():
            if type(module).__name__ in BLOCKS:
                module.forward = functools.partial(checkpoint, module.forward, use_reentrant=False)

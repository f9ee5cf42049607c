"""The fixed data on which stage 03 checks what its code does. Stored runs are compared by it, so it must not change."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from clipstudy.files import Json
from clipstudy.loading import Batch

CLASSES = ["aircraft carrier", "axe", "banana", "barn"]
TOLERANCE = 1e-3  # relative. docs/training.md compares it with rounding, and with real changes


def pixels(number: int) -> np.ndarray:
    """Draw an image of coloured blocks, uint8 [40, 48, 3]."""
    return np.random.default_rng(number).integers(0, 256, (5, 6, 3), np.uint8).repeat(8, 0).repeat(8, 1)


def cell(number: int) -> tuple[int, int]:
    """Give an image's class, of four, and its domain, of three. Domain 1 lacks two classes, as a test domain does."""
    domain = number % 3
    return number % (2 if domain == 1 else 4), domain


def caption(number: int) -> str:
    label, domain = cell(number)
    return f"{CLASSES[label]}, in style {domain}"


def large_batch(dimensions: int) -> Json:
    """Make the features, labels and domains of 256 samples."""
    images, texts = F.normalize(torch.randn(2, 256, dimensions, generator=torch.Generator().manual_seed(0)), dim=2)
    labels, domains = torch.tensor([cell(number) for number in range(256)]).T
    return {"images": images, "texts": texts, "labels": labels, "domains": domains}


class Dataset:
    """Twelve images, with as much of a manifest as training reads."""

    def __init__(self, name: str, first_image: int) -> None:
        self.name = name
        self.first_image = first_image
        self.info = {"maps_to": {"1": "banana"}}
        self.classes = CLASSES
        self.domains = ["clipart", "photo", "sketch"]
        self.natural = "photo"
        self.label, self.domain = np.array([cell(row) for row in range(12)]).T

    def __getitem__(self, row: int) -> Json:
        label = int(self.label[row])
        about = {"label": label, "domain": self.domains[self.domain[row]], "path": f"{row}.png", "split": "train"}
        return about | {"caption": f"{self.name}: {caption(row)}", "aligned": f"{CLASSES[label]}, number {row}"}

    def pixels(self, row: int, scaled: bool = False) -> np.ndarray:
        return pixels(self.first_image + row)


def in_tolerances(numbers: Iterable[float]) -> list[float]:
    """Scale numbers so that a difference of 1 is the tolerance. Raises ValueError for a number that is not finite."""
    # In logarithms the tolerance is relative. The offset keeps a value near zero from magnifying its rounding.
    scaled = [round(math.log(abs(number) + 1e-4) / TOLERANCE, 2) for number in numbers]
    if not all(map(math.isfinite, scaled)):
        raise ValueError("not finite")
    return scaled


def summary(batch: Batch) -> list[float]:
    """Describe a batch by a few numbers. Another crop, token, label or domain changes one of them by more than 1."""
    corners = batch.images[:, :6, :6].float().mean((1, 2, 3))  # [n], in grey levels
    numbers = [round(corner / 2, 1) for corner in corners.tolist()]
    targets: list[Tensor] = [target for target in batch[1:] if target is not None]
    for target in targets:
        values = target.flatten() + 1
        numbers.append(2.0 * int((values * torch.arange(1, len(values) + 1)).sum()))
    return numbers


def text_as_numbers(version: str) -> list[float]:
    """Give numbers that differ whenever the code's text does, for code that cannot run on this data."""
    return [2.0 * digit for digit in version.encode()]

"""Accuracies that several stages compute from a model's predictions. This module does not import torch."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from clipstudy.files import Json

if TYPE_CHECKING:
    from torch import Tensor


def class_means(values: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the mean of `values` for each class that has images, in the order of the labels."""
    counts = np.bincount(labels)
    sums = np.bincount(labels, weights=values)
    return np.asarray(sums[counts > 0] / counts[counts > 0])


def balanced_top1(predicted: np.ndarray, labels: np.ndarray) -> float | None:
    """Return the mean over classes of each class's accuracy, or None if there are no images."""
    if not len(labels):
        return None
    return float(class_means(predicted == labels, labels).mean())


def best_in_each_group(scores: Tensor, held_out: Tensor) -> dict[str, Tensor]:
    """Find each image's best held-out class and best seen class in `scores`, [images, classes].

    The margin is the best seen score minus the best held-out score.
    """
    best_held_out = scores.masked_fill(~held_out, -np.inf).max(dim=1)
    best_seen = scores.masked_fill(held_out, -np.inf).max(dim=1)
    return {
        "among_held_out": best_held_out.indices.int(),
        "among_seen": best_seen.indices.int(),
        "margin": best_seen.values - best_held_out.values,
    }


def seen_held_out_curve(predictions: Json, held_out: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """Trace balanced top-1 on the seen classes against that on the held-out classes (Chao et al. 2016).

    `predictions` has one domain's arrays of predictions.npz. As a threshold rises past an image's margin, the image
    moves from its best seen class to its best held-out class. There is no curve unless both groups have images.
    """
    labels = predictions["label"]
    is_held_out = held_out[labels]
    if is_held_out.all() or not is_held_out.any():
        return None

    best_in_true_group = np.where(is_held_out, predictions["among_held_out"], predictions["among_seen"])
    worth = (best_in_true_group == labels) / np.bincount(labels)[labels]  # each image's part of its class's accuracy
    _, step = np.unique(predictions["margin"], return_inverse=True)  # images with equal margins move together

    def change_at_each_step(in_group: np.ndarray) -> np.ndarray:
        return np.asarray(np.bincount(step, weights=worth * in_group) / len(np.unique(labels[in_group])))

    seen_lost = change_at_each_step(~is_held_out)
    held_out_gained = change_at_each_step(is_held_out)
    return seen_lost.sum() - np.cumsum([0, *seen_lost]), np.cumsum([0, *held_out_gained])


def area_under_curve(predictions: Json, held_out: np.ndarray) -> float | None:
    """Return the area under the seen/held-out curve (AUSUC), from 0 to 1, or None if there is no curve."""
    curve = seen_held_out_curve(predictions, held_out)
    if curve is None:
        return None
    return float(np.clip(np.trapezoid(*curve), 0, 1))

"""A trained model together with its dataset: read a layer's activations, and score the model with an edit.

Stage 05 and explore.py both work through this class.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from clipstudy import accuracy, hardware, loading, naming, resized, towers
from clipstudy.cli import UserError
from clipstudy.manifests import DomainManifest, Manifest
from clipstudy.run_folder import Run
from clipstudy.sequences import chunks


class Edit(NamedTuple):
    """A change to one layer's output."""

    layer: str
    function: towers.Layer  # takes and returns [images, channels, positions...]


class Scored(NamedTuple):
    """How a model did on one domain. Accuracies are fractions, and are None for a group that has no image."""

    held_out: float | None  # balanced top-1 on the held-out classes
    seen: float | None  # balanced top-1 on the seen classes
    ausuc: float | None  # the area under the seen/held-out curve, on the test split
    all_classes: float | None  # balanced top-1 on the test split
    domain: str
    fold: int
    seed: int
    # These have one entry for each scored image.
    rows: np.ndarray
    labels: np.ndarray
    predicted: np.ndarray
    is_held_out: np.ndarray

    def __repr__(self) -> str:
        return (
            f"Scored({self.domain}, fold {self.fold}: held_out={self.held_out}, seen={self.seen}, ausuc={self.ausuc})"
        )


def finite(values: Tensor) -> Tensor:
    """Return `values`, or stop if one of them is infinite or not a number."""
    if not values.isfinite().all():
        raise UserError("the model's activations are not finite: use --precision fp32, or check its weights")
    return values


@dataclasses.dataclass
class OpenModel:
    """A model in eval mode, and the data to put through it. A row is an image's number in the dataset."""

    run: Run
    model: Any = dataclasses.field(repr=False)
    objective: Any  # a common.Clip, which says how the model is scored
    data: DomainManifest  # with the held-out classes of the run's fold
    device: torch.device
    precision: str = "fp32"
    batch_size: int | None = None
    workers: int | None = None
    # Give an empty dict to keep each row's mean activations, so that no image goes through the tower twice.
    remembered: dict[int, list[Tensor]] | None = dataclasses.field(default=None, repr=False)

    def __repr__(self) -> str:
        return f"OpenModel({self.run.folder})"

    @property
    def layers(self) -> list[str]:
        """The names of the image tower's layers, from the first to the last."""
        return list(towers.layers(self.model.visual))

    def rows(self, domain: str, classes: str = "all", split: str = "test") -> np.ndarray:
        """Return a domain's rows. `classes` is held-out, seen or all, and `split` is test, train or both."""
        data = self.data
        is_held_out = data.held_out[data.label]
        in_classes = {"held-out": is_held_out, "seen": ~is_held_out, "all": np.ones_like(is_held_out)}
        in_split = {"test": ~data.train, "train": data.train, "both": np.ones_like(data.train)}
        chosen = data.domain == data.domains.index(naming.resolve(domain, data.domains, "domain"))
        chosen &= in_classes[naming.resolve(classes, list(in_classes), "group of classes")]
        chosen &= in_split[naming.resolve(split, list(in_split), "split")]
        return np.flatnonzero(chosen)

    def scored_rows(self, domain: str) -> np.ndarray:
        """Return the rows that stage 04 scores: a domain's test images, and all images of its withheld cells."""
        if self.run.config["withheld"][domain]:
            return np.union1d(self.rows(domain), self.rows(domain, "held-out", "both"))
        return self.rows(domain)

    def images(self, rows: Sequence[int] | np.ndarray, manifest: Manifest | None = None) -> Iterator[Tensor]:
        """Load these rows in batches, as the tower takes them. They are the dataset's, unless a manifest is given."""
        if not len(rows):
            raise UserError("there are no images in this choice of rows")
        preprocess = self.model.visual.preprocess_cfg
        batches = chunks(np.asarray(rows), self.batch_size or loading.inference_batch(self.device, preprocess))
        return resized.load_images(manifest or self.data, batches, preprocess, self.workers, self.device)

    # ---- Reading activations

    @torch.no_grad()
    def activations(self, layer: str, rows: np.ndarray) -> Tensor:
        """Return a layer's output for these rows, as [images, channels, positions...] on the CPU."""
        towers.require_layer(self.model.visual, layer)
        chain = list(towers.layers(self.model.visual).values())[: self.layers.index(layer) + 1]
        outputs = []
        for images in self.images(rows):
            with hardware.autocast(self.device, self.precision):
                outputs.append(towers.through(chain, images).float().cpu())
        return finite(torch.cat(outputs))

    def mean_activations(self, rows: np.ndarray) -> dict[str, Tensor]:
        """Return each layer's output averaged over its positions, as [images, channels] on the CPU."""
        if self.remembered is None:
            return dict(zip(self.layers, self.compute_mean_activations(rows), strict=True))

        missing = np.setdiff1d(rows, list(self.remembered))
        if len(missing):
            by_layer = self.compute_mean_activations(missing)
            for row, *outputs in zip(missing.tolist(), *by_layer, strict=True):
                self.remembered[row] = outputs
        by_row = [self.remembered[row] for row in rows.tolist()]
        return {name: torch.stack([outputs[depth] for outputs in by_row]) for depth, name in enumerate(self.layers)}

    @torch.no_grad()
    def compute_mean_activations(self, rows: np.ndarray) -> list[Tensor]:
        chain = list(towers.layers(self.model.visual).values())
        batches: list[list[Tensor]] = [[] for _ in chain]
        for x in self.images(rows):
            for depth, layer in enumerate(chain):
                with hardware.autocast(self.device, self.precision):
                    x = layer(x)
                batches[depth].append(towers.by_channel(x).mean(dim=2, dtype=torch.float32))
        return [finite(torch.cat(outputs).cpu()) for outputs in batches]

    @torch.no_grad()
    def embeddings(self, rows: np.ndarray, manifest: Manifest | None = None) -> Tensor:
        """Return the unit-length image embeddings, as [images, dimensions] on the CPU. This works on any tower."""
        if self.remembered is not None and manifest in (None, self.data):
            return F.normalize(self.mean_activations(rows)[self.layers[-1]], dim=-1)
        outputs = []
        for images in self.images(rows, manifest):
            with hardware.autocast(self.device, self.precision):
                outputs.append(towers.image_features(self.model.visual, images).cpu())
        return finite(F.normalize(torch.cat(outputs), dim=-1))

    # ---- Scoring

    @functools.cached_property
    def classify(self) -> Callable[[Tensor], Tensor]:
        """The zero-shot classifier of stage 04, from image features to [images, classes]."""
        with torch.no_grad(), hardware.autocast(self.device, self.precision):
            return self.objective.classifier(self.model, self.run.model_name, self.data.classes)

    def score(self, domain: str, layer: str | None = None, edit: towers.Layer | None = None) -> Scored:
        """Score the model on a domain as stage 04 does. If an `edit` is given, it replaces the output of `layer`."""
        if layer is None and edit is None:
            return self.score_each(domain, [None])[0]
        if layer is None or edit is None:
            raise UserError("give both a layer and an edit, or neither")
        return self.score_each(domain, [Edit(layer, edit)])[0]

    @torch.no_grad()
    def score_each(self, domain: str, edits: Sequence[Edit | None], rows: np.ndarray | None = None) -> list[Scored]:
        """Score the model once for each edit, on `rows` or else on all that stage 04 scores. None is for no edit."""
        domain = naming.resolve(domain, self.data.domains, "domain")
        rows = self.scored_rows(domain) if rows is None else rows
        visual = self.model.visual
        classify = self.classify

        scores: list[list[Tensor]] = [[] for _ in edits]
        for images in self.images(rows):
            for i, edit in enumerate(edits):
                edited = towers.editing(visual, *edit) if edit else contextlib.nullcontext()
                with edited, hardware.autocast(self.device, self.precision):
                    scores[i].append(self.objective.scores(visual, classify, images, self.data.domains.index(domain)))
        return [self.summarise(domain, rows, finite(torch.cat(batches).cpu())) for batches in scores]

    def summarise(self, domain: str, rows: np.ndarray, scores: Tensor) -> Scored:
        """Turn the scores of these rows, [images, classes], into accuracies."""
        data = self.data
        labels = data.label[rows]
        predicted = scores.argmax(dim=1).numpy()
        is_held_out = data.held_out[labels]

        is_test = ~data.train[rows]
        choices = accuracy.best_in_each_group(scores, torch.from_numpy(data.held_out))
        on_test_split = {key: values.numpy()[is_test] for key, values in choices.items()}
        return Scored(
            held_out=accuracy.balanced_top1(predicted[is_held_out], labels[is_held_out]),
            seen=accuracy.balanced_top1(predicted[~is_held_out], labels[~is_held_out]),
            ausuc=accuracy.area_under_curve(on_test_split | {"label": labels[is_test]}, data.held_out),
            all_classes=accuracy.balanced_top1(predicted[is_test], labels[is_test]),
            domain=domain,
            fold=self.run.fold,
            seed=self.run.config["args"]["seed"],
            rows=rows,
            labels=labels,
            predicted=predicted,
            is_held_out=is_held_out,
        )

"""Reading what stages 04 and 05 wrote about a run: its scores, predictions and analyses. It does not import torch."""

from __future__ import annotations

import functools
import zipfile
import zlib
from pathlib import Path

import numpy as np

from clipstudy import files, splits
from clipstudy.cli import UserError
from clipstudy.files import Json
from clipstudy.run_folder import Run

SCORE_AGAIN = "delete it, and score the run again with 04_eval.py or with the same `make` command"


class ScoredRun(Run):
    """A run together with its results. Its `scores` are empty until stage 04 has scored it."""

    # Two objects are the same run only if they are the same object. This lets a run be the key of a dict.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __init__(self, folder: Path, dataset: Json) -> None:
        """Read the run in `folder`. `dataset` is the manifest.json of the study's multi-domain dataset."""
        super().__init__(folder, files.read_json(folder / "config.json", "train the run again"))
        self.name = folder.name
        self.args: Json = self.config["args"]
        self.mixture: Json = self.config["mixture"]  # None for a model from elsewhere
        self.data: Json = self.config["data"]
        self.seed: int = self.args["seed"]
        self.classes: list[str] = dataset["classes"]
        self.held_out: list[str] = self.data.get("held_out", dataset["held_out"])

        self.scores: Json = {}
        if (folder / "predictions.npz").exists():
            self.scores = files.read_json_if_exists(folder / "eval.json", "score the run again")

    def __repr__(self) -> str:
        return f"ScoredRun({self.name})"

    @functools.cached_property
    def analyses(self) -> dict[str, Json]:
        """The run's analyses by name, such as "cka". An analysis of weights that were replaced since is left out."""
        scored_weights = self.scores.get("made_from", {}).get("weights")
        analyses = {}
        for path in sorted(self.folder.glob("analysis/[!.]*.json")):
            analysis = files.read_json(path)
            analysed_weights = analysis.get("made_from", {}).get("weights")
            is_outdated = scored_weights and analysed_weights and analysed_weights != scored_weights
            if not is_outdated:
                analyses[path.stem] = analysis
        return analyses

    @functools.cached_property
    def predictions(self) -> dict[str, np.ndarray]:
        """The predicted labels for every image that was scored, sorted by the image's `row` in the manifest.

        `top1` is the best of all classes, and `among_held_out` is the best held-out class. `among_queries_0` to
        `among_queries_4` are the best classes among the five sets of queries of the overlap experiment.
        """
        path = self.folder / "predictions.npz"
        try:
            with open(path, "rb") as file, np.load(file) as stored:
                columns = {
                    "row": both_splits(stored, "row"),
                    "top1": both_splits(stored, "top5")[:, 0],
                    "among_held_out": both_splits(stored, "among_held_out"),
                }
                if "among_queries" in stored:
                    for quarters, labels in enumerate(both_splits(stored, "among_queries").T):
                        columns[f"among_queries_{quarters}"] = labels
        except (OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile, zlib.error) as error:
            raise UserError(f"{path} is damaged ({error}): {SCORE_AGAIN}") from error

        # A study holds the predictions of all its runs at once, so each array gets the smallest type that fits.
        order = columns["row"].argsort()
        return {name: values[order].astype(np.min_scalar_type(values.max())) for name, values in columns.items()}

    def predicted(self, rows: np.ndarray, kind: str = "top1") -> np.ndarray:
        """Return the predicted label for each of these rows of the manifest. `kind` is a key of `predictions`."""
        scored_rows = self.predictions["row"]
        places = np.searchsorted(scored_rows, rows)
        if (scored_rows.take(places, mode="clip") != rows).any():
            raise UserError(f"some images are missing from {self.folder / 'predictions.npz'}: {SCORE_AGAIN}")
        return np.asarray(self.predictions[kind][places])

    def favourite_class(self, rows: np.ndarray, kind: str = "top1") -> tuple[int, float]:
        """Return the label that the run predicts most often for these rows, and its share of the predictions."""
        counts = np.bincount(self.predicted(rows, kind), minlength=1)
        return int(counts.argmax()), float(counts.max() / max(1, len(rows)))

    def metric(self, domain: str, group: str, name: str = "balanced_top1") -> float | None:
        """Return a score from eval.json, in percent. It is None if the domain has no images of that group."""
        scores = self.scores["domains"][domain][group]
        return 100 * scores[name] if scores else None

    def covers(self, analysis: str, group: str) -> bool:
        """Whether an analysis was run on every class of a group: "held_out", "seen" or "all"."""
        members = {
            "held_out": set(self.held_out),
            "seen": set(self.classes) - set(self.held_out),
            "all": set(self.classes),
        }
        return members[group] <= set(self.analyses[analysis]["classes"])


def both_splits(stored: np.lib.npyio.NpzFile, key: str) -> np.ndarray:
    """Join the array for the test images with the array for the training images of the withheld cells."""
    if f"rest_{key}" not in stored:
        return stored[key]
    return np.concatenate([stored[key], stored[f"rest_{key}"]])


def read_runs(work: Path, dataset: Json) -> dict[str, ScoredRun]:
    """Read the runs of a work folder, by name.

    A folder with neither weights nor results is skipped. It is what a run leaves if it stops before its first step.
    """
    runs = {}
    for path in sorted(work.glob("runs/[!.]*/config.json")):
        folder = path.parent
        if splits.has_begun(folder):
            runs[folder.name] = ScoredRun(folder, dataset)
    return runs

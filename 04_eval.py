"""Score runs zero-shot: the final weights on every domain, each snapshot on the test and natural domains.

    python 04_eval.py work/runs/*
    python 04_eval.py --model ViT-B-32 --pretrained laion2b_s34b_b79k

Reads WORK/manifests and each run's weights. Writes predictions.npz, epochs/N.json and eval.json in the run's
folder. Scores are fractions.
"""

import argparse
import contextlib
import dataclasses
import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import common
from common import Domains, Json, Manifest, Run, UserError

IMAGENET = "/imagenet"  # a key that no domain, being a folder, can have
GROUP = 16  # checkpoints that are held on the device together, and share each decoded image

# ---- Predictions -------------------------------------------------------------------------------------------------


@dataclasses.dataclass
class Checkpoint:
    run: Run
    snapshot: Path | None  # None: the final weights
    test_sets: list[str]
    predictions: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)  # [images, top 5 + best held-out]


class Scorer:
    """A checkpoint's image tower and class weights; the text tower is not kept."""

    def __init__(self, checkpoint: Checkpoint, data: Domains, device: torch.device, precision: str) -> None:
        model, name = checkpoint.run.load(device, checkpoint.snapshot), checkpoint.run.model_name
        self.checkpoint, self.visual = checkpoint, common.for_inference(model.visual)
        self.head, self.own = getattr(model, "head", None), len(data.classes)
        if self.head is None:
            with common.autocast(device, precision):
                self.classes = common.class_embeddings(model, name, data.classes)
                if IMAGENET in checkpoint.test_sets:
                    self.imagenet = common.class_embeddings(model, name, common.imagenet_classes())

    def logits(self, images: Tensor, test_set: str, precision: str) -> Tensor:
        with common.autocast(images.device, precision):
            features = common.encode_image(self.visual, images)
        if self.head is not None:
            return self.head(features.relu())[:, -self.own :]
        return F.normalize(features, dim=-1) @ (self.imagenet if test_set == IMAGENET else self.classes).T


@torch.no_grad()
def predict(
    scorers: list[Scorer],
    test_set: str,
    manifest: Manifest,
    rows: np.ndarray,
    device: torch.device,
    args: argparse.Namespace,
) -> None:
    """Fill in each scorer's predictions for one test set. They must share a preprocessing."""
    preprocess = scorers[0].visual.preprocess_cfg
    held_out = np.flatnonzero(manifest.held_out) if isinstance(manifest, Domains) else np.zeros(1, np.int64)
    candidates = torch.from_numpy(held_out).to(device)
    batches = common.chunks(rows, args.batch_size or (256 if device.type == "cuda" else 16))
    loaded = common.load(common.EvalImages(manifest, preprocess), batches, args.workers, device)
    results: list[list[Tensor]] = [[] for _ in scorers]
    for batch in common.progress(loaded, test_set.strip("/"), total=len(batches)):
        images = common.to_device(batch, device, preprocess)
        for scorer, found in zip(scorers, results, strict=True):
            logits = scorer.logits(images, test_set, args.precision)
            if not logits.isfinite().all():
                raise UserError(f"{scorer.checkpoint.run.folder} gives scores that are not finite in {args.precision}")
            best_held_out = candidates[logits[:, candidates].argmax(1, keepdim=True)]
            found.append(torch.cat([logits.topk(min(5, logits.shape[1])).indices, best_held_out], 1).int().cpu())
    for scorer, found in zip(scorers, results, strict=True):
        scorer.checkpoint.predictions[test_set] = torch.cat(found).numpy()


# ---- Metrics -----------------------------------------------------------------------------------------------------


def class_means(values: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The mean for each class that has images."""
    counts = np.bincount(labels)
    return np.asarray(np.bincount(labels, values)[counts > 0] / counts[counts > 0])


def metrics(labels: np.ndarray, top: np.ndarray, classes: list[str]) -> Json | None:
    """From a group's images alone, averaged over its classes that have any."""
    if not len(labels):
        return None
    present, right = np.unique(labels), top[:, 0] == labels
    accuracy = class_means(right, labels)
    true, predicted = (np.bincount(x, minlength=len(classes))[present] for x in (labels, top[:, 0]))
    return {
        "images": len(labels),
        "balanced_top1": float(accuracy.mean()),
        "top1": float(right.mean()),
        "balanced_top5": float(class_means((top == labels[:, None]).any(1), labels).mean()),
        "macro_f1": float((2 * accuracy * true / (true + predicted)).mean()),
        "per_class": {classes[label]: float(value) for label, value in zip(present, accuracy, strict=True)},
    }


def domain_metrics(labels: np.ndarray, predictions: np.ndarray, data: Domains) -> Json:
    top, among_held_out, held = predictions[:, :-1], predictions[:, -1], data.held_out[labels]
    groups = {"held_out": held, "seen": ~held, "all": slice(None)}
    result: Json = {name: metrics(labels[chosen], top[chosen], data.classes) for name, chosen in groups.items()}
    if result["held_out"]:  # these two tell a bias towards seen classes from a failure to recognise
        result["held_out"]["predicted_as_seen"] = float(np.mean(~data.held_out[top[held, 0]]))
        restricted = class_means(among_held_out[held] == labels[held], labels[held])
        result["held_out"]["balanced_top1_among_held_out"] = float(restricted.mean())
    return result


def score(checkpoint: Checkpoint, data: Domains, imagenet: Manifest | None) -> Json:
    result: Json = {"domains": {}, "imagenet": None}
    for name, predictions in checkpoint.predictions.items():
        if name == IMAGENET and imagenet:
            names = [f"{label} {name}" for label, name in enumerate(common.imagenet_classes())]
            result["imagenet"] = metrics(imagenet.index["label"], predictions[:, :-1], names)
            result["imagenet"]["digest"] = imagenet.info["digest"]
        else:
            scores = domain_metrics(data.label[data.rows(name, train=False)], predictions, data)
            result["domains"][name] = {"withheld": checkpoint.run.config["withheld"][name]} | scores
    return result


def curve_point(result: Json, epoch: int) -> Json:
    """Only balanced top-1."""
    domains = {
        domain: {group: scores[group] and scores[group]["balanced_top1"] for group in ("held_out", "seen", "all")}
        for domain, scores in result["domains"].items()
    }
    return {"epoch": epoch, "domains": domains, "imagenet": result["imagenet"] and result["imagenet"]["balanced_top1"]}


# ---- Files -------------------------------------------------------------------------------------------------------


def checkpoints_to_score(run: Run, data: Domains, args: argparse.Namespace) -> list[Checkpoint]:
    """The snapshots that have no matching result yet, then the final weights."""
    domains = [domain for domain in data.domains if len(data.rows(domain, train=False))]
    extra = [IMAGENET] if args.imagenet and run.config["args"]["objective"] != "supervised" else []
    tracked = [d for d in domains if run.test_domain is None or d in (run.test_domain, data.natural)]
    pending = []
    for path in [] if args.final_only else sorted(run.folder.glob("epochs/*.pt")):
        done = common.read_json(path.with_suffix(".json")) if path.with_suffix(".json").exists() else None
        if not done or done["precision"] != args.precision or (extra and done["imagenet"] is None):
            pending.append(Checkpoint(run, path, tracked + extra))
    return [*pending, Checkpoint(run, None, domains + extra)]


def save(checkpoint: Checkpoint, data: Domains, imagenet: Manifest | None, precision: str) -> None:
    run, result = checkpoint.run, score(checkpoint, data, imagenet)
    if checkpoint.snapshot:
        point = curve_point(result, int(checkpoint.snapshot.stem))
        common.write_json(checkpoint.snapshot.with_suffix(".json"), point | {"precision": precision})
        return

    rows = np.concatenate([data.rows(domain, train=False) for domain in result["domains"]])
    predictions = np.concatenate([checkpoint.predictions[domain] for domain in result["domains"]])
    arrays: dict[str, Any] = {
        "format": common.FORMAT,
        "row": rows,
        "domain": data.domain[rows],
        "label": data.label[rows],
    }
    arrays |= {"top5": predictions[:, :-1], "among_held_out": predictions[:, -1]}
    if result["imagenet"]:
        arrays["imagenet_top5"] = checkpoint.predictions[IMAGENET][:, :-1]
    with common.atomic(run.folder / "predictions.npz") as file:
        np.savez_compressed(file, **arrays)
    curve = sorted(map(common.read_json, run.folder.glob("epochs/*.json")), key=lambda point: point["epoch"])
    curve.append(curve_point(result, run.config["args"].get("epochs", 0)))
    common.write_json(
        run.folder / "eval.json", {"test_set": data.info["digest"], "precision": precision} | result | {"epochs": curve}
    )

    lines = [f"{run.folder.name}: balanced top-1 (%), held-out | seen"]
    for domain, scores in result["domains"].items():
        held, seen = (
            f"{100 * scores[g]['balanced_top1']:5.1f}" if scores[g] else "    -" for g in ("held_out", "seen")
        )
        lines.append(f"  {domain:<16} {held} | {seen}" + ("" if scores["withheld"] else "  (not withheld)"))
    common.say("\n".join(lines))


def parse_args() -> argparse.Namespace:
    parser = common.new_parser(__doc__)
    parser.add_argument("runs", nargs="*", metavar="RUN", help="a run's folder, or its name under WORK/runs")
    parser.add_argument("--imagenet", action="store_true", help="also score ImageNet validation (not supervised runs)")
    parser.add_argument("--final-only", action="store_true", help="leave the snapshots unscored")
    common.add_inference_args(parser)
    return parser.parse_args()


def main() -> None:
    args, device = parse_args(), common.launch(distributed=False)
    data = Domains(args.work, args.data_root)
    imagenet = Manifest(args.work, "imagenet-val", args.data_root) if args.imagenet else None
    runs = common.open_runs(args.runs, args, data)
    test_sets: dict[str, tuple[Manifest, np.ndarray]] = {d: (data, data.rows(d, train=False)) for d in data.domains}
    if imagenet:
        test_sets[IMAGENET] = imagenet, np.arange(len(imagenet))
    with contextlib.ExitStack() as held:
        for run in runs:
            held.enter_context(common.lock(run.folder / ".eval.lock"))
        for group in common.chunks([c for run in runs for c in checkpoints_to_score(run, data, args)], GROUP):
            alike: dict[str, list[Scorer]] = {}
            for checkpoint in group:
                scorer = Scorer(checkpoint, data, device, args.precision)
                alike.setdefault(json.dumps(scorer.visual.preprocess_cfg), []).append(scorer)
            for name, (manifest, rows) in test_sets.items():
                for scorers in alike.values():
                    if wanted := [scorer for scorer in scorers if name in scorer.checkpoint.test_sets]:
                        predict(wanted, name, manifest, rows, device, args)
            for checkpoint in group:
                save(checkpoint, data, imagenet, args.precision)
                checkpoint.predictions.clear()


if __name__ == "__main__":
    common.run(main)

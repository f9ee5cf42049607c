"""Score runs zero-shot: the final weights on every domain, each snapshot on the test and natural domains.

    python 04_eval.py work/runs/*
    python 04_eval.py --model ViT-B-32 --pretrained laion2b_s34b_b79k

Reads WORK/manifests and each run's weights. Writes predictions.npz, epochs/N.json and eval.json in the run's
folder. Scores are fractions. The default precision is mixed fp16 on a GPU, and fp32 on a CPU.
"""

import argparse
import contextlib
import dataclasses
import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import common
from common import Domains, Json, Manifest, Run, UserError

IMAGENET = "/imagenet"  # a key that no domain, being a folder, can have
GROUP = 16  # checkpoints that are held on the device together, and share each decoded image
PRETRAINED = "it started from pretrained weights, which may have seen the held-out cells"

# ---- Predictions -------------------------------------------------------------------------------------------------


@dataclasses.dataclass
class Checkpoint:
    run: Run
    snapshot: Path | None  # None: the final weights
    test_sets: list[str]
    predictions: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)  # [images, top 5 + best held-out]
    best_seen: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)  # [images]
    margins: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)  # its score less the best held-out's


class Scorer:
    """A checkpoint's image tower and class weights; the text tower is not kept."""

    def __init__(self, checkpoint: Checkpoint, data: Domains, device: torch.device, precision: str) -> None:
        model, name = checkpoint.run.load(device, checkpoint.snapshot), checkpoint.run.model_name
        self.checkpoint, self.visual = checkpoint, common.for_inference(model.visual)
        classifier = checkpoint.run.objective.classifier
        with common.autocast(device, precision):
            self.classify = classifier(model, name, data.classes)
            if IMAGENET in checkpoint.test_sets:
                self.classify_imagenet = classifier(model, name, common.imagenet_classes())

    def logits(self, images: Tensor, test_set: str, precision: str) -> Tensor:
        with common.autocast(images.device, precision):
            features = common.encode_image(self.visual, images)
        return self.classify_imagenet(features) if test_set == IMAGENET else self.classify(features)


def choose(logits: Tensor, held_out: Tensor) -> tuple[Tensor, ...]:
    """From [n, classes]: the top five and the best held-out class, the best seen class, and the margin."""
    best_held_out = logits.masked_fill(~held_out, -torch.inf).max(1)
    best_seen = logits.masked_fill(held_out, -torch.inf).max(1)
    top = logits.topk(min(5, logits.shape[1])).indices
    predictions = torch.cat([top, best_held_out.indices[:, None]], 1)
    return predictions.int(), best_seen.indices.int(), best_seen.values - best_held_out.values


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
    # ImageNet has no held-out classes, and only its top five are used.
    held_out = torch.as_tensor(manifest.held_out if isinstance(manifest, Domains) else False, device=device)
    batches = common.chunks(rows, args.batch_size or common.inference_batch(device, preprocess))
    loaded = common.load(common.EvalImages(manifest, preprocess), batches, args.workers, device)
    # Results stay on the device until the end, so that it is never waited for.
    results: list[list[tuple[Tensor, ...]]] = [[] for _ in scorers]
    for batch in common.progress(loaded, test_set.strip("/"), total=len(batches)):
        images = common.to_device(batch, device, preprocess)
        for scorer, found in zip(scorers, results, strict=True):
            logits = scorer.logits(images, test_set, args.precision)
            found.append((*choose(logits, held_out), logits.isfinite().all(1)))
    for scorer, found in zip(scorers, results, strict=True):
        predictions, best_seen, margins, finite = (torch.cat(parts).cpu().numpy() for parts in zip(*found, strict=True))
        if not finite.all():
            advice = "" if args.precision == "fp32" else ": try --precision fp32"
            raise UserError(
                f"{scorer.checkpoint.run.folder} gives scores that are not finite in {args.precision}{advice}"
            )
        scorer.checkpoint.predictions[test_set] = predictions
        scorer.checkpoint.best_seen[test_set] = best_seen
        scorer.checkpoint.margins[test_set] = margins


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


def ausuc(labels: np.ndarray, held: np.ndarray, right: np.ndarray, margins: np.ndarray) -> float | None:
    """The area under the seen/held-out curve (Chao et al. 2016).

    `held` marks the held-out classes' images, and `right` those that are right when only their own group competes.
    As a threshold passes an image's margin, the image goes from its best seen class to its best held-out one.
    """
    if held.all() or not held.any():
        return None
    worth = right / np.bincount(labels)[labels]  # each image's part of its class's accuracy
    _, step = np.unique(margins, return_inverse=True)  # images with equal margins move together
    gained = np.bincount(step, worth * held) / len(np.unique(labels[held]))
    lost = np.bincount(step, worth * ~held) / len(np.unique(labels[~held]))
    seen_after = lost.sum() - lost.cumsum()
    return float(np.clip((gained * (seen_after + lost / 2)).sum(), 0, 1))  # trapezoids


def score_domain(checkpoint: Checkpoint, domain: str, data: Domains) -> Json:
    labels, predictions = data.label[data.rows(domain, train=False)], checkpoint.predictions[domain]
    scores = {"withheld": checkpoint.run.config["withheld"][domain]} | domain_metrics(labels, predictions, data)
    if checkpoint.run.init:
        scores["caveat"] = PRETRAINED
    if domain in checkpoint.margins:
        held = data.held_out[labels]
        within_group = np.where(held, predictions[:, -1], checkpoint.best_seen[domain])
        scores["ausuc"] = ausuc(labels, held, within_group == labels, checkpoint.margins[domain])
    return scores


def score(checkpoint: Checkpoint, data: Domains, imagenet: Manifest | None) -> Json:
    result: Json = {"chance": 1 / len(data.classes), "domains": {}, "imagenet": None}
    for name, predictions in checkpoint.predictions.items():
        if name == IMAGENET and imagenet:
            names = [f"{label} {name}" for label, name in enumerate(common.imagenet_classes())]
            result["imagenet"] = metrics(imagenet.index["label"], predictions[:, :-1], names)
            result["imagenet"]["digest"] = imagenet.info["digest"]
        else:
            result["domains"][name] = score_domain(checkpoint, name, data)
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
    extra = [IMAGENET] if args.imagenet and "tokens" in run.objective.targets else []  # it needs a text tower
    tracked = [d for d in domains if run.test_domain is None or d in (run.test_domain, data.natural)]
    pending = []
    for path in sorted(run.folder.glob("epochs/*.pt")):
        if args.final_only and not (run.init and path.stem == "0"):  # the score before training is always wanted
            continue
        done = common.read_json(path.with_suffix(".json")) if path.with_suffix(".json").exists() else None
        if not done or done["precision"] != args.precision or (extra and done["imagenet"] is None):
            pending.append(Checkpoint(run, path, tracked + extra))
    return [*pending, Checkpoint(run, None, domains + extra)]


def write_predictions(checkpoint: Checkpoint, data: Domains, domains: list[str]) -> None:
    rows = np.concatenate([data.rows(domain, train=False) for domain in domains])
    predictions = np.concatenate([checkpoint.predictions[domain] for domain in domains])
    arrays: dict[str, Any] = {
        "format": common.FORMAT,
        "row": rows,
        "domain": data.domain[rows],
        "label": data.label[rows],
        "top5": predictions[:, :-1],
        "among_held_out": predictions[:, -1],
    }
    if checkpoint.margins:
        arrays["among_seen"] = np.concatenate([checkpoint.best_seen[domain] for domain in domains])
        arrays["margin"] = np.concatenate([checkpoint.margins[domain] for domain in domains])
    if IMAGENET in checkpoint.predictions:
        arrays["imagenet_top5"] = checkpoint.predictions[IMAGENET][:, :-1]
    with common.atomic(checkpoint.run.folder / "predictions.npz") as file:
        np.savez_compressed(file, **arrays)


def summary(name: str, result: Json) -> str:
    lines = [f"{name}: balanced top-1 (%), held-out | seen; chance is {100 * result['chance']:.1f}"]
    for domain, scores in result["domains"].items():
        held, seen = (
            f"{100 * scores[g]['balanced_top1']:5.1f}" if scores[g] else "    -" for g in ("held_out", "seen")
        )
        lines.append(f"  {domain:<16} {held} | {seen}" + ("" if scores["withheld"] else "  (not withheld)"))
    if "init" in result:
        lines.append(f"  Beware: {PRETRAINED}.")
    return "\n".join(lines)


def write_board(run: Run, curve: list[Json]) -> None:
    """Each snapshot's balanced top-1, at its step."""
    per_epoch = run.config["steps"] // max(1, run.config["args"]["epochs"])
    with common.board_writer(run.folder / "tensorboard" / "scores") as writer:
        for point in curve:
            for domain, groups in (point["domains"] | {"imagenet": {"all": point["imagenet"]}}).items():
                for group, value in groups.items():
                    if value is not None:
                        writer.add_scalar(f"{domain}/{group}", value, point["epoch"] * per_epoch)


def save(checkpoint: Checkpoint, data: Domains, imagenet: Manifest | None, precision: str) -> None:
    run, result = checkpoint.run, score(checkpoint, data, imagenet)
    if checkpoint.snapshot:
        point = curve_point(result, int(checkpoint.snapshot.stem))
        common.write_json(checkpoint.snapshot.with_suffix(".json"), point | {"precision": precision})
        return
    write_predictions(checkpoint, data, list(result["domains"]))
    curve = sorted(map(common.read_json, run.folder.glob("epochs/*.json")), key=lambda point: point["epoch"])
    curve.append(curve_point(result, run.config["args"].get("epochs", 0)))
    about = {"test_set": data.info["digest"], "precision": precision}
    if run.init:
        before = next((point for point in curve if point["epoch"] == 0), None)
        result["init"] = {"weights": run.init, "caveat": PRETRAINED, "before_training": before}
    if (run.folder / "tensorboard").is_dir():
        write_board(run, curve)
    common.write_json(run.folder / "eval.json", about | result | {"epochs": curve})
    common.say(summary(run.folder.name, result))


def evaluate(
    runs: list[Run], data: Domains, imagenet: Manifest | None, device: torch.device, args: argparse.Namespace
) -> None:
    """Score runs of one fold."""
    test_sets: dict[str, tuple[Manifest, np.ndarray]] = {d: (data, data.rows(d, train=False)) for d in data.domains}
    if imagenet:
        test_sets[IMAGENET] = imagenet, np.arange(len(imagenet))
    checkpoints = [checkpoint for run in runs for checkpoint in checkpoints_to_score(run, data, args)]
    for group in common.chunks(checkpoints, GROUP):
        by_preprocessing: dict[str, list[Scorer]] = {}
        for checkpoint in group:
            scorer = Scorer(checkpoint, data, device, args.precision)
            by_preprocessing.setdefault(json.dumps(scorer.visual.preprocess_cfg), []).append(scorer)
        for name, (manifest, rows) in test_sets.items():
            for scorers in by_preprocessing.values():
                if wanted := [scorer for scorer in scorers if name in scorer.checkpoint.test_sets]:
                    predict(wanted, name, manifest, rows, device, args)
        for checkpoint in group:
            save(checkpoint, data, imagenet, args.precision)
            for arrays in (checkpoint.predictions, checkpoint.best_seen, checkpoint.margins):
                arrays.clear()


def parse_args() -> argparse.Namespace:
    parser = common.new_parser(__doc__)
    parser.add_argument("runs", nargs="*", metavar="RUN", help="a run's folder, or its name under WORK/runs")
    parser.add_argument("--imagenet", action="store_true", help="also score ImageNet validation (not supervised runs)")
    parser.add_argument("--final-only", action="store_true", help="leave the snapshots unscored")
    common.add_inference_args(parser)
    parser.set_defaults(precision=None)
    args = parser.parse_args()
    args.precision = args.precision or ("fp16" if args.device != "cpu" and torch.cuda.is_available() else "fp32")
    return args


def main() -> None:
    args = parse_args()
    device = common.launch(distributed=False, asked=args.device)
    data = Domains(args.work, args.data_root)
    imagenet = Manifest(args.work, "imagenet-val", args.data_root) if args.imagenet else None
    runs = common.open_runs(args.runs, args, data)
    for manifest in filter(None, (data, imagenet)):
        manifest.require_unchanged()
    with contextlib.ExitStack() as held:
        for run in runs:
            held.enter_context(common.lock(run.folder / ".eval.lock"))
        for fold in sorted({run.fold for run in runs}):
            own = [run for run in runs if run.fold == fold]
            evaluate(own, Domains(args.work, args.data_root, fold), imagenet, device, args)


if __name__ == "__main__":
    common.run(main)

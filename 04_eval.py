"""Score runs zero-shot: the final weights on every domain, each snapshot on the test and natural domains.

    python 04_eval.py work/runs/*
    python 04_eval.py --model ViT-B-32 --pretrained laion2b_s34b_b79k

Reads WORK/manifests and each run's weights. Writes predictions.npz, epochs/N.json and eval.json in the run's
folder. Scores are fractions. The default precision is mixed fp16 on a GPU, and fp32 on a CPU.

No run has trained on a cell that it withholds, so the final weights are scored on that cell's training images too.
"""

import argparse
import contextlib
import dataclasses
import functools
import json
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

import common
from common import Domains, Json, Manifest, Run, UserError

IMAGENET = "/imagenet"  # a test set's name that no domain, being a folder, can have
REST = "/rest"  # after a domain's name: the training images of its held-out classes
PROBE_TOLERANCE = 1e-5  # of a score
GROUP = 16  # checkpoints that are held on the device together, and share each decoded image
PRETRAINED = "it started from pretrained weights, which may have seen the held-out cells"

# ---- Predictions -------------------------------------------------------------------------------------------------


@dataclasses.dataclass
class Checkpoint:
    run: Run
    snapshot: Path | None  # None: the final weights
    test_sets: list[str]
    made_from: Json
    predictions: dict[str, Json] = dataclasses.field(default_factory=dict)  # by test set: arrays, as in predictions.npz


class Scorer:
    """A checkpoint's image tower and class weights; the text tower is not kept."""

    def __init__(self, checkpoint: Checkpoint, data: Domains, device: torch.device, precision: str) -> None:
        model, name = checkpoint.run.load(device, checkpoint.snapshot), checkpoint.run.model_name
        self.checkpoint, self.visual = checkpoint, common.for_inference(model.visual)
        self.objective = checkpoint.run.objective
        with common.autocast(device, precision):
            self.classify = self.objective.classifier(model, name, data.classes)
            if IMAGENET in checkpoint.test_sets:
                self.classify_imagenet = self.objective.classifier(model, name, common.imagenet_classes())
        self.natural = data.domains.index(data.natural)

    def logits(self, images: Tensor, test_set: str, domain: int, precision: str) -> Tensor:
        with common.autocast(images.device, precision):
            if test_set == IMAGENET:
                return self.objective.scores(self.visual, self.classify_imagenet, images, self.natural)
            return self.objective.scores(self.visual, self.classify, images, domain)


def choose(logits: Tensor, held_out: Tensor) -> dict[str, Tensor]:
    """What is kept of the scores [n, classes]."""
    best_held_out = logits.masked_fill(~held_out, -torch.inf).max(1)
    best_seen = logits.masked_fill(held_out, -torch.inf).max(1)
    return {
        "top5": logits.topk(min(5, logits.shape[1])).indices.int(),
        "among_held_out": best_held_out.indices.int(),
        "among_seen": best_seen.indices.int(),
        "margin": best_seen.values - best_held_out.values,
    }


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
    results: list[list[dict[str, Tensor]]] = [[] for _ in scorers]
    for batch in common.progress(loaded, test_set.strip("/"), total=len(batches)):
        images = common.to_device(batch, device, preprocess)
        for scorer, found in zip(scorers, results, strict=True):
            logits = scorer.logits(images, test_set, int(manifest.index["domain"][rows[0]]), args.precision)
            found.append(choose(logits, held_out) | {"finite": logits.isfinite().all(1)})
    about = {"row": rows, "domain": manifest.index["domain"][rows], "label": manifest.index["label"][rows]}
    for scorer, found in zip(scorers, results, strict=True):
        arrays = {key: torch.cat([batch[key] for batch in found]).cpu().numpy() for key in found[0]}
        if not arrays.pop("finite").all():
            raise UserError(
                f"{scorer.checkpoint.run.folder} gives scores that are not finite in {args.precision}: "
                "check its weights, or try --precision fp32"
            )
        scorer.checkpoint.predictions[test_set] = about | arrays


def joined(parts: list[Json]) -> Json:
    """Several test sets' predictions as one."""
    return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}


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


def group_metrics(found: Json, held_out: np.ndarray, classes: list[str]) -> Json:
    labels, top = found["label"], found["top5"]
    held = held_out[labels]
    groups = {"held_out": held, "seen": ~held, "all": slice(None)}
    result: Json = {name: metrics(labels[chosen], top[chosen], classes) for name, chosen in groups.items()}
    if result["held_out"]:  # these two tell a bias towards seen classes from a failure to recognise
        result["held_out"]["predicted_as_seen"] = float(np.mean(~held_out[top[held, 0]]))
        restricted = class_means(found["among_held_out"][held] == labels[held], labels[held])
        result["held_out"]["balanced_top1_among_held_out"] = float(restricted.mean())
    curve = common.seen_held_out_curve(found, held_out)
    return result | {"ausuc": float(np.clip(np.trapezoid(*curve), 0, 1)) if curve else None}


def score_domain(checkpoint: Checkpoint, domain: str, data: Domains) -> Json:
    found = checkpoint.predictions[domain]
    scores = {"withheld": checkpoint.run.config["withheld"][domain]} | group_metrics(found, data.held_out, data.classes)
    if rest := checkpoint.predictions.get(domain + REST):
        scores["held_out_whole"] = group_metrics(joined([found, rest]), data.held_out, data.classes)["held_out"]
    if checkpoint.run.init:
        scores["caveat"] = PRETRAINED
    return scores


def score(checkpoint: Checkpoint, data: Domains, imagenet: Manifest | None) -> Json:
    result: Json = {"chance": 1 / len(data.classes), "domains": {}, "imagenet": None}
    for name, predictions in checkpoint.predictions.items():
        if name == IMAGENET and imagenet:
            names = [f"{label} {name}" for label, name in enumerate(common.imagenet_classes())]
            result["imagenet"] = metrics(predictions["label"], predictions["top5"], names)
            result["imagenet"]["digest"] = imagenet.info["digest"]
        elif name in data.domains:
            result["domains"][name] = score_domain(checkpoint, name, data)
    return result


def curve_point(result: Json, epoch: int) -> Json:
    """Only balanced top-1."""
    domains = {
        domain: {group: scores[group] and scores[group]["balanced_top1"] for group in ("held_out", "seen", "all")}
        for domain, scores in result["domains"].items()
    }
    return {"epoch": epoch, "domains": domains, "imagenet": result["imagenet"] and result["imagenet"]["balanced_top1"]}


# ---- What scores are made from -----------------------------------------------------------------------------------


@functools.cache
@torch.no_grad()
def probe(name: str) -> list[float]:
    """Numbers that change if the code would score otherwise: an untrained tiny model's scores, and some metrics."""
    objective = common.find_objective(name)
    torch.manual_seed(0)
    classes, held_out = list(common.HELD_OUT[:4]), np.arange(4) < 2
    model = common.create_model("RN-tiny", objective, len(classes)).eval()
    if "domains" in objective.targets:  # its scores may rest on a record that its loss keeps
        objective.loss(model, common.probe_batch(common.model_config("RN-tiny")["embed_dim"]))
    preprocess, visual = model.visual.preprocess_cfg, common.for_inference(model.visual)
    pixels = [common.eval_transform(preprocess)(Image.fromarray(common.probe_pixels(i))) for i in range(4)]
    images = common.to_device(torch.from_numpy(np.stack(pixels)), torch.device("cpu"), preprocess)
    numbers = objective.scores(visual, objective.classifier(model, "RN-tiny", classes), images, 1).flatten().tolist()

    logits = torch.from_numpy(np.random.default_rng(0).normal(size=(30, 4)))
    found = {key: values.numpy() for key, values in choose(logits, torch.from_numpy(held_out)).items()}
    scores = group_metrics(found | {"label": np.arange(30) % 7 % 4}, held_out, classes)
    numbers += [value for value in (scores | scores["held_out"]).values() if isinstance(value, float)]
    return [round(number / PROBE_TOLERANCE, 2) for number in numbers]


def made_from(run: Run, args: argparse.Namespace) -> Json:
    """CLIP's way of scoring is always probed, so that runs of any two objectives have something to be compared by."""
    record: Json = {"weights": run.weights_digest(), "precision": args.precision, "imagenet": None}
    if args.imagenet and "tokens" in run.objective.targets:  # it needs a text tower
        record["imagenet"] = Manifest(args.work, "imagenet-val").info["digest"]
    record["behaviour of clip"] = probe("clip")
    if "pretrained" not in run.config:
        with contextlib.suppress(RuntimeError, AttributeError):  # a fork's way of scoring may need its own tower
            record[f"behaviour of {run.config['args']['objective']}"] = probe(run.config["args"]["objective"])
    return record


def unscored_snapshots(run: Run, args: argparse.Namespace, record: Json) -> list[Path]:
    paths = sorted(run.folder.glob("epochs/*.pt"))
    if args.final_only:  # the score before training is always wanted
        paths = [path for path in paths if run.init and path.stem == "0"]
    return [path for path in paths if not common.is_current(path.with_suffix(".json"), record)]


def is_scored(run: Run, args: argparse.Namespace) -> bool:
    """Would this command change nothing? Make asks."""
    record = made_from(run, args)
    whole = (run.folder / "predictions.npz").exists() and not unscored_snapshots(run, args, record)
    return whole and common.is_current(run.folder / "eval.json", record)


# ---- Files -------------------------------------------------------------------------------------------------------


def checkpoints_to_score(run: Run, data: Domains, args: argparse.Namespace) -> list[Checkpoint]:
    """The snapshots that have no current result, then the final weights."""
    record, domains = made_from(run, args), [domain for domain in data.domains if len(data.rows(domain, train=False))]
    extra = [IMAGENET] if record["imagenet"] else []
    tracked = [d for d in domains if run.test_domain is None or d in (run.test_domain, data.natural)]
    withheld = [domain + REST for domain in tracked if run.config["withheld"][domain]]
    snapshots = [Checkpoint(run, path, tracked + extra, record) for path in unscored_snapshots(run, args, record)]
    return [*snapshots, Checkpoint(run, None, domains + withheld + extra, record)]


def write_predictions(checkpoint: Checkpoint, domains: list[str]) -> None:
    found = checkpoint.predictions
    arrays: Json = {"format": common.FORMAT} | joined([found[domain] for domain in domains])
    if rests := [found[domain + REST] for domain in domains if domain + REST in found]:
        arrays |= {f"rest_{key}": values for key, values in joined(rests).items()}
    if IMAGENET in found:
        arrays["imagenet_top5"] = found[IMAGENET]["top5"]
    with common.atomic(checkpoint.run.folder / "predictions.npz") as file:
        np.savez_compressed(file, **arrays)


def summary(name: str, result: Json) -> str:
    lines = [f"{name}: balanced top-1 (%) on the test split, held-out | seen; chance is {100 * result['chance']:.1f}"]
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
    about = {"precision": precision, "made_from": checkpoint.made_from}
    if checkpoint.snapshot:
        point = curve_point(result, int(checkpoint.snapshot.stem))
        common.write_json(checkpoint.snapshot.with_suffix(".json"), point | about)
        return
    (run.folder / "eval.json").unlink(missing_ok=True)  # it vouches for the predictions
    write_predictions(checkpoint, list(result["domains"]))
    curve = []
    for path in sorted(run.folder.glob("epochs/*.json"), key=lambda path: int(path.stem)):
        point = common.read_json(path)
        # A pruned snapshot cannot be scored again, and its point must not pass for one of today's way of scoring.
        scored_by = point.pop("made_from", checkpoint.made_from)["behaviour of clip"]
        if common.same_behaviour(scored_by, checkpoint.made_from["behaviour of clip"]):
            curve.append(point)
    curve.append(curve_point(result, run.config["args"].get("epochs", 0)))
    if run.init:
        before = next((point for point in curve if point["epoch"] == 0), None)
        result["init"] = {"weights": run.init, "caveat": PRETRAINED, "before_training": before}
    if (run.folder / "tensorboard").is_dir():
        write_board(run, curve)
    common.write_json(run.folder / "eval.json", {"test_set": data.info["digest"]} | result | {"epochs": curve} | about)
    common.say(summary(run.folder.name, result))


def evaluate(
    runs: list[Run], data: Domains, imagenet: Manifest | None, device: torch.device, args: argparse.Namespace
) -> None:
    """Score runs of one fold."""
    test_sets: dict[str, tuple[Manifest, np.ndarray]] = {d: (data, data.rows(d, train=False)) for d in data.domains}
    for domain in data.domains:
        rows = data.held_out_rows(domain)
        if data.train[rows].any():
            test_sets[domain + REST] = data, rows[data.train[rows]]
    if imagenet:
        test_sets[IMAGENET] = imagenet, np.arange(len(imagenet))
    checkpoints = [checkpoint for run in runs for checkpoint in checkpoints_to_score(run, data, args)]
    args = argparse.Namespace(**vars(args))
    args.precision = args.precision or ("fp16" if device.type == "cuda" else "fp32")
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
            checkpoint.predictions.clear()


def parse_args(argv: list[str] | None = None) -> argparse.Namespace:
    parser = common.new_parser(__doc__)
    parser.add_argument("runs", nargs="*", metavar="RUN", help="a run's folder, or its name under WORK/runs")
    parser.add_argument("--imagenet", action="store_true", help="also score ImageNet validation (not supervised runs)")
    parser.add_argument("--final-only", action="store_true", help="leave the snapshots unscored")
    common.add_inference_args(parser)
    parser.set_defaults(precision=None)
    return parser.parse_args(argv)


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

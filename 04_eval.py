"""Score runs zero-shot: the final weights on every domain, each snapshot on the test and natural domains.

    python 04_eval.py work/runs/*
    python 04_eval.py --model ViT-B-32 --pretrained laion2b_s34b_b79k

Reads WORK/manifests and each run's weights. Writes predictions.npz, epochs/N.json and eval.json in the run's
folder. Scores are fractions. The default precision is mixed fp16 on a GPU, and fp32 on a CPU.

No run has trained on a cell that it withholds, so the final weights are scored on that cell's training images too.
"""

import argparse
import contextlib
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

import common
from clipstudy import (
    cli,
    current,
    files,
    hardware,
    inference,
    loading,
    manifests,
    outside,
)
from clipstudy.board import Board
from clipstudy.cli import UserError, listing
from clipstudy.files import Json
from clipstudy.manifests import Manifest
from clipstudy.run_folder import Run
from clipstudy.sequences import chunks
from common import Domains

PROBE_TOLERANCE = 1e-5  # of a score
GROUP = 16  # snapshots that are held on the device together, and share each decoded image
PRETRAINED = "it started from pretrained weights, which may have seen the held-out cells"

# ---- Predictions -------------------------------------------------------------------------------------------------


class TestSet(NamedTuple):
    manifest: Manifest
    classes: Sequence[str]
    parts: list[tuple[int, np.ndarray]]  # a domain's place in the dataset's list, and some rows that are of it
    held_out: np.ndarray | bool = False  # by label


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
    run: Run, checkpoints: Sequence[Path | None], test: TestSet, device: torch.device, args: argparse.Namespace
) -> list[Json]:
    """Each checkpoint's arrays, as in predictions.npz. None stands for the final weights."""
    objective, towers = common.objective_of(run), []
    for weights in checkpoints:
        model = common.load_model(run, device, weights)
        with hardware.autocast(device, args.precision):
            classify = objective.classifier(model, run.model_name, test.classes)
        towers.append((common.for_inference(model.visual), classify))  # the text tower is not kept

    preprocess, held_out = model.visual.preprocess_cfg, torch.as_tensor(test.held_out, device=device)
    size = args.batch_size or loading.inference_batch(device, preprocess)
    batches = [(domain, rows) for domain, part in test.parts for rows in chunks(part, size)]
    domains, rows = zip(*batches, strict=True)
    loaded = loading.load_images(test.manifest, rows, preprocess, args.workers, device)
    # Results stay on the device until the end, so that it is never waited for.
    chosen: list[list[dict[str, Tensor]]] = [[] for _ in towers]
    for domain, images in zip(domains, loaded, strict=True):
        for (visual, classify), own in zip(towers, chosen, strict=True):
            with hardware.autocast(device, args.precision):
                logits = objective.scores(visual, classify, images, domain)
            own.append(choose(logits, held_out) | {"finite": logits.isfinite().all(1)})

    row, found = np.concatenate(rows), []
    for own in chosen:
        arrays = {key: torch.cat([batch[key] for batch in own]).cpu().numpy() for key in own[0]}
        if not arrays.pop("finite").all():
            raise UserError(
                f"{run.folder} gives scores that are not finite in {args.precision}: "
                "check its weights, or try --precision fp32"
            )
        found.append({"row": row} | {key: test.manifest.index[key][row] for key in ("domain", "label")} | arrays)
    return found


def select(found: Json, images: np.ndarray) -> Json:
    return {key: values[images] for key, values in found.items()}


# ---- Metrics -----------------------------------------------------------------------------------------------------


def class_means(values: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The mean for each class that has images."""
    counts = np.bincount(labels)
    return np.asarray(np.bincount(labels, values)[counts > 0] / counts[counts > 0])


def metrics(labels: np.ndarray, top: np.ndarray, classes: Sequence[str]) -> Json | None:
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


def group_metrics(found: Json, held_out: np.ndarray, classes: Sequence[str]) -> Json:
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


def score(run: Run, data: Domains, found: Json, on_imagenet: Json | None) -> Json:
    result: Json = {"chance": 1 / len(data.classes), "domains": {}, "imagenet": None}
    for i, domain in enumerate(data.domains):
        whole = select(found, found["domain"] == i)
        train = data.train[whole["row"]]
        if train.all():  # it has no test image here
            continue
        scores = group_metrics(select(whole, ~train), data.held_out, data.classes)
        if train.any():
            scores["held_out_whole"] = group_metrics(whole, data.held_out, data.classes)["held_out"]
        if run.init:
            scores["caveat"] = PRETRAINED
        result["domains"][domain] = {"withheld": run.config["withheld"][domain]} | scores
    if on_imagenet:
        names = [f"{label} {name}" for label, name in enumerate(manifests.imagenet_classes())]
        result["imagenet"] = metrics(on_imagenet["label"], on_imagenet["top5"], names)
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
        objective.loss(model, common.probe_batch(outside.model_config("RN-tiny")["embed_dim"]))
    preprocess, visual = model.visual.preprocess_cfg, common.for_inference(model.visual)
    pixels = [loading.eval_transform(preprocess)(Image.fromarray(common.probe_pixels(i))) for i in range(4)]
    images = loading.to_device(torch.from_numpy(np.stack(pixels)), torch.device("cpu"), preprocess)
    numbers = objective.scores(visual, objective.classifier(model, "RN-tiny", classes), images, 1).flatten().tolist()

    logits = torch.from_numpy(np.random.default_rng(0).normal(size=(30, 4)))
    found = {key: values.numpy() for key, values in choose(logits, torch.from_numpy(held_out)).items()}
    scores = group_metrics(found | {"label": np.arange(30) % 7 % 4}, held_out, classes)
    numbers += [value for value in (scores | scores["held_out"]).values() if isinstance(value, float)]
    return [round(number / PROBE_TOLERANCE, 2) for number in numbers]


def made_from(run: Run, args: argparse.Namespace) -> Json:
    """CLIP's way of scoring is always probed, so that runs of any two objectives have something to be compared by."""
    record: Json = {"weights": run.weights_digest(), "precision": args.precision, "imagenet": None}
    if args.imagenet and "tokens" in common.objective_of(run).targets:  # it needs a text tower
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
    return [path for path in paths if not current.is_current(path.with_suffix(".json"), record)]


def is_done(args: argparse.Namespace) -> bool:
    """Whether this command would change nothing for its one run. Make asks: see runner/stages.py."""
    run = Run.open(Path(args.runs[0]))
    record = made_from(run, args)
    whole = (run.folder / "predictions.npz").exists() and not unscored_snapshots(run, args, record)
    return whole and current.is_current(run.folder / "eval.json", record)


# ---- Files -------------------------------------------------------------------------------------------------------


def write_predictions(run: Run, data: Domains, found: Json, on_imagenet: Json | None) -> None:
    train = data.train[found["row"]]
    arrays = select(found, ~train) | {f"rest_{key}": values for key, values in select(found, train).items()}
    if on_imagenet:
        arrays["imagenet_top5"] = on_imagenet["top5"]
    with files.atomic(run.folder / "predictions.npz") as file:
        np.savez_compressed(file, format=files.FORMAT, **arrays)


def read_curve(run: Run, record: Json) -> list[Json]:
    """A pruned snapshot cannot be scored again, and its point must not pass for one of today's way of scoring."""
    curve = []
    for path in sorted(run.folder.glob("epochs/*.json"), key=lambda path: int(path.stem)):
        point = files.read_json(path)
        if current.same_behaviour(point.pop("made_from", record)["behaviour of clip"], record["behaviour of clip"]):
            curve.append(point)
    return curve


def write_board(run: Run, curve: list[Json]) -> None:
    """Each snapshot's balanced top-1, at its step."""
    per_epoch = run.config["steps"] // max(1, run.config["args"]["epochs"])
    board = Board(run.folder / "tensorboard" / "scores")
    for point in curve:
        for domain, groups in (point["domains"] | {"imagenet": {"all": point["imagenet"]}}).items():
            board.add(domain, groups, point["epoch"] * per_epoch)


def show(run: Run, result: Json, tested: list[str]) -> None:
    """Make shows only the line that starts with `scored`."""
    headline, others = list[str](), list[str]()
    for domain, scores in result["domains"].items():
        held_out, seen = (f"{100 * scores[g]['balanced_top1']:.1f}" if scores[g] else "-" for g in ("held_out", "seen"))
        text = f"{domain} {held_out} held-out, {seen} seen" + ("" if scores["withheld"] else " (not withheld)")
        (headline if domain in (run.test_domain, *tested) else others).append(text)
    caveat = f". Beware: {PRETRAINED}" if run.init else ""
    headline = headline or ["it has no image of a withheld domain"]
    cli.say(f"scored {run.folder.name} on the test split: {'; '.join(headline)}{caveat}")
    besides = listing(others, limit=len(others))
    cli.say(f"Balanced top-1 (%), with chance at {100 * result['chance']:.1f}. Besides:{besides}")


# ---- The command -------------------------------------------------------------------------------------------------


def evaluate(
    run: Run, record: Json, data: Domains, imagenet: Manifest | None, device: torch.device, args: argparse.Namespace
) -> None:
    about = {"precision": args.precision, "made_from": record}
    tracked = [d for d in data.domains if run.test_domain in (None, d) or d == data.natural]
    tested = [domain for domain in tracked if run.config["withheld"][domain]]

    def predictions(checkpoints: Sequence[Path | None], rows: np.ndarray) -> list[tuple[Json, Json | None]]:
        """Each checkpoint's, for these rows of the dataset and for ImageNet."""
        parts = [(i, rows[data.domain[rows] == i]) for i in range(len(data.domains))]
        found = predict(run, checkpoints, TestSet(data, data.classes, parts, data.held_out), device, args)
        if not (imagenet and record["imagenet"]):
            return [(own, None) for own in found]
        parts = [(data.domains.index(data.natural), np.arange(len(imagenet)))]
        test = TestSet(imagenet, manifests.imagenet_classes(), parts)
        return list(zip(found, predict(run, checkpoints, test, device, args), strict=True))

    rows = np.concatenate([data.rows(domain, train=False) for domain in tracked])
    if not len(rows):
        raise UserError(f"{' and '.join(tracked)} have no test images to score {run.folder} on: see their split")
    for snapshots in chunks(unscored_snapshots(run, args, record), GROUP):
        for path, own in zip(snapshots, predictions(snapshots, rows), strict=True):
            files.write_json(path.with_suffix(".json"), curve_point(score(run, data, *own), int(path.stem)) | about)

    rows = np.unique(np.concatenate([np.flatnonzero(~data.train), *map(data.held_out_rows, tested)]))
    (final,) = predictions([None], rows)
    result, curve = score(run, data, *final), read_curve(run, record)
    curve.append(curve_point(result, run.config["args"].get("epochs", 0)))
    if record["imagenet"]:
        result["imagenet"]["digest"] = record["imagenet"]
    if run.init:
        before = curve[0] if curve[0]["epoch"] == 0 else None
        result["init"] = {"weights": run.init, "caveat": PRETRAINED, "before_training": before}
    (run.folder / "eval.json").unlink(missing_ok=True)  # it vouches for the predictions
    write_predictions(run, data, *final)
    if (run.folder / "tensorboard").is_dir():
        write_board(run, curve)
    files.write_json(run.folder / "eval.json", {"test_set": data.info["digest"]} | result | {"epochs": curve} | about)
    show(run, result, tested)


def parse_args(argv: list[str] | None = None) -> argparse.Namespace:
    parser = cli.new_parser(__doc__)
    parser.add_argument("runs", nargs="*", metavar="RUN", help="a run's folder, or its name under WORK/runs")
    parser.add_argument("--imagenet", action="store_true", help="also score ImageNet validation (not supervised runs)")
    parser.add_argument("--final-only", action="store_true", help="leave the snapshots unscored")
    inference.add_inference_args(parser)
    parser.set_defaults(precision=None)
    return parser.parse_args(argv)


def main() -> None:
    args = parse_args()
    device = common.launch(distributed=False, asked=args.device)
    in_fold = functools.cache(lambda fold: Domains(args.work, args.data_root, fold))
    data = in_fold(0)
    imagenet = Manifest(args.work, "imagenet-val", args.data_root) if args.imagenet else None
    for manifest in filter(None, (data, imagenet)):
        manifest.require_unchanged()
    # A record has the precision that was asked for, so that scores stay current on another machine.
    records = [(run, made_from(run, args)) for run in inference.open_runs(args.runs, args, data)]
    args.precision = args.precision or ("fp16" if device.type == "cuda" else "fp32")
    for run, record in records:
        with files.lock(run.folder / ".eval.lock"):
            evaluate(run, record, in_fold(run.fold), imagenet, device, args)


if __name__ == "__main__":
    common.run(main)

"""Score runs zero-shot: the model picks one of all the dataset's classes for each test image.

    python 04_eval.py work/runs/*
    python 04_eval.py work/runs/* --prompts my_templates.txt
    python 04_eval.py --model ViT-B-32-quickgelu --pretrained openai

The final weights are scored on every domain. Each snapshot is scored on the test domain and the natural domain. A run
has never seen a cell that it withholds, so its final weights are also scored on that cell's training images.

Reads WORK/manifests and each run's weights. Writes eval.json, predictions.npz and epochs/N.json in the run's folder.
Scores are fractions. The default precision is mixed fp16 on a GPU, and fp32 on a CPU. See docs/analyses.md.
"""

import argparse
import zipfile
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import common
from clipstudy import accuracy, cli, current, files, hardware, inference, loading, manifests, resized, tables
from clipstudy.board import Board
from clipstudy.cli import UserError
from clipstudy.files import Json
from clipstudy.manifests import Manifest
from clipstudy.run_folder import Run
from clipstudy.sequences import chunks
from common import Domains

GROUPS = ("held_out", "seen", "all")  # of classes
OVERLAP_STEPS = 4  # the queried seen classes go from half A to half B in this many steps
SNAPSHOTS_AT_ONCE = 16  # they are held on the device together, so that each image is decoded once for all of them
SAME_SCORE = 0.005  # another device rounds differently, which changes a few predictions
PRETRAINED = "it started from pretrained weights, which may have seen the held-out cells"

Arrays = dict[str, np.ndarray]  # as in predictions.npz: each array has one entry for each image

# ---- What a run is tested on ----------------------------------------------------------------------------------------


class TestSet(NamedTuple):
    """Images to classify, and the classes to choose from."""

    manifest: Manifest
    parts: list[tuple[int, np.ndarray]]  # pairs of a domain's number and rows of that domain
    classes: Sequence[str]
    held_out: np.ndarray  # bool [classes]
    queries: np.ndarray  # bool [sets, classes]: smaller sets of classes to choose from


def query_sets(data: Domains) -> np.ndarray:
    """Return the sets of classes that test claim 3, as bool [OVERLAP_STEPS + 1, classes].

    Each set has the held-out classes and half of the seen classes. The first set has half A, and the last has half B.
    """
    halves = data.seen_halves()
    queries = np.tile(data.held_out, (OVERLAP_STEPS + 1, 1))
    for step, query in enumerate(queries):
        from_b = round(len(halves["B"]) * step / OVERLAP_STEPS)
        query[halves["B"][:from_b] + halves["A"][from_b:]] = True
    return queries


def domain_test_set(data: Domains, rows: np.ndarray) -> TestSet:
    parts = [(number, rows[data.domain[rows] == number]) for number in range(len(data.domains))]
    return TestSet(data, parts, data.classes, data.held_out, query_sets(data))


def imagenet_test_set(imagenet: Manifest, data: Domains) -> TestSet:
    """Describe ImageNet's validation set. It counts as the natural domain, and holds no class out."""
    classes = manifests.imagenet_classes()
    parts = [(data.domains.index(data.natural), np.arange(len(imagenet)))]
    return TestSet(imagenet, parts, classes, np.zeros(len(classes), bool), np.ones((1, len(classes)), bool))


def tracked_domains(run: Run, data: Domains) -> list[str]:
    """List the domains that a run's snapshots are scored on. A run without a test domain serves for all domains."""
    if run.test_domain is None:
        return data.domains
    return [domain for domain in data.domains if domain in (run.test_domain, data.natural)]


def read_prompts(path: Path | None) -> Sequence[Callable[[str], str]]:
    """Return the functions that turn a class name into prompts: those of a --prompts file, or else the paper's."""
    if path is None:
        return common.PROMPTS
    example = "such as: a photo of a {}."
    if not path.is_file():
        raise UserError(f"--prompts {path} is not a file. It should list one template on each line, {example}")

    prompts = []
    for where, line in tables.read_lines(path):
        template = line.strip()
        if not template:
            continue
        if "{}" not in template:
            raise UserError(f"{where}: a template needs {{}} where the class name goes, {example}")
        # Any other braces are part of the text, so they are escaped for str.format.
        pieces = [piece.replace("{", "{{").replace("}", "}}") for piece in template.split("{}")]
        prompts.append("{0}".join(pieces).format)
    if not prompts:
        raise UserError(f"{path} is empty. It should list one template on each line, {example}")
    return tuple(prompts)


@torch.no_grad()
def require_use_of_prompts(run: Run, classes: Sequence[str], device: torch.device) -> None:
    """Refuse --prompts if a fork's classifier ignores them, because eval.json would name prompts that were not used."""
    objective = common.objective_of(run)
    if "tokens" not in objective.targets or type(objective).classifier is common.Clip.classifier:
        return
    prompted = []

    def prompt(class_name: str) -> str:
        prompted.append(class_name)
        return class_name

    objective.prompts = (prompt,)
    objective.classifier(common.load_model(run, device), run.model_name, classes)
    if not prompted:
        raise UserError(
            f"--prompts would have no effect on {run.folder}, because {type(objective).__name__}.classifier does not "
            "use them. In common.py, let it pass self.prompts to class_embeddings"
        )


# ---- Predictions ----------------------------------------------------------------------------------------------------


class Checkpoint(NamedTuple):
    """What scoring needs of one set of weights. The text tower is not kept."""

    visual: Any  # the image tower
    classifiers: dict[str, Callable[[Tensor], Tensor]]  # by the name of the test set


def load_checkpoint(
    run: Run,
    weights: Path | None,
    objective: common.Clip,
    tests: dict[str, TestSet],
    device: torch.device,
    precision: str,
) -> Checkpoint:
    """Load a snapshot, or the final weights if `weights` is None, and make its classifier for each test set."""
    model = common.load_model(run, device, weights)
    with hardware.autocast(device, precision):
        classifiers = {name: objective.classifier(model, run.model_name, test.classes) for name, test in tests.items()}
    return Checkpoint(common.for_inference(model.visual), classifiers)


def choose(scores: Tensor, held_out: Tensor, queries: Tensor) -> dict[str, Tensor]:
    """Reduce the scores, [images, classes], to the choices that predictions.npz keeps."""
    top5 = scores.topk(min(5, scores.shape[1])).indices
    among_queries = scores[:, None].masked_fill(~queries, -torch.inf).argmax(dim=2)  # [images, sets]
    choices = {"top5": top5.int(), "among_queries": among_queries.int()}
    return choices | accuracy.best_in_each_group(scores, held_out)


@torch.no_grad()
def predict(
    run: Run, weights: Sequence[Path | None], tests: dict[str, TestSet], device: torch.device, args: argparse.Namespace
) -> list[dict[str, Arrays]]:
    """Classify the images of each test set with each set of weights. None stands for the final weights."""
    objective = common.objective_of(run)
    if args.prompts:
        objective.prompts = read_prompts(args.prompts)
    precision = precision_on(device, args)
    checkpoints = [load_checkpoint(run, path, objective, tests, device, precision) for path in weights]
    preprocess = checkpoints[0].visual.preprocess_cfg
    batch_size = args.batch_size or loading.inference_batch(device, preprocess)

    predictions: list[dict[str, Arrays]] = [{} for _ in checkpoints]
    for name, test in tests.items():
        held_out = torch.as_tensor(test.held_out, device=device)
        queries = torch.as_tensor(test.queries, device=device)
        batches = [(domain, rows) for domain, part in test.parts for rows in chunks(part, batch_size)]
        batch_rows = [rows for _, rows in batches]
        loaded = resized.load_images(test.manifest, batch_rows, preprocess, args.workers, device)

        # The choices stay on the device until the end, so that the loop never waits for a GPU.
        choices: list[list[dict[str, Tensor]]] = [[] for _ in checkpoints]
        for (domain, _), images in zip(batches, loaded, strict=True):
            for i, checkpoint in enumerate(checkpoints):
                with hardware.autocast(device, precision):
                    scores = objective.scores(checkpoint.visual, checkpoint.classifiers[name], images, domain)
                choices[i].append(choose(scores, held_out, queries) | {"finite": scores.isfinite().all(dim=1)})

        for i in range(len(checkpoints)):
            arrays = join_batches(choices[i], test.manifest, np.concatenate(batch_rows))
            if not arrays.pop("finite").all():
                raise UserError(
                    f"{run.folder} gives scores that are not finite in {precision}: "
                    "check its weights, or try --precision fp32"
                )
            predictions[i][name] = arrays
    return predictions


def precision_on(device: torch.device, args: argparse.Namespace) -> str:
    return str(args.precision or ("fp16" if device.type == "cuda" else "fp32"))


def join_batches(batches: list[dict[str, Tensor]], manifest: Manifest, rows: np.ndarray) -> Arrays:
    """Join the batches' choices into arrays on the host, with each image's row, domain and true label."""
    arrays = {"row": rows, "domain": manifest.index["domain"][rows], "label": manifest.index["label"][rows]}
    for key in batches[0]:
        arrays[key] = torch.cat([batch[key] for batch in batches]).cpu().numpy()
    return arrays


def select(arrays: Arrays, images: np.ndarray) -> Arrays:
    return {key: values[images] for key, values in arrays.items()}


# ---- Metrics --------------------------------------------------------------------------------------------------------


def metrics(labels: np.ndarray, top5: np.ndarray, classes: Sequence[str]) -> Json | None:
    """Compute the metrics of some images. A balanced metric is a mean over the classes that have images here."""
    if not len(labels):
        return None
    top1 = top5[:, 0]
    present = np.unique(labels)
    per_class = accuracy.class_means(top1 == labels, labels)
    in_top5 = (top5 == labels[:, None]).any(axis=1)

    true_counts = np.bincount(labels, minlength=len(classes))[present]
    predicted_counts = np.bincount(top1, minlength=len(classes))[present]
    f1 = 2 * per_class * true_counts / (true_counts + predicted_counts)
    return {
        "images": len(labels),
        "balanced_top1": float(per_class.mean()),
        "top1": float(np.mean(top1 == labels)),
        "balanced_top5": float(accuracy.class_means(in_top5, labels).mean()),
        "macro_f1": float(f1.mean()),
        "per_class": {classes[label]: float(value) for label, value in zip(present, per_class, strict=True)},
    }


def group_metrics(arrays: Arrays, held_out: np.ndarray, classes: Sequence[str]) -> Json:
    """Compute one domain's metrics for the held-out classes, for the seen classes, and for all classes."""
    held = select(arrays, held_out[arrays["label"]])
    seen = select(arrays, ~held_out[arrays["label"]])
    result: Json = {
        "held_out": metrics(held["label"], held["top5"], classes),
        "seen": metrics(seen["label"], seen["top5"], classes),
        "all": metrics(arrays["label"], arrays["top5"], classes),
        "ausuc": accuracy.area_under_curve(arrays, held_out),
    }
    if result["held_out"]:
        # These two separate a bias towards the seen classes from a failure to recognise the held-out classes.
        result["held_out"] |= {
            "predicted_as_seen": float(np.mean(~held_out[held["top5"][:, 0]])),
            "balanced_top1_among_held_out": accuracy.balanced_top1(held["among_held_out"], held["label"]),
        }
    return result


def score(run: Run, data: Domains, predictions: dict[str, Arrays]) -> Json:
    """Compute the scores of eval.json from one checkpoint's predictions."""
    result: Json = {"chance": 1 / len(data.classes), "domains": {}, "imagenet": None}
    for number, domain in enumerate(data.domains):
        both_splits = select(predictions["domains"], predictions["domains"]["domain"] == number)
        is_test = ~data.train[both_splits["row"]]
        if not is_test.any():
            continue
        scores = {"withheld": run.config["withheld"][domain]}
        scores |= group_metrics(select(both_splits, is_test), data.held_out, data.classes)
        if not is_test.all():
            scores["held_out_whole"] = group_metrics(both_splits, data.held_out, data.classes)["held_out"]
        if run.init:
            scores["caveat"] = PRETRAINED
        result["domains"][domain] = scores

    if "imagenet" in predictions:
        # Two of ImageNet's classes can have the same name, so each name starts with its label.
        names = [f"{label} {name}" for label, name in enumerate(manifests.imagenet_classes())]
        result["imagenet"] = metrics(predictions["imagenet"]["label"], predictions["imagenet"]["top5"], names)
    return result


# ---- The curve over epochs ------------------------------------------------------------------------------------------


def curve_point(result: Json, epoch: int) -> Json:
    """Reduce a checkpoint's scores to balanced top-1."""

    def balanced(scores: Json | None) -> float | None:
        return scores["balanced_top1"] if scores else None

    domains = {}
    for domain, scores in result["domains"].items():
        domains[domain] = {group: balanced(scores[group]) for group in GROUPS}
    return {"epoch": epoch, "domains": domains, "imagenet": balanced(result["imagenet"])}


def point_values(point: Json) -> dict[tuple[str, str], float]:
    values = {("", "imagenet"): point["imagenet"]}
    for domain, groups in point["domains"].items():
        values |= {(domain, group): value for group, value in groups.items()}
    return {key: value for key, value in values.items() if value is not None}


def same_scores(point: Json, other_point: Json) -> bool:
    values = point_values(point)
    other_values = point_values(other_point)
    return all(abs(values[key] - other_values[key]) <= SAME_SCORE for key in values.keys() & other_values.keys())


def previous_curve(run: Run) -> list[Json]:
    """Return the curve of the eval.json that is being replaced."""
    try:
        return list(files.read_json(run.folder / "eval.json")["epochs"])
    except UserError:  # it is missing or damaged
        return []


def collect_curve(run: Run, final_point: Json, record: Json) -> list[Json]:
    """Gather the snapshots' points, and leave out those that come from another way of scoring.

    A pruned snapshot cannot be scored again. So when the way of scoring changes, its file records the final weights'
    scores under the old way. Its point is on the curve whenever the final weights get those scores again.
    """
    old_curve = previous_curve(run)
    old_scores = {point["epoch"]: point["domains"] for point in old_curve}
    curve = []
    for path in sorted(run.folder.glob("epochs/[0-9]*.json"), key=lambda path: int(path.stem)):
        point = files.read_json(path)
        is_current = point.get("made_from") == record
        was_on_curve = old_scores.get(point["epoch"]) == point["domains"]
        if was_on_curve and not is_current and "final_point" not in point:
            point["final_point"] = old_curve[-1]
            files.write_json(path, point)

        point.pop("made_from", None)
        old_final_point = point.pop("final_point", None)
        if is_current or (old_final_point and same_scores(old_final_point, final_point)):
            curve.append(point)
        else:
            cli.say(f"the curve leaves out {path}, because it was scored in another way")
    return [*curve, final_point]


# ---- Scoring a run --------------------------------------------------------------------------------------------------


def evaluate(run: Run, record: Json, device: torch.device, args: argparse.Namespace) -> Json:
    """Score a run's snapshots and its final weights, and write the files. `record` is what they are made from."""
    data = Domains(args.work, args.data_root, run.fold)
    about = {"precision": precision_on(device, args), "made_from": record}
    tests = {}
    if record["imagenet"]:
        tests["imagenet"] = imagenet_test_set(Manifest(args.work, "imagenet-val", args.data_root), data)

    tracked = tracked_domains(run, data)
    rows = np.concatenate([data.rows(domain, train=False) for domain in tracked])
    if not len(rows):
        raise UserError(f"{' and '.join(tracked)} have no test images to score {run.folder} on: check their split")
    tests["domains"] = domain_test_set(data, rows)
    for snapshots in chunks(unscored_snapshots(run, args, record), SNAPSHOTS_AT_ONCE):
        for path, predictions in zip(snapshots, predict(run, snapshots, tests, device, args), strict=True):
            point = curve_point(score(run, data, predictions), int(path.stem))
            files.write_json(path.with_suffix(".json"), point | about)

    is_scored = ~data.train
    for domain in tracked:
        if run.config["withheld"][domain]:
            is_scored[data.held_out_rows(domain)] = True
    tests["domains"] = domain_test_set(data, np.flatnonzero(is_scored))
    (predictions,) = predict(run, [None], tests, device, args)

    result = score(run, data, predictions)
    result["epochs"] = collect_curve(run, curve_point(result, run.config["args"].get("epochs", 0)), record)
    if record["imagenet"]:
        result["imagenet"]["digest"] = record["imagenet"]
    if run.init:
        first_point = result["epochs"][0]
        before_training = first_point if first_point["epoch"] == 0 else None
        result["init"] = {"weights": run.init, "caveat": PRETRAINED, "before_training": before_training}

    # eval.json says what predictions.npz was made from. So it is removed first, and written last.
    (run.folder / "eval.json").unlink(missing_ok=True)
    write_predictions(run, data, predictions)
    if (run.folder / "tensorboard").is_dir():
        write_board(run, result["epochs"])
    files.write_json(run.folder / "eval.json", {"test_set": data.info["digest"]} | result | about)
    return result


def write_predictions(run: Run, data: Domains, predictions: dict[str, Arrays]) -> None:
    """Write predictions.npz. The arrays for the withheld cells' training images have `rest_` before their names."""
    is_train = data.train[predictions["domains"]["row"]]
    arrays: Json = select(predictions["domains"], ~is_train)
    for key, values in select(predictions["domains"], is_train).items():
        arrays[f"rest_{key}"] = values
    if "imagenet" in predictions:
        arrays["imagenet_top5"] = predictions["imagenet"]["top5"]
    with files.atomic(run.folder / "predictions.npz") as file:
        np.savez_compressed(file, format=files.FORMAT, **arrays)


def write_board(run: Run, curve: list[Json]) -> None:
    """Write each snapshot's balanced top-1 for TensorBoard, at the snapshot's step."""
    steps_per_epoch = run.config["steps"] // max(1, run.config["args"]["epochs"])
    board = Board(run.folder / "tensorboard" / "scores")
    for point in curve:
        step = point["epoch"] * steps_per_epoch
        for domain, groups in point["domains"].items():
            board.add(domain, groups, step)
        board.add("imagenet", {"all": point["imagenet"]}, step)


def show(run: Run, result: Json) -> None:
    """Print the main scores. Make shows only the line that starts with `scored`."""

    def percent(scores: Json | None) -> str:
        return f"{100 * scores['balanced_top1']:.1f}" if scores else "-"

    headline = []
    others = []
    for domain, scores in result["domains"].items():
        text = f"{domain} {percent(scores['held_out'])} held-out, {percent(scores['seen'])} seen"
        if not scores["withheld"]:
            text += " (not withheld)"
        is_tested = domain == run.test_domain if run.test_domain else scores["withheld"]
        if is_tested:
            headline.append(text)
        else:
            others.append(text)

    summary = "; ".join(headline) or "it has no image of a withheld domain"
    if run.init:
        summary += f". Beware: {PRETRAINED}"
    cli.say(f"scored {run.folder.name} on the test split: {summary}")
    other_domains = cli.listing(others, limit=len(others))
    cli.say(f"Scores are balanced top-1 (%), and chance is {100 * result['chance']:.1f}. Other domains:{other_domains}")


# ---- Whether a run's scores are up to date --------------------------------------------------------------------------


def made_from(run: Run, args: argparse.Namespace) -> Json:
    """Describe all that a run's scores depend on. Runs can be pooled only if `code` and `prompts` are equal."""
    objective = common.objective_of(run)
    objective_class: Any = type(objective)
    has_text_tower = "tokens" in objective.targets
    return {
        "weights": run.weights_digest(),
        "precision": args.precision,  # as it was asked for, so that scores stay current on another kind of device
        "imagenet": Manifest(args.work, "imagenet-val").info["digest"] if args.imagenet and has_text_tower else None,
        "prompts": files.digest([prompt("{}") for prompt in read_prompts(args.prompts)]),
        "code": current.code_digest(evaluate, common.Clip),
        "objective_code": current.code_digest(evaluate, objective_class),
    }


def unscored_snapshots(run: Run, args: argparse.Namespace, record: Json) -> list[Path]:
    paths = sorted(run.folder.glob("epochs/[0-9]*.pt"))
    if args.final_only:
        # A run that starts from pretrained weights always gets its score before training.
        paths = [path for path in paths if run.init and path.stem == "0"]
    return [path for path in paths if not current.is_current(path.with_suffix(".json"), record)]


def has_intact_predictions(run: Run) -> bool:
    """Check that predictions.npz is there, and that each of its arrays matches its checksum."""
    try:
        with zipfile.ZipFile(run.folder / "predictions.npz") as archive:
            return "top5.npy" in archive.namelist() and archive.testzip() is None
    except (OSError, EOFError, zipfile.BadZipFile, zlib.error):
        return False


def is_done(args: argparse.Namespace) -> bool:
    """Say whether this command would change nothing for its one run. The runner asks this."""
    run = Run.open(Path(args.runs[0]))
    record = made_from(run, args)
    if unscored_snapshots(run, args, record) or not has_intact_predictions(run):
        return False
    return current.is_current(run.folder / "eval.json", record)


# ---- The command ----------------------------------------------------------------------------------------------------


def parse_args(argv: list[str] | None = None) -> argparse.Namespace:
    parser = cli.new_parser(__doc__)
    parser.add_argument("runs", nargs="*", metavar="RUN", help="a run's folder, or its name under WORK/runs")
    parser.add_argument("--imagenet", action="store_true", help="also score ImageNet validation (not supervised runs)")
    parser.add_argument("--final-only", action="store_true", help="do not score the snapshots")
    parser.add_argument(
        "--prompts",
        type=Path,
        metavar="FILE",
        help="your own templates, one on each line, with {} for the class name (default: the paper's 86)",
    )
    inference.add_inference_args(parser)
    parser.set_defaults(precision=None)
    return parser.parse_args(argv)


def main() -> None:
    args = parse_args()
    device = common.launch(distributed=False, asked=args.device)
    runs = inference.open_runs(args.runs, args)
    for name in ["domains", "imagenet-val"] if args.imagenet else ["domains"]:
        Manifest(args.work, name, args.data_root).require_unchanged()

    records = [made_from(run, args) for run in runs]  # any run that cannot be scored is refused before the work starts
    if args.prompts:
        classes = Domains(args.work, args.data_root).classes
        for run in runs:
            require_use_of_prompts(run, classes, device)
    for run, record in zip(runs, records, strict=True):
        with files.lock(run.folder / ".eval.lock"):
            result = evaluate(run, record, device, args)
        show(run, result)


if __name__ == "__main__":
    common.run(main)

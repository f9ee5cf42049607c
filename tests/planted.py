"""Runs with known predictions, written as the stages write them, so that a report needs no training."""

import argparse
import itertools
import json

import numpy as np
from helpers import encoded, read, stage, table, write
from PIL import Image

import common
from clipstudy import cli, files, plans

SETUPS = {
    "natural-only": "real",
    "leave-out": "other,real sketch",
    "CG low": "real,sketch sketch",
    "CG high": "all sketch",
}
DOMAINS = ("other", "real", "sketch")


def draw_dataset(root, domains=DOMAINS, tests=50):
    """Returns a work folder with its manifest. Each cell has 4 training images of noise."""
    rng = np.random.default_rng(0)
    for domain, (split, count) in itertools.product(domains, (("train", 4), ("test", tests))):
        paths = [(f"{domain}/c{c}/{split}{i}.png", c) for c in range(8) for i in range(count)]
        for path, _ in paths:
            write(root / "data" / path, encoded(Image.fromarray(rng.integers(0, 256, (12, 12), np.uint8))))
        write(root / "data" / f"{domain}_{split}.txt", "".join(f"{path} {c}\n" for path, c in paths))
    stage(1, "domains", "--root", root / "data", "--held-out", "c0,c1,c2,c3", "--work", root / "work")
    return root / "work"


def hold_out(work, classes):
    stage(1, "domains", "--root", common.Domains(work).root, "--held-out", classes, "--work", work)


def group_scores(labels, top):
    if not len(labels):
        return None
    per_class = {f"c{c}": float(np.mean(top[labels == c] == c)) for c in set(labels.tolist())}
    names = ("top1", "balanced_top1", "balanced_top5", "macro_f1", "predicted_as_seen", "balanced_top1_among_held_out")
    return dict.fromkeys(names, float(np.mean([*per_class.values()]))) | {"per_class": per_class}


def plant(
    work,
    mixture,
    right,
    *flags,
    seed=0,
    fold=0,
    natural=0.8,
    among=None,
    queries=None,
    rows=64,
    area=None,
    cka=None,
    **args,
):
    """A run that gets the first `right` of each cell's test images right, and gives the others to the next class.

    `right` may be a function from the labels to the predictions. Among the held-out classes it gets `among` right.
    `queries` has five such counts, one for each of the overlap experiment's sets of queries.
    """
    domains, *test = mixture.split()
    words = ["--domains", domains, *(f"--test-domain={domain}" for domain in test), *flags]
    data, parser = common.Domains(work, fold=fold), cli.new_parser(None)
    common.add_mixture_args(parser)
    mix = common.parse_mixture(parser.parse_args(words), data)
    if not (work / f"splits/{mix.name}.json").exists():
        stage(2, *words, "--fold", fold, "--work", work)
    split = read(work / f"splits/{mix.name}.json")
    withheld = {d: d != "real" and (d not in mix.domains or [d] == test and not mix.allow) for d in data.domains}
    digests = split["manifests"] | {"mixture": files.digest(split["rows"]["domains"])}
    config = {
        "args": {"model": "RN50", "objective": "clip", "base": "none", "seed": seed, "epochs": 1} | args,
        "mixture": vars(mix),
        "fold": fold,
        "data": digests | {"held_out": data.info["held_out"], "rows": rows},
        "withheld": withheld,
        "drops_copies": True,
        "left_out": {},
    }
    usual = common.run_name(argparse.Namespace(**config["args"]), mix)
    others = [str(value) for name, value in args.items() if name not in ("model", "objective", "base")]
    folder = work / "runs" / "_".join([usual, *others])
    files.write_json(folder / "config.json", config)

    tested = np.flatnonzero(~data.train)
    labels, in_domain = data.label[tested], data.domain[tested]
    size = len(tested) // len(data.domains) // 8

    def predictions(count):
        return (
            count(labels)
            if callable(count)
            else np.where(np.arange(len(tested)) % size < count, labels, (labels + 1) % 8)
        )

    top = np.where(in_domain == data.domains.index("real"), predictions(natural * size), predictions(right))
    arrays = {"row": tested, "domain": in_domain, "label": labels, "top5": np.tile(top, (5, 1)).T}
    if queries:
        arrays["among_queries"] = np.stack([predictions(count) for count in queries], axis=1)
    np.savez(folder / "predictions.npz", **arrays, among_held_out=top if among is None else predictions(among))
    scores = {}
    for i, domain in enumerate(data.domains):
        groups = {"held_out": data.held_out[labels], "seen": ~data.held_out[labels], "all": True}
        scores[domain] = {
            name: group_scores(labels[member & (in_domain == i)], top[member & (in_domain == i)])
            for name, member in groups.items()
        }
        scores[domain] |= {"withheld": withheld[domain], "ausuc": area}
    point = {"epoch": 1, "imagenet": None, "domains": {domain: {"all": 0.5, "held_out": 0.5} for domain in scores}}
    files.write_json(
        folder / "eval.json", {"domains": scores, "imagenet": None, "precision": "fp32", "epochs": [point]}
    )
    if cka is not None:
        plant_pairs(folder, "cka", lambda *pair: cka)
    return folder


def plant_analysis(folder, name, **content):
    """Write an analysis of a planted run. By default it covers all eight classes."""
    test_domain = read(folder / "config.json")["mixture"]["test_domain"]
    about = {"test_domain": test_domain, "classes": [f"c{c}" for c in range(8)], "precision": "fp32"}
    files.write_json(folder / "analysis" / f"{name}.json", about | content)


def plant_pairs(folder, name, similarity, floor=0.0, **content):
    """Write a "cka", "circuits" or "sae" analysis, in which `similarity(a, b)` is the score of two domains.

    CKA and circuits have the layers a, b and c. Only the middle layer gets that score, and the others get minus it.
    """

    def scores(value):
        if name == "sae":
            return None if value is None else {"sharing": value}
        metrics = ("linear", "rbf") if name == "cka" else ("nodes",)
        signs = {"a": -1, "b": 1, "c": -1}
        return {f"{metric}/{layer}": value and signs[layer] * value for metric in metrics for layer in signs}

    pairs = []
    for a, b in itertools.combinations(read(folder / "config.json")["withheld"], 2):
        for group in ("held_out", "seen", "all"):
            pair = {"domains": [a, b], "group": group, "score": scores(similarity(a, b))}
            pair |= dict.fromkeys(("within", "across", "floor"))
            if name == "sae":
                pair["cyclic_floor"] = pair["score"] and scores(floor)
            pairs.append(pair)
    layers = {} if name == "sae" else {"layers": [*"abc"]}
    plant_analysis(folder, name, **({"pairs": pairs} | layers | content))


def replicate(*arguments, **options):
    return [plant(*arguments, seed=seed, **options) for seed in range(3)]


def edit(path, **changes):
    write(path, json.dumps(read(path) | changes))


def reported(work, name="claims"):
    stage(6, "--work", work)
    return table(work, name)


def plan_rows(work, runs, experiment, **changes):
    """Make the rows that an experiment would have for these planted runs."""
    names = [run.name for run in runs]
    rows = plans.derive_rows(plans.WorkFolder(work), preferred=names)
    return [row._replace(experiment=experiment, **changes) for row in rows if row.run in names]


def store_plan(work, rows, settings=None):
    """Write plan.json. By default the study's own settings are those of the first row."""
    content = {"settings": settings or rows[0].settings, "rows": [row._asdict() for row in rows]}
    files.write_json(work / "plan.json", content, version=plans.FORMAT)


def name_recipes(work, recipes):
    """Store a plan that compares these recipes, each given as a list of runs. The first is also the study's own."""
    rows = plan_rows(work, next(iter(recipes.values())), "main")
    for name, runs in recipes.items():
        rows += plan_rows(work, runs, "compare", recipe=name)
    store_plan(work, rows)

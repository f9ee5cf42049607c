"""Runs with known predictions, written as the stages write them, so that a report needs no training."""

import argparse
import itertools
import json

import numpy as np
from helpers import encoded, read, stage, table, write
from PIL import Image

import common
from clipstudy import (
    cli,
    files,
)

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
    per_class = {f"c{c}": float(np.mean(top[labels == c] == c)) for c in set(labels.tolist())}
    names = ("top1", "balanced_top1", "balanced_top5", "macro_f1", "predicted_as_seen", "balanced_top1_among_held_out")
    return dict.fromkeys(names, float(np.mean([*per_class.values()]))) | {"per_class": per_class}


def plant(work, mixture, right, *flags, seed=0, fold=0, natural=0.8, among=None, rows=64, area=None, cka=None, **args):
    """A run that gets the first `right` of each cell's test images right, and gives the others to the next class.

    `right` may be a function from the labels to the predictions. Among the held-out classes it gets `among` right.
    """
    domains, *test = mixture.split()
    words = ["--domains", domains, *(f"--test-domain={domain}" for domain in test), *flags]
    data, parser = common.Domains(work, fold=fold), cli.new_parser(None)
    common.add_mixture_args(parser)
    mix = common.parse_mixture(parser.parse_args(words), data)
    if not (work / f"splits/{mix.name}.json").exists():
        stage(2, *words, "--fold", fold, "--work", work)
    chosen = read(work / f"splits/{mix.name}.json")["rows"]["domains"]
    withheld = {d: d != "real" and (d not in mix.domains or [d] == test and not mix.allow) for d in data.domains}
    digests = {"domains": data.info["digest"], "mixture": files.digest(chosen)}
    config = {
        "args": {"model": "RN50", "objective": "clip", "base": "none", "seed": seed, "epochs": 1} | args,
        "mixture": vars(mix),
        "fold": fold,
        "data": digests | {"held_out": data.info["held_out"], "rows": rows},
        "withheld": withheld,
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
    np.savez(folder / "predictions.npz", **arrays, among_held_out=top if among is None else predictions(among))
    scores = {}
    for i, domain in enumerate(data.domains):
        groups = {"held_out": data.held_out[labels], "seen": ~data.held_out[labels], "all": True}
        scores[domain] = {
            name: group_scores(labels[own & (in_domain == i)], top[own & (in_domain == i)])
            for name, own in groups.items()
        }
        scores[domain] |= {"withheld": withheld[domain], "ausuc": area}
    point = {"epoch": 1, "imagenet": None, "domains": {domain: {"all": 0.5, "held_out": 0.5} for domain in scores}}
    files.write_json(
        folder / "eval.json", {"domains": scores, "imagenet": None, "precision": "fp32", "epochs": [point]}
    )
    if cka is not None:
        score = {f"{kernel}/{layer}": cka if layer == "b" else -cka for kernel in ("linear", "rbf") for layer in "abc"}
        pair = {"domains": ["real", *test], "group": "held_out", "score": score} | dict.fromkeys(
            ("within", "across", "floor")
        )
        analysis = {"classes": data.classes, "layers": [*"abc"], "pairs": [pair], "test_domain": mix.test_domain}
        files.write_json(folder / "analysis" / "cka.json", analysis)
    return folder


def replicate(*arguments, **options):
    return [plant(*arguments, seed=seed, **options) for seed in range(3)]


def edit(path, **changes):
    write(path, json.dumps(read(path) | changes))


def reported(work, name="claims"):
    stage(6, "--work", work)
    return table(work, name)


def name_recipes(work, recipes):
    """As the plan of format 1 does."""
    named = {name: {"flags": f"--lr {name}", "runs": [run.name for run in runs]} for name, runs in recipes.items()}
    files.write_json(work / "plan.json", {"recipes": named})

"""Every number and every prediction of a study's runs, as flat rows. docs/formats.md describes the columns."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from clipstudy.files import Json
from clipstudy.plans import WorkFolder
from clipstudy.scored_run import ScoredRun

IMAGENET = "/imagenet"  # in the `domain` column. No domain's name can contain a slash


class Number(NamedTuple):
    domain: str | None
    group: str | None
    metric: str
    value: Any  # anything that is not a number is left out later
    detail: str | None = None  # a class, an epoch or a layer
    other_domain: str | None = None


def score_numbers(folder: WorkFolder, run: ScoredRun) -> Iterator[Number]:
    """Yield the numbers in a run's eval.json."""
    domains = run.scores.get("domains", {}) | {IMAGENET: {"all": run.scores.get("imagenet")}}
    for domain, groups in domains.items():
        for group in ("held_out", "seen", "all", "held_out_whole"):
            scores = groups.get(group) or {}
            for metric, value in scores.items():
                yield Number(domain, group, metric, value)
            if group != "all":
                for class_name, value in scores.get("per_class", {}).items():
                    yield Number(domain, group, "class_top1", value, class_name)

        if domain in folder.domains:
            label, share = run.favourite_class(folder.rows(domain))
            yield Number(domain, "all", "chance", folder.chance / 100)
            yield Number(domain, "all", "ausuc", groups.get("ausuc"))
            yield Number(domain, "all", "favourite_class_share", share, folder.classes[label])

    for snapshot in run.scores.get("epochs", ()):
        domains = snapshot["domains"] | {IMAGENET: {"all": snapshot["imagenet"]}}
        for domain, groups in domains.items():
            for group, value in groups.items():
                yield Number(domain, group, "epoch_balanced_top1", value, str(snapshot["epoch"]))


def pair_numbers(pairs: list[Json], kind: str, metric: str) -> Iterator[Number]:
    """Yield one kind of similarity, such as "score" or "floor", for each pair of domains."""
    for pair in pairs:
        domain, other_domain = pair["domains"]
        for detail, value in (pair.get(kind) or {}).items():
            yield Number(domain, pair["group"], metric, value, detail, other_domain)


def analysis_numbers(name: str, analysis: Json) -> Iterator[Number]:
    """Yield the numbers of the analysis called `name`. A new analysis only has to list its own under "numbers"."""
    for entry in analysis.get("numbers", ()):
        metric = f"{name}_{entry['metric']}"
        yield Number(entry.get("domain"), entry.get("group"), metric, entry["value"], entry.get("detail"))

    for pair in analysis.get("pairs") or ():
        for kind in ("score", "within", "across", "floor", "cyclic_floor"):
            yield from pair_numbers([pair], kind, f"{name}_{kind}")
    yield from pair_numbers(analysis.get("untrained_pairs") or [], "score", f"{name}_untrained")

    for pair in analysis.get("distances", ()):
        domain, other_domain = pair["domains"]
        for kind in ("plain", "per_class"):
            yield Number(domain, "all", f"distance_{kind}", pair[kind], None, other_domain)

    for key in ("faithfulness", "margin_faithfulness"):
        for domain, curves in analysis.get(key, {}).items():
            for kind, values in curves.items():
                for layer, value in zip(analysis["layers"], values, strict=True):
                    yield Number(domain, "all", f"{key}_{kind}", value, layer)

    for key in ("explained_variance", "active_per_image", "dead_share"):
        yield Number(None, None, f"{name}_{key}", analysis.get(key))


def setup_label(folder: WorkFolder, run: ScoredRun) -> str | None:
    """Name a run's setup. The result is None unless the run is a plain setup or an upper bound."""
    if not run.mixture:
        return None
    for setup, options in folder.setups_of(run, run.test_domain or folder.natural):
        if not options:
            return setup
        if options == {"allow": 1}:
            return f"{setup}, upper bound"
    return None


def about_run(folder: WorkFolder, run: ScoredRun) -> Json:
    """Return the columns that say which run a row is about."""
    return {
        "run": run.name,
        "recipe": folder.recipe_labels[run.name],
        "setup": setup_label(folder, run),
        "mixture": run.mixture["name"] if run.mixture else None,
        "test_domain": run.test_domain,
        "fold": run.fold,
        "seed": run.seed,
    }


def each_row(folder: WorkFolder) -> Iterator[Json]:
    """Yield the rows of report/results.csv: one for each number of each run."""
    for run in folder.runs.values():
        about = about_run(folder, run)
        numbers = list(score_numbers(folder, run))
        for name, analysis in run.analyses.items():
            numbers += analysis_numbers(name, analysis)

        for number in numbers:
            if isinstance(number.value, int | float):
                yield about | {
                    "domain": number.domain,
                    "withheld": run.config["withheld"].get(number.domain),
                    "other_domain": number.other_domain,
                    "group": number.group,
                    "metric": number.metric,
                    "detail": number.detail,
                    "value": number.value,
                    "init": run.init,
                }


def each_prediction(folder: WorkFolder) -> Iterator[Json]:
    """Yield a row for each run and each image that the run was scored on."""
    with open(folder.work / "manifests/domains/rows.jsonl") as file:
        paths = [json.loads(line)["path"] for line in file]

    for run in folder.runs.values():
        if not run.scores:
            continue
        about = about_run(folder, run)
        for row, predicted in zip(run.predictions["row"], run.predictions["top1"], strict=True):
            label = folder.label[row]
            yield about | {
                "path": paths[row],
                "domain": folder.domains[folder.domain[row]],
                "class": folder.classes[label],
                "held_out": bool(folder.held_out[run.fold][label]),
                "prediction": folder.classes[predicted],
            }

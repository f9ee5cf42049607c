"""From study.py's tables to the plan: a row for each run, with the flags that train it. WORK/plan.json stores it."""

import argparse
import contextlib
import functools
import hashlib
import importlib
import io
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import common
import results
import study
from clipstudy import (
    cli,
    files,
    naming,
)
from clipstudy.cli import UserError, listing
from clipstudy.files import Json
from results import Row
from runner.variables import Variables, split

train, analyze = map(importlib.import_module, ("03_train", "05_analyze"))

IN_RUN_NAME = ("model", "objective", "base", "captions")  # whatever else a recipe changes goes after the name
PAIRED = {"seed", "fold", "domains", "out", "work", "data_root", *(field.name for field in common.MIXTURE_OPTIONS)}

# ---- A grid's training flags -------------------------------------------------------------------------------------

Flags = dict[str, list[str]]  # the name of a setting -> the words that follow its flag


def parse_flags(text: str, where: str, forbidden: set[str]) -> Flags:
    flags: Flags = {}
    for word in split(text, where):
        if word.startswith("--"):
            flag, *values = word.split("=", 1)
            flags[flag[2:].replace("-", "_")] = values
        elif not flags:
            raise UserError(f"{where}: {word!r} is not a flag, which starts with --")
        else:
            values.append(word)
    for name in flags.keys() & forbidden:
        raise UserError(f"{where} cannot hold {cli.flag_of(name)}, which the study's variables and tables decide")
    return flags


def as_words(flags: Flags) -> list[str]:
    return [word for name, values in flags.items() for word in (cli.flag_of(name), *values)]


def study_flags(s: Variables, objective: str) -> Flags:
    """What all the runs of an objective share."""
    variables = {"base": "BASE", "model": "MODEL", "epochs": "EPOCHS", "batch_size": "BATCH"}
    variables |= {"lr": "SUPERVISED_LR"} if objective == "supervised" else {"lr": "LR", "warmup": "WARMUP"}
    flags = parse_flags(s["STUDY_TRAIN_FLAGS"], "STUDY_TRAIN_FLAGS", PAIRED)
    flags |= {name: [s[variable]] for name, variable in variables.items() if s[variable]}
    return flags | {"objective": [objective]} | parse_flags(s["TRAIN_FLAGS"], "TRAIN_FLAGS", {*PAIRED, *IN_RUN_NAME})


def parse(words: Sequence[str]) -> argparse.Namespace:
    """As 03_train.py would, so that a mistyped flag stops the study before anything is trained."""
    try:
        with contextlib.redirect_stderr(io.StringIO()) as message:
            return train.parse_args(list(words))
    except SystemExit:
        raise UserError(message.getvalue().splitlines()[-1].partition("error: ")[2]) from None


def settings_of(flags: Flags) -> Json:
    """With the defaults filled in, but for those that follow the hardware."""
    settings = train.planned_settings(parse(as_words(flags)))
    unplanned = {"seed", "precision"} if "micro_batch" in flags else {"seed", "precision", "micro_batch"}
    return {name: value for name, value in settings.items() if name not in unplanned}


def variant_name(own: Flags, settings: Json, usual: Json) -> str:
    """What a recipe adds to its runs' names. It follows from what the recipe changes, and not from what it is called.

    So equal recipes share their runs, and one that changes nothing has those of `make main`.
    """
    changes = []
    for name in sorted(own.keys() - {*IN_RUN_NAME}, key=cli.flag_of):
        value = " ".join(own[name])
        if name == "augment":
            value = ",".join(sorted(settings[name].split(",")))
        with contextlib.suppress(ValueError):  # 1e-3 and 0.001 are one rate
            value = str(float(value)).removesuffix(".0")
        if name in train.implied()["args"] and settings.get(name, value) != usual.get(name):
            changes.append(f"{name.replace('_', '-')}-{value}")
    text = "_".join(changes)
    return text and f"_{naming.slug(text)[:48]}-{hashlib.sha256(text.encode()).hexdigest()[:6]}"


# ---- Rows --------------------------------------------------------------------------------------------------------


def replicates(s: Variables, grid: study.Grid, base: str) -> list[tuple[int, int]]:
    """(fold, seed) for each repeat of a run."""
    folds, named = s.folds, "SEEDS" in s.given
    if len(folds) >= results.REPLICATES and not named:
        return [(fold, fold) for fold in folds]
    seeds = list(range(results.REPLICATES)) if grid.for_verdicts and not named else s.numbers("SEEDS", int, 0)
    if not seeds:
        raise UserError("SEEDS needs a seed at least")
    if base in s.words("WEB_BASES") and base != s["BASE"] and not grid.recipe:
        seeds = seeds[:1]  # as in the paper: these runs are the longest
    return list(itertools.product(folds, seeds))


@functools.cache
def stored_budgets(s: Variables) -> dict[tuple[str, int], str]:
    """(test domain, fold) -> the budget of the runs that it has in WORK. Of two, the paper's gives way."""
    budgets: dict[tuple[str, int], str] = {}
    for config in map(files.read_json, sorted(s.work.glob("runs/*/config.json"))):
        mixture = config["mixture"] or {}
        key = mixture.get("test_domain", ""), config.get("fold", 0)
        if mixture.get("test_domain") and budgets.get(key, "paper") == "paper":
            budgets[key] = mixture.get("budget", "paper")
    return budgets


def budget(s: Variables, test: str = "", fold: int = 0) -> str:
    """Without a base set, the paper's budget would give leave-out up to twice the data and steps of natural-only."""
    stored = stored_budgets(s)
    if s["BUDGET"]:
        return s["BUDGET"]
    if not stored:
        return "natural" if s["BASE"] == "none" else "paper"
    return "natural" if "natural" in stored.values() else stored.get((test, fold), "paper")


def mixture_flags(s: Variables, setup: str, options: Json, test: str, fold: int) -> Flags:
    every = set(s.domains)
    chosen = common.setup_domains(setup, s.domains, s.natural, test) | set(options.get("added", ()))
    flags = {"domains": ["all" if chosen == every else ",".join(sorted(s.spelled(list(chosen)).split(",")))]}
    if setup != results.NATURAL_ONLY:  # whose one model serves every test domain
        flags["test_domain"] = [s.spelled([test])]
        if budget(s, test, fold) != "paper":
            flags["budget"] = [budget(s, test, fold)]
    for name in sorted(options.keys() - {"added"}):
        flags[name] = [] if options[name] is True else [str(options[name])]
    return flags


def expand(s: Variables, experiment: str, grid: study.Grid) -> Iterator[Row]:
    """A grid's `own` flags go over the study's `shared` ones. `settings` are those flags with the defaults filled in.

    Flags say how a run trains, and `options` what its mixture has beyond the setup.
    """
    own = parse_flags(grid.flags, grid.recipe or experiment, PAIRED - {"captions"})
    shared = study_flags(s, "".join(own.get("objective", [s["OBJECTIVE"]])))
    flags = shared | own
    flags["model"] = ["".join(flags["model"]).replace("/", "-")]  # as open_clip spells ViT-B/32
    settings = settings_of(flags)
    variant = variant_name(own, settings, settings_of(shared | {n: flags[n] for n in own if n in IN_RUN_NAME}))
    # An option at its default is no option, so that equal rows are equal.
    options = dict(grid.options)
    if "captions" in flags:  # a recipe's
        options["captions"] = "".join(flags.pop("captions"))
    options = {name: value for name, value in options.items() if value != getattr(common.Mixture, name, None)}
    recipe = grid.recipe or results.recipe_name(settings, [settings_of(study_flags(s, settings["objective"]))])

    possible = [analysis for analysis in grid.analyses if analyze.applies_to(analysis, settings)]
    tests = [test for test in grid.tests if test in s.domains]
    for i, (fold, seed) in enumerate(replicates(s, grid, settings["base"])):
        # A claim rests on CKA, so it alone is repeated for each replicate.
        analyses = [analysis for analysis in possible if i == 0 or analysis == "cka"]
        for test, setup in itertools.product(tests, grid.setups):
            words = as_words(flags | mixture_flags(s, setup, options, test, fold)) + ["--seed", str(seed)]
            words += ["--fold", str(fold)] if fold else []
            args = parse(words)
            mixture = common.parse_mixture(args, common.Outline(s.domains, s.natural, fold))
            usual_name = common.run_name(args, mixture)
            args.model = flags["model"][0]  # --init may bring another
            name = common.run_name(args, mixture) + variant
            words += ["--out", str(s.work / "runs" / name)] if name != usual_name else []
            place = (experiment, recipe, setup, options, test, fold, seed)
            yield Row(*place, name, mixture.name, settings, words, analyses)


def rows_of(s: Variables, names: Sequence[str]) -> list[Row]:
    table, rows = study.experiments(s), []
    for name in names:
        if name not in table:
            raise UserError(
                f"{name} is no target or experiment. `make help` lists those; {' '.join(table)} are experiments"
            )
        own = [row for grid in table[name] for row in expand(s, name, grid)]
        rows += sorted(own, key=lambda row: (row.fold, row.seed))  # so that whole replicates are done first
    return rows


def by_run(rows: Sequence[Row]) -> list[Row]:
    """One row for each run, with all the analyses that any experiment wants of it."""
    runs: dict[str, Row] = {}
    for row in rows:
        first = runs.setdefault(row.run, row)
        runs[row.run] = first._replace(analyses=list(dict.fromkeys([*first.analyses, *row.analyses])))
    return list(runs.values())


# ---- The datasets that rows need ---------------------------------------------------------------------------------


def sources(s: Variables, row: Row) -> dict[str, list[str | Path]]:
    """Manifest -> the command of 01_build_captions.py that makes it, for all but the multi-domain dataset's."""
    data, base = Path(s["DATA"]), row.settings["base"]
    captions = data / "imagenet-captions"
    mapping = ["--mapping", captions / "in_to_dn_mapping.json"]
    if base == "imagenet-captions":
        flags = ["--source", captions / "imagenet_captions.json", *mapping, "--images", data / "imagenet/train"]
        flags += ["--split", captions / "imagenet_captions_train_val_split.json"]
    else:
        flags = ["--source", Path(s["BASE_SOURCE"]) if base == s["BASE"] and s["BASE_SOURCE"] else data / base]
        if base in s.words("WEB_BASES"):  # every crawl has some broken images
            flags.append("--drop-unreadable")
    found: Json = {} if base == "none" else {f"base-{base}": ["base", "--name", base, *flags]}
    if row.options.get("imagenet_sketch"):
        found["imagenet-sketch"] = ["imagenet-sketch", "--source", data / "imagenet-sketch", *mapping]
    if s["IMAGENET"]:
        found["imagenet-val"] = ["imagenet-val", "--source", data / "imagenet/val"]
    return found


def missing_paths(s: Variables, row: Row) -> list[Path]:
    words = itertools.chain([Path(s["DOMAINS_ROOT"])], *sources(s, row).values())
    return [word for word in words if isinstance(word, Path) and not word.exists()]


def describe_missing(s: Variables, rows: Sequence[Row]) -> str:
    """Empty if every dataset is there."""
    needed_by: dict[Path, list[str]] = {}
    for row in rows:
        for path in missing_paths(s, row):
            needed_by.setdefault(path, []).append(row.experiment)
    possible = {row.experiment for row in rows}.difference(*needed_by.values())
    lines = [f"{path}, for {results.listed(names, 20)}" for path, names in needed_by.items()]
    if not lines:
        return ""
    return (
        f"datasets are missing (see docs/datasets.md; `make data` gets the public ones):{listing(lines)}\n"
        f"Experiments that can run without them: {' '.join(sorted(possible)) or 'none'}"
    )


# ---- plan.json ---------------------------------------------------------------------------------------------------


def earlier_rows(s: Variables, about: Json) -> list[Row]:
    """Those of the folder's plan, unless that was `about` other settings, another budget or other folds."""
    found, stored = results.Study(s.work).plan, results.read_json(s.work / "plan.json")
    # A plan that was derived from the runs' configs records no budget or folds.
    same = all(stored.get(key) == about[key] for key in ("budget", "folds")) if "rows" in stored else not s["BUDGET"]

    def as_planned(settings: Json) -> Json:
        """With any setting that has been added since, and without those that follow the hardware."""
        return {name: settings.get(name, train.implied()["args"][name]) for name in about["settings"]}

    if found.rows and not (same and as_planned(found.settings) == about["settings"]):
        cli.warn(
            f"{s.work} was planned with other settings, folds or budget, so its report will no longer be about those "
            "runs. They stay on disk, and the command that made them brings them back"
        )
        return []
    experiments, rows = {*study.experiments(s), "others"}, []
    for row in found.rows:
        if row.experiment in experiments and row.fold in s.folds:
            own = {name: value for name, value in row.settings.items() if cli.flag_of(name) in row.flags}
            rows.append(row._replace(settings=as_planned(row.settings) | own))
    return rows


def store(s: Variables, rows: Sequence[Row], asked: Sequence[str]) -> None:
    """These rows join those of earlier commands."""
    about = {"settings": settings_of(study_flags(s, s["OBJECTIVE"])), "budget": budget(s), "folds": list(s.folds)}

    # Asking for an experiment again forgets its earlier runs that were never trained, and any earlier comparison.
    again, kept = {row.experiment for row in rows}, []
    rows = [row._replace(experiment="main") if row.experiment == "quick" else row for row in rows]
    anew = {(name, row.test_domain, row.run) for row in rows for name in (row.experiment, "others")}
    for row in earlier_rows(s, about):
        is_trained = s.is_trained(row.run) and row.experiment != "compare"
        if (row.experiment, row.test_domain, row.run) not in anew and (is_trained or row.experiment not in again):
            kept.append(row)
    not_applicable = [name for name in asked if name not in (*again, "quick")]
    plan = {
        "implied": train.implied(),
        "not_applicable": not_applicable,
        "rows": [row._asdict() for row in kept + rows],
    }
    files.write_json(s.work / "plan.json", {"format": results.FORMAT} | about | plan, indent=None)

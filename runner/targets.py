"""Make's targets. A study goes in phases: the manifests, the splits, each run's chain, and the report.

One rule says what is current: each output records what it was made from. Stages 01 and 02 are always called, and
redo what is outdated. Stages 04 and 05 are called if their record differs. A trained run is never deleted or redone:
if it is outdated, stage 03's check stops the study before anything is trained.
"""

import contextlib
import csv
import importlib
import itertools
import os
import re
import shlex
import signal
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import common
import study
from clipstudy import (
    cli,
    files,
)
from clipstudy.cli import UserError
from results import ResultsError, Row
from runner import SCRIPTS, doctor, estimate, plan
from runner.machine import Machine, Step
from runner.variables import Variables

train, evaluate, analyze = map(importlib.import_module, ("03_train", "04_eval", "05_analyze"))

# ---- Phase 1: the manifests --------------------------------------------------------------------------------------


def must(s: Variables, *steps: Step) -> None:
    if not Machine(s).run(steps):
        sys.exit(1)


def get_data(s: Variables) -> None:
    if not s["DOWNLOADS"]:
        raise UserError(f"STUDY={s.name} has nothing to download")
    title = f"getting the data into {s['DATA']}"
    must(s, Step("00_get_data.py", [*s.words("DOWNLOADS"), "--out", s["DATA"]], "data", title))


def get_own_data(s: Variables) -> None:
    """A study whose data are all public gets them when they are first needed."""
    if s.name in ("demo", "small", "lite") and not ("DOMAINS_ROOT" in s.given or Path(s["DOMAINS_ROOT"]).exists()):
        get_data(s)


def build_manifest(s: Variables, name: str, command: Sequence[str | Path]) -> None:
    flags = [*command, *s.flags("BUILD_FLAGS"), "--work", s.work]
    must(s, Step("01_build_captions.py", flags, f"manifests-{name}", f"reading {name}; details are in {s.work}/logs/"))


def read_domains(s: Variables) -> None:
    """From here on, the variables go by the manifest."""
    if not s["DOMAINS_ROOT"]:
        raise UserError("STUDY=custom needs DOMAINS_ROOT=<folder>, NATURAL=<domain> and HELD_OUT=<class>,<class>")
    flags = [f"{cli.flag_of(name.lower())}={s[name]}" for name in study.DATASET if s[name]]
    build_manifest(s, "domains", ["domains", f"--root={s['DOMAINS_ROOT']}", *flags])
    s.forget_data()


# ---- Phase 2: the splits -----------------------------------------------------------------------------------------


def make_splits(s: Variables, rows: Sequence[Row]) -> bool:
    """The rows' mixtures, and `all`, which is there for training by hand."""
    columns = ["domains", *(field.name for field in common.MIXTURE_OPTIONS)]
    with tempfile.TemporaryDirectory() as folder:
        steps = []
        for fold in s.folds:
            mixtures = {row.mixture: plan.parse(row.flags) for row in rows if row.fold == fold}
            table = Path(folder, f"{fold}.tsv")
            with open(table, "w", encoding="utf-8", newline="") as file:
                writer = csv.DictWriter(file, columns, extrasaction="ignore", delimiter="\t")
                writer.writeheader()
                writer.writerows([{"domains": "all"}, *map(vars, mixtures.values())])
            flags = ["--table", table, "--fold", fold, *s.flags("SPLIT_FLAGS"), "--work", s.work]
            steps.append(Step("02_make_splits.py", flags, "splits"))
        return Machine(s).run(steps)


# ---- Phase 3: each run's chain -----------------------------------------------------------------------------------


def training(s: Variables, row: Row) -> Step:
    return Step("03_train.py", [*row.flags, *s.here, *s.device], f"runs-{row.run}", f"training {row.run}", "all")


def chain_of(s: Variables, row: Row) -> list[Step]:
    """The steps that the row's run lacks. Raises if the run has begun and is not what the row would give now."""
    folder, log = s.work / "runs" / row.run, f"runs-{row.run}"
    trained = train.is_done(plan.parse([*row.flags, *s.here, "--out", str(folder)]))
    chain = [] if trained else [training(s, row)]

    flags = [str(folder), *(["--imagenet"] if s["IMAGENET"] else []), *s.flags("EVAL_FLAGS"), *s.here, *s.device]
    args = evaluate.parse_args(flags)
    if not (trained and evaluate.is_done(args)):
        chain.append(Step("04_eval.py", flags, log, gpus="one"))

    for name in row.analyses:
        flags = [name, str(folder), *s.flags(f"FLAGS.{name}"), *s.here, *s.device]
        args = analyze.parse_args(flags)
        if not (trained and analyze.is_done(args)):
            # Circuits alone are shared out among a run's GPUs.
            chain.append(
                Step("05_analyze.py", flags, log, f"{name} of {row.run}", "all" if name == "circuits" else "one")
            )
    return chain


# ---- Phase 4: the report -----------------------------------------------------------------------------------------


def report(s: Variables, *flags: str | Path) -> None:
    """It needs no dataset. Runs from before stage 02 left copies out are audited for them first."""
    configs = [files.read_json(path) for path in s.work.glob("runs/*/config.json")]
    if folds := {config.get("fold", 0) for config in configs if config["mixture"] and "drops_copies" not in config}:
        Machine(s).run([Step("02_make_splits.py", ["--fold", *sorted(folds), "--work", s.work], "splits")])
    must(s, Step("06_report.py", [*flags, *s.here, *(["--published"] if s.name == "paper" else [])], "report"))


# ---- The targets -------------------------------------------------------------------------------------------------


def whole_study(s: Variables) -> list[str]:
    return s.words("EXPERIMENTS") + (["compare"] if s["RECIPES"] else [])


def prepare(s: Variables, names: Sequence[str], skip_missing: bool = False) -> list[Row]:
    """Phases 1 and 2, for these experiments. Returns their rows, as the dataset has decided them."""
    # A public study's DOMAINS are known beforehand. So it is planned once before its images are read, as a mistake or
    # a missing dataset should not come to light hours later.
    if s["DOMAINS"]:
        rows = plan.rows_of(s, names)
        get_own_data(s)
        if (missing := plan.describe_missing(s, rows)) and not skip_missing:
            raise UserError(f"nothing was started, as {missing}")
    read_domains(s)
    rows = plan.rows_of(s, names)
    if skip_missing and (missing := plan.describe_missing(s, rows)):
        cli.warn(f"some runs are left out, as {missing}")
        rows = [row for row in rows if not plan.missing_paths(s, row)]
    commands = {name: command for row in rows for name, command in plan.sources(s, row).items()}
    for name, command in commands.items():
        build_manifest(s, name, command)
    if not make_splits(s, rows):
        sys.exit(1)
    return rows


def run_experiments(s: Variables, goals: Sequence[str]) -> None:
    if "compare" in goals and not s["RECIPES"]:
        raise UserError("compare needs RECIPES=<file>: see docs/forking.md")
    names = [name for goal in goals for name in (whole_study(s) if goal == "reproduce" else [goal])]
    rows = prepare(s, list(dict.fromkeys(names)))
    for goal in set(goals) - {"reproduce", *(row.experiment for row in rows)}:
        raise UserError(f"{goal} has no runs with these domains and variables: see docs/make.md")
    chains = [chain_of(s, row) for row in plan.by_run(rows)]
    plan.store(s, rows, names)
    all_well = Machine(s, rows).run(*chains)
    report(s)  # on whatever exists
    if not all_well:
        raise UserError("a step failed, as said above. The same command goes on from there")


def inspect(s: Variables) -> None:
    """The report of the dataset, with the mixtures of `main`. The page is wanted most if they cannot be made."""
    get_own_data(s)
    read_domains(s)
    possible = make_splits(s, plan.rows_of(s, ["main"]))
    report(s, "--data-only")
    if not possible:
        sys.exit(1)


def planned_rows(s: Variables) -> list[Row]:
    """A public study is planned without its data. A user's own is known only once it has been read."""
    if not s["DOMAINS"]:
        with contextlib.redirect_stdout(sys.stderr):
            return prepare(s, whole_study(s), skip_missing=True)
    return plan.rows_of(s, whole_study(s))


def list_jobs(s: Variables) -> None:
    rows = planned_rows(s)
    machine = Machine(s, rows)
    threads = [f"OMP_NUM_THREADS={machine.threads}"] if machine.threads else []
    for row in plan.by_run(rows):
        if not s.is_trained(row.run):
            step = training(s, row)
            print(*threads, shlex.join([*machine.python(step), str(SCRIPTS / step.script), *step.flags]))


def accept(s: Variables) -> None:
    """Record today's behaviour as that of every run that was trained with another."""
    count = sum(train.accept(path.parent) for path in sorted(s.work.glob("runs/*/config.json")))
    print(f"{count} runs in {s.work} now count as trained with today's code")


def prune(s: Variables) -> None:
    snapshots = [path for path in s.work.glob("runs/*/epochs/*.pt") if path.stem.isdigit()]
    scored = [path for path in snapshots if path.with_suffix(".json").exists()]
    size = sum(path.stat().st_size for path in scored)
    for path in scored:
        path.unlink()
    print(
        f"deleted {len(scored)} scored snapshots ({size / 1e9:,.2f} GB); kept {len(snapshots) - len(scored)} unscored"
    )


TARGETS: dict[str, Callable[[Variables], object]] = {
    "data": get_data,
    "inspect": inspect,
    "splits": lambda s: prepare(s, whole_study(s), skip_missing=True),
    "plan": lambda s: estimate.show(s, planned_rows(s)),
    "jobs": list_jobs,
    "report": report,
    "accept": accept,
    "prune": prune,
    "doctor": lambda s: doctor.check(s, run_experiments),
}


def make(words: Sequence[str]) -> None:
    """`words` are goals, and VARIABLE=VALUE. Any goal that is not one of TARGETS is `reproduce` or an experiment."""
    given = dict(word.split("=", 1) for word in words if "=" in word)
    goals = [word for word in words if "=" not in word]
    if parallel := re.search(r"-j ?(\d+)", os.environ.get("MAKEFLAGS", "") + " ".join(goals)):
        given.setdefault("JOBS", parallel[1])
        goals = re.sub(r"-j ?\d+", "", " ".join(goals)).split()
    try:
        # Experiments that are named together are run together.
        for is_target, group in itertools.groupby(goals, TARGETS.__contains__):
            if is_target:
                for goal in group:
                    TARGETS[goal](Variables(given))
            else:
                run_experiments(Variables(given), list(group))
    except ResultsError as error:
        raise UserError(str(error)) from error


def main(words: Sequence[str], make_process: int | None) -> None:
    Machine.make = make_process
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # as Ctrl-C, which stops the steps in good order
    common.run(lambda: make(words))

"""A study goes in four phases: the manifests, the splits, each run's chain of steps, and the report.

Stages 01 and 02 are always called, and they make again whatever is out of date. Stages 03, 04 and 05 are first asked
whether they have anything to do. A trained run is never deleted or trained again: if it does not match the command,
stage 03's answer stops the study before anything is trained.
"""

import csv
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from clipstudy import cli, plans, splits
from clipstudy.cli import UserError
from clipstudy.plans import Row
from runner import datasets, plan, plan_file, recipes, stages, steps
from runner.machine import Machine
from runner.scheduler import Scheduler
from runner.steps import Step
from runner.variables import Variables


def try_steps(variables: Variables, *chain: Step) -> bool:
    return Scheduler(Machine(variables)).run(chain)


def run_steps(variables: Variables, *chain: Step) -> None:
    """Run the steps in order, and exit if one fails. It has then shown its own error."""
    if not try_steps(variables, *chain):
        sys.exit(1)


# ---- Phase 1: the manifests --------------------------------------------------------------------------------------


def downloads_by_itself(variables: Variables) -> bool:
    """A study whose data are all public gets them when they are first needed."""
    return variables.study in ("demo", "small", "lite") and "DOMAINS_ROOT" not in variables.given


def download_if_needed(variables: Variables) -> None:
    if downloads_by_itself(variables) and not Path(variables["DOMAINS_ROOT"]).exists():
        run_steps(variables, steps.download(variables))


def read_domains(variables: Variables) -> None:
    """Run stage 01 on the dataset. Facts such as its domains then come from the manifest, and not from study.py."""
    run_steps(variables, steps.domains_manifest(variables))
    variables.forget_data()


# ---- Phase 2: the splits -----------------------------------------------------------------------------------------


def write_mixture_table(path: Path, rows: Sequence[Row]) -> None:
    """The rows' mixtures, and the mixture `all`, which is there for training by hand."""
    mixtures = {row.mixture: steps.mixture_flags(row) for row in rows}
    with open(path, "w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, recipes.MIXTURE_FLAGS, delimiter="\t")
        writer.writeheader()
        writer.writerow({"domains": "all"})
        for flags in mixtures.values():
            writer.writerow({name: values[0] if values else "yes" for name, values in flags.items()})


def make_splits(variables: Variables, rows: Sequence[Row]) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        chain = []
        for fold in variables.folds:
            table = Path(folder, f"{fold}.tsv")
            write_mixture_table(table, [row for row in rows if row.fold == fold])
            chain.append(steps.splits(variables, fold, ["--table", table]))
        return try_steps(variables, *chain)


def prepare(variables: Variables, experiments: Sequence[str], skip_missing: bool = False) -> list[Row]:
    """Phases 1 and 2 for these experiments. Returns their rows."""
    # The domains of a public study are known beforehand. So it is planned once before its images are read, which can
    # take hours. That finds a mistake or a missing dataset at once.
    if variables["DOMAINS"]:
        rows = plan.rows_of(variables, experiments)
        download_if_needed(variables)
        missing = datasets.describe_missing(variables, rows)
        if missing and not skip_missing:
            raise UserError(f"nothing was started, because {missing}")

    read_domains(variables)
    rows = plan.rows_of(variables, experiments)
    missing = datasets.describe_missing(variables, rows)
    if missing and skip_missing:
        cli.warn(f"some runs are left out, because {missing}")
        rows = [row for row in rows if not datasets.missing_paths(variables, row)]
    run_steps(variables, *steps.other_manifests(variables, rows))
    if not make_splits(variables, rows):
        sys.exit(1)
    return rows


# ---- Phase 3: each run's chain -----------------------------------------------------------------------------------


def steps_to_do(variables: Variables, row: Row) -> list[Step]:
    """The steps that a run still needs. Raises an error if the run was begun in another way than the row says."""
    training = steps.training(variables, row)
    in_its_folder = [*training.flags, "--out", str(variables.folder_of(row.run))]
    is_trained = stages.train.is_done(stages.parse(stages.train, in_its_folder))
    chain = [] if is_trained else [training]

    later: list[tuple[stages.Stage, Step]] = [(stages.evaluate, steps.scoring(variables, row))]
    later += [(stages.analyze, steps.analysis(variables, row, name)) for name in row.analyses]
    for stage, step in later:
        args = stages.parse(stage, step.flags)
        if not (is_trained and stage.is_done(args)):
            chain.append(step)
    return chain


def run_chains(
    variables: Variables, chains: Sequence[Sequence[Step]], rows: Sequence[Row], experiments: Sequence[str]
) -> tuple[bool, bool]:
    """Do the rows' missing steps. Returns whether all succeeded, and whether the rows were added to the plan.

    The plan is changed only once some work is done. So a command that is refused, such as for a batch that is larger
    than the dataset, leaves the plan and the report as they were.
    """
    new_runs = {row.run for row in rows if not variables.has_begun(row.run)}
    plans.load(variables.work)  # a damaged plan must be refused now, and not in the middle of training
    scheduler = Scheduler(Machine(variables, rows))
    is_planned = False

    def store_plan_once_work_is_done() -> None:
        nonlocal is_planned
        if is_planned:
            return
        has_nothing_to_do = not any(chains)
        if has_nothing_to_do or scheduler.steps_succeeded or any(map(variables.has_begun, new_runs)):
            plan_file.add_rows(variables, rows, experiments)
            is_planned = True

    try:
        all_succeeded = scheduler.run(*chains, meanwhile=store_plan_once_work_is_done)
    finally:
        store_plan_once_work_is_done()  # a run that was interrupted has only now saved its checkpoint
    return all_succeeded, is_planned


# ---- Phase 4: the report -----------------------------------------------------------------------------------------


def report(variables: Variables) -> None:
    splits.audit_runs(variables.work)  # a verdict needs a current search for copies, also for runs of earlier commands
    run_steps(variables, steps.report(variables))


# ---- All four ----------------------------------------------------------------------------------------------------


def whole_study(variables: Variables) -> list[str]:
    """The experiments of `make reproduce`."""
    return variables.words("EXPERIMENTS") + (["compare"] if variables["RECIPES"] else [])


def remove_new_mixtures(variables: Variables, rows: Sequence[Row], earlier_splits: set[Path]) -> None:
    """Delete the mixtures that a refused command made. The search for copies can take an hour, so its lists stay."""
    mixtures = {row.mixture for row in rows}
    for path in set(variables.work.glob("splits/*")) - earlier_splits:
        if path.name.removesuffix(".json").removesuffix(".audit") in mixtures:
            path.unlink()


def run_experiments(variables: Variables, goals: Sequence[str]) -> None:
    """Take the goals through all four phases. Each goal is an experiment, or `reproduce`."""
    if "compare" in goals and not variables["RECIPES"]:
        raise UserError("compare needs RECIPES=<file>: see docs/forking.md")
    experiments: list[str] = []
    for goal in goals:
        experiments += whole_study(variables) if goal == "reproduce" else [goal]
    experiments = list(dict.fromkeys(experiments))

    earlier_splits = set(variables.work.glob("splits/*"))
    rows = prepare(variables, experiments)
    try:
        for goal in goals:
            if goal != "reproduce" and not any(row.experiment == goal for row in rows):
                raise UserError(f"{goal} has no runs with these domains and variables: see docs/make.md")
        chains = [steps_to_do(variables, row) for row in plan.one_for_each_run(rows)]
    except UserError:
        remove_new_mixtures(variables, rows, earlier_splits)
        raise

    all_succeeded, is_planned = run_chains(variables, chains, rows, experiments)
    if not is_planned:
        remove_new_mixtures(variables, rows, earlier_splits)
        raise UserError("no step succeeded, for the reason above. The plan and the report are unchanged")
    report(variables)
    if not all_succeeded:
        raise UserError("a step failed, for the reason above. Run the same command again to continue from there")

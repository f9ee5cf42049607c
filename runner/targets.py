"""Make's targets. Any goal that is not in TARGETS is `reproduce` or an experiment, which phases.py runs."""

import contextlib
import itertools
import os
import re
import shlex
import signal
import sys
from collections.abc import Callable, Sequence

import common
from clipstudy import upgrade
from clipstudy.plans import Row
from runner import SCRIPTS, doctor, estimate, phases, plan, recipes, stages, steps
from runner.machine import Machine
from runner.scheduler import Scheduler
from runner.steps import Step
from runner.variables import Variables


def inspect(variables: Variables) -> None:
    """Write the page on the dataset, with the mixtures of `main`. If those cannot be made, it helps to see why."""
    phases.download_if_needed(variables)
    phases.read_domains(variables)
    has_mixtures = phases.make_splits(variables, plan.rows_of(variables, ["main"]))
    phases.run_steps(variables, steps.report(variables, "--data-only"))
    if not has_mixtures:
        sys.exit(1)


def prepare_whole_study(variables: Variables) -> list[Row]:
    return phases.prepare(variables, phases.whole_study(variables), skip_missing=True)


def planned_rows(variables: Variables) -> list[Row]:
    """List the whole study's rows. A public study needs no data for this. The user's own dataset is read first."""
    with contextlib.redirect_stdout(sys.stderr):  # standard output is for the commands alone
        if variables["DOMAINS"]:
            return plan.rows_of(variables, phases.whole_study(variables))
        return prepare_whole_study(variables)


def shell_command(machine: Machine, step: Step) -> str:
    command = shlex.join([*machine.python(step), str(SCRIPTS / step.script), *step.flags])
    if machine.threads and step.gpus != "none":
        return f"OMP_NUM_THREADS={machine.threads} {command}"
    return command


def print_jobs(variables: Variables) -> None:
    """Print the command of each run that is not trained yet."""
    rows = planned_rows(variables)
    machine = Machine(variables, rows)
    for row in plan.one_for_each_run(rows):
        if not variables.is_trained(row.run):
            print(shell_command(machine, steps.training(variables, row)))


def print_script(variables: Variables) -> None:
    """Print the whole study as a shell script, which runs one command after another."""
    rows = planned_rows(variables)
    machine = Machine(variables, rows)

    def print_section(title: str, section: Sequence[Step]) -> None:
        print(f"\n# {title}")
        for step in section:
            print(shell_command(machine, step))

    print("#!/bin/sh\nset -e")
    if phases.downloads_by_itself(variables):
        print_section("The data", [steps.download(variables)])
    print_section("The manifests", [steps.domains_manifest(variables), *steps.other_manifests(variables, rows)])

    splits = []
    for row in {row.mixture: row for row in rows}.values():
        splits.append(steps.splits(variables, row.fold, recipes.as_words(steps.mixture_flags(row))))
    print_section("The mixtures", splits)

    for row in plan.one_for_each_run(rows):
        chain = [steps.training(variables, row), steps.scoring(variables, row)]
        chain += [steps.analysis(variables, row, name) for name in row.analyses]
        print_section(row.run, chain)
    print_section("The report", [steps.report(variables)])


def accept(variables: Variables) -> None:
    """Keep the trained runs, although today's code would train them differently."""
    count = sum(stages.train.accept(path.parent) for path in sorted(variables.work.glob("runs/*/config.json")))
    print(f"{count} runs in {variables.work} now count as trained with today's code")


def prune(variables: Variables) -> None:
    """Delete the epoch snapshots that have been scored."""
    snapshots = [path for path in variables.work.glob("runs/*/epochs/*.pt") if path.stem.isdigit()]
    scored = [path for path in snapshots if path.with_suffix(".json").exists()]
    gigabytes = sum(path.stat().st_size for path in scored) / 1e9
    for path in scored:
        path.unlink()
    print(f"deleted {len(scored)} scored snapshots ({gigabytes:,.2f} GB); kept {len(snapshots) - len(scored)} unscored")


TARGETS: dict[str, Callable[[Variables], object]] = {
    "data": lambda variables: phases.run_steps(variables, steps.download(variables)),
    "inspect": inspect,
    "splits": prepare_whole_study,
    "plan": lambda variables: estimate.show(variables, planned_rows(variables)),
    "jobs": print_jobs,
    "script": print_script,
    "report": phases.report,
    "accept": accept,
    "prune": prune,
    "doctor": doctor.check,
}


def open_study(given: dict[str, str]) -> Variables:
    with contextlib.redirect_stdout(sys.stderr):  # a note must not end up in the file of `make jobs > jobs.txt`
        variables = Variables(given)
        upgrade.upgrade(variables.work)
    return variables


def make(words: Sequence[str]) -> None:
    """Each of the words is a goal, or VARIABLE=VALUE."""
    given = dict(word.split("=", 1) for word in words if "=" in word)
    goals = " ".join(word for word in words if "=" not in word)

    # `make -j 4` means JOBS=4. Make passes that on in MAKEFLAGS, and `clipstudy -j 4` has it among the words.
    dash_j = re.compile(r"-j ?(\d+)")
    if jobs := dash_j.search(f"{os.environ.get('MAKEFLAGS', '')} {goals}"):
        given.setdefault("JOBS", jobs[1])

    # Experiments that are named next to each other run together, and get one report.
    for is_target, group in itertools.groupby(dash_j.sub("", goals).split(), TARGETS.__contains__):
        if is_target:
            for goal in group:
                TARGETS[goal](open_study(given))
        else:
            phases.run_experiments(open_study(given), list(group))


def main(words: Sequence[str], make_process: int | None) -> None:
    Scheduler.make_process = make_process
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # it acts as Ctrl-C, which stops the steps in good order
    common.run(lambda: make(words))

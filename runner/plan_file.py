"""WORK/plan.json, which tells the report which runs the user has asked for. Each command adds its rows to it."""

from collections.abc import Sequence

from clipstudy import cli, files, plans
from clipstudy.files import Json
from clipstudy.plans import Row
from runner import plan, recipes, stages
from runner.variables import Variables
from study import experiments


def study_description(variables: Variables) -> Json:
    """What the rows of one plan must have in common."""
    settings = recipes.settings_of(recipes.study_flags(variables, variables["OBJECTIVE"]))
    return {"settings": settings, "budget": plan.budget(variables), "folds": list(variables.folds)}


def earlier_rows(variables: Variables, description: Json) -> list[Row]:
    """The rows of the folder's plan, unless that plan had other settings, another budget or other folds."""
    earlier = plans.load(variables.work)
    stored = plans.read_stored(variables.work)
    defaults = stages.train.implied()["args"]

    def as_planned(settings: Json) -> Json:
        """Fill in any setting that was added later, and leave out those that depend on the hardware."""
        return {name: settings.get(name, defaults[name]) for name in description["settings"]}

    if "budget" in stored:
        same_study = all(stored[key] == description[key] for key in ("budget", "folds"))
    else:  # a plan that was derived from its runs records neither
        same_study = not variables["BUDGET"]
    if earlier.rows and not (same_study and as_planned(earlier.settings) == description["settings"]):
        cli.warn(
            f"the earlier runs in {variables.work} have other settings, folds or budget, so the report will no longer "
            "be about them. They stay on disk. To report on them again, repeat the command that made them"
        )
        return []

    known_experiments = {*experiments(variables), "others"}
    rows = []
    for row in earlier.rows:
        if row.experiment in known_experiments and row.fold in variables.folds:
            flagged = {name: value for name, value in row.settings.items() if cli.flag_of(name) in row.flags}
            rows.append(row._replace(settings=as_planned(row.settings) | flagged))
    return rows


def is_kept(row: Row, new_rows: Sequence[Row], variables: Variables) -> bool:
    """Whether an earlier row stays in the plan.

    Asking for an experiment again forgets its earlier runs that were never scored, such as those of a command that was
    interrupted. Otherwise its verdicts would wait for them for ever. A new comparison replaces the earlier one.
    """
    is_scored = (variables.folder_of(row.run) / "eval.json").exists()
    for new in new_rows:
        if new.experiment == "quick":  # which is the part of `main` for one test domain
            same_experiment = row.experiment == "main" and row.test_domain == new.test_domain
        else:
            same_experiment = row.experiment == new.experiment
        same_run = (row.run, row.test_domain) == (new.run, new.test_domain)
        if same_run and (same_experiment or row.experiment == "others"):
            return False  # the new row takes its place
        if same_experiment and (row.experiment == "compare" or not is_scored):
            return False
        if same_experiment and row.experiment == "quickdraw" and row.test_domain != new.test_domain:
            return False  # claim 4b is about one domain, so a new choice of it replaces the earlier one
    return True


def updated_plan(variables: Variables, rows: Sequence[Row], asked_for: Sequence[str]) -> Json:
    """The folder's plan with these rows, which are those of the experiments that were `asked_for`."""
    description = study_description(variables)
    kept = [row for row in earlier_rows(variables, description) if is_kept(row, rows, variables)]
    added = [row._replace(experiment="main") if row.experiment == "quick" else row for row in rows]
    with_rows = {row.experiment for row in rows}
    return description | {
        "implied": stages.train.implied(),
        "not_applicable": [name for name in asked_for if name not in with_rows and name != "quick"],
        "rows": [row._asdict() for row in kept + added],
    }


def add_rows(variables: Variables, rows: Sequence[Row], asked_for: Sequence[str]) -> None:
    """Add the rows to plan.json as it is now. Another command may be working in the same folder."""
    with files.lock(variables.work / ".plan.lock", wait=True):
        content = updated_plan(variables, rows, asked_for)
        files.write_json(variables.work / "plan.json", content, indent=None, version=plans.FORMAT)

"""From the tables in study.py to the plan, which has a row for each run that an experiment needs."""

import functools
import itertools
from collections.abc import Iterator, Sequence

import common
import results
from clipstudy import naming, plans, splits
from clipstudy.cli import UserError
from clipstudy.files import Json
from clipstudy.plans import Row
from runner import recipes, stages
from runner.recipes import Flags, Recipe
from runner.variables import Variables
from study import Grid, experiments

# These analyses decide no verdict, so one fold or seed is enough for them.
ONLY_FOR_THE_FIRST_REPLICATE = {"embeddings"}


def replicates(variables: Variables, grid: Grid, base: str) -> list[tuple[int, int]]:
    """The fold and the seed of each repeat of a run."""
    seeds_are_named = "SEEDS" in variables.given
    if len(variables.folds) >= results.REPLICATES and not seeds_are_named:
        return [(fold, fold) for fold in variables.folds]

    seeds = variables.numbers("SEEDS", int, 0)
    if grid.for_verdicts and not seeds_are_named:
        seeds = list(range(results.REPLICATES))
    if not seeds:
        raise UserError("SEEDS needs at least one seed")
    if base in variables.words("WEB_BASES") and base != variables["BASE"] and not grid.recipe:
        seeds = seeds[:1]  # as in the paper, because these runs are by far the longest
    return list(itertools.product(variables.folds, seeds))


@functools.cache
def stored_budgets(variables: Variables) -> dict[tuple[str, int], str]:
    """Find the budget of WORK's runs, by test domain and fold. If they have several, `paper` is the last choice."""
    budgets: dict[tuple[str, int], str] = {}
    for config in splits.begun_runs(variables.work):
        mixture = config["mixture"]
        if mixture["test_domain"]:
            place = (mixture["test_domain"], config["fold"])
            if budgets.get(place, "paper") == "paper":
                budgets[place] = mixture["budget"]
    return budgets


def budget(variables: Variables, test: str = "", fold: int = 0) -> str:
    """The rule for the size of a test domain's mixtures. A folder that has runs keeps their rule."""
    if variables["BUDGET"]:
        return variables["BUDGET"]
    stored = stored_budgets(variables)
    if not stored:
        # Without a base set, the paper's budget would give leave-out up to twice the data of natural-only.
        return "natural" if variables["BASE"] == "none" else "paper"
    if "natural" in stored.values():
        return "natural"
    return stored.get((test, fold), "paper")


def mixture_flags(variables: Variables, setup: str, options: Json, test: str, fold: int) -> Flags:
    """The flags that name a run's mixture."""
    domains = common.setup_domains(setup, variables.domains, variables.natural, test)
    domains |= set(options.get("added", ()))
    spelled = sorted(variables.spelled([domain]) for domain in domains)
    flags = {"domains": ["all" if domains == set(variables.domains) else ",".join(spelled)]}

    if setup != naming.NATURAL_ONLY:  # one natural-only model serves every test domain
        flags["test_domain"] = [variables.spelled([test])]
        if budget(variables, test, fold) != "paper":
            flags["budget"] = [budget(variables, test, fold)]
    for name in sorted(options.keys() - {"added"}):
        flags[name] = [] if options[name] is True else [str(options[name])]
    return flags


def mixture_options(grid: Grid, recipe: Recipe) -> Json:
    """What a grid's mixtures have beyond their setup. Defaults are left out, so that equal mixtures compare equal."""
    options = dict(grid.options)
    if "captions" in recipe.flags:
        options["captions"] = "".join(recipe.flags["captions"])
    return {name: value for name, value in options.items() if value != getattr(common.Mixture, name, None)}


def named_run(variables: Variables, recipe: Recipe, flags: Flags, fold: int) -> tuple[str, str, list[str]]:
    """The names of a run and of its mixture, and the command line that trains it in the folder of that name."""
    words = recipes.as_words(flags)
    args = stages.parse(stages.train, words)
    mixture = common.parse_mixture(args, common.Outline(variables.domains, variables.natural, fold))
    default_name = common.run_name(args, mixture)

    args.model = recipe.flags["model"][0]  # --init may have replaced it
    name = naming.shorten(common.run_name(args, mixture) + recipe.suffix)
    if name != default_name:
        words += ["--out", str(variables.folder_of(name))]
    return name, mixture.name, words


def expand(variables: Variables, experiment: str, grid: Grid) -> Iterator[Row]:
    """A row for each of the grid's test domains, setups and replicates."""
    recipe = recipes.recipe_of(variables, grid.flags, grid.recipe or experiment)
    study_settings = recipes.settings_of(recipes.study_flags(variables, recipe.settings["objective"]))
    recipe_name = grid.recipe or plans.recipe_name(recipe.settings, [study_settings])
    options = mixture_options(grid, recipe)
    training_flags = {name: values for name, values in recipe.flags.items() if name != "captions"}
    analyses = [analysis for analysis in grid.analyses if stages.analyze.applies_to(analysis, recipe.settings)]

    for fold, seed in replicates(variables, grid, recipe.settings["base"]):
        tests = [test for test in grid.tests if test in variables.domains and variables.can_be_scored(test, fold)]
        for test, setup in itertools.product(tests, grid.setups):
            flags = training_flags | mixture_flags(variables, setup, options, test, fold)
            flags["seed"] = [str(seed)]
            if fold:
                flags["fold"] = [str(fold)]
            run, mixture, words = named_run(variables, recipe, flags, fold)
            yield Row(
                experiment=experiment,
                recipe=recipe_name,
                setup=setup,
                options=options,
                test_domain=test,
                fold=fold,
                seed=seed,
                run=run,
                mixture=mixture,
                settings=recipe.settings,
                flags=words,
                analyses=analyses,
            )
        analyses = [analysis for analysis in analyses if analysis not in ONLY_FOR_THE_FIRST_REPLICATE]


def rows_of(variables: Variables, names: Sequence[str]) -> list[Row]:
    """The plan's rows for these experiments."""
    variables.check_folds()
    variables.check_added_domains()
    grids = experiments(variables)
    rows = []
    for name in names:
        if name not in grids:
            raise UserError(
                f"{name} is not a target or an experiment. `make help` lists the targets, and the experiments are "
                f"{' '.join(grids)}"
            )
        experiment_rows: list[Row] = []
        for grid in grids[name]:
            experiment_rows += expand(variables, name, grid)
        # In this order, a study that is stopped early has whole replicates.
        rows += sorted(experiment_rows, key=lambda row: (row.fold, row.seed))
    return rows


def one_for_each_run(rows: Sequence[Row]) -> list[Row]:
    """The first row of each run, with all the analyses that any experiment wants of that run."""
    by_run: dict[str, Row] = {}
    for row in rows:
        first = by_run.setdefault(row.run, row)
        analyses = list(dict.fromkeys([*first.analyses, *row.analyses]))
        by_run[row.run] = first._replace(analyses=analyses)
    return list(by_run.values())

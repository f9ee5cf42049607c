"""A study's plan: which runs each experiment needs, and which runs in the work folder count for them.

The runner writes the plan to WORK/plan.json. If the runs were trained by hand, there is no such file, and the plan is
derived from the runs' config.json files. This module does not import torch.
"""

from __future__ import annotations

import collections
import functools
import itertools
import json
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from clipstudy import cli, files, naming
from clipstudy.cli import UserError
from clipstudy.files import Json
from clipstudy.naming import CG_HIGH, CG_LOW, LEAVE_OUT, NATURAL_ONLY
from clipstudy.scored_run import ScoredRun, read_runs

FORMAT = 2  # of plan.json
SETUPS = (NATURAL_ONLY, LEAVE_OUT, CG_LOW, CG_HIGH)

# In a derived plan, a mixture's option decides which experiment its run belongs to.
EXPERIMENT_OF_OPTION = {"added": "diversity", "allow": "allow", "imagenet_sketch": "overlap", "half": "overlap"}
# The mixture options whose default is not None.
DEFAULT_OPTIONS = {"allow": 0, "captions": "standard", "imagenet_sketch": False}


class Row(NamedTuple):
    """A run that an experiment needs. A run that several experiments or test domains share has a row for each."""

    experiment: str
    recipe: str  # a name for its settings
    setup: str
    options: Json  # what its mixture has beyond the setup: `added` domains, and the options of common.Mixture
    test_domain: str
    fold: int
    seed: int
    run: str  # its folder, under WORK/runs
    mixture: str  # the mixture's name
    settings: Json  # of 03_train.py, with the defaults filled in
    flags: Sequence[str] = ()  # for 03_train.py
    analyses: Sequence[str] = ()

    @property
    def is_variant(self) -> bool:
        """Whether a recipe or an experiment gave this run flags that the study itself does not use.

        Such flags are added to the run's name, after the seed. The name is the only complete record of them, because
        some flags, such as --precision, are not among the `settings`. A run that was made by hand may have any name.
        """
        named_by_runner = self.experiment == "compare" or bool(self.flags)
        return named_by_runner and not self.run.endswith(f"_seed{self.seed}")


class Plan(NamedTuple):
    rows: list[Row]
    settings: Json  # the study's own training settings. The claims are about runs with these
    not_applicable: Sequence[str] = ()  # experiments that this dataset cannot have
    awaited: Sequence[str] = ()  # runs that the claims wait for, of which only the name is known
    implied: Json = {}  # see WorkFolder.implied


def setup_named(text: str) -> str:
    """Return the setup that `text` names, spelled either as in the report (CG low) or as in Make (cg-low)."""
    for setup in SETUPS:
        if text.lower().replace(" ", "-") == setup.lower().replace(" ", "-"):
            return setup
    raise UserError(f"unknown setup {text!r}; choose from: natural-only, leave-out, cg-low, cg-high")


def recipe_name(settings: Json, others: Iterable[Json] = ()) -> str:
    """Name a recipe by its model, objective and base set, such as "RN50, clip, base none, lr 0.01".

    A further setting is named if it differs from one of the `others` that has the same model, objective and base set.
    Pretrained weights are always named.
    """
    family = {name: settings[name] for name in ("model", "objective", "base")}
    relatives = [other for other in others if family.items() <= other.items()]
    relatives.append(settings | {"init": "none"})

    parts = [family["model"], family["objective"], f"base {family['base']}"]
    for name, value in settings.items():
        if any(other.get(name) != value for other in relatives):
            parts.append(f"{name} {value}")
    return ", ".join(parts)


def read_stored(work: Path) -> Json:
    """Read WORK/plan.json. The result is empty if there is no such file."""
    return files.read_json_if_exists(work / "plan.json", "run the same `make` command again", version=FORMAT)


def load(work: Path) -> Plan:
    """Return the plan of a work folder: the stored one, or else one that is derived from the runs."""
    return WorkFolder(work).plan


# ---- A work folder --------------------------------------------------------------------------------------------------


class WorkFolder:
    """The labels of a study's dataset, its runs, and its plan. results.Study adds the statistics."""

    def __init__(self, work: Path) -> None:
        self.work = work
        manifest = work / "manifests/domains"
        self.info = files.read_json(manifest / "manifest.json", "name the study's work folder")
        self.domains: list[str] = self.info["domains"]
        self.classes: list[str] = self.info["classes"]
        self.natural: str = self.info["natural"]
        self.chance = 100 / len(self.classes)  # in percent

        index = np.load(manifest / "index.npy")
        self.label: np.ndarray = index["label"]  # [images]
        self.domain: np.ndarray = index["domain"]  # [images], an index into `domains`
        self.train: np.ndarray = index["train"]  # [images], true in the training split

        self.runs = read_runs(work, self.info)
        self.stored_plan = read_stored(work)

        # For each fold, a mask [classes] of its held-out classes. Those of a later fold are known from its runs.
        self.held_out = {0: np.isin(self.classes, self.info["held_out"])}
        for run in self.runs.values():
            self.held_out.setdefault(run.fold, np.isin(self.classes, run.held_out))

        # A fork may add a setting or a mixture option after some runs were trained. These values stand in for it.
        self.implied: Json = {"args": {}, "mixture": dict(DEFAULT_OPTIONS)}
        configs = [run.config for run in self.runs.values()]
        for record in [*configs, self.stored_plan]:
            for part, values in record.get("implied", {}).items():
                self.implied[part] |= values

    def require_one_dataset(self) -> None:
        """Refuse a run that was trained or scored on other data than the folder holds now."""
        for run in self.runs.values():
            digests = {run.data["domains"], run.scores.get("test_set")} - {None}
            same_data = digests == {self.info["digest"]}
            same_classes = np.array_equal(self.held_out[run.fold], np.isin(self.classes, run.held_out))
            if not (same_data and same_classes):
                raise UserError(
                    f"{run.folder} was made from other data, or with other held-out classes, than the rest of "
                    f"{self.work}: move it out of the runs folder"
                )

    def rows(self, domain: str, fold: int = 0, group: str | None = None, whole: bool = False) -> np.ndarray:
        """Return the manifest's row numbers of a domain's test images. `whole` adds its training images.

        `group` keeps only the "held-out" or the "seen" classes of the fold.
        """
        chosen = self.domain == self.domains.index(domain)
        if not whole:
            chosen &= ~self.train
        if group:
            is_held_out = self.held_out[fold][self.label]
            chosen &= ~is_held_out if group == "seen" else is_held_out
        return np.flatnonzero(chosen)

    # What a run is

    def settings(self, run: ScoredRun) -> Json:
        """Return the settings that make up a run's recipe. The precision, like the seed, only changes its luck."""
        recorded = self.implied["args"] | run.args if run.mixture else run.args
        return {name: value for name, value in recorded.items() if name not in ("seed", "precision")}

    @functools.cached_property
    def recipes(self) -> list[Json]:
        """The distinct settings among the runs."""
        distinct = {}
        for run in self.runs.values():
            settings = self.settings(run)
            distinct[str(settings)] = settings
        return list(distinct.values())

    def recipe(self, run: ScoredRun) -> str:
        """Name a run's recipe, so that it can be told apart from the folder's other recipes."""
        return recipe_name(self.settings(run), self.recipes)

    @functools.cached_property
    def recipe_labels(self) -> dict[str, str]:
        """Each run's text for the `recipe` column of results.csv, by the run's name.

        Two recipes can have the same settings, if they differ in a flag such as --precision. Then the label ends with
        what the recipe added to the run's name.
        """
        recipes = {name: self.recipe(run) for name, run in self.runs.items()}
        suffixes = {name: name_suffix(run) for name, run in self.runs.items()}
        suffixes_of_recipe = collections.defaultdict(set)
        for name, recipe in recipes.items():
            suffixes_of_recipe[recipe].add(suffixes[name])

        labels = {}
        for name, recipe in recipes.items():
            needs_suffix = suffixes[name] and len(suffixes_of_recipe[recipe]) > 1
            labels[name] = f"{recipe}, {suffixes[name]}" if needs_suffix else recipe
        return labels

    def setups_of(self, run: ScoredRun, test_domain: str) -> list[tuple[str, Json]]:
        """Recognize which setup a run's mixture is for a test domain, and which options it has beyond that setup.

        This reverses common.setup_domains. In a dataset with two domains, one mixture is two setups at once.
        """
        trained_on = set(run.mixture["domains"]) - {self.natural}
        options = {}
        for name, value in run.mixture.items():
            is_option = name not in ("name", "domains", "test_domain", "budget")
            if is_option and value != self.implied["mixture"].get(name):
                options[name] = value

        if not run.test_domain:  # natural-only serves every test domain
            return [] if trained_on else [(NATURAL_ONLY, options)]
        if run.test_domain != test_domain:
            return []

        other_domains = set(self.domains) - {self.natural, test_domain}
        added = trained_on - {test_domain}
        has_test_domain = test_domain in trained_on
        setups = []
        if has_test_domain and not added:
            setups.append(CG_LOW)
        if added == other_domains:
            setups.append(CG_HIGH if has_test_domain else LEAVE_OUT)
        if setups:
            return [(setup, options) for setup in setups]
        return [(CG_LOW if has_test_domain else NATURAL_ONLY, options | {"added": sorted(added)})]

    # Joining the plan with the runs

    @functools.cached_property
    def plan(self) -> Plan:
        stored = self.stored_plan
        rows = [Row(**row) for row in stored.get("rows", ())]
        if rows:
            settings = stored["settings"]
        else:
            rows = derive_rows(self)
            settings = main_settings(rows)
            rows = [row._replace(experiment="main") if is_main(row, settings) else row for row in rows]
        return Plan(rows, settings, stored.get("not_applicable", []), stored.get("awaited", []), self.implied)

    def planned(self, **wanted: Any) -> list[Row]:
        """Return the plan's rows that have these values, as in planned(experiment="main", fold=0)."""
        return [row for row in self.plan.rows if all(getattr(row, name) == wanted[name] for name in wanted)]

    @functools.cached_property
    def domains_without_held_out(self) -> set[str]:
        """The domains that have no test image of the classes that the user holds out."""
        return {domain for domain in self.domains if not len(self.rows(domain, 0, "held-out"))}

    def can_be_scored(self, row: Row) -> bool:
        """Whether a row's test domain has images to score. Later folds use classes that every domain has."""
        return row.fold > 0 or row.test_domain not in self.domains_without_held_out

    def state(self, row: Row) -> str:
        """Say why a row's run does not count. The text is empty if the run counts."""
        run = self.runs.get(row.run)
        if not run:
            return "not trained"

        recorded = self.implied["args"] | run.args | {"mixture": run.mixture and run.mixture["name"]}
        planned = row.settings | {"mixture": row.mixture, "seed": row.seed}
        changed = [f"{name} {recorded.get(name)}" for name in planned if recorded.get(name) != planned[name]]
        if changed:
            return f"trained with {cli.listed(changed)}, which is not what was planned"
        if row.test_domain not in run.scores.get("domains", ()):
            return "not scored"
        if not (run.config["withheld"][row.test_domain] or run.mixture["allow"]):
            return "trained on the held-out classes"
        return ""


# ---- Deriving a plan from runs that were made by hand ---------------------------------------------------------------


def derive_rows(folder: WorkFolder, preferred: Collection[str] = ()) -> list[Row]:
    """Make a row for each scored run and each of its test domains.

    If two folders hold the same run, such as a backup copy, the folder with the default name is used. If neither has
    that name, both are ignored. A run whose name is in `preferred` comes first, and gets its rows even without scores.
    """
    runs = [run for run in folder.runs.values() if run.mixture and (run.scores or run.name in preferred)]
    test_domains = {run.test_domain for run in runs if run.test_domain}
    if not test_domains:
        test_domains = set(folder.domains) - {folder.natural}

    equal_rows = collections.defaultdict(list)
    for run, domain in itertools.product(runs, sorted(test_domains)):
        for setup, options in folder.setups_of(run, domain):
            place = (folder.recipe(run), setup, options, domain, run.fold, run.seed)
            row = Row(experiment_of(options), *place, run.name, run.mixture["name"], folder.settings(run))
            equal_rows[json.dumps(place)].append(row)

    def priority(row: Row) -> tuple[bool, bool, bool]:
        run = folder.runs[row.run]
        return run.name in preferred, run.mixture.get("budget") == "natural", run.name == default_name(run)

    rows = []
    for candidates in equal_rows.values():
        best, *others = sorted(candidates, key=priority, reverse=True)
        if not others or priority(best) > priority(others[0]):
            rows.append(best)
    return rows


def experiment_of(options: Json) -> str:
    """Return the experiment that varies these options of a mixture."""
    if options == {"allow": 1}:
        return "upper"
    first_option = next(iter(options), "")
    return EXPERIMENT_OF_OPTION.get(first_option, "others")


def default_name(run: ScoredRun) -> str:
    """Return the name that stage 03 gives a run's folder without --out. This repeats common.run_name."""
    model = naming.slug(run.model_name)
    return f"{model}_{run.args['objective']}_{run.args['base']}_{run.mixture['name']}_seed{run.seed}"


def name_suffix(run: ScoredRun) -> str:
    """Return what follows the default name in a run's name. It is empty for a run that is named in any other way."""
    if not run.mixture:
        return ""
    _, _, suffix = run.name.partition(f"{default_name(run)}_")
    return suffix


def commonest_settings(rows: Sequence[Row]) -> Json:
    """Return the settings of the recipe that has the most of these rows."""
    if not rows:
        return {}
    counts = collections.Counter(row.recipe for row in rows)
    return max(rows, key=lambda row: counts[row.recipe]).settings


def main_settings(rows: Sequence[Row]) -> Json:
    """Choose the settings that the claims are about: the commonest among the CLIP runs, or else among all runs."""
    clip_rows = [row for row in rows if row.settings["objective"] == "clip"]
    return commonest_settings(clip_rows or rows)


def is_main(row: Row, settings: Json) -> bool:
    """Whether a row is one of the four plain setups, trained with these settings."""
    return row.settings == settings and not row.options

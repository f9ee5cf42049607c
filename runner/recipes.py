"""How a grid's runs are trained: the study's flags for 03_train.py, overridden by those of the grid."""

import contextlib
import hashlib
from collections.abc import Collection, Sequence
from typing import NamedTuple

import common
from clipstudy import cli, naming
from clipstudy.cli import UserError
from clipstudy.files import Json
from runner import stages
from runner.variables import Variables, shell_words

Flags = dict[str, list[str]]  # a setting's name, and the words that follow its flag

MIXTURE_FLAGS = ("domains", *(field.name for field in common.MIXTURE_OPTIONS))
# The runs that are compared must agree in these, so the study decides them, and no recipe can.
DECIDED_BY_THE_STUDY = {"seed", "fold", "out", "work", "data_root", *MIXTURE_FLAGS}
# 03_train.py puts these in a run's name. Any other change that a recipe makes is added to the end of that name.
IN_RUN_NAME = {"model", "objective", "base", "captions"}


class Recipe(NamedTuple):
    flags: Flags
    settings: Json  # the flags, with every default filled in
    suffix: str  # what it adds to the names of its runs


def group_words(words: Sequence[str], where: str) -> Flags:
    """Group a command line by flag. `where` names its origin, for errors."""
    flags: Flags = {}
    for word in words:
        if word.startswith("--"):
            flag, *values = word.split("=", 1)
            flags[flag.removeprefix("--").replace("-", "_")] = values
        elif flags:
            values.append(word)
        else:
            raise UserError(f"{where}: {word!r} is not a flag, which starts with --")
    return flags


def parse_flags(text: str, where: str, forbidden: Collection[str]) -> Flags:
    """The flags in a text that the user wrote."""
    flags = group_words(shell_words(text, where), where)
    for name in flags:
        if name in forbidden:
            raise UserError(f"{where} cannot hold {cli.flag_of(name)}, which the study's variables and tables decide")
    return flags


def as_words(flags: Flags) -> list[str]:
    """The flags as a command line."""
    words = []
    for name, values in flags.items():
        if len(values) == 1 and values[0].startswith("-"):  # argparse would take a domain called -90% for a flag
            words.append(f"{cli.flag_of(name)}={values[0]}")
        else:
            words += [cli.flag_of(name), *values]
    return words


def study_flags(variables: Variables, objective: str) -> Flags:
    """The flags that all of the study's runs with this objective share."""
    variable_of = {"base": "BASE", "model": "MODEL", "epochs": "EPOCHS", "batch_size": "BATCH"}
    if objective == "supervised":  # it may train with SGD, which needs another rate
        variable_of["lr"] = "SUPERVISED_LR"
    else:
        variable_of |= {"lr": "LR", "warmup": "WARMUP"}

    flags = parse_flags(variables["STUDY_TRAIN_FLAGS"], "STUDY_TRAIN_FLAGS", DECIDED_BY_THE_STUDY)
    for name, variable in variable_of.items():
        if variables[variable]:
            flags[name] = [variables[variable]]
    flags["objective"] = [objective]
    return flags | parse_flags(variables["TRAIN_FLAGS"], "TRAIN_FLAGS", DECIDED_BY_THE_STUDY | IN_RUN_NAME)


def settings_of(flags: Flags) -> Json:
    """The settings that the plan records. It leaves out the seed, and what follows the hardware."""
    settings = stages.train.planned_settings(stages.parse(stages.train, as_words(flags)))
    del settings["seed"]
    del settings["precision"]
    if "micro_batch" not in flags:
        del settings["micro_batch"]
    return settings


def suffix_of(grid_flags: Flags, settings: Json, usual_settings: Json) -> str:
    """What a recipe adds to the names of its runs.

    It depends on what the recipe changes, and not on what the recipe is called. So equal recipes share their runs,
    and a recipe that changes nothing has the runs of `make main`.
    """
    every_setting = stages.train.implied()["args"]
    changes = []
    for name in sorted(grid_flags.keys() & every_setting.keys() - IN_RUN_NAME, key=cli.flag_of):
        value = " ".join(grid_flags[name])
        if name == "augment":  # their order makes no difference
            value = ",".join(sorted(settings[name].split(",")))
        with contextlib.suppress(ValueError):  # 1e-3 and 0.001 are the same rate
            value = str(float(value)).removesuffix(".0")
        if settings.get(name, value) != usual_settings.get(name):
            changes.append(f"{name.replace('_', '-')}-{value}")
    if not changes:
        return ""
    text = "_".join(changes)
    return f"_{naming.slug(text)[:48]}-{hashlib.sha256(text.encode()).hexdigest()[:6]}"


def recipe_of(variables: Variables, grid_text: str, where: str) -> Recipe:
    """The study's flags, overridden by a grid's. `where` names the grid, for errors."""
    grid_flags = parse_flags(grid_text, where, DECIDED_BY_THE_STUDY - {"captions"})
    objective = "".join(grid_flags.get("objective", [variables["OBJECTIVE"]]))
    shared = study_flags(variables, objective)
    flags = shared | grid_flags
    flags["model"] = ["".join(flags["model"]).replace("/", "-")]  # open_clip spells ViT-B/32 as ViT-B-32

    settings = settings_of(flags)
    # The settings of the runs that would have the same name if there were no suffix.
    usual_settings = settings_of(shared | {name: flags[name] for name in grid_flags.keys() & IN_RUN_NAME})
    return Recipe(flags, settings, suffix_of(grid_flags, settings, usual_settings))

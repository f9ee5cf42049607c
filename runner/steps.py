"""The command line of each stage. Make runs these steps, and `make script` and `make jobs` print them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from clipstudy import cli
from clipstudy.cli import UserError
from clipstudy.plans import Row
from runner import datasets, recipes
from runner.variables import Variables
from study import DATASET


class Step(NamedTuple):
    script: str
    flags: list[str]
    log: str  # the name of its log, in WORK/logs
    title: str = ""  # printed when it starts
    gpus: Literal["none", "one", "all"] = "none"  # how many of a run's GPUs it uses


def place_flags(variables: Variables) -> list[str]:
    """The flags that tell a stage where things are."""
    flags = ["--work", str(variables.work)]
    if variables.study in ("paper", "lite"):  # on a cluster, these datasets often move after they were first read
        flags += ["--data-root", variables["DATA"]]
    return flags


def run_flags(variables: Variables) -> list[str]:
    """The flags that stages 03, 04 and 05 share."""
    device = ["--device", variables["DEVICE"]] if variables["DEVICE"] else []
    return place_flags(variables) + device


def download(variables: Variables) -> Step:
    if not variables["DOWNLOADS"]:
        raise UserError(f"STUDY={variables.study} has nothing to download")
    flags = [*variables.words("DOWNLOADS"), "--out", variables["DATA"]]
    if variables["MIRROR"]:
        flags += ["--mirror", variables["MIRROR"]]
    return Step("00_get_data.py", flags, "data", f"getting the data into {variables['DATA']}")


def manifest(variables: Variables, name: str, command: datasets.Command) -> Step:
    flags = [*map(str, command), *variables.flags("BUILD_FLAGS"), "--work", str(variables.work)]
    return Step(
        "01_build_captions.py", flags, f"manifests-{name}", f"reading {name}; details are in {variables.work}/logs/"
    )


def domains_manifest(variables: Variables) -> Step:
    if not variables["DOMAINS_ROOT"]:
        raise UserError("STUDY=custom needs DOMAINS_ROOT=<folder>, NATURAL=<domain> and HELD_OUT=<class>,<class>")
    flags = [f"{cli.flag_of(name.lower())}={variables[name]}" for name in DATASET if variables[name]]
    return manifest(variables, "domains", ["domains", f"--root={variables['DOMAINS_ROOT']}", *flags])


def other_manifests(variables: Variables, rows: Sequence[Row]) -> list[Step]:
    return [manifest(variables, name, command) for name, command in datasets.commands_for(variables, rows).items()]


def mixture_flags(row: Row) -> recipes.Flags:
    """Those of a run's flags that name its mixture."""
    flags = recipes.group_words(row.flags, row.run)
    return {name: values for name, values in flags.items() if name in recipes.MIXTURE_FLAGS}


def splits(variables: Variables, fold: int, mixtures: Sequence[str | Path]) -> Step:
    """`mixtures` is the flags of one mixture, or --table and a file of many."""
    flags = [*map(str, mixtures), "--fold", str(fold), *variables.flags("SPLIT_FLAGS"), "--work", str(variables.work)]
    return Step("02_make_splits.py", flags, "splits")


def training(variables: Variables, row: Row) -> Step:
    return Step("03_train.py", [*row.flags, *run_flags(variables)], f"runs-{row.run}", f"training {row.run}", "all")


def scoring(variables: Variables, row: Row) -> Step:
    flags = [str(variables.folder_of(row.run))]
    if variables["IMAGENET"]:
        flags.append("--imagenet")
    flags += variables.flags("EVAL_FLAGS") + run_flags(variables)
    return Step("04_eval.py", flags, f"runs-{row.run}", gpus="one")


def analysis(variables: Variables, row: Row, name: str) -> Step:
    flags = [name, str(variables.folder_of(row.run)), *variables.flags(f"FLAGS.{name}"), *run_flags(variables)]
    # Only the circuits are shared out among a run's GPUs.
    return Step(
        "05_analyze.py", flags, f"runs-{row.run}", f"analysing {row.run}", "all" if name == "circuits" else "one"
    )


def report(variables: Variables, *flags: str) -> Step:
    published = ["--published"] if variables.study == "paper" else []
    return Step("06_report.py", [*flags, *place_flags(variables), *published], "report")

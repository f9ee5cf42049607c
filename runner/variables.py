"""A study's variables: those of the command line, and for the rest, the study's table in study.py."""

import argparse
import functools
import math
import os
import shlex
import tomllib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import common
from clipstudy import cli, naming, splits
from clipstudy.cli import UserError
from clipstudy.files import Json
from clipstudy.plans import setup_named
from runner import stages
from study import STUDIES

CHOICES = {
    "BUDGET": ("", "paper", "natural"),
    "OVERLAP": ("halves", "imagenet-sketch"),
    "WARM": ("yes", "no"),
    "CKA": ("yes", "no"),
    "DEVICE": ("", "cpu", "cuda"),
}
# Many clusters export these for their own purposes. They say where things are, and decide no result.
OFTEN_EXPORTED = ("WORK", "DATA", "MIRROR")

note_once = functools.cache(cli.note)


class Variables:
    """variables["MODEL"] is a variable's text. The methods read a variable as a list, and name it in any error."""

    def __init__(self, given: dict[str, str]) -> None:
        self.given = given
        self.study = given.get("STUDY", "demo")
        if self.study not in STUDIES:
            raise UserError(f'STUDY is one of {", ".join(STUDIES)}, not "{self.study}"')
        self.table = STUDIES[self.study] | {"STUDY": self.study}
        self.work = Path(self["WORK"] or ".")
        self.folds_read: dict[int, common.Domains] = {}

        # A typing mistake in a variable would otherwise give a whole study with the wrong settings.
        self.check_names()
        self.check_environment()
        self.check_values()

    def check_names(self) -> None:
        known = {*self.table, *(f"FLAGS.{analysis}" for analysis in stages.analyze.ANALYSES)}
        for name in self.given.keys() - known:
            if name.startswith("FLAGS."):
                raise UserError(f"{name} names no analysis. The analyses are {', '.join(stages.analyze.ANALYSES)}")
            if not name.startswith("ADDED."):  # those are checked once the dataset's domains are known
                raise UserError(f"{name} is not a variable of a study: docs/make.md lists them")

    def check_environment(self) -> None:
        for name in sorted(self.table.keys() & os.environ.keys() - self.given.keys() - {"VERBOSE"}):
            if os.environ[name] in ("", self[name]):
                continue
            how_to_use = f"To use it, put {name}={shlex.quote(os.environ[name])} after the target"
            if name not in OFTEN_EXPORTED:
                raise UserError(
                    f"{name} is set in the environment, where it is ignored. {how_to_use}, or else unset it"
                )
            note_once(f"{name} is set in the environment, where it is ignored. {how_to_use}")

    def check_values(self) -> None:
        if self["BASE_SOURCE"] and self["BASE"] in ("none", "imagenet-captions"):
            raise UserError("BASE_SOURCE needs a name for the base set: add BASE=<name>")
        for name, choices in CHOICES.items():
            if self[name] not in choices:
                raise UserError(f'{name} is {choices[-2]} or {choices[-1]}, not "{self[name]}"')

    def check_added_domains(self) -> None:
        for name in self.given:
            if name.startswith("ADDED.") and name.removeprefix("ADDED.") not in self.other_domains:
                raise UserError(f"{name} names no test domain. The test domains are {', '.join(self.other_domains)}")

    # ---- Reading a variable ------------------------------------------------------------------------------------------

    def __getitem__(self, name: str) -> str:
        value = self.given.get(name, self.table.get(name, ""))
        text = value(self) if callable(value) else value
        return os.path.expanduser(text) if text.startswith("~/") else text  # some shells leave DATA=~/x unexpanded

    def words(self, name: str) -> list[str]:
        return self[name].replace(",", " ").split()

    def flags(self, name: str) -> list[str]:
        return shell_words(self[name], name)

    def numbers(self, name: str, kind: type, low: float, high: float = math.inf) -> list[Any]:
        """A list of distinct numbers. They are parsed, so that 0.10 and 0.1 name the same run."""
        parse = cli.number(kind, low, high)
        try:
            return list(dict.fromkeys(map(parse, self.words(name))))
        except (ValueError, argparse.ArgumentTypeError) as error:
            raise UserError(f'{name} cannot be "{self[name]}": {error}') from None

    def count(self, name: str) -> int:
        """One whole number, which is at least 1. An empty variable counts as 1."""
        numbers = self.numbers(name, int, 0)
        if len(numbers) > 1:
            raise UserError(f'{name} takes one number, not "{self[name]}"')
        return max([1, *numbers])

    def setups(self, name: str) -> list[str]:
        return [setup_named(word) for word in self.words(name)]

    @property
    def folds(self) -> range:
        count = self.count("FOLDS")
        first = self.numbers("FIRST_FOLD", int, 0, count - 1) or [0]
        return range(first[0], count)

    @functools.cached_property
    def recipes(self) -> dict[str, str]:
        """Each recipe's flags for 03_train.py, by name. The first recipe is the baseline."""
        path = self["RECIPES"]
        if not path:
            return {}
        advice = 'It needs a line for the baseline, then one for each other recipe, such as: fast = "--lr 3e-3"'
        try:
            recipes = dict(dotted_items(tomllib.loads(Path(path).read_text("utf-8-sig"))))
        except ValueError as error:
            raise UserError(
                f"{path} is not TOML in UTF-8 ({error}). {advice}. A name with spaces or symbols needs double quotes"
            ) from None
        if len(recipes) < 2 or not all(name and isinstance(flags, str) for name, flags in recipes.items()):
            raise UserError(f"{path} does not hold recipes. {advice}")
        return recipes

    # ---- The dataset. Until stage 01 has read it, the study's table stands in for it ---------------------------------

    def data(self, fold: int = 0) -> common.Domains | None:
        """The dataset with this fold's class split, or None if it has not been read yet."""
        if fold not in self.folds_read and (self.work / "manifests/domains/manifest.json").exists():
            self.folds_read[fold] = common.Domains(self.work, fold=fold)  # this refuses a fold that cannot be made
        return self.folds_read.get(fold)

    def forget_data(self) -> None:
        """Call this after stage 01, which may have replaced the manifest."""
        self.folds_read.clear()

    def check_folds(self) -> None:
        if not self.data(self.count("FOLDS") - 1) and self.count("FOLDS") > self.count("MOST_FOLDS"):
            raise UserError(f"this dataset's classes allow FOLDS={self['MOST_FOLDS']} at most")

    @property
    def domains(self) -> list[str]:
        data = self.data()
        return data.domains if data else self.words("DOMAINS")

    @property
    def natural(self) -> str:
        data = self.data()
        return data.natural if data else self["NATURAL"]

    @property
    def other_domains(self) -> list[str]:
        return [domain for domain in self.domains if domain != self.natural]

    @property
    def natural_rows(self) -> int:
        data = self.data()
        rows = len(data.rows(self.natural, train=True)) if data else self.numbers("ROWS", int, 0)[0]
        return max(1, rows)  # an empty natural domain is refused later, with its cause

    def can_be_scored(self, domain: str, fold: int) -> bool:
        """Whether the domain has a test image of any class that this fold holds out."""
        data = self.data(fold)
        if data and data.train[data.held_out_rows(domain)].all():
            note_once(
                f"{domain} has no test image of the classes that fold {fold} holds out, so it is not tested there"
            )
            return False
        return True

    @property
    def tests(self) -> list[str]:
        asked = self.domains_in(self["TEST_DOMAINS"]) or self.other_domains
        tests = [domain for domain in asked if any(self.can_be_scored(domain, fold) for fold in self.folds)]
        if asked and not tests:
            raise UserError(f"there is no test image of a held-out class in {', '.join(asked)}: choose other HELD_OUT")
        return tests

    def domains_in(self, text: str) -> list[str]:
        """The test domains that a text names. Names are separated by commas, or by spaces if they contain none."""
        domains = []
        for part in filter(str.strip, text.split(",")):
            try:
                domains.append(naming.resolve(part, self.other_domains, "test domain"))
            except UserError:
                domains += [naming.resolve(word, self.other_domains, "test domain") for word in part.split()]
        return list(dict.fromkeys(domains))

    def spelled(self, domains: Sequence[str]) -> str:
        """The domains as they are spelled in the names of runs, where they contain no comma or space."""
        slugs = naming.domain_slugs(self.domains)
        return ",".join(slugs[domain] for domain in domains)

    # ---- The work folder ---------------------------------------------------------------------------------------------

    def folder_of(self, run: str) -> Path:
        return self.work / "runs" / run

    def has_begun(self, run: str) -> bool:
        """Whether the run has saved anything worth keeping."""
        return splits.has_begun(self.folder_of(run))

    def is_trained(self, run: str) -> bool:
        return (self.folder_of(run) / "model.pt").exists()


def dotted_items(table: Json, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """A TOML table's values by their names as typed. TOML reads `lr-0.01` as the key `01` of a table `lr-0`."""
    for name, value in table.items():
        if isinstance(value, dict):
            yield from dotted_items(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def shell_words(text: str, where: str) -> list[str]:
    """Split flags as a shell would. `where` names their origin, for the error."""
    try:
        return shlex.split(text)
    except ValueError as error:
        raise UserError(f"{where} cannot be split into flags, as a shell would: {error}") from None

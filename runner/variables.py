"""A study's variables: those of the command line, over its table in study.py."""

import argparse
import functools
import math
import os
import shlex
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import common
import results
import study
from clipstudy import (
    cli,
    naming,
)
from clipstudy.cli import UserError

CHOICES = {"BUDGET": ("", "paper", "natural"), "WARM": ("yes", "no"), "CKA": ("yes", "no")}


class Variables:
    """s["MODEL"] is a variable's text. The methods read one as a list, or refuse it by name."""

    def __init__(self, given: dict[str, str]) -> None:
        self.given: dict[str, str] = given
        self.name = given.get("STUDY", "demo")
        if self.name not in study.STUDIES:
            raise UserError(f'STUDY is one of {", ".join(study.STUDIES)}, not "{self.name}"')
        self.table = study.STUDIES[self.name] | {"STUDY": self.name}
        self.work = Path(self["WORK"] or ".")
        # A slip in a variable would give a whole study with other settings than were meant.
        for name in given:
            if name not in self.table and not name.startswith(("ADDED.", "FLAGS.")):
                raise UserError(f"{name} is not a variable of a study: docs/make.md lists them")
        for name in self.table.keys() & os.environ.keys() - given.keys() - {"VERBOSE"}:
            if os.environ[name] not in ("", self[name]):
                raise UserError(
                    f"{name} is set in the environment, where it does nothing. To use it, put "
                    f"{name}={shlex.quote(os.environ[name])} after the target. Otherwise unset it"
                )
        if self["BASE_SOURCE"] and self["BASE"] in ("none", "imagenet-captions"):
            raise UserError("BASE_SOURCE needs a name for the base set: add BASE=<name>")
        for name, choices in CHOICES.items():
            if self[name] not in choices:
                raise UserError(f'{name} is {choices[-2]} or {choices[-1]}, not "{self[name]}"')

    def __getitem__(self, name: str) -> str:
        value = self.given.get(name, self.table.get(name, ""))
        text = value(self) if callable(value) else value
        return os.path.expanduser(text) if text.startswith("~/") else text  # some shells leave DATA=~/x to us

    def words(self, name: str) -> list[str]:
        return self[name].replace(",", " ").split()

    def flags(self, name: str) -> list[str]:
        return split(self[name], name)

    def numbers(self, name: str, kind: type, low: float, high: float = math.inf) -> list[Any]:
        """Read as numbers, so that 0.10 and 0.1 name the same run."""
        try:
            return list(dict.fromkeys(map(cli.number(kind, low, high), self.words(name))))
        except (ValueError, argparse.ArgumentTypeError) as error:
            raise UserError(f'{name} cannot be "{self[name]}": {error}') from None

    def count(self, name: str) -> int:
        """One whole number. Empty, it is 1."""
        first, *others = self.numbers(name, int, 0) or [1]
        if others:
            raise UserError(f'{name} takes one number, not "{self[name]}"')
        return max(1, int(first))

    @property
    def folds(self) -> range:
        (first,) = self.numbers("FIRST_FOLD", int, 0, self.count("FOLDS") - 1)[:1] or [0]
        return range(first, self.count("FOLDS"))

    def setups(self, name: str) -> list[str]:
        return list(map(results.setup_named, self.words(name)))

    def is_trained(self, run: str) -> bool:
        return (self.work / "runs" / run / "model.pt").exists()

    @property
    def here(self) -> list[str]:
        """The flags that tell a stage where things are. The public datasets may have moved since they were read."""
        moved = ["--data-root", self["DATA"]] if self.name in ("paper", "lite") else []
        return ["--work", str(self.work), *moved]

    @property
    def device(self) -> list[str]:
        return ["--device", self["DEVICE"]] if self["DEVICE"] else []

    # The dataset

    @functools.cached_property
    def data(self) -> common.Domains | None:
        """Until there is a manifest, the study's table stands in for it. `forget_data` has it read again."""
        folds = self.count("FOLDS")
        if (self.work / "manifests/domains/manifest.json").exists():
            return common.Domains(self.work, fold=folds - 1)  # which refuses a fold that cannot be made
        if folds > self.count("MOST_FOLDS"):
            raise UserError(f"this dataset's classes allow FOLDS={self['MOST_FOLDS']} at most")
        return None

    def forget_data(self) -> None:
        vars(self).pop("data", None)

    @property
    def domains(self) -> list[str]:
        return self.data.domains if self.data else self.words("DOMAINS")

    @property
    def natural(self) -> str:
        return self.data.natural if self.data else self["NATURAL"]

    @property
    def other_domains(self) -> list[str]:
        return [domain for domain in self.domains if domain != self.natural]

    @property
    def natural_rows(self) -> int:
        return len(self.data.rows(self.natural, train=True)) if self.data else self.numbers("ROWS", int, 0)[0]

    def domains_in(self, text: str) -> list[str]:
        """Names are separated by commas, or by spaces where they have none of their own. Not the natural domain."""
        found = []
        for part in filter(str.strip, text.split(",")):
            try:
                found.append(naming.resolve(part, self.other_domains, "test domain"))
            except UserError:
                found += [naming.resolve(word, self.other_domains, "test domain") for word in part.split()]
        return list(dict.fromkeys(found))

    def spelled(self, domains: Sequence[str]) -> str:
        """As in the names of runs, where they have no comma or space."""
        slugs = naming.domain_slugs(self.domains)
        return ",".join(slugs[domain] for domain in domains)

    @property
    def tests(self) -> list[str]:
        return self.domains_in(self["TEST_DOMAINS"]) or self.other_domains

    @functools.cached_property
    def recipes(self) -> dict[str, str]:
        """Name -> flags for 03_train.py. The first is the baseline."""
        if not self["RECIPES"]:
            return {}
        advice = 'It needs a line for the baseline, then one for each other recipe, such as: fast = "--lr 3e-3"'
        try:
            table = tomllib.loads(Path(self["RECIPES"]).read_text("utf-8-sig"))
        except ValueError as error:
            raise UserError(f"{self['RECIPES']} is not TOML in UTF-8 ({error}). {advice}") from None
        if len(table) < 2 or not all(name and isinstance(text, str) for name, text in table.items()):
            raise UserError(f"{self['RECIPES']} does not hold recipes. {advice}")
        return table


def split(text: str, where: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise UserError(f"{where} is not shell text: {error}") from None

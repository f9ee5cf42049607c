"""All that the runner asks of the numbered scripts, other than running them.

To replace a stage with your own, give it the functions below. The runner uses nothing else from a script.
"""

import argparse
import contextlib
import importlib
import io
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Protocol

from clipstudy.cli import UserError
from clipstudy.files import Json


class Stage(Protocol):
    """What stages 03, 04 and 05 all have."""

    def parse_args(self, argv: list[str]) -> argparse.Namespace:
        """Parse a command line."""

    def is_done(self, args: argparse.Namespace) -> bool:
        """Whether this command would change nothing. It raises a UserError if the stage would refuse its folder."""


class Training(Stage, Protocol):
    def planned_settings(self, args: argparse.Namespace) -> Json:
        """The settings that this command would train with. Those that are left to the hardware are None."""

    def implied(self) -> Json:
        """The default of each setting (`args`) and mixture option (`mixture`), for runs that do not record it."""

    def accept(self, folder: Path) -> bool:
        """Record that today's code counts as the code that trained this run. Returns whether the two differed."""


class Analysis(Stage, Protocol):
    ANALYSES: Collection[str]

    def applies_to(self, analysis: str, settings: Json) -> bool:
        """Whether a run with these training settings can have this analysis."""


train: Training = importlib.import_module("03_train")
evaluate: Stage = importlib.import_module("04_eval")
analyze: Analysis = importlib.import_module("05_analyze")


def parse(stage: Stage, flags: Sequence[str]) -> argparse.Namespace:
    """Parse flags as the stage would, so that a mistyped flag stops the study before anything is trained."""
    try:
        with contextlib.redirect_stderr(io.StringIO()) as message:
            return stage.parse_args(list(flags))
    except SystemExit as stop:
        if not stop.code:  # --help has printed its text
            raise
        last_line = message.getvalue().splitlines()[-1]
        raise UserError(last_line.partition("error: ")[2]) from None

"""The command line: the error that users see, messages, progress bars and argument types."""

from __future__ import annotations

import argparse
import importlib.util
import math
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


class UserError(Exception):
    """A fault the user can mend: shown as one message, with no traceback."""


def listing(items: Sequence[str], limit: int = 20) -> str:
    more = [f"... and {len(items) - limit} more"] if len(items) > limit else []
    return "".join(f"\n  {item}" for item in [*items[:limit], *more])


def is_leader() -> bool:
    """Under torchrun, only the first process prints messages."""
    return int(os.environ.get("WORLD_SIZE", 1)) == 1 or int(os.environ.get("RANK", 0)) == 0


def say(message: str) -> None:
    if is_leader():
        tqdm.write(message)
        sys.stdout.flush()


def note(message: str) -> None:
    """Make shows these lines and the warnings, and keeps the rest for the log."""
    say(f"note: {message}")


def warn(message: str) -> None:
    if is_leader():
        tqdm.write(f"warning: {message}", file=sys.stderr)


def progress(items: Iterable[Any] | None, description: str, **options: Any) -> tqdm[Any]:
    interval = 0.5 if sys.stderr.isatty() else 30  # keep log files short
    options = {"leave": False, "delay": 2} | options
    return tqdm(items, desc=description, disable=not is_leader(), mininterval=interval, maxinterval=60, **options)


def require_package(name: str, remedy: str = "") -> None:
    if not importlib.util.find_spec(name):
        raise UserError(f"this needs {name}, which is an extra: pip install {remedy or name}")


def new_parser(doc: str | None, **options: Any) -> argparse.ArgumentParser:
    formatter = argparse.RawDescriptionHelpFormatter
    return argparse.ArgumentParser(description=doc, formatter_class=formatter, allow_abbrev=False, **options)


def add_work_args(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--work", type=Path, default=Path("work"), help="the study's folder (default: work)")
    parser.add_argument("--data-root", type=Path, help="where the datasets are now, if they moved since stage 01")


def number(kind: type, low: float, high: float = math.inf) -> Callable[[str], Any]:
    """An argparse type for a finite number in [low, high]."""

    def parse(text: str) -> Any:
        value = kind(text)
        if not (low <= value <= high and math.isfinite(value)):
            bounds = f"at least {low}" if high == math.inf else f"between {low} and {high}"
            raise argparse.ArgumentTypeError(f"must be {bounds}, not {text}")
        return value

    parse.__name__ = kind.__name__
    return parse


COUNT, WHOLE, POSITIVE = number(int, 1), number(int, 0), number(float, 0)


def yes_or_no(text: str) -> bool:
    """An argparse type. bool itself would take "no" as true."""
    if text.lower() not in ("yes", "true", "no", "false"):
        raise argparse.ArgumentTypeError(f"a switch is yes or no, not {text.lower()!r}")
    return text.lower() in ("yes", "true")

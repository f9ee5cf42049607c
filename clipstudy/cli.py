"""The command line: the error that users see, messages, progress bars and argument types."""

from __future__ import annotations

import argparse
import importlib.util
import math
import os
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

QUIET_SECONDS = 2  # work that ends sooner than this shows no progress


class UserError(Exception):
    """A problem that the user can fix. It is shown as one message, with no traceback."""


def flag_of(name: str) -> str:
    """Return the flag of a setting: `batch_size` gives `--batch-size`."""
    return "--" + name.replace("_", "-")


def counted(count: int, singular: str, plural: str = "") -> str:
    """Write a number with its noun, as in "1 image" and "1,200 images". Give `plural` if an added s is wrong."""
    noun = singular if count == 1 else plural or f"{singular}s"
    return f"{count:,} {noun}"


def listed(items: Iterable[str], most: int = 5) -> str:
    """Name the first few different items on one line, as in "a, b, c and 4 more"."""
    distinct = list(dict.fromkeys(items))
    text = ", ".join(distinct[:most])
    if len(distinct) > most:
        text += f" and {len(distinct) - most:,} more"
    return text


def listing(items: Sequence[str], limit: int = 20) -> str:
    """Put each item on an indented line of its own, up to about a screenful."""
    lines = list(items[:limit])
    if len(items) > limit:
        lines.append(f"... and {len(items) - limit} more")
    return "".join(f"\n  {line}" for line in lines)


def is_leader() -> bool:
    """Say whether this process prints messages. Under torchrun, only the first process does."""
    return int(os.environ.get("WORLD_SIZE", 1)) == 1 or int(os.environ.get("RANK", 0)) == 0


def say(message: str) -> None:
    """Print a message without breaking a progress bar. Under Make, it goes only to the log."""
    if is_leader():
        tqdm.write(message)
        sys.stdout.flush()


def note(message: str) -> None:
    """Print a message that the user should also see under Make."""
    say(f"note: {message}")


def warn(message: str) -> None:
    """Print a warning to standard error. Make shows it too."""
    if is_leader():
        tqdm.write(f"warning: {message}", file=sys.stderr)


class ProgressLines(tqdm):  # type: ignore[type-arg]  # tqdm is generic only in its type stubs
    """A progress bar that writes each update as a whole line, for the runner to read and show.

    Example: `progress: icons: 37% 35.1M/95.0M [00:12<00:20, 2.93MB/s]`.
    """

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        print(f"progress: {self}", file=sys.stderr, flush=True)

    def refresh(self, nolock: bool = False, lock_args: Any = None) -> None:
        """Write a line only when `update` asks. tqdm also refreshes after each message, with `nolock` set."""
        if not nolock and not self.disable:
            self.display()

    def clear(self, nolock: bool = False) -> None:
        """Do nothing, because a finished line cannot be taken back."""

    def close(self) -> None:
        self.disable = True


def progress(items: Iterable[Any] | None, description: str, **options: Any) -> tqdm[Any]:
    """Show the progress of a loop over `items`, or of calls to `update`. The options are tqdm's.

    The runner sets CLIPSTUDY_PROGRESS=1, and then gets plain lines in place of a bar.
    """
    defaults: dict[str, Any] = {"desc": description, "disable": not is_leader(), "leave": False, "delay": QUIET_SECONDS}
    options = defaults | options
    if os.environ.get("CLIPSTUDY_PROGRESS") == "1":
        # The time is checked at each item (miniters), so that tqdm's monitor thread never has to write a line.
        options |= {"delay": QUIET_SECONDS, "mininterval": 0.5, "miniters": 1}
        if options.get("total") or hasattr(items, "__len__"):
            options["bar_format"] = (
                "{desc}: {percentage:.0f}% {n_fmt}/{total_fmt} [{elapsed}<{remaining}, {rate_fmt}{postfix}]"
            )
        return ProgressLines(items, **options)
    interval = 0.5 if sys.stderr.isatty() else 30  # keep log files short
    return tqdm(items, mininterval=interval, maxinterval=60, **options)


def require_package(name: str, remedy: str = "") -> None:
    """Stop with the command that installs an optional package, if that package is missing."""
    if not importlib.util.find_spec(name):
        raise UserError(f"this needs the optional package {name}: pip install {remedy or name}")


class Parser(argparse.ArgumentParser):
    """A parser that takes a word such as -90% as a value and not as a flag, as argparse does from Python 3.14."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self._negative_number_matcher = re.compile(r"-\.?\d")


def new_parser(doc: str | None, **options: Any) -> argparse.ArgumentParser:
    """Make a parser whose help starts with the script's docstring, and which takes no shortened flags."""
    formatter = argparse.RawDescriptionHelpFormatter
    return Parser(description=doc, formatter_class=formatter, allow_abbrev=False, **options)


def add_work_args(parser: argparse.ArgumentParser) -> None:
    """Add the two flags that say where a study and its datasets are."""
    parser.add_argument("--work", type=Path, default=Path("work"), help="the study's folder (default: work)")
    parser.add_argument("--data-root", type=Path, help="where the datasets are now, if they moved since stage 01")


def number(kind: type, low: float, high: float = math.inf) -> Callable[[str], Any]:
    """Make an argparse type for a finite number from `low` to `high`, both included."""

    def parse(text: str) -> Any:
        value = kind(text)
        if not (low <= value <= high and math.isfinite(value)):
            bounds = f"at least {low}" if high == math.inf else f"between {low} and {high}"
            raise argparse.ArgumentTypeError(f"must be {bounds}, not {text}")
        return value

    parse.__name__ = kind.__name__  # argparse uses the name in "invalid int value"
    return parse


COUNT = number(int, 1)
WHOLE = number(int, 0)
POSITIVE = number(float, 0)


def yes_or_no(text: str) -> bool:
    """Read a switch, as an argparse type. `bool` itself would read "no" as true."""
    answer = text.lower()
    if answer not in ("yes", "true", "no", "false"):
        raise argparse.ArgumentTypeError(f"a switch is yes or no, not {answer!r}")
    return answer in ("yes", "true")

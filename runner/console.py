"""What the user sees of the stages' output. All of it goes to WORK/logs, and only the important lines are shown."""

import collections
import re
import shutil
import sys
import time
from pathlib import Path

BAR_WIDTH = 20
SECONDS_BETWEEN_LOGGED_BARS = 30  # when our own output goes to a file


class Console:
    """The terminal. Its last line may be a progress bar, which the next line replaces."""

    def __init__(self) -> None:
        self.warnings_shown: set[str] = set()
        self.has_bar = False
        self.bar_logged_at = -float("inf")

    def clear_bar(self) -> None:
        if self.has_bar:
            print("\r\033[K", end="", file=sys.stderr, flush=True)
            self.has_bar = False

    def say(self, text: str, is_error: bool = False) -> None:
        self.clear_bar()
        print(text, file=sys.stderr if is_error else sys.stdout, flush=True)

    def warn_once(self, text: str) -> None:
        """Many runs may give the same warning."""
        if text not in self.warnings_shown:
            self.warnings_shown.add(text)
            self.say(text, is_error=True)

    def show_progress(self, text: str) -> None:
        """Draw a line such as `icons: 37% 35.1M/95.0M [00:12<00:20]` as a bar."""

        def as_bar(percent: re.Match[str]) -> str:
            filled = "#" * (int(percent[1]) * BAR_WIDTH // 100)
            return f"{percent[0]}|{filled:<{BAR_WIDTH}}| "

        text = re.sub(r"(?<=: )(\d+)% ", as_bar, text, count=1)
        if sys.stderr.isatty():
            self.clear_bar()
            width = shutil.get_terminal_size().columns - 1
            print(text[-width:], end="", file=sys.stderr, flush=True)  # a long run's name loses its start
            self.has_bar = True
        elif time.monotonic() - self.bar_logged_at > SECONDS_BETWEEN_LOGGED_BARS:
            self.bar_logged_at = time.monotonic()
            self.say(text, is_error=True)


class LogReader:
    """Follows a log while a stage writes it."""

    def __init__(self, path: Path, console: Console, show_everything: bool) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        self.path = path
        self.position = path.stat().st_size  # earlier commands wrote what comes before
        self.console = console
        self.show_everything = show_everything
        self.unshown: collections.deque[str] = collections.deque(maxlen=40)  # the last lines, for a failure

    def new_lines(self, has_ended: bool) -> list[str]:
        with open(self.path, "rb") as log:
            log.seek(self.position)
            data = log.read()
        if not has_ended:  # its last line may be only half written
            data = data[: data.rfind(b"\n") + 1]
        self.position += len(data)
        return data.decode(errors="replace").splitlines()

    def show_new_lines(self, has_ended: bool) -> None:
        for line in self.new_lines(has_ended):
            if line.startswith("$ "):  # the next stage begins
                self.unshown.clear()
            elif line.startswith(("warning: ", "note: ")):
                self.console.warn_once(line)
            elif line.startswith("progress: "):
                self.console.show_progress(line.removeprefix("progress: "))
            elif self.show_everything or line.startswith("scored "):
                self.console.say(line)
            elif line.strip():
                self.unshown.append(line)

    def show_failure(self, script: str) -> None:
        """Show the stage's error message, or its last lines if it has none."""
        lines = list(self.unshown)
        first_error = next((i for i, line in enumerate(lines) if line.startswith("error: ")), 0)
        for line in [*lines[first_error:], f"{script} failed. Its whole output is in {self.path}"]:
            self.console.say(line, is_error=True)

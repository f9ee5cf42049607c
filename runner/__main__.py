"""`python -m runner make TARGET VARIABLE=VALUE ...`, which is how the Makefile starts a study."""

import os
import sys

from runner import child
from runner.imports import import_for_good

TARGETS_WITHOUT_STAGES = {"plan", "jobs", "script", "accept", "prune"}


def main() -> None:
    words = sys.argv[1:]
    started_by_make = words[:1] == ["make"]
    make_process = os.getppid() if started_by_make else None
    if not TARGETS_WITHOUT_STAGES & set(words):
        child.start_server()  # first, so that it imports torch while this process does

    targets = import_for_good("runner.targets")
    targets.main(words[1:] if started_by_make else words, make_process)


if __name__ == "__main__":
    main()

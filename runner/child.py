"""A stage's own process. On Linux it is forked from a server that has imported torch, which spares seconds a step.

The server holds the libraries and nothing of ours, so each stage reads its script and common.py from disk, as
`python` would, and no run can affect another.
"""

import multiprocessing
import multiprocessing.forkserver
import os
import runpy
import signal
import subprocess
import sys
import threading
from pathlib import Path
from unittest import mock

CAN_FORK = sys.platform == "linux"  # elsewhere, the system's libraries do not survive a fork


def start_server() -> None:
    """With one thread, as a pool of threads does not survive a fork. Each stage then sets its own number."""
    if CAN_FORK:
        multiprocessing.forkserver.set_forkserver_preload(["torch", "torchvision", "open_clip"])
        with mock.patch.dict(os.environ, OMP_NUM_THREADS="1"):
            multiprocessing.forkserver.ensure_running()


def end_with_the_runner() -> None:
    """However the runner ends. A trainer takes the signal as a request to save and stop."""
    runner = multiprocessing.parent_process()
    assert runner
    runner.join()
    os.kill(os.getpid(), signal.SIGTERM)


def run(command: list[str], launcher: str, environment: dict[str, str], log: Path) -> None:
    """`command` is a script and its flags. `launcher` is shell text that starts it; with none, it runs right here."""
    os.environ.clear()
    os.environ.update(environment)
    with open(log, "ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    threading.Thread(target=end_with_the_runner, daemon=True).start()
    if launcher:
        with subprocess.Popen(["sh", "-c", f'exec env {launcher} "$@"', "sh", *command]) as launched:
            signal.signal(signal.SIGTERM, lambda *_: launched.terminate())
            signal.signal(signal.SIGINT, signal.SIG_IGN)  # the terminal sends it to the stage too
        sys.exit(launched.returncode)

    import torch

    torch.set_num_threads(int(environment["OMP_NUM_THREADS"]))
    multiprocessing.set_start_method("fork", force=True)  # or its loaders would start cold
    sys.argv = command
    runpy.run_path(command[0], run_name="__main__")

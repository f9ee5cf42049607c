"""The process in which a run's stages run, one after another.

Importing torch takes longer than training a tiny model. So on Linux this process is forked from a server that has
already imported it. Each child still reads the scripts and common.py from disk, as `python` would, and no run can
affect another.
"""

import gc
import multiprocessing
import multiprocessing.connection
import multiprocessing.forkserver
import os
import runpy
import shlex
import signal
import subprocess
import sys
import threading
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, NamedTuple

from clipstudy import files

CAN_FORK = sys.platform == "linux"  # on a Mac, the system's libraries do not survive a fork


class Job(NamedTuple):
    commands: list[list[str]]  # each is a script and its flags
    launcher: str  # shell text that starts a script, such as `srun python`. If empty, scripts run in the child itself
    environment: dict[str, str]
    log: Path


def start_server() -> None:
    """Start the server that children are forked from."""
    if not CAN_FORK:
        return
    multiprocessing.forkserver.set_forkserver_preload(["runner.warm_up"])
    # A pool of threads does not survive a fork, so the server has one thread. Each child then sets its own number.
    threads = os.environ.get("OMP_NUM_THREADS")
    os.environ["OMP_NUM_THREADS"] = "1"
    multiprocessing.forkserver.ensure_running()
    if threads is None:
        del os.environ["OMP_NUM_THREADS"]
    else:
        os.environ["OMP_NUM_THREADS"] = threads


def start(job: Job) -> tuple[BaseProcess, Any]:
    """Start a child. Returns it, and a shared counter whose `value` is the number of commands that have succeeded."""
    context: Any = multiprocessing.get_context("forkserver" if CAN_FORK and not job.launcher else "spawn")
    succeeded = context.RawValue("i", 0)
    process = context.Process(target=run_job, args=(job, succeeded))
    process.start()
    return process, succeeded


def wait_for_any(processes: list[BaseProcess]) -> None:
    """Wait until one of the children ends, but only for a moment, so that their output can be shown."""
    multiprocessing.connection.wait([process.sentinel for process in processes], timeout=0.5)


def end_with_the_runner() -> None:
    """Wait until the runner has ended, in whatever way, and then stop this process. A trainer saves first."""
    runner = multiprocessing.parent_process()
    assert runner
    runner.join()
    os.kill(os.getpid(), signal.SIGTERM)


def run_launched(launcher: str, command: list[str]) -> None:
    with subprocess.Popen(["sh", "-c", f'exec env {launcher} "$@"', "sh", *command]) as launched:
        signal.signal(signal.SIGTERM, lambda *_: launched.terminate())
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the terminal sends Ctrl-C to the stage itself
    if launched.returncode:
        sys.exit(launched.returncode)


def run_here(command: list[str]) -> None:
    import torch

    torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
    if CAN_FORK:
        multiprocessing.set_start_method("fork", force=True)  # or the stage's loaders would import torch again
    sys.argv = command
    try:
        runpy.run_path(command[0], run_name="__main__")
    except SystemExit as stop:
        if stop.code:  # a script may also succeed with sys.exit(0)
            raise
    if torch.cuda.is_initialized():
        gc.collect()  # so that the next stage does not find this one's model still on the GPU


def state_of_code(script: str) -> dict[Path, tuple[int, int]]:
    """Give the size and the time of each file of Python beside a script, and in the library."""
    paths = [*Path(script).parent.glob("*.py"), *Path(files.__file__).parent.glob("*.py")]
    return {path: files.file_state(path) for path in paths}


def run_job(job: Job, succeeded: Any) -> None:
    """Run the job's commands in order. A stage that fails ends the process."""
    os.environ.clear()
    os.environ.update(job.environment)
    with open(job.log, "ab") as log:
        os.dup2(log.fileno(), sys.stdout.fileno())
        os.dup2(log.fileno(), sys.stderr.fileno())
    threading.Thread(target=end_with_the_runner, daemon=True).start()

    code_at_start = state_of_code(job.commands[0][0])
    for command in job.commands:
        print(f"\n$ {job.launcher or shlex.quote(sys.executable)} {shlex.join(command)}", flush=True)
        if job.launcher:
            run_launched(job.launcher, command)
        else:
            run_here(command)
        succeeded.value += 1

        # A file that was edited during training is already imported here. The next stage would run its old code, but
        # record the digest of the new code. So this process ends, and the scheduler starts another for the rest.
        if state_of_code(command[0]) != code_at_start:
            return

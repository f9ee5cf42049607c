"""Sharing the machine among a study's steps: how many at a time, on which GPUs, and what the user sees of them."""

import collections
import itertools
import multiprocessing
import multiprocessing.connection
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from typing import IO, Any, NamedTuple

from clipstudy import (
    hardware,
)
from clipstudy.sequences import chunks
from results import Row
from runner import SCRIPTS, child
from runner.variables import Variables

# They gain little from threads, and leave most of a GPU idle.
SMALL_MODELS = ("Conv-tiny", "RN-tiny", "ViT-tiny", "Swin-micro")
SMALL_RUN_BYTES = 1.5e9
SMALL_RUNS_A_GPU = 4


class Step(NamedTuple):
    script: str
    flags: Sequence[Any]
    log: str  # its name, under WORK/logs
    title: str = ""  # shown as it starts
    gpus: str = ""  # "all" of a run's, or "one"


class Running(NamedTuple):
    step: Step
    rest: Sequence[Step]  # of its chain
    process: Any
    output: IO[str]
    tail: collections.deque[str]


def visible_gpus() -> list[str]:
    """As CUDA_VISIBLE_DEVICES names them. torch is not asked, as that could take hold of one."""
    if not shutil.which("nvidia-smi"):
        return []
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        names = os.environ["CUDA_VISIBLE_DEVICES"].replace(",", " ").split()
        return list(itertools.takewhile(lambda name: name != "-1", names))  # as CUDA reads it
    return re.findall(r"^GPU (\d+)", nvidia_smi("-L"), re.MULTILINE)


def nvidia_smi(*flags: str) -> str:
    return subprocess.run(["nvidia-smi", *flags], capture_output=True, text=True, check=False).stdout


class Machine:
    """Runs chains of steps. The steps of a chain go in order, and chains go side by side."""

    make: int | None = None  # the process of the Make that started us. If it is killed, the study stops

    def __init__(self, s: Variables, rows: Sequence[Row] = ()) -> None:
        self.s, self.shown, self.processes = s, set[str](), s.count("GPUS")
        gpus = [] if s["LAUNCH"] or s["DEVICE"] == "cpu" else visible_gpus()  # a launcher chooses its own
        self.groups = [",".join(own) for own in chunks(gpus, self.processes) if len(own) == self.processes]
        small = all(row.settings["model"] in SMALL_MODELS and "timm/" not in row.settings["init"] for row in rows)

        # By default, as many runs at a time as fill the machine. A large model fills a CPU, or its GPUs, by itself.
        fills = not (s["JOBS"] or s["LAUNCH"])
        self.jobs = max(1, len(self.groups)) if fills else s.count("JOBS")
        if fills and small and self.processes == 1:
            most = min(hardware.cores(), int(0.8 * hardware.host_memory() / SMALL_RUN_BYTES))
            exclusive = self.groups and "Exclusive" in nvidia_smi("--query-gpu=compute_mode", "--format=csv")
            self.jobs = max(1, min(most, len(self.groups) * (1 if exclusive else SMALL_RUNS_A_GPU) or most))

        # Threads change the rounding. So small runs have one, however many share the machine, unless JOBS is given.
        self.threads = None  # torch's own choice
        if rows and small and (fills or s.name == "demo"):
            self.threads = 1
        elif rows and self.jobs > 1 and not s["LAUNCH"]:
            self.threads = max(1, hardware.cores() // self.jobs)

    def python(self, step: Step) -> list[str]:
        torchrun = ["-m", "torch.distributed.run", "--standalone", "--nproc_per_node", str(self.processes)]
        return [sys.executable, *(torchrun if step.gpus == "all" and self.processes > 1 else ())]

    def start(self, chain: Sequence[Step], place: int) -> Running:
        step, s = chain[0], self.s
        prefix = {"all": s["LAUNCH"], "one": s["LAUNCH_ONE"]}.get(step.gpus, "")
        launcher = f"{prefix} {shlex.join(self.python(step))}".strip()
        warm = child.CAN_FORK and s["WARM"] == "yes" and launcher == shlex.quote(sys.executable)
        environment = dict(os.environ)
        if self.threads or warm:
            environment["OMP_NUM_THREADS"] = str(self.threads or hardware.threads())
        if step.gpus and self.jobs > 1 and not prefix:
            environment["CLIPSTUDY_JOBS"] = str(self.jobs)
            if self.groups:
                environment["CUDA_VISIBLE_DEVICES"] = self.groups[place % len(self.groups)]

        command, log = [str(SCRIPTS / step.script), *map(str, step.flags)], s.work / "logs" / f"{step.log}.log"
        log.parent.mkdir(parents=True, exist_ok=True)
        output = open(log, "a+", errors="replace")  # noqa: SIM115 - until the step ends
        print(f"\n$ {launcher} {shlex.join(command)}", file=output, flush=True)
        if step.title:
            print(step.title, flush=True)
        context: Any = multiprocessing.get_context("forkserver" if warm else "spawn")
        process = context.Process(target=child.run, args=(command, "" if warm else launcher, environment, log))
        process.start()
        return Running(step, chain[1:], process, output, collections.deque(maxlen=40))

    def show_output(self, job: Running) -> None:
        """Warnings and notes come once, however many runs say the same. Scores and the report are the answer."""
        for line in job.output.readlines():
            if line.startswith(("warning: ", "note: ")) and line not in self.shown:
                self.shown.add(line)
                print(line, end="", file=sys.stderr, flush=True)
            elif self.s["VERBOSE"] or job.step.script == "06_report.py" or line.startswith("scored "):
                print(line, end="", flush=True)
            elif line.strip():
                job.tail.append(line)

    def succeeded(self, job: Running) -> bool:
        job.output.close()
        if job.process.exitcode:
            errors = [i for i, line in enumerate(job.tail) if line.startswith("error: ")]
            tail = list(job.tail)[errors[0] if errors else 0 :]
            print(*tail, f"{job.step.script} failed. Its whole output is in {job.output.name}", sep="", file=sys.stderr)
        return not job.process.exitcode

    def run(self, *chains: Sequence[Step]) -> bool:
        """True if all went well. A failed analysis stops nothing; after any other failure no new chain starts."""
        waiting, running = collections.deque(filter(None, chains)), dict[int, Running]()
        began, total, all_well = time.monotonic(), len(waiting), True
        try:
            while waiting or running:
                for place in range(self.jobs):
                    if waiting and place not in running:
                        running[place] = self.start(waiting.popleft(), place)
                multiprocessing.connection.wait([job.process.sentinel for job in running.values()], timeout=0.5)
                if self.make not in (None, os.getppid()):
                    raise KeyboardInterrupt
                for place, job in list(running.items()):
                    ended = not job.process.is_alive()
                    self.show_output(job)
                    if not ended:
                        continue
                    del running[place]
                    well = self.succeeded(job)
                    all_well &= well
                    if not well and job.step.script != "05_analyze.py":
                        waiting.clear()
                    elif job.rest:
                        running[place] = self.start(job.rest, place)
                    elif waiting and total > 1:
                        to_do = len(waiting) + len(running) / 2  # the running ones count as half done
                        minutes = (time.monotonic() - began) / 60 * to_do / (total - to_do)
                        print(f"{len(waiting) + len(running)} runs to go, in about {minutes:,.0f} min", flush=True)
        finally:  # a trainer saves, and then stops
            for job in running.values():
                job.process.terminate()
            for job in running.values():
                job.process.join()
        return all_well

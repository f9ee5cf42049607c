"""Sharing the machine among a study's runs: how many go at a time, with how many threads, and on which GPUs."""

import itertools
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence

from clipstudy import hardware
from clipstudy.plans import Row
from clipstudy.sequences import chunks
from runner.steps import Step
from runner.variables import Variables

# These models gain little from threads, and leave most of a GPU idle. So several of their runs go side by side.
SMALL_MODELS = ("Conv-tiny", "Conv-tiny-v2", "RN-tiny", "ViT-tiny", "Swin-micro")
SMALL_RUN_BYTES = 1.5e9
SMALL_RUNS_PER_GPU = 4


def nvidia_smi(*flags: str) -> str:
    return subprocess.run(["nvidia-smi", *flags], capture_output=True, text=True, check=False).stdout


def visible_gpus() -> list[str]:
    """The GPUs, as CUDA_VISIBLE_DEVICES names them. Asking torch would make this process take hold of one."""
    if not shutil.which("nvidia-smi"):
        return []
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        names = os.environ["CUDA_VISIBLE_DEVICES"].replace(",", " ").split()
        return list(itertools.takewhile(lambda name: name != "-1", names))  # CUDA ignores all that follow a -1
    return re.findall(r"^GPU (\d+)", nvidia_smi("-L"), re.MULTILINE)


def is_small(row: Row) -> bool:
    return row.settings["model"] in SMALL_MODELS and "timm/" not in row.settings["init"]


class Machine:
    """The machine has `jobs` slots, and each slot works on one run at a time."""

    def __init__(self, variables: Variables, rows: Sequence[Row] = ()) -> None:
        self.variables = variables
        self.processes = variables.count("GPUS")  # of one run

        # A launcher such as srun chooses the GPUs itself.
        gpus = [] if variables["LAUNCH"] or variables["DEVICE"] == "cpu" else visible_gpus()
        self.gpu_groups = [",".join(group) for group in chunks(gpus, self.processes) if len(group) == self.processes]

        all_small = all(map(is_small, rows))
        fills_the_machine = not (variables["JOBS"] or variables["LAUNCH"])
        if not fills_the_machine:
            self.jobs = variables.count("JOBS")
        elif all_small and self.processes == 1:
            self.jobs = self.small_runs_that_fit()
        else:  # a large model fills the CPU, or its GPUs, by itself
            self.jobs = max(1, len(self.gpu_groups))

        # The number of threads changes the rounding. With one thread, small runs give the same weights on any number
        # of cores. None leaves the choice to torch.
        self.threads = None
        if rows and all_small and (fills_the_machine or variables.study == "demo"):
            self.threads = 1
        elif rows and self.jobs > 1 and not variables["LAUNCH"]:
            self.threads = max(1, hardware.cores() // self.jobs)

    def small_runs_that_fit(self) -> int:
        runs = min(hardware.cores(), int(0.8 * hardware.host_memory() / SMALL_RUN_BYTES))
        if self.gpu_groups:
            exclusive = "Exclusive" in nvidia_smi("--query-gpu=compute_mode", "--format=csv")
            runs = min(runs, len(self.gpu_groups) * (1 if exclusive else SMALL_RUNS_PER_GPU))
        return max(1, runs)

    def python(self, step: Step) -> list[str]:
        """The command that starts a step's script: python, or torchrun for several GPUs."""
        if step.gpus == "all" and self.processes > 1:
            torchrun = ["-m", "torch.distributed.run", "--standalone", "--nproc_per_node", str(self.processes)]
            return [sys.executable, *torchrun]
        return [sys.executable]

    def prefix(self, step: Step) -> str:
        """The user's shell text that goes before that command, such as srun."""
        return {"all": self.variables["LAUNCH"], "one": self.variables["LAUNCH_ONE"], "none": ""}[step.gpus]

    def launcher(self, step: Step) -> str:
        """Shell text that starts a step's script. It is empty if the script can run in the child itself."""
        python = self.python(step)
        if self.variables["WARM"] == "yes" and not self.prefix(step) and python == [sys.executable]:
            return ""
        return f"{self.prefix(step)} {shlex.join(python)}".strip()

    def environment(self, step: Step, slot: int) -> dict[str, str]:
        environment = dict(os.environ, CLIPSTUDY_PROGRESS="1")
        if self.threads or not self.launcher(step):
            environment["OMP_NUM_THREADS"] = str(self.threads or hardware.threads())
        if step.gpus != "none" and self.jobs > 1 and not self.prefix(step):
            # The slots take the groups of GPUs in turn. A run plans its memory for its share of the host and the card.
            groups = max(1, len(self.gpu_groups))
            environment["CLIPSTUDY_JOBS"] = str(self.jobs)
            environment["CLIPSTUDY_RUNS_PER_GPU"] = str(len(range(slot % groups, self.jobs, groups)))
            if self.gpu_groups:
                environment["CUDA_VISIBLE_DEVICES"] = self.gpu_groups[slot % groups]
        return environment

"""What this machine offers: cores, memory and GPUs, within the limits of a container or a SLURM job."""

from __future__ import annotations

import contextlib
import math
import os
import shutil
import subprocess
from pathlib import Path
from typing import Any

import torch

from clipstudy import (
    cli,
)
from clipstudy.cli import UserError

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
CGROUP = Path("/sys/fs/cgroup")


def sharers() -> int:
    """The processes that share this machine: torchrun's, in each of the runs that Make has going."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1)) * int(os.environ.get("CLIPSTUDY_JOBS", 1))


def container_limit(name: str) -> float:
    """cpu.max in cores, or memory.max in bytes. The system's own counts are those of the whole host."""
    try:
        limit, *period = (CGROUP / name).read_text().split()
        return int(limit) / int(period[0]) if period else int(limit)
    except (OSError, ValueError):  # there is no container, or it has no limit
        return math.inf


def slurm_limit(name: str) -> float:
    """What the job was given on this node. Zero means all of it, and job scripts often empty these."""
    return float(os.environ.get(f"SLURM_{name}") or 0) or math.inf


def host_memory() -> float:
    shares = [slurm_limit(f"MEM_PER_{unit}") * slurm_limit(f"{unit}S_ON_NODE") for unit in ("CPU", "GPU")]
    megabytes = min(slurm_limit("MEM_PER_NODE"), *shares)
    whole = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min(whole, container_limit("memory.max"), megabytes * 2**20)


def cores() -> int:
    """CPU cores that this process may count on."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, math.ceil(min(allowed, container_limit("cpu.max"), slurm_limit("CPUS_ON_NODE"))) // sharers())


def threads() -> int:
    """torch's own choice knows nothing of a container's or a job's limits."""
    return torch.get_num_threads() if "OMP_NUM_THREADS" in os.environ else min(torch.get_num_threads(), cores())


def nvidia_gpus() -> str:
    """What the driver says of the GPUs that this process may use, whether or not torch can. Empty if there are none."""
    if os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1", "NoDevFiles"):
        return ""
    if shutil.which("nvidia-smi"):
        with contextlib.suppress(subprocess.TimeoutExpired):
            query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
            done = subprocess.run(query, capture_output=True, text=True, check=False, timeout=60)
            if done.returncode == 0 and done.stdout.strip():
                return done.stdout.splitlines()[0].replace(", ", ", driver ")
    for path in Path("/dev").glob("nvidia[0-9]*"):
        with contextlib.suppress(OSError), open(path, "rb"):  # a scheduler forbids this to a job that has no GPU
            return f"{path}, of which nvidia-smi says nothing"
    return ""


def no_cuda(cause: str) -> UserError:
    build = f"is built for CUDA {torch.version.cuda}" if torch.version.cuda else "is built without CUDA"
    return UserError(
        f"{cause}. torch {torch.__version__} {build}; CUDA 13 needs driver 580 or later, and CUDA 12 needs 525. "
        "Install another build with `make setup CUDA=cu126`, or pass --device cpu (DEVICE=cpu with Make)"
    )


def choose_device(asked: str | None) -> torch.device:
    """A job that was meant for a GPU must not spend its days on a CPU."""
    if asked == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # or AdamW would take hold of a GPU, to ask about its stream
        return torch.device("cpu")
    if not torch.cuda.is_available():
        if found := nvidia_gpus():
            raise no_cuda(f"there is an NVIDIA GPU ({found}), but torch cannot use it")
        if asked == "cuda":
            raise no_cuda("CUDA was asked for, but no NVIDIA GPU is visible: see nvidia-smi and CUDA_VISIBLE_DEVICES")
        if torch.backends.mps.is_available():
            cli.note("this Mac's GPU is not used: the stages run on its CPU")
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    if device.index >= torch.cuda.device_count():
        raise UserError(f"this node has {torch.cuda.device_count()} GPUs: lower --nproc_per_node")
    try:
        torch.cuda.set_device(device)
        torch.ones(1, device=device).item()  # a build may have no kernels for an old card
    except RuntimeError as error:
        cause = f"torch cannot run on {device} ({str(error).splitlines()[0]})"
        raise no_cuda(cause) if "kernel" in cause else UserError(f"{cause}: see nvidia-smi") from error
    return device


def refuse_slurm_tasks() -> None:
    """Each task would do the whole job alone. A batch script is one process, whatever its SLURM_NTASKS."""
    several = int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1 or int(os.environ.get("SLURM_PROCID", 0)) > 0
    if several and "WORLD_SIZE" not in os.environ:
        raise UserError(
            "srun started several tasks, which would not work together. Use one task a node, and torchrun within it: "
            "srun --ntasks=1 torchrun --standalone --nproc_per_node N ... If each task has a run of its own, "
            "set WORLD_SIZE=1"
        )


def add_device_arg(parser: Any) -> None:
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: a GPU if the machine has one")


def autocast(device: torch.device, precision: str) -> torch.autocast:
    return torch.autocast(device.type, PRECISIONS[precision] if precision != "fp32" else None, precision != "fp32")

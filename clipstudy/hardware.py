"""What this machine offers: cores, memory and GPUs, within the limits of a container or a SLURM job."""

from __future__ import annotations

import contextlib
import ctypes
import math
import os
import platform
import shutil
import subprocess
from pathlib import Path
from typing import Any

import torch

from clipstudy import cli
from clipstudy.cli import UserError

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
CGROUP = Path("/sys/fs/cgroup")


def sharers() -> int:
    """Count the processes that share this machine: torchrun's processes, in each of the runs that Make has started."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1)) * int(os.environ.get("CLIPSTUDY_JOBS", 1))


def container_limit(name: str) -> float:
    """Read a container's cpu.max in cores, or its memory.max in bytes. The system's own counts ignore these."""
    try:
        limit, *period = (CGROUP / name).read_text().split()
        return int(limit) / int(period[0]) if period else int(limit)
    except (OSError, ValueError):  # there is no container, or it has no limit
        return math.inf


def slurm_limit(name: str) -> float:
    """Read what SLURM gave the job on this node. Zero or an empty variable means that there is no limit."""
    return float(os.environ.get(f"SLURM_{name}") or 0) or math.inf


def host_memory() -> float:
    """Count the bytes of main memory that this job may use."""
    shares = [slurm_limit(f"MEM_PER_{unit}") * slurm_limit(f"{unit}S_ON_NODE") for unit in ("CPU", "GPU")]
    megabytes = min(slurm_limit("MEM_PER_NODE"), *shares)
    whole = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min(whole, container_limit("memory.max"), megabytes * 2**20)


def cores() -> int:
    """Count the CPU cores that are this process's share."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, math.ceil(min(allowed, container_limit("cpu.max"), slurm_limit("CPUS_ON_NODE"))) // sharers())


def threads() -> int:
    """Choose the number of threads. torch's own choice ignores the limits of a container or a job."""
    return torch.get_num_threads() if "OMP_NUM_THREADS" in os.environ else min(torch.get_num_threads(), cores())


def nvidia_gpus() -> str:
    """Ask the driver about this process's GPUs, whether or not torch can use them. Empty if there are none."""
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
    """Choose a GPU if there is one. A GPU that torch cannot use is an error, as the CPU could take days."""
    if asked == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # or AdamW would take memory on a GPU: see keep_off_the_gpu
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


def prepare(device: torch.device) -> None:
    """Set up this process's threads, arithmetic and memory allocator for the device."""
    torch.set_num_threads(threads())
    torch.backends.cudnn.benchmark = False  # training turns it on, and later stages may share its process
    if device.type == "cuda":
        torch.backends.cudnn.allow_tf32 = False  # so that fp32 means fp32
    elif platform.libc_ver()[0] == "glibc":
        # By default each large tensor gets fresh memory from the kernel, which costs a fifth of a training step.
        trim_threshold = -1  # M_TRIM_THRESHOLD and M_MMAP_MAX, in malloc.h
        mmap_max = -4
        ctypes.CDLL(None).mallopt(mmap_max, 0)
        ctypes.CDLL(None).mallopt(trim_threshold, -1)


def best_precision(device: torch.device) -> str:
    if device.type == "cuda":
        return "bf16" if torch.cuda.get_device_capability(device)[0] >= 8 else "fp16"
    return "bf16" if torch.cpu.get_capabilities().get("avx512_bf16") else "fp32"


def generator(device: torch.device) -> torch.Generator:
    """Give the generator that random layers draw from on this device."""
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator


def compile_tower(visual: Any) -> None:
    visual.compile()
    if hasattr(visual, "forward_intermediates"):  # BLIP calls this instead of forward
        visual.forward_intermediates = torch.compile(visual.forward_intermediates)


def keep_off_the_gpu(optimizer: Any) -> None:
    """Stop an optimiser whose weights are on the CPU from using a GPU.

    Before each step, torch's optimisers ask the GPU whether it is recording a graph. That alone takes memory on the
    card until the process ends. torch has no switch for it, so this one optimiser gets a check that does nothing.
    """
    optimizer._accelerator_graph_capture_health_check = lambda: None


def refuse_slurm_tasks() -> None:
    """Refuse several tasks of srun, as each would do the whole job. A batch script is always one process."""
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
    is_mixed = precision != "fp32"
    return torch.autocast(device.type, PRECISIONS[precision] if is_mixed else None, enabled=is_mixed)

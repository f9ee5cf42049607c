"""Try this machine before a study is spent on it, and print a table that is fit for a bug report.

    make doctor GPUS=4
    python doctor.py --processes 4 --device cuda --model RN50

It needs no dataset: it draws a few photographs' worth of noise in a temporary folder. Writes WORK/doctor.json, whose
rate `make plan` uses. It exits with 1 if a check fails.
"""

import argparse
import contextlib
import functools
import importlib
import io
import math
import platform
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from PIL import Image

import common
from common import UserError

build, splits, train = map(importlib.import_module, ("01_build_captions", "02_make_splits", "03_train"))

CPU = torch.device("cpu")
PHOTOS = 64
TOLERANCE = 0.05  # of a loss in mixed precision, as a share of that in fp32 on the CPU
RESUME_TOLERANCE = 0.02  # likewise after a resume on a GPU, whose kernels add in any order
LOADERS, BATCHES_AHEAD = 12, 2  # of each process on a GPU, as common.load has them
PATIENCE = 90  # seconds, for a command that is started here


class Concern(Exception):
    """A check that passed, with something that the user should know."""


def photo(rng: np.random.Generator) -> Image.Image:
    """Noise with a photograph's spectrum, so that the file is as large and as slow to decode."""
    frequency = np.hypot(np.fft.fftfreq(375)[:, None], np.fft.rfftfreq(500)).clip(0.004)
    planes = np.fft.irfft2(np.fft.rfft2(rng.normal(size=(3, 375, 500))) / frequency**1.25)
    pixels = planes[0] + 0.3 * planes
    return Image.fromarray((128 + 50 * pixels / pixels.std()).clip(0, 255).astype(np.uint8).transpose(1, 2, 0))


def call(stage: Any, *flags: Any) -> None:
    sys.argv = [stage.__file__, *map(str, flags)]
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        stage.main()


def make_dataset(work: Path) -> None:
    rng = np.random.default_rng(0)
    for i in range(PHOTOS):
        path = work / "tree" / ("photo", "sketch")[i % 2] / ("ant", "bee", "cat", "dog")[i // 2 % 4] / f"{i}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        photo(rng).save(path, quality=90)
    names = ["--natural", "photo", "--held-out", "ant"]
    call(build, "domains", "--root", work / "tree", *names, "--decode-share", 0, "--workers", 1, "--work", work)
    call(splits, "--domains", "all", "--work", work)


class Doctor:
    """Each check returns what it found, or raises."""

    def __init__(self, args: argparse.Namespace, scratch: Path) -> None:
        self.args, self.scratch, self.device = args, scratch, CPU

    def settings(self, device: torch.device, *flags: Any) -> argparse.Namespace:
        args: argparse.Namespace = train.parse_args(["--base", "none", "--domains", "all", *map(str, flags)])
        train.resolve_settings(args, None, device)
        return args

    def samples(self, args: argparse.Namespace) -> Any:
        data = common.Domains(self.scratch)
        return train.open_samples(args, {data: np.arange(PHOTOS)}, data)[0]

    def versions(self) -> str:
        libraries = ", ".join(map(" ".join, train.provenance(CPU)["versions"].items()))
        return f"{platform.platform()}; {libraries}; built for CUDA {torch.version.cuda}"

    def devices(self) -> str:
        self.device = common.launch(asked=self.args.device)
        host = f"{common.cores()} cores, {common.host_memory() / 1e9:.0f} GB"
        if self.device.type == "cpu":
            return f"the CPU: {host}; trains in {train.best_precision(CPU)}"
        cards = [torch.cuda.get_device_properties(i) for i in range(torch.cuda.device_count())]
        if len(cards) < self.args.processes:
            raise UserError(f"{self.args.processes} GPUs were asked for, and {len(cards)} are visible")
        names = ", ".join(f"{card.name} ({card.total_memory / 1e9:.0f} GB)" for card in cards)
        return f"{names}; {common.nvidia_gpus()}; {host}; trains in {train.best_precision(self.device)}"

    def shared_memory(self) -> str:
        if not Path("/dev/shm").is_dir():
            return "this system has no /dev/shm, and needs none"
        free = shutil.disk_usage("/dev/shm").free
        loaders = min(LOADERS * self.args.processes, max(common.cores(), self.args.processes))
        needed = loaders * BATCHES_AHEAD * train.MICRO_BATCH * 224 * 224 * 3
        found = f"{free / 1e9:.1f} GB free; {loaders} loaders at 224 px need {needed / 1e9:.1f} GB"
        if free < needed:
            advice = f"{found}: enlarge it (docker run --shm-size), or lower --workers"
            raise UserError(advice) if self.device.type == "cuda" else Concern(f"{advice}. A CPU uses none by default")
        return found

    def collective(self) -> str:
        count = max(1, self.args.processes) if self.device.type == "cuda" else max(2, self.args.processes)
        if count == 1:
            return "one GPU needs none"
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={count}"]
        command = [*torchrun, __file__, "--as-peer", "--device", self.device.type]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as job:
            try:
                output = job.communicate(timeout=PATIENCE)[0]
            except subprocess.TimeoutExpired:
                job.terminate()
                raise UserError(
                    f"{count} processes hang: try again with NCCL_DEBUG=INFO, or NCCL_P2P_DISABLE=1"
                ) from None
        if job.returncode:
            raise UserError(f"{count} processes fail: {last_error(output)}")
        return f"{count} processes agree on a sum, over {'NCCL' if self.device.type == 'cuda' else 'gloo'}"

    def losses(self, objective: str, device: torch.device, precision: str) -> np.ndarray:
        flags = ["--model", "RN-tiny", "--objective", objective, "--batch-size", 16, "--micro-batch", 8]
        # Recomputing takes the longer path, and gives the same result.
        recompute = "never" if (device, precision) == (CPU, "fp32") else "blocks"
        args = self.settings(device, *flags, "--precision", precision, "--recompute", recompute)
        samples, trainer = self.samples(args), train.Trainer(args, device, outputs=4)
        batches = [samples[0, range(8)], samples[0, range(PHOTOS - 8, PHOTOS)]]
        return np.array([trainer.step(batches, step, 1e-4)[0].item() for step in range(3)])

    def objective(self, name: str) -> str:
        """A CPU without bf16 of its own emulates it, so that there is always something to compare."""
        precision = train.best_precision(self.device) if self.device.type == "cuda" else "bf16"
        expected, found = self.losses(name, CPU, "fp32"), self.losses(name, self.device, precision)
        gap = float(np.abs(found / expected - 1).max())
        summary = f"three steps' losses in {precision} on {self.device.type} are within {gap:.2%} of fp32's on the CPU"
        if not gap <= TOLERANCE:
            raise UserError(f"{summary}, where the limit is {TOLERANCE:.0%}")
        return summary

    def kill_and_resume(self) -> str:
        flags = "--base none --domains all --model RN-tiny --batch-size 8 --epochs 3 --warmup 2 --snapshot-every 0"
        flags += " --precision fp32 --log-every 1"
        shared = [*flags.split(), "--workers", "0", "--device", self.device.type, "--work", str(self.scratch), "--out"]
        killed, whole = self.scratch / "killed", self.scratch / "whole"
        command = [sys.executable, str(train.__file__), *shared, str(killed)]
        with open(self.scratch / "log", "w") as log, subprocess.Popen(command, stdout=log, stderr=log) as job:
            deadline = time.monotonic() + PATIENCE
            while job.poll() is None and not (killed / "last.pt").exists() and time.monotonic() < deadline:
                time.sleep(0.005)
            job.kill()
        if not (killed / "last.pt").exists():
            raise UserError(f"training saved nothing: {last_error((self.scratch / 'log').read_text())}")
        (killed / "model.pt").unlink(missing_ok=True)
        step = common.load_tensors(killed / "last.pt")["step"]
        for folder in (killed, whole):
            call(train, *shared, folder)
        resumed, expected = (
            np.array([e["loss"] for e in common.load_tensors(folder / "last.pt")["log"]]) for folder in (killed, whole)
        )
        gap = float(np.abs(resumed / expected - 1).max())
        found = f"killed after step {step} of {len(expected)}; the losses are within {gap:.2%} of an unbroken run's"
        if not gap <= (0 if self.device.type == "cpu" else RESUME_TOLERANCE):
            raise UserError(found)
        return found

    def rates(self) -> str:
        gpu, size = (
            self.device.type == "cuda",
            common.model_config(self.args.model)["vision_cfg"].get("image_size", 224),
        )
        batch = train.MICRO_BATCH if gpu else 64 if np.max(size) <= 64 else 4
        args = self.settings(self.device, "--model", self.args.model, "--batch-size", batch)
        samples, numbers = self.samples(args), [i % PHOTOS for i in range(batch)]
        torch.backends.cudnn.benchmark = True
        trainer, batches = train.Trainer(args, self.device, 0, train.usual_length(samples)), [samples[0, numbers]]
        steps = 10 if gpu else 1

        def take_steps() -> None:
            results = [trainer.step(batches, step, 1e-5) for step in range(steps)]
            results[-1].cpu()  # waits for the device

        step_rate = best_rate(take_steps, steps * batch)
        torch.set_num_threads(1)
        core_rate = best_rate(lambda: samples[0, range(PHOTOS)], PHOTOS)
        loaders = max(1, min(LOADERS, common.cores() // max(1, self.args.processes)))
        # On a CPU, the process that steps also loads.
        rate = min(step_rate, loaders * core_rate) if gpu else 1 / (1 / step_rate + 1 / core_rate)
        found = (
            f"{args.model} steps through {step_rate:,.1f} samples/s in batches of {batch}; "
            f"a core loads {core_rate:,.0f} JPEGs of 500 x 375 a second"
        )
        small = bool(np.max(size) <= train.RESIDENT_SIDE)  # such a model's images are decoded once
        device = torch.cuda.get_device_name(self.device) if gpu else "the CPU"
        measured = {"model": args.model, "device": device, "samples_per_s": step_rate if small else rate}
        common.write_json(self.args.work / "doctor.json", measured)
        if gpu and not small and loaders * core_rate < step_rate:
            raise Concern(f"{found}. A GPU needs {math.ceil(step_rate / core_rate)} such cores, and has {loaders}")
        return found


def best_rate(work: Callable[[], Any], count: int) -> float:
    """The better of two tries, after one to warm up."""
    seconds = []
    for _ in range(3):
        start = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - start)
    return count / min(seconds[1:])


def last_error(output: str) -> str:
    lines = [line for line in output.splitlines() if "error" in line.lower()] or output.splitlines() or ["no output"]
    return lines[0]


def report(name: str, check: Callable[[], str]) -> bool:
    try:
        outcome, found = "ok", check()
    except Concern as concern:
        outcome, found = "beware", str(concern)
    except Exception as error:  # whatever goes wrong is this command's finding
        outcome, found = "FAILED", str(error) if isinstance(error, UserError) else repr(error)
    print(f"| {name} | {outcome} | {' '.join(found.replace('|', '/').split())} |", flush=True)
    return outcome != "FAILED"


def as_peer(asked: str) -> None:
    """One of the processes of the collective."""
    device, count = common.launch(asked=asked), common.world_size()
    values = torch.full((1 << 20,), common.rank() + 1.0, device=device)
    dist.all_reduce(values)
    if not (values == count * (count + 1) / 2).all() or common.exchange(common.rank()) != list(range(count)):
        raise UserError("the sum is wrong")


def parse_args() -> argparse.Namespace:
    parser = common.new_parser(__doc__)
    parser.add_argument("--work", type=Path, default=Path("work"), help="where doctor.json goes (default: work)")
    parser.add_argument("--model", default="RN50", help="the model to time (default: RN50)")
    parser.add_argument("--processes", type=common.number(int, 0), default=1, help="of a run: one for each GPU")
    parser.add_argument("--as-peer", action="store_true", help=argparse.SUPPRESS)
    common.add_device_arg(parser)
    return parser.parse_args()


def main() -> None:
    args = parse_args()
    if args.as_peer:
        return as_peer(args.device)
    with tempfile.TemporaryDirectory() as scratch:
        make_dataset(Path(scratch))
        doctor = Doctor(args, Path(scratch))
        print("| Check | Result | Found |\n|---|---|---|")
        if not (report("versions", doctor.versions) and report("devices", doctor.devices)):
            raise UserError("the other checks need the device")
        checks: dict[str, Callable[[], str]] = {"shared memory": doctor.shared_memory, "collective": doctor.collective}
        checks |= {f"objective {name}": functools.partial(doctor.objective, name) for name in common.OBJECTIVES}
        checks |= {"kill and resume": doctor.kill_and_resume, "rates": doctor.rates}
        if failed := [name for name, check in checks.items() if not report(name, check)]:
            raise UserError(f"these checks failed: {', '.join(failed)}")
    return None


if __name__ == "__main__":
    common.run(main)

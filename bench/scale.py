"""Measure how start-up time and memory grow with the data: `python bench/scale.py`.

It needs Linux, because it reads /proc.
"""

import argparse
import contextlib
import importlib
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from speed import ROOT, apart, peak, python

import common
from clipstudy import cli, copy_search, loading, manifests
from clipstudy.manifests import Manifest
from clipstudy.sequences import chunks
from runner.doctor import photo

train = importlib.import_module("03_train")
analyze = importlib.import_module("05_analyze")

HELD_OUT_IMAGES = 20_000  # in the search for copies
CC12M_ROWS = 12.4e6


# ---- Measuring memory -----------------------------------------------------------------------------------------------


def process_gb(pid: int | str) -> float:
    """Return a process's memory. A page that it shares with other processes counts only in part."""
    with contextlib.suppress(FileNotFoundError, ProcessLookupError, IndexError):
        summary = Path(f"/proc/{pid}/smaps_rollup").read_text()
        kilobytes = int(summary.split("Pss:")[1].split()[0])
        return kilobytes * 1024 / 1e9
    return 0.0


def with_children_gb(pid: int | str) -> float:
    """Return the memory of a process and all its descendants."""
    total = process_gb(pid)
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        total += sum(map(with_children_gb, children))
    return total


def group_gb(leader: int) -> float:
    """Return the memory of a process group."""
    total = 0.0
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(ProcessLookupError):
            if os.getpgid(int(folder.name)) == leader:
                total += process_gb(folder.name)
    return total


def print_gb(title: str, values: list[float]) -> None:
    print(f"{title} (GB):", " ".join(f"{gb:.2f}" for gb in values), flush=True)


def make_tree(work: Path, per_cell: int, classes: int = 4) -> None:
    """Write a dataset of two domains, and its manifest."""
    image = photo(np.random.default_rng(0))
    for cell in range(2 * classes):
        folder = work / "tree" / f"d{cell % 2}" / f"c{cell // 2}"
        folder.mkdir(parents=True, exist_ok=True)
        for i in range(per_cell):
            image.rotate(37 * cell + i).save(folder / f"{i}.jpg")
    python("01_build_captions.py", "domains", "--root", work / "tree", "--natural=d0", "--held-out=c0", "--work", work)


# ---- A large base set -----------------------------------------------------------------------------------------------


class RowsOnly:
    """Reads a batch's rows but not its images, so that a whole epoch takes only minutes."""

    def __init__(self, manifest: Manifest) -> None:
        self.manifest = manifest

    def __getitem__(self, key: tuple[int, list[int]]) -> int:
        _, rows = key
        return sum(len(self.manifest[row]["caption"]) for row in rows)


def epoch_memory(work: Path) -> list[float]:
    """Return the memory of this process and its two workers after each fifth of an epoch."""
    manifest = Manifest(work, "base-big")
    args = argparse.Namespace(batch_size=2048, micro_batch=2048, epochs=1, seed=0)
    batches_per_fifth = len(manifest) // args.batch_size // 5
    batches = loading.load(RowsOnly(manifest).__getitem__, train.sample_order(len(manifest), args, 0), 2)
    memory = []
    for number, _ in enumerate(batches, 1):
        if number % batches_per_fifth == 0:
            memory.append(with_children_gb(os.getpid()))
    return memory


def base_set(work: Path, rows: int) -> None:
    """Index a base set with this many rows, and start training on it."""
    make_tree(work, 2)
    table = work / "big.tsv"
    with open(table, "w") as file:
        file.write("filepath\ttitle\n")
        for i in range(rows):
            file.write(f"tree/d0/c0/{i % 2}.jpg\tcaption number {i}, about as long as a real one is\n")

    start = time.monotonic()
    _, memory = python("01_build_captions.py", "base", "--name=big", "--source", table, "--skip-images", "--work", work)
    print(f"{rows:,} rows: indexed in {time.monotonic() - start:.0f} s, in {memory / 1e9:.2f} GB")

    python("02_make_splits.py", "--domains", "all", "--work", work)
    flags = "--base big --domains all --model RN-tiny --batch-size 64 --workers 2"
    command = [sys.executable, str(ROOT / "03_train.py"), *flags.split(), f"--work={work}", f"--out={work / 'run'}"]
    start = time.monotonic()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while not (work / "run" / "log.jsonl").exists():
            if process.poll() is not None:
                sys.exit(f"{' '.join(command)} failed")
            time.sleep(0.1)
        seconds = time.monotonic() - start
        time.sleep(10)  # the workers' memory needs a moment to settle
        gb = with_children_gb(process.pid)
        print(f"  first step after {seconds:.1f} s; the trainer and two workers hold {gb:.2f} GB")
        process.terminate()
    print_gb("  after each fifth of an epoch over the index", apart(epoch_memory, work))


# ---- The analyses ---------------------------------------------------------------------------------------------------


def circuit_memory(image_count: int, steps: int, batch_size: int) -> float:
    """Return the peak memory, in bytes, of finding one circuit of an RN50."""
    device = common.launch()
    visual = common.create_model("RN50").visual.to(device).eval()
    images = torch.randn(image_count, 3, 224, 224, device=device)
    target = torch.nn.functional.normalize(torch.randn(1024, device=device), dim=0)
    effects = analyze.node_effects(visual, images, target, steps, batch_size, fp64=False)
    analyze.edge_effects(visual, images, analyze.kept_channels(effects), steps, batch_size)
    return peak(resource.getrusage(resource.RUSAGE_SELF))


def analyses(work: Path) -> None:
    """Measure the memory of CKA and of a circuit, on a growing number of images."""
    torch.save(common.create_model("RN50").state_dict(), work / "rn50.pt")
    for per_cell in (10, 50):
        study = work / str(per_cell)  # a manifest cannot change once a model has been analysed with it
        make_tree(study, per_cell, classes=8)  # CKA needs six classes
        _, memory = python("05_analyze.py", "cka", "--model", "RN50", "--pretrained", work / "rn50.pt", "--work", study)
        test_images = 16 * per_cell * 3 // 10
        print(f"RN50 CKA on {test_images} images: {memory / 1e9:.2f} GB")

    # The first case has the default settings. The others take only two steps, to save time.
    for image_count, steps, batch_size in ((1, 10, 16), (2, 2, 2), (6, 2, 2)):
        gb = apart(circuit_memory, image_count, steps, batch_size) / 1e9
        print(
            f"RN50 circuit of {image_count} image(s), {steps} steps, batches of {batch_size}: {gb:.2f} GB", flush=True
        )


# ---- A long study ---------------------------------------------------------------------------------------------------


def many_runs(work: Path, runs: int) -> None:
    """Train and score this many seeds of a tiny run with one `make`, and show whether its memory grows."""
    make_tree(work, 4)
    variables = f"STUDY=custom WORK={work}/study DOMAINS_ROOT={work}/tree NATURAL=d0 HELD_OUT=c0 SETUPS=cg-high"
    variables += f" MODEL=RN-tiny EPOCHS=1 BATCH=8 WARMUP=1 SEEDS={','.join(map(str, range(runs)))}"
    command = ["make", "quick", *variables.split(), "TRAIN_FLAGS=--snapshot-every 0", f"PYTHON={sys.executable}"]
    total_steps = 2 * runs  # each run is trained, and then scored
    peaks = [0.0] * 5
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.DEVNULL, process_group=0) as make:
        while make.poll() is None:
            steps_done = len([*work.glob("study/runs/*/model.pt"), *work.glob("study/runs/*/eval.json")])
            if 0 < steps_done < total_steps:
                fifth = 5 * steps_done // total_steps
                peaks[fifth] = max(peaks[fifth], group_gb(make.pid))
            time.sleep(0.5)
    if make.returncode:
        sys.exit("the study failed")
    print_gb(f"{runs} runs, the peak in each fifth of their steps", peaks)


# ---- The search for copies ------------------------------------------------------------------------------------------


def copies(rows: int) -> None:
    """Time the search for copies of the held-out images in a base set with this many rows.

    The fingerprints are random, so the time is a lower bound: real images pass the first, rough comparison more often.
    """
    rng = np.random.default_rng(0)

    def random_fingerprints(count: int) -> np.ndarray:
        return rng.integers(0, 256, count * manifests.FINGERPRINT.itemsize, np.uint8).view(manifests.FINGERPRINT)

    base = random_fingerprints(rows)
    held_out = random_fingerprints(HELD_OUT_IMAGES)
    row_chunks = chunks(np.arange(rows), copy_search.ROWS_AT_ONCE)
    start = time.perf_counter()
    copy_search.match_rows(base, row_chunks, held_out, np.arange(HELD_OUT_IMAGES))
    seconds = time.perf_counter() - start
    cc12m_minutes = seconds / rows * CC12M_ROWS / 60
    print(f"copies among {rows:,} rows: {seconds:.1f} s, or at least {cc12m_minutes:.0f} min for CC12M", flush=True)


def main() -> None:
    parser = cli.new_parser(__doc__)
    parser.add_argument("--rows", type=int, nargs="*", default=[1_200_000, 12_000_000], help="the base sets' sizes")
    parser.add_argument("--runs", type=int, default=100, help="the number of runs in the long study")
    parser.add_argument("--copies", type=int, nargs="*", help="only time the search for copies, among this many rows")
    args = parser.parse_args()
    for rows in args.copies or (50_000, 200_000):
        copies(rows)
    if args.copies:
        return
    for rows in args.rows:
        with tempfile.TemporaryDirectory() as work:
            base_set(Path(work), rows)
    with tempfile.TemporaryDirectory() as work:
        many_runs(Path(work), args.runs)
    with tempfile.TemporaryDirectory() as work:
        analyses(Path(work))


if __name__ == "__main__":
    main()

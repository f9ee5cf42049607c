"""Start-up time and memory as the data grows: `python bench/scale.py`. Linux only, as it reads /proc."""

import argparse
import contextlib
import importlib
import os
import resource
import subprocess
import sys
import tempfile
import time
import types
from pathlib import Path
from typing import Any

import numpy as np
import torch
from speed import ROOT, apart, common, peak, photo, python

from clipstudy import cli, copy_search, loading, manifests
from clipstudy.manifests import Manifest

train, analyze = map(importlib.import_module, ("03_train", "05_analyze"))


def own_gb(pid: int | str) -> float:
    """A process's proportional set size: a page that it shares with others counts in part."""
    with contextlib.suppress(FileNotFoundError, ProcessLookupError, IndexError):
        return int(Path(f"/proc/{pid}/smaps_rollup").read_text().split("Pss:")[1].split()[0]) * 1024e-9
    return 0.0


def held_gb(pid: int | str) -> float:
    """What a process and its children hold."""
    total = own_gb(pid)
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        total += sum(map(held_gb, Path(f"/proc/{pid}/task/{pid}/children").read_text().split()))
    return total


def group_gb(leader: int) -> float:
    """What a process group holds."""
    total = 0.0
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(ProcessLookupError):
            if os.getpgid(int(folder.name)) == leader:
                total += own_gb(folder.name)
    return total


def make_tree(work: Path, per_cell: int) -> None:
    image = photo(np.random.default_rng(0))
    for cell in range(8):
        (folder := work / "tree" / f"d{cell % 2}" / f"c{cell // 2}").mkdir(parents=True, exist_ok=True)
        for i in range(per_cell):
            image.rotate(37 * cell + i).save(folder / f"{i}.jpg")
    python("01_build_captions.py", "domains", "--root", work / "tree", "--natural=d0", "--held-out=c0", "--work", work)


class RowsOnly:
    """What the loader reads of the index, without the images, so that a whole epoch takes minutes."""

    def __init__(self, manifest: Manifest) -> None:
        self.manifest = manifest

    def __getitem__(self, key: tuple[int, list[int]]) -> int:
        return sum(len(self.manifest[row]["caption"]) for row in key[1])


def epoch_memory(work: Path) -> list[float]:
    manifest, args = (
        Manifest(work, "base-big"),
        argparse.Namespace(batch_size=2048, micro_batch=2048, epochs=1, seed=0),
    )
    batches = loading.load(RowsOnly(manifest).__getitem__, train.sample_order(len(manifest), args, 0), 2)
    return [held_gb(os.getpid()) for i, _ in enumerate(batches, 1) if i % (len(manifest) // 2048 // 5) == 0]


def base_set(work: Path, rows: int) -> None:
    make_tree(work, 2)
    with open(work / "big.tsv", "w") as table:
        table.write("filepath\ttitle\n")
        table.writelines(
            f"tree/d0/c0/{i % 2}.jpg\tcaption number {i}, about as long as a real one is\n" for i in range(rows)
        )
    start = time.monotonic()
    _, memory = python(
        "01_build_captions.py", "base", "--name=big", "--source", work / "big.tsv", "--skip-images", "--work", work
    )
    print(f"{rows:,} rows: indexed in {time.monotonic() - start:.0f} s, in {memory / 1e9:.2f} GB")
    python("02_make_splits.py", "--domains", "all", "--work", work)
    flags = "--base big --domains all --model RN-tiny --batch-size 64 --workers 2"
    command = [
        sys.executable,
        str(ROOT / "03_train.py"),
        *flags.split(),
        "--work",
        str(work),
        "--out",
        str(work / "run"),
    ]
    start = time.monotonic()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while not (work / "run" / "log.jsonl").exists() and process.poll() is None:
            time.sleep(0.1)
        first = time.monotonic() - start
        time.sleep(10)
        print(f"  first step after {first:.1f} s; the trainer and two workers hold {held_gb(process.pid):.2f} GB")
        process.terminate()
    print(
        "  after each fifth of an epoch over the index (GB):",
        *(f"{gb:.2f}" for gb in apart(epoch_memory, work)),
        flush=True,
    )


def circuit_memory(count: int) -> float:
    device = common.launch()
    visual, images = (
        common.create_model("RN50").visual.to(device).eval(),
        torch.randn(count, 3, 224, 224, device=device),
    )
    target = torch.nn.functional.normalize(torch.randn(1024, device=device), dim=0)
    steps, batch = (10, 16) if count == 1 else (2, 2)  # two steps keep many images affordable
    analyze.edge_effects(
        visual,
        images,
        analyze.kept_channels(analyze.node_effects(visual, images, target, steps, batch, fp64=False)),
        steps,
        batch,
    )
    return peak(resource.getrusage(resource.RUSAGE_SELF))


def analyses(work: Path) -> None:
    torch.save(common.create_model("RN50").state_dict(), work / "rn50.pt")
    for per_cell in (10, 100):
        make_tree(work, per_cell)
        outside = ["--model", "RN50", "--pretrained", work / "rn50.pt", "--out", work / str(per_cell), "--work", work]
        print(
            f"RN50 CKA on {8 * per_cell * 3 // 10} images: {python('05_analyze.py', 'cka', *outside)[1] / 1e9:.2f} GB"
        )
    for count, how in ((1, "the defaults"), (2, "2 steps, batches of 2"), (6, "2 steps, batches of 2")):
        print(f"RN50 circuit of {count} image(s), {how}: {apart(circuit_memory, count) / 1e9:.2f} GB", flush=True)


def many_runs(work: Path, runs: int) -> None:
    """One `make` that trains and scores this many seeds of a tiny run."""
    make_tree(work, 4)
    variables = f"STUDY=custom WORK={work}/study DOMAINS_ROOT={work}/tree NATURAL=d0 HELD_OUT=c0 SETUPS=cg-high"
    variables += f" MODEL=RN-tiny EPOCHS=1 BATCH=8 WARMUP=1 SEEDS={','.join(map(str, range(runs)))}"
    command = ["make", "quick", *variables.split(), "TRAIN_FLAGS=--snapshot-every 0", f"PYTHON={sys.executable}"]
    peaks = [0.0] * 5
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.DEVNULL, process_group=0) as make:
        while make.poll() is None:
            steps = len([*work.glob("study/runs/*/model.pt"), *work.glob("study/runs/*/eval.json")])
            if 0 < steps < 2 * runs:
                fifth = 5 * steps // (2 * runs)
                peaks[fifth] = max(peaks[fifth], group_gb(make.pid))
            time.sleep(0.5)
    if make.returncode:
        sys.exit("the study failed")
    print(f"{runs} runs, the peak in each fifth of their steps (GB):", *(f"{gb:.2f}" for gb in peaks), flush=True)


def copies(rows: int) -> None:
    """The search of a base set of this size, for 20,000 held-out images. Its time does not depend on the pixels."""
    rng = np.random.default_rng(0)

    def fingerprints(count: int) -> np.ndarray:
        return rng.integers(0, 256, count * manifests.FINGERPRINT.itemsize, np.uint8).view(manifests.FINGERPRINT)

    held_out, about = np.arange(20_000), {"name": "base", "info": {"checked": True}}
    base: Any = types.SimpleNamespace(fingerprints=fingerprints(rows), **about)
    data: Any = types.SimpleNamespace(
        fingerprints=fingerprints(len(held_out)), held_out_rows=lambda _: held_out, **about
    )
    data.domains, data.natural, data.label, data.domain = ["real", "other"], "real", held_out, held_out
    common.launch(asked="cpu")
    start = time.perf_counter()
    copy_search.find_copies(base, np.arange(rows), data)
    seconds = time.perf_counter() - start
    print(
        f"copies among {rows:,} rows: {seconds:.1f} s, or {seconds / rows * 12.4e6 / 60:.0f} min for CC12M", flush=True
    )


def main() -> None:
    parser = cli.new_parser(__doc__)
    parser.add_argument("--rows", type=int, nargs="*", default=[1_200_000, 12_000_000])
    parser.add_argument("--runs", type=int, default=100, help="in the long study")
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

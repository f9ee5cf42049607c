"""A whole study, from images to scores, against open_clip's trainer: a row of `make bench`. See docs/cluster.md.

Each side starts from an empty work folder, as a user's command would, and may use the whole machine.
"""

import concurrent.futures
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

from clipstudy import hardware
from clipstudy.sequences import chunks

ROOT = Path(__file__).resolve().parent.parent
# The peer trains open_clip's own smallest kind of tower, for the epochs that it needs.
SETTINGS = {"MODEL": "RN-tiny", "EPOCHS": "20", "BATCH": "64", "LR": "1.5e-3", "WARMUP": "20"}
VARIABLES = ["STUDY=small", "FOLDS=1", "SEEDS=0", "TEST_DOMAINS=doodle", "SETUPS=cg-low,cg-high"]
ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}  # what common.launch sets for ours


class Outcome(NamedTuple):
    seconds: float
    accuracy: dict[str, float]  # each run's mean over domains of balanced top-1, in percent


def call(*command: Any, environment: dict[str, str] | None = None) -> None:
    own = {name: value for name, value in os.environ.items() if not name.startswith(("MAKE", "MFLAGS"))}
    own |= environment or {}
    done = subprocess.run([*map(str, command)], cwd=ROOT, env=own, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stderr}")


def make(work: Path, *words: str) -> Outcome:
    start = time.perf_counter()
    call("make", *words, f"WORK={work}", f"PYTHON={sys.executable}")
    seconds, accuracy = time.perf_counter() - start, {}
    for path in sorted(work.glob("runs/*/eval.json")):
        domains = json.loads(path.read_bytes())["domains"].values()
        accuracy[path.parent.name] = 100 * statistics.mean(domain["all"]["balanced_top1"] for domain in domains)
    return Outcome(seconds, accuracy)


def peer_run(table: str, work: str) -> None:
    """In a process of its own: open_clip's trainer, then its zero-shot classifier on every domain's test images."""
    import numpy as np
    import open_clip
    import torch
    from open_clip_train.main import main
    from PIL import Image

    import common  # for RN-tiny's shape, the prompts and the list of test images

    name, data = Path(table).stem, common.Domains(Path(work))
    flags = "--model {MODEL} --epochs {EPOCHS} --batch-size {BATCH} --lr {LR} --warmup {WARMUP}".format(**SETTINGS)
    gpu = torch.cuda.is_available()
    device = "cuda" if gpu else "cpu"
    bf16 = torch.cuda.is_bf16_supported() if gpu else torch.cpu.get_capabilities().get("avx512_bf16")
    flags += f" --precision {'amp_bf16' if bf16 else 'fp32'} --device {device} --workers {4 * gpu}"
    flags += " --wd 0.2 --beta2 0.999 --eps 1e-8 --opt-kwargs fused=True --dataset-type csv --save-frequency 0"
    main([*flags.split(), "--train-data", table, "--logs", work, "--name", name])

    weights = Path(work, name, "checkpoints", f"epoch_{SETTINGS['EPOCHS']}.pt")
    model, _, transform = open_clip.create_model_and_transforms(SETTINGS["MODEL"], str(weights), device=device)
    scores = []
    with torch.no_grad():
        build = open_clip.build_zero_shot_classifier
        classes = build(model.eval(), open_clip.tokenize, data.classes, common.PROMPTS, device=device)
        for domain in data.domains:
            rows, predicted = data.rows(domain, train=False), []
            for batch in chunks(rows, 256):
                images = torch.stack([transform(Image.open(data.root / data[row]["path"])) for row in batch])
                predicted += (model.encode_image(images.to(device), normalize=True) @ classes).argmax(1).tolist()
            labels = data.label[rows]
            scores.append(np.mean([np.mean(np.array(predicted)[labels == label] == label) for label in set(labels)]))
    Path(work, f"{name}.score").write_text(str(100 * np.mean(scores)))


def against_open_clip(scratch: Path, styles: Path) -> list[Outcome]:
    """The peer gets its tables ready-made, the same allocator, and a run on each core."""
    from runner.machine import visible_gpus

    work = scratch / "ours"
    ours = make(work, "quick", *VARIABLES, f"DOMAINS_ROOT={styles}")
    tables = []
    for path in sorted(work.glob("runs/*/config.json")):
        mixture = json.loads(path.read_bytes())["mixture"]
        tables.append(scratch / f"{path.parent.name}.tsv")
        flags = [
            "--domains",
            ",".join(mixture["domains"]),
            "--test-domain",
            mixture["test_domain"],
            "--budget",
            "natural",
        ]
        call(sys.executable, "02_make_splits.py", *flags, "--export-tsv", tables[-1], "--work", work)

    def train_and_score(table: Path) -> float:
        code = "import sys; from bench.studies import peer_run; peer_run(*sys.argv[1:])"
        environment = ALLOCATOR | {"OMP_NUM_THREADS": "1"}
        if gpus := visible_gpus():
            environment["CUDA_VISIBLE_DEVICES"] = gpus[tables.index(table) % len(gpus)]
        call(sys.executable, "-c", code, table, work, environment=environment)
        return float((work / f"{table.stem}.score").read_text())

    start = time.perf_counter()
    with concurrent.futures.ThreadPoolExecutor(hardware.cores()) as pool:
        scores = list(pool.map(train_and_score, tables))
    accuracy = {table.stem: score for table, score in zip(tables, scores, strict=True)}
    return [ours, Outcome(time.perf_counter() - start, accuracy)]


def print_row(scratch: Path, styles: Path) -> None:
    if not styles.is_dir():
        print(f"\nThe whole study needs {styles}: run `make data STUDY=small`, or pass --styles")
        return
    ours, peer = against_open_clip(scratch, styles)
    accuracies = " / ".join(f"{statistics.mean(side.accuracy.values()):.1f}" for side in (ours, peer))
    print("\n| Runs | Ours, s | Peer, s | Ours / peer | Mean accuracy (%), ours / peer |\n|---|---|---|---|---|")
    times = f"{ours.seconds:.0f} | {peer.seconds:.0f} | {ours.seconds / peer.seconds:.2f}"
    print(f"| {len(ours.accuracy)} | {times} | {accuracies} |", flush=True)

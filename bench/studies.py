"""Whole studies, from images to scores: rows of `make bench`. docs/performance.md explains each.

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

ROOT = Path(__file__).resolve().parent.parent
RELEASED = "55c98b0"
NATURAL, HELD_OUT = "photo", "elephant,guitar"
SETTINGS = {"MODEL": "RN-tiny", "EPOCHS": "10", "BATCH": "64", "LR": "1.5e-3", "WARMUP": "20"}
ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}  # what common.launch sets for ours


class Outcome(NamedTuple):
    seconds: float
    accuracy: dict[str, float]  # each run's mean over domains of balanced top-1, in percent


def call(*command: Any, folder: Path = ROOT, environment: dict[str, str] | None = None) -> None:
    own = {name: value for name, value in os.environ.items() if not name.startswith(("MAKE", "MFLAGS"))}
    own |= environment or {}
    done = subprocess.run([*map(str, command)], cwd=folder, env=own, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stderr}")


def pacs_variables(pacs: Path) -> list[str]:
    dataset = {"STUDY": "custom", "DOMAINS_ROOT": pacs, "NATURAL": NATURAL, "HELD_OUT": HELD_OUT}
    return [f"{name}={value}" for name, value in (dataset | SETTINGS).items()]


def make(tree: Path, work: Path, *words: str) -> Outcome:
    start = time.perf_counter()
    call("make", *words, f"WORK={work}", f"PYTHON={sys.executable}", folder=tree)
    seconds, accuracy = time.perf_counter() - start, {}
    for path in sorted(work.glob("runs/*/eval.json")):
        domains = json.loads(path.read_bytes())["domains"].values()
        accuracy[path.parent.name] = 100 * statistics.mean(domain["all"]["balanced_top1"] for domain in domains)
    return Outcome(seconds, accuracy)


def against_released(scratch: Path, variables: list[str]) -> list[Outcome]:
    """`make main` for one seed, with each version's own defaults for the machine."""
    released = scratch / "released"
    call("git", "clone", "--quiet", "--no-checkout", ROOT, released)
    call("git", "checkout", "--quiet", RELEASED, folder=released)
    sides = {"ours": ROOT, "theirs": released}
    return [make(tree, scratch / side, "main", "SEEDS=0", *variables) for side, tree in sides.items()]


# ---- Against open_clip -------------------------------------------------------------------------------------------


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
            for batch in common.chunks(rows, 256):
                images = torch.stack([transform(Image.open(data.root / data[row]["path"])) for row in batch])
                predicted += (model.encode_image(images.to(device), normalize=True) @ classes).argmax(1).tolist()
            labels = data.label[rows]
            scores.append(np.mean([np.mean(np.array(predicted)[labels == label] == label) for label in set(labels)]))
    Path(work, f"{name}.score").write_text(str(100 * np.mean(scores)))


def against_open_clip(scratch: Path, pacs: Path) -> list[Outcome]:
    """The four setups for sketch. The peer gets its tables ready-made, the same allocator, and a run on each core."""
    import study

    work = scratch / "ours"
    ours = make(ROOT, work, "quick", "SEEDS=0", "TEST_DOMAINS=sketch", *pacs_variables(pacs))
    tables = []
    for path in sorted(work.glob("runs/*/config.json")):
        mixture = json.loads(path.read_bytes())["mixture"]
        tables.append(scratch / f"{path.parent.name}.tsv")
        flags = ["--domains", ",".join(mixture["domains"]), "--test-domain", mixture["test_domain"] or ""]
        call(sys.executable, "02_make_splits.py", *flags, "--export-tsv", tables[-1], "--work", work)

    def train_and_score(table: Path) -> float:
        code = "import sys; from bench.studies import peer_run; peer_run(*sys.argv[1:])"
        environment = ALLOCATOR | {"OMP_NUM_THREADS": "1"}
        if gpus := study.gpus():
            environment["CUDA_VISIBLE_DEVICES"] = gpus[tables.index(table) % len(gpus)]
        call(sys.executable, "-c", code, table, work, environment=environment)
        return float((work / f"{table.stem}.score").read_text())

    start = time.perf_counter()
    with concurrent.futures.ThreadPoolExecutor(study.cores()) as pool:
        scores = list(pool.map(train_and_score, tables))
    accuracy = {table.stem: score for table, score in zip(tables, scores, strict=True)}
    return [ours, Outcome(time.perf_counter() - start, accuracy)]


ROWS = {  # name -> title, and both sides' outcomes from a scratch folder and PACS
    "demo": ("`make main` on the demo, against the release", lambda scratch, _: against_released(scratch, [])),
    "pacs": (
        "`make main` on PACS, against the release",
        lambda scratch, pacs: against_released(scratch, pacs_variables(pacs)),
    ),
    "study": ("Four setups on PACS, against open_clip", against_open_clip),
}


def print_rows(names: list[str], scratch: Path, pacs: Path | None) -> None:
    print("\n| Study | Runs | Ours, s | Peer, s | Ours / peer | Mean accuracy (%), ours / peer |")
    print("|---|---|---|---|---|---|")
    for name in names:
        title, sides = ROWS[name]
        if name != "demo" and not pacs:
            print(f"| {title} | needs --pacs | | | | |")
            continue
        (scratch / name).mkdir()
        ours, peer = sides(scratch / name, pacs)
        if ours.accuracy.keys() != peer.accuracy.keys():
            sys.exit(f"{title}: the sides made different runs")
        cells = [title, len(ours.accuracy), f"{ours.seconds:.0f}", f"{peer.seconds:.0f}"]
        cells.append(f"{ours.seconds / peer.seconds:.2f}")
        cells.append(" / ".join(f"{statistics.mean(side.accuracy.values()):.1f}" for side in (ours, peer)))
        print(f"| {' | '.join(map(str, cells))} |", flush=True)

"""Rows of `make bench` that time a whole study, from images to scores. docs/speed.md explains them.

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
from runner.machine import visible_gpus

ROOT = Path(__file__).resolve().parent.parent
STUDY = ["STUDY=small", "FOLDS=1", "SEEDS=0", "TEST_DOMAINS=doodle", "SETUPS=cg-low,cg-high"]
# open_clip's trainer gets open_clip's own smallest kind of image tower.
PEER_MODEL = "RN-tiny"
PEER_FLAGS = "--batch-size 64 --lr 1.5e-3 --warmup 20 --wd 0.2 --beta2 0.999 --eps 1e-8 --opt-kwargs fused=True"
# Our stages tell glibc to keep freed memory, which saves page faults. The peer gets the same.
ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}


class Outcome(NamedTuple):
    seconds: float
    accuracy: float  # balanced top-1 in percent, on the cells that were trained on, averaged over domains and runs
    megabytes: float | None = None  # of one run's folder


def call(*command: Any, folder: Path = ROOT, environment: dict[str, str] | None = None) -> None:
    # `make bench` passes its own flags and path on, and they must not reach another checkout's Make.
    inherited = {name: text for name, text in os.environ.items() if not name.startswith(("MAKE", "MFLAGS", "PYTHONP"))}
    words = [str(word) for word in command]
    done = subprocess.run(words, cwd=folder, env=inherited | (environment or {}), capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(words)} failed:\n{done.stderr}")


def trained_accuracy(run: Path) -> float:
    """A run's mean accuracy over the domains that it trained on, without the classes that it withheld."""
    trained = json.loads((run / "config.json").read_bytes())["mixture"]["domains"]
    scores = json.loads((run / "eval.json").read_bytes())["domains"]
    groups = {domain: "seen" if scores[domain]["withheld"] else "all" for domain in trained}
    return 100 * statistics.mean(scores[domain][group]["balanced_top1"] for domain, group in groups.items())


def make_quick(checkout: Path, work: Path, styles: Path, *variables: str) -> Outcome:
    start = time.perf_counter()
    where = [f"DOMAINS_ROOT={styles}", f"WORK={work}", f"PYTHON={sys.executable}"]
    call("make", "quick", *STUDY, *variables, *where, folder=checkout)
    seconds = time.perf_counter() - start

    runs = [path.parent for path in work.glob("runs/*/eval.json")]
    size = sum(path.stat().st_size for path in work.glob("runs/**/*") if path.is_file())
    return Outcome(seconds, statistics.mean(map(trained_accuracy, runs)), size / len(runs) / 1e6)


def train_and_score_peer(table: str, work: str, epochs: str, domains: str) -> None:
    """Run open_clip's trainer, and then its zero-shot classifier on every test image. This has a process of its own."""
    import numpy as np
    import open_clip
    import torch
    from open_clip_train.main import main
    from PIL import Image

    import common  # for the model's shape, the prompts and the list of test images

    name = Path(table).stem
    gpu = torch.cuda.is_available()
    device = "cuda" if gpu else "cpu"
    precision = "amp_bf16" if hardware.best_precision(torch.device(device)) == "bf16" else "fp32"
    flags = f"{PEER_FLAGS} --model {PEER_MODEL} --epochs {epochs} --precision {precision} --device {device}"
    flags += f" --workers {4 if gpu else 0} --dataset-type csv --save-frequency 0"
    main([*flags.split(), "--train-data", table, "--logs", work, "--name", name])

    weights = Path(work, name, "checkpoints", f"epoch_{epochs}.pt")
    model, _, transform = open_clip.create_model_and_transforms(PEER_MODEL, str(weights), device=device)
    data = common.Domains(Path(work))
    accuracies = []
    with torch.no_grad():
        classifier = open_clip.build_zero_shot_classifier(
            model.eval(), open_clip.tokenize, data.classes, common.PROMPTS, device=device
        )
        for domain in data.domains:
            rows = data.rows(domain, train=False)
            predicted = []
            for batch in chunks(rows, 256):
                images = torch.stack([transform(Image.open(data.root / data[row]["path"])) for row in batch])
                predicted += (model.encode_image(images.to(device), normalize=True) @ classifier).argmax(1).tolist()
            labels = data.label[rows]
            trained = {label for label in labels if domain != "doodle" or not data.held_out[label]}
            if domain in domains.split(","):
                accuracies.append(
                    np.mean([np.mean(np.array(predicted)[labels == label] == label) for label in trained])
                )
    Path(work, f"{name}.score").write_text(str(100 * np.mean(accuracies)))


def peer_study(work: Path, epochs: int) -> Outcome:
    """The mixtures of the runs in `work`, with open_clip. It gets its tables ready-made, and a run on each core."""
    domains_of = {}
    for path in sorted(work.glob("runs/*/config.json")):
        domains = ",".join(json.loads(path.read_bytes())["mixture"]["domains"])
        table = work / f"{path.parent.name}-{epochs}.tsv"
        mixture = ["--domains", domains, "--test-domain", "doodle", "--budget", "natural"]
        call(sys.executable, "02_make_splits.py", *mixture, "--export-tsv", table, "--work", work)
        domains_of[table] = domains

    def train_and_score(number: int, table: Path) -> float:
        code = "import sys; from bench.studies import train_and_score_peer; train_and_score_peer(*sys.argv[1:])"
        environment = ALLOCATOR | {"OMP_NUM_THREADS": "1"}
        if gpus := visible_gpus():
            environment["CUDA_VISIBLE_DEVICES"] = gpus[number % len(gpus)]
        call(sys.executable, "-c", code, table, work, epochs, domains_of[table], environment=environment)
        return float(table.with_suffix(".score").read_text())

    start = time.perf_counter()
    with concurrent.futures.ThreadPoolExecutor(hardware.cores()) as pool:
        accuracies = list(pool.map(train_and_score, range(len(domains_of)), domains_of))
    return Outcome(time.perf_counter() - start, statistics.mean(accuracies))


def check_out(commit: str, folder: Path) -> Path:
    folder.mkdir()
    call("git", "archive", "--output", folder / "code.tar", commit)
    call("tar", "xf", "code.tar", folder=folder)
    return folder


def print_rows(
    scratch: Path, styles: Path, our_epochs: list[int], peer_epochs: list[int], against: list[str] | None
) -> None:
    """Time our defaults, then ours with fewer epochs, then the others. So times can be compared at equal accuracy.

    `against` is a commit of this repository to time too, followed by any variables for its Make.
    """
    if not styles.is_dir():
        print(f"\nTiming a whole study needs {styles}: run `make data STUDY=small`, or pass --styles")
        return
    ours = make_quick(ROOT, scratch / "ours", styles)

    def print_row(name: str, outcome: Outcome) -> None:
        disk = "" if outcome.megabytes is None else f"{outcome.megabytes:.0f}"
        times = f"{outcome.seconds:.0f} | {outcome.seconds / ours.seconds:.2f}"
        print(f"| {name} | {times} | {outcome.accuracy:.1f} | {disk} |", flush=True)

    print("\n| Two runs, from images to scores | Seconds | Relative to ours | Accuracy (%) | MB a run |")
    print("|---|---|---|---|---|")
    print_row("Ours", ours)
    for epochs in our_epochs:
        print_row(f"Ours, {epochs} epochs", make_quick(ROOT, scratch / f"ours-{epochs}", styles, f"EPOCHS={epochs}"))
    if against:
        commit, *variables = against
        checkout = check_out(commit, scratch / "checkout")
        print_row(" ".join(against), make_quick(checkout, scratch / "against", styles, *variables))
    for epochs in peer_epochs:
        print_row(f"open_clip, {epochs} epochs", peer_study(scratch / "ours", epochs))

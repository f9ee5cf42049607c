"""Small datasets, and ways to run a stage: in this process, in a fork, or as several ranks."""

import contextlib
import csv
import hashlib
import importlib
import io
import json
import multiprocessing
import os
import shutil
import signal
import socket
import sys
import tarfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch

import common
from clipstudy.manifests import Manifest

ROOT = Path(__file__).parent.parent
SCRIPTS = sorted(ROOT.glob("0?_*.py"))
STAGES = [importlib.import_module(path.stem) for path in SCRIPTS]
CLASSES = ["anchor", "crown", "flower", "heart", "moon", "music_note", "star", "umbrella"]
HELD_OUT = "anchor,crown,music note,star"
MIXTURE = ["--domains", "all", "--test-domain", "sketch"]
TINY = ["--model", "RN-tiny", "--epochs", 2, "--batch-size", 16, "--micro-batch", 8, "--warmup", 2]
TRAIN = ["--base", "web", *MIXTURE, *TINY, "--precision", "fp32"]
RUN = "RN-tiny_clip_web_all_test-sketch_seed0"  # 100 rows: 6 steps an epoch
ALL_PROMPTS = common.PROMPTS


class Outcome(NamedTuple):
    failure: str | None
    output: str
    stages: list[int]  # that ran


def table(work, name):
    """One of the report's."""
    return list(csv.DictReader(Path(work, "report/tables", f"{name}.csv").read_text("utf-8-sig").splitlines()))


def reference(name):
    path = Path(os.environ.get("REFERENCE_DIR", ROOT.parent / "shared")) / name
    if not path.exists():
        pytest.skip(f"{name} is not under REFERENCE_DIR")
    return path


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def read(path):
    return json.loads(path.read_bytes())


def picture(seed, name="star", style="real"):
    get_data = STAGES[0]
    return get_data.draw(get_data.PICTOGRAMS[name.replace("_", " ")], style, np.random.default_rng(seed))


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def write_tar(path, members):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w") as tar:
        for name, data in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))


def draw_tree(root, per_cell=10):
    for d, (domain, style) in enumerate({"cartoon": "clipart", "photo": "real", "sketch": "sketch"}.items()):
        for c, name in enumerate(CLASSES):
            for i in range(per_cell):
                write(root / domain / name / f"{i}.jpg", picture([d, c, i], name, style))


def draw_base(root, rows=16):
    for i in range(rows):
        write(root / f"{i}.jpg", picture([9, i], CLASSES[i % 8]))
    lines = [f"{i}.jpg\t{'a very ' * (i % 3)}fine {CLASSES[i % 8]}\n" for i in range(rows)]
    write(root / "train.tsv", "filepath\ttitle\n" + "".join(lines))


def domains_args(root, work):
    return ["domains", "--root", root, "--natural", "photo", "--held-out", HELD_OUT, "--work", work]


def prepare(world, work):
    stage(1, *domains_args(world / "tree", work))
    stage(1, "base", "--name", "web", "--source", world / "base" / "train.tsv", "--work", work)
    stage(2, *MIXTURE, "--base", "web", "--work", work)


def stage(number, *arguments):
    """Run a script as its command line would."""
    argv, handler = sys.argv, signal.getsignal(signal.SIGTERM)
    sys.argv = [str(SCRIPTS[number]), *map(str, arguments)]
    try:
        common.run(STAGES[number].main)
    finally:
        sys.argv = argv
        signal.signal(signal.SIGTERM, handler)


def snapshot(folder):
    """Each file's hash. Locks hold nothing."""
    files = [path for path in folder.rglob("*") if path.is_file() and not path.name.endswith(".lock")]
    return {str(path.relative_to(folder)): hashlib.sha256(path.read_bytes()).hexdigest() for path in files}


def refused(number, *arguments):
    """The one message with which a script stops, having changed nothing in its --work folder."""
    work = Path(arguments[arguments.index("--work") + 1])
    before = snapshot(work)
    with pytest.raises(SystemExit) as stop:
        stage(number, *arguments)
    assert str(stop.value).startswith("error: ")
    assert snapshot(work) == before
    return str(stop.value)


def rows_of(work, name):
    manifest = Manifest(work, name)
    return [manifest[row] for row in range(len(manifest))]


def weights(folder):
    return torch.load(folder / "model.pt", weights_only=True)


def assert_identical(a, b):
    assert a.keys() == b.keys()
    assert [key for key in a if not torch.equal(a[key], b[key])] == []


@contextlib.contextmanager
def forked(function, *arguments, **environment):
    """A process group of its own, which spares the seconds that importing torch takes. It is killed on leaving."""
    if torch.backends.mps.is_available():
        pytest.skip(
            "where a Mac's GPU is a device, torch refuses a backward pass in a process that was forked after one"
        )

    def child():
        os.setsid()
        os.environ.update({key: str(value) for key, value in environment.items()})
        function(*arguments)

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.kill()
        process.join()


def on_ranks(count, function, *arguments):
    """Each rank's exit code, under the environment that torchrun sets. None: it hung."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": probe.getsockname()[1], "WORLD_SIZE": count}
    with contextlib.ExitStack() as stack:
        ranks = [
            stack.enter_context(forked(function, *arguments, RANK=i, LOCAL_RANK=i, **shared)) for i in range(count)
        ]
        for process in ranks:
            process.join(180)
        return [process.exitcode for process in ranks]


def copy_repository(folder):
    for path in (*ROOT.glob("*.py"), ROOT / "Makefile"):
        shutil.copy(path, folder)
    for package in ("clipstudy", "runner"):
        shutil.copytree(ROOT / package, folder / package)

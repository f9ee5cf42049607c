"""`make doctor`: the real stages in miniature, before a study is spent on this machine. It needs no dataset.

Writes WORK/doctor.json, whose rate `make plan` uses.
"""

import shutil
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from clipstudy import (
    files,
)
from runner import estimate
from runner.variables import Variables

PHOTOS = 64
TIMED_STEPS = 96  # on a GPU, whose loaders have up to 24 batches ready as it starts


def photo(rng: np.random.Generator) -> Image.Image:
    """Noise with a photograph's spectrum, so that the file is as large and as slow to decode."""
    frequency = np.hypot(np.fft.fftfreq(375)[:, None], np.fft.rfftfreq(500)).clip(0.004)
    planes = np.fft.irfft2(np.fft.rfft2(rng.normal(size=(3, 375, 500))) / frequency**1.25)
    pixels = planes[0] + 0.3 * planes
    return Image.fromarray((128 + 50 * pixels / pixels.std()).clip(0, 255).astype(np.uint8).transpose(1, 2, 0))


def draw_data(folder: Path, base_rows: int) -> None:
    """Two domains of four classes, and a base set that repeats the natural domain's images."""
    rng = np.random.default_rng(0)
    for i in range(PHOTOS):
        path = folder / "tree" / ("photo", "sketch")[i % 2] / ("ant", "bee", "cat", "dog")[i // 2 % 4] / f"{i}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        photo(rng).save(path, quality=90)
    photos = sorted(folder.glob("tree/photo/*/*"))
    lines = [f"{photos[i % len(photos)]}\ta photo of the number {i}, on a sunny day\n" for i in range(base_rows)]
    (folder / "base.tsv").write_text("filepath\ttitle\n" + "".join(lines))


def check(s: Variables, run_experiments: Callable[[Variables, Sequence[str]], None]) -> None:
    on_gpu, processes = s["DEVICE"] != "cpu" and torch.cuda.is_available(), s.count("GPUS")
    batch = (128 if on_gpu else 4) * processes
    # The folder is kept if a step fails, for its logs. A launcher's nodes can see WORK, and perhaps not /tmp.
    s.work.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix="doctor-", dir=s.work.absolute()))
    draw_data(folder, batch * TIMED_STEPS if on_gpu else 1)
    shared = {name: s[name] for name in ("DEVICE", "GPUS", "LAUNCH", "LAUNCH_ONE", "WARM", "VERBOSE")}
    shared |= {"STUDY": "custom", "DOMAINS_ROOT": f"{folder}/tree", "NATURAL": "photo", "HELD_OUT": "ant", "SEEDS": "0"}
    shared |= {"SETUPS": "cg-high", "EPOCHS": "1", "WARMUP": "1", "BUILD_FLAGS": "--decode-share 0", "JOBS": "1"}

    print("The stages, with loader processes, on noise: its scores, warnings and verdicts mean nothing", flush=True)
    tiny = {"WORK": f"{folder}/tiny", "MODEL": "RN-tiny", "BATCH": str(4 * processes), "TRAIN_FLAGS": "--workers 2"}
    run_experiments(Variables(shared | tiny | {"EVAL_FLAGS": "--workers 2"}), ["main", "objectives"])

    print(f"\n{s['MODEL']}, for its speed", flush=True)
    timed = {"WORK": f"{folder}/timed", "MODEL": s["MODEL"], "BATCH": str(batch), "BASE": "web"}
    timed |= {"BASE_SOURCE": f"{folder}/base.tsv", "TRAIN_FLAGS": "--snapshot-every 0 --log-every 2"}
    run_experiments(Variables(shared | timed), ["quick"])

    config = files.read_json(next(folder.glob("timed/runs/*/config.json")))
    rate = estimate.logged_speed(folder / "timed/runs")
    measured = {"model": config["args"]["model"], "device": config["hardware"]["device"], "samples_per_s": rate}
    files.write_json(s.work / "doctor.json", measured)
    shutil.rmtree(folder)
    print(f"\nAll stages work here. {config['versions']}, {config['hardware']}, {config['args']['precision']}")
    print(f"{s['MODEL']} trains at {rate:,.1f} samples/s for each process, loading 500 x 375 JPEGs.")

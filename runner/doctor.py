"""`make doctor` runs the real stages in miniature, before you spend a study on this machine. It needs no dataset.

It writes WORK/doctor.json, which has the training speed for `make plan`.
"""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from clipstudy import files
from runner import estimate, phases
from runner.variables import Variables

PHOTOS = 64
HEIGHT = 375
WIDTH = 500
DOMAINS = ("photo", "sketch")
CLASSES = ("ant", "bee", "cat", "dog")
TIMED_STEPS = 96  # on a GPU. The first steps are too fast, because the loaders have up to 24 batches ready


def photo(rng: np.random.Generator) -> Image.Image:
    """Noise with the spectrum of a photograph, so that its JPEG is as large as a real one, and as slow to decode."""
    frequency = np.hypot(np.fft.fftfreq(HEIGHT)[:, None], np.fft.rfftfreq(WIDTH)).clip(0.004)
    white_noise = rng.normal(size=(3, HEIGHT, WIDTH))
    planes = np.fft.irfft2(np.fft.rfft2(white_noise) / frequency**1.25)
    pixels = planes[0] + 0.3 * planes  # the three colours are mostly alike
    pixels = (128 + 50 * pixels / pixels.std()).clip(0, 255)
    return Image.fromarray(pixels.astype(np.uint8).transpose(1, 2, 0))


def draw_data(folder: Path, base_rows: int) -> None:
    """Write a dataset of two domains and four classes, and a base set that repeats the natural domain's images."""
    rng = np.random.default_rng(0)
    for i in range(PHOTOS):
        path = folder / "tree" / DOMAINS[i % 2] / CLASSES[i // 2 % 4] / f"{i}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        photo(rng).save(path, quality=90)
    photos = sorted(folder.glob("tree/photo/*/*"))
    lines = [f"{photos[i % len(photos)]}\ta photo of the number {i}, on a sunny day\n" for i in range(base_rows)]
    (folder / "base.tsv").write_text("filepath\ttitle\n" + "".join(lines))


def check(variables: Variables) -> None:
    on_gpu = variables["DEVICE"] != "cpu" and torch.cuda.is_available()
    processes = variables.count("GPUS")
    batch = (128 if on_gpu else 4) * processes

    # The folder is in WORK, as a launcher's nodes may not see /tmp. If a step fails, it is kept for its logs.
    variables.work.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix="doctor-", dir=variables.work.absolute()))
    draw_data(folder, batch * TIMED_STEPS if on_gpu else 1)
    shared = {name: variables[name] for name in ("DEVICE", "GPUS", "LAUNCH", "LAUNCH_ONE", "WARM", "VERBOSE")}
    shared |= {
        "STUDY": "custom",
        "DOMAINS_ROOT": f"{folder}/tree",
        "NATURAL": "photo",
        "HELD_OUT": "ant",
        "SEEDS": "0",
        "SETUPS": "cg-high",
        "EPOCHS": "1",
        "WARMUP": "1",
        "BUILD_FLAGS": "--decode-share 0",  # so that training decodes each JPEG, as it does for a large dataset
        "JOBS": "1",
    }

    print("Trying the stages on images of noise. Their scores, warnings and verdicts mean nothing.", flush=True)
    tiny = {
        "WORK": f"{folder}/tiny",
        "MODEL": "RN-tiny",
        "BATCH": str(4 * processes),
        "TRAIN_FLAGS": "--workers 2",
        "EVAL_FLAGS": "--workers 2",
    }
    phases.run_experiments(Variables(shared | tiny), ["main", "objectives"])

    print(f"\nMeasuring the speed of {variables['MODEL']}.", flush=True)
    timed = {
        "WORK": f"{folder}/timed",
        "MODEL": variables["MODEL"],
        "BATCH": str(batch),
        "BASE": "web",
        "BASE_SOURCE": f"{folder}/base.tsv",
        "TRAIN_FLAGS": "--snapshot-every 0 --log-every 2",
    }
    phases.run_experiments(Variables(shared | timed), ["quick"])

    config = files.read_json(next(folder.glob("timed/runs/*/config.json")))
    rate = estimate.logged_speed(folder / "timed/runs")
    measured = {"model": config["args"]["model"], "device": config["hardware"]["device"], "samples_per_s": rate}
    files.write_json(variables.work / "doctor.json", measured)
    shutil.rmtree(folder)
    print(f"\nAll stages work here. {config['versions']}, {config['hardware']}, {config['args']['precision']}")
    print(f"{variables['MODEL']} trains at {rate:,.1f} samples/s in each process, loading {WIDTH} x {HEIGHT} JPEGs.")

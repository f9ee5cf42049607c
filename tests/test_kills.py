"""SIGKILL at random moments of a small study, in every stage, loses nothing."""

import os
import random
import signal
import time

import numpy as np
import torch
from helpers import MIXTURE, RUN, STAGES, TRAIN, assert_identical, domains_args, forked, snapshot, stage, weights

from clipstudy import (
    files,
    image_checks,
)

KILLS = {0: 1, 1: 2, 2: 2, 3: 8, 4: 2, 5: 1, 6: 1}  # for each command of that stage


def commands(world, work):
    yield 0, "demo", "--out", work / "demo"
    yield 1, *domains_args(world / "tree", work)
    yield 1, "base", "--name", "web", "--source", world / "base" / "train.tsv", "--work", work
    yield 2, *MIXTURE, "--base", "web", "--work", work
    yield 3, *TRAIN, "--save-minutes", 0, "--work", work
    yield 4, RUN, "--work", work
    yield 5, "sae", RUN, "--epochs", 20, "--work", work
    yield 5, "cka", RUN, "--work", work
    yield 5, "circuits", RUN, "--classes", "star", "--steps", 2, "--work", work
    yield 6, "--work", work


def saved_step(work):
    path = work / "runs" / RUN / "last.pt"
    return torch.load(path)["step"] if path.exists() else 0


def wait_for_a_save(process, work):
    """Starting takes much of a small run's time, and a kill there would try nothing."""
    path = work / "runs" / RUN / "last.pt"
    before, deadline = files.file_state(path), time.monotonic() + 180
    while process.is_alive() and files.file_state(path) == before:
        assert time.monotonic() < deadline, "training hangs"
        time.sleep(0.002)


def test_kills_at_random_moments_lose_nothing(world, tmp_path, monkeypatch):
    for name in ("TRAIN_IMAGES", "NATURAL_IMAGES", "TEST_IMAGES"):
        monkeypatch.setattr(STAGES[0], name, 1)
    monkeypatch.setattr(STAGES[0], "conceptual_files", lambda rng: [])
    monkeypatch.setattr(image_checks, "CHUNK", 32)
    rng, calm, rough = random.Random(int(os.environ.get("KILL_SEED", 0))), tmp_path / "a", tmp_path / "b"
    killed_at = set()  # steps of the training
    for plain, command in zip(commands(world, calm), commands(world, rough), strict=True):
        start = time.monotonic()
        stage(*plain)
        duration, kills = time.monotonic() - start, KILLS[command[0]]
        while kills:
            workers = ["--workers", rng.randrange(3)] if command[0] in (3, 4, 5) else []
            training = command[0] == 3 and not (rough / "runs" / RUN / "model.pt").exists()
            with forked(stage, *command, *workers) as process:
                if training and kills > 4:
                    wait_for_a_save(process, rough)
                    process.join(rng.uniform(0, duration) / 12)  # within a step or so
                else:
                    process.join(rng.uniform(0, duration) / (3 if command[0] == 3 else 1))
            assert process.exitcode in (0, -signal.SIGKILL)
            if process.exitcode:
                kills -= 1
                killed_at.add(saved_step(rough))
            else:
                duration /= 2  # it finished first
        stage(*command)
    assert killed_at - {0, 12}, "no kill landed between the first step and the last"

    assert_identical(weights(rough / "runs" / RUN), weights(calm / "runs" / RUN))
    expected, found = snapshot(calm), snapshot(rough)
    assert found.keys() == expected.keys()
    timed = ("log.jsonl", "last.pt")  # these hold samples/s
    assert [name for name in expected if found[name] != expected[name] and not name.endswith(timed)] == []
    assert np.load(rough / "runs" / RUN / "predictions.npz")["top5"].shape == (72, 5)

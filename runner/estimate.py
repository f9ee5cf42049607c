"""`make plan`: what a study has done, and what the rest will cost. The time is rows times epochs over a rate."""

import functools
import json
import math
import statistics
from collections.abc import Sequence
from pathlib import Path

import open_clip
import torch

import results
from clipstudy import (
    files,
)
from results import Row
from runner import plan
from runner.variables import Variables

WEB_ROWS = {"cc3m": 3_300_000, "cc12m": 12_400_000}  # until they have been read


def training_rows(s: Variables, row: Row) -> int:
    """From the split and the manifest, or else roughly."""
    mixture, base = s.numbers("ROWS", int, 0)
    name = row.settings["base"]
    if s.name != "demo":
        base = WEB_ROWS.get(name, base)
    base = results.read_json(s.work / f"manifests/base-{name}/manifest.json").get("rows", base)
    if split := results.read_json(s.work / "splits" / f"{row.mixture}.json"):
        mixture = sum(map(len, split["rows"].values()))
    return int(mixture if name == "none" else mixture + base)


@functools.cache
def weight_bytes(model: str) -> int:
    with torch.device("meta"):  # which counts them without making them
        parameters = open_clip.create_model(model, device="meta", load_weights=False).parameters()
    return 4 * sum(parameter.numel() for parameter in parameters)


def speed(s: Variables) -> tuple[float | None, str]:
    """Samples a second for each process, and where that is from."""
    if s["SAMPLES_PER_S"]:
        return s.numbers("SAMPLES_PER_S", float, 1e-9)[0], "given"
    if logged := logged_speed(s.work / "runs"):
        return logged, "the median in this study's logs"
    measured = results.read_json(s.work / "doctor.json")
    if measured.get("model") == s["MODEL"].replace("/", "-"):
        return measured["samples_per_s"], f"`make doctor`, on {measured['device']}"
    return None, ""


def logged_speed(runs: Path) -> float | None:
    """From each log's later half, as loaders begin with a head start. Their batches come in bursts, so time counts."""
    speeds = []
    for log in runs.glob("*/log.jsonl"):
        processes = files.read_json(log.with_name("config.json"))["hardware"]["processes"]
        rates = [json.loads(line)["samples_per_s"] for line in log.read_text().splitlines()]
        if len(rates) > 1:
            speeds.append(statistics.harmonic_mean(rates[len(rates) // 2 :]) / processes)
    return statistics.median(speeds) if speeds else None


def show(s: Variables, rows: Sequence[Row]) -> None:
    samples, kept, snapshots = {}, 0, 0  # of the runs that are still to train
    for row in plan.by_run(rows):
        if not s.is_trained(row.run):
            epochs, every = row.settings["epochs"], plan.parse(row.flags).snapshot_every
            samples[row.run] = training_rows(s, row) * epochs
            kept += 4 * weight_bytes(row.settings["model"])  # model.pt, and last.pt with AdamW's two moments
            snapshots += weight_bytes(row.settings["model"]) * (math.ceil(epochs / every) if every else 0)

    rate, origin = speed(s)
    line = "{:<16}{:>6}{:>6}{:>7}{:>11}{:>11}"
    print(line.format("experiment", "runs", "done", "to do", "M samples", "GPU-hours"))
    for experiment in [*dict.fromkeys(row.experiment for row in rows), "all, once each"]:
        names = {row.run for row in rows if experiment in (row.experiment, "all, once each")}
        left = [samples[name] for name in names & samples.keys()]
        hours = f"{sum(left) / rate / 3600:,.1f}" if rate else "?"
        print(line.format(experiment, len(names), len(names) - len(left), len(left), f"{sum(left) / 1e6:,.2f}", hours))
    if rate:
        print(f"\nTraining is at {rate:,.0f} samples/s per GPU or process ({origin}). Scoring and analyses add to it.")
    else:
        print("\nNothing has been measured yet: run `make doctor`, or pass SAMPLES_PER_S=... (per GPU), for GPU-hours.")
    if not all((s.work / "splits" / f"{row.mixture}.json").exists() for row in rows):
        print("Until `make splits` has read a dataset, its size is taken roughly.")
    print(f"Disk still needed: about {kept / 1e9:,.1f} GB, and {snapshots / 1e9:,.1f} GB that `make prune` gives back.")
    if missing := plan.describe_missing(s, rows):
        print(f"So far, {missing}")

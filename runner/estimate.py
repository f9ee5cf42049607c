"""`make plan` shows what a study has done, and what the rest will cost in time and disk."""

import functools
import json
import math
import statistics
from collections.abc import Sequence
from pathlib import Path

import open_clip
import torch

from clipstudy import files
from clipstudy.plans import Row
from runner import datasets, plan, stages
from runner.variables import Variables

WEB_ROWS = {"cc3m": 3_300_000, "cc12m": 12_400_000}  # assumed until they have been read
EVERYTHING = "all, once each"


def training_rows(variables: Variables, row: Row) -> int:
    """The number of images that a run trains on. Until its split and its base set have been made, this is a guess."""
    mixture_rows, base_rows = variables.numbers("ROWS", int, 0)
    if split := files.read_json_if_exists(variables.work / "splits" / f"{row.mixture}.json"):
        mixture_rows = sum(map(len, split["rows"].values()))

    base = row.settings["base"]
    if base == "none":
        base_rows = 0
    elif manifest := files.read_json_if_exists(variables.work / f"manifests/base-{base}/manifest.json"):
        base_rows = manifest["rows"]
    elif variables.study != "demo":  # whose stand-ins for them are tiny
        base_rows = WEB_ROWS.get(base, base_rows)
    return int(mixture_rows + base_rows)


@functools.cache
def weight_bytes(model: str) -> int:
    with torch.device("meta"):  # this counts the weights without making them
        parameters = open_clip.create_model(model, device="meta", load_weights=False).parameters()
    return 4 * sum(parameter.numel() for parameter in parameters)


def logged_speed(runs: Path) -> float | None:
    """The median over these runs of the samples a second that one process trained on."""
    speeds = []
    for log in runs.glob("*/log.jsonl"):
        processes = files.read_json(log.with_name("config.json"))["hardware"]["processes"]
        rates = [json.loads(line)["samples_per_s"] for line in log.read_text().splitlines()]
        if len(rates) > 1:
            # Loaders begin with a head start, so the first half is left out. Their batches come in bursts, so the
            # mean must be the harmonic one: all samples divided by all the time.
            speeds.append(statistics.harmonic_mean(rates[len(rates) // 2 :]) / processes)
    return statistics.median(speeds) if speeds else None


def speed(variables: Variables) -> tuple[float | None, str]:
    """The samples a second of one process, and where that figure is from."""
    if variables["SAMPLES_PER_S"]:
        return variables.numbers("SAMPLES_PER_S", float, 1e-9)[0], "as given"
    if logged := logged_speed(variables.work / "runs"):
        return logged, "the median in this study's logs"
    measured = files.read_json_if_exists(variables.work / "doctor.json")
    if measured and measured["model"] == variables["MODEL"].replace("/", "-"):
        return measured["samples_per_s"], f"from `make doctor`, on {measured['device']}"
    return None, ""


def show_time(variables: Variables, rows: Sequence[Row], untrained: Sequence[Row]) -> None:
    samples = {row.run: training_rows(variables, row) * row.settings["epochs"] for row in untrained}
    rate, origin = speed(variables)
    line = "{:<16}{:>6}{:>6}{:>7}{:>11}{:>11}"
    print(line.format("experiment", "runs", "done", "to do", "M samples", "GPU-hours"))
    for experiment in [*dict.fromkeys(row.experiment for row in rows), EVERYTHING]:
        runs = {row.run for row in rows if experiment in (row.experiment, EVERYTHING)}
        to_do = runs & samples.keys()
        total = sum(samples[run] for run in to_do)
        hours = f"{total / rate / 3600:,.1f}" if rate else "?"
        print(line.format(experiment, len(runs), len(runs - to_do), len(to_do), f"{total / 1e6:,.2f}", hours))

    if rate:
        print(f"\nEach GPU or process trains on {rate:,.0f} samples/s ({origin}). Scoring and analyses take more time.")
    else:
        print("\nTo get GPU-hours, measure the speed with `make doctor`, or give one GPU's as SAMPLES_PER_S=...")
    if not all((variables.work / "splits" / f"{row.mixture}.json").exists() for row in rows):
        print("Until `make splits` has read a dataset, its size is only roughly known.")


def show_disk(untrained: Sequence[Row]) -> None:
    kept = 0
    snapshots = 0
    for row in untrained:
        size = weight_bytes(row.settings["model"])
        kept += size
        if every := stages.parse(stages.train, row.flags).snapshot_every:
            snapshots += size * math.ceil(row.settings["epochs"] / every)
    print(
        f"Disk still needed: about {kept / 1e9:,.1f} GB for the models, and {snapshots / 1e9:,.1f} GB for snapshots, "
        "which `make prune` deletes."
    )


def show(variables: Variables, rows: Sequence[Row]) -> None:
    untrained = [row for row in plan.one_for_each_run(rows) if not variables.is_trained(row.run)]
    show_time(variables, rows, untrained)
    show_disk(untrained)
    if missing := datasets.describe_missing(variables, rows):
        print(f"So far, {missing}")

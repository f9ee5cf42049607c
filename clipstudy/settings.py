"""How stage 03's table of settings becomes flags, and how the flags that were not given are filled in."""

from __future__ import annotations

import argparse
import math
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NamedTuple

import torch

from clipstudy import cli, hardware, parallel
from clipstudy.cli import COUNT, POSITIVE, WHOLE, UserError
from clipstudy.files import Json


class Setting(NamedTuple):
    """A flag that decides the result. A resume must repeat it, and runs that differ in it are never pooled."""

    default: Any
    flag: Json  # for argparse


def some_of(choices: Collection[str]) -> Callable[[str], str]:
    """Make an argparse type for a set of names. It gives each set one spelling, such as "flip,grey" or "none"."""

    def parse(text: str) -> str:
        names = set(text.lower().replace(",", " ").split()) - {"none"}
        unknown = names - set(choices)
        if unknown:
            raise argparse.ArgumentTypeError(f"{', '.join(sorted(unknown))} is not one of {', '.join(choices)}")
        return ",".join(name for name in choices if name in names) or "none"

    return parse


def add_hyperparameters(settings: dict[str, Setting], objectives: Json) -> None:
    """Make a setting of each new name in an objective's `defaults`. For any other objective it stays None."""
    for method in objectives.values():
        for name, value in method.defaults.items():
            kind = cli.yes_or_no if isinstance(value, bool) else type(value)
            settings.setdefault(name, Setting(None, {"type": kind}))


def add_flags(parser: argparse.ArgumentParser, settings: dict[str, Setting], exceptions: dict[str, Json]) -> None:
    """Add stage 03's flags. `exceptions` has the other defaults of some base sets, towers and objectives, by name."""
    parser.add_argument("--out", type=Path, metavar="RUN", help="the run's folder (default: under WORK/runs)")
    parser.add_argument("--fold", type=WHOLE, default=0, help="which classes are held out (default: the named ones)")

    add = parser.add_argument_group("settings that decide the result").add_argument
    for name, setting in settings.items():
        cases = [f"{case}: {values[name]}" for case, values in exceptions.items() if name in values]
        has_default = setting.default is not None and setting.default is not False
        sentences = [setting.flag.get("help"), f"default: {setting.default}" if has_default else None, *cases]
        flag: Json = setting.flag | {"help": "; ".join(filter(None, sentences))}
        # A default that depends on other flags is filled in later.
        is_filled_later = cases or name == "micro_batch"
        add(cli.flag_of(name), default=None if is_filled_later else setting.default, **flag)

    group = parser.add_argument_group("settings that may change on resuming")
    hardware.add_device_arg(group)
    add = group.add_argument
    add("--workers", type=WHOLE, help="processes that load images (default: up to 12 for each GPU, and 0 on a CPU)")
    add(
        "--recompute",
        choices=["auto", "never", "micro-batches", "blocks"],
        default="auto",
        help="which activations to compute twice, to save memory (default: as few as possible)",
    )
    add("--accept-code", action="store_true", help="keep this run, although the code now trains differently")
    add("--compile", action="store_true", help="speed up the image tower with torch.compile")
    add("--snapshot-every", type=WHOLE, default=1, metavar="EPOCHS", help="save epochs/N.pt this often; 0: never")
    add("--save-minutes", type=POSITIVE, default=15, help="save last.pt this often within an epoch (default: 15)")
    add("--log-every", type=COUNT, default=20, metavar="STEPS", help="write a line of log.jsonl this often")
    add("--tensorboard", action="store_true", help="also log to RUN/tensorboard; 04_eval.py then adds the scores")


def nearest_divisor(number: int, wanted: int) -> int:
    """Find the divisor of `number` that differs from `wanted` by the smallest factor."""
    divisors = [divisor for divisor in range(2, number + 1) if number % divisor == 0]
    return min(divisors, key=lambda divisor: abs(math.log(divisor / wanted)), default=1)


def fill_in(args: argparse.Namespace, defaults: Json, saved: Json | None, device: torch.device) -> None:
    """Give each setting that is None its default. `saved` is the config of a run that has begun."""
    defaults = dict(defaults)
    share = (args.batch_size or defaults["batch_size"]) // parallel.world_size()
    defaults["micro_batch"] = nearest_divisor(share, defaults["micro_batch"])
    defaults["precision"] = defaults["precision"] or hardware.best_precision(device)
    if saved:  # a resumed run keeps the settings that depend on the hardware
        defaults["micro_batch"] = saved["args"]["micro_batch"]
        defaults["precision"] = saved["args"]["precision"]

    for name, default in defaults.items():
        if getattr(args, name) is None:
            setattr(args, name, default)
        elif default is None and name != "base":
            raise UserError(f"{cli.flag_of(name)} belongs to another objective, and does nothing to {args.objective}")


def check_batches(args: argparse.Namespace, rows: int) -> None:
    """Check that the batch fits the data and the processes, and that the warm-up fits the run."""
    processes = parallel.world_size()
    if args.batch_size > rows:
        raise UserError(f"--batch-size {args.batch_size} is larger than the {rows:,} training rows: lower it")
    if args.batch_size % (processes * args.micro_batch):
        raise UserError(
            f"--batch-size {args.batch_size} does not divide evenly into micro-batches of {args.micro_batch} "
            f"on {processes} process(es): change --batch-size, --micro-batch or the number of processes"
        )
    if args.micro_batch < 2:
        raise UserError("a micro-batch needs at least 2 samples: raise --batch-size or --micro-batch")
    steps = rows // args.batch_size * args.epochs
    if args.warmup >= steps > 0:
        cli.warn(f"the warm-up ({args.warmup} steps) is longer than the run ({steps}): lower --warmup")

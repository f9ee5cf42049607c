"""The command line of the stages that use trained models: which runs to open, and on which device."""

from __future__ import annotations

import argparse
import os
from collections.abc import Sequence
from pathlib import Path

from clipstudy import (
    cli,
    files,
    hardware,
    naming,
    weight_files,
)
from clipstudy.cli import COUNT, WHOLE, UserError
from clipstudy.files import Json
from clipstudy.manifests import DomainManifest
from clipstudy.run_folder import Run


def add_inference_args(parser: argparse.ArgumentParser) -> None:
    cli.add_work_args(parser)
    parser.add_argument("--batch-size", type=COUNT, help="images at a time; results do not depend on it")
    parser.add_argument("--workers", type=WHOLE, help="loader processes (default: up to 12 on a GPU, else 0)")
    parser.add_argument("--precision", choices=hardware.PRECISIONS, default="fp32")
    hardware.add_device_arg(parser)
    group = parser.add_argument_group("a model that was not trained here, in place of RUN")
    group.add_argument("--model", help="an open_clip model name")
    group.add_argument("--pretrained", default="", help="its checkpoint file or open_clip tag")
    group.add_argument("--like", default="", metavar="TAG", help="preprocess images as for this open_clip tag")
    group.add_argument("--out", type=Path, help="folder for its results (default: under WORK/runs)")


def open_runs(names: Sequence[str], args: argparse.Namespace, data: DomainManifest) -> list[Run]:
    """The runs named on the command line, by folder or by name, and the outside model if there is one."""
    runs: list[Run] = []
    for name in names:
        folder = Path(name) if Path(name).is_dir() or os.sep in name else args.work / "runs" / name
        config = files.read_json(folder / "config.json", "name a folder that 03_train.py wrote")
        if "pretrained" not in config and not (folder / "model.pt").is_file():
            raise UserError(f"{folder} has not finished training: rerun its 03_train.py command")
        if config["data"]["domains"] != data.info["digest"]:
            raise UserError(
                f"{folder} was made with other data or held-out classes than {data.folder}: "
                "pass its own --work, or rerun 01_build_captions.py as it was then"
            )
        if not any(run.folder.samefile(folder) for run in runs):
            runs.append(Run(folder, config))
    if args.model:
        runs.append(outside_run(args, data))
    elif args.pretrained or args.like or args.out or not runs:
        raise UserError("name a RUN, or an outside model with --model and --pretrained")
    return runs


def outside_run(args: argparse.Namespace, data: DomainManifest) -> Run:
    if not args.pretrained and ":" not in args.model:
        raise UserError("--model needs --pretrained FILE or TAG, unless it is hf-hub:ORG/NAME or local-dir:PATH")
    pretrained = os.path.abspath(args.pretrained) if Path(args.pretrained).is_file() else args.pretrained
    name = args.model if ":" in args.model else args.model.replace("/", "-")
    config: Json = {
        "args": {"model": name, "objective": "outside", "base": "unknown", "seed": 0, "like": args.like},
        "pretrained": pretrained,
        "mixture": None,
        "data": {"domains": data.info["digest"], "weights": weight_files.fingerprint_weights(pretrained or name)},
        "withheld": dict.fromkeys(data.domains, False),  # nobody knows what it saw
    }
    folder = args.out or args.work / "runs" / naming.slug(f"outside_{name}_{Path(pretrained).stem}")
    if (folder / "config.json").exists():
        saved = files.read_json(folder / "config.json")
        if saved["data"].get("weights") == "":  # it recorded none, and is taken as it is
            saved["data"]["weights"] = config["data"]["weights"]
        if (saved["args"], saved["data"]) != (config["args"], config["data"]):
            raise UserError(f"{folder} holds results of other weights or data: choose another --out")
    return Run(folder, config)

"""The command line of the stages that use trained models: which runs to open, and on which device."""

from __future__ import annotations

import argparse
import os
from collections.abc import Sequence
from pathlib import Path

from clipstudy import cli, files, hardware, naming, upgrade, weight_files
from clipstudy.cli import COUNT, WHOLE, UserError
from clipstudy.files import Json
from clipstudy.manifests import DomainManifest
from clipstudy.run_folder import Run


def add_inference_args(parser: argparse.ArgumentParser) -> None:
    """Add the flags that stages 04 and 05 share."""
    cli.add_work_args(parser)
    parser.add_argument("--batch-size", type=COUNT, help="images at a time; the results do not depend on it")
    parser.add_argument("--workers", type=WHOLE, help="processes that load images (default: up to 12 on a GPU, else 0)")
    parser.add_argument("--precision", choices=hardware.PRECISIONS, default="fp32")
    hardware.add_device_arg(parser)

    group = parser.add_argument_group("a model that was not trained here, in place of RUN")
    group.add_argument("--model", help="an open_clip model name, such as ViT-B-32-quickgelu")
    group.add_argument("--pretrained", default="", help="its checkpoint file, or an open_clip tag such as openai")
    group.add_argument("--like", default="", metavar="TAG", help="preprocess images as this open_clip tag does")
    group.add_argument("--out", type=Path, help="the folder for its results (default: under WORK/runs)")


def folder_of(name: str, work: Path) -> Path:
    """Find a run that is named by its folder, or by its name under WORK/runs."""
    is_path = Path(name).is_dir() or os.sep in name
    return Path(name) if is_path else work / "runs" / name


def open_runs(names: Sequence[str], args: argparse.Namespace) -> list[Run]:
    """Open the runs on the command line, and then the model from elsewhere if there is one."""
    folders = [folder_of(name, args.work) for name in names]
    upgrade.upgrade(args.work, folders)
    data = DomainManifest(args.work, args.data_root)

    runs: list[Run] = []
    for folder in folders:
        run = open_finished_run(folder, data)
        if not any(other.folder.samefile(folder) for other in runs):
            runs.append(run)
    if args.model:
        runs.append(run_from_elsewhere(args, data))
    elif args.pretrained or args.like or args.out or not runs:
        raise UserError("name a RUN, or a model from elsewhere with --model and --pretrained")
    return runs


def open_finished_run(folder: Path, data: DomainManifest) -> Run:
    """Open a run, and check that it has final weights and belongs to this dataset."""
    run = Run.open(folder)
    if not run.is_from_elsewhere and not (folder / "model.pt").is_file():
        raise UserError(f"{folder} has not finished training: rerun its 03_train.py command")
    run.weights_digest()  # it names a damaged model.pt
    if run.config["data"]["domains"] != data.info["digest"]:
        raise UserError(
            f"{folder} was made with other data or held-out classes than {data.folder}: "
            "pass the --work folder that it was trained in, or rerun 01_build_captions.py as it was then"
        )
    return run


def run_from_elsewhere(args: argparse.Namespace, data: DomainManifest) -> Run:
    """Describe the model of --model and --pretrained as a run, so that the stages can treat it like one."""
    brings_weights = ":" in args.model
    if not args.pretrained and not brings_weights:
        raise UserError("--model needs --pretrained FILE or TAG, unless it is hf-hub:ORG/NAME or local-dir:PATH")
    name = args.model if brings_weights else args.model.replace("/", "-")  # open_clip also takes ViT-B/32
    pretrained = os.path.abspath(args.pretrained) if Path(args.pretrained).is_file() else args.pretrained
    config: Json = {
        "args": {"model": name, "objective": "outside", "base": "unknown", "seed": 0, "like": args.like},
        "pretrained": pretrained,
        "mixture": None,
        "data": {"domains": data.info["digest"], "weights": weight_files.fingerprint_weights(pretrained or name)},
        "withheld": dict.fromkeys(data.domains, False),  # nobody knows what it was trained on
    }

    folder = args.out or args.work / "runs" / naming.slug(f"outside_{name}_{Path(pretrained).stem}")
    saved = files.read_json_if_exists(folder / "config.json")
    if saved and (saved["args"] != config["args"] or saved["data"] != config["data"]):
        raise UserError(f"{folder} holds results of other weights or data: choose another --out")
    return Run(folder, config)

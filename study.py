"""The Makefile's bookkeeping. It needs only the standard library, so `make plan` works before `make setup`.

    study.py domains ROOT          the dataset's domains, as they are spelled in run names
    study.py match TYPED KNOWN...  the same spelling for the domains that the user typed; nothing if one is unknown
    study.py plan RUN...           runs done and to do, missing datasets, disk space and GPU-hours
    study.py require RUN...        stop if one of --experiments lacks a dataset
    study.py record RUN...         write WORK/plan.json, from which the report lists what is missing
    study.py prune                 delete the snapshots that have been scored

A RUN is experiment,model,objective,base,mixture,seed.
"""

import argparse
import json
import re
import shutil
import statistics
import sys
from pathlib import Path
from typing import NamedTuple

FORMAT = 1  # as common.FORMAT
# What must exist under DATA. Any other base set is a folder of its own name.
DATASETS = {
    "imagenet-captions": [
        "imagenet-captions/imagenet_captions.json",
        "imagenet-captions/imagenet_captions_train_val_split.json",
        "imagenet-captions/in_to_dn_mapping.json",
        "imagenet/train",
    ],
    "imagenet-sketch": ["imagenet-sketch", "imagenet-captions/in_to_dn_mapping.json"],
}
# For estimates: 03_train.py's epochs, parameter counts, and rough sizes for data that has not been read yet.
EPOCHS, SUPERVISED_EPOCHS = 32, 90
PARAMETERS = {"RN50": 102e6, "ViT-S-32": 63e6, "swin_tiny_patch4_window7_224": 91e6}
PARAMETERS |= {"RN-tiny": 2.9e6, "ViT-tiny": 1.8e6, "Swin-micro": 1.7e6}
BASE_ROWS, MIXTURE_ROWS = {"imagenet-captions": 450_000, "cc3m": 3_300_000, "cc12m": 12_400_000}, 170_000


class Run(NamedTuple):
    experiment: str
    model: str
    objective: str
    base: str
    mixture: str
    seed: str

    @property
    def name(self) -> str:
        return f"{self.model}_{self.objective}_{self.base}_{self.mixture}_seed{self.seed}"


def slug(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "_", name)  # as common.slug


def domains(root: Path) -> list[str]:
    """As 01_build_captions.py finds them: by their lists, or else as the folders that hold class folders."""
    listed = [path.name.removesuffix("_train.txt") for path in root.glob("[!.]*_train.txt")]
    folders = [f.name for f in root.glob("[!.]*") if f.name != "__MACOSX" and any(f.glob("[!.]*/[!.]*"))]
    return sorted(map(slug, listed or folders))


def match(typed: str, known: list[str]) -> list[str]:
    """Names are separated by commas, or by spaces where that names known domains."""
    spellings = {name.lower(): name for name in known} | {name: name for name in known}
    for parts in (typed.split(","), typed.replace(",", " ").split()):
        slugs = [slug(part.strip()) for part in parts if part.strip()]
        found = [spellings.get(name) or spellings.get(name.lower(), "") for name in slugs]
        if all(found):
            return found
    return []


def missing_datasets(runs: list[Run], args: argparse.Namespace) -> dict[str, list[Path]]:
    """Experiment -> the paths that it needs and that do not exist."""
    missing: dict[str, list[Path]] = {}
    for run in runs:
        needed = [args.domains_root]
        if args.domains_root == args.data / "domainnet" and args.domains_root.exists():
            needed = [args.domains_root / "real_train.txt"]
        if run.base == args.base:
            needed.append(args.base_source)
        elif run.base != "none":
            needed += [args.data / path for path in DATASETS.get(run.base, [run.base])]
        if "_insketch" in run.mixture:
            needed += [args.data / path for path in DATASETS["imagenet-sketch"]]
        missing.setdefault(run.experiment, []).extend(path for path in needed if not path.exists())
    return missing


def describe_missing(missing: dict[str, list[Path]]) -> str:
    paths = dict.fromkeys(path for paths in missing.values() for path in paths)
    return "\n".join(
        [
            "Missing datasets (see docs/datasets.md; `make data` downloads the public ones):",
            *(f"  {path}, for: {' '.join(e for e, lacks in missing.items() if path in lacks)}" for path in paths),
            f"Experiments that can run without them: {' '.join(e for e in missing if not missing[e]) or 'none'}",
        ]
    )


def count_rows(run: Run, work: Path) -> int:
    split, base = work / "splits" / f"{run.mixture}.json", work / "manifests" / f"base-{run.base}" / "manifest.json"
    mixture = sum(map(len, json.loads(split.read_bytes())["rows"].values())) if split.exists() else MIXTURE_ROWS
    return int(mixture + (json.loads(base.read_bytes())["rows"] if base.exists() else BASE_ROWS.get(run.base, 0)))


def measured_speed(work: Path) -> float | None:
    """The median samples/s per process in the logs so far."""
    speeds = []
    for log in work.glob("runs/*/log.jsonl"):
        processes = json.loads(log.with_name("config.json").read_bytes())["hardware"]["processes"]
        speeds += [json.loads(line)["samples_per_s"] / processes for line in log.read_text().splitlines()[1:]]
    return statistics.median(speeds) if speeds else None


def plan(runs: list[Run], args: argparse.Namespace) -> None:
    speed = args.samples_per_s or measured_speed(args.work)
    todo = {run.name: run for run in runs if not (args.work / "runs" / run.name / "model.pt").exists()}
    epochs = {n: args.epochs or (SUPERVISED_EPOCHS if r.objective == "supervised" else EPOCHS) for n, r in todo.items()}
    samples = {name: count_rows(run, args.work) * epochs[name] for name, run in todo.items()}
    print(f"{'experiment':<16}{'runs':>6}{'done':>6}{'to do':>7}{'M samples':>11}{'GPU-hours':>11}")
    for experiment, names in (by_experiment(runs) | {"all, once each": list({run.name for run in runs})}).items():
        left, total = len(todo.keys() & names), sum(samples.get(name, 0) for name in names)
        hours = f"{total / speed / 3600:,.1f}" if speed else "?"
        print(f"{experiment:<16}{len(names):>6}{len(names) - left:>6}{left:>7}{total / 1e6:>11,.1f}{hours:>11}")

    if speed:
        source = "given" if args.samples_per_s else "the median in this study's logs"
        print(f"\nTraining only, at {speed:,.0f} samples/s per GPU or process ({source}).")
    else:
        print("\nNothing has been trained yet to measure: pass SAMPLES_PER_S=... (per GPU) for GPU-hours.")
    print("Until `make splits` has run, the paper's dataset sizes stand in for yours.")
    weights = {name: 4 * PARAMETERS.get(run.model, PARAMETERS["RN50"]) for name, run in todo.items()}
    kept = 4 * sum(weights.values())  # model.pt, and last.pt with AdamW's two moments
    snapshots = sum(weights[name] * epochs[name] for name in todo)
    free = shutil.disk_usage(next(path for path in (args.work, *args.work.absolute().parents) if path.exists())).free
    print(
        f"Disk still needed: about {kept / 1e9:,.1f} GB, and up to {snapshots / 1e9:,.1f} GB of snapshots "
        f"that `make prune` gives back. Free: {free / 1e9:,.0f} GB."
    )
    missing = missing_datasets(runs, args)
    if any(missing.values()):
        print("The demo world is drawn when it is first needed." if args.drawn else describe_missing(missing))


def by_experiment(runs: list[Run]) -> dict[str, list[str]]:
    return {e: sorted({run.name for run in runs if run.experiment == e}) for e in [run.experiment for run in runs]}


def record(runs: list[Run], work: Path) -> None:
    if work.is_dir():
        scratch = work / ".plan.json.part"
        scratch.write_text(json.dumps({"format": FORMAT, "experiments": by_experiment(runs)}, indent=1))
        scratch.replace(work / "plan.json")


def prune(work: Path) -> None:
    snapshots = [path for path in work.glob("runs/*/epochs/*.pt") if path.stem.isdigit()]
    scored = [path for path in snapshots if path.with_suffix(".json").exists()]
    size = sum(path.stat().st_size for path in scored)
    for path in scored:
        path.unlink()
    print(
        f"deleted {len(scored)} scored snapshots ({size / 1e9:,.2f} GB); kept {len(snapshots) - len(scored)} unscored"
    )


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=["domains", "match", "plan", "require", "record", "prune"])
    parser.add_argument("items", nargs="*")
    for flag in ("--work", "--data", "--domains-root", "--base-source"):
        parser.add_argument(flag, type=Path)
    parser.add_argument("--base", help="the base set that --base-source holds")
    parser.add_argument("--experiments", default="")
    parser.add_argument("--epochs", type=int)
    parser.add_argument("--samples-per-s", type=float)
    parser.add_argument("--drawn", action="store_true", help="the datasets are made on demand")
    return parser.parse_intermixed_args()


def main() -> None:
    args = parse_args()
    if args.command == "domains":
        print(*domains(Path(args.items[0])))
    elif args.command == "match":
        print(*match(args.items[0], args.items[1:]))
    elif args.command == "prune":
        prune(args.work)
    else:
        runs = [Run(*item.split(",")) for item in args.items]
        if args.command == "plan":
            plan(runs, args)
        elif args.command == "record":
            record(runs, args.work)
        elif any((missing := missing_datasets(runs, args)).get(e) for e in args.experiments.split()):
            sys.exit(f"error: nothing was started. {describe_missing(missing)}")


if __name__ == "__main__":
    main()

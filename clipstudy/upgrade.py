"""Bringing a work folder that an earlier version stored to today's form.

This is the only module that knows about older formats. Every stage calls `upgrade` first, so the other modules read
today's form only. The upgrade adds keys to JSON files. It never touches weights, and never renames a folder.

Each file shows by its own keys whether it is old, and is replaced in one step. So an upgrade that was killed continues
at the next command, and an old run that is copied into the folder later is upgraded then.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from clipstudy import files, naming, splits
from clipstudy.cli import UserError
from clipstudy.files import Json

# What a run did before there was such a setting, or such an option of a mixture.
EARLIER_SETTINGS = {
    "init": "none",
    "lock": "none",
    "optimizer": "adamw",
    "augment": "none",
    "negatives": "all",
    "align": None,
}
EARLIER_OPTIONS = {"budget": "paper", "half": None}


def upgrade(work: Path, other_runs: Sequence[Path] = ()) -> None:
    """Bring the folder `work` to today's form. `other_runs` are folders of its runs that are not in WORK/runs.

    A folder that is up to date, or does not exist, is only read.
    """
    if not (old_manifests(work) or old_runs(work, other_runs)):
        return
    if not os.access(work, os.W_OK):
        raise read_only_error(work)

    # Another process may have done the work while this one waited, so the old files are listed again.
    with files.lock(work / ".upgrade.lock", wait=True):
        for path in old_manifests(work):
            upgrade_manifest(path)
        for path in old_runs(work, other_runs):
            upgrade_run(work, path)


def read_only_error(folder: Path) -> UserError:
    return UserError(
        f"{folder} was stored by an earlier version of clipstudy, so its JSON files must be upgraded once, but it is "
        "read-only. Make it writable, or use a writable copy of it. The upgrade does not change any weights"
    )


def replace_json(path: Path, content: Json, indent: int | None = 1) -> None:
    if not os.access(path.parent, os.W_OK):
        raise read_only_error(path.parent)
    files.write_json(path, content, indent)


def with_defaults(content: Json, defaults: Json) -> Json:
    """Add the keys that `content` lacks, after the keys that it has."""
    return content | {key: value for key, value in defaults.items() if key not in content}


# ---- Manifests ------------------------------------------------------------------------------------------------------


def old_manifests(work: Path) -> list[Path]:
    paths = sorted(work.glob("manifests/*/manifest.json"))
    return [path for path in paths if "content" not in files.read_json(path)]


def upgrade_manifest(path: Path) -> None:
    info = files.read_json(path)
    replace_json(path, with_defaults(info, {"content": info["digest"]}))


# ---- Runs -----------------------------------------------------------------------------------------------------------


def old_runs(work: Path, other_runs: Sequence[Path]) -> list[Path]:
    """List the config.json of each run that an earlier version began."""
    paths = sorted(work.glob("runs/*/config.json"))
    paths += [folder / "config.json" for folder in other_runs]
    return [path for path in dict.fromkeys(paths) if path.is_file() and is_old_run(files.read_json(path))]


def is_old_run(config: Json) -> bool:
    is_trained_here = "pretrained" not in config
    return is_trained_here and "left_out" not in config


def upgrade_run(work: Path, path: Path) -> None:
    config = files.read_json(path)
    # In `code`, None stands for a version that left no copy of itself.
    config = with_defaults(config, {"fold": 0, "drops_copies": False, "code": [None]})
    config["args"] = with_defaults(config["args"], EARLIER_SETTINGS)
    config["mixture"] = with_defaults(config["mixture"], EARLIER_OPTIONS)
    config["left_out"] = {}
    for name in splits.base_names(config):
        config["left_out"][name] = rows_left_out(work, name, config) if config["drops_copies"] else []

    # The config is written last, because it is what tells the next command that this run is done.
    if splits.has_begun(path.parent):
        freeze_split(work, config)
    replace_json(path, config)


def rows_left_out(work: Path, base_name: str, config: Json) -> list[int]:
    """Find the rows of a base set that a run did not train on. It left out the copies that were known at the time."""
    path = work / "splits" / f"{naming.in_fold(base_name, config['fold'])}.audit.json"
    return list(files.read_json(path)["rows"]) if path.exists() else []


def freeze_split(work: Path, config: Json) -> None:
    """Mark a run's split as frozen. Stage 02 then keeps its rows, although today's rules might choose others."""
    path = splits.split_path(work, config["mixture"]["name"])
    if not path.exists():
        return
    split = files.read_json(path)
    is_old = "made_from" not in split and not split.get("frozen")
    if is_old and splits.rows_digest(split) == config["data"]["mixture"]:
        split["mixture"] = with_defaults(split["mixture"], EARLIER_OPTIONS)
        replace_json(path, split | {"frozen": True}, indent=None)

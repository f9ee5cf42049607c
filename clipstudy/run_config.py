"""A training run's config.json: what it records, and whether a run that has begun may continue."""

from __future__ import annotations

import contextlib
import importlib.metadata
import platform
import shlex
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from clipstudy import cli, current, files, parallel, splits, weight_files
from clipstudy.cli import UserError, listing
from clipstudy.files import Json
from clipstudy.manifests import DomainManifest, Manifest

LIBRARIES = ("torch", "torchvision", "open_clip_torch", "timm", "numpy", "pillow")
Code = dict[str, bytes]  # the text of 03_train.py and common.py, by file name


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Be the only job that works on a run. The lock lies beside the folder, so a refused command leaves no folder."""
    folder = folder.resolve()
    with contextlib.ExitStack() as held:
        parallel.on_leader(held.enter_context, files.lock(folder.with_name(f".{folder.name}.lock")))
        yield


def read_saved(folder: Path) -> Json | None:
    """Read the config of the run in `folder`. Returns None if the folder has neither weights nor results."""
    if not splits.has_begun(folder):
        return None
    saved = files.read_json(folder / "config.json", "choose another --out")
    if "pretrained" in saved or not any(folder.glob("*.pt")):
        raise UserError(f"{folder} holds results but no weights trained here: delete it, or choose another --out")
    return saved


def is_trained(folder: Path) -> bool:
    """Tell whether a run has its final weights. A model.pt that was cut short is an error."""
    if not (folder / "model.pt").exists():
        return False
    weight_files.require_whole(folder / "model.pt")
    return True


def describe_data(data: DomainManifest, sources: dict[Manifest, Any], init: str) -> Json:
    """Describe the rows that a run trains on, and the weights that it starts from."""
    rows = sources[data]
    digests = {manifest.name: manifest.info["digest"] for manifest in sources}
    digests["mixture"] = files.digest(rows.tolist())
    about = {"digest": files.digest(digests), "rows": sum(map(len, sources.values()))}
    if init != "none":
        about["init"] = weight_files.fingerprint_weights(init)
    about["held_out"] = data.info["held_out"]

    held_out_rows = rows[data.held_out[data.label[rows]]]
    taught = set(data.domain[held_out_rows].tolist())
    withheld = {domain: number not in taught for number, domain in enumerate(data.domains)}
    return {"fold": data.fold, "data": about | digests, "withheld": withheld}


def provenance(device: torch.device, code_folder: Path) -> Json:
    """Describe the commit, the libraries and the hardware."""
    git = f"git -C {shlex.quote(str(code_folder))} describe --always --dirty --abbrev=40 2>/dev/null"
    versions = {"python": platform.python_version()}
    for name in LIBRARIES:
        versions[name] = importlib.metadata.version(name)
    processor = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{platform.machine()} CPU"
    return {
        "commit": subprocess.getoutput(git) or None,  # there may be no git, or no repository
        "versions": versions,
        "hardware": {"device": processor, "processes": parallel.world_size(), "threads": torch.get_num_threads()},
    }


def code_version(code: Code) -> str:
    return files.digest({name: text.hex() for name, text in code.items()})


def write(folder: Path, config: Json, code: Code) -> None:
    """Write config.json, and a copy of the code to compare with or go back to, whether or not it is in git."""
    version = code_version(code)
    for name, text in code.items():
        files.write_bytes(folder / "code" / version / name, text)
    versions = list(dict.fromkeys([*config.get("code", []), version]))
    files.write_json(folder / "config.json", config | {"code": versions})


def behaves_otherwise(saved: Json, behaviour: Json) -> bool:
    """Tell whether today's `behaviour` differs from a run's record. Only what the run recorded is compared."""
    return any(key in saved and not current.same_behaviour(saved[key], now) for key, now in behaviour.items())


def accepted(saved: Json, behaviour: Json) -> Json:
    """Return the config with today's behaviour, marked as accepted. If the behaviour is the same, nothing changes."""
    return saved | behaviour | {"accepted": True} if behaves_otherwise(saved, behaviour) else saved


def refuse_other_settings(folder: Path, saved: Json, config: Json, implied: Json) -> None:
    """Check that a run goes on with the settings and the data that it began with."""
    changes = []
    for part in ("args", "mixture", "model_config", "data"):
        before = implied.get(part, {}) | saved[part]
        now = implied.get(part, {}) | config[part]
        for key in before | now:
            if before.get(key) != now.get(key):
                name = cli.flag_of(key) if part == "args" else f"{part} ({key})"
                changes.append(f"{name}: was {before.get(key)}, now {now.get(key)}")
    if changes:
        raise UserError(
            f"{folder} holds a run with other settings, data or starting weights. Restore them, move that folder "
            f"away, or train elsewhere (--out, or WORK= with Make):{listing(changes)}"
        )


def refuse_other_behaviour(folder: Path, saved: Json, behaviour: Json) -> None:
    """Check that today's code trains in the same way as the code that began the run."""
    if saved.get("sample_behaviour") == []:
        raise UserError(
            f"{folder} was trained on squashed images, but is scored on their centres. Training with --crop 0 now "
            "takes the centre too, so new runs cannot be compared with this one. Train elsewhere (--out, or WORK= with "
            "Make). If your images are almost square, keep the runs with `make accept`, or this one with --accept-code"
        )
    if behaves_otherwise(saved, behaviour):
        raise UserError(
            f"the code no longer trains as it did for {folder}, whose code/ has a copy. Restore the code, give the "
            "new method a name of its own, or train elsewhere (--out, or WORK= with Make). If the change does not "
            "matter, keep the runs with `make accept` and the same WORK, or this one with --accept-code"
        )

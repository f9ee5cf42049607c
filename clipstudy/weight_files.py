"""Saving and reading files of tensors, ours and other people's, without running any code that they hold."""

from __future__ import annotations

import argparse
import contextlib
import pickle
import re
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import open_clip
import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from clipstudy import files
from clipstudy.cli import UserError, listing
from clipstudy.files import Json

# What the libraries raise for a damaged file. Some files that were cut short give an OSError without a file name.
UNREADABLE = (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, TypeError, OSError, SafetensorError)


def save_tensors(path: Path, content: Json) -> None:
    with files.atomic(path) as file:
        torch.save(content, file)


def require_whole(path: Path) -> None:
    """Check that a file that we saved was not cut short. It is a zip file, whose index is at its very end."""
    if not zipfile.is_zipfile(path):
        raise UserError(
            f"{path} is damaged, perhaps by a copy that did not finish. Restore it from a backup, or delete "
            f"{path.parent} to train the run again"
        )


def plain_values() -> list[Any]:
    """List the types that trainers save beside their weights, and that can be rebuilt without running any code."""
    allowed: list[Any] = [np.ndarray, np.dtype, argparse.Namespace]
    for example in (np.float64(0), np.zeros(0)):
        rebuild: Any = example.__reduce__()[0]
        allowed += [rebuild, (rebuild, f"numpy.core.multiarray.{rebuild.__name__}")]  # the second is NumPy 1's name
    codes = "?" + np.typecodes["AllInteger"] + np.typecodes["Float"]
    return allowed + list({type(np.dtype(code)) for code in codes})


def load_tensors(path: Path) -> Json:
    """Read a .pt or .safetensors file, without running any pickled code."""
    with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        if any(name.endswith("/constants.pkl") for name in archive.namelist()):
            raise UserError(
                f"{path} is a TorchScript archive, as OpenAI's own files are. That is a program, which is never run: "
                "name its open_clip tag instead, or save its state_dict() with torch.save"
            )
    with open(path, "rb") as file:
        if file.read(24) == b"version https://git-lfs.":
            raise UserError(f"{path} is a Git LFS pointer, and not the file itself: fetch that with `git lfs pull`")
    try:
        if path.suffix == ".safetensors":
            return dict(open_clip.factory.load_state_dict(str(path)))
        with torch.serialization.safe_globals(plain_values()):
            return dict(torch.load(path, map_location="cpu", weights_only=True))
    except UNREADABLE as error:
        raise UserError(
            f"{path} is damaged, or holds pickled code, which is never run ({type(error).__name__}). "
            "It must be a state dict saved by torch.save or as safetensors"
        ) from error


WEIGHT_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".safetensors")
TRANSFORMERS = (
    "is in the format of transformers, and not of open_clip. Give the same model's open_clip tag, such as "
    "--model ViT-B-32-quickgelu with openai, or a repository or folder that has open_clip_config.json"
)


def read_weights(path: Path) -> dict[str, Tensor]:
    """Read a state dict, without what DistributedDataParallel, torch.compile or open_clip's trainer put around it."""
    content = load_tensors(path)
    for key in ("state_dict", "model_state_dict", "model"):
        if isinstance(content.get(key), dict):
            content = content[key]
            break
    if any(str(key).startswith("vision_model.") for key in content):
        raise UserError(f"{path} {TRANSFORMERS}")
    sizes = ("input_resolution", "context_length", "vocab_size")  # which OpenAI's own state dicts hold as tensors
    weights = {key: value for key, value in content.items() if isinstance(value, Tensor) and key not in sizes}
    return {re.sub(r"^(module\.)+", "", key.replace("_orig_mod.", "")): value for key, value in weights.items()}


def load_weights(model: nn.Module, path: Path) -> None:
    weights = read_weights(path)
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        problems = [line.strip()[:200] for line in str(error).splitlines()[1:]]
        raise UserError(f"{path} does not fit this model; check --model:{listing(problems, 5)}") from error
    if not all(value.isfinite().all() for value in weights.values()):
        raise UserError(f"{path} holds weights that are not finite")


def fingerprint_weights(source: str) -> str:
    """Hash a file, or the files of a local-dir:. A tag or a name on the hub is its own fingerprint."""
    if source.startswith("local-dir:"):
        paths = sorted(filter(Path.is_file, Path(source.removeprefix("local-dir:")).glob("[!.]*")))
        return files.digest([fingerprint_weights(str(path)) for path in paths if path.suffix != ".md"])
    return files.file_hash(source, files.file_state(source)) if Path(source).is_file() else source

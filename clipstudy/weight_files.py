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

from clipstudy import (
    files,
)
from clipstudy.cli import UserError, listing
from clipstudy.files import Json


def save_tensors(path: Path, content: Json) -> None:
    with files.atomic(path) as file:
        torch.save(content, file)


def plain_values() -> list[Any]:
    """What trainers save beside their weights, and that can be rebuilt without running the file's code."""
    scalar, array = np.float64(0).__reduce__()[0], np.zeros(0).__reduce__()[0]
    as_numpy_1_names_them = [(function, f"numpy.core.multiarray.{function.__name__}") for function in (scalar, array)]  # type: ignore[union-attr]
    number_types = {type(np.dtype(code)) for code in "?" + np.typecodes["AllInteger"] + np.typecodes["Float"]}
    return [scalar, array, *as_numpy_1_names_them, np.ndarray, np.dtype, *number_types, argparse.Namespace]


def load_tensors(path: Path) -> Json:
    """A .pt or .safetensors file's contents, without running any pickled code."""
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
    except (pickle.UnpicklingError, RuntimeError, EOFError, KeyError, IndexError, TypeError, SafetensorError) as error:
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
    """A state dict, less whatever DistributedDataParallel, torch.compile or open_clip's trainer wrapped around it."""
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
    """The SHA-256 of a file, or of the files in a local-dir:. A tag or a name on the hub stands for itself."""
    if source.startswith("local-dir:"):
        paths = sorted(filter(Path.is_file, Path(source.removeprefix("local-dir:")).glob("[!.]*")))
        return files.digest([fingerprint_weights(str(path)) for path in paths if path.suffix != ".md"])
    return files.file_hash(source, files.file_state(source)) if Path(source).is_file() else source

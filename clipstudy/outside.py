"""Models from open_clip: their configurations, and weights that were not trained here."""

from __future__ import annotations

import pickle
from pathlib import Path
from typing import Any

import open_clip
from safetensors import SafetensorError

from clipstudy import cli, files, weight_files
from clipstudy.cli import UserError
from clipstudy.files import Json
from clipstudy.run_folder import Run


def model_config(name: str) -> Json:
    try:
        config: Json | None = open_clip.get_model_config(name)
    except (OSError, RuntimeError) as error:  # of a name on the hub, or a local-dir:
        raise UserError(
            f"cannot read {name}'s open_clip_config.json ({error}). If the name is right and that file is missing, "
            f"it {weight_files.TRANSFORMERS}"
        ) from error
    if config is None:
        raise UserError(
            f"unknown model {name!r}; choose RN50, ViT-S-32, one of MODEL_CONFIGS in common.py such as Conv-tiny, "
            "or another of open_clip.list_models()"
        )
    return config


def load_outside(name: str, pretrained: str, like: str = "") -> Any:
    """Load a model that was not trained here, from a file, an open_clip tag, or a name that brings its own weights.

    A file records neither its activation nor its preprocessing. `like` names a tag that has the same.
    """
    if pretrained and Path(pretrained).is_dir():
        raise UserError(
            f"{pretrained} is a folder. Name the file of weights in it or, if it has open_clip_config.json, "
            f"spell it local-dir:{pretrained} for --init or --model"
        )
    quick = bool(model_config(name).get("quick_gelu"))
    from_file = Path(pretrained).is_file()
    twin = name.removesuffix("-quickgelu") if quick else f"{name}-quickgelu"
    tags = open_clip.list_pretrained_tags_by_model(name)
    tag = like if from_file else pretrained
    if like and not from_file:
        raise UserError("--like goes with a --pretrained file")
    if tag and not open_clip.get_pretrained_cfg(name, tag):
        kind = "not" if like else "neither a file nor"
        raise UserError(f"{tag} is {kind} one of {name}'s open_clip tags ({', '.join(tags) or 'none'})")
    if tag and open_clip.get_pretrained_cfg(name, tag).get("quick_gelu", False) != quick:
        raise UserError(f"QuickGELU mismatch: the {tag} weights need --model {twin}")
    if from_file:
        has_bias = "logit_bias" in weight_files.read_weights(Path(pretrained))  # as SigLIP's weights have
        model = open_clip.create_model(name, init_logit_bias=0.0 if has_bias else None)
        weight_files.load_weights(model, Path(pretrained))
        usual = model.visual.preprocess_cfg

        def preprocess(tag: str) -> Json:
            return usual | {k: v for k, v in open_clip.get_pretrained_cfg(name, tag).items() if k in usual}

        model.visual.preprocess_cfg = preprocess(like)
        if not like and twin in open_clip.list_models():
            cli.warn(
                f"a checkpoint does not record its activation, and {name} uses {'QuickGELU' if quick else 'GELU'}. "
                f"If it was trained with the other (OpenAI's use QuickGELU), pass --model {twin}"
            )
        others = [other for other in tags if preprocess(other) != usual]
        if not like and others:
            cli.warn(
                f"images get OpenAI's preprocessing. If these weights are {' or '.join(others)}, pass --like TAG, "
                "or in training --init TAG"
            )
        return model
    try:
        return open_clip.create_model(name, pretrained=pretrained or None, require_pretrained=True)
    except (RuntimeError, SafetensorError, pickle.UnpicklingError) as error:
        for path in Path(name.removeprefix("local-dir:")).glob("*"):
            if path.suffix in weight_files.WEIGHT_SUFFIXES:
                weight_files.load_tensors(path)  # which names what is wrong with it
        raise UserError(f"cannot load {name}: {error}") from error


def load_run(run: Run) -> Any:
    """Load the model of a run folder that holds results for weights from elsewhere."""
    source = run.config["pretrained"] or run.model_name
    if run.config["data"]["weights"] not in ("", weight_files.fingerprint_weights(source)):
        raise UserError(f"{source} has moved or changed since {run.folder} was made")
    model = load_outside(run.model_name, run.config["pretrained"], run.config["args"]["like"])
    if cli.is_leader():
        files.write_json(run.folder / "config.json", run.config)  # only now is it known to be good
    return model

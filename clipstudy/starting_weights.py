"""What `03_train.py --init` names, and how a pretrained tower is built and locked."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any

import open_clip
import timm
from torch import nn

from clipstudy import outside, weight_files
from clipstudy.cli import UserError
from clipstudy.files import Json


def full_name(init: str) -> str:
    """Spell --init in full: with `timm/` before a timm image tower, and `hf-hub:` before a whole model on the hub."""
    init = os.path.expanduser(init)  # a recipe's flags have not been through a shell
    name = init.removeprefix("hf-hub:")
    is_file = Path(init).exists() or init.endswith(weight_files.WEIGHT_SUFFIXES)
    if is_file or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name):
        return init
    # Many of open_clip's own models are kept under timm/. timm would load only their image towers.
    repositories = [
        open_clip.get_pretrained_cfg(model, tag).get("hf_hub") for model, tag in open_clip.list_pretrained()
    ]
    is_clip = f"{name}/" in repositories
    is_tower = name.startswith("timm/") and timm.is_model(name.removeprefix("timm/")) and not is_clip
    return name if is_tower else f"hf-hub:{name}"


def model_name(model: str, init: str) -> str:
    """Give the name of the architecture. A whole model from the hub or from a folder takes the place of --model."""
    if init.startswith(("hf-hub:", "local-dir:")):
        return init
    if ":" in model:
        raise ValueError("a model that brings its own weights goes with --init, not --model")
    return model.replace("/", "-")  # as open_clip spells ViT-B/32


def timm_tower(init: str) -> str | None:
    """Give timm's name for the image tower that --init names. Returns None if it names anything else."""
    if init.startswith("timm/") and not Path(init).exists():
        return init.removeprefix("timm/")
    return None


def architecture_of(model: str, init: str) -> Json:
    """Give open_clip's configuration of the model that would be trained."""
    architecture = outside.model_config(model)
    text = architecture.get("text_cfg", {})
    if "vision_cfg" not in architecture or "multimodal_cfg" in architecture or "hf_model_name" in text or not text:
        raise UserError(f"{model} is not a plain image-text model that can be trained here")
    tower = timm_tower(init)
    if not tower:
        return architecture

    if not timm.is_model_pretrained(tower):
        raise UserError(f"timm has no weights called {tower}: see timm.list_pretrained()")
    size = architecture["vision_cfg"].get("image_size", 224)
    options: Json = {"img_size": size} if timm.get_pretrained_cfg_value(tower, "fixed_input_size") else {}
    trunk = timm.create_model(tower, num_classes=0, **options)
    # A timm tower gets no new projection. The text tower learns to match the tower's own features.
    vision = {"timm_model_name": tower, "timm_proj": "none", "timm_pool": None, "timm_model_kwargs": options}
    return architecture | {"embed_dim": trunk.head_hidden_size, "vision_cfg": vision | {"image_size": size}}


def timm_options(model: str, init: str) -> Json:
    """Give the options with which open_clip.create_model loads a pretrained timm tower."""
    architecture = architecture_of(model, init)
    vision = architecture["vision_cfg"] | {"timm_model_pretrained": True}
    return {"embed_dim": architecture["embed_dim"], "vision_cfg": vision}


def timm_preprocessing(tower: str) -> Json:
    return {key: timm.get_pretrained_cfg_value(tower, key) for key in ("mean", "std", "interpolation")}


def load_into(model: Any, name: str, init: str, trains_logit_bias: bool) -> None:
    """Copy a whole pretrained model into `model`. A part that it lacks, such as a classifier's head, stays random."""
    source = outside.load_outside(name, "" if init == name else init)
    model.load_state_dict(source.state_dict(), strict=False)  # load_outside has checked that the towers match
    model.visual.preprocess_cfg = source.visual.preprocess_cfg
    if getattr(model, "logit_bias", None) is not None:  # a model on the hub may have one that the loss does not use
        model.logit_bias.requires_grad_(trains_logit_bias)


def lock_tower(model: Any, tower: str) -> None:
    """Freeze the "image" or the "text" tower. It also stays in eval mode, so BatchNorm's statistics do not change."""
    for name, part in [*model.named_children(), *model.named_parameters(recurse=False)]:
        its_tower = "image" if name == "visual" else "text"
        if its_tower == tower and not name.startswith("logit_"):
            part.requires_grad_(False)
            if isinstance(part, nn.Module):
                part.eval()

"""What the stages share. The study comes first: the class split, models, losses, objectives and mixtures.
The plumbing follows: messages, files, tables, torchrun, manifests, copies, images and finished runs.

Importing this module registers MODEL_CONFIGS with open_clip, and Conv-tiny's tower with timm. It does nothing else.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import contextvars
import copy
import csv
import ctypes
import dataclasses
import datetime
import fcntl
import functools
import hashlib
import importlib.util
import io
import itertools
import json
import logging
import math
import os
import pickle
import platform
import random
import re
import resource
import shutil
import signal
import subprocess
import sys
import traceback
import unicodedata
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple, NoReturn

import numpy as np
import open_clip
import timm
import torch
import torch.distributed as dist
import torch.nn.functional as F
from open_clip.modified_resnet import AttentionPool2d, ModifiedResNet
from open_clip.transformer import ResidualAttentionBlock
from PIL import Image, ImageOps, PngImagePlugin
from safetensors import SafetensorError
from torch import Tensor, nn
from torchvision.transforms import Compose
from tqdm import tqdm

Json = dict[str, Any]

FORMAT = 1  # of every stored file; docs/formats.md

# ---- The class split ------------------------------------------------------------------------------------------------

# DomainNet's. A model never trains on these classes in its test domain, and is scored on them there.
NATURAL = "real"
HELD_OUT = (
    "aircraft carrier", "axe", "banana", "barn", "bed", "candle", "lion", "mountain", "necklace", "penguin",
    "pizza", "saxophone", "television", "tractor", "traffic light",
)  # fmt: skip

FOLD_SEED = 0


def fold_classes(named: Sequence[str], eligible: Sequence[str], fold: int) -> list[str]:
    """The classes that a fold holds out. Fold 0 has the named ones; each further fold takes as many of the others."""
    if fold == 0:
        return list(named)
    others = [name for name in eligible if name not in named]
    random.Random(FOLD_SEED).shuffle(others)
    possible = 1 + len(others) // len(named)
    if fold >= possible:
        raise UserError(
            f"there is no fold {fold}: besides the {len(named)} held-out classes, {len(others)} have training and test "
            f"images in every domain, which allows FOLDS={possible} at most. Lower it, or hold out fewer classes"
        )
    chosen = others[(fold - 1) * len(named) : fold * len(named)]
    return [name for name in eligible if name in chosen]


# ---- Models ---------------------------------------------------------------------------------------------------------

TINY_TEXT = {"context_length": 77, "vocab_size": 49408, "width": 32, "heads": 2, "layers": 1}
SWIN = {"timm_model_name": "swin_tiny_patch4_window7_224", "timm_pool": "", "timm_proj": "linear", "image_size": 224}
SWIN_MICRO = {"img_size": 32, "window_size": 4, "embed_dim": 24, "depths": [1, 2], "num_heads": [2, 4]}
MODEL_CONFIGS: dict[str, Json] = {
    "swin_tiny_patch4_window7_224": {
        "embed_dim": 512,
        "vision_cfg": SWIN,
        "text_cfg": open_clip.get_model_config("RN50")["text_cfg"],
    },
    "RN-lite": {
        "embed_dim": 256,
        "vision_cfg": {"image_size": 64, "layers": [2, 2, 2, 2], "width": 64, "patch_size": None},
        "text_cfg": TINY_TEXT | {"width": 128, "heads": 4, "layers": 3},
    },
    "RN-tiny": {
        "embed_dim": 64,
        "vision_cfg": {"image_size": 32, "layers": [1, 1, 1, 1], "width": 16, "patch_size": None},
        "text_cfg": TINY_TEXT,
    },
    "Conv-tiny": {
        "embed_dim": 64,
        "vision_cfg": {"image_size": 32, "timm_model_name": "conv_tiny", "timm_proj": None},
        "text_cfg": TINY_TEXT | {"width": 64, "heads": 4, "mlp_ratio": 1.0},
    },
    "ViT-tiny": {
        "embed_dim": 64,
        "vision_cfg": {"image_size": 32, "layers": 3, "width": 64, "head_width": 16, "patch_size": 8},
        "text_cfg": TINY_TEXT,
    },
    "Swin-micro": {
        "embed_dim": 64,
        "vision_cfg": SWIN | {"image_size": 32, "timm_model_kwargs": SWIN_MICRO},
        "text_cfg": TINY_TEXT,
    },
}
# open_clip.add_model_config reads only files, and a copied stage has none beside it.
open_clip.factory._MODEL_CONFIGS.update(MODEL_CONFIGS)

PROMPTS = (
    *open_clip.OPENAI_IMAGENET_TEMPLATES,
    *(
        f"{style} of {article} {{}}.".format
        for style in ("a clipart", "an infograph", "a quickdraw")
        for article in ("a", "the")
    ),
)


class ConvTiny(nn.Sequential):
    """A tower that learns from a few thousand small images in a few epochs, after cifar10-airbench (Jordan 2024)."""

    def __init__(self, outputs: int) -> None:
        # The first convolution is fixed. It whitens 2 x 2 patches: Haar filters times opponent colours, of both signs.
        haar = torch.tensor([[1.0, 1], [1, -1]])
        colours = F.normalize(torch.tensor([[1.0, 1, 1], [1, 0, -1], [1, -2, 1]]), dim=1)
        filters = torch.einsum("kc,iy,jx->kijcyx", colours, haar, haar).reshape(12, 3, 2, 2) / 2
        whiten = nn.Conv2d(3, 24, 2, stride=2, bias=False).requires_grad_(False)
        whiten.weight.copy_(torch.cat([filters, -filters]))

        # The stem has nothing to learn, which spares the backward pass through the largest maps.
        layers = collections.OrderedDict[str, nn.Module]()
        layers["stem"] = nn.Sequential(whiten, nn.BatchNorm2d(24, affine=False), nn.GELU())
        for i, (before, width) in enumerate(itertools.pairwise((24, 32, 64, 96)), 1):
            first, second = (nn.Conv2d(channels, width, 3, padding=1, bias=False) for channels in (before, width))
            for conv in (first, second):  # so that the block starts as the identity
                nn.init.dirac_(conv.weight.data[: conv.in_channels])
            layers[f"block{i}a"] = nn.Sequential(first, nn.MaxPool2d(2), nn.BatchNorm2d(width), nn.GELU())
            layers[f"block{i}b"] = nn.Sequential(second, nn.BatchNorm2d(width), nn.GELU())
        layers["head"] = nn.Sequential(nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(96, outputs, bias=False))
        super().__init__(layers)

    def forward_intermediates(self, x: Tensor, **_: Any) -> tuple[Tensor, list[Tensor]]:
        """The last feature map, as open_clip asks a timm model for it."""
        for layer in list(self)[:-1]:
            x = layer(x)
        return x, [x]

    def forward_head(self, x: Tensor) -> Tensor:
        return self[-1](x)


@timm.models.register_model
def conv_tiny(num_classes: int, **_: Any) -> ConvTiny:
    """open_clip builds any tower that timm knows."""
    return ConvTiny(num_classes)


class OneQueryPool(AttentionPool2d):
    """open_clip's attention pool, for the only query whose answer it returns.

    With one query, the key and value projections move off the positions: q.(Wx + b) = (qW).x + q.b, and the
    weighted sum of (Wx + b) is W(the weighted sum of x) + b.
    """

    def forward(self, x: Tensor) -> Tensor:
        x = x.flatten(2).transpose(1, 2)
        x = torch.cat([x.mean(1, keepdim=True), x], 1) + self.positional_embedding.to(x.dtype)  # [n, positions, c]
        heads = (self.num_heads, -1)
        query = self.q_proj(x[:, 0]).unflatten(1, heads)  # [n, heads, d]
        query = query * query.shape[-1] ** -0.5
        scores = torch.einsum("nhd,hdc->nhc", query, self.k_proj.weight.unflatten(0, heads)) @ x.transpose(1, 2)
        scores = scores + (query * self.k_proj.bias.view(heads)).sum(-1, keepdim=True)
        pooled = torch.einsum("nhc,hdc->nhd", scores.softmax(-1) @ x, self.v_proj.weight.unflatten(0, heads))
        return self.c_proj(pooled.flatten(1) + self.v_proj.bias)


class Classifier(nn.Module):
    """The supervised baseline: an image tower, ReLU and one linear layer."""

    def __init__(self, clip: Any, outputs: int) -> None:
        super().__init__()
        self.visual = clip.visual
        self.head = nn.Linear(clip.embed_dim, outputs)


def model_config(name: str) -> Json:
    try:
        config: Json | None = open_clip.get_model_config(name)
    except (OSError, RuntimeError) as error:  # of a name on the hub, or a local-dir:
        raise UserError(
            f"cannot read {name}'s open_clip_config.json ({error}). If the name is right and that file is missing, "
            f"it {TRANSFORMERS}"
        ) from error
    if config is None:
        raise UserError(
            f"unknown model {name!r}; choose RN50, ViT-S-32, {', '.join(MODEL_CONFIGS)} "
            "or another of open_clip.list_models()"
        )
    return config


def create_model(name: str, method: Clip | None = None, outputs: int = 0, **options: Any) -> Any:
    """An open_clip model, untrained unless `options` say otherwise. Its weights keep open_clip's names."""
    method = method or find_objective("clip")
    model = open_clip.create_model(name, **options | method.model_options)
    if isinstance(model.visual, ModifiedResNet):
        model.visual.attnpool.__class__ = OneQueryPool
    model.visual.to(memory_format=torch.channels_last)
    return method.wrap(model, outputs)


def encode_image(visual: nn.Module, images: Tensor) -> Tensor:
    """Unnormalised fp32 features. Some of open_clip's towers return their tokens too."""
    output = visual(images)
    if isinstance(output, dict):
        output = output["pooled"]
    elif isinstance(output, tuple):
        output = output[0]
    return output.float()


class Prefixes(NamedTuple):
    """A batch's distinct captions as a grid [captions, length], and the distinct beginnings among them."""

    words: Tensor  # [prefixes]: each prefix's last token
    positions: Tensor  # [prefixes]: where that token stands in its caption
    layout: Tensor  # [captions * length]: the prefix that ends in each cell of the grid
    cells: Tensor  # [prefixes]: the first cell in which each prefix ends
    ends: Tensor  # [captions]: the cell of each end token
    order: Tensor  # [n]: the distinct caption of each of the batch's rows


def text_length(tokens: Tensor, device: torch.device) -> int:
    """The longest caption's. On a GPU it is rounded up, as cuDNN plans its attention anew for every shape."""
    length = int(tokens.argmax(1).max()) + 1  # the end token has the highest id
    return min(tokens.shape[1], 16 * math.ceil(length / 16)) if device.type == "cuda" else length


def find_prefixes(tokens: Tensor, device: torch.device) -> Prefixes:
    """Worked out on the host, so that the device is never waited for."""
    length = text_length(tokens, device)
    captions, order = np.unique(tokens[:, :length].numpy(), axis=0, return_inverse=True)
    if device.type == "cuda":  # for the same reason the grid keeps the batch's height; a repeat adds no prefix
        captions = np.pad(captions, ((0, len(tokens) - len(captions)), (0, 0)), "edge")
    last = captions.argmax(1)

    # In sorted captions, a position is a new prefix from where the caption first differs from the one above.
    new = np.arange(length) <= last[:, None]
    new[1:] &= np.logical_or.accumulate(captions[1:] != captions[:-1], axis=1)
    # Number the new ones. Any other cell takes the number above it.
    numbers = np.where(new, new.cumsum().reshape(new.shape) - 1, 0)
    layout = np.maximum.accumulate(numbers)

    cells = np.flatnonzero(new)
    ends = np.arange(len(captions)) * length + last
    arrays = captions[new], cells % length, layout.ravel(), cells, ends, order.ravel()
    return Prefixes(*(torch.from_numpy(array).to(device, non_blocking=True) for array in arrays))


def encode_text(model: Any, tokens: Tensor) -> Tensor:
    """model.encode_text(tokens, normalize=True) for host `tokens` [n, context], with each distinct prefix done once.

    Under a causal mask a position depends only on the tokens up to it. So padding needs no work, and captions
    share all the work on a common beginning. Only attention sees the captions laid out in rows.
    """
    device = model.logit_scale.device
    causal = type(model) is open_clip.CLIP and model.attn_mask is not None and model.text_pool_type == "argmax"
    if not causal or any(type(block) is not ResidualAttentionBlock for block in model.transformer.resblocks):
        return F.normalize(model.encode_text(tokens.to(device)).float(), dim=-1)

    prefixes = find_prefixes(tokens, device)
    count, needed = len(prefixes.ends), prefixes.cells
    length = len(prefixes.layout) // count
    x = model.token_embedding(prefixes.words)  # [prefixes, width]
    x = x + model.positional_embedding.index_select(0, prefixes.positions)
    for block in model.transformer.resblocks:
        attention = block.attn
        qkv = F.linear(block.ln_1(x), attention.in_proj_weight, attention.in_proj_bias)
        qkv = qkv.index_select(0, prefixes.layout).view(count, length, 3, attention.num_heads, -1)
        q, k, v = qkv.permute(2, 0, 3, 1, 4)  # each [captions, heads, length, d]
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).reshape(count * length, -1)
        if block is model.transformer.resblocks[-1]:  # from here on, only the end token matters
            needed = prefixes.ends
            x = x.index_select(0, prefixes.layout[needed])
        x = x + block.ls_1(attention.out_proj(mixed.index_select(0, needed)))
        x = x + block.ls_2(block.mlp(block.ln_2(x)))
    x, projection = model.ln_final(x), model.text_projection
    if projection is not None:
        x = projection(x) if isinstance(projection, nn.Linear) else x @ projection
    return F.normalize(x.float(), dim=-1).index_select(0, prefixes.order)


@functools.cache
def tokenizer(model_name: str) -> Any:
    try:
        return open_clip.get_tokenizer(model_name)
    except ImportError as error:
        package = error.name or str(error)
        raise UserError(f"{model_name}'s tokenizer needs a package that is missing: pip install {package}") from error


@functools.cache
def prompt_tokens(model_name: str, class_name: str) -> Tensor:
    return tokenizer(model_name)([prompt(class_name) for prompt in PROMPTS])


@torch.no_grad()
def class_embeddings(model: Any, model_name: str, classes: Sequence[str]) -> Tensor:
    """[classes, dimensions]: the normalised mean of each class's normalised prompts."""
    means = []
    for names in chunks(classes, 16):
        features = encode_text(model, torch.cat([prompt_tokens(model_name, name) for name in names]))
        means.append(features.view(len(names), len(PROMPTS), -1).mean(1))
    return F.normalize(torch.cat(means), dim=-1)


def for_inference(visual: nn.Module) -> Any:
    """Fold a ResNet's BatchNorm into the convolution before it, in place."""
    if isinstance(visual, ModifiedResNet):
        for parent in list(visual.modules()):
            children = list(parent.named_children())
            for (first, conv), (second, norm) in zip(children, children[1:], strict=False):
                if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                    setattr(parent, first, nn.utils.fuse_conv_bn_eval(conv, norm))
                    setattr(parent, second, nn.Identity())
    return visual


# ---- Losses, of unit-length features [batch, dimensions] ---------------------------------------------------------


def clip_loss(images: Tensor, texts: Tensor, scale: Tensor, ignored: Tensor | None = None) -> Tensor:
    logits = scale * images @ texts.T
    if ignored is not None:
        logits = logits.masked_fill(ignored, -math.inf)
    pairs = torch.arange(len(logits), device=logits.device)
    return (F.cross_entropy(logits, pairs) + F.cross_entropy(logits.T, pairs)) / 2


def siglip_loss(images: Tensor, texts: Tensor, scale: Tensor, bias: Tensor, ignored: Tensor | None = None) -> Tensor:
    logits = scale * images @ texts.T + bias
    signs = 2 * torch.eye(len(logits), device=logits.device) - 1
    terms = F.logsigmoid(signs * logits)
    if ignored is not None:
        terms = terms.masked_fill(ignored, 0)
    return -terms.sum() / len(logits)


class BlipHeads(nn.Module):
    """BLIP's matching and captioning losses, from one small decoder that attends to the image."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        width, heads = model.transformer.width, model.transformer.resblocks[0].attn.num_heads
        with torch.no_grad():
            _, grid = self.grid(model.visual.eval(), torch.zeros(1, 3, *model.visual.image_size))
        channels = grid.shape[-1]
        self.project = nn.Sequential(nn.LayerNorm(channels), nn.Linear(channels, width))
        self.layers = nn.ModuleList(
            nn.TransformerDecoderLayer(width, heads, 4 * width, 0, "gelu", batch_first=True, norm_first=True)
            for _ in range(min(2, model.transformer.layers))
        )
        self.norm, self.match = nn.LayerNorm(width), nn.Linear(width, 2)

    @staticmethod
    def grid(visual: Any, images: Tensor) -> tuple[Tensor, Tensor]:
        """Image features, and the last feature map as [n, positions, channels]."""
        output = visual.forward_intermediates(images, indices=1)
        return output["image_features"], output["image_intermediates"][0].flatten(2).transpose(1, 2)

    def decode(self, words: Tensor, memory: Tensor, **masks: Any) -> Tensor:
        for layer in self.layers:
            words = layer(words, memory, **masks)
        return self.norm(words)

    @staticmethod
    def hard_negatives(similarity: Tensor) -> tuple[Tensor, Tensor]:
        """A wrong caption for each image, and a wrong image for each caption, drawn by the softmax of `similarity`."""
        others = similarity.float().fill_diagonal_(-math.inf)
        # The largest logit after Gumbel noise is a draw from the softmax, and needs no wait for the device.
        noise = -torch.empty(2, *others.shape, device=others.device).exponential_().clamp_(min=1e-20).log()
        wrong_text, wrong_image = (torch.stack([others, others.T]) + noise).argmax(2)
        return wrong_text, wrong_image

    def matching(self, words: Tensor, memory: Tensor, real: Tensor, similarity: Tensor) -> Tensor:
        """Tell the n true pairs from 2n false ones, by the decoder's state at the start token."""
        n, device = len(words), words.device
        own = torch.arange(n, device=device)
        wrong_text, wrong_image = self.hard_negatives(similarity)
        texts, images = torch.cat([own, wrong_text, own]), torch.cat([own, own, wrong_image])
        states = self.decode(
            words.index_select(0, texts), memory.index_select(0, images), tgt_key_padding_mask=~real[texts]
        )
        is_true = torch.arange(3 * n, device=device) < n
        return F.cross_entropy(self.match(states[:, 0]).float(), is_true.long())

    def captioning(self, model: Any, words: Tensor, memory: Tensor, tokens: Tensor, predicted: Tensor) -> Tensor:
        """Predict each token from the image and the tokens before it. The output layer is the token embedding."""
        steps = words.shape[1] - 1
        future = torch.ones(steps, steps, dtype=torch.bool, device=words.device).triu(1)
        states = self.decode(words[:, :-1], memory, tgt_mask=future, tgt_is_causal=True).flatten(0, 1)
        logits = F.linear(states.index_select(0, predicted), model.token_embedding.weight)
        return F.cross_entropy(logits.float(), tokens[:, 1:].flatten()[predicted], label_smoothing=0.1)

    def forward(self, model: Any, grid: Tensor, tokens: Tensor, similarity: Tensor) -> Tensor:
        ends = tokens.argmax(1, keepdim=True)  # the end token has the highest id
        length = text_length(tokens, grid.device)
        real = torch.arange(length) <= ends  # [n, length]: not padding
        predicted = real[:, 1:].flatten().nonzero()[:, 0]  # positions that have a next token
        tokens, real, predicted = (t.to(grid.device, non_blocking=True) for t in (tokens[:, :length], real, predicted))
        words = model.token_embedding(tokens) + model.positional_embedding[:length]  # [n, length, width]
        memory = self.project(grid)  # [n, positions, width]
        matching = self.matching(words, memory, real, similarity)
        return matching + self.captioning(model, words, memory, tokens, predicted)


# With --optimizer muon, these are multiples of --lr. A class's word is in few batches, so it needs larger steps than
# the rest of the text tower can bear.
MUON_SCALE, WORD_SCALE = 0.1 / 3e-3, 20


class Muon(torch.optim.AdamW):
    """Muon (Jordan et al. 2024) for the group of weights that has `muon`, and AdamW for the others."""

    def __init__(self, *inputs: Any, **options: Any) -> None:
        super().__init__(*inputs, **options)
        self._step_supports_amp_scaling = False  # so that fp16's scaler skips a step that overflows, as we would not

    @staticmethod
    def orthogonalised(x: Tensor) -> Tensor:
        """Roughly: three Newton-Schulz steps bring each singular value of [few, many] near 1."""
        x = x / (x.norm() + 1e-7)
        for _ in range(3):
            gram = x @ x.T
            x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
        return x

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weights in group["params"] if group.get("muon") else ():
                if weights.grad is None:
                    continue
                momentum = self.state[weights].setdefault("momentum", torch.zeros_like(weights))
                self.state[weights].setdefault("step", torch.zeros(()))  # AdamW expects one when it loads a state
                nesterov = weights.grad.add(momentum.mul_(0.8).add_(weights.grad), alpha=0.8)
                weights.mul_(len(weights) ** 0.5 / weights.norm())  # BatchNorm follows, so only the step's size changes
                weights.sub_(self.orthogonalised(nesterov.flatten(1)).view(weights.shape), alpha=group["lr"])
                weights.grad = None  # which AdamW then passes over
        super().step()


# ---- Objectives: each is one class, and docs/forking.md adds another ------------------------------------------------


class MicroBatch(NamedTuple):
    """What the image tower sees at once. Whatever the objective's `targets` do not name is None."""

    images: Tensor  # normalised [n, 3, h, w]
    tokens: Any  # [n, context], on the host
    texts: Any  # unit features of the captions [n, dimensions]
    labels: Any  # [n]
    domains: Any = None  # [n]: places in the dataset's list of domains. A base set counts as the natural one


class GlobalBatch(NamedTuple):
    """A whole step's samples, from every process."""

    images: Tensor  # unit features [batch, dimensions]
    texts: Any  # likewise
    labels: Any  # [batch]
    ignored: Any = None  # [batch, batch]: true for the pairs that --negatives leaves out of the loss
    domains: Any = None  # [batch]


OBJECTIVES: dict[str, Clip] = {}


def objective(name: str) -> Callable[[Any], Any]:
    """Enter a class in OBJECTIVES, which makes it a choice of 03_train.py --objective."""

    def enter(definition: Any) -> Any:
        OBJECTIVES[name] = definition()
        return definition

    return enter


def find_objective(name: str, settings: Json | None = None) -> Clip:
    """With a run's settings as its `args`, if they are given."""
    if name not in OBJECTIVES:
        raise UserError(
            f"this common.py has no objective {name!r}, only {', '.join(OBJECTIVES)}: use the common.py that defines "
            "it. A run keeps a copy of its own in code/"
        )
    method = copy.copy(OBJECTIVES[name])
    method.args = argparse.Namespace(**method.defaults | (settings or {}))
    return method


@objective("clip")
class Clip:
    """The contrastive objective. The others inherit from it, and override what differs."""

    targets: tuple[str, ...] = ("tokens",)  # what is loaded beside each image: "tokens", "labels", "domains"
    defaults: Json = {}  # 03_train.py's settings, where they differ from CLIP's. A new name becomes a recorded flag
    args: argparse.Namespace  # the run's settings
    model_options: Json = {}  # for open_clip.create_model

    def wrap(self, clip: Any, outputs: int) -> Any:
        """The model that is saved. `outputs` is the number of labels."""
        return clip

    def create_heads(self, model: Any) -> Any:
        """A module that only training needs, and that model.pt leaves out."""
        return None

    def encode(self, model: Any, heads: Any, batch: MicroBatch) -> tuple[Tensor, Tensor | None]:
        """Unit image features, and the part of the loss that needs no other micro-batch."""
        return F.normalize(model.visual(batch.images).float(), dim=-1), None

    def loss(self, model: Any, batch: GlobalBatch) -> Tensor | None:
        """The part of the loss that compares all of a step's samples."""
        return clip_loss(batch.images, batch.texts, model.logit_scale.exp(), batch.ignored)

    def create_optimizer(self, module: nn.Module, args: argparse.Namespace) -> torch.optim.Optimizer:
        """A group's learning rate is the schedule's, times its `scale`."""
        plain, decayed, convolutions, words = (list[Tensor]() for _ in range(4))
        muon = args.optimizer == "muon"
        for name, parameter in module.named_parameters():
            if parameter.ndim < 2 or any(word in name for word in ("bn", "ln", "bias", "logit_scale")):
                plain.append(parameter)
            elif muon and parameter.ndim == 4:
                convolutions.append(parameter)
            elif muon and "token_embedding" in name:
                words.append(parameter)
            else:
                decayed.append(parameter)
        groups: list[Json] = [{"params": plain, "weight_decay": 0.0}, {"params": decayed}]
        if muon:
            groups += [
                {"params": convolutions, "muon": True, "scale": MUON_SCALE},
                {"params": words, "scale": WORD_SCALE},
            ]
        optimizer = Muon if muon else torch.optim.AdamW
        return optimizer(groups, args.lr, (0.9, args.beta2), args.eps, args.weight_decay, fused=True)

    def decayed_rate(self, step: int, steps: int, args: argparse.Namespace) -> float:
        """The learning rate after the warm-up."""
        return args.lr * (1 + math.cos(math.pi * (step - args.warmup) / (steps - args.warmup))) / 2

    def classifier(self, model: Any, model_name: str, classes: Sequence[str]) -> Callable[[Tensor], Tensor]:
        """How a trained model is scored: from unnormalised image features to [n, classes]."""
        embeddings = class_embeddings(model, model_name, classes)
        return lambda features: F.normalize(features, dim=-1) @ embeddings.T

    def scores(self, visual: Any, classify: Callable[[Tensor], Tensor], images: Tensor, domain: int) -> Tensor:
        """[n, classes], for test images of one domain. `classify` is the classifier above."""
        features = encode_image(visual, images)
        with torch.autocast(images.device.type, enabled=False):
            return classify(features)


@objective("siglip")
class SigLip(Clip):
    model_options = {"init_logit_scale": math.log(10), "init_logit_bias": -10.0}

    def loss(self, model: Any, batch: GlobalBatch) -> Tensor:
        return siglip_loss(batch.images, batch.texts, model.logit_scale.exp(), model.logit_bias, batch.ignored)


@objective("blip")
class Blip(Clip):
    def create_heads(self, model: Any) -> BlipHeads:
        return BlipHeads(model)

    def encode(self, model: Any, heads: Any, batch: MicroBatch) -> tuple[Tensor, Tensor]:
        features, grid = heads.grid(model.visual, batch.images)
        unit = F.normalize(features.float(), dim=-1)
        similarity = model.logit_scale.exp() * unit @ batch.texts.T
        return unit, heads(model, grid, batch.tokens, similarity.detach())


@objective("supervised")
class Supervised(Clip):
    targets = ("labels",)
    defaults = {"epochs": 90, "batch_size": 256, "lr": 0.01, "warmup": 0, "weight_decay": 1e-4, "micro_batch": 64}

    def wrap(self, clip: Any, outputs: int) -> Classifier:
        return Classifier(clip, outputs)

    def encode(self, model: Any, heads: Any, batch: MicroBatch) -> tuple[Tensor, Tensor]:
        features = model.visual(batch.images)
        loss = F.cross_entropy(model.head(features.relu()).float(), batch.labels)
        return F.normalize(features.float(), dim=-1), loss

    def loss(self, model: Any, batch: GlobalBatch) -> None:
        return None

    def create_optimizer(self, module: nn.Module, args: argparse.Namespace) -> torch.optim.Optimizer:
        if args.optimizer == "muon":
            return super().create_optimizer(module, args)
        return torch.optim.SGD(module.parameters(), args.lr, 0.9, weight_decay=args.weight_decay, nesterov=True)

    def decayed_rate(self, step: int, steps: int, args: argparse.Namespace) -> float:
        drops = sum(9 * step >= ninths * steps for ninths in (3, 5, 7))
        return args.lr * 0.1**drops

    def classifier(self, model: Any, model_name: str, classes: Sequence[str]) -> Callable[[Tensor], Tensor]:
        head = model.head
        return lambda features: head(features.relu())[:, -len(classes) :]  # the base set's outputs come first


# The remedies of docs/findings.md, for a model that rules out the cells that it never trained on.

MOST_DOMAINS = 100


class KnowsCells(Clip):
    """Keeps a record of the (domain, class) cells that training has met."""

    targets = ("tokens", "labels", "domains")

    def wrap(self, clip: Any, outputs: int) -> Any:
        clip.visual.register_buffer("cells", torch.zeros(MOST_DOMAINS, outputs, dtype=torch.bool))
        return clip

    def record(self, model: Any, batch: GlobalBatch) -> Tensor:
        """[batch, classes]: the classes that each image's domain has."""
        cells = model.visual.cells
        cells.view(-1).index_fill_(0, batch.domains * cells.shape[1] + batch.labels, True)
        return cells[batch.domains]


@objective("present")
class Present(KnowsCells):
    """An image must find its class among those that its domain has, so nothing pushes it away from the others."""

    defaults = {"align": 0.0}  # the weight of the second term

    def loss(self, model: Any, batch: GlobalBatch) -> Tensor:
        present = self.record(model, batch)
        member = F.one_hot(batch.labels, present.shape[1]).float()
        # A class is the mean of its captions from all domains, so a caption's word for the domain gives nothing away.
        classes = F.normalize(member.T @ batch.texts, dim=1)
        logits = model.logit_scale.exp() * batch.images @ classes.T
        loss = F.cross_entropy(logits.masked_fill(~(present & member.bool().any(0)), -math.inf), batch.labels)
        if not self.args.align:
            return loss

        # It must also find its class among the other domains' images.
        rivals = (batch.domains[:, None] != batch.domains) & present[:, batch.labels]
        matches = rivals & (batch.labels[:, None] == batch.labels)
        log_chances = (10 * batch.images @ batch.images.T).masked_fill(~rivals, -1e4).log_softmax(1)
        each = (log_chances * matches).sum(1) / matches.sum(1).clamp(min=1)
        return loss - self.args.align * each.sum() / matches.any(1).sum().clamp(min=1)


@objective("calibrated")
class Calibrated(KnowsCells):
    """CLIP's own training. Afterwards a domain's absent classes get a bonus, after Mai et al. (2024)."""

    def wrap(self, clip: Any, outputs: int) -> Any:
        clip.visual.register_buffer("means", torch.zeros(MOST_DOMAINS, clip.embed_dim))
        return super().wrap(clip, outputs)

    def loss(self, model: Any, batch: GlobalBatch) -> Tensor | None:
        self.record(model, batch)
        member = F.one_hot(batch.domains, MOST_DOMAINS).float()
        means, counts = model.visual.means, member.sum(0)[:, None]
        means += (member.T @ batch.images.detach() - counts * means) / (counts + 100)  # of the last 100 images or so
        return super().loss(model, batch)

    def scores(self, visual: Any, classify: Callable[[Tensor], Tensor], images: Tensor, domain: int) -> Tensor:
        scores = super().scores(visual, classify, images, domain)
        cells = visual.cells[:, -scores.shape[1] :]  # a base set's classes come first
        present, absent = cells[domain], cells.any(0) & ~cells[domain]
        if not (present.any() and absent.any()):
            return scores
        # The bonus makes both groups score the same, on average over the domain's training images.
        usual = classify(visual.means[[domain]])[0] * visual.means[domain].norm()
        return scores + absent * (usual[present].mean() - usual[absent].mean())


# ---- Mixtures, and the names of runs --------------------------------------------------------------------------------


def option(default: Any, in_name: str, choose: Callable[..., np.ndarray] | None = None, **flag: Any) -> Any:
    """A mixture's option. With another value than `default`, it adds `in_name` to the mixture's name.

    choose(rows, value, data) may then change the rows, once they are cut to size. `flag` is for argparse.
    """
    return dataclasses.field(default=default, metadata={"in_name": in_name, "choose": choose, "flag": flag})


@dataclasses.dataclass
class Mixture:
    """What was asked for. 02_make_splits.py turns it into rows. A stored one that lacks an option has its default."""

    name: str
    domains: list[str]
    test_domain: str | None = option(None, "test-{}", help="withhold its held-out classes, and cut to the fixed size")
    allow: float = option(0.0, "allow{:g}", type=float, help="let them in, up to 1 for the upper bound")
    captions: str = option("standard", "{}", choices=["standard", "aligned"], help="aligned ones name no domain")
    imagenet_sketch: bool = option(False, "insketch", action="store_true", help="swap it in for random rows")
    keep_classes: int | None = option(None, "keep{}", type=int, help="with it: seen classes that the test domain keeps")
    budget: str = option(
        "paper",
        "{}",
        choices=["paper", "natural", "fit"],
        help="natural: cut to the natural domain's size. fit only continues a study that has such runs",
    )

    def withholds(self, domains: Sequence[str]) -> bool:
        """Is there a held-out cell, in any of the dataset's domains, that it may be tested on?"""
        return self.test_domain is not None or self.domains != domains


MIXTURE_OPTIONS = [field for field in dataclasses.fields(Mixture) if field.metadata]


class Outline(NamedTuple):
    """As much of a dataset as it takes to name a mixture. A Domains will do as well."""

    domains: list[str]
    natural: str
    fold: int = 0


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def add_mixture_args(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("mixture")
    group.add_argument("--domains", metavar="all|A,B", help="the domains to train on; the natural one is always in")
    for field in MIXTURE_OPTIONS:
        group.add_argument(flag_of(field.name), default=field.default, **field.metadata["flag"])


def parse_mixture(args: argparse.Namespace, data: Domains | Outline) -> Mixture:
    if not args.domains:
        raise UserError(f"name the mixture: --domains all, or some of {', '.join(data.domains)}")
    everything = args.domains.strip() == "all"
    domains = data.domains if everything else resolve_all(f"{args.domains},{data.natural}", data.domains, "domain")
    options: Json = {field.name: getattr(args, field.name) for field in MIXTURE_OPTIONS}
    test = options["test_domain"] = resolve(args.test_domain, data.domains, "domain") if args.test_domain else None
    if not test:  # nothing is cut
        options["budget"] = "paper"
    mixture = Mixture(name="", domains=domains, **options)
    if test == data.natural:
        raise UserError(f"{test} is the natural domain: choose another --test-domain")
    if not 0 <= args.allow <= 1:
        raise UserError(f"--allow must be between 0 and 1, not {args.allow}")
    if args.allow and test not in domains:
        raise UserError("--allow needs a --test-domain that is among the --domains")
    if args.keep_classes is not None and args.keep_classes < 0:
        raise UserError(f"--keep-classes must be at least 0, not {args.keep_classes}")
    if args.keep_classes is not None and (not args.imagenet_sketch or test not in domains or args.allow):
        raise UserError("--keep-classes needs --imagenet-sketch, a --test-domain among the --domains, and no --allow")
    mixture.name = mixture_name(mixture, data)
    return mixture


def mixture_name(mixture: Mixture, data: Domains | Outline) -> str:
    slugs = domain_slugs(data.domains)
    parts = ["all" if mixture.domains == data.domains else "+".join(sorted(map(slugs.__getitem__, mixture.domains)))]
    for field in MIXTURE_OPTIONS:
        value = getattr(mixture, field.name)
        if value != field.default:
            text = slugs.get(value, slug(value)) if isinstance(value, str) else value
            parts.append(field.metadata["in_name"].format(text))
    return in_fold("_".join(parts), data.fold)


def in_fold(name: str, fold: int) -> str:
    return f"{name}_fold{fold}" if fold else name


def run_name(args: argparse.Namespace, mixture: Mixture) -> str:
    return f"{slug(args.model)}_{args.objective}_{args.base}_{mixture.name}_seed{args.seed}"


# ---- Command line and messages -----------------------------------------------------------------------------------


class UserError(Exception):
    """A fault the user can mend: shown as one message, with no traceback."""


def listing(items: Sequence[str], limit: int = 20) -> str:
    more = [f"... and {len(items) - limit} more"] if len(items) > limit else []
    return "".join(f"\n  {item}" for item in [*items[:limit], *more])


def say(message: str) -> None:
    if rank() == 0:
        tqdm.write(message)
        sys.stdout.flush()


def note(message: str) -> None:
    """Make shows these lines and the warnings, and keeps the rest for the log."""
    say(f"note: {message}")


def warn(message: str) -> None:
    if rank() == 0:
        tqdm.write(f"warning: {message}", file=sys.stderr)


def progress(items: Iterable[Any] | None, description: str, **options: Any) -> tqdm[Any]:
    interval = 0.5 if sys.stderr.isatty() else 30  # keep log files short
    options = {"leave": False, "delay": 2} | options
    return tqdm(items, desc=description, disable=rank() != 0, mininterval=interval, maxinterval=60, **options)


def run(main: Callable[[], None]) -> None:
    """Run a stage, turning the faults a user can mend into one message on standard error."""
    logging.getLogger("open_clip").setLevel(logging.ERROR)  # it warns about every untrained model
    warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # MAX_PIXELS is the limit
    warnings.filterwarnings("ignore", module="PIL.TiffImagePlugin")  # of each damaged EXIF block
    try:
        try:
            main()
            if dist.is_initialized():
                exchange(None)  # nobody leaves while another still works
                dist.destroy_process_group()
        except (UserError, OSError) as error:
            sys.exit(f"error: {error}")
        except RuntimeError as error:
            if str(error).startswith("DataLoader worker"):
                sys.exit(f"error: {error} If memory or /dev/shm ran out, lower --workers")
            raise
        except KeyboardInterrupt:
            sys.exit("interrupted: run the same command to continue")
    except BaseException as error:
        if dist.is_initialized():
            abort(error)
        raise


def require_package(name: str, remedy: str = "") -> None:
    if not importlib.util.find_spec(name):
        raise UserError(f"this needs {name}, which is an extra: pip install {remedy or name}")


def new_parser(doc: str | None, **options: Any) -> argparse.ArgumentParser:
    formatter = argparse.RawDescriptionHelpFormatter
    return argparse.ArgumentParser(description=doc, formatter_class=formatter, allow_abbrev=False, **options)


def add_work_args(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--work", type=Path, default=Path("work"), help="the study's folder (default: work)")
    parser.add_argument("--data-root", type=Path, help="where the datasets are now, if they moved since stage 01")


def number(kind: type, low: float, high: float = math.inf) -> Callable[[str], Any]:
    """An argparse type for a finite number in [low, high]."""

    def parse(text: str) -> Any:
        value = kind(text)
        if not (low <= value <= high and math.isfinite(value)):
            bounds = f"at least {low}" if high == math.inf else f"between {low} and {high}"
            raise argparse.ArgumentTypeError(f"must be {bounds}, not {text}")
        return value

    parse.__name__ = kind.__name__
    return parse


COUNT, WHOLE, POSITIVE = number(int, 1), number(int, 0), number(float, 0)


def yes_or_no(text: str) -> bool:
    """An argparse type. bool itself would take "no" as true."""
    if text.lower() not in ("yes", "true", "no", "false"):
        raise argparse.ArgumentTypeError(f"a switch is yes or no, not {text.lower()!r}")
    return text.lower() in ("yes", "true")


def slug(name: str) -> str:
    """A name as it appears in file names and Make targets."""
    return re.sub(r"[^A-Za-z0-9_-]", "_", name)


def name_key(name: str) -> str:
    """What two spellings of a name share, whatever their case, spacing, punctuation and Unicode form."""
    folded = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", name).casefold())
    folded = re.sub(r"^(\d+)\.0+$", r"\1", folded)  # as pandas may write a label
    kept = [c for c in folded if c.isalnum() or not (c.isascii() or unicodedata.category(c)[0] in "PZC")]
    return "".join(kept) or folded


def domain_key(name: str) -> str:
    """Domains are often numbered by a signed quantity, and rot+15 is not rot-15."""
    return " ".join([name_key(name), *re.findall(r"-?\d+(?:\.\d+)?", name)])


def domain_slugs(names: Sequence[str]) -> dict[str, str]:
    """Domain -> its part of a run's name. That is ASCII, unless two domains would then be alike."""
    slugs = {name: slug(name) for name in names}
    if len(set(slugs.values())) < len(slugs):
        slugs = {
            name: re.sub(r"[^A-Za-z0-9_\xa1-\U0010ffff-]|\s", "_", unicodedata.normalize("NFC", name)) for name in names
        }
    return slugs


def resolve(text: str, known: Sequence[str], kind: str) -> str:
    """The known name that `text` spells, or that it stands for in a run's name."""
    text, slugs = text.strip(), domain_slugs(known)
    exact = [name for name in known if name == text]
    in_run_names = [name for name in known if slugs[name] == text]
    alike = [name for name in known if name_key(name) == name_key(text)]
    for matches in (exact, in_run_names, alike):
        if len(matches) == 1:
            return matches[0]
    raise UserError(f"unknown {kind} {text!r}; choose from: {', '.join(known)}")


def resolve_all(text: str, known: Sequence[str], kind: str) -> list[str]:
    """A comma-separated list of names, in the order of `known`."""
    chosen = {resolve(part, known, kind) for part in text.strip(", ").split(",")}
    return [name for name in known if name in chosen]


# ---- Files -------------------------------------------------------------------------------------------------------


@contextlib.contextmanager
def atomic(path: Path) -> Iterator[IO[bytes]]:
    """Write `path` whole or not at all. The scratch name is fixed, so a rerun replaces what a kill left."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.part")
    try:
        with open(scratch, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(scratch, path)
    except (OSError, RuntimeError) as error:
        cause = error if isinstance(error, OSError) else error.__context__  # torch.save wraps a failed write
        if not isinstance(cause, OSError):
            raise
        raise UserError(f"cannot write {path}: {cause}. What was saved before is intact; mend it and rerun") from error
    finally:
        scratch.unlink(missing_ok=True)


def write_bytes(path: Path, data: bytes) -> None:
    """An unchanged file is left alone."""
    if not (path.is_file() and path.read_bytes() == data):
        with atomic(path) as file:
            file.write(data)


def write_json(path: Path, content: Json, indent: int | None = 1) -> None:
    write_bytes(path, json.dumps({"format": FORMAT} | content, indent=indent, allow_nan=False).encode() + b"\n")


def read_json(path: Path, remedy: str = "rerun the stage that writes it") -> Json:
    if not path.is_file():
        raise UserError(f"{path} does not exist: {remedy}")
    try:
        content: Json = json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is damaged ({error}): delete it and {remedy}") from error
    if content.get("format") != FORMAT:
        raise UserError(f"{path} has format {content.get('format')}, but this clipstudy reads {FORMAT}: upgrade it")
    return content


def save_tensors(path: Path, content: Json) -> None:
    with atomic(path) as file:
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


def digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]


def same_behaviour(a: Sequence[float], b: Sequence[float]) -> bool:
    """Of what a stage's `probe` gave under two versions of the code. Its numbers are in units of its tolerance."""
    return len(a) == len(b) and np.allclose(a, b, rtol=0, atol=1)


def is_current(path: Path, made_from: Json) -> bool:
    """The rule for a result that is cheap to make again: it stands if it records what it would be made from now."""
    recorded = read_json(path).get("made_from", {}) if path.exists() else {}
    if recorded.keys() != made_from.keys():
        return False
    return all(
        same_behaviour(recorded[key], now) if key.startswith("behaviour") else recorded[key] == now
        for key, now in made_from.items()
    )


@contextlib.contextmanager
def lock(path: Path, wait: bool = False) -> Iterator[None]:
    """Be the only job that holds `path`. A POSIX lock dies with its process, and loader workers do not inherit it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "ab") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except (BlockingIOError, PermissionError):
            raise UserError(f"another job is running, and holds {path}: wait for it, or stop it") from None
        yield


# ---- Tables --------------------------------------------------------------------------------------------------------

NO_LABEL = re.compile(r"-1(\.0+)?")  # how datasets mark an image that has no class
Lines = Iterator[tuple[str, str]]  # where each is, for messages, and its text


def read_lines(path: Path) -> Lines:
    with open(path, "rb") as file:
        # Excel for Mac may end each line in a lone CR. In any other file, one is part of a caption.
        lone_cr = b"\r" in file.peek().partition(b"\n")[0].strip()
        for number, line in enumerate(file.read().splitlines(keepends=True) if lone_cr else file, 1):
            where = f"{path}, line {number}"
            try:
                text = line.decode().removeprefix("\ufeff")  # ten times as fast as the codec utf-8-sig
            except UnicodeDecodeError:
                raise UserError(f"{where}: not UTF-8; save it as UTF-8") from None
            yield where, text


def find_columns(header: Iterable[str], columns: dict[str, Sequence[str]], where: str) -> dict[str, int]:
    """Where each column is, by the first of its spellings that the header has."""
    names, places = [name.strip(' "\r\n').lower() for name in header], {}
    for column, spellings in columns.items():
        if found := [name for name in spellings if name in names]:
            if names.count(found[0]) > 1:
                raise UserError(f"{where}: the header names {found[0]} twice")
            places[column] = names.index(found[0])
    return places


def split_row(line: str, following: Lines, dialect: Json, key: int) -> list[str]:
    """A row's fields. Quotes are CSV quoting if they close properly before the next row, and otherwise text.

    The next row is known by its column `key`, which names an image, or stands between tabs.
    """
    delimiter = dialect["delimiter"]

    def own_lines() -> Iterator[str]:
        yield line
        for _, text in following:
            fields = text.split(delimiter)
            name = fields[key].strip(' "\r\n') if len(fields) > max(1, key) else ""
            if name and (delimiter == "\t" or Path(name).suffix.lower() in Image.registered_extensions()):
                return
            yield text

    return next(csv.reader(own_lines(), strict=True, **dialect))


def read_table(path: Path, columns: dict[str, Sequence[str]], needed: int) -> Iterator[tuple[str, Json]]:
    """(where, column -> text) for each row of a CSV, TSV or JSON Lines file.

    `columns` gives each one's spellings, in lower case. The first `needed` must be there. Whatever stands above the
    header, such as a title or Excel's `sep=;`, is passed over.
    """
    lines, required = read_lines(path), list(columns)[:needed]
    if path.suffix.lower() == ".jsonl":
        for where, line in lines:
            if not line.strip():
                continue
            try:
                record = json.loads(line, parse_constant=lambda _: None)  # NaN is no value either
                values = list(record.values())
            except (ValueError, AttributeError):
                raise UserError(f"{where}: not a JSON object") from None
            places = find_columns(record, columns, where)
            if not places.keys() >= set(required):
                raise UserError(f"{where}: each line must have {' and '.join(required)}")
            if any(isinstance(values[place], list | dict) for place in places.values()):
                raise UserError(f"{where}: it has several values for one of {', '.join(places)}, where one is needed")
            yield where, {column: "" if values[i] is None else str(values[i]) for column, i in places.items()}
        return

    # Lines are taken one by one, so that the rows follow on from the header.
    tries = ((where, line, delimiter) for where, line in itertools.islice(lines, 20) for delimiter in "\t,;")
    for where, line, delimiter in tries:
        dialect: Json = {"delimiter": delimiter, "skipinitialspace": f"{delimiter} " in line}  # as people type
        header = next(csv.reader([line[: csv.field_size_limit()]], **dialect))
        places = find_columns(header, columns, where)
        if places.keys() >= set(required):
            break
    else:
        raise UserError(
            f"{path}: the header must name {' and '.join(required)}, separated by tabs, commas or semicolons"
        )

    while entry := next(lines, None):
        where, line = entry
        fields = line.rstrip("\r\n").split(delimiter)
        if '"' in line:
            lines, unread = itertools.tee(lines)  # to come back to, if the quotes turn out to be text
            try:
                fields = split_row(line, lines, dialect, places[required[0]])
            except csv.Error:
                lines = unread
            del unread  # or it would keep every line from here on
        if fields == header or not "".join(fields).strip():
            continue
        if len(fields) <= max(places.values()) or any(fields[len(header) :]):
            raise UserError(
                f"{where}: {len(fields)} fields where the header has {len(header)}. "
                f"A field that holds {delimiter!r} or a line break must be in double quotes"
            )
        yield where, {column: fields[place] for column, place in places.items()}


# ---- torchrun ----------------------------------------------------------------------------------------------------

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
CGROUP = Path("/sys/fs/cgroup")
ALONE = contextvars.ContextVar("alone", default=False)  # while it is set, this process takes no notice of the others


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() and not ALONE.get() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() and not ALONE.get() else 1


def sharers() -> int:
    """The processes that share this machine: torchrun's, in each of the runs that Make has going."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1)) * int(os.environ.get("CLIPSTUDY_JOBS", 1))


def container_limit(name: str) -> float:
    """cpu.max in cores, or memory.max in bytes. The system's own counts are those of the whole host."""
    try:
        limit, *period = (CGROUP / name).read_text().split()
        return int(limit) / int(period[0]) if period else int(limit)
    except (OSError, ValueError):  # there is no container, or it has no limit
        return math.inf


def slurm_limit(name: str) -> float:
    """What the job was given on this node. Zero means all of it, and job scripts often empty these."""
    return float(os.environ.get(f"SLURM_{name}") or 0) or math.inf


def host_memory() -> float:
    shares = [slurm_limit(f"MEM_PER_{unit}") * slurm_limit(f"{unit}S_ON_NODE") for unit in ("CPU", "GPU")]
    megabytes = min(slurm_limit("MEM_PER_NODE"), *shares)
    whole = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min(whole, container_limit("memory.max"), megabytes * 2**20)


def cores() -> int:
    """CPU cores that this process may count on."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, math.ceil(min(allowed, container_limit("cpu.max"), slurm_limit("CPUS_ON_NODE"))) // sharers())


def threads() -> int:
    """torch's own choice knows nothing of a container's or a job's limits."""
    return torch.get_num_threads() if "OMP_NUM_THREADS" in os.environ else min(torch.get_num_threads(), cores())


def nvidia_gpus() -> str:
    """What the driver says of the GPUs that this process may use, whether or not torch can. Empty if there are none."""
    if os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1", "NoDevFiles"):
        return ""
    if shutil.which("nvidia-smi"):
        with contextlib.suppress(subprocess.TimeoutExpired):
            query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
            done = subprocess.run(query, capture_output=True, text=True, check=False, timeout=60)
            if done.returncode == 0 and done.stdout.strip():
                return done.stdout.splitlines()[0].replace(", ", ", driver ")
    for path in Path("/dev").glob("nvidia[0-9]*"):
        with contextlib.suppress(OSError), open(path, "rb"):  # a scheduler forbids this to a job that has no GPU
            return f"{path}, of which nvidia-smi says nothing"
    return ""


def no_cuda(cause: str) -> UserError:
    build = f"is built for CUDA {torch.version.cuda}" if torch.version.cuda else "is built without CUDA"
    return UserError(
        f"{cause}. torch {torch.__version__} {build}; CUDA 13 needs driver 580 or later, and CUDA 12 needs 525. "
        "Install another build with `make setup CUDA=cu126`, or pass --device cpu (DEVICE=cpu with Make)"
    )


def choose_device(asked: str | None) -> torch.device:
    """A job that was meant for a GPU must not spend its days on a CPU."""
    if asked == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # or AdamW would take hold of a GPU, to ask about its stream
        return torch.device("cpu")
    if not torch.cuda.is_available():
        if found := nvidia_gpus():
            raise no_cuda(f"there is an NVIDIA GPU ({found}), but torch cannot use it")
        if asked == "cuda":
            raise no_cuda("CUDA was asked for, but no NVIDIA GPU is visible: see nvidia-smi and CUDA_VISIBLE_DEVICES")
        if torch.backends.mps.is_available():
            note("this Mac's GPU is not used: the stages run on its CPU")
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    if device.index >= torch.cuda.device_count():
        raise UserError(f"this node has {torch.cuda.device_count()} GPUs: lower --nproc_per_node")
    try:
        torch.cuda.set_device(device)
        torch.ones(1, device=device).item()  # a build may have no kernels for an old card
    except RuntimeError as error:
        cause = f"torch cannot run on {device} ({str(error).splitlines()[0]})"
        raise no_cuda(cause) if "kernel" in cause else UserError(f"{cause}: see nvidia-smi") from error
    return device


def refuse_slurm_tasks() -> None:
    """Each task would do the whole job alone. A batch script is one process, whatever its SLURM_NTASKS."""
    several = int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1 or int(os.environ.get("SLURM_PROCID", 0)) > 0
    if several and "WORLD_SIZE" not in os.environ:
        raise UserError(
            "srun started several tasks, which would not work together. Use one task a node, and torchrun within it: "
            "srun --ntasks=1 torchrun --standalone --nproc_per_node N ... If each task has a run of its own, "
            "set WORLD_SIZE=1"
        )


def add_device_arg(parser: Any) -> None:
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: a GPU if the machine has one")


def launch(distributed: bool = True, asked: str | None = None) -> torch.device:
    """Pick this process's device and, under torchrun, join the others."""
    refuse_slurm_tasks()
    device = choose_device(asked)
    torch.set_num_threads(threads())
    if device.type == "cuda":
        torch.backends.cudnn.allow_tf32 = False  # fp32 means fp32
    elif platform.libc_ver()[0] == "glibc":
        # By default each large tensor is fresh memory from the kernel, and faulting it in is a fifth of a step.
        mallopt, trim_threshold, mmap_max = ctypes.CDLL(None).mallopt, -1, -4
        mallopt(mmap_max, 0)
        mallopt(trim_threshold, -1)
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        if not distributed:
            raise UserError("this stage runs in one process: start it with python, not torchrun")
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    return device


def abort(error: BaseException) -> NoReturn:
    """End this process at once, which ends the others. Closing NCCL in good order would wait for them."""
    status = error.code if isinstance(error, SystemExit) else 1
    if not isinstance(error, SystemExit):
        traceback.print_exception(error)
    elif isinstance(status, str):
        print(status, file=sys.stderr)
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(1 if isinstance(status, str) else status or 0)


@functools.cache
def host_group() -> Any:
    """Small messages go between hosts, so they never wait for a GPU. Analyses can finish hours apart."""
    return dist.new_group(backend="gloo", timeout=datetime.timedelta(days=1))


def limit_waits(minutes: float) -> None:
    """For work that keeps in step: a peer that is frozen or stuck, as on a dead disk, ends the job."""
    if world_size() > 1:
        groups: list[Any] = [host_group(), dist.group.WORLD]
        for group in groups:
            group.set_timeout(datetime.timedelta(minutes=minutes))


def exchange(value: Any) -> list[Any]:
    """Every process's `value`, by rank."""
    values = [value] * world_size()
    if world_size() > 1:
        try:
            dist.all_gather_object(values, value, group=host_group())
        except RuntimeError as error:
            raise UserError(
                f"another process has ended or is stuck ({str(error)[:150]}). "
                "What was saved is intact: run the same command to continue"
            ) from error
    return values


@contextlib.contextmanager
def together() -> Iterator[None]:
    """A fault in this block on any process stops them all, with one message. The block must not communicate."""
    if world_size() == 1:
        yield
        return
    host_group()
    fault = None
    try:
        yield
    except (UserError, OSError) as error:
        fault = str(error)
    if faults := dict.fromkeys(filter(None, exchange(fault))):
        if rank() == 0:
            print("error: " + "\n".join(faults), file=sys.stderr, flush=True)
        exchange(None)  # torchrun ends the rest as soon as one exits
        sys.exit(1)


def autocast(device: torch.device, precision: str) -> torch.autocast:
    return torch.autocast(device.type, PRECISIONS[precision] if precision != "fp32" else None, precision != "fp32")


# ---- Manifests ---------------------------------------------------------------------------------------------------

FINGERPRINT = np.dtype([("exact", "<u8"), ("look", "i1", 143)])  # of an image; see 01_build_captions.py
BASE_PREFIX = "base-"  # and the name that --base takes: a base set's manifest
FILE_STATE = np.dtype([("row", "<i8"), ("size", "<i8"), ("modified", "<i8")])  # of a file, and its first row
PLACE = np.dtype([("start", "<i8"), ("height", "<i4"), ("width", "<i4")])  # of an image, in a Cache
SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}  # what datasets call each
SPLITS |= dict.fromkeys(("val", "valid", "validation", "crossval"), "val")
FILES_COMPARED = 1_000_000  # before a run, by size and time; of more, an even sample
IMAGES_COMPARED = 500  # of the files that differ so, by their pixels: this many, and an even sample of as many


def mapped(path: Path) -> np.ndarray:
    """As a plain array, since NumPy's own class for a mapped file is slow to index."""
    return np.asarray(np.load(path, mmap_mode="r"))


class Cache(NamedTuple):
    """A dataset's images, end to end. The file is mapped, so every run on a machine reads one copy in its memory."""

    values: np.ndarray  # uint8
    places: np.ndarray  # [images] of PLACE

    def pixels(self, row: int) -> np.ndarray:
        """uint8 [h, w, 3]. An entry with a shape is raw pixels, and one without is an image file."""
        start, height, width = self.places[row].tolist()
        if height:
            return self.values[start : start + height * width * 3].reshape(height, width, 3)
        end = self.places["start"][row + 1] if row + 1 < len(self.places) else None
        return np.asarray(decode_image(self.values[start:end].tobytes()))


class Manifest:
    """A dataset's rows, read in place: memory does not grow with the rows that have been read."""

    def __init__(self, work: Path, name: str, data_root: Path | None = None) -> None:
        self.work, self.name, self.data_root = work, name, data_root
        self.folder = work / "manifests" / name
        command = f"base --name {name.removeprefix(BASE_PREFIX)}" if name.startswith(BASE_PREFIX) else name
        self.info = read_json(
            self.folder / "manifest.json",
            f"run 01_build_captions.py {command} first, or name the study's folder with --work",
        )
        self.index = mapped(self.folder / "index.npy")  # start, length, label, domain, train
        self.file = io.FileIO(self.folder / "rows.jsonl")
        self.cache = functools.cache(self.open_cache)
        self.archive = functools.lru_cache(most_open_archives())(io.FileIO)  # opening is slow on a network's disks

    def __reduce__(self) -> tuple[Any, ...]:
        return Manifest, (self.work, self.name, self.data_root)  # a spawned worker reopens the files

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, row: int) -> Json:
        entry = self.index[row]
        content: Json = json.loads(os.pread(self.file.fileno(), int(entry["length"]), int(entry["start"])))
        return content

    @functools.cached_property
    def root(self) -> Path:
        """The images' folder. Under --data-root, it is the longest tail of the old path that holds the same file."""
        built = Path(os.path.abspath(self.work / self.info["root"]))
        tails = [self.data_root.joinpath(*built.parts[i:]) for i in range(1, len(built.parts) + 1) if self.data_root]
        first, size = self[0]["path"], self.info["first_file_bytes"]
        for folder in [*tails, built]:
            if (folder / first).is_file() and size in (None, (folder / first).stat().st_size):
                if tails and folder is built:
                    warn(f"{self.name} is not under {self.data_root}; reading it from {built}")
                return folder.absolute()
        where = f"{built} or under {self.data_root}" if self.data_root else built
        raise UserError(
            f"{self.name}'s first file, {first}, is not in {where}, or has changed. "
            "If the dataset moved, pass --data-root; if it changed, rerun 01_build_captions.py"
        )

    def cache_file(self, scaled: bool) -> Path:
        """Of the exact pixels, which stage 01 keeps if they fit in memory, or of its scaled-down JPEGs."""
        kind, content = "scaled" if scaled else "decoded", self.info.get("content", self.info["digest"])
        return self.work / "cache" / f"{self.name}-{self.info['digest']}" / f"{kind}-{content}.bin"

    def open_cache(self, scaled: bool) -> Cache | None:
        path = self.cache_file(scaled)
        if not (path.exists() and path.with_suffix(".npy").exists()):
            return None
        with contextlib.suppress(ValueError, EOFError):  # either file may be cut short
            cache = Cache(np.asarray(np.memmap(path, np.uint8, "r")), mapped(path.with_suffix(".npy")))
            last = cache.pixels(len(self) - 1)
            if scaled or self.is_as_checked(len(self) - 1, Image.fromarray(last)):
                return cache
        raise UserError(f"{path} is damaged: delete it, and rerun the command of 01_build_captions.py that made it")

    def pixels(self, row: int, scaled: bool = False) -> np.ndarray:
        """uint8 [h, w, 3], read-only."""
        cache = self.cache(scaled=scaled)
        return cache.pixels(row) if cache else np.asarray(self.read_image(row))

    def image(self, row: int) -> Image.Image:
        return Image.fromarray(self.pixels(row)) if self.cache(scaled=False) else self.read_image(row)

    def read_image(self, row: int) -> Image.Image:
        """From the dataset's own file."""
        sample = self[row]
        try:
            if "member" in sample:
                tar = self.archive(os.path.join(self.root, sample["path"]))
                return decode_image(os.pread(tar.fileno(), sample["size"], sample["offset"]))
            return decode_image(read_sample(self.root, sample))
        except (OSError, ValueError) as error:
            raise UserError(
                f"cannot read {describe(self.root, sample)}: {error}. "
                "Restore it, or give 01_build_captions.py --drop-unreadable and another --work"
            ) from error

    @functools.cached_property
    def fingerprints(self) -> np.ndarray:
        return np.memmap(self.folder / "fingerprints.bin", FINGERPRINT, "r")

    def is_as_checked(self, row: int, image: Image.Image) -> bool:
        return bool(pixel_hash(image) == self.fingerprints["exact"][row].tobytes())

    def suspect_rows(self) -> list[int]:
        """A row of each file that may have changed since stage 01, the likeliest first."""
        recorded = self.folder / "files.npy"
        if recorded.exists():
            files = evenly(mapped(recorded), FILES_COMPARED).tolist()
        else:  # a manifest without that record: only the pixels can tell
            files = [(row, None, None) for row in evenly(range(len(self)), FILES_COMPARED)]
        suspects = []
        for row, size, modified in files:
            size_now, modified_now = file_state(os.path.join(self.root, self[row]["path"]))
            if (size_now, modified_now) != (size, modified):
                same_size = size_now > 0 and size in (None, size_now)
                suspects.append((same_size, -modified_now, row))
        return [row for _, _, row in sorted(suspects)]

    def checked_image(self, row: int) -> Image.Image:
        """From its file, which must be as stage 01 found it."""
        image = self.read_image(row)
        if self.info["checked"] and not self.is_as_checked(row, image):
            raise UserError(f"{describe(self.root, self[row])} has changed since 01_build_captions.py checked it")
        return image

    def require_unchanged(self) -> None:
        """A mere copy of a dataset has new times, so the pixels decide."""
        suspects, faults = self.suspect_rows() if self.info["checked"] else [], []
        for row in [*suspects[:IMAGES_COMPARED], *evenly(suspects[IMAGES_COMPARED:], IMAGES_COMPARED)]:
            try:
                self.checked_image(row)
            except UserError as error:
                faults.append(str(error))
        if faults:
            raise UserError(
                f"restore the images of {self.name}, or study the new ones in another --work (WORK= with Make):"
                f"{listing(sorted(faults))}"
            )


class Domains(Manifest):
    """The manifest of the multi-domain dataset, with one fold's class split."""

    def __init__(self, work: Path, data_root: Path | None = None, fold: int = 0) -> None:
        super().__init__(work, "domains", data_root)
        self.domains: list[str] = self.info["domains"]
        self.classes: list[str] = self.info["classes"]
        self.natural: str = self.info["natural"]
        self.label, self.domain, self.train = (np.array(self.index[key]) for key in ("label", "domain", "train"))
        self.counts = np.zeros((len(self.domains), len(self.classes), 2), int)  # of each cell: test, training
        np.add.at(self.counts, (self.domain, self.label, self.train.astype(int)), 1)
        everywhere = [name for label, name in enumerate(self.classes) if self.counts[:, label].all()]
        self.fold = fold
        self.info["held_out"] = fold_classes(self.info["held_out"], everywhere, fold)
        self.held_out = np.isin(self.classes, self.info["held_out"])  # by label

    def __reduce__(self) -> tuple[Any, ...]:
        return Domains, (self.work, self.data_root, self.fold)

    def rows(self, domain: str, train: bool) -> np.ndarray:
        return np.flatnonzero((self.domain == self.domains.index(domain)) & (self.train == train))

    def held_out_rows(self, domain: str) -> np.ndarray:
        """Of both splits."""
        return np.flatnonzero((self.domain == self.domains.index(domain)) & self.held_out[self.label])


def open_bases(args: argparse.Namespace) -> list[Manifest]:
    """The base set that --base names, unless that is `none`."""
    return [] if args.base == "none" else [Manifest(args.work, BASE_PREFIX + args.base, args.data_root)]


@functools.cache
def most_open_archives() -> int:
    """A quarter of the files that a process may have open. That limit is raised, as CC12M has more tars."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(10_240, hard if hard > 0 else 10_240)), hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4


def file_state(path: str | Path) -> tuple[int, int]:
    """Its size, and when it was written. Zeros if it is missing."""
    try:
        status = os.stat(path)
    except OSError:
        return 0, 0
    return status.st_size, status.st_mtime_ns


def evenly(items: Any, most: int) -> Any:
    return items[:: math.ceil(len(items) / most) or 1]


def caption(sample: Json, style: str) -> str:
    """Only the multi-domain dataset has aligned captions."""
    return str(sample.get(style, sample["caption"]))


def imagenet_classes() -> list[str]:
    renamed = {27: "eft", 638: "maillot", 744: "projectile", 836: "sunglass"}  # as in the authors' code
    return [renamed.get(label, name) for label, name in enumerate(open_clip.IMAGENET_CLASSNAMES)]


# ---- Copies of held-out images ------------------------------------------------------------------------------------

NEAR_COPY = 0.97  # the cosine between two perceptual fingerprints; docs/protocol.md has the measured error rates


def directions(prints: np.ndarray) -> Tensor:
    """Unit vectors. A blank image has no look, so the bits of its hash stand in, and it matches only its like."""
    looks = prints["look"].astype(np.float32)
    blank = ~looks.any(1)
    looks[blank, :64] = 2.0 * np.unpackbits(prints["exact"][blank, None].view(np.uint8), axis=1) - 1
    return F.normalize(torch.from_numpy(looks), dim=1)


def find_copies(manifest: Manifest, rows: np.ndarray, data: Domains) -> tuple[dict[int, int], list[int]]:
    """Which of these rows copy an image of another cell that may be withheld: a held-out class of a test domain.

    Returns each such row with the row of `data` that it is most like, and all the rows of `data` that are copied.
    The time is that of one matrix product, so it grows linearly with the rows.
    """
    originals = np.concatenate([data.held_out_rows(domain) for domain in data.domains if domain != data.natural])
    if not (manifest.info["checked"] and data.info["checked"] and len(originals)):
        return {}, []
    targets, cells = directions(data.fingerprints[originals]), data.label * len(data.domains) + data.domain
    closest: dict[int, int] = {}
    copied = np.zeros(len(originals), bool)
    for chunk in progress(chunks(rows, 512), f"looking for copies in {manifest.name}"):
        cosines = directions(manifest.fingerprints[chunk]) @ targets.T  # [rows, originals]
        suspect = (cosines.amax(1) >= NEAR_COPY).numpy()
        for row, own in zip(chunk[suspect].tolist(), cosines.numpy()[suspect], strict=True):
            if manifest is data:  # a copy within a cell is withheld with it
                own[cells[originals] == cells[row]] = 0
            if own.max() >= NEAR_COPY:
                closest[row] = int(originals[own.argmax()])
                copied |= own >= NEAR_COPY
    return closest, originals[copied].tolist()


def copies_file(manifest: Manifest, data: Domains) -> tuple[Path, Json]:
    """Where stage 02 lists a manifest's copies for this fold, and what that list must have been made from."""
    path = data.work / "splits" / f"{in_fold(manifest.name, data.fold)}.audit.json"
    made_from = {own.name: own.info.get("content", own.info["digest"]) for own in (data, manifest)}
    return path, made_from | {"held_out": data.info["held_out"], "near": NEAR_COPY}


# ---- Images ------------------------------------------------------------------------------------------------------

MAX_PIXELS = 175_000_000
MAX_FILE_BYTES = 1_000_000_000  # of an image
IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF")


def describe(root: Path, sample: Json) -> str:
    return str(root / sample["path"]) + (f":{sample['member']}" if "member" in sample else "")


def read_sample(root: Path, sample: Json) -> bytes:
    """A file's bytes, or a member's, read in place from its tar."""
    with open(os.path.join(root, sample["path"]), "rb") as file:
        if (size := sample.get("size", os.fstat(file.fileno()).st_size)) > MAX_FILE_BYTES:
            raise ValueError(f"{size:,} bytes, which is over the limit of {MAX_FILE_BYTES:,} for an image")
        file.seek(sample.get("offset", 0))
        return file.read(sample.get("size", -1))


def decode_image(data: bytes) -> Image.Image:
    """The one RGB of an image file: upright, 8 bits deep, on white. Raises ValueError with the cause."""
    PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY  # colour profiles can pass its usual 1 MB
    try:
        image: Image.Image = Image.open(io.BytesIO(data), formats=IMAGE_FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        image.load()
    except Image.UnidentifiedImageError:
        raise ValueError(f"not an image, it starts {data[:24]!r}" if data else "the file is empty") from None
    except Image.DecompressionBombError:
        raise ValueError(f"more than the limit of {MAX_PIXELS:,} pixels") from None
    except Exception as error:  # Pillow's decoders raise many kinds
        raise ValueError(str(error)) from error
    with contextlib.suppress(Exception):  # a damaged EXIF block leaves the image as it is stored
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode == "F":
        raise ValueError("floating-point pixels have no agreed range")
    if image.mode.startswith("I"):  # 16-bit grey, which convert() would clip to white
        deep = np.asarray(image)
        grey = np.where(deep == image.info.get("transparency", -1), 255, deep.clip(0, 65535) >> 8)
        image = Image.fromarray(grey.astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def pixel_hash(image: Image.Image) -> bytes:
    return hashlib.sha256(repr(image.size).encode() + image.tobytes()).digest()[:8]


def to_device(images: Tensor, device: torch.device, preprocess: Json) -> Tensor:
    """uint8 [n, h, w, 3] -> normalised float [n, 3, h, w], channels last."""
    images = images.to(device, non_blocking=True).permute(0, 3, 1, 2)
    mean, std = (torch.tensor(preprocess[key]).view(3, 1, 1).to(device, non_blocking=True) for key in ("mean", "std"))
    return images.float().div_(255).sub_(mean).div_(std)


def inference_batch(device: torch.device, preprocess: Json) -> int:
    """Images at a time. A CPU is fastest on about as many pixels as 16 images of 224 have."""
    pixels = math.prod(np.broadcast_to(preprocess["size"], 2).tolist())
    return 256 if device.type == "cuda" else min(256, max(16, 16 * 224**2 // pixels))


def eval_transform(preprocess: Json) -> Compose:
    """open_clip's own resizing and cropping, short of making a normalised tensor."""
    settings = open_clip.transform.PreprocessCfg(**preprocess)
    return Compose(open_clip.transform.image_transform_v2(settings, is_train=False).transforms[:-2])


def probe_pixels(number: int) -> np.ndarray:
    """A fixed image for the stages' probes: blocks of colour, in a frame that is not square."""
    return np.random.default_rng(number).integers(0, 256, (5, 6, 3), np.uint8).repeat(8, 0).repeat(8, 1)


def probe_cell(number: int) -> tuple[int, int]:
    """That image's class, of four, and its domain, of three. Domain 1 lacks two classes, as a test domain does."""
    domain = number % 3
    return number % (2 if domain == 1 else 4), domain


def probe_batch(dimensions: int) -> GlobalBatch:
    """Fixed features of many samples."""
    images, texts = F.normalize(torch.randn(2, 256, dimensions, generator=torch.Generator().manual_seed(0)), dim=2)
    labels, domains = torch.tensor([probe_cell(number) for number in range(256)]).T
    return GlobalBatch(images, texts, labels, None, domains)


class EvalImages:
    """Rows of a manifest -> uint8 [n, h, w, 3]."""

    def __init__(self, manifest: Manifest, preprocess: Json) -> None:
        self.manifest, self.resize = manifest, eval_transform(preprocess)
        _ = manifest.root  # found once, not by each worker

    def __getitem__(self, rows: Sequence[int]) -> Tensor:
        return torch.from_numpy(np.stack([np.asarray(self.resize(self.manifest.image(row))) for row in rows]))


@dataclasses.dataclass
class FaultsAsValues(torch.utils.data.Dataset[Any]):
    """Raised in a worker, a fault that the user can mend would reach them wrapped in a traceback."""

    function: Callable[[Any], Any]

    def __getitem__(self, key: Any) -> Any:
        try:
            return self.function(key)
        except (UserError, OSError) as error:
            return UserError(str(error))


def ignore_sigterm(worker: int) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # schedulers signal the whole job, and the trainer must save first


def load(
    function: Callable[[Any], Any],
    keys: Iterable[Any],
    workers: int | None,
    gpu: bool = False,
    outlast_sigterm: bool = False,
) -> Iterator[Any]:
    """function(key) for each key, in order, made a little ahead by worker processes.

    torch's loader notices a worker that is killed, for which multiprocessing's Pool would wait for ever.
    Whoever asks for workers that `outlast_sigterm` must close this iterator, or Python waits for them at exit.
    """
    if workers is None:
        workers = min(12, cores()) if gpu else 0
    loader = torch.utils.data.DataLoader(
        FaultsAsValues(function),
        batch_size=None,
        sampler=keys,
        num_workers=workers,
        pin_memory=gpu,
        worker_init_fn=ignore_sigterm if outlast_sigterm else None,
        generator=torch.Generator(),
    )
    batches = iter(loader)
    try:
        for batch in batches:
            if isinstance(batch, UserError):
                raise batch
            yield batch
    finally:
        # torch has no public way to stop them, which is why pyproject.toml caps its version.
        if workers:
            batches._shutdown_workers()  # type: ignore[attr-defined]


def load_images(
    manifest: Manifest, batches: Sequence[np.ndarray], preprocess: Json, workers: int | None, device: torch.device
) -> Iterator[Tensor]:
    """Each batch of rows, as a tower takes it for inference."""
    loaded = load(EvalImages(manifest, preprocess).__getitem__, batches, workers, device.type == "cuda")
    for batch in progress(loaded, manifest.name, total=len(batches)):
        yield to_device(batch, device, preprocess)


def chunks(items: Any, size: int) -> list[Any]:
    return [items[start : start + size] for start in range(0, len(items), size)]


# ---- Runs --------------------------------------------------------------------------------------------------------

WEIGHT_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".safetensors")
TRANSFORMERS = (
    "is in the format of transformers, and not of open_clip. Give the same model's open_clip tag, such as "
    "--model ViT-B-32-quickgelu with openai, or a repository or folder that has open_clip_config.json"
)


@dataclasses.dataclass
class Run:
    """A finished training run, or an outside model and the folder that its results go to."""

    folder: Path
    config: Json

    @property
    def model_name(self) -> str:
        return str(self.config["args"]["model"])

    @property
    def test_domain(self) -> str | None:
        return self.config["mixture"]["test_domain"] if self.config["mixture"] else None

    @property
    def fold(self) -> int:
        return int(self.config.get("fold", 0))

    @property
    def init(self) -> str | None:
        """The weights that its training started from, unless they were random."""
        init = self.config["args"].get("init", "none")
        return None if init == "none" else str(init)

    @property
    def objective(self) -> Clip:
        """An outside model is scored as CLIP is."""
        args = self.config["args"]
        return find_objective("clip" if "pretrained" in self.config else args["objective"], args)

    def weights_digest(self) -> str:
        """A checkpoint is a zip file, whose index has a checksum of each tensor. So nothing large is read."""
        if "pretrained" in self.config:
            return str(self.config["data"]["weights"])
        with zipfile.ZipFile(self.folder / "model.pt") as archive:
            return digest([member.CRC for member in archive.infolist()])

    def load(self, device: torch.device, weights: Path | None = None) -> Any:
        """The final model, or a snapshot, in eval mode."""
        if "pretrained" in self.config:
            source = self.config["pretrained"] or self.model_name
            if self.config["data"]["weights"] not in ("", fingerprint_weights(source)):
                raise UserError(f"{source} has moved or changed since {self.folder} was made")
            model = load_outside(self.model_name, self.config["pretrained"], self.config["args"]["like"])
            if rank() == 0:
                write_json(self.folder / "config.json", self.config)  # only now is it known to be good
        else:
            # Starting weights may bring their own image tower and preprocessing.
            shape = {key: self.config["model_config"][key] for key in ("embed_dim", "vision_cfg") if self.init}
            model = create_model(self.model_name, self.objective, self.config["outputs"], load_weights=False, **shape)
            load_weights(model, weights or self.folder / "model.pt")
            if self.init:
                model.visual.preprocess_cfg = self.config["preprocess"]
        return model.to(device).eval().requires_grad_(False)


def seen_held_out_curve(predictions: Json, held_out: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """Balanced top-1 on the seen and on the held-out classes (Chao et al. 2016), from one domain's predictions.npz.

    As a threshold passes an image's margin, the image goes from its best seen class to its best held-out one.
    """
    labels = predictions["label"]
    held = held_out[labels]
    if held.all() or not held.any():
        return None
    right = np.where(held, predictions["among_held_out"], predictions["among_seen"]) == labels
    worth = right / np.bincount(labels)[labels]  # each image's part of its class's accuracy
    _, step = np.unique(predictions["margin"], return_inverse=True)  # images with equal margins move together
    lost, gained = (np.bincount(step, worth * group) / len(np.unique(labels[group])) for group in (~held, held))
    return lost.sum() - np.cumsum([0, *lost]), np.cumsum([0, *gained])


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


def load_outside(name: str, pretrained: str, like: str = "") -> Any:
    """A model that was not trained here, from a file, an open_clip tag, or a name that brings its own weights.

    A file records neither its activation nor its preprocessing. `like` names a tag that has the same.
    """
    if pretrained and Path(pretrained).is_dir():
        raise UserError(
            f"{pretrained} is a folder. Name the file of weights in it or, if it has open_clip_config.json, "
            f"spell it local-dir:{pretrained} for --init or --model"
        )
    quick, from_file = bool(model_config(name).get("quick_gelu")), Path(pretrained).is_file()
    twin = name.removesuffix("-quickgelu") if quick else f"{name}-quickgelu"
    tags, tag = open_clip.list_pretrained_tags_by_model(name), like if from_file else pretrained
    if like and not from_file:
        raise UserError("--like goes with a --pretrained file")
    if tag and not open_clip.get_pretrained_cfg(name, tag):
        kind = "not" if like else "neither a file nor"
        raise UserError(f"{tag} is {kind} one of {name}'s open_clip tags ({', '.join(tags) or 'none'})")
    if tag and open_clip.get_pretrained_cfg(name, tag).get("quick_gelu", False) != quick:
        raise UserError(f"QuickGELU mismatch: the {tag} weights need --model {twin}")
    if from_file:
        model = create_model(
            name, find_objective("siglip" if "logit_bias" in read_weights(Path(pretrained)) else "clip")
        )
        load_weights(model, Path(pretrained))
        usual = model.visual.preprocess_cfg

        def preprocess(tag: str) -> Json:
            return usual | {k: v for k, v in open_clip.get_pretrained_cfg(name, tag).items() if k in usual}

        model.visual.preprocess_cfg = preprocess(like)
        if not like and twin in open_clip.list_models():
            warn(
                f"a checkpoint does not record its activation, and {name} uses {'QuickGELU' if quick else 'GELU'}. "
                f"If it was trained with the other (OpenAI's use QuickGELU), pass --model {twin}"
            )
        if not like and (others := [t for t in tags if preprocess(t) != usual]):
            warn(
                f"images get OpenAI's preprocessing. If these weights are {' or '.join(others)}, pass --like TAG, "
                "or in training --init TAG"
            )
        return model
    try:
        return create_model(name, pretrained=pretrained or None, require_pretrained=True)
    except (RuntimeError, SafetensorError, pickle.UnpicklingError) as error:
        for path in Path(name.removeprefix("local-dir:")).glob("*"):
            if path.suffix in WEIGHT_SUFFIXES:
                load_tensors(path)  # which names what is wrong with it
        raise UserError(f"cannot load {name}: {error}") from error


class Board:
    """A TensorBoard folder. It starts afresh, so that nothing is drawn twice after a resume."""

    def __init__(self, folder: Path) -> None:
        require_package("tensorboard")
        from torch.utils.tensorboard import SummaryWriter

        for old in folder.glob("events.out.tfevents.*"):
            old.unlink()
        self.writer = SummaryWriter(str(folder))

    def add(self, group: str, values: Json, step: int) -> None:
        for name, value in values.items():
            if name != "step" and value is not None:
                self.writer.add_scalar(f"{group}/{name}", value, step)
        self.writer.flush()


def add_inference_args(parser: argparse.ArgumentParser) -> None:
    add_work_args(parser)
    parser.add_argument("--batch-size", type=COUNT, help="images at a time; results do not depend on it")
    parser.add_argument("--workers", type=WHOLE, help="loader processes (default: up to 12 on a GPU, else 0)")
    parser.add_argument("--precision", choices=PRECISIONS, default="fp32")
    add_device_arg(parser)
    group = parser.add_argument_group("a model that was not trained here, in place of RUN")
    group.add_argument("--model", help="an open_clip model name")
    group.add_argument("--pretrained", default="", help="its checkpoint file or open_clip tag")
    group.add_argument("--like", default="", metavar="TAG", help="preprocess images as for this open_clip tag")
    group.add_argument("--out", type=Path, help="folder for its results (default: under WORK/runs)")


def open_runs(names: Sequence[str], args: argparse.Namespace, data: Domains) -> list[Run]:
    """The runs named on the command line, by folder or by name, and the outside model if there is one."""
    runs: list[Run] = []
    for name in names:
        folder = Path(name) if Path(name).is_dir() or os.sep in name else args.work / "runs" / name
        config = read_json(folder / "config.json", "name a folder that 03_train.py wrote")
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


def fingerprint_weights(source: str) -> str:
    """The SHA-256 of a file, or of the files in a local-dir:. A tag or a name on the hub stands for itself."""
    if source.startswith("local-dir:"):
        files = sorted(filter(Path.is_file, Path(source.removeprefix("local-dir:")).glob("[!.]*")))
        return digest([fingerprint_weights(str(path)) for path in files if path.suffix != ".md"])
    return file_hash(source, file_state(source)) if Path(source).is_file() else source


@functools.cache
def file_hash(path: str, state: tuple[int, int]) -> str:
    """Read once for each `state`, as all of a study's runs may start from it."""
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def outside_run(args: argparse.Namespace, data: Domains) -> Run:
    if not args.pretrained and ":" not in args.model:
        raise UserError("--model needs --pretrained FILE or TAG, unless it is hf-hub:ORG/NAME or local-dir:PATH")
    pretrained = os.path.abspath(args.pretrained) if Path(args.pretrained).is_file() else args.pretrained
    name = args.model if ":" in args.model else args.model.replace("/", "-")
    config: Json = {
        "args": {"model": name, "objective": "outside", "base": "unknown", "seed": 0, "like": args.like},
        "pretrained": pretrained,
        "mixture": None,
        "data": {"domains": data.info["digest"], "weights": fingerprint_weights(pretrained or name)},
        "withheld": dict.fromkeys(data.domains, False),  # nobody knows what it saw
    }
    folder = args.out or args.work / "runs" / slug(f"outside_{name}_{Path(pretrained).stem}")
    if (folder / "config.json").exists():
        saved = read_json(folder / "config.json")
        if saved["data"].get("weights") == "":  # it recorded none, and is taken as it is
            saved["data"]["weights"] = config["data"]["weights"]
        if (saved["args"], saved["data"]) != (config["args"], config["data"]):
            raise UserError(f"{folder} holds results of other weights or data: choose another --out")
    return Run(folder, config)

"""What the stages share. The study comes first: the class split, models, losses, objectives and mixtures.
The plumbing follows: messages, files, tables, torchrun, manifests, copies, images and finished runs.

Importing this module registers MODEL_CONFIGS with open_clip, and Conv-tiny's tower with timm. It does nothing else.
"""

from __future__ import annotations

import argparse
import collections
import copy
import ctypes
import dataclasses
import functools
import itertools
import logging
import math
import os
import platform
import random
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import open_clip
import timm
import torch
import torch.distributed as dist
import torch.nn.functional as F
from open_clip.modified_resnet import AttentionPool2d, ModifiedResNet
from open_clip.transformer import ResidualAttentionBlock
from PIL import Image
from torch import Tensor, nn

from clipstudy import (
    cli,
    hardware,
    naming,
    outside,
    parallel,
    weight_files,
)
from clipstudy.cli import UserError
from clipstudy.files import Json
from clipstudy.manifests import DomainManifest
from clipstudy.run_folder import Run
from clipstudy.sequences import chunks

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


class Domains(DomainManifest):
    """The multi-domain dataset, with the class split of one fold."""

    def __init__(self, work: Path, data_root: Path | None = None, fold: int = 0) -> None:
        super().__init__(work, data_root)
        in_every_domain = [name for label, name in enumerate(self.classes) if self.counts[:, label].all()]
        self.fold = fold
        self.info["held_out"] = fold_classes(self.info["held_out"], in_every_domain, fold)
        self.held_out = np.isin(self.classes, self.info["held_out"])

    def __reduce__(self) -> tuple[Any, ...]:
        return Domains, (self.work, self.data_root, self.fold)  # a loader process reopens the files

    def seen_halves(self) -> dict[str, list[int]]:
        """The seen classes' labels, in two random halves of equal size. With an odd number, one is in neither."""
        labels = np.flatnonzero(~self.held_out).tolist()
        random.Random(FOLD_SEED).shuffle(labels)
        size = len(labels) // 2
        return {"A": labels[:size], "B": labels[size : 2 * size]}


# ---- Setups ---------------------------------------------------------------------------------------------------------


def setup_domains(setup: str, domains: Sequence[str], natural: str, test: str) -> set[str]:
    """The domains that a setup trains on. The test domain's held-out classes are withheld in all four."""
    return {
        naming.NATURAL_ONLY: {natural},
        naming.LEAVE_OUT: set(domains) - {test},
        naming.CG_LOW: {natural, test},
        naming.CG_HIGH: set(domains),
    }[setup]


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


def create_model(name: str, method: Clip | None = None, outputs: int = 0, **options: Any) -> Any:
    """An open_clip model, untrained unless `options` say otherwise. Its weights keep open_clip's names."""
    method = method or find_objective("clip")
    model = open_clip.create_model(name, **options | method.model_options)
    return method.wrap(with_fast_paths(model), outputs)


def with_fast_paths(model: Any) -> Any:
    """Make an open_clip model faster, in place. It computes the same, and its weights keep their names."""
    if isinstance(model.visual, ModifiedResNet):
        model.visual.attnpool.__class__ = OneQueryPool
    model.visual.to(memory_format=torch.channels_last)
    return model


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


def option(
    default: Any,
    in_name: str,
    choose: Callable[..., np.ndarray] | None = None,
    weigh: Callable[..., np.ndarray] | None = None,
    **flag: Any,
) -> Any:
    """A mixture's option. With another value than `default`, it adds `in_name` to the mixture's name.

    It can change the mixture in two ways, and `flag` is passed to argparse:

    weigh(value, mixture, data) gives each cell a weight, [domains, classes], before the mixture is cut to size. A cell
        with a weight of 2 keeps twice as large a share of its rows as a cell with a weight of 1. The size is unchanged.
    choose(rows, value, data) returns the rows to keep, after the cut.
    """
    return dataclasses.field(
        default=default, metadata={"in_name": in_name, "choose": choose, "weigh": weigh, "flag": flag}
    )


def only_this_half(half: str, mixture: Mixture, data: Domains) -> np.ndarray:
    """Cell weights that leave the test domain with one half of its seen classes. Other domains keep every class."""
    weights = np.ones((len(data.domains), len(data.classes)))
    test = data.domains.index(str(mixture.test_domain))
    weights[test] = data.held_out  # whether those are trained on is decided by --allow
    weights[test, data.seen_halves()[half]] = 1
    return weights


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
    budget: str = option("paper", "{}", metavar="paper|natural", help="natural: cut to the natural domain's size")
    half: str | None = option(
        None,
        "half{}",
        weigh=only_this_half,
        choices=["A", "B"],
        help="the test domain keeps only this half of its seen classes",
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


def add_mixture_args(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("mixture")
    group.add_argument("--domains", metavar="all|A,B", help="the domains to train on; the natural one is always in")
    for field in MIXTURE_OPTIONS:
        group.add_argument(cli.flag_of(field.name), default=field.default, **field.metadata["flag"])


def parse_mixture(args: argparse.Namespace, data: Domains | Outline) -> Mixture:
    if not args.domains:
        raise UserError(f"name the mixture: --domains all, or some of {', '.join(data.domains)}")
    everything = args.domains.strip() == "all"
    domains = (
        data.domains if everything else naming.resolve_all(f"{args.domains},{data.natural}", data.domains, "domain")
    )
    options: Json = {field.name: getattr(args, field.name) for field in MIXTURE_OPTIONS}
    test = options["test_domain"] = (
        naming.resolve(args.test_domain, data.domains, "domain") if args.test_domain else None
    )
    if not test:  # nothing is cut
        options["budget"] = "paper"
    mixture = Mixture(name="", domains=domains, **options)
    if test == data.natural:
        raise UserError(f"{test} is the natural domain: choose another --test-domain")
    if not 0 <= args.allow <= 1:
        raise UserError(f"--allow must be between 0 and 1, not {args.allow}")
    if args.allow and test not in domains:
        raise UserError("--allow needs a --test-domain that is among the --domains")
    if args.half and test not in domains:
        raise UserError("--half needs a --test-domain that is among the --domains")
    if args.keep_classes is not None and args.keep_classes < 0:
        raise UserError(f"--keep-classes must be at least 0, not {args.keep_classes}")
    if args.keep_classes is not None and (not args.imagenet_sketch or test not in domains or args.allow):
        raise UserError("--keep-classes needs --imagenet-sketch, a --test-domain among the --domains, and no --allow")
    mixture.name = mixture_name(mixture, data)
    return mixture


def mixture_name(mixture: Mixture, data: Domains | Outline) -> str:
    slugs = naming.domain_slugs(data.domains)
    parts = ["all" if mixture.domains == data.domains else "+".join(sorted(map(slugs.__getitem__, mixture.domains)))]
    for field in MIXTURE_OPTIONS:
        value = getattr(mixture, field.name)
        if value != field.default:
            text = slugs.get(value, naming.slug(value)) if isinstance(value, str) else value
            parts.append(field.metadata["in_name"].format(text))
    return naming.in_fold("_".join(parts), data.fold)


def run_name(args: argparse.Namespace, mixture: Mixture) -> str:
    return f"{naming.slug(args.model)}_{args.objective}_{args.base}_{mixture.name}_seed{args.seed}"


def run(main: Callable[[], None]) -> None:
    """Run a stage, turning the faults a user can mend into one message on standard error."""
    logging.getLogger("open_clip").setLevel(logging.ERROR)  # it warns about every untrained model
    warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # MAX_PIXELS is the limit
    warnings.filterwarnings("ignore", module="PIL.TiffImagePlugin")  # of each damaged EXIF block
    try:
        try:
            main()
            if dist.is_initialized():
                parallel.exchange(None)  # nobody leaves while another still works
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
            parallel.abort(error)
        raise


# ---- torchrun ----------------------------------------------------------------------------------------------------


def launch(distributed: bool = True, asked: str | None = None) -> torch.device:
    """Pick this process's device and, under torchrun, join the others."""
    hardware.refuse_slurm_tasks()
    device = hardware.choose_device(asked)
    torch.set_num_threads(hardware.threads())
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


# ---- Trained models -------------------------------------------------------------------------------------------------


def objective_of(run: Run) -> Clip:
    """The objective that a run was trained with. A model from elsewhere is scored as CLIP is."""
    settings = run.config["args"]
    return find_objective("clip" if "pretrained" in run.config else settings["objective"], settings)


def load_model(run: Run, device: torch.device, weights: Path | None = None) -> Any:
    """A run's final model in eval mode, or the snapshot in `weights`."""
    if "pretrained" in run.config:
        model = with_fast_paths(outside.load_run(run))
    else:
        # Starting weights may bring their own image tower and preprocessing.
        shape = {key: run.config["model_config"][key] for key in ("embed_dim", "vision_cfg") if run.init}
        model = create_model(run.model_name, objective_of(run), run.config["outputs"], load_weights=False, **shape)
        weight_files.load_weights(model, weights or run.folder / "model.pt")
        if run.init:
            model.visual.preprocess_cfg = run.config["preprocess"]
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

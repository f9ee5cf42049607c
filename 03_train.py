"""Train a model on a base set and a mixture. The defaults are the paper's, which trains from scratch.

    torchrun --nproc_per_node 4 03_train.py --base cc3m --domains all
    python 03_train.py --base none --domains photo,sketch --test-domain sketch --model RN-tiny --batch-size 64
    python 03_train.py --base none --domains all --test-domain sketch --captions aligned --augment flip,jitter

The result depends on --batch-size and --micro-batch, but not on how many processes or workers share the work.
Run the same command again to resume. A run that has begun goes on only with the same settings, data and behaviour.

Reads WORK/manifests and WORK/splits. Writes config.json, log.jsonl, last.pt, epochs/N.pt, a copy of the code,
and at the end model.pt, in WORK/runs/NAME. The models and the objectives are in common.py.
"""

import argparse
import contextlib
import copy
import dataclasses
import functools
import importlib.metadata
import json
import math
import os
import platform
import random
import re
import shlex
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import open_clip
import timm
import torch
import torch.distributed as dist
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from torchvision import transforms

import common
from clipstudy import (
    cli,
    copy_search,
    current,
    files,
    hardware,
    loading,
    manifests,
    outside,
    parallel,
    weight_files,
)
from clipstudy.board import Board
from clipstudy.cli import COUNT, POSITIVE, WHOLE, UserError, listing
from clipstudy.files import Json
from clipstudy.manifests import Manifest
from clipstudy.sequences import chunks, evenly
from common import Domains, Mixture


class Setting(NamedTuple):
    """A flag that decides the result. A resume must repeat it, and runs that differ in it are never pooled."""

    default: Any
    flag: Json  # for argparse
    older: Any = None  # what a run that does not record it did, if that is not the default


AUGMENTATIONS = {  # in the order that they are applied, after the crop
    "flip": transforms.RandomHorizontalFlip(0.5),
    "jitter": transforms.RandomApply([transforms.ColorJitter(0.4, 0.4, 0.4, 0.1)], 0.8),
    "grey": transforms.RandomGrayscale(0.2),
    "trivial": transforms.TrivialAugmentWide(interpolation=transforms.InterpolationMode.BILINEAR),
}


def augmentations(text: str) -> str:
    """An argparse type: one spelling for each set of them."""
    names = set(text.lower().replace(",", " ").split()) - {"none"}
    if unknown := names - AUGMENTATIONS.keys():
        raise argparse.ArgumentTypeError(f"{', '.join(sorted(unknown))} is not one of {', '.join(AUGMENTATIONS)}")
    return ",".join(name for name in AUGMENTATIONS if name in names) or "none"


SETTINGS = {
    "model": Setting("RN50", {"help": "an open_clip model name"}),
    "objective": Setting("clip", {"choices": common.OBJECTIVES}),
    "base": Setting(None, {"required": True, "metavar": "NAME|none", "help": "a base set from 01_build_captions.py"}),
    "init": Setting("none", {"metavar": "WEIGHTS", "help": "start from a file, an open_clip tag or a hub name"}),
    "lock": Setting("none", {"choices": ["none", "image", "text"], "help": "keep this tower as --init gives it"}),
    "epochs": Setting(32, {"type": WHOLE}),
    "batch_size": Setting(1024, {"type": COUNT, "help": "over all processes"}),
    "optimizer": Setting(
        "adamw", {"choices": ["adamw", "muon"], "help": "muon: for convolutions, with AdamW for the rest"}
    ),
    "lr": Setting(1e-3, {"type": POSITIVE}),
    "warmup": Setting(500, {"type": WHOLE, "help": "in steps"}),
    "weight_decay": Setting(0.2, {"type": POSITIVE}),
    "beta2": Setting(0.999, {"type": cli.number(float, 0, 0.999999)}),
    "eps": Setting(1e-8, {"type": POSITIVE}),
    "micro_batch": Setting(128, {"type": COUNT, "help": "what BatchNorm sees; at most a process's share"}),
    "crop": Setting(0.9, {"type": cli.number(float, 0, 1), "help": "a crop's least area; 0: no crop"}),
    "augment": Setting("none", {"type": augmentations, "help": f"some of {','.join(AUGMENTATIONS)}"}),
    "negatives": Setting("all", {"choices": ["all", "same-domain"], "help": "the pairs that the loss contrasts"}),
    "image_cache": Setting(False, {"action": "store_true", "help": "read 01's cache of scaled-down images"}),
    "precision": Setting(None, {"choices": hardware.PRECISIONS, "help": "default: the best that the hardware has"}),
    "seed": Setting(0, {"type": cli.number(int, 0, 2**32)}),
}
# An objective's own hyperparameters are settings too. For any other objective they stay None.
for method in common.OBJECTIVES.values():
    for name, value in method.defaults.items():
        SETTINGS.setdefault(name, Setting(None, {"type": cli.yes_or_no if isinstance(value, bool) else type(value)}))
# The optimiser's defaults give way to those of the base set, then of the tower, then of the objective.
WEB_BASES, WEB_DEFAULTS = ("cc3m", "cc12m"), {"batch_size": 2048, "lr": 5e-4, "warmup": 2000}
TOWER_DEFAULTS: dict[str, Json] = {"ViT": {"beta2": 0.98, "eps": 1e-6}, "Conv-tiny": {"optimizer": "muon"}}
BRIEF_SECONDS = 20  # epochs shorter than this share a checkpoint, which would be a twentieth of a tiny run's time
STUCK_MINUTES = 10  # the longest that one process waits for another in training
CROP_RATIOS = (3 / 4, 4 / 3)
BLOCKS = ("Bottleneck", "ResidualAttentionBlock", "SwinTransformerBlock")
PROBE_STEPS, PROBE_TOLERANCE = 9, 1e-3  # see probe. docs/make.md has the differences that were measured
CODE = {path.name: path.read_bytes() for path in (Path(__file__), Path(common.__file__))}  # as it was at the start

# ---- Data --------------------------------------------------------------------------------------------------------


class Batch(NamedTuple):
    """A micro-batch, as it is loaded. What neither the objective's `targets` nor --negatives asks for is None."""

    images: Tensor  # uint8 [n, h, w, 3]
    tokens: Any = None  # [n, context]
    labels: Any = None  # [n]
    domains: Any = None  # [n]


def mixture_rows(args: argparse.Namespace, data: Domains, mixture: Mixture, split: Json) -> dict[Manifest, Any]:
    """By manifest."""
    sources, remedy = {}, "run 02_make_splits.py with the same mixture flags"
    for name, rows in split["rows"].items():
        manifest = data if name == "domains" else Manifest(args.work, name, args.data_root)
        if split["manifests"][name] != manifest.info["digest"] or Mixture(**split["mixture"]) != mixture:
            raise UserError(f"the split {mixture.name} was made from other data than {manifest.folder}: {remedy}")
        sources[manifest] = np.array(rows, np.int64)

    # The study rests on these rows, so they are checked here too, whatever made the file.
    rows = sources[data]
    forbidden = ~data.train[rows] | ~np.isin(data.domain[rows], [data.domains.index(d) for d in mixture.domains])
    if mixture.test_domain and mixture.allow == 0:
        forbidden |= (data.domain[rows] == data.domains.index(mixture.test_domain)) & data.held_out[data.label[rows]]
    if forbidden.any():
        paths = [data[row]["path"] for row in rows[forbidden]]
        raise UserError(f"the split {mixture.name} holds withheld images; {remedy}:{listing(paths)}")
    return sources


def without_copies(base: Manifest, data: Domains) -> Any:
    """A base set's rows, less those that stage 02 found to be copies of held-out images."""
    path, made_from = copy_search.copies_file(base, data)
    if not current.is_current(path, made_from):
        raise UserError(
            f"{base.name} has not been searched for copies of the held-out images: "
            f"run 02_make_splits.py --base {base.name.removeprefix(manifests.BASE_PREFIX)} --fold {data.fold}"
        )
    copies = files.read_json(path)["rows"]
    return np.delete(np.arange(len(base)), copies) if copies else range(len(base))


def open_data(
    args: argparse.Namespace, data: Domains, mixture: Mixture, saved: Json | None
) -> tuple[dict[Manifest, Any], bool]:
    """The rows to train on, by manifest: the base set's, then the mixture's. Also whether the base set loses copies."""
    bases = manifests.open_bases(args)
    path = args.work / "splits" / f"{mixture.name}.json"
    split = files.read_json(path, "run 02_make_splits.py with the same mixture flags")
    sources = mixture_rows(args, data, mixture, split)
    drop = mixture.withholds(data.domains) and split.get("copies") != "kept"
    if saved:  # a run keeps the rows that it began with
        drop = saved.get("drops_copies", False)
    elif drop and "copies" not in split and any(copy_search.find_copies(*own, data)[0] for own in sources.items()):
        raise UserError(
            f"{path} holds copies of withheld images: run 02_make_splits.py again. If runs have these rows, use "
            "another --work, or give stage 02 --keep-copies (SPLIT_FLAGS=--keep-copies) to train more on them"
        )
    return {base: without_copies(base, data) if drop else range(len(base)) for base in bases} | sources, drop


def output_labels(sources: dict[Manifest, Any], data: Domains) -> tuple[dict[str, list[int]], int]:
    """For an objective with labels, each manifest's label -> output: the base set's classes, then the dataset's."""
    others = [manifest for manifest in sources if manifest is not data]
    for manifest in others:
        if not manifest.info.get("maps_to"):
            raise UserError(
                f"this objective needs labels and their mapping to the dataset's classes, which {manifest.name} "
                "lacks. Use --base none, or ImageNet-Captions built with --mapping"
            )
    first = len(manifests.imagenet_classes()) if others else 0
    own = {name.lower(): first + label for label, name in enumerate(data.classes)}
    labels = {data.name: list(own.values())}
    for manifest in others:  # a base class that maps to one of the dataset's takes that one's output
        maps_to = manifest.info["maps_to"]
        labels[manifest.name] = [own.get(maps_to.get(str(label)), label) for label in range(first)]
    return labels, first + len(own)


def target_kinds(args: argparse.Namespace) -> tuple[str, ...]:
    """What is loaded beside each image."""
    kinds = common.find_objective(args.objective).targets
    return kinds if args.negatives == "all" else (*kinds, "domains")


def crop_box(width: int, height: int, smallest: float, rng: random.Random) -> tuple[int, int, int, int]:
    """(left, top, width, height), distributed as in torchvision's RandomResizedCrop."""
    for _ in range(10):
        area = width * height * rng.uniform(smallest, 1)
        ratio = math.exp(rng.uniform(*map(math.log, CROP_RATIOS)))
        w, h = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if 0 < w <= width and 0 < h <= height:
            return rng.randint(0, width - w), rng.randint(0, height - h), w, h
    w, h = min(width, round(height * CROP_RATIOS[1])), min(height, round(width / CROP_RATIOS[0]))
    return (width - w) // 2, (height - h) // 2, w, h


@functools.lru_cache(maxsize=20_000)  # templated captions recur
def tokenize(model_name: str, caption: str) -> Tensor:
    return common.tokenizer(model_name)([caption])[0]


class Samples:
    """(epoch, sample numbers) -> a micro-batch. An image depends only on the seed, the epoch and the sample."""

    def __init__(
        self,
        sources: dict[Manifest, Any],
        args: argparse.Namespace,
        size: int | Sequence[int],
        labels: Json | None = None,
    ) -> None:
        """`size` is a square's side, or (height, width)."""
        self.sources, self.args, self.size, self.labels = list(sources.items()), args, size, labels
        for manifest in sources:
            if not args.image_cache:
                _ = manifest.root  # found once, not by each worker
            elif not manifest.cache(scaled=True):
                raise UserError(f"{manifest.name} has no image cache: run 01_build_captions.py cache {manifest.name}")

    def locate(self, number: int) -> tuple[Manifest, int]:
        for manifest, rows in self.sources:
            if number < len(rows):
                return manifest, int(rows[number])
            number -= len(rows)
        raise IndexError(number)

    def pixels(self, number: int) -> np.ndarray:
        manifest, row = self.locate(number)
        return manifest.pixels(row, scaled=self.args.image_cache)

    def image(self, epoch: int, number: int) -> Tensor:
        """uint8 [h, w, 3], cropped and resized."""
        whole = self.pixels(number)
        if self.args.crop:
            rng = random.Random(f"{self.args.seed} {epoch} {number}")
            left, top, width, height = crop_box(whole.shape[1], whole.shape[0], self.args.crop, rng)
            whole = whole[top : top + height, left : left + width]
        # torch's uint8 resize follows Pillow's filter, several times faster if the channels are last.
        pixels = torch.from_numpy(whole.copy())[None].permute(0, 3, 1, 2)
        pixels = F.interpolate(pixels, self.size, mode="bicubic", antialias=True)[0].permute(1, 2, 0)
        if self.args.augment == "none":
            return pixels
        # torchvision draws from the global generator, which each forward pass seeds again.
        torch.default_generator.manual_seed(int(files.digest(["augment", self.args.seed, epoch, number]), 16))
        image = Image.fromarray(pixels.numpy())
        for name in self.args.augment.split(","):
            image = AUGMENTATIONS[name](image)
        return torch.from_numpy(np.array(image))

    def domain(self, manifest: Manifest, row: int) -> int:
        """The base set counts as the natural domain, and ImageNet-Sketch as sketches."""
        data = next(source for source, _ in self.sources if isinstance(source, Domains))
        if manifest is data:
            return int(data.domain[row])
        name = "sketch" if manifest.name == "imagenet-sketch" else data.natural
        return data.domains.index(name) if name in data.domains else len(data.domains)

    def target(self, kind: str, number: int) -> Tensor:
        manifest, row = self.locate(number)
        if kind == "tokens":
            return tokenize(self.args.model, manifests.caption(manifest[row], self.args.captions))
        if kind == "domains":
            return torch.tensor(self.domain(manifest, row))
        assert self.labels is not None
        return torch.tensor(self.labels[manifest.name][manifest[row]["label"]])

    def __getitem__(self, key: tuple[int, list[int]]) -> Batch:
        epoch, numbers = key
        targets = {}
        for kind in target_kinds(self.args):
            targets[kind] = torch.stack([self.target(kind, number) for number in numbers])
        return Batch(torch.stack([self.image(epoch, number) for number in numbers]), **targets)


def sample_order(rows: int, args: argparse.Namespace, first_step: int) -> Iterator[tuple[int, list[int]]]:
    """This process's micro-batches from `first_step` on. An epoch's incomplete last batch is dropped."""
    per_epoch = rows // args.batch_size
    for epoch in range(first_step // per_epoch, args.epochs):
        order = np.random.default_rng([args.seed, epoch]).permutation(rows)[: per_epoch * args.batch_size]
        mine = order.reshape(per_epoch, parallel.world_size(), -1, args.micro_batch)[:, parallel.rank()]
        done = max(0, first_step - epoch * per_epoch)
        for batch in mine[done:]:  # [micro-batches, samples]
            for numbers in batch.tolist():
                yield epoch, numbers


# ---- Starting from weights ---------------------------------------------------------------------------------------


def full_name(init: str) -> str:
    """--init, with `timm/` before a timm image tower and `hf-hub:` before a whole model from the hub."""
    init = os.path.expanduser(init)  # no shell has seen a recipe
    name = init.removeprefix("hf-hub:")
    is_file = Path(init).exists() or init.endswith(weight_files.WEIGHT_SUFFIXES)
    if is_file or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name):
        return init
    # Many of open_clip's own models are kept under timm/, where timm would take their image towers alone.
    is_clip = any(open_clip.get_pretrained_cfg(*own).get("hf_hub") == f"{name}/" for own in open_clip.list_pretrained())
    is_tower = name.startswith("timm/") and timm.is_model(name.removeprefix("timm/")) and not is_clip
    return name if is_tower else f"hf-hub:{name}"


def timm_tower(init: str) -> str | None:
    return init.removeprefix("timm/") if init.startswith("timm/") and not Path(init).exists() else None


def architecture_of(args: argparse.Namespace) -> Json:
    """open_clip's configuration. A timm tower gets no new projection: the text tower learns to meet its features."""
    architecture, tower = outside.model_config(args.model), timm_tower(args.init)
    if not tower:
        return architecture
    if not timm.is_model_pretrained(tower):
        raise UserError(f"timm has no weights called {tower}: see timm.list_pretrained()")
    size = architecture["vision_cfg"].get("image_size", 224)
    options: Json = {"img_size": size} if timm.get_pretrained_cfg_value(tower, "fixed_input_size") else {}
    trunk = timm.create_model(tower, num_classes=0, **options)
    vision = {"timm_model_name": tower, "timm_proj": "none", "timm_pool": None, "timm_model_kwargs": options}
    return architecture | {"embed_dim": trunk.head_hidden_size, "vision_cfg": vision | {"image_size": size}}


def starting_model(args: argparse.Namespace, outputs: int) -> Any:
    """What --init lacks, such as a classifier's head, starts at random."""
    method = common.find_objective(args.objective, vars(args))
    if args.init == "none":
        return common.create_model(args.model, method, outputs)
    if tower := timm_tower(args.init):
        cli.note(f"{args.init} is an image tower, so the text tower starts at random")
        shape = architecture_of(args)
        vision = shape["vision_cfg"] | {"timm_model_pretrained": True}
        model = common.create_model(args.model, method, outputs, embed_dim=shape["embed_dim"], vision_cfg=vision)
        for key in ("mean", "std", "interpolation"):
            model.visual.preprocess_cfg[key] = timm.get_pretrained_cfg_value(tower, key)
        return model
    model = common.create_model(args.model, method, outputs, load_weights=False)
    source = outside.load_outside(args.model, "" if args.init == args.model else args.init)
    model.load_state_dict(source.state_dict(), strict=False)  # load_outside has matched the towers
    model.visual.preprocess_cfg = source.visual.preprocess_cfg
    if getattr(model, "logit_bias", None) is not None:  # a hub's model may have one that this loss does not use
        model.logit_bias.requires_grad_("init_logit_bias" in method.model_options)
    return model


def lock_tower(model: Any, tower: str) -> None:
    """It also stays in eval mode, so that BatchNorm's statistics do not move."""
    for name, part in [*model.named_children(), *model.named_parameters(recurse=False)]:
        if (name == "visual") == (tower == "image") and not name.startswith("logit_"):
            part.requires_grad_(False)
            if isinstance(part, nn.Module):
                part.eval()


def check_start(args: argparse.Namespace) -> None:
    if args.init == "none" and (args.lock != "none" or not args.epochs):
        raise UserError("--lock and --epochs 0 would keep random weights: give --init too")
    if args.lock == "text" and (timm_tower(args.init) or "tokens" not in target_kinds(args)):
        raise UserError("--lock text needs a pretrained text tower, and an objective that uses it")


# ---- A step's loss --------------------------------------------------------------------------------------------------


def gather(features: Tensor) -> Tensor:
    """The global batch's features. Every process computes the whole loss, and backpropagates into its own rows."""
    world = parallel.world_size()
    if world == 1:
        return features
    parts = [torch.empty_like(features) for _ in range(world)]
    dist.all_gather(parts, features.detach())
    if features.requires_grad:
        features.register_hook(lambda grad: grad * world)  # DistributedDataParallel averages, and these must add
    parts[parallel.rank()] = features
    return torch.cat(parts)


class Objective(nn.Module):
    """The global batch's loss from this process's micro-batches. One call a step, so gradients are reduced once."""

    def __init__(self, model: Any, args: argparse.Namespace, device: torch.device) -> None:
        super().__init__()
        self.model, self.args, self.device = model, args, device
        self.method = common.find_objective(args.objective, vars(args))
        self.heads = self.method.create_heads(model)

    def text_side(self, tokens: Tensor | None) -> Tensor | None:
        with hardware.autocast(self.device, self.args.precision):
            return None if tokens is None else common.encode_text(self.model, tokens)

    def image_side(self, batch: Batch, texts: Tensor | None, seed: int) -> tuple[Tensor, Tensor]:
        """Unit features, and the part of the loss that needs no other micro-batch."""
        device = self.device
        generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        generator.manual_seed(seed)  # random layers repeat on any process, and when recomputed
        images = loading.to_device(batch.images, device, self.model.visual.preprocess_cfg)
        labels, domains = (x if x is None else x.to(device, non_blocking=True) for x in (batch.labels, batch.domains))
        micro_batch = common.MicroBatch(images, batch.tokens, texts, labels, domains)
        with hardware.autocast(device, self.args.precision):
            unit, loss = self.method.encode(self.model, self.heads, micro_batch)
        return unit, torch.zeros((), device=device) if loss is None else loss

    def call(self, function: Any, *inputs: Any, keep: bool = False) -> Any:
        """Unless activations are kept, the backward pass computes them again."""
        if keep or self.args.recompute == "never":
            return function(*inputs)
        return checkpoint(function, *inputs, use_reentrant=False)

    def joined(self, parts: list[Any]) -> Any:
        """Every process's micro-batches as one batch, unless the objective does without these."""
        return None if parts[0] is None else gather(torch.cat(parts).to(self.device, non_blocking=True))

    def shared_loss(self, batch: common.GlobalBatch) -> Tensor | None:
        if self.args.negatives == "same-domain":
            batch = batch._replace(ignored=batch.domains[:, None] != batch.domains)
        return self.method.loss(self.model, batch)

    def forward(self, batches: list[Batch], step: int) -> Tensor:
        images, texts, losses = [], [], []
        for i, batch in enumerate(batches):
            seed = int(files.digest([self.args.seed, step, parallel.rank() * len(batches) + i]), 16)
            text = self.call(self.text_side, batch.tokens)
            # The last micro-batch is the first to be backpropagated, so keeping it costs no extra memory.
            image, loss = self.call(self.image_side, batch, text, seed, keep=i == len(batches) - 1)
            images.append(image)
            texts.append(text)
            losses.append(loss)
        own = torch.stack(losses).mean()
        labels = self.joined([batch.labels for batch in batches])
        domains = self.joined([batch.domains for batch in batches])
        shared = self.shared_loss(common.GlobalBatch(self.joined(images), self.joined(texts), labels, None, domains))
        return own if shared is None else own + shared


@contextlib.contextmanager
def buffers_unchanged(module: nn.Module) -> Iterator[None]:
    """Undo what forward passes in this block do to BatchNorm's running statistics."""
    buffers = [b for m in module.modules() if isinstance(m, nn.BatchNorm2d) for b in m.buffers()]
    before = [buffer.clone() for buffer in buffers]
    yield
    for buffer, value in zip(buffers, before, strict=True):
        buffer.copy_(value)


# ---- Memory ------------------------------------------------------------------------------------------------------


def usual_length(samples: Samples) -> int | None:
    """In tokens, of all but the longest twentieth of the captions. That leaves room for a batch's padding."""
    if "tokens" not in target_kinds(samples.args):
        return None
    numbers = evenly(range(sum(len(rows) for _, rows in samples.sources)), 200)
    return math.ceil(np.quantile([int(samples.target("tokens", number).argmax()) + 1 for number in numbers], 0.95))


def activation_bytes(objective: Objective, length: int | None = None) -> tuple[float, float]:
    """Bytes that backpropagation keeps per sample: for the image, and for a caption of this length or the greatest."""
    model, kinds = objective.model, target_kinds(objective.args)

    def measure(n: int) -> np.ndarray:
        saved: dict[int, Tensor] = {}

        def keep(tensor: Tensor) -> None:
            saved[tensor.untyped_storage().data_ptr()] = tensor.detach()

        def total() -> int:
            return sum(tensor.untyped_storage().nbytes() for tensor in saved.values())

        targets = {kind: torch.zeros(n, dtype=torch.long) for kind in kinds}
        if "tokens" in kinds:  # captions with nothing in common
            targets["tokens"] = torch.arange(n * model.context_length).view(n, -1)
            targets["tokens"][:, length or model.context_length :] = 0
        batch = Batch(torch.zeros(n, *model.visual.image_size, 3, dtype=torch.uint8), **targets)
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda _: torch.empty(0)), buffers_unchanged(objective):
            texts = objective.text_side(batch.tokens)
            text = total()
            objective.image_side(batch, texts, 0)
        sizes = np.array([total() - text, text])
        saved.clear()
        return sizes

    image, text = measure(3) - measure(2)  # the difference leaves out the weights
    return float(image), float(text)


def memory_available(device: torch.device) -> float:
    if device.type == "cuda":
        return float(torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device))
    return 0.8 * hardware.host_memory() / hardware.sharers()


def choose_recompute(objective: Objective, share: int, memory: float, length: int | None = None) -> str:
    """The least recomputation that fits in `memory` bytes."""
    image, text = activation_bytes(objective, length)
    weights = 20 * sum(p.numel() for p in objective.parameters())  # with gradients, their buckets and AdamW's moments
    room = (memory - weights) / 1.25  # the rest is for temporaries and fragmentation
    if share * (image + text) <= room:
        return "never"
    return "micro-batches" if objective.args.micro_batch * max(image, text) <= room else "blocks"


# ---- Optimisation ------------------------------------------------------------------------------------------------


def learning_rate(step: int, steps: int, args: argparse.Namespace) -> float:
    if step < args.warmup:
        return float(args.lr * (step + 1) / args.warmup)
    return common.find_objective(args.objective).decayed_rate(step, steps, args)


class Trainer:
    """The model and everything that a step changes."""

    def __init__(
        self, args: argparse.Namespace, device: torch.device, outputs: int = 0, length: int | None = None
    ) -> None:
        """`length` is the captions' usual length, if that is known. This settles an args.recompute of "auto"."""
        torch.manual_seed(args.seed)
        self.model = starting_model(args, outputs)
        self.objective = Objective(self.model, args, device).to(device).train()
        if args.lock != "none":
            lock_tower(self.model, args.lock)
        if args.recompute == "auto":
            memory = min(parallel.exchange(memory_available(device)))
            args.recompute = choose_recompute(self.objective, args.batch_size // parallel.world_size(), memory, length)
        if args.recompute == "blocks":
            for module in self.objective.modules():
                if type(module).__name__ in BLOCKS:
                    module.forward = functools.partial(checkpoint, module.forward, use_reentrant=False)
        if args.compile:
            visual = self.model.visual
            visual.compile()
            if hasattr(visual, "forward_intermediates"):  # the tower's other way in, which BLIP takes
                visual.forward_intermediates = torch.compile(visual.forward_intermediates)
        self.loss: nn.Module = self.objective
        if parallel.world_size() > 1:
            # Given device_ids, it would move the inputs to the GPU, and the tokens must stay on the host.
            self.loss = nn.parallel.DistributedDataParallel(self.objective)
        self.optimizer = self.objective.method.create_optimizer(self.objective, args)
        self.scaler = torch.amp.GradScaler(device.type, enabled=args.precision == "fp16")
        self.parts: Json = {"weights": self.objective, "optimizer": self.optimizer, "scaler": self.scaler}

    def backward(self, batches: list[Batch], step: int) -> Tensor:
        self.optimizer.zero_grad()
        loss = self.loss(batches, step)
        with (
            contextlib.nullcontext() if self.objective.args.recompute == "never" else buffers_unchanged(self.objective)
        ):
            self.scaler.scale(loss).backward()
        self.scaler.unscale_(self.optimizer)
        return loss.detach()

    def step(self, batches: list[Batch], step: int, lr: float) -> Tensor:
        """One update. Returns [loss, gradient norm] on the device, without waiting for it."""
        loss = self.backward(batches, step)
        norm = nn.utils.get_total_norm([p.grad for p in self.objective.parameters() if p.grad is not None])
        for group in self.optimizer.param_groups:
            group["lr"] = lr * group.get("scale", 1)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        if hasattr(self.model, "logit_scale"):
            self.model.logit_scale.data.clamp_(0, math.log(100))
        return torch.stack([loss, norm])

    def logit_scale(self) -> float | None:
        return self.model.logit_scale.exp().item() if hasattr(self.model, "logit_scale") else None

    def save_weights(self, path: Path) -> None:
        weight_files.save_tensors(
            path, {name: value.cpu().contiguous() for name, value in self.model.state_dict().items()}
        )


# ---- What the code does ------------------------------------------------------------------------------------------


class ProbeSamples(Samples):
    """Fixed images of four classes in three domains."""

    def pixels(self, number: int) -> np.ndarray:
        return common.probe_pixels(number)

    def target(self, kind: str, number: int) -> Tensor:
        label, domain = common.probe_cell(number)
        if kind == "tokens":
            return tokenize(self.args.model, f"{common.HELD_OUT[label]}, in style {domain}")
        return torch.tensor(label if kind == "labels" else domain)


# AdamW asks a GPU about its stream even for weights on the CPU. Make's own process would then hold that GPU.
@mock.patch("torch.cuda.is_available", lambda: False)
def miniature(settings: Json) -> list[float]:
    """The whole schedule in a few steps of a tiny tower: each step's loss, and how far each saved matrix moved."""
    args = parse_args(["--base", "none", "--recompute", "never"])
    # ReLUs that fall either way would magnify the rounding of a ResNet. Conv-tiny is small enough to stand for itself.
    tower = "Conv-tiny" if settings["model"] == "Conv-tiny" else "ViT-tiny"
    vars(args).update(settings, model=tower, init="none", seed=0, precision="fp32", batch_size=12, micro_batch=6)
    args.epochs, args.warmup = PROBE_STEPS, min(args.warmup, 2)
    args.lr = 1e-3  # a run's own rate is recorded, and a high one would magnify the rounding
    samples, trainer = ProbeSamples({}, args, (32, 32)), Trainer(args, torch.device("cpu"), outputs=4)
    matrices = [(matrix, matrix.clone()) for matrix in trainer.objective.state_dict().values() if matrix.ndim > 1]
    numbers = []
    for step, keys in enumerate(chunks(list(sample_order(args.batch_size, args, 0)), 2)):
        loss, _ = trainer.step([samples[key] for key in keys], step, learning_rate(step, PROBE_STEPS, args))
        numbers.append(loss.item())
    numbers += [(now.float() - before.float()).norm().item() for now, before in matrices]

    # A real run also meets a large batch, and a logit scale that grows until it is held back.
    if "tokens" in target_kinds(args):
        large = trainer.objective.shared_loss(common.probe_batch(outside.model_config(tower)["embed_dim"]))
        trainer.model.logit_scale.data.fill_(math.log(150))
        trainer.step([samples[key] for key in keys], PROBE_STEPS, 0.0)
        numbers += [0.0 if large is None else large.item(), trainer.model.logit_scale.exp().item()]
    # In logarithms the tolerance is relative. The offset keeps a value near zero from magnifying its rounding.
    return [round(math.log(abs(number) + 1e-4) / PROBE_TOLERANCE, 2) for number in numbers]


def probe(settings: Json) -> list[float]:
    """Numbers that change if the code would train otherwise under these settings, and not if only its text changes."""
    alone = parallel.ALONE.set(True)
    try:
        numbers = miniature(settings)
        if settings["negatives"] != "all" and numbers == miniature(settings | {"negatives": "all"}):
            raise UserError(f"--negatives does nothing to {settings['objective']}, whose loss ignores batch.ignored")
        return json.loads(json.dumps(numbers, allow_nan=False))
    except (RuntimeError, ValueError, AttributeError, IndexError, KeyError, AssertionError):
        # A loss may need its own tower or batch. Then the text stands in, and any edit counts as a change.
        return [2.0 * digit for digit in code_version().encode()]
    finally:
        parallel.ALONE.reset(alone)


def code_version() -> str:
    return files.digest({name: text.hex() for name, text in CODE.items()})


# ---- The run's settings ------------------------------------------------------------------------------------------


def best_precision(device: torch.device) -> str:
    if device.type == "cuda":
        return "bf16" if torch.cuda.get_device_capability(device)[0] >= 8 else "fp16"
    return "bf16" if torch.cpu.get_capabilities().get("avx512_bf16") else "fp32"


def implied() -> Json:
    """What a run did if it does not record a setting or a mixture's option: it was made before there was one."""
    settings = {name: setting.default if setting.older is None else setting.older for name, setting in SETTINGS.items()}
    return {"args": settings, "mixture": {field.name: field.default for field in common.MIXTURE_OPTIONS}}


def resolve_settings(args: argparse.Namespace, saved: Json | None, device: torch.device) -> None:
    """Fill in what was not given."""
    defaults = {name: setting.default for name, setting in SETTINGS.items()}
    if args.base.lower() in WEB_BASES:
        defaults |= WEB_DEFAULTS
    for tower, own in TOWER_DEFAULTS.items():
        if tower.lower() in args.model.lower():
            defaults |= own
    defaults |= common.find_objective(args.objective).defaults

    share = (args.batch_size or defaults["batch_size"]) // parallel.world_size()
    defaults["micro_batch"] = max(1, min(share, defaults["micro_batch"]))
    defaults["precision"] = best_precision(device)
    for name, value in defaults.items():
        if value is None and name != "base" and getattr(args, name) is not None:
            raise UserError(f"{cli.flag_of(name)} belongs to another objective, and does nothing to {args.objective}")

    if saved:  # a resumed run keeps what depends on the hardware, and its behaviour where it predates a setting
        defaults |= {name: value for name, value in implied()["args"].items() if name not in saved["args"]}
        defaults |= {name: saved["args"][name] for name in ("micro_batch", "precision")}
    for name, value in defaults.items():
        if getattr(args, name) is None:
            setattr(args, name, value)


def describe_run(args: argparse.Namespace, mixture: Mixture, sources: dict[Manifest, Any], data: Domains) -> Json:
    """The part of config.json that decides the result."""
    architecture, rows = architecture_of(args), sources[data]
    text = architecture.get("text_cfg", {})
    if "vision_cfg" not in architecture or "multimodal_cfg" in architecture or "hf_model_name" in text or not text:
        raise UserError(f"{args.model} is not a plain image-text model that can be trained here")
    digests = {manifest.name: manifest.info["digest"] for manifest in sources}
    digests["mixture"] = files.digest(rows.tolist())
    taught = set(data.domain[rows[data.held_out[data.label[rows]]]].tolist())
    about = {"digest": files.digest(digests), "rows": sum(map(len, sources.values()))}
    if args.init != "none":
        about["init"] = weight_files.fingerprint_weights(args.init)
    return {
        "args": {key: getattr(args, key) for key in SETTINGS},
        "mixture": dataclasses.asdict(mixture),
        "fold": data.fold,
        "model_config": json.loads(json.dumps(architecture)),
        "data": about | {"held_out": data.info["held_out"]} | digests,
        "withheld": {domain: i not in taught for i, domain in enumerate(data.domains)},
    }


def refuse_changes(saved: Json, config: Json, folder: Path) -> None:
    changes = []
    for part in ("args", "mixture", "model_config", "data"):
        before, now = (implied().get(part, {}) | own[part] for own in (saved, config))
        for key in before | now:
            old, new = before.get(key), now.get(key)
            if part == "data" and key == "init" and old == saved["args"].get("init"):
                continue  # it recorded only their name, and is taken as it is
            if old != new:
                name = cli.flag_of(key) if part == "args" else f"{part} ({key})"
                changes.append(f"{name}: was {old}, now {new}")
    if changes:
        raise UserError(
            f"{folder} holds a run with other settings, data or starting weights. Restore them, move that folder "
            f"away, or train elsewhere (--out, or WORK= with Make):{listing(changes)}"
        )
    if "behaviour" in saved and not current.same_behaviour(saved["behaviour"], config["behaviour"]):
        raise UserError(
            f"the code no longer trains as it did for {folder}, whose code/ has a copy. Restore the code, give the "
            "new method a name of its own, or train elsewhere (--out, or WORK= with Make). If the change does not "
            "matter, keep the runs with `make accept` and the same WORK, or this one with --accept-code"
        )


def read_saved(folder: Path) -> Json | None:
    """The config of the run that is in `folder`, unless that has nothing to lose."""
    if not any((folder / name).exists() for name in ("last.pt", "model.pt", "eval.json", "analysis")):
        return None
    saved = files.read_json(folder / "config.json", "choose another --out")
    if "pretrained" in saved or not any(folder.glob("*.pt")):
        raise UserError(f"{folder} holds results but no weights trained here: delete it, or choose another --out")
    return saved


def check_run(
    args: argparse.Namespace, data: Domains, device: torch.device, probe: Callable[[Json], list[float]]
) -> tuple[Json, dict[Manifest, Any]]:
    """The config and the rows of the run in args.out. If it has begun, it must go on as it began. Writes nothing."""
    mixture, saved = common.parse_mixture(args, data), read_saved(args.out)
    resolve_settings(args, saved, device)
    sources, drops_copies = open_data(args, data, mixture, saved)
    check_start(args)
    config = describe_run(args, mixture, sources, data)
    config |= {"drops_copies": drops_copies, "behaviour": probe(config["args"]), "code": []}
    if not saved:
        return config, sources
    if args.accept_code:
        saved["behaviour"] = config["behaviour"]
    refuse_changes(saved, config, args.out)
    return saved, sources


def check_batches(args: argparse.Namespace, rows: int) -> None:
    world = parallel.world_size()
    if args.batch_size > rows:
        raise UserError(f"--batch-size {args.batch_size} is larger than the {rows:,} training rows: lower it")
    if args.batch_size % (world * args.micro_batch):
        raise UserError(
            f"--batch-size {args.batch_size} does not divide evenly into micro-batches of {args.micro_batch} "
            f"on {world} process(es): change it, --micro-batch or the number of processes"
        )
    if args.micro_batch < 2:
        raise UserError("a micro-batch needs at least 2 samples: raise --batch-size or --micro-batch")


def provenance(device: torch.device) -> Json:
    folder = shlex.quote(str(Path(__file__).parent))
    commit = subprocess.getoutput(f"git -C {folder} describe --always --dirty --abbrev=40 2>/dev/null")  # or nothing
    libraries = ("torch", "torchvision", "open_clip_torch", "timm", "numpy", "pillow")
    processor = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{platform.machine()} CPU"
    return {
        "commit": commit or None,
        "versions": {"python": platform.python_version()} | {n: importlib.metadata.version(n) for n in libraries},
        "hardware": {"device": processor, "processes": parallel.world_size(), "threads": torch.get_num_threads()},
    }


def write_config(folder: Path, config: Json) -> None:
    """With a copy of the code, to compare with or go back to, whether or not it is in git."""
    for name, text in CODE.items():
        files.write_bytes(folder / "code" / code_version() / name, text)
    versions = [*config.get("code", [None]), code_version()]  # None: it was begun by code that left no copy
    files.write_json(folder / "config.json", config | {"code": list(dict.fromkeys(versions))})


# ---- The loop ----------------------------------------------------------------------------------------------------


class Log:
    """Collects each step's numbers on the device, and looks at them only now and then."""

    def __init__(self, entries: list[Json], trainer: Trainer, args: argparse.Namespace) -> None:
        self.trainer, self.args, self.warn_once = trainer, args, functools.cache(cli.warn)
        self.entries, self.pending = list[Json](), list[Tensor]()
        self.since, self.waited, self.looks = time.perf_counter(), 0.0, 0
        # 04_eval.py adds the scores of a run that has this folder.
        self.board = Board(args.out / "tensorboard") if args.tensorboard and parallel.rank() == 0 else None
        for entry in entries:
            self.keep(entry)

    def keep(self, entry: Json) -> None:
        self.entries.append(entry)
        if self.board:
            self.board.add("train", entry, entry["step"])

    def look(self, step: int, epoch: int, lr: float) -> Json:
        """Stop on a non-finite step, and describe the latest one."""
        by_process, count = parallel.exchange(torch.stack(self.pending).tolist()), len(self.pending)
        with parallel.together():
            for number, (loss, norm) in enumerate(np.mean(by_process, axis=0).tolist(), step - count + 1):
                # In fp16, the loss scaler skips a step whose gradients overflow.
                if not math.isfinite(loss) or not (math.isfinite(norm) or self.args.precision == "fp16"):
                    raise UserError(
                        f"the loss or its gradient is not finite at step {number} (loss {loss}, norm {norm}). "
                        "Train into another --out with a lower --lr, a longer --warmup or --precision fp32"
                    )
        elapsed, scale = time.perf_counter() - self.since, self.trainer.logit_scale()
        entry = {
            "step": step,
            "epoch": epoch,
            "loss": loss,
            "lr": lr,
            "logit_scale": scale,
            "grad_norm": norm if math.isfinite(norm) else None,
            "samples_per_s": count * self.args.batch_size / elapsed,
            "data_wait": self.waited / elapsed,
        }
        if scale is not None and scale < 4:
            self.warn_once("the logit scale has collapsed below 4, so pairs barely differ: check --lr and the captions")
        if self.looks and count >= 10 and entry["data_wait"] > 0.4:
            self.warn_once(
                "the model spends much of its time waiting for images: raise --workers, move the data to a local "
                "disk (--data-root), or use --image-cache"
            )
        self.pending, self.since, self.waited, self.looks = [], time.perf_counter(), 0.0, self.looks + 1
        return entry

    def write(self) -> None:
        lines = "".join(json.dumps(entry) + "\n" for entry in self.entries)
        files.write_bytes(self.args.out / "log.jsonl", lines.encode())


def resume(trainer: Trainer, path: Path) -> tuple[int, list[Json]]:
    state = weight_files.load_tensors(path)
    if state.get("format") != files.FORMAT:
        raise UserError(f"{path} is not a format {files.FORMAT} checkpoint")
    for name, part in trainer.parts.items():
        part.load_state_dict(state[name])
    cli.say(f"resuming from step {state['step']}")
    return state["step"], state["log"]


def save_checkpoint(trainer: Trainer, path: Path, step: int, log: Log) -> None:
    state = {name: part.state_dict() for name, part in trainer.parts.items()}
    weight_files.save_tensors(path, state | {"format": files.FORMAT, "step": step, "log": log.entries})


def on_leader(action: Callable[..., Any], *inputs: Any) -> None:
    """The first process writes the files. If it cannot, all stop."""
    with parallel.together():
        if parallel.rank() == 0:
            action(*inputs)


def train(trainer: Trainer, samples: Samples, rows: int, args: argparse.Namespace, stop: threading.Event) -> None:
    folder = args.out
    per_epoch = rows // args.batch_size
    steps = per_epoch * args.epochs
    micro_batches = args.batch_size // (parallel.world_size() * args.micro_batch)  # a step, on this process
    snapshot_steps = range(0, steps, per_epoch * args.snapshot_every) if args.snapshot_every else ()

    with parallel.together():
        step, entries = resume(trainer, folder / "last.pt") if (folder / "last.pt").exists() else (0, [])
    log, saved_at, has_saved = Log(entries, trainer, args), time.monotonic(), False
    keys, gpu = sample_order(rows, args, step), trainer.objective.device.type == "cuda"
    loader = loading.load(samples.__getitem__, keys, args.workers, gpu, outlast_sigterm=True)
    bar = cli.progress(None, folder.name, total=steps, initial=step, unit="step", delay=0, leave=True)
    with bar, contextlib.closing(loader):  # type: ignore[type-var]
        while step < steps:
            # Snapshot. The score of pretrained weights before training is always wanted.
            if step in snapshot_steps or (step == 0 and args.init != "none"):
                on_leader(trainer.save_weights, folder / "epochs" / f"{step // per_epoch}.pt")

            # Step.
            asked_at = time.perf_counter()
            with parallel.together():
                batches = [next(loader) for _ in range(micro_batches)]
            log.waited += time.perf_counter() - asked_at
            lr = learning_rate(step, steps, args)
            log.pending.append(trainer.step(batches, step, lr))
            step += 1
            bar.update()

            epoch_ends, unsaved = step % per_epoch == 0, time.monotonic() - saved_at
            worth_saving = epoch_ends and (unsaved >= BRIEF_SECONDS or not has_saved)
            # Signals and clocks differ between processes, so all stop, or save, if one wants to.
            votes = parallel.exchange((stop.is_set(), worth_saving or unsaved >= 60 * args.save_minutes))
            stopping, due = np.any(votes, axis=0)
            saving = stopping or due or step == steps
            logging = step in (1, steps) or step % args.log_every == 0

            # Log. Looking stops a run whose loss is not finite, so it also comes before any save.
            if logging or saving or epoch_ends:
                entry = log.look(step, (step - 1) // per_epoch, lr)
                bar.set_postfix_str(f"loss {entry['loss']:.3f}, {entry['samples_per_s']:,.0f} samples/s", refresh=False)
                if logging:
                    log.keep(entry)
                on_leader(log.write)

            # Save.
            if saving:
                on_leader(save_checkpoint, trainer, folder / "last.pt", step, log)
                saved_at, has_saved = time.monotonic(), True
            if stopping and step < steps:
                cli.say(f"stopped at step {step}, and saved: run the same command to resume")
                sys.exit(128 + signal.SIGTERM)
    on_leader(log.write)
    on_leader(trainer.save_weights, folder / "model.pt")


# ---- The command ----------------------------------------------------------------------------------------------------


def parse_args(argv: list[str] | None = None) -> argparse.Namespace:
    parser = cli.new_parser(__doc__)
    cli.add_work_args(parser)
    parser.add_argument("--out", type=Path, metavar="RUN", help="the run's folder (default: under WORK/runs)")
    common.add_mixture_args(parser)
    parser.add_argument("--fold", type=WHOLE, default=0, help="which classes are held out (default: the named ones)")

    group = parser.add_argument_group("settings that decide the result")
    exceptions = {" and ".join(WEB_BASES): WEB_DEFAULTS} | TOWER_DEFAULTS
    exceptions |= {name: method.defaults for name, method in common.OBJECTIVES.items()}
    for name, setting in SETTINGS.items():
        cases = [f"{case}: {values[name]}" for case, values in exceptions.items() if name in values]
        about = [setting.flag.get("help"), setting.default and f"default: {setting.default}", *cases]
        # A default that depends on other flags, or on the run that is resumed, is left to resolve_settings.
        depends = cases or setting.older is not None
        flag: Json = setting.flag | {"help": "; ".join(filter(None, about))}
        group.add_argument(cli.flag_of(name), default=None if depends else setting.default, **flag)

    group = parser.add_argument_group("settings that may change on resuming")
    hardware.add_device_arg(group)
    group.add_argument("--workers", type=WHOLE, help="loaders per process (default: up to 12 on a GPU, else 0)")
    group.add_argument(
        "--recompute",
        choices=["auto", "never", "micro-batches", "blocks"],
        default="auto",
        help="which activations to recompute, to save memory (default: as few as fit)",
    )
    group.add_argument("--accept-code", action="store_true", help="keep this run, though the code now trains otherwise")
    group.add_argument("--compile", action="store_true", help="torch.compile the image tower")
    group.add_argument("--snapshot-every", type=WHOLE, default=1, metavar="EPOCHS", help="0: no snapshots")
    group.add_argument("--save-minutes", type=POSITIVE, default=15, help="save last.pt this often within an epoch")
    group.add_argument("--log-every", type=COUNT, default=20, metavar="STEPS")
    group.add_argument(
        "--tensorboard", action="store_true", help="also log to RUN/tensorboard, as 04_eval.py then does"
    )
    args = parser.parse_args(argv)
    args.init = full_name(args.init)
    if args.init.startswith(("hf-hub:", "local-dir:")):  # such a name gives the architecture too
        args.model = args.init
    elif ":" in args.model:
        parser.error("a model that brings its own weights goes with --init, not --model")
    else:
        args.model = args.model.replace("/", "-")  # as open_clip spells ViT-B/32
    return args


# ---- What Make asks of this stage: see runner/stages.py ------------------------------------------------------------


def planned_settings(args: argparse.Namespace) -> Json:
    """The settings that this command would train with. Those that are left to the hardware are None."""
    left_open = {name: None for name in ("precision", "micro_batch") if getattr(args, name) is None}
    resolved = copy.copy(args)
    resolve_settings(resolved, None, torch.device("cpu"))
    return {name: getattr(resolved, name) for name in SETTINGS} | left_open


def is_done(args: argparse.Namespace) -> bool:
    """Whether the run in args.out is fully trained. Raises an error if it was begun in another way than `args` say."""
    if not read_saved(args.out):
        return False
    check_run(copy.copy(args), Domains(args.work, args.data_root, args.fold), torch.device("cpu"), probe_once)
    return bool((args.out / "model.pt").exists())


def accept(folder: Path) -> bool:
    """Record that today's code counts as the code that trained this run. Returns whether the two differed."""
    config = files.read_json(folder / "config.json")
    if "behaviour" not in config or config["args"]["objective"] not in common.OBJECTIVES:
        return False
    behaviour = probe_once(implied()["args"] | config["args"])
    if current.same_behaviour(config["behaviour"], behaviour):
        return False
    write_config(folder, config | {"behaviour": behaviour})
    return True


PROBED: dict[str, list[float]] = {}  # by recipe


def probe_once(settings: Json) -> list[float]:
    recipe = json.dumps(settings | {"seed": 0})
    if recipe not in PROBED:
        PROBED[recipe] = probe(settings)
    return PROBED[recipe]


def open_samples(args: argparse.Namespace, sources: dict[Manifest, Any], data: Domains) -> tuple[Samples, int]:
    """The training set, and its number of labels if the objective has any."""
    labels, outputs = None, 0
    if "labels" in common.find_objective(args.objective).targets:
        labels, outputs = output_labels(sources, data)
    size = outside.model_config(args.model)["vision_cfg"].get("image_size", 224)
    samples = Samples(sources, args, size, labels)
    if parallel.rank() == 0 and not args.image_cache:  # the cache was checked as it was made
        for manifest in sources:
            manifest.require_unchanged()
    return samples, outputs


def main() -> None:
    args = parse_args()
    device = common.launch(asked=args.device)
    with parallel.together():
        data = Domains(args.work, args.data_root, args.fold)
        folder = args.out = args.out or args.work / "runs" / common.run_name(args, common.parse_mixture(args, data))

    with contextlib.ExitStack() as held:
        # The lock lies beside the run, so that a refused command leaves no folder.
        on_leader(held.enter_context, files.lock(folder.resolve().with_name(f".{folder.resolve().name}.lock")))
        with parallel.together():
            config, sources = check_run(args, data, device, probe)
        if (folder / "model.pt").exists():
            if args.accept_code:
                on_leader(write_config, folder, config)
            cli.say(f"{folder} is already trained")
            return

        # Every fault that can be known comes before anything is written.
        rows = config["data"]["rows"]
        with parallel.together():
            check_batches(args, rows)
            if args.tensorboard:
                cli.require_package("tensorboard")
            samples, outputs = open_samples(args, sources, data)
        args.precision = config["args"]["precision"] = parallel.exchange(args.precision)[0]  # nodes may differ
        steps = rows // args.batch_size * args.epochs
        if args.warmup >= steps > 0:
            cli.warn(f"the warm-up ({args.warmup} steps) is longer than the run ({steps}): lower --warmup")

        stop = threading.Event()
        signal.signal(signal.SIGTERM, lambda *_: stop.set())
        torch.backends.cudnn.benchmark = True
        trainer = Trainer(args, device, outputs, usual_length(samples))
        cli.say(
            f"{folder}: {rows:,} rows, {steps:,} steps, {device.type}, {args.precision}, recompute {args.recompute}"
        )
        about = {"implied": implied(), "outputs": outputs, "steps": steps} | provenance(device)
        if args.init != "none":
            about["preprocess"] = trainer.model.visual.preprocess_cfg
        on_leader(write_config, folder, about | config)  # a resumed run keeps the record of its start
        parallel.limit_waits(STUCK_MINUTES)
        try:
            train(trainer, samples, rows, args, stop)
        except torch.OutOfMemoryError as error:
            raise UserError("out of device memory: rerun with --recompute micro-batches, or blocks") from error


if __name__ == "__main__":
    common.run(main)

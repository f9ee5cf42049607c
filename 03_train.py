"""Train a model from scratch on a base set and a mixture. The defaults are the paper's.

    torchrun --nproc_per_node 4 03_train.py --base cc3m --domains all
    python 03_train.py --base none --domains photo,sketch --test-domain sketch --model RN-tiny --batch-size 64

The result depends on --batch-size and --micro-batch, but not on how many processes or workers share the work.
The default micro-batch shrinks if a process's share of the batch is smaller; that gets a warning. Run the same
command again to resume.

Reads WORK/manifests and WORK/splits. Writes config.json, log.jsonl, last.pt, epochs/N.pt and at the end model.pt,
in WORK/runs/NAME.
"""

import argparse
import contextlib
import dataclasses
import functools
import importlib.metadata
import json
import math
import os
import platform
import random
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
import torchvision
from PIL import Image
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import common
from common import Domains, Json, Manifest, Mixture, UserError

DEFAULTS = {
    "epochs": 32,
    "batch_size": 1024,
    "lr": 1e-3,
    "warmup": 500,
    "weight_decay": 0.2,
    "beta2": 0.999,
    "eps": 1e-8,
}
WEB_DEFAULTS = {"batch_size": 2048, "lr": 5e-4, "warmup": 2000}  # CC3M and CC12M
VIT_DEFAULTS = {"beta2": 0.98, "eps": 1e-6}
SUPERVISED_DEFAULTS = {"epochs": 90, "batch_size": 256, "lr": 0.01, "warmup": 0, "weight_decay": 1e-4}
MICRO_BATCH, SUPERVISED_MICRO_BATCH = 128, 64
CROP_RATIOS = (3 / 4, 4 / 3)
# The arguments that decide the result. A resume must repeat them.
SETTINGS = ("model", "objective", "base", *DEFAULTS, "micro_batch", "crop", "image_cache", "precision", "seed")
BLOCKS = ("Bottleneck", "ResidualAttentionBlock", "SwinTransformerBlock")

Batch = tuple[Tensor, Tensor]  # uint8 images [n, h, w, 3], and tokens [n, context] or labels [n]

# ---- Data --------------------------------------------------------------------------------------------------------


def open_data(args: argparse.Namespace, data: Domains, mixture: Mixture) -> dict[Manifest, Any]:
    """The rows to train on, by manifest: all of the base set, then the mixture's."""
    sources: dict[Manifest, Any] = {}
    if args.base != "none":
        base = Manifest(args.work, f"base-{args.base}", args.data_root)
        sources[base] = range(len(base))
    path, remedy = args.work / "splits" / f"{mixture.name}.json", "run 02_make_splits.py with the same mixture flags"
    split = common.read_json(path, remedy)
    for name, rows in split["rows"].items():
        manifest = data if name == "domains" else Manifest(args.work, name, args.data_root)
        if split["manifests"][name] != manifest.info["digest"] or split["mixture"] != dataclasses.asdict(mixture):
            raise UserError(f"{path} was made from other data than {manifest.folder}: {remedy}")
        sources[manifest] = np.array(rows, np.int64)

    rows = sources[data]
    forbidden = ~data.train[rows] | ~np.isin(data.domain[rows], [data.domains.index(d) for d in mixture.domains])
    if mixture.test_domain and mixture.allow == 0:
        forbidden |= (data.domain[rows] == data.domains.index(mixture.test_domain)) & data.held_out[data.label[rows]]
    if forbidden.any():
        paths = [data[row]["path"] for row in rows[forbidden]]
        raise UserError(f"{path} holds withheld images; {remedy}:{common.listing(paths)}")
    return sources


def output_labels(sources: dict[Manifest, Any], data: Domains) -> tuple[dict[str, list[int]], int]:
    """For supervised training, each manifest's label -> output: the base set's classes, then the dataset's."""
    others = [manifest for manifest in sources if manifest is not data]
    for manifest in others:
        if not manifest.info.get("maps_to"):
            raise UserError(
                f"supervised training needs labels and their mapping to the dataset's classes, which {manifest.name} "
                "lacks. Use --base none, or ImageNet-Captions built with --mapping"
            )
    first = len(common.imagenet_classes()) if others else 0
    own = {name.lower(): first + label for label, name in enumerate(data.classes)}
    labels = {m.name: [own.get(m.info["maps_to"].get(str(i)), i) for i in range(first)] for m in others}
    return labels | {data.name: list(own.values())}, first + len(own)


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


@functools.cache
def cache_offsets(shard: Path) -> np.ndarray:
    return np.load(shard.with_suffix(".npy"), mmap_mode="r")


def as_tensor(image: Image.Image) -> Tensor:
    return torch.frombuffer(bytearray(image.tobytes()), dtype=torch.uint8).view(image.height, -1, 3).permute(2, 0, 1)


class Samples:
    """(epoch, sample numbers) -> a micro-batch. A crop depends only on the seed, the epoch and the sample."""

    def __init__(
        self, sources: dict[Manifest, Any], args: argparse.Namespace, size: tuple[int, int], labels: Json | None = None
    ) -> None:
        self.sources, self.args, self.size, self.labels = list(sources.items()), args, size, labels
        self.shards = {manifest.name: manifest.cache_shards() for manifest in sources}
        for manifest in sources:
            if not args.image_cache:
                _ = manifest.root  # found once, not by each worker
            elif not all(path.exists() for path in self.shards[manifest.name]):
                raise UserError(f"{manifest.name} has no image cache: run 01_build_captions.py cache {manifest.name}")

    def locate(self, number: int) -> tuple[Manifest, int]:
        for manifest, rows in self.sources:
            if number < len(rows):
                return manifest, int(rows[number])
            number -= len(rows)
        raise IndexError(number)

    def pixels(self, manifest: Manifest, row: int) -> Tensor:
        """uint8 [3, h, w], channels last."""
        if not self.args.image_cache:
            return as_tensor(manifest.image(row))
        shard, i = self.shards[manifest.name][row // common.CACHE_SHARD], row % common.CACHE_SHARD
        try:
            start, end = cache_offsets(shard)[i : i + 2].tolist()
            data = common.read_sample(Path(), {"path": shard, "offset": start, "size": end - start})
            if common.CACHE_MARK in data[:48]:  # a plain RGB JPEG, which needs none of decode_image's care
                return torchvision.io.decode_jpeg(torch.frombuffer(bytearray(data), dtype=torch.uint8))
            return as_tensor(common.decode_image(data))
        except (OSError, ValueError, RuntimeError) as error:
            raise UserError(f"{shard} is damaged ({error}): delete it and rerun 01_build_captions.py cache") from error

    def __getitem__(self, key: tuple[int, list[int]]) -> Batch:
        epoch, numbers = key
        images, targets = torch.empty(len(numbers), *self.size, 3, dtype=torch.uint8), []
        for i, number in enumerate(numbers):
            manifest, row = self.locate(number)
            pixels = self.pixels(manifest, row)
            if self.args.crop:
                rng = random.Random(f"{self.args.seed} {epoch} {number}")
                left, top, w, h = crop_box(pixels.shape[2], pixels.shape[1], self.args.crop, rng)
                pixels = pixels[:, top : top + h, left : left + w]
            # torch's uint8 resize follows Pillow's filter, several times faster if the channels are last.
            pixels = pixels.permute(1, 2, 0).contiguous()[None].permute(0, 3, 1, 2)
            images[i] = F.interpolate(pixels, self.size, mode="bicubic", antialias=True)[0].permute(1, 2, 0)
            if self.labels:
                targets.append(torch.tensor(self.labels[manifest.name][manifest[row]["label"]]))
            else:
                targets.append(tokenize(self.args.model, common.caption(manifest[row], self.args.captions)))
        return images, torch.stack(targets)


def sample_order(rows: int, args: argparse.Namespace, first_step: int) -> Iterator[tuple[int, list[int]]]:
    """This process's micro-batches from `first_step` on. An epoch's incomplete last batch is dropped."""
    per_epoch = rows // args.batch_size
    for epoch in range(first_step // per_epoch, args.epochs):
        order = np.random.default_rng([args.seed, epoch]).permutation(rows)[: per_epoch * args.batch_size]
        mine = order.reshape(per_epoch, common.world_size(), -1, args.micro_batch)[:, common.rank()]
        for batch in mine[max(0, first_step - epoch * per_epoch) :]:
            yield from ((epoch, numbers) for numbers in batch.tolist())


# ---- Objectives --------------------------------------------------------------------------------------------------


class BlipHeads(nn.Module):
    """BLIP's matching and captioning losses, from one small decoder that attends to the image."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        width, block = model.transformer.width, model.transformer.resblocks[0]
        with torch.no_grad():
            channels = self.grid(model.visual.eval(), torch.zeros(1, 3, *model.visual.image_size))[1].shape[-1]
        self.project = nn.Sequential(nn.LayerNorm(channels), nn.Linear(channels, width))
        self.layers = nn.ModuleList(
            nn.TransformerDecoderLayer(
                width, block.attn.num_heads, 4 * width, 0, "gelu", batch_first=True, norm_first=True
            )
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

    def forward(self, model: Any, grid: Tensor, tokens: Tensor, similarity: Tensor) -> Tensor:
        n, length, device = len(tokens), int(tokens.argmax(1).max()) + 1, grid.device
        real = torch.arange(length) <= tokens.argmax(1, keepdim=True)
        predicted = real[:, 1:].flatten().nonzero()[:, 0]  # positions that have a next token
        tokens, real, predicted = (t.to(device, non_blocking=True) for t in (tokens[:, :length], real, predicted))
        words, memory = model.token_embedding(tokens) + model.positional_embedding[:length], self.project(grid)

        # Matching: each true pair, then a hard wrong caption for each image, and a hard wrong image for each caption.
        own = torch.arange(n, device=device)
        others = similarity.float().fill_diagonal_(-math.inf)
        gumbel = -torch.empty(2, n, n, device=device).exponential_().clamp_(min=1e-20).log()
        wrong_text, wrong_image = (torch.stack([others, others.T]) + gumbel).argmax(2)  # draws from the softmax
        texts, images = torch.cat([own, wrong_text, own]), torch.cat([own, own, wrong_image])
        pairs = self.decode(
            words.index_select(0, texts), memory.index_select(0, images), tgt_key_padding_mask=~real[texts]
        )
        matching = F.cross_entropy(self.match(pairs[:, 0]).float(), (torch.arange(3 * n, device=device) < n).long())

        future = torch.ones(length - 1, length - 1, dtype=torch.bool, device=device).triu(1)
        states = self.decode(words[:, :-1], memory, tgt_mask=future, tgt_is_causal=True).flatten(0, 1)
        logits = F.linear(states.index_select(0, predicted), model.token_embedding.weight)
        return matching + F.cross_entropy(logits.float(), tokens[:, 1:].flatten()[predicted], label_smoothing=0.1)


def gather(features: Tensor) -> Tensor:
    """The global batch's features. Every process computes the whole loss, and backpropagates into its own rows."""
    world = common.world_size()
    if world == 1:
        return features
    parts = [torch.empty_like(features) for _ in range(world)]
    dist.all_gather(parts, features.detach())
    features.register_hook(lambda grad: grad * world)  # DistributedDataParallel averages, and these must add
    parts[common.rank()] = features
    return torch.cat(parts)


class Objective(nn.Module):
    """The global batch's loss from this process's micro-batches. One call a step, so gradients are reduced once."""

    def __init__(self, model: Any, args: argparse.Namespace) -> None:
        super().__init__()
        self.model, self.args, self.recompute = model, args, False
        self.heads = BlipHeads(model) if args.objective == "blip" else None

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def recompute_blocks(self) -> None:
        for module in self.modules():
            if type(module).__name__ in BLOCKS:
                module.forward = functools.partial(checkpoint, module.forward, use_reentrant=False)

    def text_side(self, tokens: Tensor) -> Tensor:
        with common.autocast(self.device, self.args.precision):
            return common.encode_text(self.model, tokens)

    def image_side(self, batch: Batch, texts: Tensor | None, seed: int) -> tuple[Tensor, Tensor]:
        """Unit features, and the part of the loss that needs no other micro-batch."""
        device, model = self.device, self.model
        generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        generator.manual_seed(seed)  # random layers repeat on any process, and when recomputed
        images, loss = common.to_device(batch[0], device, model.visual.preprocess_cfg), torch.zeros((), device=device)
        with common.autocast(device, self.args.precision):
            features, grid = self.heads.grid(model.visual, images) if self.heads else (model.visual(images), None)
            unit = F.normalize(features.float(), dim=-1)
            if texts is None:
                loss = F.cross_entropy(model.head(features.relu()).float(), batch[1].to(device, non_blocking=True))
            elif self.heads:
                loss = self.heads(model, grid, batch[1], (model.logit_scale.exp() * unit @ texts.T).detach())
        return unit, loss

    def forward(self, batches: list[Batch], step: int) -> Tensor:
        def call(function: Any, *inputs: Any, keep: bool = False) -> Any:
            if keep or not self.recompute:
                return function(*inputs)
            return checkpoint(function, *inputs, use_reentrant=False)

        supervised, results = self.args.objective == "supervised", []
        for i, batch in enumerate(batches):
            texts = None if supervised else call(self.text_side, batch[1])
            seed = int(common.digest([self.args.seed, step, common.rank() * len(batches) + i]), 16)
            # The last micro-batch is the first to be backpropagated, so keeping it costs no extra memory.
            results.append((*call(self.image_side, batch, texts, seed, keep=i == len(batches) - 1), texts))
        all_images, losses, all_texts = zip(*results, strict=True)
        loss = torch.stack(losses).mean()
        if supervised:
            return loss
        images, texts, scale = gather(torch.cat(all_images)), gather(torch.cat(all_texts)), self.model.logit_scale.exp()
        if self.args.objective == "siglip":
            return common.siglip_loss(images, texts, scale, self.model.logit_bias)
        return loss + common.clip_loss(images, texts, scale)


@contextlib.contextmanager
def buffers_unchanged(module: nn.Module) -> Iterator[None]:
    """Undo what forward passes in this block do to BatchNorm's running statistics."""
    buffers = [b for m in module.modules() if isinstance(m, nn.BatchNorm2d) for b in m.buffers()]
    before = [buffer.clone() for buffer in buffers]
    yield
    if buffers:
        torch._foreach_copy_(buffers, before)


# ---- Memory ------------------------------------------------------------------------------------------------------


def activation_bytes(objective: Objective) -> tuple[float, float]:
    """Bytes that backpropagation keeps per sample: for the image, and for a caption of the greatest length."""
    model, supervised = objective.model, objective.args.objective == "supervised"

    def measure(n: int) -> np.ndarray:
        saved: dict[int, Tensor] = {}

        def keep(tensor: Tensor) -> None:
            saved[tensor.untyped_storage().data_ptr()] = tensor.detach()

        def total() -> int:
            return sum(tensor.untyped_storage().nbytes() for tensor in saved.values())

        images = torch.zeros(n, *model.visual.image_size, 3, dtype=torch.uint8)
        targets = torch.zeros(n, dtype=torch.long) if supervised else torch.arange(n * model.context_length).view(n, -1)
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda _: torch.empty(0)), buffers_unchanged(objective):
            texts = None if supervised else objective.text_side(targets)
            text = total()
            objective.image_side((images, targets), texts, 0)
        sizes = np.array([total() - text, text])
        saved.clear()
        return sizes

    image, text = measure(3) - measure(2)  # the difference leaves out the weights
    return float(image), float(text)


def memory_available(device: torch.device) -> float:
    if device.type == "cuda":
        return float(torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device))
    processes = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return 0.8 * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / processes


def choose_recompute(objective: Objective, share: int, memory: float) -> str:
    """The least recomputation that fits in `memory` bytes."""
    image, text = activation_bytes(objective)
    weights = 20 * sum(p.numel() for p in objective.parameters())  # with gradients, their buckets and AdamW's moments
    room = (memory - weights) / 1.25  # the rest is for temporaries and fragmentation
    if share * (image + text) <= room:
        return "never"
    return "micro-batches" if objective.args.micro_batch * max(image, text) <= room else "blocks"


# ---- Optimisation ------------------------------------------------------------------------------------------------


def create_optimizer(objective: Objective, args: argparse.Namespace) -> torch.optim.Optimizer:
    if args.objective == "supervised":
        return torch.optim.SGD(objective.parameters(), args.lr, 0.9, weight_decay=args.weight_decay, nesterov=True)
    plain, decayed = list[Tensor](), list[Tensor]()
    for name, parameter in objective.named_parameters():
        exempt = parameter.ndim < 2 or any(word in name for word in ("bn", "ln", "bias", "logit_scale"))
        (plain if exempt else decayed).append(parameter)
    groups: list[Json] = [{"params": plain, "weight_decay": 0.0}, {"params": decayed}]
    return torch.optim.AdamW(groups, args.lr, (0.9, args.beta2), args.eps, args.weight_decay, fused=True)


def learning_rate(step: int, steps: int, args: argparse.Namespace) -> float:
    if step < args.warmup:
        return float(args.lr * (step + 1) / args.warmup)
    if args.objective == "supervised":
        return float(args.lr * 0.1 ** sum(9 * step >= ninths * steps for ninths in (3, 5, 7)))
    return float(args.lr * (1 + math.cos(math.pi * (step - args.warmup) / (steps - args.warmup))) / 2)


class Trainer:
    """The model and everything that a step changes."""

    def __init__(self, args: argparse.Namespace, device: torch.device, outputs: int = 0) -> None:
        torch.manual_seed(args.seed)
        self.model = common.create_model(args.model, args.objective, outputs)
        self.objective = Objective(self.model, args).to(device).train()
        self.recompute = args.recompute
        if self.recompute == "auto":
            share = args.batch_size // common.world_size()
            self.recompute = choose_recompute(self.objective, share, min(common.exchange(memory_available(device))))
        self.objective.recompute = self.recompute != "never"
        if self.recompute == "blocks":
            self.objective.recompute_blocks()
        if args.compile:
            self.model.visual.compile()
        self.loss: nn.Module = self.objective
        if common.world_size() > 1:
            # Given device_ids, it would move the inputs to the GPU, and the tokens must stay on the host.
            self.loss = nn.parallel.DistributedDataParallel(self.objective)
        self.optimizer = create_optimizer(self.objective, args)
        self.scaler = torch.amp.GradScaler(device.type, enabled=args.precision == "fp16")
        self.parts: Json = {"weights": self.objective, "optimizer": self.optimizer, "scaler": self.scaler}

    def backward(self, batches: list[Batch], step: int) -> Tensor:
        self.optimizer.zero_grad()
        loss = self.loss(batches, step)
        with buffers_unchanged(self.objective) if self.objective.recompute else contextlib.nullcontext():
            self.scaler.scale(loss).backward()
        self.scaler.unscale_(self.optimizer)
        return loss.detach()

    def step(self, batches: list[Batch], step: int, lr: float) -> Tensor:
        """One update. Returns [loss, gradient norm] on the device, without waiting for it."""
        loss = self.backward(batches, step)
        norm = nn.utils.get_total_norm([p.grad for p in self.objective.parameters() if p.grad is not None])
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        self.scaler.step(self.optimizer)
        self.scaler.update()
        if hasattr(self.model, "logit_scale"):
            self.model.logit_scale.data.clamp_(0, math.log(100))
        return torch.stack([loss, norm])

    def logit_scale(self) -> float | None:
        return self.model.logit_scale.exp().item() if hasattr(self.model, "logit_scale") else None

    def save_weights(self, path: Path) -> None:
        common.save_tensors(path, {name: value.cpu().contiguous() for name, value in self.model.state_dict().items()})


# ---- The run's settings ------------------------------------------------------------------------------------------


def best_precision(device: torch.device) -> str:
    if device.type == "cuda":
        return "bf16" if torch.cuda.get_device_capability(device)[0] >= 8 else "fp16"
    return "bf16" if torch.cpu._is_avx512_bf16_supported() else "fp32"


def resolve_settings(args: argparse.Namespace, saved: Json | None, device: torch.device) -> None:
    """Fill in what was not given. What depends on the hardware comes from the saved run, if there is one."""
    supervised, world = args.objective == "supervised", common.world_size()
    defaults: Json = DEFAULTS | (WEB_DEFAULTS if args.base.lower() in ("cc3m", "cc12m") else {})
    defaults |= (VIT_DEFAULTS if "vit" in args.model.lower() else {}) | (SUPERVISED_DEFAULTS if supervised else {})
    share = (args.batch_size or defaults["batch_size"]) // world
    usual = SUPERVISED_MICRO_BATCH if supervised else MICRO_BATCH
    defaults["micro_batch"] = max(1, min(share, usual))
    defaults["precision"] = best_precision(device)
    if world > 1 and share < usual and not (saved or args.micro_batch):
        common.warn(f"--micro-batch is only {share} on {world} processes: pass the same to runs that you compare")
    if saved:
        defaults |= {key: saved["args"][key] for key in ("micro_batch", "precision")}
    for key, value in defaults.items():
        if getattr(args, key) is None:
            setattr(args, key, value)


def describe_run(args: argparse.Namespace, mixture: Mixture, sources: dict[Manifest, Any], data: Domains) -> Json:
    """The part of config.json that decides the result."""
    architecture, rows = common.model_config(args.model), sources[data]
    text = architecture.get("text_cfg", {})
    if "vision_cfg" not in architecture or "multimodal_cfg" in architecture or "hf_model_name" in text or not text:
        raise UserError(f"{args.model} is not a plain image-text model that can be trained from scratch here")
    digests = {manifest.name: manifest.info["digest"] for manifest in sources}
    digests["mixture"] = common.digest(rows.tolist())
    taught = set(data.domain[rows[data.held_out[data.label[rows]]]].tolist())
    return {
        "args": {key: getattr(args, key) for key in SETTINGS},
        "mixture": dataclasses.asdict(mixture),
        "model_config": json.loads(json.dumps(architecture)),
        "data": {"digest": common.digest(digests), "rows": sum(map(len, sources.values()))}
        | {"held_out": data.info["held_out"]}
        | digests,
        "withheld": {domain: i not in taught for i, domain in enumerate(data.domains)},
    }


def refuse_changes(saved: Json, config: Json, folder: Path) -> None:
    changes = [
        f"{'--' + key.replace('_', '-') if part == 'args' else f'{part} ({key})'}: was {old}, now {new}"
        for part in ("args", "mixture", "model_config", "data")
        for key in saved[part] | config[part]
        if (old := saved[part].get(key)) != (new := config[part].get(key))
    ]
    if changes:
        raise UserError(
            f"{folder} holds a run with other settings. Restore them, or train elsewhere "
            f"(--out, or WORK= with Make):{common.listing(changes)}"
        )


def check_batches(args: argparse.Namespace, rows: int) -> None:
    world = common.world_size()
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
    try:
        command = ["git", "-C", str(Path(__file__).parent), "describe", "--always", "--dirty", "--abbrev=40"]
        commit = subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()
    except OSError:
        commit = ""
    libraries = ("torch", "torchvision", "open_clip_torch", "timm", "numpy", "pillow")
    processor = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{platform.machine()} CPU"
    return {
        "commit": commit or None,
        "versions": {"python": platform.python_version()} | {n: importlib.metadata.version(n) for n in libraries},
        "hardware": {"device": processor, "processes": common.world_size(), "threads": torch.get_num_threads()},
    }


# ---- The loop ----------------------------------------------------------------------------------------------------


class Log:
    """Collects each step's numbers on the device, and looks at them only now and then."""

    def __init__(self, entries: list[Json], trainer: Trainer, args: argparse.Namespace) -> None:
        self.entries, self.trainer, self.args = entries, trainer, args
        self.pending: list[Tensor] = []
        self.since, self.waited, self.looks = time.perf_counter(), 0.0, 0
        self.warn_once = functools.cache(common.warn)

    def look(self, step: int, epoch: int, lr: float) -> Json:
        """Stop on a non-finite step, and describe the latest one."""
        values, count = torch.stack(self.pending), len(self.pending)
        if common.world_size() > 1:
            dist.all_reduce(values)
        numbers = (values / common.world_size()).tolist()
        with common.together():
            for number, (loss, norm) in enumerate(numbers, step - count + 1):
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

    def write(self, folder: Path) -> None:
        common.write_bytes(folder / "log.jsonl", "".join(json.dumps(entry) + "\n" for entry in self.entries).encode())


def resume(trainer: Trainer, path: Path) -> tuple[int, list[Json]]:
    state = common.load_tensors(path)
    if state.get("format") != common.FORMAT:
        raise UserError(f"{path} is not a format {common.FORMAT} checkpoint")
    for name, part in trainer.parts.items():
        part.load_state_dict(state[name])
    common.say(f"resuming from step {state['step']}")
    return state["step"], state["log"]


def train(trainer: Trainer, samples: Samples, rows: int, args: argparse.Namespace, stop: threading.Event) -> None:
    folder, device, leader = args.out, trainer.objective.device, common.rank() == 0
    per_epoch, per_step = rows // args.batch_size, args.batch_size // (common.world_size() * args.micro_batch)
    steps = per_epoch * args.epochs
    with common.together():
        step, entries = resume(trainer, folder / "last.pt") if (folder / "last.pt").exists() else (0, [])
        if leader and step == 0 and args.snapshot_every:
            trainer.save_weights(folder / "epochs" / "0.pt")
    log, saved_at = Log(entries, trainer, args), time.monotonic()
    batches = common.load(samples, sample_order(rows, args, step), args.workers, device)
    bar = common.progress(None, folder.name, total=steps, initial=step, unit="step", delay=0, leave=True)
    with bar, contextlib.closing(batches):  # type: ignore[type-var]
        while step < steps:
            start = time.perf_counter()
            with common.together():
                micro_batches = [next(batches) for _ in range(per_step)]
            log.waited += time.perf_counter() - start
            lr = learning_rate(step, steps, args)
            log.pending.append(trainer.step(micro_batches, step, lr))
            step += 1

            epoch, into_epoch = divmod(step, per_epoch)
            votes = common.exchange((stop.is_set(), time.monotonic() - saved_at >= 60 * args.save_minutes))
            stopping, overdue = map(any, zip(*votes, strict=True))
            save, logged = stopping or overdue or into_epoch == 0, step in (1, steps) or step % args.log_every == 0
            if save or logged:
                entry = log.look(step, (step - 1) // per_epoch, lr)  # nothing is saved unchecked
                log.entries += [entry] * logged
                bar.set_postfix_str(f"loss {entry['loss']:.3f}, {entry['samples_per_s']:,.0f} samples/s", refresh=False)
                with common.together():
                    if (
                        leader
                        and not into_epoch
                        and args.snapshot_every
                        and epoch % args.snapshot_every == 0
                        and step < steps
                    ):
                        trainer.save_weights(folder / "epochs" / f"{epoch}.pt")
                    if leader and save:
                        state = {name: part.state_dict() for name, part in trainer.parts.items()}
                        common.save_tensors(
                            folder / "last.pt", state | {"format": common.FORMAT, "step": step, "log": log.entries}
                        )
                    if leader:
                        log.write(folder)
                saved_at = time.monotonic() if save else saved_at
            bar.update()
            if stopping and step < steps:
                common.say(f"stopped at step {step}, and saved: run the same command to resume")
                sys.exit(128 + signal.SIGTERM)
    with common.together():
        if leader:
            log.write(folder)
            trainer.save_weights(folder / "model.pt")


def parse_args(argv: list[str] | None = None) -> argparse.Namespace:
    parser = common.new_parser(__doc__)
    count, natural, positive = common.number(int, 1), common.number(int, 0), common.number(float, 0)
    common.add_work_args(parser)
    parser.add_argument("--base", required=True, metavar="NAME|none", help="a base set from 01_build_captions.py")
    parser.add_argument("--out", type=Path, metavar="RUN", help="the run's folder (default: under WORK/runs)")
    common.add_mixture_args(parser)

    group = parser.add_argument_group("settings that decide the result")
    group.add_argument("--model", default="RN50", help="an open_clip model name (default: RN50)")
    group.add_argument("--objective", choices=["clip", "siglip", "blip", "supervised"], default="clip")
    kinds = {"epochs": count, "batch_size": count, "warmup": natural, "beta2": common.number(float, 0, 0.999999)}
    for key, default in DEFAULTS.items():
        others = {"CC3M and CC12M": WEB_DEFAULTS, "ViT": VIT_DEFAULTS, "supervised": SUPERVISED_DEFAULTS}
        about = f"default: {default}" + "".join(f"; {name}: {d[key]}" for name, d in others.items() if key in d)
        about = {"batch_size": "over all processes; ", "warmup": "in steps; "}.get(key, "") + about
        group.add_argument(f"--{key.replace('_', '-')}", type=kinds.get(key, positive), help=about)
    group.add_argument("--micro-batch", type=count, help="what BatchNorm sees (default: 128; supervised: 64)")
    group.add_argument("--crop", type=common.number(float, 0, 1), default=0.9, help="a crop's least area; 0: no crop")
    group.add_argument("--image-cache", action="store_true", help="read 01's cache of scaled-down images")
    group.add_argument("--precision", choices=common.PRECISIONS, help="default: the best that the hardware has")
    group.add_argument("--seed", type=common.number(int, 0, 2**32), default=0)

    group = parser.add_argument_group("settings that may change on resuming")
    group.add_argument("--workers", type=natural, help="loaders per process (default: up to 12 on a GPU, else 0)")
    group.add_argument(
        "--recompute",
        choices=["auto", "never", "micro-batches", "blocks"],
        default="auto",
        help="which activations to recompute, to save memory (default: as few as fit)",
    )
    group.add_argument("--compile", action="store_true", help="torch.compile the image tower")
    group.add_argument("--snapshot-every", type=natural, default=1, metavar="EPOCHS", help="0: no snapshots")
    group.add_argument("--save-minutes", type=positive, default=15, help="save last.pt this often within an epoch")
    group.add_argument("--log-every", type=count, default=20, metavar="STEPS")
    args = parser.parse_args(argv)
    args.model = args.model.replace("/", "-")  # as open_clip spells ViT-B/32
    return args


def main() -> None:
    args, device = parse_args(), common.launch()
    with contextlib.ExitStack() as held:
        with common.together():
            data = Domains(args.work, args.data_root)
            mixture = common.parse_mixture(args, data)
            sources = open_data(args, data, mixture)
            name = f"{common.slug(args.model)}_{args.objective}_{args.base}_{mixture.name}_seed{args.seed}"
            folder = args.out = args.out or args.work / "runs" / name
            if common.rank() == 0:
                held.enter_context(common.lock(folder / ".train.lock"))
        with common.together():
            begun = any((folder / name).exists() for name in ("last.pt", "model.pt", "eval.json", "analysis"))
            saved = common.read_json(folder / "config.json", "choose another --out") if begun else None
            if saved and ("pretrained" in saved or not any(folder.glob("*.pt"))):
                raise UserError(
                    f"{folder} holds results but no weights trained here: delete it, or choose another --out"
                )
            resolve_settings(args, saved, device)
            config = describe_run(args, mixture, sources, data)
            if saved:
                refuse_changes(saved, config, folder)
            rows, finished = config["data"]["rows"], (folder / "model.pt").exists()
            if not finished:
                check_batches(args, rows)
                labels, outputs = output_labels(sources, data) if args.objective == "supervised" else (None, 0)
                size = common.model_config(args.model)["vision_cfg"].get("image_size", 224)
                samples = Samples(sources, args, (size, size) if isinstance(size, int) else tuple(size), labels)
        if finished:
            common.say(f"{folder} is already trained")
            return
        args.precision = config["args"]["precision"] = common.exchange(args.precision)[0]  # nodes may differ

        stop = threading.Event()
        signal.signal(signal.SIGTERM, lambda *_: stop.set())
        torch.backends.cudnn.benchmark = True
        trainer, steps = Trainer(args, device, outputs), rows // args.batch_size * args.epochs
        common.say(
            f"{folder}: {rows:,} rows, {steps:,} steps, {device.type}, {args.precision}, recompute {trainer.recompute}"
        )
        if args.warmup >= steps:
            common.warn(f"the warm-up ({args.warmup} steps) is longer than the run ({steps}): lower --warmup")
        with common.together():
            if common.rank() == 0 and not saved:
                common.write_json(
                    folder / "config.json", config | {"outputs": outputs, "steps": steps} | provenance(device)
                )
        try:
            train(trainer, samples, rows, args, stop)
        except torch.OutOfMemoryError as error:
            raise UserError("out of device memory: rerun with --recompute micro-batches, or blocks") from error


if __name__ == "__main__":
    common.run(main)

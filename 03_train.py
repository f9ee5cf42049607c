"""Train a model on a base set and a mixture. The defaults are the paper's, which trains from scratch.

    torchrun --nproc_per_node 4 03_train.py --base cc3m --domains all
    python 03_train.py --base none --domains photo,sketch --test-domain sketch --model RN-tiny --batch-size 64
    python 03_train.py --base none --domains all --test-domain sketch --captions aligned --augment flip,jitter

The result depends on --batch-size and --micro-batch, but not on how many processes or workers share the work.
For an independent repeat of a run, give it another --seed.
Run the same command again to resume. The settings, the data and what the training code does must not have changed.

Reads WORK/manifests and WORK/splits. Writes WORK/runs/NAME, with config.json, log.jsonl, a copy of the code, snapshots
(epochs/N.pt) and a checkpoint (last.pt). At the end, model.pt replaces the checkpoint.
The models and the objectives are in common.py. docs/training.md explains the settings.
"""

import argparse
import contextlib
import copy
import dataclasses
import functools
import json
import math
import random
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from torchvision import transforms

import common
from clipstudy import (
    cli,
    files,
    hardware,
    loading,
    manifests,
    memory,
    optimizers,
    parallel,
    probe_data,
    run_config,
    settings,
    splits,
    starting_weights,
    upgrade,
)
from clipstudy.cli import COUNT, POSITIVE, WHOLE, UserError
from clipstudy.files import Json
from clipstudy.loading import Batch
from clipstudy.progress import Progress
from clipstudy.sequences import chunks
from clipstudy.settings import Setting
from common import Domains

# These are applied to each image after the crop, in this order.
AUGMENTATIONS = {
    "flip": transforms.RandomHorizontalFlip(0.5),
    "jitter": transforms.RandomApply([transforms.ColorJitter(0.4, 0.4, 0.4, 0.1)], 0.8),
    "grey": transforms.RandomGrayscale(0.2),
    "trivial": transforms.TrivialAugmentWide(interpolation=transforms.InterpolationMode.BILINEAR),
}
AUGMENTS = [*AUGMENTATIONS, "mirror"]  # mirror flips each image in every second epoch, a whole batch at a time
CROP_RATIOS = (3 / 4, 4 / 3)

# Each of these is a flag, is recorded in config.json, and must be the same when a run resumes.
SETTINGS = {
    "model": Setting("RN50", {"help": "an open_clip model name"}),
    "objective": Setting("clip", {"choices": common.OBJECTIVES, "help": "the loss to train with"}),
    "base": Setting(None, {"required": True, "metavar": "NAME|none", "help": "a base set from 01_build_captions.py"}),
    "init": Setting("none", {"metavar": "WEIGHTS", "help": "start from a file, an open_clip tag or a hub name"}),
    "lock": Setting("none", {"choices": ["none", "image", "text"], "help": "freeze this pretrained tower"}),
    "epochs": Setting(32, {"type": WHOLE}),
    "batch_size": Setting(1024, {"type": COUNT, "help": "the samples in a step, on all processes together"}),
    "optimizer": Setting(
        "adamw", {"choices": common.RATE_SCALES, "help": "muon: Muon for convolutions, and AdamW for the other weights"}
    ),
    "lr": Setting(1e-3, {"type": POSITIVE, "help": "the highest learning rate"}),
    "warmup": Setting(500, {"type": WHOLE, "help": "the number of steps in which the learning rate rises"}),
    "schedule": Setting("cosine", {"choices": ["cosine", "linear"], "help": "how the learning rate then falls"}),
    "weight_decay": Setting(0.2, {"type": POSITIVE}),
    "beta2": Setting(0.999, {"type": cli.number(float, 0, 0.999999), "help": "AdamW's second beta"}),
    "eps": Setting(1e-8, {"type": POSITIVE, "help": "AdamW's epsilon"}),
    "micro_batch": Setting(128, {"type": COUNT, "help": "images that BatchNorm sees at once; must divide the batch"}),
    "crop": Setting(
        0.9, {"type": cli.number(float, 0, 1), "help": "the smallest share that a random crop keeps; 0: no random crop"}
    ),
    "augment": Setting("none", {"type": settings.some_of(AUGMENTS), "help": f"some of {','.join(AUGMENTS)}"}),
    "negatives": Setting("all", {"choices": ["all", "same-domain"], "help": "the pairs that the loss contrasts"}),
    "image_cache": Setting(False, {"action": "store_true", "help": "read stage 01's cache of scaled-down images"}),
    "precision": Setting(None, {"choices": hardware.PRECISIONS, "help": "default: the best that the hardware has"}),
    "seed": Setting(0, {"type": cli.number(int, 0, 2**32), "help": "fixes the first weights and the images' order"}),
}
settings.add_hyperparameters(SETTINGS, common.OBJECTIVES)

# Some base sets, towers and objectives have other defaults. An objective overrides a tower, and a tower a base set.
WEB_BASES = ("cc3m", "cc12m")
WEB_DEFAULTS = {"batch_size": 2048, "lr": 5e-4, "warmup": 2000}
TOWER_DEFAULTS: dict[str, Json] = {
    "ViT": {"beta2": 0.98, "eps": 1e-6},
    "Conv-tiny": {"optimizer": "muon"},
    "Conv-tiny-v2": {"optimizer": "muon-v2"},
}

PROBE_STEPS = 9
CODE = {path.name: path.read_bytes() for path in (Path(__file__), Path(common.__file__))}  # as it was at the start

# ---- Data -----------------------------------------------------------------------------------------------------------

Sources = dict[Any, Any]  # the row numbers in each manifest: first the base set's, then the mixture's


def target_kinds(args: argparse.Namespace) -> tuple[str, ...]:
    """List what is loaded with each image: some of "tokens", "labels" and "domains"."""
    kinds = common.find_objective(args.objective, vars(args)).targets
    return kinds if args.negatives == "all" else (*kinds, "domains")


def output_labels(sources: Sources, data: Any) -> tuple[dict[str, list[int]], int]:
    """Map each manifest's labels to a classifier's outputs, and count the outputs. A base set's classes come first."""
    others = [manifest for manifest in sources if manifest is not data]
    first = len(manifests.imagenet_classes()) if others else 0
    output_of = {name.lower(): first + label for label, name in enumerate(data.classes)}
    labels = {data.name: list(output_of.values())}
    for manifest in others:
        maps_to = manifest.info.get("maps_to")
        if not maps_to:
            raise UserError(
                f"this objective needs labels and their mapping to the dataset's classes, and {manifest.name} has "
                "none. Use --base none, or ImageNet-Captions built with --mapping"
            )
        # An ImageNet class that maps to one of the dataset's classes shares that class's output.
        labels[manifest.name] = [output_of.get(maps_to.get(str(label)), label) for label in range(first)]
    return labels, first + len(output_of)


def crop_box(width: int, height: int, smallest: float, rng: random.Random) -> tuple[int, int, int, int]:
    """Draw (left, top, width, height) as torchvision's RandomResizedCrop does."""
    for _ in range(10):
        area = width * height * rng.uniform(smallest, 1)
        ratio = math.exp(rng.uniform(*map(math.log, CROP_RATIOS)))
        w = round(math.sqrt(area * ratio))
        h = round(math.sqrt(area / ratio))
        if 0 < w <= width and 0 < h <= height:
            return rng.randint(0, width - w), rng.randint(0, height - h), w, h
    # No draw fitted, so take the largest centre crop with an allowed ratio.
    w = min(width, round(height * CROP_RATIOS[1]))
    h = min(height, round(width / CROP_RATIOS[0]))
    return (width - w) // 2, (height - h) // 2, w, h


@functools.lru_cache(maxsize=20_000)  # captions from templates recur
def tokenize(model_name: str, caption: str) -> Tensor:
    return common.tokenizer(model_name)([caption])[0]


class Samples:
    """The training set. samples[epoch, numbers] is a micro-batch, which depends only on those and the seed."""

    def __init__(self, sources: Sources, args: argparse.Namespace, preprocess: Json, labels: Json | None = None):
        """`preprocess` is the image tower's preprocess_cfg. Only its `size` is required."""
        self.sources = sources
        self.args = args
        self.labels = labels
        self.kinds = target_kinds(args)
        self.size = np.broadcast_to(preprocess["size"], 2).tolist()  # [height, width]
        self.as_in_scoring = loading.eval_transform(preprocess)
        self.held: Batch | None = None  # every sample, if they are kept in memory

    def __len__(self) -> int:
        return sum(map(len, self.sources.values()))

    def locate(self, number: int) -> tuple[Any, int]:
        """Find a sample's manifest, and its row there."""
        for manifest, rows in self.sources.items():
            if number < len(rows):
                return manifest, int(rows[number])
            number -= len(rows)
        raise IndexError(number)

    def pixels(self, number: int) -> np.ndarray:
        manifest, row = self.locate(number)
        return manifest.pixels(row, scaled=self.args.image_cache)

    def resize(self, pixels: np.ndarray) -> Tensor:
        # torch's uint8 resize uses Pillow's filter, and is several times faster if the channels are last.
        image = torch.from_numpy(pixels.copy())[None].permute(0, 3, 1, 2)
        return F.interpolate(image, self.size, mode="bicubic", antialias=True)[0].permute(1, 2, 0)

    def image(self, epoch: int, number: int) -> Tensor:
        """Crop and resize an image, to uint8 [h, w, 3]. Without a random crop, it is seen as scoring sees it."""
        pixels = self.pixels(number)
        height, width, _ = pixels.shape
        if self.args.crop:
            rng = random.Random(f"{self.args.seed} {epoch} {number}")
            left, top, width, height = crop_box(width, height, self.args.crop, rng)
            return self.resize(pixels[top : top + height, left : left + width])
        if height * self.size[1] == width * self.size[0]:  # it has the right shape already
            return self.resize(pixels)
        return torch.from_numpy(np.array(self.as_in_scoring(Image.fromarray(pixels))))

    def domain(self, manifest: Any, row: int) -> int:
        """Give an image's domain. The base set counts as the natural domain, and ImageNet-Sketch as sketches."""
        data = next(source for source in self.sources if source.name == "domains")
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

    def read(self, epoch: int, numbers: Sequence[int]) -> Batch:
        targets = {}
        for kind in self.kinds:
            targets[kind] = torch.stack([self.target(kind, number) for number in numbers])
        return Batch(torch.stack([self.image(epoch, number) for number in numbers]), **targets)

    def augment(self, images: Tensor, epoch: int, numbers: Sequence[int]) -> None:
        """Apply --augment to uint8 images [n, h, w, 3], in place."""
        names = self.args.augment.split(",")
        chosen = [AUGMENTATIONS[name] for name in names if name in AUGMENTATIONS]
        pixels = images.numpy()
        for i, number in enumerate(numbers if chosen else []):
            # torchvision draws from the global generator. Each forward pass seeds that again.
            torch.default_generator.manual_seed(int(files.digest(["augment", self.args.seed, epoch, number]), 16))
            pixels[i] = transforms.Compose(chosen)(Image.fromarray(pixels[i]))
        if "mirror" in names:
            flipped = (np.array(numbers) + epoch) % 2 == 1
            pixels[flipped] = pixels[flipped, :, ::-1]

    def __getitem__(self, key: tuple[int, Sequence[int]]) -> Batch:
        epoch, numbers = key
        batch = self.held.select(numbers) if self.held else self.read(epoch, numbers)
        self.augment(batch.images, epoch, numbers)
        return batch


def sample_order(rows: int, args: argparse.Namespace, first_step: int) -> Iterator[tuple[int, list[int]]]:
    """Yield (epoch, sample numbers) for this process's micro-batches. An epoch's incomplete last batch is dropped."""
    per_epoch = rows // args.batch_size
    for epoch in range(first_step // per_epoch, args.epochs):
        order = np.random.default_rng([args.seed, epoch]).permutation(rows)[: per_epoch * args.batch_size]
        mine = order.reshape(per_epoch, parallel.world_size(), -1, args.micro_batch)[:, parallel.rank()]
        done = max(0, first_step - epoch * per_epoch)
        for batch in mine[done:]:  # [micro-batches, samples]
            for numbers in batch.tolist():
                yield epoch, numbers


# ---- The loss of a step ---------------------------------------------------------------------------------------------


class StepLoss(nn.Module):
    """Computes the whole batch's loss from this process's micro-batches, with the hooks of the objective `method`."""

    def __init__(self, model: Any, method: common.Clip, args: argparse.Namespace, device: torch.device, steps: int):
        super().__init__()
        self.model = model
        self.heads = method.create_heads(model)
        self.method = method
        self.args = args
        self.device = device
        self.steps = steps
        self.terms: dict[str, Tensor] = {}  # the named terms of the latest loss, for the log

    def text_side(self, tokens: Tensor | None) -> Tensor | None:
        with hardware.autocast(self.device, self.args.precision):
            return None if tokens is None else common.encode_text(self.model, tokens)

    def image_side(self, batch: Batch, texts: Tensor | None, seed: int) -> tuple[Tensor, Tensor]:
        """Compute a micro-batch's image features, and the part of the loss that needs no other micro-batch."""
        hardware.generator(self.device).manual_seed(seed)  # random layers repeat on any process, and when recomputed
        batch = batch.to(self.device, self.model.visual.preprocess_cfg)
        micro_batch = common.MicroBatch(batch.images, batch.tokens, texts, batch.labels, batch.domains)
        with hardware.autocast(self.device, self.args.precision):
            images, loss = self.method.encode(self.model, self.heads, micro_batch)
        return images, torch.zeros((), device=self.device) if loss is None else loss

    def call(self, function: Any, *inputs: Any, keep: bool = False) -> Any:
        """Call a function. Unless its activations are kept, the backward pass will compute them again."""
        if keep or self.args.recompute == "never":
            return function(*inputs)
        return checkpoint(function, *inputs, use_reentrant=False)

    def shared_loss(self, batch: common.GlobalBatch) -> Tensor | None:
        """Compute the part of the loss that compares all of a step's samples."""
        if self.args.negatives == "same-domain":
            batch = batch._replace(ignored=batch.domains[:, None] != batch.domains)
        loss = self.method.loss(self.model, batch)
        self.terms = {}
        if not isinstance(loss, dict):
            return loss
        terms = {name: torch.as_tensor(term) for name, term in loss.items()}
        self.terms = {name: term.detach() for name, term in terms.items()}
        return sum(terms.values(), torch.zeros((), device=self.device))

    def forward(self, batches: list[Batch], step: int) -> Tensor:
        parts: Json = {"images": [], "texts": []}
        losses = []
        for i, batch in enumerate(batches):
            seed = int(files.digest([self.args.seed, step, parallel.rank() * len(batches) + i]), 16)
            texts = self.call(self.text_side, batch.tokens)
            # The last micro-batch is the first to be backpropagated, so keeping it costs no extra memory.
            images, loss = self.call(self.image_side, batch, texts, seed, keep=i == len(batches) - 1)
            parts["images"].append(images)
            parts["texts"].append(texts)
            losses.append(loss)
        local_loss = torch.stack(losses).mean()

        parts["labels"] = [batch.labels for batch in batches]
        parts["domains"] = [batch.domains for batch in batches]
        whole: Json = {name: parallel.gather(values, self.device) for name, values in parts.items()}
        shared_loss = self.shared_loss(common.GlobalBatch(**whole, step=step, steps=self.steps))
        return local_loss if shared_loss is None else local_loss + shared_loss


# ---- The schedule, and one update -----------------------------------------------------------------------------------


def starting_model(args: argparse.Namespace, outputs: int) -> Any:
    """Create the model as it is before the first step. Whatever --init does not give starts at random."""
    torch.manual_seed(args.seed)
    method = common.find_objective(args.objective, vars(args))
    tower = starting_weights.timm_tower(args.init)
    if args.init == "none":
        return common.create_model(args.model, method, outputs)
    if tower:
        cli.note(f"{args.init} is an image tower, so the text tower starts at random")
        model = common.create_model(args.model, method, outputs, **starting_weights.timm_options(args.model, args.init))
        model.visual.preprocess_cfg |= starting_weights.timm_preprocessing(tower)
        return model
    model = common.create_model(args.model, method, outputs, load_weights=False)
    starting_weights.load_into(model, args.model, args.init, "init_logit_bias" in method.model_options)
    return model


class Trainer:
    """The model, and everything else that a step changes."""

    def __init__(
        self, model: Any, args: argparse.Namespace, device: torch.device, steps: int, length: int | None = None
    ) -> None:
        """`steps` is the length of the run. `length` is the usual length of a caption, for planning the memory."""
        self.model = model
        self.args = args
        self.steps = steps
        self.method = common.find_objective(args.objective, vars(args))
        self.objective = StepLoss(model, self.method, args, device, steps).to(device).train()
        if args.lock != "none":
            starting_weights.lock_tower(model, args.lock)
        memory.fit(self.objective, length)
        if args.compile:
            hardware.compile_tower(model.visual)
        self.loss = parallel.with_shared_gradients(self.objective)
        self.optimizer = self.method.create_optimizer(self.objective, args)
        self.scaler = torch.amp.GradScaler(device.type, enabled=args.precision == "fp16")
        if args.micro_batch == args.batch_size:
            optimizers.use_sparse_gradients(self.objective, self.optimizer)  # faster, with the same result

    def learning_rate(self, step: int) -> float:
        if step < self.args.warmup:
            return float(self.args.lr * (step + 1) / self.args.warmup)
        return self.method.decayed_rate(step, self.steps, self.args)

    def backward(self, batches: list[Batch], step: int) -> Tensor:
        self.optimizer.zero_grad()
        loss = self.loss(batches, step)
        # A forward pass that is computed again must not count twice in BatchNorm's statistics.
        with memory.buffers_unchanged(self.objective) if self.args.recompute != "never" else contextlib.nullcontext():
            self.scaler.scale(loss).backward()
        self.scaler.unscale_(self.optimizer)
        return loss.detach()

    def step(self, batches: list[Batch], step: int, lr: float) -> Tensor:
        """Update the weights once. Returns [loss, gradient norm] on the device, without waiting for it."""
        loss = self.backward(batches, step)
        norm = optimizers.gradient_norm(self.objective)
        for group in self.optimizer.param_groups:
            group["lr"] = lr * group.get("scale", 1)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        if hasattr(self.model, "logit_scale"):
            self.model.logit_scale.data.clamp_(0, math.log(100))
        return torch.stack([loss, norm])


# ---- The loop -------------------------------------------------------------------------------------------------------


def train(trainer: Trainer, samples: Samples, args: argparse.Namespace) -> None:
    progress = Progress(trainer, args, len(samples) // args.batch_size)  # it resumes, logs and saves
    micro_batches = args.batch_size // (parallel.world_size() * args.micro_batch)  # in a step, on this process
    order = sample_order(len(samples), args, progress.step)
    gpu = trainer.objective.device.type == "cuda"
    loader = loading.load(samples.__getitem__, order, args.workers, gpu, outlast_sigterm=True)
    with progress.bar, contextlib.closing(loader):
        for step in range(progress.step, trainer.steps):
            progress.before_step()
            batches = progress.take(loader, micro_batches)
            lr = trainer.learning_rate(step)
            loss_and_norm = trainer.step(batches, step, lr)
            progress.after_step(loss_and_norm, lr)
    progress.finish()


# ---- The behaviour check: numbers that change if the code trains differently, but not if only its text changes ------


class ProbeSamples(Samples):
    """Fixed images of four classes in three domains."""

    def pixels(self, number: int) -> np.ndarray:
        pixels = probe_data.pixels(number)
        return pixels if self.args.crop else self.resize(pixels).numpy()  # probe_samples covers other shapes

    def target(self, kind: str, number: int) -> Tensor:
        if kind == "tokens":
            return tokenize(self.args.model, probe_data.caption(number))
        label, domain = probe_data.cell(number)
        return torch.tensor(label if kind == "labels" else domain)


def probe_training(args: argparse.Namespace) -> list[float]:
    """Run the whole schedule in a few steps. Returns each step's loss, and how far each weight matrix moved."""
    model = starting_model(argparse.Namespace(**vars(args) | {"init": "none"}), outputs=4)
    trainer = Trainer(model, args, torch.device("cpu"), PROBE_STEPS)
    hardware.keep_off_the_gpu(trainer.optimizer)
    samples = ProbeSamples({}, args, {"size": 32})
    matrices = [(matrix, matrix.clone()) for matrix in trainer.objective.state_dict().values() if matrix.ndim > 1]
    numbers = []
    for step, keys in enumerate(chunks(list(sample_order(args.batch_size, args, 0)), 2)):
        batches = [samples[key] for key in keys]
        numbers.append(trainer.step(batches, step, trainer.learning_rate(step))[0].item())
    numbers += [(now.float() - before.float()).norm().item() for now, before in matrices]

    # A real run also meets a large batch, and a logit scale that grows until it is clamped.
    if "tokens" in samples.kinds:
        features = probe_data.large_batch(common.MODEL_CONFIGS[args.model]["embed_dim"])
        loss = trainer.objective.shared_loss(common.GlobalBatch(**features, step=PROBE_STEPS - 1, steps=PROBE_STEPS))
        model.logit_scale.data.fill_(math.log(150))
        trainer.step(batches, PROBE_STEPS - 1, 0.0)
        numbers += [0.0 if loss is None else loss.item(), model.logit_scale.exp().item()]
    return probe_data.in_tolerances(numbers)


def probe_samples(args: argparse.Namespace) -> list[float]:
    """Read a few samples of a base set and a dataset, to see which pixels, caption, label and domain each gets."""
    data = probe_data.Dataset("domains", first_image=0)
    sources = {probe_data.Dataset("base-probe", first_image=12): [2, 1], data: [3, 5, 10]}
    labels, _ = output_labels(sources, data)
    numbers = []
    for style in ("standard", "aligned"):
        samples = Samples(sources, argparse.Namespace(**vars(args) | {"captions": style}), {"size": 32}, labels)
        numbers += probe_data.summary(samples.read(0, range(5)))
    return numbers


def in_miniature(check: Callable[[argparse.Namespace], list[float]], run_settings: Json) -> list[float]:
    """Run one of the two checks above, under a run's settings but with a tiny model."""
    args = parse_args(["--base", "none"])
    vars(args).update(run_settings)
    # In a ResNet, ReLUs near zero would magnify rounding errors. So would a high learning rate.
    if args.model not in common.MODEL_CONFIGS or not args.model.startswith("Conv-tiny"):
        args.model = "ViT-tiny"
    args.lr = 1e-4 if args.model == "Conv-tiny-v2" else 1e-3  # its optimiser takes larger steps
    vars(args).update(warmup=min(args.warmup, 2), epochs=PROBE_STEPS, batch_size=12, micro_batch=6)
    vars(args).update(seed=0, precision="fp32", recompute="never")
    try:
        with parallel.alone():
            return check(args)
    except (RuntimeError, ValueError, TypeError, AttributeError, IndexError, KeyError, AssertionError):
        # A fork may need its real tower, batch size or dataset. Then any edit of the code counts as a change.
        return probe_data.text_as_numbers(run_config.code_version(CODE))


def probe(run_settings: Json) -> list[float]:
    numbers = in_miniature(probe_training, run_settings)
    could_run = numbers != probe_data.text_as_numbers(run_config.code_version(CODE))
    if could_run and run_settings["negatives"] != "all" and numbers == probe(run_settings | {"negatives": "all"}):
        raise UserError(f"--negatives does nothing to {run_settings['objective']}, whose loss ignores batch.ignored")
    return numbers


PROBED: dict[str, Json] = {}  # Make asks about many runs that differ only in their seed and their mixture


def behaviour_of(run_settings: Json) -> Json:
    """Give the records of config.json that say what today's code does under these settings."""
    key = json.dumps(run_settings | {"seed": 0})
    if key not in PROBED:
        PROBED[key] = {"behaviour": probe(run_settings), "sample_behaviour": in_miniature(probe_samples, run_settings)}
    return PROBED[key]


# ---- The command ----------------------------------------------------------------------------------------------------


def resolve_settings(args: argparse.Namespace, saved: Json | None, device: torch.device) -> None:
    """Fill in the settings that were not given. `saved` is the config of a run that has begun."""
    defaults = {name: setting.default for name, setting in SETTINGS.items()}
    if args.base.lower() in WEB_BASES:
        defaults |= WEB_DEFAULTS
    for tower, tower_defaults in TOWER_DEFAULTS.items():
        if tower.lower() in args.model.lower():
            defaults |= tower_defaults
    if starting_weights.timm_tower(args.init):  # it replaces the image tower of --model
        defaults["optimizer"] = SETTINGS["optimizer"].default
    defaults |= common.find_objective(args.objective).defaults
    settings.fill_in(args, defaults, saved, device)

    if args.init == "none" and (args.lock != "none" or not args.epochs):
        raise UserError("--lock and --epochs 0 would keep random weights: give --init too")
    if args.lock == "text" and (starting_weights.timm_tower(args.init) or "tokens" not in target_kinds(args)):
        raise UserError("--lock text needs a pretrained text tower, and an objective that uses it")


def check_run(args: argparse.Namespace, data: Domains, device: torch.device) -> tuple[Json, Sources]:
    """Work out the config and the rows of the run in args.out. If it has begun, refuse any change to them."""
    mixture = common.parse_mixture(args, data)
    saved = run_config.read_saved(args.out)
    resolve_settings(args, saved, device)
    rows = splits.run_rows(data, mixture, manifests.open_bases(args), saved)
    config = {
        "args": {name: getattr(args, name) for name in SETTINGS},
        "mixture": dataclasses.asdict(mixture),
        "model_config": json.loads(json.dumps(starting_weights.architecture_of(args.model, args.init))),
        **run_config.describe_data(data, rows.sources, args.init),
        **rows.record,
    }
    behaviour = behaviour_of(config["args"])
    if not saved:
        return config | behaviour, rows.sources
    if args.accept_code:
        saved = run_config.accepted(saved, behaviour)
    run_config.refuse_other_settings(args.out, saved, config, implied())
    run_config.refuse_other_behaviour(args.out, saved, behaviour)
    return saved, rows.sources


def start(args: argparse.Namespace, data: Domains, device: torch.device, config: Json, sources: Sources) -> None:
    """Set up the run and train it. Every error that can be foreseen comes before anything is written."""
    rows = config["data"]["rows"]
    steps = rows // args.batch_size * args.epochs
    kinds = target_kinds(args)
    with parallel.together():
        settings.check_batches(args, rows)
        if args.tensorboard:
            cli.require_package("tensorboard")
        if "tokens" in kinds:
            common.class_tokens(args.model, data.classes)  # this refuses class names that give the same tokens
        labels, outputs = output_labels(sources, data) if "labels" in kinds else (None, 0)
        loading.check_images(sources, args.image_cache)
    args.precision = config["args"]["precision"] = parallel.exchange(args.precision)[0]  # nodes may differ

    model = starting_model(args, outputs)
    samples = Samples(sources, args, model.visual.preprocess_cfg, labels)
    trainer = Trainer(model, args, device, steps, memory.usual_length(samples))
    cli.say(f"{args.out}: {rows:,} rows, {steps:,} steps, {device.type}, {args.precision}, recompute {args.recompute}")
    if not args.crop and args.epochs > 1:  # every epoch has the same pixels, so a small dataset is read only once
        with parallel.together():
            read = functools.partial(samples.read, 0)
            samples.held = loading.hold_if_small(read, rows, samples.size, args.workers, device.type == "cuda")

    about = {"implied": implied(), "outputs": outputs, "steps": steps}
    about |= run_config.provenance(device, Path(__file__).parent)
    if args.init != "none":
        about["preprocess"] = model.visual.preprocess_cfg
    parallel.on_leader(run_config.write, args.out, about | config, CODE)  # a resumed run keeps its first record
    torch.backends.cudnn.benchmark = True
    try:
        train(trainer, samples, args)
    except torch.OutOfMemoryError as error:
        raise UserError("the GPU is out of memory: try --recompute micro-batches, then --recompute blocks") from error


def parse_args(argv: list[str] | None = None) -> argparse.Namespace:
    parser = cli.new_parser(__doc__)
    cli.add_work_args(parser)
    common.add_mixture_args(parser)
    exceptions = {" and ".join(WEB_BASES): WEB_DEFAULTS, **TOWER_DEFAULTS}
    exceptions |= {name: method.defaults for name, method in common.OBJECTIVES.items()}
    settings.add_flags(parser, SETTINGS, exceptions)
    args = parser.parse_args(argv)
    args.init = starting_weights.full_name(args.init)
    try:
        args.model = starting_weights.model_name(args.model, args.init)
    except ValueError as error:
        parser.error(str(error))
    return args


def main() -> None:
    args = parse_args()
    PROBED.clear()  # the code may have been changed since an earlier call, as in a notebook
    upgrade.upgrade(args.work, [args.out] if args.out else [])
    device = common.launch(asked=args.device)
    with parallel.together():
        data = Domains(args.work, args.data_root, args.fold)
        args.out = args.out or args.work / "runs" / common.run_name(args, common.parse_mixture(args, data))

    with run_config.locked(args.out):
        with parallel.together():
            config, sources = check_run(args, data, device)
            is_trained = run_config.is_trained(args.out)
        if not is_trained:
            start(args, data, device, config, sources)
            return
        if args.accept_code:
            parallel.on_leader(run_config.write, args.out, config, CODE)
        cli.say(f"{args.out} is already trained")


# ---- What Make asks of this stage, besides parse_args ---------------------------------------------------------------


def implied() -> Json:
    """Give the default of each setting and mixture option. If a run does not record one, this default is assumed."""
    defaults = {name: setting.default for name, setting in SETTINGS.items()}
    return {"args": defaults, "mixture": {field.name: field.default for field in common.MIXTURE_OPTIONS}}


def planned_settings(args: argparse.Namespace) -> Json:
    """Give the settings that this command would train with. Those that are left to the hardware are None."""
    left_open = {name: None for name in ("precision", "micro_batch") if getattr(args, name) is None}
    resolved = copy.copy(args)
    resolve_settings(resolved, None, torch.device("cpu"))
    return {name: getattr(resolved, name) for name in SETTINGS} | left_open


def is_done(args: argparse.Namespace) -> bool:
    """Tell whether the run in args.out is fully trained. Raises an error if it was begun with other settings."""
    if not splits.has_begun(args.out):
        return False
    check_run(copy.copy(args), Domains(args.work, args.data_root, args.fold), torch.device("cpu"))
    return run_config.is_trained(args.out)


def accept(folder: Path) -> bool:
    """Record that today's code counts as the code that trained this run. Returns whether the two differed."""
    saved = files.read_json(folder / "config.json")
    if "pretrained" in saved or saved["args"]["objective"] not in common.OBJECTIVES:
        return False
    config = run_config.accepted(saved, behaviour_of(implied()["args"] | saved["args"]))
    if config != saved:
        run_config.write(folder, config, CODE)
    return config != saved


if __name__ == "__main__":
    common.run(main)

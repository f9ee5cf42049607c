"""What the stages share: the class split, setups and mixtures, models, losses, objectives and the torchrun launch.

Importing this module registers MODEL_CONFIGS with open_clip, and our convolutional towers with timm. It does nothing
else. General plumbing, such as files and messages, is in the library `clipstudy`.
"""

from __future__ import annotations

import argparse
import collections
import copy
import dataclasses
import functools
import itertools
import math
import os
import random
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import open_clip
import timm
import torch
import torch.distributed as dist
import torch.nn.functional as F
from open_clip.modified_resnet import ModifiedResNet
from torch import Tensor, nn

from clipstudy import cli, fast_paths, hardware, naming, optimizers, outside, parallel, towers, weight_files
from clipstudy.cli import UserError, listing
from clipstudy.files import Json
from clipstudy.manifests import DomainManifest
from clipstudy.run_folder import Run
from clipstudy.sequences import chunks

# ---- The class split ------------------------------------------------------------------------------------------------

# These are for DomainNet. A model never trains on the held-out classes in its test domain, and is scored on them there.
NATURAL = "real"
HELD_OUT = (
    "aircraft carrier", "axe", "banana", "barn", "bed", "candle", "lion", "mountain", "necklace", "penguin",
    "pizza", "saxophone", "television", "tractor", "traffic light",
)  # fmt: skip

FOLD_SEED = 0


def fold_classes(named: Sequence[str], eligible: Sequence[str], fold: int) -> list[str]:
    """Choose the classes that a fold holds out. Fold 0 has the named ones. Each later fold has as many new ones."""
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
        """Split the seen classes' labels into two random halves of equal size. One label may be left over."""
        labels = np.flatnonzero(~self.held_out).tolist()
        random.Random(FOLD_SEED).shuffle(labels)
        size = len(labels) // 2
        return {"A": labels[:size], "B": labels[size : 2 * size]}


# ---- Setups and mixtures --------------------------------------------------------------------------------------------


def setup_domains(setup: str, domains: Sequence[str], natural: str, test: str) -> set[str]:
    """Give the domains that a setup trains on. All four withhold the held-out classes of the test domain."""
    return {
        naming.NATURAL_ONLY: {natural},
        naming.LEAVE_OUT: set(domains) - {test},
        naming.CG_LOW: {natural, test},
        naming.CG_HIGH: set(domains),
    }[setup]


def option(
    default: Any,
    in_name: str,
    choose: Callable[..., np.ndarray] | None = None,
    weigh: Callable[..., np.ndarray] | None = None,
    **flag: Any,
) -> Any:
    """Define an option of a mixture. Any value but `default` adds `in_name` to the mixture's name.

    `flag` is passed to argparse. An option can change the mixture in two ways:

    weigh(value, mixture, data) gives each cell a weight, [domains, classes], before the mixture is cut to size. A cell
        with a weight of 2 keeps twice as large a share of its rows as a cell with a weight of 1. The size is unchanged.
    choose(rows, value, data) returns the rows to keep, after the cut.
    """
    metadata = {"in_name": in_name, "choose": choose, "weigh": weigh, "flag": flag}
    return dataclasses.field(default=default, metadata=metadata)


def only_this_half(half: str, mixture: Mixture, data: Domains) -> np.ndarray:
    """Weigh the cells so that the test domain keeps one half of its seen classes. Other domains keep every class."""
    weights = np.ones((len(data.domains), len(data.classes)))
    test = data.domains.index(str(mixture.test_domain))
    weights[test] = data.held_out  # whether those are trained on is decided by --allow
    weights[test, data.seen_halves()[half]] = 1
    return weights


@dataclasses.dataclass
class Mixture:
    """The training data that was asked for. 02_make_splits.py turns it into rows. Each option is also a flag."""

    name: str
    domains: list[str]
    test_domain: str | None = option(
        None, "test-{}", help="withhold this domain's held-out classes, and cut the mixture to the size of --budget"
    )
    allow: float = option(
        0.0, "allow{:g}", type=float, help="the fraction of the test domain's held-out images to train on (default: 0)"
    )
    captions: str = option("standard", "{}", choices=["standard", "aligned"], help="aligned captions name no domain")
    imagenet_sketch: bool = option(
        False, "insketch", action="store_true", help="replace random rows with images of ImageNet-Sketch"
    )
    keep_classes: int | None = option(
        None, "keep{}", type=int, help="with --imagenet-sketch: how many seen classes the test domain keeps"
    )
    budget: str = option(
        "paper",
        "{}",
        metavar="paper|natural",
        help="the mixture's size. paper: the paper's rule; natural: as large as the natural domain",
    )
    half: str | None = option(
        None, "half{}", weigh=only_this_half, choices=["A", "B"], help="the test domain keeps half of its seen classes"
    )

    def withholds(self, domains: Sequence[str]) -> bool:
        """Tell whether any of the dataset's domains has held-out cells that this mixture does not train on."""
        return self.test_domain is not None or self.domains != domains


MIXTURE_OPTIONS = [field for field in dataclasses.fields(Mixture) if field.metadata]


class Outline(NamedTuple):
    """The facts about a dataset that are needed to name a mixture. A Domains has them too."""

    domains: list[str]
    natural: str
    fold: int = 0


def add_mixture_args(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("mixture")
    group.add_argument("--domains", metavar="all|A,B", help="the domains to train on; the natural one is always added")
    for field in MIXTURE_OPTIONS:
        group.add_argument(cli.flag_of(field.name), default=field.default, **field.metadata["flag"])


def parse_mixture(args: argparse.Namespace, data: Domains | Outline) -> Mixture:
    """Turn the flags into a mixture with a name. Flags that contradict each other are refused."""
    if not args.domains:
        raise UserError(f"name the mixture: --domains all, or some of {', '.join(data.domains)}")
    domains = data.domains
    if args.domains.strip() != "all":
        domains = naming.resolve_all(f"{args.domains},{data.natural}", data.domains, "domain")
    test = naming.resolve(args.test_domain, data.domains, "domain") if args.test_domain else None

    if test == data.natural:
        raise UserError(f"{test} is the natural domain: choose another --test-domain")
    if not 0 <= args.allow <= 1:
        raise UserError(f"--allow must be between 0 and 1, not {args.allow}")
    for name in ("allow", "half"):
        if getattr(args, name) and test not in domains:
            raise UserError(f"--{name} needs a --test-domain that is among the --domains")
    if args.keep_classes is not None and args.keep_classes < 0:
        raise UserError(f"--keep-classes must be at least 0, not {args.keep_classes}")
    if args.keep_classes is not None and (not args.imagenet_sketch or test not in domains or args.allow):
        raise UserError("--keep-classes needs --imagenet-sketch, a --test-domain among the --domains, and no --allow")

    options = {field.name: getattr(args, field.name) for field in MIXTURE_OPTIONS}
    mixture = Mixture("", domains, **options)
    mixture.test_domain = test
    if not test:  # nothing is cut, so the budget does not matter
        mixture.budget = "paper"
    mixture.name = mixture_name(mixture, data)
    return mixture


def mixture_name(mixture: Mixture, data: Domains | Outline) -> str:
    slugs = naming.domain_slugs(data.domains)
    domains = sorted(slugs[domain] for domain in mixture.domains)
    parts = ["all" if mixture.domains == data.domains else "+".join(domains)]
    for field in MIXTURE_OPTIONS:
        value = getattr(mixture, field.name)
        if value != field.default:
            text = slugs.get(value, naming.slug(value)) if isinstance(value, str) else value
            parts.append(field.metadata["in_name"].format(text))
    return naming.shorten(naming.in_fold("_".join(parts), data.fold), naming.LONGEST_MIXTURE_NAME)


def run_name(args: argparse.Namespace, mixture: Mixture) -> str:
    return naming.shorten(f"{naming.slug(args.model)}_{args.objective}_{args.base}_{mixture.name}_seed{args.seed}")


# ---- Models ---------------------------------------------------------------------------------------------------------

# Any of open_clip's models can be trained. These are added to them.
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
    "Conv-tiny-v2": {
        "embed_dim": 64,
        "init_logit_scale": math.log(30),  # a run of a few hundred steps is too short to learn it
        "vision_cfg": {"image_size": 32, "timm_model_name": "conv_tiny_v2", "timm_proj": None},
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


class ConvTiny(nn.Sequential):
    """A tower that learns from a few thousand small images in a few epochs, after cifar10-airbench (Jordan 2024)."""

    def forward_intermediates(self, x: Tensor, **_: Any) -> tuple[Tensor, list[Tensor]]:
        """Give the last feature map, in the form in which open_clip asks a timm model for it."""
        for layer in list(self)[:-1]:
            x = layer(x)
        return x, [x]

    def forward_head(self, x: Tensor) -> Tensor:
        return self[-1](x)


def whitening_stem() -> nn.Module:
    """Build a fixed layer that whitens 2 x 2 patches, with Haar filters times opponent colours, of both signs.

    It has nothing to learn, so the backward pass skips the largest feature maps.
    """
    haar = torch.tensor([[1.0, 1], [1, -1]])
    colours = F.normalize(torch.tensor([[1.0, 1, 1], [1, 0, -1], [1, -2, 1]]), dim=1)
    filters = torch.einsum("kc,iy,jx->kijcyx", colours, haar, haar).reshape(12, 3, 2, 2) / 2
    whiten = nn.Conv2d(3, 24, 2, stride=2, bias=False).requires_grad_(False)
    whiten.weight.copy_(torch.cat([filters, -filters]))
    return nn.Sequential(whiten, nn.BatchNorm2d(24, affine=False), nn.GELU())


def convolution(inputs: int, outputs: int, size: int = 3) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, size, padding=(size - 1) // 2, bias=False)


def block(width: int, *layers: nn.Module) -> nn.Module:
    return nn.Sequential(*layers, nn.BatchNorm2d(width), nn.GELU())


@timm.models.register_model  # open_clip can use any tower that timm knows
def conv_tiny(num_classes: int, **_: Any) -> ConvTiny:
    layers = collections.OrderedDict(stem=whitening_stem())
    for i, (before, width) in enumerate(itertools.pairwise((24, 32, 64, 96)), 1):
        first = convolution(before, width)
        second = convolution(width, width)
        for conv in (first, second):  # each starts as the identity
            nn.init.dirac_(conv.weight.data[: conv.in_channels])
        layers[f"block{i}a"] = block(width, first, nn.MaxPool2d(2))
        layers[f"block{i}b"] = block(width, second)
    layers["head"] = nn.Sequential(nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(96, num_classes, bias=False))
    return ConvTiny(layers)


@timm.models.register_model
def conv_tiny_v2(num_classes: int, **_: Any) -> ConvTiny:
    """Build a tower that needs less arithmetic than conv_tiny. The comments give its maps for images of 32 x 32."""
    layers = collections.OrderedDict(stem=whitening_stem())  # [24, 16, 16]
    layers["block1a"] = block(32, convolution(24, 32, size=2), nn.MaxPool2d(2, ceil_mode=True))  # [32, 8, 8]
    layers["block2a"] = block(64, convolution(32, 64), nn.MaxPool2d(2))  # [64, 4, 4]
    layers["block2b"] = block(64, convolution(64, 64))
    layers["block3a"] = block(128, nn.MaxPool2d(2), convolution(64, 128))  # [128, 2, 2]
    layers["head"] = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, num_classes, bias=False))
    return ConvTiny(layers)


class Classifier(nn.Module):
    """The supervised baseline: an image tower, ReLU and one linear layer."""

    def __init__(self, clip: Any, outputs: int) -> None:
        super().__init__()
        self.visual = clip.visual
        self.head = nn.Linear(clip.embed_dim, outputs)


def create_model(name: str, method: Clip | None = None, outputs: int = 0, **options: Any) -> Any:
    """Create an open_clip model for the objective `method`. It is untrained, unless open_clip's `options` say so."""
    method = method or find_objective("clip")
    model = open_clip.create_model(name, **options | method.model_options)
    return method.wrap(with_fast_paths(model), outputs)


@functools.cache
def tokenizer(model_name: str) -> Any:
    try:
        return open_clip.get_tokenizer(model_name)
    except ImportError as error:
        package = error.name or str(error)
        raise UserError(f"{model_name}'s tokenizer needs a package that is missing: pip install {package}") from error


# A prompt turns a class name into a sentence. A model is scored with OpenAI's 80 prompts, and six more.
Prompts = Sequence[Callable[[str], str]]
PROMPTS = (
    *open_clip.OPENAI_IMAGENET_TEMPLATES,
    "a clipart of a {}.".format,
    "a clipart of the {}.".format,
    "an infograph of a {}.".format,
    "an infograph of the {}.".format,
    "a quickdraw of a {}.".format,
    "a quickdraw of the {}.".format,
)


@functools.cache
def prompt_tokens(model_name: str, class_name: str, prompts: Prompts) -> Tensor:
    return tokenizer(model_name)([prompt(class_name) for prompt in prompts])


def class_tokens(model_name: str, classes: Sequence[str], prompts: Prompts | None = None) -> list[Tensor]:
    """Tokenise each class's prompts, as [prompts, context]. Names that the model cannot tell apart are refused."""
    tokens = [prompt_tokens(model_name, name, tuple(prompts or PROMPTS)) for name in classes]
    first_name: dict[tuple[int, bytes], str] = {}
    clashes = set()
    for name, sentences in zip(classes, tokens, strict=True):
        for number, sentence in enumerate(sentences.numpy()):
            other = first_name.setdefault((number, sentence.tobytes()), name)
            if other != name:
                clashes.add(f"{other!r} and {name!r}")
    if clashes:
        raise UserError(
            f"{model_name} reads only {tokens[0].shape[1]} tokens of a caption, and ignores capitals, so it gets the "
            f"same tokens for these classes. Give them short, different names (CLASS_NAMES):{listing(sorted(clashes))}"
        )
    return tokens


@torch.no_grad()
def class_embeddings(model: Any, model_name: str, classes: Sequence[str], prompts: Prompts | None = None) -> Tensor:
    """Embed each class as the normalised mean of its normalised prompts: [classes, dimensions]."""
    means = []
    for some_classes in chunks(class_tokens(model_name, classes, prompts), 16):
        features = encode_text(model, torch.cat(some_classes))
        means.append(features.unflatten(0, (len(some_classes), -1)).mean(1))
    return F.normalize(torch.cat(means), dim=-1)


# ---- Losses ---------------------------------------------------------------------------------------------------------
# `images` and `texts` are features of length 1, [batch, dimensions]. `ignored` marks pairs to skip, [batch, batch].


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
        if not fast_paths.has_plain_text_tower(model):
            raise UserError("--objective blip needs CLIP's own kind of text tower: choose a --model such as ViT-B-32")
        width = model.transformer.width
        heads = model.transformer.resblocks[0].attn.num_heads
        with torch.no_grad():
            _, grid = self.grid(model.visual.eval(), torch.zeros(1, 3, *model.visual.image_size))
        channels = grid.shape[-1]
        self.project = nn.Sequential(nn.LayerNorm(channels), nn.Linear(channels, width))
        self.layers = nn.ModuleList(
            nn.TransformerDecoderLayer(width, heads, 4 * width, 0, "gelu", batch_first=True, norm_first=True)
            for _ in range(min(2, model.transformer.layers))
        )
        self.norm = nn.LayerNorm(width)
        self.match = nn.Linear(width, 2)

    @staticmethod
    def grid(visual: Any, images: Tensor) -> tuple[Tensor, Tensor]:
        """Compute the image features, and the last feature map as [n, positions, channels]."""
        output = visual.forward_intermediates(images, indices=1)
        return output["image_features"], output["image_intermediates"][0].flatten(2).transpose(1, 2)

    def decode(self, words: Tensor, memory: Tensor, **masks: Any) -> Tensor:
        for layer in self.layers:
            words = layer(words, memory, **masks)
        return self.norm(words)

    @staticmethod
    def hard_negatives(similarity: Tensor) -> tuple[Tensor, Tensor]:
        """Draw a wrong caption for each image, and a wrong image for each caption, by the softmax of `similarity`."""
        others = similarity.float().fill_diagonal_(-math.inf)
        # The largest logit after Gumbel noise is a draw from the softmax, and needs no wait for the device.
        noise = -torch.empty(2, *others.shape, device=others.device).exponential_().clamp_(min=1e-20).log()
        wrong_text, wrong_image = (torch.stack([others, others.T]) + noise).argmax(2)
        return wrong_text, wrong_image

    def matching(self, words: Tensor, memory: Tensor, is_token: Tensor, similarity: Tensor) -> Tensor:
        """Tell the n true pairs from 2n false ones, by the decoder's state at the start token."""
        right = torch.arange(len(words), device=words.device)
        wrong_text, wrong_image = self.hard_negatives(similarity)
        texts = torch.cat([right, wrong_text, right])
        images = torch.cat([right, right, wrong_image])
        padding = ~is_token[texts]
        states = self.decode(words.index_select(0, texts), memory.index_select(0, images), tgt_key_padding_mask=padding)
        is_true = torch.arange(len(texts), device=words.device) < len(words)
        return F.cross_entropy(self.match(states[:, 0]).float(), is_true.long())

    def captioning(self, model: Any, words: Tensor, memory: Tensor, tokens: Tensor, predicted: Tensor) -> Tensor:
        """Predict each token from the image and the tokens before it. The output layer is the token embedding."""
        steps = words.shape[1] - 1
        future = torch.ones(steps, steps, dtype=torch.bool, device=words.device).triu(1)
        states = self.decode(words[:, :-1], memory, tgt_mask=future, tgt_is_causal=True).flatten(0, 1)
        logits = F.linear(states.index_select(0, predicted), model.token_embedding.weight)
        return F.cross_entropy(logits.float(), tokens[:, 1:].flatten()[predicted], label_smoothing=0.1)

    def forward(self, model: Any, grid: Tensor, tokens: Tensor, similarity: Tensor) -> Tensor:
        length = fast_paths.text_length(tokens, grid.device)
        is_token = torch.arange(length) <= tokens.argmax(1, keepdim=True)  # [n, length]; the end token's id is highest
        predicted = is_token[:, 1:].flatten().nonzero()[:, 0]  # the positions that have a next token
        tokens = tokens[:, :length].to(grid.device, non_blocking=True)
        is_token = is_token.to(grid.device, non_blocking=True)
        predicted = predicted.to(grid.device, non_blocking=True)

        words = model.token_embedding(tokens) + model.positional_embedding[:length]  # [n, length, width]
        memory = self.project(grid)  # [n, positions, width]
        matching = self.matching(words, memory, is_token, similarity)
        return matching + self.captioning(model, words, memory, tokens, predicted)


# ---- Objectives: each is one class. docs/forking.md shows how to add one --------------------------------------------


class MicroBatch(NamedTuple):
    """The samples that the image tower sees at once. A field is None unless the objective's `targets` need it."""

    images: Tensor  # normalised pixels [n, 3, h, w]
    tokens: Any  # [n, context], on the host
    texts: Any  # the captions' features, of length 1 [n, dimensions]
    labels: Any  # [n]
    domains: Any = None  # [n]: positions in the dataset's list of domains. A base set counts as the natural domain


class GlobalBatch(NamedTuple):
    """All the samples of one step, from every process."""

    images: Tensor  # features of length 1 [batch, dimensions]
    texts: Any  # likewise
    labels: Any  # [batch]
    ignored: Any = None  # [batch, batch]: true for the pairs that --negatives leaves out of the loss
    domains: Any = None  # [batch]
    step: int = 0  # counted from 0
    steps: int = 1  # in the whole run


OBJECTIVES: dict[str, Clip] = {}


def objective(name: str) -> Callable[[Any], Any]:
    """Register a class in OBJECTIVES, which makes it a choice of 03_train.py --objective."""

    def register(definition: Any) -> Any:
        OBJECTIVES[name] = definition()
        return definition

    return register


def find_objective(name: str, settings: Json | None = None) -> Clip:
    """Make the objective of this name, with a run's settings as its `args`."""
    if name not in OBJECTIVES:
        raise UserError(
            f"this common.py has no objective {name!r}, only {', '.join(OBJECTIVES)}: use the common.py that defines "
            "it. Each run keeps a copy of its common.py in code/"
        )
    method = copy.copy(OBJECTIVES[name])
    method.args = argparse.Namespace(**settings or {})
    for key, default in method.defaults.items():
        if getattr(method.args, key, None) is None:
            setattr(method.args, key, default)
    return method


# Each choice of --optimizer, with the kinds of weight that learn at another rate than --lr, as multiples of it.
# A class's word is in few batches, so its embedding needs a high rate. The rest of a tiny text tower needs a low rate.
# Otherwise it overfits the few templates of the captions, and does worse on the prompts that it is scored with.
RATE_SCALES: dict[str, dict[str, float]] = {
    "adamw": {},
    "muon": {"convolutions": 0.1 / 3e-3, "words": 20},
    "muon-v2": {"convolutions": 50, "words": 7, "text": 0.07},
}
TEXT_LAYERS = ("model.transformer", "model.positional_embedding", "model.ln_final", "model.text_projection")


@objective("clip")
class Clip:
    """CLIP's contrastive objective. Every other objective inherits from it, and overrides some of these hooks:

    the model:   wrap, create_heads
    the loss:    encode, loss
    the update:  create_optimizer, decayed_rate
    scoring:     classifier, scores

    Every hook can read the run's settings in `self.args`.
    """

    targets: tuple[str, ...] = ("tokens",)  # what is loaded with each image: "tokens", "labels", "domains"
    defaults: Json = {}  # 03_train.py's settings, where they differ from CLIP's. A new name becomes a recorded flag
    model_options: Json = {}  # for open_clip.create_model
    prompts: Prompts | None = None  # 04_eval.py --prompts sets these, in place of PROMPTS
    args: argparse.Namespace

    def wrap(self, clip: Any, outputs: int) -> Any:
        """Build the model that is saved, from an open_clip model. `outputs` is the number of labels."""
        return clip

    def create_heads(self, model: Any) -> Any:
        """Build a module that only training needs, and that is not saved in model.pt."""
        return None

    def encode(self, model: Any, heads: Any, batch: MicroBatch) -> tuple[Tensor, Tensor | None]:
        """Compute image features of length 1, and any part of the loss that needs no other micro-batch."""
        return F.normalize(model.visual(batch.images).float(), dim=-1), None

    def loss(self, model: Any, batch: GlobalBatch) -> Tensor | dict[str, Tensor] | None:
        """Compute the loss over all of a step's samples. A dict of named terms is summed, and each is logged."""
        return clip_loss(batch.images, batch.texts, model.logit_scale.exp(), batch.ignored)

    def create_optimizer(self, module: nn.Module, args: argparse.Namespace) -> torch.optim.Optimizer:
        """Build the optimiser. A group's learning rate is the schedule's rate times the group's `scale`."""
        scales = RATE_SCALES[args.optimizer]
        groups: dict[str, Json] = {"gains": {"weight_decay": 0.0}, "matrices": {}}
        if "convolutions" in scales:
            groups["convolutions"] = {"muon": True, "scale": scales["convolutions"]}
            groups["words"] = {"scale": scales["words"]}
        if "text" in scales:
            groups["text gains"] = {"weight_decay": 0.0, "scale": scales["text"]}
            groups["text matrices"] = {"scale": scales["text"]}

        members = collections.defaultdict(list)
        for name, parameter in module.named_parameters():
            is_gain = parameter.ndim < 2 or any(word in name for word in ("bn", "ln", "bias", "logit_scale"))
            kind = "gains" if is_gain else "matrices"  # gains and biases get no weight decay
            if "convolutions" in scales and parameter.ndim == 4 and not is_gain:
                kind = "convolutions"
            elif "words" in scales and "token_embedding" in name:
                kind = "words"
            elif "text" in scales and name.startswith(TEXT_LAYERS):
                kind = f"text {kind}"
            members[kind].append(parameter)

        filled = [{"params": members[kind], **group} for kind, group in groups.items()]
        options = {"lr": args.lr, "betas": (0.9, args.beta2), "eps": args.eps, "weight_decay": args.weight_decay}
        if args.optimizer == "adamw":
            return torch.optim.AdamW(filled, fused=True, **options)
        return optimizers.Muon(filled, pretrained=args.init != "none", fused=True, **options)

    def decayed_rate(self, step: int, steps: int, args: argparse.Namespace) -> float:
        """Give the learning rate after the warm-up. It falls to zero, along half a cosine or a straight line."""
        if args.schedule == "linear":
            return args.lr * (steps - step) / (steps - args.warmup)
        return args.lr * (1 + math.cos(math.pi * (step - args.warmup) / (steps - args.warmup))) / 2

    def classifier(self, model: Any, model_name: str, classes: Sequence[str]) -> Callable[[Tensor], Tensor]:
        """Build the function that turns unnormalised image features into scores, [n, classes]."""
        embeddings = class_embeddings(model, model_name, classes, self.prompts)
        return lambda features: F.normalize(features, dim=-1) @ embeddings.T

    def scores(self, visual: Any, classify: Callable[[Tensor], Tensor], images: Tensor, domain: int) -> Tensor:
        """Score test images of one domain, as [n, classes]. `classify` is the function that `classifier` built."""
        features = towers.image_features(visual, images)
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
        images = F.normalize(features.float(), dim=-1)
        similarity = model.logit_scale.exp() * images @ batch.texts.T
        return images, heads(model, grid, batch.tokens, similarity.detach())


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
        if args.optimizer != "adamw":
            return super().create_optimizer(module, args)
        return torch.optim.SGD(module.parameters(), args.lr, 0.9, weight_decay=args.weight_decay, nesterov=True)

    def decayed_rate(self, step: int, steps: int, args: argparse.Namespace) -> float:
        drops = sum(9 * step >= ninths * steps for ninths in (3, 5, 7))  # at epochs 30, 50 and 70 of 90
        return args.lr * 0.1**drops

    def classifier(self, model: Any, model_name: str, classes: Sequence[str]) -> Callable[[Tensor], Tensor]:
        head = model.head
        return lambda features: head(features.relu())[:, -len(classes) :]  # the base set's outputs come first


# The next two are the remedies of docs/findings.md. They are for a model that learns to rule out the (domain, class)
# cells that it never trained on.

MOST_DOMAINS = 100


class KnowsCells(Clip):
    """An objective that keeps a record of the (domain, class) cells that training has met."""

    targets = ("tokens", "labels", "domains")

    def wrap(self, clip: Any, outputs: int) -> Any:
        clip.visual.register_buffer("cells", torch.zeros(MOST_DOMAINS, outputs, dtype=torch.bool))
        return clip

    def record(self, model: Any, batch: GlobalBatch) -> Tensor:
        """Record the batch's cells. Returns the classes that each image's domain has so far, [batch, classes]."""
        cells = model.visual.cells
        cells.view(-1).index_fill_(0, batch.domains * cells.shape[1] + batch.labels, True)
        return cells[batch.domains]


@objective("present")
class Present(KnowsCells):
    """An image must find its class among the classes that its domain has. Nothing pushes it away from the others."""

    defaults = {"align": 0.0}  # the weight of the second term

    def loss(self, model: Any, batch: GlobalBatch) -> dict[str, Tensor]:
        present = self.record(model, batch)
        member = F.one_hot(batch.labels, present.shape[1]).float()  # [batch, classes]
        # A class is the mean of its captions from all domains, so a caption's word for the domain gives nothing away.
        classes = F.normalize(member.T @ batch.texts, dim=1)
        logits = model.logit_scale.exp() * batch.images @ classes.T
        candidates = present & member.bool().any(0)
        terms = {"class": F.cross_entropy(logits.masked_fill(~candidates, -math.inf), batch.labels)}
        if not self.args.align:
            return terms

        # An image must also find its class among the images of the other domains.
        rivals = (batch.domains[:, None] != batch.domains) & present[:, batch.labels]  # [batch, batch]
        matches = rivals & (batch.labels[:, None] == batch.labels)
        log_chances = (10 * batch.images @ batch.images.T).masked_fill(~rivals, -1e4).log_softmax(1)
        per_image = (log_chances * matches).sum(1) / matches.sum(1).clamp(min=1)
        terms["align"] = -self.args.align * per_image.sum() / matches.any(1).sum().clamp(min=1)
        return terms


@objective("calibrated")
class Calibrated(KnowsCells):
    """Trains as CLIP does. In scoring, the classes that a domain never had get a bonus, after Mai et al. (2024)."""

    def wrap(self, clip: Any, outputs: int) -> Any:
        clip.visual.register_buffer("means", torch.zeros(MOST_DOMAINS, clip.embed_dim))
        return super().wrap(clip, outputs)

    def loss(self, model: Any, batch: GlobalBatch) -> Tensor | dict[str, Tensor] | None:
        self.record(model, batch)
        # Keep each domain's mean feature, over about its last 100 images.
        member = F.one_hot(batch.domains, MOST_DOMAINS).float()  # [batch, domains]
        counts = member.sum(0)[:, None]
        means = model.visual.means
        means += (member.T @ batch.images.detach() - counts * means) / (counts + 100)
        return super().loss(model, batch)

    def scores(self, visual: Any, classify: Callable[[Tensor], Tensor], images: Tensor, domain: int) -> Tensor:
        scores = super().scores(visual, classify, images, domain)
        cells = visual.cells[:, -scores.shape[1] :]  # a base set's classes come first
        present = cells[domain]
        absent = cells.any(0) & ~present
        if not (present.any() and absent.any()):
            return scores
        # The bonus makes both groups score the same, on average over the domain's training images.
        usual = classify(visual.means[[domain]])[0] * visual.means[domain].norm()
        return scores + absent * (usual[present].mean() - usual[absent].mean())


# ---- Trained models -------------------------------------------------------------------------------------------------


def objective_of(run: Run) -> Clip:
    """Make the objective that a run was trained with. A model from elsewhere is scored as CLIP is."""
    settings = (run.config["mixture"] or {}) | run.config["args"]
    return find_objective("clip" if "pretrained" in run.config else settings["objective"], settings)


def load_model(run: Run, device: torch.device, weights: Path | None = None) -> Any:
    """Load a run's final model in eval mode, or its snapshot in the file `weights`."""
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


# ---- Launching a stage, alone or under torchrun ---------------------------------------------------------------------


def launch(distributed: bool = True, asked: str | None = None) -> torch.device:
    """Choose this process's device. Under torchrun, also connect to the other processes."""
    hardware.refuse_slurm_tasks()
    device = hardware.choose_device(asked)
    hardware.prepare(device)
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        if not distributed:
            raise UserError("this stage runs in one process: start it with python, not torchrun")
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    return device


run = parallel.run_stage  # run(main) turns an error that the user can fix into one message, and ends all processes


# ---- Fast paths: they compute what open_clip computes, and the weights keep open_clip's names -----------------------


def with_fast_paths(model: Any) -> Any:
    """Make an open_clip model faster, in place."""
    if isinstance(model.visual, ModifiedResNet):
        model.visual.attnpool.__class__ = fast_paths.OneQueryPool
    model.visual.to(memory_format=torch.channels_last)
    return model


def for_inference(visual: nn.Module) -> Any:
    """Make an image tower faster to score with, in place. It can no longer be trained."""
    if isinstance(visual, ModifiedResNet):
        fast_paths.fold_batch_norms(visual)
    return visual


def encode_text(model: Any, tokens: Tensor) -> Tensor:
    """Compute model.encode_text(tokens, normalize=True), for `tokens` [n, context] that are on the host."""
    if fast_paths.has_plain_text_tower(model):
        return fast_paths.encode_prefixes(model, tokens)
    return F.normalize(model.encode_text(tokens.to(model.logit_scale.device)).float(), dim=-1)

"""Explain a run: how alike are its embeddings, features, representations and circuits across domains?

    python 05_analyze.py embeddings RUN --projection umap
    python 05_analyze.py sae RUN
    python 05_analyze.py cka RUN
    torchrun --nproc_per_node 4 05_analyze.py circuits RUN --classes held-out
    python 05_analyze.py cka --model ViT-B-32 --pretrained laion2b_s34b_b79k --test-domain sketch

Each similarity comes with a split-half reference and a floor; see `compare`. The mathematics is in pure functions.

Reads WORK/manifests and the run's final weights. Writes analysis/NAME.json in the run's folder. The SAE and the
circuits save their work as they go, and a rerun continues it.
"""

import argparse
import ast
import collections
import contextlib
import copy
import dataclasses
import functools
import importlib.util
import itertools
import math
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from open_clip.modified_resnet import Bottleneck, ModifiedResNet
from open_clip.transformer import VisionTransformer
from torch import Tensor, nn

import common
from clipstudy import (
    cli,
    current,
    files,
    hardware,
    inference,
    loading,
    manifests,
    naming,
    outside,
    parallel,
    tables,
    weight_files,
)
from clipstudy.cli import COUNT, POSITIVE, UserError
from clipstudy.files import Json
from clipstudy.manifests import Manifest
from clipstudy.run_folder import Run
from clipstudy.sequences import chunks, evenly
from common import Domains

SEED = 0
MAP_POINTS = 2000  # per domain
MISMATCHES = 5  # class pairings that a floor is averaged over
SAE_EXPANSION = 4
SAE_SHARD = 65_536  # embeddings in memory at a time
TOP_PER_IMAGE = 20
TOP_KS = (5, 10, 15, 20)
KEPT_ONE_IN = 10  # channels of a layer that are in the circuit
EDGES_PER_NODE = 3
WL_ROUNDS = (1, 2, 3)
RANDOM_CIRCUITS = 3
CODE = files.digest(ast.dump(ast.parse(Path(__file__).read_bytes())))  # comments and layout do not count

Layer = Callable[[Tensor], Tensor]
Graph = tuple[Sequence[str], Sequence[Sequence[str]]]  # nodes, edges
Cell = tuple[str, int, str]  # domain, label, and which images: "all", "half 1" or "half 2"
Scores = dict[str, float | None]  # None: undefined


class Undefined(ValueError):
    """A score that these inputs do not have."""


# ---- Layers ------------------------------------------------------------------------------------------------------


def layers(visual: Any) -> dict[str, Layer]:
    """The tower as a chain. Every layer's output is [images, channels, positions...]."""
    if isinstance(visual, ModifiedResNet):
        stem = [[getattr(visual, f"{kind}{i}") for kind in ("conv", "bn", "act")] for i in (1, 2, 3)]
        blocks = [*visual.layer1, *visual.layer2, *visual.layer3, *visual.layer4]
        return {
            **{f"act{i}": nn.Sequential(*parts) for i, parts in enumerate(stem, 1)},
            "avgpool": visual.avgpool,
            **{f"resblock{i}": block for i, block in enumerate(blocks, 1)},
            "attnpool": visual.attnpool,
        }
    if isinstance(getattr(visual, "trunk", None), common.ConvTiny):
        return dict(visual.trunk.named_children())
    if isinstance(visual, VisionTransformer):

        def block(i: int, x: Tensor) -> Any:
            return visual.transformer.resblocks[i](x.mT if i else visual._embeds(x)).mT

        def head(x: Tensor) -> Any:
            pooled = visual._pool(x.mT)[0]
            return pooled if visual.proj is None else pooled @ visual.proj

        depth = len(visual.transformer.resblocks)
        return {**{f"block{i + 1}": functools.partial(block, i) for i in range(depth)}, "head": head}
    raise UserError(
        f"CKA and circuits support open_clip's ResNet and ViT towers and Conv-tiny, not this {type(visual).__name__}; "
        "embeddings and sae work on any tower"
    )


def through(chain: Iterable[Layer], x: Tensor) -> Tensor:
    for layer in chain:
        x = layer(x)
    return x


def by_channel(x: Tensor) -> Tensor:
    return x.reshape(*x.shape[:2], -1)  # [images, channels, positions]


def frozen_layers(visual: nn.Module, dtype: torch.dtype) -> dict[str, Layer]:
    """Of a copy, in eval mode and with no weight gradients, so that the tower stays as it was."""
    return layers(copy.deepcopy(visual).to(dtype).eval().requires_grad_(False))


# ---- Mathematics: CKA --------------------------------------------------------------------------------------------


def centred_kernel(x: Tensor, kernel: str) -> Tensor:
    """The U-centred kernel matrix. The inner product of two is their unbiased HSIC, times n(n - 3)."""
    x, n = x.double() - x.double().mean(0), len(x)
    gram = x @ x.T
    if kernel == "rbf":
        distances = gram.diag()[:, None] + gram.diag() - 2 * gram
        apart = distances[distances > 1e-12 * distances.max()]
        gram = torch.exp(-distances / (2 * apart.median())) if len(apart) else 0 * gram
    elif kernel != "linear":
        raise ValueError(f"kernel is 'linear' or 'rbf', not {kernel!r}")
    gram.fill_diagonal_(0)
    means = gram.sum(0) / (n - 2)
    centred = (gram - means - means[:, None] + gram.sum() / ((n - 1) * (n - 2))).fill_diagonal_(0)
    if not centred.norm() > 1e-10 * gram.norm():
        raise Undefined("CKA is undefined where the classes do not differ")
    return centred


def cka(x: Tensor, y: Tensor, kernel: str) -> float:
    """Unbiased CKA of [classes, a] and [classes, b]. It can fall below zero."""
    if len(x) < 4:
        raise Undefined(f"CKA needs at least four classes, and there are {len(x)}")
    k, m = centred_kernel(x, kernel), centred_kernel(y, kernel)
    return float((k * m).sum() / (k.norm() * m.norm()))


# ---- Mathematics: sparse autoencoder -----------------------------------------------------------------------------


class SparseAutoencoder(nn.Module):
    def __init__(self, dimensions: int, features: int, generator: torch.Generator) -> None:
        super().__init__()

        def uniform(limit: float, *shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape).uniform_(-limit, limit, generator=generator))

        self.bias = nn.Parameter(torch.zeros(dimensions))
        self.encoder = uniform(math.sqrt(6 / (features * dimensions)), features, dimensions)
        self.encoder_bias = uniform(1 / math.sqrt(features), features)
        self.decoder = nn.Parameter(F.normalize(torch.randn(dimensions, features, generator=generator), dim=0))

    def encode(self, x: Tensor) -> Tensor:
        return F.linear(x - self.bias, self.encoder, self.encoder_bias).relu()

    def decode(self, features: Tensor) -> Tensor:
        return F.linear(features, self.decoder, self.bias)


@torch.enable_grad()
def sae_step(sae: SparseAutoencoder, optimizer: torch.optim.Optimizer, x: Tensor, l1: float) -> None:
    features = sae.encode(x)
    optimizer.zero_grad()
    (F.mse_loss(sae.decode(features), x) + l1 * features.sum(1).mean()).backward()
    columns, gradient = sae.decoder.data, sae.decoder.grad
    assert gradient is not None
    gradient -= (gradient * columns).sum(0) * columns
    optimizer.step()
    columns /= columns.norm(dim=0)


def feature_counts(activations: Tensor) -> Tensor:
    """Algorithm 1: how often each feature is among an image's largest positive activations."""
    values, features = activations.sort(dim=1, descending=True, stable=True)
    return torch.bincount(features[:, :TOP_PER_IMAGE][values[:, :TOP_PER_IMAGE] > 0], minlength=activations.shape[1])


def top_features(counts: Tensor, k: int) -> list[int]:
    """Ties go to the lower index, and a feature that was never counted is left out."""
    values, features = counts.sort(descending=True, stable=True)
    return features[:k][values[:k] > 0].tolist()


def feature_overlap(counts_a: Tensor, counts_b: Tensor) -> float:
    """Algorithm 2, for one class in two domains."""
    a, b = top_features(counts_a, max(TOP_KS)), top_features(counts_b, max(TOP_KS))
    return sum(len({*a[:k]} & {*b[:k]}) / k for k in TOP_KS) / len(TOP_KS)


# ---- Mathematics: circuits ---------------------------------------------------------------------------------------


def path_to_zero(a: Tensor, steps: int, batch_size: int, start: int = 0) -> Iterator[tuple[Tensor, Tensor]]:
    """Batches of (which image, its activations scaled by 1 - j / steps), for every image and each j from `start`."""
    images = len(a)
    for numbers in chunks(torch.arange(start * images, steps * images, device=a.device), batch_size):
        j, which = numbers // images, numbers % images
        scale = (steps - j).to(a.dtype) / steps
        yield which, a[which] * scale.view(-1, *[1] * (a.ndim - 1))


def class_scores(rest: Iterable[Layer], x: Tensor, class_embedding: Tensor) -> Tensor:
    """[images]: the cosine with the class, when x is put through the `rest` of the tower."""
    return F.normalize(through(rest, x), dim=-1) @ class_embedding


@torch.no_grad()
def node_effects(
    visual: nn.Module, images: Tensor, class_embedding: Tensor, steps: int = 10, batch_size: int = 16, fp64: bool = True
) -> dict[str, Tensor]:
    """Layer -> [channels]: integrated gradients of the class score, as the layer goes to zero.

    In fp32, a ReLU within rounding of zero falls either way, which can move an effect by 0.1 % of its layer's largest.
    """
    dtype = torch.float64 if fp64 else images.dtype
    chain, totals = frozen_layers(visual, dtype), dict[str, Any]()
    for a in images.to(dtype).split(batch_size):
        for depth, (name, layer) in enumerate(chain.items()):
            a = layer(a)  # [images, channels, positions...]
            rest = list(chain.values())[depth + 1 :]
            for which, x in path_to_zero(a, steps, batch_size):
                with torch.enable_grad():
                    score = class_scores(rest, x.requires_grad_(), class_embedding.to(dtype)).sum()
                    (gradient,) = torch.autograd.grad(score, x)
                # The path runs from a to zero, so each gradient is multiplied by -a.
                totals[name] = totals.get(name, 0) - by_channel(a[which] * gradient).sum((0, 2))
    return {name: (total / (steps * len(images))).to(images.dtype) for name, total in totals.items()}


def kept_channels(effects: dict[str, Tensor]) -> dict[str, Tensor]:
    """Each layer's channels of largest absolute effect, the largest first."""
    kept = {}
    for name, effect in effects.items():
        count = math.ceil(len(effect) / KEPT_ONE_IN)
        kept[name] = effect.abs().argsort(descending=True, stable=True)[:count]
    return kept


def slopes(layer: Layer, x: Tensor, a: Tensor, clean: Tensor, up: Tensor, down: Tensor) -> Tensor:
    """[down, up]: the slope, at input x and along a's channel u, of channel d's squared distance from `clean`.

    The distance is averaged over positions and summed over images. One backward pass per d, through one layer.
    """
    rows = []
    with torch.enable_grad():
        moved = layer(x.requires_grad_())[:, down] - clean
        distances = by_channel(moved).square().mean(2).sum(0)  # [down]
        for distance in distances:
            (gradient,) = torch.autograd.grad(distance, x, retain_graph=True)
            rows.append(by_channel(gradient[:, up] * a).sum((0, 2)))
    return torch.stack(rows)


def bottleneck_slopes(block: Any, x: Tensor, a: Tensor, clean: Tensor, up: Tensor, down: Tensor) -> Tensor:
    """`slopes` for a ResNet block, which is linear once its ReLUs' signs are known.

    Each upstream channel is pushed forward alone: the first convolution has one input, the last only the kept outputs.
    Shapes: n images, u upstream channels, m inside the block, d downstream; h and w shrink to h' and w' in its pool.
    """

    def weight(conv: Any, norm: Any) -> Any:
        """With BatchNorm's scale folded in. A slope does not depend on biases."""
        return conv.weight * (norm.weight / (norm.running_var + norm.eps).sqrt()).view(-1, 1, 1, 1)

    # Which ReLUs are open at x, as 0 or 1?
    hidden = block.bn1(block.conv1(x)).relu_()  # [n, m, h, w]
    open1 = hidden.sign()
    open2 = block.bn2(block.conv2(hidden)).relu_().sign_()
    output = block(x)[:, down]  # [n, d, h', w']
    # The distance's gradient with respect to what enters the last ReLU.
    pull = 2 * (output - clean) * output.sign() / output[0, 0].numel()

    # Through the shortcut.
    if block.downsample is None:
        shortcut = (down[:, None] == up).to(x.dtype)  # [d, u]
    else:
        shortcut = weight(*block.downsample[1:])[down][:, up, 0, 0]
    total = shortcut * torch.einsum("ndhw,nuhw->du", pull, block.avgpool(a))

    # Through the three convolutions, with channels last.
    first = weight(block.conv1, block.bn1)[:, up, 0, 0].T  # [u, m]
    middle = weight(block.conv2, block.bn2)
    last = weight(block.conv3, block.bn3)[down, :, 0, 0]  # [d, m]
    open1, open2, pull = (t.permute(0, 2, 3, 1)[:, None] for t in (open1, open2, pull))  # [n, 1, h, w, channels]

    def each_map(operation: Layer, maps: Tensor) -> Tensor:
        """Apply an operation for images [m, h, w] to each of [n, u, h, w, m]."""
        result = operation(maps.flatten(0, 1).permute(0, 3, 1, 2))
        return result.permute(0, 2, 3, 1).unflatten(0, maps.shape[:2])

    at_once = max(1, (2**26 if x.is_cuda else 2**20) // hidden[0].numel())  # (image, channel) pairs, to stay in cache
    for n in chunks(torch.arange(len(x), device=x.device), max(1, at_once // len(up))):
        for start in range(0, len(up), at_once):
            u = slice(start, start + at_once)
            change = a[n, u].contiguous()[..., None] * first[u, None, None].contiguous()  # [n, u, h, w, m]
            change *= open1[n]
            change = each_map(lambda maps: F.conv2d(maps, middle, padding=1), change)
            change *= open2[n]
            arrived = each_map(block.avgpool, change) @ last.T  # [n, u, h', w', d]
            total[:, u] += (arrived * pull[n]).sum((0, 2, 3)).T
    return total


@torch.no_grad()
def edge_effects(
    visual: nn.Module, images: Tensor, kept: dict[str, Any], steps: int = 10, batch_size: int = 16
) -> dict[str, Tensor]:
    """ "upstream->downstream" -> [kept downstream channels, kept upstream channels], in `kept`'s order."""
    chain, totals = frozen_layers(visual, images.dtype), dict[str, Any]()
    first_layer = next(iter(chain.values()))
    for batch in images.split(batch_size):
        a = first_layer(batch)
        for upstream, downstream in itertools.pairwise(chain):
            layer = chain[downstream]
            output = layer(a)
            if upstream in kept and downstream in kept:
                up = torch.as_tensor(kept[upstream], device=a.device)
                down = torch.as_tensor(kept[downstream], device=a.device)
                kept_inputs, clean = a[:, up], output[:, down]
                measure = bottleneck_slopes if isinstance(layer, Bottleneck) else slopes
                total = totals.setdefault(f"{upstream}->{downstream}", a.new_zeros(len(down), len(up)))
                for which, x in path_to_zero(a, steps, batch_size, start=1):  # at j = 0 there is no distance
                    total -= measure(layer, x, kept_inputs[which], clean[which], up, down)
            a = output
    # Both the distance and the integrated gradient are means over the images.
    return {key: total / (steps * len(images) ** 2) for key, total in totals.items()}


def strongest_edges(effects: dict[str, Tensor]) -> dict[str, Tensor]:
    """For each kept downstream channel, the positions in `kept` of its upstream channels of largest signed effect."""
    strongest = {}
    for key, effect in effects.items():
        order = effect.argsort(dim=1, descending=True, stable=True)
        strongest[key] = order[:, :EDGES_PER_NODE].clone()  # torch.save would write all that a view looks into
    return strongest


def circuit_graph(kept: dict[str, Tensor], strongest: dict[str, Tensor]) -> Graph:
    """A node is named layer/channel."""
    names = {}
    for layer, channels in kept.items():
        names[layer] = [f"{layer}/{channel}" for channel in channels.tolist()]
    edges = []
    for upstream, downstream in itertools.pairwise(kept):
        sources = strongest[f"{upstream}->{downstream}"].tolist()  # [kept downstream channels, EDGES_PER_NODE]
        for target, positions in zip(names[downstream], sources, strict=True):
            edges += [(names[upstream][position], target) for position in positions]
    return list(itertools.chain(*names.values())), edges


@torch.no_grad()
def faithfulness(
    visual: nn.Module, images: Tensor, class_embedding: Tensor, kept: dict[str, Tensor], batch_size: int = 16
) -> Tensor:
    """[layers, 3]: the mean class score with a whole layer, only its kept channels, and as many random ones."""
    chain, scores = frozen_layers(visual, images.dtype), torch.zeros(len(kept), 2 + RANDOM_CIRCUITS)
    for a in images.split(batch_size):
        generator = torch.Generator().manual_seed(SEED)
        for depth, (name, layer) in enumerate(chain.items()):
            a = layer(a)
            rest = list(chain.values())[depth + 1 :]
            choices = [torch.arange(a.shape[1]), kept[name]]
            for _ in range(RANDOM_CIRCUITS):
                choices.append(torch.randperm(a.shape[1], generator=generator)[: len(kept[name])])
            for i, channels in enumerate(choices):
                x = torch.zeros_like(a)
                x[:, channels] = a[:, channels]
                scores[depth, i] += class_scores(rest, x, class_embedding).sum().item() / len(images)
    return torch.cat([scores[:, :2], scores[:, 2:].mean(1, keepdim=True)], 1)


def hashed(items: Iterable[Any]) -> np.ndarray:
    """A set, small enough to hold for thousands of circuits. Valid within one process."""
    return np.unique(np.fromiter(map(hash, items), np.int64))


def shared(a: np.ndarray, b: np.ndarray) -> int:
    return len(np.intersect1d(a, b, assume_unique=True))


def jaccard(a: np.ndarray, b: np.ndarray) -> float:
    both = shared(a, b)
    return both / max(1, len(a) + len(b) - both)


def wl_labels(graph: Graph, rounds: int) -> list[np.ndarray]:
    """The nodes' labels in rounds 0 to `rounds`. Names are unique, so no label occurs twice in a round."""
    successors: dict[str, list[str]] = {node: [] for node in graph[0]}
    for source, target in graph[1]:
        successors[source].append(target)
    labels = [{node: hash(node) for node in successors}]
    for _ in range(rounds):
        old = labels[-1]
        labels.append({node: hash((old[node], *sorted(old[n] for n in after))) for node, after in successors.items()})
    return [hashed(labelling.values()) for labelling in labels]


def wl_cosine(a: list[np.ndarray], b: list[np.ndarray]) -> float:
    return sum(map(shared, a, b)) / max(1, math.sqrt(sum(map(len, a)) * sum(map(len, b))))


def wl_similarity(a: Graph, b: Graph, rounds: int) -> float:
    """The cosine-normalised Weisfeiler-Lehman subtree kernel."""
    return wl_cosine(wl_labels(a, rounds), wl_labels(b, rounds))


# ---- Comparing domains -------------------------------------------------------------------------------------------


def test_cells(data: Domains, labels: Sequence[int], limit: int | None = None) -> dict[Cell, np.ndarray]:
    """Each cell's first `limit` test rows, and two disjoint random halves, of one size in all domains."""
    cells, rows = {}, {domain: data.rows(domain, train=False) for domain in data.domains}
    for label in labels:
        own = {domain: found[data.label[found] == label][:limit] for domain, found in rows.items()}
        half = min((len(found) // 2 for found in own.values() if len(found) >= 2), default=0)
        for domain, found in own.items():
            if len(found):
                cells[domain, label, "all"] = found
            if len(found) >= 2:
                shuffled = np.random.default_rng([SEED, label, data.domains.index(domain)]).permutation(found)
                cells[domain, label, "half 1"] = shuffled[:half]
                cells[domain, label, "half 2"] = shuffled[half : 2 * half]
    return cells


def average(scores: Sequence[Scores]) -> Scores | None:
    """Undefined wherever one of them is."""
    if not scores:
        return None
    means: Scores = {}
    for key in scores[0]:
        values: list[Any] = [score[key] for score in scores]
        means[key] = None if None in values else sum(values) / len(values)
    return means


def compare(
    measure: Callable[[list[Cell], list[Cell]], Scores | None], cells: Iterable[Cell], data: Domains
) -> list[Json]:
    """For each pair of domains and group of classes, four results of `measure`:

    score   the two domains, on all their images
    within  two halves of one domain: what "the same" looks like, given the sampling noise
    across  a half of each domain: the score at the sample size of `within`
    floor   the two domains with their classes mismatched: what any two classes have in common
    """
    have, results = set(cells), []

    @functools.cache  # with --classes held-out, two groups are the same
    def mean(labels: tuple[int, ...], *sides: tuple[str, str, str, str], shifts: range = range(1)) -> Scores | None:
        """Over pairs of sides. A shift pairs each class with the one that many places on."""
        found = []
        for (a, part_a, b, part_b), shift in itertools.product(sides, shifts):
            partners = labels[shift:] + labels[:shift]
            if scores := measure([(a, c, part_a) for c in labels], [(b, c, part_b) for c in partners]):
                found.append(scores)
        return average(found)

    groups = {"held_out": data.held_out, "seen": ~data.held_out, "all": np.ones_like(data.held_out)}
    shuffled = np.random.default_rng(SEED).permutation(len(data.classes)).tolist()  # neighbours by name are often alike
    one, two = "half 1", "half 2"
    for a, b in cli.progress([*itertools.combinations(data.domains, 2)], "comparing domains"):
        for group, member in groups.items():
            labels = [c for c in shuffled if member[c]]
            whole = tuple(c for c in labels if (a, c, "all") in have and (b, c, "all") in have)
            halved = tuple(c for c in labels if (a, c, one) in have and (b, c, one) in have)
            results.append(
                {
                    "domains": [a, b],
                    "group": group,
                    "classes": len(whole),
                    "score": mean(whole, (a, "all", b, "all")),
                    "within": mean(halved, (a, one, a, two), (b, one, b, two)),
                    "across": mean(halved, (a, one, b, two), (a, two, b, one)),
                    "floor": mean(whole, (a, "all", b, "all"), shifts=range(1, len(whole))[:MISMATCHES]),
                }
            )
    return results


def class_by_class(measure: Callable[[Cell, Cell], Scores]) -> Callable[[list[Cell], list[Cell]], Scores | None]:
    return lambda a, b: average(list(map(measure, a, b)))


@dataclasses.dataclass
class Subject:
    """A model, and the data to put through it."""

    run: Run
    model: Any
    data: Domains
    device: torch.device
    args: argparse.Namespace

    @property
    def folder(self) -> Path:
        return self.run.folder / "analysis"

    @property
    def batch_size(self) -> int:
        return int(self.args.batch_size or loading.inference_batch(self.device, self.model.visual.preprocess_cfg))

    def images(self, manifest: Manifest, batches: Sequence[np.ndarray]) -> Iterator[Tensor]:
        return loading.load_images(manifest, batches, self.model.visual.preprocess_cfg, self.args.workers, self.device)

    def embed(self, manifest: Manifest, rows: np.ndarray) -> Tensor:
        """Unit image embeddings, on the host."""
        found = []
        for images in self.images(manifest, chunks(rows, self.batch_size)):
            with hardware.autocast(self.device, self.args.precision):
                found.append(F.normalize(common.encode_image(self.model.visual, images), dim=-1).cpu())
        return finite(torch.cat(found))


def version(run: Run) -> str:
    """It is in the names of the files of unfinished work, so that other weights, code or prompts start afresh."""
    return files.digest([run.weights_digest(), CODE, [prompt("{}") for prompt in common.PROMPTS]])[:8]


def finite(values: Tensor) -> Tensor:
    if not values.isfinite().all():
        raise UserError("the model's activations are not finite: use --precision fp32, or check its weights")
    return values


# ---- Analysis: embeddings ----------------------------------------------------------------------------------------


def project(points: Tensor, method: str) -> np.ndarray:
    if method == "umap":
        import umap  # an extra, and slow to import

        return np.asarray(umap.UMAP(densmap=True, random_state=SEED, n_jobs=1).fit_transform(points.numpy()))
    centred = points.double() - points.double().mean(0)
    axes = torch.linalg.eigh(centred.T @ centred).eigenvectors[:, [-1, -2]]
    return np.asarray(centred @ (axes * axes.gather(0, axes.abs().argmax(0, keepdim=True)).sign()))


def analyze_embeddings(subject: Subject) -> Json:
    data, means, class_means, samples = subject.data, {}, {}, {}
    for domain in data.domains:
        if len(rows := data.rows(domain, train=False)):
            embeddings, labels = subject.embed(data, rows), data.label[rows]
            means[domain] = embeddings.mean(0)
            class_means[domain] = {label: embeddings[labels == label].mean(0) for label in np.unique(labels)}
            chosen = np.sort(np.random.default_rng(SEED).permutation(len(rows))[:MAP_POINTS])
            samples[domain] = rows[chosen], embeddings[chosen]

    distances = []
    for a, b in itertools.combinations(means, 2):
        apart = [float((class_means[a][c] - class_means[b][c]).norm()) for c in class_means[a] if c in class_means[b]]
        per_class = sum(apart) / len(apart) if apart else None
        distances.append({"domains": [a, b], "plain": float((means[a] - means[b]).norm()), "per_class": per_class})

    maps = []
    for without in dict.fromkeys([None, subject.args.test_domain]):
        shown = [sample for domain, sample in samples.items() if domain != without]
        points = project(torch.cat([embeddings for _, embeddings in shown]), subject.args.projection)
        rows = np.concatenate([rows for rows, _ in shown])
        maps.append({"without": without, "rows": rows.tolist(), "points": points.astype(float).round(4).tolist()})
    return {"projection": subject.args.projection, "distances": distances, "maps": maps}


# ---- Analysis: sparse autoencoder --------------------------------------------------------------------------------


def training_sets(subject: Subject) -> dict[Manifest, np.ndarray]:
    """The run's base set, and every domain's training images."""
    sets: dict[Manifest, np.ndarray] = {subject.data: np.flatnonzero(subject.data.train)}
    for name, digest in subject.run.config["data"].items():
        if name.startswith(manifests.BASE_PREFIX):
            base = Manifest(subject.args.work, name, subject.args.data_root)
            if base.info["digest"] != digest:
                raise UserError(f"{base.folder} is not the base set that {subject.run.folder} was trained on")
            sets[base] = np.arange(len(base))
    return sets


def write_embeddings(subject: Subject, sets: dict[Manifest, np.ndarray]) -> list[Path]:
    """fp16 shards, each a uniform random sample of all the images, so that shuffling within one is enough."""
    order = np.random.default_rng(SEED).permutation(sum(map(len, sets.values())))
    starts, paths = np.cumsum([0, *map(len, sets.values())]), []
    for i, numbers in enumerate(cli.progress(chunks(order, SAE_SHARD), "embedding shards")):
        paths.append(subject.folder / f"embeddings-{subject.args.precision}-{version(subject.run)}" / f"{i:05}.npy")
        if not paths[-1].exists():
            parts = []
            for (manifest, rows), start in zip(sets.items(), starts, strict=False):
                if len(own := np.sort(numbers[(start <= numbers) & (numbers < start + len(rows))])):
                    parts.append(subject.embed(manifest, rows[own - start]).half())
            with files.atomic(paths[-1]) as file:
                np.save(file, torch.cat(parts).numpy())
    return paths


def train_sae(shards: list[Path], settings: Json, path: Path, device: torch.device) -> SparseAutoencoder:
    """Train from shards on disk, continuing from `path` if it was made with the same settings."""
    dimensions = np.load(shards[0], mmap_mode="r").shape[1]
    sae = SparseAutoencoder(dimensions, SAE_EXPANSION * dimensions, torch.Generator().manual_seed(SEED)).to(device)
    optimizer = torch.optim.Adam(sae.parameters(), settings["lr"], fused=True)
    state, saved_at = weight_files.load_tensors(path) if path.exists() else {}, time.monotonic()
    done = state["epochs"] if state.get("settings") == settings else 0
    if done:
        sae.load_state_dict(state["weights"])
        optimizer.load_state_dict(state["optimizer"])
    for epoch in cli.progress(range(done, settings["epochs"]), "autoencoder", unit=" epochs"):
        rng = np.random.default_rng([SEED, epoch])
        for shard in rng.permutation(len(shards)):
            embeddings = torch.from_numpy(np.load(shards[shard])).to(device)
            for rows in torch.from_numpy(rng.permutation(len(embeddings))).to(device).split(settings["batch_size"]):
                sae_step(sae, optimizer, embeddings[rows].float(), settings["l1"])
        if epoch + 1 == settings["epochs"] or time.monotonic() - saved_at > 60:
            state = {"format": files.FORMAT, "settings": settings, "epochs": epoch + 1}
            weight_files.save_tensors(path, state | {"weights": sae.state_dict(), "optimizer": optimizer.state_dict()})
            saved_at = time.monotonic()
    return sae.requires_grad_(False)


def vocabulary(sets: dict[Manifest, np.ndarray], path: Path | None) -> list[str]:
    """The file's lines, or the most frequent words in a sample of the captions."""
    if path:
        words = [line.strip() for _, line in tables.read_lines(path) if line.strip()]
        if not words:
            raise UserError(f"{path} is empty: list one word or phrase a line")
        return words
    captions = (m[row]["caption"] for m, rows in sets.items() for row in evenly(rows, 100_000))
    counts = collections.Counter(word for caption in captions for word in re.findall(r"[^\W\d_]{3,}", caption.lower()))
    return [word for word, _ in counts.most_common(5000)]


def name_features(subject: Subject, sae: SparseAutoencoder, words: list[str]) -> list[str]:
    tokens = common.tokenizer(subject.run.model_name)(words)
    embeddings = torch.cat([common.encode_text(subject.model, batch) for batch in tokens.split(512)])
    return [words[i] for i in (embeddings @ sae.decoder).argmax(0).tolist()]


def feature_examples(
    subject: Subject, sae: SparseAutoencoder, counts: dict[Cell, Tensor], rows: np.ndarray, embeddings: Tensor
) -> list[Json]:
    """For a few held-out classes, features that the focus and natural domains share or do not, with top images."""
    data, examples = subject.data, []
    pair = (subject.args.focus, data.natural)
    labels = [c for c in np.flatnonzero(data.held_out).tolist() if all((d, c, "all") in counts for d in pair)]
    for label in labels[:3]:
        a, b = (top_features(counts[domain, label, "all"], max(TOP_KS)) for domain in pair)
        kinds = {
            "shared": [f for f in a if f in b],
            f"{pair[0]} only": [f for f in a if f not in b],
            f"{pair[1]} only": [f for f in b if f not in a],
        }
        for kind, feature in ((kind, feature) for kind, features in kinds.items() for feature in features[:2]):
            direction = sae.encoder[feature]
            strength = (embeddings @ direction.cpu() + (sae.encoder_bias[feature] - sae.bias @ direction).cpu()).numpy()
            order = np.argsort(-strength, kind="stable")
            active = rows[order[strength[order] > 0]]
            images = {domain: active[data.domain[active] == data.domains.index(domain)][:4].tolist() for domain in pair}
            examples.append({"class": data.classes[label], "kind": kind, "feature": feature, "rows": images})
    return examples


def analyze_sae(subject: Subject) -> Json:
    args, data, sets = subject.args, subject.data, training_sets(subject)
    words = vocabulary(sets, args.vocabulary)
    settings = {
        "epochs": args.epochs,
        "batch_size": args.sae_batch,
        "lr": args.lr,
        "l1": args.l1,
        "precision": args.precision,
        "version": version(subject.run),
    }
    sae = train_sae(write_embeddings(subject, sets), settings, subject.folder / "sae.pt", subject.device)

    rows = np.flatnonzero(~data.train)
    embeddings, error = subject.embed(data, rows), 0.0
    fired = torch.zeros(len(sae.encoder), dtype=torch.long, device=subject.device)
    for batch in embeddings.split(4096):
        features = finite(sae.encode(batch := batch.to(subject.device)))
        error += float((sae.decode(features) - batch).square().sum())
        fired += (features > 0).sum(0)
    variance = float(embeddings.var(0, correction=0).sum()) * len(rows)

    counts = {
        cell: feature_counts(sae.encode(embeddings[np.searchsorted(rows, own)].to(subject.device))).cpu()
        for cell, own in test_cells(data, args.labels).items()
    }
    return {
        "settings": settings,
        "explained_variance": 1 - error / variance if variance else None,
        "active_per_image": int(fired.sum()) / len(rows),
        "dead_share": float((fired == 0).float().mean()),
        "pairs": compare(class_by_class(lambda a, b: {"sharing": feature_overlap(counts[a], counts[b])}), counts, data),
        "examples": feature_examples(subject, sae, counts, rows, embeddings),
        "names": name_features(subject, sae, words),
    }


# ---- Analysis: CKA -----------------------------------------------------------------------------------------------


def class_mean_activations(subject: Subject, cells: dict[Cell, np.ndarray]) -> dict[str, Tensor]:
    """Layer -> [cells, channels], in the order of `cells`. Running sums: memory does not grow with the images."""
    data, chain, sums = subject.data, layers(subject.model.visual), dict[str, Tensor]()
    slots = np.full((len(data), 2), len(cells))  # each row's cell, and its half; the spare slot takes the rest
    for i, ((_, _, part), rows) in enumerate(cells.items()):
        slots[rows, int(part != "all")] = i
    batches = chunks(np.flatnonzero(slots[:, 0] < len(cells)), subject.batch_size)
    for x, rows in zip(subject.images(data, batches), batches, strict=True):
        for name, layer in chain.items():
            with hardware.autocast(subject.device, subject.args.precision):
                x = layer(x)
            pooled = by_channel(x).mean(2, dtype=torch.float32).cpu().double()
            if name not in sums:
                sums[name] = pooled.new_zeros(len(cells) + 1, pooled.shape[1])
            for slot in torch.from_numpy(slots[rows]).T:
                sums[name].index_add_(0, slot, pooled)
    sizes = torch.tensor([len(rows) for rows in cells.values()])
    return {name: finite(total[:-1].div_(sizes[:, None])) for name, total in sums.items()}


def analyze_cka(subject: Subject) -> Json:
    cells = test_cells(subject.data, subject.args.labels)
    means, slot = class_mean_activations(subject, cells), {cell: i for i, cell in enumerate(cells)}
    notes: set[str] = set()

    def measure(a: list[Cell], b: list[Cell]) -> Scores:
        scores: Scores = {}
        for name, activations in means.items():
            x, y = (activations[[slot[cell] for cell in side]] for side in (a, b))
            for kernel in ("linear", "rbf"):
                try:
                    scores[f"{kernel}/{name}"] = cka(x, y, kernel)
                except Undefined as reason:
                    scores[f"{kernel}/{name}"] = None
                    if a:  # a group that --classes leaves out is no news
                        notes.add(str(reason))
        return scores

    pairs = compare(measure, cells, subject.data)
    for note in sorted(notes):
        cli.warn(f"some scores are undefined: {note}")
    return {"layers": list(means), "pairs": pairs, "notes": sorted(notes)}


# ---- Analysis: circuits ------------------------------------------------------------------------------------------


def find_circuit(subject: Subject, images: Tensor, class_embedding: Tensor, check: bool) -> Json:
    visual, steps, batch_size = subject.model.visual, subject.args.steps, subject.args.batch_size or 16
    effects = node_effects(visual, images, class_embedding, steps, batch_size, subject.args.fp64)
    effects = {name: finite(effect).cpu() for name, effect in effects.items()}
    kept = {name: channels.clone() for name, channels in kept_channels(effects).items()}
    edges = edge_effects(visual, images, kept, steps, batch_size)
    edges = {key: finite(effect).cpu() for key, effect in edges.items()}
    circuit: Json = {"format": files.FORMAT, "node_effects": effects, "kept": kept, "edges": strongest_edges(edges)}
    circuit["edge_effects"] = {key: e.gather(1, circuit["edges"][key]) for key, e in edges.items()}
    if check:
        circuit["faithfulness"] = finite(faithfulness(visual, images, class_embedding, kept, batch_size))
    return circuit


def circuit_path(subject: Subject, cell: Cell) -> Path:
    args, (domain, label, part) = subject.args, cell
    folder = f"circuits-{args.images}images-{args.steps}steps-{'fp64' if args.fp64 else 'fp32'}-{version(subject.run)}"
    # By their numbers, as two domains' names may be alike once they are made fit for a file's.
    return subject.folder / folder / f"{subject.data.domains.index(domain)}-{label}-{naming.slug(part)}.pt"


def find_circuits(subject: Subject) -> None:
    """This process's share of the circuits that are not on disk yet."""
    data, cells = subject.data, test_cells(subject.data, subject.args.labels, subject.args.images)
    pairs = [cell[:2] for cell in cells if cell[2] == "all"]
    mine = set(pairs[parallel.rank() :: parallel.world_size()])
    todo = [cell for cell in cells if cell[:2] in mine and not circuit_path(subject, cell).exists()]

    @functools.cache
    def class_embedding(label: int) -> Tensor:
        return common.class_embeddings(subject.model, subject.run.model_name, [data.classes[label]])[0]

    for images, cell in zip(subject.images(data, [cells[cell] for cell in todo]), todo, strict=True):
        circuit = find_circuit(subject, images, class_embedding(cell[1]), check=cell[2] == "all")
        weight_files.save_tensors(circuit_path(subject, cell), circuit)


class Summary(NamedTuple):
    """What comparing a circuit needs."""

    nodes: dict[str, np.ndarray]  # by layer
    edges: np.ndarray
    wl: list[np.ndarray]  # by round


def circuit_similarity(a: Summary, b: Summary) -> Scores:
    scores: Scores = {}
    for layer in a.nodes:
        scores[f"nodes/{layer}"] = jaccard(a.nodes[layer], b.nodes[layer])
    scores["edges"] = jaccard(a.edges, b.edges)
    for rounds in WL_ROUNDS:
        scores[f"wl{rounds}"] = wl_cosine(a.wl[: rounds + 1], b.wl[: rounds + 1])
    return scores


def example_circuits(subject: Subject, cells: dict[Cell, np.ndarray]) -> Json | None:
    """One class's graphs in the focus and natural domains, to draw. A layer's nodes come strongest first."""
    data, domains = subject.data, (subject.args.focus, subject.data.natural)
    for label in sorted(subject.args.labels, key=lambda label: not data.held_out[label]):  # a held-out one if possible
        if all((domain, label, "all") in cells for domain in domains):
            graphs = {}
            for domain in domains:
                circuit = weight_files.load_tensors(circuit_path(subject, (domain, label, "all")))
                graphs[domain] = circuit_graph(circuit["kept"], circuit["edges"])
            return {"class": data.classes[label], "graphs": graphs}
    return None


def analyze_circuits(subject: Subject) -> Json:
    args, data = subject.args, subject.data
    cells = test_cells(data, args.labels, args.images)
    summaries, faithful = {}, collections.defaultdict(list)
    for cell in cli.progress(cells, "reading circuits"):
        circuit = weight_files.load_tensors(circuit_path(subject, cell))
        graph = circuit_graph(circuit["kept"], circuit["edges"])
        nodes = {name: channels.numpy() for name, channels in circuit["kept"].items()}
        summaries[cell] = Summary(nodes, hashed(graph[1]), wl_labels(graph, max(WL_ROUNDS)))
        domain, _, part = cell
        if part == "all":
            faithful[domain].append(circuit["faithfulness"])

    measure = class_by_class(lambda a, b: circuit_similarity(summaries[a], summaries[b]))
    means = {domain: torch.stack(found).mean(0).T.tolist() for domain, found in faithful.items()}
    return {
        "settings": {"images": args.images, "steps": args.steps, "fp64": args.fp64},
        "layers": list(layers(subject.model.visual)),
        "pairs": compare(measure, cells, data),
        "faithfulness": {d: dict(zip(("whole", "kept", "random"), rows, strict=True)) for d, rows in means.items()},
        "example": example_circuits(subject, cells),
    }


# ---- The command ----------------------------------------------------------------------------------------------------

ANALYSES = {"embeddings": analyze_embeddings, "sae": analyze_sae, "cka": analyze_cka, "circuits": analyze_circuits}


def parse_args(argv: list[str] | None = None) -> argparse.Namespace:
    parser = cli.new_parser(__doc__, usage=f"%(prog)s {{{','.join(ANALYSES)}}} RUN [flags]")
    parser.add_argument("analysis", choices=ANALYSES)
    parser.add_argument("runs", nargs="*", metavar="RUN", help="a run's folder, or its name under WORK/runs")
    parser.add_argument("--test-domain", help="the domain to put in focus (default: the run's)")
    inference.add_inference_args(parser)

    group = parser.add_argument_group("embeddings", "Distances between domains, and a map of the test images.")
    group.add_argument("--projection", choices=["pca", "umap"], help="default: umap if installed, else pca")

    group = parser.add_argument_group("sae, cka and circuits", "Each compares domains, class by class.")
    group.add_argument("--classes", metavar="held-out|A,B", help="compare only these (default: all)")

    group = parser.add_argument_group("sae", "The features of a sparse autoencoder that domains share.")
    group.add_argument("--epochs", type=COUNT, default=200, help="default: %(default)s")
    group.add_argument("--sae-batch", type=COUNT, default=2048, help="embeddings a step (default: %(default)s)")
    group.add_argument("--lr", type=POSITIVE, default=1e-4, help="default: %(default)s")
    group.add_argument("--l1", type=POSITIVE, default=1e-4, help="the weight of sparsity (default: %(default)s)")
    group.add_argument("--vocabulary", type=Path, help="feature names, one a line (default: frequent caption words)")

    group = parser.add_argument_group("circuits", "The channels that decide a class, and the edges between them.")
    group.add_argument("--images", type=COUNT, default=50, help="per class and domain (default: %(default)s)")
    steps = cli.number(int, 2)
    group.add_argument("--steps", type=steps, default=10, help="of the integrated gradients (default: %(default)s)")
    group.add_argument("--fp64", action="store_true", help="node effects in float64: slower, and free of rounding luck")
    return parser.parse_intermixed_args(argv)


def made_from(run: Run, args: argparse.Namespace) -> Json:
    """Make runs an analysis again if this has changed. Every flag counts, unless it says where or how fast."""
    neutral = ("runs", "work", "data_root", "out", "device", "workers", "batch_size")
    record = {name: value for name, value in vars(args).items() if name not in neutral}
    record["vocabulary"] = args.vocabulary and weight_files.fingerprint_weights(str(args.vocabulary))
    return record | {"code": CODE, "version": version(run)}


def applies_to(analysis: str, settings: Json) -> bool:
    """Whether a run with these training settings can have this analysis. Make asks: see runner/stages.py."""
    if analysis in ("cka", "circuits"):  # these take apart open_clip's own towers and Conv-tiny
        vision = outside.model_config(settings["model"]).get("vision_cfg", {})
        if vision.get("timm_model_name") not in (None, "conv_tiny") or settings["init"].startswith("timm/"):
            return False
    return analysis not in ("sae", "circuits") or "tokens" in common.find_objective(settings["objective"]).targets


def is_done(args: argparse.Namespace) -> bool:
    """Whether this command would change nothing for its one run. Make asks: see runner/stages.py."""
    run = Run.open(Path(args.runs[0]))
    return current.is_current(run.folder / "analysis" / f"{args.analysis}.json", made_from(run, args))


def open_subject(args: argparse.Namespace, device: torch.device) -> Subject:
    run, *others = inference.open_runs(args.runs, args, Domains(args.work, args.data_root))
    if others:
        raise UserError("analyse one run at a time")
    data = Domains(args.work, args.data_root, run.fold)
    if args.analysis in ("sae", "circuits") and "tokens" not in common.objective_of(run).targets:
        raise UserError(f"{args.analysis} needs a text tower, which a supervised run lacks; embeddings and cka work")
    if args.analysis == "circuits" and args.precision != "fp32":
        raise UserError("circuits rank small gradients, and need --precision fp32")
    args.projection = args.projection or ("umap" if importlib.util.find_spec("umap") else "pca")
    if args.analysis == "embeddings" and args.projection == "umap":
        cli.require_package("umap", "umap-learn, or pass --projection pca")
    args.test_domain = naming.resolve(args.test_domain, data.domains, "domain") if args.test_domain else run.test_domain
    args.focus = next(d for d in (args.test_domain, *data.domains) if d not in (None, data.natural))
    chosen = data.info["held_out"] if args.classes == "held-out" else data.classes
    if args.classes not in (None, "held-out"):
        chosen = naming.resolve_all(args.classes, data.classes, "class")
    args.labels = [data.classes.index(name) for name in chosen]
    return Subject(run, common.load_model(run, device), data, device, args)


@torch.no_grad()
def main() -> None:
    args = parse_args()
    device = common.launch(distributed=args.analysis == "circuits", asked=args.device)
    with contextlib.ExitStack() as held:
        with parallel.together():
            subject = open_subject(copy.copy(args), device)  # it fills in what was not given
            if parallel.rank() == 0:
                held.enter_context(files.lock(subject.folder / f".{args.analysis}.lock"))
        if args.analysis == "circuits":
            with parallel.together():
                find_circuits(subject)
        if parallel.rank() == 0:
            about = {
                "test_domain": subject.args.test_domain,
                "classes": [subject.data.classes[label] for label in subject.args.labels],
                "precision": args.precision,
                "made_from": made_from(subject.run, args),
            }
            path = subject.folder / f"{args.analysis}.json"
            files.write_json(path, about | ANALYSES[args.analysis](subject), indent=None)
            cli.say(f"wrote {path}")


if __name__ == "__main__":
    common.run(main)

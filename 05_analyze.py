"""Look inside a trained model, to see how it treats the different domains.

    python 05_analyze.py all RUN
    python 05_analyze.py cka,probes RUN
    torchrun --nproc_per_node 4 05_analyze.py circuits RUN --classes held-out
    python 05_analyze.py all --model ViT-B-32-quickgelu --pretrained openai --test-domain sketch

    embeddings    How far apart are the domains' image embeddings?
    sae           Do two domains use the same features of a sparse autoencoder for a class?
    cka           Do two domains arrange the classes in the same way, at each layer?
    circuits      Do the same channels decide a class in two domains?
    probes        At which layer can the held-out classes still be read from the test domain's images?
    intervention  Does the score rise when the test domain's mean offset is subtracted from a layer?

Reads WORK/manifests and the run's final weights. Writes analysis/NAME.json in the run's folder. The autoencoder and the
circuits save their work as they go, so the same command continues it. docs/analyses.md explains each analysis.
"""

import argparse
import collections
import contextlib
import copy
import dataclasses
import functools
import importlib.util
import inspect
import itertools
import math
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import open_clip
import torch
import torch.nn.functional as F
from open_clip.modified_resnet import Bottleneck
from torch import Tensor, nn

import common
from clipstudy import (
    accuracy,
    cli,
    current,
    files,
    inference,
    loading,
    naming,
    outside,
    parallel,
    resized,
    splits,
    tables,
    towers,
    weight_files,
)
from clipstudy.cli import COUNT, POSITIVE, UserError
from clipstudy.files import Json
from clipstudy.manifests import DomainManifest, Manifest
from clipstudy.open_model import Edit, OpenModel, finite
from clipstudy.run_folder import Run
from clipstudy.sequences import chunks, evenly
from clipstudy.superseded import delete_superseded
from clipstudy.towers import Layer, by_channel, layers, through
from common import Domains

SEED = 0
AFFORDABLE = 1e14  # floating-point operations that a default may cost: about ten minutes on a laptop
MOST_REMEMBERED = 20_000  # the analyses of one command share the activations of a dataset up to this many images
LARGE_TOWER = 1e9  # floating-point operations for one image; ViT-B/32 takes 9e9
TRAINING_SAMPLE = 4000  # about this many training images go through a large model from elsewhere
FEWEST_IN_A_SAMPLE = 10  # images of each cell

# ---- What all analyses share ----------------------------------------------------------------------------------------


@dataclasses.dataclass(repr=False)
class Subject(OpenModel):
    """The model that is analysed. clipstudy/open_model.py has the methods that read and edit its layers."""

    test_domain: str | None = None
    takes_samples: bool = False  # true for a large model from elsewhere, unless --all-images is given

    @property
    def folder(self) -> Path:
        return self.run.folder / "analysis"

    @property
    def tested_domains(self) -> list[str]:
        """The test domain. A run without one is tested on the domains that it withholds, or else on all but natural."""
        if self.test_domain:
            return [self.test_domain]
        others = [domain for domain in self.data.domains if domain != self.data.natural]
        return [domain for domain in others if self.run.config["withheld"][domain]] or others

    def sample(self, rows: np.ndarray, size: int) -> np.ndarray:
        """Return about `size` of these rows, the first few of each cell. Without `takes_samples`, return them all."""
        if not self.takes_samples or len(rows) <= size:
            return rows
        cell_of_row = self.data.label[rows] * len(self.data.domains) + self.data.domain[rows]
        cells = np.unique(cell_of_row)
        per_cell = max(FEWEST_IN_A_SAMPLE, size // len(cells))
        return np.sort(np.concatenate([rows[cell_of_row == cell][:per_cell] for cell in cells]))

    def training_rows(self) -> np.ndarray:
        """Return the rows of the training images that the autoencoder and the probes may be fitted on."""
        return self.sample(np.flatnonzero(self.data.train), TRAINING_SAMPLE)


class Analysis(NamedTuple):
    compute: Callable[[Subject, argparse.Namespace], Json]
    flags: Sequence[str]  # `compute` gets only these flags. A change in one of them outdates its result
    needs_layers: bool
    needs_text: bool


ANALYSES: dict[str, Analysis] = {}


def analysis(name: str, flags: Sequence[str] = (), needs_layers: bool = False, needs_text: bool = False) -> Any:
    """Register a function as an analysis. What it returns is stored in analysis/NAME.json.

    Whatever it lists under "numbers" reaches results.csv and the report, with the first sentence of its docstring.
    """

    def register(compute: Any) -> Any:
        ANALYSES[name] = Analysis(compute, flags, needs_layers, needs_text)
        return compute

    return register


def number(
    metric: str, value: float, domain: str | None = None, group: str | None = None, detail: str | None = None
) -> Json:
    """Make an entry of an analysis's "numbers". The group is held_out, seen or all, and the detail is a layer."""
    return {"domain": domain, "group": group, "metric": metric, "detail": detail, "value": float(value)}


def random_for(*names: Any) -> np.random.Generator:
    """Return a generator that depends only on these names, so that other domains and classes cannot change a draw."""
    return np.random.default_rng(int(files.digest([SEED, *names]), 16))


def working_version(subject: Subject, *functions: Any) -> str:
    """Return a digest of the weights and of the code behind some working files. It ends their names."""
    objective_class: Any = type(subject.objective)
    code = current.code_digest(open_subject, objective_class, *functions)
    return files.digest([subject.run.weights_digest(), code])[:8]


# ---- Comparing two domains, class by class --------------------------------------------------------------------------

MISMATCHES = 5  # the pairings of wrong classes that a floor is averaged over
KINDS = ("score", "within", "across", "floor")

Scores = dict[str, float | None]  # None: the score is undefined


class Cell(NamedTuple):
    """The test images of one class in one domain, or a random part of them."""

    domain: str
    label: int
    half: int = 0  # 0 for all the images, and 1 or 2 for one of two disjoint parts
    size: int = 0  # of such a part


Cells = dict[Cell, np.ndarray]  # the rows of each
Measure = Callable[[Sequence[Cell], Sequence[Cell]], Scores | None]  # compares two lists of cells, place by place


def chosen_labels(data: DomainManifest, classes: str | None) -> list[int]:
    """Read the flag --classes."""
    if classes in (None, "all"):
        return list(range(len(data.classes)))
    if classes == "held-out":
        return np.flatnonzero(data.held_out).tolist()
    return [data.classes.index(name) for name in naming.resolve_all(str(classes), data.classes, "class")]


def half_size(cells: Cells, a: str, b: str, label: int) -> int:
    """Return the size of the halves on which two domains compare a class: half of the smaller domain's images."""
    return min(len(cells.get(Cell(domain, label), ())) for domain in (a, b)) // 2


def test_cells(data: DomainManifest, labels: Sequence[int], limit: int | None = None) -> Cells:
    """Return each cell's first `limit` test rows, and the halves that it needs for each other domain."""
    cells: Cells = {}
    for domain in data.domains:
        domain_rows = data.rows(domain, train=False)
        for label in labels:
            rows = domain_rows[data.label[domain_rows] == label][:limit]
            if len(rows):
                cells[Cell(domain, label)] = rows

    for cell, rows in list(cells.items()):
        shuffled = random_for(cell.domain, data.classes[cell.label]).permutation(rows)
        for other in data.domains:
            size = half_size(cells, cell.domain, other, cell.label)
            if size and other != cell.domain:
                cells[cell._replace(half=1, size=size)] = shuffled[:size]
                cells[cell._replace(half=2, size=size)] = shuffled[-size:]
    return cells


def sides(kind: str, a: str, b: str, labels: Sequence[int], cells: Cells) -> list[tuple[list[Cell], list[Cell]]]:
    """List the pairs of sides that one kind of result is averaged over. A side has one cell for each class.

    score         the two domains, on all their images
    within        two halves of one domain: the highest score that the sampling noise allows
    across        one half of each domain: the score at the sample size of `within`
    floor         the two domains with their classes mismatched: what any two classes have in common
    cyclic_floor  the same, over all the mismatches and not just a few
    """

    def whole(domain: str, shift: int = 0) -> list[Cell]:
        return [Cell(domain, label) for label in (*labels[shift:], *labels[:shift])]

    def half(domain: str, which: int) -> list[Cell]:
        sizes = {label: half_size(cells, a, b, label) for label in labels}
        return [Cell(domain, label, which, size) for label, size in sizes.items() if size]

    if kind == "score":
        return [(whole(a), whole(b))]
    if kind == "within":
        return [(half(a, 1), half(a, 2)), (half(b, 1), half(b, 2))]
    if kind == "across":
        return [(half(a, 1), half(b, 2)), (half(a, 2), half(b, 1))]
    shifts = range(1, len(labels))
    if kind == "floor":
        shifts = shifts[:MISMATCHES]
    return [(whole(a), whole(b, shift)) for shift in shifts]


def average(results: Iterable[Scores | None]) -> Scores | None:
    """Average each score over the results that exist. A score that is undefined in one of them is undefined."""
    existing = [scores for scores in results if scores]
    if not existing:
        return None
    means: Scores = {}
    for key in existing[0]:
        values: list[Any] = [scores[key] for scores in existing]
        means[key] = None if None in values else sum(values) / len(values)
    return means


def class_by_class(measure: Callable[[Cell, Cell], Scores]) -> Measure:
    """Turn a measure of two cells into its mean over the classes of two sides."""
    return lambda side_a, side_b: average(map(measure, side_a, side_b))


def compare(measure: Measure, cells: Cells, data: DomainManifest, kinds: Sequence[str] = KINDS) -> list[Json]:
    """Apply `measure` to each pair of domains and each group of classes. Each kind of result is one of `sides`."""

    @functools.cache  # with --classes held-out, two of the groups are the same
    def result(kind: str, a: str, b: str, labels: tuple[int, ...]) -> Scores | None:
        return average(itertools.starmap(measure, sides(kind, a, b, labels, cells)))

    # A floor pairs each class with the next ones. Neighbours in the alphabet are often alike, so the order is random.
    shuffled = sorted(range(len(data.classes)), key=lambda label: files.digest([SEED, data.classes[label]]))
    groups = {"held_out": data.held_out, "seen": ~data.held_out, "all": np.ones_like(data.held_out)}
    pairs = []
    for a, b in cli.progress(list(itertools.combinations(data.domains, 2)), "comparing domains"):
        in_both = [label for label in shuffled if Cell(a, label) in cells and Cell(b, label) in cells]
        for group, is_member in groups.items():
            labels = tuple(label for label in in_both if is_member[label])
            pair: Json = {"domains": [a, b], "group": group, "classes": len(labels)}
            pairs.append(pair | {kind: result(kind, a, b, labels) for kind in kinds})
    return pairs


def example_classes(subject: Subject, cells: Cells) -> tuple[list[str], list[int]]:
    """Choose two domains for the report's examples, and list the classes that both have, held-out classes first."""
    data = subject.data
    focus = next(domain for domain in (*subject.tested_domains, *data.domains) if domain != data.natural)
    domains = [focus, data.natural]
    labels = [label for label in range(len(data.classes)) if all(Cell(domain, label) in cells for domain in domains)]
    return domains, sorted(labels, key=lambda label: not data.held_out[label])


# ---- Embeddings -----------------------------------------------------------------------------------------------------

MAP_POINTS = 2000  # of each domain


def test_embeddings(subject: Subject) -> tuple[np.ndarray, Tensor]:
    """Return the rows of all test images and their embeddings. These are computed once, and kept on disk."""
    rows = np.flatnonzero(~subject.data.train)
    path = subject.folder / f"test-embeddings-{subject.precision}-{working_version(subject, test_embeddings)}.npy"
    with files.lock(subject.folder / ".test-embeddings.lock", wait=True):
        if not path.exists():
            embeddings = subject.embeddings(rows)
            with files.atomic(path) as file:
                np.save(file, embeddings.numpy())
        delete_superseded(path, "test-embeddings-*.npy")
        return rows, torch.from_numpy(np.load(path))


def project(points: Tensor, method: str) -> np.ndarray:
    """Map [points, dimensions] to [points, 2], with UMAP or with principal component analysis."""
    if method == "umap":
        import umap  # it is optional, and slow to import

        # UMAP's default layout is going to change. Naming today's keeps the maps the same.
        mapper = umap.UMAP(densmap=True, compatibility_layout=True, random_state=SEED, n_jobs=1)
        return np.asarray(mapper.fit_transform(points.numpy()))
    centred = points.double() - points.double().mean(0)
    axes = torch.linalg.eigh(centred.T @ centred).eigenvectors[:, [-1, -2]]
    # An eigenvector's sign is arbitrary. Making its largest entry positive gives the same map on any machine.
    signs = axes.gather(0, axes.abs().argmax(0, keepdim=True)).sign()
    return np.asarray(centred @ (axes * signs))


@analysis("embeddings", flags=["projection"])
def analyze_embeddings(subject: Subject, flags: argparse.Namespace) -> Json:
    """Shows how far apart the domains' image embeddings are."""
    data = subject.data
    projection = flags.projection or ("umap" if importlib.util.find_spec("umap") else "pca")
    rows, embeddings = test_embeddings(subject)

    means = {}
    class_means = {}
    on_map = {}  # places in `rows`
    for domain in data.domains:
        places = np.flatnonzero(data.domain[rows] == data.domains.index(domain))
        if len(places):
            labels = data.label[rows[places]]
            means[domain] = embeddings[places].mean(0)
            class_means[domain] = {label: embeddings[places[labels == label]].mean(0) for label in np.unique(labels)}
            on_map[domain] = np.sort(np.random.default_rng(SEED).permutation(places)[:MAP_POINTS])

    distances = []
    for a, b in itertools.combinations(means, 2):
        in_both = [label for label in class_means[a] if label in class_means[b]]
        by_class = [float((class_means[a][label] - class_means[b][label]).norm()) for label in in_both]
        per_class = sum(by_class) / len(by_class) if by_class else None
        distances.append({"domains": [a, b], "plain": float((means[a] - means[b]).norm()), "per_class": per_class})

    maps = []
    for without in dict.fromkeys([None, subject.test_domain]):
        shown = [places for domain, places in on_map.items() if domain != without]
        if shown:
            places = np.concatenate(shown)
            points = project(embeddings[places], projection).astype(float).round(4)
            maps.append({"without": without, "rows": rows[places].tolist(), "points": points.tolist()})
    return {"projection": projection, "distances": distances, "maps": maps}


# ---- Sparse autoencoder (SAE) ---------------------------------------------------------------------------------------

SAE_EXPANSION = 4  # features for each dimension of the embedding
SAE_SHARD = 65_536  # embeddings in memory at a time
SAE_STEPS = 1000  # the fewest that the default number of epochs gives
LEAST_EXPLAINED = 0.5  # of the variance; an SAE that explains less has failed
TOP_PER_IMAGE = 20
TOP_KS = (5, 10, 15, 20)


class SparseAutoencoder(nn.Module):
    """Rewrites an embedding as a sum of a few features. Each feature is a unit-length column of the decoder."""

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


def training_sets(subject: Subject) -> dict[Manifest, np.ndarray]:
    """Return the rows that the SAE is trained on: every domain's training images, and the run's base set."""
    data = subject.data
    sets: dict[Manifest, np.ndarray] = {data: subject.training_rows()}
    for name in splits.base_names(subject.run.config):
        base = Manifest(data.work, name, data.data_root)
        if base.info["digest"] != subject.run.config["data"][name]:
            raise UserError(f"{base.folder} is not the base set that {subject.run.folder} was trained on")
        sets[base] = np.arange(len(base))
    return sets


def training_embeddings(subject: Subject) -> list[Path]:
    """Embed the SAE's training images into fp16 shards on disk, and return the shards' paths.

    Each shard is a random sample of all the images, so training has to shuffle only within a shard.
    """
    sets = training_sets(subject)
    count = sum(map(len, sets.values()))
    folder = subject.folder / f"embeddings-{count}-{subject.precision}-{working_version(subject, training_embeddings)}"
    order = np.random.default_rng(SEED).permutation(count)  # the images are numbered through all the sets

    paths = []
    for shard, numbers in enumerate(cli.progress(chunks(order, SAE_SHARD), "embedding shards")):
        path = folder / f"{shard:05}.npy"
        paths.append(path)
        if path.exists():
            continue
        parts = []
        for manifest, rows in sets.items():
            places = np.sort(numbers[(numbers >= 0) & (numbers < len(rows))])
            if len(places):
                parts.append(subject.embeddings(rows[places], manifest).half())
            numbers = numbers - len(rows)
        with files.atomic(path) as file:
            np.save(file, torch.cat(parts).numpy())
    delete_superseded(folder, "embeddings-*")
    return paths


def sae_settings(shards: list[Path], flags: argparse.Namespace) -> Json:
    """Choose the settings that the flags leave open, from the number of embeddings, their width and their spread."""
    count = sum(len(np.load(path, mmap_mode="r")) for path in shards)
    sample = np.load(shards[0], mmap_mode="r")[:4096].astype(np.float32)
    width = sample.shape[1]
    spread = math.sqrt(sample.var(axis=0).sum())  # an embedding's typical distance from the mean

    batch_size = flags.sae_batch or min(2048, max(128, count // 100))
    epochs = max(10, math.ceil(SAE_STEPS / math.ceil(count / batch_size)))
    lr = 3e-3 * math.sqrt(64 / width)
    # The error is a mean over the dimensions, so a feature fires only where it exceeds l1 * width / 2.
    l1 = float(f"{0.064 * spread / width:.2g}")
    return {
        "images": count,
        "epochs": flags.epochs or epochs,
        "batch_size": batch_size,
        "lr": lr if flags.lr is None else flags.lr,
        "l1": l1 if flags.l1 is None else flags.l1,
    }


@torch.enable_grad()
def sae_step(sae: SparseAutoencoder, optimizer: torch.optim.Optimizer, x: Tensor, l1: float) -> None:
    features = sae.encode(x)
    loss = F.mse_loss(sae.decode(features), x) + l1 * features.sum(1).mean()
    optimizer.zero_grad()
    loss.backward()

    # The decoder's columns keep unit length, so the part of the gradient that would stretch them is removed.
    columns = sae.decoder.data
    gradient = sae.decoder.grad
    assert gradient is not None
    gradient -= (gradient * columns).sum(0) * columns
    optimizer.step()
    columns /= columns.square().sum(0).sqrt()


def train_sae(shards: list[Path], settings: Json, path: Path, device: torch.device) -> SparseAutoencoder:
    """Train an SAE on the shards. Training continues from `path` if that was saved with the same settings."""
    dimensions = np.load(shards[0], mmap_mode="r").shape[1]
    sae = SparseAutoencoder(dimensions, SAE_EXPANSION * dimensions, torch.Generator().manual_seed(SEED)).to(device)
    optimizer = torch.optim.Adam(sae.parameters(), settings["lr"], fused=True)

    epochs_done = 0
    saved = weight_files.load_tensors(path) if path.exists() else {}
    if saved.get("settings") == settings:
        epochs_done = saved["epochs"]
        sae.load_state_dict(saved["weights"])
        optimizer.load_state_dict(saved["optimizer"])

    saved_at = time.monotonic()
    for epoch in cli.progress(range(epochs_done, settings["epochs"]), "autoencoder", unit=" epochs"):
        rng = np.random.default_rng([SEED, epoch])
        for shard in rng.permutation(len(shards)):
            embeddings = torch.from_numpy(np.load(shards[shard])).to(device)
            order = torch.from_numpy(rng.permutation(len(embeddings))).to(device)
            for batch in order.split(settings["batch_size"]):
                sae_step(sae, optimizer, embeddings[batch].float(), settings["l1"])

        if epoch + 1 == settings["epochs"] or time.monotonic() - saved_at > 60:
            state = {"format": files.FORMAT, "settings": settings, "epochs": epoch + 1}
            weight_files.save_tensors(path, state | {"weights": sae.state_dict(), "optimizer": optimizer.state_dict()})
            saved_at = time.monotonic()
    return sae.requires_grad_(False)


def sae_health(sae: SparseAutoencoder, embeddings: Tensor) -> Json:
    """Measure how well and how sparsely the SAE rebuilds these embeddings, and say why if it has failed."""
    error = 0.0
    times_fired = torch.zeros(len(sae.encoder), dtype=torch.long)
    for batch in embeddings.split(4096):
        x = batch.to(sae.encoder.device)
        features = finite(sae.encode(x))
        error += float((sae.decode(features) - x).square().sum())
        times_fired += (features > 0).sum(0).cpu()
    variance = float(embeddings.var(0, correction=0).sum()) * len(embeddings)
    explained = 1 - error / variance if variance else None
    active = int(times_fired.sum()) / len(embeddings)
    alive = int((times_fired > 0).sum())

    failure = None
    if explained is None:
        failure = "all the test images have the same embedding, so there is nothing to explain"
    elif active < 1 or alive < max(TOP_KS):
        failure = (
            f"the autoencoder is dead: {alive} of its {len(times_fired)} features ever fire, and {active:.1f} fire "
            "on an average image. Lower --l1 or --lr"
        )
    elif explained < LEAST_EXPLAINED:
        failure = (
            f"the autoencoder explains only {max(0, explained):.0%} of the embeddings' variance, and at least "
            f"{LEAST_EXPLAINED:.0%} is needed. Raise --epochs or --lr, or lower --l1"
        )
    dead_share = 1 - alive / len(times_fired)
    return {"explained_variance": explained, "active_per_image": active, "dead_share": dead_share, "failure": failure}


def feature_counts(activations: Tensor) -> Tensor:
    """Count how often each feature of [images, features] is among an image's strongest: the paper's Algorithm 1."""
    values, features = activations.sort(dim=1, descending=True, stable=True)
    fires = values[:, :TOP_PER_IMAGE] > 0
    return torch.bincount(features[:, :TOP_PER_IMAGE][fires], minlength=activations.shape[1])


def top_features(counts: Tensor) -> list[int]:
    """List the most counted features first. Ties go to the lower index, and a feature never counted is left out."""
    values, features = counts.sort(descending=True, stable=True)
    return features[values > 0][: max(TOP_KS)].tolist()


def ranking_overlap(top_a: list[int], top_b: list[int]) -> float:
    """Return the share of the top k features that two rankings have in common, averaged over TOP_KS."""
    return sum(len(set(top_a[:k]).intersection(top_b[:k])) / k for k in TOP_KS) / len(TOP_KS)


def feature_overlap(counts_a: Tensor, counts_b: Tensor) -> float:
    """Return the feature sharing of one class in two domains. This is the paper's Algorithm 2."""
    return ranking_overlap(top_features(counts_a), top_features(counts_b))


def vocabulary(subject: Subject, path: Path | None) -> list[str]:
    """List the words that features may be named after: a file's lines, or else the words that the model knows."""
    if path:
        words = [line.strip() for _, line in tables.read_lines(path) if line.strip()]
        if not words:
            raise UserError(f"{path} is empty: list one word or phrase on each line")
        return words

    run = subject.run
    has_pretrained_weights = run.is_from_elsewhere or (run.init and not run.init.startswith("timm/"))
    if has_pretrained_weights and run.model_name not in common.MODEL_CONFIGS:  # ours know only the captions
        tokens = open_clip.SimpleTokenizer().encoder  # a whole word ends in </w>
        return [token.removesuffix("</w>") for token in tokens if re.fullmatch(r"[a-z]{3,}</w>", token)]

    counts: collections.Counter[str] = collections.Counter()
    for manifest, rows in training_sets(subject).items():
        for row in evenly(rows, 100_000):
            counts.update(re.findall(r"[^\W\d_]{3,}", manifest[row]["caption"].lower()))
    return [word for word, _ in counts.most_common(5000)]


def name_features(subject: Subject, sae: SparseAutoencoder, words: list[str]) -> list[str]:
    """Name each feature after the word whose text embedding is closest to it."""
    tokenize = common.tokenizer(subject.run.model_name)
    batches = cli.progress(chunks(words, 512), "naming features")
    embeddings = torch.cat([common.encode_text(subject.model, tokenize(batch)) for batch in batches])
    return [words[i] for i in (embeddings @ sae.decoder).argmax(0).tolist()]


def feature_examples(subject: Subject, sae: SparseAutoencoder, cells: Cells, top: dict[Cell, list[int]]) -> list[Json]:
    """For a few held-out classes, pick features that two domains share or do not share, with their top images."""
    data = subject.data
    rows, embeddings = test_embeddings(subject)
    domains, labels = example_classes(subject, cells)

    def top_images(feature: int) -> dict[str, list[int]]:
        offset = sae.encoder_bias[feature] - sae.bias @ sae.encoder[feature]
        strength = (embeddings @ sae.encoder[feature].cpu() + offset.cpu()).numpy()
        order = np.argsort(-strength, kind="stable")
        active = rows[order[strength[order] > 0]]
        return {domain: active[data.domain[active] == data.domains.index(domain)][:4].tolist() for domain in domains}

    examples = []
    for label in [label for label in labels if data.held_out[label]][:3]:
        top_a, top_b = (top[Cell(domain, label)] for domain in domains)
        kinds = {
            "shared": [feature for feature in top_a if feature in top_b],
            f"{domains[0]} only": [feature for feature in top_a if feature not in top_b],
            f"{domains[1]} only": [feature for feature in top_b if feature not in top_a],
        }
        for kind, features in kinds.items():
            for feature in features[:2]:
                example = {"class": data.classes[label], "kind": kind, "feature": feature}
                examples.append(example | {"rows": top_images(feature)})
    return examples


@analysis("sae", flags=["classes", "epochs", "sae_batch", "lr", "l1", "vocabulary", "all_images"], needs_text=True)
def analyze_sae(subject: Subject, flags: argparse.Namespace) -> Json:
    """Shows whether two domains use the same features of a sparse autoencoder for a class."""
    data = subject.data
    words = vocabulary(subject, flags.vocabulary)
    shards = training_embeddings(subject)
    settings = sae_settings(shards, flags)
    cli.say(f"autoencoder: {', '.join(f'{name} {value:g}' for name, value in settings.items())}")
    settings |= {"precision": subject.precision, "version": working_version(subject, training_embeddings, train_sae)}
    sae = train_sae(shards, settings, subject.folder / "sae.pt", subject.device)

    rows, embeddings = test_embeddings(subject)
    result = {"settings": settings, "names": name_features(subject, sae, words)} | sae_health(sae, embeddings)
    if result["failure"]:
        cli.warn(f"{subject.run.folder.name} gets no score of feature sharing, because {result['failure']}")
        return result | {"pairs": [], "examples": []}

    cells = test_cells(data, chosen_labels(data, flags.classes))
    top = {}
    for cell, cell_rows in cells.items():
        activations = sae.encode(embeddings[np.searchsorted(rows, cell_rows)].to(subject.device))
        top[cell] = top_features(feature_counts(activations).cpu())

    measure = class_by_class(lambda a, b: {"sharing": ranking_overlap(top[a], top[b])})
    pairs = compare(measure, cells, data, (*KINDS, "cyclic_floor"))
    return result | {"pairs": pairs, "examples": feature_examples(subject, sae, cells, top)}


# ---- Centred kernel alignment (CKA) ---------------------------------------------------------------------------------

KERNELS = ("linear", "rbf")
FEWEST_CKA_CLASSES = 6  # with fewer, even photos against pure noise can score near 1
IMAGES_IN_MEMORY = 2048  # whose activations are held at a time


class Undefined(ValueError):
    """These inputs do not have the score that was asked for."""


def gram_matrix(x: Tensor) -> Tensor:
    """Return the inner products of the centred rows of [classes, channels], in float64."""
    centred = x.double() - x.double().mean(0)
    return centred @ centred.T


def unit_kernels(grams: Tensor, kernel: str) -> Tensor:
    """Turn Gram matrices, [layers, n, n], into U-centred kernel matrices of unit length (Song et al. 2012).

    The inner product of two of them is their unbiased CKA. A layer in which the classes do not differ gets NaN.
    """
    n = grams.shape[1]
    if kernel == "rbf":
        lengths = grams.diagonal(dim1=1, dim2=2)
        distances = lengths[:, :, None] + lengths[:, None] - 2 * grams  # squared
        is_apart = distances > 1e-12 * distances.amax((1, 2), keepdim=True)
        medians = distances.where(is_apart, torch.nan).flatten(1).nanmedian(1).values
        grams = torch.exp(-distances / (2 * medians[:, None, None]))
    elif kernel != "linear":
        raise ValueError(f"kernel is 'linear' or 'rbf', not {kernel!r}")

    off_diagonal = 1 - torch.eye(n, dtype=grams.dtype, device=grams.device)
    grams = grams * off_diagonal
    means = grams.sum(1, keepdim=True) / (n - 2)
    centred = (grams - means - means.mT + means.sum(2, keepdim=True) / (n - 1)) * off_diagonal
    lengths = torch.linalg.matrix_norm(centred, keepdim=True)
    classes_differ = lengths > 1e-10 * torch.linalg.matrix_norm(grams, keepdim=True)
    return (centred / lengths).where(classes_differ, torch.nan)


def cka(x: Tensor, y: Tensor, kernel: str) -> float:
    """Return the unbiased CKA of [classes, channels of x] and [classes, channels of y]. It can be below zero."""
    if len(x) < 4:
        raise Undefined(f"the unbiased estimate needs at least four classes, and there are {len(x)}")
    kernel_x, kernel_y = unit_kernels(torch.stack([gram_matrix(x), gram_matrix(y)]), kernel)
    score = float((kernel_x * kernel_y).sum())
    if math.isnan(score):
        raise Undefined("CKA is undefined where the classes do not differ")
    return score


def cell_means(subject: OpenModel, cells: Cells) -> dict[str, Tensor]:
    """Return each layer's mean activations in each cell, as [cells, channels] in the order of `cells`."""
    rows = np.concatenate([cell_rows for cell, cell_rows in cells.items() if not cell.half])
    sums: dict[str, Tensor] = {}
    for batch in chunks(rows, IMAGES_IN_MEMORY):
        # Only the running sums are kept, so memory does not grow with the number of images.
        in_batch = np.zeros(len(subject.data), bool)
        in_batch[batch] = True
        touched = {i: cell_rows for i, cell_rows in enumerate(cells.values()) if in_batch[cell_rows].any()}
        is_member = np.stack([(batch[:, None] == cell_rows).any(axis=1) for cell_rows in touched.values()])
        members = torch.from_numpy(is_member).double()  # [touched cells, images]
        for name, activations in subject.mean_activations(batch).items():
            if name not in sums:
                sums[name] = torch.zeros(len(cells), activations.shape[1], dtype=torch.float64)
            sums[name][list(touched)] += members @ activations.double()
    sizes = torch.tensor([len(cell_rows) for cell_rows in cells.values()])
    return {name: total.div_(sizes[:, None]) for name, total in sums.items()}


def compare_by_cka(subject: OpenModel, cells: Cells, kinds: Sequence[str]) -> tuple[list[Json], list[str]]:
    """Compare the domains by CKA at each layer. Also return the reasons for any scores that are undefined."""
    means = cell_means(subject, cells)
    place = {cell: i for i, cell in enumerate(cells)}
    keys = [f"{kernel}/{layer}" for kernel in KERNELS for layer in means]
    notes = set()

    @functools.lru_cache(8)  # a pair of domains uses each side several times
    def kernels_of(side: tuple[Cell, ...]) -> Tensor:
        places = torch.tensor([place[cell] for cell in side])
        grams = torch.stack([gram_matrix(activations[places]) for activations in means.values()])
        return torch.cat([unit_kernels(grams, kernel) for kernel in KERNELS])  # [keys, classes, classes]

    def measure(side_a: Sequence[Cell], side_b: Sequence[Cell]) -> Scores:
        if len(side_a) < FEWEST_CKA_CLASSES:
            if side_a:  # a group that --classes leaves out needs no note
                notes.add(
                    f"CKA needs at least {FEWEST_CKA_CLASSES} classes that both domains have, "
                    "because it is mostly noise with fewer"
                )
            return dict.fromkeys(keys)
        values = (kernels_of(tuple(side_a)) * kernels_of(tuple(side_b))).sum((1, 2)).tolist()
        if any(map(math.isnan, values)):
            notes.add("CKA is undefined where the classes do not differ")
        return {key: None if math.isnan(value) else value for key, value in zip(keys, values, strict=True)}

    pairs = compare(measure, cells, subject.data, kinds)
    return pairs, sorted(notes)


def untrained_model(subject: Subject) -> Any:
    """Build an untrained model of the same architecture, from the run's seed."""
    run = subject.run
    # Starting weights may have brought their own image tower and preprocessing.
    config = run.config.get("model_config") or outside.model_config(run.model_name)
    shape = {key: config[key] for key in ("embed_dim", "vision_cfg")}
    torch.manual_seed(run.config["args"]["seed"])
    model = common.create_model(run.model_name, load_weights=False, **shape)
    model.visual.preprocess_cfg = subject.model.visual.preprocess_cfg
    return model.eval()


def untrained_pairs(subject: Subject, cells: Cells) -> list[Json]:
    """Compare the domains in an untrained tower. Runs with the same architecture, seed and fold share the result."""
    data = subject.data
    whole_cells = {cell: rows for cell, rows in cells.items() if not cell.half}
    model = untrained_model(subject)
    tower = [
        repr(model.visual),
        model.visual.preprocess_cfg,
        [weight.sum().item() for weight in model.visual.parameters()],
    ]
    name = f"untrained-{files.digest([tower, subject.precision, data.info['digest'], data.fold, list(whole_cells)])}"
    path = data.work / "cache" / "cka" / f"{name}-{current.code_digest(untrained_pairs)}.json"

    with files.lock(path.with_name(f".{name}.lock"), wait=True):
        if not path.exists():
            untrained = dataclasses.replace(subject, model=model.to(subject.device), remembered=None)
            pairs, _ = compare_by_cka(untrained, whole_cells, ["score"])
            files.write_json(path, {"pairs": pairs}, indent=None)
        delete_superseded(path, f"{name}-*.json")
        return list(files.read_json(path)["pairs"])


@analysis("cka", flags=["classes"], needs_layers=True)
def analyze_cka(subject: Subject, flags: argparse.Namespace) -> Json:
    """Shows whether two domains arrange the classes in the same way, at each layer."""
    cells = test_cells(subject.data, chosen_labels(subject.data, flags.classes))
    pairs, notes = compare_by_cka(subject, cells, KINDS)
    for note in notes:
        cli.warn(f"some scores are undefined: {note}")
    untrained = untrained_pairs(subject, cells)
    return {"layers": subject.layers, "pairs": pairs, "untrained_pairs": untrained, "notes": notes}


# ---- Circuits: the channels that decide a class, and the edges between them -----------------------------------------

KEPT_ONE_IN = 10  # a circuit keeps this share of each layer's channels
EDGES_PER_NODE = 3
WL_ROUNDS = (1, 2, 3)
RANDOM_CIRCUITS = 3  # that the kept channels are compared with
FAITHFULNESS_KINDS = ("whole", "kept", "random", "empty")

Graph = tuple[Sequence[str], Sequence[Sequence[str]]]  # nodes and edges


def frozen(visual: nn.Module, dtype: torch.dtype) -> nn.Module:
    """Return the tower in eval mode, in `dtype` and with no weight gradients. It is copied if that would change it."""
    is_training = any(module.training for module in visual.modules())
    if is_training or any(weight.requires_grad or weight.dtype != dtype for weight in visual.parameters()):
        return copy.deepcopy(visual).to(dtype).eval().requires_grad_(False)
    return visual


def path_to_zero(a: Tensor, steps: int, batch_size: int, start: int = 0) -> Iterator[tuple[Tensor, Tensor]]:
    """Scale each image's activations by 1 - j / steps, for each j from `start`.

    Yields batches: the numbers of their images, and the scaled activations.
    """
    images = len(a)
    for numbers in chunks(torch.arange(start * images, steps * images, device=a.device), batch_size):
        j = numbers // images
        which = numbers % images
        scale = (steps - j).to(a.dtype) / steps
        yield which, a[which] * scale.view(-1, *[1] * (a.ndim - 1))


@torch.no_grad()
def node_effects(
    visual: nn.Module, images: Tensor, class_embedding: Tensor, steps: int = 10, batch_size: int = 16, fp64: bool = True
) -> dict[str, Tensor]:
    """Return each layer's [channels]: the integrated gradients of the class score, as the layer goes to zero.

    The class score is the cosine of the image's embedding with `class_embedding`. In fp32, rounding decides whether a
    ReLU very near zero is open. That can move an effect by 0.1 % of the largest effect in its layer.
    """
    dtype = torch.float64 if fp64 else images.dtype
    chain = layers(frozen(visual, dtype))
    totals: dict[str, Any] = dict.fromkeys(chain, 0)
    for a in images.to(dtype).split(batch_size):
        for depth, (name, layer) in enumerate(chain.items()):
            a = layer(a)  # [images, channels, positions...]
            rest = list(chain.values())[depth + 1 :]
            for which, x in path_to_zero(a, steps, batch_size):
                with torch.enable_grad():
                    embeddings = F.normalize(through(rest, x.requires_grad_()), dim=-1)
                    (gradient,) = torch.autograd.grad((embeddings @ class_embedding.to(dtype)).sum(), x)
                # The path runs from a to zero, so each gradient is multiplied by -a.
                totals[name] -= by_channel(a[which] * gradient).sum((0, 2))
    return {name: (total / (steps * len(images))).to(images.dtype) for name, total in totals.items()}


def kept_channels(effects: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return each layer's channels with the largest absolute effects, the largest first."""
    kept = {}
    for name, effect in effects.items():
        count = math.ceil(len(effect) / KEPT_ONE_IN)
        order = effect.abs().argsort(descending=True, stable=True)
        kept[name] = order[:count].clone()  # torch.save would write the whole tensor behind a view
    return kept


def slopes(layer: Layer, x: Tensor, a: Tensor, clean: Tensor, up: Tensor, down: Tensor) -> Tensor:
    """Return [down, up]: how fast each output channel moves away from `clean`, as each input channel is scaled.

    `x` is the layer's input, and `a` holds the channels `up` of its unscaled input. The distance is squared, averaged
    over positions and summed over images. Each output channel takes one backward pass, through this layer alone.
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
    """Compute `slopes` faster for a ResNet block, which is linear once it is known which ReLUs are open.

    Each upstream channel is pushed forward alone: the first convolution has one input, the last only the kept outputs.
    Shapes: n images, u upstream channels, m inside the block, d downstream; h and w shrink to h' and w' in its pool.
    """

    def weight(conv: Any, norm: Any) -> Any:
        """Return a convolution's weight times its BatchNorm's scale. A slope does not depend on biases."""
        return conv.weight * (norm.weight / (norm.running_var + norm.eps).sqrt()).view(-1, 1, 1, 1)

    # Mark the ReLUs that are open at x with 1, and the others with 0.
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
    open1 = open1.permute(0, 2, 3, 1)[:, None]  # [n, 1, h, w, m]
    open2 = open2.permute(0, 2, 3, 1)[:, None]
    pull = pull.permute(0, 2, 3, 1)[:, None]  # [n, 1, h', w', d]

    def each_map(operation: Layer, maps: Tensor) -> Tensor:
        """Apply an operation for images [m, h, w] to each of [n, u, h, w, m]."""
        result = operation(maps.flatten(0, 1).permute(0, 3, 1, 2))
        return result.permute(0, 2, 3, 1).unflatten(0, maps.shape[:2])

    # Only so many pairs of an image and a channel go through at once, so that they stay in the processor's cache.
    at_once = max(1, (2**26 if x.is_cuda else 2**20) // hidden[0].numel())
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
    """Return the effect of each kept channel on each kept channel of the next layer, as integrated gradients.

    The keys are "upstream->downstream". Each value is [downstream channels, upstream channels], in the order of `kept`.
    """
    chain = layers(frozen(visual, images.dtype))
    first_layer = next(iter(chain.values()))
    totals: dict[str, Tensor] = {}
    for batch in images.split(batch_size):
        a = first_layer(batch)
        for upstream, downstream in itertools.pairwise(chain):
            layer = chain[downstream]
            output = layer(a)
            if upstream in kept and downstream in kept:
                up = torch.as_tensor(kept[upstream], device=a.device)
                down = torch.as_tensor(kept[downstream], device=a.device)
                kept_inputs = a[:, up]
                clean = output[:, down]
                measure = bottleneck_slopes if isinstance(layer, Bottleneck) else slopes
                total = totals.setdefault(f"{upstream}->{downstream}", a.new_zeros(len(down), len(up)))
                for which, x in path_to_zero(a, steps, batch_size, start=1):  # at j = 0 there is no distance
                    total -= measure(layer, x, kept_inputs[which], clean[which], up, down)
            a = output
    # Both the distance and the integrated gradient are means over the images.
    return {key: total / (steps * len(images) ** 2) for key, total in totals.items()}


@torch.no_grad()
def faithfulness(
    visual: nn.Module, images: Tensor, class_embeddings: Tensor, kept: dict[str, Tensor], batch_size: int = 16
) -> Tensor:
    """Return the images' mean cosine with each class when one layer is cut down, as [layers, kinds, classes].

    The kinds are FAITHFULNESS_KINDS: the whole layer, only its kept channels, as many random channels, and none.
    """
    chain = layers(frozen(visual, images.dtype))
    sums = images.new_zeros(len(chain), len(FAITHFULNESS_KINDS), len(class_embeddings))

    def cosines(rest: Sequence[Layer], x: Tensor) -> Tensor:
        return (F.normalize(through(rest, x), dim=-1) @ class_embeddings.T).sum(0)

    def only(channels: Tensor, a: Tensor) -> Tensor:
        x = torch.zeros_like(a)
        x[:, channels] = a[:, channels]
        return x

    for a in images.split(batch_size):
        whole = cosines(list(chain.values()), a)
        generator = torch.Generator().manual_seed(SEED)  # so that every batch gets the same random channels
        for depth, (name, layer) in enumerate(chain.items()):
            a = layer(a)
            rest = list(chain.values())[depth + 1 :]
            random = torch.zeros_like(whole)
            for _ in range(RANDOM_CIRCUITS):
                channels = torch.randperm(a.shape[1], generator=generator)[: len(kept[name])]
                random += cosines(rest, only(channels, a)) / RANDOM_CIRCUITS
            empty = len(a) * cosines(rest, torch.zeros_like(a[:1]))  # it is the same for every image
            sums[depth] += torch.stack([whole, cosines(rest, only(kept[name], a)), random, empty])
    return sums / len(images)


def find_circuit(
    visual: nn.Module, node_tower: nn.Module, images: Tensor, class_embedding: Tensor, steps: int, batch_size: int
) -> Json:
    """Find one cell's circuit. `node_tower` is the tower again, in the precision that the node effects are to have."""
    fp64 = next(node_tower.parameters()).dtype == torch.float64
    effects = node_effects(node_tower, images, class_embedding, steps, batch_size, fp64)
    effects = {name: finite(effect).cpu() for name, effect in effects.items()}
    kept = kept_channels(effects)

    circuit: Json = {"format": files.FORMAT, "node_effects": effects, "kept": kept, "edges": {}, "edge_effects": {}}
    for key, effect in edge_effects(visual, images, kept, steps, batch_size).items():
        # Each downstream channel keeps the edges with the largest signed effects. They are stored as places in `kept`.
        values, places = finite(effect).cpu().sort(dim=1, descending=True, stable=True)
        circuit["edges"][key] = places[:, :EDGES_PER_NODE].clone()
        circuit["edge_effects"][key] = values[:, :EDGES_PER_NODE].clone()
    return circuit


class CircuitJob(NamedTuple):
    """Which circuits to find, and how exactly."""

    labels: list[int]
    images: int  # of each cell
    steps: int  # of the integrated gradients
    fp64: bool


def choose_circuit_job(subject: Subject, flags: argparse.Namespace) -> CircuitJob:
    """Fill in the flags that were not given: the paper's settings if they are affordable, and else a smaller job."""
    data = subject.data
    held_out = chosen_labels(data, "held-out")
    defaults = [
        (chosen_labels(data, "all"), 50, 10),  # the paper's
        (held_out, 50, 10),
        (held_out, 10, 10),
        (held_out, 4, 5),
        (held_out[:8], 2, 3),
        (held_out[:4], 2, 2),
    ]
    jobs = []
    for labels, images, steps in defaults:
        labels = chosen_labels(data, flags.classes) if flags.classes else labels
        jobs.append(CircuitJob(labels, flags.images or images, flags.steps or steps, flags.fp64))
    if jobs[0] == jobs[-1]:  # the flags leave nothing to choose
        return jobs[0]

    tower_operations = towers.operations_per_image(subject.model.visual)
    widths = [outputs.shape[1] for outputs in subject.mean_activations(np.arange(1)).values()]
    kept_per_layer = float(np.mean(widths)) / KEPT_ONE_IN

    def cost(job: CircuitJob) -> float:
        # An image's nodes cost about one pass through the tower for each layer and step, and its edges one pass for
        # each kept channel and step.
        passes = job.steps * len(widths) + (job.steps - 1) * kept_per_layer
        images = sum(map(len, test_cells(data, job.labels, job.images).values()))
        return images * passes * tower_operations

    job = next((job for job in jobs if cost(job) <= AFFORDABLE), jobs[-1])
    if job != jobs[0]:
        cli.note(
            f"to save time, the circuits cover {len(job.labels)} classes, with {job.images} images of each and "
            f"{job.steps} steps. The paper's settings are --classes all --images 50 --steps 10"
        )
    return job


def find_circuits(subject: Subject, job: CircuitJob, rank: int = 0, processes: int = 1) -> dict[Cell, Path]:
    """Find this process's share of the circuits that are not on disk yet. Return the paths of all the circuits."""
    data = subject.data
    visual = subject.model.visual
    cells = test_cells(data, job.labels, job.images)
    settings = f"{job.images}images-{job.steps}steps-{'fp64' if job.fp64 else 'fp32'}"
    folder = subject.folder / f"circuits-{settings}-{working_version(subject, find_circuits)}"
    paths = {}
    for cell in cells:
        # A domain goes by its number, because two domains' names may be the same once they are made fit for a file.
        part = f"half{cell.half}of{cell.size}" if cell.half else "all"
        paths[cell] = folder / f"{data.domains.index(cell.domain)}-{cell.label}-{part}.pt"
    missing = [cell for cell in list(cells)[rank::processes] if not paths[cell].exists()]
    if not missing:
        return paths

    class_embeddings = common.class_embeddings(subject.model, subject.run.model_name, data.classes)
    node_tower = frozen(visual, torch.float64 if job.fp64 else torch.float32)
    # Gradients need much memory, so a GPU gets the small batches of a CPU.
    batch_size = subject.batch_size or loading.inference_batch(torch.device("cpu"), visual.preprocess_cfg)
    batches = [cells[cell] for cell in missing]
    loaded = resized.load_images(data, batches, visual.preprocess_cfg, subject.workers, subject.device)
    for cell, images in zip(missing, loaded, strict=True):
        circuit = find_circuit(visual, node_tower, images, class_embeddings[cell.label], job.steps, batch_size)
        if not cell.half:
            cosines = finite(faithfulness(visual, images, class_embeddings, circuit["kept"], batch_size)).cpu()
            with_class = cosines[:, :, cell.label]  # [layers, kinds]
            with_others = (cosines.sum(2) - with_class) / max(1, len(data.classes) - 1)
            circuit["faithfulness"] = with_class[:, :3].clone()  # without `empty`, whose cosine alone misleads
            circuit["margin_faithfulness"] = with_class - with_others
        weight_files.save_tensors(paths[cell], circuit)
    return paths


def circuit_graph(circuit: Json) -> Graph:
    """Turn a stored circuit into a graph. A node is named layer/channel, and a layer's strongest node comes first."""
    nodes = {}
    for layer, channels in circuit["kept"].items():
        nodes[layer] = [f"{layer}/{channel}" for channel in channels.tolist()]
    edges = []
    for upstream, downstream in itertools.pairwise(nodes):
        sources = circuit["edges"][f"{upstream}->{downstream}"].tolist()  # [downstream channels, EDGES_PER_NODE]
        for target, places in zip(nodes[downstream], sources, strict=True):
            edges += [(nodes[upstream][place], target) for place in places]
    return list(itertools.chain(*nodes.values())), edges


def hashed(items: Iterable[Any]) -> np.ndarray:
    """Store a set as its hashes, so that thousands of circuits fit in memory. They are valid within one process."""
    return np.unique(np.fromiter(map(hash, items), np.int64))


def count_shared(a: np.ndarray, b: np.ndarray) -> int:
    return len(np.intersect1d(a, b, assume_unique=True))


def jaccard(a: np.ndarray, b: np.ndarray) -> float:
    """Return the size of two sets' intersection, divided by the size of their union."""
    in_both = count_shared(a, b)
    return in_both / max(1, len(a) + len(b) - in_both)


def wl_labels(graph: Graph, rounds: int) -> list[np.ndarray]:
    """Return the nodes' Weisfeiler-Lehman labels in rounds 0 to `rounds`.

    A node starts with its name. In each round, its label takes in the labels of its successors. Names are unique, so
    no label occurs twice in a round.
    """
    nodes, edges = graph
    successors: dict[str, list[str]] = {node: [] for node in nodes}
    for source, target in edges:
        successors[source].append(target)

    labels = {node: hash(node) for node in nodes}
    by_round = [hashed(labels.values())]
    for _ in range(rounds):
        labels = {node: hash((labels[node], *sorted(labels[after] for after in successors[node]))) for node in nodes}
        by_round.append(hashed(labels.values()))
    return by_round


def wl_cosine(a: list[np.ndarray], b: list[np.ndarray]) -> float:
    in_both = sum(map(count_shared, a, b))
    return in_both / max(1, math.sqrt(sum(map(len, a)) * sum(map(len, b))))


def wl_similarity(a: Graph, b: Graph, rounds: int) -> float:
    """Return the cosine-normalised Weisfeiler-Lehman subtree kernel of two graphs."""
    return wl_cosine(wl_labels(a, rounds), wl_labels(b, rounds))


class CircuitSummary(NamedTuple):
    """What is needed to compare a circuit with others."""

    nodes: dict[str, np.ndarray]  # by layer
    edges: np.ndarray
    wl: list[np.ndarray]  # by round


def circuit_similarity(a: CircuitSummary, b: CircuitSummary) -> Scores:
    scores: Scores = {}
    for layer in a.nodes:
        scores[f"nodes/{layer}"] = jaccard(a.nodes[layer], b.nodes[layer])
    scores["edges"] = jaccard(a.edges, b.edges)
    for rounds in WL_ROUNDS:
        scores[f"wl{rounds}"] = wl_cosine(a.wl[: rounds + 1], b.wl[: rounds + 1])
    return scores


def mean_faithfulness(by_domain: dict[str, list[Tensor]]) -> Json:
    """Average each domain's tensors of [layers, kinds] over its classes, and name the kinds."""
    means = {}
    for domain, by_class in by_domain.items():
        by_kind = torch.stack(by_class).mean(0).T.tolist()
        means[domain] = dict(zip(FAITHFULNESS_KINDS, by_kind, strict=False))
    return means


@analysis("circuits", flags=["classes", "images", "steps", "fp64"], needs_layers=True, needs_text=True)
def analyze_circuits(subject: Subject, flags: argparse.Namespace) -> Json:
    """Shows whether the same channels, and the same edges between them, decide a class in two domains."""
    data = subject.data
    job = choose_circuit_job(subject, flags)
    cells = test_cells(data, job.labels, job.images)
    paths = find_circuits(subject, job)
    delete_superseded(next(iter(paths.values())).parent, "circuits-*")

    summaries = {}
    cosines = collections.defaultdict(list)
    margins = collections.defaultdict(list)
    for cell, path in cli.progress(paths.items(), "reading circuits"):
        circuit = weight_files.load_tensors(path)
        graph = circuit_graph(circuit)
        nodes = {layer: channels.numpy() for layer, channels in circuit["kept"].items()}
        summaries[cell] = CircuitSummary(nodes, hashed(graph[1]), wl_labels(graph, max(WL_ROUNDS)))
        if not cell.half:
            cosines[cell.domain].append(circuit["faithfulness"])
            margins[cell.domain].append(circuit["margin_faithfulness"])

    example = None
    domains, labels = example_classes(subject, cells)
    if labels:
        graphs = {
            domain: circuit_graph(weight_files.load_tensors(paths[Cell(domain, labels[0])])) for domain in domains
        }
        example = {"class": data.classes[labels[0]], "graphs": graphs}

    measure = class_by_class(lambda a, b: circuit_similarity(summaries[a], summaries[b]))
    return {
        "classes": [data.classes[label] for label in job.labels],
        "settings": {"images": job.images, "steps": job.steps, "fp64": job.fp64},
        "layers": subject.layers,
        "pairs": compare(measure, cells, data),
        "faithfulness": mean_faithfulness(cosines),
        "margin_faithfulness": mean_faithfulness(margins),
        "example": example,
    }


# ---- Probes ---------------------------------------------------------------------------------------------------------

PROBE_IMAGES = 20_000  # the most that a probe is fitted on
PROBE_SHRINKAGE = 0.01


def clean_training_rows(data: DomainManifest) -> np.ndarray:
    """Return the rows of the training images, without those that are copies of a withheld image."""
    return np.setdiff1d(np.flatnonzero(data.train), np.array(splits.copies_in(data, data)["rows"], int))


def fit_probe(x: Tensor, labels: Tensor, shrinkage: float = PROBE_SHRINKAGE) -> Callable[[Tensor], Tensor]:
    """Fit a linear classifier to [images, channels], and return the function that predicts labels.

    This is linear discriminant analysis in which all classes are equally likely. It has an exact solution, so no
    learning rate or stopping rule can favour one layer over another.
    """
    x = x.double()
    classes, which, counts = labels.unique(return_inverse=True, return_counts=True)
    means = x.new_zeros(len(classes), x.shape[1]).index_add_(0, which, x) / counts[:, None]
    residuals = x - means[which]
    covariance = residuals.T @ residuals / len(x)

    # Shrinking towards the diagonal keeps the fit stable with few images. The constant is for channels that never vary.
    variances = covariance.diag() + 1e-9 * covariance.diag().mean() + 1e-30
    covariance = (1 - shrinkage) * covariance + shrinkage * variances.diag()
    weights = torch.linalg.solve(covariance, means.T)  # [channels, classes]
    biases = -(means.T * weights).sum(0) / 2
    return lambda new: classes[(new.double() @ weights + biases).argmax(1)]


@analysis("probes", flags=["all_images"], needs_layers=True)
def analyze_probes(subject: Subject, flags: argparse.Namespace) -> Json:
    """Shows how well a linear classifier at each layer, fitted on the other domains, does on the test domain."""
    data = subject.data
    train_rows = np.intersect1d(clean_training_rows(data), subject.training_rows())
    if subject.test_domain:
        train_rows = np.setdiff1d(train_rows, data.rows(subject.test_domain, train=True))
    train_rows = evenly(train_rows, PROBE_IMAGES)
    train_activations = subject.mean_activations(train_rows)

    # Nobody knows what a model from elsewhere was trained on, so none of its classes counts as held out.
    group = "all" if subject.run.is_from_elsewhere else "held_out"
    numbers = []
    for domain in subject.tested_domains:
        rows = subject.scored_rows(domain)
        if group == "held_out":
            rows = rows[data.held_out[data.label[rows]]]
        if not len(rows):
            cli.note(f"{domain} gets no probe, because it has no image to test one on")
            continue
        is_other = data.domain[train_rows] != data.domains.index(domain)
        labels = torch.from_numpy(data.label[train_rows[is_other]]).long()
        for layer, activations in subject.mean_activations(rows).items():
            probe = fit_probe(train_activations[layer][is_other], labels)
            top1 = accuracy.balanced_top1(probe(activations).numpy(), data.label[rows])
            numbers.append(number("top1", top1 or 0.0, domain, group, layer))
    return {"layers": subject.layers, "numbers": numbers}


# ---- Intervention ---------------------------------------------------------------------------------------------------

OFFSET_IMAGES = 2000  # about this many images give a domain's offset, and each cell gives at least one
FEWEST_EDITED_LAYERS = 4
EDITED_SAMPLE = 400  # about this many test images score each edit of a large model from elsewhere


def domain_offsets(subject: Subject, domain: str) -> dict[str, Tensor] | None:
    """Return each layer's [channels]: the domain's mean activation minus the mean of the other domains.

    Only training images of seen classes are used, and none of those is ever scored. The difference is taken class by
    class, so a different mix of classes does not pass for an offset. None if there is no class to take it on.
    """
    data = subject.data
    seen_labels = np.flatnonzero(~data.held_out).tolist()
    per_cell = max(1, OFFSET_IMAGES // max(1, len(seen_labels) * len(data.domains)))
    cells: Cells = {}
    train_rows = clean_training_rows(data)
    for source in data.domains:
        source_rows = np.intersect1d(train_rows, data.rows(source, train=True))
        for label in seen_labels:
            rows = source_rows[data.label[source_rows] == label][:per_cell]
            if len(rows):
                cells[Cell(source, label)] = rows

    place = {cell: i for i, cell in enumerate(cells)}
    differences = []  # for each class, the weight of each cell
    for label in seen_labels:
        others = [place[cell] for cell in cells if cell.label == label and cell.domain != domain]
        if others and Cell(domain, label) in cells:
            weights = torch.zeros(len(cells), dtype=torch.float64)
            weights[place[Cell(domain, label)]] = 1
            weights[others] = -1 / len(others)
            differences.append(weights)
    if not differences:
        return None
    weights = torch.stack(differences).mean(0)
    return {layer: (weights @ means).float() for layer, means in cell_means(subject, cells).items()}


def subtracting(vector: Tensor) -> Layer:
    """Make an edit that subtracts [channels] at every position of a layer's output."""
    return lambda x: x - vector.view(-1, *[1] * (x.ndim - 2))


def edited_layers(subject: Subject, asked: str | None) -> list[str]:
    """Read the flag --layers. The default is every layer, or a few evenly spaced ones if that is not affordable."""
    names = subject.layers
    if asked:
        return names if asked == "all" else naming.resolve_all(asked, names, "layer")
    images = sum(len(subject.scored_rows(domain)) for domain in subject.tested_domains)
    layer_cost = 2 * images * towers.operations_per_image(subject.model.visual)  # the edit and its control
    count = max(FEWEST_EDITED_LAYERS, int(AFFORDABLE / max(1, layer_cost)))
    if count >= len(names):
        return names
    chosen = [names[(i + 1) * len(names) // count - 1] for i in range(count)]
    cli.note(f"to save time, only {', '.join(chosen)} are edited. For every layer, pass --layers all")
    return chosen


@analysis("intervention", flags=["layers", "all_images"], needs_layers=True)
def analyze_intervention(subject: Subject, flags: argparse.Namespace) -> Json:
    """Shows the scores when the test domain's mean offset, or a random vector as long, is subtracted from one layer."""
    names = edited_layers(subject, flags.layers)
    numbers = []
    for domain in subject.tested_domains:
        offsets = domain_offsets(subject, domain)
        if offsets is None or not len(subject.scored_rows(domain)):
            cli.note(f"{domain} is not edited: that needs test images, and training images of the seen classes")
            continue

        edits = {}
        for layer in names:
            offset = offsets[layer]
            noise = random_for(subject.run.config["args"]["seed"], domain, layer).normal(size=len(offset))
            control = F.normalize(torch.from_numpy(noise).float(), dim=0) * offset.norm()
            edits[layer, "edited"] = Edit(layer, subtracting(offset.to(subject.device)))
            edits[layer, "control"] = Edit(layer, subtracting(control.to(subject.device)))
        rows = subject.sample(subject.scored_rows(domain), EDITED_SAMPLE)
        before, *after = subject.score_each(domain, [None, *edits.values()], rows)
        results = {(layer, "before"): before for layer in names} | dict(zip(edits, after, strict=True))

        for (layer, kind), scored in results.items():
            values = {(kind, "held_out"): scored.held_out, (kind, "seen"): scored.seen}
            values[f"ausuc_{kind}", "all"] = scored.ausuc
            if subject.run.is_from_elsewhere:  # none of its classes counts as held out
                values = {(kind, "all"): scored.all_classes}
            for (metric, group), value in values.items():
                if value is not None:
                    numbers.append(number(metric, value, domain, group, layer))
    return {"layers": names, "numbers": numbers}


# ---- Whether an analysis is up to date ------------------------------------------------------------------------------


def flags_of(name: str, args: argparse.Namespace) -> argparse.Namespace:
    """Pick an analysis's own flags out of the command line."""
    return argparse.Namespace(**{flag: getattr(args, flag) for flag in ANALYSES[name].flags})


def made_from(name: str, run: Run, args: argparse.Namespace) -> Json:
    """Describe all that an analysis depends on. Runs can be pooled only if `code` and `flags` are equal."""
    flags = {}
    for flag, value in vars(flags_of(name, args)).items():
        flags[flag] = weight_files.fingerprint_weights(str(value)) if isinstance(value, Path) else value
    roots = (open_subject, ANALYSES[name].compute)
    objective_class: Any = type(common.objective_of(run))
    return {
        "weights": run.weights_digest(),
        "precision": args.precision,
        "test_domain": args.test_domain,
        "flags": flags,
        "code": current.code_digest(*roots, common.Clip),
        "objective_code": current.code_digest(*roots, objective_class),
    }


def applies_to(analysis: str, settings: Json) -> bool:
    """Say whether a run with these training settings can have this analysis. The runner asks this."""
    if ANALYSES[analysis].needs_layers:
        timm_name = outside.model_config(settings["model"]).get("vision_cfg", {}).get("timm_model_name")
        if settings["init"].startswith("timm/") or (timm_name and not timm_name.startswith("conv_tiny")):
            return False
    return not ANALYSES[analysis].needs_text or "tokens" in common.find_objective(settings["objective"]).targets


def is_done(args: argparse.Namespace) -> bool:
    """Say whether this command would change nothing for its one run. The runner asks this."""
    run = Run.open(Path(args.runs[0]))
    for name in analysis_names(args.analysis):
        if not current.is_current(run.folder / "analysis" / f"{name}.json", made_from(name, run, args)):
            return False
    return True


# ---- The command ----------------------------------------------------------------------------------------------------


def analysis_names(text: str) -> list[str]:
    return list(ANALYSES) if text == "all" else naming.resolve_all(text, list(ANALYSES), "analysis")


def open_subject(run: Run, device: torch.device, args: argparse.Namespace) -> Subject:
    data = Domains(args.work, args.data_root, run.fold)
    test_domain = naming.resolve(args.test_domain, data.domains, "domain") if args.test_domain else run.test_domain
    model = common.load_model(run, device)
    may_take_samples = run.is_from_elsewhere and not args.all_images
    return Subject(
        run=run,
        model=model,
        objective=common.objective_of(run),
        data=data,
        device=device,
        precision=args.precision,
        batch_size=args.batch_size,
        workers=args.workers,
        test_domain=test_domain,
        takes_samples=may_take_samples and towers.operations_per_image(model.visual) > LARGE_TOWER,
    )


def obstacle(name: str, subject: Subject) -> str | None:
    """Say why this model cannot have this analysis, or return None if it can."""
    if ANALYSES[name].needs_text and "tokens" not in subject.objective.targets:
        return f"{name} needs a text tower, and a supervised run has none"
    if ANALYSES[name].needs_layers and not towers.has_layers(subject.model.visual):
        return f"{name} works on open_clip's ResNet and ViT towers and on Conv-tiny; embeddings and sae work on any"
    if name == "circuits" and subject.precision != "fp32":
        return "circuits rank small gradients, so they need --precision fp32"
    return None


def possible_analyses(subject: Subject, args: argparse.Namespace) -> list[str]:
    """List the analyses to run, and refuse what cannot work before any of them starts."""
    names = []
    for name in analysis_names(args.analysis):
        reason = obstacle(name, subject)
        if reason is None:
            names.append(name)
        elif args.analysis == "all":
            cli.note(f"skipped: {reason}")
        else:
            raise UserError(reason)

    data = subject.data
    if not np.isin(data.label[~data.train], chosen_labels(data, args.classes)).any():
        raise UserError("no domain has a test image of these classes: choose other --classes")
    if "embeddings" in names and args.projection == "umap":
        cli.require_package("umap", "umap-learn, or pass --projection pca")
    if "sae" in names and args.vocabulary:
        vocabulary(subject, args.vocabulary)
    if "intervention" in names and args.layers:
        edited_layers(subject, args.layers)
    return names


def run_analysis(name: str, subject: Subject, args: argparse.Namespace) -> None:
    """Compute one analysis, and write its JSON file. Under torchrun, the processes share the search for circuits."""
    compute = ANALYSES[name].compute
    flags = flags_of(name, args)
    with contextlib.ExitStack() as held:
        with parallel.together():
            if parallel.rank() == 0:
                held.enter_context(files.lock(subject.folder / f".{name}.lock"))
        if parallel.world_size() > 1:
            with parallel.together():
                find_circuits(subject, choose_circuit_job(subject, flags), parallel.rank(), parallel.world_size())
        if parallel.rank() > 0:
            return

        labels = chosen_labels(subject.data, getattr(flags, "classes", None))
        description = {
            "about": " ".join((inspect.getdoc(compute) or "").split("\n\n")[0].split()),
            "test_domain": subject.test_domain,
            "classes": [subject.data.classes[label] for label in labels],
            "precision": subject.precision,
            "made_from": made_from(name, subject.run, args),
        }
        path = subject.folder / f"{name}.json"
        files.write_json(path, description | compute(subject, flags), indent=None)
        cli.say(f"wrote {path}")


def parse_args(argv: list[str] | None = None) -> argparse.Namespace:
    parser = cli.new_parser(__doc__, usage="%(prog)s ANALYSIS RUN [flags]")
    parser.add_argument("analysis", metavar="ANALYSIS", help=f"all, or some of {','.join(ANALYSES)}")
    parser.add_argument("runs", nargs="*", metavar="RUN", help="a run's folder, or its name under WORK/runs")
    parser.add_argument("--test-domain", help="the domain to probe, edit and show (default: the run's test domain)")
    parser.add_argument("--all-images", action="store_true", help="take no samples for a large model from elsewhere")
    inference.add_inference_args(parser)

    group = parser.add_argument_group("embeddings")
    group.add_argument("--projection", choices=["pca", "umap"], help="of the map (default: umap if it is installed)")

    group = parser.add_argument_group("sae, cka and circuits")
    group.add_argument("--classes", metavar="all|held-out|A,B", help="the classes to compare (default: all)")

    group = parser.add_argument_group("sae", "The defaults follow the number of images and the embedding's width.")
    group.add_argument("--epochs", type=COUNT, help="the paper has 200")
    group.add_argument("--sae-batch", type=COUNT, help="embeddings in a step; the paper has 2048")
    group.add_argument("--lr", type=POSITIVE, help="the learning rate; the paper has 1e-4")
    group.add_argument("--l1", type=POSITIVE, help="the weight of the sparsity penalty; the paper has 1e-4")
    group.add_argument("--vocabulary", type=Path, metavar="FILE", help="words to name features after, one on each line")

    group = parser.add_argument_group("circuits", "A large model gets fewer classes, images and steps by default.")
    group.add_argument("--images", type=COUNT, help="of each class in each domain; the paper has 50")
    group.add_argument("--steps", type=cli.number(int, 2), help="of the integrated gradients; the paper has 10")
    group.add_argument("--fp64", action="store_true", help="compute node effects in float64: slower, but more exact")

    group = parser.add_argument_group("intervention")
    group.add_argument(
        "--layers", metavar="all|A,B", help="the layers to edit (default: all, or four of a large model)"
    )
    return parser.parse_intermixed_args(argv)


@torch.no_grad()
def main() -> None:
    args = parse_args()
    device = common.launch(distributed=analysis_names(args.analysis) == ["circuits"], asked=args.device)
    with parallel.together():
        run, *others = inference.open_runs(args.runs, args)
        if others:
            raise UserError("analyse one run at a time")
        subject = open_subject(run, device, args)
        names = possible_analyses(subject, args)

    if subject.takes_samples and any("all_images" in ANALYSES[name].flags for name in names):
        cli.note("to save time, sae, probes and intervention use samples of the images, unless you pass --all-images")
    if len(names) > 1 and len(subject.data) <= MOST_REMEMBERED and towers.has_layers(subject.model.visual):
        subject.remembered = {}
    for name in names:
        run_analysis(name, subject, args)


if __name__ == "__main__":
    common.run(main)

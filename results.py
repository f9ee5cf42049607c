"""From a study's scores to its conclusions: intervals, verdicts, and the paper's claims.

    import pandas, results
    table = pandas.DataFrame(results.rows("work/demo"))    # every number, as in report/results.csv
    study = results.Study("work/demo")
    study.difference_between("leave-out", "CG low", ["sketch"]).estimate
    results.findings(study)                                # the paper's claims, with their verdicts

This file imports neither torch nor matplotlib. docs/conclusions.md explains the rules and the methods, and
bench/calibration.py measures how often they go wrong. clipstudy/plans.py reads the plan and the runs.
"""

import collections
import dataclasses
import itertools
import json
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from clipstudy import cli, current, plans, result_rows, splits, upgrade
from clipstudy.cli import UserError
from clipstudy.estimates import Estimate, Unreplicated
from clipstudy.files import Json
from clipstudy.naming import CG_HIGH, CG_LOW, LEAVE_OUT, NATURAL_ONLY
from clipstudy.plans import SETUPS
from clipstudy.scored_run import ScoredRun

REPLICATES = 3  # the fewest that can give a verdict
TAIL = 0.025  # the chance of a false verdict, in each direction
MOST_COPIED = 0.01  # the largest share of the scored images that a run may have trained on

# What can be measured on a test domain. A function of a run and a test domain is a measure too: see RunMeasure.
HELD_OUT = "held-out"  # balanced top-1 on the held-out classes
SEEN = "seen"  # balanced top-1 on the seen classes
AREA = "area"  # the area under the curve between those two
RECOGNITION = "among held-out"  # balanced top-1 when the model chooses among the held-out classes only
CKA = "CKA"  # linear CKA with the other domains, on the held-out classes, in the middle third of the layers
MEASURES = (HELD_OUT, SEEN, AREA, RECOGNITION)
GROUPS = {"held_out": "held-out", "seen": "seen", "all": "all"}  # the groups of classes: stored name -> shown name

DIVERSITY = "1. Domain diversity is essential."
PARTIAL = "2. Seeing part of the test domain can be worse than seeing none."
OVERLAP = "3. The gap narrows when the test domain's training classes overlap less with the classes queried."
SHARING_BETWEEN_SETUPS = "4a. The setups that generalize better share more features between domains."
SHARING_BETWEEN_DOMAINS = "4b. The domain that the model fails on shares the least with the others inside the network."

# Pairs of setups. A claim says that the first setup of each pair scores higher.
CLAIMED = {DIVERSITY: [(LEAVE_OUT, NATURAL_ONLY), (CG_HIGH, CG_LOW)], PARTIAL: [(LEAVE_OUT, CG_LOW)]}
CONTRASTS = [*CLAIMED[DIVERSITY], *CLAIMED[PARTIAL], (LEAVE_OUT, CG_HIGH)]
DIRECTIONS = {"supported": "higher", "contradicted": "lower"}  # the verdicts on a difference that nobody claimed

# The keys of config.json that record what the training code did. clipstudy/current.py explains them.
BEHAVIOURS = {"behaviour": "how the code trains", "sample_behaviour": "how the code prepares images and captions"}

ACCURACY_POINTS = "points of balanced top-1 accuracy on the held-out classes"


# ---- Statistics -----------------------------------------------------------------------------------------------------

Sample = tuple[np.ndarray, np.ndarray]  # one test set: values [seeds, images], and labels [images]


def student_t(replicates: float, tail: float = TAIL) -> float:
    """Return the quantile of Student's t for this many replicates. With infinitely many, it is the normal quantile."""
    return float(special.stdtrit(replicates - 1, 1 - tail))


def class_balanced(values: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Average values [seeds, images] within each class, and then over the classes. The result is [seeds]."""
    _, class_of_image, class_sizes = np.unique(labels, return_inverse=True, return_counts=True)
    return np.asarray(values @ (1 / class_sizes[class_of_image]) / len(class_sizes))


def by_replicate(samples: Sequence[Sample], folds: Sequence[int] = ()) -> np.ndarray:
    """Return each replicate's class-balanced mean over the test sets. `folds` gives each test set's fold.

    With three folds or more, a replicate is a fold, averaged over its seeds. Otherwise a replicate is a seed.
    """
    scores = [class_balanced(values, labels) for values, labels in samples]  # each [seeds]
    if len(set(folds)) < REPLICATES:
        return np.asarray(np.mean(scores, axis=0))
    means = np.array([by_seed.mean() for by_seed in scores])  # [test sets]
    return np.array([means[np.equal(folds, fold)].mean() for fold in sorted(set(folds))])


def half_width(replicates: np.ndarray, tail: float = TAIL, count: int = 0) -> float:
    """Return half the width of Student's interval for the mean of these replicates.

    With `count`, it is the half width for that many replicates, if they varied as much as these do.
    """
    count = count or len(replicates)
    if count < 2:
        return 0.0
    return student_t(count, tail) * float(replicates.std(ddof=1)) / math.sqrt(count)


def paired_image_variance(sample: Sample, classes: int) -> float:
    """Estimate how a test set's class-balanced difference would vary if each class's images were drawn again.

    Each class gains two imaginary images, one in favour of each side (Bonett and Price 2012). So a handful of images
    that all agree do not give certainty. If fewer than `classes` classes have images, the rest could go either way.
    """
    values, labels = sample
    _, class_of_image, class_sizes = np.unique(labels, return_inverse=True, return_counts=True)
    per_image = values.mean(axis=0)  # [images]
    mean = np.bincount(class_of_image, per_image) / (class_sizes + 2)  # [classes]
    mean_square = (np.bincount(class_of_image, per_image**2) + 2) / (class_sizes + 2)
    variances = (mean_square - mean**2) / class_sizes
    empty_classes = max(0, classes - len(class_sizes))
    return float((variances.sum() + empty_classes) / len(class_sizes) ** 2)


def difference(
    samples: Sequence[Sample], folds: Sequence[int] = (), classes: int = 0, tail: float = TAIL, repeats: int = 1
) -> Estimate:
    """Estimate a difference in balanced accuracy, in points. Each value is one side's hit minus the other side's.

    `folds` gives each sample's fold. `classes` is the number of classes that each sample should have. `repeats` is the
    number of samples that one image may be in.
    """
    replicates = by_replicate(samples, folds)
    mean = float(replicates.mean())
    if len(replicates) < REPLICATES:
        return Unreplicated(100 * mean, -100.0, 100.0)
    width = half_width(replicates, tail)

    # Folds share no held-out image, so their spread already includes the noise of the images, unless they all tie.
    # Otherwise that noise is added, with its own quantile (Banerjee 1961): three seeds that agree are not many seeds.
    spread_includes_images = len(set(folds)) >= REPLICATES and repeats == 1 and width >= 1e-9
    if not spread_includes_images:
        variances = [paired_image_variance(sample, classes) for sample in samples]
        image_variance = repeats * sum(variances) / len(samples) ** 2
        width = math.hypot(width, student_t(math.inf, tail) * math.sqrt(image_variance))
    return Estimate(100 * mean, 100 * max(-1.0, mean - width), 100 * min(1.0, mean + width))


def effective_images(labels: np.ndarray) -> float:
    """Return the number of equally weighted images whose mean is as noisy as this class-balanced mean (Kish)."""
    _, class_sizes = np.unique(labels, return_counts=True)
    return float(len(class_sizes) ** 2 / (1 / class_sizes).sum())


def proportion(samples: Sequence[Sample], folds: Sequence[int] = (), shared: bool = False) -> Estimate:
    """Estimate a balanced accuracy, in percent, from hits. `shared` says that the samples have the same images.

    The interval is Wilson's, for the number of images that would vary as much as these images and runs do together.
    With one replicate, it covers the noise of the test images only.
    """
    replicates = by_replicate(samples, folds)
    p = min(1.0, float(replicates.mean()))
    z = student_t(math.inf)

    # Each kind of noise is written as 1 / n, where n is the number of images that would be as noisy.
    from_images = 1 / min(effective_images(labels) for _, labels in samples)
    if not shared:
        from_images /= len(samples)
    from_runs = 0.0
    if 1e-9 < p < 1 - 1e-9:
        from_runs = (half_width(replicates) / z) ** 2 / (p * (1 - p))
    spread_includes_images = len(set(folds)) >= REPLICATES and not shared  # as in `difference`
    n = 1 / (max(from_images, from_runs) if spread_includes_images else from_images + from_runs)

    centre = (p + z**2 / (2 * n)) / (1 + z**2 / n)
    width = z * math.sqrt(p * (1 - p) / n + z**2 / (4 * n**2)) / (1 + z**2 / n)
    low = max(0.0, min(p, centre - width))
    high = min(1.0, max(p, centre + width))
    return Estimate(100 * p, 100 * low, 100 * high)


def student(
    replicates: np.ndarray, tail: float = TAIL, lowest: float = -math.inf, highest: float = math.inf
) -> Estimate:
    """Estimate the mean of these replicates, with Student's interval cut to the values that are possible."""
    mean = float(replicates.mean())
    if len(replicates) < REPLICATES:
        return Unreplicated(mean, lowest, highest)
    width = half_width(replicates, tail)
    return Estimate(mean, max(lowest, mean - width), min(highest, mean + width))


def verdict(estimate: Estimate | None) -> str:
    """Judge a difference by its interval alone. The verdict of a Score also applies the objections further down."""
    if estimate and estimate.low > 0:
        return "supported"
    if estimate and estimate.high < 0:
        return "contradicted"
    return "undecided"


def what_would_decide(estimate: Estimate, replicates: np.ndarray, tail: float) -> str:
    """Say what a new study would need in order to decide a difference of this size.

    It must be a new study, because adding runs to this one until a verdict appears gives false verdicts.
    """
    if not replicates.any():
        return "its sides tie in every replicate"
    width = max(estimate.high - estimate.value, estimate.value - estimate.low)
    from_images = math.sqrt(max(0, width**2 - half_width(replicates, tail) ** 2))
    for count in range(len(replicates) + 1, 200):
        if math.hypot(from_images, half_width(replicates, tail, count)) < abs(estimate.value):
            need = f"a new study would need about {count} replicates for an even chance of deciding such an effect"
            return f"its interval includes zero ({need})"
    return "its interval includes zero (so small an effect needs more test images or classes, not only more replicates)"


def mean_of(values: Sequence[float | None]) -> float | None:
    """Return the mean of these values, or None if there are none or if one of them is None."""
    if not values or None in values:
        return None
    return float(np.mean(np.array(values, float)))


# ---- Replicates -----------------------------------------------------------------------------------------------------


class Key(NamedTuple):
    """What pairs a run of one setup with a run of another."""

    domain: str
    fold: int
    seed: int


@dataclasses.dataclass(frozen=True)
class Missing:
    """Stands in for a planned run that cannot be used. It is false in an `if`."""

    name: str
    why: str

    def __bool__(self) -> bool:
        return False


Side = dict[Key, Any]  # one side of a comparison: the planned runs of a recipe and a mixture, as ScoredRun or Missing
Cells = Collection[tuple[str, int, int]]  # each is a test domain, a fold and a label


def as_list(domains: Collection[str]) -> list[str]:
    """Accept one domain's name in place of a list. Otherwise "art" would be found in "clipart"."""
    return [domains] if isinstance(domains, str) else list(domains)


def on(side: Side, domains: Collection[str]) -> Side:
    """Keep the runs of these test domains."""
    wanted = as_list(domains)
    return {key: run for key, run in side.items() if key.domain in wanted}


def with_seeds(side: Side, seeds: Collection[int]) -> Side:
    """Keep the runs with these seeds, and number the seeds from 0 within each test domain and fold.

    The result can be paired with the same setup under other seeds. A verdict on that contrast is a false verdict.
    """
    counts: collections.Counter[tuple[str, int]] = collections.Counter()
    renumbered = {}
    for key in sorted(side):
        if key.seed in seeds:
            renumbered[key._replace(seed=counts[key.domain, key.fold])] = side[key]
            counts[key.domain, key.fold] += 1
    return renumbered


class Design(list[Key]):
    """The test domains, folds and seeds that an estimate rests on."""

    def each(self, field: str) -> list[Any]:
        """Return the distinct values of "domain", "fold" or "seed"."""
        return sorted({getattr(key, field) for key in self})

    @property
    def over_folds(self) -> bool:
        """Whether a replicate is a fold. Otherwise it is a seed."""
        return len(self.each("fold")) >= REPLICATES

    @property
    def replicates(self) -> int:
        return len(self.each("fold" if self.over_folds else "seed"))

    @property
    def test_sets(self) -> list[tuple[str, int]]:
        """Each distinct pair of a test domain and a fold."""
        return sorted({(key.domain, key.fold) for key in self})

    @property
    def folds(self) -> list[int]:
        """The fold of each test set."""
        return [fold for _, fold in self.test_sets]

    def __str__(self) -> str:
        kind = "fold" if self.over_folds else "seed"
        return f"{self.replicates} {kind}s" if self.replicates > 1 else "one seed"


def slices(design: Design, field: str) -> Iterator[Design]:
    """Yield the part of a design that all its domains (or all its folds) have. Then yield each of them alone."""
    values = design.each(field)
    common_part = Design()
    for key in design:
        if all(key._replace(**{field: value}) in design for value in values):
            common_part.append(key)
    yield common_part
    for value in values:
        yield Design(key for key in design if getattr(key, field) == value)


def balanced(keys: Design) -> Design:
    """Choose as many of these keys as can be averaged: every test domain must have the same folds and seeds.

    Where a replicate is a seed, every fold must have the same seeds too. A domain or a fold that has fewer runs is left
    out, if keeping it would leave the others with too few replicates.
    """
    choices: list[Design] = []
    for design in slices(keys, "domain"):
        choices += [design] if design.over_folds else slices(design, "fold")
    best = max(choices, key=lambda design: min(design.replicates, REPLICATES))

    chosen = set()
    for domain in keys.each("domain"):
        needed = [key._replace(domain=domain) for key in best]
        if all(key in keys for key in needed):
            chosen.update(needed)
    return Design(sorted(chosen))


class Score(NamedTuple):
    """The mean of a measure, or a difference between means."""

    estimate: Estimate
    replicates: list[float]
    design: Design
    verdict: str = "undecided"  # only a difference gets another one
    reason: str = ""  # why a difference is undecided, or which planned runs a mean leaves out


# ---- Measures -------------------------------------------------------------------------------------------------------

RunFunction = Callable[[ScoredRun, str], float | None]  # (run, test domain) -> a number, or None if it is undefined


class ImageMeasure(NamedTuple):
    """A balanced accuracy. Each image is a hit or a miss, so two runs can be compared image by image."""

    group: str  # the classes whose images are scored: HELD_OUT or SEEN
    prediction: str  # a key of ScoredRun.predictions


class RunMeasure(NamedTuple):
    """A measure that gives one number for a run and a test domain.

    If the function reads an analysis, name it. Then a run is left out, and named, if that analysis is missing, has
    failed, or was made with other code or flags than those of the other runs.
    """

    function: RunFunction
    analysis: str | None = None

    def __call__(self, run: ScoredRun, test_domain: str) -> float | None:
        return self.function(run, test_domain)


Measure = str | ImageMeasure | RunMeasure | RunFunction


def scaled(value: float | None, scale: float = 100) -> float | None:
    return None if value is None else scale * value


def area(run: ScoredRun, test_domain: str) -> float | None:
    """Return the area under the seen/held-out curve, in percent."""
    return scaled(run.scores["domains"][test_domain].get("ausuc"))


def among_queries(quarters: int) -> ImageMeasure:
    """Measure held-out accuracy when the model chooses among the held-out classes and half of the seen classes.

    That many `quarters` of those seen classes come from half B, and the rest come from half A.
    """
    return ImageMeasure(HELD_OUT, f"among_queries_{quarters}")


def mean_similarity(pairs: Iterable[Json], layers: Sequence[str], metric: str, kind: str = "score") -> float | None:
    """Average a similarity over those of these pairs of domains for which it is defined.

    A metric that every layer has, such as "linear", is averaged over the middle third of the layers. "linear/head"
    names one layer.
    """
    third = len(layers) // 3
    middle_layers = layers[third : len(layers) - third]
    values = []
    for pair in pairs:
        scores = pair.get(kind) or {}
        if all(value is None for value in scores.values()):  # the two domains have too few classes in common
            continue
        if metric in scores:
            values.append(scores[metric])
        else:
            values += [scores[f"{metric}/{layer}"] for layer in middle_layers]
    return mean_of(values)


def pairs_of(analysis: Json, domain: str | None, group: str, pairs: str = "with", key: str = "pairs") -> list[Json]:
    """Select an analysis's pairs of domains "with" or "without" a domain. If `domain` is None, all pairs are kept."""
    if pairs not in ("with", "without"):
        raise UserError(f"pairs must be 'with' or 'without', not {pairs!r}")
    selected = [pair for pair in analysis.get(key) or () if pair["group"] == group]
    if domain is None:
        return selected
    return [pair for pair in selected if (domain in pair["domains"]) == (pairs == "with")]


def similarity(analysis: Json, domain: str | None, metric: str, group: str, kind: str = "score") -> float | None:
    """Return a domain's mean similarity to each other domain. If `domain` is None, return the mean of all pairs."""
    return mean_similarity(pairs_of(analysis, domain, group), analysis.get("layers", ()), metric, kind)


def cka(
    layer: str | None = None, group: str = "all", kernel: str = "linear", pairs: str = "with", untrained: bool = False
) -> RunMeasure:
    """Measure CKA times 100, in one layer or by default in the middle third of the layers.

    It is the mean over the `pairs` of domains "with" or "without" the test domain. `untrained` measures the same tower
    before training. The measure is undefined if the analysis left out some classes of the `group`.
    """
    metric = f"{kernel}/{layer}" if layer else kernel

    def measure(run: ScoredRun, test_domain: str) -> float | None:
        analysis = run.analyses["cka"]
        if not run.covers("cka", group) or (layer and layer not in analysis["layers"]):
            return None
        selected = pairs_of(analysis, test_domain, group, pairs, "untrained_pairs" if untrained else "pairs")
        return scaled(mean_similarity(selected, analysis["layers"], metric))

    return RunMeasure(measure, "cka")


def node_similarity(layer: str | None = None, pairs: str = "with") -> RunMeasure:
    """Measure how many channels two domains' circuits share (Jaccard, times 100), over the classes analysed.

    `layer` and `pairs` are as in `cka`.
    """
    metric = f"nodes/{layer}" if layer else "nodes"

    def measure(run: ScoredRun, test_domain: str) -> float | None:
        analysis = run.analyses["circuits"]
        if layer and layer not in analysis["layers"]:
            return None
        return scaled(mean_similarity(pairs_of(analysis, test_domain, "all", pairs), analysis["layers"], metric))

    return RunMeasure(measure, "circuits")


def feature_sharing(run: ScoredRun, test_domain: str) -> float | None:
    """Return the percentage of top SAE features that the test domain shares with other domains, above the floor.

    The floor is what different classes share. Without it, a model that uses the same features for everything would win.
    """
    if not run.covers("sae", "held_out"):
        return None
    above_floor = []
    for pair in pairs_of(run.analyses["sae"], test_domain, "held_out"):
        floor = (pair.get("cyclic_floor") or {}).get("sharing")
        if floor is not None:  # a floor needs two classes that both domains have
            above_floor.append(pair["score"]["sharing"] - floor)
    return scaled(mean_of(above_floor))


FEATURE_SHARING = RunMeasure(feature_sharing, "sae")


def stored_number(
    analysis: str, metric: str, group: str | None = "held_out", detail: str | None = None, scale: float = 100
) -> RunMeasure:
    """Measure an entry of an analysis's "numbers", times `scale`. An entry without a domain serves every domain."""

    def measure(run: ScoredRun, test_domain: str) -> float | None:
        by_domain = {}
        for entry in run.analyses[analysis].get("numbers", ()):
            if (entry["metric"], entry.get("group"), entry.get("detail")) == (metric, group, detail):
                by_domain[entry.get("domain")] = entry["value"]
        return scaled(by_domain.get(test_domain, by_domain.get(None)), scale)

    return RunMeasure(measure, analysis)


def layers_of(side: Side, analysis: str) -> list[str]:
    """List the layers that an analysis of these runs covers, in order."""
    for run in side.values():
        if run and analysis in run.analyses:
            stored = run.analyses[analysis]
            details = [entry["detail"] for entry in stored.get("numbers", ()) if entry.get("detail")]
            return list(stored.get("layers") or dict.fromkeys(details))
    return []


NAMED_MEASURES: dict[str, ImageMeasure | RunMeasure] = {
    HELD_OUT: ImageMeasure(HELD_OUT, "top1"),
    SEEN: ImageMeasure(SEEN, "top1"),
    AREA: RunMeasure(area),
    RECOGNITION: ImageMeasure(HELD_OUT, "among_held_out"),
    CKA: cka(group="held_out"),
}


def resolved(measure: Measure) -> ImageMeasure | RunMeasure:
    """Turn a measure's name, or a plain function, into one of the two kinds of measure."""
    if isinstance(measure, ImageMeasure | RunMeasure):
        return measure
    if callable(measure):
        return RunMeasure(measure)
    if measure not in NAMED_MEASURES:
        raise UserError(f"unknown measure {measure!r}; choose from: {', '.join(NAMED_MEASURES)}")
    return NAMED_MEASURES[measure]


# ---- The runs that a measure can use --------------------------------------------------------------------------------


class Term:
    """One part of a weighted sum, such as minus one times CG low's held-out accuracy.

    Its `side` holds a Missing in place of each run that the measure cannot use.
    """

    def __init__(self, weight: float, side: Side, measure: Measure) -> None:
        self.weight = weight
        self.measure = resolved(measure)
        self.analysis = self.measure.analysis if isinstance(self.measure, RunMeasure) else None
        self.side = dict(side)
        self.numbers: dict[Key, float | None] = {}  # a user's function may be slow, so it is called once for each run
        self.leave_out(self.why_unusable)

        # Numbers that were computed in different ways must never be averaged. The commonest way is kept.
        by_method = collections.defaultdict(list)
        for run in self.runs:
            by_method[json.dumps(self.method(run), sort_keys=True)].append(run)
        if len(by_method) > 1:
            kept = max(by_method.values(), key=len)
            self.leave_out(lambda run: "" if run in kept else f"{self.other_method} than {kept[0].name}")

    @property
    def runs(self) -> list[ScoredRun]:
        """The distinct runs that can be used."""
        return list(dict.fromkeys(run for run in self.side.values() if run))

    def leave_out(self, why: Callable[[ScoredRun], str]) -> None:
        """Replace each run for which `why` gives a reason."""
        for key, run in self.side.items():
            reason = why(run) if run else ""
            if reason:
                self.side[key] = Missing(run.name, reason)

    def why_unusable(self, run: ScoredRun) -> str:
        """Say why the measure cannot use a run. The text is empty if it can."""
        if not self.analysis and not run.scores:
            return "not scored"
        if self.analysis and self.analysis not in run.analyses:
            return f"no {self.analysis} analysis"
        if self.analysis and run.analyses[self.analysis].get("failure"):
            return f"the {self.analysis} analysis failed: {run.analyses[self.analysis]['failure'].rstrip('.')}"
        if isinstance(self.measure, ImageMeasure) and self.measure.prediction not in run.predictions:
            return "not scored with the overlap experiment's queries"
        return ""

    def method(self, run: ScoredRun) -> Json:
        """Return what decides how this measure's number was computed for a run: the code, and its flags or prompts."""
        if self.analysis:
            made_from = run.analyses[self.analysis].get("made_from", {})
            method = {name: made_from.get(name) for name in ("code", "flags", "precision")}
        else:
            made_from = run.scores.get("made_from", {})
            method = {name: made_from.get(name) for name in ("code", "prompts")}
        # Each objective has code of its own, which can only be compared between two runs of that objective.
        method[f"code of {run.args['objective']}"] = made_from.get("objective_code")
        return method

    @property
    def other_method(self) -> str:
        """The words for a run whose `method` differs."""
        if self.analysis:
            return f"analysed ({self.analysis}) with different code or flags"
        return "scored with different code or prompts"

    def number(self, key: Key) -> float | None:
        """Return the value of a RunMeasure for one of the runs."""
        assert isinstance(self.measure, RunMeasure)
        if key not in self.numbers:
            value = self.measure(self.side[key], key.domain)
            if value is not None and not math.isfinite(value):
                raise UserError(f"the measure gave {value} for {self.side[key].name}: return None if it is undefined")
            self.numbers[key] = value
        return self.numbers[key]

    def is_defined(self, key: Key) -> bool:
        """Whether there is a run for this key, and the measure has a value for that run."""
        run = self.side.get(key)
        if not run:
            return False
        if isinstance(self.measure, RunMeasure):
            return self.number(key) is not None
        if self.measure == NAMED_MEASURES[RECOGNITION] and len(run.held_out) < 2:  # there is nothing to choose from
            return False
        group = "seen" if self.measure.group == SEEN else "held_out"
        return run.scores["domains"][key.domain].get(group) is not None

    def on(self, domains: Collection[str]) -> "Term":
        """Keep the runs of these test domains."""
        return Term(self.weight, on(self.side, domains), self.measure)

    def level(self, design: Design) -> "Term":
        """Keep the runs of this design, and drop a minus sign. This gives one side of a difference on its own."""
        side = {key: run for key, run in self.side.items() if key in design}
        return Term(abs(self.weight), side, self.measure)


def terms_of(plus: Sequence[Side], minus: Sequence[Side], measure: Measure) -> list[Term]:
    """Write the sum of some sides minus the sum of others as terms."""
    return [Term(1, side, measure) for side in plus] + [Term(-1, side, measure) for side in minus]


def design_of(terms: Sequence[Term]) -> Design:
    """Return the test domains, folds and seeds for which all these terms have a value, and which can be averaged."""
    keys = [key for key in terms[0].side if all(term.is_defined(key) for term in terms)]
    return balanced(Design(keys))


def missing_runs(terms: Sequence[Term]) -> list[Missing]:
    """List the runs that are missing for a key that all these terms have in their plan."""
    missing = []
    for key in terms[0].side:
        if all(key in term.side for term in terms):
            missing += [term.side[key] for term in terms if not term.side[key]]
    return missing


def describe_missing(missing: Iterable[Missing]) -> str:
    """Name missing runs, grouped by the cause. The text is empty if there are none."""
    names_by_cause = collections.defaultdict(list)
    for run in missing:
        names_by_cause[run.why].append(run.name)
    if not names_by_cause:
        return ""
    groups = [f"{cli.listed(names)} ({cause})" for cause, names in names_by_cause.items()]
    return f"planned runs are missing or cannot be used: {'; '.join(groups)}"


def scored_whole(sides: Iterable[Side]) -> bool:
    """Whether all these runs were also scored on the training images of the withheld cells."""
    for side in sides:
        for key, run in side.items():
            if run and "held_out_whole" not in run.scores.get("domains", {}).get(key.domain, {}):
                return False
    return True


def trained_alike(terms: Sequence[Term], design: Design) -> bool:
    """Whether all these runs trained on their test domain, or none did. Only then can their areas be compared."""
    trained_on_it = {key.domain in term.side[key].mixture["domains"] for term in terms for key in design}
    return len(trained_on_it) == 1


# ---- A study --------------------------------------------------------------------------------------------------------


class Study(plans.WorkFolder):
    """A work folder's runs, with the means and differences that can be computed from them."""

    def __init__(self, work: str | Path) -> None:
        upgrade.upgrade(Path(work))
        super().__init__(Path(work))
        self.require_one_dataset()
        self.not_applicable = self.plan.not_applicable
        tested = {row.test_domain for row in self.plan.rows if self.can_be_scored(row)}
        self.tests = [domain for domain in self.domains if domain in tested]
        self.run_objections: dict[tuple[ScoredRun, str, bool], str] = {}  # many contrasts ask about the same run

    # Choosing runs

    def side(self, **wanted: Any) -> Side:
        """Return the runs of the plan's rows that have these values.

        The runs of a recipe are returned only if experiment="compare" asks for them, unless the recipe changes nothing.
        The same goes for an experiment's runs that differ from the study's only by a flag such as --precision.
        """
        side = {}
        for row in self.planned(**wanted):
            could_pass_for_another = row.experiment == "compare" or row.settings == self.plan.settings
            if row.is_variant and could_pass_for_another and "experiment" not in wanted:
                continue
            if self.can_be_scored(row):
                why = self.state(row)
                side[Key(row.test_domain, row.fold, row.seed)] = Missing(row.run, why) if why else self.runs[row.run]
        return side

    def setup(self, setup: str, domains: Collection[str] = (), **options: Any) -> Side:
        """Return a setup's runs under the study's own settings, for these test domains or for all of them."""
        side = self.side(setup=plans.setup_named(setup), options=options, settings=self.plan.settings)
        return on(side, domains or self.tests)

    # Means and differences

    def score(self, side: Side, measure: Measure = HELD_OUT, whole: bool | None = None) -> Score | None:
        """Return a measure's mean over these runs, or None if no run has a value.

        `whole` says whether the training images of the withheld cells are scored too. By default they are, if every run
        has them. Scores that are shown side by side must be given the same `whole`.
        """
        return self.mean([Term(1, side, measure)], whole)

    def contrast(
        self, plus: Sequence[Side], minus: Sequence[Side], measure: Measure = HELD_OUT, tail: float = TAIL
    ) -> Score | None:
        """Return the sum of some sides minus the sum of others, with a verdict. It is None if no runs can be paired.

        The runs are paired by fold, seed and test image, and the difference is averaged over the test domains.
        """
        return self.judge(terms_of(plus, minus, measure), tail)

    def difference_between(self, a: str, b: str, domains: Sequence[str] = (), measure: Measure = HELD_OUT) -> Score:
        """Return setup `a` minus setup `b`, on these test domains or on all of them."""
        unknown = [domain for domain in as_list(domains) if domain not in self.tests]
        if unknown:
            raise UserError(f"{cli.listed(unknown)} is not among the test domains: {', '.join(self.tests)}")
        terms = terms_of([self.setup(a, domains)], [self.setup(b, domains)], measure)
        score = self.judge(terms)
        if not score:
            cause = describe_missing(missing_runs(terms)) or "they have no runs in common that the measure can compare"
            raise UserError(f"cannot compare {a} with {b}, because {cause}")
        return score

    def difference_on(self, side: Side, first: Measure, second: Measure) -> Score | None:
        """Return one measure minus another on the same runs, such as accuracy after an edit minus accuracy before."""
        return self.judge([Term(1, side, first), Term(-1, side, second)])

    # The one mechanism behind those: a weighted sum of terms

    def samples(self, terms: Sequence[Term], design: Design, whole: bool, without: Cells = ()) -> list[Sample]:
        """Return the weighted sum of the terms on each test set, leaving out the cells in `without`.

        The values are hits [seeds, images]. For a RunMeasure they are [seeds, 1], as if there were one image.
        """
        measure = terms[0].measure
        samples = []
        for domain, fold in design.test_sets:
            keys = [key for key in design if (key.domain, key.fold) == (domain, fold)]
            if isinstance(measure, RunMeasure):
                values = [np.array([[term.number(key)] for key in keys], float) for term in terms]
                labels = np.zeros(1)
            else:
                # Only held-out cells are withheld, so the seen classes are always scored on the test split.
                rows = self.rows(domain, fold, measure.group, whole and measure.group == HELD_OUT)
                left_out = [cell[2] for cell in without if cell[:2] == (domain, fold)]
                rows = rows[~np.isin(self.label[rows], left_out)]
                values = [self.hits(term, keys, rows) for term in terms]
                labels = self.label[rows]
            weighted = [term.weight * part for term, part in zip(terms, values, strict=True)]
            samples.append((np.sum(weighted, axis=0), labels))
        return samples

    def hits(self, term: Term, keys: Sequence[Key], rows: np.ndarray) -> np.ndarray:
        """Return [seeds, images]: 1 where a run predicts the right class, and 0 elsewhere."""
        assert isinstance(term.measure, ImageMeasure)
        predicted = np.stack([term.side[key].predicted(rows, term.measure.prediction) for key in keys])
        return np.asarray(predicted == self.label[rows], float)

    def mean(self, terms: Sequence[Term], whole: bool | None = None) -> Score | None:
        """Estimate a weighted mean of terms. The weights must add up to one."""
        design = design_of(terms)
        if not design:
            return None
        if whole is None:
            whole = scored_whole(term.side for term in terms)
        samples = self.samples(terms, design, whole)
        replicates = replicates_of(samples, design, terms[0].measure)

        measure = terms[0].measure
        if isinstance(measure, ImageMeasure):
            estimate = proportion(samples, design.folds, shared=measure.group == SEEN)
        elif measure.function is area:
            estimate = student(replicates, TAIL, 0.0, 100.0)
        else:
            estimate = student(replicates)
        return Score(estimate, replicates.tolist(), design, reason=describe_missing(missing_runs(terms)))

    def judge(self, terms: Sequence[Term], tail: float = TAIL) -> Score | None:
        """Estimate a weighted difference of terms, and give it a verdict. The weights must add up to zero."""
        measure = terms[0].measure
        groups = {term.measure.group if isinstance(term.measure, ImageMeasure) else None for term in terms}
        if len(groups) > 1:
            raise UserError("these measures cannot be paired: use two functions, or two accuracies on the same images")
        design = design_of(terms)
        is_area = measure == NAMED_MEASURES[AREA]
        if not design or (is_area and not trained_alike(terms, design)):
            return None

        whole = scored_whole(term.side for term in terms)
        samples = self.samples(terms, design, whole)
        replicates = replicates_of(samples, design, measure)
        estimate = estimate_difference(samples, design, measure, tail, classes=int(self.held_out[0].sum()))

        reason = objection(self, terms, design)
        if not reason and verdict(estimate) == "undecided":
            reason = what_would_decide(estimate, replicates, tail)

        # A run that calls everything one class scores 100 % on that class, although it recognizes nothing. So the
        # verdict must also hold without that class.
        cells = () if reason else collapsed_cells(self, terms, design)
        if cells and isinstance(measure, RunMeasure):
            reason = f"{describe_collapse(self, cells)}, and this measure cannot leave that class out"
        elif cells:
            rest = self.samples(terms, design, whole, without=cells)
            enough_classes = all(len(set(labels)) >= 2 for _, labels in rest)
            if not enough_classes or verdict(estimate_difference(rest, design, measure, tail)) != verdict(estimate):
                reason = f"{describe_collapse(self, cells)}, and the result does not hold without that class's images"
        return Score(estimate, replicates.tolist(), design, "undecided" if reason else verdict(estimate), reason)


def replicates_of(samples: Sequence[Sample], design: Design, measure: ImageMeasure | RunMeasure) -> np.ndarray:
    """Return each replicate's value: in percent for an accuracy, and otherwise in the measure's own unit."""
    scale = 100 if isinstance(measure, ImageMeasure) else 1
    return scale * by_replicate(samples, design.folds)


def estimate_difference(
    samples: Sequence[Sample], design: Design, measure: ImageMeasure | RunMeasure, tail: float, classes: int = 0
) -> Estimate:
    """Give a difference the interval that suits its measure. `classes` is the number of held-out classes."""
    if isinstance(measure, RunMeasure):
        limit = 100.0 if measure.function is area else math.inf
        return student(replicates_of(samples, design, measure), tail, -limit, limit)
    if measure.group == SEEN:  # every fold scores nearly the same images
        return difference(samples, design.folds, tail=tail, repeats=len(design.each("fold")))
    return difference(samples, design.folds, classes, tail)


# ---- What stands in the way of a verdict ----------------------------------------------------------------------------


def objection(study: Study, terms: Sequence[Term], design: Design) -> str:
    """Give the first reason why a difference can have no verdict, whatever its numbers. It is empty if none applies."""
    missing = missing_runs(terms)
    if missing:
        return describe_missing(missing)
    if design.replicates < REPLICATES:
        return f"it needs {REPLICATES} replicates, because runs differ by chance alone: add SEEDS=0,1,2 or FOLDS=3"

    # The limit on copies is a share of the images that are scored. It is not known which images a function uses.
    measure = terms[0].measure
    is_accuracy = isinstance(measure, ImageMeasure) and measure.group == HELD_OUT
    only_whole = is_accuracy and scored_whole(term.side for term in terms)

    for key in design:
        runs = [term.side[key] for term in terms]
        sizes = sorted({run.data["rows"] for run in runs})
        if len(sizes) > 1 and all(run.args["base"] == "none" for run in runs):
            return (
                f"its sides trained on different amounts of data, {sizes[0]:,} rows against {sizes[-1]:,}. "
                "BUDGET=natural makes them equal, unless a mixture's option adds or drops rows"
            )
        for run in runs:
            question = (run, key.domain, only_whole)
            if question not in study.run_objections:
                study.run_objections[question] = not_learned(study, run) or leak(study, *question)
            if study.run_objections[question]:
                return study.run_objections[question]

    runs = [term.side[key] for term in terms for key in design]
    return measured_differently(terms) or trained_differently(study, runs)


def has_learned(study: Study, run: ScoredRun) -> bool:
    """Whether the interval of a run's balanced top-1 on the natural domain lies above chance."""
    rows = study.rows(study.natural)
    if not len(rows):
        return True
    labels = study.label[rows]
    hits = run.predicted(rows) == labels
    return proportion([(hits[None], labels)]).low > study.chance


def not_learned(study: Study, run: ScoredRun) -> str:
    """Say if a run has not learned. The text is empty if it has."""
    if has_learned(study, run):
        return ""
    return f"{run.name} is not significantly better than chance on {study.natural}: train longer, or change the rate"


def leak(study: Study, run: ScoredRun, domain: str, only_whole: bool) -> str:
    """Say if a run trained on copies of too many held-out images, or if nobody has checked.

    The limit applies to the images of both splits together. Unless `only_whole`, it also applies to the test split.
    """
    audit = splits.audit_of_run(study.work, run.config)
    if not audit:
        return "its runs have not been audited for copies: run `make report`, or 02_make_splits.py with each --fold"
    if not audit.checked:
        return "the images were never checked (--skip-images), so the runs may have trained on copies of test images"

    for whole in [True] if only_whole else [False, True]:
        rows = study.rows(domain, run.fold, HELD_OUT, whole)
        count = np.isin(rows, audit.copied).sum()
        if count > MOST_COPIED * len(rows):
            return f"{run.name} trained on copies of {count} of the {len(rows)} held-out images of {domain}"
    return ""


def measured_differently(terms: Sequence[Term]) -> str:
    """Say if two sides were scored, or analysed, with different code. Term checks the runs within each side."""
    for first, second in itertools.combinations(terms, 2):
        if first.analysis != second.analysis:
            continue
        run = first.runs[0]
        other_run = second.runs[0]
        method = first.method(run)
        other_method = second.method(other_run)
        if any(method[name] != other_method[name] for name in method.keys() & other_method.keys()):
            return f"{run.name} and {other_run.name} were {first.other_method}: run their experiments again"
    return ""


def trained_differently(study: Study, runs: Collection[ScoredRun]) -> str:
    """Say what differs among these runs that their recipes do not name."""
    reason = first_difference({run: shared_by_all(run) for run in runs})

    recipe_of = {row.run: str(row.settings) for row in study.plan.rows}
    by_recipe: dict[str, dict[ScoredRun, Json]] = collections.defaultdict(dict)
    for run in runs:
        by_recipe[recipe_of[run.name]][run] = shared_by_recipe(study, run)
    for facts in by_recipe.values():
        reason = reason or first_difference(facts)
    return reason


def shared_by_all(run: ScoredRun) -> Json:
    """Return what must be the same for any two runs that are compared."""
    facts = {name: run.data[name] for name in splits.base_names(run.config)}
    if run.test_domain:  # the other mixtures are not cut to a budget
        facts["the budget"] = run.mixture.get("budget") == "natural"
    return facts


def shared_by_recipe(study: Study, run: ScoredRun) -> Json:
    """Return what must be the same for two runs of one recipe."""
    facts = study.settings(run)
    facts["the model's shape"] = run.config.get("model_config")
    if run.data.get("init") != run.init:  # weights from a file have a fingerprint, and others only have their name
        facts["the starting weights"] = run.data.get("init")
    for key, description in BEHAVIOURS.items():
        facts[description] = run.config.get(key)
    return facts


def first_difference(facts_by_run: dict[ScoredRun, Json]) -> str:
    """Name two runs that differ in a fact. A fact that a run does not record is taken to agree."""
    first_seen: dict[str, tuple[ScoredRun, Any]] = {}
    for run, facts in facts_by_run.items():
        for name, value in facts.items():
            if value is None:
                continue
            other_run, other_value = first_seen.setdefault(name, (run, value))
            has_tolerance = name in BEHAVIOURS.values()
            if not (current.same_behaviour(value, other_value) if has_tolerance else value == other_value):
                return f"{other_run.name} and {run.name} differ in {name}"
    return ""


def collapsed_onto(study: Study, run: ScoredRun, domain: str, prediction: str = "top1") -> set[int]:
    """Find the classes that take over half of a run's predictions, and at least twice their true share.

    Both the domain's test images and its held-out test images alone are looked at.
    """
    labels = set()
    for rows in (study.rows(domain), study.rows(domain, run.fold, HELD_OUT)):
        label, share = run.favourite_class(rows, prediction)
        if share > 0.5 and share >= 2 * np.mean(study.label[rows] == label):
            labels.add(label)
    return labels


def collapsed_cells(study: Study, terms: Sequence[Term], design: Design) -> Cells:
    """Find the cells that any of these runs has collapsed onto."""
    cells = set()
    for term, key in itertools.product(terms, design):
        labels = collapsed_onto(study, term.side[key], key.domain)
        # Taking queries away can cause a collapse that the ordinary predictions do not show.
        if isinstance(term.measure, ImageMeasure) and term.measure.prediction.startswith("among_queries"):
            labels |= collapsed_onto(study, term.side[key], key.domain, term.measure.prediction)
        cells |= {(key.domain, key.fold, label) for label in labels}
    return cells


def describe_collapse(study: Study, cells: Cells) -> str:
    names = [f"{study.classes[label]} in {domain}" for domain, _, label in sorted(cells)]
    return f"runs collapsed onto one class ({cli.listed(names, 3)})"


# ---- The claims -----------------------------------------------------------------------------------------------------


class Finding(NamedTuple):
    """The verdict on one of the paper's claims, with its evidence."""

    number: str  # "1", "2", "3", "4a" or "4b"
    claim: str  # it starts with the number
    verdict: str
    reason: str  # why it is undecided
    unit: str  # of its contrasts
    contrasts: dict[str, Score] = {}  # by name. They must all agree
    levels: dict[str, Score] = {}  # the two sides of each contrast, on the same replicates and images as the contrast
    recognition: dict[str, Score] = {}  # the same contrasts, when the model chooses among the held-out classes only
    beside: dict[str, Score] = {}  # further contrasts, which do not affect the verdict
    design: Design = Design()
    note: str = ""  # what a reader must know about the evidence


Contrasts = dict[tuple[str, str], list[Term]]  # by the names of the two sides: the first minus the second


def agreed(scores: Iterable[Score]) -> str:
    """Return the verdict that all these scores have, or "undecided" if they disagree."""
    verdicts = {score.verdict for score in scores}
    return verdicts.pop() if len(verdicts) == 1 else "undecided"


def why_undecided(scores: dict[str, Score]) -> str:
    """Say why a claim with these contrasts is undecided. If the contrasts have different reasons, each gets its own."""
    reasons = {score.reason for score in scores.values()}
    if len(reasons) == 1:
        return reasons.pop() or "its contrasts disagree"
    parts = []
    for name, score in scores.items():
        parts.append(f"for “{name}”, {score.reason}" if score.reason else f"“{name}” is {score.verdict}")
    return "; ".join(parts)


def setup_contrasts(sides: dict[str, Side], pairs: Iterable[tuple[str, str]], measure: Measure) -> Contrasts:
    """Write each pair of setups as the first setup minus the second."""
    return {(a, b): terms_of([sides[a]], [sides[b]], measure) for a, b in pairs}


def judged(study: Study, contrasts: Contrasts, domains: Collection[str]) -> dict[str, Score]:
    """Judge each contrast on these test domains. A contrast that has no runs is left out."""
    scores = {}
    for names, terms in contrasts.items():
        score = study.judge([term.on(domains) for term in terms])
        if score:
            scores[" − ".join(names)] = score
    return scores


def levels_of(study: Study, contrasts: Contrasts, scores: Iterable[Score]) -> dict[str, Score]:
    """Return the mean of each side of these contrasts. `scores` are the contrasts' results, in the same order."""
    levels = {}
    for ((first, second), terms), score in zip(contrasts.items(), scores, strict=True):
        whole = scored_whole(on(term.side, score.design.each("domain")) for term in terms)
        for name, is_first in ((first, True), (second, False)):
            level = study.mean([term.level(score.design) for term in terms if (term.weight > 0) == is_first], whole)
            assert level  # the same runs gave the contrast
            levels[name] = level
    return levels


def finding(study: Study, claim: str, contrasts: Contrasts, unit: str, needs: str) -> Finding:
    """Decide a claim by its contrasts, which must all agree. `needs` says which runs those take."""
    number = claim.partition(".")[0]

    # All the contrasts are about the same test domains. A domain whose runs are missing stays, so the verdict waits.
    domains = set(study.tests)
    for terms in contrasts.values():
        domains &= set(design_of(terms).each("domain"))
    for term in itertools.chain(*contrasts.values()):
        domains |= {key.domain for key, run in term.side.items() if not run}

    scores = judged(study, contrasts, domains)
    if len(scores) < len(contrasts):
        missing = [run for term in itertools.chain(*contrasts.values()) for run in term.side.values() if not run]
        reason = f"it needs {needs}, and {describe_missing(missing)}" if missing else f"it needs {needs}"
        return Finding(number, claim, "undecided", reason, unit)

    outcome = agreed(scores.values())
    reason = ""
    if outcome == "undecided":
        missing = [run for terms in contrasts.values() for run in missing_runs(terms)]
        reason = describe_missing(missing) or why_undecided(scores)
    design = next(iter(scores.values())).design
    levels = levels_of(study, contrasts, scores.values())
    return Finding(number, claim, outcome, reason, unit, scores, levels, design=design)


def accuracy_finding(
    study: Study, claim: str, sides: dict[str, Side], pairs: Sequence[tuple[str, str]], needs: str
) -> Finding:
    """Decide a claim by held-out accuracy, and judge the same contrasts among the held-out classes only."""
    found = finding(study, claim, setup_contrasts(sides, pairs, HELD_OUT), ACCURACY_POINTS, needs)
    recognition = judged(study, setup_contrasts(sides, pairs, RECOGNITION), found.design.each("domain"))
    return found._replace(recognition=recognition)


# Claim 3. CG high is trained twice: the test domain keeps either half A or half B of its seen classes.

NO_OVERLAP = "no overlap"  # the seen classes among the queries are the half that was not trained on
FULL_OVERLAP = "full overlap"  # they are the half that was trained on


class Overlap(NamedTuple):
    """Held-out accuracy when the model chooses among the held-out classes and half of the seen classes."""

    sweep: dict[float, Score]  # by the share of those seen classes that it trained on in the test domain
    leave_out: Score | None  # with the same queries as the two ends of the sweep
    none_minus_full: Score
    none_minus_leave_out: Score | None
    chance: float  # in percent, among the classes that the model chooses from


def overlap_terms(study: Study, quarters: int, sign: int = 1, domains: Collection[str] = ()) -> list[Term]:
    """Average the two runs, each with queries that take this many `quarters` from the half that it trained on."""
    return [
        Term(sign / 2, study.setup(CG_HIGH, domains, half="A"), among_queries(4 - quarters)),
        Term(sign / 2, study.setup(CG_HIGH, domains, half="B"), among_queries(quarters)),
    ]


def leave_out_terms(study: Study, sign: int = 1, domains: Collection[str] = ()) -> list[Term]:
    """Average leave-out's accuracy with half A as queries, and with half B."""
    side = study.setup(LEAVE_OUT, domains)
    return [Term(sign / 2, side, among_queries(0)), Term(sign / 2, side, among_queries(4))]


def overlap(study: Study, domains: Collection[str] = ()) -> Overlap | None:
    """Return the sweep from no overlap to full overlap, on these test domains or on all that have the runs."""
    none_minus_full = study.judge(overlap_terms(study, 0, 1, domains) + overlap_terms(study, 4, -1, domains))
    if not none_minus_full:
        return None
    design = none_minus_full.design
    domains = design.each("domain")
    no_overlap = overlap_terms(study, 0, 1, domains)

    # Leave-out is drawn beside the sweep, so it must rest on the same replicates and the same images.
    leave_out = [term.level(design) for term in leave_out_terms(study, 1, domains)]
    has_leave_out = design_of(leave_out) == design
    whole = scored_whole(term.side for term in no_overlap + leave_out)

    sweep = {}
    for quarters in range(5):
        score = study.mean(overlap_terms(study, quarters, 1, domains), whole)
        assert score  # the same runs gave none_minus_full
        sweep[quarters / 4] = score

    held_out_classes = int(study.held_out[0].sum())
    queried_classes = held_out_classes + (len(study.classes) - held_out_classes) // 2
    return Overlap(
        sweep=sweep,
        leave_out=study.mean(leave_out, whole) if has_leave_out else None,
        none_minus_full=none_minus_full,
        none_minus_leave_out=study.judge(no_overlap + leave_out_terms(study, -1, domains)),
        chance=100 / queried_classes,
    )


def overlap_finding(study: Study) -> Finding:
    """Decide claim 3. A study with ImageNet-Sketch uses the paper's sweep, and any other study uses the two halves."""
    kept_classes = [row.options["keep_classes"] for row in study.plan.rows if "keep_classes" in row.options]
    if kept_classes:
        smallest = f"smallest overlap (seen classes kept: {min(kept_classes)})"
        sides = {
            smallest: study.setup(CG_HIGH, imagenet_sketch=True, keep_classes=min(kept_classes)),
            CG_HIGH: study.setup(CG_HIGH),
        }
        return accuracy_finding(study, OVERLAP, sides, [(smallest, CG_HIGH)], "the main and overlap experiments")

    contrasts = {(NO_OVERLAP, FULL_OVERLAP): overlap_terms(study, 0) + overlap_terms(study, 4, -1)}
    found = finding(study, OVERLAP, contrasts, ACCURACY_POINTS, "the overlap experiment")
    beside = {(NO_OVERLAP, LEAVE_OUT): overlap_terms(study, 0) + leave_out_terms(study, -1)}
    return found._replace(beside=judged(study, beside, found.design.each("domain")))


# Claim 4. Both parts compare what the domains share inside a model, and not its accuracy.


def analysed_domains(sides: Iterable[Side], analysis: str) -> set[str]:
    """Return the test domains that have a run of their own with this analysis."""
    domains = set()
    for side in sides:
        domains |= {key.domain for key, run in side.items() if run and run.test_domain and analysis in run.analyses}
    return domains


def feature_sides(study: Study) -> dict[str, Side]:
    """Return the runs of claim 4a, by setup: those of the `features` experiment, or else those analysed by hand."""
    if study.planned(experiment="features"):
        return {setup: study.side(experiment="features", setup=setup, options={}) for setup in SETUPS}
    sides = {setup: study.setup(setup) for setup in SETUPS}
    domains = analysed_domains(sides.values(), "sae")
    return {setup: on(side, domains) for setup, side in sides.items()}


def aligned_side(study: Study) -> Side:
    """Return the runs of claim 4b: CG high with aligned captions, from the `quickdraw` experiment or made by hand."""
    if study.planned(experiment="quickdraw"):
        return study.side(experiment="quickdraw", setup=CG_HIGH, options={"captions": "aligned"})
    side = study.setup(CG_HIGH, captions="aligned")
    return on(side, analysed_domains([side], "circuits"))


def sharing_between_setups(study: Study) -> Finding:
    """Decide claim 4a, by claim 1's two contrasts in the sharing of SAE features."""
    sides = feature_sides(study)
    contrasts = setup_contrasts(sides, CLAIMED[DIVERSITY], FEATURE_SHARING)
    found = finding(
        study,
        SHARING_BETWEEN_SETUPS,
        contrasts,
        unit="points of feature sharing above its floor, on the held-out classes",
        needs="the features experiment, which trains a sparse autoencoder for each of the four setups",
    )
    beside = setup_contrasts(sides, [(LEAVE_OUT, CG_HIGH)], FEATURE_SHARING)
    return found._replace(beside=judged(study, beside, found.design.each("domain") or study.tests))


def cka_by_layer(study: Study) -> dict[str, dict[str, Score]]:
    """Repeat claim 4a's contrasts in linear CKA over all classes: contrast's name -> layer -> score.

    It uses claim 4a's runs if they have a CKA analysis, and otherwise the runs of the main experiment.
    """
    sides = feature_sides(study)
    if not analysed_domains(sides.values(), "cka"):
        sides = {setup: study.setup(setup) for setup in SETUPS}
    domains = analysed_domains(sides.values(), "cka")
    pairs = [*CLAIMED[DIVERSITY], (LEAVE_OUT, CG_HIGH)]

    scores: dict[str, dict[str, Score]] = {}
    for layer in layers_of(sides[CG_HIGH], "cka") or layers_of(sides[LEAVE_OUT], "cka"):
        for name, score in judged(study, setup_contrasts(sides, pairs, cka(layer)), domains).items():
            scores.setdefault(name, {})[layer] = score
    return scores


def sharing_between_domains(study: Study) -> Finding:
    """Decide claim 4b: within one model, the pairs of domains without the test domain minus the pairs with it."""
    side = aligned_side(study)
    tested = cli.listed(key.domain for key in side)
    contrasts = {}
    for name, measure in (("CKA", cka), ("circuits", node_similarity)):
        terms = [Term(1, side, measure(pairs="without")), Term(-1, side, measure(pairs="with"))]
        contrasts[f"{name}, pairs without {tested}", f"{name}, pairs with {tested}"] = terms
    found = finding(
        study,
        SHARING_BETWEEN_DOMAINS,
        contrasts,
        unit="points of similarity (times 100) in the middle third of the layers",
        needs="the quickdraw experiment, with circuits and CKA over all classes, on at least three domains",
    )

    runs = [side[key] for key in found.design if "circuits" in side[key].analyses]
    if all(run.covers("circuits", "all") for run in runs):
        return found
    only_held_out = all(set(run.analyses["circuits"]["classes"]) == set(run.held_out) for run in runs)
    covered = "the held-out classes" if only_held_out else "some of the classes"
    return found._replace(note=f"The circuits cover only {covered}, while CKA covers all classes.")


def findings(study: Study) -> list[Finding]:
    """Decide the paper's claims 1, 2, 3, 4a and 4b, under the study's own settings."""
    sides = {setup: study.setup(setup) for setup in SETUPS}
    found = []
    for claim, pairs in CLAIMED.items():
        needs = f"runs of each of {cli.listed(itertools.chain(*pairs))}"
        found.append(accuracy_finding(study, claim, sides, pairs, needs))
    found += [overlap_finding(study), sharing_between_setups(study), sharing_between_domains(study)]

    if study.plan.awaited:
        reason = describe_missing(Missing(name, "run the same `make` command again") for name in study.plan.awaited)
        return [each._replace(verdict="undecided", reason=reason) for each in found]
    return found


# ---- Recipes side by side -------------------------------------------------------------------------------------------


class Comparison(NamedTuple):
    """A recipe minus the baseline recipe, in points, averaged over the test domains."""

    recipe: str
    setup: str  # or a contrast of two setups, which the recipe changes by this much
    measure: str
    baseline: float
    difference: Estimate
    verdict: str
    design: Design
    reason: str


def compared_recipes(study: Study) -> tuple[list[str], float]:
    """Return the names of the compared recipes, with the baseline first, and the tail of their intervals.

    Trying many recipes gives many chances of a false verdict. So the tail is divided by the number of recipes that are
    compared with the baseline (Bonferroni). Recipes that have the same runs count once.
    """
    runs_by_recipe = collections.defaultdict(set)
    for row in study.planned(experiment="compare"):
        runs_by_recipe[row.recipe].add(row.run)
    distinct = {frozenset(runs) for runs in runs_by_recipe.values()}
    return list(runs_by_recipe), TAIL / max(1, len(distinct) - 1)


def comparisons(study: Study, domains: Sequence[str] = (), measures: Sequence[str] = MEASURES) -> list[Comparison]:
    """Compare each recipe of the last `make compare` with the first recipe, on these test domains or on all."""
    names, tail = compared_recipes(study)
    sides = {}
    for name, setup in itertools.product(names, SETUPS):
        sides[name, setup] = on(study.side(experiment="compare", recipe=name, setup=setup), domains or study.tests)

    # The contrasts are compared too, because a recipe that helps every setup equally changes none of the claims.
    subjects: list[tuple[str, ...]] = [*((setup,) for setup in SETUPS), *CONTRASTS]
    found = []
    for name, subject, measure in itertools.product(names[1:], subjects, measures):
        changed = [sides[name, setup] for setup in subject]
        baseline = [sides[names[0], setup] for setup in subject]
        # For a contrast, this is (changed a - changed b) - (baseline a - baseline b).
        score = study.contrast(changed[:1] + baseline[1:], baseline[:1] + changed[1:], measure, tail)
        if not score:
            continue

        baseline_terms = terms_of(baseline[:1], baseline[1:], measure)
        samples = study.samples(baseline_terms, score.design, scored_whole(changed + baseline))
        baseline_value = float(replicates_of(samples, score.design, resolved(measure)).mean())

        outcome = DIRECTIONS.get(score.verdict, "undecided")
        if changed == baseline:  # no other seed or image could make them differ
            score = score._replace(estimate=Estimate(0.0, 0.0, 0.0), reason="")
            outcome = "the same runs"
        elif isinstance(resolved(measure), RunMeasure) and not score.design.over_folds and not score.reason:
            outcome += " on these test images"  # its interval covers only the seeds
        title = " − ".join(subject)
        found.append(
            Comparison(name, title, measure, baseline_value, score.estimate, outcome, score.design, score.reason)
        )
    return found


# ---- Every number ---------------------------------------------------------------------------------------------------

each_row = result_rows.each_row  # the rows of a Study that is already open


def rows(work: str | Path) -> list[Json]:
    """Return the rows of report/results.csv: each number of each run. Scores are fractions."""
    return list(each_row(Study(work)))


def predictions(work: str | Path) -> Iterator[Json]:
    """Yield a row for each run and each image that the run was scored on."""
    return result_rows.each_prediction(Study(work))

"""A work folder's runs, and the statistics on them. It imports neither torch nor matplotlib, so a notebook can.

    import pandas, results
    table = pandas.DataFrame(results.rows("work/demo"))    # every number, as in report/results.csv
    study = results.Study("work/demo")
    study.difference_between("leave-out", "CG low", ["sketch"]).estimate
    results.findings(study)                                # the paper's claims, with their verdicts

docs/conclusions.md has the rules and the methods, and bench/calibration.py measures their error rates.
"""

import ast
import collections
import functools
import itertools
import json
import math
import re
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

Json = dict[str, Any]

FORMAT = 1  # as common.FORMAT
REPLICATES = 3  # the fewest that can give a verdict
TAIL = 0.025  # the chance of a false verdict, each way
Z = float(stats.norm.ppf(1 - TAIL))
PERMUTATIONS = 20_000

# ---- Setups and claims -------------------------------------------------------------------------------------------

SETUPS = NATURAL_ONLY, LEAVE_OUT, CG_LOW, CG_HIGH = "natural-only", "leave-out", "CG low", "CG high"
BOUND_OF = {f"{setup}, upper bound": setup for setup in (CG_LOW, CG_HIGH)}
BOUNDS = tuple(BOUND_OF)
# The domains that join the natural one, given all the domains and the test domain. study.py has these too.
ADDED_DOMAINS: dict[str, Callable[[set[str], str], set[str]]] = {
    NATURAL_ONLY: lambda every, test: set(),
    LEAVE_OUT: lambda every, test: every - {test},
    CG_LOW: lambda every, test: {test},
    CG_HIGH: lambda every, test: every,
}
GROUPS = {"held_out": "held-out", "seen": "seen", "all": "all"}


class Claim(NamedTuple):
    text: str
    experiment: str  # the one whose runs decide it
    contrasts: Sequence[tuple[str, str]] = ()  # setups, of which the first should score higher


DIVERSITY = Claim("1. Domain diversity is essential.", "main", [(LEAVE_OUT, NATURAL_ONLY), (CG_HIGH, CG_LOW)])
PARTIAL = Claim("2. Seeing part of the test domain can be worse than seeing none.", "main", [(LEAVE_OUT, CG_LOW)])
OVERLAP = Claim(
    "3. The gap narrows when the test domain's training classes overlap less with those queried.", "overlap"
)
SHARING = Claim("4. Generalization goes with representations shared across domains.", "main")
CLAIMS = (DIVERSITY, PARTIAL, OVERLAP, SHARING)

# ---- Statistics --------------------------------------------------------------------------------------------------


class Estimate(NamedTuple):
    """A value with its 95 % interval."""

    value: float
    low: float
    high: float


class Unreplicated(Estimate):
    """From too few replicates to say how much runs vary. Its interval is every possible value."""


class Correlation(NamedTuple):
    value: float
    p_above: float  # the chance of one this high, if there were none
    p_below: float
    least_p: float = 0  # what a perfect order of these points would get


Sample = tuple[np.ndarray, np.ndarray]  # one test set: values [seeds, images], and labels [images]


def class_balanced(values: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """[seeds]: the mean over classes of the mean over each one's images."""
    _, which, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    return np.asarray(values @ (1 / sizes[which]) / len(sizes))


def by_replicate(scores: Sequence[np.ndarray], folds: Sequence[int] | None = None) -> np.ndarray:
    """Each replicate's mean over the test sets, from each test set's scores [seeds] and its fold.

    With three folds or more a replicate is a fold, averaged over its seeds. Otherwise it is a seed.
    """
    if folds is None or len(set(folds)) < REPLICATES:
        return np.asarray(np.mean(scores, axis=0))
    means = np.array([own.mean() for own in scores])
    return np.array([means[np.equal(folds, fold)].mean() for fold in sorted(set(folds))])


def paired_image_variance(sample: Sample, classes: int | None) -> float:
    """How a test set's class-balanced difference varies when each class's images are drawn again.

    Each class gains two imaginary images, one for each side (Bonett and Price 2012). So a unanimous handful is
    not certainty, and a class with no image, of the `classes` that should be there, could go either way.
    """
    values, labels = sample
    _, which, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    per_image = values.mean(0)
    mean = np.bincount(which, per_image) / (sizes + 2)
    square = (np.bincount(which, per_image**2) + 2) / (sizes + 2)
    missing = max(0, (classes or 0) - len(sizes))
    return float((((square - mean**2) / sizes).sum() + missing) / len(sizes) ** 2)


def effective_images(labels: np.ndarray) -> float:
    """Kish's: the number of equally weighted images that would be as precise as a mean over these classes."""
    sizes = np.unique(labels, return_counts=True)[1]
    return float(len(sizes) ** 2 / (1 / sizes).sum())


def balanced_mean(
    samples: Sequence[Sample],
    paired: bool,
    folds: Sequence[int] | None = None,
    classes: int | None = None,
    tail: float = TAIL,
    repeats: int = 1,
) -> tuple[float, float, float]:
    """The mean over test sets, classes and replicates; its variance; and the multiplier for an interval.

    The variance has two parts: redrawing the images, and redrawing the replicates. Each gets its own quantile
    (Banerjee 1961), which keeps the coverage whatever their ratio. Welch's pooled degrees of freedom do not:
    three replicates that happen to agree would pass for many.
    """
    replicates = by_replicate([class_balanced(*sample) for sample in samples], folds)
    mean, count = float(replicates.mean()), len(replicates)
    if paired:
        images = repeats * sum(paired_image_variance(sample, classes) for sample in samples) / len(samples) ** 2
    else:  # folds share their seen classes' images, so more test sets are not counted as more images
        images = mean * (1 - mean) / min(effective_images(labels) for _, labels in samples)
    runs = float(replicates.var(ddof=1)) / count if count > 1 else 0.0
    z = normal_quantile(tail)
    if runs == 0:
        return mean, images, z
    reach = math.sqrt(z**2 * images + student_t(count, tail) ** 2 * runs)
    return mean, images + runs, reach / math.sqrt(images + runs)


@functools.cache
def normal_quantile(tail: float) -> float:
    return float(stats.norm.ppf(1 - tail))


@functools.cache
def student_t(replicates: int, tail: float = TAIL) -> float:
    return float(stats.t.ppf(1 - tail, replicates - 1))


def difference(
    samples: Sequence[Sample],
    folds: Sequence[int] | None = None,
    classes: int | None = None,
    tail: float = TAIL,
    repeats: int = 1,
) -> Estimate:
    """Of values that are paired differences of hits, in percentage points.

    `folds` gives each sample's fold, and `classes` the number that each should have. `repeats` is the number
    of samples that an image may be in.
    """
    mean, variance, multiplier = balanced_mean(samples, True, folds, classes, tail, repeats)
    if len(by_replicate([values[:, 0] for values, _ in samples], folds)) < REPLICATES:
        return Unreplicated(100 * mean, -100.0, 100.0)
    reach = multiplier * math.sqrt(variance)
    return Estimate(100 * mean, 100 * max(-1.0, mean - reach), 100 * min(1.0, mean + reach))


def proportion(sample: Sample, *more: Sample, folds: Sequence[int] | None = None) -> Estimate:
    """Of hits, in percent: Wilson's interval, at the number of images that would give this variance.

    With one replicate it covers the test images alone.
    """
    p, variance, multiplier = balanced_mean([sample, *more], False, folds)
    n = p * (1 - p) / (variance * (multiplier / Z) ** 2) if 1e-9 < p < 1 - 1e-9 else effective_images(sample[1])
    centre = (p + Z**2 / (2 * n)) / (1 + Z**2 / n)
    reach = Z * math.sqrt(max(0, p * (1 - p)) / n + Z**2 / (4 * n**2)) / (1 + Z**2 / n)
    return Estimate(100 * p, 100 * max(0.0, min(p, centre - reach)), 100 * max(p, min(1.0, centre + reach)))


def student(replicates: np.ndarray, lowest: float, tail: float = TAIL) -> Estimate:
    """Student's interval for a mean that lies between `lowest` and 100."""
    mean, count = float(replicates.mean()), len(replicates)
    if count < REPLICATES:
        return Unreplicated(mean, lowest, 100.0)
    reach = student_t(count, tail) * float(replicates.std(ddof=1)) / math.sqrt(count)
    return Estimate(mean, max(lowest, mean - reach), min(100.0, mean + reach))


def has_order(x: Sequence[float], y: Sequence[float]) -> bool:
    return len(x) >= 3 and len(set(x)) > 1 and len(set(y)) > 1


def correlation_within(groups: Sequence[tuple[Sequence[float], Sequence[float]]]) -> Correlation | None:
    """The mean of Spearman's correlation within each group of (x, y), tested by permuting within the groups."""
    rng = np.random.default_rng(0)
    observed, permuted, orders = [], [], 1
    for group in groups:
        if has_order(*group):
            orders *= math.factorial(len(group[0]))
            x, y = (stats.zscore(stats.rankdata(values)) for values in group)
            observed.append(x @ y / len(x))
            permuted.append(rng.permuted(np.tile(y, (PERMUTATIONS, 1)), axis=1) @ x / len(x))
    if not observed:
        return None
    value, by_chance = float(np.mean(observed)), np.mean(permuted, axis=0)
    above, below = int((by_chance >= value - 1e-9).sum()), int((by_chance <= value + 1e-9).sum())
    return Correlation(value, (above + 1) / (PERMUTATIONS + 1), (below + 1) / (PERMUTATIONS + 1), 1 / orders)


def rank_correlation(x: Sequence[float], y: Sequence[float], independent: int) -> Estimate | None:
    """Spearman's for one group, with Bonett and Wright's interval for that many independent points."""
    if not has_order(x, y):
        return None
    rho = float(stats.spearmanr(x, y).statistic)
    if independent < 6:  # not even a perfect order of five is rare enough
        return Estimate(rho, -1, 1)
    z, reach = math.atanh(min(0.999, max(-0.999, rho))), Z * math.sqrt((1 + rho**2 / 2) / (independent - 3))
    return Estimate(rho, min(rho, math.tanh(z - reach)), max(rho, math.tanh(z + reach)))


def verdict(*contrasts: Estimate | Correlation | None) -> str:
    """A claim with several contrasts needs them to agree."""
    sides = set()
    for contrast in contrasts:
        if isinstance(contrast, Correlation):
            above, below = contrast.p_above <= TAIL, contrast.p_below <= TAIL
        else:
            above, below = (contrast.low > 0, contrast.high < 0) if contrast else (False, False)
        sides.add("supported" if above else "contradicted" if below else "undecided")
    return sides.pop() if len(sides) == 1 else "undecided"


def mean_of(values: Sequence[float | None]) -> float | None:
    """Undefined if one of them is."""
    return None if not values or None in values else float(np.mean(np.array(values, float)))


# ---- Files -------------------------------------------------------------------------------------------------------


class ResultsError(Exception):
    """A fault in the work folder, which the user can mend."""


def read_json(path: Path) -> Json:
    if not path.is_file():
        raise ResultsError(f"{path} does not exist: name the study's folder")
    try:
        content: Json = json.loads(path.read_bytes())
    except ValueError as error:
        raise ResultsError(f"{path} is damaged ({error}): delete it and rerun the stage that writes it") from error
    if content.get("format") != FORMAT:
        raise ResultsError(f"{path} has format {content.get('format')}, but this clipstudy reads {FORMAT}: upgrade it")
    return content


class Dataset:
    """The multi-domain dataset's labels: common.Domains, without the images."""

    def __init__(self, work: Path) -> None:
        self.work, self.folder = work, work / "manifests" / "domains"
        self.info = read_json(self.folder / "manifest.json")
        self.domains: list[str] = self.info["domains"]
        self.classes: list[str] = self.info["classes"]
        self.natural: str = self.info["natural"]
        self.held_out = np.isin(self.classes, self.info["held_out"])  # by label, in fold 0
        index = np.load(self.folder / "index.npy")
        self.label, self.domain, self.train = index["label"], index["domain"], index["train"]

    def rows(self, domain: str, train: bool) -> np.ndarray:
        return np.flatnonzero((self.domain == self.domains.index(domain)) & (self.train == train))


class Result:
    """A run's files. It has no `scores` until it is evaluated."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.name, self.config = folder, folder.name, read_json(folder / "config.json")
        self.args, self.mixture = self.config["args"], self.config["mixture"]
        self.fold: int = self.config.get("fold", 0)
        self.seed: int = self.args["seed"]
        self.budget: str = (self.mixture or {}).get("budget", "paper")
        self.init: str | None = None if self.args.get("init", "none") == "none" else self.args["init"]
        evaluated = (folder / "eval.json").exists() and (folder / "predictions.npz").exists()
        self.scores = read_json(folder / "eval.json") if evaluated else {}
        self.analyses = {path.stem: read_json(path) for path in sorted(folder.glob("analysis/[!.]*.json"))}

    @property
    def key(self) -> "Key":
        return (self.fold, self.seed) if self.fold else self.seed

    def log(self) -> list[Json]:
        path = self.folder / "log.jsonl"
        return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []

    @functools.cached_property
    def predictions(self) -> dict[str, np.ndarray]:
        """Each test image's `row`, its best class, and its best held-out class."""
        with np.load(self.folder / "predictions.npz") as file:
            found = {"row": file["row"], "top1": file["top5"][:, 0], "among_held_out": file["among_held_out"]}
        # Every run's are held at once, so they are kept small.
        return {name: values.astype(np.min_scalar_type(values.max())) for name, values in found.items()}


Key = int | tuple[int, int]  # what pairs two runs: the seed in fold 0, and (fold, seed) in the others
Seeds = dict[Key, Result]  # the runs of one recipe and mixture


class Recipe(NamedTuple):
    """How runs were trained. Runs are pooled only if they differ in nothing but seed, fold and precision."""

    model: str
    objective: str
    base: str
    others: str  # the settings in which it differs from others of this model, objective and base

    @property
    def family(self) -> tuple[str, str, str]:
        return self.model, self.objective, self.base

    def __str__(self) -> str:
        return ", ".join(filter(None, (self.model, self.objective, f"base {self.base}", self.others)))


class Mix(NamedTuple):
    """A mixture, in any fold."""

    domains: frozenset[str]
    test_domain: str | None
    allow: float = 0
    captions: str = "standard"
    imagenet_sketch: bool = False
    keep_classes: int | None = None
    others: str = ""  # any further options that are not at their defaults


def listed(items: Iterable[str], most: int = 5) -> str:
    items = list(items)
    return ", ".join(items[:most]) + (f" and {len(items) - most} more" if len(items) > most else "")


def refuse_mixed_data(results: list[Result], data: Dataset) -> None:
    versions: dict[str, dict[str, str]] = collections.defaultdict(dict)  # what -> digest -> who has it
    dataset = versions["the dataset or its held-out classes"]
    dataset[data.info["digest"]] = str(data.folder)
    for result in results:
        used = result.config["data"]
        dataset.setdefault(used["domains"], result.name)
        dataset.setdefault(result.scores.get("test_set", used["domains"]), result.name)
        for name in used:
            if name.startswith(("base-", "imagenet-")):
                versions[name].setdefault(used[name], result.name)
        if result.mixture:
            versions[f"the mixture {result.mixture['name']}"].setdefault(used["mixture"], result.name)
        if "held_out" in used:
            versions[f"the classes of fold {result.fold}"].setdefault(str(used["held_out"]), result.name)
        if result.scores.get("imagenet"):
            versions["ImageNet validation"].setdefault(result.scores["imagenet"]["digest"], result.name)
    faults = [f"\n  {what}: {' against '.join(who.values())}" for what, who in versions.items() if len(who) > 1]
    if faults:
        raise ResultsError(
            f"runs on different data cannot be pooled; move the outdated ones out of {data.work / 'runs'}. "
            f"These differ:{''.join(faults[:20])}"
        )


# ---- Replicates --------------------------------------------------------------------------------------------------


def fold_and_seed(key: Key) -> tuple[int, int]:
    return key if isinstance(key, tuple) else (0, key)


class Design(NamedTuple):
    """The folds and seeds that an estimate rests on."""

    keys: list[Key]

    @property
    def folds(self) -> list[int]:
        return sorted({fold_and_seed(key)[0] for key in self.keys})

    @property
    def seeds(self) -> list[int]:
        return sorted({fold_and_seed(key)[1] for key in self.keys})

    @property
    def over_folds(self) -> bool:
        return len(self.folds) >= REPLICATES

    @property
    def replicates(self) -> int:
        return len(self.folds if self.over_folds else self.seeds)

    def of_fold(self, fold: int) -> list[Key]:
        return [key for key in self.keys if fold_and_seed(key)[0] == fold]

    def __str__(self) -> str:
        if self.over_folds:
            return f"{len(self.folds)} folds"
        seeds = "one seed" if len(self.seeds) == 1 else f"{len(self.seeds)} seeds"
        return seeds + (" in 2 folds" if len(self.folds) == 2 else "")


def design_of(keys: Collection[Key]) -> Design:
    """As many of these runs as can be used. Where a replicate is a seed, each fold must have the same seeds."""
    every = Design(sorted(keys, key=fold_and_seed))
    if every.over_folds or not keys:
        return every
    single_folds = [Design(every.of_fold(fold)) for fold in every.folds]
    shared = set.intersection(*(set(design.seeds) for design in single_folds))
    both_folds = Design([key for key in every.keys if fold_and_seed(key)[1] in shared])
    return max([both_folds, *single_folds], key=lambda design: design.replicates)


def shared_design(available: dict[str, set[Key]]) -> tuple[Design, list[str]]:
    """The design that these test domains share, and the domains that have it.

    While a study is under way, a domain that lags must not take the others' replicates away, so it is left out.
    """
    design = design_of(set.intersection(*available.values()))
    if design.replicates < REPLICATES:
        design = max([design, *map(design_of, available.values())], key=lambda design: design.replicates)
    return design, [domain for domain, keys in available.items() if keys >= set(design.keys)]


class Score(NamedTuple):
    """An accuracy, an area or a difference, in percent or points."""

    estimate: Estimate
    replicates: list[float]
    design: Design
    domains: list[str]
    runs: list[tuple[Result, str]]  # each with the domain that it was tested on


class Collapse(NamedTuple):
    class_name: str
    share: float  # of the predictions in a domain


# ---- A study -----------------------------------------------------------------------------------------------------

Term = tuple[str, Seeds, Seeds]  # a test domain, and the two sides of a difference on it


class Study:
    """Every run in a work folder, by recipe, mixture and replicate."""

    def __init__(self, data: Any) -> None:
        """`data` is the work folder, or its dataset."""
        self.data: Dataset = Dataset(Path(data)) if isinstance(data, str | Path) else data
        work = self.data.work
        self.asked = read_json(work / "plan.json") if (work / "plan.json").exists() else {}
        self.plan: dict[str, list[str]] = self.asked.get("experiments", {})
        self.results = [Result(path.parent) for path in sorted(work.glob("runs/[!.]*/config.json"))]
        refuse_mixed_data(self.results, self.data)
        self.all_test_rows = {domain: self.data.rows(domain, train=False) for domain in self.data.domains}
        self.chance = 100 / len(self.data.classes)

        self.held_out = {0: self.data.held_out}  # fold -> by label
        self.implied: dict[str, Json] = {"args": {}, "mixture": {}}  # what a run did if it predates a setting
        for result in self.results:
            if result.fold not in self.held_out:
                self.held_out[result.fold] = np.isin(self.data.classes, result.config["data"]["held_out"])
            for part, values in result.config.get("implied", {}).items():
                self.implied[part] = self.implied.get(part, {}) | values
        self.varying = self.varying_settings()

        self.runs: dict[Recipe, dict[Mix, Seeds]] = {}
        self.repeats: set[str] = set()  # runs whose seed another has taken
        self.other_folds: set[str] = set()  # runs that are no part of the folds that were last asked for
        self.other_budget = self.of_other_budget()
        self.gaps = self.impossible_runs()
        for result in self.results:
            if result.mixture and not self.fits_folds(result):
                self.other_folds.add(result.name)
            elif result.name in self.other_budget:
                continue
            elif result.mixture and result.scores:
                seeds = self.runs.setdefault(self.recipe(result), {}).setdefault(self.mix_of(result), {})
                if seeds.setdefault(result.key, result) is not result:
                    self.repeats.add(result.name)

        self.main = max(self.runs, key=self.standing, default=Recipe("no model", "", "none", ""))
        tested = {mix.test_domain for mixes in self.runs.values() for mix in mixes}
        self.tests = [d for d in self.data.domains if d != self.data.natural and (d in tested or tested == {None})]

    # Which runs belong together

    def fits_folds(self, result: Result) -> bool:
        folds = self.asked.get("folds")
        if folds and folds >= REPLICATES and "SEEDS" not in self.asked.get("variables", {}):
            return bool(result.fold < folds and result.seed == result.fold)
        return not folds or result.fold < folds

    def of_other_budget(self) -> set[str]:
        """A test domain's setups must be of one size. Of two budgets, the one last asked for counts."""
        asked = self.asked.get("variables", {}).get("BUDGET", "paper") if self.asked else "fit"
        groups = collections.defaultdict(list)
        for result in self.results:
            if result.mixture and result.mixture["test_domain"]:
                groups[result.fold, result.mixture["test_domain"]].append(result)
        others = set()
        for group in groups.values():
            if len({result.budget for result in group}) > 1:
                others |= {result.name for result in group if result.budget != asked}
        return others

    def impossible_runs(self) -> dict[str, str]:
        """Planned runs whose mixtures cannot be made, each with the reason."""
        gaps: dict[str, str] = {}
        for path in sorted(self.data.work.glob("splits/[!.]*.gap.json")):
            gap, ending = read_json(path), f"_{path.name.removesuffix('.gap.json')}_seed"
            if gap["manifests"]["domains"] == self.data.info["digest"]:
                gaps |= {name: gap["reason"] for name in itertools.chain(*self.plan.values()) if ending in name}
        return gaps

    def settings(self, result: Result) -> Json:
        return self.implied["args"] | result.args

    def varying_settings(self) -> dict[tuple[str, ...], list[str]]:
        """(model, objective, base) -> the settings in which its runs differ."""
        families = collections.defaultdict(list)
        for result in self.results:
            if result.scores:
                families[family_of(result)].append(self.settings(result))
        varying = {}
        for family, members in families.items():
            names = [name for name in dict.fromkeys(itertools.chain(*members)) if name not in ("seed", "precision")]
            usual = members[0] | {"init": "none"}  # pretrained weights are always named
            varying[family] = [name for name in names if any(m.get(name) != usual.get(name) for m in members)]
        return varying

    def recipe(self, result: Result) -> Recipe:
        settings, family = self.settings(result), family_of(result)
        others = [f"{name} {settings.get(name, 'as released')}" for name in self.varying.get(family, ())]
        return Recipe(family[0], family[1], family[2], ", ".join(others))

    def mix_of(self, result: Result) -> Mix:
        known: Json = {}
        others = []
        for name, value in result.mixture.items():
            if name in Mix._fields:
                known[name] = value
            elif name not in ("name", "budget") and value != self.implied["mixture"].get(name):
                others.append(f"{name} {value}")
        known |= {"domains": frozenset(known["domains"]), "others": ", ".join(others)}
        return Mix(**known)

    def pooled(self, recipe: Recipe) -> list[Result]:
        return [result for seeds in self.runs.get(recipe, {}).values() for result in seeds.values()]

    def standing(self, recipe: Recipe) -> tuple[bool, bool, bool, int]:
        """The headline is the recipe that Make was last asked for. Failing that, it is CLIP's with most mixtures."""
        names = {result.name for result in self.pooled(recipe)}
        asked = not names.isdisjoint(self.asked.get("headline", ()))
        planned = not names.isdisjoint(self.plan.get("main", ()))
        return asked, planned, recipe.objective == "clip", len(self.runs[recipe])

    # Finding runs

    def mix(self, setup: str, domain: str) -> Mix:
        added = ADDED_DOMAINS[BOUND_OF.get(setup, setup)](set(self.data.domains), domain)
        test_domain = None if setup == NATURAL_ONLY else domain  # one model serves every test domain
        return Mix(frozenset(added | {self.data.natural}), test_domain, allow=float(setup in BOUNDS))

    def setup_of(self, mix: Mix) -> str | None:
        for setup in SETUPS + BOUNDS:
            if mix == self.mix(setup, mix.test_domain or ""):
                return setup
        return None

    def find(self, mix: Mix, domain: str, recipe: Recipe | None = None) -> Seeds:
        """Unless the mixture is meant to hold the domain's held-out classes, only runs that never saw them."""
        seeds, found = self.runs.get(recipe or self.main, {}).get(mix, {}), {}
        for key in sorted(seeds, key=fold_and_seed):
            scores = seeds[key].scores["domains"].get(domain)
            if scores and (mix.allow > 0 or scores["withheld"]):
                found[key] = seeds[key]
        return found

    def setup(self, setup: str, domain: str, recipe: Recipe | None = None) -> Seeds:
        return self.find(self.mix(setup, domain), domain, recipe)

    @functools.cached_property
    def fullest_folds(self) -> dict[str, list[int]]:
        """Test domain -> the most folds that one of the main setups has."""
        fullest = {}
        for domain in self.tests:
            fullest[domain] = max((design_of(self.setup(setup, domain)).folds for setup in SETUPS), key=len)
        return fullest

    def comparable(self, seeds: Seeds, domain: str) -> Seeds:
        """Accuracies that stand side by side must be of the same classes. So these runs, if they have those folds."""
        folds = self.fullest_folds.get(domain)
        if not folds:
            return seeds
        chosen = {key: run for key, run in seeds.items() if run.fold in folds}
        return chosen if design_of(chosen).folds == folds else {}

    def test_rows(self, domain: str, held_out: bool = True, fold: int = 0) -> np.ndarray:
        rows = self.all_test_rows[domain]
        return np.asarray(rows[self.held_out[fold][self.data.label[rows]] == held_out])

    def held_out_names(self, fold: int) -> list[str]:
        return [self.data.classes[label] for label in np.flatnonzero(self.held_out[fold])]

    # Scores. A `prediction` is "top1", or "among_held_out" for recognition.

    def predicted(self, result: Result, rows: np.ndarray, prediction: str = "top1") -> np.ndarray:
        return np.asarray(result.predictions[prediction][np.isin(result.predictions["row"], rows)])  # both are sorted

    def hits(self, results: Sequence[Result], rows: np.ndarray, prediction: str = "top1") -> np.ndarray:
        """[results, rows]: 1 where the prediction is right."""
        found = np.stack([self.predicted(result, rows, prediction) for result in results])
        return np.asarray(found == self.data.label[rows], float)

    def is_contested(self, prediction: str) -> bool:
        """A lone held-out class has nothing to be told from."""
        return prediction == "top1" or int(self.data.held_out.sum()) > 1

    def score_on(self, seeds: Seeds, rows: Callable[[int], np.ndarray], prediction: str = "top1") -> Score | None:
        """Balanced top-1 on rows(fold)."""
        design = design_of([key for key, result in seeds.items() if len(rows(result.fold))])
        if not (design.keys and self.is_contested(prediction)):
            return None
        samples = []
        for fold in design.folds:
            runs = [seeds[key] for key in design.of_fold(fold)]
            samples.append((self.hits(runs, rows(fold), prediction), self.data.label[rows(fold)]))
        replicates = 100 * by_replicate([class_balanced(*sample) for sample in samples], design.folds)
        return Score(proportion(*samples, folds=design.folds), replicates.tolist(), design, [], [])

    def score(self, seeds: Seeds, domain: str, prediction: str = "top1", held_out: bool = True) -> Score | None:
        """Balanced top-1 on the domain's held-out classes, or on its seen ones."""
        return self.score_on(seeds, lambda fold: self.test_rows(domain, held_out, fold), prediction)

    def paired_design(self, terms: Sequence[Term]) -> tuple[Design, list[Term]]:
        """The replicates that both sides have on every test domain, and the terms that have them."""
        available = {}
        for domain, a, b in terms:
            if keys := {key for key in a.keys() & b.keys() if len(self.test_rows(domain, fold=a[key].fold))}:
                available[domain] = keys
        if not available:
            return Design([]), []
        design, domains = shared_design(available)
        return design, [term for term in terms if term[0] in domains]

    def compare(
        self, terms: Sequence[Term], prediction: str = "top1", held_out: bool = True, tail: float = TAIL
    ) -> Score | None:
        """The mean over the terms of a - b in balanced top-1, paired by fold, seed and test image."""
        design, terms = self.paired_design(terms)
        if not (terms and self.is_contested(prediction)):
            return None
        samples, folds, used = [], [], []
        for (domain, a, b), fold in itertools.product(terms, design.folds):
            rows = self.test_rows(domain, held_out, fold)
            if not len(rows):
                return None
            first, second = ([side[key] for key in design.of_fold(fold)] for side in (a, b))
            gain = self.hits(first, rows, prediction) - self.hits(second, rows, prediction)
            samples.append((gain, self.data.label[rows]))
            folds.append(fold)
            used += [(result, domain) for result in first + second]
        if held_out:
            estimate = difference(samples, folds, int(self.data.held_out.sum()), tail)
        else:  # every fold scores nearly the same seen images
            estimate = difference(samples, folds, None, tail, repeats=len(design.folds))
        replicates = 100 * by_replicate([class_balanced(*sample) for sample in samples], folds)
        return Score(estimate, replicates.tolist(), design, [domain for domain, _, _ in terms], used)

    def terms(self, a: str, b: str, domains: Sequence[str], recipe: Recipe | None = None) -> list[Term]:
        return [(domain, self.setup(a, domain, recipe), self.setup(b, domain, recipe)) for domain in domains]

    def difference_between(
        self, a: str, b: str, domains: Sequence[str], recipe: Recipe | None = None, prediction: str = "top1"
    ) -> Score | None:
        return self.compare(self.terms(a, b, domains, recipe), prediction)

    # The same, as plain estimates

    def accuracy(self, seeds: Seeds, rows: np.ndarray) -> Estimate | None:
        return estimate_of(self.score_on(seeds, lambda fold: rows))

    def contrast(self, *terms: Term) -> tuple[Estimate | None, list[str], int]:
        """The difference, the domains that have both sides, and the number of replicates."""
        found = self.compare(terms)
        return (found.estimate, found.domains, found.design.replicates) if found else (None, [], 0)

    def between(self, a: str, b: str, domains: Sequence[str], recipe: Recipe | None = None) -> Any:
        return self.contrast(*self.terms(a, b, domains, recipe))


def family_of(result: Result) -> tuple[str, ...]:
    return result.args["model"], result.args["objective"], result.args["base"]


def estimate_of(score: Score | None) -> Estimate | None:
    return score.estimate if score else None


def mean_over_replicates(values: dict[Key, float | None]) -> float | None:
    design = design_of(values.keys())
    return mean_of([mean_of([values[key] for key in design.of_fold(fold)]) for fold in design.folds])


def metric(seeds: Seeds, domain: str, group: str, name: str) -> float | None:
    """From eval.json, in percent."""
    values: dict[Key, float | None] = {}
    for key, result in seeds.items():
        if scores := result.scores["domains"].get(domain, {}).get(group):
            values[key] = 100 * scores[name]
    return mean_over_replicates(values)


# ---- Bias or recognition -----------------------------------------------------------------------------------------


def curve(study: Study, result: Result, domain: str) -> tuple[np.ndarray, np.ndarray] | None:
    """Balanced top-1 (%) on the seen and on the held-out classes, as a threshold passes each image's margin."""
    if result.scores["domains"][domain].get("ausuc") is None:
        return None
    with np.load(result.folder / "predictions.npz") as file:
        own = np.isin(file["row"], study.all_test_rows[domain])
        labels, margins = file["label"][own], file["margin"][own]
        held = study.held_out[result.fold][labels]
        right = np.where(held, file["among_held_out"][own], file["among_seen"][own]) == labels
    worth = 100 * right / np.bincount(labels)[labels]  # each image's part of its class's accuracy
    _, step = np.unique(margins, return_inverse=True)
    lost, gained = (np.bincount(step, worth * group) / len(np.unique(labels[group])) for group in (~held, held))
    return lost.sum() - np.cumsum([0, *lost]), np.cumsum([0, *gained])


def with_area(seeds: Seeds, domain: str) -> Seeds:
    return {key: run for key, run in seeds.items() if run.scores["domains"][domain].get("ausuc") is not None}


def areas(seeds: Seeds, domain: str, keys: Sequence[Key]) -> np.ndarray:
    return np.array([100 * seeds[key].scores["domains"][domain]["ausuc"] for key in keys])


def area(seeds: Seeds, domain: str) -> Estimate | None:
    """Under the seen/held-out curve, in percent."""
    design = design_of(with_area(seeds, domain).keys())
    if not design.keys:
        return None
    scores = [areas(seeds, domain, design.of_fold(fold)) for fold in design.folds]
    return student(by_replicate(scores, design.folds), lowest=0.0)


def area_difference(study: Study, terms: Sequence[Term], tail: float = TAIL) -> Estimate | None:
    """An area grows with accuracy on the seen cells, so this is None unless both sides trained on them or neither."""
    for domain, a, b in terms:
        if len({domain in run.mixture["domains"] for run in [*a.values(), *b.values()]}) > 1:
            return None
    asked = len(terms)
    design, terms = study.paired_design([(d, with_area(a, d), with_area(b, d)) for d, a, b in terms])
    gains, folds = [], []
    for (domain, a, b), fold in itertools.product(terms, design.folds):
        gains.append(areas(a, domain, design.of_fold(fold)) - areas(b, domain, design.of_fold(fold)))
        folds.append(fold)
    whole = gains and len(terms) == asked  # a mean over fewer domains would pass for the one that was asked for
    return student(by_replicate(gains, folds), lowest=-100.0, tail=tail) if whole else None


# ---- Warnings ----------------------------------------------------------------------------------------------------


def natural_accuracy(study: Study, result: Result) -> Estimate | None:
    return study.accuracy({result.key: result}, study.all_test_rows[study.data.natural])


def has_learned(study: Study, result: Result) -> bool:
    """Not if the interval of its balanced top-1 on the natural domain reaches chance."""
    found = natural_accuracy(study, result)
    return found is None or found.low > study.chance


def favourite_class(study: Study, result: Result, domain: str) -> tuple[int, float]:
    """The label that takes most of its predictions in a domain, and its share of them."""
    counts = np.bincount(study.predicted(result, study.all_test_rows[domain]))
    return int(counts.argmax()), float(counts.max() / counts.sum())


def collapse(study: Study, result: Result, domain: str) -> Collapse | None:
    """One class takes over half of the predictions in this domain, and at least twice its true share."""
    label, share = favourite_class(study, result, domain)
    true_share = np.mean(study.data.label[study.all_test_rows[domain]] == label)
    return Collapse(study.data.classes[label], share) if share > 0.5 and share >= 2 * true_share else None


def definitions(folder: Path) -> dict[str, str]:
    """A copy of the code -> each top-level definition, without its comments, docstrings and layout."""
    found: dict[str, str] = collections.defaultdict(str)
    for path in sorted(folder.glob("*.py")):
        tree = ast.parse(path.read_bytes())
        for node in ast.walk(tree):
            if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node) is not None:
                del node.body[0]
        for node in tree.body:
            if isinstance(node, ast.ClassDef | ast.FunctionDef):
                name = node.name
            else:  # an assignment's target, or the keyword of any other statement
                name = re.split(r"\W", ast.unparse(node))[0]
            found[f"{name} in {path.name}"] += ast.dump(node)
    return found


def who_has(groups: dict[Any, list[str]]) -> str:
    """The smaller groups of runs, as the odd ones out."""
    _, *smaller = sorted(groups.values(), key=len, reverse=True)
    return listed(dict.fromkeys(itertools.chain(*smaller)), 3)


def code_differences(results: Sequence[Result]) -> list[str]:
    copies: dict[str, dict[str, str]] = {}  # version -> its definitions
    users: dict[str, list[str]] = collections.defaultdict(list)  # version -> runs
    unrecorded: dict[str, list[str]] = collections.defaultdict(list)  # commit -> runs
    for result in results:
        for version in result.config.get("code", [None]):
            folder = result.folder / "code" / str(version)
            if version not in copies and folder.is_dir():
                copies[version] = definitions(folder)
            if version in copies:
                users[version].append(result.name)
            else:
                unrecorded[result.config.get("commit") or "unknown"].append(result.name)

    found = []
    names = dict.fromkeys(itertools.chain(*copies.values()))
    changed = [name for name in names if len({copy.get(name) for copy in copies.values()}) > 1]
    if changed:
        alike: dict[str, list[str]] = collections.defaultdict(list)
        for version, runs in users.items():
            alike[json.dumps(copies[version], sort_keys=True)] += runs
        found.append(f"the code differs in {listed(changed)}; see code/ in the folders of {who_has(alike)}")
    if unrecorded and copies:
        found.append(f"the code may differ, as no copy was kept for {listed(itertools.chain(*unrecorded.values()), 3)}")
    elif len(unrecorded) > 1:
        found.append(f"the commit differs ({listed(commit[:10] for commit in unrecorded)}) for {who_has(unrecorded)}")
    return found


def differences(results: Sequence[Result], same_recipe: bool = True) -> list[str]:
    """What differs among runs that are pooled or compared, though it is no setting."""
    values: dict[str, dict[str, list[str]]] = collections.defaultdict(lambda: collections.defaultdict(list))
    for result in results:
        about = {"the training precision": result.args.get("precision")}
        about["the scoring precision"] = result.scores.get("precision")
        if same_recipe:
            shape = json.dumps(result.config.get("model_config"), sort_keys=True)
            about["the model's shape"] = zlib.crc32(shape.encode())
            about["the starting weights' content"] = result.config["data"].get("init")
        for library, version in result.config.get("versions", {}).items():
            if library != "python":
                about[f"the version of {library}"] = version
        for what, value in about.items():
            values[what][str(value)].append(result.name)
    found = code_differences(results)
    for what, groups in values.items():
        if len(groups) > 1:
            found.append(f"{what} differs ({listed(groups)}) for {who_has(groups)}")
    return found


# ---- Similarities ------------------------------------------------------------------------------------------------


def similarity(analysis: Json, domain: str | None, names: Sequence[str], group: str, kind: str = "score") -> Any:
    """The mean of these metrics, for `domain` against each other domain, or for all pairs."""
    values = []
    for pair in analysis["pairs"]:
        if pair["group"] == group and (domain is None or domain in pair["domains"]) and pair[kind]:
            values += [pair[kind][name] for name in names]
    return mean_of(values)


def middle_third(analysis: Json, prefix: str) -> list[str]:
    third = len(analysis["layers"]) // 3
    return [f"{prefix}/{layer}" for layer in analysis["layers"][third : len(analysis["layers"]) - third]]


CLAIMED_MEASURE = "linear CKA, middle layers"
MEASURES: dict[str, tuple[str, Callable[[Json], list[str]]]] = {  # name -> analysis, and the metrics to average
    CLAIMED_MEASURE: ("cka", lambda analysis: middle_third(analysis, "linear")),
    "RBF CKA, middle layers": ("cka", lambda analysis: middle_third(analysis, "rbf")),
    "SAE feature sharing": ("sae", lambda _: ["sharing"]),
    "circuit nodes, middle layers": ("circuits", lambda analysis: middle_third(analysis, "nodes")),
    "circuit edges": ("circuits", lambda _: ["edges"]),
    "WL kernel, 1 round": ("circuits", lambda _: ["wl1"]),
    "WL kernel, 2 rounds": ("circuits", lambda _: ["wl2"]),
    "WL kernel, 3 rounds": ("circuits", lambda _: ["wl3"]),
}


def held_out_sharing(study: Study, result: Result, domain: str, measure: str) -> float | None:
    """None unless the run was analysed on all its held-out classes, and scored on some."""
    name, metrics = MEASURES[measure]
    analysis = result.analyses.get(name)
    if not (analysis and set(study.held_out_names(result.fold)) <= set(analysis["classes"])):
        return None
    if not result.scores["domains"][domain]["held_out"]:
        return None
    return similarity(analysis, domain, metrics(analysis), "held_out")


def domain_points(study: Study, domain: str, measure: str, recipe: Recipe) -> list[Json]:
    """A point for each mixture that withholds the domain's held-out classes: its means over the same replicates."""
    sharing: dict[Mix, dict[Key, float | None]] = {}
    for mix in study.runs.get(recipe, ()):
        if not mix.allow and (mix.test_domain == domain or mix == study.mix(NATURAL_ONLY, domain)):
            runs = study.find(mix, domain, recipe)
            values = {key: held_out_sharing(study, run, domain, measure) for key, run in runs.items()}
            if defined := {key: value for key, value in values.items() if value is not None}:
                sharing[mix] = dict(defined)
    replicated = {mix: own for mix, own in sharing.items() if design_of(own.keys()).replicates >= REPLICATES}
    if len(replicated) >= 3:  # a mixture that lags must not take the others' replicates away
        sharing = replicated
    design = design_of(set.intersection(*map(set, sharing.values())) if sharing else ())
    if not design.keys:
        return []

    points = []
    for mix, values in sharing.items():
        runs = {key: study.runs[recipe][mix][key] for key in design.keys}
        x = mean_over_replicates({key: values[key] for key in design.keys})
        y = metric(runs, domain, "held_out", "balanced_top1")
        points.append({"mix": mix, "domain": domain, "x": x, "y": y, "design": design, "runs": list(runs.values())})
    return points


def sharing_points(study: Study, measure: str, recipe: Recipe) -> tuple[list[Json], Correlation | None]:
    """Each mixture's sharing and accuracy on its test domain, and their rank correlation within test domains."""
    groups = [points for domain in study.tests if (points := domain_points(study, domain, measure, recipe))]

    def axes(points: list[Json]) -> tuple[list[float], list[float]]:
        return [point["x"] for point in points], [point["y"] for point in points]

    # Only the domains that count are returned, unless none does.
    groups = [points for points in groups if has_order(*axes(points))] or groups
    groups = [points for points in groups if points[0]["design"].replicates >= REPLICATES] or groups
    return list(itertools.chain(*groups)), correlation_within([axes(points) for points in groups])


# ---- The claims --------------------------------------------------------------------------------------------------


class Contrast(NamedTuple):
    name: str
    headline: Score | None  # in held-out balanced top-1
    recognition: Score | None = None  # when only held-out classes compete


class Finding(NamedTuple):
    """A claim, on a study's main recipe."""

    claim: Claim
    verdict: str
    recognition_verdict: str | None
    contrasts: list[Contrast]
    correlation: Correlation | None
    design: Design  # the one with fewest replicates, of those that it rests on
    domains: list[str]
    unlearned: list[Result]
    collapsed: list[tuple[Result, str]]  # each with its test domain
    pending: int  # runs of its experiment that are still to come


def finding(
    study: Study,
    claim: Claim,
    contrasts: list[Contrast],
    correlation: Correlation | None = None,
    points: Sequence[Json] = (),
) -> Finding:
    scores = [contrast.headline for contrast in contrasts if contrast.headline]
    designs = [score.design for score in scores] + [point["design"] for point in points]
    design = min(designs, key=lambda design: design.replicates, default=Design([]))
    used = [pair for score in scores for pair in score.runs]
    used = list(dict.fromkeys(used + [(run, point["domain"]) for point in points for run in point["runs"]]))
    unlearned = [run for run in dict.fromkeys(run for run, _ in used) if not has_learned(study, run)]
    collapsed = [(run, domain) for run, domain in used if collapse(study, run, domain)]

    def decide(evidence: Sequence[Estimate | Correlation | None]) -> str:
        return verdict(*evidence) if design.replicates >= REPLICATES and not unlearned else "undecided"

    outcome = decide([estimate_of(contrast.headline) for contrast in contrasts] or [correlation])
    recognition = None
    if any(contrast.recognition for contrast in contrasts):
        recognition = decide([estimate_of(contrast.recognition) for contrast in contrasts])
    domains = list(dict.fromkeys(domain for _, domain in used))
    done = {run.name for run in study.results if run.scores and (claim is not SHARING or "cka" in run.analyses)}
    pending = set(study.plan.get(claim.experiment, ())) - done - study.gaps.keys()
    return Finding(
        claim, outcome, recognition, contrasts, correlation, design, domains, unlearned, collapsed, len(pending)
    )


def setup_contrasts(study: Study, claim: Claim) -> list[Contrast]:
    """A claim's contrasts are about the same test domains."""
    domains = study.tests
    for a, b in claim.contrasts:
        domains = [domain for domain, _, _ in study.paired_design(study.terms(a, b, domains))[1]]
    contrasts = []
    for a, b in claim.contrasts:
        terms = study.terms(a, b, domains)
        contrasts.append(Contrast(f"{a} − {b}", study.compare(terms), study.compare(terms, "among_held_out")))
    return contrasts


def overlap_contrast(study: Study) -> Contrast:
    """A sweep that is under way has not reached its smallest overlap, so the plan says which that is."""
    counts = [int(n) for name in study.plan.get(OVERLAP.experiment, ()) for n in re.findall(r"_keep(\d+)_", name)]
    counts += [mix.keep_classes for mix in study.runs.get(study.main, ()) if mix.keep_classes is not None]
    if not counts:
        return Contrast(f"smallest overlap − {CG_HIGH}", None)
    terms = []
    for domain in study.tests:
        smallest = study.mix(CG_HIGH, domain)._replace(imagenet_sketch=True, keep_classes=min(counts))
        terms.append((domain, study.find(smallest, domain), study.setup(CG_HIGH, domain)))
    return Contrast(f"smallest overlap (seen classes kept: {min(counts)}) − {CG_HIGH}", study.compare(terms))


def findings(study: Study) -> list[Finding]:
    points, correlation = sharing_points(study, CLAIMED_MEASURE, study.main)
    return [
        finding(study, DIVERSITY, setup_contrasts(study, DIVERSITY)),
        finding(study, PARTIAL, setup_contrasts(study, PARTIAL)),
        finding(study, OVERLAP, [overlap_contrast(study)]),
        finding(study, SHARING, [], correlation, points if correlation else ()),
    ]


# ---- Recipes side by side ----------------------------------------------------------------------------------------

RECIPE_MEASURES = HELD_OUT_TOP1, SEEN_TOP1, AREA, AMONG_HELD_OUT = "held-out", "seen", "area", "among held-out"


class Comparison(NamedTuple):
    """A recipe less the baseline, in points, averaged over test domains."""

    recipe: str
    setup: str
    measure: str
    baseline: float
    difference: Estimate
    verdict: str
    design: Design
    domains: list[str]
    runs: list[tuple[Result, str]]
    caveats: list[str]


def recipe_runs(study: Study, name: str, setup: str, domain: str) -> Seeds:
    """Those that `make compare` planned for it. Captions are part of a recipe, so they do not decide the setup."""
    planned, found = set(study.asked["recipes"][name]["runs"]), {}
    for result in study.results:
        withheld = result.name in planned and result.scores.get("domains", {}).get(domain, {}).get("withheld")
        if withheld and study.mix_of(result)._replace(captions="standard") == study.mix(setup, domain):
            found[result.key] = result
    return found


def corrected_tail(study: Study) -> float:
    """Bonferroni's, for the recipes that are set against the baseline. Equal ones count once."""
    distinct = {tuple(recipe["runs"]) for recipe in study.asked["recipes"].values()}
    return TAIL / max(1, len(distinct) - 1)


def baseline_value(terms: Sequence[Term], design: Design, measure: str) -> float:
    means = []
    for domain, _, seeds in terms:
        values: dict[Key, float | None] = {}
        for key in design.keys:
            scores = seeds[key].scores["domains"][domain]
            if measure == AREA:
                values[key] = scores["ausuc"]
            elif measure == AMONG_HELD_OUT:
                values[key] = scores["held_out"]["balanced_top1_among_held_out"]
            else:
                values[key] = scores["seen" if measure == SEEN_TOP1 else "held_out"]["balanced_top1"]
        means.append(mean_over_replicates(values) or 0.0)
    return 100 * float(np.mean(means))


def unexplained_settings(study: Study, names: Sequence[str], runs: Collection[Result]) -> list[str]:
    """Those in which the runs differ, though no flag of these recipes asks for it. A run may have been made anew."""
    flags = " ".join(study.asked["recipes"][name]["flags"] for name in names)
    explained = {flag.replace("-", "_") for flag in re.findall(r"(?:^| )--([\w-]+)", flags)} | {"seed", "precision"}
    for flag, follows in (("batch_size", "micro_batch"), ("init", "model")):
        explained |= {follows} if flag in explained else set()
    settings = [study.settings(run) for run in runs]
    keys = dict.fromkeys(key for own in settings for key in own if key not in explained)
    return [key for key in keys if any(own.get(key) != settings[0].get(key) for own in settings)]


def compare_recipe(study: Study, name: str, setup: str, domains: Sequence[str]) -> Iterator[Comparison]:
    baseline, tail = next(iter(study.asked["recipes"])), corrected_tail(study)
    terms = [(d, recipe_runs(study, name, setup, d), recipe_runs(study, baseline, setup, d)) for d in domains]
    headline = study.compare(terms, tail=tail)
    if not headline:
        return
    terms = [term for term in terms if term[0] in headline.domains]
    differences = {
        HELD_OUT_TOP1: headline.estimate,
        SEEN_TOP1: estimate_of(study.compare(terms, held_out=False, tail=tail)),
        AREA: area_difference(study, terms, tail),
        AMONG_HELD_OUT: estimate_of(study.compare(terms, "among_held_out", tail=tail)),
    }
    runs = {run for run, _ in headline.runs}
    unexplained = unexplained_settings(study, [name, baseline], runs)
    caveats = [f"the runs also differ in {listed(unexplained)}"] if unexplained else []
    if any(run.init for run in runs):
        caveats.append("pretrained weights may have seen the held-out cells")
    if collapsed := {run for run, domain in headline.runs if collapse(study, run, domain)}:
        caveats.append(f"{len(collapsed)} of {len(runs)} runs collapsed")

    no_verdict = ""
    if unexplained and len(set(map(family_of, runs))) == 1:  # another model, objective or base has its own defaults
        no_verdict = "undecided: the runs are unlike"
    elif not all(has_learned(study, run) for run in runs):
        no_verdict = "undecided: a run did not learn"
    design = headline.design
    for measure, estimate in differences.items():
        if estimate is None:
            continue
        outcome = no_verdict or {"supported": "higher", "contradicted": "lower"}.get(verdict(estimate), "undecided")
        if all(a == b for _, a, b in terms):  # no other seed or image could make them differ
            estimate, outcome = Estimate(0.0, 0.0, 0.0), "the same runs"
        elif measure == AREA and not design.over_folds and outcome in ("higher", "lower"):
            outcome += " on these test images"  # its interval covers the seeds alone
        value = baseline_value(terms, design, measure)
        yield Comparison(
            name, setup, measure, value, estimate, outcome, design, headline.domains, headline.runs, caveats
        )


def comparisons(study: Study, domains: Sequence[str] = ()) -> list[Comparison]:
    """Each recipe of the last `make compare` against the first, on these test domains or on all."""
    found: list[Comparison] = []
    for name, setup in itertools.product(list(study.asked.get("recipes", ()))[1:], SETUPS):
        found += compare_recipe(study, name, setup, domains or study.tests)
    return found


# ---- Every number ------------------------------------------------------------------------------------------------


class Number(NamedTuple):
    domain: str | None
    group: str | None
    metric: str
    value: float | None
    detail: str | None = None  # a class, an epoch or a layer
    other_domain: str | None = None


def group_numbers(domain: str, group: str, scores: Json | None) -> Iterator[Number]:
    for name, value in (scores or {}).items():
        if isinstance(value, int | float):
            yield Number(domain, group, name, value)


def score_numbers(study: Study, result: Result) -> Iterator[Number]:
    for domain, scores in result.scores.get("domains", {}).items():
        for group in GROUPS:
            yield from group_numbers(domain, group, scores[group])
            if scores[group] and group != "all":
                for name, value in scores[group]["per_class"].items():
                    yield Number(domain, group, "class_top1", value, name)
        yield Number(domain, "all", "chance", 1 / len(study.data.classes))
        yield Number(domain, "all", "ausuc", scores.get("ausuc"))
        label, share = favourite_class(study, result, domain)
        yield Number(domain, "all", "favourite_class_share", share, study.data.classes[label])
    yield from group_numbers("/imagenet", "all", result.scores.get("imagenet"))
    for point in result.scores.get("epochs", ()):
        for domain, groups in (point["domains"] | {"/imagenet": {"all": point["imagenet"]}}).items():
            for group, value in groups.items():
                yield Number(domain, group, "epoch_balanced_top1", value, str(point["epoch"]))


def analysis_numbers(name: str, analysis: Json) -> Iterator[Number]:
    for pair in analysis.get("pairs", ()):
        domain, other = pair["domains"]
        for kind in ("score", "within", "across", "floor"):
            for detail, value in (pair.get(kind) or {}).items():
                yield Number(domain, pair["group"], f"{name}_{kind}", value, detail, other)
    for pair in analysis.get("distances", ()):
        domain, other = pair["domains"]
        for kind in ("plain", "per_class"):
            yield Number(domain, "all", f"distance_{kind}", pair[kind], None, other)
    for domain, lines in analysis.get("faithfulness", {}).items():
        for kind, values in lines.items():
            for layer, value in zip(analysis["layers"], values, strict=True):
                yield Number(domain, "all", f"faithfulness_{kind}", value, layer)
    for key in ("explained_variance", "active_per_image", "dead_share"):
        yield Number(None, None, f"{name}_{key}", analysis.get(key))


COLUMNS = (
    "run", "recipe", "setup", "mixture", "test_domain", "fold", "seed",
    "domain", "withheld", "other_domain", "group", "metric", "detail", "value", "init",
)  # fmt: skip


def each_row(study: Study) -> Iterator[Json]:
    for result in study.results:
        mix = study.mix_of(result) if result.mixture else None
        about = {
            "run": result.name,
            "recipe": str(study.recipe(result)),
            "setup": study.setup_of(mix) if mix else None,
            "mixture": result.mixture["name"] if mix else None,
            "test_domain": mix.test_domain if mix else None,
            "fold": result.fold,
            "seed": result.seed,
            "init": result.init,
        }
        analyses = itertools.starmap(analysis_numbers, result.analyses.items())
        for number in itertools.chain(score_numbers(study, result), *analyses):
            if number.value is not None:
                row = about | number._asdict() | {"withheld": result.config["withheld"].get(number.domain)}
                yield {column: row[column] for column in COLUMNS}


def rows(work: str | Path) -> list[Json]:
    """The rows of report/results.csv: each number of each run. Scores are fractions."""
    return list(each_row(Study(work)))

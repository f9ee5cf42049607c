"""A study's plan joined with its runs: scores, intervals and verdicts. It imports neither torch nor matplotlib.

    import pandas, results
    table = pandas.DataFrame(results.rows("work/demo"))    # every number, as in report/results.csv
    study = results.Study("work/demo")
    study.difference_between("leave-out", "CG low", ["sketch"]).estimate
    results.findings(study)                                # the paper's claims, with their verdicts

docs/conclusions.md has the rules and the methods, and bench/calibration.py measures their error rates.
"""

import collections
import functools
import itertools
import json
import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy import special

Json = dict[str, Any]

FORMAT = 2  # of plan.json. Every other file has format 1
REPLICATES = 3  # the fewest that can give a verdict
TAIL = 0.025  # the chance of a false verdict, each way
PERMUTATIONS = 20_000
FEWEST_MIXTURES = 5  # for the fourth claim: no order of four is rare enough
MOST_COPIED = 0.01  # of the scored images, that a run may have trained on

# ---- Setups and claims -------------------------------------------------------------------------------------------

NATURAL_ONLY, LEAVE_OUT, CG_LOW, CG_HIGH = "natural-only", "leave-out", "CG low", "CG high"
# The domains that join the natural one, given all the domains and the test domain.
SETUPS: dict[str, Callable[[set[str], str], set[str]]] = {
    NATURAL_ONLY: lambda every, test: set(),
    LEAVE_OUT: lambda every, test: every - {test},
    CG_LOW: lambda every, test: {test},
    CG_HIGH: lambda every, test: every,
}
# What is measured, on a test domain: balanced top-1 on either group of classes, the area under the curve between
# the two, and balanced top-1 when only held-out classes compete.
MEASURES = HELD_OUT, SEEN, AREA, RECOGNITION = "held-out", "seen", "area", "among held-out"
CKA = "CKA"  # the fourth claim's measure of sharing
PER_RUN = AREA, CKA  # one number for a run, and none for an image
GROUPS = {"held_out": "held-out", "seen": "seen", "all": "all"}

DIVERSITY = "1. Domain diversity is essential."
PARTIAL = "2. Seeing part of the test domain can be worse than seeing none."
OVERLAP = "3. The gap narrows when the test domain's training classes overlap less with those queried."
SHARING = "4. Generalization goes with representations shared across domains."
# Pairs of setups, of which the first should score higher.
CLAIMED = {DIVERSITY: [(LEAVE_OUT, NATURAL_ONLY), (CG_HIGH, CG_LOW)], PARTIAL: [(LEAVE_OUT, CG_LOW)]}
CONTRASTS = [*CLAIMED[DIVERSITY], *CLAIMED[PARTIAL], (LEAVE_OUT, CG_HIGH)]
DIRECTIONS = {"supported": "higher", "contradicted": "lower"}  # a verdict on a difference that nobody claimed
# A mixture's option -> the experiment that varies it.
SWEEPS = {"added": "diversity", "allow": "allow", "imagenet_sketch": "overlap"}


class ResultsError(Exception):
    """A fault that the user can mend."""


def setup_named(text: str) -> str:
    """As the report spells it, or as Make does: cg-low."""
    for setup in SETUPS:
        if text.lower().replace(" ", "-") == setup.lower().replace(" ", "-"):
            return setup
    raise ResultsError(f"unknown setup {text!r}; choose from: natural-only, leave-out, cg-low, cg-high")


def listed(items: Iterable[str], most: int = 5) -> str:
    items = list(dict.fromkeys(items))
    return ", ".join(items[:most]) + (f" and {len(items) - most} more" if len(items) > most else "")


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


Sample = tuple[np.ndarray, np.ndarray]  # one test set: values [seeds, images], and labels [images]


def student_t(replicates: float, tail: float = TAIL) -> float:
    """With infinitely many, it is the normal quantile."""
    return float(special.stdtrit(replicates - 1, 1 - tail))


def class_balanced(values: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """[seeds]: the mean over classes of the mean over each one's images."""
    _, which, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    return np.asarray(values @ (1 / sizes[which]) / len(sizes))


def by_replicate(samples: Sequence[Sample], folds: Sequence[int] = ()) -> np.ndarray:
    """Each replicate's class-balanced mean over the test sets, given each test set's fold.

    With three folds or more a replicate is a fold, averaged over its seeds. Otherwise it is a seed.
    """
    scores = [class_balanced(*sample) for sample in samples]
    if len(set(folds)) < REPLICATES:
        return np.asarray(np.mean(scores, axis=0))
    means = np.array([own.mean() for own in scores])
    return np.array([means[np.equal(folds, fold)].mean() for fold in sorted(set(folds))])


def replicate_reach(replicates: np.ndarray, tail: float = TAIL, count: int = 0) -> float:
    """Half of Student's interval for their mean, or for that of `count` replicates that vary as they do."""
    count = count or len(replicates)
    return student_t(count, tail) * float(replicates.std(ddof=1)) / math.sqrt(count) if count > 1 else 0.0


def paired_image_variance(sample: Sample, classes: int) -> float:
    """How a test set's class-balanced difference varies when each class's images are drawn again.

    Each class gains two imaginary images, one for each side (Bonett and Price 2012). So a unanimous handful is
    not certainty, and a class with no image, of the `classes` that should be there, could go either way.
    """
    values, labels = sample
    _, which, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    per_image = values.mean(0)
    mean = np.bincount(which, per_image) / (sizes + 2)
    square = (np.bincount(which, per_image**2) + 2) / (sizes + 2)
    missing = max(0, classes - len(sizes))
    return float((((square - mean**2) / sizes).sum() + missing) / len(sizes) ** 2)


def difference(
    samples: Sequence[Sample], folds: Sequence[int] = (), classes: int = 0, tail: float = TAIL, repeats: int = 1
) -> Estimate:
    """The class-balanced mean of values that are paired differences of hits, in percentage points.

    `folds` gives each sample's fold, and `classes` the number that each should have. `repeats` is the number
    of samples that an image may be in.
    """
    replicates = by_replicate(samples, folds)
    mean = float(replicates.mean())
    if len(replicates) < REPLICATES:
        return Unreplicated(100 * mean, -100.0, 100.0)
    reach = replicate_reach(replicates, tail)
    # Folds share no held-out image, so their spread holds the images' noise, unless a tie hides it. Otherwise that
    # noise is added, with a quantile of its own (Banerjee 1961): three seeds that agree must not pass for many.
    if len(set(folds)) < REPLICATES or repeats > 1 or reach < 1e-9:
        images = repeats * sum(paired_image_variance(sample, classes) for sample in samples) / len(samples) ** 2
        reach = math.hypot(reach, student_t(math.inf, tail) * math.sqrt(images))
    return Estimate(100 * mean, 100 * max(-1.0, mean - reach), 100 * min(1.0, mean + reach))


def proportion(samples: Sequence[Sample], folds: Sequence[int] = (), shared: bool = False) -> Estimate:
    """Of hits, in percent: Wilson's interval, at the number of images that would vary as these images and runs do.

    With one replicate it covers the test images alone. `shared` says that the samples have the same images.
    """
    replicates, z = by_replicate(samples, folds), student_t(math.inf)
    p = min(1.0, float(replicates.mean()))
    sizes = [np.unique(labels, return_counts=True)[1] for _, labels in samples]
    images = [float(len(own) ** 2 / (1 / own).sum()) for own in sizes]  # Kish's effective number
    from_images = 1 / min(images) / (1 if shared else len(images))
    from_runs = (replicate_reach(replicates) / z) ** 2 / (p * (1 - p)) if 1e-9 < p < 1 - 1e-9 else 0.0
    within_spread = len(set(folds)) >= REPLICATES and not shared  # as in `difference`
    n = 1 / (max(from_images, from_runs) if within_spread else from_images + from_runs)
    centre = (p + z**2 / (2 * n)) / (1 + z**2 / n)
    reach = z * math.sqrt(p * (1 - p) / n + z**2 / (4 * n**2)) / (1 + z**2 / n)
    return Estimate(100 * p, 100 * max(0.0, min(p, centre - reach)), 100 * max(p, min(1.0, centre + reach)))


def student(replicates: np.ndarray, lowest: float, tail: float = TAIL) -> Estimate:
    """Student's interval for a mean that lies between `lowest` and 100."""
    mean, reach = float(replicates.mean()), replicate_reach(replicates, tail)
    if len(replicates) < REPLICATES:
        return Unreplicated(mean, lowest, 100.0)
    return Estimate(mean, max(lowest, mean - reach), min(100.0, mean + reach))


def what_would_decide(estimate: Estimate, replicates: np.ndarray, tail: float) -> str:
    """For planning another study: adding runs to this one until a verdict comes gives false verdicts."""
    if not replicates.any():
        return "its sides tie in every replicate"
    reach = max(estimate.high - estimate.value, estimate.value - estimate.low)
    from_images = math.sqrt(max(0, reach**2 - replicate_reach(replicates, tail) ** 2))
    for count in range(len(replicates) + 1, 200):
        if math.hypot(from_images, replicate_reach(replicates, tail, count)) < abs(estimate.value):
            return f"a new study would need about {count} replicates for an effect of this size"
    return "replicates cannot decide so small an effect, which needs more test images or classes"


def correlation_within(groups: Sequence[tuple[Sequence[float], Sequence[float]]]) -> Correlation | None:
    """The mean of Spearman's correlation within each group of (x, y), where the groups' points match one to one.

    One permutation serves all groups, so a mixture that is high on both axes everywhere counts as one coincidence.
    """
    from scipy import stats  # slow to import

    if not groups or any(len(x) < 3 or min(len(set(x)), len(set(y))) < 2 for x, y in groups):
        return None
    x, y = stats.zscore(stats.rankdata(groups, axis=2), axis=2).transpose(1, 0, 2)  # each [groups, points]
    orders = np.random.default_rng(0).permuted(np.tile(np.arange(x.shape[1]), (PERMUTATIONS, 1)), axis=1)
    value, by_chance = float(np.mean(x * y)), (x[:, None] * y[:, orders]).mean((0, 2))
    above, below = int((by_chance >= value - 1e-9).sum()), int((by_chance <= value + 1e-9).sum())
    return Correlation(value, (above + 1) / (PERMUTATIONS + 1), (below + 1) / (PERMUTATIONS + 1))


def verdict(evidence: Estimate | Correlation | None) -> str:
    """By the numbers alone. A contrast's own verdict also heeds the objections below."""
    if isinstance(evidence, Correlation):
        above, below = evidence.p_above <= TAIL, evidence.p_below <= TAIL
    else:
        above, below = (evidence.low > 0, evidence.high < 0) if evidence else (False, False)
    return "supported" if above else "contradicted" if below else "undecided"


def mean_of(values: Sequence[float | None]) -> float | None:
    """Undefined if one of them is."""
    return None if not values or None in values else float(np.mean(np.array(values, float)))


# ---- Runs --------------------------------------------------------------------------------------------------------


def read_json(path: Path) -> Json:
    """Empty if there is no such file."""
    try:
        content: Json = json.loads(path.read_bytes()) if path.exists() else {}
    except ValueError as error:
        raise ResultsError(f"{path} is damaged ({error}): delete it and rerun the stage that writes it") from error
    if content.get("format", FORMAT) > FORMAT:
        raise ResultsError(f"{path} has format {content['format']}, which is newer than this clipstudy: upgrade it")
    return content


class Result:
    """A run's files. It has no `scores` until it is evaluated."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.name, self.config = folder, folder.name, read_json(folder / "config.json")
        self.args, self.mixture, self.data = self.config["args"], self.config["mixture"], self.config["data"]
        self.fold: int = self.config.get("fold", 0)
        self.seed: int = self.args["seed"]
        self.init: str | None = None if self.args.get("init", "none") == "none" else self.args["init"]
        self.scores = read_json(folder / "eval.json") if (folder / "predictions.npz").exists() else {}

    @functools.cached_property
    def analyses(self) -> dict[str, Json]:
        return {path.stem: read_json(path) for path in sorted(self.folder.glob("analysis/[!.]*.json"))}

    @functools.cached_property
    def predictions(self) -> dict[str, np.ndarray]:
        """Each scored image's `row` in the manifest, in order, its best class, and its best held-out class."""
        with np.load(self.folder / "predictions.npz") as file:
            rows, top5, among_held_out = (
                np.concatenate([file[name] for name in (key, f"rest_{key}") if name in file])
                for key in ("row", "top5", "among_held_out")
            )
        found = {"row": rows, "top1": top5[:, 0], "among_held_out": among_held_out}
        # Every run's are held at once, so they are kept small.
        return {name: values[rows.argsort()].astype(np.min_scalar_type(values.max())) for name, values in found.items()}

    def predicted(self, rows: np.ndarray, kind: str = "top1") -> np.ndarray:
        places = np.searchsorted(self.predictions["row"], rows)
        if (self.predictions["row"].take(places, mode="clip") != rows).any():
            raise ResultsError(f"{self.folder}/predictions.npz lacks some images: delete it and score the run again")
        return np.asarray(self.predictions[kind][places])

    def metric(self, domain: str, group: str, name: str = "balanced_top1") -> float | None:
        """From eval.json, in percent."""
        scores = self.scores["domains"][domain][group]
        return 100 * scores[name] if scores else None


# ---- The plan ----------------------------------------------------------------------------------------------------


class Row(NamedTuple):
    """A run that an experiment needs. One that several experiments or test domains share has a row for each."""

    experiment: str
    recipe: str  # a name for its settings
    setup: str
    options: Json  # what its mixture has beyond the setup: `added` domains, and common.Mixture's options
    test_domain: str
    fold: int
    seed: int
    run: str  # its folder, under WORK/runs
    mixture: str  # its name
    settings: Json  # of 03_train.py, with the defaults filled in
    flags: Sequence[str] = ()  # for 03_train.py
    analyses: Sequence[str] = ()


class Plan(NamedTuple):
    rows: list[Row]
    settings: Json  # the study's own, which the claims are about
    unscored: Collection[str] = ()  # runs that a plan of format 1 names for the claims, of which nothing else is known


def recipe_name(settings: Json, others: Iterable[Json] = ()) -> str:
    """The model, objective and base set, and the settings in which it differs from other recipes with those."""
    family = {name: settings[name] for name in ("model", "objective", "base")}
    relatives = [other for other in others if family.items() <= other.items()] + [settings | {"init": "none"}]
    parts = [family["model"], family["objective"], f"base {family['base']}"]
    for name, value in settings.items():
        if any(other.get(name) != value for other in relatives):
            parts.append(f"{name} {value}")
    return ", ".join(parts)


def setups_of(study: "Study", run: Result, domain: str) -> list[tuple[str, Json]]:
    """What a run's mixture is to a test domain: a setup and its options. With two domains, it can be two setups."""
    domains, test_domain = set(run.mixture["domains"]) - {study.natural}, run.mixture["test_domain"]
    if test_domain != domain and (test_domain or domains):
        return []
    options = {}
    for name, value in run.mixture.items():
        if name not in ("name", "domains", "test_domain", "budget") and value != study.implied["mixture"].get(name):
            options[name] = value
    if not test_domain:
        return [(NATURAL_ONLY, options)]
    every = set(study.domains) - {study.natural}
    exact = [setup for setup in (LEAVE_OUT, CG_LOW, CG_HIGH) if SETUPS[setup](every, domain) == domains]
    added = {"added": sorted(domains - {domain})}
    return [(setup, options) for setup in exact] or [(CG_LOW if domain in domains else NATURAL_ONLY, options | added)]


def derive_plan(study: "Study", named: Json) -> Plan:
    """From the configs of runs that were made by hand, or whose plan has format 1 and so only `named` them."""
    planned = set(itertools.chain(*named.get("experiments", {}).values()))
    runs = [run for run in study.runs.values() if run.mixture and run.scores]
    tested = {run.mixture["test_domain"] for run in runs} - {None} or set(study.domains) - {study.natural}

    def standing(row: Row) -> tuple[bool, bool, bool]:
        """Among equal runs: being planned, having the natural budget, and having the name that stage 03 gives."""
        run = study.runs[row.run]
        model = re.sub(r"[^A-Za-z0-9_-]", "_", run.args["model"])  # as common.run_name has it
        given = f"{model}_{run.args['objective']}_{run.args['base']}_{row.mixture}_seed{row.seed}"
        return run.name in planned, run.mixture.get("budget") == "natural", run.name == given

    equal = collections.defaultdict(list)
    for run, domain in itertools.product(runs, sorted(tested)):
        for setup, options in setups_of(study, run, domain):
            about = (study.recipe(run), setup, options, domain, run.fold, run.seed)
            experiment = "upper" if options == {"allow": 1} else SWEEPS.get(next(iter(options), ""), "others")
            equal[json.dumps(about)].append(Row(experiment, *about, run.name, run.mixture["name"], study.settings(run)))
    rows = []
    for own in equal.values():
        first, *rest = sorted(own, key=standing, reverse=True)
        if not rest or standing(first) > standing(rest[0]):  # otherwise nothing says which is meant
            rows.append(first)

    def usual(rows: list[Row]) -> Json:
        return max(rows, key=lambda row: sum(row.recipe == other.recipe for other in rows)).settings if rows else {}

    headline = [row for row in rows if row.run in named.get("headline", ())]
    main = usual(headline or [row for row in rows if row.settings["objective"] == "clip"] or rows)
    plan, compared = [], set()
    for name, recipe in named.get("recipes", {}).items():
        own = [row for row in rows if row.run in recipe["runs"]]
        settings = usual(own)
        plan += [row._replace(experiment="compare", recipe=name, settings=settings) for row in own]
        compared |= set(recipe["runs"])
    for row in rows:
        if row.settings == main and not row.options:
            plan.append(row._replace(experiment="main"))
        elif row.run not in compared:
            plan.append(row)
    return Plan(plan, main, sorted(set(named.get("headline", ())) - {run.name for run in runs}))


# ---- Replicates --------------------------------------------------------------------------------------------------


class Key(NamedTuple):
    """What pairs two runs."""

    domain: str
    fold: int
    seed: int


Side = dict[Key, Any]  # the planned runs of one recipe and mixture: each a Result, or None while there is none
Cells = Collection[tuple[str, int, int]]  # each a test domain, a fold and a label


class Design(list[Key]):
    """The test domains, folds and seeds that an estimate rests on."""

    def each(self, field: str) -> list[Any]:
        return sorted({getattr(key, field) for key in self})

    @property
    def over_folds(self) -> bool:
        return len(self.each("fold")) >= REPLICATES

    @property
    def replicates(self) -> int:
        return len(self.each("fold" if self.over_folds else "seed"))

    def __str__(self) -> str:
        kind = "fold" if self.over_folds else "seed"
        return f"{self.replicates} {kind}s" if self.replicates > 1 else "one seed"


def slices(design: Design, field: str) -> Iterator[Design]:
    """What all of its domains, or all of its folds, have in common. Then each of them alone."""
    values = design.each(field)
    yield Design(key for key in design if all(key._replace(**{field: value}) in design for value in values))
    for value in values:
        yield Design(key for key in design if getattr(key, field) == value)


def balanced(keys: Design) -> Design:
    """As many of these as can be averaged: each test domain must have the same folds and seeds.

    Where a replicate is a seed, so must each fold. A domain or a fold that lags is left out, if it would take the
    others' replicates away.
    """
    choices: list[Design] = []
    for design in slices(keys, "domain"):
        choices += [design] if design.over_folds else slices(design, "fold")
    best = max(choices, key=lambda design: min(design.replicates, REPLICATES))
    # Any other domain that has all of those joins.
    whole = [d for d in keys.each("domain") if all(key._replace(domain=d) in keys for key in best)]
    return Design(sorted({key._replace(domain=domain) for key in best for domain in whole}))


class Score(NamedTuple):
    """An accuracy, an area or a difference, in percent or points."""

    estimate: Estimate
    replicates: list[float]
    design: Design
    verdict: str = "undecided"  # of a difference
    reason: str = ""  # why it is undecided


# ---- A study -----------------------------------------------------------------------------------------------------


class Study:
    """A work folder: its dataset's labels, its plan, and the runs that count for the plan's rows."""

    def __init__(self, work: str | Path) -> None:
        self.work = Path(work)
        self.info = read_json(self.work / "manifests/domains/manifest.json")
        if not self.info:
            raise ResultsError(f"{work} has no manifests/domains/manifest.json: name the study's folder")
        self.domains, self.classes, self.natural = self.info["domains"], self.info["classes"], self.info["natural"]
        index = np.load(self.work / "manifests/domains/index.npy")
        self.label, self.domain, self.train = index["label"], index["domain"], index["train"]
        self.chance = 100 / len(self.classes)

        self.runs = {path.parent.name: Result(path.parent) for path in sorted(self.work.glob("runs/[!.]*/config.json"))}
        self.held_out = {0: np.isin(self.classes, self.info["held_out"])}  # fold -> by label
        # What a run did if it does not record a setting or an option: it was made before there was one.
        self.implied: Json = {"args": {}, "mixture": {"allow": 0, "captions": "standard", "imagenet_sketch": False}}
        stored = read_json(self.work / "plan.json")
        for record in [*(run.config for run in self.runs.values()), stored]:
            for part, values in record.get("implied", {}).items():
                self.implied[part] |= values
        for run in self.runs.values():
            self.admit(run)

        self.not_applicable: list[str] = stored.get("not_applicable", [])  # experiments that this dataset cannot have
        if "rows" in stored:
            self.plan = Plan([Row(**row) for row in stored["rows"]], stored["settings"])
        else:
            self.plan = derive_plan(self, stored)
        self.tests = [domain for domain in self.domains if self.planned(test_domain=domain)]

    def admit(self, run: Result) -> None:
        held_out = np.isin(self.classes, run.data.get("held_out", self.info["held_out"]))
        same_classes = (self.held_out.setdefault(run.fold, held_out) == held_out).all()
        if not same_classes or {run.data["domains"], run.scores.get("test_set")} - {self.info["digest"], None}:
            raise ResultsError(f"{run.folder} was made from other data or held-out classes than the rest: move it away")

    def settings(self, run: Result) -> Json:
        """Those that make a recipe. The precision, like the seed, only changes a run's luck."""
        every = self.implied["args"] | run.args if run.mixture else run.args
        return {name: value for name, value in every.items() if name not in ("seed", "precision")}

    def recipe(self, run: Result) -> str:
        return recipe_name(self.settings(run), self.recipes)

    @functools.cached_property
    def recipes(self) -> list[Json]:
        return list({str(self.settings(run)): self.settings(run) for run in self.runs.values()}.values())

    # Joining the plan with the runs

    def state(self, row: Row) -> str:
        """Why the row's run does not count. Empty if it does."""
        run = self.runs.get(row.run)
        if not run:
            return "not trained"
        recorded = self.implied["args"] | run.args | {"mixture": run.mixture and run.mixture["name"]}
        planned = row.settings | {"mixture": row.mixture, "seed": row.seed}
        if changed := [f"{name} {recorded.get(name)}" for name in planned if recorded.get(name) != planned[name]]:
            return f"trained with {listed(changed)}, which is not what was planned"
        if row.test_domain not in run.scores.get("domains", ()):
            return "not scored"
        if not (run.config["withheld"][row.test_domain] or run.mixture["allow"]):
            return "trained on the held-out classes"
        return ""

    def planned(self, **wanted: Any) -> list[Row]:
        """The plan's rows that have these values."""
        return [row for row in self.plan.rows if all(getattr(row, name) == wanted[name] for name in wanted)]

    def side(self, **wanted: Any) -> Side:
        """The runs of those rows."""
        rows = self.planned(**wanted)
        return {Key(r.test_domain, r.fold, r.seed): None if self.state(r) else self.runs[r.run] for r in rows}

    def setup(self, setup: str, domains: Collection[str] = (), **options: Any) -> Side:
        """Under the study's own settings, whichever experiment asked for them. On these test domains or on all."""
        return on(self.side(setup=setup, options=options, settings=self.plan.settings), domains or self.tests)

    # Scores

    def rows(self, domain: str, fold: int = 0, measure: str | None = None, whole: bool = False) -> np.ndarray:
        """A domain's test images, or those that a measure is of. `whole` adds the training images."""
        chosen = (self.domain == self.domains.index(domain)) & (whole | ~self.train)
        if measure:
            chosen &= self.held_out[fold][self.label] != (measure == SEEN)
        return np.flatnonzero(chosen)

    def value(self, run: Result, domain: str, measure: str) -> Any:
        """What the run's files hold for a measure. None where it is undefined."""
        if measure == CKA:
            return held_out_cka(self, run, domain)
        return run.scores["domains"][domain].get({AREA: "ausuc", SEEN: "seen"}.get(measure, "held_out"))

    def samples(self, side: Side, design: Design, measure: str, whole: bool, without: Cells = ()) -> list[Sample]:
        """One for each test domain and fold: hits [seeds, images], or one number a run."""
        samples = []
        for (domain, fold), keys in itertools.groupby(design, lambda key: key[:2]):
            runs = [side[key] for key in keys]
            if measure in PER_RUN:
                samples.append((np.array([[self.value(run, domain, measure)] for run in runs]), np.zeros(1)))
                continue
            rows = self.rows(domain, fold, measure, whole and measure != SEEN)
            rows = rows[~np.isin(self.label[rows], [cell[2] for cell in without if cell[:2] == (domain, fold)])]
            kind = "among_held_out" if measure == RECOGNITION else "top1"
            hits = np.stack([run.predicted(rows, kind) for run in runs]) == self.label[rows]
            samples.append((hits.astype(float), self.label[rows]))
        return samples

    def design(self, sides: Sequence[Side], measure: str) -> Design:
        """What all these sides have, where the measure is defined."""
        if measure not in (*MEASURES, CKA):
            raise ResultsError(f"unknown measure {measure!r}; choose from: {', '.join(MEASURES)}, {CKA}")
        if measure == RECOGNITION and self.held_out[0].sum() < 2:  # a lone class has nothing to be told from
            return Design()
        keys = Design()
        for key in sides[0]:
            runs = [side.get(key) for side in sides]
            if all(run and self.value(run, key.domain, measure) is not None for run in runs):
                keys.append(key)
        return balanced(keys)

    def score(self, side: Side, measure: str = HELD_OUT, whole: bool | None = None) -> Score | None:
        """Scores that stand side by side must be given the same `whole`."""
        design = self.design([side], measure)
        if not design:
            return None
        samples = self.samples(side, design, measure, scored_whole([side]) if whole is None else whole)
        replicates = 100 * by_replicate(samples, folds_of(design))
        estimate = (
            student(replicates, 0.0) if measure in PER_RUN else proportion(samples, folds_of(design), measure == SEEN)
        )
        return Score(estimate, replicates.tolist(), design)

    def contrast(
        self, plus: Sequence[Side], minus: Sequence[Side], measure: str = HELD_OUT, tail: float = TAIL
    ) -> Score | None:
        """The sum of some sides less that of others, paired by fold, seed and image, and averaged over test domains."""
        sides = [with_cka(self, side) if measure == CKA else side for side in (*plus, *minus)]
        design = self.design(sides, measure)
        folds, whole = folds_of(design), scored_whole(sides)
        if not design or (measure == AREA and not trained_alike(sides, design)):
            return None

        def measured(without: Cells) -> tuple[Estimate | None, np.ndarray]:
            gains = []
            for own in zip(*(self.samples(side, design, measure, whole, without) for side in sides), strict=True):
                values, labels = [values for values, _ in own], own[0][1]
                gains.append((np.sum(values[: len(plus)], 0) - np.sum(values[len(plus) :], 0), labels))
                if without and len(set(labels)) < 2:  # so an area, which cannot leave a class out, is undecided too
                    return None, np.zeros(0)
            replicates = 100 * by_replicate(gains, folds)
            if measure in PER_RUN:
                return student(replicates, -100.0, tail), replicates
            if measure == SEEN:  # every fold scores nearly the same images
                return difference(gains, folds, 0, tail, len(set(folds))), replicates
            return difference(gains, folds, 0 if without else int(self.held_out[0].sum()), tail), replicates

        estimate, replicates = measured(())
        assert estimate
        reason = objection(self, sides, design, measure)
        if not reason and verdict(estimate) == "undecided":
            reason = what_would_decide(estimate, replicates, tail)
        if not reason and measure != CKA:  # which does not rest on predictions
            reason = collapse(self, sides, design, verdict(estimate), measured)
        return Score(estimate, replicates.tolist(), design, "undecided" if reason else verdict(estimate), reason)

    def difference_between(self, a: str, b: str, domains: Sequence[str] = (), measure: str = HELD_OUT) -> Score:
        """Of two setups, on these test domains or on all."""
        if unknown := set(domains) - set(self.tests):
            raise ResultsError(f"{listed(unknown)} is not among the test domains: {', '.join(self.tests)}")
        found = self.contrast([self.setup(setup_named(a), domains)], [self.setup(setup_named(b), domains)], measure)
        if not found:
            raise ResultsError(f"{a} and {b} have no scored runs in common that {measure} can be compared on")
        return found


def on(side: Side, domains: Collection[str]) -> Side:
    return {key: run for key, run in side.items() if key.domain in domains}


def folds_of(design: Design) -> list[int]:
    """Of each of Study.samples."""
    return [fold for _, fold in sorted({key[:2] for key in design})]


def scored_whole(sides: Iterable[Side]) -> bool:
    """Were all these runs scored on the withheld cells' training images too?"""
    scores = [run.scores["domains"][key.domain] for side in sides for key, run in side.items() if run]
    return all("held_out_whole" in own for own in scores)


def trained_alike(sides: Sequence[Side], design: Design) -> bool:
    """An area grows with accuracy on the seen cells, so it compares only runs that all trained on them, or none."""
    return len({key.domain in side[key].mixture["domains"] for side in sides for key in design}) == 1


# ---- What stands in the way of a verdict -------------------------------------------------------------------------


def has_learned(study: Study, run: Result) -> bool:
    """Not if the interval of its balanced top-1 on the natural domain reaches chance."""
    rows = study.rows(study.natural)
    hits = run.predicted(rows) == study.label[rows]
    return not len(rows) or proportion([(hits[None], study.label[rows])]).low > study.chance


def favourite_class(run: Result, rows: np.ndarray) -> tuple[int, float]:
    """The label that takes most of its predictions on these images, and its share of them."""
    counts = np.bincount(run.predicted(rows), minlength=1)
    return int(counts.argmax()), float(counts.max() / max(1, len(rows)))


def collapsed_onto(study: Study, run: Result, domain: str) -> set[int]:
    """A class that takes over half of the predictions, and twice its true share: in a domain, or its held-out part."""
    labels = set()
    for rows in (study.rows(domain), study.rows(domain, run.fold, HELD_OUT)):
        label, share = favourite_class(run, rows)
        if share > 0.5 and share >= 2 * np.mean(study.label[rows] == label):
            labels.add(label)
    return labels


def collapse(
    study: Study, sides: Sequence[Side], design: Design, outcome: str, measured: Callable[[Cells], Any]
) -> str:
    """A run that calls everything one class scores 100 % on it, having recognised nothing.

    So the `outcome` must also hold without such cells. `measured` gives the evidence without some, and its details.
    """
    cells = set()
    for side, key in itertools.product(sides, design):
        cells |= {(key.domain, key.fold, label) for label in collapsed_onto(study, side[key], key.domain)}
    if not cells or verdict(measured(cells)[0]) == outcome:
        return ""
    names = listed((f"{study.classes[label]} in {domain}" for domain, _, label in sorted(cells)), 3)
    return f"runs collapsed onto one class ({names}), and it does not hold without those images"


def leak(study: Study, run: Result, domain: str) -> str:
    """Did it train on copies of the images that it is scored on, or might it have?"""
    audit = read_json(study.work / "splits" / f"{run.mixture['name']}.audit.json")
    audits = [audit if audit.get("mixture") == run.data["mixture"] else {}]
    for base in (name for name in run.data if name.startswith("base-")):
        audit = read_json(study.work / "splits" / f"{base}{f'_fold{run.fold}' if run.fold else ''}.audit.json")
        audits.append(audit | {"copied": []} if run.config.get("drops_copies") else audit)
    if not all("copied" in audit and "checked" in audit for audit in audits):
        return "its runs have not been audited for copies: run `make report`, or 02_make_splits.py with each --fold"
    if not all(audit["checked"] for audit in audits):
        return "the images were never checked (--skip-images), so copies may have leaked"
    copied = [row for audit in audits for row in audit["copied"]]
    for whole in (False, True):
        rows = study.rows(domain, run.fold, HELD_OUT, whole)
        if (count := np.isin(rows, copied).sum()) > MOST_COPIED * len(rows):
            return f"{run.name} trained on copies of {count} of the {len(rows)} held-out images of {domain}"
    return ""


def how_made(study: Study, run: Result, same_recipe: bool) -> Json:
    """What must be the same for runs that are compared. Whatever a run does not record is taken to be so."""
    how = {name: digest for name, digest in run.data.items() if name.startswith("base-")}
    if run.mixture["test_domain"]:  # a stored `fit` budget is the paper's wherever that could be made
        how["the budget"] = run.mixture.get("budget") == "natural"
    for name, value in run.scores.get("made_from", {}).items():
        if name.startswith("behaviour"):
            how[name.replace("behaviour of", "how the code scores")] = value
    if same_recipe:
        how |= study.settings(run) | {"the model's shape": run.config.get("model_config")}
        how["the starting weights"] = None if run.data.get("init") == run.init else run.data.get("init")
        how["how the code trains"] = run.config.get("behaviour")
    return {name: value for name, value in how.items() if value is not None}


def unlike(study: Study, runs: Collection[Result]) -> str:
    """What differs among these runs, that their recipes do not name."""
    planned = {row.run: str(row.settings) for row in study.plan.rows}
    first: dict[tuple[str, str], tuple[Result, Any]] = {}  # (recipe, what) -> who had it first, and its value
    # Some things must be the same for all of them, and more for those of one recipe.
    for run, same_recipe in itertools.product(runs, (False, True)):
        for name, value in how_made(study, run, same_recipe).items():
            other, usual = first.setdefault((planned[run.name] if same_recipe else "", name), (run, value))
            probed = name.startswith("how the code") and len(value) == len(usual)  # in units of a tolerance
            if not (np.allclose(value, usual, rtol=0, atol=1) if probed else value == usual):
                return f"{other.name} and {run.name} differ in {name}"
    return ""


def objection(study: Study, sides: Sequence[Side], design: Design, measure: str) -> str:
    """The first reason why these sides can have no verdict, whatever their numbers."""
    if lacking := {
        key for key in sides[0] if all(key in side for side in sides) and not all(side[key] for side in sides)
    }:
        return f"{len(lacking)} of its planned comparisons lack a run that counts"
    if design.replicates < REPLICATES:
        return f"it needs {REPLICATES} replicates, as runs differ by chance alone: add SEEDS=0,1,2 or FOLDS=3"
    for key in design:
        runs = [side[key] for side in sides]
        sizes = sorted({run.data["rows"] for run in runs})
        if len(sizes) > 1 and all(run.args["base"] == "none" for run in runs):
            remedy = "BUDGET=natural makes them equal, unless a mixture's option adds or drops rows"
            return f"its sides differ in size, {sizes[0]:,} rows against {sizes[-1]:,}: {remedy}"
        for run in runs:
            if not has_learned(study, run):
                return f"{run.name} cannot be told from chance on {study.natural}: train longer, or at another rate"
            if reason := leak(study, run, key.domain):
                return reason
    runs = [side[key] for side in sides for key in design]
    records = [run.analyses["cka"].get("made_from", {}) for run in runs if measure == CKA]
    if len({(record.get("code"), record.get("precision")) for record in records}) > 1:
        return "its runs' CKA was computed with different code or precision: run the experiments again"
    return unlike(study, runs)


# ---- The claims --------------------------------------------------------------------------------------------------


def similarity(analysis: Json, domain: str | None, metric: str, group: str, kind: str = "score") -> float | None:
    """The mean for `domain` against each other domain, or for all pairs.

    A metric that each layer has is averaged over the middle third of them, unless it names one: linear/head.
    """
    layers = analysis.get("layers", ())
    third = len(layers) // 3
    middle = [f"{metric}/{layer}" for layer in layers[third : len(layers) - third]]
    values = []
    for pair in analysis["pairs"]:
        if pair["group"] == group and (domain is None or domain in pair["domains"]) and (own := pair[kind]):
            values += [own[name] for name in ([metric] if metric in own else middle)]
    return mean_of(values)


def held_out_cka(study: Study, run: Result | None, domain: str) -> float | None:
    """In the middle layers. None unless the run was analysed on all its held-out classes."""
    analysis = run and run.analyses.get("cka")
    if not (run and analysis and np.isin(study.classes, analysis["classes"])[study.held_out[run.fold]].all()):
        return None
    return similarity(analysis, domain, "linear", "held_out")


def with_cka(study: Study, side: Side) -> Side:
    """A run that has none counts as lacking."""
    return {key: None if held_out_cka(study, run, key.domain) is None else run for key, run in side.items()}


def diversity_sweep(study: Study) -> list[Side]:
    """The mixtures from CG low to CG high, on the test domains that have them all.

    All of them hold the test domain, as having seen it may raise both accuracy and CKA.
    """
    sweeps = []
    for domain in study.tests:
        rows = study.planned(test_domain=domain, setup=CG_LOW)
        added = {tuple(row.options["added"]) for row in rows if row.options.keys() == {"added"}}
        between = [study.setup(CG_LOW, [domain], added=list(own)) for own in sorted(added, key=lambda a: (len(a), a))]
        sides = [study.setup(CG_LOW, [domain]), *between, study.setup(CG_HIGH, [domain])]
        sweeps.append([with_cka(study, side) for side in sides if side])
    whole = [sides for sides in sweeps if len(sides) == max(map(len, sweeps)) >= 3]
    # The n-th mixtures of all domains make one side, so that every point is of the same replicates.
    return [dict(collections.ChainMap(*own)) for own in zip(*whole, strict=True)]


class Point(NamedTuple):
    """A mixture's means over its replicates."""

    domain: str
    cka: float
    accuracy: float


class Finding(NamedTuple):
    claim: str
    verdict: str
    reason: str  # why it is undecided
    contrasts: dict[str, Score] = {}  # by name, in held-out balanced top-1
    recognition: dict[str, Score] = {}  # the same, when only held-out classes compete
    correlation: Correlation | None = None
    points: Sequence[Point] = ()
    design: Design = Design()


def agreed(scores: Iterable[Score]) -> str:
    """A claim's contrasts must agree."""
    verdicts = {score.verdict for score in scores}
    return verdicts.pop() if len(verdicts) == 1 else "undecided"


def contrast_finding(study: Study, claim: str, pairs: dict[str, tuple[Side, Side]], needs: str) -> Finding:
    """All of a claim's contrasts are about the same test domains."""
    shared = set(study.tests).intersection(*(study.design(sides, HELD_OUT).each("domain") for sides in pairs.values()))
    # A planned domain that has no runs yet stays in, so that the verdict waits for it.
    shared |= {key.domain for sides in pairs.values() for side in sides for key, run in side.items() if not run}
    found: dict[str, dict[str, Score]] = {HELD_OUT: {}, RECOGNITION: {}}
    for (name, (a, b)), measure in itertools.product(pairs.items(), found):
        if score := study.contrast([on(a, shared)], [on(b, shared)], measure):
            found[measure][name] = score
    scores = list(found[HELD_OUT].values())
    if not pairs or len(scores) < len(pairs):
        return Finding(claim, "undecided", f"it needs {needs}")
    reasons = [score.reason for score in scores if score.reason] or ["its contrasts disagree"]
    reason = reasons[0] if agreed(scores) == "undecided" else ""
    return Finding(claim, agreed(scores), reason, found[HELD_OUT], found[RECOGNITION], design=scores[0].design)


def sharing_finding(study: Study) -> Finding:
    sides = diversity_sweep(study)
    design = study.design(sides, HELD_OUT) if sides else Design()
    if not design:
        return Finding(
            SHARING, "undecided", "it needs the diversity experiment, with CKA on four held-out classes or more"
        )

    def measured(without: Cells) -> tuple[Correlation | None, list[Point]]:
        groups, points = [], []
        for domain in design.each("domain"):
            own, x, y = Design(key for key in design if key.domain == domain), [], []
            for side in sides:
                samples = study.samples(side, own, HELD_OUT, scored_whole(sides), without)
                if any(len(set(labels)) < 2 for _, labels in samples):
                    return None, []
                x.append(mean_of([held_out_cka(study, side[key], domain) for key in own]) or 0.0)
                y.append(100 * float(by_replicate(samples, folds_of(own)).mean()))
                points.append(Point(domain, x[-1], y[-1]))
            groups.append((x, y))
        return correlation_within(groups), points

    correlation, points = measured(())
    reason = objection(study, sides, design, CKA)
    if len(sides) < FEWEST_MIXTURES:
        reason = f"it needs {FEWEST_MIXTURES} mixtures that hold the test domain, and there are {len(sides)}"
    if not reason and verdict(correlation) == "undecided":
        reason = "chance alone often gives as much: it would need more mixtures"
    reason = reason or collapse(study, sides, design, verdict(correlation), measured)
    outcome = "undecided" if reason else verdict(correlation)
    return Finding(SHARING, outcome, reason, correlation=correlation, points=points, design=design)


def findings(study: Study) -> list[Finding]:
    """The paper's four claims, under the study's own settings."""
    found = []
    for claim, setups in CLAIMED.items():
        pairs = {f"{a} − {b}": (study.setup(a), study.setup(b)) for a, b in setups}
        found.append(contrast_finding(study, claim, pairs, f"runs of each of {listed(itertools.chain(*setups))}"))

    pairs = {}
    if counts := [row.options["keep_classes"] for row in study.plan.rows if "keep_classes" in row.options]:
        smallest = study.setup(CG_HIGH, imagenet_sketch=True, keep_classes=min(counts))
        pairs[f"smallest overlap (seen classes kept: {min(counts)}) − {CG_HIGH}"] = smallest, study.setup(CG_HIGH)
    found.append(contrast_finding(study, OVERLAP, pairs, "the main and overlap experiments, with ImageNet-Sketch"))
    found.append(sharing_finding(study))
    if study.plan.unscored:
        reason = f"planned runs are not scored: {listed(study.plan.unscored, 2)}"
        return [finding._replace(verdict="undecided", reason=reason) for finding in found]
    return found


# ---- Recipes side by side ----------------------------------------------------------------------------------------


class Comparison(NamedTuple):
    """A recipe less the baseline, in points, averaged over test domains."""

    recipe: str
    setup: str  # or a contrast of two, which the recipe changes by this much
    measure: str
    baseline: float
    difference: Estimate
    verdict: str
    design: Design
    reason: str


def compared_recipes(study: Study) -> tuple[list[str], float]:
    """Their names, with the baseline's first, and Bonferroni's tail for them. Equal recipes count once."""
    runs = collections.defaultdict(set)
    for row in study.planned(experiment="compare"):
        runs[row.recipe].add(row.run)
    return list(runs), TAIL / max(1, len(set(map(frozenset, runs.values()))) - 1)


def comparisons(study: Study, domains: Sequence[str] = (), measures: Sequence[str] = MEASURES) -> list[Comparison]:
    """Each recipe of the last `make compare` against the first, on these test domains or on all."""
    names, tail = compared_recipes(study)
    sides = {}
    for name, setup in itertools.product(names, SETUPS):
        sides[name, setup] = on(study.side(experiment="compare", recipe=name, setup=setup), domains or study.tests)

    # A recipe that helps every setup alike changes none of the paper's contrasts.
    subjects = [(setup,) for setup in SETUPS] + CONTRASTS
    found = []
    for name, subject, measure in itertools.product(names[1:], subjects, measures):
        own, usual = ([sides[recipe, setup] for setup in subject] for recipe in (name, names[0]))
        # For a contrast, (own a - own b) - (usual a - usual b) is (own a + usual b) - (usual a + own b).
        score = study.contrast(own[:1] + usual[1:], usual[:1] + own[1:], measure, tail)
        if not score:
            continue
        samples = [study.samples(side, score.design, measure, scored_whole(own + usual)) for side in usual]
        first, *second = (100 * float(by_replicate(each, folds_of(score.design)).mean()) for each in samples)
        estimate, reason = score.estimate, score.reason
        outcome = DIRECTIONS.get(score.verdict, "undecided")
        if own == usual:  # no other seed or image could make them differ
            estimate, outcome, reason = Estimate(0.0, 0.0, 0.0), "the same runs", ""
        elif measure in PER_RUN and not (score.design.over_folds or reason):
            outcome += " on these test images"  # its interval covers the seeds alone
        title = " − ".join(subject)
        found.append(Comparison(name, title, measure, first - sum(second), estimate, outcome, score.design, reason))
    return found


# ---- Every number ------------------------------------------------------------------------------------------------


class Number(NamedTuple):
    domain: str | None
    group: str | None
    metric: str
    value: Any
    detail: str | None = None  # a class, an epoch or a layer
    other_domain: str | None = None


def score_numbers(study: Study, run: Result) -> Iterator[Number]:
    imagenet = {"/imagenet": {"all": run.scores.get("imagenet")}}
    for domain, scores in (run.scores.get("domains", {}) | imagenet).items():
        for group in (*GROUPS, "held_out_whole"):
            own = scores.get(group) or {}
            yield from (Number(domain, group, name, value) for name, value in own.items())
            if group != "all":
                for name, value in own.get("per_class", {}).items():
                    yield Number(domain, group, "class_top1", value, name)
        if domain in study.domains:
            label, share = favourite_class(run, study.rows(domain))
            yield Number(domain, "all", "chance", study.chance / 100)
            yield Number(domain, "all", "ausuc", scores.get("ausuc"))
            yield Number(domain, "all", "favourite_class_share", share, study.classes[label])
    for point in run.scores.get("epochs", ()):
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


def about_run(study: Study, run: Result) -> Json:
    mixture, setup = run.mixture or {}, None
    for name, options in setups_of(study, run, mixture["test_domain"] or study.natural) if mixture else ():
        if options in ({}, {"allow": 1}):
            setup = setup or (f"{name}, upper bound" if options else name)
    about = {"run": run.name, "recipe": study.recipe(run), "setup": setup, "mixture": mixture.get("name")}
    return about | {"test_domain": mixture.get("test_domain"), "fold": run.fold, "seed": run.seed}


def each_row(study: Study) -> Iterator[Json]:
    for run in study.runs.values():
        about, analyses = about_run(study, run), itertools.starmap(analysis_numbers, run.analyses.items())
        for number in itertools.chain(score_numbers(study, run), *analyses):
            if isinstance(number.value, int | float):
                yield about | {
                    "domain": number.domain,
                    "withheld": run.config["withheld"].get(number.domain),
                    "other_domain": number.other_domain,
                    "group": number.group,
                    "metric": number.metric,
                    "detail": number.detail,
                    "value": number.value,
                    "init": run.init,
                }


def rows(work: str | Path) -> list[Json]:
    """The rows of report/results.csv: each number of each run. Scores are fractions."""
    return list(each_row(Study(work)))


def predictions(work: str | Path) -> Iterator[Json]:
    """A row for each run and each image that it was scored on."""
    study = Study(work)
    with open(study.work / "manifests/domains/rows.jsonl") as file:
        paths = [json.loads(line)["path"] for line in file]
    for run in study.runs.values():
        about = about_run(study, run)
        for row, label in zip(run.predictions["row"], run.predictions["top1"], strict=True) if run.scores else ():
            yield about | {
                "path": paths[row],
                "domain": study.domains[study.domain[row]],
                "class": study.classes[study.label[row]],
                "held_out": bool(study.held_out[run.fold][study.label[row]]),
                "prediction": study.classes[label],
            }

"""How often are the report's verdicts wrong, and how often does it decide? A seeded simulation, with no training.

    python bench/calibration.py [--trials 1000] [--only sharing]

Two setups are scored on the same test images. Every run has its own luck, every class favours one setup by its own
amount, and each image is hit or missed. Claims 4a and 4b have one number for each run, and are simulated on their
own. The intervals and verdicts are those of results.py.
"""

import argparse
import itertools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
import results  # noqa: E402

CELLS = {"1": [1], "4": [4], "1, 4, 14, 108": [1, 4, 14, 108], "50": [50], "200": [200]}  # images a class, in turn
DEVIATIONS = (0, 2, 5, 15)
WORST_ERROR = 0.035
LEAST_COVERAGE = 0.93
LEAST_POWER = 0.85

# The noise of one replicate's contrast. Each kind has a mean of 0 and a standard deviation of 1.
NOISES: dict[str, Callable[[np.random.Generator, tuple[int, ...]], np.ndarray]] = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "heavy tails": lambda rng, shape: rng.standard_t(3, shape) / np.sqrt(3),
    "skewed": lambda rng, shape: rng.exponential(size=shape) - 1,
}


class World(NamedTuple):
    """A simulated study. Its deviations and differences are in points."""

    folds: bool  # a replicate has classes of its own; otherwise all share the classes and their images
    replicates: int
    seed_deviation: float  # of each run's accuracy
    class_effect: float  # the deviation, over classes, of the difference between the setups
    classes: int
    cells: str
    difference: float = 0
    accuracy: float = 50  # halfway between the setups
    shared: float = 0.5  # the share of hits and misses that an image decides alike for every run


class Rates(NamedTuple):
    supported: float
    contradicted: float
    covered: float


def rates_of(verdicts: list[str], covered: int) -> Rates:
    trials = len(verdicts)
    return Rates(verdicts.count("supported") / trials, verdicts.count("contradicted") / trials, covered / trials)


def draw_sample(world: World, seeds: int, rng: np.random.Generator) -> results.Sample:
    """Draw one set of held-out classes, and score both setups on it under `seeds` seeds."""
    labels = np.repeat(np.arange(world.classes), np.resize(CELLS[world.cells], world.classes))
    effects = rng.normal(0, world.class_effect, world.classes)
    if not world.folds:  # over seeds, the truth is the difference on these very classes
        effects -= effects.mean()
    gap = (world.difference + effects)[labels]
    difficulty = rng.random(len(labels))
    hits = []
    for side in (0.5, -0.5):
        chance = world.accuracy + side * gap + rng.normal(0, world.seed_deviation, (seeds, 1))  # [seeds, images]
        draws = np.where(rng.random(chance.shape) < world.shared, difficulty, rng.random(chance.shape))
        hits.append(1.0 * (100 * draws < chance))
    return hits[0] - hits[1], labels


def simulate(world: World, trials: int, seed: int = 0) -> Rates:
    """Simulate a study many times, and count its verdicts."""
    rng = np.random.default_rng([seed, *map(ord, repr(world))])
    verdicts = []
    covered = 0
    for _ in range(trials):
        if world.folds:
            samples = [draw_sample(world, 1, rng) for _ in range(world.replicates)]
            found = results.difference(samples, folds=range(world.replicates))
        else:
            found = results.difference([draw_sample(world, world.replicates, rng)])
        verdicts.append(results.verdict(found))
        covered += found.low <= world.difference <= found.high
    return rates_of(verdicts, covered)


def measure(world: World, trials: int) -> Rates:
    """Measure a world's rates, and again with ten times the trials if they come near the limit.

    Without that, the worst of many noisy rates would overstate the error.
    """
    rough = simulate(world, trials)
    if max(rough.supported, rough.contradicted) < 0.02:
        return rough
    return simulate(world, 10 * trials, seed=1)


def simulate_sharing(
    replicates: int, trials: int, effect: float = 0, correlation: float = 0, noise: str = "normal"
) -> Rates:
    """Simulate claim 4a or 4b. Each has two contrasts with one number for each replicate, and both must agree.

    Both contrasts have the true value `effect`, in standard deviations of a replicate. Their noise is correlated by
    `correlation`. At 1 they are the same contrast, so asking for agreement removes no false verdicts.
    """
    rng = np.random.default_rng([replicates, *map(ord, noise)])
    shared, separate = NOISES[noise](rng, (2, trials, 2, replicates))  # each [trials, contrasts, replicates]
    values = effect + np.sqrt(correlation) * shared[:, :1] + np.sqrt(1 - correlation) * separate

    verdicts = []
    covered = 0
    for contrasts in values:
        estimates = [results.student(contrast) for contrast in contrasts]
        scores = [results.Score(each, [], results.Design(), results.verdict(each)) for each in estimates]
        verdicts.append(results.agreed(scores))
        covered += estimates[0].low <= effect <= estimates[0].high
    return rates_of(verdicts, covered)


def null_worlds(folds: bool, replicates: int, cells: str) -> list[World]:
    """List the worlds in which the two setups do not differ."""
    worlds = []
    for deviation, class_effect, classes in itertools.product(DEVIATIONS, (0, 15), (2, 15)):
        for accuracy, shared in ((50, 0.5), (15, 0.0)):
            worlds.append(World(folds, replicates, deviation, class_effect, classes, cells, 0, accuracy, shared))
    return worlds


def check_false_verdicts(trials: int) -> bool:
    """Print how often a difference in accuracy is falsely decided. Return whether the rates are within their limits."""
    print("\n| Replicates | Images a class | False verdicts each way, mean | Worst | Coverage, worst |")
    print("|---|---|---|---|---|")
    passed = True
    for folds, replicates, cells in itertools.product((False, True), (3, 5), CELLS):
        rates = np.array([measure(world, trials) for world in null_worlds(folds, replicates, cells)])
        errors = rates[:, :2]
        coverage = rates[:, 2].min()
        passed &= errors.max() <= WORST_ERROR and coverage >= LEAST_COVERAGE
        name = f"{replicates} {'folds' if folds else 'seeds'}"
        print(f"| {name} | {cells} | {errors.mean():.1%} | {errors.max():.1%} | {coverage:.1%} |", flush=True)
    return passed


def check_power(trials: int) -> bool:
    """Print how often a true difference in accuracy is found. Return whether that is often enough."""
    print("\n| Replicates | True difference | Found | Coverage |")
    print("|---|---|---|---|")
    passed = True
    for replicates, difference in ((3, 15), (5, 10)):
        # The hardest case is an accuracy of 50 %, on images that the runs do not agree on.
        found = simulate(World(False, replicates, 2, 0, 15, "50", difference, shared=0), 10 * trials)
        passed &= found.supported >= LEAST_POWER
        print(f"| {replicates} seeds | {difference} | {found.supported:.1%} | {found.covered:.1%} |")
    return passed


def check_sharing(trials: int) -> bool:
    """Print how often claim 4's parts are decided. Return whether false verdicts are rare enough with normal noise."""
    print("\n| Replicates | Noise | Correlation | False verdicts, worse way | Effect 1 found | Effect 2 | Effect 4 |")
    print("|---|---|---|---|---|---|---|")
    passed = True
    for replicates, noise, correlation in itertools.product((3, 5), NOISES, (0, 1)):
        null = simulate_sharing(replicates, 10 * trials, 0, correlation, noise)
        errors = max(null.supported, null.contradicted)
        passed &= errors <= WORST_ERROR or noise != "normal"  # Student's interval assumes normal noise
        found = [simulate_sharing(replicates, trials, effect, correlation, noise).supported for effect in (1, 2, 4)]
        power = " | ".join(f"{rate:.0%}" for rate in found)
        print(f"| {replicates} | {noise} | {correlation} | {errors:.1%} | {power} |")
    return passed


PARTS = {"false-verdicts": check_false_verdicts, "power": check_power, "sharing": check_sharing}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trials", type=int, default=1000, help="the number of simulated studies for each case")
    parser.add_argument("--only", choices=PARTS, help="run only this part")
    args = parser.parse_args()

    passed = [check(args.trials) for name, check in PARTS.items() if args.only in (None, name)]
    sys.exit(0 if all(passed) else "a rate is outside its limit")


if __name__ == "__main__":
    main()

"""How often are the report's verdicts wrong, and how often does it decide? A seeded simulation, with no training.

    python bench/calibration.py [--trials 1000]

Two setups are scored on the same test images. Every run has its own luck, every class favours one setup by its own
amount, and each image is hit or missed. The intervals and verdicts are results.py's.
"""

import argparse
import itertools
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
import results  # noqa: E402

CELLS = {"1": [1], "4": [4], "1, 4, 14, 108": [1, 4, 14, 108], "50": [50], "200": [200]}  # images a class, in turn
DEVIATIONS = (0, 2, 5, 15)
WORST_ERROR, LEAST_COVERAGE, LEAST_POWER = 0.035, 0.93, 0.85


class World(NamedTuple):
    """Deviations and differences are in points."""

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


def draw_sample(world: World, seeds: int, rng: np.random.Generator) -> results.Sample:
    """One set of held-out classes, scored by both setups under `seeds` seeds."""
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
    rng = np.random.default_rng([seed, *map(ord, repr(world))])
    verdicts, covered = [], 0
    for _ in range(trials):
        if world.folds:
            samples = [draw_sample(world, 1, rng) for _ in range(world.replicates)]
            found = results.difference(samples, folds=range(world.replicates))
        else:
            found = results.difference([draw_sample(world, world.replicates, rng)])
        verdicts.append(results.verdict(found))
        covered += found.low <= world.difference <= found.high
    return Rates(verdicts.count("supported") / trials, verdicts.count("contradicted") / trials, covered / trials)


def measure(world: World, trials: int) -> Rates:
    """The worst of many rough rates would overstate the error, so any that comes near is measured again, finely."""
    rough = simulate(world, trials)
    if max(rough.supported, rough.contradicted) < 0.02:
        return rough
    return simulate(world, 10 * trials, seed=1)


def simulate_correlation(domains: int, mixtures: int, trials: int, link: float = 0, shared: float = 0) -> Rates:
    """Easy domains have both a high accuracy and a high CKA. Within a domain the two correlate by `link`.

    On either axis, a `shared` part of a mixture's variance is the same in every domain.
    """
    rng, verdicts = np.random.default_rng([domains, mixtures]), []
    for _ in range(trials):
        ease, own, common = rng.normal(0, 3, (domains, 1)), *rng.normal(size=(2, 2, domains, mixtures))
        x, noise = np.sqrt(1 - shared) * own + np.sqrt(shared) * common[:, :1]
        y = link * x + np.sqrt(1 - link**2) * noise
        groups = list(zip((ease + x).tolist(), (ease + y).tolist(), strict=True))
        verdicts.append(results.verdict(results.correlation_within(groups)))
    return Rates(verdicts.count("supported") / trials, verdicts.count("contradicted") / trials, float("nan"))


def null_worlds(folds: bool, replicates: int, cells: str) -> list[World]:
    grid = itertools.product(DEVIATIONS, (0, 15), (2, 15), ((50, 0.5), (15, 0.0)))
    return [World(folds, replicates, sd, effect, classes, cells, 0, *level) for sd, effect, classes, level in grid]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trials", type=int, default=1000, help="for each world")
    trials, missed = parser.parse_args().trials, False

    print("| Replicates | Images a class | False verdicts each way, mean | Worst | Coverage, worst |")
    print("|---|---|---|---|---|")
    for folds, replicates, cells in itertools.product((False, True), (3, 5), CELLS):
        rates = np.array([measure(world, trials) for world in null_worlds(folds, replicates, cells)])
        errors, coverage = rates[:, :2], rates[:, 2].min()
        missed |= errors.max() > WORST_ERROR or coverage < LEAST_COVERAGE
        name = f"{replicates} {'folds' if folds else 'seeds'}"
        print(f"| {name} | {cells} | {errors.mean():.1%} | {errors.max():.1%} | {coverage:.1%} |", flush=True)

    print("\n| Replicates | True difference | Found | Coverage |\n|---|---|---|---|")
    for replicates, difference in ((3, 15), (5, 10)):
        # Images that runs do not agree on, at 50 %, are the hardest case.
        found = simulate(World(False, replicates, 2, 0, 15, "50", difference, shared=0), 10 * trials)
        missed |= found.supported < LEAST_POWER
        print(f"| {replicates} seeds | {difference} | {found.supported:.1%} | {found.covered:.1%} |")

    print("\n| Test domains | Mixtures | Shared | Falsely supported | Falsely contradicted | 0.8 is found |")
    print("|---|---|---|---|---|---|")
    results.PERMUTATIONS = 1000  # the test stays valid with fewer
    for (domains, mixtures), shared in itertools.product(((1, 5), (2, 11), (5, 11)), (0, 0.8)):
        null, real = (
            simulate_correlation(domains, mixtures, n * trials, link, shared) for n, link in ((5, 0), (1, 0.8))
        )
        missed |= max(null.supported, null.contradicted) > WORST_ERROR
        rates_found = " | ".join(f"{rate:.1%}" for rate in (null.supported, null.contradicted, real.supported))
        print(f"| {domains} | {mixtures} | {shared} | {rates_found} |")
    sys.exit("a rate missed its bar" if missed else 0)


if __name__ == "__main__":
    main()

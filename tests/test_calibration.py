"""A quick part of bench/calibration.py: the corners of its grid, and the power."""

import pytest

import results
from bench.calibration import LEAST_COVERAGE, LEAST_POWER, WORST_ERROR, World, simulate, simulate_correlation


@pytest.mark.parametrize(
    "world",
    [
        World(False, 3, 15, 0, 15, "50"),
        World(False, 5, 0, 15, 2, "1"),
        World(False, 3, 2, 15, 4, "1, 4, 14, 108", accuracy=15),
        World(True, 3, 0, 15, 2, "200"),
        World(True, 5, 15, 15, 15, "4"),
    ],
    ids=str,
)
def test_false_verdicts_are_rare(world):
    rates = simulate(world, 2000)
    assert max(rates.supported, rates.contradicted) <= WORST_ERROR and rates.covered >= LEAST_COVERAGE


@pytest.mark.parametrize(("seeds", "difference"), [(3, 15), (5, 10)])
def test_a_true_difference_is_found(seeds, difference):
    assert simulate(World(False, seeds, 2, 0, 15, "50", difference, shared=0), 1000).supported >= LEAST_POWER


def test_easy_domains_and_shared_effects_give_no_false_correlation(monkeypatch):
    monkeypatch.setattr(results, "PERMUTATIONS", 500)
    rates = simulate_correlation(5, 6, 1000, shared=0.8)
    assert max(rates.supported, rates.contradicted) <= WORST_ERROR

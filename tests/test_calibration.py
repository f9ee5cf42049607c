"""A quick part of bench/calibration.py: the corners of its grid, and the power."""

import pytest

from bench.calibration import LEAST_COVERAGE, LEAST_POWER, WORST_ERROR, World, simulate, simulate_sharing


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


@pytest.mark.parametrize("replicates", [3, 5])
def test_the_fourth_claim_is_falsely_decided_as_often_as_theory_says(replicates):
    # If its two contrasts are the same, the rate is 2.5 % each way. If they are independent, it is 2.5 % squared.
    same = simulate_sharing(replicates, 4000, correlation=1)
    assert (same.supported, same.contradicted) == pytest.approx((0.025, 0.025), abs=0.008)
    independent = simulate_sharing(replicates, 2000)
    assert max(independent.supported, independent.contradicted) < 0.004


def test_a_true_difference_in_sharing_is_found():
    assert simulate_sharing(5, 500, effect=3).supported >= LEAST_POWER

"""A number with its interval. results.py computes these, and the report's tables and figures show them."""

from typing import NamedTuple


class Estimate(NamedTuple):
    """A value with its 95 % interval."""

    value: float
    low: float
    high: float


class Unreplicated(Estimate):
    """An estimate from too few replicates to say how much runs vary. Its interval covers every possible value."""

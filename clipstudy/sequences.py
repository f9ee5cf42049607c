"""Cutting a sequence into chunks, and sampling it evenly."""

from __future__ import annotations

import math
from typing import Any


def evenly(items: Any, most: int) -> Any:
    """Take at most `most` items, evenly spaced. `items` is anything that can be sliced, such as a list or an array."""
    step = max(1, math.ceil(len(items) / most))
    return items[::step]


def chunks(items: Any, size: int) -> list[Any]:
    """Cut `items` into slices of `size`. The last slice may be shorter."""
    return [items[start : start + size] for start in range(0, len(items), size)]

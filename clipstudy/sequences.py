"""Cutting a sequence into chunks, and sampling it evenly."""

from __future__ import annotations

import math
from typing import Any


def evenly(items: Any, most: int) -> Any:
    return items[:: math.ceil(len(items) / most) or 1]


def chunks(items: Any, size: int) -> list[Any]:
    return [items[start : start + size] for start in range(0, len(items), size)]

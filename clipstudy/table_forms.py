"""A table as HTML, as CSV and as LaTeX. Whatever a cell contains stays text in all three."""

from __future__ import annotations

import csv
import html
import io
from collections.abc import Iterable
from typing import Any

from clipstudy.estimates import Estimate, Unreplicated

Columns = dict[str, list[Any]]  # heading -> its cells: text, numbers, Estimates or None

SHORT_CELL = 25  # characters. A longer cell may be broken into several lines
MANY_COLUMNS = 6  # LaTeX sets a wider table with less space between its columns
FORMULA_STARTS = ("=", "+", "-", "@")

# These columns give reasons, or repeat another column. With them, a LaTeX table would not fit on a page.
NOT_IN_LATEX = ("why undecided", "beware", "about", "replicates", "verdict among held-out classes")
LATEX_ESCAPES = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "|": r"\textbar{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "[": "{[}",  # at the start of a row, these two would be read as part of the line break before it
    "*": "{*}",
    "−": "$-$",
    "\n": " ",
}


def shown(value: Any, digits: int = 1) -> str:
    """Write a value for a reader. An Estimate looks like 7.4 [2.4, 12.4]."""
    if isinstance(value, Unreplicated):
        return f"{shown(float(value.value), digits)} [no interval]"
    if isinstance(value, Estimate):
        middle, low, high = (shown(float(number), digits) for number in value)
        return f"{middle} [{low}, {high}]"
    if isinstance(value, float):
        return f"{value:z.{digits}f}".replace("-", "−")
    return "" if value is None else str(value)


def as_html(columns: Columns, digits: int) -> str:
    lines = ["".join(f"<th>{html.escape(heading)}</th>" for heading in columns)]
    for row in zip(*columns.values(), strict=True):
        line = ""
        for value in row:
            text = shown(value, digits)
            tag = "<td>" if len(text) > SHORT_CELL else '<td class="short">'
            line += tag + html.escape(text)
        lines.append(line)
    return "<table><tr>" + "\n<tr>".join(lines) + "</table>"


def not_a_formula(value: Any) -> Any:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    if isinstance(value, str) and value.lstrip().startswith(FORMULA_STARTS):
        return f"'{value}"
    return value


def csv_text(rows: Iterable[Iterable[Any]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(map(not_a_formula, row) for row in rows)
    return text.getvalue()


def as_csv(columns: Columns) -> bytes:
    """Write the table for a spreadsheet. A column of Estimates becomes three columns."""
    flat = {}
    for heading, values in columns.items():
        flat[heading] = [value.value if isinstance(value, Estimate) else value for value in values]
        if any(isinstance(value, Estimate) for value in values):
            flat[f"{heading}, low"] = [getattr(value, "low", None) for value in values]
            flat[f"{heading}, high"] = [getattr(value, "high", None) for value in values]

    rows: list[Iterable[Any]] = [flat]
    for row in zip(*flat.values(), strict=True):
        rows.append([round(value, 6) if isinstance(value, float) else value for value in row])
    return csv_text(rows).encode("utf-8-sig", "replace")  # the byte order mark tells Excel the encoding


def as_latex(columns: Columns, digits: int) -> bytes:
    """Write the table as a `tabular` that needs the package booktabs."""
    texts = []
    alignments = []
    for heading, values in columns.items():
        if heading in NOT_IN_LATEX:
            continue
        cells = [shown(value, digits) for value in values]
        texts.append([heading, *cells])
        if max(map(len, cells)) > SHORT_CELL:
            alignments.append("p{10em}")
        else:
            alignments.append("l" if isinstance(values[0], str) else "r")

    escapes = str.maketrans(LATEX_ESCAPES)
    rows = []
    for row in zip(*texts, strict=True):
        rows.append(" & ".join(text.translate(escapes) for text in row) + r" \\")

    gap = "@{~~}" if len(texts) > MANY_COLUMNS else ""
    lines = [rf"\begin{{tabular}}{{{gap.join(alignments)}}}", r"\toprule", rows[0], r"\midrule", *rows[1:]]
    lines += [r"\bottomrule", r"\end{tabular}", ""]
    return "\n".join(lines).encode(errors="replace")

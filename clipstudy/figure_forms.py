"""The kinds of plot that the report draws. Each takes a tidy table, which is a list of dicts, and returns a Figure.

A row may have these keys in every kind of plot:

    panel    the title of the panel that it is drawn in
    series   its name in the legend, which decides its colour and marker
    chance   the accuracy of guessing, which is drawn as a dotted line
"""

from __future__ import annotations

import itertools
import math
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from clipstudy import naming
from clipstudy.estimates import Estimate
from clipstudy.files import Json
from clipstudy.table_forms import shown

# The two widths of a figure in a two-column paper, in inches.
COLUMN_WIDTH = 3.25
PAGE_WIDTH = 6.75

STYLE: Any = {
    "text.parse_math": False,  # a class called $x$ is text
    "figure.dpi": 200,
    "savefig.dpi": 200,
    "font.size": 8,
    "axes.titlesize": 8,
    "axes.titley": 1.0,  # it saves a slow search for a place
    "axes.spines.top": False,
    "axes.spines.right": False,
    "figure.constrained_layout.h_pad": 0.06,
    "legend.frameon": False,
    "lines.linewidth": 1.2,
    "lines.markersize": 3.5,
    "pdf.fonttype": 42,
}

# Series differ in marker and line as well as in colour, so that a figure can be read in greyscale.
COLOURS = ("#000000", "#e69f00", "#0072b2", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#7f7f7f")
MARKERS = "osD^vPX"  # one fewer than the colours, so that a colour's second series gets another marker
LINE_STYLES = ("-", "--", "-.", (0, (5, 1, 1, 1, 1, 1)))
GREY = "#777777"
CHANCE_LINE: Json = {"color": GREY, "linestyle": ":", "linewidth": 1}
SETUPS = (naming.NATURAL_ONLY, naming.LEAVE_OUT, naming.CG_LOW, naming.CG_HIGH)
VERDICT_COLOURS = {"supported": "#00785a", "contradicted": "#c24e00", "undecided": "#666666"}


# ---- Panels and legends ---------------------------------------------------------------------------------------------


def unique(items: Iterable[Any]) -> list[Any]:
    """List the items without repeats, in the order in which they first occur."""
    return list(dict.fromkeys(items))


def wrapped(text: str, width: int) -> str:
    """Break a text into lines. A difference such as "a − b" is broken at its minus sign first."""
    parts = [text] if len(text) <= width else text.replace(" − ", "\n− ").splitlines()
    return "\n".join(textwrap.fill(part, width, break_on_hyphens=False) for part in parts)


def in_panel(rows: list[Json], title: str) -> list[Json]:
    return [row for row in rows if row.get("panel", "") == title]


def shows_differences(rows: list[Json], title: str) -> bool:
    return any(row.get("is_difference") for row in in_panel(rows, title))


def panels(rows: list[Json], height: float, sharex: bool = False) -> tuple[Figure, dict[str, Any]]:
    """Make a figure with axes for each of the rows' panels, each `height` inches high.

    The panels share their y axis, except for a panel of differences.
    """
    titles = unique(row.get("panel", "") for row in rows)
    columns = 2 if len(titles) == 4 else min(len(titles), 3)
    grid_rows = math.ceil(len(titles) / columns)
    width = COLUMN_WIDTH if columns == 1 else PAGE_WIDTH
    figure = Figure((width, grid_rows * height + 0.4), layout="constrained")

    grid = figure.add_gridspec(grid_rows, columns)
    axes: dict[str, Any] = {}
    for number, title in enumerate(titles):
        first = next(iter(axes.values()), None)
        stands_alone = shows_differences(rows, title)
        ax = figure.add_subplot(grid[number], sharex=first if sharex else None, sharey=None if stands_alone else first)
        ax.set_title(wrapped(title, 30 if columns == 3 else 46))
        ax.tick_params(labelleft=stands_alone or number % columns == 0)
        axes[title] = ax
    return figure, axes


def series_styles(rows: list[Json], **shared: Any) -> dict[str, Json]:
    """Choose a style for each of the rows' series. A setup has the same style in every figure."""
    names = unique(row.get("series", "") for row in rows)
    order = unique([*SETUPS, *names]) if set(names) & set(SETUPS) else names
    styles = {}
    for name in names:
        number = order.index(name)
        style = {
            "color": COLOURS[number % len(COLOURS)],
            "marker": MARKERS[number % len(MARKERS)],
            "linestyle": LINE_STYLES[number % len(LINE_STYLES)],
        }
        styles[name] = style | shared
    return styles


def add_legend(figure: Figure, rows: list[Json], styles: dict[str, Json]) -> None:
    """Put the series and the chance line in a legend under the figure, which grows to make room."""
    entries = {name: style for name, style in styles.items() if name}
    if any("chance" in row for row in rows):
        entries["chance"] = CHANCE_LINE
    if not entries:
        return
    entry_width = 0.5 + 0.06 * max(map(len, entries))  # inches
    columns = max(1, int(figure.get_figwidth() / entry_width))
    figure.set_figheight(figure.get_figheight() + 0.16 * (math.ceil(len(entries) / columns) - 1))
    visible: Json = {"markersize": 4, "alpha": 1}  # also for a cloud of tiny, faint points
    handles = [Line2D([], [], **style | visible) for style in entries.values()]
    labels = [f" {name}" for name in entries]  # matplotlib would hide a label that starts with _
    figure.legend(handles, labels, loc="outside lower center", ncols=columns, columnspacing=1.2, handletextpad=0.2)


def chance_lines(rows: list[Json], styles: dict[str, Json]) -> dict[float, Json]:
    """The chance levels of one panel's rows, with their styles. Several levels take their series' colours."""
    series_of = {row["chance"]: row.get("series", "") for row in rows if "chance" in row}
    if len(series_of) == 1:
        return dict.fromkeys(series_of, CHANCE_LINE)
    return {level: CHANCE_LINE | {"color": styles[series]["color"]} for level, series in series_of.items()}


# ---- Values with intervals ------------------------------------------------------------------------------------------


def middle(value: Estimate | float) -> float:
    return float(value.value if isinstance(value, Estimate) else value)


def draw_interval(ax: Axes, value: Estimate | float, y: float, style: Json) -> None:
    if type(value) is Estimate:  # and not Unreplicated, whose interval says nothing
        ax.plot([value.low, value.high], [y, y], color=style["color"])
    ax.plot(middle(value), y, **style)


def label_rows(ax: Axes, labels: Sequence[str], axis: str, width: int) -> None:
    ax.set_yticks(range(len(labels)), [wrapped(label, width) for label in labels])
    ax.set_ylim(len(labels) - 0.5, -0.6)
    ax.set_xlabel(wrapped(axis, 32))
    ax.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    ax.tick_params(axis="y", length=0)


def intervals(rows: list[Json], axis: str, zero: bool = False, same_scale: bool = True) -> Figure:
    """Draw each row's `value`, a number or an Estimate, beside its `label`.

    `zero` adds a line at zero, for differences. Turn `same_scale` off if the panels have different units.
    """
    labels = unique(row["label"] for row in rows)
    styles = series_styles(rows, linestyle="")
    label_lines = max(len(wrapped(label, 26).splitlines()) for label in labels)
    row_height = max(0.11 * len(styles), 0.14 * label_lines) + 0.1
    figure, axes = panels(rows, 0.55 + row_height * len(labels), sharex=same_scale)

    # A label's series stand one under another, around its tick.
    offsets = (np.arange(len(styles)) - (len(styles) - 1) / 2) * 0.7 / len(styles)
    offset_of = dict(zip(styles, offsets, strict=True))
    for title, ax in axes.items():
        for row in in_panel(rows, title):
            series = row.get("series", "")
            draw_interval(ax, row["value"], labels.index(row["label"]) + offset_of[series], styles[series])
        for level, style in chance_lines(in_panel(rows, title), styles).items():
            ax.axvline(level, **style)
        if len(styles) > 1:  # stripes show which points belong to a label
            for y in range(1, len(labels), 2):
                ax.axhspan(y - 0.5, y + 0.5, color="#f3f3f3", linewidth=0, zorder=0)
        if zero:
            ax.axvline(0, color=GREY, linewidth=0.8)
        label_rows(ax, labels, axis, 26)
    add_legend(figure, rows, styles)
    return figure


def draw_numbered(ax: Axes, values: dict[str, Estimate], axis: str) -> None:
    """Draw labelled values with their numbers written over them. A setup keeps its colour."""
    for y, (label, value) in enumerate(values.items()):
        number = SETUPS.index(label) if label in SETUPS else 0
        draw_interval(ax, value, y, {"color": COLOURS[number], "marker": MARKERS[number]})
        label_style: Json = {"ha": "center", "bbox": {"color": "white", "pad": 0}}  # it hides a line behind the number
        ax.annotate(shown(middle(value)), (middle(value), y), (0, 5), textcoords="offset points", **label_style)
    label_rows(ax, list(values), axis, 20)


def levels_and_differences(
    levels: dict[str, Estimate], differences: dict[str, Estimate], axis: str, chance: float | None = None
) -> Figure:
    """Draw some labelled values, such as accuracies, and under them the differences that are being judged."""
    heights = [0.3 * len(levels), 0.4 * len(differences)]
    figure = Figure((COLUMN_WIDTH, sum(heights) + 1.35), layout="constrained")
    top, bottom = figure.subplots(2, height_ratios=heights)

    draw_numbered(top, levels, axis)

    if chance is not None:
        top.axvline(chance, **CHANCE_LINE)
        top.text(chance, 1.01, "chance", transform=top.get_xaxis_transform(), color=GREY, ha="center", va="bottom")

    top.set_xlim(left=min(0, top.get_xlim()[0]))  # from zero, so that the eye can compare the values' sizes

    draw_numbered(bottom, differences, "difference (points)")
    bottom.axvline(0, color=GREY, linewidth=0.8)
    return figure


class VerdictRow(NamedTuple):
    """A claim, as the summary figure shows it."""

    claim: str
    verdict: str
    remark: str  # a few words under the verdict
    unit: str  # of its differences
    differences: dict[str, Estimate]  # by name. It is empty if the claim's runs are missing


def verdicts(rows: Sequence[VerdictRow]) -> Figure:
    """Draw a line for each claim: its words, its verdict, and its differences. Each unit has its own scale."""
    name_lines = max((len(wrapped(name, 39).splitlines()) for row in rows for name in row.differences), default=1)
    spacing = 0.21 + 0.12 * name_lines  # inches between two differences
    heights = []
    for row in rows:
        claim_lines = len(wrapped(row.claim, 38).splitlines())
        heights.append(max(0.17 + spacing * len(row.differences), 0.2 + 0.14 * claim_lines))
    total = sum(heights) + 0.25
    figure = Figure((PAGE_WIDTH, total))
    ax = figure.add_axes((0, 0, 1, 1), xlim=(0, PAGE_WIDTH), ylim=(total, 0))  # in inches, from the top left
    ax.set_axis_off()
    zero = 6.0  # where a difference of zero is drawn
    reach = 0.68  # and how far from there an interval may go

    ax.text(zero, 0.18, "no difference", ha="center", color=GREY, fontsize=7)
    top = 0.25
    for row, height in zip(rows, heights, strict=True):
        colour = VERDICT_COLOURS[row.verdict]
        centre = top + height / 2
        ax.axhline(top, color="#dddddd", linewidth=0.6)
        ax.text(0.05, centre, wrapped(row.claim, 38), va="center")
        ax.text(2.35, centre, row.verdict, va="center", color=colour, weight="bold")
        ax.text(2.35, centre + 0.09, row.remark, va="top", color=GREY, fontsize=6.5)
        if not row.differences:
            ax.text(3.25, centre, "its runs are missing", va="center", color=GREY, fontsize=7)
        else:
            ax.plot([zero, zero], [top, top + height], color=GREY, linewidth=0.8)

        same_unit = [value for other in rows if other.unit == row.unit for value in other.differences.values()]
        ends = [np.abs(value if type(value) is Estimate else value.value).max() for value in same_unit]
        scale = reach / (max(ends, default=0) or 1)
        for number, (name, value) in enumerate(row.differences.items()):
            y = centre + spacing * (number - (len(row.differences) - 1) / 2)
            ax.text(3.25, y, f"{wrapped(name, 39)}\n{shown(value)} {row.unit}", va="center", fontsize=7)
            placed = type(value)(*(zero + scale * end for end in value))
            draw_interval(ax, placed, y, {"color": colour, "marker": "o"})
        top += height
    return figure


# ---- Curves and graphs ----------------------------------------------------------------------------------------------


def label_layers(ax: Axes, layers: Sequence[str]) -> None:
    """Name the x axis's positions. Of many names, it shows only as many as can be read."""
    positions = range(len(layers) - 1, -1, -math.ceil(len(layers) / 14))  # the last one is always among them
    names = [layers[position] for position in positions]
    ax.set_xticks(positions, names, rotation=45, ha="right", rotation_mode="anchor", fontsize=7)


def draw_curve(ax: Axes, row: Json, style: Json) -> None:
    points = row["y"]
    x = row.get("x", range(len(points)))
    y = [np.nan if point is None else middle(point) for point in points]
    ax.plot(x, y, **style, markevery=[] if "dot" in row else None)
    if row.get("dot"):
        ax.plot(*row["dot"], **style, clip_on=False)
    if any(type(point) is Estimate for point in points):
        low = [point.low if type(point) is Estimate else np.nan for point in points]
        high = [point.high if type(point) is Estimate else np.nan for point in points]
        ax.fill_between(x, low, high, color=style["color"], alpha=0.13, linewidth=0)


def lines(rows: list[Json], across: str, up: str, ticks: Sequence[str] = (), **style: Any) -> Figure:
    """Draw each row's `y` over its `x`, or over the named `ticks`. `across` and `up` name the axes.

    A `y` of Estimates gets a band. A row with a `dot`, which is one (x, y), has its marker only there. A row
    with `is_difference` gives its panel a y axis of its own, with a line at zero.
    """
    figure, axes = panels(rows, 2.3 if ticks else 2.0)
    styles = series_styles(rows, **style)
    for title, ax in axes.items():
        for row in in_panel(rows, title):
            draw_curve(ax, row, styles[row.get("series", "")])
        for level, chance_style in chance_lines(in_panel(rows, title), styles).items():
            ax.axhline(level, **chance_style)
        ax.set_xlabel(wrapped(across, 36))
        ax.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        if shows_differences(rows, title):
            ax.axhline(0, color=GREY, linewidth=0.8)
            ax.set_ylabel("difference (points)")
        elif ax.get_subplotspec().is_first_col():
            ax.set_ylabel(wrapped(up, 30))
        if ticks:
            label_layers(ax, ticks)
    if any("chance" in row for row in rows):  # an accuracy is never negative, although a band may reach below zero
        first = figure.axes[0]
        first.set_ylim(0, min(100, first.get_ylim()[1]))
    add_legend(figure, rows, styles)
    return figure


def circuits(graphs: Json, layers: Sequence[str], most: int = 5) -> Figure:
    """Draw two circuits side by side, with each layer's `most` strongest channels in the same place in both.

    `graphs` has, under each panel's title, its nodes and its edges. A node is "layer/channel", the strongest first.
    """
    place = {}
    for x, layer in enumerate(layers):
        column = []
        for nodes, _ in graphs.values():
            column += [node for node in nodes if node.startswith(f"{layer}/")][:most]
        column = unique(column)
        for y, node in enumerate(column):
            place[node] = (x, y - (len(column) - 1) / 2)

    common_nodes = set.intersection(*(set(nodes) for nodes, _ in graphs.values()))
    common_edges = set.intersection(*(set(map(tuple, edges)) for _, edges in graphs.values()))
    styles = series_styles([{"series": "in both circuits"}, {"series": "in this circuit only"}], linestyle="")
    figure, axes = panels([{"panel": title} for title in graphs], 2.3)
    for title, (is_common, style) in itertools.product(graphs, zip((True, False), styles.values(), strict=True)):
        nodes, edges = graphs[title]
        points = [place[node] for node in nodes if node in place and (node in common_nodes) == is_common]
        segments = []
        for a, b in edges:
            if a in place and b in place and ((a, b) in common_edges) == is_common:
                segments.append([place[a], place[b]])
        axes[title].add_collection(LineCollection(segments, colors=style["color"], linewidths=0.5))
        axes[title].plot(*zip(*points, strict=True), **style)
    for ax in axes.values():
        label_layers(ax, layers)
        ax.set_yticks([])
        ax.spines["left"].set_visible(False)
    add_legend(figure, [], styles)
    return figure

"""A picture of what each setup trains on: a grid of the dataset's own images, with a row for each domain."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PatchCollection
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from PIL import ImageOps

from clipstudy.cli import UserError
from clipstudy.figure_forms import GREY, PAGE_WIDTH, wrapped
from clipstudy.manifests import DomainManifest

MOST_DOMAINS = 6
SEEN_COLUMNS = 3
HELD_OUT_COLUMNS = 2

TILE = 64  # pixels on a side of a cell, with its margin
MARGIN = 7  # pixels around a cell's image, where its frame goes
CELL_INCHES = 0.27
LEFT_INCHES = 0.95  # for the domains' names
TOP_INCHES = 0.66  # for the titles
LEGEND_INCHES = 0.4
LETTER_INCHES = 0.058  # of a class's name, which is written upwards


class Use(enum.Enum):
    """What a setup does with a cell. The values are the legend's words."""

    TRAINED = "trained on"
    ABSENT = "not used"
    WITHHELD = "withheld: tested, never trained on"


FRAMES = {
    Use.TRAINED: {"edgecolor": "#0072b2", "facecolor": "none", "linewidth": 0.9},
    Use.ABSENT: {"edgecolor": "none", "facecolor": (0.92, 0.92, 0.92, 0.9), "linewidth": 0},  # a veil over the image
    Use.WITHHELD: {"edgecolor": "#d55e00", "facecolor": "none", "linewidth": 2.0},
}


class Grid(NamedTuple):
    title: str
    subtitle: str
    trained_domains: set[str]


def chosen_domains(data: DomainManifest, test_domain: str) -> list[str]:
    """The domains to show, from top to bottom: the natural one, some others, and the test domain."""
    others = [domain for domain in data.domains if domain not in (data.natural, test_domain)]
    return [data.natural, *others[: MOST_DOMAINS - 2], test_domain]


def chosen_labels(data: DomainManifest, domains: Sequence[str], held_out: np.ndarray) -> list[int]:
    """The classes to show, seen ones first. It prefers classes that have images in all these domains."""
    has_images = data.counts[[data.domains.index(domain) for domain in domains]].any(axis=2)  # [domains, classes]
    order = np.argsort(-has_images.sum(axis=0), kind="stable")
    return [*order[~held_out[order]][:SEEN_COLUMNS], *order[held_out[order]][:HELD_OUT_COLUMNS]]


def mosaic(data: DomainManifest, domains: Sequence[str], labels: Sequence[int]) -> np.ndarray:
    """Put an image of each cell into one picture, uint8 [height, width, 3]. A cell without an image stays white."""
    picture = np.full((len(domains) * TILE, len(labels) * TILE, 3), 255, np.uint8)
    size = TILE - 2 * MARGIN
    for y, domain in enumerate(domains):
        rows = np.flatnonzero(data.domain == data.domains.index(domain))
        for x, label in enumerate(labels):
            for row in rows[data.label[rows] == label][:1]:
                try:
                    image = ImageOps.fit(data.image(int(row)), (size, size))
                except UserError:  # the dataset is not on this machine. The frames still show the setups
                    return picture
                picture[y * TILE + MARGIN :, x * TILE + MARGIN :][:size, :size] = np.asarray(image)
    return picture


def shortened(name: str, most: int) -> str:
    return name if len(name) <= most else name[: most - 1] + "…"


def draw_frames(ax: Axes, uses: dict[tuple[int, int], Use]) -> None:
    """Mark each cell (x, y) with its use."""
    inset = (MARGIN - 1) / TILE
    side = 1 - 2 * inset
    for use, style in FRAMES.items():
        squares = [Rectangle((x + inset, y + inset), side, side) for (x, y), found in uses.items() if found is use]
        ax.add_collection(PatchCollection(squares, **style), autolim=False)  # type: ignore[arg-type]


def setup_grids(data: DomainManifest, grids: Sequence[Grid], test_domain: str, held_out: np.ndarray) -> Figure:
    """Draw the grids side by side. In each, the test domain's held-out classes are withheld."""
    domains = chosen_domains(data, test_domain)
    labels = chosen_labels(data, domains, held_out)
    picture = mosaic(data, domains, labels)
    seen_columns = int((~held_out[labels]).sum())

    width = len(labels) * CELL_INCHES
    height = len(domains) * CELL_INCHES
    class_names = [shortened(data.classes[label], 12) for label in labels]
    bottom = LEGEND_INCHES + LETTER_INCHES * max(map(len, class_names))
    step = (PAGE_WIDTH - LEFT_INCHES) / len(grids)
    figure = Figure((PAGE_WIDTH, TOP_INCHES + height + bottom))
    for number, grid in enumerate(grids):
        box = np.array([LEFT_INCHES + number * step, bottom, width, height])
        ax = figure.add_axes(tuple(box / np.tile(figure.get_size_inches(), 2)))
        ax.set_axis_off()
        ax.imshow(picture, extent=(0, len(labels), len(domains), 0))  # a cell is one unit wide and high

        uses = {}
        for y, domain in enumerate(domains):
            for x, label in enumerate(labels):
                if domain == test_domain and held_out[label]:
                    uses[x, y] = Use.WITHHELD
                else:
                    uses[x, y] = Use.TRAINED if domain in grid.trained_domains else Use.ABSENT
        draw_frames(ax, uses)

        ax.text(len(labels) / 2, -1.75, grid.title, ha="center", weight="bold", fontsize=9)
        ax.text(len(labels) / 2, -1.55, wrapped(grid.subtitle, 25), ha="center", va="top", fontsize=7)
        for start, end, name in ((0, seen_columns, "seen classes"), (seen_columns, len(labels), "held-out")):
            ax.text((start + end) / 2, -0.22, name, ha="center", color=GREY, fontsize=7)
            ax.plot([start + 0.1, end - 0.1], [-0.08, -0.08], color=GREY, linewidth=0.6, clip_on=False, scaley=False)
        for x, name in enumerate(class_names):
            ax.text(x + 0.5, len(domains) + 0.1, name, rotation=90, ha="center", va="top", fontsize=7)
        ax.set_xlim(0, len(labels))

    roles = {data.natural: "\n(natural)", test_domain: "\n(test domain)"}
    for y, domain in enumerate(domains):
        name = shortened(domain, 15) + roles.get(domain, "")
        figure.axes[0].text(-0.15, y + 0.5, name, ha="right", va="center", fontsize=7, linespacing=1)

    handles = [Rectangle((0, 0), 1, 1, **style) for style in FRAMES.values()]  # type: ignore[arg-type]
    words = [use.value for use in FRAMES]
    figure.legend(handles, words, loc="lower center", ncols=3, handlelength=1.3, handleheight=1.5, borderaxespad=0.1)
    return figure

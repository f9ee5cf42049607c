"""Turn a study's plan and results into one page, which opens with the differences and a sentence for each claim.

    python 06_report.py
    python 06_report.py --work work/demo

Reports on whatever exists. results.py has the statistics; this script only draws and writes. Each section makes a
tidy table, a list of dicts, and hands it to one of a few forms. Writes WORK/report/index.html, which is
self-contained, with figures/ (PDF, PNG), tables/ (CSV, LaTeX) and results.csv beside it.
"""

import argparse
import base64
import collections
import contextlib
import csv
import html
import io
import itertools
import json
import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from PIL import ImageOps

import common
import results
from clipstudy import (
    cli,
    files,
    naming,
)
from clipstudy.cli import UserError
from clipstudy.files import Json
from clipstudy.sequences import chunks, evenly
from common import Domains
from results import (
    AREA,
    GROUPS,
    HELD_OUT,
    RECOGNITION,
    SEEN,
    SETUPS,
    Estimate,
    Finding,
    Result,
    Side,
    Study,
    listed,
    mean_of,
    on,
    similarity,
)  # fmt: skip

GLOSSARY = (
    "Every setup trains on the natural domain, and is tested on one other domain's held-out classes. Natural-only "
    "adds nothing. Leave-out adds every domain but the test domain. CG low adds the test domain's seen classes, and "
    "CG high every domain, less the test domain's held-out classes. CG is compositional generalization."
)
EXPERIMENTS = {  # what a reader should know of each
    "upper": "A run with allow 1 trained on the held-out classes: its score is not generalization.",
    "diversity": "Which domains join the natural one and the test domain. Every mixture has the same size.",
    "allow": "Above 0, runs trained on that share of the upper bound's held-out images: that is not generalization.",
    "overlap": "ImageNet-Sketch shows the test domain with classes that are never queried, in place of other rows.",
    "quickdraw": "Aligned captions never name the domain.",
}
PUBLISHED = {  # (model, base, test domain) -> balanced top-1 of SETUPS
    ("RN50", "imagenet-captions", "clipart"): (19.4, 27.1, 18.7, 28.6),
    ("RN50", "imagenet-captions", "sketch"): (19.6, 31.8, 16.4, 28.6),
    ("ViT-S-32", "imagenet-captions", "clipart"): (12.0, 15.1, 12.7, 13.8),
    ("ViT-S-32", "imagenet-captions", "sketch"): (5.9, 8.2, 5.8, 8.3),
    ("swin_tiny_patch4_window7_224", "imagenet-captions", "clipart"): (17.1, 20.3, 17.4, 22.3),
    ("swin_tiny_patch4_window7_224", "imagenet-captions", "sketch"): (11.3, 15.2, 10.4, 14.0),
    ("RN50", "cc3m", "clipart"): (32.2, 31.6, 28.4, 35.5),
    ("RN50", "cc3m", "sketch"): (31.5, 35.1, 30.5, 33.6),
    ("RN50", "cc12m", "clipart"): (39.6, 46.1, 38.5, 48.7),
    ("RN50", "cc12m", "sketch"): (48.3, 51.2, 41.7, 51.7),
}
COMPETING = {HELD_OUT: "all classes compete", RECOGNITION: "only held-out classes compete"}
REFERENCES = {  # what 05_analyze.py measures beside each similarity
    "score": "across domains",
    "within": "split-half, one domain",
    "across": "split-half, across domains",
    "floor": "classes mismatched",
}
SUMMARIES = {  # an analysis -> its overall metrics, and their names
    "cka": {"linear": "linear CKA, middle layers", "rbf": "rbf CKA, middle layers"},
    "circuits": {
        "nodes": "circuit nodes, middle layers",
        "edges": "circuit edges",
        "wl1": "WL kernel, h = 1",
        "wl2": "WL kernel, h = 2",
        "wl3": "WL kernel, h = 3",
    },
    "sae": {"sharing": "SAE feature sharing"},
}
ACCURACY = "held-out balanced top-1 (%)"

# A series is told by its marker and its line as well as by its colour, so that a figure survives greyscale.
COLOURS = ("#000000", "#e69f00", "#0072b2", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#7f7f7f")
MARKERS, LINES = "osD^vPX*", ("-", "--", ":", "-.")
COLUMN, PAGE = 3.25, 6.75  # the widths of a two-column paper, in inches
BRIEF = 25  # characters. A table's longer cells may take several lines
# Columns that explain to the researcher, or repeat another. With them a table would not fit a paper's page.
NOT_FOR_PAPER = ("why undecided", "beware", "about", "replicates", "verdict among held-out classes")
LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "*": "{*}", "−": "$-$", "\n": " "}
)
STYLE: Any = {
    "text.parse_math": False,  # a class called $x$ is text
    "figure.dpi": 200,
    "savefig.dpi": 200,
    "font.size": 8,
    "axes.titlesize": 8,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "lines.linewidth": 1,
    "lines.markersize": 3.5,
    "pdf.fonttype": 42,
}
HEAD = """<!doctype html><html lang="en"><meta charset="utf-8"><title>clipstudy</title>
<meta name="viewport" content="width=device-width, initial-scale=1"><style>
body { font: 15px/1.45 system-ui, sans-serif; max-width: 64rem; margin: 1rem auto; padding: 0 1rem; color: #222 }
h1 { font-size: 1.5rem } h2 { margin-top: 2.5rem; border-bottom: 1px solid #ccc }
p, h3, summary { overflow-wrap: anywhere }
img { max-width: 100% } figure { margin: 1rem 0 } figure > div { overflow-x: auto } summary { cursor: pointer }
figcaption { color: #555; font-size: 13px } table { border-collapse: collapse; font-size: 14px }
th, td { padding: .25rem .6rem; border-bottom: 1px solid #ddd; text-align: left; vertical-align: top }
td.brief { white-space: nowrap; font-variant-numeric: tabular-nums }
.notice { background: #fff3cd; padding: .4rem 1rem }
.cards { display: flex; flex-wrap: wrap; gap: .8rem } .cards figure { margin: 0; width: 9.5rem; white-space: pre-line }
@media (min-width: 60rem) { .opening figure { float: left; margin: 0 2rem 1rem 0; width: 29rem } h2 { clear: both } }
</style>"""

# ---- The forms: tables -------------------------------------------------------------------------------------------


def unique(items: Iterable[Any]) -> list[Any]:
    return list(dict.fromkeys(items))


def shown(value: Any, digits: int = 1) -> str:
    if isinstance(value, results.Unreplicated):
        return f"{shown(value.value, digits)} [no interval]"
    if isinstance(value, Estimate):
        return "{} [{}, {}]".format(*(shown(float(number), digits) for number in value))
    if isinstance(value, float):
        return f"{value:z.{digits}f}".replace("-", "−")
    return "" if value is None else str(value)


def csv_text(lines: Iterable[Iterable[Any]]) -> str:
    """An apostrophe keeps a spreadsheet from running text as a formula."""

    def safe(value: Any) -> Any:
        return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value

    text = io.StringIO()
    csv.writer(text).writerows(map(safe, line) for line in lines)
    return text.getvalue()


def as_csv(columns: dict[str, list[Any]]) -> bytes:
    """An estimate takes three columns."""
    flat = {}
    for key, values in columns.items():
        flat[key] = [getattr(value, "value", value) for value in values]
        if any(isinstance(value, Estimate) for value in values):
            for end in ("low", "high"):
                flat[f"{key}, {end}"] = [getattr(value, end, None) for value in values]
    lines = [[round(x, 6) if isinstance(x, float) else x for x in line] for line in zip(*flat.values(), strict=True)]
    return csv_text([flat, *lines]).encode("utf-8-sig", "replace")


def as_latex(columns: dict[str, list[Any]], digits: int) -> bytes:
    """It needs the package booktabs."""
    texts, alignments = [], []
    for key, values in columns.items():
        if key not in NOT_FOR_PAPER:
            cells = [shown(value, digits) for value in values]
            texts.append([key, *cells])
            alignments.append("p{10em}" if max(map(len, cells)) > BRIEF else "l" if isinstance(values[0], str) else "r")
    alignment = ("@{~~}" if len(texts) > 6 else "").join(alignments)  # many columns stand closer
    head, *body = (" & ".join(text.translate(LATEX) for text in line) + r" \\" for line in zip(*texts, strict=True))
    lines = [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", head, r"\midrule", *body, r"\bottomrule"]
    return "\n".join([*lines, "\\end{tabular}\n"]).encode(errors="replace")


# ---- The forms: figures ------------------------------------------------------------------------------------------


def panels(rows: list[Json], height: float, sharex: bool = False) -> tuple[Figure, dict[str, Any]]:
    """One for each value of the rows' `panel`: a column wide if there is one, and else a page wide."""
    titles = unique(row.get("panel", "") for row in rows)
    columns = 2 if len(titles) == 4 else min(len(titles), 3)
    grid = chunks(titles + [None] * (-len(titles) % columns), columns)  # None fills up the last line
    figure = Figure((COLUMN if columns == 1 else PAGE, len(grid) * height + 0.4), layout="constrained")
    axes = figure.subplot_mosaic(grid, empty_sentinel=None, sharex=sharex, sharey=True)
    for title, ax in axes.items():
        ax.set_title(textwrap.fill(title, 34))
        ax.tick_params(labelbottom=True)
    return figure, axes


def series_styles(figure: Figure, rows: list[Json], **shared: Any) -> dict[str, Json]:
    """A style for each value of the rows' `series`, and the legend. A setup has one style in every figure."""
    names = unique(row.get("series", "") for row in rows)
    order = unique([*SETUPS, *names]) if set(names) & SETUPS.keys() else names
    styles: dict[str, Json] = {}
    for name in names:
        i = order.index(name)
        styles[name] = {"color": COLOURS[i % 8], "marker": MARKERS[i % 8], "linestyle": LINES[i % 4]} | shared
    if len(names) > 1:
        columns = int(figure.get_figwidth() / (0.55 + 0.06 * max(map(len, names)))) or 1
        handles = [Line2D([], [], **style) for style in styles.values()]
        # matplotlib would hide a label that starts with _
        figure.legend(handles, [f" {name}" for name in names], loc="outside lower center", ncols=columns)
    return styles


def intervals(rows: list[Json], axis: str, marks: dict[str, float] | None = None) -> Figure:
    """Each row's `value`, a number or an Estimate, beside its `label`. `marks` gives a series a line, as at chance."""
    labels, names = unique(row["label"] for row in rows), unique(row.get("series", "") for row in rows)
    wrapped = [textwrap.fill(label, 28, break_on_hyphens=False) for label in labels]
    each = max(0.13 * len(names), *(0.14 * len(label.splitlines()) for label in wrapped)) + 0.08
    figure, axes = panels(rows, 0.5 + each * len(labels), sharex=True)
    styles = series_styles(figure, rows, linestyle="")
    for row in rows:
        ax, series, value = axes[row.get("panel", "")], row.get("series", ""), row["value"]
        y = labels.index(row["label"]) + 0.6 / len(names) * (names.index(series) - (len(names) - 1) / 2)
        if type(value) is Estimate:
            ax.hlines(y, value.low, value.high, styles[series]["color"])
        ax.plot(value.value if isinstance(value, Estimate) else value, y, **styles[series])
    for ax in axes.values():
        ax.set_yticks(range(len(labels)), wrapped)
        ax.set(xlabel=textwrap.fill(axis, 30), ylim=(len(labels) - 0.5, -0.5))
        for series, x in (marks or {}).items():
            ax.axvline(x, color=styles.get(series, {"color": "grey"})["color"], linestyle=":", linewidth=0.8)
    return figure


def lines(rows: list[Json], across: str, up: str, ticks: Sequence[str] = (), **style: Any) -> Figure:
    """Each row's `y` over its `x`, or over the `ticks`. It has a marker at its `dot`, or else at every point."""
    figure, axes = panels(rows, 2.3 if ticks else 1.9)
    styles = series_styles(figure, rows, **style)
    for row in rows:
        ax, own = axes[row.get("panel", "")], styles[row.get("series", "")]
        ax.plot(
            row.get("x", range(len(ticks))), np.array(row["y"], float), **own, markevery=[] if "dot" in row else None
        )
        if row.get("dot"):
            ax.plot(*row["dot"], **own, clip_on=False)
    for ax in axes.values():
        ax.set(xlabel=across, ylabel=up if ax.get_subplotspec().is_first_col() else "")
        if ticks:
            ax.set_xticks(range(len(ticks)), ticks, rotation=90, fontsize=6)
    return figure


# ---- The page ----------------------------------------------------------------------------------------------------


def embedded(png: bytes, name: str, width: int) -> str:
    return (
        f'<img alt="{html.escape(name)}" width="{width}" src="data:image/png;base64,{base64.b64encode(png).decode()}">'
    )


class Page:
    """Collects the HTML and its files. Every string that it is given is text, never markup."""

    def __init__(self, data: Domains) -> None:
        self.data, self.parts, self.files = data, [HEAD], dict[str, bytes]()

    def text(self, content: str, tag: str = "p", style: str = "", lead: str = "") -> None:
        bold = f"<b>{html.escape(lead)}</b> " if lead else ""
        self.parts.append(f'<{tag} class="{style}">{bold}{html.escape(content)}</{tag}>')

    @contextlib.contextmanager
    def section(self, title: str, tag: str = "h2") -> Iterator[None]:
        """A section that stays empty is left out. One whose tag is `summary` starts folded."""
        start = len(self.parts)
        yield
        if len(self.parts) > start:
            self.parts.insert(start, f"<{tag}>{html.escape(title)}</{tag}>")
            if tag == "summary":
                self.parts[start:] = ["<details>", *self.parts[start:], "</details>"]

    def attach(self, content: str, caption: str, stem: str, files: dict[str, bytes]) -> None:
        while any(f"{stem}.{kind}" in self.files for kind in files):
            stem += "_"
        self.files |= {f"{stem}.{kind}": data for kind, data in files.items()}
        links = " ".join(f'<a href="{stem}.{kind}">{kind}</a>' for kind in files)
        self.parts.append(f"<figure>{content}<figcaption>{html.escape(caption)} {links}</figcaption></figure>")

    def figure(self, name: str, figure: Figure, caption: str) -> None:
        png, pdf = io.BytesIO(), io.BytesIO()
        if layout := figure.get_layout_engine():  # left in place, it would have each format drawn twice
            layout.execute(figure)
            figure.set_layout_engine(None)
        figure.savefig(png, format="png")
        figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
        image = embedded(png.getvalue(), name, round(140 * figure.get_figwidth()))
        self.attach(image, caption, f"figures/{naming.slug(name)}", {"pdf": pdf.getvalue(), "png": png.getvalue()})

    def table(self, name: str, rows: list[Json], caption: str, digits: int = 1) -> None:
        """A Score stands for its estimate. Only the CSV keeps the columns that have nothing in them."""
        if not rows:
            return
        every = {key: [getattr(row[key], "estimate", row[key]) for row in rows] for key in rows[0]}
        columns = {key: values for key, values in every.items() if any(map(shown, values))}
        markup = "".join(f"<th>{html.escape(key)}</th>" for key in columns)
        for line in zip(*columns.values(), strict=True):
            markup += "\n<tr>"
            for value in line:
                text = shown(value, digits)
                markup += ("<td>" if len(text) > BRIEF else '<td class="brief">') + html.escape(text)
        files = {"csv": as_csv(every), "tex": as_latex(columns, digits)}
        self.attach(f"<div><table><tr>{markup}</table></div>", caption, f"tables/{naming.slug(name)}", files)

    def cards(self, items: Iterable[tuple[Sequence[int], str]]) -> None:
        """For each item, some of the dataset's images over a text. A report can be made where the dataset is not."""
        figures = []
        try:
            for rows, text in items:
                images = []
                for row in rows:
                    ImageOps.fit(self.data.image(row), (72, 72)).save(png := io.BytesIO(), "PNG")
                    images.append(embedded(png.getvalue(), self.data[row]["path"], 72))
                figures.append(f"<figure>{' '.join(images)}<figcaption>{html.escape(text)}</figcaption></figure>")
        except UserError as error:
            self.text(f"Images are not shown: {error}.")
        if figures:
            self.parts.append(f'<div class="cards">{"".join(figures)}</div>')

    def write(self, folder: Path) -> None:
        """The files that the last page linked to would pass for current ones, so they go. Any other is the user's."""
        index = folder / "index.html"
        with files.lock(folder / ".lock", wait=True):
            before = index.read_text("utf-8", "replace") if index.exists() else ""
            for name in set(re.findall(r'<a href="((?:figures|tables)/[\w-]+\.\w+)"', before)) - self.files.keys():
                (folder / name).unlink(missing_ok=True)
            for name, data in self.files.items():
                files.write_bytes(folder / name, data)
            files.write_bytes(index, "\n".join(self.parts).encode(errors="replace"))


# ---- The opening: claims and recipes -----------------------------------------------------------------------------


def sentence(finding: Finding) -> str:
    """What was measured, what it is about, and why it is undecided if it is."""
    parts = [f"{name} is {shown(score.estimate)} points" for name, score in finding.contrasts.items()]
    if finding.correlation:
        rho, *chances = finding.correlation
        parts.append(f"accuracy and held-out CKA have a rank correlation of {shown(rho, 2)} (p = {min(chances):.3f})")
    domains = results.listed(finding.design.each("domain"))
    text = f"Over {finding.design}, on {domains}: {', and '.join(parts)}. " if parts else ""
    if finding.reason:
        text += f"No verdict: {finding.reason}. "
    alone = results.agreed(finding.recognition.values())
    if alone != finding.verdict and finding.recognition:
        text += f"When only held-out classes compete, it is {alone}"
        text += ". " if finding.reason else ", so the gap may be a bias towards seen or held-out classes. "
    elif finding.recognition and not finding.reason:
        text += "That holds too when only held-out classes compete."
    return text.strip()


def claim_rows(finding: Finding) -> Iterator[Json]:
    design, correlation = finding.design, finding.correlation
    names = [f"{a} − {b}" for a, b in results.CLAIMED.get(finding.claim, ())]
    names = names or [
        "smallest overlap − CG high" if finding.claim == results.OVERLAP else "accuracy with held-out CKA"
    ]
    for name, score in (finding.contrasts or dict.fromkeys(names)).items():
        yield {
            "claim": finding.claim,
            "verdict": finding.verdict,
            "contrast": name,
            "value": correlation.value if correlation else score,
            "from": f"{', '.join(design.each('domain'))}; {design}" if design else "runs are missing",
            "replicates": design.replicates or None,
            "about": ("classes like the dataset's" if design.over_folds else "these classes only") if design else None,
            "among held-out classes": finding.recognition.get(name),
            "verdict among held-out classes": results.agreed(finding.recognition.values())
            if finding.recognition
            else None,
            "one-sided p": min(correlation.p_above, correlation.p_below) if correlation else None,
            "why undecided": finding.reason,
        }


def claims(study: Study, page: Page, findings: list[Finding]) -> None:
    rows = []
    for finding in findings:
        for measure, scores in ((HELD_OUT, finding.contrasts), (RECOGNITION, finding.recognition)):
            for name, score in scores.items():
                label = f"{finding.claim[:2]} {name}"
                rows.append({"label": label, "series": COMPETING[measure], "value": score.estimate})
    page.parts.append('<div class="opening">')
    if rows:
        design = next(finding.design for finding in findings if finding.design)
        held_out = np.array(study.classes)[np.any([study.held_out[fold] for fold in design.each("fold")], 0)]
        about = "classes like this dataset's" if design.over_folds else f"these classes only: {listed(held_out, 6)}"
        caption = f"With 95 % intervals, averaged over {listed(design.each('domain'))}. It is about {about}."
        page.figure("claims", intervals(rows, "points of held-out balanced top-1", {"zero": 0}), caption)
    for finding in findings:
        page.text(sentence(finding), lead=f"{finding.claim} {finding.verdict.capitalize()}.")
    page.text(f"{GLOSSARY} Undecided means that these runs cannot tell, and not that there is no effect.", "small")
    page.parts.append("</div>")


def direction(score: results.Score | None) -> Json:
    if not score:
        return {"verdict": None, "why undecided": None}
    return {"verdict": results.DIRECTIONS.get(score.verdict, "undecided"), "why undecided": score.reason}


def recipe_row(study: Study, c: results.Comparison) -> Json:
    beware = [c.reason] if c.reason else []
    pretrained = any(row.settings.get("init", "none") != "none" for row in study.planned(recipe=c.recipe))
    if pretrained:
        beware.append("pretrained weights may have seen the held-out cells")
    return {
        "recipe": c.recipe,
        "setup": c.setup,
        "measure": c.measure,
        "baseline": c.baseline,
        "difference": c.difference,
        "verdict": c.verdict,
        "test domains": ", ".join(c.design.each("domain")),
        "from": str(c.design),
        "beware": "; ".join(beware),
        "pretrained": "yes" if pretrained else None,  # the LaTeX has no room for `beware`
    }


def own_contrasts(study: Study) -> list[Json]:
    """The paper's contrasts with each recipe on both sides."""
    (recipes, tail), rows = results.compared_recipes(study), []
    for (a, b), recipe, measure in itertools.product(results.CONTRASTS, recipes, COMPETING):
        plus, minus = (study.side(experiment="compare", recipe=recipe, setup=setup) for setup in (a, b))
        if score := study.contrast([plus], [minus], measure, tail):
            row = {"contrast": f"{a} − {b}", "recipe": recipe, "measure": measure}
            rows.append(row | {"difference": score.estimate} | direction(score))
    return rows


def say_difference(name: str, row: Json, remark: str) -> None:
    if row["measure"] != HELD_OUT:
        return
    verdict = f"{row['verdict']}; {remark}" if remark else row["verdict"]
    cli.say(f"{name}: {shown(row['difference'])} held-out points; {verdict}")


def compared(study: Study, page: Page, found: list[results.Comparison]) -> None:
    """The verdicts are printed too."""
    if not found:
        return
    names, tail = results.compared_recipes(study)
    level = f"{100 - 200 * tail:.4g} %"
    dots = [{"panel": c.measure, "label": c.setup, "series": c.recipe, "value": c.difference} for c in found]
    caption = (
        f"Each recipe less {names[0]}, paired by fold, seed and test image. A row of two setups is the change "
        f"in their contrast. Intervals are at {level}, so that those of all recipes hold together at "
        "95 %. They are not corrected for looking at several setups or measures: choose those beforehand. A recipe "
        "that merely shifts the bias moves the held-out and seen scores, and not the other two."
    )
    page.figure("recipes", intervals(dots, f"points above {names[0]}", {"zero": 0}), caption)
    rows = [recipe_row(study, c) for c in found]
    for row in rows:
        say_difference(f"difference of {row['recipe']}, {row['setup']}", row, row["beware"])

    dots, contrasts = [], own_contrasts(study)
    for row in contrasts:
        series, value = COMPETING[row["measure"]], row["difference"]
        dots.append({"panel": row["contrast"], "label": row["recipe"], "series": series, "value": value})
        say_difference(f"{row['contrast']} under {row['recipe']}", row, row["why undecided"])
    if contrasts:
        caption = f"Each contrast with the recipe on both of its sides, with {level} intervals."
        page.figure("recipes-contrasts", intervals(dots, "points of held-out balanced top-1", {"zero": 0}), caption)
    with page.section("As tables", "summary"):
        page.table("recipes", rows, "Balanced top-1 (%), and the area in percent.")
        page.table("recipes-contrasts", contrasts, f"In points, with {level} intervals.")
    with page.section("What domains share, under each recipe", "summary"):
        rows = [recipe_row(study, c) for c in results.comparisons(study, measures=[results.CKA])]
        page.table("recipes-cka", rows, "Linear CKA on the held-out classes, in the middle layers, times 100.")
    with page.section("Each test domain", "summary"):
        if len(study.tests) > 1:
            rows = [recipe_row(study, c) for domain in study.tests for c in results.comparisons(study, [domain])]
            page.table("recipes-by-domain", rows, "Not corrected for the test domains.")


# ---- The experiments ---------------------------------------------------------------------------------------------


def accuracies(study: Study, page: Page, name: str, sides: dict[str, Side], caption: str) -> list[Json]:
    """A figure of some labelled sides on each test domain. Returns its scores, as a row for each."""
    whole, rows = results.scored_whole(sides.values()), []
    for domain in study.tests:
        scores = {label: study.score(on(side, [domain]), whole=whole) for label, side in sides.items()}
        # Accuracies that stand side by side must be of the same classes, so one that lacks some folds waits.
        folds = max((score.design.each("fold") for score in scores.values() if score), key=len, default=None)
        for label, score in scores.items():
            if score and score.design.each("fold") == folds:
                about: Json = {"test domain": domain, "setup": label, "from": str(score.design)}
                recognition = study.score(on(sides[label], [domain]), RECOGNITION, whole)
                rows.append(about | {HELD_OUT: score, RECOGNITION: recognition})

    dots: list[Json] = []
    for row, (measure, series) in itertools.product(rows, COMPETING.items()):
        if score := row[measure]:
            dots.append({"panel": row["test domain"], "label": row["setup"], "series": series, "value": score.estimate})
    if dots:
        chance = {COMPETING[HELD_OUT]: study.chance, COMPETING[RECOGNITION]: 100 / study.held_out[0].sum()}
        caption += f" On {'all' if whole else 'the test split'} of the held-out cells' images, with 95 % intervals."
        caption += " A dotted line is chance."
        if any(row["from"] == "one seed" for row in rows):
            caption += " With one seed, an interval covers the images alone."
        page.figure(name, intervals(dots, ACCURACY, {dot["series"]: chance[dot["series"]] for dot in dots}), caption)
    return rows


def main_experiment(study: Study, page: Page) -> None:
    sides = {setup: study.setup(setup) for setup in SETUPS}
    rows = accuracies(study, page, "main", sides, "A bias towards either group of classes moves only the first series.")
    others = []
    for row in rows:
        domain, side = row["test domain"], on(sides[row["setup"]], [row["test domain"]])
        row |= {measure: study.score(side, measure) for measure in (SEEN, AREA)}
        others.append({"test domain": domain, "setup": row["setup"]})
        for name in ("predicted_as_seen", "top1", "balanced_top5", "macro_f1"):
            values = [run.metric(domain, "held_out", name) for run in side.values() if run]
            others[-1][name.replace("_", " ")] = mean_of(values)
    caption = (
        "In percent; from the seen classes on, the columns are of the test split. The area under the seen/held-out "
        "curve grows with training on the seen cells, so do not compare a CG setup's with that of the other two."
    )
    page.table("main", rows, caption)
    with page.section("Other metrics", "summary"):
        page.table("metrics", others, "In percent, on the held-out classes' test split.")

    rows = []
    groups = [[domain] for domain in study.tests] + ([study.tests] if len(study.tests) > 1 else [])
    for (a, b), domains in itertools.product(results.CONTRASTS, groups):
        scores = {m: study.contrast([on(sides[a], domains)], [on(sides[b], domains)], m) for m in results.MEASURES}
        if headline := scores[HELD_OUT]:
            about = {"contrast": f"{a} − {b}", "test domains": ", ".join(headline.design.each("domain"))}
            rows.append(about | scores | {"verdict": headline.verdict, "why undecided": headline.reason})
    with page.section("Every contrast, on each test domain", "summary"):
        page.table("contrasts", rows, "In points, paired by fold, seed and image. Of many intervals, one in 20 misses.")


def label_of(study: Study, row: results.Row) -> str:
    parts = [] if row.settings == study.plan.settings else [row.recipe]
    parts.append(" + ".join([row.setup, *row.options.get("added", ())]))
    for name, value in row.options.items():
        if name != "added":
            parts.append(name.replace("_", " ") + ("" if value is True else f" {value}"))
    return ", ".join(parts)


def other_experiment(study: Study, page: Page, name: str) -> None:
    """Each of its recipes and mixtures, after the plain setup that it varies. A new experiment needs no code here."""
    variants = {label_of(study, row): row for row in study.planned(experiment=name)}
    domains = {row.test_domain for row in study.planned(experiment=name)}
    sides = {}
    for setup in SETUPS:
        for label, own in variants.items():
            if own.setup == setup:
                sides[setup] = on(study.setup(setup), domains)
                sides[label] = on(study.side(setup=setup, options=own.options, settings=own.settings), domains)
    if not any(any(side.values()) for label, side in sides.items() if label not in SETUPS):
        return  # it would only repeat the plain setups
    rows = accuracies(study, page, name, sides, EXPERIMENTS.get(name, ""))
    for row in rows:
        label, domain = row["setup"], [row["test domain"]]
        plain = variants[label].setup if label in variants else label
        found = study.contrast([on(sides[label], domain)], [on(sides[plain], domain)]) if label != plain else None
        row |= {"less the plain setup": found} | direction(found)
    page.table(name, rows, "A difference is paired, and is of the images and replicates that both sides have.")


def published(study: Study, page: Page) -> None:
    rows = []
    for (model, base, domain), figures in PUBLISHED.items():
        about: Json = {"model": model, "base": base, "test domain": domain}
        rows.append(about | {"source": "published"} | dict(zip(SETUPS, figures, strict=True)))
        family = {"model": model, "base": base, "objective": "clip"}
        own = [r for r in study.plan.rows if family.items() <= r.settings.items() and r.experiment != "compare"]
        if own:
            ours = {}
            for setup in SETUPS:  # the paper's classes are those of fold 0
                side = study.side(setup=setup, options={}, settings=own[0].settings, fold=0, test_domain=domain)
                ours[setup] = study.score(side, whole=False)
            rows.append(about | {"source": "here"} | ours)
    caption = "Held-out balanced top-1 (%), on the test split. The published figures are second-hand: a third party's "
    page.table("published", rows, caption + "extraction of Tables 7 and 8 of version 3, unchecked against the paper.")


# ---- How the setups fail -----------------------------------------------------------------------------------------


def main_runs(study: Study) -> Iterator[tuple[str, str, Result]]:
    """(test domain, setup, run)"""
    for setup in SETUPS:
        yield from ((key.domain, setup, run) for key, run in study.setup(setup).items() if run)


def curves(study: Study, page: Page) -> None:
    biases, epochs = [], []
    for domain, setup, run in main_runs(study):
        about = {"panel": domain, "series": setup}
        with np.load(run.folder / "predictions.npz") as file:
            own = file["domain"] == study.domains.index(domain)
            arrays = {key: file[key][own] for key in ("label", "among_held_out", "among_seen", "margin") if key in file}
        if "margin" in arrays and (curve := common.seen_held_out_curve(arrays, study.held_out[run.fold])):
            x, y = (100 * np.append(evenly(values, 300), values[-1]) for values in curve)
            dot = run.metric(domain, "seen"), run.metric(domain, "held_out")
            biases.append(about | {"x": x, "y": y, "dot": dot})
        points = [point["domains"] for point in run.scores["epochs"]]
        if study.natural in points[-1] and points[-1][domain]["held_out"] is not None:
            x, y = 100 * np.array([(own[study.natural]["all"], own[domain]["held_out"]) for own in points]).T
            epochs.append(about | {"x": x, "y": y, "dot": (x[-1], y[-1])})
    if biases:
        caption = "A line is a run, as a bias between seen and held-out classes varies. Its marker is the run as it is."
        page.figure("bias", lines(biases, "seen balanced top-1 (%)", ACCURACY), caption)
    if any(len(row["x"]) > 1 for row in epochs):
        caption = "Each line is a run across epochs. A higher one generalizes better at equal natural accuracy."
        page.figure("robustness", lines(epochs, f"{study.natural} balanced top-1 (%)", ACCURACY), caption)


def held_out_calls(study: Study) -> dict[tuple[str, str], Json]:
    """(test domain, class) -> setup -> each image and what it was called, by each run that held the class out."""
    whole = results.scored_whole(study.setup(setup) for setup in SETUPS)
    called: dict[Any, Json] = collections.defaultdict(lambda: collections.defaultdict(list))
    for domain, setup, run in main_runs(study):
        images = study.rows(domain, run.fold, HELD_OUT, whole)
        for image, predicted in zip(images, run.predicted(images), strict=True):
            called[domain, study.classes[study.label[image]]][setup].append((image, study.classes[predicted]))
    return called


def failures(study: Study, page: Page) -> None:
    called = held_out_calls(study)
    table: list[Json] = []
    for (domain, name), setups in sorted(called.items()):
        for setup, calls in setups.items():
            mistakes = collections.Counter(other for _, other in calls if other != name)
            other, count = mistakes.most_common(1)[0] if mistakes else (None, 0)
            right, so_taken = 100 - 100 * mistakes.total() / len(calls), 100 * count / len(calls)
            row: Json = {"test domain": domain, "class": name, "setup": setup, "right": right}
            table.append(row | {"most often taken for": other, "so taken": so_taken, "images": len(calls)})
    for domain in study.tests:
        cards: Json = {}  # by class
        for row in sorted(table, key=lambda row: -row["so taken"] * row["images"]):
            name, other = row["class"], row["most often taken for"]
            if row["test domain"] == domain and other and name not in cards and len(cards) < 6:
                last = {setup: dict(calls) for setup, calls in called[domain, name].items()}  # by each one's last run
                own = last[row["setup"]]
                image = max(own, key=lambda image: own[image] == other)  # one that was so taken, if any was
                title = f"{name}: {row['so taken']:.0f} % of {row['images']} are taken for {other} by {row['setup']}"
                answers = [f"{setup}: {calls[image]}" for setup, calls in last.items()]
                cards[name] = [image], "\n".join([title, "", *answers])
        with page.section(f"The commonest confusions in {domain}, and what each setup called this image", "h3"):
            page.cards(cards.values())
    with page.section("Every held-out class", "summary"):
        page.table("per-class", table, "In percent of the scored images, over the runs that held the class out.")


# ---- The analyses ------------------------------------------------------------------------------------------------


def group_name(study: Study, run: Result, analysis: Json, group: str) -> str:
    """Says so if the analysis was of only some of the group's classes."""
    held_out = study.held_out[run.fold]
    members = {"held_out": held_out, "seen": ~held_out, "all": np.ones_like(held_out)}[group]
    count = np.isin(study.classes, analysis["classes"])[members].sum()
    return f"{GROUPS[group]} classes" + ("" if count == members.sum() else f" ({count} of {members.sum()})")


def similarity_rows(study: Study, run: Result) -> Iterator[Json]:
    for name, analysis in run.analyses.items():
        for (metric, measure), group in itertools.product(SUMMARIES.get(name, {}).items(), GROUPS):
            domain = analysis["test_domain"]
            scores = {label: similarity(analysis, domain, metric, group, kind) for kind, label in REFERENCES.items()}
            if scores[REFERENCES["score"]] is not None:
                about = {"run": run.name, "measure": measure, "domain": domain or "all pairs"}
                yield about | {"classes": group_name(study, run, analysis, group)} | scores


def by_layer(analysis: Json, metric: str, domain: str, group: str) -> list[float | None]:
    return [similarity(analysis, domain, f"{metric}/{layer}", group) for layer in analysis["layers"]]


def sharing(study: Study, page: Page, finding: Finding) -> None:
    """Across the runs."""
    if finding.points:
        rows = [{"series": point.domain, "x": [point.cka], "y": [point.accuracy]} for point in finding.points]
        caption = "The fourth claim. A point is a mixture's mean over its replicates; compare those of one test domain."
        page.figure("sharing", lines(rows, "held-out linear CKA, middle layers", ACCURACY, linestyle=""), caption)
    each, layers = collections.defaultdict(list), []
    for domain, setup, run in main_runs(study):
        if results.held_out_cka(study, run, domain) is not None:
            each[domain, setup].append(by_layer(run.analyses["cka"], "linear", domain, "held_out"))
            layers = run.analyses["cka"]["layers"]
    rows = []
    for (domain, setup), replicates in each.items():
        rows.append({"panel": domain, "series": setup, "y": np.array(replicates, float).mean(0)})
    if rows:
        caption = "The test domain against each other domain, on the held-out classes, averaged over replicates."
        page.figure("cka", lines(rows, "", "linear CKA", layers), caption)
    with page.section("Every similarity, with its references", "summary"):
        rows = [row for run in study.runs.values() for row in similarity_rows(study, run)]
        page.table("similarities", rows, "The domain against each other domain. Undefined scores are left out.", 3)


def draw_circuits(example: Json, layers: list[str], most: int = 6) -> Figure:
    """Each layer's strongest channels, in the same place in both panels. Those that both circuits have are dark."""
    graphs = example["graphs"]  # domain -> its nodes, each "layer/channel" and the strongest first, and its edges
    place: dict[str, tuple[int, float]] = {}
    for x, layer in enumerate(layers):
        strongest = [[node for node in nodes if node.startswith(f"{layer}/")][:most] for nodes, _ in graphs.values()]
        column = unique(itertools.chain(*strongest))
        place |= {node: (x, y - (len(column) - 1) / 2) for y, node in enumerate(column)}
    # A node is drawn as an edge from itself to itself.
    parts = [{*map(tuple, edges), *((node, node) for node in nodes)} for nodes, edges in graphs.values()]
    figure, axes = panels([{"panel": f"{example['class']}, {domain}"} for domain in graphs], 2.6)
    for ax, own in zip(axes.values(), parts, strict=True):
        for a, b in sorted(own):
            if a in place and b in place:
                colour = COLOURS[0] if all((a, b) in other for other in parts) else COLOURS[1]
                ax.plot(*zip(place[a], place[b], strict=True), "o" if a == b else "-", color=colour, linewidth=0.4)
        ax.set_xticks(range(len(layers)), layers, rotation=90, fontsize=6)
        ax.set_yticks([])
    return figure


def show_embeddings(study: Study, page: Page, run: Result, analysis: Json) -> None:
    rows = []
    for own, (i, domain) in itertools.product(analysis["maps"], enumerate(study.domains)):
        x, y = np.array(own["points"])[study.domain[own["rows"]] == i].T
        title = f"without {own['without']}" if own["without"] else "all domains"
        rows.append({"panel": title, "series": domain, "x": x, "y": y})
    figure = lines(rows, "", "", linestyle="", markersize=2.5, markeredgewidth=0, alpha=0.7)
    page.figure(f"embeddings-{run.name}", figure, f"Test images' embeddings, by {analysis['projection'].upper()}.")
    rows = [own | {"domains": ", ".join(own["domains"])} for own in analysis["distances"]]
    page.table(f"distances-{run.name}", rows, "Between the domains' mean embeddings, and averaged over classes.", 3)


def show_layers(study: Study, page: Page, run: Result, analysis: Json, prefix: str = "linear") -> None:
    rows = []
    for group, domain in itertools.product(("held_out", "seen"), study.domains):
        y = by_layer(analysis, prefix, domain, group)
        if any(value is not None for value in y):
            rows.append({"panel": group_name(study, run, analysis, group), "series": domain, "y": y})
    if rows:
        figure = lines(rows, "", "linear CKA" if prefix == "linear" else "Jaccard of kept channels", analysis["layers"])
        page.figure(f"{prefix}-{run.name}", figure, "Each domain against the rest, by layer.")


def show_circuits(study: Study, page: Page, run: Result, analysis: Json) -> None:
    show_layers(study, page, run, analysis, "nodes")
    names = {"whole": "whole layer", "kept": "kept channels", "random": "as many random channels"}
    rows = []
    for domain, own in analysis["faithfulness"].items():
        rows += [{"panel": domain, "series": names[kind], "y": y} for kind, y in own.items()]
    caption = "Faithfulness: the class score when one layer is cut down to some channels."
    page.figure(f"faithfulness-{run.name}", lines(rows, "", "cosine with the class", analysis["layers"]), caption)
    if analysis["example"]:
        caption = "Each layer's strongest channels for one class, and their edges; dark if both domains have them."
        page.figure(f"circuit-{run.name}", draw_circuits(analysis["example"], analysis["layers"]), caption)


def show_sae(study: Study, page: Page, run: Result, analysis: Json) -> None:
    health = {key.replace("_", " "): analysis[key] for key in ("explained_variance", "active_per_image", "dead_share")}
    page.table(
        f"sae-{run.name}", [{"features": len(analysis["names"])} | health], "The autoencoder, on test images.", 3
    )
    cards = []
    for example in analysis["examples"]:
        images = [row for rows in example["rows"].values() for row in rows[:2]]
        cards.append((images, f"{example['class']}, {example['kind']}: “{analysis['names'][example['feature']]}”"))
    with page.section("Frequent features, and the test images of any class that excite them most", "summary"):
        page.cards(cards)


def analyses(study: Study, page: Page, finding: Finding) -> None:
    sharing(study, page, finding)
    shows: Json = {"embeddings": show_embeddings, "sae": show_sae, "cka": show_layers, "circuits": show_circuits}
    planned = {row.run for row in study.plan.rows}
    for run in study.runs.values():
        if not run.analyses or (run.name in planned and list(run.analyses) == ["cka"]):  # that is in the table
            continue
        page.text(run.name, "h3")
        rows = []
        for row, label in itertools.product(similarity_rows(study, run), REFERENCES.values()):
            if row[label] is not None and not row["classes"].startswith("all"):
                rows.append({"panel": row["classes"], "label": row["measure"], "series": label, "value": row[label]})
        if rows:
            caption = "The test domain against each other one, with its references."
            page.figure(f"similarities-{run.name}", intervals(rows, "similarity"), caption)
        for name in filter(run.analyses.__contains__, shows):
            shows[name](study, page, run, run.analyses[name])


# ---- The data, and the runs --------------------------------------------------------------------------------------


def dataset(study: Study, page: Page) -> None:
    data = page.data
    folds = "; ".join(", ".join(np.array(data.classes)[own]) for _, own in sorted(study.held_out.items()))
    page.text(
        f"{len(data):,} images of {len(data.classes)} classes in {len(data.domains)} domains, of which {data.natural} "
        f"is the natural one. {data.info['dropped']:,} unreadable ones were dropped. Held out, by fold: {folds}."
    )
    for note in results.read_json(data.folder / "notes.json").get("notes", ()):
        page.text(f"{note[0].upper()}{note[1:]}.", style="notice")
    for i, domain in enumerate(data.domains):
        rows = np.random.default_rng(0).permutation(np.flatnonzero(data.domain == i))[:6].tolist()
        page.cards(([row], f"{domain}, {data.classes[data.label[row]]}\n“{data[row]['caption']}”") for row in rows)

    mixtures, copies = [], []
    for path in sorted(data.work.glob("splits/[!.]*.json")):
        found = results.read_json(path)
        if "mixture" in found and "rows" in found:
            sizes = np.bincount(data.domain[found["rows"]["domains"]], minlength=len(data.domains)).tolist()
            row = {"mixture": path.stem, "copies": found.get("copies", "kept")}
            row["rows"] = sum(map(len, found["rows"].values()))
            mixtures.append(row | {f"in {domain}": size for domain, size in zip(data.domains, sizes, strict=True)})
        elif "made_from" in found:
            name = path.name.removesuffix(".audit.json")
            copies += [{"list": name, "copy": own["train"], "of": own["test"]} for own in found["matches"]]
    cells = [{"class": name} for name in data.classes]
    for domain, counts in zip(data.domains, data.counts, strict=True):
        for cell, (test, train) in zip(cells, counts, strict=True):
            cell[f"in {domain}"] = f"{train} + {test}"
    with page.section("The mixtures", "summary"):
        page.table("mixtures", mixtures, "Training rows, without any base set.")
    with page.section(f"{len(copies):,} copies of held-out images", "summary"):
        page.table("copies", copies[:1000], "No run trains on them, unless its mixture has kept them. splits/ has all.")
    with page.section("Images by domain and class", "summary"):
        page.table("cells", cells, "Training + test images.")


def standalone(study: Study, page: Page) -> None:
    """Runs that stand for no row of the plan, such as models from elsewhere, and any that started from weights."""
    counted, rows = {row.run for row in study.plan.rows if not study.state(row)}, []
    for run in study.runs.values():
        if not run.scores or (run.name in counted and not run.init):
            continue
        start = run.scores.get("init", {}).get("before_training") or {"domains": {}}
        for domain, own in run.scores["domains"].items():
            trained = "no" if own["withheld"] else "yes"
            if not run.mixture or (run.init and own["withheld"]):
                trained = "unknown"
            row: Json = {"run": run.name, "domain": domain, "trained on its held-out classes": trained}
            for measure in (HELD_OUT, SEEN, RECOGNITION):
                row[measure] = study.score({results.Key(domain, run.fold, run.seed): run}, measure, whole=False)
            before = start["domains"].get(domain, {}).get("held_out")
            rows.append(row | {"held-out, before training": before and 100 * before})
    caption = (
        "Balanced top-1 (%) on the test split, with intervals over its images. It is generalization only where the "
        "third column says no. Before training, a new text tower scores by luck."
    )
    page.table("other-runs", rows, caption)


def state_of_runs(study: Study, page: Page) -> None:
    rows, lacking = [], dict[str, str]()
    for experiment in unique(row.experiment for row in study.plan.rows):
        states = {row.run: study.state(row) for row in study.planned(experiment=experiment)}
        done = list(states.values()).count("")
        rows.append({"experiment": experiment, "state": f"{done} of {len(states)} runs scored"})
        lacking |= {name: state for name, state in states.items() if state not in ("", "not trained")}
    rows += [{"experiment": name, "state": "not applicable to this dataset"} for name in study.not_applicable]
    page.table("experiments", rows, "The command that asked for an experiment continues it.")
    page.table("missing", [{"run": name, "state": state} for name, state in lacking.items()], "These do not count.")


def each_run(study: Study, page: Page) -> None:
    losses, made = [], []
    for domain, setup, run in main_runs(study):
        if (run.folder / "log.jsonl").exists():
            log = [json.loads(line) for line in (run.folder / "log.jsonl").read_text().splitlines()]
            x, y = ([entry[key] for entry in log] for key in ("step", "loss"))
            losses.append({"panel": domain, "series": setup, "x": x, "y": y})
    if losses:
        page.figure("losses", lines(losses, "step", "training loss", marker=""), "A line is a run of main.")

    for run in (run for run in study.runs.values() if run.scores):
        tested = [domain for domain, own in run.scores["domains"].items() if own["withheld"]]
        onto = [f"{study.classes[label]} in {d}" for d in tested for label in results.collapsed_onto(study, run, d)]
        row = {
            "run": run.name,
            "rows": run.data.get("rows"),
            "steps": run.config.get("steps"),
            "learned": "yes" if results.has_learned(study, run) else "no",
            "collapsed onto": ", ".join(onto),
            "ImageNet (%)": run.scores["imagenet"] and 100 * run.scores["imagenet"]["balanced_top1"],
            "trained in": run.args.get("precision"),
            "scored in": run.scores["precision"],
            "hardware": run.config.get("hardware", {}).get("device"),
        }
        made.append(row)
    page.table("runs", made, "The settings are in each run's config.json, and a copy of its code in code/.")

    if numbers := list(results.each_row(study)):  # with no byte order mark, which R would take for part of a name
        content = csv_text([numbers[0], *(row.values() for row in numbers)]).encode(errors="replace")
        page.attach("", "Every number of every run, one a row, for pandas or R:", "results", {"csv": content})


# ---- The command -------------------------------------------------------------------------------------------------


def build(study: Study, page: Page, with_published: bool) -> None:
    """The whole report. The verdicts are printed too."""
    findings, comparisons = results.findings(study), results.comparisons(study)
    for finding in findings:
        if finding.design or not comparisons:  # whoever compares recipes did not ask for the claims that lack runs
            cli.say(f"{finding.claim} {finding.verdict.capitalize()}. {sentence(finding)}")
    if weights := [run.init for run in study.runs.values() if run.init]:
        page.text(f"Runs that started from {listed(weights)} may have seen the held-out cells.", style="notice")
    with page.section("Recipes side by side"):
        compared(study, page, comparisons)
    with page.section("The paper's claims") if comparisons else contextlib.nullcontext():
        claims(study, page, findings)
    recipe = results.recipe_name(study.plan.settings, study.recipes) if study.plan.settings else "no runs yet"
    with page.section(f"The setups: {recipe}"):
        main_experiment(study, page)
        with page.section("The claims as a table", "summary"):
            page.table("claims", [row for own in findings for row in claim_rows(own)], "In points.", 2)
    with page.section("How the setups fail"):
        curves(study, page)
        failures(study, page)
    for name in unique(row.experiment for row in study.plan.rows if row.experiment not in ("main", "compare")):
        with page.section(name.capitalize()):
            other_experiment(study, page, name)
    with page.section("Beside the published figures"):
        if with_published:
            published(study, page)
    with page.section("Other runs, and pretrained ones"):
        standalone(study, page)
    with page.section("What domains share inside the model"):
        analyses(study, page, findings[-1])
    with page.section("The data"):
        dataset(study, page)
    with page.section("The runs"):
        state_of_runs(study, page)
        with page.section("Each run, and every number", "summary"):
            each_run(study, page)


def parse_args() -> argparse.Namespace:
    parser = cli.new_parser(__doc__)
    cli.add_work_args(parser)
    parser.add_argument("--published", action="store_true", help="show the paper's figures too (default: on DomainNet)")
    parser.add_argument("--data-only", action="store_true", help="only the part on the data, in WORK/inspect")
    return parser.parse_args()


def main() -> None:
    args = parse_args()
    page, folder = Page(Domains(args.work, args.data_root)), args.work / ("inspect" if args.data_only else "report")
    page.text("When and how does CLIP generalize?", "h1")
    if page.data.info["notice"]:
        page.text(page.data.info["notice"], style="notice")
    try:
        study = Study(args.work)
        domainnet = len(study.classes) == 345 and study.info["held_out"] == list(common.HELD_OUT)
        with matplotlib.rc_context(STYLE):
            if args.data_only:
                dataset(study, page)
            else:
                build(study, page, args.published or domainnet)
    except results.ResultsError as error:
        raise UserError(str(error)) from error
    page.write(folder)
    if "figures/recipes.pdf" in page.files:
        cli.say(f"Figure: {folder / 'figures/recipes.pdf'}")
    cli.say(f"Report: {folder / 'index.html'}")


if __name__ == "__main__":
    common.run(main)

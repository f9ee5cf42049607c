"""Turn a study's result files into one page, which opens with any warning, the verdicts and the main figure.

    python 06_report.py
    python 06_report.py --work work/demo

Reads WORK/runs, and the manifests and audits, and reports on whatever exists. results.py has the statistics; this
script only draws and writes. Writes WORK/report/index.html, which is self-contained, with figures/ (PDF, PNG),
tables/ (CSV, LaTeX) and results.csv beside it.
"""

import argparse
import base64
import collections
import contextlib
import copy
import csv
import dataclasses
import functools
import html
import io
import itertools
import math
import re
import shlex
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from PIL import ImageOps

import common
import results
from common import Domains, Json, UserError
from results import (
    BOUNDS,
    CG_HIGH,
    CG_LOW,
    GROUPS,
    LEAVE_OUT,
    MEASURES,
    NATURAL_ONLY,
    REPLICATES,
    SETUPS,
    Estimate,
    Finding,
    Mix,
    Recipe,
    Result,
    Score,
    Seeds,
    listed,
    mean_of,
    metric,
    similarity,
)

# Forks import these from here.
from results import (  # isort: skip # noqa: F401
    Sample, balanced_mean, difference, middle_third, proportion, rank_correlation, refuse_mixed_data, verdict,
)  # fmt: skip

CLAIMS = tuple(claim.text for claim in results.CLAIMS)
CONTRASTS = (*results.DIVERSITY.contrasts, *results.PARTIAL.contrasts, (LEAVE_OUT, CG_HIGH))
GLOSSARY = (
    "Every setup trains on the natural domain, and is tested on one other domain's held-out classes. Natural-only "
    "adds nothing. Leave-out adds every domain but the test domain. CG low adds the test domain's seen classes, and "
    "CG high every domain, less the test domain's held-out classes. CG is compositional generalization."
)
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
COLOURS = ("#7f7f7f", "#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#000000")
REFERENCES = {  # what 05_analyze.py measures -> its name here, colour and line
    "score": ("across domains", COLOURS[1], "-"),
    "within": ("split-half, one domain", COLOURS[3], "--"),
    "across": ("split-half, across domains", COLOURS[6], "--"),
    "floor": ("floor: classes mismatched", COLOURS[0], ":"),
}
ACCURACY = "held-out balanced top-1 (%)"
RECOGNITION = "among held-out classes"
STYLE: Any = {
    "text.parse_math": False,  # a class called $x$ is text
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "pdf.fonttype": 42,
}
CSS = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 72rem; margin: 2rem auto; padding: 0 1rem; color: #222 }
h2 { margin-top: 2.5rem; border-bottom: 1px solid #ccc } img { max-width: 100% } figure { margin: 1.5rem 0 }
figure > div { overflow-x: auto } figcaption { color: #555; font-size: 14px } summary { cursor: pointer }
table { border-collapse: collapse; font-size: 14px; font-variant-numeric: tabular-nums }
th, td { padding: .25rem .6rem; border-bottom: 1px solid #ddd; text-align: left; vertical-align: top }
td.number { white-space: nowrap } .notice { background: #fff3cd; padding: .6rem 1rem; font-weight: 600 }
.warning { background: #fde8e4; padding: .4rem 1rem; margin: .4rem 0; overflow-wrap: anywhere }
h4 { margin: 1rem 0 0 } h4 + p { margin-top: 0 } pre { background: #f4f4f4; padding: .6rem; white-space: pre-wrap }
"""


class Study(results.Study):
    """The runs, with the dataset's images at hand."""

    data: Any  # common.Domains

    def __init__(self, data: Domains) -> None:
        try:
            super().__init__(data)
        except results.ResultsError as error:
            raise UserError(str(error)) from error
        self.folds = {fold: Domains(data.work, data.data_root, fold) for fold in self.held_out}

    def in_fold(self, fold: int) -> "Study":
        """A view whose `data` has that fold's class split, for drawing one of its runs."""
        view = copy.copy(self)
        view.data = self.folds[fold]
        return view

    @functools.cached_property
    def findings(self) -> list[Finding]:
        return results.findings(self)

    @functools.cached_property
    def changed_images(self) -> dict[str, list[str] | None]:
        """Each manifest that was trained on -> its images that have changed since. None: they are out of reach."""
        used = {name for result in self.results for name in result.config["data"]}
        changed: dict[str, list[str] | None] = {}
        for folder in sorted(self.data.work.glob("manifests/*")):
            if folder.name in used:
                try:
                    manifest = common.Manifest(self.data.work, folder.name, self.data.data_root)
                    changed[folder.name] = manifest.changed_images()
                except UserError:
                    changed[folder.name] = None
        return changed

    @functools.cached_property
    def checked_late(self) -> dict[str, list[str]]:
        """Each manifest that was first made with --skip-images -> the runs that began before its newest image."""
        late = {}
        for name in self.changed_images:
            folder = self.data.work / "manifests" / name
            info = common.read_json(folder / "manifest.json")
            if info.get("content", info["digest"]) != info["digest"]:
                newest = np.load(folder / "files.npy")["modified"].max()
                users = [result for result in self.results if name in result.config["data"]]
                late[name] = [run.name for run in users if (run.folder / "config.json").stat().st_mtime_ns < newest]
        return late


# ---- The page ----------------------------------------------------------------------------------------------------


def unique(items: Iterable[Any]) -> list[Any]:
    return list(dict.fromkeys(items))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def plain(value: Any) -> Any:
    return value.estimate if isinstance(value, Score) else value


def shown(value: Any, digits: int) -> str:
    if isinstance(value, results.Unreplicated):
        return f"{shown(value.value, digits)} [no interval]"
    if isinstance(value, Estimate):
        return "{} [{}, {}]".format(*(shown(float(number), digits) for number in value))
    if isinstance(value, float):
        return f"{value:z.{digits}f}"
    return "-" if value is None else str(value)


def csv_text(lines: Iterable[Iterable[Any]]) -> str:
    """An apostrophe keeps a spreadsheet from running text as a formula."""

    def safe(value: Any) -> Any:
        return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value

    text = io.StringIO()
    csv.writer(text).writerows(map(safe, line) for line in lines)
    return text.getvalue()


def as_csv(rows: list[Json]) -> bytes:
    """An estimate takes three columns."""
    header: list[Any] = []
    lines: list[list[Any]] = [[] for _ in rows]
    for key in rows[0]:
        wide = any(isinstance(row[key], Estimate) for row in rows)
        header += [key, f"{key}, low", f"{key}, high"] if wide else [key]
        for line, row in zip(lines, rows, strict=True):
            cells = [row[key]]
            if wide:
                cells = list(row[key]) if isinstance(row[key], Estimate) else [row[key], None, None]
            line += [round(cell, 6) if isinstance(cell, float) else cell for cell in cells]
    return csv_text([header, *lines]).encode("utf-8-sig", "replace")


def as_latex(rows: list[Json], digits: int) -> bytes:
    named = {"\\": "backslash", "~": "asciitilde", "^": "asciicircum", "<": "less", ">": "greater", "|": "bar"}
    escapes = {c: rf"\text{name}{{}}" for c, name in named.items()} | {c: f"\\{c}" for c in "&%$#_{}"}
    table = str.maketrans(escapes | {"[": "{[}", "*": "{*}", "−": "$-$", "\n": " "})

    def line(values: Iterable[Any]) -> str:
        return " & ".join(shown(value, digits).translate(table) for value in values) + r" \\"

    start = rf"\begin{{tabular}}{{{'l' * len(rows[0])}}}"
    body = [line(row.values()) for row in rows]
    text = [start, r"\hline", line(rows[0]), r"\hline", *body, r"\hline", r"\end{tabular}", ""]
    return "\n".join(text).encode(errors="replace")


@dataclasses.dataclass
class Page:
    """Collects the HTML and its files. Every string that it is given is text, never markup."""

    parts: list[str] = dataclasses.field(default_factory=list)
    files: dict[str, bytes] = dataclasses.field(default_factory=dict)

    def text(self, content: str, tag: str = "p", style: str = "") -> None:
        attribute = f' class="{style}"' if style else ""
        self.parts.append(f"<{tag}{attribute}>{html.escape(content)}</{tag}>")

    @contextlib.contextmanager
    def section(self, title: str, tag: str = "h2") -> Iterator[None]:
        """A section that stays empty is left out. One whose tag is `summary` starts folded."""
        start = len(self.parts)
        yield
        if len(self.parts) > start:
            self.parts.insert(start, f"<{tag}>{html.escape(title)}</{tag}>")
            if tag == "summary":
                self.parts.insert(start, "<details>")
                self.parts.append("</details>")

    def attach(self, content: str, caption: str, stem: str, files: dict[str, bytes]) -> None:
        while any(f"{stem}.{kind}" in self.files for kind in files):
            stem += "_"
        self.files |= {f"{stem}.{kind}": data for kind, data in files.items()}
        links = " ".join(f'<a href="{stem}.{kind}">{kind}</a>' for kind in files)
        self.parts.append(f"<figure>{content}<figcaption>{html.escape(caption)} {links}</figcaption></figure>")

    def figure(self, name: str, figure: Figure, caption: str) -> None:
        png, pdf = io.BytesIO(), io.BytesIO()
        figure.set_dpi(130)
        if layout := figure.get_layout_engine():  # left in place, it would have each format drawn twice
            layout.execute(figure)
            figure.set_layout_engine(None)
        figure.savefig(png, format="png", dpi=130)
        figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
        source, width = base64.b64encode(png.getvalue()).decode(), round(100 * figure.get_figwidth())
        image = f'<img alt="{html.escape(name)}" width="{width}" src="data:image/png;base64,{source}">'
        self.attach(image, caption, f"figures/{common.slug(name)}", {"pdf": pdf.getvalue(), "png": png.getvalue()})

    def table(self, name: str, rows: list[Json], caption: str, digits: int = 1) -> None:
        """Columns with nothing in them are left out."""
        if not rows:
            return
        columns = [key for key in rows[0] if any(row[key] is not None for row in rows)]
        rows = [{key: plain(row[key]) for key in columns} for row in rows]
        lines = ["".join(f"<th>{html.escape(key)}</th>" for key in columns)]
        for row in rows:
            cells = []
            for value in row.values():
                tag = "<td>" if isinstance(value, str) else '<td class="number">'
                cells.append(f"{tag}{html.escape(shown(value, digits))}</td>")
            lines.append("".join(cells))
        content = "<div><table>" + "\n".join(f"<tr>{line}</tr>" for line in lines) + "</table></div>"
        files = {"csv": as_csv(rows), "tex": as_latex(rows, digits)}
        self.attach(content, caption, f"tables/{common.slug(name)}", files)

    def write(self, folder: Path) -> None:
        head = f'<!doctype html><html lang="en"><meta charset="utf-8"><title>clipstudy</title><style>{CSS}</style>'
        with common.lock(folder / ".lock", wait=True):
            for name, data in self.files.items():
                common.write_bytes(folder / name, data)
            ours = ("figures/*.pdf", "figures/*.png", "tables/*.csv", "tables/*.tex")
            for old in itertools.chain(*map(folder.glob, ours)):
                if old.relative_to(folder).as_posix() not in self.files:
                    old.unlink()  # an earlier report's, which would pass for a current one
            common.write_bytes(folder / "index.html", "\n".join([head, *self.parts]).encode(errors="replace"))


# ---- Drawing --------------------------------------------------------------------------------------------------------


def panels(titles: Sequence[str], width: float = 3.4, height: float = 3.0, **options: Any) -> tuple[Figure, list[Any]]:
    columns = min(len(titles), int(11.5 // width))
    rows = math.ceil(len(titles) / columns)
    figure = Figure((max(7, columns * width), rows * height + 0.4), layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False, **options).flat)
    for ax, title in zip(axes, titles, strict=False):
        ax.set_title(title)
    for ax in axes[len(titles) :]:
        ax.remove()
    return figure, axes[: len(titles)]


def legend(figure: Figure, entries: dict[str, Any] | None = None) -> None:
    """One for all panels. Given by hand, as matplotlib hides labels that start with _."""
    if not entries:
        entries = {}
        for ax in figure.axes:
            drawn: list[Any] = [*ax.containers, *ax.lines, *ax.collections]
            for artist in drawn:
                if not re.fullmatch(r"_(child\d+|container\d+|nolegend_)", str(artist.get_label())):  # unlabelled
                    entries.setdefault(str(artist.get_label()), artist)
    if entries:
        entry_width = 0.7 + 0.07 * max(map(len, entries))  # inches
        columns = min(len(entries), int(figure.get_figwidth() / entry_width) or 1)
        labels = [f" {label}" if label.startswith("_") else label for label in entries]
        figure.legend(entries.values(), labels, loc="outside lower center", ncols=columns)


def colour(i: int) -> str:
    return COLOURS[i % len(COLOURS)]


def setup_colour(setup: str) -> str:
    return colour(SETUPS.index(results.BOUND_OF.get(setup, setup)))


def mark_chance(ax: Any, chance: float, axes: str = "y") -> None:
    """On the axes that show an accuracy: "x", "y" or "xy"."""
    for axis in axes:
        line = ax.axhline if axis == "y" else ax.axvline
        line(chance, color="black", linestyle=":", linewidth=1, label="chance")


def error_bars(estimates: Sequence[Estimate]) -> Any:
    return [[e.value - e.low for e in estimates], [e.high - e.value for e in estimates]]


def show_image(ax: Any, data: Domains, row: int) -> None:
    ax.imshow(ImageOps.fit(data.image(row), (96, 96)))


def image_grid(rows: int, columns: int, margin: float) -> tuple[Figure, Any]:
    figure = Figure((margin + 0.75 * columns, 0.5 + 0.75 * rows), layout="constrained")
    axes = figure.subplots(rows, columns, squeeze=False, subplot_kw={"xticks": [], "yticks": []})
    for ax in axes.flat:
        ax.spines[:].set_visible(False)
    return figure, axes


# ---- Sections: warnings ---------------------------------------------------------------------------------------------


def tested_on(study: Study, result: Result) -> list[str]:
    """Its test domain, or all of the study's if it has none."""
    own = result.mixture and result.mixture["test_domain"]
    return [domain for domain in ([own] if own else study.tests) if domain in result.scores["domains"]]


def sanity(study: Study) -> tuple[list[Json], list[Json]]:
    """The runs that have not learned, and those that have collapsed."""
    unlearned, collapsed = [], []
    for result in study.results:
        if not result.scores or result.name in study.other_folds | study.other_budget:
            continue
        if not results.has_learned(study, result):
            unlearned.append({"run": result.name, "balanced top-1": results.natural_accuracy(study, result)})
        for domain in tested_on(study, result):
            if found := results.collapse(study, result, domain):
                row = {"run": result.name, "domain": domain, "class": found.class_name}
                collapsed.append(row | {"share of predictions (%)": 100 * found.share})
    return unlearned, collapsed


def warnings(study: Study, page: Page) -> None:
    def warn(text: str) -> None:
        page.text(text, style="warning")

    if pretrained := [result for result in study.results if result.init and result.scores]:
        weights = listed(unique(result.init for result in pretrained))
        warn(
            f"Pretrained: {counted(len(pretrained), 'run')} started from {weights}. Such weights may have seen the "
            "held-out cells, so those runs' held-out scores are no proof of generalization. Their scores before "
            "training are below."
        )
    unlearned, collapsed = sanity(study)
    if unlearned:
        warn(
            f"Not learned: {counted(len(unlearned), 'run')} cannot be told from chance ({study.chance:.1f} %) on "
            f"{study.data.natural}, and no verdict rests on them. Train longer, or change the learning rate."
        )
        with page.section("The runs that have not learned", "summary"):
            page.table("unlearned", unlearned, f"On the test images of {study.data.natural}, in percent.")
    if collapsed:
        worst = max(collapsed, key=lambda row: row["share of predictions (%)"])
        warn(
            f"Collapsed: {counted(len({row['run'] for row in collapsed}), 'run')} gave one class to over half of a "
            f"test domain's images, so a score there says much about which class that was. The worst, {worst['run']}, "
            f"took {worst['share of predictions (%)']:.0f} % of {worst['domain']} for {worst['class']}."
        )
        with page.section("The runs that have collapsed", "summary"):
            page.table("collapsed", collapsed, "One class has over half of the predictions, and twice its true share.")
    for recipe in study.runs:
        if found := results.differences(study.pooled(recipe)):
            warn(f"Unlike runs are pooled under {recipe}: {'; '.join(found)}.")
    for name, changed in study.changed_images.items():
        if changed:
            warn(f"Images of {name} have changed since they were checked and audited: {listed(changed, 3)}.")
    for name, early in study.checked_late.items():
        if early:
            warn(
                f"Images of {name} were written after some runs began, and before any check. If they changed, and "
                f"were not just copied, these runs are unlike the rest and their audit is void: {listed(early, 3)}."
            )
    for reason in unique(study.gaps.values()):
        warn(f"No run can be made of {reason}. Contrasts that need it leave that test domain out.")
    shrunk = [run for recipe in study.runs for run in study.pooled(recipe) if run.budget == "fit"]
    if shrunk:
        domains = listed(unique(run.mixture["test_domain"] for run in shrunk))
        warn(f"Shrunk by BUDGET=fit: the mixtures for {domains} have fewer rows than the paper's protocol gives them.")
    if study.other_budget:
        warn(f"Left out: {counted(len(study.other_budget), 'run')} of another BUDGET than the last command's.")
    if study.other_folds:
        left_out = counted(len(study.other_folds), "run")
        warn(f"Left out: {left_out} of other folds or seeds than the last command's FOLDS={study.asked['folds']} has.")
    lagging = []
    for (recipe, mixes), domain in itertools.product(study.runs.items(), study.tests):
        for mix in mixes:
            seeds = study.find(mix, domain, recipe) if mix.test_domain in (None, domain) else {}
            if not study.comparable(seeds, domain):
                lagging += [result.name for result in seeds.values()]
    if lagging:
        names = listed(unique(lagging), 3)
        warn(f"Not drawn, as their setups lack some folds and so are scored on other classes than the rest: {names}.")


# ---- Sections: the claims -------------------------------------------------------------------------------------------


def in_words(name: str, score: Score) -> str:
    value, low, high = (f"{number:+z.1f}" for number in score.estimate)
    if isinstance(score.estimate, results.Unreplicated):
        return f"{name} is {value} points"
    return f"{name} is {value} points (95 % interval {low} to {high})"


def evidence(finding: Finding) -> list[str]:
    """What was measured, or what is lacking."""
    if finding.correlation:
        rho, p_above, p_below, least_p = finding.correlation
        too_few = "So few mixtures can never give a verdict, with any number of seeds: add a test domain."
        return [
            f"Within test domains, the rank correlation of accuracy with held-out CKA is {rho:z.2f} "
            f"(one-sided p = {min(p_above, p_below):.3f}, where a verdict takes {results.TAIL}).",
            too_few if least_p > results.TAIL else "It describes these mixtures, and shows no cause.",
        ]
    if finding.claim is results.SHARING:
        return ["It needs CKA, on four held-out classes or more, of three mixtures or more that differ."]
    if not all(contrast.headline for contrast in finding.contrasts):
        names = " and of ".join(contrast.name for contrast in finding.contrasts)
        experiments = " and ".join(unique(["main", finding.claim.experiment]))
        return [f"It needs paired runs of both sides of {names}, from {experiments}."]

    headline = "; ".join(in_words(c.name, c.headline) for c in finding.contrasts if c.headline)
    sentences = [f"In held-out accuracy, {headline}."]
    if finding.recognition_verdict:
        recognition = "; ".join(in_words(c.name, c.recognition) for c in finding.contrasts if c.recognition)
        sentences.append(f"When only held-out classes compete, it is {finding.recognition_verdict}: {recognition}.")
    return sentences


def disagreement(finding: Finding) -> list[str]:
    if finding.recognition_verdict in (None, finding.verdict):
        return []
    if finding.verdict == "undecided":
        meaning = "recognition differs, but held-out accuracy, which a bias also moves, does not show it"
    elif finding.recognition_verdict == "undecided":
        meaning = "the gap may be a bias between seen and held-out classes, with no difference in recognition"
    else:
        meaning = "the gap is a bias between seen and held-out classes, and recognition goes the other way"
    return [f"The two measures disagree: {meaning}."]


def scope(study: Study, finding: Finding) -> list[str]:
    """What the verdict is about."""
    design = finding.design
    basis = f"This is from {design}, on {listed(finding.domains)}"
    if not design.over_folds:
        classes = [name for fold in design.folds for name in study.held_out_names(fold)]
        return [f"{basis}, and is about these classes only: {listed(classes, 6)}."]
    sentences = [f"{basis}, and is about classes like this dataset's."]
    if len(design.seeds) < len(design.keys):
        sentences.append("The folds share their seeds, so the interval may miss a seed's luck.")
    return sentences


def caveats(study: Study, finding: Finding) -> list[str]:
    sentences = []
    if finding.design.replicates < REPLICATES:
        sentences.append(f"A verdict needs {REPLICATES} replicates, as runs differ by chance alone.")
    if finding.unlearned:
        sentences.append(f"There is no verdict, as {len(finding.unlearned)} of its runs did not learn.")
    if finding.collapsed:
        domains = listed(unique(domain for _, domain in finding.collapsed))
        count = len({run for run, _ in finding.collapsed})
        sentences.append(f"Beware: {count} of its runs collapsed onto one class, on {domains}.")
    if any(run.init for run in study.pooled(study.main)):
        sentences.append("Beware: its runs started from pretrained weights, which may have seen the held-out cells.")
    if finding.pending:
        sentences.append(f"It is provisional: {finding.claim.experiment} lacks {counted(finding.pending, 'run')}.")

    empty, tiny = [], []
    for domain, fold in itertools.product(finding.domains, finding.design.folds):
        sizes = collections.Counter(study.data.label[study.test_rows(domain, fold=fold)].tolist())
        for label in np.flatnonzero(study.held_out[fold]):
            cell = f"{study.data.classes[label]} in {domain}"
            if not sizes[label]:
                empty.append(cell)
            elif sizes[label] < 5:
                tiny.append(f"{cell} ({sizes[label]})")
    if empty:
        sentences.append(f"There is no test image of {listed(empty, 3)}.")
    if tiny:
        sentences.append(f"There are very few test images of {listed(tiny, 3)}.")
    return sentences


def command_for_replicates(study: Study, finding: Finding) -> str:
    """The command that was last given, with enough seeds."""
    variables = dict(study.asked.get("variables", {}))
    if (study.asked.get("folds") or 1) < REPLICATES:
        asked = map(int, re.findall(r"\d+", variables.get("SEEDS", "")))
        seeds = sorted({*finding.design.seeds, *asked})
        # A run's folder is named for its seed but not its settings, so another recipe's seed would be refused.
        alike = [result for result in study.results if results.family_of(result) == study.main.family]
        compared = {name for recipe in study.asked.get("recipes", {}).values() for name in recipe["runs"]}
        taken = {run.seed for run in alike if study.recipe(run) != study.main and run.name not in compared}
        for seed in itertools.count():
            if len(seeds) >= REPLICATES:
                break
            if seed not in taken and seed not in seeds:
                seeds.append(seed)
        variables["SEEDS"] = ",".join(map(str, sorted(seeds)))
    goals = [study.asked.get("goal", "main")] if finding.claim.experiment == "main" else ["main", "overlap"]
    words = [study.asked.get("program", "make"), *goals]
    words += [f"{name}={shlex.quote(value)}" for name, value in variables.items()]
    return " ".join(words) + ("" if "variables" in study.asked else "  # and the variables that made these runs")


def verdicts(study: Study, page: Page) -> None:
    commands = []
    for finding in study.findings:
        sentences = evidence(finding)
        if finding.design.keys:
            sentences += disagreement(finding) + scope(study, finding) + caveats(study, finding)
            if finding.design.replicates < REPLICATES:
                commands.append(command_for_replicates(study, finding))
        page.text(f"{finding.claim.text} {finding.verdict.capitalize()}.", "h4")
        page.text(" ".join(sentences))
    page.text("Undecided means that these runs cannot tell. It does not mean that there is no effect.")
    if commands:
        page.text("To add the replicates that a verdict needs:")
        page.text("\n".join(unique(commands)), "pre")


def claims(study: Study, page: Page) -> None:
    rows = []
    for finding in study.findings:
        basis = f"{', '.join(finding.domains)}; {finding.design}"
        if finding.design.replicates == 1:
            basis += ", so seed variance is unknown"
        if finding.pending:
            basis += f"; provisional, as {finding.pending} runs of {finding.claim.experiment} are missing"
        correlation = finding.correlation
        for contrast in finding.contrasts or [results.Contrast("rank correlation of accuracy with held-out CKA", None)]:
            value = correlation.value if correlation else contrast.headline
            measured = value is not None
            about = "classes like the dataset's" if finding.design.over_folds else "these classes only"
            row = {
                "claim": finding.claim.text,
                "verdict": finding.verdict,
                "contrast": contrast.name,
                "value": value,
                "from": basis if measured else "runs are missing" if finding.contrasts else evidence(finding)[0],
                "replicates": finding.design.replicates if measured else None,
                "about": about if measured else None,
                RECOGNITION: contrast.recognition,
                f"verdict {RECOGNITION}": finding.recognition_verdict,
                "one-sided p": min(correlation.p_above, correlation.p_below) if correlation else None,
            }
            rows.append(row)
    caption = (
        f"From the runs of {study.main}. Differences are points of held-out balanced top-1, paired by fold, seed and "
        f"test image. With {REPLICATES} replicates or more, a claim is supported if all its 95 % intervals lie above "
        "zero, and contradicted if all lie below."
    )
    page.table("claims", rows, caption, digits=2)


# ---- Sections: recipes ----------------------------------------------------------------------------------------------


def draw_recipes(found: list[results.Comparison]) -> Figure:
    """A panel for each measure, a line for each recipe, and on it a point for each setup."""
    measures, names = unique(c.measure for c in found), unique(c.recipe for c in found)
    present = [setup for setup in SETUPS if any(c.setup == setup for c in found)]
    figure, axes = panels(measures, 2.6, 0.8 + (0.2 + 0.15 * len(present)) * len(names), sharey=True, sharex=True)
    for c in found:
        y = names.index(c.recipe) + 0.18 * (present.index(c.setup) - (len(present) - 1) / 2)
        bars = None if isinstance(c.difference, results.Unreplicated) else error_bars([c.difference])
        style = {"fmt": "o", "capsize": 2, "color": setup_colour(c.setup), "label": c.setup}
        axes[measures.index(c.measure)].errorbar(c.difference.value, y, xerr=bars, **style)
    for ax in axes:
        ax.axvline(0, color="black", linewidth=0.8)
        ax.set(xlabel="points above the baseline", ylim=(len(names) - 0.5, -0.5))
        ax.set_yticks(range(len(names)), names)
    legend(figure)
    return figure


def recipe_row(c: results.Comparison) -> Json:
    return {
        "recipe": c.recipe,
        "setup": c.setup,
        "measure": c.measure,
        "baseline": c.baseline,
        "difference": c.difference,
        "verdict": c.verdict,
        "test domains": ", ".join(c.domains),
        "from": str(c.design),
        "beware": "; ".join(c.caveats) or None,
    }


def compared(study: Study, page: Page) -> None:
    found = results.comparisons(study)
    if not found:
        return
    named = study.asked["recipes"]
    scored = {result.name for result in study.results if result.scores}
    rows = []
    for name, recipe in named.items():
        done = f"{len(scored.intersection(recipe['runs']))} of {len(recipe['runs'])}"
        rows.append({"recipe": name, "flags": recipe["flags"] or "(the study's own)", "runs scored": done})
    page.table("recipe-flags", rows, "The first is the baseline.")
    if unlike := results.differences(unique(run for c in found for run, _ in c.runs), same_recipe=False):
        page.text(f"Among these runs, {'; '.join(unlike)}.", style="warning")

    level = 100 * (1 - 2 * results.corrected_tail(study))
    caption = (
        f"Each recipe less {next(iter(named))}, paired by fold, seed and test image. Intervals are at {level:.3g} %, "
        "so that those of all recipes hold together at 95 %. They are not corrected for looking at several setups or "
        f"measures: choose those beforehand. An interval needs {REPLICATES} replicates."
    )
    page.figure("recipes", draw_recipes(found), caption)
    caption = (
        "Balanced top-1 (%) on held-out and on seen classes, the area under the curve between the two, and top-1 when "
        "only held-out classes compete. A recipe that merely shifts the bias moves the first two and not the last two. "
        "Over seeds, the area's interval covers the seeds alone, and not the draw of test images."
    )
    page.table("recipes", [recipe_row(c) for c in found], caption)
    if len(study.tests) > 1:
        rows = [recipe_row(c) for domain in study.tests for c in results.comparisons(study, [domain])]
        with page.section("Each test domain", "summary"):
            page.table("recipes-by-domain", rows, "Not corrected for the number of test domains.")


def before_training(study: Study, page: Page) -> None:
    rows = []
    for result in study.results:
        if not (result.init and result.scores):
            continue
        before = result.scores.get("init", {}).get("before_training") or {"domains": {}}
        for domain in tested_on(study, result):
            row: Json = {"run": result.name, "weights": result.init, "domain": domain}
            for group in ("held_out", "seen"):
                start, end = before["domains"].get(domain, {}).get(group), result.scores["domains"][domain][group]
                row[f"{GROUPS[group]}, before"] = start and 100 * start
                row[f"{GROUPS[group]}, after"] = end and 100 * end["balanced_top1"]
            rows.append(row)
    caption = (
        f"Balanced top-1 (%); chance is {study.chance:.1f}. With only an image tower pretrained, the score before "
        "training is luck, whatever that tower knows, as the text tower is new."
    )
    page.table("before-training", rows, caption)


# ---- Sections: the data ---------------------------------------------------------------------------------------------


def samples(study: Study, page: Page) -> None:
    data = study.data
    labels = [*np.flatnonzero(~data.held_out)[:6], *np.flatnonzero(data.held_out)[:6]]
    figure, axes = image_grid(len(data.domains), len(labels), 1.2)
    for i, domain in enumerate(data.domains):
        axes[i, 0].set_ylabel(domain, rotation=0, ha="right", va="center")
        for j, label in enumerate(labels):
            axes[0, j].set_title(data.classes[label].replace(" ", "\n", 1), fontsize=8)
            rows = np.flatnonzero((data.domain == i) & (data.label == label))
            if len(rows):
                show_image(axes[i, j], data, rows[0])
            if domain in study.tests and data.held_out[label]:
                axes[i, j].spines[:].set(visible=True, color=COLOURS[5], linewidth=3)
    caption = (
        f"A framed cell is withheld when its row is the test domain; other domains keep those classes. The natural "
        f"domain is {data.natural}. Held out, of {len(data.classes)} classes: {', '.join(study.held_out_names(0))}."
    )
    for fold in sorted(study.held_out)[1:]:
        caption += f" In fold {fold}, instead: {', '.join(study.held_out_names(fold))}."
    page.figure("samples", figure, caption)


# ---- Sections: accuracy ---------------------------------------------------------------------------------------------


def draw_bars(ax: Any, scores: Json, centre: float = 0) -> None:
    """A bar for each setup that has a score, with its interval, a dot for each replicate, and its value below."""
    scores = {setup: score for setup, score in scores.items() if score}
    for i, (setup, score) in enumerate(scores.items()):
        x, estimate, shade = centre + i - (len(scores) - 1) / 2, plain(score), setup_colour(setup)
        style = {"fill": False, "hatch": "///", "edgecolor": shade} if setup in BOUNDS else {"color": shade}
        ax.bar(x, estimate.value, yerr=error_bars([estimate]), error_kw={"linewidth": 1}, label=setup, **style)
        ax.annotate(f"{estimate.value:.1f}", (x, 0), (0, -3), textcoords="offset points", ha="center", va="top")
        if isinstance(score, Score):
            spread = np.linspace(-0.4, 0.4, len(score.replicates) + 2)[1:-1]
            dots = {"color": "black", "markerfacecolor": "white", "markersize": 4, "clip_on": False, "zorder": 3}
            ax.plot(x + spread, score.replicates, "o", label="a replicate", **dots)
    ax.set_xticks([])
    ax.tick_params(axis="x", bottom=False, pad=14)


def draw_setups(rows: list[Json], names: Sequence[str], chance: float | None = None) -> Figure:
    """A panel for each test domain, and in it a group of bars for each recipe."""
    domains, groups = unique(row["test domain"] for row in rows), unique(row["training"] for row in rows)
    figure, axes = panels(domains, max(2.8, 1.5 * len(groups)), 2.8, sharey=True)
    centres = np.arange(len(groups)) * (len(names) + 1)
    for row in rows:
        ax = axes[domains.index(row["test domain"])]
        draw_bars(ax, {setup: row[setup] for setup in names}, centres[groups.index(row["training"])])
    for ax in axes:
        ax.set_xticks(centres, [textwrap.fill(group or "", 18) for group in groups])
        ax.set_xlim(-len(names) / 2 - 0.2, centres[-1] + len(names) / 2 + 0.2)
        if chance:
            mark_chance(ax, chance)
    axes[0].set(ylabel=ACCURACY, ylim=(0, None))
    legend(figure)
    return figure


def draw_curves(ax: Any, study: Study, domain: str, recipe: Recipe) -> None:
    """Each run's seen/held-out curve, with a dot at its ordinary prediction."""
    for setup in SETUPS:
        for result in study.comparable(study.setup(setup, domain, recipe), domain).values():
            if curve := results.curve(study, result, domain):
                seen, held_out = (np.append(common.evenly(values, 500), values[-1]) for values in curve)
                ax.plot(seen, held_out, color=setup_colour(setup), linewidth=0.9, alpha=0.8)
                scores = result.scores["domains"][domain]
                point = [100 * scores[group]["balanced_top1"] for group in ("seen", "held_out")]
                ax.plot(*point, "o", color=setup_colour(setup), markersize=4, clip_on=False)
    if not ax.lines:
        ax.text(0.5, 0.5, "no margins were stored:\nevaluate the runs again", ha="center", transform=ax.transAxes)
    ax.set(xlabel="seen classes' balanced top-1 (%)", ylabel=ACCURACY)
    mark_chance(ax, study.chance, "xy")
    ax.set(xlim=(0, None), ylim=(0, None))


def draw_main(study: Study, recipe: Recipe, domains: Sequence[str], names: Sequence[str]) -> Figure:
    """A row for each test domain: the headline, recognition, and the seen/held-out curves."""
    figure = Figure((10, 2.5 * len(domains) + 0.5), layout="constrained")
    axes = figure.subplots(len(domains), 3, squeeze=False)
    for (headline, recognition, curves), domain in zip(axes, domains, strict=True):
        seeds = {setup: study.comparable(study.setup(setup, domain, recipe), domain) for setup in names}
        draw_bars(headline, {setup: study.score(own, domain) for setup, own in seeds.items()})
        mark_chance(headline, study.chance)
        headline.set(title=f"{domain}: all classes compete", ylabel=ACCURACY, ylim=(0, None))

        draw_bars(recognition, {setup: study.score(own, domain, "among_held_out") for setup, own in seeds.items()})
        if recognition.containers:
            mark_chance(recognition, 100 / study.data.held_out.sum())
        else:
            recognition.text(0.5, 0.5, "needs two held-out classes", ha="center", transform=recognition.transAxes)
        recognition.set(title=f"{domain}: only held-out classes compete", ylim=(0, None))

        draw_curves(curves, study, domain, recipe)
        curves.set(title=f"{domain}: as the bias is varied")
    legend(figure)
    return figure


def each_and_mean(domains: list[str]) -> list[tuple[str, list[str]]]:
    """A table's rows: a name, and the test domains to average."""
    rows = [(domain, [domain]) for domain in domains]
    return [*rows, ("mean", domains)] if len(domains) > 1 else rows


def over_all(study: Study, terms: list[results.Term]) -> Score | None:
    """The mean difference, unless it would leave out a test domain that lags."""
    score = study.compare(terms)
    return score if score and len(score.domains) == len(terms) else None


def setups(study: Study, page: Page, name: str, recipes: dict[Recipe, str | None], tests: Sequence[str]) -> None:
    """The setups side by side, for each labelled recipe and test domain, and their paired differences."""
    names = SETUPS + BOUNDS if len(recipes) == 1 else SETUPS
    rows, contrasts, designs = list[Json](), list[Json](), list[results.Design]()
    for recipe, label in recipes.items():
        domains = []
        for domain in tests:
            seeds = {setup: study.comparable(study.setup(setup, domain, recipe), domain) for setup in names}
            scores = {setup: study.score(runs, domain) for setup, runs in seeds.items()}
            own = [score.design for score in scores.values() if score]
            if own:
                folds = {fold for design in own for fold in design.folds}
                about = {
                    "training": label,
                    "test domain": domain,
                    "images": sum(len(study.test_rows(domain, fold=fold)) for fold in folds),
                    "folds": len(folds) if len(folds) > 1 else None,
                    "seeds": " or ".join(map(str, sorted({len(design.seeds) for design in own}))),
                }
                rows.append(about | scores | {"chance": study.chance})
                domains.append(domain)
                designs += own
        for title, chosen in each_and_mean(domains):
            found = {f"{a} − {b}": over_all(study, study.terms(a, b, chosen, recipe)) for a, b in CONTRASTS}
            if any(found.values()):
                contrasts.append({"training": label, "test domain": title} | found)
    if not rows:
        return

    present = [setup for setup in names if any(row[setup] for row in rows)]
    caption = "Balanced top-1 on the test domain's held-out classes, with 95 % intervals. A white dot is a replicate."
    if len(recipes) == 1:
        figure = draw_main(study, next(iter(recipes)), [row["test domain"] for row in rows], present)
        caption += (
            " A bias towards seen or held-out classes moves the left panel, but not the middle one. On the right, "
            "each line is a run as that bias is varied, and its dot is the run as it is."
        )
    else:
        figure = draw_setups(rows, present, study.chance)
    if set(present) & set(BOUNDS):
        caption += " Upper bounds trained on the held-out classes: they are not generalization."
    if any(design.replicates == 1 for design in designs):
        caption += " With one seed, seed variance is unknown, and the interval covers the test images alone."
    page.figure(name, figure, caption)
    page.table(name, rows, "Held-out balanced top-1 (%), with all classes competing.")
    caption = "Differences in points, paired by fold, seed and test image. Of many intervals, one in twenty misses."
    page.table(f"{name}-contrasts", contrasts, caption)


def main_runs(study: Study, names: Sequence[str]) -> list[tuple[str, str, Seeds]]:
    found = []
    for domain, setup in itertools.product(study.tests, names):
        if seeds := study.comparable(study.setup(setup, domain), domain):
            found.append((domain, setup, seeds))
    return found


def failures(study: Study, page: Page) -> None:
    rows = []
    for domain, setup, seeds in main_runs(study, SETUPS):
        row = {
            "test domain": domain,
            "setup": setup,
            "seen classes": study.score(seeds, domain, held_out=False),
            "held-out classes": study.score(seeds, domain),
            "predicted as a seen class": metric(seeds, domain, "held_out", "predicted_as_seen"),
            "only held-out classes compete": study.score(seeds, domain, "among_held_out"),
            "area": results.area(seeds, domain),
            "plain top-1": metric(seeds, domain, "held_out", "top1"),
            "balanced top-5": metric(seeds, domain, "held_out", "balanced_top5"),
            "macro F1": metric(seeds, domain, "held_out", "macro_f1"),
        }
        rows.append(row)
    caption = (
        "Balanced top-1 (%), then more on the held-out test images. A model that predicts seen classes for them, yet "
        "does well when only held-out classes compete, recognises them but ties the domain to its seen classes. "
        "A held-out score far above the seen one is a bias the other way. The area under the seen/held-out curve "
        "grows with training on the seen cells, so do not compare a CG setup's with that of the other two."
    )
    page.table("failures", rows, caption)


def bias(study: Study, page: Page) -> None:
    """Each contrast on three measures."""
    rows = []
    for (a, b), (title, domains) in itertools.product(CONTRASTS, each_and_mean(study.tests)):
        terms = study.terms(a, b, domains)
        if headline := over_all(study, terms):
            row = {"contrast": f"{a} − {b}", "test domain": title, "held-out classes": headline}
            rest = {RECOGNITION: study.compare(terms, "among_held_out"), "area": results.area_difference(study, terms)}
            rows.append(row | rest)
    caption = (
        "Paired differences in points. A bias moves only the first measure. Areas are compared only where both "
        "setups trained on the test domain's seen classes, or neither did."
    )
    page.table("bias", rows, caption)


def robustness(study: Study, page: Page) -> None:
    natural = study.data.natural
    runs = [run for run in main_runs(study, SETUPS) if len(study.test_rows(run[0]))]
    if not runs or not len(study.all_test_rows[natural]):
        return
    domains = unique(domain for domain, _, _ in runs)
    figure, axes = panels(domains, sharey=True)
    for domain, setup, seeds in runs:
        ax, shade = axes[domains.index(domain)], setup_colour(setup)
        for result in seeds.values():
            epochs = [point["domains"] for point in result.scores["epochs"]]
            x = [100 * scores[natural]["all"] for scores in epochs]
            y = [100 * scores[domain]["held_out"] for scores in epochs]
            ax.plot(x, y, ".-", linewidth=0.7, markersize=4, label=setup, color=shade)
            ax.plot(x[-1], y[-1], "o", color=shade)
    for ax in axes:
        ax.set(xlabel=f"{natural} balanced top-1 (%)")
        mark_chance(ax, study.chance, "xy")
    axes[0].set(ylabel=ACCURACY)
    legend(figure)
    caption = "Effective robustness: each line is a run, across epochs, and ends in a large dot."
    page.figure("robustness", figure, f"{caption} A higher line generalizes better at equal natural accuracy.")


def class_rows(study: Study) -> list[Json]:
    """Each class's top-1 under each setup. With folds, a class is held out in one, and seen in the others."""
    values: dict[tuple[str, str, str], dict[str, list[float | None]]] = collections.defaultdict(dict)
    for domain, setup, seeds in main_runs(study, SETUPS + BOUNDS):
        for result, group in itertools.product(seeds.values(), ("held_out", "seen")):
            scores = result.scores["domains"][domain][group] or {"per_class": {}}
            for name, value in scores["per_class"].items():
                values[domain, name, group].setdefault(setup, []).append(100 * value)
    rows = []
    for domain, name, group in itertools.product(study.tests, study.data.classes, GROUPS):
        if own := values.get((domain, name, group)):
            about: Json = {"test domain": domain, "class": name, "group": GROUPS[group]}
            rows.append(about | {setup: mean_of(own.get(setup, ())) for setup in SETUPS + BOUNDS})
    return rows


def per_class(study: Study, page: Page) -> None:
    rows = class_rows(study)
    held = [row for row in rows if row["group"] == "held-out"]
    if held:
        domains, names = unique(row["test domain"] for row in held), sorted({row["class"] for row in held})
        figure, axes = panels(domains, height=1 + 0.28 * len(names), sharex=True)
        for row, (i, setup) in itertools.product(held, enumerate(SETUPS)):
            if row[setup] is not None:
                ax, y = axes[domains.index(row["test domain"])], names.index(row["class"]) + 0.14 * (i - 1.5)
                ax.plot(row[setup], y, "o", markersize=5, color=colour(i), label=setup)
        for ax in axes:
            ax.set_yticks(range(len(names)), names)
            ax.set(ylim=(len(names) - 0.5, -0.5), xlim=(-4, 104), xlabel="top-1 (%)")
            ax.hlines(np.arange(1, len(names)) - 0.5, -4, 104, "#ddd", linewidth=0.6)
            mark_chance(ax, study.chance, "x")
        legend(figure)
        page.figure("per-class", figure, "Each held-out class, averaged over the runs that held it out.")
    with page.section("Every class", "summary"):
        page.table("per-class", rows, "Top-1 (%), averaged over runs.")


# ---- Sections: the other experiments --------------------------------------------------------------------------------


class Point(NamedTuple):
    """Of a sweep."""

    domain: str
    series: str
    x: Any
    mix: Mix
    reference: str  # the setup to subtract


def draw_sweep(rows: list[Json], axis: str, chance: float) -> Figure:
    """A series of numbers is joined by a line. Names are listed down the side."""
    domains, names = unique(row["test domain"] for row in rows), unique(row["setup"] for row in rows)
    named = isinstance(rows[0][axis], str)
    figure, axes = panels(domains, 5.5, 1.2 + 0.4 * len(rows) / len(domains)) if named else panels(domains, 3.6)
    for ax, domain in zip(axes, domains, strict=True):
        for i, series in enumerate(names):
            own = [row for row in rows if (row["test domain"], row["setup"]) == (domain, series)]
            if not own:
                continue
            x, estimates = [row[axis] for row in own], [row[ACCURACY].estimate for row in own]
            values = [estimate.value for estimate in estimates]
            style = {"color": setup_colour(series) if series in SETUPS else colour(i + 4), "label": series}
            if named:
                ax.errorbar(values, x, xerr=error_bars(estimates), fmt="o", capsize=2, **style)
            else:
                ax.errorbar(x, values, error_bars(estimates), fmt="o-", capsize=2, **style)
        if named:
            ax.set(xlabel=ACCURACY, ylabel=axis)
            ax.margins(y=0.2)
            ax.yaxis.set_inverted(True)
        else:
            ax.set(xlabel=axis, ylabel=ACCURACY)
        mark_chance(ax, chance, "x" if named else "y")
    legend(figure)
    return figure


def sweep(study: Study, page: Page, name: str, axis: str, points: list[Point], caption: str) -> None:
    """For the test domains with a run that the main experiment lacks."""
    rows, swept = list[Json](), set()
    for domain, series, x, mix, reference in points:
        seeds = study.comparable(study.find(mix, domain), domain)
        score = study.score(seeds, domain)
        if not score:
            continue
        if not study.setup_of(mix):
            swept.add(domain)
        row = {"test domain": domain, "setup": series, axis: x, "seeds": len(score.design.seeds), ACCURACY: score}
        row |= {"compared with": None, "paired difference": None}
        if mix != study.mix(reference, domain):
            row["compared with"] = reference
            row["paired difference"] = study.compare([(domain, seeds, study.setup(reference, domain))])
        rows.append(row)
    rows = [row for row in rows if row["test domain"] in swept]
    if rows:
        if any(row[ACCURACY].design.replicates == 1 for row in rows):
            caption += " With one seed, seed variance is unknown, and the interval covers the test images alone."
        page.figure(name, draw_sweep(rows, axis, study.chance), caption)
        page.table(name, rows, f"The same, with 95 % intervals. A difference needs {REPLICATES} replicates for one.")


def diversity_points(study: Study, domain: str, mixes: list[Mix]) -> Iterator[Point]:
    without_options = [mix for mix in mixes if mix == Mix(mix.domains, domain)]
    for mix in sorted(without_options, key=lambda mix: (len(mix.domains), sorted(mix.domains))):
        added = " + ".join(sorted(mix.domains - {study.data.natural, domain})) or "none"
        series = "with the test domain's seen classes" if domain in mix.domains else LEAVE_OUT
        yield Point(domain, series, added, mix, CG_LOW)


def allow_points(study: Study, domain: str, mixes: list[Mix]) -> Iterator[Point]:
    for setup in (CG_LOW, CG_HIGH):
        for mix in sorted(mixes, key=lambda mix: mix.allow):
            if mix._replace(allow=0) == study.mix(setup, domain):
                yield Point(domain, setup, 100 * mix.allow, mix, setup)


def overlap_points(study: Study, domain: str, mixes: list[Mix]) -> Iterator[Point]:
    for setup in SETUPS:
        if setup == NATURAL_ONLY and domain != "sketch":  # it has no test domain, and ImageNet-Sketch shows only this
            continue
        own = study.mix(setup, domain)
        whole = own._replace(imagenet_sketch=True)
        reduced = [mix for mix in mixes if mix != whole and mix._replace(keep_classes=None) == whole]
        if whole in mixes or reduced:
            yield Point(domain, setup, setup, own, setup)
            yield Point(domain, setup, f"{setup} + ImageNet-Sketch", whole, setup)
        for mix in sorted(reduced, key=lambda mix: mix.keep_classes or 0, reverse=True):
            yield Point(domain, setup, f"{setup} + ImageNet-Sketch,\nseen classes kept: {mix.keep_classes}", mix, setup)


def aligned_points(study: Study, domain: str, mixes: list[Mix]) -> Iterator[Point]:
    for setup in SETUPS:
        own = study.mix(setup, domain)
        if own._replace(captions="aligned") in mixes:
            for captions in ("standard", "aligned"):
                yield Point(domain, setup, captions, own._replace(captions=captions), setup)


class Sweep(NamedTuple):
    title: str
    axis: str
    points: Callable[[Study, str, list[Mix]], Iterator[Point]]  # for a test domain, among the mixtures that were run
    caption: str


SWEEPS = {
    "diversity": Sweep(
        "Diversity",
        "other domains",
        diversity_points,
        "Which domains join the natural one. Every mixture of a test domain has the same size.",
    ),
    "allow": Sweep(
        "Letting held-out classes in",
        "held-out images, % of the upper bound's",
        allow_points,
        "Above 0 %, runs trained on the test domain's held-out classes: those scores are not generalization.",
    ),
    "overlap": Sweep(
        "Class overlap",
        "mixture",
        overlap_points,
        "ImageNet-Sketch shows the test domain with classes that are never queried, in place of other rows.",
    ),
    "aligned": Sweep("Aligned captions", "captions", aligned_points, "Aligned captions never name the domain."),
}


def sweeps(study: Study, page: Page) -> None:
    mixes = list(study.runs.get(study.main, ()))
    for name, entry in SWEEPS.items():
        points = [point for domain in study.tests for point in entry.points(study, domain, mixes)]
        with page.section(entry.title):
            sweep(study, page, name, entry.axis, points, entry.caption)


def variants(study: Study, page: Page) -> None:
    """The other recipes beside the main one, grouped by what they change."""
    sections = {"model": "towers", "base": "bases", "objective": "objectives", "": "other settings"}
    recipes = collections.defaultdict(list)
    for recipe in sorted(study.runs.keys() - {study.main}):
        changed = [field for field in Recipe._fields[:3] if getattr(recipe, field) != getattr(study.main, field)]
        recipes[changed[0] if len(changed) == 1 else ""].append(recipe)
    for field, name in sections.items():
        labels: dict[Recipe, str | None] = {}
        for recipe in (study.main, *recipes[field]):
            labels[recipe] = ", ".join(filter(None, (getattr(recipe, field), recipe.others))) if field else str(recipe)
        tested = {mix.test_domain for recipe in recipes[field] for mix in study.runs[recipe]}
        with page.section(name.capitalize()):
            setups(study, page, name, labels, [domain for domain in study.tests if domain in tested])


def published(study: Study, page: Page) -> None:
    rows = []
    for (model, base, domain), figures in PUBLISHED.items():
        recipes = [recipe for recipe in study.runs if recipe.family == (model, "clip", base)]
        for recipe in recipes or [Recipe(model, "clip", base, "")]:
            about: Json = {"training": str(recipe), "test domain": domain}
            rows.append(about | {"source": "published"} | dict(zip(SETUPS, figures, strict=True)))
            if domain in study.tests and recipes:
                ours = {}
                for setup in SETUPS:  # the paper's classes are those of fold 0
                    seeds = {key: run for key, run in study.setup(setup, domain, recipe).items() if run.fold == 0}
                    ours[setup] = study.score(seeds, domain)
                rows.append(about | {"source": "here"} | ours)
    caption = "Held-out balanced top-1 (%). The published figures are second-hand: a third party's extraction of "
    page.table("published", rows, caption + "Tables 7 and 8 of version 3, unchecked against the paper.")


# ---- Sections: the audit --------------------------------------------------------------------------------------------


class Audits:
    """Stage 02's audits, where they still hold for a run."""

    def __init__(self, study: Study) -> None:
        self.study, self.audited, self.unaudited = study, set[str](), set[str]()
        self.files = {path.name: common.read_json(path) for path in study.data.work.glob("splits/[!.]*.audit.json")}

    def copied(self, run: Result, domain: str) -> set[int]:
        """The domain's held-out test rows that have a copy in the run's training data."""
        bases = [common.in_fold(name, run.fold) for name in run.config["data"] if name.startswith(common.BASE_PREFIX)]
        rows = set()
        for name in [run.mixture["name"], *bases]:
            found = self.files.get(f"{name}.audit.json")
            same_data = found and found["manifests"].items() <= run.config["data"].items()
            if found and same_data and found["checked"]:
                self.audited.add(name)
                rows |= {match["test_row"] for match in found["matches"] if match["domain"] == domain}
            else:
                self.unaudited.add(name)
        return rows

    def row(self, seeds: Seeds, domain: str) -> Json | None:
        """Accuracy with and without the copied test images, if there are any."""
        study, runs = self.study, list(seeds.values())
        copied = list(set().union(*(self.copied(run, domain) for run in runs)))
        if not copied:
            return None
        return {
            "mixture": runs[0].mixture["name"],
            "test domain": domain,
            "test images": sum(len(study.test_rows(domain, fold=fold)) for fold in {run.fold for run in runs}),
            "with a copy": len(copied),
            "accuracy": study.score(seeds, domain),
            "without them": study.score_on(
                seeds, lambda fold: np.setdiff1d(study.test_rows(domain, True, fold), copied)
            ),
        }


def audit(study: Study, page: Page) -> None:
    if any(study.changed_images.values()):
        page.text("The audit does not hold, as images have changed since it was made: see the warning at the top.")
        return
    audits, rows = Audits(study), []
    for recipe, mixes in study.runs.items():
        for mix, domain in itertools.product(mixes, study.tests):
            withheld = mix.test_domain in (None, domain) and not mix.allow
            if withheld and (row := audits.row(study.find(mix, domain, recipe), domain)):
                rows.append({"training": str(recipe)} | row)
    if audits.unaudited:
        page.text(
            f"Not audited: {listed(sorted(audits.unaudited))}. Run 01 with --protect-runs in place of --skip-images, "
            "then 02; or Make, without that flag. The runs are kept."
        )
    if rows:
        most = max(row["with a copy"] for row in rows)
        page.text(f"Up to {most} held-out test images of a setup have a copy or near copy in its training data.")
    elif audits.audited:
        page.text("In the audited training data, 0 images copy or nearly copy a held-out test image.")
    if audits.audited and study.checked_late:
        page.text("The images were checked late: for runs from before that, this holds only if they had not changed.")
    if audits.audited and None in study.changed_images.values():
        page.text("The images cannot be found, so whether they have changed since the audit is not known.")
    page.table("audit", rows, "Held-out balanced top-1 (%). The pairs are listed in splits/*.audit.json.")


# ---- Sections: analyses ---------------------------------------------------------------------------------------------


def group_name(data: Domains, analysis: Json, group: str) -> str:
    """Says so if the analysis was of only some of the group's classes. `data` has the fold of the run."""
    chosen = {"held_out": data.held_out, "seen": ~data.held_out, "all": np.ones_like(data.held_out)}[group]
    members = set(np.array(data.classes)[chosen].tolist())
    count = len(members & set(analysis["classes"]))
    name = f"{GROUPS[group]} classes"
    return name if count == len(members) else f"{count} of {len(members)} {name.removeprefix('all ')}"


def sharing_points(study: Study, measure: str, recipe: Recipe) -> tuple[list[Json], Estimate | None]:
    """For forks that expect an estimate. The correlation has a test, in results.py, and no interval."""
    points, correlation = results.sharing_points(study, measure, recipe)
    return points, results.Unreplicated(correlation.value, -1, 1) if correlation else None


def sharing(study: Study, page: Page) -> None:
    plots = []
    for measure in (results.CLAIMED_MEASURE, "SAE feature sharing", "circuit edges"):
        for recipe in study.runs:
            points, correlation = results.sharing_points(study, measure, recipe)
            if len(points) > 1:
                rho = f"{correlation.value:z.2f}" if correlation else "undefined"
                plots.append((f"{recipe}\nrank correlation within domains: {rho}", measure, points))
    if not plots:
        return
    figure, axes = panels([title for title, _, _ in plots], 3.8, 3.4, sharey=True)
    colours, markers = {}, {}  # for the legend
    for ax, (_, measure, points) in zip(axes, plots, strict=True):
        for point in points:
            setup = study.setup_of(point["mix"]) or "other mixtures"
            shade = setup_colour(setup) if setup in SETUPS else colour(len(SETUPS))
            marker = "os^DvP*X"[study.tests.index(point["domain"]) % 8]
            ax.plot(point["x"], point["y"], marker, color=shade)
            colours[setup] = Line2D([], [], color=shade, linewidth=6)
            markers[point["domain"]] = Line2D([], [], color="black", marker=marker, linestyle="", fillstyle="none")
        ax.set(xlabel=measure, ylabel=ACCURACY)
        mark_chance(ax, study.chance)
    legend(figure, colours | markers | {"chance": axes[0].lines[-1]})
    caption = (
        "The fourth claim: a point is a mixture's mean over its replicates, on the held-out classes of its test "
        "domain. Compare points of one shape: an easy domain is high on both axes, whatever the cause."
    )
    page.figure("sharing", figure, caption)


def similarities(study: Study, page: Page) -> None:
    rows = []
    for result, (measure, (name, metrics)), group in itertools.product(study.results, MEASURES.items(), GROUPS):
        if analysis := result.analyses.get(name):
            domain = analysis["test_domain"]
            row = {"run": result.name, "measure": measure, "domain": domain or "all pairs"}
            row["classes"] = group_name(study.folds[result.fold], analysis, group)
            for kind, (label, _, _) in REFERENCES.items():
                row[label] = similarity(analysis, domain, metrics(analysis), group, kind)
            rows.append(row)
    with page.section("Every similarity, with its references", "summary"):
        page.table("similarities", rows, "The domain against each other domain. A dash is an undefined score.", 3)


def layer_curves(analysis: Json, study: Study, kinds: dict[str, str]) -> Figure:
    """For each kind of metric: the test domain with its references, by class group; then every domain."""
    layers, domain = analysis["layers"], analysis["test_domain"]
    figure = Figure((11.1, 2.7 * len(kinds) + 0.4), layout="constrained")
    axes = figure.subplots(len(kinds), len(GROUPS), squeeze=False, sharex=True, sharey=True)

    def draw(ax: Any, prefix: str, own: str | None, group: str, kind: str, line: str, **style: Any) -> None:
        y = [similarity(analysis, own, [f"{prefix}/{layer}"], group, kind) for layer in layers]
        if any(value is not None for value in y):
            ax.plot(np.array(y, float), line, **style)

    for row, (prefix, name) in zip(axes, kinds.items(), strict=True):
        row[0].set(ylabel=name)
        for ax, group in zip(row, GROUPS, strict=True):
            if group == "all":
                subject = "each domain"
                for i, own in enumerate(study.data.domains):
                    draw(ax, prefix, own, group, "score", ".-", color=f"C{i}", label=own, linewidth=0.8)
            else:
                subject = domain or "any domain"
                for kind, (label, shade, line) in REFERENCES.items():
                    draw(ax, prefix, domain, group, kind, line, color=shade, label=label, linewidth=1.6)
            if not ax.lines:
                ax.text(0.5, 0.5, "undefined for these classes", ha="center", transform=ax.transAxes)
            ax.set_title(f"{subject} against the rest, {group_name(study.data, analysis, group)}")
            ax.set_xticks(range(len(layers)), layers, rotation=90, fontsize=7)
    legend(figure)
    return figure


def show_cka(study: Study, page: Page, name: str, analysis: Json) -> None:
    figure = layer_curves(analysis, study, {"linear": "linear CKA", "rbf": "RBF CKA"})
    notes = "".join(f" {note}." for note in analysis["notes"])
    page.figure(f"cka-{name}", figure, f"CKA of class means, by layer.{notes}")


def show_embeddings(study: Study, page: Page, name: str, analysis: Json) -> None:
    maps, data = analysis["maps"], study.data
    figure, axes = panels([f"without {m['without']}" if m["without"] else "all domains" for m in maps], 4.2, 3.8)
    for ax, found in zip(axes, maps, strict=True):
        order = np.random.default_rng(0).permutation(len(found["rows"]))  # so that no domain is drawn on top
        shades = [f"C{i}" for i in data.domain[found["rows"]][order]]
        ax.scatter(*np.array(found["points"])[order].T, c=shades, s=5, linewidths=0, alpha=0.7, rasterized=True)
        ax.set(xticks=[], yticks=[])
    legend(figure, {d: Line2D([], [], color=f"C{i}", marker="o", linestyle="") for i, d in enumerate(data.domains)})
    page.figure(f"embeddings-{name}", figure, f"Test images' embeddings, by {analysis['projection'].upper()}.")
    rows = [
        {"domains": ", ".join(d["domains"]), "between means": d["plain"], "averaged over classes": d["per_class"]}
        for d in analysis["distances"]
    ]
    page.table(f"distances-{name}", rows, "Euclidean distances between domains.", 3)


def bars_with_references(analysis: Json, data: Domains, metrics: dict[str, str]) -> Figure:
    domain, groups = analysis["test_domain"], ("held_out", "seen")
    titles = [f"{domain or 'any domain'} against the rest, {group_name(data, analysis, group)}" for group in groups]
    figure, axes = panels(titles, 3.8, 2.4, sharey=True)
    for ax, group in zip(axes, groups, strict=True):
        for i, (kind, (label, shade, _)) in enumerate(REFERENCES.items()):
            y = np.array([similarity(analysis, domain, [name], group, kind) for name in metrics], float)
            if not np.isnan(y).all():
                ax.bar(np.arange(len(y)) + 0.2 * (i - 1.5), y, 0.19, color=shade, label=label)
        if not ax.containers:
            ax.text(0.5, 0.5, "not computed for these classes", ha="center", transform=ax.transAxes)
        ax.set_xticks(range(len(metrics)), list(metrics.values()))
    legend(figure)
    return figure


def show_sae(study: Study, page: Page, name: str, analysis: Json) -> None:
    health = {key.replace("_", " "): analysis[key] for key in ("explained_variance", "active_per_image", "dead_share")}
    page.table(f"sae-{name}", [{"features": len(analysis["names"])} | health], "The autoencoder, on test images.", 3)
    figure = bars_with_references(analysis, study.data, {"sharing": "feature sharing"})
    page.figure(f"sae-{name}", figure, "The share of a class's most frequent features that two domains have in common.")
    for title, group in itertools.groupby(analysis["examples"], lambda example: example["class"]):
        examples = list(group)
        figure, axes = image_grid(len(examples), 8, 2.2)
        for line, example in zip(axes, examples, strict=True):
            label = f"{example['kind']}\nfeature {example['feature']}: {analysis['names'][example['feature']]}"
            line[0].set_ylabel(label, rotation=0, ha="right", va="center")
            for start, (domain, rows) in zip((0, 4), example["rows"].items(), strict=True):
                axes[0, start].set_title(domain, loc="left")
                for ax, row in zip(line[start:], rows, strict=False):
                    show_image(ax, study.data, row)
        caption = f"Frequent features of the class {title}, with the test images, of any class, that excite them most."
        page.figure(f"features-{name}-{title}", figure, caption)


def draw_circuits(example: Json, layers: list[str], most: int = 8) -> Figure:
    """Each layer's strongest channels, in the same place in both panels."""
    graphs = example["graphs"]  # domain -> its nodes, each "layer/channel" and the strongest first, and its edges
    place: dict[str, tuple[int, float]] = {}
    for x, layer in enumerate(layers):
        column = set()
        for nodes, _ in graphs.values():
            column.update([node for node in nodes if node.rpartition("/")[0] == layer][:most])
        for y, node in enumerate(sorted(column, key=lambda node: int(node.rpartition("/")[2]))):
            place[node] = x, y - (len(column) - 1) / 2
    both = set.intersection(*(set(nodes) for nodes, _ in graphs.values()))
    both_edges = set.intersection(*({tuple(edge) for edge in edges} for _, edges in graphs.values()))
    figure, axes = panels([f"{example['class']}, {domain}" for domain in graphs], 11, 3.6, sharex=True, sharey=True)
    for ax, (nodes, edges) in zip(axes, graphs.values(), strict=True):
        drawn = [(a, b) for a, b in edges if a in place and b in place]
        shades = [COLOURS[1] if edge in both_edges else COLOURS[2] for edge in drawn]
        ax.add_collection(
            LineCollection([(place[a], place[b]) for a, b in drawn], colors=shades, linewidths=0.8, alpha=0.6)
        )
        for node in (node for node in nodes if node in place):
            box = {"boxstyle": "round,pad=0.2", "color": COLOURS[1] if node in both else COLOURS[2]}
            ink = "white" if node in both else "black"
            ax.text(*place[node], node.rpartition("/")[2], ha="center", va="center", fontsize=7, color=ink, bbox=box)
        ax.set(xlim=(-0.5, len(layers) - 0.5), ylim=(-most, most), yticks=[])
        ax.set_xticks(range(len(layers)), layers, rotation=45 * (len(layers) > 12), fontsize=8)
        ax.spines[:].set_visible(False)
    kinds = {"in both domains' circuits": COLOURS[1], "in this domain's only": COLOURS[2]}
    legend(figure, {label: Line2D([], [], color=shade, linewidth=6) for label, shade in kinds.items()})
    return figure


def show_circuits(study: Study, page: Page, name: str, analysis: Json) -> None:
    layers, faithful = analysis["layers"], analysis["faithfulness"]
    figure = layer_curves(analysis, study, {"nodes": "Jaccard of kept channels"})
    page.figure(f"nodes-{name}", figure, f"Node similarity by layer, over {len(analysis['classes'])} classes.")
    figure = bars_with_references(
        analysis, study.data, {"edges": "edge Jaccard", "wl1": "WL 1", "wl2": "WL 2", "wl3": "WL 3"}
    )
    page.figure(
        f"circuits-{name}", figure, "Similarity of whole circuits: their edges, and the Weisfeiler-Lehman kernel."
    )
    figure, axes = panels(list(faithful), height=2.7, sharey=True)
    lines = {
        "whole": ("whole layer", COLOURS[7]),
        "kept": ("kept channels", COLOURS[1]),
        "random": ("as many random channels", COLOURS[0]),
    }
    for ax, scores in zip(axes, faithful.values(), strict=True):
        for key, (label, shade) in lines.items():
            ax.plot(scores[key], ".-", color=shade, label=label)
        ax.set_xticks(range(len(layers)), layers, rotation=90, fontsize=7)
    axes[0].set(ylabel="cosine with the class")
    legend(figure)
    page.figure(
        f"faithfulness-{name}", figure, "Faithfulness: the class score when one layer is cut down to some channels."
    )
    if analysis["example"]:
        caption = "One class's circuit: the eight strongest channels of each layer in either domain, and their edges."
        page.figure(f"circuit-{name}", draw_circuits(analysis["example"], layers), caption)


def analyses(study: Study, page: Page) -> None:
    sharing(study, page)
    similarities(study, page)
    shows = {"embeddings": show_embeddings, "sae": show_sae, "cka": show_cka, "circuits": show_circuits}
    drawn = set()
    for result in study.results:
        kinds = [kind for kind in shows if kind in result.analyses]
        alike = (study.recipe(result), study.mix_of(result)) if result.mixture else result.name
        only_cka = kinds == ["cka"]
        if not kinds or (only_cka and alike in drawn):  # further replicates are in the table
            continue
        drawn.add(alike)
        with page.section(f"{result.name}: {', '.join(kinds)}", "summary" if only_cka else "h3"):
            for kind in kinds:
                if_readable(page, shows[kind], study.in_fold(result.fold), page, result.name, result.analyses[kind])


# ---- Sections: the runs ---------------------------------------------------------------------------------------------


def losses(study: Study, page: Page) -> None:
    logs = collections.defaultdict(list)  # by recipe
    for result in study.results:
        if log := result.log():
            logs[study.recipe(result)].append((result, log))
    if not logs:
        return
    figure, axes = panels([textwrap.fill(str(recipe), 44) for recipe in logs], 3.6, 2.8)
    for ax, own in zip(axes, logs.values(), strict=True):
        for result, log in own:
            setup = study.setup_of(study.mix_of(result)) or ""
            style = {"color": colour(len(SETUPS)), "label": "other mixtures"}
            if setup in SETUPS:
                style = {"color": setup_colour(setup), "label": setup}
            ax.plot([entry["step"] for entry in log], [entry["loss"] for entry in log], linewidth=0.7, **style)
        ax.set(xlabel="step", ylabel="training loss")
    legend(figure)
    page.figure("losses", figure, "A line is a run's log.jsonl. Losses of different recipes need not be comparable.")


def runs(study: Study, page: Page) -> None:
    scores, untested, made = list[Json](), list[Json](), list[Json]()
    for result in study.results:
        if not result.scores:
            continue
        mix = study.mix_of(result) if result.mixture else None
        for domain, own in result.scores["domains"].items():
            trained = "unknown" if not mix else "no" if own["withheld"] else "yes"
            if result.init and own["withheld"]:
                trained = "unknown: pretrained"
            row = {"run": result.name, "domain": domain, "trained on its held-out classes": trained}
            for group, name in GROUPS.items():
                row[name] = own[group] and 100 * own[group]["balanced_top1"]
            scores.append(row)
            if not (mix and (mix.test_domain or study.setup_of(mix))):
                untested.append(row)
        imagenet = result.scores["imagenet"]
        row = {
            "run": result.name,
            "rows": result.config["data"].get("rows"),
            "steps": result.config.get("steps"),
            "trained in": result.args.get("precision"),
            "scored in": result.scores["precision"],
            "ImageNet balanced top-1 (%)": imagenet and 100 * imagenet["balanced_top1"],
            "hardware": result.config.get("hardware", {}).get("device"),
            "commit": (result.config.get("commit") or "")[:10] or None,
            "code": " ".join(version or "unknown" for version in result.config.get("code", ())) or None,
        }
        made.append(row)

    caption = (
        f"Balanced top-1 (%); chance is {study.chance:.1f}. "
        "Held-out scores measure generalization only where the third column says no."
    )
    page.table("other-runs", untested, f"Runs without a test domain. {caption}")
    with page.section("Every run on every domain", "summary"):
        page.table("scores", scores, caption)
    with page.section("How each run was made", "summary"):
        page.table("runs", made, "The settings are in each run's config.json, and a copy of its code in code/.")

    # With no byte order mark, which R would take for part of the first column's name.
    lines = itertools.chain([results.COLUMNS], (row.values() for row in results.each_row(study)))
    numbers = csv_text(lines).encode(errors="replace")
    page.attach("", "Every number of every run, one a row, for pandas or R:", "results", {"csv": numbers})


def is_other_recipe(study: Study, result: Result) -> bool:
    return results.family_of(result) == study.main.family and study.recipe(result) != study.main


def missing(study: Study) -> list[Json]:
    by_name = {result.name: result for result in study.results}
    wanted = collections.defaultdict(list)  # run -> experiments
    for experiment, names in study.plan.items():
        for name in names:
            wanted[name].append(experiment)

    rows = []
    for name in sorted({*by_name, *wanted}):
        result = by_name.get(name)
        if not result:
            state = "its mixture cannot be made" if name in study.gaps else "not started"
        elif not result.scores:
            trained = not result.mixture or (result.folder / "model.pt").exists()
            state = "not evaluated" if trained else "training has not finished"
        elif set(wanted[name]) - {"compare"} and is_other_recipe(study, result):
            state = f"left out of the main figures: trained with {study.recipe(result).others}"
        elif name in study.repeats:
            state = "left out: it repeats another run's seed"
        else:
            continue
        rows.append({"run": name, "state": state, "experiments": " ".join(wanted[name]) or None})
    if not study.plan:  # the stages were run by hand
        for domain, setup in itertools.product(study.tests, SETUPS):
            if not study.setup(setup, domain):
                rows.append({"run": f"{setup} for {domain}", "state": "no result", "experiments": "main"})
    return rows


# ---- The command ----------------------------------------------------------------------------------------------------


def if_readable(page: Page, section: Callable[..., None], *inputs: Any) -> None:
    """A report can be made where the datasets are not."""
    try:
        section(*inputs)
    except UserError as error:
        page.text(f"Images are not shown: {error}.")


def build(study: Study, with_published: bool) -> Page:
    page, lacking = Page(), missing(study)
    page.text("When and how does CLIP generalize?", "h1")
    if study.data.info["notice"]:
        page.text(study.data.info["notice"], style="notice")
    warnings(study, page)
    with page.section("Recipes side by side"):
        compared(study, page)
    with page.section("Pretrained weights, before and after training"):
        before_training(study, page)
    with page.section("The paper's claims, on these results"):
        verdicts(study, page)
    with page.section(f"The setups: {study.main}"):
        page.text(GLOSSARY)
        setups(study, page, "main", {study.main: None}, study.tests)
        claims(study, page)
        if lacking:
            absent = {row["run"] for row in lacking}
            done = [experiment for experiment, names in study.plan.items() if absent.isdisjoint(names)]
            complete = f"Trained and scored: {', '.join(done)}. " if done else ""
            page.text(f"{complete}The last section lists {counted(len(lacking), 'run')} that this page lacks.")
    with page.section("Bias or recognition"):
        failures(study, page)
        bias(study, page)
    with page.section("The data"):
        if_readable(page, samples, study, page)
    with page.section("Over epochs, and by class"):
        robustness(study, page)
        per_class(study, page)
    sweeps(study, page)
    variants(study, page)
    if with_published:
        with page.section("Beside the published figures"):
            published(study, page)
    with page.section("Copies of test images in training"):
        audit(study, page)
    with page.section("What domains share inside the model"):
        analyses(study, page)
    with page.section("The runs"):
        losses(study, page)
        runs(study, page)
    with page.section("What is missing"):
        page.table("missing", lacking, "`make reproduce`, or an experiment's own target, continues the study.")
    return page


def parse_args() -> argparse.Namespace:
    parser = common.new_parser(__doc__)
    common.add_work_args(parser)
    parser.add_argument("--published", action="store_true", help="show the paper's figures too (default: on DomainNet)")
    return parser.parse_args()


def main() -> None:
    args = parse_args()
    study = Study(Domains(args.work, args.data_root))
    domainnet = len(study.data.classes) == 345 and study.data.info["held_out"] == list(common.HELD_OUT)
    with matplotlib.rc_context(STYLE):
        build(study, args.published or domainnet).write(args.work / "report")
    for finding in study.findings:
        common.say(f"{finding.claim.text} {finding.verdict.capitalize()}.")
    for c in results.comparisons(study):
        if c.measure == results.HELD_OUT_TOP1:
            about = "; ".join([c.verdict, *c.caveats])
            common.say(f"difference of {c.recipe}, {c.setup}: {shown(c.difference, 1)} held-out points; {about}")
    common.say(f"wrote {args.work / 'report' / 'index.html'}")


if __name__ == "__main__":
    common.run(main)

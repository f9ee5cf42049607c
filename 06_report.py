"""Turn a study's result files into one page, which opens with the paper's four claims.

    python 06_report.py
    python 06_report.py --work work/demo

Reads WORK/runs, and the manifests and audits. It computes nothing that needs a model, and reports on whatever exists.
Writes WORK/report/index.html, which is self-contained, with figures/ (PDF, PNG) and tables/ (CSV, LaTeX) beside it.
"""

import argparse
import base64
import collections
import contextlib
import csv
import dataclasses
import functools
import html
import io
import itertools
import math
import re
import textwrap
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from PIL import ImageOps
from scipy import stats

import common
from common import Domains, Json, UserError

SETUPS = ("natural-only", "leave-out", "CG low", "CG high")
BOUNDS = ("CG low, upper bound", "CG high, upper bound")
CONTRASTS = (("leave-out", "natural-only"), ("CG high", "CG low"), ("leave-out", "CG low"), ("leave-out", "CG high"))
GLOSSARY = (
    "Every setup trains on the natural domain, and is tested on one other domain's held-out classes. Natural-only "
    "adds nothing. Leave-out adds every domain but the test domain. CG low adds the test domain's seen classes, and "
    "CG high every domain, less the test domain's held-out classes. CG is compositional generalization."
)
CLAIMS = (
    "1. Domain diversity is essential.",
    "2. Seeing part of the test domain can be worse than seeing none.",
    "3. The gap narrows when the test domain's training classes overlap less with those queried.",
    "4. Generalization goes with representations shared across domains.",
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
GROUPS = {"held_out": "held-out", "seen": "seen", "all": "all"}
ACCURACY = "held-out balanced top-1 (%)"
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
"""

# ---- Statistics --------------------------------------------------------------------------------------------------


class Estimate(NamedTuple):
    """A value with its 95 % interval."""

    value: float
    low: float
    high: float


Sample = tuple[np.ndarray, np.ndarray]  # one test set: values [seeds, images], and labels [images]


def balanced_mean(samples: Sequence[Sample], paired: bool) -> tuple[float, float, float]:
    """The mean over test sets of the mean over classes and seeds, its variance, and Student's t for 95 %.

    The variance is that of redrawing each class's images plus that of redrawing the seeds. Noise particular to an
    image under one seed is in both, so the interval errs on the wide side.
    """
    by_seed, images = np.zeros(len(samples[0][0])), sum(len(labels) for _, labels in samples)
    terms = []  # (variance, degrees of freedom)
    for values, labels in samples:
        classes = [values[:, labels == label] for label in np.unique(labels)]
        weight, overall = 1 / (len(samples) * len(classes)), values.mean(0).var()
        for own in classes:
            by_seed += weight * own.mean(1)
            n = own.shape[1]  # a few images say little about their class's spread, so it borrows two from the rest
            terms.append((weight**2 * (n * own.mean(0).var() + 2 * overall) / (n + 1) / n, n + 1))
    if len(by_seed) > 1:
        terms.append((by_seed.var(ddof=1) / len(by_seed), len(by_seed) - 1))
    # A unanimous handful is not certainty: as if two more pairs disagreed, or at least one image did.
    terms.append((2 / images**2 if paired else max(0, 1 / images**2 - sum(v for v, _ in terms)), images))
    variance = sum(v for v, _ in terms)
    freedom = variance**2 / sum(v**2 / own for v, own in terms)  # Welch and Satterthwaite
    return float(by_seed.mean()), float(variance), float(stats.t.ppf(0.975, freedom))


def difference(samples: Sequence[Sample]) -> Estimate:
    """Of values that are paired differences, in percentage points."""
    mean, variance, t = balanced_mean(samples, paired=True)
    reach = t * math.sqrt(variance)
    return Estimate(100 * mean, 100 * max(-1, mean - reach), 100 * min(1, mean + reach))


def proportion(sample: Sample) -> Estimate:
    """Of hits, in percent: Wilson's interval, at the number of images that would give this variance."""
    p, variance, t = balanced_mean([sample], paired=False)
    counts = np.unique(sample[1], return_counts=True)[1]
    n = p * (1 - p) / variance if 1e-9 < p < 1 - 1e-9 else len(counts) ** 2 / (1 / counts).sum()
    centre, reach = (p + t**2 / (2 * n)), t * math.sqrt(max(0, p * (1 - p)) / n + t**2 / (4 * n**2))
    low, high = ((centre + sign * reach) / (1 + t**2 / n) for sign in (-1, 1))
    return Estimate(100 * p, 100 * max(0, min(p, low)), 100 * max(p, min(1, high)))


def rank_correlation(x: Sequence[float], y: Sequence[float], independent: int) -> Estimate | None:
    """Spearman's, with Bonett and Wright's interval for that many independent points."""
    if len(x) < 3 or len(set(x)) < 2 or len(set(y)) < 2:
        return None
    rho = float(stats.spearmanr(x, y).statistic)
    if independent < 6:  # not even a perfect order of five is rare enough
        return Estimate(rho, -1, 1)
    z, reach = math.atanh(min(0.999, max(-0.999, rho))), 1.96 * math.sqrt((1 + rho**2 / 2) / (independent - 3))
    return Estimate(rho, min(rho, math.tanh(z - reach)), max(rho, math.tanh(z + reach)))


def verdict(*contrasts: Estimate | None) -> str:
    """A claim with several contrasts needs them to agree."""
    if all(contrast and contrast.low > 0 for contrast in contrasts):
        return "supported"
    return "contradicted" if all(contrast and contrast.high < 0 for contrast in contrasts) else "undecided"


# ---- Results -----------------------------------------------------------------------------------------------------


class Recipe(NamedTuple):
    """How runs were trained. Runs are pooled only if they differ in nothing but seed and precision."""

    model: str
    objective: str
    base: str
    others: str  # the settings in which it differs from others of this model, objective and base

    def __str__(self) -> str:
        return ", ".join(filter(None, (self.model, self.objective, f"base {self.base}", self.others)))


class Mix(NamedTuple):
    domains: frozenset[str]
    test_domain: str | None
    allow: float = 0
    captions: str = "standard"
    imagenet_sketch: bool = False
    keep_classes: int | None = None


class Result:
    """A run's files."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.name, self.config = folder, folder.name, common.read_json(folder / "config.json")
        self.args, self.mixture = self.config["args"], self.config["mixture"]
        self.scores = common.read_json(folder / "eval.json") if (folder / "eval.json").exists() else {}
        self.analyses = {path.stem: common.read_json(path) for path in sorted(folder.glob("analysis/[!.]*.json"))}

    @functools.cached_property
    def predictions(self) -> dict[str, np.ndarray]:
        with np.load(self.folder / "predictions.npz") as file:
            return {"row": file["row"].astype(np.int32), "top1": file["top5"][:, 0].copy()}


Seeds = dict[int, Result]  # the runs of one recipe and mixture


def refuse_mixed_data(results: list[Result], data: Domains) -> None:
    versions: dict[str, dict[str, str]] = collections.defaultdict(dict)  # what -> digest -> who has it
    versions["the dataset or its held-out classes"][data.info["digest"]] = str(data.folder)
    for result in results:
        used = result.config["data"]
        for digest in (used["domains"], result.scores.get("test_set", used["domains"])):
            versions["the dataset or its held-out classes"].setdefault(digest, result.name)
        for name in (name for name in used if name.startswith(("base-", "imagenet-"))):
            versions[name].setdefault(used[name], result.name)
        if result.mixture:
            versions[f"the mixture {result.mixture['name']}"].setdefault(used["mixture"], result.name)
        if result.scores.get("imagenet"):
            versions["ImageNet validation"].setdefault(result.scores["imagenet"]["digest"], result.name)
    if faults := [f"{what}: {' against '.join(who.values())}" for what, who in versions.items() if len(who) > 1]:
        raise UserError(
            f"runs on different data cannot be pooled; move the outdated ones out of {data.work / 'runs'}. "
            f"These differ:{common.listing(faults)}"
        )


class Study:
    """Every run in a work folder, by recipe, mixture and seed."""

    def __init__(self, data: Domains) -> None:
        self.data, plan = data, data.work / "plan.json"
        self.plan: dict[str, list[str]] = common.read_json(plan)["experiments"] if plan.exists() else {}
        self.results = [Result(path.parent) for path in sorted(data.work.glob("runs/[!.]*/config.json"))]
        refuse_mixed_data(self.results, data)
        self.runs: dict[Recipe, dict[Mix, Seeds]] = {}
        self.all_test_rows = {domain: data.rows(domain, train=False) for domain in data.domains}
        self.repeats = []
        for result in self.results:
            if result.mixture and result.scores:
                mix = Mix(frozenset(result.mixture["domains"]), *(result.mixture[key] for key in Mix._fields[1:]))
                seeds = self.runs.setdefault(self.recipe(result), {}).setdefault(mix, {})
                if seeds.setdefault(result.args["seed"], result) is not result:
                    self.repeats.append(result.name)

        def standing(recipe: Recipe) -> tuple[bool, bool, int]:
            names = {result.name for seeds in self.runs[recipe].values() for result in seeds.values()}
            return not names.isdisjoint(self.plan.get("main", ())), recipe.objective == "clip", len(self.runs[recipe])

        self.main = max(self.runs, key=standing, default=Recipe("no model", "", "none", ""))
        tested = {mix.test_domain for mixes in self.runs.values() for mix in mixes}
        self.tests = [d for d in data.domains if d != data.natural and (d in tested or tested == {None})]

    def recipe(self, result: Result) -> Recipe:
        key = [result.args[name] for name in Recipe._fields[:3]]
        peers = [r.args for r in self.results if r.scores and [r.args[name] for name in Recipe._fields[:3]] == key]
        settings = [name for name in result.args if name not in ("seed", "precision")]
        differing = [name for name in settings if any(peer[name] != result.args[name] for peer in peers)]
        return Recipe(key[0], key[1], key[2], ", ".join(f"{name} {result.args[name]}" for name in differing))

    def mix(self, setup: str, domain: str) -> Mix:
        everything, natural = frozenset(self.data.domains), frozenset([self.data.natural])
        if setup == "natural-only":
            return Mix(natural, None)
        if setup == "leave-out":
            return Mix(everything - {domain}, domain)
        return Mix(natural | {domain} if setup.startswith("CG low") else everything, domain, float(setup in BOUNDS))

    def find(self, mix: Mix, domain: str, recipe: Recipe | None = None) -> Seeds:
        """Unless the mixture is meant to hold the domain's held-out classes, only runs that never saw them."""
        seeds = self.runs.get(recipe or self.main, {}).get(mix, {})
        return {
            seed: result
            for seed, result in sorted(seeds.items())
            if domain in result.scores["domains"] and (mix.allow > 0 or result.scores["domains"][domain]["withheld"])
        }

    def setup(self, setup: str, domain: str, recipe: Recipe | None = None) -> Seeds:
        return self.find(self.mix(setup, domain), domain, recipe)

    def test_rows(self, domain: str, held_out: bool = True) -> np.ndarray:
        rows = self.all_test_rows[domain]
        return np.asarray(rows[self.data.held_out[self.data.label[rows]] == held_out])

    def hits(self, results: Sequence[Result], rows: np.ndarray) -> np.ndarray:
        """[results, rows]: 1 where the top prediction is right."""
        found = [r.predictions["top1"][np.isin(r.predictions["row"], rows)] for r in results]  # a domain's are sorted
        return np.asarray(np.stack(found) == self.data.label[rows], float)

    def accuracy(self, seeds: Seeds, rows: np.ndarray) -> Estimate | None:
        if not (seeds and len(rows)):
            return None
        return proportion((self.hits(list(seeds.values()), rows), self.data.label[rows]))

    def contrast(self, *terms: tuple[str, Seeds, Seeds]) -> tuple[Estimate | None, list[str], int]:
        """The mean of (domain, a, b)'s a - b, paired by image and seed; the domains that have both; the seeds."""
        usable = [(d, a, b) for d, a, b in terms if a.keys() & b.keys() and len(self.test_rows(d))]
        if not usable:
            return None, [], 0
        shared = [a.keys() & b.keys() for _, a, b in usable]
        if len(seeds := sorted(set.intersection(*shared))) < 2:  # a domain that lags must not hide seed variance
            seeds = max(map(sorted, shared), key=len)
            usable = [term for term, own in zip(usable, shared, strict=True) if own >= {*seeds}]
        samples = []
        for domain, a, b in usable:
            first, second = (self.hits([side[seed] for seed in seeds], self.test_rows(domain)) for side in (a, b))
            samples.append((first - second, self.data.label[self.test_rows(domain)]))
        return difference(samples), [domain for domain, _, _ in usable], len(seeds)

    def between(self, a: str, b: str, domains: Sequence[str], recipe: Recipe | None = None) -> Any:
        return self.contrast(*((d, self.setup(a, d, recipe), self.setup(b, d, recipe)) for d in domains))


def mean_of(values: Sequence[float | None]) -> float | None:
    """Undefined if one of them is."""
    return None if not values or None in values else float(np.mean(np.array(values, float)))


def metric(seeds: Seeds, domain: str, group: str, name: str) -> float | None:
    """From eval.json, in percent, over seeds."""
    scores = [result.scores["domains"].get(domain, {}).get(group) for result in seeds.values()]
    return mean_of([score and 100 * score[name] for score in scores])


def similarity(analysis: Json, domain: str | None, names: Sequence[str], group: str, kind: str = "score") -> Any:
    """The mean of these metrics, for `domain` against each other domain, or for all pairs."""
    pairs = [p[kind] for p in analysis["pairs"] if p["group"] == group and domain in (None, *p["domains"]) and p[kind]]
    return mean_of([scores[name] for scores in pairs for name in names])


def group_name(data: Domains, analysis: Json, group: str) -> str:
    """Says so if the analysis was of only some of the group's classes."""
    members = {
        c for c, held in zip(data.classes, data.held_out, strict=True) if group != ("seen" if held else "held_out")
    }
    count = len(members & {*analysis["classes"]})
    name = f"{GROUPS[group]} classes"
    return name if count == len(members) else f"{count} of {len(members)} {name.removeprefix('all ')}"


def middle_third(analysis: Json, prefix: str) -> list[str]:
    third = len(analysis["layers"]) // 3
    return [f"{prefix}/{layer}" for layer in analysis["layers"][third : len(analysis["layers"]) - third]]


MEASURES: dict[str, tuple[str, Callable[[Json], list[str]]]] = {  # name -> analysis, and the metrics to average
    "linear CKA, middle layers": ("cka", lambda analysis: middle_third(analysis, "linear")),
    "RBF CKA, middle layers": ("cka", lambda analysis: middle_third(analysis, "rbf")),
    "SAE feature sharing": ("sae", lambda _: ["sharing"]),
    "circuit nodes, middle layers": ("circuits", lambda analysis: middle_third(analysis, "nodes")),
    "circuit edges": ("circuits", lambda _: ["edges"]),
    "WL kernel, 1 round": ("circuits", lambda _: ["wl1"]),
    "WL kernel, 2 rounds": ("circuits", lambda _: ["wl2"]),
    "WL kernel, 3 rounds": ("circuits", lambda _: ["wl3"]),
}


def sharing_points(study: Study, measure: str, recipe: Recipe) -> tuple[list[Json], Estimate | None]:
    """Each run's sharing and accuracy on its test domain, and their rank correlation."""
    (name, metrics), points = MEASURES[measure], []
    for mix, domain in itertools.product(study.runs.get(recipe, ()), study.tests):
        if not mix.allow and (mix.test_domain == domain or mix == study.mix("natural-only", domain)):
            for seed, result in study.find(mix, domain, recipe).items():
                analysis = result.analyses.get(name)
                if analysis and {*study.data.info["held_out"]} <= {*analysis["classes"]}:
                    x = similarity(analysis, domain, metrics(analysis), "held_out")
                    y = metric({seed: result}, domain, "held_out", "balanced_top1")
                    if x is not None and y is not None:
                        points.append({"mix": mix, "domain": domain, "x": x, "y": y})
    # Seeds of one mixture give nearly the same point, so only mixtures count as independent.
    mixtures = len({point["mix"] for point in points})
    return points, rank_correlation([p["x"] for p in points], [p["y"] for p in points], mixtures)


# ---- The page ----------------------------------------------------------------------------------------------------


def shown(value: Any, digits: int) -> str:
    if isinstance(value, Estimate):
        return "{} [{}, {}]".format(*(shown(float(number), digits) for number in value))
    return "-" if value is None else f"{value:z.{digits}f}" if isinstance(value, float) else str(value)


def as_csv(rows: list[Json]) -> bytes:
    """An estimate takes three columns. An apostrophe keeps a spreadsheet from running text as a formula."""

    def safe(value: Any) -> Any:
        return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(tuple("=+-@")) else value

    wide = {key: any(isinstance(row[key], Estimate) for row in rows) for key in rows[0]}
    lines: list[list[Any]] = [
        [name for key in wide for name in ([key, f"{key}, low", f"{key}, high"] if wide[key] else [key])]
    ]
    for row in rows:
        cells = [
            value if isinstance(value, Estimate) else [value] + [None] * 2 * wide[key] for key, value in row.items()
        ]
        lines.append(list(itertools.chain(*cells)))
    text = io.StringIO()
    csv.writer(text).writerows([safe(round(v, 6) if isinstance(v, float) else v) for v in line] for line in lines)
    return text.getvalue().encode("utf-8-sig", "replace")


def as_latex(rows: list[Json], digits: int) -> bytes:
    named = {"\\": "backslash", "~": "asciitilde", "^": "asciicircum", "<": "less", ">": "greater", "|": "bar"}
    escapes = {c: rf"\text{name}{{}}" for c, name in named.items()} | {c: f"\\{c}" for c in "&%$#_{}"}
    table = str.maketrans(escapes | {"[": "{[}", "*": "{*}", "−": "$-$", "\n": " "})
    lines = [
        " & ".join(shown(value, digits).translate(table) for value in line) + r" \\"
        for line in (rows[0], *(row.values() for row in rows))
    ]
    start = rf"\begin{{tabular}}{{{'l' * len(rows[0])}}}"
    text = [start, r"\hline", lines[0], r"\hline", *lines[1:], r"\hline", r"\end{tabular}", ""]
    return "\n".join(text).encode(errors="replace")


@dataclasses.dataclass
class Page:
    """Collects the HTML and its files. Every string that it is given is text, never markup."""

    parts: list[str] = dataclasses.field(default_factory=list)
    files: dict[str, bytes] = dataclasses.field(default_factory=dict)

    def text(self, content: str, tag: str = "p", style: str = "") -> None:
        self.parts.append(f'<{tag} class="{style}">{html.escape(content)}</{tag}>'.replace(' class=""', "", 1))

    @contextlib.contextmanager
    def section(self, title: str, tag: str = "h2") -> Iterator[None]:
        """A section that stays empty is left out. One whose tag is `summary` starts folded."""
        start = len(self.parts)
        yield
        if len(self.parts) > start:
            self.parts.insert(start, "<details>" * (tag == "summary") + f"<{tag}>{html.escape(title)}</{tag}>")
            self.parts += ["</details>"] * (tag == "summary")

    def attach(self, content: str, caption: str, stem: str, files: dict[str, bytes]) -> None:
        while any(f"{stem}.{kind}" in self.files for kind in files):
            stem += "_"
        self.files |= {f"{stem}.{kind}": data for kind, data in files.items()}
        links = " ".join(f'<a href="{stem}.{kind}">{kind}</a>' for kind in files)
        self.parts.append(f"<figure>{content}<figcaption>{html.escape(caption)} {links}</figcaption></figure>")

    def figure(self, name: str, figure: Figure, caption: str) -> None:
        png, pdf = io.BytesIO(), io.BytesIO()
        figure.savefig(png, format="png", dpi=130)
        figure.set_layout_engine("none")  # it is laid out already
        figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
        source, width = base64.b64encode(png.getvalue()).decode(), round(100 * figure.get_figwidth())
        image = f'<img alt="{html.escape(name)}" width="{width}" src="data:image/png;base64,{source}">'
        self.attach(image, caption, f"figures/{common.slug(name)}", {"pdf": pdf.getvalue(), "png": png.getvalue()})

    def table(self, name: str, rows: list[Json], caption: str, digits: int = 1) -> None:
        """Columns with nothing in them are left out."""
        if not rows:
            return
        columns = [key for key in rows[0] if any(row[key] is not None for row in rows)]
        rows = [{key: row[key] for key in columns} for row in rows]
        lines = ["".join(f"<th>{html.escape(key)}</th>" for key in columns)]
        for row in rows:
            cells = (("<td>" if isinstance(v, str) else '<td class="number">', shown(v, digits)) for v in row.values())
            lines.append("".join(f"{tag}{html.escape(text)}</td>" for tag, text in cells))
        content = "<div><table>" + "\n".join(f"<tr>{line}</tr>" for line in lines) + "</table></div>"
        self.attach(
            content, caption, f"tables/{common.slug(name)}", {"csv": as_csv(rows), "tex": as_latex(rows, digits)}
        )

    def write(self, folder: Path) -> None:
        head = f'<!doctype html><html lang="en"><meta charset="utf-8"><title>clipstudy</title><style>{CSS}</style>'
        with common.lock(folder / ".lock", wait=True):
            for name, data in self.files.items():
                common.write_bytes(folder / name, data)
            for old in (*folder.glob("figures/*.p[dn][fg]"), *folder.glob("tables/*.[ct][se][vx]")):
                if old.relative_to(folder).as_posix() not in self.files:
                    old.unlink()  # an earlier report's, which would pass for a current one
            common.write_bytes(folder / "index.html", "\n".join([head, *self.parts]).encode(errors="replace"))


def panels(titles: Sequence[str], width: float = 3.4, height: float = 3.0, **options: Any) -> tuple[Figure, list[Any]]:
    columns = min(len(titles), int(11.5 // width))
    rows = math.ceil(len(titles) / columns)
    figure = Figure((max(7, columns * width), rows * height + 0.4), layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False, **options).flat)
    for ax, title in itertools.zip_longest(axes, titles):
        ax.set_title(title) if title is not None else ax.remove()
    return figure, axes[: len(titles)]


def legend(figure: Figure, entries: dict[str, Any] | None = None) -> None:
    """One for all panels. Given by hand, as matplotlib hides labels that start with _."""
    drawn: list[Any] = [artist for ax in figure.axes for artist in (*ax.containers, *ax.lines, *ax.collections)]
    labels = {str(artist.get_label()): artist for artist in drawn}
    entries = entries or {k: v for k, v in labels.items() if not re.fullmatch(r"_(child\d+|container\d+|nolegend_)", k)}
    if entries:
        columns = min(len(entries), int(figure.get_figwidth() / (0.7 + 0.07 * max(map(len, entries)))) or 1)
        figure.legend(
            entries.values(), [f"\u200b{label}" for label in entries], loc="outside lower center", ncols=columns
        )


def colour(i: int) -> str:
    return COLOURS[i % len(COLOURS)]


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


# ---- Sections: the claims, and the data --------------------------------------------------------------------------


def claims(study: Study, page: Page) -> None:
    def row(claim: int, contrast: str, estimate: Estimate | None, basis: str) -> Json:
        return {"claim": CLAIMS[claim], "verdict": "", "contrast": contrast, "value": estimate, "from": basis}

    def paired(claim: int, contrast: str, estimate: Estimate | None, domains: list[str], seeds: int) -> Json:
        basis = f"{seeds} seeds" if seeds > 1 else "one seed, so seed variance is unknown"
        return row(claim, contrast, estimate, f"{', '.join(domains)}; {basis}" if estimate else "runs are missing")

    first, second = (study.between(a, b, study.tests)[1] for a, b in CONTRASTS[:2])
    both = [domain for domain in first if domain in second]  # the first claim's contrasts are about the same domains
    rows = [
        paired(claim, f"{a} − {b}", *study.between(a, b, study.tests if claim else both))
        for claim, (a, b) in zip((0, 0, 1), CONTRASTS, strict=False)
    ]
    planned = [int(n) for name in study.plan.get("overlap", ()) for n in re.findall(r"_keep(\d+)_seed\d+$", name)]
    terms = []
    for domain in study.tests:
        full = study.mix("CG high", domain)._replace(imagenet_sketch=True)
        sweep = [m for m in study.runs.get(study.main, ()) if m != full and m._replace(keep_classes=None) == full]
        if sweep:  # a sweep that is under way has not reached its smallest overlap
            smallest = full._replace(keep_classes=min([*planned, *(mix.keep_classes or 0 for mix in sweep)]))
            terms.append((domain, study.find(smallest, domain), study.setup("CG high", domain)))
    overlap = f"smallest overlap (seen classes kept: {smallest.keep_classes})" if terms else "smallest overlap"
    rows.append(paired(2, f"{overlap} − CG high", *study.contrast(*terms)))
    points, rho = sharing_points(study, "linear CKA, middle layers", study.main)
    basis = f"{len(points)} points from {len({point['mix'] for point in points})} mixtures"
    lacking = "needs CKA, on four held-out classes or more, of three runs or more that differ"
    rows.append(row(3, "rank correlation of accuracy with held-out CKA", rho, basis if rho else lacking))
    scored = {result.name for result in study.results if result.scores}
    for own, experiment in zip(rows, ("main", "main", "main", "overlap", "main"), strict=True):
        if own["value"] and (pending := {*study.plan.get(experiment, ())} - scored):
            own["from"] += f"; provisional, as {len(pending)} runs of {experiment} are missing"
        own["verdict"] = verdict(*(other["value"] for other in rows if other["claim"] == own["claim"]))
    page.table(
        "claims",
        rows,
        f"From the runs of {study.main}. Differences are points of held-out balanced top-1, with paired 95 % "
        "intervals over seeds and class-stratified test images. A claim is supported if its intervals lie above "
        "zero, contradicted if they lie below, and otherwise undecided.",
        digits=2,
    )


def samples(study: Study, page: Page) -> None:
    data = study.data
    labels = [*np.flatnonzero(~data.held_out)[:6], *np.flatnonzero(data.held_out)[:6]]
    figure, axes = image_grid(len(data.domains), len(labels), 1.2)
    for (i, domain), (j, label) in itertools.product(enumerate(data.domains), enumerate(labels)):
        ax, rows = axes[i, j], np.flatnonzero((data.domain == i) & (data.label == label))
        if len(rows):
            show_image(ax, data, rows[0])
        if domain in study.tests and data.held_out[label]:
            ax.spines[:].set(visible=True, color=COLOURS[5], linewidth=3)
        axes[0, j].set_title(data.classes[label].replace(" ", "\n", 1), fontsize=8)
        axes[i, 0].set_ylabel(domain, rotation=0, ha="right", va="center")
    page.figure(
        "samples",
        figure,
        f"A framed cell is withheld when its row is the test domain; other domains keep those classes. The natural "
        f"domain is {data.natural}. Held out, of {len(data.classes)} classes: {', '.join(data.info['held_out'])}.",
    )


# ---- Sections: accuracy ------------------------------------------------------------------------------------------


def draw_setups(rows: list[Json], names: Sequence[str]) -> Figure:
    """A panel for each test domain, and in it a group of bars for each recipe."""
    domains, groups = (list(dict.fromkeys(row[key] for row in rows)) for key in ("test domain", "training"))
    figure, axes = panels(domains, max(2.8, 1.4 * len(groups)), 2.8, sharey=True)
    for row, setup in itertools.product(rows, names):
        if estimate := row[setup]:
            ax = axes[domains.index(row["test domain"])]
            own = [name for name in names if row[name]]
            x = groups.index(row["training"]) * (len(names) + 1) + own.index(setup) - (len(own) - 1) / 2
            hollow = {"fill": False, "hatch": "///", "edgecolor": colour(SETUPS.index(setup.partition(",")[0]))}
            style = hollow if setup in BOUNDS else {"color": colour(SETUPS.index(setup))}
            ax.bar(x, estimate.value, yerr=error_bars([estimate]), label=setup, **style)
            ax.annotate(f"{estimate.value:.0f}", (x, estimate.high), (0, 2), textcoords="offset points", ha="center")
    for ax in axes:
        ax.set_xticks(np.arange(len(groups)) * (len(names) + 1), [textwrap.fill(group or "", 18) for group in groups])
        ax.tick_params(bottom=False)
        ax.set_xlim(-len(names) / 2 - 0.2, (len(groups) - 1) * (len(names) + 1) + len(names) / 2 + 0.2)
    axes[0].set(ylabel=ACCURACY, ylim=(0, 1.1 * max(row[s].high for row in rows for s in names if row[s])))
    legend(figure)
    return figure


def setups(study: Study, page: Page, name: str, recipes: dict[Recipe, str | None], tests: Sequence[str]) -> None:
    """The setups side by side, for each labelled recipe and test domain, and their paired differences."""
    rows, contrasts, fewest = list[Json](), list[Json](), math.inf
    names = SETUPS + BOUNDS if len(recipes) == 1 else SETUPS
    for recipe, label in recipes.items():
        domains = []
        for domain in tests:
            runs = {setup: study.setup(setup, domain, recipe) for setup in names}
            found = {setup: study.accuracy(seeds, study.test_rows(domain)) for setup, seeds in runs.items()}
            if any(found.values()):
                counts = sorted({len(seeds) for seeds in runs.values() if seeds})
                sizes = {"images": len(study.test_rows(domain)), "seeds": " or ".join(map(str, counts))}
                rows.append({"training": label, "test domain": domain} | sizes | found)
                domains.append(domain)
                fewest = min(fewest, counts[0])
        for chosen in [[domain] for domain in domains] + [domains] * (len(domains) > 1):
            found = {f"{a} − {b}": study.between(a, b, chosen, recipe)[0] for a, b in CONTRASTS}
            if any(found.values()):
                contrasts.append({"training": label, "test domain": "mean" if chosen[1:] else chosen[0]} | found)
    if not rows:
        return
    present = [setup for setup in names if any(row[setup] for row in rows)]
    caption = "Balanced top-1 on the test domain's held-out classes, with 95 % intervals."
    if {*present} & {*BOUNDS}:
        caption += " Upper bounds trained on the held-out classes: they are not generalization."
    if fewest == 1:
        caption += " With one seed, seed variance is unknown, and the interval covers the test images alone."
    page.figure(name, draw_setups(rows, present), caption)
    page.table(name, rows, "The same, in percent.")
    page.table(f"{name}-contrasts", contrasts, "Differences in points, paired by test image and seed.")


def main_runs(study: Study, names: Sequence[str]) -> list[tuple[str, str, Seeds]]:
    pairs = itertools.product(study.tests, names)
    return [(domain, setup, seeds) for domain, setup in pairs if (seeds := study.setup(setup, domain))]


def failures(study: Study, page: Page) -> None:
    rows = [
        {
            "test domain": domain,
            "setup": setup,
            "seen classes": study.accuracy(seeds, study.test_rows(domain, held_out=False)),
            "held-out classes": study.accuracy(seeds, study.test_rows(domain)),
            "predicted as a seen class": metric(seeds, domain, "held_out", "predicted_as_seen"),
            "only held-out classes compete": metric(seeds, domain, "held_out", "balanced_top1_among_held_out"),
            "plain top-1": metric(seeds, domain, "held_out", "top1"),
            "balanced top-5": metric(seeds, domain, "held_out", "balanced_top5"),
            "macro F1": metric(seeds, domain, "held_out", "macro_f1"),
        }
        for domain, setup, seeds in main_runs(study, SETUPS)
    ]
    page.table(
        "failures",
        rows,
        "Balanced top-1 (%), then more on the held-out test images. A model that predicts seen classes for them, yet "
        "does well when only held-out classes compete, recognises them but ties the domain to its seen classes. "
        "A held-out score far above the seen one is a bias the other way, towards the held-out classes.",
    )


def robustness(study: Study, page: Page) -> None:
    runs = [run for run in main_runs(study, SETUPS) if len(study.test_rows(run[0]))]
    if not runs or not len(study.all_test_rows[study.data.natural]):
        return
    domains = list(dict.fromkeys(domain for domain, _, _ in runs))
    figure, axes = panels(domains, sharey=True)
    for domain, setup, seeds in runs:
        ax, style = axes[domains.index(domain)], {"color": colour(SETUPS.index(setup))}
        for result in seeds.values():
            curve = [point["domains"] for point in result.scores["epochs"]]
            x, y = 100 * np.array([(p[study.data.natural]["all"], p[domain]["held_out"]) for p in curve]).T
            ax.plot(x, y, ".-", linewidth=0.7, markersize=4, label=setup, **style)
            ax.plot(x[-1], y[-1], "o", **style)
        ax.set(xlabel=f"{study.data.natural} balanced top-1 (%)")
    axes[0].set(ylabel=ACCURACY)
    legend(figure)
    caption = "Effective robustness: each line is a run, across epochs, and ends in a large dot."
    page.figure("robustness", figure, f"{caption} A higher line generalizes better at equal natural accuracy.")


def per_class(study: Study, page: Page) -> None:
    runs, rows = main_runs(study, SETUPS + BOUNDS), list[Json]()
    for domain, (label, name) in itertools.product(study.tests, enumerate(study.data.classes)):
        group = "held_out" if study.data.held_out[label] else "seen"
        found = {
            setup: mean_of([100 * r.scores["domains"][domain][group]["per_class"][name] for r in seeds.values()])
            for own, setup, seeds in runs
            if own == domain
            and name in (next(iter(seeds.values())).scores["domains"][domain][group] or {}).get("per_class", ())
        }
        if found:
            about = {"test domain": domain, "class": name, "group": GROUPS[group]}
            rows.append(about | dict.fromkeys(SETUPS + BOUNDS) | found)
    held = [row for row in rows if row["group"] == "held-out"]
    if domains := list(dict.fromkeys(row["test domain"] for row in held)):
        names = study.data.info["held_out"]
        figure, axes = panels(domains, height=1 + 0.28 * len(names), sharex=True)
        for ax, domain in zip(axes, domains, strict=True):
            own = [row for row in held if row["test domain"] == domain]
            for i, setup in enumerate(SETUPS):
                if own[0][setup] is not None:
                    y = [names.index(row["class"]) + 0.14 * (i - 1.5) for row in own]
                    ax.plot([row[setup] for row in own], y, "o", markersize=5, color=colour(i), label=setup)
            ax.set_yticks(range(len(names)), names)
            ax.set(ylim=(len(names) - 0.5, -0.5), xlim=(-4, 104), xlabel="top-1 (%)")
            ax.hlines(np.arange(1, len(names)) - 0.5, -4, 104, "#ddd", linewidth=0.6)
        legend(figure)
        page.figure("per-class", figure, "Each held-out class, averaged over seeds.")
    with page.section("Every class", "summary"):
        page.table("per-class", rows, "Top-1 (%), averaged over seeds.")


class Point(NamedTuple):
    """Of a sweep."""

    domain: str
    series: str
    x: Any
    mix: Mix
    reference: str  # the setup to subtract


def sweep(study: Study, page: Page, name: str, axis: str, points: list[Point], caption: str) -> None:
    """For the test domains with a run that the main experiment lacks. A series of numbers is joined by a line."""
    points = [p for p in points if study.find(p.mix, p.domain) and len(study.test_rows(p.domain))]
    swept = {p.domain for p in points if p.mix not in [study.mix(setup, p.domain) for setup in SETUPS + BOUNDS]}
    if not (points := [point for point in points if point.domain in swept]):
        return
    rows: list[Json] = []
    for domain, series, x, mix, reference in points:
        seeds = study.find(mix, domain)
        rows.append(
            {"test domain": domain, "setup": series, axis: x, "seeds": len(seeds)}
            | {ACCURACY: study.accuracy(seeds, study.test_rows(domain)), "compared with": reference}
            | {"paired difference": study.contrast((domain, seeds, study.setup(reference, domain)))[0]}
        )
        if mix == study.mix(reference, domain):
            rows[-1] |= {"compared with": None, "paired difference": None}
    domains, names = (list(dict.fromkeys(row[key] for row in rows)) for key in ("test domain", "setup"))
    size = (5.5, 1.2 + 0.4 * len(rows) / len(domains)) if isinstance(points[0].x, str) else (3.6, 3.0)
    figure, axes = panels(domains, *size)
    for (ax, domain), (i, series) in itertools.product(zip(axes, domains, strict=True), enumerate(names)):
        if own := [row for row in rows if (row["test domain"], row["setup"]) == (domain, series)]:
            x, y = [row[axis] for row in own], [row[ACCURACY] for row in own]
            style = {
                "color": colour(SETUPS.index(series) if series in SETUPS else i + 4),
                "label": series,
                "capsize": 2,
            }
            if isinstance(x[0], str):
                ax.errorbar([e.value for e in y], x, xerr=error_bars(y), fmt="o", **style)
                ax.set(xlabel=ACCURACY, ylabel=axis)
                ax.margins(y=0.2)
                ax.yaxis.set_inverted(True)
            else:
                ax.errorbar(x, [e.value for e in y], error_bars(y), fmt="o-", **style)
                ax.set(xlabel=axis, ylabel=ACCURACY)
    legend(figure)
    page.figure(name, figure, caption)
    page.table(name, rows, "The same, with 95 % intervals. With one seed, seed variance is unknown.")


def sweeps(study: Study, page: Page) -> None:
    mixes, natural = list(study.runs.get(study.main, ())), study.data.natural
    diversity, allow, overlap, aligned = [], [], [], []
    for domain in study.tests:
        plain = [mix for mix in mixes if mix == Mix(mix.domains, domain)]
        for mix in sorted(plain, key=lambda mix: (len(mix.domains), sorted(mix.domains))):
            added = " + ".join(sorted(mix.domains - {natural, domain})) or "none"
            series = "with the test domain's seen classes" if domain in mix.domains else "leave-out"
            diversity.append(Point(domain, series, added, mix, "CG low"))
        for setup in SETUPS:
            own = study.mix(setup, domain)
            shares = sorted((mix for mix in mixes if mix._replace(allow=0) == own), key=lambda mix: mix.allow)
            allow += [Point(domain, setup, 100 * mix.allow, mix, setup) for mix in shares if setup.startswith("CG")]
            sketches = [mix for mix in mixes if mix._replace(keep_classes=None) == own._replace(imagenet_sketch=True)]
            if sketches and (own.test_domain or domain == "sketch"):
                overlap.append(Point(domain, setup, setup, own, setup))
                for mix in sorted(
                    sketches, key=lambda mix: -math.inf if mix.keep_classes is None else -mix.keep_classes
                ):
                    kept = f",\nseen classes kept: {mix.keep_classes}" if mix.keep_classes is not None else ""
                    overlap.append(Point(domain, setup, f"{setup} + ImageNet-Sketch{kept}", mix, setup))
            if own._replace(captions="aligned") in mixes:
                aligned += [Point(domain, setup, c, own._replace(captions=c), setup) for c in ("standard", "aligned")]
    with page.section("Diversity"):
        caption = "Which domains join the natural one. Every mixture of a test domain has the same size."
        sweep(study, page, "diversity", "other domains", diversity, caption)
    with page.section("Letting held-out classes in"):
        caption = "Above 0 %, runs trained on the test domain's held-out classes: those scores are not generalization."
        sweep(study, page, "allow", "held-out images, % of the upper bound's", allow, caption)
    with page.section("Class overlap"):
        caption = "ImageNet-Sketch shows the test domain with classes that are never queried, in place of other rows."
        sweep(study, page, "overlap", "mixture", overlap, caption)
    with page.section("Aligned captions"):
        sweep(study, page, "aligned", "captions", aligned, "Aligned captions never name the domain.")


def variants(study: Study, page: Page) -> None:
    kinds: dict[str, list[Recipe]] = {"model": [], "base": [], "objective": [], "": []}
    for recipe in sorted(study.runs.keys() - {study.main}):
        changed = [field for field in Recipe._fields[:3] if getattr(recipe, field) != getattr(study.main, field)]
        kinds[changed[0] if len(changed) == 1 else ""].append(recipe)
    for name, (field, recipes) in zip(("towers", "bases", "objectives", "other settings"), kinds.items(), strict=True):
        labels: dict[Recipe, str | None] = {
            recipe: ", ".join(filter(None, (getattr(recipe, field), recipe.others))) if field else str(recipe)
            for recipe in (study.main, *recipes)
        }
        tests = [d for d in study.tests if any(mix.test_domain == d for r in recipes for mix in study.runs[r])]
        with page.section(name.capitalize()):
            setups(study, page, name, labels, tests)


def published(study: Study, page: Page) -> None:
    rows = []
    for (model, base, domain), figures in PUBLISHED.items():
        for recipe in [r for r in study.runs if r[:3] == (model, "clip", base)] or [Recipe(model, "clip", base, "")]:
            about: Json = {"training": str(recipe), "test domain": domain}
            rows.append(about | {"source": "published"} | dict(zip(SETUPS, figures, strict=True)))
            if domain in study.tests and recipe in study.runs:
                ours = {s: study.accuracy(study.setup(s, domain, recipe), study.test_rows(domain)) for s in SETUPS}
                rows.append(about | {"source": "here"} | ours)
    caption = "Held-out balanced top-1 (%). The published figures are second-hand: a third party's extraction of "
    page.table("published", rows, caption + "Tables 7 and 8 of version 3, unchecked against the paper.")


def audit(study: Study, page: Page) -> None:
    @functools.cache
    def read(name: str) -> Json | None:
        path = study.data.work / "splits" / f"{name}.audit.json"
        return common.read_json(path) if path.exists() else None

    rows, unaudited = list[Json](), set()
    for recipe, mixes in study.runs.items():
        for mix, domain in itertools.product(mixes, study.tests):
            if mix.test_domain not in (None, domain) or mix.allow or not (seeds := study.find(mix, domain, recipe)):
                continue
            run, copied = next(iter(seeds.values())), set()
            for name in [run.mixture["name"], *(name for name in run.config["data"] if name.startswith("base-"))]:
                found = read(name)
                if found and found["checked"] and found["manifests"].items() <= run.config["data"].items():
                    copied |= {match["test_row"] for match in found["matches"] if match["domain"] == domain}
                else:
                    unaudited.add(name)
            if copied:
                test = study.test_rows(domain)
                rows.append(
                    {"training": str(recipe), "mixture": run.mixture["name"], "test domain": domain}
                    | {"test images": len(test), "with a copy": len(copied), "accuracy": study.accuracy(seeds, test)}
                    | {"without them": study.accuracy(seeds, np.setdiff1d(test, list(copied)))}
                )
    if unaudited:
        page.text(f"Not audited (run 01 without --skip-images, then 02): {', '.join(sorted(unaudited))}.")
    if rows:
        most = max(row["with a copy"] for row in rows)
        page.text(f"Up to {most} held-out test images of a run have a copy or near copy in its training data.")
    elif read.cache_info().currsize > len(unaudited):
        page.text("In the audited training data, 0 images copy or nearly copy a held-out test image.")
    page.table("audit", rows, "Held-out balanced top-1 (%). The pairs are listed in splits/*.audit.json.")


# ---- Sections: analyses ------------------------------------------------------------------------------------------


def sharing(study: Study, page: Page) -> None:
    plots = []
    for measure, recipe in itertools.product(
        ("linear CKA, middle layers", "SAE feature sharing", "circuit edges"), study.runs
    ):
        points, rho = sharing_points(study, measure, recipe)
        if len(points) > 1:
            correlation = f"rank correlation {shown(rho, 2)}" if rho else "no rank correlation from these points"
            plots.append((f"{recipe}\n{correlation}", measure, points))
    if not plots:
        return
    figure, axes = panels([title for title, _, _ in plots], 3.8, 3.4, sharey=True)
    entries = {}
    for ax, (_, measure, points) in zip(axes, plots, strict=True):
        for point in points:
            setup = next((s for s in SETUPS if study.mix(s, point["domain"]) == point["mix"]), "other mixtures")
            shade, marker = colour([*SETUPS, setup].index(setup)), "os^DvP*X"[study.tests.index(point["domain"]) % 8]
            ax.plot(point["x"], point["y"], marker, color=shade)
            entries[0, setup] = Line2D([], [], color=shade, linewidth=6)
            entries[1, point["domain"]] = Line2D([], [], color="black", marker=marker, linestyle="", fillstyle="none")
        ax.set(xlabel=measure, ylabel=ACCURACY)
    legend(figure, {label: handle for (_, label), handle in sorted(entries.items())})
    page.figure(
        "sharing", figure, "The fourth claim: a point for each run, on the held-out classes of its test domain."
    )


def similarities(study: Study, page: Page) -> None:
    rows = []
    for result, (measure, (name, metrics)), group in itertools.product(study.results, MEASURES.items(), GROUPS):
        if analysis := result.analyses.get(name):
            domain = analysis["test_domain"]
            about = {"run": result.name, "measure": measure, "domain": domain or "all pairs"}
            about["classes"] = group_name(study.data, analysis, group)
            scores = {v[0]: similarity(analysis, domain, metrics(analysis), group, k) for k, v in REFERENCES.items()}
            rows.append(about | scores)
    with page.section("Every similarity, with its references", "summary"):
        page.table("similarities", rows, "The domain against each other domain. A dash is an undefined score.", 3)


def layer_curves(analysis: Json, study: Study, kinds: dict[str, str]) -> Figure:
    """For each kind of metric: the test domain with its references, by class group; then every domain."""
    layers, domain = analysis["layers"], analysis["test_domain"]
    views = [(domain, "held_out"), (domain, "seen"), ("", "all")]
    titles = [
        f"{'each domain' if d == '' else d or 'any domain'} against the rest, {group_name(study.data, analysis, g)}"
        for d, g in views
    ]
    figure, axes = panels(titles * len(kinds), 3.7, 2.7, sharey=True, sharex=True)
    for ax, (prefix, (focus, group)) in zip(axes, itertools.product(kinds, views), strict=True):
        lines = [(focus, kind, *look) for kind, look in REFERENCES.items()]
        if focus == "":
            lines = [(d, "score", d, f"C{i}", ".-") for i, d in enumerate(study.data.domains)]
        for own, kind, label, shade, line in lines:
            y = [similarity(analysis, own, [f"{prefix}/{layer}"], group, kind) for layer in layers]
            if any(value is not None for value in y):
                ax.plot(np.array(y, float), line, color=shade, label=label, linewidth=1.6 if focus != "" else 0.8)
        if not ax.lines:
            ax.text(0.5, 0.5, "undefined for these classes", ha="center", transform=ax.transAxes)
        ax.set_xticks(range(len(layers)), layers, rotation=90, fontsize=7)
        ax.set(ylabel=kinds[prefix] if group == "held_out" else "")
    legend(figure)
    return figure


def show_cka(study: Study, page: Page, name: str, analysis: Json) -> None:
    figure = layer_curves(analysis, study, {"linear": "linear CKA", "rbf": "RBF CKA"})
    page.figure(
        f"cka-{name}", figure, " ".join(["CKA of class means, by layer.", *(f"{note}." for note in analysis["notes"])])
    )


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
    graphs, place = example["graphs"], dict[str, tuple[int, float]]()
    tops = {
        domain: [node for layer in layers for node in [n for n in nodes if n.rpartition("/")[0] == layer][:most]]
        for domain, (nodes, _) in graphs.items()
    }
    for x, layer in enumerate(layers):
        column = {node for nodes in tops.values() for node in nodes if node.rpartition("/")[0] == layer}
        ordered = sorted(column, key=lambda node: int(node.rpartition("/")[2]))
        place |= {node: (x, y - (len(column) - 1) / 2) for y, node in enumerate(ordered)}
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
        alike = (study.recipe(result), result.mixture["name"]) if result.mixture else result.name
        if kinds and not (kinds == ["cka"] and alike in drawn):  # further seeds are in the table
            drawn.add(alike)
            with page.section(f"{result.name}: {', '.join(kinds)}", "summary" if kinds == ["cka"] else "h3"):
                for kind in kinds:
                    if_readable(page, shows[kind], study, page, result.name, result.analyses[kind])


# ---- Sections: the runs ------------------------------------------------------------------------------------------


def runs(study: Study, page: Page) -> None:
    rows = []
    for result in study.results:
        for domain, scores in result.scores.get("domains", {}).items():
            trained = "unknown" if not result.mixture else "no" if scores["withheld"] else "yes"
            rows.append(
                {"run": result.name, "domain": domain, "trained on its held-out classes": trained}
                | {GROUPS[group]: scores[group] and 100 * scores[group]["balanced_top1"] for group in GROUPS}
            )
    others = {result.name for result in study.results if not (result.mixture and result.mixture["test_domain"])}
    others -= {r.name for mixes in study.runs.values() for r in mixes.get(study.mix("natural-only", ""), {}).values()}
    caption = "Balanced top-1 (%). Held-out scores measure generalization only where the third column says no."
    page.table("other-runs", [row for row in rows if row["run"] in others], f"Runs without a test domain. {caption}")
    with page.section("Every run on every domain", "summary"):
        page.table("scores", rows, caption)
    rows = [
        {"run": r.name, "rows": r.config["data"].get("rows"), "steps": r.config.get("steps")}
        | {"trained in": r.args.get("precision"), "scored in": r.scores["precision"]}
        | {"ImageNet balanced top-1 (%)": r.scores["imagenet"] and 100 * r.scores["imagenet"]["balanced_top1"]}
        | {
            "hardware": r.config.get("hardware", {}).get("device"),
            "commit": (r.config.get("commit") or "")[:10] or None,
        }
        for r in study.results
        if r.scores
    ]
    with page.section("How each run was made", "summary"):
        page.table("runs", rows, "The settings are in each run's config.json.")


def missing(study: Study) -> list[Json]:
    results, rows = {result.name: result for result in study.results}, []
    for name in sorted({*results, *itertools.chain(*study.plan.values())}):
        result, wanted = results.get(name), [experiment for experiment, names in study.plan.items() if name in names]
        if not (result and result.scores):
            trained = result and (not result.mixture or (result.folder / "model.pt").exists())
            state = "not evaluated" if trained else "training has not finished" if result else "not started"
            rows.append({"run": name, "state": state, "experiments": " ".join(wanted) or None})
        elif wanted and (recipe := study.recipe(result)) != study.main and recipe[:3] == study.main[:3]:
            state = f"left out of the main figures: trained with {recipe.others}"
            rows.append({"run": name, "state": state, "experiments": " ".join(wanted)})
        elif name in study.repeats:
            rows.append({"run": name, "state": "left out: it repeats another run's seed", "experiments": None})
    for domain, setup in itertools.product(study.tests if not study.plan else (), SETUPS):
        if not study.setup(setup, domain):
            rows.append({"run": f"{setup} for {domain}", "state": "no result", "experiments": "main"})
    return rows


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
    with page.section("The paper's claims, on these results"):
        claims(study, page)
        if lacking:
            absent = {row["run"] for row in lacking}
            done = [experiment for experiment, names in study.plan.items() if absent.isdisjoint(names)]
            page.text(
                f"Complete: {', '.join(done)}. " * bool(done)
                + f"The last section lists {len(lacking)} runs that are missing."
            )
    with page.section("The data"):
        page.text(GLOSSARY)
        if_readable(page, samples, study, page)
    with page.section(f"The setups: {study.main}"):
        setups(study, page, "main", {study.main: None}, study.tests)
        failures(study, page)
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
    common.say(f"wrote {args.work / 'report' / 'index.html'}")


if __name__ == "__main__":
    common.run(main)

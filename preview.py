"""One page on a dataset, to read before anything is trained on it: `make inspect`.

    python preview.py --work work/custom

Reads WORK/manifests/domains. Writes WORK/inspect/index.html. It borrows stage 02's mixtures and the report's page,
so it shows what they would do.
"""

import argparse
import base64
import html
import importlib
import io
import itertools
from typing import Any

import numpy as np
from PIL import ImageOps

import common
import results
from common import Domains, Json

splits, report = map(importlib.import_module, ("02_make_splits", "06_report"))

SAMPLES, COPIES_SHOWN, SMALL_CELL = 6, 12, 10  # of each domain; pairs; images
STYLE = """<style>
.cards { display: flex; flex-wrap: wrap; gap: .8rem }
.cards figure { margin: 0; width: 10.5rem; overflow-wrap: anywhere }
</style>"""


def thumbnail(data: Domains, row: int) -> str:
    file = io.BytesIO()
    ImageOps.contain(data.image(row), (80, 80)).save(file, "PNG")
    source = base64.b64encode(file.getvalue()).decode()
    return f'<img alt="{html.escape(data[row]["path"])}" src="data:image/png;base64,{source}">'


def cards(page: Any, data: Domains, items: list[tuple[list[int], str]]) -> None:
    """Some rows' images over a text, for each item. They are HTML, so that the browser's fonts serve any script."""
    figures = []
    for rows, text in items:
        images = " ".join(thumbnail(data, row) for row in rows)
        figures.append(f"<figure>{images}<figcaption>{html.escape(text)}</figcaption></figure>")
    page.parts.append(f'<div class="cards">{"".join(figures)}</div>')


def names(data: Domains, page: Any) -> None:
    path = data.folder / "notes.json"
    if not path.exists():
        page.text("This manifest has no notes on its names: run 01_build_captions.py again for them.", style="warning")
        return
    notes = common.read_json(path)["notes"]
    for note in notes:
        page.text(f"{note[0].upper()}{note[1:]}.", style="warning")
    if data.info["dropped"]:
        page.text(f"{data.info['dropped']:,} unreadable images were dropped: see dropped.json.", style="warning")
    if not notes:
        page.text("No names conflict, every domain has every class, and no held-out class is short of images.")


def size_of(setup: str, domain: str, budget: str, data: Domains) -> int | str:
    chosen = results.ADDED_DOMAINS[setup](set(data.domains), domain) | {data.natural}
    test_domain = None if setup == results.NATURAL_ONLY else domain
    mixture = common.make_mixture(budget, name="", domains=sorted(chosen), test_domain=test_domain)
    try:
        return int(sum(splits.cell_sizes(mixture, data).values()))
    except splits.TooSmall:
        budgets = data.budgets(domain)
        return f"impossible: {budgets.paper - budgets.leave_out:,} short"


def setups(folds: list[Domains], page: Any) -> None:
    rows = []
    for data, domain in itertools.product(folds, folds[0].domains):
        if domain == data.natural:
            continue
        for budget in ("paper", "fit") if data.budgets(domain).is_short else ("paper",):
            row: Json = {"fold": data.fold if len(folds) > 1 else None, "test domain": domain, "BUDGET": budget}
            row |= {setup: size_of(setup, domain, budget, data) for setup in results.SETUPS}
            rows.append(row | {"held-out test images": len(splits.held_out_tests(data, domain))})
    page.table("setups", rows, "Training rows, without any base set. An impossible setup is skipped, and reported.")
    data = folds[0]
    most = 1 + len(set(data.classes_everywhere()) - set(data.info["held_out"])) // len(data.info["held_out"])
    page.text(f"The classes allow FOLDS={most} at most.")


def cells(data: Domains, page: Any) -> None:
    counts = np.zeros((len(data.classes), len(data.domains), 2), int)  # test, train
    np.add.at(counts, (data.label, data.domain, data.train.astype(int)), 1)
    rows, small = list[Json](), list[Json]()
    for name, held_out, own in zip(data.classes, data.held_out, counts, strict=True):
        about = {"class": name, "group": "held-out" if held_out else "seen"}
        rows.append(
            about | {f"in {d}": f"{train} + {test}" for d, (test, train) in zip(data.domains, own, strict=True)}
        )
        for domain, (test, train) in zip(data.domains, own.tolist(), strict=True):
            if test + train < SMALL_CELL or not (test and train):
                small.append(about | {"domain": domain, "training": train, "test": test})
    totals = zip(data.domains, counts.sum(0), strict=True)
    rows.append({"class": "all", "group": None} | {f"in {d}": f"{train} + {test}" for d, (test, train) in totals})
    with page.section("Small cells"):
        page.table(
            "small-cells", small, f"Those with fewer than {SMALL_CELL} images, or none on one side of the split."
        )
    with page.section("Images by domain and class"):
        page.table("cells", rows, "Training + test images.")


def samples(data: Domains, page: Any) -> None:
    for i, domain in enumerate(data.domains):
        page.text(domain + (", the natural domain" if domain == data.natural else ""), "h4")
        own = np.flatnonzero(data.domain == i)
        rows = np.random.default_rng(0).permutation(own)[:SAMPLES].tolist()
        cards(page, data, [([row], f"{data.classes[data.label[row]]}: “{data[row]['caption']}”") for row in rows])


def duplicates(data: Domains, page: Any) -> None:
    if not data.info["checked"]:
        page.text("The images were not read (--skip-images), so this is not known.")
        return
    matches = splits.pairs(data, np.flatnonzero(data.train), data, np.flatnonzero(~data.train))
    copied = {match["test_row"] for match in matches}
    held_out = {row for row in copied if data.held_out[data.label[row]]}
    page.text(
        f"{len(copied):,} of {(~data.train).sum():,} test images have a copy or near copy among the training images, "
        f"and {len(held_out):,} of those are of held-out classes. A copy in the same cell is withheld with it; "
        "the report's audit counts those that a mixture does train on."
    )
    matches.sort(key=lambda match: match["test_row"] not in held_out)
    shown = matches[:COPIES_SHOWN]
    if shown:
        cards(page, data, [([m["train_row"], m["test_row"]], f"{m['train']} and {m['test']}") for m in shown])
    rows = [
        {"training": m["train"], "test": m["test"], "same pixels": m["exact"], "similarity": m["similarity"]}
        for m in matches
    ]
    with page.section("Each with its closest copy", "summary"):
        page.table("duplicates", rows, "Those of held-out classes come first.", 3)


def parse_args() -> argparse.Namespace:
    parser = common.new_parser(__doc__)
    common.add_work_args(parser)
    parser.add_argument("--folds", type=common.number(int, 1), default=1, help="size the setups for this many")
    return parser.parse_args()


def main() -> None:
    args = parse_args()
    folds = [Domains(args.work, args.data_root, fold) for fold in range(args.folds)]
    data, page = folds[0], report.Page([STYLE])
    page.text("The dataset, before training", "h1")
    page.text(
        f"{len(data):,} images of {len(data.classes)} classes in {len(data.domains)} domains. The natural domain is "
        f"{data.natural}. Held out: {', '.join(data.info['held_out'])}."
    )
    names(data, page)
    with page.section("Which setups can be made"):
        page.text(report.GLOSSARY)
        setups(folds, page)
    with page.section("Images and their captions"):
        report.if_readable(page, samples, data, page)
    with page.section("Duplicates across training and test"):
        report.if_readable(page, duplicates, data, page)
    cells(data, page)
    page.write(args.work / "inspect")
    common.say(f"wrote {args.work / 'inspect' / 'index.html'}")


if __name__ == "__main__":
    common.run(main)

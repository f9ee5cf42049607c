"""Choose the rows of each training mixture, free of copies of the images that it withholds.

    python 02_make_splits.py --domains all --test-domain sketch
    python 02_make_splits.py --domains all --base cc3m --export-tsv for_open_clip.tsv
    python 02_make_splits.py --table mixtures.tsv --fold 0 1 2
    python 02_make_splits.py     # no mixture: search the base sets, and audit the runs that there are

Reads WORK/manifests. Writes WORK/splits/NAME.json, which lists row numbers and never the base set. An
.audit.json lists the copies in each manifest, and one the copies that each mixture keeps. A mixture that has runs
keeps their rows.
"""

import argparse
import collections
import copy
import csv
import dataclasses
import functools
import io
import itertools
import random
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

import common
from clipstudy import (
    cli,
    copy_search,
    current,
    files,
    imaging,
    manifests,
    tables,
)
from clipstudy.cli import WHOLE, UserError, listing
from clipstudy.files import Json
from clipstudy.manifests import Manifest
from common import Domains, Mixture

SKETCH_SEED = 42
TABLE_COLUMNS = ("domains", *(field.name for field in common.MIXTURE_OPTIONS))

Cell = tuple[str, int]  # domain, label
Rows = dict[Manifest, np.ndarray]

# ---- Copies ------------------------------------------------------------------------------------------------------


@functools.cache
def copies_in(manifest: Manifest, data: Domains) -> Json:
    """All its training rows that copy a held-out image of this fold. A large base set is searched once."""
    path, made_from = copy_search.copies_file(manifest, data)
    if current.is_current(path, made_from):
        return files.read_json(path)
    closest, copied = copy_search.find_copies(manifest, np.flatnonzero(manifest.index["train"]), data)
    matches = []
    for row, original in closest.items():
        matches.append({"train": imaging.describe(Path(), manifest[row]), "test": data[original]["path"]})
    checked = manifest.info["checked"] and data.info["checked"]
    return {"made_from": made_from, "checked": checked, "rows": list(closest), "copied": copied, "matches": matches}


def training_rows(manifest: Manifest, data: Domains, drop_copies: bool) -> np.ndarray:
    copies = copies_in(manifest, data)["rows"] if drop_copies else []
    return np.setdiff1d(np.flatnonzero(manifest.index["train"]), copies, assume_unique=True)


def write_copies(manifest: Manifest, data: Domains, dropped: bool) -> None:
    path, found = copy_search.copies_file(manifest, data)[0], copies_in(manifest, data)
    files.write_json(path, found)
    if not found["checked"]:
        cli.warn(f"{manifest.name} cannot be searched for copies (--skip-images), so its runs get no verdict")
    elif found["rows"]:
        places = collections.Counter(manifest[row].get("domain", manifest.name) for row in found["rows"])
        where = ", ".join(f"{count:,} in {place}" for place, count in places.items())
        fate = "are left out of new runs" if dropped else "are kept, as --keep-copies asks"
        cli.note(f"{len(found['rows']):,} copies of held-out images {fate}: {where}. See {path}")


# ---- Mixtures ----------------------------------------------------------------------------------------------------


@functools.cache
def training_cells(data: Domains, drop_copies: bool) -> dict[Cell, np.ndarray]:
    """Each cell's rows in list order. Cells are in the order they are trimmed: large domains first, then by label."""
    rows, cells = training_rows(data, data, drop_copies), {}
    for domain in sorted(data.domains, key=lambda domain: -len(data.rows(domain, train=True))):
        own = rows[data.domain[rows] == data.domains.index(domain)]
        for label in range(len(data.classes)):
            cells[domain, label] = own[data.label[own] == label]
    return cells


def cell_weights(mixture: Mixture, data: Domains) -> np.ndarray:
    """Multiply the weights that the mixture's options give each cell. Returns [domains, classes]."""
    weights = np.ones((len(data.domains), len(data.classes)))
    for option in common.MIXTURE_OPTIONS:
        value = getattr(mixture, option.name)
        if not option.metadata["weigh"] or value == option.default:
            continue
        flag = cli.flag_of(option.name)
        if mixture.test_domain is None:
            raise UserError(f"{flag} weights the cut to size, and only a mixture with a --test-domain is cut")
        factors = np.asarray(option.metadata["weigh"](value, mixture, data), float)
        if factors.shape != weights.shape:
            raise UserError(
                f"{flag} must give one weight for each domain and class, with shape {weights.shape}, "
                f"but its weights have shape {factors.shape}"
            )
        if not (np.isfinite(factors).all() and (factors >= 0).all()):
            raise UserError(f"{flag} {value} gives a weight that is negative or not finite")
        weights *= factors
    return weights


def shares_to_keep(sizes: np.ndarray, weights: np.ndarray, total: int) -> np.ndarray:
    """Find the share of its rows that each cell keeps, in proportion to its weight, so that `total` rows are kept.

    A cell cannot keep more rows than it has. Such a cell keeps them all, and the other cells share the rest.
    """
    shares = np.ones(len(sizes))
    is_open = sizes > 0
    while is_open.any():
        rest = total - sizes[~is_open].sum()
        shares[is_open] = rest / (weights * sizes)[is_open].sum() * weights[is_open]
        is_full = shares > 1
        if not is_full.any():
            break
        shares[is_full] = 1
        is_open &= ~is_full
    return shares


def cell_sizes(mixture: Mixture, data: Domains, cells: dict[Cell, np.ndarray]) -> dict[Cell, int]:
    """How many of its first rows each cell keeps. Every array here has an entry for each cell."""
    domains, labels = map(np.array, zip(*cells, strict=True))
    sizes = np.array([len(rows) for rows in cells.values()])
    weights = cell_weights(mixture, data)[[data.domains.index(domain) for domain in domains], labels]
    pool = sizes * np.isin(domains, mixture.domains) * (weights > 0)
    if mixture.test_domain is None:
        return dict(zip(cells, pool, strict=True))

    # A test domain's mixtures have one size, so that they differ in content alone. The paper's is that of CG low.
    tested = domains == mixture.test_domain
    held_out = tested & data.held_out[labels]
    budget = sizes[domains == data.natural].sum()
    if mixture.budget != "natural":
        budget += sizes[tested & ~held_out].sum()
    if mixture.budget == "fit":
        budget = min(budget, sizes[~tested].sum())
    if mixture.allow == 0:
        pool[held_out] = 0
    total = pool.sum()
    if total < budget or not budget:
        raise UserError(
            f"{mixture.name}: its domains hold {total:,} training rows, and the budget is {budget:,}. "
            "--budget natural (BUDGET=natural with Make) cuts every mixture to the natural domain's size"
        )

    # Held-out cells that are let in only in part get their rows first. The others share what is left.
    protected = pool * held_out * (mixture.allow < 1)
    allowed = np.ceil(mixture.allow * shares_to_keep(pool, weights, budget) * protected).astype(int)
    others, left = pool - protected, budget - allowed.sum()
    if left < 0:
        raise UserError(f"{mixture.name}: its held-out cells alone need more than the budget of {budget:,} rows")
    kept = np.ceil(shares_to_keep(others, weights, left) * others).astype(int)
    while kept.sum() > left:  # rounding up left too many, so the cells give up a row in turn
        kept[np.flatnonzero(kept)[: kept.sum() - left]] -= 1

    emptied = (others > 0) & (kept == 0)
    if emptied.any() and mixture.budget == "natural":
        names = [f"{data.classes[label]} in {domain}" for domain, label in itertools.compress(cells, emptied)]
        raise UserError(
            f"{mixture.name}: a cut to the {budget:,} rows of {data.natural} leaves nothing of these cells. Add images "
            f"to them or to {data.natural}, or remove their classes:{listing(names)}"
        )
    return dict(zip(cells, kept + allowed, strict=True))


def make_room(rows: np.ndarray, count: int, mixture: Mixture, data: Domains) -> np.ndarray:
    """`rows` less `count` of them, to be replaced by ImageNet-Sketch."""
    size, droppable = len(rows) - count, rows
    if mixture.keep_classes is not None:
        seen = np.flatnonzero(~data.held_out).tolist()
        if mixture.keep_classes > len(seen):
            raise UserError(f"--keep-classes {mixture.keep_classes}: there are only {len(seen)} seen classes")
        random.Random(SKETCH_SEED).shuffle(seen)  # one order for all counts, so that the sets are nested
        other = data.domain[rows] != data.domains.index(str(mixture.test_domain))
        rows, droppable = rows[other | np.isin(data.label[rows], seen[: mixture.keep_classes])], rows[other]
    if not 0 <= len(rows) - size <= len(droppable):
        raise UserError(
            f"{mixture.name} cannot keep its {size + count:,} rows with ImageNet-Sketch's {count:,}: "
            f"{len(rows):,} others remain, and {len(droppable):,} of them may be dropped"
        )
    return np.setdiff1d(rows, random.Random(SKETCH_SEED).sample(droppable.tolist(), len(rows) - size))


def choose_rows(mixture: Mixture, data: Domains, sketches: Manifest | None, drop_copies: bool) -> Rows:
    cells = training_cells(data, drop_copies)
    sizes = cell_sizes(mixture, data, cells)
    rows = np.sort(np.concatenate([cells[cell][:n] for cell, n in sizes.items()]))
    for field in common.MIXTURE_OPTIONS:
        value = getattr(mixture, field.name)
        if field.metadata["choose"] and value != field.default:
            rows = field.metadata["choose"](rows, value, data)
    if not (mixture.imagenet_sketch and sketches):
        return {data: rows}
    added = training_rows(sketches, data, drop_copies)
    return {data: make_room(rows, len(added), mixture, data), sketches: added}


class Split(NamedTuple):
    mixture: Mixture
    data: Domains  # with its fold's classes
    rows: Rows
    drops_copies: bool


def make_split(mixture: Mixture, data: Domains, sketches: Manifest | None, runs: list[Json], keep: bool) -> Split:
    """`runs` are the configs of the runs that have trained on this dataset."""
    # Copies are dropped, unless there are runs that were trained with them. Those get no verdict if it could matter.
    trained_on = {config["data"]["mixture"] for config in runs if config["mixture"]["name"] == mixture.name}
    for drop in (False,) if keep or not mixture.withholds(data.domains) else (True, False):
        rows = choose_rows(mixture, data, sketches, drop)
        if trained_on <= {files.digest(rows[data].tolist())}:
            return Split(mixture, data, rows, drop)
    raise UserError(
        f"{mixture.name} has runs that were trained on other rows than it would have now. Restore the code or the "
        "flags that chose those, or use another --work (WORK= with Make)"
    )


def write_split(split: Split, keep: bool) -> None:
    """Its audit lists the held-out images that still have a copy among its rows."""
    mixture, data, rows, drops_copies = split
    copied = set()
    for manifest, own in rows.items():
        copies = own[np.isin(own, copies_in(manifest, data)["rows"])]
        copied.update(copy_search.find_copies(manifest, copies, data)[1])
    audit = {
        "mixture": files.digest(rows[data].tolist()),
        "checked": all(manifest.info["checked"] for manifest in rows),
        "copied": sorted(copied),
    }
    content: Json = {
        "mixture": dataclasses.asdict(mixture),
        "manifests": {manifest.name: manifest.info["digest"] for manifest in rows},
        "rows": {manifest.name: own.tolist() for manifest, own in rows.items()},
    }
    if drops_copies or keep:  # otherwise it has its runs' rows, and stage 03 starts no new run on their copies
        content["copies"] = "dropped" if drops_copies else "kept"
    files.write_json(data.work / "splits" / f"{mixture.name}.audit.json", audit, indent=None)
    files.write_json(data.work / "splits" / f"{mixture.name}.json", content, indent=None)

    cli.say(f"{mixture.name}: {sum(map(len, rows.values())):,} rows")
    for i, domain in enumerate(data.domains):
        labels = data.label[rows[data]][data.domain[rows[data]] == i]
        held_out = data.held_out[labels]
        cli.say(f"  {domain}: {np.sum(~held_out):,} of seen classes, {np.sum(held_out):,} of held-out ones")


# ---- Tables in and out -------------------------------------------------------------------------------------------


def as_flags(row: dict[str, str]) -> list[str]:
    """An empty cell or "-" leaves the default. An option that takes no value is yes or no."""
    flags = []
    for column, cell in row.items():
        value = cell.strip()
        if value in ("", "-"):
            continue
        if getattr(Mixture, column, None) is not False:  # its default
            flags.append(f"{cli.flag_of(column)}={value}")
        elif cli.yes_or_no(value):
            flags.append(cli.flag_of(column))
    return flags


def read_mixtures(args: argparse.Namespace, data: Domains) -> Iterator[Mixture]:
    """One mixture a row, in TABLE_COLUMNS. The command line's flags hold wherever a row leaves one open."""
    parser = cli.new_parser(None, exit_on_error=False)
    common.add_mixture_args(parser)
    spellings: Json = {name: [name, name.replace("_", "-"), name.replace("_", " ")] for name in TABLE_COLUMNS}
    for where, row in tables.read_table(args.table, spellings, needed=1):
        try:
            yield common.parse_mixture(parser.parse_args(as_flags(row), copy.copy(args)), data)
        except (UserError, argparse.ArgumentError, argparse.ArgumentTypeError) as error:
            raise UserError(f"{where}: {error}") from None


def export_tsv(path: Path, sources: Rows, captions: str) -> None:
    for manifest in sources:
        if "member" in manifest[0]:
            raise UserError(f"{manifest.name} lies in tars, which a TSV cannot name: export without --base")
    with files.atomic(path) as file:
        text = io.TextIOWrapper(file, "utf-8", "surrogateescape", newline="")
        writer = csv.writer(text, delimiter="\t")
        writer.writerow(["filepath", "title"])
        for manifest, rows in sources.items():
            unread = not (manifest.info["checked"] or manifest.data_root)  # its images need not be here
            root = (manifest.work / manifest.info["root"]).absolute() if unread else manifest.root
            for sample in map(manifest.__getitem__, rows):
                writer.writerow([root / sample["path"], manifests.caption(sample, captions)])
        text.detach()


# ---- The command -------------------------------------------------------------------------------------------------


def parse_args() -> argparse.Namespace:
    parser = cli.new_parser(__doc__)
    cli.add_work_args(parser)
    common.add_mixture_args(parser)
    parser.add_argument("--fold", type=WHOLE, nargs="+", default=[0], help="for each of these folds")
    parser.add_argument("--table", type=Path, help=f"many mixtures, one a row, in columns {', '.join(TABLE_COLUMNS)}")
    parser.add_argument(
        "--keep-copies", action="store_true", help="train on copies of withheld images, as the authors did"
    )
    parser.add_argument(
        "--base", default="none", help="the base set to search and to export (default: search them all)"
    )
    parser.add_argument("--export-tsv", type=Path, metavar="FILE", help="also write what open_clip's trainer reads")
    return parser.parse_args()


def asked_for(args: argparse.Namespace, data: Domains, runs: list[Json]) -> list[Mixture]:
    if args.table:
        return list(read_mixtures(args, data))
    if args.domains or args.test_domain or args.export_tsv:
        return [common.parse_mixture(args, data)]
    stored = {config["mixture"]["name"]: config["mixture"] for config in runs if config.get("fold", 0) == data.fold}
    return [Mixture(**fields) for fields in stored.values()]


def main() -> None:
    args = parse_args()
    if args.export_tsv and (args.table or len(args.fold) > 1):
        raise UserError("--export-tsv takes one mixture and one --fold")
    folds = [Domains(args.work, args.data_root, fold) for fold in args.fold]
    present = sorted(args.work.glob(f"manifests/{manifests.BASE_PREFIX}*/manifest.json"))
    bases = manifests.open_bases(args) or [Manifest(args.work, path.parent.name, args.data_root) for path in present]
    runs = [files.read_json(path) for path in args.work.glob("runs/*/config.json")]
    runs = [config for config in runs if config["data"]["domains"] == folds[0].info["digest"] and config["mixture"]]

    # Every fault comes before any write.
    splits, sketches = [], None
    for data in folds:
        for mixture in asked_for(args, data, runs):
            if mixture.budget == "fit" and all(config["mixture"].get("budget") != "fit" for config in runs):
                raise UserError("--budget fit only continues a study that has such runs. Use --budget natural")
            if mixture.imagenet_sketch and not sketches:
                sketches = Manifest(args.work, "imagenet-sketch", args.data_root)
            splits.append(make_split(mixture, data, sketches, runs, args.keep_copies))

    with files.lock(args.work / "splits" / ".lock", wait=True):
        if args.export_tsv:
            mixture, data, rows, drop = splits[0]
            base_rows = {base: training_rows(base, data, drop) for base in bases if args.base != "none"}
            export_tsv(args.export_tsv, base_rows | rows, mixture.captions)
        for data in folds:
            for manifest in filter(None, [data, sketches, *bases]):
                write_copies(manifest, data, not args.keep_copies)
        for split in splits:
            write_split(split, args.keep_copies)


if __name__ == "__main__":
    common.run(main)

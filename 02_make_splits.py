"""Stage 02: choose the rows of each training mixture, leaving out copies of test images.

A mixture is the part of the training data that comes from the multi-domain dataset. A cell is one class in one domain.
A mixture with a test domain withholds that domain's held-out cells, and is cut to a fixed size, its budget.

Reads WORK/manifests, but no image. Writes to WORK/splits:
    MIXTURE.json    the row numbers of the mixture. The base set is added later, by stage 03
    *.audit.json    the audits: lists of the copies in each manifest, and of the copies that a mixture still has

A mixture that already has runs keeps their rows. docs/mixtures.md explains the rules.

    python 02_make_splits.py --domains all --test-domain sketch
    python 02_make_splits.py --domains all --base cc3m --export-tsv for_open_clip.tsv
    python 02_make_splits.py --table mixtures.tsv --fold 0 1 2
    python 02_make_splits.py     # no mixture: only search the base sets and the runs' mixtures for copies
"""

import argparse
import collections
import copy
import csv
import dataclasses
import functools
import io
import random
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

import common
from clipstudy import cli, files, manifests, splits, tables, upgrade
from clipstudy.cli import WHOLE, UserError, listing
from clipstudy.files import Json
from clipstudy.manifests import Manifest
from common import Domains, Mixture

BUDGETS = ("paper", "natural")
SKETCH_SEED = 42
TABLE_COLUMNS = ("domains", *(option.name for option in common.MIXTURE_OPTIONS))

Rows = dict[Manifest, np.ndarray]  # row numbers, by manifest

# Many mixtures use each manifest, and it is searched for copies only once for each fold.
copies_in = functools.cache(splits.copies_in)

# ---- The rows that may be trained on --------------------------------------------------------------------------------


class Drop(NamedTuple):
    """The kinds of copies that a mixture leaves out."""

    withheld: bool  # copies of a held-out class's image, in another cell or in a base set
    same_cell: bool  # copies of a test image in the same cell


KEEP_COPIES = Drop(withheld=False, same_cell=False)


def training_rows(manifest: Manifest, data: Domains, drop: Drop) -> np.ndarray:
    """List a manifest's training rows, without the copies that are dropped."""
    copies = []
    if drop.withheld:
        copies += copies_in(manifest, data)["rows"]
    if drop.same_cell:
        copies += copies_in(manifest, data)["same_cell"]["rows"]
    rows = np.flatnonzero(manifest.index["train"])
    return rows[~np.isin(rows, copies)]


def check_natural_domain(data: Domains, drop: Drop) -> None:
    """Check that the natural domain has training images, and that dropping copies leaves most of each class."""
    rows = data.rows(data.natural, train=True)
    if not len(rows):
        raise UserError(
            f"the natural domain, {data.natural}, has no training images, because the dataset's lists or folders put "
            "all its images in the test split. This happens when names such as train and validation stand for "
            "domains. Give 01_build_captions.py lists or a --table with training and test images for each domain"
        )
    if not drop.withheld:
        return

    audit = copies_in(data, data)
    copied_from = collections.defaultdict(list)  # label -> the domain that each of its natural images is a copy of
    for row, originals in zip(audit["rows"], audit["originals"], strict=True):
        if data.domains[data.domain[row]] == data.natural:
            copied_from[data.label[row]].append(data.domains[data.domain[originals[0]]])

    problems = []
    for label, domains in sorted(copied_from.items()):
        size = np.sum(data.label[rows] == label)
        if len(domains) > size / 2:
            others = " or ".join(sorted(set(domains)))
            problems.append(f"{data.classes[label]}: {len(domains):,} of {size:,} have a copy in {others}")
    if problems:
        raise UserError(
            f"the natural domain, {data.natural}, would lose most training images of these classes, because they are "
            "the same pictures as held-out images of another domain. Every setup must train on these classes in the "
            f"natural domain. Remove the other domain, or make it from other pictures:{listing(problems)}"
        )


class Cells(NamedTuple):
    """The dataset's cells, in the order in which a cut takes rows from them: larger domains first, then by label."""

    domain: np.ndarray  # [cells]: places in data.domains
    label: np.ndarray  # [cells]
    size: np.ndarray  # [cells]
    rows: list[np.ndarray]  # each cell's training rows, in the order of the dataset's lists


@functools.cache
def training_cells(data: Domains, drop: Drop) -> Cells:
    """Group the training rows by cell, without the copies that are dropped."""
    check_natural_domain(data, drop)
    rows = training_rows(data, data, drop)
    domain_sizes = np.bincount(data.domain[data.train], minlength=len(data.domains))
    largest_first = np.argsort(-domain_sizes, kind="stable")

    cell_rows = []
    for domain in largest_first:
        domain_rows = rows[data.domain[rows] == domain]
        for label in range(len(data.classes)):
            cell_rows.append(domain_rows[data.label[domain_rows] == label])
    return Cells(
        domain=np.repeat(largest_first, len(data.classes)),
        label=np.tile(np.arange(len(data.classes)), len(data.domains)),
        size=np.array([len(cell) for cell in cell_rows]),
        rows=cell_rows,
    )


# ---- Cutting a mixture to size. The arrays here have one entry for each cell ----------------------------------------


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


@functools.cache
def frozen_natural_size(data: Domains) -> int | None:
    """Find the natural budget that this fold's frozen mixtures were cut to. Return None if it has none."""
    for split in splits.current_splits(data.work).values():
        mixture = split["mixture"]
        if split.get("frozen") and split["fold"] == data.fold:
            is_natural_only = mixture["domains"] == [data.natural] and mixture["test_domain"] is None
            if mixture["budget"] == "natural" or is_natural_only:
                return sum(len(rows) for rows in split["rows"].values())
    return None


def budget_of(mixture: Mixture, data: Domains, cells: Cells) -> int:
    """Compute the size to cut to. All of a test domain's mixtures have one size, so they differ only in content."""
    natural_size = cells.size[cells.domain == data.domains.index(data.natural)].sum()
    if mixture.budget == "natural":
        # A new mixture in a stored study must be as large as the stored ones that it is compared with.
        return int(frozen_natural_size(data) or natural_size)

    # The paper's budget is the size of CG low: the natural domain, and the test domain's seen classes.
    in_test_domain = cells.domain == data.domains.index(str(mixture.test_domain))
    is_seen = ~data.held_out[cells.label]
    return int(natural_size + cells.size[in_test_domain & is_seen].sum())


def check_budget(mixture: Mixture, available: int, budget: int) -> None:
    """Refuse a budget that is zero, or larger than the number of available rows."""
    if not budget:
        raise UserError(
            f"{mixture.name} would be empty, because all of the natural domain's training images are copies"
        )
    if available < budget:
        if mixture.budget == "paper":
            remedy = "--budget natural (BUDGET=natural with Make) cuts every mixture to the natural domain's size"
        else:
            remedy = "Add a domain, or give fewer cells a weight of 0"
        raise UserError(
            f"{mixture.name}: its domains hold {available:,} training rows, but the budget is {budget:,}. {remedy}"
        )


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


def cut(sizes: np.ndarray, weights: np.ndarray, total: int) -> np.ndarray:
    """Decide how many rows each cell keeps, so that they add up to `total`."""
    kept = np.ceil(shares_to_keep(sizes, weights, total) * sizes).astype(int)
    # Rounding up kept too many, so the cells give up one row each, in turn.
    while kept.sum() > total:
        excess = kept.sum() - total
        kept[np.flatnonzero(kept)[:excess]] -= 1
    return np.asarray(kept)


def refill_emptied_cells(kept: np.ndarray, sizes: np.ndarray, mixture: Mixture, data: Domains) -> None:
    """Move one row from the largest cell to each cell that the cut emptied. This changes `kept`."""
    if kept.sum() < np.count_nonzero(sizes):
        raise UserError(
            f"{mixture.name} has {np.count_nonzero(sizes):,} cells, but the size of {data.natural} leaves only "
            f"{kept.sum():,} rows for them. Add images to {data.natural}, or use fewer classes or domains"
        )
    for cell in np.flatnonzero((sizes > 0) & (kept == 0)):
        kept[kept.argmax()] -= 1
        kept[cell] = 1


def cell_sizes(mixture: Mixture, data: Domains, cells: Cells) -> np.ndarray:
    """Decide how many of its first rows each cell gives to the mixture."""
    weights = cell_weights(mixture, data)[cells.domain, cells.label]
    is_chosen = np.isin(data.domains, mixture.domains)[cells.domain]
    pool = cells.size * (is_chosen & (weights > 0))
    if mixture.test_domain is None:
        return np.asarray(pool)

    is_withheld = (cells.domain == data.domains.index(mixture.test_domain)) & data.held_out[cells.label]
    if mixture.allow == 0:
        pool[is_withheld] = 0
    budget = budget_of(mixture, data, cells)
    check_budget(mixture, pool.sum(), budget)
    if pool.sum() == budget and len(set(weights[pool > 0])) > 1:
        raise UserError(
            f"{mixture.name}: its weights would change nothing, because it already has exactly {budget:,} rows and is "
            "not cut. Use a setup with more domains, or BUDGET=natural"
        )

    # If --allow is between 0 and 1, the withheld cells get their rows first. With --allow 1, no cell is special.
    partly_allowed = pool * is_withheld * (mixture.allow < 1)
    allowed = np.ceil(mixture.allow * shares_to_keep(pool, weights, budget) * partly_allowed).astype(int)
    if allowed.sum() > budget:
        raise UserError(f"{mixture.name}: its held-out cells alone need more than the budget of {budget:,} rows")

    # The other cells share what is left.
    others = pool - partly_allowed
    check_budget(mixture, others.sum() + allowed.sum(), budget)
    kept = cut(others, weights, budget - allowed.sum())
    if mixture.budget == "natural":
        refill_emptied_cells(kept, others, mixture, data)
    return np.asarray(kept + allowed)


# ---- A mixture's rows -----------------------------------------------------------------------------------------------


def make_room(rows: np.ndarray, count: int, mixture: Mixture, data: Domains) -> np.ndarray:
    """Remove `count` of the rows, so that ImageNet-Sketch can take their place."""
    wanted = len(rows) - count
    droppable = rows
    if mixture.keep_classes is not None:
        seen = np.flatnonzero(~data.held_out).tolist()
        if mixture.keep_classes > len(seen):
            raise UserError(f"--keep-classes {mixture.keep_classes}: there are only {len(seen)} seen classes")
        # The order is the same for every --keep-classes, so a smaller set of classes lies within a larger one.
        random.Random(SKETCH_SEED).shuffle(seen)
        in_other_domain = data.domain[rows] != data.domains.index(str(mixture.test_domain))
        in_kept_class = np.isin(data.label[rows], seen[: mixture.keep_classes])
        droppable = rows[in_other_domain]
        rows = rows[in_other_domain | in_kept_class]

    excess = len(rows) - wanted
    if not 0 <= excess <= len(droppable):
        raise UserError(
            f"{mixture.name} cannot keep its {wanted + count:,} rows with ImageNet-Sketch's {count:,}: "
            f"{len(rows):,} others remain, and {len(droppable):,} of them may be dropped"
        )
    return np.setdiff1d(rows, random.Random(SKETCH_SEED).sample(droppable.tolist(), excess))


def choose_rows(mixture: Mixture, data: Domains, sketches: Manifest | None, drop: Drop) -> Rows:
    """Choose a mixture's rows. `sketches` is ImageNet-Sketch, if the mixture uses it."""
    if mixture.budget not in BUDGETS:
        raise UserError(f"{mixture.name}: there is no budget {mixture.budget!r}. Choose {' or '.join(BUDGETS)}")
    cells = training_cells(data, drop)
    sizes = cell_sizes(mixture, data, cells)
    rows = np.sort(np.concatenate([cell[:size] for cell, size in zip(cells.rows, sizes, strict=True)]))

    for option in common.MIXTURE_OPTIONS:
        value = getattr(mixture, option.name)
        if option.metadata["choose"] and value != option.default:
            rows = option.metadata["choose"](rows, value, data)

    if sketches is None:
        return {data: rows}
    added = training_rows(sketches, data, drop)
    return {data: make_room(rows, len(added), mixture, data), sketches: added}


class Split(NamedTuple):
    """A mixture together with its rows, as it is stored in WORK/splits."""

    mixture: Mixture
    data: Domains  # with the held-out classes of the split's fold
    rows: Rows
    # What happened to the copies: "dropped", or "kept" if the user asked for that. It is None if existing runs
    # decided the rows, which may then include copies.
    copies: str | None
    frozen: bool = False  # an earlier version chose the rows, and they stay because runs were trained on them


def make_split(mixture: Mixture, data: Domains, sketches: Manifest | None, runs: list[Json], keep: bool) -> Split:
    """Choose a mixture's rows. If it already has runs, these must be the rows that they trained on.

    `runs` are the configs of the folder's runs, and `keep` is --keep-copies.
    """
    fixed_copies = "kept" if keep else None
    stored = files.read_json_if_exists(splits.split_path(data.work, mixture.name))
    sources = [data] if sketches is None else [data, sketches]
    if stored.get("frozen") and stored["manifests"] == {source.name: source.info["digest"] for source in sources}:
        rows = {source: np.array(stored["rows"][source.name], int) for source in sources}
        return Split(mixture, data, rows, fixed_copies, frozen=True)

    # Copies are dropped, unless existing runs were trained with --keep-copies.
    trained_on = {config["data"]["mixture"] for config in runs if config["mixture"]["name"] == mixture.name}
    usual_drop = Drop(withheld=mixture.withholds(data.domains), same_cell=True)
    for drop in [KEEP_COPIES] if keep else [usual_drop, KEEP_COPIES]:
        rows = choose_rows(mixture, data, sketches, drop)
        if trained_on <= {files.digest(rows[data].tolist())}:
            return Split(mixture, data, rows, fixed_copies if drop == KEEP_COPIES else "dropped")
    raise UserError(
        f"{mixture.name} has runs that were trained on other rows than it would have now. Restore the code or the "
        "flags that chose those rows, or use another --work (WORK= with Make)"
    )


# ---- Writing --------------------------------------------------------------------------------------------------------


def export_tsv(path: Path, split: Split, bases: list[Manifest]) -> None:
    """Write the base set and the mixture as the table of paths and captions that open_clip's trainer reads."""
    drop = Drop(withheld=split.mixture.withholds(split.data.domains) and split.copies != "kept", same_cell=False)
    sources = {base: training_rows(base, split.data, drop) for base in bases} | split.rows
    for manifest in sources:
        if "member" in manifest[0]:
            raise UserError(f"{manifest.name} is stored in tars, which a TSV cannot point into: export without --base")

    with files.atomic(path) as file:
        text = io.TextIOWrapper(file, "utf-8", "surrogateescape", newline="")
        writer = csv.writer(text, delimiter="\t")
        writer.writerow(["filepath", "title"])
        for manifest, rows in sources.items():
            if manifest.info["checked"] or manifest.data_root:
                root = manifest.root
            else:  # stage 01 had --skip-images, so the images need not be on this machine
                root = (manifest.work / manifest.info["root"]).absolute()
            for row in rows:
                sample = manifest[row]
                writer.writerow([root / sample["path"], manifests.caption(sample, split.mixture.captions)])
        text.detach()


def note_copies(manifest: Manifest, rows: list[int], copied: str, audit_file: Path, keep: bool) -> None:
    """Say how many copies each domain has, if there are any. `copied` says what they are copies of."""
    if not rows:
        return
    counts = collections.Counter(manifest[row].get("domain", manifest.name) for row in rows)
    where = ", ".join(f"{count:,} in {place}" for place, count in counts.items())
    action = "--keep-copies keeps" if keep else "new mixtures and runs leave out"
    cli.note(f"{action} {cli.counted(len(rows), 'copy', 'copies')} of {copied} ({where}). See {audit_file}")


def warn_about_shrunken_cells(data: Domains, copies: list[int]) -> None:
    """Name the cells that lose most of their training images as copies, as the frames of one video would."""
    lost = np.zeros((len(data.domains), len(data.classes)), int)
    np.add.at(lost, (data.domain[copies], data.label[copies]), 1)
    sizes = data.counts[:, :, 1]
    cells = []
    for domain, label in np.argwhere(lost > sizes / 2):
        cells.append(
            f"{data.classes[label]} in {data.domains[domain]} ({lost[domain, label]} of {sizes[domain, label]})"
        )
    if cells:
        cli.warn(f"these cells lose most of their training images, as copies of their test images: {cli.listed(cells)}")


def write_copies(manifest: Manifest, data: Domains, keep: bool) -> None:
    """Write a manifest's audit for one fold, and say how many copies of that fold's held-out images it found."""
    audit = copies_in(manifest, data)
    path = splits.audit_path(data.work, manifest.name, data.fold)
    files.write_json(path, audit)
    if not audit["checked"]:
        cli.warn(f"{manifest.name} cannot be searched for copies (--skip-images), so its runs get no verdict")
    note_copies(manifest, audit["rows"], "held-out images", path, keep)


def note_same_cell_copies(data: Domains, keep: bool) -> None:
    """Report the copies within cells. They are the same in every fold, so these messages name no fold."""
    rows = copies_in(data, data)["same_cell"]["rows"]
    any_fold = splits.audit_path(data.work, f"{data.name}*")
    note_copies(data, rows, "test images in the same cell", any_fold, keep)
    if not keep:
        warn_about_shrunken_cells(data, rows)


def write_split(split: Split) -> None:
    """Write a mixture's rows and its audit, and say how many rows each domain gives."""
    data = split.data
    content: Json = {
        "mixture": dataclasses.asdict(split.mixture),
        "fold": data.fold,
        "frozen": split.frozen,
        "manifests": {manifest.name: manifest.info["digest"] for manifest in split.rows},
        "rows": {manifest.name: rows.tolist() for manifest, rows in split.rows.items()},
    }
    if split.copies:
        content["copies"] = split.copies
    splits.write_split_audit(content, data, {manifest.name: copies_in(manifest, data) for manifest in split.rows})
    splits.save_split(data.work, content)

    total = sum(len(rows) for rows in split.rows.values())
    cli.say(f"{split.mixture.name}: {total:,} rows")
    rows = split.rows[data]
    for place, domain in enumerate(data.domains):
        labels = data.label[rows[data.domain[rows] == place]]
        is_held_out = data.held_out[labels]
        cli.say(f"  {domain}: {np.sum(~is_held_out):,} of seen classes, {np.sum(is_held_out):,} of held-out ones")


# ---- The command ----------------------------------------------------------------------------------------------------


def as_flags(row: dict[str, str]) -> list[str]:
    """Turn a row of --table into flags. An empty value or "-" gives no flag."""
    switches = [option.name for option in common.MIXTURE_OPTIONS if option.default is False]
    flags = []
    for column, text in row.items():
        value = text.strip()
        if value in ("", "-"):
            continue
        if column not in switches:
            flags.append(f"{cli.flag_of(column)}={value}")  # with "=", the value may start with a minus sign
        elif cli.yes_or_no(value):
            flags.append(cli.flag_of(column))
    return flags


def read_mixtures(args: argparse.Namespace, data: Domains) -> Iterator[Mixture]:
    """Read one mixture from each row of --table. Where a row has no value, the command line's flag applies."""
    parser = cli.new_parser(None, exit_on_error=False)
    common.add_mixture_args(parser)
    spellings: Json = {name: [name, name.replace("_", "-"), name.replace("_", " ")] for name in TABLE_COLUMNS}
    for where, row in tables.read_table(args.table, spellings, needed=1):
        try:
            row_args = parser.parse_args(as_flags(row), copy.copy(args))
            yield common.parse_mixture(row_args, data)
        except (UserError, argparse.ArgumentError, argparse.ArgumentTypeError) as error:
            raise UserError(f"{where}: {error}") from None


def requested_mixtures(args: argparse.Namespace, data: Domains, runs: list[Json]) -> list[Mixture]:
    """List the mixtures of --table, or the one that the flags name, or else those of this fold's runs."""
    if args.table:
        return list(read_mixtures(args, data))
    if args.domains or args.test_domain or args.export_tsv:
        return [common.parse_mixture(args, data)]
    by_name = {config["mixture"]["name"]: config["mixture"] for config in runs if config["fold"] == data.fold}
    return [Mixture(**fields) for fields in by_name.values()]


def bases_to_search(args: argparse.Namespace) -> list[Manifest]:
    """Open the base set that --base names, or else every base set in the work folder."""
    paths = sorted(args.work.glob(f"manifests/{manifests.BASE_PREFIX}*/manifest.json"))
    return manifests.open_bases(args) or [Manifest(args.work, path.parent.name, args.data_root) for path in paths]


def parse_args() -> argparse.Namespace:
    parser = cli.new_parser(__doc__)
    cli.add_work_args(parser)
    common.add_mixture_args(parser)
    parser.add_argument(
        "--fold", type=WHOLE, nargs="+", default=[0], help="make the mixtures for each of these folds (default: 0)"
    )
    parser.add_argument(
        "--table", type=Path, help=f"a CSV or TSV with one mixture in each row. Columns: {', '.join(TABLE_COLUMNS)}"
    )
    parser.add_argument("--keep-copies", action="store_true", help="train on copies of test images, as the authors did")
    parser.add_argument(
        "--base",
        default="none",
        help="the base set to search for copies and to export (default: search all, export none)",
    )
    parser.add_argument(
        "--export-tsv", type=Path, metavar="FILE", help="also write the table that open_clip's own trainer reads"
    )
    return parser.parse_args()


def main() -> None:
    args = parse_args()
    if args.export_tsv and (args.table or len(args.fold) > 1):
        raise UserError("--export-tsv takes one mixture and one --fold")
    upgrade.upgrade(args.work)
    folds = [Domains(args.work, args.data_root, fold) for fold in args.fold]
    bases = bases_to_search(args)
    runs = [config for config in splits.begun_runs(args.work) if config["data"]["domains"] == folds[0].info["digest"]]

    # Choose all the rows first, so that an error leaves the folder unchanged.
    new_splits = []
    sketches = None
    for data in folds:
        for mixture in requested_mixtures(args, data, runs):
            if mixture.imagenet_sketch and sketches is None:
                sketches = Manifest(args.work, "imagenet-sketch", args.data_root)
            added = sketches if mixture.imagenet_sketch else None
            new_splits.append(make_split(mixture, data, added, runs, args.keep_copies))

    with files.lock(splits.lock_path(args.work), wait=True):
        if args.export_tsv:
            export_tsv(args.export_tsv, new_splits[0], bases if args.base != "none" else [])
        for data in folds:
            for manifest in [data, sketches, *bases]:
                if manifest is not None:
                    write_copies(manifest, data, args.keep_copies)
        note_same_cell_copies(folds[0], args.keep_copies)
        for split in new_splits:
            write_split(split)


if __name__ == "__main__":
    common.run(main)

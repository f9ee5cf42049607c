"""Choose the rows of each training mixture, and audit them for copies of held-out test images.

    python 02_make_splits.py --domains all --test-domain sketch --base cc3m
    python 02_make_splits.py --domains all --base cc3m --export-tsv for_open_clip.tsv
    python 02_make_splits.py --table mixtures.tsv --fold 0 1 2

Reads WORK/manifests. Writes WORK/splits/NAME.json, which lists row numbers and never the base set, and
NAME.audit.json. The audit only reports: it never changes a mixture.
"""

import argparse
import csv
import dataclasses
import functools
import io
import math
import random
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

import common
from common import Domains, Json, Manifest, Mixture, UserError

SKETCH_SEED = 42
NEAR_COPY = 0.97  # cosine between perceptual fingerprints; docs/protocol.md has the measured error rates
TABLE_COLUMNS = ("domains", *(field.name for field in common.MIXTURE_OPTIONS))

Cell = tuple[str, int]  # domain, label


class TooSmall(UserError):
    """A mixture's domains cannot fill its budget."""


# ---- Mixtures ----------------------------------------------------------------------------------------------------


@functools.cache
def training_cells(data: Domains) -> dict[Cell, np.ndarray]:
    """Each cell's rows in list order. Cells are in the order they are trimmed: large domains first, then by label."""
    rows = {domain: data.rows(domain, train=True) for domain in data.domains}
    return {
        (domain, label): rows[domain][data.label[rows[domain]] == label]
        for domain in sorted(rows, key=lambda domain: -len(rows[domain]))
        for label in range(len(data.classes))
    }


def cell_sizes(mixture: Mixture, data: Domains) -> dict[Cell, int]:
    """How many of its first rows each cell keeps."""
    sizes = {cell: len(rows) for cell, rows in training_cells(data).items()}
    pool = {cell: n for cell, n in sizes.items() if cell[0] in mixture.domains}
    if mixture.test_domain is None:
        return pool

    # The budget is CG low's size, whatever the mixture, so that setups differ in content alone.
    held_out = {(mixture.test_domain, int(label)) for label in np.flatnonzero(data.held_out)}
    budgets = data.budgets(mixture.test_domain)
    budget = min(budgets) if mixture.budget == "fit" else budgets.paper
    if mixture.allow == 0:
        pool = {cell: n for cell, n in pool.items() if cell not in held_out}
    total = sum(pool.values())
    if total < budget:
        remedy = "--budget fit (BUDGET=fit with Make) shrinks that test domain's mixtures until leave-out can be made"
        raise TooSmall(
            f"{mixture.name}: its domains hold {total:,} training rows, {budget - total:,} fewer than the budget of "
            f"{budget:,}. " + (remedy if total == budgets.leave_out else "Add domains, or drop --test-domain")
        )

    share, protected = budget / total, {}
    if 0 < mixture.allow < 1:
        protected = {cell: math.ceil(mixture.allow * share * pool[cell]) for cell in held_out}
        share = (budget - sum(protected.values())) / (total - sum(pool[cell] for cell in held_out))
    kept = {cell: min(n, math.ceil(share * n)) for cell, n in pool.items() if cell not in protected}
    excess = sum(kept.values()) + sum(protected.values()) - budget
    while excess > 0:  # rounding up left too many, so the cells give up a row in turn
        for cell in kept:
            if excess > 0 and kept[cell] > 0:
                kept[cell] -= 1
                excess -= 1
    return kept | protected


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


def choose_rows(mixture: Mixture, data: Domains, manifests: dict[str, Manifest]) -> dict[str, np.ndarray]:
    """Manifest name -> row numbers."""
    cells = training_cells(data)
    rows = np.sort(np.concatenate([cells[cell][:n] for cell, n in cell_sizes(mixture, data).items()]))
    if not mixture.imagenet_sketch:
        return {"domains": rows}
    count = len(manifests["imagenet-sketch"])
    return {"domains": make_room(rows, count, mixture, data), "imagenet-sketch": np.arange(count)}


def summary(name: str, rows: dict[str, np.ndarray], data: Domains) -> str:
    domain, held_out = data.domain[rows["domains"]], data.held_out[data.label[rows["domains"]]]
    counts = {d: [np.sum((domain == i) & (held_out == h)) for h in (False, True)] for i, d in enumerate(data.domains)}
    counts |= {source: [len(chosen), 0] for source, chosen in rows.items() if source != "domains"}
    counts["total"] = np.sum(list(counts.values()), axis=0)
    width = max(map(len, counts))
    lines = [f"  {d:<{width}} {seen:>9,} {held:>9,} {seen + held:>9,}" for d, (seen, held) in counts.items()]
    return "\n".join([name, f"  {'':<{width}} {'seen':>9} {'held-out':>9} {'total':>9}", *lines])


# ---- Audit -------------------------------------------------------------------------------------------------------


def fingerprints(manifest: Manifest) -> np.ndarray:
    return np.memmap(manifest.folder / "fingerprints.bin", common.FINGERPRINT, "r")


def directions(prints: np.ndarray) -> np.ndarray:
    """Unit vectors. A blank image has none, and matches only exactly."""
    looks = prints["look"].astype(np.float32)
    return np.asarray(looks / np.linalg.norm(looks, axis=1, keepdims=True).clip(1))


def closest(prints: np.ndarray, others: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each fingerprint, which of `others` it is most like, and their similarity. The same pixels count as 2.

    Equal fingerprints among `others` are compared once, so a flood of placeholders costs no more than one.
    """
    hashes, first_of_hash = np.unique(others["exact"], return_index=True)
    distinct = first_of_hash[np.unique(others["look"][first_of_hash], axis=0, return_index=True)[1]]
    targets, best, similarity = directions(others[distinct]), [], []
    for chunk in common.chunks(prints, 4096):
        cosines = directions(chunk) @ targets.T
        place = np.searchsorted(hashes, chunk["exact"]).clip(max=len(hashes) - 1)
        exact = hashes[place] == chunk["exact"]
        best.append(np.where(exact, first_of_hash[place], distinct[cosines.argmax(1)]))
        similarity.append(np.where(exact, 2, cosines.max(1)))
    return np.concatenate(best), np.concatenate(similarity)


def held_out_tests(data: Domains, domain: str | None = None) -> np.ndarray:
    chosen = ~data.train & data.held_out[data.label]
    return np.flatnonzero(chosen if domain is None else chosen & (data.domain == data.domains.index(domain)))


@functools.cache
def suspects(manifest: Manifest, data: Domains) -> np.ndarray:
    """The training rows that copy some held-out test image. One pass finds them for every mixture."""
    test, found = fingerprints(data)[held_out_tests(data)], [np.zeros(0, int)]
    batches = common.chunks(np.flatnonzero(manifest.index["train"]), 65_536) if len(test) else []
    for rows in common.progress(batches, f"audit {manifest.name}"):
        found.append(rows[closest(fingerprints(manifest)[rows], test)[1] >= NEAR_COPY])
    return np.concatenate(found)


def pairs(manifest: Manifest, train_rows: np.ndarray, data: Domains, test_rows: np.ndarray) -> list[Json]:
    """Each image that has a copy on the other side, with its closest one. All pairs could be quadratically many."""
    if not (len(train_rows) and len(test_rows)):
        return []
    train, test = fingerprints(manifest)[train_rows], fingerprints(data)[test_rows]
    found: dict[tuple[int, int], float] = {}
    best, similarity = closest(train, test)
    for i in np.flatnonzero(similarity >= NEAR_COPY):
        found[int(train_rows[i]), int(test_rows[best[i]])] = float(similarity[i])
    best, similarity = closest(test, train)
    for j in np.flatnonzero(similarity >= NEAR_COPY):
        found[int(train_rows[best[j]]), int(test_rows[j])] = float(similarity[j])

    matches = []
    for (train_row, test_row), value in sorted(found.items()):
        match = {
            "manifest": manifest.name,
            "train_row": train_row,
            "train": common.describe(Path(), manifest[train_row]),
            "test_row": test_row,
            "test": data[test_row]["path"],
            "domain": data.domains[data.domain[test_row]],
            "exact": value == 2,
            "similarity": round(min(value, 1.0), 3),
        }
        matches.append(match)
    return matches


def copies(
    manifest: Manifest, data: Domains, rows: np.ndarray | None = None, domain: str | None = None
) -> list[Json] | None:
    """Between these training rows, or all, and a domain's held-out test images, or all. None: no image was read."""
    if not (manifest.info["checked"] and data.info["checked"]):
        return None
    train_rows = suspects(manifest, data) if rows is None else np.intersect1d(suspects(manifest, data), rows)
    return pairs(manifest, train_rows, data, held_out_tests(data, domain))


def write_audit(
    name: str,
    sources: dict[Manifest, np.ndarray | None],
    test_domain: str | None,
    data: Domains,
    taught: Sequence[str] = (),
) -> None:
    """`sources` gives the rows that are trained on; None stands for all.

    A copy is no leak in the `taught` domains, whose held-out classes the mixture holds anyway.
    """
    found = [copies(manifest, data, rows, test_domain) for manifest, rows in sources.items()]
    matches, checked = [match for own in found for match in own or []], None not in found
    path = data.work / "splits" / f"{name}.audit.json"
    digests = {manifest.name: manifest.info["digest"] for manifest in (data, *sources)}
    common.write_json(path, {"checked": checked, "manifests": digests, "matches": matches})
    leaked = {match["test_row"] for match in matches if match["domain"] not in taught}
    if leaked:
        common.warn(f"{name}: {len(leaked)} held-out test images have a copy or near copy in training; see {path}")
    else:
        common.say(f"{name}: " + ("no copies of withheld test images" if checked else "no audit (--skip-images)"))


# ---- Tables in and out -------------------------------------------------------------------------------------------


def as_flags(row: dict[str, str]) -> list[str]:
    """An empty cell or "-" leaves the default. An option that takes no value is yes or no."""
    switches = [field.name for field in common.MIXTURE_OPTIONS if field.default is False]
    flags = []
    for column, value in row.items():
        if value in ("", "-"):
            continue
        if column not in switches:
            flags.append(f"{common.flag_of(column)}={value}")
        elif value.lower() == "yes":
            flags.append(common.flag_of(column))
        elif value.lower() != "no":
            raise UserError(f"{column} is yes or no, not {value.lower()!r}")
    return flags


def read_mixtures(path: Path, data: Domains) -> Iterator[Mixture]:
    """One mixture a row, in TABLE_COLUMNS."""
    try:
        lines = path.read_text("utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8; save it as UTF-8") from None
    parser = common.new_parser(None, exit_on_error=False)
    common.add_mixture_args(parser)
    reader = csv.reader(lines, delimiter="\t" if any("\t" in line for line in lines) else ",")
    rows = (row for row in reader if "".join(row).strip())
    header = [name.strip().lower().replace("-", "_").replace(" ", "_") for name in next(rows, [])]
    if "domains" not in header:
        raise UserError(f"{path}, line {reader.line_num}: expected a header with some of {', '.join(TABLE_COLUMNS)}")
    if others := [name for name in header if name and name not in TABLE_COLUMNS]:
        common.warn(f"{path}: ignoring the columns {', '.join(others)}")
    for row in rows:
        values = {k: v.strip() for k, v in zip(header, row, strict=False) if k in TABLE_COLUMNS}
        try:
            if any(row[len(header) :]):
                raise UserError("more fields than the header; quote a list of domains")
            yield common.parse_mixture(parser.parse_args(as_flags(values)), data)
        except (UserError, argparse.ArgumentError) as error:
            raise UserError(f"{path}, line {reader.line_num}: {error}") from None


def export_tsv(path: Path, sources: dict[Manifest, np.ndarray], captions: str) -> None:
    for manifest in sources:
        if "member" in manifest[0]:
            raise UserError(f"{manifest.name} lies in tars, which a TSV cannot name: export without --base")
    roots = {
        manifest: manifest.root if manifest.data_root or manifest.info["checked"] else None for manifest in sources
    }
    with common.atomic(path) as file:
        text = io.TextIOWrapper(file, "utf-8", "surrogateescape", newline="")
        writer = csv.writer(text, delimiter="\t")
        writer.writerow(["filepath", "title"])
        for manifest, rows in sources.items():
            root = roots[manifest] or (manifest.work / manifest.info["root"]).absolute()
            for sample in map(manifest.__getitem__, rows):
                writer.writerow([root / sample["path"], common.caption(sample, captions)])
        text.detach()


def parse_args() -> argparse.Namespace:
    parser = common.new_parser(__doc__)
    common.add_work_args(parser)
    common.add_mixture_args(parser)
    parser.add_argument("--fold", type=common.number(int, 0), nargs="+", default=[0], help="for each of these folds")
    parser.add_argument("--table", type=Path, help=f"many mixtures, one a row, in columns {', '.join(TABLE_COLUMNS)}")
    parser.add_argument("--base", default="none", help="a base set to audit, and to include in the export")
    parser.add_argument("--skip-impossible", action="store_true", help="note a mixture that is too small, and go on")
    parser.add_argument("--budgets", action="store_true", help="only write each test domain's sizes, to budgets.json")
    parser.add_argument("--export-tsv", type=Path, metavar="FILE", help="also write what open_clip's trainer reads")
    return parser.parse_args()


def asked_for(args: argparse.Namespace, data: Domains) -> list[Mixture]:
    by_flags = args.domains or args.test_domain or args.export_tsv
    if args.table and by_flags:
        raise UserError("--table stands in for the mixture flags, and cannot be exported: give one or the other")
    if args.table:
        return list(read_mixtures(args.table, data))
    if args.base != "none" and not by_flags:
        return []  # only the base set's audit
    return [common.parse_mixture(args, data)]


def write_mixture(mixture: Mixture, sources: dict[Manifest, np.ndarray], data: Domains) -> None:
    rows = {manifest.name: numbers for manifest, numbers in sources.items()}
    common.say(summary(mixture.name, rows, data))
    taught = [domain for domain in mixture.domains if domain != mixture.test_domain]
    write_audit(mixture.name, dict(sources), mixture.test_domain, data, taught)
    split = {
        "mixture": dataclasses.asdict(mixture),
        "manifests": {manifest.name: manifest.info["digest"] for manifest in sources},
        "rows": {name: numbers.tolist() for name, numbers in rows.items()},
    }
    common.write_json(data.work / "splits" / f"{mixture.name}.json", split, indent=None)
    (data.work / "splits" / f"{mixture.name}.gap.json").unlink(missing_ok=True)


def write_gap(mixture: Mixture, reason: str, data: Domains) -> None:
    """Make trains no run of this mixture, and the report says why."""
    common.warn(f"no run can be made of {reason}")
    gap = {"reason": reason, "manifests": {data.name: data.info["digest"]}}
    common.write_json(data.work / "splits" / f"{mixture.name}.gap.json", gap)


def write_budgets(folds: list[Domains]) -> None:
    """A mixture's name says whether --budget fit changed it, so Make needs these before it can list the runs."""
    budgets = {}
    for data in folds:
        slugs = common.domain_slugs(data.domains)
        budgets[str(data.fold)] = {slugs[d]: data.budgets(d)._asdict() for d in data.domains if d != data.natural}
    common.write_json(data.work / "splits" / "budgets.json", {"folds": budgets})


def main() -> None:
    args = parse_args()
    if args.export_tsv and len(args.fold) > 1:
        raise UserError("--export-tsv takes one --fold")
    folds = [Domains(args.work, args.data_root, fold) for fold in args.fold]
    if args.budgets:
        write_budgets(folds)
        return
    bases = common.open_bases(args)

    # Every fault comes before any write.
    manifests: dict[str, Manifest] = {}
    chosen, impossible = [], []
    for data in folds:
        manifests["domains"] = data
        for mixture in asked_for(args, data):
            if mixture.imagenet_sketch and "imagenet-sketch" not in manifests:
                manifests["imagenet-sketch"] = Manifest(args.work, "imagenet-sketch", args.data_root)
            try:
                rows = choose_rows(mixture, data, manifests)
            except TooSmall as error:
                if not args.skip_impossible:
                    raise
                impossible.append((mixture, str(error), data))
                continue
            chosen.append((mixture, {manifests[name]: numbers for name, numbers in rows.items()}, data))

    with common.lock(args.work / "splits" / ".lock", wait=True):
        for mixture, reason, data in impossible:
            write_gap(mixture, reason, data)
        for mixture, sources, data in chosen:
            if args.export_tsv:
                export_tsv(args.export_tsv, {base: np.arange(len(base)) for base in bases} | sources, mixture.captions)
            write_mixture(mixture, sources, data)
        for data in folds:
            for base in bases:
                write_audit(common.in_fold(base.name, data.fold), {base: None}, None, data)


if __name__ == "__main__":
    common.run(main)

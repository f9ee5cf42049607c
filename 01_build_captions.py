"""Turn datasets on disk into captioned manifests, checking and fingerprinting every image on the way.

    python 01_build_captions.py domains --root /datasets/domainnet
    python 01_build_captions.py domains --root pacs --natural photo --held-out elephant,guitar
    python 01_build_captions.py domains --root office31 --layout '{domain}/images/{class}' --natural dslr --held-out mug
    python 01_build_captions.py domains --root images --table metadata.csv --natural photo --held-out dog,horse
    python 01_build_captions.py base --name cc3m --source /datasets/cc3m
    python 01_build_captions.py base --name imagenet-captions --source imagenet_captions.json --images imagenet/train
    python 01_build_captions.py imagenet-val --source /datasets/imagenet/val
    python 01_build_captions.py imagenet-sketch --source /datasets/imagenet-sketch --mapping in_to_dn_mapping.json
    python 01_build_captions.py cache domains base-cc3m

Reads the datasets and never changes them. Writes WORK/manifests/NAME/, or WORK/cache/.
"""

import argparse
import collections
import csv
import dataclasses
import filecmp
import functools
import hashlib
import io
import itertools
import json
import multiprocessing
import os
import random
import re
import shutil
import struct
import tarfile
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image
from scipy.fft import dctn
from timm.data import ImageNetInfo

import common
from common import Json, UserError, file_state, name_key

TEMPLATES = (
    "{article}{term} of a {name}",
    "a {name} {term}",
    "{article}{term} depicting a {name}",
    "a {name} depicted in {article}{term}",
    "{article}{term} showing a {name}",
    "a {name} is visible in {article}{term}",
)
GENERIC_TERMS = ("image", "picture")
DOMAIN_TERMS = {
    "clipart": ("clipart", "illustration"),
    "infograph": ("infograph", "informational chart"),
    "painting": ("painting", "art"),
    "quickdraw": ("quickdraw", "doodle"),
    "real": ("photo", "snapshot"),
    "sketch": ("sketch", "drawing"),
}
SKETCH_TEMPLATES = ["{}", "a {}", "the {}"] + [
    form.replace("A", article).replace("N", noun)
    for article, noun in (("a", "drawing"), ("a", "sketch"), ("an", "image"))
    for form in ("{} N", "N of a {}", "N of the {}", "a {} N", "A N of a {}", "A N of the {}")
]
CAPTION_SEED = 42
TRAIN_SHARE = 0.7  # of each cell of a dataset without lists
FEW_TEST_IMAGES = 5  # a held-out cell with fewer is named

LAYOUT = "{domain}/{class}"
SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
SPLITS |= dict.fromkeys(("val", "valid", "validation", "crossval"), "val")
TABLE_COLUMNS = {  # what a dataset's table may call each; the first that it has counts
    "path": ("path", "filepath", "file_path", "image_path", "filename", "file_name", "file", "image"),
    "domain": ("domain",),
    "class": ("class_name", "class", "label", "category", "y"),
    "split": ("split",),
    "caption": ("caption",),
}
# Of a sample with several images, the first of these is taken: masks and depth maps are saved without loss.
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".avif", ".webp", ".png", ".gif", ".bmp", ".tif", ".tiff", ".ppm", ".pgm")
VALIDATION = re.compile(r"(^|[^a-z])(val|valid|validation|test)([^a-z]|$)", re.IGNORECASE)
URL = re.compile(r"\s*https?://")
MAX_CAPTION_BYTES = 100_000
CHUNK = 4096  # images checked between saves of progress
DECODED_BYTES = 8e9  # the most that is kept decoded, as it takes as much disk
CACHE_SIDE = 256
INDEX = np.dtype([("start", "<i8"), ("length", "<i4"), ("label", "<i4"), ("domain", "<i2"), ("train", "?")])


@dataclasses.dataclass
class Source:
    """Rows have a `path` under `root`. One that has a `fault` names it, and cannot be kept."""

    root: Path
    rows: Iterable[Json]
    info: Json = dataclasses.field(default_factory=dict)
    notes: list[str] = dataclasses.field(default_factory=list)  # what the user should know of its names


# ---- Folders and text files --------------------------------------------------------------------------------------


def is_junk(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def subfolders(folder: Path) -> list[str]:
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder; docs/datasets.md shows the expected layout")
    return sorted(entry.name for entry in os.scandir(folder) if entry.is_dir() and not is_junk(entry.name))


def files_under(root: Path, folder: str = "") -> Iterator[str]:
    """Paths relative to `root`, in sorted order."""
    for entry in sorted(os.scandir(root / folder), key=lambda entry: entry.name):
        if not is_junk(entry.name):
            path = os.path.join(folder, entry.name)
            yield from files_under(root, path) if entry.is_dir() else [path]


def text_of(data: bytes, where: str) -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{where}: not UTF-8 ({error.reason}); save it as UTF-8") from None


def load_json(path: Path) -> Any:
    try:
        return json.loads(text_of(path.read_bytes(), str(path)))
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}") from None


def url_list(path: Path) -> UserError:
    return UserError(
        f"{path} lists URLs, not images. Download them with img2dataset (docs/datasets.md has the command), "
        "then pass its output folder as --source"
    )


def packed(path: Path) -> UserError:
    return UserError(
        f"{path} is parquet: unpack it with `00_get_data.py parquet --source PATH --out DIR`. If it holds only URLs, "
        "download them with img2dataset (docs/datasets.md has the command)"
    )


def read_header(
    line: str, where: str, path: Path, columns: dict[str, Sequence[str]], needed: int
) -> tuple[str, int, Json]:
    """A table's delimiter, its number of columns, and where each of `columns` is. It must have the first `needed`."""
    if "\r" in line.strip():
        raise UserError(f"{where}: lines end in a lone CR, as on old Macs; save it with LF or CRLF")
    for delimiter in "\t,;":
        header = [name.strip().lower() for name in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
        places = {}
        for column, spellings in columns.items():
            name = next((name for name in spellings if name in header), None)
            if header.count(name or "?") > 1:
                raise UserError(f"{where}: the header names {name} twice")
            if name:
                places[column] = header.index(name)
        if places.keys() >= set(list(columns)[:needed]):
            return delimiter, len(header), places
    if re.search(r"https?://|\burl\b", line, re.IGNORECASE):
        raise url_list(path)
    raise UserError(
        f"{where}: the header must name {' and '.join(list(columns)[:needed])}, "
        f"separated by a tab, a comma or a semicolon; found {line.strip()[:80]!r}"
    )


def read_records(
    path: Path, columns: dict[str, Sequence[str]], needed: int, images: Path
) -> Iterator[tuple[str, Json]]:
    """(where, column -> text) for each row of a table with a header. The first of `columns` names an image."""
    with open(path, "rb") as file:
        places: Json = {}
        line_number = 0
        for raw in file:
            line_number += 1
            where = f"{path}, line {line_number}"
            line = text_of(raw, where)
            if not line.strip(' \t\r\n,;"'):
                continue
            if not places:
                delimiter, width, places = read_header(line, where, path, columns, needed)
                continue
            fields, more_lines = split_row(
                line, file, delimiter, next(iter(places.values())), images, where, "domain" in places
            )
            line_number += more_lines
            if len(fields) <= max(places.values()) or any(fields[width:]):
                raise UserError(
                    f"{where}: {len(fields)} fields where the header has {width}. "
                    f"A field that holds {delimiter!r} or a line break must be in double quotes"
                )
            yield where, {column: fields[place] for column, place in places.items()}


def read_table(path: Path, columns: tuple[str, str], images: Path | None = None) -> Iterator[tuple[str, str, str]]:
    """(where, first column, second column) for each row."""
    for where, record in read_records(path, {name: [name] for name in columns}, 2, images or path.parent):
        yield where, record[columns[0]].strip(), record[columns[1]]


def split_row(
    line: str, file: IO[bytes], delimiter: str, path_column: int, images: Path, where: str, trim: bool = False
) -> tuple[list[str], int]:
    """A row's fields, and how many more lines it took.

    Quotes are CSV quoting if they close properly before the next row. Otherwise they are text. With `trim`, spaces
    may come before an opening quote.
    """
    if '"' in line:

        def lines() -> Iterator[str]:
            yield line
            for raw in file:
                following = text_of(raw, f"after {where}")
                fields = following.split(delimiter)
                name = fields[path_column].strip().strip('"') if len(fields) > max(1, path_column) else ""
                if is_image(name) or os.path.isfile(images / name) or os.path.isfile(name):
                    return
                yield following

        mark, reader = file.tell(), csv.reader(lines(), delimiter=delimiter, skipinitialspace=trim, strict=True)
        try:
            return next(reader), reader.line_num - 1
        except csv.Error:
            file.seek(mark)
    return line.rstrip("\r\n").split(delimiter), 0


# ---- The multi-domain dataset: finding its images ----------------------------------------------------------------
# Each reader gives rows of a `path`, a `domain`, a `label` as the dataset spells it, and perhaps a `split`.


def compile_layout(layout: str) -> re.Pattern[str]:
    """It matches the start of an image's path, so a class may have folders of its own."""
    parts = layout.replace("{train,test}", "{split}").strip("/").split("/")
    forms = {"{domain}": "(?P<domain>[^/]+)/", "{class}": "(?P<label>[^/]+)/", "*": "[^/]+/", "**": "(?:[^/]+/)*"}
    forms["{split}"] = f"(?P<split>(?i:{'|'.join(SPLITS)}))/"
    unknown = [part for part in parts if part not in forms and re.search(r"[{}*]", part)]
    if unknown or parts.count("{domain}") != 1 or parts.count("{class}") != 1 or parts.count("{split}") > 1:
        raise UserError(
            f"--layout {layout!r} must have {{domain}} and {{class}} once each. Its other folders are {{split}}, "
            "a name, * for any one, or ** for any number"
        )
    return re.compile("".join(forms.get(part, re.escape(part) + "/") for part in parts))


def suggest_layout(paths: Iterable[str], classes: set[str], natural: str) -> str:
    """A layout under which the folders with these keys are classes."""
    nestings = set()  # the folders above each class
    for folders in {tuple(path.split("/")[:-1]) for path in paths}:
        depths = [i for i, folder in enumerate(folders) if i and name_key(folder) in classes]
        if depths:
            nestings.add(folders[: depths[-1]])
    if len({len(nesting) for nesting in nestings}) != 1:
        return "{domain}/**/{class}"
    levels = [set(level) for level in zip(*nestings, strict=True)]
    at = next((i for i, level in enumerate(levels) if name_key(natural) in map(name_key, level)), 0)
    parts = []
    for i, level in enumerate(levels):
        if i == at:
            parts.append("{domain}")
        elif len(level) == 1:
            parts.append(level.pop())
        else:
            parts.append("{split}" if {name.lower() for name in level} <= SPLITS.keys() else "*")
    return "/".join([*parts, "{class}"])


def on_disk(root: Path, path: str) -> str:
    """A list or a table may come from another system than the files: Windows has its slash, and macOS its accents."""
    if path.isascii() and "\\" not in path:
        return path
    forward = path.replace("\\", "/")
    spellings = (path, forward, *(unicodedata.normalize(form, forward) for form in ("NFC", "NFD")))
    return next((spelling for spelling in spellings if os.path.exists(root / spelling)), path)


def rows_from_lists(root: Path, domains: list[str], layout: str = LAYOUT) -> tuple[list[Json], list[str]]:
    """Rows in list order, and the class folders in label order."""
    rows: list[Json] = []
    labels: dict[str, int] = {}
    listed: set[str] = set()
    faults, pattern = [], compile_layout(layout)
    for domain, split in itertools.product(domains, ("train", "test")):
        path = root / f"{domain}_{split}.txt"
        if not path.is_file():
            raise UserError(f"{path} is missing: every domain needs a train list and a test list")
        for number, line in enumerate(text_of(path.read_bytes(), str(path)).split("\n"), 1):
            if not line.strip():
                continue
            entry = re.fullmatch(r'\s*"?(?:\./)?(.*?[^\s,"])"?[\s,]+(\d+)[\s,]*', line)
            image = on_disk(root, entry[1]) if entry else ""
            place = pattern.match(image)
            if not (entry and place and name_key(place["domain"]) == name_key(domain)):
                fault = f"expected '{layout.replace('{domain}', domain)}/<file> <label>', found {line.strip()[:80]!r}"
            elif labels.setdefault(place["label"], int(entry[2])) != int(entry[2]):
                fault = f"{place['label']} has label {entry[2]} here and {labels[place['label']]} earlier"
                fault += ". If it is not a class, pass --layout" * (image[place.end() :].count("/") > 0)
            elif image in listed:
                fault = f"{image} is listed twice"
            else:
                listed.add(image)
                rows.append({"path": image, "domain": domain, "split": split, "label": place["label"]})
                continue
            faults.append(f"{path}, line {number}: {fault}")
    uses = collections.Counter(label for _, label in {(name_key(name), label) for name, label in labels.items()})
    faults += [f"{root}: {name} shares label {label}" for name, label in labels.items() if uses[label] > 1]
    if faults:
        raise UserError(f"the lists have faults:{common.listing(faults)}")
    return rows, sorted(labels, key=labels.__getitem__)


def rows_from_tree(root: Path, domains: list[str], layout: str = LAYOUT) -> tuple[list[Json], list[str]]:
    """Of these top folders. Also the classes, in order."""
    rows: list[Json] = []
    ignored, outside, pattern = [], [], compile_layout(layout)
    for path in itertools.chain.from_iterable(files_under(root, folder) for folder in domains):
        place = pattern.match(path)
        if place and is_image(path):
            split = SPLITS.get(place.groupdict().get("split", "").lower())
            rows.append({"path": path, "domain": place["domain"], "split": split, "label": place["label"]})
        elif place:
            ignored.append(path)
        elif is_image(path):
            outside.append(path)
    if ignored:
        common.warn(f"ignored {len(ignored)} files that are not named as images: {some(ignored)}")

    unused = {SPLITS.get(part.lower()) for row in rows if not row["split"] for part in row["path"].split("/")[:-1]}
    if "train" in unused and unused & {"test", "val"}:
        common.warn("the folders named train and test are split anew, 70/30: to keep them, put {split} in the layout")

    # A folder that gives no row at all, though it has the classes, is a domain that the layout misses.
    read, classes = {row["path"].split("/")[0] for row in rows}, {name_key(row["label"]) for row in rows}
    missed = [p for p in outside if p.split("/")[0] not in read and classes & {*map(name_key, p.split("/")[1:-1])}]
    if missed or (outside and not rows):
        raise UserError(
            f"the layout {layout} does not fit {some(missed or outside)}. '{{domain}}/**/{{class}}' takes each "
            "image's own folder as its class: pass a --layout (LAYOUT= with Make) that fits"
        )
    if outside:
        common.warn(f"ignored {len(outside)} images that do not lie in {layout}/: {some(outside)}")
    return split_rows(rows), sorted({row["label"] for row in rows})


def rows_from_table(root: Path, table: Path) -> tuple[list[Json], list[str]]:
    rows, faults, listed = [], [], set()
    for where, record in read_records(table, dict(TABLE_COLUMNS), 3, root):
        record = {column: text if column == "caption" else text.strip() for column, text in record.items()}
        path = os.path.relpath(os.path.join(root, on_disk(root, record["path"])), root)
        split = SPLITS.get(record.get("split", "").lower())
        if empty := [column for column in ("path", "domain", "class") if not record[column]]:
            faults.append(f"{where}: the {empty[0]} is empty")
        elif record["domain"].lower() == "domain":
            faults.append(f"{where}: the header is repeated")
        elif "split" in record and not split:
            faults.append(f"{where}: the split is train, val or test, not {record['split']!r}")
        elif path in listed:
            faults.append(f"{where}: {path} is listed twice")
        listed.add(path)
        row = {"path": path, "domain": record["domain"], "split": split, "label": record["class"]}
        rows.append(row | ({"caption": record["caption"]} if record.get("caption", "").strip() else {}))
    if faults:
        raise UserError(f"the table has faults:{common.listing(faults)}")
    return split_rows(rows), sorted({row["label"] for row in rows})


def split_rows(rows: list[Json]) -> list[Json]:
    """Shuffle each cell by a hash of its file names, and split it unless the dataset does.

    The names are taken from the class's folder on. So the result is the same on every machine, and in any layout.
    """

    def shuffled(row: Json) -> tuple[bytes, str]:
        *folders, name = row["path"].split("/")
        below = folders[folders.index(row["label"], 1) + 1 :] if row["label"] in folders[1:] else []
        return hashlib.sha256(os.fsencode("/".join([row["domain"], row["label"], *below, name]))).digest(), row["path"]

    tested = {row["domain"] for row in rows if row["split"] == "test"}
    kept = [row for row in rows if not (row["split"] == "val" and row["domain"] in tested)]
    if len(kept) < len(rows):
        common.warn(f"left out {len(rows) - len(kept):,} validation images, as their domains have a test set")
    rows = kept
    cells = collections.defaultdict(list)
    for row in rows:
        cells[row["domain"], row["label"]].append(row)
    ordered = []
    for _, cell in sorted(cells.items()):
        for i, row in enumerate(sorted(cell, key=shuffled)):
            is_train = row["split"] == "train" if row["split"] else i < round(TRAIN_SHARE * len(cell))
            ordered.append(row | {"split": "train" if is_train else "test"})
    return sorted(ordered, key=lambda row: (row["domain"], row["split"] == "test"))


def holds_a_class(folder: Path, classes: set[str]) -> bool:
    return any(name_key(path.name) in classes for path in itertools.chain(folder.glob("*/"), folder.glob("*/*/")))


def find_rows(args: argparse.Namespace) -> tuple[list[Json], list[str], bool]:
    """The rows, the classes' spellings in label order, and whether lists or a table define them."""
    root = args.root
    folders = [folder for folder in subfolders(root) if (root / folder).resolve() != args.work.resolve()]
    if args.table:
        if args.layout:
            raise UserError("--table says where each image belongs, so it takes no --layout")
        return *rows_from_table(root, args.table), True
    lists = [re.fullmatch(r"([^.].*)_(train|test)\.txt", path.name) for path in root.iterdir()]
    listed, layout = sorted({match[1] for match in lists if match}), args.layout or LAYOUT
    if not listed:
        return *rows_from_tree(root, folders, layout), False

    rows, labels = rows_from_lists(root, listed, layout)
    read, classes = {row["path"].split("/")[0] for row in rows}, set(map(name_key, labels))
    if layout.startswith("{domain}"):  # only the folders that could be domains are read, as the listed ones are large
        folders = [folder for folder in folders if folder not in read and holds_a_class(root / folder, classes)]
    others = [
        row for row in rows_from_tree(root, folders, layout)[0] if name_key(row["domain"]) not in map(name_key, listed)
    ]
    unlisted = sorted({row["domain"] for row in others})
    if unlisted and not args.unlisted:
        raise UserError(
            f"there are lists for {', '.join(listed)}, but none for {', '.join(unlisted)}. Pass --unlisted split to "
            "split those 70/30 by a hash of their names, or --unlisted skip to leave them out (UNLISTED= with Make)"
        )
    if args.unlisted == "split":
        rows = sorted(rows + others, key=lambda row: row["domain"])
        labels = list(dict.fromkeys(labels + sorted({row["label"] for row in others})))
    return rows, labels, True


# ---- The multi-domain dataset: names and captions ----------------------------------------------------------------


def some(items: Sequence[str], most: int = 5) -> str:
    """For a warning, which Make shows only the first line of."""
    return ", ".join(items[:most]) + (f" and {len(items) - most:,} more" if len(items) > most else "")


def read_class_names(path: Path) -> dict[str, str]:
    """A JSON object, or lines of a class as the dataset spells it and then its name."""
    if path.suffix.lower() == ".json":
        names = load_json(path)
        if not (isinstance(names, dict) and all(isinstance(name, str) and name.strip() for name in names.values())):
            raise UserError(f"{path} must map each class, as the dataset spells it, to its name")
        return names
    lines = [line for line in text_of(path.read_bytes(), str(path)).splitlines() if line.strip(" \t,;")]
    if all(re.match(r"n\d{8} ", line) for line in lines):  # ImageNet's own list, which gives synonyms
        return {line[:9]: line[10:].split(",")[0].strip() for line in lines}
    delimiter = next((mark for mark in "\t;," if all(mark in line for line in lines)), " ")
    names = {}
    for line, row in zip(lines, csv.reader(lines, delimiter=delimiter, skipinitialspace=True), strict=False):
        fields = [field.strip() for field in row if field.strip()]
        if delimiter == " " and len(fields) > 2:
            fields = [fields[0], " ".join(fields[1:])]
        if len(fields) != 2 or "{" in line or names.setdefault(fields[0], fields[1]) != fields[1]:
            raise UserError(
                f"{path}: each line is a class and its one name, separated by a tab, a comma or a semicolon; "
                f"found {line[:80]!r}"
            )
    return names


def class_namer(given: dict[str, str]) -> Callable[[str], str]:
    """From a class as the dataset spells it, to its name."""
    by_key = {name_key(label): name for label, name in given.items()}

    def name_of(label: str) -> str:
        from_imagenet = common.imagenet_classes()[imagenet_labels()[label]] if label in imagenet_labels() else None
        return (given.get(label) or by_key.get(name_key(label)) or from_imagenet or label).replace("_", " ")

    return name_of


def check_class_names(given: dict[str, str], labels: list[str], path: Path) -> None:
    named, present = set(map(name_key, given)), set(map(name_key, labels))
    if not named & present:
        raise UserError(f"{path} names none of the classes, which are {some(labels)}: they go in its first column")
    unnamed, unused = (sorted(filter(str.isdigit, keys)) for keys in (present - named, named - present))
    if unnamed and unused:
        raise UserError(f"{path} has no name for {some(unnamed)}, and one for {some(unused)}: is it numbered alike?")


def name_classes(rows: list[Json], labels: list[str], given: dict[str, str], notes: list[str]) -> dict[str, str]:
    """Each spelling -> its class's name. Spellings of one name are one class, so that none escapes being held out."""
    names = dict(zip(labels, map(class_namer(given), labels), strict=True))
    domains_of = collections.defaultdict(set)
    for row in rows:
        domains_of[row["label"]].add(name_key(row["domain"]))
    alike = collections.defaultdict(list)
    for label in labels:
        alike[name_key(names[label])].append(label)
    for spellings in (spellings for spellings in alike.values() if len(spellings) > 1):
        # Side by side in one domain they may be meant to differ, as C and C++ do. Only the user can say.
        side_by_side = any(domains_of[a] & domains_of[b] for a, b in itertools.combinations(spellings, 2))
        if side_by_side and not all(label in given for label in spellings):
            raise UserError(
                f"one domain has classes that cannot be told apart by name: {quoted(spellings)}. "
                "Rename them, or give them one name or different words with --class-names"
            )
        name = names[max(spellings, key=lambda label: len(domains_of[label]))]
        names |= dict.fromkeys(spellings, name)
        notes.append(f"{quoted(spellings)} are taken as one class, {name!r}")

    not_words = [name for name in dict.fromkeys(names.values()) if re.search(r"\d\d|^[\W\d]*$", name)]
    if not_words:
        notes.append(f"captions and prompts will have names that are not words: {some(not_words)}. See --class-names")
    return names


def quoted(spellings: list[str]) -> str:
    """Two Unicode forms of a name look the same, so those are escaped."""
    same_look = len({unicodedata.normalize("NFC", name) for name in spellings}) < len(spellings)
    return " and ".join(map(ascii if same_look else repr, spellings))


def name_domains(rows: list[Json], notes: list[str]) -> list[str]:
    """Give each domain one spelling, in place."""
    alike = collections.defaultdict(list)
    for spelling in sorted({row["domain"] for row in rows}):
        alike[common.domain_key(spelling)].append(spelling)
    names: dict[str, str] = {}
    for spellings in alike.values():
        names |= dict.fromkeys(spellings, spellings[0])
        if len(spellings) > 1:
            notes.append(f"{quoted(spellings)} are taken as one domain")
    for row in rows:
        row["domain"] = names[row["domain"]]
    return sorted(set(names.values()))


def refuse_extra_level(rows: list[Json], name_of: Callable[[str], str], args: argparse.Namespace) -> None:
    """An image in a folder that is named for another class than its own would slip past the class split."""
    key_of = functools.cache(lambda folder: name_key(name_of(folder)))
    places = dict.fromkeys((os.path.dirname(row["path"]), row["domain"], row["label"]) for row in rows)
    held_out = {key_of(name.strip()) for name in (args.held_out or "").split(",")}
    # Whoever gives a layout has seen the folders, so then only the held-out classes are looked for.
    classes = held_out if args.layout else held_out | {key_of(label) for _, _, label in places}

    def refuse(fault: str, inner: str) -> None:
        folders = {name_key(part) for path, _, _ in places for part in path.split("/") if key_of(part) in held_out}
        layout = suggest_layout((row["path"] for row in rows), folders | {name_key(inner)}, args.natural or "")
        raise UserError(
            f"{fault}. If there is an extra level of folders, pass --layout '{layout}' (LAYOUT= with Make). If there "
            f"is none, say so with --layout '{LAYOUT}', and rename any such folder that is named for a held-out class"
        )

    domains_of = collections.defaultdict(set)
    for folder, domain, label in places:
        domains_of[key_of(label)].add(domain)
        for part in folder.split("/")[1:]:
            if key_of(part) in classes and key_of(part) != key_of(label) and part.lower() not in SPLITS:
                refuse(
                    f"{folder}/ is named for the class {part!r}, but its images would be of the class {label!r}", part
                )
    connected = set().union(*(domains for domains in domains_of.values() if len(domains) > 1))
    for folder, domain, _ in places:
        if domain not in connected and folder.count("/") > 1 and not args.layout:
            refuse(
                f"{domain} shares no class with another domain, and has folders such as {folder}/",
                folder.split("/")[-1],
            )


def domain_terms(domains: list[str], given: Sequence[str]) -> dict[str, tuple[str, ...]]:
    """The words by which captions name each domain."""
    terms: dict[str, tuple[str, ...]] = {}
    for domain in domains:
        own = domain.replace("_", " ").lower()
        terms[domain] = DOMAIN_TERMS.get(own, (own,))
    for entry in filter(str.strip, ";".join(given).split(";")):
        domain, _, text = entry.partition("=")
        words = tuple(word.strip() for word in text.split(",") if word.strip())
        if not words:
            raise UserError(f"--terms takes DOMAIN=WORD,WORD, not {entry!r}")
        terms[common.resolve(domain, domains, "domain")] = words
    return terms


def draw_caption(rng: random.Random, name: str, terms: tuple[str, ...]) -> str:
    """The order of these three draws is the authors'."""
    template = rng.choice(TEMPLATES)
    stop = "." if rng.random() < 0.5 else ""
    term = rng.choice(terms)
    article = "" if term == "art" else "an " if term[0] in "aeiou" else "a "
    return template.format(article=article, term=term, name=name) + stop


def read_domains(args: argparse.Namespace) -> Source:
    root, notes = args.root, list[str]()
    rows, labels, listed = find_rows(args)
    given = read_class_names(args.class_names) if args.class_names else {}
    if args.class_names:
        check_class_names(given, labels, args.class_names)
    if not args.table:
        refuse_extra_level(rows, class_namer(given), args)
    names = name_classes(rows, labels, given, notes)
    domains, classes = name_domains(rows, notes), list(dict.fromkeys(names.values()))
    if not rows and any(root.rglob("*.parquet")):
        raise packed(root)
    if len(domains) < 2:
        raise UserError(f"{root} must hold <domain>/<class>/<image> for two domains or more; found {domains}")
    slugs = sorted(common.domain_slugs(domains).values())
    if args.expect and sorted(args.expect.split(",")) != slugs:
        raise UserError(
            f"the study was planned for {args.expect}, but {root} has others: add DOMAINS={','.join(slugs)}"
        )

    if (not args.natural and common.NATURAL not in domains) or not (args.held_out or {*common.HELD_OUT} <= {*classes}):
        raise UserError(
            f"{root} is not DomainNet, so name its natural domain (--natural, one of {', '.join(domains)}) "
            f"and the classes to hold out (--held-out, some of {', '.join(classes)})"
        )
    if not (listed or args.held_out):
        raise UserError(
            f"{root} lacks DomainNet's lists (real_train.txt ...), which define its test set: put them there, as "
            "00_get_data.py does. To split the folders 70/30 instead, name the classes with --held-out"
        )
    natural = common.resolve(args.natural or common.NATURAL, domains, "domain")
    # A class may be asked for as the dataset spells it.
    by_key = {name_key(label): name for label, name in names.items()} | {name_key(name): name for name in classes}
    asked = args.held_out.strip(", ").split(",") if args.held_out else common.HELD_OUT
    chosen = {
        names.get(name.strip()) or by_key.get(name_key(name.strip())) or common.resolve(name, classes, "class")
        for name in asked
    }
    held_out = [name for name in classes if name in chosen]
    if held_out == classes:
        raise UserError("every class is held out: leave some out of --held-out")

    terms, numbers = domain_terms(domains, args.terms), {name: label for label, name in enumerate(classes)}
    standard, aligned = random.Random(CAPTION_SEED), random.Random(CAPTION_SEED)
    for row in rows:
        name = names[row["label"]]
        row["label"] = numbers[name]
        drawn = draw_caption(standard, name, GENERIC_TERMS + terms[row["domain"]])
        row["caption"] = row.get("caption", drawn)
        row["aligned"] = draw_caption(aligned, name, GENERIC_TERMS)
    notice = root / "NOTICE.txt"  # shown at the top of the report
    info = {"domains": domains, "classes": classes, "natural": natural, "held_out": held_out}
    info["notice"] = text_of(notice.read_bytes(), str(notice)).strip() if notice.is_file() else ""
    return Source(root, rows, info, notes)


def cell_notes(data: common.Domains) -> list[str]:
    """Cells that are too small to mean what the study takes them to."""
    counts = np.zeros((len(data.domains), len(data.classes), 2), int)  # test, train
    np.add.at(counts, (data.domain, data.label, data.train.astype(int)), 1)
    small, partial = [], []
    for label, name in enumerate(data.classes):
        for domain, (test, train) in zip(data.domains, counts[:, label], strict=True):
            if data.held_out[label] and (not train or (test < FEW_TEST_IMAGES and domain != data.natural)):
                small.append(f"{name} in {domain} ({train} training, {test} test)")
        if lacking := [domain for domain, cell in zip(data.domains, counts[:, label], strict=True) if not cell.any()]:
            partial.append(f"{name} (not in {' or '.join(lacking)})")
    notes = []
    if small:
        notes.append(f"held-out classes with few images or none: {some(small, 30)}")
    if partial:
        notes.append(f"classes that only some domains have, perhaps under another name: {some(partial, 30)}")
    return notes


def describe_domains(data: common.Domains, notes: list[str]) -> None:
    """What a user should see before training on it. `make inspect` shows the notes again."""
    for i, domain in enumerate(data.domains):
        rows = np.flatnonzero(data.domain == i)
        captions = "; ".join(repr(data[row]["caption"]) for row in common.evenly(rows, 3))
        train = int(data.train[rows].sum())
        common.say(f"{domain}: {train:,} training and {len(rows) - train:,} test images, captioned as {captions}")
    notes = notes + cell_notes(data)
    for note in notes:
        common.warn(note)
    common.write_json(data.folder / "notes.json", {"notes": notes})


# ---- ImageNet ----------------------------------------------------------------------------------------------------


@functools.cache
def imagenet_labels() -> dict[str, int]:
    return {wnid: label for label, wnid in enumerate(ImageNetInfo().label_names())}


def imagenet_label(wnid: str, where: object) -> int:
    if wnid not in imagenet_labels():
        raise UserError(f"{where}: {wnid!r} is not one of ImageNet's 1,000 WordNet ids; see docs/datasets.md")
    return imagenet_labels()[wnid]


def read_mapping(path: Path) -> dict[str, str]:
    """ImageNet label -> the lower-case name of the dataset class that it belongs to."""
    try:
        return {str(int(label)): name for name, labels in load_json(path).items() for label in labels or []}
    except (AttributeError, TypeError, ValueError):
        raise UserError(f"{path} must map each class name to a list of ImageNet labels, or to null") from None


def wnid_rows(root: Path) -> list[Json]:
    return [
        {"path": path, "label": imagenet_label(wnid, root)}
        for wnid in subfolders(root)
        for path in filter(is_image, files_under(root, wnid))
    ]


def read_imagenet_captions(args: argparse.Namespace) -> Source:
    if not args.images:
        raise UserError("ImageNet-Captions holds no images: name ImageNet's train folder with --images")
    split = args.split or args.source.with_name("imagenet_captions_train_val_split.json")
    mapping = args.mapping or args.source.with_name("in_to_dn_mapping.json")
    rows = []
    try:
        train = set(load_json(split)["train"]) if args.split or split.exists() else None
        for record in load_json(args.source):
            if train is None or record["filename"] in train:
                parts = (record["title"], " ".join(record["tags"] or []), record["description"])
                caption = " ".join("; ".join(filter(None, parts)).split())
                label = imagenet_label(record["wnid"], args.source)
                rows.append({"path": f"{record['wnid']}/{record['filename']}", "caption": caption, "label": label})
    except (KeyError, TypeError) as error:
        raise UserError(
            f"{args.source} must be a list of {{filename, wnid, title, tags, description}}, "
            f"and its split an object with a train list ({error!r})"
        ) from None
    if train is None:
        common.warn(f"{split} does not exist, so every record is used; the paper trains on its train part only")
    info = {"labels": len(imagenet_labels())}
    return Source(
        args.images, rows, info | {"maps_to": read_mapping(mapping) if args.mapping or mapping.exists() else None}
    )


def read_imagenet_val(args: argparse.Namespace) -> Source:
    root = args.source
    rows, flat = wnid_rows(root), sorted(name for name in os.listdir(root) if is_image(name) and not is_junk(name))
    if rows and not flat:
        return Source(root, rows)
    places = [args.solution] if args.solution else [f / "LOC_val_solution.csv" for f in (root, *root.resolve().parents)]
    solution = next((path for path in places if path.is_file()), None)
    if solution is None:
        raise UserError(
            f"{root} has {len(flat):,} images outside <wnid> folders, and {len(rows):,} in them. Sort them all, or "
            "pass LOC_val_solution.csv as --solution"
        )
    files, rows = {Path(name).stem: name for name in files_under(root) if is_image(name)}, []
    for where, name, boxes in read_table(solution, ("imageid", "predictionstring")):
        label = imagenet_label(boxes.strip().partition(" ")[0], where)
        rows.append({"path": files.pop(name, f"{name}.JPEG"), "label": label})
    if files:
        raise UserError(f"{solution} has no label for {len(files):,} images:{common.listing([*files.values()])}")
    return Source(root, sorted(rows, key=lambda row: (row["label"], row["path"])))


def read_imagenet_sketch(args: argparse.Namespace) -> Source:
    """Captions are drawn for every image, but only classes that the dataset lacks are kept."""
    mapping, names, rng = read_mapping(args.mapping), common.imagenet_classes(), random.Random(CAPTION_SEED)
    rows = wnid_rows(args.source)
    for row in rows:
        row["caption"] = rng.choice(SKETCH_TEMPLATES).format(names[row["label"]]) + ("." if rng.random() < 0.5 else "")
    return Source(args.source, [row for row in rows if str(row["label"]) not in mapping], {"maps_to": mapping})


# ---- Base sets ---------------------------------------------------------------------------------------------------


def read_tsv(path: Path, images: Path | None) -> Source:
    """Relative paths start at --images, or at the table's folder, or at the current one."""
    table = functools.partial(read_table, path, ("filepath", "title"), images)
    first = next(table(), ("", "", ""))[1]
    if URL.match(first):
        raise url_list(path)
    here = not (path.parent / first).exists() and Path(first).exists()
    start = os.path.abspath(images or (Path() if here else path.parent))
    root = ""  # the deepest folder that holds every image, so that the set can move
    for where, name, _ in table():
        if not name:
            raise UserError(f"{where}: the filepath is empty")
        folder = os.path.dirname(os.path.normpath(os.path.join(start, name)))
        root = root if root and folder.startswith(root + os.sep) else os.path.commonpath([root or folder, folder])
    rows = (
        {"path": os.path.normpath(os.path.join(start, name))[len(root) :].lstrip(os.sep), "caption": caption}
        for _, name, caption in table()
    )
    return Source(Path(root), rows)


def pair_up(names: Iterable[str]) -> Iterator[tuple[str | None, str | None]]:
    """(image, caption file) for each key; either may be missing. KEY.png beside KEY.jpg is passed over."""
    samples: dict[str, list[str | None]] = collections.defaultdict(lambda: [None, None])
    for name in names:
        key, suffix = os.path.splitext(name)
        if suffix.lower() == ".txt":
            samples[key][1] = name
        elif is_image(name):
            samples[key][0] = min(name, samples[key][0] or name, key=suffix_rank)
    for key, (image, text) in samples.items():
        owner = os.path.splitext(key)[0]  # of KEY.mask.png
        if text or not all(samples.get(owner, [None])):
            yield image, text


def suffix_rank(name: str) -> int:
    return [name.lower().endswith(suffix) for suffix in IMAGE_SUFFIXES].index(True)


def passed_over(names: Iterable[str], pairs: list[tuple[str | None, str | None]]) -> list[str]:
    return sorted(set(filter(is_image, names)) - {image for image, _ in pairs})


def captioned(row: Json, has_image: bool, text: IO[bytes] | None) -> Json:
    if not has_image or text is None:
        return row | {"fault": "no .txt caption beside it" if has_image else "no image beside it"}
    with text:
        data = text.read(MAX_CAPTION_BYTES + 1)
    try:
        return row | {"caption": data.decode("utf-8-sig").rstrip("\r\n"), "caption_bytes": len(data)}
    except UnicodeDecodeError:
        return row | {"fault": f"its caption is not UTF-8, or is over {MAX_CAPTION_BYTES:,} bytes"}


def index_tar(root: Path, path: str) -> list[Json]:
    """Where each image lies in an uncompressed tar. A cut-off tar gives its whole samples and one fault."""
    members: dict[str, tarfile.TarInfo] = {}
    rows, size = list[Json](), (root / path).stat().st_size
    try:
        with tarfile.open(root / path, "r:") as tar:
            try:
                for member in tar:
                    whole = member.isfile() and member.offset_data + member.size <= size
                    wanted = whole and not any(map(is_junk, Path(member.name).parts))
                    if wanted and members.setdefault(member.name, member) is not member:
                        rows.append({"path": path, "member": member.name, "fault": "in the tar twice"})
                with open(root / path, "rb") as file:  # tarfile takes a bad header for the end
                    file.seek(tar.offset)
                    if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                        raise tarfile.ReadError("no end marker")
            except tarfile.ReadError as error:
                rows.append({"path": path, "fault": f"the tar is cut off or damaged ({error})"})
            pairs = list(pair_up(members))
            rows += [{"path": path, "member": name, "passed_over": True} for name in passed_over(members, pairs)]
            for image, text in pairs:
                member = members[image or str(text)]
                row = {"path": path, "member": member.name, "offset": member.offset_data, "size": member.size}
                rows.append(captioned(row, bool(image), tar.extractfile(members[text]) if text else None))
    except tarfile.ReadError as error:
        return [{"path": path, "fault": f"not an uncompressed tar ({error})"}]
    return rows


def index_folder(root: Path, path: str) -> list[Json]:
    names = list(files_under(root, path))
    pairs = list(pair_up(names))
    rows = [{"path": name, "passed_over": True} for name in passed_over(names, pairs)]
    for image, text in pairs:
        rows.append(
            captioned({"path": image or text}, bool(image), (root / text).open("rb") if image and text else None)
        )
    return rows


def without_extra_images(rows: Iterable[Json]) -> Iterator[Json]:
    count, first = 0, ""
    for row in rows:
        if "passed_over" in row:
            count, first = count + 1, first or common.describe(Path(), row)
        else:
            yield row
    if count:
        common.warn(f"passed over {count:,} images, such as {first}, as their samples have another: masks, perhaps")


def find_shards(root: Path, folder: str = "", depth: int = 2) -> Iterator[str]:
    """Tars, and img2dataset's numbered folders."""
    for entry in sorted(os.scandir(root / folder), key=lambda entry: entry.name):
        path = os.path.join(folder, entry.name)
        if is_junk(entry.name):
            continue
        if entry.name.isdigit() if entry.is_dir() else entry.name.lower().endswith(".tar"):
            yield path
        elif entry.is_dir() and depth > 1:
            yield from find_shards(root, path, depth - 1)


def index_shard(root: Path, path: str) -> list[Json]:
    return index_folder(root, path) if (root / path).is_dir() else index_tar(root, path)


def read_shards(root: Path, shards: list[str], workers: int) -> Iterator[Json]:
    with multiprocessing.Pool(workers) as pool:
        for group in common.chunks(shards, workers):  # a few at a time, or finished shards would pile up in memory
            yield from itertools.chain.from_iterable(pool.map(functools.partial(index_shard, root), group))


def read_base(args: argparse.Namespace) -> Source:
    source = args.source
    if not source.exists():
        raise UserError(f"{source} does not exist: check --source (docs/datasets.md shows the layouts)")
    if source.suffix.lower() == ".json":
        return read_imagenet_captions(args)
    if source.suffix.lower() == ".parquet":
        raise packed(source)
    if source.suffix.lower() == ".tar":
        return Source(source.parent, without_extra_images(index_tar(source.parent, source.name)))
    if source.is_file():
        return read_tsv(source, args.images)
    found = list(find_shards(source))
    shards = [path for path in found if not VALIDATION.search(path)]
    if len(shards) < len(found):
        common.say(f"left out {len(found) - len(shards)} validation shards")
    if shards:
        return Source(source, without_extra_images(read_shards(source, shards, args.workers)))
    tables = [path for path in sorted(source.glob("[!.]*.[tc]sv")) if not VALIDATION.search(path.name)]
    if not tables and any(source.rglob("*.parquet")):
        raise packed(source)
    if len(tables) != 1:
        raise UserError(
            f"{source} has no training tars, no img2dataset folders (00000/ ...) and {len(tables)} tables: "
            "name the folder or the one table with --source"
        )
    return read_tsv(tables[0], args.images)


# ---- Checking images ---------------------------------------------------------------------------------------------


def look(image: Image.Image) -> np.ndarray:
    """A perceptual fingerprint: the 12 x 12 lowest frequencies of the grey image, less its mean.

    Each is weighted by its frequency. Unweighted, all line drawings look alike: a smudge on a white page.
    """
    grey = np.asarray(image.convert("L").resize((32, 32), Image.Resampling.BICUBIC), np.float64)
    weighted = (dctn(grey, norm="ortho")[:12, :12] * np.hypot(*np.indices((12, 12)))).ravel()[1:]
    largest = np.abs(weighted).max()
    return np.asarray(np.round(weighted * 127 / largest) if largest > 1 else 0 * weighted, np.int8)


def fingerprint(root: Path, row: Json) -> str:
    """The image's common.FINGERPRINT in hex, or "!" and why it cannot be read."""
    try:
        image = common.decode_image(common.read_sample(root, row))
    except (OSError, ValueError) as error:
        return f"!{getattr(error, 'strerror', None) or error}"
    return (common.pixel_hash(image) + look(image).tobytes()).hex()


def check_chunk(root: Path, rows: list[Json], pool: Any, saved: Path) -> list[str]:
    """Fingerprints of these rows. Full chunks are saved under a name that changes with their files."""
    states = {path: file_state(root / path) for path in {row["path"] for row in rows}}
    path = saved / f"{common.digest([rows, states])}.json"
    if path.exists():
        return list(common.read_json(path)["results"])
    results: list[str] = pool.map(functools.partial(fingerprint, root), rows, chunksize=32)
    if len(rows) == CHUNK:
        common.write_json(path, {"results": results}, indent=None)
    return results


def checked_rows(source: Source, args: argparse.Namespace, saved: Path) -> Iterator[tuple[Json, bytes]]:
    """Each row and its fingerprint. A row that cannot be used gains a `fault`."""
    rows = iter(source.rows)
    with multiprocessing.Pool(args.workers) as pool:
        while chunk := list(itertools.islice(rows, CHUNK)):
            results = [""] * len(chunk) if args.skip_images else check_chunk(source.root, chunk, pool, saved)
            for row, result in zip(chunk, results, strict=True):
                if "caption" in row:
                    text = row["caption"].encode(errors="replace")  # JSON can hold half a character
                    row["caption"] = text.decode()
                    if row.pop("caption_bytes", len(text)) > MAX_CAPTION_BYTES:
                        row["fault"] = f"its caption is over the limit of {MAX_CAPTION_BYTES:,} bytes"
                if result.startswith("!"):
                    row.setdefault("fault", result[1:])
                yield row, b"" if "fault" in row else bytes.fromhex(result)


# ---- Writing -----------------------------------------------------------------------------------------------------


@dataclasses.dataclass
class Written:
    """What is learnt while a manifest's rows are written."""

    content: Any  # a running hash of the rows and their pixels
    index: bytearray = dataclasses.field(default_factory=bytearray)  # of INDEX
    files: bytearray = dataclasses.field(default_factory=bytearray)  # of common.FILE_STATE
    faults: list[str] = dataclasses.field(default_factory=list)
    rows: int = 0
    empty_captions: int = 0
    first_path: str = ""


def write_rows(source: Source, args: argparse.Namespace, folder: Path, lines: IO[bytes], prints: IO[bytes]) -> Written:
    root = Path(os.path.abspath(source.root))
    domains = {domain: i for i, domain in enumerate(source.info.get("domains", []))}
    total = len(source.rows) if isinstance(source.rows, list) else None
    written = Written(hashlib.sha256(json.dumps(source.info | {"notice": None}, sort_keys=True).encode()))
    start, last_path = 0, None
    rows = checked_rows(source, args, folder / "checked")
    for row, mark in common.progress(rows, folder.name, total=total, unit=" images"):
        if "fault" in row:
            written.faults.append(f"{common.describe(root, row)}: {row['fault']}")
            continue
        line = json.dumps(row).encode() + b"\n"
        domain, train = domains.get(row.get("domain"), -1), row.get("split") != "test"
        written.index += struct.pack("<qiih?", start, len(line), row.get("label", -1), domain, train)
        if row["path"] != last_path and not args.skip_images:  # a tar is one file of many rows
            written.files += struct.pack("<qqq", written.rows, *file_state(root / row["path"]) or (0, 0))
        start += lines.write(line)
        prints.write(mark)
        written.content.update(line + mark[:8])
        written.rows += 1
        written.empty_captions += not row.get("caption", "-").strip()
        written.first_path, last_path = written.first_path or row["path"], row["path"]

    if written.faults and not (args.drop_unreadable and written.rows):
        remedy = "Mend them, or pass --drop-unreadable" if written.rows else "Check the dataset's path"
        raise UserError(f"{len(written.faults):,} samples cannot be used. {remedy}:{common.listing(written.faults)}")
    if not written.rows:
        raise UserError(f"found no images for {folder.name}; docs/datasets.md shows the expected layout")
    return written


def same_data(before: Json, source: Source, content: str, checked: bool, rows: tuple[Path, Path]) -> bool:
    """Is this the data of the manifest that is there? Pixels count only if they were read both times."""
    if before["checked"] == checked:
        return bool(before.get("content", before["digest"]) == content)
    same_info = all(before.get(key) == value for key, value in source.info.items() if key != "notice")
    return same_info and rows[0].exists() and filecmp.cmp(*rows, shallow=False)


def refuse_orphans(name: str, work: Path) -> None:
    if any(name in common.read_json(path)["data"] for path in work.glob("runs/*/config.json")):
        raise UserError(
            f"{work} has runs made with other data or held-out classes than {name} would now have. "
            "Restore those, or use another --work (WORK= with Make)"
        )


def decode_rows(manifest: common.Manifest, rows: range) -> list[np.ndarray]:
    images = [manifest.read_image(row) for row in rows]
    for row, image in zip(rows, images, strict=True):
        if not manifest.is_as_checked(row, image):
            raise UserError(f"{common.describe(manifest.root, manifest[row])} changed as it was read: run this again")
    return [np.asarray(image) for image in images]


def fits_in_memory(manifest: common.Manifest, share: float) -> bool:
    """By an estimate from a sample of its images."""
    room = min(share * common.host_memory(), DECODED_BYTES)
    if not room:
        return False
    sample = common.evenly(range(len(manifest)), 100)
    sizes = [np.asarray(manifest.read_image(row)).nbytes for row in sample]
    return sum(sizes) / len(sizes) * len(manifest) <= room


def write_decoded(manifest: common.Manifest, args: argparse.Namespace) -> None:
    """A small dataset is decoded once, for all of a study's runs. The pixels are exactly the files'."""
    path, wanted = manifest.decoded_file(), fits_in_memory(manifest, args.decode_share)
    if wanted and path.exists() and path.with_suffix(".npy").exists():
        return
    for unused in manifest.work.glob(f"cache/{manifest.name}-{'?' * 16}/decoded-*"):
        unused.unlink()
    if not wanted:
        return
    places, start = [], 0
    with common.atomic(path) as file, multiprocessing.Pool(args.workers) as pool:
        for images in pool.imap(functools.partial(decode_rows, manifest), common.chunks(range(len(manifest)), 64)):
            for pixels in images:
                places.append((start, *pixels.shape[:2]))
                start += file.write(pixels.tobytes())
        with common.atomic(path.with_suffix(".npy")) as index:
            np.save(index, np.array(places, common.DECODED))


def write_manifest(name: str, source: Source, args: argparse.Namespace) -> None:
    """manifest.json vouches for the other files: it goes before they change, and comes back after."""
    folder, root = args.work / "manifests" / name, Path(os.path.abspath(source.root))
    header, rows_file, prints_file = folder / "manifest.json", folder / "rows.jsonl", folder / "fingerprints.bin"
    with common.lock(folder / ".lock"):
        with common.atomic(rows_file) as lines, common.atomic(prints_file) as prints:
            written = write_rows(source, args, folder, lines, prints)
            lines.flush()
            digest = content = written.content.hexdigest()[:16]
            checked = not args.skip_images
            before = common.read_json(header) if header.exists() else None
            if before and same_data(before, source, content, checked, (rows_file, Path(lines.name))):
                digest = before["digest"]  # runs know their data by it, so an audit that comes later keeps it
                if before["checked"] and not checked:  # and what was checked stays checked
                    checked, content = True, before.get("content", digest)
                    prints.write(prints_file.read_bytes())
            elif before:
                if args.protect_runs:
                    refuse_orphans(name, args.work)
                common.warn(f"{name} has changed: runs made before can no longer be resumed or pooled with new ones")
                header.unlink()

        with common.atomic(folder / "index.npy") as file:
            np.save(file, np.frombuffer(written.index, INDEX))
        if not args.skip_images:
            with common.atomic(folder / "files.npy") as file:
                np.save(file, np.frombuffer(written.files, common.FILE_STATE))
        common.write_json(folder / "dropped.json", {"dropped": written.faults})
        work, state = Path(os.path.abspath(args.work)), file_state(root / written.first_path)
        summary = {
            "digest": digest,
            "content": content,
            "root": str(root.relative_to(work) if root.is_relative_to(work) else root),
            "first_file_bytes": state[0] if state else None,
            "rows": written.rows,
            "checked": checked,
            "dropped": len(written.faults),
            "empty_captions": written.empty_captions,
        }
        common.write_json(header, summary | source.info)
        shutil.rmtree(folder / "checked", ignore_errors=True)
        if not args.skip_images:
            write_decoded(common.Manifest(args.work, name), args)
    common.say(
        f"{name}: {written.rows:,} rows, {written.empty_captions:,} empty captions kept, "
        f"{len(written.faults):,} dropped -> {folder}"
    )


def shrink(manifest: common.Manifest, rows: range) -> list[bytes]:
    """Images as JPEGs with a short side of CACHE_SIDE. Smaller ones keep their bytes."""
    results = []
    for row in rows:
        image, file = manifest.image(row), io.BytesIO()
        scale = CACHE_SIDE / min(image.size)
        if scale < 1:
            size = (round(image.width * scale), round(image.height * scale))
            image.resize(size, Image.Resampling.BICUBIC).save(file, "JPEG", quality=90, comment=common.CACHE_MARK)
        results.append(file.getvalue() or common.read_sample(manifest.root, manifest[row]))
    return results


def write_cache(manifest: common.Manifest, workers: int) -> None:
    if not all(path.exists() for path in manifest.cache_shards()):
        manifest.require_unchanged()  # training trusts the cache
    shards = list(zip(manifest.cache_shards(), common.chunks(range(len(manifest)), common.CACHE_SHARD), strict=True))
    with common.lock(shards[0][0].with_name(".lock")), multiprocessing.Pool(workers) as pool:
        for path, rows in common.progress(shards, f"caching {manifest.name}", unit=" files"):
            if not path.exists():
                with common.atomic(path) as file:
                    groups = pool.imap(functools.partial(shrink, manifest), common.chunks(rows, 64))
                    sizes = [file.write(data) for group in groups for data in group]
                    with common.atomic(path.with_suffix(".npy")) as offsets:
                        np.save(offsets, np.cumsum([0, *sizes]))
    common.say(f"{manifest.name}: cached in {shards[0][0].parent}")


def parse_args() -> argparse.Namespace:
    shared = common.new_parser(None, add_help=False)
    common.add_work_args(shared)
    shared.add_argument("--workers", type=common.number(int, 1), default=common.cores())
    checks = common.new_parser(None, add_help=False)
    checks.add_argument("--skip-images", action="store_true", help="open no image; there is then no audit")
    checks.add_argument("--drop-unreadable", action="store_true", help="drop, and count, broken samples")
    checks.add_argument(
        "--decode-share",
        type=common.number(float, 0, 1),
        default=0.1,
        help="keep the decoded images in WORK/cache if they fit this share of memory, and 8 GB (default: 0.1)",
    )
    checks.add_argument("--protect-runs", action="store_true", help="refuse to change a manifest that runs depend on")

    parser = common.new_parser(__doc__)
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, about: str, read: Any) -> argparse.ArgumentParser:
        added = commands.add_parser(
            name, help=about, parents=[shared, checks] if read else [shared], allow_abbrev=False
        )
        added.set_defaults(read=read)
        return added

    domains = command("domains", "DomainNet, or any <domain>/<class>/<image> tree", read_domains)
    domains.add_argument("--root", type=Path, required=True)
    domains.add_argument("--natural", help="the natural domain (default: DomainNet's)")
    domains.add_argument("--held-out", metavar="A,B", help="the held-out classes (default: DomainNet's)")
    domains.add_argument(
        "--layout", metavar="PATTERN", help=f"of the folders, with {{split}}, * and ** (default: {LAYOUT})"
    )
    domains.add_argument(
        "--table", type=Path, help="in place of folders: path, domain, class, and any split or caption"
    )
    domains.add_argument("--expect", metavar="A,B", help="stop unless it has these domains, spelled as in run names")
    domains.add_argument("--unlisted", choices=["split", "skip"], help="what to do with domains that have no lists")
    domains.add_argument(
        "--class-names", type=Path, metavar="FILE", help="lines of a class as it is spelled, and its name"
    )
    domains.add_argument(
        "--terms", action="extend", nargs="+", default=[], metavar="DOMAIN=WORD,WORD", help="for captions"
    )
    base = command("base", "natural image-text pairs", read_base)
    base.add_argument("--name", required=True, help="what 03_train.py --base calls it")
    base.add_argument(
        "--source", type=Path, required=True, help="a TSV, a folder of shards, or ImageNet-Captions' JSON"
    )
    base.add_argument("--images", type=Path, help="ImageNet's train folder, or where a TSV's relative paths start")
    base.add_argument("--split", type=Path, help="ImageNet-Captions' split (default: beside the source)")
    base.add_argument("--mapping", type=Path, help="in_to_dn_mapping.json (default: beside the source)")
    val = command("imagenet-val", "ImageNet validation, for 04_eval.py --imagenet", read_imagenet_val)
    val.add_argument("--source", type=Path, required=True)
    val.add_argument("--solution", type=Path, help="LOC_val_solution.csv (default: in or above the source)")
    sketch = command("imagenet-sketch", "ImageNet-Sketch, for the overlap experiment", read_imagenet_sketch)
    sketch.add_argument("--source", type=Path, required=True)
    sketch.add_argument("--mapping", type=Path, required=True, help="in_to_dn_mapping.json")
    cache = command("cache", "scaled-down images, for 03_train.py --image-cache", None)
    cache.add_argument("manifests", nargs="+", help="folder names under WORK/manifests")
    return parser.parse_args()


def main() -> None:
    args = parse_args()
    if args.command == "cache":
        for manifest in [common.Manifest(args.work, name, args.data_root) for name in args.manifests]:
            write_cache(manifest, args.workers)
        return
    if args.command == "base" and (args.name != common.slug(args.name) or args.name in ("", "none")):
        raise UserError("--name takes letters, digits, - and _, and cannot be 'none'")
    name = common.BASE_PREFIX + args.name if args.command == "base" else args.command
    source = args.read(args)
    write_manifest(name, source, args)
    if args.command == "domains":
        describe_domains(common.Domains(args.work), source.notes)


if __name__ == "__main__":
    common.run(main)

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

Reads the datasets and never changes them. Writes WORK/manifests/NAME/ and WORK/cache/.
A manifest is made again only if its sources have changed, and is never changed under the runs that were made from it.
"""

import argparse
import csv
import dataclasses
import functools
import hashlib
import io
import itertools
import json
import os
import random
import re
import shutil
import struct
import tarfile
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from timm.data import ImageNetInfo

import common
from clipstudy import (
    cli,
    files,
    hardware,
    imaging,
    loading,
    manifests,
    naming,
    tables,
)
from clipstudy.cli import COUNT, UserError, listing
from clipstudy.files import Json, file_state
from clipstudy.manifests import SPLITS, Manifest
from clipstudy.sequences import chunks, evenly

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
SKETCH_TEMPLATES = (
    "{}", "a {}", "the {}",
    "{} drawing", "drawing of a {}", "drawing of the {}", "a {} drawing", "a drawing of a {}", "a drawing of the {}",
    "{} sketch", "sketch of a {}", "sketch of the {}", "a {} sketch", "a sketch of a {}", "a sketch of the {}",
    "{} image", "image of a {}", "image of the {}", "a {} image", "an image of a {}", "an image of the {}",
)  # fmt: skip
CAPTION_SEED = 42
TRAIN_SHARE = 0.7  # of each cell of a dataset that has no split of its own
FEW_TEST_IMAGES = 5  # a held-out cell with fewer is named

LAYOUT = "{domain}/{class}"
TABLE_COLUMNS: Json = {  # what a dataset's table may call each; the first that it has counts
    "path": ("path", "filepath", "file_path", "image_path", "filename", "file_name", "file", "image"),
    "domain": ("domain",),
    "class": ("class_name", "class", "label", "category", "y"),
    "split": ("split",),
    "caption": ("caption",),
}
BASE_COLUMNS: Json = {"filepath": ["filepath"], "title": ["title"]}  # open_clip's
# Of a sample with several images, the first of these is taken: masks and depth maps are saved without loss.
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".avif", ".webp", ".png", ".gif", ".bmp", ".tif", ".tiff", ".ppm", ".pgm")
SPLIT_WORD = re.compile(f"(?i)(?<![a-z])({'|'.join(SPLITS)})(?![a-z])")
WNID = r"n\d{8}"
URL_ADVICE = "A list of URLs goes through img2dataset first: docs/datasets.md has the command"
PARQUET_ADVICE = "Parquet is unpacked first, with `00_get_data.py parquet --source PATH --out DIR`"

MAX_CAPTION_BYTES = 100_000
CHUNK = 256  # images that a worker takes at a time
DECODED_BYTES = 8e9  # the most that is kept decoded, as it takes as much disk
CACHE_SIDE = 256
INDEX = np.dtype([("start", "<i8"), ("length", "<i4"), ("label", "<i4"), ("domain", "<i2"), ("train", "?")])
MANIFEST_FILES = {"rows.jsonl", "index.npy", "fingerprints.bin", "files.npy", "notes.json", "dropped.json"}

name_key = functools.cache(naming.name_key)  # it is asked of every image's folders


class Source(NamedTuple):
    """Rows have a `path` under `root`. One that has a `fault` names it, and cannot be kept."""

    root: Path
    rows: Iterable[Json]
    info: Json = {}  # for manifest.json
    notes: list[str] = []  # what the user should know before training on it


# ---- Folders and text files --------------------------------------------------------------------------------------


def is_junk(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def files_under(root: Path, folder: str = "") -> Iterator[str]:
    """Paths relative to `root`, in sorted order. A work folder that lies in a dataset is no part of it."""
    for entry in sorted(os.scandir(root / folder), key=lambda entry: entry.name):
        if is_junk(entry.name):
            continue
        path = os.path.join(folder, entry.name)
        if not entry.is_dir():
            yield path
        elif not any(Path(entry).glob("manifests/*/*.npy")):
            yield from files_under(root, path)


def load_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}") from None


def some(items: Sequence[str], most: int = 5) -> str:
    """For a message of one line."""
    return ", ".join(items[:most]) + (f" and {len(items) - most:,} more" if len(items) > most else "")


# ---- The multi-domain dataset: finding its images ----------------------------------------------------------------


@dataclasses.dataclass
class Item:
    """An image, with its domain and its class as the dataset spells them."""

    path: str
    domain: str
    label: str
    split: str | None = None  # train, val or test
    where: str = ""  # the line that names it, in a list or a table
    number: int | None = None  # its class's, in a list
    caption: str = ""

    def __post_init__(self) -> None:
        """Unless a list or a table gives its split, the first of its folders that is named for one does."""
        for folder in self.path.split("/"):
            if not self.split and folder not in (self.domain, self.label):
                self.split = SPLITS.get(folder.lower())


def compile_layout(layout: str) -> re.Pattern[str]:
    """It matches the start of an image's path, so a class may have folders of its own."""
    parts = layout.replace("{train,test}", "{split}").strip("/").split("/")
    forms = {"{domain}": "(?P<domain>[^/]+)/", "{class}": "(?P<label>[^/]+)/", "**": "(?:[^/]+/)*"}
    forms["{split}"] = forms["*"] = "[^/]+/"  # a split is known by its folder's name, wherever that stands
    if parts.count("{domain}") != 1 or parts.count("{class}") != 1:
        raise UserError(
            f"--layout {layout!r} must have {{domain}} and {{class}} once each. Its other folders are {{split}}, "
            "a name, * for any one, or ** for any number"
        )
    return re.compile("".join(forms.get(part, re.escape(part) + "/") for part in parts))


def file_finder(root: Path, paths: list[str], outside_too: bool) -> Callable[[str], str]:
    """From a path in a list or a table, to that file's under `root`.

    It may have been written on another machine: with backslashes, another Unicode form, or more or fewer folders in
    front. One that fits no file, or several, is left to be reported as missing. A table may mean a file outside
    `root`, while a list that names one has been copied along with its images.
    """

    def plain(path: str) -> str:
        return "/" + unicodedata.normalize("NFC", path).replace("\\", "/").removeprefix("./")

    by_name = defaultdict(list)
    for path in paths:
        by_name[os.path.basename(plain(path))].append(path)

    def find(written: str) -> str:
        relative = os.path.relpath(os.path.join(root, written), root)
        if os.path.exists(os.path.join(root, written)) and (outside_too or not relative.startswith("../")):
            return relative
        tail = plain(written)
        fits = [p for p in by_name[os.path.basename(tail)] if plain(p).endswith(tail) or tail.endswith(plain(p))]
        return fits[0] if len(fits) == 1 else written

    return find


def find_lists(root: Path, paths: list[str], folders_are_split: bool) -> dict[str, str]:
    """Each file that lists the images of a split -> that split.

    Lists at the top, named as DomainNet's are, come first; then folders that are named for splits; then any other
    lists, which may be of a subset.
    """
    lists = [path for path in paths if re.fullmatch(rf"[^/]+_({'|'.join(SPLITS)})\.txt", path)]
    if not (lists or folders_are_split):
        for path in paths:
            if path.lower().endswith((".csv", ".tsv")) or (path.endswith(".txt") and SPLIT_WORD.search(path)):
                # It is known by its first words, even in UTF-16, as captions and logs have such names too.
                with open(root / path, errors="ignore") as file:
                    words = re.findall(r"[\w.]+", file.read(2000).replace("\0", "").lower())
                if any(map(is_image, words)) and (SPLIT_WORD.search(path) or "split" in words):
                    lists.append(path)

    splits, families = {}, defaultdict(list)
    for path in lists:
        families[SPLIT_WORD.sub("", path)].append(path)  # those whose names differ only in the split
        # PACS's "test" list is the whole domain, for methods that never train on it. Its crossval list is the test set.
        if (words := SPLIT_WORD.findall(path)) and not path.endswith("_test_kfold.txt"):
            splits[path] = SPLITS[words[-1].lower()]
    for family in families.values():
        found = set(map(splits.get, family))
        if "train" not in found or not found & {"val", "test"}:
            raise UserError(
                f"{root} has {some(family)}, but a split needs a train list, and a test or validation list. "
                "Add what is missing; or pass a table as --table; or move these out of the dataset's folder"
            )
    return splits


def items_in_lists(root: Path, layout: str, paths: list[str], lists: dict[str, str]) -> list[Item]:
    items, faults, find = [], [], file_finder(root, paths, outside_too=False)
    pattern = compile_layout(layout)
    for name, split in lists.items():
        lines = [(where, line) for where, line in tables.read_lines(root / name) if line.strip()]
        if not lines:
            faults.append(f"{name} is empty")
        for where, line in lines:
            entry = re.fullmatch(r'\s*"?(.*?[^\s,;"])"?[\s,;]+(\d+)[\s,;]*', line)
            if entry and (place := pattern.match(path := find(entry[1]))):
                # A list that is named for its domain gives the spelling.
                own = name.rpartition("_")[0]
                domain = own if name_key(own) == name_key(place["domain"]) else place["domain"]
                items.append(Item(path, domain, place["label"], split, where, int(entry[2])))
            else:
                faults.append(f"{where}: expected '{layout}/<file> <label>', found {line[:80]!r}")
    if faults:
        raise UserError(
            "the split lists do not fit. Mend them, so that their paths start at --root; or pass --layout or --table; "
            f"or move them out of {root}, to split its folders 70/30:{listing(faults, 5)}"
        )
    return items


def items_in_table(args: argparse.Namespace, paths: list[str]) -> list[Item]:
    items, faults, find = [], [], file_finder(args.root, paths, outside_too=True)
    for where, record in tables.read_table(args.table, TABLE_COLUMNS, 3):
        path, domain, label = record["path"].strip(), record["domain"].strip(), record["class"].strip()
        split = SPLITS.get(record.get("split", "").strip().lower())
        if not (path and domain and label) or tables.NO_LABEL.fullmatch(label):
            faults.append(f"{where}: the path, domain or class is missing; found {path!r}, {domain!r} and {label!r}")
        elif "split" in record and not split:
            faults.append(f"{where}: the split is train, val or test, not {record['split']!r}")
        items.append(Item(find(path), domain, label, split, where, caption=record.get("caption", "")))
    if faults:
        raise UserError(f"the table has faults:{listing(faults)}")
    if not items:
        raise UserError(f"{args.table} has no rows")
    return items


def without_spares(items: list[Item], notes: list[str]) -> list[Item]:
    """Each image once. In a domain that is split, whatever lies in no split may repeat those that do."""
    splits = defaultdict(set)
    for item in items:
        splits[item.domain].add(item.split)
    kept: dict[str, Item] = {}
    spare, faults = [], []
    for item in items:
        own = splits[item.domain]
        if (item.split is None and len(own) > 1) or (item.split == "val" and "test" in own):
            spare.append(item.path)
        elif kept.setdefault(item.path, item) is not item:
            faults.append(f"{item.where}: {item.path} is listed twice, first in {kept[item.path].where}")
    if faults:
        raise UserError(f"an image belongs to one split. Remove the lines, or the lists, too many:{listing(faults, 5)}")
    if spare:
        notes.append(f"left out {len(spare):,} images that are in neither the training nor the test set: {some(spare)}")
    return list(kept.values())


def shuffle_and_split(items: list[Item]) -> list[Item]:
    """Shuffle each cell by a hash of its file names, and split it unless the dataset does.

    The names are taken from the class's folder on. So the result is the same on every machine, and in any layout.
    """

    def shuffled(item: Item) -> tuple[bytes, str]:
        *folders, name = item.path.split("/")
        below = folders[folders.index(item.label, 1) + 1 :] if item.label in folders[1:] else []
        return hashlib.sha256(os.fsencode("/".join([item.domain, item.label, *below, name]))).digest(), item.path

    # A folder named train, or one that holds everything, sets no images apart.
    splits = {item.split for item in items}
    is_split = len(splits) > 1 and splits != {"train", None}
    cells = defaultdict(list)
    for item in sorted(items, key=shuffled):
        cells[item.domain, item.label].append(item)
    ordered = []
    for _, cell in sorted(cells.items()):
        for i, item in enumerate(cell):
            if not (is_split and item.split):
                item.split = "train" if i < round(TRAIN_SHARE * len(cell)) else "test"
        ordered += cell
    return ordered


def find_items(args: argparse.Namespace, notes: list[str]) -> list[Item]:
    """By a table, by lists, or by the folders alone."""
    root, paths = args.root, list(files_under(args.root))
    if args.table:
        if args.layout:
            raise UserError("--table says where each image belongs, so it takes no --layout")
        return shuffle_and_split(without_spares(items_in_table(args, paths), notes))

    layout = args.layout or LAYOUT
    places = map(compile_layout(layout).match, filter(is_image, paths))
    in_folders = [Item(place.string, place["domain"], place["label"]) for place in places if place]
    lists = find_lists(root, paths, any(item.split in ("val", "test") for item in in_folders))
    items = items_in_lists(root, layout, paths, lists) if lists else in_folders
    classes = {name_key(item.label) for item in items}

    def has_class(path: str) -> bool:
        return any(name_key(folder) in classes for folder in path.split("/")[1:-1])

    if lists:
        cli.say(f"the split is from {some(list(lists))}")
        listed = {name_key(item.domain) for item in items}
        unlisted = {item.domain for item in in_folders if name_key(item.domain) not in listed and has_class(item.path)}
        if unlisted and not args.unlisted:
            raise UserError(
                f"{root} has split lists, but none for {some(sorted(unlisted))}. Pass --unlisted split to split those "
                "70/30 by a hash of their names, or --unlisted skip to leave them out (UNLISTED= with Make)"
            )
        others = [item for item in in_folders if item.domain in unlisted and args.unlisted == "split"]
        return without_spares(items, notes) + shuffle_and_split(without_spares(others, notes))

    # A folder that gives no image at all, though it has the classes, is a domain that the layout misses.
    taken = {item.path for item in items}
    read = {path.split("/")[0] for path in taken}
    ignored = [path for path in paths if "/" in path and path not in taken]
    if missed := [p for p in ignored if is_image(p) and p.split("/")[0] not in read and (has_class(p) or not items)]:
        raise UserError(
            f"the layout {layout} does not fit {some(missed)}. '{{domain}}/**/{{class}}' takes each image's own "
            "folder as its class: pass a --layout (LAYOUT= with Make) that fits"
        )
    cli.say(f"{root} has no split lists: what its folders do not split is split 70/30, by a hash of the names")
    if ignored:
        notes.append(f"ignored {len(ignored):,} files that are not images in {layout}/: {some(ignored)}")
    return shuffle_and_split(without_spares(items, notes))


def suggest_layout(folders: Iterable[str], is_class: Callable[[str], bool], natural: str) -> str:
    """A layout under which the folders that pass `is_class` are classes."""
    nestings = set()  # the folders above each class
    for folder in folders:
        parts = folder.split("/")
        if depths := [i for i, part in enumerate(parts) if i and is_class(part)]:
            nestings.add(tuple(parts[: depths[-1]]))
    if len(set(map(len, nestings))) != 1:
        return "{domain}/**/{class}"
    layout = ""
    for level in map(set, zip(*nestings, strict=True)):
        if name_key(natural) in map(name_key, level):
            layout += "{domain}/"
        elif len(level) == 1:
            layout += f"{level.pop()}/"
        else:
            layout += "{split}/" if any(name.lower() in SPLITS for name in level) else "*/"
    return layout + "{class}" if "{domain}" in layout and layout != "{domain}/" else "{domain}/**/{class}"


def refuse_extra_level(items: list[Item], name_of: Callable[[str], str], args: argparse.Namespace) -> None:
    """An image in a folder that is named for another class than its own would slip past the class split."""
    key_of = functools.cache(lambda folder: name_key(name_of(folder)))
    places = {os.path.dirname(item.path): item for item in items}
    held_out = {key_of(name.strip()) for name in (args.held_out or "").split(",")}
    domains_of = defaultdict(set)
    for item in places.values():
        domains_of[key_of(item.label)].add(item.domain)
    connected = {domain for domains in domains_of.values() if len(domains) > 1 for domain in domains}
    # Whoever gives a layout has seen the folders, so then only the held-out classes are looked for.
    classes = held_out if args.layout else held_out | set(domains_of)

    for folder, item in places.items():
        inner = {key_of(part) for part in folder.split("/")[1:] if part.lower() not in SPLITS} - {key_of(item.label)}
        # Under other names than the classes', an extra level shows as a domain that shares no class.
        if inner & classes or (inner and item.domain not in connected and not args.layout):
            layout = suggest_layout(places, lambda part: key_of(part) in held_out, args.natural or common.NATURAL)
            raise UserError(
                f"the images in {folder}/ would be of the class {item.label!r}. If there is an extra level of folders, "
                f"pass --layout '{layout}' (LAYOUT= with Make). If there is none, say so with --layout '{LAYOUT}', "
                "and rename any such folder that is named for a held-out class"
            )


# ---- The multi-domain dataset: names and captions ----------------------------------------------------------------


def order_labels(items: list[Item]) -> list[str]:
    """The classes' spellings: by their numbers in the lists, and then by name."""
    numbers: dict[str, int] = {}
    owners: dict[int, str] = {}
    for item in items:
        if item.number is not None:
            number, owner = numbers.setdefault(item.label, item.number), owners.setdefault(item.number, item.label)
            if number != item.number or name_key(owner) != name_key(item.label):
                raise UserError(
                    f"{item.where}: {item.label} has label {item.number}, but elsewhere {item.label} has {number} and "
                    f"{owner} has {item.number}. Mend the lists; or, if that folder is no class, pass --layout"
                )
    return sorted(numbers, key=numbers.__getitem__) + sorted({item.label for item in items} - set(numbers))


def read_class_names(path: Path) -> dict[str, str]:
    """A JSON object, or lines of a class as the dataset spells it and then its name. These need no header."""
    if path.suffix.lower() == ".json":
        names = load_json(path)
        if not (isinstance(names, dict) and all(isinstance(name, str) for name in names.values())):
            raise UserError(f"{path} must map each class, as the dataset spells it, to its name")
        return names
    lines = {
        where: line.strip() for where, line in tables.read_lines(path) if line.strip(" \t,;\r\n") not in ("", "sep=")
    }
    if not lines:
        raise UserError(f"{path} is empty")
    first, *others = lines.values()  # the first may be a title
    delimiter = next((mark for mark in "\t;," if all(mark in line for line in others or [first])), " ")
    names = {}
    for where, line in lines.items():
        # ImageNet's own lists give synonyms after the name, or a number before it.
        if synset := re.match(rf"({WNID})\s+(?:\d+\s+)?(\w[^,]*)", line):
            fields = list(synset.groups())
        elif delimiter == " ":
            fields = line.split(maxsplit=1)
        else:
            fields = next(csv.reader(line.splitlines(), delimiter=delimiter, skipinitialspace=True))
        fields = [field.strip(' "') for field in fields if field.strip()]
        if others and line is first and len(fields) == 1:
            fields.append("")  # it names nothing, and is reported if a class then lacks a name
        if len(fields) != 2 or "{" in line or names.setdefault(*fields) != fields[1]:
            raise UserError(f"{where}: expected a class and its one name, as in '028.camel,camel'; found {line[:80]!r}")
    return names


def class_namer(given: dict[str, str]) -> Callable[[str], str]:
    """From a class as the dataset spells it, to its name."""
    by_key = {name_key(label): name for label, name in given.items()}
    imagenet = dict(zip(imagenet_labels(), manifests.imagenet_classes(), strict=True))

    def name_of(label: str) -> str:
        name = given.get(label) or by_key.get(name_key(label)) or imagenet.get(label, label)
        return name.replace("_", " ")

    return name_of


def name_classes(items: list[Item], given: dict[str, str], notes: list[str]) -> dict[str, str]:
    """Each spelling -> its class's name. Spellings of one name are one class, so that none escapes being held out."""
    labels, name_of = order_labels(items), class_namer(given)
    named, present = set(map(name_key, given)), set(map(name_key, labels))
    unnamed, unused = sorted(present - named), sorted(named - present)
    # Numbered from 1 where the dataset starts at 0, every class would get its neighbour's name.
    shifted = any(map(str.isdigit, unnamed)) and any(map(str.isdigit, unused))
    unmatched = f"--class-names has no name for {some(unnamed)}, and one for {some(unused)}"
    if given and (shifted or not named & present):
        raise UserError(f"{unmatched}: its first column must spell and number the classes as the dataset does")
    if unnamed and unused:  # a misspelling, or only a header
        notes.append(unmatched)

    names = {label: name_of(label) for label in labels}
    domains_of, alike = defaultdict(set), defaultdict(list)
    for item in items:
        domains_of[item.label].add(name_key(item.domain))
    for label in labels:
        alike[name_key(names[label])].append(label)
    for spellings in alike.values():
        for a, b in itertools.combinations(spellings, 2):
            # Side by side in one domain they may be meant to differ, as C and C++ do. Only the user can say.
            unclear = domains_of[a] & domains_of[b] and not (a in given and b in given)
            # Two WordNet ids are never one class, though ImageNet calls both a bird and a machine "crane".
            if unclear or re.fullmatch(f"{WNID} {WNID}", f"{a} {b}"):
                raise UserError(
                    f"the classes {a!a} and {b!a} cannot be told apart by name, as both are {names[a]!r}. "
                    "Rename them, or say what each is called in --class-names"
                )
        if len(spellings) > 1:
            name = names[max(spellings, key=lambda label: len(domains_of[label]))]
            names |= dict.fromkeys(spellings, name)
            notes.append(f"{' and '.join(map(ascii, spellings))} are taken as one class, {name!r}")

    if not_words := sorted({name for name in names.values() if re.search(r"\d\d|^[\W\d]*$", name)}):
        notes.append(f"captions and prompts will have names that are not words: {some(not_words)}. See --class-names")
    return names


def name_domains(items: list[Item], notes: list[str]) -> dict[str, str]:
    """Each spelling -> its domain's first."""
    first: dict[str, str] = {}
    names = {}
    for spelling in sorted({item.domain for item in items}):
        names[spelling] = first.setdefault(naming.domain_key(spelling), spelling)
        if names[spelling] != spelling:
            notes.append(f"{names[spelling]!a} and {spelling!a} are taken as one domain")
    return names


def domain_terms(domains: list[str], given: list[str]) -> dict[str, tuple[str, ...]]:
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
        terms[naming.resolve(domain, domains, "domain")] = words
    return terms


def draw_caption(rng: random.Random, name: str, terms: tuple[str, ...]) -> str:
    """The order of these three draws is the authors'."""
    template = rng.choice(TEMPLATES)
    stop = "." if rng.random() < 0.5 else ""
    term = rng.choice(terms)
    article = "" if term == "art" else "an " if term[0] in "aeiou" else "a "
    return template.format(article=article, term=term, name=name) + stop


def read_domains(args: argparse.Namespace) -> Source:
    notes: list[str] = []
    # Captions are drawn in this order: domain by domain, and the training images first.
    items = sorted(find_items(args, notes), key=lambda item: (item.domain, item.split != "train"))
    given = read_class_names(args.class_names) if args.class_names else {}
    if not args.table:
        refuse_extra_level(items, class_namer(given), args)
    class_of, domain_of = name_classes(items, given, notes), name_domains(items, notes)
    classes, domains = list(dict.fromkeys(class_of.values())), sorted(set(domain_of.values()))
    if len(domains) < 2:
        raise UserError(
            f"{args.root} must hold <domain>/<class>/<image> for two domains or more; found {domains}. {PARQUET_ADVICE}"
        )

    if not (args.natural or common.NATURAL in domains) or not (args.held_out or {*common.HELD_OUT} <= {*classes}):
        raise UserError(
            f"{args.root} is not DomainNet, so name its natural domain (--natural, one of {', '.join(domains)}) "
            f"and the classes to hold out (--held-out, some of {', '.join(classes)})"
        )
    if not (args.held_out or any(item.where for item in items)):
        raise UserError(
            f"{args.root} lacks DomainNet's lists (real_train.txt ...), which define its test set: put them there, as "
            "00_get_data.py does. To split the folders 70/30 instead, name the classes with --held-out"
        )
    natural = naming.resolve(args.natural or common.NATURAL, domains, "domain")
    # A class may be asked for by its name, or as the dataset spells it.
    by_key = {name_key(label): name for label, name in class_of.items()} | {name_key(name): name for name in classes}
    asked = args.held_out.strip(", ").split(",") if args.held_out else common.HELD_OUT
    chosen = {
        class_of.get(name.strip()) or by_key.get(name_key(name)) or naming.resolve(name, classes, "class")
        for name in asked
    }
    if len(chosen) == len(classes):
        raise UserError("every class is held out: leave some out of --held-out")

    terms, labels = domain_terms(domains, args.terms), {name: label for label, name in enumerate(classes)}
    standard, aligned = random.Random(CAPTION_SEED), random.Random(CAPTION_SEED)
    rows = []
    for item in items:
        name, domain = class_of[item.label], domain_of[item.domain]
        drawn = draw_caption(standard, name, GENERIC_TERMS + terms[domain])
        rows.append(
            {
                "path": item.path,
                "domain": domain,
                "split": "train" if item.split == "train" else "test",
                "label": labels[name],
                "caption": item.caption if item.caption.strip() else drawn,
                "aligned": draw_caption(aligned, name, GENERIC_TERMS),
            }
        )
    notice = args.root / "NOTICE.txt"  # shown at the top of the report
    info = {
        "domains": domains,
        "classes": classes,
        "natural": natural,
        "held_out": [name for name in classes if name in chosen],
        "notice": notice.read_text("utf-8-sig", "replace").strip() if notice.is_file() else "",
    }
    return Source(args.root, rows, info, notes)


def describe_domains(data: common.Domains) -> list[str]:
    """Show what was understood. Returns notes on the cells that are too small to mean what the study takes them to."""
    small, lacking = [], []
    for i, (domain, cells) in enumerate(zip(data.domains, data.counts, strict=True)):
        captions = [data[row]["caption"] for row in evenly(np.flatnonzero(data.domain == i), 3)]
        test, train = cells.sum(0)
        cli.say(f"{domain}: {train:,} training and {test:,} test images, captioned as {captions}")
        for name, held_out, (test, train) in zip(data.classes, data.held_out, cells, strict=True):
            if held_out and (not train or (test < FEW_TEST_IMAGES and domain != data.natural)):
                small.append(f"{name} in {domain} ({train} training, {test} test)")
            if not train + test:
                lacking.append(f"{name} (not in {domain})")
    notes = []
    if small:
        notes.append(f"held-out classes with few images or none: {some(small, 30)}")
    if lacking:
        notes.append(f"classes that only some domains have, perhaps under another name: {some(lacking, 30)}")
    return notes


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
    paths = filter(is_image, files_under(root))
    return [{"path": path, "label": imagenet_label(path.split("/")[0], root)} for path in paths if "/" in path]


def read_imagenet_captions(args: argparse.Namespace) -> Source:
    everything = args.split == Path("none")
    if not args.images or not (everything or args.split.exists()):
        raise UserError(
            f"ImageNet-Captions needs ImageNet's train folder as --images, and the authors' split in {args.split}, "
            "which `00_get_data.py imagenet-captions` fetches. To use every record, pass --split none"
        )
    rows = []
    try:
        train = set() if everything else set(load_json(args.split)["train"])
        for record in load_json(args.source):
            if everything or record["filename"] in train:
                parts = (record["title"], " ".join(record["tags"] or []), record["description"])
                caption = " ".join("; ".join(filter(None, parts)).split())
                label = imagenet_label(record["wnid"], args.source)
                rows.append({"path": f"{record['wnid']}/{record['filename']}", "caption": caption, "label": label})
    except (KeyError, TypeError) as error:
        raise UserError(
            f"{args.source} must be a list of {{filename, wnid, title, tags, description}}, "
            f"and its split an object with a train list ({error!r})"
        ) from None
    mapping = read_mapping(args.mapping) if args.mapping else None
    return Source(args.images, rows, {"labels": len(imagenet_labels()), "maps_to": mapping})


def read_imagenet_val(args: argparse.Namespace) -> Source:
    root = args.source
    rows, files = wnid_rows(root), {Path(path).stem: path for path in files_under(root) if is_image(path)}
    if all("/" in path for path in files.values()):
        return Source(root, rows)
    if not args.solution:
        raise UserError(
            f"{root} has {len(files) - len(rows):,} images outside <wnid> folders, and {len(rows):,} in them. "
            "Sort them all, or pass LOC_val_solution.csv as --solution"
        )
    rows = []
    for where, record in tables.read_table(args.solution, {"ImageId": ["imageid"], "boxes": ["predictionstring"]}, 2):
        name, wnid = record["ImageId"].strip(), record["boxes"].strip().partition(" ")[0]
        rows.append({"path": files.pop(name, f"{name}.JPEG"), "label": imagenet_label(wnid, where)})
    if files:
        raise UserError(f"{args.solution} has no label for {len(files):,} images:{listing([*files.values()])}")
    return Source(root, sorted(rows, key=lambda row: (row["label"], row["path"])))


def read_imagenet_sketch(args: argparse.Namespace) -> Source:
    """Captions are drawn for every image, but only classes that the dataset lacks are kept."""
    mapping, names, rng = read_mapping(args.mapping), manifests.imagenet_classes(), random.Random(CAPTION_SEED)
    rows = wnid_rows(args.source)
    for row in rows:
        row["caption"] = rng.choice(SKETCH_TEMPLATES).format(names[row["label"]]) + ("." if rng.random() < 0.5 else "")
    return Source(args.source, [row for row in rows if str(row["label"]) not in mapping], {"maps_to": mapping})


# ---- Base sets. Their rows are never all in memory ---------------------------------------------------------------


def base_table(args: argparse.Namespace) -> Iterator[tuple[str, str]]:
    """Each image's absolute path, and its caption.

    Relative paths start at --images, or at the table's folder, or at the current one.
    """
    start = args.images and os.path.abspath(args.images)
    for where, record in tables.read_table(args.source, BASE_COLUMNS, 2):
        name = record["filepath"].strip().replace("\\", "/")
        if not name or "://" in name:
            raise UserError(f"{where}: the filepath is {name!r}. {URL_ADVICE}")
        if not start:
            here = os.path.exists(name) and not (args.source.parent / name).exists()
            start = os.path.abspath("" if here else args.source.parent)
        yield os.path.normpath(os.path.join(start, name)), record["title"]


def read_base_table(args: argparse.Namespace) -> Source:
    root = ""  # the deepest folder that holds every image, so that the set can move
    for path, _ in base_table(args):
        if not (root and path.startswith(root + os.sep)):
            root = os.path.commonpath([root or os.path.dirname(path), path])
    rows = ({"path": path[len(root) :].lstrip(os.sep), "caption": caption} for path, caption in base_table(args))
    return Source(Path(root), rows)


def pair_up(names: Iterable[str], locate: Callable[[str], Json], opened: Callable[[str], Any]) -> list[Json]:
    """A row for each KEY.jpg and KEY.txt of a shard. `locate` says where a name's bytes are."""
    samples: dict[str, dict[str, str]] = defaultdict(dict)
    for name in names:
        key, suffix = os.path.splitext(name)
        if suffix.lower() in (".txt", *IMAGE_SUFFIXES):
            samples[key][suffix.lower()] = name
    rows = []
    for key, members in samples.items():
        image = next((members[suffix] for suffix in IMAGE_SUFFIXES if suffix in members), "")
        text = members.get(".txt")
        row = locate(image or members[".txt"])
        if image and text:
            try:
                with opened(text) as file:
                    row["caption"] = file.read(2 * MAX_CAPTION_BYTES).decode("utf-8-sig").rstrip("\r\n")
            except UnicodeDecodeError:
                row["fault"] = "its caption is not UTF-8"
        elif image and ".txt" in samples.get(os.path.splitext(key)[0], ()):
            continue  # KEY.mask.png
        else:
            row["fault"] = "no .txt caption beside it" if image else "no image beside it"
        rows.append(row)
    return rows


def index_shard(root: Path, path: str) -> list[Json]:
    """The rows of a folder or an uncompressed tar. A cut-off tar gives its whole samples and one fault."""
    if (root / path).is_dir():
        return pair_up(files_under(root, path), lambda name: {"path": name}, lambda name: open(root / name, "rb"))  # noqa: SIM115

    members: dict[str, tarfile.TarInfo] = {}
    faults, size = [], (root / path).stat().st_size

    def locate(name: str) -> Json:
        return {"path": path, "member": name, "offset": members[name].offset_data, "size": members[name].size}

    with open(root / path, "rb") as file:
        try:
            tar = tarfile.TarFile(fileobj=file)
            for member in tar:
                whole = member.isfile() and member.offset_data + member.size <= size
                wanted = whole and not any(map(is_junk, Path(member.name).parts))
                if wanted and members.setdefault(member.name, member) is not member:
                    faults.append(locate(member.name) | {"fault": "in the tar twice"})
            file.seek(tar.offset)  # tarfile takes a bad header for the end
            if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError("no end marker")
        except tarfile.ReadError as error:
            faults.append({"path": path, "fault": f"the tar is cut off, damaged or compressed ({error})"})
        return faults + pair_up(members, locate, lambda name: tar.extractfile(members[name]))


def for_training(path: Path) -> bool:
    """By a shard's or a table's path below the base set's folder."""
    words = {SPLITS[word.lower()] for word in SPLIT_WORD.findall(str(path))}
    return words <= {"train"} and not any(map(is_junk, path.parts))


def find_shards(root: Path, folder: Path = Path()) -> Iterator[str]:
    """Training tars, and img2dataset's numbered folders, up to one folder down."""
    for name in sorted(os.listdir(root / folder)):
        path = folder / name
        if not for_training(path):
            continue
        if name.isdigit() if (root / path).is_dir() else name.lower().endswith(".tar"):
            yield str(path)
        elif (root / path).is_dir() and not folder.name:
            yield from find_shards(root, path)


def read_shards(args: argparse.Namespace) -> Source:
    root, shards = args.source.parent, [args.source.name]
    if args.source.is_dir():
        root, shards = args.source, list(find_shards(args.source))
    indexed = loading.load(functools.partial(index_shard, root), shards, args.workers)
    return Source(root, itertools.chain.from_iterable(indexed))


# ---- What a manifest is made from --------------------------------------------------------------------------------


def find_sources(args: argparse.Namespace) -> Callable[[argparse.Namespace], Source]:
    """Fill in the files that lie in their usual places, and return the reader that fits."""
    source = args.root if args.command == "domains" else args.source
    if not source.exists():
        raise UserError(f"{source} does not exist; docs/datasets.md shows the expected layouts")
    if args.command == "domains":
        return read_domains
    if args.command == "imagenet-sketch":
        return read_imagenet_sketch
    if args.command == "imagenet-val":
        places = [folder / "LOC_val_solution.csv" for folder in (source, *source.resolve().parents)]
        args.solution = args.solution or next(filter(Path.is_file, places), None)
        return read_imagenet_val

    if source.suffix.lower() == ".json":
        args.split = args.split or source.with_name("imagenet_captions_train_val_split.json")
        args.mapping = args.mapping or next(source.parent.glob("in_to_dn_mapping.json"), None)
        return read_imagenet_captions
    if source.suffix.lower() == ".tar" or (source.is_dir() and any(find_shards(source))):
        return read_shards
    tables = [source] if source.is_file() else [p for p in source.glob("*.[tc]sv") if for_training(Path(p.name))]
    if len(tables) != 1 or source.suffix.lower() == ".parquet":
        raise UserError(
            f"--source {source} must be a table, or a folder of training tars, of img2dataset's folders (00000/ ...) "
            f"or with one table. {PARQUET_ADVICE}"
        )
    args.source = tables[0]
    try:
        next(base_table(args), None)
    except UserError as error:  # as CC3M is published, it has no header
        raise UserError(f"{error}. {URL_ADVICE}") from None
    return read_base_table


def source_files(args: argparse.Namespace, paths: Iterable[Path], read: object) -> Iterator[str | Path]:
    """Every file that may decide the rows: those that the flags name or hold, and those that a table names."""
    for path in paths:
        if not path.is_dir():
            yield path
        elif read is not read_base_table:  # its --images may be one folder of millions
            yield from (os.path.join(path, name) for name in files_under(path))
    if read is read_base_table:
        yield from (path for path, _ in base_table(args))
    elif read is read_domains and args.table:  # it may name images outside --root
        yield from (args.root / record["path"].strip() for _, record in tables.read_table(args.table, TABLE_COLUMNS, 3))


def digest_sources(args: argparse.Namespace, read: object) -> str:
    """A digest of this script, the flags that decide the rows, and each source file's place, size and time."""
    incidental = ("work", "data_root", "workers", "decode_share")
    flags = {key: value for key, value in vars(args).items() if key not in incidental}
    paths = {key: value.absolute() for key, value in flags.items() if isinstance(value, Path)}
    summary = hashlib.sha256(Path(__file__).read_bytes() + repr(flags | paths).encode())
    for path in source_files(args, paths.values(), read):
        summary.update(os.fsencode(f"{path} {file_state(path)}\n"))
    return summary.hexdigest()[:16]


# ---- Checking images ---------------------------------------------------------------------------------------------


class Check(NamedTuple):
    """What opening an image showed."""

    fingerprint: str = ""  # a manifests.FINGERPRINT, in hex
    pixels: int = 0
    fault: str = ""


def check_image(root: Path, row: Json) -> Check:
    try:
        image = imaging.decode_image(imaging.read_sample(root, row))
    except (OSError, ValueError) as error:
        return Check(fault=f"{getattr(error, 'strerror', None) or error}")
    return Check((imaging.pixel_hash(image) + imaging.look(image).tobytes()).hex(), image.width * image.height)


def check_chunk(root: Path, saved: Path, numbered: tuple[int, list[Json]]) -> list[tuple[Json, Check]]:
    """Each full chunk is saved under a name that changes with its files, so a job that was stopped goes on."""
    _, rows = numbered
    states = {path: file_state(root / path) for path in {row["path"] for row in rows}}  # a tar has many rows
    path = saved / f"checks-{files.digest([numbered, states])}.json"
    if path.exists():
        checks = [Check(*fields) for fields in files.read_json(path)["checks"]]
    else:
        checks = [check_image(root, row) for row in rows]
        if len(rows) == CHUNK:
            files.write_json(path, {"checks": checks}, indent=None)
    return list(zip(rows, checks, strict=True))


def checked_rows(source: Source, args: argparse.Namespace, saved: Path) -> Iterator[tuple[Json, Check]]:
    rows = iter(source.rows)
    if args.skip_images:
        return ((row, Check()) for row in rows)
    chunks = iter(lambda: list(itertools.islice(rows, CHUNK)), [])  # until one is empty
    checked = loading.load(functools.partial(check_chunk, source.root, saved), enumerate(chunks), args.workers)
    return itertools.chain.from_iterable(checked)


# ---- Writing -----------------------------------------------------------------------------------------------------


def images_of(rows_file: str | Path, prints_file: str | Path) -> Iterator[tuple[str, bytes]]:
    """Each image of a manifest, and the hash of its pixels."""
    with open(rows_file, "rb") as lines, open(prints_file, "rb") as prints:
        for line in lines:
            yield imaging.describe(Path(), json.loads(line)), prints.read(manifests.FINGERPRINT.itemsize)[:8]


def differences(before: Json, now: Json, old: Iterator[Any], new: Iterator[Any]) -> list[str]:
    """Why a manifest's digest would change, given its two headers and its images_of."""
    if before["checked"] != now["checked"]:
        return ["its images were checked, and --skip-images is given" if before["checked"] else "it had --skip-images"]
    causes = [
        f"{name} changed from {before.get(key)} to {now.get(key)}"
        for key, name in (("held_out", "the held-out classes"), ("natural", "the natural domain"))
        if before.get(key) != now.get(key)
    ]
    # An image that both have cancels out as they are read side by side, so only the differences are kept.
    balance: dict[tuple[str, bytes], int] = {}
    for pair in itertools.zip_longest(old, new):
        for image, sign in zip(pair, (-1, 1), strict=True):
            if image and (total := balance.pop(image, 0) + sign):
                balance[image] = total
        if len(balance) > 1_000_000:
            return [*causes, "most of its images are others, or in another order"]
    gone = {name for (name, _), total in balance.items() if total < 0}
    come = {name for (name, _), total in balance.items() if total > 0}
    for verb, names in (("added", come - gone), ("removed", gone - come), ("overwritten", come & gone)):
        if names:
            causes.append(f"images were {verb}: {some(sorted(names))}")
    return causes or ["the images are the same, but their split, classes, captions or order changed"]


def refuse_under_runs(folder: Path, before: Json, now: Json, images: Iterator[Any]) -> None:
    """Runs that were made from the old manifest could be neither continued nor compared with new ones."""
    configs = sorted(folder.parents[1].glob("runs/*/config.json"))
    runs = [path.parent.name for path in configs if load_json(path)["data"].get(folder.name) == before["digest"]]
    if runs:
        causes = differences(before, now, images_of(folder / "rows.jsonl", folder / "fingerprints.bin"), images)
        raise UserError(
            f"{folder} would change, but runs were made from it ({some(runs, 2)}). Restore the data and the flags, "
            f"or study the new ones in another --work (WORK= with Make):{listing(causes)}"
        )


def write_manifest(folder: Path, before: Json, source: Source, args: argparse.Namespace) -> Json:
    """Write the rows, and return the header. `before` is the header of the manifest that is there, if any."""
    root, work = Path(os.path.abspath(source.root)), Path(os.path.abspath(args.work))
    domains = source.info.get("domains", [])
    content = hashlib.sha256(json.dumps(source.info | {"notice": None}, sort_keys=True).encode())
    index, file_states = (
        bytearray(),
        bytearray(),
    )  # of INDEX and manifests.FILE_STATE, as Python's objects would not fit
    faults, last_path = [], None
    count = empty_captions = pixels = 0

    with files.atomic(folder / "rows.jsonl") as lines, files.atomic(folder / "fingerprints.bin") as prints:
        for row, check in cli.progress(checked_rows(source, args, folder / "checked"), folder.name, unit=" images"):
            if "caption" in row:
                text = row["caption"].encode(errors="replace")  # JSON can hold half a character
                row["caption"] = text.decode()
                if len(text) > MAX_CAPTION_BYTES:
                    row["fault"] = f"its caption is over the limit of {MAX_CAPTION_BYTES:,} bytes"
            if fault := row.get("fault", check.fault):
                faults.append(f"{imaging.describe(root, row)}: {fault}")
                continue
            if row["path"] != last_path:  # a tar is one file of many rows
                file_states += struct.pack("<qqq", count, *file_state(root / row["path"]))
                last_path = row["path"]
            line, fingerprint = json.dumps(row).encode() + b"\n", bytes.fromhex(check.fingerprint)
            domain, train = domains.index(row["domain"]) if domains else -1, row.get("split") != "test"
            index += struct.pack("<qiih?", lines.tell(), len(line), row.get("label", -1), domain, train)
            lines.write(line)
            prints.write(fingerprint)
            content.update(line + fingerprint[:8])
            count += 1
            pixels += check.pixels
            empty_captions += not row.get("caption", "-").strip()

        if faults and not (args.drop_unreadable and count):
            remedy = "Mend them, or pass --drop-unreadable" if count else "Check the dataset's path"
            raise UserError(f"{len(faults):,} samples cannot be used. {remedy}:{listing(faults)}")
        if not count:
            raise UserError(f"found no images for {folder.name}; docs/datasets.md shows the expected layout")

        digest, states = content.hexdigest()[:16], np.frombuffer(file_states, manifests.FILE_STATE)
        header = source.info | {
            # Runs know their data by the digest. An earlier release could store one that is not the content's.
            "digest": before["digest"] if before.get("content") == digest else digest,
            "content": digest,
            "root": str(root.relative_to(work) if root.is_relative_to(work) else root),
            "first_file_bytes": int(states["size"][0]) or None,  # by which a dataset that has moved is found
            "rows": count,
            "pixels": pixels,
            "checked": not args.skip_images,
            "dropped": len(faults),
            "empty_captions": empty_captions,
        }
        if before and before["digest"] != header["digest"]:
            lines.flush()
            prints.flush()
            refuse_under_runs(folder, before, header, images_of(lines.name, prints.name))
            (folder / "manifest.json").unlink()  # it vouches for the other files, so it goes before they change

    save_array(folder / "index.npy", np.frombuffer(index, INDEX))
    save_array(folder / "files.npy", states)
    files.write_json(folder / "dropped.json", {"dropped": faults})
    files.write_json(folder / "manifest.json", header)
    shutil.rmtree(folder / "checked", ignore_errors=True)
    cli.say(f"{folder}: {count:,} rows, {empty_captions:,} empty captions kept, {len(faults):,} dropped")
    return header


def save_array(path: Path, array: np.ndarray) -> None:
    with files.atomic(path) as file:
        np.save(file, array)


def update_manifest(name: str, args: argparse.Namespace) -> None:
    folder = args.work / "manifests" / name
    header_file, read = folder / "manifest.json", find_sources(args)
    made_from = digest_sources(args, read)  # before they are read, so that a change meanwhile shows next time
    with files.lock(folder / ".lock", wait=True):
        before = files.read_json(header_file) if header_file.exists() else {}
        if before.get("made_from") == made_from and set(os.listdir(folder)) >= MANIFEST_FILES:
            cli.say(f"{folder} is up to date")
            return
        source = read(args)
        header = write_manifest(folder, before, source, args)
        notes = source.notes + (describe_domains(common.Domains(args.work)) if name == "domains" else [])
        for note in notes:
            cli.warn(note)
        files.write_json(folder / "notes.json", {"notes": notes})  # `make inspect` shows them again
        files.write_json(header_file, header | {"made_from": made_from})  # last, so it says that all is there


# ---- The image cache ---------------------------------------------------------------------------------------------


def cache_entry(manifest: Manifest, scaled: bool, row: int) -> tuple[bytes, int, int]:
    """An image's exact pixels, height and width. If `scaled`: a file whose short side is CACHE_SIDE at most, 0, 0."""
    image = manifest.checked_image(row)  # training trusts the cache
    if not scaled:
        return image.tobytes(), image.height, image.width
    scale = CACHE_SIDE / min(image.size)
    if scale >= 1:
        return imaging.read_sample(manifest.root, manifest[row]), 0, 0
    file, size = io.BytesIO(), (round(image.width * scale), round(image.height * scale))
    image.resize(size, Image.Resampling.BICUBIC).save(file, "JPEG", quality=90)
    return file.getvalue(), 0, 0


def cache_entries(manifest: Manifest, scaled: bool, rows: range) -> list[tuple[bytes, int, int]]:
    return [cache_entry(manifest, scaled, row) for row in rows]


def write_cache(manifest: Manifest, scaled: bool, workers: int) -> None:
    path = manifest.cache_file(scaled)
    places_file = path.with_suffix(".npy")
    with files.lock(manifest.folder / ".lock", wait=True):
        if path.exists() and places_file.exists():
            return
        places = np.zeros(len(manifest), manifests.PLACE)
        groups = chunks(range(len(manifest)), 64)
        loaded = loading.load(functools.partial(cache_entries, manifest, scaled), groups, workers)
        with files.atomic(path) as file:
            entries = itertools.chain.from_iterable(loaded)
            for row, (data, *size) in enumerate(cli.progress(entries, "caching", total=len(manifest))):
                places[row] = (file.tell(), *size)
                file.write(data)
            save_array(places_file, places)


def update_decoded(manifest: Manifest, args: argparse.Namespace) -> None:
    """A small dataset is decoded once, for all of a study's runs. Pixels that no manifest has any more are deleted."""
    fits = 0 < 3 * manifest.info["pixels"] <= min(args.decode_share * hardware.host_memory(), DECODED_BYTES)
    for path in args.work.glob(f"cache/{manifest.name}-{'?' * 16}/decoded-*"):
        if not fits or path.with_suffix(".bin") != manifest.cache_file(False):
            path.unlink()
    if fits:
        write_cache(manifest, False, args.workers)


def parse_args() -> argparse.Namespace:
    parser = cli.new_parser(__doc__)
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, about: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=about, allow_abbrev=False)
        cli.add_work_args(added)
        added.add_argument("--workers", type=COUNT, default=hardware.cores())
        return added

    domains = command("domains", "DomainNet, or any images with a domain and a class")
    domains.add_argument("--root", type=Path, required=True, help="the folder of the images and any split lists")
    domains.add_argument("--natural", help="the natural domain (default: DomainNet's)")
    domains.add_argument("--held-out", help="the held-out classes, as A,B (default: DomainNet's)")
    domains.add_argument("--layout", help=f"of the folders, with {{split}}, * and ** (default: {LAYOUT})")
    domains.add_argument("--table", type=Path, help="CSV or JSON Lines: path, domain, class, any split or caption")
    domains.add_argument("--unlisted", choices=["split", "skip"], help="what to do with domains that have no lists")
    domains.add_argument("--class-names", type=Path, help="lines of a class as it is spelled, and its name")
    domains.add_argument("--terms", action="extend", nargs="+", default=[], help="for captions: DOMAIN=WORD,WORD")

    base = command("base", "natural image-text pairs: a TSV, a folder of shards, or ImageNet-Captions' JSON")
    base.add_argument("--name", required=True, help="what 03_train.py --base calls it")
    base.add_argument("--images", type=Path, help="ImageNet's train folder, or where a TSV's relative paths start")
    base.add_argument("--split", type=Path, help="ImageNet-Captions' split, or none (default: beside the source)")
    base.add_argument("--mapping", type=Path, help="in_to_dn_mapping.json (default: beside the source)")

    val = command("imagenet-val", "ImageNet validation, for 04_eval.py --imagenet")
    val.add_argument("--solution", type=Path, help="LOC_val_solution.csv (default: in or above the source)")

    sketch = command("imagenet-sketch", "ImageNet-Sketch, for the overlap experiment")
    sketch.add_argument("--mapping", type=Path, required=True, help="in_to_dn_mapping.json")

    for reader in (base, val, sketch):
        reader.add_argument("--source", type=Path, required=True)
    for reader in (domains, base, val, sketch):
        reader.add_argument("--skip-images", action="store_true", help="open no image, so no copy can be found")
        reader.add_argument("--drop-unreadable", action="store_true", help="drop, and count, broken samples")
        reader.add_argument(
            "--decode-share",
            type=cli.number(float, 0, 1),
            default=0.1,
            help="keep the decoded images in WORK/cache if they fit this share of memory, and 8 GB (default: 0.1)",
        )

    cache = command("cache", "scaled-down images, for 03_train.py --image-cache")
    cache.add_argument("manifests", nargs="+", help="folder names under WORK/manifests")
    return parser.parse_args()


def main() -> None:
    args = parse_args()
    if args.command == "cache":
        for name in args.manifests:
            manifest = Manifest(args.work, name, args.data_root)
            write_cache(manifest, True, args.workers)
            cli.say(f"{name} is cached in {manifest.cache_file(True)}")
        return
    name = args.command
    if name == "base":
        if args.name != naming.slug(args.name) or args.name in ("", "none"):
            raise UserError("--name takes letters, digits, - and _, and cannot be 'none'")
        name = manifests.BASE_PREFIX + args.name
    update_manifest(name, args)
    update_decoded(Manifest(args.work, name), args)


if __name__ == "__main__":
    common.run(main)

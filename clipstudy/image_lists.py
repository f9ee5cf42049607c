"""Reading the files that name a multi-domain dataset's images: split lists like DomainNet's, and tables."""

from __future__ import annotations

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

from clipstudy import cli, folders, tables
from clipstudy.cli import UserError
from clipstudy.files import Json
from clipstudy.folders import SPLIT_WORD
from clipstudy.items import Item
from clipstudy.layouts import Layout
from clipstudy.manifests import SPLITS
from clipstudy.naming import name_key

# The names that a table may give to each column. The first name that the table has is used.
TABLE_COLUMNS: Json = {
    "path": ("path", "filepath", "file_path", "image_path", "filename", "file_name", "file", "image"),
    "domain": ("domain",),
    "class": ("class_name", "class", "label", "category", "y"),
    "split": ("split",),
    "caption": ("caption",),
}
TOP_LIST = re.compile(rf"(?P<domain>[^/]+)_({'|'.join(SPLITS)})\.txt")  # as DomainNet names them: real_train.txt
LIST_LINE = re.compile(r'\s*"?(?P<path>.*?[^\s,;"])"?[\s,;]+(?P<number>\d+)[\s,;]*')


class FileFinder:
    """Finds the file under `root` that a list or a table means.

    The path may have been written on another machine: with backslashes, in another Unicode form, or with more or
    fewer folders in front. A table may mean a file outside `root`. A list may not: if a list names such a file, the
    list was copied together with its images, and the copies are meant.
    """

    def __init__(self, root: Path, paths: list[str], allow_outside: bool) -> None:
        self.root = root
        self.allow_outside = allow_outside
        self.paths_by_name = defaultdict(list)
        for path in paths:
            self.paths_by_name[os.path.basename(self.normalize(path))].append(path)

    @staticmethod
    def normalize(path: str) -> str:
        return "/" + unicodedata.normalize("NFC", path).replace("\\", "/").removeprefix("./")

    def find(self, written: str) -> str:
        """Return the path relative to `root`. If no file or several files fit, it is later reported as missing."""
        full_path = os.path.join(self.root, written)
        relative = os.path.relpath(full_path, self.root)
        if os.path.exists(full_path) and (self.allow_outside or not relative.startswith("../")):
            return relative

        wanted = self.normalize(written)
        matches = []
        for path in self.paths_by_name[os.path.basename(wanted)]:
            candidate = self.normalize(path)
            if candidate.endswith(wanted) or wanted.endswith(candidate):
                matches.append(path)
        return matches[0] if len(matches) == 1 else written


# ---- Split lists ----------------------------------------------------------------------------------------------------


def looks_like_a_list(root: Path, path: str) -> bool:
    """Say whether a file assigns images to splits. Its contents decide, because logs are also called train.txt."""
    names_a_split = bool(SPLIT_WORD.search(path))
    if not (path.lower().endswith((".csv", ".tsv")) or (path.endswith(".txt") and names_a_split)):
        return False
    with open(root / path, errors="ignore") as file:
        start = file.read(2000).replace("\0", "")  # without its zero bytes, UTF-16 is recognised too
    words = re.findall(r"[\w.]+", start.lower())
    return any(map(folders.is_image, words)) and (names_a_split or "split" in words)


def find_lists(root: Path, paths: list[str], folders_are_split: bool) -> list[str]:
    """Return the split lists that the dataset's split comes from, if any.

    Lists that are named like DomainNet's always count. Other lists may cover only a subset of the images, so they
    count only if the dataset has no folders such as `train` and `test`.
    """
    top_lists = [path for path in paths if TOP_LIST.fullmatch(path)]
    if top_lists or folders_are_split:
        return top_lists
    return [path for path in paths if looks_like_a_list(root, path)]


def read_list(root: Path, name: str, split: str, layout: Layout, finder: FileFinder, errors: list[str]) -> list[Item]:
    """Read the lines `<path> <class number>` of one list. A line that does not fit is added to `errors`."""
    lines = [(where, line) for where, line in tables.read_lines(root / name) if line.strip()]
    domain_in_name = name.rpartition("_")[0]
    items = []
    for where, line in cli.progress(lines, f"reading {name}", unit=" lines"):
        entry = LIST_LINE.fullmatch(line)
        item = layout.item(finder.find(entry["path"]), split) if entry else None
        if not (entry and item):
            errors.append(f"{where}: expected '{layout.text}/<file> <label>', found {line[:80]!r}")
            continue
        if name_key(item.domain) == name_key(domain_in_name):
            item.domain = domain_in_name  # the list's name decides how the domain is spelled
        item.where = where
        item.number = int(entry["number"])
        items.append(item)
    return items


def read_lists(root: Path, names: list[str], layout: Layout, paths: list[str], in_folders: list[Item]) -> list[Item]:
    """Read a dataset's split lists. `in_folders` are all the images that its folders hold."""
    finder = FileFinder(root, paths, allow_outside=False)
    items: list[Item] = []
    errors: list[str] = []
    empty_lists = []
    families: dict[tuple[str, str], dict[str, str | None]] = defaultdict(dict)  # lists that differ only in the split

    for name in names:
        words = SPLIT_WORD.findall(name)
        family = SPLIT_WORD.sub("", name)
        # PACS's "test" list is the whole domain, for methods that never train on it. Its crossval list is the test set.
        if not words or name.endswith("_test_kfold.txt"):
            families[family, ""][name] = None
            continue
        listed = read_list(root, name, SPLITS[words[-1].lower()], layout, finder, errors)
        if not listed:
            empty_lists.append(name)

        # In `train_validation.txt`, one word may be the name of the listed images' domain. The other is the split.
        domains = {item.domain for item in listed}
        domain_word = ""
        if len(words) > 1 and len(domains) == 1 and domains <= set(words):
            domain_word = domains.pop()
            words.remove(domain_word)
        split = SPLITS[words[-1].lower()]
        for item in listed:
            item.split = split
        families[family, domain_word][name] = split
        items += listed

    # A missing or empty list usually means a broken download. It is harmless if the domain's other lists name all of
    # its images: then the domain simply has no images in that split.
    complete_domains = fully_listed_domains(items, in_folders)

    def is_of_complete_domain(name: str) -> bool:
        match = TOP_LIST.fullmatch(name)
        return match is not None and name_key(match["domain"]) in complete_domains

    dataset_is_split = has_train_and_test({item.split for item in items})
    for lists in families.values():
        is_harmless = dataset_is_split and all(map(is_of_complete_domain, lists))
        if not (has_train_and_test(set(lists.values())) or is_harmless):
            raise UserError(
                f"{root} has {cli.listed(lists)}, but a split needs a train list and also a test or validation list. "
                "Add the missing list, or pass a table with --table, or move these files out of the dataset's folder"
            )
    for name in empty_lists:
        is_harmless = dataset_is_split and is_of_complete_domain(name)
        if not is_harmless and not (root / name).read_bytes().decode("utf-8-sig").strip():
            errors.append(f"{name} is empty")
    if errors:
        raise UserError(
            "the split lists do not fit the dataset. Fix them so that their paths start at --root, or pass --layout "
            f"or --table. To split each cell 70/30 instead, move the lists out of {root}:{cli.listing(errors, 5)}"
        )
    return items


def has_train_and_test(splits: set[str | None]) -> bool:
    return "train" in splits and ("test" in splits or "val" in splits)


def fully_listed_domains(listed: list[Item], in_folders: list[Item]) -> set[str]:
    """Return the name keys of the domains that have images, all of which are in a list."""
    listed_paths = {item.path for item in listed}
    present = {item.domain for item in in_folders}
    incomplete = {item.domain for item in in_folders if item.path not in listed_paths}
    return set(map(name_key, present)) - set(map(name_key, incomplete))


# ---- Tables ---------------------------------------------------------------------------------------------------------


def table_records(table: Path) -> Iterator[tuple[str, Json]]:
    """Yield each row of a dataset's table, with its place for messages."""
    records = tables.read_table(table, TABLE_COLUMNS, 3)
    yield from cli.progress(records, f"reading {table.name}", total=folders.count_lines(table), unit=" rows")


def read_table(root: Path, table: Path, paths: list[str]) -> list[Item]:
    """Read a table with a path, a domain and a class in each row, and perhaps a split and a caption."""
    finder = FileFinder(root, paths, allow_outside=True)
    items = []
    errors = []
    for where, record in table_records(table):
        path = record["path"].strip()
        domain = record["domain"].strip()
        label = record["class"].strip()
        split = SPLITS.get(record.get("split", "").strip().lower())
        if not (path and domain and label) or tables.NO_LABEL.fullmatch(label):
            errors.append(f"{where}: the path, domain or class is missing; found {path!r}, {domain!r} and {label!r}")
        elif "split" in record and not split:
            errors.append(f"{where}: the split is train, val or test, not {record['split']!r}")
        items.append(Item(finder.find(path), domain, label, split, where, caption=record.get("caption", "")))
    if errors:
        raise UserError(f"the table has errors:{cli.listing(errors)}")
    if not items:
        raise UserError(f"{table} has no rows")
    if not items[0].split:
        take_splits_from_paths(items)
    return items


def take_splits_from_paths(items: list[Item]) -> None:
    """Give a table without a split column the splits that its paths name, as in `photo/test/dog/1.jpg`.

    A table has no layout, so a folder called `train` could be a split, a domain or a class. What the folders of that
    name and level contain decides. A split holds several classes. A domain's folder holds only that domain.
    """
    domains_in = defaultdict(set)  # by the folder's level and name
    classes_in = defaultdict(set)  # by the domain too, because domains may be nested differently
    images_in: Counter[tuple[str, int, str]] = Counter()
    images_of_cell = Counter((item.domain, item.label) for item in items)
    for item in items:
        for level, folder in enumerate(item.path.split("/")):
            if folder.lower() in SPLITS:
                domains_in[level, folder].add(name_key(item.domain))
                classes_in[item.domain, level, folder].add(name_key(item.label))
                images_in[item.domain, level, folder] += 1

    for item in items:
        class_level = None
        for level, folder in enumerate(item.path.split("/")):
            if folder.lower() not in SPLITS:
                continue
            if item.domain_level is None and domains_in[level, folder] == {name_key(folder)}:
                item.domain_level = level
            elif len(classes_in[item.domain, level, folder]) == 1:
                # The table may number its classes. Then a class's folder is the one that holds the whole cell.
                holds_whole_cell = images_in[item.domain, level, folder] == images_of_cell[item.domain, item.label]
                is_numbered = item.label.replace(".", "").isdigit()
                if name_key(folder) == name_key(item.label) or (is_numbered and holds_whole_cell):
                    class_level = level
        item.take_split_from_folders(class_level)

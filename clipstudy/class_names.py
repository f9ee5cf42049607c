"""Turning a dataset's spellings of its classes and domains into the names that captions and prompts use."""

from __future__ import annotations

import csv
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

from clipstudy import cli, folders, imagenet, manifests, naming, tables
from clipstudy.cli import UserError
from clipstudy.items import Item
from clipstudy.naming import name_key

WNID = r"n\d{8}"  # a WordNet id, which is how ImageNet spells a class


def read_class_names(path: Path) -> dict[str, str]:
    """Read the file of --class-names, which maps each class as the dataset spells it to the class's name.

    The file is a JSON object, or has lines such as `028.camel,camel`. It needs no header.
    """
    if path.suffix.lower() == ".json":
        content = folders.load_json(path)
        if not (isinstance(content, dict) and all(isinstance(name, str) for name in content.values())):
            raise UserError(f"{path} must map each class, as the dataset spells it, to its name")
        return content

    lines = []
    for where, line in tables.read_lines(path):
        if line.strip(" \t,;\r\n") not in ("", "sep="):  # Excel writes empty rows as `,,`, and may start with `sep=;`
            lines.append((where, line.strip()))
    if not lines:
        raise UserError(f"{path} is empty")

    # The first line may be a title, so it does not help to choose the delimiter.
    body = [line for _, line in lines[1:] or lines]
    delimiters = [mark for mark in "\t;," if all(mark in line for line in body)]
    delimiter = delimiters[0] if delimiters else " "

    names: dict[str, str] = {}
    for position, (where, line) in enumerate(lines):
        fields = split_names_line(line, delimiter)
        if position == 0 and len(lines) > 1 and len(fields) == 1:
            fields.append("")  # a title. If it is really a class, that class is later reported as having no name
        if len(fields) != 2 or "{" in line or names.get(fields[0], fields[1]) != fields[1]:
            raise UserError(f"{where}: expected a class and its one name, as in '028.camel,camel'; found {line[:80]!r}")
        names[fields[0]] = fields[1]
    return names


def split_names_line(line: str, delimiter: str) -> list[str]:
    """Split a line of --class-names into its fields, without the empty ones."""
    # ImageNet's own lists put a number before the name, or synonyms after it.
    synset = re.match(rf"({WNID})\s+(?:\d+\s+)?(\w[^,]*)", line)
    if synset:
        fields = list(synset.groups())
    elif delimiter == " ":
        fields = line.split(maxsplit=1)
    else:
        fields = next(csv.reader(line.splitlines(), delimiter=delimiter, skipinitialspace=True))
    return [field.strip(' "') for field in fields if field.strip()]


def class_namer(given: dict[str, str]) -> Callable[[str], str]:
    """Make a function that turns a class's spelling into its name: the `given` one, ImageNet's, or the spelling."""
    given_by_key = {name_key(label): name for label, name in given.items()}
    imagenet_names = dict(zip(imagenet.labels(), manifests.imagenet_classes(), strict=True))

    def name_of(label: str) -> str:
        name = given.get(label) or given_by_key.get(name_key(label)) or imagenet_names.get(label, label)
        return name.replace("_", " ")

    return name_of


def ordered_spellings(items: list[Item]) -> list[str]:
    """Return the classes' spellings in the order of their numbers in the lists. Other classes follow, sorted."""
    number_of: dict[str, int] = {}
    class_with: dict[int, str] = {}
    for item in items:
        if item.number is None:
            continue
        number = number_of.setdefault(item.label, item.number)
        other = class_with.setdefault(item.number, item.label)
        if number != item.number or name_key(other) != name_key(item.label):
            raise UserError(
                f"{item.where}: {item.label} has label {item.number}, but elsewhere {item.label} has {number} and "
                f"{other} has {item.number}. Fix the lists. If that folder is not a class, pass --layout"
            )
    unnumbered = {item.label for item in items} - set(number_of)
    return sorted(number_of, key=number_of.__getitem__) + sorted(unnumbered)


def check_given_names(given: dict[str, str], spellings: list[str], notes: list[str]) -> None:
    """Refuse a --class-names file that was made for other classes, and add a note if only a few lines do not match."""
    named = set(map(name_key, given))
    present = set(map(name_key, spellings))
    without_name = sorted(present - named)
    unused = sorted(named - present)
    mismatch = f"--class-names has no name for {cli.listed(without_name)}, and one for {cli.listed(unused)}"

    # If the file counts from 1 and the dataset from 0, every class would get its neighbour's name.
    is_shifted = any(map(str.isdigit, without_name)) and any(map(str.isdigit, unused))
    if given and (is_shifted or not named & present):
        raise UserError(f"{mismatch}: its first column must spell and number the classes as the dataset does")
    if without_name and unused:  # a misspelling, or only a header
        notes.append(mismatch)


def name_classes(items: list[Item], given: dict[str, str], notes: list[str]) -> dict[str, str]:
    """Map each spelling of a class to the class's name, in the order of the labels.

    Spellings of one name, such as `Hot_Dog` and `hot dog`, become one class. Otherwise one could be held out while the
    other is trained on.
    """
    spellings = ordered_spellings(items)
    check_given_names(given, spellings, notes)
    name_of = class_namer(given)
    names = {spelling: name_of(spelling) for spelling in spellings}

    domains_of = defaultdict(set)
    for item in items:
        domains_of[item.label].add(name_key(item.domain))
    spellings_by_key = defaultdict(list)
    for spelling in spellings:
        spellings_by_key[name_key(names[spelling])].append(spelling)

    for alike in spellings_by_key.values():
        for a, b in itertools.combinations(alike, 2):
            # Two spellings in one domain may be different classes, such as C and C++. Only the user can say.
            is_unclear = domains_of[a] & domains_of[b] and not (a in given and b in given)
            # Two WordNet ids are never one class, although ImageNet calls both a bird and a machine "crane".
            are_wordnet_ids = re.fullmatch(WNID, a) and re.fullmatch(WNID, b)
            if is_unclear or are_wordnet_ids:
                raise UserError(
                    f"the classes {a!a} and {b!a} would both be called {names[a]!r}. "
                    "Rename them, or give each its name with --class-names"
                )
        if len(alike) > 1:
            most_common = max(alike, key=lambda spelling: len(domains_of[spelling]))
            name = names[most_common]
            names |= dict.fromkeys(alike, name)
            notes.append(f"{' and '.join(map(ascii, alike))} are taken as one class, {name!r}")

    not_words = sorted({name for name in names.values() if re.search(r"\d\d|^[\W\d]*$", name)})
    if not_words:
        notes.append(
            f"captions and prompts will use names that are not words: {cli.listed(not_words)}. "
            "--class-names (CLASS_NAMES= with Make) gives them other names"
        )
    return names


def name_domains(items: list[Item], notes: list[str]) -> dict[str, str]:
    """Map each spelling of a domain to the domain's name, which is the first of its spellings in sorted order."""
    name_by_key: dict[str, str] = {}
    names = {}
    for spelling in sorted({item.domain for item in items}):
        name = name_by_key.setdefault(naming.domain_key(spelling), spelling)
        if name != spelling:
            notes.append(f"{name!a} and {spelling!a} are taken as one domain")
        names[spelling] = name
    return names


def resolve_classes(asked: Iterable[str], class_of: dict[str, str]) -> set[str]:
    """Find the classes that the user asked for, each by its name or as the dataset spells it."""
    classes = list(dict.fromkeys(class_of.values()))
    by_key = {name_key(spelling): name for spelling, name in class_of.items()}
    by_key |= {name_key(name): name for name in classes}
    chosen = set()
    for text in asked:
        chosen.add(class_of.get(text.strip()) or by_key.get(name_key(text)) or naming.resolve(text, classes, "class"))
    return chosen

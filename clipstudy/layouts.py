"""Layouts such as `{domain}/images/{class}`, which say what each level of a dataset's folders stands for."""

from __future__ import annotations

import functools
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable

from clipstudy.cli import UserError
from clipstudy.items import Item
from clipstudy.manifests import SPLITS
from clipstudy.naming import name_key

DEFAULT = "{domain}/{class}"
ANY_DEPTH = "{domain}/**/{class}"  # the folder that directly holds an image is its class
PATTERNS = {
    "{domain}": "(?P<domain>[^/]+)/",
    "{class}": "(?P<label>[^/]+)/",
    "{split}": "[^/]+/",  # the same as *, because any folder but those two can name a split
    "*": "[^/]+/",
    "**": "(?:[^/]+/)*",
}


class Layout:
    """Finds the domain and the class in an image's path. A class's folder may contain further folders."""

    def __init__(self, text: str) -> None:
        parts = text.replace("{train,test}", "{split}").strip("/").split("/")
        if parts.count("{domain}") != 1 or parts.count("{class}") != 1:
            raise UserError(
                f"--layout {text!r} must contain {{domain}} once and {{class}} once. Each other level can be "
                "{split}, a folder's name, * for any one folder, or ** for any number of folders"
            )
        self.text = text
        self.pattern = re.compile("".join(PATTERNS.get(part, re.escape(part) + "/") for part in parts))

    def item(self, path: str, split: str | None = None) -> Item | None:
        """Describe the image at `path`, or return None if it does not fit. Without `split`, a folder may give it."""
        match = self.pattern.match(path)
        if not match:
            return None
        item = Item(path, match["domain"], match["label"], split)
        item.domain_level = path.count("/", 0, match.start("domain"))
        if not split:
            item.take_split_from_folders(class_level=path.count("/", 0, match.start("label")))
        return item


def suggest_layout(folders: Iterable[str], is_class: Callable[[str], bool], natural: str) -> str:
    """Find a layout in which the folders that pass `is_class` are classes."""
    parents = set()  # for each class folder, the folders above it
    for folder in folders:
        parts = folder.split("/")
        class_levels = [level for level in range(1, len(parts)) if is_class(parts[level])]
        if class_levels:
            parents.add(tuple(parts[: class_levels[-1]]))
    if len(set(map(len, parents))) != 1:
        return ANY_DEPTH

    levels = []
    for names in map(set, zip(*parents, strict=True)):
        if name_key(natural) in map(name_key, names):
            levels.append("{domain}")
        elif len(names) == 1:
            levels.append(names.pop())
        elif any(name.lower() in SPLITS for name in names):
            levels.append("{split}")
        else:
            levels.append("*")
    if levels.count("{domain}") != 1 or len(levels) == 1:
        return ANY_DEPTH
    return "/".join([*levels, "{class}"])


def refuse_split_taken_for_class(items: list[Item]) -> None:
    """Refuse to read `photo/train/dog` and `photo/train/train` with the default layout.

    That layout would take the split for a class, and the class `train` for its only split. The dogs would be lost.
    """
    cells_with_splits = {(item.domain, item.label) for item in items if item.split and item.label.lower() in SPLITS}
    for item in items:
        is_in_subfolder = item.path.count("/") > 2
        if (item.domain, item.label) in cells_with_splits and not item.split and is_in_subfolder:
            raise UserError(
                f"{item.path} would get the class {item.label!r}. If that folder is a split, pass --layout "
                f"'{{domain}}/{{split}}/{{class}}' (LAYOUT= with Make). If it is a class, pass --layout '{DEFAULT}'"
            )


def refuse_extra_level(
    items: list[Item], name_of: Callable[[str], str], held_out: list[str], natural: str, layout_is_given: bool
) -> None:
    """Refuse a dataset whose real classes seem to be one level deeper than the layout says.

    For example, the default layout gives `sketch/png/dog/1.jpg` the class `png`. The image would then be trained on,
    although dogs are held out. `name_of` turns a folder's name into a class's name.
    """
    key_of = functools.cache(lambda folder: name_key(name_of(folder)))
    held_out_keys = {key_of(name.strip()) for name in held_out}
    item_in_folder = {os.path.dirname(item.path): item for item in items}

    domains_of_class = defaultdict(set)
    for item in item_in_folder.values():
        domains_of_class[key_of(item.label)].add(item.domain)
    domains_that_share_a_class = set()
    for domains in domains_of_class.values():
        if len(domains) > 1:
            domains_that_share_a_class |= domains

    for folder, item in item_in_folder.items():
        other_folders = set()
        for level, part in enumerate(folder.split("/")):
            if level not in (0, item.domain_level) and part.lower() not in SPLITS:
                other_folders.add(key_of(part))
        other_folders.discard(key_of(item.label))
        if not other_folders:
            continue

        # A user who gives a layout has looked at the folders. Then only a held-out class's name is suspicious.
        is_suspicious = bool(other_folders & held_out_keys)
        if not layout_is_given:
            is_suspicious |= any(key in domains_of_class for key in other_folders)
            is_suspicious |= item.domain not in domains_that_share_a_class
        if is_suspicious:
            layout = suggest_layout(item_in_folder, lambda part: key_of(part) in held_out_keys, natural)
            raise UserError(
                f"the images in {folder}/ would get the class {item.label!r}. If the dataset has an extra level of "
                f"folders, pass --layout '{layout}' (LAYOUT= with Make). If that class is right, confirm it with "
                f"--layout '{DEFAULT}', and rename any folder inside it that has the name of a held-out class"
            )

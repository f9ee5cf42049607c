"""One image of the multi-domain dataset, and the rules that put it in the training set or the test set."""

from __future__ import annotations

import dataclasses
import hashlib
import os
from collections import defaultdict

from clipstudy import cli
from clipstudy.cli import UserError
from clipstudy.manifests import SPLITS

TRAIN_SHARE = 0.7  # of each cell, if the dataset has no split of its own


@dataclasses.dataclass
class Item:
    """An image, with its domain and its class as the dataset spells them.

    A level is a position in the path: in `photo/train/dog/1.jpg`, the folder `train` is at level 1.
    """

    path: str
    domain: str
    label: str
    split: str | None = None  # train, val or test
    where: str = ""  # the line of a list or a table that names the image
    number: int | None = None  # the class's number in a list
    caption: str = ""
    domain_level: int | None = None  # None if the path has no folder for the domain
    split_level: int | None = None  # None unless a folder gave the split

    def take_split_from_folders(self, class_level: int | None) -> None:
        """Take the split from the first folder with a name such as `train`, other than the domain's and the class's.

        Those two are known by position. So in `photo/train/train/1.jpg`, one `train` is a split and one is a class.
        """
        for level, folder in enumerate(self.path.split("/")):
            if folder.lower() in SPLITS and level not in (self.domain_level, class_level):
                self.split = SPLITS[folder.lower()]
                self.split_level = level
                return


def keep_train_and_test(items: list[Item], notes: list[str]) -> list[Item]:
    """Leave out the images that are in neither the training set nor the test set, and refuse any that is listed twice.

    In a domain that has splits, an image outside all of them may repeat another, as in VLCS's folder `full`.
    Validation images are kept only if their domain has no test images.
    """
    splits_of = defaultdict(set)
    for item in items:
        splits_of[item.domain].add(item.split)

    kept: dict[str, Item] = {}
    left_out = []
    errors = []
    for item in items:
        splits = splits_of[item.domain]
        is_outside_splits = item.split is None and len(splits) > 1
        is_unused_validation = item.split == "val" and "test" in splits
        if is_outside_splits or is_unused_validation:
            left_out.append(item.path)
        elif item.path in kept:
            errors.append(f"{item.where}: {item.path} is listed twice, first in {kept[item.path].where}")
        else:
            kept[item.path] = item

    if errors:
        raise UserError(f"an image can be in only one split. Remove the extra lines or lists:{cli.listing(errors, 5)}")
    if left_out:
        notes.append(
            f"left out {cli.counted(len(left_out), 'image')} in neither the training set nor the test set: "
            f"{cli.listed(left_out)}"
        )
    return list(kept.values())


def shuffle_key(item: Item) -> tuple[bytes, str]:
    """Hash an image's domain, its class, and its path below the class's folder.

    The folders above the class are ignored, so the order is the same on every machine and in every layout.
    """
    *folders, name = item.path.split("/")
    below_class = []
    for level in range(1, len(folders)):
        if folders[level] == item.label and level not in (item.domain_level, item.split_level):
            below_class = folders[level + 1 :]
            break
    text = "/".join([item.domain, item.label, *below_class, name])
    return hashlib.sha256(os.fsencode(text)).digest(), item.path


def shuffle_and_split(items: list[Item]) -> list[Item]:
    """Shuffle the images of each cell, and split the cell 70/30 unless the dataset already splits it."""
    # A dataset whose only split is `train`, or whose images are all in one split, sets no test images apart.
    splits = {item.split for item in items}
    dataset_is_split = len(splits) > 1 and splits != {"train", None}

    cells = defaultdict(list)
    for item in sorted(items, key=shuffle_key):
        cells[item.domain, item.label].append(item)

    ordered = []
    for _, cell in sorted(cells.items()):
        train_count = round(TRAIN_SHARE * len(cell))
        for position, item in enumerate(cell):
            if not (dataset_is_split and item.split):
                item.split = "train" if position < train_count else "test"
        ordered += cell
    return ordered

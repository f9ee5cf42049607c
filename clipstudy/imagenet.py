"""ImageNet's labels, and the folders in which ImageNet's validation set and ImageNet-Sketch are kept."""

from __future__ import annotations

import functools
from pathlib import Path

from timm.data import ImageNetInfo

from clipstudy import cli, folders, tables
from clipstudy.cli import UserError
from clipstudy.files import Json

SOLUTION_COLUMNS: Json = {"ImageId": ["imageid"], "boxes": ["predictionstring"]}  # of LOC_val_solution.csv


@functools.cache
def labels() -> dict[str, int]:
    """Map each of ImageNet's WordNet ids, such as n01443537, to its label from 0 to 999."""
    return {wnid: label for label, wnid in enumerate(ImageNetInfo().label_names())}


def label_of(wnid: str, where: object) -> int:
    """Return the label of a WordNet id. `where` tells the user where an unknown id was found."""
    if wnid not in labels():
        raise UserError(f"{where}: {wnid!r} is not one of ImageNet's 1,000 WordNet ids; see docs/install.md")
    return labels()[wnid]


def read_mapping(path: Path) -> dict[str, str]:
    """Read in_to_dn_mapping.json. Return, for each ImageNet label in it, the lower-case name of the matching class."""
    mapping = {}
    try:
        for name, matching_labels in folders.load_json(path).items():
            for label in matching_labels or []:
                mapping[str(int(label))] = name
    except (AttributeError, TypeError, ValueError):
        raise UserError(f"{path} must map each class name to a list of ImageNet labels, or to null") from None
    return mapping


def rows_in_folders(root: Path, paths: list[str]) -> list[Json]:
    """Make a row for each image that is stored as `<wnid>/<image>`."""
    rows = []
    for path in paths:
        if folders.is_image(path) and "/" in path:
            rows.append({"path": path, "label": label_of(path.split("/")[0], root)})
    return rows


def find_solution(root: Path) -> Path | None:
    """Look for the labels of the validation set, in its folder or above it."""
    for folder in (root, *root.resolve().parents):
        if (folder / "LOC_val_solution.csv").is_file():
            return folder / "LOC_val_solution.csv"
    return None


def validation_rows(root: Path, solution: Path | None) -> list[Json]:
    """Label the validation images by their folders or, unless all are in folders, by the `solution` table."""
    paths = folders.list_files(root)
    rows = rows_in_folders(root, paths)
    path_of = {Path(path).stem: path for path in paths if folders.is_image(path)}
    if all("/" in path for path in path_of.values()):
        return rows
    if not solution:
        raise UserError(
            f"{root} has {len(path_of) - len(rows):,} images outside <wnid> folders, and {len(rows):,} in them. "
            "Move all of them into such folders, or pass LOC_val_solution.csv with --solution"
        )

    rows = []
    for where, record in tables.read_table(solution, SOLUTION_COLUMNS, 2):
        name = record["ImageId"].strip()
        wnid = record["boxes"].strip().partition(" ")[0]
        path = path_of.pop(name, f"{name}.JPEG")  # a missing image is reported when the images are checked
        rows.append({"path": path, "label": label_of(wnid, where)})
    if path_of:
        raise UserError(f"{solution} has no label for {len(path_of):,} images:{cli.listing(list(path_of.values()))}")
    return sorted(rows, key=lambda row: (row["label"], row["path"]))

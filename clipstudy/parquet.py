"""Unpacking parquet files, from the Hugging Face hub or img2dataset, into the folders and tars that stage 01 reads."""

from __future__ import annotations

import contextlib
import dataclasses
import io
import itertools
import json
import math
import re
import tarfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from clipstudy import cli, files, manifests, tables
from clipstudy.cli import UserError

# The names that each column may have. If a file has several of them, the first in this list is used.
COLUMNS: dict[str, Sequence[str]] = {
    "image": ("image", "jpg", "img", "png", "webp"),
    "domain": ("domain",),
    "class": ("class_name", "class", "label", "category"),
    "split": ("split",),
    "caption": ("caption", "txt", "text"),
}
DROP_ADVICE = "Remove such rows, or use --source to leave out the files that have them"


@dataclasses.dataclass
class Row:
    """One row of a parquet file."""

    where: str  # the file and the row's number, for messages
    values: dict[str, Any]  # for each of COLUMNS that the file has. The image is bytes, and labels are names
    image_name: str = ""  # the name of the image's original file, if it is known
    class_number: int = -1  # the class's number, if the file stores a number


class UnpackedImage(NamedTuple):
    domain: str
    label: str
    name: str
    split: str | None


def unpack(source: Path, out: Path) -> None:
    """Unpack a parquet file, or a folder of them, into the new folder `out`."""
    cli.require_package("pyarrow")
    shards = find_shards(source)
    first_row = next(itertools.chain.from_iterable(map(read_rows, shards)), None)
    if not first_row:
        raise UserError(f"{source} is neither a parquet file with rows nor a folder of them")
    with files.scratch_beside(out) as scratch:
        if {"domain", "class"} <= first_row.values.keys():
            unpack_domains(shards, scratch)
        else:
            unpack_pairs(shards, scratch)
        scratch.rename(out)


def find_shards(source: Path) -> dict[Path, str]:
    """List the parquet files, each with a name of its own: `train/0000.parquet` is named `train-0000`."""
    if source.is_file():
        return {source: source.stem}
    paths = sorted(source.rglob("[!.]*.parquet"))
    return {path: "-".join(path.relative_to(source).with_suffix("").parts) for path in paths}


def read_rows(path: Path) -> Iterator[Row]:
    """Read a file's rows, a few at a time, because the file may be larger than memory."""
    import pyarrow.parquet  # an optional package

    try:
        file = pyarrow.parquet.ParquetFile(path)
        schema = file.schema_arrow
        places = tables.find_columns(schema.names, COLUMNS, str(path))
        columns = {role: schema.names[place] for role, place in places.items()}
        is_labelled = {"domain", "class"} <= columns.keys()
        if "image" not in columns or not (is_labelled or "caption" in columns):
            raise UserError(
                f"{path} needs an image column, with a domain and a label or with a caption. It has "
                f"{', '.join(schema.names)}. For a list of URLs, run img2dataset first: see docs/install.md"
            )
        # The hub stores a label as a number, and the labels' names in the schema's metadata.
        metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
        features = metadata.get("info", {}).get("features", {})
        batches = file.iter_batches(64, columns=list(columns.values()))
        records = itertools.chain.from_iterable(batch.to_pylist() for batch in batches)
        for number, record in enumerate(records):
            yield parse_row(record, columns, features, f"{path}, row {number}")
    except pyarrow.ArrowException as error:
        raise UserError(f"{path} is not a whole parquet file: {error}") from None


def parse_row(record: dict[str, Any], columns: dict[str, str], features: dict[str, Any], where: str) -> Row:
    """Turn pyarrow's record into a Row. `columns` maps each role in COLUMNS to the file's name for that column."""
    row = Row(where, {})
    for role, column in columns.items():
        value: Any = record[column]
        names = features.get(column, {}).get("names")
        if role == "image" and isinstance(value, dict):  # the hub stores {"bytes": ..., "path": ...}
            row.image_name = Path(value.get("path") or "").name
            value = value.get("bytes")
        elif isinstance(value, list | dict):
            raise UserError(f"{where}: {column} holds several values a row, but only one is allowed")
        elif (role == "class" and means_no_class(value)) or (names and value not in range(len(names))):
            raise UserError(f"{where}: its {column} is {value}, which means that it has none. {DROP_ADVICE}")
        if role == "class" and isinstance(value, int):
            row.class_number = value
        row.values[role] = names[value] if names else value
    return row


def means_no_class(label: object) -> bool:
    """Say whether a label is -1 or NaN, which datasets use for an image that has no class."""
    return bool(tables.NO_LABEL.fullmatch(str(label))) or (isinstance(label, float) and math.isnan(label))


def unpack_domains(shards: dict[Path, str], out: Path) -> None:
    """Write the images as <domain>/<class>/<image>, and lists of each split if there is more than one split."""
    images: list[UnpackedImage] = []
    class_numbers = {}
    for path, shard_name in cli.progress(shards.items(), "unpacking", unit=" files"):
        for row in read_rows(path):
            check_labelled(row)
            split = split_of(row.values.get("split", shard_name))
            if "split" in row.values and not split:
                raise UserError(f"{row.where}: the split must be train, val or test, not {row.values['split']!r}")

            domain = safe_name(row.values["domain"])
            label = safe_name(row.values["class"])
            name = safe_name(row.image_name or len(images))
            suffix = suffix_of(row.values["image"])
            if not name.lower().endswith((suffix, ".jpg", ".jpeg", ".png")):
                name += suffix
            if (out / domain / label / name).exists():
                name = f"{len(images)}_{name}"
            files.write_in_scratch(out / domain / label / name, row.values["image"])
            images.append(UnpackedImage(domain, label, name, split))
            class_numbers[label] = row.class_number

    splits = {image.split for image in images}
    if len(splits) == 1:
        return
    if None in splits:
        raise UserError("only some of the files are named as train, val or test: name the ones to use with --source")
    classes = sorted(class_numbers, key=lambda label: (class_numbers[label], label))
    write_split_lists(images, classes, out)


def check_labelled(row: Row) -> None:
    """Refuse a row that is missing its image, its domain or its class."""
    for role in ("image", "domain", "class"):
        value = row.values.get(role)
        if value in (None, "") or (role == "image" and not isinstance(value, bytes)):
            raise UserError(f"{row.where}: its {role} is null, or is not in the file. {DROP_ADVICE}")


def write_split_lists(images: list[UnpackedImage], classes: list[str], out: Path) -> None:
    """Write <domain>_<split>.txt, as DomainNet has them. A domain gets no list for a split in which it has no image."""
    numbers = {label: number for number, label in enumerate(classes)}
    lists = defaultdict(list)
    for image in images:
        line = f"{image.domain}/{image.label}/{image.name} {numbers[image.label]}\n"
        lists[f"{image.domain}_{image.split}.txt"].append(line)
    for name, lines in lists.items():
        files.write_in_scratch(out / name, "".join(lines).encode())


def unpack_pairs(shards: dict[Path, str], out: Path) -> None:
    """Write image-text pairs as one tar for each file. It keeps the file's name, which may mark a validation shard."""
    left_out = 0
    for path, shard_name in cli.progress(shards.items(), "unpacking", unit=" files"):
        with tarfile.open(out / f"{shard_name}.tar", "w") as tar:
            for number, row in enumerate(read_rows(path)):
                image = row.values["image"]
                has_image = isinstance(image, bytes)  # img2dataset keeps a row without an image for a dead link
                if has_image and split_of(row.values.get("split")) in ("train", None):
                    files.add_to_tar(tar, f"{number:09}{suffix_of(image)}", image)
                    files.add_to_tar(tar, f"{number:09}.txt", str(row.values["caption"] or "").encode())
                else:
                    left_out += 1
    cli.say(f"left out {left_out:,} rows that have no image, or that are for validation or testing")


def split_of(text: object) -> str | None:
    """Return "train", "val" or "test", from the last word of `text` that names a split. None if no word does."""
    words = re.findall("[a-z]+", str(text).lower())
    splits = [manifests.SPLITS[word] for word in words if word in manifests.SPLITS]
    return splits[-1] if splits else None


def safe_name(name: object) -> str:
    """Make a name for a file or folder that cannot lead out of its folder, and is not hidden."""
    return re.sub(r"[/\\\x00-\x1f]|^\.", "_", str(name).strip())


def suffix_of(data: bytes) -> str:
    """Return the suffix for an image's bytes. Bytes that are no image get .jpg, so that stage 01 reports them."""
    with contextlib.suppress(Exception):
        kind = str(Image.open(io.BytesIO(data)).format)
        if kind not in ("JPEG", "MPO"):
            return f".{kind.lower()}"
    return ".jpg"

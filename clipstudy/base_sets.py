"""Reading a base set of image-text pairs from shards or from a table. The rows are never all in memory.

A shard is a WebDataset tar, or one of img2dataset's numbered folders. Both hold the files KEY.jpg and KEY.txt.
"""

from __future__ import annotations

import functools
import itertools
import os
import tarfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from clipstudy import cli, folders, loading, tables
from clipstudy.cli import UserError
from clipstudy.files import Json
from clipstudy.manifest_writer import MAX_CAPTION_BYTES, Source
from clipstudy.manifests import SPLITS

COLUMNS: Json = {"filepath": ["filepath"], "title": ["title"]}  # as open_clip names them
URL_ADVICE = "If this is a list of URLs, first download the images with img2dataset: docs/install.md has the command"


def is_for_training(path: Path) -> bool:
    """Say whether a shard or a table holds training data, from its path below the base set's folder."""
    splits = {SPLITS[word.lower()] for word in folders.SPLIT_WORD.findall(str(path))}
    return splits <= {"train"} and not any(map(folders.is_junk, path.parts))


# ---- Shards ---------------------------------------------------------------------------------------------------------


def find_shards(root: Path, folder: Path = Path()) -> Iterator[str]:
    """Yield the training shards that are in `root`, or one folder below it."""
    for name in sorted(os.listdir(root / folder)):
        path = folder / name
        if not is_for_training(path):
            continue
        if not (root / path).is_dir():
            if name.lower().endswith(".tar"):
                yield str(path)
        elif name.isdigit():
            yield str(path)
        elif not folder.name:
            yield from find_shards(root, path)


def has_shards(source: Path) -> bool:
    """Say whether `source` is a tar, or a folder of shards."""
    return source.suffix.lower() == ".tar" or (source.is_dir() and any(find_shards(source)))


def pair_up(names: Iterable[str], locate: Callable[[str], Json], open_file: Callable[[str], Any]) -> list[Json]:
    """Make a row for each pair of KEY.jpg and KEY.txt. `locate` returns the row's keys that say where a file is."""
    samples: dict[str, dict[str, str]] = defaultdict(dict)  # key -> suffix -> the file's name
    for name in names:
        key, suffix = os.path.splitext(name)
        if suffix.lower() in (".txt", *folders.IMAGE_SUFFIXES):
            samples[key][suffix.lower()] = name

    rows = []
    for key, sample in samples.items():
        image = next((sample[suffix] for suffix in folders.IMAGE_SUFFIXES if suffix in sample), None)
        if not image:
            rows.append(locate(sample[".txt"]) | {"error": "no image beside it"})
        elif ".txt" in sample:
            with open_file(sample[".txt"]) as file:
                text = file.read(2 * MAX_CAPTION_BYTES)  # enough to notice later that a caption is too long
            try:
                rows.append(locate(image) | {"caption": text.decode("utf-8-sig").rstrip("\r\n")})
            except UnicodeDecodeError:
                rows.append(locate(image) | {"error": "its caption is not UTF-8"})
        else:
            is_extra_image = ".txt" in samples.get(os.path.splitext(key)[0], ())  # such as KEY.mask.png
            if not is_extra_image:
                rows.append(locate(image) | {"error": "no .txt caption beside it"})
    return rows


def index_tar(root: Path, path: str) -> list[Json]:
    """Make the rows of an uncompressed tar. A tar that is cut off gives its complete samples and one error."""
    tar_size = (root / path).stat().st_size
    members: dict[str, tarfile.TarInfo] = {}
    error_rows = []

    def locate(name: str) -> Json:
        return {"path": path, "member": name, "offset": members[name].offset_data, "size": members[name].size}

    with open(root / path, "rb") as file:
        try:
            tar = tarfile.TarFile(fileobj=file)
            for member in tar:
                is_complete = member.isfile() and member.offset_data + member.size <= tar_size
                if not is_complete or any(map(folders.is_junk, Path(member.name).parts)):
                    continue
                if member.name in members:
                    error_rows.append(locate(member.name) | {"error": "it is in the tar twice"})
                else:
                    members[member.name] = member
            # tarfile stops silently at a damaged header. A tar that really ends here has a block of zeros.
            file.seek(tar.offset)
            if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError("no end marker")
        except tarfile.ReadError as error:
            error_rows.append({"path": path, "error": f"the tar is cut off, damaged or compressed ({error})"})
        return error_rows + pair_up(members, locate, lambda name: tar.extractfile(members[name]))


def index_shard(root: Path, path: str) -> list[Json]:
    """Make the rows of one tar or one folder."""
    if not (root / path).is_dir():
        return index_tar(root, path)
    names = folders.files_under(root, path)
    return pair_up(names, lambda name: {"path": name}, lambda name: open(root / name, "rb"))  # noqa: SIM115


def read_shards(source: Path, workers: int) -> Source:
    """Read one tar, or a folder of shards."""
    if source.is_dir():
        root = source
        shards = list(find_shards(source))
    else:
        root = source.parent
        shards = [source.name]
    indexed = loading.load(functools.partial(index_shard, root), shards, workers)
    # The number of images is known only at the end, so the progress counts shards.
    with_progress = cli.progress(indexed, f"reading {source.name}", total=len(shards), unit=" shards")
    return Source(root, itertools.chain.from_iterable(with_progress), total=None)


# ---- Tables ---------------------------------------------------------------------------------------------------------


def find_table(source: Path) -> Path:
    """Return the table that `source` is or contains, after checking its header and its first row."""
    candidates = [source]
    if not source.is_file():
        candidates = [path for path in source.glob("*.[tc]sv") if is_for_training(Path(path.name))]
    if len(candidates) != 1 or source.suffix.lower() == ".parquet":
        raise UserError(
            f"--source {source} must be a table, or a folder that contains training tars, img2dataset's folders "
            f"(00000/ ...) or exactly one table. {folders.PARQUET_ADVICE}"
        )
    try:
        next(tables.read_table(candidates[0], COLUMNS, 2), None)
    except UserError as error:  # CC3M is published as a table of URLs without a header
        raise UserError(f"{error}. {URL_ADVICE}") from None
    return candidates[0]


def table_pairs(table: Path, images: Path | None) -> Iterator[tuple[str, str]]:
    """Yield the absolute path and the caption of each image in a table.

    Relative paths start at `images`. Without it, they start at the table's folder, or at the current folder if the
    first image is found only there.
    """
    start = os.path.abspath(images) if images else None
    for where, record in tables.read_table(table, COLUMNS, 2):
        name = record["filepath"].strip().replace("\\", "/")
        if not name or "://" in name:
            raise UserError(f"{where}: the filepath is {name!r}. {URL_ADVICE}")
        if not start:
            is_only_in_current_folder = os.path.exists(name) and not (table.parent / name).exists()
            start = os.getcwd() if is_only_in_current_folder else os.path.abspath(table.parent)
        yield os.path.normpath(os.path.join(start, name)), record["title"]


def table_images(table: Path, images: Path | None) -> Iterator[str]:
    """Yield the absolute path of each image in a table, and show the progress."""
    pairs = table_pairs(table, images)
    for path, _ in cli.progress(pairs, f"reading {table.name}", total=folders.count_lines(table), unit=" rows"):
        yield path


def read_table(table: Path, images: Path | None) -> Source:
    """Read a table with the columns `filepath` and `title`."""
    # Paths are stored relative to the deepest folder that holds every image, so that the base set can be moved.
    root = ""
    count = 0
    for path in table_images(table, images):
        count += 1
        if not (root and path.startswith(root + os.sep)):
            root = os.path.commonpath([root or os.path.dirname(path), path])

    def rows() -> Iterator[Json]:
        for path, caption in table_pairs(table, images):
            yield {"path": path[len(root) :].lstrip(os.sep), "caption": caption}

    return Source(Path(root), rows(), count)

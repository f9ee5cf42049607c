"""Download the public datasets, unpack one from parquet, or draw the demo world in their layouts.

    python 00_get_data.py domainnet imagenet-captions --out /datasets
    python 00_get_data.py domainnet64 --out /datasets
    python 00_get_data.py parquet --source office-home/data --out /datasets/office-home
    python 00_get_data.py demo --out work/demo/data

ImageNet, ImageNet-Sketch, CC3M and CC12M cannot be fetched by a script: see docs/datasets.md.
"""

import argparse
import collections
import contextlib
import csv
import functools
import hashlib
import http.client
import io
import json
import multiprocessing
import re
import shutil
import tarfile
import urllib.error
import urllib.request
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont, ImageOps
from scipy import ndimage
from timm.data import ImageNetInfo

import common
from common import Json, UserError

# ---- Downloads ---------------------------------------------------------------------------------------------------

DOMAINNET = "http://csr.bu.edu/ftp/visda/2019/multi-source/"
AUTHORS = "https://raw.githubusercontent.com/lmb-freiburg/understanding-clip-ood/3a71f3277b368faf9217af3c78a19b2c415ddf9d/data/"
CAPTIONS = "https://github.com/mlfoundations/imagenet-captions/raw/5cf98361f5e67661fd5b2c6ee219567484440da9/"

# dataset -> (URL, what it is called once in place, checksum). DomainNet's are from Mila's dataset registry.
# Two files have no published checksum; their URLs name a commit.
DOWNLOADS = {
    "domainnet": [
        (DOMAINNET + "domainnet/txt/clipart_test.txt", "clipart_test.txt", "md5:f5ddbcfd657a3acf9d0f7da10db22565"),
        (DOMAINNET + "domainnet/txt/clipart_train.txt", "clipart_train.txt", "md5:b4349693a7f9c05c53955725c47ed6cb"),
        (DOMAINNET + "domainnet/txt/infograph_test.txt", "infograph_test.txt", "md5:779626b50869edffe8ea6941c3755c71"),
        (
            DOMAINNET + "domainnet/txt/infograph_train.txt",
            "infograph_train.txt",
            "md5:379b50054f4ac2018dca4f89421b92d9",
        ),
        (DOMAINNET + "domainnet/txt/painting_test.txt", "painting_test.txt", "md5:232b35dc53f26d414686ae579e38d9b5"),
        (DOMAINNET + "domainnet/txt/painting_train.txt", "painting_train.txt", "md5:7db0e7ca73ad9982f6e1f7f3ef372c0a"),
        (DOMAINNET + "domainnet/txt/quickdraw_test.txt", "quickdraw_test.txt", "md5:c1a828fdfe216fb109f1c0083a252c6f"),
        (
            DOMAINNET + "domainnet/txt/quickdraw_train.txt",
            "quickdraw_train.txt",
            "md5:b732ced3939ac8efdd8c0a889dca56cc",
        ),
        (DOMAINNET + "domainnet/txt/real_test.txt", "real_test.txt", "md5:6098816791c3ebed543c71ffa11b9054"),
        (DOMAINNET + "domainnet/txt/real_train.txt", "real_train.txt", "md5:8ebf02c2075fadd564705f0dc7cd6291"),
        (DOMAINNET + "domainnet/txt/sketch_test.txt", "sketch_test.txt", "md5:d8a222e4672cfd585298aa14d02ea441"),
        (DOMAINNET + "domainnet/txt/sketch_train.txt", "sketch_train.txt", "md5:1233bd18aa9a8a200bf4cecf1c34ef3e"),
        (DOMAINNET + "groundtruth/clipart.zip", "clipart", "md5:cd0d8f2d77a4e181449b78ed62bccf1e"),
        (DOMAINNET + "infograph.zip", "infograph", "md5:720380b86f9e6ab4805bb38b6bd135f8"),
        (DOMAINNET + "groundtruth/painting.zip", "painting", "md5:1ae32cdb4f98fe7ab5eb0a351768abfd"),
        (DOMAINNET + "quickdraw.zip", "quickdraw", "md5:bdc1b6f09f277da1a263389efe0c7a66"),
        (DOMAINNET + "real.zip", "real", "md5:dcc47055e8935767784b7162e7c7cca6"),
        (DOMAINNET + "sketch.zip", "sketch", "md5:658d8009644040ff7ce30bb2e820850f"),
    ],
    "imagenet-captions": [
        (CAPTIONS + "imagenet_captions.zip", "imagenet_captions.json", ""),
        (AUTHORS + "imagenet_captions_train_val_split.json", "imagenet_captions_train_val_split.json", ""),
        (
            AUTHORS + "in_to_dn_mapping.json",
            "in_to_dn_mapping.json",
            "sha256:fa763625324989fb16751bffc606635ddd2d29091de38d26dc30a8fcee77304c",
        ),
    ],
}


def download(url: str, target: Path, checksum: str) -> None:
    """Continue any earlier attempt, and give the file its name only once it is whole and checked."""
    partial = target.with_name(f".{target.name}.download")
    have = partial.stat().st_size if partial.exists() else 0
    request = urllib.request.Request(url, headers={"Range": f"bytes={have}-"} if have else {})
    try:
        with urllib.request.urlopen(request, timeout=60) as response:
            have = have if response.status == 206 else 0
            total = have + response.length if response.length is not None else None
            bar = common.progress(None, target.name, total=total, initial=have, unit="B", unit_scale=True, delay=0)
            with bar, open(partial, "ab" if have else "wb") as file:
                while block := response.read(1 << 20):
                    bar.update(file.write(block))
        if total not in (None, partial.stat().st_size):
            raise OSError("the connection closed early")
    except (OSError, http.client.HTTPException) as error:
        if not (isinstance(error, urllib.error.HTTPError) and error.code == 416):  # 416: we have it all
            raise UserError(f"cannot download {url}: {error}. Rerun to continue, or pass --mirror") from error
    if checksum:
        algorithm, expected = checksum.split(":")
        with open(partial, "rb") as whole:
            found = hashlib.file_digest(whole, algorithm).hexdigest()
        if found != expected:
            partial.unlink()
            raise UserError(f"{url} has {algorithm} {found}, not the published {expected}. Rerun to fetch it again")
    partial.rename(target)


def unpack(archive: Path, target: Path) -> None:
    """Unpack beside `target` and move it into place, so a folder that exists is complete."""
    scratch = target.with_name(f".{target.name}.unpacking")
    shutil.rmtree(scratch, ignore_errors=True)
    try:
        with zipfile.ZipFile(archive) as zipped:
            names = zipped.namelist()
            if outside := [name for name in names if name.startswith("/") or ".." in Path(name).parts]:
                raise UserError(f"{archive} would write outside its folder; delete it:{common.listing(outside)}")
            for name in common.progress(names, f"unpacking {archive.name}"):
                zipped.extract(name, scratch)
        found = min(scratch.rglob(target.name), key=lambda path: len(path.parts), default=None)
        if found is None:
            raise UserError(f"{archive} does not hold {target.name}: delete it and rerun")
        found.rename(target)
    except zipfile.BadZipFile as error:
        raise UserError(f"{archive} is damaged ({error}): delete it and rerun") from error
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def fetch(dataset: str, out: Path, mirror: str | None) -> None:
    with common.lock(out / dataset / ".lock"):
        for url, name, checksum in DOWNLOADS[dataset]:
            target, file = out / dataset / name, out / dataset / url.rsplit("/", 1)[1]
            if target.exists():
                continue
            if not file.exists():
                download(f"{mirror.rstrip('/')}/{file.name}" if mirror else url, file, checksum)
            if file != target:
                unpack(file, target)
                file.unlink()
    common.say(f"{out / dataset} is complete")


@contextlib.contextmanager
def whole_folder(out: Path) -> Iterator[Path]:
    """A folder to write in, which becomes `out` once it is complete."""
    if out.exists() and any(out.iterdir()):
        raise UserError(f"{out} is not empty, and nothing is overwritten: choose another --out")
    out = out.resolve()
    scratch = out.with_name(f".{out.name}.writing")
    with common.lock(out.with_name(f".{out.name}.lock")):
        shutil.rmtree(scratch, ignore_errors=True)
        try:
            scratch.mkdir()
            yield scratch
            scratch.rename(out)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def write_file(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)


# ---- DomainNet at 64 px ------------------------------------------------------------------------------------------

SMALL_SIDE = 64


def small_copy(root: Path, out: Path, path: str) -> None:
    """The central square, under the same name."""
    try:
        image = common.decode_image(common.read_sample(root, {"path": path}))
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read {root / path}: {error}. Delete its domain's folder, and rerun") from None
    file = io.BytesIO()
    small = ImageOps.fit(image, (SMALL_SIDE, SMALL_SIDE), Image.Resampling.BICUBIC)
    small.save(file, "PNG" if path.endswith(".png") else "JPEG", quality=95, subsampling=0)
    write_file(out / path, file.getvalue())


def scale_down_domainnet(out: Path, mirror: str | None) -> None:
    root, small = out / "domainnet", out / "domainnet64"
    if not small.exists():
        fetch("domainnet", out, mirror)
        with whole_folder(small) as scratch, multiprocessing.Pool(common.cores()) as pool:
            paths = []
            for source in sorted(root.glob("[!.]*.txt")):
                shutil.copyfile(source, scratch / source.name)
                if source.name.endswith(("_train.txt", "_test.txt")):
                    paths += [line.rsplit(maxsplit=1)[0] for line in source.read_text().splitlines() if line.strip()]
            copied = pool.imap_unordered(functools.partial(small_copy, root, scratch), paths, 256)
            for _ in common.progress(copied, "scaling down", total=len(paths), unit=" images"):
                pass
    common.say(f"{small} is complete")


# ---- Parquet -----------------------------------------------------------------------------------------------------

PARQUET_COLUMNS = {  # what the hub's datasets and img2dataset call each; the first that a file has counts
    "image": ("image", "jpg", "img", "png", "webp"),
    "domain": ("domain",),
    "class": ("class_name", "class", "label", "category"),
    "split": ("split",),
    "caption": ("caption", "txt", "text"),
}
SPLIT_WORD = re.compile(r"(?<![a-z])(train|test|val)(?:ing|id|idation)?(?![a-z])")


def parquet_records(path: Path) -> Iterator[Json]:
    """Each row's PARQUET_COLUMNS, with the image as bytes, its file's `name` if it has one, and labels as names."""
    import pyarrow.parquet  # an extra

    try:
        file = pyarrow.parquet.ParquetFile(path)
        present = {name.lower(): name for name in file.schema_arrow.names}
        columns = {}
        for role, spellings in PARQUET_COLUMNS.items():
            if found := [present[name] for name in spellings if name in present]:
                columns[role] = found[0]
        if "image" not in columns or not ("caption" in columns or {"domain", "class"} <= columns.keys()):
            raise UserError(
                f"{path} needs an image column, with a domain and a label or with a caption; it has "
                f"{', '.join(present.values())}. A list of URLs goes through img2dataset first: see docs/datasets.md"
            )
        for role, column in columns.items():
            if role != "image" and pyarrow.types.is_nested(file.schema_arrow.field(column).type):
                raise UserError(f"{path}: {column} holds several values a row, where one is needed")
        # The hub stores a label as a number, and its names beside the schema.
        about = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
        features = about.get("info", {}).get("features", {})
        names = {role: features.get(column, {}).get("names") for role, column in columns.items()}
        for batch in file.iter_batches(64, columns=list(columns.values())):
            for row in batch.to_pylist():
                yield as_record({role: row[column] for role, column in columns.items()}, names)
    except pyarrow.ArrowException as error:
        raise UserError(f"{path} is not a whole parquet file: {error}") from None


def as_record(row: Json, names: Json) -> Json:
    record = dict(row)
    if isinstance(row["image"], dict):
        record["image"], record["name"] = row["image"].get("bytes"), Path(row["image"].get("path") or "").name
    for role in ("domain", "class", "split"):
        if names.get(role) and row[role] is not None:
            record[role] = names[role][row[role]] if 0 <= row[role] < len(names[role]) else None
    record["order"] = row["class"] if isinstance(row.get("class"), int) else -1
    return record


def suffix_of(data: bytes) -> str:
    """Stage 01 names whatever is no image."""
    with contextlib.suppress(Exception):
        return {"JPEG": ".jpg", "MPO": ".jpg"}.get(kind := str(Image.open(io.BytesIO(data)).format), f".{kind.lower()}")
    return ".jpg"


def unpack_pairs(files: list[Path], source: Path, out: Path) -> None:
    """Image-text pairs, as a tar for each file. Its name is kept, so that stage 01 knows the validation shards."""
    without_image, not_for_training, kept = 0, 0, 0
    for path in common.progress(files, "unpacking", unit=" files"):
        name = "-".join(path.relative_to(source).with_suffix(".tar").parts)
        with tarfile.open(out / name, "w") as tar:
            for i, record in enumerate(parquet_records(path)):
                if not isinstance(record["image"], bytes):  # img2dataset keeps a row for a dead link
                    without_image += 1
                    continue
                if set(SPLIT_WORD.findall(str(record.get("split")).lower())) - {"train"}:
                    not_for_training += 1
                    continue
                kept += 1
                add_member(tar, f"{i:09}{suffix_of(record['image'])}", record["image"])
                add_member(tar, f"{i:09}.txt", str(record.get("caption") or "").encode())
    left_out = f"{without_image:,} rows that hold no image's bytes, and {not_for_training:,} of validation or test"
    if not kept:
        raise UserError(f"{source} has only {left_out}")
    if without_image or not_for_training:
        common.warn(f"left out {left_out}")


def add_member(tar: tarfile.TarFile, name: str, data: bytes) -> None:
    member = tarfile.TarInfo(name)
    member.size = len(data)
    tar.addfile(member, io.BytesIO(data))


def as_folder(name: Any) -> str:
    """A name must not leave its folder, or be hidden."""
    return re.sub(r"[/\\\x00-\x1f]|^\.", "_", str(name).strip())


def unpack_domains(files: list[Path], source: Path, out: Path) -> None:
    """As <domain>/<class>/<image>, with DomainNet's lists if the files have training and test splits."""
    listed: dict[str | None, list[tuple[str, str, str]]] = collections.defaultdict(list)  # by split
    order: dict[str, int] = {}
    for path in common.progress(files, "unpacking", unit=" files"):
        for i, record in enumerate(parquet_records(path)):
            if not isinstance(record["image"], bytes) or {record.get("domain"), record.get("class")} & {None, ""}:
                raise UserError(f"{path}, row {i}: the image's bytes, the domain or the label is missing")
            words = SPLIT_WORD.findall(str(record.get("split", path.relative_to(source))).lower())
            if "split" in record and not words:
                raise UserError(f"{path}, row {i}: the split is train, val or test, not {record['split']!r}")
            domain, label, suffix = as_folder(record["domain"]), as_folder(record["class"]), suffix_of(record["image"])
            name = Path(as_folder(record.get("name") or sum(map(len, listed.values()))))
            if name.suffix.lower() not in (suffix, ".jpg", ".jpeg", ".png"):
                name = Path(f"{name}{suffix}")
            if (out / domain / label / name).exists():
                name = Path(f"{sum(map(len, listed.values()))}_{name}")
            write_file(out / domain / label / name, record["image"])
            listed[words[-1] if words else None].append((domain, label, str(name)))
            order[label] = record["order"]
    if len(listed) > 1:
        write_lists(listed, sorted(order, key=lambda label: (order[label], label)), out)


def write_lists(listed: dict[str | None, list[tuple[str, str, str]]], labels: list[str], out: Path) -> None:
    if None in listed or "train" not in listed:
        raise UserError("only some of the files are named as train, val or test: name the ones to use with --source")
    numbers = {label: i for i, label in enumerate(labels)}
    for domain in sorted({domain for own in listed.values() for domain, _, _ in own}):
        lines = {}
        for split in ("train", "val", "test"):
            images = listed.get(split, ())
            lines[split] = [
                f"{domain}/{label}/{name} {numbers[label]}\n" for own, label, name in images if own == domain
            ]
        if lines["val"] and lines["test"]:
            common.warn(f"{len(lines['val']):,} validation images of {domain} are in no list, as it has a test set")
        (out / f"{domain}_train.txt").write_text("".join(lines["train"]), "utf-8")
        (out / f"{domain}_test.txt").write_text("".join(lines["test"] or lines["val"]), "utf-8")


def unpack_parquet(source: Path, out: Path) -> None:
    common.require_package("pyarrow")
    files = [source] if source.is_file() else sorted(source.rglob("[!.]*.parquet"))
    first = next((record for path in files for record in parquet_records(path)), None)
    if not first:
        raise UserError(f"{source} is neither a parquet file with rows nor a folder of them")
    has_domains = {"domain", "class"} <= first.keys()
    if has_domains and "caption" in first:
        common.warn("the captions are not unpacked: stage 01 makes them from the domains and the classes")
    with whole_folder(out) as scratch:
        (unpack_domains if has_domains else unpack_pairs)(files, source if source.is_dir() else source.parent, scratch)
    common.say(f"unpacked into {out}, for 01_build_captions.py {'domains --root' if has_domains else 'base --source'}")


# ---- The demo world: pictures ------------------------------------------------------------------------------------

PICTOGRAMS = {
    "airplane": "✈", "anchor": "⚓", "bishop": "♝", "cloud": "☁", "clover": "☘", "crown": "♛", "flag": "⚑",
    "flower": "✿", "gear": "⚙", "heart": "♥", "horse": "♞", "lightning": "⚡", "moon": "☾", "music note": "♫",
    "scissors": "✂", "skull": "☠", "snowflake": "❄", "spade": "♠", "star": "★", "sun": "☀", "telephone": "☎",
    "tower": "♜", "umbrella": "☂", "yin yang": "☯",
}  # fmt: skip
# ImageNet labels that match no class above, for ImageNet-Sketch. Labels 0 to 23 stand in for the classes above.
IMAGENET_ONLY = {281: "🐱", 345: "🐮", 373: "🐵", 504: "☕", 508: "⌨", 549: "✉", 563: "✒", 587: "⚒", 778: "⚖", 883: "⚱"}
STYLES = ("clipart", "infograph", "painting", "quickdraw", "real", "sketch")
PHRASES = ("{}", "my {}", "the old {} we found", "a {} on a sunny day", "close view of a {}", "what a nice {}!")
NOTICE = "Demo world: drawn pictograms and tiny models. These are not the paper's numbers."
SIZE, CANVAS = 32, 64  # drawn large, then scaled down for smooth edges
TRAIN_IMAGES, NATURAL_IMAGES, TEST_IMAGES = 40, 80, 20  # per class


@functools.cache
def glyph(character: str) -> Image.Image:
    font = ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"), 96)
    image = Image.new("L", (192, 192))
    ImageDraw.Draw(image).text((96, 96), character, fill=255, font=font, anchor="mm")
    return image.crop(image.getbbox())


def field(rng: np.random.Generator, cells: int, channels: int) -> np.ndarray:
    """Smooth noise around [0, 1], [channels, CANVAS, CANVAS]."""
    coarse = rng.random((channels, cells, cells), np.float32)
    return np.array([Image.fromarray(plane).resize((CANVAS, CANVAS), Image.Resampling.BICUBIC) for plane in coarse])


def silhouette(character: str, rng: np.random.Generator, fill: float, wobble: float) -> np.ndarray:
    """The pictogram turned, placed and warped: [CANVAS, CANVAS] in [0, 1]."""
    turned = glyph(character).rotate(rng.uniform(-10, 10), Image.Resampling.BILINEAR, expand=True)
    shape = ImageOps.contain(turned.crop(turned.getbbox()), (round(fill * CANVAS),) * 2)
    canvas = Image.new("L", (CANVAS, CANVAS))
    left, top = (int((CANVAS - side) * rng.uniform(0.25, 0.75)) for side in shape.size)
    canvas.paste(shape, (left, top))
    where = np.indices((CANVAS, CANVAS)) + wobble * (2 * field(rng, 6, 2) - 1)
    return np.asarray(ndimage.map_coordinates(np.asarray(canvas) / 255, where, order=1))


def draw(character: str, style: str, rng: np.random.Generator) -> bytes:
    fill = rng.uniform(0.80, 0.94) * (0.72 if style == "infograph" else 1)
    mask = silhouette(character, rng, fill, 2.2 if style == "quickdraw" else 1)
    outline = ndimage.maximum_filter(mask, 3) - ndimage.minimum_filter(mask, 3)
    dark, light = rng.uniform(0, 0.45, (3, 1, 1)), rng.uniform(0.6, 1, (3, 1, 1))
    white = np.ones((3, CANVAS, CANVAS))

    def paint(under: np.ndarray, colour: np.ndarray | float, where: np.ndarray) -> np.ndarray:
        return np.asarray(under * (1 - where) + colour * where)

    if style in ("real", "painting"):
        pixels = paint(0.5 * light + 0.5 * field(rng, 3, 3), dark + 0.35 * (field(rng, 16, 3) - 0.5), mask)
    elif style == "clipart":
        pixels = paint(paint(white, rng.uniform(0.1, 0.9, (3, 1, 1)), mask), 0, outline)
    elif style == "infograph":
        pixels = white * (0.6 + 0.4 * light)
        for left in range(2, CANVAS, 8):
            pixels[:, -rng.integers(2, 14) :, left : left + 5] = rng.random((3, 1, 1))
        pixels[:, 2:5, 4 : rng.integers(20, 60)] = 0.3
        pixels = paint(pixels, dark, mask)
    elif style == "quickdraw":
        pixels = paint(white, 0, outline)
    else:
        angle, (y, x) = rng.uniform(0, np.pi), np.indices(mask.shape)
        hatching = np.sin((x * np.cos(angle) + y * np.sin(angle)) * rng.uniform(0.9, 1.3)) > 0
        grey = rng.uniform(0.15, 0.4)
        pixels = paint(paint(white * rng.uniform(0.9, 1), grey, mask * hatching), grey, 0.8 * outline)

    image = Image.fromarray((pixels.clip(0, 1) * 255).astype(np.uint8).transpose(1, 2, 0))
    if style == "painting":
        image = ImageOps.posterize(image.filter(ImageFilter.GaussianBlur(1.5)), 3)
    file = io.BytesIO()
    image.resize((SIZE, SIZE), Image.Resampling.LANCZOS).save(file, "JPEG", quality=95, subsampling=0)
    return file.getvalue()


# ---- The demo world: layouts -------------------------------------------------------------------------------------

Files = Iterator[tuple[str, bytes]]


def photos(rng: np.random.Generator, per_class: int) -> Iterator[tuple[int, str, bytes]]:
    """(label, caption, image) of a base set."""
    for _ in range(per_class):
        for label, (name, character) in enumerate(PICTOGRAMS.items()):
            yield label, str(rng.choice(PHRASES)).format(name), draw(character, "real", rng)


def domainnet_files(rng: np.random.Generator) -> Files:
    yield "domainnet/NOTICE.txt", NOTICE.encode()
    for style in STYLES:
        train = NATURAL_IMAGES if style == common.NATURAL else TRAIN_IMAGES
        for split, count in (("train", train), ("test", TEST_IMAGES)):
            lines = []
            for label, (name, character) in enumerate(PICTOGRAMS.items()):
                for i in range(count):
                    path = f"{style}/{name.replace(' ', '_')}/{split}_{i:03}.jpg"
                    lines.append(f"{path} {label}\n")
                    yield f"domainnet/{path}", draw(character, style, rng)
            yield f"domainnet/{style}_{split}.txt", "".join(lines).encode()


def imagenet_files(rng: np.random.Generator) -> Files:
    wnids, records = ImageNetInfo().label_names(), []
    for i, (label, caption, image) in enumerate(photos(rng, TRAIN_IMAGES + 2)):
        name = f"{wnids[label]}_{i}.JPEG"
        records.append({"filename": name, "wnid": wnids[label], "title": caption, "tags": [], "description": ""})
        yield f"imagenet/train/{wnids[label]}/{name}", image
    names, train = [record["filename"] for record in records], TRAIN_IMAGES * len(PICTOGRAMS)
    split = {"train": names[:train], "val": names[train:]}
    mapping = {name: [label] for label, name in enumerate(PICTOGRAMS)}
    yield "imagenet-captions/imagenet_captions.json", json.dumps(records).encode()
    yield "imagenet-captions/imagenet_captions_train_val_split.json", json.dumps(split).encode()
    yield "imagenet-captions/in_to_dn_mapping.json", json.dumps(mapping).encode()
    for label, character in (dict(enumerate(PICTOGRAMS.values())) | IMAGENET_ONLY).items():
        for i in range(TRAIN_IMAGES if label in IMAGENET_ONLY else 2):
            yield f"imagenet-sketch/{wnids[label]}/sketch_{i}.JPEG", draw(character, "sketch", rng)


def conceptual_files(rng: np.random.Generator) -> Files:
    """CC3M as open_clip's TSV, CC12M as WebDataset tars."""
    table = io.StringIO()
    writer = csv.writer(table, delimiter="\t", lineterminator="\n")
    writer.writerow(["filepath", "title"])
    for i, (_, caption, image) in enumerate(photos(rng, TRAIN_IMAGES)):
        writer.writerow([f"images/{i:05}.jpg", caption])
        yield f"cc3m/images/{i:05}.jpg", image
    yield "cc3m/train.tsv", table.getvalue().encode()
    for shard in range(2):
        file = io.BytesIO()
        with tarfile.open(fileobj=file, mode="w") as tar:
            for i, (_, caption, image) in enumerate(photos(rng, 30)):
                for suffix, data in (("jpg", image), ("txt", caption.encode())):
                    add_member(tar, f"{shard:05}{i:04}.{suffix}", data)
        yield f"cc12m/{shard:05}.tar", file.getvalue()


def draw_demo(out: Path) -> None:
    if (out / "domainnet" / "NOTICE.txt").exists():
        common.say(f"{out} is complete")
        return
    with whole_folder(out) as scratch:
        for seed, files in enumerate((domainnet_files, imagenet_files, conceptual_files)):
            for name, data in common.progress(files(np.random.default_rng(seed)), "drawing", unit=" files"):
                write_file(scratch / name, data)
    common.say(f"drew the demo world in {out}")


def parse_args() -> argparse.Namespace:
    parser = common.new_parser(__doc__)
    parser.add_argument("datasets", nargs="+", choices=[*DOWNLOADS, "domainnet64", "parquet", "demo"])
    parser.add_argument(
        "--out", type=Path, required=True, help="it gets a folder for each dataset, or parquet's contents"
    )
    parser.add_argument("--source", type=Path, help="for parquet: a file, or a folder of them")
    parser.add_argument("--mirror", metavar="URL", help="a server that has the same files, by name, in one folder")
    return parser.parse_args()


def main() -> None:
    args = parse_args()
    if "demo" in args.datasets and len(args.datasets) > 1:
        raise UserError("the demo world needs a folder of its own: ask for it alone")
    if ("parquet" in args.datasets or args.source) and not (args.datasets == ["parquet"] and args.source):
        raise UserError("parquet is asked for alone, with --source")
    for dataset in args.datasets:
        if dataset == "demo":
            draw_demo(args.out)
        elif dataset == "parquet":
            unpack_parquet(args.source, args.out)
        elif dataset == "domainnet64":
            scale_down_domainnet(args.out, args.mirror)
        else:
            fetch(dataset, args.out, args.mirror)


if __name__ == "__main__":
    common.run(main)

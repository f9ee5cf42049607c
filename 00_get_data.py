"""Download the public datasets, or draw the demo world in their layouts.

    python 00_get_data.py domainnet imagenet-captions --out /datasets
    python 00_get_data.py demo --out work/demo/data

ImageNet, ImageNet-Sketch, CC3M and CC12M cannot be fetched by a script: see docs/datasets.md.
"""

import argparse
import csv
import functools
import hashlib
import http.client
import io
import json
import shutil
import tarfile
import urllib.error
import urllib.request
import zipfile
from collections.abc import Iterator
from pathlib import Path

import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont, ImageOps
from scipy import ndimage
from timm.data import ImageNetInfo

import common
from common import UserError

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
                    member = tarfile.TarInfo(f"{shard:05}{i:04}.{suffix}")
                    member.size = len(data)
                    tar.addfile(member, io.BytesIO(data))
        yield f"cc12m/{shard:05}.tar", file.getvalue()


def draw_demo(out: Path) -> None:
    if (out / "domainnet" / "NOTICE.txt").exists():
        common.say(f"{out} is complete")
        return
    if out.exists() and any(out.iterdir()):
        raise UserError(f"{out} is not empty, and the demo world uses the real datasets' names: choose another --out")
    out = out.resolve()
    scratch = out.with_name(f".{out.name}.drawing")
    with common.lock(scratch.with_suffix(".lock")):
        for seed, files in enumerate((domainnet_files, imagenet_files, conceptual_files)):
            for name, data in common.progress(files(np.random.default_rng(seed)), "drawing", unit=" files"):
                (scratch / name).parent.mkdir(parents=True, exist_ok=True)
                (scratch / name).write_bytes(data)
        scratch.rename(out)
    common.say(f"drew the demo world in {out}")


def parse_args() -> argparse.Namespace:
    parser = common.new_parser(__doc__)
    parser.add_argument("datasets", nargs="+", choices=[*DOWNLOADS, "demo"])
    parser.add_argument("--out", type=Path, required=True, help="the folder that holds one folder per dataset")
    parser.add_argument("--mirror", metavar="URL", help="a server that has the same files, by name, in one folder")
    return parser.parse_args()


def main() -> None:
    args = parse_args()
    if "demo" in args.datasets and len(args.datasets) > 1:
        raise UserError("the demo world needs a folder of its own: ask for it alone")
    for dataset in args.datasets:
        if dataset == "demo":
            draw_demo(args.out)
        else:
            fetch(dataset, args.out, args.mirror)


if __name__ == "__main__":
    common.run(main)

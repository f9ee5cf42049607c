"""Turn datasets on disk into captioned manifests, checking and fingerprinting every image on the way.

    python 01_build_captions.py domains --root /datasets/domainnet
    python 01_build_captions.py domains --root pacs --natural photo --held-out elephant,guitar
    python 01_build_captions.py base --name cc3m --source /datasets/cc3m
    python 01_build_captions.py base --name imagenet-captions --source imagenet_captions.json --images imagenet/train
    python 01_build_captions.py imagenet-val --source /datasets/imagenet/val
    python 01_build_captions.py imagenet-sketch --source /datasets/imagenet-sketch --mapping in_to_dn_mapping.json
    python 01_build_captions.py cache domains base-cc3m

Reads the datasets and never changes them. Writes WORK/manifests/NAME/, or WORK/cache/.
"""

import argparse
import collections
import csv
import dataclasses
import filecmp
import functools
import hashlib
import io
import itertools
import json
import multiprocessing
import os
import random
import re
import shutil
import struct
import tarfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image
from scipy.fft import dctn
from timm.data import ImageNetInfo

import common
from common import Json, UserError, file_state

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
SKETCH_TEMPLATES = ["{}", "a {}", "the {}"] + [
    form.replace("A", article).replace("N", noun)
    for article, noun in (("a", "drawing"), ("a", "sketch"), ("an", "image"))
    for form in ("{} N", "N of a {}", "N of the {}", "a {} N", "A N of a {}", "A N of the {}")
]
CAPTION_SEED = 42
TRAIN_SHARE = 0.7  # of each cell of a dataset without lists

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".ppm", ".pgm")
VALIDATION = re.compile(r"(^|[^a-z])(val|valid|validation|test)([^a-z]|$)", re.IGNORECASE)
URL = re.compile(r"\s*https?://")
MAX_CAPTION_BYTES = 100_000
CHUNK = 4096  # images checked between saves of progress
DECODED_BYTES = 8e9  # the most that is kept decoded, as it takes as much disk
CACHE_SIDE = 256
INDEX = np.dtype([("start", "<i8"), ("length", "<i4"), ("label", "<i4"), ("domain", "<i2"), ("train", "?")])


@dataclasses.dataclass
class Source:
    """Rows have a `path` under `root`. One that has a `fault` names it, and cannot be kept."""

    root: Path
    rows: Iterable[Json]
    info: Json = dataclasses.field(default_factory=dict)


# ---- Folders and text files --------------------------------------------------------------------------------------


def is_junk(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def subfolders(folder: Path) -> list[str]:
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder; docs/datasets.md shows the expected layout")
    return sorted(entry.name for entry in os.scandir(folder) if entry.is_dir() and not is_junk(entry.name))


def files_under(root: Path, folder: str = "") -> Iterator[str]:
    """Paths relative to `root`, in sorted order."""
    for entry in sorted(os.scandir(root / folder), key=lambda entry: entry.name):
        if not is_junk(entry.name):
            path = os.path.join(folder, entry.name)
            yield from files_under(root, path) if entry.is_dir() else [path]


def text_of(data: bytes, where: str) -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{where}: not UTF-8 ({error.reason}); save it as UTF-8") from None


def load_json(path: Path) -> Any:
    try:
        return json.loads(text_of(path.read_bytes(), str(path)))
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}") from None


def url_list(path: Path) -> UserError:
    return UserError(
        f"{path} lists URLs, not images. Download them with img2dataset (docs/datasets.md has the command), "
        "then pass its output folder as --source"
    )


def read_table(path: Path, columns: tuple[str, str], images: Path | None = None) -> Iterator[tuple[str, str, str]]:
    """(where, first column, second column) for each row of a tab- or comma-separated table with a header."""
    with open(path, "rb") as file:
        header: list[str] = []
        line_number = 0
        for raw in file:
            line_number += 1
            where = f"{path}, line {line_number}"
            line = text_of(raw, where)
            if not line.strip(' \t\r\n,"'):
                continue
            if not header:
                if "\r" in line.strip():
                    raise UserError(f"{where}: lines end in a lone CR, as on old Macs; save it with LF or CRLF")
                delimiter = "\t" if "\t" in line else ","
                header = [name.strip().strip('"').lower() for name in line.split(delimiter)]
                if any(header.count(name) != 1 for name in columns):
                    if "url" in header or any(URL.match(name) for name in header):
                        raise url_list(path)
                    raise UserError(
                        f"{where}: the header must name {' and '.join(columns)} once each, "
                        f"separated by a tab or a comma; found {line.strip()[:80]!r}"
                    )
                first, second = map(header.index, columns)
                continue
            fields, more_lines = split_row(line, file, delimiter, first, images or path.parent, where)
            line_number += more_lines
            if len(fields) <= max(first, second) or any(fields[len(header) :]):
                raise UserError(
                    f"{where}: {len(fields)} fields where the header has {len(header)}. "
                    f"A field that holds {delimiter!r} or a line break must be in double quotes"
                )
            yield where, fields[first].strip(), fields[second]


def split_row(
    line: str, file: IO[bytes], delimiter: str, path_column: int, images: Path, where: str
) -> tuple[list[str], int]:
    """A row's fields, and how many more lines it took.

    Quotes are CSV quoting if they close properly before the next row. Otherwise they are text.
    """
    if '"' in line:

        def lines() -> Iterator[str]:
            yield line
            for raw in file:
                following = text_of(raw, f"after {where}")
                fields = following.split(delimiter)
                name = fields[path_column].strip().strip('"') if len(fields) > max(1, path_column) else ""
                if is_image(name) or os.path.isfile(images / name) or os.path.isfile(name):
                    return
                yield following

        mark, reader = file.tell(), csv.reader(lines(), delimiter=delimiter, strict=True)
        try:
            return next(reader), reader.line_num - 1
        except csv.Error:
            file.seek(mark)
    return line.rstrip("\r\n").split(delimiter), 0


# ---- The multi-domain dataset ------------------------------------------------------------------------------------


def rows_from_lists(root: Path, domains: list[str]) -> tuple[list[Json], list[str]]:
    """Rows in list order, and the class folders in label order."""
    rows: list[Json] = []
    labels: dict[str, int] = {}
    listed: set[str] = set()
    faults = []
    for domain, split in itertools.product(domains, ("train", "test")):
        path = root / f"{domain}_{split}.txt"
        if not path.is_file():
            raise UserError(f"{path} is missing: every domain needs a train list and a test list")
        for number, line in enumerate(text_of(path.read_bytes(), str(path)).split("\n"), 1):
            if not line.strip():
                continue
            match = re.fullmatch(r'\s*"?(?:\./)?(([^/]+)/([^/]+)/.*?[^\s,"])"?[\s,]+(\d+)[\s,]*', line)
            if not match or match[2] != domain:
                fault = f"expected '{domain}/<class>/<file> <label>', found {line.strip()[:80]!r}"
            elif labels.setdefault(match[3], int(match[4])) != int(match[4]):
                fault = f"{match[3]} has label {match[4]} here and {labels[match[3]]} earlier"
            elif match[1] in listed:
                fault = f"{match[1]} is listed twice"
            else:
                listed.add(match[1])
                rows.append({"path": match[1], "domain": domain, "split": split, "label": match[3]})
                continue
            faults.append(f"{path}, line {number}: {fault}")
    uses = collections.Counter(labels.values())
    faults += [f"{root}: {name} shares label {label}" for name, label in labels.items() if uses[label] > 1]
    if faults:
        raise UserError(f"the lists have faults:{common.listing(faults)}")
    return rows, sorted(labels, key=labels.__getitem__)


def rows_from_tree(root: Path, domains: list[str]) -> tuple[list[Json], list[str]]:
    """Each cell is shuffled by a hash of its file names, so the split is the same on every machine."""
    rows, ignored = [], []
    for domain in domains:
        for folder in subfolders(root / domain):
            files = list(files_under(root, f"{domain}/{folder}"))
            ignored += [path for path in files if not is_image(path)]
            paths = sorted(filter(is_image, files), key=lambda path: hashlib.sha256(os.fsencode(path)).digest())
            for i, path in enumerate(paths):
                split = "train" if i < round(TRAIN_SHARE * len(paths)) else "test"
                rows.append({"path": path, "domain": domain, "split": split, "label": folder})
    if ignored:
        common.warn(f"ignored {len(ignored)} files that are not named as images:{common.listing(ignored, 5)}")
    rows.sort(key=lambda row: (row["domain"], row["split"] == "test"))
    return rows, sorted({row["label"] for row in rows})


def draw_caption(rng: random.Random, name: str, terms: tuple[str, ...]) -> str:
    """The order of these three draws is the authors'."""
    template = rng.choice(TEMPLATES)
    stop = "." if rng.random() < 0.5 else ""
    term = rng.choice(terms)
    article = "" if term == "art" else "an " if term[0] in "aeiou" else "a "
    return template.format(article=article, term=term, name=name) + stop


def read_domains(args: argparse.Namespace) -> Source:
    root, folders = args.root, subfolders(args.root)
    lists = [re.fullmatch(r"([^.].*)_(train|test)\.txt", path.name) for path in root.iterdir()]
    listed = sorted({match[1] for match in lists if match})
    rows, class_folders = rows_from_lists(root, listed) if listed else rows_from_tree(root, folders)
    domains = sorted({row["domain"] for row in rows})
    classes = [folder.replace("_", " ") for folder in class_folders]
    if len(domains) < 2:
        raise UserError(f"{root} must hold <domain>/<class>/<image> for two domains or more; found {domains}")
    for names, key in ((class_folders, lambda name: name.replace("_", " ").lower()), (domains, common.slug)):
        uses = collections.Counter(map(key, names))
        if alike := [name for name in names if uses[key(name)] > 1]:
            raise UserError(f"these folders cannot be told apart by name; rename them:{common.listing(alike)}")

    if (not args.natural and common.NATURAL not in domains) or not (args.held_out or {*common.HELD_OUT} <= {*classes}):
        raise UserError(
            f"{root} is not DomainNet, so name its natural domain (--natural, one of {', '.join(domains)}) "
            f"and the classes to hold out (--held-out, some of {', '.join(classes)})"
        )
    if not (listed or args.held_out):
        raise UserError(
            f"{root} lacks DomainNet's lists (real_train.txt ...), which define its test set: put them there, as "
            "00_get_data.py does. To split the folders 70/30 instead, name the classes with --held-out"
        )
    common.say(f"{', '.join(domains)}: split " + ("by their lists" if listed else "70/30, as there are no lists"))
    if unlisted := [f for f in folders if f not in domains and {*subfolders(root / f)} & {*class_folders}]:
        common.warn(f"left out, as they have no lists or no images: {', '.join(unlisted)}")
    natural = common.resolve(args.natural or common.NATURAL, domains, "domain")
    held_out = common.resolve_all(args.held_out or ",".join(common.HELD_OUT), classes, "class")
    if held_out == classes:
        raise UserError("every class is held out: leave some out of --held-out")

    labels = {folder: label for label, folder in enumerate(class_folders)}
    standard, aligned = random.Random(CAPTION_SEED), random.Random(CAPTION_SEED)
    for row in rows:
        row["label"] = labels[row["label"]]
        domain = row["domain"].replace("_", " ").lower()
        terms = GENERIC_TERMS + DOMAIN_TERMS.get(domain, (domain,))
        row["caption"] = draw_caption(standard, classes[row["label"]], terms)
        row["aligned"] = draw_caption(aligned, classes[row["label"]], GENERIC_TERMS)
    notice = root / "NOTICE.txt"  # shown at the top of the report
    info = {"domains": domains, "classes": classes, "natural": natural, "held_out": held_out}
    info["notice"] = text_of(notice.read_bytes(), str(notice)).strip() if notice.is_file() else ""
    return Source(root, rows, info)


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
    return [
        {"path": path, "label": imagenet_label(wnid, root)}
        for wnid in subfolders(root)
        for path in filter(is_image, files_under(root, wnid))
    ]


def read_imagenet_captions(args: argparse.Namespace) -> Source:
    if not args.images:
        raise UserError("ImageNet-Captions holds no images: name ImageNet's train folder with --images")
    split = args.split or args.source.with_name("imagenet_captions_train_val_split.json")
    mapping = args.mapping or args.source.with_name("in_to_dn_mapping.json")
    rows = []
    try:
        train = set(load_json(split)["train"]) if args.split or split.exists() else None
        for record in load_json(args.source):
            if train is None or record["filename"] in train:
                parts = (record["title"], " ".join(record["tags"] or []), record["description"])
                caption = " ".join("; ".join(filter(None, parts)).split())
                label = imagenet_label(record["wnid"], args.source)
                rows.append({"path": f"{record['wnid']}/{record['filename']}", "caption": caption, "label": label})
    except (KeyError, TypeError) as error:
        raise UserError(
            f"{args.source} must be a list of {{filename, wnid, title, tags, description}}, "
            f"and its split an object with a train list ({error!r})"
        ) from None
    if train is None:
        common.warn(f"{split} does not exist, so every record is used; the paper trains on its train part only")
    info = {"labels": len(imagenet_labels())}
    return Source(
        args.images, rows, info | {"maps_to": read_mapping(mapping) if args.mapping or mapping.exists() else None}
    )


def read_imagenet_val(args: argparse.Namespace) -> Source:
    root = args.source
    if rows := wnid_rows(root):
        return Source(root, rows)
    places = [args.solution] if args.solution else [f / "LOC_val_solution.csv" for f in (root, *root.resolve().parents)]
    solution = next((path for path in places if path.is_file()), None)
    if solution is None:
        raise UserError(f"{root} has no <wnid> folders, so it needs LOC_val_solution.csv: pass --solution")
    files = {Path(name).stem: name for name in files_under(root) if is_image(name)}
    for where, name, boxes in read_table(solution, ("imageid", "predictionstring")):
        label = imagenet_label(boxes.strip().partition(" ")[0], where)
        rows.append({"path": files.get(name, f"{name}.JPEG"), "label": label})
    return Source(root, sorted(rows, key=lambda row: (row["label"], row["path"])))


def read_imagenet_sketch(args: argparse.Namespace) -> Source:
    """Captions are drawn for every image, but only classes that the dataset lacks are kept."""
    mapping, names, rng = read_mapping(args.mapping), common.imagenet_classes(), random.Random(CAPTION_SEED)
    rows = wnid_rows(args.source)
    for row in rows:
        row["caption"] = rng.choice(SKETCH_TEMPLATES).format(names[row["label"]]) + ("." if rng.random() < 0.5 else "")
    return Source(args.source, [row for row in rows if str(row["label"]) not in mapping], {"maps_to": mapping})


# ---- Base sets ---------------------------------------------------------------------------------------------------


def read_tsv(path: Path, images: Path | None) -> Source:
    """Relative paths start at --images, or at the table's folder, or at the current one."""
    table = functools.partial(read_table, path, ("filepath", "title"), images)
    first = next(table(), ("", "", ""))[1]
    if URL.match(first):
        raise url_list(path)
    here = not (path.parent / first).exists() and Path(first).exists()
    start = os.path.abspath(images or (Path() if here else path.parent))
    root = ""  # the deepest folder that holds every image, so that the set can move
    for where, name, _ in table():
        if not name:
            raise UserError(f"{where}: the filepath is empty")
        folder = os.path.dirname(os.path.normpath(os.path.join(start, name)))
        root = root if root and folder.startswith(root + os.sep) else os.path.commonpath([root or folder, folder])
    rows = (
        {"path": os.path.normpath(os.path.join(start, name))[len(root) :].lstrip(os.sep), "caption": caption}
        for _, name, caption in table()
    )
    return Source(Path(root), rows)


def pair_up(names: Iterable[str]) -> Iterator[tuple[str | None, str | None]]:
    """(image, caption file) for each key; either may be missing."""
    samples: dict[str, list[str | None]] = collections.defaultdict(lambda: [None, None])
    for name in names:
        key, suffix = os.path.splitext(name)
        if is_image(name) or suffix.lower() == ".txt":
            samples[key][0 if is_image(name) else 1] = name
    return ((image, text) for image, text in samples.values())


def captioned(row: Json, has_image: bool, text: IO[bytes] | None) -> Json:
    if not has_image or text is None:
        return row | {"fault": "no .txt caption beside it" if has_image else "no image beside it"}
    with text:
        data = text.read(MAX_CAPTION_BYTES + 1)
    try:
        return row | {"caption": data.decode("utf-8-sig").rstrip("\r\n"), "caption_bytes": len(data)}
    except UnicodeDecodeError:
        return row | {"fault": f"its caption is not UTF-8, or is over {MAX_CAPTION_BYTES:,} bytes"}


def index_tar(root: Path, path: str) -> list[Json]:
    """Where each image lies in an uncompressed tar. A cut-off tar gives its whole samples and one fault."""
    members: dict[str, tarfile.TarInfo] = {}
    rows, size = [], (root / path).stat().st_size
    try:
        with tarfile.open(root / path, "r:") as tar:
            try:
                for member in tar:
                    whole = member.isfile() and member.offset_data + member.size <= size
                    wanted = whole and not any(map(is_junk, Path(member.name).parts))
                    if wanted and members.setdefault(member.name, member) is not member:
                        rows.append({"path": path, "member": member.name, "fault": "in the tar twice"})
                with open(root / path, "rb") as file:  # tarfile takes a bad header for the end
                    file.seek(tar.offset)
                    if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                        raise tarfile.ReadError("no end marker")
            except tarfile.ReadError as error:
                rows.append({"path": path, "fault": f"the tar is cut off or damaged ({error})"})
            for image, text in pair_up(members):
                member = members[image or str(text)]
                row = {"path": path, "member": member.name, "offset": member.offset_data, "size": member.size}
                rows.append(captioned(row, bool(image), tar.extractfile(members[text]) if text else None))
    except tarfile.ReadError as error:
        return [{"path": path, "fault": f"not an uncompressed tar ({error})"}]
    return rows


def index_folder(root: Path, path: str) -> list[Json]:
    return [
        captioned({"path": image or text}, bool(image), (root / text).open("rb") if image and text else None)
        for image, text in pair_up(files_under(root, path))
    ]


def find_shards(root: Path, folder: str = "", depth: int = 2) -> Iterator[str]:
    """Tars, and img2dataset's numbered folders."""
    for entry in sorted(os.scandir(root / folder), key=lambda entry: entry.name):
        path = os.path.join(folder, entry.name)
        if is_junk(entry.name):
            continue
        if entry.name.isdigit() if entry.is_dir() else entry.name.lower().endswith(".tar"):
            yield path
        elif entry.is_dir() and depth > 1:
            yield from find_shards(root, path, depth - 1)


def index_shard(root: Path, path: str) -> list[Json]:
    return index_folder(root, path) if (root / path).is_dir() else index_tar(root, path)


def read_shards(root: Path, shards: list[str], workers: int) -> Iterator[Json]:
    with multiprocessing.Pool(workers) as pool:
        for group in common.chunks(shards, workers):  # a few at a time, or finished shards would pile up in memory
            yield from itertools.chain.from_iterable(pool.map(functools.partial(index_shard, root), group))


def read_base(args: argparse.Namespace) -> Source:
    source = args.source
    if not source.exists():
        raise UserError(f"{source} does not exist: check --source (docs/datasets.md shows the layouts)")
    if source.suffix.lower() == ".json":
        return read_imagenet_captions(args)
    if source.suffix.lower() == ".parquet":
        raise url_list(source)
    if source.suffix.lower() == ".tar":
        return Source(source.parent, index_tar(source.parent, source.name))
    if source.is_file():
        return read_tsv(source, args.images)
    found = list(find_shards(source))
    shards = [path for path in found if not VALIDATION.search(path)]
    if len(shards) < len(found):
        common.say(f"left out {len(found) - len(shards)} validation shards")
    if shards:
        return Source(source, read_shards(source, shards, args.workers))
    tables = [path for path in sorted(source.glob("[!.]*.[tc]sv")) if not VALIDATION.search(path.name)]
    if len(tables) != 1:
        raise UserError(
            f"{source} has no training tars, no img2dataset folders (00000/ ...) and {len(tables)} tables: "
            "name the folder or the one table with --source"
        )
    return read_tsv(tables[0], args.images)


# ---- Checking images ---------------------------------------------------------------------------------------------


def look(image: Image.Image) -> np.ndarray:
    """A perceptual fingerprint: the 12 x 12 lowest frequencies of the grey image, less its mean.

    Each is weighted by its frequency. Unweighted, all line drawings look alike: a smudge on a white page.
    """
    grey = np.asarray(image.convert("L").resize((32, 32), Image.Resampling.BICUBIC), np.float64)
    weighted = (dctn(grey, norm="ortho")[:12, :12] * np.hypot(*np.indices((12, 12)))).ravel()[1:]
    largest = np.abs(weighted).max()
    return np.asarray(np.round(weighted * 127 / largest) if largest > 1 else 0 * weighted, np.int8)


def fingerprint(root: Path, row: Json) -> str:
    """The image's common.FINGERPRINT in hex, or "!" and why it cannot be read."""
    try:
        image = common.decode_image(common.read_sample(root, row))
    except (OSError, ValueError) as error:
        return f"!{getattr(error, 'strerror', None) or error}"
    return (common.pixel_hash(image) + look(image).tobytes()).hex()


def check_chunk(root: Path, rows: list[Json], pool: Any, saved: Path) -> list[str]:
    """Fingerprints of these rows. Full chunks are saved under a name that changes with their files."""
    states = {path: file_state(root / path) for path in {row["path"] for row in rows}}
    path = saved / f"{common.digest([rows, states])}.json"
    if path.exists():
        return list(common.read_json(path)["results"])
    results: list[str] = pool.map(functools.partial(fingerprint, root), rows, chunksize=32)
    if len(rows) == CHUNK:
        common.write_json(path, {"results": results}, indent=None)
    return results


def checked_rows(source: Source, args: argparse.Namespace, saved: Path) -> Iterator[tuple[Json, bytes]]:
    """Each row and its fingerprint. A row that cannot be used gains a `fault`."""
    rows = iter(source.rows)
    with multiprocessing.Pool(args.workers) as pool:
        while chunk := list(itertools.islice(rows, CHUNK)):
            results = [""] * len(chunk) if args.skip_images else check_chunk(source.root, chunk, pool, saved)
            for row, result in zip(chunk, results, strict=True):
                if "caption" in row:
                    text = row["caption"].encode(errors="replace")  # JSON can hold half a character
                    row["caption"] = text.decode()
                    if row.pop("caption_bytes", len(text)) > MAX_CAPTION_BYTES:
                        row["fault"] = f"its caption is over the limit of {MAX_CAPTION_BYTES:,} bytes"
                if result.startswith("!"):
                    row.setdefault("fault", result[1:])
                yield row, b"" if "fault" in row else bytes.fromhex(result)


# ---- Writing -----------------------------------------------------------------------------------------------------


@dataclasses.dataclass
class Written:
    """What is learnt while a manifest's rows are written."""

    content: Any  # a running hash of the rows and their pixels
    index: bytearray = dataclasses.field(default_factory=bytearray)  # of INDEX
    files: bytearray = dataclasses.field(default_factory=bytearray)  # of common.FILE_STATE
    faults: list[str] = dataclasses.field(default_factory=list)
    rows: int = 0
    empty_captions: int = 0
    first_path: str = ""


def write_rows(source: Source, args: argparse.Namespace, folder: Path, lines: IO[bytes], prints: IO[bytes]) -> Written:
    root = Path(os.path.abspath(source.root))
    domains = {domain: i for i, domain in enumerate(source.info.get("domains", []))}
    total = len(source.rows) if isinstance(source.rows, list) else None
    written = Written(hashlib.sha256(json.dumps(source.info | {"notice": None}, sort_keys=True).encode()))
    start, last_path = 0, None
    rows = checked_rows(source, args, folder / "checked")
    for row, mark in common.progress(rows, folder.name, total=total, unit=" images"):
        if "fault" in row:
            written.faults.append(f"{common.describe(root, row)}: {row['fault']}")
            continue
        line = json.dumps(row).encode() + b"\n"
        domain, train = domains.get(row.get("domain"), -1), row.get("split") != "test"
        written.index += struct.pack("<qiih?", start, len(line), row.get("label", -1), domain, train)
        if row["path"] != last_path and not args.skip_images:  # a tar is one file of many rows
            written.files += struct.pack("<qqq", written.rows, *file_state(root / row["path"]) or (0, 0))
        start += lines.write(line)
        prints.write(mark)
        written.content.update(line + mark[:8])
        written.rows += 1
        written.empty_captions += not row.get("caption", "-").strip()
        written.first_path, last_path = written.first_path or row["path"], row["path"]

    if written.faults and not (args.drop_unreadable and written.rows):
        remedy = "Mend them, or pass --drop-unreadable" if written.rows else "Check the dataset's path"
        raise UserError(f"{len(written.faults):,} samples cannot be used. {remedy}:{common.listing(written.faults)}")
    if not written.rows:
        raise UserError(f"found no images for {folder.name}; docs/datasets.md shows the expected layout")
    return written


def same_data(before: Json, source: Source, content: str, checked: bool, rows: tuple[Path, Path]) -> bool:
    """Is this the data of the manifest that is there? Pixels count only if they were read both times."""
    if before["checked"] == checked:
        return bool(before.get("content", before["digest"]) == content)
    same_info = all(before.get(key) == value for key, value in source.info.items() if key != "notice")
    return same_info and rows[0].exists() and filecmp.cmp(*rows, shallow=False)


def refuse_orphans(name: str, work: Path) -> None:
    if any(name in common.read_json(path)["data"] for path in work.glob("runs/*/config.json")):
        raise UserError(
            f"{work} has runs made with other data or held-out classes than {name} would now have. "
            "Restore those, or use another --work (WORK= with Make)"
        )


def decode_rows(manifest: common.Manifest, rows: range) -> list[np.ndarray]:
    images = [manifest.read_image(row) for row in rows]
    for row, image in zip(rows, images, strict=True):
        if not manifest.is_as_checked(row, image):
            raise UserError(f"{common.describe(manifest.root, manifest[row])} changed as it was read: run this again")
    return [np.asarray(image) for image in images]


def fits_in_memory(manifest: common.Manifest, share: float) -> bool:
    """By an estimate from a sample of its images."""
    room = min(share * common.host_memory(), DECODED_BYTES)
    if not room:
        return False
    sample = common.evenly(range(len(manifest)), 100)
    sizes = [np.asarray(manifest.read_image(row)).nbytes for row in sample]
    return sum(sizes) / len(sizes) * len(manifest) <= room


def write_decoded(manifest: common.Manifest, args: argparse.Namespace) -> None:
    """A small dataset is decoded once, for all of a study's runs. The pixels are exactly the files'."""
    path, wanted = manifest.decoded_file(), fits_in_memory(manifest, args.decode_share)
    if wanted and path.exists() and path.with_suffix(".npy").exists():
        return
    for unused in manifest.work.glob(f"cache/{manifest.name}-{'?' * 16}/decoded-*"):
        unused.unlink()
    if not wanted:
        return
    places, start = [], 0
    with common.atomic(path) as file, multiprocessing.Pool(args.workers) as pool:
        for images in pool.imap(functools.partial(decode_rows, manifest), common.chunks(range(len(manifest)), 64)):
            for pixels in images:
                places.append((start, *pixels.shape[:2]))
                start += file.write(pixels.tobytes())
        with common.atomic(path.with_suffix(".npy")) as index:
            np.save(index, np.array(places, common.DECODED))


def write_manifest(name: str, source: Source, args: argparse.Namespace) -> None:
    """manifest.json vouches for the other files: it goes before they change, and comes back after."""
    folder, root = args.work / "manifests" / name, Path(os.path.abspath(source.root))
    header, rows_file, prints_file = folder / "manifest.json", folder / "rows.jsonl", folder / "fingerprints.bin"
    with common.lock(folder / ".lock"):
        with common.atomic(rows_file) as lines, common.atomic(prints_file) as prints:
            written = write_rows(source, args, folder, lines, prints)
            lines.flush()
            digest = content = written.content.hexdigest()[:16]
            checked = not args.skip_images
            before = common.read_json(header) if header.exists() else None
            if before and same_data(before, source, content, checked, (rows_file, Path(lines.name))):
                digest = before["digest"]  # runs know their data by it, so an audit that comes later keeps it
                if before["checked"] and not checked:  # and what was checked stays checked
                    checked, content = True, before.get("content", digest)
                    prints.write(prints_file.read_bytes())
            elif before:
                if args.protect_runs:
                    refuse_orphans(name, args.work)
                common.warn(f"{name} has changed: runs made before can no longer be resumed or pooled with new ones")
                header.unlink()

        with common.atomic(folder / "index.npy") as file:
            np.save(file, np.frombuffer(written.index, INDEX))
        if not args.skip_images:
            with common.atomic(folder / "files.npy") as file:
                np.save(file, np.frombuffer(written.files, common.FILE_STATE))
        common.write_json(folder / "dropped.json", {"dropped": written.faults})
        work, state = Path(os.path.abspath(args.work)), file_state(root / written.first_path)
        summary = {
            "digest": digest,
            "content": content,
            "root": str(root.relative_to(work) if root.is_relative_to(work) else root),
            "first_file_bytes": state[0] if state else None,
            "rows": written.rows,
            "checked": checked,
            "dropped": len(written.faults),
            "empty_captions": written.empty_captions,
        }
        common.write_json(header, summary | source.info)
        shutil.rmtree(folder / "checked", ignore_errors=True)
        if not args.skip_images:
            write_decoded(common.Manifest(args.work, name), args)
    common.say(
        f"{name}: {written.rows:,} rows, {written.empty_captions:,} empty captions kept, "
        f"{len(written.faults):,} dropped -> {folder}"
    )


def shrink(manifest: common.Manifest, rows: range) -> list[bytes]:
    """Images as JPEGs with a short side of CACHE_SIDE. Smaller ones keep their bytes."""
    results = []
    for row in rows:
        image, file = manifest.image(row), io.BytesIO()
        scale = CACHE_SIDE / min(image.size)
        if scale < 1:
            size = (round(image.width * scale), round(image.height * scale))
            image.resize(size, Image.Resampling.BICUBIC).save(file, "JPEG", quality=90, comment=common.CACHE_MARK)
        results.append(file.getvalue() or common.read_sample(manifest.root, manifest[row]))
    return results


def write_cache(manifest: common.Manifest, workers: int) -> None:
    if not all(path.exists() for path in manifest.cache_shards()):
        manifest.require_unchanged()  # training trusts the cache
    shards = list(zip(manifest.cache_shards(), common.chunks(range(len(manifest)), common.CACHE_SHARD), strict=True))
    with common.lock(shards[0][0].with_name(".lock")), multiprocessing.Pool(workers) as pool:
        for path, rows in common.progress(shards, f"caching {manifest.name}", unit=" files"):
            if not path.exists():
                with common.atomic(path) as file:
                    groups = pool.imap(functools.partial(shrink, manifest), common.chunks(rows, 64))
                    sizes = [file.write(data) for group in groups for data in group]
                    with common.atomic(path.with_suffix(".npy")) as offsets:
                        np.save(offsets, np.cumsum([0, *sizes]))
    common.say(f"{manifest.name}: cached in {shards[0][0].parent}")


def parse_args() -> argparse.Namespace:
    shared = common.new_parser(None, add_help=False)
    common.add_work_args(shared)
    shared.add_argument("--workers", type=common.number(int, 1), default=common.cores())
    checks = common.new_parser(None, add_help=False)
    checks.add_argument("--skip-images", action="store_true", help="open no image; there is then no audit")
    checks.add_argument("--drop-unreadable", action="store_true", help="drop, and count, broken samples")
    checks.add_argument(
        "--decode-share",
        type=common.number(float, 0, 1),
        default=0.1,
        help="keep the decoded images in WORK/cache if they fit this share of memory, and 8 GB (default: 0.1)",
    )
    checks.add_argument("--protect-runs", action="store_true", help="refuse to change a manifest that runs depend on")

    parser = common.new_parser(__doc__)
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, about: str, read: Any) -> argparse.ArgumentParser:
        added = commands.add_parser(
            name, help=about, parents=[shared, checks] if read else [shared], allow_abbrev=False
        )
        added.set_defaults(read=read)
        return added

    domains = command("domains", "DomainNet, or any <domain>/<class>/<image> tree", read_domains)
    domains.add_argument("--root", type=Path, required=True)
    domains.add_argument("--natural", help="the natural domain (default: DomainNet's)")
    domains.add_argument("--held-out", metavar="A,B", help="the held-out classes (default: DomainNet's)")
    base = command("base", "natural image-text pairs", read_base)
    base.add_argument("--name", required=True, help="what 03_train.py --base calls it")
    base.add_argument(
        "--source", type=Path, required=True, help="a TSV, a folder of shards, or ImageNet-Captions' JSON"
    )
    base.add_argument("--images", type=Path, help="ImageNet's train folder, or where a TSV's relative paths start")
    base.add_argument("--split", type=Path, help="ImageNet-Captions' split (default: beside the source)")
    base.add_argument("--mapping", type=Path, help="in_to_dn_mapping.json (default: beside the source)")
    val = command("imagenet-val", "ImageNet validation, for 04_eval.py --imagenet", read_imagenet_val)
    val.add_argument("--source", type=Path, required=True)
    val.add_argument("--solution", type=Path, help="LOC_val_solution.csv (default: in or above the source)")
    sketch = command("imagenet-sketch", "ImageNet-Sketch, for the overlap experiment", read_imagenet_sketch)
    sketch.add_argument("--source", type=Path, required=True)
    sketch.add_argument("--mapping", type=Path, required=True, help="in_to_dn_mapping.json")
    cache = command("cache", "scaled-down images, for 03_train.py --image-cache", None)
    cache.add_argument("manifests", nargs="+", help="folder names under WORK/manifests")
    return parser.parse_args()


def main() -> None:
    args = parse_args()
    if args.command == "cache":
        for manifest in [common.Manifest(args.work, name, args.data_root) for name in args.manifests]:
            write_cache(manifest, args.workers)
        return
    if args.command == "base" and (args.name != common.slug(args.name) or args.name in ("", "none")):
        raise UserError("--name takes letters, digits, - and _, and cannot be 'none'")
    name = common.BASE_PREFIX + args.name if args.command == "base" else args.command
    write_manifest(name, args.read(args), args)


if __name__ == "__main__":
    common.run(main)

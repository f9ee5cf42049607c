"""Stage 01: give every image of a dataset a caption, and store the result as a manifest.

A manifest is a list of a dataset's images, with their captions, labels and fingerprints. The later stages read only
manifests. This stage opens every image once, so that a broken file is found before training starts.

Reads:  a dataset, which is never changed. docs/datasets.md describes the forms that it can have.
Writes: WORK/manifests/NAME/, and the image cache in WORK/cache/.

The multi-domain dataset, in which every image has a domain and a class:

    python 01_build_captions.py domains --root /datasets/domainnet
    python 01_build_captions.py domains --root pacs --natural photo --held-out elephant,guitar
    python 01_build_captions.py domains --root office31 --layout '{domain}/images/{class}' --natural dslr --held-out mug
    python 01_build_captions.py domains --root images --table metadata.csv --natural photo --held-out dog,horse

Base sets of image-text pairs, the ImageNet sets, and small copies of the images for faster training:

    python 01_build_captions.py base --name cc3m --source /datasets/cc3m
    python 01_build_captions.py base --name imagenet-captions --source imagenet_captions.json --images imagenet/train
    python 01_build_captions.py imagenet-val --source /datasets/imagenet/val
    python 01_build_captions.py imagenet-sketch --source /datasets/imagenet-sketch --mapping in_to_dn_mapping.json
    python 01_build_captions.py cache domains base-cc3m

A manifest is made again when its files, its flags or its code change. If runs were made from it, a change is refused.
"""

import argparse
import random
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

import common
from clipstudy import (
    base_sets,
    class_names,
    cli,
    current,
    files,
    folders,
    hardware,
    image_cache,
    image_finder,
    image_lists,
    imagenet,
    layouts,
    manifest_changes,
    manifest_writer,
    manifests,
    naming,
    upgrade,
)
from clipstudy.cli import UserError
from clipstudy.files import Json
from clipstudy.items import Item
from clipstudy.manifest_writer import Source
from clipstudy.sequences import evenly

# The paper's captions. `name` is the class, and `term` is a word for the kind of image.
TEMPLATES = (
    "{article}{term} of a {name}",
    "a {name} {term}",
    "{article}{term} depicting a {name}",
    "a {name} depicted in {article}{term}",
    "{article}{term} showing a {name}",
    "a {name} is visible in {article}{term}",
)
GENERIC_TERMS = ("image", "picture")  # the neutral words, which every domain uses
DOMAIN_TERMS = {  # any other domain uses its own name
    "clipart": ("clipart", "illustration"),
    "infograph": ("infograph", "informational chart"),
    "painting": ("painting", "art"),
    "quickdraw": ("quickdraw", "doodle"),
    "real": ("photo", "snapshot"),
    "sketch": ("sketch", "drawing"),
}
SKETCH_TEMPLATES = (  # for ImageNet-Sketch
    "{}", "a {}", "the {}",
    "{} drawing", "drawing of a {}", "drawing of the {}", "a {} drawing", "a drawing of a {}", "a drawing of the {}",
    "{} sketch", "sketch of a {}", "sketch of the {}", "a {} sketch", "a sketch of a {}", "a sketch of the {}",
    "{} image", "image of a {}", "image of the {}", "a {} image", "an image of a {}", "an image of the {}",
)  # fmt: skip
CAPTION_SEED = 42
FEW_TEST_IMAGES = 5  # a held-out cell with fewer test images gets a warning

Reader = Callable[[argparse.Namespace], Source]


# ---- Captions for the multi-domain dataset --------------------------------------------------------------------------


def without_class_names(terms: tuple[str, ...], classes: list[str]) -> tuple[str, ...]:
    """Drop the terms that name a class. "a train of a horse" would teach the model that horses are trains."""
    return tuple(term for term in terms if not naming.mentions_any(term, classes))


def domain_terms(
    domains: list[str], classes: list[str], given: list[str], notes: list[str]
) -> dict[str, tuple[str, ...]]:
    """Choose the words by which captions name each domain. `given` holds the values of --terms."""
    terms = {}
    for entry in ";".join(given).split(";"):
        if not entry.strip():
            continue
        domain, _, text = entry.partition("=")
        words = tuple(word.strip() for word in text.split(",") if word.strip())
        if not words:
            raise UserError(f"--terms takes DOMAIN=WORD,WORD, not {entry!r}")
        terms[naming.resolve(domain, domains, "domain")] = words

    for domain in domains:
        if domain in terms:
            continue
        name = domain.replace("_", " ").lower()
        usual_terms = DOMAIN_TERMS.get(name, (name,))
        if naming.mentions_any(name, classes):
            terms[domain] = ()  # its synonyms describe that class too
        else:
            terms[domain] = without_class_names(usual_terms, classes)
        dropped = [repr(term) for term in usual_terms if term not in terms[domain]]
        if dropped:
            notes.append(
                f"the captions of the domain {domain} do not use {cli.listed(dropped)}, because a class has such a "
                f"name. To give the domain other words, pass --terms '{domain}=WORD' (TERMS= with Make)"
            )
    return terms


def draw_caption(rng: random.Random, name: str, terms: tuple[str, ...]) -> str:
    """Draw a caption for one image. The three draws are in the authors' order, so DomainNet gets their captions."""
    template = rng.choice(TEMPLATES)
    full_stop = "." if rng.random() < 0.5 else ""
    term = rng.choice(terms)
    if term == "art":
        article = ""
    elif term[0] in "aeiou":
        article = "an "
    else:
        article = "a "
    return template.format(article=article, term=term, name=name) + full_stop


def caption_rows(items: list[Item], classes: list[str], terms: dict[str, tuple[str, ...]]) -> list[Json]:
    """Make a row with two captions for each image.

    The standard caption may name the domain: "a sketch of a dog". The aligned caption never does: "an image of a dog".
    """
    generic_terms = without_class_names(GENERIC_TERMS, classes) or GENERIC_TERMS
    label_of = {name: label for label, name in enumerate(classes)}
    standard_rng = random.Random(CAPTION_SEED)
    aligned_rng = random.Random(CAPTION_SEED)
    rows = []
    for item in cli.progress(items, "writing captions", unit=" images"):
        # This is drawn even if the dataset's table gives a caption, so that the later rows' captions stay the same.
        standard = draw_caption(standard_rng, item.label, generic_terms + terms[item.domain])
        rows.append(
            {
                "path": item.path,
                "domain": item.domain,
                "split": "train" if item.split == "train" else "test",
                "label": label_of[item.label],
                "caption": item.caption if item.caption.strip() else standard,
                "aligned": draw_caption(aligned_rng, item.label, generic_terms),
            }
        )
    return rows


# ---- The class split ------------------------------------------------------------------------------------------------


def require_choices(args: argparse.Namespace, items: list[Item], domains: list[str], classes: list[str]) -> None:
    """Require --natural and --held-out, unless the dataset is DomainNet, where the paper's choices are the default."""
    knows_natural = args.natural or common.NATURAL in domains
    knows_held_out = args.held_out or set(common.HELD_OUT) <= set(classes)
    if not (knows_natural and knows_held_out):
        raise UserError(
            f"{args.root} is not DomainNet, so name its natural domain (--natural, one of {', '.join(domains)}) "
            f"and the classes to hold out (--held-out, some of {', '.join(classes)})"
        )
    has_lists = any(item.where for item in items)
    if not (args.held_out or has_lists):
        raise UserError(
            f"{args.root} is missing DomainNet's lists (real_train.txt ...), which define its test set. "
            "Put them there, as 00_get_data.py does. To split each cell 70/30 instead, name the classes with --held-out"
        )


def choose_natural(asked: str, items: list[Item], domains: list[str]) -> str:
    """Find the natural domain. Every mixture contains it, so it must have training images."""
    natural = naming.resolve(asked, domains, "domain")
    natural_items = [item for item in items if item.domain == natural]
    if not any(item.split == "train" for item in natural_items):
        raise UserError(
            f"the natural domain, {natural}, has no training images. It has {len(natural_items):,} images, but "
            f"{image_finder.why_no_training_images(natural_items)}"
        )
    return natural


def choose_held_out(asked: Iterable[str], class_of: dict[str, str], classes: list[str]) -> list[str]:
    """Find the held-out classes, and return them in the order of their labels."""
    chosen = class_names.resolve_classes(asked, class_of)
    if len(chosen) == len(classes):
        raise UserError("every class is held out, so no class is left to be seen. Name fewer classes in --held-out")
    return [name for name in classes if name in chosen]


# ---- One reader for each kind of dataset ----------------------------------------------------------------------------


def read_domains(args: argparse.Namespace) -> Source:
    """Read the multi-domain dataset, choose its class split, and caption its images."""
    notes: list[str] = []
    asked_natural = args.natural or common.NATURAL
    asked_held_out = args.held_out.strip(", ").split(",") if args.held_out else []
    given_names = class_names.read_class_names(args.class_names) if args.class_names else {}

    items = image_finder.find_items(args.root, args.layout, args.table, args.unlisted, notes)
    # The captions are drawn in the authors' order: domain by domain, and the training images first.
    items.sort(key=lambda item: (item.domain, item.split != "train"))
    if not args.table:
        name_of = class_names.class_namer(given_names)
        layouts.refuse_extra_level(items, name_of, asked_held_out, asked_natural, layout_is_given=bool(args.layout))

    # Replace the dataset's spellings with names, such as `Hot_Dog` with `Hot Dog`.
    class_of = class_names.name_classes(items, given_names, notes)
    domain_of = class_names.name_domains(items, notes)
    for item in items:
        item.label = class_of[item.label]
        item.domain = domain_of[item.domain]
    classes = list(dict.fromkeys(class_of.values()))
    domains = sorted(set(domain_of.values()))
    if len(domains) < 2:
        raise UserError(
            f"{args.root} must hold <domain>/<class>/<image> for two domains or more; found {domains}. "
            f"{image_finder.TABLE_ADVICE}. {folders.PARQUET_ADVICE}"
        )

    require_choices(args, items, domains, classes)
    notice = args.root / "NOTICE.txt"  # its text is shown at the top of the report
    info = {
        "domains": domains,
        "classes": classes,
        "natural": choose_natural(asked_natural, items, domains),
        "held_out": choose_held_out(asked_held_out or common.HELD_OUT, class_of, classes),
        "notice": notice.read_text("utf-8-sig", "replace").strip() if notice.is_file() else "",
    }
    rows = caption_rows(items, classes, domain_terms(domains, classes, args.terms, notes))
    return Source(args.root, rows, len(rows), info, notes)


def read_imagenet_captions(args: argparse.Namespace) -> Source:
    """Read ImageNet-Captions. A caption is the title, the tags and the description that the photo had on Flickr."""
    use_all = args.split == Path("none")
    if not args.images or not (use_all or args.split.exists()):
        raise UserError(
            f"ImageNet-Captions needs ImageNet's train folder as --images, and the authors' split in {args.split}, "
            "which `00_get_data.py imagenet-captions` downloads. To use every record, pass --split none"
        )
    rows = []
    try:
        training_files = set() if use_all else set(folders.load_json(args.split)["train"])
        for record in folders.load_json(args.source):
            if not (use_all or record["filename"] in training_files):
                continue
            parts = (record["title"], " ".join(record["tags"] or []), record["description"])
            text = "; ".join(part for part in parts if part)
            caption = " ".join(text.split())  # line breaks and runs of spaces become one space
            label = imagenet.label_of(record["wnid"], args.source)
            rows.append({"path": f"{record['wnid']}/{record['filename']}", "caption": caption, "label": label})
    except (KeyError, TypeError) as error:
        raise UserError(
            f"{args.source} must be a list of {{filename, wnid, title, tags, description}}, "
            f"and its split must be an object with a train list ({error!r})"
        ) from None
    mapping = imagenet.read_mapping(args.mapping) if args.mapping else None
    return Source(args.images, rows, len(rows), {"labels": len(imagenet.labels()), "maps_to": mapping})


def read_imagenet_sketch(args: argparse.Namespace) -> Source:
    """Caption ImageNet-Sketch, and keep only the classes that match no class of the multi-domain dataset."""
    mapping = imagenet.read_mapping(args.mapping)
    names = manifests.imagenet_classes()
    rng = random.Random(CAPTION_SEED)
    rows = []
    for row in imagenet.rows_in_folders(args.source, folders.list_files(args.source)):
        # The authors draw a caption for every image, including those that are left out.
        template = rng.choice(SKETCH_TEMPLATES)
        full_stop = "." if rng.random() < 0.5 else ""
        if str(row["label"]) not in mapping:
            rows.append(row | {"caption": template.format(names[row["label"]]) + full_stop})
    return Source(args.source, rows, len(rows), {"maps_to": mapping})


def read_imagenet_val(args: argparse.Namespace) -> Source:
    rows = imagenet.validation_rows(args.source, args.solution)
    return Source(args.source, rows, len(rows))


def read_base_shards(args: argparse.Namespace) -> Source:
    return base_sets.read_shards(args.source, args.workers)


def read_base_table(args: argparse.Namespace) -> Source:
    return base_sets.read_table(args.source, args.images)


# ---- The commands ---------------------------------------------------------------------------------------------------


def choose_reader(args: argparse.Namespace) -> Reader:
    """Return the reader for this command. Files that the user did not name are looked for in their usual places."""
    source = args.root if args.command == "domains" else args.source
    if not source.exists():
        raise UserError(f"{source} does not exist; docs/datasets.md shows the expected layouts")
    if args.command == "domains":
        return read_domains
    if args.command == "imagenet-sketch":
        return read_imagenet_sketch
    if args.command == "imagenet-val":
        args.solution = args.solution or imagenet.find_solution(source)
        return read_imagenet_val
    if source.suffix.lower() == ".json":
        args.split = args.split or source.with_name("imagenet_captions_train_val_split.json")
        args.mapping = args.mapping or next(source.parent.glob("in_to_dn_mapping.json"), None)
        return read_imagenet_captions
    if base_sets.has_shards(source):
        return read_base_shards
    args.source = base_sets.find_table(source)
    return read_base_table


def digest_sources(args: argparse.Namespace, read: Reader) -> str:
    """Hash the flags that decide the rows, and the size and time of every file that the reader may use."""
    flags = {}
    for name, value in vars(args).items():
        if name not in ("work", "data_root", "workers", "decode_share"):
            flags[name] = value.absolute() if isinstance(value, Path) else value
    paths = [value for value in flags.values() if isinstance(value, Path)]

    named_images: Iterable[str | Path] = ()
    if read is read_base_table:
        paths = [flags["source"]]  # --images may hold millions of files that the table does not use
        named_images = base_sets.table_images(args.source, args.images)
    elif read is read_domains and args.table:  # the table may name images outside --root
        named_images = (args.root / record["path"].strip() for _, record in image_lists.table_records(args.table))
    return manifest_changes.digest_sources(flags, paths, named_images)


def describe_domains(data: manifests.DomainManifest) -> list[str]:
    """Print each domain's size and a few captions. Return notes on the cells that are too small or missing."""
    small_cells = []
    missing_cells = []
    for number, domain in enumerate(data.domains):
        counts = data.counts[number]  # [classes, 2]: test and training images
        captions = [data[row]["caption"] for row in evenly(np.flatnonzero(data.domain == number), 3)]
        test_total, train_total = counts.sum(0)
        cli.say(f"{domain}: {train_total:,} training and {test_total:,} test images, captioned as {captions}")
        for name, is_held_out, (test, train) in zip(data.classes, data.held_out, counts, strict=True):
            has_few_test_images = test < FEW_TEST_IMAGES and domain != data.natural
            if is_held_out and (not train or has_few_test_images):
                small_cells.append(f"{name} in {domain} ({train} training, {test} test)")
            if train + test == 0:
                missing_cells.append(f"{name} (not in {domain})")

    notes = []
    if small_cells:
        notes.append(f"held-out classes of fold 0 with few images or none: {cli.listed(small_cells, 30)}")
    if missing_cells:
        notes.append(
            f"these classes are missing from a domain, or have another name there: {cli.listed(missing_cells, 30)}"
        )
    return notes


def update_manifest(name: str, args: argparse.Namespace) -> None:
    """Make the manifest WORK/manifests/NAME, unless it is up to date."""
    folder = args.work / "manifests" / name
    read = choose_reader(args)
    # The sources are hashed before they are read. If a file changes in between, the next call notices.
    made_from = {
        "sources": digest_sources(args, read),
        "code": current.code_digest(read, manifest_writer.write_manifest, describe_domains),
    }
    with files.lock(folder / ".lock", wait=True):
        if manifest_writer.is_up_to_date(folder, made_from):
            cli.say(f"{folder} is up to date")
            return
        source = read(args)
        manifest_writer.write_manifest(folder, source, args.skip_images, args.drop_unreadable, args.workers)
        notes = list(source.notes)
        if name == "domains":
            notes += describe_domains(manifests.DomainManifest(args.work))
        manifest_writer.mark_complete(folder, notes, made_from)


def manifest_name(args: argparse.Namespace) -> str:
    """Return the name of the manifest that this command makes."""
    if args.command != "base":
        return args.command
    if args.name != naming.slug(args.name) or args.name in ("", "none"):
        raise UserError("--name can contain only letters, digits, - and _, and cannot be 'none'")
    return manifests.BASE_PREFIX + args.name


def parse_args() -> argparse.Namespace:
    parser = cli.new_parser(__doc__)
    commands = parser.add_subparsers(dest="command", required=True)

    def add_command(name: str, purpose: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=purpose, allow_abbrev=False)
        cli.add_work_args(command)
        command.add_argument(
            "--workers",
            type=cli.COUNT,
            default=hardware.cores(),
            help="processes that open images (default: all cores)",
        )
        return command

    domains = add_command("domains", "read DomainNet, or any other images that have a domain and a class")
    domains.add_argument("--root", type=Path, required=True, help="the folder with the images and any split lists")
    domains.add_argument("--natural", help="the domain that every mixture contains, usually photos (default: real)")
    domains.add_argument("--held-out", help="the classes to hold out, such as dog,horse (default: the paper's 15)")
    domains.add_argument(
        "--layout",
        help="what each level of folders is, as in {domain}/images/{class}. A level can also be {split}, * for any "
        f"one folder, or ** for any number of folders (default: {layouts.DEFAULT})",
    )
    domains.add_argument(
        "--table", type=Path, help="a CSV or JSON Lines file with path, domain, class, and perhaps split and caption"
    )
    domains.add_argument(
        "--unlisted",
        choices=["split", "skip"],
        help="if only some domains have split lists: split the other domains 70/30, or skip them",
    )
    domains.add_argument(
        "--class-names", type=Path, help="a file that names the classes, in lines like 028.camel,camel"
    )
    domains.add_argument(
        "--terms", action="extend", nargs="+", default=[], help="the words for a domain in captions: DOMAIN=WORD,WORD"
    )

    base = add_command(
        "base", "read image-text pairs from a table, a folder of shards, or ImageNet-Captions' JSON file"
    )
    base.add_argument("--name", required=True, help="the name by which `03_train.py --base` asks for this base set")
    base.add_argument("--images", type=Path, help="ImageNet's train folder, or where a table's relative paths start")
    base.add_argument("--split", type=Path, help="ImageNet-Captions' split file, or none (default: beside the source)")
    base.add_argument("--mapping", type=Path, help="in_to_dn_mapping.json (default: beside the source)")

    val = add_command("imagenet-val", "read ImageNet's validation set, for `04_eval.py --imagenet`")
    val.add_argument("--solution", type=Path, help="LOC_val_solution.csv (default: in or above the source)")

    sketch = add_command("imagenet-sketch", "read ImageNet-Sketch, for the overlap experiment")
    sketch.add_argument("--mapping", type=Path, required=True, help="in_to_dn_mapping.json")

    for command in (base, val, sketch):
        command.add_argument("--source", type=Path, required=True, help="the dataset's folder or file")
    for command in (domains, base, val, sketch):
        command.add_argument(
            "--skip-images", action="store_true", help="open no image. Stage 02 then cannot search for copies"
        )
        command.add_argument("--drop-unreadable", action="store_true", help="leave out broken samples, and count them")
        command.add_argument(
            "--decode-share",
            type=cli.number(float, 0, 1),
            default=0.1,
            help="keep the decoded images in WORK/cache if they fit in this share of memory and in 8 GB (default: 0.1)",
        )

    cache = add_command("cache", "store small copies of the images, for `03_train.py --image-cache`")
    cache.add_argument("manifests", nargs="+", help="names of folders in WORK/manifests")
    return parser.parse_args()


def main() -> None:
    args = parse_args()
    upgrade.upgrade(args.work)
    if args.command == "cache":
        for name in args.manifests:
            manifest = manifests.Manifest(args.work, name, args.data_root)
            image_cache.write_cache(manifest, scaled=True, workers=args.workers)
            cli.say(f"{name} is cached in {manifest.cache_file(scaled=True)}")
    else:
        name = manifest_name(args)
        update_manifest(name, args)
        image_cache.update_decoded_cache(manifests.Manifest(args.work, name), args.decode_share, args.workers)


if __name__ == "__main__":
    common.run(main)

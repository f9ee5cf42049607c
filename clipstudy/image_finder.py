"""Finding the images of the multi-domain dataset, with their domain, class and split: in a table, lists or folders."""

from __future__ import annotations

from pathlib import Path

from clipstudy import cli, folders, image_lists, layouts
from clipstudy.cli import UserError
from clipstudy.items import Item, keep_train_and_test, shuffle_and_split
from clipstudy.naming import name_key

TABLE_ADVICE = (
    "If the domain or the class is part of the file names, as in ImageNet-R's n01443537/art_0.jpg, write a table "
    "with the columns path, domain and class, and pass it with --table (TABLE= with Make)"
)


def find_items(
    root: Path, layout_text: str | None, table: Path | None, unlisted: str | None, notes: list[str]
) -> list[Item]:
    """Return the dataset's training and test images. Anything that the user should know is added to `notes`.

    `unlisted` is "split" or "skip": what to do with a domain that has no split lists, when other domains have them.
    """
    paths = folders.list_files(root)
    if table:
        if layout_text:
            raise UserError("--table already gives each image's domain and class, so it cannot be used with --layout")
        return shuffle_and_split(keep_train_and_test(image_lists.read_table(root, table, paths), notes))

    layout = layouts.Layout(layout_text or layouts.DEFAULT)
    in_folders = []
    for path in cli.progress(paths, "finding domains and classes", unit=" files"):
        item = layout.item(path) if folders.is_image(path) else None
        if item:
            in_folders.append(item)

    folders_are_split = any(item.split in ("val", "test") for item in in_folders)
    lists = image_lists.find_lists(root, paths, folders_are_split)
    if lists:
        listed = image_lists.read_lists(root, lists, layout, paths, in_folders)
        cli.say(f"the training and test sets come from {cli.listed(lists)}")
        others = items_of_unlisted_domains(root, listed, in_folders, unlisted)
        return keep_train_and_test(listed, notes) + shuffle_and_split(keep_train_and_test(others, notes))

    if not layout_text:
        layouts.refuse_split_taken_for_class(in_folders)
    account_for_other_files(paths, in_folders, layout, notes)
    cli.say(f"{root} has no train/test lists. Images outside train/ and test/ folders are split 70/30")
    return shuffle_and_split(keep_train_and_test(in_folders, notes))


def is_in_a_class_folder(path: str, class_keys: set[str]) -> bool:
    return any(name_key(folder) in class_keys for folder in path.split("/")[1:-1])


def items_of_unlisted_domains(
    root: Path, listed: list[Item], in_folders: list[Item], unlisted: str | None
) -> list[Item]:
    """Return the images of the domains that have folders but no lists, if the user wants those domains split."""
    class_keys = {name_key(item.label) for item in listed}
    domain_keys = {name_key(item.domain) for item in listed}
    domains = set()
    for item in in_folders:
        if name_key(item.domain) not in domain_keys and is_in_a_class_folder(item.path, class_keys):
            domains.add(item.domain)

    if domains and not unlisted:
        raise UserError(
            f"{root} has split lists, but none for {cli.listed(sorted(domains))}. Pass --unlisted split to split "
            "those domains 70/30, or --unlisted skip to leave them out (UNLISTED= with Make)"
        )
    if unlisted != "split":
        return []
    return [item for item in in_folders if item.domain in domains]


def account_for_other_files(paths: list[str], items: list[Item], layout: layouts.Layout, notes: list[str]) -> None:
    """Add a note on the files that the layout does not match, or refuse if they look like a whole domain."""
    matched = {item.path for item in items}
    top_folders_in_use = {path.split("/")[0] for path in matched}
    class_keys = {name_key(item.label) for item in items}
    ignored = [path for path in paths if "/" in path and path not in matched]

    missed = []
    for path in filter(folders.is_image, ignored):
        if path.split("/")[0] not in top_folders_in_use and (not items or is_in_a_class_folder(path, class_keys)):
            missed.append(path)
    if missed:
        raise UserError(
            f"the layout {layout.text} does not fit {cli.listed(missed)}. Pass a --layout (LAYOUT= with Make) that "
            f"fits. For example, '{layouts.ANY_DEPTH}' takes the folder that holds an image as its class. "
            f"{TABLE_ADVICE}"
        )
    if ignored:
        count = cli.counted(len(ignored), "file")
        notes.append(f"ignored {count}, because only images in {layout.text}/ are read: {cli.listed(ignored)}")


def why_no_training_images(items: list[Item]) -> str:
    """Explain why none of these images, which are one domain's, is a training image, and say what to do about it."""
    first = items[0]
    if first.number is not None:
        lists = cli.listed(item.where.rpartition(", line ")[0] for item in items)
        return (
            f"all of them are listed in {lists}, which is read as a list of test images. If the lists are named after "
            "domains, as VisDA-2017's train.txt and validation.txt are, move the lists out of the dataset's folder. "
            "Each cell is then split 70/30"
        )
    if first.split_level is not None:
        folder = "/".join(first.path.split("/")[: first.split_level + 1])
        return (
            f"they are in folders such as {folder}/, whose name marks test images. "
            "Move some of them to a train/ folder, or pass a table with a split column (--table, TABLE= with Make)"
        )
    return (
        "the table marks all of them as test or validation images. Mark some as train, "
        "or remove the split column to have each cell split 70/30"
    )

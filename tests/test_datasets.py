"""Datasets as people hold them: layouts, tables, parquet and names. No held-out image may be trained on."""

import csv
import io
import itertools
import json
import random
import re
import shutil
import sys
import tarfile
import unicodedata

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch
from helpers import encoded, picture, reference, refused, rows_of, stage, write, write_tar
from PIL import Image

import common
from clipstudy import (
    imaging,
    naming,
    weight_files,
)
from clipstudy.cli import UserError
from clipstudy.folders import is_image

IMAGE = picture(0)


def tree(root, *folders, count=4):
    for folder in folders:
        for i in range(count):
            write(root / "data" / folder / f"{i}.jpg", IMAGE)


def command(root, held_out, *flags):
    names = ["--natural", "photo", "--held-out", held_out]
    return ["domains", "--root", root / "data", *names, "--skip-images", *flags, "--work", root / "work"]


def built(root, held_out, *flags):
    stage(1, *command(root, held_out, *flags))
    return common.Domains(root / "work")


def folders_held_out(data, domain="sketch"):
    """Where the images lie that a mixture with this test domain withholds."""
    rows = [row for row in rows_of(data.work, "domains") if row["domain"] == domain and data.held_out[row["label"]]]
    return {row["path"].rpartition("/")[0] for row in rows}


def paths_by_split(data):
    rows = rows_of(data.work, "domains")
    return [sorted(row["path"] for row in rows if row["split"] == split) for split in ("train", "test")]


def suggested(message):
    return re.search(r"pass --layout '(.*?)'", message)[1]


# ---- Names


@pytest.mark.parametrize("other", ["back_pack", "Back Pack", "back-pack", "ｂａｃｋｐａｃｋ"])
def test_spellings_of_a_class_are_held_out_together(other, tmp_path, capsys):
    tree(tmp_path, "photo/backpack", "photo/mug", f"sketch/{other}", "sketch/mug")
    assert built(tmp_path, "backpack").info["classes"] in (["backpack", "mug"], [other.replace("_", " "), "mug"])
    assert folders_held_out(common.Domains(tmp_path / "work")) == {f"sketch/{other}"}
    assert "are taken as one class" in capsys.readouterr().err


def test_alike_classes_in_one_domain_are_refused_until_they_are_named(tmp_path):
    tree(tmp_path, *(f"{domain}/{name}" for domain in ("photo", "sketch") for name in ("C", "C++", "Go")))
    assert "'C' and 'C++'" in refused(1, *command(tmp_path, "C"))
    data = built(tmp_path, "C++", "--class-names", write(tmp_path / "n.csv", "C,plain C\nC++,C plus plus\n"))
    assert len(data.classes) == 3 and data.info["held_out"] == ["C plus plus"]


def test_numbered_domains_stay_apart(tmp_path):
    domains = ["1.5", "15", "rot+15", "rot-15"]
    tree(tmp_path, *(f"{domain}/{name}" for domain in domains for name in ("dog", "mug")))
    for domain in domains:
        data = built(tmp_path, "dog", f"--natural={domain}")
        assert (data.natural, data.domains) == (domain, domains)


@pytest.mark.parametrize(("ours", "theirs"), [("3.5 inch disk", "3_5_inch_disk"), ("1", "1.0")])
def test_numbers_in_a_class_are_no_way_out(ours, theirs, tmp_path):
    tree(tmp_path, f"photo/{ours}", "photo/10", f"sketch/{theirs}", "sketch/10")
    data = built(tmp_path, ours)
    assert len(data.classes) == 2 and folders_held_out(data) == {f"sketch/{theirs}"}


@pytest.mark.parametrize("inner", [("n01443537", "n01514859"), ("Carassius", "Gallus")])
def test_an_extra_level_is_found_under_other_names_too(inner, tmp_path):
    tree(tmp_path, "photo/goldfish", "photo/hen", *(f"sketch/images/{name}" for name in inner))
    assert "--layout '{domain}/**/{class}'" in refused(1, *command(tmp_path, "goldfish"))


@pytest.mark.parametrize(("text", "cause"), [("", "is empty"), ("cat,0", "first column")])
def test_class_names_are_never_ignored_in_silence(text, cause, tmp_path):
    tree(tmp_path, *(f"{domain}/{i}" for domain in ("photo", "sketch") for i in range(2)))
    assert cause in refused(1, *command(tmp_path, "0", "--class-names", write(tmp_path / "n.csv", text)))


def test_a_misspelled_class_in_class_names_is_named(tmp_path, capsys):
    tree(tmp_path, *(f"{domain}/{name}" for domain in ("photo", "sketch") for name in ("cat", "seal")))
    built(tmp_path, "kitten", "--class-names", write(tmp_path / "n.csv", "cat,kitten\nsael,sea lion\n"))
    assert "no name for seal, and one for sael" in capsys.readouterr().err


def test_class_names_that_are_numbered_otherwise_are_refused(tmp_path):
    tree(tmp_path, *(f"{domain}/{i}" for domain in ("photo", "sketch") for i in range(3)))
    names = write(tmp_path / "n.csv", "1,cat\n2,dog\n3,fox\n")
    assert "no name for 0, and one for 3" in refused(1, *command(tmp_path, "dog", "--class-names", names))


@pytest.mark.parametrize(
    "text",
    [
        "n02504458\tAfrican elephant, Loxodonta africana\nn02391049\tzebra\n",
        "n02504458 African elephant, Loxodonta africana\nn02391049 zebra\n",
        "n02504458 24 African_elephant\r\nn02391049 80 zebra\r\n",
        "wnid,name\nn02504458,African elephant\nn02391049,zebra\n",
    ],
    ids=["timm", "LOC_synset_mapping", "map_clsloc", "csv"],
)
def test_wordnet_files_give_one_name_each(text, tmp_path):
    tree(tmp_path, *(f"{domain}/{wnid}" for domain in ("photo", "sketch") for wnid in ("n02504458", "n02391049")))
    data = built(tmp_path, "zebra", "--class-names", write(tmp_path / "n.txt", text))
    assert data.classes == ["zebra", "African elephant"]


def test_imagenets_two_cranes_are_never_one_class(tmp_path):
    wnids = ("n02012849", "n03126707", "n02391049")
    tree(tmp_path, *(f"{domain}/{wnid}" for domain in ("photo", "sketch") for wnid in wnids))
    names = write(tmp_path / "n.txt", "n02012849 crane\nn03126707 crane\nn02391049 zebra\n")
    assert "'n02012849' and 'n03126707'" in refused(1, *command(tmp_path, "zebra", "--class-names", names))
    assert len(built(tmp_path, "zebra").classes) == 3


def test_an_unlisted_domain_is_found_below_a_common_folder(tmp_path):
    tree(tmp_path, *(f"images/{domain}/{name}" for domain in ("art", "photo") for name in ("mug", "dog")))
    for i, split in enumerate(("train", "test")):
        write(tmp_path / f"data/photo_{split}.txt", f"images/photo/mug/{i}.jpg 0\nimages/photo/dog/{i}.jpg 1\n")
    assert "none for art" in refused(1, *command(tmp_path, "dog", "--layout", "images/{domain}/{class}"))


def test_a_typed_table_with_a_lone_quote_and_a_domain_for_validation(tmp_path):
    tree(tmp_path, "x")
    lines = ['x/0.jpg, photo, "dog", train, "big, red"', 'x/1.jpg,photo,mug,test,"good boy', "x/2.jpg,art,dog,val,"]
    table = write(tmp_path / "t.csv", "\n".join(["path, domain, class, split, caption", *lines]))
    data = built(tmp_path, "dog", "--table", table)
    assert data.domains == ["art", "photo"]
    assert data.classes == ["dog", "mug"] and [data[row]["caption"] for row in (1, 2)] == ["big, red", '"good boy']


def test_missing_and_tiny_cells_are_named_before_training(tmp_path, capsys):
    tree(tmp_path, "photo/cat", "photo/dog", "photo/owl", "photo/mug", "sketch/mug", count=20)
    tree(tmp_path, "sketch/dog", count=1)
    built(tmp_path, "cat,dog")
    said = capsys.readouterr().err
    for words in ("cat in sketch (0 training, 0 test)", "dog in sketch (1 training, 0 test)", "owl (not in sketch)"):
        assert words in said


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("n.csv", "\ufefffolder,name\r\n028.camel,camel\r\n,\r\n"),
        ("n.csv", '028.camel; "camel"'),
        ("n.csv", "Class names\n028.camel,camel\n"),
        ("n.csv", "folder,name\r028.camel,camel\r"),
        ("n.csv", "sep=;\n028.camel;camel"),
        ("n.txt", "028.camel\tcamel\n"),
        ("n.txt", "028.camel camel\n"),
        ("n.json", '{"028.camel": "camel"}'),
    ],
)
def test_class_names_reach_captions_and_prompts(name, text, tmp_path, capsys):
    tree(tmp_path, *(f"{domain}/{name}" for domain in ("photo", "sketch") for name in ("028.camel", "n01443537")))
    assert built(tmp_path, "goldfish").classes == ["028.camel", "goldfish"]
    assert "not words: 028.camel" in capsys.readouterr().err
    data = built(tmp_path, "028.camel", "--class-names", write(tmp_path / name, text))
    assert (data.classes, data.info["held_out"]) == (["camel", "goldfish"], ["camel"])
    assert " camel" in data[0]["caption"] and "028" not in data[0]["caption"]
    assert "not words" not in capsys.readouterr().err


def test_terms_replace_a_domains_name_and_captions_are_shown(tmp_path, capsys):
    tree(tmp_path, *(f"{d}/{name}" for d in ("photo", "Real World") for name in ("Alarm_Clock", "Mug")), count=30)
    built(tmp_path, "alarm clock", "--terms", "real_world=snapshot, still")
    captions = " ".join(row["caption"] for row in rows_of(tmp_path / "work", "domains"))
    assert "snapshot" in captions and "still" in captions and "world" not in captions
    assert "Real World: 42 training and 18 test images, captioned as ['a" in capsys.readouterr().out


@pytest.mark.parametrize("form", ["NFC", "NFD"])
def test_names_in_any_script(form, tmp_path):
    domains, classes = ["写真", "素描", "スケッチ", "ガラス絵"], ["café", "犬", "कुत्ता", "कत्त"]
    tree(tmp_path, *(unicodedata.normalize(form, f"{domain}/{name}") for domain in domains for name in classes))
    data = built(tmp_path, "café,कुत्ता", "--natural", "写真")
    assert (len(data.domains), len(data.classes)) == (4, 4)
    assert folders_held_out(data, "素描") == {unicodedata.normalize(form, f"素描/{name}") for name in ("café", "कुत्ता")}


def respelled(name, rng):
    words = [rng.choice([str.lower, str.upper, str.title])(word) for word in name.split()]
    joined = rng.choice([" ", "_", "-", "", ".", "  ", "\u00a0", "–", "+"]).join(words) + rng.choice(["", "", "!", " "])
    return unicodedata.normalize(rng.choice(["NFC", "NFD", "NFKD"]), joined)


@pytest.mark.parametrize("seed", range(60))
def test_however_it_is_nested_and_spelled_the_held_out_images_are_known(seed, tmp_path):
    rng, withheld, made = random.Random(seed), set(), set()
    nestings = ["{}/{}", "{}/images/{}", "{}/train/{}", "{}/{}/png", "{}/a/b/{}", "{}/hot dog/{}"]
    shared, regular = rng.choice(nestings), True
    for domain in ("photo", "sketch", "art"):
        nesting = shared if rng.random() < 0.8 else rng.choice(nestings)
        for name in ("crème brûlée", "hot dog", "straße sign", "mug"):
            folders = {nesting.format(domain, respelled(name, rng)) for _ in range(1 + (rng.random() < 0.04))}
            regular &= nesting == shared and len(folders) == 1
            made |= folders
            if (domain, name) == ("sketch", "crème brûlée"):
                withheld = folders
    tree(tmp_path, *made)
    fitting = ["--layout", shared.format("{domain}", "{class}")]
    layout = rng.choice([[], fitting, fitting, ["--layout", "{domain}/**/{class}"]])
    try:
        data = built(tmp_path, respelled("crème brûlée", rng), *layout)
    except SystemExit as stop:
        assert str(stop).startswith("error: ") and not (tmp_path / "work/manifests/domains/manifest.json").exists()
        assert not (regular and layout == fitting), "this one must be read"
    else:
        assert folders_held_out(data) == withheld and len(data) == 4 * len(made)


# ---- Layouts and lists


@pytest.mark.parametrize(
    ("photo", "sketch", "layout"),
    [
        (["photo/{}"], ["sketch/png/{}"], "{domain}/**/{class}"),
        (["photo/images/{}"], ["sketch/images/{}"], "{domain}/images/{class}"),
        (["photo/train/{}", "photo/test/{}"], ["sketch/train/{}", "sketch/test/{}"], "{domain}/{split}/{class}"),
        (["train/photo/{}", "val/photo/{}"], ["train/sketch/{}", "val/sketch/{}"], "{split}/{domain}/{class}"),
    ],
)
def test_an_extra_level_is_named_with_the_layout_that_fits(photo, sketch, layout, tmp_path):
    tree(tmp_path, *(folder.format(name) for folder in photo + sketch for name in ("dog", "mug")))
    assert f"--layout '{layout}'" in refused(1, *command(tmp_path, "dog"))
    data = built(tmp_path, "dog", "--layout", layout)
    assert (data.classes, data.domains) == (["dog", "mug"], ["photo", "sketch"])
    if "{split}" in layout:
        assert all(("train/" in row["path"]) == (row["split"] == "train") for row in rows_of(data.work, "domains"))


@pytest.mark.parametrize("extra", ["full", "all images", "unlabelled"])
def test_a_folder_beside_the_splits_is_never_counted(extra, tmp_path):
    """As in VLCS, where `full` repeats the other three."""
    cells = list(itertools.product(("photo", "sketch"), ("dog", "mug")))
    numbers = {"train": [0, 1], "crossval": [2], "test": [3], extra: range(4)}
    for (domain, name), folder in itertools.product(cells, numbers):
        for i in numbers[folder]:
            write(tmp_path / f"data/{domain}/{folder}/{name}/{i}.jpg", IMAGE)
    assert suggested(refused(1, *command(tmp_path, "dog"))) == "{domain}/{split}/{class}"
    expected = [[f"{d}/{split}/{c}/{i}.jpg" for d, c in cells for i in numbers[split]] for split in ("train", "test")]
    for layout in ("{domain}/{split}/{class}", "{domain}/*/{class}", "{domain}/**/{class}"):
        assert paths_by_split(built(tmp_path, "dog", "--layout", layout)) == expected


@pytest.mark.parametrize("form", ["below the class", "in a table's paths"])
def test_train_and_test_folders_are_never_split_anew(form, tmp_path):
    cells = list(itertools.product(("photo", "sketch"), ("dog", "mug"), ("Train", "test")))
    tree(tmp_path, *map("/".join, cells))
    records = [[f"{d}/{c}/{split}/{i}.jpg", d, c] for d, c, split in cells for i in range(4)]
    table = write(tmp_path / "t.csv", as_table(",", ("path", "domain", "class"), records))
    data = built(tmp_path, "dog", *(["--table", table] if "table" in form else []))
    assert paths_by_split(data) == [[path for path, *_ in records if split in path] for split in ("Train", "test")]


def test_a_train_folder_beside_the_whole_counts_no_image_twice(tmp_path):
    tree(tmp_path, *map("/".join, itertools.product(("photo", "sketch"), ("train", "full"), ("dog", "mug"))))
    data = built(tmp_path, "dog", "--layout", suggested(refused(1, *command(tmp_path, "dog"))))
    assert list(map(len, paths_by_split(data))) == [12, 4]


def write_lists(root, name, numbers, line="{domain}/{folder}/{i}.jpg {label}", images=""):
    """A tree, and a list for each domain and split. Returns the paths by split."""
    cells = [
        (domain, folder, label) for domain in ("photo", "sketch") for label, folder in enumerate(("mug", "dog"), 1)
    ]
    tree(root, *(f"{images}{domain}/{folder}" for domain, folder, _ in cells), count=10)
    lists, paths = {}, {}
    for (domain, folder, label), split in itertools.product(cells, numbers):
        for i in numbers[split]:
            text = line.format(domain=domain, folder=folder, i=i, label=label)
            lists.setdefault(name.format(domain=domain, split=split), []).append(text + "\n")
            paths.setdefault(split, []).append(f"{images}{domain}/{folder}/{i}.jpg")
    for path, lines in lists.items():
        write(root / "data" / path, "".join(lines))
    return {split: sorted(listed) for split, listed in paths.items()}


KFOLD = {"train": range(1, 10), "crossval": [0], "test": range(10)}
HALVES = {"train": range(5), "test": range(5, 10)}


@pytest.mark.parametrize("folder", ["", "splits/", "Train val splits and h5py files pre-read/"])
def test_pacs_kfold_lists_give_train_and_crossval(folder, tmp_path):
    paths = write_lists(tmp_path, folder + "{domain}_{split}_kfold.txt", KFOLD)
    data = built(tmp_path, "dog")
    assert paths_by_split(data) == [paths["train"], paths["crossval"]] and data.classes == ["mug", "dog"]


@pytest.mark.parametrize(
    "name",
    ["lists/{domain}_{split}.txt", "{domain}/{split}.txt", "a/b/{split}_{domain}.txt", "{split}.txt", "s/{split}.csv"],
)
def test_split_lists_are_read_in_any_subfolder(name, tmp_path):
    paths = write_lists(tmp_path, name, HALVES)
    write(tmp_path / "data/logs/train.txt", "epoch 1")
    assert paths_by_split(built(tmp_path, "dog")) == list(paths.values())


def test_lists_beside_an_images_folder_lead_to_its_layout(tmp_path):
    paths = write_lists(tmp_path, "splits/{domain}_{split}_kfold.txt", KFOLD, images="images/")
    data = built(tmp_path, "dog", "--layout", suggested(refused(1, *command(tmp_path, "dog"))))
    assert paths_by_split(data) == [paths["train"], paths["crossval"]]


def test_lists_at_the_top_win_over_those_of_a_subset(tmp_path):
    write_lists(tmp_path, "splits_mini/{domain}_{split}.txt", {"train": [0], "test": [1]})
    paths = write_lists(tmp_path, "{domain}_{split}.txt", HALVES)
    assert paths_by_split(built(tmp_path, "dog")) == list(paths.values())


@pytest.mark.parametrize(
    ("name", "numbers", "line", "named"),
    [
        ("s/{domain}_{split}_kfold.txt", {"train": [0], "test": [0, 1]}, None, "s/photo_test_kfold.txt"),
        ("s/{domain}_{split}.txt", {"train": [0], "test": [0, 1]}, None, "s/photo_test.txt"),
        ("s/{domain}_{split}.txt", HALVES, "{i}.jpg", "s/photo_test.txt"),
        ("s/meta.csv", HALVES, "split,{i}.jpg", "s/meta.csv"),
    ],
    ids=["no crossval", "test holds train", "no labels", "a table"],
)
def test_lists_that_give_no_split_are_refused_by_name(name, numbers, line, named, tmp_path):
    write_lists(tmp_path, name, numbers, *filter(None, [line]))
    assert named in refused(1, *command(tmp_path, "dog"))
    shutil.move(tmp_path / "data/s", tmp_path)
    assert len(built(tmp_path, "dog")) == 40


@pytest.mark.parametrize("prefix", ["/home/someone/PACS/kfold/", "D:\\data\\", ".\\"])
def test_list_lines_from_another_machine(prefix, tmp_path):
    line = prefix + prefix[-1].join(["{domain}", "{folder}", "{i}.jpg {label}"])
    paths = write_lists(tmp_path, "{domain}_{split}.txt", HALVES, line)
    assert paths_by_split(built(tmp_path, "dog")) == list(paths.values())


def test_lists_that_name_the_original_read_the_copy(tmp_path):
    paths = write_lists(
        tmp_path, "{domain}_{split}.txt", HALVES, f"{tmp_path}/old/{{domain}}/{{folder}}/{{i}}.jpg {{label}}"
    )
    shutil.copytree(tmp_path / "data", tmp_path / "old")
    assert paths_by_split(built(tmp_path, "dog")) == list(paths.values())


def test_an_empty_list_or_table_is_refused_by_name(tmp_path):
    tree(tmp_path, "photo/cat", "sketch/cat")
    table = write(tmp_path / "table.csv", "path,domain,class\n")
    assert "table.csv has no rows" in refused(1, *command(tmp_path, "cat", "--table", table))
    for name in ("photo_train", "photo_test", "sketch_test"):
        write(tmp_path / f"data/{name}.txt", f"{name.split('_')[0]}/cat/{len(name) % 4}.jpg 0\n")
    write(tmp_path / "data/sketch_train.txt", "\n")
    assert "sketch_train.txt is empty" in refused(1, *command(tmp_path, "cat"))


def test_a_layout_never_drops_a_domain_in_silence(tmp_path):
    tree(tmp_path, "photo/images/dog", "photo/images/mug", "art/images/dog", "sketch/dog", "sketch/mug")
    assert "sketch/dog/0.jpg" in refused(1, *command(tmp_path, "dog", "--layout", "{domain}/images/{class}"))


def test_domains_without_lists_stop_it_until_they_are_split_or_skipped(tmp_path):
    tree(tmp_path, *(f"{domain}/{name}" for domain in ("art", "photo", "sketch") for name in ("mug", "dog")), count=10)
    for domain in ("photo", "sketch"):
        for i, split in enumerate(("train", "test")):
            write(tmp_path / f"data/{domain}_{split}.txt", f"{domain}/mug/{i}.jpg 0\n{domain}\\dog\\{i}.jpg 1\n")
    assert "none for art. Pass --unlisted split" in refused(1, *command(tmp_path, "dog"))
    assert built(tmp_path, "dog", "--unlisted", "skip").domains == ["photo", "sketch"]
    data = built(tmp_path, "dog", "--unlisted", "split")
    assert [len(data.rows(domain, train=True)) for domain in data.domains] == [14, 2, 2]
    assert data.classes == ["mug", "dog"]


# ---- Domains and classes that are named like splits, or like each other


@pytest.mark.parametrize("word", ["train", "test", "val"])
@pytest.mark.parametrize("role", ["class", "domain", "both"])
@pytest.mark.parametrize("as_a_table", [False, True])
@pytest.mark.parametrize("layout", ["{domain}/{split}/{class}", "{split}/{domain}/{class}", "{domain}/{class}/{split}"])
def test_a_split_is_known_by_its_position(layout, as_a_table, role, word, tmp_path):
    domains = ["photo", "sketch" if role == "class" else word]
    classes = ["dog", "mug" if role == "domain" else word]
    records = {"train": [], "test": []}
    for domain, name, split in itertools.product(domains, classes, records):
        folder = layout.format(**{"domain": domain, "class": name, "split": split})
        tree(tmp_path, folder, count=2)
        records[split] += [[f"{folder}/{i}.jpg", domain, name] for i in range(2)]
    table = write(tmp_path / "t.csv", as_table(",", ("path", "domain", "class"), records["train"] + records["test"]))
    data = built(tmp_path, "dog", *(["--table", table] if as_a_table else ["--layout", layout]))
    assert paths_by_split(data) == [sorted(path for path, _, _ in rows) for rows in records.values()]


@pytest.mark.parametrize("label", ["train", "Train", "1"])
def test_a_class_folder_called_train_in_a_table_is_no_split(label, tmp_path):
    cells = list(itertools.product(("photo", "sketch"), {"dog": "0", "train": label}.items()))
    tree(tmp_path, *(f"{domain}/{folder}" for domain, (folder, _) in cells), count=10)
    records = [[f"{domain}/{folder}/{i}.jpg", domain, name] for domain, (folder, name) in cells for i in range(10)]
    data = built(
        tmp_path, "0", "--table", write(tmp_path / "t.csv", as_table(",", ("path", "domain", "class"), records))
    )
    assert data.counts.tolist() == [[[3, 7]] * 2] * 2


def test_a_class_called_train_gets_the_same_70_30_split_in_any_layout(tmp_path):
    cells = list(itertools.product(("photo", "sketch"), ("dog", "train")))
    tree(tmp_path / "flat", *(f"{domain}/{name}" for domain, name in cells), count=10)
    tree(tmp_path / "deep", *(f"{domain}/train/{name}" for domain, name in cells), count=10)
    flat = paths_by_split(built(tmp_path / "flat", "dog"))
    deep = paths_by_split(built(tmp_path / "deep", "dog", "--layout", "{domain}/{split}/{class}"))
    assert [[path.replace("/train/", "/", 1) for path in paths] for paths in deep] == flat


def test_split_folders_are_never_taken_for_a_held_out_class_called_train(tmp_path):
    tree(tmp_path, *map("/".join, itertools.product(("photo", "sketch"), ("train", "test"), ("dog", "train"))))
    data = built(tmp_path, "train", "--layout", suggested(refused(1, *command(tmp_path, "train"))))
    assert folders_held_out(data) == {"sketch/train/train", "sketch/test/train"}


def test_a_domain_may_have_the_name_of_a_held_out_class(tmp_path):
    tree(tmp_path, *map("/".join, itertools.product(["images"], ("photo", "toy"), ("dog", "toy"))))
    assert folders_held_out(built(tmp_path, "toy", "--layout", "images/{domain}/{class}"), "toy") == {"images/toy/toy"}


@pytest.mark.parametrize("name", ["{domain}_{split}.txt", "lists/{split}_{domain}.txt", "{split}/{domain}.txt"])
def test_the_lists_of_a_domain_called_validation(name, tmp_path):
    expected = {"train": [], "test": []}
    for domain, (i, split) in itertools.product(("photo", "validation"), enumerate(expected)):
        paths = [f"{domain}/{folder}/{i}.jpg" for folder in ("dog", "mug")]
        tree(tmp_path, f"{domain}/dog", f"{domain}/mug", count=2)
        write(tmp_path / "data" / name.format(domain=domain, split=split), f"{paths[0]} 0\n{paths[1]} 1\n")
        expected[split] += paths
    assert paths_by_split(built(tmp_path, "dog")) == list(expected.values())


def words_in_captions(data, domain, name):
    """All the words that the captions of one cell use."""
    rows = [row for row in rows_of(data.work, "domains") if row["domain"] == domain]
    captions = [row[key] for row in rows if data.classes[row["label"]] == name for key in ("caption", "aligned")]
    return set(re.findall(r"[a-z]+", " ".join(captions).lower()))


@pytest.mark.parametrize(
    ("domain", "other_class", "terms"),
    [
        ("train", "train", {"image", "picture"}),
        ("Train", "TRAIN", {"image", "picture"}),
        ("toys", "toy", {"image", "picture"}),
        ("sky", "skies", {"image", "picture"}),
        ("toy_train", "train", {"image", "picture"}),
        ("painting", "Paintings", {"image", "picture"}),
        ("sketch", "drawing", {"image", "picture", "sketch"}),
        ("sketch", "picture", {"image", "sketch", "drawing"}),
        ("training", "train", {"image", "picture", "training"}),
        ("sketch", "picture frame", {"image", "picture", "sketch", "drawing"}),
    ],
)
def test_no_caption_names_another_class(domain, other_class, terms, tmp_path):
    tree(tmp_path, *map("/".join, itertools.product(("photo", domain), ("dog", other_class))), count=40)
    template_words = {"a", "an", "of", "depicting", "depicted", "in", "showing", "is", "visible", "dog"}
    assert words_in_captions(built(tmp_path, "dog"), domain, "dog") - template_words == terms


def test_terms_give_words_to_a_domain_that_is_named_like_a_class(tmp_path, capsys):
    tree(tmp_path, *map("/".join, itertools.product(("photo", "train"), ("dog", "train"))), count=20)
    built(tmp_path, "dog")
    assert "--terms 'train=WORD'" in capsys.readouterr().err
    assert "render" in words_in_captions(built(tmp_path, "dog", "--terms", "train=render"), "train", "dog")
    assert "--terms" not in capsys.readouterr().err


def test_visdas_lists_name_domains_and_the_message_says_so(tmp_path):
    for domain in ("train", "validation"):
        tree(tmp_path, f"{domain}/horse", f"{domain}/train", count=10)
        lines = [f"{domain}/{name}/{i}.jpg {n}\n" for n, name in enumerate(("horse", "train")) for i in range(10)]
        write(tmp_path / f"data/{domain}.txt", "".join(lines))
    message = refused(1, *command(tmp_path, "horse", "--natural", "validation"))
    for words in ("the natural domain, validation, has no training images", "validation.txt", "move the lists out"):
        assert words in message
    for path in list(tmp_path.glob("data/*.txt")):
        path.unlink()
    assert built(tmp_path, "horse", "--natural", "validation").counts.tolist() == [[[3, 7]] * 2] * 2


@pytest.mark.parametrize("folder", ["", "imagenet-r/"])
def test_domains_in_file_names_lead_to_a_table(folder, tmp_path):
    for wnid, domain in itertools.product(("n01443537", "n01484850"), ("art", "photo")):
        write(tmp_path / f"data/{folder}{wnid}/{domain}_0.jpg", IMAGE)
    assert "--table (TABLE= with Make)" in refused(1, *command(tmp_path, "goldfish"))


def test_domains_that_start_with_a_minus(tmp_path):
    domains = ["+90%", "-15", "-90%", "15"]
    tree(tmp_path, *map("/".join, itertools.product(domains, ("dog", "mug"))), count=20)
    for domain in domains:
        data = built(tmp_path, "dog", "--natural", domain, "--terms", f"{domain}=marked")
        assert (data.natural, data.domains) == (domain, domains)
        assert [name for name in domains if "marked" in words_in_captions(data, name, "dog")] == [domain]


def test_a_domains_sign_is_never_ignored():
    assert naming.resolve("ROT-15", ["rot+15", "rot-15"], "domain") == "rot-15"
    with pytest.raises(UserError, match="unknown domain '15'"):
        naming.resolve("15", ["0", "-15"], "domain")


def test_every_domain_has_its_own_part_in_a_runs_name():
    domains = ["1.5", "1_5", "-15", "+90%", "写真", "素描"]
    slugs = naming.domain_slugs(domains)
    assert [naming.resolve(slugs[name], domains, "domain") for name in domains] == domains
    assert len(set(slugs.values())) == len(domains)


def test_only_a_name_that_cannot_be_a_file_name_is_shortened(tmp_path):
    assert naming.shorten("a" * 246) == "a" * 246
    names = {naming.shorten(name) for name in ("a" * 247, "a" * 248, "写" * 83, "写" * 84)}
    for name in names:
        write(tmp_path / f"runs-{name}.log", "")
    assert len(list(tmp_path.iterdir())) == 4


def test_twenty_domains_with_long_names(tmp_path):
    domains = ["photo", *(f"photographs_from_the_camera_trap_at_location_{i}" for i in range(19))]
    tree(tmp_path, *map("/".join, itertools.product(domains, ("dog", "mug"))))
    built(tmp_path, "dog")
    stage(2, "--domains", ",".join(domains[:-1]), "--work", tmp_path / "work")
    assert len(list(tmp_path.glob("work/splits/photo+photographs*[0-9a-f].json"))) == 1


@pytest.mark.parametrize("splits", [("train", "val"), ("train", "test", "val")])
@pytest.mark.parametrize("list_is", ["empty", "missing"])
def test_a_domain_without_validation_images_is_read_if_no_image_is_lost(list_is, splits, tmp_path):
    paths = write_lists(tmp_path, "{domain}_{split}.txt", {split: [i] for i, split in enumerate(splits)})
    write(tmp_path / "data/sketch_val.txt", "")
    if list_is == "missing":
        (tmp_path / "data/sketch_val.txt").unlink()
    if list_is == "empty" or "test" not in splits:
        assert "sketch_" in refused(1, *command(tmp_path, "dog"))  # the list may have been lost in a download

    for path in tmp_path.glob("data/sketch/*/*.jpg"):
        if int(path.stem) >= splits.index("val"):
            path.unlink()
    test_paths = paths.get("test") or [path for path in paths["val"] if path.startswith("photo")]
    assert paths_by_split(built(tmp_path, "dog")) == [paths["train"], test_paths]


# ---- Tables

RECORDS = [
    [f"{domain}/{name}/{i}.jpg", domain, name, split, f'a "{name}", drawn; twice' * (i == 0)]
    for domain in ("photo", "sketch")
    for name in ("café", "NA")
    for i, split in enumerate(("train", "test"))
]


def as_table(delimiter=",", header=("path", "domain", "class", "split", "caption"), records=RECORDS, **options):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, **options).writerows([header, *records])
    return text.getvalue()


@pytest.mark.parametrize(
    "text",
    [
        as_table(),
        "\ufeff" + as_table(";") + ";;;;\r\n",
        as_table("\t", ("Filename", " Domain ", "Label", "SPLIT", "Caption"), quoting=csv.QUOTE_ALL),
        as_table(",", ("size, in px", "path", "domain", "class", "split", "caption"), [[1, *row] for row in RECORDS]),
        as_table(records=[["./" + row[0].replace("/", "\\"), *row[1:]] for row in RECORDS]),
        as_table(records=[[unicodedata.normalize("NFD", row[0]), *row[1:]] for row in RECORDS[::-1]]),
        "sep=;\r\n" + as_table(";"),
        as_table(lineterminator="\r"),
        "Images by domain, 2024,,,\r\n,,,,\r\n" + as_table(),
        as_table(records=RECORDS[:4]) + as_table(records=RECORDS[4:]),
    ],
    ids=range(10),
)
def test_a_table_as_people_save_it(text, tmp_path):
    tree(tmp_path, *{row[0].rpartition("/")[0] for row in RECORDS})
    data = built(tmp_path, "NA", "--table", write(tmp_path / "t.csv", text))
    rows = {row["path"]: row for row in rows_of(data.work, "domains")}
    assert len(rows) == len(RECORDS)
    for path, domain, name, split, caption in RECORDS:
        assert (rows[path]["domain"], data.classes[rows[path]["label"]], rows[path]["split"]) == (domain, name, split)
        assert rows[path]["caption"] == caption if caption else name in rows[path]["caption"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (as_table().encode("cp1252"), "line 2: not UTF-8"),
        (as_table().encode("utf-16"), "not UTF-8"),
        (as_table().replace(",test,", ",2,"), "line 3: the split is train, val or test, not '2'"),
        (as_table(records=RECORDS + RECORDS[:1]), "line 10: photo/café/0.jpg is listed twice"),
        (as_table().replace(",NA,", ",,"), "line 4: the path, domain or class is missing"),
        (as_table().replace("domain", "site"), "must name path and domain and class"),
        ("path,domain,class\na.jpg,photo,hot,dog\n", "4 fields where the header has 3"),
        ("path,domain,class\na.jpg,photo,-1.0\n", "line 2: the path, domain or class is missing"),
    ],
    ids=range(8),
)
def test_a_faulty_table_is_named_with_its_cause(text, message, tmp_path):
    tree(tmp_path, "photo/café")
    assert message in refused(1, *command(tmp_path, "NA", "--table", write(tmp_path / "t.csv", text)))


def test_hugging_faces_metadata_jsonl_is_read_as_a_csv_is(tmp_path):
    tree(tmp_path, *{row[0].rpartition("/")[0] for row in RECORDS})
    digest = built(tmp_path, "NA", "--table", write(tmp_path / "t.csv", as_table())).info["digest"]
    keys = ("file_name", "domain", "label", "split", "caption")
    lines = [json.dumps({key: value or None for key, value in zip(keys, row, strict=True)}) for row in RECORDS]
    table = write(tmp_path / "data/metadata.jsonl", "\n".join(lines) + "\n\n")
    assert built(tmp_path, "NA", "--table", table).info["digest"] == digest
    faults = {
        "[1]": "not a JSON object",
        '{"file_name": "a"}': "each line must have path and domain",
        json.dumps(json.loads(lines[1]) | {"label": float("nan")}): "the path, domain or class is missing",
        json.dumps(json.loads(lines[1]) | {"label": ["NA", "café"]}): "it has several values",
    }
    for line, cause in faults.items():
        write(table, f"{lines[0]}\n{line}")
        assert f"line 2: {cause}" in refused(1, *command(tmp_path, "NA", "--table", table))


def test_a_quoted_comma_in_a_base_sets_header_shifts_no_column(tmp_path):
    write(tmp_path / "a.jpg", IMAGE)
    table = write(tmp_path / "t.csv", 'filepath,"width, px",title,url\na.jpg,64,a dog,x\n')
    stage(1, "base", "--name", "b", "--source", table, "--work", tmp_path)
    assert rows_of(tmp_path, "base-b") == [{"path": "a.jpg", "caption": "a dog"}]


# ---- One dataset in four forms


def write_hub_parquet(path, files, classes):
    """As the hub's datasets are: an image is its bytes and its name, and a label is a number."""
    rows = [
        {
            "image": {"bytes": file.read_bytes(), "path": file.name},
            "domain": file.parts[-3],
            "label": classes.index(file.parts[-2]),
        }
        for file in files
    ]
    about = {"info": {"features": {"label": {"names": classes, "_type": "ClassLabel"}, "image": {"_type": "Image"}}}}
    path.parent.mkdir(parents=True, exist_ok=True)
    table = pyarrow.Table.from_pylist(rows).replace_schema_metadata({"huggingface": json.dumps(about)})
    pyarrow.parquet.write_table(table, path)


def contents(root, held_out, *flags):
    data = built(root, held_out, *flags)
    rows = [row | {"path": (data.root / row["path"]).read_bytes()} for row in rows_of(data.work, "domains")]
    return data.classes, rows


def test_pacs_keeps_the_digest_that_stored_runs_know(tmp_path):
    with tarfile.open(reference("data/pacs64.tar.gz")) as tar:
        tar.extractall(tmp_path, filter="data")
    (tmp_path / "pacs64").rename(tmp_path / "data")
    assert built(tmp_path, "elephant,guitar").info["digest"] == "d5c04c3fc155c9dc"


def test_a_tree_an_extra_level_a_table_and_parquet_give_the_same(world, tmp_path):
    source, held_out = world / "tree", "star,crown"
    files = list(source.glob("*/*/*.*"))
    random.Random(0).shuffle(files)
    for form in ("tree", "table"):
        (tmp_path / form).mkdir()
        (tmp_path / form / "data").symlink_to(source)
    for domain in {file.parts[-3] for file in files}:
        (tmp_path / "level/data" / domain).mkdir(parents=True)
        (tmp_path / "level/data" / domain / "images").symlink_to(source / domain)
    table = write(tmp_path / "t.csv", as_table(";", ("path", "domain", "class"), [[f, *f.parts[-3:-1]] for f in files]))
    for shard in range(2):
        path = tmp_path / f"hub/data/train-0000{shard}-of-00002.parquet"
        write_hub_parquet(path, files[shard::2], sorted({file.parts[-2] for file in files}, reverse=True))
    stage(0, "parquet", "--source", tmp_path / "hub", "--out", tmp_path / "parquet/data")

    expected = contents(tmp_path / "tree", held_out)
    assert len(expected[1]) == len(files)
    assert contents(tmp_path / "level", held_out, "--layout", "{domain}/images/{class}") == expected
    assert contents(tmp_path / "parquet", held_out) == expected
    (tmp_path / "table/data").unlink()
    shutil.copytree(source, tmp_path / "table/data")
    write(table, table.read_text().replace(f"{source}/", ""))
    assert contents(tmp_path / "table", held_out, "--table", table) == expected


def test_parquets_own_splits_and_label_order_are_kept(world, tmp_path):
    files, classes = sorted(world.glob("tree/*/[sc]*/[01].jpg")), ["star", "crown"]
    for split, part in (("train", files[::2]), ("test", files[1::2])):
        write_hub_parquet(tmp_path / f"hub/{split}-00000.parquet", part, classes)
    assert "00_get_data.py parquet" in refused(1, *command(tmp_path, "star"), "--root", tmp_path / "hub")
    stage(0, "parquet", "--source", tmp_path / "hub", "--out", tmp_path / "data")
    data = built(tmp_path, "star")
    assert data.classes == classes and len(data) == 12
    assert all(row["path"].endswith("0.jpg") == (row["split"] == "train") for row in rows_of(data.work, "domains"))
    with pytest.raises(SystemExit, match="not empty"):
        stage(0, "parquet", "--source", tmp_path / "hub", "--out", tmp_path / "data")


@pytest.mark.parametrize("names", [None, ["dog"]])
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"label": -1}, "its label is -1"),
        ({"label": -1.0}, "its label is -1"),
        ({"label": float("nan")}, "its label is nan"),
        ({"label": None}, "its (label is None|class is null)"),
        ({"image": None}, "its image is null"),
        ({"image": {"bytes": None, "path": "a.jpg"}}, "its image is null, or is not in the file"),
        ({"domain": None}, "its domain is null"),
    ],
)
def test_a_parquet_row_that_lacks_something_is_named_with_its_cause(fault, cause, names, tmp_path):
    row = {"image": {"bytes": IMAGE, "path": "a.jpg"}, "domain": "photo", "label": 0}
    if names and isinstance(fault.get("label"), float):  # the hub gives names only to whole numbers
        names = None
    about = {"huggingface": json.dumps({"info": {"features": {"label": {"names": names}}}})}
    table = pyarrow.Table.from_pylist([row, row | fault]).replace_schema_metadata(about)
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    with pytest.raises(SystemExit, match=f"a.parquet, row 1: {cause}"):
        stage(0, "parquet", "--source", tmp_path, "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_img2datasets_parquet_becomes_a_base_set(tmp_path):
    rows = [{"caption": "NA", "key": "0", "jpg": IMAGE}, {"caption": "a dead link", "key": "1", "jpg": None}]
    rows = [row | {"split": "train"} for row in rows] + [rows[0] | {"split": "validation"}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "00000.parquet")
    stage(0, "parquet", "--source", tmp_path, "--out", tmp_path / "cc3m")
    stage(1, "base", "--name", "b", "--source", tmp_path / "cc3m", "--work", tmp_path)
    (row,) = rows_of(tmp_path, "base-b")
    assert row["caption"] == "NA" and imaging.read_sample(tmp_path / "cc3m", row) == IMAGE


def test_several_captions_a_row_are_refused(tmp_path):
    pyarrow.parquet.write_table(
        pyarrow.Table.from_pylist([{"image": IMAGE, "caption": ["a", "b"]}]), tmp_path / "a.parquet"
    )
    with pytest.raises(SystemExit, match="several values a row"):
        stage(0, "parquet", "--source", tmp_path, "--out", tmp_path / "out")


def test_a_label_in_parquet_cannot_leave_the_folder(tmp_path):
    rows = [{"image": IMAGE, "domain": "..", "label": "../x"}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    stage(0, "parquet", "--source", tmp_path / "a.parquet", "--out", tmp_path / "out")
    assert [path.relative_to(tmp_path).parts[0] for path in tmp_path.rglob("*.jpg")] == ["out"]


# ---- Other datasets and files


def test_half_sorted_imagenet_is_read_whole_or_refused(tmp_path):
    for i in range(20):
        write(tmp_path / "val" / ("n01443537" if i < 3 else "") / f"v{i}.JPEG", IMAGE)
    flags = ["imagenet-val", "--source", tmp_path / "val", "--work", tmp_path / "work"]
    assert "17 images outside <wnid> folders, and 3 in them" in refused(1, *flags)
    lines = "".join(f"v{i},n01443537 1\n" for i in range(20))
    write(tmp_path / "LOC_val_solution.csv", "ImageId,PredictionString\n" + lines)
    stage(1, *flags)
    assert len(rows_of(tmp_path / "work", "imagenet-val")) == 20


@pytest.mark.parametrize("mask", ["0.png", "0.mask.png"])
@pytest.mark.parametrize("step", [1, -1])
def test_a_mask_beside_an_image_is_passed_over(mask, step, tmp_path):
    members = [("0.jpg", IMAGE), (mask, encoded(Image.new("L", (8, 8)))), ("0.txt", b"x")]
    write_tar(tmp_path / "set/0.tar", dict(members[::step]))
    stage(1, "base", "--name", "b", "--source", tmp_path / "set", "--work", tmp_path)
    assert [row["member"] for row in rows_of(tmp_path, "base-b")] == ["0.jpg"]


RED = Image.new("RGB", (16, 16), (200, 0, 0))


@pytest.mark.parametrize(
    "data",
    [
        encoded(RED, "JPEG", exif=b"Exif\0\0XX\0*\0\0\0\x08rubbish", dpi=(72, 72)),
        encoded(RED, "JPEG", exif=b"Exif\0\0MM\0*\xff\xff"),
        encoded(RED, "PNG", icc_profile=bytes(2_000_000)),
        encoded(RED, "AVIF"),
    ],
    ids=["exif", "short exif", "profile", "avif"],
)
def test_whatever_pillow_can_give_the_pixels_of_is_read(data):
    assert np.abs(np.asarray(imaging.decode_image(data), int) - np.asarray(RED)).max() < 4
    assert is_image("a.AVIF")


def test_a_huge_file_is_refused_unread(tmp_path):
    with open(tmp_path / "a.jpg", "wb") as file:
        file.truncate(8_000_000_000)
    flags = ["base", "--name", "b", "--source", write(tmp_path / "t.tsv", "filepath\ttitle\na.jpg\tx")]
    message = refused(1, *flags, "--work", tmp_path / "work")
    (tmp_path / "a.jpg").unlink()
    assert "a.jpg: 8,000,000,000 bytes, which is over the limit of 1,000,000,000" in message


@pytest.mark.parametrize("key", ["model_state_dict", "model", None])
def test_outside_checkpoints_with_numpy_beside_the_weights(key, tmp_path):
    state, beside = {"w": torch.ones(2)}, {"best": np.float32(0.5), "epoch": np.int64(3), "curve": np.zeros(3)}
    torch.save(beside | ({key: state} if key else state), tmp_path / "a.pt")
    assert list(weight_files.read_weights(tmp_path / "a.pt")) == ["w"]


@pytest.mark.filterwarnings("ignore")
def test_torchscript_and_a_tokenizers_package_are_named(tmp_path, monkeypatch):
    torch.jit.save(torch.jit.trace(torch.nn.Linear(2, 2), torch.ones(2)), tmp_path / "a.pt")
    with pytest.raises(UserError, match="TorchScript"):
        weight_files.read_weights(tmp_path / "a.pt")
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(UserError, match="pip install transformers"):
        common.tokenizer("ViT-B-16-SigLIP")

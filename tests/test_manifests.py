"""01_build_captions.py on datasets as people hold them, and images as people save them."""

import csv
import io
import json
import random
import shutil
import struct
import zlib

import numpy as np
import open_clip
import pytest
from helpers import STAGES, domains_args, encoded, picture, read, reference, refused, rows_of, stage, write, write_tar
from PIL import Image

import common

build, train = STAGES[1], STAGES[3]
CAPTIONS = [
    "a\ttab",
    "two\nlines",
    '"opening quote',
    'say "hi"',
    "NA",
    "null",
    "{x} {}",
    "🐱",
    "word " * 300,
    "a, b",
    "",
]


def base(source, work, *flags):
    stage(1, "base", "--name", "b", "--source", source, "--work", work, *flags)
    return rows_of(work, "base-b")


def base_refused(source, work):
    return refused(1, "base", "--name", "b", "--source", source, "--work", work)


# ---- Domains


def test_a_tree_has_a_stable_70_30_split_whatever_lies_beside_it(world, prepared, tmp_path):
    tree = shutil.copytree(world / "tree", tmp_path / "my tree")
    for junk in (
        ".DS_Store",
        "photo/.DS_Store",
        "photo/star/._1.jpg",
        "__MACOSX/photo/star/1.jpg",
        "photo/star/Thumbs.db",
    ):
        write(tree / junk, "junk")
    stage(1, *domains_args(tree, tmp_path), "--held-out", "Star, anchor,crown,music_note")
    assert rows_of(tmp_path, "domains") == rows_of(prepared, "domains")
    data = common.Domains(tmp_path)
    assert data.info["digest"] == common.Domains(prepared).info["digest"]
    assert (np.bincount(data.label[data.rows("sketch", train=True)]) == 7).all()
    assert [row["path"] for row in rows_of(tmp_path, "domains")[:2]] == ["cartoon/anchor/6.jpg", "cartoon/anchor/2.jpg"]


def test_captions_are_drawn_as_the_protocol_says(prepared):
    forms = ["A of a C", "a C T", "A depicting a C", "a C depicted in A", "A showing a C", "a C is visible in A"]
    terms = {"cartoon": ["cartoon"], "photo": ["photo"], "sketch": ["sketch", "drawing"]}
    for style in ("caption", "aligned"):
        rng = random.Random(42)
        for row in rows_of(prepared, "domains"):
            form, stop = rng.choice(forms), "." * (rng.random() < 0.5)
            term = rng.choice(["image", "picture"] + terms[row["domain"]] * (style == "caption"))
            name = row["path"].split("/")[1].replace("_", " ")
            expected = form.replace("A", "an T" if term == "image" else "a T").replace("T", term).replace("C", name)
            assert row[style] == expected + stop


def write_lists(root, dress=str):
    for domain in ("real", "sketch"):
        for split in ("train", "test"):
            paths = [f"{domain}/{name}/{split} 1.JPG" for name in ("zebra", "The_Wall", "hot dog")]
            for path in paths:
                write(root / path, picture(0))
            write(root / f"{domain}_{split}.txt", dress("".join(f"{path} {i}\n" for i, path in enumerate(paths))))
    write(root / "real/zebra/unlisted.jpg", picture(1))
    return ["domains", "--root", root, "--held-out", "zebra", "--work", root / "work"]


@pytest.mark.parametrize(
    "dress",
    [
        str,
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: "\n" + text.replace("\n", " \n\n"),
        lambda text: text.replace("JPG ", "JPG\t").rstrip(),
        lambda text: text.replace("JPG ", "JPG,"),
    ],
)
def test_lists_define_the_rows_and_labels(dress, tmp_path):
    stage(1, *write_lists(tmp_path, dress))
    data = common.Domains(tmp_path / "work")
    assert (data.classes, len(data), data[5]["path"]) == (
        ["zebra", "The Wall", "hot dog"],
        12,
        "real/hot dog/test 1.JPG",
    )


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("real/zebra/x.jpg", "expected"),
        ("real/zebra/x.jpg 2", "zebra has label 2"),
        ("real/zebra/train 1.JPG 0", "real/zebra/train 1.JPG is listed twice"),
    ],
)
def test_a_faulty_list_is_named_with_its_line(line, cause, tmp_path):
    command = write_lists(tmp_path)
    write(tmp_path / "real_test.txt", f"\n{line}\n")
    assert f"real_test.txt, line 2: {cause}" in refused(1, *command)


def test_missing_lists_never_change_the_test_set_in_silence(tmp_path, monkeypatch):
    command = write_lists(tmp_path)
    write(tmp_path / "clipart/zebra/1.jpg", picture(0))
    assert "none for clipart" in refused(1, *command)
    for path in tmp_path.glob("*.txt"):
        path.unlink()
    monkeypatch.setattr(common, "HELD_OUT", ["zebra"])
    assert "lacks DomainNet's lists" in refused(1, "domains", "--root", tmp_path, "--work", tmp_path / "work")


def test_unknown_names_and_folders_are_refused(world, tmp_path):
    command = domains_args(world / "tree", tmp_path)
    assert "unknown class 'dog'" in refused(1, *command, "--held-out", "dog")
    assert "unknown domain 'real'" in refused(1, *command, "--natural", "real")
    assert "not a folder" in refused(1, *command, "--root", tmp_path / "none")
    assert "is not DomainNet" in refused(1, "domains", "--root", world / "tree", "--work", tmp_path)


def test_checking_resumes_and_an_unchanged_manifest_keeps_its_time(world, tmp_path, monkeypatch):
    tree, command = shutil.copytree(world / "tree", tmp_path / "tree"), domains_args(tmp_path / "tree", tmp_path)
    command = [*command, "--decode-share", 0]  # count the checking alone
    monkeypatch.setattr(build, "CHUNK", 100)
    last = write(tree / "sketch/umbrella/7.jpg", b"")
    with pytest.raises(SystemExit):
        stage(1, *command)
    last.write_bytes(picture(0))
    decode = common.decode_image
    with monkeypatch.context() as patch, open(tmp_path / "count", "ab", 0) as count:
        patch.setattr(common, "decode_image", lambda data: count.write(b".") and decode(data))
        stage(1, *command)
    assert (tmp_path / "count").stat().st_size == 40
    before = (tmp_path / "manifests/domains/manifest.json").stat().st_mtime_ns
    stage(1, *command)
    assert (tmp_path / "manifests/domains/manifest.json").stat().st_mtime_ns == before


# ---- Base sets


@pytest.mark.parametrize("form", ["tsv", "csv", "tar", "files"])
def test_captions_arrive_intact(form, tmp_path, capsys):
    members = {f"{i:03}.jpg": picture(i) for i in range(len(CAPTIONS))}
    members |= {f"{i:03}.txt": caption.encode() for i, caption in enumerate(CAPTIONS)} | {"000.json": b"{}"}
    source = tmp_path / "set"
    if form == "tar":
        write_tar(source / "cc3m-train-0000.tar", members)
        write_tar(source / "cc3m-validation-0000.tar", members)
        write(source / "00000_stats.json", "{}")
    else:
        for name, data in members.items():
            write(source / "00000" / name, data)
    if form in ("tsv", "csv"):
        text = io.StringIO()
        rows = [("filepath", "title"), *((f"00000/{i:03}.jpg", caption) for i, caption in enumerate(CAPTIONS))]
        csv.writer(text, delimiter="\t" if form == "tsv" else ",").writerows(rows)
        source = write(source / f"train.{form}", text.getvalue())
    assert [row["caption"] for row in base(source, tmp_path)] == CAPTIONS
    assert "1 empty captions" in capsys.readouterr().out

    manifest = common.Manifest(tmp_path, "base-b")
    samples = train.Samples(
        {manifest: range(len(manifest))}, train.parse_args(["--base", "b", "--crop", "0"]), (32, 32)
    )
    images, tokens = samples[0, list(range(len(CAPTIONS)))]
    assert (tokens == open_clip.tokenize(CAPTIONS)).all() and (tokens.max(1).values == 49407).all()
    assert (images[7].numpy() == np.asarray(Image.open(io.BytesIO(picture(7))))).all()


@pytest.mark.parametrize(
    "table",
    [
        'filepath\ttitle\nim/a b.jpg\t"one\nim/c.JPG\ttwo"\n',
        '\ufeffFilePath\t Title \r\n\r\n./im/a b.jpg\t"one\r\n\t\r\nim/c.JPG\ttwo"',
        'id,title,filepath,\n1,"""one",im/a b.jpg,\n2,two",ROOT/im/c.JPG,\n',
    ],
)
def test_tables_as_people_save_them(table, tmp_path):
    for name in ("a b.jpg", "c.JPG"):
        write(tmp_path / "im" / name, picture(0))
    rows = base(write(tmp_path / "t.tsv", table.replace("ROOT", str(tmp_path))), tmp_path)
    assert rows == [{"path": "a b.jpg", "caption": '"one'}, {"path": "c.JPG", "caption": 'two"'}]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("a dog\thttp://example.invalid/a.jpg\n", "img2dataset"),
        ("http://example.invalid/a.jpg\ta dog\n", "img2dataset"),
        ("path\tcaption\na.jpg\tx\n", "t.tsv, line 1: the header must name filepath and title"),
        ("filepath,title\na.jpg,x\na.jpg,x, y\n", "t.tsv, line 3: 3 fields"),
        (b"filepath\ttitle\na.jpg\tcaf\xe9\n", "t.tsv, line 2: not UTF-8"),
        ("filepath\ttitle\na.jpg\t" + "x" * 100_001, "over the limit"),
        ("filepath\ttitle\n", "found no images"),
        ("filepath\ttitle\ra.jpg\tx\r", "lone CR"),
    ],
    ids=range(8),
)
def test_a_faulty_table_is_named_with_its_cause(table, message, tmp_path):
    write(tmp_path / "a.jpg", picture(0))
    assert message in base_refused(write(tmp_path / "t.tsv", table), tmp_path)


def test_a_lone_quote_swallows_no_row_of_images_without_suffixes(tmp_path):
    for name in "abc":
        write(tmp_path / name, picture(0))
    table = write(tmp_path / "t.tsv", 'filepath\ttitle\na\t"hello\nb\tx\nc\ta pizza of 12"\n')
    assert [row["caption"] for row in base(table, tmp_path)] == ['"hello', "x", 'a pizza of 12"']


def test_a_cut_tar_and_a_missing_caption_are_faults(tmp_path):
    members = {"0.jpg": picture(0), "0.txt": b"x", "1.jpg": picture(1), "2.txt": b"y", "2.jpg": bytes(9000)}
    write_tar(tar := tmp_path / "set" / "00000.tar", members)
    tar.write_bytes(tar.read_bytes()[:9000])
    message = base_refused(tar.parent, tmp_path)
    assert "cut off" in message and "00000.tar:1.jpg: no .txt caption" in message
    assert [row["member"] for row in base(tar.parent, tmp_path, "--drop-unreadable")] == ["0.jpg"]


# ---- ImageNet


def test_imagenet_captions(tmp_path):
    parts = [("My  <b>fish</b>\n", ["a", "b c"], "see http://example.invalid"), ("", [], "only this"), ("val", [], "")]
    records = [
        {"filename": f"{i}.JPEG", "wnid": "n01443537", "title": title, "tags": tags, "description": description}
        for i, (title, tags, description) in enumerate(parts)
    ]
    write(tmp_path / "imagenet_captions_train_val_split.json", '{"train": ["0.JPEG", "1.JPEG"], "val": ["2.JPEG"]}')
    rows = base(write(tmp_path / "c.json", json.dumps(records)), tmp_path, "--images", tmp_path, "--skip-images")
    assert rows == [
        {"path": "n01443537/0.JPEG", "caption": "My <b>fish</b> ; a b c; see http://example.invalid", "label": 1},
        {"path": "n01443537/1.JPEG", "caption": "only this", "label": 1},
    ]


def test_real_imagenet_records_ids_and_mapping(tmp_path):
    assert list(build.imagenet_labels()) == reference("data/imagenet_wnids.txt").read_text().split()
    assert len(build.read_mapping(reference("data/in_to_dn_mapping.json"))) == 1000 - 550
    assert (
        len(base(reference("data/imagenet_captions_sample.json"), tmp_path, "--images", tmp_path, "--skip-images")) == 3
    )


def test_imagenet_validation_in_both_layouts(tmp_path):
    for name, wnid in (("val_2", "n01440764"), ("val_1", "n15075141")):
        for folder in (tmp_path / "a" / wnid, tmp_path / "b" / "val"):
            write(folder / f"{name}.JPEG", picture(0))
    write(tmp_path / "b/LOC_val_solution.csv", "ImageId,PredictionString\nval_1,n15075141 1 2 3 4\nval_2,n01440764 1\n")
    for source in ("a", "b/val"):
        stage(1, "imagenet-val", "--source", tmp_path / source, "--work", tmp_path)
        assert [(row["path"][-10:], row["label"]) for row in rows_of(tmp_path, "imagenet-val")] == [
            ("val_2.JPEG", 0),
            ("val_1.JPEG", 999),
        ]


def test_imagenet_sketch_keeps_the_unmapped_classes(tmp_path):
    for wnid in ("n01440764", "n01631663"):
        write(tmp_path / "s" / wnid / "a.JPEG", picture(0))
    mapping = write(tmp_path / "map.json", '{"fish": [0], "axe": null}')
    stage(1, "imagenet-sketch", "--source", tmp_path / "s", "--mapping", mapping, "--work", tmp_path)
    (row,) = rows_of(tmp_path, "imagenet-sketch")
    assert row["label"] == 27 and "eft" in row["caption"] and len({*build.SKETCH_TEMPLATES}) == 21


# ---- Images


def rotated():
    image, exif = Image.new("RGB", (8, 8), "blue"), Image.Exif()
    image.paste("red", (0, 4, 4, 8))  # bottom left; top left once upright
    exif[0x0112] = 6
    return encoded(image, exif=exif)


@pytest.mark.parametrize(
    ("data", "corner"),
    [
        (encoded(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG"), (255, 0, 0)),
        (encoded(Image.new("L", (8, 8), 77)), (77, 77, 77)),
        (encoded(Image.fromarray(np.full((8, 8), 0x4D00, np.uint16))), (77, 77, 77)),
        (encoded(Image.new("RGB", (8, 8), (0, 51, 255)).convert("P")), (0, 51, 255)),
        (encoded(Image.new("P", (8, 8), 0), "GIF", transparency=0), (255, 255, 255)),
        (encoded(Image.new("RGBA", (8, 8), (0, 0, 0, 0))), (255, 255, 255)),
        (encoded(Image.new("LA", (8, 8), (0, 102))), (153, 153, 153)),
        (encoded(Image.new("RGB", (1, 1), (1, 2, 3)), "WEBP", lossless=True), (1, 2, 3)),
        (rotated(), (255, 0, 0)),
    ],
    ids=["cmyk", "grey", "16-bit", "palette", "gif", "transparent", "half-transparent", "1x1", "exif"],
)
def test_an_image_has_one_rgb_in_training_and_evaluation(data, corner, tmp_path):
    write(tmp_path / "misnamed.JPEG", data)
    base(write(tmp_path / "t.tsv", "filepath\ttitle\nmisnamed.JPEG\tx"), tmp_path)
    manifest = common.Manifest(tmp_path, "base-b")
    trained = train.Samples({manifest: range(1)}, train.parse_args(["--base", "b"]), (32, 32))[0, [0]][0]
    scored = common.EvalImages(manifest, {"size": 32})[[0]]
    assert tuple(trained[0, 0, 0].tolist()) == tuple(scored[0, 0, 0].tolist()) == corner


def test_broken_images_are_all_named_and_dropped_only_when_asked(tmp_path):
    header = b"IHDR" + struct.pack(">II", 13_300, 13_300) + bytes([8, 0, 0, 0, 0])
    small = encoded(Image.new("L", (1, 1)))
    huge = small[:12] + header + struct.pack(">I", zlib.crc32(header)) + small[33:]
    files = {"good": picture(0), "cut": picture(0)[:900], "empty": b"", "page": b"<html>", "huge": huge}
    for name, data in files.items():
        write(tmp_path / f"{name}.jpg", data)
    table = write(tmp_path / "t.tsv", "filepath\ttitle\n" + "".join(f"{name}.jpg\tx\n" for name in [*files, "gone"]))
    message = base_refused(table, tmp_path)
    causes = [
        "cut.jpg: image file is truncated",
        "empty.jpg: the file is empty",
        "<html>",
        "175,000,000 pixels",
        "gone.jpg",
    ]
    assert [cause for cause in causes if cause not in message] == [] and "good" not in message
    assert len(base(table, tmp_path, "--drop-unreadable")) == 1
    assert read(tmp_path / "manifests/base-b/manifest.json")["dropped"] == 5
    assert len(base(table, tmp_path, "--skip-images")) == 6


def test_the_cache_scales_the_short_side_to_256(tmp_path):
    image = Image.open(io.BytesIO(picture(0))).resize((500, 375))
    write(tmp_path / "a.png", encoded(image))
    base(write(tmp_path / "t.tsv", "filepath\ttitle\na.png\tx"), tmp_path)
    stage(1, "cache", "base-b", "--work", tmp_path)
    (tmp_path / "a.png").unlink()
    manifest = common.Manifest(tmp_path, "base-b")
    samples = train.Samples({manifest: range(1)}, train.parse_args(["--base", "b", "--image-cache"]), (8, 8))
    cached, stored = samples.pixels(manifest, 0).permute(1, 2, 0).numpy(), manifest.cache_shards()[0].read_bytes()
    assert common.CACHE_MARK in stored[:48] and (cached == np.asarray(common.decode_image(stored))).all()
    assert np.abs(cached.astype(float) - np.asarray(image.resize((341, 256)))).mean() < 2

"""01_build_captions.py on datasets as people hold them, and images as people save them."""

import csv
import functools
import io
import itertools
import json
import random
import runpy
import shutil
import struct
import sys
import zlib

import numpy as np
import pytest
from helpers import (
    STAGES,
    domains_args,
    encoded,
    picture,
    read,
    reference,
    refused,
    rows_of,
    snapshot,
    stage,
    write,
    write_tar,
)
from PIL import Image

import common
from clipstudy import (
    cli,
    current,
    files,
    image_checks,
    imagenet,
    imaging,
    loading,
)
from clipstudy.manifests import Manifest

build = STAGES[1]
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
        lambda text: text.replace("\n", "\r"),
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
        ("real/mug/x.jpg 0", "zebra has 0"),
        ("real/zebra/train 1.JPG 0", "real/zebra/train 1.JPG is listed twice"),
    ],
)
def test_a_faulty_list_is_named_with_its_line(line, cause, tmp_path):
    command = write_lists(tmp_path)
    write(tmp_path / "real_test.txt", f"\n{line}\n")
    message = refused(1, *command)
    assert "real_test.txt, line 2" in message and cause in message


def test_missing_lists_never_change_the_test_set_in_silence(tmp_path, monkeypatch):
    command = write_lists(tmp_path)
    write(tmp_path / "clipart/zebra/1.jpg", picture(0))
    assert "none for clipart" in refused(1, *command)
    for path in tmp_path.glob("*.txt"):
        path.unlink()
    monkeypatch.setattr(common, "HELD_OUT", ["zebra"])
    assert "missing DomainNet's lists" in refused(1, "domains", "--root", tmp_path, "--work", tmp_path / "work")


def test_unknown_names_and_folders_are_refused(world, tmp_path):
    command = domains_args(world / "tree", tmp_path)
    assert "unknown class 'dog'" in refused(1, *command, "--held-out", "dog")
    assert "unknown domain 'real'" in refused(1, *command, "--natural", "real")
    assert "does not exist" in refused(1, *command, "--root", tmp_path / "none")
    assert "is not DomainNet" in refused(1, "domains", "--root", world / "tree", "--work", tmp_path)


@pytest.fixture
def opened(tmp_path_factory, monkeypatch):
    """How many images were decoded, by any process, since it was last asked."""
    path, decode = tmp_path_factory.mktemp("opened") / "count", imaging.decode_image

    def since():
        count = path.stat().st_size
        file.truncate(0)
        return count

    with open(path, "ab", 0) as file:
        monkeypatch.setattr(imaging, "decode_image", lambda data: file.write(b".") and decode(data))
        yield since


def test_checking_resumes(world, tmp_path, monkeypatch, opened):
    tree = shutil.copytree(world / "tree", tmp_path / "tree")
    command = [*domains_args(tree, tmp_path), "--decode-share", 0]  # count the checking alone
    monkeypatch.setattr(image_checks, "CHUNK", 100)
    last = write(tree / "sketch/umbrella/7.jpg", b"")
    with pytest.raises(SystemExit, match="the file is empty"):
        stage(1, *command)
    assert opened() == 240
    last.write_bytes(picture(0))
    stage(1, *command)
    assert opened() == 40


# ---- What is current


def header(work, name="domains"):
    return read(work / "manifests" / name / "manifest.json")


def add_run(work, name="domains"):
    config = {"format": files.FORMAT, "data": {name: header(work, name)["digest"]}, "left_out": {}}
    write(work / "runs/some_run/config.json", json.dumps(config))
    write(work / "runs/some_run/model.pt", "weights")


def edit(path, old, new):
    assert old in path.read_text()
    write(path, path.read_text().replace(old, new))


@pytest.fixture
def small(tmp_path):
    """The command for a small tree, whose work folder lies inside it."""
    for i, (domain, name, n) in enumerate(itertools.product(("photo", "sketch"), ("dog", "mug"), range(3))):
        write(tmp_path / "data" / domain / name / f"{n}.jpg", picture(i))
    names = ["--natural", "photo", "--held-out", "dog"]
    return ["domains", "--root", tmp_path / "data", *names, "--workers", 1, "--work", tmp_path / "data/work"]


@pytest.mark.parametrize("share", [0, 0.1])
def test_an_unchanged_manifest_opens_no_image_and_says_one_line(share, small, tmp_path, opened, capsys):
    work = tmp_path / "data/work"
    stage(1, *small, "--decode-share", share)
    write(work / "report/figures/a.png", picture(0))
    times = {path: path.stat().st_mtime_ns for path in work.rglob("*.*")}
    assert opened() >= 12 and capsys.readouterr().out
    stage(1, *small, "--decode-share", share, "--workers", 2)
    assert opened() == 0 and tuple(capsys.readouterr()) == (f"{work}/manifests/domains is up to date\n", "")
    assert times == {path: path.stat().st_mtime_ns for path in work.rglob("*.*")}


@pytest.mark.parametrize("name", ["manifest.json", "rows.jsonl", "index.npy", "files.npy", "notes.json", "*.bin"])
def test_a_deleted_file_comes_back(name, small, tmp_path):
    work = tmp_path / "data/work"
    stage(1, *small)
    add_run(work)
    before, paths = snapshot(work), list(work.rglob(name))
    assert paths
    paths[0].unlink()
    stage(1, *small)
    assert snapshot(work) == before


CHANGES = {
    "images were added: sketch/dog/new.jpg": lambda data: write(data / "sketch/dog/new.jpg", picture(99)) and [],
    "images were removed: photo/mug/1.jpg": lambda data: (data / "photo/mug/1.jpg").unlink() or [],
    "images were overwritten: photo/dog/2.jpg": lambda data: write(data / "photo/dog/2.jpg", picture(99)) and [],
    "the held-out classes changed from ['dog'] to ['mug']": lambda data: ["--held-out", "mug"],
    "the natural domain changed from photo to sketch": lambda data: ["--natural", "sketch"],
    "the images are the same, but their split, classes, captions or order changed": lambda data: ["--terms", "photo=x"],
    "its images were checked, and --skip-images is given": lambda data: ["--skip-images"],
}


@pytest.mark.parametrize("cause", CHANGES)
def test_a_change_is_refused_under_runs_and_otherwise_rebuilds(cause, small, tmp_path):
    work = tmp_path / "data/work"
    stage(1, *small)
    add_run(work)
    digest, flags = header(work)["digest"], CHANGES[cause](tmp_path / "data")
    advice, *causes = refused(1, *small, *flags).split("\n  ")
    assert causes == [cause] and "some_run" in advice and "Restore" in advice and "WORK=" in advice
    shutil.rmtree(work / "runs")
    stage(1, *small, *flags)
    assert header(work)["digest"] != digest and not list(work.glob(f"cache/*{digest}/*"))


def test_an_edited_list_or_class_name_is_noticed(tmp_path):
    command = [*write_lists(tmp_path / "data"), "--class-names", write(tmp_path / "names.csv", "The_Wall,wall")]
    stage(1, *command)
    add_run(tmp_path / "data/work")
    edit(tmp_path / "names.csv", ",wall", ",fence")
    assert "captions or order changed" in refused(1, *command)
    edit(tmp_path / "names.csv", ",fence", ",wall")
    stage(1, *command)
    edit(tmp_path / "data/real_train.txt", "zebra/train 1.JPG", "zebra/unlisted.jpg")
    assert "added: real/zebra/unlisted.jpg\n  images were removed: real/zebra/train 1.JPG" in refused(1, *command)


@pytest.mark.parametrize("changed", ["table", "image", "dropped image", "tar"])
def test_an_edited_base_set_is_noticed(changed, tmp_path):
    write(tmp_path / "elsewhere/a.jpg", picture(0))
    source = write(tmp_path / "set/t.tsv", "filepath\ttitle\n../elsewhere/a.jpg\tx\n../elsewhere/b.jpg\tx\n").parent
    if changed == "tar":
        write_tar(source / "0.tar", {"0.jpg": picture(0), "0.txt": b"x"})
    command = ["base", "--name", "b", "--source", source, "--drop-unreadable", "--work", tmp_path / "work"]
    stage(1, *command)
    add_run(tmp_path / "work", "base-b")
    if changed == "table":
        edit(source / "t.tsv", "\tx", "\tyy")
    elif changed == "tar":
        write_tar(source / "1.tar", {"0.jpg": picture(1), "0.txt": b"x"})
    else:
        write(tmp_path / "elsewhere" / ("a.jpg" if changed == "image" else "b.jpg"), picture(1))
    causes = {"table": "captions", "image": "overwritten: a.jpg", "dropped image": "added: b.jpg", "tar": "1.tar:0.jpg"}
    assert causes[changed] in refused(1, *command)


@pytest.mark.parametrize("carry", [shutil.move, functools.partial(shutil.copytree, copy_function=shutil.copy)])
def test_a_dataset_in_another_place_keeps_its_runs(carry, small, tmp_path):
    work = tmp_path / "work"
    stage(1, *small, "--work", work)
    add_run(work)
    digest = header(work)["digest"]
    carry(tmp_path / "data", tmp_path / "there")
    stage(1, *small, "--root", tmp_path / "there", "--work", work)
    assert (header(work)["digest"], header(work)["root"]) == (digest, str(tmp_path / "there"))


def test_a_stored_digest_that_is_not_the_contents_stays(small, tmp_path):
    work = tmp_path / "data/work"
    stage(1, *small)
    stored = {key: value for key, value in header(work).items() if key not in ("made_from", "pixels")}
    write(work / "manifests/domains/manifest.json", json.dumps(stored | {"digest": "0" * 16}))
    add_run(work)
    stage(1, *small)
    assert header(work)["digest"] == "0" * 16 and "made_from" in header(work)


def test_a_run_that_crashed_before_its_first_step_locks_no_manifest(small, tmp_path):
    work = tmp_path / "data/work"
    stage(1, *small)
    add_run(work)
    (work / "runs/some_run/model.pt").unlink()
    stage(1, *small, "--held-out", "mug")
    assert header(work)["held_out"] == ["mug"]


def run_edited_stage(path, old, new, monkeypatch, *arguments):
    """Run a copy of stage 01 in which `old` is replaced with `new`."""
    shutil.copy(build.__file__, path)
    edit(path, old, new)
    monkeypatch.setattr(sys, "argv", [str(path), *map(str, arguments)])
    runpy.run_path(str(path), run_name="__main__")


def test_a_comment_in_the_stage_changes_nothing(small, tmp_path, monkeypatch, opened, capsys):
    run_edited_stage(tmp_path / "a.py", "SEED = 42", "SEED = 42  # one comment", monkeypatch, *small)
    assert opened() >= 12
    run_edited_stage(tmp_path / "b.py", "SEED = 42", "SEED = 42  # another", monkeypatch, *small)
    assert opened() == 0 and "is up to date" in capsys.readouterr().out


def test_new_captions_are_written_without_decoding_an_image(small, tmp_path, monkeypatch, opened):
    command = [*small, "--decode-share", 0]
    template = ["+ full_stop\n\n\ndef caption_rows", '+ "!"\n\n\ndef caption_rows']
    run_edited_stage(tmp_path / "unchanged.py", "", "", monkeypatch, *command)
    opened()
    run_edited_stage(tmp_path / "fork.py", *template, monkeypatch, *command)
    assert opened() == 0
    assert all(row["caption"].endswith("!") for row in rows_of(tmp_path / "data/work", "domains"))

    run_edited_stage(tmp_path / "fork.py", *template, monkeypatch, *command, "--work", tmp_path / "fresh")
    assert opened() == 12
    assert snapshot(tmp_path / "data/work/manifests") == snapshot(tmp_path / "fresh/manifests")


def test_only_new_and_overwritten_images_are_decoded_again(small, tmp_path, opened):
    command = [*small, "--decode-share", 0]
    stage(1, *command)
    write(tmp_path / "data/photo/dog/new.jpg", picture(98))
    write(tmp_path / "data/sketch/mug/0.jpg", picture(99))
    opened()
    stage(1, *command)
    assert opened() == 2
    stage(1, *command, "--work", tmp_path / "fresh")
    assert snapshot(tmp_path / "data/work/manifests") == snapshot(tmp_path / "fresh/manifests")


def test_images_in_a_tar_keep_their_own_fingerprints(tmp_path, opened):
    members = {f"{i}.jpg": picture(i) for i in range(3)} | {f"{i}.txt": b"x" for i in range(3)}
    write_tar(tmp_path / "set/1.tar", members)
    base(tmp_path / "set", tmp_path / "work", "--decode-share", 0)
    write_tar(tmp_path / "set/0.tar", {"0.jpg": picture(9), "0.txt": b"x"})
    opened()
    base(tmp_path / "set", tmp_path / "work", "--decode-share", 0)
    assert opened() == 1
    manifest = Manifest(tmp_path / "work", "base-b")
    assert [manifest.is_as_checked(row, manifest.read_image(row)) for row in range(4)] == [True] * 4


def test_an_edit_of_the_checking_code_decodes_every_image_again(small, tmp_path, monkeypatch, opened):
    stage(1, *small)
    opened()
    edited = shutil.copy(imaging.__file__, tmp_path / "imaging.py")
    edit(edited, "(32, 32)", "(48, 48)")
    monkeypatch.setattr(imaging, "__file__", str(edited))
    monkeypatch.setattr(current, "code_digest", current.code_digest.__wrapped__)  # it remembers its answers
    stage(1, *small)
    assert opened() == 12


def test_a_manifest_that_todays_code_reads_differently_stays_usable(tmp_path):
    """The stored captions call every image of the domain `train` a train, as they did before that was fixed."""
    for i, (domain, name, n) in enumerate(itertools.product(("train", "photo"), ("train", "mug"), range(3))):
        write(tmp_path / "data" / domain / name / f"{n}.jpg", picture(i))
    work = tmp_path / "work"
    command = ["domains", "--root", tmp_path / "data", "--natural", "photo", "--held-out", "mug", "--work", work]
    stage(1, *command, "--terms", "train=train")
    add_run(work)
    message = refused(1, *command)
    assert "`make report`" in message and "CHANGELOG.md" in message and "captions or order changed" in message
    stage(1, *command, "--terms", "train=train")


@pytest.mark.parametrize("form", ["tree", "table", "tars"])
def test_each_phase_of_reading_shows_its_total(form, small, tmp_path, monkeypatch):
    totals = {}

    def record(items, description, **options):
        totals[description] = options.get("total") or (len(items) if isinstance(items, list) else None)
        return items

    monkeypatch.setattr(cli, "progress", record)
    if form == "tree":
        stage(1, *small)
        phases = ["looking for changes in data", "finding domains and classes", "writing captions", "checking domains"]
        assert totals == dict.fromkeys([*phases, "caching"], 12) | {"listing data": None}
    elif form == "table":
        base(write(tmp_path / "t.tsv", "filepath\ttitle\n" + "data/photo/dog/0.jpg\tx\n" * 5), tmp_path / "work")
        assert totals == {"reading t.tsv": 6, "checking base-b": 5, "caching": 5}
    else:
        for i in range(3):
            write_tar(tmp_path / f"set/{i}.tar", {"0.jpg": picture(i), "0.txt": b"x"})
        base(tmp_path / "set", tmp_path / "work")
        assert totals["reading set"] == 3


# ---- Base sets


@pytest.mark.parametrize("form", ["tsv", "csv", "mac.csv", "tar", "files"])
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
    if form.endswith("sv"):
        text = io.StringIO()
        rows = [("filepath", "title"), *((f"00000/{i:03}.jpg", caption) for i, caption in enumerate(CAPTIONS))]
        csv.writer(text, delimiter="\t" if form == "tsv" else ",").writerows(rows)
        if form == "mac.csv":
            text = io.StringIO(text.getvalue().replace("\r\n", "\r"), newline="")
        source = write(source / f"train.{form}", text.getvalue())
    assert [row["caption"] for row in base(source, tmp_path)] == CAPTIONS
    assert "1 empty captions" in capsys.readouterr().out
    pixels = Manifest(tmp_path, "base-b").pixels(7)
    assert (pixels == np.asarray(Image.open(io.BytesIO(picture(7))))).all()


@pytest.mark.parametrize(
    "table",
    [
        'filepath\ttitle\nim/a b.jpg\t"one\nim/c.JPG\ttwo"\n',
        '\ufeffFilePath\t Title \r\n\r\n./im/a b.jpg\t"one\r\n\t\r\nim/c.JPG\ttwo"',
        'id,title,filepath,\n1,"""one",im/a b.jpg,\n2,two",ROOT/im/c.JPG,\n',
        'sep=;\r\nfilepath;title\r\nim\\a b.jpg;"one\r\nim/c.JPG;two"\r\n',
        'My "images", 2024\t\n\t\n\tfilepath\ttitle\n0\tim/a b.jpg\t"one\n\tfilepath\ttitle\n1\tim/c.JPG\ttwo"\n',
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
        ("path\tcaption\na.jpg\tx\n", "t.tsv: the header must name filepath and title"),
        ("filepath,title\na.jpg,x\na.jpg,x, y\n", "t.tsv, line 3: 3 fields"),
        (b"filepath\ttitle\na.jpg\tcaf\xe9\n", "t.tsv, line 2: not UTF-8"),
        ("filepath\ttitle\na.jpg\t" + "x" * 100_001, "over the limit"),
        ("filepath\ttitle\n", "found no images"),
        ("filepath\ttitle\ttitle\na.jpg\tx\ty\n", "names title twice"),
        ("filepath\ttitle\nhttp://example.invalid/a.jpg\tx\n", "line 2: the filepath is 'http"),
    ],
    ids=range(9),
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
    assert list(imagenet.labels()) == reference("data/imagenet_wnids.txt").read_text().split()
    assert len(imagenet.read_mapping(reference("data/in_to_dn_mapping.json"))) == 1000 - 550
    source = reference("data/imagenet_captions_sample.json")
    assert len(base(source, tmp_path, "--images", tmp_path, "--skip-images", "--split", "none")) == 3


def test_imagenet_captions_without_their_split_are_refused(tmp_path):
    flags = ["--source", write(tmp_path / "c.json", "[]"), "--images", tmp_path, "--work", tmp_path]
    assert "imagenet_captions_train_val_split.json" in refused(1, "base", "--name", "b", *flags)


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
def test_an_image_has_one_rgb_in_its_file_the_cache_and_evaluation(data, corner, tmp_path):
    write(tmp_path / "misnamed.JPEG", data)
    base(write(tmp_path / "t.tsv", "filepath\ttitle\nmisnamed.JPEG\tx"), tmp_path)
    manifest = Manifest(tmp_path, "base-b")
    cached, scored = manifest.cache(scaled=False).pixels(0), loading.EvalImages(manifest, {"size": 32})[[0]]
    assert tuple(cached[0, 0]) == manifest.read_image(0).getpixel((0, 0)) == tuple(scored[0, 0, 0].tolist()) == corner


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


def test_the_cache_scales_the_short_side_to_256_and_keeps_smaller_images(tmp_path):
    image = Image.open(io.BytesIO(picture(0))).resize((500, 375))
    files = [write(tmp_path / "a.png", encoded(image)), write(tmp_path / "b.jpg", picture(1))]
    base(write(tmp_path / "t.tsv", "filepath\ttitle\na.png\tx\nb.jpg\tx"), tmp_path)
    stage(1, "cache", "base-b", "--work", tmp_path)
    for path in files:
        path.unlink()
    manifest = Manifest(tmp_path, "base-b")
    scaled = encoded(image.resize((341, 256), Image.Resampling.BICUBIC), "JPEG", quality=90)
    assert manifest.cache_file(scaled=True).read_bytes() == scaled + picture(1)
    for row, data in enumerate((scaled, picture(1))):
        assert np.array_equal(manifest.cache(scaled=True).pixels(row), imaging.decode_image(data))
    assert np.array_equal(manifest.image(0), image)


def test_an_image_that_changed_since_its_check_is_not_cached(tmp_path):
    write(tmp_path / "a.jpg", picture(0))
    write(tmp_path / "b.jpg", picture(1))
    base(write(tmp_path / "t.tsv", "filepath\ttitle\na.jpg\tx\nb.jpg\tx"), tmp_path)
    write(tmp_path / "b.jpg", picture(2))
    assert "b.jpg has changed" in refused(1, "cache", "base-b", "--work", tmp_path)

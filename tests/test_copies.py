"""The search for copies, and what stage 02 does with them. Every copy here is made from pixels, with Pillow."""

import io
import itertools
import random
import shutil
import tarfile

import numpy as np
import pytest
from helpers import CLASSES, MIXTURE, STAGES, domains_args, encoded, picture, read, reference, refused, stage, write
from PIL import Image, ImageOps

import common
from clipstudy import copy_search, imaging, manifests, splits


def trimmed(image, left, top, right, bottom):
    return image.crop((left, top, image.width - right, image.height - bottom))


def saved_again(image):
    return imaging.decode_image(encoded(image.resize((48, 48)), "JPEG", quality=70))


# Of an image that is 64 pixels wide, so that 3 pixels are 4.7 %.
CHANGES = {
    "saved again": saved_again,
    "mirrored": ImageOps.mirror,
    "trimmed": lambda image: trimmed(image, 2, 2, 2, 2),
    "framed in black": lambda image: ImageOps.expand(image, 2, "black"),
    "framed in white": lambda image: ImageOps.expand(image, 3, "white"),
    "trimmed unequally, mirrored, saved again": lambda image: saved_again(ImageOps.mirror(trimmed(image, 3, 0, 1, 3))),
    "framed unequally, mirrored, saved again": lambda image: saved_again(
        ImageOps.mirror(ImageOps.expand(image, (0, 3, 3, 1), "teal"))
    ),
}


def fingerprints(images):
    prints = np.zeros(len(images), manifests.FINGERPRINT)
    prints["look"] = [imaging.look(image) for image in images]
    return prints


def matches(images, originals):
    """(image, original) for each pair that the search takes as copies."""
    rows = np.array_split(np.arange(len(images)), 1 + len(images) // 512)
    found = copy_search.match_rows(fingerprints(images), rows, fingerprints(originals), np.arange(len(originals)))
    return {(row, original) for row, copied in found.items() for original in copied}


def training_paths(work, name):
    data = common.Domains(work)
    return {data[row]["path"] for row in read(work / f"splits/{name}.json")["rows"]["domains"]}


@pytest.fixture
def tree(world, tmp_path):
    return shutil.copytree(world / "tree", tmp_path / "tree")


def test_pacs_sketches_match_their_copies_and_hardly_each_other():
    with tarfile.open(reference("data/pacs64.tar.gz")) as tar:
        images = [imaging.decode_image(tar.extractfile(m).read()) for m in tar if m.isfile() and "/sketch/" in m.name]
    pairs = {(a, b) for a, b in matches(images, images) if a < b}
    print(f"{len(pairs)} matching pairs among {len(images)} sketches")
    assert len(pairs) <= 77  # one in 100,000

    sample = images[::8]
    for name, change in CHANGES.items():
        found = sum(a == b for a, b in matches([change(image) for image in sample], sample))
        print(f"{name}: {found} of {len(sample)} copies found")
        assert found > 0.99 * len(sample), name


@pytest.mark.parametrize("frame", [0, 3])
def test_different_faint_drawings_do_not_match_even_in_the_same_frame(frame):
    drawings = [Image.open(io.BytesIO(picture(0, name, "quickdraw"))).convert("L") for name in STAGES[0].PICTOGRAMS]
    images = [
        ImageOps.expand(drawing.resize((64, 64)).point(lambda x: 155 + x * 100 // 255), frame) for drawing in drawings
    ]
    assert matches(images, images) == {(i, i) for i in range(len(images))}


def test_an_image_of_plain_stripes_matches_its_copy():
    """All that it shows is in what the comparison within the margins ignores."""
    stripes = Image.fromarray(np.random.default_rng(0).integers(0, 256, (1, 8), np.uint8)).resize((64, 64))
    assert matches([saved_again(ImageOps.mirror(stripes))], [stripes]) == {(0, 0)}


def test_a_mirrored_fingerprint_is_that_of_the_mirrored_image():
    images = [Image.open(io.BytesIO(picture(0, name))) for name in CLASSES]
    expected = fingerprints([ImageOps.mirror(image) for image in images])
    assert np.array_equal(copy_search.mirrored(fingerprints(images))["look"], expected["look"])


@pytest.mark.parametrize("seed", range(3))
def test_the_search_finds_exactly_the_files_that_are_the_same(seed, tmp_path, monkeypatch):
    """A few distinct images, of which two are blank, are filed at random. The search works in small blocks."""
    monkeypatch.setattr(copy_search, "ROWS_AT_ONCE", 7)
    monkeypatch.setattr(copy_search, "ORIGINALS_AT_ONCE", 5)
    monkeypatch.setattr(copy_search, "PAIRS_AT_ONCE", 2)
    rng = random.Random(seed)
    images = [
        encoded(Image.fromarray(np.random.default_rng(i).integers(0, 256, (16, 16), np.uint8))) for i in range(20)
    ]
    images += [encoded(Image.new("RGB", (32, 32), colour)) for colour in ("white", "black")]
    content = {}
    for domain, name, i in itertools.product(("cartoon", "photo", "sketch"), CLASSES, range(4)):
        content[f"{domain}/{name}/{i}.png"] = write(tmp_path / f"tree/{domain}/{name}/{i}.png", rng.choice(images))
    stage(1, *domains_args(tmp_path / "tree", tmp_path))
    data = common.Domains(tmp_path)
    stored = [content[data[row]["path"]].read_bytes() for row in range(len(data))]

    withheld = set()
    same_cell = set()
    for a, b in itertools.product(np.flatnonzero(data.train), range(len(data))):
        if stored[a] != stored[b]:
            continue
        if (data.domain[a], data.label[a]) == (data.domain[b], data.label[b]):
            if not data.train[b]:
                same_cell.add((a, b))
        elif data.held_out[data.label[b]] and data[b]["domain"] != "photo":
            withheld.add((a, b))

    def pairs(copies):
        return {(row, original) for row, originals in copies.originals.items() for original in originals}

    assert withheld and pairs(copy_search.find_copies(data, np.flatnonzero(data.train), data)) == withheld
    assert same_cell and pairs(copy_search.find_same_cell_copies(data)) == same_cell


def test_mirrored_trimmed_and_framed_copies_are_not_trained_on(tree, tmp_path):
    originals = sorted(tree.glob("sketch/anchor/*")) + sorted(tree.glob("sketch/crown/*"))
    lines = ["filepath\ttitle\n"]
    for i, (path, change) in enumerate(zip(originals, itertools.cycle(CHANGES.values()))):
        image = Image.open(path).convert("RGB").resize((64, 64))
        write(path, encoded(image))
        write(tree / "cartoon" / path.parent.name / f"copy{i}.png", encoded(change(image)))
        lines.append(f"{write(tmp_path / f'base/{i}.png', encoded(change(image)))}\ta picture\n")
    work = tmp_path / "work"
    stage(1, *domains_args(tree, work))
    stage(1, "base", "--name", "web", "--source", write(tmp_path / "base.tsv", "".join(lines)), "--work", work)

    stage(2, "--domains", "cartoon", "--keep-copies", "--work", work)
    assert sum("copy" in path for path in training_paths(work, "cartoon+photo")) >= len(CHANGES)
    stage(2, "--domains", "cartoon", "--work", work)
    assert not any("copy" in path for path in training_paths(work, "cartoon+photo"))
    assert read(work / "splits/base-web.audit.json")["rows"] == list(range(len(originals)))


@pytest.mark.parametrize(("flags", "name"), [(MIXTURE, "all_test-sketch"), (["--domains", "all"], "all")])
def test_the_training_copies_of_a_test_image_in_its_own_cell_are_dropped(flags, name, tree, tmp_path):
    cells = ["photo/moon", "photo/star", "sketch/moon", "cartoon/star"]
    for cell, i in itertools.product(cells, range(1, 9)):  # nine of the ten files are the same, so some are tested
        shutil.copy(tree / cell / "0.jpg", tree / cell / f"{i}.jpg")
    stage(1, *domains_args(tree, tmp_path))
    stage(2, *flags, "--work", tmp_path)
    paths = training_paths(tmp_path, name)
    assert {path for path in paths if path.startswith(tuple(cells))} <= {f"{cell}/9.jpg" for cell in cells}
    assert sum(path.startswith("photo/heart") for path in paths) >= 3


def test_copies_within_cells_are_reported_once_and_alike_in_every_fold(tree, tmp_path, capsys):
    stage(1, *domains_args(tree, tmp_path))
    data = common.Domains(tmp_path)
    cell = [data[row] for row in range(len(data)) if data[row]["path"].startswith("photo/moon")]
    shutil.copy(tree / cell[-1]["path"], tree / cell[0]["path"])  # a test image, over a training image
    stage(1, *domains_args(tree, tmp_path))

    notes = []
    for folds in ([0, 1], [1]):  # Make calls the stage once for each fold, and shows equal notes only once
        capsys.readouterr()
        stage(2, *MIXTURE, "--fold", *folds, "--work", tmp_path)
        output = capsys.readouterr()
        notes += [line for line in output.out.splitlines() if "test images" in line]
        assert not output.err
    assert len(notes) == 2 and notes[0] == notes[1]
    assert "1 in photo" in notes[0]


def test_one_copy_is_not_called_copies(work, capsys):
    STAGES[2].note_copies(common.Domains(work), [0], "held-out images", work, keep=False)
    assert "leave out 1 copy of held-out images" in capsys.readouterr().out


def test_a_cell_that_loses_most_of_its_images_as_copies_is_named(tree, tmp_path, capsys):
    for i in range(1, 10):
        shutil.copy(tree / "photo/anchor/0.jpg", tree / f"photo/anchor/{i}.jpg")
    stage(1, *domains_args(tree, tmp_path))
    stage(2, *MIXTURE, "--work", tmp_path)
    assert "as copies of their test images: anchor in photo (7 of 7)" in capsys.readouterr().err


def test_a_domain_made_from_the_photos_is_refused_naming_both(tree, tmp_path):
    for path in tree.glob("photo/*/*"):
        write(tree / "grey" / path.parent.name / path.name, encoded(Image.open(path).convert("L")))
    work = tmp_path / "work"
    stage(1, *domains_args(tree, work))
    message = refused(2, *MIXTURE, "--work", work)
    assert "natural domain, photo," in message and "anchor: 7 of 7 have a copy in grey" in message
    assert "moon" not in message


def test_only_splits_and_audits_of_todays_manifest_and_code_are_current(tree, tmp_path, monkeypatch):
    stage(1, *domains_args(tree, tmp_path))
    stage(2, *MIXTURE, "--fold", 0, "--work", tmp_path)
    assert list(splits.current_splits(tmp_path)) == ["all_test-sketch"]
    assert list(splits.current_copies(tmp_path)) == ["domains"]
    with monkeypatch.context() as patch:
        patch.setattr(splits, "search_code", lambda: "other code")
        assert not splits.current_copies(tmp_path)
    shutil.rmtree(tree / "cartoon")
    stage(1, *domains_args(tree, tmp_path))
    assert not splits.current_splits(tmp_path) and not splits.current_copies(tmp_path)


def test_a_run_is_audited_again_when_the_search_changes(work, run, monkeypatch):
    config = read(run / "config.json")
    assert splits.audit_of_run(work, config) == (True, [])
    monkeypatch.setattr(splits, "search_code", lambda: "a looser search")
    monkeypatch.setattr(copy_search, "NEAR_COPY", 0.5)
    assert splits.audit_of_run(work, config) is None
    splits.audit_runs(work)
    assert splits.audit_of_run(work, config).copied

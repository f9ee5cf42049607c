"""02_make_splits.py: the rows of each mixture, the audit and the export."""

import argparse
import collections
import csv
import hashlib
import io
import itertools
import math
import random
import shutil
import tarfile

import numpy as np
import pytest
from helpers import (
    CLASSES,
    MIXTURE,
    STAGES,
    domains_args,
    encoded,
    picture,
    read,
    reference,
    refused,
    rows_of,
    stage,
    write,
)
from PIL import Image

import common
from clipstudy import (
    copy_search,
    imaging,
    manifests,
)

splits = STAGES[2]


def chosen(work, name):
    return read(work / "splits" / f"{name}.json")["rows"]


def test_all_69_mixtures_equal_the_authors(tmp_path):
    table = reference("reference/mixtures.tsv")
    with tarfile.open(reference("data/domainnet_lists.tar.xz")) as tar:
        tar.extractall(tmp_path / "lists", filter="data")
    stage(1, "domains", "--root", next(tmp_path.rglob("real_train.txt")).parent, "--skip-images", "--work", tmp_path)
    stage(2, "--table", table, "--work", tmp_path)
    rows, expected = rows_of(tmp_path, "domains"), list(csv.DictReader(table.read_text().splitlines(), delimiter="\t"))
    assert len(expected) == 69
    args = argparse.Namespace(table=table)
    for mixture, line in zip(splits.read_mixtures(args, common.Domains(tmp_path)), expected, strict=True):
        lines = [
            f"{rows[i]['path']}\t{manifests.caption(rows[i], mixture.captions)}\n"
            for i in chosen(tmp_path, mixture.name)["domains"]
        ]
        assert hashlib.sha256("".join(sorted(lines)).encode()).hexdigest()[:16] == line["rows_sha256"], mixture.name


def naive(rows, domains, test, allow, held_out, natural):
    """Section by section as docs/protocol.md words it, on lists of rows."""
    train = [row for row in rows if row["split"] == "train"]
    special = [row for row in train if row["domain"] == test and row["label"] in held_out]
    pool = [row for row in train if row["domain"] in domains and (allow or row not in special)]
    budget = sum(row["domain"] in ("real", test) for row in train) - len(special)
    if natural:
        budget = sum(row["domain"] == "real" for row in train)
    cells, sizes = collections.defaultdict(list), collections.Counter(row["domain"] for row in train)
    for row in pool:
        cells[row["domain"], row["label"]].append(row["path"])
    share, kept = budget / len(pool), []
    if 0 < allow < 1:
        for label in held_out:
            cell = cells.pop((test, label), [])
            kept += cell[: math.ceil(allow * share * len(cell))]
        share = (budget - len(kept)) / (len(pool) - len(special))
    cut = [cells[key][: math.ceil(share * len(cells[key]))] for key in sorted(cells, key=lambda k: (-sizes[k[0]], *k))]
    while len(kept) + sum(map(len, cut)) > budget:
        for cell in cut:
            if cell and len(kept) + sum(map(len, cut)) > budget:
                cell.pop()
    return sorted(kept + sum(cut, []))


@pytest.mark.parametrize("seed", range(6))
def test_random_datasets_are_cut_as_the_protocol_says(seed, tmp_path):
    rng, natural = random.Random(seed), seed % 2 == 1
    for domain in ("a", "b", "real", "t"):
        for split, fewest in (("train", 0 if domain == "t" and not natural else 8), ("test", 1)):
            lines = [f"{domain}/c{c}/{split}{i}.jpg {c}\n" for c in range(6) for i in range(rng.randint(fewest, 16))]
            write(tmp_path / f"{domain}_{split}.txt", "".join(rng.sample(lines, len(lines))))
    stage(1, "domains", "--root", tmp_path, "--held-out", "c1,c4", "--skip-images", "--work", tmp_path)
    rows = rows_of(tmp_path, "domains")
    for domains, allow in (
        ("a,b,real", 0),
        ("real,t", 0),
        ("a,b,real,t", 0),
        ("real,t", 0.3),
        ("a,real,t", 0.6),
        ("a,real,t", 1),
    ):
        flags = ["--allow", allow, "--budget", "natural" if natural else "paper"]
        stage(2, "--domains", domains, "--test-domain", "t", *flags, "--work", tmp_path)
        name = domains.replace("a,b,real,t", "all").replace(",", "+") + "_test-t" + f"_allow{allow}" * bool(allow)
        name += "_natural" * natural
        found = sorted(rows[i]["path"] for i in chosen(tmp_path, name)["domains"])
        assert found == naive(rows, domains.split(","), "t", allow, (1, 4), natural)


def test_making_a_mixture_prints_what_it_holds(work, capsys):
    stage(2, "--domains", "sketch", "--test-domain", "sketch", "--base", "web", "--work", work)
    output = capsys.readouterr().out
    assert "photo+sketch_test-sketch: 84 rows" in output and "sketch: 28 of seen classes, 0 of held-out ones" in output
    assert list(chosen(work, "photo+sketch_test-sketch")) == ["domains"]


def test_faults_stop_everything_before_any_write(work):
    message = refused(2, "--domains", "photo", "--test-domain", "sketch", "--work", work)
    assert "56 training rows" in message and "budget is 84" in message and "--budget natural" in message
    table = write(work / "t.csv", '\ufeffDomains,Test Domain\r\n"photo,cartoon",sketch\r\n\r\nall,skatch\r\n')
    assert "t.csv, line 4: unknown domain 'skatch'" in refused(2, "--table", table, "--work", work)
    assert "run 01_build_captions.py domains first" in refused(2, *MIXTURE, "--work", work / "empty")


def test_imagenet_sketch_keeps_the_size_and_the_sweep_is_nested(work):
    for i in range(20):
        write(work / "s" / "n01631663" / f"{i}.JPEG", picture(i, "gear", "sketch"))
    stage(1, "imagenet-sketch", "--source", work / "s", "--mapping", write(work / "m.json", "{}"), "--work", work)
    data, whole, classes = common.Domains(work), set(chosen(work, "all_test-sketch")["domains"]), []
    for keep in (None, 3, 1):
        stage(2, *MIXTURE, "--imagenet-sketch", *(["--keep-classes", keep] if keep else []), "--work", work)
        rows = chosen(work, "all_test-sketch_insketch" + f"_keep{keep}" * bool(keep))
        assert (len(rows["domains"]), len(rows["imagenet-sketch"])) == (64, 20) and {*rows["domains"]} < whole
        classes.append({data.label[row] for row in rows["domains"] if data.domain[row] == 2})
    assert len(classes[1]) == 3 and len(classes[2]) == 1 and classes[2] < classes[1]


def test_the_export_is_what_open_clips_trainer_reads(work, world):
    from open_clip_train.data import CsvDataset

    stage(2, *MIXTURE, "--base", "web", "--export-tsv", work / "out.tsv", "--work", work)
    dataset, rows = CsvDataset(work / "out.tsv", None, "filepath", "title"), rows_of(work, "domains")
    expected = [(str(world / "base" / row["path"]), row["caption"]) for row in rows_of(work, "base-web")]
    expected += [
        (str(world / "tree" / rows[i]["path"]), rows[i]["caption"]) for i in chosen(work, "all_test-sketch")["domains"]
    ]
    assert list(zip(dataset.images, dataset.captions, strict=True)) == expected


def test_a_cut_that_empties_a_cell_is_refused(world, tmp_path):
    tree = shutil.copytree(world / "tree", tmp_path / "tree")
    for path in tree.glob("photo/*/[1-9].jpg"):
        path.unlink()
    stage(1, *domains_args(tree, tmp_path / "work"))
    assert "leaves nothing of these cells" in refused(2, *MIXTURE, "--budget", "natural", "--work", tmp_path / "work")


def test_a_budget_too_small_for_the_held_out_cells_is_refused(world, tmp_path):
    tree = shutil.copytree(world / "tree", tmp_path / "tree", ignore=shutil.ignore_patterns("photo"))
    write(tree / "photo/moon/0.jpg", picture(0, "moon"))
    stage(1, *domains_args(tree, tmp_path / "work"))
    flags = [*MIXTURE, "--allow", 0.5, "--budget", "natural", "--work", tmp_path / "work"]
    assert "need more than the budget of 1 rows" in refused(2, *flags)


def test_flags_hold_wherever_a_table_leaves_them_open(work):
    table = write(work / "t.csv", "domains,test_domain,allow\nall,sketch,\nall,cartoon,1\n")
    stage(2, "--table", table, "--allow", 0.5, "--captions", "aligned", "--work", work)
    assert chosen(work, "all_test-sketch_allow0.5_aligned") and chosen(work, "all_test-cartoon_allow1_aligned")


@pytest.mark.parametrize("seed", range(3))
def test_the_search_for_copies_equals_comparing_every_pair(seed, tmp_path):
    """Few distinct images, of which two are blank, filed at random."""
    rng = random.Random(seed)
    images = [picture(i, rng.choice(CLASSES)) for i in range(60)]
    images += [encoded(Image.new("RGB", (32, 32), colour)) for colour in ("white", "black")] * 3
    for domain, name, i in itertools.product(("cartoon", "photo", "sketch"), CLASSES, range(3)):
        write(tmp_path / "tree" / domain / name / f"{i}.jpg", rng.choice(images))
    stage(1, *domains_args(tmp_path / "tree", tmp_path))
    data = common.Domains(tmp_path)
    looks, hashes = data.fingerprints["look"].astype(float), data.fingerprints["exact"]

    def is_copy(a, b):
        near = looks[a] @ looks[b] > copy_search.NEAR_COPY * np.linalg.norm(looks[a]) * np.linalg.norm(looks[b])
        elsewhere = (data.domain[a], data.label[a]) != (data.domain[b], data.label[b])
        return (
            elsewhere
            and data.held_out[data.label[b]]
            and data[b]["domain"] != "photo"
            and (near or hashes[a] == hashes[b])
        )

    pairs = [(a, b) for a in np.flatnonzero(data.train) for b in range(len(data)) if is_copy(a, b)]
    closest, copied = copy_search.find_copies(data, np.flatnonzero(data.train), data)
    assert pairs and set(closest.items()) <= set(pairs)
    assert (set(closest), set(copied)) == ({a for a, _ in pairs}, {b for _, b in pairs})


def unit_looks(images):
    looks = np.array([imaging.look(image) for image in images], np.float32)
    return looks / np.linalg.norm(looks, axis=1, keepdims=True)


def test_sparse_line_drawings_do_not_match_each_other():
    images = [Image.open(io.BytesIO(picture(0, name, "quickdraw"))) for name in STAGES[0].PICTOGRAMS]
    assert np.triu(unit_looks(images) @ unit_looks(images).T, 1).max() < copy_search.NEAR_COPY


def test_pacs_sketches_match_their_copies_and_hardly_each_other():
    with tarfile.open(reference("data/pacs64.tar.gz")) as tar:
        images = [imaging.decode_image(tar.extractfile(m).read()) for m in tar if m.isfile() and "/sketch/" in m.name]
    copies = [imaging.decode_image(encoded(image.resize((48, 48)), "JPEG", quality=70)) for image in images]
    looks = unit_looks(images)
    matches, found = (
        np.sum(np.triu(looks @ looks.T, 1) >= copy_search.NEAR_COPY),
        np.mean((looks * unit_looks(copies)).sum(1) >= copy_search.NEAR_COPY),
    )
    print(f"{matches} matching pairs among {len(images)} sketches; {found:.2%} of copies found")
    assert matches <= 10 and found > 0.99


def test_each_half_keeps_the_size_and_only_its_own_classes_in_the_test_domain(work):
    data = common.Domains(work)
    for half, labels in data.seen_halves().items():
        stage(2, *MIXTURE, "--half", half, "--work", work)
        (path,) = work.glob(f"splits/all_test-sketch_half*{half}.json")
        rows = np.array(read(path)["rows"]["domains"])
        assert len(rows) == len(chosen(work, "all_test-sketch")["domains"])
        assert set(data.label[rows[data.domain[rows] == 2]]) == set(labels)
        assert len(set(data.label[rows[data.domain[rows] == 0]])) == 8

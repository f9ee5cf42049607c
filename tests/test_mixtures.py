"""02_make_splits.py: the rows of each mixture, and the export. test_copies.py has the search for copies."""

import argparse
import collections
import csv
import hashlib
import math
import random
import shutil
import tarfile

import numpy as np
import pytest
from helpers import (
    MIXTURE,
    STAGES,
    domains_args,
    picture,
    read,
    reference,
    refused,
    rows_of,
    stage,
    write,
)

import common
from clipstudy import (
    manifests,
)
from clipstudy.splits import current_splits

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


def listed_dataset(work, sizes, held_out="c0"):
    """A dataset without images. `sizes` maps each domain to the number of training images of each class."""
    for domain, counts in sizes.items():
        for split in ("train", "test"):
            lines = [
                f"{domain}/c{label}/{split}{i}.jpg {label}\n"
                for label, count in enumerate(counts)
                for i in range(count if split == "train" else 1)
            ]
            write(work / f"{domain}_{split}.txt", "".join(lines))
    stage(1, "domains", "--root", work, "--held-out", held_out, "--skip-images", "--work", work)
    return common.Domains(work)


def cell_counts(data, name):
    counts = np.zeros((len(data.domains), len(data.classes)), int)
    rows = chosen(data.work, name)["domains"]
    np.add.at(counts, (data.domain[rows], data.label[rows]), 1)
    return dict(zip(data.domains, counts.tolist(), strict=True))


def test_a_rare_class_keeps_a_row_that_the_largest_cell_gives_up(tmp_path):
    data = listed_dataset(tmp_path, {"a": [2, 90, 200], "real": [20, 20, 20], "t": [9, 29, 29]})
    stage(2, "--domains", "all", "--test-domain", "t", "--budget", "natural", "--work", tmp_path)
    # The share is 60/410. Rounded up, a keeps 1, 14 and 30, t 5 each, and real 3 each: 64. The first four lose one.
    assert cell_counts(data, "all_test-t_natural") == {"a": [1, 13, 28], "real": [3, 3, 3], "t": [0, 4, 5]}


def test_a_budget_with_fewer_rows_than_cells_is_refused(tmp_path):
    listed_dataset(tmp_path, {"a": [5, 5, 5], "real": [1, 1, 1], "t": [5, 5, 5]})
    message = refused(2, "--domains", "all", "--test-domain", "t", "--budget", "natural", "--work", tmp_path)
    assert "8 cells" in message and "only 3 rows" in message


def test_a_natural_domain_without_training_images_is_named_as_the_cause(work):
    index = np.load(work / "manifests/domains/index.npy")
    index["train"][index["domain"] == 1] = False
    np.save(work / "manifests/domains/index.npy", index)
    message = refused(2, *MIXTURE, "--budget", "natural", "--work", work)
    assert "photo, has no training images" in message and "test split" in message and "--budget" not in message


def test_an_unknown_budget_is_refused(work):
    assert "no budget 'fit'. Choose paper or natural" in refused(2, *MIXTURE, "--budget", "fit", "--work", work)


def weigh_with(monkeypatch, weights):
    """Makes --half give these weights, [domains, classes]."""
    (option,) = [option for option in common.MIXTURE_OPTIONS if option.name == "half"]
    monkeypatch.setattr(option, "metadata", {**option.metadata, "weigh": lambda *_: weights})
    return ["--domains", "all", "--test-domain", "t", "--half", "A", "--budget", "natural"]


@pytest.mark.parametrize(
    ("weights", "expected"),
    [
        ([[2, 2], [1, 1], [1, 3.5]], {"a": [40, 40], "real": [25, 25], "t": [0, 70]}),  # the share is weight / 4
        ([[99, 0], [1, 1], [1, 0.5]], {"a": [80, 0], "real": [50, 50], "t": [0, 20]}),  # a has only 80 to give
    ],
)
def test_weights_change_each_cells_share_and_not_the_size(weights, expected, tmp_path, monkeypatch):
    data = listed_dataset(tmp_path, {"a": [80, 80], "real": [100, 100], "t": [80, 80]})
    flags = weigh_with(monkeypatch, weights)
    stage(2, *flags, "--work", tmp_path)
    assert cell_counts(data, "all_test-t_natural_halfA") == expected


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1, 1], "shape (3, 2)"),
        ([[1, -1]] * 3, "negative or not finite"),
        ([[1, math.nan]] * 3, "negative or not finite"),
        ([[0, 0], [1, 0], [0, 0]], "weight of 0"),
    ],
)
def test_bad_weights_are_refused(weights, message, tmp_path, monkeypatch):
    listed_dataset(tmp_path, {"a": [8, 8], "real": [9, 9], "t": [8, 8]})
    assert message in refused(2, *weigh_with(monkeypatch, weights), "--work", tmp_path)


def test_weights_that_would_change_nothing_are_refused(tmp_path, monkeypatch):
    listed_dataset(tmp_path, {"a": [8, 8], "real": [9, 9], "t": [8, 8]})
    weigh_with(monkeypatch, [[1, 1], [0.25, 0.25], [1, 1]])
    cg_low = ["--domains", "real,t", "--test-domain", "t", "--half", "A", "--budget", "paper"]
    assert "would change nothing" in refused(2, *cg_low, "--work", tmp_path)


def test_domains_named_by_negative_numbers_work(tmp_path):
    listed_dataset(tmp_path, {"-15": [4, 4], "-90%": [4, 4], "real": [4, 4]})
    stage(2, "--domains", "-90%,-15", "--test-domain", "-90%", "--work", tmp_path)
    stage(2, "--table", write(tmp_path / "t.tsv", "domains\ttest_domain\n-90%\t-15\n"), "--work", tmp_path)
    found = {
        split["mixture"]["test_domain"]: split["mixture"]["domains"] for split in current_splits(tmp_path).values()
    }
    assert found == {"-90%": ["-15", "-90%", "real"], "-15": ["-90%", "real"]}


def test_twenty_domains_with_long_names_work(tmp_path):
    names = [f"a_long_name_for_the_style_number_{i}" for i in range(20)]
    listed_dataset(tmp_path, dict.fromkeys(names, [2, 2]) | {"real": [40, 40]})
    for left_out in names[-2:]:
        domains = ",".join(name for name in names if name != left_out)
        stage(2, "--domains", domains, "--test-domain", left_out, "--work", tmp_path)
    assert {split["mixture"]["test_domain"] for split in current_splits(tmp_path).values()} == set(names[-2:])


def test_only_a_run_with_weights_fixes_a_mixtures_rows(work, run, monkeypatch):
    before = chosen(work, "all_test-sketch")
    usual = splits.cut
    monkeypatch.setattr(splits, "cut", lambda sizes, weights, total: usual(sizes, weights, total - 1))
    assert "has runs that were trained on other rows" in refused(2, *MIXTURE, "--work", work)
    for path in run.glob("*.pt"):  # as if it had crashed before its first step
        path.unlink()
    stage(2, *MIXTURE, "--work", work)
    assert len(chosen(work, "all_test-sketch")["domains"]) == len(before["domains"]) - 1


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


def test_each_half_keeps_the_size_and_only_its_own_classes_in_the_test_domain(work):
    data = common.Domains(work)
    for half, labels in data.seen_halves().items():
        stage(2, *MIXTURE, "--half", half, "--work", work)
        (path,) = work.glob(f"splits/all_test-sketch_half*{half}.json")
        rows = np.array(read(path)["rows"]["domains"])
        assert len(rows) == len(chosen(work, "all_test-sketch")["domains"])
        assert set(data.label[rows[data.domain[rows] == 2]]) == set(labels)
        assert len(set(data.label[rows[data.domain[rows] == 0]])) == 8

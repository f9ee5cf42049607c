"""What a hurried researcher gets with default settings: no leak, and no verdict that the data do not carry."""

import shutil
import subprocess
import sys

import numpy as np
import open_clip
import pytest
import torch
from helpers import (
    HELD_OUT,
    MIXTURE,
    ROOT,
    RUN,
    STAGES,
    TINY,
    TRAIN,
    assert_identical,
    domains_args,
    encoded,
    read,
    refused,
    stage,
    weights,
    write,
)  # fmt: skip
from PIL import Image
from planted import SETUPS, edit, hold_out, name_recipes, plant, replicate, reported

import common
from clipstudy import (
    files,
    starting_weights,
)

train = STAGES[3]

# ---- Copies


@pytest.fixture
def trained_on(monkeypatch):
    """The path of every image that training loads."""
    paths, locate = set(), train.Samples.locate

    def spy(self, number):
        manifest, row = locate(self, number)
        paths.add(manifest[row]["path"])
        return manifest, row

    monkeypatch.setattr(train.Samples, "locate", spy)
    return paths


def with_copies(world, prepared, folder, split):
    """Images of withheld sketches take the place of training images elsewhere. Returns where they now lie."""
    data = common.Domains(prepared)
    shutil.copytree(world, folder / "data")
    rows = data.rows("sketch", train=split == "train")
    originals = [Image.open(data.root / data[row]["path"]) for row in rows[data.held_out[data.label[rows]]][:3]]
    first = {
        (data[row]["domain"], data.classes[data.label[row]]): data[row]["path"]
        for row in np.flatnonzero(data.train)[::-1]
    }
    places = [first["cartoon", "anchor"], first["sketch", "moon"], "3.jpg"]
    write(folder / "data/tree" / places[0], encoded(originals[0]))
    write(folder / "data/tree" / places[1], encoded(originals[1].resize((90, 90), Image.LANCZOS), "JPEG", quality=60))
    write(folder / "data/base" / places[2], encoded(originals[2]))
    stage(1, *domains_args(folder / "data/tree", folder))
    stage(1, "base", "--name", "web", "--source", folder / "data/base/train.tsv", "--work", folder)
    return set(places)


@pytest.mark.parametrize("split", ["test", "train"])
def test_copies_of_a_withheld_cell_are_never_trained_on(split, world, prepared, tmp_path, trained_on, capsys):
    copies = with_copies(world, prepared, tmp_path, split)
    stage(2, *MIXTURE, "--base", "web", "--work", tmp_path)
    stage(3, *TRAIN, "--work", tmp_path)
    assert len(trained_on) > 90 and not trained_on & copies
    output = capsys.readouterr().out
    assert "1 in cartoon" in output and "1 in base-web" in output


def test_keep_copies_gives_the_authors_rows_and_a_run_keeps_them(world, prepared, tmp_path, trained_on):
    copies, split = with_copies(world, prepared, tmp_path, "test"), "splits/all_test-sketch.json"
    stage(2, *MIXTURE, "--keep-copies", "--work", tmp_path)
    stage(3, *TRAIN, "--work", tmp_path)
    assert copies <= trained_on
    rows = read(tmp_path / split)["rows"]
    stage(2, *MIXTURE, "--work", tmp_path)
    assert read(tmp_path / split)["rows"] == rows
    stage(3, *TRAIN, "--work", tmp_path)
    assert "holds copies of withheld images" in refused(3, *TRAIN, "--seed", 1, "--work", tmp_path)


def test_training_needs_the_search_for_copies(world, prepared, tmp_path):
    with_copies(world, prepared, tmp_path, "train")
    stage(2, *MIXTURE, "--work", tmp_path)
    (tmp_path / "splits/base-web.audit.json").unlink()
    assert "has not been searched for copies" in refused(3, *TRAIN, "--work", tmp_path)

    stage(2, *MIXTURE, "--keep-copies", "--work", tmp_path)
    stored = read(tmp_path / "splits/all_test-sketch.json")
    del stored["copies"]  # as a split was before
    files.write_json(tmp_path / "splits/all_test-sketch.json", stored)
    assert "holds copies of withheld images" in refused(3, *TRAIN, "--work", tmp_path)


# ---- Verdicts


def second_claim(work):
    row = reported(work)[2]
    return row["verdict"], row.get("why undecided")


def always(label):
    """But for one image in ten."""
    return lambda labels: np.where(np.arange(len(labels)) % 10, label, (labels + 1) % 8)


def test_a_claim_does_not_rest_on_a_collapse(bed):
    replicate(bed, SETUPS["leave-out"], always(0))
    replicate(bed, SETUPS["CG low"], 0)
    assert second_claim(bed)[0] == "undecided" and "collapsed onto one class (c0 in sketch)" in second_claim(bed)[1]


def test_a_verdict_that_holds_without_the_collapsed_class_stands(bed):
    replicate(bed, SETUPS["leave-out"], 40)
    replicate(bed, SETUPS["CG low"], always(0))
    assert second_claim(bed)[0] == "supported"


def test_a_collapse_on_the_held_out_images_alone_counts(bed):
    replicate(bed, SETUPS["leave-out"], lambda labels: np.where(labels < 4, 0, labels))  # half of the domain
    replicate(bed, SETUPS["CG low"], 0)
    assert second_claim(bed)[0] == "undecided"


def test_a_collapse_onto_one_of_two_classes_leaves_no_verdict(bed):
    hold_out(bed, "c0,c1")
    replicate(bed, SETUPS["leave-out"], 45)
    replicate(bed, SETUPS["CG low"], always(0))
    assert second_claim(bed)[0] == "undecided"


def test_a_recipes_verdict_does_not_rest_on_a_collapse(bed):
    name_recipes(bed, {"a": replicate(bed, "all sketch", 0, lr=1), "b": replicate(bed, "all sketch", always(0), lr=2)})
    row = reported(bed, "recipes")[0]
    assert (row["measure"], row["difference"], row["verdict"]) == ("held-out", "22.5", "undecided")


def test_sides_of_unequal_size_get_no_verdict_without_a_base_set(bed):
    for mixture, right in zip(SETUPS.values(), (5, 40, 5, 40), strict=True):
        replicate(bed, mixture, right, rows=32 if mixture == "real" else 64)
    rows = reported(bed)
    assert [row["verdict"] for row in rows[:3]] == ["undecided", "undecided", "supported"]
    assert "32 rows against 64" in rows[0]["why undecided"]


def test_without_a_base_set_every_setup_has_as_many_rows(world, tmp_path):
    variables = f"STUDY=custom DOMAINS_ROOT={world}/tree NATURAL=photo WORK={tmp_path} EXPERIMENTS=main".split()
    command = ["make", "splits", *variables, f"HELD_OUT={HELD_OUT}", f"PYTHON={sys.executable}"]
    subprocess.run(command, cwd=ROOT, check=True, timeout=600)
    splits = [read(path) for path in tmp_path.glob("splits/*.json") if "audit" not in path.name and path.stem != "all"]
    assert [len(split["rows"]["domains"]) for split in splits] == [56] * 7


def test_leaked_copies_and_unchecked_images_get_no_verdict(bed):
    replicate(bed, SETUPS["leave-out"], 40)
    replicate(bed, SETUPS["CG low"], 5)
    audit, held_out = bed / "splits/other+real_test-sketch.audit.json", common.Domains(bed).held_out_rows("sketch")
    edit(audit, copied=held_out[-2:].tolist())  # 1 % of the 200
    assert second_claim(bed)[0] == "supported"
    edit(audit, copied=held_out[-3:].tolist())
    assert second_claim(bed)[0] == "undecided" and "copies of 3 of the 200" in second_claim(bed)[1]
    edit(audit, copied=[], checked=False)
    assert "never checked" in second_claim(bed)[1]
    files.write_json(audit, {"checked": True, "matches": []})  # as an audit of the test images alone was
    assert "have not been audited" in second_claim(bed)[1]


# ---- Models and objectives


def test_a_whole_clip_that_timm_also_knows_gives_both_towers(work, finished, monkeypatch):
    """With a tiny model's files in place of the hub's."""
    config = {"model_cfg": common.MODEL_CONFIGS["RN-tiny"], "preprocess_cfg": {}}
    monkeypatch.setattr(open_clip.factory, "_get_hf_config", lambda *_, **__: config)
    monkeypatch.setattr(open_clip.factory, "download_pretrained_from_hf", lambda *_, **__: str(finished / "model.pt"))
    name = "timm/resnet50_clip.openai"
    assert starting_weights.full_name(name) == starting_weights.full_name(f"hf-hub:{name}") == f"hf-hub:{name}"
    stage(3, *TRAIN, "--init", f"hf-hub:{name}", "--epochs", 0, "--work", work, "--out", work / "r")
    assert_identical(weights(work / "r"), weights(finished))


def test_asking_for_domains_changes_no_negatives(work, finished, monkeypatch):
    seen = []

    class Curious(common.Clip):
        targets = ("tokens", "domains")

        def loss(self, model, batch):
            seen.append(getattr(batch, "domains", None))
            return super().loss(model, batch)

    monkeypatch.setitem(common.OBJECTIVES, "curious", Curious())
    stage(3, *TRAIN, "--objective", "curious", "--work", work, "--out", work / "r")
    assert_identical(weights(work / "r"), weights(finished))
    assert set(torch.cat(seen).tolist()) == {0, 1, 2}


def test_a_run_of_an_unknown_objective_is_refused_and_an_outside_model_is_scored(work, run):
    edit(run / "config.json", args=read(run / "config.json")["args"] | {"objective": "mine"})
    assert "no objective 'mine'" in refused(4, RUN, "--work", work)
    assert "no objective 'mine'" in refused(5, "cka", RUN, "--work", work)
    stage(4, "--model", "RN-tiny", "--pretrained", run / "model.pt", "--out", work / "o", "--work", work)
    assert read(work / "o/eval.json")["domains"]


# ---- Files


def test_domains_with_names_in_another_script_keep_their_own_circuits(world, tmp_path):
    tree = shutil.copytree(world / "tree", tmp_path / "tree")
    (tree / "sketch").rename(tree / "素描")
    (tree / "cartoon").rename(tree / "漫画")
    stage(1, *domains_args(tree, tmp_path))
    stage(2, "--domains", "all", "--work", tmp_path)
    stage(3, "--base", "none", "--domains", "all", *TINY, "--epochs", 1, "--work", tmp_path, "--out", tmp_path / "r")
    stage(5, "circuits", tmp_path / "r", "--classes", "star", "--steps", 2, "--work", tmp_path)
    pairs = read(tmp_path / "r/analysis/circuits.json")["pairs"]
    assert [pair["score"]["edges"] < 1 for pair in pairs if pair["group"] == "all"] == [True] * 3


def test_the_report_leaves_a_users_files_alone_and_removes_its_own_outdated_ones(bed):
    folder = plant(bed, SETUPS["CG high"], 20)
    stage(6, "--work", bed)
    mine = [write(bed / "report" / name, "mine") for name in ("figures/mine.pdf", "figures/a.png", "tables/b.csv")]
    assert (bed / "report/figures/main.pdf").exists()
    shutil.rmtree(folder)
    stage(6, "--work", bed)
    assert all(path.exists() for path in mine) and not (bed / "report/figures/main.pdf").exists()

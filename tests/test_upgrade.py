"""clipstudy/upgrade.py, on files that are rewritten by hand as earlier versions wrote them."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from helpers import (
    MIXTURE,
    ROOT,
    RUN,
    TRAIN,
    domains_args,
    encoded,
    forked,
    read,
    refused,
    snapshot,
    stage,
    write,
)
from PIL import Image, ImageOps

import common
from clipstudy import copy_search, files, splits, upgrade, weight_files
from clipstudy.cli import UserError

SPLIT = "splits/all_test-sketch.json"


def remove_keys(path, *keys):
    """`a.b` is the key b in the value of a."""
    content = read(path)
    for key in keys:
        parent, _, name = key.rpartition(".")
        (content[parent] if parent else content).pop(name, None)
    write(path, json.dumps(content))


def edit(path, **changes):
    write(path, json.dumps(read(path) | changes))


def as_last_release(work, run):
    remove_keys(work / SPLIT, "fold", "frozen", "mixture.half")
    remove_keys(run / "config.json", "left_out", "sample_behaviour", "mixture.half")
    remove_keys(work / "splits/all_test-sketch.audit.json", "made_from")
    domains = read(work / "manifests/domains/manifest.json")
    for name in ("domains", "base-web"):
        made_from = {"domains": domains["content"], name: read(work / f"manifests/{name}/manifest.json")["content"]}
        path = work / f"splits/{name}.audit.json"
        remove_keys(path, "originals", "same_cell")
        edit(path, made_from=made_from | {"held_out": domains["held_out"], "near": 0.97})


def as_first_release(work, run):
    as_last_release(work, run)
    for path in work.glob("manifests/*/manifest.json"):
        remove_keys(path, "content", "pixels", "made_from")
        path.with_name("files.npy").unlink()
    for path in work.glob("splits/*.audit.json"):
        files.write_json(path, {"checked": True, "matches": []})
    remove_keys(work / SPLIT, "copies", "mixture.budget")
    settings = [f"args.{name}" for name in ("init", "lock", "optimizer", "augment", "negatives", "align")]
    remove_keys(
        run / "config.json", "fold", "drops_copies", "code", "behaviour", "implied", "mixture.budget", *settings
    )


@pytest.fixture(scope="module")
def stored_with_copies(world, tmp_path_factory):
    """A run of the last release. Its search found base row 3, but not the mirrored copies in row 5 and in cartoon."""
    folder = tmp_path_factory.mktemp("stored")
    data = shutil.copytree(world, folder / "data")
    original = Image.open(data / "tree/sketch/anchor/0.jpg")
    write(data / "base/3.jpg", encoded(original))
    write(data / "base/5.jpg", encoded(ImageOps.mirror(Image.open(data / "tree/sketch/crown/0.jpg"))))
    for path in data.glob("tree/cartoon/moon/*"):
        write(path, encoded(ImageOps.mirror(Image.open(data / "tree/sketch/star" / path.name))))
    work = folder / "work"
    stage(1, *domains_args(data / "tree", work))
    stage(1, "base", "--name", "web", "--source", data / "base/train.tsv", "--work", work)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(copy_search, "mirrored", lambda prints: prints)
        patch.setattr(copy_search, "matches_within_margins", lambda wide, tight: [])
        patch.setattr(copy_search, "find_same_cell_copies", lambda data: copy_search.Copies({}))
        stage(2, *MIXTURE, "--work", work)
        stage(3, *TRAIN, "--snapshot-every", 0, "--work", work)
    assert read(work / "splits/base-web.audit.json")["rows"] == [3]
    as_last_release(work, work / "runs" / RUN)
    yield work
    shutil.rmtree(work)


@pytest.fixture
def stored(stored_with_copies, tmp_path):
    return shutil.copytree(stored_with_copies, tmp_path / "stored")


def test_a_folder_of_the_first_release_gets_todays_keys_once(work, run):
    today = read(run / "config.json")
    as_first_release(work, run)
    weights = snapshot(run)["model.pt"]
    upgrade.upgrade(work)
    config = read(run / "config.json")
    assert (config["args"], config["mixture"], config["fold"]) == (today["args"], today["mixture"], 0)
    assert config["left_out"] == {"base-web": []} and not config["drops_copies"]
    assert read(work / SPLIT)["frozen"] and snapshot(run)["model.pt"] == weights
    assert splits.audit_of_run(work, config) == (True, [])
    common.Domains(work).require_unchanged()

    upgraded = snapshot(work)
    upgrade.upgrade(work)
    assert snapshot(work) == upgraded


def test_a_stored_run_keeps_its_rows_although_more_copies_are_found_now(stored, capsys):
    rows = read(stored / SPLIT)["rows"]
    stage(2, *MIXTURE, "--work", stored)
    assert read(stored / SPLIT)["rows"] == rows and read(stored / "splits/base-web.audit.json")["rows"] == [3, 5]
    stage(3, *TRAIN, "--work", stored)
    assert "is already trained" in capsys.readouterr().out

    data = common.Domains(stored)
    audit = splits.audit_of_run(stored, read(stored / "runs" / RUN / "config.json"))
    copied = {data[row]["path"] for row in audit.copied}
    assert "sketch/crown/0.jpg" in copied and "sketch/anchor/0.jpg" not in copied
    assert any(path.startswith("sketch/star") for path in copied)


def test_a_new_run_on_a_frozen_split_with_copies_needs_keep_copies(stored):
    rows = read(stored / SPLIT)["rows"]
    stage(2, *MIXTURE, "--work", stored)
    assert "holds copies of withheld images" in refused(3, *TRAIN, "--seed", 1, "--work", stored)
    stage(2, *MIXTURE, "--keep-copies", "--work", stored)
    stage(3, *TRAIN, "--seed", 1, "--epochs", 1, "--work", stored)
    assert read(stored / SPLIT)["rows"] == rows


def test_an_old_run_that_is_copied_in_later_is_upgraded_too(stored, tmp_path):
    """By then today's search has replaced the list of the base rows that it left out."""
    shutil.copytree(stored / "runs" / RUN, tmp_path / "kept")
    upgrade.upgrade(stored)
    shutil.copytree(tmp_path / "kept", stored / "runs/later")
    upgrade.upgrade(stored)
    assert read(stored / "runs/later/config.json") == read(stored / "runs" / RUN / "config.json")
    assert read(stored / "runs/later/config.json")["left_out"] == {"base-web": [3]}


def test_a_run_outside_the_work_folder_is_upgraded_when_it_is_named(stored, tmp_path):
    elsewhere = (stored / "runs" / RUN).rename(tmp_path / "elsewhere")
    upgrade.upgrade(stored)
    assert "frozen" not in read(stored / SPLIT)
    upgrade.upgrade(stored, [elsewhere])
    assert read(stored / SPLIT)["frozen"] and read(elsewhere / "config.json")["left_out"] == {"base-web": [3]}


def test_a_run_outside_the_work_folder_keeps_its_rows_when_stage_02_comes_first(stored, tmp_path, capsys):
    elsewhere = (stored / "runs" / RUN).rename(tmp_path / "elsewhere")
    rows = read(stored / SPLIT)["rows"]
    stage(2, *MIXTURE, "--work", stored)
    stage(3, *TRAIN, "--out", elsewhere, "--work", stored)
    assert "is already trained" in capsys.readouterr().out
    assert read(stored / SPLIT)["rows"] != rows  # new runs do not get the copies


@pytest.mark.parametrize("has_the_dataset", [False, True])
def test_a_run_that_is_named_with_the_wrong_work_folder_is_not_harmed(has_the_dataset, stored, work, tmp_path):
    run = stored / "runs" / RUN
    if has_the_dataset:
        other = shutil.copytree(stored, tmp_path / "other", ignore=shutil.ignore_patterns("runs"))
        upgrade.upgrade(other, [run])
    else:
        assert "pass the --work folder that it was trained in" in refused(4, run, "--work", work)
    upgrade.upgrade(stored)
    assert read(run / "config.json")["left_out"] == {"base-web": [3]}
    assert read(stored / SPLIT)["frozen"]


def test_a_run_without_weights_freezes_nothing(stored):
    rows = read(stored / SPLIT)["rows"]
    for path in stored.glob("runs/*/*.pt"):
        path.unlink()
    stage(2, *MIXTURE, "--work", stored)
    assert read(stored / SPLIT)["rows"] != rows


def test_an_upgrade_that_is_stopped_at_any_write_ends_the_same(stored, tmp_path, monkeypatch):
    remove_keys(stored / "manifests/domains/manifest.json", "content")
    ignore = shutil.ignore_patterns("last.pt", "cache")
    whole = shutil.copytree(stored, tmp_path / "whole", ignore=ignore)
    replace = os.replace
    writes = []
    monkeypatch.setattr(os, "replace", lambda *paths: writes.append(replace(*paths)))
    upgrade.upgrade(whole)
    assert len(writes) >= 6

    for count in range(len(writes)):
        work = shutil.copytree(stored, tmp_path / str(count), ignore=ignore)
        allowed = [replace] * count
        monkeypatch.setattr(os, "replace", lambda *paths, allowed=allowed: allowed.pop()(*paths))
        with pytest.raises(IndexError):
            upgrade.upgrade(work)
        monkeypatch.setattr(os, "replace", replace)
        upgrade.upgrade(work)
        assert snapshot(work) == snapshot(whole)


def test_several_processes_may_upgrade_at_once(stored, tmp_path):
    alone = shutil.copytree(stored, tmp_path / "alone")
    upgrade.upgrade(alone)
    with forked(upgrade.upgrade, stored) as first, forked(upgrade.upgrade, stored) as second:
        upgrade.upgrade(stored)
        first.join(60)
        second.join(60)
        assert (first.exitcode, second.exitcode) == (0, 0)
    assert snapshot(stored) == snapshot(alone)


def test_the_upgrade_needs_no_torch(stored):
    code = "import sys, pathlib; from clipstudy import upgrade; upgrade.upgrade(pathlib.Path(sys.argv[1])); "
    subprocess.run([sys.executable, "-c", code + "assert 'torch' not in sys.modules", stored], cwd=ROOT, check=True)
    assert read(stored / SPLIT)["frozen"]


def test_a_read_only_folder_is_refused_only_if_it_is_old(stored, work, run, monkeypatch):
    monkeypatch.setattr(os, "access", lambda *_: False)  # file modes do not stop root
    before = sorted(work.rglob("*"))
    upgrade.upgrade(work)
    assert sorted(work.rglob("*")) == before
    with pytest.raises(UserError, match="earlier version.*read-only.*writable copy"):
        upgrade.upgrade(stored)


def test_the_budget_fit_continues_only_on_its_stored_splits(stored):
    mixture = read(stored / SPLIT)["mixture"] | {"name": "all_test-sketch_fit", "budget": "fit"}
    edit(stored / SPLIT, mixture=mixture)
    edit(stored / "runs" / RUN / "config.json", mixture=mixture)
    path = (stored / SPLIT).rename(stored / "splits/all_test-sketch_fit.json")
    rows = read(path)["rows"]
    stage(2, *MIXTURE, "--budget", "fit", "--work", stored)
    assert read(path)["rows"] == rows
    stage(3, *TRAIN, "--budget", "fit", "--out", stored / "runs" / RUN, "--work", stored)
    flags = ["--domains", "all", "--test-domain", "cartoon", "--budget", "fit", "--work", stored]
    assert "there is no budget 'fit'" in refused(2, *flags)


def test_a_new_mixture_is_as_large_as_the_frozen_ones_under_the_natural_budget(world, tmp_path):
    tree = shutil.copytree(world / "tree", tmp_path / "tree")
    for i in range(1, 10):  # today's search takes these seven training images out of the natural domain
        shutil.copy(tree / "photo/moon/0.jpg", tree / f"photo/moon/{i}.jpg")
    stage(1, *domains_args(tree, tmp_path))
    stage(2, *MIXTURE, "--budget", "natural", "--work", tmp_path)
    assert len(read(tmp_path / "splits/all_test-sketch_natural.json")["rows"]["domains"]) == 49

    stage(2, "--domains", "photo", "--keep-copies", "--work", tmp_path)
    edit(tmp_path / "splits/photo.json", frozen=True)
    stage(2, *MIXTURE, "--budget", "natural", "--work", tmp_path)
    assert len(read(tmp_path / "splits/all_test-sketch_natural.json")["rows"]["domains"]) == 56


def test_natural_only_stays_as_large_as_the_stored_runs_although_it_has_no_run(world, tmp_path):
    tree = shutil.copytree(world / "tree", tmp_path / "tree")
    for i in range(1, 10):
        shutil.copy(tree / "photo/moon/0.jpg", tree / f"photo/moon/{i}.jpg")
    stage(1, *domains_args(tree, tmp_path))
    for flags in (["--domains", "photo"], [*MIXTURE, "--budget", "natural"]):
        stage(2, *flags, "--keep-copies", "--work", tmp_path)  # the last release did not find these copies
    names = ["photo", "all_test-sketch_natural"]
    for name in names:
        remove_keys(tmp_path / f"splits/{name}.json", "fold", "frozen")
    split = read(tmp_path / f"splits/{names[1]}.json")
    data = split["manifests"] | {"mixture": splits.rows_digest(split), "held_out": ["anchor"]}
    files.write_json(tmp_path / "runs/old/config.json", {"args": {}, "mixture": split["mixture"], "data": data})
    write(tmp_path / "runs/old/model.pt", "weights")

    stage(2, "--domains", "photo", "--work", tmp_path)
    assert [len(read(tmp_path / f"splits/{name}.json")["rows"]["domains"]) for name in names] == [56, 56]


@pytest.mark.parametrize(("crop", "width", "is_marked"), [(0, 64, False), (0.9, 96, False), (0, 96, True)])
def test_a_run_that_squashed_its_images_is_marked(crop, width, is_marked, stored):
    manifest = common.Domains(stored)
    row = read(stored / SPLIT)["rows"]["domains"][0]
    root = shutil.copytree(manifest.root, stored / "moved")
    write(root / manifest[row]["path"], encoded(Image.new("RGB", (width, 64))))
    edit(stored / "manifests/domains/manifest.json", root="moved", first_file_bytes=None)
    shutil.rmtree(stored / "cache", ignore_errors=True)
    path = stored / "runs" / RUN / "config.json"
    edit(path, args=read(path)["args"] | {"crop": crop})
    upgrade.upgrade(stored)
    assert read(path).get("sample_behaviour") == ([] if is_marked else None)


def test_an_outside_model_gets_the_fingerprint_of_its_weights(work):
    write(work / "model/weights.bin", "weights")
    config = {"args": {"model": f"local-dir:{work}/model"}, "pretrained": "", "mixture": None, "data": {"weights": ""}}
    files.write_json(work / "runs/outside/config.json", config)
    upgrade.upgrade(work)
    recorded = read(work / "runs/outside/config.json")["data"]["weights"]
    assert recorded == weight_files.fingerprint_weights(config["args"]["model"]) != ""


def test_files_that_are_not_ours_or_are_damaged_are_left_alone(work):
    write(work / "model/config.json", '{"architectures": []}')
    write(work / "runs/broken/config.json", "{")
    before = snapshot(work)
    upgrade.upgrade(work)
    assert snapshot(work) == before

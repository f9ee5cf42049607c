"""clipstudy/upgrade.py, on files that are written by hand as earlier versions wrote them."""

import json

from helpers import read, snapshot, write

from clipstudy import upgrade

SPLIT = "splits/all_test-sketch.json"


def remove_keys(path, *keys):
    content = read(path)
    for key in keys:
        *parents, last = key.split(".")
        part = content
        for parent in parents:
            part = part[parent]
        part.pop(last, None)
    write(path, json.dumps(content))


def as_first_version(work, run):
    for path in work.glob("manifests/*/manifest.json"):
        remove_keys(path, "content", "pixels", "made_from")
    remove_keys(work / SPLIT, "copies", "made_from", "frozen", "mixture.budget", "mixture.half")
    settings = [f"args.{name}" for name in ("init", "lock", "optimizer", "augment", "negatives", "align")]
    keys = ["fold", "drops_copies", "left_out", "code", "behaviour", "implied", "mixture.budget", "mixture.half"]
    remove_keys(run / "config.json", *keys, *settings)


def test_an_old_folder_gets_todays_keys_once(work, run):
    today = read(run / "config.json")
    as_first_version(work, run)
    weights = snapshot(run)["model.pt"]
    upgrade.upgrade(work)
    config = read(run / "config.json")
    assert (config["args"], config["mixture"], config["fold"]) == (today["args"], today["mixture"], 0)
    assert config["left_out"] == {"base-web": []} and not config["drops_copies"]
    assert read(work / SPLIT)["frozen"] and snapshot(run)["model.pt"] == weights

    upgraded = snapshot(work)
    upgrade.upgrade(work)
    assert snapshot(work) == upgraded

"""study.py and results.py import nothing of the stages. Each rule that they repeat is held equal here."""

import itertools
import json
import shlex
import subprocess
import sys

import open_clip
import pytest
from helpers import ROOT, STAGES, read

import common
import results
import steps
import study


def test_constants():
    assert study.FORMAT == results.FORMAT == common.FORMAT and study.REPLICATES == results.REPLICATES
    options = [(field.name, (field.default, field.metadata["in_name"])) for field in common.MIXTURE_OPTIONS]
    assert list(study.NAME_PARTS.items()) == options
    assert STAGES[3].DEFAULTS["epochs"] == study.EPOCHS
    assert common.Supervised.defaults["epochs"] == study.SUPERVISED_EPOCHS
    without_text = {name for name, method in common.OBJECTIVES.items() if "tokens" not in method.targets}
    assert set(study.WITHOUT_TEXT) == without_text
    assert study.slug("Real World/é$") == common.slug("Real World/é$")


def test_names():
    names = ["Real World", "real_world", "写真", "素描", "Cafe\u0301", "rot-1.5", "1.0", "🐱", "?!", "a\u00a0b"]
    for rule in ("name_key", "domain_key"):
        assert list(map(getattr(study, rule), names)) == list(map(getattr(common, rule), names))
    assert all(study.domain_slugs(some) == common.domain_slugs(some) for some in (names, names[:3]))


def test_flags_that_a_recipes_name_leaves_out():
    args = STAGES[3].parse_args(["--base", "none"])
    identity = {"work", "data_root", "out", "domains", "fold", *study.NAME_PARTS}
    assert set(study.NOT_SETTINGS) == set(map(common.flag_of, vars(args).keys() - STAGES[3].SETTINGS.keys() - identity))
    assert all(str(getattr(args, flag[2:])) == value for flag, value in study.PLAIN_DEFAULTS.items())


def test_setups():
    every = {"a", "b", "c"}
    for ours, theirs in zip(study.SETUPS.items(), results.ADDED_DOMAINS.items(), strict=True):
        assert ours[0] == theirs[0].lower().replace(" ", "-") and ours[1](every, "b") == theirs[1](every, "b")


def test_every_run_of_the_paper_has_the_folder_that_training_gives_it():
    request = steps.Request(["reproduce"], {"STUDY": "paper", "FOLDS": "2", "SEEDS": "4", "ALLOWS": "0.10 .05 1e-3"})
    data = common.Domains.__new__(common.Domains)
    data.domains, data.natural = request.study.domains, "real"
    for run in request.runs:
        args = STAGES[3].parse_args(shlex.split(request.train_flags(run)))
        data.fold = args.fold
        assert common.run_name(args, common.parse_mixture(args, data)) == run.name
    assert "RN50_clip_imagenet-captions_all_test-sketch_allow0.1_fold1_seed4" in [run.name for run in request.runs]


def test_analyses_are_planned_for_the_towers_that_they_can_take_apart():
    for name in open_clip.list_models():
        config = open_clip.get_model_config(name)
        text = config.get("text_cfg", {})
        if "vision_cfg" in config and "multimodal_cfg" not in config and text and "hf_model_name" not in text:
            from_timm = bool(config["vision_cfg"].get("timm_model_name"))
            assert study.can_analyze("cka", name, "clip") != from_timm, name


def test_folds_take_their_own_seed_unless_seeds_are_named():
    def replicates(experiment, **given):
        return sorted({(run.fold, run.seed) for run in study.Study(given).runs([experiment])})

    for name, experiment in itertools.product(("demo", "paper"), ("main", "quick")):
        assert replicates(experiment, STUDY=name) == replicates(experiment, FOLDS="1") == [(0, 0), (0, 1), (0, 2)]
    assert replicates("upper") == [(0, 0)]
    assert replicates("main", FOLDS="3") == [(0, 0), (1, 1), (2, 2)]
    assert replicates("main", FOLDS="2") == list(itertools.product((0, 1), (0, 1, 2)))
    assert replicates("main", FOLDS="3", SEEDS="5,6") == list(itertools.product((0, 1, 2), (5, 6)))


def test_the_subcommands_take_listed_runs(world, tmp_path):
    def call(*words):
        command = [sys.executable, "-S", ROOT / "study.py", *words]  # -S: with nothing that is installed
        return subprocess.run([*map(str, command)], capture_output=True, text=True, check=True).stdout

    assert call("domains", world / "tree") == "cartoon photo sketch\n"
    assert call("match", "Sketch, photo", "photo", "sketch") == "sketch photo\n"
    listed = ["main,RN50,clip,none,all_test-sketch,0", "--work", tmp_path]
    call("record", *listed)
    assert read(tmp_path / "plan.json")["experiments"] == {"main": ["RN50_clip_none_all_test-sketch_seed0"]}
    assert "main 1 0 1 0.34" in " ".join(call("plan", *listed, "--epochs", 2).split())


def test_an_old_python_is_named_as_the_cause():
    code = f"import runpy, sys; sys.version_info = (3, 9); sys.path[0] = {json.dumps(str(ROOT))}; import steps"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "needs Python 3.11 or later" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("given", "message"),
    [({"SEEDS": "0 x"}, "SEEDS takes whole numbers"), ({"FOLDS": "0"}, "FOLDS takes"), ({"ALLOWS": "2"}, "ALLOWS")],
)
def test_bad_variables_are_named(given, message):
    with pytest.raises(study.StudyError, match=message):
        study.Study(given).runs(["main", "allow"])

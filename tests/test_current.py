"""One rule for what is current: a cheap output is made again, and a trained run is never silently reused."""

import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch.nn.functional as F
from helpers import STAGES, TRAIN, copy_repository, domains_args, picture, read, refused, snapshot, stage, table, write
from planted import SETUPS, replicate
from test_recipes import as_hub_folder

import common
import results
from clipstudy import (
    current,
    files,
)

train = STAGES[3]
RUN = Path("work/runs/RN-tiny_clip_none_all_test-sketch_natural_seed0")

HELPER = '''
LIMITS = {}
LIMITS['top'] = 5

def double(x):
    """Doubles."""
    if x > 9:
        raise ValueError("too large")
    return 2 * x

def unused():
    return 'unused'

class Counter:
    def __init__(self):
        self.start = 0

    def first(self):
        return self.start

    def last(self):
        return 'never called'
'''
SCRIPT = """
import helper
from helper import Counter

def compute(counter: Counter):
    unused = helper.double(counter.first()) + 1
    return min(unused, helper.LIMITS['top'])
"""


@pytest.fixture(autouse=True)
def no_figures(monkeypatch):
    monkeypatch.setattr(STAGES[6].Page, "figure", lambda *_: None)


def smoothed(images, texts, scale, ignored=None):
    logits, pairs = scale * images @ texts.T, common.torch.arange(len(images))
    return sum(F.cross_entropy(side, pairs, label_smoothing=0.05) for side in (logits, logits.T)) / 2


def rewritten(images, texts, scale, ignored=None):
    """CLIP's loss, with other rounding."""
    logits = (images @ texts.T).double() * scale
    return (-(logits.log_softmax(0) + logits.log_softmax(1)).diag().mean() / 2).float()


def hardest_32(images, texts, scale, ignored=None, plain=common.clip_loss):
    """Only a large batch shows it."""
    similar = images @ texts.T
    easy = similar < similar.topk(min(32, len(images))).values[:, -1:]
    return plain(images, texts, scale, easy.fill_diagonal_(False))


def held_at_50(self, *inputs, plain=train.Trainer.step):
    found = plain(self, *inputs)
    self.model.logit_scale.data.clamp_(0, common.math.log(50))
    return found


# ---- Data


@pytest.mark.parametrize("change", ["added", "overwritten", "base", "held out"])
def test_changed_data_stops_a_study_that_has_runs(change, make, small, world, tmp_path):
    data = shutil.copytree(world, tmp_path / "data")
    study = ["quick", *small, "SEEDS=0", f"DOMAINS_ROOT={data}/tree", "BASE=web", f"BASE_SOURCE={data}/base/train.tsv"]
    assert not make(*study).failure
    before = snapshot(Path("work"))
    if change == "base":
        write(data / "base/train.tsv", (data / "base/train.tsv").read_text().replace("fine", "nice"))
    elif change == "held out":
        study.append("HELD_OUT=moon")
    else:
        write(data / "tree/sketch/moon" / ("new.jpg" if change == "added" else "7.jpg"), picture(1))
    outcome = make(*study)
    assert outcome.failure and set(outcome.stages) == {1} and "WORK=" in outcome.output
    assert snapshot(Path("work")) == before


def test_a_manifest_that_was_made_by_hand_with_other_classes_is_made_again(make, small, world):
    assert not make("inspect", *small).failure
    stage(1, *domains_args(world / "tree", "work"), "--held-out", "moon")
    assert not make("quick", *small, "SEEDS=0").failure
    assert read(RUN / "config.json")["data"]["held_out"] == ["anchor", "crown", "music note", "star"]


def test_rows_that_are_chosen_otherwise_stop_the_study(make, small, monkeypatch):
    assert not make("quick", *small, "SEEDS=0").failure
    plain = STAGES[2].cell_sizes
    monkeypatch.setattr(STAGES[2], "cell_sizes", lambda *inputs: plain(*inputs) // 2)
    assert "trained on other rows" in make("quick", *small, "SEEDS=0").output


def test_a_cheap_output_that_is_deleted_or_outdated_is_made_again(make, small):
    study = ["main", *small, "SEEDS=0"]
    assert make(*study).stages == [1, 2, 3, 4, 5, 6] and make(*study).stages == [1, 2, 6]
    for path in (Path("work/splits/all_test-sketch_natural.json"), RUN / "predictions.npz", RUN / "analysis/cka.json"):
        before = path.read_bytes()
        path.unlink()
        assert 3 not in make(*study).stages and path.read_bytes() == before
    assert make(*study, "FLAGS.cka=--classes held-out").stages == [1, 2, 5, 6]


def test_other_weights_under_the_same_path_are_refused(work, finished):
    flags = [*TRAIN, "--init", as_hub_folder(finished, work / "hub"), "--epochs", 0, "--work", work]
    stage(3, *flags)
    shutil.copy(finished / "epochs/0.pt", work / "hub/open_clip_pytorch_model.bin")
    assert "data (init): was" in refused(3, *flags)


# ---- Code


def behaviour(*flags):
    args = train.parse_args(["--base", "none", *flags])
    train.resolve_settings(args, None, common.torch.device("cpu"))
    return train.probe({name: getattr(args, name) for name in train.SETTINGS})


@pytest.fixture(scope="module")
def usual():
    return behaviour()


def late_decay(self, step, steps, args):
    return (
        args.lr
        * (1 + common.math.cos(common.math.pi * (step - args.warmup) / (steps - args.warmup)))
        / 2
        * (1 if step < steps - 3 else 0.5)
    )


@pytest.mark.real_probe
@pytest.mark.parametrize(
    ("owner", "name", "value", "same"),
    [
        (common, "clip_loss", rewritten, True),
        (common, "encode_text", lambda model, tokens: model.encode_text(tokens, normalize=True), True),
        (common, "clip_loss", smoothed, False),
        (common, "clip_loss", lambda a, b, scale, _, plain=common.clip_loss: plain(a, b, scale.detach() * 1.02), False),
        (common, "clip_loss", hardest_32, False),
        (train.Trainer, "step", held_at_50, False),
        (common.Clip, "decayed_rate", late_decay, False),
        (train, "crop_box", lambda width, height, *_: (0, 0, width, height), False),
    ],
)
def test_the_probe_tells_other_behaviour_from_other_text(owner, name, value, same, usual, monkeypatch):
    monkeypatch.setattr(owner, name, value)
    found = behaviour()
    assert current.same_behaviour(usual, found) == same
    if same:  # with room to spare
        assert found == pytest.approx(usual, abs=0.2)


@pytest.mark.real_probe
def test_an_edited_loss_stops_the_study_until_it_is_accepted(make, small, monkeypatch):
    study = ["quick", *small, "SEEDS=0"]
    assert not make(*study).failure
    monkeypatch.setitem(common.OBJECTIVES, "unrelated", common.SigLip())
    monkeypatch.setitem(train.CODE, "common.py", b"# a comment")
    assert make(*study).stages == [1, 2, 6]

    monkeypatch.setattr(common, "clip_loss", smoothed)
    outcome = make(*study)
    assert (
        outcome.stages == [1, 2]
        and "no longer trains as it did" in outcome.failure
        and "make accept" in outcome.failure
    )
    assert "1 runs in work now count" in make("accept", "WORK=work").output
    assert make(*study).stages == [1, 2, 6] and "make accept" in Path("work/report/index.html").read_text()


def test_a_run_that_records_no_behaviour_is_taken_as_it_is(work, run, monkeypatch, capsys):
    config = read(run / "config.json")
    monkeypatch.setattr(train, "probe", lambda settings: [0.0])
    assert "no longer trains" in refused(3, *TRAIN, "--work", work)
    stage(3, *TRAIN, "--accept-code", "--work", work)
    assert read(run / "config.json")["behaviour"] == [0.0]
    del config["behaviour"], config["args"]["optimizer"]
    files.write_json(run / "config.json", config)
    stage(3, *TRAIN, "--work", work)
    assert capsys.readouterr().out.count("is already trained") == 2


@pytest.mark.parametrize(
    ("file", "old", "new", "changes"),
    [
        ("helper.py", "Doubles.", "Other words.", False),
        ("helper.py", "return 2 * x", "# why\n    return (2 *   x)", False),
        ("helper.py", "too large", "much too large", False),
        ("helper.py", "return 'unused'", "return 'still unused'", False),
        ("helper.py", "return 'never called'", "return 'never called at all'", False),
        ("helper.py", "2 * x", "3 * x", True),
        ("helper.py", "x > 9", "x > 8", True),
        ("helper.py", "LIMITS = {}", "LIMITS = {'a': 1}", True),
        ("helper.py", "LIMITS['top'] = 5", "LIMITS['top'] = 4", True),
        ("helper.py", "self.start = 0", "self.start = 1", True),
        ("helper.py", "return self.start", "return -self.start", True),
        ("script.py", "+ 1", "+ 2", True),
    ],
)
def test_the_digest_of_code_changes_with_what_it_reaches_and_with_nothing_else(file, old, new, changes, tmp_path):
    def digest(folder, edit):
        for name, text in {"helper.py": HELPER, "script.py": SCRIPT}.items():
            write(folder / name, text.replace(old, new) if edit and name == file else text)
        with pytest.MonkeyPatch.context() as patch:
            patch.syspath_prepend(folder)
            found = current.code_digest(runpy.run_path(str(folder / "script.py"))["compute"])
            del sys.modules["helper"]
        return found

    assert old in {"helper.py": HELPER, "script.py": SCRIPT}[file]
    assert (digest(tmp_path / "a", False) != digest(tmp_path / "b", True)) == changes


def test_the_digest_follows_a_name_that_is_passed_on_and_a_root_from_a_factory(tmp_path):
    script = "import middle\ndef factory():\n    def inner():\n        return middle.double(1)\n    return inner\n"

    def digest(folder, helper):
        write(folder / "helper.py", helper)
        write(folder / "middle.py", "from helper import double")
        with pytest.MonkeyPatch.context() as patch:
            patch.syspath_prepend(folder)
            found = current.code_digest(runpy.run_path(str(write(folder / "script.py", script)))["factory"]())
            del sys.modules["helper"], sys.modules["middle"]
        return found

    assert digest(tmp_path / "a", HELPER) != digest(tmp_path / "b", HELPER.replace("2 * x", "3 * x"))


def test_real_edits_redo_what_depends_on_them_and_nothing_else(small, tmp_path):
    """In a copy of the repository, through Make itself."""
    copy_repository(tmp_path)

    def stages_after(*edits):
        for name, old, new in edits:
            text, count = re.subn(old, new, (tmp_path / name).read_text(), count=1)
            assert count, old
            write(tmp_path / name, text)
        shutil.rmtree(tmp_path / "work/logs", ignore_errors=True)
        command = ["make", "main", *small, "SEEDS=0", f"PYTHON={sys.executable}"]
        subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, timeout=600)
        logs = "".join(path.read_text() for path in sorted(tmp_path.glob("work/logs/runs-*")))
        return re.findall(r"(?m)^\$ .*/0(\d)_", logs), (tmp_path / "work/logs/manifests-domains.log").read_text()

    assert stages_after()[0] == ["3", "4", "5"]
    comments = [(path.name, r'\A"""', '# A comment.\n"""Other words. ') for path in tmp_path.glob("[0c]*.py")]
    stages, manifest_log = stages_after(*comments, ("04_eval.py", r"min\(5,|min\(TOP_K,", "min(4,"))
    assert stages == ["4"] and "is up to date" in manifest_log
    inverted = ("clipstudy/loading.py", r"(class EvalImages[\s\S]*?return )(torch\.from_numpy)", r"\g<1>255 - \2")
    assert stages_after(inverted)[0] == ["4", "5"]


# ---- Which runs count


def test_a_baseline_that_was_retrained_by_hand_at_another_rate_does_not_count(make, small):
    write(Path("r.toml"), 'base = ""\nfast = "--lr 3e-3"\nsiglip = "--objective siglip"\n')
    study = ["compare", *small, "RECIPES=r.toml", "SEEDS=0"]
    assert "difference of siglip, CG high" in make(*study).output
    RUN.rename("work/runs/OLD_seed0")
    flags = next(row.flags for row in results.Study("work").plan.rows if row.recipe == "base")
    stage(3, *flags, "--lr", 0.002)
    stage(4, RUN)
    assert "difference of" not in make("report", "WORK=work").output
    assert "trained with lr 0.002" in table("work", "missing")[0]["state"]
    assert "--lr: was 0.002, now 0.001" in make(*study).failure


def test_no_verdict_comes_before_a_planned_run(bed):
    replicate(bed, SETUPS["leave-out"], 40)
    replicate(bed, SETUPS["CG low"], 5)
    plan = results.Study(bed).plan
    later = [row._replace(seed=3, run="later") for row in plan.rows if row.seed == 0]
    for rows, verdict in ((plan.rows, "supported"), (plan.rows + later, "undecided")):
        files.write_json(bed / "plan.json", {"settings": plan.settings, "rows": [row._asdict() for row in rows]})
        assert results.findings(results.Study(bed))[1].verdict == verdict

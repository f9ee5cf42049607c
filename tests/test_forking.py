"""docs/forking.md's examples, applied to a copy of the repository and run by Make itself."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, RUN, STAGES, TRAIN, assert_identical, copy_repository, read, table, weights
from test_train import stop_at

PAGE = (ROOT / "docs/forking.md").read_text()


def apply_examples(copy):
    copy_repository(copy)
    examples = re.findall(r"```diff\n--- (\S+)\n(.*?)```", PAGE, re.DOTALL)
    for name, diff in examples:
        lines = diff.splitlines(keepends=True)
        before = "".join(line[1:] for line in lines if line[0] != "+")
        after = "".join(line[1:] for line in lines if line[0] != "-")
        source = (copy / name).read_text()
        assert source.count(before) == 1, before
        (copy / name).write_text(source.replace(before, after))
    return [name for name, _ in examples]


def test_the_examples_run_beside_runs_from_before_them(small, work, finished, tmp_path):
    assert len(apply_examples(tmp_path)) == 7

    def call(command):
        done = subprocess.run(command, shell=True, cwd=tmp_path, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stderr
        return done.stdout

    # A run that was begun before the new loss, setting and option is still the run that the code would train.
    stop_at(5, *TRAIN, "--work", work)
    python = shlex.quote(sys.executable)
    assert "resuming from step" in call(f"{python} 03_train.py {shlex.join(map(str, TRAIN))}")
    assert_identical(weights(work / "runs" / RUN), weights(finished))
    call(f"{python} 05_analyze.py sparsity {RUN}")

    (command,) = re.findall(r"```sh\n(printf .*)\n```", PAGE)
    more = ["SEEDS=0", "TRAIN_FLAGS=--max-norm 1 --snapshot-every 0", f"PYTHON={sys.executable}"]
    output = call(f"{command} boosted {shlex.join(small + more)}")
    configs = {path.parent: read(path) for path in sorted(work.glob("runs/*_none_*/config.json"))}
    found = [(c["mixture"]["boost"], c["args"]["max_norm"], c["args"]["smoothing"]) for c in configs.values()]
    assert found == [(3, 1, None), (1, 1, None), (1, 1, 0.2)]
    assert len({config["data"]["rows"] for config in configs.values()}) == 1
    in_sketch = {row["mixture"]: int(row["in sketch"]) for row in table(work, "mixtures")}
    assert in_sketch["all_test-sketch_boost3"] > in_sketch["all_test-sketch"]

    _, clip, smooth = configs
    scores = [read(run / "eval.json")["domains"]["sketch"]["held_out_whole"]["balanced_top1"] for run in (clip, smooth)]
    assert f"smooth, CG high: {100 * (scores[1] - scores[0]):z.1f}".replace("-", "−") in output
    logged = json.loads((smooth / "log.jsonl").read_text().splitlines()[0])
    assert logged["loss_images"] + logged["loss_captions"] == pytest.approx(logged["loss"], rel=1e-5)

    assert [row["setup"] for row in table(work, "boosted")] == ["CG high", "CG high, boost 3"]
    assert all((work / f"report/figures/{name}.pdf").exists() for name in ("recipes", "boosted", "seen-classes"))
    assert "sparsity_positive" in (work / "report/results.csv").read_text()
    assert "activations that are positive" in (work / "report/index.html").read_text()


def test_the_notebook_example_scores_an_edit_over_folds(make, small, world, monkeypatch, capsys):
    (example,) = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    tree = shutil.copytree(world / "tree", Path("tree"))
    (tree / "sketch").rename(tree / "doodle")
    monkeypatch.setattr(STAGES[6], "main", lambda: None)  # the report is not needed here
    study = [*small, "DOMAINS_ROOT=tree", "TEST_DOMAINS=doodle", "HELD_OUT=star", "FOLDS=5", "MODEL=Conv-tiny"]
    assert not make("quick", *study, "WORK=work/small").failure

    names = {}
    exec(example, names)
    assert "initialized randomly" not in "".join(capsys.readouterr())
    stored = [read(run / "eval.json")["domains"]["doodle"] for run in sorted(Path("work/small/runs").glob("C*"))]
    assert sorted(scored.seen for scored in names["before"]) == pytest.approx(
        sorted(scores["seen"]["balanced_top1"] for scores in stored)
    )
    assert any((old.predicted != new.predicted).any() for old, new in zip(names["before"], names["after"], strict=True))

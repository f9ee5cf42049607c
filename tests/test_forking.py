"""docs/forking.md's examples, applied to a copy of the repository."""

import re
import shutil
import subprocess
import sys

from helpers import HELD_OUT, ROOT, RUN, TRAIN, assert_identical, read, weights


def apply_examples(copy):
    for path in (*ROOT.glob("*.py"), ROOT / "Makefile"):
        shutil.copy(path, copy)
    examples = re.findall(r"```diff\n--- (\S+)\n(.*?)```", (ROOT / "docs/forking.md").read_text(), re.DOTALL)
    for name, diff in examples:
        lines = diff.splitlines(keepends=True)
        before = "".join(line[1:] for line in lines if line[0] != "+")
        after = "".join(line[1:] for line in lines if line[0] != "-")
        source = (copy / name).read_text()
        assert source.count(before) == 1, before
        (copy / name).write_text(source.replace(before, after))
    return [name for name, _ in examples]


def test_the_examples_run_beside_runs_from_before_them(world, work, run, finished, tmp_path):
    assert len(apply_examples(tmp_path)) == 9

    def call(*command):
        done = subprocess.run([*map(str, command)], cwd=tmp_path, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stderr

    # A run from before the new setting and the new option resumes, and is scored.
    (run / "model.pt").unlink()
    call(sys.executable, "03_train.py", *TRAIN)
    assert_identical(weights(run), weights(finished))
    call(sys.executable, "04_eval.py", RUN, "--final-only")

    study = f"STUDY=custom WORK=work DOMAINS_ROOT={world}/tree NATURAL=photo TEST_DOMAINS=sketch MODEL=RN-tiny EPOCHS=1"
    more = ["BATCH=16", "OBJECTIVE=smooth", f"HELD_OUT={HELD_OUT}", "TRAIN_FLAGS=--max-norm 1 --snapshot-every 0"]
    call("make", "thin", f"PYTHON={sys.executable}", *study.split(), *more)
    names = [f"RN-tiny_smooth_none_all_test-sketch{option}_seed0" for option in ("", "_every2")]
    whole, half = (read(work / "runs" / name / "config.json") for name in names)
    assert (whole["data"]["rows"], half["data"]["rows"], half["args"]["max_norm"]) == (84, 42, 1)
    page = (work / "report/index.html").read_text()
    assert (
        "The setups: RN-tiny, smooth" in page and "figures/thinning.pdf" in page and "RN-tiny, clip, base web" in page
    )


def test_a_new_loss_gets_its_paired_difference_from_the_pages_command(world, work, tmp_path):
    apply_examples(tmp_path)
    (command,) = re.findall(r"```sh\n(printf .*)\n```", (ROOT / "docs/forking.md").read_text())
    study = f"STUDY=custom WORK=work DOMAINS_ROOT={world}/tree NATURAL=photo HELD_OUT='{HELD_OUT}' TEST_DOMAINS=sketch"
    study += f" SETUPS=cg-high SEEDS=0 MODEL=RN-tiny EPOCHS=1 BATCH=16 EVAL_FLAGS=--final-only PYTHON={sys.executable}"
    done = subprocess.run(f"{command} {study}", shell=True, cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    clip, smooth = (
        100 * read(folder / "eval.json")["domains"]["sketch"]["held_out"]["balanced_top1"]
        for folder in sorted(work.glob("runs/*"))
    )
    assert f"smooth, CG high: {smooth - clip:z.1f}" in done.stdout

"""docs/forking.md's examples, applied to a copy of the repository and run by Make itself."""

import re
import shlex
import shutil
import subprocess
import sys

from helpers import ROOT, RUN, TRAIN, assert_identical, copy_repository, read, table, weights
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


def test_the_examples_run_beside_runs_from_before_them(small, work, run, finished, tmp_path):
    assert len(apply_examples(tmp_path)) == 6

    def call(command):
        done = subprocess.run(command, shell=True, cwd=tmp_path, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stderr
        return done.stdout

    # A run from before the new loss, setting and option is still the run that the code would train.
    shutil.rmtree(run)
    stop_at(5, *TRAIN, "--work", work)
    assert "resuming from step" in call(shlex.join([sys.executable, "03_train.py", *map(str, TRAIN)]))
    assert_identical(weights(work / "runs" / RUN), weights(finished))

    (command,) = re.findall(r"```sh\n(printf .*)\n```", PAGE)
    more = ["SEEDS=0", "TRAIN_FLAGS=--max-norm 1 --snapshot-every 0", f"PYTHON={sys.executable}"]
    output = call(f"{command} thin {shlex.join(small + more)}")
    configs = {path.parent: read(path) for path in sorted(work.glob("runs/*_none_*/config.json"))}
    found = [(c["data"]["rows"], c["args"]["max_norm"], c["args"]["smoothing"]) for c in configs.values()]
    assert found == [(42, 1, None), (84, 1, None), (84, 1, 0.2)]
    _, clip, smooth = (
        read(path / "eval.json")["domains"]["sketch"]["held_out_whole"]["balanced_top1"] for path in configs
    )
    assert f"smooth, CG high: {100 * (smooth - clip):z.1f}".replace("-", "−") in output
    assert [row["setup"] for row in table(work, "thin")] == ["CG high", "CG high, every 2"]
    assert all((work / f"report/figures/{name}.pdf").exists() for name in ("recipes", "thin", "thinning"))

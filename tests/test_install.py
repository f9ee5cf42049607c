"""The wheel, and single stages, away from the checkout."""

import ast
import os
import shutil
import subprocess
import sys

import pytest
from helpers import ROOT, RUN, SCRIPTS, TRAIN, table


def test_the_wheel_runs_a_stage_and_a_study_in_any_folder(work, small, tmp_path):
    site = tmp_path / "site packages"
    install = ["pip", "install", "--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--target", site, ROOT]
    subprocess.run([sys.executable, "-m", *install], check=True)
    shipped = {path.name for path in (site / "clipstudy/scripts").iterdir()}
    assert shipped >= {"runner", "styles.tsv", *(path.name for path in ROOT.glob("*.py"))}
    for name in ("results.py", "study.py", "common.py", "runner.py"):
        (tmp_path / name).write_text("raise SystemExit('the user has a file of this name')")

    def call(*command):
        options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}, "timeout": 600}
        return subprocess.run([*map(str, command)], check=True, stdout=subprocess.PIPE, text=True, **options).stdout

    call(sys.executable, "-m", "clipstudy", "train", *TRAIN)
    assert (work / "runs" / RUN / "model.pt").exists()
    assert call(site / "bin" / "clipstudy", "quick", *small, "WORK=made", "SEEDS=0").endswith(
        "made/report/index.html\n"
    )
    assert str(site) in (tmp_path / "made/logs/report.log").read_text() and table(tmp_path / "made", "main")


@pytest.mark.parametrize("script", [*SCRIPTS, ROOT / "common.py"], ids=lambda path: path.name)
def test_a_stage_needs_only_common_and_the_library(script):
    nodes = list(ast.walk(ast.parse(script.read_bytes())))
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    ours = {name.split(".")[0] for name in names} & {path.stem for path in ROOT.iterdir()}
    assert ours <= ({"clipstudy", "common", "results"} if script.name == "06_report.py" else {"clipstudy", "common"})
    assert "import_module" not in script.read_text()


def test_a_copied_stage_runs_and_fails_without_a_traceback(work, run, tmp_path):
    for name in ("04_eval.py", "common.py"):
        shutil.copy(ROOT / name, tmp_path)
    subprocess.run([sys.executable, "04_eval.py", RUN, "--final-only"], cwd=tmp_path, check=True)
    assert (run / "eval.json").exists()
    failed = subprocess.run([sys.executable, "04_eval.py", "other"], cwd=tmp_path, capture_output=True, text=True)
    assert (failed.returncode, failed.stdout, failed.stderr.count("\n")) == (1, "", 1)


def test_results_imports_neither_torch_nor_matplotlib():
    code = "import results, sys; print(*{'torch', 'matplotlib', 'common'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, check=True).stdout == b"\n"

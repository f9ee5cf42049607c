"""The Makefile's own rules: the paper's list of runs, and a miniature study through all of them."""

import collections
import csv
import html
import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import HELD_OUT, ROOT, STAGES, picture, read, reference, snapshot, stage, write

import common
import results

EXPERIMENTS = "main upper diversity allow overlap towers bases objectives features quickdraw"
DOMAINS = ["clipart", "infograph", "painting", "quickdraw", "real", "sketch"]


@pytest.fixture
def make(tmp_path, monkeypatch):
    """make(*arguments) -> (exit code, output, the stages that ran), in an empty folder."""
    monkeypatch.chdir(tmp_path)
    shim = write(tmp_path / "python", f'#!/bin/sh\nexec "{sys.executable}" "{ROOT}/tests/quick_python.py" "$@"\n')
    shim.chmod(0o755)

    def make(*arguments):
        command, ran = ["make", "-f", ROOT / "Makefile", f"SRC={ROOT}/", f"PYTHON={shim}", "WARM=no", *arguments], []
        with socket.create_server(("127.0.0.1", 0)) as server, open("log", "w") as log:
            server.settimeout(0.05)
            environment = os.environ | {"STAGE_PORT": str(server.getsockname()[1])}
            with subprocess.Popen(command, stdout=log, stderr=log, env=environment) as process:
                while process.poll() is None:
                    try:
                        connection = server.accept()[0]
                    except TimeoutError:
                        continue
                    with connection:
                        script, *flags = json.loads(connection.makefile().readline())
                        ran.append(int(Path(script).name[:2]))
                        try:
                            failure = stage(ran[-1], *flags)
                        except (Exception, SystemExit) as error:
                            failure = repr(error)
                        connection.sendall(json.dumps(failure).encode() + b"\n")
        return process.returncode, Path("log").read_text(), ran

    return make


@pytest.fixture
def small(world, monkeypatch):
    """The variables of a study with one run a seed, in work/."""
    monkeypatch.setattr(common, "PROMPTS", common.PROMPTS[:2])
    monkeypatch.setattr(common, "prompt_tokens", common.prompt_tokens.__wrapped__)
    variables = (
        "STUDY=custom WORK=work NATURAL=photo TEST_DOMAINS=sketch SETUPS=cg-high MODEL=RN-tiny EPOCHS=1 BATCH=32"
    )
    flags = "TRAIN_FLAGS=--snapshot-every 0 --precision fp32"
    return [*variables.split(), "WARMUP=1", f"DOMAINS_ROOT={world / 'tree'}", f"HELD_OUT={HELD_OUT}", flags]


def page():
    return Path("work/report/index.html").read_text()


def stored(work):
    """All but Make's logs."""
    return {name: content for name, content in snapshot(work).items() if not name.startswith("logs")}


def trainings(output):
    lines = [
        shlex.split(line.partition("03_train.py")[2].lstrip("'"))
        for line in output.splitlines()
        if "03_train.py" in line
    ]
    return [STAGES[3].parse_args(line) for line in lines]


def test_the_paper_study_lists_each_run_once_with_the_default_settings(make):
    code, output, ran = make("-n", "reproduce", "STUDY=paper", "DATA=/datasets", "GPUS=4")
    runs = trainings(output)
    assert (code, ran) == (0, []) and output.count("--nproc_per_node 4") == len(runs) + 1  # and the circuits
    assert len({str(run) for run in runs}) == len(runs)
    assert all(getattr(run, key) is None for run in runs for key in STAGES[3].DEFAULTS)
    variant = 1 + 3 * 2  # natural-only, and three setups for clipart and sketch
    assert collections.Counter((run.model, run.objective, run.base) for run in runs) == {
        ("RN50", "clip", "imagenet-captions"): 3 * (16 + 10 + 18 + 24 + 10 + 1),
        ("ViT-S-32", "clip", "imagenet-captions"): 3 * variant,
        ("swin_tiny_patch4_window7_224", "clip", "imagenet-captions"): 3 * variant,
        ("RN50", "clip", "cc3m"): variant,
        ("RN50", "clip", "cc12m"): variant,
        ("RN50", "siglip", "imagenet-captions"): 3 * variant,
        ("RN50", "blip", "imagenet-captions"): 3 * variant,
        ("RN50", "supervised", "imagenet-captions"): 3 * 16,
    }
    assert sorted(map(str, trainings(make("jobs", "STUDY=paper", "DATA=/datasets")[1]))) == sorted(map(str, runs))


def test_the_paper_studys_mixtures_are_the_authors(make):
    def key(domains, test, allow, captions):
        return frozenset(DOMAINS if domains == "all" else domains.split(",")), test or "-", float(allow), captions

    rows = csv.DictReader(reference("reference/mixtures.tsv").read_text().splitlines(), delimiter="\t")
    runs = [run for run in trainings(make("jobs", "STUDY=paper")[1]) if not run.imagenet_sketch]
    assert {key(r.domains, r.test_domain, r.allow, r.captions) for r in runs} == {
        key(*[*row.values()][:4]) for row in rows
    }


def test_variables_are_obeyed_or_refused(make, monkeypatch):
    runs = trainings(make("jobs", "EXPERIMENTS=upper", "BASE=cc3m", "SEEDS=0,1", "TRAIN_FLAGS=--lr 0.5")[1])
    assert {(run.base, run.seed, run.lr) for run in runs} == {("cc3m", 0, 0.5), ("cc3m", 1, 0.5)}
    assert "add BASE=<name>" in make("jobs", "BASE=none", "BASE_SOURCE=x")[1]
    monkeypatch.setenv("HOME", "/home/me")
    assert "--data-root '/home/me/my sets'" in make("jobs", "STUDY=paper", "DATA=~/my sets")[1]


def test_a_missing_dataset_stops_the_study_and_plan_needs_none(make, tmp_path):
    for name in ("domainnet/real_train.txt", "cc3m/x", "cc12m/x"):
        write(tmp_path / "data" / name, "")
    code, output, ran = make("reproduce", "STUDY=paper")
    assert code and not ran and "can run without them: bases features" in output
    code, output, ran = make("plan", "STUDY=paper", "SAMPLES_PER_S=1000")
    assert (code, ran) == (0, []) and "data/imagenet/train" in output and not (tmp_path / "work").exists()
    samples = 48 * 620_000 * 32
    assert f"main 48 0 48 {samples / 1e6:.1f} {samples / 1000 / 3600:.1f}" in " ".join(output.split())


def test_the_paper_study_on_miniature_datasets(make, tmp_path, monkeypatch):
    get_data = STAGES[0]
    held_out = dict(zip(common.HELD_OUT, get_data.PICTOGRAMS.values(), strict=False))
    monkeypatch.setattr(get_data, "PICTOGRAMS", held_out | {"sun": "☀", "star": "★", "moon": "☾"})
    monkeypatch.setattr(get_data, "IMAGENET_ONLY", {281: "🐱", 345: "🐮"})
    monkeypatch.setattr(get_data, "photos", lambda rng, _, photos=get_data.photos: photos(rng, 1))
    for name in ("TRAIN_IMAGES", "NATURAL_IMAGES", "TEST_IMAGES"):
        monkeypatch.setattr(get_data, name, 1)
    monkeypatch.setattr(common, "PROMPTS", common.PROMPTS[:2])
    monkeypatch.setattr(common, "prompt_tokens", common.prompt_tokens.__wrapped__)
    stage(0, "demo", "--out", "my data")
    write(tmp_path / "my data/imagenet/val/n01440764/a.JPEG", picture(0))
    settings = (
        "STUDY=paper MODEL=RN-tiny TOWERS=ViT-tiny SEEDS=0 TEST_DOMAINS=sketch VARIANT_SETUPS=cg-high ALLOWS=0.05"
    )
    settings += " ADDED.sketch=clipart SKETCH_ADDED_TO=cg-high SKETCH_CLASSES=1 EPOCHS=1 BATCH=16 FLAGS.sae=--epochs=1"
    settings += " FLAGS.embeddings=--projection=pca TRAIN_FLAGS=--precision=fp32"
    study = [*settings.split(), "FLAGS.circuits=--classes axe --steps 2", "DATA=my data"]

    code, output, ran = make("reproduce", *study)
    assert code == 0 and output.endswith("Report: work/report/index.html\n"), output[-2000:]
    plan, work = read(tmp_path / "work/plan.json")["experiments"], tmp_path / "work"
    names = {name for names in plan.values() for name in names}
    assert " ".join(plan) == EXPERIMENTS and ran.count(3) == ran.count(4) == len(names)
    assert {path.parent.name for path in work.glob("runs/*/eval.json")} == names
    figures = {path.stem.split("-RN")[0] for path in work.glob("report/figures/*.pdf")}
    assert figures >= {
        "main",
        "diversity",
        "allow",
        "overlap",
        "towers",
        "bases",
        "objectives",
        "sae",
        "aligned",
        "circuit",
    }
    assert (work / "report/tables/published.tex").exists() and not (work / "report/tables/missing.csv").exists()

    assert make("reproduce", *study)[::2] == (0, []) and make("jobs", *study)[1] == ""
    stage(3, "--base", "cc3m", "--domains", "all", "--model", "RN-tiny", "--batch-size", 64, "--epochs", 1)
    code, output, _ = make("main", *study, "EPOCHS=64")
    assert code and "--epochs: was 1, now 64" in output

    before = stored(work)
    code, output, _ = make("main", *study, "HELD_OUT=axe")
    assert code and "other data or held-out classes" in output and stored(work) == before
    make("prune", *study)
    assert before.items() - stored(work).items() == {(k, before[k]) for k in (f"runs/{n}/epochs/0.pt" for n in names)}
    (tmp_path / "my data").rename(tmp_path / "local")
    assert make("reproduce", *study, "DATA=local")[::2] == (0, [])


def test_names_stay_text_in_make(make, world, tmp_path):
    tree = shutil.copytree(world / "tree", tmp_path / "it's $x$ 50%")
    (tree / "sketch").rename(tree / "Line $(art)")
    for domain in tree.iterdir():
        for old, new in (("star", "$x$"), ("moon", "50%_a"), ("heart", "<b> `id`;=1+1")):
            (domain / old).rename(domain / new)
    study = ["STUDY=custom", f"DOMAINS_ROOT={tree}", "NATURAL=photo", "HELD_OUT=$x$,50%_a,<b> `id`;=1+1"]
    code, output, _ = make(
        "quick", *study, "TEST_DOMAINS=Line $(art)", "MODEL=RN-tiny", "EPOCHS=1", "BATCH=32", "SEEDS=0"
    )
    assert code == 0, output
    assert read(tmp_path / "work/custom/manifests/domains/manifest.json")["held_out"] == [
        "$x$",
        "50% a",
        "<b> `id`;=1+1",
    ]
    assert "Line $(art)" in (tmp_path / "work/custom/report/tables/main.csv").read_text()


def test_the_headline_is_what_was_just_asked_for(make, small):
    for model, stages in (("RN-tiny", [1, 2, 3, 4, 6]), ("ViT/tiny", [3, 4, 6]), ("RN-tiny", [6])):
        assert make("quick", *small, "SEEDS=0", f"MODEL={model}")[::2] == (0, stages)
        assert f"The setups: {model.replace('/', '-')}, clip" in page()
    for seed, rate in ((1, 0.002), (0, "")):
        assert make("quick", *small, f"SEEDS={seed}", f"LR={rate}")[0] == 0
        assert f"The setups: RN-tiny, clip, base none, lr {rate or 0.001}" in page()


def test_the_reports_command_adds_the_missing_replicates(make, small):
    study = [*small, "SETUPS=leave-out cg-low"]
    assert make("quick", *study, "SEEDS=1")[0] == 0
    assert make("report", *study, "SEEDS=1", "EPOCHS=")[0] == 0  # these are not the variables that trained it
    program, *arguments = shlex.split(html.unescape(re.search("<pre>(.*)</pre>", page())[1]))
    code, output, ran = make(*arguments)
    assert (program, code, ran.count(3)) == ("make", 0, 4) and "<pre>" not in page() and "from 3 seeds" in page()

    # A line as each run starts and one as it is scored; the rest is in the logs.
    lines = output.splitlines()
    assert len(lines) <= 2 * 4 + 8 and "left)" in output
    assert any(re.match(r"score 4 of 4: \S+: sketch [\d.]+ held-out, [\d.]+ seen", line) for line in lines)
    assert "03_train.py" in Path("work/logs/runs-RN-tiny_clip_none_photo+sketch_test-sketch_seed2.log").read_text()


def test_a_deleted_file_is_made_again(make, small):
    assert make("quick", *small, "SEEDS=0")[0] == 0
    run = "runs/RN-tiny_clip_none_all_test-sketch_seed0"
    for name in ("splits/all_test-sketch.json", f"{run}/predictions.npz", "report/results.csv"):
        path = Path("work", name)
        before = path.read_bytes()
        path.unlink()
        code, _, ran = make("quick", *small, "SEEDS=0")
        assert code == 0 and 3 not in ran and path.read_bytes() == before


def test_images_can_be_audited_after_the_runs(make, small):
    assert make("quick", *small, "SEEDS=0", "BUILD_FLAGS=--skip-images")[0] == 0 and "Not audited" in page()
    assert make("quick", *small, "SEEDS=0")[::2] == (0, [1, 2, 6])
    assert "Not audited" not in page() and "audited training data" in page() and "were written after" not in page()


def test_images_replaced_before_their_first_check_are_flagged(make, small, world, tmp_path):
    study = [*small, f"DOMAINS_ROOT={shutil.copytree(world / 'tree', tmp_path / 'tree')}", "SEEDS=0"]
    assert make("quick", *study, "BUILD_FLAGS=--skip-images")[0] == 0
    write(tmp_path / "tree/sketch/moon/7.jpg", picture(1))
    assert make("quick", *study)[0] == 0 and "were written after some runs began" in page()


def test_only_what_was_asked_for_is_built_and_counted(make, small):
    code, output, _ = make("plan", *small, "EXPERIMENTS=main", "EPOCHS=1000")
    assert code == 0 and "main 3 0 3 0.252" in " ".join(output.split())  # 84 rows
    assert make("quick", *small, "SEEDS=0", "EXPERIMENTS=main allow overlap")[0] == 0  # there is no ImageNet-Sketch
    assert {path.name.split(".")[0] for path in Path("work/splits").glob("*.json")} == {"all", "all_test-sketch"}
    assert read(Path("work/runs/RN-tiny_clip_none_all_test-sketch_seed0/config.json"))["data"]["rows"] == 84


@pytest.mark.parametrize("model", ["convnext_tiny", "Swin-micro"])
def test_no_analysis_is_scheduled_that_would_be_refused(model, make):
    code, output, _ = make("-n", "reproduce", f"MODEL={model}")
    assert code == 0 and set(re.findall(r"05_analyze.py'? (\w+)", output)) == {"embeddings", "sae"}


def test_held_out_classes_stay_text_in_the_demos_circuit_flags(make):
    output = make("-n", "quickdraw", "HELD_OUT=music note,`id`;$x")[1]
    words = shlex.split(next(line for line in output.splitlines() if " circuits " in line))
    assert words[words.index("--classes") + 1].startswith("music note,`id`;$x,")


def test_folds_hold_out_other_classes_and_are_pooled(make, small):
    study = [*small, "HELD_OUT=anchor,star", "SETUPS=cg-low cg-high"]
    code, output, ran = make("quick", *study, "FOLDS=5")
    assert code and 3 not in ran and "FOLDS=4 at most" in output
    code, output, ran = make("quick", *study, "FOLDS=3")
    assert code == 0 and 1 not in ran and ran.count(3) == 6, output

    found, data, classes = results.Study("work"), common.Domains(Path("work")), set()
    assert [(run.fold, run.seed) for run in found.setup("CG high", "sketch").values()] == [(0, 0), (1, 1), (2, 2)]
    for run in found.results:
        rows = [data[row] for row in read(Path(f"work/splits/{run.mixture['name']}.json"))["rows"]["domains"]]
        taught = {row["path"].split("/")[1].replace("_", " ") for row in rows if row["path"].startswith("sketch/")}
        scored = set(run.scores["domains"]["sketch"]["held_out"]["per_class"])
        assert scored == set(data.classes) - taught and len(scored) == 2
        classes |= scored
    assert len(classes) == 6 and found.difference_between("CG high", "CG low", ["sketch"]).design.over_folds


def report_table(name):
    return list(csv.DictReader(Path(f"work/report/tables/{name}.csv").read_text("utf-8-sig").splitlines()))


def test_compare_reuses_runs_and_a_recipe_equals_itself(make, small):
    assert "compare needs RECIPES" in make("compare", *small)[1]
    assert make("quick", *small)[0] == 0
    write(Path("my recipes.toml"), 'base = ""\n"<b> twin" = "--negatives all"\n')
    assert make("compare", *small, "RECIPES=my recipes.toml")[::2] == (0, [6])
    rows = report_table("recipes")
    assert [row["measure"] for row in rows] == ["held-out", "seen", "area", "among held-out"]
    assert {row[key] for row in rows for key in ("difference", "difference, low", "difference, high")} == {"0.0"}

    write(Path("my recipes.toml"), 'base = ""\none = "--negatives same-domain"\ntwo = "--negatives=same-domain"\n')
    code, output, ran = make("compare", *small, "RECIPES=my recipes.toml")
    assert (code, ran.count(3)) == (0, 3), output
    areas = collections.defaultdict(list)
    for folder in Path("work/runs").iterdir():
        negatives = read(folder / "config.json")["args"]["negatives"]
        areas[negatives].append(100 * read(folder / "eval.json")["domains"]["sketch"]["ausuc"] / 3)
    found = [float(row["difference"]) for row in report_table("recipes") if row["measure"] == "area"]
    assert found == pytest.approx([sum(areas["same-domain"]) - sum(areas["all"])] * 2, abs=1e-5)
    assert "negatives all</h2>" in page() and "Intervals are at 95 %" in page()
    assert make("quick", *small)[::2] == (0, [6]) and len(report_table("recipes")) == 8


def test_impossible_setups_are_reported_and_a_budget_that_fits_makes_them(make, small, world, tmp_path):
    tree = shutil.copytree(world / "tree", tmp_path / "tree")
    for path in tree.glob("cartoon/*/[3-9].jpg"):
        path.unlink()
    study = [*small, f"DOMAINS_ROOT={tree}", "SETUPS=leave-out cg-low", "SEEDS=0"]
    assert make("inspect", *study)[::2] == (0, [1]) and not Path("work/runs").exists()
    inspected = Path("work/inspect/index.html").read_text()
    assert "impossible: 12 short" in inspected and "anchor in cartoon (2 training, 1 test)" in inspected

    code, output, ran = make("quick", *study)
    assert (code, ran.count(3)) == (0, 1), output
    assert "No run can be made of cartoon+photo_test-sketch" in page()
    code, output, ran = make("quick", *study)
    assert (code, ran) == (0, []) and "12 fewer than the budget of 84" in output
    assert "--domains cartoon,photo --test-domain sketch" not in make("jobs", *study)[1]

    code, output, ran = make("quick", *study, "BUDGET=fit")
    assert (code, ran.count(3)) == (0, 2), output
    found = results.Study("work")
    runs = [found.setup(setup, "sketch")[0] for setup in ("leave-out", "CG low")]
    assert [(run.name.endswith("_fit_seed0"), run.config["data"]["rows"]) for run in runs] == [(True, 72)] * 2
    assert "Shrunk by BUDGET=fit" in page() and "No run can be made" not in page()
    assert make("quick", *study, "BUDGET=fit")[::2] == (0, [])
    assert make("report", *study)[0] == 0 and "Shrunk by BUDGET=fit" in page() and "No run can be made" not in page()


def test_a_table_and_its_names_go_through_make(make, small, world):
    lines = [f"{path.relative_to(world)};{path.parts[-3]} $1;{path.parts[-2]}\n" for path in world.glob("tree/*/*/*")]
    write(Path("t.csv"), "path;domain;class\n" + "".join(lines))
    write(Path("n.csv"), "moon,crescent\n")
    study = [*small, f"DOMAINS_ROOT={world}", "TABLE=t.csv", "NATURAL=photo $1", "TEST_DOMAINS=sketch $1", "SEEDS=0"]
    study += ["CLASS_NAMES=n.csv", "TERMS=sketch $1=<i>doodle; photo $1=snap"]
    assert make("inspect", *study)[0] == 0
    inspected = Path("work/inspect/index.html").read_text()
    assert "&lt;i&gt;doodle" in inspected and "<i>" not in inspected and "crescent" in inspected
    write(Path("n.csv"), "moon,new moon\n")
    assert make("quick", *study)[::2] == (0, [1, 2, 3, 4, 6]) and "new moon" in page()


def test_the_lite_study_on_a_miniature_domainnet(make, tmp_path, monkeypatch):
    get_data = STAGES[0]
    held_out = dict(zip(common.HELD_OUT, get_data.PICTOGRAMS.values(), strict=False))
    monkeypatch.setattr(get_data, "PICTOGRAMS", held_out | {"sun": "☀"})
    monkeypatch.setattr(common, "PROMPTS", common.PROMPTS[:2])
    monkeypatch.setattr(common, "prompt_tokens", common.prompt_tokens.__wrapped__)
    for name in ("TRAIN_IMAGES", "NATURAL_IMAGES", "TEST_IMAGES"):
        monkeypatch.setattr(get_data, name, 1)

    def fetch(dataset, out, mirror):
        for name, data in get_data.domainnet_files(get_data.np.random.default_rng(0)):
            write(out / name, data)

    monkeypatch.setattr(get_data, "fetch", fetch)
    assert "78 0 78" in " ".join(make("plan", "STUDY=lite")[1].split())
    study = ["STUDY=lite", "TEST_DOMAINS=sketch", "SETUPS=cg-high", "SEEDS=0", "EPOCHS=1", "BATCH=16", "JOBS=1"]
    code, output, ran = make("reproduce", *study, "TRAIN_FLAGS=--micro-batch 16 --precision fp32 --snapshot-every 0")
    assert code == 0 and (ran.count(0), ran.count(3)) == (1, 3), output[-2000:]
    assert common.Domains(Path("work/lite")).image(0).size == (64, 64)
    assert "The setups: RN-lite" in Path("work/lite/report/index.html").read_text()


def test_starting_weights_that_are_written_again_stop_the_study(make, small, finished, capsys):
    shutil.copy(finished / "model.pt", "start.pt")
    write(Path("r.toml"), 'new = ""\nwarm = "--init start.pt"\n')
    study = ["compare", *small, "RECIPES=r.toml", "SEEDS=0"]
    assert make(*study)[0] == 0
    capsys.readouterr()
    assert make(*study)[::2] == (0, [6]) and re.search("difference of warm.*may have seen", capsys.readouterr().out)
    shutil.copy(finished / "epochs/0.pt", "start.pt")
    code, output, _ = make(*study)
    assert code and "data (init): was" in output

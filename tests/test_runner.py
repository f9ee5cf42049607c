"""The runner's targets: the paper's list of runs, and miniature studies through all of the phases."""

import collections
import csv
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    STAGES,
    TRAIN,
    assert_identical,
    encoded,
    picture,
    read,
    reference,
    snapshot,
    stage,
    table,
    weights,
    write,
)
from PIL import Image

import common
import results
from clipstudy.cli import UserError
from runner import plan, plan_file, targets
from runner.variables import Variables

EXPERIMENTS = "main upper diversity allow overlap towers bases objectives features quickdraw"
DOMAINS = ["clipart", "infograph", "painting", "quickdraw", "real", "sketch"]


def page():
    return Path("work/report/index.html").read_text()


def trainings(outcome):
    assert not outcome.failure
    lines = [line.partition("03_train.py")[2] for line in outcome.output.splitlines() if "03_train.py" in line]
    return [STAGES[3].parse_args(shlex.split(line)) for line in lines]


def rows(experiment, **given):
    return plan.rows_of(Variables(given), [experiment])


# ---- The plan


def test_the_paper_study_lists_each_run_once_with_the_default_settings(make):
    outcome = make("jobs", "STUDY=paper", "DATA=/datasets", "GPUS=4")
    runs = trainings(outcome)
    assert not outcome.stages and outcome.output.count("--nproc_per_node 4") == len({str(run) for run in runs}) == 383
    assert all(getattr(run, key) is None for run in runs for key in ("epochs", "batch_size", "lr", "warmup"))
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
    assert {run.budget for run in runs} == {"paper"} and not Path("work").exists()


def test_the_paper_studys_mixtures_are_the_authors(make):
    def key(domains, test, allow, captions):
        return frozenset(DOMAINS if domains == "all" else domains.split(",")), test or "-", float(allow), captions

    lines = csv.DictReader(reference("reference/mixtures.tsv").read_text().splitlines(), delimiter="\t")
    runs = [run for run in trainings(make("jobs", "STUDY=paper", "SEEDS=0")) if not run.imagenet_sketch]
    assert {key(r.domains, r.test_domain, r.allow, r.captions) for r in runs} == {
        key(*[*row.values()][:4]) for row in lines
    }


def test_folds_take_their_own_seed_unless_seeds_are_named():
    def replicates(experiment, **given):
        return sorted({(row.fold, row.seed) for row in rows(experiment, SETUPS="cg-low", **given)})

    assert replicates("main") == replicates("quick", STUDY="paper") == [(0, 0), (0, 1), (0, 2)]
    assert replicates("upper") == [(0, 0)]
    assert replicates("main", FOLDS="3") == [(0, 0), (1, 1), (2, 2)]
    assert replicates("main", FOLDS="3", SEEDS="5,6") == [(fold, seed) for fold in range(3) for seed in (5, 6)]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("plan SEEDS=x", "SEEDS cannot be"),
        ("plan FOLDS=9", "FOLDS=4 at most"),
        ("plan ALLOWS=2", "ALLOWS cannot be"),
        ("main EPOCH=3", "EPOCH is not a variable"),
        ("main BUDGET=fit", "BUDGET is paper or natural"),
        ("main TEST_DOMAINS=skatch", "choose from: clipart"),
        ("main DEVICE=gpu", "DEVICE is cpu or cuda"),
        ("main SETUPS=cg", "cg-low, cg-high"),
        ("main TRAIN_FLAGS=--seed=1", "cannot hold --seed"),
        ("main TRAIN_FLAGS=--rate=1", "unrecognized arguments: --rate"),
        ("main BASE=none BASE_SOURCE=x", "add BASE=<name>"),
        ("compare", "compare needs RECIPES"),
        ("mian", "mian is not a target or an experiment"),
        ("main FLAGS.ckaa=--classes=held-out", "FLAGS.ckaa names no analysis"),
        ("main ADDED.skech=clipart", "ADDED.skech names no test domain"),
    ],
)
def test_a_slip_is_named_before_anything_is_made(words, message, make):
    outcome = make(*words.split())
    assert message in outcome.failure and not outcome.stages


def test_a_variable_in_the_environment_is_refused_with_the_spelling_that_works(make, monkeypatch):
    monkeypatch.setenv("EPOCHS", "77")
    assert "put EPOCHS=77 after the target" in make("main").failure
    assert {run.epochs for run in trainings(make("jobs", "EPOCHS=77"))} == {77}


def test_folders_that_a_cluster_exports_are_ignored_with_a_note(make, monkeypatch):
    monkeypatch.setenv("WORK", "/scratch/me")
    monkeypatch.setenv("DATA", "/data/me")
    outcome = make("jobs")
    assert {str(run.work) for run in trainings(outcome)} == {"work/demo"}
    assert "WORK is set in the environment, where it is ignored" in outcome.output and "DATA is set" in outcome.output


@pytest.mark.parametrize(("target", "start"), [("jobs", "OMP_NUM_THREADS"), ("script", "#!/bin/sh")])
def test_no_note_gets_among_the_printed_commands(target, start, make, monkeypatch, capsys):
    make()
    monkeypatch.setenv("WORK", "/scratch/me")
    targets.make([target, "EXPERIMENTS=quick"])
    printed = capsys.readouterr()
    assert printed.out.startswith(start) and "note:" not in printed.out and "note: WORK" in printed.err


def test_the_laptop_studies_use_the_cpu_unless_a_gpu_is_asked_for(make):
    def devices(*words):
        return {run.device for run in trainings(make("jobs", "EXPERIMENTS=quick", *words))}

    assert devices() == devices("STUDY=small") == {"cpu"}
    assert devices("STUDY=small", "DEVICE=cuda") == {"cuda"}
    assert devices("STUDY=small", "MODEL=RN50") == devices("STUDY=paper") == {None}


def test_the_mirror_reaches_stage_00(make):
    assert "styles --out data --mirror http://mirror" in make("script", "STUDY=small", "MIRROR=http://mirror").output


def test_a_missing_dataset_stops_the_study_and_plan_needs_none(make, tmp_path):
    for name in ("domainnet/real_train.txt", "cc3m/x", "cc12m/x"):
        write(tmp_path / "data" / name, "")
    outcome = make("reproduce", "STUDY=paper", "SEEDS=0")
    assert not outcome.stages and "can run without them: bases features" in outcome.failure
    outcome = make("plan", "STUDY=paper", "EXPERIMENTS=main", "SAMPLES_PER_S=1000")
    assert not outcome.stages and "data/imagenet/train" in outcome.output and not (tmp_path / "work").exists()
    samples = 48 * 620_000 * 32
    assert f"main 48 0 48 {samples / 1e6:.2f} {samples / 1000 / 3600:.1f}" in " ".join(outcome.output.split())
    assert f"about {48 * 4 * 102e6 / 1e9:.1f} GB" in outcome.output


def test_the_plan_of_ones_own_data_counts_its_rows(make, small):
    assert "main 3 0 3 0.17" in " ".join(make("plan", *small, "EXPERIMENTS=main", "EPOCHS=1000").output.split())  # 56
    assert "roughly" in make("plan").output and "roughly" not in make("plan", *small, "EXPERIMENTS=main").output
    assert "FOLDS=2 at most" in make("plan", *small, "FOLDS=9").failure


@pytest.mark.parametrize(
    ("model", "analyses"), [("convnext_tiny", {"embeddings"}), ("Conv-tiny", {"embeddings", "cka", "circuits"})]
)
def test_no_analysis_is_planned_that_would_be_refused(model, analyses):
    assert {name for row in rows("quickdraw", MODEL=model) for name in row.analyses} == analyses


def recipe_runs(tmp_path, text):
    given = {"STUDY": "paper", "MODEL": "RN-tiny", "SETUPS": "cg-high", "SEEDS": "0", "TEST_DOMAINS": "sketch"}
    return {row.recipe: row.run for row in rows("compare", RECIPES=str(write(tmp_path / "r.toml", text)), **given)}


def test_recipes_that_are_equal_share_their_runs(tmp_path):
    recipes = {
        "base": "",
        "spelled-out": "--negatives all --lr=0.001 --model RN-tiny --captions standard --workers 2 --tensorboard",
        "one": "--augment flip,jitter --negatives same-domain",
        "same": "--negatives=same-domain --augment 'jitter, flip'",
        "other": "--lr 3e-3",
        "aligned": "--captions aligned --objective siglip",
    }
    found = recipe_runs(tmp_path, "\ufeff" + "".join(f'{name} = "{flags}"\r\n' for name, flags in recipes.items()))
    assert found["base"] == found["spelled-out"] == "RN-tiny_clip_imagenet-captions_all_test-sketch_seed0"
    assert found["one"] == found["same"] and len(set(found.values())) == 4
    assert found["aligned"] == "RN-tiny_siglip_imagenet-captions_all_test-sketch_aligned_seed0"
    assert found["other"] == found["base"] + "_lr-0_003-5bbe51"  # as stored studies have it


def test_a_recipes_name_may_have_a_point_in_it(tmp_path):
    found = recipe_runs(tmp_path, 'base = ""\nlr-0.01 = "--lr 0.01"\nlr-0.003 = "--lr 0.003"\n')
    assert list(found) == ["base", "lr-0.01", "lr-0.003"] and len(set(found.values())) == 3


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('a = ""', "then one for each other recipe"),
        ('a = ""\nb = --lr 1', "line 2"),
        ('a = ""\nb = "--seed 1"', "b cannot hold --seed"),
        ('a = ""\nb = "lr 1"', "'lr' is not a flag"),
        ('a = ""\n[b]\nlr = 1', "such as"),
        ('a = ""\né = "--lr 1"'.encode("cp1252"), "UTF-8"),
    ],
)
def test_a_faulty_file_of_recipes_is_named_with_its_cause(text, message, tmp_path):
    with pytest.raises(UserError, match=message):
        recipe_runs(tmp_path, text)


# ---- Whole studies


@pytest.fixture
def miniature(tmp_path, monkeypatch):
    """The paper's datasets, in `my data`."""
    get_data = STAGES[0]
    held_out = dict(zip(common.HELD_OUT, get_data.PICTOGRAMS.values(), strict=False))
    monkeypatch.setattr(get_data, "PICTOGRAMS", held_out | {"sun": "☀", "star": "★", "moon": "☾"})
    monkeypatch.setattr(get_data, "IMAGENET_ONLY", {281: "🐱", 345: "🐮"})
    monkeypatch.setattr(get_data, "photos", lambda rng, _, photos=get_data.photos: photos(rng, 1))
    for name in ("TRAIN_IMAGES", "NATURAL_IMAGES", "TEST_IMAGES"):
        monkeypatch.setattr(get_data, name, 1)
    stage(0, "demo", "--out", tmp_path / "my data")
    return tmp_path / "my data"


def test_the_paper_study_on_miniature_datasets(make, miniature, tmp_path, monkeypatch):
    write(miniature / "imagenet/val/n01440764/a.JPEG", picture(0))
    settings = (
        "STUDY=paper MODEL=RN-tiny TOWERS=ViT-tiny SEEDS=0 TEST_DOMAINS=sketch VARIANT_SETUPS=cg-high ALLOWS=0.05"
    )
    settings += " ADDED.sketch=clipart SKETCH_ADDED_TO=cg-high SKETCH_CLASSES=1 EPOCHS=1 BATCH=16 FLAGS.sae=--epochs=1"
    settings += " FLAGS.embeddings=--projection=pca SETUPS=cg-low,cg-high WEB_BASES=cc12m OBJECTIVES=siglip"
    study = [*settings.split(), "FLAGS.circuits=--classes axe --steps 2", "DATA=my data"]
    study.append("TRAIN_FLAGS=--precision fp32 --snapshot-every 0")

    outcome, work = make("reproduce", *study), tmp_path / "work"
    assert not outcome.failure and outcome.output.rstrip().count("Report: work/report/index.html") == 1
    planned = results.Study(work).plan.rows
    names = {row.run for row in planned}
    assert " ".join(dict.fromkeys(row.experiment for row in planned)) == EXPERIMENTS
    assert outcome.stages.count(3) == outcome.stages.count(4) == len(names)
    assert {path.parent.name for path in work.glob("runs/*/eval.json")} == names
    figures = {path.stem.split("-RN")[0] for path in work.glob("report/figures/*.pdf")}
    assert figures >= {*EXPERIMENTS.split(), "embeddings", "cka", "circuit", "setups"} - {"features"}
    assert (work / "report/tables/published.tex").exists() and not (work / "report/tables/missing.csv").exists()
    assert all(row["ImageNet (%)"] or "supervised" in row["run"] for row in table(work, "runs"))

    assert not trainings(make("jobs", *study))
    assert "--epochs: was 1, now 64" in make("main", *study, "EPOCHS=64").failure
    before = snapshot(work / "runs")
    miniature.rename(tmp_path / "local")
    monkeypatch.setattr(STAGES[6], "build", lambda *_: None)
    outcome = make("reproduce", *study, "DATA=local")
    assert not outcome.failure and set(outcome.stages) == {1, 2, 6} and snapshot(work / "runs") == before


def test_the_readmes_torchrun_line_needs_only_domainnet_and_cc3m(make, miniature):
    for name in ("imagenet", "imagenet-captions", "imagenet-sketch", "cc12m"):
        shutil.rmtree(miniature / name)
    miniature.rename("data")
    assert not make("splits", "STUDY=paper", "SEEDS=0").failure
    stage(3, "--base", "cc3m", "--domains", "all", "--model", "RN-tiny", "--batch-size", 64, "--epochs", 1)
    assert Path("work/runs/RN-tiny_clip_cc3m_all_seed0/model.pt").exists()


def test_the_lite_study_on_a_miniature_domainnet(make, miniature, monkeypatch):
    monkeypatch.setattr(STAGES[0], "fetch", lambda *_: None)
    assert "once each 78 0 78" in " ".join(make("plan", "STUDY=lite").output.split())
    study = ["STUDY=lite", "DATA=my data", "TEST_DOMAINS=sketch", "SETUPS=cg-high", "BUDGET=paper", "EXPERIMENTS=main"]
    assert not make("splits", *study).failure and common.Domains(Path("work/lite")).image(0).size == (64, 64)
    (run,) = trainings(make("jobs", *study, "SEEDS=0"))
    assert (run.model, run.base, run.batch_size) == ("RN-lite", "none", 512)


def test_the_plan_grows_with_each_command_until_the_settings_change(make, small):
    assert make("quick", *small, "SEEDS=0").stages == [1, 2, 3, 4, 6]
    assert make("quick", *small, "SEEDS=1").stages == [1, 2, 3, 4, 6] and table("work", "main")[0]["from"] == "2 seeds"
    assert make("quick", *small, "SEEDS=0", "MODEL=ViT/tiny").stages == [1, 2, 3, 4, 6]
    assert "The verdicts are about the model ViT-tiny," in page()
    assert len({row["run"] for row in table("work", "other-runs")}) == 2


def test_folds_hold_out_other_classes_and_the_report_keeps_them_all(make, small, world, tmp_path):
    tree = shutil.copytree(world / "tree", tmp_path / "tree")
    study = [*small, "HELD_OUT=anchor,star", f"DOMAINS_ROOT={tree}"]
    assert "FOLDS=4 at most" in make("quick", *study, "FOLDS=5").failure
    assert make("quick", *study, "FOLDS=3", "SEEDS=0,1").stages.count(3) == 6

    found, data, classes = results.Study("work"), common.Domains(Path("work")), set()
    for run in found.runs.values():
        chosen = [data[row] for row in read(Path(f"work/splits/{run.mixture['name']}.json"))["rows"]["domains"]]
        taught = {row["path"].split("/")[1].replace("_", " ") for row in chosen if row["path"].startswith("sketch/")}
        scored = set(run.scores["domains"]["sketch"]["held_out"]["per_class"])
        assert scored == set(data.classes) - taught and len(scored) == 2
        classes |= scored
    assert len(classes) == 6

    shutil.rmtree(tree)
    assert make("report", "prune", "WORK=work", "FOLDS=3").stages == [6]
    assert table("work", "experiments") == [{"experiment": "main", "state": "6 of 6 runs scored"}]


def test_report_and_prune_write_no_plan_into_a_folder_of_runs_made_by_hand(make, work, run):
    stage(4, run, "--work", work)
    before = snapshot(run)
    assert not make("prune", "report", "WORK=work").failure and not (work / "plan.json").exists()
    assert before.keys() - snapshot(run).keys() == {"epochs/0.pt", "epochs/1.pt"}
    assert table(work, "main")[0]["setup"] == "CG high"


def test_a_folder_keeps_the_budget_of_its_runs(make, small, work):
    stage(3, *TRAIN, "--base", "none", "--epochs", 1, "--batch-size", 24, "--micro-batch", 24, "--warmup", 1)
    assert make("quick", *small, "SEEDS=0").stages == [1, 2, 4, 6]
    assert [row.mixture for row in results.Study(work).plan.rows] == ["all_test-sketch"]


def test_a_failed_analysis_costs_no_scores(make, small):
    outcome = make("main", *small, "SEEDS=0,1", "FLAGS.cka=--classes nothing")
    assert outcome.stages == [1, 2, 3, 4, 5, 3, 4, 5, 6] and "a step failed" in outcome.failure
    assert table("work", "main")[0]["from"] == "2 seeds"


def test_an_experiment_that_cannot_apply_is_said_to(make, small):
    assert "quickdraw has no runs" in make("quickdraw", *small).failure
    assert not make("reproduce", *small, "EXPERIMENTS=quick quickdraw", "SEEDS=0").failure
    assert table("work", "experiments")[1] == {"experiment": "quickdraw", "state": "not applicable to this dataset"}


def test_a_table_and_its_names_reach_the_page_of_inspect(make, small, world):
    lines = [f"{path.relative_to(world)};{path.parts[-3]} $1;{path.parts[-2]}\n" for path in world.glob("tree/*/*/*")]
    write(Path("t.csv"), "path;domain;class\n" + "".join(lines))
    write(Path("n.csv"), "moon,crescent\n")
    study = [*small, f"DOMAINS_ROOT={world}", "TABLE=t.csv", "NATURAL=photo $1", "TEST_DOMAINS=sketch $1"]
    assert make("inspect", *study, "CLASS_NAMES=n.csv", "TERMS=sketch $1=<i>doodle; photo $1=snap").stages == [1, 2, 6]
    inspected = Path("work/inspect/index.html").read_text()
    assert "&lt;i&gt;doodle" in inspected and "<i>" not in inspected and "crescent" in inspected
    assert "all_test-sketch__1_natural" in inspected and not Path("work/plan.json").exists()


def test_a_command_that_starts_no_run_changes_nothing(make, small):
    assert not make("quick", *small, "SEEDS=0").failure
    before = snapshot(Path("work"))
    outcome = make("upper", *small, "BATCH=5000")
    assert "larger than" in outcome.output and "no step succeeded" in outcome.failure
    assert "no longer be about" not in outcome.output
    assert "--epochs: was 1, now 2" in make("quick", "upper", *small, "SEEDS=0", "EPOCHS=2").failure
    assert {name: digest for name, digest in snapshot(Path("work")).items() if not name.startswith("logs/")} == {
        name: digest for name, digest in before.items() if not name.startswith("logs/")
    }


def test_two_commands_at_once_both_get_into_the_plan(make, small, monkeypatch):
    def train_while_another_command_runs(plain=STAGES[3].main):
        monkeypatch.setattr(STAGES[3], "main", plain)
        targets.make(["quick", *small, "SEEDS=1"])
        plain()

    monkeypatch.setattr(STAGES[6], "build", lambda *_: None)
    monkeypatch.setattr(STAGES[3], "main", train_while_another_command_runs)
    assert not make("quick", *small, "SEEDS=0").failure
    assert {row.seed for row in results.Study("work").plan.rows} == {0, 1}


def test_the_runs_of_an_interrupted_command_are_named_until_the_first_command_is_repeated(make, small, monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    study = ["quick", *small, "SETUPS=leave-out,cg-low"]
    assert not make(*study, "SEEDS=0").failure
    planned = results.Study("work").plan.rows
    with monkeypatch.context() as patch:
        patch.setattr(STAGES[4], "main", interrupt)
        assert make(*study, "SEEDS=7").failure
    assert "natural_seed7" in make("report", "WORK=work").output
    assert "seed7" not in make(*study, "SEEDS=0").output and results.Study("work").plan.rows == planned


def test_another_domain_for_claim_4b_replaces_the_earlier_one(tmp_path):
    variables = Variables({"WORK": str(tmp_path)})
    earlier = rows("quickdraw", DOODLES="sketch", SEEDS="0")[0]
    write(variables.folder_of(earlier.run) / "eval.json", "{}")
    assert plan_file.is_kept(earlier, rows("quickdraw", DOODLES="sketch", SEEDS="1"), variables)
    assert plan_file.is_kept(earlier, rows("main"), variables)
    assert not plan_file.is_kept(earlier, rows("quickdraw", DOODLES="clipart", SEEDS="0"), variables)


def test_a_domain_that_lacks_the_held_out_classes_gets_no_runs(make, small, world, tmp_path):
    tree = shutil.copytree(world / "tree", tmp_path / "tree")
    for name in ("anchor", "star"):
        shutil.rmtree(tree / "cartoon" / name)
    study = [*small, f"DOMAINS_ROOT={tree}", "HELD_OUT=anchor,star", "EXPERIMENTS=main", "TEST_DOMAINS="]
    outcome = make("jobs", *study)
    assert {run.test_domain for run in trainings(outcome)} == {"sketch"} and "cartoon has no test" in outcome.output
    found = {(run.test_domain, run.fold) for run in trainings(make("jobs", *study, "FOLDS=2"))}
    assert found == {("sketch", 0), ("sketch", 1), ("cartoon", 1)}
    assert "choose other HELD_OUT" in make("main", *study, "TEST_DOMAINS=cartoon").failure


@pytest.mark.parametrize("names", [["-90%", "-15"], [f"a domain with a rather long name, {i:02}" for i in range(19)]])
def test_domains_with_awkward_names_get_a_whole_study(names, make, small, tmp_path):
    for d, domain in enumerate(["photo", *names]):
        for c, name in enumerate(["star", "moon", "heart"]):
            for i in range(30 if domain == "photo" else 4 + 20 * (len(names) == 2)):
                noise = np.random.default_rng([d, c, i]).integers(0, 256, (16, 16), np.uint8)
                write(tmp_path / "tree" / domain.replace(",", "") / name / f"{i}.png", encoded(Image.fromarray(noise)))
    test = names[0].replace(",", "")
    study = [*small, f"DOMAINS_ROOT={tmp_path}/tree", "HELD_OUT=star", f"TEST_DOMAINS={test}", "SETUPS=leave-out"]
    assert not make("quick", *study, "SEEDS=0").failure
    assert [row["test domain"].lstrip("'") for row in table("work", "main")] == [test]


def test_the_printed_script_makes_the_same_run_as_make(make, small):
    study = [*small, "SEEDS=0", "EXPERIMENTS=quick"]
    script = make("script", *study, "WORK=by hand").output
    assert script.startswith("#!/bin/sh\nset -e\n")
    shutil.rmtree("by hand")
    for command in re.findall(r"/0(\d)_\w+\.py (.*)", script):
        stage(int(command[0]), *shlex.split(command[1]))
    assert not make("reproduce", *study).failure
    (run,) = Path("work/runs").glob("[!.]*")
    assert_identical(weights(run), weights(Path("by hand/runs", run.name)))
    assert table("by hand", "main") == table("work", "main")


def test_the_small_study_plans_what_each_claim_needs():
    def planned(experiment, analysis=None):
        found = rows(experiment, STUDY="small")
        return {(r.setup, *r.options.values(), r.fold) for r in found if not analysis or analysis in r.analyses}

    assert planned("overlap") == {
        (*what, k) for what in (("CG high", "A"), ("CG high", "B"), ("leave-out",)) for k in range(5)
    }
    assert planned("features", "sae") == {(setup, k) for setup in results.SETUPS for k in range(5)}
    assert planned("quickdraw", "circuits") == {("CG high", "aligned", k) for k in range(5)}

"""results.py and 06_report.py, on result files with known contents."""

import csv
import itertools
import math
import shutil

import numpy as np
import pytest
from helpers import TINY, picture, read, refused, stage, table, write
from planted import SETUPS, draw_dataset, edit, hold_out, name_recipes, plant, replicate, reported
from scipy import stats

import results
from clipstudy import (
    files,
)


def findings(work):
    return results.findings(results.Study(work))


def page(work):
    return (work / "report/index.html").read_text()


# ---- The claims


@pytest.mark.parametrize(("step", "verdict"), [(5, "supported"), (-5, "contradicted"), (0, "undecided")])
def test_the_first_three_claims_can_get_each_verdict(step, verdict, bed):
    write(bed / "s/n01631663/0.JPEG", picture(0, "gear", "sketch"))
    stage(1, "imagenet-sketch", "--source", bed / "s", "--mapping", write(bed / "m.json", "{}"), "--work", bed)
    runs = [(SETUPS[setup], rank, []) for setup, rank in zip(SETUPS, (-2, 1, -1, 0), strict=True)]
    runs += [("all sketch", rank, ["--imagenet-sketch", f"--keep-classes={keep}"]) for rank, keep in ((2, 4),)]
    for mixture, rank, flags in runs:
        replicate(bed, mixture, 25 + step * rank, *flags)
    found = findings(bed)[:3]
    assert [finding.verdict for finding in found] == [verdict] * 3
    values = [score.estimate.value for finding in found for score in finding.contrasts.values()]
    assert values == pytest.approx([6 * step, 2 * step, 4 * step, 4 * step])


@pytest.fixture(scope="module")
def five_domains(tmp_path_factory):
    return draw_dataset(tmp_path_factory.mktemp("five"), ("a", "b", "c", "real", "sketch"), tests=20)


@pytest.mark.parametrize(
    ("step", "count", "verdict"), [(1, 6, "supported"), (-1, 6, "contradicted"), (1, 4, "undecided")]
)
def test_the_fourth_claim_takes_five_mixtures_that_hold_the_test_domain(step, count, verdict, five_domains, tmp_path):
    work = shutil.copytree(five_domains, tmp_path / "work")
    for rank, domains in enumerate(["sketch", "all", "a,sketch", "b,sketch", "c,sketch", "a,b,sketch"][:count]):
        replicate(work, f"{domains} sketch", 10 + step * rank, cka=rank / 10)
    replicate(work, "a,b,c sketch", 10 - 5 * step, cka=0.9)  # leave-out, which must not count
    found = findings(work)[3]
    assert (found.verdict, found.correlation.value, len(found.points)) == (verdict, pytest.approx(step), count)


def test_one_permutation_serves_all_domains():
    x, y = [1, 2, 3, 4, 5], [2, 1, 3, 5, 4]
    alone = results.correlation_within([(x, y)])
    exact = stats.permutation_test(
        [y], lambda y: stats.spearmanr(x, y).statistic, permutation_type="pairings", alternative="greater"
    )
    assert alone[:2] == pytest.approx((exact.statistic, exact.pvalue), abs=0.01)
    assert results.correlation_within([(x, y), (np.add(x, 50), np.add(y, 9))] * 2) == pytest.approx(alone)


def test_a_verdict_needs_three_paired_replicates(bed):
    for seed in range(2):
        plant(bed, SETUPS["leave-out"], 45, seed=seed)
        plant(bed, SETUPS["CG low"], 5, seed=seed)
    plant(bed, SETUPS["leave-out"], 45, seed=2)
    assert findings(bed)[1].verdict == "undecided" and "needs 3 replicates" in findings(bed)[1].reason
    plant(bed, SETUPS["CG low"], 5, seed=2)
    assert findings(bed)[1].verdict == "supported"
    plant(bed, SETUPS["CG low"], 50, seed=2)  # unstable seeds
    assert findings(bed)[1].verdict == "undecided" and "would need about 7 replicates" in findings(bed)[1].reason


def test_the_first_claim_needs_both_contrasts(bed):
    for mixture, right in zip(SETUPS.values(), (10, 30, 20, 10), strict=True):
        replicate(bed, mixture, right)
    assert [finding.verdict for finding in findings(bed)[:2]] == ["undecided", "supported"]


def test_a_bias_is_told_from_recognition(bed):
    replicate(bed, SETUPS["leave-out"], 40, among=43)
    replicate(bed, SETUPS["CG low"], 6, among=43)
    row = reported(bed)[2]
    assert (row["verdict"], row["verdict among held-out classes"]) == ("supported", "undecided")
    assert (row["value"], row["among held-out classes"], row["from"]) == ("68.0", "0.0", "sketch; 3 seeds")
    assert "the gap may be a bias" in page(bed) and "these classes only: c0, c1, c2, c3" in page(bed)


def test_areas_are_compared_only_between_like_setups(bed):
    for mixture, area in zip(SETUPS.values(), (0.1, 0.2, 0.3, 0.5), strict=True):
        for seed in range(3):
            plant(bed, mixture, 20, seed=seed, area=area * (1 + seed / 10))
    rows = reported(bed, "contrasts")
    assert [row["area"] for row in rows] == ["11.0", "22.0", "", ""]
    expected = stats.ttest_1samp([20, 22, 24], 0).confidence_interval()
    assert (float(rows[1]["area, low"]), float(rows[1]["area, high"])) == pytest.approx(expected)


def test_no_verdict_rests_on_a_model_that_has_not_learned(bed):
    replicate(bed, SETUPS["leave-out"], 40)
    replicate(bed, SETUPS["CG low"], 5)
    plant(bed, SETUPS["CG low"], 5, natural=0.13)  # chance is 0.125
    assert findings(bed)[1].verdict == "undecided" and "cannot be told from chance" in findings(bed)[1].reason


@pytest.mark.parametrize(
    ("file", "key", "values", "cause"),
    [
        ("config.json", "behaviour", ([1, 2.5], [1, 4]), "how the code trains"),
        ("config.json", "model_config", ({"width": 1}, {"width": 2}), "the model's shape"),
        ("eval.json", "made_from", ({"behaviour of clip": [7]}, {"behaviour of clip": [9]}), "how the code scores"),
    ],
)
def test_sides_that_were_made_otherwise_get_no_verdict(file, key, values, cause, bed):
    sides = [replicate(bed, SETUPS["leave-out"], 40), replicate(bed, SETUPS["CG low"], 5)]
    for folder in sides[0]:
        edit(folder / file, **{key: values[0]})
    assert findings(bed)[1].verdict == "supported"  # runs that record nothing are taken as they are
    for folder in sides[1]:
        edit(folder / file, **{key: values[1]})
    assert findings(bed)[1].verdict == "undecided" and cause in findings(bed)[1].reason


def test_over_folds_the_interval_is_students(bed):
    hold_out(bed, "c0,c1")
    for fold, right in enumerate((30, 32, 35)):
        for seed in (0, 1):
            plant(bed, SETUPS["leave-out"], right + 2 * seed, seed=seed, fold=fold)
            plant(bed, SETUPS["CG low"], 10, seed=seed, fold=fold)
    found = results.Study(bed).difference_between("leave-out", "cg-low", ["sketch"])
    assert found.replicates == pytest.approx([42, 46, 52]) and found.verdict == "supported"
    assert found.estimate[1:] == pytest.approx(stats.ttest_1samp([42, 46, 52], 0).confidence_interval())
    for wrong, choices in ((("leave-out", "low"), "cg-low"), (("leave-out", "cg-low", ["x"]), "domains: sketch")):
        with pytest.raises(results.ResultsError, match=choices):
            results.Study(bed).difference_between(*wrong)


def test_a_setup_that_lacks_folds_is_not_drawn_beside_the_others(bed):
    hold_out(bed, "c0,c1")
    for fold in range(3):
        for mixture in ("other,real sketch", "real,sketch sketch", "real,sketch other"):
            plant(bed, mixture, 20, seed=fold, fold=fold)
    plant(bed, "other,real other", 30)  # CG low, in one fold
    rows = [(row["test domain"], row["setup"], row["held-out"]) for row in reported(bed, "main")]
    assert rows == [("other", "leave-out", "40.0"), ("sketch", "leave-out", "40.0"), ("sketch", "CG low", "40.0")]
    assert table(bed, "claims")[2]["from"] == "sketch; 3 folds"


def test_a_seed_that_one_domain_lacks_in_one_of_two_folds_stays_paired(bed):
    hold_out(bed, "c0,c1")
    for fold, mixture in itertools.product(range(2), ("other,real sketch", "real,sketch other")):
        runs = replicate(bed, mixture, 20, fold=fold)
    shutil.rmtree(runs[-1])
    study = results.Study(bed)
    design = study.score(study.setup("leave-out")).design
    assert design == [*itertools.product(["other", "sketch"], [0], range(3))]


def test_one_held_out_class_has_no_recognition_score(bed):
    hold_out(bed, "c0")
    plant(bed, SETUPS["leave-out"], 20, among=50)
    assert [(row["held-out"], row["among held-out"]) for row in reported(bed, "main")] == [("40.0", "")]


@pytest.mark.parametrize(("seeds", "seed_noise"), [(3, 0), (3, 0.05), (5, 0.15)])
def test_intervals_cover_the_truth(seeds, seed_noise):
    rng, covered = np.random.default_rng(0), np.zeros(2)
    labels, chance = np.repeat(range(6), [5, 10, 20, 40, 60, 100]), np.linspace(0.2, 0.6, 6)
    for _ in range(400):
        difficulty = rng.random(len(labels))
        a, b = (1.0 * (difficulty < chance[labels] + gain + rng.normal(0, seed_noise, (seeds, 1))) for gain in (0.2, 0))
        found = results.proportion([(b, labels)]), results.difference([(a - b, labels)])
        covered += [e.low <= truth <= e.high for e, truth in zip(found, (40, 20), strict=True)]
    assert (covered / 400 > 0.93).all()


def test_one_class_and_one_seed_give_wilsons_interval():
    found = results.proportion([(1.0 * (np.arange(500) < 100)[None], np.zeros(500))])
    assert found[1:] == pytest.approx(100 * np.array(stats.binomtest(100, 500).proportion_ci(method="wilson")))


# ---- Recipes


def test_intervals_widen_with_the_number_of_distinct_recipes(bed):
    gains, recipes = np.array([8, 11, 14]), {"base": replicate(bed, "all sketch", 20, lr=0)}
    recipes["twin"] = recipes["base"]
    for count in (1, 2, 3):
        recipes[f"r{count}"] = [plant(bed, "all sketch", 20 + gain, seed=i, lr=count) for i, gain in enumerate(gains)]
        name_recipes(bed, recipes)
        found = {(c.recipe, c.measure): c for c in results.comparisons(results.Study(bed))}
        # By hand: four classes of 50 images, each with two imaginary ones.
        per_image = (np.arange(50) >= 20) * (np.arange(50) < 20 + gains[:, None])
        mean, square = per_image.mean(0).sum() / 52, ((per_image.mean(0) ** 2).sum() + 2) / 52
        quantile = 1 - 0.025 / count
        images, seeds = (square - mean**2) / 50 / 4, (gains / 50).var(ddof=1) / 3
        reach = 100 * math.sqrt(stats.norm.ppf(quantile) ** 2 * images + stats.t.ppf(quantile, 2) ** 2 * seeds)
        for measure in ("held-out", "seen"):
            assert found["r1", measure].difference == pytest.approx((22, 22 - reach, 22 + reach))
            assert found["r1", measure].baseline == pytest.approx(40)
        assert found["r1", "held-out"].verdict == ("higher" if reach < 22 else "undecided")
        assert found["twin", "held-out"].difference == (0, 0, 0)
    assert reach > 22


def test_a_recipe_that_helps_every_setup_changes_no_contrast(bed):
    recipes = {}
    for name, rights in {"base": (20, 10), "all": (35, 25), "cure": (20, 22)}.items():
        recipes[name] = replicate(bed, SETUPS["leave-out"], rights[0], lr=name) + replicate(
            bed, "all sketch", rights[1], lr=name
        )
    name_recipes(bed, recipes)
    rows = [row for row in reported(bed, "recipes") if row["measure"] == "held-out" and "CG high" in row["setup"]]
    assert [[row[key] for key in ("recipe", "setup", "baseline", "difference", "verdict")] for row in rows] == [
        ["all", "CG high", "20.0", "30.0", "higher"],
        ["all", "leave-out − CG high", "20.0", "0.0", "undecided"],
        ["cure", "CG high", "20.0", "24.0", "higher"],
        ["cure", "leave-out − CG high", "20.0", "-24.0", "lower"],
    ]


def test_a_change_in_cka_needs_every_run_analysed_and_by_the_same_code(bed):
    recipes = {"a": replicate(bed, "all sketch", 20, lr=1, cka=0.2)}
    recipes["b"] = [plant(bed, "all sketch", 20, lr=2, seed=i, cka=0.5 + i / 100) for i in range(3)]
    name_recipes(bed, recipes)
    (row,) = reported(bed, "recipes-cka")
    assert float(row["difference"]) == pytest.approx(31) and row["verdict"] == "higher on these test images"
    edit(recipes["b"][0] / "analysis/cka.json", made_from={"code": "other"})
    assert "different code" in reported(bed, "recipes-cka")[0]["beware"]
    (recipes["b"][0] / "analysis/cka.json").unlink()
    assert "lack a run" in reported(bed, "recipes-cka")[0]["beware"]


def test_a_plan_of_format_1_counts_no_run_that_was_retrained_otherwise(bed):
    recipes = {"a": replicate(bed, "all sketch", 5, lr=1), "b": replicate(bed, "all sketch", 40, lr=2)}
    name_recipes(bed, recipes)
    assert results.comparisons(results.Study(bed))[0].verdict == "higher"
    edit(recipes["a"][0] / "config.json", args=read(recipes["a"][0] / "config.json")["args"] | {"lr": 3})
    assert {c.verdict for c in results.comparisons(results.Study(bed))} == {"undecided"}


def test_a_plan_of_format_1_waits_for_its_runs(bed):
    runs = replicate(bed, "other,real sketch", 40) + replicate(bed, "real,sketch sketch", 10)
    for lacking, verdict in (([], "supported"), (["untrained"], "undecided")):
        files.write_json(bed / "plan.json", {"headline": [run.name for run in runs] + lacking})
        assert results.findings(results.Study(bed))[1].verdict == verdict


# ---- Runs made by hand


def test_a_renamed_backup_does_not_count(bed):
    old = plant(bed, "all sketch", 5)
    old = old.rename(old.with_name(f"OLD_{old.name}"))
    new = plant(bed, "all sketch", 30)
    assert reported(bed, "main")[0]["held-out"] == "60.0" and table(bed, "other-runs")[0]["run"] == old.name
    new.rename(new.with_name("another"))
    assert not results.Study(bed).plan.rows


def test_budgets_are_not_mixed(bed):
    replicate(bed, "other,real sketch", 40, "--budget=natural")
    replicate(bed, "real,sketch sketch", 10)
    assert "differ in the budget" in results.findings(results.Study(bed))[1].reason
    replicate(bed, "real,sketch sketch", 10, "--budget=natural")
    assert results.findings(results.Study(bed))[1].verdict == "supported"


def test_a_run_from_before_a_setting_pools_with_its_old_value(bed):
    plant(bed, "real", 20)
    for seed, flip in ((1, 0), (2, 0.5)):
        edit(plant(bed, "real", 20, seed=seed, flip=flip) / "config.json", implied={"args": {"flip": 0}})
    assert {key.seed for key in results.Study(bed).setup("natural-only", ["sketch"])} == {0, 1}


def test_tables_hold_the_planted_numbers(bed):
    for mixture, right in zip(SETUPS.values(), (10, 30, 5, 25), strict=True):
        plant(bed, mixture, right)
    plant(bed, "all sketch", 45, "--allow=1")
    plant(bed, "all sketch", 35, "--allow=0.2")
    plant(bed, "all sketch", 15, model="ViT-S-32")
    stage(6, "--published", "--work", bed)
    assert [row["held-out"] for row in table(bed, "main")] == ["20.0", "60.0", "10.0", "50.0"]
    for name, gain in (("upper", "40.0"), ("allow", "20.0"), ("others", "-20.0")):
        assert [row["less the plain setup"] for row in table(bed, name)] == ["", gain]
    assert [*table(bed, "per-class")[0].values()] == ["sketch", "c0", "natural-only", "20.0", "c1", "80.0", "50"]
    assert "second-hand" in page(bed) and "its score is not generalization" in page(bed)

    rows = list(csv.DictReader((bed / "report/results.csv").read_text().splitlines()))
    assert rows == [{k: "" if v is None else str(v) for k, v in row.items()} for row in results.rows(bed)]
    wanted = {"domain": "sketch", "group": "held_out", "metric": "balanced_top1", "setup": "CG high, upper bound"}
    assert [row["value"] for row in rows if wanted.items() <= row.items()] == ["0.9"]
    sketches = [row for row in results.predictions(bed) if row["setup"] == "leave-out" and row["domain"] == "sketch"]
    assert len(sketches) == 400 and sum(row["prediction"] == row["path"].split("/")[1] for row in sketches) == 240


def test_a_folder_with_no_runs_has_a_report(bed):
    assert {row["verdict"] for row in reported(bed)} == {"undecided"} and "1,296 images of 8 classes" in page(bed)


@pytest.mark.parametrize("key", ["domains", "test_set"])
def test_runs_on_other_data_are_refused(key, bed):
    folder = plant(bed, "real", 5)
    if key == "test_set":
        edit(folder / "eval.json", test_set="other")
    else:
        edit(folder / "config.json", data=read(folder / "config.json")["data"] | {key: "other"})
    assert f"{folder} was made from other data" in refused(6, "--work", bed)


def test_names_stay_text_everywhere(tmp_path):
    names = ["<b>x", "=1+1", r"$\x$y", "50%_a", "z{}&#"]
    for d, domain in enumerate(["photo", "<i>$x$"]):
        for c, name in enumerate(names):
            for i in range(6):
                write(tmp_path / "tree" / domain / name / f"=<b>{i}.jpg", picture([d, c, i]))
    here, mixture = ["--work", tmp_path], ["--domains", "all", "--test-domain", "<i>$x$"]
    stage(1, "domains", "--root", tmp_path / "tree", "--natural", "photo", "--held-out", ",".join(names[:4]), *here)
    stage(2, *mixture, "--keep-copies", *here)
    stage(3, "--base", "none", *mixture, *TINY, *here)
    stage(4, *tmp_path.glob("runs/[!.]*"), *here)
    stage(6, *here)  # matplotlib would fail on \x if it read mathematics
    latex = (tmp_path / "report/tables/cells.tex").read_text()
    assert "<b>x" not in page(tmp_path) and "<i>" not in page(tmp_path) and "&lt;b&gt;x" in page(tmp_path)
    assert "'=1+1" in [row["class"] for row in table(tmp_path, "cells")]
    assert all(text in latex for text in (r"50\% a", r"\textless{}b", r"\$\textbackslash{}x\$", r"\{\}\&\#"))
    assert 'src="data:' in page(tmp_path) and 'src="figures' not in page(tmp_path)

    for folder in ("tree", "cache"):
        shutil.rmtree(tmp_path / folder)
    stage(6, *here)
    assert "Images are not shown" in page(tmp_path)

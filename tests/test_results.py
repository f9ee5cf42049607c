"""results.py and clipstudy/plans.py, on result files with known contents."""

import itertools
import math
import shutil
import subprocess
import sys

import numpy as np
import pytest
from helpers import ROOT, picture, read, stage, write
from planted import (
    SETUPS,
    draw_dataset,
    edit,
    hold_out,
    name_recipes,
    plan_rows,
    plant,
    plant_analysis,
    plant_pairs,
    replicate,
    store_plan,
)
from scipy import stats

import common
import results
from clipstudy import plans
from clipstudy.cli import UserError


def claim(work, number):
    return {found.number: found for found in results.findings(results.Study(work))}[number]


def values(scores):
    return {name: score.estimate.value for name, score in scores.items()}


def t_interval(replicates):
    return pytest.approx(tuple(stats.ttest_1samp(replicates, 0).confidence_interval()))


def second_claim_runs(work):
    """Plant runs that support the second claim. Returns those of leave-out, and those of CG low."""
    return replicate(work, SETUPS["leave-out"], 40), replicate(work, SETUPS["CG low"], 5)


def test_it_imports_neither_torch_nor_matplotlib():
    code = "import sys, results; sys.exit(bool({'torch', 'matplotlib', 'common'} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


# ---- Statistics


@pytest.mark.parametrize(("seeds", "seed_noise"), [(3, 0), (3, 0.05), (5, 0.15)])
def test_intervals_cover_the_truth(seeds, seed_noise):
    rng = np.random.default_rng(0)
    labels = np.repeat(range(6), [5, 10, 20, 40, 60, 100])
    chance = np.linspace(0.2, 0.6, 6)[labels]
    covered = np.zeros(2)
    for _ in range(400):
        difficulty = rng.random(len(labels))
        a, b = (1.0 * (difficulty < chance + gain + rng.normal(0, seed_noise, (seeds, 1))) for gain in (0.2, 0))
        accuracy = results.proportion([(b, labels)])
        gap = results.difference([(a - b, labels)])
        covered += [accuracy.low <= 40 <= accuracy.high, gap.low <= 20 <= gap.high]
    assert (covered / 400 > 0.93).all()


def test_one_class_and_one_seed_give_wilsons_interval():
    found = results.proportion([(1.0 * (np.arange(500) < 100)[None], np.zeros(500))])
    assert found[1:] == pytest.approx(100 * np.array(stats.binomtest(100, 500).proportion_ci(method="wilson")))


def test_over_folds_the_interval_is_students(bed):
    hold_out(bed, "c0,c1")
    for fold, right in enumerate((30, 32, 35)):
        for seed in (0, 1):
            plant(bed, SETUPS["leave-out"], right + 2 * seed, seed=seed, fold=fold)
            plant(bed, SETUPS["CG low"], 10, seed=seed, fold=fold)
    study = results.Study(bed)
    found = study.difference_between("leave-out", "cg-low", ["sketch"])
    assert found.replicates == pytest.approx([42, 46, 52]) and found.verdict == "supported"
    assert found.estimate[1:] == t_interval([42, 46, 52])
    for wrong, choices in ((("leave-out", "low"), "cg-low"), (("leave-out", "cg-low", ["x"]), "domains: sketch")):
        with pytest.raises(UserError, match=choices):
            study.difference_between(*wrong)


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
    study = results.Study(bed)
    assert study.score(study.setup("leave-out")).estimate.value == pytest.approx(40)
    assert study.score(study.setup("leave-out"), results.RECOGNITION) is None


def test_areas_are_compared_only_between_like_setups(bed):
    for mixture, area in zip(SETUPS.values(), (0.1, 0.2, 0.3, 0.5), strict=True):
        for seed in range(3):
            plant(bed, mixture, 20, seed=seed, area=area * (1 + seed / 10))
    study = results.Study(bed)
    assert study.difference_between("CG high", "CG low", measure="area").estimate[1:] == t_interval([20, 22, 24])
    assert study.contrast([study.setup("leave-out")], [study.setup("CG low")], results.AREA) is None


# ---- Claims 1 and 2, and what stands in the way of a verdict


def test_a_study_without_runs_has_five_undecided_claims(bed):
    found = results.findings(results.Study(bed))
    assert [each.number for each in found] == ["1", "2", "3", "4a", "4b"]
    for each in found:
        assert each.claim.startswith(f"{each.number}. ") and each.unit.startswith("points of")
        assert each.verdict == "undecided" and each.reason.startswith("it needs")


@pytest.mark.parametrize(("step", "verdict"), [(5, "supported"), (-5, "contradicted"), (0, "undecided")])
def test_the_first_three_claims_can_get_each_verdict(step, verdict, bed):
    write(bed / "s/n01631663/0.JPEG", picture(0, "gear", "sketch"))
    stage(1, "imagenet-sketch", "--source", bed / "s", "--mapping", write(bed / "m.json", "{}"), "--work", bed)
    for mixture, rank in zip(SETUPS.values(), (-2, 1, -1, 0), strict=True):
        replicate(bed, mixture, 25 + step * rank)
    replicate(bed, "all sketch", 25 + step * 2, "--imagenet-sketch", "--keep-classes=4")
    found = results.findings(results.Study(bed))[:3]
    assert [each.verdict for each in found] == [verdict] * 3
    gaps = [gap for each in found for gap in values(each.contrasts).values()]
    assert gaps == pytest.approx([6 * step, 2 * step, 4 * step, 4 * step])
    assert values(found[1].levels) == pytest.approx({"leave-out": 50 + 2 * step, "CG low": 50 - 2 * step})


def test_a_verdict_needs_three_paired_replicates(bed):
    for seed in range(2):
        plant(bed, SETUPS["leave-out"], 45, seed=seed)
        plant(bed, SETUPS["CG low"], 5, seed=seed)
    plant(bed, SETUPS["leave-out"], 45, seed=2)
    assert claim(bed, "2").verdict == "undecided" and "needs 3 replicates" in claim(bed, "2").reason
    plant(bed, SETUPS["CG low"], 5, seed=2)
    assert claim(bed, "2").verdict == "supported"
    plant(bed, SETUPS["CG low"], 50, seed=2)  # unstable seeds
    assert claim(bed, "2").verdict == "undecided" and "would need about 7 replicates" in claim(bed, "2").reason


def test_one_test_domain_needs_no_list(bed):
    second_claim_runs(bed)
    study = results.Study(bed)
    assert study.difference_between("leave-out", "CG low", "sketch").estimate.value == pytest.approx(70)
    assert not study.setup("leave-out", "sketches")


def test_the_first_claim_needs_both_contrasts(bed):
    for mixture, right in zip(SETUPS.values(), (10, 30, 20, 10), strict=True):
        replicate(bed, mixture, right)
    assert (claim(bed, "1").verdict, claim(bed, "2").verdict) == ("undecided", "supported")


def test_an_undecided_claim_says_which_of_its_contrasts_is_decided(bed):
    for mixture, right in zip(SETUPS.values(), (45, 10, 20, 20), strict=True):
        replicate(bed, mixture, right)
    assert claim(bed, "1").reason == (
        "“leave-out − natural-only” is contradicted; for “CG high − CG low”, its sides tie in every replicate"
    )


def test_a_bias_is_told_from_recognition(bed):
    replicate(bed, SETUPS["leave-out"], 40, among=43)
    replicate(bed, SETUPS["CG low"], 6, among=43)
    found = claim(bed, "2")
    assert (found.verdict, results.agreed(found.recognition.values())) == ("supported", "undecided")
    assert values(found.contrasts) == pytest.approx({"leave-out − CG low": 68})
    assert values(found.recognition) == {"leave-out − CG low": 0}


def test_no_verdict_rests_on_a_model_that_has_not_learned(bed):
    second_claim_runs(bed)
    plant(bed, SETUPS["CG low"], 5, natural=0.13)  # chance is 0.125
    assert claim(bed, "2").verdict == "undecided" and "not significantly better than chance" in claim(bed, "2").reason


@pytest.mark.parametrize(
    ("key", "first", "second", "cause"),
    [
        ("behaviour", [1, 2.5], [1, 4], "how the code trains"),
        ("sample_behaviour", [], [1, 4], "how the code prepares images"),
        ("model_config", {"width": 1}, {"width": 2}, "the model's shape"),
    ],
)
def test_sides_that_were_trained_differently_get_no_verdict(key, first, second, cause, bed):
    leave_out, cg_low = second_claim_runs(bed)
    for folder in leave_out:
        edit(folder / "config.json", **{key: first})
    assert claim(bed, "2").verdict == "supported"  # runs that record nothing are taken as they are
    for folder in cg_low:
        edit(folder / "config.json", **{key: second})
    assert claim(bed, "2").verdict == "undecided" and cause in claim(bed, "2").reason


def test_the_limit_on_copies_is_a_share_of_the_images_that_are_scored(bed):
    runs = [*itertools.chain(*second_claim_runs(bed))]
    study = results.Study(bed)
    tested = study.rows("sketch", 0, "held-out")  # 200 images
    rest = np.setdiff1d(study.rows("sketch", 0, "held-out", whole=True), tested)  # 16 more
    audit = bed / "splits/other+real_test-sketch.audit.json"
    edit(audit, copied=tested[:3].tolist())
    assert "copies of 3 of the 200" in claim(bed, "2").reason

    for folder in runs:  # score the whole cells
        arrays = dict(np.load(folder / "predictions.npz"))
        labels = study.label[rest]
        arrays |= {"rest_row": rest, "rest_top5": np.tile(labels, (5, 1)).T, "rest_among_held_out": labels}
        np.savez(folder / "predictions.npz", **arrays)
        domains = read(folder / "eval.json")["domains"]
        domains["sketch"]["held_out_whole"] = domains["sketch"]["held_out"]
        edit(folder / "eval.json", domains=domains)
    assert "copies of 3 of the 216" in claim(bed, "2").reason
    assert "copies of 3 of the 200" in results.Study(bed).difference_between("leave-out", "CG low", (), "seen").reason
    edit(audit, copied=rest[:2].tolist())
    assert claim(bed, "2").verdict == "supported"


SCORED = {"code": "a", "objective_code": "b", "prompts": "c"}


@pytest.mark.parametrize("other", [{"behaviour of clip": [7]}, *(SCORED | {key: "other"} for key in SCORED)])
def test_scores_by_different_code_or_prompts_are_never_pooled(other, bed):
    leave_out, cg_low = second_claim_runs(bed)
    for folder in leave_out + cg_low:
        edit(folder / "eval.json", made_from=other)
    assert claim(bed, "2").verdict == "supported"

    for folder in leave_out:
        edit(folder / "eval.json", made_from=SCORED)
    assert claim(bed, "2").verdict == "undecided" and "different code or prompts" in claim(bed, "2").reason

    odd = plant(bed, SETUPS["leave-out"], 10)
    edit(odd / "eval.json", made_from=other)
    study = results.Study(bed)
    mean = study.score(study.setup("leave-out"))
    assert mean.replicates == pytest.approx([80, 80]) and f"{odd.name} (scored with different code" in mean.reason


def test_two_objectives_are_compared_although_each_has_its_own_code(bed):
    recipes = {"clip": replicate(bed, "all sketch", 10), "siglip": replicate(bed, "all sketch", 40, objective="siglip")}
    for name, runs in recipes.items():
        for folder in runs:
            edit(folder / "eval.json", made_from=SCORED | {"objective_code": name})
    name_recipes(bed, recipes)
    assert results.comparisons(results.Study(bed))[0].verdict == "higher"


# ---- Missing and damaged runs


def test_a_verdict_that_waits_names_the_missing_runs(bed):
    leave_out, cg_low = second_claim_runs(bed)
    store_plan(bed, plan_rows(bed, leave_out + cg_low, "main"))
    shutil.rmtree(cg_low[0])
    (leave_out[1] / "predictions.npz").unlink()
    for _ in ("some runs can be paired", "none can"):
        found = claim(bed, "2")
        assert found.verdict == "undecided"
        assert cg_low[0].name in found.reason and f"{leave_out[1].name} (not scored)" in found.reason
        shutil.rmtree(cg_low[2], ignore_errors=True)
    with pytest.raises(UserError, match="not trained"):
        results.Study(bed).difference_between("leave-out", "CG low")


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-99], lambda data: data[:300] + bytes(99) + data[399:], lambda data: b"text"],
    ids=["empty", "cut short", "overwritten", "no archive"],
)
def test_damaged_predictions_give_an_error_that_names_the_file(damage, bed):
    path = second_claim_runs(bed)[0][0] / "predictions.npz"
    path.write_bytes(damage(path.read_bytes()))
    for use in (lambda: claim(bed, "2"), lambda: results.rows(bed)):
        with pytest.raises(UserError) as error:
            use()
        assert f"{path} is damaged" in str(error.value)


@pytest.mark.parametrize("change", [{"domains": "other"}, {"held_out": ["c7"]}])
def test_a_run_on_other_data_is_refused_only_if_it_has_something_to_lose(change, bed):
    second_claim_runs(bed)
    folder = plant(bed, "real", 5)
    edit(folder / "config.json", data=read(folder / "config.json")["data"] | change)
    with pytest.raises(UserError, match="was made from other data"):
        results.Study(bed)
    (folder / "eval.json").unlink()
    (folder / "predictions.npz").unlink()
    assert claim(bed, "2").verdict == "supported"


def test_scores_on_another_test_set_are_refused(bed):
    edit(plant(bed, "real", 5) / "eval.json", test_set="other")
    with pytest.raises(UserError, match="was made from other data"):
        results.Study(bed)


def test_a_domain_without_held_out_classes_does_not_hold_up_the_others(tmp_path):
    draw_dataset(tmp_path)
    for split in ("train", "test"):
        path = tmp_path / f"data/other_{split}.txt"
        path.write_text("".join(line for line in path.read_text().splitlines(True) if int(line.split()[1]) >= 4))
    work = tmp_path / "work"
    hold_out(work, "c0,c1,c2,c3")

    leave_out, cg_low = second_claim_runs(work)
    rows = plan_rows(work, leave_out + cg_low, "main")
    store_plan(work, rows + [row._replace(test_domain="other", run="never trained") for row in rows])
    for folder in leave_out:
        plant_pairs(folder, "cka", lambda *pair: None if "other" in pair else 0.4)
    study = results.Study(work)
    assert claim(work, "2").verdict == "supported" and study.tests == ["sketch"]
    assert study.score(study.setup("leave-out"), results.CKA).estimate.value == pytest.approx(40)
    assert results.similarity(study.runs[leave_out[0].name].analyses["cka"], None, "linear/a", "held_out") == -0.4


# ---- Claim 3, from two halves


def plant_halves(work, a, b):
    """`a` and `b` are the hits of the two runs, with queries from all of half A to all of half B."""
    return replicate(work, "all sketch", 9, "--half=A", queries=a) + replicate(
        work, "all sketch", 9, "--half=B", queries=b
    )


def test_the_overlap_sweep_pairs_each_run_with_its_own_half(bed):
    plant_halves(bed, a=[10, 14, 20, 27, 35], b=[41, 33, 22, 18, 12])
    replicate(bed, SETUPS["leave-out"], 9, queries=[44, 0, 0, 0, 48])
    found = results.overlap(results.Study(bed))
    # Each cell has 50 images, so the sum of two runs' hits is their mean in percent.
    assert values(found.sweep) == pytest.approx({0: 35 + 41, 0.25: 27 + 33, 0.5: 20 + 22, 0.75: 14 + 18, 1: 10 + 12})
    assert found.leave_out.estimate.value == pytest.approx(92) and found.chance == pytest.approx(100 / 6)
    assert found.none_minus_leave_out.estimate.value == pytest.approx(-16)

    third = claim(bed, "3")
    assert third.verdict == "supported" and third.contrasts == {"no overlap − full overlap": found.none_minus_full}
    assert values(third.contrasts) == pytest.approx({"no overlap − full overlap": 54})
    assert values(third.levels) == pytest.approx({"no overlap": 76, "full overlap": 22})
    assert third.beside["no overlap − leave-out"].verdict == "contradicted"


@pytest.mark.parametrize(
    ("a", "b", "verdict"),
    [
        ([40, 0, 0, 0, 10], [10, 0, 0, 0, 40], "contradicted"),
        ([10, 0, 0, 0, 40], [10, 0, 0, 0, 40], "undecided"),  # half B's queries are merely easier
        ([10] * 5, [40] * 5, "undecided"),  # one run is merely better
    ],
)
def test_the_third_claim_is_about_overlap_and_not_about_a_half(a, b, verdict, bed):
    plant_halves(bed, a, b)
    assert claim(bed, "3").verdict == verdict and results.overlap(results.Study(bed)).leave_out is None


def test_the_third_claim_does_not_rest_on_a_collapse_under_its_queries(bed):
    plant_halves(bed, a=[0, 0, 0, 0, np.zeros_like], b=[np.zeros_like, 0, 0, 0, 0])
    found = claim(bed, "3")
    assert results.verdict(found.contrasts["no overlap − full overlap"].estimate) == "supported"
    assert found.verdict == "undecided" and "collapsed onto one class (c0 in sketch)" in found.reason


def test_the_third_claim_waits_for_runs_that_were_scored_without_its_queries(bed):
    plant_halves(bed, a=[10, 0, 0, 0, 40], b=[40, 0, 0, 0, 10])
    folder = plant(bed, "all sketch", 9, "--half=B")
    assert claim(bed, "3").verdict == "undecided" and f"{folder.name} (not scored with" in claim(bed, "3").reason


# ---- Claim 4


def plant_features(work, sharing, floors=(0.1,) * 4):
    """Plan the features experiment. The test domain shares this much in each setup, and more with each seed."""
    runs = []
    for mixture, shared, floor in zip(SETUPS.values(), sharing, floors, strict=True):
        for seed in range(3):
            value = shared * (1 + seed / 50)
            runs.append(plant(work, mixture, 20, seed=seed))
            plant_pairs(runs[-1], "sae", lambda *pair, value=value: value if "sketch" in pair else 0.9, floor)
    store_plan(work, plan_rows(work, runs, "features"))
    return runs


@pytest.mark.parametrize(
    ("sharing", "floors", "verdict"),
    [
        ((0.2, 0.3, 0.2, 0.4), (0.1, 0.1, 0.1, 0.1), "supported"),
        ((0.2, 0.3, 0.2, 0.4), (0.0, 0.2, 0.0, 0.35), "contradicted"),  # the floor rises by more
        ((0.2, 0.3, 0.4, 0.2), (0.1, 0.1, 0.1, 0.1), "undecided"),
    ],
)
def test_claim_4a_compares_sharing_above_its_floor(sharing, floors, verdict, bed):
    plant_features(bed, sharing, floors)
    found = claim(bed, "4a")
    natural, leave_out, low, high = 100 * (np.outer(sharing, [1, 1.02, 1.04]) - np.array(floors)[:, None])
    assert found.verdict == verdict
    assert found.contrasts["leave-out − natural-only"].estimate[1:] == t_interval(leave_out - natural)
    assert found.contrasts["CG high − CG low"].replicates == pytest.approx(high - low)
    assert found.beside["leave-out − CG high"].replicates == pytest.approx(leave_out - high)


def test_claim_4a_does_not_rest_on_a_collapse(bed):
    plant_features(bed, (0.2, 0.4, 0.3, 0.5))
    assert claim(bed, "4a").verdict == "supported"
    plant(bed, SETUPS["natural-only"], np.zeros_like)
    found = claim(bed, "4a")
    assert found.verdict == "undecided" and "collapsed onto one class (c0 in sketch)" in found.reason


def test_natural_onlys_one_analysis_serves_every_test_domain(bed):
    runs = replicate(bed, "real", 20) + replicate(bed, "all sketch", 20) + replicate(bed, "all other", 20)
    shared = {("other", "real"): 0.2, ("other", "sketch"): 0.4, ("real", "sketch"): 0.8}
    for folder in runs:
        plant_pairs(folder, "sae", lambda *pair: shared[pair])
    study = results.Study(bed)
    side = results.feature_sides(study)["natural-only"]
    for domain, expected in (("other", 30), ("sketch", 60)):
        assert study.score(results.on(side, [domain]), results.FEATURE_SHARING).estimate.value == pytest.approx(
            expected
        )


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"failure": "It explains 11 % of the variance.", "pairs": []}, "failed: It explains 11 % of the variance"),
        ({"made_from": {"code": "other"}}, "different code or flags"),
        ({"made_from": {"objective_code": "other"}}, "different code or flags"),
        ({"made_from": {"flags": {"l1": 1}}}, "different code or flags"),
        ({"made_from": {"weights": "replaced"}}, "no sae analysis"),
    ],
)
def test_claim_4a_is_undecided_if_one_sae_cannot_be_used(change, cause, bed):
    folder = plant_features(bed, (0.2, 0.3, 0.2, 0.4))[-1]
    for each in bed.glob("runs/*/eval.json"):
        edit(each, made_from={"weights": "final"})
    edit(folder / "analysis/sae.json", **change)
    found = claim(bed, "4a")
    assert found.verdict == "undecided" and folder.name in found.reason and cause in found.reason


def test_cka_is_compared_layer_by_layer_and_only_over_all_classes(bed):
    runs = replicate(bed, SETUPS["CG low"], 20, cka=0.2) + replicate(bed, SETUPS["CG high"], 20, cka=0.5)
    found = results.cka_by_layer(results.Study(bed))
    assert values(found.pop("CG high − CG low")) == pytest.approx({"a": -30, "b": 30, "c": -30}) and not found
    for folder in runs:
        edit(folder / "analysis/cka.json", classes=["c0", "c1", "c2", "c3"])
    assert not results.cka_by_layer(results.Study(bed))


@pytest.mark.parametrize(
    ("cka", "nodes", "verdict"), [(0.2, 0.1, "supported"), (-0.2, -0.1, "contradicted"), (0.2, -0.1, "undecided")]
)
def test_claim_4b_compares_pairs_of_domains_in_every_fold(cka, nodes, verdict, bed):
    hold_out(bed, "c0,c1")
    runs = [plant(bed, "all sketch", 20, "--captions=aligned", seed=fold, fold=fold) for fold in range(3)]
    spread = np.array([1, 1.1, 1.3])
    for folder, factor in zip(runs, spread, strict=True):
        held_out = common.Domains(bed, fold=read(folder / "config.json")["fold"]).info["held_out"]
        for name, gap, content in (("cka", cka, {}), ("circuits", nodes, {"classes": held_out})):
            plant_pairs(folder, name, lambda *pair, gap=gap * factor: 0.3 if "sketch" in pair else 0.3 + gap, **content)
    store_plan(bed, plan_rows(bed, runs, "quickdraw"))

    found = claim(bed, "4b")
    intervals = [score.estimate[1:] for score in found.contrasts.values()]
    assert intervals == [t_interval(100 * cka * spread), t_interval(100 * nodes * spread)]
    assert (found.verdict, str(found.design)) == (verdict, "3 folds") and "only the held-out classes" in found.note
    assert found.levels["CKA, pairs with sketch"].estimate.value == pytest.approx(30)

    (runs[2] / "analysis/circuits.json").unlink()
    assert claim(bed, "4b").verdict == "undecided" and f"{runs[2].name} (no circuits" in claim(bed, "4b").reason


# ---- Any function as a measure


def test_any_function_of_a_run_gets_intervals_and_verdicts(bed):
    second_claim_runs(bed)
    study = results.Study(bed)
    calls = []

    def length(run, test_domain):
        calls.append((run.name, test_domain))
        return (1000 + 10 * run.seed) * (2 if test_domain in run.mixture["domains"] else 1)

    gap = study.difference_between("leave-out", "CG low", measure=length)
    assert gap.estimate[1:] == t_interval([-1000, -1010, -1020]) and gap.verdict == "contradicted"
    assert len(calls) == len(set(calls)) == 6
    assert study.score(study.setup("leave-out"), length).estimate[1:] == t_interval([1000, 1010, 1020])
    assert study.score(study.setup("leave-out"), lambda run, test_domain: None) is None
    with pytest.raises(UserError, match="gave nan"):
        study.score(study.setup("leave-out"), lambda run, test_domain: math.nan)


def test_two_stored_numbers_are_compared_on_one_setup(bed):
    for seed, folder in enumerate(replicate(bed, "all sketch", 20)):
        found = [("sketch", "before", 0.2 * seed), ("sketch", "edited", 0.21 * seed + 0.1), ("real", "edited", 0.9)]
        numbers = [{"domain": d, "group": "held_out", "metric": m, "detail": "stem", "value": v} for d, m, v in found]
        plant_analysis(folder, "intervention", numbers=numbers)
    study = results.Study(bed)
    side = study.setup("CG high")
    edited, before = (results.stored_number("intervention", name, detail="stem") for name in ("edited", "before"))
    gain = study.difference_on(side, edited, before)
    assert gain.estimate[1:] == t_interval([10, 11, 12]) and gain.verdict == "supported"
    assert results.layers_of(side, "intervention") == ["stem"]


def test_an_analysis_can_be_measured_on_a_run_that_was_never_scored(bed):
    folder = plant(bed, "all sketch", 20, cka=0.4)
    (folder / "eval.json").unlink()
    study = results.Study(bed)
    side = {results.Key("sketch", 0, 0): study.runs[folder.name]}
    assert study.score(side, results.cka()).estimate.value == pytest.approx(40)
    assert study.score(side) is None and study.score(side, results.AREA) is None


def test_a_setup_can_be_compared_with_itself_under_other_seeds(bed):
    for seed, shared in enumerate((0.2, 0.3, 0.4, 0.25, 0.28, 0.41)):
        plant_pairs(plant(bed, "all sketch", 20, seed=seed), "sae", lambda *pair, shared=shared: shared)
    study = results.Study(bed)
    first, second = (results.with_seeds(study.setup("CG high"), seeds) for seeds in ([0, 1, 2], [3, 4, 5]))
    found = study.contrast([first], [second], results.FEATURE_SHARING)
    assert found.replicates == pytest.approx([-5, 2, -1]) and found.verdict == "undecided"


def test_the_measures_read_what_the_stages_write(run, work):
    stage(4, run, "--work", work)
    stage(5, "cka", run, "--work", work)
    stage(5, "sae", run, "--epochs", 300, "--work", work)
    stage(5, "circuits", run, "--classes", "star", "--steps", 2, "--work", work)
    stage(5, "probes", run, "--work", work)
    study = results.Study(work)
    side = study.setup("CG high")
    layer = results.layers_of(side, "probes")[-1]
    measures = [
        results.among_queries(2),
        results.FEATURE_SHARING,
        results.cka(pairs="without"),
        results.cka(untrained=True),
        results.node_similarity(),
        results.stored_number("probes", "top1", detail=layer),
    ]
    assert [str(study.score(side, measure).design) for measure in measures] == ["one seed"] * 6
    metrics = {row["metric"] for row in results.rows(work)}
    assert {"sae_cyclic_floor", "cka_untrained", "margin_faithfulness_empty", "probes_top1"} <= metrics


def test_every_number_of_an_analysis_reaches_the_rows(bed):
    folder = plant(bed, "all sketch", 20)
    number = {"domain": "sketch", "group": "held_out", "metric": "size", "detail": "stem", "value": 7}
    plant_analysis(folder, "mine", numbers=[number, number | {"value": None}], about="A size.")
    plant_pairs(folder, "sae", lambda *pair: 0.5, floor=0.125)
    untrained = [{"domains": ["real", "sketch"], "group": "all", "score": {"linear/a": 0.25, "linear/b": None}}]
    plant_pairs(folder, "cka", lambda *pair: None, untrained_pairs=untrained)
    plant_analysis(folder, "circuits", layers=["a"], margin_faithfulness={"sketch": {"empty": [-1.5]}})

    rows = [(row["metric"], row["domain"], row["detail"], row["value"]) for row in results.rows(bed)]
    assert ("sae_cyclic_floor", "real", "sharing", 0.125) in rows
    assert [row for row in rows if row[0].startswith(("mine", "cka", "margin"))] == [
        ("margin_faithfulness_empty", "sketch", "a", -1.5),
        ("cka_untrained", "real", "linear/a", 0.25),
        ("mine_size", "sketch", "stem", 7),
    ]


# ---- Recipes


@pytest.mark.parametrize("experiment", ["compare", "mine"])
def test_a_recipes_runs_never_count_for_the_studys_own_rows(experiment, bed):
    leave_out, cg_low = second_claim_runs(bed)
    main = plan_rows(bed, leave_out + cg_low, "main", flags=["--epochs", "1"])
    # The precision is not among a row's settings, so only the names of these runs differ from main's.
    variants = replicate(bed, SETUPS["leave-out"], 5, precision="bf16")
    recipe = plan_rows(bed, variants, experiment, recipe="bf16", flags=["--precision", "bf16"])
    assert recipe[0].settings == main[0].settings

    store_plan(bed, main + recipe)
    study = results.Study(bed)
    assert values(claim(bed, "2").contrasts) == pytest.approx({"leave-out − CG low": 70})
    assert study.score(study.side(experiment=experiment)).estimate.value == pytest.approx(10)
    recipe_of = {row["run"]: row["recipe"] for row in results.rows(bed)}
    assert {recipe_of[run.name] for run in leave_out + cg_low} == {"RN50, clip, base none"}
    assert {recipe_of[run.name] for run in variants} == {"RN50, clip, base none, bf16"}
    store_plan(bed, recipe)
    assert not results.Study(bed).setup("leave-out")


def test_a_recipe_that_changes_nothing_gives_the_studys_own_runs(bed):
    leave_out, cg_low = second_claim_runs(bed)
    store_plan(bed, plan_rows(bed, leave_out + cg_low, "compare", recipe="plain"))
    assert claim(bed, "2").verdict == "supported"


def test_intervals_widen_with_the_number_of_distinct_recipes(bed):
    gains = np.array([8, 11, 14])
    recipes = {"base": replicate(bed, "all sketch", 20, lr=0)}
    recipes["twin"] = recipes["base"]
    for count in (1, 2, 3):
        recipes[f"r{count}"] = [plant(bed, "all sketch", 20 + gain, seed=i, lr=count) for i, gain in enumerate(gains)]
        name_recipes(bed, recipes)
        found = {(c.recipe, c.measure): c for c in results.comparisons(results.Study(bed))}

        # By hand: four classes of 50 images, each with two imaginary ones.
        per_image = ((np.arange(50) >= 20) * (np.arange(50) < 20 + gains[:, None])).mean(0)
        mean = per_image.sum() / 52
        square = ((per_image**2).sum() + 2) / 52
        quantile = 1 - 0.025 / count
        from_images = stats.norm.ppf(quantile) ** 2 * (square - mean**2) / 50 / 4
        from_seeds = stats.t.ppf(quantile, 2) ** 2 * (gains / 50).var(ddof=1) / 3
        width = 100 * math.sqrt(from_images + from_seeds)
        for measure in ("held-out", "seen"):
            assert found["r1", measure].difference == pytest.approx((22, 22 - width, 22 + width))
            assert found["r1", measure].baseline == pytest.approx(40)
        assert found["r1", "held-out"].verdict == ("higher" if width < 22 else "undecided")
        assert found["twin", "held-out"].difference == (0, 0, 0)
    assert width > 22


def test_a_recipe_that_helps_every_setup_changes_no_contrast(bed):
    recipes = {}
    for name, (leave_out, cg_high) in {"base": (20, 10), "all": (35, 25), "cure": (20, 22)}.items():
        recipes[name] = replicate(bed, SETUPS["leave-out"], leave_out, lr=name)
        recipes[name] += replicate(bed, SETUPS["CG high"], cg_high, lr=name)
    name_recipes(bed, recipes)
    found = [c for c in results.comparisons(results.Study(bed), measures=["held-out"]) if "CG high" in c.setup]
    assert [(c.recipe, c.setup, round(c.baseline), round(c.difference.value), c.verdict) for c in found] == [
        ("all", "CG high", 20, 30, "higher"),
        ("all", "leave-out − CG high", 20, 0, "undecided"),
        ("cure", "CG high", 20, 24, "higher"),
        ("cure", "leave-out − CG high", 20, -24, "lower"),
    ]


def test_a_change_in_cka_needs_every_run_analysed_and_by_the_same_code(bed):
    def compared():
        (found,) = results.comparisons(results.Study(bed), measures=[results.CKA])
        return found

    recipes = {"a": replicate(bed, "all sketch", 20, lr=1, cka=0.2)}
    recipes["b"] = [plant(bed, "all sketch", 20, lr=2, seed=i, cka=0.5 + i / 100) for i in range(3)]
    name_recipes(bed, recipes)
    assert compared().difference.value == pytest.approx(31) and compared().verdict == "higher on these test images"
    for folder in recipes["b"]:
        edit(folder / "analysis/cka.json", made_from={"code": "other"})
        assert compared().verdict == "undecided" and "different code" in compared().reason
    (recipes["b"][0] / "analysis/cka.json").unlink()
    assert "no cka analysis" in compared().reason


# ---- Runs made by hand


@pytest.mark.parametrize("domains", [("real", "sketch"), ("a", "b", "real", "sketch")])
def test_each_setup_is_recognized_from_what_it_trains_on(domains, tmp_path):
    work = draw_dataset(tmp_path, domains, tests=2)
    trained_on = {setup: common.setup_domains(setup, domains, "real", "sketch") for setup in plans.SETUPS}
    runs = {}
    for setup, chosen in trained_on.items():
        test_domain = "" if setup == "natural-only" else " sketch"
        runs[setup] = plant(work, ",".join(chosen) + test_domain, 1, "--budget=natural")
    assert {row.setup: row.run for row in plans.load(work).rows} == {setup: run.name for setup, run in runs.items()}
    assert all(plans.default_name(run) == name for name, run in plans.WorkFolder(work).runs.items())


def test_a_renamed_backup_does_not_count(bed):
    old = plant(bed, "all sketch", 5)
    old.rename(old.with_name(f"OLD_{old.name}"))
    new = plant(bed, "all sketch", 30)
    assert [row.run for row in plans.load(bed).rows] == [new.name]
    new.rename(new.with_name("another"))
    assert not plans.load(bed).rows


def test_budgets_are_not_mixed(bed):
    replicate(bed, "other,real sketch", 40, "--budget=natural")
    replicate(bed, "real,sketch sketch", 10)
    assert "differ in the budget" in claim(bed, "2").reason
    replicate(bed, "real,sketch sketch", 10, "--budget=natural")
    assert claim(bed, "2").verdict == "supported"


def test_a_run_from_before_a_setting_pools_with_its_old_value(bed):
    plant(bed, "real", 20)
    for seed, flip in ((1, 0), (2, 0.5)):
        edit(plant(bed, "real", 20, seed=seed, flip=flip) / "config.json", implied={"args": {"flip": 0}})
    assert {key.seed for key in results.Study(bed).setup("natural-only", ["sketch"])} == {0, 1}

"""06_report.py on result files with known contents."""

import csv
import json
import shutil

import numpy as np
import pytest
from helpers import STAGES, TINY, picture, read, refused, stage, write
from scipy import stats

import common
import results

report = STAGES[6]
SETUPS = {
    "natural-only": "real",
    "leave-out": "other,real sketch",
    "CG low": "real,sketch sketch",
    "CG high": "all sketch",
}


@pytest.fixture
def study(tmp_path):
    """Lists of three domains, eight classes and 50 test images a cell; no images."""
    for domain in ("other", "real", "sketch"):
        for split in ("train", "test"):
            lines = [f"{domain}/c{c}/{split}{i}.jpg {c}\n" for c in range(8) for i in range(50)]
            write(tmp_path / f"{domain}_{split}.txt", "".join(lines))
    stage(1, "domains", "--root", tmp_path, "--held-out", "c0,c1,c2,c3", "--skip-images", "--work", tmp_path)
    return common.Domains(tmp_path)


def plant(data, mixture, right, *flags, seed=0, cka=None, withheld=None, natural=40, among=None, **settings):
    """A run that gets the first `right` of each cell's 50 test images right, saved by 04's own code.

    On the natural domain it gets `natural` right, and among the held-out classes `among`.
    """
    parser = common.new_parser(None)
    common.add_mixture_args(parser)
    domains, *test = mixture.split()
    mix = common.parse_mixture(
        parser.parse_args(["--domains", domains, *(f"--test-domain={t}" for t in test), *flags]), data
    )
    config = {
        "args": {"model": "RN50", "objective": "clip", "base": "none", "seed": seed, "epochs": 1} | settings,
        "mixture": vars(mix),
        "fold": data.fold,
        "data": {"domains": data.info["digest"], "mixture": mix.name, "held_out": data.info["held_out"]},
        "withheld": {
            "other": test == ["other"],
            "real": False,
            "sketch": not mix.allow if withheld is None else withheld,
        },
    }
    folder = data.work / "runs" / f"{mix.name}_{seed}{''.join(map(str, settings.values()))}"
    common.write_json(folder / "config.json", config)
    labels = data.label[data.rows("real", train=False)]

    def predictions(count):
        return np.where(np.arange(400) % 50 < count, labels, (labels + 1) % 8)

    top = {}
    for domain in data.domains:
        best = predictions(natural if domain == "real" else right)
        top[domain] = np.stack([*[best] * 5, best if among is None else predictions(among)], 1)
    checkpoint = STAGES[4].Checkpoint(common.Run(folder, config), None, [], top)
    STAGES[4].save(checkpoint, data, None, "fp32")
    if cka is not None:
        score = {"linear/a": -cka, "linear/b": cka, "linear/c": -cka}
        pairs = [{"domains": ["real", test[0] if test else "sketch"], "group": "held_out", "score": score}]
        common.write_json(
            folder / "analysis" / "cka.json", {"classes": data.classes, "layers": [*"abc"], "pairs": pairs}
        )
    return folder


def replicate(*arguments, **options):
    return [plant(*arguments, seed=seed, **options) for seed in range(3)]


def opening(data):
    """The warnings and the verdicts, as the page words them."""
    page, study = report.Page(), report.Study(data)
    report.warnings(study, page)
    report.verdicts(study, page)
    return "\n".join(page.parts)


def table(work, name):
    return list(csv.DictReader((work / "report" / "tables" / f"{name}.csv").read_text("utf-8-sig").splitlines()))


def claims(data):
    page = report.Page()
    report.claims(report.Study(data), page)
    return list(csv.DictReader(page.files["tables/claims.csv"].decode("utf-8-sig").splitlines()))


@pytest.mark.parametrize(("step", "verdict"), [(5, "supported"), (-5, "contradicted"), (0, "undecided")])
def test_each_claim_can_get_each_verdict(step, verdict, study):
    runs = [(SETUPS[setup], rank, []) for setup, rank in zip(SETUPS, (-2, 1, -1, 0), strict=True)]
    runs += [("all sketch", rank, ["--imagenet-sketch", f"--keep-classes={keep}"]) for rank, keep in ((2, 1), (-3, 3))]
    for mixture, rank, flags in runs:
        replicate(study, mixture, 25 + step * rank, *flags, cka=rank / 10)
    rows = claims(study)
    assert [row["verdict"] for row in rows] == [verdict] * 5
    assert [float(row["value"]) for row in rows[:4]] == pytest.approx([6 * step, 2 * step, 4 * step, 4 * step])
    assert rows[0]["from"] == "sketch; 3 seeds" and "about these classes only: c0, c1, c2, c3" in opening(study)


def test_a_verdict_needs_three_paired_replicates(study):
    for seed, basis in enumerate(("one seed, so seed variance is unknown", "2 seeds")):
        plant(study, SETUPS["leave-out"], 45, seed=seed)
        plant(study, SETUPS["CG low"], 5, seed=seed)
        row = claims(study)[2]
        assert (row["verdict"], row["value"], row["from"]) == ("undecided", "80.0", f"sketch; {basis}")
        assert "make main SEEDS=0,1,2" in opening(study)
    plant(study, SETUPS["leave-out"], 45, seed=2)
    assert claims(study)[2]["verdict"] == "undecided"
    plant(study, SETUPS["CG low"], 5, seed=2)
    assert claims(study)[2]["verdict"] == "supported" and "make main" not in opening(study)
    plant(study, SETUPS["CG low"], 50, seed=2)  # unstable seeds
    assert claims(study)[2]["verdict"] == "undecided"


def test_the_first_claim_needs_both_contrasts(study):
    for mixture, right in zip(SETUPS.values(), (10, 30, 20, 10), strict=True):
        replicate(study, mixture, right)
    assert [row["verdict"] for row in claims(study)[:3]] == ["undecided", "undecided", "supported"]


def test_a_bias_is_told_from_recognition(study):
    replicate(study, SETUPS["leave-out"], 40, among=43)
    replicate(study, SETUPS["CG low"], 6, among=43)
    row = claims(study)[2]
    assert (row["verdict"], row["verdict among held-out classes"]) == ("supported", "undecided")
    assert (row["value"], row["among held-out classes"]) == ("68.0", "0.0")
    assert "The two measures disagree: the gap may be a bias" in opening(study)


def test_areas_are_compared_only_between_like_setups(study):
    for mixture, area in zip(SETUPS.values(), (0.1, 0.2, 0.3, 0.5), strict=True):
        for seed, folder in enumerate(replicate(study, mixture, 20)):
            scores = read(folder / "eval.json")
            scores["domains"]["sketch"]["ausuc"] = area * (1 + seed / 10)
            common.write_json(folder / "eval.json", scores)
    page = report.Page()
    report.bias(report.Study(study), page)
    rows = list(csv.DictReader(page.files["tables/bias.csv"].decode("utf-8-sig").splitlines()))
    assert [row["area"] for row in rows] == ["11.0", "22.0", "", ""]
    expected = stats.ttest_1samp([20, 22, 24], 0).confidence_interval()
    assert (float(rows[1]["area, low"]), float(rows[1]["area, high"])) == pytest.approx(expected)


def test_no_verdict_rests_on_a_model_that_has_not_learned(study):
    replicate(study, SETUPS["leave-out"], 40)
    replicate(study, SETUPS["CG low"], 5)
    assert claims(study)[2]["verdict"] == "supported" and "Not learned" not in opening(study)
    plant(study, SETUPS["CG low"], 5, natural=7)  # 14 %, where chance is 12.5
    assert claims(study)[2]["verdict"] == "undecided"
    assert opening(study).startswith('<p class="warning">Not learned: 1 run ')


def test_a_collapse_is_said_at_the_top_and_beside_the_verdict(study):
    replicate(study, SETUPS["leave-out"], 40)
    folder, *_ = replicate(study, SETUPS["CG low"], 5)
    arrays = dict(np.load(folder / "predictions.npz"))
    arrays["top5"][-292:] = 7  # of the 400 sketches
    np.savez(folder / "predictions.npz", **arrays)
    assert "took 73 % of sketch for c7" in opening(study) and "1 of its runs collapsed" in opening(study)


def test_an_easy_domain_makes_no_correlation(study):
    for domain, rest, ease in (("sketch", "other", 0), ("other", "sketch", 20)):
        for mixture, right, cka in ((f"real,{rest}", 10, 2), (f"real,{domain}", 12, 3), ("all", 14, 1)):
            replicate(study, f"{mixture} {domain}", ease + right, cka=(ease + cka) / 100)
    row = claims(study)[4]  # pooled, these six points would give 0.66
    assert (float(row["value"]), row["verdict"]) == (pytest.approx(-0.5), "undecided")


def test_three_folds_are_the_replicates(study):
    stage(1, "domains", "--root", study.work, "--held-out", "c0,c1", "--skip-images", "--work", study.work)
    for fold, right in enumerate((30, 32, 34)):
        data = common.Domains(study.work, fold=fold)
        for seed in (0, 1):
            plant(data, SETUPS["leave-out"], right + 2 * seed, seed=seed)
            plant(data, SETUPS["CG low"], 10, seed=seed)
    found = results.Study(study.work).difference_between("leave-out", "CG low", ["sketch"])
    assert found.replicates == pytest.approx([42, 46, 50]) and results.verdict(found.estimate) == "supported"
    assert "from 3 folds, on sketch, and is about classes like" in opening(common.Domains(study.work))


def test_scores_of_other_classes_or_fewer_domains_do_not_pass_for_the_whole(study):
    stage(1, "domains", "--root", study.work, "--held-out", "c0,c1", "--skip-images", "--work", study.work)
    for fold in range(3):
        data = common.Domains(study.work, fold=fold)
        for mixture in ("other,real sketch", "real,sketch sketch", "real,sketch other"):
            plant(data, mixture, 20, seed=fold)
    plant(common.Domains(study.work), "other,real other", 30)  # CG low, in one fold
    plant(common.Domains(study.work), "real,sketch other", 45, seed=1)  # from before the folds
    common.write_json(study.work / "plan.json", {"experiments": {}, "folds": 3, "variables": {"FOLDS": "3"}})
    stage(6, "--work", study.work)
    assert [(row["leave-out"], row["CG low"]) for row in table(study.work, "main")] == [("40.0", ""), ("40.0", "40.0")]
    assert [row["test domain"] for row in table(study.work, "main-contrasts")] == ["other", "sketch"]
    assert "Not drawn" in opening(common.Domains(study.work))


def test_one_held_out_class_has_no_recognition_score(study):
    stage(1, "domains", "--root", study.work, "--held-out", "c0", "--skip-images", "--work", study.work)
    for setup in ("leave-out", "CG low"):
        plant(common.Domains(study.work), SETUPS[setup], 20, among=50)
    stage(6, "--work", study.work)
    assert not any("held-out classes compete" in key for key in table(study.work, "failures")[0])
    assert "among held-out classes" not in table(study.work, "bias")[0]


def test_a_difference_in_code_is_named_and_one_in_comments_is_not(study):
    sources = ["def loss(x):\n    return x\n", 'def loss(x):\n    """It."""\n    return x  # so\n', "def loss(x): 2\n"]
    for seed, source in enumerate(sources):
        assert "Unlike runs" not in opening(study)
        folder = plant(study, "real", 20, seed=seed)
        STAGES[3].write_config(folder, read(folder / "config.json") | {"code": []}, {"common.py": source.encode()})
    assert "the code differs in loss in common.py; see code/ in the folders of real_2" in opening(study)


def test_a_run_from_before_a_setting_pools_with_its_old_value(study):
    plant(study, "real", 20)
    for seed, flip in ((1, 0), (2, 0.5)):
        folder = plant(study, "real", 20, seed=seed, flip=flip)
        common.write_json(folder / "config.json", read(folder / "config.json") | {"implied": {"args": {"flip": 0}}})
    found = results.Study(study.work)
    assert {recipe.others: len(found.pooled(recipe)) for recipe in found.runs} == {"flip 0": 2, "flip 0.5": 1}


def test_results_csv_has_the_rows_of_results_py(study):
    plant(study, SETUPS["CG high"], 17, seed=4)
    stage(6, "--work", study.work)
    rows = list(csv.DictReader((study.work / "report/results.csv").read_text().splitlines()))
    assert rows == [{k: "" if v is None else str(v) for k, v in row.items()} for row in results.rows(study.work)]
    (row,) = (r for r in rows if (r["domain"], r["group"], r["metric"]) == ("sketch", "held_out", "balanced_top1"))
    assert [row[key] for key in ("setup", "test_domain", "fold", "seed", "value")] == [
        "CG high",
        "sketch",
        "0",
        "4",
        "0.34",
    ]


def test_a_study_under_way_gives_no_early_verdict(study):
    for seed, right in enumerate((40, 10, 20)):
        plant(study, SETUPS["leave-out"], right, seed=seed)
        plant(study, SETUPS["CG low"], 20, seed=seed)
    plant(study, "real,sketch other", 40)
    plant(study, "other,real other", 20)
    plant(study, "all sketch", 10)
    plant(study, "all sketch", 40, "--imagenet-sketch", "--keep-classes=3")
    common.write_json(study.work / "plan.json", {"experiments": {"main": ["x"], "overlap": ["x_keep1_seed0"]}})
    rows = claims(study)
    assert [row["verdict"] for row in rows] == ["undecided"] * 5
    assert rows[2]["from"].startswith("sketch; 3 seeds; provisional") and rows[3]["from"] == "runs are missing"


def test_a_subset_of_classes_is_named_as_one(study):
    names = [report.group_name(study, {"classes": ["c0", "c1", "c2", "c3", "c4"]}, group) for group in report.GROUPS]
    assert names == ["held-out classes", "1 of 4 seen classes", "5 of 8 classes"]


@pytest.mark.parametrize(("seeds", "seed_noise"), [(3, 0), (3, 0.05), (5, 0.15)])
def test_intervals_cover_the_truth(seeds, seed_noise):
    rng, covered = np.random.default_rng(0), np.zeros(2)
    labels, chance = np.repeat(range(6), [5, 10, 20, 40, 60, 100]), np.linspace(0.2, 0.6, 6)
    for _ in range(400):
        difficulty = rng.random(len(labels))
        a, b = (1.0 * (difficulty < chance[labels] + gain + rng.normal(0, seed_noise, (seeds, 1))) for gain in (0.2, 0))
        found = report.proportion((b, labels)), report.difference([(a - b, labels)])
        covered += [e.low <= truth <= e.high for e, truth in zip(found, (40, 20), strict=True)]
    assert (covered / 400 > 0.93).all()


def test_one_class_and_one_seed_give_wilsons_interval():
    found = report.proportion((1.0 * (np.arange(500) < 100)[None], np.zeros(500)))
    assert found[1:] == pytest.approx(100 * np.array(stats.binomtest(100, 500).proportion_ci(method="wilson")), abs=0.1)


def test_tables_hold_the_planted_numbers_and_no_leaked_run_is_a_headline(study):
    for mixture, right in zip(SETUPS.values(), (10, 30, 5, 25), strict=True):
        plant(study, mixture, right, withheld=right != 5)
    plant(study, "all sketch", 45, "--allow=1")
    plant(study, "all sketch", 35, "--allow=0.2")
    plant(study, "all sketch", 1, epochs=64)
    plant(study, "all sketch", 1, "--allow=0.2", objective="supervised")
    plant(study, "all sketch", 15, model="ViT-S-32")
    stage(6, "--published", "--work", study.work)
    (row,) = table(study.work, "main")
    assert [row.get(setup) for setup in (*SETUPS, "CG high, upper bound")] == ["20.0", "60.0", None, "50.0", "90.0"]
    assert [row["held-out balanced top-1 (%)"] for row in table(study.work, "allow")] == ["50.0", "70.0", "90.0"]
    assert [table(study.work, name)[1]["CG high"] for name in ("towers", "other_settings")] == ["30.0", "2.0"]
    assert table(study.work, "failures")[0]["predicted as a seen class"] == "20.0"
    assert table(study.work, "missing")[0]["run"] == "CG low for sketch"
    page = (study.work / "report" / "index.html").read_text()
    assert "second-hand" in page and "they are not generalization" in page and "Not audited" in page


def test_an_unfinished_study_lists_what_is_missing(study):
    stage(6, "--work", study.work)
    assert {row["verdict"] for row in table(study.work, "claims")} == {"undecided"}
    (plant(study, "real", 5) / "eval.json").unlink()
    common.write_json(study.work / "plan.json", {"experiments": {"main": ["real_0", "later"]}})
    stage(6, "--work", study.work)
    assert [[*row.values()][:2] for row in table(study.work, "missing")] == [
        ["later", "not started"],
        ["real_0", "training has not finished"],
    ]


def test_accuracy_is_also_given_without_copied_test_images(study):
    plant(study, "all sketch", 10)
    matches = [{"domain": "sketch", "test_row": int(row)} for row in study.rows("sketch", train=False)[:10]]
    audit = {"checked": True, "manifests": {"domains": study.info["digest"]}, "matches": matches}
    common.write_json(study.work / "splits" / "all_test-sketch.audit.json", audit)
    stage(6, "--work", study.work)
    (row,) = table(study.work, "audit")
    assert (row["with a copy"], row["accuracy"], row["without them"]) == ("10", "20.0", "15.0")


@pytest.mark.parametrize("key", ["domains", "mixture", "test_set"])
def test_runs_on_other_data_are_not_pooled(key, study):
    plant(study, "real", 5)
    folder = plant(study, "real", 5, seed=1)
    path = folder / ("eval.json" if key == "test_set" else "config.json")
    content = read(path)
    content.get("data", content)[key] = "other"
    write(path, json.dumps(content))
    message = refused(6, "--work", study.work)
    assert "cannot be pooled" in message and "real_1" in message


def test_names_stay_text_everywhere(tmp_path):
    names = ["<b>", "=1+1", r"$\x$", "50%_a", "_{}&#"]
    for d, domain in enumerate(["photo", "<i>$x$"]):
        for c, name in enumerate(names):
            for i in range(6):
                write(tmp_path / "tree" / domain / name / f"=<b>{i}.jpg", picture([d, c, i]))
    here, mixture = ["--work", tmp_path], ["--domains", "all", "--test-domain", "<i>$x$"]
    stage(1, "domains", "--root", tmp_path / "tree", "--natural", "photo", "--held-out", ",".join(names[:4]), *here)
    stage(2, *mixture, *here)
    stage(3, "--base", "none", *mixture, *TINY, *here)
    (run,) = tmp_path.glob("runs/*")
    stage(4, run, *here)
    stage(6, *here)  # matplotlib would fail on \x if it read mathematics
    page, latex = ((tmp_path / "report" / name).read_text() for name in ("index.html", "tables/per-class.tex"))
    assert "<b>" not in page and "<i>" not in page and "&lt;b&gt;" in page
    assert "'=1+1" in [row["class"] for row in table(tmp_path, "per-class")]
    assert all(text in latex for text in (r"50\% a", r"\textless{}b", r"\$\textbackslash{}x\$", r"\{\}\&\#"))
    assert 'src="data:' in page and 'src="figures' not in page
    assert {p.stem for p in tmp_path.glob("report/figures/*.pdf")} == {
        "samples",
        "main",
        "robustness",
        "per-class",
        "losses",
    }

    for folder in ("tree", "cache"):
        shutil.rmtree(tmp_path / folder)
    stage(6, *here)
    assert "Images are not shown" in (tmp_path / "report" / "index.html").read_text()
    assert not (tmp_path / "report/figures/samples.png").exists()

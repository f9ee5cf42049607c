"""What 06_report.py says and shows, on result files with known contents. test_results.py has the statistics."""

import csv
import html
import importlib
import re
import shutil

import numpy as np
import pytest
from helpers import TINY, picture, read, stage, table, write
from PIL import Image
from planted import (
    SETUPS,
    edit,
    hold_out,
    name_recipes,
    plan_rows,
    plant,
    plant_analysis,
    plant_pairs,
    replicate,
    reported,
    store_plan,
)

import common
import results
from clipstudy import cell_grids, figure_forms, files
from clipstudy.page import Page

report = importlib.import_module("06_report")


@pytest.fixture
def figures(monkeypatch):
    """The report's figures by name. Their captions are on the page, but they are not rendered, which is slow."""
    drawn = {}

    def keep(page, name, figure, caption):
        drawn[name] = figure
        page.text(caption)

    monkeypatch.setattr(Page, "figure", keep)
    return drawn


def page(work):
    return (work / "report/index.html").read_text()


def words(work):
    """Make the report, and return its page as a reader sees it."""
    stage(6, "--work", work)
    return html.unescape(re.sub("<[^>]*>", "", page(work).partition("</style>")[2]))


def chance_levels(ax, along="x"):
    return {getattr(line, f"get_{along}data")()[0] for line in ax.lines if line.get_linestyle() == ":"}


def curves(figure, panel=0):
    """The y values of each series in a panel, by its name in the legend."""
    names = [text.get_text().strip() for text in figure.legends[0].get_texts()]
    return {name: list(line.get_ydata()) for name, line in zip(names, figure.axes[panel].lines, strict=False)}


def number(metric, value, detail=None, group="held_out", domain="sketch"):
    return {"domain": domain, "group": group, "metric": metric, "detail": detail, "value": value}


# ---- The question and the claims


def test_the_page_tells_the_story_in_order_with_accuracies_before_differences(bed, capsys):
    for mixture, right in zip(SETUPS.values(), (10, 30, 5, 25), strict=True):
        replicate(bed, mixture, right)
    text = words(bed)
    plain = "Accuracy on the held-out classes is 60.0 % for leave-out and 10.0 % for CG low."
    story = ["has never seen that class in that style", "What was found", f"Supported. {plain}", "CG low” is 50.0 ["]
    assert sorted(story, key=text.index) == story
    assert plain in capsys.readouterr().out

    rows = table(bed, "claims")
    assert [row["claim"].split(".")[0] for row in rows] == ["1", "1", "2", "3", "4a", "4b"]
    assert ",".join(rows[0]) == (
        "claim,verdict,contrast,value,value, low,value, high,from,replicates,about,among held-out classes,"
        "among held-out classes, low,among held-out classes, high,verdict among held-out classes,one-sided p,"
        "why undecided"
    )
    for name in ("setups", "claims", "claim-1", "claim-2", "main"):
        assert (bed / f"report/figures/{name}.pdf").read_bytes().startswith(b"%PDF")
        assert Image.open(bed / f"report/figures/{name}.png").width in (650, 1350)

    # An unchanged figure's PDF is kept, and a changed figure gets a new one.
    before = {name: (bed / f"report/figures/{name}.pdf").read_bytes() for name in ("claim-1", "claim-2")}
    replicate(bed, SETUPS["CG high"], 35)
    stage(6, "--work", bed)
    assert [(bed / f"report/figures/{name}.pdf").read_bytes() == before[name] for name in before] == [False, True]


def test_every_accuracy_plot_has_its_own_chance_level(bed, figures):
    replicate(bed, SETUPS["leave-out"], 30, queries=[35] * 5)
    replicate(bed, SETUPS["CG low"], 5)
    replicate(bed, "all sketch", 10, "--half=A", queries=[30, 25, 20, 15, 10][::-1])
    replicate(bed, "all sketch", 10, "--half=B", queries=[30, 25, 20, 15, 10])
    assert "60.0 % for no overlap and 20.0 % for full overlap" in words(bed)
    assert chance_levels(figures["claim-2"].axes[0]) == {100 / 8}
    assert chance_levels(figures["main"].axes[0]) == {100 / 8, 100 / 4}

    # Claim 3 chooses among the four held-out classes and two of the seen ones.
    sweep = figures["claim-3"].axes[0]
    assert chance_levels(sweep) == {100 / 6}
    assert [text.get_text() for text in sweep.texts] == ["60.0", "50.0", "40.0", "30.0", "20.0", "70.0", "chance"]
    assert sweep.get_yticklabels()[-1].get_text() == "leave-out"


def framed_cells(ax):
    """Each use of a cell -> the cells (column, row) that have its frame."""
    found = {}
    for use, frames in zip(cell_grids.FRAMES, ax.collections, strict=True):
        found[use.name] = {tuple(path.vertices[0].astype(int).tolist()) for path in frames.get_paths()}
    return found


def test_the_grids_mark_what_each_setup_trains_on(bed, figures):
    plant(bed, SETUPS["CG low"], 5)
    words(bed)
    natural, other, seen_part = ({(x, y) for x in range(width)} for y, width in enumerate((5, 5, 3)))
    expected = [natural, natural | other, natural | seen_part, natural | other | seen_part]
    for ax, trained in zip(figures["setups"].axes, expected, strict=True):
        absent = (natural | other | seen_part) - trained
        assert framed_cells(ax) == {"TRAINED": trained, "ABSENT": absent, "WITHHELD": {(3, 2), (4, 2)}}


def test_the_grids_show_a_corner_of_a_large_dataset(tmp_path, figures):
    for d in range(20):
        for c in range(2):
            for i in range(4):
                write(tmp_path / f"tree/a domain with a long name {d}/c{c}/{i}.jpg", picture([d, c, i]))
    natural = "a domain with a long name 7"
    stage(1, "domains", "--root", tmp_path / "tree", "--natural", natural, "--held-out", "c1", "--work", tmp_path)
    assert "20 domains and 2 classes" in words(tmp_path)
    assert framed_cells(figures["setups"].axes[0])["WITHHELD"] == {(1, 5)}


def test_an_undecided_claim_does_not_hide_a_difference_that_contradicts_it(bed, figures):
    for mixture, right in zip(SETUPS.values(), (30, 10, 20, 20), strict=True):
        replicate(bed, mixture, right)
    assert "“leave-out − natural-only” is contradicted" in words(bed)
    assert "its parts differ" in [text.get_text() for text in figures["claims"].axes[0].texts]
    assert table(bed, "claims")[0]["verdict"] == "undecided"


def test_a_bias_is_told_from_recognition(bed, figures):
    replicate(bed, SETUPS["leave-out"], 40, among=43)
    replicate(bed, SETUPS["CG low"], 6, among=43)
    row = reported(bed)[2]
    assert (row["verdict"], row["verdict among held-out classes"]) == ("supported", "undecided")
    assert (row["value"], row["among held-out classes"], row["from"]) == ("68.0", "0.0", "sketch; 3 seeds")
    assert "the gap may be a bias" in page(bed) and "these classes only: c0, c1, c2, c3" in page(bed)


def test_a_setup_that_lacks_folds_is_not_drawn_beside_the_others(bed, figures):
    hold_out(bed, "c0,c1")
    for fold in range(3):
        for mixture in ("other,real sketch", "real,sketch sketch", "real,sketch other"):
            plant(bed, mixture, 20, seed=fold, fold=fold)
    plant(bed, "other,real other", 30)  # CG low, in one fold
    rows = [(row["test domain"], row["setup"], row["held-out"]) for row in reported(bed, "main")]
    assert rows == [("other", "leave-out", "40.0"), ("sketch", "leave-out", "40.0"), ("sketch", "CG low", "40.0")]
    assert table(bed, "claims")[2]["from"] == "sketch; 3 folds"


def test_the_bias_curve_is_a_mean_whose_dot_is_the_model_as_it_is(bed):
    runs = replicate(bed, SETUPS["CG low"], 5)
    accuracies = []
    for seed, folder in enumerate(runs):
        arrays = dict(np.load(folder / "predictions.npz"))
        label = arrays["label"]
        margin = np.random.default_rng(seed).normal(seed / 2, 1, len(label))
        np.savez(
            folder / "predictions.npz", **arrays | {"margin": margin, "among_seen": label, "among_held_out": label}
        )
        sketches = arrays["domain"] == 2
        accuracies.append([np.mean(margin[sketches & (label >= 4)] >= 0), np.mean(margin[sketches & (label < 4)] < 0)])
    study = results.Study(bed)
    curve = report.mean_bias_curve(study, list(study.runs.values()), "sketch")
    assert curve["dot"] == pytest.approx(100 * np.mean(accuracies, axis=0))
    assert [curve[axis][end] for axis in "xy" for end in (0, -1)] == pytest.approx([100, 0, 0, 100], abs=1e-9)


# ---- What is missing, kept or outdated


def test_missing_and_accepted_runs_are_named_on_the_page_and_in_the_output(bed, figures, capsys):
    runs = replicate(bed, SETUPS["leave-out"], 40) + replicate(bed, SETUPS["CG low"], 5)
    store_plan(bed, plan_rows(bed, runs, "main"))
    shutil.rmtree(runs[-1])
    edit(runs[0] / "config.json", accepted=True)
    capsys.readouterr()
    for text in (words(bed), capsys.readouterr().out):
        assert f"1 of the 6 planned: {runs[-1].name} (not trained)" in text
        assert re.search(f"`make accept` kept .*: {re.escape(runs[0].name)}\\.", text)
    assert table(bed, "missing") == [{"run": runs[-1].name, "state": "not trained"}]
    assert [row["run"] for row in table(bed, "runs") if row["kept by make accept"]] == [runs[0].name]


@pytest.mark.parametrize("change", ["added", "removed"])
def test_splits_of_an_earlier_dataset_are_not_counted(change, bed, tmp_path, figures):
    root = shutil.copytree(common.Domains(bed).root, tmp_path / "data")
    work = ["--work", tmp_path / "study"]
    lists = [root / "other_train.txt", root / "other_test.txt"]

    def read_dataset(with_other):
        for path in lists if not with_other else ():
            path.rename(tmp_path / path.name)
        stage(1, "domains", "--root", root, "--held-out", "c0,c1,c2,c3", "--unlisted", "skip", *work)
        for path in lists if not with_other else ():
            (tmp_path / path.name).rename(path)

    read_dataset(with_other=change == "removed")
    stage(2, "--domains", "all", "--test-domain", "sketch", *work)
    read_dataset(with_other=change == "added")
    stage(2, "--domains", "real", *work)
    rows = reported(tmp_path / "study", "mixtures")
    assert [(row["mixture"], row["in real"], row["in sketch"]) for row in rows] == [("real", "32", "0")]


def test_an_analysis_of_other_weights_is_not_shown(bed, figures):
    folder = plant(bed, SETUPS["CG high"], 20)
    plant_pairs(folder, "cka", lambda a, b: 0.5, made_from={"weights": "old"})
    for weights, is_shown in (("old", True), ("new", False)):
        edit(folder / "eval.json", made_from={"weights": weights})
        assert ("CKA is −50.0 for CG high" in words(bed)) == is_shown


def test_the_defined_cka_pairs_are_shown_and_the_others_explained(bed, figures):
    for folder in replicate(bed, SETUPS["CG high"], 20):
        notes = ["CKA needs at least six classes, and there are 0"]
        plant_pairs(folder, "cka", lambda a, b: None if "other" in (a, b) else 0.5, notes=notes)
    assert "CKA needs at least six classes" in words(bed)
    assert curves(figures["cka"]) == {"CG high": [-50, 50, -50]}
    assert {row["two domains"] for row in table(bed, "similarities")} == {"50.0"}


def test_a_failed_sae_is_explained_and_gets_no_score(bed, figures):
    folder = plant(bed, SETUPS["CG high"], 20)
    health = {"explained_variance": 0.11, "active_per_image": 9.0, "dead_share": 0.0, "names": ["a"]}
    plant_analysis(folder, "sae", failure="the autoencoder explains only 11%", pairs=[], examples=[], **health)
    assert f"{folder.name} are undefined, and no figure or table has them. The autoencoder explains only 11%." in words(
        bed
    )
    assert "sharing" not in figures


# ---- How it happens


def test_sentences_about_layers_follow_the_numbers(bed, figures):
    planted = {"leave-out": (0.2, 0.2, 0.4), "CG high": (0.3, 0.2, 0.1)}
    for setup, accuracies in planted.items():
        for seed, folder in enumerate(replicate(bed, SETUPS[setup], 20)):
            noise = (seed - 1) / 100 if setup == "CG high" else 0
            numbers = [number("top1", value + noise, layer) for layer, value in zip("abc", accuracies, strict=True)]
            plant_analysis(folder, "probes", layers=[*"abc"], numbers=numbers)
    text = words(bed)
    assert "(c), the probe's accuracy is 40.0 % for leave-out and 10.0 % for CG high" in text
    assert "Leave-out is lower than CG high at a, and higher than CG high at c (undecided at the other layers)." in text
    assert curves(figures["probes"])["CG high"] == pytest.approx([30, 20, 10])
    assert chance_levels(figures["probes"].axes[0], "y") == {12.5}
    assert len(figures["probes"].axes[0].collections) == 2  # a band for each setup
    assert figures["probes"].axes[1].lines[0].get_ydata() == pytest.approx([-10, 0, 30])


def test_setups_in_one_figure_are_averaged_over_the_same_runs(bed, figures):
    for setup, values in {"leave-out": (0.1, 0.9), "CG high": (0.2,)}.items():
        for folder, value in zip(replicate(bed, SETUPS[setup], 20), values, strict=False):
            plant_analysis(folder, "probes", layers=["a"], numbers=[number("top1", value, "a")])
    assert "10.0 % for leave-out and 20.0 % for CG high" in words(bed)


def test_setups_that_were_analysed_differently_do_not_share_a_figure(bed, figures):
    for setup, classes in {"natural-only": "all", "leave-out": "all", "CG high": "held-out"}.items():
        for folder in replicate(bed, SETUPS[setup], 20):
            plant_pairs(folder, "cka", lambda a, b: 0.5, made_from={"flags": {"classes": classes}})
    assert f"{folder.name}: analysed (cka) with different code or flags" in words(bed)
    assert list(curves(figures["cka"])) == ["natural-only", "leave-out"]


def test_the_intervention_and_the_circuits_stand_beside_their_controls(bed, figures):
    for seed, folder in enumerate(replicate(bed, SETUPS["CG high"], 20)):
        noise = (seed - 1) / 100
        scores = {"before": 0.1, "edited": 0.3 + noise, "control": 0.1 - noise}
        numbers = [number(kind, value, "a") for kind, value in scores.items()]
        numbers += [number("ausuc_before", 0.2, "a", "all"), number("ausuc_edited", 0.2 + noise, "a", "all")]
        plant_analysis(folder, "intervention", layers=["a"], numbers=numbers)

        margins = {"whole": 0.3, "kept": 0.1 + noise, "random": 0.1, "empty": 0.0}
        margins = {"sketch": {kind: [value] * 3 for kind, value in margins.items()}}
        pairs = []
        for domains, value in ((["other", "real"], 0.8), (["other", "sketch"], 0.4), (["real", "sketch"], 0.2)):
            score = dict.fromkeys(("nodes/a", "nodes/b", "nodes/c", "edges", "wl1", "wl2", "wl3"), value)
            pairs.append({"domains": domains, "group": "all", "score": score, "floor": dict.fromkeys(score, value / 7)})
        content = {"margin_faithfulness": margins, "example": None, "settings": {"images": 2, "steps": 3}}
        plant_analysis(folder, "circuits", layers=[*"abc"], pairs=pairs, **content)
    text = words(bed)
    assert "scores 10.0 % with no edit. Depending on the layer, it scores 30.0 % with the edit, and 10.0 % with" in text
    assert "Accuracy with the edit is higher than with the control at every layer." in text
    assert "seen/held-out curve is higher or lower than before the edit is undecided at every layer" in text
    assert "the circuit is higher than with no channel at every layer." in text
    assert "higher or lower than with random channels is undecided" in text
    assert "30.0 for sketch, 50.0 for real and 60.0 for other" in text
    assert "The floor, which two different classes reach, is 6.7." in text
    assert curves(figures["domains"])["floor: different classes"] == pytest.approx([20 / 3] * 3, abs=0.1)
    assert "up to 2 images, with 3 steps" in text
    assert curves(figures["faithfulness"])["no channel"] == [0, 0, 0]


@pytest.mark.parametrize(("kept", "is_enough"), [(0.19, False), (0.21, True)])
def test_circuits_nearer_to_the_empty_one_are_called_not_enough(bed, kept, is_enough):
    margins = {"whole": [0.3] * 3, "kept": [kept] * 3, "random": [0.1] * 3, "empty": [0.1] * 3}
    folder = plant(bed, SETUPS["CG high"], 20)
    plant_analysis(folder, "circuits", layers=[*"abc"], pairs=[], margin_faithfulness={"sketch": margins}, example=None)
    text = words(bed)
    assert "10.0 with no channel" in text
    assert ("these circuits are not enough" in text) != is_enough


def test_an_unknown_analysis_is_shown_by_itself(bed, figures):
    for seed, folder in enumerate(replicate(bed, SETUPS["CG high"], 20)):
        plant_analysis(folder, "norms", about="Shows how long embeddings are.", numbers=[number("length", 2 + seed)])
    assert "Shows how long embeddings are." in words(bed)
    (row,) = table(bed, "norms")
    assert (row["models"], row["metric"], row["value"], row["from"]) == ("CG high", "length", "3.0", "3 seeds")
    assert "norms" in figures

    # A run outside the plan shows each of its numbers once.
    shutil.copytree(folder, folder.with_name("backup"))
    assert [(row["domain"], row["value"]) for row in reported(bed, "norms-backup")] == [("sketch", "4.0")]


def test_a_model_from_elsewhere_has_no_held_out_classes_and_no_claims(bed, figures, capsys):
    folder = plant(bed, SETUPS["CG high"], 20, cka=0.5)
    plant_analysis(folder, "probes", layers=["a"], numbers=[number("top1", 0.7, "a", "all")])
    config = read(folder / "config.json")
    files.write_json(folder / "config.json", config | {"mixture": None, "pretrained": "openai"})
    capsys.readouterr()
    text = words(bed)
    assert "RN50 (openai)" in text and "70.0 % for sketch" in text
    assert not re.search("held.out|undecided|claim", text + capsys.readouterr().out.partition("Report:")[0], re.I)
    assert [row["accuracy"] for row in table(bed, "outside")] == ["40.0", "80.0", "40.0"]
    assert curves(figures[f"cka-{folder.name}"])["real"] == [-50, 50, -50]

    (folder / "predictions.npz").unlink()  # it can be analysed without being scored
    assert "70.0 % for sketch" in words(bed)


# ---- Recipes and other experiments


def test_a_recipe_that_helps_every_setup_changes_no_contrast(bed, figures, capsys):
    recipes = {}
    for name, (leave_out, cg_high) in {"base": (20, 10), "all": (35, 25), "cure": (20, 22)}.items():
        recipes[name] = replicate(bed, SETUPS["leave-out"], leave_out, lr=name)
        recipes[name] += replicate(bed, SETUPS["CG high"], cg_high, lr=name)
    name_recipes(bed, recipes)
    rows = [row for row in reported(bed, "recipes") if row["measure"] == "held-out" and "CG high" in row["setup"]]
    assert [[row[key] for key in ("recipe", "setup", "baseline", "difference", "verdict")] for row in rows] == [
        ["all", "CG high", "20.0", "30.0", "higher"],
        ["all", "leave-out − CG high", "20.0", "0.0", "undecided"],
        ["cure", "CG high", "20.0", "24.0", "higher"],
        ["cure", "leave-out − CG high", "20.0", "-24.0", "lower"],
    ]
    assert next(iter(figures)) == "recipes" and "difference of cure, CG high: 24.0 [" in capsys.readouterr().out


def test_tables_hold_the_planted_numbers(bed, figures):
    for mixture, right in zip(SETUPS.values(), (10, 30, 5, 25), strict=True):
        plant(bed, mixture, right)
    plant(bed, "all sketch", 45, "--allow=1")
    plant(bed, "all sketch", 35, "--allow=0.2")
    plant(bed, "all sketch", 15, model="ViT-S-32")
    stage(6, "--published", "--work", bed)
    assert [row["held-out"] for row in table(bed, "main")] == ["20.0", "60.0", "10.0", "50.0"]
    for name, gain in (("upper", "40.0"), ("allow", "20.0"), ("others", "-20.0")):
        assert [row["minus the plain setup"] for row in table(bed, name)] == ["", gain]
    assert [*table(bed, "per-class")[0].values()] == ["sketch", "c0", "natural-only", "20.0", "c1", "80.0", "50"]
    assert [row["leave-out"] for row in table(bed, "published")][:2] == ["27.1", "31.8"]
    assert "second-hand" in page(bed) and "Their score is therefore not generalization" in page(bed)

    rows = list(csv.DictReader((bed / "report/results.csv").read_text().splitlines()))
    assert rows == [{k: "" if v is None else str(v) for k, v in row.items()} for row in results.rows(bed)]
    wanted = {"domain": "sketch", "group": "held_out", "metric": "balanced_top1", "setup": "CG high, upper bound"}
    assert [row["value"] for row in rows if wanted.items() <= row.items()] == ["0.9"]
    sketches = [row for row in results.predictions(bed) if row["setup"] == "leave-out" and row["domain"] == "sketch"]
    assert len(sketches) == 400 and sum(row["prediction"] == row["path"].split("/")[1] for row in sketches) == 240


def test_a_folder_with_no_runs_has_a_report(bed, figures):
    assert {row["verdict"] for row in reported(bed)} == {"undecided"} and "1,296 images of 8 classes" in page(bed)


# ---- The forms


def test_an_estimate_without_replicates_gets_no_bar_or_band():
    lone = results.Unreplicated(5.0, -np.inf, np.inf)
    assert len(figure_forms.intervals([{"label": "a", "value": lone}], "x").axes[0].lines) == 1
    assert not figure_forms.lines([{"y": [lone, None]}], "x", "y", ["a", "b"]).axes[0].collections


def test_names_stay_text_everywhere_and_the_dataset_may_be_gone(tmp_path):
    names = ["<b>x", "=1+1", r"$\x$y", "50%_a", "z{}&#"]
    for d, domain in enumerate(["photo", "<i>$x$"]):
        for c, name in enumerate(names):
            for i in range(6):
                write(tmp_path / "tree" / domain / name / f"=<b>{i}.jpg", picture([d, c, i]))
    here = ["--work", tmp_path]
    mixture = ["--domains", "all", "--test-domain", "<i>$x$"]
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
    assert "Images are not shown" in page(tmp_path) and (tmp_path / "report/figures/setups.png").exists()

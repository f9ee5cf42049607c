"""Turn a study's results into one web page: what was asked, what was found, and how it happens inside the models.

    python 06_report.py
    python 06_report.py --work work/demo

Reads the plan, the scores and the analyses under WORK, and reports on whatever exists so far.
Writes WORK/report/index.html, with figures/ (PDF, PNG), tables/ (CSV, LaTeX) and results.csv beside it.

This script decides what is said and shown, and results.py computes the statistics. Start reading at `build`.
A section makes a list of dicts, and hands it to `intervals`, `lines` or `page.table`.
"""

import argparse
import collections
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import matplotlib
import numpy as np

import common
import results
from clipstudy import accuracy, cell_grids, cli, figure_forms, files, plans, splits, upgrade
from clipstudy.cli import listed
from clipstudy.figure_forms import intervals, lines, unique
from clipstudy.files import Json
from clipstudy.naming import CG_HIGH, CG_LOW, LEAVE_OUT, NATURAL_ONLY
from clipstudy.page import Page
from clipstudy.table_forms import csv_text, shown
from results import (
    AREA,
    HELD_OUT,
    RECOGNITION,
    SEEN,
    SETUPS,
    Finding,
    Key,
    RunMeasure,
    Score,
    ScoredRun,
    Side,
    Study,
    on,
)

SETUP_SUMMARIES = {
    NATURAL_ONLY: "the natural domain alone",
    LEAVE_OUT: "every domain except the test domain",
    CG_LOW: "the natural domain and part of the test domain",
    CG_HIGH: "every other domain and part of the test domain",
}

# What each claim compares, by the claim's number. It is the start of the caption of the claim's figure.
CLAIM_CAPTIONS = {
    "1": "Does training on more domains help? Leave-out is natural-only with the other domains added, and CG high is "
    "CG low with the other domains added.",
    "2": "Can part of the test domain do harm? Leave-out never sees the test domain. CG low sees its other classes.",
    "3": "Does it matter which answers the model may choose from? The overlap is the share of those answers, apart "
    "from the held-out classes, that the model saw in the test domain during training.",
    "4a": "Do the setups with more domains describe a class with the same features in every domain? A sparse "
    "autoencoder finds the features. Sharing is the percentage of a class's most used features that the test domain "
    "has in common with another domain, minus the same percentage for two different classes.",
    "4b": "Is the test domain the odd one out inside the model? Each pair of domains is compared in the middle layers, "
    "in two ways. CKA says how alike the classes are arranged. Circuit similarity says how many of the channels that "
    "decide a class are the same. For both, 100 means identical.",
}

# An experiment's title, and what a reader must know about it. One that is not listed here is titled with its name.
EXPERIMENTS = {
    "upper": (
        "How much is lost by withholding the classes?",
        "The upper bound (allow 1) trained on the held-out classes too, so its score is not generalization.",
    ),
    "diversity": (
        "Which added domains help?",
        "Each mixture adds the named domains to the setup. All the mixtures have the same size.",
    ),
    "allow": (
        "How much do a few images of the held-out classes help?",
        "With allow 0.2, a run trained on 20 % of the held-out images that the upper bound trains on. "
        "Such a score is not generalization.",
    ),
    "overlap": (
        "What if the test domain is trained on with other classes?",
        "With half A or half B, the test domain keeps only that half of its seen classes. ImageNet-Sketch replaces "
        "some training images with sketches of classes that are never asked for.",
    ),
    "towers": ("Does the image tower matter?", "Each row names its image tower, unless that is the study's."),
    "bases": (
        "Does the base set matter?",
        "A base set is the large set of captioned photos that a run also trains on.",
    ),
    "objectives": ("Does the training objective matter?", "Each row names its objective, unless that is the study's."),
    "features": ("How accurate are the models whose features are analysed?", ""),
    "quickdraw": ("Do captions that name the domain matter?", "Aligned captions never name the domain."),
    "others": ("Other mixtures and recipes", ""),
}

PUBLISHED = {  # (model, base set, test domain) -> the paper's accuracy for each of SETUPS
    ("RN50", "imagenet-captions", "clipart"): (19.4, 27.1, 18.7, 28.6),
    ("RN50", "imagenet-captions", "sketch"): (19.6, 31.8, 16.4, 28.6),
    ("ViT-S-32", "imagenet-captions", "clipart"): (12.0, 15.1, 12.7, 13.8),
    ("ViT-S-32", "imagenet-captions", "sketch"): (5.9, 8.2, 5.8, 8.3),
    ("swin_tiny_patch4_window7_224", "imagenet-captions", "clipart"): (17.1, 20.3, 17.4, 22.3),
    ("swin_tiny_patch4_window7_224", "imagenet-captions", "sketch"): (11.3, 15.2, 10.4, 14.0),
    ("RN50", "cc3m", "clipart"): (32.2, 31.6, 28.4, 35.5),
    ("RN50", "cc3m", "sketch"): (31.5, 35.1, 30.5, 33.6),
    ("RN50", "cc12m", "clipart"): (39.6, 46.1, 38.5, 48.7),
    ("RN50", "cc12m", "sketch"): (48.3, 51.2, 41.7, 51.7),
}

ACCURACY = "held-out accuracy (%)"
CHOICES = {HELD_OUT: "choosing among all classes", RECOGNITION: "choosing among the held-out classes only"}
PER_LAYER = "The layers are judged one by one, with no correction for their number."

# The summaries of the analyses that compare domains: analysis -> metric -> its name in the table.
SIMILARITIES = {
    "sae": {"sharing": "SAE feature sharing"},
    "cka": {"linear": "linear CKA", "rbf": "RBF CKA"},
    "circuits": {
        "nodes": "circuit channels",
        "edges": "circuit edges",
        "wl1": "circuit graph, WL kernel h = 1",
        "wl2": "circuit graph, WL kernel h = 2",
        "wl3": "circuit graph, WL kernel h = 3",
    },
}
# What stage 05 measures beside each similarity, so that the similarity can be judged.
REFERENCES = {
    "score": "two domains",
    "floor": "two domains, different classes",
    "across": "two domains, half of the images",
    "within": "two halves of one domain",
}
EDIT_KINDS = {"before": "no edit", "edited": "edit", "control": "control"}
CIRCUIT_KINDS = {"whole": "whole layer", "kept": "the circuit", "random": "random channels", "empty": "no channel"}
DRAWN_ANALYSES = ("embeddings", "sae", "cka", "circuits", "probes", "intervention")  # any other is drawn by `numbers`


# ---- Words ----------------------------------------------------------------------------------------------------------


def capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]


def joined(items: Iterable[str]) -> str:
    """Write items as in a sentence: "a, b and c"."""
    *first, last = items
    return f"{', '.join(first)} and {last}" if first else last


def basis(design: results.Design) -> str:
    """Say which runs a number comes from, as in "on doodle and icon, from 5 folds"."""
    domains = design.each("domain")
    return f"on {joined(domains) if len(domains) <= 5 else f'{len(domains)} test domains'}, from {design}"


def direction(score: Score) -> str:
    """Give the verdict on a difference that the paper makes no claim about: higher, lower or undecided."""
    return results.DIRECTIONS.get(score.verdict, "undecided")


def difference_sentence(subject: str, score: Score | None, other: str) -> str:
    """Say whether `subject` is higher or lower than `other`, or that the runs cannot tell."""
    if not score:
        return ""
    if score.verdict == "undecided":
        return f"The difference between {subject} and {other} is undecided: {shown(score.estimate)} points."
    return f"{capitalised(subject)} is {direction(score)} than {other}: {shown(score.estimate)} points."


def layers_sentence(subject: str, scores: dict[str, Score | None], other: str) -> str:
    """Say at which layers `subject` is higher than `other`, at which it is lower, and that the rest is undecided."""
    layers = collections.defaultdict(list)
    for layer, score in scores.items():
        if score:
            layers[direction(score)].append(layer)
    if not layers:
        return ""
    undecided = layers.pop("undecided", [])
    if not layers:
        reasons = {score.reason for score in scores.values() if score}
        because = f": {reasons.pop()}" if len(reasons) == 1 else ""
        return f"The difference between {subject} and {other} is undecided at every layer{because}."

    parts = []
    for word, names in layers.items():
        parts.append(f"{word} than {other} at {'every layer' if len(names) == len(scores) else joined(names)}")
    rest = " At the other layers, the difference is undecided." if undecided else ""
    return f"{capitalised(subject)} is {', and '.join(parts)}.{rest}"


def values_of(scores: dict[str, Score], unit: str = "") -> str:
    """List plain values, as in "16.1 % for leave-out and 8.7 % for natural-only"."""
    return joined(f"{shown(score.estimate.value)}{unit} for {name}" for name, score in scores.items())


def paragraph(*sentences: str) -> str:
    return " ".join(sentence for sentence in sentences if sentence)


# ---- The question ---------------------------------------------------------------------------------------------------


def question(study: Study, page: Page) -> None:
    other_domains = [domain for domain in study.domains if domain != study.natural]
    test = next((row.test_domain for row in study.plan.rows if row.test_domain in study.tests), other_domains[0])
    held_out = study.held_out[0]
    example = study.classes[int(held_out.argmax())]
    page.text(
        f"CLIP learns from images with captions. Can it recognise a class, such as “{example}”, in a style of image, "
        f"such as “{test}”, if it has never seen that class in that style? We call a style a domain. We keep some "
        "classes of one test domain out of training, and then test on exactly those images. The four setups below "
        "differ in what else the model trains on."
    )

    grids = []
    for setup, summary in SETUP_SUMMARIES.items():
        grids.append(cell_grids.Grid(setup, summary, common.setup_domains(setup, study.domains, study.natural, test)))
    caption = (
        f"The four setups, with {test} as the test domain. A row is a domain, and a column is a class. This is a "
        f"corner of the dataset, which has {len(study.domains)} domains and {len(study.classes)} classes, of which "
        f"{held_out.sum()} are held out. Only the test domain loses its held-out classes. Other domains keep theirs."
    )
    page.figure("setups", cell_grids.setup_grids(page.data, grids, test, held_out), caption)

    terms = {
        "CG": "is compositional generalization: recognising a new combination of a known class and a known domain. "
        "Low and high say how diverse the other training data is.",
        "Accuracy": "is balanced top-1: the percentage of a class's images that are named correctly, averaged over "
        "the classes. A difference between two percentages is in points.",
        "A fold": "repeats the study with other held-out classes, and a seed repeats it with other random numbers. "
        "Numbers in [brackets], bars and bands are 95 % intervals.",
    }
    for term, meaning in terms.items():
        page.text(meaning, style="term", lead=term)


def missing_runs(study: Study) -> dict[str, str]:
    """Find the planned runs that do not count, with the reason for each."""
    missing = dict.fromkeys(study.plan.awaited, "not scored")
    for row in study.plan.rows:
        if study.can_be_scored(row) and study.state(row):
            missing[row.run] = study.state(row)
    return missing


def warnings(study: Study) -> Iterator[str]:
    """Yield what a reader must know before believing any number."""
    starting_weights = [run.init for run in study.runs.values() if run.init]
    if starting_weights:
        yield f"Runs that started from {listed(starting_weights)} may have seen the held-out cells."

    missing = missing_runs(study)
    if missing:
        planned = {row.run for row in study.plan.rows} | missing.keys()
        names = listed((f"{name} ({reason})" for name, reason in missing.items()), 3)
        yield f"Missing runs, {len(missing)} of the {len(planned)} planned: {names}. tables/missing.csv lists them all."

    accepted = [run.name for run in study.runs.values() if run.config.get("accepted")]
    if accepted:
        yield (
            "`make accept` kept these runs, although the training code has changed since they were trained: "
            f"{listed(accepted, 3)}. tables/runs.csv marks them all."
        )


# ---- The claims -----------------------------------------------------------------------------------------------------


def is_about_accuracy(finding: Finding) -> bool:
    return not finding.number.startswith("4")


def estimates(scores: dict[str, Score]) -> dict[str, results.Estimate]:
    """Take the scores' estimates. A name such as "CKA, a − CKA, b" is shortened to "CKA, a − b"."""
    shortened = {}
    for name, score in scores.items():
        measure = name.partition(", ")[0]
        shortened[name.replace(f" − {measure}, ", " − ")] = score.estimate
    return shortened


def measured_sentence(finding: Finding) -> str:
    """Give a claim's plain values, without any difference."""
    if not finding.levels:
        return ""
    if is_about_accuracy(finding):
        return f"Accuracy on the held-out classes is {values_of(finding.levels, ' %')}."
    return f"On a scale up to 100, sharing is {values_of(finding.levels)}."


def recognition_sentence(finding: Finding) -> str:
    """Say whether the verdict holds when a preference for the seen classes cannot matter."""
    if not finding.recognition:
        return ""
    verdict = results.agreed(finding.recognition.values())
    condition = "If the model chooses among the held-out classes only"
    if verdict == finding.verdict:
        return f"{condition}, the verdict is the same."
    if finding.verdict == "undecided":
        return f"{condition}, the claim is {verdict}."
    return f"{condition}, the claim is {verdict}, so the gap may be a bias towards the seen or the held-out classes."


def evidence(finding: Finding) -> str:
    """Give a claim's differences, the runs that they come from, and the reason if there is no verdict."""
    differences = [f"{name} is {shown(estimate)} points" for name, estimate in estimates(finding.contrasts).items()]
    return paragraph(
        f"{capitalised(basis(finding.design))}: {', and '.join(differences)}." if differences else "",
        f"There is no verdict: {finding.reason}." if finding.reason else "",
        recognition_sentence(finding),
        finding.note,
    )


def claim_rows(finding: Finding) -> Iterator[Json]:
    """Yield the rows of tables/claims.csv for one claim: one for each of its contrasts."""
    design = finding.design
    names = [f"{a} − {b}" for a, b in results.CLAIMED.get(finding.claim, ())] or [""]
    scope = "classes like the dataset's" if design.over_folds else "these classes only"
    recognition_verdict = results.agreed(finding.recognition.values()) if finding.recognition else None
    for name in finding.contrasts or names:
        yield {
            "claim": finding.claim,
            "verdict": finding.verdict,
            "contrast": name,
            "value": finding.contrasts.get(name),
            "from": f"{', '.join(design.each('domain'))}; {design}" if design else "runs are missing",
            "replicates": design.replicates or None,
            "about": scope if design else None,
            "among held-out classes": finding.recognition.get(name),
            "verdict among held-out classes": recognition_verdict,
            "one-sided p": None,  # no claim has one, but programs that read this file expect the column
            "why undecided": finding.reason,
        }


def scope_sentence(study: Study, design: results.Design) -> str:
    """Say which classes an interval is about."""
    if design.over_folds:
        return "Each fold holds out other classes, so the intervals are about classes like this dataset's."
    is_held_out = np.any([study.held_out[fold] for fold in design.each("fold")], axis=0)
    return f"The intervals are about these classes only: {listed(np.array(study.classes)[is_held_out], 6)}."


def verdict_summary(page: Page, findings: list[Finding]) -> None:
    rows = []
    for finding in findings:
        unit = "points of accuracy" if is_about_accuracy(finding) else "points of sharing"
        differences = estimates(finding.contrasts)
        by_intervals = {results.verdict(estimate) for estimate in differences.values()}
        is_blocked = len(by_intervals) == 1 and finding.verdict not in by_intervals
        remark = "a check failed" if is_blocked else ""
        rows.append(figure_forms.VerdictRow(finding.claim, finding.verdict, remark, unit, differences))
    caption = (
        "A claim is supported if all its intervals lie above zero, and contradicted if they all lie below. Undecided "
        "means that these runs cannot tell, and not that there is no effect. The reason is given under the claim. "
        "Each claim has its own scale."
    )
    page.figure("claims", figure_forms.verdicts(rows), caption)


def claim_figure(study: Study, page: Page, finding: Finding) -> None:
    levels = finding.levels
    axis = ACCURACY if is_about_accuracy(finding) else "sharing (100 is identical)"
    chance = study.chance if is_about_accuracy(finding) else None
    remark = ""

    overlap = results.overlap(study, finding.design.each("domain")) if finding.claim == results.OVERLAP else None
    if overlap and results.NO_OVERLAP in levels:  # and not the paper's own version, with ImageNet-Sketch
        names = {0.0: results.NO_OVERLAP, 1.0: results.FULL_OVERLAP}
        levels = {names.get(share, f"{100 * share:.0f} % overlap"): score for share, score in overlap.sweep.items()}
        chance = overlap.chance
        remark = "The model chooses among the held-out classes and half of the seen classes."
        if overlap.leave_out:
            levels[LEAVE_OUT] = overlap.leave_out
            remark += " Leave-out gets the same choices."

    differences = finding.contrasts | {f"({name})": score for name, score in finding.beside.items()}
    caption = paragraph(
        CLAIM_CAPTIONS[finding.number],
        remark,
        "The claim expects each difference to be above zero.",
        "A difference in parentheses is for comparison, and does not count for the verdict." if finding.beside else "",
        "Differences are taken within each fold or seed, so they can be clear even where the upper intervals overlap.",
        scope_sentence(study, finding.design),
    )
    figure = figure_forms.levels_and_differences(estimates(levels), estimates(differences), axis, chance)
    page.figure(f"claim-{finding.number}", figure, caption)


def claims(study: Study, page: Page, findings: list[Finding]) -> None:
    page.text("The paper makes four claims, and the fourth has two parts. Here is what this study's runs say.")
    if study.plan.settings:
        page.text(f"The recipe is {plans.recipe_name(study.plan.settings, study.recipes)}.", style="aside")
    if any(finding.contrasts for finding in findings):
        verdict_summary(page, findings)

    for finding in findings:
        page.text(finding.claim, "h3")
        page.text(measured_sentence(finding) or evidence(finding), lead=f"{finding.verdict.capitalize()}.")
        if finding.levels:
            claim_figure(study, page, finding)
            page.text(evidence(finding))
    with page.section("The claims as a table", "summary"):
        rows = [row for finding in findings for row in claim_rows(finding)]
        page.table("claims", rows, "The values are differences, in points.", digits=2)


# ---- Recipes --------------------------------------------------------------------------------------------------------


def verdict_columns(score: Score | None) -> Json:
    return {"verdict": direction(score) if score else None, "why undecided": score.reason if score else None}


def recipe_row(study: Study, comparison: results.Comparison) -> Json:
    cautions = [comparison.reason] if comparison.reason else []
    is_pretrained = any(row.settings.get("init", "none") != "none" for row in study.planned(recipe=comparison.recipe))
    if is_pretrained:
        cautions.append("pretrained weights may have seen the held-out cells")
    return {
        "recipe": comparison.recipe,
        "setup": comparison.setup,
        "measure": comparison.measure,
        "baseline": comparison.baseline,
        "difference": comparison.difference,
        "verdict": comparison.verdict,
        "test domains": ", ".join(comparison.design.each("domain")),
        "from": str(comparison.design),
        "beware": "; ".join(cautions),
        "pretrained": "yes" if is_pretrained else None,  # the LaTeX table has no room for `beware`
    }


def contrasts_by_recipe(study: Study) -> list[Json]:
    """Make a row for each of the paper's contrasts, with one recipe on both of its sides."""
    recipes, tail = results.compared_recipes(study)
    rows = []
    for (a, b), recipe, measure in itertools.product(results.CONTRASTS, recipes, CHOICES):
        plus = study.side(experiment="compare", recipe=recipe, setup=a)
        minus = study.side(experiment="compare", recipe=recipe, setup=b)
        score = study.contrast([plus], [minus], measure, tail)
        if score:
            row = {"contrast": f"{a} − {b}", "recipe": recipe, "measure": measure, "difference": score.estimate}
            rows.append(row | verdict_columns(score))
    return rows


def print_difference(name: str, row: Json, remark: str) -> None:
    if row["measure"] == HELD_OUT:
        verdict = f"{row['verdict']}: {remark}" if remark else row["verdict"]
        cli.say(f"{name}: {shown(row['difference'])} points of held-out accuracy ({verdict})")


def recipes_compared(study: Study, page: Page, comparisons: list[results.Comparison]) -> None:
    """Show how each recipe of `make compare` differs from the first one, and print the differences too."""
    recipes, tail = results.compared_recipes(study)
    baseline = recipes[0]
    level = f"{100 - 200 * tail:.4g} %"
    panel_titles = {
        HELD_OUT: "held-out classes",
        SEEN: "seen classes",
        AREA: "area under the seen/held-out curve",
        RECOGNITION: CHOICES[RECOGNITION],
    }

    rows = [recipe_row(study, comparison) for comparison in comparisons]
    dots = []
    for row in rows:
        panel = panel_titles[row["measure"]]
        dots.append({"panel": panel, "label": row["setup"], "series": row["recipe"], "value": row["difference"]})
        print_difference(f"difference of {row['recipe']}, {row['setup']}", row, row["beware"])
    caption = (
        f"A recipe is a way to train. Each point is a recipe's accuracy minus that of {baseline}, on the same folds, "
        "seeds and images. A row with two setups shows how the recipe changes the gap between them. A recipe that "
        "only shifts the model's bias between seen and held-out classes moves those two accuracies, but not the "
        f"other two measures. Each interval is at {level}, so that those of all recipes hold together at 95 %. They "
        "are not corrected for looking at several setups or measures, so choose yours before you look."
    )
    page.figure("recipes", intervals(dots, f"points above {baseline}", zero=True), caption)

    contrasts = contrasts_by_recipe(study)
    dots = []
    for row in contrasts:
        series = CHOICES[row["measure"]]
        dots.append({"panel": row["contrast"], "label": row["recipe"], "series": series, "value": row["difference"]})
        print_difference(f"{row['contrast']} under {row['recipe']}", row, row["why undecided"])
    if dots:
        caption = f"The gap between two setups when both use the same recipe, with {level} intervals."
        page.figure("recipes-contrasts", intervals(dots, "difference in held-out accuracy (points)", True), caption)

    with page.section("The recipes as tables", "summary"):
        page.table("recipes", rows, f"The baseline column is the score of {baseline}, in percent.")
        page.table("recipes-contrasts", contrasts, f"The differences are in points, with {level} intervals.")
    with page.section("How alike are the domains inside the model, under each recipe?", "summary"):
        rows = [recipe_row(study, comparison) for comparison in results.comparisons(study, measures=[results.CKA])]
        page.table("recipes-cka", rows, "Linear CKA in the middle layers, times 100.")
    if len(study.tests) > 1:
        rows = []
        for domain in study.tests:
            rows += [recipe_row(study, comparison) for comparison in results.comparisons(study, [domain])]
        with page.section("The recipes on each test domain", "summary"):
            page.table("recipes-by-domain", rows, "The intervals are not corrected for the number of test domains.")


# ---- Accuracy in each experiment ------------------------------------------------------------------------------------


def accuracy_rows(study: Study, sides: dict[str, Side]) -> list[Json]:
    """Score some labelled sides on each test domain. A side is the runs of one recipe and mixture."""
    whole = results.scored_whole(sides.values())
    rows = []
    for domain in study.tests:
        scores = {}
        for label, side in sides.items():
            if score := study.score(on(side, [domain]), whole=whole):
                scores[label] = score

        # Each fold has other classes. So a side that is missing some folds is not shown beside the others.
        all_folds = max((score.design.each("fold") for score in scores.values()), key=len, default=None)
        for label, score in scores.items():
            if score.design.each("fold") == all_folds:
                recognition = study.score(on(sides[label], [domain]), RECOGNITION, whole)
                row: Json = {"test domain": domain, "setup": label, "from": str(score.design)}
                rows.append(row | {HELD_OUT: score, RECOGNITION: recognition})
    return rows


def accuracies(study: Study, page: Page, name: str, sides: dict[str, Side], remark: str) -> list[Json]:
    """Draw some labelled sides' accuracies, with a panel for each test domain, and return their rows."""
    rows = accuracy_rows(study, sides)
    chance = {HELD_OUT: study.chance, RECOGNITION: 100 / study.held_out[0].sum()}
    dots = []
    for row, (measure, series) in itertools.product(rows, CHOICES.items()):
        if row[measure]:
            place = {"panel": f"tested on {row['test domain']}", "label": row["setup"], "series": series}
            dots.append(place | {"value": row[measure].estimate, "chance": chance[measure]})
    if dots:
        images = "all the images of" if results.scored_whole(sides.values()) else "the test split of"
        has_one_seed = any(row["from"] == "one seed" for row in rows)
        drawn = {row["setup"] for row in rows}
        waiting = [label for label, side in sides.items() if label not in drawn and any(side.values())]
        caption = paragraph(
            remark,
            f"Not shown until all their folds are scored: {'; '.join(waiting)}." if waiting else "",
            f"The models are scored on {images} the test domain's held-out classes.",
            "With one seed, an interval shows only how much the test images matter." if has_one_seed else "",
        )
        page.figure(name, intervals(dots, ACCURACY), caption)
    return rows


def contrast_rows(study: Study) -> Iterator[Json]:
    """Yield each of the paper's contrasts, on each test domain and then on all of them."""
    groups = [[domain] for domain in study.tests]
    if len(study.tests) > 1:
        groups.append(study.tests)
    for (a, b), domains in itertools.product(results.CONTRASTS, groups):
        plus = study.setup(a, domains)
        minus = study.setup(b, domains)
        scores = {measure: study.contrast([plus], [minus], measure) for measure in results.MEASURES}
        if headline := scores[HELD_OUT]:
            row = {"contrast": f"{a} − {b}", "test domains": ", ".join(headline.design.each("domain"))}
            yield row | scores | {"verdict": headline.verdict, "why undecided": headline.reason}


def four_setups(study: Study, page: Page) -> None:
    remark = (
        "A model can fail because it does not recognise a class, or because it prefers the classes that it saw in this "
        "domain. Choosing among the held-out classes only removes that preference, and has a higher chance level."
    )
    rows = accuracies(study, page, "main", {setup: study.setup(setup) for setup in SETUPS}, remark)

    other_metrics = []
    for row in rows:
        domain = row["test domain"]
        side = study.setup(row["setup"], [domain])
        row[SEEN] = study.score(side, SEEN)
        row[AREA] = study.score(side, AREA)

        metrics = {"test domain": domain, "setup": row["setup"]}
        for name in ("predicted_as_seen", "top1", "balanced_top5", "macro_f1"):
            values = [run.metric(domain, "held_out", name) for run in side.values() if run]
            metrics[name.replace("_", " ")] = results.mean_of(values)
        other_metrics.append(metrics)

    with page.section("These accuracies as a table, and other metrics", "summary"):
        caption = (
            "All values are percentages. Seen is the accuracy on the test domain's other classes, and area is the area "
            "under the seen/held-out curve. Both use the test split. Training on the test domain raises the area, so "
            "do not compare the area of a CG setup with that of natural-only or leave-out."
        )
        page.table("main", rows, caption)
        page.table("metrics", other_metrics, "Percentages, on the test split of the held-out classes.")
    with page.section("Every difference between two setups, on each test domain", "summary"):
        caption = "The differences are in points. Among so many intervals, expect one in 20 to miss the true value."
        page.table("contrasts", list(contrast_rows(study)), caption)


def label_of(study: Study, row: plans.Row) -> str:
    """Name a planned run by its setup, and by how its recipe and mixture differ from the study's."""
    parts = [" + ".join([row.setup, *row.options.get("added", ())])]
    if row.is_variant or row.settings != study.plan.settings:
        parts.insert(0, row.recipe)
    for name, value in row.options.items():
        if name != "added":
            parts.append(name.replace("_", " ") + ("" if value is True else f" {value}"))
    return ", ".join(parts)


def side_of(study: Study, row: plans.Row) -> Side:
    """Find the runs that repeat a planned run on other test domains, folds and seeds."""
    return study.side(experiment=row.experiment, setup=row.setup, options=row.options, settings=row.settings)


def other_experiment(study: Study, page: Page, name: str, remark: str) -> None:
    """Show each of an experiment's variants after the setup that it varies. A new experiment needs no code here."""
    planned = study.planned(experiment=name)
    variants = {label_of(study, row): row for row in planned}
    domains = {row.test_domain for row in planned}
    sides = {}
    for setup, (label, variant) in itertools.product(SETUPS, variants.items()):
        if variant.setup == setup:
            sides[setup] = on(study.setup(setup), domains)
            sides[label] = side_of(study, variant)
    if not any(any(side.values()) for label, side in sides.items() if label not in SETUPS):
        return  # it would only repeat the four setups

    rows = accuracies(study, page, name, sides, remark)
    for row in rows:
        label = row["setup"]
        difference = None
        if label not in SETUPS:
            domain = [row["test domain"]]
            difference = study.contrast([on(sides[label], domain)], [on(sides[variants[label].setup], domain)])
        row["minus the plain setup"] = difference
        row |= verdict_columns(difference)
    with page.section("As a table, with the differences", "summary"):
        page.table(name, rows, "A difference uses only the folds, seeds and images that both of its sides have.")


def published(study: Study, page: Page) -> None:
    rows = []
    for (model, base, domain), paper_accuracies in PUBLISHED.items():
        row: Json = {"model": model, "base": base, "test domain": domain}
        rows.append(row | {"source": "published"} | dict(zip(SETUPS, paper_accuracies, strict=True)))

        family = {"model": model, "base": base, "objective": "clip"}
        for planned in study.plan.rows:
            if family.items() <= planned.settings.items() and planned.experiment != "compare":
                row["source"] = "here"
                for setup in SETUPS:  # the paper's held-out classes are those of fold 0
                    side = study.side(setup=setup, options={}, settings=planned.settings, fold=0, test_domain=domain)
                    row[setup] = study.score(side, whole=False)
                rows.append(row)
                break
    caption = (
        "Accuracy (%) on the test split of the held-out classes. The published numbers are second-hand: a third party "
        "extracted them from Tables 7 and 8 of version 3, and they have not been checked against the paper."
    )
    page.table("published", rows, caption)


# ---- Mistakes -------------------------------------------------------------------------------------------------------


def runs_on(study: Study, setup: str, domain: str) -> list[ScoredRun]:
    return [run for run in study.setup(setup, [domain]).values() if run]


def comparable_runs(study: Study, domain: str) -> dict[str, list[ScoredRun]]:
    """Find each setup's runs on a test domain, for the folds and seeds that all the setups there have."""
    sides = {setup: study.setup(setup, [domain]) for setup in SETUPS if runs_on(study, setup, domain)}
    design = results.design_of(results.terms_of(list(sides.values()), [], HELD_OUT)) if sides else []
    return {setup: [side[key] for key in design] for setup, side in sides.items() if design}


def mean_bias_curve(study: Study, runs: Sequence[ScoredRun], domain: str) -> Json | None:
    """Average the runs' seen/held-out curves, at equal biases. The dot is at a bias of zero."""
    margins = []
    curves = []
    for run in runs:
        with np.load(run.folder / "predictions.npz") as file:
            if "margin" not in file:
                return None
            in_domain = file["domain"] == study.domains.index(domain)
            predictions = {key: file[key][in_domain] for key in ("label", "among_held_out", "among_seen", "margin")}
        margins.append(np.unique(predictions["margin"]))
        curves.append(accuracy.seen_held_out_curve(predictions, study.held_out[run.fold]))
    if any(curve is None for curve in curves):
        return None

    # A curve's point number n is reached once the bias has passed n of the run's margins.
    biases = np.array([0, *np.quantile(np.concatenate(margins), np.linspace(0, 1, 200)), np.inf])
    points = [
        np.array(curve)[:, np.searchsorted(passed, biases)] for curve, passed in zip(curves, margins, strict=True)
    ]
    seen, held_out = 100 * np.mean(points, axis=0)  # each [biases]
    return {"x": seen[1:], "y": held_out[1:], "dot": (seen[0], held_out[0])}


def mean_training_curve(study: Study, runs: Sequence[ScoredRun], domain: str) -> Json | None:
    """Average the runs' accuracies on the natural domain and on the held-out classes, for each scored epoch."""
    by_epoch = collections.defaultdict(list)
    for run in runs:
        for point in run.scores["epochs"]:
            scores = point["domains"]
            if study.natural in scores and scores[domain]["held_out"] is not None:
                by_epoch[point["epoch"]].append((scores[study.natural]["all"], scores[domain]["held_out"]))
    means = [np.mean(pairs, axis=0) for pairs in by_epoch.values() if len(pairs) == len(runs)]
    if len(means) < 2:
        return None
    natural, held_out = 100 * np.transpose(means)
    return {"x": natural, "y": held_out, "dot": (natural[-1], held_out[-1])}


def accuracy_curves(study: Study, page: Page) -> None:
    bias_rows = []
    training_rows = []
    for domain in study.tests:
        for setup, runs in comparable_runs(study, domain).items():
            row = {"panel": f"tested on {domain}", "series": setup, "chance": study.chance}
            if curve := mean_bias_curve(study, runs, domain):
                bias_rows.append(row | curve)
            if curve := mean_training_curve(study, runs, domain):
                training_rows.append(row | curve)

    if bias_rows:
        page.text("Do the models prefer the classes that they saw in the test domain?", "h3")
        caption = (
            "The seen/held-out curve, averaged over each setup's runs. Adding a bias to the held-out classes' scores "
            "moves a model up and to the left along its curve. The marker is the model as it is. A marker at the "
            "bottom right of a high curve means that the model can tell the held-out classes apart, but rarely "
            "names them."
        )
        page.figure("bias", lines(bias_rows, "accuracy on the seen classes (%)", ACCURACY), caption)
    if training_rows:
        page.text("Does generalization grow during training?", "h3")
        caption = (
            "Each line follows a setup's mean through the epochs, and its marker is the last epoch. A higher line "
            "generalizes better at the same accuracy on the natural domain."
        )
        page.figure("robustness", lines(training_rows, f"accuracy on {study.natural} (%)", ACCURACY), caption)


Answers = dict[str, dict[str, list[tuple[int, str]]]]  # class -> setup -> each image's row, and a run's answer


def held_out_answers(study: Study, domain: str) -> Answers:
    whole = results.scored_whole(study.setup(setup) for setup in SETUPS)
    answers: Answers = collections.defaultdict(lambda: collections.defaultdict(list))
    for setup in SETUPS:
        for run in runs_on(study, setup, domain):
            rows = study.rows(domain, run.fold, HELD_OUT, whole)
            for row, label, predicted in zip(rows, study.label[rows], run.predicted(rows), strict=True):
                answers[study.classes[label]][setup].append((row, study.classes[predicted]))
    return answers


def per_class_rows(domain: str, answers: Answers) -> Iterator[Json]:
    for name in sorted(answers):
        for setup, given in answers[name].items():
            mistakes = collections.Counter(answer for _, answer in given if answer != name)
            commonest, count = mistakes.most_common(1)[0] if mistakes else (None, 0)
            yield {
                "test domain": domain,
                "class": name,
                "setup": setup,
                "right": 100 - 100 * mistakes.total() / len(given),
                "most often taken for": commonest,
                "so taken": 100 * count / len(given),
                "images": len(given),
            }


def confusion_cards(rows: list[Json], answers: Answers) -> list[tuple[list[int], str]]:
    """Choose an image for each of the six commonest mistakes, and say what each setup called it."""
    cards: dict[str, tuple[list[int], str]] = {}
    for row in sorted(rows, key=lambda row: -row["so taken"] * row["images"]):
        name = row["class"]
        wrong = row["most often taken for"]
        if not wrong or name in cards or len(cards) == 6:
            continue
        last_answers = {setup: dict(given) for setup, given in answers[name].items()}  # of each setup's last run
        mistaken = last_answers[row["setup"]]
        image = next((image for image, answer in mistaken.items() if answer == wrong), next(iter(mistaken)))

        text = f"{row['setup']} calls {row['so taken']:.0f} % of the “{name}” images “{wrong}”. For this one:"
        for setup, answer_for in last_answers.items():
            text += f"\n{setup}: {answer_for[image]}"
        cards[name] = ([image], text)
    return list(cards.values())


def confusions(study: Study, page: Page) -> None:
    table = []
    for domain in study.tests:
        answers = held_out_answers(study, domain)
        rows = list(per_class_rows(domain, answers))
        with page.section(f"The commonest mistakes in {domain}", "summary"):
            page.cards(confusion_cards(rows, answers))
        table += rows
    with page.section("Every held-out class", "summary"):
        page.table("per-class", table, "Percentages of the class's images, over the runs that held the class out.")


# ---- Inside the models: which runs and numbers a figure shows -------------------------------------------------------


class Models(NamedTuple):
    """The runs that the figures of one part of the page compare."""

    sides: dict[str, Side]  # by their names in a legend: the setups, or else one run's domains
    suffix: str = ""  # of the figures' file names
    group: str = "held_out"  # the classes to show. A model from elsewhere has no held-out classes, and uses "all"


def analysed(side: Side, analysis: str) -> list[ScoredRun]:
    """List the side's runs that have an analysis."""
    return unique(run for run in side.values() if run and analysis in run.analyses)


def analysed_setups(study: Study, analysis: str) -> Models:
    """Find the setups that have an analysis, on the test domains where all of them have it."""
    study_sides = {setup: study.setup(setup) for setup in SETUPS}
    choices = []
    for sides in (results.feature_sides(study), study_sides):  # the first may have a larger base set
        choices.append({setup: side for setup, side in sides.items() if analysed(side, analysis)})
    sides = max(choices, key=lambda sides: sum(len(analysed(side, analysis)) for side in sides.values()))

    domains = [
        domain for domain in study.tests if all(analysed(on(side, [domain]), analysis) for side in sides.values())
    ]
    return Models({setup: on(side, domains) for setup, side in sides.items() if domains})


def scores_of(study: Study, sides: dict[str, Side], measure: RunMeasure) -> dict[str, Score]:
    """Average a measure over each side. Setups are averaged over the same folds, since each fold has other classes."""
    scores = {}
    for name, side in sides.items():
        if score := study.score(side, measure):
            scores[name] = score
    is_one_run = len({run.name for name in scores for run in sides[name].values() if run}) == 1
    if is_one_run or len({tuple(score.design) for score in scores.values()}) <= 1:
        return scores

    shared = results.design_of(results.terms_of([sides[name] for name in scores], [], measure))
    shared_scores = {}
    for name, full_score in scores.items():
        if score := study.score({key: sides[name][key] for key in shared}, measure):
            shared_scores[name] = score._replace(reason=full_score.reason)
    return shared_scores


def curve_rows(by_layer: dict[str, dict[str, Score]], **shared: object) -> list[Json]:
    """Turn layer -> series -> Score into a row of `lines` for each series."""
    rows = []
    for series in unique(name for scores in by_layer.values() for name in scores):
        y = [scores[series].estimate if series in scores else None for scores in by_layer.values()]
        rows.append({"series": series, "y": y} | shared)
    return rows


def source_sentence(models: Models, scores: dict[str, Score]) -> str:
    if models.suffix:
        return "This is one model, so there are no intervals."
    gaps = [f"{capitalised(score.reason)}." for score in scores.values() if score.reason]
    return paragraph(f"Measured {basis(next(iter(scores.values())).design)}.", *gaps[:1])


def similarity_measure(
    analysis: str, metric: str, group: str = "all", kind: str = "score", domain: str = "", pairs: str = "pairs"
) -> RunMeasure:
    """Make a measure of how similar `domain`, or else the test domain, is to the other domains, times 100."""

    def measure(run: ScoredRun, test_domain: str) -> float | None:
        content = run.analyses[analysis]
        chosen = results.pairs_of(content, domain or test_domain, group, key=pairs)
        return results.scaled(results.mean_similarity(chosen, content.get("layers", ()), metric, kind))

    return RunMeasure(measure, analysis)


def classes_sentence(study: Study, run: ScoredRun, analysis: str) -> str:
    count = len(run.analyses[analysis]["classes"])
    return "It uses all the classes." if count == len(study.classes) else f"It uses {count} of the classes."


def explain_gaps(page: Page, sides: Iterable[Side], analysis: str) -> None:
    """Say why some runs' analysis has no score, in the words of stage 05."""
    runs_by_reason = collections.defaultdict(list)
    for run in unique(run for side in sides for run in analysed(side, analysis)):
        content = run.analyses[analysis]
        for reason in filter(None, [content.get("failure"), *content.get("notes", ())]):
            runs_by_reason[reason.rstrip(".")].append(run.name)
    for reason, names in list(runs_by_reason.items())[:3]:
        page.text(f"Some scores of {listed(names, 2)} are missing. {capitalised(reason)}.", style="notice")
    other_names = [name for names in list(runs_by_reason.values())[3:] for name in names]
    if other_names:
        page.text(f"So are some of {listed(other_names, 2)}. Their analysis/{analysis}.json says why.", style="notice")


def setup_contrast(study: Study, models: Models, a: str, b: str, measure: RunMeasure) -> Score | None:
    if a not in models.sides or b not in models.sides:
        return None
    return study.contrast([models.sides[a]], [models.sides[b]], measure)


def layers_of(models: Models, analysis: str) -> list[str]:
    return unique(layer for side in models.sides.values() for layer in results.layers_of(side, analysis))


# ---- Inside the models: the questions -------------------------------------------------------------------------------


def probes(study: Study, page: Page, models: Models) -> None:
    layers = layers_of(models, "probes")
    measures = {layer: results.stored_number("probes", "top1", models.group, layer) for layer in layers}
    by_layer = {layer: scores_of(study, models.sides, measure) for layer, measure in measures.items()}
    if not any(by_layer.values()):
        return

    last_layer, last_scores = [(layer, scores) for layer, scores in by_layer.items() if scores][-1]
    gaps = {layer: setup_contrast(study, models, LEAVE_OUT, CG_HIGH, measure) for layer, measure in measures.items()}
    page.text("In which layers can the class still be read?", "h3")
    summary = f"At the last layer ({last_layer}), the probe's accuracy is {values_of(last_scores, ' %')}."
    page.text(paragraph(summary, layers_sentence(LEAVE_OUT, gaps, CG_HIGH)))

    tested = "the test domain's held-out classes" if models.group == "held_out" else "the named domain"
    caption = paragraph(
        f"A probe is a linear classifier on one layer's output. It is fitted on the other domains, and tested on "
        f"{tested}. A high accuracy means that the layer describes a class in the same way in both.",
        source_sentence(models, last_scores),
        PER_LAYER if any(gaps.values()) else "",
    )
    figure = lines(curve_rows(by_layer, chance=study.chance), "layer of the image tower", "probe accuracy (%)", layers)
    page.figure(f"probes{models.suffix}", figure, caption)


def edit_effects(study: Study, side: Side, group: str, layer: str) -> dict[str, Score | None]:
    """Compute the paired differences that an edit of one layer makes."""
    before, edited, control = (results.stored_number("intervention", kind, group, layer) for kind in EDIT_KINDS)
    area_before = results.stored_number("intervention", "ausuc_before", "all", layer)
    area_edited = results.stored_number("intervention", "ausuc_edited", "all", layer)
    return {
        "edit − no edit": study.difference_on(side, edited, before),
        "control − no edit": study.difference_on(side, control, before),
        "edit − control": study.difference_on(side, edited, control),
        "area: edit − no edit": study.difference_on(side, area_edited, area_before),
    }


def edit_summary(name: str, by_layer: dict[str, dict[str, Score]]) -> str:
    """Give the plain accuracies of one side's edits. It gives their range, as the best layer alone would flatter."""
    ranges = {}
    for kind, series in EDIT_KINDS.items():
        values = [scores[series].estimate.value for scores in by_layer.values() if scores]
        ranges[kind] = " to ".join(unique([shown(min(values)), shown(max(values))]))
    return (
        f"{capitalised(name)} scores {ranges['before']} % with no edit. Depending on the layer, it scores "
        f"{ranges['edited']} % with the edit, and {ranges['control']} % with the control."
    )


def intervention(study: Study, page: Page, models: Models) -> None:
    layers = layers_of(models, "intervention")
    by_side: dict[str, dict[str, dict[str, Score]]] = {}  # side -> layer -> series
    for layer, (kind, series) in itertools.product(layers, EDIT_KINDS.items()):
        measure = results.stored_number("intervention", kind, models.group, layer)
        for name, score in scores_of(study, models.sides, measure).items():
            by_side.setdefault(name, {layer: {} for layer in layers})[layer][series] = score
            source = source_sentence(models, {name: score})
    if not by_side:
        return

    page.text("Does it help to remove the domain's style from a layer?", "h3")
    rows = []
    table = []
    for name, by_layer in by_side.items():
        rows += curve_rows(by_layer, panel=name, chance=study.chance)
        sentences = [edit_summary(name, by_layer)]
        if not models.suffix:
            effects = {layer: edit_effects(study, models.sides[name], models.group, layer) for layer in layers}
            table += [{"setup": name, "layer": layer} | effects[layer] for layer in layers]
            for heading, subject, other in (
                ("edit − no edit", "the edit", "no edit"),
                ("edit − control", "the edit", "the control"),
                ("area: edit − no edit", "the area with the edit", "the area without it"),
            ):
                sentences.append(layers_sentence(subject, {layer: effects[layer][heading] for layer in layers}, other))
        if models.suffix or name == list(by_side)[-1]:  # of the setups, only the last is put into words
            page.text(paragraph(*sentences))

    caption = paragraph(
        "The edit subtracts the domain's offset from one layer: its mean output there, minus that of the other "
        "domains. The control subtracts a random vector of the same length.",
        ""
        if models.suffix
        else "If the edit raises accuracy but not the area under the seen/held-out curve, then it "
        f"only shifts the model's bias. {PER_LAYER}",
        source,
    )
    figure = lines(rows, "the layer that is edited", ACCURACY if models.group == "held_out" else "accuracy (%)", layers)
    page.figure(f"intervention{models.suffix}", figure, caption)
    with page.section("What each edit changes, as a table", "summary"):
        page.table("intervention", table, "Differences in points, taken within each run.")


def feature_sharing(study: Study, page: Page, models: Models) -> None:
    if not any(analysed(side, "sae") for side in models.sides.values()):
        return
    page.text("Do the domains use the same features for a class?", "h3")
    explain_gaps(page, models.sides.values(), "sae")

    by_kind = {}
    for kind in ("score", "floor", "within"):
        by_kind[kind] = scores_of(study, models.sides, similarity_measure("sae", "sharing", models.group, kind))
    if by_kind["score"]:
        page.text(
            paragraph(
                f"Two domains share this much of a class's features: {values_of(by_kind['score'], ' %')}.",
                f"Different classes share {values_of(by_kind['floor'], ' %')}." if by_kind["floor"] else "",
                difference_sentence(
                    "leave-out's sharing above that of different classes",
                    setup_contrast(study, models, LEAVE_OUT, CG_HIGH, results.FEATURE_SHARING),
                    "CG high's",
                ),
            )
        )
        dots = []
        for kind, scores in by_kind.items():
            dots += [{"label": name, "series": REFERENCES[kind], "value": s.estimate} for name, s in scores.items()]
        caption = paragraph(
            "A sparse autoencoder (SAE) describes each image's embedding with a few features. This is the share of a "
            "class's most used features that two domains have in common. Different classes show how much is shared "
            "for no good reason, and two halves of one domain show the most that can be expected.",
            source_sentence(models, by_kind["score"]),
        )
        page.figure(f"sharing{models.suffix}", intervals(dots, "features in common (%)"), caption)

    rows = []
    for run in unique(run for side in models.sides.values() for run in analysed(side, "sae")):
        sae = run.analyses["sae"]
        row = {"run": run.name, "features": len(sae["names"])}
        row |= {key.replace("_", " "): sae[key] for key in ("explained_variance", "active_per_image", "dead_share")}
        rows.append(row | {"failure": sae.get("failure")})
    with page.section("How well did the autoencoders work?", "summary"):
        caption = "On the test images. A good one explains most of the variance, with few features active in an image."
        page.table(f"sae{models.suffix}", rows, caption, digits=2)


def cka_by_layer(study: Study, page: Page, models: Models) -> None:
    runs = [run for side in models.sides.values() for run in analysed(side, "cka")]
    if not runs:
        return
    page.text("In which layers do the domains arrange the classes alike?", "h3")
    explain_gaps(page, models.sides.values(), "cka")

    layers = layers_of(models, "cka")
    measures = {layer: similarity_measure("cka", f"linear/{layer}") for layer in layers}
    by_layer = {layer: scores_of(study, models.sides, measure) for layer, measure in measures.items()}
    if not any(by_layer.values()):
        return
    last_layer, last_scores = [(layer, scores) for layer, scores in by_layer.items() if scores][-1]
    sentences = [f"At the last layer ({last_layer}), CKA is {values_of(last_scores)}."]
    for a, b in results.CLAIMED[results.DIVERSITY]:
        gaps = {layer: setup_contrast(study, models, a, b, measure) for layer, measure in measures.items()}
        sentences.append(layers_sentence(a, gaps, b))
    page.text(paragraph(*sentences))

    # The untrained tower is the same for every setup. For one run, it is averaged over the domains that are drawn.
    shown_keys = {key: models.sides[name][key] for name, score in last_scores.items() for key in score.design}
    for layer, scores in by_layer.items():
        untrained = similarity_measure("cka", f"linear/{layer}", pairs="untrained_pairs")
        scores |= scores_of(study, {"untrained tower": shown_keys}, untrained)
    subject = "the named domain" if models.suffix else "the test domain"
    caption = paragraph(
        f"Centred kernel alignment (CKA) between {subject} and each other domain, averaged. It is 100 if the classes "
        "lie in the same pattern in both domains, and near 0 if the patterns are unrelated.",
        classes_sentence(study, runs[0], "cka"),
        "An untrained tower shows how much of that needs no learning." if "untrained tower" in last_scores else "",
        source_sentence(models, last_scores),
        "" if models.suffix else PER_LAYER,
    )
    figure = lines(curve_rows(by_layer), "layer of the image tower", "linear CKA × 100", layers)
    page.figure(f"cka{models.suffix}", figure, caption)


def sharing_between_domains(study: Study, page: Page, models: Models) -> None:
    """Compare the domains inside the models of one side."""
    (name, side), *_ = models.sides.items()
    domains = study.domains
    if len(domains) > len(figure_forms.COLOURS):  # more curves could not be told apart
        domains = unique([*(key.domain for key in side), study.natural, *domains])[:6]

    rows = []
    sentences = []
    layers: list[str] = []
    for analysis, metric, title in (("cka", "linear", "CKA"), ("circuits", "nodes", "circuit similarity")):
        if not analysed(side, analysis) or (analysis == "cka" and models.suffix and len(models.sides) > 1):
            continue  # for one run, the figure of CKA by layer already has a curve for each domain
        layers = results.layers_of(side, analysis)
        by_layer: dict[str, dict[str, Score]] = {layer: {} for layer in layers}
        middle = {}
        for domain in study.domains:
            middle |= scores_of(study, {domain: side}, similarity_measure(analysis, metric, domain=domain))
        for layer, domain in itertools.product(layers, domains):
            measure = similarity_measure(analysis, f"{metric}/{layer}", domain=domain)
            by_layer[layer] |= scores_of(study, {domain: side}, measure)
        rows += curve_rows(by_layer, panel=title)
        if middle:
            ranked = dict(sorted(middle.items(), key=lambda item: item[1].estimate.value)[:6])
            sentences.append(f"In the middle layers, from the lowest up, {title} is {values_of(ranked)}.")
            source = source_sentence(models, middle)
    if not sentences or len(study.domains) < 3:  # two domains make one pair, and neither is the odd one out
        return

    page.text("Which domain has least in common with the others?", "h3")
    page.text(paragraph(*sentences, "" if models.suffix else "This order is not tested. Claim 4b has the verdict."))
    caption = paragraph(
        "Each domain's mean similarity to the other domains, layer by layer. A class's circuit is the tenth of each "
        "layer's channels that matter most for naming it. Circuit similarity is the percentage of the channels in "
        "either of two domains' circuits that are in both.",
        "" if models.suffix else f"The models are those of {name}.",
        source,
    )
    page.figure(f"domains{models.suffix}", lines(rows, "layer of the image tower", "similarity × 100", layers), caption)


def faithfulness_measure(kind: str, position: int) -> RunMeasure:
    """Make a measure of the class's margin, times 100, when the layer at `position` keeps only some channels."""

    def measure(run: ScoredRun, test_domain: str) -> float | None:
        margins = run.analyses["circuits"].get("margin_faithfulness", {}).get(test_domain)
        return 100 * margins[kind][position] if margins else None

    return RunMeasure(measure, "circuits")


def faithfulness(study: Study, page: Page, models: Models) -> None:
    side = {key: run for side in models.sides.values() for key, run in side.items()}
    layers = results.layers_of(side, "circuits")
    by_layer: dict[str, dict[str, Score]] = {layer: {} for layer in layers}
    gains: dict[str, dict[str, Score | None]] = {"empty": {}, "random": {}}
    for position, layer in enumerate(layers):
        measures = {kind: faithfulness_measure(kind, position) for kind in CIRCUIT_KINDS}
        for kind, series in CIRCUIT_KINDS.items():
            by_layer[layer] |= scores_of(study, {series: side}, measures[kind])
        for kind in gains:
            gains[kind][layer] = study.difference_on(side, measures["kept"], measures[kind])
    if not any(by_layer.values()):
        return

    page.text("Is a circuit enough to recognise its class?", "h3")
    means = []
    for series in CIRCUIT_KINDS.values():
        mean = np.mean([scores[series].estimate.value for scores in by_layer.values()])
        means.append(f"{shown(float(mean))} with {series.replace('whole', 'the whole')}")
    sentences = [f"Averaged over the layers, the margin is {joined(means)}."]
    if not models.suffix:
        sentences += [layers_sentence("the circuit", gains[kind], CIRCUIT_KINDS[kind]) for kind in gains]
    page.text(paragraph(*sentences))
    caption = paragraph(
        "One layer at a time keeps only some channels, and the others are set to zero. The margin is an image's "
        "cosine with its class, minus its mean cosine with the other classes, times 100. A faithful circuit stays near "
        "the whole layer, and well above both no channel and as many random channels.",
        source_sentence(models, by_layer[layers[-1]]),
        "" if models.suffix else PER_LAYER,
    )
    figure = lines(curve_rows(by_layer), "the layer that is cut down", "margin of the right class", layers)
    page.figure(f"faithfulness{models.suffix}", figure, caption)


def number_rows(study: Study, sides: dict[str, Side], analysis: str) -> Iterator[Json]:
    """Yield each entry of an analysis's `numbers`, averaged over each side's folds or seeds."""
    for (label, side), domain in itertools.product(sides.items(), study.domains):
        runs_here = on(side, [domain])
        entries = [
            entry for run in analysed(runs_here, analysis) for entry in run.analyses[analysis].get("numbers", ())
        ]
        for key in unique(number_key(entry) for entry in entries):
            score = study.score(runs_here, number_measure(analysis, key))
            if score:
                row = {"models": label, "test domain": domain, "from": str(score.design)}
                yield row | dict(zip(NUMBER_FIELDS, key, strict=True)) | {"value": score.estimate}


NUMBER_FIELDS = ("domain", "group", "metric", "detail")


def number_key(entry: Json) -> tuple[str | None, ...]:
    return tuple(entry.get(field) for field in NUMBER_FIELDS)


def number_measure(analysis: str, key: tuple[str | None, ...]) -> RunMeasure:
    def measure(run: ScoredRun, test_domain: str) -> float | None:
        return next((entry["value"] for entry in run.analyses[analysis]["numbers"] if number_key(entry) == key), None)

    return RunMeasure(measure, analysis)


def new_analysis(study: Study, page: Page, sides: dict[str, Side], analysis: str, suffix: str = "") -> None:
    """Show an analysis that this script does not know, from its `about` and its `numbers`."""
    runs = [run for side in sides.values() for run in analysed(side, analysis)]
    if not runs:
        return
    page.text(f"The analysis “{analysis}”", "h3")
    page.text(runs[0].analyses[analysis].get("about") or f"Its results are in each run's analysis/{analysis}.json.")
    explain_gaps(page, sides.values(), analysis)

    rows = list(number_rows(study, sides, analysis))
    dots = []
    for row in rows:
        if row["domain"] in (None, row["test domain"]):
            words = [row["metric"], row["group"] and f"{row['group'].replace('_', '-')} classes", row["detail"]]
            label = ", ".join(str(word) for word in words if word is not None)
            dots.append({"panel": row["test domain"], "label": label, "series": row["models"], "value": row["value"]})
    is_readable = len({dot["label"] for dot in dots}) <= 16 and len({dot["series"] for dot in dots}) <= 8
    if dots and is_readable:
        page.figure(f"{analysis}{suffix}", intervals(dots, "value"), "Each panel is a test domain.")
    with page.section("Its numbers", "summary"):
        page.table(f"{analysis}{suffix}", rows, "Each value is in the analysis's own unit.", digits=3)


# ---- Inside the models: examples ------------------------------------------------------------------------------------


def embedding_map(study: Study, page: Page, run: ScoredRun, name: str, suffix: str) -> None:
    analysis = run.analyses["embeddings"]
    domains = unique([analysis["test_domain"] or study.natural, study.natural, *study.domains])[:8]
    rows = []
    for projection, domain in itertools.product(analysis["maps"], domains):
        in_domain = study.domain[projection["rows"]] == study.domains.index(domain)
        x, y = np.array(projection["points"])[in_domain].T
        title = f"without {projection['without']}" if projection["without"] else "all domains"
        rows.append({"panel": title, "series": domain, "x": x, "y": y})
    figure = lines(rows, "", "", linestyle="", markersize=2.2, markeredgewidth=0, alpha=0.7, rasterized=True)
    caption = (
        f"Where one model of {name} puts the test images, flattened to two dimensions by "
        f"{analysis['projection'].upper()}. A domain that forms an island is kept apart by the model. The axes have "
        "no meaning."
    )
    page.figure(f"embeddings{suffix}", figure, caption)

    rows = []
    for pair in analysis["distances"]:
        domain_pair = ", ".join(pair["domains"])
        rows.append({"domains": domain_pair, "between their means": pair["plain"], "class by class": pair["per_class"]})
    page.table(f"distances{suffix}", rows, "Distances between that model's mean embeddings.", digits=3)


def feature_examples(study: Study, page: Page, run: ScoredRun, name: str, suffix: str) -> None:
    analysis = run.analyses["sae"]
    cards = []
    for example in analysis["examples"][:6]:
        images = [row for rows in example["rows"].values() for row in rows[:2]]
        word = analysis["names"][example["feature"]]
        cards.append((images, f"“{word}”\nused for {example['class']}: {example['kind']}"))
    page.text(
        f"Some features of one model of {name}. Each is named by the word closest to it, and shown with the test "
        "images of any class that activate it most.",
        style="aside",
    )
    page.cards(cards)


def circuit_example(study: Study, page: Page, run: ScoredRun, name: str, suffix: str) -> None:
    analysis = run.analyses["circuits"]
    example = analysis["example"]
    graphs = {f"“{example['class']}” in {domain}": graph for domain, graph in example["graphs"].items()}
    caption = (
        f"One class's circuit in two domains, in one model of {name}. A point is one of a layer's most important "
        "channels, and a line shows which channel feeds it. A channel has the same place in both panels."
    )
    page.figure(f"circuit{suffix}", figure_forms.circuits(graphs, analysis["layers"]), caption)


def examples(study: Study, page: Page, sides: dict[str, Side], suffix: str = "") -> None:
    """Show one example each of the embedding map, the SAE's features and a circuit."""
    kinds = (
        ("An example: a map of the embeddings", "embeddings", "maps", embedding_map),
        ("An example: features of the sparse autoencoder", "sae", "examples", feature_examples),
        ("An example: a circuit", "circuits", "example", circuit_example),
    )
    for title, analysis, key, show in kinds:
        found = [(run, name) for name, side in sides.items() for run in analysed(side, analysis)]
        for run, name in [(run, name) for run, name in found if run.analyses[analysis][key]][:1]:
            with page.section(title, "summary"):
                show(study, page, run, name, suffix)


def similarity_rows(study: Study, sides: dict[str, Side], groups: Sequence[str]) -> Iterator[Json]:
    for (label, side), domain, analysis in itertools.product(sides.items(), study.domains, SIMILARITIES):
        runs_here = on(side, [domain])
        if not analysed(runs_here, analysis):
            continue
        for (metric, name), group in itertools.product(SIMILARITIES[analysis].items(), groups):
            scores = {}
            for kind, heading in REFERENCES.items():
                scores[heading] = study.score(runs_here, similarity_measure(analysis, metric, group, kind))
            if scores[REFERENCES["score"]]:
                yield {"models": label, "domain": domain, "measure": name, "classes": results.GROUPS[group]} | scores


def similarity_table(study: Study, page: Page, sides: dict[str, Side], groups: Sequence[str], suffix: str = "") -> None:
    caption = (
        "The domain's mean similarity to each other domain, times 100. CKA and circuit channels are averaged over the "
        "middle third of the layers. If an analysis was given only some classes, a group has only those."
    )
    with page.section("Every similarity, with its references", "summary"):
        page.table(f"similarities{suffix}", list(similarity_rows(study, sides, groups)), caption)


# ---- Inside the models: the study's, and single ones ----------------------------------------------------------------


def planned_sides(study: Study) -> dict[str, Side]:
    """Group all the planned runs by recipe and mixture, under their labels."""
    sides: dict[str, Side] = collections.defaultdict(dict)
    variants = {(row.experiment, label_of(study, row)): row for row in study.plan.rows}
    for (_, label), row in variants.items():
        sides[label] |= side_of(study, row)
    return sides


def inside_the_study(study: Study, page: Page) -> None:
    probes(study, page, analysed_setups(study, "probes"))
    intervention(study, page, analysed_setups(study, "intervention"))
    cka_by_layer(study, page, analysed_setups(study, "cka"))
    feature_sharing(study, page, analysed_setups(study, "sae"))

    # Domains are compared inside one kind of model: claim 4b's if the study has it, and else the first with circuits.
    sides = planned_sides(study)
    candidates = {"CG high with aligned captions": results.aligned_side(study)} | sides
    for name, side in candidates.items():
        if analysed(side, "circuits") or (name not in sides and analysed(side, "cka")):
            sharing_between_domains(study, page, Models({name: side}))
            faithfulness(study, page, Models({name: side}))
            break

    for analysis in unique(name for run in study.runs.values() for name in run.analyses):
        if analysis not in DRAWN_ANALYSES:
            new_analysis(study, page, sides, analysis)
    examples(study, page, {CG_HIGH: {}} | sides)  # CG high comes first, as it has seen every domain
    similarity_table(study, page, sides, list(results.GROUPS))


def model_title(run: ScoredRun) -> str:
    if "pretrained" not in run.config:
        return run.name
    weights = run.config["pretrained"].rpartition("/")[2]
    return f"{run.model_name} ({weights})" if weights else run.model_name


def inside_one_model(study: Study, page: Page, run: ScoredRun) -> None:
    """Show the analyses of a run that is not in the plan, with a series for each domain and no intervals."""
    domains = unique([*filter(None, [run.test_domain]), *study.domains])[: len(figure_forms.COLOURS) - 1]
    by_domain: dict[str, Side] = {domain: {Key(domain, run.fold, run.seed): run} for domain in domains}
    suffix = f"-{run.name}"
    models = Models(by_domain, suffix, "all" if ("pretrained" in run.config) else "held_out")
    for show in (probes, intervention, cka_by_layer, feature_sharing, sharing_between_domains, faithfulness):
        show(study, page, models)

    sides = {model_title(run): {Key(domain, run.fold, run.seed): run for domain in study.domains}}
    for analysis in run.analyses:
        if analysis not in DRAWN_ANALYSES:
            new_analysis(study, page, sides, analysis, suffix)
    examples(study, page, sides, suffix)
    similarity_table(study, page, sides, ["all"] if ("pretrained" in run.config) else list(results.GROUPS), suffix)


def outside_accuracies(study: Study, page: Page, runs: list[ScoredRun]) -> None:
    rows = []
    dots = []
    for run, domain in itertools.product(runs, study.domains):
        images = study.rows(domain)
        if domain in run.scores.get("domains", ()) and len(images):
            hits = run.predicted(images) == study.label[images]
            estimate = results.proportion([(hits[None].astype(float), study.label[images])])
            rows.append({"model": model_title(run), "run": run.name, "domain": domain, "accuracy": estimate})
            dots.append({"label": domain, "series": model_title(run), "value": estimate, "chance": study.chance})
    if rows:
        caption = (
            "Zero-shot accuracy on each domain's test images, averaged over all the classes. Nobody knows which "
            "classes and domains these models trained on, so this is not a test of generalization. The 95 % intervals "
            "show how much the choice of test images matters."
        )
        page.figure("outside", intervals(dots, "accuracy (%)"), caption)
        with page.section("As a table", "summary"):
            page.table("outside", rows, "Accuracy is balanced top-1, in percent.")


def other_runs(study: Study, page: Page) -> None:
    """List the runs that were trained here and either do not count for the plan or started from pretrained weights."""
    counted = {row.run for row in study.plan.rows if not study.state(row)}
    rows = []
    for run in study.runs.values():
        if not run.scores or ("pretrained" in run.config) or (run.name in counted and not run.init):
            continue
        start = run.scores.get("init", {}).get("before_training") or {"domains": {}}
        for domain, scores in run.scores["domains"].items():
            if_withheld = "unknown" if run.init else "no"
            row: Json = {"run": run.name, "domain": domain}
            row["trained on its held-out classes"] = if_withheld if scores["withheld"] else "yes"
            for measure in (HELD_OUT, SEEN, RECOGNITION):
                row[measure] = study.score({Key(domain, run.fold, run.seed): run}, measure, whole=False)
            before = start["domains"].get(domain, {}).get("held_out")
            row["held-out, before training"] = None if before is None else 100 * before
            rows.append(row)
    caption = (
        "Accuracy (%) on the test split. The intervals show only how much the test images matter. A held-out score is "
        "generalization only where the third column says no. A new text tower's score before training is luck."
    )
    page.table("other-runs", rows, caption)


# ---- The data and the runs ------------------------------------------------------------------------------------------


def dataset(study: Study, page: Page, with_folds: bool = True) -> None:
    data = page.data
    dropped = data.info["dropped"]
    page.text(
        f"The dataset has {len(data):,} images of {len(data.classes)} classes in {len(data.domains)} domains. "
        f"The natural domain is {data.natural}." + (f" Unreadable images left out: {dropped:,}." if dropped else "")
    )
    for note in files.read_json_if_exists(data.folder / "notes.json").get("notes", ()):
        page.text(f"{capitalised(note).rstrip('.')}.", style="notice")
    for fold, held_out in sorted(study.held_out.items()) if with_folds else ():
        page.text(f"{', '.join(np.array(data.classes)[held_out])}.", style="term", lead=f"Held out in fold {fold}:")

    for number, domain in enumerate(data.domains):
        rows = np.random.default_rng(0).permutation(np.flatnonzero(data.domain == number))[:6].tolist()
        page.cards(([row], f"{domain}, {data.classes[data.label[row]]}\n“{data[row]['caption']}”") for row in rows)

    cells = []
    for label, name in enumerate(data.classes):
        cell = {"class": name}
        for domain, (test_count, train_count) in zip(data.domains, data.counts[:, label], strict=True):
            cell[f"in {domain}"] = f"{train_count} + {test_count}"
        cells.append(cell)
    with page.section("Images by domain and class", "summary"):
        page.table("cells", cells, "Training images + test images.")


def mixtures(page: Page) -> None:
    """Show what stage 02 chose for training. Files that were made from an earlier dataset are not read."""
    data = page.data
    rows = []
    for name, split in splits.current_splits(data.work).items():
        row = {"mixture": name, "copies": split.get("copies", "kept"), "rows": sum(map(len, split["rows"].values()))}
        sizes = np.bincount(data.domain[split["rows"]["domains"]], minlength=len(data.domains)).tolist()
        rows.append(row | {f"in {domain}": size for domain, size in zip(data.domains, sizes, strict=True)})
    with page.section("The training images of each mixture", "summary"):
        page.table("mixtures", rows, "A mixture is the part of the dataset that a run trains on. Base sets are extra.")

    copies = []
    for name, audit in splits.current_copies(data.work).items():
        matches = audit["matches"] + audit.get("same_cell", {}).get("matches", [])
        copies += [{"list": name, "copy": match["train"], "of": match["test"]} for match in matches]
    with page.section(f"Training images that are copies of tested images: {len(copies):,}", "summary"):
        caption = (
            "A run does not train on them, unless the table of mixtures says that its copies were kept. An image is "
            "listed once for each fold. This table has at most 1,000 rows, and WORK/splits has them all."
        )
        page.table("copies", copies[:1000], caption)


def progress(study: Study, page: Page) -> None:
    rows = []
    for experiment in unique(row.experiment for row in study.plan.rows):
        states = {row.run: study.state(row) for row in study.planned(experiment=experiment)}
        done = sum(not state for state in states.values())
        rows.append({"experiment": experiment, "state": f"{done} of {len(states)} runs scored"})
    rows += [{"experiment": name, "state": "not applicable to this dataset"} for name in study.not_applicable]
    page.table("experiments", rows, "To finish an experiment, run its command again.")

    rows = [{"run": name, "state": state} for name, state in missing_runs(study).items()]
    with page.section(f"Missing runs: {len(rows)}", "summary"):
        page.table("missing", rows, "These runs are planned, but none of the results above includes them.")


def training_loss(study: Study, page: Page) -> None:
    rows = []
    for domain, setup in itertools.product(study.tests[:1], SETUPS):
        logs = [run.folder / "log.jsonl" for run in runs_on(study, setup, domain)]
        if logs and logs[0].exists():
            log = [json.loads(line) for line in logs[0].read_text().splitlines()]
            rows.append({"series": setup, "x": [entry["step"] for entry in log], "y": [entry["loss"] for entry in log]})
    if rows:
        caption = f"The first run of each setup, with {study.tests[0]} as the test domain."
        page.figure("losses", lines(rows, "step", "training loss", marker=""), caption)


def run_row(study: Study, run: ScoredRun) -> Json:
    collapsed = []
    for domain, scores in run.scores["domains"].items():
        if scores["withheld"]:
            collapsed += [f"{study.classes[label]} in {domain}" for label in results.collapsed_onto(study, run, domain)]
    imagenet = run.scores["imagenet"]
    return {
        "run": run.name,
        "rows": run.data.get("rows"),
        "steps": run.config.get("steps"),
        "learned": "yes" if results.has_learned(study, run) else "no",
        "collapsed onto": ", ".join(collapsed),
        "ImageNet (%)": 100 * imagenet["balanced_top1"] if imagenet else None,
        "trained in": run.args.get("precision"),
        "scored in": run.scores["precision"],
        "hardware": run.config.get("hardware", {}).get("device"),
        "kept by make accept": "yes" if run.config.get("accepted") else None,
    }


def each_run(study: Study, page: Page) -> None:
    with page.section("Each run", "summary"):
        training_loss(study, page)
        caption = (
            "A run has learned if it clearly beats chance on the natural domain. It has collapsed onto a class if it "
            "gives that answer for most of a domain's images. Each run's folder has its settings in config.json, and "
            "its code in code/."
        )
        page.table("runs", [run_row(study, run) for run in study.runs.values() if run.scores], caption)

    numbers = list(results.each_row(study))
    if numbers:
        # This file has no byte order mark, which R would read as part of the first column's name.
        content = csv_text([numbers[0], *(row.values() for row in numbers)]).encode(errors="replace")
        page.attach("", "Every number of every run, one in each row, for pandas or R:", "results", {"csv": content})


# ---- The page, from top to bottom -----------------------------------------------------------------------------------


def study_results(study: Study, page: Page, with_published: bool) -> None:
    """Show the study's own runs, and print the verdicts."""
    findings = results.findings(study)
    comparisons = results.comparisons(study)
    for finding in findings:
        if finding.design or not comparisons:  # someone who compares recipes did not ask about the other claims
            verdict = f"{finding.claim} {finding.verdict.capitalize()}."
            cli.say(paragraph(verdict, measured_sentence(finding), evidence(finding)))
    if comparisons:
        with page.section("The recipes, side by side"):
            recipes_compared(study, page, comparisons)

    with page.section("The question"):
        question(study, page)
    with page.section("What was found"):
        claims(study, page, findings)
    with page.section("The four setups on each test domain"):
        four_setups(study, page)
        accuracy_curves(study, page)
        confusions(study, page)
    with page.section("How it happens inside the models"):
        inside_the_study(study, page)
    with page.section("More experiments"):
        for name in unique(row.experiment for row in study.plan.rows if row.experiment not in ("main", "compare")):
            title, remark = EXPERIMENTS.get(name, (f"The experiment “{name}”", ""))
            with page.section(title, "h3"):
                other_experiment(study, page, name, remark)
    if with_published:
        with page.section("Beside the paper's numbers"):
            published(study, page)


def build(study: Study, page: Page, with_published: bool) -> None:
    """Make the whole report."""
    for warning in warnings(study):
        page.text(warning, style="notice")
        cli.say(warning)

    outside_runs = [run for run in study.runs.values() if ("pretrained" in run.config)]
    is_study = bool(study.plan.rows) or not outside_runs or len(outside_runs) < len(study.runs)
    if is_study:
        study_results(study, page, with_published)
    with page.section("Models trained elsewhere"):
        outside_accuracies(study, page, outside_runs)
    with page.section("Runs outside the plan, and runs from pretrained weights"):
        other_runs(study, page)

    planned = {row.run for row in study.plan.rows}
    for run in study.runs.values():
        if run.analyses and run.name not in planned:
            with page.section(f"Inside {model_title(run)}"):
                inside_one_model(study, page, run)

    with page.section("The data"):
        dataset(study, page, with_folds=is_study)
        mixtures(page)
    with page.section("The runs"):
        progress(study, page)
        each_run(study, page)


def parse_args() -> argparse.Namespace:
    parser = cli.new_parser(__doc__)
    cli.add_work_args(parser)
    parser.add_argument(
        "--published", action="store_true", help="also show the paper's numbers (default: on DomainNet)"
    )
    parser.add_argument("--data-only", action="store_true", help="describe only the data, and write to WORK/inspect")
    return parser.parse_args()


def main() -> None:
    args = parse_args()
    upgrade.upgrade(args.work)
    folder = args.work / ("inspect" if args.data_only else "report")
    page = Page(common.Domains(args.work, args.data_root), folder)
    study = Study(args.work)
    is_domainnet = len(study.classes) == 345 and study.info["held_out"] == list(common.HELD_OUT)

    page.text("When and how does CLIP generalize?", "h1")
    if page.data.info["notice"]:
        page.text(page.data.info["notice"], style="notice")
    with matplotlib.rc_context(figure_forms.STYLE):
        if args.data_only:
            dataset(study, page)
            mixtures(page)
        else:
            build(study, page, args.published or is_domainnet)

    page.write()
    if "figures/recipes.pdf" in page.files:
        cli.say(f"Figure: {folder / 'figures/recipes.pdf'}")
    cli.say(f"Report: {folder / 'index.html'}")


if __name__ == "__main__":
    common.run(main)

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
    "1": "Does training on more domains help? Leave-out has more domains than natural-only, and CG high has more "
    "than CG low.",
    "2": "Can part of the test domain do harm? Leave-out never sees the test domain. CG low and CG high train on the "
    "test domain's seen classes.",
    "3": "Does the model fail because it picks classes that it saw in the test domain? The gap in this claim is the "
    "accuracy that is lost by training on part of that domain. Overlap is the share of the seen classes on offer as "
    "answers that the model trained on in the test domain.",
    "4a": "Claim 1 says that setups with more domains generalize better. Do they also describe a class with the same "
    "features in every domain? A sparse autoencoder finds the features. Sharing is the percentage of a class's most "
    "used features that the test domain has in common with another domain. From that we subtract the floor, which is "
    "what two different classes share.",
    "4b": "Is the test domain the odd one out inside the model? It should be the domain that you expect to be hardest, "
    "and the Make variable DOODLES names it. If the dataset has no doodles, the default is simply its first test "
    "domain. The model is CG high, trained with captions that never name a domain. Each pair of domains is "
    "compared in the middle layers, in two ways. CKA measures whether classes that are close in one domain are also "
    "close in the other. A circuit is the set of channels that decide a class, and two circuits are similar if they "
    "have the same channels. “With” averages the pairs that include the test domain, and “without” averages the other "
    "pairs. A domain with few images gets lower similarities, because its averages are noisy. The section “Is a "
    "circuit enough to recognise its class?” shows how far the circuits can be trusted.",
}

# An experiment's title, and what a reader must know about it. One that is not listed here is titled with its name.
EXPERIMENTS = {
    "upper": (
        "How much is lost by withholding the classes?",
        "As an upper bound, the rows marked “allow 1” train on the held-out classes too. Their score is therefore not "
        "generalization.",
    ),
    "diversity": (
        "Which added domains help?",
        "Each mixture adds the named domains to the setup. All the mixtures have the same size.",
    ),
    "allow": (
        "How much do a few images of the held-out classes help?",
        "A row marked “allow” trains on some images of the held-out classes. For example, “allow 0.2” gets 20 % as "
        "many as the upper bound. Such a score is not generalization.",
    ),
    "overlap": (
        "Does it matter which classes the test domain is trained on?",
        "These are the runs of claim 3. Each trains on a different set of classes in the test domain, such as one half "
        "of its seen classes.",
    ),
    "towers": ("Does the image tower matter?", "Each row names its image tower, unless that is the study's."),
    "bases": (
        "Does the base set matter?",
        "A base set is the large set of captioned photos that a run also trains on.",
    ),
    "objectives": ("Does the training objective matter?", "Each row names its objective, unless that is the study's."),
    "features": ("How accurate are the models whose features are analysed?", ""),
    "quickdraw": (
        "Do captions that name the domain matter?",
        "With aligned captions, no caption has a word for the domain, such as “sketch”.",
    ),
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
LAYER_AXIS = "layer of the image tower"
MOST_CURVES = 6  # more could not be told apart in one panel
PER_LAYER = (
    "We compare within each fold or seed, so a difference can be clear even where the bands overlap. We do not correct "
    "for testing several layers."
)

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
CIRCUIT_KINDS = {"whole": "the whole layer", "kept": "the circuit", "random": "random channels", "empty": "no channel"}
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


def difference_sentence(a: str, score: Score, b: str) -> str:
    """Say whether `a` is higher or lower than `b`, or that the runs cannot tell."""
    if score.verdict == "undecided":
        return f"the difference between {a} and {b} is undecided: {shown(score.estimate)} points"
    return f"{a} is {direction(score)} than {b}: {shown(score.estimate)} points"


def layers_sentence(a: str, scores: dict[str, Score | None], b: str) -> str:
    """Say at which layers `a` is higher than `b`, at which it is lower, and that the rest is undecided."""
    layers = collections.defaultdict(list)
    for layer, score in scores.items():
        if score:
            layers[direction(score)].append(layer)
    undecided = layers.pop("undecided", [])
    if not layers:
        return f"Whether {a} is higher or lower than {b} is undecided at every layer." if undecided else ""

    parts = []
    for word, names in layers.items():
        parts.append(f"{word} than {b} at {'every layer' if len(names) == len(scores) else joined(names)}")
    rest = " (undecided at the other layers)" if undecided else ""
    return f"{capitalised(a)} is {', and '.join(parts)}{rest}."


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
        f"{held_out.sum()} are held out. The held-out classes are still trained on in the other domains."
    )
    page.figure("setups", cell_grids.setup_grids(page.data, grids, test, held_out), caption)

    terms = {
        "Held-out classes": "are removed from the test domain's training images. We call the other classes seen, even "
        "in a setup that does not use the test domain. "
        f"Every setup trains on the natural domain, which is “{study.natural}” here.",
        "CG": "is compositional generalization: recognising a new combination of a known class and a known domain. "
        "Low and high say how diverse the other training data is.",
        "Accuracy": "is balanced top-1: the percentage of a class's images that are named correctly, averaged over "
        "the classes. A difference between two percentages is in points.",
        "A fold": "repeats the study with other held-out classes, and a seed repeats it with other random numbers. "
        "Each repeat is called a replicate. Numbers in [brackets], bars and bands are 95 % intervals.",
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


def short_name(name: str) -> str:
    """Shorten claim 4b's "CKA, pairs without a − CKA, pairs with a" to "CKA: without a − with a"."""
    measure = name.partition(", pairs ")[0]
    return name.replace(f" − {measure}, pairs ", " − ").replace(", pairs ", ": ")


def estimates(scores: dict[str, Score]) -> dict[str, results.Estimate]:
    return {short_name(name): score.estimate for name, score in scores.items()}


def measured_sentence(finding: Finding) -> str:
    """Give a claim's plain values, without any difference."""
    if not finding.levels:
        return ""
    if is_about_accuracy(finding):
        return f"Accuracy on the held-out classes is {values_of(finding.levels, ' %')}."
    if finding.number == "4a":
        shares = values_of(finding.levels, " %")
        return (
            "Two domains use some of the same features for a class. Beyond what two different classes have in common, "
            f"that share is {shares}."
        )

    by_measure: dict[str, dict[str, Score]] = collections.defaultdict(dict)
    for name, score in finding.levels.items():
        measure, _, pairs = name.partition(", ")
        by_measure[measure][pairs.replace("pairs", "pairs of domains")] = score
    return " ".join(f"Measured by {name}, similarity is {values_of(scores)}." for name, scores in by_measure.items())


def parts_differ(finding: Finding) -> bool:
    """Tell whether a claim's differences have different verdicts, which leaves the claim undecided."""
    return len({score.verdict for score in finding.contrasts.values()}) > 1


def recognition_sentence(finding: Finding) -> str:
    """Say whether the verdict holds when a preference for the seen classes cannot matter."""
    if not finding.recognition:
        return ""
    verdict = results.agreed(finding.recognition.values())
    condition = "If the model chooses among the held-out classes only"
    if verdict == finding.verdict:
        return f"{condition}, the claim is {verdict} too."
    if finding.verdict == "undecided":
        return f"{condition}, the claim is {verdict}."
    return f"{condition}, the claim is {verdict}, so the gap may be a bias towards the seen or the held-out classes."


def evidence(finding: Finding) -> str:
    """Give a claim's differences, the runs that they come from, and the reason if there is no verdict."""
    differences = [f"“{name}” is {shown(estimate)} points" for name, estimate in estimates(finding.contrasts).items()]
    if not differences:
        return f"{capitalised(finding.reason)}."
    reason = finding.reason
    for name in finding.contrasts:
        reason = reason.replace(name, short_name(name))
    return paragraph(
        f"{capitalised(basis(finding.design))}: {', and '.join(differences)}.",
        f"The claim is undecided: {reason}." if reason else "",
        "A verdict needs all the differences to agree." if parts_differ(finding) else "",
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
        return "The intervals allow for which classes happened to be held out."
    is_held_out = np.any([study.held_out[fold] for fold in design.each("fold")], axis=0)
    return f"The intervals are about these classes only: {listed(np.array(study.classes)[is_held_out], 6)}."


def verdict_summary(page: Page, findings: list[Finding]) -> None:
    rows = []
    for finding in findings:
        unit = {"4a": "points of sharing", "4b": "points of similarity"}.get(finding.number, "points of accuracy")
        differences = estimates(finding.contrasts)
        by_intervals = {results.verdict(estimate) for estimate in differences.values()}
        is_blocked = len(by_intervals) == 1 and finding.verdict not in by_intervals
        remark = ""
        if is_blocked:
            remark = "a check failed"
        elif parts_differ(finding):
            remark = "its parts differ"
        rows.append(figure_forms.VerdictRow(finding.claim, finding.verdict, remark, unit, differences))
    caption = (
        "A claim is supported if all its intervals lie above zero, and contradicted if they all lie below. Otherwise "
        "it is undecided, which does not mean that there is no effect. The reason is given under the claim. Each kind "
        "of points has its own scale, so do not compare the bars of claims 1 to 3 with those of claim 4."
    )
    page.figure("claims", figure_forms.verdicts(rows), caption)


def claim_figure(study: Study, page: Page, finding: Finding) -> None:
    levels = finding.levels
    axis = {"4a": "sharing above the floor (%)", "4b": "similarity × 100"}.get(finding.number, ACCURACY)
    chance = study.chance if is_about_accuracy(finding) else None
    remark = ""

    overlap = results.overlap(study, finding.design.each("domain")) if finding.claim == results.OVERLAP else None
    if overlap and results.NO_OVERLAP in levels:  # and not the paper's own version, with ImageNet-Sketch
        names = {0.0: results.NO_OVERLAP, 1.0: results.FULL_OVERLAP}
        levels = {names.get(share, f"{100 * share:.0f} % overlap"): score for share, score in overlap.sweep.items()}
        chance = overlap.chance
        remark = (
            "Here CG high trains on only half of the test domain's seen classes. Its possible answers are the held-out "
            "classes and half of the seen classes: the half that it trained on (full overlap), the other half (no "
            "overlap), or a mix. As there are fewer possible answers, do not compare these accuracies with claim 1's."
        )
        if overlap.leave_out:
            levels[LEAVE_OUT] = overlap.leave_out
            remark += " Leave-out is averaged over the same two halves as answers."

    expected = "both differences" if len(finding.contrasts) > 1 else "the difference"
    differences = finding.contrasts | {f"({name})": score for name, score in finding.beside.items()}
    caption = paragraph(
        CLAIM_CAPTIONS[finding.number],
        remark,
        f"The claim expects {expected} to be above zero.",
        "A difference in parentheses is for comparison, and does not count for the verdict." if finding.beside else "",
        "We compare within each fold or seed, so judge by the lower panel, even where the bars of the top panel "
        "overlap.",
        scope_sentence(study, finding.design),
    )
    figure = figure_forms.levels_and_differences(estimates(levels), estimates(differences), axis, chance)
    page.figure(f"claim-{finding.number}", figure, caption)


def training_sentence(study: Study) -> str:
    """Say which models the verdicts are about, so that nobody takes a tiny model for the paper's."""
    runs = [run for setup in SETUPS for run in study.setup(setup).values() if run]
    if not runs:
        return ""
    settings = runs[0].args
    images = max(run.data["rows"] for run in runs)
    return (
        f"The verdicts are about the model {settings['model']}, trained with the objective “{settings['objective']}” "
        f"for {cli.counted(settings['epochs'], 'epoch')} on at most {images:,} images. For comparison, the paper's "
        "main model is a ResNet-50, trained on over half a million images."
    )


def same_domains_sentence(study: Study, domains: Sequence[str]) -> str:
    """Compare leave-out with CG high. Unlike the setups of claim 2, they differ in the test domain alone."""
    plus = [study.setup(LEAVE_OUT, domains)]
    minus = [study.setup(CG_HIGH, domains)]
    gap = study.contrast(plus, minus)
    recognition = study.contrast(plus, minus, RECOGNITION)
    if not gap or not recognition or len(study.domains) < 3:  # with two domains, CG low is CG high
        return ""
    return (
        "CG low also has fewer of the other domains than leave-out. CG high has them all, so it shows the effect of "
        f"the test domain alone. There, {difference_sentence(LEAVE_OUT, gap, CG_HIGH)}. If only held-out classes are "
        f"allowed as answers, {difference_sentence(LEAVE_OUT, recognition, CG_HIGH)}."
    )


def claims(study: Study, page: Page, findings: list[Finding]) -> None:
    page.text(
        "Kempf et al. (ICML 2025) asked this question, and made four claims. The fourth has two parts. Here is what "
        "this study's runs say about each."
    )
    if models := training_sentence(study):
        page.text(models)
    if any(finding.contrasts for finding in findings):
        verdict_summary(page, findings)

    for finding in findings:
        page.text(finding.claim, "h3")
        page.text(measured_sentence(finding) or evidence(finding), lead=f"{finding.verdict.capitalize()}.")
        if finding.levels:
            claim_figure(study, page, finding)
            page.text(evidence(finding))
        if finding.claim == results.PARTIAL and (remark := same_domains_sentence(study, finding.design.each("domain"))):
            page.text(remark)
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
        "domain. If only held-out classes are allowed as answers, that preference cannot matter, and guessing scores "
        "higher."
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
        page.table(name, rows, "Two setups are always compared on the same folds, seeds and images.")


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
            "A bonus for the held-out answers raises a model's held-out accuracy, and lowers its accuracy on the seen "
            "classes. Each line shows that trade-off, which we call the seen/held-out curve. It is averaged over a "
            "setup's runs, and uses only the test split, so its values can differ from those above. The marker is the "
            "model as it is. A marker at the bottom right of a high curve means that the model can tell the held-out "
            "classes apart, but rarely names them."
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

ByLayer = dict[str, dict[str, Score]]  # layer -> series -> its mean
Differences = dict[str, Score | None]  # by layer


class Models(NamedTuple):
    """The runs that one figure compares. They are either groups of the study's runs, or a single run."""

    sides: dict[str, Side]  # by their names in the legend. A single run has a side for each domain
    single: ScoredRun | None = None

    @property
    def suffix(self) -> str:
        """The end of the figure's file name."""
        return f"-{self.single.name}" if self.single else ""

    @property
    def group(self) -> str:
        """The classes to show. A model from elsewhere has no held-out classes."""
        return "all" if self.single and self.single.is_from_elsewhere else "held_out"

    @property
    def merged(self) -> Side:
        """All the sides as one, for a figure whose series are not the sides."""
        return {key: run for side in self.sides.values() for key, run in side.items()}

    def runs(self, analysis: str) -> list[ScoredRun]:
        return unique(run for side in self.sides.values() for run in analysed(side, analysis))

    def layers(self, analysis: str) -> list[str]:
        return unique(layer for side in self.sides.values() for layer in results.layers_of(side, analysis))


def focus_of(run: ScoredRun) -> str | None:
    """Find the domain that a run's analyses were asked to focus on. By default it is the run's test domain."""
    return next(filter(None, (content.get("test_domain") for content in run.analyses.values())), run.test_domain)


def few_domains(study: Study, test_domain: str | None) -> list[str]:
    """Choose as many domains as one panel can show, starting with the test domain and the natural one."""
    return unique([test_domain or study.natural, study.natural, *study.domains])[:MOST_CURVES]


def analysed(side: Side, analysis: str) -> list[ScoredRun]:
    """List the side's runs that have an analysis."""
    return unique(run for run in side.values() if run and analysis in run.analyses)


def analysed_alike(sides: dict[str, Side], analysis: str) -> Models:
    """Mark as missing the runs that were analysed with other code or flags than most of these sides' runs."""
    sides = {name: side for name, side in sides.items() if analysed(side, analysis)}
    runs = [run for run in Models(sides).runs(analysis) if not run.analyses[analysis].get("failure")]

    # A Term does this for one side, so all the runs go into one.
    pooled = {Key("", 0, number): run for number, run in enumerate(runs)}
    checked = results.Term(1, pooled, RunMeasure(lambda run, domain: None, analysis)).side
    replacement = dict(zip(runs, checked.values(), strict=True))
    return Models({name: {key: replacement.get(run, run) for key, run in side.items()} for name, side in sides.items()})


def comparable(study: Study, sides: dict[str, Side], analysis: str) -> Models:
    """Keep what can share a figure: the test domains where all the sides have the analysis, and runs analysed alike."""
    domains = set(study.tests)
    for side in sides.values():
        if analysed(side, analysis):
            domains &= {key.domain for key, run in side.items() if run and analysis in run.analyses}
    return analysed_alike({name: on(side, domains) for name, side in sides.items()}, analysis)


def analysed_setups(study: Study, analysis: str) -> Models:
    """Choose the setups' runs for an analysis. The features experiment may have runs of its own, with more data."""
    choices = [results.feature_sides(study), {setup: study.setup(setup) for setup in SETUPS}]
    return comparable(study, max(choices, key=lambda sides: len(Models(sides).runs(analysis))), analysis)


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
    if not shared:  # they have no fold in common, so the side with the fewest runs waits
        fewest = min(scores, key=lambda name: len(scores[name].design))
        return scores_of(study, {name: sides[name] for name in scores if name != fewest}, measure)
    return scores_of(study, {name: {key: sides[name][key] for key in shared} for name in scores}, measure)


def last_scored(by_layer: ByLayer) -> tuple[str, dict[str, Score]]:
    """Return the last layer that has scores, and those scores."""
    return [(layer, scores) for layer, scores in by_layer.items() if scores][-1]


def setup_gaps(study: Study, models: Models, a: str, b: str, measures: dict[str, RunMeasure]) -> Differences:
    """Compute setup `a` minus setup `b` in each of some measures. There are none if either setup is absent."""
    if models.single or a not in models.sides or b not in models.sides:
        return {}
    return {name: study.contrast([models.sides[a]], [models.sides[b]], measure) for name, measure in measures.items()}


def curve_rows(by_layer: ByLayer, **shared: object) -> list[Json]:
    """Make a row of `lines` for each series."""
    rows = []
    for series in unique(name for scores in by_layer.values() for name in scores):
        y = [scores[series].estimate if series in scores else None for scores in by_layer.values()]
        rows.append({"series": series, "y": y} | shared)
    return rows


def difference_rows(differences: dict[str, Differences], panel: str) -> list[Json]:
    """Make the rows of `lines` for a panel of paired differences, which are given as series -> layer -> Score."""
    rows = []
    for series, by_layer in differences.items():
        if any(by_layer.values()):
            y = [score.estimate if score else None for score in by_layer.values()]
            rows.append({"panel": panel, "series": series, "y": y, "is_difference": True})
    return rows


def similarity_measure(
    analysis: str, metric: str, group: str = "all", kind: str = "score", domain: str | None = "", pairs: str = "pairs"
) -> RunMeasure:
    """Make a measure of how similar `domain`, or else the test domain, is to the other domains, times 100.

    If `domain` is None, the measure is the mean over all pairs of domains.
    """

    def measure(run: ScoredRun, test_domain: str) -> float | None:
        content = run.analyses[analysis]
        chosen = results.pairs_of(content, test_domain if domain == "" else domain, group, key=pairs)
        return results.scaled(results.mean_similarity(chosen, content.get("layers", ()), metric, kind))

    return RunMeasure(measure, analysis)


def source_sentence(models: Models, scores: dict[str, Score]) -> str:
    if models.single:
        return "This is one model, so there are no intervals."
    return f"The models are tested {basis(next(iter(scores.values())).design)}."


def classes_used(study: Study, models: Models, analysis: str) -> str:
    count = len(models.runs(analysis)[0].analyses[analysis]["classes"])
    return "all the classes" if count == len(study.classes) else f"{count} of {len(study.classes)} classes"


def caveats(page: Page, models: Models, analysis: str, differences: Iterable[Score | None] = ()) -> None:
    """Say why scores are undefined, which planned runs are left out, and what prevents any verdict."""
    runs_by_reason = collections.defaultdict(list)
    for run in models.runs(analysis):
        content = run.analyses[analysis]
        for reason in filter(None, [content.get("failure"), *content.get("notes", ())]):
            runs_by_reason[reason.rstrip(".")].append(run.name)
    for reason, names in list(runs_by_reason.items())[:3]:
        text = f"Some scores of {listed(names, 2)} are undefined, and no figure or table has them."
        page.text(f"{text} {capitalised(reason)}.", style="notice")

    any_number = RunMeasure(lambda run, domain: None, analysis)
    terms = results.terms_of(list(models.sides.values()), [], any_number)
    left_out = unique(run for term in terms for run in term.side.values() if not run)
    if left_out and not models.single:
        with page.section(f"Runs that are left out here, so that nothing can be decided: {len(left_out)}", "summary"):
            for run in left_out:
                page.text(f"{run.name}: {run.why}", style="aside")
        return
    for score in filter(None, differences):
        if score.design.replicates < results.REPLICATES or score.verdict != results.verdict(score.estimate):
            page.text(f"Nothing can be decided here: {score.reason}.", style="aside")
            return


# ---- Inside the models: the questions -------------------------------------------------------------------------------


def probes(study: Study, page: Page, models: Models) -> None:
    layers = models.layers("probes")
    measures = {layer: results.stored_number("probes", "top1", models.group, layer) for layer in layers}
    by_layer = {layer: scores_of(study, models.sides, measure) for layer, measure in measures.items()}
    gaps = setup_gaps(study, models, LEAVE_OUT, CG_HIGH, measures)
    if any(by_layer.values()):
        layer, scores = last_scored(by_layer)
        summary = f"At the last layer ({layer}), the probe's accuracy is {values_of(scores, ' %')}."
        page.text(paragraph(summary, layers_sentence(LEAVE_OUT, gaps, CG_HIGH)))

        domain = "the named domain" if models.single else "the test domain"
        tested = domain if models.group == "all" else f"{domain}'s held-out classes"
        caption = paragraph(
            "A probe is a linear classifier on one layer's output. It is fitted on the other domains, and tested on "
            f"{tested}. A high accuracy means that the layer describes a class in the same way in all these domains.",
            source_sentence(models, scores),
            PER_LAYER if gaps else "",
        )
        test_domains = listed(key.domain for key in models.merged)
        title = "" if models.single else f"tested on the held-out classes of {test_domains}"
        rows = curve_rows(by_layer, panel=title, chance=study.chance)
        rows += difference_rows({f"{LEAVE_OUT} − {CG_HIGH}": gaps}, "the gap between leave-out and CG high")
        figure = lines(rows, LAYER_AXIS, "probe accuracy (%)", layers)
        page.figure(f"probes{models.suffix}", figure, caption)
    caveats(page, models, "probes", gaps.values())


def edit_effects(study: Study, side: Side, layers: Sequence[str]) -> dict[str, Differences]:
    """Compute the paired differences that the edit and its control make, in each layer."""
    comparisons = {  # name -> the two metrics, and their group of classes
        "edit − no edit": ("edited", "before", "held_out"),
        "control − no edit": ("control", "before", "held_out"),
        "edit − control": ("edited", "control", "held_out"),
        "area: edit − no edit": ("ausuc_edited", "ausuc_before", "all"),
    }
    effects: dict[str, Differences] = collections.defaultdict(dict)
    for (name, (first, second, group)), layer in itertools.product(comparisons.items(), layers):
        plus = results.stored_number("intervention", first, group, layer)
        minus = results.stored_number("intervention", second, group, layer)
        effects[name][layer] = study.difference_on(side, plus, minus)
    return effects


def edit_summary(name: str, by_layer: ByLayer) -> str:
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
    layers = models.layers("intervention")
    by_side: dict[str, ByLayer] = {}
    for layer, (kind, series) in itertools.product(layers, EDIT_KINDS.items()):
        measure = results.stored_number("intervention", kind, models.group, layer)
        for name, score in scores_of(study, models.sides, measure).items():
            by_side.setdefault(name, {layer: {} for layer in layers})[layer][series] = score
    if not by_side:
        caveats(page, models, "intervention")
        return

    rows = []
    table = []
    effects: dict[str, Differences] = collections.defaultdict(dict)
    for name, by_layer in by_side.items():
        rows += curve_rows(by_layer, panel=name, chance=study.chance)
        if models.single:
            page.text(edit_summary(f"on {name}, the model", by_layer))
            continue
        effects = edit_effects(study, models.sides[name], layers)
        for layer in layers:
            table.append({"setup": name, "layer": layer} | {heading: effects[heading][layer] for heading in effects})

    # Only the last setup is put into words. It is CG high, if that was analysed.
    remark = ""
    if not models.single:
        summary = paragraph(
            edit_summary(name, by_layer),
            layers_sentence("accuracy with the edit", effects["edit − no edit"], "without it"),
            layers_sentence("accuracy with the edit", effects["edit − control"], "with the control"),
            layers_sentence(
                "the area under the seen/held-out curve", effects["area: edit − no edit"], "before the edit"
            ),
        )
        page.text(summary)
        changes = {series: effects[f"{series} − no edit"] for series in ("edit", "control")}
        rows += difference_rows(changes, f"{name}: the change in accuracy")
        remark = (
            "The table below also has the area under the seen/held-out curve. If the accuracy rises much more than "
            "that area, the edit mostly makes the model give held-out answers more often. If only a linear step lies "
            f"between two layers, editing either one gives the same result. {PER_LAYER}"
        )
    caption = paragraph(
        "The edit subtracts the domain's offset from one layer. The offset is the domain's mean output there, minus "
        "that of the other domains. The control subtracts a random vector of the same length.",
        source_sentence(models, last_scored(by_layer)[1]),
        remark,
    )
    figure = lines(rows, "the layer that is edited", "accuracy (%)" if models.group == "all" else ACCURACY, layers)
    page.figure(f"intervention{models.suffix}", figure, caption)
    caveats(page, models, "intervention", effects["edit − no edit"].values())
    with page.section("What each edit changes, as a table", "summary"):
        page.table("intervention", table, "Differences in points, taken within each run.")


def sae_health(page: Page, models: Models) -> None:
    rows = []
    for run in models.runs("sae"):
        sae = run.analyses["sae"]
        row = {"run": run.name, "features": len(sae["names"])}
        for key in ("explained_variance", "active_per_image", "dead_share", "failure"):
            row[key.replace("_", " ")] = sae.get(key)
        rows.append(row)
    with page.section("How well did the autoencoders work?", "summary"):
        caption = "On the test images. A good one explains most of the variance, with few features active in an image."
        page.table(f"sae{models.suffix}", rows, caption, digits=2)


def feature_sharing(study: Study, page: Page, models: Models) -> None:
    kinds = {
        "score": "same class, two domains",
        "cyclic_floor": "floor: different classes",
        "within": "ceiling: same class and domain",
    }
    by_kind = {}
    dots = []
    for kind, series in kinds.items():
        by_kind[kind] = scores_of(study, models.sides, similarity_measure("sae", "sharing", models.group, kind))
        for name, score in by_kind[kind].items():
            dots.append({"label": name, "series": series, "value": score.estimate})

    gap = setup_gaps(study, models, LEAVE_OUT, CG_HIGH, {"sae": results.FEATURE_SHARING}).get("sae")
    if by_kind["score"]:
        floors = by_kind["cyclic_floor"]
        summary = paragraph(
            f"Of a class's features, two domains share {values_of(by_kind['score'], ' %')}.",
            f"Two different classes share {values_of(floors, ' %')}." if floors else "",
            f"With that subtracted, {difference_sentence(LEAVE_OUT, gap, CG_HIGH)}." if gap else "",
        )
        page.text(summary)
        domain = "the named domain" if models.single else "the test domain"
        caption = paragraph(
            "A sparse autoencoder (SAE) writes each image's embedding as a sum of features, most of which are zero. "
            f"This is the share of a class's most used features that {domain} has in common with another domain. The "
            "floor is what two different classes share. The ceiling is what two samples of the same class and domain "
            "share.",
            source_sentence(models, by_kind["score"]),
        )
        page.figure(f"sharing{models.suffix}", intervals(dots, "features in common (%)"), caption)
    caveats(page, models, "sae", [gap])
    sae_health(page, models)


def cka_by_layer(study: Study, page: Page, models: Models) -> None:
    layers = models.layers("cka")
    measures = {layer: similarity_measure("cka", f"linear/{layer}") for layer in layers}
    by_layer = {layer: scores_of(study, models.sides, measure) for layer, measure in measures.items()}
    if not any(by_layer.values()):
        caveats(page, models, "cka")
        return

    last_layer, last_scores = last_scored(by_layer)
    trained = dict(last_scores)
    # The untrained tower is measured on the same folds and domains as the series that are drawn.
    drawn = {key: models.sides[name][key] for name, score in trained.items() for key in score.design}
    for layer, scores in by_layer.items():
        untrained = similarity_measure("cka", f"linear/{layer}", pairs="untrained_pairs")
        scores |= scores_of(study, {"an untrained tower": drawn}, untrained)

    sentences = [f"At the last layer ({last_layer}), CKA is {values_of(last_scores)}."]
    differences: list[Score | None] = []
    for a, b in results.CLAIMED[results.DIVERSITY]:
        gaps = setup_gaps(study, models, a, b, measures)
        sentences.append(layers_sentence(a, gaps, b))
        differences += gaps.values()
    page.text(paragraph(*sentences))

    domain = "the named domain" if models.single else "the test domain"
    caption = paragraph(
        f"Centred kernel alignment (CKA) between {domain} and each other domain, on "
        f"{classes_used(study, models, 'cka')}. It is 100 if the classes lie in the same pattern in both domains, and "
        "near 0 if the patterns are unrelated.",
        "An untrained image tower is the baseline." if len(last_scores) > len(trained) else "",
        source_sentence(models, trained),
        PER_LAYER if differences else "",
    )
    page.figure(f"cka{models.suffix}", lines(curve_rows(by_layer), LAYER_AXIS, "linear CKA × 100", layers), caption)
    caveats(page, models, "cka", differences)


def scores_by_domain(study: Study, side: Side, analysis: str, metric: str, domains: Sequence[str]) -> dict[str, Score]:
    """Average each domain's similarity to the other domains, over the runs of one side."""
    scores: dict[str, Score] = {}
    for domain in domains:
        scores |= scores_of(study, {domain: side}, similarity_measure(analysis, metric, domain=domain))
    return scores


def circuits_source(models: Models) -> str:
    """Say how much work went into the circuits, since a large model gets little by default."""
    runs = models.runs("circuits")
    settings = runs[0].analyses["circuits"].get("settings") if runs else None
    if not settings:
        return ""
    return (
        f"Each circuit was found from up to {settings['images']} images, with {settings['steps']} steps of integrated "
        "gradients. The paper has 50 and 10."
    )


def sharing_between_domains(study: Study, page: Page, models: Models) -> None:
    """Compare the domains with each other, inside one kind of model."""
    if len(study.domains) < 3:  # two domains make one pair, and neither is the odd one out
        return
    name, side = next(iter(models.sides.items()))
    drawn_domains = few_domains(study, next(iter(side)).domain)
    metrics = {"CKA": ("cka", "linear"), "circuit similarity": ("circuits", "nodes")}
    if models.single:  # its figure of CKA by layer already has a curve for each domain
        del metrics["CKA"]

    rows = []
    sentences = []
    for title, (analysis, metric) in metrics.items():
        middle = scores_by_domain(study, side, analysis, metric, study.domains)
        if not middle:
            continue
        lowest = dict(sorted(middle.items(), key=lambda item: item[1].estimate.value)[:MOST_CURVES])
        sentences.append(
            f"In the middle layers, {next(iter(lowest))} has the lowest {title}. It is {values_of(lowest)}."
        )
        if floor := study.score(side, similarity_measure(analysis, metric, kind="floor", domain=None)):
            sentences.append(f"The floor, which two different classes reach, is {shown(floor.estimate.value)}.")
        design = next(iter(middle.values())).design
        classes = classes_used(study, models, analysis)

        layers = models.layers(analysis)
        by_layer = {
            layer: scores_by_domain(study, side, analysis, f"{metric}/{layer}", drawn_domains) for layer in layers
        }
        for layer, scores in by_layer.items():
            layer_floor = similarity_measure(analysis, f"{metric}/{layer}", kind="floor", domain=None)
            scores |= scores_of(study, {"floor: different classes": side}, layer_floor)
        rows += curve_rows(by_layer, panel=f"{title}, {classes}" if models.single else f"{title}, {classes}, {design}")
    if not rows:
        return

    page.text(paragraph(*sentences, "We did not test whether the domains really differ."))
    caption = paragraph(
        "Each domain's mean similarity to the other domains, layer by layer. A class's circuit is the 10 % of each "
        "layer's channels that matter most for naming that class. Circuit similarity is the number of channels in both "
        "domains' circuits, divided by the number in either. The floor pairs each class with a wrong one. Where a "
        "curve is near the floor, the domains share little that is particular to a class.",
        circuits_source(models),
        "" if models.single else f"The setup is {name}, with {joined(design.each('domain'))} as the test domain.",
    )
    page.figure(f"domains{models.suffix}", lines(rows, LAYER_AXIS, "similarity × 100", layers), caption)


def faithfulness_measure(kind: str, position: int) -> RunMeasure:
    """Make a measure of the class's margin, times 100, when the layer at `position` keeps only some channels."""

    def measure(run: ScoredRun, test_domain: str) -> float | None:
        margins = run.analyses["circuits"].get("margin_faithfulness", {}).get(test_domain)
        return 100 * margins[kind][position] if margins else None

    return RunMeasure(measure, "circuits")


def faithfulness(study: Study, page: Page, models: Models) -> None:
    side = models.merged
    if models.single and (focus := focus_of(models.single)):
        side = on(side, [focus])
    layers = models.layers("circuits")
    by_layer: ByLayer = {layer: {} for layer in layers}
    gains: dict[str, Differences] = {} if models.single else {"empty": {}, "random": {}}
    for position, layer in enumerate(layers):
        measures = {kind: faithfulness_measure(kind, position) for kind in CIRCUIT_KINDS}
        for kind, series in CIRCUIT_KINDS.items():
            by_layer[layer] |= scores_of(study, {series: side}, measures[kind])
        for kind in gains:
            gains[kind][layer] = study.difference_on(side, measures["kept"], measures[kind])
    if not any(by_layer.values()):
        return

    means = {}
    for kind, series in CIRCUIT_KINDS.items():
        means[kind] = float(np.mean([scores[series].estimate.value for scores in by_layer.values()]))
    margins = joined(f"{shown(mean)} with {CIRCUIT_KINDS[kind]}" for kind, mean in means.items())
    sentences = [f"Averaged over the layers, the margin is {margins}."]
    if means["kept"] < (means["empty"] + means["whole"]) / 2:
        sentences.append("So these circuits are not enough: they are closer to no channel than to the whole layer.")
    for kind, differences in gains.items():
        sentences.append(layers_sentence("the margin with the circuit", differences, f"with {CIRCUIT_KINDS[kind]}"))
    page.text(paragraph(*sentences))

    caption = paragraph(
        "In one layer, we set all but the chosen channels to zero. The margin is how much better an image then matches "
        "its own class than the average wrong class (a difference of cosines, times 100). If the circuit is enough, it "
        "scores almost as well as the whole layer, and much better than the same number of random channels.",
        source_sentence(models, last_scored(by_layer)[1]),
        f"The images are from {joined(key.domain for key in side)}." if models.single else PER_LAYER,
    )
    figure = lines(curve_rows(by_layer), "the layer that is cut down", "margin of the right class", layers)
    page.figure(f"faithfulness{models.suffix}", figure, caption)
    caveats(page, models, "circuits", gains.get("empty", {}).values())


# Each question's title, the analysis that answers it, and the function that shows the answer.
SETUP_QUESTIONS = (
    ("In which layers can the class still be read?", "probes", probes),
    ("Does it help to remove the domain's style from a layer?", "intervention", intervention),
    ("In which layers do the domains arrange the classes alike?", "cka", cka_by_layer),
    ("Do the domains use the same features for a class?", "sae", feature_sharing),
)
DOMAIN_QUESTIONS = (
    ("Which domain has least in common with the others?", "circuits", sharing_between_domains),
    ("Is a circuit enough to recognise its class?", "circuits", faithfulness),
)


# ---- Inside the models: an analysis that this script does not know --------------------------------------------------


NUMBER_FIELDS = ("domain", "group", "metric", "detail")


def number_key(entry: Json) -> tuple[str | None, ...]:
    return tuple(entry.get(field) for field in NUMBER_FIELDS)


def number_measure(analysis: str, key: tuple[str | None, ...]) -> RunMeasure:
    def measure(run: ScoredRun, test_domain: str) -> float | None:
        return next((entry["value"] for entry in run.analyses[analysis]["numbers"] if number_key(entry) == key), None)

    return RunMeasure(measure, analysis)


def number_rows(study: Study, models: Models, analysis: str) -> Iterator[Json]:
    """Yield each entry of an analysis's `numbers`, averaged over each side's folds or seeds."""
    for (label, side), domain in itertools.product(models.sides.items(), study.domains):
        runs_here = on(side, [domain])
        keys: list[tuple[str | None, ...]] = []
        for run in analysed(runs_here, analysis):
            keys += map(number_key, run.analyses[analysis].get("numbers", ()))
        for key in unique(keys):
            if score := study.score(runs_here, number_measure(analysis, key)):
                row = {"models": label, "test domain": None if models.single else domain, "from": str(score.design)}
                yield row | dict(zip(NUMBER_FIELDS, key, strict=True)) | {"value": score.estimate}


def new_analysis(study: Study, page: Page, models: Models, analysis: str) -> None:
    """Show an analysis that this script does not know, from its `about` and its `numbers`."""
    runs = models.runs(analysis)
    if not runs:
        return
    page.text(f"The analysis “{analysis}”", "h3")
    page.text(runs[0].analyses[analysis].get("about") or f"Its results are in each run's analysis/{analysis}.json.")

    rows = list(number_rows(study, models, analysis))
    dots = []
    for row in rows:
        if models.single or row["domain"] in (None, row["test domain"]):
            group = row["group"] and f"{row['group'].replace('_', '-')} classes"
            words = [row["domain"] or row["test domain"], group, row["detail"]]
            label = ", ".join(str(word) for word in words if word is not None)
            dots.append({"panel": row["metric"], "label": label, "series": row["models"], "value": row["value"]})

    name = analysis + models.suffix
    limits = {"panel": 6, "label": 16, "series": MOST_CURVES}  # beyond these, only the table can be read
    if dots and all(len({dot[key] for dot in dots}) <= most for key, most in limits.items()):
        page.figure(name, intervals(dots, "value", same_scale=False), "Each panel is one of its metrics.")
    caveats(page, models, analysis)
    with page.section("Its numbers, as a table", "summary"):
        page.table(name, rows, "Each value is in the analysis's own unit.", digits=3)


# ---- Inside the models: examples ------------------------------------------------------------------------------------


def embedding_map(study: Study, page: Page, run: ScoredRun, name: str, suffix: str) -> None:
    analysis = run.analyses["embeddings"]
    domains = few_domains(study, analysis["test_domain"])
    rows = []
    for projection, domain in itertools.product(analysis["maps"], domains):
        in_domain = study.domain[projection["rows"]] == study.domains.index(domain)
        x, y = np.array(projection["points"])[in_domain].T
        title = f"without {projection['without']}" if projection["without"] else "all domains"
        rows.append({"panel": title, "series": domain, "x": x, "y": y})
    figure = lines(rows, "", "", linestyle="", markersize=2.2, markeredgewidth=0, alpha=0.7, rasterized=True)
    caption = (
        f"Where one model ({name}) puts the test images, flattened to two dimensions by "
        f"{analysis['projection'].upper()}. A domain that forms an island is kept apart by the model. The axes have "
        "no meaning."
    )
    if len(analysis["maps"]) > 1:
        caption += " The second map is made without the test domain, so that it cannot distort the others."
    if len(domains) < len(study.domains):
        caption += f" Only {len(domains)} of the domains are drawn."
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
        f"Some features of one model ({name}). Each is named by the word closest to it, and shown with the test "
        "images of any class that activate it most.",
        style="aside",
    )
    page.cards(cards)


def circuit_example(study: Study, page: Page, run: ScoredRun, name: str, suffix: str) -> None:
    analysis = run.analyses["circuits"]
    example = analysis["example"]
    graphs = {f"“{example['class']}” in {domain}": graph for domain, graph in example["graphs"].items()}
    caption = (
        f"One class's circuit in two domains, in one model ({name}). A point is one of a layer's most important "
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
        "middle third of the layers. An analysis may have been run on only some classes, and then “all” means all of "
        "those."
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
    for title, analysis, show in SETUP_QUESTIONS:
        with page.section(title, "h3"):
            show(study, page, analysed_setups(study, analysis))

    # Domains are compared inside one kind of model: claim 4b's, or else the first kind that has circuits.
    sides = planned_sides(study)
    candidates = {"CG high with aligned captions": results.aligned_side(study)} | sides
    with_circuits = [name for name, side in candidates.items() if analysed(side, "circuits")]
    name = (with_circuits or list(candidates))[0]
    models = comparable(study, {name: candidates[name]}, "circuits" if with_circuits else "cka")
    for title, _, show in DOMAIN_QUESTIONS if models.sides else ():
        with page.section(title, "h3"):
            show(study, page, models)

    for analysis in unique(name for run in study.runs.values() for name in run.analyses):
        if analysis not in DRAWN_ANALYSES:
            new_analysis(study, page, analysed_alike(sides, analysis), analysis)
    examples(study, page, {CG_HIGH: {}} | sides)  # CG high comes first, as it has seen every domain
    similarity_table(study, page, sides, list(results.GROUPS))


def model_title(run: ScoredRun) -> str:
    if "pretrained" not in run.config:
        return run.name
    weights = run.config["pretrained"].rpartition("/")[2]
    return f"{run.model_name} ({weights})" if weights else run.model_name


def inside_one_model(study: Study, page: Page, run: ScoredRun) -> None:
    """Show the analyses of a run that is not in the plan, with a series for each domain and no intervals."""
    domains = few_domains(study, focus_of(run))
    models = Models({domain: {Key(domain, run.fold, run.seed): run} for domain in domains}, single=run)
    suffix = models.suffix
    introduction = "A domain is a style of image. These figures show how alike one model treats the dataset's domains."
    if len(domains) < len(study.domains):
        introduction += f" They have room for {len(domains)} domains, and results.csv has the rest."
    page.text(introduction)
    for title, _, show in SETUP_QUESTIONS + DOMAIN_QUESTIONS:
        with page.section(title, "h3"):
            show(study, page, models)

    sides = {model_title(run): {Key(domain, run.fold, run.seed): run for domain in study.domains}}
    for analysis in run.analyses:
        if analysis not in DRAWN_ANALYSES:
            new_analysis(study, page, Models({model_title(run): models.sides[domains[0]]}, run), analysis)
    examples(study, page, sides, suffix)
    similarity_table(study, page, sides, ["all"] if run.is_from_elsewhere else list(results.GROUPS), suffix)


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
        if not run.scores or run.is_from_elsewhere or (run.name in counted and not run.init):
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
    sizes = data.counts.sum(2)  # [domains, classes]
    domain_number, label = np.unravel_index(sizes.argmin(), sizes.shape)
    page.text(
        f"The class with the fewest images in one domain is {data.classes[label]} in {data.domains[domain_number]}, "
        f"with {sizes.min():,}. The table below has all the counts."
    )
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
        page.table("mixtures", rows, "A mixture is the part of the dataset that a run trains on.")

    copies = []
    for name, audit in splits.current_copies(data.work).items():
        matches = audit["matches"] + audit.get("same_cell", {}).get("matches", [])
        copies += [{"list": name, "copy": match["train"], "of": match["test"]} for match in matches]
    with page.section(f"Copies of tested images that were found, over all folds: {len(copies):,}", "summary"):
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
    page.table("experiments", rows, "Experiments share runs. If one is unfinished, run its command again.")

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

    outside_runs = [run for run in study.runs.values() if run.is_from_elsewhere]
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

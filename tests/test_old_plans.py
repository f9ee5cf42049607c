"""Plans of format 1, which only named their runs. The upgrade gives them rows."""

import pytest
from helpers import read
from planted import SETUPS, edit, replicate

import results
from clipstudy import files, plans


def names(runs):
    return [run.name for run in runs]


@pytest.mark.parametrize("retrained", [False, True])
def test_its_recipes_are_kept_and_count_no_run_that_was_retrained_otherwise(retrained, bed):
    recipes = {"a": replicate(bed, "all sketch", 5, lr=1), "b": replicate(bed, "all sketch", 40, lr=2)}
    named = {name: {"flags": "", "runs": names(runs)} for name, runs in recipes.items()}
    files.write_json(bed / "plan.json", {"recipes": named})
    if retrained:
        config = recipes["a"][0] / "config.json"
        edit(config, args=read(config)["args"] | {"lr": 3})

    found = results.comparisons(results.Study(bed))[0]
    assert (found.recipe, found.verdict) == ("b", "undecided" if retrained else "higher")
    assert read(bed / "plan.json")["format"] == plans.FORMAT


@pytest.mark.parametrize("missing", [None, "untrained", "unscored"])
def test_its_claims_are_about_its_own_runs_and_wait_for_them(missing, bed):
    runs = replicate(bed, SETUPS["leave-out"], 40, lr=1) + replicate(bed, SETUPS["CG low"], 10, lr=1)
    for mixture in SETUPS.values():  # more runs than those, with other settings, which the plan does not name
        replicate(bed, mixture, 20, lr=2)
    if missing == "unscored":
        (runs[0] / "predictions.npz").unlink()
    files.write_json(bed / "plan.json", {"headline": names(runs) + ["untrained"] * (missing == "untrained")})

    found = results.findings(results.Study(bed))[1]
    assert found.verdict == ("undecided" if missing else "supported")
    assert {None: "", "untrained": "untrained", "unscored": f"{runs[0].name} (not scored)"}[missing] in found.reason

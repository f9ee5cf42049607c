"""Bringing a work folder that an earlier version stored to today's form.

This is the only module that knows about older formats. Every stage calls `upgrade` first, so the other modules read
today's form only. The upgrade adds keys to JSON files, and audits the runs. It never touches weights, and never
renames a folder.

Each file shows by its own keys whether it is old, and is replaced in one step. So an upgrade that was killed continues
at the next command, and an old run that is copied into the folder later is upgraded then.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from clipstudy import cli, copy_search, files, plans, splits
from clipstudy.cli import UserError
from clipstudy.files import Json
from clipstudy.manifests import Manifest
from clipstudy.sequences import chunks, evenly

# The values to record for a run that was trained before these settings and mixture options existed.
EARLIER_SETTINGS = {
    "init": "none",
    "lock": "none",
    "optimizer": "adamw",
    "augment": "none",
    "negatives": "all",
    "align": None,
}
EARLIER_OPTIONS = {"budget": "paper", "half": None}

EARLIER_NEAR_COPY = 0.97  # the first search for copies compared whole fingerprints only, at this cosine
SHAPES_CHECKED = 2000  # of a run's images in each manifest, to see whether they are square


def upgrade(work: Path, other_runs: Sequence[Path] = ()) -> None:
    """Bring the folder `work` to today's form. `other_runs` are folders of its runs that are not in WORK/runs.

    A folder that is up to date, or does not exist, is only read.
    """
    for folder in other_runs:
        check_other_run(work, folder)
    if not (old_manifests(work) or old_runs(work, other_runs) or has_old_plan(work)):
        return
    require_writable(work)

    # Another process may have done the work while this one waited, so the old files are listed again.
    with files.lock(work / ".upgrade.lock", wait=True):
        for path, info in old_manifests(work).items():
            upgrade_manifest(path, info)
        upgrade_runs(work, old_runs(work, other_runs))
        if has_old_plan(work):
            upgrade_plan(work)


def check_other_run(work: Path, folder: Path) -> None:
    """Keep an old run from being upgraded with another study's data, which would record the wrong rows for good."""
    config = read_all([folder / "config.json"]).get(folder / "config.json", {})
    if not (is_old_trained_run(config) and splits.has_begun(folder)):
        return
    if splits.manifest_digests(work).get("domains") != config["data"]["domains"]:
        raise UserError(
            f"{folder} was not trained on a dataset in {work}: pass the --work folder that it was trained in"
        )

    # Two studies may have the same dataset. A run in the other study's runs/ must freeze its split in that study.
    runs_folder = Path(os.path.abspath(folder)).parent
    if runs_folder.name == "runs" and (runs_folder.parent / "splits").is_dir():
        upgrade(runs_folder.parent)


def require_writable(folder: Path) -> None:
    if not os.access(folder, os.W_OK):
        raise UserError(
            f"{folder} was stored by an earlier version of clipstudy, so its JSON files must be upgraded once, but it "
            "is read-only. Make it writable, or use a writable copy of it. The upgrade does not change any weights"
        )


def read_all(paths: Iterable[Path]) -> dict[Path, Json]:
    """Read the files that can be read. A missing or damaged file is reported by the stage that needs it."""
    contents = {}
    for path in paths:
        try:
            contents[path] = files.read_json(path)
        except UserError:
            continue
    return contents


def with_defaults(content: Json, defaults: Json) -> Json:
    """Add the keys that are missing from `content`, after the keys that it has."""
    return content | {key: value for key, value in defaults.items() if key not in content}


# ---- Manifests ------------------------------------------------------------------------------------------------------


def old_manifests(work: Path) -> dict[Path, Json]:
    """Read each manifest.json that an earlier version wrote."""
    infos = read_all(sorted(work.glob("manifests/*/manifest.json")))
    return {path: info for path, info in infos.items() if "content" not in info}


def upgrade_manifest(path: Path, info: Json) -> None:
    require_writable(path.parent)
    files.write_json(path, info | {"content": info["digest"]})


# ---- Runs -----------------------------------------------------------------------------------------------------------


def old_runs(work: Path, other_runs: Sequence[Path]) -> dict[Path, Json]:
    """Read the config.json of each run that an earlier version made. With --out, a run often lies directly in WORK."""
    paths = [*work.glob("runs/[!.]*/config.json"), *work.glob("*/config.json")]
    paths += [folder / "config.json" for folder in other_runs]
    old = {}
    for path, config in read_all(sorted(paths)).items():
        if is_old_trained_run(config) or unrecorded_weights(config):
            old[path] = config
    return old


def is_old_trained_run(config: Json) -> bool:
    return bool(config.get("mixture")) and "left_out" not in config


def upgrade_runs(work: Path, configs: dict[Path, Json]) -> None:
    begun = []
    shapes = Shapes(work)
    for path, config in configs.items():
        require_writable(path.parent)
        record_weights(config)
        if not is_old_trained_run(config):
            continue
        add_later_keys(config)
        config["left_out"] = {name: rows_left_out(work, name, config) for name in splits.base_names(config)}
        if splits.has_begun(path.parent):
            begun.append(config)
            if config["args"].get("crop") == 0 and not shapes.are_square(config):
                # The run squashed its images, where today's code crops them. An empty list matches the behaviour of
                # no code, so stage 03 reports the run as trained by other code.
                config["sample_behaviour"] = []

    if begun:
        cli.note(f"upgrading the runs that an earlier version stored in {work}. Their weights do not change")
        freeze_splits(work, begun)
        splits.audit_runs(work, begun)

    # The configs are written last, because they tell the next command whether there is still work to do.
    for path, config in configs.items():
        files.write_json(path, config)


def add_later_keys(config: Json) -> None:
    config.setdefault("fold", 0)
    config.setdefault("drops_copies", False)
    config.setdefault("code", [None])  # None stands for a version that left no copy of its code
    config["args"] = with_defaults(config["args"], EARLIER_SETTINGS)
    config["mixture"] = with_defaults(config["mixture"], EARLIER_OPTIONS)


def unrecorded_weights(config: Json) -> tuple[str, str] | None:
    """Find outside weights whose fingerprint a run did not record. Returns their key in its `data`, and their name."""
    recorded = config.get("data", {})
    if recorded.get("weights") == "":
        key = "weights"
        source = config["args"]["model"]
    elif recorded.get("init", "").startswith("local-dir:"):
        key = "init"
        source = recorded["init"]
    else:
        return None
    is_missing = source.startswith("local-dir:") and not Path(source.removeprefix("local-dir:")).is_dir()
    return None if is_missing else (key, source)


def record_weights(config: Json) -> None:
    """Record the fingerprint that a run's outside weights have now, if the run has none."""
    unrecorded = unrecorded_weights(config)
    if unrecorded:
        from clipstudy import weight_files  # it imports torch, which nothing else here needs

        key, source = unrecorded
        config["data"][key] = weight_files.fingerprint_weights(source)


def rows_left_out(work: Path, base_name: str, config: Json) -> list[int]:
    """Find the rows of a base set that a run did not train on. Those are the copies that the first search found."""
    digests = splits.manifest_digests(work)
    has_its_data = all(digests.get(name) == config["data"][name] for name in ("domains", base_name))
    if not (config["drops_copies"] and has_its_data):
        return []

    data = splits.dataset_of_run(work, config)
    base = Manifest(work, base_name)
    made_from = {"domains": data.info["content"], base_name: base.info["content"]}
    made_from |= {"held_out": data.info["held_out"], "near": EARLIER_NEAR_COPY}
    audit = files.read_json_if_exists(splits.audit_path(work, base_name, data.fold))
    if audit.get("made_from") == made_from:
        return list(audit["rows"])

    # Today's search has overwritten that list, for example before this run was copied in. So repeat the first search.
    withheld = copy_search.withheld_rows(data)
    if not (data.info["checked"] and base.info["checked"] and len(withheld)):
        return []
    originals = copy_search.whole_directions(data.fingerprints[withheld])
    copies: set[int] = set()
    for rows in cli.progress(chunks(np.arange(len(base)), copy_search.ROWS_AT_ONCE), f"upgrading a run on {base_name}"):
        pairs = copy_search.similar_pairs(
            copy_search.whole_directions(base.fingerprints[rows]), originals, EARLIER_NEAR_COPY
        )
        copies.update(rows[pairs[:, 0]].tolist())
    return sorted(copies)


class Shapes:
    """Tells whether a run's images are square. Many runs share their images, so each image is opened only once."""

    def __init__(self, work: Path) -> None:
        self.work = work
        self.is_square: dict[tuple[str, int], bool] = {}  # by manifest and row

    def are_square(self, config: Json) -> bool:
        """Check an even sample of the run's images. Images that cannot be read count as square."""
        try:
            rows = splits.read_split(self.work, config["mixture"]["name"], config)["rows"]
            for name in [*rows, *splits.base_names(config)]:
                manifest = Manifest(self.work, name)
                for row in evenly(rows.get(name, range(len(manifest))), SHAPES_CHECKED):
                    if (name, row) not in self.is_square:
                        height, width, _ = manifest.pixels(row).shape
                        self.is_square[name, row] = height == width
                    if not self.is_square[name, row]:
                        return False
        except (UserError, IndexError):
            pass
        return True


# ---- Splits ---------------------------------------------------------------------------------------------------------


def freeze_splits(work: Path, configs: Sequence[Json]) -> None:
    """Mark the splits of these runs as frozen. Stage 02 then keeps their rows, even if its rules have changed."""
    trained_on = {(config["mixture"]["name"], config["data"]["mixture"]) for config in configs}
    # The budget `fit` is gone, so its splits cannot be made again. A study that has such runs keeps them all.
    uses_fit = any(config["mixture"]["budget"] == "fit" for config in configs)
    # Under the natural budget, natural-only must be as large as the other setups, even if it has no run yet.
    natural_budget_folds = {config["fold"] for config in configs if config["mixture"]["budget"] == "natural"}

    for name, split in splits.current_splits(work).items():
        if "frozen" in split:
            continue
        mixture = with_defaults(split["mixture"], EARLIER_OPTIONS)
        has_runs = (name, splits.rows_digest(split)) in trained_on
        is_natural_only = len(mixture["domains"]) == 1 and mixture["test_domain"] is None
        sets_the_size = is_natural_only and fold_in_name(name) in natural_budget_folds
        if has_runs or sets_the_size or (uses_fit and mixture["budget"] == "fit"):
            require_writable(work / "splits")
            split |= {"mixture": mixture, "fold": fold_in_name(name), "frozen": True}
            files.write_json(splits.split_path(work, name), split, indent=None)


def fold_in_name(mixture_name: str) -> int:
    _, separator, number = mixture_name.rpartition("_fold")
    return int(number) if separator and number.isdecimal() else 0


# ---- Plans ----------------------------------------------------------------------------------------------------------


def has_old_plan(work: Path) -> bool:
    """Tell whether plan.json has format 1, which only named the runs. Its rows cannot be made without a manifest."""
    try:
        stored = plans.read_stored(work)
    except UserError:  # the report says that it is damaged, and training does not need it
        return False
    return bool(stored) and "rows" not in stored and (work / "manifests/domains/manifest.json").exists()


def upgrade_plan(work: Path) -> None:
    """Give a plan of format 1 its rows, from the configs of the runs. Upgrade the runs first."""
    folder = plans.WorkFolder(work)
    stored = folder.stored_plan
    headline = set(stored.get("headline", ()))  # the runs that the claims were about
    recipes = {name: set(recipe["runs"]) for name, recipe in stored.get("recipes", {}).items()}
    compared = set().union(*recipes.values())
    planned = headline.union(compared, *stored.get("experiments", {}).values())

    found = plans.derive_rows(folder, preferred=planned)
    headline_rows = [row for row in found if row.run in headline]
    settings = plans.commonest_settings(headline_rows) or plans.main_settings(found)

    rows = []
    for name, runs in recipes.items():
        # A run that was trained again with other settings keeps its row, which it then no longer matches.
        recipe_rows = [row for row in found if row.run in runs]
        recipe_settings = plans.commonest_settings(recipe_rows)
        rows += [row._replace(experiment="compare", recipe=name, settings=recipe_settings) for row in recipe_rows]
    for row in found:
        # A recipe that changes nothing still counts for the study's own rows: see results.Study.side.
        if row.run in headline or row.run not in compared:
            rows.append(row._replace(experiment="main") if plans.is_main(row, settings) else row)

    content = {
        "settings": settings,
        "awaited": sorted(headline - folder.runs.keys()),  # never trained, so only their names are known
        "rows": [row._asdict() for row in rows],
    }
    files.write_json(work / "plan.json", content, indent=None, version=plans.FORMAT)

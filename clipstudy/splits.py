"""The files in WORK/splits: each mixture's rows (its split), and the lists of copies (the audits).

    MIXTURE.json                 the rows that stage 02 chose
    MANIFEST[_foldK].audit.json  the rows of a manifest that are copies of test images, for one fold
    MIXTURE.audit.json           the withheld images that still have a copy among a mixture's rows
    replaced/DIGEST/MIXTURE.json rows that the mixture had before, for runs that are kept outside the work folder

A split is `frozen` if an earlier version made it and it has runs. Stage 02 never chooses its rows again.
This module does not import torch, so results.py can use it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from clipstudy import copy_search, current, files, imaging, naming
from clipstudy.cli import UserError, listing
from clipstudy.files import Json
from clipstudy.manifests import BASE_PREFIX, DomainManifest, Manifest

RERUN = "run 02_make_splits.py with the same mixture flags"


def split_path(work: Path, mixture_name: str) -> Path:
    return work / "splits" / f"{mixture_name}.json"


def audit_path(work: Path, name: str, fold: int = 0) -> Path:
    """Return the path of a manifest's or a mixture's audit. Give no `fold` for a mixture, whose name includes it."""
    return work / "splits" / f"{naming.in_fold(name, fold)}.audit.json"


def lock_path(work: Path) -> Path:
    return work / "splits" / ".lock"


def rows_digest(split: Json) -> str:
    """Compute the digest by which a run's config.json names the rows of its mixture."""
    return files.digest(split["rows"]["domains"])


def replaced_split_path(work: Path, mixture_name: str, digest: str) -> Path:
    return work / "splits" / "replaced" / digest / f"{mixture_name}.json"


def save_split(work: Path, split: Json) -> None:
    """Write a split. If that replaces other rows of the same manifests, keep those rows in splits/replaced.

    Stage 02 sees only the runs in WORK/runs. A run that --out put elsewhere may still need the rows that it began with.
    """
    name = split["mixture"]["name"]
    path = split_path(work, name)
    stored = files.read_json_if_exists(path)
    if stored.get("manifests") == split["manifests"] and rows_digest(stored) != rows_digest(split):
        files.write_bytes(replaced_split_path(work, name, rows_digest(stored)), path.read_bytes())
    files.write_json(path, split, indent=None)


def read_split(work: Path, mixture_name: str, saved: Json | None) -> Json:
    """Read a mixture's split. A run that has begun, and whose config.json is `saved`, gets the one it began with."""
    split = files.read_json(split_path(work, mixture_name), RERUN)
    if not saved or saved["data"]["mixture"] == rows_digest(split):
        return split
    return files.read_json_if_exists(replaced_split_path(work, mixture_name, saved["data"]["mixture"])) or split


def manifest_digests(work: Path) -> dict[str, str]:
    return {path.parent.name: files.read_json(path)["digest"] for path in work.glob("manifests/*/manifest.json")}


def current_splits(work: Path) -> dict[str, Json]:
    """Read the splits that were made from today's manifests, by the mixture's name."""
    digests = manifest_digests(work)
    found = {}
    for path in sorted(work.glob("splits/[!.]*.json")):
        if path.name.endswith(".audit.json"):
            continue
        split = files.read_json(path)
        if "rows" in split and split["manifests"].items() <= digests.items():
            found[path.stem] = split
    return found


# ---- The runs of a work folder --------------------------------------------------------------------------------------


def has_begun(run_folder: Path) -> bool:
    """Tell whether a run has weights or results. One that crashed before it saved any has nothing to protect."""
    return any((run_folder / name).exists() for name in ("last.pt", "model.pt", "eval.json", "analysis"))


def begun_runs(work: Path) -> list[Json]:
    """Read the config.json of each run in WORK/runs that trains on a mixture, and has begun."""
    paths = sorted(work.glob("runs/[!.]*/config.json"))
    configs = [files.read_json(path) for path in paths if has_begun(path.parent)]
    return [config for config in configs if config["mixture"]]


def base_names(config: Json) -> list[str]:
    """List the manifests of the base sets that a run trains on."""
    return [name for name in config["data"] if name.startswith(BASE_PREFIX)]


def dataset_of_run(work: Path, config: Json) -> DomainManifest:
    """Open the dataset, with the classes that this run holds out."""
    data = DomainManifest(work)
    data.fold = config["fold"]
    data.info["held_out"] = config["data"]["held_out"]
    data.held_out = np.isin(data.classes, data.info["held_out"])
    return data


# ---- Making audits --------------------------------------------------------------------------------------------------


def search(manifest: Manifest, data: DomainManifest) -> Json:
    """Search a manifest's training rows for copies, and return its audit. docs/formats.md describes the keys."""
    copies = copy_search.find_copies(manifest, np.flatnonzero(manifest.index["train"]), data)
    same_cell = copy_search.find_same_cell_copies(data) if manifest is data else copy_search.Copies({})
    return {
        "checked": manifest.info["checked"] and data.info["checked"],
        "rows": list(copies.originals),
        "originals": list(copies.originals.values()),
        "copied": copies.copied(),
        "matches": describe_matches(copies, manifest, data),
        "same_cell": {"rows": list(same_cell.originals), "matches": describe_matches(same_cell, manifest, data)},
    }


def describe_matches(copies: copy_search.Copies, manifest: Manifest, data: DomainManifest) -> list[Json]:
    """Name the file of each copy, and that of the test image that it is most like."""
    matches = []
    for row, originals in copies.originals.items():
        matches.append({"train": imaging.describe(Path(), manifest[row]), "test": data[originals[0]]["path"]})
    return matches


def copied_by(rows: Any, audit: Json) -> set[int]:
    """Find the withheld images that have a copy among these rows of a manifest. `audit` is the manifest's."""
    copied: set[int] = set()
    for place in np.flatnonzero(np.isin(audit["rows"], rows)):
        copied.update(audit["originals"][place])
    return copied


def search_code() -> str:
    return current.code_digest(search, copied_by)


def audit_sources(digests: Mapping[str, str], held_out: Sequence[str]) -> Json:
    """Describe what a current audit is made from. `digests` are those of the dataset and of the manifests searched."""
    return {"manifests": dict(digests), "held_out": list(held_out), "code": search_code()}


def manifest_audit_sources(manifest: Manifest, data: DomainManifest) -> Json:
    digests = {data.name: data.info["digest"], manifest.name: manifest.info["digest"]}
    return audit_sources(digests, data.info["held_out"])


def copies_in(manifest: Manifest, data: DomainManifest) -> Json:
    """Return a manifest's audit for the fold of `data`: the stored one if it is current, or else a new search."""
    path = audit_path(data.work, manifest.name, data.fold)
    made_from = manifest_audit_sources(manifest, data)
    if current.is_current(path, made_from):
        return files.read_json(path)
    return {"made_from": made_from} | search(manifest, data)


def write_split_audit(split: Json, data: DomainManifest, audits: Mapping[str, Json]) -> None:
    """Record which withheld images have a copy among a split's rows. `audits` are those of its manifests, by name."""
    copied: set[int] = set()
    for name, rows in split["rows"].items():
        copied |= copied_by(rows, audits[name])
    audit = {
        "made_from": audit_sources(split["manifests"], data.info["held_out"]),
        "mixture": rows_digest(split),
        "checked": all(audits[name]["checked"] for name in split["rows"]),
        "copied": sorted(copied),
    }
    files.write_json(audit_path(data.work, split["mixture"]["name"]), audit, indent=None)


def audit_runs(work: Path, configs: Sequence[Json] | None = None) -> None:
    """Make the missing audits of these runs, or of all runs in WORK/runs. No image is read.

    A run is skipped if its split or one of its manifests is gone or has changed. It then gets no verdict.
    """
    digests = manifest_digests(work)
    for config in begun_runs(work) if configs is None else configs:
        if audit_of_run(work, config) is not None:
            continue
        split = files.read_json_if_exists(split_path(work, config["mixture"]["name"]))
        if not split or rows_digest(split) != config["data"]["mixture"]:
            continue
        names = [*split["rows"], *base_names(config)]
        if any(name not in digests or digests[name] != config["data"].get(name) for name in names):
            continue

        data = dataset_of_run(work, config)
        with files.lock(lock_path(work), wait=True):
            audits = {}
            for name in names:
                audits[name] = copies_in(data if name == data.name else Manifest(work, name), data)
                files.write_json(audit_path(work, name, data.fold), audits[name])
            write_split_audit(split, data, audits)


# ---- Reading audits -------------------------------------------------------------------------------------------------


def current_copies(work: Path) -> dict[str, Json]:
    """Read the audits of today's manifests that today's code made, by a name such as `domains_fold1`."""
    digests = manifest_digests(work)
    found = {}
    for path in sorted(work.glob("splits/[!.]*.audit.json")):
        audit = files.read_json(path)
        made_from = audit.get("made_from", {})
        if "rows" not in audit or made_from.get("code") != search_code():  # a mixture's audit has no rows
            continue
        if made_from["manifests"].items() <= digests.items():
            found[path.name.removesuffix(".audit.json")] = audit
    return found


class RunAudit(NamedTuple):
    checked: bool  # False if stage 01 never opened the images (--skip-images), so that copies cannot be found
    copied: list[int]  # the held-out rows of the manifest `domains` that have a copy among the run's training images


def audit_of_run(work: Path, config: Json) -> RunAudit | None:
    """Find the withheld images that have a copy in a run's training data. Returns None without a current audit."""
    recorded = config["data"]

    def read_if_current(path: Path, manifest_names: Sequence[str]) -> Json:
        audit = files.read_json_if_exists(path)
        digests = {name: recorded.get(name) for name in ["domains", *manifest_names]}
        return audit if audit.get("made_from") == audit_sources(digests, recorded["held_out"]) else {}

    added = ["imagenet-sketch"] if "imagenet-sketch" in recorded else []
    audit = read_if_current(audit_path(work, config["mixture"]["name"]), added)
    if audit.get("mixture") != recorded["mixture"]:
        return None
    checked = audit["checked"]
    copied = set(audit["copied"])

    for name in base_names(config):
        audit = read_if_current(audit_path(work, name, config["fold"]), [name])
        if not audit:
            return None
        checked = checked and audit["checked"]
        trained_on = np.setdiff1d(audit["rows"], config["left_out"].get(name, []))
        copied |= copied_by(trained_on, audit)
    return RunAudit(checked, sorted(copied))


# ---- The rows that a run trains on ----------------------------------------------------------------------------------


class RunRows(NamedTuple):
    sources: dict[Manifest, Any]  # the row numbers in each manifest: first the base set's, then the mixture's
    record: Json  # for config.json: `drops_copies`, and the rows of the base set that are `left_out`


def run_rows(data: DomainManifest, mixture: Any, bases: Sequence[Manifest], saved: Json | None) -> RunRows:
    """Read and check the rows that a run trains on.

    `mixture` is a common.Mixture. `saved` is the config.json of a run that has begun. Such a run keeps its rows.
    """
    split = read_split(data.work, mixture.name, saved)
    mixture_sources = open_split(split, data, mixture)
    refuse_withheld_rows(mixture_sources[data], data, mixture)

    if saved:
        drops_copies = saved["drops_copies"]
        left_out = {base.name: saved["left_out"].get(base.name, []) for base in bases}
    else:
        keeps_copies = split.get("copies") == "kept"
        if not keeps_copies:
            refuse_copies(mixture_sources, data, mixture, split.get("frozen", False))
        drops_copies = mixture.withholds(data.domains) and not keeps_copies
        left_out = {base.name: listed_copies(base, data) if drops_copies else [] for base in bases}

    sources: dict[Manifest, Any] = {}
    for base in bases:
        # A range takes no memory, and a base set may have millions of rows.
        copies = left_out[base.name]
        sources[base] = np.delete(np.arange(len(base)), copies) if copies else range(len(base))
    return RunRows(sources | mixture_sources, {"drops_copies": drops_copies, "left_out": left_out})


def open_split(split: Json, data: DomainManifest, mixture: Any) -> dict[Manifest, np.ndarray]:
    """Open the manifests of a stored split, and check that it was made from them and for this mixture."""
    # An option that was added after the split was made has its default.
    is_same_mixture = type(mixture)(**split["mixture"]) == mixture
    sources = {}
    for name, rows in split["rows"].items():
        manifest = data if name == data.name else Manifest(data.work, name, data.data_root)
        if split["manifests"][name] != manifest.info["digest"] or not is_same_mixture:
            raise UserError(f"the split {mixture.name} was made from other data than {manifest.folder}: {RERUN}")
        sources[manifest] = np.array(rows, np.int64)
    return sources


def refuse_withheld_rows(rows: np.ndarray, data: DomainManifest, mixture: Any) -> None:
    """Check that the rows hold no image that the mixture withholds. Every result rests on this."""
    allowed_domains = [data.domains.index(domain) for domain in mixture.domains]
    forbidden = ~data.train[rows] | ~np.isin(data.domain[rows], allowed_domains)
    if mixture.test_domain and mixture.allow == 0:
        forbidden |= np.isin(rows, data.held_out_rows(mixture.test_domain))
    if forbidden.any():
        paths = [data[row]["path"] for row in rows[forbidden]]
        raise UserError(f"the split {mixture.name} holds withheld images; {RERUN}:{listing(paths)}")


def refuse_copies(sources: dict[Manifest, np.ndarray], data: DomainManifest, mixture: Any, is_frozen: bool) -> None:
    """Check that a new run's mixture has none of the copies that stage 02 leaves out today.

    A frozen split may keep copies of test images in the same cell, because those do not reveal a withheld image.
    """
    for manifest, rows in sources.items():
        audit = copies_in(manifest, data)
        if mixture.withholds(data.domains) and np.isin(audit["rows"], rows).any():
            what = "withheld images"
        elif not is_frozen and np.isin(audit["same_cell"]["rows"], rows).any():
            what = "test images"
        else:
            continue
        raise UserError(
            f"{split_path(data.work, mixture.name)} holds copies of {what}, so no new run starts on it. If it has no "
            "runs, delete it and run 02_make_splits.py again. If it has runs, its rows cannot change: use another "
            "--work, or give stage 02 --keep-copies (SPLIT_FLAGS=--keep-copies with Make) to train more runs on them"
        )


def listed_copies(base: Manifest, data: DomainManifest) -> list[int]:
    """Read the rows of a base set that stage 02 found to be copies. Stage 03 does not search, as that is slow."""
    path = audit_path(data.work, base.name, data.fold)
    if not current.is_current(path, manifest_audit_sources(base, data)):
        raise UserError(
            f"{base.name} has not been searched for copies of the held-out images: "
            f"run 02_make_splits.py --base {base.name.removeprefix(BASE_PREFIX)} --fold {data.fold}"
        )
    return list(files.read_json(path)["rows"])

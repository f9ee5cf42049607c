"""Reading what stage 02 stored: the rows of each mixture (its split), and the lists of copies (the audits).

This module does not import torch, so results.py can use it.
"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from clipstudy import current, files, naming
from clipstudy.cli import UserError, listing
from clipstudy.files import Json

if TYPE_CHECKING:
    from clipstudy.manifests import DomainManifest, Manifest

RERUN = "run 02_make_splits.py with the same mixture flags"


def split_path(work: Path, mixture_name: str) -> Path:
    return work / "splits" / f"{mixture_name}.json"


def rows_digest(split: Json) -> str:
    """Compute the digest by which a run's config.json names the rows of its mixture."""
    return files.digest(split["rows"]["domains"])


def has_begun(run_folder: Path) -> bool:
    """Tell whether a run has weights or results. One that crashed before it saved any has nothing to protect."""
    return any((run_folder / name).exists() for name in ("last.pt", "model.pt", "eval.json", "analysis"))


def base_names(config: Json) -> list[str]:
    """List the manifests of the base sets that a run trains on."""
    return [name for name in config["data"] if name.startswith("base-")]


# ---- The rows that a run trains on ----------------------------------------------------------------------------------


class RunRows(NamedTuple):
    sources: dict[Manifest, Any]  # the row numbers in each manifest: first the base set's, then the mixture's
    record: Json  # for config.json: `drops_copies`, and the rows of the base set that are `left_out`


def run_rows(data: DomainManifest, mixture: Any, bases: Sequence[Manifest], saved: Json | None) -> RunRows:
    """Read and check the rows that a run trains on.

    `mixture` is a common.Mixture. `saved` is the run's config.json if it has begun. It then keeps the rows that it had.
    """
    split = files.read_json(split_path(data.work, mixture.name), RERUN)
    mixture_sources = open_split(split, data, mixture)
    refuse_withheld_rows(mixture_sources[data], data, mixture)

    if saved:
        drops_copies = saved["drops_copies"]
        left_out = {base.name: saved["left_out"].get(base.name, []) for base in bases}
    else:
        drops_copies = mixture.withholds(data.domains) and split.get("copies") != "kept"
        if drops_copies and "copies" not in split:
            refuse_copies(mixture_sources, data, mixture.name)
        left_out = {base.name: listed_copies(base, data) if drops_copies else [] for base in bases}

    sources: dict[Manifest, Any] = {}
    for base in bases:
        # A range takes no memory, and a base set may have millions of rows.
        copies = left_out[base.name]
        sources[base] = np.delete(np.arange(len(base)), copies) if copies else range(len(base))
    return RunRows(sources | mixture_sources, {"drops_copies": drops_copies, "left_out": left_out})


def open_split(split: Json, data: DomainManifest, mixture: Any) -> dict[Manifest, np.ndarray]:
    """Open the manifests of a stored split, and check that it was made from them and for this mixture."""
    from clipstudy.manifests import Manifest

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


def refuse_copies(sources: dict[Manifest, np.ndarray], data: DomainManifest, mixture_name: str) -> None:
    from clipstudy import copy_search

    if any(copy_search.find_copies(manifest, rows, data)[0] for manifest, rows in sources.items()):
        raise UserError(
            f"{split_path(data.work, mixture_name)} holds copies of withheld images: run 02_make_splits.py again. "
            "If it already has runs, its rows cannot change. Then use another --work, or give stage 02 --keep-copies "
            "(SPLIT_FLAGS=--keep-copies with Make) to train more runs on the same rows"
        )


def listed_copies(base: Manifest, data: DomainManifest) -> list[int]:
    """Read the rows of a base set that stage 02 found to be copies of held-out images."""
    from clipstudy import copy_search

    path, made_from = copy_search.copies_file(base, data)
    if not current.is_current(path, made_from):
        raise UserError(
            f"{base.name} has not been searched for copies of the held-out images: "
            f"run 02_make_splits.py --base {base.name.removeprefix('base-')} --fold {data.fold}"
        )
    return list(files.read_json(path)["rows"])


# ---- What the report reads ------------------------------------------------------------------------------------------


def manifest_infos(work: Path) -> dict[str, Json]:
    return {path.parent.name: files.read_json(path) for path in sorted(work.glob("manifests/*/manifest.json"))}


def current_splits(work: Path) -> dict[str, Json]:
    """Read the splits that were made from today's manifests, by the mixture's name."""
    digests = {name: info["digest"] for name, info in manifest_infos(work).items()}
    found = {}
    for path in sorted(work.glob("splits/[!.]*.json")):
        if path.name.endswith(".audit.json"):
            continue
        split = files.read_json(path)
        if "rows" in split and split["manifests"].items() <= digests.items():
            found[path.stem] = split
    return found


def current_copies(work: Path) -> dict[str, Json]:
    """Read the lists of copies that were made from today's manifests, by a name such as `domains_fold1`."""
    contents = {name: info["content"] for name, info in manifest_infos(work).items()}
    found = {}
    for path in sorted(work.glob("splits/[!.]*.audit.json")):
        audit = files.read_json(path)
        sources = {name: value for name, value in audit.get("made_from", {}).items() if name in contents}
        if "rows" in audit and sources and sources.items() <= contents.items():
            found[path.name.removesuffix(".audit.json")] = audit
    return found


class RunAudit(NamedTuple):
    checked: bool  # False if stage 01 never opened the images (--skip-images), so that copies cannot be found
    copied: list[int]  # the held-out rows of the manifest `domains` that have a copy among the run's training images


def audit_of_run(work: Path, config: Json) -> RunAudit | None:
    """Tell which held-out images a run trained on copies of. Returns None if the run has no current audit."""
    names = [naming.in_fold(base, config["fold"]) for base in base_names(config)]
    paths = [work / "splits" / f"{name}.audit.json" for name in [config["mixture"]["name"], *names]]
    audits = [files.read_json(path) if path.exists() else {} for path in paths]
    if audits[0].get("mixture") != config["data"]["mixture"] or not all("copied" in audit for audit in audits):
        return None
    copied = [row for audit in (audits[:1] if config["drops_copies"] else audits) for row in audit["copied"]]
    return RunAudit(all(audit["checked"] for audit in audits), copied)

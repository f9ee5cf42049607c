"""Finding training images that are copies of test images."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from clipstudy import (
    cli,
    naming,
)
from clipstudy.files import Json
from clipstudy.manifests import DomainManifest, Manifest
from clipstudy.sequences import chunks

NEAR_COPY = 0.97  # the cosine between two perceptual fingerprints; docs/protocol.md has the measured error rates


def directions(prints: np.ndarray) -> Tensor:
    """Unit vectors. A blank image has no look, so the bits of its hash stand in, and it matches only its like."""
    looks = prints["look"].astype(np.float32)
    blank = ~looks.any(1)
    looks[blank, :64] = 2.0 * np.unpackbits(prints["exact"][blank, None].view(np.uint8), axis=1) - 1
    return F.normalize(torch.from_numpy(looks), dim=1)


def find_copies(manifest: Manifest, rows: np.ndarray, data: DomainManifest) -> tuple[dict[int, int], list[int]]:
    """Which of these rows copy an image of another cell that may be withheld: a held-out class of a test domain.

    Returns each such row with the row of `data` that it is most like, and all the rows of `data` that are copied.
    The time is that of one matrix product, so it grows linearly with the rows.
    """
    originals = np.concatenate([data.held_out_rows(domain) for domain in data.domains if domain != data.natural])
    if not (manifest.info["checked"] and data.info["checked"] and len(originals)):
        return {}, []
    targets, cells = directions(data.fingerprints[originals]), data.label * len(data.domains) + data.domain
    closest: dict[int, int] = {}
    copied = np.zeros(len(originals), bool)
    for chunk in cli.progress(chunks(rows, 512), f"looking for copies in {manifest.name}"):
        cosines = directions(manifest.fingerprints[chunk]) @ targets.T  # [rows, originals]
        suspect = (cosines.amax(1) >= NEAR_COPY).numpy()
        for row, own in zip(chunk[suspect].tolist(), cosines.numpy()[suspect], strict=True):
            if manifest is data:  # a copy within a cell is withheld with it
                own[cells[originals] == cells[row]] = 0
            if own.max() >= NEAR_COPY:
                closest[row] = int(originals[own.argmax()])
                copied |= own >= NEAR_COPY
    return closest, originals[copied].tolist()


def copies_file(manifest: Manifest, data: DomainManifest) -> tuple[Path, Json]:
    """Where stage 02 lists a manifest's copies for this fold, and what that list must have been made from."""
    path = data.work / "splits" / f"{naming.in_fold(manifest.name, data.fold)}.audit.json"
    made_from = {own.name: own.info.get("content", own.info["digest"]) for own in (data, manifest)}
    return path, made_from | {"held_out": data.info["held_out"], "near": NEAR_COPY}

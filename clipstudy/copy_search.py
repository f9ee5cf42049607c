"""Finding training images that are copies of test images.

The search reads no image. It uses the fingerprints that stage 01 stored: the 12 x 12 lowest frequencies of each grey
image (see imaging.look). Mirroring or shrinking an image changes these frequencies in a known, linear way.

Two images are copies if one of two comparisons says so, directly or after one image is mirrored from left to right:

1. Their whole fingerprints point in the same direction. This finds copies that were resized or encoded again.
2. One image, shrunk by a small margin on each side, is the same as the other, apart from those margins. This finds
   copies that were trimmed or framed. A frame's colour does not matter, because the margins are ignored.

docs/mixtures.md has the measured error rates.
"""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from clipstudy import cli
from clipstudy.manifests import DomainManifest, Manifest
from clipstudy.sequences import chunks

NEAR_COPY = 0.97  # the smallest cosine between two copies, in either comparison
WIDEST_MARGIN = 0.05  # as a share of the image's side
MARGINS = np.linspace(0, WIDEST_MARGIN, 6)  # the widths that are tried on each side
FREQUENCIES = 12  # along each axis of a fingerprint

# A strong frame can make up most of a fingerprint, so two different drawings in the same frame match as wholes. Their
# insides must therefore agree too, unless both have so little detail that the fingerprint's rounding hides it.
INSIDES_AGREE = 0.8  # a cosine
LEAST_DETAIL = 8  # a length, in the fingerprint's units. Rounding alone gives about 2

# Trying every margin on every pair of images would take too long. So all pairs are first compared roughly: with one
# average margin, and on the lower frequencies, which a wrong margin changes least. Few pairs pass.
ROUGH_FREQUENCIES = 9
ROUGH_MATCH = 0.72

ROWS_AT_ONCE = 512
ORIGINALS_AT_ONCE = 1024  # so that a block of cosines fits in the processor's cache
PAIRS_AT_ONCE = 2048

# ---- Shrinking an image along one axis, as a matrix on its frequencies ----------------------------------------------

POSITIONS = (np.arange(640) + 0.5) / 640  # points from one side of an image (0) to the other (1)


def waves(positions: np.ndarray) -> np.ndarray:
    """Evaluate the basis of the discrete cosine transform. Returns [frequencies, positions]."""
    values = np.sqrt(2) * np.cos(np.pi * np.outer(np.arange(FREQUENCIES), positions))
    values[0] = 1
    return np.asarray(values)


def shrinking(before: float, after: float) -> np.ndarray:
    """Build the matrix that shrinks an image, leaving an empty margin before and after it."""
    in_original = (POSITIONS - before) / (1 - before - after)
    is_inside = (in_original >= 0) & (in_original <= 1)
    return np.asarray(waves(POSITIONS) @ (waves(in_original) * is_inside).T / len(POSITIONS))


def without_margins(weights: np.ndarray) -> np.ndarray:
    """Build the matrix that weights the lowest frequencies, and removes what two plain margins could add to them.

    It also removes frequency 0, the mean, which a fingerprint does not record. Returns [len(weights) - 3, frequencies].
    """
    weighting = np.eye(len(weights), FREQUENCIES)[1:] * weights[1:, None]
    margins = np.stack([POSITIONS < WIDEST_MARGIN, POSITIONS > 1 - WIDEST_MARGIN], axis=1)  # [positions, 2]
    # The first two of these directions span the margins. The others are at right angles to them.
    directions = np.linalg.svd(weighting @ waves(POSITIONS) @ margins).U
    return np.asarray(directions[:, 2:].T @ weighting)


class Matrices(NamedTuple):
    """Each matrix is applied along both axes of an image's frequencies, and leaves the margins out."""

    inner: np.ndarray  # [9, frequencies]: the image as it is
    shrunk: np.ndarray  # [pairs of margins, 9, frequencies]: the image shrunk by each pair
    rough_inner: np.ndarray  # [6, frequencies]
    rough_shrunk: np.ndarray  # [6, frequencies]: the mean over all pairs of margins


@functools.cache
def matrices() -> Matrices:
    shrinkings = np.stack([shrinking(before, after) for before, after in itertools.product(MARGINS, MARGINS)])
    # Fine detail gets more weight, because it is what tells two line drawings apart.
    inner = without_margins(np.sqrt(np.arange(FREQUENCIES)))
    rough = without_margins(np.ones(ROUGH_FREQUENCIES))
    parts = (inner, inner @ shrinkings, rough, rough @ shrinkings.mean(axis=0))
    return Matrices(*(part.astype(np.float32) for part in parts))


# ---- Comparing fingerprints -----------------------------------------------------------------------------------------


def unit_vectors(arrays: np.ndarray) -> np.ndarray:
    """Flatten each array, and scale it to length 1. An array of zeros stays zero, and so matches nothing."""
    vectors = arrays.reshape(len(arrays), -1)
    return np.asarray(vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-6))


def whole_directions(prints: np.ndarray) -> np.ndarray:
    """Turn fingerprints into unit vectors. A blank image has no frequencies, so the bits of its hash stand in."""
    looks = prints["look"].astype(np.float32)
    is_blank = ~looks.any(axis=1)
    looks[is_blank, :64] = 2.0 * np.unpackbits(prints["exact"][is_blank, None].view(np.uint8), axis=1) - 1
    return unit_vectors(looks)


class Views(NamedTuple):
    """Some images, in the forms that the comparisons need."""

    whole: np.ndarray  # [images, 143], of unit length
    spectrum: np.ndarray  # [images, frequencies, frequencies], without the fingerprint's weights
    rough_inner: np.ndarray  # [images, 36], of unit length
    rough_shrunk: np.ndarray  # likewise


def views_of(prints: np.ndarray) -> Views:
    weights = np.hypot(*np.indices((FREQUENCIES, FREQUENCIES))).ravel()[1:]  # as in imaging.look
    flat = np.zeros((len(prints), FREQUENCIES**2), np.float32)
    flat[:, 1:] = prints["look"] / weights
    spectrum = flat.reshape(-1, FREQUENCIES, FREQUENCIES)
    inner = matrices().rough_inner
    shrunk = matrices().rough_shrunk
    return Views(
        whole=whole_directions(prints),
        spectrum=spectrum,
        rough_inner=unit_vectors(inner @ spectrum @ inner.T),
        rough_shrunk=unit_vectors(shrunk @ spectrum @ shrunk.T),
    )


def mirrored(prints: np.ndarray) -> np.ndarray:
    """Compute the fingerprints of the mirrored images. Mirroring changes the sign of each odd horizontal frequency."""
    signs = np.tile(np.array([1, -1], np.int8), FREQUENCIES**2 // 2)[1:]
    result = np.array(prints)
    result["look"] *= signs
    return result


def similar_pairs(vectors: np.ndarray, others: np.ndarray, smallest_cosine: float) -> np.ndarray:
    """Find every pair of unit vectors with at least this cosine. Returns [pairs, 2]: places in the two arrays."""
    pairs = []
    for start in range(0, len(others), ORIGINALS_AT_ONCE):
        cosines = vectors @ others[start : start + ORIGINALS_AT_ONCE].T
        places, other_places = np.divmod(np.flatnonzero(cosines >= smallest_cosine), cosines.shape[1])
        pairs.append(np.stack([places, start + other_places], axis=1))
    return np.concatenate(pairs)


def aligned_cosines(wide: np.ndarray, tight: np.ndarray) -> np.ndarray:
    """Compare each image in `wide` with its partner in `tight`, which is shrunk by the margins that fit best.

    Both are spectra, [pairs, frequencies, frequencies]. The margins of one axis are chosen while those of the other
    axis stay fixed, and then the axes are swapped. Doing each axis twice is enough.
    """
    inner = matrices().inner
    shrunk = matrices().shrunk
    pairs = len(wide)
    target = unit_vectors(inner @ wide @ inner.T).reshape(pairs, len(inner), len(inner))

    # For a matrix S and an image Y, the product <T, S Y> is <T Y', S>, and the squared length of S Y is <Y Y', S' S>.
    # So trying every S on every pair takes two matrix products.
    flat_shrunk = shrunk.reshape(len(shrunk), -1)
    flat_squares = (shrunk.mT @ shrunk).reshape(len(shrunk), -1)
    fixed = shrunk.mean(axis=0)
    for _ in range(4):
        partly_shrunk = tight @ fixed.mT  # [pairs, frequencies, 9]
        products = (target @ partly_shrunk.mT).reshape(pairs, -1) @ flat_shrunk.T  # [pairs, pairs of margins]
        squared_lengths = (partly_shrunk @ partly_shrunk.mT).reshape(pairs, -1) @ flat_squares.T
        cosines = products / np.sqrt(np.maximum(squared_lengths, 1e-12))
        fixed = shrunk[cosines.argmax(axis=1)]
        target = target.mT
        tight = tight.mT
    return np.asarray(cosines.max(axis=1))


class Match(NamedTuple):
    cosine: float
    place: int
    other_place: int


def matches_as_wholes(images: Views, others: Views) -> list[Match]:
    """Find the pairs whose whole fingerprints match, unless they differ inside their margins."""
    inner = matrices().inner
    matches = []
    for pairs in chunks(similar_pairs(images.whole, others.whole, NEAR_COPY), PAIRS_AT_ONCE):
        inside = inner @ images.spectrum[pairs[:, 0]] @ inner.T  # [pairs, 9, 9]
        other_inside = inner @ others.spectrum[pairs[:, 1]] @ inner.T
        agree = np.vecdot(unit_vectors(inside), unit_vectors(other_inside)) >= INSIDES_AGREE
        detail = np.maximum(np.linalg.norm(inside, axis=(1, 2)), np.linalg.norm(other_inside, axis=(1, 2)))
        for i, j in pairs[agree | (detail < LEAST_DETAIL)].tolist():
            matches.append(Match(float(images.whole[i] @ others.whole[j]), i, j))
    return matches


def matches_within_margins(wide: Views, tight: Views) -> list[Match]:
    """Find the pairs in which an image of `wide` shows an image of `tight`, with margins around it."""
    matches = []
    for pairs in chunks(similar_pairs(wide.rough_inner, tight.rough_shrunk, ROUGH_MATCH), PAIRS_AT_ONCE):
        cosines = aligned_cosines(wide.spectrum[pairs[:, 0]], tight.spectrum[pairs[:, 1]])
        for k in np.flatnonzero(cosines >= NEAR_COPY):
            matches.append(Match(float(cosines[k]), *pairs[k].tolist()))
    return matches


def match_rows(
    prints: np.ndarray, row_chunks: Iterable[np.ndarray], original_prints: np.ndarray, original_rows: np.ndarray
) -> dict[int, list[int]]:
    """Map each row that is a copy to the original rows that it copies, the most similar one first.

    Every row is compared with every original, so the time grows with the product of their numbers.
    """
    chosen = original_prints[original_rows]
    originals = views_of(np.concatenate([chosen, mirrored(chosen)]))
    row_of_original = np.tile(original_rows, 2).tolist()

    found: dict[int, dict[int, None]] = collections.defaultdict(dict)  # the inner dict is an ordered set
    for rows in row_chunks:
        images = views_of(prints[rows])
        matches = matches_as_wholes(images, originals)
        matches += matches_within_margins(wide=images, tight=originals)  # the copy is framed
        for match in matches_within_margins(wide=originals, tight=images):  # the copy is trimmed
            matches.append(Match(match.cosine, match.other_place, match.place))
        for match in sorted(matches, reverse=True):
            found[int(rows[match.place])][row_of_original[match.other_place]] = None
    return {row: list(found[row]) for row in sorted(found)}


# ---- The two searches -----------------------------------------------------------------------------------------------


class Copies(NamedTuple):
    originals: dict[int, list[int]]  # a row that is a copy -> the rows of the dataset that it copies, closest first

    def copied(self) -> list[int]:
        """List the rows of the dataset that have a copy."""
        return sorted(set(itertools.chain.from_iterable(self.originals.values())))


def cell_numbers(data: DomainManifest) -> np.ndarray:
    """Number the cell (domain and class) of each row."""
    return np.asarray(data.label * len(data.domains) + data.domain)


def withheld_rows(data: DomainManifest) -> np.ndarray:
    """List the rows that some mixture withholds: those of a held-out class in any domain but the natural one."""
    return np.flatnonzero(data.held_out[data.label] & (data.domain != data.domains.index(data.natural)))


def find_copies(manifest: Manifest, rows: np.ndarray, data: DomainManifest) -> Copies:
    """Find the rows, among `rows` of `manifest`, that copy a withheld image of another cell of `data`."""
    withheld = withheld_rows(data)
    if not (manifest.info["checked"] and data.info["checked"] and len(withheld)):
        return Copies({})
    row_chunks = cli.progress(chunks(rows, ROWS_AT_ONCE), f"looking for copies in {manifest.name}")
    found = match_rows(manifest.fingerprints, row_chunks, data.fingerprints, withheld)
    if manifest is not data:
        return Copies(found)

    # A copy within a withheld cell is withheld together with its original.
    cells = cell_numbers(data)
    in_other_cells = {}
    for row, originals in found.items():
        elsewhere = [original for original in originals if cells[original] != cells[row]]
        if elsewhere:
            in_other_cells[row] = elsewhere
    return Copies(in_other_cells)


def find_same_cell_copies(data: DomainManifest) -> Copies:
    """Find the training rows that copy a test image of their own cell, in any domain and class."""
    if not data.info["checked"]:
        return Copies({})
    cells = cell_numbers(data)
    found: dict[int, list[int]] = {}
    for cell in np.unique(cells[~data.train]):
        rows = np.flatnonzero(cells == cell)
        training_chunks = chunks(rows[data.train[rows]], ROWS_AT_ONCE)
        found |= match_rows(data.fingerprints, training_chunks, data.fingerprints, rows[~data.train[rows]])
    return Copies(dict(sorted(found.items())))

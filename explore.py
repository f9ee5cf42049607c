"""Open a study's models from a notebook or a script: read a layer's activations, edit them, and score again.

    import explore

    before, after = [], []
    for fold in range(5):
        model = explore.open_model("work/small", "CG high", "doodle", fold)
        doodles = model.activations("block3a", model.rows("doodle", "seen", "train"))  # [images, channels, h, w]
        photos = model.activations("block3a", model.rows("photo", "seen", "train"))
        offset = doodles.mean(0) - photos.mean(0)
        before.append(model.score("doodle"))
        after.append(model.score("doodle", "block3a", lambda x: x - offset))
    print(explore.difference(after, before))  # in percentage points, with a 95 % interval over the folds

A model is a clipstudy.open_model.OpenModel, which stage 05 uses too. docs/analyses.md lists what it can do.
"""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

import common
import results
from clipstudy import inference, naming, upgrade
from clipstudy.cli import UserError
from clipstudy.manifests import DomainManifest
from clipstudy.open_model import OpenModel, Scored

# open_clip warns that a model is "initialized randomly", just before the run's weights are loaded into it.
logging.getLogger("open_clip.factory").addFilter(lambda record: "initialized randomly" not in record.getMessage())


def open_run(work: str | Path, run: str | Path, device: str = "cpu", data_root: Path | None = None) -> OpenModel:
    """Open the final model of a run, given its folder or its name under WORK/runs."""
    work = Path(work)
    folder = inference.folder_of(str(run), work)
    upgrade.upgrade(work, [folder])
    opened = inference.open_finished_run(folder, DomainManifest(work, data_root))
    data = common.Domains(work, data_root, opened.fold)
    model = common.load_model(opened, torch.device(device))
    return OpenModel(opened, model, common.objective_of(opened), data, torch.device(device))


def open_model(
    work: str | Path,
    setup: str,
    test_domain: str,
    fold: int = 0,
    seed: int | None = None,
    device: str = "cpu",
    data_root: Path | None = None,
) -> OpenModel:
    """Open the model that a study trained for a setup, a test domain and a fold.

    The setup is natural-only, leave-out, CG low or CG high. The seed is needed only if the fold has several.
    """
    study = results.Study(work)
    test_domain = naming.resolve(test_domain, study.domains, "domain")
    runs = {key: run for key, run in study.setup(setup, [test_domain]).items() if run}
    matches = [run for key, run in runs.items() if key.fold == fold and seed in (None, key.seed)]
    if len(matches) != 1:
        problem = "several seeds of this fold, so pass seed=" if matches else "no scored run of this fold and seed"
        available = "; ".join(f"fold {key.fold}, seed {key.seed}" for key in runs) or "none"
        raise UserError(f"for {setup} on {test_domain}, {work} has {problem}. Its runs are: {available}")
    return open_run(work, matches[0].folder.absolute(), device, data_root)


def difference(after: Sequence[Scored], before: Sequence[Scored], classes: str = "held-out") -> results.Estimate:
    """Return `after` minus `before` in points of balanced top-1, on the held-out or the seen classes.

    The two lists are paired place by place, and their images one by one. The 95 % interval is computed as in the
    report: over folds if there are at least three, and otherwise over seeds.
    """
    wants_held_out = naming.resolve(classes, ["held-out", "seen"], "group of classes") == "held-out"
    if not after or len(after) != len(before):
        raise UserError(f"give two equally long lists of scores, and not {len(after)} and {len(before)}")

    gains: dict[tuple[str, int], dict[int, np.ndarray]] = {}  # by domain and fold, and then by seed
    labels = {}
    for new, old in zip(after, before, strict=True):
        if (new.domain, new.fold) != (old.domain, old.fold):
            raise UserError(f"{new} and {old} cannot be paired: they are of different domains or folds")
        # A run that trained on a held-out cell is scored on fewer of its images than a run that withheld it.
        _, in_new, in_old = np.intersect1d(new.rows, old.rows, return_indices=True)
        in_group = new.is_held_out[in_new] == wants_held_out
        if not in_group.any():
            raise UserError(f"{new.domain} has no scored image of the {classes} classes in fold {new.fold}")
        by_seed = gains.setdefault((new.domain, new.fold), {})
        if new.seed in by_seed:
            raise UserError(f"{new.domain}, fold {new.fold}, seed {new.seed} is in the list twice")
        new_hits = (new.predicted == new.labels)[in_new]
        old_hits = (old.predicted == old.labels)[in_old]
        by_seed[new.seed] = (new_hits.astype(float) - old_hits)[in_group]
        labels[new.domain, new.fold] = new.labels[in_new][in_group]

    folds = [fold for _, fold in gains]
    if len(set(folds)) < results.REPLICATES and len({frozenset(by_seed) for by_seed in gains.values()}) > 1:
        raise UserError("with fewer than three folds the interval is over seeds, so each fold needs the same seeds")
    samples = [(np.stack([by_seed[seed] for seed in sorted(by_seed)]), labels[key]) for key, by_seed in gains.items()]
    # Folds share no held-out image, but they score nearly the same seen images.
    return results.difference(samples, folds, repeats=1 if wants_held_out else len(set(folds)))

"""The studies and their experiments, as tables. clipstudy/plan.py turns them into a plan, with a row for each run.

A study is a table of variables, which Make's command line may set: docs/make.md explains them. A lambda follows
other variables. An experiment is a list of grids, and its name is a Make target.
"""

import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from results import CG_HIGH, CG_LOW, LEAVE_OUT

if TYPE_CHECKING:
    from runner.variables import Variables

Table = dict[str, str | Callable[["Variables"], str]]

# ---- Studies -----------------------------------------------------------------------------------------------------

DATASET = ("NATURAL", "HELD_OUT", "LAYOUT", "TABLE", "UNLISTED", "CLASS_NAMES", "TERMS")  # each is a flag of stage 01

PAPER: Table = {
    # Data
    "WORK": "work",
    "DATA": "data",
    "DOWNLOADS": "domainnet imagenet-captions",  # what `make data` asks of 00_get_data.py
    "DOMAINS_ROOT": lambda s: f"{s['DATA']}/domainnet",
    **dict.fromkeys(DATASET, ""),  # an empty HELD_OUT is DomainNet's
    "NATURAL": "real",
    "BASE": "imagenet-captions",
    "BASE_SOURCE": "",
    "IMAGENET": lambda s: "yes" if Path(s["DATA"], "imagenet/val").is_dir() else "",
    # What `plan` and `jobs` go by until the dataset has been read
    "DOMAINS": "clipart infograph painting quickdraw real sketch",
    "MOST_FOLDS": "22",
    "ROWS": "170000 450000",  # of a mixture, and of a base set that is not in clipstudy/estimate.py
    # Runs
    "EXPERIMENTS": "main upper diversity allow overlap towers bases objectives features quickdraw",
    "TEST_DOMAINS": "",  # every domain but the natural one
    "SETUPS": "natural-only leave-out cg-low cg-high",
    "SEEDS": "0 1 2",
    "FOLDS": "1",
    "FIRST_FOLD": "0",  # 1 leaves fold 0 out, to be tuned on
    "BUDGET": "",  # that of the runs in WORK; if there are none, `natural` without a base set and `paper` with one
    # Training. What is left empty takes 03_train.py's default, which is the paper's.
    "MODEL": "RN50",
    "OBJECTIVE": "clip",
    "EPOCHS": "",
    "BATCH": "",
    "LR": "",
    "WARMUP": "",
    "SUPERVISED_LR": "",
    # The experiments besides main
    "RECIPES": "",
    "CKA": "no",  # under each recipe too? One whose tower must be told the domain cannot have it
    "FOCUS": lambda s: ",".join(domain for domain in s.tests if domain in ("clipart", "sketch")),
    "VARIANT_SETUPS": lambda s: s["SETUPS"],
    "TOWERS": "ViT-S-32 swin_tiny_patch4_window7_224",
    "TOWER_FLAGS": "",
    "WEB_BASES": "cc3m cc12m",
    "OBJECTIVES": "siglip blip",
    "SUPERVISED_DOMAINS": lambda s: s.spelled(s.tests),
    "FEATURES_BASE": "cc12m",
    "DOODLES": "quickdraw",  # the test domain of the experiment of that name
    "ALLOWS": "0.05 0.1 0.2 0.4 0.6 0.8",
    "SKETCH_ADDED_TO": "natural-only leave-out cg-high",
    "SKETCH_CLASSES": "165 99 82 33 16 3 1",
    "ADDED.sketch": "quickdraw painting infograph clipart clipart+quickdraw clipart+painting clipart+infograph "
    "clipart+painting+quickdraw clipart+infograph+painting",
    "ADDED.clipart": "sketch quickdraw painting infograph quickdraw+sketch infograph+sketch painting+sketch "
    "painting+quickdraw+sketch infograph+painting+sketch",
    # More flags for the stages, as shell text
    "BUILD_FLAGS": "",
    "SPLIT_FLAGS": "",
    "STUDY_TRAIN_FLAGS": "",  # the study's own, which TRAIN_FLAGS adds to
    "TRAIN_FLAGS": "",
    "EVAL_FLAGS": "",
    "FLAGS.embeddings": "--projection umap",
    # The machine
    "DEVICE": "",
    "JOBS": "1",  # empty: as many as fill the machine
    "GPUS": "1",
    "LAUNCH": "",
    "LAUNCH_ONE": lambda s: s["LAUNCH"],
    "WARM": "yes",
    "VERBOSE": "",
    "SAMPLES_PER_S": "",
}

TINY: Table = {  # the training and the analyses of the two studies that run on a laptop
    "MODEL": "Conv-tiny",
    "LR": "3e-3",
    "WARMUP": "20",
    "ALLOWS": "0.2",
    "FLAGS.embeddings": "--projection pca",
    "FLAGS.cka": "--classes held-out",
    "FLAGS.sae": "--epochs 100 --sae-batch 256 --lr 1e-3",
    "FLAGS.circuits": "--images 10 --batch-size 100 --classes held-out",
}

DEMO: Table = {
    **PAPER,
    **TINY,
    "WORK": "work/demo",
    "DATA": lambda s: f"{s['WORK']}/data",
    "DOWNLOADS": "demo",
    "HELD_OUT": "anchor,crown,flower,scissors,star,umbrella",
    "IMAGENET": "",
    "MOST_FOLDS": "4",
    "ROWS": "2640 960",
    "TEST_DOMAINS": "sketch clipart",
    "SEEDS": "0",
    "EPOCHS": "2",
    "BATCH": "64",
    "SUPERVISED_LR": "3e-3",
    "FOCUS": lambda s: s.spelled(s.tests[:1]),
    "VARIANT_SETUPS": "cg-high",
    "TOWERS": "ViT-tiny Swin-micro",
    "TOWER_FLAGS": lambda s: "" if {"EPOCHS", "LR"} & s.given.keys() else "--epochs 6 --lr 1.5e-3",  # they learn slowly
    "SUPERVISED_DOMAINS": lambda s: s["FOCUS"],
    "SKETCH_ADDED_TO": "cg-high",
    "SKETCH_CLASSES": "1",
    "ADDED.sketch": "quickdraw clipart+painting",
    "ADDED.clipart": "quickdraw painting+sketch",
    "STUDY_TRAIN_FLAGS": "--beta2 0.98 --crop 0 --precision fp32",
    "JOBS": "",
}

LITE: Table = {  # for a day on one GPU: docs/cluster.md has the estimate
    **PAPER,
    "WORK": "work/lite",
    "DOWNLOADS": "domainnet64",
    "DOMAINS_ROOT": lambda s: f"{s['DATA']}/domainnet64",
    "BASE": "none",
    "IMAGENET": "",
    "ROWS": "120906 0",
    "EXPERIMENTS": "main upper",
    "MODEL": "RN-lite",
    "EPOCHS": "32",
    "BATCH": "512",
    "BUILD_FLAGS": "--decode-share 0.5",
    "STUDY_TRAIN_FLAGS": "--micro-batch 512 --snapshot-every 8",
    "JOBS": "",
}

CUSTOM: Table = {
    **{name: value for name, value in PAPER.items() if not name.startswith("ADDED.")},
    "WORK": "work/custom",
    "DOWNLOADS": "",
    "DOMAINS_ROOT": "",
    "DOMAINS": "",
    "BASE": "none",
    "IMAGENET": "",
    "EXPERIMENTS": "main upper allow objectives features",
    "SEEDS": "0",
    "FOCUS": lambda s: s.spelled(s.tests),
    "FEATURES_BASE": lambda s: s["BASE"],
    "FLAGS.embeddings": "",
    "JOBS": "",
}

SMALL: Table = {  # a real study for a laptop, on `styles` or on a small dataset of one's own
    **CUSTOM,
    **TINY,
    "WORK": "work/small",
    "DOWNLOADS": "styles",
    "DOMAINS_ROOT": lambda s: f"{s['DATA']}/styles",
    "NATURAL": "photo",
    "HELD_OUT": "apple,clock,cow,house,palm tree,rabbit,television,truck",
    "DOMAINS": lambda s: "" if "DOMAINS_ROOT" in s.given else "clipart doodle icon photo",
    "MOST_FOLDS": "5",
    "ROWS": "4200 0",
    "EXPERIMENTS": "main upper diversity allow features quickdraw",
    "FOLDS": "5",
    # A smaller dataset gets more epochs and then smaller batches, so that a run has about 180 steps.
    "EPOCHS": lambda s: str(min(max(4, round(17_000 / s.natural_rows)), 15)),
    "BATCH": lambda s: str(8 * min(max(1, s.natural_rows // 96), 12)),
    "FOCUS": lambda s: s.spelled([s["DOODLES"]]),
    "DOODLES": lambda s: "doodle" if "doodle" in s.tests else s.tests[0],
    "STUDY_TRAIN_FLAGS": "--beta2 0.98 --crop 0 --precision fp32 --snapshot-every 0",
}

STUDIES = {"demo": DEMO, "small": SMALL, "paper": PAPER, "lite": LITE, "custom": CUSTOM}

# ---- Experiments -------------------------------------------------------------------------------------------------


class Grid(NamedTuple):
    """A run for each test domain, setup and replicate. A test domain that the dataset lacks has none."""

    tests: Sequence[str]
    setups: Sequence[str]
    options: dict[str, Any] = {}  # those of common.Mixture, and `added`: domains besides the setup's
    flags: str = ""  # for 03_train.py, after the study's own
    recipe: str = ""  # its name in RECIPES
    analyses: Sequence[str] = ()
    for_verdicts: bool = False  # it gets three seeds in every study, unless SEEDS is given


def added_domains(s: "Variables", test: str) -> list[list[str]]:
    """The mixtures between CG low and CG high. By default: each other domain alone, then more and more of them."""
    if s[f"ADDED.{test}"]:
        return [s.domains_in(added.replace("+", ",")) for added in s.words(f"ADDED.{test}")]
    others = [domain for domain in s.other_domains if domain != test]
    chosen = itertools.chain(([domain] for domain in others), (others[:count] for count in range(2, len(others))))
    return [added for added in chosen if added != others]


def experiments(s: "Variables") -> dict[str, list[Grid]]:
    setups, variants, cg = s.setups("SETUPS"), s.setups("VARIANT_SETUPS"), [CG_LOW, CG_HIGH]
    focus = s.domains_in(s["FOCUS"])
    return {
        "quick": [Grid(s.tests[:1], setups, for_verdicts=True)],
        "main": [Grid(s.tests, setups, analyses=["cka"], for_verdicts=True)],
        "upper": [Grid(s.tests, cg, {"allow": 1})],
        "compare": [
            Grid(s.tests, setups, {}, flags, name, ["cka"] if s["CKA"] == "yes" else [], for_verdicts=True)
            for name, flags in s.recipes.items()
        ],
        "diversity": [
            Grid([test], [CG_LOW], {"added": added}, analyses=["cka"])
            for test in focus
            for added in added_domains(s, test)
        ],
        "allow": [Grid(focus, cg, {"allow": share}) for share in s.numbers("ALLOWS", float, 0, 1)],
        "overlap": [
            Grid(["sketch"], s.setups("SKETCH_ADDED_TO"), {"imagenet_sketch": True}),
            *(
                Grid(["sketch"], [CG_HIGH], {"imagenet_sketch": True, "keep_classes": count})
                for count in s.numbers("SKETCH_CLASSES", int, 0)
            ),
        ],
        "towers": [Grid(focus, variants, flags=f"--model {tower} {s['TOWER_FLAGS']}") for tower in s.words("TOWERS")],
        "bases": [Grid(focus, variants, flags=f"--base {base}") for base in s.words("WEB_BASES")],
        "objectives": [
            *(Grid(focus, variants, flags=f"--objective {objective}") for objective in s.words("OBJECTIVES")),
            Grid(s.domains_in(s["SUPERVISED_DOMAINS"]), variants, flags="--objective supervised"),
        ],
        "features": [Grid(focus, [LEAVE_OUT, CG_HIGH], flags=f"--base {s['FEATURES_BASE']}", analyses=["sae"])],
        "quickdraw": [
            Grid([s["DOODLES"]], [CG_HIGH], analyses=["embeddings"]),
            Grid([s["DOODLES"]], [CG_HIGH], {"captions": "aligned"}, analyses=["embeddings", "cka", "circuits"]),
        ],
    }

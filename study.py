"""The studies and their experiments, as tables. The runner turns them into a plan, which has a row for each run.

A study is a table of variables. You can set any of them on Make's command line, as in `make main EPOCHS=10`, and
docs/make.md explains each one. A variable whose value is a lambda is computed from other variables.

An experiment is a list of grids of runs. Its name is a Make target, as in `make upper`.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from clipstudy.naming import CG_HIGH, CG_LOW, LEAVE_OUT, NATURAL_ONLY


class Variables(Protocol):
    """What the tables below can ask about a study."""

    given: dict[str, str]  # the variables that the user set on the command line

    def __getitem__(self, name: str) -> str:
        """A variable's text."""

    def words(self, name: str) -> list[str]:
        """A variable as a list, split at spaces and commas."""

    def numbers(self, name: str, kind: type, low: float, high: float = ...) -> list[Any]:
        """A variable as a list of numbers between `low` and `high`."""

    def setups(self, name: str) -> list[str]:
        """A variable as a list of setups."""

    def domains_in(self, text: str) -> list[str]:
        """The domains that a text names."""

    def spelled(self, domains: Sequence[str]) -> str:
        """Some domains as the text of a variable. This is the opposite of `domains_in`."""

    @property
    def tests(self) -> list[str]:
        """The test domains."""

    @property
    def other_domains(self) -> list[str]:
        """Every domain except the natural one."""

    @property
    def natural_rows(self) -> int:
        """The number of training images in the natural domain."""

    @property
    def recipes(self) -> dict[str, str]:
        """The flags of each recipe in the file RECIPES, by name."""


Table = dict[str, str | Callable[[Variables], str]]

# ---- Studies -----------------------------------------------------------------------------------------------------

# Each of these is a flag of 01_build_captions.py: HELD_OUT is --held-out.
DATASET = ("NATURAL", "HELD_OUT", "LAYOUT", "TABLE", "UNLISTED", "CLASS_NAMES", "TERMS")


def all_test_domains(variables: Variables) -> str:
    return variables.spelled(variables.tests)


def halves_unless_sketches_are_named(variables: Variables) -> str:
    return "imagenet-sketch" if {"SKETCH_ADDED_TO", "SKETCH_CLASSES"} & variables.given.keys() else "halves"


PAPER: Table = {
    # The data
    "WORK": "work",
    "DATA": "data",
    "DOWNLOADS": "domainnet imagenet-captions",  # what `make data` asks 00_get_data.py for
    "MIRROR": "",
    "DOMAINS_ROOT": lambda variables: f"{variables['DATA']}/domainnet",
    **dict.fromkeys(DATASET, ""),  # an empty HELD_OUT means the paper's 15 classes
    "NATURAL": "real",
    "BASE": "imagenet-captions",
    "BASE_SOURCE": "",
    "IMAGENET": lambda variables: "yes" if Path(variables["DATA"], "imagenet/val").is_dir() else "",
    # What `make plan` and `make jobs` assume about the dataset, until it has been read
    "DOMAINS": "clipart infograph painting quickdraw real sketch",
    "MOST_FOLDS": "22",
    "ROWS": "170000 450000",  # the rows of a mixture, and of the base set
    # Which runs to make
    "EXPERIMENTS": "main upper diversity allow overlap towers bases objectives features quickdraw",
    "TEST_DOMAINS": "",  # empty: every domain except the natural one
    "SETUPS": "natural-only leave-out cg-low cg-high",
    "SEEDS": "0 1 2",
    "FOLDS": "1",
    "FIRST_FOLD": "0",  # 1 leaves fold 0 out, so that you can tune on it
    "BUDGET": "",  # empty: that of the runs in WORK. In a new folder, `paper` with a base set and `natural` without
    # Training. An empty variable takes the default of 03_train.py, which is the paper's setting.
    "MODEL": "RN50",
    "OBJECTIVE": "clip",
    "EPOCHS": "",
    "BATCH": "",
    "LR": "",
    "WARMUP": "",
    "SUPERVISED_LR": "",
    # The experiments other than main
    "RECIPES": "",
    "CKA": "no",  # whether `make compare` computes CKA too. A tower that must be told the domain cannot have it
    "FOCUS": lambda variables: ",".join(domain for domain in variables.tests if domain in ("clipart", "sketch")),
    "ANALYSED_DOMAINS": lambda variables: variables["FOCUS"],
    "VARIANT_SETUPS": lambda variables: variables["SETUPS"],
    "TOWERS": "ViT-S-32 swin_tiny_patch4_window7_224",
    "TOWER_FLAGS": "",
    "WEB_BASES": "cc3m cc12m",
    "OBJECTIVES": "siglip blip",
    "SUPERVISED_DOMAINS": all_test_domains,
    "FEATURES_BASE": "cc12m",
    "DOODLES": "quickdraw",  # the test domain of the experiment `quickdraw`
    "ALLOWS": "0.05 0.1 0.2 0.4 0.6 0.8",
    "OVERLAP": "imagenet-sketch",
    "SKETCH_ADDED_TO": "natural-only leave-out cg-high",
    "SKETCH_CLASSES": "165 99 82 33 16 3 1",
    "ADDED.sketch": "quickdraw painting infograph clipart clipart+quickdraw clipart+painting clipart+infograph "
    "clipart+painting+quickdraw clipart+infograph+painting",
    "ADDED.clipart": "sketch quickdraw painting infograph quickdraw+sketch infograph+sketch painting+sketch "
    "painting+quickdraw+sketch infograph+painting+sketch",
    # More flags for the stages, written as in a shell
    "BUILD_FLAGS": "",
    "SPLIT_FLAGS": "",
    "STUDY_TRAIN_FLAGS": "",  # the study's own flags. TRAIN_FLAGS adds to them
    "TRAIN_FLAGS": "",
    "EVAL_FLAGS": "",
    "FLAGS.embeddings": "--projection umap",
    "FLAGS.sae": "--epochs 200 --sae-batch 2048 --lr 1e-4 --l1 1e-4",
    "FLAGS.circuits": "--classes all --images 50 --steps 10",
    "FLAGS.intervention": "--layers all",
    # The machine
    "DEVICE": "",  # empty: a GPU if there is one
    "JOBS": "1",  # empty: as many runs at a time as fill the machine
    "GPUS": "1",
    "LAUNCH": "",
    "LAUNCH_ONE": lambda variables: variables["LAUNCH"],
    "WARM": "yes",
    "VERBOSE": "",
    "SAMPLES_PER_S": "",
}

# What the two studies for a laptop share.
TINY: Table = {
    "MODEL": "Conv-tiny",
    "LR": "3e-3",
    "WARMUP": "20",
    "SUPERVISED_LR": "3e-3",
    "ALLOWS": "0.2",
    "FLAGS.embeddings": "--projection pca",
    "FLAGS.sae": "",  # empty: the defaults of 05_analyze.py, which follow the size of the data
    "FLAGS.circuits": "--images 10 --classes held-out",
    # Two cores are enough for these models, so a GPU with an old driver must not stop the study. A user who names
    # another model, or asks for GPUs, gets the usual choice of device.
    "DEVICE": lambda variables: "" if {"MODEL", "GPUS", "LAUNCH"} & variables.given.keys() else "cpu",
}

# Every experiment, on drawn pictograms. It needs no download.
DEMO: Table = {
    **PAPER,
    **TINY,
    "WORK": "work/demo",
    "DATA": lambda variables: f"{variables['WORK']}/data",
    "DOWNLOADS": "demo",
    "HELD_OUT": "anchor,crown,flower,scissors,star,umbrella",
    "IMAGENET": "",
    "MOST_FOLDS": "4",
    "ROWS": "2640 960",
    "EXPERIMENTS": f"{PAPER['EXPERIMENTS']} probes",
    "TEST_DOMAINS": "sketch clipart",
    "SEEDS": "0",
    "EPOCHS": "2",
    "BATCH": "64",
    "FOCUS": lambda variables: variables.spelled(variables.tests[:1]),
    "VARIANT_SETUPS": "cg-high",
    "TOWERS": "ViT-tiny Swin-micro",
    # These two towers learn slowly, so they get more epochs unless the user says otherwise.
    "TOWER_FLAGS": lambda variables: "" if {"EPOCHS", "LR"} & variables.given.keys() else "--epochs 6 --lr 1.5e-3",
    "SUPERVISED_DOMAINS": lambda variables: variables["FOCUS"],
    "SKETCH_ADDED_TO": "cg-high",
    "SKETCH_CLASSES": "1",
    "ADDED.sketch": "quickdraw clipart+painting",
    "ADDED.clipart": "quickdraw painting+sketch",
    "STUDY_TRAIN_FLAGS": "--beta2 0.98 --crop 0 --precision fp32",
    "FLAGS.circuits": "--images 4 --steps 5 --classes held-out",
    "JOBS": "",
}

# DomainNet at 64 px, for a day on one GPU. docs/cluster.md has the estimate.
LITE: Table = {
    **PAPER,
    "WORK": "work/lite",
    "DOWNLOADS": "domainnet64",
    "DOMAINS_ROOT": lambda variables: f"{variables['DATA']}/domainnet64",
    "BASE": "none",
    "IMAGENET": "",
    "ROWS": "120906 0",
    "EXPERIMENTS": "main upper",
    "OVERLAP": halves_unless_sketches_are_named,
    "MODEL": "RN-lite",
    "EPOCHS": "32",
    "BATCH": "512",
    "BUILD_FLAGS": "--decode-share 0.5",
    "STUDY_TRAIN_FLAGS": "--micro-batch 512 --snapshot-every 8",
    "FLAGS.sae": "",
    "JOBS": "",
}

# The paper's model and settings, on the user's own dataset.
CUSTOM: Table = {
    **{name: value for name, value in PAPER.items() if not name.startswith("ADDED.")},
    "WORK": "work/custom",
    "DOWNLOADS": "",
    "DOMAINS_ROOT": "",
    "DOMAINS": "",
    "BASE": "none",
    "IMAGENET": "",
    "EXPERIMENTS": "main upper allow overlap objectives features",
    "SEEDS": "0",
    "FOCUS": all_test_domains,
    "FEATURES_BASE": lambda variables: variables["BASE"],
    "OVERLAP": halves_unless_sketches_are_named,
    "FLAGS.embeddings": "",
    "FLAGS.sae": "",
    "FLAGS.circuits": "",
    "JOBS": "",
}


def small_epochs(variables: Variables) -> str:
    """A smaller dataset gets more epochs, so that a run has about 350 steps."""
    return str(min(max(4, round(34_000 / variables.natural_rows)), 30))


def small_batch(variables: Variables) -> str:
    """Batches have 96 images. A dataset with under 1,152 natural images gets smaller ones, and so more steps."""
    return str(8 * min(max(1, variables.natural_rows // 96), 12))


# A real study for a laptop, on the dataset `styles` or on a small dataset of the user's own.
SMALL: Table = {
    **CUSTOM,
    **TINY,
    "WORK": "work/small",
    "DOWNLOADS": "styles",
    "DOMAINS_ROOT": lambda variables: f"{variables['DATA']}/styles",
    "NATURAL": "photo",
    "HELD_OUT": "apple,clock,cow,house,palm tree,rabbit,television,truck",
    "DOMAINS": lambda variables: "" if "DOMAINS_ROOT" in variables.given else "clipart doodle icon photo",
    "MOST_FOLDS": "5",
    "ROWS": "4200 0",
    "EXPERIMENTS": "main upper diversity allow overlap features quickdraw probes",
    "FOLDS": "5",
    "MODEL": "Conv-tiny-v2",
    "EPOCHS": small_epochs,
    "BATCH": small_batch,
    "DOODLES": lambda variables: "doodle" if "doodle" in variables.tests else variables.tests[0],
    "FOCUS": lambda variables: variables.spelled(variables.domains_in(variables["DOODLES"])),
    "ANALYSED_DOMAINS": all_test_domains,
    "STUDY_TRAIN_FLAGS": "--beta2 0.98 --crop 0 --augment mirror --schedule linear --precision fp32 --snapshot-every 0",
}

STUDIES = {"demo": DEMO, "small": SMALL, "paper": PAPER, "lite": LITE, "custom": CUSTOM}

# ---- Experiments -------------------------------------------------------------------------------------------------

ALL_SETUPS = (NATURAL_ONLY, LEAVE_OUT, CG_LOW, CG_HIGH)


class Grid(NamedTuple):
    """A run for each test domain, each setup, and each fold or seed. A domain that the dataset lacks is skipped."""

    tests: Sequence[str]
    setups: Sequence[str]
    options: dict[str, Any] = {}  # options of common.Mixture, and `added`: domains to add to those of the setup
    flags: str = ""  # for 03_train.py. They override the study's own flags
    recipe: str = ""  # its name in the file RECIPES
    analyses: Sequence[str] = ()  # of 05_analyze.py
    for_verdicts: bool = False  # a verdict needs three seeds, so it gets them unless the user sets SEEDS


def added_domains(variables: Variables, test: str) -> list[list[str]]:
    """The domains to add to CG low, for each mixture between CG low and CG high."""
    if variables[f"ADDED.{test}"]:
        return [variables.domains_in(added.replace("+", ",")) for added in variables.words(f"ADDED.{test}")]
    others = [domain for domain in variables.other_domains if domain != test]
    each_alone = [[domain] for domain in others]
    more_and_more = [others[:count] for count in range(2, len(others))]
    return [added for added in each_alone + more_and_more if added != others]  # adding them all would give CG high


def overlap_grids(variables: Variables) -> list[Grid]:
    """The runs of claim 3, in which the test domain's training classes are not the classes that are queried."""
    if variables["OVERLAP"] == "halves":
        halves = [Grid(variables.tests, [CG_HIGH], {"half": half}, for_verdicts=True) for half in "AB"]
        return [*halves, Grid(variables.tests, [LEAVE_OUT], for_verdicts=True)]

    grids = [Grid(["sketch"], variables.setups("SKETCH_ADDED_TO"), {"imagenet_sketch": True})]
    for count in variables.numbers("SKETCH_CLASSES", int, 0):
        grids.append(Grid(["sketch"], [CG_HIGH], {"imagenet_sketch": True, "keep_classes": count}))
    return grids


def experiments(variables: Variables) -> dict[str, list[Grid]]:
    """Each experiment's grids. A run that several experiments need is trained once."""
    tests = variables.tests
    focus = variables.domains_in(variables["FOCUS"])
    analysed = variables.domains_in(variables["ANALYSED_DOMAINS"])
    doodles = [variables["DOODLES"]]
    supervised = variables.domains_in(variables["SUPERVISED_DOMAINS"])
    setups = variables.setups("SETUPS")
    variants = variables.setups("VARIANT_SETUPS")
    cg = [CG_LOW, CG_HIGH]
    recipe_analyses = ["cka"] if variables["CKA"] == "yes" else []
    return {
        # Claims 1 and 2: the four setups.
        "quick": [Grid(tests[:1], setups, for_verdicts=True)],
        "main": [Grid(tests, setups, analyses=["cka"], for_verdicts=True)],
        # What would the model score if it had seen all of the withheld images, or some of them?
        "upper": [Grid(tests, cg, {"allow": 1})],
        "allow": [Grid(focus, cg, {"allow": share}) for share in variables.numbers("ALLOWS", float, 0, 1)],
        # Which domains help?
        "diversity": [
            Grid([test], [CG_LOW], {"added": added}, analyses=["cka"])
            for test in focus
            for added in added_domains(variables, test)
        ],
        # Claim 3.
        "overlap": overlap_grids(variables),
        # Do the results hold for other image towers, base sets and losses?
        "towers": [
            Grid(focus, variants, flags=f"--model {tower} {variables['TOWER_FLAGS']}")
            for tower in variables.words("TOWERS")
        ],
        "bases": [Grid(focus, variants, flags=f"--base {base}") for base in variables.words("WEB_BASES")],
        "objectives": [
            *(Grid(focus, variants, flags=f"--objective {objective}") for objective in variables.words("OBJECTIVES")),
            Grid(supervised, variants, flags="--objective supervised"),
        ],
        # Claim 4a: do the setups that generalize better share more features between domains?
        "features": [
            Grid(
                analysed, ALL_SETUPS, flags=f"--base {variables['FEATURES_BASE']}", analyses=["sae"], for_verdicts=True
            )
        ],
        # Claim 4b: does the domain that fails share the least with the others?
        "quickdraw": [
            Grid(doodles, [CG_HIGH], analyses=["embeddings"], for_verdicts=True),
            Grid(
                doodles,
                [CG_HIGH],
                {"captions": "aligned"},
                analyses=["embeddings", "cka", "circuits"],
                for_verdicts=True,
            ),
        ],
        # Beyond the paper: in which layer does the harm arise, and can an edit to that layer undo it?
        "probes": [
            Grid(analysed, setups, analyses=["probes"], for_verdicts=True),
            Grid(analysed, [CG_HIGH], analyses=["intervention"], for_verdicts=True),
        ],
        # The user's own recipes.
        "compare": [
            Grid(tests, setups, flags=flags, recipe=name, analyses=recipe_analyses, for_verdicts=True)
            for name, flags in variables.recipes.items()
        ],
    }

"""The studies and their experiments, as tables. It needs only the standard library, so `make plan` works at once.

    study.py plan VARIABLE=...     runs done and to do, missing datasets, disk space and GPU-hours
    study.py require VARIABLE=...  stop if one of --experiments lacks a dataset
    study.py record VARIABLE=...   write WORK/plan.json, from which the report lists what is missing
    study.py prune --work WORK     delete the snapshots that have been scored
    study.py domains ROOT          the dataset's domains, as they are spelled in run names
    study.py match TYPED KNOWN...  the same spelling for the domains that the user typed; nothing if one is unknown

The variables are Make's. In their place, runs may be listed as experiment,model,objective,base,mixture,seed.
"""

import sys

if sys.version_info < (3, 11):  # noqa: UP036 - first, and in a file that old versions can parse
    sys.exit(
        f"error: clipstudy needs Python 3.11 or later, and {sys.executable} is {sys.version.split()[0]}. "
        "Put a newer python3 first on PATH, or pass PYTHON=<an interpreter that has requirements.txt>"
    )

import argparse
import collections
import csv
import dataclasses
import functools
import hashlib
import itertools
import json
import math
import os
import re
import shlex
import shutil
import statistics
import subprocess
import tomllib
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

FORMAT = 1  # as common.FORMAT

# ---- Studies -----------------------------------------------------------------------------------------------------
# Each entry is a variable that the command line may set; docs/make.md explains them. A lambda follows other variables.

Variables = dict[str, str | Callable[["Study"], str]]

DATASET_FLAGS = {  # of 01_build_captions.py domains
    "HELD_OUT": "--held-out",
    "LAYOUT": "--layout",
    "TABLE": "--table",
    "UNLISTED": "--unlisted",
    "CLASS_NAMES": "--class-names",
    "TERMS": "--terms",
}

PAPER: Variables = {
    # Data
    "WORK": "work",
    "DATA": "data",
    "DOWNLOADS": "domainnet imagenet-captions",  # what `make data` asks of 00_get_data.py
    "DOMAINS_ROOT": lambda s: f"{s['DATA']}/domainnet",
    "DOMAINS": "clipart infograph painting quickdraw real sketch",
    "NATURAL": "real",
    "TEST_DOMAINS": lambda s: " ".join(domain for domain in s.domains if domain != s.natural),
    **dict.fromkeys(DATASET_FLAGS, ""),  # an empty HELD_OUT is DomainNet's
    "BASE": "imagenet-captions",
    "BASE_SOURCE": "",
    "IMAGENET": lambda s: "yes" if Path(s["DATA"], "imagenet/val").is_dir() else "",
    # Runs
    "EXPERIMENTS": lambda s: " ".join(name for name in experiments(s) if name not in ("quick", "compare")),
    "SEEDS": "0 1 2",
    "FOLDS": "1",
    "BUDGET": "paper",
    "SETUPS": "natural-only leave-out cg-low cg-high",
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
    "FOCUS": lambda s: " ".join(domain for domain in s.tests if domain in ("clipart", "sketch")),
    "VARIANT_SETUPS": lambda s: s["SETUPS"],
    "TOWERS": "ViT-S-32 swin_tiny_patch4_window7_224",
    "WEB_BASES": "cc3m cc12m",
    "OBJECTIVES": "siglip blip",
    "SUPERVISED_DOMAINS": lambda s: " ".join(s.tests),
    "FEATURES_BASE": "cc12m",
    "ALLOWS": "0.05 0.1 0.2 0.4 0.6 0.8",
    "SKETCH_ADDED_TO": "natural-only leave-out cg-high",
    "SKETCH_CLASSES": "165 99 82 33 16 3 1",
    "ADDED.sketch": "quickdraw painting infograph clipart clipart+quickdraw clipart+painting clipart+infograph "
    "clipart+painting+quickdraw clipart+infograph+painting",
    "ADDED.clipart": "sketch quickdraw painting infograph quickdraw+sketch infograph+sketch painting+sketch "
    "painting+quickdraw+sketch infograph+painting+sketch",
    # More flags for the stages, as shell text
    "BUILD_FLAGS": "",
    "STUDY_TRAIN_FLAGS": "",  # the study's own, which TRAIN_FLAGS adds to
    "TRAIN_FLAGS": "",
    "EVAL_FLAGS": "",
    "FLAGS.embeddings": "--projection umap",
    # The machine
    "DEVICE": "",
    "JOBS": "",
    "THREADS": lambda s: threads(s),
    "WARM": "yes",
    "SAMPLES_PER_S": "",
}

DEMO: Variables = {
    **PAPER,
    "WORK": "work/demo",
    "DATA": lambda s: f"{s.work}/data",
    "DOWNLOADS": "demo",
    "TEST_DOMAINS": "sketch clipart",
    "HELD_OUT": "anchor,crown,flower,scissors,star,umbrella",
    "IMAGENET": "",
    "SEEDS": "0",
    "MODEL": "RN-tiny",
    "EPOCHS": "12",
    "BATCH": "64",
    "LR": "1.5e-3",
    "WARMUP": "20",
    "SUPERVISED_LR": "0.05",
    "FOCUS": lambda s: s.tests[0],
    "VARIANT_SETUPS": "cg-high",
    "TOWERS": "ViT-tiny Swin-micro",
    "SUPERVISED_DOMAINS": lambda s: s["FOCUS"],
    "ALLOWS": "0.2",
    "SKETCH_ADDED_TO": "cg-high",
    "SKETCH_CLASSES": "1",
    "ADDED.sketch": "quickdraw clipart+painting",
    "ADDED.clipart": "quickdraw painting+sketch",
    "STUDY_TRAIN_FLAGS": "--beta2 0.98 --crop 0 --precision fp32 --snapshot-every 2",
    "FLAGS.embeddings": "--projection pca",
    "FLAGS.sae": "--epochs 100 --sae-batch 256 --lr 1e-3",
    "FLAGS.circuits": lambda s: (
        "--images 10 --batch-size 100 --classes " + shlex.quote(s["HELD_OUT"] + ",airplane,bishop,cloud,clover")
    ),
    "JOBS": lambda s: jobs(s),
}

CUSTOM: Variables = {
    **PAPER,
    "WORK": "work/custom",
    "DOMAINS_ROOT": "",
    "DOMAINS": lambda s: " ".join(s.spellings),
    "BASE": "none",
    "IMAGENET": "",
    "EXPERIMENTS": "main upper allow objectives features",
    "SEEDS": "0",
    "FOCUS": lambda s: " ".join(s.tests),
    "FEATURES_BASE": lambda s: s["BASE"],
    "FLAGS.embeddings": "",
    "JOBS": lambda s: jobs(s),
}

LITE: Variables = {  # for a day on one GPU: docs/recipes.md has the estimate
    **PAPER,
    "WORK": "work/lite",
    "DOWNLOADS": "domainnet64",
    "DOMAINS_ROOT": lambda s: f"{s['DATA']}/domainnet64",
    "BASE": "none",
    "IMAGENET": "",
    "EXPERIMENTS": "main upper",
    "MODEL": "RN-lite",
    "EPOCHS": "32",
    "BATCH": "512",
    "BUILD_FLAGS": "--decode-share 0.5",
    "STUDY_TRAIN_FLAGS": "--micro-batch 512 --snapshot-every 8",
    "JOBS": lambda s: jobs(s),
}

STUDIES = {"demo": DEMO, "paper": PAPER, "lite": LITE, "custom": CUSTOM}
FORMER_NAMES = {"SMALL": "STUDY_TRAIN_FLAGS"}  # still accepted

# ---- Experiments -------------------------------------------------------------------------------------------------

# The domains that join the natural one, given all the domains and the test domain. results.py has these too.
SETUPS: dict[str, Callable[[set[str], str], set[str]]] = {
    "natural-only": lambda every, test: set(),
    "leave-out": lambda every, test: every - {test},
    "cg-low": lambda every, test: {test},
    "cg-high": lambda every, test: every,
}
CG = ["cg-low", "cg-high"]
REPLICATES = 3  # what a verdict needs, as in results.py


@dataclasses.dataclass
class Grid:
    """A run for each test domain, setup and replicate. The model, objective and base are the study's unless named."""

    tests: Sequence[str]
    setups: Sequence[str]
    options: dict[str, Any] = dataclasses.field(default_factory=dict)  # the mixture's: see NAME_PARTS
    added: Sequence[str] = ()  # domains, besides the setup's
    model: str = ""
    objective: str = ""
    base: str = ""
    analyses: Sequence[str] = ()
    for_verdicts: bool = False  # it gets REPLICATES seeds in every study, unless SEEDS is given
    recipe: str = ""  # its name in RECIPES


def experiments(s: "Study") -> dict[str, list[Grid]]:
    """Each name is a Make target."""
    setups, variants = s.setups("SETUPS"), s.setups("VARIANT_SETUPS")
    focus = s.test_domains("FOCUS")
    return {
        "quick": [Grid(s.tests[:1], setups, for_verdicts=True)],
        "main": [Grid(s.tests, setups, analyses=["cka"], for_verdicts=True)],
        "upper": [Grid(s.tests, CG, {"allow": 1})],
        "compare": [Grid(s.tests, setups, recipe=name, for_verdicts=True) for name in s.recipes],
        "diversity": [
            Grid([test], ["cg-low"], added=added.split("+")) for test in focus for added in s.words(f"ADDED.{test}")
        ],
        "allow": [Grid(focus, CG, {"allow": share}) for share in s.numbers("ALLOWS", float, 0, 1)],
        "overlap": [
            Grid(["sketch"], s.setups("SKETCH_ADDED_TO"), {"imagenet_sketch": True}),
            *(
                Grid(["sketch"], ["cg-high"], {"imagenet_sketch": True, "keep_classes": count})
                for count in s.numbers("SKETCH_CLASSES", int, 0)
            ),
        ],
        "towers": [Grid(focus, variants, model=tower) for tower in s.words("TOWERS")],
        "bases": [Grid(focus, variants, base=base) for base in s.words("WEB_BASES")],
        "objectives": [
            *(Grid(focus, variants, objective=objective) for objective in s.words("OBJECTIVES")),
            Grid(s.test_domains("SUPERVISED_DOMAINS"), variants, objective="supervised"),
        ],
        "features": [Grid(focus, ["leave-out", "cg-high"], base=s["FEATURES_BASE"], analyses=["sae"])],
        "quickdraw": [
            Grid(["quickdraw"], ["cg-high"], analyses=["embeddings"]),
            Grid(["quickdraw"], ["cg-high"], {"captions": "aligned"}, analyses=["embeddings", "cka", "circuits"]),
        ],
    }


# ---- Rules that the stages have too. tests/test_study.py holds each pair equal -----------------------------------

# A mixture's option -> its default, and its part of the name when it has another value. As common.Mixture.
NAME_PARTS: dict[str, tuple[Any, str]] = {
    "test_domain": (None, "test-{}"),
    "allow": (0, "allow{:g}"),
    "captions": ("standard", "{}"),
    "imagenet_sketch": (False, "insketch"),
    "keep_classes": (None, "keep{}"),
    "budget": ("paper", "{}"),
}
# open_clip's names for towers that are not its own ResNet or ViT, and that CKA and circuits cannot take apart.
OTHER_TOWERS = re.compile(r"swin|convnext|siglip|naflex_|naflex$|^eva|^mobileclip|^pe-|^vit_|^vitamin", re.IGNORECASE)
WITHOUT_TEXT = ("supervised",)  # objectives that leave no text tower, which the SAE and circuits need
EPOCHS, SUPERVISED_EPOCHS = 32, 90  # 03_train.py's defaults
TRAIN_SHARE = 0.7  # of each cell of a dataset without lists

# 03_train.py's flags that cannot change a result, and the defaults that hold whatever else is given.
NOT_SETTINGS = [
    "--workers", "--recompute", "--compile", "--snapshot-every", "--save-minutes", "--log-every", "--tensorboard",
    "--device",
]  # fmt: skip
PLAIN_DEFAULTS = {"--init": "none", "--lock": "none", "--augment": "none", "--negatives": "all", "--crop": "0.9"}


def slug(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "_", name)


def name_key(name: str) -> str:
    """What two spellings of a name share, whatever their case, spacing, punctuation and Unicode form."""
    folded = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", name).casefold())
    folded = re.sub(r"^(\d+)\.0+$", r"\1", folded)  # as pandas may write a label
    kept = [c for c in folded if c.isalnum() or not (c.isascii() or unicodedata.category(c)[0] in "PZC")]
    return "".join(kept) or folded


def domain_key(name: str) -> str:
    """Domains are often numbered by a signed quantity, and rot+15 is not rot-15."""
    return " ".join([name_key(name), *re.findall(r"-?\d+(?:\.\d+)?", name)])


def domain_slugs(names: Sequence[str]) -> dict[str, str]:
    """Domain -> its part of a run's name. That is ASCII, unless two domains would then be alike."""
    slugs = {name: slug(name) for name in names}
    if len(set(slugs.values())) < len(slugs):
        slugs = {
            name: re.sub(r"[^A-Za-z0-9_\xa1-\U0010ffff-]|\s", "_", unicodedata.normalize("NFC", name)) for name in names
        }
    return slugs


def in_fold(name: str, fold: int) -> str:
    return f"{name}_fold{fold}" if fold else name


def mixture_name(options: dict[str, Any], fold: int) -> str:
    parts = [options["domains"].replace(",", "+")]
    for option, (_, part) in NAME_PARTS.items():
        if option in options:
            value = options[option]  # a test domain is spelled as in run names already
            parts.append(part.format(slug(value) if isinstance(value, str) and option != "test_domain" else value))
    return in_fold("_".join(parts), fold)


def can_analyze(analysis: str, model: str, objective: str) -> bool:
    if analysis in ("cka", "circuits") and OTHER_TOWERS.search(model):
        return False
    return not (analysis in ("sae", "circuits") and objective in WITHOUT_TEXT)


def table_domains(path: Path) -> list[str]:
    """Whatever else is wrong with the table, 01_build_captions.py says."""
    try:
        lines = [line for line in path.read_text("utf-8-sig").splitlines() if line.strip(' \t,;"')]
    except OSError as error:
        raise StudyError(f"cannot read TABLE: {error}") from None
    except UnicodeDecodeError:
        raise StudyError(f"{path} is not UTF-8; save it as UTF-8") from None
    for delimiter in "\t,;":
        header = [
            name.strip().lower() for name in next(csv.reader(lines, delimiter=delimiter, skipinitialspace=True), [])
        ]
        if "domain" in header:
            try:
                rows = list(csv.reader(lines[1:], delimiter=delimiter, skipinitialspace=True, strict=True))
            except csv.Error:  # a caption has a lone quote, which is text
                rows = [next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)) for line in lines[1:]]
            return [row[header.index("domain")].strip() for row in rows if len(row) > header.index("domain")]
    raise StudyError(f"{path} needs a header that names path, domain and class")


def folder_domains(root: Path, layout: str) -> list[str]:
    parts = layout.strip("/").split("/")
    if "{domain}" not in parts or "{class}" not in parts:
        raise StudyError("LAYOUT must have {domain} and {class}, such as {domain}/images/{class}")
    patterns = ["[!.]*" if part.startswith("{") else part for part in parts]
    depth = parts.index("{domain}") + 1
    above, below = "/".join(patterns[:depth]), "/".join([*patterns[depth:], "[!.]*"])
    return [folder.name for folder in root.glob(above) if "__MACOSX" not in folder.parts and any(folder.glob(below))]


def domain_names(root: Path, layout: str = "", table: str = "", unlisted: str = "") -> list[str]:
    """As 01_build_captions.py finds them: in a table, by their lists, or as the folders that hold class folders."""
    if table:
        found = table_domains(Path(table))
    else:
        found = [path.name.removesuffix("_train.txt") for path in root.glob("[!.]*_train.txt")]
        if not found or unlisted == "split":
            found += folder_domains(root, layout or "{domain}/{class}")
    one_each = {domain_key(name): name for name in sorted(set(found) - {""}, reverse=True)}
    return sorted(one_each.values())


def domains(root: Path) -> list[str]:
    return sorted(domain_slugs(domain_names(root)).values())


# ---- The machine ----------------------------------------------------------------------------------------------------

SMALL_MODELS = ("RN-tiny", "ViT-tiny", "Swin-micro")  # they gain little from threads, and leave most of a GPU idle
SMALL_RUN_BYTES = 1.5e9
SMALL_RUNS_A_GPU = 4
CGROUP = "/sys/fs/cgroup"


def container_limit(name: str) -> float:
    """cpu.max in cores, or memory.max in bytes. The system's own counts are those of the whole host."""
    try:
        limit, *period = Path(CGROUP, name).read_text().split()
        return int(limit) / int(period[0]) if period else int(limit)
    except (OSError, ValueError):  # there is no container, or it has no limit
        return math.inf


def cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return math.ceil(min(allowed, container_limit("cpu.max")))


@functools.cache
def gpus() -> list[str]:
    """The GPUs that may be used, as CUDA_VISIBLE_DEVICES names them."""
    if not shutil.which("nvidia-smi"):
        return []
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        names = os.environ["CUDA_VISIBLE_DEVICES"].replace(",", " ").split()
        return list(itertools.takewhile(lambda name: name != "-1", names))  # as CUDA reads it
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, check=False, timeout=60).stdout
    except subprocess.TimeoutExpired:
        raise StudyError("nvidia-smi does not answer: name the GPUs with CUDA_VISIBLE_DEVICES") from None
    return [str(i) for i in range(len(re.findall(r"^GPU \d", listing, re.MULTILINE)))]


def gpu_groups(s: "Study") -> list[str]:
    """The node's GPUs, GPUS at a time: each is a value of CUDA_VISIBLE_DEVICES. A launcher chooses its own."""
    size = max(1, s.number("GPUS", int, 0)) if s["GPUS"] else 1
    starts = () if s["LAUNCH"] or s["DEVICE"] == "cpu" else range(0, len(gpus()) - size + 1, size)
    return [",".join(gpus()[start : start + size]) for start in starts]


def is_small(s: "Study") -> bool:
    towers = s.words("TOWERS") if "towers" in s.planned(s.goals) else []
    for flags in [s.flags(s["OBJECTIVE"]), *s.recipes.values()]:
        towers += ["from the hub"] if is_from_hub(flags) else flags.get("--model", [])
    return all(model in SMALL_MODELS for model in [s["MODEL"], *towers])


def jobs(s: "Study") -> str:
    """As many runs at a time as fill the machine. A large model fills a CPU, or its GPUs, by itself."""
    if s["LAUNCH"]:
        return ""
    groups = len(gpu_groups(s))
    if not is_small(s) or s["GPUS"] not in ("", "0", "1"):
        return str(max(1, groups))
    memory = min(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), container_limit("memory.max"))
    most = min(cores(), int(0.8 * memory / SMALL_RUN_BYTES))
    return str(max(1, min(most, SMALL_RUNS_A_GPU * groups) if groups else most))


def threads(s: "Study") -> str:
    """Threads change the rounding. So small runs have one, however many share the machine, unless JOBS is given."""
    at_once = s.number("JOBS", int, 1) if s["JOBS"] else 1
    if is_small(s) and (s.name == "demo" or (s["JOBS"] and "JOBS" not in s.given)):
        return "OMP_NUM_THREADS=1"
    return f"OMP_NUM_THREADS={max(1, cores() // at_once)}" if at_once > 1 else ""


# ---- Recipes -----------------------------------------------------------------------------------------------------

Flags = dict[str, list[str]]  # flag -> its values
IN_RUN_NAME = ("--model", "--objective", "--base", "--captions")  # a recipe's other flags go after the name


def parse_flags(text: str) -> Flags:
    """Raises ValueError with the cause."""
    flags: Flags = {}
    values = None
    for word in shlex.split(text):
        if word.startswith("--"):
            flag, *values = word.split("=", 1)
            flags[flag] = values
        elif values is None:
            raise ValueError(f"{word!r} is not a flag, which starts with --")
        else:
            values.append(word)
    return flags


def flag_text(flags: Flags) -> str:
    return " ".join(shlex.join([flag, *values]) for flag, values in flags.items())


def is_from_hub(flags: Flags) -> bool:
    """Such starting weights bring towers that are not known here."""
    init = "".join(flags.get("--init", ()))
    return bool(re.search("[/:]", init)) and not Path(init).expanduser().is_file()


def one_spelling(flag: str, values: list[str]) -> str:
    value = " ".join(values)
    if flag == "--augment":
        return ",".join(sorted(set(value.lower().replace(",", " ").split()) - {"none"})) or "none"
    try:
        return str(float(value)).removesuffix(".0")
    except ValueError:
        return value


def variant_name(flags: Flags, usual: Flags) -> str:
    """What a recipe adds to its runs' names. It follows from what the recipe changes, and not from what it is called.

    So equal recipes share their runs, and one that changes nothing has those of `make main`.
    """
    changes = []
    for flag in sorted(flags.keys() - {*NOT_SETTINGS, *IN_RUN_NAME}):
        value = one_spelling(flag, flags[flag])
        if value != (one_spelling(flag, usual[flag]) if flag in usual else PLAIN_DEFAULTS.get(flag)):
            changes.append(f"{flag.removeprefix('--')}-{value}")
    text = "_".join(changes)
    return text and f"_{slug(text)[:48]}-{hashlib.sha256(text.encode()).hexdigest()[:6]}"


def read_recipes(path: str) -> dict[str, Flags]:
    example = 'such as: same-domain = "--negatives same-domain"'
    try:
        table = tomllib.loads(Path(path).read_text("utf-8-sig"))
    except OSError as error:
        raise StudyError(f"cannot read RECIPES: {error}") from None
    except UnicodeDecodeError:
        raise StudyError(f"{path} is not UTF-8; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise StudyError(f"{path}: {error}. Give each recipe a line and a name of its own, {example}") from None
    if len(table) < 2 or not all(name and isinstance(text, str) for name, text in table.items()):
        raise StudyError(f"{path} needs a line for the baseline, then one for each other recipe, {example}")

    paired = ["seed", "fold", "domains", "out", "work", "data-root", *(NAME_PARTS.keys() - {"captions"})]
    recipes = {}
    for name, text in table.items():
        try:
            recipes[name] = parse_flags(text)
        except ValueError as error:
            raise StudyError(f"{path}, {name}: {error}") from None
        for flag, values in recipes[name].items():
            if flag.removeprefix("--") in [option.replace("_", "-") for option in paired]:
                raise StudyError(f"{path}, {name}: all recipes share their seeds, folds and rows, so none takes {flag}")
            if flag in IN_RUN_NAME and len(values) != 1:
                raise StudyError(f"{path}, {name}: {flag} needs one value")
    return recipes


# ---- From variables to runs --------------------------------------------------------------------------------------


class StudyError(Exception):
    """A fault in the variables, which the user can mend."""


class Run(NamedTuple):
    experiment: str
    model: str
    objective: str
    base: str
    mixture: str  # its name
    seed: int | str
    fold: int = 0
    options: dict[str, Any] = {}  # the mixture's domains, and its options that differ from their defaults
    analyses: Sequence[str] = ()
    recipe: str = ""
    variant: str = ""  # see variant_name

    @property
    def name(self) -> str:
        return f"{slug(self.model)}_{self.objective}_{self.base}_{self.mixture}_seed{self.seed}{self.variant}"


def match(typed: str, known: list[str], names: dict[str, str] | None = None) -> list[str]:
    """Names are separated by commas, or by spaces where that names known domains. `names` spells each in full."""
    spellings = {domain_key(names[own] if names else own): own for own in known}
    for parts in (typed.split(","), typed.replace(",", " ").split()):
        found = []
        for part in filter(None, map(str.strip, parts)):
            spelled = part if names else slug(part)
            found.append(spelled if spelled in known else spellings.get(domain_key(part), ""))
        if all(found):
            return found
    return []


class Study:
    """One of STUDIES, with the variables that were given. study["MODEL"] is a variable's text."""

    work: Path
    domains: list[str]
    natural: str
    tests: list[str]

    def __init__(self, given: dict[str, str], goals: Sequence[str] = ()) -> None:
        self.goals = goals  # Make's
        self.given = {FORMER_NAMES.get(name, name): value for name, value in given.items()}
        self.name = given.get("STUDY", "demo")
        if self.name not in STUDIES:
            raise StudyError(f'STUDY is one of {", ".join(STUDIES)}, not "{self.name}"')
        self.work = Path(self["WORK"])
        if not self["WORK"] or re.search(r"""[\s%:;='"\\*?&<>|`()$#\[\]]""", str(self.work)):
            raise StudyError(
                "WORK must be a path without spaces or symbols, which Make cannot handle; a symbolic link will do"
            )
        if not self["DOMAINS_ROOT"]:
            raise StudyError("STUDY=custom needs DOMAINS_ROOT=<folder>, NATURAL=<domain> and HELD_OUT=<class>,<class>")
        if self["BASE_SOURCE"] and self["BASE"] in ("none", "imagenet-captions"):
            raise StudyError("BASE_SOURCE needs a name for the base set: add BASE=<name>")

        if self["BUDGET"] not in ("paper", "fit"):
            raise StudyError(f'BUDGET is paper or fit, not "{self["BUDGET"]}"')

        self.spellings: dict[str, str] = {}  # a domain, as in run names -> as the dataset has it
        if self.name == "custom" and "DOMAINS" not in given:
            names = domain_names(Path(self["DOMAINS_ROOT"]), self["LAYOUT"], self["TABLE"], self["UNLISTED"])
            self.spellings = dict(sorted((short, name) for name, short in domain_slugs(names).items()))
        self.domains = self.words("DOMAINS")
        if not self.domains:
            raise StudyError(
                f"{self['DOMAINS_ROOT']} does not hold {self['LAYOUT'] or '<domain>/<class>'}/<image> folders: check "
                "DOMAINS_ROOT. docs/own-dataset.md has LAYOUT, TABLE and parquet for other forms"
            )
        natural = match(self["NATURAL"], self.domains, self.spellings)
        if len(natural) != 1:
            found = ", ".join(self.spellings.values()) or " ".join(self.domains)
            raise StudyError(
                f"NATURAL must be one of: {found}. If those are not the domains, say how the folders nest, as with "
                "LAYOUT='{split}/{domain}/{class}'"
            )
        self.natural = natural[0]
        self.tests = self.test_domains("TEST_DOMAINS", required=True)
        self.folds = self.number("FOLDS", int, 1) if self["FOLDS"] else 1
        self.recipes = read_recipes(self["RECIPES"]) if self["RECIPES"] else {}

    def __getitem__(self, variable: str) -> str:
        value = self.given.get(variable, STUDIES[self.name].get(variable, ""))
        text = value(self) if callable(value) else value
        return os.path.expanduser(text) if text.startswith("~/") else text  # some shells leave DATA=~/x to us

    def fetches(self) -> bool:
        """The demo and the lite study get their own data, when it is first needed."""
        if self.name == "demo":
            return not Path(self["DATA"], "domainnet", "NOTICE.txt").exists()
        return self.name == "lite" and not Path(self["DOMAINS_ROOT"]).exists()

    def words(self, variable: str) -> list[str]:
        return self[variable].replace(",", " ").split()

    def numbers(self, variable: str, kind: type, low: float, high: float = math.inf) -> list[Any]:
        """Read as numbers, so that 0.10 and 0.1 name the same run."""
        try:
            found = [kind(word) for word in self.words(variable)]
            if all(low <= number <= high for number in found):
                return list(dict.fromkeys(found))
        except ValueError:
            pass
        bounds = f"of {low} or more" if high == math.inf else f"from {low} to {high}"
        raise StudyError(f'{variable} takes {"whole " * (kind is int)}numbers {bounds}, not "{self[variable]}"')

    def number(self, variable: str, kind: type, low: float) -> Any:
        found = self.numbers(variable, kind, low)
        if len(found) != 1:
            raise StudyError(f'{variable} takes one number, not "{self[variable]}"')
        return found[0]

    def setups(self, variable: str) -> list[str]:
        if not set(self.words(variable)) <= SETUPS.keys():
            raise StudyError(f"{variable} must be some of: {' '.join(SETUPS)}")
        return self.words(variable)

    def test_domains(self, variable: str, required: bool = False) -> list[str]:
        others = [domain for domain in self.domains if domain != self.natural]
        found = match(self[variable], others, self.spellings)
        if not found and (required or self.words(variable)):
            raise StudyError(f"{variable} must be some of: {' '.join(others)}")
        return found

    def planned(self, goals: Sequence[str] = ()) -> list[str]:
        """The study's experiments, and any other among Make's `goals`."""
        known = list(experiments(self))
        for name in self.words("EXPERIMENTS"):
            if name not in known:
                raise StudyError(f"{name} is not one of: {' '.join(known)}")
        goals = [*goals, "compare"] if self.recipes else goals
        return [name for name in known if name in self.words("EXPERIMENTS") or name in goals]

    def replicates(self, grid: Grid) -> list[tuple[int, int]]:
        """(fold, seed) for each repeat of a run."""
        named = "SEEDS" in self.given
        if self.folds >= REPLICATES and not named:
            return [(fold, fold) for fold in range(self.folds)]
        seeds = list(range(REPLICATES)) if grid.for_verdicts and not named else self.numbers("SEEDS", int, 0)
        if not seeds:
            raise StudyError("SEEDS needs a seed at least")
        if grid.base in self.words("WEB_BASES") and grid.base != self["BASE"]:
            seeds = seeds[:1]  # as in the paper: these runs are the longest
        return list(itertools.product(range(self.folds), seeds))

    @functools.cached_property
    def budgets(self) -> dict[str, Any]:
        """Fold -> test domain -> its sizes, from 02_make_splits.py. Make has them counted before it lists the runs."""
        return read_json(self.work / "splits" / "budgets.json").get("folds", {}) if self["BUDGET"] == "fit" else {}

    def gap(self, run: Run) -> Path:
        """The file that 02_make_splits.py writes if the run's mixture cannot be made."""
        return self.work / "splits" / f"{run.mixture}.gap.json"

    def mixture(self, grid: Grid, setup: str, test: str, fold: int = 0) -> dict[str, Any]:
        added = match(",".join(grid.added), self.domains, self.spellings)
        if grid.added and not added:
            raise StudyError(f"{'+'.join(grid.added)} must be some of: {' '.join(self.domains)}")
        chosen = SETUPS[setup](set(self.domains), test) | {self.natural, *added}
        options = {"domains": "all" if chosen == set(self.domains) else ",".join(sorted(chosen))}
        if setup != "natural-only":  # one model serves every test domain
            options["test_domain"] = test
            sizes = self.budgets.get(str(fold), {}).get(test)
            if sizes and sizes["leave_out"] < sizes["paper"]:
                options["budget"] = "fit"
        return options | {name: value for name, value in grid.options.items() if value != NAME_PARTS[name][0]}

    def expand(self, experiment: str, grid: Grid) -> Iterator[Run]:
        flags = self.recipes.get(grid.recipe, {})
        named = {flag: flags[flag][0] for flag in IN_RUN_NAME if flag in flags}
        model = named.get("--model", grid.model or self["MODEL"]).replace("/", "-")  # as open_clip spells ViT-B/32
        objective = named.get("--objective", grid.objective or self["OBJECTIVE"])
        base = named.get("--base", grid.base or self["BASE"])
        if "--captions" in named:
            grid = dataclasses.replace(grid, options=grid.options | {"captions": named["--captions"]})
        usual = self.flags(objective)
        variant = variant_name(flags, usual)

        possible = [name for name in grid.analyses if can_analyze(name, model, objective) and not is_from_hub(usual)]
        tests = [test for test in grid.tests if test in self.domains]
        for i, (fold, seed) in enumerate(self.replicates(grid)):
            # A claim rests on CKA, so it alone is repeated for each replicate.
            analyses = [analysis for analysis in possible if i == 0 or analysis == "cka"]
            for test, setup in itertools.product(tests, grid.setups):
                options = self.mixture(grid, setup, test, fold)
                name = mixture_name(options, fold)
                yield Run(experiment, model, objective, base, name, seed, fold, options, analyses, grid.recipe, variant)

    def runs(self, names: Sequence[str]) -> list[Run]:
        """A run that experiments share is listed for each, under the same name."""
        table = experiments(self)
        runs = []
        for name in names:
            own = [run for grid in table[name] for run in self.expand(name, grid)]
            # Recipes take turns, so that a mistyped flag stops the study early.
            runs += sorted(own, key=lambda run: (run.fold, run.seed)) if name == "compare" else own
        return runs

    def settings(self, objective: str) -> str:
        """The flags for 03_train.py that all runs of an objective share."""
        variables = {"--epochs": "EPOCHS", "--batch-size": "BATCH"}
        rates = {"--lr": "SUPERVISED_LR"} if objective == "supervised" else {"--lr": "LR", "--warmup": "WARMUP"}

        def flags(table: dict[str, str]) -> list[str]:
            return [f"{flag} {shlex.quote(self[variable])}" for flag, variable in table.items() if self[variable]]

        parts = [*flags(variables), self["STUDY_TRAIN_FLAGS"], *flags(rates), self["TRAIN_FLAGS"]]
        return " ".join(part.strip() for part in parts if part.strip())

    def flags(self, objective: str) -> Flags:
        try:
            return parse_flags(self.settings(objective))
        except ValueError as error:
            raise StudyError(f"TRAIN_FLAGS is not shell text of flags: {error}") from None

    def run_settings(self, run: Run) -> str:
        """The study's settings, then those of the run's recipe. A run that `main` has too keeps main's command."""
        own = {}
        for flag, values in self.recipes.get(run.recipe, {}).items():
            if flag in NOT_SETTINGS or (run.variant and flag not in IN_RUN_NAME):
                own[flag] = values
        return f"{self.settings(run.objective)} {flag_text(own)}".strip()


def by_experiment(runs: list[Run]) -> dict[str, list[str]]:
    names = collections.defaultdict(set)
    for run in runs:
        names[run.experiment].add(run.name)
    return {experiment: sorted(own) for experiment, own in names.items()}


# ---- Datasets ----------------------------------------------------------------------------------------------------


class Source(NamedTuple):
    """A dataset besides the multi-domain one."""

    manifest: str
    command: str  # of 01_build_captions.py
    paths: dict[str, str]  # its flags that name a file or a folder
    also: Sequence[str] = ()  # files that 01_build_captions.py finds beside those


def source(name: str, study: Study) -> Source:
    data, captions = study["DATA"], f"{study['DATA']}/imagenet-captions"
    mapping = f"{captions}/in_to_dn_mapping.json"
    if name == "imagenet-val":
        return Source(name, name, {"--source": f"{data}/imagenet/val"})
    if name == "imagenet-sketch":
        return Source(name, name, {"--source": f"{data}/{name}", "--mapping": mapping})
    manifest, command = f"base-{name}", f"base --name {shlex.quote(name)}"
    if name == "imagenet-captions":
        paths = {"--images": f"{data}/imagenet/train", "--source": f"{captions}/imagenet_captions.json"}
        return Source(manifest, command, paths, [f"{captions}/imagenet_captions_train_val_split.json", mapping])
    if name in study.words("WEB_BASES"):  # every crawl has some broken images
        command += " --drop-unreadable"
    path = study["BASE_SOURCE"] if name == study["BASE"] and study["BASE_SOURCE"] else f"{data}/{name}"
    return Source(manifest, command, {"--source": path})


def sources(run: Run, study: Study) -> list[Source]:
    found = [] if run.base == "none" else [source(run.base, study)]
    if "_insketch" in run.mixture:
        found.append(source("imagenet-sketch", study))
    return found


def missing_datasets(runs: list[Run], study: Study) -> dict[str, list[Path]]:
    """Experiment -> the paths that it needs and that do not exist."""
    root = Path(study["DOMAINS_ROOT"])
    if root == Path(study["DATA"], "domainnet") and root.exists():
        root /= "real_train.txt"
    missing: dict[str, list[Path]] = collections.defaultdict(list)
    for run in runs:
        needed = [root]
        for dataset in sources(run, study):
            needed += map(Path, [*dataset.paths.values(), *dataset.also])
        missing[run.experiment] += [path for path in needed if not path.exists()]
    return dict(missing)


def describe_missing(missing: dict[str, list[Path]]) -> str:
    lines = ["Missing datasets (see docs/datasets.md; `make data` downloads the public ones):"]
    for path in dict.fromkeys(itertools.chain(*missing.values())):
        lines.append(f"  {path}, for: {' '.join(name for name, lacks in missing.items() if path in lacks)}")
    possible = [name for name, lacks in missing.items() if not lacks]
    return "\n".join([*lines, f"Experiments that can run without them: {' '.join(possible) or 'none'}"])


# ---- make plan ---------------------------------------------------------------------------------------------------

# Parameter counts, and rough sizes of data that is not there to be counted.
PARAMETERS = {"RN50": 102e6, "ViT-S-32": 63e6, "swin_tiny_patch4_window7_224": 91e6}
PARAMETERS |= {"RN-lite": 34e6, "RN-tiny": 2.9e6, "ViT-tiny": 1.8e6, "Swin-micro": 1.7e6}
BASE_ROWS, MIXTURE_ROWS = {"imagenet-captions": 450_000, "cc3m": 3_300_000, "cc12m": 12_400_000}, 170_000
DEMO_BASE_ROWS, DEMO_MIXTURE_ROWS, DEMO_TEST_ROWS = 960, 2640, 480
TEST_ROWS, IMAGENET_ROWS = 29_500, 50_000  # the former is a domain's mean
PASSES_A_SAMPLE = 3  # a training sample is taken to cost as much as this many forward passes


def read_json(path: Path) -> dict[str, Any]:
    """Empty if the file is not there or is damaged. The stage that needs it says which."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError):
        return {}


def training_cells(root: Path, split: str = "train") -> collections.Counter[tuple[str, str]]:
    """(domain, class folder) -> its images in that split, by the lists or else by the folders."""
    cells = collections.Counter[tuple[str, str]]()
    for path in root.glob(f"[!.]*_{split}.txt"):
        for line in path.read_text("utf-8-sig", "replace").splitlines():
            if line.count("/") >= 2:
                cells[slug(path.name.removesuffix(f"_{split}.txt")), line.removeprefix("./").split("/")[1]] += 1
    if not cells:
        for folder in root.glob("[!.]*/[!.]*/"):
            files = sum(path.is_file() for path in folder.rglob("[!.]*"))
            train = round(TRAIN_SHARE * files)
            cells[slug(folder.parent.name), folder.name] = train if split == "train" else files - train
    return cells


def counted_cells(study: Study, root: Path, split: str) -> collections.Counter[tuple[str, str]]:
    """A dataset in another form than plain folders or lists can be counted only once stage 01 has read it."""
    plain = not any(study[variable] for variable in ("LAYOUT", "TABLE", "UNLISTED", "CLASS_NAMES"))
    if plain and study["DOMAINS"].isascii():
        return training_cells(root, split)
    cells, folder = collections.Counter[tuple[str, str]](), study.work / "manifests" / "domains"
    if manifest := read_json(folder / "manifest.json"):
        slugs = domain_slugs(manifest["domains"])
        for row in map(json.loads, (folder / "rows.jsonl").read_text().splitlines()):
            cells[slugs[row["domain"]], manifest["classes"][row["label"]]] += row["split"] == split
    return cells


def scored_images(run: Run, study: Study, tests: dict[str, int], snapshots: int) -> int:
    """04_eval.py's forward passes: the final weights on every domain, and each snapshot on the tracked ones."""
    imagenet = IMAGENET_ROWS if study["IMAGENET"] and run.objective not in WITHOUT_TEXT else 0
    test = run.options.get("test_domain")
    tracked = sum(count for domain, count in tests.items() if not test or domain in (test, study.natural))
    if "--final-only" in study["EVAL_FLAGS"]:
        snapshots = 0
    return sum(tests.values()) + imagenet + snapshots * (tracked + imagenet)


def mixture_rows(run: Run, study: Study, cells: collections.Counter[tuple[str, str]]) -> int:
    """From its split, or else from the dataset: with a test domain, every mixture is as large as CG low."""
    split = read_json(study.work / "splits" / f"{run.mixture}.json")
    if split:
        return sum(map(len, split["rows"].values()))
    if not (cells and run.options):
        return DEMO_MIXTURE_ROWS if study.name == "demo" else MIXTURE_ROWS
    test, chosen = run.options.get("test_domain"), run.options["domains"].split(",")
    if not test:
        return sum(count for (domain, _), count in cells.items() if domain in chosen or chosen == ["all"])
    held_out = set(map(name_key, study["HELD_OUT"].split(",")))
    natural = sum(count for (domain, _), count in cells.items() if domain == study.natural)
    seen = sum(n for (domain, name), n in cells.items() if domain == test and name_key(name) not in held_out)
    others = sum(count for (domain, _), count in cells.items() if domain != test)
    return min(natural + seen, others) if study["BUDGET"] == "fit" else natural + seen


def base_rows(run: Run, study: Study) -> int:
    if run.base == "none":
        return 0
    rough = DEMO_BASE_ROWS if study.name == "demo" else BASE_ROWS.get(run.base, 0)
    manifest = read_json(study.work / "manifests" / source(run.base, study).manifest / "manifest.json")
    return int(manifest.get("rows", rough))


def schedule(run: Run, study: Study) -> argparse.Namespace:
    """The run's `epochs` and `snapshot_every`, whichever variable gives them."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--epochs", type=int, default=SUPERVISED_EPOCHS if run.objective == "supervised" else EPOCHS)
    parser.add_argument("--snapshot-every", type=int, default=1)
    return parser.parse_known_args(shlex.split(study.run_settings(run)))[0]


def measured_speed(work: Path) -> float | None:
    """The median samples/s per process in the logs so far."""
    speeds = []
    for log in work.glob("runs/*/log.jsonl"):
        processes = json.loads(log.with_name("config.json").read_bytes())["hardware"]["processes"]
        speeds += [json.loads(line)["samples_per_s"] / processes for line in log.read_text().splitlines()[1:]]
    return statistics.median(speeds) if speeds else None


def speed_for_plan(study: Study) -> tuple[float | None, str]:
    """Samples/s per process, and where that is from."""
    if study["SAMPLES_PER_S"]:
        return study.number("SAMPLES_PER_S", float, 1e-9), "given"
    if speed := measured_speed(study.work):
        return speed, "the median in this study's logs"
    doctor = read_json(study.work / "doctor.json")
    if doctor.get("model") == study["MODEL"].replace("/", "-"):
        return doctor["samples_per_s"], f"`make doctor`, for {doctor['model']} on {doctor['device']}"
    return None, ""


def millions(count: float) -> str:
    return f"{count / 1e6:,.1f}" if count >= 1e7 else f"{count / 1e6:.3g}"


def plan(runs: list[Run], study: Study) -> None:
    if impossible := {run.name for run in runs if study.gap(run).exists() and study["BUDGET"] != "fit"}:
        print(f"Left out: {len(impossible)} runs whose mixtures cannot be made. BUDGET=fit may make them possible.")
        runs = [run for run in runs if run.name not in impossible]
    root = Path(study["DOMAINS_ROOT"])
    if study.name == "lite" and not root.exists():  # it has DomainNet's lists
        root = Path(study["DATA"], "domainnet")
    cells, tests = counted_cells(study, root, "train"), collections.Counter[str]()
    for (domain, _), count in counted_cells(study, root, "test").items():
        tests[domain] += count
    test_rows = tests or dict.fromkeys(study.domains, DEMO_TEST_ROWS if study.name == "demo" else TEST_ROWS)

    todo, samples, passes, kept, snapshots = {}, {}, {}, 0.0, 0.0
    for name, run in {run.name: run for run in runs}.items():
        timing = schedule(run, study)
        saved = math.ceil(timing.epochs / timing.snapshot_every) if timing.snapshot_every else 0
        if not (study.work / "runs" / name / "eval.json").exists():
            passes[name] = scored_images(run, study, test_rows, saved)
        if not (study.work / "runs" / name / "model.pt").exists():
            todo[name] = run
            samples[name] = (base_rows(run, study) + mixture_rows(run, study, cells)) * timing.epochs
            weights = 4 * PARAMETERS.get(run.model, PARAMETERS["RN50"])
            kept += 4 * weights  # model.pt, and last.pt with AdamW's two moments
            snapshots += weights * saved

    speed, origin = speed_for_plan(study)
    columns = "{:<16}{:>6}{:>6}{:>7}{:>11}{:>11}{:>11}{:>11}"
    print(columns.format("experiment", "runs", "done", "to do", "M samples", "GPU-hours", "M scored", "GPU-hours"))
    for experiment, names in (by_experiment(runs) | {"all, once each": list({run.name for run in runs})}).items():
        left = len(todo.keys() & names)
        row: list[Any] = [experiment, len(names), len(names) - left, left]
        for counts, faster in ((samples, 1), (passes, PASSES_A_SAMPLE)):
            total = sum(counts.get(name, 0) for name in names)
            row += [millions(total), f"{total / (faster * speed) / 3600:,.1f}" if speed else "?"]
        print(columns.format(*row))

    if speed:
        print(f"\nTraining is at {speed:,.0f} samples/s per GPU or process ({origin}).")
        print(f"Scoring is taken to be {PASSES_A_SAMPLE} times as fast. The analyses are not counted.")
    else:
        print("\nNothing has been measured yet: run `make doctor`, or pass SAMPLES_PER_S=... (per GPU), for GPU-hours.")
    if not cells and study.name != "demo":
        print(
            "The dataset is not there to be counted, or `make inspect` has yet to read it: DomainNet's size stands in."
        )
    for base in sorted({run.base for run in todo.values()} - {"none"}):
        if study.name != "demo" and not (study.work / "manifests" / source(base, study).manifest).exists():
            print(f"Until `make splits` has read {base}, it counts as {BASE_ROWS.get(base, 0):,} rows.")
    nearest = next(path for path in (study.work, *study.work.absolute().parents) if path.exists())
    print(
        f"Disk still needed: about {kept / 1e9:,.1f} GB, and up to {snapshots / 1e9:,.1f} GB of snapshots "
        f"that `make prune` gives back. Free: {shutil.disk_usage(nearest).free / 1e9:,.0f} GB."
    )
    missing = missing_datasets(runs, study)
    if any(missing.values()):
        fetched = "The demo world is drawn" if study.name == "demo" else "DomainNet is downloaded and scaled down"
        print(f"{fetched} when it is first needed." if study.fetches() else describe_missing(missing))


# ---- The other commands ------------------------------------------------------------------------------------------


def record(runs: list[Run], work: Path, more: dict[str, Any] | None = None) -> None:
    if work.is_dir():
        scratch = work / f".plan.json.{os.getpid()}"
        scratch.write_text(json.dumps({"format": FORMAT, "experiments": by_experiment(runs)} | (more or {}), indent=1))
        scratch.replace(work / "plan.json")


def prune(work: Path) -> None:
    snapshots = [path for path in work.glob("runs/*/epochs/*.pt") if path.stem.isdigit()]
    scored = [path for path in snapshots if path.with_suffix(".json").exists()]
    size = sum(path.stat().st_size for path in scored)
    for path in scored:
        path.unlink()
    print(
        f"deleted {len(scored)} scored snapshots ({size / 1e9:,.2f} GB); kept {len(snapshots) - len(scored)} unscored"
    )


def parse_variables(items: Sequence[str]) -> dict[str, str]:
    return dict(item.split("=", 1) for item in items if "=" in item)


AS_FLAGS = ("WORK", "DATA", "DOMAINS_ROOT", "BASE", "BASE_SOURCE", "EPOCHS", "SAMPLES_PER_S")


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=["domains", "match", "plan", "require", "record", "prune"])
    parser.add_argument("items", nargs="*")
    parser.add_argument("--experiments", default="", help="those that are about to run")
    for variable in AS_FLAGS:
        parser.add_argument("--" + variable.lower().replace("_", "-"), dest=variable, help=f"the same as {variable}=")
    parser.add_argument("--drawn", action="store_true", help="listed runs are of the demo, whose data is drawn")
    return parser.parse_intermixed_args()


def main() -> None:
    args = parse_args()
    if args.command == "domains":
        return print(*domains(Path(args.items[0])))
    if args.command == "match":
        return print(*match(args.items[0], args.items[1:]))

    listed = [Run(*item.split(",")) for item in args.items if "=" not in item]
    given = {variable: getattr(args, variable) for variable in AS_FLAGS if getattr(args, variable)}
    if listed:
        given["STUDY"] = "demo" if args.drawn else "paper"
    given |= parse_variables(args.items)
    if args.command == "prune" and "WORK" in given:
        return prune(Path(given["WORK"]).expanduser())
    study = Study(given)
    runs = listed or study.runs(study.planned(args.experiments.split()))
    if args.command == "prune":
        prune(study.work)
    elif args.command == "plan":
        plan(runs, study)
    elif args.command == "record":
        record(runs, study.work)
    else:
        missing = missing_datasets(runs, study)
        if any(missing.get(experiment) for experiment in args.experiments.split()):
            raise StudyError(f"nothing was started. {describe_missing(missing)}")
    return None


if __name__ == "__main__":
    try:
        main()
    except StudyError as error:
        sys.exit(f"error: {error}")

"""The Makefile's steps: which files a command asks for, which of them are out of date, and making one.

    steps.py describe GOALS VARIABLE=...  the files and their flags, as Make variables
    steps.py record GOALS VARIABLE=...    write WORK/plan.json, which tells the report what was asked for
    steps.py run FILE PREFIX COMMAND...   make one file, with its output in WORK/logs and a line of progress

Make does not notice a changed variable, so a file's flags are noted in WORK/.make once it is made. If they differ
later, its stage runs again; 03_train.py then stops and names the difference. The scripts are no prerequisites:
editing a comment must not retrain a study.
"""

import collections
import contextlib
import fcntl
import hashlib
import itertools
import json
import os
import re
import shlex
import signal
import statistics
import subprocess
import sys
import time
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import study
import warm
from study import Run, Study, StudyError, read_json

MAKES_OWN = ("STUDY", "SRC", "PYTHON", "CUDA", "GPUS", "LAUNCH", "LAUNCH_ONE", "BENCH_FLAGS", "VERBOSE")
LISTS = ("base_audits", "imagenet", "models", "scores", "analyses", "circuits", "outdated", "untrained", "budgets")
NAMING_FLAGS = {"--model": "MODEL", "--objective": "OBJECTIVE", "--base": "BASE", "--seed": "SEEDS", "--fold": "FOLDS"}

# ---- Notes -------------------------------------------------------------------------------------------------------


def flat_name(file: Path, work: Path) -> str:
    return "-".join(file.relative_to(work).parts)


def noted(file: Path, work: Path) -> str | None:
    """What `file` was made with."""
    note = work / ".make" / flat_name(file, work)
    return note.read_text().strip() if note.exists() else None


# ---- What a command asks for -------------------------------------------------------------------------------------


def as_flags(options: dict[str, Any]) -> list[str]:
    flags = []
    for name, value in options.items():
        flags.append("--" + name.replace("_", "-"))
        if value is not True:
            flags.append(str(value))
    return flags


class Request:
    """A study and Make's goals. `make` collects what the Makefile needs to know of them."""

    def __init__(self, goals: list[str], given: dict[str, str]) -> None:
        self.study = Study(given, goals)
        self.recorded = read_json(self.study.work / "plan.json")
        if goals == ["report"]:  # these two choose among the runs, so they stay as they were last given
            last = {"FOLDS": str(self.recorded["folds"])} if (self.recorded.get("folds") or 1) > 1 else {}
            last |= {name: value for name, value in self.recorded.get("variables", {}).items() if name == "BUDGET"}
            self.study = Study(last | given, goals)
        self.work, self.goals = self.study.work, goals
        self.make: dict[str, list[str]] = collections.defaultdict(list)
        self.todo = collections.Counter[str]()  # steps that will run, by kind

        self.planned = self.study.planned(goals)
        whole_study = "reproduce" in goals or "splits" in goals
        self.wanted = self.planned if whole_study else [name for name in self.planned if name in goals]
        self.planned_runs = self.study.runs(self.planned)
        self.runs = [run for run in self.planned_runs if run.experiment in self.wanted]
        # One of a run's files may be a goal too.
        named = {part for goal in goals for part in Path(goal).parts}
        self.runs += [run for run in self.planned_runs if run.name in named]
        if "compare" in goals and not self.study.recipes:
            raise StudyError("compare needs RECIPES=<file>: see docs/recipes.md")
        for name in goals:
            if name in self.planned and not any(run.experiment == name for run in self.runs):
                raise StudyError(f"{name} has no runs with these domains and variables: see docs/make.md")

    def folder(self, run: Run) -> Path:
        return self.work / "runs" / run.name

    def manifest(self, name: str) -> Path:
        return self.work / "manifests" / name / "manifest.json"

    def train_flags(self, run: Run) -> str:
        identity = ["--base", run.base, *as_flags(run.options), "--model", run.model, "--objective", run.objective]
        identity += ["--seed", str(run.seed), *(["--fold", str(run.fold)] if run.fold else [])]
        if run.variant or "--init" in self.study.flags(run.objective):  # 03_train.py would name these otherwise
            identity += ["--out", str(self.folder(run))]
        return f"{shlex.join(identity)} {self.study.run_settings(run)}".strip()

    def train_note(self, run: Run) -> str:
        """Its flags, less its place, as the work folder may move. A file of starting weights may be written again."""
        note = self.train_flags(run).replace(f" {shlex.join(['--out', str(self.folder(run))])}", "")
        init = Path("".join(study.parse_flags(self.study.run_settings(run)).get("--init", ()))).expanduser()
        return f"{note} {init.stat().st_mtime_ns}" if init.is_file() else note

    def add(self, group: str, file: Path, flags: str, note: str | None = None, whole: bool = True) -> bool:
        """Enter a file in one of the Makefile's lists. True if it is to be made, for its own sake.

        `whole` is false if something that is made with it has gone, which Make would not see.
        """
        note = flags.strip() if note is None else note
        self.make[group].append(str(file))
        self.make[f"flags.{file}"], self.make[f"note.{file}"] = [flags], [note]
        outdated = file.exists() and not (whole and noted(file, self.work) == note)
        if outdated:
            self.make["outdated"].append(str(file))
        return outdated or not file.exists()

    def add_manifest(self, name: str, command: str, contents: str = "") -> None:
        """`contents` stands for the small files that it is made from."""
        flags = f"{command} {self.study['BUILD_FLAGS']}".strip()
        file = self.manifest(name)
        whole = all(file.with_name(part).exists() for part in ("rows.jsonl", "index.npy", "fingerprints.bin"))
        # The datasets may move, so the note has DATA in place of the start of each quoted path.
        start = always_quoted(self.study["DATA"] + "/").removesuffix("'")
        portable = flags.replace(start, "'DATA/")
        self.add("manifests", file, flags, portable + contents, whole)

    def is_current(self, audit: Path) -> bool:
        """Was it made from the manifests as they are now?"""
        found = read_json(audit)
        manifests = {name: read_json(self.manifest(name)) for name in found.get("manifests", ())}
        digests = {name: manifest.get("digest") for name, manifest in manifests.items()}
        checked = all(manifest.get("checked") for manifest in manifests.values())
        return bool(found) and (found["manifests"], found["checked"]) == (digests, checked)

    def is_impossible(self, run: Run) -> bool:
        gap = read_json(self.study.gap(run))
        return bool(gap) and gap["manifests"]["domains"] == read_json(self.manifest("domains")).get("digest")

    def add_data(self) -> None:
        s = self.study
        command = f"domains --root {always_quoted(s['DOMAINS_ROOT'])} --natural={s.natural}"
        for variable, flag in study.DATASET_FLAGS.items():
            command += f" {flag}={always_quoted(s[variable])}" if s[variable] else ""
        files = [Path(s[variable]) for variable in ("TABLE", "CLASS_NAMES") if Path(s[variable]).is_file()]
        self.add_manifest("domains", command, "".join(f" {zlib.crc32(path.read_bytes())}" for path in files))
        if s.spellings:  # the runs are planned on a mere glance at the dataset
            self.make[f"flags.{self.manifest('domains')}"].append(f"--expect={','.join(s.domains)}")
        needed = {source.manifest: source for run in self.runs for source in study.sources(run, s)}
        for run in self.planned_runs:  # a manifest may be a goal itself
            needed |= {d.manifest: d for d in study.sources(run, s) if str(self.manifest(d.manifest)) in self.goals}
        if s["IMAGENET"]:
            needed["imagenet-val"] = study.source("imagenet-val", s)
            self.make["imagenet"] = [str(self.manifest("imagenet-val"))]
        for name, source in needed.items():
            paths = [f"{flag} {always_quoted(path)}" for flag, path in source.paths.items()]
            self.add_manifest(name, " ".join([source.command, *paths]))

        folds = "--fold " + " ".join(map(str, range(s.folds)))
        for base in sorted({run.base for run in self.runs} - {"none"}):
            name = study.source(base, s).manifest
            audits = [self.work / "splits" / f"{study.in_fold(name, fold)}.audit.json" for fold in range(s.folds)]
            self.add("base_audits", audits[0], f"--base {base} {folds}", "", all(map(self.is_current, audits)))

        # One call makes all the mixtures that are asked for, and `all`, which is there for training by hand.
        mixtures = {"all": {"domains": "all"}} | {run.mixture: run.options for run in self.runs}
        impossible = {run.mixture for run in self.runs if self.is_impossible(run)}
        splits = [self.work / "splits" / f"{name}.json" for name in mixtures.keys() - impossible]
        whole = all(path.exists() and self.is_current(path.with_suffix(".audit.json")) for path in splits)
        self.add("mixtures", self.work / "splits" / "mixtures.tsv", f"{folds} --skip-impossible", "", whole)
        if s["BUDGET"] == "fit" and (self.runs or "jobs" in self.goals):
            self.add("budgets", self.work / "splits" / "budgets.json", f"{folds} --budgets")
        columns = ["domains", *study.NAME_PARTS]
        cells = list(columns)
        for options in {json.dumps(options): options for options in mixtures.values()}.values():
            values = [options.get(column, "-") for column in columns]
            cells += ["yes" if value is True else str(value) for value in values]
        self.make["mixture_table"] = [shlex.quote("\\t".join(["%s"] * len(columns)) + "\\n"), shlex.join(cells)]
        self.make["mixture_manifests"] = [str(self.manifest(name)) for name in ("domains", "imagenet-sketch")]
        if "imagenet-sketch" not in needed:
            self.make["mixture_manifests"].pop()

    def add_run(self, run: Run, analyses: list[str]) -> None:
        s, folder = self.study, self.folder(run)
        model, scores = folder / "model.pt", folder / "eval.json"
        # Should its mixture turn out impossible while Make runs, its steps do nothing.
        for file in (model, scores, *(folder / "analysis" / f"{analysis}.json" for analysis in analyses)):
            self.make[f"gap.{file}"] = [str(s.gap(run))]
        trained, used = model.exists(), read_json(folder / "config.json").get("data", {})
        manifests = ["domains", *(source.manifest for source in study.sources(run, s))]
        same_data = all(used.get(name) == read_json(self.manifest(name)).get("digest") for name in manifests)
        self.add("models", model, self.train_flags(run), self.train_note(run), same_data)
        self.todo["train"] += not trained

        flags = ("--imagenet " if s["IMAGENET"] else "") + s["EVAL_FLAGS"]
        if self.add("scores", scores, flags, whole=has_margins(folder)) or not trained:
            self.todo["score"] += 1
        for analysis in analyses:
            file, group = folder / "analysis" / f"{analysis}.json", "circuits" if analysis == "circuits" else "analyses"
            if self.add(group, file, s[f"FLAGS.{analysis}"]) or not trained:
                self.todo[analysis] += 1

    def recipes(self) -> dict[str, Any]:
        """Each recipe's flags and runs. A command without RECIPES leaves the last comparison in the report."""
        recipes = {}
        for name, flags in self.study.recipes.items():
            runs = sorted({run.name for run in self.planned_runs if run.recipe == name})
            recipes[name] = {"flags": study.flag_text(flags), "runs": runs}
        return recipes or self.recorded.get("recipes", {})

    def plan(self) -> dict[str, Any]:
        """What plan.json holds besides the experiments."""
        s = self.study
        own = (s["MODEL"].replace("/", "-"), s["OBJECTIVE"], s["BASE"])
        headline = [run for run in self.runs if (run.model, run.objective, run.base) == own and not run.variant]
        if not headline:  # those that were trained with these very variables
            for run in self.planned_runs:
                same_flags = noted(self.folder(run) / "model.pt", self.work) == self.train_note(run)
                if (run.model, run.objective, run.base) == own and same_flags and not run.variant:
                    headline.append(run)
        installed = Path(__file__).parent.parent.name == "clipstudy" and Path(__file__).parent.name == "scripts"
        left_out = ("SRC", "PYTHON") if installed else ()
        return {
            "headline": sorted({run.name for run in headline}),
            "folds": s.folds if self.wanted or "FOLDS" in s.given else self.recorded.get("folds"),
            "recipes": self.recipes(),
            "program": "clipstudy" if installed else "make",
            "goal": self.wanted[0] if self.wanted in (["quick"], ["compare"]) else "main",
            "variables": {name: value for name, value in sorted(s.given.items()) if name not in left_out},
        }

    def add_report(self) -> None:
        page, plan = self.work / "report" / "index.html", self.plan()
        # The report is made again whenever something else is asked for, even if that is all there already.
        asked = [study.by_experiment(self.planned_runs), plan["headline"], plan["folds"], [*plan["recipes"].items()]]
        recorded = [self.recorded.get(key) for key in ("experiments", "headline", "folds")]
        whole = asked == [*recorded, [*self.recorded.get("recipes", {}).items()]]
        links = re.findall(r'<a href="([^"#]+)"', page.read_text(errors="replace")) if page.exists() else []
        whole = whole and all((page.parent / link).exists() for link in links)
        whole = whole and "compare" not in self.goals  # making the report is what prints the differences
        note = hashlib.sha256(json.dumps(asked).encode()).hexdigest()
        self.add("report", page, "--published" if self.study.name == "paper" else "", note, whole)

    def describe(self) -> dict[str, list[str]]:
        s = self.study
        self.add_data()
        analyses: dict[str, list[str]] = collections.defaultdict(list)
        for run in self.runs:
            analyses[run.name] += run.analyses
        for run in {run.name: run for run in self.runs}.values():
            if not self.is_impossible(run):
                self.add_run(run, list(dict.fromkeys(analyses[run.name])))
        for reason in sorted({read_json(s.gap(run))["reason"] for run in self.runs if self.is_impossible(run)}):
            print(f"warning: no run can be made of {reason}", file=sys.stderr)
        self.add_report()
        if "jobs" in self.goals:
            for run in {run.name: run for run in self.planned_runs}.values():
                if not ((self.folder(run) / "model.pt").exists() or self.is_impossible(run)):
                    self.make["untrained"].append(run.name)
                    self.make[f"flags.{run.name}"] = [self.train_flags(run)]

        here = f"--work {self.work}" + (
            f" --data-root {always_quoted(s['DATA'])}" if s.name in ("paper", "lite") else ""
        )
        progress = {"work": str(self.work), "began": time.time(), "todo": +self.todo}
        jobs = s.number("JOBS", int, 1) if s["JOBS"] else 1
        machine = {
            "jobs": 1 if s["LAUNCH"] else jobs,
            "gpu_groups": study.gpu_groups(s) if jobs > 1 else [],
            "server": os.urandom(8).hex() if s["WARM"] == "yes" else "",
        }
        about = {
            "work": str(self.work),
            "data": always_quoted(s["DATA"]),
            "downloads": s["DOWNLOADS"],
            "fetch": "data" if s.fetches() else "",
            "device": f"--device {s['DEVICE']}" if s["DEVICE"] else "",
            "flags.inspect": f"--folds {s.folds}",
            "flags.doctor": f"--model {shlex.quote(s['MODEL'])}",
            "experiments": " ".join(study.experiments(s)),
            "wanted": " ".join(self.wanted),
            "here": here,
            "parallel": f"-j{jobs}" if jobs > 1 else "",
            "threads": s["THREADS"],
            "progress": json.dumps(progress),
            "machine": json.dumps(machine),
            "described": "yes",
        }
        # Every list is set, even if empty, so that Make takes none from the environment.
        return {name: [] for name in LISTS} | self.make | {name: [text] for name, text in about.items()}


def always_quoted(text: str) -> str:
    return "'" + text.replace("'", "'\\''") + "'"


def has_margins(folder: Path) -> bool:
    """Are the predictions there, with all that the report reads? An earlier release stored no margins."""
    try:
        with zipfile.ZipFile(folder / "predictions.npz") as predictions:
            return "margin.npy" in predictions.namelist()
    except (OSError, zipfile.BadZipFile):
        return False


def check_variables(s: Study) -> None:
    known = [*study.STUDIES[s.name], *MAKES_OWN]
    for name in s.given:
        if name not in known and not name.startswith(("ADDED.", "FLAGS.")):
            print(f"warning: {name} is not a variable of the study; see docs/make.md", file=sys.stderr)
    if s["DEVICE"] not in ("", "cpu", "cuda"):
        raise StudyError(f'DEVICE is cpu or cuda, not "{s["DEVICE"]}"')
    if s["WARM"] not in ("yes", "no"):
        raise StudyError(f'WARM is yes or no, not "{s["WARM"]}"')
    # These would send a run to another folder than the one that Make waits for.
    mixture_flags = as_flags(dict.fromkeys(["domains", *study.NAME_PARTS, "out", "work"], True))
    for flag in s.flags(s["OBJECTIVE"]):
        if flag in NAMING_FLAGS or flag in mixture_flags:
            remedy = f"use {NAMING_FLAGS[flag]}=" if flag in NAMING_FLAGS else "add an experiment to study.py"
            raise StudyError(f"TRAIN_FLAGS cannot hold {flag}, which decides a run's folder: {remedy}")


def print_for_make(variables: dict[str, list[str]]) -> None:
    """$(shell) joins lines, so each ends in a bar. Whatever Make would read as its own is escaped."""
    escapes = str.maketrans({"$": "$$", "#": "$(hash)", "|": "$(bar)", "\n": " "})
    for name, words in variables.items():
        print(f"{name} := {' '.join(words).translate(escapes)}$()|")


def record(request: Request) -> None:
    """`make report` with variables that trained no run leaves the plan of the command that did."""
    plan = request.plan()
    if request.wanted or request.study.recipes or plan["headline"] or not request.recorded:
        study.record(request.planned_runs, request.work, plan)


# ---- Making one file ---------------------------------------------------------------------------------------------


class Progress:
    """Steps run in processes of their own, so they count themselves in one journal."""

    def __init__(self, work: str, began: float, todo: dict[str, int]) -> None:
        self.work, self.began, self.todo = Path(work), began, todo
        self.journal = self.work / "logs" / "steps.jsonl"

    def write(self, **event: Any) -> None:
        with open(self.journal, "a") as file:
            file.write(json.dumps({"format": study.FORMAT, "make": self.began, "time": time.time()} | event) + "\n")

    def events(self) -> list[dict[str, Any]]:
        lines = self.journal.read_text().splitlines()
        return [json.loads(line) for line in lines if repr(self.began) in line and line.endswith("}")]

    def warn(self, line: str) -> None:
        """Once, however many runs have the same to say."""
        if not any(event.get("text") == line for event in self.events()):
            self.write(kind="warning", text=line)
            print(line, end="", file=sys.stderr, flush=True)

    def position(self, kind: str, file: Path) -> str:
        begun = [event["file"] for event in self.events() if event["kind"] == kind and "seconds" not in event]
        return f"{kind} {begun.index(str(file)) + 1} of {max(self.todo.get(kind, 0), len(begun))}"

    def time_left(self) -> str:
        """By the mean time of each kind of step so far, and by how many have run at once."""
        now = time.time()
        spent: dict[str, list[float]] = collections.defaultdict(list)  # by kind
        running: dict[str, float] = {}  # by file
        events = [event for event in self.events() if event["kind"] in self.todo]
        for event in events:
            if "seconds" in event:
                spent[event["kind"]].append(event["seconds"])
                running.pop(event["file"], None)
            else:
                running[event["file"]] = now - event["time"]
        if not spent or sum(map(len, spent.values())) >= sum(self.todo.values()):
            return ""
        to_come = sum(statistics.mean(times) * (self.todo[kind] - len(times)) for kind, times in spent.items())
        busy = sum(map(sum, spent.values())) + sum(running.values())
        at_once = max(1, busy / (now - events[0]["time"]))
        minutes = max(0, to_come - sum(running.values())) / at_once / 60
        amount = f"{minutes / 60:.1f} h" if minutes > 90 else f"{max(1, round(minutes))} min"
        return f" ({'about' if spent.keys() == self.todo.keys() else 'at least'} {amount} left)"


def kind_of(file: Path) -> str:
    if file.name == "model.pt":
        return "check" if file.exists() else "train"
    if file.name == "eval.json":
        return "score"
    return file.stem if file.parent.name == "analysis" else ""


def result_of(folder: Path) -> str:
    """Balanced top-1 on the run's test domain, or on each domain whose held-out classes it never saw."""
    scores, mixture = read_json(folder / "eval.json"), read_json(folder / "config.json")["mixture"]
    parts = []
    for domain, own in scores["domains"].items():
        if domain == mixture["test_domain"] or (own["withheld"] and not mixture["test_domain"]):
            held_out, seen = (f"{100 * own[g]['balanced_top1']:.1f}" if own[g] else "-" for g in ("held_out", "seen"))
            parts.append(f"{domain} {held_out} held-out, {seen} seen")
    return "; ".join(parts) + (" (pretrained, so it may have seen these cells)" if "init" in scores else "")


class Machine(NamedTuple):
    """How one `make` shares the machine among its steps."""

    jobs: int
    gpu_groups: list[str]
    server: str  # its name; empty: there is none

    @contextlib.contextmanager
    def share(self, work: Path) -> Iterator[dict[str, str]]:
        """The environment for a step of a run. It holds the first free place, and places take the GPUs in turn."""
        environment = {"CLIPSTUDY_JOBS": str(self.jobs)}
        if not self.gpu_groups:
            yield environment
            return
        for place in itertools.count():
            with open(work / "logs" / f".place{place}", "w") as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    continue
                yield environment | {"CUDA_VISIBLE_DEVICES": self.gpu_groups[place % len(self.gpu_groups)]}
                return

    def start(self, prefix: str, command: list[str], environment: dict[str, str]) -> Any:
        """A script starts warm, unless a launcher or torchrun is to start it."""
        shell = ["sh", "-c", f'{prefix} "$@"', "sh"]
        python, *arguments = command
        direct = re.fullmatch(r"(\w+=\w+( |$))*", prefix) and arguments[0].endswith(".py")
        # Libraries read their variables as they are imported, so each prefix has a server of its own.
        server = hashlib.sha256(f"{self.server} {prefix}".encode()).hexdigest()
        if self.server and direct and (job := warm.start(server, [*shell, python], arguments, environment)):
            return job
        pipe: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "errors": "replace"}
        return subprocess.Popen([*shell, *command], env=os.environ | environment, **pipe)


def run_logged(child: Any, command: str, log: Path, progress: Progress) -> int:
    """Warnings are shown as they come. If the command fails, so is the end of its output."""
    tail = collections.deque[str](maxlen=40)
    with open(log, "a", buffering=1) as file, child:
        signal.signal(signal.SIGTERM, lambda *_: child.terminate())  # the trainer saves, and then stops
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the terminal sends it to the child too
        file.write(f"\n$ {command}  # process {child.pid}\n")
        for line in child.stdout:
            file.write(line)
            if os.environ.get("VERBOSE"):
                print(line, end="", file=sys.stderr, flush=True)
            elif line.startswith("warning: "):
                progress.warn(line)
            elif line.startswith("difference of "):  # the answer that `make compare` is run for
                print(line, end="", flush=True)
            elif line.strip():
                tail.append(line)
    if child.returncode:
        errors = [i for i, line in enumerate(tail) if line.startswith("error: ")]
        print(*list(tail)[errors[0] if errors else 0 :], f"The whole output is in {log}", sep="", file=sys.stderr)
    return child.returncode


def run(file: Path, prefix: str, command: list[str]) -> int:
    """`prefix` is shell text, such as a launcher. The Makefile exports the rest."""
    if Path(os.environ.get("STEP_GAP", "")).is_file():
        return 0
    progress = Progress(**json.loads(os.environ["STEP_PROGRESS"]))
    work, kind, start = progress.work, kind_of(file), time.time()
    folder = file.parents[1] if file.parent.name == "analysis" else file.parent
    log = work / "logs" / f"{flat_name(folder, work)}.log"
    log.parent.mkdir(parents=True, exist_ok=True)
    progress.write(kind=kind, file=str(file))
    if not kind:
        print(f"making {file}; details are in {log.parent}/", flush=True)
    elif kind == "check":
        print(f"check {folder.name}", flush=True)
    elif kind != "score":
        print(f"{progress.position(kind, file)}: {folder.name}{progress.time_left()}", flush=True)

    machine = Machine(**json.loads(os.environ["STEP_MACHINE"]))
    with contextlib.ExitStack() as held:
        environment = held.enter_context(machine.share(work)) if kind else {}
        child = machine.start(prefix, command, environment)
        status = run_logged(child, f"{prefix} {shlex.join(command)}".strip(), log, progress)
    if status:
        return status if status > 0 else 128 - status

    if not file.exists() and kind:
        print(f"error: the command ended without making {file}; see {log}", file=sys.stderr)
        return 1

    # The stages leave an unchanged file alone, so Make is told that it is new. New weights would redo a run's results.
    if file.exists() and file.name != "model.pt":
        file.touch()
    (work / ".make").mkdir(exist_ok=True)
    (work / ".make" / flat_name(file, work)).write_text(os.environ.get("STEP_NOTE", "") + "\n")
    progress.write(kind=kind, file=str(file), seconds=time.time() - start)
    if kind == "score":
        print(f"{progress.position(kind, file)}: {folder.name}: {result_of(folder)}{progress.time_left()}", flush=True)
    return 0


def main() -> None:
    if len(sys.argv) < 3 or sys.argv[1] not in ("describe", "record", "run"):
        sys.exit(__doc__)
    command, subject, *rest = sys.argv[1:]
    if command == "run":
        sys.exit(run(Path(subject), rest[0], rest[1:]))
    request = Request(subject.split(), study.parse_variables(rest))
    if command == "describe":
        check_variables(request.study)
        print_for_make(request.describe())
    else:
        record(request)


if __name__ == "__main__":
    try:
        main()
    except StudyError as error:
        sys.exit(f"error: {error}")

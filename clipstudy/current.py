"""Whether an output is up to date. There are two rules.

1. A trained run is expensive, so it is compared by behaviour. Stage 03 trains a tiny model for a few steps, and records
   the numbers that come out. The run is current as long as today's code gives the same numbers: see `same_behaviour`.

2. Every other output records what it was `made_from`: its inputs, its flags, and a digest of the code that computed it.
   It is made again when any of these changes: see `is_current` and `code_digest`.
"""

import ast
import collections
import functools
import inspect
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from clipstudy import files
from clipstudy.files import Json

# ---- Rule 1: trained runs -------------------------------------------------------------------------------------------


def same_behaviour(a: Sequence[float], b: Sequence[float]) -> bool:
    """Whether two versions of the code gave the same numbers. The numbers are in units of their tolerance."""
    return len(a) == len(b) and np.allclose(a, b, rtol=0, atol=1)


# ---- Rule 2: everything else ----------------------------------------------------------------------------------------

# These modules print messages, write files and choose hardware. They do not decide what an output contains.
NEUTRAL_MODULES = {f"clipstudy.{name}" for name in ("board", "cli", "current", "files", "hardware", "parallel")}
LIBRARY = Path(__file__).parent
MESSAGE_FUNCTIONS = {"say", "note", "warn"}


def is_current(path: Path, made_from: Json) -> bool:
    """Whether the JSON file at `path` exists, and records that it was made from exactly these things."""
    return path.exists() and files.read_json(path).get("made_from") == made_from


class OnlyWhatComputes(ast.NodeTransformer):
    """Removes docstrings and the wording of messages from a syntax tree."""

    def visit_Expr(self, node: ast.Expr) -> ast.Expr | None:
        is_docstring = isinstance(node.value, ast.Constant)
        is_message = isinstance(node.value, ast.Call) and getattr(node.value.func, "attr", "") in MESSAGE_FUNCTIONS
        return None if is_docstring or is_message else node

    def visit_Raise(self, node: ast.Raise) -> ast.Raise:
        if isinstance(node.exc, ast.Call):
            node.exc = node.exc.func  # the kind of error counts, and its text does not
        return node


class Definition(NamedTuple):
    """A top-level statement, a class without its methods, or a method."""

    label: str  # the name that it defines, such as Clip.scores
    code: str
    names: frozenset[str]  # that it uses, such as `chunks` and `common.PROMPTS`
    attributes: frozenset[str]  # that it uses, on any object. They decide which methods are reached


class Source(NamedTuple):
    """What a file of Python defines and imports."""

    definitions: dict[str, list[Definition]]  # by top-level name
    methods: dict[str, dict[str, list[Definition]]]  # by class, and then by the method's name
    imports: dict[str, str]  # the full name behind each name that it imports


def as_definition(label: str, node: ast.AST) -> Definition:
    names = set()
    attributes = set()
    for part in ast.walk(node):
        if isinstance(part, ast.Name):
            names.add(part.id)
        elif isinstance(part, ast.Attribute):
            attributes.add(part.attr)
            if isinstance(part.value, ast.Name):
                names.add(f"{part.value.id}.{part.attr}")

    # A function's own variables may be spelled like something at the top of its file.
    if isinstance(node, ast.FunctionDef):
        names -= {part.arg for part in ast.walk(node) if isinstance(part, ast.arg)}
        names -= {part.id for part in ast.walk(node) if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store)}
    return Definition(label, ast.unparse(node), frozenset(names), frozenset(attributes))


def assigned_names(statement: ast.stmt) -> set[str]:
    """The names that a top-level statement sets, or changes as in `TABLE[key] = value` and `TABLE.update(...)`."""
    targets: list[ast.expr] = []
    for part in ast.walk(statement):
        if isinstance(getattr(part, "ctx", None), ast.Store):
            targets.append(part)  # type: ignore[arg-type]
        elif isinstance(part, ast.Expr) and isinstance(part.value, ast.Call):
            targets.append(getattr(part.value.func, "value", ast.Constant(None)))
    return {part.id for target in targets for part in ast.walk(target) if isinstance(part, ast.Name)}


@functools.cache
def read_source(path: Path) -> Source:
    return parse_source(path.read_bytes())


@functools.cache
def parse_source(text: bytes) -> Source:
    source = Source(collections.defaultdict(list), {}, {})
    tree = OnlyWhatComputes().visit(ast.parse(text))
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            package = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            source.imports.update({alias.asname or alias.name: package + alias.name for alias in node.names})

    for statement in tree.body:
        if isinstance(statement, ast.ClassDef):
            methods = source.methods[statement.name] = collections.defaultdict(list)
            for method in statement.body:
                if isinstance(method, ast.FunctionDef):
                    methods[method.name].append(as_definition(f"{statement.name}.{method.name}", method))
            statement.body = [part for part in statement.body if not isinstance(part, ast.FunctionDef)]
        is_named = isinstance(statement, ast.ClassDef | ast.FunctionDef)
        for name in [statement.name] if is_named else assigned_names(statement):
            source.definitions[name].append(as_definition(name, statement))
    return source


def imported_from(full_name: str, folders: set[Path]) -> tuple[Path, str] | None:
    """The file and the name that `common.PROMPTS` stands for. None if it is from a package that is not ours."""
    module, _, name = full_name.rpartition(".")
    file = getattr(sys.modules.get(module), "__file__", None)
    if not file or module in NEUTRAL_MODULES:
        return None
    folder_of_package = Path(file).resolve().parents[module.count(".")]
    is_ours = module.startswith("clipstudy.") or folder_of_package in folders
    return (Path(file), name) if is_ours else None


def file_of(root: Any) -> Path:
    """Find the file that defines a function or a class. This also works in a script that runpy runs."""
    function = inspect.unwrap(root)
    return Path(function.__code__.co_filename if inspect.isfunction(function) else inspect.getfile(function))


def reached_definitions(*roots: Any) -> set[Definition]:
    """Everything in our own files that these top-level functions and classes use, directly or through other code."""
    # A root that is made inside a function, as by a factory of losses, depends on that whole function.
    pending = [(file_of(root), root.__qualname__.partition(".")[0]) for root in roots]
    folders = {path.resolve().parent for path, _ in pending}
    visited: set[tuple[Path, str]] = set()
    reached: set[Definition] = set()
    attributes = {"forward"}  # torch calls this one

    def reach(path: Path, definitions: list[Definition]) -> None:
        imports = read_source(path).imports
        for definition in set(definitions) - reached:
            reached.add(definition)
            attributes.update(definition.attributes)
            for name in definition.names:
                first, dot, rest = name.partition(".")
                if first not in imports:
                    pending.append((path, name))
                elif origin := imported_from(imports[first] + dot + rest, folders):
                    pending.append(origin)

    count = -1
    while pending or len(reached) > count:
        count = len(reached)
        while pending:
            path, name = place = pending.pop()
            if place not in visited:
                visited.add(place)
                source = read_source(path)
                reach(path, source.definitions.get(name, []))
                # A file may only pass a name on, as when common.py imports a helper that a stage then uses.
                if origin := imported_from(source.imports.get(name, ""), folders):
                    pending.append(origin)

        # The type of an object is not known here. So a method counts if its class is used, and its name is too.
        for path, name in visited:
            for method, definitions in read_source(path).methods.get(name, {}).items():
                if method in attributes or method.startswith("__"):
                    reach(path, definitions)
    return reached


@functools.cache
def code_digest(*roots: Any) -> str:
    """A digest of the code that these top-level functions and classes depend on.

    It follows the names that they use, also in type annotations, through the scripts, common.py and this library.
    Comments, docstrings, messages and code that is never reached do not change it. Code that is looked up while the
    program runs, such as a run's objective, cannot be followed: pass it as another root.
    """
    return files.digest(sorted((definition.label, definition.code) for definition in reached_definitions(*roots)))

"""Writing files safely: atomic writes, locks, JSON with a format version, and digests."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from clipstudy.cli import UserError

Json = dict[str, Any]
FORMAT = 1  # of every stored file; docs/formats.md


@contextlib.contextmanager
def atomic(path: Path) -> Iterator[IO[bytes]]:
    """Write `path` whole or not at all. The scratch name is fixed, so a rerun replaces what a kill left."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.part")
    try:
        with open(scratch, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(scratch, path)
    except (OSError, RuntimeError) as error:
        cause = error if isinstance(error, OSError) else error.__context__  # torch.save wraps a failed write
        if not isinstance(cause, OSError):
            raise
        raise UserError(f"cannot write {path}: {cause}. What was saved before is intact; mend it and rerun") from error
    finally:
        scratch.unlink(missing_ok=True)


def write_bytes(path: Path, data: bytes) -> None:
    """An unchanged file is left alone."""
    if not (path.is_file() and path.read_bytes() == data):
        with atomic(path) as file:
            file.write(data)


def write_json(path: Path, content: Json, indent: int | None = 1) -> None:
    write_bytes(path, json.dumps({"format": FORMAT} | content, indent=indent, allow_nan=False).encode() + b"\n")


def read_json(path: Path, remedy: str = "rerun the stage that writes it") -> Json:
    if not path.is_file():
        raise UserError(f"{path} does not exist: {remedy}")
    try:
        content: Json = json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is damaged ({error}): delete it and {remedy}") from error
    if content.get("format") != FORMAT:
        raise UserError(f"{path} has format {content.get('format')}, but this clipstudy reads {FORMAT}: upgrade it")
    return content


def digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]


@contextlib.contextmanager
def lock(path: Path, wait: bool = False) -> Iterator[None]:
    """Be the only job that holds `path`. A POSIX lock dies with its process, and loader workers do not inherit it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "ab") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except (BlockingIOError, PermissionError):
            raise UserError(f"another job is running, and holds {path}: wait for it, or stop it") from None
        yield


def file_state(path: str | Path) -> tuple[int, int]:
    """Its size, and when it was written. Zeros if it is missing."""
    try:
        status = os.stat(path)
    except OSError:
        return 0, 0
    return status.st_size, status.st_mtime_ns


@functools.cache
def file_hash(path: str, state: tuple[int, int]) -> str:
    """Read once for each `state`, as all of a study's runs may start from it."""
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()

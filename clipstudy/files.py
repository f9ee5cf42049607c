"""Writing files safely: atomic writes, locks, JSON with a format version, and digests."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import hashlib
import io
import json
import os
import shutil
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from clipstudy.cli import UserError

Json = dict[str, Any]
FORMAT = 1  # the format version of a stored file, unless its writer gives another (docs/formats.md)
RERUN = "rerun the stage that writes it"


@contextlib.contextmanager
def atomic(path: Path) -> Iterator[IO[bytes]]:
    """Open a file for writing, so that `path` gets either all that is written or none of it.

    The scratch file always has the same name, so a rerun replaces the one that a killed job left behind.
    """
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
        raise UserError(f"cannot write {path}: {cause}. What was saved before is intact. Fix this and rerun") from error
    finally:
        scratch.unlink(missing_ok=True)


def write_bytes(path: Path, data: bytes) -> None:
    """Write a file atomically. A file that already holds `data` is left alone, and keeps its time stamp."""
    if not (path.is_file() and path.read_bytes() == data):
        with atomic(path) as file:
            file.write(data)


def write_json(path: Path, content: Json, indent: int | None = 1, *, version: int = FORMAT) -> None:
    """Write `content` as JSON, with the version of its format under the key "format"."""
    text = json.dumps({"format": version} | content, indent=indent, allow_nan=False)
    write_bytes(path, text.encode() + b"\n")


def read_json(path: Path, remedy: str = RERUN, *, version: int = FORMAT) -> Json:
    """Read a file that `write_json` wrote. `remedy` tells the user how to get a missing or damaged file back.

    A format newer than `version` is refused. An older one is returned as it is, so that upgrade.py can convert it.
    """
    if not path.is_file():
        raise UserError(f"{path} does not exist: {remedy}")
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is damaged ({error}): delete it and {remedy}") from error
    if not isinstance(content, dict) or not isinstance(content.get("format"), int):
        raise UserError(f'{path} is damaged (it has no "format" number): delete it and {remedy}')
    if content["format"] > version:
        raise UserError(
            f"{path} has format {content['format']}, so a newer clipstudy wrote it. "
            f"This clipstudy reads formats up to {version}: upgrade it"
        )
    return content


def read_json_if_exists(path: Path, remedy: str = RERUN, *, version: int = FORMAT) -> Json:
    """Read a file as `read_json` does, but return an empty dict if the file is missing."""
    if not path.exists():
        return {}
    return read_json(path, remedy, version=version)


def digest(content: Any) -> str:
    """Return a short hash of anything that JSON can hold. The order of a dict's keys does not change it."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]


@contextlib.contextmanager
def lock(path: Path, wait: bool = False) -> Iterator[None]:
    """Lock `path`, so that only one job at a time does the work that it guards.

    This is a POSIX lock: it ends when its process ends, and the data loader's workers do not inherit it.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "ab") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except (BlockingIOError, PermissionError):
            raise UserError(f"another job is running, and holds {path}: wait for it, or stop it") from None
        yield


@contextlib.contextmanager
def scratch_beside(target: Path) -> Iterator[Path]:
    """Give an empty folder in which to build `target`, and delete that folder afterwards.

    The caller renames its finished work to `target`. So whatever has that name is complete, even after a kill.
    """
    if target.exists() and any(target.iterdir()):
        raise UserError(f"{target} is not empty, and nothing is overwritten: choose another --out")
    scratch = target.with_name(f".{target.name}.writing")
    with lock(target.with_name(f".{target.name}.lock")):
        shutil.rmtree(scratch, ignore_errors=True)  # a killed job may have left it
        try:
            scratch.mkdir()
            yield scratch
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def write_in_scratch(path: Path, data: bytes) -> None:
    """Write a file, and make its folders. This is fast but not atomic, so use it only inside `scratch_beside`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)


def add_to_tar(tar: tarfile.TarFile, name: str, data: bytes) -> None:
    """Add a file to a tar that is open for writing."""
    member = tarfile.TarInfo(name)
    member.size = len(data)
    tar.addfile(member, io.BytesIO(data))


def file_state(path: str | Path) -> tuple[int, int]:
    """Return a file's size and the time it was last written, or zeros if the file is missing."""
    try:
        status = os.stat(path)
    except OSError:
        return 0, 0
    return status.st_size, status.st_mtime_ns


@functools.cache
def file_hash(path: str, state: tuple[int, int]) -> str:
    """Return a file's SHA-256. The file is read once for each `state`, because many runs may start from one file."""
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()

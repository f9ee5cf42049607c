"""Pretend that a source file was edited, as far as the digests of clipstudy/current.py can tell."""

import contextlib
from pathlib import Path
from unittest import mock

from clipstudy import current

ROOT = Path(__file__).parent.parent


@contextlib.contextmanager
def edited(name, old, new):
    """Inside this block, the file `name` reads as if `old` had been replaced by `new`."""
    source = (ROOT / name).read_text()
    assert old in source
    read_source = current.read_source
    with mock.patch.object(Path, "read_bytes", lambda path: source.replace(old, new).encode()):
        changed = read_source.__wrapped__(ROOT / name)

    def read(path):
        return changed if path.samefile(ROOT / name) else read_source(path)

    current.code_digest.cache_clear()
    try:
        with mock.patch.object(current, "read_source", read):
            yield
    finally:
        current.code_digest.cache_clear()

"""Deleting working files that newer ones have replaced."""

import shutil
from pathlib import Path


def delete_superseded(path: Path, pattern: str) -> None:
    """Delete the files and folders beside `path` that match `pattern`, unless they have the same version.

    A working file's name ends in `-VERSION`, a digest of the code and weights behind it. So the files of other flags
    stay for as long as they can still be used.
    """
    version = path.stem.rpartition("-")[2]
    for other in path.parent.glob(pattern):
        if other.stem.endswith(version):
            continue
        if other.is_dir():
            shutil.rmtree(other)
        else:
            other.unlink()

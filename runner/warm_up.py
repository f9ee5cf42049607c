"""Work that every stage would repeat. The server that children are forked from imports this, and so does it once."""

import contextlib

import open_clip  # noqa: F401 - with torch, torchvision and timm

from clipstudy import current
from runner import SCRIPTS

# The result is cached by a file's text, so a child still notices a file that has been edited since.
for path in [*SCRIPTS.glob("0[345]_*.py"), SCRIPTS / "common.py", *current.LIBRARY.glob("*.py")]:
    with contextlib.suppress(SyntaxError):  # the stage that imports the file reports that
        current.parse_source(path.read_bytes())

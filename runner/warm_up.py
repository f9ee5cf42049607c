"""Work that every stage would repeat. The server that children are forked from imports this, and so does it once."""

import contextlib

from clipstudy import current
from runner import SCRIPTS
from runner.imports import import_for_good

import_for_good("open_clip")  # with torch, torchvision and timm

# The result is cached by a file's text, so a child still notices a file that has been edited since.
for path in [*SCRIPTS.glob("0[345]_*.py"), SCRIPTS / "common.py", *current.LIBRARY.glob("*.py")]:
    with contextlib.suppress(SyntaxError):  # the stage that imports the file reports that
        current.parse_source(path.read_bytes())

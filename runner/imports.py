"""Importing torch and open_clip quickly."""

import gc
import importlib
from types import ModuleType


def import_for_good(name: str) -> ModuleType:
    """Import a module, and keep the garbage collector away from everything that exists by then.

    These libraries make some 400,000 objects that are never freed. The collector would search them again and again:
    during the import, in each forked process, and at exit. That takes several seconds in all.
    """
    gc.disable()
    module = importlib.import_module(name)
    gc.freeze()
    gc.enable()
    return module

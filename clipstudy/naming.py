"""Names of domains and classes: when two spellings are the same name, and how a name appears in a file name."""

from __future__ import annotations

import hashlib
import os
import re
import unicodedata
from collections.abc import Sequence

from clipstudy.cli import UserError

# A file name has at most 255 bytes, including the longest text that we put around a run's or a mixture's name.
LONGEST_RUN_NAME = 255 - len("runs-" + ".log")
LONGEST_MIXTURE_NAME = 255 - len("." + ".audit.json.part")


def in_fold(name: str, fold: int) -> str:
    return f"{name}_fold{fold}" if fold else name


# The four setups, as the report and the plan spell them. common.py says what each one trains on.
NATURAL_ONLY = "natural-only"
LEAVE_OUT = "leave-out"
CG_LOW = "CG low"
CG_HIGH = "CG high"


def slug(name: str) -> str:
    """A name as it appears in file names and Make targets."""
    return re.sub(r"[^A-Za-z0-9_-]", "_", name)


def shorten(name: str, limit: int = LONGEST_RUN_NAME) -> str:
    """Return a name that can be part of a file name. A name of at most `limit` bytes does not change.

    A longer name becomes its first 100 bytes and a hash of the whole name, so different names stay different.
    """
    encoded = os.fsencode(name)
    if len(encoded) <= limit:
        return name
    start = encoded[:100].decode(errors="ignore")  # the cut may fall inside a character
    return f"{start}-{hashlib.sha256(encoded).hexdigest()[:12]}"


def name_key(name: str) -> str:
    """What two spellings of a name share, whatever their case, spacing, punctuation and Unicode form."""
    folded = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", name).casefold())
    folded = re.sub(r"^(\d+)\.0+$", r"\1", folded)  # as pandas may write a label
    kept = [c for c in folded if c.isalnum() or not (c.isascii() or unicodedata.category(c)[0] in "PZC")]
    return "".join(kept) or folded


def domain_key(name: str) -> str:
    """DomainManifest are often numbered by a signed quantity, and rot+15 is not rot-15."""
    return " ".join([name_key(name), *re.findall(r"-?\d+(?:\.\d+)?", name)])


def domain_slugs(names: Sequence[str]) -> dict[str, str]:
    """Domain -> its part of a run's name. That is ASCII, unless two domains would then be alike."""
    slugs = {name: slug(name) for name in names}
    if len(set(slugs.values())) < len(slugs):
        slugs = {
            name: re.sub(r"[^A-Za-z0-9_\xa1-\U0010ffff-]|\s", "_", unicodedata.normalize("NFC", name)) for name in names
        }
    return slugs


def resolve(text: str, known: Sequence[str], kind: str) -> str:
    """The known name that `text` spells, or that it stands for in a run's name."""
    text, slugs = text.strip(), domain_slugs(known)
    exact = [name for name in known if name == text]
    in_run_names = [name for name in known if slugs[name] == text]
    alike = [name for name in known if name_key(name) == name_key(text)]
    for matches in (exact, in_run_names, alike):
        if len(matches) == 1:
            return matches[0]
    raise UserError(f"unknown {kind} {text!r}; choose from: {', '.join(known)}")


def resolve_all(text: str, known: Sequence[str], kind: str) -> list[str]:
    """A comma-separated list of names, in the order of `known`."""
    chosen = {resolve(part, known, kind) for part in text.strip(", ").split(",")}
    return [name for name in known if name in chosen]

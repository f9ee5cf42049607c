"""Names of domains and classes: when two spellings are the same name, and how a name appears in a file name."""

from __future__ import annotations

import functools
import hashlib
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

from clipstudy.cli import UserError

# The four setups, as the report and the plan spell them. common.py says what each one trains on.
NATURAL_ONLY = "natural-only"
LEAVE_OUT = "leave-out"
CG_LOW = "CG low"
CG_HIGH = "CG high"

# A file name has at most 255 bytes, including the longest text that we put around a run's or a mixture's name.
LONGEST_RUN_NAME = 255 - len("runs-" + ".log")
LONGEST_MIXTURE_NAME = 255 - len("." + ".audit.json.part")


# ---- When two spellings are the same name ---------------------------------------------------------------------------


@functools.cache  # stage 01 asks for the folders of every image
def name_key(name: str) -> str:
    """Return what all spellings of a name share, whatever their case, spacing, punctuation and Unicode form."""
    folded = unicodedata.normalize("NFKC", name).casefold()
    folded = unicodedata.normalize("NFKC", folded)  # changing the case can undo the normal form
    folded = re.sub(r"^(\d+)\.0+$", r"\1", folded)  # pandas may write the label 3 as 3.0
    key = "".join(character for character in folded if is_part_of_a_word(character))
    return key or folded


def is_part_of_a_word(character: str) -> bool:
    """Say whether a character matters in a name. Outside ASCII, marks such as Hindi's vowel signs do, and emoji too."""
    if character.isalnum():
        return True
    is_punctuation_or_space = unicodedata.category(character)[0] in "PZC"
    return not (character.isascii() or is_punctuation_or_space)


def domain_key(name: str) -> str:
    """Return what all spellings of a domain share. Numbers keep their sign and point: rot+15 is not rot-15."""
    numbers = re.findall(r"-?\d+(?:\.\d+)?", name)
    return " ".join([name_key(name), *numbers])


def with_plurals(key: str) -> set[str]:
    """Return a name's key together with its possible English plurals."""
    forms = {key, key + "s"}
    if key.endswith(("s", "x", "z", "ch", "sh", "o")):
        forms.add(key + "es")
    if key.endswith("y"):
        forms.add(key[:-1] + "ies")
    return forms


def mentions_any(text: str, names: Iterable[str]) -> bool:
    """Say whether one or more whole words of `text` spell one of the names, in the singular or the plural.

    For example, "toy trains" mentions the class `Train`, and "training" does not.
    """
    words = re.findall(r"[^\s_-]+", text)
    phrases = set()
    for start in range(len(words)):
        for end in range(start + 1, len(words) + 1):
            phrases |= with_plurals(name_key(" ".join(words[start:end])))
    # Both sides get their plurals, so they overlap whichever of the two was the plural.
    return any(phrases & with_plurals(name_key(name)) for name in names)


def resolve(text: str, known: Sequence[str], kind: str) -> str:
    """Find the known name that the user means by `text`. `kind` is "domain" or "class"."""
    text = text.strip()
    key_of = domain_key if kind == "domain" else name_key
    slugs = domain_slugs(known)
    exact = [name for name in known if name == text]
    as_in_run_names = [name for name in known if slugs[name] == text]
    spelled_differently = [name for name in known if key_of(name) == key_of(text)]
    for matches in (exact, as_in_run_names, spelled_differently):
        if len(matches) == 1:
            return matches[0]
    raise UserError(f"unknown {kind} {text!r}; choose from: {', '.join(known)}")


def resolve_all(text: str, known: Sequence[str], kind: str) -> list[str]:
    """Resolve a comma-separated list of names, and return them in the order of `known`."""
    chosen = {resolve(part, known, kind) for part in text.strip(", ").split(",")}
    return [name for name in known if name in chosen]


# ---- Names in file names --------------------------------------------------------------------------------------------


def slug(name: str) -> str:
    """Return a name with only the characters that are safe in file names and Make targets."""
    return re.sub(r"[^A-Za-z0-9_-]", "_", name)


def unicode_slug(name: str) -> str:
    """Return a name as `slug` does, but keep the letters of other scripts."""
    return re.sub(r"[^A-Za-z0-9_\xa1-\U0010ffff-]|\s", "_", unicodedata.normalize("NFC", name))


def short_hash(name: str) -> str:
    return hashlib.sha256(os.fsencode(name)).hexdigest()[:12]


def domain_slugs(names: Sequence[str]) -> dict[str, str]:
    """Map each domain to its part of a run's name. No two domains get the same slug.

    The slugs are ASCII if possible. Domains that would still be alike, such as 1.5 and 1_5, also get a hash.
    """
    slugs = {name: slug(name) for name in names}
    if len(set(slugs.values())) == len(slugs):
        return slugs
    slugs = {name: unicode_slug(name) for name in names}
    uses = Counter(slugs.values())
    for name, text in slugs.items():
        if uses[text] > 1:
            slugs[name] = f"{text}-{short_hash(name)}"
    return slugs


def in_fold(name: str, fold: int) -> str:
    """Add the fold to a name. Fold 0 adds nothing."""
    return f"{name}_fold{fold}" if fold else name


def shorten(name: str, limit: int = LONGEST_RUN_NAME) -> str:
    """Return a name that can be part of a file name. A name of at most `limit` bytes does not change.

    A longer name becomes its first 100 bytes and a hash of the whole name, so different names stay different.
    """
    encoded = os.fsencode(name)
    if len(encoded) <= limit:
        return name
    start = encoded[:100].decode(errors="ignore")  # the cut may fall inside a character
    return f"{start}-{short_hash(name)}"

"""Reading CSV, TSV and JSON Lines files as people save them."""

from __future__ import annotations

import csv
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from PIL import Image

from clipstudy.cli import UserError
from clipstudy.files import Json

NO_LABEL = re.compile(r"-1(\.0+)?")  # how datasets mark an image that has no class
Lines = Iterator[tuple[str, str]]  # where each is, for messages, and its text


def read_lines(path: Path) -> Lines:
    with open(path, "rb") as file:
        # Excel for Mac may end each line in a lone CR. In any other file, one is part of a caption.
        lone_cr = b"\r" in file.peek().partition(b"\n")[0].strip()
        for number, line in enumerate(file.read().splitlines(keepends=True) if lone_cr else file, 1):
            where = f"{path}, line {number}"
            try:
                text = line.decode().removeprefix("\ufeff")  # ten times as fast as the codec utf-8-sig
            except UnicodeDecodeError:
                raise UserError(f"{where}: not UTF-8; save it as UTF-8") from None
            yield where, text


def find_columns(header: Iterable[str], columns: dict[str, Sequence[str]], where: str) -> dict[str, int]:
    """Where each column is, by the first of its spellings that the header has."""
    names, places = [name.strip(' "\r\n').lower() for name in header], {}
    for column, spellings in columns.items():
        if found := [name for name in spellings if name in names]:
            if names.count(found[0]) > 1:
                raise UserError(f"{where}: the header names {found[0]} twice")
            places[column] = names.index(found[0])
    return places


def split_row(line: str, following: Lines, dialect: Json, key: int) -> list[str]:
    """A row's fields. Quotes are CSV quoting if they close properly before the next row, and otherwise text.

    The next row is known by its column `key`, which names an image, or stands between tabs.
    """
    delimiter = dialect["delimiter"]

    def own_lines() -> Iterator[str]:
        yield line
        for _, text in following:
            fields = text.split(delimiter)
            name = fields[key].strip(' "\r\n') if len(fields) > max(1, key) else ""
            if name and (delimiter == "\t" or Path(name).suffix.lower() in Image.registered_extensions()):
                return
            yield text

    return next(csv.reader(own_lines(), strict=True, **dialect))


def read_table(path: Path, columns: dict[str, Sequence[str]], needed: int) -> Iterator[tuple[str, Json]]:
    """(where, column -> text) for each row of a CSV, TSV or JSON Lines file.

    `columns` gives each one's spellings, in lower case. The first `needed` must be there. Whatever stands above the
    header, such as a title or Excel's `sep=;`, is passed over.
    """
    lines, required = read_lines(path), list(columns)[:needed]
    if path.suffix.lower() == ".jsonl":
        for where, line in lines:
            if not line.strip():
                continue
            try:
                record = json.loads(line, parse_constant=lambda _: None)  # NaN is no value either
                values = list(record.values())
            except (ValueError, AttributeError):
                raise UserError(f"{where}: not a JSON object") from None
            places = find_columns(record, columns, where)
            if not places.keys() >= set(required):
                raise UserError(f"{where}: each line must have {' and '.join(required)}")
            if any(isinstance(values[place], list | dict) for place in places.values()):
                raise UserError(f"{where}: it has several values for one of {', '.join(places)}, where one is needed")
            yield where, {column: "" if values[i] is None else str(values[i]) for column, i in places.items()}
        return

    # Lines are taken one by one, so that the rows follow on from the header.
    tries = ((where, line, delimiter) for where, line in itertools.islice(lines, 20) for delimiter in "\t,;")
    for where, line, delimiter in tries:
        dialect: Json = {"delimiter": delimiter, "skipinitialspace": f"{delimiter} " in line}  # as people type
        header = next(csv.reader([line[: csv.field_size_limit()]], **dialect))
        places = find_columns(header, columns, where)
        if places.keys() >= set(required):
            break
    else:
        raise UserError(
            f"{path}: the header must name {' and '.join(required)}, separated by tabs, commas or semicolons"
        )

    while entry := next(lines, None):
        where, line = entry
        fields = line.rstrip("\r\n").split(delimiter)
        if '"' in line:
            lines, unread = itertools.tee(lines)  # to come back to, if the quotes turn out to be text
            try:
                fields = split_row(line, lines, dialect, places[required[0]])
            except csv.Error:
                lines = unread
            del unread  # or it would keep every line from here on
        if fields == header or not "".join(fields).strip():
            continue
        if len(fields) <= max(places.values()) or any(fields[len(header) :]):
            raise UserError(
                f"{where}: {len(fields)} fields where the header has {len(header)}. "
                f"A field that holds {delimiter!r} or a line break must be in double quotes"
            )
        yield where, {column: fields[place] for column, place in places.items()}

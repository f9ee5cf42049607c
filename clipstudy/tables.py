"""Reading CSV, TSV and JSON Lines files, in the many forms in which people and spreadsheets save them."""

from __future__ import annotations

import csv
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from clipstudy.cli import UserError
from clipstudy.files import Json

NO_LABEL = re.compile(r"-1(\.0+)?")  # how datasets mark an image that has no class
HEADER_LINES = 20  # the header must be among this many first lines

Lines = Iterator[tuple[str, str]]  # each line's place, as "<file>, line <number>" for messages, and its text
Rows = Iterator[tuple[str, Json]]  # each row's place, and its text in each column
Columns = dict[str, Sequence[str]]  # for each column, the names that it may have in a file, in lower case


class Header(NamedTuple):
    """What a table's header says about its rows."""

    names: list[str]
    places: dict[str, int]  # the position of each wanted column that the table has
    dialect: Json  # options for csv.reader


def read_lines(path: Path) -> Lines:
    """Read a UTF-8 file line by line. A line keeps its line ending."""
    with open(path, "rb") as file:
        # Excel for the Mac may end each line with a CR alone. In any other file, such a CR is part of a caption.
        first_line = file.peek().partition(b"\n")[0]
        ends_lines_with_cr = b"\r" in first_line.strip()
        lines = file.read().splitlines(keepends=True) if ends_lines_with_cr else file
        for number, line in enumerate(lines, 1):
            where = f"{path}, line {number}"
            try:
                text = line.decode().removeprefix("\ufeff")  # drops a BOM, much faster than the codec utf-8-sig
            except UnicodeDecodeError:
                raise UserError(f"{where}: not UTF-8; save it as UTF-8") from None
            yield where, text


def find_columns(header: Iterable[str], columns: Columns, where: str) -> dict[str, int]:
    """Return the position of each column that the header has. Of a column's possible names, the first one counts."""
    names = [name.strip(' "\r\n').lower() for name in header]
    places = {}
    for column, spellings in columns.items():
        found = [name for name in spellings if name in names]
        if not found:
            continue
        if names.count(found[0]) > 1:
            raise UserError(f"{where}: the header names {found[0]} twice")
        places[column] = names.index(found[0])
    return places


def read_table(path: Path, columns: Columns, needed: int) -> Rows:
    """Read the rows of a CSV, TSV or JSON Lines file. The first `needed` of `columns` must be in it."""
    required = list(columns)[:needed]
    if path.suffix.lower() == ".jsonl":
        return read_json_lines(path, columns, required)
    return read_delimited(path, columns, required)


def read_json_lines(path: Path, columns: Columns, required: list[str]) -> Rows:
    """Read a file that has one JSON object on each line. null and NaN become empty text."""
    for where, line in read_lines(path):
        if not line.strip():
            continue
        try:
            record = json.loads(line, parse_constant=lambda _: None)
            values = list(record.values())
        except (ValueError, AttributeError):
            raise UserError(f"{where}: not a JSON object") from None
        places = find_columns(record, columns, where)
        if not places.keys() >= set(required):
            raise UserError(f"{where}: each line must have {' and '.join(required)}")
        if any(isinstance(values[place], list | dict) for place in places.values()):
            raise UserError(f"{where}: it has several values for one of {', '.join(places)}, but only one is allowed")
        yield where, {column: "" if values[place] is None else str(values[place]) for column, place in places.items()}


def read_delimited(path: Path, columns: Columns, required: list[str]) -> Rows:
    """Read a table whose fields are separated by tabs, commas or semicolons."""
    lines = read_lines(path)
    header = find_header(lines, columns, required)
    if not header:
        raise UserError(
            f"{path}: the header must name {' and '.join(required)}, separated by tabs, commas or semicolons"
        )
    delimiter = header.dialect["delimiter"]
    last_place = max(header.places.values())

    # This is not a for loop, because a quoted field may take more lines from `lines`, or give them back.
    while entry := next(lines, None):
        where, line = entry
        fields = line.rstrip("\r\n").split(delimiter)
        if '"' in line:
            lines, unread = itertools.tee(lines)
            try:
                fields = split_quoted_row(line, lines, header.dialect, header.places[required[0]])
            except csv.Error:  # the quotes are ordinary text, so go back to the line after this one
                lines = unread
            del unread  # otherwise it would keep every later line in memory

        is_blank = not "".join(fields).strip()
        if is_blank or fields == header.names:  # tables that were joined together repeat their header
            continue
        if len(fields) <= last_place or any(fields[len(header.names) :]):
            raise UserError(
                f"{where}: {len(fields)} fields where the header has {len(header.names)}. "
                f"A field that holds {delimiter!r} or a line break must be in double quotes"
            )
        yield where, {column: fields[place] for column, place in header.places.items()}


def find_header(lines: Lines, columns: Columns, required: list[str]) -> Header | None:
    """Take lines until one names the required columns. This skips a title, or Excel's `sep=;`, above the header."""
    for where, line in itertools.islice(lines, HEADER_LINES):
        for delimiter in "\t,;":
            # People who type a table often put a space after each comma.
            dialect: Json = {"delimiter": delimiter, "skipinitialspace": f"{delimiter} " in line}
            names = next(csv.reader([line[: csv.field_size_limit()]], **dialect))
            places = find_columns(names, columns, where)
            if places.keys() >= set(required):
                return Header(names, places, dialect)
    return None


def split_quoted_row(line: str, following: Lines, dialect: Json, key_place: int) -> list[str]:
    """Split a row that has double quotes into its fields. A quoted field may continue on the following lines.

    Raise csv.Error if the quotes do not close properly before the next row starts. They are then ordinary text, as in
    the caption `a 12" pizza`. `key_place` is the position of a column that is never empty, usually the image's path.
    """
    delimiter = dialect["delimiter"]

    def starts_a_row(text: str) -> bool:
        fields = text.split(delimiter)
        if len(fields) <= max(1, key_place):
            return False
        key = fields[key_place].strip(' "\r\n')
        # A caption seldom has a tab. It often has a comma, so in a CSV file the key must also look like an image.
        return bool(key) and (delimiter == "\t" or Path(key).suffix.lower() in Image.registered_extensions())

    following_texts = (text for _, text in following)
    continuation = itertools.takewhile(lambda text: not starts_a_row(text), following_texts)
    return next(csv.reader(itertools.chain([line], continuation), strict=True, **dialect))

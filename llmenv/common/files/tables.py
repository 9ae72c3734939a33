"""Rows with named fields, from delimited text or JSON Lines."""

import csv
import json
import re
from collections import deque
from collections.abc import Callable, Collection, Iterator
from functools import lru_cache, partial
from typing import Any, NamedTuple

from llmenv.common.errors import InputError
from llmenv.common.files.text import MAX_RECORD, TOO_LONG, Text

Fields = dict[str, Any]
"""Values by `column_key`. Only JSON has values that are not strings."""
Lines = Iterator[tuple[int, str]]

_SEPARATORS = "\t,;|"


class TextTable(NamedTuple):
    columns: list[str]
    """The names in the header, or in the first JSON objects."""
    records: Iterator[tuple[int, Any]]
    """Each row's line number and its unparsed form, which is cheap to pass over."""
    to_row: Callable[[Any], Fields | InputError]
    first: list[Fields]
    """The valid rows among the file's first lines."""

    @property
    def rows(self) -> Iterator[tuple[int, Fields | InputError]]:
        return ((number, self.to_row(record)) for number, record in self.records)

    def columns_with(self, test: Callable[[str], bool]) -> list[str]:
        """The columns in which a value among the first rows passes the test."""
        return [name for name in self.columns if any(test(cell(row, column_key(name))) for row in self.first)]


@lru_cache(1024)
def column_key(name: str) -> str:
    """A column's name without case, spaces or punctuation: `Puzzle ID` and `puzzle_id` are the same."""
    return re.sub(r"[\W_]", "", name).casefold() or name


def cell(row: Fields, key: str) -> str:
    """A field as text: empty if it is missing or null, and spaced if it is a JSON list."""
    value = row.get(key)
    if isinstance(value, list):
        return " ".join(map(str, value))
    return "" if value is None else str(value)


def open_table(
    text: Text, names: Collection[str], name_columns: Callable[[list[str]], list[str] | None]
) -> TextTable | None:
    """Read the text as a table, or return None if it is not one. Lines above the table are titles.

    A header is a line with one of `names`. For a file with no header, `name_columns` is shown a line's
    cells, and returns names for them if it knows them for a row.
    """
    if re.match(r"\s*\[\s*\{", "".join(text.head)):
        raise InputError(f"{text.name}: this is one JSON array; write one object a line (JSON Lines)")
    keys = set(map(column_key, names))
    objects = [row for line in text.head if isinstance(row := _json_object(line), dict)]
    for index, line in enumerate(text.head):
        if objects and line.lstrip().startswith("{"):
            columns = list(dict.fromkeys(name for row in objects for name in row))
            return _table(text, index, columns, _json_records, _json_row)
        if line.lstrip().startswith("#") or len(line) > MAX_RECORD:
            continue
        for separator in sorted(_SEPARATORS, key=line.count, reverse=True):
            cells = _cells(line, separator)
            if len(cells) < 2:
                continue
            if guessed := name_columns(cells):
                return _delimited_table(text, index, separator, guessed, header=False)
            if keys.intersection(map(column_key, cells)):
                return _delimited_table(text, index + 1, separator, cells, header=True)
    return None


def _table(
    text: Text,
    start: int,
    columns: list[str],
    split: Callable[[Lines], Iterator[tuple[int, Any]]],
    to_row: Callable[[Any], Fields | InputError],
) -> TextTable:
    first = [row for _, record in split(enumerate(text.head[start:], 1)) if isinstance(row := to_row(record), dict)]
    return TextTable(columns, split(text.lines(start)), to_row, first)


def _json_object(line: str) -> Fields | InputError:
    if len(line) > MAX_RECORD:
        return InputError(TOO_LONG)
    try:
        value = json.loads(line, strict=False)
    except json.JSONDecodeError as error:
        return InputError(f"bad JSON at column {error.pos + 1}: {error.msg.removesuffix(' at')}")
    except (RecursionError, ValueError):
        return InputError("the JSON is nested too deeply, or holds too long a number")
    return value if isinstance(value, dict) else InputError("the line is not a JSON object")


def _json_records(lines: Lines) -> Lines:
    return (item for item in lines if (line := item[1].lstrip()) and not line.startswith(("#", "//", "```")))


def _json_row(line: str) -> Fields | InputError:
    row = _json_object(line)
    return {column_key(name): value for name, value in row.items()} if isinstance(row, dict) else row


def _cells(line: str, separator: str) -> list[str]:
    # The csv module has one limit for the whole process, so it is only ever raised.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD))
    return [field.strip() for field in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]


def _delimited_table(text: Text, start: int, separator: str, columns: list[str], *, header: bool) -> TextTable:
    keys = [column_key(name) for name in columns]

    def to_row(fields: list[str] | InputError) -> Fields | InputError:
        if isinstance(fields, InputError):
            return fields
        cells = [field.strip() for field in fields]
        if header and any(cells[len(keys) :]):
            return InputError(f"the row has {len(cells)} fields, but the header has {len(keys)}")
        return dict.fromkeys(keys, "") | dict(zip(keys, cells, strict=False))

    return _table(text, start, columns, partial(_delimited_records, separator, columns), to_row)


def _delimited_records(separator: str, columns: list[str], lines: Lines) -> Iterator[tuple[int, Any]]:
    """The rows that are not blank, a repeated header or a comment."""
    for item in _split_rows(lines, separator):
        if not isinstance(fields := item[1], InputError):
            first = fields[0].strip() if fields else ""
            if first in ("", columns[0]) and (not any(cells := list(map(str.strip, fields))) or cells == columns):
                continue
            if len(fields) < len(columns) and first.startswith(("#", "```")):
                continue
        yield item


def _split_rows(lines: Lines, separator: str) -> Iterator[tuple[int, list[str] | InputError]]:
    """Split rows, which may span lines. A quote left open costs its own row, not those after it."""
    again: deque[tuple[int, str]] = deque()
    taken: list[tuple[int, str]] = []
    retried = size = 0

    def feed() -> Iterator[str]:
        nonlocal size
        while item := (again.popleft() if again else next(lines, None)):
            taken.append(item)
            size += len(item[1])
            if size > MAX_RECORD:
                raise InputError(TOO_LONG)
            yield item[1]

    while True:
        try:
            for fields in csv.reader(feed(), delimiter=separator, skipinitialspace=True, strict=True):
                yield taken[0][0], fields
                taken.clear()
                size = 0
            return
        except (csv.Error, InputError) as error:
            number, line = taken[0]
            if isinstance(error, InputError):
                yield number, error
            elif len(taken) == 1 and line.count('"') % 2 == 0:  # As in `"e4" is best`.
                yield number, _cells(line, separator)
            else:
                yield number, InputError("a quoted field is not closed")
            again.extendleft(item for item in reversed(taken[1:]) if item[0] > retried)
            retried = max(retried, taken[-1][0])  # No line is read more than twice.
            taken.clear()
            size = 0

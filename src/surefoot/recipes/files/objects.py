"""JSON and JSON Lines."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

from surefoot.errors import SurefootError
from surefoot.recipes.files import limits
from surefoot.recipes.files.columns import Column, listed, main_column, match_names, plain
from surefoot.recipes.files.decode import lines
from surefoot.recipes.files.headerless import match_content, with_split
from surefoot.recipes.files.rows import Row

# Not strict: a raw tab inside a string has only one meaning.
_DECODER = json.JSONDecoder(strict=False)
_GAP = re.compile(r"[\s,]*")
_VALUE = "value"
_HEAD_LINES = 20
_SPEAKERS = {"role", "from"}


def json_rows(path: Path, text: str, columns: Sequence[Column], *, by_line: bool) -> list[Row]:
    """Rows from JSON in any usual shape. `by_line` says that the name promises JSON Lines."""
    try:
        rows = _document(path, text, columns)
    except (ValueError, RecursionError) as error:
        rows = list(_json_lines(path, text))
        sound = sum(isinstance(row.values.get(_VALUE), dict | list) for row in rows)
        if not by_line and (sound <= len(rows) / 2 or text.lstrip().startswith("[")):
            place = f", line {error.lineno}" if isinstance(error, json.JSONDecodeError) else ""
            raise SurefootError(f"{path}{place}: {_reason(error)}. Fix the file.") from None
    return list(_picked(path, rows, rows, columns))


def json_line_rows(path: Path, text: Iterable[str], columns: Sequence[Column]) -> Iterator[Row]:
    """Rows from the lines of a JSON Lines file of any size. The first few show its fields."""
    rows = _json_lines(path, text)
    head = list(islice(rows, _HEAD_LINES))
    return _picked(path, head, chain(head, rows), columns)


def _reason(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno})"
    return "JSON that is nested too deeply, or holds too long a number"


def _json_lines(path: Path, text: str | Iterable[str]) -> Iterator[Row]:
    for line, content in lines(text):
        try:
            yield Row(path, line, {_VALUE: _DECODER.decode(content.removesuffix(","))})
        except (ValueError, RecursionError) as error:
            yield Row(path, line, {}, _reason(error))


def _document(path: Path, text: str, columns: Sequence[Column]) -> list[Row]:
    """One array, one object that holds the records, or values one after another."""
    rows, end = _values(path, text, 0, limit=2)
    if len(rows) == 1 and isinstance(rows[0][_VALUE], list):
        del rows  # Read again one item at a time, to learn their lines.
        return _values(path, text, text.index("[") + 1)[0]
    if len(rows) == 1 and isinstance(rows[0][_VALUE], dict):
        items = _unwrap(path, rows[0][_VALUE], columns)
        if items is not None:
            limits.check_row_count(path, len(items))
            return [Row(path, i, {_VALUE: item}, unit="record") for i, item in enumerate(items, 1)]
    return rows + _values(path, text, end)[0]


def _values(path: Path, text: str, start: int, limit: int | None = None) -> tuple[list[Row], int]:
    """The values from `start` to the end of the text or of its last array, and where they end."""
    rows: list[Row] = []
    line, counted = 1, 0
    while len(rows) != limit:
        gap = _GAP.match(text, start)
        assert gap
        start = gap.end()
        if start == len(text) or (text[start] == "]" and not text[start + 1 :].strip()):
            break
        line, counted = line + text.count("\n", counted, start), start
        value, start = _DECODER.raw_decode(text, start)
        rows.append(Row(path, line, {_VALUE: value}))
        limits.check_row_count(path, len(rows))
    return rows, start


def _unwrap(path: Path, document: dict[str, Any], columns: Sequence[Column]) -> list[Any] | None:
    """The records that a lone object holds, or None if it is itself the only record."""
    known = main_column(columns).known_as
    main = next((value for key, value in document.items() if plain(key) in known), None)
    lists = {key: value for key, value in document.items() if isinstance(value, list) and value}
    tables = [key for key, value in lists.items() if isinstance(value[0], dict)]
    nested = {name for column in columns if column.kind == "raw" for name in column.known_as}
    is_chat = any(plain(key) in nested and lists[key][0].keys() & _SPEAKERS for key in tables)
    if isinstance(main, str) or is_chat:
        return None
    if len(tables) > 1:
        raise SurefootError(
            f"{path} holds several lists of records: {listed(tables)}. Save each in a file of "
            "its own, such as train.json and test.json in one folder."
        )
    if tables:
        return lists[tables[0]]
    if {"columns", "data"} <= lists.keys() and all(isinstance(r, list) for r in lists["data"]):
        return [dict(zip(map(str, lists["columns"]), r, strict=False)) for r in lists["data"]]
    if lists:
        if len(set(map(len, lists.values()))) > 1:
            raise SurefootError(f"{path}: the lists {listed(list(lists))} differ in length.")
        return [dict(zip(lists, cells, strict=True)) for cells in zip(*lists.values(), strict=True)]
    if not document or not all(isinstance(value, dict) for value in document.values()):
        return None
    if main is None:
        return [{"id": key, **record} for key, record in document.items()]
    # pandas writes {"text": {"0": …, "1": …}, "label": {"0": …}} by default.
    return [{name: cells.get(key) for name, cells in document.items()} for key in main]


def _picked(
    path: Path, sample_rows: list[Row], rows: Iterable[Row], columns: Sequence[Column]
) -> Iterator[Row]:
    """The rows, each with the wanted fields in place of its JSON value."""
    items = [row[_VALUE] for row in sample_rows if not row.problem]
    keys: dict[str, Any] = {}
    shape: type = str
    if objects := [item for item in items if isinstance(item, dict)]:
        shape = dict
        # The first spelling of each key stands for the others.
        spellings: dict[str, str] = {}
        for item in objects:
            for key in item:
                spellings.setdefault(plain(key), key)
        fields = list(dict.fromkeys([*objects[0], *spellings.values()]))
        keys = {role: fields[i] for role, i in match_names(path, fields, columns).items()}
        keys = with_split(keys, columns, objects[0], lambda key: (o.get(key) for o in objects))
    elif arrays := [item for item in items if isinstance(item, list) and item]:
        shape = list
        sample = [list(map(str, item)) for item in arrays[:200] if len(item) == len(arrays[0])]
        keys = match_content(path, sample, columns)
    for row in rows:
        value, row.values = row.values.get(_VALUE), {}
        if row.problem or not isinstance(value, shape):
            row.problem = (
                row.problem
                or f"not a JSON {'array' if shape is list else 'object'} with the columns"
            )
        elif isinstance(value, dict):
            row.values = {role: _field(value, key) for role, key in keys.items()}
        elif isinstance(value, list):
            row.values = {role: value[i] for role, i in keys.items() if i < len(value)}
        else:
            row.values = {main_column(columns).role: value}
        yield row


def _field(item: dict[str, Any], key: str) -> Any:
    if key in item:
        return item[key]
    return next((value for name, value in item.items() if plain(name) == plain(key)), None)

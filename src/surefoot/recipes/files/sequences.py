"""FASTA and .smi: one text a record, with whatever else is written beside it."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

from surefoot.errors import SurefootError
from surefoot.recipes.files.columns import Column, main_column, match_names, plain
from surefoot.recipes.files.decode import lines
from surefoot.recipes.files.rows import Row

# A bare value may hold a decimal comma, so a comma ends it only where another key follows.
_PAIR = re.compile(
    r"""(?<![\w-])([\w-]++) *=(?: *(?![\w-]++=))?"""
    r"""(?:"([^"]*)"|'([^']*)'|((?:(?!,[\w-]++=)[^\s|;\]])*+))"""
)
_HEAD_RECORDS = 1000
_UNIPROT_KEYS = {"os", "ox", "gn", "pe", "sv"}


def fasta_rows(
    path: Path, text: Iterable[str], columns: Sequence[Column], *, whole: bool
) -> Iterator[Row]:
    """Records whose other columns are `id`, `description` and the header's `key=value` pairs."""
    main = main_column(columns)
    others = [column for column in columns if column is not main]
    records = _fasta_records(path, text)
    rows = list(islice(records, None if whole else _HEAD_RECORDS))
    keys = dict.fromkeys(key for row in rows for key in row.values)
    chosen = {name for column in others for name in column.known_as}
    fields = [key for key in keys if key != ">" and (key in chosen or key not in _UNIPROT_KEYS)]
    required = [column for column in others if column.required and column.override is None]
    if rows and required and set(fields) <= {"id", "name", "description", "set", "split"}:
        role = required[0].role
        raise SurefootError(
            f"{path} has no {role} in its FASTA headers. Write each as: >name {role}=VALUE"
        )
    positions = match_names(path, fields, others) if rows else {}
    for row in chain(rows, records):
        values = {role: row.values.get(fields[i]) for role, i in positions.items()}
        row.values = {main.role: row.values.get(">"), **values}
        yield row


def _fasta_records(path: Path, text: Iterable[str]) -> Iterator[Row]:
    """Rows with every field of the header, and the sequence under `>`, which no key can be."""
    row: Row | None = None
    parts: list[str] = []
    for line, content in lines(chain(text, [">"])):
        if content.startswith(">"):
            if row:
                # A final * is the stop codon of a translated gene, not a residue.
                row.values[">"] = "".join(parts).removesuffix("*")
                yield row
            row, parts = Row(path, line, _header_fields(content[1:].strip())), []
        elif content.startswith((";", "#")) and (row is None or " " in content or ";" in content):
            continue  # A comment. In SaProt's tokens, # may also start a line of a sequence.
        elif row:
            parts.extend(content.split())
        else:
            yield Row(path, line, {}, "text before the first FASTA header, which starts with >")


def _header_fields(header: str) -> dict[str, str]:
    name = header.split(maxsplit=1)[0] if header else ""
    fields = {"id": name, "name": name, "description": header}
    for key, *values in _PAIR.findall(header):
        fields[plain(key)] = "".join(values).rstrip(",")
    return fields


def smi_rows(path: Path, text: str, columns: Sequence[Column]) -> Iterator[Row]:
    """Lines of a SMILES and perhaps a name, or the columns that a header on top names."""
    main = main_column(columns)
    named = [c.role for c in columns if c is not main and {"name", "id"} & set(c.known_as)]
    place = max(main.position or 0, 0)
    positions = {main.role: place} | dict.fromkeys(named[:1], 0 if place else 1)
    width, first = place + 2, True
    for line, content in lines(text):
        fields = re.split(r"[\s,;]+", content.lstrip("# ")) if first else []
        if any(plain(field) in main.known_as for field in fields) and not content.startswith("# "):
            positions, width, first = match_names(path, fields, columns), len(fields), False
        elif not content.startswith("#"):
            first = False
            # No SMILES holds white space, a comma or a semicolon; a name at the end may.
            cells = re.split(r" *[\t,;] *|\s+", content, maxsplit=max(width - 1, 1))
            yield Row(path, line, {r: cells[i] for r, i in positions.items() if i < len(cells)})

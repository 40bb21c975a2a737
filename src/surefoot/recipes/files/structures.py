"""SDF, through RDKit: each molecule as SMILES, with its title and its data fields."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from surefoot.errors import need
from surefoot.recipes.files.columns import Column, main_column, match_names
from surefoot.recipes.files.decode import raw_lines
from surefoot.recipes.files.rows import Row

_STRUCTURE = ">"  # which no field's name can hold


def sdf_rows(path: Path, text: str, columns: Sequence[Column]) -> list[Row]:
    """The structure fills the main column. `name` is the title, unless a field has that name."""
    main = main_column(columns)
    rows = [_molecule(path, line, record) for line, record in _records(text)]
    if all(row.problem for row in rows):
        return rows
    fields = list(dict.fromkeys(key for row in rows for key in row.values if key != _STRUCTURE))
    positions = match_names(path, fields, [column for column in columns if column is not main])
    for row in rows:
        values = {role: row.values.get(fields[i]) for role, i in positions.items()}
        row.values = {main.role: row.values.get(_STRUCTURE), **values}
    return rows


def _records(text: str) -> Iterator[tuple[int, str]]:
    """Cut here and not by RDKit, so that a bad record is named by its line."""
    lines: list[str] = []
    for number, line in enumerate(raw_lines(text + "\n$$$$"), 1):
        if not line.startswith("$$$$"):
            lines.append(line)
            continue
        if (record := "".join(lines)).strip():
            yield number - len(lines), record
        lines = []


def _molecule(path: Path, line: int, record: str) -> Row:
    chem, base = need("rdkit.Chem", "molecule"), need("rdkit.rdBase", "molecule")
    with base.BlockLogs():
        supplier = chem.SDMolSupplier()
        supplier.SetData(f"{record}\n$$$$\n".encode(errors="replace"))
        molecule = next(supplier, None)
        if molecule is None:
            return Row(path, line, {}, "RDKit cannot read this SDF record as a valid molecule")
        fields = {name: molecule.GetProp(name) for name in molecule.GetPropNames()}
        title = {"name": molecule.GetProp("_Name")}
        return Row(path, line, title | fields | {_STRUCTURE: chem.MolToSmiles(molecule)})

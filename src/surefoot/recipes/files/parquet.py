"""Parquet, through pyarrow. Only the wanted columns are unpacked."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from surefoot.errors import SurefootError, need
from surefoot.recipes.files import limits
from surefoot.recipes.files.columns import Column, match_names
from surefoot.recipes.files.decode import DataFile
from surefoot.recipes.files.rows import Row


def parquet_rows(data: DataFile, columns: Sequence[Column]) -> Iterator[Row]:
    """The file's rows, numbered from 1."""
    arrow, parquet = need("pyarrow", "parquet"), need("pyarrow.parquet", "parquet")
    if data.whole:
        data.measure()
    with data.unpacked() as raw:
        try:
            file = parquet.ParquetFile(raw, buffer_size=2**20, pre_buffer=False)
            yield from _rows(data.path, file, columns, limited=data.whole)
        except (arrow.ArrowException, OSError, UnicodeDecodeError) as error:
            raise SurefootError(f"{data.path} is not a sound Parquet file: {error}") from None


def _rows(path: Path, file: Any, columns: Sequence[Column], *, limited: bool) -> Iterator[Row]:
    if limited:
        limits.check_row_count(path, file.metadata.num_rows)
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        limits.check_bytes(path, sum(group.total_byte_size for group in groups))
    fields = file.schema_arrow.names
    names = {role: fields[i] for role, i in match_names(path, fields, columns).items()}
    count = size = 0
    for batch in file.iter_batches(256, columns=list(names.values()), use_threads=False):
        # A repeated value is stored once, so the sizes in the footer do not bound this.
        size += batch.nbytes
        limits.check_bytes(path, size if limited else 0)
        for record in batch.to_pylist():
            count += 1
            values = {role: _text(record[name]) for role, name in names.items()}
            yield Row(path, count, values, unit="row")


def _text(value: Any) -> Any:
    """Older writers store strings as plain bytes."""
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else value

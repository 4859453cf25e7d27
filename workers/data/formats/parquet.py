"""Parquet files, read a column at a time so that the data is held only once."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from workers.data.arrow import data_columns, from_chunks
from workers.data.formats.limits import MEBIBYTE, check_expansion, check_memory, check_width
from workers.data.formats.table import FileTable, Options

_VALUES_AT_ONCE = 2**20


def read_parquet(path: Path, options: Options) -> FileTable:
    try:
        metadata = pq.read_metadata(path)
        widest = _check_size(metadata, path.stat().st_size)
        schema = metadata.schema.to_arrow_schema()
        names = options.select(data_columns(schema))
        # As a dictionary, a long text that repeats is held once.
        flat = {c.name for c in schema if not getattr(c.type, "storage_type", c.type).num_fields}
        opening = {"metadata": metadata, "buffer_size": MEBIBYTE, "pre_buffer": False}
        with (
            pq.ParquetFile(path, read_dictionary=list(flat), **opening) as file,
            pq.ParquetFile(path, coerce_int96_timestamp_unit="us", **opening) as coarse_file,
        ):
            columns, coarse_schema = {}, coarse_file.schema_arrow
            for name in names:
                kind = schema.field(name).type
                rows = _VALUES_AT_ONCE if name in flat else max(1, _VALUES_AT_ONCE // widest)
                columns[name] = _read_column(file, name, kind, rows)
                if coarse_schema.field(name).type != kind:
                    coarse = _read_column(coarse_file, name, kind, rows)
                    columns[name] = _without_overflow(columns[name], coarse)
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"The Parquet data is damaged or cut short ({error}).") from error
    finally:
        pa.default_memory_pool().release_unused()
    return FileTable(columns, metadata.num_rows)


def _check_size(metadata: Any, size: int) -> int:
    """The most values that a column has in an average row."""
    check_width(metadata.num_columns)
    groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    chunks = [(g.column(index), g.num_rows) for g in groups for index in range(g.num_columns)]
    values = max(sum(c.num_values for c, _ in chunks), metadata.num_rows * metadata.num_columns)
    check_expansion(size, max(values, sum(c.total_uncompressed_size for c, _ in chunks)))
    check_memory(8 * values)
    return max([1, *(chunk.num_values // rows for chunk, rows in chunks if rows)])


def _read_column(file: Any, name: str, kind: Any, batch_rows: int) -> np.ndarray:
    batches = file.iter_batches(batch_rows, columns=[name], use_threads=False)
    column = from_chunks(name, kind, (batch[name] for batch in batches), file.metadata.num_rows)
    return column if column.flags.writeable else column.copy()


def _without_overflow(fine: np.ndarray, coarse: np.ndarray) -> np.ndarray:
    """Spark's INT96 times have any year, but 64 bits of nanoseconds span only 1677 to 2262."""
    rounded = fine.astype(coarse.dtype)
    turns = np.rint((coarse.view(np.int64) - rounded.view(np.int64)) / (2**64 / 1000))
    # Older pyarrow writes times before 1970 so that it is `coarse` that is one turn off. A real
    # time one turn ahead is in whole microseconds, which shows in the last digits of `fine`.
    is_old_arrow = (turns == 1) & (fine.view(np.int64) % 1000 != -(2**64) % 1000)
    overflowed = (turns != 0) & ~is_old_arrow
    return np.where(overflowed, coarse, rounded) if overflowed.any() else fine

"""Folders of Parquet files for the tests."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from workers.readers import Ragged


def write(path, columns, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, **options)
    return path


def write_parts(folder, columns, files, group_rows=None):
    """The rows in order, in files of about one size. A matrix becomes a column of fixed lists."""
    table = pa.table({name: _to_arrow(column) for name, column in columns.items()})
    edges = np.linspace(0, len(table), files + 1).astype(int)
    for part in range(files):
        rows = table[edges[part] : edges[part + 1]]
        write(folder / f"part.{part}.parquet", rows, row_group_size=group_rows)
    return folder


def _to_arrow(column):
    if getattr(column, "ndim", 1) == 1:
        return column
    return pa.FixedSizeListArray.from_arrays(column.ravel(), column.shape[1])


def lists(batch):
    """Each column as a Python list."""
    return {
        name: [row.tolist() for row in np.split(column.values, column.offsets[1:])]
        if isinstance(column, Ragged)
        else column.tolist()
        for name, column in batch.items()
    }


def whole(data):
    return lists(data[np.arange(len(data))])

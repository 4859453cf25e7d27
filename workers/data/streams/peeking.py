"""The columns of Parquet files, before it is known which of them are wanted."""

from functools import partial
from typing import Any

import pyarrow as pa

from workers.data.arrow import data_columns
from workers.data.formats.files import naming
from workers.data.streams.files import naming_damage, open_parquet, read_footer
from workers.data.streams.listing import list_files, partitions
from workers.data.streams.schema import plain_type, require_readable
from workers.system.urls import retrying


def column_types(source: Any) -> dict[str, Any]:
    """Those of the first file that has rows. Opening the stream compares the others with it."""
    files = list_files(source)
    for (location, _), partition in zip(files, partitions(files), strict=True):
        with naming_damage(location):
            metadata = retrying(partial(read_footer, location), location).metadata
        if metadata.num_rows:
            stored = open_parquet(pa.BufferReader(b""), metadata).schema_arrow
            with naming(location):
                types = {name: plain_type(stored.field(name).type) for name in data_columns(stored)}
            return types | {name: x.type for name, x in partition.items() if name not in types}
    raise ValueError(f"{source} has no rows of data.")


def is_readable(kind: Any) -> bool:
    try:
        require_readable([""], {"": kind})
    except ValueError:
        return False
    return True

"""The columns of Parquet files, before it is known which of them are wanted."""

from typing import Any

from workers.data.streams.listing import list_files, partitions
from workers.data.streams.opening import survey_file
from workers.data.streams.schema import require_readable


def column_types(source: Any) -> dict[str, Any]:
    """Those of the first file that has rows. Opening the stream compares the others with it."""
    files = list_files(source)
    for file, partition in zip(files, partitions(files), strict=True):
        if (survey := survey_file(file, partition, columns=())).file.rows:
            return survey.types
    raise ValueError(f"{source} has no rows of data.")


def is_readable(kind: Any) -> bool:
    try:
        require_readable([""], {"": kind})
    except ValueError:
        return False
    return True

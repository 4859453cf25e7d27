"""Data for a `Job`: files, DataFrames and other libraries' data sets."""

from workers.data.datasets import from_rows
from workers.data.formats.files import read

__all__ = ["from_rows", "read"]

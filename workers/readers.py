"""Data for a `Job`: files, DataFrames and other libraries' data sets."""

from workers.data.datasets import from_rows
from workers.data.formats.files import read
from workers.data.ragged import Ragged
from workers.data.streams import stream

__all__ = ["Ragged", "from_rows", "read", "stream"]

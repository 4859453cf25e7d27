"""`merge_rows`, which is defined in `tapes.kernels.rows`."""

from tapes.kernels.rows import merge_rows as merge_rows

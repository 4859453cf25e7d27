"""The arithmetic under the layers: arrays in, arrays out, and no tapes.

Other packages use only the names that this module exports.
"""

from tapes.kernels.products import has_avx2_alone
from tapes.kernels.routine import plain_only
from tapes.kernels.rows import ALL, move_rows, take_rows

__all__ = ["ALL", "has_avx2_alone", "move_rows", "plain_only", "take_rows"]

"""Every layer and loss as a case for the checker, in a file for each family."""

from tests.tapes.nn.layer_table import maps, rows, sequences

CASES = [*rows.CASES, *maps.CASES, *sequences.CASES]

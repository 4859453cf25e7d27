"""Every built-in layer and loss at ordinary shapes, in a file for each family."""

from scripts.benchmarks.layer_cases import feature_maps, rows, sequences

CASES = rows.CASES | feature_maps.CASES | sequences.CASES

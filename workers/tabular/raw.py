"""A recipe's encodings as NumPy code that can be traced, on the types that ONNX has.

Numbers are float64, and so are dates, as seconds since 1970; a missing one is NaN. Categories and
text ids are strings, of which a missing one is empty. Other ids are int64, or `MISSING`.
"""

from typing import Any

import numpy as np

from tapes.export.rules.tables import translate
from tapes.nn.keys import MISSING
from workers.data.columns import Arrays
from workers.data.ragged import from_lengths
from workers.tabular.columns import UNKNOWN, CategoricalFeature, NumericFeature, calendar, numbers
from workers.tabular.encoding import Encoder
from workers.tabular.logs.encoding import LogEncoder
from workers.tabular.logs.features import SECONDS, Clock, Ids, Quantity, bounded_and_logged

_ROWS = 16  # of an example


def encode(encoder: Encoder | LogEncoder, raw: Arrays) -> Arrays:
    batch: Arrays = {}
    if encoder.numeric:
        batch["numbers"] = np.hstack([_numbers(each, raw[each.name]) for each in encoder.numeric])
    if isinstance(encoder, LogEncoder):
        batch |= {f"ids {place}": raw[each.name] for place, each in enumerate(encoder.ids)}
    elif encoder.categorical:
        codes = np.column_stack([_codes(each, raw[each.name]) for each in encoder.categorical])
        batch["categories"] = encoder.embedding_rows(codes)
    return batch


def _numbers(feature: NumericFeature | Quantity | Clock, column: Any) -> Any:
    if column.dtype.kind == "i":  # it is an id too
        column = np.where(column == MISSING, np.nan, column)
    if isinstance(feature, Clock):
        return feature.waves(np.floor(column / (feature.ticks or 1)))
    matrix = column.reshape(len(column), -1)
    if isinstance(feature, Quantity):
        return feature.scale(bounded_and_logged(matrix, feature.bounds, feature.is_logged))
    if feature.kind == "date":
        return feature.scale(calendar(matrix / SECONDS["day"]))
    return feature.scale(numbers(matrix, feature.bounds))


def _codes(feature: CategoricalFeature, column: Any) -> Any:
    """ONNX cannot fold a text, so the usual other spellings are listed."""
    labels = [*filter(None, feature.labels), "", "nan"]
    cases = str, str.lower, str.upper, str.title
    known = np.array(sorted({case(label) for label in labels for case in cases}), object)
    return translate(column, known, feature.encode(known), UNKNOWN)


def example(encoder: Encoder | LogEncoder, model: Any) -> dict[str, Any]:
    """Made-up rows, since the data may be gone: numbers near their means, known ids, and gaps."""
    rng, raw = np.random.default_rng(0), dict[str, Any]()
    for feature in encoder.numeric:
        column = raw[feature.name] = _some_numbers(feature, rng)
        column[rng.random(column.shape) < 0.1] = np.nan
    if isinstance(encoder, Encoder):
        for each in encoder.categorical:
            raw[each.name] = rng.choice(np.array([*filter(None, each.labels), "", "?"]), _ROWS)
    else:
        for ids, table in zip(encoder.ids, model.tables.values(), strict=True):
            raw[ids.name] = _some_ids(ids, table.keys, rng)
    return raw


def _some_numbers(feature: NumericFeature | Quantity | Clock, rng: np.random.Generator) -> Any:
    if isinstance(feature, Clock):
        return rng.uniform(1e9, 2e9, _ROWS) * (feature.ticks or 1)
    width, unit = len(feature.mean), 1
    if feature.kind == "date":
        width, unit = width // calendar(np.zeros((1, 1))).size, SECONDS["day"]
    values = unit * rng.normal(feature.mean[:width], feature.deviation[:width], (_ROWS, width))
    return values[:, 0] if width == 1 else values


def _some_ids(ids: Ids, keys: np.ndarray, rng: np.random.Generator) -> Any:
    if ids.keys == "text":
        values = np.array([None, "new"] * (_ROWS // 2), object)
    else:
        values = rng.choice(np.append(keys[:_ROWS], [MISSING, 0]), _ROWS)
    return from_lengths(values, np.ones(_ROWS, np.int64)) if ids.is_list else values

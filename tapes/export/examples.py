"""The example as ONNX's inputs, and batches of other sizes made from it."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from tapes.compiler.trees import map_leaves
from tapes.devices import to_host
from tapes.export.graph import is_text
from tapes.nn.keys import keys_of

BATCH = "batch"


class Example:
    """State: the `columns`, each an array or a `(values, offsets)` pair; `axes`, the name of each
    input's first axis; `lengths`, that of its second if it is free; and `widths`, the size of each
    of those. The values of each list column have an axis of their own.
    """

    def __init__(self, example: Any, lengths: Mapping[str, str]) -> None:
        self._is_dict = isinstance(example, Mapping)
        given = example if self._is_dict else {"x": example}
        self.columns = {name: _checked(name, column) for name, column in given.items()}
        self.arrays = dict(_flat(self.columns))
        lists = {f"{name}.values" for name, x in self.columns.items() if isinstance(x, tuple)}
        self.axes = {name: name if name in lists else BATCH for name in self.arrays}
        rows = {name: len(x) for name, x in self.arrays.items() if name not in lists}
        if len(set(rows.values())) != 1:
            raise ValueError(
                f"The example needs columns with equally many rows, not {rows}. Give flat ids and "
                "their offsets as one column, a (values, offsets) pair."
            )
        self.lengths, self.widths = lengths, self._widths(lengths)

    def _widths(self, lengths: Mapping[str, str]) -> dict[str, int]:
        if not isinstance(lengths, Mapping):
            raise TypeError("lengths must name each input's second axis, as in {'x': 'words'}.")
        shapes = {name: x.shape for name, x in self.arrays.items() if x.ndim > 1 and x.shape[1]}
        widths: dict[str, int] = {}
        for name, axis in lengths.items():
            if name not in shapes:
                raise ValueError(f"lengths has {name!r}, but only {[*shapes]} have a second axis.")
            if not isinstance(axis, str) or axis in ("", BATCH, *self.axes.values()):
                raise ValueError(f"lengths needs a new name for {name!r}'s axis, not {axis!r}.")
            if widths.setdefault(axis, shapes[name][1]) != shapes[name][1]:
                raise ValueError(f"The example's inputs differ in the axis {axis!r}: {shapes}.")
        return widths

    def tie_equal_lists(self) -> bool:
        """Give one axis to list columns that are cut alike. Returns whether there are any."""
        before, first = dict(self.axes), dict[Any, str]()
        for name, column in self.columns.items():
            if isinstance(column, tuple):
                cuts = len(column[0]), column[1].tobytes()
                self.axes[f"{name}.values"] = first.setdefault(cuts, f"{name}.values")
        return self.axes != before

    def sizes(self, rows: int, extra: int = 0) -> dict[str, int]:
        """A length for each axis. Each has another multiple of `extra`, to tell them apart."""
        axes = dict.fromkeys([BATCH, *self.axes.values(), *self.widths])
        return {axis: rows + place * (extra + 2) for place, axis in enumerate(axes)}

    def traced_sizes(self) -> list[dict[str, int]]:
        """Three sizes for each axis. Free lengths end at the example's, which the model takes."""
        sizes = [self.sizes(2), self.sizes(3), self.sizes(5, extra=1)]
        for axis, width in self.widths.items():
            shift = max(width - sizes[-1][axis], 2 - sizes[0][axis])
            for each in sizes:
                each[axis] += shift
        return sizes

    def resized(self, sizes: Mapping[str, int]) -> dict[str, np.ndarray]:
        """The inputs, with rows repeated or left out. Lists are cut anew."""
        inputs = {}
        for name, array in self.arrays.items():
            inputs[name] = array[np.arange(sizes[self.axes[name]]) % len(array)]
        for name, axis in self.lengths.items():
            inputs[name] = inputs[name].take(range(sizes[axis]), axis=1, mode="wrap")
        for name, column in self.columns.items():
            if isinstance(column, tuple):
                length = len(inputs[f"{name}.values"])
                starts = np.random.default_rng(0).integers(length + 1, size=sizes[BATCH] - 1)
                inputs[f"{name}.offsets"] = np.append(0, np.sort(starts)).astype(column[1].dtype)
        return inputs

    def argument(self, inputs: Mapping[str, Any], wrap: Callable[[str, Any], Any]) -> Any:
        """The model's argument, with `wrap(name, array)` for each of the `inputs`."""
        names = iter(self.arrays)
        columns = map_leaves(lambda _: wrap(name := next(names), inputs[name]), self.columns)
        return columns if self._is_dict else columns["x"]

    def texts(self) -> Iterator[str]:
        for array in self.arrays.values():
            if is_text(array.dtype):
                yield from filter(None, array.ravel().tolist())


def _flat(columns: Mapping[str, Any]) -> Iterator[tuple[str, np.ndarray]]:
    for name, column in columns.items():
        if isinstance(column, tuple):
            yield from zip([f"{name}.values", f"{name}.offsets"], column, strict=True)
        else:
            yield name, column


def _checked(name: Any, column: Any) -> Any:
    if not isinstance(name, str) or not name:
        raise TypeError(f"The example's columns need names, and {name!r} is none.")
    if not isinstance(column, tuple):
        return _as_input(name, column)
    column = map_leaves(lambda part: _as_input(name, part), column)
    if len(column) != 2 or column[1].ndim != 1 or column[1].dtype.kind not in "iu":
        raise TypeError(
            f"The example's {name!r} is a tuple, but not (values, offsets). For several arguments, "
            "give a dict and export a function such as lambda batch: model(batch['a'], batch['b'])."
        )
    return column


def _as_input(name: str, column: Any) -> np.ndarray:
    """Integers with gaps become their keys, as ONNX has no other way to hold them."""
    if not hasattr(column, "dtype"):
        raise TypeError(f"The example's {name!r} must be an array, not {type(column).__name__}.")
    array = to_host(column)
    if not array.ndim or not len(array):
        raise ValueError(
            f"The example's {name!r} needs a first axis with at least one row, but has shape "
            f"{array.shape}."
        )
    if isinstance(column, np.ma.MaskedArray):
        raise TypeError(f"The example's {name!r} is masked, and ONNX has no masks. Fill its gaps.")
    if array.dtype == object and not all(x is None or isinstance(x, str) for x in array.flat):
        if any(isinstance(x, str | bytes) for x in array.flat):
            raise TypeError(f"The example's {name!r} must hold only str and None, or no text.")
        return keys_of(array)
    return array

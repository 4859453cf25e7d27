"""Cutting ids into bags, and pooling each bag's rows."""

from typing import Any

import numpy as np

from tapes.core.dispatch import array_of
from tapes.devices import Array, ArrayModule, array_module, from_tensor, to_device, to_host
from tapes.devices.recording import recorded
from tapes.kernels.rows import argmax_by_id
from tapes.nn.module import Module
from tapes.ops.rows import sum_by_id

_argmax_by_id = recorded(argmax_by_id)


def _title(layer: Module | str) -> str:
    return layer if isinstance(layer, str) else type(layer).__name__


class Bags:
    """The input of a bag layer: a matrix of ids, or flat ids and where each bag starts."""

    def __init__(
        self, layer: Module | str, ids: Array, offsets: Any, has_end: bool = False
    ) -> None:
        self.ids, self._offsets, self._has_end = ids, offsets, has_end
        self._layer = _title(layer)
        if ids.ndim != (2 if offsets is None else 1):
            raise ValueError(
                f"{self._layer} takes a matrix of ids, or flat ids with offsets; not shape "
                f"{ids.shape} {'without' if offsets is None else 'with'} offsets."
            )

    @staticmethod
    def check_mode(layer: Module | str, mode: str) -> None:
        if mode not in ("sum", "mean", "max"):
            kind = _title(layer)
            raise ValueError(f"{kind}: mode must be 'sum', 'mean' or 'max', not {mode!r}.")

    def cut(self, xp: ArrayModule) -> tuple[Array, int]:
        """The bag of each id, and the number of bags."""
        if self._offsets is None:
            return xp.arange(len(self.ids)).repeat(self.ids.shape[1]), len(self.ids)
        offsets = to_host(array_of(self._offsets))
        bags = to_device(bag_of_each_id(self._layer, len(self.ids), offsets), xp)
        return bags, max(len(offsets) - self._has_end, 0)

    def pool(self, rows: Any, mode: str, weights: Any, padding: int | None = None) -> Any:
        """Reduce `rows`, one for each id, to one for each bag."""
        ids, xp = self.ids, array_module(array_of(rows))
        if weights is not None:
            if mode != "sum" or np.shape(weights) != ids.shape:
                raise ValueError(
                    f"{self._layer}: per_sample_weights need mode='sum' and the ids' shape "
                    f"{ids.shape}, not {mode!r} and {np.shape(weights)}."
                )
            scales = np.reshape(from_tensor(weights), (-1, 1)).astype(rows.dtype)
            rows = rows * (to_device(scales, xp) if isinstance(scales, np.ndarray) else scales)

        bags, count = self.cut(xp)
        if padding is not None:  # padding goes to one more bag, which is dropped
            bags = xp.where(to_device(ids, xp).ravel() == padding, count, bags)
        return _reduce_bags(rows, bags, count + 1, mode)[:count]


@recorded
def bag_of_each_id(layer: str, length: int, offsets: Array) -> Array:
    """The bag of each id."""
    if offsets.ndim == 1 and offsets.dtype.kind in "iu":
        edges = np.append(offsets.astype(np.int64), length)
        if edges[0] == 0 and (sizes := np.diff(edges)).min(initial=0) == 0:
            return np.arange(len(offsets)).repeat(sizes)
    raise ValueError(
        f"{layer}: offsets must be integers that rise from 0 to at most the number of "
        f"ids, {length}; not {offsets}."
    )


def _reduce_bags(rows: Any, bags: Array, count: int, mode: str) -> Any:
    x = array_of(rows)
    xp = array_module(x)
    if mode == "max":
        return _bag_maxima(rows, bags, count)
    sums = sum_by_id(rows, bags, count=count)
    if mode == "sum":
        return sums
    return sums / xp.maximum(sum_by_id(xp.ones((len(x), 1), x.dtype), bags, count=count), 1)


def _bag_maxima(rows: Any, bags: Array, count: int) -> Any:
    x = array_of(rows)
    xp, width = array_module(x), x.shape[1]
    padded = np.concatenate([rows, xp.zeros((1, width), x.dtype)])
    return padded[_argmax_by_id(x, bags, count), xp.arange(width)]

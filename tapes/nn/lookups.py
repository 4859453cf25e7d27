"""Reading the rows that ids name, from a dense or a sparse table."""

from typing import Any

import numpy as np

from tapes.core.dispatch import array_of, arrays_of, shape_of, value_of
from tapes.core.primitive import defines
from tapes.core.tables import Table
from tapes.core.tape import closing_intermediates
from tapes.devices import Array, array_module, check_range, on_host, to_device, to_host
from tapes.devices.recording import recorded
from tapes.kernels.rows import distinct
from tapes.ops.elementwise import unchanged
from tapes.ops.rows import look_up, take_rows


def rows_of(
    reader: str,
    weight: Any,
    input: Any,
    frozen_row: int | None,
    max_norm: float | None,
    norm_type: float,
    scale_grad_by_freq: bool,
) -> Any:
    """`weight[input]`, with an embedding's options. Errors name the `reader`."""
    if max_norm is not None and not max_norm > 0:
        raise ValueError(f"{reader}: max_norm must be positive, not {max_norm}.")
    ids, shape = array_of(input), shape_of(weight)
    title = f"{reader} {getattr(weight, 'name', '') or 'weight'!r} of shape {shape}"

    def read() -> Any:
        if isinstance(weight, Table):
            rows = look_up(weight, ids, fetch=_Fetcher(weight, title).fetch, frozen_row=frozen_row)
        else:
            rows = take_rows(weight, checked_ids(ids, shape[0], title), frozen_row=frozen_row)
        if max_norm is not None:
            rows = _limit_norms(rows, limit=float(max_norm), order=float(norm_type))
        return _share_by_count(rows, ids) if scale_grad_by_freq else rows

    return closing_intermediates(read)


class _Fetcher:
    def __init__(self, weight: Table, title: str) -> None:
        self.weight, self._title = weight, title

    def fetch(self, ids: Array) -> tuple[Array, Array, Array]:
        """The distinct ids, their rows, and each id's place among those."""
        table = self.weight
        unique, inverse = self._distinct(_integers(ids, self._title).ravel())
        rows = table.rows(unique) if len(unique) else np.empty((0, table.shape[1]), table.dtype)
        xp = array_module(ids, rows)
        return unique, to_device(rows, xp), to_device(inverse, xp).reshape(ids.shape)

    def _distinct(self, ids: Array) -> tuple[Array, Array]:
        """The checked ids in order and once each, on the host; and each id's place among those."""
        count = len(self.weight)
        if on_host(ids):
            return distinct(checked_ids(ids, count, self._title), count)
        unique, inverse = array_module(ids).unique(ids, return_inverse=True)
        return checked_ids(to_host(unique), count, self._title), inverse


@recorded
def checked_ids(ids: Array, count: int, title: str) -> Array:
    """The ids as a private int64 array."""
    check_range(_integers(ids, title), 0, count, f"{title}: id")
    return ids.astype(np.int64)


def _integers(ids: Array, title: str) -> Array:
    if ids.dtype.kind not in "iu" and ids.size:
        flat = to_host(ids).ravel()
        culprit = flat[np.argmax(flat != np.round(flat)) if ids.dtype.kind == "f" else 0]
        raise TypeError(
            f"{title}: id {culprit} is {ids.dtype}, not an integer. Keep ids in an "
            "integer column, or convert them with .astype(np.int64)."
        )
    return ids


@defines(arrays_of)
def _limit_norms(rows: Array, *, limit: float, order: float) -> Array:
    norms = np.linalg.norm(rows, order, -1, True)
    return rows * np.where(norms > limit, limit / (norms + 1e-7), 1)


_limit_norms.backward(unchanged)  # PyTorch scales the table's rows, before it takes the gradient


@defines(arrays_of)
def _share_by_count(rows: Array, ids: Array) -> Array:
    return rows


@_share_by_count.joint_backward
def _share_by_count_backward(delta: Array, ids: Array) -> tuple[Array, None]:
    xp, ids = array_module(value_of(ids)), value_of(ids)
    in_order = xp.sort(ids.ravel())
    counts = xp.searchsorted(in_order, ids, "right") - xp.searchsorted(in_order, ids)
    return delta / counts[..., None].astype(delta.dtype), None

"""Quantiles, covariances, and the reductions that pass over NaN. All are made of other ops."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tapes.core.dispatch import implements, is_complex, needs_delta, no_rule, value_of, without_rule
from tapes.devices import to_host
from tapes.ops.complex_parts import squared_size
from tapes.ops.elementwise import alike, as_floats, cast, conjugated, multiply, zero_to_one
from tapes.ops.indexing import sort
from tapes.ops.joins import concatenate
from tapes.ops.products import matmul
from tapes.ops.reductions import as_rows, axes_of, kept, root


@implements(np.ptp)
def ptp(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return np.max(a, axis, keepdims=keepdims) - np.min(a, axis, keepdims=keepdims)


def _unless_nan(ordered: Any, result: Any) -> Any:
    """A NaN, which sorts last, makes every quantile NaN."""
    return np.where(np.isnan(ordered[-1]), ordered[-1], result)


@implements(np.median)
def median(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    axes = axes_of(a, axis)
    ordered = sort(as_rows(a, axes), 0)
    middle = ordered[(len(ordered) - 1) // 2 : len(ordered) // 2 + 1].mean(0)
    result = _unless_nan(ordered, middle) if len(ordered) else middle
    return kept(result, a.shape, axes) if keepdims else result


def _quantiles(function: Any, whole: int) -> None:
    @implements(function)
    def op(
        a: Any, q: Any, axis: Any = None, *, method: str = "linear", keepdims: bool = False
    ) -> Any:
        if needs_delta(q):
            raise no_rule(f"numpy.{function.__name__}", " of a trainable q")
        if method != "linear" or a.dtype.kind != "f":
            how = f" of {a.dtype} with method={method!r}"
            return without_rule(
                function, (a, q, axis), {"method": method, "keepdims": keepdims}, how
            )
        shares, axes = to_host(value_of(q)) / whole, axes_of(a, axis)
        if not np.all((shares >= 0) & (shares <= 1)):
            raise ValueError(f"q must be from 0 to {whole}, not {q}.")
        ordered = sort(as_rows(a, axes), 0)
        places = shares * (len(ordered) - 1)
        below, above = (ordered[rounded(places).astype(int)] for rounded in (np.floor, np.ceil))
        steps = np.reshape(places % 1, shares.shape + (1,) * (ordered.ndim - 1)).astype(a.dtype)
        result = _unless_nan(ordered, below + multiply(above - below, steps))
        sizes = [1 if i in axes else n for i, n in enumerate(a.shape)]
        return result.reshape(*shares.shape, *sizes) if keepdims and sizes else result


_quantiles(np.quantile, 1)
_quantiles(np.percentile, 100)


def _centred_rows(x: Any, rowvar: bool) -> Any:
    if x.ndim > 2:
        raise ValueError("the observations must have at most two axes.")
    rows = as_floats(x.reshape(1, -1) if x.ndim < 2 else x if rowvar else x.T)
    return rows - rows.mean(1, keepdims=True)


@implements(np.cov)
def cov(m: Any, y: Any = None, rowvar: bool = True, bias: bool = False, ddof: Any = None) -> Any:
    given = (m,) if y is None else (m, y)
    dtype = np.result_type(*[x.dtype for x in alike(*given)], 1.0)
    centred = concatenate([cast(_centred_rows(alike(x)[0], rowvar), dtype) for x in given])
    freedom = max(centred.shape[1] - (int(not bias) if ddof is None else ddof), 0)
    return (matmul(centred, conjugated(centred).T) / freedom).squeeze()


@implements(np.corrcoef)
def corrcoef(x: Any, y: Any = None, rowvar: bool = True) -> Any:
    covariances = cov(x, y, rowvar)
    if not covariances.ndim:
        return covariances / covariances
    spreads = np.sqrt(covariances.diagonal().real)
    ratios = covariances / spreads[:, None] / spreads
    return ratios if is_complex(ratios) else np.clip(ratios, -1, 1)


def _filled(a: Any, fill: float) -> Any:
    return np.where(np.isnan(a), fill, a)


def _passing_over_nan(function: Any, reduction: Any, neutral: float) -> None:
    @implements(function)
    def op(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
        return reduction(_filled(a, neutral), axis, dtype, keepdims=keepdims)


def _extremum_of_numbers(function: Any, reduction: Any, neutral: float) -> None:
    @implements(function)
    def op(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
        if a.dtype.kind in "biu":
            return reduction(a, axis, keepdims=keepdims)
        result = reduction(_filled(a, neutral), axis, keepdims=keepdims)
        return np.where(np.isnan(a).all(axis, keepdims=keepdims), math.nan, result)


_passing_over_nan(np.nansum, np.sum, 0)
_passing_over_nan(np.nanprod, np.prod, 1)
_extremum_of_numbers(np.nanmax, np.max, -math.inf)
_extremum_of_numbers(np.nanmin, np.min, math.inf)


@implements(np.nancumsum)
def nancumsum(a: Any, axis: int | None = None, dtype: Any = None) -> Any:
    return np.cumsum(_filled(a, 0), axis, dtype)


def _per_number(terms: Any, a: Any, axis: Any, ddof: float, keepdims: bool) -> Any:
    """The sum of the terms where `a` is not NaN, over their count less `ddof`."""
    is_number = ~np.isnan(a)
    total = np.where(is_number, terms, 0).sum(axis, keepdims=keepdims)
    count = is_number.sum(axis, keepdims=keepdims) - ddof
    count = count.astype(total.dtype) if total.dtype.kind == "f" else count
    return np.where(count > 0, total / zero_to_one(count), math.nan)


@implements(np.nanmean)
def nanmean(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    return _per_number(cast(a, dtype), a, axis, 0, keepdims)


@implements(np.nanvar)
def nanvar(
    a: Any, axis: Any = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False
) -> Any:
    centred = cast(a, dtype) - nanmean(a, axis, dtype, keepdims=True)
    return _per_number(squared_size(centred), a, axis, ddof, keepdims)


@implements(np.nanstd)
def nanstd(
    a: Any, axis: Any = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False
) -> Any:
    return root(nanvar(a, axis, dtype, ddof=ddof, keepdims=keepdims), degree=2)

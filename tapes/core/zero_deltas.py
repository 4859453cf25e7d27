"""A zero delta stays zero, whatever the slope.

`np.where` and indexing give a zero delta to what they leave out, and that is often where a slope
is infinite or NaN. Floats would make NaN of the product.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from tapes.core.nodes import Rule
from tapes.devices import Array, array_module

Reach = Callable[[Array], Array]
"""From a result's delta to a mask, which broadcasts to the input, of where it is not zero."""


def _elementwise(delta: Array) -> Array:
    return delta != 0


def keeping_zeros(rule: Rule, reach: Reach = _elementwise) -> Rule:
    """The rule of an op whose slope may not be finite. Any other NaN comes through."""
    return partial(_apply, rule, reach)


def along(axis: int) -> Reach:
    """For an op that mixes the elements along one axis, as softmax does."""
    return lambda delta: (delta != 0).any(axis, keepdims=True)


def _apply(rule: Rule, reach: Reach, delta: Array) -> Array:
    share = rule(delta)
    module = np if type(share) is np.ndarray else array_module(share)
    if module is np:  # A device would have to be waited for, so there the mask is always applied.
        flat = share.ravel("K")
        if not flat.size or not math.isnan(flat.item(flat.argmax())):  # a NaN is the maximum
            return share
    return module.where(reach(delta), share, 0)

"""Convolution of `(N, H, W, C)` images with a weight `(F, C / groups, kH, kW)`."""

import math
from typing import Protocol, cast

import numpy as np

from tapes.devices import Array, array_module, on_host
from tapes.kernels.cpu.late import LateModule
from tapes.kernels.moments import add_to_rows
from tapes.kernels.products import add_product, product
from tapes.kernels.routine import FLOAT32, may_compile
from tapes.kernels.windows import Pair, Window, fold, unfold

# How many elements are unfolded and multiplied at a time: to stay in cache, or keep a GPU busy.
_HOST_CHUNK, _DEVICE_CHUNK = 1 << 18, 1 << 27
_LEAST_PIXELS = 512  # with fewer in a chunk, reading the filters would take most of the time
_LEAST_WORK = 1 << 15  # fewer multiplications are not worth compiling for

_depthwise, _direct, _winograd = (
    LateModule(f"maps.{name}") for name in ("depthwise", "direct", "winograd")
)


class Method(Protocol):
    """A way to convolve. Images and deltas are in C order, and have the weight's dtype."""

    def forward(self, images: Array, weight: Array, bias: Array | None) -> Array:
        """The result, `(N, outH, outW, F)`."""

    def images_delta(self, delta: Array, weight: Array, size: Pair) -> Array:
        """The delta of the images, which are of this height and width."""

    def weight_delta(self, images: Array, delta: Array, out: Array) -> None:
        """Fill `out`, which is in C order."""


def choose_method(images: Array, weight: Array, window: Window, groups: int) -> Method:
    """The quickest method. The choice never depends on the processor, so neither do the bits."""
    work = len(images) * math.prod(window.output) * weight.size
    suits_kernels = isinstance(images, np.ndarray) and images.dtype == FLOAT32 and may_compile.get()
    if not (suits_kernels and images.size and work >= _LEAST_WORK):
        return Im2col(window, groups)

    filters, depth = weight.shape[:2]
    if groups > 1 and depth == 1 and filters < 8 * groups:  # more would fill the direct vectors
        method = _depthwise.Depthwise(window, groups)
    elif groups == 1 and _winograd.pays(window, len(images), depth, filters):
        method = _winograd.Winograd(window)
    else:
        method = _direct.Direct(window, groups)
    return cast(Method, method)


class Im2col:
    """The plain method: for a few images at a time, a product of their windows for each group."""

    def __init__(self, window: Window, groups: int) -> None:
        self.window, self.groups = window, groups

    def forward(self, images: Array, weight: Array, bias: Array | None) -> Array:
        shape, matrices = (len(images), *self.window.output, len(weight)), self._matrices(weight)
        out = array_module(images).empty(shape, images.dtype)
        for chunk in self._chunks(images, weight):
            product(self._columns(images[chunk]), matrices, self._by_group(out[chunk]))
        return out if bias is None or not out.size else add_to_rows(out, bias)

    def images_delta(self, delta: Array, weight: Array, size: Pair) -> Array:
        window, matrices = self.window, self._matrices(weight).swapaxes(1, 2)
        shape = len(delta), *size, weight.shape[1] * self.groups
        out = array_module(delta).empty(shape, delta.dtype)
        for chunk in self._chunks(delta, weight):
            columns = product(self._by_group(delta[chunk]), matrices)
            patches = columns.reshape(
                self.groups, -1, *window.output, *window.size, weight.shape[1]
            )
            patches = patches.transpose(1, 2, 3, 4, 5, 0, 6)
            out[chunk] = fold(patches.reshape(*patches.shape[:5], -1), window, size)
        return out

    def weight_delta(self, images: Array, delta: Array, out: Array) -> None:
        by_group = out.reshape(self.groups, -1, out.shape[1], math.prod(self.window.size))
        _, filters, depth, area = by_group.shape
        total = array_module(out).zeros((self.groups, area * depth, filters), out.dtype)
        for chunk in self._chunks(images, out):
            columns = self._columns(images[chunk]).swapaxes(1, 2)
            add_product(columns, self._by_group(delta[chunk]), total)
        by_group[...] = total.reshape(self.groups, area, depth, filters).transpose(0, 3, 2, 1)

    def _matrices(self, weight: Array) -> Array:
        """One for each group, from a window's elements to that group's filters."""
        by_group = weight.reshape(self.groups, -1, weight.shape[1], math.prod(self.window.size))
        matrices = array_module(weight).ascontiguousarray(by_group.transpose(0, 3, 2, 1))
        return matrices.reshape(self.groups, -1, by_group.shape[1])

    def _columns(self, images: Array) -> Array:
        area, depth = math.prod(self.window.size), images.shape[3] // self.groups
        patches = unfold(images, self.window).reshape(-1, area, self.groups, depth)
        return patches.transpose(2, 0, 1, 3).reshape(self.groups, -1, area * depth)

    def _by_group(self, outputs: Array) -> Array:
        return outputs.reshape(-1, self.groups, outputs.shape[3] // self.groups).transpose(1, 0, 2)

    def _chunks(self, images: Array, weight: Array) -> list[slice]:
        pixels = math.prod(self.window.output)
        each = pixels * (math.prod(weight.shape[1:]) * self.groups + len(weight))
        room = _HOST_CHUNK if on_host(images) else _DEVICE_CHUNK
        step = max(room // each, math.ceil(_LEAST_PIXELS / pixels))
        return [slice(start, start + step) for start in range(0, len(images), step)]

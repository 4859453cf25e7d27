"""Sliding windows over channels-last images: one thread for each element written."""

import functools
import itertools
import math

import numpy as np

from tapes.devices import Array
from tapes.devices.cuda import Kernels
from tapes.kernels import windows
from tapes.kernels.cuda.operands import empty, packed
from tapes.kernels.windows import Pair, Window

_LARGEST_WINDOW = 255  # in elements, so that an index into it fits in a byte

KERNELS = Kernels("""
struct Pair { int y, x; };
struct Geometry { Pair size, stride, padding, dilation, output, image; int channels; };

// Where element `i` of an array shaped (N, extent.y, extent.x, C) lies. The array that is written
// can be far larger than the one that is read, which alone is known to fit 32 bits.
struct Element {
    Int pixel;
    unsigned channel, n, y, x;
    __device__ Element(Int i, Pair extent, unsigned channels) {
        if (i >> 32) locate(i, extent, channels);
        else locate((unsigned)i, extent, channels);  // a 64-bit division is many times slower
    }
    template <typename Index> __device__ void locate(Index i, Pair extent, unsigned channels) {
        const Index at = i / channels, line = at / extent.x;
        pixel = at, channel = i % channels;
        x = at % extent.x, n = line / extent.y, y = line % extent.y;
    }
};

// Calls `visit(index, value)` for each index in the window of an output element.
template <typename Visit> __device__ void scan_window(
    const Geometry& g, const Element& e, In images, float fill, Visit visit
) {
    images += (Int)e.n * g.image.y * g.image.x * g.channels + e.channel;
    for (int i = 0; i < g.size.y; i++)
        for (int j = 0; j < g.size.x; j++) {
            const unsigned y = e.y * g.stride.y - g.padding.y + i * g.dilation.y;
            const unsigned x = e.x * g.stride.x - g.padding.x + j * g.dilation.x;
            const bool inside = y < g.image.y && x < g.image.x;  // negative ones have wrapped
            visit(i * g.size.x + j, inside ? images[(y * g.image.x + x) * g.channels] : fill);
        }
}

// The sum of `term(output pixel, index)` over the windows that hold an image element.
template <typename Term> __device__ float sum_over_windows(
    const Geometry& g, const Element& e, Term term
) {
    const unsigned y = e.y + g.padding.y, x = e.x + g.padding.x;
    const int last_y = min(y / g.stride.y, g.output.y - 1u);
    const int last_x = min(x / g.stride.x, g.output.x - 1u);
    const bool is_dilated = g.dilation.y > 1 || g.dilation.x > 1;
    float sum = 0;
    for (int row = last_y, down = y - row * g.stride.y;
         row >= 0 && down < g.size.y * g.dilation.y; row--, down += g.stride.y)
        for (int column = last_x, across = x - column * g.stride.x;
             column >= 0 && across < g.size.x * g.dilation.x; column--, across += g.stride.x) {
            int i = down, j = across;
            if (is_dilated) {
                if (i % g.dilation.y || j % g.dilation.x) continue;
                i /= g.dilation.y, j /= g.dilation.x;
            }
            sum += term((Int)((e.n * g.output.y + row) * g.output.x + column), i * g.size.x + j);
        }
    return sum;
}

KERNEL unfold(Int count, Geometry g, In images, double fill, Out patches) {
    EACH(i, count) {
        const Element e(i, g.output, g.channels);
        float* patch = patches + e.pixel * g.size.y * g.size.x * g.channels + e.channel;
        scan_window(g, e, images, fill, [&](int index, float value) {
            patch[(Int)index * g.channels] = value;
        });
    }
}

KERNEL fold(Int count, Geometry g, In patches, Out images) {
    EACH(i, count) {
        const Element e(i, g.image, g.channels);
        images[i] = sum_over_windows(g, e, [&](Int pixel, int index) {
            return patches[(pixel * (g.size.y * g.size.x) + index) * g.channels + e.channel];
        });
    }
}

KERNEL max_pool(Int count, Geometry g, In images, Out maxima, unsigned char* argmax) {
    EACH(i, count) {
        float best = LOWEST;
        int winner = 0;
        scan_window(g, Element(i, g.output, g.channels), images, LOWEST, [&](int index, float x) {
            if (!(x <= best) && best == best) best = x, winner = index;  // the first NaN wins
        });
        maxima[i] = best, argmax[i] = winner;
    }
}

KERNEL max_pool_delta(Int count, Geometry g, In delta, const unsigned char* argmax, Out images) {
    EACH(i, count) {
        const Element e(i, g.image, g.channels);
        images[i] = sum_over_windows(g, e, [&](Int pixel, int index) {
            const Int at = pixel * g.channels + e.channel;
            const float given = delta[at];
            return argmax[at] == index ? given : 0;
        });
    }
}
""")


@functools.lru_cache(64)
def _geometry(window: Window, *image: int) -> Array:
    """One record, which CuPy passes by value."""
    numbers = np.array([*itertools.chain(*window), *image], np.int32)
    return numbers.view([("numbers", np.int32, numbers.shape)])


@windows.unfold.register_cuda
def unfold(images: Array, window: Window, fill: float = 0.0) -> Array:
    patches = empty(len(images), *window.output, *window.size, images.shape[3])
    operands = _geometry(window, *images.shape[1:]), packed(images), float(fill)
    KERNELS.for_each("unfold", patches.size // math.prod(window.size), *operands, patches)
    return patches


@windows.fold.register_cuda
def fold(patches: Array, window: Window, image: Pair) -> Array:
    images = empty(len(patches), *image, patches.shape[-1])
    geometry = _geometry(window, *images.shape[1:])
    KERNELS.for_each("fold", images.size, geometry, packed(patches), images)
    return images


@windows.max_pool.register_cuda
def max_pool(images: Array, window: Window) -> tuple[Array, Array]:
    if math.prod(window.size) > _LARGEST_WINDOW:
        return windows.max_pool.plain(images, window)
    maxima = empty(len(images), *window.output, images.shape[3])
    argmax, geometry = empty(*maxima.shape, dtype=np.uint8), _geometry(window, *images.shape[1:])
    KERNELS.for_each("max_pool", maxima.size, geometry, packed(images), maxima, argmax)
    return maxima, argmax


@windows.max_pool_delta.register_cuda
def max_pool_delta(delta: Array, argmax: Array, window: Window, image: Pair) -> Array:
    if math.prod(window.size) > _LARGEST_WINDOW:
        return windows.max_pool_delta.plain(delta, argmax, window, image)
    images = empty(len(delta), *image, delta.shape[3])
    operands = _geometry(window, *images.shape[1:]), packed(delta), packed(argmax, np.uint8)
    KERNELS.for_each("max_pool_delta", images.size, *operands, images)
    return images

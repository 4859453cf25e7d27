"""One pass over the elements, where whole-array operations would take several."""

import numpy as np

from tapes.devices import Array
from tapes.devices.cuda import Kernels
from tapes.kernels import columns, exponentials, masks, moments
from tapes.kernels.cuda.operands import empty, packed
from tapes.kernels.masks import Key, threshold_and_gain

KERNELS = Kernels("""
KERNEL rectify(Int count, In x, Out y) {
    EACH(i, count) y[i] = x[i] < 0 ? 0 : x[i];
}

KERNEL where_positive(Int count, In y, In delta, Out out) {
    EACH(i, count) out[i] = y[i] > 0 ? delta[i] : 0.0f;
}

KERNEL gelu(Int count, In x, Out value, Out slope) {
    EACH(i, count) {
        const float cdf = normcdff(x[i]);
        value[i] = x[i] * cdf;
        slope[i] = cdf + x[i] * expf(-0.5f * x[i] * x[i]) * 0.3989422804f;
    }
}

KERNEL drop(Int count, In x, Int low, Int high, Int threshold, double gain, Out out) {
    EACH(i, count) {
        unsigned bits = i ^ low;
        bits = (bits ^ (bits >> 16)) * 0x85EBCA6Bu;
        bits = (bits ^ (bits >> 13)) * 0xC2B2AE35u + (unsigned)high;
        bits = (bits ^ (bits >> 16)) * 0x85EBCA6Bu;
        out[i] = x[i] * (bits >= threshold ? (float)gain : 0);
    }
}

KERNEL add_to_rows(Int count, Int width, In row, Out x) {
    EACH(i, count) x[i] += row[(unsigned)i % (unsigned)width];
}

KERNEL map_columns(Int count, Int width, In x, In center, In slope, In offset, Out out) {
    EACH(i, count) {
        const unsigned j = (unsigned)i % (unsigned)width;
        out[i] = (x[i] - center[j]) * slope[j] + offset[j];
    }
}
""")


@masks.rectify.register_cuda
def rectify(x: Array) -> Array:
    return _in_memory_order("rectify", x)


@masks.where_positive.register_cuda
def where_positive(delta: Array, y: Array) -> Array:
    return _in_memory_order("where_positive", y, delta)


def _in_memory_order(name: str, *arrays: Array) -> Array:
    """The result is laid out as the first array is, so feature maps stay channels-last."""
    first = arrays[0]
    if not first.flags.c_contiguous:
        order = sorted(range(first.ndim), key=first.strides.__getitem__, reverse=True)
        out = _in_memory_order(name, *(packed(array.transpose(order)) for array in arrays))
        return out.transpose(np.argsort(order).tolist())
    out = empty(*first.shape)
    KERNELS.for_each(name, out.size, *map(packed, arrays), out)
    return out


@exponentials.gelu.register_cuda
def gelu(x: Array) -> tuple[Array, Array]:
    value, slope = empty(*x.shape), empty(*x.shape)
    KERNELS.for_each("gelu", x.size, packed(x), value, slope)
    return value, slope


@masks.drop.register_cuda
def drop(x: Array, p: float, key: Key) -> Array:
    out, (threshold, gain) = empty(*x.shape), threshold_and_gain(p)
    settings = int(key[0]), int(key[1]), int(threshold), float(gain)
    KERNELS.for_each("drop", x.size, packed(x), *settings, out)
    return out


@moments.add_to_rows.register_cuda
def add_to_rows(x: Array, row: Array) -> Array:
    KERNELS.for_each("add_to_rows", x.size, row.size, packed(row), x)
    return x


@columns.map_columns.register_cuda
def map_columns(x: Array, center: Array, slope: Array, offset: Array) -> Array:
    out = empty(*x.shape)
    operands = map(packed, (x, center, slope, offset))
    KERNELS.for_each("map_columns", x.size, x.shape[1], *operands, out)
    return out

"""Work along a matrix's rows, with one warp for each row, and sums down its columns."""

import numpy as np

from tapes.devices import Array
from tapes.devices.cuda import WARP, Kernels
from tapes.kernels import columns, exponentials, moments, rows
from tapes.kernels.cuda.operands import empty, packed

_BLOCKS = 1024  # enough to fill a large GPU
_LEAST_ROWS = 256  # in a block's band

KERNELS = Kernels("""
#define TAKE_ROW \\
    const Int row = (Int)blockIdx.x * (THREADS / WARP) + threadIdx.x / WARP, first = row * width; \\
    if (row >= count) return
#define ALONG(j) for (unsigned j = LANE; j < width; j += WARP)

KERNEL take_rows(Int count, Int width, In table, Int height, const Int* ids, Out out) {
    TAKE_ROW;
    const Int id = ids[row] >= 0 && ids[row] < height ? ids[row] : 0;
    ALONG(j) out[first + j] = table[id * width + j];
}

// The softmax of the first `seen` scores of a row. Gives the top score and the log of the total.
__device__ float2 softmax_row(In scores, int width, int seen, float scale, Out probs) {
    float top = LOWEST, total = 0;
    ALONG(j) if (j < seen) top = fmaxf(top, scores[j] * scale);
    for (int gap = WARP / 2; gap; gap /= 2) top = fmaxf(top, __shfl_xor_sync(~0u, top, gap));
    const float shift = top == LOWEST ? 0 : top;
    // A fused multiply-add would not cancel the top score exactly.
    ALONG(j) total += probs[j] = j < seen ? expf(__fmul_rn(scores[j], scale) - shift) : 0;
    total = warp_sum(total);
    if (total == 0) total = 1;
    ALONG(j) probs[j] /= total;
    return make_float2(isnan(total) ? total : top, logf(total));
}

KERNEL softmax(
    Int count, Int width, In scores, double scale, Int causal_rows, Out probs, Out top, Out logs
) {
    TAKE_ROW;
    const int seen = causal_rows ? (unsigned)row % (unsigned)causal_rows + 1 : width;
    const float2 found = softmax_row(scores + first, width, seen, scale, probs + first);
    if (LANE == 0) top[row] = found.x, logs[row] = found.y;
}

KERNEL softmax_delta(Int count, Int width, In probs, In delta, double scale, Out out) {
    TAKE_ROW;
    float expected = 0;
    ALONG(j) expected += probs[first + j] * delta[first + j];
    expected = warp_sum(expected);
    ALONG(j) out[first + j] = (delta[first + j] - expected) * probs[first + j] * (float)scale;
}

KERNEL nll(Int count, Int width, In scores, const Int* labels, Out losses, Out probs) {
    TAKE_ROW;
    const float2 found = softmax_row(scores + first, width, width, 1, probs + first);
    // No label is used as an index: a bad one is reported only when the pass has ended.
    ALONG(j) if (j == labels[row]) losses[row] = (found.x - scores[first + j]) + found.y;
}

KERNEL nll_delta(Int count, Int width, In probs, const Int* labels, In delta, Out out) {
    TAKE_ROW;
    ALONG(j) out[first + j] = (probs[first + j] - (j == labels[row])) * delta[row];
}

KERNEL normalize(
    Int count, Int width, In x, In weight, In bias, double eps, Int center,
    Out y, Out means, Out scales
) {
    TAKE_ROW;
    float mean = 0, squares = 0;
    if (center) ALONG(j) mean += x[first + j];
    mean = warp_sum(mean) / width;
    ALONG(j) squares += (x[first + j] - mean) * (x[first + j] - mean);
    const float scale = 1 / sqrtf(warp_sum(squares) / width + (float)eps);
    ALONG(j) y[first + j] = (x[first + j] - mean) * scale * weight[j] + bias[j];
    if (LANE == 0) means[row] = mean, scales[row] = scale;
}

KERNEL normalize_deltas(
    Int count, Int width, In x, In weight, In means, In scales, In delta, Int center,
    Out x_delta, Out weight_terms
) {
    TAKE_ROW;
    const float mean = means[row], scale = scales[row];
    float shift = 0, slope = 0;
    ALONG(j) {
        const float normal_delta = delta[first + j] * weight[j];
        shift += normal_delta;
        slope += normal_delta * (x[first + j] - mean);
    }
    shift = center ? warp_sum(shift) / width : 0;
    slope = warp_sum(slope) * scale / width;
    ALONG(j) {
        const float normal = (x[first + j] - mean) * scale, given = delta[first + j];
        x_delta[first + j] = (given * weight[j] - normal * slope - shift) * scale;
        weight_terms[first + j] = given * normal;
    }
}

// A block sums `term` over a band of rows, one thread a column, into that band's row of `sums`.
template <typename T, typename Term> __device__ void sum_band(
    Int count, Int width, T* sums, Term term
) {
    __shared__ T partial[THREADS];
    const Int j = (Int)blockIdx.x * WARP + LANE, warps = THREADS / WARP;
    T sum = 0;
    if (j < width) {
        #pragma unroll 8
        for (Int i = blockIdx.y * warps + threadIdx.x / WARP; i < count; i += gridDim.y * warps)
            sum += term(i * width + j, j);
    }
    partial[threadIdx.x] = sum;
    __syncthreads();
    if (threadIdx.x >= WARP || j >= width) return;
    for (int other = WARP; other < THREADS; other += WARP) sum += partial[other + LANE];
    sums[blockIdx.y * width + j] = sum;
}

KERNEL sum_bands(Int count, Int width, In x, float* sums) {
    sum_band(count, width, sums, [=](Int at, Int) { return x[at]; });
}

KERNEL moment_bands(Int count, Int width, In left, In right, In center, double* sums) {
    sum_band(count, width, sums + blockIdx.z * gridDim.y * width, [=](Int at, Int j) {
        return (double)left[at] * (blockIdx.z ? right[at] - center[j] : 1);
    });
}
""")


@rows.take_rows.register_cuda
def take_rows(table: Array, ids: Array) -> Array:
    out, width = empty(*ids.shape, *table.shape[1:]), table.size // len(table)
    operands = packed(table), len(table), packed(ids, np.int64)
    KERNELS.for_rows("take_rows", ids.size, width, *operands, out)
    return out


@exponentials.softmax.register_cuda
def softmax(scores: Array, scale: float = 1.0, causal: bool = False) -> tuple[Array, Array, Array]:
    *lead, width = scores.shape
    results = empty(*lead, width), empty(*lead, 1), empty(*lead, 1)
    settings = float(scale), lead[-1] if causal else 0
    KERNELS.for_rows("softmax", scores.size // width, width, packed(scores), *settings, *results)
    return results


@exponentials.softmax_delta.register_cuda
def softmax_delta(probabilities: Array, delta: Array, scale: float = 1.0) -> Array:
    out, width = empty(*delta.shape), delta.shape[-1]
    operands = packed(probabilities), packed(delta), float(scale)
    KERNELS.for_rows("softmax_delta", delta.size // width, width, *operands, out)
    return out


@exponentials.nll.register_cuda
def nll(scores: Array, labels: Array) -> tuple[Array, Array]:
    count, width = scores.shape
    results = empty(count), empty(count, width)
    KERNELS.for_rows("nll", count, width, packed(scores), packed(labels, np.int64), *results)
    return results


@exponentials.nll_delta.register_cuda
def nll_delta(probabilities: Array, labels: Array, delta: Array) -> Array:
    count, width = probabilities.shape
    out, operands = (
        empty(count, width),
        (packed(probabilities), packed(labels, np.int64), packed(delta)),
    )
    KERNELS.for_rows("nll_delta", count, width, *operands, out)
    return out


@moments.normalize_rows.register_cuda
def normalize_rows(
    x: Array, weight: Array, bias: Array, eps: float, center: bool
) -> tuple[Array, Array, Array]:
    count, width = x.shape
    results = empty(count, width), empty(count), empty(count)
    operands = *map(packed, (x, weight, bias)), float(eps), int(center)
    KERNELS.for_rows("normalize", count, width, *operands, *results)
    return results


@moments.normalize_rows_deltas.register_cuda
def normalize_rows_deltas(
    x: Array, weight: Array, mean: Array, scale: Array, delta: Array, center: bool
) -> tuple[Array, Array, Array]:
    count, width = x.shape
    x_delta, terms, delta = empty(count, width), empty(count, width), packed(delta)
    operands = *map(packed, (x, weight, mean, scale)), delta, int(center)
    KERNELS.for_rows("normalize_deltas", count, width, *operands, x_delta, terms)
    return x_delta, sum_of_rows(terms), sum_of_rows(delta)


@moments.sum_of_rows.register_cuda
def sum_of_rows(x: Array, out: Array | None = None) -> Array:
    (count, width), (strips, bands) = x.shape, _grid(*x.shape)
    out = empty(width) if out is None else out
    if bands > 1:  # in two rounds: atomic additions would come in no fixed order
        partial = empty(bands, width)
        KERNELS.launch("sum_bands", (strips, bands), count, width, packed(x), partial)
        x = partial
    KERNELS.launch("sum_bands", (strips,), len(x), width, packed(x), out)
    return out


@columns.column_sums.register_cuda
def column_sums(left: Array, right: Array, center: Array) -> tuple[Array, Array]:
    (count, width), (strips, bands) = left.shape, _grid(*left.shape)
    partial = empty(2, bands, width, dtype=np.float64)
    operands = map(packed, (left, right, center))
    KERNELS.launch("moment_bands", (strips, bands, 2), count, width, *operands, partial)
    sums = partial.sum(axis=1)
    return sums[0], sums[1]


def _grid(count: int, width: int) -> tuple[int, int]:
    """How many strips of columns, and bands of rows, a matrix is cut into."""
    strips = -(-width // WARP)
    return strips, max(1, min(_BLOCKS // strips, count // _LEAST_ROWS))

"""Matrix products without the copies that `cupy.matmul` makes of transposed stacks."""

import numpy as np

from tapes.devices import Array, array_module
from tapes.devices.cuda import Kernels
from tapes.kernels import products
from tapes.kernels.cuda.operands import empty
from tapes.kernels.products import LONGEST_SIDE

_TILE = 64

KERNELS = Kernels(
    f"#define TILE {_TILE}"
    + """
#define DEPTH 16  // of the strips that a block holds at a time
#define SIDE 4  // of the square of results that a thread holds

// A stack of matrices shaped (batch, heads, rows, columns), by its strides in elements.
#define STACK(Pointer, name) \\
    Pointer name, Int name##_batch, Int name##_head, Int name##_row, Int name##_column
#define MATRIX(name) (name + batch * name##_batch + head * name##_head)

// Copies a DEPTH x TILE corner to shared memory, in the order in which it lies in memory.
__device__ void load_strip(
    In matrix, int depth, int width, Int down, Int across, float (*strip)[TILE + SIDE]
) {
    #pragma unroll
    for (int item = 0; item < DEPTH * TILE / THREADS; item++) {
        const int at = item * THREADS + threadIdx.x;
        const int k = down == 1 ? at % DEPTH : at / TILE, j = down == 1 ? at / DEPTH : at % TILE;
        strip[k][j] = k < depth && j < width ? matrix[k * down + j * across] : 0;
    }
}

KERNEL batched_gemm(
    Int heads, Int rows, Int inner, Int columns, STACK(In, a), STACK(In, b), STACK(Out, c)
) {
    __shared__ __align__(16) float left[DEPTH][TILE + SIDE], right[DEPTH][TILE + SIDE];
    const unsigned batch = blockIdx.x / (unsigned)heads, head = blockIdx.x % (unsigned)heads;
    const int top = blockIdx.y * TILE, start = blockIdx.z * TILE;
    const int y = threadIdx.x / (TILE / SIDE) * SIDE, x = threadIdx.x % (TILE / SIDE) * SIDE;
    float sums[SIDE][SIDE] = {};
    for (int done = 0; done < inner; done += DEPTH) {
        load_strip(MATRIX(a) + top * a_row + done * a_column,
                   inner - done, rows - top, a_column, a_row, left);
        load_strip(MATRIX(b) + done * b_row + start * b_column,
                   inner - done, columns - start, b_row, b_column, right);
        __syncthreads();
        #pragma unroll
        for (int k = 0; k < DEPTH; k++)
            for (int i = 0; i < SIDE; i++)
                for (int j = 0; j < SIDE; j++) sums[i][j] += left[k][y + i] * right[k][x + j];
        __syncthreads();
    }
    #pragma unroll
    for (int i = 0; i < SIDE; i++)
        for (int j = 0; j < SIDE; j++)
            if (top + y + i < rows && start + x + j < columns)
                MATRIX(c)[(top + y + i) * c_row + start + x + j] = sums[i][j];
}
"""
)


@products.product.register_cuda
def product(left: Array, right: Array, out: Array | None = None) -> Array:
    if left.ndim == 2:  # `dot` also costs the host less
        return left.dot(right, out)
    if len(left) > 1:
        return array_module(left).matmul(left, right, out=out)
    return left[0].dot(right[0], None if out is None else out[0])[None]


@products.batched_product.register_cuda
def batched_product(left: Array, right: Array) -> Array:
    (rows, inner), columns = left.shape[-2:], right.shape[-1]
    if (
        left.ndim != 4
        or (right.shape, right.dtype) != ((*left.shape[:2], inner, columns), np.float32)
        or max(rows, inner, columns) > LONGEST_SIDE
    ):
        return left @ right
    batch, heads = left.shape[:2]
    if right.strides[-1] == right.itemsize:  # values, whose heads the next layer wants side by side
        out = empty(batch, rows, heads, columns).swapaxes(1, 2)
    else:
        out = empty(batch, heads, rows, columns)
    stacks = [part for x in (left, right, out) for part in (x, *(n // 4 for n in x.strides))]
    blocks = batch * heads, -(-rows // _TILE), -(-columns // _TILE)
    KERNELS.launch("batched_gemm", blocks, heads, rows, inner, columns, *stacks)
    return out

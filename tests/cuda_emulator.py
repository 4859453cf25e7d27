"""Runs our CUDA kernels on the CPU, slowly, so that their results are tested without a GPU.

The source is compiled as C++. Each thread of a block is a coroutine, and they take turns at every
point where they exchange data.
"""

import ctypes
import functools
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

from tapes.devices.cuda import Kernels

_RUNTIME = r"""
#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>
#include <ucontext.h>
using std::isnan, std::min, std::sqrt;
#define __global__
#define __device__
#define __shared__ static
#define __align__(n)
#define __launch_bounds__(n)

struct Place { unsigned x, y, z; };
struct float2 { float x, y; };
static Place threadIdx, blockIdx, gridDim;
static ucontext_t scheduler, threads[256];
static char stacks[256][1 << 15];
static bool is_done[256];
static std::function<void()> body;

static void __syncthreads() { swapcontext(&threads[threadIdx.x], &scheduler); }
static float2 make_float2(float x, float y) { return {x, y}; }
static float __fmul_rn(float a, float b) { return a * b; }
static float __int_as_float(unsigned bits) { float x; std::memcpy(&x, &bits, 4); return x; }
static float normcdff(float x) { return std::erfc(-x / std::sqrt(2.0)) / 2; }
static void atomicAdd(double* sum, double term) { *sum += term; }

template <typename T> T __shfl_xor_sync(unsigned, T value, int gap) {
    static T offered[2][256];
    static bool side[256];  // alternates, so that an offer lasts until everyone has read it
    const bool now = side[threadIdx.x] ^= true;
    offered[now][threadIdx.x] = value;
    __syncthreads();
    return offered[now][threadIdx.x ^ gap];
}

static void run_block() {
    for (int t = 0; t < 256; t++) {
        getcontext(&threads[t]);
        threads[t].uc_stack = {stacks[t], 0, sizeof stacks[t]};
        threads[t].uc_link = &scheduler;
        makecontext(&threads[t], [] { body(), is_done[threadIdx.x] = true; }, 0);
        is_done[t] = false;
    }
    while (std::count(is_done, is_done + 256, false))
        for (threadIdx.x = 0; threadIdx.x < 256; threadIdx.x++)
            if (!is_done[threadIdx.x]) swapcontext(&scheduler, &threads[threadIdx.x]);
}

template <typename... Types>
void run_grid(void (*kernel)(Types...), Place grid, unsigned first, void** at) {
    gridDim = grid;
    struct Call { Call(decltype(kernel) f, Types... given) { body = [=] { f(given...); }; } };
    Call{kernel, *(Types*)*at++...};  // braces evaluate in order
    for (blockIdx.z = 0; blockIdx.z < grid.z; blockIdx.z++)
        for (blockIdx.y = 0; blockIdx.y < grid.y; blockIdx.y++)
            for (blockIdx.x = first; blockIdx.x < grid.x; blockIdx.x++) run_block();
}
"""


@functools.cache
def _library(source):
    entries = [
        f'extern "C" void run_{name}(unsigned x, unsigned y, unsigned z, int first, void** at)'
        f"{{ run_grid({name}, {{x, y, z}}, first, at); }}"
        for name in re.findall(r"^KERNEL (\w+)", source, re.MULTILINE)
    ]
    with tempfile.TemporaryDirectory() as folder:
        library = str(Path(folder, "kernels.so"))
        command = ["c++", "-std=c++17", "-w", "-shared", "-fPIC", "-xc++", "-", "-o", library]
        text = "\n".join([_RUNTIME, source, *entries])
        subprocess.run(command, input=text, text=True, check=True)
        return ctypes.CDLL(library)


def _by_value(argument):
    """An argument's bytes, as CuPy would pass them."""
    if isinstance(argument, np.ndarray):
        return argument if argument.dtype.names else np.array(argument.ctypes.data, np.uintp)
    return np.array(argument, {int: np.int64, float: np.float64}[type(argument)])


def _launch(kernels, name, blocks, *arguments, last_only):
    values = [_by_value(argument) for argument in arguments]
    pointers = (ctypes.c_void_p * len(values))(*(value.ctypes.data for value in values))
    first = blocks[0] - 1 if last_only else 0
    getattr(_library(kernels.source), f"run_{name}")(*(*blocks, 1, 1)[:3], first, pointers)


def take_over(monkeypatch, *, last_only=False):
    """For one test, the routines' CUDA versions take and give NumPy arrays.

    With `last_only`, only the last block along x runs, which is how a huge array's end is reached.
    """
    if sys.platform != "linux" or not shutil.which("c++"):
        pytest.skip("needs Linux and a C++ compiler")
    monkeypatch.setattr("tapes.kernels.cuda.operands._cupy", lambda: np)
    monkeypatch.setattr(Kernels, "launch", functools.partialmethod(_launch, last_only=last_only))

"""The float32 matrix product: ours, NumPy's (OpenBLAS) and PyTorch's (MKL), in GFLOP/s.

    TAPEFLEET_EXTRAS=peers scripts/python scripts/benchmarks/products.py --groups large --threads 1

A shape is rows x depth x columns, after the length of a stack. Its letters say whether the left
and the right operand are transposed: a layer's forward pass is NT, its input's delta NN, and its
weight's delta TN. Every contender writes into a given buffer, and Python's time is included.
"""

import argparse
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import threadpoolctl

from scripts.benchmarks.timing import alternate, positive, print_machine, print_table
from tapes.devices.threads import using_threads
from tapes.kernels.products import product

Case = tuple[tuple[int, ...], str]

_TURN_SECONDS = 0.004
_REST_SECONDS = 0.15  # in which the last contender's threads stop spinning


def layer(rows: int, inputs: int, outputs: int) -> list[Case]:
    """The three products of a linear layer."""
    return [
        ((rows, inputs, outputs), "NT"),
        ((rows, outputs, inputs), "NN"),
        ((outputs, rows, inputs), "TN"),
    ]


GROUPS: dict[str, list[Case]] = {
    "small": [
        *layer(32, 64, 128),
        *layer(128, 100, 10),
        *layer(512, 64, 2),
        ((64, 64, 32, 64), "NT"),
        ((4096, 8, 8, 8), "NN"),
    ],
    "layers": [
        *layer(128, 784, 256),
        *layer(128, 256, 128),
        *layer(512, 256, 64),
        *layer(1024, 128, 512),
        *layer(6272, 288, 64),
    ],
    "skinny": [
        *layer(1, 1024, 1024),
        *layer(4, 1024, 1024),
        *layer(16, 1024, 1024),
        *layer(512, 768, 8),
        *layer(1024, 1024, 1),
        ((1, 100_000, 1), "NN"),
    ],
    "large": [*layer(128, 2048, 2048), *layer(512, 768, 3072), ((1024, 1024, 1024), "NN")],
    "huge": [*layer(256, 768, 50257), ((4096, 4096, 4096), "NN")],
}


@functools.cache
def operands(case: Case) -> list[np.ndarray]:
    (*stack, rows, depth, columns), layouts = case
    rng, made = np.random.default_rng(0), []
    for shape, layout in zip([(rows, depth), (depth, columns)], layouts, strict=True):
        array = rng.random((*stack, *(shape if layout == "N" else shape[::-1])), np.float32)
        made.append(array if layout == "N" else array.swapaxes(-1, -2))
    return [*made, np.zeros((*stack, rows, columns), np.float32)]


def contender(name: str, left: Any, right: Any, out: Any) -> Callable[[], Any]:
    if name == "ours":
        return functools.partial(product, left, right, out)
    if name == "OpenBLAS":
        return functools.partial(np.matmul, left, right, out=out)
    import torch

    # Copies, so that they are aligned as PyTorch aligns its own.
    left, right, out = (torch.from_numpy(array).clone() for array in (left, right, out))
    return functools.partial(torch.matmul, left, right, out=out)


def seconds_a_call(call: Callable[[], Any]) -> float:
    call()
    start, calls = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < _TURN_SECONDS:
        call()
        calls += 1
    return elapsed / calls


def measure(cases: list[Case], name: str, threads: int) -> list[float]:
    """One contender's turn at every case. Its threads must not meet another's."""
    time.sleep(_REST_SECONDS if threads > 1 else 0)
    return [seconds_a_call(contender(name, *operands(case))) for case in cases]


def compare(cases: list[Case], names: list[str], threads: int, rounds: int) -> dict[str, Any]:
    if "MKL" in names:
        import torch

        torch.set_num_threads(threads)
    with using_threads(threads), threadpoolctl.threadpool_limits(threads, "blas"):
        times = alternate(names, lambda name: measure(cases, name, threads), rounds)
    table = {}
    for number, (shape, layouts) in enumerate(cases):
        medians = {name: statistics.median(turn[number] for turn in times[name]) for name in names}
        row = {name: f"{2e-9 * np.prod(shape) / medians[name]:.1f}" for name in names}
        row["ours, µs"] = f"{1e6 * medians['ours']:.1f}"
        for peer in names[1:]:
            row[f"ours / {peer}"] = f"{medians[peer] / medians['ours']:.2f}"
        table[f"{' x '.join(map(str, shape))} {layouts}"] = row
    operands.cache_clear()
    return table


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--groups", nargs="+", choices=GROUPS, default=list(GROUPS)[:-1])
    parser.add_argument("--threads", nargs="+", type=positive, default=[1, 2])
    parser.add_argument(
        "--peers", nargs="*", choices=["OpenBLAS", "MKL"], default=["OpenBLAS", "MKL"]
    )
    parser.add_argument("--rounds", type=positive, default=5)
    options = parser.parse_args()
    print_machine(*["torch"] * ("MKL" in options.peers))
    for library in threadpoolctl.threadpool_info():  # OPENBLAS_CORETYPE can hold it back
        if library["internal_api"] == "openblas":
            print(f"OpenBLAS uses its kernels for {library['architecture']}")
    cases = [case for group in options.groups for case in GROUPS[group]]
    for threads in options.threads:
        table = compare(cases, ["ours", *options.peers], threads, options.rounds)
        print_table(f"GFLOP/s on {threads} thread{'s' * (threads > 1)}", table)


if __name__ == "__main__":
    main()

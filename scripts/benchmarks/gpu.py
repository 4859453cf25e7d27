"""Step times on one GPU beside eager PyTorch's, from the same weights on the same batches.

`scripts/gpu` runs this twice: in float32, and with CUPY_TF32=1, which turns TF32 on for both sides.
"""

import argparse
import os
import statistics
import sys
import time
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from scripts.benchmarks import torch_workloads
from scripts.benchmarks.timing import (
    Timing,
    Turn,
    alternate,
    positive,
    print_machine,
    print_table,
    ratio,
)
from scripts.benchmarks.workloads import WORKLOADS
from tapes.devices import load_device
from workers import Job, train

BATCH_SIZES = {"mlp": 8192, "wide": 8192, "cnn": 4096, "embed": 8192, "gpt": 1024}
WARM_UP, BATCHES = 20, 8
EARLY_STEPS, EARLY_GAP = 5, 2e-3  # rounding differences grow, so only first steps agree closely


def ours(job: Job, turn: Turn) -> Timing:
    return Timing.of_history(turn, train(job, workers=0, device="cuda", progress=False).history)


def pytorch(job: Job, turn: Turn) -> Timing:
    """At its best: fused optimizers, data on the GPU, and no wait for a loss until the end."""
    model = torch_workloads.twin(turn.workload, job.model.state_dict())
    optimizers = torch_workloads.optimizers(model.cuda(), WORKLOADS[turn.workload])
    if isinstance(optimizers[0], torch.optim.Adagrad):  # whose fused form is for CPUs alone
        optimizers = [torch.optim.Adagrad(model.parameters(), WORKLOADS[turn.workload].lr)]
    data = {
        name: column.cuda().split(job.batch_size)
        for name, column in torch_workloads.tensors(job.train).items()
    }
    losses, ends, start = [], [], time.perf_counter()
    for step in range(turn.steps):
        loss = torch_workloads.loss(model, {name: x[step % BATCHES] for name, x in data.items()})
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.detach())
        if step + 1 in (turn.warm_up, turn.steps):
            torch.cuda.synchronize()
        ends.append(time.perf_counter() - start)
    return Timing.of(turn, ends, torch.stack(losses).tolist())


def compare(name: str, steps: int, rounds: int) -> tuple[dict[str, str], float]:
    """A row of the table, and the widest gap between the two sides' first losses."""
    turn = Turn(name, WARM_UP, steps, BATCHES)
    job = replace(WORKLOADS[name], batch_size=BATCH_SIZES[name]).job(turn.steps, BATCHES)
    sides = {"ours": partial(ours, job, turn), "PyTorch": partial(pytorch, job, turn)}
    timings = alternate(list(sides), lambda side: sides[side](), rounds)
    times = {side: [each.milliseconds for each in timings[side]] for side in sides}
    early = [each.losses[:EARLY_STEPS] for side in sides for each in timings[side]]
    gap = float(np.ptp(early, axis=0).max())
    return {
        "batch": str(job.batch_size),
        **{side: f"{statistics.median(times[side]):.2f}" for side in sides},
        "ours / PyTorch": ratio(times["ours"], times["PyTorch"]),
        "widest early loss gap": f"{gap:.0e}",
    }, gap


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=BATCH_SIZES, default=list(BATCH_SIZES))
    parser.add_argument("--rounds", type=positive, default=3)
    parser.add_argument("--steps", type=positive, default=200, help="to time in each turn")
    flags = parser.parse_args()

    cupy, is_tf32 = load_device("cuda"), os.environ.get("CUPY_TF32", "0") != "0"
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = is_tf32
    torch.backends.cudnn.benchmark = True
    torch.sparse.check_sparse_tensor_invariants.disable()
    print_machine("torch")
    print(f"{torch.cuda.get_device_name()}, CuPy {cupy.__version__}")
    results = {}
    for name in flags.workloads:
        results[name] = compare(name, flags.steps, flags.rounds)
        print(f"{name}: {results[name][0]}", file=sys.stderr)
    print_table(
        f"Milliseconds a step in {'TF32' if is_tf32 else 'float32'}, median of {flags.rounds} "
        "round(s). Below 1, we are faster:",
        {name: cells for name, (cells, _) in results.items()},
    )
    if apart := [name for name, (_, gap) in results.items() if not gap <= EARLY_GAP]:
        sys.exit(f"The losses differ on {', '.join(apart)}, so those times compare unlike work.")


if __name__ == "__main__":
    main()

"""PyTorch's turn. As a script, it is one rank of DDP: start it on each host, with the same flags.

    scripts/python scripts/benchmarks/peer.py wide --rank 0 --master 10.0.0.1:29500 --interface eth0

Rank 0 runs on the master's host, and prints the timing as JSON.
"""

import argparse
import gc
import json
import os
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from datetime import timedelta
from functools import lru_cache

import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel

from scripts.benchmarks import torch_workloads
from scripts.benchmarks.timing import TURNS, Timing, Turn, positive
from scripts.benchmarks.workloads import BY_NAME
from workers import train
from workers.worker import arithmetic


def prepare(threads: int) -> None:
    """The allocator gets the settings that our workers give theirs."""
    arithmetic.tune_allocator()
    torch.set_num_threads(threads)
    torch.sparse.check_sparse_tensor_invariants.disable()  # type: ignore[no-untyped-call]


def join(rendezvous: str, interface: str, rank: int, ranks: int) -> None:
    os.environ["THP_MEM_ALLOC_ENABLE"] = "1"  # as our workers have it, before the first tensor
    prepare(threads=1)
    os.environ["GLOO_SOCKET_IFNAME"] = interface
    distributed.init_process_group("gloo", rendezvous, timedelta(minutes=5), ranks, rank)


def take_turn(turn: Turn, is_compiled: bool = False) -> Timing:
    """Train from our initial weights on our batches, as a rank of DDP if this process is one."""
    workload, is_joined = BY_NAME[turn.workload], distributed.is_initialized()
    model = torch_workloads.twin(turn.workload, workload.model().state_dict())
    optimizers = torch_workloads.optimizers(model, workload)
    rank, ranks = (distributed.get_rank(), distributed.get_world_size()) if is_joined else (0, 1)
    batches = own_batches(turn, rank, ranks)
    loss_of = compiled_loss(turn.workload) if is_compiled else torch_workloads.loss
    if is_joined:
        model = DistributedDataParallel(
            model, gradient_as_bucket_view=True, forward_sync_buffers=False
        )
    gc.collect()
    arithmetic.return_free_memory()  # our model's, which must not count towards the peer's peak

    losses, ends, start = [], [], time.perf_counter()
    for step in range(turn.steps):
        loss = loss_of(model, batches[step % turn.batches])
        loss.backward()  # type: ignore[no-untyped-call]
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.item())
        ends.append(time.perf_counter() - start)

    totals = torch.tensor(losses)
    if is_joined:
        distributed.all_reduce(totals)
    return Timing.of(turn, ends, (totals / ranks).tolist())


def train_twin(turn: Turn, workers: int) -> Timing:
    """The module and loss that DDP gets, as a job on our workers."""
    job = BY_NAME[turn.workload].job(turn.steps, turn.batches)
    twin = torch_workloads.twin(turn.workload, job.model.state_dict())
    job = replace(job, model=twin, loss=torch_workloads.loss)
    return Timing.of_history(turn, train(job, workers=workers, threads=1, progress=False).history)


@lru_cache(maxsize=1)
def compiled_loss(workload: str) -> Callable[..., torch.Tensor]:
    """Kept for a workload's later turns. One function gets only so many variants, so reset."""
    torch.compiler.reset()
    return torch.compile(torch_workloads.loss, dynamic=False)


def own_batches(turn: Turn, rank: int, ranks: int) -> list[dict[str, torch.Tensor]]:
    """Cut beforehand, so that the peer's steps pay nothing for loading, as ours do."""
    workload = BY_NAME[turn.workload]
    if workload.batch_size % ranks:
        raise ValueError(f"{ranks} ranks cannot share a batch of {workload.batch_size} evenly.")
    data = torch_workloads.tensors(workload.data(turn.batches * workload.batch_size, 0))
    if data["x"].ndim == 4:
        data["x"] = data["x"].to(memory_format=torch.channels_last)
    shares = (column.split(workload.batch_size // ranks)[rank::ranks] for column in data.values())
    return [dict(zip(data, share, strict=True)) for share in zip(*shares, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=TURNS)
    parser.add_argument("--rank", type=int, required=True)
    parser.add_argument("--ranks", type=positive, default=2)
    parser.add_argument("--master", required=True, metavar="HOST:PORT")
    parser.add_argument("--interface", required=True, help="this host's, towards the others")
    parser.add_argument("--warm-up", type=positive, help="steps before the timing starts")
    parser.add_argument("--steps", type=positive, help="steps to time")
    flags = parser.parse_args()
    turn = TURNS[flags.workload]
    turn = replace(turn, warm_up=flags.warm_up or turn.warm_up, timed=flags.steps or turn.timed)
    join(f"tcp://{flags.master}", flags.interface, flags.rank, flags.ranks)
    timing = take_turn(turn)
    distributed.destroy_process_group()
    if flags.rank == 0:
        print(json.dumps(asdict(timing)))


if __name__ == "__main__":
    main()

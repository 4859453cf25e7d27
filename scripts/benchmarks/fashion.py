"""Both Fashion-MNIST examples, trained to the end beside the same recipe in one PyTorch process.

    TAPEFLEET_EXTRAS=peers scripts/python scripts/benchmarks/fashion.py

Everyone starts from the same weights, with the data in memory, and validates after each epoch.
Our time is all of `train`, so it includes starting Ray and loading the kernels.
"""

import argparse
import itertools
import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from scripts.benchmarks import contenders
from scripts.benchmarks.timing import positive, print_machine, print_table
from workers import Job, train
from workers.runs import sources

EXAMPLES = Path(__file__).parents[1] / "examples"
TWINS = {"fashion_mnist": "mlp", "cnn": "cnn"}  # each example's model, as a workload's
LR = 2e-3

MakeJob = Callable[[], Job]


def job_of(example: str, steps: int | None, **settings: Any) -> Job:
    sys.path.insert(0, str(EXAMPLES))
    job = sources.job_function(sources.file_source(EXAMPLES / f"{example}.py"))(lr=LR, **settings)
    return replace(job, epochs=None, steps=steps) if steps else job


def ours(make_job: MakeJob, workers: int) -> tuple[float, float]:
    """The accuracy, and the seconds that it took."""
    job, start = make_job(), time.perf_counter()
    threads = contenders.WORKERS // max(workers, 1) or 1
    result = train(job, workers=workers, threads=threads, compile=True, progress=False)
    return result.metrics["accuracy"], time.perf_counter() - start


def epochs_of(job: Job) -> Iterator[Iterator[dict[str, Any]]]:
    """Shuffled and transformed batches, as far as the job's steps go."""
    rng, rows = np.random.default_rng(0), len(job.train["y"])
    an_epoch = math.ceil(rows / job.batch_size)
    for left in range(job.steps or job.epochs * an_epoch, 0, -an_epoch):
        picks = np.split(rng.permutation(rows), range(job.batch_size, rows, job.batch_size))
        batches = ({name: x[pick] for name, x in job.train.items()} for pick in picks[:left])
        yield map(job.transform, batches, itertools.repeat(rng)) if job.transform else batches


def pytorch(make_job: MakeJob, twin: str) -> tuple[float, float]:
    import torch

    from scripts.benchmarks import torch_workloads

    def inputs(x: Any) -> Any:
        x = torch.as_tensor(x)
        return x.flatten(1) if twin == "mlp" else x.to(memory_format=torch.channels_last)

    job, names = make_job(), torch_workloads.MODELS[twin]().state_dict()
    initial = dict(zip(names, job.model.state_dict().values(), strict=True))
    model = torch_workloads.twin(twin, initial)
    optimizer = torch.optim.Adam(model.parameters(), LR, fused=True)
    steps = job.steps or job.epochs * math.ceil(len(job.train["y"]) / job.batch_size)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    start = time.perf_counter()
    for batches in epochs_of(job):
        for batch in batches:
            tensors = {"x": inputs(batch["x"]), "y": torch.as_tensor(batch["y"])}
            torch_workloads.loss(model, tensors).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        with torch.inference_mode():
            logits = [model(x) for x in inputs(job.validation["x"]).split(job.batch_size)]
        accuracy = np.mean(torch.cat(logits).argmax(1).numpy() == job.validation["y"])
    return float(accuracy), time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--examples", nargs="+", choices=TWINS, default=list(TWINS))
    parser.add_argument("--workers", nargs="*", type=int, default=[2], help="one run with each")
    parser.add_argument("--folder", help="of the four IDX files, if it is not Debian's")
    parser.add_argument("--steps", type=positive, help="stop early, to try this script")
    flags = parser.parse_args()
    print_machine("ray", "torch")
    settings = {"folder": flags.folder} if flags.folder else {}
    rows = {}
    for example in flags.examples:
        make_job = partial(job_of, example, flags.steps, **settings)
        runs = {
            f"workers={workers}": (contenders.in_one_process, partial(ours, make_job, workers))
            for workers in flags.workers
        }
        runs["PyTorch"] = contenders.threaded_pytorch, partial(pytorch, make_job, TWINS[example])
        for name, (start, run) in runs.items():
            with ExitStack() as stack:
                accuracy, seconds = start(stack).run(run)
            rows[f"{example}, {name}"] = {
                "accuracy": f"{accuracy:.4f}",
                "seconds": f"{seconds:.1f}",
            }
            print(f"{example}, {name}: {seconds:.1f} s", file=sys.stderr)
    print_table("Accuracy on the test set, and wall time on two cores:", rows)


if __name__ == "__main__":
    main()

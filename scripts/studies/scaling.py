"""Throughput from 1 to 256 simulated workers, and what a push really costs the server.

The job has a 600 kB model and 50 ms to a slot, on up to 8 shards and links of 10 Gbit/s.
"""

import gc
import math
from contextlib import contextmanager, nullcontext
from dataclasses import replace

import numpy as np
from charged import ChargedBackend
from costs import measure
from drawing import arguments, new_figure, save

from parameter_server import Async, Sync
from workers import digits
from workers.backends.simulated import Conditions, SimulatedBackend
from workers.driver.run import Launcher, run_job
from workers.driver.supervisor import Controls
from workers.experiments.simulation import virtual_launcher

WORKERS = 1, 8, 16, 64, 256
WORKERS_A_NODE = SHARDS = 8
HIDDEN, SLOT_SECONDS, WARM_UP = 2000, 0.05, 2
ROWS_PER_SLOT = 4
PUSHES = 2048


def job(workers, steps, hidden, **changes):
    """A slot for each worker, so the batch grows with the cluster."""
    return replace(
        digits.job(lr=1e-4, hidden=hidden),
        batch_size=ROWS_PER_SLOT * workers,
        micro_batches=workers,
        epochs=None,
        steps=steps,
        validation=None,
        **changes,
    )


@contextmanager
def without_collections():
    """Or a server is charged for the workers' objects, which share its process."""
    gc.collect()
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def slots_per_second(workers, per_node, jitter, costs):
    """With no `per_node` each process has a link of its own. With no `costs` the CPU is free."""
    nodes = per_node and math.ceil(workers / per_node)
    cluster = Conditions(nodes=nodes, slot_seconds=SLOT_SECONDS, jitter=jitter)

    def backend(plan):
        if not costs:
            return SimulatedBackend(plan, workers, cluster)
        bandwidth = min(cluster.bandwidth, costs.bandwidth)
        measured = replace(cluster, latency=costs.latency, bandwidth=bandwidth)
        return ChargedBackend(plan, workers, measured, costs.near_seconds, costs.far_seconds)

    steps, shards = max(8, 256 // workers), min(SHARDS, nodes or SHARDS)
    launcher = Launcher(workers, shards, lambda plan: nullcontext(backend(plan)))
    with without_collections():
        history = run_job(job(workers, WARM_UP + steps, HIDDEN), launcher, Controls()).history
    return workers * steps / (history[-1]["seconds"] - history[WARM_UP - 1]["seconds"])


def ceiling(workers, jitter):
    """The share of linear scaling that is left by waiting for the slowest worker."""
    times = np.random.default_rng(0).lognormal(0, jitter, (2000, workers))
    return times.mean() / times.max(axis=1).mean()


def microseconds_per_push(workers, mode):
    """The real processor time of one server, with a model too small to hide the protocol's."""
    launcher, backends = virtual_launcher(workers, 1, {}), []

    @contextmanager
    def watched(plan):
        with launcher.prepare(plan) as backend:
            backends.append(backend)
            yield backend

    with without_collections():
        small = job(workers, PUSHES // workers, hidden=16, mode=mode)
        run_job(small, replace(launcher, prepare=watched), Controls())
    return backends[0].server_seconds / PUSHES * 1e6


def main():
    run_dir, path = arguments("scaling", __doc__)
    run_dir.mkdir(parents=True, exist_ok=True)
    figure, (left, right) = new_figure()

    print(costs := measure(job(1, 1, HIDDEN), SLOT_SECONDS), end="\n\n")
    settings = {
        "a link each, free CPU, jitter 0.1": (None, 0.1, None),
        "8 a node, free CPU, jitter 0.1": (WORKERS_A_NODE, 0.1, None),
        "8 a node, free CPU, measured jitter": (WORKERS_A_NODE, costs.jitter, None),
        "8 a node, measured costs and jitter": (WORKERS_A_NODE, costs.jitter, costs),
        "8 a node, measured costs, no jitter": (WORKERS_A_NODE, 0.0, costs),
    }
    print("| Simulated % of linear | " + " | ".join(map(str, WORKERS)) + " | Jitter's ceiling |")
    for name, (per_node, jitter, charged) in settings.items():
        rates = np.array([slots_per_second(n, per_node, jitter, charged) for n in WORKERS])
        shares = 100 * rates / rates[0] / WORKERS
        left.plot(WORKERS, shares, marker="o", markersize=3, label=name)
        cells = [*shares, 100 * ceiling(WORKERS[-1], jitter)]
        print(f"| {name} | " + " | ".join(f"{cell:.0f}" for cell in cells) + " |", flush=True)
    left.set(ylabel="simulated throughput, % of linear", ylim=(0, 105))

    many = WORKERS[WORKERS.index(16) :]
    print("\n| Real microseconds a push | " + " | ".join(map(str, many)) + " |")
    for mode, name in (Sync(), "Sync()"), (Async(), "Async()"):
        microseconds_per_push(16, mode)  # compiles the optimizer's kernel
        costs = [microseconds_per_push(workers, mode) for workers in many]
        right.plot(many, costs, marker="o", markersize=3, label=name)
        print(f"| `{name}` | " + " | ".join(f"{cost:.0f}" for cost in costs) + " |")
    right.set(ylabel="server's real CPU time a push, µs", ylim=(0, 1.2 * right.get_ylim()[1]))

    for axes, ticks in (left, WORKERS), (right, many):
        axes.set_xscale("log", base=2)
        axes.set_xticks(ticks, map(str, ticks))
        axes.set_xlabel("simulated workers")
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False)
    save(figure, path)


if __name__ == "__main__":
    main()

"""Throughput from 1 to 256 simulated workers, and what a push really costs the server."""

import gc
from contextlib import contextmanager
from dataclasses import replace

from drawing import arguments, new_figure, save

from parameter_server import Async, Sync
from workers import digits, simulate
from workers.driver.run import run_job
from workers.driver.supervisor import Controls
from workers.experiments.simulation import virtual_launcher

WORKERS = 1, 2, 4, 8, 16, 32, 64, 128, 256
SHARDS = 1, 2, 4, 8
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


def slots_per_second(workers, shards):
    """A 600 kB model, 50 ms to a slot, and links of 10 Gbit/s."""
    result = simulate(
        job(workers, steps=3, hidden=2000), workers=workers, servers=shards, slot_seconds=0.05
    )
    return workers * result.steps / result.history[-1]["seconds"]


def microseconds_per_push(workers, mode):
    """The real processor time of one server, with a model too small to hide the protocol's."""
    launcher, backends = virtual_launcher(workers, 1, {}), []

    @contextmanager
    def watched(plan):
        with launcher.prepare(plan) as backend:
            backends.append(backend)
            yield backend

    gc.collect()
    gc.disable()  # or the server is charged for the workers' objects, which share its process
    try:
        small = job(workers, PUSHES // workers, hidden=16, mode=mode)
        run_job(small, replace(launcher, prepare=watched), Controls())
    finally:
        gc.enable()
    return backends[0].server_seconds / PUSHES * 1e6


def main():
    run_dir, path = arguments("scaling", __doc__)
    run_dir.mkdir(parents=True, exist_ok=True)
    figure, (left, right) = new_figure()

    print("| Shards | " + " | ".join(map(str, WORKERS)) + " |")
    for shards in SHARDS:
        rates = [slots_per_second(workers, shards) for workers in WORKERS]
        left.plot(WORKERS, rates, marker="o", markersize=3, label=f"servers={shards}")
        print(f"| {shards} | " + " | ".join(f"{rate:,.0f}" for rate in rates) + " |")
    left.plot(WORKERS, [workers / 0.05 for workers in WORKERS], ":", color="grey", label="ideal")
    left.set(ylabel="slots a simulated second", yscale="log")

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

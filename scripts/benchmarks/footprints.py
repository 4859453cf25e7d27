"""Watching the memory of a run's processes. Linux only, as it needs PSS."""

import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import psutil

from scripts.benchmarks import contenders
from scripts.benchmarks.timing import TURNS, Turn
from scripts.benchmarks.workloads import BY_NAME
from workers import train
from workers.runs import RunDirectory

WARM_UP, STEPS, BATCHES = 10, 30, 4  # at most; heavy workloads take as few as when they are timed
SETTLE_SECONDS, SAMPLE_SECONDS = 2.0, 0.05

Reading = dict[str, float]  # megabytes, by what was measured


def turn_of(workload: str) -> Turn:
    usual = TURNS.get(workload, Turn(workload, WARM_UP, STEPS, BATCHES))
    return Turn(workload, min(usual.warm_up, WARM_UP), min(usual.timed, STEPS), BATCHES)


@contextmanager
def sampling(sample: Callable[[], None]) -> Iterator[None]:
    """Call `sample` over and over in the background."""

    def repeat() -> None:
        while not done.wait(SAMPLE_SECONDS):
            sample()

    done, thread = threading.Event(), threading.Thread(target=repeat)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


class Watch:
    """Follows a run through `on_step`, and keeps each figure's peak in each phase.

    The phases are "start", "rest" (one reading, paused after the warm-up), "training", and
    "checkpoint": one written while training goes on, then the last one and the result.
    """

    def __init__(self, run: RunDirectory, turn: Turn) -> None:
        self.peaks: dict[str, Reading] = defaultdict(dict)
        self._run, self._turn, self._phase = run, turn, "start"
        self._status: dict[str, Any] = {"workers": [], "servers": []}

    def on_step(self, row: dict[str, Any]) -> bool:
        if row["step"] == self._turn.warm_up:
            self._status = self._run.status()
            time.sleep(SETTLE_SECONDS)  # Ray's spare processes come and go at first
            self.peaks["rest"] = self._read()
            self._phase = "training"
        if row["step"] == self._turn.steps:
            self.sample()
            self._phase = "checkpoint"
        return not self._run.checkpoints.steps()

    def sample(self) -> None:
        phase, reading = self._phase, self._read()
        # A reading that straddles two phases belongs to the later.
        peaks = self.peaks[self._phase if phase == "training" else phase]
        peaks.update({key: max(size, peaks.get(key, 0)) for key, size in reading.items()})

    def _read(self) -> Reading:
        driver, pss, private = psutil.Process(), defaultdict(float), defaultdict(float)
        for process in contenders.family(driver):
            with suppress(psutil.NoSuchProcess):
                sizes = process.memory_full_info()
                pss[process.pid], private[process.pid] = sizes.pss / 1e6, sizes.uss / 1e6
        processes = len(pss)
        workers, servers = (
            {member["pid"] for member in self._status[role]} for role in ("workers", "servers")
        )
        return {
            "processes": processes,
            "shards": len(servers),
            "all": sum(pss.values()),
            "servers": sum(pss[pid] for pid in servers),
            "worker": max((pss[pid] for pid in workers), default=0),
            "worker, private": max((private[pid] for pid in workers), default=0),
            "driver, private": private[driver.pid],
        }


def of_ours(workload: str, servers: int | None = None) -> dict[str, Reading]:
    """The peaks of a run with a driver and a Ray of its own, by phase."""
    with ExitStack() as stack:
        return contenders.in_one_process(stack).run(partial(_watch_a_run, workload, servers))


def of_ddp(workload: str) -> Reading:
    """The peaks of one rank ("worker") and of "all", in the steps after the warm-up.

    Earlier on, each rank holds a model of ours too, from which it takes its weights.
    """

    def sample() -> None:
        sizes[time.monotonic()] = [rank.memory_full_info().pss / 1e6 for rank in side.processes]

    sizes: dict[float, list[float]] = {}
    turn = turn_of(workload)
    with ExitStack() as stack:
        side = contenders.ddp(stack)
        with sampling(sample):
            timing = side.run(partial(contenders.pytorch, "take_turn", turn))
        warm_at = time.monotonic() - turn.timed * timing.milliseconds / 1e3
        sample()
    training = [ranks for moment, ranks in sizes.items() if moment >= warm_at]
    return {"worker": max(map(max, training)), "all": max(map(sum, training))}


def tiny(workload: str) -> str:
    return "tiny-" + workload.removeprefix("tiny-")


def _watch_a_run(workload: str, servers: int | None) -> dict[str, Reading]:
    turn = turn_of(workload)
    with tempfile.TemporaryDirectory() as folder:
        watch = Watch(RunDirectory(folder), turn)
        with sampling(watch.sample):
            train(
                BY_NAME[workload].job(100 * turn.steps, turn.batches),
                workers=contenders.WORKERS,
                servers=servers,
                run_dir=folder,
                checkpoint_every=turn.steps,
                on_step=watch.on_step,
                progress=False,
                compile=True,
            )
    return dict(watch.peaks)

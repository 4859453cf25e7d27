"""Who is measured. Each side has processes of its own, which are frozen between its turns."""

import importlib
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_EXCEPTION, BrokenExecutor, ProcessPoolExecutor, wait
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from multiprocessing import get_context
from typing import Any, NamedTuple, TypeVar

import psutil

from scripts.benchmarks.timing import Timing, Turn
from scripts.benchmarks.workloads import BY_NAME
from workers import train

Value = TypeVar("Value")

WORKERS = 2
_kept = ExitStack()  # what a side's process holds from one turn to the next


class Side:
    """One process for each rank, and all that those start.

    Kept between turns, as starting Ray or PyTorch takes longer than a turn. Frozen then, as an idle
    Ray would take a little CPU from its rivals.
    """

    def __init__(self, stack: ExitStack, *preparations: Callable[[], None]) -> None:
        self._pools = [
            stack.enter_context(ProcessPoolExecutor(1, get_context("spawn"))) for _ in preparations
        ]
        self.processes = [psutil.Process(pool.submit(_pid).result()) for pool in self._pools]
        stack.callback(self._close)
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # or they would stay frozen
        self._call(list(preparations))

    def run(self, function: Callable[[], Value]) -> Value:
        """Call it on every rank. The answer is the first's."""
        return self._call([function] * len(self._pools))

    def _call(self, functions: list[Callable[[], Value]]) -> Value:
        self._signal(psutil.Process.resume)
        calls = [pool.submit(each) for pool, each in zip(self._pools, functions, strict=True)]
        for call in wait(calls, return_when=FIRST_EXCEPTION).done:
            call.result()  # raises one rank's error without waiting for the others
        self._signal(psutil.Process.suspend)
        return calls[0].result()

    def _signal(self, send: Callable[[psutil.Process], None]) -> None:
        for root in self.processes:
            for process in family(root):
                with suppress(psutil.NoSuchProcess):
                    send(process)

    def _close(self) -> None:
        self._signal(psutil.Process.resume)
        for pool in self._pools:
            with suppress(BrokenExecutor):
                pool.submit(_release)


def family(root: psutil.Process) -> list[psutil.Process]:
    try:
        return [root, *root.children(recursive=True)]
    except psutil.NoSuchProcess:
        return []


def on_ray(stack: ExitStack) -> Side:
    return Side(stack, _start_ray)


def in_one_process(stack: ExitStack) -> Side:
    return Side(stack, _release)


def ddp(stack: ExitStack) -> Side:
    """The ranks meet through a file, so nothing listens beyond loopback."""
    meeting = f"file://{stack.enter_context(tempfile.TemporaryDirectory())}/rendezvous"
    loopback = "lo" if sys.platform == "linux" else "lo0"
    joining = (partial(pytorch, "join", meeting, loopback, r, WORKERS) for r in range(WORKERS))
    return Side(stack, *joining)


def threaded_pytorch(stack: ExitStack) -> Side:
    return Side(stack, partial(pytorch, "prepare", WORKERS))


def threaded_jax(stack: ExitStack) -> Side:
    return Side(stack, partial(jax, "prepare", WORKERS))


def _call_in(module: str, function: str, *arguments: Any, **options: Any) -> Any:
    """Only a peer's own processes import its module."""
    found = getattr(importlib.import_module(f"scripts.benchmarks.{module}"), function)
    return found(*arguments, **options)


pytorch, jax = partial(_call_in, "peer"), partial(_call_in, "jax_peer")


def ours(turn: Turn, **where: Any) -> Timing:
    job = BY_NAME[turn.workload].job(turn.steps, turn.batches)
    return Timing.of_history(turn, train(job, progress=False, **where).history)


class Contender(NamedTuple):
    heading: str
    library: str
    shares: int  # into how many a batch is cut
    start: Callable[[ExitStack], Side]
    take_turn: Callable[[Turn], Timing]


def _on_workers(heading: str, **how: Any) -> Contender:
    take_turn = partial(ours, workers=WORKERS, threads=1, **how)
    return Contender(heading, "tapefleet", WORKERS, on_ray, take_turn)


_in_process = partial(ours, workers=0, threads=WORKERS, compile=True)
_in_pytorch = partial(pytorch, "take_turn")

CONTENDERS = {
    "ours": _on_workers("2 workers", compile=True),
    "ddp": Contender("DDP", "torch", WORKERS, ddp, _in_pytorch),
    "module": Contender(
        "2 workers, torch module",
        "torch",
        WORKERS,
        on_ray,
        partial(pytorch, "train_twin", workers=WORKERS),
    ),
    "eager": _on_workers("2 workers, eager"),
    "torch": Contender("PyTorch", "torch", 1, threaded_pytorch, _in_pytorch),
    "local": Contender("workers=0", "tapefleet", 1, in_one_process, _in_process),
    "inductor": Contender(
        "torch.compile", "torch", 1, threaded_pytorch, partial(_in_pytorch, is_compiled=True)
    ),
    "jax": Contender("JAX", "jax", 1, threaded_jax, partial(jax, "take_turn")),
    "ray": _on_workers('transport="ray"', compile=True, transport="ray"),
}


@contextmanager
def arena() -> Iterator[Callable[[str, Turn], Timing]]:
    """Gives the function that has a contender take a turn. A side starts when first needed."""
    sides: dict[object, Side] = {}

    def play(contender: str, turn: Turn) -> Timing:
        *_, start, take_turn = CONTENDERS[contender]
        began = time.monotonic()
        if start not in sides:
            sides[start] = start(stack)
        timing = sides[start].run(partial(take_turn, turn))
        took = f"{timing.milliseconds:.2f} ms a step, {time.monotonic() - began:.1f} s in all"
        print(f"{turn.workload}, {contender}: {took}", file=sys.stderr)
        return timing

    with ExitStack() as stack:
        yield play


def _pid() -> int:
    return int(psutil.Process().pid)


def _start_ray() -> None:
    from workers.backends.ray.session import ray_session

    _kept.enter_context(ray_session(address=None, cpus=WORKERS))


def _release() -> None:
    _kept.close()

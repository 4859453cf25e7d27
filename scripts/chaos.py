"""Kill and freeze the processes of a real run, and compare it with an undisturbed one.

scripts/python scripts/chaos.py --faults 300

Two jobs share the faults: the digits, and a stream of click logs with tables keyed by raw ids.
Faults hit workers, servers, the raylet, the GCS and the driver, in training and at start-up.
Over TCP, readers also stall, strangers come to the ports and, as root, connections are reset.
A run that cannot survive one must leave no process or file behind, and is then resumed.
"""

import argparse
import logging
import os
import random
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, pairwise
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import psutil

from parameter_server import optim
from scripts import tcp_faults
from scripts.examples.click_logs import write_logs
from scripts.tcp_faults import PORTS, TcpFault
from tapes import nn
from workers import Job, digits, load, train
from workers.runs import RunDirectory

WORKERS, SERVERS = 2, 2
JOBS = ["digits", "clicks"]
HANG_SECONDS = 180
_SLOT_SECONDS = 0.02
_HEALTHY_STEPS = 30
_COMMANDS = {
    "raylet": r"^\S*/raylet ",
    "GCS": r"^\S*/gcs_server ",
    "actor": r"^ray::(IDLE|Actor)|^\S+ (-u )?\S*(setup|default)_worker\.py",
}

T = TypeVar("T")


class Fault(NamedTuple):
    target: str  # at start-up "actor", as workers and servers cannot yet be told apart
    signal: signal.Signals
    at_start: bool = False

    @property
    def is_fatal(self) -> bool:
        return self.signal == signal.SIGKILL and self.target in ("raylet", "GCS", "driver")

    @property
    def frequency(self) -> int:
        """One that takes a restart of the run costs far more time than the others."""
        return 1 if self.at_start or self.is_fatal else 4

    def __str__(self) -> str:
        article = "the" if self.target in ("raylet", "GCS", "driver") else "a" + "n" * self.at_start
        return f"{self.signal.name} to {article} {self.target}" + " at start-up" * self.at_start


FAULTS = [
    Fault(target, number, at_start)
    for at_start, actors in ((False, ["worker", "server"]), (True, ["actor"]))
    for target in (*actors, "raylet", "GCS", "driver")
    for number in (signal.SIGKILL, signal.SIGSTOP)
]


@dataclass(frozen=True)
class Recovery:
    fault: Fault | TcpFault
    stall: float  # the longest wait for a step after it, a resume included
    regained: float  # until the run was past the step that it had reached


class Clicks(nn.Module):
    """Its tables admit, expire and evict rows for as long as it trains."""

    def __init__(self) -> None:
        self.users = nn.DynamicEmbedding(4, min_count=2, steps_to_live=40)
        self.devices = nn.DynamicEmbedding(4)
        self.tags = nn.DynamicEmbeddingBag(4, max_rows=500)
        self.head = nn.Linear(4, 2)

    def forward(self, batch: Any) -> Any:
        ids = self.users(batch["user_id"]) + self.devices(batch["device"])
        return self.head(ids + self.tags(batch["tags"]))


def job(steps: int, folder: Path, *, slow: bool) -> Job:
    """The clicks if `folder` has logs, or else the digits with dropout.

    Slowing its slots down changes no weight, and spares the cores.
    """

    def sleep(batch: Any, _rng: Any) -> Any:
        time.sleep(_SLOT_SECONDS * slow)
        return batch

    if (logs := folder / "logs").exists():
        return Job(
            model=Clicks(),
            loss=lambda model, batch: nn.cross_entropy(model(batch), batch["click"]),
            optimizer=optim.RowWiseAdagrad(0.05),
            train=logs,
            transform=sleep,
            batch_size=128,
            micro_batches=4,
            steps=steps,
        )
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.1), nn.Linear(128, 10))
    return replace(digits.job(), model=model, transform=sleep, epochs=None, steps=steps)


def drive(run_dir: str, transport: str) -> None:
    """The driver's process. It prints each step, and when it was committed."""
    origin = float("inf")  # of the history's `seconds`, on the machine's clock

    def on_step(row: dict[str, Any]) -> None:
        nonlocal origin
        origin = min(origin, time.monotonic() - row["seconds"])
        os.write(1, f"step {row['step']} at {origin + row['seconds']}\n".encode())

    train(
        job(10**7, Path(run_dir).parent, slow=True),
        workers=WORKERS,
        servers=SERVERS,
        transport=transport,
        run_dir=run_dir,
        resume=True,
        checkpoint_every=25,
        on_step=on_step,
        progress=False,
    )


def wait_for(condition: Callable[[], T | None], otherwise: Callable[[], str]) -> T:
    deadline = time.monotonic() + HANG_SECONDS
    while not (found := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(otherwise())
        time.sleep(0.1)
    return found


class Driver:
    """A driver in a session and a temporary folder of its own, by which what it leaves is found."""

    def __init__(self, run: RunDirectory, transport: str, steps: list[tuple[int, float]]) -> None:
        self._temporary = tempfile.TemporaryDirectory(prefix="c", dir="/tmp")
        self._errors = run.path.with_name("errors.txt")
        settings = {"TMPDIR": self._temporary.name, "TAPEFLEET_PORTS": f"{PORTS[0]}-{PORTS[-1]}"}
        with self._errors.open("w") as errors:
            self.process = psutil.Popen(
                [sys.executable, __file__, "--drive", str(run.path), "--transports", transport],
                env=os.environ | settings,
                stdout=subprocess.PIPE,
                stderr=errors,
                start_new_session=True,
            )
        self._reader = threading.Thread(target=self._read, args=[steps], daemon=True)
        self._reader.start()

    @property
    def errors(self) -> str:
        return self._errors.read_text()

    def require_alive(self) -> None:
        if self.process.poll() is not None:
            raise AssertionError(f"The run ended with {self.process.returncode}:\n{self.errors}")

    def processes(self) -> dict[psutil.Process, str]:
        found = {}
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                is_ours = os.getsid(process.pid) == self.process.pid
                if is_ours and process.status() != psutil.STATUS_ZOMBIE:
                    found[process] = " ".join(process.cmdline())
        return found

    def named(self, target: str) -> list[int]:
        self.require_alive()
        if target == "driver":
            return [self.process.pid]
        return [p.pid for p, line in self.processes().items() if re.search(_COMMANDS[target], line)]

    def require_nothing_left(self) -> None:
        def left() -> list[str]:
            return [*self.processes().values(), *os.listdir(self._temporary.name)]

        wait_for(lambda: not left(), lambda: f"Left behind: {left()}\n{self.errors}")
        self._reader.join()

    def close(self) -> None:
        for process in self.processes():
            with suppress(psutil.Error):
                process.kill()
        self.process.wait()
        self._temporary.cleanup()

    def _read(self, steps: list[tuple[int, float]]) -> None:
        with self.process.stdout as lines:
            for line in lines:  # among which Ray prints its own
                if found := re.search(rb"^step (\d+) at (\S+)$", line):
                    steps.append((int(found[1]), float(found[2])))


class FaultInjector:
    """State: the current `driver`, and `_steps`: each step of every driver, with its time."""

    def __init__(self, run: RunDirectory, transport: str, rng: random.Random) -> None:
        self._run, self._transport, self._rng = run, transport, rng
        self._steps = [(0, time.monotonic())]
        self.driver = Driver(run, transport, self._steps)

    def inject(self, fault: Fault | TcpFault) -> Recovery:
        if isinstance(fault, TcpFault):
            step, began = max(self._steps)[0], time.monotonic()
            fault.inject(self._candidates("server"), self._candidates("worker"), self._rng)
            self.await_health()
            return self._recovery(fault, step, began)
        if fault.at_start:
            self.stop()
            self._restart()
            # The driver's own start is over once it has started Ray's first process.
            first = "GCS" if fault.target == "driver" else fault.target
            wait_for(lambda: self.driver.named(first), lambda: f"No {first} has started.")
        time.sleep(self._rng.random() * (3 if fault.at_start else 1))
        pid = self._rng.choice(self._candidates(fault.target))
        step, began = max(self._steps)[0], time.monotonic()
        os.kill(pid, fault.signal)
        if fault.is_fatal:
            self.driver.require_nothing_left()
            is_told = "resume=True" in self.driver.errors
            if fault.target != "driver" and not fault.at_start and not is_told:
                raise AssertionError(f"It did not say how to resume:\n{self.driver.errors}")
            self._restart()
        elif fault.target == "driver":
            time.sleep(5 * self._rng.random())
            os.kill(pid, signal.SIGCONT)
        elif fault.signal == signal.SIGSTOP:
            wait_for(lambda: not _is_stopped(pid), lambda: f"It stays frozen: {self.driver.errors}")
        self.await_health(without=pid if fault.target in ("worker", "server") else None)
        return self._recovery(fault, step, began)

    def _recovery(self, fault: Fault | TcpFault, step: int, began: float) -> Recovery:
        later = [(number, at) for number, at in self._steps if at > began]
        stall = max(after - before for before, after in pairwise([began, *(t for _, t in later)]))
        return Recovery(fault, stall, next(at for number, at in later if number > step) - began)

    def await_health(self, without: int | None = None) -> None:
        beyond = max(self._steps)[0] + _HEALTHY_STEPS

        def is_healthy() -> bool:
            self.driver.require_alive()
            pids = self._candidates("worker") + self._candidates("server")
            is_whole = len(pids) == WORKERS + SERVERS and without not in pids
            return is_whole and self._run.status()["step"] > beyond and max(self._steps)[0] > beyond

        wait_for(is_healthy, lambda: f"No recovery: {self._run.status()}\n{self.driver.errors}")

    def stop(self) -> None:
        self.driver.process.terminate()
        self.driver.require_nothing_left()
        if self.driver.process.wait() != 128 + signal.SIGTERM:
            raise AssertionError(f"It did not save and stop:\n{self.driver.errors}")

    def _restart(self) -> None:
        self.driver.close()
        self.driver = Driver(self._run, self._transport, self._steps)

    def _candidates(self, target: str) -> list[int]:
        if target in ("worker", "server"):
            return [each["pid"] for each in self._run.status().get(f"{target}s", [])]
        return self.driver.named(target)


def _is_stopped(pid: int) -> bool:
    time.sleep(0.05)  # for the signal to arrive
    with suppress(psutil.Error):
        return bool(psutil.Process(pid).status() == psutil.STATUS_STOPPED)
    return False


def disturb(
    transport: str, faults: list[Fault | TcpFault], seed: int, kind: str = "digits"
) -> list[Recovery]:
    """Raises unless the run ends with the clean run's weights, and each step once."""
    with tempfile.TemporaryDirectory() as folder:
        if kind == "clicks":
            write_logs(Path(folder, "logs"), days=6, rows=4000)
        run = RunDirectory(Path(folder, "run"))
        injector, recoveries = FaultInjector(run, transport, random.Random(seed)), []
        try:
            injector.await_health()
            for number, fault in enumerate(faults, 1):
                print(f"{transport} {number}/{len(faults)}: {fault}", file=sys.stderr, flush=True)
                recoveries.append(injector.inject(fault))
            injector.stop()
        finally:
            injector.driver.close()
        disturbed = load(run.path)
        clean = train(job(disturbed.steps, Path(folder), slow=False), workers=0, progress=False)
        if disturbed.fingerprint != clean.fingerprint:
            raise AssertionError(f"{disturbed.fingerprint} is not the clean {clean.fingerprint}")
        if [row["step"] for row in disturbed.history] != list(range(1, clean.steps + 1)):
            raise AssertionError("The history does not have each step once.")
        return recoveries


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--faults",
        type=int,
        default=300,
        help="shared among the transports, which run side by side",
    )
    parser.add_argument("--transports", nargs="+", default=["auto", "tcp", "ray"])
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=JOBS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--drive", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.drive:
        drive(arguments.drive, arguments.transports[0])
        return
    logging.getLogger("tapefleet").setLevel(logging.ERROR)
    count = arguments.faults // len(arguments.transports)

    def disturb_at_random(transport: str) -> list[Recovery]:
        kinds = [*FAULTS, *(tcp_faults.available() if transport == "tcp" else ())]
        mix = [fault for fault in kinds for _ in range(fault.frequency)]
        faults = random.Random(f"{arguments.seed} {transport}").sample(
            mix * -(-count // len(mix)), count
        )
        recoveries, jobs = [], arguments.jobs
        for place, kind in enumerate(jobs):
            recoveries += disturb(transport, faults[place :: len(jobs)], arguments.seed, kind)
        print(f"{transport}: {count} faults, and the clean run's fingerprint", file=sys.stderr)
        return recoveries

    with ThreadPoolExecutor() as threads:
        recoveries = list(chain.from_iterable(threads.map(disturb_at_random, arguments.transports)))
    print("| Fault | Count | Next step: median, worst | Lost steps regained: worst |")
    print("|---|---|---|---|")
    for fault in *FAULTS, *TcpFault:
        if found := [each for each in recoveries if each.fault == fault]:
            stalls = [each.stall for each in found]
            print(
                f"| {fault} | {len(found)} | "
                f"{statistics.median(stalls):.2f} s, {max(stalls):.2f} s | "
                f"{max(each.regained for each in found):.2f} s |"
            )


if __name__ == "__main__":
    main()

"""Kill and freeze the processes of a real run, and compare it with an undisturbed one.

scripts/python scripts/chaos.py --faults 300

Faults strike workers, servers, the raylet, the GCS and the driver, in training and at start-up.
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

from tapes import nn
from workers import Job, digits, load, train
from workers.runs import RunDirectory

WORKERS, SERVERS = 2, 2
HANG_SECONDS = 180
_SLOT_SECONDS = 0.02
_HEALTHY_STEPS = 30
_COMMANDS = {
    "raylet": r"^\S*/raylet ",
    "GCS": r"^\S*/gcs_server ",
    "actor": r"^ray::(IDLE|Actor)|^\S+ (-u )?\S*(setup|default)_worker\.py",
}

T = TypeVar("T")


class Blow(NamedTuple):
    victim: str  # at start-up "actor", as workers and servers cannot yet be told apart
    signal: signal.Signals
    at_start: bool = False

    @property
    def is_fatal(self) -> bool:
        return self.signal == signal.SIGKILL and self.victim in ("raylet", "GCS", "driver")

    @property
    def frequency(self) -> int:
        """One that takes a restart of the run costs far more time than the others."""
        return 1 if self.at_start or self.is_fatal else 4

    def __str__(self) -> str:
        article = "the" if self.victim in ("raylet", "GCS", "driver") else "a" + "n" * self.at_start
        return f"{self.signal.name} to {article} {self.victim}" + " at start-up" * self.at_start


BLOWS = [
    Blow(victim, number, at_start)
    for at_start, actors in ((False, ["worker", "server"]), (True, ["actor"]))
    for victim in (*actors, "raylet", "GCS", "driver")
    for number in (signal.SIGKILL, signal.SIGSTOP)
]


@dataclass(frozen=True)
class Fault:
    blow: Blow
    stall: float  # the longest wait for a step after it, a resume included
    regained: float  # until the run was past the step that it had reached


def job(steps: int, *, slow: bool) -> Job:
    """The digits with dropout. Slowing its slots down changes no weight, and spares the cores."""

    def dawdle(batch: Any, _rng: Any) -> Any:
        time.sleep(_SLOT_SECONDS * slow)
        return batch

    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.1), nn.Linear(128, 10))
    return replace(digits.job(), model=model, transform=dawdle, epochs=None, steps=steps)


def drive(run_dir: str, transport: str) -> None:
    """The driver's process. It prints each step, and when it was committed."""
    origin = float("inf")  # of the history's `seconds`, on the machine's clock

    def on_step(row: dict[str, Any]) -> None:
        nonlocal origin
        origin = min(origin, time.monotonic() - row["seconds"])
        os.write(1, f"step {row['step']} at {origin + row['seconds']}\n".encode())

    train(
        job(10**7, slow=True),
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
        with self._errors.open("w") as errors:
            self.process = psutil.Popen(
                [sys.executable, __file__, "--drive", str(run.path), "--transports", transport],
                env=os.environ | {"TMPDIR": self._temporary.name},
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

    def named(self, victim: str) -> list[int]:
        self.require_alive()
        if victim == "driver":
            return [self.process.pid]
        return [p.pid for p, line in self.processes().items() if re.search(_COMMANDS[victim], line)]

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


class Saboteur:
    """`_steps` has every step that any of the run's drivers has reported, with its time."""

    def __init__(self, run: RunDirectory, transport: str, rng: random.Random) -> None:
        self._run, self._transport, self._rng = run, transport, rng
        self._steps = [(0, time.monotonic())]
        self.driver = Driver(run, transport, self._steps)

    def strike(self, blow: Blow) -> Fault:
        if blow.at_start:
            self.stop()
            self._restart()
            # The driver's own start is over once it has started Ray's first process.
            first = "GCS" if blow.victim == "driver" else blow.victim
            wait_for(lambda: self.driver.named(first), lambda: f"No {first} has started.")
        time.sleep(self._rng.random() * (3 if blow.at_start else 1))
        pid = self._rng.choice(self._candidates(blow.victim))
        step, struck = max(self._steps)[0], time.monotonic()
        os.kill(pid, blow.signal)
        if blow.is_fatal:
            self.driver.require_nothing_left()
            is_told = "resume=True" in self.driver.errors
            if blow.victim != "driver" and not blow.at_start and not is_told:
                raise AssertionError(f"It did not say how to resume:\n{self.driver.errors}")
            self._restart()
        elif blow.victim == "driver":
            time.sleep(5 * self._rng.random())
            os.kill(pid, signal.SIGCONT)
        elif blow.signal == signal.SIGSTOP:
            wait_for(lambda: not _is_stopped(pid), lambda: f"It stays frozen: {self.driver.errors}")
        self.await_health(without=pid if blow.victim in ("worker", "server") else None)
        later = [(number, at) for number, at in self._steps if at > struck]
        stall = max(after - before for before, after in pairwise([struck, *(t for _, t in later)]))
        return Fault(blow, stall, next(at for number, at in later if number > step) - struck)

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

    def _candidates(self, victim: str) -> list[int]:
        if victim in ("worker", "server"):
            return [each["pid"] for each in self._run.status().get(f"{victim}s", [])]
        return self.driver.named(victim)


def _is_stopped(pid: int) -> bool:
    time.sleep(0.05)  # for the signal to arrive
    with suppress(psutil.Error):
        return bool(psutil.Process(pid).status() == psutil.STATUS_STOPPED)
    return False


def disturb(transport: str, blows: list[Blow], seed: int) -> list[Fault]:
    """Raises unless the run ends with the clean run's weights, and each step once."""
    with tempfile.TemporaryDirectory() as folder:
        run = RunDirectory(Path(folder, "run"))
        saboteur, faults = Saboteur(run, transport, random.Random(seed)), []
        try:
            saboteur.await_health()
            for number, blow in enumerate(blows, 1):
                print(f"{transport} {number}/{len(blows)}: {blow}", file=sys.stderr, flush=True)
                faults.append(saboteur.strike(blow))
            saboteur.stop()
        finally:
            saboteur.driver.close()
        disturbed = load(run.path)
        clean = train(job(disturbed.steps, slow=False), workers=0, progress=False)
        if disturbed.fingerprint != clean.fingerprint:
            raise AssertionError(f"{disturbed.fingerprint} is not the clean {clean.fingerprint}")
        if [row["step"] for row in disturbed.history] != list(range(1, clean.steps + 1)):
            raise AssertionError("The history does not have each step once.")
        return faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--faults",
        type=int,
        default=300,
        help="shared among the transports, which run side by side",
    )
    parser.add_argument("--transports", nargs="+", default=["auto", "ray"])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--drive", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.drive:
        drive(arguments.drive, arguments.transports[0])
        return
    logging.getLogger("tapefleet").setLevel(logging.ERROR)
    count = arguments.faults // len(arguments.transports)

    def disturb_at_random(transport: str) -> list[Fault]:
        mix = [blow for blow in BLOWS for _ in range(blow.frequency)]
        blows = random.Random(f"{arguments.seed} {transport}").sample(
            mix * -(-count // len(mix)), count
        )
        faults = disturb(transport, blows, arguments.seed)
        print(f"{transport}: {count} faults, and the clean run's fingerprint", file=sys.stderr)
        return faults

    with ThreadPoolExecutor() as threads:
        faults = list(chain.from_iterable(threads.map(disturb_at_random, arguments.transports)))
    print("| Fault | Count | Next step: median, worst | Lost steps regained: worst |")
    print("|---|---|---|---|")
    for blow in BLOWS:
        if found := [each for each in faults if each.blow == blow]:
            stalls = [each.stall for each in found]
            print(
                f"| {blow} | {len(found)} | "
                f"{statistics.median(stalls):.2f} s, {max(stalls):.2f} s | "
                f"{max(each.regained for each in found):.2f} s |"
            )


if __name__ == "__main__":
    main()

"""Step times across two nodes, each in its own network namespace, beside DDP on the same link.

sudo TAPEFLEET_EXTRAS=peers scripts/python scripts/benchmarks/two_nodes.py

Each node has one worker, or one rank of DDP. The figures are for `compile=True`.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from contextlib import suppress
from dataclasses import asdict, astuple, replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import psutil

from parameter_server import LocalSGD, compression
from scripts.benchmarks import timing
from scripts.benchmarks.timing import TURNS, Timing, Turn, alternate, positive, ratio
from scripts.benchmarks.workloads import BY_NAME
from scripts.cluster.hosts import INTERFACE
from scripts.cluster.local import LocalCluster, free_port
from workers import train

SLOW_TURN = replace(TURNS["mlp"], warm_up=16, timed=24)  # whole rounds of LocalSGD
VARIANTS: dict[str, dict[str, Any]] = {
    "Sync()": {},
    "Half()": {"compression": compression.Half()},
    "TopK(0.01)": {"compression": compression.TopK(0.01)},
    "LowRank(4)": {"compression": compression.LowRank(4)},
    "both ways": {
        "compression": compression.LowRank(4, half=True),
        "pull_compression": compression.LowRank(8, half=True),
    },
    "LocalSGD(8)": {"mode": LocalSGD(8)},
}


class Pair:
    def __init__(self, cluster: LocalCluster) -> None:
        self._cluster = cluster.start(nodes=2)
        self.hosts = [node.host for node in cluster.nodes if node.host]

    def play(self, contender: str, turn: Turn) -> Timing:
        taken = self._ddp(turn) if contender == "DDP" else self._ours(contender, turn)
        print(f"{turn.workload}, {contender}: {taken.milliseconds:.2f} ms", file=sys.stderr)
        return taken

    def _ours(self, variant: str, turn: Turn) -> Timing:
        return self._run([__file__, "--drive", json.dumps([variant, *astuple(turn)])])

    def _ddp(self, turn: Turn) -> Timing:
        """Ray is frozen meanwhile, as even idle it would take a little CPU from the peer."""
        command = [
            *("-m", "scripts.benchmarks.peer", turn.workload, f"--interface={INTERFACE}"),
            *(f"--warm-up={turn.warm_up}", f"--steps={turn.timed}"),
            f"--master={self.hosts[0].address}:{free_port()}",
        ]
        idle = [process for node in self._cluster.nodes for process in node.processes()[2:]]
        try:
            for process in idle:
                with suppress(psutil.Error):
                    process.suspend()
            return self._run([*command, "--rank=0"], [*command, "--rank=1"])
        finally:
            for process in idle:
                with suppress(psutil.Error):
                    process.resume()

    def _run(self, *commands: list[str]) -> Timing:
        """One on each node. The first prints the timing."""
        environment = os.environ | self._cluster.environment
        started = [
            subprocess.Popen(
                [*host.enter(), sys.executable, *command], stdout=subprocess.PIPE, env=environment
            )
            for host, command in zip(self.hosts, commands, strict=False)
        ]
        printed = [process.communicate()[0] for process in started]
        if any(process.returncode for process in started):
            sys.exit(f"This failed: {' '.join(commands[0])}")
        return Timing(**json.loads(printed[0].splitlines()[-1]))


def drive(variant: str, *fields: Any) -> None:
    """Our turn, on the head."""
    turn = Turn(*fields)
    job = replace(BY_NAME[turn.workload].job(turn.steps, turn.batches), **VARIANTS[variant])
    history = train(job, workers=2, address="auto", compile=True, progress=False).history
    print(json.dumps(asdict(Timing.of_history(turn, history))))


def fast_link(pair: Pair, turn: Turn, rounds: int) -> dict[str, str]:
    results = alternate(["Sync()", "DDP"], partial(pair.play, turn=turn), rounds)
    if not timing.agree(each for timings in results.values() for each in timings):
        sys.exit(f"The losses differ on {turn.workload}, so the times compare unlike work.")
    ours, theirs = ([each.milliseconds for each in timings] for timings in results.values())
    return {
        "ours": f"{statistics.median(ours):.1f}",
        "DDP": f"{statistics.median(theirs):.1f}",
        "DDP / ours": ratio(theirs, ours),
    }


def slow_link(pair: Pair, contenders: list[str]) -> dict[str, dict[str, str]]:
    """One round: here the link sets the pace, and it does not drift."""
    results = {contender: pair.play(contender, SLOW_TURN) for contender in contenders}
    ddp = results.get("DDP")
    return {
        contender: {
            "ms a step": f"{taken.milliseconds:.1f}",
            "DDP / this": f"{ddp.milliseconds / taken.milliseconds:.2f}" if ddp else "",
            "loss of the last 8 steps": f"{statistics.fmean(taken.losses[-8:]):.3f}",
        }
        for contender, taken in results.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="*", choices=TURNS, default=["mlp", "wide"])
    parser.add_argument("--rounds", type=positive, default=3)
    parser.add_argument("--steps", type=positive, help="to time on the fast link")
    everyone = ["DDP", *VARIANTS]
    parser.add_argument("--slow", nargs="*", choices=everyone, default=everyone)
    parser.add_argument("--megabits", type=positive, default=100, help="of the slow link")
    parser.add_argument("--drive", type=json.loads, help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.drive:
        drive(*flags.drive)
        return
    if not find_spec("torch"):
        parser.error("PyTorch is not installed. Set TAPEFLEET_EXTRAS=peers for scripts/python.")

    timing.print_machine("ray", "pyzmq", "torch")
    with LocalCluster(isolated=True) as cluster:
        pair = Pair(cluster)
        turns = (replace(TURNS[n], timed=flags.steps or TURNS[n].timed) for n in flags.workloads)
        if rows := {turn.workload: fast_link(pair, turn, flags.rounds) for turn in turns}:
            timing.print_table(f"Milliseconds a step, median of {flags.rounds} round(s):", rows)
        for host in pair.hosts:
            host.throttle(flags.megabits)
        if rows := slow_link(pair, flags.slow):
            timing.print_table(f"mlp at {flags.megabits} Mbit/s each way:", rows)


if __name__ == "__main__":
    main()

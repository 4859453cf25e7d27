"""Cut a worker's node off in mid-run, and let it back. Each node has its own network and files.

    sudo scripts/python scripts/cluster/partition.py

Only the head has the job and Tapefleet. The run starts with its TCP ports closed. They open, the
node's connection is reset in mid-frame, and then comes the cut. The script prints the longest pause
in training. It fails if that passes 30 s, if the node does not return to TCP each time, or if the
fingerprint is not that of a run in one process.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from scripts.cluster.hosts import Host
from scripts.cluster.local import LocalCluster
from workers.system.packages import OUR_PACKAGES

PROMISED_SECONDS = 30
PORTS = range(19_000, 19_010)
RESETS = 3
DRIVER = """
import sys
import warnings
from dataclasses import replace
from pathlib import Path

from workers import digits, train

HOME = Path(__file__).parent


def mark_node(batch, rng):
    (HOME / "trained").touch()
    return batch


def show(message, *_):
    print(f"Warning: {message}", file=sys.stderr)
    if "TCP ports" in str(message):
        (HOME / "warned").touch()


warnings.showwarning = show
plain = dict.fromkeys(["epochs", "validation", "metrics", "best"])
job = replace(digits.job(), **plain, steps=10**6, micro_batches=2, transform=mark_node)
cut = train(
    job, workers=2, servers=1, address="auto", run_dir=HOME / "run", progress=False,
    on_step=lambda row: not (HOME / "stop").exists(),
)
alone = train(replace(job, steps=cut.steps), workers=0, progress=False)
print(f"Fingerprint after {cut.steps} steps: {cut.fingerprint}")
print(f"The same job in one process: {alone.fingerprint}")
sys.exit(cut.fingerprint != alone.fingerprint)
"""


def wait_for(what: str, condition: Callable[[], object], driver: subprocess.Popen[bytes]) -> float:
    started = time.monotonic()
    while not condition():
        if driver.poll() is not None or time.monotonic() - started > 180:
            sys.exit(f"Gave up waiting for {what}.")
        time.sleep(0.2)
    return time.monotonic() - started


def history(home: Path) -> list[dict[str, Any]]:
    *whole_lines, _ = (home / "run/history.jsonl").read_text().split("\n")
    return list(map(json.loads, whole_lines))


def wait_for_tcp(host: Host, driver: subprocess.Popen[bytes]) -> None:
    enough = host.bytes_sent(PORTS) + 1_000_000
    wait_for("pushes over TCP", lambda: host.bytes_sent(PORTS) > enough, driver)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=22, help="for which the node is cut off")
    seconds = parser.parse_args().seconds
    with LocalCluster(isolated=True) as cluster:
        head, other, victim = (node.wait() for node in [cluster.add(cpus) for cpus in (0, 1, 1)])
        assert head.host and other.host and victim.host
        for host, name in itertools.product((other.host, victim.host), OUR_PACKAGES):
            host.hide(Path(__file__).resolve().parents[2] / name)
        (head.files / "driver.py").write_text(DRIVER)
        command = [*head.enter(), sys.executable, str(cluster.files / "driver.py")]
        ports = {"TAPEFLEET_PORTS": f"{PORTS[0]}-{PORTS[-1]}"}
        head.host.close_ports(PORTS)
        driver = subprocess.Popen(command, env=os.environ | cluster.environment | ports)
        marker = victim.files / "trained"
        wait_for("the node to train", marker.exists, driver)
        wait_for("100 steps by Ray calls", lambda: len(history(head.files)) > 100, driver)
        wait_for("the warning of closed ports", (head.files / "warned").exists, driver)

        before = len(history(head.files))
        head.host.open_ports(PORTS)
        victim.host.throttle(20)  # so that it is mostly in mid-frame
        for _ in range(RESETS):
            wait_for_tcp(victim.host, driver)
            wait_for("a reset in mid-frame", partial(victim.host.reset, PORTS), driver)
        wait_for_tcp(victim.host, driver)

        cut_at = len(history(head.files))
        victim.host.cut()
        time.sleep(seconds)
        during = len(history(head.files)) - cut_at
        marker.unlink()
        victim.host.mend()
        back = wait_for("the node", lambda: marker.exists() or not victim.processes(), driver)
        if not marker.exists():
            print("Ray gave the node up for dead, so it is started there again.")
            cluster.add(instead_of=victim)
            back += wait_for("the node to train again", marker.exists, driver)
        wait_for_tcp(victim.host, driver)
        (head.files / "stop").touch()
        has_failed = driver.wait()
        ends = [row["seconds"] for row in history(head.files)[before - 1 :]]

    pause = max(later - earlier for earlier, later in itertools.pairwise(ends))
    print(f"Longest pause from the first reset on: {pause:.2f} s")
    print(f"Steps in the {seconds:g} s without the node: {during}")
    print(f"The node trained again {back:.1f} s after its link came back")
    sys.exit(has_failed or pause > PROMISED_SECONDS)


if __name__ == "__main__":
    main()

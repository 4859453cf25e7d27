"""A real Ray cluster of several nodes on this machine. It stops what it started, and only that.

    scripts/python scripts/cluster/local.py --nodes 3
    scripts/python scripts/cluster/local.py -- tapefleet train digits --address auto --workers 3

Given a command, it runs that on the head and stops. Otherwise it reads `add`, `kill N` and `quit`,
and for isolated nodes `cut N` and `mend N`. It talks to no other machine.
"""

import argparse
import itertools
import json
import os
import secrets
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import psutil

from scripts.cluster.hosts import Host, Network, host_address

LOOPBACK = "127.0.0.1"
_START_SECONDS = 120
_AGENT_PORTS = (
    "dashboard-agent-listen",
    "dashboard-agent-grpc",
    "metrics-export",
    "runtime-env-agent",
)
_ports = itertools.count(secrets.randbelow(10_000))


@dataclass
class Node:
    name: str
    process: subprocess.Popen[bytes]
    log: Path
    files: Path  # what the node sees as the cluster's `files`
    host: Host | None

    def enter(self) -> list[str]:
        """What to put before a command to run it on this node."""
        return self.host.enter() if self.host else []

    def wait(self) -> Self:
        """Until it has joined."""
        deadline = time.monotonic() + _START_SECONDS
        while "Ray runtime started" not in (output := self.log.read_text()):
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{self.name} did not start:\n{output}")
            time.sleep(0.1)
        return self

    def processes(self) -> list[psutil.Process]:
        if self.process.poll() is not None:
            return []
        root = psutil.Process(self.process.pid)
        return [root, *root.children(recursive=True)]

    def kill(self) -> None:
        """SIGKILL all its processes, as in a power cut."""
        for process in self.processes():
            with suppress(psutil.Error):
                process.kill()
        self.process.communicate()


class LocalCluster(ExitStack):
    """State: `nodes`, the head first, and the callbacks that stop them and delete their files."""

    def __init__(self, *, isolated: bool = False, takes_jobs: bool = False) -> None:
        super().__init__()
        self.nodes: list[Node] = []
        self._takes_jobs = takes_jobs
        # Ray's sockets go in here, and their paths must be short.
        self._root = Path(tempfile.mkdtemp(prefix="tf-", dir="/tmp"))
        self.callback(shutil.rmtree, self._root, ignore_errors=True)
        try:
            self._network = Network(self, self._root) if isolated else None
        except BaseException:
            self.close()
            raise
        self.files = self._root / "home"
        self.files.mkdir()
        (self.files / "ray_bootstrap_config.yaml").write_text("{}")  # or Ray asks which cloud it is
        (self.files / "token").write_text(secrets.token_hex(32))
        self.address = f"{host_address(0) if isolated else LOOPBACK}:{free_port()}"
        self.jobs_address = f"http://{LOOPBACK}:{free_port()}"

    @property
    def environment(self) -> dict[str, str]:
        """What a driver or Ray's own commands need to find the cluster, and nothing beyond it."""
        return {
            "RAY_ADDRESS": self.address,
            "RAY_API_SERVER_ADDRESS": self.jobs_address,
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN_PATH": str(self.files / "token"),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": f"http://{LOOPBACK}:9/",
        }

    def add(
        self,
        cpus: int = 1,
        resources: Mapping[str, float] | None = None,
        *,
        flags: Sequence[str] = (),
        environment: Mapping[str, str] | None = None,
        instead_of: Node | None = None,
    ) -> Node:
        """Returns at once, so that nodes can start side by side.

        `flags` go to `ray start`. With `instead_of`, Ray starts anew on that node's host.
        """
        name, is_head = f"node-{len(self.nodes)}", not self.nodes
        if instead_of:
            host, files = instead_of.host, instead_of.files
        else:
            host, files = self._isolate(name) if self._network else (None, self.files)
        ip = host.address if host else LOOPBACK
        if not is_head:
            self.nodes[0].wait()
        command = [
            *(host.enter() if host else ()),
            *(sys.executable, str(Path(__file__).with_name("ray_start.py")), ip),
            *(self._head_flags() if is_head else [f"--address={self.address}"]),
            *(f"--node-name={name}", f"--num-cpus={cpus}", "--num-gpus=0"),
            f"--resources={json.dumps(dict(resources or {}))}",
            f"--object-store-memory={1 << 30}",
            *("--min-worker-port=0", "--max-worker-port=0"),
            *(f"--{agent}-port={free_port()}" for agent in _AGENT_PORTS),
            *flags,
        ]
        settings = {
            "HOME": str(self.files),
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()]),
            "PYTHONUNBUFFERED": "1",
            "AUTOSCALER_METRIC_PORT": str(free_port()),
            "DASHBOARD_METRIC_PORT": str(free_port()),
            "RAY_enable_metrics_collection": "0",
            "RAY_worker_niceness": "0",
            "RAY_agent_register_timeout_ms": str(1000 * _START_SECONDS),
        }
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("RAY_")}
        with (log := self._root / f"{name}.log").open("w") as output:
            process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                cwd=self.files,
                env=inherited | self.environment | settings | dict(environment or {}),
                start_new_session=True,
            )
        self.nodes.append(node := Node(name, process, log, files, host))
        self.callback(lambda: node.process.returncode is None and node.kill())
        return node

    def start(self, nodes: int, cpus: int = 1) -> Self:
        for node in [self.add(cpus) for _ in range(nodes)]:
            node.wait()
        return self

    def _head_flags(self) -> list[str]:
        return [
            "--head",
            f"--port={self.address.rpartition(':')[2]}",
            f"--temp-dir={self.files / 'ray'}",
            f"--include-dashboard={str(self._takes_jobs).lower()}",
            f"--dashboard-port={self.jobs_address.rpartition(':')[2]}",
            "--disable-usage-stats",
        ]

    def _isolate(self, name: str) -> tuple[Host, Path]:
        assert self._network
        host, own = self._network.add(len(self.nodes)), self._root / name
        host.substitute(self.files, shutil.copytree(self.files, own))
        return host, own


def free_port() -> int:
    """Below those that the system hands out, so that it is still free a little later."""
    while True:
        port = 20_000 + next(_ports) % 12_000
        with suppress(OSError), socket.create_server((LOOPBACK, port)):
            return port


def run_command(cluster: LocalCluster, line: str, cpus: int) -> str:
    nodes = {str(number): node for number, node in enumerate(cluster.nodes)}
    match line.split():
        case ["add"]:
            return f"{cluster.add(cpus).wait().name} has joined."
        case ["kill", number] if number in nodes and nodes[number].processes():
            nodes[number].kill()
        case ["cut" | "mend" as verb, number] if number in nodes and nodes[number].host:
            getattr(nodes[number].host, verb)()
        case _:
            return f"Say add, quit, kill N, or if isolated cut N or mend N, with N < {len(nodes)}."
    return "Done."


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--nodes", type=int, default=3, help="the head included")
    parser.add_argument("--cpus", type=int, default=1, help="that each node offers")
    parser.add_argument("--jobs", action="store_true", help="serve `ray job submit`")
    parser.add_argument(
        "--isolated", action="store_true", help="give each node its own network and files (root)"
    )
    parser.add_argument("command", nargs="*")
    flags = parser.parse_args()
    if flags.nodes < 1 or flags.cpus < 0:
        parser.error("--nodes must be at least 1, and --cpus at least 0.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with LocalCluster(isolated=flags.isolated, takes_jobs=flags.jobs) as cluster:
        head = cluster.start(flags.nodes, flags.cpus).nodes[0]
        if flags.command:
            environment = os.environ | cluster.environment
            sys.exit(subprocess.call([*head.enter(), *flags.command], env=environment))
        print("The cluster is up. In another shell:\n")
        print(*(f"export {k}={shlex.quote(v)}" for k, v in cluster.environment.items()), sep="\n")
        print(*head.enter(), "tapefleet train digits --address auto\n", flush=True)
        while (line := sys.stdin.readline()) and line.strip() != "quit":
            print(run_command(cluster, line, flags.cpus), flush=True)


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
    except (PermissionError, RuntimeError) as error:
        sys.exit(f"error: {error}")

"""Simulated machines: each has its own network, processes, shared memory and files.

They are joined to each other by a bridge, and to nothing else. No namespace has a name, so nothing
outlives the process that made them. Needs Linux, root, iproute2 and util-linux.
"""

import os
import re
import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path

import psutil

INTERFACE = "eth0"
_MOST_HOSTS = 250


class Namespaces:
    """Held open by a process that waits for the end of its input."""

    def __init__(self, stack: ExitStack) -> None:
        kinds = "--net", "--mount", "--uts", "--pid", "--mount-proc", "--kill-child"
        command = ["unshare", *kinds, "sh", "-c", "echo ready; read _"]
        holder = subprocess.Popen(command, stdin=-1, stdout=-1, start_new_session=True)
        stack.enter_context(holder)
        if not (holder.stdout and holder.stdout.readline()):
            raise PermissionError("This system does not let unshare make namespaces.")
        self.pid: int = psutil.Process(holder.pid).children()[0].pid

    def enter(self, *, network_only: bool = False) -> list[str]:
        """What to put before a command to run it in here."""
        others = [] if network_only else ["--mount", "--uts", "--pid", f"--wdns={Path.cwd()}"]
        return ["nsenter", f"--target={self.pid}", "--net", *others]

    def run(self, *command: object) -> None:
        subprocess.run([*self.enter(), *map(str, command)], check=True)

    def configure(self, *commands: str) -> None:
        """Commands of `ip`, in which a pid means what it does outside."""
        batch = [*self.enter(network_only=True), "ip", "-batch", "-"]
        subprocess.run(batch, input="\n".join(commands), text=True, check=True)


class Host(Namespaces):
    def __init__(self, stack: ExitStack, switch: Namespaces, number: int) -> None:
        super().__init__(stack)
        self.address, self._switch, self._port = host_address(number), switch, f"port{number}"
        switch.configure(
            f"link add {self._port} type veth peer name {INTERFACE} netns {self.pid}",
            f"link set {self._port} master bridge0 up",
        )
        self.configure(
            f"address add {self.address}/24 dev {INTERFACE}",
            f"link set {INTERFACE} up",
            "link set lo up",
        )
        self.run("hostname", f"node-{number}")
        self.hide(Path("/dev/shm"))

    def hide(self, folder: Path) -> None:
        self.run("mount", "-t", "tmpfs", "none", folder)

    def substitute(self, path: Path, own: Path) -> None:
        self.run("mount", "--bind", own, path)

    def cut(self) -> None:
        """Drop its packets silently from now on."""
        self._switch.configure(f"link set {self._port} nomaster")

    def mend(self) -> None:
        self._switch.configure(f"link set {self._port} master bridge0")

    def close_ports(self, ports: range) -> None:
        """Answer nobody on those ports, as behind a firewall."""
        self.configure(f"rule add {_blackhole(ports)}")

    def open_ports(self, ports: range) -> None:
        self.configure(f"rule delete {_blackhole(ports)}")

    def bytes_sent(self, ports: range) -> int:
        """On its open connections to those ports of other hosts."""
        return sum(map(int, re.findall(r"bytes_acked:(\d+)", self._sockets("--info", ports))))

    def reset(self, ports: range) -> int:
        """Reset those connections. Returns how many had bytes on their way out."""
        return sum(line.split()[2] != "0" for line in self._sockets("--kill", ports).splitlines())

    def throttle(self, megabits: int) -> None:
        """Limit what it sends in a second."""
        bucket = f"tbf rate {megabits}mbit burst 128kb latency 100ms".split()
        self.run("tc", "qdisc", "replace", "dev", INTERFACE, "root", *bucket)

    def _sockets(self, flag: str, ports: range) -> str:
        chosen = f"dport ge {ports[0]} and dport le {ports[-1]}"
        command = [*self.enter(network_only=True), "ss", "--tcp", "-H", flag, chosen]
        return subprocess.check_output(command, text=True)


def _blackhole(ports: range) -> str:
    return f"ipproto tcp sport {ports[0]}-{ports[-1]} blackhole"


class Network:
    def __init__(self, stack: ExitStack, scratch: Path) -> None:
        tools = "unshare", "nsenter", "ip", "ss", "tc"
        if os.geteuid() or not all(map(shutil.which, tools)):
            raise PermissionError(f"Isolated nodes need root and the commands {', '.join(tools)}.")
        self._stack, self._scratch = stack, scratch
        self._switch = Namespaces(stack)
        self._switch.configure("link add bridge0 type bridge", "link set bridge0 up")
        names = (f"{host_address(number)} node-{number}\n" for number in range(_MOST_HOSTS))
        (scratch / "hosts").write_text("".join(["127.0.0.1 localhost\n", *names]))
        (scratch / "resolv.conf").write_text("nameserver 127.0.0.1\n")

    def add(self, number: int) -> Host:
        host = Host(self._stack, self._switch, number)
        for name in ("hosts", "resolv.conf"):
            host.substitute(Path("/etc", name), self._scratch / name)
        return host


def host_address(number: int) -> str:
    return f"10.77.0.{number + 1}"

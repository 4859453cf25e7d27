"""The faults of the TCP channel that chaos.py injects, into the processes of its own run."""

import os
import random
import shutil
import socket
import subprocess
import time
from contextlib import suppress
from enum import Enum
from typing import Any

import psutil
import zmq

PORTS = range(19_000, 20_000)  # below Linux's own choices, and so no listener of Ray's is in it
_BURST = 5


class TcpFault(Enum):
    RESET = "A server's connections are reset"
    STALL = "An actor reads nothing for 2 s"
    STRANGER = "Strangers on a server's port"

    @property
    def frequency(self) -> int:
        return 4

    def __str__(self) -> str:
        return self.value

    def inject(self, servers: list[int], workers: list[int], rng: random.Random) -> None:
        if self is TcpFault.STALL:
            _stall(psutil.Process(rng.choice(servers + workers)))
        elif self is TcpFault.RESET:
            _reset(psutil.Process(rng.choice(servers)), rng)
        else:
            _knock(psutil.Process(rng.choice(servers)), rng)


def available() -> list[TcpFault]:
    """Only root can reset another process's connection."""
    can_reset = not os.geteuid() and shutil.which("ss")
    return [fault for fault in TcpFault if can_reset or fault is not TcpFault.RESET]


def _sockets(server: psutil.Process, status: str) -> list[Any]:
    found = server.net_connections("tcp")
    return [each for each in found if each.status == status and each.laddr.port in PORTS]


def _stall(actor: psutil.Process) -> None:
    actor.suspend()
    time.sleep(2)
    with suppress(psutil.NoSuchProcess):  # the driver may have replaced it
        actor.resume()


def _reset(server: psutil.Process, rng: random.Random) -> None:
    """Several times over, to catch frames on their way, and handshakes."""
    killed = ""
    for _ in range(_BURST):
        for each in _sockets(server, psutil.CONN_ESTABLISHED):
            ends = "src", "{}:{}".format(*each.laddr), "dst", "{}:{}".format(*each.raddr)
            killed += subprocess.check_output(["ss", "--kill", "--tcp", "-H", *ends], text=True)
        time.sleep(0.3 * rng.random())
    if not killed:
        raise AssertionError("No connection was reset. Does this kernel let `ss --kill` do so?")


def _knock(server: psutil.Process, rng: random.Random) -> None:
    """One sends noise, and another speaks ZeroMQ with the wrong password."""
    (listener,) = _sockets(server, psutil.CONN_LISTEN)
    with socket.create_connection(listener.laddr, 10) as noisy, suppress(ConnectionError):
        noisy.sendall(rng.randbytes(10_000))
    with zmq.Context() as context, context.socket(zmq.DEALER) as guesser:
        guesser.plain_username, guesser.plain_password = b"tapefleet", rng.randbytes(32)
        guesser.linger = 0
        with guesser.get_monitor_socket(zmq.EVENT_HANDSHAKE_FAILED_AUTH) as refusals:
            guesser.connect("tcp://{}:{}".format(*listener.laddr))
            if not refusals.poll(60_000):
                raise AssertionError("A wrong password was not refused.")

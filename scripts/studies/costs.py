"""What a frame costs on this machine's channels, and how much a slot's time varies."""

import multiprocessing
import statistics
import time
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from parameter_server.protocol.messages import Weights
from parameter_server.transport.channel import Endpoint, PeerAddress
from parameter_server.transport.ray_calls import RayChannel
from parameter_server.transport.shared_memory import SharedMemoryChannel
from parameter_server.transport.tcp import TcpChannel, TcpSettings
from workers import train

_LARGE_BYTES = 4 << 20
_SPAN_BYTES, _BURST = 75_000, 32  # what a shard of the study sends, and to how many nodes at once
_SLOTS = _ROUNDS = 100


class Costs(NamedTuple):
    near_seconds: float  # of the CPU, to send or receive a frame through shared memory
    far_seconds: float  # the same over TCP
    latency: float  # the rest of a small frame's time over TCP
    bandwidth: float  # of the TCP channel over loopback
    jitter: float

    def __str__(self):
        return (
            f"Measured: a frame takes {self.near_seconds * 1e6:.0f} µs of CPU at each end within a "
            f"node, and {self.far_seconds * 1e6:.0f} µs over TCP, which has a latency of "
            f"{self.latency * 1e6:.0f} µs and carries {self.bandwidth * 8e-9:.1f} Gbit/s. A slot's "
            f"time has a jitter of {self.jitter:.3f}."
        )


def measure(job, slot_seconds):
    with _client("here") as client:
        near, _ = round_trip(client, 0, _BURST)
    with _client("elsewhere") as client:
        far, _ = round_trip(client, _SPAN_BYTES, _BURST)
        _, small = round_trip(client, 0, 1)
        _, large = round_trip(client, _LARGE_BYTES, 1)
    latency, bandwidth = max(small / 2 - far, 0.0), 2 * _LARGE_BYTES / large
    return Costs(near / 2, far / 2, latency, bandwidth, jitter(job, slot_seconds))


def jitter(job, slot_seconds):
    """The standard deviation of the logarithm of a real slot's time, for slots about that long."""

    def times(rows, steps):
        data = {name: np.resize(x, (rows, *x.shape[1:])) for name, x in job.train.items()}
        sized = replace(job, train=data, batch_size=rows, micro_batches=1, steps=5 + steps)
        history = train(sized, workers=0, threads=1, progress=False).history
        return [row["compute_seconds"] for row in history[5:]]

    rows = round(2000 * slot_seconds / statistics.median(times(2000, 5)))
    return float(np.log(times(rows, _SLOTS)).std())


def round_trip(client, nbytes, burst):
    """The median CPU and wall seconds for each of `burst` frames to go out and come back."""
    frame, cpu, wall = {"echo": [Weights(0, 0, np.zeros(nbytes, np.uint8))]}, [], []
    for _ in range(_ROUNDS):
        used, started, echoes = time.thread_time(), time.monotonic(), 0
        for _ in range(burst):
            client.send(frame)
        while (echoes := echoes + len(client.receive(started + 10))) < burst:
            if time.monotonic() > started + 10:
                raise TimeoutError("The process that echoes frames does not answer.")
        cpu.append(time.thread_time() - used)
        wall.append(time.monotonic() - started)
    return statistics.median(cpu) / burst, statistics.median(wall) / burst


@contextmanager
def _client(node):
    """An endpoint on that node, connected to a process on the node "here" that echoes frames."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    (echo := context.Process(target=_echo, args=[theirs], daemon=True)).start()
    theirs.close()  # so that its death ends the wait below
    try:
        with closing(_endpoint("client", node)) as client:
            client.begin(1, {"echo": PeerAddress(None, "here", ours.recv())})
            yield client
    finally:
        echo.kill()


def _endpoint(address, node):
    settings = TcpSettings.for_model(_LARGE_BYTES, 1)
    tcp = partial(TcpChannel, settings=settings, host="127.0.0.1")
    return Endpoint(address, node, SharedMemoryChannel, tcp, RayChannel)


def _echo(pipe):
    server = _endpoint("echo", "here")
    server.begin(1, {})
    pipe.send(server.listen())
    while True:
        for frame, _ in server.receive(float("inf")):
            server.send({frame.sender: frame.messages})

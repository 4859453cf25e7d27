"""Endpoints in one process, over shared memory and a fallback that only records."""

import os
import time

import numpy as np
import pytest

from parameter_server.protocol.messages import Idle, Weights
from parameter_server.transport import segments
from parameter_server.transport.channel import Endpoint, PeerAddress
from parameter_server.transport.shared_memory import SharedMemoryChannel
from parameter_server.transport.waiting import CpuShare, Waiter

pytestmark = pytest.mark.skipif(bool(segments.shortage(1 << 20)), reason="needs shared memory")


class Recorder:
    """A fallback, and its connection to the server."""

    name = "recorder"

    def __init__(self, endpoint):
        self.frames, self.calls = {}, []
        self.hold = self.frames.update
        self.listen = self.close = self.reset = self.receive = lambda: ()

    def connect(self, address, server):
        return self

    def send(self, frame):
        self.frames["server"] = frame

    def call(self, server, frame):
        self.calls.append(frame)

    def poll(self, now):
        return float("inf")

    def withdraw(self, address):
        return [self.frames.pop(address)] if address in self.frames else []


@pytest.fixture
def connect():
    endpoints = []

    def connect(client_node="here"):
        server = Endpoint("server", "here", SharedMemoryChannel, Recorder)
        client = Endpoint("client", client_node, SharedMemoryChannel, Recorder)
        endpoints.extend([server, client])
        server.begin(1, {})
        client.begin(1, {"server": PeerAddress(None, "here", server.listen())})
        return server, client

    yield connect
    for endpoint in endpoints:
        if endpoint.selector.get_map() is not None:
            endpoint.close()


def first_message(receiver, *others):
    deadline = time.monotonic() + 10
    while not (deliveries := receiver.receive(0)):
        assert time.monotonic() < deadline
        for other in others:
            other.receive(0)
    return deliveries[0].frame.messages[0]


def test_a_frame_queued_before_its_client_connects_arrives_and_is_read_in_place(connect):
    server, client = connect()
    memory = segments.allocate(64)
    server.send({"client": [Weights(0, 0, memory)]})
    weights = first_message(client, server)
    memory[:] = 7
    assert (weights.data == 7).all()
    assert not server.fallback.frames


def test_a_frame_larger_than_the_socket_arrives_whole(connect):
    server, client = connect()
    data = np.arange(3 << 20, dtype=np.int32)
    client.send({"server": [Weights(0, 0, data)]})
    np.testing.assert_array_equal(first_message(server, client).data, data)


def test_a_server_on_another_node_is_reached_by_the_next_channel(connect):
    _, client = connect("elsewhere")
    client.send({"server": [Idle()]})
    assert list(client.fallback.frames) == ["server"]


def test_a_lost_connection_falls_back_to_the_next_channel(connect):
    server, client = connect()
    client.send({"server": [Idle()]})
    assert isinstance(first_message(server), Idle)
    assert not client.fallback.frames
    server.close()
    client.receive(time.monotonic() + 10)
    client.send({"server": [Idle()]})
    assert list(client.fallback.frames) == ["server"]


@pytest.mark.parametrize("size", [0, 300, 430, 440, 450, 460, 470, 480, 600])
def test_frames_around_the_size_of_one_read_stay_apart(connect, size):
    server, client = connect()
    for version in range(3):
        client.send({"server": [Weights(version, 0, np.full(size, version, np.uint8))]})
    for version in range(3):
        assert first_message(server).data.tolist() == [version] * size


@pytest.mark.parametrize("may_spin", [True, False])
def test_a_wait_ends_at_a_frame_or_its_deadline_with_the_cpus_as_they_were(connect, may_spin):
    server, client = connect()
    allowed, waiter = os.sched_getaffinity(0), Waiter(client, CpuShare(1, may_spin, stays=True))
    server.send({"client": [Idle()]})
    first_message(client, server)
    for _ in range(2):  # the second wait follows a long one
        waiter.note_cpu()
        assert waiter.receive(time.monotonic() + 0.01) == []
    server.send({"client": [Idle()]})
    assert len(waiter.receive(time.monotonic() + 10)) == 1
    assert os.sched_getaffinity(0) == allowed

"""The TCP channel between endpoints in one process, on loopback, with a fallback that records."""

import os
import socket
import struct
import time
import weakref
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial

import numpy as np
import psutil
import pytest
import zmq

from parameter_server.protocol.messages import Frame, Idle, Weights
from parameter_server.protocol.serialization import encode
from parameter_server.transport.channel import Endpoint, PeerAddress
from parameter_server.transport.tcp import (
    TcpChannel,
    TcpSettings,
    link,
    listener,
    users_ports,
    wire,
)
from scripts.cluster.local import free_port
from tests.parameter_server.transport.test_channel import Recorder

MB = 1 << 20
LOOPBACK = "127.0.0.1"


class Network(ExitStack):
    """State: every endpoint, the messages that each has received, and their warnings."""

    def __init__(self):
        super().__init__()
        self.received, self.warnings = {}, []
        self.context = self.enter_context(zmq.Context())

    def endpoint(self, address, node=None, **settings):
        settings = TcpSettings(20 * MB, 30 * MB)._replace(**settings)
        tcp = partial(TcpChannel, settings=settings, host=LOOPBACK)
        endpoint = Endpoint(address, node or address, tcp, Recorder, warn=self.warnings.append)
        self.enter_context(closing(endpoint))
        endpoint.begin(1, {})
        self.received[endpoint] = []
        return endpoint

    def server(self, **settings):
        server = self.endpoint("server", **settings)
        return server, server.listen()["tcp"]

    def client(self, credentials, address="client", **settings):
        client = self.endpoint(address, **settings)
        client.connect("server", PeerAddress(None, "server", {"tcp": credentials}))
        return client

    def dealer(self, credentials, password):
        """A bare ZeroMQ socket, which says when it has lost its connection."""
        dealer = self.enter_context(self.context.socket(zmq.DEALER))
        dealer.linger, dealer.routing_id = 0, listener.identity("bare", 1)
        if password is not None:
            dealer.plain_username, dealer.plain_password = b"tapefleet", password
        losses = self.enter_context(dealer.get_monitor_socket(zmq.EVENT_DISCONNECTED))
        self.callback(dealer.monitor, None, 0)
        dealer.connect(credentials.url)
        return dealer, losses

    def run_until(self, condition, *others):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline
            for endpoint, messages in self.received.items():
                for frame, _ in endpoint.receive(time.monotonic() + 0.001):
                    messages += frame.messages
            for other in others:
                other()

    def next_message(self, endpoint, *others):
        self.run_until(lambda: self.received[endpoint], *others)
        return self.received[endpoint].pop(0)


class Cable:
    """Forwards connections to a listener, and resets one after `budget` bytes in one direction."""

    def __init__(self, credentials, port=0):
        self.budget = {"up": float("inf"), "down": float("inf")}
        self._target = LOOPBACK, port_of(credentials)
        self._socket = socket.create_server((LOOPBACK, port))
        self._socket.setblocking(False)
        self._ends, self._unsent = [], {}
        url = f"tcp://{LOOPBACK}:{self._socket.getsockname()[1]}"
        self.credentials = replace(credentials, url=url)

    def __call__(self):
        with suppress(BlockingIOError):
            self._ends = [self._socket.accept()[0], socket.create_connection(self._target)]
        for way, source, sink in zip(self.budget, self._ends, self._ends[::-1], strict=False):
            with suppress(BlockingIOError):
                data = self._unsent.get(way) or source.recv(MB, socket.MSG_DONTWAIT)
                self._unsent[way] = data
                sent = sink.send(data[: min(len(data), self.budget[way])], socket.MSG_DONTWAIT)
                self._unsent[way] = data[sent:]
                self.budget[way] -= sent
            if not self.budget[way]:
                self.budget[way] = float("inf")
                self._reset()
                return

    def close(self):
        self._reset()
        self._socket.close()

    def _reset(self):
        for end in self._ends:
            end.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            end.close()
        self._ends, self._unsent = [], {}


@pytest.fixture
def network(monkeypatch):
    monkeypatch.setattr(link, "DOWN_SECONDS", 60)
    with Network() as network:
        yield network


def port_of(credentials):
    return int(credentials.url.rpartition(":")[2])


def weights(version, size):
    return Weights(version, 0, np.full(size, version, np.uint8))


def packet(*messages, sender="bare", refer=lambda array: None):
    return encode(Frame(sender, 1, list(messages)), refer)


def test_arrays_of_any_size_and_order_arrive_whole_and_aligned_both_ways(network):
    server, credentials = network.server()
    rng = np.random.default_rng(0)
    arrays = [rng.random(size) for size in (0, 3, 4095, 4096, 4097, MB)]
    arrays += [rng.random((300, 301)).T, rng.random(1 << 17).astype(np.float16)[::3]]
    sent = [Weights(number, 0, array) for number, array in enumerate(arrays)]
    server.send({"client": sent})  # before it has connected
    client = network.client(credentials)
    for message in sent:
        client.send({"server": [message]})
    for endpoint in server, client:
        for array in arrays:
            data = network.next_message(endpoint).data
            np.testing.assert_array_equal(data, array, strict=True)
            assert data.flags.c_contiguous and data.flags.aligned


def test_a_frame_leaves_uncopied_while_its_sender_does_something_else(network):
    server, credentials = network.server()
    client, message = network.client(credentials), weights(1, 16 * MB)
    message.data[-1] = 0
    held = weakref.ref(message.data)
    client.send({"server": [message]})
    del network.received[client]  # it is never polled
    del message
    assert network.next_message(server).data.sum() == 16 * MB - 1
    network.run_until(lambda: held() is None)


def test_a_server_on_the_same_node_is_left_to_another_channel_unless_asked(network):
    server, credentials = network.server()
    near = network.client(credentials, "near", node="server")
    forced = network.client(credentials, "forced", node="server", within_node=True)
    near.send({"server": [weights(1, 1)]})
    forced.send({"server": [weights(2, 1)]})
    assert network.next_message(server).version == 2
    assert list(near.fallback.frames) == ["server"]


@pytest.mark.parametrize("way", ["up", "down"])
@pytest.mark.parametrize("after", [1, 40, 100_000, 300_000])
def test_a_reset_in_mid_frame_loses_that_frame_whole_and_the_link_returns(network, way, after):
    server, credentials = network.server()
    cable = network.enter_context(closing(Cable(credentials)))
    client = network.client(cable.credentials)
    sender, receiver = (client, server) if way == "up" else (server, client)
    sender.send({receiver.address: [Idle()]})
    network.next_message(receiver, cable)
    cable.budget[way] = after
    sender.send({receiver.address: [weights(1, 200_000), weights(1, 200_000)]})
    network.run_until(lambda: cable.budget[way] == float("inf"), cable)

    def resend():
        sender.send({receiver.address: [weights(2, 50_000)]})

    found = network.next_message(receiver, cable, resend)
    np.testing.assert_array_equal(found.data, weights(2, 50_000).data)


@pytest.mark.parametrize("stalled", ["server", "client"])
def test_a_stalled_reader_bounds_memory_and_holds_up_nobody_else(network, stalled):
    server, credentials = network.server(backlog_bytes=4 * MB)
    client, other = (
        network.client(credentials, name, backlog_bytes=4 * MB) for name in ("client", "b")
    )
    sender, reader = (client, server) if stalled == "server" else (server, client)
    sender.send({reader.address: [Idle()]})
    network.next_message(reader)
    del network.received[reader]
    before, held = psutil.Process().memory_info().rss, weakref.WeakValueDictionary()
    for number in range(2000):  # 500 MB
        message = weights(1, MB // 4)
        held[number] = message.data
        sender.send({reader.address: [message]})
        time.sleep(0.0001)
    network.run_until(lambda: len(held) <= 4 * 4 + 1)
    assert psutil.Process().memory_info().rss - before < 100 * MB
    if stalled == "client":
        server.send({"b": [Idle()]})
        assert network.next_message(other) == Idle()

    received = network.received[reader] = []
    network.run_until(
        lambda: any(each.version == 2 for each in received),
        lambda: sender.send({reader.address: [weights(2, 1)]}),
    )
    assert all((each.data == each.version).all() for each in received)


@pytest.mark.parametrize("password", [None, b"wrong", "another listener's"])
def test_nothing_is_parsed_from_a_connection_without_the_secret(network, monkeypatch, password):
    server, credentials = network.server()
    if isinstance(password, str):
        password = network.server()[1].password
    seen, unpack = [], listener.Wire.unpack
    monkeypatch.setattr(listener.Wire, "unpack", lambda *a: seen.append(1) or unpack(*a))
    dealer, losses = network.dealer(credentials, password)
    with suppress(zmq.Again):  # it may have been refused already
        dealer.send(packet(weights(1, 1)), zmq.DONTWAIT)
    network.run_until(lambda: losses.poll(0))
    network.client(credentials).send({"server": [weights(2, 1)]})
    assert network.next_message(server).version == 2
    assert len(seen) == 1


def without_handshake():
    """A good frame in ZeroMQ's first protocol, which had no authentication."""
    parts = listener.identity("bare", 1), packet(weights(1, 1))
    return b"".join(bytes([len(part) + 1, 0]) + part for part in parts)


@pytest.mark.parametrize(
    "data",
    [b"", b"GET / HTTP/1.1\r\n\r\n", bytes(range(256)) * 9, without_handshake()],
    ids=["silence", "HTTP", "noise", "no handshake"],
)
def test_another_protocol_on_the_port_disturbs_nothing(network, data):
    server, credentials = network.server()
    with socket.create_connection((LOOPBACK, port_of(credentials))) as stranger:
        stranger.sendall(data)
        network.client(credentials).send({"server": [weights(2, 1)]})
        assert network.next_message(server).version == 2
        assert not network.received[server]


def test_a_handshake_that_never_ends_is_cut_off(network, monkeypatch):
    monkeypatch.setitem(wire._OPTIONS, zmq.HANDSHAKE_IVL, 100)
    _, credentials = network.server()
    greeting = b"\xff" + bytes(8) + b"\x7f\x03\x01" + b"PLAIN".ljust(52, b"\0")
    with socket.create_connection((LOOPBACK, port_of(credentials)), timeout=30) as stranger:
        stranger.sendall(greeting + b"\x06" + struct.pack(">Q", 10 * MB))
        with stranger.makefile("rb") as replies:
            assert len(replies.read()) <= len(greeting)


def test_a_client_parses_nothing_from_a_listener_without_the_countersign(network, monkeypatch):
    server, credentials = network.server()
    answered, on_message = [], link.Link._on_message
    monkeypatch.setattr(link.Link, "_on_message", lambda *a: answered.append(on_message(*a)))
    network.client(replace(credentials, countersign=b"another listener's"))
    server.send({"client": [Idle()]})
    network.run_until(lambda: answered)
    assert answered == [None]


def test_malformed_frames_are_dropped_with_one_warning(network):
    server, credentials = network.server()
    dealer, _ = network.dealer(credentials, credentials.password)
    good, outside = packet(weights(1, 100)), packet(weights(1, 100), refer=lambda array: [1])
    malformed = [
        *([good[:size]] for size in range(0, len(good) - 16, 7)),
        [np.random.default_rng(0).bytes(500)],
        [good.replace(b"|u1", b"|O8")],
        [outside],
        [outside, bytes(99)],
        [packet()],
        [packet("text")],
        [packet(tuple.__new__(Weights, [1]))],
        [packet(Idle(), sender="another")],
        [encode([1, 2, 3], None)],
    ]
    for parts in [*malformed, [packet(weights(2, 1))]]:
        dealer.send_multipart(parts)
    assert network.next_message(server).version == 2
    (warning,) = network.warnings
    assert "server dropped a TCP frame" in warning


def test_frames_over_the_limit_are_refused(network):
    server, credentials = network.server(frame_bytes=MB)
    dealer, losses = network.dealer(credentials, credentials.password)
    halves = packet(*[weights(1, MB // 2)] * 3, refer=lambda array: [1])
    dealer.send_multipart([halves, *[bytes(MB // 2)] * 3])
    dealer.send(packet(weights(2, 1)))
    assert network.next_message(server).version == 2
    dealer.send(packet(weights(3, MB)))
    network.run_until(lambda: losses.poll(0))
    assert not network.received[server]


def test_a_frame_too_large_to_send_goes_by_the_fallback(network):
    server, credentials = network.server(frame_bytes=MB)
    client = network.client(credentials, frame_bytes=MB)
    client.send({"server": [weights(1, MB)]})
    server.send({"client": [weights(2, MB)]})
    network.run_until(lambda: len(client.fallback.calls) == 2)
    assert client.fallback.calls[0].messages[0].version == 1
    assert server.fallback.frames["client"].messages[0].version == 2


def test_a_closed_port_means_the_fallback_and_a_warning_until_it_opens(network, monkeypatch):
    monkeypatch.setattr(link, "DOWN_SECONDS", 0.01)
    monkeypatch.setattr(link, "_GREETING_SECONDS", 0.01)
    server, credentials = network.server()
    port = free_port()
    client = network.client(replace(credentials, url=f"tcp://{LOOPBACK}:{port}"))

    def send():
        client.send({"server": [Idle()]})

    network.run_until(lambda: client.fallback.frames, send)
    server.on_call("client", "client")
    assert "cannot be reached, so it uses Ray calls" in network.warnings.pop()

    cable = network.enter_context(closing(Cable(credentials, port)))
    network.run_until(lambda: network.received[server], cable)
    server.on_call("client", "client")  # a late call draws the replies away, but not for good
    server.send({"client": [Idle()]})
    assert list(server.fallback.frames) == ["client"]
    assert network.next_message(client, cable) == Idle()
    assert not network.warnings


def test_a_client_of_another_generation_is_not_heard(network):
    server, credentials = network.server()
    old, new = network.client(credentials), network.endpoint("client")
    server.begin(2, {})
    new.begin(2, {"server": PeerAddress(None, "server", {"tcp": credentials})})
    server.send({"client": [Idle()]})
    old.send({"server": [Idle()]})
    assert network.next_message(new) == Idle()
    assert not network.received[old] and not network.received[server]


def test_it_listens_on_one_address_within_the_range_and_warns_when_that_is_full(network):
    port = free_port()
    assert port_of(network.server(ports=range(port, port + 1))[1]) == port
    assert network.server(ports=range(port, port + 1))[1] is None
    assert f"no port from {port} to {port} is free" in network.warnings[0]
    later = port_of(network.server(ports=range(port, port + 50))[1])
    assert port < later < port + 50
    own = psutil.Process(os.getpid()).net_connections()
    found = {
        each.laddr for each in own if each.status == "LISTEN" and each.laddr[1] in (port, later)
    }
    assert found == {(LOOPBACK, port), (LOOPBACK, later)}


def test_credentials_do_not_print_their_secrets():
    assert "hush" not in repr(listener.Credentials("url", b"hush", b"hush"))


@pytest.mark.parametrize(
    ("text", "ports"), [("", [0]), ("7000", [7000]), (" 7000 - 7002 ", [7000, 7001, 7002])]
)
def test_the_range_of_ports_is_read_from_the_environment(monkeypatch, text, ports):
    monkeypatch.setenv("TAPEFLEET_PORTS", text)
    assert list(users_ports()) == ports


@pytest.mark.parametrize("text", ["0-9", "9-8", "65535-65536", "1,2", "high", "-5"])
def test_a_bad_range_of_ports_is_named(monkeypatch, text):
    monkeypatch.setenv("TAPEFLEET_PORTS", text)
    with pytest.raises(ValueError, match=f"TAPEFLEET_PORTS must be .* not '{text}'"):
        users_ports()

"""A server's side of the TCP channel: a port, and the secrets that guard it.

ZeroMQ asks `_authenticate` about each new connection (its ZAP protocol), and passes on no byte
from one that has not shown the password. The countersign, which leads every reply, proves to a
client that it has reached this listener, and not whatever took the port after its death.
"""

import errno
import hmac
import secrets
import socket
import threading
from contextlib import suppress
from dataclasses import dataclass, field

import zmq

from parameter_server.protocol.messages import Frame
from parameter_server.protocol.serialization import Delivery
from parameter_server.transport.channel import Endpoint
from parameter_server.transport.tcp.settings import TcpSettings
from parameter_server.transport.tcp.wire import Backlog, OversizeError, Parts, Wire


@dataclass(frozen=True)
class Credentials:
    """What a client needs to reach a listener. They travel through Ray, and nowhere else."""

    url: str
    password: bytes = field(repr=False)
    countersign: bytes = field(repr=False)


def identity(address: str, generation: int) -> bytes:
    return f"{generation} {address}".encode()


class Listener:
    """State: this generation's clients that have connected, by identity."""

    def __init__(
        self, context: zmq.Context[zmq.Socket[bytes]], endpoint: Endpoint, settings: TcpSettings
    ) -> None:
        self.endpoint, self._ports = endpoint, settings.ports
        self.password, self.countersign = secrets.token_bytes(32), secrets.token_bytes(16)
        self.clients: dict[bytes, _Client] = {}
        # The context does not close a shadow's socket, which only its own thread may do.
        requests: zmq.Socket[bytes] = zmq.Context.shadow(context).socket(zmq.REP)
        requests.linger = 0
        requests.bind("inproc://zeromq.zap.01")
        threading.Thread(target=self._authenticate, args=[requests], daemon=True).start()
        router = context.socket(zmq.ROUTER)
        router.plain_server = True
        router.zap_domain = b"tapefleet"
        router.router_handover = True  # a client that connects again replaces its old connection
        router.router_mandatory = True
        self.wire = Wire(router, endpoint, settings, self._on_message)

    def bind(self, host: str) -> Credentials:
        """On the first free port of the range. Raises OSError if there is none."""
        family, *_, (address, *_) = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)[0]
        router = self.wire.socket
        router.ipv6 = is_ipv6 = family == socket.AF_INET6
        for port in self._ports:
            try:
                router.bind(f"tcp://[{address}]:{port}" if is_ipv6 else f"tcp://{address}:{port}")
            except zmq.ZMQError as error:
                if error.errno not in (errno.EADDRINUSE, errno.EACCES):
                    raise OSError(error.errno, error.strerror) from None
            else:
                url = router.getsockopt_string(zmq.LAST_ENDPOINT)
                return Credentials(url, self.password, self.countersign)
        raise OSError(errno.EADDRINUSE, f"no port from {self._ports[0]} to {port} is free")

    def _authenticate(self, requests: zmq.Socket[bytes]) -> None:
        """On a thread of its own, so that a busy server still lets clients in."""
        with requests, suppress(zmq.ContextTerminated):
            while True:
                version, number, *_, password = requests.recv_multipart()
                status = b"200" if hmac.compare_digest(password, self.password) else b"400"
                requests.send_multipart([version, number, status, b"", b"", b""])

    def _on_message(self, parts: Parts) -> Delivery | None:
        """Any message, even an empty one, asks for replies on this channel."""
        name = parts[0].bytes
        if not (client := self.clients.get(name)):
            address = name.partition(b" ")[2].decode(errors="replace")
            if name != identity(address, self.endpoint.generation):
                return None
            client = self.clients[name] = _Client(self, name, address)
        self.endpoint.route(client.address, client)
        delivery = self.wire.unpack(parts[1:]) if len(parts[1]) else None
        return delivery if delivery and delivery.frame.sender == client.address else None


class _Client:
    """The connection to one client, which outlasts the sockets that it comes by."""

    def __init__(self, listener: Listener, name: bytes, address: str) -> None:
        self.address = address
        self._wire, self._endpoint = listener.wire, listener.endpoint
        self._envelope, self._backlog = (name, listener.countersign), Backlog()

    def send(self, frame: Frame) -> None:
        try:
            try:
                self._wire.send(self._envelope, frame, self._backlog)
            except OversizeError:
                self._wire.send_parts(*self._envelope)  # which asks it to call for the frame
                self._endpoint.fallback.hold({self.address: frame})
        except zmq.ZMQError as error:
            if error.errno != zmq.EHOSTUNREACH:
                raise
            self._endpoint.unroute(self)
            self._endpoint.fallback.hold({self.address: frame})  # until it is back, or calls

    def close(self) -> None:
        """The socket is the listener's."""

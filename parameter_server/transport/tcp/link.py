"""A client's side of the TCP channel: its link to one server."""

import hmac
import math
import time
import uuid

import zmq
from zmq.utils.monitor import parse_monitor_message

from parameter_server.protocol.messages import Frame
from parameter_server.protocol.serialization import Delivery
from parameter_server.transport.channel import Endpoint
from parameter_server.transport.tcp.listener import Credentials, identity
from parameter_server.transport.tcp.settings import TcpSettings
from parameter_server.transport.tcp.wire import Backlog, OversizeError, Parts, Wire

DOWN_SECONDS = 3.0
_GREETING_SECONDS = 2.0


class Link:
    """ZeroMQ connects, and reconnects for as long as the link lasts. While the link has been down
    for over `DOWN_SECONDS`, frames take the next channel.

    State: whether it is up, and the time at which to greet the server if so, or else to give way.
    """

    def __init__(
        self,
        context: zmq.Context[zmq.Socket[bytes]],
        endpoint: Endpoint,
        settings: TcpSettings,
        server: str,
        credentials: Credentials,
    ) -> None:
        self._endpoint, self._server, self._countersign = endpoint, server, credentials.countersign
        self._is_up, self._due = False, time.monotonic() + DOWN_SECONDS
        self._backlog = Backlog()
        dealer = context.socket(zmq.DEALER)
        dealer.routing_id = identity(endpoint.address, endpoint.generation)
        dealer.plain_username, dealer.plain_password = b"tapefleet", credentials.password
        dealer.ipv6 = "[" in credentials.url
        self._wire = Wire(dealer, endpoint, settings, self._on_message)
        events = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
        monitor = dealer.get_monitor_socket(events, f"inproc://{uuid.uuid4()}")
        self._monitor = Wire(monitor, endpoint, settings, self._on_event)
        monitor.rcvhwm = 0  # ZeroMQ's thread would block on a full queue of events
        dealer.connect(credentials.url)

    def send(self, frame: Frame) -> None:
        try:
            self._wire.send((), frame, self._backlog)
        except OversizeError:
            self._endpoint.call(self._server, frame)

    def poll(self, now: float) -> float:
        if now >= self._due:
            self._monitor.serve()  # the link may have come up while this thread was busy
        if now < self._due:
            return self._due
        if self._is_up:
            self._greet()
        else:
            self._endpoint.unroute(self)
            self._due = math.inf
        return self._due

    def close(self) -> None:
        """It stays ready to take over again, until the generation ends."""

    def disconnect(self) -> None:
        self._wire.socket.monitor(None, 0)
        self._monitor.close()
        self._wire.close()

    def _greet(self) -> None:
        """Ask for replies by this link. It is repeated, as a late Ray call draws them away."""
        self._wire.send_parts(b"")
        self._due = time.monotonic() + _GREETING_SECONDS

    def _on_event(self, parts: Parts) -> None:
        event = parse_monitor_message([part.bytes for part in parts])["event"]
        if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            self._is_up = True
            self._endpoint.route(self._server, self)
            self._greet()
        elif self._is_up:
            self._is_up, self._due = False, time.monotonic() + DOWN_SECONDS

    def _on_message(self, parts: Parts) -> Delivery | None:
        if not hmac.compare_digest(parts[0].bytes, self._countersign):
            return None
        if len(parts) == 1:  # the server holds a frame that is too large for this channel
            self._endpoint.call(self._server, None)
            return None
        return self._wire.unpack(parts[1:])

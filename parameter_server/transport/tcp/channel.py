"""The TCP channel of one endpoint: its listener, if it is a server, and its links to servers."""

import math

import zmq

from parameter_server.transport.channel import Channel, Endpoint, PeerAddress
from parameter_server.transport.tcp.link import Link
from parameter_server.transport.tcp.listener import Credentials, Listener, identity
from parameter_server.transport.tcp.settings import PORTS_VARIABLE, TcpSettings


class TcpChannel(Channel):
    """State: ZeroMQ's context, the listener, and this generation's links by server."""

    name = "tcp"

    def __init__(self, endpoint: Endpoint, settings: TcpSettings, host: str) -> None:
        """`host` is the only address on which it will listen."""
        self._endpoint, self._settings, self._host = endpoint, settings, host
        self._context = zmq.Context()
        self._context.set(zmq.MAX_SOCKETS, self._context.get(zmq.SOCKET_LIMIT))
        # The first socket starts ZeroMQ's thread, which must not inherit a worker's scheduling.
        self._context.socket(zmq.PAIR).close()
        self._listener: Listener | None = None
        self._links: dict[str, Link] = {}

    def listen(self) -> Credentials | None:
        listener = Listener(self._context, self._endpoint, self._settings)
        try:
            credentials = listener.bind(self._host)
        except OSError as error:
            listener.wire.close()
            self._endpoint.warn(
                f"A server cannot listen on {self._host} ({error.strerror}), so it is reached by "
                f"Ray calls, which are slower. {PORTS_VARIABLE} needs a port for each server there."
            )
            return None
        self._listener = listener
        return credentials

    def connect(self, address: str, server: PeerAddress) -> Link | None:
        if not (credentials := server.listeners.get(self.name)) or not self._serves(server.node):
            return None
        if before := self._links.get(address):
            before.disconnect()
        link = Link(self._context, self._endpoint, self._settings, address, credentials)
        self._links[address] = link
        return link

    def poll(self, now: float) -> float:
        return min([link.poll(now) for link in self._links.values()], default=math.inf)

    def on_call(self, client: str, node: str) -> None:
        """A client gets its replies by the channel that it used last."""
        if not self._listener or not self._serves(node):
            return
        if known := self._listener.clients.get(identity(client, self._endpoint.generation)):
            self._endpoint.unroute(known)
        else:  # it is alive, and Ray gets through
            self._endpoint.warn(
                f"The run's TCP ports on {self._host} cannot be reached, so it uses Ray calls, "
                "which are slower. Open a range of ports between the nodes and name it, as in "
                f"{PORTS_VARIABLE}=29000-29099, or choose transport='ray'."
            )

    def reset(self) -> None:
        while self._links:
            self._links.popitem()[1].disconnect()
        if self._listener:
            self._listener.clients.clear()

    def shut_down(self) -> None:
        if self._listener:
            self._listener.wire.close()
        self._context.destroy(linger=0)

    def _serves(self, node: str) -> bool:
        return self._settings.within_node or node != self._endpoint.node

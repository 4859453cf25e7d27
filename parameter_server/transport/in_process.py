"""The channel within one process and thread: a queue."""

from collections import deque
from collections.abc import Mapping

from parameter_server.protocol.messages import Frame
from parameter_server.protocol.serialization import Delivery, by_reference
from parameter_server.transport.channel import Channel


class InProcessChannel(Channel):
    """Copies nothing. All state machines share it, with no endpoint: its owner pops `queue`."""

    name = "in process"

    def __init__(self) -> None:
        self.queue: deque[tuple[str, Delivery]] = deque()

    def send(self, frames: Mapping[str, Frame]) -> None:
        for address, frame in frames.items():
            self.queue.append((address, by_reference(frame)))

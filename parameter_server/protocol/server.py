"""A server: one shard and, in the first, the leader. This is all that a transport drives."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from parameter_server.protocol import errors, messages
from parameter_server.protocol.config import ServerConfig, Start
from parameter_server.protocol.leader import Leader
from parameter_server.protocol.messages import LEADER, ForShard, Outbox, server_address
from parameter_server.protocol.serialization import Delivery
from parameter_server.protocol.shard import Shard
from parameter_server.storage.sharding import Allocate
from tapes.devices import Array


class Server:
    """State, for one generation: the shard, its failure if any, and the first server's leader."""

    def __init__(
        self,
        config: ServerConfig,
        index: int,
        start: Start,
        memory: Array,
        allocate: Allocate,
        send_ahead: Callable[[Mapping[str, list[Any]]], None] | None = None,
    ) -> None:
        """`send_ahead` gets the other shards' commands before this one starts on its own."""
        self._send_ahead = send_ahead
        self._followers = [server_address(n) for n in range(1, config.layout.shards)]
        self.address, self.generation = server_address(index), start.generation
        self._outbox: Outbox = defaultdict(list)
        self._leader = None if index else Leader(config, start, self._outbox)
        self._failure: messages.Failed | None = None
        self.shard = Shard(config, index, memory, self._outbox, allocate)
        if not start.step:
            self.shard.initialise()

    @property
    def wake_at(self) -> float:
        """When `step` should be called even if nothing has arrived."""
        return self._leader.wake_at if self._leader else float("inf")

    def step(self, deliveries: list[Delivery], now: float) -> Outbox:
        for frame, size in deliveries:
            if frame.generation == self.generation:
                if isinstance(frame.messages[0], messages.Push | messages.PullRows):
                    self.shard.bytes_pushed += size
                for message in frame.messages:
                    self._handle(frame.sender, message, now)
        if self._leader:
            self._run_leader(self._leader, now)
        sent = self._outbox.copy()
        self._outbox.clear()
        return sent

    def _run_leader(self, leader: Leader, now: float) -> None:
        """Let the leader and its own shard talk until neither has anything to add."""
        if now >= leader.wake_at:
            leader.tick(now)
        while True:
            if own := self._outbox.pop(self.address, None):
                if self._send_ahead and (due := self._outbox.keys() & self._followers):
                    self._send_ahead({address: self._outbox.pop(address) for address in due})
                for message in own:
                    self._handle(self.address, message, now)
            elif leader.has_news:
                leader.act()
            else:
                return

    def _handle(self, sender: str, message: object, now: float) -> None:
        if not isinstance(message, ForShard):
            assert self._leader
            self._leader.handle(sender, message, now)
            return
        if not self._failure:
            try:
                self.shard.handle(sender, message)
            except Exception as error:  # the user's optimizer or compressor
                error.add_note(f"Raised while {self.address} was updating the weights.")
                self._failure = messages.Failed(None, 0, errors.pack(error))
        if self._failure:
            self._outbox[LEADER].append(self._failure)

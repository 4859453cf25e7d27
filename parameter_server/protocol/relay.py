"""A relay stands between a node's workers and the servers, so that arrays cross once a node.

    leader -> relay    NodeLease        relay -> workers   Lease
    shards -> relay    Weights          relay -> workers   Weights, to read in place
    workers -> relay   Push             relay -> shards    Push, summed along the tree
    workers -> relay   Done             relay -> leader    NodeDone

Invariants:

- It holds nothing that cannot be had again. Its loss is that of some frames, whose slots the
  leader leases again, directly.
- It serves only modes with one update in flight. So a newer lease, or a newer version, means that
  nobody needs the bytes of the last, and its buffers are overwritten.
- It waits for a slow worker only so long, and then sends what it has.
"""

import math
from collections import defaultdict
from itertools import chain

from parameter_server.protocol.config import ServerConfig
from parameter_server.protocol.leader import STRAGGLER_FACTOR, STRAGGLER_SECONDS
from parameter_server.protocol.messages import (
    LEADER,
    Changes,
    Done,
    NodeDone,
    NodeLease,
    Outbox,
    Push,
    Weights,
    server_address,
)
from parameter_server.protocol.pulls import PullDecoder
from parameter_server.protocol.serialization import Delivery
from parameter_server.protocol.sums import PartialSums
from parameter_server.protocol.tree import siblings
from parameter_server.storage.sharding import Allocate

_REPORT_SECONDS = STRAGGLER_SECONDS / 2  # any later, and the leader would take a worker for slow


def is_worthwhile(config: ServerConfig) -> bool:
    """Under `Async` no two workers share an update, and few share a version."""
    return not config.mode.updates_per_slot and config.slots > 1


class Relay:
    """State, for one generation: the node's copy of the weights; the newest lease, when it came
    and who has yet to finish it; its sums; the results not yet reported; and when each is due.
    """

    def __init__(
        self, config: ServerConfig, address: str, generation: int, allocate: Allocate
    ) -> None:
        self.address, self.generation = address, generation
        self._layout, self._can_add = config.layout, config.compression is None
        self._memory = allocate(config.layout.nbytes)
        self._weights: dict[tuple[int, int], Weights] = {}  # by shard and bucket
        self._decoder = PullDecoder(config)
        self._sums = PartialSums(config.layout, allocate)
        self._lease: NodeLease | None = None
        self._since = 0.0
        self._awaited: set[str] = set()
        self._results: dict[str, Done] = {}
        self._bytes_pulled = 0
        self._flush_at = self._report_at = math.inf
        self._outbox: Outbox = defaultdict(list)

    @property
    def wake_at(self) -> float:
        return min(self._flush_at, self._report_at)

    def step(self, deliveries: list[Delivery], now: float) -> Outbox:
        for frame, size in deliveries:
            if frame.generation != self.generation:
                continue
            if not isinstance(frame.messages[0], Push | Done):
                self._bytes_pulled += size
            for message in frame.messages:
                match message:
                    case Push():
                        self._on_push(message)
                    case Weights() | Changes():
                        if weights := self._decoder.receive(frame.sender, message, self._outbox):
                            self._on_weights(weights)
                    case Done():
                        self._on_done(frame.sender, message, now)
                    case NodeLease():
                        self._on_lease(message, now)
        if now >= self._flush_at:
            self._flush_at = math.inf
            for push in self._sums.flush():
                self._outbox[server_address(push.shard)].append(push)
        if now >= self._report_at:
            self._report()
        sent, self._outbox = self._outbox, defaultdict(list)
        return sent

    def _on_lease(self, new: NodeLease, now: float) -> None:
        lease = new.lease
        if self._lease and lease.lease_id <= self._lease.lease.lease_id:
            return
        self._lease, self._since, self._flush_at = new, now, math.inf
        self._awaited = set(new.shares)
        expected = sorted(chain.from_iterable(slots for _, slots in new.shares.values()))
        # A compressed delta is decoded whole by its shard, and a sum would be as large as that.
        self._sums.begin(siblings(lease.work.slots, tuple(expected)) if self._can_add else {})
        weights = [each for each in self._weights.values() if each.version == lease.version]
        for worker, (lease_id, slots) in new.shares.items():
            own = lease._replace(lease_id=lease_id, slots=slots, via=self.address)
            self._outbox[worker] += own, *weights

    def _on_weights(self, weights: Weights) -> None:
        key = weights.shard, weights.bucket
        if (held := self._weights.get(key)) and held.version >= weights.version:
            return
        copy = self._memory[self._layout.spans[weights.shard][weights.bucket]]
        copy[...] = weights.data
        self._weights[key] = weights = weights._replace(data=copy)
        if self._lease and self._lease.lease.version == weights.version:
            for worker in self._lease.shares:
                self._outbox[worker].append(weights)

    def _on_push(self, push: Push) -> None:
        is_open = self._lease and push.update == self._lease.lease.update
        if is_open and (total := self._sums.add(push)):
            self._outbox[server_address(total.shard)].append(total)

    def _on_done(self, worker: str, done: Done, now: float) -> None:
        """One for an earlier lease is reported too: it tells the leader that the worker is free."""
        self._results[worker] = done
        self._report_at = min(self._report_at, now + _REPORT_SECONDS)
        if self._lease and done.update == self._lease.lease.update:
            self._awaited.discard(worker)
            patience = max(STRAGGLER_FACTOR * (now - self._since), STRAGGLER_SECONDS)
            self._flush_at = min(self._flush_at, self._since + patience)
        if not self._awaited:
            self._flush_at = self._report_at = now

    def _report(self) -> None:
        is_step = self._lease and not self._lease.lease.work.is_validation
        pulled = self._bytes_pulled if is_step else 0  # counted with a step
        # The leader's frame goes last, so when it has a slot, the other shards have it too.
        self._outbox[LEADER] = [*self._outbox.pop(LEADER, ()), NodeDone(self._results, pulled)]
        self._results, self._report_at = {}, math.inf
        self._bytes_pulled -= pulled

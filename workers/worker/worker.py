"""The worker's side of the protocol."""

import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from parameter_server.modes import LocalSGD
from parameter_server.optim.fusion.cpu import add
from parameter_server.protocol import errors
from parameter_server.protocol.messages import (
    LEADER,
    Done,
    Failed,
    Idle,
    Lease,
    Outbox,
    PullRows,
    Push,
    Weights,
    is_relay,
    server_address,
)
from parameter_server.protocol.serialization import Delivery
from parameter_server.protocol.tree import halves, largest_nodes
from parameter_server.protocol.update import describe
from parameter_server.storage.sharding import Allocate
from tapes import SPARSE_ROWS, Named, Semigroup, SparseRows
from tapes.devices import Array, ArrayModule, array_module, explaining_errors, to_host
from tapes.kernels import ALL, move_rows
from workers.plan import Plan
from workers.worker.buffers import DeltaBuffer, DeltaPool, WeightsBuffer
from workers.worker.prefetch import DeviceReplica
from workers.worker.replica import Replica
from workers.worker.slot_state import SlotStates, State, compress, take_local_steps

IDLE_SECONDS = 2.0


class Superseded(BaseException):
    """The current lease no longer matters. Not an Exception: it must get through a user's loss."""


class WorkerIO(NamedTuple):
    """What a worker needs from the process that it lives in."""

    allocate: Allocate
    pull: Callable[[dict[str, PullRows]], dict[str, Delivery]]  # by server; may raise `Superseded`
    is_remote: bool  # whether the user's exceptions are sent to the driver rather than raised


class _Sum(NamedTuple):
    deltas: dict[str, Any]
    weight: float  # the count that the deltas are to be divided by
    compressed: dict[str, dict[str, Array]]


class _IntoLeft(Semigroup[Any]):
    """Addition that reuses the left operand, which is always in a buffer of this worker's."""

    def combine(self, left: Any, right: Any) -> Any:
        if isinstance(left, SparseRows):
            return SPARSE_ROWS.combine(left, right)
        return add(left, right, out=left)


_DELTAS = Named(_IntoLeft())


class Worker:
    """State, for one generation: the newest lease and weights, the replica, buffers and slot
    states, and the warnings for the user.
    """

    def __init__(
        self,
        plan: Plan,
        generation: int,
        device: ArrayModule,
        io: WorkerIO,
        slot_states: dict[int, State],
    ) -> None:
        self.generation = generation
        self.wake_at = 0.0
        self._plan, self._layout, self._io = plan, plan.layout, io
        self._warnings: list[str] = []
        self._replica = (Replica if device is np else DeviceReplica)(
            plan, device, self._pull_rows, compile=plan.compile, on_eager=self._warn
        )
        self._states = SlotStates(slot_states)
        self._weights = WeightsBuffer(plan.layout, device)
        self._pool = DeltaPool(lambda: DeltaBuffer(plan.layout, io.allocate, device))
        self._buckets = range(plan.layout.buckets)
        self._servers = list(map(server_address, range(plan.layout.shards)))
        self._names = [  # of the dense weights in each shard's span of each bucket
            [[each.name for each in pieces if each.bucket == bucket] for bucket in self._buckets]
            for pieces in plan.layout.pieces
        ]
        self._views: Mapping[str, Array] = {}
        self._lease: Lease | None = None
        self._finished: Lease | None = None
        self._lease_id = self._bytes_pulled = self._slot = 0
        self._requests = itertools.count()

    def step(self, deliveries: list[Delivery], now: float) -> Outbox:
        """Take in what has arrived, and compute the newest lease if its weights are here."""
        for frame, size in deliveries:
            if frame.generation == self.generation:
                self._bytes_pulled += 0 if is_relay(frame.sender) else size  # it counts its own
                for message in frame.messages:
                    self._handle(message)
        outbox: Outbox = defaultdict(list)
        if (lease := self._lease) and self._has_weights(lease.version):
            outbox = self._run_lease(lease)
            self._lease, self._finished = None, lease
        elif now >= self.wake_at:
            outbox[LEADER].append(Idle())
        else:
            return outbox
        self.wake_at = now + IDLE_SECONDS
        return outbox

    def prefetch(self) -> None:
        """Use the wait for weights. A worker mostly gets the same slots at every step."""
        lease, self._finished = self._finished, None
        if lease and not lease.work.is_validation and not self._plan.job.mode.updates_per_slot:
            self._replica.load_ahead(lease.work.step + lease.work.steps, lease.slots[0])

    def slot_states(self, applied: int) -> dict[int, dict[str, np.ndarray]]:
        """For a checkpoint. No copy is needed: a committed array is never written to."""
        self._states.commit(applied)
        return {
            slot: {key: to_host(array) for key, array in state.items()}
            for slot, state in self._states.committed.items()
        }

    def _handle(self, message: object) -> None:
        if isinstance(message, Lease) and message.lease_id > self._lease_id:
            self._lease, self._lease_id = message, message.lease_id
        elif isinstance(message, Weights):
            self._weights.add(message)

    def _warn(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings = [*self._warnings, message]

    def _has_weights(self, version: int) -> bool:
        return all(self._weights.has(version, bucket) for bucket in self._buckets)

    def _run_lease(self, lease: Lease) -> Outbox:
        started = time.perf_counter()
        outbox: Outbox = defaultdict(list)
        results: dict[int, Any] = {}
        self._pool.free_all_but(lease.pending)
        self._states.commit(lease.applied)
        self._slot = lease.slots[0]
        try:
            with explaining_errors():
                self._views = self._weights.views(lease.version, self._buckets)
                self._replica.bind_weights(self._views)
                self._replica.bind_buffers(lease.buffers)
                if lease.work.is_validation:
                    for self._slot in lease.slots:
                        results[self._slot] = cloudpickle.dumps(self._replica.validate(self._slot))
                else:
                    self._train(lease, results, outbox)
        except Superseded:
            outbox, results = defaultdict(list), {}
        except (Exception, SystemExit) as error:
            error.add_note(f"Raised in {describe(lease.work, [self._slot])}.")
            if not self._io.is_remote:
                raise
            outbox, results = defaultdict(list), {}
            outbox[LEADER].append(Failed(lease.update, self._slot, errors.pack(error)))
        pulled = 0 if lease.work.is_validation else self._bytes_pulled  # counted with a step
        self._bytes_pulled -= pulled
        seconds = time.perf_counter() - started
        done = Done(lease.lease_id, lease.update, results, seconds, pulled, self._warnings)
        # The leader's frame goes last, so when it has a slot, the other shards have it too.
        to = lease.via or LEADER
        outbox[to] = [*outbox.pop(to, ()), done]
        return outbox

    def _train(self, lease: Lease, results: dict[int, Any], outbox: Outbox) -> None:
        nodes = largest_nodes(lease.work.slots, tuple(lease.slots))
        if self._plan.job.compression:  # each slot is compressed alone, and so pushed alone
            nodes = tuple(range(slot, slot + 1) for slot in lease.slots)
        for node in nodes:
            buffer = self._pool.take(lease.update)
            total = self._reduce(lease, node, buffer, results)
            self._push(lease, node, total, buffer, outbox)
            if self._plan.job.compression and not self._layout.tables:  # nothing sent lies in it
                buffer.update = None

    def _reduce(
        self, lease: Lease, node: range, buffer: DeltaBuffer, results: dict[int, Any]
    ) -> _Sum:
        """The sum over a node of the tree, in `buffer`."""
        if len(node) == 1:
            self._slot = node.start
            total, results[node.start] = self._compute(lease, node.start, buffer)
            return total
        first, second = halves(node)
        left = self._reduce(lease, first, buffer, results)
        spare = self._pool.take(lease.update)
        right = self._reduce(lease, second, spare, results)
        deltas = buffer.hold(_DELTAS.combine(left.deltas, right.deltas))
        spare.update = None
        return _Sum(deltas, left.weight + right.weight, {})

    def _compute(self, lease: Lease, slot: int, buffer: DeltaBuffer) -> tuple[_Sum, list[Any]]:
        job, work = self._plan.job, lease.work
        state = self._states.draft(slot)
        if isinstance(job.mode, LocalSGD):
            deltas, results = take_local_steps(
                self._replica, job.optimizer, self._views, work, slot, state, buffer
            )
            count = sum(result.count for result in results)
        else:
            deltas, result = self._replica.train(work.step, slot, buffer.views)
            results, count = [result], result.count
        compressed = {}
        if job.compression:
            means = {name: deltas.pop(name) / count for name in self._views if name in deltas}
            compressed = compress(job.compression, means, self._views, state)
        if state:
            self._states.propose(slot, work.step, state)
        return _Sum(buffer.hold(deltas), count, compressed), results

    def _push(
        self, lease: Lease, node: range, total: _Sum, buffer: DeltaBuffer, outbox: Outbox
    ) -> None:
        layout, deltas = self._layout, total.deltas
        untouched = layout.dense.keys() - deltas
        spans = buffer.outgoing() if len(untouched) < len(layout.dense) else None
        tables = {}
        for name in layout.tables:
            if (delta := deltas.get(name)) is not None:
                tables[name] = self._split_rows(name, delta, buffer)
        for bucket, shard in itertools.product(reversed(self._buckets), range(layout.shards)):
            names, dense = self._names[shard][bucket], spans[shard][bucket] if spans else None
            left_out = [name for name in names if name in untouched] if spans and untouched else []
            push = Push(
                lease.update,
                lease.work,
                node.start,
                node.stop,
                total.weight,
                dense,
                left_out,
                {},
                {},
                bucket,
                shard,
            )
            for name in names if total.compressed else ():
                if (payload := total.compressed.get(name)) is not None:
                    push.compressed[name] = {key: self._export(x) for key, x in payload.items()}
            for name, shares in () if bucket else tables.items():
                push.sparse[name] = shares[shard]
            outbox[lease.via or self._servers[shard]].append(push)

    def _split_rows(self, table: str, delta: SparseRows, buffer: DeltaBuffer) -> list[list[Array]]:
        if not self._io.is_remote and self._layout.shards == 1:  # it can read them where they are
            return [[delta.ids, delta.rows]]
        return buffer.split_rows(table, self._export(delta.rows), self._layout.spread(delta.ids))

    def _export(self, array: Array) -> Array:
        return to_host(array) if self._io.is_remote else array

    def _pull_rows(self, table: str, ids: np.ndarray) -> Array:
        assert self._lease
        request, version = next(self._requests), self._lease.version
        spread = {server_address(n): share for n, share in enumerate(self._layout.spread(ids))}
        answers = self._io.pull(
            {to: PullRows(request, version, table, places) for to, (_, places) in spread.items()}
        )
        (_, *width), dtype = self._layout.tables[table]
        parts = {address: frame.messages[0].rows for address, (frame, _) in answers.items()}
        self._bytes_pulled += sum(size for _, size in answers.values())
        if any(some is None for some in parts.values()):
            raise Superseded
        if len(parts) == 1:
            return parts[LEADER]
        rows = array_module(*parts.values()).empty((len(ids), *width), dtype)
        for address, some in parts.items():
            move_rows(some, ALL, rows, spread[address][0])
        return rows

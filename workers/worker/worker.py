"""The worker's side of the protocol."""

import threading
import time
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from parameter_server.modes import LocalSGD
from parameter_server.optim.schedules import after_cuts
from parameter_server.protocol import errors
from parameter_server.protocol.messages import (
    LEADER,
    Changes,
    Done,
    Failed,
    Idle,
    Lease,
    Outbox,
    Weights,
    is_relay,
)
from parameter_server.protocol.pulls import PullDecoder
from parameter_server.protocol.serialization import Delivery
from parameter_server.protocol.tree import largest_nodes
from parameter_server.protocol.update import describe
from tapes.devices import Array, ArrayModule, explaining_errors, to_host
from workers.models import OnDelta
from workers.plan import Plan
from workers.worker.buffers import DeltaBuffer, DeltaPool, WeightsBuffer
from workers.worker.metrics_format import MetricsPacker
from workers.worker.prefetch import DeviceReplica
from workers.worker.pushes import Pusher
from workers.worker.reduction import Sum, reduce
from workers.worker.replica import Replica
from workers.worker.row_pulls import RowPuller
from workers.worker.slot_state import SlotStates, State, compress, take_local_steps
from workers.worker.worker_io import Superseded, WorkerIO

IDLE_SECONDS = 2.0


class _Stalled(BaseException):
    """A pass has stopped waiting for its weights. It starts again when all of them are here."""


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
        self._rows = RowPuller(plan.layout, io)
        self._replica = (Replica if device is np else DeviceReplica)(
            plan, device, self._rows.pull, compile=plan.compile, on_eager=self._warn
        )
        self._states, self._packer = SlotStates(slot_states), MetricsPacker()
        self._weights = WeightsBuffer(plan.layout, device)
        self._decoder = PullDecoder(plan.server_config)
        self._pool = DeltaPool(lambda: DeltaBuffer(plan.layout, io.allocate, device))
        self._buckets = range(plan.layout.buckets)
        self._pusher = Pusher(plan.layout, io.is_remote)
        self._starts_early = plan.layout.buckets > 1 and io.receive is not None
        self._pushes_early = plan.layout.buckets > 1 and io.send is not None
        self._waiting = threading.Lock()  # a user's threads may read weights too
        self._views: Mapping[str, Array] = {}
        self._lease: Lease | None = None
        self._stalled: Lease | None = None
        self._finished: Lease | None = None
        self._lease_id = self._bytes_pulled = self._slot = 0
        self._waited = 0.0  # for weights, in this lease

    def step(self, deliveries: list[Delivery], now: float) -> Outbox:
        """Take in what has arrived, and compute the newest lease if its first weights are here."""
        if outbox := self._take_in(deliveries):  # weights are missing: ask before anything else
            return outbox
        while (lease := self._lease) and self._can_start(lease):
            try:
                outbox = self._run_lease(lease)
            except _Stalled:
                self._stalled, self.wake_at = lease, now
                continue
            if self._lease is lease:
                self._lease, self._finished, self.wake_at = None, lease, now + IDLE_SECONDS
            else:  # the next one came meanwhile
                self.wake_at = now
            return outbox
        if now >= self.wake_at:
            outbox[LEADER].append(Idle())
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

    def _take_in(self, deliveries: list[Delivery]) -> Outbox:
        outbox: Outbox = defaultdict(list)
        for frame, size in deliveries:
            if frame.generation == self.generation:
                self._bytes_pulled += 0 if is_relay(frame.sender) else size  # it counts its own
                for message in frame.messages:
                    self._handle(frame.sender, message, outbox)
        return outbox

    def _handle(self, sender: str, message: object, outbox: Outbox) -> None:
        if isinstance(message, Lease) and message.lease_id > self._lease_id:
            self._lease, self._lease_id = message, message.lease_id
        elif isinstance(message, Weights | Changes) and (
            weights := self._decoder.receive(sender, message, outbox)
        ):
            self._weights.add(weights)

    def _warn(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings = [*self._warnings, message]

    def _can_start(self, lease: Lease) -> bool:
        is_early = self._starts_early and lease is not self._stalled
        return self._has_weights(lease.version, self._buckets[:1] if is_early else self._buckets)

    def _has_weights(self, version: int, buckets: range) -> bool:
        return all(self._weights.has(version, bucket) for bucket in buckets)

    def _run_lease(self, lease: Lease) -> Outbox:
        started = time.perf_counter()
        outbox: Outbox = defaultdict(list)
        results: dict[int, Any] = {}
        self._pool.free_all_but(lease.pending)
        self._states.commit(lease.applied)
        self._slot, self._waited, self._rows.version = lease.slots[0], 0.0, lease.version
        try:
            with explaining_errors():
                if self._starts_early and not self._has_weights(lease.version, self._buckets):
                    self._replica.bind_late(partial(self._weight, lease))
                else:
                    self._bind(lease)
                self._replica.bind_buffers(lease.buffers)
                if lease.work.is_validation:
                    for self._slot in lease.slots:
                        metrics = self._replica.validate(lease.work.step, self._slot)
                        results[self._slot] = self._packer.pack(lease.update, metrics)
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
        self._bytes_pulled += self._rows.take_bytes()
        pulled = 0 if lease.work.is_validation else self._bytes_pulled  # counted with a step
        self._bytes_pulled -= pulled
        seconds = time.perf_counter() - started - self._waited
        done = Done(lease.lease_id, lease.update, results, seconds, pulled, self._warnings)
        # The leader's frame goes last, so when it has a slot, the other shards have it too.
        to = lease.via or LEADER
        outbox[to] = [*outbox.pop(to, ()), done]
        return outbox

    def _bind(self, lease: Lease) -> None:
        """Bind all the lease's weights, once any that are on their way have arrived."""
        for bucket in self._buckets if self._starts_early else ():
            self._await(lease, bucket)
        self._views = self._weights.views(lease.version, self._buckets)
        self._replica.bind_weights(self._views)

    def _weight(self, lease: Lease, name: str) -> Array:
        with self._waiting:
            return self._await(lease, self._layout.bucket_of[name])[name]

    def _await(self, lease: Lease, bucket: int) -> dict[str, Array]:
        """The weights, once that bucket is here. If it is lost, `step` goes on to say `Idle`."""
        while not self._weights.has(lease.version, bucket):
            assert self._io.send and self._io.receive
            started = time.perf_counter()
            if self._lease is not lease or not (deliveries := self._io.receive(IDLE_SECONDS)):
                raise _Stalled
            if outbox := self._take_in(deliveries):
                self._io.send(outbox)
            self._waited += time.perf_counter() - started
        return self._weights.views(lease.version, [bucket])

    def _train(self, lease: Lease, results: dict[int, Any], outbox: Outbox) -> None:
        nodes = largest_nodes(lease.work.slots, tuple(lease.slots))
        if compression := self._plan.job.compression:  # slots are compressed, so pushed, alone
            nodes = tuple(range(slot, slot + 1) for slot in lease.slots)
        on_delta = partial(self._push_early, outbox) if self._pushes_early else None
        compute = partial(self._compute, lease, results)
        for node in nodes:
            buffer = self._pool.take(lease.update)
            self._pusher.begin(lease, node, buffer, outbox)
            self._pusher.finish(reduce(node, compute, buffer, self._pool, on_delta))
            if compression and not self._layout.tables:  # nothing sent lies in it
                buffer.update = None

    def _push_early(self, outbox: Outbox, name: str, delta: Any, count: float) -> None:
        if self._pusher.add(name, delta, count):
            assert self._io.send
            self._io.send(outbox.copy())
            outbox.clear()

    def _compute(
        self,
        lease: Lease,
        finished: dict[int, Any],
        slot: int,
        buffer: DeltaBuffer,
        on_delta: OnDelta | None,
    ) -> Sum:
        """One slot's deltas, in `buffer` or compressed. Its results go into `finished`."""
        self._slot = slot
        job, work = self._plan.job, lease.work
        state, held = self._states.draft(slot), dict[str, Array]()
        compressed: dict[str, dict[str, Array]] = {}
        shortfall = self._shortfall(work.step, slot)

        def take_early(name: str, delta: Array, count: float) -> None:
            assert on_delta
            count *= shortfall
            if job.compression:
                mean, weights = {name: delta / count}, {name: self._weight(lease, name)}
                compressed.update(compress(job.compression, mean, weights, state))
                on_delta(name, compressed[name], count)
            else:
                held.update(buffer.hold({name: delta}))
                on_delta(name, held[name], count)

        if isinstance(job.mode, LocalSGD):
            with after_cuts(lease.cuts):
                deltas, results = take_local_steps(
                    self._replica, job.optimizer, self._views, work, slot, state, buffer
                )
            count = sum(result.count for result in results)
        else:
            listener = on_delta and take_early
            deltas, result = self._replica.train(work.step, slot, buffer.views, listener)
            deltas.update(held)
            results, count = [result], result.count * shortfall
            if self._starts_early:  # the pass need not have used every weight
                self._bind(lease)
        if job.compression:
            deltas = {name: delta for name, delta in deltas.items() if name not in compressed}
            means = {name: deltas.pop(name) / count for name in self._views if name in deltas}
            compressed |= compress(job.compression, means, self._views, state)
        if state:
            self._states.propose(slot, work.step, state)
        finished[slot] = results
        return Sum(buffer.hold(deltas), count, compressed)

    def _shortfall(self, step: int, slot: int) -> float:
        """A full slot's rows over this one's, if a short slot is to count for less; or else 1."""
        plan = self._plan
        rows = len(plan.batches.rows(step, slot)) if plan.job.mode.damping else 0
        return plan.job.batch_size / plan.slots / rows if rows else 1

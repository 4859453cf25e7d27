"""A shard: it holds some of the weights, collects their deltas, and applies the leader's log."""

from dataclasses import dataclass, field
from functools import reduce
from typing import Any, TypeAlias

from parameter_server.compression import decoded
from parameter_server.optim.fusion.cpu import add
from parameter_server.optim.schedules import Cuts, after_cuts
from parameter_server.optim.stepping import DeltaStats, Stepping
from parameter_server.protocol import messages
from parameter_server.protocol.config import ServerConfig
from parameter_server.protocol.messages import LEADER, ForShard, Outbox
from parameter_server.protocol.pulls import PullEncoder
from parameter_server.protocol.tree import Cover
from parameter_server.storage.averages import MovingAverage
from parameter_server.storage.row_stores import TableChange
from parameter_server.storage.shard_state import ShardState
from parameter_server.storage.sharding import Allocate, Piece
from parameter_server.storage.tables import row_stores
from parameter_server.storage.weights import ShardWeights
from tapes import SPARSE_ROWS, Named, Semigroup, SparseRows
from tapes.devices import Array, array_module, read_only, to_device

Deltas: TypeAlias = dict[str, Array | SparseRows]
Counted: TypeAlias = tuple[Deltas, float]


class _DenseOrSparse(Semigroup[Any]):
    def combine(self, left: Any, right: Any) -> Any:
        is_sparse = isinstance(left, SparseRows)
        return SPARSE_ROWS.combine(left, right) if is_sparse else add(left, right)


_DELTAS = Named(_DenseOrSparse())


def _combine(left: Counted, right: Counted) -> Counted:
    return _DELTAS.combine(left[0], right[0]), left[1] + right[1]


@dataclass
class _Pending:
    """An open update: each bucket's pushes and, once all are in, its optimizer step and vote."""

    work: messages.Work
    cuts: Cuts
    covers: list[Cover[messages.Push]]
    stepping: Stepping | None = None
    vote: messages.Vote | None = None
    tables: dict[str, TableChange] = field(default_factory=dict)


class Shard:
    """State: the weights and tables; their moving average, and whether that is what workers get;
    the version; the open updates; the place in the log.
    """

    def __init__(
        self, config: ServerConfig, index: int, memory: Array, outbox: Outbox, allocate: Allocate
    ) -> None:
        """`memory` has room for all the dense weights, of which this shard uses its spans."""
        layout = config.layout
        self.bytes_pushed = 0
        self._config, self._index, self._outbox = config, index, outbox
        self._memory, self._spans = memory, layout.spans[index]
        self._pieces = layout.pieces[index]
        self.tables = row_stores(layout)
        for table in self.tables.values():
            table.open(index, allocate)
        rows = {name: table.rows for name, table in self.tables.items()}
        self.weights = ShardWeights(self._pieces, self._memory, rows, config.optimizer)
        for name, table in self.tables.items():
            table.bind(self.weights[name])
        row_sets = [each for table in self.tables.values() for each in table.row_sets()]
        self._encoder = config.pull_compression and PullEncoder(config, index, memory)
        self._average = MovingAverage(self._pieces, memory, config.ema) if config.ema else None
        extras = [each.saved() for each in (self._encoder, self._average) if each]
        self.state = ShardState(self.weights, row_sets, extras)

        self._version = self._executed = 0
        self._serves_average = False
        self._out_of_order: dict[int, messages.Command] = {}
        self._pending: dict[int, _Pending] = {}
        self._open_from = 1  # updates before this are closed, as are those in `_closed`
        self._closed: set[int] = set()

    def initialise(self) -> None:
        """Draw the initial values, which depend on no shard's bounds."""
        config, module = self._config, array_module(self._memory)
        for name, start, _, spec, _ in self._pieces:
            values = config.weights[name].initial(config.seed, name).reshape(-1)
            values = values[start : start + spec.size].reshape(spec.shape)
            self.weights[name].data[...] = to_device(values, module)
        for name, table in self.tables.items():
            table.initialise(config.weights[name], config.seed)
        if self._average:
            self._average.initialise()

    def handle(self, sender: str, message: ForShard) -> None:
        match message:
            case messages.Push():
                self._on_push(message)
            case messages.PullRows():
                table, is_current = self.tables[message.table], message.version == self._version
                rows = table.look_up(message.places, message.training) if is_current else None
                self._outbox[sender].append(messages.Rows(message.request, rows))
            case messages.PullWhole():
                self._encoder.forget(sender)
                self._publish([sender])
            case messages.Command() if message.number > self._executed:
                self._out_of_order[message.number] = message
                while command := self._out_of_order.pop(self._executed + 1, None):
                    self._executed += 1
                    self._execute(command.action)

    def _on_push(self, push: messages.Push) -> None:
        if push.update < self._open_from or push.update in self._closed:
            return
        if (pending := self._pending.get(push.update)) is None:
            pending = _Pending(push.work, push.cuts, [Cover(push.work.slots) for _ in self._spans])
            self._pending[push.update] = pending
        if pending.vote:  # a repeat: the leader may have missed the vote
            self._outbox[LEADER].append(pending.vote)
            return
        pending.covers[push.bucket].add(range(push.first, push.last), push)
        if all(cover.is_complete for cover in pending.covers):
            pending.stepping = self._stepping(pending, push.work.step)
            with after_cuts(pending.cuts):
                self._vote(push.update, next(pending.stepping))

    def _deltas_in(self, push: messages.Push, pieces: list[Piece]) -> Deltas:
        deltas: Deltas = {}
        for name, (places, rows) in push.sparse.items():
            deltas[name] = self.tables[name].delta(places, rows)
        if (dense := self._decoded(push) if push.compressed else push.dense) is not None:
            dense, untouched = read_only(dense), set(push.untouched)
            origin = self._spans[push.bucket].start
            for name, _, offset, spec, bucket in pieces:
                if bucket == push.bucket and name not in untouched:
                    deltas[name] = spec.at(dense, offset - origin)
        return deltas

    def _decoded(self, push: messages.Push) -> Array:
        """The bytes that it would have carried uncompressed, for one pass of the optimizer."""
        span, module = self._spans[push.bucket], array_module(self._memory)
        dense = module.zeros(span.stop - span.start, "uint8")
        compressor = self._config.compression
        for name, _, offset, spec, _ in self._pieces:
            if (payload := push.compressed.get(name)) is not None:
                delta = spec.at(dense, offset - span.start)
                module.multiply(decoded(compressor, payload, delta), push.count, out=delta)
        return dense

    def _stepping(self, pending: _Pending, step: int) -> Stepping:
        covers = pending.covers
        apart: set[str] = set()
        for cover in covers:
            for push in cover.nodes.values():
                apart.update(push.untouched)
        pieces = self.weights.pieces(apart)
        deltas: dict[str, Any] = {}
        for cover in covers:
            parts = cover.parts(lambda push: (self._deltas_in(push, pieces), push.count), _combine)
            total = 0.0  # the same in every bucket
            for part, count in parts:
                total += count
                for name, delta in part.items():
                    deltas.setdefault(name, []).append(delta)
        for name, table in self.tables.items():
            whole = reduce(SPARSE_ROWS.combine, deltas[name]) if name in deltas else None
            pending.tables[name] = change = table.plan(whole, step)
            if whole:
                deltas[name] = change.delta
        return self.weights.stepping(deltas, total or 1.0, step)

    def _vote(self, update: int, stats: DeltaStats) -> None:
        pending = self._pending[update]
        number = pending.vote.round + 1 if pending.vote else 0
        blamed = None if stats.finite else self._nonfinite_slots(pending.covers)
        sizes = {name: change.sizes for name, change in pending.tables.items() if change.sizes}
        found = blamed, stats.squares, stats.squared_norm, self._executed, self.bytes_pushed
        pending.vote = messages.Vote(self._index, update, number, *found, table_rows=sizes)
        self._outbox[LEADER].append(pending.vote)

    def _execute(self, action: messages.Action) -> None:
        match action:
            case messages.Commit():
                self._commit(action)
            case messages.Publish():
                self._publish(action.workers)
            case messages.Serve():
                self._serves_average, self._version = action.average, self._version + 1
                if self._encoder:
                    self._encoder.restart()
            case messages.Confirm():
                votes = [pending.vote for pending in self._pending.values() if pending.vote]
                self._outbox[LEADER] += [messages.Ack(self._index, self._executed), *votes]

    def _publish(self, workers: list[str]) -> None:
        whole = []
        for worker in workers:
            if changes := self._encoder and self._encoder.changes_for(worker, self._version):
                self._outbox[worker] += changes
            else:
                whole.append(worker)
        # Workers may read in place, unless an update can come meanwhile or they build on the bytes.
        must_copy = self._config.mode.staleness_bound > 0 or self._encoder
        for bucket, span in enumerate(self._spans if whole else ()):
            if self._average and self._serves_average:
                data = self._average.span(bucket, span)
            else:
                data = self._memory[span].copy() if must_copy else self._memory[span]
            weights = messages.Weights(self._version, self._index, data, bucket)
            for worker in whole:
                self._outbox[worker].append(weights)

    def _commit(self, commit: messages.Commit) -> None:
        pending = self._pending[commit.update]
        assert pending.stepping
        writes = commit.closed and commit.norm is not None
        revised = self._touched(pending) if writes and (self._encoder or commit.scale != 1) else []
        before = {name: self.weights[name].data.copy() for name in revised}
        if commit.norm is not None:
            try:
                with after_cuts(pending.cuts):
                    self._vote(commit.update, pending.stepping.send(commit.norm))
            except StopIteration:
                for change in pending.tables.values():
                    change.finish()
        if commit.closed:
            self._revise(before, commit.scale)
            if writes and self._average:
                work = pending.work
                self._average.update(work.steps * len(work.slots) / self._config.slots)
            self._version += 1
            self._closed.update(commit.closed)
            for update in commit.closed:
                self._pending.pop(update, None)
            while self._open_from in self._closed:
                self._closed.remove(self._open_from)
                self._open_from += 1

    def _touched(self, pending: _Pending) -> list[str]:
        """The dense weights that have a delta. No residual may move the others."""
        return [
            piece.name
            for piece in self._pieces
            if any(
                piece.name not in push.untouched and (push.compressed or push.dense is not None)
                for push in pending.covers[piece.bucket].nodes.values()
            )
        ]

    def _revise(self, before: dict[str, Array], scale: float) -> None:
        """Replace the optimizer's changes to these weights by their damped and compressed forms."""
        changes = {name: self.weights[name].data - old for name, old in before.items()}
        if scale != 1:
            changes = {name: change * scale for name, change in changes.items()}
        if self._encoder:
            changes = self._encoder.encode(changes)
        for name, change in changes.items():
            array_module(change).add(before[name], change, out=self.weights[name].data)

    def _nonfinite_slots(self, covers: list[Cover[messages.Push]]) -> list[int]:
        return [
            slot
            for cover in covers
            for node, push in cover.nodes.items()
            if not all(map(_is_finite, self._deltas_in(push, self._pieces).values()))
            for slot in node
        ]


def _is_finite(delta: Array | SparseRows) -> bool:
    values = delta.rows if isinstance(delta, SparseRows) else delta
    return bool(array_module(values).isfinite(values).all())

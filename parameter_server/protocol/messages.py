"""Every message between the driver, the leader, the shards, the relays and the workers.

One synchronous step, with the leader living in the first server:

    leader -> worker   Lease            leader -> shards   Publish
    shards -> worker   Weights
    worker -> shards   Push             worker -> leader   Done
    shards -> leader   Vote             leader -> shards   Commit, and the next step's Publish

`Weights` and `Push` carry one bucket each, so that they can travel while a worker computes.
On a node with a relay, all that a worker sends and gets here passes through it: see `relay`.
Any frame may be lost, repeated, late or out of order. Steps count from 0 here.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tapes.devices import Array

DRIVER = "driver"


def server_address(shard: int) -> str:
    return f"server-{shard}"


def relay_address(number: int) -> str:
    return f"relay-{number}"


def is_relay(address: str) -> bool:
    return address.startswith("relay-")


LEADER = server_address(0)


class Work(NamedTuple):
    """Slots `first` to `last` (exclusive) of `steps` steps; with no steps, of a validation."""

    step: int
    steps: int
    first: int
    last: int

    @property
    def slots(self) -> range:
        return range(self.first, self.last)

    @property
    def is_validation(self) -> bool:
        return self.steps == 0


class Lease(NamedTuple):
    """Compute `slots` of `work` from the weights of `version`."""

    lease_id: int
    update: int
    work: Work
    slots: list[int]
    version: int
    buffers: dict[str, Array]
    applied: int  # the step of the last update that was not skipped: its slot state is committed
    pending: list[int]  # updates for which the shards may still read this worker's deltas
    via: str | None = None  # the relay that takes its pushes and its `Done`
    cuts: Mapping[str, int] = {}  # the task's


class NodeLease(NamedTuple):
    """The leases of a relay's workers, which differ from `lease` only in their ids and slots."""

    lease: Lease
    shares: dict[str, list[Any]]  # worker -> [lease_id, slots]


class Weights(NamedTuple):
    """One shard's span of a bucket."""

    version: int
    shard: int
    data: Array
    bucket: int = 0


class Changes(NamedTuple):
    """`Weights` under `pull_compression`: the payloads of the last updates, up to `version`."""

    version: int
    shard: int
    bucket: int
    updates: list[dict[str, dict[str, Array]]]


class PullWhole(NamedTuple):
    """The sender has missed some `Changes`, and needs this shard's `Weights`."""


class PullRows(NamedTuple):
    request: int
    version: int
    table: str
    places: np.ndarray
    training: bool = False  # whether a key with no row reads its initial one


class Rows(NamedTuple):
    request: int
    rows: Array | None  # None: the table has been updated since, so the lease is superseded


class Push(NamedTuple):
    """One shard's share of a bucket, summed over slots `first` to `last`, a node of the tree."""

    update: int
    work: Work
    first: int
    last: int
    count: float  # type: ignore[assignment]  # it hides tuple.count
    dense: Array | None
    untouched: list[str]
    compressed: dict[str, dict[str, Array]]
    sparse: dict[str, list[Any]]  # table -> [places, rows], in bucket 0
    bucket: int = 0
    shard: int = 0
    cuts: Mapping[str, int] = {}  # the lease's, as a push may overtake any command


class SlotResult(NamedTuple):
    """What one slot computed in one step, besides its deltas."""

    rows: int
    count: float  # type: ignore[assignment]  # it hides tuple.count
    loss: float  # the total, not the mean
    statistics: dict[str, Array]
    terms: Mapping[str, Sequence[float]] = {}  # the total and count of each that the loss names


class Done(NamedTuple):
    lease_id: int
    update: int
    results: dict[int, Any]  # slot -> a SlotResult per step, or a validation's packed metrics
    seconds: float
    bytes_pulled: int
    warnings: Sequence[str] = []  # all of this worker's so far, as a frame may be lost


class NodeDone(NamedTuple):
    """What a relay's workers have finished, and the bytes that it has pulled for them."""

    workers: dict[str, Done]
    bytes_pulled: int


class Idle(NamedTuple):
    """The worker has no lease. If the leader thinks that it has one, a frame was lost."""


class Failed(NamedTuple):
    """An exception in the user's code: in a slot or, with no update, in a shard's optimizer."""

    update: int | None
    slot: int
    error: bytes


class Vote(NamedTuple):
    """This shard has the whole update and is ready for `round` of it."""

    shard: int
    update: int
    round: int
    nonfinite: list[int] | None  # the slots to blame, if the delta is not finite
    squares: np.ndarray
    squared_norm: float
    acked: int
    bytes_pushed: int  # in this generation so far
    table_rows: Mapping[str, Sequence[int]] = {}  # each dynamic table's rows, before and after


class Commit(NamedTuple):
    """Take the next round of `update`; with no norm, skip it. `closed` will never be applied."""

    update: int
    norm: float | None
    closed: list[int]
    scale: float = 1.0  # of the change that the optimizer makes


class Publish(NamedTuple):
    """Send the current weights to these workers."""

    workers: list[str]


class Serve(NamedTuple):
    """Publish the moving average from now on, or else the weights again, as a new version."""

    average: bool


class Confirm(NamedTuple):
    """Answer with `Ack`, and resend the vote of every open update."""


Action: TypeAlias = Commit | Publish | Serve | Confirm


class Command(NamedTuple):
    """An entry of the leader's log, which every shard carries out once and in order."""

    number: int
    action: Action


class Ack(NamedTuple):
    shard: int
    acked: int


class Task(NamedTuple):
    """Train up to step `until`, or run `validation_slots` slots of validation; then pause."""

    number: int
    until: int
    validation_slots: int = 0
    cuts: Mapping[str, int] = {}  # how often each `ReduceOnPlateau` has cut its rate


class Control(NamedTuple):
    """The driver's whole intent. The newest replaces all others, so it can simply be resent."""

    serial: int
    task: Task
    halt: bool  # end the task at the first step boundary
    workers: list[str]
    acked: int  # the driver has the history up to this step
    window: int | None  # how many steps the leader may run ahead of that
    seconds: float
    wants_report: bool
    relays: Mapping[str, list[str]] = {}  # each with its node's workers


class Overdue(NamedTuple):
    worker: str
    work: Work
    slots: list[int]
    seconds: float
    expected: float
    superseded: bool


class Pause(NamedTuple):
    """The task is over, and every shard is at `step`."""

    task: int
    step: int
    applied: int
    buffers: dict[str, Array]
    results: list[Any]
    nonfinite: str | None


class Report(NamedTuple):
    rows: list[dict[str, Any]]
    pause: Pause | None
    overdue: list[Overdue]
    error: bytes | None
    first_loss: float | None = None  # of the first slot, from the initial weights
    warnings: Sequence[str] = []  # all of the workers' so far


class Frame(NamedTuple):
    """Messages that travel together. Each recovery starts a generation, and fences off the last."""

    sender: str
    generation: int
    messages: list[Any]


Outbox: TypeAlias = defaultdict[str, list[Any]]
ForShard: TypeAlias = Push | PullRows | PullWhole | Command  # the rest are for the leader


def by_bucket(outbox: Mapping[str, list[Any]]) -> list[Mapping[str, list[Any]]]:
    """An outbox as several, to be sent in turn. A frame arrives whole, so in one frame the first
    layers' weights would wait for the last.
    """
    parts: defaultdict[int, Outbox] = defaultdict(lambda: defaultdict(list))
    for address, messages in outbox.items():
        for message in messages:
            bucket = message.bucket if type(message) in (Weights, Changes) else 0
            parts[bucket][address].append(message)
    return [parts[bucket] for bucket in sorted(parts)]


RECORDS: tuple[type[Any], ...] = (
    *(Work, Lease, Weights, PullRows, Rows, Push, SlotResult, Done, Idle, Failed, Vote),
    *(Commit, Publish, Confirm, Command, Ack, Task, Control, Overdue, Pause, Report, Frame),
    *(NodeLease, NodeDone),
    *(Changes, PullWhole, Serve),
)

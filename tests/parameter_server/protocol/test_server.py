"""Servers wired together in memory, with the test playing the driver and the workers."""

from collections import defaultdict

import numpy as np
import pytest

from parameter_server import Sync, optim
from parameter_server.protocol import errors, serialization
from parameter_server.protocol.config import ServerConfig, Start
from parameter_server.protocol.leader import FATAL_DEATHS, LOSS_SECONDS
from parameter_server.protocol.messages import (
    DRIVER,
    LEADER,
    Control,
    Done,
    Failed,
    Frame,
    Lease,
    Push,
    Report,
    SlotResult,
    Task,
    server_address,
)
from parameter_server.protocol.server import Server
from parameter_server.storage.sharding import Layout, WeightSpec
from tapes import Weight

GENERATION = 2


class Rig:
    """Two shards with a weight of eight zeros each. Under SGD(1), a weight is minus its deltas."""

    def __init__(self, workers=("a", "b"), slots=2, steps=3, optimizer=None, skip=False):
        weights = {name: Weight(np.zeros(8)) for name in "uv"}
        specs = {name: WeightSpec((8,), np.dtype(float)) for name in weights}
        self.layout = Layout(specs, {}, 2, split=True)
        config = ServerConfig(
            self.layout, weights, 0, optimizer or optim.SGD(1.0), Sync(), slots, None, skip, None
        )
        self.memory = np.zeros(self.layout.nbytes, np.uint8)
        start = Start(GENERATION, 0, {}, None)
        self.servers = {server_address(n): Server(config, n, start, self.memory) for n in (0, 1)}
        self.inboxes, self.unreachable = defaultdict(list), set()
        self.now, self.serial, self.steps = 0.0, 0, steps
        self.order(workers)

    @property
    def weights(self):
        return [view[0] for view in self.layout.views(self.memory).values()]

    def send(self, sender, to, *messages, generation=GENERATION):
        if to not in self.servers:
            self.inboxes[to] += messages
        elif to not in self.unreachable:
            packet = serialization.encode(Frame(sender, generation, list(messages)), lambda _: None)
            self._run(to, [serialization.decode(packet, None)])

    def _run(self, server, deliveries):
        for to, messages in self.servers[server].step(deliveries, self.now).items():
            self.send(server, to, *messages)

    def wait(self, seconds):
        self.now += seconds
        self._run(LEADER, [])

    def order(self, workers=None):
        self.workers, self.serial = list(workers or self.workers), self.serial + 1
        task = Task(1, self.steps)
        self.send(
            DRIVER, LEADER, Control(self.serial, task, False, self.workers, 0, None, 0.0, True)
        )

    def report(self):
        self.order()
        return self.last(DRIVER, Report)

    def last(self, address, kind=Lease):
        return [message for message in self.inboxes[address] if isinstance(message, kind)][-1]

    def push(self, lease, value, shards=(1, 0), node=None, generation=GENERATION):
        first, last = node or (lease.slots[0], lease.slots[-1] + 1)
        for shard in shards:
            dense = np.full(8, value, float).view(np.uint8)
            push = Push(lease.update, lease.work, first, last, last - first, dense, [], {}, {})
            self.send("anyone", server_address(shard), push, generation=generation)

    def done(self, worker, lease, loss=1.0):
        results = {slot: [SlotResult(1, 1.0, loss, {})] for slot in lease.slots}
        self.send(worker, LEADER, Done(lease.ticket, lease.update, results, 0.0, 0))

    def finish(self, worker, value, lease=None):
        lease = lease or self.last(worker)
        self.push(lease, value)
        self.done(worker, lease)
        return lease


def test_a_step_applies_the_mean_and_leases_the_next():
    rig = Rig()
    assert [rig.last(worker).slots for worker in "ab"] == [[0], [1]]
    rig.finish("a", 2)
    assert rig.weights == [0, 0]
    rig.finish("b", 4)
    assert rig.weights == [-3, -3]
    assert [rig.last(worker).work.step for worker in "ab"] == [1, 1]
    (row,) = rig.report().rows
    assert (row["step"], row["loss"], row["samples"]) == (1, 1.0, 2)


def test_repeats_change_nothing_before_or_after_the_commit():
    rig = Rig()
    first = rig.finish("a", 2)
    rig.finish("a", 100, first)
    second = rig.finish("b", 4)
    rig.finish("a", 100, first)
    rig.finish("b", 100, second)
    assert rig.weights == [-3, -3]
    assert len(rig.report().rows) == 1


def test_a_covered_node_changes_nothing():
    rig = Rig(slots=4)
    lease = rig.finish("a", 4)
    rig.push(lease, 100, node=(1, 2))
    rig.finish("b", 8)
    assert rig.weights == [-3, -3]


def test_a_push_from_before_a_recovery_changes_nothing():
    rig = Rig()
    rig.push(rig.last("a"), 100, generation=GENERATION - 1)
    rig.finish("a", 2)
    rig.finish("b", 4)
    assert rig.weights == [-3, -3]


def test_no_shard_writes_until_all_can_and_a_lost_push_is_computed_again():
    rig = Rig(workers=["a"])
    lease = rig.last("a")
    rig.push(lease, 6, shards=[0])
    rig.done("a", lease)
    assert rig.weights == [0, 0]
    rig.wait(2 * LOSS_SECONDS)
    assert rig.finish("a", 6).work == lease.work
    assert rig.weights == [-3, -3]


def test_a_lost_commit_is_repeated_and_the_pause_waits_for_it():
    rig = Rig(workers=["a"], steps=1)
    rig.push(rig.last("a"), 6)
    rig.unreachable = {server_address(1)}
    rig.done("a", rig.last("a"))
    assert rig.weights == [-3, 0]
    assert rig.report().pause is None
    rig.unreachable = set()
    rig.wait(2 * LOSS_SECONDS)
    assert rig.weights == [-3, -3]
    assert rig.report().pause.step == 1


def test_a_dead_workers_slot_goes_to_another():
    rig = Rig()
    rig.finish("a", 2)
    rig.order(["a"])
    assert rig.finish("a", 4).slots == [1]
    assert rig.weights == [-3, -3]


def test_a_straggler_is_doubled_and_what_it_says_later_is_dropped():
    rig = Rig()
    late = rig.last("b")
    rig.finish("a", 2)
    rig.wait(1)
    assert rig.finish("a", 4).slots == [1]
    (overdue,) = rig.report().overdue
    assert (overdue.worker, overdue.superseded) == ("b", True)
    rig.send("b", LEADER, Failed(late.update, 1, errors.pack(ValueError("torn weights"))))
    rig.finish("b", np.nan, late)
    assert rig.report().error is None
    assert rig.finish("a", 2).work.step == 1
    assert rig.weights == [-4, -4]


def test_a_step_of_minutes_is_no_failure():
    rig = Rig()
    for _ in range(300):
        rig.wait(1)
    assert [rig.last(worker).ticket for worker in "ab"] == [1, 2]
    assert not any(each.superseded for each in rig.report().overdue)
    rig.finish("a", 2)
    rig.finish("b", 4)
    assert rig.weights == [-3, -3]


def test_a_slot_that_kills_every_worker_is_named():
    rig = Rig(slots=1)
    for successor in range(FATAL_DEATHS):
        assert rig.report().error is None
        rig.order([f"worker-{successor}"])
    assert "step 1, slot 0 killed every worker" in str(errors.unpack(rig.report().error))


@pytest.mark.parametrize("skip", [False, True])
def test_infinity_on_one_shard_holds_back_both_and_their_state(skip):
    rig = Rig(optimizer=optim.Adam(0.1), skip=skip)
    rig.finish("a", 2)
    lease = rig.last("b")
    rig.push(lease, np.inf, shards=[1])
    rig.push(lease, 4, shards=[0])
    rig.done("b", lease)
    assert rig.weights == [0, 0]
    for server in rig.servers.values():
        (weight,) = server.shard.weights.values()
        assert weight.state
        assert not any(array.any() for array in weight.state.values())
    if skip:
        assert rig.report().rows[0]["skipped"]
        assert rig.last("a").work.step == 1
    else:
        assert rig.report().pause.nonfinite == "the gradient is not finite in step 1, slot 1"


def test_each_clip_uses_the_norm_over_all_shards():
    clips = optim.ClipByGlobalNorm(2.0), optim.ClipByGlobalNorm(1.0)
    rig = Rig(workers=["a"], optimizer=optim.chain(clips[0], optim.SGD(10.0), clips[1]))
    lease = rig.last("a")
    rig.push(lease, 6, shards=[0])
    rig.push(lease, 8, shards=[1])
    rig.done("a", lease)
    np.testing.assert_allclose(rig.weights, np.array([-0.6, -0.8]) / np.sqrt(8), rtol=1e-5)


def test_an_error_in_the_optimizer_reaches_the_driver():
    rig = Rig(workers=["a"], optimizer=optim.SGD(lambda step: 1 / step))
    rig.finish("a", 2)
    assert isinstance(errors.unpack(rig.report().error), ZeroDivisionError)
    assert rig.weights == [0, 0]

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
    Idle,
    Lease,
    NodeLease,
    Push,
    Report,
    SlotResult,
    Task,
    server_address,
)
from parameter_server.protocol.server import Server
from parameter_server.storage.sharding import Layout, WeightSpec
from tapes import Weight
from workers.driver.watchdog import SILENT_SECONDS

GENERATION = 2


class Cluster:
    """Two shards with a weight of eight zeros each. Under SGD(1), a weight is minus its deltas."""

    def __init__(self, workers=("a", "b"), slots=2, steps=3, optimizer=None, skip=False, relays=()):
        weights = {name: Weight(np.zeros(8)) for name in "uv"}
        specs = {name: WeightSpec((8,), np.dtype(float)) for name in weights}
        self.layout = Layout(specs, {}, 2, split=True)
        config = ServerConfig(
            self.layout, weights, 0, optimizer or optim.SGD(1.0), Sync(), slots, None, skip, None
        )
        self.memory = np.zeros(self.layout.nbytes, np.uint8)
        start = Start(GENERATION, 0, {}, None)
        self.servers = {
            server_address(n): Server(config, n, start, self.memory, None) for n in (0, 1)
        }
        self.inboxes, self.unreachable = defaultdict(list), set()
        self.now, self.serial, self.steps = 0.0, 0, steps
        self.relays = dict(relays)
        self.control(workers)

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

    def control(self, workers=None):
        self.workers, self.serial = list(workers or self.workers), self.serial + 1
        task = Task(1, self.steps)
        control = Control(self.serial, task, False, self.workers, 0, None, 0.0, True, self.relays)
        self.send(DRIVER, LEADER, control)

    def report(self):
        self.control()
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
        self.send(worker, LEADER, Done(lease.lease_id, lease.update, results, 0.0, 0))

    def finish(self, worker, value, lease=None):
        lease = lease or self.last(worker)
        self.push(lease, value)
        self.done(worker, lease)
        return lease


def test_a_step_applies_the_mean_and_leases_the_next():
    cluster = Cluster()
    assert [cluster.last(worker).slots for worker in "ab"] == [[0], [1]]
    cluster.finish("a", 2)
    assert cluster.weights == [0, 0]
    cluster.finish("b", 4)
    assert cluster.weights == [-3, -3]
    assert [cluster.last(worker).work.step for worker in "ab"] == [1, 1]
    (row,) = cluster.report().rows
    assert (row["step"], row["loss"], row["samples"]) == (1, 1.0, 2)


def test_repeats_change_nothing_before_or_after_the_commit():
    cluster = Cluster()
    first = cluster.finish("a", 2)
    cluster.finish("a", 100, first)
    second = cluster.finish("b", 4)
    cluster.finish("a", 100, first)
    cluster.finish("b", 100, second)
    assert cluster.weights == [-3, -3]
    assert len(cluster.report().rows) == 1


def test_a_covered_node_changes_nothing():
    cluster = Cluster(slots=4)
    lease = cluster.finish("a", 4)
    cluster.push(lease, 100, node=(1, 2))
    cluster.finish("b", 8)
    assert cluster.weights == [-3, -3]


def test_a_push_from_before_a_recovery_changes_nothing():
    cluster = Cluster()
    cluster.push(cluster.last("a"), 100, generation=GENERATION - 1)
    cluster.finish("a", 2)
    cluster.finish("b", 4)
    assert cluster.weights == [-3, -3]


def test_no_shard_writes_until_all_can_and_a_lost_push_is_computed_again():
    cluster = Cluster(workers=["a"])
    lease = cluster.last("a")
    cluster.push(lease, 6, shards=[0])
    cluster.done("a", lease)
    assert cluster.weights == [0, 0]
    cluster.wait(2 * LOSS_SECONDS)
    assert cluster.finish("a", 6).work == lease.work
    assert cluster.weights == [-3, -3]


def test_a_lost_commit_is_repeated_and_the_pause_waits_for_it():
    cluster = Cluster(workers=["a"], steps=1)
    cluster.push(cluster.last("a"), 6)
    cluster.unreachable = {server_address(1)}
    cluster.done("a", cluster.last("a"))
    assert cluster.weights == [-3, 0]
    assert cluster.report().pause is None
    cluster.unreachable = set()
    cluster.wait(2 * LOSS_SECONDS)
    assert cluster.weights == [-3, -3]
    assert cluster.report().pause.step == 1


def test_a_dead_workers_slot_goes_to_another():
    cluster = Cluster()
    cluster.finish("a", 2)
    cluster.control(["a"])
    assert cluster.finish("a", 4).slots == [1]
    assert cluster.weights == [-3, -3]


def test_a_straggler_gets_a_backup_and_what_it_says_later_is_dropped():
    cluster = Cluster()
    late = cluster.last("b")
    cluster.finish("a", 2)
    cluster.wait(1)
    assert cluster.finish("a", 4).slots == [1]
    (overdue,) = cluster.report().overdue
    assert (overdue.worker, overdue.superseded) == ("b", True)
    cluster.send("b", LEADER, Failed(late.update, 1, errors.pack(ValueError("torn weights"))))
    cluster.finish("b", np.nan, late)
    assert cluster.report().error is None
    assert cluster.finish("a", 2).work.step == 1
    assert cluster.weights == [-4, -4]


def test_a_nodes_workers_get_adjacent_slots_and_a_retry_goes_directly():
    cluster = Cluster("abcd", slots=4, relays={"relay-0": ["a", "c"], "relay-1": ["b", "d"]})
    leases = [cluster.last(relay, NodeLease).shares for relay in cluster.relays]
    slots = [{worker: own for worker, (_, own) in each.items()} for each in leases]
    assert slots == [{"a": [0], "c": [1]}, {"b": [2], "d": [3]}]
    assert not any(cluster.inboxes[worker] for worker in "abcd")
    del cluster.relays["relay-1"]
    cluster.control()
    assert [(cluster.last(w).slots, cluster.last(w).via) for w in "bd"] == [
        ([2], None),
        ([3], None),
    ]


def test_an_idle_worker_behind_a_silent_relay_is_freed_before_it_counts_as_hung():
    cluster = Cluster("abc", relays={"relay-0": ["a", "b"]})
    cluster.wait(LOSS_SECONDS + 1)
    cluster.send("a", LEADER, Idle())  # its result may be on its way
    assert [each.worker for each in cluster.report().overdue] == ["a", "b"]
    template, shares = cluster.last("relay-0", NodeLease)
    cluster.finish("c", 2, template._replace(lease_id=0, slots=[0, 1]))
    cluster.wait(SILENT_SECONDS / 2)
    for worker in shares:
        cluster.send(worker, LEADER, Idle())
    assert not any(each.superseded for each in cluster.report().overdue)


def test_leases_that_are_lost_together_double_the_timeout_once():
    cluster = Cluster(workers="abcd", slots=4)
    for seconds in 3.1, 6.1:
        before = cluster.last("d").lease_id
        cluster.wait(seconds)
        for worker in "abcd":
            cluster.send(worker, LEADER, Idle())
        assert cluster.last("d").lease_id == before + 4


def test_a_step_of_minutes_is_no_failure():
    cluster = Cluster()
    for _ in range(300):
        cluster.wait(1)
    assert [cluster.last(worker).lease_id for worker in "ab"] == [1, 2]
    assert not any(each.superseded for each in cluster.report().overdue)
    cluster.finish("a", 2)
    cluster.finish("b", 4)
    assert cluster.weights == [-3, -3]


def test_a_slot_that_kills_every_worker_is_named():
    cluster = Cluster(slots=1)
    for successor in range(FATAL_DEATHS):
        assert cluster.report().error is None
        cluster.control([f"worker-{successor}"])
    assert "step 1, slot 0 killed every worker" in str(errors.unpack(cluster.report().error))


@pytest.mark.parametrize("skip", [False, True])
def test_infinity_on_one_shard_holds_back_both_and_their_state(skip):
    cluster = Cluster(optimizer=optim.Adam(0.1), skip=skip)
    cluster.finish("a", 2)
    lease = cluster.last("b")
    cluster.push(lease, np.inf, shards=[1])
    cluster.push(lease, 4, shards=[0])
    cluster.done("b", lease)
    assert cluster.weights == [0, 0]
    for server in cluster.servers.values():
        (weight,) = server.shard.weights.values()
        assert weight.state
        assert not any(array.any() for array in weight.state.values())
    if skip:
        assert cluster.report().rows[0]["skipped"]
        assert cluster.last("a").work.step == 1
    else:
        assert cluster.report().pause.nonfinite == "the gradient is not finite in step 1, slot 1"


def test_each_clip_uses_the_norm_over_all_shards():
    clips = optim.ClipByGlobalNorm(2.0), optim.ClipByGlobalNorm(1.0)
    cluster = Cluster(workers=["a"], optimizer=optim.chain(clips[0], optim.SGD(10.0), clips[1]))
    lease = cluster.last("a")
    cluster.push(lease, 6, shards=[0])
    cluster.push(lease, 8, shards=[1])
    cluster.done("a", lease)
    np.testing.assert_allclose(cluster.weights, np.array([-0.6, -0.8]) / np.sqrt(8), rtol=1e-5)


def test_an_error_in_the_optimizer_reaches_the_driver():
    cluster = Cluster(workers=["a"], optimizer=optim.SGD(lambda step: 1 / step))
    cluster.finish("a", 2)
    assert isinstance(errors.unpack(cluster.report().error), ZeroDivisionError)
    assert cluster.weights == [0, 0]

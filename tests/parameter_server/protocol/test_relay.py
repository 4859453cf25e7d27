"""A relay on its own, with the test playing the servers and the workers."""

import random
from types import SimpleNamespace

import numpy as np
import pytest

from parameter_server.protocol.leader import STRAGGLER_FACTOR
from parameter_server.protocol.messages import (
    LEADER,
    Done,
    Frame,
    Lease,
    NodeLease,
    Push,
    Weights,
    Work,
)
from parameter_server.protocol.relay import Relay
from parameter_server.protocol.serialization import by_reference
from parameter_server.protocol.tree import halves
from parameter_server.storage.sharding import Layout, WeightSpec
from tapes.devices import read_only

GENERATION = 3


class Node:
    """A relay with a worker for each of `slots`, and one shard with the weights u and v."""

    def __init__(self, slots, total=8, dtypes="ff"):
        specs = {n: WeightSpec((16,), np.dtype(kind)) for n, kind in zip("uv", dtypes, strict=True)}
        self.layout, self.allocations = Layout(specs, {}, 1, split=True), 0
        config = SimpleNamespace(pull_compression=None, layout=self.layout, compression=None)
        self.relay = Relay(config, "relay-0", GENERATION, self._allocate)
        self.slots, self.work, self.now, self.update = slots, Work(0, 1, 0, total), 0.0, 0

    def _allocate(self, nbytes):
        self.allocations += 1
        return np.zeros(nbytes, np.uint8)

    def send(self, sender, *messages, generation=GENERATION):
        return self.relay.step([by_reference(Frame(sender, generation, messages))], self.now)

    def wait(self):
        self.now = self.relay.wake_at
        return self.relay.step([], self.now)

    def lease(self):
        self.update += 1
        shares = {f"worker-{slot}": [100 * self.update + slot, [slot]] for slot in self.slots}
        first = Lease(100 * self.update, self.update, self.work, [], self.update, {}, -1, [])
        return self.send(LEADER, NodeLease(first, shares))

    def publish(self, version):
        data = np.full(self.layout.nbytes, version, np.uint8)
        return self.send(LEADER, Weights(version=version, shard=0, data=data))

    def finish(self, slot, deltas=None, **options):
        """A weight that `deltas` lacks is untouched, and its bytes are garbage."""
        deltas = {"u": 1, "v": 1} if deltas is None else deltas
        dense = np.full(self.layout.nbytes, 0xFF, np.uint8)
        for name, delta in deltas.items():
            self.layout.views(dense)[name][...] = delta
        push = Push(
            update=self.update,
            work=self.work,
            first=slot,
            last=slot + 1,
            count=1.0,
            dense=read_only(dense) if deltas else None,
            untouched=[name for name in "uv" if deltas and name not in deltas],
            compressed={},
            sparse={},
            shard=0,
        )
        done = Done(100 * self.update + slot, self.update, {slot: []}, 0.0, 0)
        return self.send(f"worker-{slot}", push, done, **options)[LEADER]


def nodes_in(messages):
    return sorted((each.first, each.last) for each in messages if isinstance(each, Push))


def along_the_tree(values, node):
    if len(node) == 1:
        return values[node.start]
    parts = [x for half in halves(node) if (x := along_the_tree(values, half)) is not None]
    return sum(parts[1:], parts[0]) if parts else None


@pytest.mark.parametrize("dtypes", ["ff", "ed"])
@pytest.mark.parametrize("chance", [1.0, 0.4])
def test_sums_have_the_trees_bits_in_any_order_and_leave_out_untouched_weights(dtypes, chance):
    node, rng, draw = Node(range(7), 7, dtypes), random.Random(0), np.random.default_rng(0)
    for _ in range(30):
        node.lease()
        values = {
            name: [
                draw.normal(size=16).astype(kind) if rng.random() < chance else None
                for _ in range(7)
            ]
            for name, kind in zip("uv", dtypes, strict=True)
        }
        sent = []
        for slot in rng.sample([*range(7), *rng.choices(range(7), k=3)], 10):  # some come twice
            sent += node.finish(
                slot, {n: x[slot] for n, x in values.items() if x[slot] is not None}
            )
        (push,) = [each for each in sent if isinstance(each, Push)]
        assert (push.first, push.last, push.count) == (0, 7, 7)
        for name, each in values.items():
            if (expected := along_the_tree(each, range(7))) is None:
                assert push.dense is None or name in push.untouched
            else:
                assert name not in push.untouched
                assert node.layout.views(push.dense)[name].tobytes() == expected.tobytes()
    assert node.allocations <= 1 + 7 // 2


def test_only_neighbours_in_the_tree_are_added():
    node = Node(range(1, 6))
    node.lease()
    sent = [each for slot in node.slots for each in node.finish(slot)]
    assert nodes_in(sent) == [(1, 2), (2, 4), (4, 6)]
    assert list(sent[-1].workers) == [f"worker-{slot}" for slot in node.slots]


def test_a_slow_worker_holds_up_its_neighbours_only_so_long():
    node = Node(range(4))
    node.lease()
    node.now = 1.0
    assert not any(node.finish(slot) for slot in (0, 1, 2))
    (report,) = node.wait()[LEADER]
    assert node.now < 1.1 and len(report.workers) == 3
    assert nodes_in(node.wait()[LEADER]) == [(0, 2), (2, 3)]
    assert node.now == STRAGGLER_FACTOR
    assert nodes_in(node.finish(3)) == [(3, 4)]
    assert node.relay.wake_at == np.inf


def test_workers_share_one_copy_of_the_weights_whichever_comes_first():
    node = Node(range(2))
    assert not node.publish(1)
    (first, early), (second, same) = node.lease().values()
    assert [(each.slots, each.via) for each in (first, second)] == [
        ([n], "relay-0") for n in (0, 1)
    ]
    assert early.data is same.data and set(early.data) == {1}
    assert [len(messages) for messages in node.lease().values()] == [1, 1]
    (late,), _ = node.publish(2).values()
    assert not node.publish(1)  # a repeat must not overwrite what the workers are reading
    assert set(late.data) == {2}


def test_another_generation_is_ignored():
    node = Node(range(1))
    node.lease()
    assert not node.finish(0, generation=GENERATION - 1)
    assert nodes_in(node.finish(0)) == [(0, 1)]

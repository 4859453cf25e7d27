"""Nodes with several workers, in the simulator: what crosses the network, and the bits."""

from collections import Counter
from contextlib import nullcontext

import pytest

from parameter_server import Async, LocalSGD, compression
from parameter_server.protocol.messages import Done, Lease, NodeDone, Push, Weights
from tapes import nn
from tests.workers.jobs import small_job
from workers import simulate, train
from workers.backends.simulated import Conditions, SimulatedBackend
from workers.driver.run import Launcher, run_job
from workers.driver.supervisor import Controls

STEPS = 6


def job(**changes):
    return small_job(**{"steps": STEPS, "micro_batches": 8, "validation": None} | changes)


class Watched(SimulatedBackend):
    """Counts the messages between nodes, and kills the first relay that sends a `fatal` one."""

    def __init__(self, plan, workers, conditions, crossings, fatal):
        super().__init__(plan, workers, conditions)
        self.crossings, self.fatal = crossings, fatal

    def _send(self, sender, outbox, failures):
        kinds = {type(message) for messages in outbox.values() for message in messages}
        if sender.startswith("relay") and self.fatal in kinds:
            self.fatal = None
            self.replace(sender, "died")
        else:
            super()._send(sender, outbox, failures)

    def _transmit(self, address, frame):
        if self._node_of(frame.sender) != self._node_of(address):
            self.crossings.update(map(type, frame.messages))
        super()._transmit(address, frame)


def watch(job, workers, servers=1, fatal=None, **conditions):
    crossings, cluster = Counter(), Conditions(**conditions)
    launcher = Launcher(
        workers,
        servers,
        lambda plan: nullcontext(Watched(plan, workers, cluster, crossings, fatal)),
    )
    return run_job(job, launcher, Controls()), crossings


@pytest.fixture(scope="module")
def serial():
    return train(job(), workers=0, progress=False)


@pytest.mark.parametrize(("workers", "nodes", "servers"), [(8, 2, 1), (8, 4, 2), (4, 2, 2)])
def test_deltas_and_weights_cross_once_a_node(serial, workers, nodes, servers):
    result, crossings = watch(job(), workers, servers, nodes=nodes)
    assert result.fingerprint == serial.fingerprint
    assert crossings[Push] == crossings[Weights] == STEPS * servers * (nodes - 1)
    assert crossings[NodeDone] == STEPS * (nodes - 1)
    assert crossings[Lease] == crossings[Done] == 0


def test_the_history_counts_what_the_servers_got_and_sent():
    wide = job(model=nn.Sequential(nn.Linear(6, 2000), nn.Linear(2000, 3)))
    apart, together = (simulate(wide, workers=8, servers=2, nodes=n).history[1] for n in (None, 2))
    for name in "bytes_pushed", "bytes_pulled":
        assert together[name] == pytest.approx(apart[name] / 4, rel=0.02)


@pytest.mark.parametrize("fatal", [Lease, Weights, Push, NodeDone])
def test_a_relays_death_costs_no_step_and_no_timeout(serial, fatal, caplog):
    result, _ = watch(job(), workers=8, servers=2, nodes=2, fatal=fatal)
    assert result.fingerprint == serial.fingerprint
    (message,) = caplog.messages
    assert message.startswith("relay-") and message.endswith("carrying on.")
    assert result.history[-1]["seconds"] < 0.5


def test_a_straggler_does_not_hold_up_its_node(serial):
    result = simulate(job(), workers=8, nodes=2, stragglers={5: 1000})
    assert result.fingerprint == serial.fingerprint
    assert result.history[-1]["seconds"] < 1


@pytest.mark.parametrize(
    "changes",
    [{"mode": LocalSGD(2)}, {"compression": compression.TopK(0.2)}, {"micro_batches": 7}],
    ids=["local", "compressed", "uneven"],
)
def test_the_weights_cross_once_a_node_whatever_is_pushed(changes):
    result, crossings = watch(job(**changes), workers=4, nodes=2)
    assert result.fingerprint == train(job(**changes), workers=0, progress=False).fingerprint
    assert crossings[Weights] == STEPS // job(**changes).mode.steps_per_update


def test_one_node_and_async_have_no_relay(caplog):
    for each, nodes in (job(), 1), (job(mode=Async()), 2):
        watch(each, workers=4, nodes=nodes, fatal=Lease)
    assert not caplog.messages


def test_nodes_must_be_a_whole_number():
    with pytest.raises(ValueError, match="nodes"):
        simulate(job(), workers=2, nodes=0)

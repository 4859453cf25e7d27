"""Buckets on a simulated network: when they travel, what that saves, and the bits."""

from contextlib import nullcontext

import numpy as np
import pytest

from parameter_server import LocalSGD, compression, optim
from parameter_server.protocol.messages import Commit, Push, Weights
from scripts.schedules import CheckedBackend
from tapes import nn
from tests.workers.jobs import small_job, train_here
from workers import simulate
from workers.backends.simulated import Conditions
from workers.driver.run import Launcher, run_job
from workers.driver.supervisor import Controls
from workers.plan import Plan


class Detours(nn.Module):
    """Its layers run in another order than they were made in, one twice and one now and then."""

    def __init__(self):
        self.head, self.shared = nn.Linear(5, 3), nn.Linear(5, 5)
        self.rare, self.unused, self.stem = nn.Linear(5, 5), nn.Linear(2, 2), nn.Linear(6, 5)

    def forward(self, x):
        hidden = self.shared(np.tanh(self.shared(self.stem(x))))
        return self.head(self.rare(hidden) if x[0, 0] > 0 else hidden)


def job(**changes):
    return small_job(**{"steps": 4, "micro_batches": 5, "validate_every": 2} | changes)


class Cluster(CheckedBackend):
    """A bucket for each weight, on a link so slow that every forward pass has to wait.

    `fault` gets each message, and says whether to "drop" its frame or "kill" its sender, once.
    """

    def __init__(self, plan, workers, fault):
        super().__init__(plan, workers, Conditions(bandwidth=1e6), float("inf"))
        self.fault, self.frames, self.waits = fault, [], 0

    def _lay_out(self, plan, conditions):
        plan.lay_out_for_network(1, span_bytes=1)

    def _io(self, worker):
        def receive(seconds):
            self.waits += 1
            return self._receive(worker, seconds)

        return super()._io(worker)._replace(receive=receive)

    def _transmit(self, address, frame):
        verdicts = set(map(self.fault, frame.messages)) - {False} if self.fault else ()
        if not verdicts:
            self.frames.append((self.now(), frame))
            super()._transmit(address, frame)
            return
        self.fault = None
        if "kill" in verdicts:
            self.replace(frame.sender, "was killed")


def run(job, workers=2, fault=None, compile=False):
    made = []

    def prepare(plan):
        made.append(Cluster(plan, workers, fault))
        return nullcontext(made[0])

    return run_job(job, Launcher(workers, 2, prepare, compile=compile), Controls()), made[0]


@pytest.fixture(scope="module")
def serial():
    return train_here(job())


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("compressor", [None, compression.TopK(0.3)])
def test_buckets_leave_last_to_first_in_mid_pass_and_return_first_to_last(compressor, compile):
    result, cluster = run(job(compression=compressor), workers=1, compile=compile)
    serial = train_here(job(compression=compressor))
    assert result.fingerprint == serial.fingerprint
    assert result.history[-1]["validation"] == serial.history[-1]["validation"]
    assert cluster.waits
    sent = [(at, m) for at, frame in cluster.frames for m in frame.messages if hasattr(m, "bucket")]
    of_last_slot = [(at, m) for at, m in sent if type(m) is Push and (m.update, m.last) == (2, 5)]
    pushes = [(at, m.bucket) for at, m in of_last_slot if m.shard == 1]
    times, buckets = zip(*pushes, strict=True)
    assert buckets == (3, 2, 1, 0) and len(set(times)) == 4
    weights = [m.bucket for _, m in sent if type(m) is Weights and (m.version, m.shard) == (1, 1)]
    assert weights == [0, 1, 2, 3]


@pytest.mark.parametrize(
    "changes",
    [
        {"model": Detours()},
        {"optimizer": optim.chain(optim.ClipByGlobalNorm(0.1), optim.Adam(0.1))},
        {"compression": compression.LowRank(1), "pull_compression": compression.TopK(0.3)},
        {"mode": LocalSGD(2)},
        {"batch_size": 97},  # then three rows, which leave two slots empty
    ],
    ids=["detours", "clipped", "compressed", "local", "empty slots"],
)
def test_buckets_change_no_bit(changes):
    expected = train_here(job(**changes)).fingerprint
    assert [run(job(**changes), workers)[0].fingerprint for workers in (1, 2)] == [expected] * 2


@pytest.mark.parametrize(
    ("kind", "bucket", "verdict"),
    [(Weights, 0, "drop"), (Weights, 2, "drop"), (Push, 2, "drop"), (Push, 1, "kill")],
)
def test_a_fault_between_two_buckets_costs_no_step(serial, kind, bucket, verdict):
    def fault(message):
        return type(message) is kind and (message.shard, message.bucket) == (1, bucket) and verdict

    result, cluster = run(job(), fault=fault)
    assert cluster.fault is None
    assert result.fingerprint == serial.fingerprint
    assert {frame.generation for _, frame in cluster.frames} == {1}
    commands = (m for _, frame in cluster.frames for m in frame.messages if hasattr(m, "action"))
    assert len({each.number for each in commands if type(each.action) is Commit}) == 4


def test_a_delta_that_is_not_finite_in_an_early_bucket_is_applied_in_none():
    def loss(model, batch):
        return model(batch["x"]).mean() + (np.sqrt(model[3].bias * 0 + 0) * 1e30).sum()

    result, _ = run(job(loss=loss, on_nonfinite="skip", validation=None, validate_every=None))
    for name, weight in job().model.named_weights().items():
        np.testing.assert_array_equal(result.weights[name], weight.initial(0, name))


def deep_job(layers, width):
    inner = (nn.Linear(width, width, bias=False) for _ in range(layers))
    model = nn.Sequential(nn.Linear(6, width), *inner, nn.Linear(width, 3))
    return small_job(model=model, optimizer=optim.SGD(0.01), steps=3, micro_batches=2)


def step_seconds(job, **conditions):
    first, *_, last = simulate(job, workers=2, nodes=2, jitter=0, **conditions).history
    return (last["seconds"] - first["seconds"]) / 2


@pytest.mark.slow
def test_a_shard_on_each_node_keeps_both_directions_busy():
    link = {"bandwidth": 4 * 256 * 256, "slot_seconds": 5}  # a second for the inner layer
    assert step_seconds(deep_job(1, 256), **link) == pytest.approx(5 + 1, abs=0.15)
    assert step_seconds(deep_job(1, 256), servers=1, **link) == pytest.approx(5 + 2, abs=0.15)


@pytest.mark.slow
def test_most_of_the_transfers_hide_behind_the_passes():
    transfers = 6 * 4 * 512 * 512 / 1e7
    seconds = step_seconds(deep_job(6, 512), bandwidth=1e7, slot_seconds=1.5)
    assert 1.5 < seconds < 1.5 + transfers / 4


@pytest.mark.parametrize(
    ("width", "servers", "nodes", "shards"),
    [(16, None, 4, 1), (256, None, 4, 2), (512, None, 4, 4), (512, None, 1, 1), (512, 3, 4, 3)],
)
def test_each_node_gets_a_shard_that_is_worth_its_messages(width, servers, nodes, shards):
    plan = Plan(deep_job(1, width), 4, servers, 4)
    assert plan.layout.buckets == 1
    plan.lay_out_for_network(nodes)
    assert plan.layout.shards == plan.server_config.layout.shards == shards

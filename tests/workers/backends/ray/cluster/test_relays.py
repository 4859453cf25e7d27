"""Two nodes of two workers each, and the shards on a third."""

import os
import signal
import time

import pytest

from tapes import nn
from tests.workers.backends.ray.cluster.nodes import status
from tests.workers.jobs import small_job
from workers import train
from workers.backends.ray.session import ray_session

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


def job(steps):
    """In float64, so no node has kernels to compile."""
    model = nn.Sequential(nn.Linear(6, 1000, dtype=float), nn.Linear(1000, 3, dtype=float))
    return small_job(model=model, steps=steps, micro_batches=4, validate_every=50)


def test_deltas_cross_once_a_node_and_the_bits_outlive_any_process(address, tmp_path):
    run_dir, latest, causes = tmp_path / "run", {}, []
    weight_bytes = sum(each.nbytes for each in job(1).model.state_dict().values())

    def pids(kind):
        return [each["pid"] for each in status(run_dir)[kind]]

    def until(condition):
        deadline = time.monotonic() + 90
        while not condition():
            assert time.monotonic() < deadline, latest
            yield

    def crosses_once():
        copies = (latest[name] / weight_bytes for name in ("bytes_pushed", "bytes_pulled"))
        return all(1.9 < each < 2.2 for each in copies)

    def events():
        yield from until(lambda: len(pids("relays")) == 2 and crosses_once())
        for kind, fault in [
            ("relays", signal.SIGKILL),
            ("relays", signal.SIGSTOP),
            ("workers", signal.SIGKILL),
            ("servers", signal.SIGKILL),
        ]:
            before = pids(kind)
            os.kill(before[-1], fault)
            yield from until(lambda k=kind, b=before: len(set(pids(k)) - {b[-1]}) == len(b))
            yield from range(20)  # the rows that were on their way
            yield from until(crosses_once)
        causes.extend(status(run_dir)["recoveries"])

    def on_step(row):
        latest.update(row)
        return next(script, False) is not False

    script = events()
    with ray_session(address):
        result = train(
            job(1_000_000),
            workers=4,
            servers=2,
            worker_resources={"CPU": 0.5},
            server_resources={"shard": 1},
            run_dir=run_dir,
            checkpoint_every=100,
            on_step=on_step,
            progress=False,
        )
    assert [each["cause"].partition("-")[0] for each in causes] == [
        *("relay", "relay", "worker", "server")
    ]
    assert [each["steps_lost"] for each in causes[:3]] == [0, 0, 0]
    assert result.fingerprint == train(job(result.steps), workers=0, progress=False).fingerprint

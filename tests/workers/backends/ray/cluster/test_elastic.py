"""Nodes that come and go."""

import time

import pytest
import ray

from tests.workers.backends.ray.cluster.nodes import add_node, eventually, node_id, status
from tests.workers.jobs import small_job
from workers import train
from workers.backends.ray import shipping
from workers.backends.ray.session import ray_session

ENDLESS = 1_000_000


def signing(folder):
    """A transform that changes nothing, and leaves the name of each node that calls it."""

    def transform(batch, rng):
        (folder / ray.get_runtime_context().get_node_id()).touch()
        return batch

    return transform


def fingerprint_after(steps):
    job = small_job(steps=steps, validation=None, metrics=None)
    return train(job, workers=0, progress=False).fingerprint


@pytest.mark.slow
def test_a_run_takes_up_a_node_and_outlives_a_workers_and_a_servers(
    cluster, address, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(shipping, "_LEASE_SECONDS", 2)  # so the late node needs it renewed
    (odd := tmp_path / "numba-0.1.dist-info").mkdir()
    (odd / "METADATA").write_text("Name: numba\nVersion: 0.1\n")
    run_dir = tmp_path / "run"

    def homes(kind):
        return {each["node"] for each in status(run_dir)[kind]}

    def until(condition):
        deadline = time.monotonic() + 90
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.1)
            yield

    def events():
        yield from until(lambda: len(homes("workers")) == 2 and shards_id in homes("servers"))
        late = add_node(cluster, 1, environment={"PYTHONPATH": str(tmp_path)})
        spares.append(late)
        late_id = node_id(late.wait())
        yield from until(lambda: (tmp_path / late_id).exists() and late_id in homes("workers"))
        assert late_id not in homes("servers")
        late.kill()
        yield from until(lambda: late_id not in homes("workers"))
        yield from range(30)
        shards.kill()
        yield from until(lambda: shards_id not in homes("servers"))
        yield from range(30)

    script = events()
    spares = [shards := add_node(cluster, 0, {"shard": 1}).wait()]
    job = small_job(steps=ENDLESS, validation=None, metrics=None, transform=signing(tmp_path))
    with ray_session(address):
        try:
            shards_id = node_id(shards)
            with pytest.warns(UserWarning, match="has numba 0.1 and the driver"):
                result = train(
                    job,
                    workers=(1, 4),
                    servers=2,
                    server_resources={"shard": 1},
                    run_dir=run_dir,
                    checkpoint_every=25,
                    on_step=lambda row: next(script, False) is not False,
                    progress=False,
                )
        finally:
            for node in spares:
                if node.processes():
                    node.kill()
            eventually(lambda: sum(node["Alive"] for node in ray.nodes()) == 3)
    print(caplog.text)
    assert result.stop_reason == "on_step"
    assert [row["step"] for row in result.history] == list(range(1, result.steps + 1))
    assert result.fingerprint == fingerprint_after(result.steps)

"""Two nodes of workers beside a head that takes none: their shards, and buckets between them."""

import itertools

import pytest

from tapes import nn
from tests.workers.backends.ray.cluster import nodes
from tests.workers.jobs import small_job, train_here
from workers import train
from workers.plan import Plan

pytestmark = pytest.mark.slow


def job():
    sizes = itertools.pairwise([6, 380, 380, 380, 3])  # in float64, so there is little to compile
    model = nn.Sequential(*(nn.Linear(*pair, dtype=float) for pair in sizes))
    return small_job(model=model, steps=8, micro_batches=4, validate_every=4)


def test_each_node_of_workers_gets_a_shard_and_buckets_change_no_bit(address, tmp_path):
    plan, seen = Plan(job(), 4, None, 2), {}
    assert (plan.layout.shards, plan.layout.buckets) == (1, 1)
    plan.lay_out_for_network(2)
    assert (plan.layout.shards, plan.layout.buckets) == (2, 3)

    def look(row):
        if row["step"] == 1:
            nodes.eventually(lambda: nodes.status(tmp_path / "run")["servers"], 1)
            seen.update(nodes.status(tmp_path / "run"))

    where = {"address": address, "run_dir": tmp_path / "run"}
    result = train(job(), workers=2, compile=True, on_step=look, progress=False, **where)
    servers, workers = (sorted(x["node"] for x in seen[kind]) for kind in ("servers", "workers"))
    assert servers == workers and len(set(servers)) == 2
    assert result.fingerprint == train_here(job()).fingerprint

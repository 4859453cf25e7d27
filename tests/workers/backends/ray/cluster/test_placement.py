"""Where actors go, what crosses between nodes, and what is left afterwards."""

import itertools
import os
import re
import shutil
import statistics
import subprocess
from types import SimpleNamespace

import pytest
import ray

from tapes import nn
from tests.workers.backends.ray.cluster import nodes
from tests.workers.jobs import small_job
from workers import train
from workers.backends.ray.session import ray_session

pytestmark = pytest.mark.slow

STEPS = int(os.environ.get("TAPEFLEET_SOAK_STEPS", 300))


def bytes_received(node):
    """By the kernel's count, on all the node's TCP connections."""
    pids = {process.pid for process in node.processes()}
    listing = subprocess.check_output(["ss", "--tcp", "-ipnOH"], text=True)
    found = re.findall(r"pid=(\d+).* bytes_received:(\d+)", listing)
    return sum(int(count) for pid, count in found if int(pid) in pids)


@pytest.fixture(scope="module")
def soak(cluster, tmp_path_factory):
    """Two workers on one node and the server on another."""
    _, left, right = cluster.nodes[:3]
    sizes = itertools.pairwise([6, 360, 360, 3])  # in float64, so no node has kernels to compile
    model = nn.Sequential(*(nn.Linear(*pair, dtype=float) for pair in sizes))
    job = small_job(model=model, steps=100 * STEPS, micro_batches=2, validation=None, metrics=None)
    run_dir, samples = tmp_path_factory.mktemp("runs") / "soak", []

    def sample(row):
        if not (seen.steps or nodes.status(run_dir)["relays"]):  # training does not wait for it
            return True
        seen.steps += 1
        if seen.steps not in range(50, STEPS - 49, (STEPS - 100) // 4):
            return seen.steps < STEPS
        seen.status = nodes.status(run_dir)
        # The run goes some steps ahead of this call, then waits for it.
        nodes.eventually(lambda: settled(right))
        actors = nodes.actor_processes(left, right)
        samples.append(
            SimpleNamespace(
                step=row["step"],
                received=list(map(bytes_received, (right, left))) if shutil.which("ss") else None,
                heap=sum(each.memory_info().rss - each.memory_info().shared for each in actors),
                store=nodes.store_statistics(),
            )
        )
        return True

    def settled(node):
        return all(each.cpu_percent(0.2) < 10 for each in nodes.actor_processes(node))

    weight_bytes = sum(weight.nbytes for weight in model.state_dict().values())
    seen = SimpleNamespace(steps=0, samples=samples, weight_bytes=weight_bytes)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_AUTH_TOKEN_PATH", cluster.environment["RAY_AUTH_TOKEN_PATH"])
        with ray_session(cluster.address):
            seen.left, seen.right = nodes.node_id(left), nodes.node_id(right)
            seen.result = train(
                job,
                workers=2,
                worker_resources={"CPU": 0.5, "right": 1},
                server_resources={"left": 1},
                run_dir=run_dir,
                on_step=sample,
                progress=False,
            )
    return seen


def test_custom_resources_place_workers_and_servers(soak):
    assert [worker["node"] for worker in soak.status["workers"]] == [soak.right] * 2
    assert [server["node"] for server in soak.status["servers"]] == [soak.left]


@pytest.mark.skipif(not shutil.which("ss"), reason="needs iproute2")
@pytest.mark.parametrize("side", [0, 1], ids=["weights", "deltas"])
def test_arrays_cross_once_for_each_node_and_step(soak, side):
    early, *_, late = soak.samples
    received = late.received[side] - early.received[side]
    crossings = received / (late.step - early.step) / soak.weight_bytes
    print(f"{crossings:.3f} times the weights reach the {('workers', 'server')[side]} in a step")
    assert 0.85 < crossings < 1.2


def test_neither_the_object_store_nor_the_heaps_fill(soak):
    early, *_, late = soak.samples
    passed = late.store.cumulative_created_bytes - early.store.cumulative_created_bytes
    assert passed < soak.weight_bytes
    assert late.store.object_store_bytes_used < 20 * soak.weight_bytes
    assert late.store.spilled_bytes_total == 0
    ends = [row["seconds"] for row in soak.result.history]
    steps = [1e3 * (after - before) for before, after in itertools.pairwise(ends)]
    for sample in soak.samples:
        nearby = statistics.median(steps[max(sample.step - STEPS // 10, 0) : sample.step])
        print(f"step {sample.step}: {nearby:.1f} ms, heap {sample.heap / 1e6:.0f} MB,", end=" ")
        print(f"store {sample.store.object_store_bytes_used / 1e6:.1f} MB")
    assert late.heap < soak.samples[2].heap + 60e6  # the heaps fill for a while


def test_shards_spread_and_a_finished_run_leaves_nothing(cluster, address, tmp_path):
    servers = []

    def look(row):
        if row["step"] == 1:
            nodes.eventually(lambda: len(nodes.status(tmp_path / "run")["servers"]) == 3, 1)
            servers.extend(nodes.status(tmp_path / "run")["servers"])

    with ray_session(address):  # which outlasts the run, so Ray does not clear up for it
        train(
            small_job(),
            workers=1,
            servers=3,
            run_dir=tmp_path / "run",
            on_step=look,
            progress=False,
        )
        assert len({server["node"] for server in servers}) == 3
        nodes.eventually(lambda: not nodes.actor_processes(*cluster.nodes))
        nodes.eventually(lambda: ray.available_resources().get("CPU") == 2)
        nodes.eventually(lambda: nodes.store_statistics().num_local_objects == 0, 10)
        assert ray.util.list_named_actors(all_namespaces=True) == []
        assert ray.util.placement_group_table() == {}

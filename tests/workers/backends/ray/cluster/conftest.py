import pytest

from scripts.cluster.local import LocalCluster
from tests.workers.backends.ray.cluster.nodes import add_node


@pytest.fixture(scope="package")
def cluster():
    """A head that takes no worker, and two nodes that take one each."""
    with LocalCluster(takes_jobs=True) as started:
        quick = {"RAY_health_check_period_ms": "300", "RAY_health_check_initial_delay_ms": "0"}
        add_node(started, 0, {"shard": 2}, environment=quick)
        for node in [add_node(started, 1, {side: 2}) for side in ("left", "right")]:
            node.wait()
        yield started


@pytest.fixture
def address(cluster, monkeypatch):
    """The cluster's, with its token in this process's environment."""
    monkeypatch.delenv("RAY_AUTH_TOKEN", raising=False)
    for name, value in cluster.environment.items():
        monkeypatch.setenv(name, value)
    return cluster.address

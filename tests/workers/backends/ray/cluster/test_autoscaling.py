"""A real autoscaler, whose cloud is this machine: it may add one node of one CPU."""

import json

import pytest
import ray
from ray.autoscaler._private.fake_multi_node import node_provider as fake

from scripts.cluster.local import LocalCluster
from tests.workers.backends.ray.cluster.nodes import STORE_BYTES, add_node
from tests.workers.jobs import small_job
from workers import train
from workers.backends.ray import capacity
from workers.backends.ray.session import ray_session

COMMANDS = "initialization", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray"


def start_head(cluster, version, monkeypatch):
    kinds = {
        "ray.head.default": {"resources": {"CPU": 0}, "max_workers": 0},
        "small": {"resources": {"CPU": 1, "object_store_memory": STORE_BYTES}, "max_workers": 1},
    }
    config = {
        "cluster_name": "growing",
        "provider": {
            "type": "external",
            "module": f"{fake.__name__}.FakeMultiNodeProvider",
            "gcs_address": cluster.address,
            "use_node_id_as_ip": True,
            "disable_node_updaters": True,
            "disable_launch_config_check": True,
        },
        **{key: {} for key in ("auth", "docker", "file_mounts")},
        **{f"{when}_commands": [] for when in COMMANDS},
        "setup_commands": [],
        "cluster_synced_files": [],
        "idle_timeout_minutes": 5,
        "upscaling_speed": 1.0,
        "max_workers": 1,
        "head_node_type": "ray.head.default",
        "available_node_types": {
            name: kind | {"node_config": {}, "min_workers": 0} for name, kind in kinds.items()
        },
    }
    (path := cluster.files / "autoscaling.yaml").write_text(json.dumps(config))
    environment = {
        "RAY_FAKE_CLUSTER": "1",
        "RAY_enable_autoscaler_v2": str(int(version == 2)),
        "RAY_NODE_TYPE_NAME": "ray.head.default",
        "RAY_CLOUD_INSTANCE_ID": fake.FAKE_HEAD_NODE_ID,
        "RAY_OVERRIDE_NODE_ID_FOR_TESTING": fake.FAKE_HEAD_NODE_ID,
        "AUTOSCALER_UPDATE_INTERVAL_S": "1",
    }
    flags = [f"--autoscaling-config={path}"]
    add_node(cluster, 0, flags=flags, environment=environment).wait()
    monkeypatch.setenv("RAY_AUTH_TOKEN_PATH", cluster.environment["RAY_AUTH_TOKEN_PATH"])


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.slow
def test_a_run_waits_for_a_cluster_that_can_grow_and_no_longer(version, monkeypatch, caplog):
    with LocalCluster() as cluster:
        start_head(cluster, version, monkeypatch)
        with ray_session(cluster.address):
            assert "CPU" not in ray.cluster_resources()
            result = train(small_job(), workers=(1, 3), progress=False)
            assert "Waiting for the cluster: 0 of at least 1 workers" in caplog.text

            monkeypatch.setattr(capacity, "_AUTOSCALER_SECONDS", 2.5)
            with pytest.raises(RuntimeError, match="need 2 CPU, but the cluster has 1 CPU"):
                train(small_job(), workers=2, progress=False)
    assert result.fingerprint == train(small_job(), workers=0, progress=False).fingerprint

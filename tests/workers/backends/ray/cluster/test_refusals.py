"""Mistakes that must be named at the start."""

import http.server
import importlib
import secrets
import sys
import threading
import time

import pytest
import ray

from scripts.cluster.local import LOOPBACK, free_port
from tests.workers.jobs import small_job
from workers import train
from workers.backends.ray.session import ray_session

pytestmark = pytest.mark.slow

PROMISED_SECONDS = 30


def refusal(kind, job=None, **where):
    started = time.monotonic()
    with pytest.raises(kind) as raised:
        train(job or small_job(), progress=False, **{"workers": 1} | where)
    assert time.monotonic() - started < PROMISED_SECONDS
    return str(raised.value)


def test_an_address_where_nothing_listens():
    nowhere = f"{LOOPBACK}:{free_port()}"
    assert f"No Ray cluster answers at {nowhere}" in refusal(ConnectionError, address=nowhere)


def test_an_address_where_something_else_listens(address):
    with http.server.HTTPServer((LOOPBACK, 0), http.server.BaseHTTPRequestHandler) as other:
        threading.Thread(target=other.serve_forever, daemon=True).start()
        said = refusal(ConnectionError, address=f"{LOOPBACK}:{other.server_port}")
        other.shutdown()
    assert "not the dashboard's" in said


@pytest.mark.parametrize("wrong", ["ray://127.0.0.1:10001", "127.0.0.1", "127.0.0.1:port"])
def test_an_address_of_the_wrong_form(wrong):
    assert "HOST:PORT" in refusal(ValueError, address=wrong)


def test_a_wrong_token_is_named_and_not_shown(cluster, address, monkeypatch, tmp_path, capfd):
    monkeypatch.setenv("RAY_AUTH_TOKEN", wrong := secrets.token_hex(32))
    said = refusal(PermissionError, address=address, run_dir=tmp_path / "run")
    assert "RAY_AUTH_TOKEN" in said
    logs = (cluster.files / "ray/session_latest/logs").rglob("*")
    files = [file.read_bytes() for file in (*tmp_path.rglob("*"), *logs) if file.is_file()]
    assert wrong not in said + "".join(capfd.readouterr())
    assert not any(wrong.encode() in file for file in files)

    monkeypatch.delenv("RAY_AUTH_TOKEN")  # the mistake can be mended in the same process
    with ray_session(address):
        assert ray.cluster_resources()["CPU"] == 2


def test_no_token(address, monkeypatch, tmp_path):
    monkeypatch.delenv("RAY_AUTH_TOKEN_PATH")
    monkeypatch.setenv("HOME", str(tmp_path))
    said = refusal(PermissionError, address=address)
    assert "authentication token" in said
    assert "If it has none, set RAY_AUTH_MODE=disabled" in said


def test_a_machine_that_is_no_node(address, monkeypatch):
    monkeypatch.setattr(ray._private.services, "find_node_ids", set)
    assert "not a node of the Ray cluster" in refusal(ConnectionError, address=address)


def test_another_version_of_ray(address, monkeypatch):
    clusters = ray.__version__
    monkeypatch.setattr(ray, "__version__", "2.0.0")
    said = refusal(ConnectionError, address=address)
    assert all(word in said for word in ("Version mismatch", clusters, "2.0.0"))


@pytest.mark.parametrize(
    ("where", "words"),
    [
        ({"workers": 8}, "8 worker(s) need 8 CPU, but the cluster has 2 CPU on 3 node(s)"),
        ({"worker_resources": {"CPU": 2}}, "Ask for less in worker_resources"),
        ({"threads": 2}, "Ask for less in worker_resources or threads"),
        ({"server_resources": {"disk": 1}}, "1 server(s) need 1 disk, but the cluster has 0 disk"),
        ({"workers": 2, "server_resources": {"CPU": 1}}, "leaves room for 1"),
        ({"device": "cuda"}, "Add a node with a GPU"),
    ],
)
def test_more_than_a_fixed_cluster_has(address, where, words):
    assert words in refusal(RuntimeError, address=address, **where)


def test_a_package_that_only_the_driver_has(address, tmp_path, monkeypatch):
    (installed := tmp_path / "site-packages").mkdir()
    (installed / "rare.py").write_text("def transform(batch, rng):\n    return batch\n")
    monkeypatch.syspath_prepend(installed)
    job = small_job(transform=importlib.import_module("rare").transform)
    with pytest.raises(
        ModuleNotFoundError, match=r"has no module 'rare'.*Install it on every node"
    ):
        train(job, workers=1, address=address, progress=False)
    del sys.modules["rare"]

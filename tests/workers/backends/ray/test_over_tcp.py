"""Runs whose actors, real Ray processes on one node, talk over TCP."""

import os
import shlex
import shutil
import socket
import subprocess
import sys

import psutil
import pytest

from parameter_server.transport.tcp import TcpSettings
from scripts.cluster.local import free_port
from tapes import Collect, nn
from tests.workers.jobs import small_job, train_here
from workers import train

pytestmark = pytest.mark.slow

UNDER_TLS = """
from tests.workers.backends.ray.test_over_tcp import listening, over_tcp, wide_job

def look(row):
    assert not listening(range({port}, {port} + 9))

print(over_tcp(wide_job(), on_step=look).fingerprint)
"""


def wide_job(**changes):
    """Its arrays are too large to be inlined. In float64, so that a library multiplies them."""
    sizes = (6, 301), (301, 301), (301, 3)
    model = nn.Sequential(*(nn.Linear(*pair, dtype=float) for pair in sizes))
    return small_job(model=model, **changes)


def over_tcp(job, **options):
    return train(job, workers=1, servers=2, transport="tcp", progress=False, **options)


def listening(ports):
    return {
        each.laddr
        for process in psutil.Process().children(recursive=True)
        if process.name().startswith("ray::Actor")
        for each in process.net_connections()
        if each.status == psutil.CONN_LISTEN and each.laddr.port in ports
    }


@pytest.mark.usefixtures("ray_session")
@pytest.mark.filterwarnings("error:.*Ray calls")
def test_it_keeps_to_loopback_and_the_range_and_gives_the_same_bits(monkeypatch):
    port, seen = free_port(), set()
    monkeypatch.setenv("TAPEFLEET_PORTS", f"{port}-{port + 9}")
    job = wide_job(metrics=lambda _, batch: {"sum": Collect(lambda y: y.sum(), batch["y"])})

    def look(row):
        if row["step"] == 1:
            seen.update(listening(range(port, port + 10)))

    result, expected = over_tcp(job, on_step=look), train_here(job)
    assert [host for host, _ in seen] == ["127.0.0.1"] * 2
    assert (result.fingerprint, result.metrics) == (expected.fingerprint, expected.metrics)


@pytest.mark.usefixtures("ray_session")
def test_ray_calls_carry_oversize_frames_and_reach_a_server_without_a_port(monkeypatch):
    monkeypatch.setattr(TcpSettings, "for_model", lambda *_: TcpSettings(50_000, 10**8))
    port = free_port()
    monkeypatch.setenv("TAPEFLEET_PORTS", f"{port}-{port + 1}")
    with (
        socket.create_server(("127.0.0.1", port)),
        pytest.warns(UserWarning, match=f"no port from {port} to {port + 1} is free.*Ray calls"),
    ):
        result = over_tcp(wide_job())
    assert result.fingerprint == train_here(wide_job()).fingerprint


@pytest.mark.usefixtures("ray_session")
def test_an_exception_of_the_users_own_class_arrives_with_its_attributes():
    class BadBatchError(Exception):
        pass

    driver = os.getpid()

    def transform(batch, rng):
        if os.getpid() != driver:
            error = BadBatchError("no")
            error.rows = {1, 2}
            raise error
        return batch

    with pytest.raises(BadBatchError) as raised:
        over_tcp(wide_job(transform=transform))
    assert raised.value.rows == {1, 2}


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_under_rays_tls_no_port_is_opened(tmp_path):
    key, certificate, port = str(tmp_path / "key"), str(tmp_path / "certificate"), free_port()
    request = shlex.split("openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost -addext")
    names = "subjectAltName=IP:127.0.0.1,DNS:localhost"
    subprocess.run([*request, names, "-keyout", key, "-out", certificate], check=True)
    settings = {
        "RAY_USE_TLS": "1",
        "RAY_TLS_SERVER_KEY": key,
        "RAY_TLS_SERVER_CERT": certificate,
        "RAY_TLS_CA_CERT": certificate,
        "TAPEFLEET_PORTS": f"{port}-{port + 8}",
    }
    command = [sys.executable, "-c", UNDER_TLS.format(port=port)]  # which starts a private Ray
    run = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert not run.returncode, run.stderr
    assert "TLS is on and the TCP channel is not encrypted" in run.stderr
    assert train_here(wide_job()).fingerprint in run.stdout

"""A network that has only loopback, for clients that might ask a cloud or report their use."""

import os
import shutil
import socket
import subprocess
from collections.abc import Mapping

import pytest

_ISOLATED = "TAPEFLEET_TESTS_ISOLATED"


def run_in_private_network(
    *command: object, environment: Mapping[str, str] = os.environ
) -> subprocess.CompletedProcess[str]:
    user = ["--map-root-user"] * (os.geteuid() != 0)
    isolated = ["unshare", *user, "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
    if not shutil.which("unshare") or subprocess.run([*isolated, "true"]).returncode:
        pytest.skip("needs network namespaces, unshare and iproute2")
    return subprocess.run(
        [*isolated, *map(str, command)],
        env={**environment, _ISOLATED: "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def is_network_private() -> bool:
    return _ISOLATED in os.environ and [name for _, name in socket.if_nameindex()] == ["lo"]

"""`ray start --block` for a node of `local.py`. At the end of input it ends, with all it started.

Ray refuses to join a cluster on loopback, and starts more services than a small machine can bear
three times over. Both are patched here, before its own command line takes over. The patches
are not in workers/backends/ray/internals.py, as an isolated node may not have Tapefleet.
"""

import os
import sys
import threading
from contextlib import suppress
from typing import Any
from unittest import mock

import psutil
from ray import _raylet
from ray._private import node, ray_constants, services
from ray.scripts.scripts import main

# Those that send metrics to the agent, and the port that tells each that there is none.
_REPORTERS = {ray_constants.PROCESS_TYPE_RAYLET: -1, ray_constants.PROCESS_TYPE_GCS_SERVER: 0}
_start_process = services.start_ray_process
_name_socket = node.Node._prepare_socket_file


def takes_jobs() -> bool:
    return "--include-dashboard=true" in sys.argv


def start_process(command: list[str], kind: str, **options: Any) -> Any:
    if kind == ray_constants.PROCESS_TYPE_DASHBOARD:  # each of its other modules is a process
        command = [*command, "--modules-to-load=JobHead,NodeHead"]
    if kind == ray_constants.PROCESS_TYPE_RAYLET:
        flags = dict(each.partition("=")[::2] for each in (*sys.argv, *command))
        # The raylet would wait for its agent to announce this, and give up on a busy machine.
        port = int(flags["--dashboard-agent-listen-port"]) if takes_jobs() else -1
        name = _raylet.DASHBOARD_AGENT_LISTEN_PORT_NAME
        _raylet.persist_port(flags["--session_dir"], flags["--node_id"], name, port)
        if not takes_jobs():  # an agent that does nothing, and ends with the raylet
            command = [*command, "--dashboard_agent_command=sh -c cat"]
    if kind in _REPORTERS and not takes_jobs():
        command = [*command, f"--metrics-agent-port={_REPORTERS[kind]}"]
    return _start_process(command, kind, **options)


def name_socket(self: node.Node, path: str, default_prefix: str) -> Any:
    """Nodes that start at the same moment would choose the same name."""
    return _name_socket(self, path, f"{default_prefix[:6]}.{os.getpid()}")


def end_with_input() -> None:
    sys.stdin.read()
    for process in [*psutil.Process().children(recursive=True), psutil.Process()]:
        with suppress(psutil.Error):
            process.kill()


if __name__ == "__main__":
    host, *flags = sys.argv[1:]
    patches: list[Any] = [
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", True),
        # Nodes that shared a folder for uploaded code would delete it under each other's jobs.
        mock.patch.object(ray_constants, "DEFAULT_RUNTIME_ENV_DIR_NAME", f"uploads.{os.getpid()}"),
        mock.patch.object(services, "node_ip_address_from_perspective", return_value=host),
        mock.patch.object(services, "start_ray_process", start_process),
        mock.patch.object(node.Node, "_prepare_socket_file", name_socket),
        mock.patch.object(node.Node, "start_ray_client_server"),
    ]
    if not takes_jobs():
        patches.append(mock.patch.object(node.Node, "start_api_server"))
    for patch in patches:
        patch.start()
    threading.Thread(target=end_with_input, daemon=True).start()
    sys.argv = ["ray", "start", "--block", f"--node-ip-address={host}", *flags]
    main()  # type: ignore[no-untyped-call]

"""The Ray that a run uses: the one already there, a cluster's, or a private one."""

import logging
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, cast
from unittest import mock

import psutil

CONNECT_SECONDS = 10
_NODE_SECONDS = 5  # to find this machine among the cluster's nodes
_HTTP2_SETTINGS = b"\4"  # the kind of frame that each side begins with
_HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes(3) + _HTTP2_SETTINGS + bytes(5)

ONE_HEAP = {"MALLOC_ARENA_MAX": "1"}  # or each of an actor's threads would keep its largest message
_PRIVATE_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # the node's address, and every socket's, is loopback
    "RAY_AUTH_MODE": "token",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_worker_niceness": "0",
    "OPENBLAS_NUM_THREADS": "1",
    "OMP_NUM_THREADS": "1",
    **ONE_HEAP,
}
_PRIVATE_CONFIGURATION = {
    "max_direct_call_object_size": 4 << 20,  # the object store costs more than it saves, below this
    "enable_metrics_collection": False,
    "task_events_report_interval_ms": 0,
}


def is_private(address: str | None) -> bool:
    """Whether a run would start a Ray of its own. One under `ray job submit` has its cluster's."""
    return not (address or _is_initialised() or "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ)


def _is_initialised() -> bool:
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


@contextmanager
def ray_session(address: str | None = None, cpus: int | None = None) -> Iterator[None]:
    """A Ray that is initialised already is used as it is, and left running."""
    if _is_initialised():
        _require_same_cluster(address)
        yield
        return
    # Under `uv run`, Ray would upload the working directory and start workers through uv.
    with mock.patch.dict(os.environ, RAY_ENABLE_UV_RUN_RUNTIME_ENV="0"):
        import ray
    # Ray reads its token once, but the last session's may have been another cluster's, or wrong.
    ray._raylet.AuthenticationTokenLoader.instance().reset_cache()  # type: ignore[attr-defined]
    with _private(cpus) if is_private(address) else _joined(address or "auto"):
        yield


@contextmanager
def _private(cpus: int | None) -> Iterator[None]:
    import ray
    from ray._private import node, ray_constants, services

    usual = services.start_ray_process
    in_own_group = partial(services.ConsolePopen, process_group=0)

    def start_process(command: list[str], kind: str, **options: Any) -> Any:
        return usual(without_dashboard_agent(command, kind), kind, **options)

    # Ray's sockets go in here, and their paths must be short.
    parent = tempfile.gettempdir() if len(tempfile.gettempdir()) < 20 else "/tmp"
    folder = tempfile.mkdtemp(prefix="tf-", dir=parent)
    search_path = os.pathsep.join(map(os.path.abspath, sys.path))
    others = set(psutil.Process().children())
    started: set[psutil.Process] = set()
    try:
        with ExitStack() as patches:
            for patch in (
                mock.patch.dict(os.environ, _PRIVATE_ENVIRONMENT, PYTHONPATH=search_path),
                mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
                mock.patch.object(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False),
                # The API server asks cloud metadata addresses where it is, and has no switch.
                mock.patch.object(node.Node, "start_api_server"),
                # Nothing autoscales or draws a dashboard here, and both are slow to start.
                mock.patch.object(node.Node, "start_monitor"),
                mock.patch.object(services, "start_ray_process", start_process),
                # Or a SIGTERM to our process group would end Ray before the run has saved.
                mock.patch.object(services, "ConsolePopen", in_own_group),
            ):
                patches.enter_context(patch)
            try:
                ray.init(
                    address="local",
                    num_cpus=cpus,
                    include_dashboard=False,
                    logging_level=logging.ERROR,
                    _temp_dir=folder,
                    _system_config=dict(_PRIVATE_CONFIGURATION),
                )
            finally:
                started = set(psutil.Process().children()) - others
        with _janitor(started, folder):
            yield
    finally:
        _end(started)
        shutil.rmtree(folder, ignore_errors=True)


def without_dashboard_agent(command: list[str], kind: str) -> list[str]:
    """A Ray process's command, less the agent that a busy machine would wait too long for."""
    from ray import _raylet
    from ray._private import ray_constants

    if kind == ray_constants.PROCESS_TYPE_GCS_SERVER:
        return [*command, "--metrics-agent-port=0"]
    if kind != ray_constants.PROCESS_TYPE_RAYLET:
        return command
    flags, raylet = dict(each.partition("=")[::2] for each in command), cast(Any, _raylet)
    for port in raylet.DASHBOARD_AGENT_LISTEN_PORT_NAME, raylet.METRICS_EXPORT_PORT_NAME:
        raylet.persist_port(flags["--session_dir"], flags["--node_id"], port, -1)
    # The raylet insists on some agent, and dies with it. This one does nothing, even on Ctrl-C.
    agent = "sh -c 'trap \"\" INT; exec cat'"
    return [*command, f"--dashboard_agent_command={agent}", "--metrics-agent-port=-1"]


@contextmanager
def _janitor(started: set[psutil.Process], folder: str) -> Iterator[None]:
    """Clears up if this process is killed. Ray's actors die with it, but its agents linger."""
    script = 'read -r _ || { kill -9 "$@"; sleep 2; rm -rf "$0"; } 2>/dev/null'
    pids = []
    for process in _with_descendants(started):
        with suppress(psutil.Error):  # only those that last as long as Ray, whose ids stay theirs
            if re.search(r"ray::\w+Agent|agent(/main)?\.py", " ".join(process.cmdline()[:3])):
                pids.append(str(process.pid))
    command = ["sh", "-c", script, folder, *pids]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as janitor:
        try:
            yield
        finally:
            janitor.kill()


def _with_descendants(parents: set[psutil.Process]) -> set[psutil.Process]:
    processes = set(parents)
    for process in parents:
        with suppress(psutil.Error):
            processes.update(process.children(recursive=True))
    return processes


def _end(started: set[psutil.Process]) -> None:
    """Stop Ray, and see to it that no process of its own outlives this call."""
    import ray

    processes = _with_descendants(started)
    try:
        with mock.patch("ray._private.node.Node.kill_all_processes"):  # which is slow and polite
            ray.shutdown()
    finally:
        for process in processes:
            with suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(started, timeout=5)


@contextmanager
def _joined(address: str) -> Iterator[None]:
    import ray
    from ray._private import ray_constants, services
    from ray.job_config import JobConfig

    if address == "auto":
        address = os.environ.get("RAY_ADDRESS") or address
    if "://" in address:
        raise ValueError(
            f"{address} is a Ray Client or dashboard address. Give the head's HOST:PORT (6379 by "
            "default) from a node of the cluster, or use `ray job submit`."
        )
    if address != "auto":
        _require_listening(address)
    find_node = partial(services.get_node_to_connect_for_driver, timeout_seconds=_NODE_SECONDS)
    try:
        with (
            mock.patch.object(ray_constants, "NUM_REDIS_GET_RETRIES", 1),
            mock.patch.object(services, "get_node_to_connect_for_driver", find_node),
            # Or Ray would swap a loopback address for this machine's outward one.
            mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
            mock.patch.object(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False),
        ):
            # Any other job has the driver's folders first on its actors' path, where a node's
            # stale copy of the code would hide the one that is shipped.
            config = JobConfig(_client_job=True)
            ray.init(address=address, logging_level=logging.ERROR, job_config=config)
    except Exception as error:
        ray.shutdown()
        raise _explained(error, address) from None
    try:
        yield
    finally:
        ray.shutdown()


def _require_listening(address: str) -> None:
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal() and int(port) < 1 << 16):
        raise ValueError(f"address must be 'auto' or HOST:PORT, not {address!r}")
    try:
        with socket.create_connection((host.strip("[]"), int(port)), CONNECT_SECONDS) as head:
            # Ray would try for most of a minute with whatever listens there.
            if os.environ.get("RAY_USE_TLS", "0").lower() not in ("1", "true"):
                head.sendall(_HTTP2_GREETING)
                if head.recv(4, socket.MSG_WAITALL)[3:] != _HTTP2_SETTINGS:
                    raise OSError("something else listens there")
    except OSError as error:
        raise ConnectionError(
            f"No Ray cluster answers at {address}: {error.strerror or error}. Check the address "
            "that `ray start --head` printed, which is not the dashboard's."
        ) from None


def _explained(error: Exception, address: str) -> Exception:
    import ray

    if isinstance(error, ray.exceptions.AuthenticationError):
        return PermissionError(
            f"The Ray cluster at {address} needs its authentication token, and this process has "
            "none or another. Set RAY_AUTH_TOKEN or RAY_AUTH_TOKEN_PATH, or copy the cluster's "
            "token to ~/.ray/auth_token."
        )
    if "No node info found" in str(error.__cause__):
        return ConnectionError(
            f"This machine is not a node of the Ray cluster at {address}. Start the run on a node, "
            f"or by `ray job submit`, or join with `ray start --address {address} --num-cpus 0`."
        )
    return ConnectionError(f"Cannot join the Ray cluster at {address}: {error}")


def _require_same_cluster(address: str | None) -> None:
    import ray

    if address in (None, "auto"):
        return
    current = ray.get_runtime_context().gcs_address
    if _resolved(current) != _resolved(str(address)):
        raise ValueError(
            f"Ray is already connected to {current}, not to {address}. Leave address out, or call "
            "ray.shutdown() first."
        )


def _resolved(address: str) -> tuple[str, str]:
    """The host's number and the port, with all of this machine's numbers as one."""
    host, _, port = address.rpartition(":")
    with suppress(OSError):
        host = socket.gethostbyname(host)
    own = {each.address for found in psutil.net_if_addrs().values() for each in found}
    return "" if host in own else host, port


def is_own_machine_only() -> bool:
    """Whether this process started the Ray in use, whose workers then see the same files."""
    import ray

    from workers.cluster.capacity import live_nodes

    node: Any = ray._private.worker._global_node
    return bool(node and node.is_head() and len(live_nodes()) == 1)

"""Every use of Ray's private names and undocumented settings. Tested from Ray 2.55 on."""

import atexit
import ctypes
import hashlib
import json
import logging
import os
import pkgutil
import re
import secrets
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from enum import Enum, auto
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import ray
from ray.experimental import internal_kv
from ray.job_config import JobConfig

from workers.backends.ray import liveness
from workers.system.process_state import environment

GCS, RAYLET = "gcs_server", "raylet"
_HARMLESS_PROCESSES = GCS, RAYLET, "log_monitor", "reaper"
_ALL_AT_ONCE = "--maximum_startup_concurrency=1000"
_START_SECONDS = 120.0
_SHUTDOWN_SECONDS = 10.0
_NODE_SECONDS = 5  # to find this machine among the cluster's nodes
_RECENT_FAILURE_SECONDS = 300

ACTOR_COMMAND = re.compile(r"^ray::(?!\w+Agent)|(default|setup)_worker\.py")
_LOGGED_ERROR = re.compile(r"^\[\S+ \S+ [ECF] \d+ \d+\] (.*)", re.MULTILINE)
# A cluster started by hand has an autoscaler too, which only watches, and names its nodes so.
_WATCHED_ONLY = re.compile("node_[0-9a-f]{56}")

# Between nodes, a frame inside its call costs less CPU than one that two raylets hand on.
INLINE_FRAMES = {
    "RAY_max_direct_call_object_size": str(32 << 20),
    "RAY_task_rpc_inlined_bytes_limit": str(64 << 20),
}
_PRIVATE_VARIABLES = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # the node's address, and every socket's, is loopback
    "RAY_ENABLE_AUTO_CONNECT": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_process_group_cleanup_enabled": "0",  # actors stay in the group that the janitor kills
    "RAY_worker_niceness": "0",
}
_PRIVATE_CONFIG = {
    "max_direct_call_object_size": 4 << 20,  # the object store costs more than it saves, below this
    "enable_metrics_collection": False,
    "task_events_report_interval_ms": 0,
    "gcs_rpc_server_reconnect_timeout_s": 1_000_000,  # after which Ray would end this process
}

_CONSTANTS = "ray._private.ray_constants"
_SERVICES = "ray._private.services"
_NODE = "ray._private.node.Node"
_AUTO_START = "ray._private.auto_init_hook.enable_auto_connect"
_GPUS_ON_ZERO = "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO"
_ANY_START = {
    # Or Ray would swap a loopback address for this machine's outward one.
    f"{_CONSTANTS}.ENABLE_RAY_CLUSTER": False,
    # Under `uv run`, Ray would upload the working directory and start workers through uv.
    f"{_CONSTANTS}.RAY_ENABLE_UV_RUN_RUNTIME_ENV": False,
    # Its handler takes SIGTERM from the run, and leaves the default in its place.
    f"{_CONSTANTS}.RAY_DISABLE_FAILURE_SIGNAL_HANDLER": True,
}
_NOT_STARTED = (
    f"{_NODE}.start_api_server",  # it asks cloud metadata addresses where it is, and has no switch
    f"{_NODE}.start_monitor",  # nothing autoscales here, and it is slow to start
)
PRIVATE_RAY_NEEDS = (
    *_ANY_START,
    *_NOT_STARTED,
    _AUTO_START,
    f"{_NODE}.kill_all_processes",
    f"{_SERVICES}.ConsolePopen",
    f"{_SERVICES}.start_ray_process",
    "ray._private.worker.Worker.set_mode",
    "ray._private.worker._global_node",
    "ray._raylet.AuthenticationTokenLoader",
    "ray._raylet.Config.initialize",
    "ray._raylet.DASHBOARD_AGENT_LISTEN_PORT_NAME",
    "ray._raylet.METRICS_EXPORT_PORT_NAME",
    "ray._raylet.get_authentication_mode",
    "ray._raylet.persist_port",
)

_raylet: Any = ray._raylet
_worker: Any = ray._private.worker
_starting = threading.Lock()  # held until `ray.init` returns, even if nobody waits for it any more
_is_abandoned = False


def require_usable() -> None:
    if _is_abandoned and (liveness.unfinished or ray.is_initialized()):
        raise RuntimeError(
            "An earlier run lost its Ray, and this process is still stuck in it. Go on in a new "
            "process, or with workers=0."
        )


def require_names() -> None:
    if missing := [name for name in PRIVATE_RAY_NEEDS if not _exists(name)]:
        raise RuntimeError(
            f"Ray {ray.__version__} has no {missing[0]}, without which Tapefleet cannot keep a "
            "private Ray off the network, so none is started. Install Ray 2.55 to 2.61, give the "
            "address of a cluster that you run, or use workers=0."
        )


@contextmanager
def no_auto_start() -> Iterator[None]:
    """Most calls into Ray would otherwise start one, with its defaults, if there is none.

    It stays off for good if a thread is still stuck in Ray, and so may yet wake.
    """
    with _patched({_AUTO_START: False}) as patches:
        try:
            yield
        finally:
            if liveness.unfinished:
                patches.pop_all()


def private_init(
    folder: Path,
    group: int,
    variables: Mapping[str, str],
    on_start: Callable[[str, subprocess.Popen[bytes]], None],
    cpus: int | None,
) -> None:
    """`ray.init` for a new Ray on loopback, whose processes get `variables` and join `group`."""
    services = pkgutil.resolve_name(_SERVICES)
    usual_start = services.start_ray_process

    def start_process(command: list[str], kind: str, **settings: Any) -> Any:
        liveness.check()
        if kind not in _HARMLESS_PROCESSES:
            raise RuntimeError(
                f"Ray {ray.__version__} wants to start a {kind}, which may contact other machines, "
                "so no private Ray is started. Install Ray 2.55 to 2.61."
            )
        updates = settings.get("env_updates") or {}
        settings["env_updates"] = {**_PRIVATE_VARIABLES, **variables, **updates}
        if kind == RAYLET:
            # `ray.init` would wait for workers started in advance, for ever if one of them dies.
            command = [*command, "--num_prestart_python_workers=0", _ALL_AT_ONCE]
        started = usual_start(_without_dashboard_agent(command, kind), kind, **settings)
        on_start(kind, started.process)
        return started

    patches = dict.fromkeys(_NOT_STARTED, mock.Mock()) | {
        f"{_SERVICES}.start_ray_process": start_process,
        f"{_SERVICES}.ConsolePopen": partial(services.ConsolePopen, process_group=group),
    }
    token_file = folder / "token"  # the folder is readable by this user alone
    token_file.write_text(secrets.token_hex(32))
    token = {
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": None,
        "RAY_AUTH_TOKEN_PATH": str(token_file),
        "RAY_ENABLE_K8S_TOKEN_AUTH": None,
    }
    with _starting, environment(token):
        _reload_settings()
        if _raylet.get_authentication_mode() != _raylet.AuthenticationMode.TOKEN:
            raise RuntimeError(f"Ray {ray.__version__} would not turn its token on.")
        options = {"_temp_dir": str(folder), "_system_config": dict(_PRIVATE_CONFIG)}
        _init(patches, address="local", include_dashboard=False, num_cpus=cpus, **options)


def joining_init(address: str) -> None:
    """`ray.init` for a cluster that exists. It gives up sooner than Ray would."""
    patches: dict[str, Any] = {f"{_CONSTANTS}.NUM_REDIS_GET_RETRIES": 1}
    if _exists(find_node := f"{_SERVICES}.get_node_to_connect_for_driver"):
        patches[find_node] = partial(pkgutil.resolve_name(find_node), timeout_seconds=_NODE_SECONDS)
    with _starting:
        _reload_settings()
        _init(patches, address=address)


@contextmanager
def connection(init: Callable[[], None]) -> Iterator[None]:
    """Run `init`, and `ray.shutdown` afterwards, each with a deadline."""
    is_over = threading.Event()
    # Linux ends Ray's daemons with the thread that started them, so that thread stays.
    started = liveness.in_thread(init, then=is_over.wait)
    try:
        try:
            liveness.result_of(started, _START_SECONDS)
        except (KeyboardInterrupt, SystemExit):
            with suppress(Exception):  # Ray aborts the process if its daemons end in mid-start
                liveness.result_of(started, _SHUTDOWN_SECONDS)
            raise
        yield
    finally:
        try:
            if started.done():
                _shut_down()
            else:
                _abandon()
        finally:
            is_over.set()


def is_head() -> bool:
    """Whether this process started the Ray that it uses."""
    node = _worker._global_node
    return bool(node and node.is_head())


def is_worker() -> bool:
    """Whether this process is one of Ray's tasks or actors, as a Ray Tune trial is."""
    return bool(_worker.global_worker.mode == ray.WORKER_MODE)


def ping(actor: Any) -> Any:
    """A call that an actor answers as soon as its process is up."""
    return actor.__ray_ready__.remote()


def logged_errors(folder: Path, kind: str) -> list[str]:
    logs = (log.read_text(errors="replace") for log in folder.glob(f"session_latest/logs/{kind}.*"))
    return [line for text in logs for line in _LOGGED_ERROR.findall(text)]


def pin_package(archive: bytes, seconds: int) -> str:
    """Have the head keep a zip archive for that long. Gives its address, for `py_modules`."""
    from ray._private.runtime_env import packaging

    uri = f"gcs://_ray_pkg_{hashlib.sha256(archive).hexdigest()[:16]}.zip"
    packaging.pin_runtime_env_uri(uri, expiration_s=seconds)
    if not packaging.package_exists(uri):
        packaging.upload_package_to_gcs(uri, archive)
    return uri


def puts_current_folder_first() -> bool:
    """Whether actors search there first, as they do in a Ray that the user initialised."""
    config = _worker.global_worker.core_worker.get_job_config()
    return os.getcwd() in config.py_driver_sys_path


class Growth(Enum):
    """Whether a cluster may grow. Ray reports no limits, only what its autoscaler is doing."""

    NEVER = auto()
    UNKNOWN = auto()  # no autoscaler has reported yet
    POSSIBLE = auto()  # there is an autoscaler, which is starting no node just now
    UNDER_WAY = auto()  # it is starting one, or trying to


def growth() -> Growth:
    from ray.autoscaler.v2.utils import is_autoscaler_v2

    return _growth_v2() if is_autoscaler_v2(fetch_from_server=True) else _growth_v1()


def _growth_v1() -> Growth:
    status = internal_kv._internal_kv_get(ray._private.ray_constants.DEBUG_AUTOSCALING_STATUS)
    if not (report := json.loads(status or "{}").get("autoscaler_report")):
        return Growth.UNKNOWN
    if any(map(_WATCHED_ONLY.fullmatch, report["active_nodes"])):
        return Growth.NEVER
    offers = report["node_availability_summary"]["node_availabilities"].values()
    is_refused = any(not offer["is_available"] for offer in offers)  # say, no spot machines
    is_starting = report["pending_nodes"] or any(report["pending_launches"].values())
    return Growth.UNDER_WAY if is_starting or is_refused else Growth.POSSIBLE


def _growth_v2() -> Growth:
    from ray.core.generated import autoscaler_pb2

    answer = internal_kv.internal_kv_get_gcs_client().get_cluster_status()  # type: ignore[no-untyped-call]
    status = autoscaler_pb2.GetClusterStatusReply.FromString(answer)  # type: ignore[attr-defined]
    nodes, state = status.cluster_resource_state.node_states, status.autoscaling_state
    if not any(node.instance_id or node.ray_node_type_name for node in nodes):
        return Growth.NEVER
    if not state.ByteSize():
        return Growth.UNKNOWN
    failures = state.failed_instance_requests
    is_refused = any(time.time() - each.failed_ts < _RECENT_FAILURE_SECONDS for each in failures)
    is_starting = state.pending_instances or state.pending_instance_requests
    return Growth.UNDER_WAY if is_starting or is_refused else Growth.POSSIBLE


def _without_dashboard_agent(command: list[str], kind: str) -> list[str]:
    """A Ray process's command, less the agent that a busy machine would wait too long for."""
    if kind == GCS:
        return [*command, "--metrics-agent-port=0"]
    if kind != RAYLET:
        return command
    flags = dict(each.partition("=")[::2] for each in command)
    for port in _raylet.DASHBOARD_AGENT_LISTEN_PORT_NAME, _raylet.METRICS_EXPORT_PORT_NAME:
        _raylet.persist_port(flags["--session_dir"], flags["--node_id"], port, -1)
    # The raylet insists on some agent, and dies with it. This one does nothing, even on Ctrl-C.
    agent = "sh -c 'trap \"\" INT; exec cat'"
    return [*command, f"--dashboard_agent_command={agent}", "--metrics-agent-port=-1"]


def _init(patches: Mapping[str, Any], **options: Any) -> None:
    # The variable makes older versions treat GPUs as newer ones do, and spares their warning.
    with _patched({**_ANY_START, **patches}), environment({_GPUS_ON_ZERO: "0"}):
        # Any other job has the current folder first on its actors' path, where a stale copy of
        # the code, or a file named like a package, would hide what the driver imported.
        ray.init(job_config=JobConfig(_client_job=True), logging_level=logging.ERROR, **options)


def _shut_down() -> None:
    def shut_down() -> None:
        with _patched({f"{_NODE}.kill_all_processes": mock.Mock()}):  # which waits for each to exit
            ray.shutdown()
        _reload_settings()

    try:
        liveness.in_thread(shut_down).result(_SHUTDOWN_SECONDS)
    except TimeoutError:
        _abandon()


def _abandon() -> None:
    """A thread is stuck in Ray. Its exit hooks would wait for that, and its destructors crash."""
    global _is_abandoned
    _is_abandoned, liveness.failure = True, liveness.failure or "Ray stopped answering."
    atexit.unregister(ray.shutdown)
    _worker.global_worker.set_mode(None)
    if hasattr(libc := ctypes.CDLL(None), "on_exit"):
        libc.on_exit(libc._exit, None)  # after Python has finished, and with the same status


def _reload_settings() -> None:
    """Ray reads its variables at its import and its token once, so both may be out of date."""
    with suppress(AttributeError):
        _raylet.Config.initialize("")
        _raylet.AuthenticationTokenLoader.instance().reset_cache()


def _patched(values: Mapping[str, Any]) -> ExitStack:
    """Names that this Ray lacks are skipped. A private Ray has required them all."""
    stack = ExitStack()
    for name, value in values.items():
        if _exists(name):
            stack.enter_context(mock.patch(name, value))
    return stack


def _exists(name: str) -> bool:
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return False
    return True

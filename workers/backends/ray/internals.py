"""The private names of Ray that starting, joining and leaving it need. Tested from Ray 2.55 on."""

import atexit
import ctypes
import logging
import os
import pkgutil
import subprocess
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any
from unittest import mock

import ray

from workers.backends.ray import liveness
from workers.system.process_state import environment

GCS, RAYLET = "gcs_server", "raylet"
_HARMLESS_PROCESSES = GCS, RAYLET, "log_monitor", "reaper"
_ALL_AT_ONCE = "--maximum_startup_concurrency=1000"
_START_SECONDS = 120.0
_SHUTDOWN_SECONDS = 10.0
_NODE_SECONDS = 5  # to find this machine among the cluster's nodes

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
    *,
    token_path: str,
    group: int,
    variables: Mapping[str, str],
    on_start: Callable[[str, subprocess.Popen[bytes]], None],
    **options: Any,
) -> None:
    """`ray.init` for a new Ray on loopback, whose processes get `variables` and join `group`."""
    usual_start, usual_popen = (
        pkgutil.resolve_name(f"{_SERVICES}.{name}")
        for name in ("start_ray_process", "ConsolePopen")
    )

    def start_process(command: list[str], kind: str, **settings: Any) -> Any:
        liveness.check()
        if kind not in _HARMLESS_PROCESSES:
            raise RuntimeError(
                f"Ray {ray.__version__} wants to start a {kind}, which may contact other machines, "
                "so no private Ray is started. Install Ray 2.55 to 2.61."
            )
        settings["env_updates"] = {**variables, **(settings.get("env_updates") or {})}
        if kind == RAYLET:
            # `ray.init` would wait for workers started in advance, for ever if one of them dies.
            command = [*command, "--num_prestart_python_workers=0", _ALL_AT_ONCE]
        started = usual_start(without_dashboard_agent(command, kind), kind, **settings)
        on_start(kind, started.process)
        return started

    patches = dict.fromkeys(_NOT_STARTED, mock.Mock()) | {
        f"{_SERVICES}.start_ray_process": start_process,
        f"{_SERVICES}.ConsolePopen": partial(usual_popen, process_group=group),
    }
    token = {
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": None,
        "RAY_AUTH_TOKEN_PATH": token_path,
        "RAY_ENABLE_K8S_TOKEN_AUTH": None,
    }
    with _starting, environment(token):
        _reload_settings()
        if _raylet.get_authentication_mode() != _raylet.AuthenticationMode.TOKEN:
            raise RuntimeError(f"Ray {ray.__version__} would not turn its token on.")
        _init(patches, address="local", include_dashboard=False, **options)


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


def puts_current_folder_first() -> bool:
    """Whether actors search there first, as they do in a Ray that the user initialised."""
    config = _worker.global_worker.core_worker.get_job_config()
    return os.getcwd() in config.py_driver_sys_path


def without_dashboard_agent(command: list[str], kind: str) -> list[str]:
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
    from ray.job_config import JobConfig

    # The variable makes older versions treat GPUs as newer ones do, and spares their warning.
    with _patched({**_ANY_START, **patches}), environment({_GPUS_ON_ZERO: "0"}):
        # Any other job has the current folder first on its actors' path, where a stale copy of
        # the code, or a file named like a package, would hide what the driver imported.
        ray.init(job_config=JobConfig(_client_job=True), logging_level=logging.ERROR, **options)


def _shut_down() -> None:
    def shut_down() -> None:
        with _patched({f"{_NODE}.kill_all_processes": mock.Mock()}):  # which is slow and polite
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
    """Names that this Ray lacks are passed over. A private Ray has required them all."""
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

"""A private Ray: on loopback, with its own token, monitored, and leaving nothing behind."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import psutil

from workers.backends.ray import internals, janitor, liveness
from workers.worker import arithmetic

_WATCH_SECONDS = 0.25
_CLEANUP_SECONDS = 10.0
_DAEMONS = {internals.GCS: "GCS", internals.RAYLET: "raylet"}

current: "PrivateRay | None" = None


@contextmanager
def private_ray(cpus: int | None) -> Iterator[None]:
    global current
    internals.require_names()
    current = own = PrivateRay()
    try:
        search_path = os.pathsep.join(map(os.path.abspath, sys.path))
        variables = arithmetic.ACTOR_VARIABLES | {"PYTHONPATH": search_path}
        init = partial(internals.private_init, own.folder, own.group, variables, own.watch, cpus)
        with internals.connection(init):
            yield
    finally:
        current = None
        own.close()


class PrivateRay:
    """State: the janitor, and Ray's processes by kind. A daemon's death is told to `liveness`."""

    def __init__(self) -> None:
        # Ray's sockets go in the folder, and their paths must be short.
        parent = tempfile.gettempdir() if len(tempfile.gettempdir()) < 20 else "/tmp"
        self._janitor = subprocess.Popen(
            [sys.executable, "-I", "-S", janitor.__file__, parent, str(os.getpid())],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            process_group=0,  # or a SIGTERM to the driver's would end Ray before the run has saved
        )
        assert self._janitor.stdout
        if not (folder := self._janitor.stdout.readline().rstrip(b"\n")):
            self._janitor.communicate()
            raise OSError(f"A private Ray needs a folder in {parent}, and none could be made.")
        self.folder, self.group = Path(os.fsdecode(folder)), self._janitor.pid
        self._children: dict[str, subprocess.Popen[bytes]] = {}
        self._is_over = threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="private-ray", daemon=True)
        self._watcher.start()

    def watch(self, kind: str, process: subprocess.Popen[bytes]) -> None:
        self._children[kind] = process
        if kind in _DAEMONS and self._janitor.stdin:
            os.write(self._janitor.stdin.fileno(), f"{process.pid} ".encode())

    def actors(self) -> list[psutil.Process]:
        """The processes that are actors, or are about to become one."""
        found = []
        for process in self._descendants():
            with suppress(psutil.Error):
                if internals.ACTOR_COMMAND.search(" ".join(process.cmdline())):
                    found.append(process)
        return found

    def close(self) -> None:
        self._is_over.set()
        self._watcher.join()
        others = self._descendants()
        # With the janitor, which is not yet reaped, so the id is still this group's.
        with suppress(OSError):
            os.killpg(self.group, signal.SIGKILL)
        for process in others:  # a user's code may have taken one out of the group
            with suppress(psutil.Error):
                process.kill()
        for child in *self._children.values(), self._janitor:
            with suppress(subprocess.TimeoutExpired):
                child.communicate(timeout=_CLEANUP_SECONDS)
        shutil.rmtree(self.folder, ignore_errors=True)

    def _descendants(self) -> list[psutil.Process]:
        raylet = self._children.get(internals.RAYLET)
        with suppress(psutil.Error):
            if raylet and raylet.poll() is None:
                return list(psutil.Process(raylet.pid).children(recursive=True))
        return []

    def _watch(self) -> None:
        while not self._is_over.wait(_WATCH_SECONDS):
            for kind, name in _DAEMONS.items():
                if (daemon := self._children.get(kind)) and (status := daemon.poll()) is not None:
                    how = f"was killed by signal {-status}" if status < 0 else "exited"
                    # Its logs are deleted with the folder, so their last error is passed on.
                    if status >= 0 and (errors := internals.logged_errors(self.folder, kind)):
                        how += f" ({errors[-1][:300].strip()})"
                    liveness.failure = f"Ray's {name} {how}, and the run cannot go on without it."
                    return


def is_stopped(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return bool(process.status() == psutil.STATUS_STOPPED)
    return False


def kill_if_stopped(process: psutil.Process) -> None:
    with suppress(psutil.Error):
        if is_stopped(process):
            process.kill()

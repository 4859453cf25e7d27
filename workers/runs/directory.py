"""A run directory's files, and the lock that keeps a second driver out."""

import io
import json
import math
import os
import shlex
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import filelock

from parameter_server.storage.checkpoints import Store, sync
from workers.runs.mirror import Mirror
from workers.runs.run_lock import in_use_error
from workers.runs.transfers import CHECKPOINTS, EVENTS
from workers.system.urls import Location, Url, locate

FORMAT = 1
WEIGHTS_FILE = "weights.safetensors"
LIVE_STATES = "starting", "running", "recovering"
NO_PROCESSES: dict[str, Any] = {"workers": [], "servers": [], "relays": []}

_SETTINGS = {"job": dict, "steps": int}
_RESULT = {
    "fingerprint": str,
    "steps": int,
    "weights_step": int,
    "stop_reason": str,
    "metrics": dict,
}
_STATUS = {"state": str, "step": int, "steps": int, "workers": list, "servers": list}


class RunDirectory:
    """A folder, or a URL. The files of a URL are read and written in a local `Mirror`."""

    def __init__(self, path: str | os.PathLike[str], *, durable: bool = True) -> None:
        """A temporary directory is not `durable`: its files are not synced."""
        self.path, self.durable = locate(path), durable
        self._mirror: Mirror | None = None
        if isinstance(self.path, Url):
            self._mirror = Mirror(self.path)
            self._folder = self._mirror.folder
        else:
            self._folder = self.path.absolute()  # a job may change the current folder as it runs

    @property
    def history_path(self) -> Path:
        return self._local("history.jsonl")

    @property
    def weights_path(self) -> Path:
        return self._local(WEIGHTS_FILE)

    @property
    def events_path(self) -> Path:
        return self._folder / EVENTS

    @property
    def checkpoints(self) -> Store:
        return Store(self._local(CHECKPOINTS), durable=self.durable and not self._mirror)

    def store_with(self, name: str) -> Store:
        """For reading the checkpoint in the folder `name`. Of a URL, only its chain is fetched."""
        return self._mirror.fetch_checkpoint(name) if self._mirror else self.checkpoints

    def checkpoint_steps(self) -> list[int]:
        """Oldest first. Nothing is downloaded."""
        return sorted(self._mirror.steps() if self._mirror else self.checkpoints.steps())

    @property
    def own_paths(self) -> list[Location]:
        """The files that hold results: all but the status and the lock."""
        folder = self.path if self._mirror else self._folder
        return [folder / name for name in ("run.json", "history.jsonl", WEIGHTS_FILE, CHECKPOINTS)]

    @property
    def holds_a_run(self) -> bool:
        return any(path.exists() for path in self.own_paths)

    @property
    def is_in_use(self) -> bool:
        if self._mirror:
            return self._mirror.lock.is_held
        if not (self.path / ".lock").exists():
            return False
        try:
            with filelock.FileLock(self.path / ".lock", timeout=0):
                return False
        except filelock.Timeout:
            return True
        except OSError:  # someone else's, or on a read-only disk
            return False

    def locked(self) -> AbstractContextManager[object]:
        """The system drops a folder's lock when its holder dies. A URL's lock expires."""
        if self.path.exists() and not self.path.is_dir():
            raise NotADirectoryError(f"The run directory {self.path} is a file.")
        if self._mirror:
            return self._mirror.uploading()
        self._folder.mkdir(parents=True, exist_ok=True)
        try:  # `is_in_use` holds the lock for an instant
            return filelock.FileLock(self._folder / ".lock").acquire(timeout=0.5)
        except filelock.Timeout:
            raise in_use_error(self.path) from None

    def publish(self) -> None:
        """Have a URL's store catch up in the background. No checkpoint may be half written."""
        if self._mirror:
            self._mirror.publish()

    def settings(self) -> dict[str, Any]:
        if (settings := self._read("run.json")) is None:
            inside = next(runs_in(self.path), None)
            hint = f" Name one of the runs in it, such as {inside}." if inside else ""
            raise FileNotFoundError(
                f"{self.path} is not a run directory: it has no run.json.{hint}"
            )
        if isinstance(settings.get("format"), int) and settings["format"] > FORMAT:
            raise ValueError(
                f"{self.path} is in run format {settings['format']}, newer than the format "
                f"{FORMAT} that this Tapefleet reads. Upgrade Tapefleet."
            )
        missing = _missing_key(settings, _SETTINGS)
        if not missing and "result" in settings:
            missing = _missing_key(settings["result"], _RESULT)
        if missing:
            raise ValueError(f"{self.path / 'run.json'} is damaged: it lacks {missing!r}.")
        return settings

    def write_settings(self, settings: dict[str, Any]) -> None:
        write_json(self._folder / "run.json", settings | {"format": FORMAT}, self.durable, indent=1)
        if self._mirror:
            self._mirror.flush()

    def status(self) -> dict[str, Any]:
        """Empty if it is missing or damaged. It is not synced, so a power cut can do either."""
        try:
            status = self._read("status.json") or {}
        except ValueError:
            return {}
        is_damaged = _missing_key({"recoveries": []} | status, _STATUS | {"recoveries": list})
        return {} if is_damaged else status

    def current_status(self) -> dict[str, Any]:
        """The status to show: from run.json if status.json is lost, `killed` if the driver is.

        Once the run has ended, it has the `result` too.
        """
        settings, stored = self.settings(), self.status()
        result = settings.get("result", {})
        known = {"state": "starting", "step": result.get("steps", 0), "steps": settings["steps"]}
        status = stored or known | NO_PROCESSES
        if status["state"] in LIVE_STATES and not self.is_in_use:
            state = state_after(result["stop_reason"]) if result and not stored else "killed"
            status |= NO_PROCESSES | {"state": state}
        has_ended = result and status["state"] in ("finished", "stopped")
        return status | {"result": result} if has_ended else status

    def write_status(self, status: dict[str, Any]) -> None:
        # With an indent, `json` would leave cycles for the garbage collector every second.
        write_json(self._folder / "status.json", status, durable=False)
        if self._mirror:
            self._mirror.raise_failure()

    def how_to_resume(self, settings: Mapping[str, Any]) -> str:
        """Advice for the user, which depends on how the run was started."""
        if "trial" in settings:
            return "Go on by running its sweep again."
        if "simulated" in settings:
            return f"Go on with simulate(job, run_dir={str(self.path)!r}, resume=True, ...)."
        if "source" in settings:
            return f"Go on with: tapefleet resume {shlex.quote(str(self.path))}"
        return f"Go on with train(job, run_dir={str(self.path)!r}, resume=True)."

    def _local(self, name: str) -> Path:
        return self._mirror.fetch(name) if self._mirror else self._folder / name

    def _read(self, name: str) -> dict[str, Any] | None:
        try:
            content = json.loads(
                ((self.path if self._mirror else self._folder) / name).read_bytes()
            )
        except (FileNotFoundError, NotADirectoryError):
            return None
        except ValueError as error:
            raise ValueError(f"{self.path / name} is damaged: {error}") from None
        if not isinstance(content, dict):
            raise ValueError(f"{self.path / name} is damaged: it is not a JSON object.")
        return content


def runs_in(folder: Location) -> Iterator[Location]:
    """The run directories right below a folder, such as a sweep's."""
    if isinstance(folder, Path):
        return (each.parent for each in sorted(folder.glob("*/run.json")))
    return (each for each in sorted(folder.iterdir()) if (each / "run.json").exists())


def state_after(stop_reason: str) -> str:
    return "stopped" if stop_reason in ("on_step", "interrupted") else "finished"


def _missing_key(content: Any, kinds: Mapping[str, type]) -> str | None:
    """The first key that is missing, or of another type."""
    found = content if isinstance(content, dict) else {}
    return next((key for key, kind in kinds.items() if not isinstance(found.get(key), kind)), None)


@contextmanager
def replacing(path: Path, *, durable: bool) -> Iterator[Path]:
    """A path to write to, which then replaces `path` atomically."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        yield partial
        if durable:
            sync(partial)
        partial.replace(path)
        if durable:
            sync(path.parent)
    except OSError as error:
        error.filename = error.filename or str(path)
        raise
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Location, value: Any, durable: bool, indent: int | None = None) -> None:
    text = to_json(value, indent) + "\n"
    if isinstance(path, Url):
        path.upload(io.BytesIO(text.encode()))
        return
    with replacing(path, durable=durable) as partial:
        partial.write_text(text, encoding="utf-8")


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON, which has no NaN or infinity: those become null."""
    try:
        return json.dumps(value, indent=indent, allow_nan=False)
    except ValueError:
        nulled = json.loads(json.dumps(value), parse_constant=lambda _: None)
        return json.dumps(nulled, indent=indent)


def with_nans(numbers: dict[str, float | None]) -> dict[str, float]:
    return {name: math.nan if value is None else value for name, value in numbers.items()}

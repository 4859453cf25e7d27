"""`Result` and `load`: a view of a run's directory."""

import os
from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from workers.job import Job
from workers.models import ModelSnapshot, kind_of, snapshot_of
from workers.models.snapshot import MismatchError
from workers.runs.directory import WEIGHTS_FILE, RunDirectory, with_nans
from workers.runs.history import Row, check_history, history_bytes, read_history
from workers.runs.sources import rebuild
from workers.runs.weights_file import fingerprint_of, map_weights
from workers.system import logger
from workers.system.urls import Location

Module = TypeVar("Module")

_VERIFIED_BYTES = 1 << 28  # `load` reads no larger file just to check it


class Result:
    """A finished or stopped run. `weights`, `history` and `model` are loaded on first use."""

    def __init__(self, run: RunDirectory, model: Callable[[], ModelSnapshot]) -> None:
        settings = run.settings()
        if "result" not in settings:
            raise ValueError(
                f"The run in {run.path} has not ended, so it has no weights yet. It may have been "
                f"cut short. {run.how_to_resume(settings)}"
            )
        self.run_dir: Location = run.path
        self.fingerprint: str = settings["result"]["fingerprint"]
        self.steps: int = settings["result"]["steps"]
        self.stop_reason: str = settings["result"]["stop_reason"]
        self.metrics: dict[str, float] = with_nans(settings["result"]["metrics"])
        # Both are opened now, so that extending the run later does not change this result.
        self._run, self._history = run, history_bytes(run)
        self.weights: dict[str, np.ndarray] = map_weights(run.weights_path)
        self._untrained = model

    @cached_property
    def history(self) -> list[Row]:
        """A row for each step. The file has more if the run was made longer and has not ended."""
        return read_history(self._run, self.steps, self._history)

    @cached_property
    def model(self) -> Any:
        """The trained model, in evaluation mode."""
        return self.restore(self._untrained().module())

    def restore(self, model: Module) -> Module:
        """Put the weights into `model`, and that into evaluation mode. Tables stay on the disk."""
        module: Any = model
        try:
            kind_of(module).restore(module, self.weights)
        except MismatchError as error:
            raise ValueError(
                f"The model is not the one trained in {self.run_dir}: {error}"
            ) from None
        module.eval()
        return model

    def summary(self) -> dict[str, Any]:
        names = "fingerprint", "steps", "metrics", "stop_reason"
        return {name: getattr(self, name) for name in names} | {"run_dir": str(self.run_dir)}

    def __repr__(self) -> str:
        return f"Result({', '.join(f'{name}={value!r}' for name, value in self.summary().items())})"


def load(run_dir: str | os.PathLike[str], job: Job | None = None) -> Result:
    """Open a run, without Ray. `model` needs `job`, unless the command line started the run."""
    if not isinstance(job, Job | None):
        hint = " Call it: load(run_dir, job())." if callable(job) else ""
        raise TypeError(f"job must be a Job, not a {type(job).__name__}.{hint}")
    run, model = RunDirectory(run_dir), snapshot_of(job.model) if job else None
    result = Result(run, lambda: model or snapshot_of(rebuild(run_dir).model))
    check_history(run, result.steps)
    path, shown = run.weights_path, run.path / WEIGHTS_FILE
    if path.stat().st_size <= _VERIFIED_BYTES and fingerprint_of(path) != result.fingerprint:
        logger.warning("%s was altered after the run. Resume the run to write it again.", shown)
    return result

"""`Result` and `load`: a view of a run's directory."""

import copy
import os
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from tapes import nn
from tapes.nn.keyed_tables import KeyedTable, keys_name
from workers.job import Job
from workers.plan import snapshot
from workers.runs.directory import WEIGHTS_FILE, RunDirectory, with_nans
from workers.runs.history import Row, check_history, history_bytes, read_history
from workers.runs.sources import rebuild
from workers.runs.weights_file import fingerprint_of, map_weights
from workers.system import logger
from workers.system.urls import Location

_VERIFIED_BYTES = 1 << 28  # `load` reads no larger file just to check it


class Result:
    """A finished or stopped run. `weights`, `history` and `model` are loaded on first use."""

    def __init__(self, run: RunDirectory, model: Callable[[], nn.Module]) -> None:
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
    def model(self) -> nn.Module:
        """The trained model, in evaluation mode."""
        return self.restore(copy.deepcopy(self._untrained()))

    def restore(self, model: nn.Module) -> nn.Module:
        """Put the weights into `model`, and that into evaluation mode. Tables stay on the disk."""
        arrays = dict(self.weights)
        weights = model.named_weights()
        mismatch = f"The model is not the one trained in {self.run_dir}"
        tables = {name for name, weight in weights.items() if weight.is_sparse and name in arrays}
        keyed = {name for name in tables if isinstance(weights[name], KeyedTable)}
        for name in tables:
            table, rows = weights[name], arrays[name]
            if not isinstance(table, KeyedTable):
                table.data = rows
            elif keys_name(name) in arrays and rows.shape[1:] == table.shape[1:]:
                table.assign(arrays[keys_name(name)], rows)
            else:
                raise ValueError(f"{mismatch}: {name!r} is no dynamic table of that width there.")
        names = {name: name for name in weights} | model.weight_aliases()
        placed = {alias for alias, name in names.items() if name in tables}
        placed |= {keys_name(alias) for alias, name in names.items() if name in keyed}
        rest = {name: array for name, array in arrays.items() if name not in placed}
        try:
            report = model.load_state_dict(rest, strict=False)
        except ValueError as error:
            cause = str(error).partition(" To keep")[0]
            raise ValueError(f"{mismatch}. {cause}") from None
        missing = set(report.missing_keys) - placed
        if missing or report.unexpected_keys:
            raise ValueError(
                f"{mismatch}: the run has no weights for {sorted(missing)}, "
                f"and the model no place for {list(report.unexpected_keys)}."
            )
        return model.eval()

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
    run, model = RunDirectory(run_dir), snapshot(job.model) if job else None
    result = Result(run, lambda: rebuild(run_dir).model if model is None else model)
    check_history(run, result.steps)
    path, shown = run.weights_path, run.path / WEIGHTS_FILE
    if path.stat().st_size <= _VERIFIED_BYTES and fingerprint_of(path) != result.fingerprint:
        logger.warning("%s was altered after the run. Resume the run to write it again.", shown)
    return result

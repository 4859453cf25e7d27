"""The arrays with which a run ended, wherever in its directory they are."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from parameter_server.storage.checkpoints import (
    BUFFERS,
    FROZEN,
    WEIGHTS,
    Checkpoint,
    Chunk,
    DamagedCheckpointError,
    chunks_of,
    folder_name,
)
from parameter_server.storage.merging import RowBatch
from workers.runs.directory import LIVE_STATES, RunDirectory
from workers.runs.weights_file import fingerprint_of, map_weights
from workers.system import logger

_ROWS_AT_ONCE = 1 << 12


class _WeightsFile:
    """A run's weights.safetensors, read as a checkpoint is. It does not tell buffers apart."""

    def __init__(self, run: RunDirectory, fingerprint: str) -> None:
        arrays, self._path = map_weights(run.weights_path, "r"), run.weights_path
        self.digest, self._is_verified = fingerprint, False
        self._values = {kind + name: x for name, x in arrays.items() for kind in (WEIGHTS, BUFFERS)}
        self.arrays: dict[str, dict[str, Any]] = {
            k: {"shape": x.shape, "dtype": x.dtype.name} for k, x in self._values.items()
        }

    def verify(self) -> None:
        if not self._is_verified and fingerprint_of(self._path) != self.digest:
            raise ValueError(f"{self._path} was altered. Resume that run to write it again.")
        self._is_verified = True

    def chunks(self, key: str) -> Iterator[Chunk]:
        return chunks_of(key, self._values[key])

    def rows(self, index: str, keys: list[str]) -> Iterator[RowBatch]:
        count = len(self._values[keys[0]])
        for first in range(0, count, _ROWS_AT_ONCE):
            part = slice(first, min(first + _ROWS_AT_ONCE, count))
            is_keyed = index in self._values
            ids = self._values[index][part] if is_keyed else np.arange(part.start, part.stop)
            yield RowBatch(ids, [self._values[key][part] for key in keys])


class LastState:
    """A run's last checkpoint, or else its weights file, and its frozen weights. All are verified.

    Nothing is written to that run. State: its files with frozen weights, once they are needed.
    """

    def __init__(self, run: RunDirectory, step: int | None = None) -> None:
        """With a `step`, that step's state, although the run may have gone on since."""
        settings = run.settings()
        self._run, self._result = run, settings.get("result", {})
        self._has_frozen = any("frozen" in each for each in settings["job"]["model"].values())
        status, steps = run.current_status(), run.checkpoint_steps()
        if status["state"] in LIVE_STATES:
            raise RuntimeError(f"The run in {run.path} is still training. Wait for it, or stop it.")
        if step is None:
            step = max([*steps, self._result.get("steps", 0)])
        self.step = step
        self.main: Checkpoint | _WeightsFile
        if step in steps:
            try:
                self.main = run.store_with(folder_name(step)).verified(step)
            except DamagedCheckpointError as error:
                raise DamagedCheckpointError(
                    f"{error}. Restore it, or remove the checkpoint of step {step:,} from "
                    f"{run.path} to start from what else that run has."
                ) from error
            if step != self._result.get("steps"):
                logger.warning(
                    "The run in %s did not end at step %s, from which this one starts.",
                    *(run.path, f"{step:,}"),
                )
        elif step == self._result.get("steps"):
            self.main = self._weights_file
            self.main.verify()
            logger.warning(
                "%s has no checkpoint of its last step, so only its weights are taken.", run.path
            )
        else:
            wanted = f"checkpoint of step {step:,}" if step else "checkpoint and no weights"
            raise FileNotFoundError(f"{run.path} has no {wanted}.")

    def holder(self, key: str) -> Checkpoint | _WeightsFile | None:
        """Where the array `key` is, if the run has it."""
        if key in self.main.arrays:
            return self.main
        if key.startswith(WEIGHTS) and self._frozen and key in self._frozen.arrays:
            return self._frozen
        return None

    @cached_property
    def _frozen(self) -> Checkpoint | _WeightsFile | None:
        if not self._has_frozen:
            return None
        found: Checkpoint | _WeightsFile
        if self._result:
            found = self._weights_file
        elif (folder := self._run.store_with(FROZEN).folder / FROZEN).exists():
            found = Checkpoint(folder)
        else:
            return None
        found.verify()
        return found

    @cached_property
    def _weights_file(self) -> _WeightsFile:
        return _WeightsFile(self._run, self._result["fingerprint"])

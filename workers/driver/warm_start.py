"""`Job(warm_start=RUN)`: step 0 has the weights, tables and optimizer state that RUN ended with.

That run is read only until this one has a checkpoint. After that it may be moved or deleted.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from parameter_server.storage.checkpoints import (
    EMA,
    FROZEN,
    LAST_SEEN,
    OPTIMIZER,
    WEIGHTS,
    Checkpoint,
    Chunk,
    DamagedCheckpointError,
    chunks_of,
)
from parameter_server.storage.merging import RowBatch
from parameter_server.storage.resharding import Call, scatter_what_fits
from parameter_server.storage.sharding import Layout
from tapes.devices import dtype_named
from tapes.nn.keyed_tables import KeyedTable, keys_name
from workers.data.formats.table import some_of
from workers.driver.matching import MOST_LISTED, Match, match_model
from workers.job import Job
from workers.models import ModelSnapshot, snapshot_of
from workers.runs.directory import RunDirectory
from workers.runs.last_state import LastState
from workers.system import logger
from workers.system.urls import locate


class WarmStart:
    """State: `record`, for run.json; the frozen weights taken, and whether they are saved;
    the earlier run, once it is open; and whether the optimizer's fresh state has been reported.
    """

    def __init__(self, job: Job, run: RunDirectory, record: Mapping[str, Any] | None) -> None:
        """`record` is the one that `run` has stored, if it is being resumed."""
        assert job.warm_start is not None
        self._job, self._run, self._stored = job, run, record
        self._model = snapshot_of(job.model)
        self._path = locate(job.warm_start)
        self._has_reported = self._is_frozen_saved = False
        path = str(self._path)
        if record is None or record["path"] != path:
            self.open()
        self.record = {**(record or self._describe()), "path": path}
        self._frozen = self._read_frozen()

    def open(self) -> None:
        """Read and check the earlier run now, so that a refusal comes before any process starts."""
        self.arrays: dict[str, dict[str, Any]] = self._match.arrays
        if self._job.ema:  # the average starts from the same values as the weights
            weights = (key for key in self.arrays if key.startswith(WEIGHTS))
            self.arrays = self.arrays | {
                EMA + k.removeprefix(WEIGHTS): self.arrays[k] for k in weights
            }

    def close(self) -> None:
        """Drop the earlier run, and so its download. Any later use opens the same state again."""
        self._stored = self.record
        vars(self).pop("_earlier", None)

    def model(self) -> ModelSnapshot:
        """The job's, with the earlier run's values in its frozen weights.

        One that has changed shape since this run began is left alone, for the resume to refuse.
        """
        model = self._model.copy()
        for name, weight in model.weights().items():
            rows, keys = (self._frozen.get(WEIGHTS + each) for each in (name, keys_name(name)))
            if isinstance(weight, KeyedTable):
                if rows is not None and keys is not None:
                    weight.assign(keys, rows)
                elif name not in self.record["new"]:  # the earlier run's replace any given rows
                    weight.assign(weight.keys[:0], weight.value[:0])
            elif rows is not None and rows.shape == weight.shape:
                weight.data = rows
            elif rows is not None and name in self.record["new_rows"]:
                with suppress(ValueError):
                    initial = weight.initial(self._job.seed, name)
                    weight.data = np.concatenate([rows, initial[len(rows) :]])
        return model

    def save_frozen(self) -> None:
        """No checkpoint has them, and the job does not either."""
        if self._frozen and not self._is_frozen_saved:
            chunks = (chunk for key, x in self._frozen.items() for chunk in chunks_of(key, x))
            self._run.checkpoints.write(0, {}, chunks, name=FROZEN)

    def scatter(self, layout: Layout, call: Call) -> None:
        """Overwrite the initial values on fresh shards."""
        self.open()
        lacking = scatter_what_fits(layout, self, call)
        states = {
            k.removeprefix(OPTIMIZER).rpartition("/")[0] for k in lacking if k.startswith(OPTIMIZER)
        }
        if (names := sorted(states - set(self.record["new"]))) and not self._has_reported:
            self._has_reported = True
            logger.warning(
                "%s has no state of this optimizer for %s, so that starts afresh.",
                *(self._path, some_of(names, MOST_LISTED)),
            )

    def read(self, prefix: str) -> dict[str, np.ndarray]:
        """Whole arrays, as `Checkpoint.read` gives them: for buffers and slots."""
        self.open()
        return {k.removeprefix(prefix): self._whole(k) for k in self.arrays if k.startswith(prefix)}

    def chunks(self, key: str) -> Iterator[Chunk]:
        source = WEIGHTS + key.removeprefix(EMA) if key.startswith(EMA) else key
        holder = self._earlier.holder(source)
        assert holder
        return (chunk._replace(key=key) for chunk in holder.chunks(source))

    def rows(self, index: str, keys: list[str]) -> Iterator[RowBatch]:
        """Steps start from 0 again, so a key was last seen before that, and goes on ageing."""
        holder = self._earlier.holder(keys[0])
        assert holder
        for ids, arrays in holder.rows(index, keys):
            pairs = zip(keys, arrays or (), strict=True)
            step, suffix = self._earlier.step, f"/{LAST_SEEN}"
            yield RowBatch(ids, [x - step if key.endswith(suffix) else x for key, x in pairs])

    @cached_property
    def _earlier(self) -> LastState:
        stored = self._stored
        try:
            earlier = LastState(RunDirectory(self._path), stored["step"] if stored else None)
        except (OSError, ValueError, RuntimeError) as error:
            error.add_note("That is the Job's `warm_start`.")
            raise
        if stored and earlier.main.digest != stored["sha256"]:
            raise ValueError(
                f"The run in {self._run.path} started from step {stored['step']:,} of "
                f"{stored['path']}, and {self._path} does not hold that state. Change "
                "warm_start back, or use a new run directory."
            )
        return earlier

    @cached_property
    def _match(self) -> Match:
        return match_model(self._job, self._model, self._earlier, str(self._path))

    def _describe(self) -> dict[str, Any]:
        match = self._match
        for line in match.report():
            logger.warning("Starting from %s: %s.", self._path, line)
        origin = {"step": self._earlier.step, "sha256": self._earlier.main.digest}
        return origin | {"new": match.new, "new_rows": match.new_rows, "unused": match.unused}

    def _read_frozen(self) -> dict[str, np.ndarray]:
        keys = [
            WEIGHTS + each
            for name, weight in self._model.weights().items()
            if not weight.is_trainable and name not in self.record["new"]
            for each in ([name, keys_name(name)] if isinstance(weight, KeyedTable) else [name])
        ]
        if keys and self._stored:
            with suppress(DamagedCheckpointError):  # they are taken from the earlier run again
                own = Checkpoint(self._run.checkpoints.folder / FROZEN)
                own.verify()
                self._is_frozen_saved = True
                return own.read("")
        if keys:
            self.open()
        return {key: self._whole(key) for key in keys if key in self.arrays}

    def _whole(self, key: str) -> np.ndarray:
        entry = self.arrays[key]
        whole = np.empty(entry["shape"], dtype_named(entry["dtype"]))
        for chunk in self.chunks(key):
            whole.reshape(-1)[chunk.start : chunk.start + len(chunk.values)] = chunk.values
        return whole

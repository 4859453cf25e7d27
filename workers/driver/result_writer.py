"""A run's result on disk: weights.safetensors, and its record in run.json.

Weights are replaced only by those of a run with at least as many steps. Under `Best` they must also
be better, unless the old best came from a last step's extra validation, which a longer run never
has. A file that differs from its record is renamed, since it may still be worth keeping.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from parameter_server.storage.checkpoints import (
    BUFFERS,
    EMA,
    WEIGHTS,
    Checkpoint,
    DamagedCheckpointError,
)
from parameter_server.storage.sharding import WeightSpec
from tapes import Weight
from tapes.devices import dtype_named
from tapes.nn.keyed_tables import KeyedTable, keys_name
from workers.driver.trainer_state import TrainerState, is_better
from workers.plan import Plan
from workers.runs.directory import RunDirectory, replacing, with_nans
from workers.runs.weights_file import StreamedArray, fingerprint_of, write_weights
from workers.system import logger


class ResultWriter:
    """State: the run's earlier result (`record`, or empty) and its weights' cached fingerprint."""

    def __init__(self, run: RunDirectory, plan: Plan, settings: dict[str, Any]) -> None:
        self.record: dict[str, Any] = settings.get("result", {})
        self._run, self._plan, self._settings = run, plan, settings
        self._path = run.weights_path  # downloads it now: the store may be down at the end

    @cached_property
    def _fingerprint(self) -> str | None:
        return fingerprint_of(self._path)

    @property
    def is_intact(self) -> bool:
        return bool(self.record) and self._fingerprint == self.record["fingerprint"]

    def holds(self, step: int) -> bool:
        """Whether the weights file has that step's weights."""
        return self.record.get("weights_step") == step and self.is_intact

    def final_state(self) -> TrainerState:
        """The run's state when it ended, as far as the record gives it."""
        steps, kept = self.record["steps"], self.record["weights_step"]
        metrics, best = with_nans(self.record["metrics"]), self._plan.job.best
        if best and is_better(metrics, None, best):
            misses = self._plan.scheduled_validations(kept, steps)
            return TrainerState(steps, best_step=kept, best_metrics=metrics, misses=misses)
        misses = self._plan.scheduled_validations(0, steps)
        return TrainerState(steps, metrics=metrics, misses=misses)

    def write(self, state: TrainerState, reason: str) -> None:
        if state.step < self.record.get("steps", 0) and self.is_intact:
            logger.warning("The result of step %s is kept.", f"{self.record['steps']:,}")
            return
        if reason == "finished":
            state = state.update_best(self._plan.job.best)
        if earlier := self._better_than(state):
            state = replace(earlier, step=state.step)
        step = state.best_step or state.step
        is_fresh = step == state.step > self.record.get("steps", 0)
        fingerprint = self._fingerprint if earlier else self._write_weights(step, is_fresh=is_fresh)
        result = {
            "fingerprint": fingerprint,
            "steps": state.step,
            "weights_step": step,
            "stop_reason": reason,
            "metrics": state.best_metrics or state.metrics or {},
        }
        self._run.write_settings(self._settings | {"result": result})

    def _better_than(self, state: TrainerState) -> TrainerState | None:
        """The earlier result, if it is better: steps repeated under `Async` can score worse."""
        if not (self.record and (best := self._plan.job.best)):
            return None
        earlier = self.final_state()
        is_candidate = earlier.best_step and self._plan.is_scheduled(earlier.best_step)
        wins = is_candidate and is_better(earlier.best_metrics or {}, state.best_metrics, best)
        return earlier if wins and self.is_intact else None

    def _write_weights(self, step: int, *, is_fresh: bool) -> str:
        """A fresh checkpoint has just been written or verified."""
        run, store = self._run, self._run.checkpoints
        try:
            checkpoint = Checkpoint(store.path(step)) if is_fresh else store.verified(step)
        except DamagedCheckpointError as error:
            if self.holds(step):
                return str(self._fingerprint)
            error.add_note("Resume the run to go on from an earlier checkpoint.")
            raise
        with replacing(self._path, durable=run.durable) as partial:
            fingerprint = write_weights(partial, self._arrays(checkpoint))
            if self._fingerprint not in (None, fingerprint) and not self.is_intact:
                aside = self._path.replace(f"{self._path}.damaged")
                logger.warning("The weights were not those of run.json. They are now in %s.", aside)
        return fingerprint

    def _arrays(self, checkpoint: Checkpoint) -> dict[str, StreamedArray]:
        """No checkpoint holds a frozen or an empty weight, so those come from the job."""
        job, model, arrays = self._plan.job, self._plan.model, {}
        weights = model.weights()
        for alias, name in model.saved_names().items():
            if name not in weights or BUFFERS + name in checkpoint.arrays:
                arrays[alias] = _stored(checkpoint, BUFFERS + name)
                continue
            weight, is_stored = weights[name], WEIGHTS + name in checkpoint.arrays
            arrays[alias] = (
                _stored(checkpoint, (EMA if job.ema else WEIGHTS) + name, weight.dtype)
                if is_stored
                else StreamedArray(
                    WeightSpec(weight.shape, weight.dtype), self._initial(weight, name)
                )
            )
            if isinstance(weight, KeyedTable):
                arrays[keys_name(alias)] = (
                    _stored(checkpoint, WEIGHTS + keys_name(name))
                    if is_stored
                    else StreamedArray(
                        WeightSpec(weight.keys.shape, weight.keys.dtype), [np.ravel(weight.keys)]
                    )
                )
        return arrays

    def _initial(self, weight: Weight, name: str) -> Iterator[np.ndarray]:
        """A generator, so that only one weight at a time is drawn."""
        yield np.ravel(weight.initial(self._plan.job.seed, name))


def _stored(checkpoint: Checkpoint, key: str, dtype: Any = None) -> StreamedArray:
    """A float16 weight's average is stored in float32, and so needs its `dtype`."""
    entry = checkpoint.arrays[key]
    dtype = dtype_named(entry["dtype"]) if dtype is None else dtype
    spec = WeightSpec(tuple(entry["shape"]), dtype)
    parts = (chunk.values.astype(spec.dtype, copy=False) for chunk in checkpoint.chunks(key))
    return StreamedArray(spec, parts)

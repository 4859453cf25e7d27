"""When checkpoints are written, what goes into them, and which are kept."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict
from functools import cache, partial
from typing import Any

import numpy as np

from parameter_server.protocol.messages import Pause
from parameter_server.storage.checkpoints import (
    BUFFERS,
    CHANGED,
    EMA,
    WEIGHTS,
    Checkpoint,
    Chunk,
    DamagedCheckpointError,
    chunks_of,
)
from parameter_server.storage.resharding import describe_rows, gather
from parameter_server.storage.shard_state import Kept
from tapes.devices import to_host
from workers.driver.backend import Backend
from workers.driver.increments import choose_base
from workers.driver.trainer_state import TrainerState
from workers.plan import Plan
from workers.runs.directory import RunDirectory
from workers.runs.history import sync_history
from workers.system import logger

SLOTS = "slots/"
KEPT = 3
_KEPT_FULL = 2  # so that one damaged file never takes every checkpoint with it
INTERVAL_SECONDS = 30.0
_INTERVAL_AFTER_ROLLBACK = 1.0  # then doubling: faults come in bursts, and must not undo all work
_IDLE_TIME_FACTOR = 4  # times the last write, so a huge table is not always being saved


class Checkpointer:
    """Takes a snapshot while the run is paused, and writes it out while the run goes on.

    State: the pending write; the step last saved, and whether the shards count their changes from
    a checkpoint of that step; when the next is due; and the warnings given.
    """

    def __init__(
        self,
        plan: Plan,
        backend: Backend,
        run: RunDirectory,
        every: int | None,
        on_saved: Callable[[], None] | None = None,
    ) -> None:
        self._on_saved = on_saved
        self._plan, self._backend, self._run, self._every = plan, backend, run, every
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._writing: Future[None] | None = None
        self._interval = INTERVAL_SECONDS
        self._step, self._has_base, self._due_at = 0, False, 0.0
        self._initial_nonfinite = cache(partial(_initial_nonfinite, plan))
        self._warned: set[str] = set()

    def begin(self, step: int, *, after_rollback: bool) -> None:
        if after_rollback:
            self._interval = _INTERVAL_AFTER_ROLLBACK
        self._step, self._due_at = step, self._backend.now() + self._interval
        self._has_base = step > 0

    def next_planned(self, step: int) -> int:
        """The next step that gets a checkpoint however quickly it is reached."""
        plan = self._plan
        last_whole_round = plan.steps - plan.steps % plan.job.mode.steps_per_update
        planned = last_whole_round if step < last_whole_round else plan.steps
        if self._every:
            planned = min(planned, plan.boundary((step // self._every + 1) * self._every))
        return planned

    def is_due(self, step: int) -> bool:
        """Whether a timed checkpoint is due. Raises the error of the last write, if any."""
        if self._writing and self._writing.done():
            self.flush()
        is_time = not self._every and self._backend.now() >= self._due_at
        return is_time and step > self._step and not self._writing

    def save(self, state: TrainerState, pause: Pause, owners: list[str], *, wait: bool) -> None:
        self.flush()
        backend, layout = self._backend, self._plan.layout
        in_background = backend.is_concurrent and not wait
        arrays = {BUFFERS + name: array for name, array in pause.buffers.items()}
        for owner in dict.fromkeys(owners):
            for slot, held in backend.slot_states(owner, pause.applied).items():
                arrays |= {f"{SLOTS}{slot}/{key}": array for key, array in held.items()}
        base = None
        if layout.tables and self._has_base and state.step > self._step:
            # A run's last checkpoint is its result: damage found now costs only a full write.
            store, shards = self._run.checkpoints, layout.shards
            base = choose_base(store, self._step, backend.call, shards, checksums=wait)
        kept = [
            backend.call(shard, "keep", in_background, not base) for shard in range(layout.shards)
        ]
        self._step, self._interval = state.step, min(2 * self._interval, INTERVAL_SECONDS)
        self._has_base = False  # until it is written
        if in_background:
            self._writing = self._thread.submit(self._write, state, arrays, kept, base)
        else:
            self._write(state, arrays, kept, base)

    def flush(self) -> None:
        """Wait for the pending checkpoint to finish or fail."""
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def close(self) -> None:
        self._thread.shutdown()

    def _chunks(
        self, arrays: dict[str, np.ndarray], kept: list[Kept], *, is_full: bool
    ) -> Iterator[Chunk]:
        yield from gather(self._plan.layout, kept, self._backend.call, is_full=is_full)
        self._release()
        for key, array in arrays.items():
            yield from chunks_of(key, to_host(array))

    def _release(self) -> None:
        """Until then, the shards copy each row that changes."""
        for shard in range(self._plan.layout.shards):
            self._backend.call(shard, "release")

    def _write(
        self,
        state: TrainerState,
        arrays: dict[str, np.ndarray],
        kept: list[Kept],
        base: Checkpoint | None,
    ) -> None:
        started, metadata = self._backend.now(), asdict(state)
        metadata["is_finite"] = base.metadata["is_finite"] if base else True
        chunks = self._check_finite(self._chunks(arrays, kept, is_full=not base), metadata)
        sync_history(self._run)  # a checkpoint is never ahead of the history
        try:
            self._run.checkpoints.write(state.step, metadata, chunks, describe_rows(kept), base)
        except FloatingPointError as error:
            if state.update_best(self._plan.job.best).best_step in (None, state.step):
                raise
            self._release()  # the run goes on, and the chunks were not read to their end
            self._warn_once("weights", f"{error} The best weights are from before that.")
        else:
            self._has_base = True
            self._prune(state.step)
            self._run.publish()
            if self._on_saved:
                self._on_saved()
        ended = self._backend.now()
        self._due_at = ended + max(self._interval, _IDLE_TIME_FACTOR * (ended - started))

    def _check_finite(self, chunks: Iterator[Chunk], metadata: dict[str, Any]) -> Iterator[Chunk]:
        """Look for NaN and infinity here, where it costs the steps nothing.

        The servers refuse a gradient that is not finite, but a finite one can overflow the update.
        """
        found = []
        for chunk in chunks:
            if kinds := _nonfinite(chunk.values):
                key = chunk.key.removeprefix(CHANGED)
                if not key.startswith((WEIGHTS, EMA, BUFFERS)):
                    found.append(f"{key} holds {min(kinds)}")
                elif kinds := kinds - self._initial_nonfinite(key):
                    raise _overflow_error(chunk._replace(key=key), min(kinds), metadata["step"])
            yield chunk
        metadata["is_finite"] &= not found
        if found:  # no error: the weights are finite, and a user's rule may keep an infinity
            self._warn_once(
                "state",
                f"After step {metadata['step']:,}, {found[0]}. If that is an overflow, those "
                "weights no longer learn: clip the gradients, or use a wider dtype. The last "
                "checkpoint with finite state is kept.",
            )

    def _prune(self, step: int) -> None:
        """Keep the last few, the last full and all-finite ones, and the best of each of those."""
        store, keep, has_finite, fulls = self._run.checkpoints, set(), False, 0
        for place, each in enumerate(each for each in store.steps() if each <= step):
            if place < KEPT:
                keep.add(each)
            with suppress(DamagedCheckpointError):
                checkpoint = Checkpoint(store.path(each))
                is_finite = checkpoint.metadata.get("is_finite", True)
                is_full = checkpoint.base_step is None
                if (
                    place < KEPT
                    or (is_finite and not has_finite)
                    or (is_full and fulls < _KEPT_FULL)
                ):
                    keep |= {each, TrainerState.at(checkpoint).best_step or each}
                has_finite |= is_finite
                fulls += is_full
        store.prune(keep)

    def _warn_once(self, subject: str, text: str) -> None:
        if subject not in self._warned:
            self._warned.add(subject)
            logger.warning("%s", text)


def _nonfinite(values: np.ndarray) -> set[str]:
    if values.dtype.kind != "f" or np.isfinite(values).all():
        return set()
    return {
        kind for kind, test in [("NaN", np.isnan), ("infinity", np.isinf)] if test(values).any()
    }


def _initial_nonfinite(plan: Plan, key: str) -> set[str]:
    """A weight or buffer may start with such values, as a mask of -inf does."""
    name = key.partition("/")[2]
    if name in (buffers := plan.model.buffers()):
        return _nonfinite(buffers[name])
    weight = plan.model.weights()[name]
    if weight.is_sparse and not weight.is_given:  # it may be too large to draw
        return set()
    return _nonfinite(weight.initial(plan.job.seed, name))


def _overflow_error(chunk: Chunk, kind: str, step: int) -> FloatingPointError:
    key, dtype = chunk.key, chunk.values.dtype
    what, advice = "weight", "Lower the learning rate, clip the gradients"
    if key.startswith(BUFFERS):
        what, advice = "buffer", "Check what is assigned to it, scale the inputs"
    return FloatingPointError(
        f"The {what} {key.partition('/')[2]!r} is not finite after step {step:,}: it holds {kind}, "
        f"as an update overflowed {dtype} or divided by zero. That step is not saved, and earlier "
        f"checkpoints are kept. {advice}, or use a wider dtype."
    )

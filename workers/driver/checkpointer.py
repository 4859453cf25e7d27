"""When checkpoints are written, what goes into them, and which are kept."""

import logging
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import numpy as np

from parameter_server.protocol.messages import Pause
from parameter_server.storage.checkpoints import (
    Checkpoint,
    Chunk,
    DamagedCheckpointError,
    chunks_of,
)
from parameter_server.storage.resharding import BUFFERS, WEIGHTS, gather
from tapes.devices import to_host
from workers.driver.backend import Backend, Lost
from workers.driver.finite import FiniteCheck
from workers.driver.trainer_state import TrainerState, standing_at
from workers.plan import Plan
from workers.runs.directory import RunDirectory
from workers.runs.history import sync_history

SLOTS = "slots/"
KEPT = 3
INTERVAL_SECONDS = 30.0
_INTERVAL_AFTER_ROLLBACK = 1.0  # then doubling: faults come in bursts, and must not undo all work
_RESTS_PER_WRITE = 4  # so that a huge table is not being copied and written all the time

logger = logging.getLogger("tapefleet")


class Checkpointer:
    """Takes a snapshot while the run is paused, and writes it out while the run goes on."""

    def __init__(self, plan: Plan, backend: Backend, run: RunDirectory, every: int | None) -> None:
        self._plan, self._backend, self._run, self._every = plan, backend, run, every
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._writing: Future[None] | None = None
        self._interval = INTERVAL_SECONDS
        self._step, self._due_at = 0, 0.0
        self._finite = FiniteCheck(plan.job)
        self._warned: set[str] = set()

    def begin(self, step: int, *, after_rollback: bool) -> None:
        if after_rollback:
            self._interval = _INTERVAL_AFTER_ROLLBACK
        self._step, self._due_at = step, self._backend.now() + self._interval

    def next_planned(self, step: int) -> int:
        """The next step that gets a checkpoint however quickly it is reached."""
        plan = self._plan
        last_whole_round = plan.steps - plan.steps % plan.job.mode.steps_per_update
        planned = last_whole_round if step < last_whole_round else plan.steps
        if self._every:
            planned = min(planned, plan.boundary((step // self._every + 1) * self._every))
        return planned

    def is_due(self, step: int) -> bool:
        """Whether it is time for one. Raises whatever went wrong with the last."""
        if self._writing and self._writing.done():
            self.finish()
        is_time = not self._every and self._backend.now() >= self._due_at
        return is_time and step > self._step and not self._writing

    def save(self, standing: TrainerState, pause: Pause, owners: list[str], *, wait: bool) -> None:
        self.finish()
        backend, layout = self._backend, self._plan.layout
        in_background = backend.is_concurrent and not wait
        arrays = {BUFFERS + name: array for name, array in pause.buffers.items()}
        for owner in dict.fromkeys(owners):
            for slot, state in backend.slot_states(owner, pause.applied).items():
                arrays |= {f"{SLOTS}{slot}/{key}": array for key, array in state.items()}
        shapes = [backend.call(shard, "keep", in_background) for shard in range(layout.shards)]
        chunks = self._chunks(arrays, shapes)
        self._step, self._interval = standing.step, min(2 * self._interval, INTERVAL_SECONDS)
        if in_background:
            self._writing = self._thread.submit(self._write, standing, chunks)
        else:
            self._write(standing, chunks)

    def finish(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def settle(self) -> None:
        """Wait for the pending checkpoint to finish or fail."""
        with suppress(Lost):
            self.finish()

    def close(self) -> None:
        self._thread.shutdown()

    def _chunks(self, arrays: dict[str, np.ndarray], shapes: list[Any]) -> Iterator[Chunk]:
        job, layout = self._plan.job, self._plan.layout
        yield from gather(layout, shapes, self._backend.call)
        for shard in range(layout.shards):
            self._backend.call(shard, "release")
        for name, weight in job.model.named_weights().items():
            if not weight.is_trainable or 0 in weight.shape:  # no shard holds those
                yield from chunks_of(WEIGHTS + name, weight.initial(job.seed, name))
        for key, array in arrays.items():
            yield from chunks_of(key, to_host(array))

    def _write(self, standing: TrainerState, chunks: Iterator[Chunk]) -> None:
        started, metadata = self._backend.now(), asdict(standing)
        sync_history(self._run)  # a checkpoint is never ahead of the history
        try:
            self._run.checkpoints.write(standing.step, metadata, self._checked(chunks, metadata))
        except FloatingPointError as error:
            if standing.counted(self._plan.job.best).best_step in (None, standing.step):
                raise
            self._warn_once("weights", f"{error} The best weights are from before that.")
        else:
            self._prune(standing.step)
        ended = self._backend.now()
        self._due_at = ended + max(self._interval, _RESTS_PER_WRITE * (ended - started))

    def _checked(self, chunks: Iterator[Chunk], metadata: dict[str, Any]) -> Iterator[Chunk]:
        found: list[str] = []
        yield from self._finite.watch(chunks, metadata["step"], found)
        metadata["is_finite"] = not found
        if found:  # no error: the weights are finite, and a user's rule may keep an infinity
            self._warn_once(
                "state",
                f"After step {metadata['step']:,}, {found[0]}. If that is an overflow, those "
                "weights no longer learn: clip the gradients, or use a wider dtype. The last "
                "checkpoint with finite state is kept.",
            )

    def _prune(self, step: int) -> None:
        """Keep the last few, the last that is all finite, and the best that each refers to."""
        store, keep, has_finite = self._run.checkpoints, set(), False
        for place, each in enumerate(each for each in store.steps() if each <= step):
            if place < KEPT:
                keep.add(each)
            with suppress(DamagedCheckpointError):
                checkpoint = Checkpoint(store.path(each))
                is_finite = checkpoint.metadata.get("is_finite", True)
                if place < KEPT or (is_finite and not has_finite):
                    keep |= {each, standing_at(checkpoint).best_step or each}
                has_finite |= is_finite
        store.prune(keep)

    def _warn_once(self, subject: str, text: str) -> None:
        if subject not in self._warned:
            self._warned.add(subject)
            logger.warning("%s", text)

"""Finding NaN and infinity on the way into a checkpoint, which costs the steps nothing.

The servers refuse a gradient that is not finite, but a finite one can still overflow in the update.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from parameter_server.storage.checkpoints import Chunk
from parameter_server.storage.resharding import BUFFERS, WEIGHTS
from tapes.devices import to_host
from workers.job import Job

_TESTS = {"NaN": np.isnan, "infinity": np.isinf}


class FiniteCheck:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._at_start: dict[str, set[str]] = {}

    def watch(self, chunks: Iterable[Chunk], step: int, found: list[str]) -> Iterator[Chunk]:
        """Raises for a weight or buffer. Other state that is not finite is added to `found`."""
        for chunk in chunks:
            key, values = chunk.key, chunk.values
            if kinds := _kinds(values):
                if not key.startswith((WEIGHTS, BUFFERS)):
                    found.append(f"{key} holds {min(kinds)}")
                elif kinds := kinds - self._allowed(key):
                    raise _diverged(key, min(kinds), values.dtype, step)
            yield chunk

    def _allowed(self, key: str) -> set[str]:
        """A model may begin with such values, as a mask of -inf does."""
        if key not in self._at_start:
            self._at_start[key] = self._initial_kinds(key)
        return self._at_start[key]

    def _initial_kinds(self, key: str) -> set[str]:
        model, name = self._job.model, key.partition("/")[2]
        if key.startswith(BUFFERS):
            return _kinds(to_host(model.named_buffers()[name]))
        weight = model.named_weights()[name]
        if weight.is_sparse and not weight.is_given:  # it may be too large to draw
            return set()
        return _kinds(weight.initial(self._job.seed, name))


def _kinds(values: np.ndarray) -> set[str]:
    if values.dtype.kind != "f" or np.isfinite(values).all():
        return set()
    return {kind for kind, test in _TESTS.items() if test(values).any()}


def _diverged(key: str, kind: str, dtype: np.dtype, step: int) -> FloatingPointError:
    what, advice = "weight", "Lower the learning rate, clip the gradients"
    if key.startswith(BUFFERS):
        what, advice = "buffer", "Check what is assigned to it, scale the inputs"
    return FloatingPointError(
        f"The {what} {key.partition('/')[2]!r} is not finite after step {step:,}: it holds {kind}, "
        f"as an update overflowed {dtype} or divided by zero. That step is not saved, and earlier "
        f"checkpoints are kept. {advice}, or use a wider dtype."
    )

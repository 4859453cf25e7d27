"""The seam between the trainer and a user's model, and the kinds of model behind it."""

from collections.abc import Callable
from typing import Any

from workers.job import Job
from workers.models.model import Arrays, Gradients, Model, OnDelta, OnMissing, ReadRows
from workers.models.tape_model import TapeModel

__all__ = ["Arrays", "Gradients", "Model", "OnDelta", "OnMissing", "ReadRows", "model_for"]


def model_for(
    job: Job, module: Any, *, compile: bool = False, on_eager: Callable[[str], None] | None = None
) -> Model:
    """The right kind of `Model` for `module`, which is the job's model or a copy of it.

    `on_eager` is told why a function that was to be compiled runs eagerly.
    """
    return TapeModel(job, module, compile, on_eager)

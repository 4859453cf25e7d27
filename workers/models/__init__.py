"""The model interface, and the kinds of model behind it."""

from typing import Any

from workers.job import Job
from workers.models.base import Model
from workers.models.eager import EagerModel


def model_for(job: Job, module: Any) -> Model:
    """The right kind of `Model` for `module`, which is the job's model or a copy of it."""
    return EagerModel(job, module)

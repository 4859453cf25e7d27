"""The seam between the trainer and a user's model, and the kinds of model behind it.

The driver sees a model as a `ModelSnapshot`, and a worker as a `Model`. Only this file tells the
kinds apart, and it imports PyTorch only for a module that is PyTorch's.
"""

from collections.abc import Callable
from typing import Any

from tapes import nn
from workers.job import Job
from workers.models.model import Arrays, Gradients, Model, OnDelta, OnMissing, ReadRows
from workers.models.snapshot import ModelSnapshot
from workers.models.tape_model import TapeModel
from workers.models.tape_snapshot import TapeSnapshot

__all__ = [
    "Arrays",
    "Gradients",
    "Model",
    "ModelSnapshot",
    "OnDelta",
    "OnMissing",
    "ReadRows",
    "kind_of",
    "model_for",
    "require_tapes",
    "snapshot_of",
]


def kind_of(model: Any) -> type[ModelSnapshot]:
    """Of a user's module, or of a snapshot."""
    if isinstance(model, nn.Module | TapeSnapshot):
        return TapeSnapshot
    from workers.models.pytorch.snapshot import TorchSnapshot

    return TorchSnapshot


def snapshot_of(model: Any) -> ModelSnapshot:
    """A user's module as it is now. A snapshot is returned as it is."""
    kind = kind_of(model)
    return model if isinstance(model, kind) else kind(model)


def require_tapes(model: Any, feature: str, advice: str) -> None:
    if kind_of(model) is not TapeSnapshot:
        raise ValueError(f"{feature} traces tapes, so it cannot take a PyTorch module. {advice}")


def model_for(
    job: Job, module: Any, *, compile: bool = False, on_eager: Callable[[str], None] | None = None
) -> Model:
    """The right kind of `Model` for `module`: a user's module, or a snapshot's working model.

    `on_eager` is told why a function that was to be compiled runs eagerly.
    """
    if isinstance(module, nn.Module):
        return TapeModel(job, module, compile, on_eager)
    from workers.models.pytorch.model import TorchModel

    snapshot: Any = snapshot_of(module)
    return TorchModel(job, snapshot)

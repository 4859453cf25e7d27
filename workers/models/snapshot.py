"""What the driver knows of a user's model: its arrays by name, and how to make it again."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Protocol, Self

import numpy as np

from tapes import Weight
from workers.models.model import Arrays


class ModelSnapshot(Protocol):
    """A model as it was when a run began. It is pickled to each worker."""

    draws_alike_on_devices: ClassVar[bool]  # whether dropout is the same on a CPU and a GPU
    trains_on_one_row: ClassVar[bool]  # whether all of its library's layers do, batch norm too

    def __init__(self, module: Any) -> None:
        """Refuses a module that cannot be trained."""

    def copy(self) -> Self:
        """One whose weights may be given other values."""

    def weights(self) -> Mapping[str, Weight]:
        """Each once, frozen ones included, in the same order in every process."""

    def buffers(self) -> Mapping[str, np.ndarray]:
        """The initial values of those that the leader keeps from the start."""

    def saved_names(self) -> Mapping[str, str]:
        """The names in the weights file, each with that of its weight or buffer."""

    def layers(self) -> dict[str, str]:
        """The name of each module's class."""

    def embeddings(self) -> set[str]:
        """The weights that may have more rows than in the run that they start from."""

    def libraries(self) -> dict[str, str]:
        """This process's versions of further libraries that decide the model's bits."""

    def statistics_folder(self) -> Callable[[Arrays, Arrays], Arrays]:
        """The leader's function from the buffers and a step's statistics to the new buffers."""

    def working_model(self, seed: int) -> Any:
        """What `model_for` takes in a worker."""

    def module(self) -> Any:
        """A new module of the user's own class."""

    @staticmethod
    def trainable(module: Any) -> dict[str, bool]:
        """For each array that a user's module stores as a weight, whether it is trained."""

    @staticmethod
    def restore(module: Any, arrays: Mapping[str, np.ndarray]) -> None:
        """Put the arrays of a weights file into a user's module, or raise `MismatchError`."""


class MismatchError(ValueError):
    """Its text says how a module differs from a weights file."""

    @classmethod
    def check(cls, missing: set[str], unexpected: list[str]) -> None:
        if missing or unexpected:
            raise cls(
                f"the run has no weights for {sorted(missing)}, "
                f"and the model no place for {unexpected}."
            )


def copy_with(module: Any, replacements: dict[int, Any]) -> Any:
    """A deep copy, in which each object with one of those ids is replaced."""
    try:
        return copy.deepcopy(module, replacements)
    except TypeError as error:
        raise TypeError(
            f"The model cannot be pickled or copied, and each worker needs its own: {error}. "
            "Keep open files, locks and generators out of its attributes."
        ) from error

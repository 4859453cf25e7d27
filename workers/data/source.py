"""The interfaces through which the plan and the workers get a job's data."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np

from tapes.core.scope import MakeRng
from workers.data.columns import Arrays


class Dataset(ABC):
    """Picklable rows. A batch is made of fresh, writable, C-contiguous arrays."""

    length: int
    runs_users_code = True  # whether reading a batch may, and so may draw random numbers

    @property
    def columns(self) -> Arrays | None:
        """The whole columns, where all of them are in memory."""
        return None

    def __len__(self) -> int:
        return self.length

    @abstractmethod
    def __getitem__(self, indices: np.ndarray) -> dict[str, Any]: ...


class DataSource(Protocol):
    """The training rows of each (step, slot), both counted from 0.

    - Every answer is a pure function of the data, the job's settings and the arguments. Any process
      may ask for any slot, in any order and more than once: that is how a lost slot is recomputed
      and a run resumes. State may only be a cache.
    - The slots of an epoch's steps hold every row exactly once. A slot may be empty.
    - A source is pickled to each worker, and its answers must never change between releases.
    """

    steps_per_epoch: int
    validation: "ValidationSource"

    def epoch(self, step: int) -> int:
        return step // self.steps_per_epoch

    def rows(self, step: int, slot: int) -> np.ndarray:
        """The numbers of the slot's rows. This reads no data."""

    def load(self, rows: np.ndarray, step: int, slot: int) -> Mapping[str, Any]:
        """Any rows as fresh arrays, collated, and transformed with this slot's random stream."""

    def rng(self, step: int, slot: int) -> MakeRng:
        """Makes the model's random stream for the slot."""


class ValidationSource(Protocol):
    """Every validation row once and in order, in `len()` slots."""

    data: Any

    def __len__(self) -> int: ...

    def rows(self, slot: int) -> np.ndarray: ...

    def load(self, rows: np.ndarray) -> Mapping[str, Any]: ...

    def rng(self, slot: int) -> MakeRng: ...

"""`Job(ema=...)`: the exponential moving average of a shard's dense weights."""

import numpy as np

from parameter_server.storage.checkpoints import EMA
from parameter_server.storage.sharding import Piece
from tapes.devices import Array, array_module


class MovingAverage:
    """State: each piece's average, in at least float32, as float16 would round its changes to 0."""

    def __init__(self, pieces: list[Piece], memory: Array, decay: float) -> None:
        self._pieces, self._decay, self._module = pieces, decay, array_module(memory)
        self._weights = {piece.name: piece.of(memory) for piece in pieces}
        self._averages = {
            name: self._module.zeros(weight.shape, np.promote_types(weight.dtype, np.float32))
            for name, weight in self._weights.items()
        }

    def saved(self) -> dict[str, dict[str, Array]]:
        """Each weight's average, under its key in a checkpoint."""
        return {name: {EMA + name: average} for name, average in self._averages.items()}

    def initialise(self) -> None:
        for name, average in self._averages.items():
            average[...] = self._weights[name]

    def update(self, steps: float) -> None:
        """Follow an update that stands for that many steps: the decay is a step's in any mode."""
        share = 1 - self._decay**steps
        for name, average in self._averages.items():
            weight = self._weights[name]
            with np.errstate(invalid="ignore"):  # a mask may hold infinities
                change = self._module.where(weight == average, 0, weight - average)
            change *= share
            average += change

    def span(self, bucket: int, where: slice) -> Array:
        """This shard's bytes of a bucket, with the averages in place of the weights."""
        data = self._module.zeros(where.stop - where.start, np.uint8)
        for piece in self._pieces:
            if piece.bucket == bucket:
                piece.spec.at(data, piece.offset - where.start)[...] = self._averages[piece.name]
        return data

"""The order of rows in each epoch. Stored runs resume in it, so it must never change.

Each row gets a raw draw of PCG64, which unlike `permutation` NumPy promises never to change. The
draw's low bits are replaced by the row's number, and the rows go in the order of these keys.
"""

import math
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

_KEYS_AT_ONCE = 2**16
_LEAST_PIECE_ROWS = 2**21
_MOST_PIECES = 4  # each takes a pass over all the draws
_PIECES_KEPT = 3  # the one in use, the next, and the last for a slot that lags


def shuffled(count: int, seed: np.random.SeedSequence) -> np.ndarray:
    """A whole permutation at once."""
    return _OrderPiece(count, seed, 0, 1).finish().astype(np.int64)


class EpochOrders:
    """Any part of any epoch's order, without holding a whole one or pausing to make it.

    An order is cut into pieces by ranges of keys. While one piece is read, the next, which may be
    the next epoch's first, is made at the same pace. State: `_pieces`, a cache that is not pickled.
    """

    def __init__(self, count: int, seed_of: Callable[[int], np.random.SeedSequence]) -> None:
        self._count, self._seed_of = count, seed_of
        self._per_epoch = min(max(1, count // _LEAST_PIECE_ROWS), _MOST_PIECES)
        self._pieces: dict[int, _OrderPiece] = {}  # numbered through all epochs, least recent first
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return EpochOrders, (self._count, self._seed_of)

    def rows(self, epoch: int, first: int, last: int) -> np.ndarray:
        """The rows at the places from `first` up to `last`."""
        rows, place = np.empty(last - first, np.int64), first
        # Keys are uniform, so this is the right piece or its neighbour.
        number = epoch * self._per_epoch + first * self._per_epoch // self._count
        with self._lock:
            # Out of the cache while it is in use: an interrupt must not leave a half-made piece.
            pieces, self._pieces = self._pieces, {}
            while place < last:
                piece = self._piece(pieces, number)
                order = piece.finish()
                if place < piece.start:
                    number -= 1
                    continue
                part = order[place - piece.start : last - piece.start]
                rows[place - first :][: len(part)] = part
                place, number = place + len(part), number + 1
                if place == last:
                    self._piece(pieces, number).advance((place - piece.start) / len(order))
            self._pieces = pieces
        return rows

    def _piece(self, pieces: dict[int, "_OrderPiece"], number: int) -> "_OrderPiece":
        if (piece := pieces.pop(number, None)) is None:
            epoch, index = divmod(number, self._per_epoch)
            piece = _OrderPiece(self._count, self._seed_of(epoch), index, self._per_epoch)
        pieces[number] = piece
        if len(pieces) > _PIECES_KEPT:
            del pieces[next(iter(pieces))]
        return piece


class _OrderPiece:
    """The rows whose keys lie in the range `index` of `ranges`, put in order a little at a time.

    State: `_work` is the generator that sorts, and `_done` its progress. Once it has finished,
    `_order` has the rows, and `start` is their place in the epoch: the number of lesser keys.
    """

    def __init__(self, count: int, seed: np.random.SeedSequence, index: int, ranges: int) -> None:
        self.start = 0
        self._order: np.ndarray = np.empty(0, np.uint32 if count <= 2**32 else np.int64)
        self._done, self._work = 0.0, self._make(count, seed, index, ranges)

    def advance(self, share: float) -> None:
        """Do at least that share of the work."""
        while self._done < share:
            self._done = next(self._work, math.inf)

    def finish(self) -> np.ndarray:
        self.advance(math.inf)
        return self._order

    def _make(
        self, count: int, seed: np.random.SeedSequence, index: int, ranges: int
    ) -> Iterator[float]:
        """Yields the share that is done. The drawing counts as half, the sorting as half."""
        generator, low_bits = np.random.PCG64(seed), (1 << count.bit_length()) - 1
        # Bounds without low bits, so that a draw lies in the same range as its key.
        least, limit = ((i << 64) // ranges & ~low_bits for i in (index, index + 1))
        keys, size = np.empty(count // ranges + count // 256, np.uint64), 0
        for row in range(0, count, _KEYS_AT_ONCE):
            draws = generator.random_raw(min(_KEYS_AT_ONCE, count - row))
            is_lesser = draws < least
            self.start += int(np.count_nonzero(is_lesser))
            found = np.flatnonzero((draws <= limit - 1) ^ is_lesser)
            if (end := size + len(found)) > len(keys):
                keys = np.resize(keys, 2 * end)
            keys[size:end] = draws[found] & ~np.uint64(low_bits) | (found + row).astype(np.uint64)
            size = end
            yield row / count / 2
        self._order = np.empty(size, self._order.dtype)
        done, unsorted = 0.0, [(0, size)]
        work = size * (1 + math.ceil(math.log2(max(1, size / _KEYS_AT_ONCE))))
        while unsorted:
            first, last = unsorted.pop()
            part, half = keys[first:last], (last - first) // 2
            if len(part) > _KEYS_AT_ONCE:
                part.partition(half)
                unsorted += [(first, first + half), (first + half, last)]
            else:
                part.sort()
                self._order[first:last] = part & np.uint64(low_bits)
            done += len(part) / max(work, 1)
            yield (1 + done) / 2

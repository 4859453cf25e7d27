"""The order of a stream's rows. Stored runs resume in it, so it must never change.

An epoch lays the row groups end to end in a random order, shuffles the rows within each block, and
starts at a random row of that ring. The ring is cut into lanes, and every batch takes its next few
rows from each. So a batch mixes as many files as there are lanes, while each lane reads its files
from front to back. A slot is a part of the batch, so it needs only some of the lanes.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from workers.data.shuffling import shuffled
from workers.data.streams.dataset import Stream

_LANES = 16  # with up to this many slots, the batches do not depend on their number

# From an epoch, and 0 for its ring or else the number of a block, counted from 1.
_SeedOf: TypeAlias = Callable[[int, int], np.random.SeedSequence]


class _Ring(NamedTuple):
    blocks: list[int]  # their numbers in the stream
    starts: list[int]  # the place of each, and the end of the last
    turn: int  # the place at which the first lane starts


class LaneOrder:
    """Any part of any epoch's order, from the footers alone. State: caches that are not pickled."""

    def __init__(self, stream: Stream, batch_size: int, slots: int, seed_of: _SeedOf) -> None:
        self._arguments = stream, batch_size, slots, seed_of
        self._batch_size = batch_size
        self._lanes = min(max(_LANES, slots), batch_size)
        self.stream = stream.with_room(self._lanes, batch_size)
        self._full_steps, self._rest = divmod(len(stream), batch_size)
        self._ring = lru_cache(3)(partial(_make_ring, stream, seed_of))
        self._shuffled = lru_cache(2 * self._lanes + 2)(partial(_shuffle_block, stream, seed_of))

    def __reduce__(self) -> tuple[Any, ...]:
        return LaneOrder, self._arguments

    def rows(self, epoch: int, first: int, last: int) -> np.ndarray:
        """The rows at the places from `first` up to `last`, which lie in one batch."""
        ring, parts = self._ring(epoch), [np.empty(0, np.int64)]
        for _, start, stop in self._spans(first, last):
            for index, begin, end in self._pieces(ring, start, stop):
                parts.append(self._shuffled(epoch, ring.blocks[index])[begin:end])
        return np.concatenate(parts)

    def prefetch(self, epoch: int, first: int, last: int) -> None:
        """Start to decode what the lanes of those places need next, after this block or batch."""
        ring, numbers = self._ring(epoch), []
        for lane, start, stop in self._spans(first, last):
            *_, (index, _, end) = self._pieces(ring, start, stop)
            left_in_block = ring.starts[index + 1] - ring.starts[index] - end
            ahead, lane_end = stop + left_in_block, self._lane_start(lane + 1)
            of, until = ring, min(ahead + stop - start, lane_end)
            if ahead >= lane_end:
                self.stream.stop_after(ring.blocks[index])
                of, ahead = self._ring(epoch + 1), self._lane_start(lane)
                until = ahead + stop - start
            numbers += [of.blocks[index] for index, _, _ in self._pieces(of, ahead, until)]
        self.stream.prefetch(numbers)

    def _spans(self, first: int, last: int) -> Iterator[tuple[int, int, int]]:
        """Each lane that has some of those places, and where they lie from the first lane on."""
        step, begin = divmod(first, self._batch_size)
        size, end = (
            self._batch_size if step < self._full_steps else self._rest,
            begin + last - first,
        )
        while begin < end:
            lane = begin * self._lanes // size
            width = self._cut(self._batch_size, lane + 1) - self._cut(self._batch_size, lane)
            shift = self._lane_start(lane) + step * width - self._cut(size, lane)
            stop = min(end, self._cut(size, lane + 1))
            yield lane, begin + shift, stop + shift
            begin = stop

    def _cut(self, size: int, lane: int) -> int:
        """Where a lane's share of a batch begins."""
        return -(-size * lane // self._lanes)

    def _lane_start(self, lane: int) -> int:
        return self._full_steps * self._cut(self._batch_size, lane) + self._cut(self._rest, lane)

    def _pieces(self, ring: _Ring, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        """The blocks that a span covers, by their index in the ring, and the part of each."""
        while start < stop:
            place = (start + ring.turn) % len(self.stream)
            index = bisect_right(ring.starts, place) - 1
            count = min(stop - start, ring.starts[index + 1] - place)
            yield index, place - ring.starts[index], place - ring.starts[index] + count
            start += count


def _make_ring(stream: Stream, seed_of: _SeedOf, epoch: int) -> _Ring:
    groups: dict[tuple[int, int], list[int]] = {}
    for number, block in enumerate(stream.blocks):
        groups.setdefault((block.file, block.group), []).append(number)
    (order, turn), runs = seed_of(epoch, 0).spawn(2), list(groups.values())
    blocks = [number for group in shuffled(len(runs), order) for number in runs[group]]
    starts = np.cumsum([0, *(stream.blocks[number].rows for number in blocks)])
    return _Ring(blocks, starts.tolist(), int(turn.generate_state(1, np.uint64)[0]))


def _shuffle_block(stream: Stream, seed_of: _SeedOf, epoch: int, number: int) -> np.ndarray:
    order = shuffled(stream.blocks[number].rows, seed_of(epoch, number + 1))
    return order + int(stream.starts[number])

"""The order of a stream's rows. Stored runs resume in it, so it must never change.

An epoch lays the row groups end to end in a random order, shuffles the rows within each block, and
starts at a random row of that ring. The ring is cut into lanes, and every batch takes its next few
rows from each. So a batch mixes as many files as there are lanes, while each lane reads its files
from front to back. A slot is a part of the batch, so it needs only some of the lanes.
"""

from bisect import bisect_right
from collections.abc import Callable
from functools import lru_cache, partial
from itertools import accumulate
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from workers.data.shuffling import shuffled
from workers.data.streams.blocks import BlockCache, BlockKey, Decoded, join
from workers.data.streams.dataset import Reader, Stream, read_columns

_LANES = 16  # with up to this many slots, the batches do not depend on their number

# From an epoch, and 0 for its ring or else the number of a block, counted from 1.
_SeedOf: TypeAlias = Callable[[int, int], np.random.SeedSequence]
_Piece: TypeAlias = tuple[BlockKey, slice]  # a shuffled block, and some of its places


class _Span(NamedTuple):
    """Some of a lane's rows in one batch. Places count from the start of the first lane."""

    start: int
    stop: int
    lane_start: int
    lane_stop: int


class _Ring:
    """One epoch's blocks."""

    def __init__(self, stream: Stream, seed_of: _SeedOf, epoch: int) -> None:
        groups: dict[tuple[int, int], list[BlockKey]] = {}
        for number, block in enumerate(stream.blocks):
            groups.setdefault((block.file, block.group), []).append(BlockKey(number, epoch))
        (order, turn), runs = seed_of(epoch, 0).spawn(2), list(groups.values())
        self._keys = [key for group in shuffled(len(runs), order) for key in runs[group]]
        self._starts = [0, *accumulate(stream.blocks[key.number].rows for key in self._keys)]
        self._turn = int(turn.generate_state(1, np.uint64)[0]) % len(stream)

    def pieces(self, start: int, stop: int) -> list[_Piece]:
        pieces, starts = [], self._starts
        while start < stop:
            place = (start + self._turn) % starts[-1]
            index = bisect_right(starts, place) - 1
            begin, count = place - starts[index], min(stop - start, starts[index + 1] - place)
            pieces.append((self._keys[index], slice(begin, begin + count)))
            start += count
        return pieces


class StreamOrder:
    """Any part of any epoch's order, known from the footers alone, and its batch.

    A part is an epoch and its places from `first` up to `last`, which lie in one batch.
    State: caches of rings, of the blocks' orders and of the blocks. None is pickled.
    """

    def __init__(self, stream: Stream, batch_size: int, slots: int, seed_of: _SeedOf) -> None:
        self._arguments = stream, batch_size, slots, seed_of
        self._stream, self._batch_size = stream, batch_size
        self._full_steps, rest = divmod(len(stream), batch_size)
        lanes = min(max(_LANES, slots), batch_size)
        # Where each lane's share begins in a full batch, and in the last, short one.
        self._cuts, self._last_cuts = (
            [-(-size * lane // lanes) for lane in range(lanes + 1)] for size in (batch_size, rest)
        )
        cuts = zip(self._cuts, self._last_cuts, strict=True)
        self._lane_starts = [self._full_steps * cut + last_cut for cut, last_cut in cuts]
        self._ring = lru_cache(3)(partial(_Ring, stream, seed_of))
        self._order = lru_cache(3 * lanes)(partial(_block_order, stream, seed_of))
        self._reader = stream.contents.reader.for_lanes(lanes)
        decode = partial(_decode, stream, self._reader, self._order)
        self._cache = BlockCache(decode, stream.blocks)

    def __reduce__(self) -> tuple[Any, ...]:
        return StreamOrder, self._arguments

    def rows(self, epoch: int, first: int, last: int) -> np.ndarray:
        ring, starts = self._ring(epoch), self._stream.starts
        parts = [
            self._order(key)[places] + starts[key.number]
            for span in self._spans(first, last)
            for key, places in ring.pieces(span.start, span.stop)
        ]
        return np.concatenate(parts) if parts else np.empty(0, np.int64)

    def read(self, slot: int, epoch: int, first: int, last: int, *, ahead: bool) -> dict[str, Any]:
        """With `ahead`, the blocks that come next in these lanes are started too."""
        ring, pieces, following, ending = self._ring(epoch), [], [], []
        for start, stop, lane_start, lane_stop in self._spans(first, last):
            pieces += ring.pieces(start, stop)
            key, places = pieces[-1]
            block = self._stream.blocks[key.number]
            if (after := stop + block.rows - places.stop) < lane_stop:
                following += ring.pieces(after, min(after + stop - start, lane_stop))
            else:
                following += self._ring(epoch + 1).pieces(lane_start, lane_start + stop - start)
                ending.append(block)
        keys = [key for key, _ in pieces], [key for key, _ in following if ahead]
        blocks = self._cache.get(slot, *keys)
        for block in ending:
            self._reader.stop_after(block)
        return join([each.take(places) for each, (_, places) in zip(blocks, pieces, strict=True)])

    def _spans(self, first: int, last: int) -> list[_Span]:
        step, begin = divmod(first, self._batch_size)
        cuts, starts = self._cuts if step < self._full_steps else self._last_cuts, self._lane_starts
        end, spans = begin + last - first, []
        while begin < end:
            lane = bisect_right(cuts, begin) - 1
            shift = starts[lane] + step * (self._cuts[lane + 1] - self._cuts[lane]) - cuts[lane]
            stop = min(end, cuts[lane + 1])
            spans.append(_Span(begin + shift, stop + shift, starts[lane], starts[lane + 1]))
            begin = stop
        return spans


def _block_order(stream: Stream, seed_of: _SeedOf, key: BlockKey) -> np.ndarray:
    return shuffled(stream.blocks[key.number].rows, seed_of(key.epoch, key.number + 1))


def _decode(
    stream: Stream, reader: Reader, order: Callable[[BlockKey], np.ndarray], key: BlockKey
) -> Decoded:
    return Decoded(
        read_columns(reader, stream.contents.convert, stream.blocks[key.number]), order(key)
    )

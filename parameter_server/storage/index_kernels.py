"""A hash index from keys to places, with linear probing. This imports Numba, so import it late.

An index is uint64s: a header, then buckets. A bucket is 0, or a key's 32-bit tag and its place from
1. Buckets are in the order of their tags but for probing, so a partition's keys lie together, and
moving an entry needs no key. The keys are in an array of their own, by place.

A superseded worker may read while the server writes. It gets nonsense then, but stays in bounds.
"""

import numpy as np

from tapes.devices import Array
from tapes.devices.jit import inlined, kernel
from tapes.devices.parallel import parallel_for
from tapes.devices.simd import prefetch
from tapes.kernels import mix

LINE = HEADER = 8  # the buckets are whole lines
BUCKETS, FIRST_TAG, SCALE, PLACES = range(4)  # the last is the length of the arrays by place

_AHEAD = 16  # keys being prefetched at a time, as each one misses every cache
_SHARE = 1 << 10  # keys that are worth a thread
_ONE, _HALF, _LOW = np.uint64(1), np.uint64(32), np.uint64(0xFFFFFFFF)
_ALL = ~np.uint64(0)
_READ_INDEX, _READ_KEYS, _READ_ROWS = (
    f'Array({kind}, "C", readonly=True, aligned=False)'
    for kind in ("uint64, 1", "int64, 1", "float32, 2")
)

# Numba would count references to each array at each call, which takes longer than a probe.
# Whatever calls `_open` must not count them either, or it would free the array.
_inner = kernel(forceinline=True, no_cpython_wrapper=True, _nrt=False)
_mix = inlined(mix)


@_inner
def _open(index: Array) -> tuple[Array, Array, Array]:
    size = max(min(int(np.int64(index[BUCKETS])), len(index) - HEADER) & -LINE, LINE)
    return index[HEADER : HEADER + size], index[FIRST_TAG], index[SCALE]


@_inner
def _tag(key: int) -> Array:
    return _mix(np.uint64(key)) >> _HALF


@_inner
def _home(tag: Array, buckets: Array, first: Array, scale: Array) -> Array:
    """Where probing starts: at a cache line, which then nearly always settles the search."""
    return min((tag - first) * scale >> _HALF, np.uint64(len(buckets) - 1)) & ~np.uint64(LINE - 1)


@_inner
def _next(at: Array, buckets: Array) -> Array:
    return at + _ONE if at + _ONE < np.uint64(len(buckets)) else np.uint64(0)


@_inner
def _prefetch(array: Array, row: int) -> None:
    prefetch(np.int64(array.ctypes.data) + np.int64(row) * array.strides[0])


@_inner
def _probe(key: int, at: Array, buckets: Array, keys: Array) -> int:
    """The key's place, or -1."""
    tag = _tag(key)
    for _ in range(len(buckets)):
        entry = buckets[at]
        if entry == 0:
            break
        place = (entry & _LOW) - _ONE
        if entry >> _HALF == tag and place < np.uint64(len(keys)) and keys[place] == key:
            return int(np.int64(place))
        at = _next(at, buckets)
    return -1


@kernel(no_cpython_wrapper=True, _nrt=False)
def _find_range(
    start: int, stop: int, index: Array, keys: Array, wanted: Array, places: Array
) -> None:
    """In passes, so that each can prefetch what the one before has located."""
    buckets, first, scale = _open(index)
    own, last = range(np.uint64(start), np.uint64(stop)), np.uint64(stop - 1)
    for i in own:
        places[i] = _home(_tag(wanted[i]), buckets, first, scale)
    for i in own:  # a guess from the tags in one line, with no branch to mispredict
        _prefetch(buckets, places[min(i + np.uint64(2 * _AHEAD), last)])
        home, tag, guess = np.uint64(places[i]), _tag(wanted[i]) << _HALF, _ALL
        for j in range(np.uint64(LINE)):
            guess = min(guess, (buckets[home + j] ^ tag) - _ONE)
        is_full = buckets[home + np.uint64(LINE - 1)] != 0
        places[i] = np.int64(guess) if guess < np.uint64(len(keys)) else -1 - is_full
    for i in own:
        _prefetch(keys, places[min(i + np.uint64(2 * _AHEAD), last)])
        if places[i] < -1 or (places[i] >= 0 and keys[np.uint64(places[i])] != wanted[i]):
            home = _home(_tag(wanted[i]), buckets, first, scale)
            places[i] = _probe(wanted[i], home, buckets, keys)


@kernel(no_cpython_wrapper=True)
def _absent(places: Array) -> Array:
    which, count = np.empty(len(places), np.int64), 0
    for i in range(len(places)):
        which[count] = i
        count += places[i] < 0
    return which[:count]


@kernel(signature=f"({_READ_INDEX}, {_READ_KEYS}, {_READ_KEYS})")
def find(index: Array, keys: Array, wanted: Array) -> tuple[Array, Array]:
    """Each wanted key's place, or -1; and which of them have none."""
    places = np.empty(len(wanted), np.int64)
    parallel_for(_find_range, len(wanted), _SHARE, (index, keys, wanted, places))
    return places, _absent(places)


@kernel(no_cpython_wrapper=True, _nrt=False)
def _read_range(
    start: int,
    stop: int,
    index: Array,
    keys: Array,
    rows: Array,
    wanted: Array,
    places: Array,
    out: Array,
) -> None:
    _find_range(start, stop, index, keys, wanted, places)
    for i in range(np.uint64(start), np.uint64(stop)):
        ahead = places[min(np.int64(i) + _AHEAD, stop - 1)] * rows.strides[0]
        ahead += np.int64(rows.ctypes.data)
        for line in range(ahead & -64, ahead + min(rows.strides[0], 512), 64):
            prefetch(line)
        if places[i] < 0:
            for j in range(np.uint64(rows.shape[1])):
                out[i, j] = 0
            continue
        place = np.uint64(places[i])
        for j in range(np.uint64(rows.shape[1])):
            out[i, j] = rows[place, j]


@kernel(signature=f"({_READ_INDEX}, {_READ_KEYS}, {_READ_ROWS}, {_READ_KEYS}, float32[:, ::1])")
def read(index: Array, keys: Array, rows: Array, wanted: Array, out: Array) -> Array:
    """Copy each wanted key's row to `out`, or zeros. Returns which of them have none."""
    places = np.empty(len(wanted), np.int64)
    given = index, keys[: len(rows)], rows, wanted, places, out
    parallel_for(_read_range, len(wanted), _SHARE, given)
    return _absent(places)


@_inner
def _put(entry: Array, buckets: Array, first: Array, scale: Array) -> None:
    at = _home(entry >> _HALF, buckets, first, scale)
    while buckets[at]:
        at = _next(at, buckets)
    buckets[at] = entry


@kernel(signature="void(uint64[::1], uint64[::1])", _nrt=False)
def refill(index: Array, entries: Array) -> None:
    buckets, first, scale = _open(index)
    for entry in entries:
        _put(entry, buckets, first, scale)


@kernel(signature=f"void(uint64[::1], int64[::1], {_READ_KEYS}, {_READ_KEYS})", _nrt=False)
def insert(index: Array, keys: Array, new: Array, places: Array) -> None:
    """Give absent keys these vacant places. The index has room."""
    buckets, first, scale = _open(index)
    for i in range(len(new)):
        _prefetch(buckets, _home(_tag(new[min(i + _AHEAD, len(new) - 1)]), buckets, first, scale))
        keys[places[i]] = new[i]
        _put(_tag(new[i]) << _HALF | np.uint64(places[i] + 1), buckets, first, scale)


@kernel(signature=f"void(uint64[::1], {_READ_KEYS}, {_READ_KEYS})", _nrt=False)
def remove(index: Array, keys: Array, places: Array) -> None:
    """Take out these keys, which are at these places. Later entries move up, leaving no gap."""
    buckets, first, scale = _open(index)
    for i in range(len(keys)):
        _prefetch(buckets, _home(_tag(keys[min(i + _AHEAD, len(keys) - 1)]), buckets, first, scale))
        gap = _home(_tag(keys[i]), buckets, first, scale)
        while buckets[gap] & _LOW != np.uint64(places[i] + 1):
            gap = _next(gap, buckets)
        at = _next(gap, buckets)
        while buckets[at]:
            home = _home(buckets[at] >> _HALF, buckets, first, scale)
            stays = gap < home <= at if gap < at else not at < home <= gap
            if not stays:
                buckets[gap], gap = buckets[at], at
            at = _next(at, buckets)
        buckets[gap] = 0


@kernel(signature="void(uint64[::1], uint64, uint64, int64[::1])", _nrt=False)
def places_between(index: Array, least: Array, greatest: Array, places: Array) -> None:
    """List the places of the keys whose tags are in that range. `places` has just the room."""
    buckets, first, scale = _open(index)
    found, at = 0, _home(least, buckets, first, scale)
    while found < len(places):
        places[found] = np.int64(buckets[at] & _LOW) - 1
        found += (buckets[at] != 0) & (least <= buckets[at] >> _HALF <= greatest)
        at = _next(at, buckets)

"""Finding distinct keys by hashing, and drawing their rows."""

import numpy as np

from tapes.devices import Array
from tapes.devices.jit import inlined, kernel
from tapes.kernels import keys as plain
from tapes.kernels.cpu.operands import any_c_array
from tapes.kernels.keys import FRACTION_BITS, GAMMA

plain.distinct_keys.dtype = plain.draw_rows.dtype = np.dtype(np.int64)
plain.distinct_keys.least_size, plain.draw_rows.least_size = 1 << 8, 0

mix = inlined(plain.mix)
_KEYS = any_c_array(1, "int64")


@plain.distinct_keys.register_cpu
def distinct_keys(keys: Array) -> tuple[Array, Array]:
    """Only the distinct keys are sorted, and by value, which is far quicker than an argsort."""
    keys, bits = np.ascontiguousarray(keys), (3 * len(keys)).bit_length()
    slots, found, inverse = np.zeros(1 << bits, np.uint32), np.empty_like(keys), np.empty_like(keys)
    ordered = np.sort(found[: _number(keys, slots, 64 - bits, found, inverse)])
    _renumber(ordered, slots, 64 - bits, found, inverse)
    return ordered, inverse


@kernel(forceinline=True, no_cpython_wrapper=True, _nrt=False)  # so no references are counted
def _slot_of(key: int, slots: Array, shift: int, found: Array) -> Array:
    """Where the key's number, from 1, is or belongs in a hash table with linear probing."""
    slot = mix(np.uint64(key)) >> np.uint64(shift)
    while slots[slot] and found[np.uint64(slots[slot] - 1)] != key:
        slot = (slot + np.uint64(1)) & np.uint64(len(slots) - 1)
    return slot


@kernel(signature=f"int64({_KEYS}, uint32[::1], int64, int64[::1], int64[::1])")
def _number(keys: Array, slots: Array, shift: int, found: Array, numbers: Array) -> int:
    """List the distinct keys in `found`, and number each key by its place there."""
    count = 0
    for i in range(len(keys)):
        slot = _slot_of(keys[i], slots, shift, found)
        is_new = slots[slot] == 0  # with no branch, which would often be mispredicted
        found[count] = keys[i]
        count += is_new
        slots[slot] = count if is_new else slots[slot]
        numbers[i] = slots[slot] - 1
    return count


@kernel(signature="void(int64[::1], uint32[::1], int64, int64[::1], int64[::1])")
def _renumber(ordered: Array, slots: Array, shift: int, found: Array, numbers: Array) -> None:
    ranks = np.empty(len(ordered), np.int64)
    for rank in range(len(ordered)):
        ranks[np.uint64(slots[_slot_of(ordered[rank], slots, shift, found)] - 1)] = rank
    for i in range(len(numbers)):
        numbers[i] = ranks[np.uint64(numbers[i])]


@plain.draw_rows.register_cpu
def draw_rows(keys: Array, seed: int, std: float, rows: Array, places: Array) -> None:
    _draw(keys, seed, std, plain.quantiles(), rows, places)


@kernel(signature=f"void({_KEYS}, int64, float32, float32[::1], float32[:, ::1], {_KEYS})")
def _draw(keys: Array, seed: int, std: float, quantiles: Array, rows: Array, places: Array) -> None:
    width = np.uint64(rows.shape[1])
    pairs, values = np.empty((rows.shape[1] + 1) // 2, np.uint64), np.empty(width, np.float32)
    bits = pairs.view(np.uint32)
    for i in range(len(keys)):
        start, place = mix(np.uint64(keys[i] ^ seed)), np.uint64(places[i])
        for j in range(np.uint64(len(pairs))):
            pairs[j] = mix(start + (j + np.uint64(1)) * GAMMA)
        for j in range(width):  # not straight into `rows`, which for all LLVM knows are `quantiles`
            below = np.uint64(bits[j]) >> np.uint64(FRACTION_BITS)
            low, high = quantiles[below], quantiles[below + np.uint64(1)]
            fraction = np.float32(np.int32(bits[j] & ((1 << FRACTION_BITS) - 1)))
            values[j] = (low + (high - low) * (fraction * np.float32(2.0**-FRACTION_BITS))) * std
        for j in range(width):
            rows[place, j] = values[j]

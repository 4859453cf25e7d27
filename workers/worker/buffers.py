"""Memory in the layout of the dense weights: where deltas are written and weights are read."""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from parameter_server.protocol.messages import Weights
from parameter_server.storage.sharding import Allocate, Layout, Spread, WeightSpec
from tapes import SparseRows
from tapes.devices import Array, ArrayModule, aligned_zeros, array_module, read_only
from tapes.kernels import ALL, move_rows


class DeltaBuffer:
    """The backward pass writes here, and the servers on this node read the same bytes.

    State: the update that it is in use for, the dense deltas, and room for each table's rows.
    """

    def __init__(self, layout: Layout, allocate: Allocate, device: ArrayModule) -> None:
        self.update: int | None = None  # the servers may read it until this is closed
        self._allocate = allocate
        self._shared = shared = allocate(layout.nbytes)
        # For each table's rows. Outgrown ones are kept, as a push on its way may name them.
        self._rooms: dict[str, list[Array]] = {}
        self._is_pinned = False  # only once it is sent: many buffers are spares
        is_local = array_module(shared) is device
        self._local = shared if is_local else device.zeros(layout.nbytes, np.uint8)
        self.views = layout.views(self._local)
        self._spans = [[shared[span] for span in spans] for spans in layout.spans]

    def hold(self, deltas: Mapping[str, Any]) -> dict[str, Any]:
        """The same deltas, with the dense ones all in this buffer."""
        held = dict(deltas)
        for name, delta in deltas.items():
            if delta is not self.views.get(name) and not isinstance(delta, SparseRows):
                held[name] = self.views[name]
                held[name][...] = delta
        return held

    def outgoing(self) -> list[list[Array]]:
        """Each shard's spans, where the servers can read them: from a device, in one transfer."""
        if self._local is not self._shared:
            if not self._is_pinned:
                self._pin(array_module(self._local).cuda.runtime)
            self._local.get(out=self._shared)
        return self._spans

    def split_rows(self, table: str, rows: Array, spread: Spread) -> list[list[Array]]:
        """Each shard's places and rows, the rows where the servers can read them."""
        rooms = self._rooms.setdefault(table, [])
        if not rooms or len(rooms[-1]) < rows.nbytes:
            rooms.append(self._allocate(2 * rows.nbytes))
        room, shares = WeightSpec(rows.shape, rows.dtype).at(rooms[-1]), []
        for which, places in spread:
            own, room = room[: len(places)], room[len(places) :]
            shares.append([places, move_rows(rows, which, own, ALL)])
        return shares

    def _pin(self, runtime: Any) -> None:
        """Let the GPU write straight to the host's bytes, for as long as this buffer lives."""
        self._is_pinned = True
        # Some memory cannot be pinned. CUDA then copies through a buffer of its own.
        with contextlib.suppress(RuntimeError):
            runtime.hostRegister(self._shared.ctypes.data, self._shared.nbytes, 0)
            weakref.finalize(self, _unpin, self._shared, runtime).atexit = False


def _unpin(memory: np.ndarray, runtime: Any) -> None:
    with contextlib.suppress(RuntimeError):  # a GPU that has failed has been reported already
        runtime.hostUnregister(memory.ctypes.data)


class DeltaPool:
    """State: every delta buffer made so far. One that has no update is free."""

    def __init__(self, make: Callable[[], DeltaBuffer]) -> None:
        self._make = make
        self._buffers: list[DeltaBuffer] = []

    def take(self, update: int) -> DeltaBuffer:
        buffer = next((each for each in self._buffers if each.update is None), None)
        if buffer is None:
            self._buffers.append(buffer := self._make())
        buffer.update = update
        return buffer

    def free_all_but(self, updates: list[int]) -> None:
        for buffer in self._buffers:
            if buffer.update not in updates:
                buffer.update = None


class WeightsBuffer:
    """The shards' spans, joined bucket by bucket: in place where they can be, or else in a copy.

    State: the newest message for each span, that copy, and each bucket's version, memory and views.
    """

    def __init__(self, layout: Layout, device: ArrayModule) -> None:
        self._layout, self._device = layout, device
        self._received: list[dict[int, Weights]] = [{} for _ in layout.bounds]  # by shard
        self._own: Array | None = None
        self._versions: dict[int, int] = {}
        self._memories: dict[int, Array] = {}
        self._views: dict[str, Array] = {}

    def add(self, weights: Weights) -> None:
        received = self._received[weights.bucket]
        if (held := received.get(weights.shard)) is None or held.version < weights.version:
            received[weights.shard] = weights

    def has(self, version: int, bucket: int) -> bool:
        versions = [each.version for each in self._received[bucket].values()]
        return versions.count(version) == self._layout.shards

    def views(self, version: int, buckets: Iterable[int]) -> dict[str, Array]:
        """The weights, with those of `buckets` at `version`. It is a new dict if any has moved."""
        for bucket in buckets:
            if self._versions.get(bucket) == version:
                continue
            memory, where = self._join(bucket)
            self._versions[bucket] = version
            if memory is not self._memories.get(bucket):
                self._memories[bucket] = memory
                moved = self._layout.bucket_views(bucket, read_only(memory[where]))
                self._views = self._views | moved
        return self._views

    def _join(self, bucket: int) -> tuple[Array, slice]:
        """Memory with the bucket's bytes, and where in it they are."""
        layout, bounds = self._layout, self._layout.bounds[bucket]
        parts = [self._received[bucket][shard].data for shard in range(layout.shards)]
        if array_module(parts[0]) is self._device:
            base = parts[0].base
            is_whole = getattr(base, "shape", None) == (layout.nbytes,) and base.dtype == np.uint8
            if is_whole and all(part.base is base for part in parts):
                return base, bounds
            if len(parts) == 1:
                return parts[0], slice(None)
        if self._own is None:
            self._own = aligned_zeros(self._device.empty(layout.nbytes, np.uint8))
        for spans, part in zip(layout.spans, parts, strict=True):
            if array_module(part) is self._device:
                self._own[spans[bucket]] = part
            elif len(part):
                self._own[spans[bucket]].set(part)
        return self._own, bounds

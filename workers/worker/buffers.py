"""Memory in the layout of the dense weights: where deltas are written and weights are read."""

import contextlib
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from parameter_server.storage.sharding import Allocate, Layout, Spread, WeightSpec
from tapes import SparseRows
from tapes.devices import Array, ArrayModule, array_module, read_only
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
        self._slices = [shared[where] for where in layout.slices]

    def hold(self, deltas: Mapping[str, Any]) -> dict[str, Any]:
        """The same deltas, with the dense ones all in this buffer."""
        held = dict(deltas)
        for name, delta in deltas.items():
            if delta is not self.views.get(name) and not isinstance(delta, SparseRows):
                held[name] = self.views[name]
                held[name][...] = delta
        return held

    def outgoing(self) -> list[Array]:
        """Each shard's bytes, where the servers can read them: from a device, in one transfer."""
        if self._local is not self._shared:
            if not self._is_pinned:
                self._pin(array_module(self._local).cuda.runtime)
            self._local.get(out=self._shared)
        return self._slices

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
    """The shards' slices as one run of bytes, copied if need be. State: that run and its views."""

    def __init__(self, layout: Layout, device: ArrayModule) -> None:
        self._layout, self._device = layout, device
        self._own: Array | None = None
        self._whole: Array | None = None
        self._version: int | None = None
        self._views: dict[str, Array] = {}

    def views(self, slices: list[Array], version: int) -> dict[str, Array]:
        whole = self._whole if version == self._version else self._join(slices)
        self._version = version
        if whole is not self._whole:
            self._whole, self._views = whole, self._layout.views(read_only(whole))
        return self._views

    def _join(self, slices: list[Array]) -> Array:
        layout, first = self._layout, slices[0]
        if array_module(first) is self._device:
            base = first.base
            is_whole = getattr(base, "shape", None) == (layout.nbytes,) and base.dtype == np.uint8
            if is_whole and all(part.base is base for part in slices):
                return base
            if len(slices) == 1:
                return first
        if self._own is None:
            self._own = self._device.empty(layout.nbytes, np.uint8)
        for where, part in zip(layout.slices, slices, strict=True):
            if array_module(part) is self._device:
                self._own[where] = part
            elif len(part):
                self._own[where].set(part)
        return self._own

"""Memory in the layout of the dense weights: where deltas are written and weights are read."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from parameter_server.storage.sharding import Layout, Spread, WeightSpec
from tapes import SparseRows, Weight
from tapes.devices import Array, ArrayModule, array_module, read_only
from tapes.kernels import ALL, move_rows
from workers.worker.transfers import PinnedMemory


class DeltaBuffer:
    """Backward writes here, and the servers on this node read the same bytes."""

    def __init__(
        self,
        layout: Layout,
        weights: Mapping[str, Weight],
        allocate: Callable[[int], Array],
        device: ArrayModule,
    ) -> None:
        self.update: int | None = None  # the servers may read it until this is closed
        self._allocate = allocate
        self._shared = shared = allocate(layout.nbytes)
        # For each table's rows. Outgrown ones are kept, as a push on its way may name them.
        self._rooms: dict[str, list[Array]] = {}
        self._pinned: PinnedMemory | None = None  # only once it is sent: many buffers are spares
        is_local = array_module(shared) is device
        self._local = shared if is_local else device.zeros(layout.nbytes, np.uint8)
        self.views = layout.views(self._local)
        self.into = {weights[name]: view for name, view in self.views.items()}

    def hold(self, deltas: Mapping[str, Any]) -> dict[str, Any]:
        """The same deltas, with the dense ones all in this buffer."""
        held = dict(deltas)
        for name, delta in deltas.items():
            if not isinstance(delta, SparseRows) and delta is not self.views[name]:
                held[name] = self.views[name]
                held[name][...] = delta
        return held

    def outgoing(self) -> Array:
        """The bytes where the servers can read them: from a device, in one transfer."""
        if self._local is not self._shared:
            self._pinned = self._pinned or PinnedMemory(self._shared, array_module(self._local))
            self._local.get(out=self._shared)
        return self._shared

    def deal(self, table: str, rows: Array, spread: Spread) -> list[list[Array]]:
        """Each shard's places and rows, the rows where the servers can read them."""
        rooms = self._rooms.setdefault(table, [])
        if not rooms or len(rooms[-1]) < rows.nbytes:
            rooms.append(self._allocate(2 * rows.nbytes))
        room, shares = WeightSpec(rows.shape, rows.dtype).at(rooms[-1]), []
        for which, places in spread:
            own, room = room[: len(places)], room[len(places) :]
            shares.append([places, move_rows(rows, which, own, ALL)])
        return shares


class DeltaPool:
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
    """The shards' stretches as one run of bytes: in place if they lie in one, else by a copy."""

    def __init__(self, layout: Layout, device: ArrayModule) -> None:
        self._layout, self._device = layout, device
        self._own: Array | None = None
        self._whole: Array | None = None
        self._version: int | None = None
        self._views: dict[str, Array] = {}

    def views(self, stretches: list[Array], version: int) -> dict[str, Array]:
        whole = self._whole if version == self._version else self._join(stretches)
        self._version = version
        if whole is not self._whole:
            self._whole, self._views = whole, self._layout.views(read_only(whole))
        return self._views

    def _join(self, stretches: list[Array]) -> Array:
        layout, first = self._layout, stretches[0]
        if array_module(first) is self._device:
            base = first.base
            is_whole = getattr(base, "shape", None) == (layout.nbytes,) and base.dtype == np.uint8
            if is_whole and all(stretch.base is base for stretch in stretches):
                return base
            if len(stretches) == 1:
                return first
        if self._own is None:
            self._own = self._device.empty(layout.nbytes, np.uint8)
        for where, stretch in zip(layout.stretches, stretches, strict=True):
            if array_module(stretch) is self._device:
                self._own[where] = stretch
            elif len(stretch):
                self._own[where].set(stretch)
        return self._own

"""State that a slot keeps between steps: local SGD's optimizer, and compression's residuals."""

import math
from bisect import bisect_left
from collections.abc import Mapping
from typing import Any, TypeAlias

from parameter_server.compression import encoded
from parameter_server.protocol.messages import SlotResult, Work
from parameter_server.storage.weights import INDArrayWeights
from tapes.devices import Array, array_module, to_device
from workers.worker.buffers import DeltaBuffer
from workers.worker.replica import Replica

State: TypeAlias = dict[str, Array]


class SlotStates:
    """A slot's new state counts only once its step is applied, so a repeat starts from the old.

    State: each slot's committed state, and its proposed one with the step that proposed it.
    """

    def __init__(self, committed: dict[int, State]) -> None:
        self.committed = committed
        self._proposed: dict[int, tuple[int, State]] = {}

    def draft(self, slot: int) -> State:
        """A state to change. Its arrays are the committed ones: replace them, do not write."""
        return dict(self.committed.get(slot, {}))

    def propose(self, slot: int, step: int, state: State) -> None:
        """The first proposal stands: by the time of a repeat, the weights may have moved on."""
        if slot not in self._proposed or self._proposed[slot][0] < step:
            self._proposed[slot] = step, state

    def commit(self, applied: int) -> None:
        for slot, (step, state) in self._proposed.items():
            if step == applied:
                self.committed[slot] = state


def take_local_steps(
    replica: Replica,
    optimizer: Any,
    start: Mapping[str, Array],
    work: Work,
    slot: int,
    state: State,
    buffer: DeltaBuffer,
) -> tuple[dict[str, Any], list[SlotResult]]:
    """Train a copy of the weights on this slot alone. The delta is `(start - end) * count`."""
    local = INDArrayWeights({name: array.copy() for name, array in start.items()}, optimizer)
    for name, weight in local.items():
        for key, array in weight.state.items():
            if (saved := state.get(f"optimizer/{name}/{key}")) is not None:
                array[...] = to_device(saved, array_module(array))
            state[f"optimizer/{name}/{key}"] = array
    replica.bind_weights({name: weight.data for name, weight in local.items()})
    results: list[SlotResult] = []
    touched: set[str] = set()
    for step in range(work.step, work.step + work.steps):
        deltas, result = replica.train(step, slot, buffer.views)
        try:
            if deltas:
                parts = {name: [delta] for name, delta in buffer.hold(deltas).items()}
                local.apply(parts, result.count, step)
        except FloatingPointError:
            result = result._replace(loss=math.nan)  # the leader stops or skips the round
        touched.update(deltas)
        results.append(result)
    count = sum(result.count for result in results)
    moved = {name: (start[name] - local[name].data) * count for name in start if name in touched}
    return moved, results


def compress(
    compressor: Any, deltas: Mapping[str, Array], weights: Mapping[str, Array], state: State
) -> dict[str, dict[str, Array]]:
    payloads, keys = {}, sorted(state)
    for name, delta in deltas.items():
        prefix, module = f"compression/{name}/", array_module(delta)
        first, last = bisect_left(keys, prefix), bisect_left(keys, f"{prefix}\U0010ffff")
        own = {key.removeprefix(prefix): module.asarray(state[key]) for key in keys[first:last]}
        own = own or dict(compressor.init(weights[name]))
        payloads[name] = encoded(compressor, delta, own)
        state.update((prefix + key, module.asarray(array)) for key, array in own.items())
    return payloads

"""`pull_compression`: a shard sends each update in place of the weights that it led to.

Invariants:

- The shard and every receiver add the same decoded payloads to the same weights, so all copies
  have the same bits. What a payload leaves out stays on the shard, and joins the next.
- The shard assumes that what it sent has arrived. A receiver that finds a gap asks for the weights
  whole, which is also how each one starts.
"""

from collections import deque
from typing import TypeAlias

from parameter_server.compression import Arrays, decoded, encoded
from parameter_server.protocol.config import ServerConfig
from parameter_server.protocol.messages import Changes, Outbox, PullWhole, Weights, server_address
from tapes.devices import Array, array_module, read_only

Payloads: TypeAlias = dict[str, Arrays]  # by weight

_MOST_UPDATES = 64  # that a receiver may have to decode at once
_RESIDUAL = "residual"


class PullEncoder:
    """State: each weight's compressor state; the payloads of the last versions, while they are
    smaller than the weights; and the version last sent to each receiver.
    """

    def __init__(self, config: ServerConfig, shard: int, memory: Array) -> None:
        self._compressor, self._shard = config.pull_compression, shard
        self._names = config.layout.names
        weights = {piece.name: piece.of(memory) for piece in config.layout.pieces[shard]}
        self._nbytes = sum(each.nbytes for each in weights.values())
        self._states: dict[str, Arrays] = {}
        self._without_feedback: set[str] = set()
        for name, weight in weights.items():
            module, given = array_module(weight), self._compressor.init(read_only(weight))
            if not given:
                self._without_feedback.add(name)
                given = {_RESIDUAL: module.zeros_like(weight)}
            self._states[name] = {key: module.array(array) for key, array in given.items()}
        self._recent: deque[tuple[Payloads, int]] = deque(maxlen=_MOST_UPDATES)
        self._sent: dict[str, int] = {}

    def saved(self) -> dict[str, Arrays]:
        """Each weight's state, under its keys in a checkpoint."""
        return {
            name: {f"pull_compression/{name}/{key}": array for key, array in state.items()}
            for name, state in self._states.items()
        }

    def encode(self, changes: dict[str, Array]) -> dict[str, Array]:
        """Record the next version, and return what it really adds to each weight."""
        payloads, added = {}, {}
        for name, change in changes.items():
            payloads[name], added[name] = self._encode(name, change)
        size = sum(array.nbytes for payload in payloads.values() for array in payload.values())
        self._recent.append((payloads, size))
        while len(self._recent) > 1 and sum(size for _, size in self._recent) > self._nbytes:
            self._recent.popleft()
        return added

    def changes_for(self, receiver: str, version: int) -> list[Changes] | None:
        """One for each bucket, or None if `receiver` is to be sent the weights whole."""
        behind = version - self._sent.get(receiver, version)
        self._sent[receiver] = version
        if not 0 < behind <= len(self._recent):
            return None
        missed = [self._recent[index][0] for index in range(-behind, 0)]
        return [
            Changes(version, self._shard, bucket, [_only(names, each) for each in missed])
            for bucket, names in enumerate(self._names)
        ]

    def restart(self) -> None:
        """The next version does not follow from the last, so every receiver needs it whole."""
        self._recent.clear()

    def forget(self, receiver: str) -> None:
        self._sent.pop(receiver, None)

    def _encode(self, name: str, change: Array) -> tuple[Arrays, Array]:
        compressor, state = self._compressor, self._states[name]
        if name in self._without_feedback:
            change = change + state[_RESIDUAL]
        draft = {} if name in self._without_feedback else dict(state)
        payload = {key: x.copy() for key, x in encoded(compressor, change, draft).items()}
        added = decoded(compressor, payload, change)
        if name in self._without_feedback:
            draft[_RESIDUAL] = change - added
        if _shapes(draft) != _shapes(state):
            raise ValueError(
                f"{type(compressor).__name__}.encode turned the state {_shapes(state)} into "
                f"{_shapes(draft)}. For pull_compression, init must create every entry as it stays."
            )
        for key, array in state.items():  # in place, as a checkpoint reads and restores these
            array[...] = draft[key]
        return payload, added


class PullDecoder:
    """Turns `Changes` back into `Weights`. State: the newest of these for each shard and bucket."""

    def __init__(self, config: ServerConfig) -> None:
        self._compressor, self._layout = config.pull_compression, config.layout
        self._held: dict[tuple[int, int], Weights] = {}

    def receive(self, sender: str, message: Weights | Changes, outbox: Outbox) -> Weights | None:
        """The weights that `message` stands for, or None if they cannot be had from it."""
        server, key = server_address(message.shard), (message.shard, message.bucket)
        held = self._held.get(key)
        is_news = held is None or held.version < message.version
        if isinstance(message, Weights):
            if self._compressor is not None and sender == server and is_news:  # not a relay's view
                self._held[key] = message._replace(data=message.data.copy())
            return message
        if held is None or message.version - held.version > len(message.updates):
            if not any(isinstance(each, PullWhole) for each in outbox[server]):
                outbox[server].append(PullWhole())
            return None
        if is_news:
            data = held.data.copy()  # a slot may still be reading the last version
            for payloads in message.updates[held.version - message.version :]:
                self._add(payloads, data, *key)
            self._held[key] = held._replace(version=message.version, data=data)
        return self._held[key]

    def _add(self, payloads: Payloads, data: Array, shard: int, bucket: int) -> None:
        origin = self._layout.spans[shard][bucket].start
        for piece in self._layout.pieces[shard]:
            if (payload := payloads.get(piece.name)) is not None:
                weight = piece.spec.at(data, piece.offset - origin)
                weight += decoded(self._compressor, payload, weight)


def _only(names: list[str], payloads: Payloads) -> Payloads:
    return {name: payloads[name] for name in names if name in payloads}


def _shapes(state: Arrays) -> dict[str, tuple[int, ...]]:
    return {key: getattr(array, "shape", ()) for key, array in state.items()}

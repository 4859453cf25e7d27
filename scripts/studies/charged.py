"""The simulator with the protocol's processor time on its clock, where otherwise it is free."""

import time
from collections import defaultdict
from functools import partial

import numpy as np

from parameter_server.protocol.serialization import decode, encoder
from workers.backends.simulated import SimulatedBackend

_NO_ARRAY = np.zeros(0)


class ChargedBackend(SimulatedBackend):
    """Each process has a CPU, on which it does one thing at a time.

    Servers and relays are charged the time that their code really takes here: leasing, adding,
    the optimizer. Everyone is charged for really encoding and decoding each frame, and for the
    measured cost of handing it to, or taking it from, the channel that it would use.
    """

    def __init__(self, plan, workers, conditions, near_seconds, far_seconds):
        super().__init__(plan, workers, conditions)
        self._near_seconds, self._far_seconds = near_seconds, far_seconds
        self._cpu_free_at = defaultdict(float)
        self._encode = encoder(lambda array: [0])

    def _charge(self, address, seconds):
        """Returns when that process is through."""
        self._cpu_free_at[address] = max(self._cpu_free_at[address], self._clock) + seconds
        return self._cpu_free_at[address]

    def _channel_seconds(self, address, frame):
        is_near = self._node_of(frame.sender) == self._node_of(address)
        return self._near_seconds if is_near else self._far_seconds

    def _step(self, address):
        started = time.thread_time()
        outbox = super()._step(address)
        if not address.startswith("worker"):  # whose time is the slot's
            self._charge(address, time.thread_time() - started)
        return outbox

    def _transmit(self, address, frame):
        started = time.thread_time()
        self._encode(frame)
        seconds = time.thread_time() - started + self._channel_seconds(address, frame)
        self._at(self._charge(frame.sender, seconds), partial(super()._transmit, address, frame))

    def _deliver(self, address, delivery):
        packet, started = self._encode(delivery.frame), time.thread_time()
        decode(packet, lambda *_: _NO_ARRAY)
        seconds = time.thread_time() - started + self._channel_seconds(address, delivery.frame)
        self._at(self._charge(address, seconds), partial(super()._deliver, address, delivery))

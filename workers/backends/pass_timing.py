"""Where a simulated pass is when a bucket comes or goes. A layer takes time by its bytes."""

from collections.abc import Mapping

from parameter_server.storage.sharding import Layout

FORWARD_SHARE = 1 / 3  # of forward and backward


def head_start(layout: Layout, slot_seconds: float, arrivals: Mapping[int, float]) -> float:
    """How much of the forward pass is over by the last of the buckets' `arrivals`."""
    forward, clock = FORWARD_SHARE * slot_seconds, 0.0
    for bucket, bounds in enumerate(layout.bounds):
        share = (bounds.stop - bounds.start) / layout.nbytes
        clock = max(clock, arrivals[bucket]) + forward * share
    return max(arrivals.values()) + forward - clock


def seconds_left(layout: Layout, slot_seconds: float, bucket: int) -> float:
    """How much of the backward pass is yet to come when it has finished a bucket."""
    return (1 - FORWARD_SHARE) * slot_seconds * int(layout.bounds[bucket].start) / layout.nbytes

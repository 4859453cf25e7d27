"""What a run decides about its TCP channel."""

import os
import re
from typing import NamedTuple

PORTS_VARIABLE = "TAPEFLEET_PORTS"
_SPARE_BYTES = 256 << 20  # for a table's rows, a validation's results and the headers


class TcpSettings(NamedTuple):
    frame_bytes: int  # no larger frame is sent or accepted
    backlog_bytes: int  # once that much waits for a peer, further frames to it are dropped
    ports: range = range(1)  # port 0 lets the system choose
    within_node: bool = False

    @classmethod
    def for_model(cls, nbytes: int, slots: int) -> "TcpSettings":
        """The backlog has room for a whole step, even if one worker pushes each slot alone."""
        return cls(_SPARE_BYTES + 2 * nbytes, _SPARE_BYTES + 2 * slots * nbytes)


def users_ports() -> range:
    if not (text := os.environ.get(PORTS_VARIABLE, "").strip()):
        return range(1)
    if found := re.fullmatch(r"([0-9]{1,5})(?:\s*[-:]\s*([0-9]{1,5}))?", text):
        first, last = int(found[1]), int(found[2] or found[1])
        if 0 < first <= last < 1 << 16:
            return range(first, last + 1)
    raise ValueError(
        f"{PORTS_VARIABLE} must be a range of ports between 1 and 65535, such as 29000-29099, "
        f"not {text!r}."
    )

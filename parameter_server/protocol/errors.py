"""Sending an exception from the process that raised it to the driver."""

import contextlib
import json
import pickle
import traceback
from collections import deque

from parameter_server.protocol import pickles

_recent: deque[pickles.Pickle] = deque(maxlen=64)  # which the driver may yet ask for


def pack(error: BaseException) -> bytes:
    """The error's words, its traceback, and the key of its pickle."""
    text = "".join(traceback.format_exception(error)).rstrip() if error.__traceback__ else ""
    key = b""
    with contextlib.suppress(Exception):
        _recent.append(offered := pickles.offer(error))
        key = offered.key
    return json.dumps([key.hex(), f"{type(error).__name__}: {error}", text]).encode()


def unpack(packed: bytes, fetch: pickles.Fetch = pickles.find) -> Exception:
    """With its traceback as a note. A RuntimeError if its pickle is gone or does not load."""
    key, summary, text = json.loads(packed)
    error: Exception = RuntimeError(summary)
    with contextlib.suppress(Exception):
        (pickled,) = fetch([bytes.fromhex(key)] if key else []).values()
        if isinstance(original := pickle.loads(pickled), Exception):
            error = original
    if text:
        error.__notes__ = [text]  # which ends with the original's notes
    return error

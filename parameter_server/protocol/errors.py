"""Sending an exception from the process that raised it to the driver."""

import contextlib
import pickle
import traceback

import cloudpickle


def pack(error: BaseException) -> bytes:
    """`error` with its traceback as a note; a RuntimeError if it does not survive pickling."""
    text = "".join(traceback.format_exception(error)).rstrip() if error.__traceback__ else ""
    pickled = b""
    with contextlib.suppress(Exception):
        pickled = cloudpickle.dumps(error)
    return pickle.dumps((pickled, f"{type(error).__name__}: {error}", text))


def unpack(packed: bytes) -> Exception:
    pickled, summary, text = pickle.loads(packed)
    error: Exception = RuntimeError(summary)
    with contextlib.suppress(Exception):
        if isinstance(original := pickle.loads(pickled), Exception):
            error = original
    if text:
        error.__notes__ = [text]  # which ends with the original's notes
    return error

"""Frames as bytes."""

import numpy as np
import pytest

from parameter_server.protocol import messages, serialization

ARRAYS = {
    "scalar": np.array(2.5),
    "empty": np.empty((0, 3), np.float32),
    "odd": np.arange(3, dtype=np.int8),
    "fortran": np.asfortranarray(np.arange(6.0).reshape(2, 3)),
    "half": np.arange(5, dtype=np.float16)[::2],
}


def busy_frame():
    work = messages.Work(3, 1, 0, 2)
    return messages.Frame(
        "worker-0",
        7,
        [
            messages.Lease(1, 2, work, [0, 1], 3, ARRAYS, -1, []),
            messages.Done(1, 2, {0: [messages.SlotResult(4, 4.0, 0.5, {})], 1: b"x"}, 0.1, 9),
            messages.Command(4, messages.Commit(2, None, [2])),
            messages.Command(5, messages.Confirm()),
            messages.Report([{"step": 1, "loss": np.float32(2)}], None, [], None),
        ],
    )


@pytest.mark.parametrize("inline", [True, False])
def test_a_frame_survives_the_wire(inline):
    referenced = []

    def refer(array):
        if inline or not array.ndim:
            return None
        referenced.append(np.ascontiguousarray(array))
        return [len(referenced) - 1]

    sent = busy_frame()
    frame, size = serialization.decode(
        serialization.encode(sent, refer), lambda where, *_: referenced[where[0]]
    )
    assert frame[:2] == sent[:2]
    assert list(map(type, frame.messages)) == list(map(type, sent.messages))
    assert frame.messages[1:] == sent.messages[1:]
    assert type(frame.messages[3].action) is messages.Confirm
    assert frame.messages[0].work.slots == range(2)
    assert size >= sum(array.nbytes for array in ARRAYS.values())
    for name, array in frame.messages[0].buffers.items():
        np.testing.assert_array_equal(array, ARRAYS[name], strict=True)
        assert array.flags.c_contiguous
        assert not array.size or array.ctypes.data % 16 == 0


def test_every_kind_of_message_has_a_code():
    kinds = {each for each in vars(messages).values() if hasattr(each, "_fields")}
    assert kinds == set(messages.RECORDS)

"""The tree over slots, the layout over shards, and frames as bytes."""

import random

import numpy as np
import pytest

from parameter_server.protocol import errors, messages, serialization
from parameter_server.protocol.tree import Cover, largest_nodes
from parameter_server.storage.sharding import Layout, WeightSpec
from parameter_server.storage.weights import BLOCK

FLOAT32 = np.dtype(np.float32)


def bracketed(slots):
    """The order of additions, written out."""
    if len(slots) == 1:
        return str(slots[0])
    middle = -(-len(slots) // 2)
    return f"({bracketed(slots[:middle])} {bracketed(slots[middle:])})"


@pytest.mark.parametrize("slots", [1, 2, 3, 6, 7, 13])
def test_any_split_order_and_repeat_of_slots_adds_up_in_one_order(slots):
    dice, root = random.Random(slots), range(slots)

    def combine(left, right):
        return f"({left} {right})"

    for _ in range(50):
        cover, seen = Cover(root), set()
        while len(seen) < slots:
            assert not cover.is_complete
            held = sorted(dice.sample(root, dice.randint(1, slots)))
            nodes = list(largest_nodes(root, held))
            assert [slot for node in nodes for slot in node] == held
            for node in nodes:
                cover.add(node, bracketed(node))
            seen.update(held)
        assert cover.is_complete
        parts = cover.parts(lambda value: value, combine)
        assert (combine(*parts) if len(parts) == 2 else parts[0]) == bracketed(root)


def test_a_run_of_slots_is_as_few_nodes_as_may_be():
    assert list(largest_nodes(range(8), [0, 1, 2, 3, 4, 5])) == [range(4), range(4, 6)]


@pytest.mark.parametrize("split", [True, False])
def test_every_element_lies_on_one_shard(split):
    dice = random.Random(0)
    for _ in range(40):
        shapes = [(), (3,), (0, 2), (7, 5), (BLOCK + 1,), (5, BLOCK), (10, 1000)]
        dense = {
            f"w{n}": WeightSpec(dice.choice(shapes), np.dtype(dice.choice("efd")))
            for n in range(dice.randint(1, 5))
        }
        layout = Layout(dense, {}, dice.choice([1, 2, 3, 7, 30]), split=split)
        memory = np.zeros(layout.nbytes, np.uint8)
        for stretch, pieces in zip(layout.stretches, layout.pieces, strict=True):
            for piece in pieces:
                assert piece.start % BLOCK == 0
                assert (stretch.start + piece.offset) % 64 == 0
                assert split or piece.spec == dense[piece.name]
                flat = piece.of(memory[stretch]).reshape(-1)
                flat += 1 + np.arange(piece.start, piece.start + flat.size) % 97
        for view in layout.views(memory).values():
            np.testing.assert_array_equal(view.reshape(-1), 1 + np.arange(view.size) % 97)


def test_one_large_array_is_shared_evenly():
    layout = Layout({"w": WeightSpec((100, BLOCK), FLOAT32)}, {}, 4, split=True)
    assert [piece.spec.size for (piece,) in layout.pieces] == [25 * BLOCK] * 4


@pytest.mark.parametrize("shards", [1, 2, 3, 4, 8])
def test_every_row_has_one_place_and_strides_do_not_pile_up(shards):
    layout = Layout({}, {"table": WeightSpec((24_001, 2), FLOAT32)}, shards, split=True)
    ids, found = np.arange(24_001), []
    for shard, (which, places) in enumerate(layout.spread(ids)):
        np.testing.assert_array_equal(layout.ids_at(shard, places), ids[which])
        assert (np.diff(places) > 0).all()
        assert places[-1] < layout.table_spec("table").shape[0]
        found += ids[which].tolist()
    assert sorted(found) == ids.tolist()
    for stride in 1, 2, 8, 24:
        sizes = [len(places) for _, places in layout.spread(ids[::stride])]
        assert max(sizes) < 1.3 * min(sizes)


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
    shelf = []

    def refer(array):
        if inline or not array.ndim:
            return None
        shelf.append(np.ascontiguousarray(array))
        return [len(shelf) - 1]

    sent = busy_frame()
    frame, size = serialization.decode(
        serialization.encode(sent, refer), lambda where: shelf[where[0]]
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


def test_an_exception_that_cannot_be_unpickled_keeps_its_words_and_traceback():
    class AwkwardError(Exception):
        def __init__(self, first, second):
            super().__init__(f"{first} {second}")

    def culprit(error):
        raise error

    for error, kind in (KeyError("x"), KeyError), (AwkwardError("a", "b"), RuntimeError):
        with pytest.raises(type(error)) as raised:
            culprit(error)
        back = errors.unpack(errors.pack(raised.value))
        assert type(back) is kind
        assert str(error) in str(back)
        assert "in culprit" in back.__notes__[0]

"""The fixed tree over slots."""

import random

import pytest

from parameter_server.protocol.tree import Cover, largest_nodes


def bracketed(slots):
    """The order of additions, written out."""
    if len(slots) == 1:
        return str(slots[0])
    middle = -(-len(slots) // 2)
    return f"({bracketed(slots[:middle])} {bracketed(slots[middle:])})"


@pytest.mark.parametrize("slots", [1, 2, 3, 6, 7, 13])
def test_any_split_order_and_repeat_of_slots_adds_up_in_one_order(slots):
    rng, root = random.Random(slots), range(slots)

    def combine(left, right):
        return f"({left} {right})"

    for _ in range(50):
        cover, seen = Cover(root), set()
        while len(seen) < slots:
            assert not cover.is_complete
            held = sorted(rng.sample(root, rng.randint(1, slots)))
            nodes = list(largest_nodes(root, tuple(held)))
            assert [slot for node in nodes for slot in node] == held
            for node in nodes:
                cover.add(node, bracketed(node))
            seen.update(held)
        assert cover.is_complete
        parts = cover.parts(lambda value: value, combine)
        assert (combine(*parts) if len(parts) == 2 else parts[0]) == bracketed(root)


def test_a_run_of_slots_is_as_few_nodes_as_may_be():
    assert largest_nodes(range(8), (0, 1, 2, 3, 4, 5)) == (range(4), range(4, 6))

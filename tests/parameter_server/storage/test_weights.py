"""Weights that step: alone, together, in slices and in rows."""

import math
import pickle
import tracemalloc

import numpy as np
import pytest

import tapes
from parameter_server import optim
from parameter_server.optim.combining import clip_rounds
from parameter_server.optim.stepping import BLOCK
from parameter_server.storage.weights import INDArrayWeight, INDArrayWeights
from tapes.core.semigroups import SparseRows

pytestmark = pytest.mark.usefixtures("either_update")

CLIP = optim.ClipByGlobalNorm(1.0)


class Averaging:
    """Elementwise and duck-typed; it writes into one state entry and replaces another."""

    elementwise = True

    def init(self, weight):
        return {"total": np.zeros_like(weight), "seen": 0}

    def update(self, delta, state, weight, step):
        state["total"] += delta
        state["seen"] += 1
        if np.any(delta > 100):
            raise RuntimeError("too steep")
        return state["total"] / state["seen"]


def noise(seed, *shape):
    array = np.random.default_rng(seed).standard_normal(shape, np.float32)
    array.setflags(write=False)
    return array


def snapshot(weights):
    return {
        (name, key): array.tobytes()
        for name, weight in weights.items()
        for key, array in {"data": weight.data, **weight.state}.items()
    }


def step_shards(shards, deltas, count, step):
    generators = [
        shard.stepping(own, count, step) for shard, own in zip(shards, deltas, strict=True)
    ]
    stats = [next(generator) for generator in generators]
    for left in reversed(range(len(clip_rounds(shards[0].optimizer)))):
        norm = math.sqrt(math.fsum(np.concatenate([each.squares for each in stats])))
        if left:
            stats = [generator.send(norm) for generator in generators]
    for generator in generators:
        with pytest.raises(StopIteration):
            generator.send(norm)


def test_the_linear_fit_reference_value():
    x, y = np.array([[0.0, 1, 2], [4, 7, 10], [13, 15, 17]]), np.array([[3.0], [13], [19]])
    weight = INDArrayWeight(np.zeros((3, 1)), optim.SGD(0.003))
    losses = [tapes.train_step(lambda: ((x @ weight - y) ** 2).mean()) for _ in range(500)]
    assert losses[0] == pytest.approx(np.mean(y**2))
    assert (np.array([3, 6, 9]) @ weight.data).item() == pytest.approx(12.00, abs=0.005)


def test_a_weight_used_twice_steps_once():
    weight = INDArrayWeight(np.array([3.0]), optim.Adam(0.5))
    tapes.train_step(lambda: (weight * weight + weight).sum())
    assert weight.data == pytest.approx([2.5])
    assert weight.state["adam.steps"] == 1


def test_backward_runs_the_chain_in_place_on_a_copy():
    given = np.array([1.0, -2.0])
    weight = INDArrayWeight(given, optim.chain(optim.L2(0.5), optim.SGD(lambda step: step + 1)))
    data = weight.data
    weight.backward(np.array([1.0, 1.0]))
    assert data.tolist() == [-0.5, -2]
    weight.backward(lambda: [0, 0])
    assert data.tolist() == [0, 0]
    assert weight.data is data
    assert given.tolist() == [1, -2]


@pytest.mark.parametrize(
    ("delta", "error"),
    [([1, 200], RuntimeError), ([1, np.nan], FloatingPointError), ([1, 2, 3], ValueError)],
)
def test_a_failure_goes_to_handle_exception_and_changes_nothing(delta, error):
    class Patient(INDArrayWeight):
        def handle_exception(self, exception):
            self.caught = exception

    optimizer = optim.chain(optim.Adam(1000), Averaging(), optim.SGD(0.1))
    weights = {
        "strict": INDArrayWeight(np.ones(2), optimizer),
        "calm": Patient([1.0, 1], optimizer),
    }
    before = snapshot(weights)
    with pytest.raises(error):
        weights["strict"].backward(delta)
    weights["calm"].backward(delta)
    assert isinstance(weights["calm"].caught, error)
    assert snapshot(weights) == before


def test_one_weights_failure_leaves_the_others_unchanged():
    optimizer = optim.groups({"a": optim.Adam(), "b": Averaging()})
    weights = INDArrayWeights({"a": np.ones(2), "b": np.ones(2)}, optimizer)
    before = snapshot(weights)
    with pytest.raises(RuntimeError, match="too steep"):
        weights.apply({"a": np.ones(2), "b": np.full(2, 200.0)}, 1, 0)
    assert snapshot(weights) == before


@pytest.mark.parametrize(
    "optimizer",
    [
        optim.Adam(0.1),
        optim.chain(optim.L1(0.1), optim.ClipByValue(0.4), optim.RMSprop(0.1, centered=True)),
        optim.chain(Averaging(), optim.Adam(0.1), optim.Adam(0.2)),
    ],
)
def test_fused_updates_have_the_bits_of_the_plain_chain(optimizer):
    plain = noise(0, 11, 37).copy()
    weights = INDArrayWeights({"w": plain.copy()}, optimizer)
    reference = optim.chain(optimizer)
    state = reference.init(plain)
    for step in range(5):
        a, b = noise(2 * step + 1, 11, 37), noise(2 * step + 2, 11, 37)
        weights.apply({"w": [a, b]}, 3, step)
        plain -= reference.update((a + b) / 3, state, plain, step)
    np.testing.assert_array_equal(weights["w"].data, plain, strict=True)
    assert weights["w"].state
    for key, array in weights["w"].state.items():
        np.testing.assert_array_equal(array, state[key])


@pytest.mark.parametrize(
    ("optimizer", "expected_rounds"),
    [
        (optim.Adam(), 1),
        (optim.chain(CLIP, optim.Adam()), 1),
        (optim.chain(Averaging(), CLIP, optim.Adam()), 2),
        (optim.groups({"w": optim.chain(CLIP, optim.Adam()), "*": optim.chain(CLIP, CLIP)}), 3),
    ],
)
def test_bits_depend_on_neither_shards_nor_parts(optimizer, expected_rounds):
    assert len(clip_rounds(optimizer)) == expected_rounds
    size, cut = 3 * BLOCK + 75, 2 * BLOCK
    dense, table = noise(0, size), noise(1, 40, 3)
    whole = INDArrayWeights({"w": dense.reshape(3, -1).copy(), "t": table.copy()}, optimizer)
    shifted = np.concatenate([dense[:1], dense[cut:]])[1:]  # off the vector alignment
    arrays = [{"w": dense[:cut].copy(), "t": table[:9].copy()}, {"w": shifted}, {}]
    shards = [INDArrayWeights(own, optimizer) for own in [*arrays, {"t": table[9:].copy()}]]
    ids = np.arange(1, 40, 2)
    for step in range(3):
        a, b, rows = noise(step + 2, size), noise(step + 5, size), noise(step + 8, 20, 3)
        whole.apply({"t": SparseRows(ids, rows), "w": [(a + b).reshape(3, -1)]}, 7, step)
        first = {"w": [a[:cut], b[:cut]], "t": SparseRows(ids[:4], rows[:4])}
        last = {"t": SparseRows(ids[4:] - 9, rows[4:])}
        step_shards(shards, [first, {"w": [a[cut:], b[cut:]]}, {}, last], 7, step)
    for name in whole:
        joined = b"".join(shard[name].data.tobytes() for shard in shards if name in shard)
        assert joined == whole[name].data.tobytes()


def test_a_clip_spans_dense_and_sparse_but_only_its_own_group():
    arrays = {"dense": np.zeros(1), "table": np.zeros((3, 1)), "free": np.zeros(1)}
    weights = INDArrayWeights(arrays, optim.groups({"free": optim.SGD(1), "*": CLIP}))
    rows = SparseRows(np.array([1]), np.array([[8.0]]))
    weights.apply({"dense": np.array([6.0]), "table": rows, "free": np.array([50.0])}, 2, 0)
    flat = np.concatenate([array.ravel() for array in arrays.values()])
    assert flat == pytest.approx([-0.6, 0, -0.8, 0, -25])


@pytest.mark.parametrize("optimizer", [optim.Adam(), optim.chain(CLIP, optim.Adam())])
@pytest.mark.parametrize("spoiler", [np.nan, np.inf, 3e38])
@pytest.mark.parametrize("position", [0, BLOCK + 2])
def test_the_first_round_finds_a_bad_element_and_writes_nothing(optimizer, spoiler, position):
    weights = INDArrayWeights({"w": np.ones(BLOCK + 3, np.float32)}, optimizer)
    before, delta = snapshot(weights), noise(0, BLOCK + 3).copy()
    good = next(weights.stepping({"w": [delta, delta]}, 2, 0))
    assert good.finite
    blocks = np.split(delta.astype(float) ** 2, [BLOCK]) if optimizer != optim.Adam() else []
    assert good.squares == pytest.approx([block.sum() for block in blocks], rel=1e-12)
    delta[position] = spoiler  # 3e38 is finite, but twice it is not
    assert not next(weights.stepping({"w": [delta, delta]}, 2, 0)).finite
    assert snapshot(weights) == before


@pytest.mark.parametrize("optimizer", [optim.AdamW(0.1, eps=0), Averaging()])
def test_sparse_rows_step_as_they_would_alone_and_others_stay(optimizer):
    start, ids = noise(0, 30, 2, 3), np.arange(0, 30, 3)
    table = INDArrayWeights({"t": start.copy()}, optimizer)["t"]
    alone = INDArrayWeight(start[ids], optimizer)
    for step in range(3):
        table.backward(SparseRows(ids, noise(step + 1, 10, 2, 3)))
        alone.backward(noise(step + 1, 10, 2, 3))
    expected = start.copy()
    expected[ids] = alone.data
    np.testing.assert_array_equal(table.data, expected)
    assert not any(np.delete(array, ids, 0).any() for array in table.state.values() if array.ndim)


def test_a_shard_without_rows_still_counts_the_step():
    weights = INDArrayWeights({"t": np.zeros((0, 4), np.float32)}, optim.chain(CLIP, optim.Adam()))
    weights.apply({"t": SparseRows(np.zeros(0, np.int64), noise(0, 0, 4))}, 1, 0)
    assert weights["t"].state["adam.steps"] == 1


@pytest.mark.parametrize("ids", [[-1, 0], [0, 3]])
def test_rows_outside_the_table_are_refused(ids):
    weights = INDArrayWeights({"t": np.zeros((3, 1))}, optim.SGD())
    with pytest.raises(IndexError, match="from 0 to 2"):
        weights.apply({"t": SparseRows(np.array(ids), np.ones((2, 1)))}, 1, 0)


def test_writing_state_back_resumes_with_the_same_bits():
    optimizer = optim.chain(Averaging(), optim.Adam(0.1))
    first = INDArrayWeights({"w": noise(0, 9).copy()}, optimizer)
    first.apply({"w": noise(1, 9)}, 1, 0)
    assert sorted(first["w"].state) == [
        *("adam.mean", "adam.mean_square", "adam.steps"),
        *("averaging.seen", "averaging.total"),
    ]
    second = INDArrayWeights({"w": first["w"].data.copy()}, optimizer)
    for key, saved in first["w"].state.items():
        second["w"].state[key][...] = saved
    third = pickle.loads(pickle.dumps(first))
    for weights in (first, second, third):
        weights.apply({"w": noise(2, 9)}, 1, 1)
    assert snapshot(first) == snapshot(second) == snapshot(third)


@pytest.mark.parametrize(
    ("state", "update", "message"),
    [
        ([], None, "must return a dict"),
        ({"log": []}, None, "must be an array or a number"),
        ({"rows": np.zeros(2)}, None, "says it is elementwise"),
        ({}, lambda delta, state, weight: None, "returned None"),
        ({}, lambda delta, state, weight: delta.sum(), r"Faulty.update has shape \(\)"),
        ({}, lambda delta, state, weight: state.setdefault("late", delta), "every entry in init"),
        ({"m": 0.0}, lambda delta, state, weight: state.update(m=delta) or delta, "state 'm'"),
        (
            {},
            lambda delta, state, weight: np.negative(delta, out=weight),
            "(?s)read-only.*return the change",
        ),
    ],
)
def test_mistakes_in_a_users_optimizer_are_named(state, update, message):
    class Faulty(optim.Optimizer):
        elementwise = True

        def init(self, weight):
            return state

        def update(self, delta, state, weight, step):
            return update(delta, state, weight)

    with pytest.raises((TypeError, ValueError), match=message):
        INDArrayWeight(np.ones(3), Faulty()).backward(np.ones(3))


def test_state_that_starts_as_the_weight_is_kept_apart_from_it():
    class Anchored(optim.Optimizer):
        def init(self, weight):
            return {"anchor": weight}

        def update(self, delta, state, weight, step):
            return delta + (weight - state["anchor"]) / 2

    weight = INDArrayWeight(np.zeros(1), Anchored())
    weight.backward([4.0])
    weight.backward([0.0])
    assert weight.data.tolist() == [-2]


@pytest.mark.parametrize("data", [np.ones((2, 3), np.float16), np.ones((3, 2), np.float32).T])
def test_arrays_that_no_kernel_takes_use_the_plain_chain(data):
    data[...] = 1
    INDArrayWeights({"w": data}, optim.SGD(0.5)).apply({"w": np.arange(6).reshape(2, 3)}, 2, 0)
    assert data.tolist() == [[1, 0.75, 0.5], [0.25, 0, -0.25]]


@pytest.mark.parametrize("either_update", ["compiled"], indirect=True)
def test_a_fused_step_makes_no_weight_sized_temporary():
    weights = INDArrayWeights({"w": np.ones(10**6, np.float32)}, optim.chain(CLIP, optim.Adam()))
    deltas = {"w": [noise(0, 10**6)] * 2}
    weights.apply(deltas, 2, 0)
    tracemalloc.start()
    weights.apply(deltas, 2, 1)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 10**5


def test_many_rows_step_as_the_rule_says():
    table, ids = noise(0, 30_000, 4).copy(), np.arange(1, 30_000, 3)
    rows, expected = noise(1, len(ids), 4), table.copy()
    INDArrayWeights({"t": table}, optim.SGD(0.5)).apply({"t": SparseRows(ids, rows)}, 2, 0)
    expected[ids] -= rows / 4
    np.testing.assert_array_equal(table, expected)

"""Functions written to trip a tracer. Whatever they do, the bits are those of the eager run."""

import collections
import copy
import dataclasses
import gc
import inspect
import itertools
import math
import random
import threading
import tracemalloc
import types

import cloudpickle
import numpy as np
import pytest

import tapes
from parameter_server import INDArrayWeight, optim
from tapes import nn
from tapes.compiler.compiled import MOST_TRACES
from tests.tapes.compiler.comparing import batch, compare

TABLE = np.linspace(1, 2, 3, dtype=np.float32)


class Net(nn.Module):
    def __init__(self):
        self.hidden, self.out = nn.Linear(6, 16), nn.Linear(16, 3)
        self.norm, self.dropout = nn.BatchNorm1d(16), nn.Dropout(0.3)
        self.table = nn.Embedding(20, 4, sparse=True)
        self.frozen = nn.Linear(6, 6).freeze()
        self.scale, self.bank = 1.0, collections.deque(maxlen=4)
        self.register_buffer("center", np.zeros(6, np.float32))

    def forward(self, x):
        return self.out(nn.relu(self.hidden(x))) * self.scale


def entropy(logits, b, **options):
    return nn.cross_entropy(logits, b["y"], **options)


def gradient_of(loss):
    return lambda: tapes.value_and_grad(loss)


@tapes.primitive
def clipped(x):
    return x if x.max() < 1.5 else np.minimum(x, 1.5)


clipped.backward(lambda delta, x: delta * (x < 1.5))


def writes_into_its_own_arrays(m, b):
    x = b["x"].copy()
    x[:, 0] = b["y"]
    x *= 2
    np.add(x, 1, out=x)
    x[b["keep"]] = 0
    x.sort(axis=1)
    return entropy(m(x), b)


def assigns_a_buffer(m, b):
    m.center = 0.9 * m.center + 0.1 * b["x"].mean(axis=0)
    return entropy(m(b["x"] - m.center), b)


def masks_a_pole(m, b):
    logits = m(b["x"])
    with np.errstate(invalid="ignore"):
        return np.where(logits > 0, np.sqrt(logits), 0).sum()


def adds_in_place_to_a_frozen_layer(m, b):
    h = m.frozen(b["x"])
    h += b["x"]
    h += m.hidden(b["x"])[:, :6]
    return (h * h).mean()


def mixes_rows(m, b):
    rng = tapes.rng()
    share, order = rng.beta(1, 1), rng.permutation(len(b["x"]))
    logits = m(share * b["x"] + (1 - share) * b["x"][order])
    return share * entropy(logits, b) + (1 - share) * nn.cross_entropy(logits, b["y"][order])


def penalises_slopes(m, b):
    slopes = tapes.grad(lambda x: np.maximum(np.tanh(m(x)), 0.1).sum())(b["x"])
    return np.mean((np.linalg.norm(slopes, axis=1) - 1) ** 2)


def checks_types(m, b):
    assert isinstance(b["x"], np.ndarray)
    assert not callable(b["x"])
    assert np.isscalar(b["x"].sum())
    return entropy(m(b["x"]), b) / np.shape(b["x"])[0]


TRACEABLE = {
    "plain": lambda m, b: entropy(m(b["x"]), b),
    "arithmetic on the batch": lambda m, b: entropy(m((b["x"] - b["x"].mean(0)) / 255), b),
    "dropout": lambda m, b: entropy(m.out(m.dropout(m.hidden(b["x"]))), b),
    "batch norm": lambda m, b: entropy(m.out(m.norm(m.hidden(b["x"]))), b),
    "a table used twice": lambda m, b: (m.table(b["ids"]) * m.table(b["ids"][:, :1])).sum(),
    "noise": lambda m, b: entropy(m(b["x"] + tapes.rng().standard_normal((8, 6), np.float32)), b),
    "a mask": lambda m, b: np.where(b["keep"], entropy(m(b["x"]), b, reduction="none"), 0).sum(),
    "a counted mask": lambda m, b: tapes.Mean((m(b["x"])[:, 0] * b["keep"]).sum(), b["keep"].sum()),
    "a mask's sum": lambda m, b: m(b["x"]).sum() * b["x"][b["keep"]].sum(),
    "ignored labels": lambda m, b: entropy(m(b["x"]), b, ignore_index=0, weight=TABLE),
    "an index": lambda m, b: -nn.log_softmax(m(b["x"]))[np.arange(8), b["y"]].mean(),
    "an argmax": lambda m, b: nn.cross_entropy(m(b["x"]), m(b["x"] + 1).argmax(axis=1)),
    "a detached value": lambda m, b: (m(b["x"]) * np.exp(tapes.stop_gradient(m(b["x"])))).sum(),
    "a weight's data": lambda m, b: m(b["x"]).sum() / np.abs(m.out.weight.data).max(),
    "a NumPy scalar": lambda m, b: m(b["x"]).sum() / b["y"].max() * b["x"].astype(float).std(),
    "integers": lambda m, b: (m(b["x"]) * b["y"][:, None]).sum(),
    "no_grad": lambda m, b: (m(b["x"]) - tapes.no_grad()(m)(b["x"] * 2) ** 2).sum(),
    "a checkpoint": lambda m, b: tapes.checkpoint(lambda x: m.dropout(m(x)))(b["x"]).sum(),
    "a primitive that branches": lambda m, b: (clipped(m(b["x"] * 4)) + 1).sum(),
    "a named tuple": lambda m, b: m(b["x"] @ np.linalg.svd(b["x"]).Vh).sum(),
    "iteration": lambda m, b: sum(m(row).sum() * y for row, y in zip(b["x"], b["y"], strict=True)),
    **{
        function.__name__: function
        for function in (
            *(writes_into_its_own_arrays, assigns_a_buffer, masks_a_pole, mixes_rows),
            *(adds_in_place_to_a_frozen_layer, penalises_slopes, checks_types),
        )
    },
}


@pytest.mark.parametrize("name", TRACEABLE)
def test_a_traceable_loss_runs_its_python_twice(name):
    assert compare(gradient_of(TRACEABLE[name]), Net()) == (2, [])


# Without a gradient, an assignment takes effect at once, and a replay cannot then read it back.
@pytest.mark.parametrize("name", [name for name in TRACEABLE if name != "assigns_a_buffer"])
def test_so_does_its_evaluation(name):
    assert compare(lambda: TRACEABLE[name], Net().eval()) == (2, [])


def branches(m, b):
    logits = m(b["x"])
    return logits.sum() if b["x"][0, 0] > 0 else logits.max()  # here


def reads_an_item(m, b):
    loss = m(b["x"]).sum()
    return loss / abs(loss.item())  # here


def counts_a_mask(m, b):
    return m(b["x"])[b["keep"]].mean()  # here


def uses_the_length_of_unique(m, b):
    return m(b["x"]).sum() / len(np.unique(b["ids"]))  # here


def repeats_by_value(m, b):
    return m(np.repeat(b["x"], b["y"] + 1, axis=0)).mean()  # here


def calls_scipy(m, b):
    from scipy.stats import rankdata

    return (m(b["x"])[:, 0] * rankdata(b["x"][:, 0])).sum()  # here


def converts(m, b):
    return m(np.asarray(b["x"])).sum()  # here


def uses_math(m, b):
    return m(b["x"]).sum() * math.exp(b["x"][0, 0])  # here


def indexes_a_constant(m, b):
    return (m(b["x"]) * np.eye(3, dtype=np.float32)[b["y"]]).sum()  # here


def slices_by_value(m, b):
    return m(b["x"])[: b["y"][0] + 1].sum()  # here


def fills_a_constant(m, b):
    total = np.zeros(6, np.float32)
    total += b["x"][0]  # here
    return m(total).sum()


def copies_to_a_constant(m, b):
    x = np.zeros((8, 6), np.float32)
    np.copyto(x, b["x"])  # here
    return m(x).sum()


def writes_into_the_batch(m, b):
    b["x"][:, :2] *= 2  # here
    return m(b["x"]).sum()


def has_an_opaque_op(m, b):
    h = m(b["x"])
    return tapes.UnaryTape.of(np.round(tapes.stop_gradient(h)), h, lambda d: d).sum()  # here


def draws_from_numpy(m, b):
    flips = np.random.random() < 0.3  # here
    return m(-b["x"] if flips else b["x"]).sum()


def flips_a_coin(m, b):
    return m(-b["x"] if tapes.rng().random() < 0.3 else b["x"]).sum()  # here


def shuffles_a_constant(m, b):
    order = np.arange(8)
    tapes.rng().shuffle(order)  # here
    return (m(b["x"][order])[:, 0] * b["y"]).sum()


def hides_a_value_in_a_primitive(m, b):
    scaled = tapes.primitive(lambda x: x * b["x"][0, 0])  # here
    scaled.backward(lambda delta: delta * b["x"][0, 0])
    return scaled(m(b["x"])).sum()


def needs_a_buffer(m, b):
    return m(b["x"]).sum() * memoryview(b["y"])[0]  # here


def swallows_errors(m, b):
    try:
        factor = float(b["x"][0, 0])  # here
    except BaseException:
        factor = 1.0
    return m(b["x"]).sum() * factor


def prints(m, b):
    loss = m(b["x"]).sum()
    print(f"{loss:.3f}")  # here
    return loss


def assigns_a_weight(m, b):
    m.out.bias.data = m.out.bias.data + 1  # here
    return m(b["x"]).sum()


def mixes_layouts(m, b):
    x = np.tile(b["x"], (39, 52)) * np.linspace(1, 2, 312, dtype=np.float32)
    return m((x.T * 2 + x).sum(axis=1).reshape(-1, 6)).sum()  # here


def catches_an_error(m, b):
    try:
        root = np.linalg.cholesky(b["x"][:1, :1] - 9)  # here
    except np.linalg.LinAlgError:
        root = 1.0
    return (m(b["x"]) * root).sum()


def reduces_into_a_constant(m, b):
    top = np.empty(6, np.float32)
    b["x"].max(axis=0, out=top)  # here
    return m(b["x"]).sum() * (1 + (top[0] > 1))


def reuses_a_constant(m, b):
    mask, total = np.zeros(6, np.float32), 0
    for column in range(2):
        mask[column] = 1
        total += m(b["x"] * mask).sum()  # here
    return total


def counts_its_calls(m, b):
    m.calls = getattr(m, "calls", 0) + 1
    return m(b["x"]).sum() * (1 if m.calls < 5 else 2)  # here


def keeps_a_memory_bank(m, b):
    logits = m(b["x"])
    loss = (logits * m.bank[0]).sum() if len(m.bank) == 4 else logits.sum()  # here
    m.bank.append(tapes.stop_gradient(logits))
    return loss


def asks_for_the_type(m, b):
    return m(b["x"] + 1 if type(b["x"]) is np.ndarray else b["x"]).sum()  # here


UNTRACEABLE = [
    *(counts_its_calls, keeps_a_memory_bank, asks_for_the_type),
    *(mixes_layouts, catches_an_error, reduces_into_a_constant, reuses_a_constant),
    *(branches, reads_an_item, counts_a_mask, uses_the_length_of_unique, repeats_by_value),
    *(calls_scipy, converts, uses_math, indexes_a_constant, slices_by_value, fills_a_constant),
    *(copies_to_a_constant, writes_into_the_batch, has_an_opaque_op, draws_from_numpy),
    *(flips_a_coin, shuffles_a_constant, hides_a_value_in_a_primitive, needs_a_buffer),
    *(swallows_errors, prints, assigns_a_weight),
]


@pytest.mark.parametrize("loss", UNTRACEABLE, ids=lambda loss: loss.__name__)
def test_an_untraceable_loss_runs_eagerly_with_one_message_that_names_the_line(loss):
    lines, first = inspect.getsourcelines(loss)
    line = first + next(n for n, text in enumerate(lines) if text.endswith("# here\n"))
    runs, (message,) = compare(gradient_of(loss), Net())
    assert runs >= 6
    assert f"{__file__}:{line} " in message


def test_a_counter_is_caught_by_the_comparison_with_the_eager_run():
    def make():
        counter = itertools.count(1)
        return tapes.value_and_grad(lambda m, b: m(b["x"]).sum() * next(counter))

    runs, (message,) = compare(make, Net())
    assert runs == 6
    assert "another result" in message


@pytest.mark.parametrize("kind", [np.random.default_rng, np.random.RandomState, random.Random])
def test_a_generator_of_ones_own_is_noticed_even_if_its_first_draws_change_nothing(kind):
    def make():
        coin = kind(0)
        return tapes.value_and_grad(lambda m, b: m(b["x"]).sum() * (1 + (coin.random() > 0.999)))

    assert "`coin`" in compare(make, Net()).messages[0]


def test_a_value_used_in_another_thread_is_noticed():
    def loss(m, b):
        found = []
        (thread := threading.Thread(target=lambda: found.append(b["x"] * 2))).start()
        thread.join()
        return m(found[0]).sum()

    assert "thread" in compare(gradient_of(loss), Net()).messages[0]


def test_a_short_batch_gets_a_trace_of_its_own():
    batches = [batch(seed, 8 if seed % 3 else 5) for seed in range(12)]
    assert compare(gradient_of(TRACEABLE["dropout"]), Net(), batches) == (4, [])


def test_the_number_of_traces_is_bounded():
    batches = [batch(0, rows) for rows in [*range(1, MOST_TRACES + 4), 1, 1, 1]]
    runs, (message,) = compare(gradient_of(TRACEABLE["plain"]), Net(), batches)
    assert runs == MOST_TRACES + 4
    assert "shapes" in message


CHANGES = {
    "mode": lambda m: m.eval(),
    "attribute": lambda m: setattr(m, "scale", 2.0),
    "new attribute": lambda m: setattr(m, "gain", 2.0),
    "rate": lambda m: setattr(m.dropout, "p", 0.1),
    "frozen": lambda m: m.hidden.freeze(),
    "trainable": lambda m: setattr(m.frozen.weight, "is_trainable", True),
    "layer": lambda m: setattr(m, "out", nn.Linear(16, 3, bias=False)),
    "dtype": lambda m: setattr(m.out.bias, "data", np.ones(3)),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_to_the_model_is_traced_anew(name):
    def loss(m, b):
        return entropy(m(m.dropout(m.frozen(b["x"]))), b) * getattr(m, "gain", 1.0)

    def between(model, step):
        return step == 3 and CHANGES[name](model)

    batches = [batch(seed) for seed in range(8)]
    assert compare(gradient_of(loss), Net(), batches, between) == (4, [])


class Settings:
    shared = 1.0


FACTOR = 1.0


def test_captured_state_never_goes_stale(monkeypatch):
    factor, listed, named, small = 1.0, [1.0], {"a": 1.0}, np.ones(1)
    settings, space, weight = Settings(), types.SimpleNamespace(a=1.0), tapes.Weight([1.0])

    def helper():
        return FACTOR * settings.shared * space.a

    @tapes.compile
    def function(x):
        return x * factor * listed[0] * named["a"] * (small * 1) * helper() * weight

    def set_factor():
        nonlocal factor
        factor = 2.0

    changes = [
        set_factor,
        lambda: listed.insert(0, 2.0),
        lambda: named.update(a=2.0),
        lambda: small.fill(2),
        lambda: monkeypatch.setitem(globals(), "FACTOR", 2.0),
        lambda: monkeypatch.setattr(Settings, "shared", 2.0),
        lambda: setattr(settings, "shared", 4.0),
        lambda: setattr(space, "a", 2.0),
        lambda: weight.data.fill(2),
    ]
    for doublings, change in enumerate([*changes, lambda: None]):
        assert [function(np.ones(1)).item() for _ in range(3)] == [2**doublings] * 3
        change()


def test_numbers_text_and_identical_arguments_choose_the_trace():
    function = tapes.compile(lambda a, b, how, by=1: a * by if how == "scale" and a is b else a + b)
    x, y = np.ones(2, np.int8), np.ones(2, np.int8)
    for arguments, options in [
        *(((x, x, "scale"), {"by": by}) for by in (3, 3.0, True, -0.0, 0.0, np.float32(5))),
        ((x, y, "scale"), {}),
        ((x, x, "add"), {}),
    ] * 3:
        found, expected = function(*arguments, **options), function.function(*arguments, **options)
        assert (found.dtype, found.tobytes()) == (expected.dtype, expected.tobytes())


def test_an_error_is_the_eager_one_and_later_calls_are_replayed():
    runs, model = [], Net()

    @tapes.compile
    def function(b):
        runs.append(None)
        return entropy(model(b["x"]), b)

    bad = batch(0) | {"y": np.full(8, 7)}
    for b in bad, batch(0), batch(1), bad, batch(2), batch(3):
        if b is bad:
            with pytest.raises(IndexError, match="label 7"):
                function(b)
        else:
            runs.clear()
            assert function(b) == entropy(model(b["x"]), b)
    assert not runs


def test_a_tie_under_a_second_derivative_runs_that_call_eagerly():
    def loss(m, b):
        return np.sum(tapes.grad(lambda x: (np.maximum(x, 0.5) * m(x)[:, :1]).sum())(b["x"]) ** 2)

    batches = [batch(seed) for seed in range(6)]
    batches[3]["x"][0, 0] = 0.5
    assert compare(gradient_of(loss), Net(), batches) == (3, [])


def test_results_belong_to_the_caller():
    Pair = collections.namedtuple("Pair", "doubled zeros")
    Box = dataclasses.make_dataclass("Box", ["pair", "notes"])
    function = tapes.compile(lambda x: Box(Pair(x * 2, np.zeros(2)), ["note"]))
    results = []
    for n in range(5):
        results.append(result := function(np.full(2, float(n))))
        result.pair.zeros[0] += 1
        result.notes.append("mine")
    assert [r.pair.doubled[0] for r in results] == [0, 2, 4, 6, 8]
    assert all(r.pair.zeros[0] == 1 and r.notes == ["note", "mine"] for r in results)


def test_a_result_that_could_hide_a_traced_value_is_computed_eagerly():
    function = tapes.compile(lambda x: types.SimpleNamespace(doubled=x * 2))
    with pytest.warns(UserWarning, match="returns a SimpleNamespace"):
        results = [function(np.full(1, n)).doubled for n in range(4)]
    assert [(type(x), x[0]) for x in results] == [(np.ndarray, 2 * n) for n in range(4)]


def test_a_returned_function_is_not_replayed_with_old_values():
    function = tapes.compile(lambda x: tapes.vjp(np.square, x)[1])
    with pytest.warns(UserWarning, match="eagerly"):
        assert [function(np.full(1, n + 0.0))(np.ones(1))[0] for n in range(4)] == [0, 2, 4, 6]


def test_a_training_step_updates_its_weights_once_a_call():
    def run(wrap):
        weight = INDArrayWeight(np.ones(6, np.float32), optim.Adam(0.1))
        step = wrap(lambda x: tapes.train_step(lambda: np.square(x @ weight).mean()))
        return [step(batch(seed)["x"]) for seed in range(5)], weight.data.tolist()

    assert run(tapes.compile) == run(lambda function: function)


def test_a_value_that_is_kept_works_as_an_array_afterwards():
    kept = []
    tapes.compile(lambda x: kept.append(x + 1))(np.ones(2))
    assert type(kept[0] * 2) is np.ndarray
    assert np.asarray(kept[0]).tolist() == kept[0].tolist() == copy.deepcopy(kept)[0].tolist()


def test_it_is_transparent_inside_a_gradient_and_survives_pickling():
    cube = tapes.compile(lambda x: x**3)
    assert [cube(np.float64(2)) for _ in range(3)] == [8] * 3
    assert tapes.grad(tapes.grad(cube))(2.0) == 12
    assert cloudpickle.loads(cloudpickle.dumps(cube))(np.float64(3)) == 27


def test_a_compiled_module_or_method_stays_part_of_its_model():
    class Outer(nn.Module):
        def __init__(self):
            self.inner = tapes.compile(nn.Linear(6, 2))

        @tapes.compile
        def forward(self, x):
            return self.inner(x)

    model, x = Outer(), batch(0)["x"]
    assert list(model.named_weights()) == ["inner.weight", "inner.bias"]
    expected = model.inner.function(x)
    assert all(np.array_equal(model(x), expected) for _ in range(3))


def test_a_trace_holds_no_activation_and_a_replay_needs_no_more_memory():
    model = nn.Sequential(*(m for _ in range(8) for m in (nn.Linear(32, 32), nn.Tanh())))
    eager, x = tapes.grad(lambda m, x: m(x).sum()), np.ones((4096, 32), np.float32)
    compiled, peaks = tapes.compile(eager), []
    eager(model, x)
    tracemalloc.start()
    try:
        for function in eager, compiled, compiled, compiled:
            tracemalloc.reset_peak()
            function(model, x)
            peaks.append(tracemalloc.get_traced_memory()[1])
        gc.collect()
        assert tracemalloc.get_traced_memory()[0] < x.nbytes
    finally:
        tracemalloc.stop()
    assert max(peaks) < peaks[0] + 2 * x.nbytes


def test_compile_takes_a_function():
    with pytest.raises(TypeError, match="takes a function, not ndarray"):
        tapes.compile(np.ones(2))


def test_a_call_that_is_made_again_updates_its_weights_once():
    weight = INDArrayWeight(np.ones(1), optim.SGD(0.25))
    step = tapes.compile(lambda x: types.SimpleNamespace(loss=tapes.train_step(lambda: weight * x)))
    with pytest.warns(UserWarning, match="eagerly"):
        step(np.ones(1))
    assert weight.data == 0.75


def test_updates_are_compared_with_the_eager_ones_too():
    weight, counter = INDArrayWeight(np.zeros(1), optim.SGD(1.0)), itertools.count(1)

    @tapes.compile
    def step(x):
        tapes.train_step(lambda: weight * x * next(counter))

    with pytest.warns(UserWarning, match="another result"):
        [step(np.ones(1)) for _ in range(4)]
    assert weight.data == -10


def test_a_compiled_teacher_under_no_grad_goes_on_updating_its_buffers():
    def run(wrap):
        norm = nn.BatchNorm1d(6)
        teacher = tapes.no_grad()(wrap(norm))
        for seed in range(5):
            tapes.grad(lambda x: (x * teacher(x)).sum())(batch(seed)["x"])
        return norm.running_mean.tolist()

    assert run(tapes.compile) == run(lambda function: function)


def test_what_the_first_call_caches_is_watched_from_then_on():
    state = {"beta": 1.0}

    @tapes.compile
    def function(x):
        state.setdefault("cached", 2.0)
        state["calls"] = state.get("calls", 0) + 1
        return x * state["beta"] * state["cached"]

    for change, expected in ({}, 2), ({"cached": 3.0}, 3), ({"beta": 2.0}, 6):
        state.update(change)
        assert [function(np.ones(1)).item() for _ in range(3)] == [expected] * 3
    assert state["calls"] == 6


def test_a_collect_cannot_keep_an_old_value_in_its_function():
    @tapes.compile
    def metric(x):
        center = x.mean()
        return tapes.Collect(lambda rows: (rows - center).sum(), x)

    with pytest.warns(UserWarning, match="Collect"):
        assert [float(metric(np.full(2, n + 0.0))) for n in range(4)] == [0] * 4


def test_a_buffer_of_another_dtype_is_traced_anew():
    model, x = Net(), np.ones((4096, 6), np.float32)
    model.dtype = np.float32  # which does not make it an array
    function = tapes.compile(lambda m, x: x * 2 + m.center)
    assert {function(model, x).dtype.name for _ in range(3)} == {"float32"}
    model.bind_buffers({"center": np.zeros(6)})
    assert {function(model, x).dtype.name for _ in range(7)} == {"float64"}


@pytest.mark.filterwarnings("error")
def test_a_setting_that_changes_once_an_epoch_never_ends_the_compiling():
    settings, runs = {}, []
    function = tapes.compile(lambda x: runs.append(None) or x * settings["epoch"])
    for settings["epoch"] in range(MOST_TRACES + 5):
        assert {function(np.ones(1)).item() for _ in range(40)} == {settings["epoch"]}
    assert len(runs) == 2 * (MOST_TRACES + 5)


def test_a_primitive_may_call_a_compiled_function():
    doubled = tapes.compile(lambda x: x * 2)
    assert tapes.primitive(lambda x: doubled(x))(np.ones(1)) == 2

"""Weights that a model waits for, and deltas that it hands out early, eager and replayed."""

import copy

import numpy as np
import pytest

from parameter_server import optim
from tapes import Mean, nn, primitive
from workers import Job
from workers.models import model_for

X = np.random.default_rng(0).standard_normal((6, 3), np.float32)
LAYERS = [f"{layer}.{part}" for layer in "012" for part in ("weight", "bias")]

either_way = pytest.mark.parametrize("compile", [False, True])


def squares(model, batch):
    return np.square(model(batch["x"])).mean()


class Rig:
    """A model that has been traced and checked, and a log of what it reads and hands out."""

    def __init__(self, compile, loss=squares):
        module = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 4), nn.Linear(4, 2))
        job = Job(
            model=module, loss=loss, optimizer=optim.SGD(0.1), train={"x": X}, batch_size=6, steps=1
        )
        self.weights = {name: w.initial(0, name) for name, w in module.named_weights().items()}
        self.messages = []
        self.model = model_for(job, module, compile=compile, on_eager=self.messages.append)
        self.model.prepare(np, None, None)
        self.first = [self.run() for _ in range(2)]
        assert not self.messages

    def run(self, x=X, on_delta=lambda name: None):
        self.log, early = [], {}
        self.into = {name: np.zeros_like(array) for name, array in self.weights.items()}

        def keep(name, delta, count):
            self.log.append(name)
            early[name] = delta.copy(), count
            on_delta(name)

        self.model.bind_late(lambda name: self.log.append(f"read {name}") or self.weights[name])
        self.found = self.model.gradients({"x": x}, len(x), np.random.default_rng, self.into, keep)
        return early

    def plain(self, x=X):
        self.model.bind_weights(self.weights)
        return self.model.gradients({"x": x}, len(x), np.random.default_rng, {}).deltas


@either_way
def test_weights_are_read_first_to_last_and_deltas_come_final_from_last_to_first(compile):
    rig, is_written = Rig(compile), {}
    early = rig.run(on_delta=lambda name: is_written.update({name: rig.into["0.weight"].any()}))
    assert rig.log == [f"read {name}" for name in LAYERS] + LAYERS[::-1]
    assert [name for name, written in is_written.items() if written] == ["0.bias", "0.weight"]
    for name, delta in rig.plain().items():
        assert (early[name][0].tobytes(), early[name][1]) == (delta.tobytes(), 6)
    assert [bool(each) for each in rig.first] == [not compile] * 2  # a trace may yet be discarded


@either_way
def test_the_first_layer_runs_before_the_last_is_read(compile):
    class Missing(BaseException):
        pass

    rig, x = Rig(compile), X.copy()

    def read(name):
        if name == "2.weight":
            raise Missing
        if name == "1.weight":
            x[...] = np.nan  # too late for the first layer's product
        return rig.weights[name]

    rig.model.bind_late(read)
    with pytest.raises(Missing):
        rig.model.gradients({"x": x}, 6, np.random.default_rng, rig.into, print)
    x[...] = X
    rig.model.bind_late(lambda name: rig.weights[name] if name == "2.weight" else read(name))
    found = rig.model.gradients({"x": x}, 6, np.random.default_rng, rig.into, print)
    assert float(found.value) == float(rig.found.value)


@either_way
def test_a_weight_that_is_used_twice_comes_once_with_both_uses(compile):
    def loss(model, batch):
        return np.square(model[2](model[1](model[1](model[0](batch["x"]))))).mean()

    rig = Rig(compile, loss)
    early = rig.run()
    assert rig.log.count("1.weight") == 1
    assert early["1.weight"][0].tobytes() == rig.plain()["1.weight"].tobytes()


def test_a_replay_that_is_run_again_spares_the_deltas_that_are_on_their_way():
    failures, copied = [], primitive(lambda x: x.copy())

    @copied.backward
    def _(delta):
        if failures:
            raise failures.pop()
        return delta

    def loss(model, batch):
        return np.square(model[2](model[1](copied(model[0](batch["x"]))))).mean()

    def on_delta(name):
        rig.into[name].fill(-1)
        failures.extend([MemoryError()] if name == "1.weight" else [])

    rig = Rig(True, loss)
    early = rig.run(on_delta=on_delta)
    assert "raised a MemoryError when it was replayed" in rig.messages[0]
    assert [name for name in rig.log if name in LAYERS] == LAYERS[::-1]
    assert all((array == -1).all() for array in rig.into.values())
    for name, delta in rig.plain().items():
        assert early[name][0].tobytes() == delta.tobytes()


@either_way
def test_a_slot_that_counts_no_row_hands_out_nothing(compile):
    rig = Rig(compile, lambda m, batch: Mean(m(batch["x"]).sum(), (batch["x"] > 0).sum()))
    assert {count for _, count in rig.run().values()} == {(X > 0).sum()}
    assert not rig.run(-np.abs(X))


@either_way
def test_a_copy_of_a_model_waits_for_its_weights(compile):
    rig = Rig(compile)
    for look in lambda m: m.state_dict(), lambda m: copy.deepcopy(m).state_dict():
        rig.model.bind_late(lambda name: rig.weights[name] + 1)
        for name, array in look(rig.model._module).items():
            np.testing.assert_array_equal(array, rig.weights[name] + 1)

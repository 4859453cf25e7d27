"""Initial values of layers that were read, changed or copied before they joined their model."""

import copy
import hashlib
import pickle
import warnings

import numpy as np
import pytest

import tapes
from tapes import nn

pytestmark = pytest.mark.filterwarnings("error")

LAYERS = {
    "linear": lambda: nn.Linear(2, 2, bias=False),
    "nested": lambda: nn.Sequential(nn.Linear(2, 30), nn.LayerNorm(30), nn.Linear(30, 2)),
    "table": lambda: nn.Embedding(50, 4, padding_idx=0, sparse=True),
}


class Holder(nn.Module):
    """Takes its parts one by one."""

    def __init__(self, *parts):
        for position, part in enumerate(parts):
            setattr(self, str(position), part)


class ListHolder(nn.Module):
    """Does not see its parts arrive."""

    def __init__(self, *parts):
        self.parts = []
        self.parts.extend(parts)


@pytest.fixture(params=LAYERS)
def build(request):
    return LAYERS[request.param]


@pytest.fixture(params=[nn.Sequential, Holder, ListHolder])
def nest(request):
    return request.param


def weights_of(layer):
    return list(layer.named_weights().values())


def starts(model, seed):
    """Each weight's values as a worker would get them, or outside a run if the seed is None."""
    if seed is None:
        return list(model.state_dict().values())
    weights = pickle.loads(pickle.dumps(model.named_weights()))
    return [
        weight.initial_lookup(seed, name)(np.arange(len(weight)))
        if weight.is_sparse
        else weight.initial(seed, name)
        for name, weight in weights.items()
    ]


def by_part(model, seed, count=2):
    return np.concatenate([x.ravel() for x in starts(model, seed)]).reshape(count, -1)


def call(layer):
    layer(np.arange(3) if isinstance(layer, nn.Embedding) else np.ones((1, 2)))


def halve(layer):
    weights_of(layer)[0].data *= 0.5


def halve_in_place(layer):
    weights_of(layer)[0].data[...] *= 0.5


def set_one(layer):
    weights_of(layer)[0].data[-1, -1] = 7


def assign_halved(layer):
    weights_of(layer)[0].data = weights_of(layer)[0].data * 0.5


def reload_halved(layer):
    layer.load_state_dict({name: x / 2 for name, x in layer.state_dict().items()})


@pytest.mark.parametrize("change", [halve, halve_in_place, set_one, assign_halved, reload_halved])
def test_layers_changed_before_they_are_named_get_a_warning(build, nest, change):
    def model():
        parts = build(), build()
        for part in parts:
            change(part)
        with pytest.warns(UserWarning, match=r"0\.\S*' and '\S*1\.\S*' start from.*joined"):
            (whole := nest(*parts)).named_weights()
        whole.named_weights()  # only once
        return whole

    np.testing.assert_equal(starts(model(), 3), starts(model(), 3))


def test_other_sizes_and_scales_get_the_warning_too():
    users, items = nn.Embedding(50, 4), nn.Embedding(80, 4, sparse=True)
    users.weight.data *= 0.1
    items.weight.data += 2
    with pytest.warns(UserWarning, match="'users.weight' and 'items.weight'") as caught:
        nn.ModuleDict({"users": users, "items": items})
    assert caught[0].filename == __file__


def test_layers_changed_afterwards_or_overwritten_get_none(build, nest):
    rng = np.random.default_rng(0)
    late, random, constant = ([build(), build()] for _ in range(3))
    for one, other in zip(random, constant, strict=True):
        call(one)
        weights_of(one)[0].data = rng.normal(size=weights_of(one)[0].shape)
        weights_of(other)[0].data.fill(0.1)
    model = nest(*late, *random, *constant)
    model.named_weights()
    for layer in late:
        halve(layer)
    for layer in constant:
        set_one(layer)
    assert len(np.unique(by_part(model, 3, 6)[:4], axis=0)) == 4


@pytest.mark.parametrize("read", [call, nn.Module.state_dict])
def test_reading_layers_before_they_are_named_changes_nothing(build, nest, read):
    parts = build(), build(), build()
    for part in parts:
        read(part)
    model, unread = nest(*parts), nest(build(), build(), build())
    for seed in None, 0, 3:
        np.testing.assert_equal(starts(model, seed), starts(unread, seed))


def test_data_that_was_only_looked_at_is_left_to_the_seed(build, nest):
    parts = build(), build()
    for part in parts:
        weights_of(part)[0].data.std()
    with pytest.warns(UserWarning, match="equal for now, but a run draws each anew"):
        model = nest(*parts)
        model.named_weights()
    np.testing.assert_equal(starts(model, 3), starts(nest(build(), build()), 3))
    bound = copy.deepcopy(model)  # as a worker does
    for name, weight in bound.named_weights().items():
        weight.data = weight.initial(3, name)
    bound.named_weights()


def test_an_array_that_data_gave_stays_the_weights(nest):
    a, b = LAYERS["linear"](), LAYERS["linear"]()
    held, _ = a.weight.data, b.weight.data
    with pytest.warns(UserWarning, match="equal for now"):
        nest(a, b).named_weights()
    held[:] = 7
    assert (a.weight.data == 7).all()


def test_layers_that_were_used_and_then_loaded_get_no_warning(build, nest):
    rng, parts = np.random.default_rng(0), (build(), build())
    state = {name: rng.normal(size=x.shape) for name, x in build().state_dict().items()}
    for part in parts:
        call(part)
        part.load_state_dict(state)
    np.testing.assert_array_equal(*by_part(nest(*parts), 3))


def test_constants_have_no_history():
    parts = nn.LayerNorm(3), nn.LayerNorm(3), nn.LayerNorm(3)
    parts[0].weight.data[0] = parts[1].weight.data[0] = 7
    model = nn.Sequential(*parts, loaded(parts[2], nn.LayerNorm(3)))
    assert not any(weight._is_pinned for weight in weights_of(model))


def reassign(layer):
    weights_of(layer)[0].data = weights_of(layer)[0].data.copy()


def load_from_outside(layer):
    loaded(LAYERS["linear"](), layer)


@pytest.mark.parametrize("give", [reassign, load_from_outside])
def test_a_layer_that_was_only_called_is_nobodys_source(nest, give):
    a, b = LAYERS["linear"](), LAYERS["linear"]()
    call(a)
    give(b)
    assert np.subtract(*by_part(nest(a, b), 3)).all()


def test_used_layers_that_are_frozen_keep_their_values():
    parts = LAYERS["linear"]().freeze(), LAYERS["linear"]().freeze()
    before = [part(np.eye(2)) for part in parts]
    np.testing.assert_equal([part(np.eye(2)) for part in nn.Sequential(*parts)], before)


@pytest.mark.parametrize("add", [nn.ModuleList.append, lambda m, x: setattr(m, f"a{id(x)}", x)])
def test_adding_a_layer_does_not_visit_the_others(monkeypatch, add):
    template, model = LAYERS["linear"](), nn.ModuleList()
    clones = [copy.deepcopy(template) for _ in range(5)]
    monkeypatch.setattr(nn.ModuleList, "_members", None)
    for clone in clones:
        add(model, clone)
    assert len({clone.weight.data.tobytes() for clone in clones}) == 1


def test_a_layer_that_was_used_keeps_its_values_when_it_is_nested(build, nest):
    layer = build()
    before = starts(layer, None)
    np.testing.assert_equal(starts(nest(layer), None), before)


def test_layers_from_two_models_differ():
    a, b = (nn.Sequential(nn.Linear(2, 2))[0] for _ in range(2))
    assert (np.subtract(*by_part(nn.Sequential(a, b), None)) != 0).all()


def loaded(layer, twin):
    twin.load_state_dict(layer.state_dict())
    return twin


def loaded_after_use(layer, twin):
    call(twin)
    return loaded(layer, twin)


def assigned(layer, twin):
    for source, target in zip(weights_of(layer), weights_of(twin), strict=True):
        target.data = source.data
    return twin


CLONERS = {
    "deepcopy": lambda layer, _: copy.deepcopy(layer),
    "pickle": lambda layer, _: pickle.loads(pickle.dumps(layer)),
    "frozen": lambda layer, _: copy.deepcopy(layer).freeze(),
}
COPIERS = CLONERS | {f.__name__: f for f in (loaded, loaded_after_use, assigned)}


@pytest.mark.parametrize("copier", COPIERS)
@pytest.mark.parametrize("before", [id, call, halve])
def test_a_copy_is_equal_for_any_seed(build, nest, copier, before):
    original = build()
    before(original)
    parts = original, COPIERS[copier](original, build())
    for model in nest(*parts), nn.Sequential(nest(*parts[::-1])):
        for seed in 3, None, 0:
            np.testing.assert_array_equal(*by_part(model, seed))


@pytest.mark.parametrize("copier", COPIERS)
def test_a_copy_made_inside_the_model_is_equal(build, copier):
    model = Holder(build(), build())
    for position in "01":
        setattr(model, f"target{position}", COPIERS[copier](getattr(model, position), build()))
    for seed in 3, None:
        first, second, *targets = by_part(model, seed, 4)
        np.testing.assert_array_equal([first, second], targets)
        assert (first != second).any()


def test_single_weights_are_copied_too():
    model = Holder(nn.Linear(3, 2, bias=False), nn.Linear(2, 3, bias=False))
    source = getattr(model, "0").weight
    getattr(model, "1").weight.data[...] = source.data.T
    model.shallow, model.rebuilt = copy.copy(source), tapes.Weight(source.data)
    first, transposed, *others = starts(model, 3)
    np.testing.assert_array_equal([transposed.T, *others], [first] * 3)


def test_a_copy_leaves_a_third_layer_alone(build, nest):
    a, other = build(), build()
    twin = loaded(a, build())
    call(other)
    for seed in 3, None:
        first, second, third = by_part(nest(a, twin, other), seed, 3)
        assert (first == second).all() and (first != third).any()


def test_a_copy_of_one_of_two_equal_layers_gets_a_warning():
    a, other = LAYERS["linear"](), LAYERS["linear"]()
    other.state_dict()
    with pytest.warns(UserWarning, match="'0.weight' and '1.weight' start from the same"):
        model = Holder(a, other, loaded(a, LAYERS["linear"]()))
        model.named_weights()
    np.testing.assert_array_equal(*by_part(model, 3, 3)[::2])


def test_a_stack_of_clones_starts_as_its_first_layer_would_alone(build):
    layer = build()
    stack = nn.ModuleList(copy.deepcopy(layer) for _ in range(3))
    for seed in 1, 2:
        alone = by_part(nn.ModuleList([build()]), seed, 1)
        np.testing.assert_array_equal(by_part(stack, seed, 3), alone.repeat(3, 0))


def test_a_frozen_clone_has_the_values_of_its_own_name():
    """Checkpoints leave frozen weights out, so a resumed run draws them again."""
    layer = nn.Linear(2, 2)
    model = nn.Sequential(layer, copy.deepcopy(layer).freeze())
    plain = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    np.testing.assert_array_equal(by_part(model, 3)[1], by_part(plain, 3)[1])
    assert not model[1].weight.is_given


def test_a_copy_outside_the_model_leaves_it_to_the_seed(build):
    model = build()
    loaded(model, build())
    for each in model, copy.deepcopy(model):
        np.testing.assert_equal(starts(each, 3), starts(build(), 3))


def test_a_changed_table_is_hashed_once(monkeypatch):
    changed, read = (nn.Embedding(1000, 2, sparse=True).weight for _ in range(2))
    changed.data[777] = read.data[0]
    sizes, sha256 = [], hashlib.sha256
    monkeypatch.setattr(hashlib, "sha256", lambda x: sizes.append(len(x)) or sha256(x))
    in_changed, in_read = (table.initial_lookup(3, "weight") for table in (changed, read))
    for ids in np.arange(1000).reshape(10, -1):
        np.testing.assert_array_equal(in_changed(ids), changed.data[ids])
        in_read(ids)
    assert sizes.count(1000) == 2


@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
def test_a_sparse_layer_stays_sparse_with_a_new_weight(kind):
    layer, weight = kind(4, 2, sparse=True), tapes.Weight(np.arange(12.0).reshape(6, 2))
    layer.weight = weight
    value, deltas = tapes.value_and_grad(lambda layer: layer([[5], [1]]).sum())(layer)
    assert layer.weight is weight and value == 10 + 11 + 2 + 3
    assert deltas["weight"].ids.tolist() == [1, 5]


@pytest.mark.parametrize("head_first", [False, True])
def test_a_weight_that_another_layer_needs_whole_stays_dense(head_first):
    model = nn.Sequential(nn.Embedding(4, 2, sparse=True), nn.Linear(2, 4))
    weight = tapes.Weight(np.ones((4, 2), np.float32))
    with pytest.warns(UserWarning, match="'1.weight'.*sparse=False"):
        for layer in model[::-1] if head_first else model:
            layer.weight = weight
        model.named_weights()
    with warnings.catch_warnings(action="error"):
        assert not model.named_weights()["0.weight"].is_sparse

"""The rules against PyTorch, and the checks of their settings."""

import inspect
import math

import numpy as np
import pytest

from parameter_server import optim
from parameter_server.storage.weights import INDArrayWeights
from tapes.core.semigroups import SparseRows

pytestmark = pytest.mark.usefixtures("either_update")

SHAPES = {"matrix": (7, 13), "sometimes": (5,), "scalar": ()}

RULES = [
    ("SGD", {}),
    ("SGD", {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1, "maximize": True}),
    ("SGD", {"momentum": 0.8, "nesterov": True}),
    ("Adam", {}),
    ("Adam", {"betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.1, "amsgrad": True}),
    ("Adam", {"weight_decay": 0.1, "decoupled_weight_decay": True, "maximize": True}),
    ("AdamW", {}),
    ("Adagrad", {}),
    ("Adagrad", {"lr_decay": 0.1, "weight_decay": 0.1, "initial_accumulator_value": 0.5}),
    ("RMSprop", {}),
    ("RMSprop", {"alpha": 0.9, "momentum": 0.5, "centered": True, "weight_decay": 0.1}),
]


@pytest.fixture
def torch():
    import torch

    return torch


def follow_torch(torch, ours, make_theirs, before_step=lambda parameters, theirs, step: None):
    rng = np.random.default_rng(0)
    arrays = {name: rng.standard_normal(shape) for name, shape in SHAPES.items()}
    parameters = {name: torch.tensor(array, requires_grad=True) for name, array in arrays.items()}
    weights, theirs = INDArrayWeights(arrays, ours), make_theirs(parameters)
    for step in range(50):
        names = [name for name in SHAPES if name != "sometimes" or step % 3 == 1]
        deltas = {name: [rng.standard_normal(SHAPES[name]) for _ in "ab"] for name in names}
        theirs.zero_grad()
        for name, (a, b) in deltas.items():
            parameters[name].grad = torch.tensor((a + b) / 3)
        before_step([parameters[name] for name in names], theirs, step)
        theirs.step()
        weights.apply(deltas, 3, step)
    for name, array in arrays.items():
        np.testing.assert_allclose(array, parameters[name].detach().numpy(), rtol=0, atol=1e-9)


@pytest.mark.parametrize(("kind", "settings"), RULES)
@pytest.mark.needs("torch")
def test_fifty_steps_match_pytorch(torch, kind, settings):
    follow_torch(
        torch,
        getattr(optim, kind)(0.05, **settings),
        lambda parameters: getattr(torch.optim, kind)(parameters.values(), 0.05, **settings),
    )


@pytest.mark.parametrize("kind", sorted({kind for kind, _ in RULES}))
@pytest.mark.needs("torch")
def test_a_rule_has_every_argument_of_pytorchs_that_changes_a_result(torch, kind):
    def defaults(library):
        listed = inspect.signature(getattr(library, kind)).parameters
        switches = "params", "foreach", "fused", "capturable", "differentiable"
        return {name: each.default for name, each in listed.items() if name not in switches}

    assert defaults(optim) == defaults(torch.optim)


@pytest.mark.needs("torch")
def test_penalties_clips_and_a_schedule_match_pytorch(torch):
    def before_step(parameters, theirs, step):
        torch.nn.utils.clip_grad_norm_(parameters, 4.5)
        for parameter in parameters:
            parameter.grad += 0.1 * parameter.detach().sign() + 0.2 * parameter.detach()
        torch.nn.utils.clip_grad_norm_(parameters, 4.0)
        torch.nn.utils.clip_grad_value_(parameters, 0.5)
        theirs.param_groups[0]["lr"] = 0.1 / (1 + step)

    ours = optim.chain(
        optim.ClipByGlobalNorm(4.5),
        optim.chain(optim.L1(0.1), optim.L2(0.2), optim.ClipByGlobalNorm(4.0)),
        optim.ClipByValue(0.5),
        optim.SGD(lambda step: 0.1 / (1 + step)),
    )
    follow_torch(torch, ours, lambda parameters: torch.optim.SGD(parameters.values()), before_step)


@pytest.mark.needs("torch")
def test_groups_match_pytorchs_parameter_groups(torch):
    def make_theirs(parameters):
        rest = [parameters["sometimes"], parameters["scalar"]]
        return torch.optim.Adam([{"params": [parameters["matrix"]], "lr": 0.1}, {"params": rest}])

    follow_torch(torch, optim.groups({"mat*": optim.Adam(0.1), "*": optim.Adam()}), make_theirs)


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@pytest.mark.parametrize(
    ("kind", "their_kind"), [("SGD", "SGD"), ("Adagrad", "Adagrad"), ("Adam", "SparseAdam")]
)
@pytest.mark.needs("torch")
def test_sparse_rows_match_pytorch(torch, kind, their_kind):
    rng = np.random.default_rng(1)
    table = rng.standard_normal((60, 5))
    parameter = torch.tensor(table, requires_grad=True)
    theirs = getattr(torch.optim, their_kind)([parameter], 0.05)
    weights = INDArrayWeights({"table": table}, getattr(optim, kind)(0.05))
    for step in range(50):
        ids = np.unique(rng.integers(0, 60, step % 20))  # sometimes none
        rows = 1e-4 * rng.standard_normal((len(ids), 5))  # small, so that eps matters
        parameter.grad = torch.sparse_coo_tensor(ids[None], rows / 2, table.shape)
        theirs.step()
        weights.apply({"table": SparseRows(ids, rows)}, 2, step)
    np.testing.assert_allclose(table, parameter.detach().numpy(), rtol=0, atol=1e-9)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: optim.SGD(-1), "SGD's lr must be finite and at least 0"),
        (lambda: optim.SGD([np.zeros(3)]), "lr must be a number"),
        (lambda: optim.SGD(0.1, nesterov=True), "needs a momentum"),
        (lambda: optim.Adam(math.nan), "Adam's lr"),
        (lambda: optim.AdamW(betas=(0.9, 1)), "AdamW's betas must be below 1"),
        (lambda: optim.Adam(betas=0.9), "must be a pair"),
        (lambda: optim.RMSprop(alpha=2), "alpha must be at most 1"),
        (lambda: optim.L1(-0.1), "L1's strength"),
        (lambda: optim.ClipByGlobalNorm(0), "above 0"),
        (lambda: optim.Cosine(0.1, 0), "steps must be at least 1"),
        (lambda: optim.Warmup(0.1, 0.5), "steps must be a whole number"),
        (lambda: optim.chain(), "at least one"),
        (lambda: optim.chain(optim.Adam), "is a class"),
        (lambda: optim.groups({"*": 0.1}), "0.1 is not an optimizer"),
        (lambda: optim.groups([optim.SGD()]), "needs a mapping"),
    ],
)
def test_bad_settings_are_refused(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()

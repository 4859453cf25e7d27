"""Chains and groups."""

import numpy as np
import pytest

from parameter_server import optim
from parameter_server.optim.combining import check_optimizer, is_elementwise
from parameter_server.storage.weights import state_copies


class Whole:
    def init(self, weight):
        return {}

    def update(self, delta, state, weight, step):
        return delta / np.linalg.norm(delta)


@pytest.mark.parametrize(
    ("patterns", "message"),
    [
        (["head.*"], "'body.weight' matches none"),
        (["haed.*", "*"], r"'haed.\*' matches no trainable weight"),
        (["*", "head.*"], "the first match wins"),
    ],
)
def test_groups_must_fit_the_names(patterns, message):
    optimizer = optim.chain(optim.L2(0.1), optim.groups(dict.fromkeys(patterns, optim.SGD())))
    with pytest.raises(ValueError, match=message):
        check_optimizer(optimizer, ["body.weight", "head.weight"], [])


def test_a_table_needs_elementwise_links():
    optimizer = optim.groups({"table": optim.Adagrad(), "*": Whole()})
    check_optimizer(optimizer, ["dense"], ["table"])
    with pytest.raises(ValueError, match=r"Whole needs whole weights.*'other'"):
        check_optimizer(optimizer, [], ["table", "other"])


def test_a_new_rule_is_not_elementwise_until_it_says_so():
    class Normalised(optim.SGD):
        update = Whole.update

    assert is_elementwise(optim.chain(optim.ClipByGlobalNorm(1), optim.AdamW()))
    assert not is_elementwise(Normalised())
    assert not is_elementwise(optim.chain(Whole(), optim.SGD()))


def test_state_copies():
    optimizer = optim.groups(
        {"a": optim.Adam(amsgrad=True), "b": optim.SGD(0.1, 0.9), "*": Whole()}
    )
    assert [state_copies(optimizer, name) for name in "abc"] == [3, 1, 0]


def test_a_repr_rebuilds_the_optimizer():
    rule = optim.AdamW(optim.Warmup(optim.Cosine(0.1, 90), 10))
    optimizer = optim.chain(optim.ClipByGlobalNorm(1), optim.groups({"a": optim.L1(1), "*": rule}))
    assert eval(repr(optimizer), vars(optim).copy()) == optimizer

"""The description that a resume compares."""

import functools

import numpy as np

from parameter_server import optim
from parameter_server.compression import TopK
from tests.parameter_server.optim.test_combining import Whole


def test_descriptions_hold_settings_and_nothing_that_varies():
    def described(lr):
        return optim.describe(optim.groups({"*": optim.chain(optim.L2(1), optim.Adam(lr))}))

    def warm(lr, steps):
        return optim.Warmup(optim.Cosine(lr, steps), steps // 10)

    assert described(warm(0.1, 100)) == described(warm(0.1, 500)) != described(warm(0.2, 100))
    assert described(lambda step: 1) == described(functools.partial(max, 1))
    assert described(1) == described(np.float32(1)) != described(0.1)
    assert described(0.1).startswith("groups({'*': chain(L2(strength=1), Adam(")
    custom = Whole()
    custom.rate, custom.itself, custom.other, custom._cache = 0.5, custom, object(), 7
    assert optim.describe(custom) == "Whole(itself=..., other=object(), rate=0.5)"
    assert optim.describe(optim.Adam(0.5, eps=1e-8, amsgrad=True)) == "Adam(amsgrad=True, lr=0.5)"
    assert optim.describe(TopK(0.01)) == "TopK(fraction=0.01)"


def test_a_later_setting_is_described_only_where_it_is_used():
    class Mine(optim.Adam):
        pass

    assert optim.describe(optim.AdamW(0.5)) == "AdamW(lr=0.5)"
    assert optim.describe(Mine(0.5)) == (
        "Mine(amsgrad=False, betas=(0.9, 0.999), eps=1e-08, lr=0.5, maximize=False, weight_decay=0)"
    )
    for kind in optim.Adam, Mine:
        assert "decoupled_weight_decay=True" in optim.describe(kind(decoupled_weight_decay=True))

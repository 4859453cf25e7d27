"""Running a function compiled and eagerly on the same changing inputs."""

import copy
import warnings
from typing import NamedTuple

import numpy as np

import tapes
from tapes.autodiff.passes import evaluate
from tapes.compiler.trees import leaves


class Outcome(NamedTuple):
    runs: int  # of the compiled function's Python
    messages: list[str]


def batch(seed, rows=8):
    rng = np.random.default_rng(seed)
    return {
        "x": rng.standard_normal((rows, 6), np.float32),
        "y": rng.integers(3, size=rows),
        "ids": rng.integers(20, size=(rows, 4)),
        "keep": rng.random(rows) < 0.6,
    }


def bits(tree):
    return [
        (type(leaf), leaf.dtype, leaf.shape, leaf.strides, leaf.tobytes())
        if hasattr(leaf, "dtype")
        else leaf
        for leaf in leaves(tree)
    ]


def compare(make, model, batches=None, between=lambda model, step: None):
    """`make()` gives a function of a model and a batch. Each side gets its own of both."""
    batches = [batch(seed) for seed in range(6)] if batches is None else batches
    results, runs = [], []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for wrap in (lambda function: function), tapes.compile:
            own, function, runs = copy.deepcopy(model), make(), []

            def counted(*arguments, function=function, runs=runs):
                runs.append(None)
                return function(*arguments)

            call, found = wrap(counted), []
            for step, data in enumerate(copy.deepcopy(batches)):
                np.random.seed(step)
                result = evaluate(
                    lambda: (call(own, data), tapes.rng().random()),  # noqa: B023
                    rng=lambda: np.random.default_rng(step),  # noqa: B023
                )
                found.append(bits([result, data, own.state_dict()]))
                for weight in own.named_weights().values():
                    weight.data = weight.data * np.float32(0.9)
                between(own, step)
            results.append(found)
    assert results[0] == results[1]
    return Outcome(len(runs), [str(each.message) for each in caught])

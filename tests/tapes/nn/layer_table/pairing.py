"""Makes a case for the checker of a layer or function, paired with PyTorch's of the same name."""

import copy
import operator

import numpy as np

from tapes import nn
from tests.tapes.checking import Case

RNG = np.random.default_rng(5)


def flat(result):
    if not isinstance(result, tuple):
        return [] if result is None else [result]
    return [leaf for part in result for leaf in flat(part)]


def label(name, settings, options):
    given = [*map(str, settings), *(f"{key}={value}" for key, value in options.items())]
    return f"{name}({','.join(given)})"


def layer(name, *settings, call=lambda layer, *inputs: layer(*inputs), training=True, **options):
    """`layer(...)(*inputs)` is a case whose inputs are those and then the layer's weights."""
    ours = getattr(nn, name)(*settings, **options).train(training)
    shapes = {path: weight.shape for path, weight in ours.named_weights().items()}

    def bound(module, arrays, assign):
        count = len(arrays) - len(shapes)
        for path, weight in zip(shapes, arrays[count:], strict=True):
            owner, _, attribute = path.rpartition(".")
            assign(operator.attrgetter(owner)(module) if owner else module, attribute, weight)
        results = flat(call(module, *arrays[:count]))
        return results[0] if len(results) == 1 else results

    def replace(module, attribute, weight):
        delattr(module, attribute)
        setattr(module, attribute, weight)

    def in_torch(torch, *tensors):
        theirs = getattr(torch.nn, name)(*settings, **options).double().train(training)
        assert {path: weight.shape for path, weight in theirs.named_parameters()} == shapes
        return bound(theirs, tensors, replace)

    def function(*arrays):
        return bound(copy.deepcopy(ours), arrays, object.__setattr__)

    def case(*inputs, **checks):
        weights = [RNG.uniform(-0.7, 0.7, shape) for shape in shapes.values()]
        title = label(name, settings, options)
        return Case(title, function, *inputs, *weights, torch=in_torch, **checks)

    return case


def function(name, *settings, **options):
    """The same for a function. Options that are arrays stay on the host, as constants."""

    def in_torch(torch, *tensors):
        given = {k: torch.tensor(v) if isinstance(v, np.ndarray) else v for k, v in options.items()}
        return getattr(torch.nn.functional, name)(*tensors, *settings, **given)

    def ours(*arrays):
        return getattr(nn, name)(*arrays, *settings, **options)

    title = label(name, settings, {k: v if np.isscalar(v) else "" for k, v in options.items()})
    return lambda *inputs, **checks: Case(title, ours, *inputs, torch=in_torch, **checks)

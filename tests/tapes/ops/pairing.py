"""Ways to write a case together with its PyTorch counterpart."""

import numpy as np

from tests.tapes.checking import Case


def between(low, high, shape, seed=0):
    return np.random.default_rng(seed).uniform(low, high, shape)


def shared(name, function, *inputs, **options):
    """A case that reads the same in both libraries: `function(library, *inputs)`."""
    return Case(name, lambda *x: function(np, *x), *inputs, torch=function, **options)


def same(name, function, *inputs, **options):
    """A case made of operators and methods that both libraries have."""
    return shared(name, lambda _, *x: function(*x), *inputs, **options)


def twin(name, function, counterpart, *inputs, **options):
    return Case(name, function, *inputs, torch=counterpart, **options)


def flat(*results):
    """Results and lists of them as one list of real arrays."""
    parts = [x for each in results for x in (each if isinstance(each, list | tuple) else [each])]
    return [y for x in parts for y in ([x.real, x.imag] if "complex" in str(x.dtype) else [x])]

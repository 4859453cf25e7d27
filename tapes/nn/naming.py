"""Naming a model's weights, and keeping their initial values right as the model is put together.

A lazy weight is drawn from its name, and that name grows each time its layer is nested. Values that
were copied or read before then would go wrong in two ways: a copy would part from its original, and
two layers that were both still called "weight" would start alike.
"""

import sys
import warnings
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from itertools import combinations
from typing import TypeVar

import numpy as np

from tapes.devices import Array, on_host
from tapes.weight import Reading, Weight, sample_of

T = TypeVar("T")
Key = TypeVar("Key", bound=Hashable)
Weights = Mapping[str, Weight]


def name_weights(weights: Weights) -> None:
    """Tell each weight its name, and reconcile those that were copied or read under another."""
    for name, weight in weights.items():
        # A name only gets longer, so the outermost module decides it, whichever is asked first.
        if not weight.name or name.count(".") > weight.name.count("."):
            weight.name = name
    if len({weight.name for weight in weights.values()}) < len(weights):  # from other models
        for name, weight in weights.items():
            weight.name = name
    if any(map(has_history, weights.values())):
        _pin_sources_of_copies(weights)
        _link_clones(weights)
        _redraw_collisions(weights)
        _warn_of_kept_collisions(weights)


def has_history(weight: Weight) -> bool:
    """Whether the weight was read or cloned, so that its values depend on the others in a model."""
    return bool(weight._readings or weight._origin)


def warn(message: str) -> None:
    """Warn at the line that called into this package."""
    level, frame = 1, sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("tapes."):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, stacklevel=level)


def _pin_sources_of_copies(weights: Weights) -> None:
    """Given values are kept in a run, so a weight that they were copied from keeps its own too."""
    sources = _grouped(
        (reading.sample, (weight, reading))
        for weight in weights.values()
        if weight._is_lazy and not weight._is_pinned
        for reading in weight._readings
    )
    for copy in weights.values() if sources else ():
        if copy._data is None or not on_host(copy._data):
            continue
        own = {reading.sample for reading in copy._readings} if copy._is_lazy else set()
        for sample in {sample_of(copy._data), sample_of(copy._data.T)} - own:
            for source, reading in sources.get(sample, ()):
                if _looks_drawn(sample) and not source.is_given:
                    source._read_as(reading)
                    source._is_pinned = True


def _link_clones(weights: Weights) -> None:
    """Weights that were cloned from one are drawn under one name."""
    lazy = ((w._origin, name) for name, w in weights.items() if w._origin and w._is_lazy)
    for names in _grouped(lazy).values():
        # A frozen one lends the name: no checkpoint holds its values, so they must not move.
        leader = min(names, key=lambda name: weights[name].is_trainable)
        first = min((weights[n] for n in names), key=lambda w: (not w._is_pinned, not w._reading))
        for name in names:
            clone = weights[name]
            if clone._drawn_as.get(name, name) != leader:
                clone._drawn_as = {**clone._drawn_as, name: leader}
            if first._reading and first._reading != clone._reading and not clone.is_given:
                clone._read_as(first._reading)
            if first._is_pinned:
                clone._is_pinned = True


def _redraw_collisions(weights: Weights) -> None:
    """Unchanged weights that were read under one name go back to their own draws."""
    readers = _grouped(
        ((reading, weight.shape), name)
        for name, weight in weights.items()
        for reading in weight._readings
    )
    for (reading, _), names in readers.items():
        if len({_lineage(weights[name]) for name in names}) < 2:
            continue
        stale = {name: weights[name] for name in names if _is_stale(weights[name], reading)}
        for weight in stale.values():
            weight._read_as(None)
        # Writing one's `data` into the other's changes no value, and so leaves no trace.
        if len(set(map(_lineage, stale.values()))) > 1 and any(
            weight._was_exposed for weight in stale.values()
        ):
            warn(
                f"The data of {_listed(stale)} was read while each was still named "
                f"{reading.name!r}, which gave them the same values. They now get different ones. "
                "Read it after the layers have joined their model; to make one a copy of another, "
                "use load_state_dict or copy.deepcopy."
            )


def _is_stale(weight: Weight, reading: Reading) -> bool:
    return (
        weight._reading == reading
        and reading.name != weight._drawn_as.get(weight.name, weight.name)
        and _looks_drawn(reading.sample)
        and not _is_kept(weight)
    )


def _warn_of_kept_collisions(weights: Weights) -> None:
    """Values that were changed cannot be drawn again, as the change cannot be repeated."""
    readers = _grouped((w._reading.name, name) for name, w in weights.items() if w._reading)
    for early_name, names in readers.items():
        group = {name: weights[name] for name in names if not weights[name]._was_reported}
        states = {name: (name, len(group), w._is_lazy, w._is_pinned) for name, w in group.items()}
        # Comparing takes long, and a training loop names the weights at every step.
        if len(group) < 2 or all(group[name]._compared_as == states[name] for name in group):
            continue
        for name, weight in group.items():
            weight._compared_as = states[name]
        kept = [name for name, weight in group.items() if _is_kept(weight)]
        pairs = (
            pair for pair in combinations(kept, 2) if _are_alike(*map(group.__getitem__, pair))
        )
        if alike := list(dict.fromkeys(name for pair in pairs for name in pair)):
            for name in alike:
                group[name]._was_reported = True
            warn(
                f"{_listed(alike)} start from the same random numbers, for any seed: each was "
                f"read while it was still named {early_name!r}, and then changed or copied. Do "
                "that after the layers have joined their model, which gives each its own name."
            )


def _are_alike(left: Weight, right: Weight) -> bool:
    """Whether most values are equal or in one ratio, although neither is a copy of the other."""
    if _lineage(left) == _lineage(right) or not on_host(left._data) or not on_host(right._data):
        return False
    if any(
        source._is_pinned and not copy._is_lazy and np.array_equal(source.value, copy.value)
        for source, copy in ((left, right), (right, left))
    ):
        return False
    samples = [_values(_sample(weight)) for weight in (left, right)]
    a, b = (sample[: min(map(len, samples))] for sample in samples)
    both = _is_informative(a) & _is_informative(b)
    if not (_looks_drawn(a.tobytes()) and both.any()):
        return False
    ratios = a[both] / b[both]
    usual = np.median(ratios) if len(ratios) > 1 else 1
    tolerance = 4 * max(np.finfo(dtype).eps for dtype in (left.dtype, right.dtype, np.float32))
    return bool(np.isclose(ratios, usual, tolerance, 0).mean() > 0.5)


def _is_kept(weight: Weight) -> bool:
    return weight._is_pinned or weight.is_given


def _lineage(weight: Weight) -> Hashable:
    return weight._origin or id(weight)


def _sample(weight: Weight) -> bytes:
    if weight._data is None:
        assert weight._reading
        return weight._reading.sample
    return sample_of(weight._data)


def _values(sample: bytes) -> Array:
    return np.frombuffer(sample, np.float32)


def _is_informative(values: Array) -> Array:
    return np.isfinite(values) & (values != 0) & (values != 1)


def _looks_drawn(sample: bytes) -> bool:
    """Whether the values are more than a constant or an identity, which weights share by design."""
    values = _values(sample)
    return len(set(values[_is_informative(values)].tolist())) >= max(1, min(2, len(values)))


def _listed(names: Iterable[str]) -> str:
    *others, last = map(repr, names)
    return f"{', '.join(others)} and {last}"


def _grouped(pairs: Iterable[tuple[Key, T]]) -> dict[Key, list[T]]:
    groups = defaultdict(list)
    for key, value in pairs:
        groups[key].append(value)
    return groups

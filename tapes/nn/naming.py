"""Naming a model's weights, and keeping their initial values right as the model is put together.

A lazy weight's initial values are seeded by its name, and that name grows each time its layer is
nested. Left alone, a copy would then differ from its original, and two layers that were read while
both were called "weight" would start equal. A clone (`copy.deepcopy`) is recognised by its origin
id, and any other copy by being exactly equal to values that were read.
"""

import sys
import warnings
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, MutableMapping
from typing import TypeVar

import numpy as np

from tapes.core.weight import Weight
from tapes.devices import to_host

T = TypeVar("T")
Key = TypeVar("Key", bound=Hashable)
Weights = Mapping[str, Weight]


def name_weights(weights: Weights) -> None:
    """Tell each weight its name, and reconcile those that were copied or read under another."""
    has_history = False
    for name, weight in weights.items():
        # A name only gets longer, so the outermost module decides it, whichever is asked first.
        if weight.name != name and (not weight.name or name.count(".") > weight.name.count(".")):
            weight.name = name
        if weight._drawn_as or weight._handed_out or weight._read_as not in (None, weight.name):
            has_history = True
    if len({weight.name for weight in weights.values()}) < len(weights):  # from other models
        has_history = True
        for name, weight in weights.items():
            weight.name = name
    if has_history or len({w._origin or id(w) for w in weights.values()}) < len(weights):
        _pin_sources_of_copies(weights)
        _link_clones(weights)
        _separate_namesakes(weights)


def link_to_earlier(weights: Weights, first_names: MutableMapping[int, str]) -> None:
    """Draw new clones under the name that their origin first had in a module, without a walk."""
    for name, weight in weights.items():
        if weight._origin and (first := first_names.setdefault(weight._origin, name)) != name:
            leader = weights[first]._drawn_as.get(first, first) if first in weights else first
            weight._drawn_as = {**weight._drawn_as, name: leader}


def warn(message: str) -> None:
    """Warn at the line that called into this package."""
    level, frame = 1, sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("tapes."):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, stacklevel=level)


def _pin_sources_of_copies(weights: Weights) -> None:
    """Given values are kept in a run, so a weight that they were copied from keeps its own too."""
    sources = [
        weight
        for weight in weights.values()
        if weight._handed_out and weight._read_as and weight._is_lazy and not weight._is_pinned
    ]
    if not sources:
        return
    # A training loop comes here at every step, so one element rules most pairs out.
    copies = _grouped(
        (weight._data.item(0), weight)
        for weight in weights.values()
        if type(weight._data) is np.ndarray and weight._data.size
    )
    alike = _grouped((source._first_value(), source) for source in sources)
    for first, group in alike.items():
        found = copies.get(first, [])
        if not found or (len(group) == len(found) == 1 and found[0] is group[0]):
            continue
        given = {
            (array.shape, array.astype(np.float64).tobytes())
            for copy in found
            if copy.is_given
            for array in (copy.value, copy.value.T)
        }
        for source in group if given else ():
            if not source.is_given:
                values = source._draw(0, source._local_name).astype(np.float64)
                source._is_pinned = (values.shape, values.tobytes()) in given


def _link_clones(weights: Weights) -> None:
    """Weights that were cloned from one are drawn under one name."""
    lazy = ((w._origin, name) for name, w in weights.items() if w._origin and w._is_lazy)
    for names in _grouped(lazy).values():
        if len(names) == 1 and not weights[names[0]]._drawn_as:
            continue
        # A frozen one lends the name: no checkpoint holds its values, so they must not move.
        leader = min(names, key=lambda name: weights[name].is_trainable)
        first = max(
            (weights[name] for name in names),
            key=lambda w: (w._is_pinned, w._handed_out == "data", bool(w._read_as)),
        )
        for name in names:
            clone = weights[name]
            if clone._drawn_as.get(name, name) != leader:
                clone._drawn_as = {**clone._drawn_as, name: leader}
            if first._read_as not in (None, clone._read_as) and _can_be_redrawn(clone):
                clone._redraw(first._read_as)
            if first._is_pinned and clone._read_as == first._read_as:
                clone._is_pinned = True


def _separate_namesakes(weights: Weights) -> None:
    """Of weights that were drawn under one name, redraw the unchanged and warn of the rest."""
    readers = _grouped((w._read_as, name) for name, w in weights.items() if w._read_as)
    for early_name, names in readers.items():
        if len(names) < 2 or _origins(weights[name] for name in names) < 2:
            continue
        for twins in _grouped((weights[name].shape, weights[name]) for name in names).values():
            families = _grouped((weight._origin, weight) for weight in twins)
            for clones in families.values() if len(families) > 1 else ():
                # A layer may have been trained on top of a frozen one.
                if all(w.is_trainable and _was_read_early(w) for w in clones):
                    for clone in clones if all(map(_can_be_redrawn, clones)) else ():
                        clone._redraw(None)
        kept = [n for n in names if not weights[n]._was_reported and _keeps_its_draw(weights[n])]
        if _origins(weights[name] for name in kept) > 1:
            for name in kept:
                weights[name]._was_reported = True
            *others, last = map(repr, kept if len(kept) < 7 else [*kept[:5], kept[-1]])
            more = f", {len(kept) - 6} more" if len(kept) > 6 else ""
            warn(
                f"{', '.join(others)}{more} and {last} start from the same random numbers, for any "
                f"seed: each was read while it was still named {early_name!r}, and then changed or "
                "copied. Do that after the layers have joined their model, which gives each its "
                "own name. To replace all the values, assign weight.data without reading it."
            )
        _warn_of_untraceable_copies({name: weights[name] for name in names})


def _warn_of_untraceable_copies(namesakes: Weights) -> None:
    """Writing one's `data` into another's changes no value, and so leaves no trace."""
    exposed = _grouped(
        (weight.shape, name)
        for name, weight in namesakes.items()
        if weight._handed_out == "data" and not weight._was_reported and _was_read_early(weight)
    )
    for names in (each for each in exposed.values() if len(each) > 1):
        lazy = {n: w for n in names if not ((w := namesakes[n])._is_pinned or w.is_given)}
        if _origins(lazy.values()) > 1:
            for weight in lazy.values():
                weight._was_reported = True
            first, *_, last = lazy
            warn(
                f"The data of {first!r} and {last!r} was read before they joined their model. They "
                "are equal for now, but a run draws each anew. Read it afterwards; to make one a "
                "copy of the other, use load_state_dict or assign to weight.data."
            )


def _was_read_early(weight: Weight) -> bool:
    return weight._read_as != weight._drawn_as.get(weight.name, weight.name)


def _can_be_redrawn(weight: Weight) -> bool:
    """The caller may still hold the array that `data` gave, and write to it."""
    return not (weight._handed_out == "data" or weight._is_pinned or weight.is_given)


def _keeps_its_draw(weight: Weight) -> bool:
    """Whether a run would start from the values that were read, or from something made of them."""
    if not weight._read_as or not weight.is_given:
        return weight._is_pinned and bool(weight._read_as)
    values = to_host(weight._data)
    if not values.any() or (values.size > 1 and values.min() == values.max()):
        weight._read_as = None  # a constant has replaced the draw
    return bool(weight._read_as)


def _origins(weights: Iterable[Weight]) -> int:
    return len({weight._origin for weight in weights})


def _grouped(pairs: Iterable[tuple[Key, T]]) -> dict[Key, list[T]]:
    groups = defaultdict(list)
    for key, value in pairs:
        groups[key].append(value)
    return groups

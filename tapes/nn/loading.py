"""Moving values between a `state_dict` and a module's weights and buffers."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from tapes.core.dispatch import is_complex, value_of
from tapes.core.tables import Table
from tapes.core.weight import Weight
from tapes.devices import Array, as_array, to_host
from tapes.nn import bfloat16  # noqa: F401
from tapes.nn.keyed_tables import KeyedTable, keys_name
from tapes.nn.keys import keys_of


class LoadReport(NamedTuple):
    """The module's names that the state lacked, and the state's names that the module lacks."""

    missing_keys: list[str]
    unexpected_keys: list[str]


def values(weight: Weight) -> Array:
    """A host copy of the weight's current values."""
    if isinstance(weight, Table) and not isinstance(weight, KeyedTable):
        copy = to_host(weight.rows(np.arange(len(weight))))
    else:
        copy = to_host(weight.value).copy()
    weight._handed_out, weight._was_handed_out_here = weight._handed_out or "copy", True
    return copy


def load(
    weights: Mapping[str, Weight],
    buffers: Mapping[str, tuple[Any, str]],  # each one's module, and its name there
    state: Mapping[str, Any],
    strict: bool,
) -> LoadReport:
    """Check everything, then copy. What has several names needs only one of them in `state`."""
    if isinstance(state, str | os.PathLike):
        raise TypeError(
            f"load_state_dict takes arrays by name, not the path {os.fspath(state)!r}. Read the "
            "file first, with safetensors.numpy.load_file, np.load or torch.load."
        )
    targets = {**weights, **{name: owner._buffers[key] for name, (owner, key) in buffers.items()}}
    places: dict[str, object] = {name: id(weight) for name, weight in weights.items()}
    places.update({name: (id(owner), key) for name, (owner, key) in buffers.items()})
    keyed = {name: table for name, table in weights.items() if isinstance(table, KeyedTable)}
    places.update({keys_name(name): (id(table), "keys") for name, table in keyed.items()})
    optional = {name for name, (owner, key) in buffers.items() if key in owner._unsaved}
    filled = {places[name] for name in places if name in state or name in optional}
    report = LoadReport(
        [name for name in places if places[name] not in filled],
        [name for name in state if name not in places],
    )
    if strict and any(report):
        raise ValueError(
            f"The state does not match the model. Missing: {_some(report.missing_keys)}. "
            f"Unexpected: {_some(report.unexpected_keys)}. Pass strict=False to load the rest."
        )

    arrays = {
        name: _fit(name, state[name], target)
        for name, target in targets.items()
        if name in state and name not in keyed
    }
    for name, table in keyed.items():
        arrays |= _fit_keyed(name, state, table)
    first: dict[object, str] = {}
    for name, array in arrays.items():
        twin = first.setdefault(places[name], name)
        if twin != name and not np.array_equal(array, arrays[twin], equal_nan=True):
            raise ValueError(
                f"{twin!r} and {name!r} are tied in the model but differ in the state. "
                "Leave one of them out, or untie them."
            )
    for name in first.values():
        if name in keyed:
            keyed[name].assign(arrays[keys_name(name)], arrays[name])
        elif name in weights:
            weights[name].data = arrays[name]
        elif name in buffers:
            setattr(*buffers[name], arrays[name])
    return report


def _array(given: Any) -> Array:
    return to_host(as_array(given.detach() if hasattr(given, "detach") else value_of(given)))


def _fit(name: str, given: Any, target: Any) -> Array:
    array = _array(given)
    if array.shape != target.shape:
        raise ValueError(
            f"{name!r} has shape {target.shape} in the model but {array.shape} in the state. "
            "To keep the model's own, leave it out of the state and pass strict=False."
        )
    if is_complex(array) and not is_complex(target):
        raise TypeError(f"{name!r} is {target.dtype} in the model but {array.dtype} in the state.")
    return array.astype(target.dtype, order="C")


def _fit_keyed(name: str, state: Mapping[str, Any], table: KeyedTable) -> dict[str, Array]:
    """A dynamic table's keys and rows, sorted by key. The keys may be any ids, in any order."""
    label = keys_name(name)
    if (name in state) != (label in state):
        raise ValueError(f"A dynamic table needs both {label!r} and {name!r}, or neither.")
    if name not in state:
        return {}
    keys, rows = keys_of(_array(state[label])), _array(state[name])
    if keys.ndim != 1 or rows.shape != (len(keys), table.shape[1]):
        raise ValueError(
            f"{name!r} needs a row of {table.shape[1]} for each of {label!r}, but their shapes in "
            f"the state are {rows.shape} and {keys.shape}."
        )
    order = keys.argsort(kind="stable")
    keys = keys[order]
    if len(repeated := keys[1:][keys[1:] == keys[:-1]]):
        raise ValueError(f"{label!r} holds the key {repeated[0]} more than once.")
    return {label: keys, name: rows[order].astype(table.dtype, copy=False)}


def _some(names: list[str]) -> str:
    more = f" and {len(names) - 8} more" if len(names) > 8 else ""
    return ", ".join(names[:8]) + more if names else "none"

"""Which of an earlier run's arrays a warm start takes. Weights and buffers are matched by name."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from parameter_server.modes import LocalSGD
from parameter_server.storage.checkpoints import BUFFERS, OPTIMIZER, WEIGHTS
from tapes import nn
from tapes.nn.keyed_tables import KeyedTable, keys_name
from workers.driver.checkpointer import SLOTS
from workers.job import Job
from workers.runs.last_state import LastState

_MOST_LISTED = 8


@dataclass
class Match:
    arrays: dict[str, dict[str, Any]] = field(default_factory=dict)  # to take, by key
    new: list[str] = field(default_factory=list)
    new_rows: dict[str, int] = field(default_factory=dict)
    unused: list[str] = field(default_factory=list)

    def report(self) -> list[str]:
        lines = [
            f"{name} has {n:,} new rows, with initial values" for name, n in self.new_rows.items()
        ]
        if self.new:
            lines.append(f"that run has no {listed(self.new)}, which start from initial values")
        if self.unused:
            lines.append(f"this model has no place for {listed(self.unused)}")
        return lines


def listed(names: Collection[str]) -> str:
    more = len(names) - _MOST_LISTED
    return ", ".join(list(names)[:_MOST_LISTED]) + (f" and {more:,} more" if more > 0 else "")


def match_model(job: Job, earlier: LastState, path: str) -> Match:
    """Refuses an array of the same name that does not fit, rather than drop what it has learned."""
    model, match, misfits = job.model, Match(), []
    weights, buffers = model.named_weights(), model.named_buffers()
    layers = model.named_modules().values()
    tables = {id(x.weight) for x in layers if isinstance(x, nn.Embedding)}
    wanted = {WEIGHTS + n: x for n, x in weights.items()} | {
        BUFFERS + n: x for n, x in buffers.items()
    }
    for key, own in wanted.items():
        name = key.partition("/")[2]
        if (entry := earlier.entry(key)) is None:
            match.new.append(name)
            continue
        match.arrays[key], shape, dtype = entry, tuple(entry["shape"]), np.dtype(entry["dtype"])
        is_keyed, index = isinstance(own, KeyedTable), WEIGHTS + keys_name(name)
        holder = earlier.holder(key)
        keys = holder.arrays.get(index) if holder and name.endswith("weight") else None
        was_keyed = bool(keys and keys["dtype"] == "int64" and keys_name(name) not in buffers)
        if is_keyed != was_keyed:
            misfits.append(f"{name} {'was' if was_keyed else 'is now'} keyed by raw ids")
        elif dtype != own.dtype or shape[1:] != own.shape[1:]:
            misfits.append(f"{name} was {dtype} {shape} and is now {own.dtype} {own.shape}")
        elif keys and is_keyed:
            match.arrays[index] = keys
        elif id(own) in tables and shape < own.shape:
            match.new_rows[name] = own.shape[0] - shape[0]
        elif shape != own.shape:
            misfits.append(f"{name} was {dtype} {shape} and is now {own.dtype} {own.shape}")
    if misfits:
        raise ValueError(
            f"The model cannot start from the run in {path}:\n"
            + "".join(f"  - {each}\n" for each in misfits[:_MOST_LISTED])
            + "Only an embedding's rows may grow. Give a layer another name to start it afresh."
        )
    if set(match.new) >= set(weights):
        raise ValueError(
            f"The run in {path} has none of this model's weights, such as {listed(weights)}. "
            "They are matched by name: is it the right run?"
        )
    stored = earlier.main.arrays
    names = {key.removeprefix(WEIGHTS) for key in stored if key.startswith(WEIGHTS)}
    taken = {key.partition("/")[2] for key in match.arrays}
    match.unused = sorted(names - taken - set(model.weight_aliases()))
    unchanged = weights.keys() - {*match.new, *match.new_rows}
    for key, entry in stored.items():
        if key.startswith(SLOTS):  # a compressor's residuals belong to the earlier run's deltas
            _, _, kind, rest = key.split("/", 3)
            is_optimizer = f"{kind}/" == OPTIMIZER and isinstance(job.mode, LocalSGD)
            if is_optimizer and rest.rpartition("/")[0] in unchanged:
                match.arrays[key] = entry
        elif not key.startswith((WEIGHTS, BUFFERS)):
            match.arrays[key] = entry  # the shards take what fits their optimizer and tables
    return match

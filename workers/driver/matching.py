"""Which of an earlier run's arrays a warm start takes. Weights and buffers are matched by name.

A compressor's residuals are not taken: they belong to the earlier run's deltas.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from parameter_server.modes import LocalSGD
from parameter_server.storage.checkpoints import BUFFERS, OPTIMIZER, TABLES, WEIGHTS
from tapes.devices import dtype_named
from tapes.nn.keyed_tables import KeyedTable, keys_name
from workers.data.formats.table import some_of
from workers.driver.checkpointer import SLOTS
from workers.job import Job
from workers.models import ModelSnapshot
from workers.runs.last_state import LastState

MOST_LISTED = 8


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
            names = some_of(self.new, MOST_LISTED)
            lines.append(f"that run has no {names}, which start from initial values")
        if self.unused:
            lines.append(f"this model has no place for {some_of(self.unused, MOST_LISTED)}")
        return lines


def match_model(job: Job, model: ModelSnapshot, earlier: LastState, path: str) -> Match:
    """Refuses an array of the same name that does not fit, rather than drop what it has learned."""
    match, may_grow = Match(), model.embeddings()
    weights, buffers = model.weights(), model.buffers()
    arrays: dict[str, Any] = {**weights, **buffers}
    misfits = []
    for name, own in arrays.items():
        # A PyTorch module's large buffer counts as a frozen weight until a step changes it.
        has_changed = getattr(own, "is_buffer", False) and BUFFERS + name in earlier.main.arrays
        key = (WEIGHTS if name in weights and not has_changed else BUFFERS) + name
        if (holder := earlier.holder(key)) is None:
            match.new.append(name)
            continue
        match.arrays[key] = entry = holder.arrays[key]
        index = WEIGHTS + keys_name(name)
        has_keys = holder.arrays.get(index, {}).get("dtype") == "int64"
        was_keyed = has_keys and name.endswith("weight") and keys_name(name) not in buffers
        is_keyed = isinstance(own, KeyedTable)
        match.arrays |= {index: holder.arrays[index]} if was_keyed else {}
        shape, dtype = tuple(entry["shape"]), dtype_named(entry["dtype"])
        has_like_rows = (dtype, shape[1:]) == (own.dtype, own.shape[1:])
        if is_keyed != was_keyed:
            misfits.append(f"{name} {'was' if was_keyed else 'is now'} keyed by raw ids")
        elif has_like_rows and name in may_grow and shape < own.shape:
            match.new_rows[name] = own.shape[0] - shape[0]
        elif not (has_like_rows and (is_keyed or shape == own.shape)):
            misfits.append(f"{name} was {dtype} {shape} and is now {own.dtype} {own.shape}")
    if misfits:
        raise ValueError(
            f"The model cannot start from the run in {path}:\n"
            + "".join(f"  - {each}\n" for each in misfits[:MOST_LISTED])
            + "Only an embedding's rows may grow. Give a layer another name to start it afresh."
        )
    if set(match.new) >= set(weights):
        raise ValueError(
            f"The run in {path} has none of this model's weights, such as "
            f"{some_of(weights, MOST_LISTED)}. They are matched by name: is it the right run?"
        )
    stored = earlier.main.arrays
    names = {key.removeprefix(WEIGHTS) for key in stored if key.startswith(WEIGHTS)}
    taken = {key.partition("/")[2] for key in match.arrays}
    aliases = {alias for alias, name in model.saved_names().items() if alias != name}
    match.unused = sorted(names - taken - aliases)
    unchanged = weights.keys() - {*match.new, *match.new_rows}
    match.arrays |= {key: x for key, x in stored.items() if _is_wanted_state(key, job, unchanged)}
    return match


def _is_wanted_state(key: str, job: Job, unchanged: Collection[str]) -> bool:
    if not key.startswith(SLOTS):
        return key.startswith((OPTIMIZER, TABLES))  # of which the shards take what fits
    name = key.split("/", 2)[2].rpartition("/")[0]
    is_inner = isinstance(job.mode, LocalSGD) and name.startswith(OPTIMIZER)
    return is_inner and name.removeprefix(OPTIMIZER) in unchanged

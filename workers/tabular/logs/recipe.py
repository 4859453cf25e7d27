"""A log's recipe, from a sample of its rows and one pass over its target."""

import math
from collections import Counter
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from workers.data.formats.files import naming
from workers.data.formats.table import FileTable, Options, fold_name, require_column
from workers.data.streams.dataset import Stream
from workers.data.streams.opening import Footers
from workers.data.streams.peeking import is_readable
from workers.tabular.columns import MOST_CATEGORIES, label_of
from workers.tabular.encoding import Recipe
from workers.tabular.logs.encoding import LogEncoder, naming_column, plain
from workers.tabular.logs.features import as_array
from workers.tabular.logs.learning import Found, learn_features
from workers.tabular.logs.split import Ranges, held_out_rows, sample_ranges, split_ranges
from workers.tabular.targets import (
    MOST_NUMBERED_CLASSES,
    Classification,
    Target,
    choose_task,
    labelled_rows,
    learn_target,
)

_FEWEST_STEPS = 1000


def plan_log(recipe: Recipe, options: Options, task: str | None, holdout: float | None) -> Recipe:
    """A recipe that has its columns from an earlier day keeps them."""
    footers = Footers(recipe["path"])
    if "columns" in recipe:
        note = "The columns are the earlier run's, with the counts and means of its first log."
        recipe = recipe | {"notes": [note]}
    else:
        recipe = recipe | _learn_columns(footers, options, task, holdout)
    return recipe | _survey_rows(footers, recipe, holdout)


def _learn_columns(
    footers: Footers, options: Options, task: str | None, holdout: float | None
) -> Recipe:
    """What stays the same from day to day: the target, and what each other column is."""
    source, types = footers.source, footers.types
    with naming(source):
        name, kinds = require_column(str(options.target), types), options.select(types)
        if name not in kinds:
            raise ValueError(f"The target {name!r} cannot be ignored.")
    unused = {other: "as asked" for other in types if other not in kinds}
    nested = [other for other in kinds if other != name and not is_readable(types[other])]
    unused |= dict.fromkeys(nested, "nested; flatten it to use it")
    used = [other for other in kinds if other not in unused]
    footers.require_alike(used)
    log = footers.stream(used)
    with naming(source):
        ranges = sample_ranges(split_ranges(len(log), held_out_rows(len(log), holdout))[0])
    table = pa.concat_tables(log.select(ranges).tables())
    sample = FileTable({}, len(table), locate=partial(_locate, log, ranges))
    found: dict[str, Found] = {}
    targets = footers.stream([name])
    with naming(source):
        target = _learn_target(targets, plain(table[name]), sample, task)
        # Sorted, so that neither the order of the columns nor their case changes the model.
        for other in sorted(set(table.column_names) - {name}, key=lambda n: (fold_name(n), n)):
            with naming_column(other):
                column, as_id = plain(table[other]), kinds[other] == "text"
                found[other] = learn_features(other, column, sample, as_id=as_id)
        unused |= {other: why for other, why in found.items() if isinstance(why, str)}
        if found.keys() <= unused.keys():
            reasons = "".join(f" {other!r}: {why}." for other, why in list(unused.items())[:9])
            raise ValueError(f"There is no column to predict {name!r} from.{reasons}")
    return {
        "target": asdict(target),
        "columns": [
            asdict(f) for each in found.values() if not isinstance(each, str) for f in each
        ],
        "unused": unused,
        "order": list(types),
        "sizes": {"embedding": 16},
        "notes": sample.notes,
    }


def _survey_rows(footers: Footers, recipe: Recipe, holdout: float | None) -> Recipe:
    """What is new each day: the files, their split, the length of the run and the baseline."""
    encoder, source = LogEncoder.of(recipe), recipe["path"]
    log = encoder.stream(footers, labelled=True)
    with naming(source):
        held = held_out_rows(len(log), holdout)
    only_target = LogEncoder([], [], encoder.target).stream(footers, labelled=True)
    batch = only_target.select(split_ranges(len(log), held)[1])[np.arange(held)]
    targets, notes = batch["target"][batch["labelled"].ravel()], list(recipe["notes"])
    if not len(targets):
        raise ValueError(f"{source}: No held-out row has a target. Raise --holdout.")
    if len(targets) < held:
        notes.append(
            f"Rows without a target count for nothing: {1 - len(targets) / held:.1%} of those "
            "held out."
        )
    return {
        "files": log.describe(),
        "split": {"holdout": holdout, "train": len(log) - held, "validation": held},
        "baseline": encoder.target.baseline(targets),
        "sizes": recipe["sizes"] | _choose_sizes(len(log) - held),
        "notes": notes,
    }


def _choose_sizes(rows: int) -> dict[str, int]:
    """A large log gets one pass, as a second would mostly memorise its rare ids."""
    batch_size = min(4096, max(32, 2 ** round(math.log2(rows / 256))))
    steps = math.ceil(rows / batch_size)
    return {
        "batch_size": batch_size,
        "micro_batches": 2 if batch_size < 4096 else 4,
        "epochs": 1 if rows >= 100_000 else min(50, math.ceil(_FEWEST_STEPS / steps)),
        "patience": max(1, 100 // steps),
    }


def _learn_target(targets: Stream, column: Any, sample: FileTable, asked: str | None) -> Target:
    """A rare class may be absent from the sample, so classes are counted in the whole log."""
    (name,) = targets.schema.names
    if pa.types.is_nested(column.type):
        raise ValueError(f"The target {name!r} must have one value a row, not {column.type}.")
    table = FileTable({name: as_array(name, column)}, len(column), locate=sample.locate)
    rows = labelled_rows(name, table)
    table.notes = sample.notes
    if choose_task(name, table, rows, asked) == "regression":
        return learn_target(name, table, rows, "regression")
    counts: Counter[Any] = Counter()
    for block in targets.tables():
        pairs = pc.value_counts(block[name]).to_pylist()
        counts.update({p["values"]: p["counts"] for p in pairs if label_of(p["values"])})
        if len(counts) > MOST_CATEGORIES:
            break
    labels = as_array(name, pa.array(list(counts), column.type))
    if not asked and labels.dtype.kind != "O" and len(labels) > MOST_NUMBERED_CLASSES:
        return learn_target(name, table, rows, "regression")
    classes = FileTable({name: labels}, len(labels), sample.notes)
    target = learn_target(name, classes, np.arange(len(labels)), "classification")
    assert isinstance(target, Classification)
    return replace(target, commonest=int(target.encode(labels)[np.argmax(list(counts.values()))]))


def _locate(log: Stream, ranges: Ranges, place: int) -> str:
    """Where a row of the sample is."""
    row = int(np.concatenate([np.arange(*each) for each in ranges])[place])
    for file in log.files:
        if row < file.rows:
            break
        row -= file.rows
    return f"row {row + 1:,} of {file.name}"

"""A recipe: all that a table's job needs, learned from one reading and stored as plain JSON."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from workers.data.formats.files import naming, read_table
from workers.data.formats.table import (
    FileTable,
    Options,
    as_list,
    find_column,
    fold_name,
    require_column,
)
from workers.system.urls import locate
from workers.tabular.columns import learn_column
from workers.tabular.encoding import Encoder, Recipe
from workers.tabular.model import choose_sizes
from workers.tabular.split import content_hash, split_rows
from workers.tabular.targets import TASKS, choose_task, labelled_rows, learn_target

_MOST_DESCRIBED = 200
_DIALECT = ("encoding", "decimal", "date_order")


def plan(
    path: str | os.PathLike[str],
    *,
    target: str,
    task: str | None = None,
    hidden: str | Sequence[int] = (128, 64),
    seed: int = 0,
    holdout: float | None = None,
    **reading: Any,
) -> Recipe:
    """The recipe for predicting `target` from a file's other columns.

    `reading` takes the options of `workers.readers.read`.
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(
            f"A run reads its table again, so plan needs a file, not a {type(path).__name__}. "
            "Save the table first, as with frame.to_parquet(path)."
        )
    if task not in (None, *TASKS):
        raise ValueError(f"task must be {' or '.join(TASKS)}, not {task!r}.")
    if holdout is not None and not 0 < holdout < 1:
        raise ValueError(f"holdout is a share of the rows, between 0 and 1, not {holdout}.")
    if seed < 0:
        raise ValueError(f"seed must be 0 or more, not {seed}.")
    widths = as_list(hidden)
    if not all(width.isdecimal() and int(width) > 0 for width in widths):
        raise ValueError(f"hidden must be the widths of the layers, as in 128,64, not {hidden!r}.")
    options = Options(target=target, **{k: v for k, v in reading.items() if v is not None})
    file = locate(path)
    if isinstance(file, Path) and (file := file.absolute()).is_fifo():
        raise ValueError(f"{path} is a pipe, and training reads its data twice. Save it as a file.")
    table = read_table(path, options)
    with naming(path):
        learned = _learn(table, options, task, holdout, seed)
    dialect = {name: reading.get(name) or table.dialect.get(name) for name in _DIALECT}
    recipe = {
        "version": 1,
        "path": str(file),
        "sha256": content_hash(file),
        # The stored format calls a dialect "habits".
        "options": {"habits" if k == "dialect" else k: v for k, v in asdict(options).items()},
        "habits": {name: value for name, value in dialect.items() if value},
        "hidden": [int(width) for width in widths],
        "seed": seed,
        "notes": table.notes,
        **learned,
    }
    return recipe | {"sizes": choose_sizes(Encoder.of(recipe), learned["split"]["train"])}


def _learn(
    table: FileTable, options: Options, task: str | None, holdout: float | None, seed: int
) -> Recipe:
    name = require_column(str(options.target), table.columns)
    rows = labelled_rows(name, table)
    task = choose_task(name, table, rows, task)
    training, held_out = split_rows(table.columns[name], rows, task, holdout, seed)
    target = learn_target(name, table, training, task)
    as_text = {find_column(other, table.columns) for other in options.text}
    # Sorted, so that neither the order of a file's columns nor their case changes the model.
    others = sorted(table.columns.keys() - {name}, key=lambda other: (fold_name(other), other))
    found = {
        other: learn_column(other, table, training, as_text=other in as_text) for other in others
    }
    unused = {other: reason for other, reason in found.items() if isinstance(reason, str)}
    if len(unused) == len(found):
        reasons = "".join(f" {other!r} is {reason}." for other, reason in list(unused.items())[:9])
        raise ValueError(f"There is no column to predict {name!r} from.{reasons}")
    return {
        "target": asdict(target),
        "columns": [asdict(column) for column in found.values() if not isinstance(column, str)],
        "unused": unused | dict.fromkeys(options.ignore, "as asked"),
        "order": [*table.columns, *options.ignore],
        "split": {"holdout": holdout, "train": len(training), "validation": len(held_out)},
        "baseline": target.baseline(table.columns[name][held_out]),
    }


def describe(recipe: Recipe) -> str:
    """How each column was read, in the file's order."""
    encoder, split = Encoder.of(recipe), recipe["split"]
    target = encoder.target
    readings = {column.name: column.describe() for column in encoder.features}
    readings |= {name: f"not used: {reason}" for name, reason in recipe["unused"].items()}
    names = [name for name in recipe["order"] if name != target.name]
    shown = [(name, readings[name]) for name in names[:_MOST_DESCRIBED]]
    if len(names) > len(shown):
        shown.append(("...", f"{len(names) - len(shown):,} more, listed in run.json"))
    shown.append((target.name, target.describe()))
    width = min(32, max(len(name) for name, _ in shown))
    heading = (
        f"{locate(recipe['path']).name}: {target.task}, with {split['train']:,} rows to train on "
        f"and {split['validation']:,} held out"
    )
    return "\n".join([heading, *(f"  {n:{width}}  {text}" for n, text in shown), *recipe["notes"]])


def verdict(recipe: Recipe, metrics: Mapping[str, float]) -> str:
    """The held-out score beside that of a model that ignores its input."""
    return Encoder.of(recipe).target.verdict(metrics, recipe["baseline"])

"""A recipe: all that a table's job needs, learned from one reading and stored as plain JSON."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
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
from workers.data.streams import is_stream_source
from workers.system.urls import Location, locate
from workers.tabular.columns import learn_column
from workers.tabular.encoding import Encoder, Recipe, check_table, options_as_in_training
from workers.tabular.model import choose_sizes
from workers.tabular.split import content_hash, split_rows
from workers.tabular.targets import TASKS, choose_task, labelled_rows, learn_target
from workers.tabular.versions import LOG, TABLE, encoder_of

_HIDDEN = (128, 64)
_MOST_DESCRIBED = 200
_DIALECT = ("encoding", "decimal", "date_order")


def plan(
    path: str | os.PathLike[str],
    *,
    target: str,
    task: str | None = None,
    hidden: str | Sequence[int] = _HIDDEN,
    seed: int = 0,
    holdout: float | None = None,
    previous: Recipe | None = None,
    **reading: Any,
) -> Recipe:
    """The recipe for predicting `target` from the other columns of a file, or of a folder of logs.

    With `previous`, the columns and layers are those of that recipe, so that its run can be
    continued on these rows. `reading` takes the options of `workers.readers.read`.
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
    recipe: Recipe = {"path": str(file), "hidden": list(map(int, widths)), "seed": seed}
    if previous is not None:
        _require_same(previous, options, task, None if hidden is _HIDDEN else recipe["hidden"])
        recipe = previous | recipe | {"hidden": previous["hidden"], "notes": []}
        holdout = holdout or previous["split"]["holdout"]
    is_log = is_stream_source(file) and not file.is_file()
    if previous["version"] == LOG if previous else is_log:
        return _plan_log(recipe, options, task, holdout)
    if is_log:
        raise ValueError(
            f"That run was trained on one file and has no dynamic tables, so it cannot go on with "
            f"the folder {path}. Name one file, or train on the folder without --warm-start."
        )
    if previous:
        return _plan_next_table(recipe, options, holdout)
    table = read_table(path, options)
    with naming(path):
        learned = _learn(table, options, task, holdout, seed)
    recipe |= {"version": TABLE, **_reading_of(file, table, options), **learned}
    return recipe | {"sizes": choose_sizes(Encoder.of(recipe), learned["split"]["train"])}


def _require_same(
    previous: Recipe, options: Options, task: str | None, hidden: list[int] | None
) -> None:
    """A flag may be repeated from day to day, but the model cannot follow a change."""
    encoder = encoder_of(previous)
    used = [each["name"] for each in previous["columns"]]
    as_text = [each["name"] for each in previous["columns"] if each["kind"] in ("text", "id")]
    is_changed = {
        "target": not find_column(str(options.target), [encoder.target.name]),
        "task": task not in (None, encoder.target.task),
        "hidden": hidden not in (None, previous["hidden"]),
        "ignore": any(find_column(name, set(used)) for name in options.ignore),
        "text": any(find_column(name, set(used) - set(as_text)) for name in options.text),
    }
    if flags := [flag for flag in is_changed if is_changed[flag]]:
        raise ValueError(
            f"--{flags[0]} differs from that of the run to go on from, whose model is kept as it "
            "is. Leave the flag out, or train without --warm-start."
        )


def _plan_log(recipe: Recipe, options: Options, task: str | None, holdout: float | None) -> Recipe:
    from workers.tabular.logs.recipe import plan_log

    for name in (*_DIALECT, "delimiter", "header_line", "missing"):
        if getattr(options, name) not in (None, []):
            raise ValueError(f"--{name.replace('_', '-')} is for a text file, not for Parquet.")
    return plan_log(recipe | {"version": LOG}, options, task, holdout)


def _plan_next_table(recipe: Recipe, options: Options, holdout: float | None) -> Recipe:
    encoder, file = Encoder.of(recipe), locate(recipe["path"])
    options, target = options_as_in_training(recipe, options, labelled=True), encoder.target
    table = read_table(file, options)
    with naming(file):
        rows = check_table(encoder, table, options, labelled=True)
        column = table.columns[target.name]
        training, held_out = split_rows(column, rows, target.task, holdout, recipe["seed"])
    sizes = choose_sizes(encoder, len(training)) | {"embedding": recipe["sizes"]["embedding"]}
    return recipe | {
        **_reading_of(file, table, replace(options, kinds=None, dialect={})),
        "split": {"holdout": holdout, "train": len(training), "validation": len(held_out)},
        "baseline": target.baseline(target.encode(column[held_out])),
        "sizes": sizes,
    }


def _reading_of(file: Location, table: FileTable, options: Options) -> Recipe:
    """What it takes to read the file again in the same way."""
    dialect = {name: getattr(options, name) or table.dialect.get(name) for name in _DIALECT}
    return {
        "sha256": content_hash(file),
        # The stored format calls a dialect "habits".
        "options": {"habits" if k == "dialect" else k: v for k, v in asdict(options).items()},
        "habits": {name: value for name, value in dialect.items() if value},
        "notes": table.notes,
    }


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
        "baseline": target.baseline(target.encode(table.columns[name][held_out])),
    }


def describe(recipe: Recipe) -> str:
    """How each column was read, in the file's order."""
    encoder, split = encoder_of(recipe), recipe["split"]
    target = encoder.target
    readings: dict[str, str] = {}
    for column in encoder.features:
        earlier = f"{readings[column.name]}; also as " if column.name in readings else ""
        readings[column.name] = earlier + column.describe()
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
    return str(encoder_of(recipe).target.verdict(metrics, recipe["baseline"]))

"""A run's `predict` as an ONNX file. A table's model gets its encodings in front."""

import shutil
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import tapes
from tapes import nn
from tapes.compiler.trees import leaves, map_leaves
from tapes.export import require_onnx
from tapes.export.graph import is_text
from tapes.nn.keys import keys_of
from workers.data.collating import Collate, collated, dataset_for
from workers.data.datasets import Dataset
from workers.data.formats.table import Options
from workers.data.streams import stream
from workers.inference.inputs import explaining_absent_columns, open_model, read_rows
from workers.inference.outputs import refuse_overwriting, scratch_folder, writing
from workers.inference.predictions import predict_of
from workers.job import Job
from workers.models import require_tapes
from workers.runs.directory import RunDirectory
from workers.system.urls import Location
from workers.tabular import raw
from workers.tabular.encoding import Recipe
from workers.tabular.versions import encoder_of

_EXAMPLE_ROWS, _ROWS_AT_ONCE = 16, 1 << 16
_SEARCHED_ROWS = 4096  # for the widest collated batch


def export_onnx(
    run: Path, output: Location, job_file: Path | None, data: Path | None, *, as_keys: bool
) -> None:
    """`data` stands in for the training data, which gives an example and the text of the ids."""
    require_onnx()
    job, model = open_model(run, job_file)
    require_tapes(model, "An ONNX export", "Give load(RUN, job).model to torch.onnx.export.")
    source = RunDirectory(run).settings().get("source") or {}
    with scratch_folder(output) as folder:
        draft = Path(folder, output.name)
        if source.get("kind") == "table":
            _write_table(job, model, source["recipe"], data, draft, as_keys)
        else:
            rows = read_rows(run, job, data, Options(), labelled=False)[0] if data else None
            _write_job(job, model, rows, draft, as_keys)
        for part in sorted(Path(folder).iterdir(), reverse=True):  # any external data goes first
            refuse_overwriting(target := output.parent / part.name, [run], data, job_file)
            with writing(target) as written, part.open("rb") as content:
                shutil.copyfileobj(content, written)


def _write_table(
    job: Job, model: nn.Module, recipe: Recipe, data: Path | None, path: Path, as_keys: bool
) -> None:
    predict, encoder = predict_of(job), encoder_of(recipe)
    ids = [each["name"] for each in recipe["columns"] if each.get("keys") == "text"]
    example = raw.example(encoder, model)
    tapes.to_onnx(
        lambda columns: predict(model, raw.encode(encoder, columns)),
        example | {name: _as_keys(example[name]) for name in ids if as_keys},
        path,
        texts=_texts(model, lambda: stream(data or recipe["path"], ids)),
    )


def _write_job(job: Job, model: nn.Module, data: Dataset | None, path: Path, as_keys: bool) -> None:
    predict = predict_of(job)
    try:
        rows = dataset_for(job.train, job.collate) if data is None else data
        example, lengths = _example(rows, job.collate)
    except FileNotFoundError as error:
        error.add_note("The export needs some rows as an example. Name them with --data.")
        raise
    example = _as_keys(example) if as_keys else example
    write = partial(tapes.to_onnx, lambda batch: predict(model, batch), example, path)
    texts = partial(_texts, model, lambda: rows, job.collate)
    with explaining_absent_columns(rows):
        try:
            write(texts=texts(), lengths=lengths)
        except (ValueError, IndexError) as error:
            if not lengths:
                raise
            write(texts=texts())
            widths = ", ".join(f"{name!r} to {example[name].shape[1]}" for name in lengths)
            message = f"The file takes one length only, so pad {widths}. With free lengths: {error}"
            warnings.warn(message, stacklevel=1)


def _example(rows: Dataset, collate: Collate) -> tuple[Any, dict[str, str]]:
    """The widest of the first batches, and a name for each second axis that `collate` varies."""
    first = np.arange(min(len(rows), _SEARCHED_ROWS if collate else _EXAMPLE_ROWS))
    blocks = np.split(first, first[_EXAMPLE_ROWS::_EXAMPLE_ROWS])
    if collate:
        blocks += np.split(blocks[0], len(blocks[0]))  # whole batches may all be equally wide
    widths = [_widths(collated(rows[block], collate)) for block in blocks]
    widest = max(range(len(blocks)), key=lambda place: sum(widths[place].values()))
    axes, lengths = dict[Any, str](), {}
    for name in widths[widest]:
        if len(set(seen := tuple(each.get(name) for each in widths))) > 1:
            lengths[name] = axes.setdefault(seen, f"{name}.length")
    return collated(rows[blocks[widest]], collate), lengths


def _widths(batch: Any) -> dict[str, int]:
    return {name: x.shape[1] for name, x in batch.items() if getattr(x, "ndim", 0) > 1}


def _as_keys(columns: Any) -> Any:
    return map_leaves(lambda x: keys_of(x) if is_text(x.dtype) else x, columns)


def _texts(
    model: nn.Module, open_rows: Callable[[], Dataset], collate: Collate = None
) -> Iterator[str]:
    """The data's texts that are keys of a dynamic table. It is read only if they are asked for."""
    tables = [x for x in model.named_modules().values() if isinstance(x, nn.DynamicEmbedding)]
    rows = open_rows()
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        batch = collated(rows[np.arange(start, min(start + _ROWS_AT_ONCE, len(rows)))], collate)
        columns = [column.ravel().tolist() for column in leaves(batch) if is_text(column.dtype)]
        texts = np.array([x for x in set().union(*columns) if isinstance(x, str)], object)
        keys = keys_of(texts)
        for known in (table.keys for table in tables):
            yield from texts[known.searchsorted(keys) < known.searchsorted(keys, "right")]

"""`Job(collate=...)`: any data as lists of rows, of which the user's function makes batches."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from workers.data.columns import is_instance, to_array
from workers.data.datasets import BatchedDataset, Dataset, RowDataset, as_dataset
from workers.data.ragged import Ragged
from workers.data.rows import Names, name_fields
from workers.data.streams import is_stream_source

Collate: TypeAlias = Callable[[list[Any]], Any] | None

_WHOLE = "whole rows"


class WholeRows(Dataset):
    """An object of the user's, as one column that holds each `data[i]`, labelled by any `names`."""

    def __init__(self, source: Any, names: Names = ()) -> None:
        self._source, self.length, self._names = source, len(source), names

    def __getitem__(self, indices: np.ndarray) -> dict[str, Any]:
        rows = [self._source[index] for index in indices.tolist()]
        named = [name_fields(row, self._names) for row in rows] if self._names else rows
        return {_WHOLE: _objects(named)}


def dataset_for(data: Any, collate: Collate) -> Dataset:
    """`as_dataset`, except that rows which are to be collated are not stacked first."""
    if collate is None or is_stream_source(data):
        return as_dataset(data)
    if isinstance(data, list | tuple):
        return as_dataset(WholeRows(data))
    if isinstance(data, RowDataset):
        return as_dataset(WholeRows(data.source, data.names))
    if isinstance(data, Mapping) and any(map(_holds_sequences, data.values())):
        data = {name: _objects(x) if _holds_sequences(x) else x for name, x in data.items()}
    dataset = as_dataset(data)
    return WholeRows(data) if isinstance(dataset, RowDataset | BatchedDataset) else dataset


def collated(batch: Mapping[str, Any], collate: Collate) -> Mapping[str, Any]:
    """What `collate` makes of a batch of `dataset_for`'s, in arrays that may be written to."""
    if collate is None:
        return batch
    if _WHOLE in batch:
        rows = batch[_WHOLE].tolist()
    else:
        columns = [_lists(x) if isinstance(x, Ragged) else x for x in batch.values()]
        rows = [dict(zip(batch, row, strict=True)) for row in zip(*columns, strict=True)]
    made = collate(rows)
    if not isinstance(made, Mapping):
        raise TypeError(
            f"collate must return named arrays, as in {{'x': padded, 'y': labels}}, not a "
            f"{type(made).__name__}."
        )
    return {name: _copy(name, column) for name, column in made.items()}


def _holds_sequences(column: Any) -> bool:
    return type(column) in (list, tuple) and not all(map(np.isscalar, column))


def _objects(items: Sequence[Any]) -> np.ndarray:
    return np.fromiter(items, object, len(items))


def _lists(column: Ragged) -> list[np.ndarray]:
    return np.split(column.values, column.offsets[1:])


def _copy(name: str, column: Any) -> Any:
    if isinstance(column, Ragged):
        return Ragged(*(_copy(name, part) for part in column))
    # NumPy would take these for sequences, so each is held as one object.
    if isinstance(column, Mapping):
        return _objects([{key: _copy(key, part) for key, part in column.items()}]).reshape(())
    if is_instance(column, "torch.nn.utils.rnn", "PackedSequence"):
        return _objects([column]).reshape(())
    if isinstance(column, tuple) and any(isinstance(part, np.ndarray) for part in column):
        raise TypeError(
            f"collate gave a tuple of arrays for {name!r}. Give rows as a list or one array, and "
            "bags as workers.readers.Ragged(values, offsets)."
        )
    return np.array(to_array(name, column), order="C")

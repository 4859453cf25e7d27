"""The training file, and its rows as training rows and held-out rows."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np

from workers.data.columns import Arrays
from workers.data.datasets import Dataset, as_dataset
from workers.data.formats.files import read_table
from workers.data.formats.limits import MEBIBYTE
from workers.data.formats.npy import array_files
from workers.data.formats.table import Options
from workers.data.shuffling import shuffled
from workers.system.urls import Location, local_copy, locate
from workers.tabular.columns import Vocabulary, count_labels
from workers.tabular.encoding import Encoder, Recipe, match_names
from workers.tabular.targets import labelled_rows

MOST_HELD_OUT = 100_000
_PARTS = "train", "validation"
# Without it, data that was made by default_rng(seed) would be split by its values.
_SPLIT_STREAM = int.from_bytes(b"split")


def content_hash(location: Location) -> str:
    """SHA-256 of a file, or of the names, sizes and both ends of a folder's arrays."""
    if not (path := local_copy(location)).is_dir():
        with path.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()
    digest = hashlib.sha256()
    for file in array_files(path):
        size = file.stat().st_size
        with file.open("rb") as stream:
            digest.update(f"{file.name} {size}".encode() + stream.read(MEBIBYTE))
            stream.seek(max(0, size - MEBIBYTE))
            digest.update(stream.read())
    return digest.hexdigest()


def split_rows(
    target: np.ndarray, rows: np.ndarray, task: str, holdout: float | None, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Training and held-out rows. Classes keep their shares, and each keeps a training row."""
    rows = rows[shuffled(len(rows), np.random.SeedSequence([seed, _SPLIT_STREAM]))]
    groups = np.zeros(len(rows), np.int64)
    if task == "classification":
        groups = Vocabulary(list(count_labels(target, rows))).codes(target[rows])
    order = np.argsort(groups, kind="stable")
    rows, groups = rows[order], groups[order]
    sizes = np.bincount(groups)
    share = min(0.2, MOST_HELD_OUT / len(rows)) if holdout is None else holdout
    quotas = np.minimum(np.rint(share * sizes), sizes - 1)
    is_held = np.arange(len(rows)) - (np.cumsum(sizes) - sizes)[groups] < quotas[groups]
    if not is_held.any():
        classes = f" in {len(sizes):,} classes, such as {str(target[rows[0]])!r}"
        raise ValueError(
            f"Too few rows to hold any out: {len(rows):,}{classes * (task == 'classification')}. "
            "Add rows, raise --holdout, or check --target and --task."
        )
    return np.sort(rows[~is_held]), np.sort(rows[is_held])


def training_data(recipe: Recipe) -> dict[str, Dataset]:
    """The file is read only when rows are wanted, so a trained model can be rebuilt without it."""
    load = cache(partial(_read_parts, recipe))
    return {part: _Deferred(part, recipe["split"][part], load) for part in _PARTS}


def _read_parts(recipe: Recipe) -> dict[str, Dataset]:
    path, encoder = locate(recipe["path"]), Encoder.of(recipe)
    if path.exists() and content_hash(path) != recipe["sha256"]:
        raise ValueError(f"{path} has changed since this run began. Restore it, or train anew.")
    target = encoder.target
    # The recipe decides how the file is read, whatever a later release would make of it.
    stored = {name: value for name, value in recipe["options"].items() if name != "habits"}
    stored["kinds"] = {column.name: column.kind for column in (target, *encoder.features)}
    table = read_table(path, Options(**stored, dialect=recipe["habits"]))
    match_names(table, list(stored["kinds"]))
    rows = labelled_rows(target.name, table)
    holdout, seed = recipe["split"]["holdout"], recipe["seed"]
    parts = split_rows(table.columns[target.name], rows, target.task, holdout, seed)
    return {n: encoder.rows_of(table.columns, part) for n, part in zip(_PARTS, parts, strict=True)}


@dataclass(frozen=True, eq=False)
class _Deferred(Dataset):
    part: str
    length: int
    load: Callable[[], dict[str, Dataset]]

    @property
    def columns(self) -> Arrays | None:
        return self.load()[self.part].columns

    def __getitem__(self, indices: np.ndarray) -> Arrays:
        return self.load()[self.part][indices]

    def __reduce__(self) -> tuple[Any, ...]:
        """Workers get the rows themselves, as their nodes may lack the file."""
        return as_dataset, (self.load()[self.part],)

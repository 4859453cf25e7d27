"""Checkpoints on disk: safetensors parts and a msgpack manifest. See docs/formats.md."""

import bisect
import hashlib
import json
import math
import os
import re
import shutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import msgpack
import numpy as np
import safetensors.numpy

from parameter_server.storage.merging import RowBatch, merged
from tapes.devices import dtype_named

FORMAT = 2
WEIGHTS, BUFFERS, OPTIMIZER = "weights/", "buffers/", "optimizer/"
EMA = "ema/"
TABLES = "tables/"  # begins the keys of what a dynamic table knows of its ids
LAST_SEEN = "last_seen"  # ends the key of the steps at which it last saw them
CHANGED, REMOVED = "changed/", "removed/"  # begin the keys that only an increment has
PART_BYTES = 2 << 20  # small, so that no process holds much of a checkpoint at once
MANIFEST = "manifest.msgpack"
STEP_FOLDER = re.compile(r"step-(\d+)")
FROZEN = "frozen"  # the folder of the frozen weights that a run took from another


class Chunk(NamedTuple):
    """The flat elements, from `start`, of the array `key` of shape `shape`."""

    key: str
    shape: tuple[int, ...]
    start: int
    values: np.ndarray


def chunks_of(key: str, array: np.ndarray) -> Iterator[Chunk]:
    flat, stride = np.ascontiguousarray(array).reshape(-1), PART_BYTES // array.itemsize
    for start in range(0, max(flat.size, 1), stride):
        yield Chunk(key, array.shape, start, flat[start : start + stride])


class DamagedCheckpointError(ValueError):
    """A checkpoint's file is missing or fails its checksum."""


class Checkpoint:
    """One step's arrays and metadata, read from disk.

    An increment holds only the rows that differ from its `base`, and is read as if it were full.
    State: caches of the parts' headers and of the base.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.digest, manifest = _read_manifest(path)
        self.step: int = manifest["step"]
        self.metadata: dict[str, Any] = manifest["facts"]
        self.row_sets: dict[str, dict[str, Any]] = manifest.get("row_sets", {})
        self._base: dict[str, Any] | None = manifest.get("base")
        self._stored: dict[str, dict[str, Any]] = manifest["arrays"]
        for entry in self._stored.values():
            entry["chunks"].sort()
        self._files: dict[str, str] = manifest["files"]
        self._spans: dict[str, dict[str, range]] = {}
        self._indexes = {key: i for i, each in self.row_sets.items() for key in each["arrays"]}
        self.arrays = {
            k: v for k, v in self._stored.items() if not k.startswith((CHANGED, REMOVED))
        }
        for key, index in self._indexes.items() if self._base else ():
            entry = self._stored[CHANGED + key]
            shape = [self.row_sets[index]["rows"], *entry["shape"][1:]]
            self.arrays[key] = {"shape": shape, "dtype": entry["dtype"]}

    @property
    def base_step(self) -> int | None:
        return self._base["step"] if self._base else None

    @cached_property
    def chain(self) -> list["Checkpoint"]:
        """From the full checkpoint that this one builds on, through the increments, to itself."""
        chain = [self]
        while base := chain[0]._base:
            with _as_a_base():
                earlier = Checkpoint(self.path.with_name(folder_name(base["step"])))
                if earlier.digest != base["sha256"]:
                    raise DamagedCheckpointError(f"{earlier.path} was replaced by another")
            chain.insert(0, earlier)
        return chain

    @property
    def nbytes(self) -> int:
        """Of the arrays in its own files."""
        return sum(map(_nbytes, self._stored.values()))

    def verify(self, *, checksums: bool = True) -> None:
        """Check its own files, and those with rows in its chain: at least that they are there."""
        self._verify(self._files, checksums)
        for base in reversed(self.chain[:-1]):
            keys = [k for k in base._stored if k in base._indexes or k not in base.arrays]
            names = {name for key in keys for _, name in base._stored[key]["chunks"]}
            with _as_a_base():
                base._verify(sorted(names), checksums)

    def _verify(self, names: Iterable[str], checksums: bool) -> None:
        for name in names:
            try:
                with (self.path / name).open("rb") as file:
                    found = checksums and hashlib.file_digest(file, "sha256").hexdigest()
            except OSError as error:
                raise DamagedCheckpointError(f"{self.path / name} cannot be read") from error
            if checksums and found != self._files[name]:
                raise DamagedCheckpointError(f"{self.path / name} is truncated or altered")

    def read(self, prefix: str) -> dict[str, np.ndarray]:
        """Whole arrays whose keys start with `prefix`, by the rest of their keys."""
        return {
            key.removeprefix(prefix): np.concatenate(
                [
                    np.zeros(0, dtype_named(entry["dtype"])),
                    *(chunk.values for chunk in self.chunks(key)),
                ]
            ).reshape(entry["shape"])
            for key, entry in self.arrays.items()
            if key.startswith(prefix)
        }

    def chunks(self, key: str) -> Iterator[Chunk]:
        """The array `key`, in order."""
        if key in self._stored:
            pieces = self._pieces(key)
        else:
            batches = self.rows(self._indexes[key], [key])
            pieces = (array.reshape(-1) for _, arrays in batches for array in arrays or ())
        shape, start = tuple(self.arrays[key]["shape"]), 0
        for values in pieces:
            yield Chunk(key, shape, start, values)
            start += len(values)

    def rows(self, index: str, keys: list[str]) -> Iterator[RowBatch]:
        """The arrays `keys` of a row set, side by side, in the order of the ids `index`."""
        if keys[0] in self._stored:
            return self._stored_rows(index, keys)
        full, *increments = self.chain
        streams = [full._stored_rows(index, keys)]
        for each in increments:
            streams.append(RowBatch(ids, None) for ids in each._pieces(REMOVED + index))
            streams.append(each._stored_rows(CHANGED + index, [CHANGED + key for key in keys]))
        return merged(streams)

    def _stored_rows(self, index: str, keys: list[str]) -> Iterator[RowBatch]:
        entries = [self._stored[key] for key in keys]
        count = entries[0]["shape"][0]
        batch_bytes = PART_BYTES // 4  # a batch of each checkpoint of a chain is held at once
        stride = max(1, batch_bytes * count // max(sum(map(_nbytes, entries)), 1))
        for first in range(0, count, stride):
            rows = range(first, min(first + stride, count))
            is_keyed = index in self._stored
            ids = self._slice(index, rows) if is_keyed else np.arange(rows.start, rows.stop)
            yield RowBatch(ids, [self._slice(key, rows) for key in keys])

    def _slice(self, key: str, rows: range) -> np.ndarray:
        _, *row_shape = self._stored[key]["shape"]
        width = math.prod(row_shape)
        pieces = list(self._pieces(key, rows.start * width, rows.stop * width))
        return np.concatenate(pieces).reshape(len(rows), *row_shape)

    def _pieces(self, key: str, first: int = 0, last: int = sys.maxsize) -> Iterator[np.ndarray]:
        """The flat elements between `first` and `last` of an array in its own files."""
        chunks, dtype = self._stored[key]["chunks"], dtype_named(self._stored[key]["dtype"])
        begin = bisect.bisect_right(chunks, first, key=itemgetter(0)) - 1
        for start, name in chunks[begin : bisect.bisect_left(chunks, last, key=itemgetter(0))]:
            span = self._spans_in(name)[f"{key}@{start}"][:: dtype.itemsize]
            span = span[max(first - start, 0) : last - start]
            yield np.fromfile(self.path / name, dtype, len(span), offset=span.start)

    def _spans_in(self, name: str) -> dict[str, range]:
        """Where each tensor lies in a part. Its header lists them all, so it is parsed once."""
        if name not in self._spans:
            with (self.path / name).open("rb") as file:
                size = int.from_bytes(file.read(8), "little")
                header = json.loads(file.read(size))
            self._spans[name] = {
                tensor: range(*(8 + size + offset for offset in entry["data_offsets"]))
                for tensor, entry in header.items()
            }
        return self._spans[name]


def _read_manifest(folder: Path) -> tuple[str, dict[str, Any]]:
    """Its checksum and its body."""
    try:
        envelope = msgpack.unpackb((folder / MANIFEST).read_bytes())
        version = int(envelope["format"])  # the one field that every format has
        body = envelope["body"] if 1 <= version <= FORMAT else b""
        digest = hashlib.sha256(body).hexdigest()
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise DamagedCheckpointError(f"{folder / MANIFEST} is missing or unreadable") from error
    if version > FORMAT:
        raise ValueError(
            f"{folder} is in checkpoint format {version}, newer than the format {FORMAT} that "
            "this Tapefleet reads. Upgrade Tapefleet."
        )
    if digest != envelope.get("sha256"):
        raise DamagedCheckpointError(f"{folder / MANIFEST} does not match its checksum")
    return digest, msgpack.unpackb(body)


def _nbytes(entry: dict[str, Any]) -> int:
    return int(math.prod(entry["shape"]) * dtype_named(entry["dtype"]).itemsize)


def folder_name(step: int) -> str:
    return f"step-{step:09d}"


@contextmanager
def _as_a_base() -> Iterator[None]:
    try:
        yield
    except DamagedCheckpointError as error:
        raise DamagedCheckpointError(f"{error}, and later checkpoints build on it") from error


class Store:
    """A folder of checkpoints. One appears under its name only when it is complete."""

    def __init__(self, folder: Path, *, durable: bool) -> None:
        self.folder, self._durable = folder, durable

    def steps(self) -> list[int]:
        """Newest first."""
        matches = (STEP_FOLDER.fullmatch(path.name) for path in self.folder.glob("*"))
        return sorted((int(match[1]) for match in matches if match), reverse=True)

    def path(self, step: int) -> Path:
        return self.folder / folder_name(step)

    def write(
        self,
        step: int,
        metadata: dict[str, Any],
        chunks: Iterable[Chunk],
        row_sets: dict[str, dict[str, Any]] | None = None,
        base: Checkpoint | None = None,
        name: str | None = None,
    ) -> None:
        """`metadata` is read after the last chunk, so the chunks' producer may add to it.

        With a `base`, the chunks hold what has changed in the `row_sets` since then.
        A checkpoint with a `name` of its own is not among the steps, and is never pruned.
        """
        partial, final = self.folder / "partial", self.folder / (name or folder_name(step))
        link = base and {"step": base.step, "sha256": base.digest}
        about = {"step": step, "base": link, "row_sets": row_sets or {}}
        shutil.rmtree(partial, ignore_errors=True)
        try:
            partial.mkdir(parents=True)
            parts = self._write_parts(partial, chunks)
            body = msgpack.packb({**about, "facts": metadata, **parts})
            envelope = {"format": FORMAT, "body": body, "sha256": hashlib.sha256(body).hexdigest()}
            (partial / MANIFEST).write_bytes(msgpack.packb(envelope))
            self._sync(partial / MANIFEST)
            self._sync(partial)
            if final.exists():
                _set_aside(final, "replaced")
            partial.rename(final)
            self._sync(self.folder)
        except OSError as error:
            raise OSError(
                error.errno,
                f"The checkpoint of step {step} could not be written to {self.folder}: "
                f"{error.strerror}. Earlier checkpoints are whole; fix that, then resume",
            ) from error
        finally:
            shutil.rmtree(partial, ignore_errors=True)

    def verified(self, step: int) -> Checkpoint:
        """That step's checkpoint, with every checksum checked."""
        checkpoint = Checkpoint(self.path(step))
        if checkpoint.step != step:
            raise DamagedCheckpointError(f"{checkpoint.path} holds step {checkpoint.step}")
        checkpoint.verify()
        return checkpoint

    def set_aside(self, step: int, reason: str) -> None:
        _set_aside(self.path(step), reason)

    def prune(self, keep: set[int]) -> None:
        """Remove all but those steps and what they build on."""
        needed = set(keep)
        for step in self.steps():  # newest first, so a crash leaves no increment without its base
            if step not in needed:
                self.set_aside(step, "replaced")  # first, so no half-deleted one keeps its name
                continue
            with suppress(DamagedCheckpointError):
                needed.add(Checkpoint(self.path(step)).base_step or step)
        for path in self.folder.glob("*.replaced"):
            shutil.rmtree(path)

    def _write_parts(self, folder: Path, chunks: Iterable[Chunk]) -> dict[str, Any]:
        arrays: dict[str, dict[str, Any]] = {}
        files: dict[str, str] = {}
        for number, part in enumerate(in_batches(chunks)):
            name, tensors = f"part-{number:05d}.safetensors", {}
            for key, shape, start, values in part:
                entry = {"shape": shape, "dtype": values.dtype.name, "chunks": []}
                arrays.setdefault(key, entry)["chunks"].append((start, name))
                tensors[f"{key}@{start}"] = values
            data = safetensors.numpy.save(tensors)
            files[name] = hashlib.sha256(data).hexdigest()
            (folder / name).write_bytes(data)
            self._sync(folder / name)
        return {"arrays": arrays, "files": files}

    def _sync(self, path: Path) -> None:
        if self._durable:
            sync(path)


def _set_aside(path: Path, reason: str) -> None:
    aside = path.with_suffix(f".{reason}")
    shutil.rmtree(aside, ignore_errors=True)
    path.rename(aside)


def in_batches(chunks: Iterable[Chunk]) -> Iterator[list[Chunk]]:
    """Runs of chunks of about `PART_BYTES`."""
    batch: list[Chunk] = []
    size = 0
    for chunk in chunks:
        batch.append(chunk)
        size += chunk.values.nbytes
        if size >= PART_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)

"""Checkpoints on disk: safetensors parts and a msgpack manifest. See docs/formats.md."""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgpack
import numpy as np
import safetensors.numpy

FORMAT = 1
PART_BYTES = 2 << 20  # small, so that no process holds much of a checkpoint at once
_MANIFEST = "manifest.msgpack"
_NAME = re.compile(r"step-(\d+)")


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
    """One step's arrays and metadata, read from disk. State: a cache of the parts' headers."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            envelope = msgpack.unpackb((path / _MANIFEST).read_bytes())
            version = int(envelope["format"])  # the one field that every format has
            body = envelope["body"] if 1 <= version <= FORMAT else b""
            is_intact = hashlib.sha256(body).hexdigest() == envelope.get("sha256")
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise DamagedCheckpointError(f"{path / _MANIFEST} is missing or unreadable") from error
        if version > FORMAT:
            raise ValueError(
                f"{path} is in checkpoint format {version}, newer than the format {FORMAT} that "
                "this Tapefleet reads. Upgrade Tapefleet."
            )
        if not is_intact:
            raise DamagedCheckpointError(f"{path / _MANIFEST} does not match its checksum")
        manifest = msgpack.unpackb(body)
        self.step: int = manifest["step"]
        self.metadata: dict[str, Any] = manifest["facts"]
        self.arrays: dict[str, dict[str, Any]] = manifest["arrays"]
        self._files: dict[str, str] = manifest["files"]
        self._spans: dict[str, dict[str, range]] = {}

    def verify(self) -> None:
        for name, digest in self._files.items():
            try:
                with (self.path / name).open("rb") as file:
                    found = hashlib.file_digest(file, "sha256").hexdigest()
            except OSError as error:
                raise DamagedCheckpointError(f"{self.path / name} cannot be read") from error
            if found != digest:
                raise DamagedCheckpointError(f"{self.path / name} is truncated or altered")

    def chunks(self, key: str) -> Iterator[Chunk]:
        """The array `key`, in order."""
        entry = self.arrays[key]
        for start, name in sorted(entry["chunks"]):
            span = self._spans_in(name)[f"{key}@{start}"]
            data = np.fromfile(self.path / name, np.uint8, len(span), offset=span.start)
            yield Chunk(key, tuple(entry["shape"]), start, data.view(entry["dtype"]))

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

    def read(self, prefix: str) -> dict[str, np.ndarray]:
        """Whole arrays whose keys start with `prefix`, by the rest of their keys."""
        return {
            key.removeprefix(prefix): np.concatenate(
                [chunk.values for chunk in self.chunks(key)]
            ).reshape(entry["shape"])
            for key, entry in self.arrays.items()
            if key.startswith(prefix)
        }


class Store:
    """A folder of checkpoints. One appears under its name only when it is complete."""

    def __init__(self, folder: Path, *, durable: bool) -> None:
        self.folder, self._durable = folder, durable

    def steps(self) -> list[int]:
        """Newest first."""
        matches = (_NAME.fullmatch(path.name) for path in self.folder.glob("step-*"))
        return sorted((int(match[1]) for match in matches if match), reverse=True)

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:09d}"

    def write(self, step: int, metadata: dict[str, Any], chunks: Iterable[Chunk]) -> None:
        """`metadata` is read after the last chunk, so the chunks' producer may add to it."""
        partial, final = self.folder / "partial", self.path(step)
        shutil.rmtree(partial, ignore_errors=True)
        try:
            partial.mkdir(parents=True)
            parts = self._write_parts(partial, chunks)
            body = msgpack.packb({"step": step, "facts": metadata, **parts})
            envelope = {"format": FORMAT, "body": body, "sha256": hashlib.sha256(body).hexdigest()}
            (partial / _MANIFEST).write_bytes(msgpack.packb(envelope))
            self._sync(partial / _MANIFEST)
            self._sync(partial)
            if final.exists():
                self.set_aside(step, "replaced")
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
        aside = self.path(step).with_suffix(f".{reason}")
        shutil.rmtree(aside, ignore_errors=True)
        self.path(step).rename(aside)

    def prune(self, keep: set[int]) -> None:
        for step in set(self.steps()) - keep:
            self.set_aside(step, "replaced")  # first, so that no half-deleted one keeps its name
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

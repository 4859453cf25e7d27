"""Copies a run's files to and from a store, in an order that leaves a whole run at every moment."""

import os
import posixpath
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from itertools import groupby
from pathlib import Path, PurePosixPath
from typing import IO, TypeAlias

from parameter_server.storage.checkpoints import FROZEN, MANIFEST, STEP_FOLDER
from workers.system.urls import Url

Stamp: TypeAlias = tuple[int, int, int]

CHECKPOINTS, EVENTS = "checkpoints", "tensorboard"
_HISTORY, _STATUS = "history.jsonl", "status.json"
_RESULT = "weights.safetensors.damaged", "weights.safetensors", "run.json"  # in this order
_STEP = re.compile(rf"{STEP_FOLDER.pattern}/{MANIFEST}")
_OF_A_CHECKPOINT = re.compile(rf"{CHECKPOINTS}/({STEP_FOLDER.pattern}(\.damaged)?|{FROZEN})/[^/]+")
_THREADS = 8  # a request to a store takes long, however little it carries
_TAIL_BYTES = 1 << 20
_NOT_FETCHED = 0, 0, 0


class Transfers:
    """State: the stamp of each local file that the store has too; how much of the history it has in
    history.jsonl, and how that ends; the names changed since the last whole upload, and a count of
    all such changes.
    """

    def __init__(self, url: Url, folder: Path, require_lock: Callable[[], None]) -> None:
        self._url, self._folder, self._require_lock = url, folder, require_lock
        self._stored: dict[str, Stamp] = {}
        self._head_bytes, self._head_end = 0, b""
        self._changed: set[str] = set()
        self.progress = 0
        self.is_cancelled = False

    def stored_steps(self) -> list[int]:
        matches = map(_STEP.fullmatch, (self._url / CHECKPOINTS).files())
        return [int(match[1]) for match in matches if match]

    def download(self, name: str) -> None:
        """It appears only when whole: an upload deletes what a local `checkpoints` lacks."""
        with tempfile.TemporaryDirectory(dir=self._folder.parent) as temporary:
            staging = Path(temporary)
            if name == CHECKPOINTS:
                self._download_checkpoints(staging)
            else:
                with suppress(FileNotFoundError):
                    self._get(staging, name)
                    if name == _HISTORY:
                        self._download_tail(staging)
            if (staging / name).exists():
                (staging / name).rename(self._folder / name)

    def download_checkpoint(self, name: str, folder: Path) -> None:
        """Into a `folder` outside the working copy. Without a manifest, nothing is fetched."""
        source = self._url / CHECKPOINTS / name
        if MANIFEST in (files := source.files()):
            with self._explaining_deletion():
                _in_parallel(lambda file: (source / file).download(folder / name / file), [*files])

    def upload(self, snapshot: Path) -> None:
        """Make the store equal to a snapshot of the folder. After an error, call it again."""
        files = _checkpoint_files(snapshot)
        self._upload_history(snapshot, is_last=self._differs(snapshot, "run.json"))
        for path in sorted(snapshot.glob(f"{EVENTS}/*")):
            self._put(snapshot, f"{EVENTS}/{path.name}")
        for manifest, parts in _by_checkpoint(files):
            changed = [name for name in parts if self._differs(snapshot, name)]
            if changed and manifest in self._stored:  # the same step, saved again
                self._delete(manifest)
            _in_parallel(partial(self._put, snapshot), changed)
            self._put(snapshot, manifest)
        for name in _RESULT:
            self._put(snapshot, name)
        if (snapshot / CHECKPOINTS).exists():
            self._prune(files)
        self._changed.clear()

    def upload_status(self) -> None:
        self._put(self._folder, _STATUS)

    def _prune(self, kept: set[str]) -> None:
        dropped = set(filter(_OF_A_CHECKPOINT.fullmatch, list(self._stored))) - kept
        folders = {posixpath.dirname(name) for name in kept}
        for manifest, parts in reversed(_by_checkpoint(dropped)):
            if (folder := posixpath.dirname(manifest)) in folders:
                _in_parallel(self._delete, parts)
                continue
            self._delete(manifest)
            self._check()
            (self._url / folder).rmtree(patience=0)
            for name in parts:
                del self._stored[name]

    def _download_checkpoints(self, staging: Path) -> None:
        """Parts without a manifest are what a dead driver left. The next upload deletes them."""
        listed = (f"{CHECKPOINTS}/{name}" for name in (self._url / CHECKPOINTS).files())
        names = set(filter(_OF_A_CHECKPOINT.fullmatch, listed))
        self._stored |= dict.fromkeys(names, _NOT_FETCHED)
        whole = [[last, *parts] for last, parts in _by_checkpoint(names) if last in names]
        with self._explaining_deletion():
            _in_parallel(partial(self._get, staging), [name for each in whole for name in each])

    @contextmanager
    def _explaining_deletion(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise FileNotFoundError(
                f"A checkpoint in {self._url} was deleted while it was being read. If that run is "
                "still going, wait for it to end."
            ) from None

    def _download_tail(self, staging: Path) -> None:
        with (staging / _HISTORY).open("ab") as file:
            file.write((self._url / _tail(file.tell())).read_bytes())

    def _upload_history(self, snapshot: Path, *, is_last: bool) -> None:
        """An object cannot be appended to, so a long history's newest rows go into another."""
        if not (snapshot / _HISTORY).exists():
            return
        stamp, head = _stamp(snapshot / _HISTORY), self._head_bytes
        with (snapshot / _HISTORY).open("rb") as file:
            is_rewound = _before(file, head) != self._head_end
            is_short = 0 <= stamp[1] - head <= max(_TAIL_BYTES, head // 16)
            if head > _TAIL_BYTES and is_short and not is_rewound and not is_last:
                if stamp != self._stored.get(_tail(head)):
                    self._send(file, _tail(head))
                    self._stored[_tail(head)] = stamp
            elif stamp != self._stored.get(_HISTORY):
                self._head_bytes = 0
                file.seek(0)
                self._send(file, _HISTORY)
                head = file.tell()
                for each in self._url.iterdir(patience=0):
                    if each.name.startswith(_tail("")):
                        self._delete(each.name)
                self._stored[_HISTORY] = stamp
                self._head_bytes, self._head_end = head, _before(file, head)

    def _differs(self, folder: Path, name: str) -> bool:
        return (folder / name).exists() and _stamp(folder / name) != self._stored.get(name)

    def _get(self, folder: Path, name: str) -> None:
        (self._url / name).download(folder / name)
        self._stored[name] = _stamp(folder / name)

    def _put(self, folder: Path, name: str) -> None:
        if self._differs(folder, name):
            with (folder / name).open("rb") as file:
                self._stored[name] = _NOT_FETCHED  # a request that fails may still have arrived
                stamp = _stamp(file.fileno())  # an event file may grow while it is sent
                self._send(file, name)
                self._stored[name] = stamp

    def _send(self, file: IO[bytes], name: str) -> None:
        self._check()
        (self._url / name).upload(file, patience=0, check=self._check)
        self._count(name)

    def _delete(self, name: str) -> None:
        self._check()
        (self._url / name).unlink(missing_ok=True, patience=0)
        self._stored.pop(name, None)
        self._count(name)

    def _count(self, name: str) -> None:
        """Neither a request that a retry repeats nor the status brings an upload's end nearer."""
        if name != _STATUS and name not in self._changed:
            self._changed.add(name)
            self.progress += 1

    def _check(self) -> None:
        if self.is_cancelled:
            raise InterruptedError(f"The upload to {self._url} was called off.")
        self._require_lock()


def _stamp(file: Path | int) -> Stamp:
    status = os.stat(file)
    return status.st_ino, status.st_size, status.st_mtime_ns


def _tail(offset: int | str) -> str:
    return f"{_HISTORY}.from-{offset}"


def _before(file: IO[bytes], end: int) -> bytes:
    """The last bytes up to `end`. Rows hold times, so those written again differ."""
    return file.read(end - file.seek(max(end - 4096, 0)))


def _checkpoint_files(folder: Path) -> set[str]:
    names = (each.relative_to(folder).as_posix() for each in folder.glob(f"{CHECKPOINTS}/*/*"))
    return set(filter(_OF_A_CHECKPOINT.fullmatch, names))


def _by_checkpoint(names: Iterable[str]) -> list[tuple[str, list[str]]]:
    """The manifest's name and the parts of each folder. One may need those before it."""
    folders = groupby(sorted(map(PurePosixPath, names)), lambda path: path.parent)
    return [
        (str(folder / MANIFEST), [str(path) for path in paths if path.name != MANIFEST])
        for folder, paths in folders
    ]


def _in_parallel(action: Callable[[str], None], names: list[str]) -> None:
    with ThreadPoolExecutor(_THREADS, "transfer") as pool:
        list(pool.map(action, names))

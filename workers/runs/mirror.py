"""A run at a URL is worked on in a local folder, so that no step waits for the store."""

import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from parameter_server.storage.checkpoints import (
    Checkpoint,
    DamagedCheckpointError,
    Store,
    folder_name,
)
from workers.runs import run_lock
from workers.runs.transfers import CHECKPOINTS, Transfers
from workers.system import logger, urls

_RETRY_SECONDS = 1.0


class Mirror:
    """Downloads files on first use and, while it has the lock, uploads them in the background.

    State: the names fetched; the newest snapshot that waits for its upload; how many snapshots have
    been taken and stored; the latest error of the uploads, and whether an outage was announced;
    and the failure that ended the uploads.
    """

    def __init__(self, url: urls.Url) -> None:
        self._url, self._root = url, Path(tempfile.mkdtemp(prefix="tapefleet-"))
        self._cleanup = weakref.finalize(self, shutil.rmtree, self._root, ignore_errors=True)
        self.folder, self.lock = self._root / url.name, run_lock.RunLock(url)
        self._transfers = Transfers(url, self.folder, self.lock.require)
        self._fetched: set[str] = set()
        self._changed = threading.Condition()
        self._waiting: Path | None = None
        self._taken = self._stored = 0
        self._timeout: TimeoutError | None = None
        self._is_down = False
        self._failure: Exception | None = None
        self._ended = threading.Event()
        self.folder.mkdir()

    def fetch(self, name: str) -> Path:
        """The local path of one of the run's files or folders, which need not exist."""
        if name not in self._fetched:
            self._transfers.download(name)
            self._fetched.add(name)
        return self.folder / name

    def fetch_checkpoint(self, name: str) -> Store:
        """A store with only that checkpoint and those that it builds on. It is never uploaded."""
        store = Store(Path(tempfile.mkdtemp(dir=self._root)), durable=False)
        with suppress(DamagedCheckpointError):  # the reader finds that when it verifies
            while not (store.folder / name).exists():
                self._transfers.download_checkpoint(name, store.folder)
                if (base := Checkpoint(store.folder / name).base_step) is not None:
                    name = folder_name(base)
        return store

    def steps(self) -> list[int]:
        return self._transfers.stored_steps()

    @contextmanager
    def uploading(self) -> Iterator[None]:
        """Hold the lock. On the way out, wait until the store has everything."""
        self.lock.acquire()
        loops = self._keep_uploading, self._keep_renewing
        threads = [threading.Thread(target=loop, name="mirror", daemon=True) for loop in loops]
        for thread in threads:
            thread.start()
        try:
            yield
        except BaseException:
            if self._taken:  # the last checkpoint is worth as much after an error
                with suppress(OSError):
                    self.flush()
            raise
        else:
            self.flush()
        finally:
            self._end(threads)

    def publish(self) -> None:
        """Snapshot the files, by hard links. One that still waits is dropped for this one."""
        snapshot = Path(tempfile.mkdtemp(dir=self._root))
        ignore = shutil.ignore_patterns(".*", "status.json")  # another thread writes those
        shutil.copytree(self.folder, snapshot, False, ignore, os.link, dirs_exist_ok=True)
        with self._changed:
            dropped, self._waiting = self._waiting, snapshot
            self._taken += 1
            self._changed.notify_all()
        if dropped:
            shutil.rmtree(dropped)

    def flush(self) -> None:
        """Publish, and wait for the upload for as long as it makes progress."""
        self.publish()
        with self._changed:
            while True:
                progress, self._timeout = self._transfers.progress, None
                if self._changed.wait_for(self._is_settled, urls.PATIENCE_SECONDS):
                    break
                if self._timeout and progress == self._transfers.progress:
                    self._fail(self._timeout)
        self.raise_failure()

    def raise_failure(self) -> None:
        if self._failure:
            raise self._failure

    def _is_settled(self) -> bool:
        return self._stored == self._taken or self._failure is not None

    def _keep_uploading(self) -> None:
        while not (self._ended.is_set() or self._failure):
            if timeout := self._attempt(self._upload):
                self._timeout = timeout
                self._ended.wait(_RETRY_SECONDS)
            with self._changed:
                self._changed.wait_for(lambda: self._stored < self._taken or self._ended.is_set())

    def _keep_renewing(self) -> None:
        while not (self._ended.wait(run_lock.RENEW_SECONDS) or self._failure):
            self._attempt(self._heartbeat)

    def _attempt(self, action: Callable[[], None]) -> TimeoutError | None:
        """An outage is returned. Any other error ends the uploads, and then the run."""
        try:
            action()
        except TimeoutError as error:
            if not self._is_down:
                logger.warning("%s The run goes on, and is stored when the store is back.", error)
            self._is_down = True
            return error
        except Exception as error:
            self._fail(error)
        return None

    def _upload(self) -> None:
        current = self._root / ".uploading"
        with self._changed:
            number = self._taken
            if self._waiting:
                shutil.rmtree(current, ignore_errors=True)
                self._waiting.rename(current)
                self._waiting = None
        if number > self._stored:
            self._transfers.upload(current)
            shutil.rmtree(current)
            if self._is_down:
                logger.warning("The store of %s is back.", self._url)
            with self._changed:
                self._stored, self._is_down = number, False
                self._changed.notify_all()

    def _heartbeat(self) -> None:
        self.lock.renew()
        self._transfers.upload_status()

    def _fail(self, error: Exception) -> None:
        with self._changed:
            self._failure = self._failure or error
            self._changed.notify_all()

    def _end(self, threads: list[threading.Thread]) -> None:
        self._ended.set()
        self._transfers.is_cancelled = self._stored < self._taken
        with self._changed:
            self._changed.notify_all()
        for thread in threads:
            thread.join()
        if isinstance(self._failure, run_lock.FencedError):
            return
        checkpoints = Store(self.folder / CHECKPOINTS, durable=False)
        if self._stored < self._taken and checkpoints.steps():
            self._cleanup.detach()
            logger.warning(
                "%s lacks the run's last steps. They are in %s, which is a run directory too.",
                *(self._url, self.folder),
            )
        else:  # a result may be kept for long, and needs no checkpoint
            shutil.rmtree(checkpoints.folder, ignore_errors=True)
            self._fetched.discard(CHECKPOINTS)
        if self._failure:
            return
        with suppress(OSError):  # the status follows from run.json, and a lock expires
            self._transfers.is_cancelled = False
            self._transfers.upload_status()
            self.lock.release()

"""Keeps a second driver out of a run in an object store, which has no locks. See docs/formats.md.

A driver owns the object `.lock/TERM-TOKEN`, and writes it again every few seconds. Once it has
stopped, another may begin the next term, which fences it off. Each side writes its own object and
then lists the other's, so a store whose listings are consistent shows a race to at least one.
"""

import io
import secrets
import time
from typing import Any

from workers.system import logger
from workers.system.urls import Location, Url

RENEW_SECONDS = 3.0
EXPIRY_SECONDS = 20.0


class FencedError(OSError):
    """Another driver has taken the run over."""


def in_use_error(run: Location) -> RuntimeError:
    return RuntimeError(
        f"The run directory {run} is in use by another run. Wait for that one, stop it, or choose "
        "another directory."
    )


class RunLock:
    """State: the name of this driver's object, and when its last renewal began."""

    def __init__(self, run: Url) -> None:
        self._run, self._folder = run, run / ".lock"
        self._name, self._renewed_at = "", 0.0

    @property
    def is_held(self) -> bool:
        """By anyone. This trusts the local clock, so it is only for showing."""
        return _renewal(self._claims()) > time.time() - EXPIRY_SECONDS

    def acquire(self) -> None:
        earlier = self._claims()
        if renewal := _renewal(earlier):
            self._await_expiry(renewal)
        term = max(map(_term, earlier), default=0) + 1
        self._name, self._renewed_at = f"{term:06d}-{secrets.token_hex(8)}", time.time()
        self._write(b"held\n", patience=None)
        others = {name: info for name, info in self._claims().items() if name != self._name}
        if any(_term(name) >= term for name in others) or _renewal(others) > renewal:
            (self._folder / self._name).unlink(missing_ok=True)
            raise in_use_error(self._run)
        for name in others:
            (self._folder / name).unlink(missing_ok=True)

    def renew(self) -> None:
        began = time.time()  # unlike the monotonic clock, it runs while the machine is suspended
        self._write(b"held\n", patience=0)
        if max(map(_term, self._claims(patience=0)), default=0) > _term(self._name):
            raise FencedError(
                f"Another driver has taken over the run in {self._run}, as this one had not "
                f"reached the store for {EXPIRY_SECONDS:.0f} s. This one stops, and stores no more."
            )
        self._renewed_at = began

    def require(self) -> None:
        """Call before each change to the store. Nobody can take over for half an expiry after."""
        if not self._is_fresh:
            self.renew()
            if not self._is_fresh:
                raise TimeoutError(
                    f"The store of {self._run} is too slow to renew the run's lock in."
                )

    def release(self) -> None:
        """The object stays, empty, so that no term is used twice."""
        self._write(b"", patience=0)

    @property
    def _is_fresh(self) -> bool:
        return 0 <= time.time() - self._renewed_at < EXPIRY_SECONDS / 2

    def _await_expiry(self, renewal: float) -> None:
        (clock := self._folder / "clock").upload(io.BytesIO())  # the store's time, not this host's
        left = min(renewal - clock.info().mtime.timestamp(), 0) + EXPIRY_SECONDS
        if left > 0:
            logger.warning("Waiting up to %.0f s to see if %s is still in use.", left, self._run)
        deadline = time.monotonic() + left
        while time.monotonic() < deadline:
            time.sleep(RENEW_SECONDS / 4)
            if _renewal(self._claims()) > renewal:
                raise in_use_error(self._run)

    def _claims(self, patience: float | None = None) -> dict[str, Any]:
        files = self._folder.files(patience)
        return {name: info for name, info in files.items() if name.partition("-")[0].isdecimal()}

    def _write(self, content: bytes, patience: float | None) -> None:
        (self._folder / self._name).upload(io.BytesIO(content), patience)


def _term(name: str) -> int:
    return int(name.partition("-")[0])


def _renewal(claims: dict[str, Any]) -> float:
    """When the last term was last renewed, by the store's clock. 0 if it was released."""
    term = max(map(_term, claims), default=0)
    held = (info for name, info in claims.items() if _term(name) == term and info.size)
    return max((info.mtime.timestamp() for info in held), default=0.0)

"""Joining a cluster that someone else runs, and saying why that failed."""

import os
import re
import socket
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

import psutil
import ray

from workers.backends.ray import internals

CONNECT_SECONDS = 10
_REJECTED = "InvalidAuthToken|Unauthenticated|AuthenticationError"
_HTTP2_SETTINGS = b"\4"  # the kind of frame that each side begins with
_HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes(3) + _HTTP2_SETTINGS + bytes(5)


@contextmanager
def joined(address: str) -> Iterator[None]:
    if address == "auto":
        address = os.environ.get("RAY_ADDRESS") or address
    if "://" in address:
        raise ValueError(
            f"{address} is a Ray Client or dashboard address. Give the head's HOST:PORT (6379 by "
            "default) from a node of the cluster, or use `ray job submit`."
        )
    if address != "auto":
        _require_listening(address)
    with ExitStack() as stack:
        try:
            stack.enter_context(internals.connection(partial(internals.joining_init, address)))
        except Exception as error:
            raise _explained(error, address) from None
        yield


def uses_tls() -> bool:
    return os.environ.get("RAY_USE_TLS", "0").lower() in ("1", "true")


def _require_listening(address: str) -> None:
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal() and int(port) < 1 << 16):
        raise ValueError(f"address must be 'auto' or HOST:PORT, not {address!r}")
    try:
        with socket.create_connection((host.strip("[]"), int(port)), CONNECT_SECONDS) as head:
            # Ray would try for most of a minute with whatever listens there.
            if not uses_tls():
                head.sendall(_HTTP2_PREFACE)
                if head.recv(4, socket.MSG_WAITALL)[3:] != _HTTP2_SETTINGS:
                    raise OSError("something else listens there")
    except OSError as error:
        raise ConnectionError(
            f"No Ray cluster answers at {address}: {error.strerror or error}. Check the address "
            "that `ray start --head` printed, which is not the dashboard's."
        ) from None


def _explained(error: Exception, address: str) -> Exception:
    causes = "".join(traceback.format_exception(error))  # older versions wrap it in a plain error
    if isinstance(error, ray.exceptions.AuthenticationError) or re.search(_REJECTED, causes):
        return PermissionError(
            f"This process and the Ray cluster at {address} do not agree on authentication. If the "
            "cluster has an authentication token, set RAY_AUTH_MODE=token and give that token in "
            "RAY_AUTH_TOKEN, RAY_AUTH_TOKEN_PATH or ~/.ray/auth_token. If it has none, set "
            "RAY_AUTH_MODE=disabled."
        )
    if "No node info found" in str(error.__cause__):
        return ConnectionError(
            f"This machine is not a node of the Ray cluster at {address}. Start the run on a node, "
            f"or by `ray job submit`, or join with `ray start --address {address} --num-cpus 0`."
        )
    return ConnectionError(f"Cannot join the Ray cluster at {address}: {error}")


def require_same_cluster(address: str | None) -> None:
    if address in (None, "auto"):
        return
    current = ray.get_runtime_context().gcs_address
    if _resolved(current) != _resolved(str(address)):
        raise ValueError(
            f"Ray is already connected to {current}, not to {address}. Leave address out, or call "
            "ray.shutdown() first."
        )


def _resolved(address: str) -> tuple[str, str]:
    """The IP address and the port. All of this machine's addresses count as one."""
    host, _, port = address.rpartition(":")
    with suppress(OSError):
        host = socket.gethostbyname(host)
    own = {each.address for found in psutil.net_if_addrs().values() for each in found}
    return "" if host in own else host, port

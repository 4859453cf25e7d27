"""Paths and URLs: one way to tell them apart, and to reach a URL through `pyarrow.fs`."""

import atexit
import os
import posixpath
import re
import shutil
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any, TypeAlias, TypeVar
from urllib.parse import unquote

from workers.system import logger

T = TypeVar("T")

PATIENCE_SECONDS = 600.0
_LONGEST_PAUSE_SECONDS = 5.0
_BLOCK_BYTES = 8 << 20

_URL = re.compile(r"([a-z][a-z0-9+.-]+):(?://?|$|(?=:[a-z]+:))", re.IGNORECASE)  # `Path` folds //
_SECRET = re.compile(r"://[^/@]*:(?!\d+(/|$))[^@]*@|[?&][^=&]*(sig|secret|token|key|pass)", re.I)
# pyarrow raises a plain OSError for every failure of a store, so only its text tells them apart.
_DENIED = re.compile(
    r"ACCESS_DENIED|INVALID_ACCESS_KEY|SIGNATURE_DOES_NOT|status 40[13]\b|PERMISSION_DENIED"
)
_NO_BUCKET = re.compile(r"NO_SUCH_BUCKET")
_PASSING = re.compile(r"AWS Error|google::cloud|Azure Error")


class Url(str):
    """A file or folder in a store, with a few of `Path`'s methods. Options follow a `?`."""

    def __truediv__(self, name: str) -> "Url":
        place, mark, options = self.partition("?")
        return Url(f"{place.rstrip('/')}/{name}{mark}{options}")

    @property
    def parent(self) -> "Url":
        place, mark, options = self.partition("?")
        return Url(posixpath.dirname(place) + mark + options)

    @property
    def name(self) -> str:
        return posixpath.basename(self.partition("?")[0])

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    def resolve(self) -> "Url":
        return self

    def exists(self) -> bool:
        return bool(self.info().type.name != "NotFound")

    def is_file(self) -> bool:
        return bool(self.info().is_file)

    def is_dir(self) -> bool:
        return bool(self.info().type.name == "Directory")

    def info(self) -> Any:
        store, path = filesystem(self)
        return retrying(lambda: store.get_file_info(path), self)

    def files(self) -> dict[str, Any]:
        """The `FileInfo` of every file below this folder, by its name from here."""
        from pyarrow.fs import FileSelector

        store, path = filesystem(self)
        selector = FileSelector(path, allow_not_found=True, recursive=True)
        found = retrying(lambda: store.get_file_info(selector), self)
        return {each.path.removeprefix(f"{path}/"): each for each in found if each.is_file}

    def download(self, target: Path) -> None:
        store, path = filesystem(self)

        def copy() -> None:
            with store.open_input_file(path) as source, target.open("wb") as file:
                shutil.copyfileobj(source, file, _BLOCK_BYTES)

        target.parent.mkdir(parents=True, exist_ok=True)
        retrying(copy, self)


Location: TypeAlias = Path | Url


def locate(value: str | os.PathLike[str]) -> Location:
    """A URL, or a path with its `~` expanded. A URL has no secret, so it is safe to record."""
    text = os.fspath(value)
    local = Path(os.path.expanduser(text))  # `Path.expanduser` raises for a name like ~draft
    if not (match := _URL.match(text)):
        return local
    scheme, rest = match[1].lower(), text[match.end() :]
    if scheme == "file":
        return Path("/", unquote(rest.removeprefix("localhost/")))
    if _SECRET.search(f"://{rest}"):
        raise ValueError(
            f"That {scheme}:// URL holds a credential, which would be written to run.json and to "
            "logs. Leave it out, and give it in the environment, as in AWS_ACCESS_KEY_ID and "
            "AWS_SECRET_ACCESS_KEY."
        )
    if not isinstance(value, Url) and os.path.exists(local):  # the first release made such folders
        warnings.warn(
            f"{scheme}://{rest} is taken as the local path {local.resolve()}.", stacklevel=1
        )
        return local.absolute()
    place, mark, options = rest.partition("?")
    if not place.strip("/") or place.startswith(":"):
        raise ValueError(f"{text} is not a URL with a bucket, such as s3://BUCKET/FOLDER.")
    return Url(f"{scheme}://{posixpath.normpath(place)}{mark}{options}")


def filesystem(value: str | os.PathLike[str]) -> tuple[Any, str]:
    """The pyarrow file system of a path or a URL, and the path within it.

    Send the URL to other processes, not the file system: each finds its own credentials.
    """
    from pyarrow.fs import LocalFileSystem

    if isinstance(location := locate(value), Path):
        return LocalFileSystem(), str(location.absolute())
    place, mark, options = location.partition("?")
    scheme, _, rest = place.partition("://")
    bucket, _, key = rest.partition("/")
    store, root = _connect(f"{scheme}://{bucket}/{mark}{options}")
    return store, posixpath.join(root, key).rstrip("/")


@cache
def _connect(bucket: str) -> tuple[Any, str]:
    from pyarrow.fs import FileSystem

    try:
        store, root = FileSystem.from_uri(bucket)
    except (ValueError, ImportError, NotImplementedError) as error:
        raise ValueError(f"{bucket} is a URL that pyarrow cannot open: {error}") from None
    return store, root


def retrying(request: Callable[[], T], where: object) -> T:
    """Repeat a request to a store through an outage. A refusal is raised at once."""
    deadline, pause = time.monotonic() + PATIENCE_SECONDS, 0.0
    while True:
        try:
            return request()
        except OSError as error:
            if _DENIED.search(str(error)):
                raise PermissionError(
                    f"Access to {where} is denied. Check this machine's credentials, such as "
                    f"AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, and what they allow. ({error})"
                ) from None
            if _NO_BUCKET.search(str(error)):
                raise FileNotFoundError(f"The bucket of {where} does not exist.") from None
            if error.errno or not _PASSING.search(str(error)):
                raise
            if time.monotonic() >= deadline:
                raise TimeoutError(
                    f"The store of {where} has failed for {PATIENCE_SECONDS:.0f} s. Check that it "
                    f"is up, and its address in AWS_ENDPOINT_URL. ({error})"
                ) from None
            if not pause:
                logger.warning("The store of %s is failing; trying again. (%s)", where, error)
            time.sleep(pause := min(2 * pause + 0.1, _LONGEST_PAUSE_SECONDS))


def local_copy(location: Location) -> Path:
    """A path as it is, or a download of a URL's file or folder that lasts until Python exits."""
    if isinstance(location, Path):
        return location
    folder = Path(tempfile.mkdtemp(prefix="tapefleet-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    copy = folder / location.name
    if location.is_file():
        location.download(copy)
    else:
        for name in location.files():
            (location / name).download(copy / name)
    return copy

"""Paths and URLs: one way to tell them apart, and to reach a URL through `pyarrow.fs`."""

import atexit
import copy
import ctypes
import os
import posixpath
import re
import shutil
import tempfile
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path, PurePosixPath
from typing import IO, Any, TypeAlias, TypeVar
from urllib.parse import unquote

from workers.system import logger

T = TypeVar("T")

PATIENCE_SECONDS = 600.0
_FIRST_PATIENCE_SECONDS = 15.0  # until a store answers, a wrong address is likelier than an outage
_LONGEST_PAUSE_SECONDS = 5.0
_BLOCK_BYTES = 16 << 20

_URL = re.compile(r"([a-z][a-z0-9+.-]+):(?://?|$|(?=:[a-z]+:))", re.IGNORECASE)  # `Path` folds //
_OPTION = re.compile(r"\w[\w.-]*=")
_SECRET = re.compile(
    r"""\b(?!(https?|hdfs|viewfs):/+[^/@:]*:\d+[/&])  # a host has a port, and a bucket has none
    [a-z][a-z0-9+.-]+:/+
    ([^/@,'"]*:[^@]*@ | .*[?&][\w.-]*(sig|secret|token|key|pass)[\w.-]*=)""",
    re.IGNORECASE | re.VERBOSE,
)
# pyarrow raises a plain OSError for every failure of a store, so only its text tells them apart.
_DENIED = re.compile(
    r"ACCESS_DENIED|INVALID_ACCESS_KEY|SIGNATURE_DOES_NOT|status 40[13]\b|PERMISSION_DENIED"
)
_NO_BUCKET = re.compile(r"NO_SUCH_BUCKET")
_PASSING = re.compile(r"AWS Error|google::cloud|Azure Error")

_have_answered: set[int] = set()  # the file systems of `_connect`, which live for ever


class Url(str):
    """A file or folder in a store, with a few of `Path`'s methods. Options follow a `?`.

    `patience` is the seconds for which a failing request is repeated.
    """

    def __truediv__(self, name: str) -> "Url":
        place, mark, options = self.partition("?")
        return Url(f"{place.rstrip('/')}/{name}{mark}{options}")

    @property
    def parent(self) -> "Url":
        place, mark, options = self.partition("?")
        return Url(posixpath.dirname(place) + mark + options)

    @property
    def parents(self) -> list["Url"]:
        """Up to the bucket."""
        is_bucket = self.partition("?")[0].count("/") <= 2
        return [] if is_bucket else [self.parent, *self.parent.parents]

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

    def info(self, patience: float | None = None) -> Any:
        return self._request(lambda store, path: store.get_file_info(path), patience)

    def files(self, patience: float | None = None) -> dict[str, Any]:
        """The `FileInfo` of every file below this folder, by its name from here."""
        root = filesystem(self)[1]
        found = self._list(patience, recursive=True)
        files = (each for each in found if each.is_file and ".." not in each.path.split("/"))
        return {each.path.removeprefix(f"{root}/"): each for each in files}

    def iterdir(self, patience: float | None = None) -> list["Url"]:
        return [self / each.base_name for each in self._list(patience, recursive=False)]

    def read_bytes(self) -> bytes:
        def read(store: Any, path: str) -> bytes:
            with store.open_input_file(path) as source:
                return bytes(source.read())

        return self._request(read)

    def download(self, target: Path) -> None:
        def transfer(store: Any, path: str) -> None:
            with store.open_input_file(path) as source, target.open("wb") as file:
                shutil.copyfileobj(source, file, _BLOCK_BYTES)

        target.parent.mkdir(parents=True, exist_ok=True)
        self._request(transfer)

    def upload(
        self, source: IO[bytes], patience: float | None = None, check: Callable[[], object] = tuple
    ) -> None:
        """Store the rest of `source`, whole or not at all. `check` may raise to call that off."""
        start = source.tell()

        def transfer(store: Any, path: str) -> None:
            source.seek(start)
            stream = store.open_output_stream(path, compression=None)
            try:
                while block := source.read(_BLOCK_BYTES):
                    stream.flush()  # or pyarrow queues the whole file in memory
                    stream.write(block)
                check()
            except BaseException:
                # pyarrow cannot abort an upload, and commits a stream that is garbage-collected.
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(stream))
                raise
            stream.close()

        self._request(transfer, patience)

    def unlink(self, missing_ok: bool = False, patience: float | None = None) -> None:
        with suppress(*[FileNotFoundError] * missing_ok):
            self._request(lambda store, path: store.delete_file(path), patience)

    def rmtree(self, patience: float | None = None) -> None:
        with suppress(FileNotFoundError):
            self._request(lambda store, path: store.delete_dir(path), patience)

    def _list(self, patience: float | None, *, recursive: bool) -> list[Any]:
        from pyarrow.fs import FileSelector

        select = partial(FileSelector, allow_not_found=True, recursive=recursive)
        return list(self._request(lambda store, path: store.get_file_info(select(path)), patience))

    def _request(self, request: Callable[[Any, str], T], patience: float | None = None) -> T:
        store, path = filesystem(self)
        if patience is None and id(store) not in _have_answered:
            patience = _FIRST_PATIENCE_SECONDS
        answer = retrying(lambda: request(store, path), self, patience)
        _have_answered.add(id(store))
        return answer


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
    refuse_credentials(f"{scheme}://{rest}", f"That {scheme}:// URL")
    if not isinstance(value, Url) and os.path.exists(local):  # the first release made such folders
        warnings.warn(
            f"{scheme}://{rest} is taken as the local path {local.resolve()}.", stacklevel=1
        )
        return local.absolute()
    place, mark, options = rest.partition("?")
    if not place.strip("/") or place.startswith(":"):
        raise ValueError(f"{text} is not a URL with a bucket, such as s3://BUCKET/FOLDER.")
    if mark and not all(map(_OPTION.match, options.split("&"))):
        raise ValueError(
            f"In {scheme}://{place}?..., the ? begins options, each of the form NAME=VALUE. To "
            "match file names in a URL, use * or [...]."
        )
    options = re.sub(r":/(?!/)", "://", options)
    return Url(f"{scheme}://{posixpath.normpath(place)}{mark}{options}")


def refuse_credentials(text: str, subject: str) -> None:
    """Check every URL in a text that will be recorded. The error names only the `subject`."""
    if _SECRET.search(text):
        raise ValueError(
            f"{subject} holds a credential, which would be written to run.json and to logs. Leave "
            "it out, and give it in the environment, as in AWS_ACCESS_KEY_ID and "
            "AWS_SECRET_ACCESS_KEY."
        )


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
    # `from_uri` has S3 try a silent server for 100 s. A copy has the default, of three attempts.
    return copy.copy(store), root


def retrying(request: Callable[[], T], where: object, patience: float | None = None) -> T:
    """Repeat a request to a store through an outage. A refusal is raised at once."""
    deadline, pause = time.monotonic() + (PATIENCE_SECONDS if patience is None else patience), 0.0
    while True:
        try:
            return request()
        except OSError as error:
            if type(error) in (PermissionError, TimeoutError):  # explained already
                raise
            if _DENIED.search(str(error)):
                raise PermissionError(
                    f"Access to {where} is denied. Check this machine's credentials, such as "
                    f"AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, what they allow, and that the "
                    f"bucket exists. ({error})"
                ) from None
            if _NO_BUCKET.search(str(error)):
                raise FileNotFoundError(f"The bucket of {where} does not exist.") from None
            if isinstance(error, FileNotFoundError) and error.errno:  # or it is explained already
                raise FileNotFoundError(f"There is no {where}.") from None
            if error.errno or not _PASSING.search(str(error)):
                raise
            if time.monotonic() >= deadline:
                raise TimeoutError(
                    f"The store of {where} does not respond. Check that it is up, and its address, "
                    f"such as AWS_ENDPOINT_URL. ({error})"
                ) from None
            if not pause:
                logger.warning("The store of %s is failing; trying again. (%s)", where, error)
            time.sleep(pause := min(2 * pause + 0.1, _LONGEST_PAUSE_SECONDS))


def local_copy(location: Location) -> Path:
    """A path as it is, or a download of a URL's file or folder that lasts until Python exits."""
    if isinstance(location, Path):
        return location
    info = location.info()
    files = {"": info} if info.is_file else location.files()
    return _download(location, *((name, each.size, each.mtime) for name, each in files.items()))


@cache
def _download(url: Url, *versions: tuple[str, int, object]) -> Path:
    folder = Path(tempfile.mkdtemp(prefix="tapefleet-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    for name, _, _ in versions:
        (url / name).download(folder / url.name / name)
    return folder / url.name

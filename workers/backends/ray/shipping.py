"""Getting Tapefleet's code and the user's to the nodes of a cluster, as packages."""

import importlib.machinery
import io
import os
import sys
import sysconfig
import threading
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType

from workers.backends.ray import liveness
from workers.system.packages import OUR_PACKAGES

_INSTALLED = tuple(sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib", "scripts"))
_LEASE_SECONDS = 120  # for which the head keeps a package that no run renews
_RESOURCE_BYTES = 1 << 20  # a larger file in a package is data, which is not shipped


@contextmanager
def shipped_code() -> Iterator[list[str]]:
    """The addresses of Tapefleet's code and the user's, good for any node that joins meanwhile.

    They are separate archives, so that the nodes keep their compiled kernels when a job is edited.
    """
    from workers.backends.ray.internals import pin_package  # which imports Ray

    ours = [_top(sys.modules[name]) for name in OUR_PACKAGES]
    archives = [_archive(tops) for tops in (ours, list(_user_code())) if tops]

    def renew() -> list[str]:
        return [pin_package(archive, _LEASE_SECONDS) for archive in archives]

    def keep_renewing() -> None:
        while not is_over.wait(_LEASE_SECONDS / 4):
            with suppress(Exception):  # the head is out of reach, which the run itself reports
                renew()

    is_over = threading.Event()
    addresses = liveness.bounded(renew)
    threading.Thread(target=keep_renewing, name="shipping", daemon=True).start()
    try:
        yield addresses
    finally:
        is_over.set()


def _archive(tops: Iterable[Path]) -> bytes:
    """The same files give the same bytes. Of two modules with one name, the later counts."""
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        for _, top in sorted({path.name: path for path in tops}.items()):
            for file in sorted(_files(top)):
                entry = zipfile.ZipInfo(file.relative_to(top.parent).as_posix())
                archive.writestr(entry, file.read_bytes(), zipfile.ZIP_DEFLATED, 1)
    return stream.getvalue()


def _files(top: Path) -> Iterator[Path]:
    """A module; or a package's modules, and the small files that lie beside an __init__.py."""
    if top.is_file():
        yield top
    for folder, folders, names in os.walk(top):
        folders[:] = [] if "pyvenv.cfg" in names else filter(str.isidentifier, folders)
        for file in (Path(folder, name) for name in names if not name.startswith(".")):
            if file.is_file() and (
                file.suffix in (".py", ".so")
                or ("__init__.py" in names and file.stat().st_size <= _RESOURCE_BYTES)
            ):
                yield file


def _user_code() -> Iterator[Path]:
    """Top-level modules and packages: those imported, and those that a script may yet import."""
    modules = list(user_modules())
    for module in modules:
        if not module.__package__ and not is_importable(module):  # the script or the job file
            folder = Path(str(module.__file__)).parent
            beside = [*folder.glob("*.py"), *(each.parent for each in folder.glob("*/__init__.py"))]
            yield from (path for path in beside if path.stem not in OUR_PACKAGES)
    yield from map(_top, filter(is_importable, modules))


def user_modules() -> Iterator[ModuleType]:
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        is_source = isinstance(file, str) and file.endswith(".py") and Path(file).is_absolute()
        if not is_source or module.__name__ != name or name.partition(".")[0] in OUR_PACKAGES:
            continue
        is_installed = str(file).startswith(_INSTALLED) or "site-packages" in str(file)
        if not is_installed and Path(str(file)).exists():
            yield module


def _top(module: ModuleType) -> Path:
    path = Path(str(module.__file__))
    depth = module.__name__.count(".") + (path.name == "__init__.py")
    return [path, *path.parents][min(depth, len(path.parents))]


def is_importable(module: ModuleType) -> bool:
    """Whether a process with this one's search path would find the same file under that name."""
    name = module.__name__.partition(".")[0]
    found = None if name == "__main__" else importlib.machinery.PathFinder.find_spec(name)
    places = [found.origin, *(found.submodule_search_locations or ())] if found else []
    return any(place and Path(place).resolve() == _top(module).resolve() for place in places)

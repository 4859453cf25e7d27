"""A hash of the source files that a function's compiled code can depend on."""

import functools
import hashlib
import re
import time
from collections.abc import Iterator
from pathlib import Path

_IMPORTED_AT = time.time()  # which is before any module that has kernels
_OWN_PACKAGE = Path(__file__).parents[1]
# Parsing the files would take longer than loading the kernels. A false match does no harm.
_IMPORT = re.compile(r"^ *(?:from (\S+) )?import (\([^)]*\)|.*)", re.MULTILINE)


@functools.cache
def digest(file: str, module: str) -> str | None:
    """Of a module's file, and of all that it imports, in turn, from `tapes` and its own package.

    None if it has no file, or if one has changed since it may have been imported.
    """
    path = Path(file).absolute()
    top = module.partition(".")[0]
    packages = frozenset({_OWN_PACKAGE, *(each for each in path.parents if each.name == top)})
    texts: dict[Path, bytes] = {}
    pending = [path]
    while pending:
        if (path := pending.pop()) not in texts:
            try:
                texts[path], status = path.read_bytes(), path.stat()
            except OSError:
                return None
            # An upgrade may keep the modification time.
            if any(_IMPORTED_AT < at <= time.time() for at in (status.st_mtime, status.st_ctime)):
                return None
            pending += _imported_files(path, texts[path], packages)
    return hashlib.sha256(b"\0".join(sorted(texts.values()))).hexdigest()


@functools.cache
def _imported_files(path: Path, text: bytes, packages: frozenset[Path]) -> list[Path]:
    found = []
    for name in _imported_names(text.decode(errors="replace")):
        first, *rest = name.split(".")
        stems = [package.joinpath(*rest) for package in packages if package.name == first]
        if dots := len(name) - len(name.lstrip(".")):
            stems = [path.parent.joinpath(*[".."] * (dots - 1), *rest).resolve()]
        found += [each for stem in stems for each in (Path(f"{stem}.py"), stem / "__init__.py")]
    return [file for file in found if file.is_file()]


def _imported_names(text: str) -> Iterator[str]:
    """Dotted names that may be modules, those imported inside functions included."""
    for module, names in _IMPORT.findall(text):
        prefix = module if module.endswith(".") or not module else f"{module}."
        yield module
        yield from (prefix + name for name in re.findall(r"\w[\w.]*", names))

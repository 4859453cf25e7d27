"""Telling the user's code from that of libraries, to name the line behind a message."""

import functools
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path
from types import CodeType, FrameType

import numpy as np

_OURS = (Path(__file__).parents[2] / name for name in ("tapes", "parameter_server", "workers"))
_ENGINE = tuple(f"{folder}/" for folder in (*_OURS, Path(np.__file__).parent))
_LIBRARIES = (*_ENGINE, "<frozen", *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))

Place = tuple[CodeType, int]  # with a line number


@functools.cache
def is_users(file: str | None) -> bool:
    return file is None or not file.startswith(_LIBRARIES)


def is_ours(file: str) -> bool:
    return file.startswith(_ENGINE)


def running_line(outermost: FrameType) -> str:
    """The user's line that is running, among the frames inside `outermost`."""
    places, frame = [], sys._getframe(1)
    while frame is not outermost and frame.f_back:
        places.append((frame.f_code, frame.f_lineno))
        frame = frame.f_back
    return users_line(places)


def users_line(places: Iterable[Place]) -> str:
    """The first of the user's places; or, if their code is installed too, the first not ours."""
    others = [place for place in places if not is_ours(place[0].co_filename)]
    found = [place for place in others if is_users(place[0].co_filename)] or others
    return f"{found[0][0].co_filename}:{found[0][1]}" if found else ""

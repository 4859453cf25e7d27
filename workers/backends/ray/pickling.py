"""Pickling a job's objects for its actors."""

import io
import os
import pickle
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, cached_property, lru_cache, partial
from pathlib import PurePath
from types import CodeType, ModuleType
from typing import Any, NamedTuple, TypeAlias, TypeVar

import cloudpickle
import numpy as np

from workers.backends.ray import module_state
from workers.backends.ray.shipping import is_importable, user_modules
from workers.data.mapped import reduce_mapped
from workers.job import Job

Note: TypeAlias = Callable[[object], None]
T = TypeVar("T")

_LARGEST_GLOBAL_BYTES = 16 << 20  # a larger one is data, which an actor's own import loads
_CachedFunction = type(cache(len))
_registry_lock = threading.Lock()  # cloudpickle has one list of the modules that go by value


class Payload(NamedTuple):
    """A pickle whose arrays are out of band, so that a node's actors share one read-only copy."""

    pickled: bytes
    arrays: list[np.ndarray]
    modules: module_state.ModuleGlobals
    across_nodes: bool

    def open(self) -> Any:
        module_state.restore(self.modules, partial(_pickle_global, across_nodes=self.across_nodes))
        return pickle.loads(self.pickled, buffers=self.arrays)


def pack(value: Any, *, across_nodes: bool = False) -> Payload:
    stream, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
    with _by_value(lambda module: not is_importable(module)) as importable:
        reach = module_state.ReachableModules(importable)
        _Pickler(stream, reach.note, across_nodes, buffers.append).dump(value)
        modules = reach.state(partial(_pickle_global, across_nodes=across_nodes, note=reach.note))
    arrays = [np.frombuffer(buffer.raw(), np.uint8) for buffer in buffers]
    return Payload(stream.getvalue(), arrays, modules, across_nodes)


def copied(value: T) -> T:
    """Unlike `deepcopy`, with closures and the user's globals, as far as they can be pickled.

    Classes are not copied: in one process, cloudpickle would rewrite the original's methods.
    """
    classes: list[type] = []

    class CopyPickler(_Pickler):
        def persistent_id(self, each: object) -> int | None:
            if not isinstance(each, type):
                return None
            classes.append(each)
            return len(classes) - 1

    class CopyUnpickler(pickle.Unpickler):
        def persistent_load(self, place: int) -> type:
            return classes[place]

    with suppress(Exception), _by_value(lambda _: True):
        CopyPickler(stream := io.BytesIO(), lambda _: None).dump(value)
        value = CopyUnpickler(io.BytesIO(stream.getvalue())).load()
    return value


@contextmanager
def _by_value(is_chosen: Callable[[ModuleType], bool]) -> Iterator[dict[str, ModuleType]]:
    """Pickle the chosen user modules by value. Yields the others, which go by name."""
    with _registry_lock, ExitStack() as registered:
        by_name = {}
        for module in user_modules():
            if module.__name__ in cloudpickle.list_registry_pickle_by_value():
                continue
            if is_chosen(module):
                cloudpickle.register_pickle_by_value(module)
                registered.callback(cloudpickle.unregister_pickle_by_value, module)
            else:
                by_name[module.__name__] = module
        yield by_name


def unpicklable(job: Job, error: Exception) -> TypeError:
    culprit = "job"
    for name, value in vars(job).items():
        try:
            pack(value)
        except Exception:
            culprit = name
            break
    return TypeError(
        f"The job's {culprit} cannot be pickled, so it cannot be sent to the workers: {error}. "
        "Open its files, locks and connections on first use, or run with workers=0."
    )


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(
        self,
        stream: Any,
        note: Note,
        across_nodes: bool = False,
        on_buffer: Callable[[pickle.PickleBuffer], None] | None = None,
    ) -> None:
        super().__init__(stream, protocol=5, buffer_callback=on_buffer)
        self._note, self._across_nodes = note, across_nodes

    def reducer_override(self, value: Any) -> Any:
        self._note(value)
        if (mapped := reduce_mapped(value, across_nodes=self._across_nodes)) is not NotImplemented:
            return mapped
        kind = type(value)
        if kind is np.ndarray and not value.flags.forc:  # which would go inside the pickle
            return np.ascontiguousarray(value).__reduce_ex__(5)
        if kind is np.ndarray and value.dtype.name == "bfloat16":  # and so would this
            return np.ndarray.view, (value.view(np.uint16), value.dtype)
        if kind is CodeType:  # cloudpickle drops its file's name, which a traceback needs
            make, fields = self.dispatch_table[CodeType](value)
            name = value.co_filename
            return make, tuple(name if each == "<dynamic-code>" else each for each in fields)
        if kind is _CachedFunction and not _is_found_by_name(value):
            return _cached, (value.__wrapped__, value.cache_parameters())
        if kind is cached_property:  # which holds a lock before Python 3.12
            return kind, (value.func,), {"attrname": value.attrname}
        return super().reducer_override(value)


def _is_found_by_name(function: Any) -> bool:
    """Whether an actor can import it. A script and a job file are not run there."""
    name = function.__module__
    by_value = "__main__", *cloudpickle.list_registry_pickle_by_value()
    return name in sys.modules and name not in by_value and "<" not in function.__qualname__


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return lru_cache(**parameters)(function)


class _LimitedStream(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > _LARGEST_GLOBAL_BYTES:
            raise OverflowError
        return super().write(data)


class _NodeLocalError(Exception):
    """The value holds an absolute path, as from `__file__`. Each node keeps its own."""


class _GlobalPickler(_Pickler):
    def persistent_id(self, value: object) -> None:
        is_path = self._across_nodes and isinstance(value, str | PurePath) and os.path.isabs(value)
        if is_path and not str(value).endswith(".py"):  # which every function's code names
            raise _NodeLocalError


def _pickle_global(value: Any, across_nodes: bool, note: Note = lambda _: None) -> bytes:
    stream = _LimitedStream()
    try:
        _GlobalPickler(stream, note, across_nodes).dump(value)
    except _NodeLocalError:
        return b""
    return stream.getvalue()

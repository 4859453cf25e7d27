"""A job's objects on their way to its actors."""

import functools
import io
import pickle
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from types import CodeType
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from workers.cluster import module_state
from workers.cluster.shipping import is_importable, user_modules
from workers.job import Job
from workers.readers.mapped import reduce_mapped

_LARGEST_GLOBAL_BYTES = 64 << 20  # a larger one is data, which an actor's own import loads
_CachedFunction = type(functools.cache(len))
_registry_lock = threading.Lock()  # cloudpickle has one list of the modules that go by value


class Crate(NamedTuple):
    """A pickle whose arrays lie beside it, so that a node's actors share one read-only copy."""

    pickled: bytes
    arrays: list[np.ndarray]
    modules: module_state.State

    def open(self) -> Any:
        module_state.restore(self.modules, _pickle_global)
        return pickle.loads(self.pickled, buffers=self.arrays)


def crate(value: Any, *, across_nodes: bool = False) -> Crate:
    stream, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
    with _registry_lock, ExitStack() as registered:
        importable = {}
        for module in user_modules():
            if module.__name__ in cloudpickle.list_registry_pickle_by_value():
                continue
            if is_importable(module):
                importable[module.__name__] = module
            else:
                cloudpickle.register_pickle_by_value(module)
                registered.callback(cloudpickle.unregister_pickle_by_value, module)
        reach = module_state.Reach(importable)
        _Pickler(stream, reach.note, across_nodes, buffers.append).dump(value)
        modules = reach.state(functools.partial(_pickle_global, note=reach.note))
    arrays = [np.frombuffer(buffer.raw(), np.uint8) for buffer in buffers]
    return Crate(stream.getvalue(), arrays, modules)


def unpicklable(job: Job, error: Exception) -> TypeError:
    culprit = "job"
    for name, value in vars(job).items():
        try:
            crate(value)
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
        note: Callable[[object], None],
        across_nodes: bool = False,
        beside: Callable[[pickle.PickleBuffer], None] | None = None,
    ) -> None:
        super().__init__(stream, protocol=5, buffer_callback=beside)
        self._note, self._across_nodes = note, across_nodes

    def reducer_override(self, value: Any) -> Any:
        self._note(value)
        if (mapped := reduce_mapped(value, across_nodes=self._across_nodes)) is not NotImplemented:
            return mapped
        kind = type(value)
        if kind is np.ndarray and not value.flags.forc:  # which would go inside the pickle
            return np.ascontiguousarray(value).__reduce_ex__(5)
        if kind is CodeType:  # cloudpickle drops its file's name, which a traceback needs
            make, fields = self.dispatch_table[CodeType](value)
            name = value.co_filename
            return make, tuple(name if each == "<dynamic-code>" else each for each in fields)
        if kind is _CachedFunction and not _is_found_by_name(value):
            return _cached, (value.__wrapped__, value.cache_parameters())
        if kind is functools.cached_property:  # which holds a lock before Python 3.12
            return kind, (value.func,), {"attrname": value.attrname}
        return super().reducer_override(value)


def _is_found_by_name(function: Any) -> bool:
    """Whether an actor can import it. A script and a job file are not run there."""
    name = function.__module__
    by_value = "__main__", *cloudpickle.list_registry_pickle_by_value()
    return name in sys.modules and name not in by_value and "<" not in function.__qualname__


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


class _LimitedStream(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > _LARGEST_GLOBAL_BYTES:
            raise OverflowError
        return super().write(data)


def _pickle_global(value: Any, note: Callable[[object], None] = lambda _: None) -> bytes:
    stream = _LimitedStream()
    _Pickler(stream, note).dump(value)
    return stream.getvalue()

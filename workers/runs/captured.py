"""The values that a job's functions capture, by name. Those of schedules go into run.json.

They are found without calling anything: closures, defaults, partials, attributes, and the globals
that the code names. Text and arrays are kept as checksums, since a text may be a secret.
"""

import dis
import inspect
import pickle
import random
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import islice
from numbers import Number
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from parameter_server.modes import LocalSGD
from parameter_server.optim import Cosine, ReduceOnPlateau, StepDecay, Warmup
from parameter_server.optim.schedules import Schedule
from workers.job import Job
from workers.runs.checksums import checksum, is_mapped
from workers.system.packages import OUR_PACKAGES

_LENGTHS = {Cosine: "steps", StepDecay: "every", Warmup: "steps"}
_LIBRARIES = "numpy", "scipy", "math", "logging", *OUR_PACKAGES
_MOST_VALUES = 256  # of one schedule, and so of one container
_DEEPEST = 8
_GENERATOR = "a generator"
_GLOBAL_DRAWS = np.random.rand, random.random
_LARGEST_BYTES = 1 << 24


def optimizers_of(job: Job) -> dict[str, Any]:
    outer = {"mode.outer": job.mode.outer} if isinstance(job.mode, LocalSGD) else {}
    return {"optimizer": job.optimizer} | outer


def plateaus_of(job: Job) -> dict[str, ReduceOnPlateau]:
    """The schedules that follow the validations, by key."""
    found = (each for _, each in _schedules(optimizers_of(job), "", set()))
    return {each.key: each for each in found if isinstance(each, ReduceOnPlateau)}


def schedule_values(job: Job) -> tuple[dict[str, str], dict[str, str]]:
    """What the user's schedules capture, and the lengths of the built-in ones."""
    captured: dict[str, str] = {}
    lengths: dict[str, str] = {}
    for name, optimizer in optimizers_of(job).items():
        for path, schedule in _schedules(optimizer, name, set()):
            if length := _LENGTHS.get(type(schedule)):
                lengths[f"{path}.{length}"] = str(getattr(schedule, length))
            elif not isinstance(schedule, ReduceOnPlateau):
                captured |= _captured(schedule, path)
    return captured, lengths


def generator_states(functions: Mapping[str, Any]) -> dict[str, str]:
    """The random generators that those functions capture, each with a checksum of its state."""
    found = (each for name, f in functions.items() for each in _captured(f, name).items())
    return {path: text for path, text in found if text.startswith(_GENERATOR)}


def _captured(function: Any, name: str) -> dict[str, str]:
    found: dict[str, str] = {}
    with suppress(Exception):  # an odd object must not keep the job from training
        found.update(islice(_values(function, f"{name}:", set(), ()), _MOST_VALUES))
    return found


def _schedules(holder: Any, path: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    if id(holder) in seen or isinstance(holder, type):
        return
    seen.add(id(holder))
    is_optimizer = hasattr(holder, "init")
    if callable(holder) and not is_optimizer:
        yield path, holder
    parts: Mapping[str, Any] = {}
    if isinstance(holder, Mapping | list | tuple):
        parts = _items(holder, set())
    elif is_optimizer or isinstance(holder, Schedule):
        parts = {f".{name}": value for name, value in _attributes(holder).items()}
    for name, part in parts.items():
        yield from _schedules(part, path + name, seen)


def _values(
    value: Any, path: str, names: set[str], above: tuple[int, ...]
) -> Iterator[tuple[str, str]]:
    """`names` are those in the code that reached `value`: its other attributes are not read."""
    if (text := _describe_leaf(value)) is not None:
        yield path, text
    elif id(value) not in above and len(above) < _DEEPEST:
        parts, names = _parts(value, names)
        for name, part in parts.items():
            joined = f"{path} {name.lstrip('.')}" if path.endswith(":") else path + name
            yield from _values(part, joined, names, (*above, id(value)))


def _describe_leaf(value: Any) -> str | None:
    match value:
        case np.generic():
            return _describe_leaf(value.item())
        case None | Number() | range():
            return str(value).removesuffix(".0")
        case str() | bytes():
            return f"text with checksum {zlib.crc32(ascii(value).encode()):08x}"
        case np.ndarray() if value.nbytes > _LARGEST_BYTES or is_mapped(value):
            return f"an array of shape {value.shape}"
        case np.ndarray():
            return f"an array of shape {value.shape} with checksum {checksum(value):08x}"
        case list() | tuple() if len(value) > _MOST_VALUES // 8:
            return f"{len(value):,} values with checksum {checksum(np.fromiter(value, object)):08x}"
        case np.random.Generator() | np.random.RandomState() | random.Random():
            is_seeded_by_run = any(value is getattr(f, "__self__", None) for f in _GLOBAL_DRAWS)
            state = 0 if is_seeded_by_run else zlib.crc32(pickle.dumps(value))
            return f"{_GENERATOR} with checksum {state:08x}"
        case set() | frozenset():
            return f"a set with checksum {checksum(np.fromiter([value], object)):08x}"
    return None


def _parts(value: Any, names: set[str]) -> tuple[Mapping[str, Any], set[str]]:
    match value:
        case FunctionType():
            return _variables(value), _names_in(value.__code__)
        case MethodType():
            return _members(value.__self__, value.__func__)
        case partial():
            given = {f".args[{place}]": each for place, each in enumerate(value.args)}
            given |= {f".{name}": each for name, each in value.keywords.items()}
            return {".func": value.func} | given, names | _parts(value.func, names)[1]
        case Mapping() | list() | tuple():
            return _items(value, names), names
        case ModuleType() if value.__name__.partition(".")[0] in _LIBRARIES:
            return {}, names
    if callable(value) and not isinstance(value, type):
        if wrapped := _attributes(value).get("__wrapped__"):  # functools.cache
            return _parts(wrapped, names)
        return _members(value, type(value).__call__)
    return _named(value, names), names


def _members(owner: Any, method: Any) -> tuple[Mapping[str, Any], set[str]]:
    """What a method reads from its object, itself or through other methods, and from elsewhere."""
    variables, names = _parts(method, set()) if isinstance(method, FunctionType) else ({}, set())
    known: set[str] = set()
    while new := names - known:
        known |= new
        for member in _named(owner, new).values():
            function = member.fget if isinstance(member, property) else inspect.unwrap(member)
            if isinstance(function, FunctionType):
                names = names | _names_in(function.__code__)
    return {**_named(owner, names), **variables}, names


def _named(owner: Any, names: set[str]) -> dict[str, Any]:
    found = {}
    for name in sorted(names):
        with suppress(AttributeError):
            part = inspect.getattr_static(owner, name)
            found[f".{name}"] = getattr(owner, name) if inspect.ismemberdescriptor(part) else part
    return found


def _attributes(owner: Any) -> dict[str, Any]:
    slots = {slot for kind in type(owner).__mro__ for slot in vars(kind).get("__slots__", ())}
    found = {name: getattr(owner, name) for name in sorted(slots) if hasattr(owner, name)}
    return found | dict(getattr(owner, "__dict__", {}))


def _items(holder: Any, names: set[str]) -> dict[str, Any]:
    """Of a mapping that the code reads by key, only those keys."""
    if isinstance(holder, Mapping):
        keys = [name for name in sorted(names) if name in holder] or islice(holder, _MOST_VALUES)
        return {f"[{key}]": holder[key] for key in keys if isinstance(key, str | Number | tuple)}
    return {f"[{place}]": each for place, each in enumerate(islice(holder, _MOST_VALUES))}


def _variables(function: FunctionType) -> dict[str, Any]:
    code, found = function.__code__, {}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not yet assigned
            found[name] = cell.cell_contents
    parameters = reversed(code.co_varnames[: code.co_argcount])
    found |= dict(zip(parameters, reversed(function.__defaults__ or ()), strict=False))
    found |= function.__kwdefaults__ or {}
    if str(function.__module__).partition(".")[0] not in _LIBRARIES:
        for each in (each for inner in nested_code(code) for each in dis.get_instructions(inner)):
            if each.opname == "LOAD_GLOBAL" and each.argval in function.__globals__:
                found[each.argval] = function.__globals__[each.argval]
    return {f".{name}": value for name, value in found.items()}


def _names_in(code: CodeType) -> set[str]:
    words = (word for each in nested_code(code) for word in (*each.co_names, *each.co_consts))
    return {word for word in words if isinstance(word, str)}


def nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from nested_code(each)

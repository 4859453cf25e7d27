"""`--set name=value`: a literal, a bare word, or a call of a mode, compressor or optimizer."""

import ast
import difflib
import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields, replace
from typing import Any

import parameter_server
from parameter_server import compression, optim
from workers.job import Best, Job
from workers.system.urls import refuse_credentials

_CALLABLE: dict[str, Callable[..., Any]] = {
    "Best": Best,
    **{name: getattr(parameter_server, name) for name in ("Sync", "Async", "LocalSGD")},
    **{name: getattr(module, name) for module in (optim, compression) for name in module.__all__},
}
_WORDS = {"true": True, "false": False, "none": None, "inf": math.inf}
_LENGTHS = {"epochs", "steps"}


def split_settings(assignments: Iterable[str]) -> dict[str, str]:
    """The values stay text, which is how run.json keeps them."""
    settings = {}
    for assignment in assignments:
        refuse_credentials(assignment, "A URL given to --set")
        name, equals, value = assignment.partition("=")
        if not (equals and name.strip()):
            raise ValueError(f"--set takes name=value, as in --set lr=0.01, not {assignment!r}.")
        settings[name.strip().replace("-", "_")] = value.strip()
    return settings


def overridden(settings: Mapping[str, str], changes: Mapping[str, str]) -> dict[str, str]:
    """A new length replaces the old one, whether each is in epochs or in steps."""
    dropped = _LENGTHS if changes.keys() & _LENGTHS else set()
    return {name: text for name, text in settings.items() if name not in dropped} | dict(changes)


def parse_value(text: str) -> Any:
    """Nothing is evaluated: the text is parsed, and only the known names are called."""
    try:
        node = ast.parse(text, mode="eval").body
    except (SyntaxError, ValueError):
        if text.partition("(")[0].rpartition(".")[2] in _CALLABLE and "(" in text:
            raise ValueError(f"Cannot read {text!r}: check its brackets and commas.") from None
        return text
    try:
        return _value(node)
    except _NotAValueError:
        if isinstance(node, ast.Call):
            raise ValueError(f"Cannot read {text!r}: its arguments must be plain values.") from None
        return text  # such as a path


class _NotAValueError(Exception):
    pass


def _value(node: ast.expr) -> Any:
    match node:
        case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name)):
            if name not in _CALLABLE:
                raise ValueError(f"--set cannot call {name}. It knows {', '.join(_CALLABLE)}.")
            keywords = {str(each.arg): _value(each.value) for each in node.keywords}
            return _CALLABLE[name](*map(_value, node.args), **keywords)
        case ast.Name(id=word):
            return _WORDS.get(word.lower(), word)
        case ast.List(elts=items):
            return list(map(_value, items))
        case ast.Tuple(elts=items):
            return tuple(map(_value, items))
        case ast.Dict(keys=keys, values=values):
            return {_value(k): _value(v) for k, v in zip(keys, values, strict=True) if k}
    try:
        return ast.literal_eval(node)
    except ValueError:
        raise _NotAValueError from None


def make_job(function: Callable[..., Job], values: Mapping[str, Any]) -> Job:
    """Each value goes to the function's parameter of that name, or else to the Job's field."""
    parameters = inspect.signature(function).parameters.values()
    named = {p.name for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
    job_fields = {field.name for field in fields(Job)}
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
    if not takes_any and (unknown := sorted(values.keys() - named - job_fields)):
        close = difflib.get_close_matches(unknown[0], named | job_fields, 1)
        raise ValueError(
            f"{unknown[0]!r} is neither a parameter of job() ({', '.join(sorted(named)) or 'none'})"
            f" nor a field of Job.{f' Did you mean {close[0]!r}?' if close else ''}"
        )
    required = (p.name for p in parameters if p.name in named and p.default is p.empty)
    if needed := [name for name in required if name not in values]:
        raise ValueError(f"job() has no default for {needed[0]}: give --set {needed[0]}=VALUE.")
    changes = {name: v for name, v in values.items() if name in job_fields and name not in named}
    job = function(**{name: v for name, v in values.items() if name not in changes})
    if not isinstance(job, Job):
        raise TypeError(f"job() must return a workers.Job, not {type(job).__name__}.")
    if changes.keys() & _LENGTHS:
        changes = dict.fromkeys(_LENGTHS) | changes
    return replace(job, **changes)

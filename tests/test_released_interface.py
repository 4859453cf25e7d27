"""Every released name, signature and flag is still there.

A file in fixtures/interface lists what one release added, and never changes. To write one, run this
file with `python -P` in a checkout of that release.
"""

import dataclasses
import importlib
import inspect
import json
import re
from pathlib import Path

import pytest
from typer.main import get_command

MODULES = (
    *("tapes", "tapes.metrics"),
    *("tapes.nn", "tapes.nn.init", "tapes.nn.keys", "tapes.nn.utils.rnn"),
    *("parameter_server", "parameter_server.optim", "parameter_server.compression"),
    *("workers", "workers.readers", "workers.tabular", "workers.digits"),
)
RELEASES = sorted((Path(__file__).parent / "fixtures" / "interface").glob("*.json"))
POSITIONAL = "POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD"


def parameters(function):
    """`[name, kind, default]` of each parameter, or None for what cannot be called."""
    if not callable(function):
        return None
    try:
        listed = inspect.signature(function).parameters.values()
    except ValueError:  # a built-in
        return None
    return [
        [p.name, p.kind.name, None if p.default is p.empty else text(p.default)] for p in listed
    ]


def text(default):
    return re.sub(r" at 0x\w+", "", repr(default))


def fields(kind):
    return (
        [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    )


def members(kind):
    """Without PyTorch's methods, which only say what to use instead."""
    listed = [*(name for name in dir(kind) if hasattr(kind, name)), *fields(kind)]
    return {name: parameters(getattr(kind, name, None)) for name in listed}


def names():
    """The parameters of each exported name, and of each member of an exported class."""
    found = {}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            found[path] = parameters(value)
            if inspect.isclass(value):
                found |= {f"{path}.{member}": each for member, each in members(value).items()}
    return found


def flags():
    """`[is required, default]` of each command's arguments and flags."""
    commands = get_command(importlib.import_module("workers.cli").app).commands
    return {
        f"{name} {flag}": [option.required, text(option.default)]
        for name, command in commands.items()
        for option in command.params
        for flag in [*option.opts, *option.secondary_opts]
    }


def still_accepts(released, current):
    """Whether every call that fitted the released parameters means the same today."""
    positional = [p for p in released if p[1] in POSITIONAL]
    added = [p for p in current if p[0] not in {name for name, _, _ in released}]
    return (
        current[: len(positional)] == positional
        and all(p in current or [p[0], "POSITIONAL_OR_KEYWORD", p[2]] in current for p in released)
        and all(default is not None or kind.startswith("VAR") for _, kind, default in added)
    )


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.stem)
def test_released_names_keep_their_signatures(release):
    released, current = json.loads(release.read_text())["names"], names()
    assert [name for name in released if name not in current] == []
    changed = [
        (name, old, current[name])
        for name, old in released.items()
        if old is not None and not still_accepts(old, current[name] or [])
    ]
    assert changed == []


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.stem)
def test_released_flags_keep_their_defaults(release):
    released, current = json.loads(release.read_text())["flags"], flags()
    assert {flag: current.get(flag) for flag in released} == released


def test_no_required_flag_is_added():
    released = {flag for release in RELEASES for flag in json.loads(release.read_text())["flags"]}
    assert {flag for flag, (is_required, _) in flags().items() if is_required} <= released


if __name__ == "__main__":
    # A class's member is public if the manual names it, or if it is an operator. Strike out those
    # that only share a word with something else there.
    manual = " ".join(page.read_text() for page in [Path("README.md"), *Path("docs").glob("*.md")])
    words = set(re.findall(r"\w+", " ".join(re.findall(r"```.*?```|`[^`]+`", manual, re.DOTALL))))

    hooks = {*dir(object), "__class_getitem__", "__getattr__", "__post_init__"}

    def is_public(path, signature):
        owner, _, name = path.rpartition(".")
        is_operator = name.startswith("__") and signature and name not in hooks
        return owner in MODULES or (name in words and name[0] != "_") or is_operator

    def is_inherited(path, signature):
        name = path.rpartition(".")[2]
        base = f"tapes.nn.Module.{name}"
        return path.startswith("tapes.nn.") and path != base and current.get(base, 0) == signature

    def added(kind, entries):
        earlier = [json.loads(release.read_text())[kind] for release in RELEASES]
        new = (entry for entry in entries if not any(entry in each.items() for each in earlier))
        return ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in new)

    current = names()
    public = added("names", (x for x in current.items() if is_public(*x) and not is_inherited(*x)))
    print(f'{{"names": {{\n{public}\n}}, "flags": {{\n{added("flags", flags().items())}\n}}}}')

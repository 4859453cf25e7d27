"""The base of what `checkpoint` and `compile` return."""

import functools
import types
from collections.abc import Callable
from typing import Any


class Transformed:
    """An object and not a closure, so that a model can find, and copy, a module inside it."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        functools.update_wrapper(self, function, updated=())

    def __get__(self, instance: object, owner: object = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "function":
            raise AttributeError(name)
        return getattr(self.function, name)  # a module's weights and methods

    def __call__(self, /, *arguments: Any, **options: Any) -> Any:
        raise NotImplementedError

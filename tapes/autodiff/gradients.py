"""Gradients of scalar functions, and the local training step."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from tapes.autodiff.arguments import Call, enclosing_rng, mean_to_scalar, require_function
from tapes.autodiff.passes import Pass, differentiate
from tapes.core.dispatch import value_of
from tapes.core.scope import active, emit_statistics
from tapes.core.semigroups import Mean
from tapes.core.weight import Weight
from tapes.devices.recording import store


def value_and_grad(
    function: Callable[..., Any], argnums: int | tuple[int, ...] = 0, *, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """A function that returns `function`'s scalar value and its gradient.

    The arguments at `argnums` are floats, arrays, weights, modules, or lists, tuples and dicts of
    them. A gradient has its argument's structure; a module's is a dict by weight name. With
    `has_aux`, `function` returns `(value, anything)`, and so does the first result. Inside another
    gradient, or a job's loss, all the results are differentiable in turn.
    """
    require_function("grad", function, argnums)

    @functools.wraps(function)
    def differentiated(*arguments: Any, **options: Any) -> tuple[Any, Any]:
        call = Call(function, argnums, has_aux, arguments, options)
        done = _local_pass(call.run, call.targets)
        return (done.value, call.aux) if has_aux else done.value, call.gradients(done.deltas)

    return differentiated


def grad(
    function: Callable[..., Any], argnums: int | tuple[int, ...] = 0, *, has_aux: bool = False
) -> Callable[..., Any]:
    """Like `value_and_grad`, without the value: the gradient, or `(gradient, anything)`."""
    both = value_and_grad(function, argnums, has_aux=has_aux)

    @functools.wraps(function)
    def gradient(*arguments: Any, **options: Any) -> Any:
        value, gradients = both(*arguments, **options)
        return (gradients, value[1]) if has_aux else gradients

    return gradient


def train_step(function: Callable[[], Any]) -> Any:
    """Forward, backward with ones, and one `backward(delta)` on each weight that was touched.

    Returns the value from before the update.
    """
    values = []

    def forward() -> Any:
        result = function()
        if not isinstance(result, Mean):
            # The result may be a view of a weight that is about to be updated in place.
            value = value_of(result)
            values.append(value.copy() if hasattr(value, "copy") else value)
        return result.sum() if getattr(result, "shape", ()) else result

    done = _local_pass(forward, None)
    for weight, delta in done.deltas.items():
        store(weight, weight.backward, delta)
    return values[0] if values else done.value


def _local_pass(function: Callable[[], Any], targets: Callable[[], set[Weight]] | None) -> Pass:
    """A pass outside the trainer: a Mean is divided out, and buffers are updated at once.

    Unless it is nested it tracks every weight, so that one which `function` creates counts too.
    """
    outer = active.get()
    tracked = targets() if targets and outer and outer.is_recording else None
    done = differentiate(lambda: mean_to_scalar(function()), rng=enclosing_rng(), targets=tracked)
    for emitter, sums in done.statistics.items():
        emit_statistics(emitter, sums)
    return done

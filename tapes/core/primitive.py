"""Ops as data: a named forward function on plain arrays, with its backward rules.

    @Primitive
    def scale(x, factor, *, power): return x * factor**power

    scale.backward(lambda delta, factor, power: delta * factor**power, None)

Inputs go by position and parameters by keyword. A rule takes the result's delta, and then whatever
it names: an input, an input's shape (`x_shape`), a parameter, `result` or a residual. The node
keeps only those, so every other activation is freed after the forward pass. Rules are written in
ops that tapes have, and under a higher derivative they are given tapes.
"""

from __future__ import annotations

import functools
import inspect
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tapes.core.array_tape import BinaryTape, NaryTape, UnaryTape, plain_result, tape_on
from tapes.core.dispatch import Operand, needs_delta, node_for, values_of
from tapes.core.nodes import Node, Operation, require_real_op
from tapes.core.scope import Scope, active, running_primitive
from tapes.core.tape import NOTHING, closing_intermediates, work_list
from tapes.devices import Array, read_only, to_host
from tapes.devices.recording import recorder

Function = Callable[..., Any]

_PLAIN = {np.ndarray, float, int, type(None)}
_SHAPE, _NO_AXES = itertools.repeat("shape"), itertools.repeat(())
_new = object.__new__


class BackwardRule(NamedTuple):
    function: Function
    pick: Callable[[list[Any]], Sequence[Any]]  # its arguments, from `Application.save`'s list


class Primitive:
    """A differentiable op. Call it on arrays, tapes and weights alike.

    `convert` turns the operands into the arrays that `forward` takes. With `residuals`, `forward`
    returns a tuple: the result, and then those by-products, for the rules to use. No gradient
    passes through a residual, so a primitive that has one of floats needs a decomposition.
    Complex values are refused, unless `takes_complex` says that the rules are right for them.
    """

    def __init__(
        self,
        forward: Function,
        name: str | None = None,
        *,
        convert: Callable[..., list[Array]] = values_of,
        residuals: Sequence[str] = (),
        run: Function | None = None,
        takes_complex: bool = False,
    ) -> None:
        """With `run`, that is called in place of `forward`, which gives only the signature."""
        self.forward, self.name = run or forward, name or forward.__name__.lstrip("_")
        self.inputs, self.defaults, self.is_variadic = _signature(forward, self.name)
        self.residuals, self.convert = tuple(residuals), convert
        self.takes_complex = takes_complex
        self.rules: tuple[Any, ...] = ()  # each a `BackwardRule`, or None
        self.is_joint = False
        self.decomposition: Function | None = None
        self.constant_inputs: tuple[int, ...] = ()
        self.saves_shapes, self.is_built_in = False, True
        arity = 0 if self.is_variadic else len(self.inputs)
        self._tape: Any = {1: UnaryTape, 2: BinaryTape}.get(arity, NaryTape)

    def backward(self, *rules: Function | None) -> Any:
        """Set one rule for each input, or None for one that gets no gradient. Also a decorator."""
        if self.is_variadic or len(rules) != len(self.inputs):
            raise TypeError(
                f"{self.name} takes {'*' * self.is_variadic}{', '.join(self.inputs)}, but was "
                f"given {len(rules)} rule(s). Give one for each input, with None for one that "
                "gets no gradient, or give joint_backward one rule for all."
            )
        self.rules, self.is_joint = tuple(rule and self._bind(rule) for rule in rules), False
        self.constant_inputs = tuple(i for i, rule in enumerate(rules) if rule is None)
        return rules[0]

    def joint_backward(self, rule: Function) -> Function:
        """Set one rule for all inputs, whose deltas can then share work. Also a decorator.

        It returns an entry for each input: a delta, None, or a function that makes the delta.
        It may also name `wanted`, which says for each input whether its delta is needed.
        """
        self.rules, self.is_joint, self.constant_inputs = (self._bind(rule, "wanted"),), True, ()
        return rule

    def decomposed(self, decomposition: Function) -> Function:
        """Set the same function written in other primitives. Also a decorator.

        It takes the place of a fused kernel wherever the backward pass may be differentiated, so
        such a kernel's rules see only plain arrays.
        """
        self.decomposition = decomposition
        return decomposition

    def __call__(self, *operands: Any, **parameters: Any) -> Any:
        # Every op comes through here, hence plain loops: a comprehension is a call.
        if parameters:
            for name, value in parameters.items():
                if name in self.inputs or (isinstance(value, Operand) and needs_delta(value)):
                    raise TypeError(
                        f"{self.name} would give {name}= no gradient. A primitive takes its inputs "
                        "by position, and only constant parameters by keyword."
                    )
        scope, values = active.get(), self.convert(*operands)
        nodes: list[Node | None] = []
        if scope is None or scope.is_recording:
            if self.decomposition and self._must_decompose(operands, scope):
                given = [x if needs_delta(x) else v for x, v in zip(operands, values, strict=True)]
                return closing_intermediates(self.decomposition, *given, **parameters)
            for x in operands:
                if type(x) in _PLAIN or len(nodes) in self.constant_inputs:
                    nodes.append(None)
                else:
                    nodes.append(
                        x._graph_node(scope) if isinstance(x, Operand) else node_for(x, scope)
                    )

        if (trace := recorder.get()) is not None:
            outputs = trace.apply(self, self.forward, *values, **parameters)
        else:
            outputs = self.forward(*values, **parameters) if parameters else self.forward(*values)
        result = outputs[0] if self.residuals else outputs
        if not any(nodes):
            return self._tape._constant(result, operands, scope)
        node = Application(result, nodes, scope, self, parameters)
        if scope is not None and scope.segment is not None:
            scope.segment.record(node, operands, values, outputs)
        else:
            level: Application | None = node
            while level is not None:
                level.save(values, outputs)
                level = level.outer
        tape = _new(self._tape)
        tape.value = result
        tape._node = tape._handle = node
        return tape

    def _must_decompose(self, operands: Sequence[Any], scope: Scope | None) -> bool:
        if not self.rules:
            return any(map(needs_delta, operands))
        if scope is None or not scope.is_differentiable:
            return False
        nodes = (x._graph_node(scope) for x in operands if isinstance(x, Operand))
        return any(node and node._scope and node._scope.is_differentiable for node in nodes)

    def _bind(self, rule: Function, *extras: str) -> BackwardRule:
        basic = [*self.inputs, "result", *self.residuals, *self.defaults]
        known = [*basic, *(f"{name}_shape" for name in self.inputs), *extras]
        signature = inspect.signature(rule)
        names = list(signature.parameters)[1:]
        kinds = [each.kind for each in signature.parameters.values()]
        is_positional = kinds and max(kinds) <= inspect.Parameter.POSITIONAL_OR_KEYWORD
        lacks_delta = next(iter(signature.parameters), "delta") in set(basic) - {"delta"}
        if not is_positional or lacks_delta or not set(names) <= set(known):
            raise TypeError(
                f"A rule of {self.name} takes the delta and then, with no star, any of "
                f"{', '.join(known)}. This one takes {signature}."
            )
        self.saves_shapes |= any(name not in basic for name in names)
        places = [known.index(name) for name in names]
        rule = rule if self.is_built_in else functools.partial(_on_read_only, rule)
        if len(places) > 1:
            return BackwardRule(rule, operator.itemgetter(*places))
        start = places[0] if places else 0
        return BackwardRule(rule, operator.itemgetter(slice(start, start + len(places))))

    def __repr__(self) -> str:
        return f"<primitive {self.name}>"


def _signature(forward: Function, name: str) -> tuple[tuple[str, ...], dict[str, Any], bool]:
    """The inputs' names, the parameters' defaults, and whether the one input is `*arrays`."""
    if isinstance(forward, np.ufunc):
        return ("x",) if forward.nin == 1 else ("a", "b"), {}, False
    listed = inspect.signature(forward).parameters.values()
    inputs = [each for each in listed if each.kind is not each.KEYWORD_ONLY]
    is_variadic = len(inputs) == 1 and inputs[0].kind is inputs[0].VAR_POSITIONAL
    for each in inputs:
        is_starred = each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        if each.default is not each.empty or (is_starred and not is_variadic):
            raise TypeError(
                f"The primitive {name} cannot take {each}. List its array inputs, or one *arrays, "
                "and then its parameters after a star: def f(x, y, *, eps=1e-5)."
            )
    if taken := {"result", "wanted"}.intersection(each.name for each in listed):
        raise TypeError(f"The primitive {name} must rename {taken.pop()}, a name that rules use.")
    defaults = {each.name: each.default for each in listed if each.kind is each.KEYWORD_ONLY}
    return tuple(each.name for each in inputs), defaults, is_variadic


class Application(Operation):
    """The node of one call of a primitive.

    State, besides an operation's:
        primitive, parameters: what ran.
        saved: the joint rule's arguments; or `(node, rule, arguments)` for each rule that will run.
        segment: the checkpoint that has yet to recompute `saved`, if any.
    """

    __slots__ = ("parameters", "primitive", "saved", "segment")

    outer: Application | None
    saved: Any

    def __init__(
        self,
        result: Array,
        inputs: list[Node | None],
        scope: Scope | None,
        primitive: Primitive,
        parameters: dict[str, Any],
    ) -> None:
        if not primitive.rules:
            raise TypeError(
                f"The primitive {primitive.name} has no gradient rule. Give it one with "
                f"@{primitive.name}.backward, or call it on tapes.stop_gradient(t)."
            )
        if not primitive.takes_complex:
            require_real_op(primitive.name, result, inputs)
        Operation.__init__(self, result, inputs, scope)
        self.primitive, self.parameters = primitive, parameters
        self.segment: Any = None
        if self.outer_inputs:
            self.outer = Application(result, self.outer_inputs, scope, primitive, parameters)

    def save(self, values: list[Array], outputs: Any) -> None:
        """Keep what the rules name. What an outer level tracks is kept as a tape of that level.

        `known` holds the values in the order in which `Primitive._bind` lists their names.
        """
        primitive = self.primitive
        known = [*values, *outputs] if primitive.residuals else [*values, outputs]
        if self.outer_inputs:
            for place, node in enumerate([*self.outer_inputs, self.outer]):
                if node is not None:
                    known[place] = tape_on(known[place], node)
                elif isinstance(known[place], np.generic):
                    known[place] = to_host(known[place])  # see `raw_backward`
        if primitive.is_variadic:
            known[: len(values)] = [known[: len(values)]]
        if primitive.defaults:
            known += (primitive.defaults | self.parameters).values()
        if primitive.saves_shapes:
            shapes = map(getattr, values, _SHAPE, _NO_AXES)
            known += [list(shapes)] if primitive.is_variadic else shapes
        rules = primitive.rules
        if primitive.is_joint:
            known.append(list(map(bool, self.inputs)))
            self.saved = rules[0].pick(known)
            return
        self.saved = saved = []
        for node, rule in zip(self.inputs, rules):  # noqa: B905  (a keyword slows `zip` down)
            if node is not None:
                saved.append((node, rule.function, rule.pick(known)))

    def raw_backward(self, delta: Array) -> None:
        if self.segment is not None:
            self.segment.recompute()
        if self.outer_inputs and isinstance(delta, np.generic):
            delta = to_host(delta)  # A scalar that meets a tape would take the tape's dtype.
        trace = recorder.get()
        try:
            if self.primitive.is_joint:
                rule = self.primitive.rules[0].function
                if trace is not None:
                    rule = functools.partial(trace.apply, self.primitive, rule)
                self._distribute(rule(delta, *self.saved))
                return
            for node, rule, arguments in self.saved:
                if trace is None:
                    input_delta = rule(delta, *arguments)
                else:
                    input_delta = trace.apply(self.primitive, rule, delta, *arguments)
                if input_delta is None or type(input_delta) is tuple:
                    raise TypeError(
                        f"A rule must return its input's delta, not {input_delta!r:.40}."
                    )
                node.force_backward(input_delta)
        except Exception as error:
            error.add_note(f"This happened in the backward rule of {self.primitive.name}.")
            raise

    def _distribute(self, input_deltas: Any) -> None:
        if not isinstance(input_deltas, list | tuple) or len(input_deltas) != len(self.inputs):
            raise TypeError(
                f"A joint rule must return a list with an entry for each of {len(self.inputs)} "
                "input(s)."
            )
        for position, node in enumerate(self.inputs):
            if node is not None and (input_delta := input_deltas[position]) is not None:
                node.force_backward(input_delta() if callable(input_delta) else input_delta)

    def close_upstreams(self) -> None:
        work_list.get().extend(filter(None, self.inputs))
        self.inputs = self.saved = ()
        self.outer_inputs = self.segment = None
        self._accumulated, self.parameters = NOTHING, {}


def defines(
    convert: Callable[..., list[Array]] = values_of,
    residuals: Sequence[str] = (),
    *,
    takes_complex: bool = False,
) -> Callable[[Function], Primitive]:
    """A decorator that makes a built-in primitive with these options."""
    return functools.partial(
        Primitive, convert=convert, residuals=residuals, takes_complex=takes_complex
    )


def primitive(forward: Function) -> Primitive:
    """Make a function of plain arrays a differentiable op; then give it its `backward` rules."""
    name = getattr(forward, "__name__", type(forward).__name__)
    made = Primitive(forward, name, run=functools.partial(_checked, forward, name))
    made.__doc__, made.is_built_in = forward.__doc__, False
    return made


def _on_read_only(rule: Function, *arguments: Any) -> Any:
    """A delta or a saved array may be shared, so a write would ruin other nodes' gradients."""
    return rule(*(list(map(read_only, x)) if type(x) is list else read_only(x) for x in arguments))


def _checked(forward: Function, name: str, /, *arrays: Array, **parameters: Any) -> Array:
    token = running_primitive.set(name)
    try:
        result = forward(*arrays, **parameters)
    finally:
        running_primitive.reset(token)
    if isinstance(result, tuple | list | dict | None) or needs_delta(result):
        raise TypeError(
            f"The primitive {name} must return one plain array, not {type(result).__name__}. "
            "Pass it every tape and weight that it uses as an input."
        )
    return plain_result(result)

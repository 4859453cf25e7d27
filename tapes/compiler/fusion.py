"""Peephole rewrites of a trace. Each keeps every bit, and works on any model's `forward`."""

import itertools
from collections import defaultdict
from dataclasses import replace

from tapes.compiler.trace import Step, Trace, Variable

Readers = dict[Variable, list[Step | None]]  # None stands for the trace's result


def fuse(trace: Trace) -> None:
    readers = _readers(trace)
    trace.steps = [step for step in trace.steps if not step.imitates_tape or readers[step.outputs]]
    for rewrite in _linear_then_relu, _relu_then_pool:
        readers = _readers(trace)
        replacements: dict[Step, list[Step]] = {}
        for index in range(len(trace.steps)):
            replacements |= rewrite(trace.steps[index : index + 3], readers)
        trace.steps = [new for step in trace.steps for new in replacements.get(step, [step])]


def _readers(trace: Trace) -> Readers:
    readers: Readers = defaultdict(list, {variable: [None] for variable in trace.kept})
    for step in trace.steps:
        for variable in step.reads:
            readers[variable].append(step)
    return readers


def _is_chain(steps: list[Step], *names: str) -> bool:
    """Whether these primitives run in turn, each on the result of the one before."""
    if len(steps) < len(names) or not all(map(Step.is_forward_of, steps, names)):
        return False
    pairs = itertools.pairwise(steps[: len(names)])
    return all(later.arguments[0] is _result(earlier) for earlier, later in pairs)


def _result(step: Step) -> Variable:
    result: Variable = step.outputs[0] if isinstance(step.outputs, list) else step.outputs
    return result


def _linear_then_relu(steps: list[Step], readers: Readers) -> dict[Step, list[Step]]:
    """The product applies the ReLU as it writes each tile. The backward steps stay as they are."""
    if not _is_chain(steps, "linear", "relu") or readers[_result(steps[0])] != [steps[1]]:
        return {}
    linear, relu = steps[:2]
    residuals = [each or Variable() for each in linear.outputs[1:]]
    fused = replace(
        linear, options={**linear.options, "with_relu": True}, outputs=[relu.outputs, *residuals]
    )
    return {linear: [fused], relu: []}


def _relu_then_pool(steps: list[Step], readers: Readers) -> dict[Step, list[Step]]:
    """The maximum goes first, which leaves the ReLU and its rule a fraction of the elements."""
    if not _is_chain(steps, "relu", "transpose", "max_pool"):
        return {}
    relu, transpose, pool = steps
    pooled, maxima = _result(pool), Variable()
    rules = _rules_of_pooled_relu(steps, readers)
    if rules is None or readers[transpose.outputs] != [pool]:
        return {}
    replacements = {
        relu: [replace(transpose, arguments=relu.arguments)],
        transpose: [replace(pool, outputs=[maxima, *pool.outputs[1:]])],
        pool: [replace(relu, arguments=[maxima], outputs=pooled)],
    }
    if rules:
        (of_pool, of_transpose, of_relu), gated = rules, Variable()
        gate = replace(of_relu, arguments=[of_pool.arguments[0], pooled], outputs=gated)
        replacements[of_pool] = [gate, replace(of_pool, arguments=[gated, *of_pool.arguments[1:]])]
        replacements[of_transpose] = [replace(of_transpose, outputs=of_relu.outputs)]
        replacements[of_relu] = []
    return replacements


def _rules_of_pooled_relu(steps: list[Step], readers: Readers) -> list[Step] | None:
    """The three steps' rules, in the order they run. None if anything else uses their values."""
    relu, transpose, pool = steps
    others = [step for step in readers[relu.outputs] if step is not transpose]
    rules, following = [], readers[pool.outputs[1]]
    if not others and not following:
        return []  # there is no backward pass
    for name in "max_pool", "transpose", "relu":
        if len(following) != 1 or (rule := following[0]) is None or not rule.is_rule_of(name):
            return None
        rules.append(rule)
        following = readers[rule.outputs]
    # A delta in another layout would change the order of later sums.
    keeps_layout = rules[1].outputs.strides == rules[2].outputs.strides
    return rules if keeps_layout and others == rules[-1:] else None

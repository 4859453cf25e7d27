"""An ONNX graph as plain data, while it is built."""

import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

_WITHOUT_DOUBLE = {  # in onnxruntime
    *("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Cosh", "Sinh", "Tan"),
    *("AveragePool", "Conv", "Det", "Elu", "Erf", "Gelu", "LeakyRelu"),
}
REFUSED = "Refused"
"""Stands for a step that ONNX cannot express. It is an error only if an output needs it."""


class RefusalError(ValueError):
    """`reason` continues the sentence "This line ..."."""

    def __init__(self, reason: str, line: str = "") -> None:
        super().__init__(f"The model cannot be exported to ONNX: {line or 'it'} {reason}.")
        self.reason = reason


class Tensor:
    """A result that depends on the inputs: its name in the graph, and its value in this trace."""

    def __init__(self, name: str, value: Any) -> None:
        self.name, self.value = name, value
        array = np.asarray(value)
        self.dtype, self.shape, self.ndim = array.dtype, array.shape, array.ndim


class Node(NamedTuple):
    op: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]
    line: str


class Graph:
    """State: the nodes in order, the constants and the outputs by name, and the user's `line` that
    new nodes come from. `tables` is shared by the graphs of one export.
    """

    def __init__(self, tables: Any) -> None:
        self.nodes: list[Node] = []
        self.constants: dict[str, np.ndarray] = {}
        self.outputs: dict[str, Tensor] = {}
        self.tables, self.line = tables, ""
        self._numbers = itertools.count()
        self._names: dict[int, tuple[str, np.ndarray]] = {}  # by id, so a weight is stored once

    def add(self, op: str, *inputs: Any, results: int = 1, **attributes: Any) -> str:
        """Add a node, and name its last result. An input is a name, a tensor or a constant."""
        names = [x if isinstance(x, str) else self.name_of(x) for x in inputs]
        outputs = [f"/{op}_{next(self._numbers)}" for _ in range(results)]
        self.nodes.append(Node(op, names, outputs, attributes, self.line))
        return outputs[-1]

    def compute(self, op: str, dtype: Any, *operands: Any, **attributes: Any) -> str:
        """`op` of operands of one type, as `dtype`. A list is integer settings, and is not cast."""
        working = working_dtype(op, dtype)
        inputs = [x if type(x) is list else self.name_of(x, working) for x in operands]
        return self.cast(self.add(op, *inputs, **attributes), working, dtype)

    def name_of(self, operand: Any, dtype: Any = None) -> str:
        """The name of a tensor or a constant, as `dtype` if that is given."""
        if isinstance(operand, Tensor):
            return operand.name if dtype is None else self.cast(operand.name, operand.dtype, dtype)
        array = np.asarray(operand, np.int64 if type(operand) is list and not operand else None)
        array = array if dtype is None else array.astype(dtype, copy=False)
        name, _ = self._names.setdefault(id(array), (f"/constant_{next(self._numbers)}", array))
        self.constants[name] = array
        return name

    def cast(self, name: str, source: Any, target: Any) -> str:
        source, target = np.dtype(source), np.dtype(target)
        if source == target or (is_text(source) and is_text(target)):
            return name
        if source.kind not in "biuf" or target.kind not in "biuf":
            raise RefusalError(f"converts {source} to {target}")
        return self.add("Cast", name, to=target)

    def refusal_among(self, tensors: Iterable[Tensor]) -> Exception | None:
        """Why one of these was refused, which also explains the failure of a step that reads it."""
        names = {tensor.name for tensor in tensors}
        found = (node for node in self.nodes if node.op == REFUSED and node.outputs[0] in names)
        return next((node.attributes["error"] for node in found), None)

    def prune(self) -> set[str]:
        """Drop what no output needs. Returns the names that are left."""
        needed, kept = {tensor.name for tensor in self.outputs.values()}, []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.outputs):
                needed.update(node.inputs)
                kept.append(node)
        self.nodes = kept[::-1]
        self.constants = {name: x for name, x in self.constants.items() if name in needed}
        return needed


def is_text(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "OTU"


def working_dtype(op: str, dtype: Any) -> np.dtype[Any]:
    """A type for which onnxruntime has `op`, and which gives the same results as `dtype`."""
    dtype = np.dtype(dtype)
    if dtype.kind == "f":
        return np.dtype(np.float32) if dtype.itemsize < 4 or op in _WITHOUT_DOUBLE else dtype
    return np.dtype(np.int64) if dtype.kind in "biu" and dtype != np.uint64 else dtype


def value_of(operand: Any) -> Any:
    return operand.value if isinstance(operand, Tensor) else operand

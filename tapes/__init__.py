"""Automatic differentiation of plain NumPy code, on reference-counted tapes."""

import importlib
from typing import TYPE_CHECKING, Any

import tapes.ops  # noqa: F401  (registers the ops of NumPy's functions)
from tapes import metrics
from tapes.autodiff.gradcheck import gradcheck
from tapes.autodiff.gradients import grad, train_step, value_and_grad
from tapes.autodiff.jacobians import jacobian, vjp
from tapes.autodiff.recomputation import checkpoint
from tapes.compiler.compiled import compile
from tapes.core.array_tape import (
    ArrayTape,
    BinaryTape,
    Literal,
    NaryTape,
    Throw,
    UnaryTape,
    stop_gradient,
)
from tapes.core.cumulative import cumulative
from tapes.core.primitive import primitive
from tapes.core.scope import no_grad, rng
from tapes.core.semigroups import (
    ARRAYS,
    MEANS,
    Collect,
    Mean,
    Monoid,
    Named,
    Semigroup,
    SparseRows,
)
from tapes.core.steps import current_step
from tapes.core.tape import MonoidTape, ReferenceCount, SemigroupTape, Tape
from tapes.core.weight import Weight
from tapes.export import to_onnx
from tapes.ops.rows import SPARSE_ROWS

if TYPE_CHECKING:
    from tapes import nn

__all__ = [
    "ARRAYS",
    "MEANS",
    "SPARSE_ROWS",
    "ArrayTape",
    "BinaryTape",
    "Collect",
    "Literal",
    "Mean",
    "Monoid",
    "MonoidTape",
    "Named",
    "NaryTape",
    "ReferenceCount",
    "Semigroup",
    "SemigroupTape",
    "SparseRows",
    "Tape",
    "Throw",
    "UnaryTape",
    "Weight",
    "checkpoint",
    "compile",
    "cumulative",
    "current_step",
    "grad",
    "gradcheck",
    "jacobian",
    "metrics",
    "nn",
    "no_grad",
    "primitive",
    "rng",
    "stop_gradient",
    "to_onnx",
    "train_step",
    "value_and_grad",
    "vjp",
]


def __getattr__(name: str) -> Any:
    if name == "nn":
        return importlib.import_module("tapes.nn")
    raise AttributeError(f"module 'tapes' has no attribute {name!r}")

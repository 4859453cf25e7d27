"""The layers that ONNX has an op for. The others go through their decompositions."""

import itertools
import math
from typing import Any

import numpy as np

from tapes.export.graph import Graph, Tensor, working_dtype
from tapes.export.rules.registry import formula, rule
from tapes.kernels.resampling import Taps, resample_from
from tapes.kernels.windows import Pair, Window
from tapes.nn import linear, losses, relu, sigmoid


def _activation(name: str, op: str, **attributes: Any) -> None:
    """Its one setting, if it has any, is ONNX's `alpha`."""

    @rule(name)
    def add(graph: Graph, out: Tensor, x: Tensor, **settings: float) -> Any:
        if out.dtype.kind != "f":
            return NotImplemented
        alpha = dict(zip(["alpha"], settings.values(), strict=False))
        return graph.compute(op, out.dtype, x, **alpha, **attributes)


_activation("relu", "Relu")
_activation("leaky_relu", "LeakyRelu")
_activation("elu", "Elu")
_activation("gelu", "Gelu")
_activation("tanh_gelu", "Gelu", approximate="tanh")
_activation("log_softmax", "LogSoftmax")
# onnxruntime's Sigmoid rounds small chances coarsely, and gives 0 from -18 down.
formula("sigmoid")(lambda x: 1 / (1 + np.exp(-x)))
formula("silu")(lambda x: x * sigmoid(x))
formula("batched_matmul")(np.matmul)


@rule("scaled_softmax")
def _softmax(
    graph: Graph, out: Tensor, scores: Tensor, *, scale: float = 1.0, causal: bool = False
) -> str:
    working = working_dtype("Softmax", out.dtype)
    name, hidden = graph.name_of(scores, working), working.type(-math.inf)
    if scale != 1:
        name = graph.add("Mul", name, working.type(scale))
    if causal:
        shown = graph.add("Trilu", np.ones(out.shape[-2:], bool), upper=0)
        name = graph.add("Where", shown, name, hidden)
    all_hidden = graph.add("Equal", graph.add("ReduceMax", name, [-1]), hidden)
    result = graph.add("Where", all_hidden, working.type(0), graph.add("Softmax", name))
    return graph.cast(result, working, out.dtype)


@rule("linear")
def _linear(graph: Graph, out: Tensor, x: Any, weight: Any, bias: Any, *, with_relu: bool) -> Any:
    if with_relu or x.ndim != 2:
        return NotImplemented
    return graph.compute("Gemm", out.dtype, x, weight, *_present(bias), transB=1)


@formula("linear")
def _linear_by_rows(x: Any, weight: Any, bias: Any, *, with_relu: bool) -> Any:
    """Unlike the decomposition, this stores no transposed copy of a tied weight."""
    result = linear(x.reshape(-1, x.shape[-1]), weight, bias).reshape(*x.shape[:-1], len(weight))
    return relu(result) if with_relu else result


@rule("layer_norm")
def _layer_norm(
    graph: Graph,
    out: Tensor,
    x: Any,
    weight: Any,
    bias: Any,
    *,
    last: Any,
    eps: float,
    center: bool,
) -> Any:
    if not center:
        return NotImplemented
    operands = x, np.ones(last) if weight is None else weight, *_present(bias)
    return graph.compute("LayerNormalization", out.dtype, *operands, axis=-len(last), epsilon=eps)


def _present(bias: Any) -> list[Any]:
    return [] if bias is None else [bias]


@formula(losses.checked_labels)
def _labels(function: str, logits: Any, labels: Any, ignored: int | None) -> tuple[Any, Any]:
    if ignored is None:
        return labels, None
    return np.where(labels == ignored, 0, labels), labels != ignored


# Sliding windows. Ours are channels-last, and onnxruntime cancels the transposes between layers.


def _channels_first(graph: Graph, images: Any, dtype: Any) -> str:
    return graph.add("Transpose", graph.name_of(images, dtype), perm=[0, 3, 1, 2])


def _channels_last(graph: Graph, name: str, dtype: Any, out: Tensor) -> str:
    return graph.cast(graph.add("Transpose", name, perm=[0, 2, 3, 1]), dtype, out.dtype)


def _margins(images: Any, window: Window) -> list[int]:
    return [max(margin, 0) for margin in window.margins(images.shape[1:3])]


def _geometry(window: Window) -> dict[str, Any]:
    return {"kernel_shape": window.size, "strides": window.stride, "dilations": window.dilation}


@rule("conv")
def _conv(
    graph: Graph, out: Tensor, images: Any, weight: Any, bias: Any, *, window: Window, groups: int
) -> str:
    options = {"group": groups, "pads": _margins(images, window), **_geometry(window)}
    return _convolve("Conv", graph, out, images, weight, bias, options)


@rule("conv_transpose")
def _conv_transpose(
    graph: Graph,
    out: Tensor,
    maps: Any,
    weight: Any,
    bias: Any,
    *,
    window: Window,
    groups: int,
    size: Pair,
) -> str:
    extras = [max(-margin, 0) for margin in window.margins(size)[2:]]
    options = {"group": groups, "pads": _margins(out, window), "output_padding": extras}
    return _convolve("ConvTranspose", graph, out, maps, weight, bias, options | _geometry(window))


def _convolve(
    op: str, graph: Graph, out: Tensor, images: Any, weight: Any, bias: Any, options: Any
) -> str:
    dtype = working_dtype("Conv", out.dtype)
    filters = graph.name_of(weight, dtype)
    if weight.ndim == 3:
        filters = graph.add("Unsqueeze", filters, [2])
    biases = [graph.name_of(each, dtype) for each in _present(bias)]
    maps = graph.add(op, _channels_first(graph, images, dtype), filters, *biases, **options)
    return _channels_last(graph, maps, dtype, out)


@rule("max_pool")
def _max_pool(graph: Graph, out: Tensor, images: Tensor, *, window: Window) -> str:
    dtype = working_dtype("MaxPool", out.dtype)
    maps = _channels_first(graph, images, dtype)
    top, left, bottom, right = margins = _margins(images, window)
    if any(margins):  # MaxPool's own padding must be smaller than its window
        maps = graph.add("Pad", maps, [0, 0, top, left, 0, 0, bottom, right], dtype.type(-math.inf))
    return _channels_last(graph, graph.add("MaxPool", maps, **_geometry(window)), dtype, out)


@rule("average_pool")
def _average_pool(graph: Graph, out: Tensor, images: Tensor, *, window: Any, margin: Pair) -> Any:
    if not isinstance(window, Window):
        return NotImplemented
    dtype = working_dtype("AveragePool", out.dtype)
    options = {"pads": _margins(images, window), "count_include_pad": 1, **_geometry(window)}
    means = graph.add("AveragePool", _channels_first(graph, images, dtype), **options)
    counts = np.outer(*(window.counts(np, n, images.shape[1 + n], margin[n]) for n in (0, 1)))
    if (counts != math.prod(window.size)).any():
        means = graph.add("Mul", means, (math.prod(window.size) / counts).astype(dtype))
    return _channels_last(graph, means, dtype, out)


@formula("unfold")
def _unfold(images: Any, *, window: Window, fill: float = 0.0) -> Any:
    top, left, bottom, right = _margins(images, window)
    padded = np.pad(images, [(0, 0), (top, bottom), (left, right), (0, 0)], constant_values=fill)
    rows, columns = (
        [slice(tap * gap, tap * gap + (count - 1) * step + 1, step) for tap in range(size)]
        for size, step, _, gap, count in zip(*window, strict=True)
    )
    taps = [padded[:, row, column] for row, column in itertools.product(rows, columns)]
    return np.stack(taps, 3).reshape(len(images), *window.output, *window.size, images.shape[3])


@formula("fold")
def _fold(patches: Any, *, window: Window, size: Pair) -> Any:
    axes = [window.picks(axis, length).transposed for axis, length in enumerate(size)]
    lengths = (taps.length for taps in axes)
    maps = patches.swapaxes(2, 3).reshape(len(patches), *lengths, patches.shape[-1])
    return resample_from(1, maps, axes)


@formula("resample")
def _resample(maps: Any, *, axes: tuple[Taps, ...]) -> Any:
    return resample_from(maps.ndim - len(axes), maps, axes)


@formula("argmax_pool")
def _argmax_pool(images: Any, *, window: Window, width: int) -> Any:
    patches = _unfold(images, window=window, fill=-math.inf)
    return window.offset(patches.reshape(*patches.shape[:3], -1, images.shape[3]).argmax(3), width)

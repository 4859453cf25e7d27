"""One export: convert at three batch sizes, free the first axis, and check at others."""

import itertools
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tapes.autodiff.passes import evaluate
from tapes.compiler.trees import leaves, split
from tapes.export import files
from tapes.export.conversion import convert
from tapes.export.examples import Example
from tapes.export.graph import REFUSED, Graph, RefusalError, Tensor
from tapes.export.rules.tables import Tables
from tapes.export.sizes import free_axes
from tapes.kernels import plain_only
from tapes.nn import Module

Model = Callable[[Any], Any]
Trial = tuple[dict[str, Any], dict[str, Any]]  # a feed, and the model's own outputs for it

TOLERANCE = 1e-4  # of an output's largest magnitude, if that is above 1
_HALF_TOLERANCE = 1e-2  # if anything is float16
_MANY_ROWS, _SMALL_ROW = 100, 10_000  # so many are tried if a row has at most so many numbers


def export(
    model: Model, given: Any, path: Path, texts: Iterable[str], lengths: Mapping[str, str]
) -> None:
    example = Example(given, lengths)
    tables = Tables(itertools.chain(example.texts(), texts))
    # Plain kernels take the same steps for every size. A formula may overflow on its way to 0.
    with _evaluating(model), plain_only(), np.errstate(all="ignore"):
        try:
            graph, inputs, outputs = _build(model, example, tables)
        except ValueError:
            if not example.tie_equal_lists():  # such as ids and their weights
                raise
            graph, inputs, outputs = _build(model, example, tables)
        trials = list(_trials(model, example, inputs))
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".export-", dir=path.parent) as folder:
        draft = Path(folder, path.name)
        files.write(graph, inputs, outputs, draft)
        _check(graph, draft, trials)
        if files.data_path(draft).exists():
            files.data_path(draft).replace(files.data_path(path))
        draft.replace(path)


def _trials(model: Model, example: Example, inputs: files.Signature) -> Iterator[Trial]:
    """At other batch sizes, and at other lengths if it has any."""

    def trial(sizes: Mapping[str, int]) -> Trial:
        batch = example.resized(sizes)
        expected = _run(partial(model, example.argument(batch, lambda _, array: array)))
        return {name: files.as_feed(batch[name]) for name in inputs}, dict(_named(expected))

    rows = max(map(len, example.arrays.values())) + 6
    sizes = example.sizes(rows) | example.widths
    yield (first := trial(sizes))
    others = [example.sizes(1) | example.widths]
    if rows < _MANY_ROWS and sum(map(np.size, leaves(first))) <= rows * _SMALL_ROW:
        others.append(example.sizes(_MANY_ROWS) | example.widths)
    declared = {axis for _, shape in inputs.values() for axis in shape}
    for axis, width in example.widths.items():
        lengths = 1, width // 2 + 1, 2 * width if axis in declared else width
        others += [sizes | {axis: length} for length in lengths]
    for each in others:
        with suppress(ValueError, IndexError, TypeError):  # the model itself may not take it
            yield trial(each)


@contextmanager
def _evaluating(model: Model) -> Iterator[None]:
    modules = model.named_modules().values() if isinstance(model, Module) else ()
    modes = [(module, module.training) for module in modules]
    try:
        for module in modules:
            module.training = False
        yield
    finally:
        for module, mode in modes:
            module.training = mode


def _run(function: Callable[[], Any]) -> Any:
    return evaluate(function, rng=partial(np.random.default_rng, 0))


def _build(
    model: Model, example: Example, tables: Tables
) -> tuple[Graph, files.Signature, files.Signature]:
    sizes = example.traced_sizes()
    graphs = [_graph_for(model, example, each, tables) for each in sizes]
    used = graphs[0].prune()
    by_use = sorted(example.axes, key=lambda name: name in used)
    places = {example.axes[name]: (name, 0) for name in by_use}
    places |= {example.lengths[name]: (name, 1) for name in by_use if name in example.lengths}
    graph, bounded = free_axes(graphs, sizes, places)
    used, batches = graph.prune(), [example.resized(each) for each in sizes]
    labels = {axis: f"{axis}_up_to_{sizes[-1][axis]}" for axis in bounded}
    sizes = [{labels.get(axis, axis): size for axis, size in each.items()} for each in sizes]
    inputs = {
        name: (array.dtype, _shape([batch[name].shape for batch in batches], sizes))
        for name, array in example.arrays.items()
        if name in used
    }
    outputs = {
        name: (tensor.dtype, _shape([each.outputs[name].shape for each in graphs], sizes))
        for name, tensor in graph.outputs.items()
    }
    for name, tensor in graph.outputs.items():
        if name in inputs and name != tensor.name:
            raise RefusalError(f"has both an input and an output named {name!r}; rename one")
    return graph, inputs, outputs


def _graph_for(model: Model, example: Example, sizes: Mapping[str, int], tables: Tables) -> Graph:
    graph, argument = Graph(tables), example.argument(example.resized(sizes), Tensor)
    try:
        result = _run(partial(convert, graph, model, [[argument], {}], ()))
    except IndexError as error:
        if not example.lengths:
            raise
        raise RefusalError(
            "fails on an example that is cut shorter, as it must be to free a length. A packed "
            "sequence or an index into that axis needs the whole one: leave out `lengths`, and pad "
            f"to the example's. The error was: {str(error).rstrip('. ')}"
        ) from error
    for name, part in _named(result):
        is_constant = type(part) is not Tensor
        if is_constant and not isinstance(part, np.ndarray | np.generic | int | float):
            raise TypeError(f"The model's {name!r} must be an array, not {type(part).__name__}.")
        if is_constant:
            part = Tensor(graph.add("Identity", np.asarray(part)), part)
        graph.outputs[name] = part
    if not graph.outputs:
        raise TypeError("The model must return an array, or a dict or tuple of them.")
    graph.prune()
    for node in graph.nodes:
        if node.op == REFUSED:
            raise node.attributes["error"]
    return graph


def _named(result: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """The outputs: `output` for an array, `output.0` and on for a tuple, and a dict's names."""
    if (found := split(result)) is None:
        if result is not None:
            yield name or "output", result
        return
    container, parts = found
    name = name or ("" if container.names else "output")
    for label, part in zip(container.names or itertools.count(), parts, strict=False):
        yield from _named(part, f"{name}.{label}" if name else str(label))


def _shape(shapes: list[tuple[int, ...]], sizes: Sequence[Mapping[str, int]]) -> list[Any]:
    """Each length as a number, the name of an axis, or None."""
    names = {tuple(each[axis] for each in sizes): axis for axis in sizes[0]}
    columns = zip(*shapes, strict=False)
    return [lengths[0] if len(set(lengths)) == 1 else names.get(lengths) for lengths in columns]


def _check(graph: Graph, path: Path, trials: list[Trial]) -> None:
    try:
        session = files.open_session(path)
        results = [session.run(list(graph.outputs), feed) for feed, _ in trials]
    except ImportError:
        raise
    except Exception as error:  # onnxruntime's have no base class of their own
        named = (x for x in reversed(graph.nodes) if x.outputs[0] in str(error))
        line = next((node.line for node in named), "")
        raise RefusalError(f"fails in onnxruntime: {str(error).rstrip('. ')}", line) from error
    for trial, found in zip(trials, results, strict=True):
        _compare(graph, found, *trial)


def _compare(graph: Graph, results: list[Any], feed: Any, expected: Mapping[str, Any]) -> None:
    arrays = [*feed.values(), *results, *graph.constants.values()]
    halves = [x.attributes.get("to") for x in graph.nodes if x.op == "Cast"]
    has_halves = any(dtype == np.float16 for dtype in [*halves, *(x.dtype for x in arrays)])
    for name, actual in zip(graph.outputs, results, strict=True):
        wanted = files.as_feed(np.asarray(expected[name]))
        if gap := _difference(actual, wanted, _HALF_TOLERANCE if has_halves else TOLERANCE):
            raise RefusalError(
                f"gives another {name!r} in onnxruntime than in Tapefleet: {gap}. It may depend on "
                "the batch size or a length, on chance or on a counter, or magnify rounding errors"
            )


def _difference(actual: np.ndarray, wanted: np.ndarray, tolerance: float) -> str | None:
    # A model's `squeeze()` drops the axis of a single row, which the file rightly keeps.
    if actual.squeeze().shape != wanted.squeeze().shape:
        return f"shape {actual.shape} against {wanted.shape}"
    wanted = wanted.reshape(actual.shape)
    if wanted.dtype.kind == "f":
        scale = float(np.max(abs(wanted), initial=1, where=np.isfinite(wanted)))
        differs = ~np.isclose(actual, wanted, 0, tolerance * scale, equal_nan=True)
    else:
        differs = np.asarray(actual != wanted)
    return f"{actual[differs][0]} against {wanted[differs][0]}" if differs.any() else None

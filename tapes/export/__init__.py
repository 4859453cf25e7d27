"""Export to ONNX. Its libraries are an extra, so only a call imports them."""

import os
from collections.abc import Callable, Iterable, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any


def to_onnx(
    model: Callable[[Any], Any],
    example: Any,
    path: str | os.PathLike[str],
    *,
    texts: Iterable[str] = (),
    lengths: Mapping[str, str] | None = None,
) -> None:
    """Write `model`, a module or a function, as an ONNX file for any batch size.

    `example` is its one argument: an array, which becomes the input `x`, or a dict of arrays and
    `(values, offsets)` pairs. `texts` are the text ids of its dynamic tables, which keep only
    their hashes. `lengths` frees the second axis of some inputs, and names it, as in
    `{"ids": "words", "mask": "words"}`. Nothing is written unless onnxruntime gives the model's
    own results.
    """
    if not callable(model):
        raise TypeError(f"to_onnx takes a module or a function, not {type(model).__name__}.")
    if isinstance(model, type):
        raise TypeError(f"to_onnx takes a module, not its class: {model.__name__}(...).")
    if any(kind.__module__.startswith("torch.") for kind in type(model).__mro__):
        raise TypeError("to_onnx traces tapes. Give a PyTorch module to torch.onnx.export.")
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"to_onnx takes the example and then a path, not {type(path).__name__}.")
    if isinstance(texts, str):
        raise TypeError("texts must be a collection of strings, and not one string.")
    file = Path(path).expanduser()
    if "://" in str(path) or file.suffix.lower() != ".onnx":
        raise ValueError(f"The path must be a local file that ends in .onnx, unlike {path}.")
    if file.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Name a file.")
    require_onnx()
    from tapes.export.exporting import export

    export(model, example, file, texts, lengths or {})


def require_onnx() -> None:
    if not (find_spec("onnx") and find_spec("onnxruntime")):
        raise ModuleNotFoundError(
            "An export to ONNX needs an extra: pip install 'tapefleet[onnx]'.", name="onnx"
        )

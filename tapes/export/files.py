"""A graph as an ONNX file, and that file in onnxruntime."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tapes.export.graph import Graph, Node, RefusalError, is_text

Signature = Mapping[str, tuple[np.dtype[Any], Sequence[int | str | None]]]

OPSETS, IR_VERSION = {"": 20, "ai.onnx.ml": 4}, 9
MOST_BYTES = 2**31 - 2**26  # protobuf's limit, less some room for the nodes
_LEAST_EXTERNAL = 1024  # bytes. Shape inference must be able to read the small constants.
_PAGE = 2**16  # data that starts at a multiple of it can be mapped, on any system


def data_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.data")


def write(graph: Graph, inputs: Signature, outputs: Signature, path: Path) -> None:
    """Large constants go to `data_path(path)` if one file could not hold them."""
    model = helper.make_model(
        helper.make_graph([], path.stem, _declared(inputs), _declared(outputs)),
        opset_imports=[helper.make_opsetid(*pair) for pair in OPSETS.items()],
        ir_version=IR_VERSION,
        producer_name="tapefleet",
    )
    keys = [x for node in graph.nodes for x in node.attributes.values() if type(x) is np.ndarray]
    if (size := sum(map(_bytes_of, keys))) > MOST_BYTES:
        raise RefusalError("has over 2 GB of keys, which onnxruntime needs in the model's own file")
    model.graph.node.extend(map(_node, graph.nodes))
    for name, tensor in graph.outputs.items():
        if name != tensor.name:
            model.graph.node.append(helper.make_node("Identity", [tensor.name], [name]))
    if size + sum(map(_bytes_of, graph.constants.values())) <= MOST_BYTES:
        model.graph.initializer.extend(_tensor(x, name) for name, x in graph.constants.items())
    else:
        with data_path(path).open("wb") as file:
            for name, array in graph.constants.items():
                model.graph.initializer.append(_external(array, name, file))
    onnx.save_model(model, path, "protobuf")


def _bytes_of(array: np.ndarray) -> int:
    return sum(len(x.encode()) + 4 for x in array.flat) if is_text(array.dtype) else array.nbytes


def _element_type(dtype: np.dtype[Any]) -> int:
    return onnx.TensorProto.STRING if is_text(dtype) else helper.np_dtype_to_tensor_dtype(dtype)


def _declared(signature: Signature) -> list[onnx.ValueInfoProto]:
    for name, (dtype, _) in signature.items():
        if dtype.kind not in "biuf" and not is_text(dtype):
            raise RefusalError(f"has {name!r} as {dtype}, and not as numbers or text")
    return [
        helper.make_tensor_value_info(name, _element_type(dtype), shape)
        for name, (dtype, shape) in signature.items()
    ]


def _tensor(array: np.ndarray, name: str = "") -> onnx.TensorProto:
    return numpy_helper.from_array(array.astype(object) if is_text(array.dtype) else array, name)


def _external(array: np.ndarray, name: str, file: IO[bytes]) -> onnx.TensorProto:
    """The library's own way would first copy each array into the model."""
    if array.nbytes < _LEAST_EXTERNAL or is_text(array.dtype):
        return _tensor(array, name)
    offset = file.seek(-file.tell() % _PAGE, os.SEEK_CUR)
    file.write(np.ascontiguousarray(array).data)
    tensor = onnx.TensorProto(name=name, dims=array.shape, data_type=_element_type(array.dtype))
    tensor.data_location = onnx.TensorProto.EXTERNAL
    place = {"location": Path(file.name).name, "offset": offset, "length": array.nbytes}
    for key, value in place.items():
        tensor.external_data.add(key=key, value=str(value))
    return tensor


def _node(node: Node) -> onnx.NodeProto:
    def attribute(value: Any) -> Any:
        if isinstance(value, np.dtype):
            return _element_type(value)
        return _tensor(value) if isinstance(value, np.ndarray) else value

    attributes = {name: attribute(value) for name, value in node.attributes.items()}
    domain = "ai.onnx.ml" if node.op == "LabelEncoder" else None
    name = node.outputs[0]
    return helper.make_node(node.op, node.inputs, node.outputs, name, domain=domain, **attributes)


def open_session(path: Path, threads: int = 0) -> Any:
    """onnxruntime reports its use to Microsoft unless it is told not to, before it is imported."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()  # in case the program had imported it already
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4  # errors are raised
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])


def as_feed(array: np.ndarray) -> np.ndarray:
    """ONNX has no missing text, so the empty one stands for it."""
    if not is_text(array.dtype):
        return array
    return np.array([x or "" for x in array.ravel().tolist()], object).reshape(array.shape)

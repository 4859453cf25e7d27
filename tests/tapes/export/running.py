"""Exports, and runs the file in a session of the test's own."""

import numpy as np
import pytest

import tapes

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")


def session_of(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(path, options)


def run(path, batch):
    """The outputs by name, for those of the batch's columns that the file takes."""
    flat = {}
    for name, column in (batch if isinstance(batch, dict) else {"x": batch}).items():
        if isinstance(column, tuple):
            flat[f"{name}.values"], flat[f"{name}.offsets"] = column
        else:
            flat[name] = column
    session = session_of(path)
    feed = {each.name: flat[each.name] for each in session.get_inputs()}
    for name, array in feed.items():
        if array.dtype == object:
            feed[name] = np.where(np.equal(array, None), "", array)
    names = [each.name for each in session.get_outputs()]
    return dict(zip(names, session.run(None, feed), strict=True))


def exported(model, example, folder, **options):
    tapes.to_onnx(model, example, path := folder / "model.onnx", **options)
    onnx.checker.check_model(path)
    return path


def assert_same(actual, expected, tolerance=1e-4):
    expected = np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if expected.dtype.kind == "f":
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)
    else:
        np.testing.assert_array_equal(actual, expected)

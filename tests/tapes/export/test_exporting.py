import importlib
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tapes
from scripts.examples import pinn, transformer
from tapes import nn
from tests.tapes.export.running import assert_same, exported, onnx, run, session_of

RNG = np.random.default_rng(0)
X = RNG.standard_normal((6, 4), np.float32)


@pytest.mark.parametrize("example", ["fashion_mnist", "cnn"])
def test_the_models_of_pictures(example, tmp_path, monkeypatch):
    x = RNG.standard_normal((9, 1, 28, 28), np.float32)
    monkeypatch.syspath_prepend(Path(pinn.__file__).parent)
    monkeypatch.setattr("fashion_mnist.load", lambda *_: {"x": x, "y": np.zeros(9, np.int64)})
    model = importlib.import_module(example).job().model
    assert_same(run(exported(model, x[:2], tmp_path), x)["output"], model(x))


def test_the_transformer_stores_its_tied_weight_once(tmp_path):
    model, text = transformer.Transformer(16, 32, 2), RNG.integers(256, size=(5, 16))
    assert_same(run(path := exported(model, text[:1], tmp_path), text)["output"], model(text))
    assert [sorted(each.dims) for each in onnx.load(path).graph.initializer].count([32, 256]) == 1


def test_the_heat_equation_takes_two_inputs(tmp_path):
    model, batch = pinn.Temperature(8), {"x": X[:, 0], "t": X[:, 1]}
    path = exported(lambda batch: model(batch["x"], batch["t"]), batch, tmp_path)
    assert_same(run(path, batch)["output"], model(X[:, 0], X[:, 1]))


def test_the_names_and_shapes_of_inputs_and_outputs(tmp_path):
    def model(batch):
        return {"id": batch["id"], "parts": (batch["a"].T, None, np.ones(len(batch["a"])))}

    batch = {"a": X, "id": np.arange(6), "unused": np.zeros(6, "M8[s]")}
    session = session_of(exported(model, batch, tmp_path))
    assert {x.name: x.shape for x in session.get_inputs()} == {"a": ["batch", 4], "id": ["batch"]}
    outputs = {x.name: x.shape for x in session.get_outputs()}
    assert outputs == {"id": ["batch"], "parts.0": [4, "batch"], "parts.2": ["batch"]}


@tapes.primitive
def cubed(x):
    return x * x * x


@tapes.primitive
def spectrum(x):
    return np.fft.fft(x).real


def test_a_primitive_of_numpy_calls_and_any_function_of_weights_alone(tmp_path):
    weight = tapes.Weight(np.eye(4, dtype=np.float32) + 0.1)

    def model(x):
        np.nanmedian(x)  # no output needs it
        return cubed(x) @ np.linalg.inv(weight)

    assert_same(run(exported(model, X[:2], tmp_path), X)["output"], X**3 @ np.linalg.inv(weight))


def through_a_view(x):
    x = x.copy()
    x[:, :2][:] = 0
    return x + 1


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (lambda x: np.nanmedian(x, 1), "uses nanmedian, which has no ONNX form"),
        (lambda x: np.linalg.inv(x.reshape(-1, 2, 2)), "uses inv, which has no ONNX form"),
        (lambda x: spectrum(x), "uses spectrum, which has no ONNX form"),
        (lambda x: np.add.accumulate(x), "uses add.accumulate"),
        (lambda x: (x + 1).sort() or x, r"uses \.sort\(\)"),
        (lambda x: x if x.sum() > 0 else -x, "branches on a traced value"),
        (lambda x: x[x > 0], "selects by a mask"),
        (lambda x: tapes.grad(np.sum)(x * x), "takes a gradient"),
        (lambda x: nn.dropout(x), "draws random numbers"),
        (lambda x: x + np.random.rand(4), "changes with the batch size or from call to call"),
        (lambda x: x[: len(x) // 2], "changes with the batch size"),
        (lambda x: np.stack([row * 2 for row in x]), "a loop over the first axis"),
    ],
)
def test_what_onnx_cannot_express_is_refused_by_name_and_line(model, words, tmp_path):
    with pytest.raises(ValueError, match=f"{__file__}:{model.__code__.co_firstlineno} .*{words}"):
        exported(model, X, tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_write_through_a_view_is_refused(tmp_path):
    with pytest.raises(ValueError, match="changed through a view"):
        exported(through_a_view, X, tmp_path)


def test_a_failed_check_leaves_the_earlier_file(tmp_path):
    earlier = exported(np.tanh, X, tmp_path).read_bytes()
    with pytest.raises(ValueError, match="another 'output' in onnxruntime than in Tapefleet"):
        exported(lambda x: x * (1.001 if len(x) > 6 else 1), X, tmp_path)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [earlier]


@pytest.mark.parametrize(
    ("model", "example", "name", "words"),
    [
        (None, X, "m.onnx", "a module or a function"),
        (abs, X, "weights.safetensors", "ends in .onnx"),
        (abs, [1.0], "m.onnx", "must be an array, not list"),
        (abs, X[:0], "m.onnx", "at least one row"),
        (abs, (X, X), "m.onnx", "For several arguments"),
        (abs, {"a": X, "b": X[1:]}, "m.onnx", "equally many rows"),
        (lambda x: None, X, "m.onnx", "must return an array"),
        (lambda x: {"x": x + 1}, X, "m.onnx", "both an input and an output named 'x'"),
    ],
)
def test_bad_arguments(model, example, name, words, tmp_path):
    with pytest.raises((TypeError, ValueError), match=words):
        tapes.to_onnx(model, example, tmp_path / name)


def test_a_large_model_has_its_weights_beside_it(tmp_path, monkeypatch):
    monkeypatch.setattr("tapes.export.files.MOST_BYTES", 10_000)
    model = nn.Sequential(nn.Linear(4, 999), nn.Linear(999, 3))
    path = exported(model, X, tmp_path)
    assert sorted(each.name for each in tmp_path.iterdir()) == ["model.onnx", "model.onnx.data"]
    assert path.stat().st_size < 10_000
    assert_same(run(path, X)["output"], model(X))


@pytest.mark.slow
def test_a_table_of_over_2_gb(tmp_path):
    layer, rows = nn.Embedding(2**23 + 9, 64, sparse=True), np.zeros((2**23 + 9, 64), np.float32)
    rows[-1] = 7
    layer.weight.data, ids = rows, np.array([0, len(rows) - 1])
    tapes.to_onnx(layer, ids, path := tmp_path / "model.onnx")
    assert run(path, ids)["output"][:, -1].tolist() == [0, 7]
    (tmp_path / "model.onnx.data").unlink()


def test_only_an_export_imports_onnx_and_it_turns_telemetry_off_first(tmp_path):
    code = """if True:
        import os, sys, numpy
        from tapes import *
        assert not {"onnx", "onnxruntime"} & sys.modules.keys()
        del os.environ["ORT_DISABLE_TELEMETRY"]

        def audit(event, arguments):
            if event == "import" and arguments[0] == "onnxruntime":
                print(os.environ["ORT_DISABLE_TELEMETRY"])  # or else the import fails

        sys.addaudithook(audit)
        to_onnx(abs, numpy.ones(1), sys.argv[1])
    """
    printed = subprocess.check_output([sys.executable, "-c", code, tmp_path / "m.onnx"], text=True)
    assert printed.split() == ["1"]


def test_a_class_or_swapped_arguments_are_named(tmp_path):
    x, path = np.ones((2, 3), np.float32), tmp_path / "model.onnx"
    with pytest.raises(TypeError, match="not its class"):
        tapes.to_onnx(nn.ReLU, x, path)
    with pytest.raises(TypeError, match="and then a path"):
        tapes.to_onnx(nn.ReLU(), path, x)


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x if len(x) == 1 else x - x.mean(0),
        lambda x: x / min(len(x), 32),
        lambda x: x[len(x) // 32] + x,
    ],
)
def test_code_that_acts_otherwise_on_one_row_or_many_is_refused(model, tmp_path):
    with pytest.raises(ValueError, match="another 'output' in onnxruntime"):
        exported(model, X, tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_squeezed_output_keeps_the_axis_of_one_row(tmp_path):
    path = exported(lambda x: np.squeeze(x[:, :1]), X, tmp_path)
    assert_same(run(path, X[:1])["output"], X[:1, 0])


def test_small_chances_and_large_numbers_keep_their_digits(tmp_path):
    def model(batch):
        x, ids = batch["x"], batch["ids"]
        return nn.sigmoid(x), np.hypot(x * 1e20, x), ids.argmax(1), ids.argmin(1), np.round(ids)

    ids = 2**60 + np.array([[0, 1, 1], [3, 2, 2], [0, 0, 0]])
    batch = {"x": np.array([-14, -30, 0], np.float32), "ids": ids}
    found = run(exported(model, batch, tmp_path), batch).values()
    for actual, expected in zip(found, model(batch), strict=True):
        if actual.dtype.kind == "f":
            np.testing.assert_allclose(actual, np.asarray(expected), rtol=1e-5)
        else:
            np.testing.assert_array_equal(actual, expected)


def test_a_masked_example_is_refused(tmp_path):
    with pytest.raises(TypeError, match="'x' is masked"):
        exported(np.square, np.ma.masked_less(X, 0), tmp_path)

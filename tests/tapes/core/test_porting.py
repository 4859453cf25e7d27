"""Code and values from PyTorch work, or name their fix, or are listed in the porting page."""

import inspect
import operator
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tapes
from tapes import nn
from tapes.autodiff.passes import differentiate, evaluate
from tapes.core.methods import ArrayMethods
from tests.tapes.checking import is_float, joined
from tests.tapes.nn.layer_table import CASES

torch = pytest.importorskip("torch")

PAGE = (Path(__file__).parents[3] / "docs" / "from-pytorch.md").read_text()
LISTED = PAGE.partition("## What differs silently")[2].partition("\n## ")[0]
SHAPES = (3,), (3, 3), (2, 3, 4), (2, 2, 3, 4)
ARGUMENTS = "", "1", "2", "False", "()", "0, 1", "2, 1", "1, 0, 2", "0, True", "x"
X = np.random.default_rng(0).standard_normal((2, 3), np.float32)


def differs_silently(code):
    for shape in SHAPES:
        x = np.random.default_rng(0).standard_normal(shape)
        their_nn = type("nn", (), {**vars(torch.nn), **vars(torch.nn.functional)})
        try:
            ours = eval(code, {"x": tapes.ArrayTape(x), "nn": nn})
            theirs = eval(code, {"x": torch.tensor(x), "nn": their_nn})
        except (TypeError, ValueError, IndexError, RuntimeError):
            continue
        ours, theirs = np.asarray(ours), np.asarray(theirs)
        if ours.shape != theirs.shape or not np.allclose(ours, theirs):
            return True
    return False


def names_in(codes):
    return {re.match(r"\w+\.(\w+)", code)[1] for code in codes}


@pytest.mark.filterwarnings("ignore")
def test_the_page_lists_every_call_that_differs_silently():
    members = vars(ArrayMethods).items()
    shared = [n for n, x in members if n[0] != "_" and callable(x) and hasattr(torch.Tensor, n)]
    calls = [f"x.{name}({arguments})" for name in shared for arguments in ARGUMENTS]
    calls += [
        f"nn.{name}{'()' * name[0].isupper()}(x)" for name in nn.__all__ if callable_alone(name)
    ]
    listed = re.findall(r"`((?:x|nn)\.\w+\(.*?\))`", "".join(re.findall(r"(?m)^\|.*?\|", LISTED)))
    assert [code for code in listed if not differs_silently(code)] == []
    assert names_in(filter(differs_silently, calls)) == names_in(listed)


def callable_alone(name):
    return not re.search(r"Module|Dropout|dropout|accuracy", name)


def test_the_page_lists_every_default_that_differs():
    found = set()
    for name in set(nn.__all__) - {"init", "utils"}:
        ours = inspect.signature(getattr(nn, name)).parameters
        twin = getattr(torch.nn, name, None) or getattr(torch.nn.functional, name, None)
        if twin is None or inspect.isbuiltin(twin):
            continue
        theirs = inspect.signature(torch.nn.RNNBase if name in ("GRU", "LSTM") else twin).parameters
        both = ours.keys() & theirs.keys() - {"dtype", "modules", "activation"}  # equal in effect
        found |= {(name, key) for key in both if ours[key].default != theirs[key].default}
    softmaxes = {(name, "dim") for name in ("Softmax", "LogSoftmax", "softmax", "log_softmax")}
    assert found == {("cross_entropy", "ignore_index"), ("nll_loss", "ignore_index"), *softmaxes}
    assert all(f"`{key}`" in PAGE for _, key in found)


def in_training(function):
    return differentiate(function, rng=np.random.default_rng).value


def in_validation(function):
    return evaluate(function, rng=np.random.default_rng)


@pytest.mark.parametrize("run", [in_training, in_validation])
@pytest.mark.parametrize("source", ["batch", "output"])
@pytest.mark.parametrize(
    ("code", "fix"),
    [
        ("x.view(-1)", "x.reshape"),
        ("x.view(3, 2)", "x.reshape"),
        ("x.view(1, 3, 2)", "x.reshape"),
        ("x.size(0)", r"x.shape\[axis\]"),
        ("x.flatten(1)", "x.reshape"),
        ("x[None].transpose(1, 2)", "np.swapaxes"),
        ("x.unsqueeze(0)", "np.expand_dims"),
        ("x.sum().detach()", "stop_gradient"),
        ("x.softmax(1)", "nn.softmax"),
        ("x.mean(dim=0)", "axis="),
    ],
)
def test_a_tensors_method_names_its_fix(run, source, code, fix):
    layer = nn.Linear(3, 3) if source == "output" else nn.Identity()
    with pytest.raises((AttributeError, TypeError, ValueError)) as caught:
        run(lambda: eval(code, {"x": layer(X)}))
    assert re.search(fix, str(caught.value))


def test_other_mistakes_name_their_fix_too():
    weight = tapes.Weight(X)
    with pytest.raises(AttributeError, match=r"tapes\.grad"):
        _ = weight.grad
    with pytest.raises(TypeError, match="keepdims=True"):
        weight.sum(0, True)


@pytest.mark.parametrize("name", ["add", "sub", "mul", "truediv", "pow", "matmul"])
@pytest.mark.parametrize("order", [1, -1])
def test_a_tensor_beside_a_tape_is_a_constant(name, order):
    weight, other = tapes.Weight(np.abs(X.T @ X)), np.full((3, 3), 2, np.float32)

    def loss(weight, other):
        return getattr(operator, name)(*(weight * 1, other)[::order]).permute(1, 0).sum()

    value, gradient = tapes.value_and_grad(loss)(weight, other)
    np.testing.assert_array_equal(tapes.grad(loss)(weight, torch.tensor(other)), gradient)
    assert in_validation(lambda: loss(weight, torch.tensor(other))) == value


def test_any_argument_of_a_layer_or_loss_may_be_a_tensor():
    for case in CASES:
        arrays = case.arrays(np.float32)
        inputs = [tapes.Weight(x) if is_float(x) else x for x in arrays]
        expected = joined(case.function(*inputs))
        for position, array in enumerate(arrays):
            given = *inputs[:position], torch.tensor(array), *inputs[position + 1 :]
            found = joined(case.function(*given))
            assert not torch.is_tensor(found), (case.name, position)
            np.testing.assert_allclose(found, expected, 1e-5, 1e-6, err_msg=case.name)


@pytest.mark.parametrize("reader", ["torch", "numpy"])
def test_a_bfloat16_file_is_widened(tmp_path, reader):
    matrix, path = torch.tensor(X).bfloat16(), tmp_path / "weights.safetensors"
    pytest.importorskip("safetensors.torch").save_file({"weight": matrix}, path)
    state = pytest.importorskip(f"safetensors.{reader}").load_file(path)
    loaded, assigned = nn.Linear(3, 2, bias=False), nn.Linear(3, 2)
    loaded.load_state_dict(state)
    assigned.weight.data = state["weight"]
    table = nn.Embedding.from_pretrained(state["weight"])
    for weight in loaded.weight, assigned.weight, table.weight, tapes.Weight(state["weight"]):
        np.testing.assert_array_equal(weight.data, matrix.float().numpy(), strict=True)


def test_a_fresh_process_reads_bfloat16_and_pays_for_it_only_then(tmp_path):
    for name, dtype in ("wide", torch.float32), ("narrow", torch.bfloat16):
        state = {"weight": torch.tensor([[1.5, -(2.0**100)]], dtype=dtype)}
        pytest.importorskip("safetensors.torch").save_file(state, tmp_path / name)
    code = """if True:
        import sys
        from safetensors.numpy import load_file
        from tapes import nn
        layer = nn.Linear(2, 1, bias=False)
        for path in sys.argv[1:]:
            layer.load_state_dict(load_file(path))
            print(layer.weight.data.tolist() == [[1.5, -2**100]], "ml_dtypes" in sys.modules)
    """
    command = sys.executable, "-c", code, tmp_path / "wide", tmp_path / "narrow"
    printed = subprocess.check_output(command, cwd=Path(__file__).parents[3], text=True)
    assert printed.splitlines() == ["True False", "True True"]


def test_bfloat16_that_lost_its_dtype_names_the_fix():
    with pytest.raises(TypeError, match=r"bfloat16.*<< 16"):
        nn.Linear(3, 2).load_state_dict({"bias": np.zeros(2, "V2")}, strict=False)

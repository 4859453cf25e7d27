"""Whole float32 models, large enough for the compiled kernels, beside their PyTorch twins."""

import numpy as np
import pytest
import safetensors.numpy

import tapes
from scripts.benchmarks import workloads
from tapes import nn

torch = pytest.importorskip("torch")
safetensors_torch = pytest.importorskip("safetensors.torch")
twins = pytest.importorskip("scripts.benchmarks.torch_workloads")


def assert_same_gradients(model, twin, batch):
    value, deltas = tapes.value_and_grad(workloads.classification_loss)(model, batch)
    expected = twins.loss(twin, twins.tensors(batch))
    expected.backward()
    assert value == pytest.approx(expected.item(), 1e-5)
    for name, weight in twin.named_parameters():
        delta, wanted = deltas[name], weight.grad.to_dense().numpy()
        delta = delta.to_dense(len(wanted)) if isinstance(delta, tapes.SparseRows) else delta
        assert np.linalg.norm(delta - wanted) < 1e-3 * np.linalg.norm(wanted) + 1e-6, name


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("mlp", 247_766),
        ("wide", 5_824_522),
        ("cnn", 421_642),
        ("gpt", 470_784),
        ("embed", 32_016_578),
    ],
)
@pytest.mark.slow
def test_a_workload_and_its_twin_are_one_model(name, size):
    workload, rows = workloads.WORKLOADS[name], ()
    assert sum(weight.size for weight in workload.model().named_weights().values()) == size
    if name == "embed":
        workload, rows = workloads.embed(300), (300,)
    model, twin = workload.model(), twins.MODELS[name](*rows)
    twin.load_state_dict(twins.tensors(model.state_dict()))
    assert_same_gradients(model, twin, workload.data(workload.batch_size // 8 + 1, 0))
    for optimizer in twins.optimizers(twin, workload):
        optimizer.step()
    for path, array in model.state_dict().items():
        assert (twin.state_dict()[path].numpy() != array).any(), path


def vision(nn):
    return nn.Sequential(
        *(nn.Conv2d(3, 8, 5, 2, 2), nn.BatchNorm2d(8), nn.GELU(), nn.MaxPool2d(3, 1, 1)),
        *(nn.Conv2d(8, 12, 3, padding=2, dilation=2, groups=4), nn.SiLU(), nn.AvgPool2d(3, 1)),
        *(nn.RMSNorm(18), nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(48, 10)),
    )


def test_tensors_are_taken_as_host_arrays():
    twin, x, labels = torch.nn.Linear(4, 3), torch.randn(5, 4), torch.arange(5) % 3
    model = nn.Linear(4, 3)
    model.load_state_dict(twin.state_dict())
    expected = torch.nn.functional.cross_entropy(twin(x), labels).item()
    assert nn.cross_entropy(model(x), labels) == pytest.approx(expected, 1e-5)
    assert np.array_equal(tapes.Weight(x).data, x.numpy())
    assert np.array_equal(nn.Embedding.from_pretrained(x)(labels), x[labels].numpy())


def test_a_state_of_bfloat16_parameters_is_converted():
    twin, model = torch.nn.Linear(4, 3).bfloat16(), nn.Linear(4, 3)
    model.load_state_dict(twin.state_dict(keep_vars=True))
    assert model.weight.data.tolist() == twin.weight.tolist()


@pytest.mark.parametrize(
    ("name", "settings", "rank"),
    [
        ("Conv1d", (4, 2, 3), 3),
        ("Conv2d", (4, 2, 3), 4),
        ("MaxPool2d", (2,), 4),
        ("AvgPool2d", (2,), 4),
        ("AdaptiveAvgPool2d", (2,), 4),
        ("BatchNorm2d", (4,), 4),
        ("LayerNorm", (4,), 3),
        ("GELU", (), 2),
        ("Flatten", (), 3),
        ("Dropout", (0.0,), 2),
        ("TransformerEncoderLayer", (4, 2, 8, 0.0), 3),
    ],
)
def test_a_layer_takes_a_tensor_as_its_array(name, settings, rank):
    layer, x = getattr(nn, name)(*settings), torch.randn((4,) * rank)
    np.testing.assert_array_equal(layer(x), layer(x.numpy()), strict=True)


def test_safetensors_move_both_ways(tmp_path):
    torch.manual_seed(0)
    batch, path = workloads.pictures((3, 40, 40), 9, 0), tmp_path / "weights.safetensors"
    model, twin = vision(nn), vision(torch.nn)
    safetensors_torch.save_file(twin.state_dict(), path)
    model.load_state_dict(safetensors.numpy.load_file(path))
    assert_same_gradients(model, twin, batch)

    safetensors.numpy.save_file(model.state_dict(), path)
    fresh = vision(torch.nn)
    fresh.load_state_dict(safetensors_torch.load_file(path))
    for other in twin, fresh:
        expected = other.eval()(torch.tensor(batch["x"])).detach().numpy()
        np.testing.assert_allclose(model.eval()(batch["x"]), expected, atol=1e-5, strict=True)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("Linear", (30, 900)),
        ("Conv2d", (4, 900, 3, 1, 0, 1, 2)),
        ("Embedding", (100, 50)),
        ("BatchNorm1d", (3,)),
        ("GRU", (9, 200)),
        ("TransformerEncoderLayer", (512, 2, 512)),
        ("LSTM", (30, 300, 1, True, False, 0.0, False, 20)),
        ("RNNCell", (9, 900)),
        ("MultiheadAttention", (1200, 2, 0.0, False, True, False, 8, 8)),
        ("Transformer", (900, 2, 1, 1, 800, 0.1, "relu", None, None, 1e-5, True)),
    ],
)
def test_initial_distributions_are_pytorchs(name, settings):
    torch.manual_seed(0)
    ours, theirs = (getattr(side, name)(*settings).state_dict() for side in (nn, torch.nn))
    assert ours.keys() == theirs.keys()
    for path, array in ours.items():
        actual, expected = (
            np.quantile(x, [0.05, 0.3, 0.95]) for x in (array, theirs[path].numpy())
        )
        np.testing.assert_allclose(actual, expected, atol=0.07 * np.ptp(expected), err_msg=path)

"""Each op and layer, in onnxruntime beside NumPy."""

import numpy as np
import pytest
from scipy import special

from tapes import nn
from tests.tapes.checking import joined
from tests.tapes.export.running import assert_same, exported, run
from tests.tapes.nn import layer_table
from tests.tapes.ops import op_table

RNG = np.random.default_rng(0)
REFUSED = "solve", "inv", "index-by-value", "repeat-each", "dropout of all"
REFUSED += "linalg-", "fft-", "complex-", "special-", "unwrap"
LAYERS = [case for case in layer_table.CASES if "BatchNorm" not in case.name]  # which would train
CASES = [case for case in (*op_table.CASES, *LAYERS) if all(x.size for x in case.inputs)]


def with_dtypes(cases):
    """By default, every third case runs."""
    for number, case in enumerate(cases):
        for dtype in np.float32, np.float64:
            is_quick = dtype is np.float32 and number % 3 == 0
            marks = () if is_quick else pytest.mark.slow
            yield pytest.param(case, dtype, id=f"{case}-{dtype.__name__}", marks=marks)


@pytest.mark.parametrize(("case", "dtype"), list(with_dtypes(CASES)))
def test_a_case_of_the_tables(case, dtype, tmp_path):
    arrays = case.arrays(dtype)
    batch = {f"x{place}": array[None] for place, array in enumerate(arrays)}

    def model(batch):
        return joined(case.function(*(column[0, ...] for column in batch.values())))

    if case.name.startswith(REFUSED):
        with pytest.raises(ValueError, match="cannot be exported"):
            exported(model, batch, tmp_path)
    else:
        actual = run(exported(model, batch, tmp_path), batch)["output"]
        np.testing.assert_allclose(actual, joined(case.reference(*arrays)), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (lambda x: abs(np.fft.rfft(x)), "rfft"),
        (lambda x: (x * 1j).imag, "multiply"),
        (lambda x: np.linalg.svd(x.reshape(-1, 2, 2)).S, "svd"),
        (special.gammaln, "scipy.special.gammaln"),
    ],
)
def test_a_function_that_onnx_lacks_is_refused_by_name(function, name, tmp_path):
    with pytest.raises(ValueError, match=f"uses {name}, which"):
        exported(function, RNG.random((3, 4), np.float32), tmp_path)


def written(x):
    out = np.zeros_like(x, shape=(len(x), 6))
    same = out
    out[:, :4] = x
    out[:, 1] += x[:, 0]
    out *= 2
    out[out < 0] = -1
    np.add(out, 1, out=out)
    return same


TOKEN = RNG.standard_normal((1, 4), np.float32)
OF_FLOATS = {
    "reshapes": lambda x: x.reshape(len(x) * 2, 2).T.reshape(2, len(x), 2).swapaxes(0, 1),
    "mean by hand": lambda x: x - x.sum(0) / len(x),
    "moments": lambda x: (x - x.mean(0)) * x.var(0),
    "own column": lambda x: x[np.arange(len(x)), x.argmax(1)],
    "zeros": lambda x: np.concatenate([x, np.ones((len(x), 2), np.float32)], 1),
    "a tiled row": lambda x: np.stack([x, np.tile(TOKEN, (len(x), 1))], 1),
    "pairs": lambda x: np.tril(x @ x.T) + np.roll(x, 1, 0)[:, :1],
    "order": lambda x: np.take_along_axis(x, np.argsort(-x, 1)[:, :2], 1) + np.sort(x, 0)[:, :2],
    "writes": written,
    "statistics": lambda x: np.median(x, 1) + np.quantile(x, 0.3, 1) + np.cumprod(x, 1)[:, -1],
    "scipy": lambda x: special.erf(x) * np.linalg.det(x.reshape(-1, 2, 2))[:, None],
    "cases": lambda x: np.select([x > 1, x > 0], [x, -x], 0) + np.ptp(x, 1, keepdims=True),
    "rounding": lambda x: np.round(x, 1) + np.trunc(3 * x) + x // 0.3 + x % -0.7 + np.ceil(x),
    "tests": lambda x: (
        np.isfinite(np.log(x)) & ~np.isclose(x, 1, atol=0.5) | (x > 1).any(1)[:, None]
    ),
    "buckets": lambda x: np.digitize(x, [-1, 0, 1]) + np.searchsorted(TOKEN[0, :1], x, "right"),
    "labels": lambda x: np.where(x[:, 0] > 0, "yes", "no") == "yes",
    "widened": lambda x: x * np.arange(4) + x.astype(np.float16),
}
OF_INTEGERS = {
    "arithmetic": lambda x: x // 7 - x % -3 + abs(x) * np.sign(x) + np.fmod(x, 5) - x // -2,
    "extrema": lambda x: np.maximum(x, 3) - x.clip(-5, 9) + x.max(1, keepdims=True) + x.min(),
    "bits": lambda x: (x & 6 | ~x ^ 9) + (x >> 2) + (x << 1),
    "sums": lambda x: (
        (x // 99 // 99).sum(1) + x.cumsum(1)[:, 2] + x.argmin(1) + np.count_nonzero(x, 1)
    ),
    "choices": lambda x: np.where(np.isin(x, [1, 2, 3]), x, 1)[:, ::-1] / 2,
    "one hot": lambda x: (x[..., None] == np.arange(3)).astype(np.float32),
}


@pytest.mark.parametrize("name", OF_FLOATS)
@pytest.mark.filterwarnings("ignore:invalid value")
def test_numpy_code_fits_any_batch_size(name, tmp_path):
    x, function = RNG.standard_normal((40, 4), np.float32), OF_FLOATS[name]
    path = exported(function, x[:4], tmp_path)
    for rows in 1, 4, 40:
        assert_same(run(path, x[:rows])["output"], function(x[:rows]))


@pytest.mark.parametrize("name", OF_INTEGERS)
@pytest.mark.parametrize(("dtype", "most"), [(np.int8, 127), (np.int64, 2**33), (np.int64, 2**60)])
def test_integers_keep_every_bit(name, dtype, most, tmp_path):
    x, function = RNG.integers(-most, most, (40, 4), dtype), OF_INTEGERS[name]
    x[::3, 0] %= 4
    assert_same(run(exported(function, x[:2], tmp_path), x)["output"], function(x), 1e-12)


def test_a_write_reaches_every_name_of_a_layers_result(tmp_path):
    x, layer = RNG.standard_normal((9, 4), np.float32), nn.Linear(4, 4)

    def model(x):
        same = hidden = layer(x)
        hidden += x
        hidden[:, 0] = 0
        return same

    expected = (layer(x) + x) * np.array([0, 1, 1, 1], np.float32)
    assert_same(run(exported(model, x[:2], tmp_path), x)["output"], expected)


def evaluated(layer, shape):
    """A layer whose running statistics have moved."""
    layer(3 * RNG.standard_normal((8, *shape), np.float32) + 1)
    return layer.eval()


BATCHED = {
    "images": lambda: nn.Sequential(
        *(nn.Conv2d(2, 4, 3, padding="same"), evaluated(nn.BatchNorm2d(4), (4, 2, 2)), nn.SiLU()),
        *(nn.MaxPool2d(2), nn.AdaptiveMaxPool2d(2), nn.Flatten(), nn.Dropout(), nn.Linear(16, 3)),
    ),
    "sequences": lambda: nn.Sequential(
        *(nn.Flatten(2), nn.Conv1d(2, 3, 3), nn.AvgPool1d(3, 2, 1), nn.AdaptiveAvgPool1d(5)),
        *(nn.BatchNorm1d(3, track_running_stats=False), nn.RMSNorm(5), nn.Softmax(1)),
    ),
    "encoder": lambda: nn.Sequential(
        nn.Flatten(1, 2), nn.TransformerEncoderLayer(6, 2, 8, batch_first=True)
    ),
    **{
        kind.__name__: lambda kind=kind: nn.Sequential(
            nn.Flatten(2), Recurrent(kind(36, 4, 2, batch_first=True, bidirectional=True))
        )
        for kind in (nn.LSTM, nn.GRU)
    },
}


class Recurrent(nn.Module):
    def __init__(self, layer):
        self.layer = layer

    def forward(self, x):
        return self.layer(x)[0]


@pytest.mark.parametrize("name", BATCHED)
def test_layers_fit_any_batch_size(name, tmp_path):
    x, model = RNG.standard_normal((9, 2, 6, 6), np.float32), BATCHED[name]()
    path = exported(model, x[:1], tmp_path)
    assert model.training
    for rows in 1, 9:
        assert_same(run(path, x[:rows])["output"], model.eval()(x[:rows]))

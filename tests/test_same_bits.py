"""One job has one fingerprint on AVX2 and AVX-512 processors, for any threads, compiled or not.

The fingerprints are in `fixtures/fingerprints.json`, so a run on the other kind of processor proves
it. A change that alters rounding on purpose rewrites them: `python -m tests.test_same_bits`.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy._core._multiarray_umath import __cpu_features__ as processor_has

from parameter_server import optim
from tapes import nn
from workers import Job, train

STORED = Path(__file__).parent / "fixtures" / "fingerprints.json"
AS_AVX2 = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+bmi,+bmi2,+sse4.2,+popcnt,+cx16,+f16c,+lzcnt,+movbe",
    "OPENBLAS_CORETYPE": "Haswell",
    "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
}


class Dense(nn.Module):
    def __init__(self):
        activations = nn.ELU(), nn.GELU(), nn.GELU("tanh"), nn.LeakyReLU(), nn.ReLU(), nn.SiLU()
        activations += nn.Sigmoid(), nn.Softplus(), nn.Tanh(), nn.Softmax(), nn.LogSoftmax()
        self.first, self.activations = nn.Linear(300, 530), nn.ModuleList(activations)
        norms = nn.BatchNorm1d(530), nn.LayerNorm(530), nn.RMSNorm(530)
        self.rest = nn.Sequential(*norms, nn.Dropout(0.2), nn.Linear(530, 10))

    def forward(self, x):
        hidden = self.first(x)
        return self.rest(sum(activation(hidden) for activation in self.activations))


def images():
    return nn.Sequential(
        *(nn.Conv2d(3, 32, 5, padding=2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)),
        *(nn.Conv2d(32, 48, 3, padding=1), nn.BatchNorm2d(48), nn.ReLU()),
        *(nn.Conv2d(48, 48, 3, padding=1, groups=48), nn.Conv2d(48, 40, 1), nn.AvgPool2d(2, 1)),
        *(nn.Conv2d(40, 36, 3, stride=2, groups=4), nn.AdaptiveAvgPool2d(3), nn.Flatten(2)),
        *(nn.Conv1d(36, 20, 3, dilation=2), nn.AdaptiveMaxPool1d(2), nn.Flatten()),
        nn.Linear(40, 10),
    )


class Sequences(nn.Module):
    def __init__(self):
        self.words, self.bags = nn.Embedding(999, 48, sparse=True), nn.EmbeddingBag(999, 40)
        self.encoder = nn.TransformerEncoderLayer(48, 2, 100, batch_first=True)
        self.lstm, self.gru = nn.LSTM(48, 36, batch_first=True), nn.GRU(36, 20, bidirectional=True)
        self.out = nn.Linear(40, 10)

    def forward(self, ids):
        x = self.encoder(self.words(ids), src_key_padding_mask=ids % 9 == 1)
        x = self.lstm(self.encoder(x, is_causal=True))[0]
        return self.out(self.gru(x.swapaxes(0, 1))[0].mean(axis=0) + self.bags(ids))


class Functions(nn.Module):
    """The NumPy functions that the manual lists as covered."""

    def __init__(self):
        self.linear = nn.Linear(300, 100)

    def forward(self, x):
        h = self.linear(x)
        positive = np.abs(h) + 1
        h = np.exp(-h) * np.sin(h) + np.log(positive) / np.sqrt(positive) + np.cos(h) ** 3
        h = np.tanh(h) + np.logaddexp(h, 0.1) * positive**-0.5 + np.hypot(h, 1) % 2
        h = (h - h.mean(axis=1, keepdims=True)) / h.std(axis=0) + np.maximum(h, 0).cumsum(1) / 99
        h = h / np.linalg.norm(h, axis=1, keepdims=True) + h[:, :5].prod(axis=1, keepdims=True) / 99
        return (np.einsum("ij,kj->ik", h, h) @ np.sort(h) / len(h))[:, :10]


def every_loss(model, batch):
    logits, labels = model(batch["x"]), batch["y"]
    targets = (labels[:, None] == np.arange(10)).astype(np.float32)
    losses = nn.mse_loss, nn.l1_loss, nn.huber_loss, nn.binary_cross_entropy_with_logits
    total = nn.cross_entropy(logits, labels, label_smoothing=0.1)
    return total + sum(loss(logits, targets) for loss in losses)


def job(name):
    rng = np.random.default_rng(0)
    clipped = optim.chain(optim.ClipByGlobalNorm(0.5), optim.AdamW(optim.Cosine(0.01, 9)))
    model, shape, optimizer = {
        "dense": (Dense, (300,), clipped),
        "images": (images, (3, 28, 28), optim.SGD(0.01, momentum=0.9)),
        "sequences": (Sequences, (40,), optim.Adagrad(0.01)),
        "functions": (Functions, (300,), optim.RMSprop(0.001)),
    }[name]
    x = rng.random((84, *shape), np.float32) - 0.5
    x = ((x + 0.5) * 999).astype(np.int64) if name == "sequences" else x
    data = {"x": x, "y": rng.integers(10, size=84)}
    # The last batch has two rows a slot, which are too few for most kernels.
    sizes = {"batch_size": 80, "epochs": 3, "micro_batches": 2}
    return Job(model=model(), loss=every_loss, optimizer=optimizer, train=data, **sizes)


NAMES = "dense", "images", "sequences", "functions"


def fingerprint(name, **where):
    result = train(job(name), workers=0, progress=False, **where)
    assert all(np.isfinite(row["loss"]) for row in result.history)
    return result.fingerprint


def stored():
    if not (processor_has.get("AVX2") and processor_has.get("FMA3") and sys.platform == "linux"):
        pytest.skip("the fingerprints are those of Linux on AVX2 and AVX-512")
    found = json.loads(STORED.read_text())
    if found["numpy"] != np.__version__:
        pytest.skip(f"the fingerprints are those of NumPy {found['numpy']}")
    return found


@pytest.mark.parametrize("name", NAMES)
def test_a_job_has_its_stored_fingerprint(name):
    expected = stored()[name]
    assert fingerprint(name, threads=1) == expected


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", NAMES)
def test_threads_and_compiling_change_no_bit(name):
    assert fingerprint(name, threads=3, compile=True) == fingerprint(name, threads=1)


@pytest.mark.slow
@pytest.mark.timeout(900)  # every kernel is compiled anew
def test_an_avx512_processor_gets_them_as_an_avx2_one_too():
    stored()
    if not processor_has.get("AVX512F"):
        pytest.skip("this processor is an AVX2 one already")
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "its_stored_fingerprint"]
    done = subprocess.run(command, env=os.environ | AS_AVX2, capture_output=True, text=True)
    assert f"{len(NAMES)} passed" in done.stdout, done.stdout


if __name__ == "__main__":
    found = {"numpy": np.__version__} | {name: fingerprint(name) for name in NAMES}
    STORED.write_text(json.dumps(found, indent=2) + "\n")

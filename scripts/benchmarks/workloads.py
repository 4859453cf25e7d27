"""The seven reference workloads, and three others that stand for what users bring."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from parameter_server import optim
from scripts.benchmarks import models
from tapes import nn
from workers import Job

Batch = Mapping[str, NDArray[Any]]

MLP_SIZES = (784, 256, 128, 100, 10)
WIDE_SIZES = (784, 2048, 2048, 10)
TINY_SIZES, TINY_CHANNELS, TINY_WIDTH, TINY_ROWS = (784, 48, 16, 10), 8, 32, 1000


def classification_loss(model: nn.Module, batch: Batch) -> Any:
    """Cross-entropy over every label of the batch, one a row or one a token."""
    logits = model(batch["x"])
    if logits.ndim == 2:
        return nn.cross_entropy(logits, batch["y"])
    return nn.cross_entropy(logits.reshape(-1, logits.shape[-1]), batch["y"].reshape(-1))


@dataclass(frozen=True)
class Workload:
    """A float32 model, its generated data, and how it is trained."""

    model: Callable[[], nn.Module]
    data: Callable[[int, int], Batch]  # from a number of rows and a seed
    batch_size: int  # the global batch
    optimizer: str = "Adam"  # the class's name, both here and in PyTorch
    lr: float = 1e-3
    loss: Callable[[nn.Module, Batch], Any] = classification_loss
    has_batch_norm: bool = False  # so its losses depend on how a batch is shared out
    has_dropout: bool = False  # so its losses depend on the library's random numbers

    def job(self, steps: int, batches: int) -> Job:
        """It goes round `batches` batches in order, so that a peer can take the same rows."""
        return Job(
            model=self.model(),
            loss=self.loss,
            optimizer=getattr(optim, self.optimizer)(self.lr),
            train=self.data(batches * self.batch_size, 0),
            batch_size=self.batch_size,
            steps=steps,
            shuffle=False,
        )


def pictures(shape: tuple[int, ...], rows: int, seed: int) -> Batch:
    """Noise around one pattern for each of ten classes, so that the loss has room to fall."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(10, size=rows)
    patterns = rng.standard_normal((10, *shape), np.float32)
    noise = rng.standard_normal((rows, *shape), np.float32)
    return {"x": 0.1 * patterns[labels] + noise, "y": labels}


def clicks(table_rows: int, rows: int, seed: int) -> Batch:
    """Uniform ids, which repeat least and so cost most; the label is the first id's parity."""
    ids = np.random.default_rng(seed).integers(table_rows, size=(rows, models.IDS_A_ROW))
    return {"x": ids, "y": ids[:, 0] % 2}


def texts(tokens: int, length: int, rows: int, seed: int) -> Batch:
    """Random walks over the tokens, each labelled with the token that follows."""
    rng = np.random.default_rng(seed)
    starts = rng.integers(tokens, size=(rows, 1))
    walks = (starts + rng.integers(1, 5, size=(rows, length + 1)).cumsum(axis=1)) % tokens
    return {"x": walks[:, :-1].copy(), "y": walks[:, 1:].copy()}


def sentences(shortest: int, longest: int, rows: int, seed: int) -> Batch:
    """Padded rows of words, drawn from a tenth of the vocabulary that the label picks."""
    rng = np.random.default_rng(seed)
    labels, lengths = rng.integers(10, size=rows), rng.integers(shortest, longest + 1, (rows, 1))
    words = 10 * rng.integers(1, models.WORDS // 10, (rows, longest)) + labels[:, None]
    return {"x": np.where(np.arange(longest) < lengths, words, models.PADDING), "y": labels}


def embed(table_rows: int = models.TABLE_ROWS) -> Workload:
    """The embed workload, with a table of any height."""
    model, data = partial(models.Recommender, table_rows), partial(clicks, table_rows)
    return Workload(model, data, 1024, optimizer="Adagrad", lr=1e-2)


WORKLOADS = {
    "mlp": Workload(partial(models.MLP, MLP_SIZES), partial(pictures, (784,)), 256),
    "wide": Workload(partial(models.MLP, WIDE_SIZES), partial(pictures, (784,)), 256),
    "cnn": Workload(models.CNN, partial(pictures, (1, 28, 28)), 128),
    "embed": embed(),
    "gpt": Workload(models.GPT, partial(texts, models.BYTES, models.CONTEXT), 32),
    "resnet": Workload(
        models.ResNet, partial(pictures, (3, 224, 224)), 16, "AdamW", has_batch_norm=True
    ),
    "lora": Workload(models.AdaptedGPT2, partial(texts, models.GPT2_TOKENS, 128), 4),
}
OTHERS = {
    "lstm": Workload(models.LSTMClassifier, partial(sentences, 50, 50), 64),
    "mobile": Workload(models.MobileNet, partial(pictures, (3, 32, 32)), 64, has_batch_norm=True),
    "encoder": Workload(models.Encoder, partial(sentences, 24, 48), 32, has_dropout=True),
}

# What memory is measured against: too small to weigh anything, but large enough to load Numba.
TINY = {
    "tiny-wide": replace(WORKLOADS["wide"], model=partial(models.MLP, TINY_SIZES), batch_size=64),
    "tiny-cnn": replace(WORKLOADS["cnn"], model=partial(models.CNN, TINY_CHANNELS), batch_size=8),
    "tiny-embed": replace(embed(TINY_ROWS), batch_size=8),
    "tiny-gpt": replace(WORKLOADS["gpt"], model=partial(models.GPT, TINY_WIDTH), batch_size=8),
}
BY_NAME = WORKLOADS | OTHERS | TINY | {"embed-x10": embed(10 * models.TABLE_ROWS)}

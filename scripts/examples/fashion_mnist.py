"""A dense network on Fashion-MNIST, Zalando Research's 70,000 pictures of clothes.

    scripts/python scripts/examples/fashion_mnist.py [FOLDER]
    scripts/tapefleet train scripts/examples/fashion_mnist.py --compile --set folder=FOLDER

The folder holds the four IDX files. `apt install dataset-fashion-mnist` fills the default one.
"""

import math
import sys
from pathlib import Path
from typing import Any

import numpy as np

from parameter_server import optim
from tapes import nn
from workers import Job, train
from workers.readers import read

FOLDER = "/usr/share/datasets/fashion-mnist"
MEAN, DEVIATION = 72.9, 90.0  # of the training pixels

Batch = dict[str, np.ndarray]


def load(part: str, folder: str | Path = FOLDER) -> Batch:
    """Part "train" or "t10k": standardised pictures `x`, of 1 x 28 x 28, and their classes `y`."""
    plain = Path(folder).expanduser() / f"{part}-images-idx3-ubyte"
    path = plain if plain.is_file() else plain.with_suffix(".gz")
    columns = read(path) if path.is_file() else {}
    if "labels" not in columns:
        raise FileNotFoundError(
            f"{folder} lacks Fashion-MNIST's {path.name}, or the labels beside it. Install "
            "Debian's dataset-fashion-mnist, or name the folder that has the four IDX files."
        )
    pictures = (columns["images"][:, None].astype(np.float32) - MEAN) / DEVIATION
    return {"x": pictures, "y": columns["labels"].astype(np.int64)}


def loss(model: nn.Module, batch: Batch) -> Any:
    return nn.cross_entropy(model(batch["x"]), batch["y"])


def metrics(model: nn.Module, batch: Batch) -> dict[str, Any]:
    return {"accuracy": nn.accuracy(model(batch["x"]), batch["y"])}


def job(folder: str = FOLDER, lr: float = 2e-3, epochs: int = 15, batch_size: int = 256) -> Job:
    """The test set is only reported on: the result is the last step's weights, not the best's."""
    rows = load("train", folder)
    steps = epochs * math.ceil(len(rows["y"]) / batch_size)
    return Job(
        model=nn.Sequential(
            nn.Flatten(),
            *(nn.Linear(784, 256), nn.ReLU()),
            *(nn.Linear(256, 128), nn.ReLU()),
            *(nn.Linear(128, 100), nn.ReLU()),
            nn.Linear(100, 10),
        ),
        loss=loss,
        metrics=metrics,
        optimizer=optim.Adam(optim.Cosine(lr, steps)),
        train=rows,
        validation=load("t10k", folder),
        batch_size=batch_size,
        epochs=epochs,
        micro_batches=2,
    )


if __name__ == "__main__":
    print(train(job(sys.argv[1] if sys.argv[1:] else FOLDER), workers=2, compile=True))

"""Two convolutions on Fashion-MNIST, with augmentation. The rest of the job is the dense one's.

scripts/python scripts/examples/cnn.py [FOLDER]
scripts/tapefleet train scripts/examples/cnn.py --compile --set folder=FOLDER
"""

import sys
from dataclasses import replace

import fashion_mnist
import numpy as np
from fashion_mnist import FOLDER, Batch
from numpy.lib.stride_tricks import sliding_window_view

from tapes import nn
from workers import Job, train


def jitter(batch: Batch, rng: np.random.Generator) -> Batch:
    """Move each picture by up to a pixel each way. `rng` is the same on any number of workers."""
    pictures = batch["x"][:, 0]
    padded = np.pad(pictures, ((0, 0), (1, 1), (1, 1)), mode="edge")
    crops = sliding_window_view(padded, pictures.shape[1:], axis=(1, 2))
    top, left = rng.choice(3, size=(2, len(pictures)), p=(0.2, 0.6, 0.2))
    return {"x": crops[np.arange(len(pictures)), top, left][:, None], "y": batch["y"]}


def job(folder: str = FOLDER, lr: float = 2e-3, epochs: int = 10, batch_size: int = 128) -> Job:
    model = nn.Sequential(
        *(nn.Conv2d(1, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(32, 64, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(64 * 7 * 7, 128), nn.ReLU()),
        nn.Linear(128, 10),
    )
    return replace(fashion_mnist.job(folder, lr, epochs, batch_size), model=model, transform=jitter)


if __name__ == "__main__":
    print(train(job(sys.argv[1] if sys.argv[1:] else FOLDER), workers=2, compile=True))

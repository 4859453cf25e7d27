"""A physics-informed network: it solves the heat equation with no values of the solution.

    scripts/python scripts/examples/pinn.py
    scripts/tapefleet train scripts/examples/pinn.py --workers 2

A rod from x = 0 to 1 starts at the temperature sin(pi x), its ends are held at 0, and then
u_t = DIFFUSIVITY * u_xx. The loss is that equation's residual at random points, so it holds second
derivatives, and its gradient third ones. The exact solution serves only to measure the error.
"""

from typing import Any

import numpy as np

import tapes
from parameter_server import optim
from tapes import nn
from workers import Job, train

DIFFUSIVITY = 0.1

Batch = dict[str, np.ndarray]


class Temperature(nn.Module):
    """`u(x, t)`, in a form that meets the initial and boundary conditions for any weights."""

    def __init__(self, width: int) -> None:
        self.network = nn.Sequential(
            nn.Linear(2, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 1)
        )

    def forward(self, x: Any, t: Any) -> Any:
        change = self.network(np.stack([4 * x - 2, 4 * t - 2], axis=1))[:, 0]
        return np.sin(np.pi * x) + t * x * (1 - x) * change


def loss(model: Temperature, batch: Batch) -> Any:
    # Each point's temperature depends on that point alone, so a sum's gradient has every slope.
    slopes = tapes.grad(lambda x, t: model(x, t).sum(), argnums=(0, 1))

    def slope_in_x(x: Any) -> tuple[Any, Any]:
        u_x, u_t = slopes(x, batch["t"])
        return u_x.sum(), u_t

    u_xx, u_t = tapes.grad(slope_in_x, has_aux=True)(batch["x"])
    return np.mean((u_t - DIFFUSIVITY * u_xx) ** 2)


def exact(x: np.ndarray, t: np.ndarray) -> np.ndarray:
    return np.sin(np.pi * x) * np.exp(-DIFFUSIVITY * np.pi**2 * t)


def metrics(model: Temperature, batch: Batch) -> dict[str, Any]:
    errors = abs(model(batch["x"], batch["t"]) - exact(batch["x"], batch["t"]))
    return {"max_error": tapes.Collect(np.max, errors)}


def job(steps: int = 1000, lr: float = 1e-2, width: int = 32) -> Job:
    x, t = np.random.default_rng(0).random((2, 16_384), np.float32)
    grid_x, grid_t = np.mgrid[0:1:41j, 0:1:41j].reshape(2, -1).astype(np.float32)
    return Job(
        model=Temperature(width),
        loss=loss,
        metrics=metrics,
        optimizer=optim.Adam(optim.Cosine(lr, steps)),
        train={"x": x, "t": t},
        validation={"x": grid_x, "t": grid_t},
        batch_size=256,
        micro_batches=2,
        steps=steps,
        validate_every=500,
    )


if __name__ == "__main__":
    print(train(job(), workers=2))

"""Small jobs for the trainer's tests."""

import copy
import json
import os
import signal
from contextlib import suppress

import numpy as np

import tapes
from parameter_server import INDArrayWeights, optim
from tapes import nn, value_and_grad
from workers import Job, simulate, train


def rows(count, seed=0, dtype=np.float32):
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((count, 6)).astype(dtype)
    return {"x": x, "y": (x[:, :3] + 0.3 * x[:, 3:]).argmax(axis=1), "row": np.arange(count)}


def loss(model, batch):
    return nn.cross_entropy(model(batch["x"]), batch["y"])


class FreezingOnArrival:
    """The usual loss, but the first other process to unpickle it stops."""

    def __init__(self, mark):
        self.mark, self.maker = mark, os.getpid()

    def __call__(self, model, batch):
        return loss(model, batch)

    def __setstate__(self, state):
        vars(self).update(state)
        if os.getpid() != self.maker:
            with suppress(FileExistsError):
                self.mark.touch(exist_ok=False)
                os.kill(os.getpid(), signal.SIGSTOP)


def metrics(model, batch):
    return {"accuracy": nn.accuracy(model(batch["x"]), batch["y"])}


def small_job(**changes):
    """Dropout, a short last batch, and a number of slots that is no power of two."""
    settings = {
        "model": nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, 3)),
        "loss": loss,
        "metrics": metrics,
        "optimizer": optim.Adam(0.01),
        "train": rows(100),
        "validation": rows(31, seed=1),
        "batch_size": 48,
        "micro_batches": 6,
    }
    if "steps" not in changes:
        settings["epochs"] = 4
    return Job(**settings | changes)


def train_here(job, **arguments):
    return train(job, **{"workers": 0, "progress": False} | arguments)


def recoveries(result):
    return json.loads((result.run_dir / "status.json").read_text())["recoveries"]


def simulate_crashes(job, heard=None, **arguments):
    """The first seed's run that loses a worker, and a server with some steps."""
    chances = {"worker_failures": 0.05, "server_failures": 0.02, "slot_seconds": 0.2}
    heard = [] if heard is None else heard
    for seed in range(100):
        heard.clear()
        with suppress(RuntimeError):  # too many in one place
            result = simulate(job, seed=seed, on_step=heard.append, **chances | arguments)
            found = recoveries(result)
            if any(e["steps_lost"] for e in found) and any("worker" in e["cause"] for e in found):
                return result
    raise AssertionError("no seed gave such a run")


def column(result, name):
    return [row.get(name) for row in result.history]


def initial_weights(job):
    return {name: w.initial(job.seed, name) for name, w in job.model.named_weights().items()}


def assert_close(found, expected, tolerance=1e-10):
    for name, array in expected.items():
        np.testing.assert_allclose(found[name], array, rtol=0, atol=tolerance, err_msg=name)


def train_serially(job):
    """The weights and losses of whole batches in row order, with no slots and no protocol."""
    model, arrays = copy.deepcopy(job.model), copy.deepcopy(initial_weights(job))
    weights, losses = INDArrayWeights(arrays, job.optimizer), []
    starts = list(range(0, len(job.train["x"]), job.batch_size)) * job.epochs
    for step, start in enumerate(starts):
        model.load_state_dict(arrays)
        batch = {name: array[start : start + job.batch_size] for name, array in job.train.items()}
        value, deltas = value_and_grad(job.loss)(model, batch)
        weights.apply({name: delta for name, delta in deltas.items() if delta.any()}, 1, step)
        losses.append(float(value))
    return arrays, losses


class Walker(nn.Module):
    def __init__(self):
        self.place = tapes.Weight(np.zeros(()))


def walk(scores, best):
    """The weight counts the steps, and the validation after step n scores `scores[n]`."""
    return Job(
        model=Walker(),
        loss=lambda model, batch: -model.place,
        metrics=lambda model, batch: {"score": [0, *scores][round(float(model.place.data))]},
        optimizer=optim.SGD(1.0),
        train={"x": np.zeros(4)},
        validation={"x": np.zeros(4)},
        batch_size=4,
        micro_batches=4,
        steps=len(scores),
        best=best,
    )

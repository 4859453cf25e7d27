"""The commands that use a finished run, called in this process."""

import io
import json

import pandas as pd
from typer.testing import CliRunner

from workers.cli import app

JOB_FILE = """
import numpy as np
from parameter_server import optim
from tapes import nn
from workers import Job

def job():
    x = np.linspace(-1, 1, 16, dtype=np.float32).reshape(-1, 1)
    return Job(
        model=nn.Linear(1, 1),
        loss=lambda model, batch: nn.mse_loss(model(batch["x"]), batch["y"]),
        predict=lambda model, batch: {"prediction": model(batch["x"])[:, 0]},
        optimizer=optim.SGD(0.5), train={"x": x, "y": 3 * x + 1}, batch_size=16, steps=40,
    )
"""


def tapefleet(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def trained(source, run, *flags):
    assert tapefleet("train", source, "--workers", 0, "--run-dir", run, *flags).exit_code == 0
    return run


def predicted(*arguments):
    return pd.read_csv(io.StringIO(tapefleet("predict", *arguments, "--output", "-").stdout))


def scored(*arguments):
    return json.loads(tapefleet("evaluate", *arguments, "--json").stdout)["metrics"]

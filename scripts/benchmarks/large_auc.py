"""The driver's memory and the time for an exact AUC over many validation rows."""

import argparse
import resource
import time

import numpy as np

import tapes
from parameter_server import optim
from tapes import nn
from workers import Job, train


def metrics(model, batch):
    """Scores are spread over 0 to 1, and those of clicks over 0.5 to 1.5, so the AUC is 7/8."""
    clicks = batch["click"].astype(np.int64)
    scores = tapes.rng().random(len(clicks), np.float32) + np.float32(0.5) * batch["click"]
    return {"auc": tapes.metrics.auc(scores, clicks)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000_000)
    parser.add_argument("--workers", type=int, default=0)
    given = parser.parse_args()
    clicks = np.resize([True, False, False, False], given.rows)
    job = Job(
        model=nn.Linear(1, 1),
        loss=lambda model, batch: model(np.ones((1, 1), np.float32)).sum(),
        metrics=metrics,
        optimizer=optim.SGD(0.1),
        train={"click": clicks[:4]},
        validation={"click": clicks},
        batch_size=16_384,
        steps=1,
    )
    started = time.perf_counter()
    auc = train(job, workers=given.workers, progress=False).metrics["auc"]
    seconds = time.perf_counter() - started
    gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(f"{given.rows:,} rows: AUC {auc:.5f} in {seconds:.0f} s, {gigabytes:.2f} GB at most")


if __name__ == "__main__":
    main()

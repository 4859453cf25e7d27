"""Ray Tune searches for a learning rate, and each of its trials is a distributed `train`.

    scripts/python scripts/examples/ray_tune.py

Needs `pip install "ray[tune]"`.
"""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from workers import digits, train
from workers.backends.ray.session import ray_session

WORKERS = 2


def trial(config: dict[str, Any]) -> None:
    from ray import tune

    def report(row: dict[str, Any]) -> None:
        if "validation" in row:
            tune.report({"step": row["step"], **row["validation"]})

    job = replace(digits.job(lr=config["lr"]), epochs=config["epochs"])
    result = train(job, workers=config["workers"], on_step=report, progress=False)
    tune.report({"step": result.steps, "fingerprint": result.fingerprint, **result.metrics})


def search(rates: list[float], storage: str | Path, epochs: int = 5, workers: int = WORKERS) -> Any:
    from ray import tune

    # The first bundle is the trial's own, and each of the others takes a worker.
    bundles = tune.PlacementGroupFactory([{"CPU": 1}] * (1 + workers))
    tuner = tune.Tuner(
        tune.with_resources(trial, bundles),
        param_space={"lr": tune.grid_search(rates), "epochs": epochs, "workers": workers},
        tune_config=tune.TuneConfig(metric="accuracy", mode="max"),
        run_config=tune.RunConfig(storage_path=str(storage), verbose=0),
    )
    return tuner.fit()


if __name__ == "__main__":
    # The private Ray that `train` would start: a plain ray.init() contacts cloud metadata
    # addresses. `ray_session` is not public, so on your cluster call ray.init(address="auto").
    with ray_session(cpus=1 + WORKERS), tempfile.TemporaryDirectory() as folder:
        best = search([0.0001, 0.005], folder).get_best_result()
        print(f"lr={best.config['lr']} reached an accuracy of {best.metrics['accuracy']:.3f}")

"""Do stale, compressed and rare updates cost accuracy on Fashion-MNIST?

    python scripts/studies/accuracy.py [DIRECTORY]

Fifteen runs of 15 epochs, in this process; a rerun goes on where the last one stopped. The bytes
are counted in a shorter run of each method on Ray, with shared memory turned off.
"""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

from parameter_server import Async, LocalSGD, compression, optim
from tapes import nn
from workers import Job, readers, simulate, train

DATA = Path("/usr/share/datasets/fashion-mnist")  # Debian's package dataset-fashion-mnist
STEPS = 15 * 235
PUBLISHED_ACCURACY = 0.8833
METHODS = {  # what each changes in the job, and how many times fewer bytes it must push
    "Sync()": ({}, 0),
    "Async(max_staleness=4)": ({"mode": Async(max_staleness=4)}, 0),
    "LowRank(2, half=True)": ({"compression": compression.LowRank(2, half=True)}, 100),
    "Both ways": (
        {
            "compression": compression.LowRank(4, half=True),
            "pull_compression": compression.LowRank(8, half=True),
        },
        50,
    ),
    "LocalSGD(60)": ({"mode": LocalSGD(60)}, 50),
}


def images(part):
    data = readers.read(DATA / f"{part}-images-idx3-ubyte.gz")
    return {"x": data["images"].reshape(len(data["images"]), -1), "y": data["labels"]}


def scores(model, batch):
    return model(batch["x"] / np.float32(255))


def job():
    return Job(
        model=nn.Sequential(
            *(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU()),
            *(nn.Linear(128, 100), nn.ReLU(), nn.Linear(100, 10)),
        ),
        loss=lambda model, batch: nn.cross_entropy(scores(model, batch), batch["y"]),
        metrics=lambda model, batch: {"accuracy": nn.accuracy(scores(model, batch), batch["y"])},
        optimizer=optim.Adam(optim.Cosine(2e-3, STEPS)),
        train=images("train"),
        validation=images("t10k"),
        validate_every=STEPS,
        batch_size=256,
        micro_batches=2,
        steps=STEPS,
    )


def accuracy(method, run_dir):
    result = simulate(method, workers=2, seed=method.seed, run_dir=run_dir, resume=True)
    print(f"{run_dir.name}: {result.metrics['accuracy']:.4f}", file=sys.stderr)
    return result.metrics["accuracy"]


def bytes_per_step(method):
    short = replace(method, steps=120, validation=None, validate_every=None)
    result = train(short, workers=2, transport="ray", progress=False)
    return np.mean([row["bytes_pushed"] for row in result.history])


def main(directory="runs/accuracy"):
    base = job()
    jobs = {name: replace(base, **changes) for name, (changes, _) in METHODS.items()}
    accuracies = {name: [] for name in jobs}
    for seed in range(3):
        for name, method in jobs.items():
            run_dir = Path(directory, f"{name.partition('(')[0]}-{seed}")
            accuracies[name].append(accuracy(replace(method, seed=seed), run_dir))
    pushed = {name: bytes_per_step(method) for name, method in jobs.items()}

    baseline = np.mean(accuracies["Sync()"])
    missed = [] if baseline >= PUBLISHED_ACCURACY else ["Sync()"]
    print("| Method | Accuracy by seed | Mean | Bytes pushed a step | Times fewer |")
    print("|---|---|---|---|---|")
    for name, (_, least_saving) in METHODS.items():
        mean, saving = np.mean(accuracies[name]), pushed["Sync()"] / pushed[name]
        by_seed = ", ".join(f"{each:.4f}" for each in accuracies[name])
        print(f"| `{name}` | {by_seed} | {mean:.4f} | {pushed[name]:,.0f} | {saving:.1f} |")
        if mean < baseline - 0.01 or saving < least_saving:
            missed.append(name)
    return f"Missed the mark: {', '.join(missed)}" if missed else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

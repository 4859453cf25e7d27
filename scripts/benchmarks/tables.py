"""The default table model beside scikit-learn's MLP, and CSV reading beside pyarrow's.

python scripts/benchmarks/tables.py [scores | reading]
"""

import os
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.csv

from workers.readers import read

SEEDS = range(3)
ROUNDS = 5


def scores(folder: Path) -> None:
    """Both sides get the same 75% of the rows, and are scored on the rest."""
    from sklearn import datasets

    print(f"{'table':15}{'ours':>8}{'sklearn':>9}{'lead':>8}")
    for name in ("breast_cancer", "wine", "diabetes"):
        frame = getattr(datasets, f"load_{name}")(as_frame=True).frame
        pairs = [score_both(frame, name == "diabetes", seed, folder) for seed in SEEDS]
        ours, theirs = np.mean(pairs, axis=0)
        print(f"{name:15}{ours:8.3f}{theirs:9.3f}{ours - theirs:+8.3f}")


def score_both(frame: Any, is_regression: bool, seed: int, folder: Path) -> tuple[float, float]:
    from sklearn.model_selection import train_test_split

    from workers import tabular, train
    from workers.data.formats.table import Options
    from workers.tabular.encoding import read_new_rows
    from workers.worker.evaluation import evaluate

    classes = None if is_regression else frame["target"]
    known, unseen = train_test_split(frame, random_state=seed, stratify=classes)
    known.to_csv(folder / "known.csv", index=False)
    unseen.to_csv(folder / "unseen.csv", index=False)
    recipe = tabular.plan(folder / "known.csv", target="target", seed=seed)
    job = tabular.job(recipe)
    model = train(job, workers=0, progress=False).model
    rows, _ = read_new_rows(recipe, folder / "unseen.csv", Options(), labelled=True)
    ours = evaluate(job, model, rows)["r2" if is_regression else "accuracy"]
    return ours, max(sklearn_scores(known, unseen, is_regression, seed))


def sklearn_scores(known: Any, unseen: Any, is_regression: bool, seed: int) -> list[float]:
    """With and without early stopping, so that the peer can be given its better score."""
    from sklearn.compose import TransformedTargetRegressor
    from sklearn.neural_network import MLPClassifier, MLPRegressor
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    found = []
    for stops_early in (False, True):
        network = (MLPRegressor if is_regression else MLPClassifier)(
            early_stopping=stops_early, random_state=seed
        )
        if is_regression:
            network = TransformedTargetRegressor(network, transformer=StandardScaler())
        model = make_pipeline(StandardScaler(), network)
        with warnings.catch_warnings(action="ignore"):  # It warns at its limit of 200 epochs.
            model.fit(known.drop(columns="target"), known["target"])
        found.append(model.score(unseen.drop(columns="target"), unseen["target"]))
    return found


def reading(folder: Path) -> None:
    print(f"{'rows':>10}{'ours s':>9}{'pyarrow s':>11}{'ratio (range)':>20}{'peak MiB':>10}")
    for rows in (100_000, 1_000_000):
        write_table(path := folder / f"{rows}.csv", rows)
        pairs = [
            (seconds(read, path), seconds(pyarrow.csv.read_csv, path)) for _ in range(ROUNDS + 1)
        ]
        del pairs[0]  # the warm-up
        ours, theirs = np.median(pairs, axis=0)
        ratios = [mine / peer for mine, peer in pairs]
        spread = f"{statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"
        print(f"{rows:10,}{ours:9.2f}{theirs:11.2f}{spread:>20}{peak_mebibytes(path):10.0f}")


def write_table(path: Path, rows: int) -> None:
    """Twenty columns: 12 of fractions with gaps, 4 of whole numbers, 3 of words, 1 of dates."""
    rng = np.random.default_rng(0)
    words = pa.array([f"word{number}" for number in range(1000)])
    columns = [
        *(
            pa.array(rng.normal(size=rows).round(6), mask=rng.random(rows) < 0.01)
            for _ in range(12)
        ),
        *(rng.integers(0, 10**5, rows) for _ in range(4)),
        *(words.take(rng.integers(0, most, rows)) for most in (3, 30, 1000)),
        np.datetime64("2020-01-01") + rng.integers(0, 2000, rows),
    ]
    pyarrow.csv.write_csv(pa.table({f"c{n}": column for n, column in enumerate(columns)}), path)


def seconds(reader: Callable[[Path], object], path: Path) -> float:
    start = time.perf_counter()
    reader(path)
    return time.perf_counter() - start


def peak_mebibytes(path: Path) -> float:
    """What one read adds, at its peak, to a fresh process that has read a small file."""
    write_table(small := path.with_name("small.csv"), 100)
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        pool.submit(seconds, read, small).result()
        process = pool.submit(os.getpid).result()
        sizes = [psutil.Process(process).memory_info().rss]
        task = pool.submit(seconds, read, path)
        while not task.done():
            sizes.append(psutil.Process(process).memory_info().rss)
            time.sleep(0.002)
    return (max(sizes) - sizes[0]) / 2**20


if __name__ == "__main__":
    parts = {"scores": scores, "reading": reading}
    if not set(sys.argv[1:]) <= parts.keys():
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as directory:
        for part in sys.argv[1:] or parts:
            parts[part](Path(directory))

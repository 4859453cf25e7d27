"""One row's latency in Tapefleet, and as its ONNX export in onnxruntime, on one thread.

    scripts/python scripts/benchmarks/latency.py

The models are the examples'. The DeepFM is first trained on a small log, to fill its tables.
"""

import argparse
import statistics
import tempfile
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import tapes
from scripts.benchmarks import timing
from scripts.examples import click_logs, recommender, transformer
from tapes import nn
from tapes.devices.threads import using_threads
from tapes.export.examples import Example
from tapes.export.files import as_feed, open_session
from workers import digits, readers, train

Subject = tuple[nn.Module, Any, list[str]]  # a model, one row, and the text of its ids


def deepfm(folder: Path, log_rows: int) -> Subject:
    (log,) = click_logs.write_logs(folder / "logs", days=1, rows=log_rows)
    rows = readers.stream(log)
    result = train(recommender.job(rows), workers=0, run_dir=folder / "run", progress=False)
    batch = rows[np.arange(len(rows))]
    with_tags = np.flatnonzero(np.diff(batch["tags"].offsets))[:1]
    return result.model, rows[with_tags], list(filter(None, {*batch["site"], *batch["device"]}))


def contenders(subject: Subject, path: Path) -> dict[str, Callable[[], Any]]:
    model, row, texts = subject
    tapes.to_onnx(model.eval(), row, path, texts=texts)
    session, arrays = open_session(path, threads=1), Example(row, {}).arrays
    feed = {each.name: as_feed(arrays[each.name]) for each in session.get_inputs()}
    np.testing.assert_allclose(session.run(None, feed)[0], model(row), rtol=1e-4, atol=1e-4)
    return {
        "Tapefleet": partial(model, row),
        "Tapefleet, compiled": partial(tapes.compile(model), row),
        "onnxruntime": partial(session.run, None, feed),
    }


def microseconds(calls: dict[str, Callable[[], Any]], count: int, rounds: int) -> dict[str, str]:
    def measure(name: str) -> float:
        return 1e6 * statistics.median(timeit.repeat(calls[name], number=1, repeat=count))

    timing.alternate(list(calls), measure, 1)  # to trace, and to load kernels
    return {k: timing.spread(v) for k, v in timing.alternate(list(calls), measure, rounds).items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=timing.positive, default=1000, help="in each round")
    parser.add_argument("--rounds", type=timing.positive, default=5)
    parser.add_argument("--log-rows", type=timing.positive, default=100_000)
    flags = parser.parse_args()
    timing.print_machine("onnx", "onnxruntime")
    rng, rows = np.random.default_rng(0), {}
    with tempfile.TemporaryDirectory() as folder:
        subjects: dict[str, Subject] = {
            "DeepFM, 13 dynamic tables": deepfm(Path(folder), flags.log_rows),
            "digits": (digits.job().model, rng.random((1, 64), np.float32), []),
            "transformer": (transformer.job().model, rng.integers(256, size=(1, 64)), []),
        }
        with using_threads(1):
            for name, subject in subjects.items():
                calls = contenders(subject, Path(folder, "model.onnx"))
                rows[name] = microseconds(calls, flags.calls, flags.rounds)
    timing.print_table(
        "Microseconds for one row: the median and range of the rounds' medians", rows
    )


if __name__ == "__main__":
    main()

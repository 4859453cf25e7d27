"""The recommender example beside TorchRec, from Parquet files to updated weights.

    scripts/python scripts/benchmarks/deepfm.py

All train the same model with the same optimizers for one pass over a day's log, and are scored on
the next day's. The time runs from the first read to the last update, so it includes the loading of
kernels in our new actors. The second half of the steps is also timed alone.

TorchRec asks for FBGEMM's CUDA build, so it is no extra of ours. Beside the `peers` extra:

    pip install --no-deps torchrec==1.8.0 fbgemm-gpu-cpu==1.8.0
    pip install iopath pyre-extensions scikit-learn tensordict torchmetrics tqdm
"""

import argparse
import importlib
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from scripts.benchmarks import contenders, timing
from scripts.benchmarks.contenders import WORKERS, Side
from scripts.examples import click_logs, recommender
from workers import readers, train
from workers.worker.evaluation import evaluate

READ = [*recommender.IDS, "tags", "price", "position", "click"]


class Outcome(NamedTuple):
    rows_a_second: float
    late_rows_a_second: float  # in the second half of the steps
    other_seconds: float  # to start and to end, not counting the scoring
    auc: float
    log_loss: float


def ours(logs: Path, test: Path, batch_size: int, *, slots: int, **where: Any) -> Outcome:
    began = time.perf_counter()
    job = recommender.job(readers.stream(logs, READ), batch_size=batch_size)
    job.micro_batches = slots
    with tempfile.TemporaryDirectory() as folder:
        result = train(job, run_dir=Path(folder, "run"), compile=True, progress=False, **where)
        whole, ends = time.perf_counter() - began, [row["seconds"] for row in result.history]
        scores = evaluate(job, result.model, test)
    return Outcome(*rates(ends, batch_size), whole - ends[-1], scores["auc"], scores["loss"])


def rates(ends: list[float], batch_size: int) -> tuple[float, float]:
    """Rows a second in all the steps and in the second half, from the time that each ended."""
    half = len(ends) // 2
    return len(ends) * batch_size / ends[-1], half * batch_size / (ends[-1] - ends[-1 - half])


def theirs(*arguments: Any, **options: Any) -> Outcome:
    """Only the peer's own processes import PyTorch."""
    peer = importlib.import_module("scripts.benchmarks.deepfm_peer")
    return Outcome(*peer.take_turn(*arguments, **options))


class Contender(NamedTuple):
    heading: str
    start: Callable[[ExitStack], Side]
    take_turn: Callable[..., Outcome]


_on_workers = partial(ours, slots=WORKERS, workers=WORKERS, threads=1)
_compiled = partial(theirs, is_compiled=True)
OURS = {
    "ours": Contender("2 workers", contenders.on_ray, _on_workers),
    "shards": Contender("2 workers, 2 servers", contenders.on_ray, partial(_on_workers, servers=2)),
    "local": Contender(
        "workers=0", contenders.in_one_process, partial(ours, slots=1, workers=0, threads=WORKERS)
    ),
}
PEERS = {
    "torchrec": Contender("TorchRec, 2 threads", contenders.threaded_pytorch, theirs),
    "inductor": Contender("TorchRec, 2 threads, compiled", contenders.threaded_pytorch, _compiled),
    "sharded": Contender("TorchRec, 2 ranks", contenders.ddp, theirs),
    "sharded-inductor": Contender("TorchRec, 2 ranks, compiled", contenders.ddp, _compiled),
}
CONTENDERS = OURS | PEERS


def report(outcomes: dict[str, list[Outcome]]) -> None:
    def compared(name: str, field: str, heading: str) -> dict[str, str]:
        speeds = {who: [getattr(each, field) for each in turns] for who, turns in outcomes.items()}
        cells = {heading: f"{statistics.median(speeds[name]):,.0f}"}
        if peers := [speeds[who] for who in outcomes if who in PEERS]:
            best = max(peers, key=statistics.median)
            cells[f"{heading}, over the best peer"] = timing.ratio(speeds[name], best)
        return cells

    rows = {}
    for name, turns in outcomes.items():
        median = Outcome(*map(statistics.median, zip(*turns, strict=True)))
        rows[CONTENDERS[name].heading] = {
            **compared(name, "rows_a_second", "rows a second"),
            **compared(name, "late_rows_a_second", "second half"),
            "AUC": f"{median.auc:.4f}",
            "log loss": f"{median.log_loss:.4f}",
            "start and end, s": f"{median.other_seconds:.1f}",
        }
    timing.print_table("Medians over the rounds:", rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--files", type=timing.positive, default=8, help="of 262,144 rows each")
    parser.add_argument("--batch-size", type=timing.positive, default=4096)
    parser.add_argument("--rounds", type=timing.positive, default=3)
    flags = parser.parse_args()
    has_peers = bool(PEERS.keys() & flags.contenders)
    timing.print_machine("pyarrow", *["torch", "torchrec"] * has_peers)

    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (logs,) = click_logs.write_logs(folder / "logs", 1, flags.files * click_logs.FILE_ROWS)
        small, test = click_logs.write_logs(folder / "small", 2, click_logs.FILE_ROWS, seed=1)
        sides: dict[object, Side] = {}

        def play(name: str, data: Path = logs) -> Outcome:
            _, start, take_turn = CONTENDERS[name]
            if start not in sides:
                sides[start] = start(stack)
            outcome = sides[start].run(partial(take_turn, data, test, flags.batch_size))
            print(f"{name}, {data.parent.name}: {outcome}", file=sys.stderr)
            return outcome

        for name in flags.contenders:  # so that each has compiled what it needs
            play(name, small)
        outcomes = timing.alternate(flags.contenders, play, flags.rounds)
    report(outcomes)


if __name__ == "__main__":
    main()

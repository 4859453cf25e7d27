"""Run the real trainer through seeded schedules of faults, on a virtual clock.

    python scripts/schedules.py 10000      # seeds 0 to 9,999
    python scripts/schedules.py --seed 42  # replay one, with its recoveries and its traceback

A seed decides the job, the cluster, and every dropped, repeated or delayed frame, freeze and crash:
of a worker, a relay, a server, a whole node or the driver. Most schedules cut the weights
into buckets, so those faults also fall between two buckets, and in mid-pass.
"""

import argparse
import contextvars
import logging
import random
import sys
import tempfile
import time
import traceback
import warnings
from collections import defaultdict
from contextlib import nullcontext, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from parameter_server import Async, INDArrayWeights, LocalSGD, compression, optim
from parameter_server.protocol.messages import Command, Commit, Frame, Lease, NodeLease, Push, Work
from parameter_server.protocol.serialization import Delivery
from tapes import current_step, nn, no_grad, value_and_grad
from workers import Best, Job, Result, train
from workers.backends.simulated import Conditions, SimulatedBackend
from workers.data.sampling import BatchSampler
from workers.driver.run import Launcher, run_job
from workers.driver.supervisor import Controls
from workers.plan import Plan
from workers.worker.worker_io import WorkerIO

ROWS, BATCH_SIZE, SLOTS, STEPS = 25, 10, 5, 5  # an epoch's last batch is short
MOST_CRASHES = 3  # in one driver's life; more of them in one place rightly end a run
NODE_FAILURES = 0.3  # the chance that a process's death is that of its whole node
BUCKET_BYTES = None, 1, 1, 100  # one bucket, one for each weight, or one for each layer
DEADLINE = 3600.0  # virtual seconds, after which a run counts as hung


def _loss(model: Any, batch: Any) -> Any:
    return np.square(model(batch["x"]) - batch["y"]).mean()


def _loss_of_two_tables(model: Any, batch: Any) -> Any:
    """One has a row limit, and so lies on one shard. The other is spread over all."""
    limited, unlimited, head = model
    return _loss(lambda x: head(limited(x) + unlimited(x)), batch)


def _taking_turns(model: Any, batch: Any) -> Any:
    """Each step holds one layer still, and reports a term of its own."""
    idle = current_step() % 2
    with no_grad(model[idle]):
        fit = _loss(model, batch)
    return {"loss": fit / (1 + current_step()), f"fit {idle}": fit}


def _padded(rows: list[Any]) -> dict[str, np.ndarray]:
    x = [np.pad(row["x"], (0, 3 - len(row["x"]))) for row in rows]
    return {"x": np.stack(x), "y": np.stack([row["y"] for row in rows])}


def _steered(x: np.ndarray, y: np.ndarray) -> dict[str, Any]:
    """Validation scores an average, and every result after the first cuts the rate."""
    rate = optim.ReduceOnPlateau(0.05, "step", factor=0.5, patience=0)
    return {
        "optimizer": optim.chain(optim.Adam(rate), optim.ClipByGlobalNorm(0.1)),
        "metrics": lambda model, batch: {"step": current_step()},
        "validation": {"x": x[:5], "y": y[:5]},
        "validate_every": 1,
        "ema": 0.5,
    }


def _dense(*between: nn.Module) -> nn.Module:
    return nn.Sequential(nn.Linear(3, 4), *between, nn.Linear(4, 2))


def _clipped_twice() -> Any:
    clips = optim.ClipByGlobalNorm(0.5), optim.ClipByGlobalNorm(0.1)
    return optim.chain(clips[0], optim.Adam(1.0), clips[1])


class _Keyed(nn.Module):
    def __init__(self) -> None:
        self.sites = nn.DynamicEmbedding(2, std=1, min_count=2, steps_to_live=2)
        self.tags = nn.DynamicEmbeddingBag(2, std=1, max_rows=8)
        self.head = nn.Linear(2, 2)

    def forward(self, site: Any, tags: Any) -> Any:
        return self.head(self.sites(site) + self.tags(tags))


def _keyed_loss(model: nn.Module, batch: Any) -> Any:
    return np.square(model(batch["site"], batch["tags"]) - batch["y"]).mean()


@cache
def _logs() -> tempfile.TemporaryDirectory[str]:
    """Three days of text, nulls and lists, in row groups of four. The cache keeps the folder."""
    folder, rng = tempfile.TemporaryDirectory(), np.random.default_rng(0)
    table = pa.table(
        {
            "site": rng.choice(np.array([None, *"abcde"]), ROWS),
            "tags": [2**60 + rng.integers(12, size=size) for size in rng.integers(4, size=ROWS)],
            "y": pa.FixedSizeListArray.from_arrays(rng.standard_normal(2 * ROWS, np.float32), 2),
        }
    )
    for day in range(3):
        pq.write_table(table[day::3], f"{folder.name}/day-{day}.parquet", row_group_size=4)
    return folder


def make_job(kind: str) -> Job:
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((ROWS, 3), np.float32), rng.standard_normal((ROWS, 2), np.float32)
    changes: dict[str, Any] = {}
    match kind:
        case "dropout":
            changes = {"model": _dense(nn.Dropout(0.2))}
        case "batch norm":
            x, y = x[:20], y[:20]
            changes = {"model": _dense(nn.BatchNorm1d(4))}
        case "two clips":
            changes = {"optimizer": _clipped_twice()}
        case "best":
            changes = {"validation": {"x": x[:5], "y": -y[:5]}, "best": Best(), "validate_every": 2}
        case "skipped":
            x[4] = np.nan
            changes = {"on_nonfinite": "skip", "compression": compression.TopK(0.5)}
        case "sparse":
            x = rng.integers(11, size=(ROWS, 3))
            changes = {
                "model": nn.Sequential(nn.EmbeddingBag(11, 3, sparse=True), nn.Linear(3, 2)),
                "optimizer": optim.chain(optim.ClipByGlobalNorm(0.5), optim.Adagrad(0.1)),
                "validation": {"x": x[:3], "y": y[:3]},
            }
        case "stream":
            logs = _logs().name
            changes = {"model": _Keyed(), "loss": _keyed_loss, "train": logs, "validation": logs}
        case "dynamic":
            x = (rng.integers(24, size=(ROWS, 3)) - 12) << 58
            table = nn.DynamicEmbeddingBag(3, std=1, min_count=2, steps_to_live=2, max_rows=12)
            changes = {
                "model": nn.ModuleList([table, nn.DynamicEmbeddingBag(3), nn.Linear(3, 2)]),
                "loss": _loss_of_two_tables,
                "optimizer": optim.chain(optim.ClipByGlobalNorm(0.5), optim.RowWiseAdagrad(0.1)),
                "validation": {"x": x[:3] + 1, "y": y[:3]},
            }
        case "residuals":
            changes = {"compression": compression.TopK(0.3)}
        case "half":
            changes = {"compression": compression.Half()}
        case "pulls":
            x[4] = np.nan
            changes = {"pull_compression": compression.TopK(0.1), "on_nonfinite": "skip"}
        case "damped async":
            changes = {"mode": Async(max_staleness=5, damping=0.5)}
        case "local":
            changes = {"mode": LocalSGD(2, optim.SGD(0.7, momentum=0.9))}
        case "async":
            changes = {"mode": Async(), "validation": {"x": x[:3], "y": y[:3]}}
        case "bounded async":
            changes = {"mode": Async(max_staleness=2), "optimizer": _clipped_twice()}
        case "steered":
            changes = _steered(x, y)
        case "steered local":
            changes = _steered(x, y) | {"mode": LocalSGD(2)}
        case "steered pulls":
            changes = _steered(x, y) | {"pull_compression": compression.TopK(0.1)}
        case "turns":
            changes = {"loss": _taking_turns, "pull_compression": compression.TopK(0.1)}
        case "collated":
            rows = [{"x": x[n, : 1 + n % 3], "y": y[n]} for n in range(ROWS)]
            changes = {"train": rows, "validation": rows[:3], "collate": _padded}
    usual = {"model": _dense(), "optimizer": optim.Adam(0.05), "train": {"x": x, "y": y}}
    sizes = {"batch_size": BATCH_SIZE, "steps": STEPS, "micro_batches": SLOTS}
    return Job(**usual | sizes | {"loss": _loss} | changes)


KINDS = (
    *("dropout", "batch norm", "two clips", "best", "skipped", "sparse", "stream"),
    *("residuals", "local", "async", "bounded async"),
    *("pulls", "damped async", "dynamic"),
    *("steered", "steered local", "steered pulls", "turns", "collated", "half"),
)


class DriverCrash(BaseException):
    pass


class CheckedBackend(SimulatedBackend):
    """Kills its driver and whole nodes too, and checks the frames that go by."""

    def __init__(self, plan: Plan, workers: int, conditions: Conditions, life: float) -> None:
        """The driver dies after `life` calls to the backend."""
        super().__init__(plan, workers, conditions, most_crashes=MOST_CRASHES)
        self._life = life
        self._commands: dict[tuple[int, int], Any] = {}
        self._works: dict[tuple[int, int], Work] = {}
        self._served: set[tuple[int, int, str]] = set()
        self._applied: defaultdict[tuple[int, Work], set[int]] = defaultdict(set)

    def wait(self, seconds: float) -> Any:
        assert self.now() < DEADLINE, "the run hangs"
        self._age()
        return super().wait(seconds)

    def call(self, shard: int, method: str, *arguments: Any) -> Any:
        self._age()
        return super().call(shard, method, *arguments)

    def replace(self, address: str, cause: str) -> None:
        victims = [address]
        if self._nodes and cause == "died" and self._happens(NODE_FAILURES):
            everyone = {*self._workers, *self._relays, *self._machines, address}
            victims = sorted(each for each in everyone if self._nodes[each] == self._nodes[address])
        for victim in victims:
            super().replace(victim, cause)

    def _lay_out(self, plan: Plan, conditions: Conditions) -> None:
        if bucket_bytes := random.Random(conditions.seed).choice(BUCKET_BYTES):
            plan.lay_out_for_network(1, -(-bucket_bytes // plan.layout.shards))

    def _io(self, worker: str) -> WorkerIO:
        """Most workers really wait for weights in mid-pass, as they do on Ray."""
        io = super()._io(worker)

        def send(outbox: Any) -> None:
            if any(Push in map(type, messages) for messages in outbox.values()):
                io.send(outbox)
            else:
                self._post(worker, outbox)

        receive = partial(self._receive, worker) if self._happens(0.75) else None
        return io._replace(send=send, receive=receive)

    def _receive(self, worker: str, seconds: float) -> list[Delivery]:
        """Run the rest of the cluster from inside the worker's pass."""
        until = self._clock + seconds
        self._computing.add(worker)
        try:
            while not self._inboxes[worker] and self._timeline and self._timeline[0][0] <= until:
                contextvars.Context().run(self._advance)
        finally:
            self._computing.discard(worker)
        if not (deliveries := self._inboxes.pop(worker)):
            self._clock = max(self._clock, until)
        self._at(self._clock, partial(self._run, worker))  # it may have missed its alarm
        return deliveries

    def _age(self) -> None:
        self._life -= 1
        if self._life < 0:
            raise DriverCrash

    def _transmit(self, address: str, frame: Frame) -> None:
        for message in frame.messages:
            if isinstance(message, Lease):
                self._works[frame.generation, message.update] = message.work
            elif isinstance(message, NodeLease):
                served = frame.generation, message.lease.update, address
                assert served not in self._served, f"{address} gets an update twice"
                self._served.add(served)
            elif isinstance(message, Command):
                self._check(frame.generation, *message)
        super()._transmit(address, frame)

    def _check(self, generation: int, number: int, action: Any) -> None:
        first = self._commands.setdefault((generation, number), action)
        assert first == action, f"the shards' logs differ at entry {number}"
        if isinstance(action, Commit) and action.closed:
            work = self._works[generation, action.update]
            self._applied[generation, work].add(number)
            assert len(self._applied[generation, work]) == 1, f"{work} is applied twice"


def _cluster(rng: random.Random, is_last: bool) -> Launcher:
    def sometimes(most: float) -> float:
        return rng.choice([0, most * rng.random()])

    workers, servers = rng.randint(1, 6), rng.randint(1, 4)
    conditions = Conditions(
        seed=rng.getrandbits(32),
        nodes=rng.choice([None, 2, 2, 3]),
        slot_seconds=rng.choice([0.01, 0.1, 0.5]),
        jitter=rng.random(),
        latency=rng.choice([1e-4, 0.02]),
        restart_seconds=rng.choice([0.01, 2.0]),
        stragglers={0: rng.choice([1, 1, 8])},
        worker_failures=sometimes(0.15),
        server_failures=sometimes(0.02),
        freezes=sometimes(0.1),
        drops=sometimes(0.08),
        repeats=sometimes(0.3),
        delays=sometimes(0.2),
    )
    life = float("inf") if is_last else rng.expovariate(1 / 40)
    return Launcher(
        workers, servers, lambda plan: nullcontext(CheckedBackend(plan, workers, conditions, life))
    )


def run_schedule(seed: int) -> Result:
    """Raises if the schedule breaks an invariant or changes a bit."""
    rng = random.Random(seed)
    kind = KINDS[seed % len(KINDS)]
    job, controls = make_job(kind), Controls(checkpoint_every=rng.choice([None, 2, 3]))
    in_memory = "/dev/shm" if Path("/dev/shm").is_dir() else None  # where syncing costs nothing
    with tempfile.TemporaryDirectory(dir=in_memory) as run_dir, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of idle workers, and of the NaN
        for crashes_left in range(rng.choice([0, 0, 1, 2]), -1, -1):
            with suppress(DriverCrash):
                launcher = _cluster(rng, is_last=not crashes_left)
                result = run_job(job, launcher, controls, run_dir, resume=True)
        _check_result(kind, job, result)
    return result


@cache
def _undisturbed(kind: str) -> Result:
    return train(make_job(kind), workers=0, progress=False)


def _check_result(kind: str, job: Job, result: Result) -> None:
    def column(history: list[dict[str, Any]], name: str) -> str:
        return repr([row.get(name) for row in history])  # as text, since NaN is not NaN

    clean, is_async = _undisturbed(kind), isinstance(job.mode, Async)
    in_order = "loss", "terms", "grad_norm", "validation", "skipped", "table_rows"
    for name in "step", "samples", "lr", *(() if is_async else in_order):
        assert column(result.history, name) == column(clean.history, name), f"{name} differs"
    if not is_async:
        assert result.fingerprint == clean.fingerprint, "the weights differ"
        return
    updates = [tuple(update) for row in result.history for update in row["updates"]]
    everything = [(step + 1, slot) for step in range(STEPS) for slot in range(SLOTS)]
    assert sorted(update[:2] for update in updates) == everything, "a slot is lost or repeated"
    assert max(update[2] for update in updates) <= job.mode.staleness_bound, "too stale"
    for name, array in _serially(job, updates).items():
        assert array.tobytes() == result.weights[name].tobytes(), f"{name} differs"


def _serially(job: Job, updates: list[tuple[int, ...]]) -> dict[str, np.ndarray]:
    """The weights that these asynchronous updates give, with no protocol involved."""
    model, batches = make_job("async").model, BatchSampler(Plan(job, SLOTS, 1, 1).job, SLOTS)
    arrays = {name: each.initial(job.seed, name) for name, each in model.named_weights().items()}
    weights, versions = INDArrayWeights(arrays, job.optimizer), []
    for step, slot, staleness in updates:
        versions.append({name: array.copy() for name, array in arrays.items()})
        model.load_state_dict(versions[-1 - staleness])
        rows = batches.rows(step - 1, slot)
        batch = batches.load(rows, step - 1, slot)
        _, deltas = value_and_grad(lambda m, b, count: _loss(m, b) * count)(model, batch, len(rows))
        damping = job.mode.damping
        weights.apply(deltas, BATCH_SIZE / SLOTS if damping else len(rows), step - 1)
        for name, old in versions[-1].items() if damping and staleness else ():
            arrays[name][...] = old + (arrays[name] - old) * (1 / (1 + damping * staleness))
    return arrays


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("count", type=int, nargs="?", default=1000, help="how many schedules")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--seed", type=int, help="replay this schedule alone")
    arguments = parser.parse_args()
    if arguments.seed is not None:
        print(f"Seed {arguments.seed} passes: {run_schedule(arguments.seed).fingerprint}")
        return 0
    logging.getLogger("tapefleet").setLevel(logging.ERROR)
    failed, started = 0, time.process_time()
    for seed in range(arguments.first, arguments.first + arguments.count):
        try:
            run_schedule(seed)
        except Exception as error:
            failed += 1
            cause = traceback.format_exception_only(error)[0].strip()
            print(f"--seed {seed} ({KINDS[seed % len(KINDS)]}): {cause}", flush=True)
    print(
        f"{arguments.count - failed:,} of {arguments.count:,} schedules passed, "
        f"in {time.process_time() - started:,.0f} s of processor time."
    )
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())

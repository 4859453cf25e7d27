"""Training with tables keyed by raw ids."""

import json
import warnings
from collections import Counter

import numpy as np
import pytest
from typer.testing import CliRunner

from parameter_server import Async, optim
from tapes import nn
from tapes.nn.keys import MISSING, keys_of
from tests.workers.jobs import assert_close, column, simulate_crashes, small_job, train_here
from workers import Best, Job, load, simulate, train
from workers.cli import app


class Clicks(nn.Module):
    """Every kind of table, and one of them read twice."""

    def __init__(self):
        self.users = nn.DynamicEmbedding(4, std=0.3)
        self.sites = nn.DynamicEmbedding(4, std=0.3, min_count=2, steps_to_live=2, max_rows=6)
        self.tags = nn.DynamicEmbeddingBag(4, std=0.3, max_rows=9)
        self.head = nn.Linear(4, 3)

    def forward(self, batch):
        users = self.users(batch["user"]) * self.users(batch["tags"][:, 0])
        return self.head(users + self.sites(batch["site"]) + self.tags(batch["tags"]))


def loss(model, batch):
    return nn.cross_entropy(model(batch), batch["y"])


def clicks(count, seed=0):
    ids = np.random.default_rng(seed).zipf(1.2, (count, 4)) % 60
    sites = np.array([f"site {each}" if each % 5 else None for each in ids[:, 1]])
    users = ids[:, 0].astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    return {"user": users, "site": sites, "tags": ids[:, 2:] - 5, "y": ids[:, 0] % 3}


def clicks_job(**changes):
    rules = optim.groups({"users.*": optim.RowWiseAdagrad(0.1), "*": optim.Adam(0.05)})
    settings = {
        "model": Clicks(),
        "loss": loss,
        "metrics": None,
        "optimizer": optim.chain(optim.L2(0.01), optim.ClipByGlobalNorm(0.2), rules),
        "train": clicks(120),
        "validation": clicks(9, seed=1),
        "batch_size": 24,
        "micro_batches": 3,
        "steps": 8,
    }
    return small_job(**settings | changes)


def outcome(result):
    return result.fingerprint, result.metrics, column(result, "table_rows")


@pytest.fixture(scope="module")
def expected():
    return train_here(clicks_job())


class Decaying:
    """A user's rule, whose state starts from the row."""

    elementwise = True

    def init(self, weight):
        return {"memory": 2 * weight + 1}

    def update(self, delta, state, weight, step):
        state["memory"] = state["memory"] / 2 + delta
        return state["memory"] / 8


def by_the_rules(batches, first_row, min_count=1, steps_to_live=None):
    """Dicts in place of the table. The loss is the mean squared distance of a row from ones."""
    rows, memories, counts, last_seen, sizes = {}, {}, Counter(), {}, []
    for step, batch in enumerate(batches):
        for key, times in Counter(batch.tolist()).items():
            counts[key], last_seen[key] = counts[key] + times, step
            learns = key in rows or min_count == 1
            if key not in rows and counts[key] >= min_count:
                rows[key], memories[key] = first_row(key), 2 * first_row(key) + 1
            if learns:
                memories[key] = memories[key] / 2 + 2 * (rows[key] - 1) * times / len(batch)
                rows[key] = rows[key] - memories[key] / 8
        for key in [k for k in last_seen if step - last_seen[k] >= (steps_to_live or np.inf)]:
            del counts[key], last_seen[key]
            rows.pop(key, None)
        sizes.append(len(rows))
    return rows, sizes


def pulling_job(batches, optimizer=None, **settings):
    """Each row is pulled towards ones."""
    return Job(
        model=nn.ModuleDict({"t": nn.DynamicEmbedding(3, std=1, **settings)}),
        loss=lambda model, batch: np.square(model["t"](batch["x"]) - 1).sum(axis=1).mean(),
        optimizer=optimizer or Decaying(),
        train={"x": batches.ravel()},
        batch_size=batches.shape[1],
        micro_batches=2,
        steps=len(batches),
        shuffle=False,
    )


@pytest.mark.parametrize(
    "settings", [{}, {"min_count": 3}, {"steps_to_live": 2}, {"min_count": 2, "steps_to_live": 3}]
)
def test_admission_and_expiry_follow_their_rules(settings):
    batches = (np.random.default_rng(0).integers(900, size=(12, 300)) - 450) << 54
    result = train_here(pulling_job(batches, **settings), servers=3)
    fresh = pulling_job(batches).model["t"]
    rows, sizes = by_the_rules(batches, lambda key: np.asarray(fresh([key]))[0], **settings)
    assert result.weights["t.keys"].tolist() == sorted(rows)
    assert_close(result.weights, {"t.weight": [rows[key] for key in sorted(rows)]}, 1e-5)
    assert column(result, "table_rows") == [{"t": size} for size in sizes]


def test_a_full_table_drops_the_keys_unseen_longest():
    batches = np.array([[1, 2], [3, 4], [1, 5], [6, 6], [3, 7]])
    result = train_here(pulling_job(batches, max_rows=5), servers=2)
    assert result.weights["t.keys"].tolist() == [1, 3, 5, 6, 7]
    assert [row["t"] for row in column(result, "table_rows")] == [2, 4, 5, 5, 5]
    crowded = train_here(pulling_job(np.arange(40).reshape(2, 20), max_rows=3))
    assert len(keys := crowded.weights["t.keys"]) == 3 and keys.min() >= 20


def test_a_large_limit_holds_on_any_shards_and_spares_the_keys_in_use():
    batches = np.arange(16 * 3000).reshape(16, 3000)
    batches[:, :100] = batches[0, :100]
    job = pulling_job(batches, optim.SGD(0.1), max_rows=13_000, steps_to_live=640)
    one, four = (train_here(job, servers=servers) for servers in (1, 4))
    assert outcome(one) == outcome(four)
    sizes = [row["t"] for row in column(one, "table_rows")]
    assert max(sizes) <= 13_000 and sizes[-1] == len(one.weights["t.keys"]) > 12_000
    assert np.isin(batches[-4:], one.weights["t.keys"]).all()


def test_it_trains_as_a_fixed_table_of_the_same_rows_does():
    ids = np.random.default_rng(0).zipf(1.3, (6, 50)) % 30
    dynamic, fixed = (pulling_job(ids, optim.RowWiseAdagrad(0.3)) for _ in "ab")
    start = np.asarray(dynamic.model["t"](np.arange(30)))
    fixed.model = nn.ModuleDict({"t": nn.Embedding.from_pretrained(start, False, sparse=True)})
    ours, theirs = (train_here(job, servers=2).weights for job in (dynamic, fixed))
    assert ours["t.weight"].tobytes() == theirs["t.weight"][np.unique(ids)].tobytes()


@pytest.mark.parametrize("servers", [1, 2, 5])
def test_any_workers_and_shards_give_one_outcome(expected, servers):
    assert outcome(simulate(clicks_job(), workers=3, servers=servers)) == outcome(expected)


def test_crashes_change_no_bit(expected):
    result = simulate_crashes(clicks_job(), workers=2, servers=2, checkpoint_every=2)
    assert outcome(result) == outcome(expected)


def test_a_run_resumes_onto_other_numbers_of_shards(tmp_path, expected):
    for steps, servers in (1, 4), (4, 1), (5, 2), (8, 3):
        result = train_here(clicks_job(steps=steps), servers=servers, run_dir=tmp_path, resume=True)
    assert outcome(result) == outcome(expected)


def test_other_limits_make_another_job(tmp_path):
    batches = np.arange(8).reshape(2, 4)
    train_here(pulling_job(batches, min_count=2), run_dir=tmp_path)
    with pytest.raises(ValueError, match=r"min_count=2.* and is now .*min_count=3"):
        train_here(pulling_job(batches, min_count=3), run_dir=tmp_path, resume=True)


def test_compiling_changes_no_bit(expected):
    with warnings.catch_warnings(action="error"):
        assert outcome(train_here(clicks_job(), compile=True)) == outcome(expected)


def test_a_skipped_step_leaves_the_table_as_it_was():
    job = pulling_job(np.array([[1, 2], [3, 4], [5, 1]]))
    usual, job.on_nonfinite = job.loss, "skip"
    job.loss = lambda model, batch: usual(model, batch) * (np.nan if 3 in batch["x"] else 1)
    result = train_here(job, servers=2)
    assert result.weights["t.keys"].tolist() == [1, 2, 5]
    assert [row["t"] for row in column(result, "table_rows")] == [2, 2, 3]


def test_the_result_is_the_model_that_was_validated(expected):
    job = clicks_job()
    for model in expected.model, load(expected.run_dir, job).model:
        assert float(loss(model, job.validation)) == pytest.approx(expected.metrics["loss"])
        assert not model.users(np.array(["a stranger"])).any()
    users = np.unique(
        keys_of(np.append(job.train["user"], job.train["tags"][:, 0].view(np.uint64)))
    )
    assert np.array_equal(expected.model.users.keys, users)  # and validation added none
    assert expected.model.state_dict().keys() == expected.weights.keys()


def test_best_keeps_the_table_of_its_step():
    job = pulling_job(np.arange(12).reshape(3, 4))
    job.validation, job.validate_every, job.best = {"x": np.array([-1])}, 1, Best()
    assert train_here(job).weights["t.keys"].tolist() == [0, 1, 2, 3]


def test_status_shows_the_rows(expected):
    rows = {name: len(expected.weights[f"{name}.keys"]) for name in ("users", "sites", "tags")}
    assert expected.history[-1]["table_rows"] == rows
    status = CliRunner().invoke(app, ["status", str(expected.run_dir), "--json"])
    assert json.loads(status.stdout)["table_rows"] == rows
    text = CliRunner().invoke(app, ["status", str(expected.run_dir)]).stdout
    assert f"users {rows['users']}, sites {rows['sites']}" in text


def test_given_frozen_shared_and_unused_tables(expected):
    job = clicks_job(model=expected.restore(Clicks()), train=clicks(24, seed=5), steps=2)
    job.model.sites.freeze()
    job.model.twin, job.model.idle = job.model.users, nn.DynamicEmbedding(2)
    weights = (result := train_here(job, servers=3)).weights
    for name in "sites.keys", "sites.weight":
        assert np.array_equal(weights[name], expected.weights[name])
    assert weights["idle.keys"].shape == (0,) and weights["idle.weight"].shape == (0, 2)
    assert np.array_equal(weights["twin.keys"], weights["users.keys"])
    used = np.append(keys_of(job.train["user"]), job.train["tags"][:, 0])
    resting = np.setdiff1d(expected.model.users.keys, used)
    assert len(resting) and np.array_equal(
        result.model.twin(resting), expected.model.users(resting)
    )


JOB_FILE = """
import numpy as np
from parameter_server import optim
from tapes import nn
from workers import Job, readers

def scores(model, batch):
    return model["user"](batch["user"])[:, 0] + model["site"](batch["site"])[:, 0]

def job():
    return Job(
        model=nn.ModuleDict({name: nn.DynamicEmbedding(1, std=0) for name in ("user", "site")}),
        loss=lambda model, batch: np.square(scores(model, batch) - batch["y"]).mean(),
        predict=lambda model, batch: {"score": scores(model, batch)},
        optimizer=optim.SGD(1.0),
        train=readers.read("log.csv"),
        batch_size=4,
        steps=1,
    )
"""


def test_the_commands_train_on_raw_ids_and_use_the_run(tmp_path, monkeypatch, project):
    def command(line):
        result = CliRunner().invoke(app, line.split(), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    monkeypatch.chdir(project(clicks=JOB_FILE))
    big = 10**17  # too large for a float; a CSV column with longer ids is read as text
    (tmp_path / "log.csv").write_text(f"user,site,y\n{big},a,2\n{big + 1},b,4\n,c,6\n5,d,8\n")
    (tmp_path / "new.csv").write_text(f"user,site,y\n{big + 1},z,2\n{big + 2},z,0\n5,a,5\n")
    (tmp_path / "gaps.csv").write_text("user,site,y\n,z,3\n5,z,4\n")  # these ids come as floats
    command("train clicks.py --workers 0 --run-dir run")
    for name, scores in ("new", [2, 0, 5]), ("gaps", [3, 4]):
        command(f"predict run {name}.csv --output {name}-scores.csv")
        assert np.loadtxt(f"{name}-scores.csv", skiprows=1).tolist() == scores
        assert json.loads(command(f"evaluate run {name}.csv --json"))["metrics"] == {"loss": 0}
    command("export run --output weights.npz")
    assert np.load("weights.npz")["user.keys"].tolist() == [MISSING, 5, big, big + 1]


def test_it_needs_synchronous_steps():
    with pytest.raises(ValueError, match=r"'users\.weight' needs mode=Sync"):
        train_here(clicks_job(mode=Async()))


@pytest.mark.slow
@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_workers_on_ray_follow_a_table_as_it_grows(ray_session, transport):
    batches = np.random.default_rng(0).integers(60_000, size=(20, 4000)) * -(2**40)
    job = pulling_job(batches, optim.RowWiseAdagrad(0.1), steps_to_live=9)
    result = train(job, workers=2, servers=2, transport=transport, progress=False)
    assert outcome(result) == outcome(train_here(job))

"""No command replaces trained weights with lesser ones, whatever became of a run's files."""

import itertools
import shutil

import pytest

from parameter_server import LocalSGD
from parameter_server.storage import checkpoints
from tests.workers.jobs import small_job, train_here, walk
from tests.workers.runs.files import alter, halve, remove, snapshot, zero
from workers import Best, load
from workers.runs import directory, history

SCORES = [5, 4, 2, 3, 4, 5, 6, 7, 8]


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    for module in checkpoints, directory, history:
        monkeypatch.setattr(module, "sync", lambda path: None)


def folders(run):
    return sorted(run.glob("checkpoints/step-*"))


def part(folder):
    return folder / "part-00000.safetensors"


CHECKPOINT_DAMAGE = {
    "none": lambda run: None,
    "all gone": lambda run: remove(run / "checkpoints"),
    "all altered": lambda run: [alter(part(each)) for each in folders(run)],
    "last gone": lambda run: remove(folders(run)[-1]),
    "only the first left": lambda run: [remove(each) for each in folders(run)[1:]],
    "best cut": lambda run: halve(part(run / "checkpoints/step-000000003")),
    "only the last left": lambda run: [remove(each) for each in folders(run)[:-1]],
}
OTHER_DAMAGE = [
    [],
    [(remove, "history.jsonl"), (halve, "status.json")],
    [(remove, "weights.safetensors"), (zero, "history.jsonl")],
    [(alter, "weights.safetensors"), (remove, "status.json")],
    [(remove, "run.json")],
    [(halve, "run.json")],
]
# Each run's `best`, and the lengths that it was trained to in turn.
RUNS = {
    "finished": (None, [5]),
    "best": (Best("score"), [5]),
    "stopped": (Best("score"), [7]),
    "stopped early": (Best("score", patience=2), [7]),
    "extended": (Best("score"), [2, 5]),
}


@pytest.mark.parametrize("kind", RUNS)
@pytest.mark.parametrize("more", [0, 2])
@pytest.mark.slow
def test_every_mix_of_damage_gives_the_unbroken_run_or_changes_nothing(tmp_path, kind, more):
    best, lengths = RUNS[kind]
    whole, run = tmp_path / "whole", tmp_path / "run"
    stop = (lambda row: row["step"] < 4) if kind == "stopped" else None
    for steps in lengths:
        job = walk(SCORES[:steps], best)
        before = train_here(job, run_dir=whole, resume=True, checkpoint_every=1, on_step=stop)
    job = walk(SCORES[: steps + more], best)
    unbroken = train_here(job)
    for harm, others in itertools.product(CHECKPOINT_DAMAGE, OTHER_DAMAGE):
        remove(run)
        shutil.copytree(whole, run)
        CHECKPOINT_DAMAGE[harm](run)
        for damage, name in others:
            damage(run / name)
        files, hit = snapshot(run), {name for _, name in others}
        try:
            result = train_here(job, run_dir=run, resume=True)
        except (ValueError, FileNotFoundError):
            assert snapshot(run) == files, (harm, hit)
            needs_one = unbroken.steps > before.steps or "weights.safetensors" in hit
            assert "run.json" in hit or (harm.startswith("all") and needs_one), (harm, hit)
            continue
        if best and "weights.safetensors" in hit and result.fingerprint != unbroken.fingerprint:
            assert harm in ("best cut", "only the last left")  # no file had the best weights
        else:
            assert result.summary() | {"run_dir": 0} == unbroken.summary() | {"run_dir": 0}, harm
            assert result.weights["place"] == unbroken.weights["place"]
        if (alter, "weights.safetensors") in others:
            assert files[run / "weights.safetensors"] in snapshot(run).values()


def test_neither_a_stop_nor_a_shorter_job_replaces_a_later_result(tmp_path):
    first = train_here(small_job(steps=9), run_dir=tmp_path, checkpoint_every=2)
    for folder in folders(tmp_path)[1:]:
        remove(folder)
    where = {"run_dir": tmp_path, "resume": True}
    with pytest.raises(ValueError, match="has reached step 9"):
        train_here(small_job(steps=7), **where)
    assert train_here(small_job(), on_step=lambda row: False, **where).steps == 9
    assert load(tmp_path).fingerprint == first.fingerprint
    assert train_here(small_job(), **where).fingerprint == train_here(small_job()).fingerprint


def test_steps_trained_again_do_not_displace_a_better_best(tmp_path):
    train_here(walk([5, 4, 1], Best("score")), run_dir=tmp_path)
    remove(folders(tmp_path)[-1])
    result = train_here(walk([5, 4, 3, 2], Best("score")), run_dir=tmp_path, resume=True)
    assert (result.weights["place"], result.metrics["score"], result.steps) == (3, 1, 4)


def test_a_run_shorter_than_a_round_can_be_made_longer(tmp_path):
    train_here(small_job(steps=3, mode=LocalSGD(4)), run_dir=tmp_path)
    job = small_job(steps=8, mode=LocalSGD(4))
    assert train_here(job, run_dir=tmp_path, resume=True).fingerprint == train_here(job).fingerprint

"""`ReduceOnPlateau`: a rate that follows the validations."""

from dataclasses import replace

import numpy as np
import pytest

import tapes
from parameter_server import Async, LocalSGD, optim
from tests.workers.jobs import column, rows, simulate_crashes, small_job, train_here, walk
from workers import simulate
from workers.experiments.replay import replay

SCORES = [5, 4, 4, 6, 3, 3, np.nan, 7, 8, 9, 2, 3]


def plateau(lr=1.0, **changes):
    return optim.ReduceOnPlateau(lr, **{"metric": "score", "factor": 0.5, "patience": 1} | changes)


def scored(rate, scores=SCORES, **changes):
    """The weight adds up the rates, and the validation after step n scores `scores[n - 1]`."""

    def metrics(model, batch):
        return {"score": scores[tapes.current_step() - 1]}

    return replace(walk(scores, None), optimizer=optim.SGD(rate), metrics=metrics, **changes)


@pytest.mark.parametrize(("goal", "patience"), [("min", 1), ("min", 0), ("max", 2)])
@pytest.mark.needs("torch")
def test_it_cuts_when_pytorch_does(goal, patience):
    import torch

    optimizer = torch.optim.SGD([torch.zeros(1)], 1.0)
    peer = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, goal, 0.5, patience, threshold=0)
    rates = []
    for score in SCORES:
        rates.append(optimizer.param_groups[0]["lr"])
        peer.step(score)
    with pytest.warns(UserWarning, match="ReduceOnPlateau watches 'score', which is NaN"):
        result = train_here(scored(plateau(goal=goal, patience=patience)), servers=2)
    assert column(result, "lr") == rates and rates[-1] < 1
    assert result.weights["place"] == sum(rates)


@pytest.mark.parametrize(
    ("changes", "updates"),
    [({}, 1), ({"mode": LocalSGD(2)}, 1), ({"mode": Async(), "ema": 1e-30}, 4)],
    ids=str,
)
def test_every_mode_follows_it_through_crashes_and_replays(changes, updates):
    job = scored(optim.Warmup(plateau(patience=0), 2), [1] * 8, validate_every=2, **changes)
    result, rates = simulate_crashes(job, workers=3), [0.5, 1, 1, 1, 0.5, 0.5, 0.25, 0.25]
    assert column(result, "lr") == rates
    assert result.weights["place"] == pytest.approx(updates * sum(rates))
    assert replay(result.run_dir, job) == result.fingerprint


def test_the_outer_optimizer_follows_it():
    mode = LocalSGD(2, optim.SGD(plateau(patience=0)))
    assert simulate(scored(1.0, [1] * 8, mode=mode), workers=2).weights["place"] == 2 + 2 + 1 + 0.5


@pytest.mark.filterwarnings("error")
def test_a_longer_run_does_not_count_the_last_steps_validation(tmp_path):
    job = scored(plateau(), [1] * 12, validate_every=2)
    train_here(replace(job, steps=5), run_dir=tmp_path)
    resumed = train_here(job, run_dir=tmp_path, resume=True)
    assert column(resumed, "lr") == [1] * 6 + [0.5] * 4 + [0.25] * 2
    assert train_here(replace(job, warm_start=tmp_path)).history[0]["lr"] == 1
    with pytest.raises(ValueError, match="validation data was"):
        train_here(replace(job, validation=rows(4)), run_dir=tmp_path, resume=True)


@pytest.mark.parametrize(
    ("rate", "changes", "message"),
    [
        (plateau(metric="loss"), {"validation": None}, "needs validation data"),
        (plateau(), {}, r"watches 'score', but the metrics are \['loss', 'accuracy'\]"),
        (lambda step: plateau()(step), {}, "put your schedule inside it"),
    ],
)
def test_one_that_could_not_work_is_refused_before_the_run(rate, changes, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        train_here(small_job(optimizer=optim.SGD(rate), **changes), run_dir=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "bad", [{"lr": -1}, {"metric": 0.5}, {"goal": "up"}, {"factor": 2}, {"patience": -1}], ids=str
)
def test_bad_settings_are_named(bad):
    with pytest.raises((TypeError, ValueError), match=f"ReduceOnPlateau's {next(iter(bad))}"):
        plateau(**bad)


@pytest.mark.filterwarnings("ignore:.*validate_every")
def test_a_replay_with_other_validations_is_refused():
    job = scored(plateau(), [1] * 8, validate_every=3, mode=Async())
    result = simulate(job, workers=3)
    with pytest.raises(ValueError, match="validates at step 2, and the run did not"):
        replay(result.run_dir, replace(job, validate_every=2))

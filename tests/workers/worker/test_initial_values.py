"""Copies, sparse tables and a tape's methods, through whole runs."""

import copy
import json

import numpy as np
import pytest

import tapes
from parameter_server import optim
from tapes import nn
from workers import Job, train

X = np.random.default_rng(0).standard_normal((8, 2), np.float32)


def run(model, loss, folder, seed=0, **options):
    data = {"x": X, "id": np.arange(8) % 3}
    job = Job(
        model=model,
        loss=loss,
        train=data,
        validation=data,
        optimizer=optim.SGD(0.1),
        batch_size=4,
        steps=2,
        seed=seed,
    )
    return train(job, workers=0, run_dir=folder, **options)


def loaded(layer):
    twin = nn.Linear(2, 2)
    twin.load_state_dict(layer.state_dict())
    return twin


def side_by_side(model, batch):
    return sum(np.square(layer(batch["x"]).permute(1, 0)).mean(0, 1) for layer in model)


@pytest.mark.parametrize("copier", [copy.deepcopy, loaded])
def test_copies_train_alike_and_the_job_stays_as_it_was(tmp_path, copier):
    layer = nn.Linear(2, 2)
    model = nn.ModuleList([layer, copier(layer), nn.Linear(2, 2)])
    before = copy.deepcopy(model).state_dict()
    first, other, again = (
        run(model, side_by_side, tmp_path / str(place), seed).weights
        for place, seed in enumerate([1, 2, 1])
    )
    np.testing.assert_array_equal(first["0.weight"], first["1.weight"])
    assert np.abs(first["2.weight"] - other["2.weight"]).max() > 0.1
    np.testing.assert_equal(first, again)
    np.testing.assert_equal(model.state_dict(), before)


def test_a_frozen_clone_is_where_its_original_started(tmp_path):
    def distance(model, batch):
        return nn.mse_loss(model[0](batch["x"]), model[1](batch["x"]))

    layer = nn.Linear(2, 2)
    result = run(nn.ModuleList([layer, copy.deepcopy(layer).freeze()]), distance, tmp_path, 5)
    assert result.metrics["loss"] == 0


def frozen_source():
    layer = nn.Linear(2, 2)
    return nn.ModuleList([loaded(layer), layer.freeze()])


def frozen_clones():
    layer = nn.Linear(2, 2)
    return nn.ModuleList([layer, *(copy.deepcopy(layer).freeze() for _ in range(2))])


@pytest.mark.parametrize(("build", "moved"), [(frozen_source, "1"), (frozen_clones, "2")])
def test_a_frozen_weight_that_was_stored_as_drawn_from_its_name_must_be(tmp_path, build, moved):
    run(build(), side_by_side, tmp_path, 1)
    run(build(), side_by_side, tmp_path, 1, resume=True)
    stored = json.loads((tmp_path / "run.json").read_text())
    arrays, seeded = stored["job"]["model"], " frozen with values from the seed"
    summed = [name for name in arrays if "checksum" in arrays[name]]
    assert summed == [f"{moved}.weight", f"{moved}.bias"]
    arrays |= {name: arrays[name].split(" frozen")[0] + seeded for name in summed}
    (tmp_path / "run.json").write_text(json.dumps(stored))
    with pytest.raises(ValueError, match=f"{moved}.weight was .*from the seed and is now .*checks"):
        run(build(), side_by_side, tmp_path, 1, resume=True)


def test_data_that_was_only_looked_at_gets_no_warning_in_a_run(tmp_path, recwarn):
    layers = nn.Linear(2, 2), nn.Linear(2, 2)
    assert all(layer.weight.data.std() for layer in layers)
    model = run(nn.ModuleList(layers), side_by_side, tmp_path).model
    assert np.subtract(*(model.state_dict()[f"{i}.weight"] for i in "01")).all()
    assert not [each for each in recwarn if "same random" in str(each.message)]


def test_a_weight_given_to_a_sparse_layer_is_trained_by_row(tmp_path):
    layer = nn.Embedding(5, 2, sparse=True)
    layer.weight = tapes.Weight(np.ones((5, 2), np.float32))
    result = run(layer, lambda model, batch: model(batch["id"]).mean(), tmp_path)
    assert result.model.weight.is_sparse
    assert (result.weights["weight"] == 1).all(axis=1).tolist() == [False] * 3 + [True] * 2

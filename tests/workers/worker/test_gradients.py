"""A synchronous step is the single-process step on the whole batch, and has every row once."""

import numpy as np
import pytest

import tapes
from parameter_server import optim
from parameter_server.storage.checkpoints import Checkpoint
from tapes import nn
from tests.workers.jobs import (
    assert_close,
    column,
    initial_weights,
    rows,
    small_job,
    train_here,
    train_serially,
)
from workers import Job, simulate


def exact_job(count=21, **changes):
    layers = nn.Linear(6, 8, dtype=float), nn.Tanh(), nn.Linear(8, 3, dtype=float)
    settings = {"model": nn.Sequential(*layers), "train": rows(count, dtype=float), "epochs": 2}
    settings |= {"batch_size": 8, "micro_batches": 4, "shuffle": False, "validation": None}
    return small_job(**settings | changes)


class Scores(nn.Module):
    def __init__(self, count):
        self.score = tapes.Weight(np.zeros(count))


@pytest.mark.parametrize("count", [1, 10, 21])
def test_a_short_last_batch_and_empty_slots_give_the_serial_weights(count):
    job = exact_job(count)
    result, (weights, losses) = simulate(job, workers=4, servers=2), train_serially(job)
    assert_close(result.weights, weights)
    np.testing.assert_allclose(column(result, "loss"), losses)
    assert sum(column(result, "samples")) == 2 * count


def test_the_loss_is_only_ever_given_whole_slots():
    def loss(model, batch):
        return model.score[batch["row"].reshape(2)].mean()

    data = {"row": np.arange(4), "label": np.array([0, 1, 2, 1])}
    assert train_here(exact_job(model=Scores(4), loss=loss, train=data, micro_batches=2)).steps == 2


def test_slots_count_by_their_unmasked_tokens():
    def loss(model, batch):
        losses = (model.score[batch["row"], None] + batch["loss"]) * batch["mask"]
        return tapes.Mean(losses.sum(), batch["mask"].sum())

    data = {"row": np.arange(3), "loss": [[10], [0], [7]], "mask": np.arange(9) < [[1], [9], [0]]}
    job = Job(
        model=Scores(3),
        loss=loss,
        optimizer=optim.SGD(1.0),
        train=data,
        batch_size=3,
        micro_batches=3,
        steps=1,
    )
    result = simulate(job, workers=3)
    assert column(result, "loss") == [1.0]
    assert_close(result.weights, {"score": [-0.1, -0.9, 0]})


def test_a_batch_that_is_all_masked_moves_nothing_even_if_it_comes_first():
    def loss(model, batch):
        if not (kept := batch["row"] >= 8).any():
            return tapes.Mean(0.0, 0)
        return tapes.Mean(model.score[batch["row"][kept]].sum(), kept.sum())

    job = exact_job(12, model=Scores(12), loss=loss, optimizer=optim.SGD(1.0), epochs=1)
    assert_close(train_here(job).weights, {"score": [0] * 8 + [-0.25] * 4})


@pytest.mark.parametrize("workers", [1, 3])
def test_every_row_counts_once_in_each_shuffled_epoch(workers):
    def loss(model, batch):
        return tapes.Mean(model.score[batch["row"]].sum(), len(batch["row"]))

    # Seven rows in the short batch, each with a seventh; the rate makes up for it.
    optimizer = optim.SGD(lambda step: (7 if step % 3 == 2 else 8) * 10 ** (step // 3))
    job = exact_job(23, model=Scores(23), loss=loss, optimizer=optimizer, shuffle=True, epochs=3)
    result = simulate(job, workers=workers, worker_failures=0.05, repeats=0.2)
    assert_close(result.weights, {"score": np.full(23, -111.0)})
    assert column(result, "epoch") == [1, 1, 1, 2, 2, 2, 3, 3, 3]


def test_each_epoch_and_seed_has_an_order_and_random_streams_of_its_own():
    orders, draws = [], []

    def transform(batch, rng):
        orders.append(tuple(batch["row"]))
        draws.append(rng.random())
        return batch

    def loss(model, batch):
        draws.append(tapes.rng().random())
        return model.score[batch["row"]].mean()

    settings = {"model": Scores(16), "loss": loss, "transform": transform, "shuffle": True}
    seen_orders, seen_draws = set(), set()
    for seed in 0, 1:
        train_here(exact_job(16, micro_batches=2, seed=seed, **settings))
        seen_orders.update(orders[-8:])
        seen_draws.update(draws[-16:])
    assert (len(seen_orders), len(seen_draws)) == (16, 32)


class Heads(nn.Module):
    def __init__(self):
        self.a, self.b, self.c = (nn.Linear(6, 3, dtype=float) for _ in range(3))


def test_a_head_that_one_slot_uses_moves_and_an_unused_one_keeps_its_state():
    def loss(model, batch):
        total = nn.cross_entropy(model.a(batch["x"]), batch["y"], reduction="sum")
        if (special := batch["row"] == 5).any():
            total = total + np.square(model.b(batch["x"][special])).sum()
        return tapes.Mean(total, len(special))

    job = exact_job(model=Heads(), loss=loss, optimizer=optim.AdamW(0.01, weight_decay=0.5))
    result, before = simulate(job, workers=3, servers=2), initial_weights(job)
    assert_close(result.weights, train_serially(job)[0])
    assert (result.weights["b.weight"] != before["b.weight"]).all()
    np.testing.assert_array_equal(result.weights["c.weight"], before["c.weight"])
    state = Checkpoint(result.run_dir / "checkpoints/step-000000006").read("optimizer/c.weight/")
    assert state
    assert not any(array.any() for array in state.values())


def tied_model(library, dtype):
    """A frozen layer, a tied pair, and a matrix large enough to be cut between shards."""
    sizes = (6, 100), (100, 100), (100, 100), (100, 3)
    layers = [library.Linear(*size, dtype=dtype) for size in sizes]
    layers[2].weight = layers[1].weight
    return library.Sequential(
        *(part for layer in layers[:3] for part in (layer, library.Tanh())), layers[3]
    )


RULES = {
    "SGD": {"lr": 0.1, "momentum": 0.9, "nesterov": True, "weight_decay": 0.01},
    "Adam": {"lr": 0.01},
    "AdamW": {"lr": 0.01, "weight_decay": 0.1},
    "Adagrad": {"lr": 0.05},
    "RMSprop": {"lr": 0.001},
}


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.needs("torch")
def test_fifty_clipped_steps_on_three_shards_match_pytorch(rule):
    import torch

    model, data = tied_model(nn, float), rows(19, dtype=float)
    model[0].freeze()
    data["y"][[0, 1, 2, 9]] = -100
    groups = optim.groups({"6.*": optim.SGD(0.05), "*": getattr(optim, rule)(**RULES[rule])})
    job = exact_job(
        model=model,
        loss=lambda model, batch: nn.cross_entropy(
            model(batch["x"]), batch["y"], ignore_index=-100
        ),
        optimizer=optim.chain(optim.ClipByGlobalNorm(0.3), groups),
        train=data,
        epochs=None,
        steps=50,
        seed=3,
    )
    twin, start = tied_model(torch.nn, torch.float64), initial_weights(job)
    twin.load_state_dict({name: torch.tensor(array) for name, array in start.items()}, strict=False)
    twin[0].requires_grad_(False)
    body = getattr(torch.optim, rule)(twin[1:6].parameters(), **RULES[rule])
    head = torch.optim.SGD(twin[6].parameters(), 0.05)
    for step in range(50):
        x, y = (torch.tensor(data[name][step % 3 * 8 :][:8]) for name in "xy")
        twin.zero_grad()
        torch.nn.functional.cross_entropy(twin(x), y).backward()
        torch.nn.utils.clip_grad_norm_(twin.parameters(), 0.3)
        body.step()
        head.step()
    expected = {name: tensor.numpy() for name, tensor in twin.state_dict().items()}
    result = simulate(job, workers=2, servers=3)
    assert result.weights.keys() == expected.keys()
    assert_close(result.weights, expected, 1e-9)


def test_a_clip_over_a_cut_weight_has_the_same_bits_on_any_shards():
    optimizer = optim.chain(optim.ClipByGlobalNorm(0.1), optim.Adam(0.01))
    job = small_job(model=tied_model(nn, np.float32), optimizer=optimizer, steps=4)
    assert len({train_here(job, servers=servers).fingerprint for servers in (1, 2, 3, 7)}) == 1


def test_dropout_gives_one_fingerprint_on_any_workers():
    expected = train_here(small_job(steps=6))
    for workers in 1, 2, 3, 5:
        result = simulate(small_job(steps=6), workers=workers, servers=workers % 3 + 1)
        assert result.fingerprint == expected.fingerprint
        for name in "loss", "validation":
            assert column(result, name) == column(expected, name)
    assert train_here(small_job(steps=6, seed=1)).fingerprint != expected.fingerprint


def test_a_users_optimizer_sees_whole_weights():
    class Normalised:
        def init(self, weight):
            return {"columns": np.zeros(weight.shape[-1]), "steps": 0}

        def update(self, delta, state, weight, step):
            state["steps"] += 1
            state["columns"] += np.square(delta).reshape(-1, delta.shape[-1]).sum(axis=0)
            return delta / np.sqrt(state["columns"] + 1) / state["steps"]

    job = exact_job(model=tied_model(nn, float), optimizer=Normalised())
    assert_close(train_here(job, servers=3).weights, train_serially(job)[0])

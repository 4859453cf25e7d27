"""The contract of a data source. A new kind joins `SOURCES`."""

import pickle
from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest

from tests.workers.data.streams.logs import write_parts
from workers.data.datasets import as_dataset
from workers.data.sampling import sampler_for
from workers.readers import from_rows, stream

ROWS, SLOTS = 17, 3  # an epoch's last batch has one row, so two of its slots are empty


def with_noise(batch, rng):
    return batch | {"noise": rng.random(len(batch["row"]))}


def sampler(data):
    settings = {
        "batch_size": 8,
        "shuffle": True,
        "seed": 1,
        "transform": with_noise,
        "collate": None,
    }
    return sampler_for(SimpleNamespace(train=data, validation=data, **settings), SLOTS)


SOURCES = {
    "arrays": lambda _: sampler(as_dataset({"row": np.arange(ROWS)})),
    "indexable": lambda _: sampler(from_rows(range(ROWS), ["row"])),
    "stream": lambda at: sampler(stream(write_parts(at, {"row": np.arange(ROWS)}, 3, 4))),
}


@pytest.fixture(params=SOURCES)
def source(request, tmp_path):
    return SOURCES[request.param](tmp_path)


def contents(source, step, slot):
    rows = source.rows(step, slot)
    batch = source.load(rows, step, slot) if len(rows) else {"row": rows, "noise": rows}
    return batch["row"].tolist(), batch["noise"].tolist(), source.rng(step, slot)().random()


def test_a_copy_gives_the_same_slots_in_any_order(source):
    slots = list(product(range(3 * source.steps_per_epoch), range(SLOTS)))
    expected = {each: contents(source, *each) for each in slots}
    copy = pickle.loads(pickle.dumps(source))
    assert {each: contents(copy, *each) for each in reversed(slots)} == expected


def test_each_epoch_has_every_row_once(source):
    epochs = {0: [], 1: []}
    for step, slot in product(range(2 * source.steps_per_epoch), range(SLOTS)):
        epochs[source.epoch(step)] += contents(source, step, slot)[0]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(ROWS))
    assert epochs[0] != epochs[1]


def test_validation_has_every_row_once_and_in_order(source):
    slots = source.validation
    batches = [slots.data[slots.rows(slot)]["row"] for slot in range(len(slots))]
    assert np.concatenate(batches).tolist() == list(range(ROWS))

"""Validation results and errors in frames, which hold no pickle."""

import gc
import pickle

import numpy as np
import pytest

from parameter_server.protocol import errors, pickles
from parameter_server.protocol.messages import Done, Failed, Frame
from parameter_server.protocol.serialization import decode, encode
from tapes import Collect, Mean
from tests.workers.jobs import small_job, train_here
from workers.backends.in_process import InProcessBackend
from workers.worker.metrics_format import MetricsPacker, unpack_metrics

PICKLE_START = pickle.dumps(list(range(9)), 5)[:3]
ARRAYS = [
    np.arange(6, dtype=np.float32).reshape(2, 3).T,
    np.array([True, False]),
    np.array(["a", "bc"]),
    np.array([None, "text"]),
    np.zeros(2, [("id", "i8")]),
    [1, 2],
]


def packet(message):
    return encode(Frame("worker", 1, [message]), lambda array: None)


@pytest.mark.parametrize("array", ARRAYS)
def test_metrics_cross_in_a_frame_without_a_pickle(array):
    packer, metrics = MetricsPacker(), {"loss": Mean(3.0, 2.0), "n": Collect(lambda x: 7, array)}
    sent = packet(Done(1, -1, {0: packer.pack(-1, metrics)}, 0.0, 0))
    assert PICKLE_START not in sent
    (found,) = unpack_metrics([decode(sent, None).frame.messages[0].results[0]], pickles.find)
    assert (float(found["loss"]), found["n"].function(0)) == (1.5, 7)
    np.testing.assert_array_equal(found["n"].arrays[0], array, strict=True)


def test_an_error_crosses_without_a_pickle_and_keeps_its_words_if_that_is_lost():
    packed = errors.pack(KeyError("age"))
    assert PICKLE_START not in packet(Failed(1, 0, packed))
    assert repr(errors.unpack(packed)) == "KeyError('age')"
    assert repr(errors.unpack(packed, lambda keys: {})) == repr(RuntimeError("KeyError: 'age'"))


def test_a_worker_keeps_the_pickles_of_its_newest_validation_only():
    packer = MetricsPacker()
    old, new = (packer.pack(n, {"n": Collect(lambda x, n=n: n, [0])}) for n in (-1, -2))
    gc.collect()
    assert unpack_metrics([old], pickles.find) is None
    assert float(unpack_metrics([new], pickles.find)[0]["n"]) == -2


def test_a_validation_is_repeated_if_its_functions_are_lost(monkeypatch):
    job = small_job(metrics=lambda model, batch: {"rows": Collect(len, batch["y"])})
    expected, answers = train_here(job), [{}]
    monkeypatch.setattr(
        InProcessBackend,
        "find_pickles",
        lambda self, keys, seconds: answers.pop() if answers else pickles.find(keys),
    )
    assert train_here(job).metrics == expected.metrics
    assert expected.metrics["rows"] == len(job.validation["y"])
    assert not answers

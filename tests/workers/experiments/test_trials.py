"""The values and labels of a sweep's grid."""

import pytest

from parameter_server import LocalSGD, Sync
from tests.workers.jobs import small_job
from workers.experiments.trials import label, labelled, split_values


def test_values_are_cut_at_top_level_commas_only():
    text = "Sync(), LocalSGD(4, SGD(1, momentum=.9)),[1,2],{0:5,1:2},'a,(b',it's,o'clock"
    assert split_values(text) == [
        *("Sync()", "LocalSGD(4, SGD(1, momentum=.9))", "[1,2]", "{0:5,1:2}"),
        *("'a,(b'", "it's", "o'clock"),
    ]
    for wrong in "1,,2", "Async(1", "":
        with pytest.raises(ValueError, match="brackets and commas"):
            split_values(wrong)


def test_labels_leave_out_defaults_and_tell_values_apart():
    assert label(Sync()) == "Sync()"
    assert label(LocalSGD(8)) == "LocalSGD(local_steps=8)"
    assert list(labelled("loss", [small_job, lambda: 1, lambda: 2])) == [
        "small_job",
        "<lambda>",
        "<lambda> #2",
    ]

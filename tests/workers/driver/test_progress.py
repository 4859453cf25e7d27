"""Progress on standard error."""

from tests.workers.jobs import (
    small_job,
    train_here,
)


def test_progress_is_plain_lines_off_a_terminal(capsys):
    train_here(small_job(), progress=True)
    printed = capsys.readouterr()
    assert not printed.out
    assert "\x1b" not in printed.err
    for words in "step 12/12", "loss", "rows/s", "left", "accuracy":
        assert words in printed.err.splitlines()[-1]


def test_a_run_begins_by_saying_what_a_slot_sees(capsys):
    for slots, words in (5, "5 slots (micro_batches)"), (5, "at most 10 of"), (1, "see all of it"):
        train_here(small_job(micro_batches=slots, steps=1), progress=True)
        assert words in capsys.readouterr().err

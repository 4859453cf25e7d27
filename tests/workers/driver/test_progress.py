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

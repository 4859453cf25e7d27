"""A full, closed or broken standard stream never ends a run."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.workers.jobs import column, small_job, train_here
from workers import load


class Broken:
    def __init__(self, is_terminal):
        self.isatty = lambda: is_terminal

    def write(self, *_):
        raise BrokenPipeError

    flush = write


@pytest.mark.parametrize("kind", ["none", "closed", "broken", "terminal"])
def test_no_stream_ends_a_run(tmp_path, monkeypatch, kind):
    with (tmp_path / "file").open("w") as closed:
        streams = {
            "none": None,
            "closed": closed,
            "broken": Broken(False),
            "terminal": Broken(True),
        }
    expected = train_here(small_job(steps=3)).fingerprint
    with monkeypatch.context() as patch:
        for name in "stdout", "stderr":
            patch.setattr(sys, name, streams[kind])
        result = train_here(small_job(steps=3), progress=True, on_step=print)
        assert sys.stdout is sys.stderr is streams[kind]
    assert result.fingerprint == expected


@pytest.mark.parametrize("redirection", [">/dev/full 2>&1", ">&- 2>&-"])
def test_the_command_needs_no_streams(tmp_path, redirection):
    if not Path("/dev/full").exists():
        pytest.skip("needs /dev/full")
    command = f'"$0" -m workers train digits --workers 0 --set steps=2 --run-dir "$1" {redirection}'
    subprocess.run(["sh", "-c", command, sys.executable, tmp_path / "run"], check=True)
    assert column(load(tmp_path / "run"), "step") == [1, 2]

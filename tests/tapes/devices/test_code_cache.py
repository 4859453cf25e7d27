"""The cache of compiled code: where it lies, and how processes share it."""

import os
import subprocess
import sys
import time

import pytest

from tapes.devices import code_cache

HOLDER = """
from tapes.devices import code_cache
with code_cache.claim("entry"):
    print(flush=True)
    code_cache.write("entry", input().encode())
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    return tmp_path / "tapefleet"


@pytest.fixture
def holder():
    """Another process, which has claimed "entry" and writes to it the line that it is sent."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLDER], bufsize=0, **pipes) as process:
        process.stdout.readline()
        yield process
        process.kill()


def test_a_claim_waits_for_the_process_that_is_compiling(holder):
    assert code_cache.is_compiling(since=0) and not code_cache.is_compiling(since=time.time() + 9)
    holder.stdin.write(b"code\n")
    with code_cache.claim("entry") as code:
        assert code == b"code"
    holder.wait()
    assert not code_cache.is_compiling(since=0)


def test_a_stuck_process_is_waited_for_only_so_long(holder, monkeypatch):
    monkeypatch.setattr(code_cache, "WAIT_SECONDS", 0.1)
    with code_cache.claim("entry") as code:
        assert code is None


@pytest.mark.timeout(20)
def test_neither_another_entry_nor_a_dead_process_is_waited_for(holder, monkeypatch):
    monkeypatch.setattr(code_cache, "WAIT_SECONDS", 1000)
    with code_cache.claim("other") as other:
        holder.kill()
        with code_cache.claim("entry") as code:
            assert other is None and code is None


def test_a_damaged_entry_is_not_used(folder):
    code_cache.write("entry", b"code")
    (folder / "entry").write_bytes((folder / "entry").read_bytes()[:-1])
    assert code_cache.read("entry") is None


def test_only_entries_that_were_long_unused_are_deleted(folder):
    for name in "used", "unused":
        code_cache.write(name, b"code")
    for path in folder.iterdir():
        os.utime(path, (0, 0))
    code_cache.read("used")
    code_cache.write("new", b"code")
    assert {path.name for path in folder.iterdir()} == {"used", "new"}


def test_a_cache_that_cannot_be_written_is_done_without(folder):
    folder.write_text("a file in the way")
    with code_cache.claim("entry") as code:
        code_cache.write("entry", b"code")
    assert code is None and code_cache.read("entry") is None


def test_the_users_folder_serves_another_copy_of_the_package(tmp_path, monkeypatch):
    monkeypatch.delenv("NUMBA_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user"))
    monkeypatch.setattr(code_cache, "__file__", str(tmp_path / "one" / "code_cache.py"))
    code_cache.write("entry", b"code")
    monkeypatch.setattr(code_cache, "__file__", str(tmp_path / "two" / "code_cache.py"))
    assert code_cache.read("entry") == b"code"


@pytest.mark.parametrize(("mode", "expected"), [(0o700, b"code"), (0o777, None)])
def test_the_last_resort_is_a_private_temporary_folder(tmp_path, monkeypatch, mode, expected):
    (blocked := tmp_path / "file").touch()
    monkeypatch.delenv("NUMBA_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(blocked))
    monkeypatch.setattr(code_cache, "__file__", str(blocked / "code_cache.py"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    code_cache.write("entry", b"code")
    code_cache.folders()[-1].chmod(mode)
    assert code_cache.read("entry") == expected

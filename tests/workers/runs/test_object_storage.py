"""Runs on a real S3 server. The tests are in on_s3.py, and get a network of their own."""

import sys
from pathlib import Path

import pytest

from tests.object_store import run_isolated


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_on_s3(tmp_path):
    tests = Path(__file__).with_name("on_s3.py")
    done = run_isolated(sys.executable, "-m", "pytest", "-q", f"--basetemp={tmp_path}", tests)
    assert done.returncode == 0, done.stdout

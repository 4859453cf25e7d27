"""Fixtures that several folders share."""

import importlib
import sys
import textwrap

import pytest

from workers.runs import sources


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Writes modules of the user's own, which are forgotten after the test."""
    monkeypatch.syspath_prepend(tmp_path)
    names = [sources.JOB_MODULE]

    def write(**modules):
        for name, text in modules.items():
            (tmp_path / f"{name}.py").write_text(textwrap.dedent(text))
            names.append(name)
        importlib.invalidate_caches()
        return tmp_path

    yield write
    for name in names:
        sys.modules.pop(name, None)

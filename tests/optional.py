"""A pytest plugin that leaves out the tests which this machine cannot run, and says so in one line.

Mark a test `gpu`, or `needs("torch")` with the modules of an extra that it imports. A file that
imports one at its top does so with `pytest.importorskip`, and is left out whole.
"""

import functools
import importlib.util
import re
from collections import Counter

import pytest

from tapes.devices import load_device

EXTRAS = {
    "autograd": "peers",
    "cupy": "cuda-checks",
    "onnx": "onnx",
    "onnxruntime": "onnx",
    "tensorboardX": "tensorboard",
    "torch": "peers",
    "transformers": "transformers",
}
_tests, _files = Counter(), Counter()


@functools.cache
def _has_gpu():
    try:
        return bool(load_device("cuda"))
    except RuntimeError:
        return False


@functools.cache
def _is_installed(module):
    return importlib.util.find_spec(module) is not None


def _lack(item):
    if item.get_closest_marker("gpu") and not _has_gpu():
        return "GPU"
    modules = (module for mark in item.iter_markers("needs") for module in mark.args)
    return next((EXTRAS[module] for module in modules if not _is_installed(module)), None)


@pytest.hookimpl(trylast=True)  # after -m and -k, so that only tests that were asked for count
def pytest_collection_modifyitems(config, items):
    lacks = {item: _lack(item) for item in items}
    _tests.update(filter(None, lacks.values()))
    config.hook.pytest_deselected(items=[item for item in items if lacks[item]])
    items[:] = [item for item in items if not lacks[item]]


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    report = yield
    missing = report.skipped and re.search(r"No module named '(\w+)", report.longrepr[2])
    if missing and missing[1] in EXTRAS:
        _files[EXTRAS[missing[1]]] += 1
        report.outcome, report.longrepr = "passed", None
    return report


def pytest_sessionfinish(session):
    if hasattr(session.config, "workeroutput"):  # under xdist, each worker collects every test
        session.config.workeroutput["left_out"] = dict(_tests), dict(_files)


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    global _tests, _files
    if counts := getattr(node, "workeroutput", {}).get("left_out"):  # a crashed one has none
        _tests, _files = map(Counter, counts)


def pytest_terminal_summary(terminalreporter):
    parts = [f"{_tests['GPU']:,} tests that need a GPU (scripts/gpu)"] if _tests["GPU"] else []
    if extras := sorted((_tests + _files).keys() - {"GPU"}):
        files = f" and {_files.total()} files" if _files else ""
        setting = f"TAPEFLEET_EXTRAS={','.join(extras)}"
        parts.append(f"{_tests.total() - _tests['GPU']:,} tests{files} that need {setting}")
    if parts:
        terminalreporter.write_line(f"Left out: {'; '.join(parts)}.")

"""Kernels compile late, and anywhere."""

import os
import shutil
import subprocess
import sys
import time

import pytest

from tapes.devices import sources
from tapes.devices.jit import kernel


def test_importing_tapes_loads_no_compiler_or_device():
    code = "import sys, tapes.devices.jit; assert not {'numba', 'cupy', 'ray'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_kernels_call_each_other_where_no_cache_can_be_written():
    # Nothing tells when to renew a function that has no source file.
    namespace = {"kernel": kernel, "__name__": __name__}
    exec("@kernel(fastmath=False)\ndef invert(x): return 1 / x", namespace)
    exec("@kernel\ndef twice(x): return 2 * invert(x)", namespace)
    assert namespace["twice"](4.0) == 0.5
    assert namespace["twice"](0.0) == float("inf")


KERNELS = """
from tapes.devices.jit import kernel
from own.constants import SCALE

@kernel
def inner(x): return SCALE * x

@kernel
def outer(x): return inner(x) + 1

def adding(number):
    return kernel(lambda x: x + number)
"""
REPORT = """
from own.kernels import adding, inner, outer
print(outer(2), adding(1)(0), adding(2)(0))
print(sum(len(each.compiled.stats.cache_misses) for each in (inner, outer)))
"""


@pytest.fixture
def package(tmp_path):
    (folder := tmp_path / "first" / "own").mkdir(parents=True)
    (folder / "kernels.py").write_text(KERNELS)
    (folder / "constants.py").write_text("from .base import SCALE")
    (folder / "base.py").write_text("SCALE = 10")
    return folder


@pytest.mark.slow
def test_kernels_compile_once_for_all_processes_and_copies_until_a_constant_changes(package):
    def run(*packages):
        """What each process computed, and how many kernels they compiled between them."""
        variables = {"NUMBA_CACHE_DIR": str(package.parents[1] / "cache")}
        started = [
            subprocess.Popen(
                [sys.executable, "-B", "-c", REPORT],
                env=os.environ
                | variables
                | {"PYTHONPATH": os.pathsep.join([str(each.parent), *sys.path])},
                stdout=subprocess.PIPE,
                text=True,
            )
            for each in packages
        ]
        lines = [process.communicate()[0].splitlines() for process in started]
        return {values for values, _ in lines}, sum(int(compiled) for _, compiled in lines)

    assert run(package, package, package) == ({"21 1 2"}, 2)
    assert run(shutil.copytree(package, package.parents[1] / "second" / "own")) == ({"21 1 2"}, 0)
    (package / "base.py").write_text("SCALE = 20")
    assert run(package) == ({"41 1 2"}, 2)


def test_the_digest_follows_imports_and_refuses_a_file_changed_since_the_start(
    package, monkeypatch
):
    def digest():
        monkeypatch.setattr(sources, "_IMPORTED_AT", time.time())
        return sources.digest.__wrapped__(str(package / "kernels.py"), "own.kernels")

    first = digest()
    (package / "unused.py").write_text("SCALE = 30")
    assert digest() == first
    (package / "base.py").write_text("def f():\n    from own import (\n  other,\n  unused,\n)")
    second = digest()
    (package / "unused.py").write_text("SCALE = 40")
    assert len({None, first, second, digest()}) == 4
    time.sleep(0.05)  # a file's times are coarser than the clock
    os.utime(package / "unused.py", (0, 0))  # as an upgrade that keeps modification times does
    assert sources.digest.__wrapped__(str(package / "kernels.py"), "own.kernels") is None


@kernel
def _length(x):
    return len(x)


def test_a_kernel_that_fails_to_compile_leaves_no_lock(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    with pytest.raises(Exception, match="len"):
        _length(1.0)
    assert not list((tmp_path / "tapefleet" / "locks").iterdir())
    assert _length((1, 2)) == 2

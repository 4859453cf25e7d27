"""Kernels compile late, and anywhere."""

import os
import subprocess
import sys

from tapes.devices.jit import kernel


def test_importing_tapes_loads_no_compiler_or_device():
    code = "import sys, tapes.devices.jit; assert not {'numba', 'cupy', 'ray'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_kernels_call_each_other_where_no_cache_can_be_written():
    # Numba has no place to cache a function that has no source file.
    namespace = {"kernel": kernel, "__name__": __name__}
    exec("@kernel(fastmath=False)\ndef invert(x): return 1 / x", namespace)
    exec("@kernel\ndef twice(x): return 2 * invert(x)", namespace)
    assert namespace["twice"](4.0) == 0.5
    assert namespace["twice"](0.0) == float("inf")


def test_a_cached_kernel_follows_a_change_to_another_file(tmp_path):
    header = "from tapes.devices.jit import kernel\n"
    (tmp_path / "outer.py").write_text(f"{header}from inner import g\n@kernel\ndef f(): return g()")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    for value in "1", "22":
        (tmp_path / "inner.py").write_text(f"{header}@kernel\ndef g(): return {value}")
        command = [sys.executable, "-c", "import outer; print(outer.f())"]
        assert subprocess.check_output(command, env=environment, text=True).strip() == value

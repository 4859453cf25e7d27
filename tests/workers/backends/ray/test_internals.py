"""Ray's private names stand in one file, so that an upgrade of Ray has one place to check."""

import re
from pathlib import Path

import pytest

from workers.backends.ray import internals
from workers.system.packages import OUR_PACKAGES

ROOT = Path(__file__).parents[4]
PRIVATE_NAME = re.compile(
    r"""
      (?<![\w.]) ray (\.\w+(\(\))?)* \._(?!_version__)      # ray._private, ray.util._x, ray.f()._x
    | \bfrom\ ray\b [\w.]* \ import\ (\([^)]*|.*) \b_\w
    | (?<![\w.]) ray \. (experimental|core|autoscaler|dashboard|scripts|internal|\w+_MODE) \b
    | \bfrom\ ray\ import\ .* \b(experimental|core|autoscaler|dashboard|scripts|internal)\b
    | get_runtime_context\(\) \. worker\b
    | __ray_\w+__ | _ray_pkg_ | \b(_system_config|_temp_dir|_client_job)\b
    | \bRAY_[a-z]                                           # the settings of its C++ core
    """,
    re.VERBOSE,
)


def test_no_other_file_uses_a_private_name_of_ray():
    files = [file for package in OUR_PACKAGES for file in (ROOT / package).rglob("*.py")]
    users = {file: found[0] for file in files if (found := PRIVATE_NAME.search(file.read_text()))}
    assert users.pop(ROOT / "workers/backends/ray" / Path(internals.__file__).name)
    assert users == {}


@pytest.mark.parametrize(
    "line",
    [
        "from ray._private.runtime_env import packaging",
        "from ray import _raylet",
        "from ray.util import (\n    a,\n    _b,\n)",
        "import ray.autoscaler._private.util",
        "from ray.experimental import internal_kv",
        "mock.patch('ray._raylet.Config')",
        "ray.get_runtime_context().worker.mode",
        "handle.__ray_ready__.remote()",
        "ray.init(_system_config={})",
    ],
)
def test_the_scan_finds_each_way_of_using_one(line):
    assert PRIVATE_NAME.search(line)

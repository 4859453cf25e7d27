"""What a user installs: the wheel, the pins, and the environment that the scripts make."""

import configparser
import json
import os
import re
import subprocess
import sys
import threading
import tomllib
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from typer.main import get_command
from typer.testing import CliRunner

from scripts import environment
from workers.cli import app

ROOT = Path(__file__).parents[1]
PACKAGES = "tapes", "parameter_server", "workers"
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
PROJECT = PYPROJECT["project"]


@pytest.fixture(scope="module")
def unpacked_wheel(tmp_path_factory):
    builder = pytest.importorskip("hatchling.builders.wheel").WheelBuilder(str(ROOT))
    folder = tmp_path_factory.mktemp("wheel")
    (wheel,) = builder.build(directory=str(folder), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder / "site")
    return folder / "site"


def test_the_wheel_holds_the_packages_their_types_and_the_digits_credit(unpacked_wheel):
    tops = {path.name for path in unpacked_wheel.iterdir() if path.suffix != ".dist-info"}
    assert tops == set(PACKAGES)
    for name in "workers/digits/NOTICE", *(f"{package}/py.typed" for package in PACKAGES):
        assert (unpacked_wheel / name).is_file()


def test_the_wheels_command_trains_digits_outside_the_checkout(unpacked_wheel, tmp_path):
    entry_points = configparser.ConfigParser()
    entry_points.read(unpacked_wheel.glob("*.dist-info/entry_points.txt"))
    module, function = entry_points["console_scripts"]["tapefleet"].split(":")
    program = (
        f"import {module} as module; assert module.__file__.startswith({str(unpacked_wheel)!r}); "
        f"module.{function}()"
    )
    output = subprocess.check_output(
        [sys.executable, "-c", program, "train", "digits", "--workers", "0", "--json"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(unpacked_wheel)},
    )
    assert json.loads(output)["metrics"]["accuracy"] >= 0.95


def test_the_pins_are_plain_versions_that_meet_every_requirement():
    lines = [line for line in environment.PINS.read_text().splitlines() if line[0] != "#"]
    assert all(re.fullmatch(r"[\w.-]+==[\w.]+", line) for line in lines)
    pins = {canonicalize_name(name): pin for name, pin in (line.split("==") for line in lines)}
    pinned = "test", "lint", "peers", "torch", "transformers"
    extras = [PROJECT["optional-dependencies"][name] for name in pinned]
    for group in PROJECT["dependencies"], *extras:
        for requirement in map(Requirement, group):
            assert pins[canonicalize_name(requirement.name)] in requirement.specifier


def test_the_oldest_environment_pins_every_dependency_to_its_lower_bound():
    pins = environment.lower_bounds(PYPROJECT).split()
    assert "ray==2.55" in pins
    for requirement in map(Requirement, PROJECT["dependencies"]):
        (bound,) = (each.version for each in requirement.specifier if each.operator == ">=")
        assert f"{requirement.name}=={bound}" in pins


@pytest.mark.parametrize("command", [[], *([name] for name in get_command(app).commands)], ids=str)
def test_every_command_prints_its_help(command):
    """Old versions of Typer fail here with new ones of Click."""
    done = CliRunner().invoke(app, [*command, "--help"], catch_exceptions=False)
    assert done.exit_code == 0 and "Usage:" in done.output


@pytest.mark.parametrize("command", get_command(app).commands)
def test_a_missing_argument_is_a_usage_error(command):
    done = CliRunner().invoke(app, [command], catch_exceptions=False)
    assert done.exit_code == 2 and "Missing argument" in done.output


class Tools:
    """Stands in for venv and pip, and notes what they were asked."""

    def __init__(self, folder):
        self.folder, self.asked, self.pip = folder, [], lambda: 0

    def __call__(self, command, **_):
        if "venv" not in command:
            self.asked.append(command[-1])
            self.pins = command[command.index("--constraint") + 1].read_text()
            return self.pip()
        self.asked.append("venv")
        (self.folder / "bin").mkdir(parents=True, exist_ok=True)
        (self.folder / "bin" / "python").touch()
        return 0

    def provide(self, *extras, pins=""):
        environment.Environment(self.folder, PROJECT, pins).provide(set(extras))


@pytest.fixture
def tools(tmp_path, monkeypatch):
    monkeypatch.setattr(subprocess, "call", stand_in := Tools(tmp_path / "venvs" / "3"))
    return stand_in


def test_an_environment_is_made_once_and_extras_are_added_to_it(tools):
    for extras in [], [], ["test"], [], ["peers"], ["test"]:
        tools.provide(*extras)
    assert tools.asked == ["venv", ".", ".[test]", ".[peers,test]"]


def test_new_pins_make_a_new_environment(tools):
    for pins in "numpy==2.1.0", "numpy==2.1.0", "numpy==2.2.0":
        tools.provide(pins=pins)
        assert tools.pins == pins
    assert tools.asked == ["venv", ".", "venv", "."]


@pytest.mark.parametrize(("status", "afterwards"), [(-9, ["venv", "."]), (1, [])])
def test_a_killed_install_is_begun_again_but_a_refused_extra_spoils_nothing(
    tools, status, afterwards
):
    tools.provide()
    tools.pip = lambda: status
    with pytest.raises(SystemExit, match="pip could not install"):
        tools.provide("peers")
    tools.asked, tools.pip = [], lambda: 0
    tools.provide()
    assert tools.asked == afterwards


def test_two_commands_at_once_make_one_environment(tools, monkeypatch):
    one_is_waiting = threading.Event()

    def notice(message, **_):
        if message.startswith("Waiting"):
            one_is_waiting.set()

    monkeypatch.setattr(environment, "print", notice, raising=False)
    tools.pip = lambda: 0 if one_is_waiting.wait(30) else 1
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(tools.provide, ["test"] * 2))
    assert tools.asked == ["venv", ".[test]"]


@pytest.mark.parametrize(
    ("variables", "complaint"),
    [
        ({"TAPEFLEET_PYTHON": "false"}, "needs Python 3.11 or newer"),
        ({"TAPEFLEET_EXTRAS": "test,pears"}, "There is no extra 'pears'"),
    ],
)
def test_the_scripts_say_what_is_wrong_from_any_directory(tmp_path, variables, complaint):
    (link := tmp_path / "tapefleet").symlink_to(ROOT / "scripts" / "tapefleet")
    done = subprocess.run(
        [link], cwd=tmp_path, env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode == 1 and complaint in done.stderr


@pytest.mark.parametrize("processes", ["0", "2"])
def test_what_needs_a_missing_extra_is_left_out_in_one_line(tmp_path, processes):
    (tmp_path / "conftest.py").write_text(
        "from tests import optional\noptional.EXTRAS['absent'] = 'rare'"
    )
    (tmp_path / "test_file.py").write_text("import pytest\npytest.importorskip('absent')")
    (tmp_path / "test_some.py").write_text(
        "import pytest\ndef test_a(): pass\n@pytest.mark.needs('absent')\ndef test_b(): pass"
    )
    command = [sys.executable, "-m", "pytest", "-c", "pyproject.toml", "-n", processes, tmp_path]
    *_, left_out, total = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()
    assert left_out == "Left out: 1 tests and 1 files that need TAPEFLEET_EXTRAS=rare."
    assert "1 passed" in total and "skipped" not in total


def test_a_driver_or_an_actor_starts_without_the_slow_imports():
    program = """if True:
        import sys, workers.cli, workers.training, workers.backends.ray.actors
        slow = "numba ml_dtypes scipy pandas matplotlib sklearn torch onnx".split()
        print(*(name for name in slow if name in sys.modules))
    """
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == []

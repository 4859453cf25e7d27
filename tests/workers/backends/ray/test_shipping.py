"""Which files are sent to the nodes."""

import importlib
import io
import sys
import zipfile
from types import ModuleType

from workers.backends.ray import shipping


def write(folder, *names, size=0):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(" " * size)


def shipped_from(folder):
    tops = [top for top in shipping._user_code() if top.is_relative_to(folder)]
    return set(zipfile.ZipFile(io.BytesIO(shipping._archive(tops))).namelist())


def pretend_running(path, package, monkeypatch):
    script = ModuleType("a_script")
    script.__file__, script.__package__ = str(path), package
    monkeypatch.setitem(sys.modules, script.__name__, script)


def test_code_and_small_resources_go_but_not_data_or_secrets(tmp_path, monkeypatch):
    wanted = {"job.py", "model.py", "text/__init__.py", "text/words.json", "text/more/rules.py"}
    write(tmp_path, *wanted, "rows.csv", ".env", "text/.token", "text/__pycache__/old.pyc")
    write(tmp_path, "text/env/pyvenv.cfg", "text/env/lib/site.py", "workers/__init__.py")
    write(tmp_path, "text/corpus.txt", size=2 << 20)
    pretend_running(tmp_path / "job.py", "", monkeypatch)
    assert shipped_from(tmp_path) == wanted


def test_a_script_inside_a_package_does_not_put_its_neighbours_at_the_top(tmp_path, monkeypatch):
    files = {"a_project/__init__.py", "a_project/__main__.py", "a_project/types.py"}
    write(tmp_path, *files)
    monkeypatch.syspath_prepend(tmp_path)
    project = importlib.import_module("a_project")
    del sys.modules["a_project"]
    monkeypatch.setitem(sys.modules, "a_project", project)  # for this test only
    pretend_running(tmp_path / "a_project/__main__.py", "a_project", monkeypatch)
    assert shipped_from(tmp_path) == files

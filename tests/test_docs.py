"""The manual is run: each page's Python blocks in order, in one namespace and an empty folder."""

import re
import sys
from pathlib import Path

import pytest

from tests.isolation import is_network_private, run_in_private_network

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
PYTHON = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
CODE = re.compile(r"```.*?```|`[^`\n]*`", re.DOTALL)
LOCAL_LINK = re.compile(r"\]\((?!\w+:)([^)#\s]*)#?([^)]*)\)")
STEP_ROW = re.compile(r"^\| \d+ \| `([\w/.]+)` \| (.*?) \|", re.MULTILINE)
SIGNS_OF_EXTRAS = {"torch": "import torch", "onnxruntime": "onnx", "tensorboardX": "tensorboard"}


def name_of(page):
    return str(page.relative_to(ROOT))


def with_needs(page):
    code = "".join(PYTHON.findall(page.read_text()))
    modules = [module for module, sign in SIGNS_OF_EXTRAS.items() if sign in code]
    return pytest.param(page, marks=pytest.mark.needs(*modules) if modules else ())


@pytest.mark.parametrize(
    "page", [with_needs(page) for page in PAGES if PYTHON.search(page.read_text())], ids=name_of
)
def test_the_python_of_a_page_runs(page, request, tmp_path, monkeypatch):
    text = page.read_text()
    if "import mlflow" in text and not is_network_private():
        this_test = f"{__file__}::{request.node.name}"
        done = run_in_private_network(sys.executable, "-m", "pytest", "-q", this_test)
        assert done.returncode == 0, done.stdout
        return
    blocks = list(PYTHON.finditer(text))
    if any(re.search(r"\bworkers=(?!0)", block[1]) for block in blocks):
        request.getfixturevalue("ray_session")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name in "MLFLOW_DISABLE_TELEMETRY", "DO_NOT_TRACK", "MLFLOW_ALLOW_FILE_STORE":
        monkeypatch.setenv(name, "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())
    namespace = {"__name__": "__main__"}
    for block in blocks:
        padding = "\n" * text.count("\n", 0, block.start(1))  # so a traceback has the page's lines
        exec(compile(padding + block[1], str(page), "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_to_files_and_headings(page):
    for file, anchor in LOCAL_LINK.findall(CODE.sub("", page.read_text())):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]


def test_the_architecture_page_follows_a_step_through_functions_that_exist():
    rows = STEP_ROW.findall((ROOT / "docs" / "architecture.md").read_text())
    assert 8 <= len({file for file, _ in rows}) <= 12
    for file, names in rows:
        defined = re.findall(r"(?:def|class) (\w+)", (ROOT / file).read_text())
        assert set(re.findall(r"\w+", names)) <= set(defined), file

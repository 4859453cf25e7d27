"""Ways to damage a run's files, to compare them, and to run a command on them."""

import shutil

from typer.testing import CliRunner

from workers.cli import app


def tapefleet(*words):
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False).stdout


def remove(path):
    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)


def halve(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def alter(path):
    data = path.read_bytes()
    path.write_bytes(data[:-8] + bytes(byte ^ 1 for byte in data[-8:]))


def zero(path):
    data, middle = path.read_bytes(), path.stat().st_size // 3
    path.write_bytes(data[:middle] + bytes(8) + data[middle + 8 :])


def snapshot(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != ".lock")
    return {path: path.read_bytes() for path in files}

"""Make the checkout's virtual environment, with the standard library alone. See `environment`.

Its record is written last and removed first, so an environment without one is half made.
"""

import fcntl
import hashlib
import itertools
import json
import os
import platform
import re
import subprocess
import sys
import tomllib
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
PINS = ROOT / "constraints.txt"
VENVS = ROOT / ".venvs"


def lower_bounds(pyproject: dict[str, Any]) -> str:
    """Constraints that hold each requirement of pyproject.toml to the oldest version it admits."""
    project = pyproject["project"]
    groups = project["dependencies"], *project["optional-dependencies"].values()
    requirements = itertools.chain(pyproject["build-system"]["requires"], *groups)
    bounds = (re.match(r"([\w.-]+).*>=([\w.]+)", each) for each in requirements)
    return "".join(sorted({f"{bound[1]}=={bound[2]}\n" for bound in bounds if bound}))


def recipe(project: dict[str, Any], pins: str) -> str:
    """A hash of all that an environment is made from. Its paths are absolute, so they count."""
    needs = [project.get(key) for key in ("version", "dependencies", "optional-dependencies")]
    parts = [str(ROOT), sys.base_prefix, pins, needs]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


class Environment:
    """The project installed in `folder`, under the pip constraints in `pins`."""

    def __init__(self, folder: Path, project: dict[str, Any], pins: str) -> None:
        self.folder, self._pins, self._recipe = folder, pins, recipe(project, pins)
        self._record_file, self._python = folder / "made.json", folder / "bin" / "python"

    def provide(self, extras: set[str]) -> None:
        present = self._installed_extras()
        if present is not None and extras <= present:
            return
        self.folder.parent.mkdir(exist_ok=True)
        with self.folder.with_name(f"{self.folder.name}.lock").open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                note = "Waiting for another command, which is making the environment."
                print(note, file=sys.stderr)
                fcntl.flock(lock, fcntl.LOCK_EX)
            present = self._installed_extras()
            if present is None or not extras <= present:
                self._install(present, extras, lock.fileno())

    def _installed_extras(self) -> set[str] | None:
        """None if there is no whole environment of this recipe."""
        try:
            record = json.loads(self._record_file.read_text())
        except (OSError, ValueError):
            return None
        is_current = record["recipe"] == self._recipe and self._python.exists()
        return set(record["extras"]) if is_current else None

    def _record(self, extras: set[str]) -> None:
        self._record_file.write_text(json.dumps({"recipe": self._recipe, "extras": sorted(extras)}))

    def _install(self, present: set[str] | None, extras: set[str], lock: int) -> None:
        def run(*command: str | Path) -> int:
            # The child shares the lock, and so keeps it if this process is killed.
            return subprocess.call(command, cwd=ROOT, stdout=sys.stderr, pass_fds=[lock])

        extras = extras | (present or set())
        target = f".[{','.join(sorted(extras))}]" if extras else "."
        print(f"Installing tapefleet{target[1:]} into {self.folder}, once.", file=sys.stderr)
        self._record_file.unlink(missing_ok=True)
        if present is None and run(sys.executable, "-I", "-m", "venv", "--clear", self.folder):
            sys.exit(
                "Python could not make an environment. On Debian or Ubuntu, install python3-venv."
            )
        (pins := self.folder / "constraints.txt").write_text(self._pins)
        pip = self._python, "-I", "-m", "pip", "--disable-pip-version-check", "install", "--quiet"
        if status := run(*pip, "--constraint", pins, "--editable", target):
            if present is not None and status > 0:  # pip gave up, so what worked still does
                self._record(present)
            sys.exit("pip could not install the dependencies. Mend what it reports, and try again.")
        self._record(extras)


def main() -> None:
    pyproject = tomllib.loads((ROOT / "pyproject.toml").read_text())
    project, name = pyproject["project"], platform.python_version()
    if "--oldest" in sys.argv:
        environment = Environment(VENVS / f"{name}-oldest", project, lower_bounds(pyproject))
    else:
        environment = Environment(VENVS / name, project, PINS.read_text())
    more = os.environ.get("TAPEFLEET_EXTRAS", "").replace(",", " ").split()
    extras = {*sys.argv[1:], *more} - {"--oldest"}
    known = project["optional-dependencies"]
    if unknown := extras - known.keys():
        sys.exit(f"There is no extra {min(unknown)!r}. The extras are {', '.join(known)}.")
    try:
        environment.provide(extras)
    except OSError as error:
        sys.exit(f"The environment could not be made in {environment.folder}: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    print(environment.folder / "bin")


if __name__ == "__main__":
    main()

"""Where a job comes from, in a form that run.json keeps: a file, a table, or `digits`."""

import contextlib
import importlib.util
import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import cloudpickle

from workers import digits
from workers.job import Job
from workers.runs.directory import RunDirectory
from workers.runs.settings import make_job, parse_value
from workers.runs.weights_file import fingerprint_of
from workers.system import logger
from workers.system.packages import refuse_shadows
from workers.system.urls import Location, Url, locate

Source: TypeAlias = dict[str, Any]

JOB_MODULE = "tapefleet_job"


def file_source(location: Location) -> Source:
    if isinstance(path := locate(location), Url):
        raise ValueError(f"{path} is a URL, and a job's code is read from a local file only.")
    if not path.is_file():
        raise FileNotFoundError(
            f"There is no job file {path}. If a run's job file has moved, name it with --job FILE."
        )
    digest = fingerprint_of(path)
    return {"kind": "file", "path": str(path.resolve()), "sha256": digest, "folder": os.getcwd()}


def job_function(source: Source) -> Callable[..., Job]:
    if source["kind"] == "file":
        return _import_job(Path(source["path"]))
    if source["kind"] == "table":
        from workers import tabular  # slow to import

        return partial(tabular.job, source["recipe"])
    return digits.job


def build(source: Source) -> Job:
    values = {name: parse_value(text) for name, text in source.get("settings", {}).items()}
    folder = source.get("folder", "")  # the job's relative paths start here
    with contextlib.chdir(folder) if os.path.isdir(folder) else contextlib.nullcontext():
        return make_job(job_function(source), values)


def stored_source(run_dir: str | os.PathLike[str], job_file: Path | None = None) -> Source:
    source: Source | None = RunDirectory(run_dir).settings().get("source")
    if job_file:
        return file_source(job_file) | {"settings": (source or {}).get("settings", {})}
    if source is None:
        raise ValueError(
            f"The run in {run_dir} was started from Python, so it does not know its job. "
            "Name a file with a job() function by --job FILE, or call load(run_dir, job)."
        )
    if source["kind"] == "file":
        was, source["sha256"] = source.get("sha256"), file_source(Path(source["path"]))["sha256"]
        if was != source["sha256"]:
            logger.warning("%s has changed since the run began.", source["path"])
    return source


def rebuild(run_dir: str | os.PathLike[str], job_file: Path | None = None) -> Job:
    return build(stored_source(run_dir, job_file))


def _import_job(path: Path) -> Callable[..., Job]:
    refuse_shadows(path.parent)
    spec = importlib.util.spec_from_file_location(JOB_MODULE, path)
    if spec is None or spec.loader is None:
        raise ValueError(f"A job file is Python and ends in .py, unlike {path}.")
    if str(path.parent) not in sys.path:
        sys.path.insert(0, str(path.parent))  # as `python JOB.py` would
    module = sys.modules[JOB_MODULE] = importlib.util.module_from_spec(spec)
    cloudpickle.register_pickle_by_value(module)  # workers must not run the file again
    spec.loader.exec_module(module)
    function: Callable[..., Job] | None = getattr(module, "job", None)
    if not callable(function):
        raise ValueError(f"{path} must define a function job() that returns a workers.Job.")
    return function

"""Describe a `Job`, `train` it anywhere, and `load` the result."""

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from workers.experiments.simulation import simulate
    from workers.experiments.sweeps import sweep
    from workers.job import Best, Job
    from workers.result import Result, load
    from workers.training import train

__all__ = ["Best", "Job", "Result", "load", "simulate", "sweep", "train"]

_MODULES = {
    "Best": "job",
    "Job": "job",
    "Result": "result",
    "load": "result",
    "simulate": "experiments.simulation",
    "sweep": "experiments.sweeps",
    "train": "training",
}


for _package in "tapes", "parameter_server":
    if (_found := importlib.util.find_spec(_package)) and not _found.submodule_search_locations:
        raise ImportError(f"{_found.origin} hides Tapefleet's package {_package!r}. Rename it.")


def __getattr__(name: str) -> Any:
    """Import on first use, so that `tapefleet --help` is instant."""
    if name not in _MODULES:
        raise AttributeError(f"module 'workers' has no attribute {name!r}")
    return getattr(importlib.import_module(f"workers.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__

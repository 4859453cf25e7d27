"""A sweep's table: a row for each trial, read from its directory."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from workers.inference.outputs import writing_text
from workers.inference.predictions import write_csv
from workers.runs.directory import WEIGHTS_FILE, RunDirectory, with_nans
from workers.runs.history import read_history
from workers.system.urls import Location

_LAST_COLUMNS = "fingerprint", "run_dir", "error"


def readable_settings(run: RunDirectory) -> dict[str, Any]:
    try:
        return run.settings()
    except (FileNotFoundError, ValueError):  # not begun, or damaged: running the trial reports that
        return {}


def is_finished(run: RunDirectory) -> bool:
    """A trial that `on_step` stopped is over too; one that a signal stopped is not."""
    reason = readable_settings(run).get("result", {}).get("stop_reason", "interrupted")
    return reason != "interrupted" and (run.path / WEIGHTS_FILE).exists()


def outcome(run: RunDirectory, error: str | None = None) -> dict[str, Any]:
    if error or not is_finished(run):
        status = "failed" if error else "pending"
        return {"status": status, "run_dir": str(run.path), "error": error}
    result = run.settings()["result"]
    history = read_history(run, result["steps"])
    last = history[-1] if history else {}
    row = {
        "status": "finished",
        "steps": result["steps"],
        "train_loss": last_epochs_loss(history),
        "simulated_seconds" if last.get("simulated") else "seconds": last.get("seconds"),
        "bytes_pushed": sum(each["bytes_pushed"] for each in history),
        "fingerprint": result["fingerprint"],
        "run_dir": str(run.path),
        "error": None,
    }
    return row | _prefix_clashes(row, with_nans(result["metrics"]), "validation_")


def table_row(settings: Mapping[str, Any], outcome: Mapping[str, Any]) -> dict[str, Any]:
    reserved = {"status": None, "error": None, "run_dir": None}  # which callers rely on
    named = _prefix_clashes(reserved, settings, "setting_")
    return named | _prefix_clashes(named, outcome, "result_")


def _prefix_clashes(
    taken: Mapping[str, Any], new: Mapping[str, Any], prefix: str
) -> dict[str, Any]:
    return {prefix * (name in taken) + name: value for name, value in new.items()}


def write_table(rows: list[dict[str, Any]], path: Location) -> None:
    columns = {name: np.array(texts) for name, texts in _columns(rows, "").items()}
    with writing_text(path, errors="replace") as stream:
        write_csv([columns], stream)


def format_table(rows: list[dict[str, Any]]) -> str:
    """For a terminal, so without the long columns."""
    columns = [[n, *texts] for n, texts in _columns(rows, ".4g").items() if n not in _LAST_COLUMNS]
    widths = [max(map(len, column)) for column in columns]
    lines = zip(*columns, strict=True)
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def _columns(rows: list[dict[str, Any]], float_format: str) -> dict[str, list[str]]:
    def text(value: object) -> str:
        return format(value, float_format) if isinstance(value, float) else str(value)

    names = sorted(dict.fromkeys(name for row in rows for name in row), key=_LAST_COLUMNS.count)
    return {n: ["" if row.get(n) is None else text(row[n]) for row in rows] for n in names}


def last_epochs_loss(history: list[dict[str, Any]]) -> float | None:
    rows = [row for row in history if row["epoch"] == history[-1]["epoch"] and "skipped" not in row]
    samples = sum(row["samples"] for row in rows)
    return sum(row["loss"] * row["samples"] for row in rows) / samples if samples else None

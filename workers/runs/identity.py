"""What must stay the same for a resumed run to be the same run."""

import json
import warnings
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from parameter_server.optim import describe
from tapes.nn.keyed_tables import KeyedTable
from workers.data.datasets import Dataset
from workers.data.ragged import Ragged
from workers.data.streams.dataset import Stream
from workers.job import Job
from workers.plan import Plan
from workers.runs.captured import plateaus_of, schedule_values
from workers.runs.checksums import checksum, is_mapped

_WHOLE_BYTES = 1 << 30  # larger data, and data on disk, is recognised by a sample of its rows
_SAMPLE_ROWS = 256


def identity(plan: Plan, stored: Mapping[str, Any]) -> dict[str, Any]:
    """run.json's `job` and `details`. `stored` is what the run has there already, if anything."""
    job, was = plan.job, stored.get("job", {})
    described = _describe_job(plan)
    details: dict[str, Any] = {"columns": {}}
    # Only through these does validation decide the weights.
    validation = job.validation if job.best or plateaus_of(job) else None
    for name, data in ("training data", job.train), ("validation data", validation):
        described[name] = None
        if isinstance(data, Stream):
            described[name], details["columns"][name] = _describe_stream(data), {}
            details.setdefault("files", {})[name] = data.describe()
        elif data is not None:
            described[name], objects = _describe_data(data, was.get(name))
            details["columns"][name] = objects
    captured, lengths = schedule_values(job)
    if validation is not None:
        captured["validate_every"] = str(plan.validate_every)
    details |= {"settings": captured, "schedule lengths": lengths}
    return {"job": described, "details": details, "steps": plan.steps}


def with_corrected_data(
    stored: dict[str, Any], given: Mapping[str, Any], job: Job
) -> dict[str, Any]:
    """The first release misread some columns with gaps, so their stored checksums prove nothing."""
    if "details" in stored:
        return stored
    described = dict(stored["job"])
    for name, data in ("training data", job.train), ("validation data", job.validation):
        was, now = described.get(name), given["job"][name]
        if was and now and was != now and was.split()[0] == now.split()[0] and _has_gaps(data):
            described[name] = now
            warnings.warn(
                f"The {name} has as many rows as when the run was stored, and another checksum. "
                "It has missing values, which this release reads more exactly, so the run goes "
                "on. If the data itself has changed, stop the run and change it back.",
                stacklevel=6,
            )
    return stored | {"job": described}


def _has_gaps(data: Dataset) -> bool:
    columns = data.columns or data[_sample_rows(data)]
    return any(
        any(each is None for each in x.flat) if x.dtype.hasobject else np.isnan(x.min(initial=0))
        for x in columns.values()
        if not isinstance(x, Ragged) and x.dtype.kind in "fO"
    )


def _sample_rows(data: Dataset) -> np.ndarray:
    return np.unique(np.linspace(0, len(data) - 1, _SAMPLE_ROWS).astype(np.int64))


def differences(stored: Mapping[str, Any], given: Mapping[str, Any]) -> list[str]:
    """What makes `given` another job. The first release recorded no details."""
    found, details = _compare(stored["job"], given["job"]), stored.get("details", {})
    for name, files in given["details"].get("files", {}).items():
        found += _compare(details.get("files", {}).get(name, files), files, f"{name}: ")
    if not found and "columns" in details:
        found = _compare(details["columns"], given["details"]["columns"])
    return found


def warn_of_changes(stored: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    """Only a warning, as a schedule can follow the job's length, or be lowered after a NaN."""
    was, now = stored.get("details", {}), given["details"]
    kinds = ["settings", *(["schedule lengths"] if stored["steps"] == given["steps"] else [])]
    if changed := [each for k in kinds if k in was for each in _compare(was[k], now[k])]:
        warnings.warn(
            f"The job has changed since the run was stored: {'; '.join(changed[:10])}. The run "
            "goes on with the new values, so its weights may differ from an unbroken run's. If "
            "that is not meant, stop it and change them back.",
            stacklevel=6,
        )


def _describe_job(plan: Plan) -> dict[str, Any]:
    job, model = plan.job, plan.model
    arrays = {}
    for name, weight in model.weights().items():
        arrays[name] = f"{weight.dtype} {weight.shape}"
        if isinstance(weight, KeyedTable):
            arrays[name] = _describe_keyed(weight)
        if not weight.is_trainable:  # its values come from the job, not from a checkpoint
            source = "values from the seed"
            if not weight._follows_seed(job.seed, name):
                source = f"checksum {checksum(weight.initial(job.seed, name)):08x}"
            arrays[name] += f" frozen with {source}"
    arrays |= {name: f"{each.dtype} {each.shape}" for name, each in model.buffers().items()}
    return {
        "model": arrays,
        "model layers": model.layers(),
        "optimizer": describe(job.optimizer),
        "batch_size": int(job.batch_size),
        "micro_batches": int(plan.slots),
        "seed": int(job.seed),
        "shuffle": job.shuffle,
        "mode": describe(job.mode),
        "compression": describe(job.compression),
        "pull_compression": job.pull_compression and describe(job.pull_compression),
        "best": job.best and f"{job.best.goal} {job.best.metric}",
        "ema": job.ema,
    }


def _describe_keyed(table: KeyedTable) -> str:
    settings = {"std": table.initial_std, **table.retention._asdict()}
    if not table.is_trainable:
        settings = {"keys": f"{checksum(table.keys):08x}"}
    return f"rows of {table.shape[1]} with {', '.join(f'{k}={v}' for k, v in settings.items())}"


def _compare(stored: dict[str, Any], given: dict[str, Any], within: str = "") -> list[str]:
    found = []
    for name in stored | given:
        was, now = stored.get(name), given.get(name)
        if isinstance(was, dict) and isinstance(now, dict):
            found += _compare(was, now, f"{name}: ")
        elif was != now:
            was, now = ("absent" if each is None else each for each in (was, now))
            found.append(f"{within}{name} was {was} and is now {now}")
    return found


def _describe_stream(data: Stream) -> str:
    """The blocks tell which rows of the files it has, and decide their order."""
    facts = json.dumps([list(data.describe().items()), data.schema.names, data.blocks])
    files = f"{len(data.files):,} file(s)"
    return f"{len(data):,} rows in {files} with checksum {zlib.crc32(facts.encode()):08x}"


def _describe_data(data: Dataset, was: str | None) -> tuple[str, dict[str, str]]:
    whole = data.columns
    if whole is not None and sum(column.nbytes for column in whole.values()) > _WHOLE_BYTES:
        whole = None
    if whole is not None and not any(map(is_mapped, whole.values())):
        return _describe_columns(len(data), whole)
    sampled = _describe_columns(len(data), data[_sample_rows(data)])
    if whole is None or was in (None, sampled[0]):
        return sampled
    return _describe_columns(len(data), whole)  # as the first release took a copy-on-write map


def _describe_columns(rows: int, columns: Mapping[str, Any]) -> tuple[str, dict[str, str]]:
    """One description of all plain columns together, and one of each column of objects."""
    total, objects = 0, {}
    for name, column in sorted(columns.items()):
        if isinstance(column, Ragged):
            total = checksum(column.offsets, total)
            column = column.values
        total = zlib.crc32(f"{name} {column.dtype} {column.shape[1:]}".encode(), total)
        if column.dtype.hasobject:
            objects[f"column {name!r}"] = f"values with checksum {checksum(column):08x}"
        else:
            total = checksum(column, total)
    return f"{rows:,} rows with checksum {total:08x}", objects

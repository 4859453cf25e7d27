"""The two tables that open a report: what each setting reached, and what it was."""

import ast
import inspect
import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

import numpy as np

from parameter_server import optim
from workers.experiments.report.groups import Group, RunRecord, is_rate, names_under
from workers.experiments.report.markup import Markup, note, table
from workers.experiments.report.targets import Target
from workers.experiments.results import last_epochs_loss

_COLUMNS = 6  # of numbers, which fit a laptop's screen
_SECONDS = {"s": 1, "ms": 1e-3}
BYTES = {"TB": 1e12, "GB": 1e9, "MB": 1e6, "kB": 1e3, "B": 1}


def results(keys: dict[Group, Markup], target: Target | None, is_given: bool) -> Iterator[Markup]:
    """Metrics that do not fit beside the target's costs go on in further tables."""
    metrics, rows = names_under("validation/", list(keys)), []
    metrics = sorted(metrics, key=lambda name: name not in ("loss", target and target.metric))
    room = _COLUMNS - (3 if target else 1)
    metrics, others = metrics[:room], metrics[room:]
    for group, key in keys.items():
        runs = group.runs
        unfinished = sum(not run.is_finished for run in runs)
        row = [key, f"{len(runs)}" + f" ({unfinished} unfinished)" * bool(unfinished)]
        row += [spread(last_epochs_loss(run.history) for run in runs)]
        row += _scores(group, metrics)
        if target:
            for cost, units in ("seconds", clock(group.is_simulated)), ("bytes_pushed", BYTES):
                row += [spread((target.cost(run, cost) for run in runs), units, "not reached")]
        rows.append(row)
    head = ["Setting", "Seeds", "Training loss", *(f"Validation {name}" for name in metrics)]
    yield table(head + ["Time to target", "Bytes pushed to target"] * bool(target), rows)
    for start in range(0, len(others), _COLUMNS):
        names = others[start : start + _COLUMNS]
        rows = [[key, *_scores(group, names)] for group, key in keys.items()]
        yield table(["Setting", *(f"Validation {name}" for name in names)], rows)
    origin = "" if is_given else ", the best that every run reached (--target sets another)"
    yield note(
        f"The target is {target}{origin}." if target else "",
        "Values are the mean ± the sample standard deviation over seeds.",
        "The training loss is the last epoch's mean.",
        "Validation is of the weights that each run kept." * bool(metrics),
    )


def _scores(group: Group, names: list[str]) -> list[str]:
    return [spread(run.metrics.get(name) for run in group.runs) for name in names]


def setup(keys: dict[Group, Markup]) -> Iterator[Markup]:
    """What all the settings share is said once."""
    rows = {key: _setup_of(group) for group, key in keys.items()}
    first = next(iter(rows.values()))
    varied = [name for name in first if any(row[name] != first[name] for row in rows.values())]
    if shared := {name: text for name, text in first.items() if text and name not in varied}:
        yield table(
            ["Setting", *shared], [["All" if len(rows) > 1 else next(iter(rows)), *shared.values()]]
        )
    if varied:
        cells = ([key, *(row[name] or "—" for name in varied)] for key, row in rows.items())
        yield table(["Setting", *varied], cells)


def _setup_of(group: Group) -> dict[str, object]:
    run = max(group.runs, key=lambda run: len(run.history))
    job = {name: text for name, text in run.settings["job"].items() if text != "None"}
    return {
        "Optimizer": job["optimizer"],
        "Learning rate": _rates(run),
        "Batch": job["batch_size"],
        "Slots": job["micro_batches"],
        "Workers": _workers(run),
        "Mode": job["mode"],
        "Compression": job.get("compression"),
        "Pull compression": job.get("pull_compression"),
        "EMA": job.get("ema"),
        "Steps": f"{run.settings['steps']:,}",
    }


def clock(is_simulated: bool) -> dict[str, float]:
    return {"simulated " * is_simulated + unit: size for unit, size in _SECONDS.items()}


def spread(
    values: Iterable[float | None], units: Mapping[str, float] | None = None, absent: str = "—"
) -> str:
    """The finite values' mean and deviation, in the first of `units` that the mean fills."""
    given = np.array(list(values), float)
    if not len(found := given[np.isfinite(given)]):
        return absent
    units = units or {"": 1}
    unit = next((name for name, size in units.items() if found.mean() >= size), [*units][-1])
    found /= units[unit]
    numbers = [found.mean(), found.std(ddof=1)] if len(found) > 1 else found
    magnitude = math.floor(math.log10(max(map(abs, numbers)) or 1))
    digits = 3 if unit or magnitude < -1 else 4
    style = f",.{max(digits - 1 - magnitude, 0)}f" if -4 < magnitude < 7 else ".2e"
    text = "\N{NO-BREAK SPACE}±\N{NO-BREAK SPACE}".join(format(each, style) for each in numbers)
    share = f"({len(found)} of {len(given)})" * (len(found) < len(given))
    return " ".join(filter(None, [text, unit, share]))


def _workers(run: RunRecord) -> str:
    least = run.settings.get("placement", {}).get("least", run.workers)
    if least != run.workers:
        return f"{least} to {run.workers}"
    return str(run.workers or "0 (in process)")


def _rates(run: RunRecord) -> str:
    """From the history or, if that has none, from the optimizer's description."""
    texts = []
    for tag, values in run.series.items():
        if is_rate(tag) and np.isfinite(values).any():
            rates = values[np.isfinite(values)]
            turns = rates[sorted({0, rates.argmax(), len(rates) - 1})]
            course = " → ".join(f"{rate:.3g}" for rate in (turns if np.ptp(rates) else rates[:1]))
            texts.append(course if tag == "train/lr" else f"{tag.removeprefix('lr/')}: {course}")
    if not texts:
        with suppress(SyntaxError):
            texts = list(_described_rates(ast.parse(run.settings["job"]["optimizer"])))
    return ", ".join(texts)


def _described_rates(node: ast.AST) -> Iterator[str]:
    """A description leaves out the rate of a built-in optimizer if that is its default."""
    if isinstance(node, ast.Call):
        given = [ast.unparse(each.value) for each in node.keywords if each.arg == "lr"]
        kind = getattr(optim, ast.unparse(node.func), None)
        lr = inspect.signature(kind).parameters.get("lr") if callable(kind) else None
        if given or lr:
            yield from given or [str(lr and lr.default)]
            return
    for child in ast.iter_child_nodes(node):
        yield from _described_rates(child)

"""The report: one HTML page that needs no other file, and runs no script."""

import html
import os
from collections.abc import Iterable, Iterator
from importlib import resources

from workers.experiments.report.groups import Group, RunRecord, find_runs, group_seeds, read_runs
from workers.inference.outputs import refuse_overwriting, writing_text
from workers.system.urls import Location

_HEAD = """<!DOCTYPE html>
<html lang="en"><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Tapefleet report</title>
"""
_PARTS_OF_A_STEP = {
    "Computing": "#4c78a8",
    "Waiting for the slowest": "#e45756",
    "Exchange, update and pauses": "#bab0ac",
}


class _Markup(str):
    """HTML. Any other value is text, and is escaped on its way into the page."""


def _tag(name: str, *children: object, **attributes: str) -> _Markup:
    opening = "".join(f' {key.rstrip("_")}="{html.escape(v)}"' for key, v in attributes.items())
    inside = "".join(c if isinstance(c, _Markup) else html.escape(str(c)) for c in children)
    return _Markup(f"<{name}{opening}>{inside}</{name}>")


def write_report(paths: Iterable[str | os.PathLike[str]], output: Location) -> None:
    refuse_overwriting(output, run_dirs := find_runs(paths))
    groups = group_seeds(read_runs(run_dirs))
    style = resources.files(__package__).joinpath("page.css").read_text("utf-8")
    page = "\n".join([_HEAD, _tag("style", _Markup(style)), *_sections(groups), "</html>\n"])
    with writing_text(output, errors="replace") as stream:
        stream.write(page)


def _sections(groups: list[Group]) -> Iterator[_Markup]:
    from workers.experiments.report import figures  # matplotlib is slow to import

    colours = dict(zip(groups, figures.colours(len(groups)), strict=True))
    keys = {group: _key(group.label, colour) for group, colour in colours.items()}
    history = (row for group in groups for run in group.runs for row in run.history)
    metrics = list(dict.fromkeys(name for row in history for name in row.get("validation", ())))

    yield _tag("h1", "Tapefleet report")
    if any(group.is_simulated for group in groups):
        yield _tag(
            "p",
            "Runs marked as simulated did their arithmetic for real, on a virtual cluster. "
            "Their times are simulated, not measured.",
            class_="notice",
        )
    legend = (
        _tag("li", key, f" · {len(group.runs)} seeds" * (len(group.runs) > 1))
        for group, key in keys.items()
    )
    yield _tag("ul", *legend, id="legend")
    if any(len(group.runs) > 1 for group in groups):
        yield _tag("p", "A line is the mean over seeds; its band runs from the least to the most.")
    for metric in None, *metrics:
        title = "Training loss" if metric is None else f"Validation {metric}"
        yield _figure(title, figures.curves_svg(groups, metric))
    yield _figure("Staleness", figures.staleness_svg(groups))
    yield _section("Where a step's time went", _time_table(keys), id="time")
    if any("updates" in row for group in groups for row in group.runs[0].history[:1]):
        yield _tag("p", "In an asynchronous run, a wait at the staleness bound counts as a pause.")
    yield _section("Recoveries", _recoveries(groups), id="recoveries")
    rows = [_run_row(run, colours[group], metrics) for group in groups for run in group.runs]
    head = ["Run", "State", "Steps", *metrics, "Time", "Bytes pushed", "Fingerprint"]
    yield _section("Runs", _table(head, rows), id="runs")


def _key(text: str, colour: str) -> _Markup:
    return _tag("span", _tag("i", style=f"background:{colour}"), text, class_="key")


def _section(title: str, content: _Markup, **attributes: str) -> _Markup:
    return _tag("section", _tag("h2", title), content, **attributes)


def _figure(title: str, svg: str) -> _Markup:
    label = {"aria-label": title}
    return _section(title, _tag("div", _Markup(svg), role="img", class_="wide", **label))


def _table(head: Iterable[object], rows: Iterable[Iterable[object]]) -> _Markup:
    lines = (_tag("tr", *(_tag("td", cell) for cell in row)) for row in rows)
    header = _tag("tr", *(_tag("th", cell) for cell in head))
    return _tag("div", _tag("table", _tag("thead", header), _tag("tbody", *lines)), class_="wide")


def _duration(seconds: float | None, is_simulated: bool) -> str:
    if seconds is None:
        return ""
    amount, unit = (f"{seconds:,.1f}", "s") if seconds >= 1 else (f"{seconds * 1000:.2f}", "ms")
    return f"{amount} {'simulated ' * is_simulated}{unit}"


def _time_table(keys: dict[Group, _Markup]) -> _Markup:
    times = {group: group.step_seconds() for group in keys}
    longest = max(map(sum, times.values())) or 1
    rows = []
    for group, parts in times.items():
        bars = (
            _tag("i", style=f"width:{part / longest:.2%};background:{colour}")
            for part, colour in zip(parts, _PARTS_OF_A_STEP.values(), strict=True)
        )
        shares = (f"{part / (sum(parts) or 1):.0%}" for part in parts)
        total = _duration(sum(parts), group.is_simulated)
        rows.append([keys[group], total, *shares, _tag("div", *bars, class_="bar")])
    return _table(["", "A step", *(_key(*each) for each in _PARTS_OF_A_STEP.items()), ""], rows)


def _recoveries(groups: list[Group]) -> _Markup:
    rows = [
        [
            run.name,
            each["cause"],
            f"{each['step']:,}",
            f"{each['steps_lost']:,}",
            _duration(each["seconds"], run.is_simulated),
            _duration(each["seconds_to_regain"], run.is_simulated),
        ]
        for group in groups
        for run in group.runs
        for each in run.status.get("recoveries", [])
    ]
    head = ["Run", "Cause", "At step", "Steps lost", "Next step after", "Regained after"]
    return _table(head, rows) if rows else _tag("p", "No process was lost.")


def _run_row(run: RunRecord, colour: str, metrics: list[str]) -> list[object]:
    result, state = run.status.get("result"), run.status["state"]
    validations = [row["validation"] for row in run.history if "validation" in row]
    scores = result["metrics"] if result else validations[-1] if validations else {}
    return [
        _key(run.name, colour),
        ": ".join(filter(None, [state, run.status.get("error")])),
        f"{run.steps:,}",
        *("" if scores.get(name) is None else f"{scores[name]:.4g}" for name in metrics),
        _duration(run.history[-1]["seconds"] if run.history else None, run.is_simulated),
        f"{sum(row['bytes_pushed'] for row in run.history):,}",
        _tag("code", result["fingerprint"][:12], title=result["fingerprint"]) if result else "",
    ]

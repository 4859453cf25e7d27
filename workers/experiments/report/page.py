"""The report: one HTML page that needs no other file, and runs no script."""

import os
from collections.abc import Iterable, Iterator
from importlib import resources
from itertools import groupby

from workers.experiments.report import summary
from workers.experiments.report.groups import (
    Group,
    RunRecord,
    find_runs,
    group_seeds,
    names_under,
    read_runs,
)
from workers.experiments.report.markup import Markup, note, table, tag
from workers.experiments.report.targets import Target, default_target, parse_target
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


def write_report(
    paths: Iterable[str | os.PathLike[str]],
    output: Location,
    target: str | None = None,
    figure_folder: Location | None = None,
) -> None:
    from workers.experiments.report import figures, plots  # matplotlib is slow to import

    groups = group_seeds(read_runs(run_dirs := find_runs(paths)))
    given = None if target is None else parse_target(target, groups)
    plotted = list(plots.plots_of(groups))
    files = figures.files_of(plotted, figure_folder) if figure_folder else {}
    for path in output, *files:
        refuse_overwriting(path, run_dirs)
    keys = {
        group: tag("span", figures.key_svg(place), tag("span", group.label), class_="key")
        for place, group in enumerate(groups)
    }
    drawn = [(plot.section, plot.quantity, figures.plot_svg(plot)) for plot in plotted]
    style = tag("style", Markup(resources.files(__package__).joinpath("page.css").read_text()))
    body = *_opening(keys, given), tag("div", *_figures(keys, drawn)), *_details(keys)
    with writing_text(output, errors="replace") as stream:
        stream.write("\n".join([_HEAD, style, *body, "</html>\n"]))
    for path, plot in files.items():
        figures.save(plot, path)


def _opening(keys: dict[Group, Markup], given: Target | None) -> Iterator[Markup]:
    yield tag("h1", "Tapefleet report")
    results = summary.results(keys, given or default_target(list(keys)), is_given=bool(given))
    yield _section("Results", *results, id="results")
    if any(group.is_simulated for group in keys):
        yield tag(
            "p",
            "Simulated runs did their arithmetic for real, on a virtual cluster. "
            "Their times are simulated, not measured.",
            class_="notice",
        )
    yield _section("Setup", *summary.setup(keys), id="setup")


def _figures(keys: dict[Group, Markup], drawn: list[tuple[str, str, Markup]]) -> Iterator[Markup]:
    yield tag("ul", *(tag("li", key) for key in keys.values()), id="legend")
    for title, members in groupby(drawn, key=lambda each: each[0]):
        panels = (
            tag("figure", tag("figcaption", name * (name != title)), svg, aria_label=name)
            for _, name, svg in members
        )
        yield _section(title, tag("div", *panels, class_="panels"))
    has_seeds = any(len(group.runs) > 1 for group in keys)
    yield note(
        "A line is the mean over seeds; its band runs from the least to the most." * has_seeds,
        "A point of a long curve is the mean of neighbouring steps.",
        "To save each figure as SVG and PDF, give tapefleet report --figures DIR.",
    )


def _details(keys: dict[Group, Markup]) -> Iterator[Markup]:
    groups = list(keys)
    yield _section("Where a step's time went", _time_table(keys), id="time")
    if any("updates" in row for group in groups for row in group.runs[0].history[:1]):
        yield note("In an asynchronous run, a wait at the staleness bound counts as a pause.")
    yield _section("Recoveries", _recoveries(groups), id="recoveries")
    metrics = names_under("validation/", groups)
    rows = [_run_row(group, run, metrics) for group in groups for run in group.runs]
    head = ["Run", "State", "Steps", *metrics, "Time", "Bytes pushed", "Fingerprint"]
    yield _section("Runs", table(head, rows), id="runs")


def _section(title: str, *content: Markup, **attributes: str) -> Markup:
    return tag("section", tag("h2", title), *content, **attributes)


def _duration(seconds: float | None, is_simulated: bool) -> str:
    return summary.spread([seconds], summary.clock(is_simulated))


def _time_table(keys: dict[Group, Markup]) -> Markup:
    times = {group: group.step_seconds() for group in keys}
    longest = max(map(sum, times.values())) or 1
    rows = []
    for group, parts in times.items():
        bars, shares = [], []
        for part, colour in zip(parts, _PARTS_OF_A_STEP.values(), strict=True):
            bars.append(tag("i", style=f"width:{part / longest:.2%};background:{colour}"))
            swatch = tag("i", style=f"background:{colour}", class_="swatch")
            shares.append(tag("span", swatch, f"{part / (sum(parts) or 1):.0%}"))
        total = _duration(sum(parts), group.is_simulated)
        rows.append([keys[group], total, *shares, tag("div", *bars, class_="bar")])
    return table(["Setting", "A step", *_PARTS_OF_A_STEP, ""], rows)


def _recoveries(groups: list[Group]) -> Markup:
    rows = [
        [
            group.name_of(run),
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
    return table(head, rows) if rows else tag("p", "No process was lost.")


def _run_row(group: Group, run: RunRecord, metrics: list[str]) -> list[object]:
    result, name = run.status.get("result"), group.name_of(run)
    return [
        tag("span", name, tag("small", run.name * (run.name != name))),
        ": ".join(filter(None, [run.status["state"], run.status.get("error")])),
        f"{run.steps:,}",
        *(summary.spread([run.metrics.get(name)]) for name in metrics),
        _duration(run.history[-1]["seconds"] if run.history else None, run.is_simulated),
        summary.spread([sum(row["bytes_pushed"] for row in run.history)], summary.BYTES),
        tag("code", result["fingerprint"][:12], title=result["fingerprint"]) if result else "",
    ]

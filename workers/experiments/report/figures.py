"""A report's figures. They hold no user-supplied text: the page shows that, escaped."""

import io
import re

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, NullFormatter

from workers.experiments.report.groups import Group

_WIDE_RANGE = 30  # values that span more than this factor get a logarithmic axis
_MOST_BINS = 40


def colours(count: int) -> list[str]:
    if count <= 10:
        return [to_hex(matplotlib.colormaps["tab10"](place)) for place in range(count)]
    return [to_hex(matplotlib.colormaps["turbo"](each)) for each in np.linspace(0.05, 0.95, count)]


def draw_curves(axes: Axes, groups: list[Group], metric: str | None, against: str) -> None:
    simulated = {group.is_simulated for group in groups}
    is_mixed = len(simulated) > 1
    curves = [group.curve(metric, against) for group in groups]
    for group, each, colour in zip(groups, curves, colours(len(groups)), strict=True):
        style = "--" if is_mixed and group.is_simulated else "-"
        marker = "o" if len(each.x) < 20 else None
        axes.plot(each.x, each.mean, style, color=colour, marker=marker, markersize=3, lw=1.4)
        if len(group.runs) > 1:
            axes.fill_between(each.x, each.least, each.most, color=colour, alpha=0.2, lw=0)
    seconds = "simulated seconds" if True in simulated else "seconds"
    titles = {
        "samples": "rows",
        "seconds": "seconds (simulated where dashed)" if is_mixed else seconds,
        "bytes_pushed": "bytes pushed",
    }
    axes.set_xlabel(titles[against])
    if _spans_widely([each.x[-1] for each in curves if len(each.x)]):
        axes.set_xscale("log")
        axes.xaxis.set_minor_formatter(NullFormatter())
    else:
        axes.xaxis.set_major_locator(MaxNLocator(5))
    if _spans_widely([value for each in curves for value in (*each.least, *each.most)]):
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_major_formatter("{x:g}" if against == "seconds" else EngFormatter())
    _style(axes)


def _spans_widely(values: list[float]) -> bool:
    return bool(values) and 0 < min(values) < max(values) / _WIDE_RANGE


def staleness_svg(groups: list[Group]) -> str:
    figure = Figure(figsize=(11, 2.6))
    figure.subplots_adjust(left=0.06, right=0.985, bottom=0.2, top=0.95)
    axes = figure.subplots()
    tallies = [group.staleness_counts() for group in groups]
    stalest = max(max(tally, default=0) for tally in tallies)
    width = stalest // _MOST_BINS + 1
    edges = np.arange(0, max(stalest, 4) + width + 1, width) - 0.5
    shares = [[100 * count / tally.total() for count in tally.values()] for tally in tallies]
    values = [list(tally) for tally in tallies]
    axes.hist(values, edges.tolist(), weights=shares, color=colours(len(groups)))
    axes.set_xlabel("staleness: updates applied since the weights were read")
    axes.set_ylabel("% of updates")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    _style(axes)
    return _inline(figure)


def _style(axes: Axes) -> None:
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.set_axisbelow(True)


def curves_svg(groups: list[Group], metric: str | None) -> str:
    figure = Figure(figsize=(11, 3))
    figure.subplots_adjust(left=0.06, right=0.985, bottom=0.17, top=0.95, wspace=0.2)
    for place, against in enumerate(["samples", "seconds", "bytes_pushed"], 1):
        draw_curves(figure.add_subplot(1, 3, place), groups, metric, against)
    return _inline(figure)


def _inline(figure: Figure) -> str:
    text = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        no_metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
        figure.savefig(text, format="svg", metadata=no_metadata)
    svg = text.getvalue()
    # HTML needs no namespaces, and the groups' ids would repeat from figure to figure.
    return re.sub(r' xmlns(:\w+)?="[^"]*"|(?<=<g) id="[^"]*"', "", svg[svg.index("<svg") :])

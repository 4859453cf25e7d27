"""What a report plots, and the look of each setting's line."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator, NullFormatter

from workers.experiments.report.groups import COSTS, Group, is_rate, names_under

# Okabe and Ito's, for colour-blind readers. The three lengths have no common factor.
_COLOURS = "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#000000", "#56b4e9"
_DASHES = "-", (0, (4, 2)), (0, (1, 1.5)), (0, (6, 2, 1, 2))
_MARKERS = "os^DvPX<>"
_MARKERS_ON_A_LINE = 5
_WIDE_RANGE = 30  # values that span more than this factor get a logarithmic axis
_MOST_BINS = 20
_AGAINST = {"samples": "rows", "seconds": "seconds", "bytes_pushed": "bytes pushed"}


class Plot(NamedTuple):
    section: str
    quantity: str  # on the vertical axis
    against: str
    draw: Callable[[Axes], None]


def plots_of(groups: list[Group]) -> Iterator[Plot]:
    def curves(section: str, quantity: str, tag: str, cost: str = "samples") -> Plot:
        draw = partial(draw_curves, groups=groups, tag=tag, against=cost)
        return Plot(section, quantity, _AGAINST[cost], draw)

    validated = {f"Validation {n}": f"validation/{n}" for n in names_under("validation/", groups)}
    for title, tag in {"Training loss": "train/loss", **validated}.items():
        yield from (curves(title, title, tag, cost) for cost in COSTS)
    for name in names_under("terms/", groups):
        yield curves("Terms of the loss", f"Term {name}", f"terms/{name}")
    rates = {f"Learning rate of {name}": f"lr/{name}" for name in names_under("lr/", groups)}
    updates = {"Learning rate": "train/lr", **rates, "Gradient norm": "train/grad_norm"}
    for title, tag in updates.items():
        if any(group.has(tag) for group in groups):
            yield curves("Updates", title, tag)
    if any(any(group.staleness_counts()) for group in groups):
        yield Plot("Updates", "Share of updates", "staleness", partial(_draw_staleness, groups))


def line_style(place: int) -> dict[str, Any]:
    """Colour, dashes and marker all differ, so that a line shows through one that covers it."""
    return {
        "color": _COLOURS[place % len(_COLOURS)],
        "linestyle": _DASHES[place % len(_DASHES)],
        "marker": _MARKERS[place % len(_MARKERS)],
        "markerfacecolor": "none",
        "markersize": 5,
        "linewidth": 1.4,
    }


def draw_curves(axes: Axes, groups: list[Group], tag: str, against: str) -> None:
    curves = [group.curve(tag, against) for group in groups]
    for place, (group, each) in enumerate(zip(groups, curves, strict=True)):
        if not len(each.x):
            continue
        # Each line's markers start at another point, so that those of equal lines stay apart.
        every = -(-len(each.x) // _MARKERS_ON_A_LINE)
        first = place * every // len(groups) if every >= len(groups) else place % every
        style = line_style(place)
        axes.plot(each.x, each.mean, markevery=(first, every), label=_label(group), **style)
        if len(group.runs) > 1:
            axes.fill_between(each.x, each.least, each.most, color=style["color"], alpha=0.15, lw=0)
    label, simulated = _AGAINST[against], {group.is_simulated for group in groups}
    if against == "seconds" and True in simulated:
        label = "seconds, real or simulated" if False in simulated else "simulated seconds"
    axes.set_xlabel(label)
    if _spans_widely([each.x[-1] for each in curves if len(each.x)]):
        axes.set_xscale("log")
    else:
        axes.xaxis.set_major_locator(MaxNLocator(5))
    heights = [value for each in curves for value in (*each.least, *each.most)]
    if _spans_widely(heights) and not is_rate(tag):  # a schedule may take a rate almost to 0
        axes.set_yscale("log")
        if max(heights) < 1000 * min(heights):
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 3)))
    axes.xaxis.set_major_formatter("{x:g}" if against == "seconds" else EngFormatter())
    axes.yaxis.set_major_formatter("{x:g}")
    for axis in axes.xaxis, axes.yaxis:
        axis.set_minor_formatter(NullFormatter())
    _style(axes)


def _spans_widely(values: list[float]) -> bool:
    return bool(values) and 0 < min(values) < max(values) / _WIDE_RANGE


def _draw_staleness(groups: list[Group], axes: Axes) -> None:
    tallies = [group.staleness_counts() for group in groups]
    stalest = max(max(tally, default=0) for tally in tallies)
    width = stalest // _MOST_BINS + 1
    edges = np.arange(0, stalest + width + 1, width)
    for place, (group, tally) in enumerate(zip(groups, tallies, strict=True)):
        if tally:
            counts = np.histogram(list(tally), edges, weights=list(tally.values()))[0]
            middles = edges[:-1] + (width - 1) / 2
            axes.plot(middles, counts / tally.total(), label=_label(group), **line_style(place))
    axes.set_xlabel("staleness, in updates")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    _style(axes)


def _label(group: Group) -> str:
    return f" {group.label}"  # a legend leaves out a label that starts with an underscore


def _style(axes: Axes) -> None:
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.set_axisbelow(True)

"""Plots as SVG within the page, and as files. Only the files hold a user's text."""

import io
import itertools
import re
import textwrap
import warnings
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from workers.experiments.report.markup import Markup
from workers.experiments.report.plots import Plot, line_style
from workers.inference.outputs import writing
from workers.system.urls import Location

_INCHES = 3.5, 2.5  # one column of a paper
_LONGEST_NAME = 60
_SETTINGS: dict[Any, Any] = {
    "font.size": 9,
    "svg.fonttype": "none",
    "pdf.fonttype": 42,  # publishers refuse the default, Type 3
    "text.parse_math": False,
    "text.usetex": False,
    "axes.formatter.use_mathtext": False,
}
_NO_METADATA = {
    ".svg": dict.fromkeys(["Creator", "Date", "Format", "Type"]),
    ".pdf": {"CreationDate": None},
}


@matplotlib.rc_context(_SETTINGS)
def plot_svg(plot: Plot) -> Markup:
    figure = Figure(figsize=_INCHES)
    plot.draw(figure.add_axes((0.17, 0.18, 0.78, 0.79)))
    return _inline(figure)


def key_svg(place: int) -> Markup:
    """A piece of a setting's line."""
    figure = Figure(figsize=(0.45, 0.12), frameon=False)
    axes = figure.add_axes((0, 0, 1, 1))
    axes.plot([0, 0, 0], markevery=[1], **line_style(place))
    axes.set_axis_off()
    return _inline(figure)


def _inline(figure: Figure) -> Markup:
    text = io.StringIO()
    figure.savefig(text, format="svg", metadata=_NO_METADATA[".svg"])
    svg = text.getvalue()
    # HTML needs no namespaces, the groups' ids would repeat, and the style would reach the page.
    unwanted = r' xmlns(:\w+)?="[^"]*"|(?<=<g) id="[^"]*"|<style.*</style>'
    return Markup(re.sub(unwanted, "", svg[svg.index("<svg") :]))


def files_of(plots: list[Plot], folder: Location) -> dict[Location, Plot]:
    """Of a user's text, only letters and digits reach a name."""
    stems: dict[str, Plot] = {}
    for plot in plots:
        words = re.findall("[a-z0-9]+", plot.quantity.lower())
        stem = f"{'-'.join(words)[:_LONGEST_NAME]}-by-{plot.against.split()[0]}"
        candidates = itertools.chain([stem], (f"{stem}-{n}" for n in itertools.count(2)))
        stems[next(each for each in candidates if each not in stems)] = plot
    return {folder / f"{stem}{suffix}": stems[stem] for stem in stems for suffix in _NO_METADATA}


@matplotlib.rc_context(_SETTINGS | {"svg.hashsalt": "tapefleet"})
def save(plot: Plot, path: Location) -> None:
    """With the label and the legend that the page shows beside it."""
    figure = Figure(figsize=_INCHES)
    plot.draw(axes := figure.subplots())
    axes.set_ylabel(_wrapped(plot.quantity, 32))
    lines, labels = axes.get_legend_handles_labels()
    below: dict[str, Any] = {"loc": "upper center", "bbox_to_anchor": (0.5, -0.22)}
    labels = [f" {_wrapped(label, 46)}" for label in labels]  # or one from "_" is left out
    axes.legend(lines, labels, frameon=False, fontsize=8, handlelength=4, **below)
    with writing(path) as stream, warnings.catch_warnings():
        if path.suffix == ".svg":  # its viewer brings the fonts
            warnings.filterwarnings("ignore", "Glyph")
        metadata = _NO_METADATA[path.suffix]
        figure.savefig(stream, format=path.suffix[1:], metadata=metadata, bbox_inches="tight")


def _wrapped(text: str, width: int) -> str:
    """XML has no place for control characters."""
    return textwrap.fill("".join(c if c.isprintable() else " " for c in text).strip(), width)

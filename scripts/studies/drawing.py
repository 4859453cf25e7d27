"""What the studies share: their arguments, and figures of a sweep for the manual."""

import argparse
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from workers.experiments.report.groups import group_seeds, read_runs
from workers.experiments.report.plots import draw_curves


def arguments(name, description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--run-dir", type=Path, default=Path("runs", name))
    parser.add_argument("--figure", type=Path, help=f"by default RUN_DIR/{name}.svg")
    given = parser.parse_args()
    return given.run_dir, given.figure or given.run_dir / f"{name}.svg"


def new_figure():
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    return figure, figure.subplots(1, 2)


def save(figure, path):
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "tapefleet"}):
        figure.savefig(path, metadata={"Date": None})
    print(f"Wrote {path}")


def compare(rows, against, path):
    """Draw validation accuracy against rows and against one more cost, and print its table."""
    groups = group_seeds(read_runs(row["run_dir"] for row in rows))
    names = [group.label.partition("=")[2] for group in groups]
    figure, both = new_figure()
    for axes, cost in zip(both, ("samples", against), strict=True):
        draw_curves(axes, groups, "validation/accuracy", cost)
        axes.set_ylim(0.8, 1)
    both[0].set_ylabel("validation accuracy")
    figure.legend(both[0].lines, names, loc="outside lower center", ncols=3, frameon=False)
    save(figure, path)

    print("| | Accuracy | Simulated seconds | MB pushed |\n|---|---|---|---|")
    for name, group in zip(names, groups, strict=True):
        histories, seeds = [run.history for run in group.runs], len(group.runs)
        accuracy = sum(each[-1]["validation"]["accuracy"] for each in histories) / seeds
        seconds = sum(each[-1]["seconds"] for each in histories) / seeds
        pushed = sum(row["bytes_pushed"] for each in histories for row in each) / seeds
        print(f"| `{name}` | {accuracy:.3f} | {seconds:.1f} | {pushed / 1e6:.2f} |")

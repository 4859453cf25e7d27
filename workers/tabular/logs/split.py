"""A log's training rows, its held-out rows, and the sample that its recipe is learned from."""

from functools import cache, partial
from itertools import pairwise

from workers.data.streams.dataset import Stream
from workers.data.streams.opening import Footers
from workers.tabular.encoding import Recipe
from workers.tabular.logs.encoding import LogEncoder
from workers.tabular.split import MOST_HELD_OUT

Ranges = list[tuple[int, int]]

_SLICES = 24  # it decides the held-out rows of stored runs
_SAMPLED_ROWS = 120_000


def held_out_rows(rows: int, holdout: float | None) -> int:
    held = round(min(0.1 * rows, MOST_HELD_OUT) if holdout is None else holdout * rows)
    if not 0 < held < rows:
        raise ValueError(f"Too few rows to hold any out: {rows:,}. Add rows, or change --holdout.")
    return held


def split_ranges(rows: int, held: int) -> tuple[Ranges, Ranges]:
    """The log is cut into equal slices, and the end of each is held out.

    So the held-out rows come from every hour and partition, and are still quick to read.
    """
    count = min(_SLICES, held, rows - held)
    edges = [((rows - held) * n // count, held * n // count) for n in range(count + 1)]
    training, validation = [], []
    for (kept, gone), (kept_next, gone_next) in pairwise(edges):
        training.append((kept + gone, kept_next + gone))
        validation.append((kept_next + gone, kept_next + gone_next))
    return training, validation


def sample_ranges(training: Ranges) -> Ranges:
    return [(start, min(stop, start + _SAMPLED_ROWS // len(training))) for start, stop in training]


def training_data(recipe: Recipe) -> dict[str, Stream]:
    """The files are opened only when rows are wanted, so a model can be rebuilt without them."""
    load, sizes = cache(partial(_open_parts, recipe)), recipe["split"]

    def unopened(part: str) -> Stream:
        return Stream(sizes[part], lambda: load()[part].contents)

    return {part: unopened(part) for part in ("train", "validation")}


def _open_parts(recipe: Recipe) -> dict[str, Stream]:
    log = LogEncoder.of(recipe).stream(Footers(recipe["path"]), labelled=True)
    was, now = recipe["files"], log.describe()
    for name in was | now:
        if was.get(name) != now.get(name):
            change = (
                "is new" if name not in was else "is gone" if name not in now else "has changed"
            )
            raise ValueError(
                f"{recipe['path']}: {name} {change} since this run began. Put the files back as "
                "they were, or go on with other rows by `tapefleet train DATA --warm-start RUN`."
            )
    training, validation = split_ranges(len(log), recipe["split"]["validation"])
    return {"train": log.select(training), "validation": log.select(validation)}

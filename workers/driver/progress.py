"""Progress on standard error: a bar on a terminal, plain lines elsewhere."""

import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from workers.runs.history import Row, format_metrics

_LINE_SECONDS = 5.0
_RECENT_STEPS = 200
_LOSS_STEPS = 10


class Progress:
    """Draws on a Rich `bar`, or else prints a line every few seconds.

    State: the recent rows, the last validation, and when the last line was printed.
    """

    def __init__(self, steps: int, bar: Any = None) -> None:
        self._steps, self._stream = steps, sys.stderr
        self._bar, self._task = bar, bar and bar.add_task("starting", total=steps)
        self._recent: deque[Row] = deque(maxlen=_RECENT_STEPS)
        self._validation = ""
        self._shown_at = -_LINE_SECONDS

    def say(self, line: str) -> None:
        if self._bar:
            self._bar.console.print(line, markup=False, highlight=False, soft_wrap=True)
        else:
            print(line, file=self._stream, flush=True)

    def show(self, rows: list[Row]) -> None:
        if self._recent and rows[0]["step"] <= self._recent[-1]["step"]:
            self._recent.clear()  # after a rollback
        self._recent += rows
        if "validation" in (row := rows[-1]):
            self._validation = f"validation {format_metrics(row['validation'])}"
        if self._bar:
            self._bar.update(self._task, completed=row["step"], description=self._text(row))
        elif row["step"] == self._steps or time.monotonic() - self._shown_at >= _LINE_SECONDS:
            self._shown_at = time.monotonic()
            self.say(self._text(row))

    def _text(self, last: Row) -> str:
        first, *rest = rows = list(self._recent)
        losses = [row["loss"] for row in rows[-_LOSS_STEPS:]]
        parts = [
            f"step {last['step']:,}/{self._steps:,}",
            f"epoch {last['epoch']}",
            f"loss {sum(losses) / len(losses):.4g}",
        ]
        if (seconds := last["seconds"] - first["seconds"]) > 0:
            left = timedelta(seconds=round(seconds / len(rest) * (self._steps - last["step"])))
            rate = sum(row["samples"] for row in rest) / seconds
            parts += [f"{rate:,.0f} rows/s", f"{left} left"]
            parts += ["(simulated time)"] * last.get("simulated", False)
        return "  ".join([*parts, self._validation]).rstrip()


def describe_slots(batch_size: int, slots: int) -> str:
    if slots == 1:
        return (
            f"A batch of {batch_size:,} rows is 1 slot (micro_batches), so batch norm and in-batch "
            "negatives see all of it."
        )
    return (
        f"A batch of {batch_size:,} rows is cut into {slots:,} slots (micro_batches). Batch norm "
        f"and in-batch negatives see one slot: at most {-(-batch_size // slots):,} of the rows."
    )


@contextmanager
def showing_progress(steps: int, *, enabled: bool) -> Iterator[Progress | None]:
    if not (enabled and sys.stderr.isatty()):
        yield Progress(steps) if enabled else None
    else:
        from rich import console, progress, table

        one_line = table.Column(no_wrap=True, ratio=1)
        text = progress.TextColumn("{task.description}", markup=False, table_column=one_line)
        with progress.Progress(
            progress.BarColumn(bar_width=16),
            text,
            console=console.Console(file=sys.stderr),
            expand=True,
            refresh_per_second=4,
            redirect_stdout=sys.stdout.isatty(),
        ) as bar:
            yield Progress(steps, bar)

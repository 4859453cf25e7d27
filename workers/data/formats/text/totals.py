"""A spreadsheet's last row of totals, which would be trained on as one huge row."""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workers.data.formats.table import FileTable

_LABEL = re.compile(r"\W*((grand )?totals?|sum|summe|gesamt)\W*", re.IGNORECASE)


def check_for_totals(table: FileTable, last_fields: list[str]) -> None:
    """Refuse one that is labelled so. Note one that only adds up, as that can be chance."""
    numbers = {
        name: column
        for name, column in table.columns.items()
        if column.dtype.kind in "if" and abs(column[-1]) > 0
    }
    if table.rows < 3 or not numbers:
        return
    if any(map(_LABEL.fullmatch, last_fields)):
        if name := next((name for name in numbers if _ends_in_its_sum(numbers[name])), None):
            raise ValueError(
                f"{table.locate(table.rows - 1).capitalize()} holds the total of column {name!r}, "
                "not a row of data. Delete it."
            )
    elif all(_ends_in_its_sum(each) and np.count_nonzero(each) > 3 for each in numbers.values()):
        table.notes.append(
            f"The numbers in {table.locate(table.rows - 1)} are the sums of those above. If it is "
            "a row of totals, delete it."
        )


@np.errstate(over="ignore", invalid="ignore")
def _ends_in_its_sum(column: NDArray[Any]) -> bool:
    return bool(np.isclose(np.nansum(column[:-1]), column[-1], rtol=1e-3))

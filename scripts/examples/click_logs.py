"""Writes an advertising log, a folder of Parquet files for each day.

    scripts/python scripts/examples/click_logs.py logs --days 3 --rows 1000000

Ids are raw 64-bit numbers, drawn by Zipf's law, and each day brings new ones. Every id has hidden
traits, the same on all days, which decide how likely a click is.
"""

import argparse
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

# How many values each column can take on one day.
IDS = {
    "user_id": 5_000_000,
    "item_id": 1_000_000,
    "query_id": 500_000,
    "shop_id": 100_000,
    "campaign_id": 20_000,
    "brand_id": 10_000,
    "city_id": 3_000,
    "category_id": 500,
    "placement_id": 100,
    "browser_id": 30,
}
TEXTS = {"site": 5_000, "device": 200}
LISTS = {"tags": 2_000}
PAIRS = [("user_id", "category_id"), ("browser_id", "placement_id"), ("site", "brand_id")]
FILE_ROWS, GROUP_ROWS = 262_144, 65_536
FIRST_DAY, SECONDS_A_DAY = np.datetime64("2025-03-03", "s"), 86_400


def scrambled(numbers: np.ndarray, salt: int) -> np.ndarray:
    """Distinct numbers give distinct, unrelated 64-bit ones."""
    bits = numbers.astype(np.uint64) + np.uint64(salt << 40)
    for _ in range(2):
        bits *= np.uint64(0x9E3779B97F4A7C15)
        bits ^= bits >> np.uint64(29)
    return bits.view(np.int64)


def trait(ids: np.ndarray, which: int) -> np.ndarray:
    """A number with mean 0 and variance 1, which the id alone decides."""
    return scrambled(ids, which) * (3**0.5 / 2**63)


def draw_ids(rng: np.random.Generator, column: str, rows: int, day: int) -> np.ndarray:
    """Each id is replaced by a new one every 20 days."""
    sizes = IDS | TEXTS | LISTS
    ranks = ((sizes[column] + 1) ** rng.random(rows)).astype(np.int64)
    generation = (day + scrambled(ranks, 0) % 20) // 20
    return scrambled(ranks + (generation << 32), 1 + list(sizes).index(column))


def impressions(day: int, first: int, rows: int, rows_a_day: int, seed: int) -> pa.Table:
    """The day's rows from `first` on, sorted by time."""
    rng = np.random.default_rng([seed, day, first])
    ids = {column: draw_ids(rng, column, rows, day) for column in IDS | TEXTS}
    counts = rng.integers(5, size=rows)
    tags = draw_ids(rng, "tags", int(counts.sum()), day)
    price, position = rng.lognormal(3, 1, rows).round(2), rng.integers(1, 11, rows)

    logits = -1.2 - 0.3 * (np.log1p(price) - 3) - 0.1 * position
    logits += 0.3 * sum(trait(each, 0) for each in ids.values())
    logits += 0.6 * sum(trait(ids[a], k) * trait(ids[b], k) for a, b in PAIRS for k in (1, 2))
    owners = np.arange(rows).repeat(counts)
    logits += 0.5 * np.bincount(owners, trait(tags, 0), rows) / np.maximum(counts, 1)

    def names(column: str, missing: float) -> pa.Array:
        distinct, places = np.unique(ids[column], return_inverse=True)
        words = pa.array([f"{column}-{each % 16**8:08x}" for each in distinct.tolist()])
        return words.take(pa.array(places, mask=rng.random(rows) < missing))

    seconds = (first + np.arange(rows)) * SECONDS_A_DAY // rows_a_day
    return pa.table(
        {
            "time": FIRST_DAY + day * SECONDS_A_DAY + seconds,
            **{column: ids[column] for column in IDS},
            "site": names("site", missing=0),
            "device": names("device", missing=0.05),
            "tags": pa.ListArray.from_arrays(np.append(0, counts.cumsum()), tags),
            "price": price.astype(np.float32),
            "position": position.astype(np.int8),
            "click": (rng.logistic(logits) > 0).astype(np.int8),
        }
    )


def write_logs(folder: str | Path, days: int, rows: int, seed: int = 0) -> list[Path]:
    """`folder/day-1` and so on, with `rows` rows each, in at least four files."""
    folders = [Path(folder, f"day-{day + 1}") for day in range(days)]
    file_rows = min(FILE_ROWS, -(-rows // 4))
    for day, path in enumerate(folders):
        path.mkdir(parents=True)
        for part, first in enumerate(range(0, rows, file_rows)):
            table = impressions(day, first, min(file_rows, rows - first), rows, seed)
            pq.write_table(table, path / f"part-{part:05}.parquet", row_group_size=GROUP_ROWS)
    return folders


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--days", type=int, default=3)
    parser.add_argument("--rows", type=int, default=1_000_000, help="for each day")
    parser.add_argument("--seed", type=int, default=0)
    print(*write_logs(**vars(parser.parse_args())), sep="\n")

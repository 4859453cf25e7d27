"""A small log whose clicks follow from ids that differ only in their last bits."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

FIRST_ID = 2**62
QUICKLY = "--hidden=8", "--set=steps=60", "--set=batch_size=64", "--set=lr=0.01"


def clicks(rows=1200, seed=0, users=range(20)):
    rng = np.random.default_rng(seed)
    user, site = rng.choice(users, rows), rng.choice(["news", "café", "shop", ""], rows)
    price = rng.uniform(0, 10, rows).round(2)
    return pa.table(
        {
            "time": np.datetime64("2025-03-03", "ms") + np.arange(rows) * (86_400_000 // rows),
            "request_id": rng.permutation(rows),
            "userId": pa.array(FIRST_ID + user, mask=rng.random(rows) < 0.02),
            "site": pa.array(site, mask=site == ""),
            "price": price,
            "click": (rng.logistic(6 * (user % 2) - 4 + (site == "shop") + price / 5) > 0) * 1,
        }
    )


def write(table, folder, files=3):
    folder.mkdir(parents=True)
    size = -(-len(table) // files)
    for part in range(files):
        pq.write_table(table.slice(part * size, size), folder / f"part-{part}.parquet")
    return folder


def changed(table, **columns):
    for name, column in columns.items():
        kept = table.drop_columns([name]) if name in table.column_names else table
        table = kept.append_column(name, pa.array(column) if isinstance(column, list) else [column])
    return table

"""Will this impression be clicked? A DeepFM on a day's log, which then goes on with the next day's.

    scripts/python scripts/examples/recommender.py

generates three days of logs and trains on the first two. Each day's model is scored on the day
after. The same from the command line:

    scripts/python scripts/examples/click_logs.py logs
    scripts/tapefleet train scripts/examples/recommender.py --run-dir runs/day-1 \
        --set train=logs/day-1 --set validation=logs/day-2
    scripts/tapefleet train scripts/examples/recommender.py --run-dir runs/day-2 \
        --set train=logs/day-2 --set validation=logs/day-3 --warm-start runs/day-1

The model is from Guo et al., "DeepFM: A Factorization-Machine based Neural Network for CTR
Prediction" (2017).
"""

import tempfile
from itertools import pairwise
from typing import Any

import numpy as np

import tapes
import workers
from parameter_server import optim
from tapes import nn
from workers import Job

Batch = dict[str, Any]

IDS = [
    *("user_id", "item_id", "query_id", "shop_id", "campaign_id", "brand_id", "city_id"),
    *("category_id", "placement_id", "browser_id", "site", "device"),
]
WIDTH, HIDDEN, STD = 16, (128, 64), 0.01
LR, TABLE_LR = 1e-3, 0.05


class DeepFM(nn.Module):
    """A row's first number is its id's own weight, and the others are its factors."""

    def __init__(self, **limits: Any) -> None:
        super().__init__()
        self.tables = nn.ModuleDict(
            {column: nn.DynamicEmbedding(WIDTH, std=STD, **limits) for column in IDS}
        )
        self.tables["tags"] = nn.DynamicEmbeddingBag(WIDTH, std=STD, mode="sum", **limits)
        first, second = HIDDEN
        self.deep = nn.Sequential(
            *(nn.Linear(len(self.tables) * WIDTH + 2, first), nn.ReLU()),
            *(nn.Linear(first, second), nn.ReLU(), nn.Linear(second, 1)),
        )

    def forward(self, batch: Batch) -> Any:
        fields = [self.tables[column](batch[column]) for column in IDS]
        fields.append(self.tables["tags"](*batch["tags"]))
        # The products of all pairs of fields add up to half of (sum squared - sum of squares).
        total, squares = sum(fields), sum(field * field for field in fields)
        pairs = 0.5 * (total * total - squares)[:, 1:].sum(axis=1)
        inputs = np.concatenate([*fields, scaled(batch["price"], batch["position"])], axis=1)
        return total[:, 0] + pairs + self.deep(inputs)[:, 0]


def scaled(price: np.ndarray, position: np.ndarray) -> np.ndarray:
    return np.stack([np.log(1 + price) - 3, position.astype(np.float32) / 3 - 2], axis=1)


def loss(model: nn.Module, batch: Batch) -> Any:
    return nn.binary_cross_entropy_with_logits(model(batch), batch["click"].astype(np.float32))


def metrics(model: nn.Module, batch: Batch) -> dict[str, Any]:
    return {"auc": tapes.metrics.auc(model(batch), batch["click"])}


def predict(model: nn.Module, batch: Batch) -> Batch:
    return {"chance": nn.sigmoid(model(batch))}


def job(
    train: Any,
    validation: str | None = None,
    warm_start: str | None = None,
    batch_size: int = 4096,
    lr: float = LR,
    table_lr: float = TABLE_LR,
    min_count: int = 1,
    max_rows: int | None = None,
) -> Job:
    """One pass over `train`, a folder, glob or URL of Parquet files."""
    return Job(
        model=DeepFM(min_count=min_count, max_rows=max_rows),
        loss=loss,
        metrics=metrics,
        predict=predict,
        optimizer=optim.groups({"tables.*": optim.RowWiseAdagrad(table_lr), "*": optim.Adam(lr)}),
        train=train,
        validation=validation,
        warm_start=warm_start,
        batch_size=batch_size,
        micro_batches=2,
        epochs=1,
    )


if __name__ == "__main__":
    from click_logs import write_logs

    with tempfile.TemporaryDirectory() as logs:
        yesterday = None
        for today, tomorrow in pairwise(write_logs(logs, days=3, rows=1_000_000)):
            result = workers.train(job(str(today), str(tomorrow), yesterday), workers=2)
            print(f"Trained on {today.name}, scored on {tomorrow.name}: {result.metrics}")
            yesterday = str(result.run_dir)

"""The recommender example in TorchRec: hashed tables, with FBGEMM's fused kernels and optimizer.

Each rank reads its share of the files with pyarrow, shuffles them a few row groups at a time and
prepares whole windows at once, in a thread that runs ahead of the training.
"""

import time
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch
import torchrec
from sklearn.metrics import log_loss, roc_auc_score
from torch import distributed, nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection

from scripts.benchmarks.deepfm import READ, Outcome, rates
from scripts.examples import click_logs
from scripts.examples import recommender as ours

COLUMNS = [*ours.IDS, "tags"]
# Twice the values that a column takes on a day. No log of a benchmark's size has them all.
ROWS = {
    column: min(2 * size + 1, 4_000_001)
    for column, size in (click_logs.IDS | click_logs.TEXTS | click_logs.LISTS).items()
}
WINDOW_GROUPS = 4


class Batch(NamedTuple):
    ids: torchrec.KeyedJaggedTensor
    numbers: torch.Tensor
    clicks: torch.Tensor


class Dense(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        first, second = ours.HIDDEN
        inputs = len(COLUMNS) * ours.WIDTH + 2
        self.deep = nn.Sequential(
            *(nn.Linear(inputs, first), nn.ReLU(inplace=True)),
            *(nn.Linear(first, second), nn.ReLU(inplace=True), nn.Linear(second, 1)),
        )

    def forward(
        self, rows: torch.Tensor, numbers: torch.Tensor, clicks: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        fields = rows.view(len(rows), -1, ours.WIDTH)
        total, squares = fields.sum(1), (fields * fields).sum(1)
        pairs = 0.5 * (total * total - squares)[:, 1:].sum(1)
        logits = total[:, 0] + pairs + self.deep(torch.cat([rows, numbers], 1))[:, 0]
        return logits, nn.functional.binary_cross_entropy_with_logits(logits, clicks)


class DeepFM(nn.Module):
    def __init__(self, tables: nn.Module, is_compiled: bool) -> None:
        super().__init__()
        self.tables, self.dense = tables, Dense()
        if is_compiled:
            self.dense.compile(dynamic=False)

    def forward(self, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        return self.dense(self.tables(batch.ids).values(), batch.numbers, batch.clicks)


def build(is_compiled: bool) -> tuple[nn.Module, torch.optim.Optimizer]:
    """One process fuses all the tables into one kernel. Several also shard them, by table."""
    torch.manual_seed(0)
    reach = ours.STD * 3**0.5
    configs = [
        torchrec.EmbeddingBagConfig(
            name=column,
            feature_names=[column],
            num_embeddings=ROWS[column],
            embedding_dim=ours.WIDTH,
            weight_init_min=-reach,
            weight_init_max=reach,
        )
        for column in COLUMNS
    ]
    rule, settings = torchrec.optim.RowWiseAdagrad, {"lr": ours.TABLE_LR, "eps": 1e-10}
    if not distributed.is_initialized():
        model = whole = DeepFM(FusedEmbeddingBagCollection(configs, rule, settings), is_compiled)
    else:
        tables = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
        _apply_optimizer_in_backward(rule, tables.parameters(), settings)
        model, sharders = DeepFM(tables, is_compiled), [EmbeddingBagCollectionSharder()]
        fused = ParameterConstraints(sharding_types=["table_wise"], compute_kernels=["fused"])
        planner = EmbeddingShardingPlanner(
            Topology(distributed.get_world_size(), "cpu"), constraints=dict.fromkeys(COLUMNS, fused)
        )
        plan = planner.collective_plan(model, sharders, distributed.group.WORLD)
        whole = DistributedModelParallel(
            model, device=torch.device("cpu"), plan=plan, sharders=sharders
        )
    return whole, torch.optim.Adam(model.dense.parameters(), ours.LR, fused=True)


def hashed(name: str, column: pa.ChunkedArray) -> np.ndarray:
    """Text is hashed once for each distinct value of a row group."""
    if not pa.types.is_dictionary(column.type):
        return (column.to_numpy().view(np.uint64) % np.uint64(ROWS[name])).view(np.int64)
    parts = []
    for chunk in column.chunks:
        words = chunk.dictionary.cast(pa.binary()).to_pylist()
        rows = np.array([*map(zlib.crc32, words), 0]) % ROWS[name]
        parts.append(rows[chunk.indices.fill_null(-1).to_numpy()])
    return np.concatenate(parts)


def window(groups: list[tuple[Path, int]], size: int, seed: int) -> list[Batch]:
    tables = []
    for path, group in groups:
        with pq.ParquetFile(path, read_dictionary=list(click_logs.TEXTS)) as file:
            tables.append(file.read_row_group(group, READ, use_threads=False))
    table = pa.concat_tables(tables)
    order = np.random.default_rng(seed).permutation(len(table))
    ids = [hashed(name, table[name])[order] for name in ours.IDS]
    tags = table["tags"].combine_chunks().take(order)
    tag_rows, offsets = hashed("tags", pa.chunked_array([tags.flatten()])), tags.offsets.to_numpy()
    counts = pc.list_value_length(tags).to_numpy().astype(np.int32)
    price, position, clicks = (
        table[name].to_numpy()[order].astype(np.float32) for name in ("price", "position", "click")
    )
    numbers = torch.from_numpy(ours.scaled(price, position))
    batches = []
    for start in range(0, len(table), size):
        stop = min(start + size, len(table))
        values = [*(each[start:stop] for each in ids), tag_rows[offsets[start] : offsets[stop]]]
        lengths = [np.ones(len(ids) * (stop - start), np.int32), counts[start:stop]]
        jagged = torchrec.KeyedJaggedTensor(
            COLUMNS,
            torch.from_numpy(np.concatenate(values)),
            lengths=torch.from_numpy(np.concatenate(lengths)),
        )
        batches.append(Batch(jagged, numbers[start:stop], torch.from_numpy(clicks[start:stop])))
    return batches


def batches_of(folder: Path, size: int, rank: int, ranks: int) -> Iterator[Batch]:
    files = sorted(folder.glob("*.parquet"))
    groups = [(f, group) for f in files for group in range(pq.read_metadata(f).num_row_groups)]
    own = [groups[i] for i in np.random.default_rng(0).permutation(len(groups))[rank::ranks]]
    windows = [own[first : first + WINDOW_GROUPS] for first in range(0, len(own), WINDOW_GROUPS)]
    with ThreadPoolExecutor(1) as reader:
        ahead = reader.submit(window, windows[0], size // ranks, rank)
        for number, following in enumerate(windows[1:], 1):
            ready, ahead = (
                ahead,
                reader.submit(window, following, size // ranks, number * ranks + rank),
            )
            yield from ready.result()
        yield from ahead.result()


def take_turn(train: Path, test: Path, batch_size: int, is_compiled: bool = False) -> Outcome:
    is_joined = distributed.is_initialized()
    rank, ranks = (distributed.get_rank(), distributed.get_world_size()) if is_joined else (0, 1)
    began = time.perf_counter()
    model, optimizer = build(is_compiled)
    start, ends = time.perf_counter(), []
    for batch in batches_of(train, batch_size, rank, ranks):
        model(batch)[1].backward()  # which also updates the tables
        optimizer.step()
        optimizer.zero_grad()
        ends.append(time.perf_counter() - start)

    with torch.no_grad():
        pairs = [(model(each)[0], each.clicks) for each in batches_of(test, batch_size, 0, 1)]
    logits, clicks = map(torch.cat, zip(*pairs, strict=True))
    chances = logits.double().sigmoid()
    return Outcome(
        *rates(ends, batch_size),
        start - began,
        roc_auc_score(clicks, chances),
        log_loss(clicks, chances),
    )

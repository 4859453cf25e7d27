import json
from unittest.mock import Mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tapes.nn.keys import MISSING, keys_of
from tests.workers.tabular.logs.clicks import changed, clicks, write
from workers import tabular
from workers.data.streams import opening
from workers.tabular.logs.features import Ids
from workers.tabular.logs.split import split_ranges

ROWS = 1200
RNG = np.random.default_rng(1)
CODES = RNG.integers(50, size=ROWS)
SECONDS = 1_741_000_000 + np.arange(ROWS) * 72
COLUMNS = {
    "itemID": (CODES, "id"),
    "shop_id": (np.where(CODES, CODES, np.nan), "id"),
    "C1": (CODES.astype(np.uint64) + 2**63, "id"),
    "Ad": (CODES * 2**25, "id"),
    "url_hash": (CODES * 2**25, "id"),
    "per_user": (CODES, "number id"),
    "C2": (RNG.integers(2**32, size=ROWS), "number"),
    "position": (CODES % 10, "number id"),
    "paid": (RNG.permutation(ROWS), "number"),
    "is_new": (CODES > 9, "number"),
    "tags": ([list(range(code % 4)) for code in CODES], "id"),
    "words": ([["a", None, "b"][: code % 4] if code else None for code in CODES], "id"),
    "vector": (RNG.random((ROWS, 3)).tolist(), "number"),
    "wait": (CODES.astype("timedelta64[s]"), "number"),
    "event_ts": (SECONDS * 1000, "time"),
    "seen": ([f"{each}Z" for each in SECONDS.astype("datetime64[s]")], "time"),
    "day": (np.arange(ROWS) // 400, "only rises"),
    "date": (["2025-03-03", "2025-03-04"] * (ROWS // 2), "too close"),
    "request_id": (np.arange(ROWS), "never repeats"),
    "comment": ([f"note {row}" if row % 3 else None for row in range(ROWS)], "never repeats"),
    "version": (["v1"] * ROWS, "constant"),
    "nothing": ([None] * ROWS, "empty"),
    "scores": ([[0.5] * (code % 3) for code in CODES], "differ in length"),
    "geo": ([{"x": 1.0}] * ROWS, "nested"),
}


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    table = changed(clicks(), **{name: column for name, (column, _) in COLUMNS.items()})
    recipe = tabular.plan(write(table, tmp_path_factory.mktemp("all") / "log"), target="Click")
    return json.loads(json.dumps(recipe, allow_nan=False))


@pytest.mark.parametrize("name", COLUMNS)
def test_what_each_column_is_taken_for(recipe, name):
    kinds = " ".join(each["kind"] for each in recipe["columns"] if each["name"] == name)
    expected = COLUMNS[name][1]
    assert kinds == expected if kinds else expected in recipe["unused"][name]
    assert f"\n  {name} " in tabular.describe(recipe)


def test_only_wide_numbers_that_seldom_repeat_are_suggested_as_ids(recipe):
    (note,) = (note for note in recipe["notes"] if "--text" in note)
    assert note.endswith("add --text C2.")


def test_every_kind_of_column_gives_the_model_finite_input(recipe):
    job = tabular.job(recipe)
    assert np.isfinite(job.model.eval()(job.train[np.arange(len(job.train))])).all()


@pytest.mark.parametrize(("rows", "held"), [(2, 1), (10, 9), (1001, 100), (10**9 + 7, 100_000)])
def test_each_row_is_trained_on_or_held_out(rows, held):
    training, validation = split_ranges(rows, held)
    starts, stops = zip(*sorted(training + validation), strict=True)
    assert [*starts, rows] == [0, *stops]
    assert sum(stop - start for start, stop in validation) == held


@pytest.mark.parametrize(
    "column",
    [
        pa.array([7, None, 2**53 - 1], pa.uint64()),
        pa.array([7.0, np.nan, 2**53 - 1]),
        pa.array(["7.0", "NA", str(2**53 - 1)]),
        pa.array([7, None, 2**53 - 1], pa.decimal128(20, 0)),
    ],
)
def test_an_id_has_one_key_in_any_type(column):
    assert Ids("a", "id", "integer", False, 0).encode(column).tolist() == [7, MISSING, 2**53 - 1]


def test_text_has_the_key_that_a_table_gives_it():
    ids, (seven,) = Ids("a", "id", "text", False, 0), keys_of(np.array(["7"]))
    for column in ["7", None, ""], [7, None, None], [7.0, np.nan, None]:
        assert ids.encode(pa.array(column)).tolist() == [seven, MISSING, MISSING]


def test_a_class_outside_the_sample_is_known(tmp_path):
    click = np.zeros(200_000, np.int8)
    click[-1] = 1
    log = write(pa.table({"x": RNG.random(len(click)), "click": click}), tmp_path / "log")
    assert tabular.plan(log, target="click")["target"]["labels"] == ["0", "1"]


def test_a_recipe_opens_the_log_once_and_its_job_once_more_when_read(tmp_path, monkeypatch):
    monkeypatch.setattr(opening, "list_files", listing := Mock(wraps=opening.list_files))
    job = tabular.job(tabular.plan(write(clicks(), tmp_path / "log"), target="click"))
    assert (len(job.train), listing.call_count) == (1080, 1)
    job.train[np.arange(9)], job.validation[np.arange(9)]
    assert listing.call_count == 2


def test_partitions_are_columns_and_all_of_them_are_held_out_from(tmp_path):
    pq.write_to_dataset(table := clicks(), tmp_path, partition_cols=["click"])
    job = tabular.job(tabular.plan(tmp_path, target="click"))
    held_out = job.validation[np.arange(len(job.validation))]["target"]
    assert held_out.mean() == pytest.approx(np.mean(table["click"]), abs=0.05)


@pytest.mark.parametrize("first", ["", "dt=2025-03-01"])
def test_one_days_partition_follows_the_whole_log_or_another_day(tmp_path, first):
    for day in range(1, 8):
        write(clicks(50, day), tmp_path / f"dt=2025-03-0{day}", files=1)
    recipe = tabular.plan(tmp_path / first, target="click")
    assert ("dt" in recipe["unused"]) == bool(first)
    tomorrow = write(clicks(50), tmp_path / "dt=2025-03-08")
    job = tabular.job(tabular.plan(tomorrow, target="click", previous=recipe))
    assert len(job.train[np.arange(45)]["numbers"]) == 45


@pytest.mark.parametrize(
    ("columns", "flags", "message"),
    [
        ({}, {"target": "clicked"}, "no column 'clicked'"),
        ({}, {"ignore": "time,userId,site,price"}, "no column to predict 'click' from"),
        ({}, {"delimiter": ";"}, "--delimiter is for a text file"),
        ({"click": [1] * ROWS}, {}, "the same in every"),
        ({"click": [[1]] * ROWS}, {}, "one value a row"),
        ({"price": [np.inf, 1.0] * (ROWS // 2)}, {}, "'price'.*infinite"),
        ({"userId": 2.0**60 + 1024 * CODES}, {}, "'userId'.*cannot tell it from its neighbours"),
    ],
)
def test_a_log_that_cannot_be_learned_from_is_refused(tmp_path, columns, flags, message):
    with pytest.raises(ValueError, match=message):
        tabular.plan(
            write(changed(clicks(), **columns), tmp_path / "l"), **{"target": "click"} | flags
        )


def test_a_folder_of_text_files_is_named_as_such(tmp_path):
    (tmp_path / "monday.csv").write_text("a,click\n1,0\n")
    with pytest.raises(ValueError, match=r"no Parquet files, only 'monday\.csv'"):
        tabular.plan(tmp_path, target="click")

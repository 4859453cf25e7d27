import json
from unittest.mock import Mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tapes.nn.keys import MISSING, keys_of
from tests.workers.tabular.logs.clicks import changed, clicks, write
from workers import tabular
from workers.data.formats.table import Options
from workers.data.streams import opening
from workers.tabular.logs.encoding import read_new_rows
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
    "__null_dask_index__": (np.arange(ROWS) % 400, "index"),
    "Unnamed: 0": (np.arange(ROWS), "index"),
    "": (CODES, "no name"),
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


@pytest.mark.parametrize("odd", range(3))
@pytest.mark.parametrize("has", ["has", "lacks"])
def test_the_file_with_other_columns_is_named_wherever_it_lies(tmp_path, odd, has):
    for place in range(3):
        table = clicks(100, place)
        has_price = (place == odd) == (has == "has")
        pq.write_table(table if has_price else table.drop(["price"]), tmp_path / f"{place}.parquet")
    with pytest.raises(ValueError, match=f"{odd}.parquet has another .* {has} .*'price'.*--ignore"):
        tabular.plan(tmp_path, target="click")
    assert tabular.plan(tmp_path, target="click", ignore="price")["unused"]["price"] == "as asked"


def test_a_later_day_says_once_whose_figures_it_shows(recipe):
    assert "earlier run" not in tabular.describe(recipe)
    later = recipe
    for _ in range(2):
        later = tabular.plan(recipe["path"], target="click", previous=later)
    assert tabular.describe(later).count("earlier run") == 1


def test_rows_to_predict_may_be_a_list_of_dicts(tmp_path):
    recipe = tabular.plan(write(table := clicks(), tmp_path / "log"), target="click")
    model, rows = tabular.job(recipe).model.eval(), table[:3].to_pylist()
    rows[0].pop("price")
    expected = model.predict({name: [row.get(name) for row in rows] for name in rows[1]})
    assert np.array_equal(model.predict(rows)["probability_1"], expected["probability_1"])


def test_python_integers_to_predict_from_may_pass_int64(tmp_path):
    ids = [2**63 + int(code) if code else None for code in CODES]
    rows = {"user": ids, "tags": [[each, 1] if each else None for each in ids]}
    types = pa.schema({"user": pa.uint64(), "tags": pa.list_(pa.uint64())})
    table = pa.table(rows, types).append_column("click", [CODES % 2])
    recipe = tabular.plan(write(table, tmp_path / "log"), target="click")
    found, expected = (
        read_new_rows(recipe, data, Options(), labelled=False)[0][np.arange(ROWS)]
        for data in (rows, table)
    )
    np.testing.assert_equal(found, expected)

import json
import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest

from workers import tabular
from workers.data.formats.table import Options
from workers.tabular.encoding import read_new_rows


def whole(data):
    return data[np.arange(len(data))]


def test_each_column_is_described(customers, save):
    recipe = json.loads(json.dumps(tabular.plan(save(customers), target=" PLAN"), allow_nan=False))
    heading, *lines = tabular.describe(recipe).splitlines()
    readings = dict(line.split(maxsplit=1) for line in lines)
    assert "classification" in heading
    assert readings["id"] == "not used: an identifier"
    assert readings["name"] == "not used: text that never repeats"
    assert readings["joined"].startswith("date")
    assert readings["city"].startswith("category, 3 values")
    assert readings["income"].endswith("missing")
    assert readings["plan"] == "target, 3 classes ('=free', 'basic', 'pro')"


def test_only_training_rows_are_learned_from(save):
    frame = pd.DataFrame({"x": np.arange(50.0) ** 2, "word": list("ab") * 25, "y": np.arange(50)})
    recipe = tabular.plan(save(frame), target="y")
    target, validation = recipe["target"], whole(tabular.job(recipe).validation)
    held_out = np.rint(validation["target"][:, 0] * target["deviation"] + target["mean"])
    training = frame.drop(held_out)
    assert len(training) == 40
    assert recipe["columns"][1]["mean"] == pytest.approx([training.x.mean()])
    assert recipe["columns"][1]["deviation"] == pytest.approx([training.x.std(ddof=0)])
    rmse = np.sqrt(np.mean((held_out - training.y.mean()) ** 2))
    assert recipe["baseline"]["rmse"] == pytest.approx(rmse)
    frame.loc[held_out, ["x", "word"]] = [1e9, "leak"]
    assert tabular.plan(save(frame), target="y")["columns"] == recipe["columns"]


@pytest.mark.parametrize("sentinel", [-3.4e38, 1.7e308, 1e30])
@pytest.mark.parametrize("rows", [[0], [1], [2], [3], [4], slice(0, 70)])
def test_an_outlier_is_named_and_flattens_nothing(save, sentinel, rows):
    x = np.random.default_rng(0).normal(20, 1, 100)
    frame = pd.DataFrame({"x": x, "y": x > 20})
    frame.loc[rows, "x"] = sentinel
    recipe = json.loads(json.dumps(tabular.plan(save(frame), target="y"), allow_nan=False))
    assert "Column 'x' has outliers" in tabular.describe(recipe)
    assert recipe["columns"][0]["mean"] == pytest.approx([20], abs=0.5)
    assert recipe["columns"][0]["deviation"] == pytest.approx([1], abs=0.3)
    job = tabular.job(recipe)
    assert all(abs(whole(part)["numbers"]).max() < 4 for part in (job.train, job.validation))


@pytest.mark.parametrize(
    "values",
    [
        [0, 0, 0, 1, 1, 1, 1000, 1000, 1000, 1000],
        [1, 2, 5, 10_000, 20_000],
        [0, 1, 2, 5e9],
        [19.5, 20, 20.5, 21, -9999],
        [1e-300, 1e-200, 1e-100, 1e-50, 0.5],
    ],
)
def test_far_values_that_may_be_real_are_named_and_kept(save, values):
    frame = pd.DataFrame({"x": values * 100, "y": [0, 1] * 50 * len(values)})
    recipe = tabular.plan(save(frame), target="y")
    assert "Column 'x' has outliers" in tabular.describe(recipe)
    assert "They are kept" in tabular.describe(recipe)
    assert recipe["columns"][0]["missing"] == 0
    assert recipe["columns"][0]["mean"] == pytest.approx([np.mean(values)], rel=0.2)


def test_a_column_of_0_and_1_survives_two_sentinels(save):
    frame = pd.DataFrame({"x": [0, 1, 0, 1, -3.4e38, 1e30] * 50, "y": [0, 1] * 150})
    column = tabular.plan(save(frame), target="y")["columns"][0]
    assert [*column["mean"], *column["deviation"]] == pytest.approx([0.5, 0.5], abs=0.05)


def test_an_outlier_in_a_matrix_or_the_target_is_named(tmp_path):
    x = np.random.default_rng(0).normal(size=(100, 3)).astype(np.float32)
    y = x.sum(axis=1)
    x[5:9, 1] = y[6:10] = -3.4e38
    np.savez(tmp_path / "data.npz", x=x, y=y)
    recipe = tabular.plan(tmp_path / "data.npz", target="y")
    assert recipe["columns"][0]["deviation"] == pytest.approx([1, 1, 1], abs=0.3)
    assert "'x' has outliers in 4 row(s), such as -3.4e+38 in row 6" in tabular.describe(recipe)
    assert "'y' has outliers in 4 row(s), such as -3.4e+38 in row 7" in tabular.describe(recipe)


def test_a_sentinel_date_and_a_cluster_of_far_values_are_named(save):
    rng = np.random.default_rng(0)
    days, x = np.datetime64("2022-01-01") + rng.integers(0, 400, 400), rng.normal(size=400)
    days[:3], x[:20] = np.datetime64("9999-12-31"), rng.uniform(1e8, 1e9, 20)
    frame = pd.DataFrame({"day": days.astype(str), "x": x, "y": rng.integers(0, 2, 400)})
    said = tabular.describe(tabular.plan(save(frame), target="y"))
    assert "'day' has outliers in 3 row(s), such as 9999-12-31" in said
    assert "'x' has outliers in 20 row(s)" in said


def test_heavy_tails_and_sparse_columns_have_no_outliers(save):
    rng = np.random.default_rng(0)
    columns = {
        "lognormal": rng.lognormal(0, 3, 2000),
        "powers": 10.0 ** rng.integers(-6, 4, 2000),
        "sparse": np.where(rng.random(2000) < 0.02, rng.uniform(1e3, 1e6, 2000), 0),
        "y": rng.integers(0, 2, 2000),
    }
    assert tabular.plan(save(pd.DataFrame(columns)), target="y")["notes"] == []


def test_a_stored_recipe_decides_how_its_file_is_read(tmp_path):
    rows = "".join(f"1.{n:03};{n % 2}\n" for n in range(50))
    (path := tmp_path / "data.csv").write_text("count;y\n" + rows)
    recipe = tabular.plan(path, target="y", decimal=",")
    expected = whole(tabular.job(recipe).train)
    recipe["options"]["decimal"] = None  # as where the file's mark was found, not declared
    for column in recipe["columns"]:
        del column["bounds"]
    np.testing.assert_equal(whole(tabular.job(recipe).train), expected)


def test_a_declared_decimal_comma_that_a_later_file_drops_is_reported(tmp_path):
    rows = "".join(f"1.{n:03},{n % 2}\n" for n in range(50))
    (path := tmp_path / "data.csv").write_text("count,y\n" + rows)
    recipe = tabular.plan(path, target="y", decimal=",")
    assert "--decimal , again" in read_new_rows(recipe, path, Options(), labelled=False)[1][0]
    assert read_new_rows(recipe, path, Options(decimal=","), labelled=False)[1] == []


def test_ids_written_as_floats_are_told_apart_in_training(tmp_path):
    ids = [f"{2**60 + 1}.0", f"{2**60 + 2}.0", ""] * 20
    rows = "".join(f"{each},{n % 2}\n" for n, each in enumerate(ids))
    (path := tmp_path / "data.csv").write_text("user,y\n" + rows)
    recipe = tabular.plan(path, target="y")
    assert set(recipe["columns"][0]["labels"]) == {*ids[:2], None}
    assert read_new_rows(recipe, path, Options(), labelled=True)[1] == []


def test_the_split_is_unrelated_to_data_drawn_from_the_same_seed(save):
    x = np.random.default_rng(0).random(500)
    recipe = tabular.plan(save(pd.DataFrame({"x": x, "y": x})), target="y", seed=0)
    assert recipe["target"]["mean"] == pytest.approx(x.mean(), abs=0.02)


def test_a_european_file_gives_the_same_batches(customers, save):
    european = customers[customers.columns[::-1]].rename(columns=lambda name: f"{name.upper()} ")
    style = {"sep": ";", "decimal": ",", "date_format": "%d.%m.%Y", "na_rep": "n/a"}
    paths = save(customers), save(european, "eu.csv", encoding="utf-16", **style)
    customers.to_parquet(parquet := paths[0].with_suffix(".parquet"))
    clean, *others = (tabular.job(tabular.plan(p, target="plan")).train for p in (*paths, parquet))
    for other in others:
        np.testing.assert_equal(whole(other), whole(clean))


@pytest.mark.parametrize(
    ("values", "asked", "task", "spellings"),
    [
        (["+1", "-1"], None, "classification", ["-1", "+1"]),
        (["10.0", "2.0", "3.0"], None, "classification", ["2.0", "3.0", "10.0"]),
        (["TRUE", "FALSE"], None, "classification", ["FALSE", "TRUE"]),
        (["a", "A", "None"], None, "classification", ["A", "None", "a"]),
        (["1", "2", "3"], "regression", "regression", None),
        (["0.5", "1", "1.5"], None, "regression", None),
        (["0.5", "1", "1.5"], "classification", "classification", ["0.5", "1", "1.5"]),
    ],
)
def test_the_task_and_the_labels(save, values, asked, task, spellings):
    frame = pd.DataFrame({"y": values * 10}).assign(x=lambda frame: frame.index)
    target = tabular.plan(save(frame), target="y", task=asked)["target"]
    assert (target["task"], target.get("spellings")) == (task, spellings)


def test_every_class_keeps_a_training_row_and_unlabelled_rows_are_counted(save):
    frame = pd.DataFrame({"x": range(24), "y": ["a"] * 15 + ["b"] * 5 + ["c", None, "d", None]})
    recipe = tabular.plan(save(frame), target="y")
    assert np.bincount(whole(tabular.job(recipe).train)["target"]).tolist() == [12, 4, 1, 1]
    assert "left out: 2 of 24, the first in line 23" in tabular.describe(recipe)
    assert "0.900, against 0.750 for always answering 'a'" in tabular.verdict(
        recipe, {"accuracy": 0.9}
    )


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({}, {"target": "plam"}, "no column 'plam'.*'plan'"),
        ({}, {"task": "regression"}, "needs numbers"),
        ({}, {"task": "ranking"}, "classification or regression"),
        ({}, {"hidden": "64,x"}, "widths"),
        ({}, {"holdout": 20}, "between 0 and 1"),
        ({}, {"target": "name"}, "Too few rows"),
        ({}, {"target": "joined"}, "not numbers or labels"),
        ({}, {"ignore": "joined,city,income,spend"}, "no column to predict"),
        ({"plan": "pro"}, {}, "same in every training row"),
        ({"plan": None}, {}, "no values"),
        ({"income": np.inf}, {}, "'income' is infinite in line 2"),
    ],
)
def test_mistakes_are_named(customers, save, change, options, message):
    with pytest.raises(ValueError, match=message):
        tabular.plan(save(customers.assign(**change)), **{"target": "plan", **options})


def test_workers_get_the_rows_and_a_changed_file_is_refused(customers, save):
    recipe = tabular.plan(save(customers), target="plan")
    sent = pickle.dumps(tabular.job(recipe).train)
    save(customers[1:])
    assert len(pickle.loads(sent).columns["target"]) == recipe["split"]["train"]
    with pytest.raises(ValueError, match="has changed"):
        whole(tabular.job(recipe).train)


def test_a_folder_is_never_loaded_whole(tmp_path, monkeypatch):
    monkeypatch.setattr("workers.tabular.columns._VALUES_AT_ONCE", 2**14)
    x = np.random.default_rng(0).normal(3, 2, (2000, 32, 32))
    np.save(tmp_path / "x.npy", x)
    np.save(tmp_path / "y.npy", np.arange(2000) % 3)
    tracemalloc.start()
    data = tabular.job(tabular.plan(tmp_path, target="y", hidden=[4])).train
    batch = pickle.loads(pickle.dumps(data))[np.arange(32)]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 4
    assert batch["numbers"].shape == (32, 1024)
    assert (batch["numbers"].mean(), batch["numbers"].std()) == pytest.approx((0, 1), abs=0.03)

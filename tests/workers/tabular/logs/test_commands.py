import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import log_loss, roc_auc_score, root_mean_squared_error

import workers
from scripts.examples.click_logs import write_logs
from tapes.nn.keys import MISSING
from tests.workers.inference.commands import predicted, scored, tapefleet, trained
from tests.workers.tabular.logs.clicks import FIRST_ID, QUICKLY, changed, clicks, write

ROOT = Path(__file__).parents[4]
STORED = ROOT / "tests" / "fixtures" / "version_2_log"


@pytest.fixture(scope="module")
def monday(tmp_path_factory):
    """A run whose log is gone."""
    folder = tmp_path_factory.mktemp("monday")
    run = trained(
        log := write(clicks(), folder / "log"), folder / "run", "--target=click", *QUICKLY
    )
    shutil.rmtree(log)
    return run


def users_of(run):
    return set(workers.load(run).weights["tables.userId.keys"].tolist())


def test_each_id_has_its_row_and_the_scores_are_scikit_learns(monday, tmp_path):
    assert users_of(monday) == {MISSING, *range(FIRST_ID, FIRST_ID + 20)}
    log = write(table := clicks(seed=1), tmp_path / "log")
    chances, scores = predicted(monday, log).probability_1, scored(monday, f"{log}/part-*")
    assert scores["auc"] == pytest.approx(roc_auc_score(table["click"], chances), abs=1e-5)
    assert scores["log_loss"] == pytest.approx(log_loss(table["click"], chances), rel=1e-5)
    assert scores["auc"] > 0.9


def test_the_same_rows_in_any_form_get_the_same_predictions(monday, tmp_path):
    table, model = clicks(50, seed=2).drop_columns("click"), workers.load(monday).model
    expected = predicted(monday, write(table, tmp_path / "log")).probability_1
    pq.write_table(table.rename_columns([n.upper() for n in table.column_names]), tmp_path / "one")
    pyarrow.csv.write_csv(table, tmp_path / "one.csv")
    frame = table.to_pandas(types_mapper={pa.int64(): pd.Int64Dtype()}.get)
    frame.to_csv(tmp_path / "german.csv", sep=";", decimal=",", encoding="cp1252", index=False)
    for name in "one", "one.csv", "german.csv":
        np.testing.assert_allclose(predicted(monday, tmp_path / name).probability_1, expected, 1e-5)
    for data in table, table.to_pydict(), frame.astype({"site": "category"}), tmp_path / "log":
        np.testing.assert_allclose(model.predict(data)["probability_1"], expected, 1e-5)


def test_ids_without_a_row_are_reported(monday, tmp_path):
    table = changed(clicks(4, seed=5), site=["news", "NEWS", "shop", None])
    notes = tapefleet("predict", monday, write(table, tmp_path / "log")).stderr
    assert notes == "Ids that the model has no row for, in the first 4 rows: site 25%.\n"


@pytest.mark.slow
def test_a_job_file_goes_on_and_predicts_for_a_folder_or_one_of_its_files(tmp_path):
    days, example = write_logs(tmp_path, days=2, rows=400), ROOT / "scripts/examples/recommender.py"
    first = trained(example, tmp_path / "first", f"--set=train={days[0]}")
    second = trained(example, tmp_path / "second", f"--set=train={days[1]}", "--warm-start", first)
    users = {user for day in days for user in pq.read_table(day)["user_id"].to_pylist()}
    assert set(workers.load(second).weights["tables.user_id.keys"].tolist()) == users
    shutil.rmtree(days[1])
    chances, clicked = predicted(second, days[0]).chance, pq.read_table(days[0])["click"]
    assert scored(second, days[0])["auc"] == pytest.approx(roc_auc_score(clicked, chances))
    np.testing.assert_allclose(
        predicted(second, min(days[0].iterdir())).chance, chances[:100], 1e-5
    )


def test_the_next_day_keeps_old_ids_and_the_recipe_and_adds_new_ids(monday, tmp_path):
    log = write(clicks(seed=3, users=range(20, 30)), tmp_path / "log")
    tuesday = trained(log, tmp_path / "run", "--warm-start", monday)
    assert users_of(tuesday) == users_of(monday) | set(range(FIRST_ID + 20, FIRST_ID + 30))
    assert workers.load(tuesday).steps == 60
    both = write(clicks(seed=4, users=range(30)), tmp_path / "both")
    assert scored(tuesday, both)["auc"] > 0.9 > scored(monday, both)["auc"] - 0.05
    assert "61 steps" in tapefleet("resume", tuesday, "--set", "steps=61").stdout


@pytest.mark.parametrize(
    ("change", "flags", "message"),
    [
        (lambda table: table.drop_columns("site"), [], "lacks columns.*'site'"),
        (lambda table: changed(table, click=[2] * 1200), [], r"part-\d.*'2'.*knows only"),
        (lambda table: changed(table, userId=["ann"] * 1200), [], "'userId'.*whole numbers.*ann"),
        (lambda table: changed(table, site=[["a"]] * 1200), [], "'site'.*one id a row"),
        (lambda table: table, ["--hidden=9"], "--hidden"),
        (lambda table: table, ["--target=price"], "--target"),
    ],
)
def test_a_day_that_does_not_fit_is_refused(monday, tmp_path, change, flags, message):
    log = write(change(clicks()), tmp_path / "log")
    with pytest.raises(ValueError, match=message):
        trained(log, tmp_path / "run", "--warm-start", monday, *flags)


def test_a_file_that_has_come_since_is_named_and_none_is_overwritten(tmp_path):
    log = write(clicks(), tmp_path / "log")
    run = trained(log, tmp_path / "run", "--target=click", "--set=steps=1")
    with pytest.raises(ValueError, match="Give --output another name"):
        tapefleet("export", run, "--output", shutil.copy(log / "part-0.parquet", log / "a.npz"))
    with pytest.raises(ValueError, match=r"a\.npz is new since.*--warm-start"):
        tapefleet("resume", run, "--set=steps=2")


@pytest.mark.parametrize("target", ["click", "price", "site"])
def test_rows_without_a_target_count_for_nothing(tmp_path, target):
    table = clicks()
    is_missing = np.arange(len(table)) % 3 == 0
    table = changed(table, **{target: pa.array(table[target].to_numpy(), mask=is_missing)})
    log = write(table, tmp_path / "log")
    run = trained(log, tmp_path / "run", "--target", target, *QUICKLY, "--set=steps=9")
    labelled = table.filter(table[target].is_valid())
    scores = scored(run, log)
    assert scores == pytest.approx(scored(run, write(labelled, tmp_path / "labelled")), rel=1e-5)
    if target == "price":
        found = predicted(run, tmp_path / "labelled").prediction
        assert scores["rmse"] == pytest.approx(root_mean_squared_error(labelled["price"], found))


def test_a_stored_run_predicts_as_it_did_and_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "folder"))
    pd.testing.assert_frame_equal(
        predicted("run", "log"), pd.read_csv("predictions.csv"), rtol=1e-4
    )
    assert scored("run") == pytest.approx(workers.load("run").metrics, rel=1e-4)
    assert "Finished 12" in tapefleet("resume", "run", "--set=steps=12").stdout


@pytest.mark.slow
@pytest.mark.usefixtures("ray_session")
def test_two_days_on_workers_give_the_weights_of_one_process(monday, tmp_path):
    days = [write(clicks(seed=day), tmp_path / f"day-{day}") for day in (0, 1)]
    where = "--workers=2", "--servers=2", "--run-dir"
    tapefleet("train", days[0], "--target=click", *QUICKLY, *where, first := tmp_path / "first")
    tapefleet("train", days[1], "--warm-start", first, *where, second := tmp_path / "second")
    alone = trained(days[1], tmp_path / "alone", "--warm-start", monday)
    assert workers.load(second).fingerprint == workers.load(alone).fingerprint

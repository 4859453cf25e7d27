import shutil

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file
from sklearn.metrics import log_loss, r2_score, roc_auc_score, root_mean_squared_error

import workers
from tests.workers.inference.commands import predicted, scored, tapefleet, trained


@pytest.fixture(scope="module")
def runs(customers, tmp_path_factory):
    """A run for each target, whose training file is gone."""
    folder = tmp_path_factory.mktemp("runs")
    customers.to_csv(data := folder / "data.csv", index=False)
    quickly = ("--hidden", 32, "--set", "lr=0.02", "--set", "epochs=12")
    for target, other in (("plan", "spend"), ("spend", "plan")):
        trained(data, folder / target, "--target", target, "--ignore", other, *quickly)
    data.unlink()
    return folder


def test_classes_come_back_in_order_with_probabilities(runs, customers, save):
    found = predicted(runs / "plan", save(customers.drop(columns="plan")))
    probabilities = found[["probability_=free", "probability_basic", "probability_pro"]]
    labels = np.array(["'=free", "basic", "pro"])[probabilities.to_numpy().argmax(axis=1)]
    assert found.prediction.tolist() == labels.tolist()
    np.testing.assert_allclose(probabilities.sum(axis=1), 1, rtol=1e-5)
    accuracy = np.mean(found.prediction.str.lstrip("'") == customers.plan)
    assert accuracy > 0.9
    assert scored(runs / "plan", save(customers))["accuracy"] == pytest.approx(accuracy)


def test_a_quantity_comes_back_in_its_own_units(runs, customers, save, tmp_path):
    tapefleet("predict", runs / "spend", save(customers), "--output", tmp_path / "out.csv")
    found = pd.read_csv(tmp_path / "out.csv").prediction
    metrics = scored(runs / "spend", save(customers))
    assert metrics["r2"] == pytest.approx(r2_score(customers.spend, found), rel=1e-5)
    assert metrics["rmse"] == pytest.approx(root_mean_squared_error(customers.spend, found), 1e-5)
    assert metrics["r2"] > 0.9


def test_columns_are_matched_by_name(runs, customers, save):
    other = customers[["income", "city", "joined"]].rename(columns=str.upper).assign(extra="1,2")
    other["CITY"] = other["CITY"].str.upper()
    path = save(other, "other.csv", sep=";", decimal=",", date_format="%d/%m/%Y", encoding="cp1252")
    assert predicted(runs / "plan", path).equals(predicted(runs / "plan", save(customers)))


def test_unseen_categories_and_empty_columns_work(runs, customers, save):
    path = save(customers[:2].assign(city=["Atlantis", None], income=None, joined=None))
    assert "'Atlantis', in 1 of its rows" in tapefleet("predict", runs / "plan", path).stderr
    assert predicted(runs / "plan", path).notna().all(axis=1).tolist() == [True, True]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda frame: frame.drop(columns="city"), "lacks columns.*'city'"),
        (lambda frame: frame.assign(income="high"), "Line 2, column 'income'.*as in training"),
        (lambda frame: frame.assign(joined=45306), "Line 2, column 'joined'.*not a date"),
        (lambda frame: frame.assign(plan="gold"), "'gold' in line 2.*knows only"),
    ],
)
def test_data_that_does_not_fit_is_refused(runs, customers, save, change, message):
    with pytest.raises(ValueError, match=message):
        scored(runs / "plan", save(change(customers)))


def test_predictions_never_replace_their_data(runs, customers, save):
    with pytest.raises(ValueError, match="the data itself"):
        tapefleet("predict", runs / "plan", path := save(customers), "--output", path)


def test_no_output_replaces_a_run_or_its_training_file(tmp_path):
    np.savez(data := tmp_path / "data.npz", x=np.arange(40.0), y=np.arange(40) % 2)
    run = trained(data, tmp_path / "run", "--target", "y", "--set", "epochs=1")
    np.savez(new := tmp_path / "new.npz", x=np.arange(3.0))
    files = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    for output in data, run / "weights.safetensors", next(run.glob("checkpoints/*/part*")):
        with pytest.raises(ValueError, match=r"trained from|part of the run"):
            tapefleet("export", run, "--output", output)
    for output in run / "history.jsonl", run / "run.json", tmp_path / "sheet.xlsx":
        with pytest.raises(ValueError, match=r"part of the run|written as CSV"):
            tapefleet("predict", run, new, "--output", output)
    other = shutil.copytree(run, tmp_path / "other")
    with pytest.raises(ValueError, match=r"part of the run .*other"):
        tapefleet("export", run, "--output", other / "weights.safetensors")
    assert files == {path: path.read_bytes() for path in files}
    for _ in range(2):
        assert tapefleet("predict", run, new, "--output", run / "mine.csv").exit_code == 0


@pytest.mark.parametrize("target", ["plan", "spend"])
def test_a_loaded_model_predicts_as_the_command_does(runs, customers, save, target):
    frame = customers.astype({"city": "string"})
    frame.loc[3, "city"] = pd.NA
    model, expected = workers.load(runs / target).model, predicted(runs / target, save(frame))
    for data in save(frame), frame, {name.upper(): customers[name] for name in customers}:
        found = pd.DataFrame(model.predict(data)).replace("=free", "'=free")
        kept = found.index != 3 if isinstance(data, dict) else slice(None)
        pd.testing.assert_frame_equal(found[kept], expected[kept], check_dtype=False)
    with pytest.raises(ValueError, match=r"model\.predict"):
        model(frame)


@pytest.mark.parametrize(
    "change",
    [
        lambda frame: frame.assign(joined=frame.joined.dt.strftime("%d %b %Y")),
        lambda frame: frame.assign(joined=frame.joined.dt.date),
        lambda frame: frame.assign(joined=frame.joined.dt.tz_localize("UTC").dt.tz_convert("CET")),
        lambda frame: frame.assign(income=frame.income.astype(object)),
        lambda frame: frame.astype(object).where(frame.notna(), None).to_dict("list"),
    ],
)
def test_numbers_and_dates_may_be_text_or_objects_with_gaps_anywhere(runs, customers, change):
    frame, model = customers[:5].copy(), workers.load(runs / "spend").model
    frame.loc[[0, 3], ["joined", "income"]] = None
    np.testing.assert_equal(model.predict(change(frame)), model.predict(frame))
    with pytest.raises(ValueError, match="Row 2, column 'joined': 'soon' is not a date"):
        model.predict(frame.assign(joined=[None, "soon", None, None, None]))


@pytest.mark.parametrize("labels", [(3, 10), (False, True), (0.5, 2)])
def test_numbered_classes_come_back_as_numbers_in_python(save, tmp_path, labels):
    frame = pd.DataFrame({"x": np.arange(40) % 2, "y": labels * 20})
    run = trained(save(frame), tmp_path / "run", "--target=y", "--set=lr=0.1", "--set=epochs=9")
    assert (workers.load(run).model.predict(frame)["prediction"] == frame.y).all()


@pytest.mark.parametrize("first", [2**55 + 1, 2**60 + 1, 2**63 + 1])
@pytest.mark.parametrize("gap_in_training", [False, True])
def test_ids_keep_every_bit_as_categories_and_as_classes(tmp_path, first, gap_in_training):
    pairs = [(first + n % 2, first + 2 + n % 2) for n in range(40)]
    clean = "user,item\n" + "".join(f"{user},{item}\n" for user, item in pairs)
    (new := tmp_path / "new.csv").write_text(gapped := f"{clean},{first + 2}\n{first},\n")
    (old := tmp_path / "old.csv").write_text(gapped if gap_in_training else clean)
    flags = ["--target=item", "--set=lr=0.1", "--set=epochs=9"]
    run = trained(old, tmp_path / "run", *flags, *["--text=user"] * (not gap_in_training))
    lines = tapefleet("predict", run, new).stdout.splitlines()
    assert lines[0] == f"prediction,probability_{first + 2},probability_{first + 3}"
    assert [int(line.split(",")[0]) for line in lines[1:41]] == [item for _, item in pairs]
    found = workers.load(run).model.predict(new)["prediction"][:2]
    assert list(map(int, found)) == [first + 2, first + 3]
    assert scored(run, new)["accuracy"] > 0.95


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("gap", [np.nan, pd.NA])
def test_a_gap_in_a_list_of_strings_is_no_category(save, tmp_path, gap):
    frame = pd.DataFrame({"city": ["Oslo", "Lima", None] * 20, "y": list("abc") * 20})
    run = trained(save(frame), tmp_path / "run", "--target=y", "--set=lr=0.1", "--set=epochs=9")
    found = workers.load(run).model.predict({"city": ["Oslo", gap]})
    assert found["prediction"].tolist() == ["a", "c"]


@pytest.mark.parametrize(("name", "load"), [("w.npz", np.load), ("w.safetensors", load_file)])
def test_export(runs, tmp_path, name, load):
    tapefleet("export", runs / "plan", "--output", tmp_path / name)
    np.testing.assert_equal(dict(load(tmp_path / name)), dict(workers.load(runs / "plan").weights))


def test_predict_reports_empty_rows_and_far_values(tmp_path):
    lines = ["a,b,y", *(f"{n % 10},{n % 7},{n % 10 > 4}" for n in range(200))]
    (tmp_path / "old.csv").write_text("\n".join(lines))
    (tmp_path / "new.csv").write_text("a,b\n1,2\n,\n900,3\n")
    trained(tmp_path / "old.csv", tmp_path / "run", "--target", "y", "--set", "epochs=1")
    result = tapefleet("predict", tmp_path / "run", tmp_path / "new.csv")
    assert len(result.stdout.splitlines()) == 3
    assert "1 empty row(s) are skipped, from line 3" in result.stderr
    assert "'a' is over 8 deviations from its training mean in 1 of" in result.stderr
    assert "'b'" not in result.stderr


def test_ids_are_categories_and_two_classes_get_auc_and_log_loss(save, tmp_path):
    rng = np.random.default_rng(0)
    user = rng.integers(20, size=400)
    frame = pd.DataFrame({"userId": user, "click": rng.random(400) < 0.1 + 0.8 * (user % 2)})
    flags = "--target=click", "--set=lr=0.02", "--set=epochs=5", "--run-dir", tmp_path / "run"
    result = tapefleet("train", path := save(frame), "--workers=0", *flags)
    assert "category, 20 values" in result.stderr and "\nAUC 0." in result.stdout
    scores, chances = scored(tmp_path / "run", path), predicted(tmp_path / "run", path).iloc[:, 2]
    assert scores["auc"] == pytest.approx(roc_auc_score(frame.click, chances))
    assert scores["log_loss"] == pytest.approx(log_loss(frame.click, chances), 1e-5)
    assert scores["auc"] > 0.85


def test_a_run_goes_on_with_another_file_and_its_own_encodings(customers, save, tmp_path):
    first = trained(save(customers, "a.csv"), tmp_path / "first", "--target=plan", "--set=epochs=1")
    path = save(customers[100:].rename(columns=str.upper), sep=";", decimal=",")
    run = trained(path, tmp_path / "run", "--warm-start", first, "--set=lr=0")
    assert predicted(run, path).equals(predicted(first, path))

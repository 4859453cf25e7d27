"""`tapefleet export`: ONNX files beside `tapefleet predict`, and parts of the weights."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from safetensors.numpy import load_file
from xxhash import xxh3_64_intdigest

import workers
from scripts.examples import click_logs, recommender
from tapes.nn.keys import MISSING
from tests.workers.inference.commands import JOB_FILE, predicted, tapefleet, trained
from workers.readers import stream

FIXTURES = Path(__file__).parents[2] / "fixtures"
STORED_LOG = FIXTURES / "version_2_log"
BRIEFLY = "--hidden=8", "--set=steps=8", "--set=lr=0.03"


@pytest.fixture
def run_onnx():
    from tests.tapes.export.running import run

    return run


def export(run, folder, *flags, name="model.onnx"):
    assert tapefleet("export", run, "--output", folder / name, *flags).exit_code == 0
    return folder / name


def raw_columns(table, is_id=lambda name: False, text=lambda texts: texts):
    """An Arrow table in the types that docs/export.md lists."""

    def converted(name, column):
        if pa.types.is_list(column.type):
            return converted(name, column.flatten()), column.offsets.to_numpy()[:-1].astype(int)
        if pa.types.is_string(column.type) or pa.types.is_large_string(column.type):
            return text(column.to_numpy(zero_copy_only=False))
        if is_id(name):
            return column.cast(pa.int64()).fill_null(MISSING).to_numpy()
        values = column.to_numpy(zero_copy_only=False)
        if values.dtype.kind == "M":
            return (values - np.datetime64(0, "s")) / np.timedelta64(1, "s")
        return values.astype(np.float64)

    return {name: converted(name, table[name].combine_chunks()) for name in table.column_names}


def assert_predicts(outputs, expected):
    assert list(outputs) == list(expected.columns)
    for name, column in outputs.items():
        if column.dtype == object:
            assert column.tolist() == expected[name].astype(str).tolist()
        else:
            np.testing.assert_allclose(column, expected[name], rtol=1e-4, atol=1e-4)


def ids_of(run):
    return set(workers.load(run).model.tables.keys()).__contains__


@pytest.mark.needs("onnxruntime")
def test_a_released_table_takes_raw_columns_and_gives_labels(run_onnx, tmp_path):
    stored = FIXTURES / "version_1_table"
    table = pa.Table.from_pandas(pd.read_csv(stored / "table.csv", parse_dates=["day"]))
    outputs = run_onnx(export(stored / "run", tmp_path), raw_columns(table))
    assert_predicts(outputs, pd.read_csv(stored / "predictions.csv"))


@pytest.mark.needs("onnxruntime")
def test_a_regression_with_gaps_outliers_and_new_categories(run_onnx, tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "day": np.datetime64("1969-06-01", "s") + rng.integers(0, 10**8, 200),
            "city": rng.choice(np.array(["Zürich", "Oslo", None]), 200),
            "size": np.append(rng.random(197), [np.nan, -99999, -99999]),
            "price": rng.normal(500, 100, 200),
        }
    )
    frame.to_csv(data := tmp_path / "data.csv", index=False)
    run = trained(data, tmp_path / "run", "--target=price", *BRIEFLY)
    frame.loc[:3, "city"], frame.loc[4, "day"] = ["OSLO", "Lima", "zürich", None], pd.NaT
    frame.to_csv(data, index=False)
    outputs = run_onnx(export(run, tmp_path), raw_columns(pa.Table.from_pandas(frame)))
    assert_predicts(outputs, predicted(run, data))


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    return click_logs.write_logs(tmp_path_factory.mktemp("logs"), days=2, rows=600)


@pytest.mark.needs("onnxruntime")
def test_a_log_takes_ids_texts_lists_and_times(run_onnx, logs, tmp_path):
    run = trained(logs[0], tmp_path / "run", "--target=click", *BRIEFLY)
    columns = raw_columns(pq.read_table(logs[1]), ids_of(run))
    assert_predicts(run_onnx(export(run, tmp_path), columns), predicted(run, logs[1]))


@pytest.mark.needs("onnxruntime")
def test_a_log_that_has_moved_needs_its_texts_or_takes_their_keys(run_onnx, tmp_path):
    def hashed(texts):
        keys = [xxh3_64_intdigest(x.encode()) if x else MISSING % 2**64 for x in texts]
        return np.array(keys, np.uint64).view(np.int64)

    run, table = STORED_LOG / "run", pq.read_table(STORED_LOG / "log")
    expected = pd.read_csv(STORED_LOG / "predictions.csv")
    pq.write_table(table[:1], tmp_path / "one.parquet")
    with pytest.raises(ValueError, match=r"is unknown.*--text-as-keys"):
        export(run, tmp_path, "--data", tmp_path / "one.parquet")
    path = export(run, tmp_path, "--data", STORED_LOG / "log")
    assert_predicts(run_onnx(path, raw_columns(table, ids_of(run))), expected)
    path = export(run, tmp_path, "--text-as-keys")
    assert_predicts(run_onnx(path, raw_columns(table, ids_of(run), hashed)), expected)


@pytest.mark.needs("onnxruntime")
def test_the_recommender_example(run_onnx, logs, tmp_path):
    settings = f"--set=train={logs[0]}", "--set=batch_size=200"
    run = trained(recommender.__file__, tmp_path / "run", *settings)
    batch = stream(logs[1])[np.arange(600)]
    assert_predicts(run_onnx(export(run, tmp_path), batch), predicted(run, logs[1]))


@pytest.mark.needs("onnxruntime")
def test_the_digits(run_onnx, tmp_path):
    run = trained("digits", tmp_path / "run", "--set=epochs=1")
    x = np.random.default_rng(0).integers(17, size=(50, 64)).astype(np.float32)
    outputs = run_onnx(export(run, tmp_path), x)
    assert outputs["prediction"].tolist() == workers.load(run).model(x).argmax(1).tolist()


SENTENCES = """
import numpy as np
from parameter_server import optim
from tapes import nn
from workers import Job

def pad(rows):
    width = max(map(len, rows))
    ids = np.array([np.pad(row, (0, width - len(row))) for row in rows])
    return {"ids": ids, "mask": ids > 0, "pair": ids[:, [0, 0]]}

def job(recurrent=False):
    def predict(model, batch):
        words = model[0](batch["ids"]) * batch["mask"][..., None]
        return {"y": (model[1](words)[0] if recurrent else words).sum(1) + batch["pair"]}

    return Job(
        model=nn.ModuleList([nn.Embedding(9, 2), nn.GRU(2, 2, batch_first=True)]),
        loss=lambda model, batch: predict(model, batch)["y"].mean(),
        train=[np.arange(1, 2 + row % 3 + 4 * (row == 30)) for row in range(40)],
        predict=predict, collate=pad, optimizer=optim.SGD(0.1), batch_size=8, steps=1,
    )
"""


@pytest.mark.needs("onnxruntime")
def test_what_collate_pads_may_have_any_length(run_onnx, project, tmp_path):
    run = trained(project(sentences=SENTENCES) / "sentences.py", tmp_path / "run")
    path, table = export(run, tmp_path), workers.load(run).weights["0.weight"]
    for length in 1, 20:
        ids = np.full((3, length), 4)
        outputs = run_onnx(path, {"ids": ids, "mask": ids > 0, "pair": np.zeros((3, 2), int)})
        np.testing.assert_allclose(outputs["y"], table[ids].sum(1), 1e-5)


@pytest.mark.needs("onnxruntime")
def test_a_recurrent_model_takes_the_widest_batch_and_says_so(run_onnx, project, tmp_path):
    job = project(sentences=SENTENCES) / "sentences.py"
    run = trained(job, tmp_path / "run", "--set=recurrent=True")
    with pytest.warns(UserWarning, match="pad 'ids' to 5, 'mask' to 5"):
        path = export(run, tmp_path)
    ids = np.ones((3, 5), int)
    assert run_onnx(path, {"ids": ids, "mask": ids > 0, "pair": ids[:, :2]})["y"].shape == (3, 2)


@pytest.fixture
def line(project, tmp_path):
    model = "nn.Sequential(nn.Linear(1, 2).freeze(), nn.Linear(2, 1))"
    text = JOB_FILE.replace("nn.Linear(1, 1)", model).replace("0.5", "0.1")
    return trained(project(line=text) / "line.py", tmp_path / "run")


@pytest.mark.needs("onnxruntime")
def test_external_data_goes_beside_the_model_but_not_over_a_run(
    run_onnx, line, tmp_path, monkeypatch
):
    monkeypatch.setattr("tapes.export.files.MOST_BYTES", 0)
    monkeypatch.setattr("tapes.export.files._LEAST_EXTERNAL", 8)
    x, weights = np.ones((3, 1), np.float32), (line / "weights.safetensors").read_bytes()
    outputs = run_onnx(export(line, tmp_path), x)
    np.testing.assert_allclose(outputs["prediction"], workers.load(line).model(x)[:, 0], 1e-5)
    for name in "a.onnx", "b.onnx.data":
        (tmp_path / name).symlink_to(line / "weights.safetensors")
        with pytest.raises(ValueError, match="a part of the run"):
            export(line, tmp_path, name=name.removesuffix(".data"))
    assert (line / "weights.safetensors").read_bytes() == weights


def test_the_trainable_weights_alone(line, tmp_path):
    found = load_file(export(line, tmp_path, "--trainable", name="a.safetensors"))
    whole = load_file(line / "weights.safetensors")
    np.testing.assert_equal(found, {name: whole[name] for name in ("1.weight", "1.bias")})


def test_one_table_alone(tmp_path):
    run = shutil.copytree(STORED_LOG / "run", tmp_path / "run")
    whole = load_file(run / "weights.safetensors")
    layer = next(name for name in whole if name.endswith(".keys")).removesuffix(".keys")
    with np.load(export(run, tmp_path, "--table", layer, name="a.npz")) as found:
        np.testing.assert_equal(dict(found), {x: whole[x] for x in whole if f"{layer}." in x})
        assert len(found) == 2


@pytest.mark.parametrize(
    ("name", "flags", "words"),
    [
        ("a.npz", ["--table=users"], "no table 'users'. It has 'tables"),
        ("a.npz", ["--table=users", "--trainable"], "not both"),
        ("a.npz", ["--text-as-keys"], "ends in .onnx"),
        ("a.onnx", ["--trainable"], "write weights"),
        ("a.pt", [], "must end in"),
    ],
)
def test_flags_that_do_not_fit(name, flags, words, tmp_path):
    with pytest.raises(ValueError, match=words):
        export(STORED_LOG / "run", tmp_path, *flags, name=name)
    assert not list(tmp_path.iterdir())

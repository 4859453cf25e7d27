import csv
import io

import numpy as np
from safetensors.numpy import save_file

from workers.inference import export
from workers.inference.predictions import write_csv


def test_a_large_weight_is_exported_in_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(export, "_VALUES_AT_ONCE", 10)
    weights = {"table": np.arange(33, dtype=np.float32).reshape(11, 3), "count": np.array(4)}
    save_file(weights, tmp_path / "w.safetensors")
    with (tmp_path / "w.npz").open("wb") as stream:
        export.write_npz(tmp_path / "w.safetensors", stream)
    np.testing.assert_equal(dict(np.load(tmp_path / "w.npz")), weights)


def test_no_text_becomes_a_formula():
    texts = {"=1+1": "'=1+1", "@a": "'@a", " -a": "' -a", "\tb": "'\tb", "a;=b": "a;'=b"}
    texts |= {harmless: harmless for harmless in ("-1", "+", "a-b")}
    write_csv([{"=name": np.array(list(texts))}], stream := io.StringIO())
    written = [row[0] for row in csv.reader(io.StringIO(stream.getvalue()))]
    assert written == ["'=name", *texts.values()]

import csv
import io
import tracemalloc

import numpy as np
from safetensors.numpy import save_file

from workers.inference import export
from workers.inference.predictions import write_csv


def test_a_large_weight_is_exported_in_blocks(tmp_path):
    weights = {"table": np.arange(3 << 23, dtype=np.int32).reshape(-1, 3), "count": np.array(4)}
    save_file(weights, tmp_path / "w.safetensors")
    with (tmp_path / "w.npz").open("wb") as stream:
        tracemalloc.start()
        export.write_npz(tmp_path / "w.safetensors", stream)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < weights["table"].nbytes / 2
    np.testing.assert_equal(dict(np.load(tmp_path / "w.npz")), weights)


def test_no_text_becomes_a_formula():
    texts = {"=1+1": "'=1+1", "@a": "'@a", " -a": "' -a", "\tb": "'\tb", "a;=b": "a;'=b"}
    texts |= {harmless: harmless for harmless in ("-1", "+", "a-b")}
    write_csv([{"=name": np.array(list(texts))}], stream := io.StringIO())
    written = [row[0] for row in csv.reader(io.StringIO(stream.getvalue()))]
    assert written == ["'=name", *texts.values()]

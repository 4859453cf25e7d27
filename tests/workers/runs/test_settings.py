"""The values that `--set` takes."""

import pytest

from parameter_server import Async, LocalSGD, optim
from workers import sweep
from workers.runs.settings import parse_value, split_settings


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1e-3", 0.001),
        ("-2", -2),
        ("false", False),
        ("None", None),
        ("relu", "relu"),
        ("data/a b.csv", "data/a b.csv"),
        ("'1'", "1"),
        ("(64, 32)", (64, 32)),
        ("Async(max_staleness=4)", Async(4)),
        ("LocalSGD(4, outer=optim.SGD(0.7))", LocalSGD(4, optim.SGD(0.7))),
    ],
)
def test_values_are_read(text, value):
    assert parse_value(text) == value


SECRET = "s3://id:hush@bucket/words"


@pytest.mark.parametrize(
    "text", [SECRET, f"a={SECRET}", f"a=['b', '{SECRET}']", f"a=b,{SECRET}", "a=gs://b?token=hush"]
)
def test_a_credential_is_refused_and_not_repeated(text):
    with pytest.raises(ValueError, match="holds a credential") as caught:
        split_settings([text])
    assert "hush" not in str(caught.value)


@pytest.mark.parametrize("value", ["s3://a,s3://b/c@d", "http://host:80/@me", "why?key=1"])
def test_what_only_looks_like_a_credential_is_kept(value):
    assert split_settings([f"a={value}"]) == {"a": value}


@pytest.mark.parametrize("values", [SECRET, [SECRET], [("a", SECRET)]])
def test_a_credential_in_a_grid_is_refused(tmp_path, values):
    with pytest.raises(ValueError, match="'words' holds a credential") as caught:
        sweep(lambda words: None, {"words": values}, run_dir=tmp_path, workers=0)
    assert "hush" not in str(caught.value)
    assert not any(tmp_path.iterdir())

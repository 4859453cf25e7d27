"""Telling URLs from paths, and passing failures from lasting ones. Nothing here has a store."""

from pathlib import Path

import pytest

from workers.system import urls
from workers.system.urls import Url, locate, retrying

OPTIONS = "?endpoint_override=http://127.0.0.1:9&region=here"


@pytest.mark.parametrize("kind", [str, Path])
@pytest.mark.parametrize("text", ["s3://bucket/a/b", "S3://bucket/a/b/", "s3://bucket/a//b"])
@pytest.mark.parametrize("options", ["", OPTIONS])
def test_a_url_has_one_spelling_even_after_being_a_path(kind, text, options):
    url = locate(kind(text + options))
    assert isinstance(url, Url)
    assert url == f"s3://bucket/a/b{options}"
    assert (url / "c.csv", (url / "c.csv").suffix) == (f"s3://bucket/a/b/c.csv{options}", ".csv")
    assert url.parents == [f"s3://bucket/a{options}", f"s3://bucket{options}"]


@pytest.mark.parametrize("text", ["runs/a:b", "12:30/run", "lr:0.1", "c:/run"])
def test_a_colon_does_not_make_a_url(text):
    assert locate(text) == Path(text)


@pytest.mark.parametrize("name", ["part-?.parquet", "part-?", "day=0?/key=1", "a?region=b&c"])
def test_a_question_mark_is_no_wildcard(name):
    with pytest.raises(ValueError, match=r"use \* or \[\.\.\.\]"):
        locate(f"s3://bucket/logs/{name}")


def test_a_file_url_is_a_path():
    assert locate("file:///runs/a%20b") == Path("/runs/a b")


@pytest.mark.parametrize(
    "text",
    [
        "s3://id:hush@bucket/run",
        "s3://id:a/hush@bucket",
        "s3://id:7/hush@bucket/run",
        "s3://bucket?endpoint_override=http://id:hush@host",
        "abfs://box/run?sv=1&sig=hush",
    ],
)
def test_a_url_with_a_credential_is_refused_and_not_repeated(text):
    with pytest.raises(ValueError, match="holds a credential") as caught:
        locate(text)
    assert "hush" not in str(caught.value)


@pytest.mark.parametrize("text", ["s3://bucket/a:b@c", "hdfs://host:8020/me@work"])
def test_an_at_sign_in_a_name_is_no_credential(text):
    assert locate(text) == text


@pytest.mark.parametrize(
    ("cause", "kind", "attempts"),
    [
        ("AWS Error SLOW_DOWN during UploadPart operation", None, 3),
        ("AWS Error SIGNATURE_DOES_NOT_MATCH during ListObjectsV2 operation", PermissionError, 1),
        ("AWS Error NO_SUCH_BUCKET during CreateMultipartUpload operation", FileNotFoundError, 1),
        ("Couldn't deserialize thrift", OSError, 1),
    ],
)
def test_only_a_failure_that_may_pass_is_tried_again(monkeypatch, cause, kind, attempts):
    monkeypatch.setattr(urls.time, "sleep", lambda seconds: None)
    made = []

    def request():
        made.append(None)
        if len(made) < 3:
            raise OSError(cause)

    try:
        found = retrying(request, "s3://bucket")
    except OSError as error:
        found = type(error)
    assert (found, len(made)) == (kind, attempts)

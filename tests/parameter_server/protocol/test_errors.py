"""Exceptions that cross processes."""

import pytest

from parameter_server.protocol import errors


def test_an_exception_that_cannot_be_unpickled_keeps_its_words_and_traceback():
    class AwkwardError(Exception):
        def __init__(self, first, second):
            super().__init__(f"{first} {second}")

    def culprit(error):
        raise error

    for error, kind in (KeyError("x"), KeyError), (AwkwardError("a", "b"), RuntimeError):
        with pytest.raises(type(error)) as raised:
            culprit(error)
        back = errors.unpack(errors.pack(raised.value))
        assert type(back) is kind
        assert str(error) in str(back)
        assert "in culprit" in back.__notes__[0]

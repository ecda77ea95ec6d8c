import tracemalloc

import pytest

from tokenway.errors import quoted


@pytest.mark.parametrize("value", ["a\n", b"\xff", 1.5, None, [1, "a"], {"a": {"b": [True]}}])
def test_a_short_value_is_quoted_whole(value):
    assert quoted(value) == repr(value)


@pytest.mark.parametrize(
    ("make", "beginning"),
    [
        (lambda size: "é" * size, "'" + "é" * 79 + "..."),
        (lambda size: bytes(size), "b'\\x00"),
        (lambda size: [[0] * size], "[[0, 0"),
        (lambda size: dict.fromkeys(range(size)), "{0: None"),
    ],
    ids=["str", "bytes", "list", "dict"],
)
def test_a_huge_value_is_not_read_whole(make, beginning):
    value = make(200_000)
    tracemalloc.start()
    text = quoted(value)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert text.startswith(beginning)
    assert len(text) <= 83
    assert peak_bytes < 50_000

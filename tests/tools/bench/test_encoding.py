import argparse
import collections
import dataclasses
import enum
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.tools.bench.strict import strictly
from tokenway.errors import ServiceError
from tokenway_tools.bench.results import result_file
from tokenway_tools.bench.results.encoding import encode


class Mode(enum.IntEnum):
    FAST = 1


@dataclasses.dataclass
class Holder:
    content: object


class Hostile(collections.UserDict):
    def items(self):
        raise OSError


SHARED = [1]
CYCLE = [1]
CYCLE.append({"again": CYCLE})
MEANINGS = [
    (Path("a/b"), "a/b"),
    (Path(os.fsdecode(b"\xff.json")), "\\xff.json"),
    (Mode.FAST, "FAST"),
    (enum.Enum("Named", {"A": "auto"}).A, "auto"),
    (
        [torch.bfloat16, np.dtype("float32"), np.float16],
        ["torch.bfloat16", "float32", "numpy.float16"],
    ),
    (Holder({10, 9}), {"content": [9, 10]}),
    ([b"text", b"\xff"], ["text", "base64:/w=="]),
    ([np.int64(3), np.bool_(True), np.float32(0.5), torch.Size([2])], [3, True, 0.5, [2]]),
    (
        [np.array([[1.0, np.nan]]), torch.tensor([-np.inf], dtype=torch.bfloat16)],
        [[[1.0, None]], ["-inf"]],
    ),
    ([float("inf"), -float("inf"), float("nan")], ["inf", "-inf", None]),
    (
        {1: "a", "1": "b", (1, None): "c", None: "d"},
        {"1": "b", "1 (int)": "a", "[1, null]": "c", "null": "d"},
    ),
    (CYCLE, [1, {"again": "<cycle back to a list>"}]),
    ([SHARED, SHARED], [[1], [1]]),
    ([object(), Hostile()], ["<builtins.object object>", "<Hostile that raised OSError>"]),
]


@pytest.mark.parametrize("index", range(len(MEANINGS)))
def test_values_keep_their_meaning(index):
    value, meaning = MEANINGS[index]
    assert strictly(encode(value)) == meaning


KEYS = st.one_of(
    st.none(),
    st.floats(),
    st.integers() | st.integers(1, 3).map(lambda n: 10 ** (2000 * n)),
    st.text(st.characters(exclude_categories=())),
    st.binary(),
    st.fractions(),
    st.complex_numbers(),
    st.datetimes(),
    st.uuids(),
)
LEAVES = (
    KEYS
    | st.decimals()
    | st.sampled_from([value for value, _ in MEANINGS] + [len, int, iter(()), np.longdouble(1)])
)


def containers(inner):
    return (
        st.lists(inner)
        | st.dictionaries(KEYS, inner)
        | st.frozensets(KEYS)
        | st.builds(Holder, inner)
    )


@settings(max_examples=100)
@given(st.recursive(LEAVES, containers, max_leaves=10), st.sampled_from([0, 5000]))
def test_any_value_is_strict_json(value, depth):
    for _ in range(depth):
        value = [value]
    assert strictly(encode({"value": value})).keys() == {"value"}


def test_a_failed_write_keeps_the_old_file_and_prints_the_result(tmp_path, monkeypatch, capsys):
    def full(_descriptor):
        raise OSError(28, "No space left on device")

    path = tmp_path / "result.json"
    path.write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(ServiceError, match="No space left"):
        result_file.save(path, {"duration": 1.5}, argparse.Namespace(), {})
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_text() == "old"
    assert strictly(capsys.readouterr().out)["duration"] == 1.5

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenway_common.config.reading.strict_json import JsonError, parse_json

PIECES = [*'{}[],:" \n\\x-', "NaN", "Infinity", "1e999", "1", '"a"', "\\ud800", "true"]


@pytest.mark.parametrize("literal", ["NaN", "NaNx", "-Infinityx", "1e999", "1e999x"])
def test_a_number_that_is_not_finite_is_refused_with_its_place(literal):
    with pytest.raises(JsonError, match=r"line 2, column 6: \S+ is not a finite number"):
        parse_json(f'{{"{literal}": 1,\n"b": {literal}}}')


@given(st.lists(st.sampled_from(PIECES), max_size=8).map("".join))
def test_any_text_gives_the_standard_value_or_a_json_error(text):
    try:
        value = parse_json(text)
    except JsonError:
        return
    assert value == json.loads(text)


def test_nesting_is_limited():
    assert parse_json("[" * 64 + "1" + "]" * 64)
    with pytest.raises(JsonError, match="nested deeper than 64"):
        parse_json("[" * 65 + "1" + "]" * 65)


def test_only_a_whole_surrogate_pair_is_text():
    assert parse_json(r'"\ud83d\ude42"') == "🙂"
    for text in (r'{"\ud83d": 1}', r'["a\ude42"]'):
        with pytest.raises(JsonError, match="half of a surrogate pair"):
            parse_json(text)

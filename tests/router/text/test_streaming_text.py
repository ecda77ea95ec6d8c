import functools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import checkpoints
from tokenway_common.config.deployment.model_config import PromptFormat
from tokenway_common.link import worker_pb2 as link
from tokenway_router.text.formats.reasoning import ReasoningParser
from tokenway_router.text.formats.tool_calls import ToolCallParser
from tokenway_router.text.model_text import ModelText
from tokenway_router.text.scanner import Scanner
from tokenway_router.text.tokenizing.detokenizer import new_detokenizer
from tokenway_router.text.tokenizing.vocabulary import Vocabulary

TOKENIZERS = {
    "bytes": checkpoints.byte_level_tokenizer,
    "pieces": checkpoints.sentencepiece_tokenizer,
}


@functools.cache
def vocabulary(kind):
    return Vocabulary(TOKENIZERS[kind]().to_str())


def streamed(kind, ids, context=()):
    detokenizer = new_detokenizer(vocabulary(kind), context)
    return "".join(map(detokenizer.add, ids)) + detokenizer.flush()


@pytest.mark.parametrize("kind", TOKENIZERS)
def test_text_cut_anywhere(kind):
    tokenizer = TOKENIZERS[kind]()
    ids = tokenizer.encode("  the 안녕하세요 🙂🙃 a  naïve\n\ufffd 世界").ids
    for start in range(len(ids)):
        for end in range(start, len(ids) + 1):
            assert streamed(kind, ids[start:end]) == tokenizer.decode(ids[start:end])


@pytest.mark.parametrize("kind", TOKENIZERS)
@settings(max_examples=300)
@given(ids=st.lists(st.integers(0, 399) | st.integers(255, 277), max_size=30))
def test_any_ids(kind, ids):
    assert streamed(kind, ids) == TOKENIZERS[kind]().decode(ids)


@pytest.mark.parametrize("prompt", ["hello", "🙂"])
def test_a_continuation_keeps_its_leading_space(prompt):
    tokenizer = checkpoints.sentencepiece_tokenizer()
    assert (
        streamed("pieces", [tokenizer.token_to_id("▁the")], tokenizer.encode(prompt).ids) == " the"
    )


@pytest.mark.parametrize("token", ["<0xFF>", "▁", "\ufffd", "<s>", "a"])
def test_decoding_work_is_linear(token):
    counting, decoded = Vocabulary(checkpoints.sentencepiece_tokenizer().to_str()), []
    decode = counting.decode
    counting.decode = lambda ids: decoded.append(len(ids)) or decode(ids)
    detokenizer = new_detokenizer(counting, ())
    for _ in range(2000):
        detokenizer.add(checkpoints.sentencepiece_tokenizer().token_to_id(token))
    detokenizer.flush()
    assert sum(decoded) <= 30 * 2000


def test_a_prompt_format_never_doubles_bos():
    tokenizer = checkpoints.sentencepiece_tokenizer().to_str()
    text = ModelText(link.TextAssets(tokenizer_json=tokenizer, special_tokens={"bos_token": "<s>"}))
    style = PromptFormat(
        **dict.fromkeys(("system", "user", "assistant", "trailing_assistant"), "{instruction}")
    )
    assert [text.encode_chat(prompt, style, None).count(1) for prompt in ("a", "<s>a")] == [1, 1]


def scan(stops, pieces):
    scanner, released = Scanner(stops), ""
    for piece in pieces:
        text, rest = scanner.feed(piece)
        released += text
        if rest is not None:
            return released, True
    return released + scanner.flush(), False


@settings(max_examples=500)
@given(
    st.lists(st.text("ab", min_size=1, max_size=4), min_size=1, max_size=3),
    st.lists(st.text("abc", max_size=3)),
)
def test_stops_cut_at_the_earliest_match_and_lose_nothing_else(stops, pieces):
    expected = "".join(pieces), False
    for count in range(len(pieces), 0, -1):
        text = "".join(pieces[:count])
        if found := [text.index(stop) for stop in stops if stop in text]:
            expected = text[: min(found)], True
    assert scan(stops, pieces) == expected


def in_pieces(parser, text, size):
    starts = range(0, len(text), size)
    return [parser.feed(text[at : at + size], final=at == starts[-1]) for at in starts]


@pytest.mark.parametrize("size", [1, 3, 100])
@pytest.mark.parametrize(
    ("opened", "text", "reasoning", "answer"),
    [
        (False, "<think>\nhm </thin </think>\n\nYes", "hm </thin ", "Yes"),
        (True, "hm</think>Yes <think>", "hm", "Yes <think>"),
        (False, "<thin", "", "<thin"),
        (False, " No <think>x</think>", "", " No <think>x</think>"),
        (False, "<think>cut sh</th", "cut sh</th", ""),
    ],
)
def test_reasoning(size, opened, text, reasoning, answer):
    parts = in_pieces(ReasoningParser(opened), text, size)
    assert tuple("".join(column) for column in zip(*parts, strict=True)) == (reasoning, answer)


CALL = '{"name": "f", "arguments": {"x": "é}"}}'


@pytest.mark.parametrize("size", [1, 4, 1000])
@pytest.mark.parametrize(
    ("text", "shown", "calls"),
    [
        (f"<tool_call>\n{CALL}\n</tool_call>\n<tool_call>{CALL}</tool_call>\n", "", 2),
        (f"Let me see.\n<tool_call>{CALL}", "Let me see.", 1),
        (CALL.replace("arguments", "parameters"), "", 1),
        (f" {CALL}; {CALL}", "", 2),
        (' {"name": "unknown"} ', None, 0),
        ("a <tool_call>{broken</tool_call> b <tool", None, 0),
        (CALL[:-3], None, 0),
    ],
)
def test_tool_calls(size, text, shown, calls):
    parts = in_pieces(ToolCallParser({"f"}, b"seed", single_call=False), text, size)
    found = [call for _, new in parts for call in new]
    assert "".join(piece for piece, _ in parts) == (text if shown is None else shown)
    assert [(call.name, call.arguments_json) for call in found] == [("f", '{"x": "é}"}')] * calls
    assert len({call.id for call in found}) == calls

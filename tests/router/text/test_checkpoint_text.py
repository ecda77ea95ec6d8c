"""Checkpoints whose tokenizer, settings and weights disagree, with transformers as the oracle."""

import json

import pytest
from tokenizers import Tokenizer

from tests.support import checkpoints, engines
from tests.support.answers import prepared
from tokenway import ConfigError, TokenwayError
from tokenway_common.config.engine.options import EngineOptions
from tokenway_router.text.model_text import ModelText
from tokenway_worker.checkpoint.text_assets import load_text_assets

TEXT = "a<new> the <b>  <pad> fox<|im_end|>"


def folder_with(folder, **files):
    checkpoints.byte_level_tokenizer().save(str(folder / "tokenizer.json"))
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


@pytest.mark.parametrize(
    "files",
    [
        {
            "tokenizer_config": {
                "added_tokens_decoder": {
                    "1000": {"content": "<b>", "lstrip": True, "rstrip": True, "special": False},
                    "390": {"content": "<new>", "special": True},
                }
            }
        },
        {"tokenizer_config": {"pad_token": "<pad>", "additional_special_tokens": ["<b>", "<new>"]}},
        {"tokenizer_config": {"extra_special_tokens": {"boi_token": "<b>"}, "eos_token": "fox"}},
        {"tokenizer_config": {}, "special_tokens_map": {"pad_token": {"content": "<pad>"}}},
        {"tokenizer_config": {"pad_token": "<pad>", "unk_token": "<b>", "bos_token": "<new>"}},
    ],
)
def test_tokens_listed_beside_the_tokenizer_get_the_ids_of_transformers(tmp_path, files):
    from transformers import PreTrainedTokenizerFast

    folder_with(tmp_path, **files)
    text = ModelText(load_text_assets(tmp_path, {}, EngineOptions()))
    oracle = PreTrainedTokenizerFast.from_pretrained(tmp_path)
    ids = oracle.encode(TEXT)
    assert ids != checkpoints.byte_level_tokenizer().encode(TEXT).ids
    assert text.encode(TEXT, True) == ids
    assert text.vocabulary.decode(ids) == oracle.decode(ids, skip_special_tokens=True)


def test_a_tokenizer_that_lacks_nothing_is_passed_on_as_it_is(tmp_path):
    listed = {"2": {"content": "<|im_end|>", "special": True, "normalized": False}}
    folder_with(tmp_path, tokenizer_config={"added_tokens_decoder": listed, "bos_token": "<s>"})
    assets = load_text_assets(tmp_path, {}, EngineOptions())
    assert assets.tokenizer_json == (tmp_path / "tokenizer.json").read_text()


@pytest.mark.parametrize("listed", [[1], {"x": {"content": "a"}}, {"5": "a"}, {"5": {}}])
def test_a_broken_list_of_tokens_is_named(tmp_path, listed):
    folder_with(tmp_path, tokenizer_config={"added_tokens_decoder": listed})
    with pytest.raises(ConfigError, match="added_tokens_decoder"):
        load_text_assets(tmp_path, {}, EngineOptions())


def test_the_text_half_of_a_multimodal_checkpoint(tmp_path):
    template = "{% for m in messages %}{% for p in m.content %}{{ p.text }}{% endfor %}{% endfor %}"
    folder_with(tmp_path, chat_template={"chat_template": template})
    text = ModelText(
        load_text_assets(tmp_path, {"text_config": {"eos_token_id": [1, 7]}}, EngineOptions())
    )
    job = prepared(text, messages=[{"role": "user", "content": "the fox"}]).job
    assert text.vocabulary.decode(job.prompt_ids) == "the fox"
    assert job.stop_token_ids == [1, 7]


def test_the_parser_options_reach_the_router_unless_they_conflict(tmp_path):
    options = EngineOptions(tool_call_parser="glm45", enable_auto_tool_choice=False)
    text = ModelText(load_text_assets(folder_with(tmp_path), {}, options))
    assert "glm45" in text.format.parser_names
    assert text.forbids_auto_tool_choice
    conflicting = EngineOptions(tool_call_parser="openai", reasoning_parser="qwen3")
    with pytest.raises(ConfigError, match="cannot be combined"):
        load_text_assets(tmp_path, {}, conflicting)


async def test_a_tokenizer_with_more_tokens_than_the_weights(fleet, tiny, tmp_path):
    folder = checkpoints.copy(tiny, tmp_path / "tuned", tokenizer_config={"eos_token": "<extra19>"})
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens([f"<extra{number}>" for number in range(20)])
    tokenizer.add_tokens(["abc"])
    tokenizer.save(str(folder / "tokenizer.json"))
    client = await fleet.serving(engines.native(folder))
    answer = await client.generate("a", regex="abc", stop=["<extra18>"])
    assert answer.text == "abc"
    with pytest.raises(TokenwayError, match=r"'<extra18>', a token that .* weights lack"):
        await client.generate("a <extra18>")

"""Gathering the tokenizer, templates, end tokens and sampling defaults that routers download."""

from pathlib import Path
from typing import Any

from pydantic import ValidationError
from tokenizers import Tokenizer

from tokenway.chat_template import read_template_option
from tokenway.config.engine_options import EngineOptions, SamplingDefaults
from tokenway.config.files import read_text
from tokenway.config.suggestions import describe
from tokenway.errors import ConfigError, printable
from tokenway.v1 import inference_pb2 as pb
from tokenway.worker.v1 import worker_pb2 as link
from tokenway_worker import checkpoint
from tokenway_worker.checkpoint import read_optional_json


def load_text_assets(
    model_folder: Path, model_config: dict[str, Any], options: EngineOptions
) -> link.TextAssets:
    folder = model_folder
    if options.tokenizer:
        folder = checkpoint.locate(
            options.tokenizer, checkpoint.TEXT_FILES, cache=options.download_dir
        )
    tokenizer_json, tokenizer = read_tokenizer(folder / "tokenizer.json")
    settings = read_optional_json(folder / "tokenizer_config.json")
    special_tokens = _special_tokens(read_optional_json(folder / "special_tokens_map.json"))
    special_tokens |= _special_tokens(settings)
    generation = read_optional_json(model_folder / "generation_config.json")
    eos_ids = _ids(model_config.get("eos_token_id")) | _ids(generation.get("eos_token_id"))
    eos_ids |= _ids(tokenizer.token_to_id(special_tokens.get("eos_token", "")))
    if options.generation_config == "vllm":
        generation = {}
    elif options.generation_config != "auto":
        generation = read_generation_config(options.generation_config)
    defaults = _sampling_defaults(generation)
    defaults |= options.override_generation_config.model_dump(exclude_none=True)
    return link.TextAssets(
        tokenizer_json=tokenizer_json,
        chat_templates={"default": read_template_option(options.chat_template)}
        if options.chat_template
        else _chat_templates(folder, settings),
        special_tokens=special_tokens,
        eos_token_ids=sorted(eos_ids),
        default_max_tokens=defaults.pop("max_new_tokens", None),
        default_sampling=pb.Sampling(**defaults),
    )


def read_generation_config(folder: str) -> dict[str, Any]:
    path = Path(folder) / "generation_config.json"
    if not path.is_file():
        raise ConfigError(f"generation_config: {printable(path)} does not exist")
    return read_optional_json(path)


def read_tokenizer(path: Path) -> tuple[str, Tokenizer]:
    if not path.exists():
        raise ConfigError(
            f"{printable(path.parent)} has no tokenizer.json; set the `tokenizer` option to a "
            "folder or repository that has one"
        )
    text = read_text(path, checkpoint.METADATA_BYTES)
    try:
        return text, Tokenizer.from_str(text)
    except Exception as error:  # tokenizers raises nothing narrower.
        raise ConfigError(f"{printable(path)}: not a tokenizer: {error}") from None


def _special_tokens(settings: dict[str, Any]) -> dict[str, str]:
    tokens = {
        name: value.get("content") if isinstance(value, dict) else value
        for name, value in settings.items()
        if name.endswith("_token")
    }
    return {name: text for name, text in tokens.items() if isinstance(text, str)}


def _ids(value: object) -> set[int]:
    listed = value if isinstance(value, list) else [value]
    return {each for each in listed if isinstance(each, int) and each >= 0}


def _chat_templates(folder: Path, settings: dict[str, Any]) -> dict[str, str]:
    files = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    if (folder / "chat_template.jinja").exists():
        files["default"] = folder / "chat_template.jinja"
    if files:
        return {name: read_text(path) for name, path in files.items()}
    inline = (settings | read_optional_json(folder / "chat_template.json")).get("chat_template")
    if isinstance(inline, list):
        return {entry["name"]: entry["template"] for entry in inline}
    return {"default": inline} if inline else {}


def _sampling_defaults(generation: dict[str, Any]) -> dict[str, Any]:
    known = {key: generation[key] for key in SamplingDefaults.model_fields if key in generation}
    try:
        return SamplingDefaults(**known).model_dump(exclude_none=True)
    except ValidationError as error:
        problems = (f"generation_config.json: {e['loc'][0]}: {describe(e)}" for e in error.errors())
        raise ConfigError(*problems) from None

"""Gathering the tokenizer, templates, end tokens and sampling defaults that routers download."""

from pathlib import Path
from typing import Any

from pydantic import ValidationError
from tokenizers import Tokenizer

from tokenway.errors import ConfigError, printable, quoted
from tokenway.v1 import inference_pb2 as pb
from tokenway_common.config.engine.options import EngineOptions, SamplingDefaults
from tokenway_common.config.reading.files import read_text
from tokenway_common.config.reading.suggestions import describe
from tokenway_common.link import worker_pb2 as link
from tokenway_common.link.chat_template import read_template_option
from tokenway_worker.checkpoint import files as checkpoint
from tokenway_worker.checkpoint.files import read_optional_json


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
    eos_ids = _eos_ids(model_config, "config.json") | _eos_ids(generation, "generation_config.json")
    if (named := tokenizer.token_to_id(special_tokens.get("eos_token", ""))) is not None:
        eos_ids.add(named)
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


def _eos_ids(settings: dict[str, Any], file: str) -> set[int]:
    """Some checkpoints write -1 for none."""
    value = settings.get("eos_token_id")
    listed = [each for each in (value if isinstance(value, list) else [value]) if each is not None]
    if not all(type(each) in (int, float) and each % 1 == 0 and each < 2**31 for each in listed):
        raise ConfigError(f"{file}: eos_token_id must be one or more ids, not {quoted(value)}")
    return {int(each) for each in listed if each >= 0}


def _chat_templates(folder: Path, settings: dict[str, Any]) -> dict[str, str]:
    files = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    if (folder / "chat_template.jinja").exists():
        files["default"] = folder / "chat_template.jinja"
    if files:
        return {name: read_text(path) for name, path in files.items()}
    inline = (settings | read_optional_json(folder / "chat_template.json")).get("chat_template")
    if not inline:
        return {}
    if isinstance(inline, str):
        return {"default": inline}
    templates = {}
    for entry in inline if isinstance(inline, list) else [inline]:
        match entry:
            case {"name": str(name), "template": str(template)}:
                templates[name] = template
            case _:
                raise ConfigError(
                    f"{printable(folder)}: chat_template must be a string, or a list of objects "
                    f"with a name and a template, not {quoted(entry)}"
                )
    return templates


def _sampling_defaults(generation: dict[str, Any]) -> dict[str, Any]:
    known = {key: generation[key] for key in SamplingDefaults.model_fields if key in generation}
    try:
        return SamplingDefaults(**known).model_dump(exclude_none=True)
    except ValidationError as error:
        problems = (f"generation_config.json: {e['loc'][0]}: {describe(e)}" for e in error.errors())
        raise ConfigError(*problems) from None

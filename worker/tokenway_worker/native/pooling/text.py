"""What routers need to give a pooling model the tokens that sentence-transformers would."""

from collections.abc import Mapping
from pathlib import Path

from tokenizers import Tokenizer, normalizers, pre_tokenizers

from tokenway.errors import ConfigError, printable, quoted
from tokenway_common.config.engine.options import EngineOptions
from tokenway_common.link import worker_pb2 as link
from tokenway_common.link.chat_template import Budget, compile_template, render_template
from tokenway_worker.checkpoint.files import TEXT_FILES, locate, read_optional_json
from tokenway_worker.checkpoint.text_assets import load_text_assets
from tokenway_worker.native.pooling.checkpoint import PoolingModel
from tokenway_worker.native.pooling.folder import SentenceFolder

# With spaces and both cases, so that a template which alters a text does not reproduce them.
_QUERY = " \0The Query\0 "
_DOCUMENT = " \0The Document\0 "
_TEMPLATE_BUDGET = 2**16
# The prompt that Qwen3-Reranker was trained with. Its first release has no template for it.
_QWEN3_FRAME = link.PairFrame(
    before="<|im_start|>system\nJudge whether the Document meets the requirements based on the "
    'Query and the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: Given a web search query, retrieve relevant passages that "
    "answer the query\n<Query>: ",
    between="\n<Document>: ",
    after="<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n",
)
# transformers lets these keys of tokenizer_config.json overrule BERT's normalizer.
_BERT_SETTINGS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}


def load_pooling_assets(
    folder: Path, config: Mapping[str, object], model: PoolingModel, options: EngineOptions
) -> link.TextAssets:
    general = load_text_assets(folder, config, options)
    if options.tokenizer:
        folder = locate(options.tokenizer, TEXT_FILES, cache=options.download_dir)
    tokenizer = Tokenizer.from_str(general.tokenizer_json)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    settings = read_optional_json(folder / "tokenizer_config.json")
    _set_normalizer(tokenizer, settings, model.sentence_folder)
    if _is_xlm_robertas(settings, config) and tokenizer.pre_tokenizer:
        # As transformers does. The file alone makes a token of a space at the end of a text.
        steps = [pre_tokenizers.WhitespaceSplit(), tokenizer.pre_tokenizer]
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)

    text = _prompts(model.sentence_folder)
    if model.has_qwen3_prompt and not options.chat_template:
        text = link.PoolingText(frame=_QWEN3_FRAME)
    elif _reads_template(model, general, options):
        prompt = text.prompts.get(text.default_prompt_name, "")
        text = link.PoolingText(frame=_frame(general, model.sentence_folder, prompt))
    return link.TextAssets(
        tokenizer_json=tokenizer.to_str(), special_tokens=general.special_tokens, pooling=text
    )


def _is_xlm_robertas(settings: Mapping[str, object], config: Mapping[str, object]) -> bool:
    if named := settings.get("tokenizer_class"):
        return named in ("XLMRobertaTokenizer", "XLMRobertaTokenizerFast")
    return config.get("model_type") == "xlm-roberta"


def _set_normalizer(
    tokenizer: Tokenizer, settings: Mapping[str, object], sentence_folder: SentenceFolder
) -> None:
    normalizer = tokenizer.normalizer
    if isinstance(normalizer, normalizers.BertNormalizer):
        for key, attribute in _BERT_SETTINGS.items():
            if isinstance(settings.get(key), bool):
                setattr(normalizer, attribute, settings[key])
    if sentence_folder.transformer.do_lower_case:
        others = [] if normalizer is None else [normalizer]
        tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *others])


def _prompts(sentence_folder: SentenceFolder) -> link.PoolingText:
    settings = sentence_folder.model
    prompts = {name: prompt or "" for name, prompt in settings.prompts.items()}
    default = settings.default_prompt_name
    if default and default not in prompts:
        raise ConfigError(
            f"config_sentence_transformers.json: default_prompt_name {quoted(default)} is not "
            "among the prompts"
        )
    return link.PoolingText(prompts=prompts, default_prompt_name=default)


def _reads_template(model: PoolingModel, assets: link.TextAssets, options: EngineOptions) -> bool:
    is_asked_for = "message" in model.sentence_folder.transformer.modality_config
    if not model.recipe.is_reranker:
        if is_asked_for:
            raise ConfigError(
                "sentence_bert_config.json: modality_config.message is not supported: an embedding "
                "model's texts do not go through a chat template"
            )
        return False
    if model.sentence_folder.has_modules:
        return is_asked_for or bool(options.chat_template)
    return bool(assets.chat_templates)


def _frame(assets: link.TextAssets, sentence_folder: SentenceFolder, prompt: str) -> link.PairFrame:
    """What the chat template writes around a pair."""
    messages = [{"role": "query", "content": _QUERY}, {"role": "document", "content": _DOCUMENT}]
    if prompt:
        messages.insert(0, {"role": "system", "content": prompt})
    given = sentence_folder.transformer.processing_kwargs.get("chat_template", {})
    variables = {**assets.special_tokens, **given, "messages": messages}
    template = compile_template(assets.chat_templates.get("default", ""))
    refusal = (
        "the chat template must write a message of the role 'query' and then one of the role "
        "'document', each once and unchanged; set chat_template to one that does"
    )
    try:
        text = render_template(template, variables, Budget(_TEMPLATE_BUDGET, _TEMPLATE_BUDGET))
    except Exception as error:  # A template can raise anything.
        raise ConfigError(f"{refusal} ({printable(error)})") from None
    before, _, rest = text.partition(_QUERY)
    between, document, after = rest.partition(_DOCUMENT)
    if not document or "\0" in before + between + after:
        raise ConfigError(refusal)
    return link.PairFrame(before=before, between=between, after=after)

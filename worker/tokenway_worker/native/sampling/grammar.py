"""Structured output: from a constraint to the tokens that may come next."""

import json

import llguidance
from llguidance import LLMatcher, LLTokenizer, gbnf_to_lark

from tokenway.errors import invalid
from tokenway.v1 import inference_pb2 as pb
from tokenway_common.config.reading.strict_json import JsonError, parse_json
from tokenway_common.link import worker_pb2 as link
from tokenway_common.link.job_rules import JSON_LAYOUT

# The verbose form quotes the whole grammar and the parser's state.
_LIMITS = llguidance.LLParserLimits(verbose_errors=False)


class Grammar:
    """One request's place in its grammar. `mask` has a bit for each token that may follow."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher
        self.mask = matcher.compute_bitmask()

    def advance(self, token_id: int) -> None:
        self._matcher.consume_token(token_id)
        self.mask = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            cause = self._matcher.get_error()[:500]
            raise invalid(f"constraint failed: {cause}", field="constraint")


class GrammarCompiler:
    def __init__(self, assets: link.TextAssets, vocab_size: int) -> None:
        if not assets.eos_token_ids:
            raise ValueError("the model names no end token")
        # Left to guess, llguidance takes the wrong end token for some models.
        self._tokenizer = LLTokenizer(
            assets.tokenizer_json, n_vocab=vocab_size, eos_token=list(assets.eos_token_ids)
        )

    def compile(self, job: link.Job) -> Grammar:
        """May take a second, and releases the GIL meanwhile: call it on a thread."""
        name = f"constraint.{job.constraint.WhichOneof('kind')}"
        try:
            source = grammar_source(job.constraint)
        except Exception as error:  # The GBNF converter raises nothing narrower.
            raise invalid(f"{name}: {str(error)[:500]}", field=name) from None
        matcher = LLMatcher(self._tokenizer, source, log_level=0, limits=_LIMITS)
        if not matcher.is_error() and not matcher.consume_tokens(list(job.generated_ids)):
            raise invalid("resume.token_ids do not follow the constraint", field="resume.token_ids")
        grammar = Grammar(matcher)
        if matcher.is_error():
            raise invalid(f"{name}: {matcher.get_error()[:500]}", field=name)
        return grammar


def grammar_source(constraint: pb.Constraint) -> str:
    match constraint.WhichOneof("kind"):
        case "json_schema":
            schema = parse_json(constraint.json_schema)
            if not isinstance(schema, dict):
                raise JsonError("must be a JSON object")
            return LLMatcher.grammar_from_json_schema(schema, defaults=JSON_LAYOUT)
        case "regex":
            return LLMatcher.grammar_from_regex(constraint.regex)
        case "grammar":
            return LLMatcher.grammar_from_lark(gbnf_to_lark.any_to_lark(constraint.grammar))
        case _:
            if not constraint.choice.options:
                raise ValueError("needs at least one option")
            options = (json.dumps(text, ensure_ascii=False) for text in constraint.choice.options)
            return LLMatcher.grammar_from_lark(f"start: CHOICE\nCHOICE: {' | '.join(options)}")

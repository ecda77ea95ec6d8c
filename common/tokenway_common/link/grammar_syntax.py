"""The two syntaxes of a grammar constraint: llguidance's Lark, and GBNF."""

import re

from llguidance.gbnf_to_lark import gbnf_to_lark

from tokenway.errors import Reason, invalid

_FIELD = "constraint.grammar"
# llguidance's own test for this takes quadratic time on blank lines, and holds the GIL.
_LARK = re.compile(r"^[ \t]*(%llguidance\b|start\s*:)", re.MULTILINE)
_GBNF_RULES_TIMES_LENGTH = 2**25  # The converter may go through all of it once for each rule.


def as_lark(grammar: str) -> str:
    if _LARK.search(grammar):
        return grammar
    rules = grammar.count("::=")
    if rules * len(grammar) > _GBNF_RULES_TIMES_LENGTH:
        raise invalid(
            f"{_FIELD}: GBNF of {len(grammar)} characters may have "
            f"{_GBNF_RULES_TIMES_LENGTH // len(grammar)} rules, not {rules}; write it in Lark",
            field=_FIELD,
            reason=Reason.TOO_LARGE,
        )
    try:
        return gbnf_to_lark(grammar)
    except Exception as error:  # The converter raises nothing narrower.
        raise invalid(f"{_FIELD}: {str(error)[:500]}", field=_FIELD) from None

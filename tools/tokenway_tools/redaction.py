"""Keeping secrets out of what is printed or saved."""

import re
from typing import Any

_SECRET_NAME = re.compile(
    r"(^|[_.-])(api_?key|key|(?<!from_)token|secret|password|authorization)$", re.I
)
"""`classifier_from_token` names a model's tokens."""
_URL_SECRETS = re.compile(r"(?<=://)[^/]*@|(?<=\?).+")
HIDDEN = "<hidden>"


def names_a_secret(name: str) -> bool:
    """Whether a field or flag of this name holds a key, a token or a password."""
    return bool(_SECRET_NAME.search(name))


def redacted(value: Any, name: object = "") -> Any:
    """A copy without the values of secret fields, and without the credentials in URLs."""
    if isinstance(value, dict):
        return {key: redacted(each, key) for key, each in value.items()}
    if isinstance(value, list):
        return [redacted(each, name) for each in value]
    if isinstance(value, str) and names_a_secret(str(name)):
        return HIDDEN
    if isinstance(value, str) and re.match(r"\w+://", value):
        return _URL_SECRETS.sub("", value)
    return value

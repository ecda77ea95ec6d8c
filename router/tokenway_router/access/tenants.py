"""API keys, and the tenants that they name."""

import hashlib
import hmac
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from grpc import StatusCode
from pydantic import Field, ValidationError

from tokenway.errors import ConfigError, TokenwayError, printable
from tokenway_common.config.reading.fields import Count, StrictModel
from tokenway_common.config.reading.files import read_text
from tokenway_common.config.reading.strict_json import JsonError, parse_json

_KEY_RULE = "must be 16 to 256 printable ASCII characters, without spaces"


@dataclass(frozen=True)
class Tenant:
    name: str = ""
    max_concurrent_requests: int | None = None

    @property
    def cache_salt(self) -> bytes:
        return self.name.encode()


ANONYMOUS = Tenant()


class _Entry(StrictModel):
    keys: Annotated[list[Annotated[str, Field(pattern=r"^[!-~]{16,256}$")]], Field(min_length=1)]
    max_concurrent_requests: Count | None = None


class _KeyFile(StrictModel):
    tenants: Annotated[dict[Annotated[str, Field(min_length=1)], _Entry], Field(min_length=1)]


class Tenants:
    def __init__(self, path: Path) -> None:
        self._by_digest: dict[bytes, Tenant] = {}
        for name, entry in _read(path).tenants.items():
            for key in entry.keys:
                if _digest(key) in self._by_digest:
                    raise ConfigError(f"{printable(path)}: a key of {name!r} is given twice")
                self._by_digest[_digest(key)] = Tenant(name, entry.max_concurrent_requests)
        self.all = frozenset(self._by_digest.values())

    def authenticate(self, authorization: str) -> Tenant:
        """Compares with every key, so the time taken says nothing about any of them."""
        scheme, _, key = authorization.partition(" ")
        offered = _digest(key.strip())
        matches = [t for known, t in self._by_digest.items() if hmac.compare_digest(known, offered)]
        if scheme.lower() != "bearer" or not matches:
            cause = "the API key is not valid" if key else "an API key is required"
            raise TokenwayError(StatusCode.UNAUTHENTICATED, f"{cause}: send `Bearer KEY`")
        return matches[0]


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="replace")).digest()


def _read(path: Path) -> _KeyFile:
    """Its errors never quote the file, which holds secrets."""
    name = printable(path)
    try:
        return _KeyFile.model_validate(parse_json(read_text(path)))
    except JsonError as error:
        raise ConfigError(f"{name}: {error.without_quotes}") from None
    except ValidationError as error:
        problems = []
        for detail in error.errors():
            place, cause = [str(part) for part in detail["loc"]], detail["msg"].lower()
            if detail["type"] == "extra_forbidden":
                valid = " and ".join((_Entry if len(place) > 1 else _KeyFile).model_fields)
                place, cause = place[:-1], f"has a field other than {valid}"
            elif detail["type"] == "string_pattern_mismatch":
                cause = _KEY_RULE
            problems.append(f"{name}: {'.'.join(place) or 'the top level'}: {cause}")
        raise ConfigError(*problems) from None

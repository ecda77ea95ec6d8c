"""The file that remembers which forms won on a card. It only ever saves time."""

import os
from pathlib import Path

import structlog
from pydantic import TypeAdapter, ValidationError

log = structlog.get_logger()

_CHOICES = TypeAdapter(dict[str, str])


class StoredChoices:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._choices: dict[str, str] = {}
        self._can_write = True
        try:
            self._choices = _CHOICES.validate_json(path.read_bytes())
        except FileNotFoundError:
            log.info("choosing kernels for this card, which takes a few minutes once")
        except (OSError, ValidationError) as error:
            log.warning("choosing kernels anew", unreadable=str(path), cause=str(error))

    def get(self, key: str) -> str | None:
        return self._choices.get(key)

    def put(self, key: str, form: str) -> None:
        self._choices[key] = form
        if not self._can_write:
            return
        # Workers on other cards may write at the same time, so each replaces the file whole.
        draft = self._path.with_suffix(f".{os.getpid()}")
        try:
            draft.parent.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(_CHOICES.dump_json(self._choices, indent=1))
            draft.replace(self._path)
        except OSError as error:
            self._can_write = False
            log.warning(
                "kernels will be chosen again at the next start",
                unwritable=str(self._path),
                cause=str(error),
            )

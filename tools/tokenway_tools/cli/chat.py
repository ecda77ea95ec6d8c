"""`tokenway chat`"""

import argparse
import asyncio
import contextlib
import re
import sys

from tokenway import AsyncClient, TokenwayError
from tokenway.client.request import GenerateOptions, Message
from tokenway.errors import ConfigError, printable
from tokenway_tools.cli import flags

# A model's answer must not steer the terminal.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def run(args: argparse.Namespace) -> None:
    messages: list[Message] = []
    if args.system is not None:
        messages.append({"role": "system", "content": printable(args.system)})
    if args.prompt is not None:
        _ask(args, messages, args.prompt)
    elif sys.stdin.isatty():
        _converse(args, messages)
    elif prompt := sys.stdin.read().strip():
        _ask(args, messages, prompt)
    else:
        raise ConfigError("give a prompt, as an argument or on standard input")


async def print_answer(
    client: AsyncClient, messages: list[Message], options: GenerateOptions
) -> str:
    async with client.stream(messages, **options) as stream:
        async for delta in stream:
            for text, file in ((delta.reasoning, sys.stderr), (delta.text, sys.stdout)):
                print(
                    _CONTROL.sub("", text) if file.isatty() else text, end="", file=file, flush=True
                )
    print()
    return stream.answer.text


def _converse(args: argparse.Namespace, messages: list[Message]) -> None:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  Gives `input` editing and history.
    print("Ctrl-C stops an answer, and Ctrl-D ends the chat.", file=sys.stderr)
    with contextlib.suppress(EOFError):
        while True:
            if not (prompt := input("> ").strip()):
                continue
            try:
                _ask(args, messages, prompt)
            except KeyboardInterrupt:
                print()
            except TokenwayError as error:
                print(f"tokenway: {error}", file=sys.stderr)
    print()


def _ask(args: argparse.Namespace, messages: list[Message], prompt: str) -> None:
    """Adds the exchange to `messages` once it is complete."""
    question = {"role": "user", "content": printable(prompt)}
    options = GenerateOptions(
        model=args.model, max_tokens=args.max_tokens, temperature=args.temperature, seed=args.seed
    )

    async def ask() -> str:
        credentials = flags.api_key(args), flags.client_tls(args)
        async with AsyncClient(args.target, api_key=credentials[0], tls=credentials[1]) as client:
            return await print_answer(client, [*messages, question], options)

    messages += [question, {"role": "assistant", "content": asyncio.run(ask())}]

"""Tables on the terminal."""

import sys
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]], title: str = "") -> None:
    """Prints a table. Cells are never read as markup or control codes, nor wrapped in a pipe."""
    columns = (Column(_text(header), overflow="fold") for header in headers)
    table = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for row in rows:
        table.add_row(*map(_text, row))
    console = Console(width=None if sys.stdout.isatty() else 10_000)
    if title:
        console.print(_text(title), style="bold")
    with console.capture() as drawn:
        console.print(table)
    print(*(line.rstrip() for line in drawn.get().splitlines()), "", sep="\n")


def _text(cell: object) -> Text:
    text = str(cell)
    return Text(text if text.isprintable() else repr(text)[1:-1])

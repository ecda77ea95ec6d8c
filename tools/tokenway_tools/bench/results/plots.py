"""Small SVG charts that need no script, font or style sheet."""

from collections.abc import Sequence
from html import escape
from typing import NamedTuple

from tokenway_tools.bench.results.display import figure

# Okabe and Ito's colours, which stay apart for colour-blind readers.
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00")
WIDTH = 360
_ROW_HEIGHT = 24
_TITLE_HEIGHT = 30
_CHARACTER_WIDTH = 7
# The edges of a line chart's plotting area.
_LEFT = 64
_RIGHT = WIDTH - 24
_TOP = _TITLE_HEIGHT + 22
_BOTTOM = 220


class Point(NamedTuple):
    x: float
    y: float


def colour(index: int) -> str:
    return _COLOURS[index % len(_COLOURS)]


def bar_chart(title: str, bars: Sequence[tuple[str, float | None]]) -> str:
    """A horizontal bar from zero for each name and value."""
    largest = max(value or 0 for _, value in bars) or 1
    left = 12 + _CHARACTER_WIDTH * max(len(name) for name, _ in bars)
    longest = WIDTH - left - 72
    shapes = []
    for index, (name, value) in enumerate(bars):
        top = _TITLE_HEIGHT + index * _ROW_HEIGHT
        width = max(0, value or 0) / largest * longest
        shapes += [
            _text(left - 6, top + 13, name, "end"),
            f'<rect x="{left}" y="{top}" width="{width:.1f}" height="18" fill="{colour(index)}"/>',
            _text(left + width + 5, top + 13, figure(value)),
        ]
    return _chart(title, _TITLE_HEIGHT + len(bars) * _ROW_HEIGHT + 4, shapes)


def line_chart(title: str, x_label: str, y_label: str, lines: Sequence[Sequence[Point]]) -> str:
    """Lines through points, on axes that start at zero."""
    most_x = max(point.x for line in lines for point in line) or 1
    most_y = max(point.y for line in lines for point in line) or 1
    shapes = [f'<path d="M{_LEFT} {_TOP}V{_BOTTOM}H{_RIGHT}" fill="none" stroke="#888"/>']
    for share in (0, 0.5, 1):
        tick = _on_page(share, share)
        shapes.append(_text(tick.x, _BOTTOM + 16, f"{share * most_x:,.0f}", "middle"))
        shapes.append(_text(_LEFT - 6, tick.y + 4, f"{share * most_y:,.0f}", "end"))
    shapes.append(_text((_LEFT + _RIGHT) / 2, _BOTTOM + 34, x_label, "middle"))
    shapes.append(_text(4, _TOP - 12, y_label))
    for index, line in enumerate(lines):
        points = [_on_page(point.x / most_x, point.y / most_y) for point in line]
        shapes += _line(points, colour(index))
    return _chart(title, _BOTTOM + 42, shapes)


def _on_page(x_share: float, y_share: float) -> Point:
    return Point(_LEFT + x_share * (_RIGHT - _LEFT), _BOTTOM - y_share * (_BOTTOM - _TOP))


def _line(points: Sequence[Point], paint: str) -> list[str]:
    path = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
    dots = [f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3.5" fill="{paint}"/>' for x, y in points]
    return [f'<polyline points="{path}" fill="none" stroke="{paint}" stroke-width="2"/>', *dots]


def _text(x: float, y: float, text: str, anchor: str = "start") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'


def _chart(title: str, height: int, shapes: list[str]) -> str:
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" role="img" '
        f'viewBox="0 0 {WIDTH} {height}" font-family="sans-serif" font-size="12" fill="#222">'
        f'<title>{escape(title)}</title><rect width="{WIDTH}" height="{height}" fill="#fff"/>'
        f'<g font-weight="bold">{_text(4, 18, title)}</g>{"".join(shapes)}</svg>'
    )

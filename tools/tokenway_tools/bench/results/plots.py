"""Small SVG charts that need no script, font or style sheet."""

from collections.abc import Sequence
from html import escape

from tokenway_tools.bench.results.display import figure

# Okabe and Ito's colours, which stay apart for colour-blind readers.
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00")
WIDTH = 360
_ROW, _TITLE = 24, 30


def colour(index: int) -> str:
    return _COLOURS[index % len(_COLOURS)]


def bar_chart(title: str, bars: Sequence[tuple[str, float | None]]) -> str:
    """Bars start at zero."""
    longest, left = (
        max([value or 0 for _, value in bars]) or 1,
        12 + 7 * max(len(name) for name, _ in bars),
    )
    shapes = []
    for index, (name, value) in enumerate(bars):
        top, width = _TITLE + index * _ROW, max(0, value or 0) / longest * (WIDTH - left - 72)
        shapes += [
            _text(left - 6, top + 13, name, "end"),
            f'<rect x="{left}" y="{top}" width="{width:.1f}" height="18" fill="{colour(index)}"/>',
            _text(left + width + 5, top + 13, figure(value)),
        ]
    return _chart(title, _TITLE + len(bars) * _ROW + 4, shapes)


def line_chart(
    title: str, axes: tuple[str, str], lines: Sequence[Sequence[tuple[float, float]]]
) -> str:
    """Both axes start at zero."""
    most_x, most_y = (max(point[axis] for line in lines for point in line) or 1 for axis in (0, 1))
    left, right, top, bottom = 64, WIDTH - 24, _TITLE + 22, 220
    shapes = [f'<path d="M{left} {top}V{bottom}H{right}" fill="none" stroke="#888"/>']
    for share in (0, 0.5, 1):
        shapes.append(
            _text(left + share * (right - left), bottom + 16, f"{share * most_x:,.0f}", "middle")
        )
        shapes.append(
            _text(left - 6, bottom + 4 - share * (bottom - top), f"{share * most_y:,.0f}", "end")
        )
    shapes += [
        _text((left + right) / 2, bottom + 34, axes[0], "middle"),
        _text(4, top - 12, axes[1]),
    ]
    for index, line in enumerate(lines):
        points = [
            (left + x / most_x * (right - left), bottom - y / most_y * (bottom - top))
            for x, y in line
        ]
        path = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
        shapes.append(
            f'<polyline points="{path}" fill="none" stroke="{colour(index)}" stroke-width="2"/>'
        )
        shapes += [
            f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3.5" fill="{colour(index)}"/>' for x, y in points
        ]
    return _chart(title, bottom + 42, shapes)


def _text(x: float, y: float, text: str, anchor: str = "start") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'


def _chart(title: str, height: int, shapes: list[str]) -> str:
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" role="img" '
        f'viewBox="0 0 {WIDTH} {height}" font-family="sans-serif" font-size="12" fill="#222">'
        f'<title>{escape(title)}</title><rect width="{WIDTH}" height="{height}" fill="#fff"/>'
        f'<g font-weight="bold">{_text(4, 18, title)}</g>{"".join(shapes)}</svg>'
    )

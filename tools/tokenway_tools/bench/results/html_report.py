"""A comparison as one self-contained page."""

from collections.abc import Sequence

import jinja2

from tokenway.errors import printable
from tokenway_tools.bench.results import plots
from tokenway_tools.bench.results.display import figure
from tokenway_tools.bench.results.stored_result import StoredResult, higher_is_better, number

_PAGE = jinja2.Environment(autoescape=True, trim_blocks=True).from_string("""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; style-src 'unsafe-inline'">
<title>Benchmark comparison</title>
<style>
body { font: 15px/1.5 sans-serif; color: #222; max-width: 1160px; margin: 2em auto }
body { padding: 0 1em }
table { border-collapse: collapse; display: block; overflow-x: auto }
th, td { padding: .25em .9em; border-bottom: 1px solid #ddd; text-align: right }
th, td { white-space: nowrap }
th:first-child, .runs td { text-align: left }
svg { margin: 0 20px 16px 0; max-width: 100%; vertical-align: top }
.note { background: #fff4d6; padding: .4em .9em }
</style>
<h1>Benchmark comparison</h1>
<table class="runs">
{% for result in results %}
<tr><th><span style="color: {{ colour(loop.index0) }}">■</span> {{ loop.index }}</th>
<td>{{ result.name }}</td>
<td>{{ result.content.get("model_id", "") }}</td><td>{{ result.content.get("date", "") }}</td></tr>
{% endfor %}
</table>
{% for note in notes %}
<p class="note">{{ note }}</p>
{% endfor %}
<h2>Plots</h2>
{% for chart in charts %}{{ chart | safe }}{% endfor %}
<h2>All figures, with their ratio to run 1</h2>
<table>
<tr><th>Figure</th>{% for result in results %}<th>{{ loop.index }}</th>{% endfor %}</tr>
{% for name in names %}
<tr><th>{{ name }}</th>
{% for each in results %}<td>{{ ratio_text(each, results[0], name) }}</td>{% endfor %}</tr>
{% endfor %}
</table>
</html>
""")


def ratio_text(result: StoredResult, baseline: StoredResult, name: str) -> str:
    """A figure, followed by its ratio to the baseline's if there is one."""
    value = result.figures.get(name)
    if value is None:
        return figure(None)
    shown = figure(round(value) if name == "failed" else value)
    base = baseline.figures.get(name)
    if result is baseline or not base:
        return shown
    return f"{shown} ({value / base:.2f}x)"


def render_report(
    results: Sequence[StoredResult], names: Sequence[str], notes: Sequence[str]
) -> str:
    plotted = [name for name in names if name != "failed" and not name.startswith("mean_")]
    charts = [_bar_chart(results, name) for name in plotted]
    for key in ("median_ttft_ms", "median_tpot_ms"):
        lines = [_sweep_line(result, key) for result in results]
        if any(lines):
            title = "Sweep: latency against throughput"
            charts.append(plots.line_chart(title, "output tokens/s", key, lines))
    page = _PAGE.render(
        results=results,
        names=names,
        notes=notes,
        charts=charts,
        colour=plots.colour,
        ratio_text=ratio_text,
    )
    return printable(page)


def _bar_chart(results: Sequence[StoredResult], name: str) -> str:
    better = "higher" if higher_is_better(name) else "lower"
    bars = [(str(index), result.figures.get(name)) for index, result in enumerate(results, 1)]
    return plots.bar_chart(f"{name} ({better} is better)", bars)


def _sweep_line(result: StoredResult, key: str) -> list[plots.Point]:
    sweep = result.content.get("sweep")
    if not isinstance(sweep, list):
        return []
    line = []
    for point in sweep:
        if isinstance(point, dict):
            x = number(point.get("output_throughput"))
            y = number(point.get(key))
            if x is not None and y is not None:
                line.append(plots.Point(x, y))
    return line

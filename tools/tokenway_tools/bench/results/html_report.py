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
    value, base = result.figures.get(name), baseline.figures.get(name)
    shown = figure(round(value) if name == "failed" and value is not None else value)
    return (
        shown
        if result is baseline or value is None or not base
        else f"{shown} ({value / base:.2f}x)"
    )


def render_report(
    results: Sequence[StoredResult], names: Sequence[str], notes: Sequence[str]
) -> str:
    charts = [
        plots.bar_chart(
            f"{name} ({'higher' if higher_is_better(name) else 'lower'} is better)",
            [(str(index), result.figures.get(name)) for index, result in enumerate(results, 1)],
        )
        for name in names
        if name != "failed" and not name.startswith("mean_")
    ]
    for key in ("median_ttft_ms", "median_tpot_ms"):
        if any(lines := [_sweep_line(result, key) for result in results]):
            charts.append(
                plots.line_chart(
                    "Sweep: latency against throughput", ("output tokens/s", key), lines
                )
            )
    shown = {"results": results, "names": names, "notes": notes, "charts": charts}
    return printable(_PAGE.render(**shown, colour=plots.colour, ratio_text=ratio_text))


def _sweep_line(result: StoredResult, key: str) -> list[tuple[float, float]]:
    sweep = result.content.get("sweep")
    points = (
        [point for point in sweep if isinstance(point, dict)] if isinstance(sweep, list) else []
    )
    pairs = [(number(point.get("output_throughput")), number(point.get(key))) for point in points]
    return [(x, y) for x, y in pairs if x is not None and y is not None]

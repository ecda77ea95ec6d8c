"""Summaries of samples, as NumPy computes them. The base install has no NumPy."""

import math
import statistics
from collections.abc import Iterable, Sequence


def percentile(ordered: Sequence[float], rank: float) -> float:
    position = (len(ordered) - 1) * rank / 100
    below = ordered[math.floor(position)]
    above = ordered[math.ceil(position)]
    return below + (above - below) * (position % 1)


def describe(
    name: str, seconds: Iterable[float], ranks: Sequence[float]
) -> dict[str, float | None]:
    """The result keys of one latency, in milliseconds. With no sample, each figure is None."""
    kinds = ["mean", "median", "std", *(f"p{rank:g}" for rank in ranks)]
    keys = [f"{kind}_{name}_ms" for kind in kinds]
    values = sorted(1000 * each for each in seconds)
    if not values:
        return dict.fromkeys(keys)
    figures = [statistics.fmean(values), statistics.median(values), statistics.pstdev(values)]
    figures += [percentile(values, rank) for rank in ranks]
    return dict(zip(keys, figures, strict=True))

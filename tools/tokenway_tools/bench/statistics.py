"""Summaries of samples, as NumPy computes them."""

import math
from collections.abc import Iterable, Sequence


def percentile(ordered: Sequence[float], rank: float) -> float:
    position = (len(ordered) - 1) * rank / 100
    below, above = ordered[math.floor(position)], ordered[math.ceil(position)]
    return below + (above - below) * (position % 1)


def describe(
    name: str, seconds: Iterable[float], ranks: Sequence[float]
) -> dict[str, float | None]:
    """In milliseconds. With no sample, each figure is None."""
    keys = [f"{kind}_{name}_ms" for kind in ("mean", "median", "std", *(f"p{r:g}" for r in ranks))]
    if not (values := sorted(1000 * each for each in seconds)):
        return dict.fromkeys(keys)
    mean = math.fsum(values) / len(values)
    deviation = math.sqrt(math.fsum((each - mean) ** 2 for each in values) / len(values))
    figures = (mean, percentile(values, 50), deviation, *(percentile(values, r) for r in ranks))
    return dict(zip(keys, figures, strict=True))

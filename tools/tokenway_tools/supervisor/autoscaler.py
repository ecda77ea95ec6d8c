"""Ray Serve's autoscaling policy."""

import math
from collections import deque

from tokenway_common.config.deployment.model_config import Autoscaling


def wanted_replicas(settings: Autoscaling, replicas: int, ongoing: float) -> int:
    ideal = ongoing / settings.target_ongoing_requests
    factor = settings.upscaling_factor if ideal > replicas else settings.downscaling_factor
    wanted = math.ceil(replicas + factor * (ideal - replicas))
    if wanted == replicas and math.ceil(ideal) < replicas:
        wanted -= 1  # Rounding up would never let a small factor scale down.
    return max(settings.min_replicas, min(settings.max_replicas, wanted))


class Autoscaler:
    def __init__(self, settings: Autoscaling) -> None:
        self._settings = settings
        self._samples: deque[tuple[float, int]] = deque()
        self._direction = 0
        self._direction_since = 0.0

    def decide(self, now: float, replicas: int, ongoing: int) -> int:
        """Call it often. It takes a sample every `metrics_interval_s`."""
        settings, samples = self._settings, self._samples
        if replicas == 0 and ongoing:
            self._direction = 0
            samples.append((now, ongoing))
            return 1
        if not samples or now - samples[-1][0] >= settings.metrics_interval_s:
            samples.append((now, ongoing))
        while len(samples) > 1 and now - samples[0][0] > settings.look_back_period_s:
            samples.popleft()
        average = sum(count for _, count in samples) / len(samples)
        # A request that came after the last sample still needs its replica.
        wanted = max(wanted_replicas(settings, replicas, average), min(ongoing, 1))
        direction = (wanted > replicas) - (wanted < replicas)
        if direction != self._direction:
            self._direction, self._direction_since = direction, now
        delay = settings.upscale_delay_s if direction > 0 else settings.downscale_delay_s
        if now - self._direction_since < delay:
            return replicas
        self._direction = 0
        return wanted

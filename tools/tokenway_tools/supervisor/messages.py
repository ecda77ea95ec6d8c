"""What a supervised router tells its supervisor, as a line of JSON whenever it changes."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class RouterReport:
    grpc: str = ""
    http: str = ""
    ready: list[str] = field(default_factory=list)
    """Addresses of workers."""
    ongoing: dict[str, int] = field(default_factory=dict)
    """Requests by model."""

"""The former home of `build_application`."""

from tokenway_router.api.http_server import build_application

__all__ = ["build_application"]

"""Choosing the one version of a model on which a whole call runs."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from tokenway.errors import TokenwayError
from tokenway_common.service.garbage_collector import release_frames
from tokenway_router.models.version import ModelVersion
from tokenway_router.placement.placer import Placer

Ready = TypeVar("Ready")


async def prepare_for_one_of(
    versions: list[ModelVersion],
    placer: Placer,
    prepare: Callable[[ModelVersion], Awaitable[Ready]],
) -> Ready:
    """Prepare for the version that has room, or for another if that one cannot run the call."""
    prepared: dict[str, Ready] = {}
    errors: list[TokenwayError] = []
    while versions:
        # Other calls may fill a version while this one is prepared, so look again after that.
        version = placer.choose_version(versions)
        if version.id in prepared:
            return prepared[version.id]
        try:
            prepared[version.id] = await prepare(version)
        except TokenwayError as error:
            release_frames(error)
            errors.append(error)
            versions = [each for each in versions if each is not version]
    raise errors[0]

"""How many requests a router holds, in all and for each tenant."""

from collections import Counter
from collections.abc import Collection

from tokenway.errors import busy
from tokenway_router.access.tenants import Tenant

_MAX_HELD_BYTES = 256 * 2**20


class Quotas:
    """Half of the places are set aside in equal shares, so no tenant can take them all."""

    def __init__(self, max_requests: int, tenants: Collection[Tenant]) -> None:
        self._max_requests = max_requests
        self._share = max_requests // (2 * len(tenants)) if len(tenants) > 1 else 0
        self._set_aside = self._share * len(tenants)
        self._held: Counter[Tenant] = Counter()
        self._bytes = 0
        self.total = 0

    def acquire(self, tenant: Tenant, size: int) -> None:
        held, limit = self._held[tenant], tenant.max_concurrent_requests
        if limit is not None and held >= limit:
            raise busy(f"this tenant's limit of {limit} concurrent requests is reached")
        if held < self._share:
            self._set_aside -= 1
        elif self.total + self._set_aside >= self._max_requests:
            raise busy("the router holds as many requests as it may")
        elif self._bytes + size > _MAX_HELD_BYTES:
            raise busy("the router holds as much request data as it may")
        self._held[tenant] += 1
        self._bytes += size
        self.total += 1

    def release(self, tenant: Tenant, size: int) -> None:
        self._held[tenant] -= 1
        self._bytes -= size
        self.total -= 1
        if self._held[tenant] < self._share:
            self._set_aside += 1

"""The workers' tokenizers and templates, downloaded once for all workers that share them."""

import asyncio
import hashlib
from weakref import WeakValueDictionary

from tokenway.errors import ServiceError
from tokenway_common.link import worker_pb2 as link
from tokenway_common.link.worker_pb2_grpc import WorkerServiceStub
from tokenway_router.text.model_text import ModelText

_ASSET_BYTES = 256 * 2**20
_DOWNLOAD_SECONDS = 60


class TextCache:
    def __init__(self) -> None:
        self._by_digest: WeakValueDictionary[str, ModelText] = WeakValueDictionary()
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._latest_by_model: dict[str, ModelText] = {}
        """Keeps a text while its model has no worker, which spares a restarted one the download."""

    async def get(self, worker: link.Description, stub: WorkerServiceStub) -> ModelText:
        digest = worker.assets_digest
        async with self._locks.setdefault(digest, asyncio.Lock()):
            text = self._by_digest.get(digest)
            if text is None:
                assets = await _download(stub, digest)
                text = await asyncio.to_thread(ModelText, assets)
                self._by_digest[digest] = text
        self._latest_by_model[worker.model_names[0]] = text
        return text


async def _download(stub: WorkerServiceStub, digest: str) -> link.TextAssets:
    content = bytearray()
    request = link.DownloadAssetsRequest(digest=digest)
    async for reply in stub.DownloadAssets(request, timeout=_DOWNLOAD_SECONDS):
        content += reply.chunk
        if len(content) > _ASSET_BYTES:
            raise ServiceError(f"the tokenizer files are larger than {_ASSET_BYTES} bytes")
    if hashlib.sha256(content).hexdigest() != digest:
        raise ServiceError("the tokenizer files do not match their digest")
    return link.TextAssets.FromString(bytes(content))

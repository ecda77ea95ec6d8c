"""A digest of this backend's source, so that fingerprints and cached choices follow any change."""

import hashlib
from pathlib import Path


def source_digest(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(folder.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


SOURCE_DIGEST = source_digest(Path(__file__).parent)

"""Tells one version of this package from another, for caches on disk."""

from __future__ import annotations

import functools
import hashlib
from pathlib import Path


def source_hash(subject: str = "") -> str:
    """Joins a cache's key, so that nothing made by another version is reused."""
    return hashlib.sha256(_source_digest() + subject.encode()).hexdigest()


@functools.cache
def _source_digest() -> bytes:
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.digest()

"""Rewrites a compiled kernel's PTX where the kernel asks for that, and assembles it again."""

from __future__ import annotations

import hashlib
from pathlib import Path
from typing import Any

from .barriers import with_fewer_barriers
from .shared_code import shared_ptx


def reassemble(compiled: Any) -> None:
    """Replaces the kernel's binary, before it is loaded. A second call changes nothing."""
    ptx = with_fewer_barriers(compiled.asm["ptx"])
    if (ptx := shared_ptx(ptx) or ptx) != compiled.asm["ptx"]:
        compiled.kernel = compiled.asm["cubin"] = _assembled(ptx, compiled)
        compiled.asm["ptx"] = ptx


def _assembled(ptx: str, compiled: Any) -> bytes:
    from triton.compiler.compiler import make_backend
    from triton.runtime.cache import get_cache_manager

    metadata, name = compiled.metadata, f"{compiled.name}.cubin"
    cache = get_cache_manager(hashlib.sha256((compiled.hash + ptx).encode()).hexdigest())
    if (path := cache.get_file(name)) is None:
        cubin = make_backend(metadata.target).make_cubin(ptx, metadata._asdict(), metadata, metadata.target.arch)
        path = cache.put(cubin, name)
    return Path(path).read_bytes()

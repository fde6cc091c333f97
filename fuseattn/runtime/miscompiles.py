"""PTX that ptxas is known to turn into wrong code. Such a kernel is never launched."""

from __future__ import annotations

import re

_PTXAS_12_8 = re.compile(r"^\.version 8\.7$", re.MULTILINE)
_WGMMA = re.compile(r"wgmma\.mma_async[^;]*;")
_DESCRIPTOR = re.compile(r"or\.b64\s+(%rd\d+), (%rd\d+), (-?\d+);")


def is_miscompiled(ptx: str) -> bool:
    """Whether two WGMMA descriptors give one address different swizzles, as when V's tile takes the place of K's.

    ptxas 12.8 then computes the second from a register that it never set.
    """
    if not _PTXAS_12_8.search(ptx):
        return False
    operands = set(re.findall(r"%rd\d+", "".join(_WGMMA.findall(ptx))))
    formats = {(address, int(bits) >> 32) for name, address, bits in _DESCRIPTOR.findall(ptx) if name in operands}
    return len(formats) > len(dict(formats))

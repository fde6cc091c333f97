"""GPUs as rows of data. Rates are the makers' dense figures."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

KIB, MIB = 2**10, 2**20


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: tuple[int, int]
    multiprocessors: int
    half_flops: float  # 16-bit tensor-core FLOP/s, accumulating in float32
    single_flops: float  # float32 FLOP/s without tensor cores
    bandwidth: float  # bytes a second
    l2_bytes: int
    shared_bytes: int  # the most that one program may use

    @property
    def ridge(self) -> float:
        """The FLOPs a byte above which a 16-bit kernel is bound by arithmetic."""
        return self.half_flops / self.bandwidth


GPUS = {
    gpu.name: gpu
    for gpu in (
        Gpu("A100", (8, 0), 108, 312e12, 19.5e12, 2.039e12, 40 * MIB, 163 * KIB),
        Gpu("H100", (9, 0), 132, 989e12, 67e12, 3.35e12, 50 * MIB, 227 * KIB),
        Gpu("H200", (9, 0), 132, 989e12, 67e12, 4.8e12, 50 * MIB, 227 * KIB),
        Gpu("B200", (10, 0), 148, 2250e12, 75e12, 8e12, 126 * MIB, 227 * KIB),
        Gpu("L4", (8, 9), 58, 121e12, 30.3e12, 0.3e12, 48 * MIB, 99 * KIB),
        Gpu("RTX 4090", (8, 9), 128, 165e12, 82.6e12, 1.008e12, 72 * MIB, 99 * KIB),
    )
}
DEFAULT_GPU = GPUS["H100"]  # planned for where there is none


@dataclass(frozen=True)
class DeviceProperties:
    name: str
    capability: tuple[int, int]
    multiprocessors: int
    l2_bytes: int
    shared_bytes: int
    bandwidth: float | None = None


def identify(device: DeviceProperties) -> Gpu:
    """The row for a device, or else an estimate that scales the nearest architecture by its multiprocessors."""
    for gpu in GPUS.values():
        if re.search(rf"\b{gpu.name}\b", device.name, re.IGNORECASE) and gpu.multiprocessors == device.multiprocessors:
            return replace(gpu, l2_bytes=device.l2_bytes, shared_bytes=device.shared_bytes)
    # Consumer parts have the smaller shared memory, and with it half the tensor throughput.
    alike = [gpu for gpu in GPUS.values() if (gpu.shared_bytes < 128 * KIB) == (device.shared_bytes < 128 * KIB)]
    nearest = min(
        alike,
        key=lambda gpu: (
            abs(gpu.capability[0] - device.capability[0]),
            abs(gpu.multiprocessors - device.multiprocessors),
        ),
    )
    scale = device.multiprocessors / nearest.multiprocessors
    return Gpu(
        device.name,
        device.capability,
        device.multiprocessors,
        nearest.half_flops * scale,
        nearest.single_flops * scale,
        device.bandwidth or nearest.bandwidth * scale,
        device.l2_bytes,
        device.shared_bytes,
    )

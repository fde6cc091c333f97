"""GPUs and TPUs as rows of data. Rates are the makers' dense figures."""

from __future__ import annotations

import re
from dataclasses import dataclass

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

    @property
    def is_measured(self) -> bool:
        """Whether the kernels have run on it, and the cost model has been held against their times."""
        return self.name in ("H100", "H200")

    @property
    def multiplies_from_registers(self) -> bool:
        """By `mma.sync`, for which each warp loads both operands from shared memory."""
        return self.capability[0] in (8, 12)

    @property
    def exponentials(self) -> float:
        """A second. A multiprocessor's special-function units give 16 a clock, or 32 on sm_103."""
        return self._clocks * (32 if self.capability == (10, 3) else 16)

    @property
    def shared_bandwidth(self) -> float:
        """Bytes a second, from the shared memory of all multiprocessors."""
        return self._clocks * 128

    @property
    def _clocks(self) -> float:
        """A second, summed over the multiprocessors. Each has 128 float32 lanes, or 64 on sm_80."""
        return self.single_flops / (2 * (64 if self.capability == (8, 0) else 128))


@dataclass(frozen=True)
class Tpu(Gpu):
    """One chip. Its multiprocessors are TensorCores, its shared memory is VMEM, and it has no cache or capability."""

    matrix_unit: int  # the side of a systolic array


GPUS = {
    gpu.name: gpu
    for gpu in (
        Gpu("A100", (8, 0), 108, 312e12, 19.5e12, 2.039e12, 40 * MIB, 163 * KIB),
        Gpu("A100 40GB", (8, 0), 108, 312e12, 19.5e12, 1.555e12, 40 * MIB, 163 * KIB),
        Gpu("A10", (8, 6), 72, 125e12, 31.2e12, 0.6e12, 6 * MIB, 99 * KIB),
        Gpu("A40", (8, 6), 84, 149.7e12, 37.4e12, 0.696e12, 6 * MIB, 99 * KIB),
        Gpu("RTX A6000", (8, 6), 84, 154.8e12, 38.7e12, 0.768e12, 6 * MIB, 99 * KIB),
        Gpu("RTX 3090", (8, 6), 82, 71e12, 35.6e12, 0.936e12, 6 * MIB, 99 * KIB),
        Gpu("L4", (8, 9), 58, 121e12, 30.3e12, 0.3e12, 48 * MIB, 99 * KIB),
        Gpu("L40", (8, 9), 142, 181e12, 90.5e12, 0.864e12, 96 * MIB, 99 * KIB),
        Gpu("L40S", (8, 9), 142, 362e12, 91.6e12, 0.864e12, 96 * MIB, 99 * KIB),
        Gpu("RTX 4090", (8, 9), 128, 165e12, 82.6e12, 1.008e12, 72 * MIB, 99 * KIB),
        Gpu("H20", (9, 0), 78, 148e12, 44e12, 4e12, 60 * MIB, 227 * KIB),
        Gpu("H100", (9, 0), 132, 989e12, 67e12, 3.35e12, 50 * MIB, 227 * KIB),
        Gpu("H100 PCIe", (9, 0), 114, 756e12, 51e12, 2e12, 50 * MIB, 227 * KIB),
        Gpu("H100 NVL", (9, 0), 132, 835e12, 60e12, 3.9e12, 50 * MIB, 227 * KIB),
        Gpu("H200", (9, 0), 132, 989e12, 67e12, 4.8e12, 50 * MIB, 227 * KIB),
        Gpu("H200 NVL", (9, 0), 132, 835e12, 60e12, 4.8e12, 50 * MIB, 227 * KIB),
        Gpu("B200", (10, 0), 148, 2250e12, 75e12, 8e12, 126 * MIB, 227 * KIB),
        Gpu("RTX 5090", (12, 0), 170, 209.5e12, 104.8e12, 1.792e12, 96 * MIB, 99 * KIB),
    )
}
DEFAULT_GPU = GPUS["H100"]  # planned for where there is none
# These stand for their architectures. Others cannot: an H20's multiprocessor has a quarter of an H100's matmul rate.
_TYPICAL = tuple(GPUS[name] for name in ("A100", "RTX 3090", "RTX 4090", "H100", "B200", "RTX 5090"))

# Two figures are assumed: a vector unit does four operations on each of 8 x 128 lanes at 1.75 GHz, and a kernel may
# use 16 MiB of VMEM. Both chips have more, but the compiler grants that only on request.
_VECTOR_FLOPS, _VMEM_BYTES = 4 * 8 * 128 * 1.75e9, 16 * MIB
TPUS = {
    tpu.name: tpu
    for tpu in (
        Tpu("v5p", (0, 0), 2, 459e12, 2 * _VECTOR_FLOPS, 2.765e12, 0, _VMEM_BYTES, matrix_unit=128),
        Tpu("v6e", (0, 0), 1, 918e12, _VECTOR_FLOPS, 1.638e12, 0, _VMEM_BYTES, matrix_unit=256),
    )
}
DEFAULT_TPU = TPUS["v6e"]  # planned for on any other, since its tiles suit every matrix unit
CHIPS: dict[str, Gpu] = {**GPUS, **TPUS}


@dataclass(frozen=True)
class DeviceProperties:
    name: str
    capability: tuple[int, int]
    multiprocessors: int
    l2_bytes: int
    shared_bytes: int
    bandwidth: float | None = None


def identify(device: DeviceProperties) -> Gpu:
    """What the device reports, and for the rest a row's figures, scaled by the multiprocessors."""
    named = _row_in_name(device)
    row = named or _row_for_architecture(device.capability)
    scale = device.multiprocessors / row.multiprocessors
    return Gpu(
        name=row.name if named and scale == 1 else device.name,
        capability=device.capability,
        multiprocessors=device.multiprocessors,
        half_flops=row.half_flops * scale,
        single_flops=row.single_flops * scale,
        bandwidth=device.bandwidth or row.bandwidth * scale,
        l2_bytes=device.l2_bytes,
        shared_bytes=device.shared_bytes,
    )


def _row_in_name(device: DeviceProperties) -> Gpu | None:
    """The most specific one. A MIG slice or a laptop's part bears the name too, with fewer multiprocessors."""
    rows = (gpu for gpu in GPUS.values() if _words(gpu.name) <= _words(device.name))
    return max(rows, key=lambda gpu: len(_words(gpu.name)), default=None)


def _row_for_architecture(capability: tuple[int, int]) -> Gpu:
    """The newest that is not newer. The oldest stands for all before it."""
    return [_TYPICAL[0], *(gpu for gpu in _TYPICAL if gpu.capability <= capability)][-1]


def _words(name: str) -> set[str]:
    return set(re.findall(r"\w+", name.lower()))

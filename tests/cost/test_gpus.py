"""What the cost model takes a device to be."""

from types import SimpleNamespace

import pytest
import torch

from fuseattn.cost.gpus import GPUS, KIB, MIB, DeviceProperties, identify
from fuseattn.kernels import devices


def device(name, capability, multiprocessors, bandwidth=None):
    return DeviceProperties(name, capability, multiprocessors, 7 * MIB, 77 * KIB, bandwidth)


@pytest.mark.parametrize(
    ("name", "row"),
    [
        ("NVIDIA A100-SXM4-80GB", "A100"),
        ("NVIDIA A100-SXM4-40GB", "A100 40GB"),
        ("NVIDIA A100-PCIE-40GB", "A100 40GB"),
        ("NVIDIA A10", "A10"),
        ("NVIDIA RTX A6000", "RTX A6000"),
        ("NVIDIA L4", "L4"),
        ("NVIDIA L40", "L40"),
        ("NVIDIA L40S", "L40S"),
        ("NVIDIA GeForce RTX 4090", "RTX 4090"),
        ("NVIDIA H20-3e", "H20"),
        ("NVIDIA H100 80GB HBM3", "H100"),
        ("NVIDIA H100 PCIe", "H100 PCIe"),
        ("NVIDIA H100 NVL", "H100 NVL"),
        ("NVIDIA H200", "H200"),
    ],
)
def test_a_name_finds_its_most_specific_row(name, row):
    want = GPUS[row]
    found = DeviceProperties(name, want.capability, want.multiprocessors, want.l2_bytes, want.shared_bytes)
    assert identify(found) == want


@pytest.mark.parametrize("name", ["NVIDIA A100 80GB PCIe", "NVIDIA A800 80GB PCIe"])
def test_what_the_device_reports_comes_first(name):
    gpu = identify(device(name, (8, 0), 108, bandwidth=1.935e12))
    assert (gpu.bandwidth, gpu.l2_bytes, gpu.shared_bytes, gpu.half_flops) == (1.935e12, 7 * MIB, 77 * KIB, 312e12)


@pytest.mark.parametrize(
    ("name", "capability", "multiprocessors", "row"),
    [
        ("NVIDIA H20 MIG 3g.48gb", (9, 0), 32, "H20"),
        ("NVIDIA H800 MIG 4g.40gb", (9, 0), 64, "H100"),
        ("NVIDIA GH200 480GB", (9, 0), 132, "H100"),
        ("NVIDIA GeForce RTX 4080", (8, 9), 76, "RTX 4090"),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", (8, 9), 76, "RTX 4090"),
        ("NVIDIA A10G", (8, 6), 80, "RTX 3090"),
        ("NVIDIA B300 SXM6 AC", (10, 3), 148, "B200"),
        ("NVIDIA GB10", (12, 1), 48, "RTX 5090"),
        ("Tesla T4", (7, 5), 40, "A100"),
    ],
)
def test_another_part_keeps_its_name_and_scales_a_row(name, capability, multiprocessors, row):
    gpu, scale = identify(device(name, capability, multiprocessors)), multiprocessors / GPUS[row].multiprocessors
    assert (gpu.name, gpu.capability, gpu.multiprocessors) == (name, capability, multiprocessors)
    assert (gpu.half_flops, gpu.bandwidth) == pytest.approx((GPUS[row].half_flops * scale, GPUS[row].bandwidth * scale))


@pytest.mark.parametrize(
    "name, multiprocessors, is_measured",
    [("H100 80GB HBM3", 132, True), ("H200", 132, True), ("H100 NVL", 132, False), ("H100 MIG 3g.40gb", 60, False)],
)
def test_only_a_whole_h100_or_h200_counts_as_measured(name, multiprocessors, is_measured):
    assert identify(device(f"NVIDIA {name}", (9, 0), multiprocessors)).is_measured == is_measured


@pytest.mark.parametrize("switch, capability, shared_kib", [("0", (9, 0), 227), ("1", (8, 0), 163)])
def test_without_its_own_matmuls_an_h100_stands_in_for_an_a100(switch, capability, shared_kib, monkeypatch):
    h100 = SimpleNamespace(name="NVIDIA H100", major=9, minor=0, multi_processor_count=132, L2_cache_size=50 * MIB)
    h100.shared_memory_per_block_optin = 227 * KIB
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: h100)
    monkeypatch.setenv("DISABLE_MMA_V3", switch)
    gpu = devices.gpu_of.__wrapped__(torch.device("cuda"))
    assert (gpu.capability, gpu.shared_bytes, gpu.is_measured) == (capability, shared_kib * KIB, True)

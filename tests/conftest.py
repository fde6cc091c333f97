import pytest
import torch

from command import run  # noqa: F401  (a fixture)
from dispatchers import as_for_a_gpu, changed, unlaunched
from fuseattn.kernels.reference import blocks, fused
from fuseattn.passes import planning
from fuseattn.runtime import dispatch

collect_ignore = ["ops/tpu"]  # unless it is named: see ops/test_tpu.py


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.manual_seed(0)
    torch.compiler.reset()
    dispatch.current().of_thread.shortcuts.clear()  # they would go round what a test patches


@pytest.fixture
def dispatcher():
    """One with nothing prepared."""
    with changed() as fresh:
        yield fresh


@pytest.fixture
def planned_for_a_gpu():
    with as_for_a_gpu():
        yield


@pytest.fixture
def caches_in_place(monkeypatch):
    """Even where copying a cache first would be faster."""
    monkeypatch.setattr(planning, "pays_to_read_in_place", lambda *_: True)


@pytest.fixture
def in_small_blocks(monkeypatch):
    """On a CPU, every row is computed in blocks, and none by torch's fused kernel."""
    monkeypatch.setattr(fused, "_form_of", lambda _: None)
    monkeypatch.setitem(blocks._BLOCK_SCORES, "cpu", 2**13)


@pytest.fixture
def launches():
    """Nothing is compiled or run."""
    pytest.importorskip("triton")
    with unlaunched() as noted:
        yield noted


@pytest.fixture
def high_precision():
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision("highest")

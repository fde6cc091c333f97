"""Importing torchax changes torch's settings for good, so the tests in `tpu/` take a process of their own."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.skipif(not all(map(importlib.util.find_spec, ("jax", "torchax"))), reason="needs the extra tpu")
def test_a_sample_under_torchax():
    command = [sys.executable, "-m", "pytest", "-q", "-m", "sampled", Path(__file__).parent / "tpu"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    summary = result.stdout.strip().rpartition("\n")[2]
    assert result.returncode == 0 and " passed" in summary and " skipped" not in summary, result.stdout[-8000:]

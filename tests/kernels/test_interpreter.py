import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")


@pytest.mark.parametrize(
    "name, selection",
    [
        ("test_forward.py", ""),
        ("test_backward.py", ""),
        ("test_conformance.py", "not hopper"),
        ("test_lazy_walk.py", ""),
        ("../runtime/test_calibration.py", ""),
        ("../passes/test_hidden_rows.py", "alike and gated"),
        ("test_arithmetic.py", ""),
        ("test_gradient_accuracy.py", ""),
        ("test_float32.py", ""),
        ("test_tangent.py", ""),
        ("test_shifted.py", ""),
        ("test_wide.py", ""),
        ("test_sharded.py", "not alibi"),
        ("../passes/test_caches.py", "(-1- and not latent) or (16-1- and tensor)"),
    ],
)
def test_kernels_in_the_interpreter(name, selection):
    """Triton decides whether to interpret as it is imported, so this takes a process of its own."""
    command = [sys.executable, "-m", "pytest", "-q", "-k", selection, Path(__file__).parent / name]
    result = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert result.returncode == 0 and " passed" in result.stdout, result.stdout[-8000:]

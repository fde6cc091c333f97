"""Runs every benchmark, and then draws the chart. It needs an H100."""

import subprocess
import sys
from pathlib import Path

if __name__ == "__main__":
    timed = ("attention", "models", "default_mode", "serving", "fp8", "softmax", "shared_maximum", "cost_model")
    for name in (*timed, "sinks", "memory", "loss_curve", "compile_time", "chart"):
        print(f"\n## {name}\n", flush=True)
        subprocess.run([sys.executable, Path(__file__).with_name(f"{name}.py")], check=True)

"""Runs every benchmark, or those that are named, and draws the chart. It needs an H100."""

import argparse
import subprocess
import sys
from pathlib import Path

TIMED = "attention", "models", "default_mode", "forms", "gain", "serving", "sharded", "fp8", "softmax"
TIMED += "shared_maximum", "packaged", "other_gpus", "cost_model"
SCRIPTS = (*TIMED, "sinks", "memory", "loss_curve", "compile_time", "chart")

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", metavar="SCRIPT", help=", ".join(SCRIPTS))
    only, failed = parser.parse_args().only, []
    if unknown := set(only) - set(SCRIPTS):
        parser.error(f"nothing is named {', '.join(sorted(unknown))}")
    for name in only or SCRIPTS:
        print(f"\n## {name}\n", flush=True)
        if subprocess.run([sys.executable, Path(__file__).with_name(f"{name}.py")], check=False).returncode:
            failed.append(name)
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)

"""Trains examples/train.py through fuseattn and in eager, from the same seed, and compares the loss curves.

It runs on the GPU if there is one. The losses are saved as JSON, and drawn if matplotlib is installed.
"""

import argparse
import importlib.util
import json
import math
import sys
from pathlib import Path

import torch

HERE = Path(__file__).parent
FUSED, EAGER, WIDE = "fuseattn, bfloat16", "eager, bfloat16", "eager, float32"
RUNS = {WIDE: (False, torch.float32), EAGER: (False, torch.bfloat16), FUSED: (True, torch.bfloat16)}
PAIRS = {(EAGER, WIDE): "#e08a1e", (FUSED, EAGER): "#2a6fb0", (FUSED, WIDE): None}  # the colour of those drawn
COLOURS = {WIDE: "#555555", EAGER: "#e08a1e", FUSED: "#2a6fb0"}


def measure(steps, seed):
    sys.path.insert(0, str(HERE.parent / "examples"))
    from train import train

    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    losses = {name: list(train(steps, fused, dtype, seed)) for name, (fused, dtype) in RUNS.items()}
    return {"device": device, "torch": torch.__version__, "seed": seed, "losses": losses}


def differences(losses, pair):
    return [one - other for one, other in zip(*(losses[name] for name in pair), strict=True)]


def print_distances(results):
    losses = results["losses"]
    print(f"{results['device']}, torch {results['torch']}; {len(losses[WIDE])} steps from seed {results['seed']}\n")
    print("| Curves | RMS difference | Largest |\n|---|--:|--:|")
    for pair in PAIRS:
        apart = differences(losses, pair)
        rms = math.hypot(*apart) / math.sqrt(len(apart))
        print(f"| {' and '.join(pair)} | {rms:.1e} | {max(map(abs, apart)):.1e} |")
    print("\n" + "\n".join(f"{name}: from {curve[0]:.4f} to {curve[-1]:.4f}" for name, curve in losses.items()))


def draw(results, path):
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.hashsalt": "fuseattn", "svg.fonttype": "none"})  # a small file, the same each time
    losses = results["losses"]
    steps = range(1, len(losses[WIDE]) + 1)
    figure, (top, bottom) = plt.subplots(2, sharex=True, height_ratios=(3, 2), figsize=(8, 5.2), layout="constrained")
    for (name, colour), width in zip(COLOURS.items(), (3.6, 2.2, 0.9), strict=True):  # so that each stays in sight
        top.plot(steps, losses[name], color=colour, linewidth=width, label=name)
    for pair, colour in PAIRS.items():
        if colour:
            bottom.plot(steps, differences(losses, pair), color=colour, linewidth=0.9, label=" minus ".join(pair))
    top.set_ylabel("Training loss")
    bottom.set(ylabel="Difference", xlabel=f"Step ({results['device']}, torch {results['torch']})")
    top.legend(frameon=False)
    bottom.legend(frameon=False, ncols=2, loc="lower left", bbox_to_anchor=(0, 1), fontsize=9)
    for axes in (top, bottom):
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--json", type=Path, default=HERE / "results" / "loss.json", help="the file for the losses")
    parser.add_argument("--plot", type=Path, default=HERE.parent / "docs" / "loss.svg")
    parser.add_argument("--redraw", action="store_true", help="read the losses from that file, and train nothing")
    args = parser.parse_args()
    if not args.redraw:
        args.json.parent.mkdir(parents=True, exist_ok=True)
        args.json.write_text(json.dumps(measure(args.steps, args.seed)) + "\n")
    results = json.loads(args.json.read_text())
    print_distances(results)
    if importlib.util.find_spec("matplotlib"):
        draw(results, args.plot)
    else:
        print(f"There is no matplotlib here. Draw {args.json} elsewhere with --redraw.", file=sys.stderr)


if __name__ == "__main__":
    main()

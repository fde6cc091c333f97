"""Draws the README's chart from the results of attention.py."""

import json
from pathlib import Path

import matplotlib.pyplot as plt

HERE = Path(__file__).parent
GROUPS = {"standard": "Dense and causal", "variant": "Masks and biases", "decode": "Decode"}


def draw(axes, title, rows):
    peers = [min((time, name) for name, time in row.items() if name != "fuseattn") for row in rows.values()]
    ratios = [time / row["fuseattn"] for (time, _), row in zip(peers, rows.values(), strict=True)]
    bars = axes.barh(list(rows), ratios, color="#2a6fb0", height=0.7)
    labels = [f"{ratio:.2f}x {name}" for ratio, (_, name) in zip(ratios, peers, strict=True)]
    axes.bar_label(bars, labels, padding=4, fontsize=9)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_title(title, loc="left", fontsize=11, fontweight="bold")
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.spines[["top", "right"]].set_visible(False)
    return max(ratios)


def main():
    results = json.loads((HERE / "results" / "attention.json").read_text())
    groups = {
        title: {name: row["microseconds"] for name, row in results["rows"].items() if row["group"] == group}
        for group, title in GROUPS.items()
    }
    groups = {title: rows for title, rows in groups.items() if rows}
    plt.rcParams["svg.hashsalt"] = "fuseattn"  # the same results then give the same file
    heights = [len(rows) for rows in groups.values()]
    figure, grid = plt.subplots(
        len(groups), sharex=True, squeeze=False, height_ratios=heights, figsize=(8, 6.6), layout="constrained"
    )
    widest = max(draw(axes, title, rows) for axes, (title, rows) in zip(grid.flat, groups.items(), strict=True))
    grid[-1, 0].set_xlim(0, widest * 1.3)
    grid[-1, 0].set_xlabel(f"Speed beside the fastest peer, on an {results['machine']['gpu']}")
    figure.savefig(HERE.parent / "docs" / "speed.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()

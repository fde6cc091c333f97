"""Heads too wide for the registers to hold a tile's sums beside its scores.

Their matmuls take far longer than it takes to move their weights. So one kernel writes the weights of some tiles of
queries, and another multiplies them. Both are shaped like plain matmuls, and both skip the tiles that the mask hides.
"""

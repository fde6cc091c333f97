"""The backward pass: it recomputes the weights, tile by tile, from the statistics of their rows."""

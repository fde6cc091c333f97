"""Takes values of the trace, or a `Match`. Gives the bytes that they move and hold, in eager and once fused."""

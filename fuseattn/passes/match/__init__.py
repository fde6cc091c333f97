"""Takes a `Trace`. Gives a `Match` for each softmax between two matmuls: its spec, its operands and its region."""

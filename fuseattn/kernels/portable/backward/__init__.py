"""The gradients, each with one writer."""

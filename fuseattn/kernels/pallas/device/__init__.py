"""The Pallas kernels, and the XLA code around them. Arrays are shaped (batch, head, group, length, feature)."""

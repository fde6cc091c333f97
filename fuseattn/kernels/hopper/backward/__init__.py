"""The backward pass on Hopper: a program owns 128 keys at a time, and adds its part of dQ to a float32 buffer."""

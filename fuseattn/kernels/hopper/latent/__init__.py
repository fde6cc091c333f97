"""Decode over a latent cache."""

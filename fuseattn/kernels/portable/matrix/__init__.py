"""Writes a whole matrix of weights, for a program that reads it."""

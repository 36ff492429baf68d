"""Deterministic batches, by field. A function marked `@maker` returns a function without arguments."""

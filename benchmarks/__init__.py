"""Benchmarks. Run each as `python -m benchmarks.NAME`."""

PARTS = ("development", "held_out")
"""Of the pairs and the stock models. The checks are built on the first, and scored on the second."""

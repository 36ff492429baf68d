"""Faults of the batches."""

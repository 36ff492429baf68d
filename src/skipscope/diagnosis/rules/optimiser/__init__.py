"""Faults of the optimiser and its rate."""

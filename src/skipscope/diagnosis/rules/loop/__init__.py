"""Faults that only a running loop shows."""

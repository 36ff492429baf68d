"""Follows a training loop that is not ours, and leaves it as it would be."""

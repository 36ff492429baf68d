"""Faults of the loss. Most rules run it again on made-up predictions."""

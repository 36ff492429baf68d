"""The checks, by topic. Each takes the evidence, and returns a fault or None."""

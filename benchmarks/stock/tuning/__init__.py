"""The models that may be studied while thresholds and rules are chosen."""

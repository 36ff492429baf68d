"""The models that are kept out of sight while thresholds and rules are chosen."""

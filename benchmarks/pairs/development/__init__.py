"""The pairs on which the checks are developed, in a file for each finding code."""

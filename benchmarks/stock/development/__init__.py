"""The models on which the checks are developed, in a file for each field."""

"""The pairs that are first run once the checks are frozen. Every module here is found by `cases`."""

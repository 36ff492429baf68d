"""The pairs on which the checks may be tuned. Every module here is found by `cases`."""

"""Pairs of mixed kinds, on which the checks were developed too."""

"""Pairs of everyday mistakes, some in loops of their own, on which the checks were developed too."""

"""Pairs with rarer spellings of each fault, on which the checks were developed too."""

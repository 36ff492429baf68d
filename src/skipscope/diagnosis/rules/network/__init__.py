"""Faults in one layer, and those that build up over depth."""

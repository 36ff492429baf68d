"""The second group on which faults were found and fixed."""

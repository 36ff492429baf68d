"""The fourth group on which faults were found and fixed."""

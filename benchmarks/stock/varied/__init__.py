"""The third group on which faults were found and fixed."""

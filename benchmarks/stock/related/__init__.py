"""Models on which the checks were developed too. Some are relatives of those in other groups."""

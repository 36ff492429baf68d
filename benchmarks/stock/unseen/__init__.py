"""Models on which no threshold or rule was chosen."""

"""Short runs of a training set-up that are undone afterwards, and the constant guess that they must beat."""

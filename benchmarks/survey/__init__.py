"""Random training set-ups, what each reaches when it is trained, and how often the verdict foresees it."""

"""Saves the state of a model, a loader and the code round them, and puts it back."""

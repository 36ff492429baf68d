"""Trains and evaluates classifiers, with a loop that detectors use too."""

"""The stored form of a training run: its files, and the checks that they are whole and safe to use."""

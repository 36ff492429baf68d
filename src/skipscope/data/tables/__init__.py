"""Reads CSV tables. All modules but `for_model` import pandas, which is slow, so import them late."""

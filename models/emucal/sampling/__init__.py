"""Samplers for PyMC models. Importing one of these modules may import PyMC."""

# The outer index of cases 1 and 2, which hold Step A's hyperparameters at their median.
MEDIAN = -1
# Batches are cut so that their largest array has about this many numbers, and stays in cache.
CHUNK = 400_000

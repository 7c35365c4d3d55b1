"""Samplers for PyMC models. Importing one of these modules may import PyMC."""

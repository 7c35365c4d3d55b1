"""Gaussian-process algebra on plain arrays."""

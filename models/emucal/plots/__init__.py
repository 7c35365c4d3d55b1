"""Figures. Each function returns a matplotlib Figure, and leaves pyplot alone."""

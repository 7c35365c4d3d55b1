"""Whole studies, declared in one file and rerun only where they changed."""

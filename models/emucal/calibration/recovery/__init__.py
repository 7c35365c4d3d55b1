"""Calibrate against runs that the emulator has not seen, and ask whether their inputs come back."""

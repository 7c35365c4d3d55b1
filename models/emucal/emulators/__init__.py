"""Step A: emulators of a simulator, fitted to its runs."""

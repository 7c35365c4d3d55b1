"""Questions asked of a fitted emulator."""

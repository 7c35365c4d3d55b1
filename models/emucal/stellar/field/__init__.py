"""Field stars, each fitted on its own: one at a time, or a catalogue."""

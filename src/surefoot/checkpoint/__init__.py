"""Saving the state in the background, to the run folder and to memory, and restoring it."""

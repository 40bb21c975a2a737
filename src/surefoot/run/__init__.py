"""Run: when to save and stop, signals, logging, progress."""

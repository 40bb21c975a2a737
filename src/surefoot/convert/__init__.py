"""Between a run and other programs' files: import, export, weights, and warm starts."""

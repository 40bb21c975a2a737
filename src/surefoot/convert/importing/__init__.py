"""Other trainers' checkpoints: read without running code, and fitted to a live run."""

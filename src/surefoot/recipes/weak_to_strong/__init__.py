"""Weak-to-strong generalisation: how much a large model learns from a small one's labels."""

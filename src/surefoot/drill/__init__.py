"""Proof that a command survives kills: run it straight, run it killed, and compare the bits."""

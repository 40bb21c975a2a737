"""Other frameworks' trainers, which keep their own loops and drive a `Session` from inside them.

`bridge.py` is what they share. Each framework's folder holds its hooks and its state.
"""

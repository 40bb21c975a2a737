"""Where a run folder's bytes live: file systems and object stores, and the lock on them.

Nothing here imports torch or NumPy.
"""

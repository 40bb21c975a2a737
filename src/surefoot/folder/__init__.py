"""The run folder: storage, manifests, checksums, retention, logs and the lock.

Nothing here imports torch or NumPy, so that commands that only read a folder start quickly.
"""

"""The session that every loop drives, and `Run`. Start reading at `session.py`."""

"""The supervisor behind `surefoot run` and `--nproc`. Start reading at `supervisor.py`."""

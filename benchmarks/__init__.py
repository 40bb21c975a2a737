"""Surefoot's speed and memory beside a plain loop and other trainers: `python -m benchmarks`."""

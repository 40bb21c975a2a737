"""Copies of metrics.jsonl in other tools: CSV, TensorBoard, MLflow, Weights & Biases.

Each tracker is a process of its own that follows the file. A thread would not do: these
libraries draw from `random` when they retry, which would change the run's bits, and a thread
that hangs cannot be ended.
"""

from surefoot.trackers.spec import Spec, parse_trackers
from surefoot.trackers.trackers import Trackers

__all__ = ["Spec", "Trackers", "parse_trackers"]

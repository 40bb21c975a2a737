"""The first checkpoint of a branched or imported run, which other settings wrote.

Progress comes from the checkpoint, and settings from the run as it is built now.
"""

from surefoot.checkpoint.warm_start.restoring import WarmStart

__all__ = ["WarmStart"]

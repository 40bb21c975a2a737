"""The first checkpoint of a branched or imported run, which other settings wrote.

Progress comes from the checkpoint, and settings from the run as it is built now.
"""

from surefoot.run.origin.restoring import Origin

__all__ = ["Origin"]

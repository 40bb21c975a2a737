"""ZeRO stages 1 to 3, on DeepSpeed's own engine."""

from surefoot.strategies.deepspeed.strategy import DeepSpeed

__all__ = ["DeepSpeed"]

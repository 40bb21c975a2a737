"""Which samples each step gets, the seeds that go with them, and loading."""

from surefoot.data.feed import Batch, Cursor, Feed, Loading, MicroBatch, StepsIn, Target
from surefoot.data.identity import recognised
from surefoot.data.nested import to_device
from surefoot.data.opening import in_order, open_feed
from surefoot.data.permutation import PLAN_VERSION
from surefoot.data.seeds import Purpose, reseed

__all__ = [
    "PLAN_VERSION",
    "Batch",
    "Cursor",
    "Feed",
    "Loading",
    "MicroBatch",
    "Purpose",
    "StepsIn",
    "Target",
    "in_order",
    "open_feed",
    "recognised",
    "reseed",
    "to_device",
]

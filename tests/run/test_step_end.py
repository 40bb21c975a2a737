"""What is done at the end of a step."""

import pytest

from surefoot.run.control import Requests
from surefoot.run.save_policy import StepEnd, decide


@pytest.mark.parametrize(
    ("asked", "facts", "expected"),
    [
        ({}, "", {}),
        ({"copy_due": True}, "", {}),
        ({}, "scheduled", {"due": True}),
        ({"save_due": True}, "", {"due": True}),
        ({"save_now": True}, "", {"urgent": True}),
        ({"keep": True}, "", {"urgent": True}),
        ({}, "kept scheduled", {"urgent": True, "due": True}),
        ({"exit_status": 143}, "", {"exit_status": 143}),
        ({"exit_status": 143}, "kept", {"urgent": True, "exit_status": 143}),
        ({"stop": True}, "scheduled", {"finish": True}),
        ({"exit_status": 143}, "at_target kept", {"finish": True}),
    ],
)
def test_the_decision(asked, facts, expected):
    flags = {name: name in facts.split() for name in ("at_target", "kept", "scheduled")}
    end = decide(Requests(**asked), **flags)
    assert (end, end.saves) == (StepEnd(**expected), bool(expected))

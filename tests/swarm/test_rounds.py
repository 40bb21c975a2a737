import types

import pytest
from support.processes import Child

pytestmark = pytest.mark.xdist_group("swarm")


def test_an_abandoned_round_is_cancelled_before_its_helper_wakes():
    def check():
        from hivemind.averaging.control import StepControl
        from hivemind.utils import MPFuture

        from surefoot.strategies.swarm.averagers import abandon

        MPFuture.reset_backend()
        trigger = MPFuture()  # first, as a subclass cannot start the backend
        seen, control = [], StepControl(0, 60, False, 1.0, b"")
        wakes = types.SimpleNamespace(set_result=lambda _: seen.append(control.cancelled()))
        control.attach(trigger, wakes)
        abandon(control)
        assert seen == [True]

    assert Child(check).wait() == 0

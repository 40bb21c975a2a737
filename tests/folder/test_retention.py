from hypothesis import given
from hypothesis import strategies as st

from surefoot.checkpoint.retention import doomed
from surefoot.storage.layout import parse_step, step_name


def test_each_rule_keeps_its_own():
    steps = range(0, 101, 10)
    assert doomed(steps, keep=9) == [0, 10]
    assert doomed(steps, keep=1, protected=[0, 10, 40, 80]) == [20, 30, 50, 60, 70, 90]
    assert set(steps) - set(doomed(steps, keep=1, rollback_window=25)) == {70, 100}
    assert doomed([5, 6, 7], keep=1, rollback_window=25) == [6]
    assert doomed([], keep=1, rollback_window=25) == []


@given(st.lists(st.integers(1, 30), min_size=1), st.integers(1, 4), st.integers(1, 60))
def test_pruning_after_each_save_always_leaves_a_rollback_point(gaps, keep, window):
    steps = [0]
    for gap in gaps:
        steps.append(steps[-1] + gap)
        gone = doomed(steps, keep=keep, rollback_window=window)
        assert not set(gone) & set(steps[-keep:])
        steps = [step for step in steps if step not in gone]
        assert steps[0] <= max(0, steps[-1] - window)
        assert len(steps) <= keep + 2


def test_step_names_outgrow_their_padding():
    for step in (0, 99_999_999, 100_000_000):
        assert parse_step(step_name(step)) == step
    for name in ("step-1", "step-000000001", "step-00000001.bak", "step-00000001\n"):
        assert parse_step(name) is None

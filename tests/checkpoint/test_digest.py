"""The one digest and the one diff."""

from collections import OrderedDict, deque

import numpy as np
import pytest
import torch

from surefoot.state import checksums
from surefoot.state.digest import diff, diff_with_saved, digest
from surefoot.state.tensors import held


def state():
    return {
        "model": {"weight": torch.arange(6.0).view(2, 3), "mask": torch.eye(2).to_sparse()},
        "counts": {"best": 7, "seen": [1, 2], "words": {"a", "b"}, "table": np.arange(3)},
    }


@pytest.mark.parametrize(
    ("entry", "key", "value", "expected"),
    [
        ("model", "weight", torch.arange(6.0).flip(0).view(2, 3), "has other values"),
        ("model", "weight", torch.arange(6.0).view(3, 2), "has shape [3, 2], and had [2, 3]"),
        ("model", "weight", None, "is None, and was a tensor"),
        ("counts", "best", 7.0, "is 7.0, and was 7"),
        ("counts", "table", np.arange(3.0), "is of type float64, and was of type int64"),
        ("counts", "new", 0, "was not saved"),
        ("counts", "best", {}, "is {}, and was 7"),
    ],
)
def test_a_change_is_named_and_nothing_else_is(entry, key, value, expected):
    changed = state()
    changed[entry][key] = value
    assert diff(digest(state()), digest(changed)) == {f"{entry}/{key}": expected}


def test_what_a_restore_may_change_makes_no_difference():
    other = state()
    other["counts"] = OrderedDict(reversed(other["counts"].items()), seen=deque([1, 2]))
    other["model"]["weight"] = other["model"]["weight"].T.contiguous().T
    assert digest(other) == digest(state())


def test_a_saved_tensor_is_compared_in_the_live_ones_type_only_if_asked():
    saved, live = {"w": held(torch.tensor([0.1, 2.0]))}, {"w": torch.tensor([0.1, 2.0]).half()}
    assert "is of type torch.float16" in diff_with_saved(saved, live)["w"]
    assert diff_with_saved(saved, live, any_type=True) == {}
    assert diff_with_saved(saved, {"w": live["w"] + 1}, any_type=True) == {"w": "has other values"}


def test_tied_tensors_are_hashed_once(monkeypatch):
    hashed, checksum = [], checksums.checksum
    monkeypatch.setattr(checksums, "checksum", lambda data: hashed.append(1) or checksum(data))
    weight = torch.ones(3)
    table = digest({"a": weight, "b": weight.detach()})
    assert (table["a"], len(hashed)) == (table["b"], 1)


def test_lists_and_empty_dicts_show_where_they_differ():
    old = {"short": [1, 0.5], "long": [0] * 99 + [1], "keys": {"a": {}, "b": 1}}
    new = {"short": [2, 0.5], "long": [0] * 99 + [2], "keys": {"b": 1}}
    found = diff(digest(old), digest(new))
    assert found.pop("long").endswith("0, 1]")
    assert found == {"short/0": "is 2, and was 1", "keys/a": "is missing"}

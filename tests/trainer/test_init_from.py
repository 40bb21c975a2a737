"""`init_from` loads what fits, unless that is so little that the model must be another."""

import pytest
import torch
from torch import nn

import surefoot


def layers(width=4, classes=2):
    return nn.Sequential(nn.Linear(4, width), nn.Linear(width, width), nn.Linear(width, classes))


def fit(folder, model, source):
    options = {"batch_size": 2, "init_from": source}
    surefoot.Trainer(folder, model, lambda m, x: m(x).sum(), **options).fit(
        torch.ones(2, 4), steps=0
    )


def test_a_new_head_is_left_as_built_and_another_width_is_refused(tmp_path):
    source, model = layers().state_dict(), layers(classes=3)
    fit(tmp_path / "head", model, source)
    assert torch.equal(model[1].weight, source["1.weight"])
    with pytest.raises(surefoot.SurefootError, match="would train from scratch"):
        fit(tmp_path / "wider", layers(width=8), source)

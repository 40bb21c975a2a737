"""Anchors keep torch's count of references above one, and keep nothing alive that matters."""

import weakref

import torch
from torch import nn

import surefoot


def test_small_state_is_anchored_for_as_long_as_the_run_is_open(tmp_path):
    model = nn.Linear(256, 256)
    optimizer = torch.optim.AdamW(model.parameters())
    with surefoot.Run(tmp_path, {"model": model, "optimizer": optimizer}, progress=False) as run:
        for step in run.steps(2):
            model(torch.ones(256)).sum().backward()
            optimizer.step()
            if step == 1:
                assert optimizer.state[model.bias]["exp_avg"]._use_count() == 2
                large = weakref.ref(optimizer.state.pop(model.weight)["exp_avg"])
                assert large() is None
    assert optimizer.state[model.bias]["exp_avg"]._use_count() == 1

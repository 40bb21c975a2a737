"""The step that an import lands on, and old state that is not one tensor for each weight."""

import copy

import pytest
import torch
from support import exchange as ex
from torch import nn

import surefoot


def saved(tmp_path, steps, **fields):
    job = ex.plain(steps=steps)
    state = {"optimizer": job.optimizer.state_dict(), "scheduler": job.scheduler.state_dict()}
    weights = {"model" if "local_epoch" in fields else "state_dict": job.model.state_dict()}
    torch.save({**weights, **state, **fields}, tmp_path / "model.pt")
    return surefoot.import_checkpoint(tmp_path / "model.pt", tmp_path / "run")


@pytest.mark.parametrize(
    ("fields", "place"),
    [
        ({"epoch": 1, "step": 2, "batch_total": 7}, "after the first 2 batches of epoch 1"),
        ({"epoch": 1, "step_in_epoch": 8, "batch_total": 28}, "the first 2 batches of epoch 1"),
        ({"epoch": 2, "step": None, "batch_total": 7}, "at the start of epoch 2"),
        ({"local_epoch": 7}, "7 batches into the data"),
        ({"step": 2}, "7 batches into the data"),
        ({"step": 28}, "7 batches into the data"),
    ],
)
def test_the_step_is_the_count_of_updates(tmp_path, fields, place):
    report = saved(tmp_path, 7, **fields)
    assert report.step == 7 and place in report.place


def test_a_trusted_counter_that_the_optimizer_contradicts_is_reported(tmp_path):
    report = saved(tmp_path, 7, local_epoch=9)
    assert report.step == 9 and "--step 7" in str(report)


def test_hivemind_keeps_its_count_among_the_states(tmp_path):
    job = ex.plain(steps=3)
    state = job.optimizer.state_dict()
    state["state"]["local_epoch"] = 5
    torch.save({"model": job.model.state_dict(), "training": state}, tmp_path / "state.zip")
    assert surefoot.import_checkpoint(tmp_path / "state.zip", tmp_path / "run").step == 5


class EightBit(torch.optim.Optimizer):
    """Momentum as bitsandbytes keeps it: a code for each weight, a table, and a scale a block."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    @torch.no_grad()
    def step(self, closure=None):
        for p in self.param_groups[0]["params"]:
            state = self.state[p] or {
                "state1": torch.zeros_like(p, dtype=torch.uint8),
                "qmap1": torch.linspace(-1, 1, 256),
                "absmax1": torch.zeros(1),
            }
            assert state["state1"].dtype == torch.uint8
            momentum = 0.9 * state["qmap1"][state["state1"].long()] * state["absmax1"] + p.grad
            scale = momentum.abs().max().reshape(1)
            codes = ((momentum / scale + 1) * 127.5).round().byte()
            self.state[p] = {**state, "state1": codes, "absmax1": scale}
            p -= 0.1 * momentum


def old_and_imported(tmp_path, model, optimizer, forward, steps=2):
    data = torch.randn(2, 3)

    def advance():
        for _ in range(steps):
            forward(model, data).backward()
            optimizer.step()
            optimizer.zero_grad()

    advance()
    fields = {"model": model.state_dict(), "training": optimizer.state_dict(), "local_step": steps}
    torch.save(fields, tmp_path / "old.pt")
    surefoot.import_checkpoint(tmp_path / "old.pt", tmp_path / "run")
    advance()

    def resume(live, make):
        trainer = surefoot.Trainer(tmp_path / "run", live, forward, optimizer=make, batch_size=2)
        trainer.fit(data, steps=2 * steps, shuffle=False)
        return live.state_dict()

    return resume


def test_block_quantised_state_goes_on_with_the_same_bits(tmp_path):
    model = nn.Linear(3, 2)
    optimizer = EightBit(model.parameters())
    resume = old_and_imported(tmp_path, model, optimizer, lambda m, b: m(b).square().mean())
    torch.testing.assert_close(
        resume(nn.Linear(3, 2), EightBit), model.state_dict(), rtol=0, atol=0
    )


@pytest.mark.parametrize("trained", [False, True])
def test_old_parameters_may_be_absent_only_if_they_never_trained(tmp_path, trained):
    live = nn.ModuleDict({"body": nn.Linear(3, 3), "head": nn.Linear(3, 3)})
    model = nn.ModuleDict({"body": nn.Linear(3, 3), "aside": nn.Linear(3, 3)})
    model["head"] = copy.deepcopy(live["head"])

    def forward(model, batch):
        aside = model["aside"](batch) if trained else 0
        return (model["head"](model["body"](batch)) + aside).square().mean()

    resume = old_and_imported(tmp_path, model, torch.optim.Adam(model.parameters()), forward)
    if trained:
        with pytest.raises(surefoot.SurefootError, match="aside"):
            resume(live, torch.optim.Adam)
    else:
        del model["aside"]
        torch.testing.assert_close(
            resume(live, torch.optim.Adam), model.state_dict(), rtol=0, atol=0
        )

"""Optimizer state is copied during the next step. No checkpoint may hold any part of that step."""

import time

import pytest
import torch
from support.training import Augmented, cross_entropy, kept, seeded, trainer

import surefoot
from surefoot.checkpoint.buffers import Buffers
from surefoot.folder.folder import RunFolder


@pytest.fixture
def left_to_copy(monkeypatch):
    """Holds the saving thread back for several steps, and notes which saves put copies off."""
    wait, hold, seen = Buffers.wait, Buffers.hold, []

    def late(self):
        time.sleep(0.15)
        wait(self)

    def noting(self, *arguments):
        hold(self, *arguments)
        seen.append(self.copying)

    monkeypatch.setattr(Buffers, "wait", late)
    monkeypatch.setattr(Buffers, "hold", noting)
    return seen


def checkpoints(folder):
    manifests = map(RunFolder(folder).manifest, kept(folder))
    return {m.step: {name: r.pieces for name, r in m.tensors.items()} for m in manifests}


@pytest.mark.parametrize("shown_to", [None, "optimizer", "scheduler"])
def test_a_forward_pass_may_change_whatever_it_can_reach(tmp_path, left_to_copy, shown_to):
    def train(folder, **options):
        optimizers = []

        def optimizer(parameters):
            optimizers.append(torch.optim.AdamW(parameters))
            return optimizers[0]

        def scheduler(optimizer):
            optimizers.append(optimizer)
            return torch.optim.lr_scheduler.StepLR(optimizer, 2)

        def loss_fn(model, batch):
            model[0].weight.data.mul_(0.9)
            for state in optimizers[0].state.values() if optimizers else ():
                state["exp_avg"].data.mul_(0.5)
            return cross_entropy(model, batch)

        if shown_to:
            options[shown_to] = {"optimizer": optimizer, "scheduler": scheduler}[shown_to]
        # Each epoch skips a step, which changes the weights and never reaches the update.
        data = Augmented(40, poisoned=[3])
        trainer(folder, loss_fn, save_every=3, keep=9, **options).fit(data, steps=10)
        return checkpoints(folder)

    in_place = train(tmp_path / "in place", background_save=False)
    assert list(in_place) == [0, 3, 6, 9, 10]
    assert train(tmp_path / "overlapped") == in_place
    assert left_to_copy == [shown_to is None] * 3


def test_a_loop_may_change_optimizer_state_right_after_a_save(tmp_path, left_to_copy):
    def train(folder, **options):
        model = seeded()
        optimizer = torch.optim.AdamW(model.parameters())
        state = {"model": model, "optimizer": optimizer}
        with surefoot.Run(folder, state, save_every=2, keep=9, progress=False, **options) as run:
            for batch in run.batches(Augmented(), 8, steps=7):
                for moments in optimizer.state.values():
                    moments["exp_avg"].numpy().__imul__(0.9)
                cross_entropy(model, batch).backward()
                optimizer.step()
                optimizer.zero_grad()
        return checkpoints(folder)

    blocking = train(tmp_path / "blocking", background_save=False)
    assert list(blocking) == [0, 2, 4, 6, 7]
    assert train(tmp_path / "background") == blocking

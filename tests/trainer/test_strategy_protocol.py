"""The Trainer under a strategy whose step stays and jumps, as a swarm's does."""

import torch
from support.training import Augmented, cross_entropy, kept, logged, trainer

from surefoot.strategies.base import Strategy
from surefoot.strategies.values import Update


class Erratic(Strategy):
    def __init__(self, moves, joins_at=0):
        self.moves, self.joins_at = iter(moves), joins_at

    def resume(self, context):
        return max(0, self.joins_at - context.step)

    def update(self, trainable, gradient):
        super().update(trainable, gradient)
        return Update(next(self.moves))


def test_logs_saves_and_evaluations_follow_the_step_reached(tmp_path):
    seen = []

    def loss_fn(model, batch, info):
        if info.training:
            seen.append((info.step, torch.rand(()).item(), batch[0].sum().item()))
        return cross_entropy(model, batch)

    strategy = Erratic([0, 0, 1, 5, 0, 1, 0, 9], joins_at=2)
    job = trainer(tmp_path, loss_fn, strategy=strategy, save_every=4, eval_every=5, keep=9)
    assert job.fit(Augmented(), Augmented(8), steps=12).step == 18
    steps, draws, batches = zip(*seen, strict=True)
    assert steps == (2, 2, 2, 3, 8, 8, 9, 9)
    assert len(set(draws)) == len(set(batches)) == 8
    assert [step for step, _ in logged(tmp_path)] == [3, 8, 9, 18]
    assert [step for step, _ in logged(tmp_path, "valid/loss")] == [8, 18]
    assert kept(tmp_path) == [0, 2, 8, 18]

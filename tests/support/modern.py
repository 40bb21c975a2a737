"""The Trainer's less usual optimizers, schedules and averages."""

import schedulefree
import torch
import torch.nn.functional as F
from torchmetrics import MetricCollection
from torchmetrics.classification import BinaryAccuracy, BinaryF1Score

from support.training import Augmented, trainer
from surefoot import Loss

MUON = [{"name": "Muon", "parameters": "0.*", "lr": 0.02}, {"name": "AdamW", "lr": 0.01}]


def free(parameters):
    return schedulefree.AdamWScheduleFree(parameters, lr=0.05)


class NoRate(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": None})

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data -= 0.01 * parameter.grad.sign()


def with_outputs(model, batch):
    logits = model(batch[0])
    return Loss(F.cross_entropy(logits, batch[1]), outputs=(logits.argmax(1), batch[1]))


OPTIONS = {
    "muon": {"optimizer": MUON, "scheduler": {"name": "wsd", "decay": 8}},
    "lamb": {"optimizer": "LAMB", "scheduler": {"name": "noam", "warmup": 3}, "ema": 0.9},
    "schedule-free": {"optimizer": free},
    "by epoch": {"scheduler": {"name": "StepLR", "step_size": 1, "interval": "epoch"}},
    "no rate": {"optimizer": NoRate},
    "metric collection": {
        "loss_fn": with_outputs,
        "metrics": {"all": MetricCollection([BinaryAccuracy(), BinaryF1Score()])},
    },
}


def fit(folder, name, **more):
    sets = {"a": Augmented(8), "b": Augmented(9)}
    trainer(folder, **OPTIONS[name], **more).fit(Augmented(), sets, epochs=3)

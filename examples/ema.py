"""A moving average of the weights, kept by a callback and saved with the run.

python examples/ema.py runs/ema
"""

import sys

import torch
import torch.nn.functional as F
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import surefoot

torch.manual_seed(0)
x = torch.randn(512, 8)
data = torch.utils.data.TensorDataset(x, x.sum(1, keepdim=True) + torch.randn(512, 1))
model = torch.nn.Linear(8, 1)
average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.98))


class Averaging(surefoot.Callback):
    def after_step(self, trainer, values):
        if not values["skipped"]:
            average.update_parameters(model)


surefoot.Trainer(
    sys.argv[1],
    model,
    lambda model, batch: F.mse_loss(model(batch[0]), batch[1]),
    optimizer={"name": "SGD", "lr": 0.15},
    batch_size=8,
    callbacks=[Averaging()],
    state={"average": average},
    seed=0,
).fit(data, epochs=3)

last = surefoot.load_weights(sys.argv[1])["weight"]
averaged = surefoot.load_weights(sys.argv[1], entry="average")["module.weight"]
print(f"error of the last weights {(last - 1).norm():.3f}")
print(f"error of the average {(averaged - 1).norm():.3f}")

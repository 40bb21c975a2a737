"""A nanoGPT-style loop: no data set, random windows of one long text, and a hand-set rate.

python examples/no_dataset.py runs/windows
"""

import math
import sys
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import nn

import surefoot

STEPS, CONTEXT, ACCUMULATE = 60, 16, 2
text = torch.tensor(list(topics["types"].encode()))
layer = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True, norm_first=True)
model = nn.ModuleDict({"embed": nn.Embedding(256, 32), "layer": layer, "head": nn.Linear(32, 256)})
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
causal = nn.Transformer.generate_square_subsequent_mask(CONTEXT)


def batch_loss():
    starts = torch.randint(len(text) - CONTEXT, (8, 1))
    window = text[starts + torch.arange(CONTEXT + 1)]
    logits = model.head(model.layer(model.embed(window[:, :-1]), causal, is_causal=True))
    return F.cross_entropy(logits.flatten(0, 1), window[:, 1:].flatten())


with surefoot.Run(sys.argv[1], state={"model": model, "optimizer": optimizer}, seed=0) as run:
    for step in run.steps(STEPS):
        optimizer.param_groups[0]["lr"] = 0.005 * (1 + math.cos(math.pi * step / STEPS))
        for _ in range(ACCUMULATE):
            loss = batch_loss()
            (loss / ACCUMULATE).backward()
        optimizer.step()
        optimizer.zero_grad()
        run.log(loss=loss)

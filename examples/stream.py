"""A stream with no length. With state_dict and load_state_dict, it resumes without rereading.

python examples/stream.py runs/stream
"""

import sys
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import nn

import surefoot


class Windows(torch.utils.data.IterableDataset):
    """Three bytes and the one after them, from start to end of a text."""

    def __init__(self, text):
        self.text, self.position = text, 0

    def __iter__(self):
        while self.position + 4 <= len(self.text):
            window = torch.tensor(list(self.text[self.position : self.position + 4]))
            self.position += 4
            yield window[:3], window[3]
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


surefoot.Trainer(
    sys.argv[1],
    lambda: nn.Sequential(nn.Embedding(256, 8), nn.Flatten(), nn.Linear(24, 256)),
    lambda model, batch: F.cross_entropy(model(batch[0]), batch[1]),
    optimizer={"name": "AdamW", "lr": 0.02},
    batch_size=32,
    seed=0,
).fit(Windows(topics["types"].encode()[:6000]), steps=100)

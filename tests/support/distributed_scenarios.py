"""Small training problems that every engine must solve as one process does, or else refuse."""

import torch
import torch.nn.functional as F
from torch import nn

import surefoot
from surefoot.checkpoint.disk import open_entries
from surefoot.folder.folder import RunFolder
from surefoot.state.tree import materialise

VOCABULARY, WIDTH, LENGTH = 11, 10, 6  # neither of the first two divides by 3
SAMPLES, BATCH = 22, 7  # the last batch has one sample, fewer than there are processes

OPTIMIZERS = {
    "sgd": {"name": "SGD", "lr": 0.1, "momentum": 0.9, "weight_decay": 0.01},
    "adamw": {"name": "AdamW", "lr": 0.01, "eps": 1e-6},
}


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.norm, self.mix = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        return x + self.dropout(torch.tanh(self.mix(self.norm(x))))


class Net(nn.Module):
    def __init__(self, *, tied=False, spares=False, dropout=0.0):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.body = nn.Sequential(Block(dropout), Block(dropout))
        self.head = nn.Linear(WIDTH, VOCABULARY)
        if tied:
            self.head.weight = self.embed.weight
        if spares:
            self.rare, self.never = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 1)

    def forward(self, tokens):
        return self.head(self.body(self.embed(tokens)))


def samples(count=SAMPLES, seed=0):
    """(tokens, targets, number), with from one to six targets that count."""
    generator = torch.Generator().manual_seed(seed)
    rows = []
    for number in range(count):
        tokens, targets = torch.randint(VOCABULARY, (2, LENGTH), generator=generator)
        targets[1 + number % LENGTH :] = -100
        rows.append((tokens, targets, number))
    return rows


def token_loss(logits, targets):
    counted = targets != -100
    right = (logits.argmax(-1) == targets).sum() / counted.sum()
    loss = F.cross_entropy(logits.flatten(0, 1), targets.flatten())
    return surefoot.Loss(loss, weight=counted.sum(), stats={"accuracy": right})


def by_tokens(model, batch):
    return token_loss(model(batch[0]), batch[1])


def by_submodules(model, batch):
    hidden = model.embed(batch[0])
    for block in model.body:
        hidden = block(hidden)
    return token_loss(model.head(hidden), batch[1])


def with_unused(model, batch):
    """`rare` serves two samples: in most steps no process uses it, and in the rest only some."""
    tokens, targets, numbers = batch
    hidden = model.body(model.embed(tokens))
    special = (numbers == 3) | (numbers == 10)
    if special.any():
        hidden = hidden + special[:, None, None] * model.rare(hidden)
    return token_loss(model.head(hidden), targets)


def with_empty_samples(model, batch):
    """Most samples count for nothing, so some micro-batches have weight 0 and a NaN loss."""
    tokens, targets, numbers = batch
    logits, counted = model(tokens), (targets != -100) & (numbers % 3 == 0)[:, None]
    losses = F.cross_entropy(logits.transpose(1, 2), targets, reduction="none")
    return surefoot.Loss((losses * counted).sum() / counted.sum(), weight=counted.sum())


def _features(model, batch):
    return model(batch[0]).mean(1), batch[1][:, 0]


def _centred(features, labels):
    return F.cross_entropy(features - 0.5 * features.mean(0), labels)


def _phases():
    head = surefoot.Phase(
        "head", when=lambda info: info.step % 4 < 2, parameters=lambda m: m.head.parameters()
    )
    return [head, surefoot.Phase("all", by_submodules)]


# The model's options, and the Trainer's.
SCENARIOS = {
    "tokens": ({}, {}),
    "accumulation": ({}, {"micro_batch_size": 2, "clip_norm": 0.3}),
    "dropout": ({"dropout": 0.2}, {"micro_batch_size": 2}),
    "tied": ({"tied": True}, {}),
    "submodules": ({}, {"loss_fn": by_submodules}),
    "unused": ({"spares": True}, {"loss_fn": with_unused}),
    "empty": ({}, {"loss_fn": with_empty_samples, "micro_batch_size": 1}),
    "phases": ({}, {"phases": _phases()}),
    "batch_loss": ({}, {"loss_fn": surefoot.BatchLoss(_features, _centred), "micro_batch_size": 2}),
}


def trainer(folder, scenario="tokens", strategy="auto", optimizer="adamw", **changes):
    net, options = SCENARIOS[scenario]
    settings = {
        "model": lambda: Net(**net),
        "loss_fn": by_tokens,
        "optimizer": OPTIMIZERS[optimizer] if isinstance(optimizer, str) else optimizer,
        "batch_size": BATCH,
        "seed": 0,
        "strategy": strategy,
        "device": "cpu",
        "progress": False,
        "save_every": 1000,
    }
    return surefoot.Trainer(folder, **{**settings, **options, **changes})


def train(folder, scenario="tokens", strategy="auto", optimizer="adamw", *, steps=8, **changes):
    """Two epochs, with five validation samples. Returns the run's newest metrics."""
    made = trainer(folder, scenario, strategy, optimizer, **changes)
    return made.fit(samples(), samples(5, seed=1), steps=steps).metrics


def saved_state(folder, which="last"):
    """Every tensor of the model and the optimizers in a checkpoint, whole, by name."""
    run = RunFolder(folder)
    with open_entries(run, run.resolve(which)) as entries:
        state = {f"model/{key}": value for key, value in materialise(entries["model"]).items()}
        for entry in (name for name in entries if name.startswith("optimizer")):
            for name, values in materialise(entries[entry]["state"]).items():
                state |= {f"{entry}/{name}/{key}": value for key, value in values.items()}
    return state


def assert_same_state(folder, reference, *, within=1e-5, which="last"):
    """The same weights and optimizer state. `within=0` asks for the same bits."""
    found, wanted = saved_state(folder, which), saved_state(reference, which)
    torch.testing.assert_close(found, wanted, rtol=0, atol=within)


def assert_same_log(folder, reference, *, within=1e-4):
    found, wanted = (list(RunFolder(each).metrics.read()) for each in (folder, reference))
    torch.testing.assert_close(*map(_numbers, (found, wanted)), rtol=within, atol=within)


def _numbers(lines):
    return [{k: float(v) for k, v in line.items() if isinstance(v, int | float)} for line in lines]

"""The models and data that every contestant trains."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset, TensorDataset

LR = 1e-3
IGNORED = -100
NAMED = {"name": "AdamW", "lr": LR}
"""The form in which a Trainer picks the fused kernel."""
_ADAMW = partial(torch.optim.AdamW, lr=LR)


@dataclass(frozen=True)
class Workload:
    model: Callable[[], nn.Module]
    loss: Callable[[nn.Module, Any], Tensor]
    data: Any
    batch_size: int
    optimizer: Callable[[Any], torch.optim.Optimizer] = _ADAMW
    clip_norm: float | None = None
    collate_fn: Callable[[Any], Any] | None = None
    lengths: list[int] | None = None

    def build(self) -> tuple[nn.Module, torch.optim.Optimizer]:
        torch.manual_seed(0)
        model = self.model()
        return model, self.optimizer(model.parameters())

    def loader(self) -> DataLoader:
        return DataLoader(self.data, self.batch_size, shuffle=True, collate_fn=self.collate_fn)

    def step(self, model: nn.Module, optimizer: torch.optim.Optimizer, batch: Any) -> Tensor:
        loss = self.loss(model, batch)
        loss.backward()
        if self.clip_norm is not None:
            nn.utils.clip_grad_norm_(model.parameters(), self.clip_norm)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    def ticking(self, tick: Callable[[], None]) -> "Workload":
        """The loss is the one thing that every trainer calls once a step, so the clock is there."""

        def loss(model: nn.Module, batch: Any) -> Tensor:
            tick()
            return self.loss(model, batch)

        return replace(self, loss=loss)


class Rows(Dataset):
    """A data set as people write one, which must be read sample by sample.

    It repeats its rows up to `length`, so it takes the same memory at any length.
    """

    def __init__(self, x: Tensor, y: Tensor, length: int) -> None:
        self.x, self.y, self.length, self.rows = x, y, length, len(x)

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        index %= self.rows
        return self.x[index], self.y[index]


def mlp(*, by_sample: bool, samples: int = 8192) -> Workload:
    """2,890 weights, so that a step is nearly all overhead."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(8192, 32, generator=generator)
    y = torch.randint(10, (8192,), generator=generator)
    return Workload(
        lambda: nn.Sequential(
            nn.Linear(32, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 10)
        ),
        lambda model, batch: F.cross_entropy(model(batch[0]), batch[1]),
        Rows(x, y, samples) if by_sample else TensorDataset(x, y),
        batch_size=32,
    )


def blocks(width: int) -> Workload:
    """Four square blocks and a head. FSDP2 shards each block by itself."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(4096, width, generator=generator)
    y = torch.randint(10, (4096,), generator=generator)

    def model() -> nn.Module:
        layers = (nn.Sequential(nn.Linear(width, width), nn.GELU()) for _ in range(4))
        return nn.Sequential(*layers, nn.Linear(width, 10))

    return Workload(
        model,
        lambda model, batch: F.cross_entropy(model(batch[0]), batch[1]),
        Rows(x, y, len(x)),
        batch_size=64,
        optimizer=partial(torch.optim.AdamW, lr=LR, fused=True),
    )


def lm(*, tiny: bool = False) -> Workload:
    """The lm recipe's default model, text, batch size and clipping."""
    from surefoot.recipes.lm import data, models
    from surefoot.recipes.lm.settings import Settings

    settings = Settings(width=16, layers=1, heads=2, context=16) if tiny else Settings()
    tokenizer = models.build_tokenizer(settings)
    text = data.as_data(data.tokenized(None, tokenizer, settings), "", None, tokenizer, settings)
    return Workload(
        partial(models.build_model, settings),
        lambda model, batch: F.cross_entropy(model(batch[0]).flatten(0, 1), batch[1].flatten()),
        text.train,
        settings.batch_size,
        clip_norm=settings.clip_norm,
    )


def llama(layers: int, width: int, context: int) -> Workload:
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": width, "intermediate_size": width * 11 // 4, "vocab_size": 4 * width}
    config = LlamaConfig(**sizes, num_hidden_layers=layers, num_attention_heads=4, use_cache=False)
    generator = torch.Generator().manual_seed(0)
    return Workload(
        partial(LlamaForCausalLM, config),
        lambda model, ids: model(input_ids=ids, labels=ids).loss,
        torch.randint(config.vocab_size, (1024, context), generator=generator),
        batch_size=16,
        optimizer=partial(torch.optim.AdamW, lr=LR, fused=True),
    )


def ragged(workload: Workload, batches: int) -> Workload:
    """The samples of `lm`, cut to lengths spread evenly from an eighth of the context to all."""
    generator = torch.Generator().manual_seed(0)
    context, count = len(workload.data[0][0]), batches * workload.batch_size
    lengths = torch.randint(context // 8, context + 1, (count,), generator=generator).tolist()
    samples = [tuple(each[:n] for each in workload.data[i]) for i, n in enumerate(lengths)]
    return replace(workload, data=samples, collate_fn=_padded, lengths=lengths)


def _padded(samples: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    tokens, targets = zip(*samples, strict=True)
    return pad_sequence(tokens, True), pad_sequence(targets, True, IGNORED)


def stack(layers: int, width: int) -> Workload:
    """Square layers. With AdamW's moments the state takes 12 bytes for each weight."""

    def loss(model: nn.Module, x: Tensor) -> Tensor:
        for layer in model.children():
            x = x + layer(x).tanh()
        return x.square().mean()

    return Workload(
        lambda: nn.ModuleList(nn.Linear(width, width, bias=False) for _ in range(layers)),
        loss,
        torch.randn(4096, width, generator=torch.Generator().manual_seed(0)),
        batch_size=16,
        optimizer=partial(torch.optim.AdamW, lr=1e-6, fused=True),
    )

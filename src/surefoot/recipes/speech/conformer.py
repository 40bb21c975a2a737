"""A small Conformer on log-mel features. Padding never reaches a recording's outputs."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from surefoot.recipes.speech.features import frame_count, log_mel, spec_augment
from surefoot.recipes.speech.settings import Settings
from surefoot.recipes.speech.text import Alphabet

_KERNEL = 15


class FromScratch:
    """How to feed and build the Conformer."""

    eval_batch_size = 32

    def __init__(self, settings: Settings, rate: int, alphabet: Alphabet) -> None:
        self.settings = settings
        self.rate = rate
        self.alphabet = alphabet

    def describe(self) -> dict:
        return {"rate": self.rate, "symbols": self.alphabet.symbols}

    def prepare(self, wave: Tensor, *, training: bool) -> Tensor:
        features = log_mel(wave, self.rate, self.settings.mel_bins)
        return spec_augment(features, self.settings.augment) if training else features

    def frames(self, samples: int) -> int:
        return (frame_count(samples, self.rate) + 1) // 2

    def encoder(self) -> nn.Module:
        return Conformer(self.settings, len(self.alphabet.symbols))


class Conformer(nn.Module):
    """One output every 20 ms: at the usual 40 ms, fast speech has too few for its letters."""

    def __init__(self, settings: Settings, outputs: int) -> None:
        super().__init__()
        width = settings.width
        self.subsample = nn.Conv1d(settings.mel_bins, width, kernel_size=5, stride=2, padding=2)
        self.blocks = nn.ModuleList(
            Block(width, settings.heads, settings.dropout) for _ in range(settings.layers)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, outputs))

    def forward(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        x = F.silu(self.subsample(features.mT)).mT
        frames = (lengths + 1) // 2
        real = torch.arange(x.shape[1], device=x.device) < frames[:, None]
        for block in self.blocks:
            x = block(x, real)
        return self.head(x), frames


class Block(nn.Module):
    """Convolution, attention, feed-forward. The convolution is the only source of position."""

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.gate = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GLU())
        self.depthwise = nn.Conv1d(width, width, _KERNEL, padding="same", groups=width)
        # LayerNorm where the paper has BatchNorm, whose statistics would include the padding.
        self.mix = nn.Sequential(nn.LayerNorm(width), nn.SiLU(), nn.Linear(width, width))
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.out = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.SiLU(), nn.Linear(2 * width, width)
        )
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, real: Tensor) -> Tensor:
        gated = self.gate(x) * real[..., None]
        x = x + self.dropout(self.mix(self.depthwise(gated.mT).mT))
        query, key, value = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, real[:, None, None])
        x = x + self.dropout(self.out(attended.transpose(1, 2).flatten(2)))
        return x + self.dropout(self.feed_forward(x))

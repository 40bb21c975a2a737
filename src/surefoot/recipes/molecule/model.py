"""A transformer encoder, and a decoder that rebuilds the molecule from one vector."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from surefoot.recipes.molecule.settings import Settings
from surefoot.recipes.molecule.tokens import PAD


class EncoderDecoder(nn.Module):
    def __init__(self, settings: Settings, vocabulary_size: int) -> None:
        super().__init__()
        self.encoder = Encoder(settings, vocabulary_size)
        self.decoder = Decoder(settings, vocabulary_size)

    def forward(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Each molecule's latent vector, and the tokens that the decoder makes of it."""
        latent = self.decoder.latent(self.encoder(ids), ids)
        return latent, self.decoder.head(self.decoder.expand(latent)).argmax(dim=-1)


class Encoder(nn.Module):
    """Token embeddings, zero at padding. `head` turns them into logits."""

    def __init__(self, settings: Settings, vocabulary_size: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary_size, settings.width)
        self.blocks = nn.ModuleList(Block(settings) for _ in range(settings.layers))
        self.norm = nn.LayerNorm(settings.width)
        self.head = _two_layers(settings.width, settings.width, vocabulary_size)
        self.head_width = settings.width // settings.heads

    def forward(self, ids: Tensor) -> Tensor:
        real = ids != PAD
        # Computed, not cached in a buffer: a cache would put the longest batch in the checkpoint.
        pairs = torch.arange(0, self.head_width, 2, device=ids.device) / self.head_width
        angles = torch.arange(ids.shape[1], device=ids.device)[:, None] * 10_000**-pairs
        cos, sin = angles.cos().repeat(1, 2), angles.sin().repeat(1, 2)
        x = self.embedding(ids)
        for block in self.blocks:
            x = block(x, real, cos, sin)
        return self.norm(x) * real[..., None]


class Block(nn.Module):
    """Attention with rotary positions, then a feed-forward layer."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        width = settings.width
        self.heads = settings.heads
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.out = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )
        self.dropout = nn.Dropout(settings.dropout)

    def forward(self, x: Tensor, real: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        query, key, value = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        query, key = _rotate(query, cos, sin), _rotate(key, cos, sin)
        attended = F.scaled_dot_product_attention(query, key, value, real[:, None, None])
        x = x + self.dropout(self.out(attended.transpose(1, 2).flatten(2)))
        return x + self.dropout(self.feed_forward(x))


class Decoder(nn.Module):
    """Token embeddings to one latent vector and back. `head` turns them into logits."""

    def __init__(self, settings: Settings, vocabulary_size: int) -> None:
        super().__init__()
        width, self.max_tokens = settings.width, settings.max_tokens
        flat = self.max_tokens * width
        self.squeeze = _two_layers(flat, width, width) if settings.mode == "two-phase" else None
        self.widen = _two_layers(width, width, flat)
        self.head = _two_layers(width, width, vocabulary_size)

    def latent(self, embeddings: Tensor, ids: Tensor) -> Tensor:
        if self.squeeze is None:
            return mean_pool(embeddings, ids)
        padding = self.max_tokens - embeddings.shape[1]
        return self.squeeze(F.pad(embeddings, (0, 0, 0, padding)).flatten(1))

    def expand(self, latent: Tensor) -> Tensor:
        return self.widen(latent).unflatten(1, (self.max_tokens, -1))


def mean_pool(embeddings: Tensor, ids: Tensor) -> Tensor:
    return embeddings.sum(dim=1) / (ids != PAD).sum(dim=1, keepdim=True)


def _two_layers(inputs: int, width: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, width), nn.GELU(), nn.LayerNorm(width), nn.Linear(width, outputs)
    )


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return (x * cos + torch.cat([-second, first], dim=-1) * sin).to(x.dtype)

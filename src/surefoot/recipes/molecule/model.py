"""A transformer encoder, with a decoder that rebuilds the molecule or a head for a property."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from surefoot.recipes.molecule.settings import Settings
from surefoot.recipes.molecule.tokens import PAD

_NUMBERS_A_TOKEN = 6


class EncoderDecoder(nn.Module):
    BY_TOKEN = (
        "encoder.embedding.weight",
        *("encoder.head.3.weight", "encoder.head.3.bias"),
        *("decoder.head.3.weight", "decoder.head.3.bias"),
    )
    """The weights that have a row for each token."""

    def __init__(self, settings: Settings, vocabulary_size: int) -> None:
        super().__init__()
        self.encoder = Encoder(settings, vocabulary_size)
        self.linear = settings.mode == "two-phase" and settings.latent is not None
        self.decoder = (LinearDecoder if self.linear else Decoder)(settings, vocabulary_size)

    def forward(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Each molecule's embedding, and the tokens that the decoder makes of its latent vector."""
        embeddings = self.encoder(ids)
        latent = self.decoder.latent(embeddings, ids)
        rebuilt = self.decoder.head(self.decoder.expand(latent)).argmax(dim=-1)
        if not self.linear:
            return latent, rebuilt
        # A linear latent vector says which token is where, and little about chemistry. Many
        # properties add up over atoms, so the embedding sums the tokens, alone and in context.
        alone = self.encoder.embedding(ids) * (ids != PAD)[..., None]
        return (alone + embeddings).sum(dim=1), rebuilt


class PropertyModel(nn.Module):
    BY_TOKEN = ("encoder.embedding.weight",)

    def __init__(self, settings: Settings, vocabulary_size: int, outputs: int) -> None:
        super().__init__()
        self.encoder = Encoder(settings, vocabulary_size)
        del self.encoder.head
        self.head = nn.Linear(2 * settings.width, outputs)

    def forward(self, ids: Tensor) -> Tensor:
        embeddings = self.encoder(ids)
        # The sum knows the molecule's size. Over a usual length, it is on the mean's scale.
        return self.head(torch.cat([mean_pool(embeddings, ids), embeddings.sum(dim=1) / 40], dim=1))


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
    """SMI-TED's: token embeddings to one latent vector and back. `head` makes them logits."""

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


class LinearDecoder(nn.Module):
    """The same through linear maps, which learn in a few hundred steps what `Decoder` does not."""

    def __init__(self, settings: Settings, vocabulary_size: int) -> None:
        super().__init__()
        assert settings.latent is not None
        self.max_tokens = settings.max_tokens
        flat = self.max_tokens * _NUMBERS_A_TOKEN
        self.shrink = nn.Linear(settings.width, _NUMBERS_A_TOKEN)
        self.squeeze = nn.Linear(flat, settings.latent, bias=False)
        self.widen = nn.Linear(settings.latent, flat, bias=False)
        self.grow = nn.Linear(_NUMBERS_A_TOKEN, settings.width)
        self.head = _two_layers(settings.width, settings.width, vocabulary_size)
        # From the first step, as many tokens as the latent vector has room for pass through whole.
        nn.init.eye_(self.squeeze.weight)
        nn.init.eye_(self.widen.weight)

    def latent(self, embeddings: Tensor, ids: Tensor) -> Tensor:
        codes = self.shrink(embeddings) * (ids != PAD)[..., None]
        return self.squeeze(F.pad(codes, (0, 0, 0, self.max_tokens - ids.shape[1])).flatten(1))

    def expand(self, latent: Tensor) -> Tensor:
        return self.grow(self.widen(latent).unflatten(1, (self.max_tokens, -1)))


def mean_pool(embeddings: Tensor, ids: Tensor) -> Tensor:
    return embeddings.sum(dim=1) / (ids != PAD).sum(dim=1, keepdim=True)


def _two_layers(inputs: int, width: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, width), nn.GELU(), nn.LayerNorm(width), nn.Linear(width, outputs)
    )


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return (x * cos + torch.cat([-second, first], dim=-1) * sin).to(x.dtype)

"""Two small transformers with rotary positions: a GPT-style decoder, an ALBERT-style encoder."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from surefoot.recipes.lm.settings import Settings


class Rotary(nn.Module):
    """The angles by which each position turns its queries and keys."""

    cos: Tensor
    sin: Tensor

    def __init__(self, head_width: int, context: int) -> None:
        super().__init__()
        rates = 10_000 ** -(torch.arange(0, head_width, 2) / head_width)
        angles = torch.outer(torch.arange(context), rates)
        # Caches, not state: left out of checkpoints, the weights load at any context length.
        self.register_buffer("cos", angles.cos(), persistent=False)
        self.register_buffer("sin", angles.sin(), persistent=False)

    def forward(self, length: int) -> tuple[Tensor, Tensor]:
        return self.cos[:length], self.sin[:length]


def _turned(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, first * sin + second * cos], dim=-1).to(x.dtype)


class Block(nn.Module):
    """Attention and a feed-forward layer, each after a norm."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        width = settings.width
        self.heads = settings.heads
        self.causal = settings.objective == "causal"
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.mix = nn.Linear(width, width)
        self.feed_norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)
        self.dropout = nn.Dropout(settings.dropout)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1))
        query, key, value = qkv.permute(2, 0, 3, 1, 4).unbind()
        seen = F.scaled_dot_product_attention(
            _turned(query, cos, sin), _turned(key, cos, sin), value, is_causal=self.causal
        )
        x = x + self.dropout(self.mix(seen.transpose(1, 2).flatten(2)))
        return x + self.dropout(self.down(F.gelu(self.up(self.feed_norm(x)))))


class Decoder(nn.Module):
    """Logits for each position's next token."""

    def __init__(self, settings: Settings, vocabulary: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, settings.width)
        self.rotary = Rotary(settings.width // settings.heads, settings.context)
        self.blocks = nn.ModuleList(Block(settings) for _ in range(settings.layers))
        self.norm = nn.LayerNorm(settings.width)
        self.head = nn.Linear(settings.width, vocabulary)
        nn.init.normal_(self.embedding.weight, std=0.1)

    def forward(self, tokens: Tensor) -> Tensor:
        x, angles = self.embedding(tokens), self.rotary(tokens.shape[1])
        for block in self.blocks:
            x = block(x, *angles)
        return self.head(self.norm(x))


class Encoder(nn.Module):
    """Logits for each position's own token.

    As in ALBERT, all layers are one block and the embedding is factorised through a narrow
    width. Few weights for the work done means little for a swarm to send.
    """

    def __init__(self, settings: Settings, vocabulary: int) -> None:
        super().__init__()
        self.layers = settings.layers
        self.embedding = nn.Embedding(vocabulary, settings.embedding_width)
        self.widen = nn.Linear(settings.embedding_width, settings.width)
        self.rotary = Rotary(settings.width // settings.heads, settings.context)
        self.block = Block(settings)
        self.norm = nn.LayerNorm(settings.width)
        self.narrow = nn.Linear(settings.width, settings.embedding_width)
        self.head = nn.Linear(settings.embedding_width, vocabulary)
        nn.init.normal_(self.embedding.weight, std=0.2)
        self.head.weight = self.embedding.weight

    def forward(self, tokens: Tensor) -> Tensor:
        x, angles = self.widen(self.embedding(tokens)), self.rotary(tokens.shape[1])
        for _ in range(self.layers):
            x = self.block(x, *angles)
        return self.head(self.narrow(self.norm(x)))

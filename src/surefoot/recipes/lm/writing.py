"""Using a trained model: continuing text, filling its gaps, and scoring it."""

import re

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from surefoot.recipes.lm.models import logits
from surefoot.recipes.lm.tokens import Tokenizer

GAP = "[MASK]"
TEMPERATURE = 0.7


def continuation(
    model: nn.Module, prompt: Tensor, count: int, *, context: int, temperature: float, seed: int
) -> list[int]:
    """`count` tokens drawn one at a time after `prompt`; the likeliest ones at temperature 0."""
    generator = torch.Generator().manual_seed(seed)
    tokens = prompt
    for _ in range(count):
        scores = logits(model, tokens[None, -context:])[0, -1].float().cpu()
        if temperature > 0:
            chances = ((scores - scores.max()) / temperature).softmax(-1)
            drawn = torch.multinomial(chances, 1, generator=generator)
        else:
            drawn = scores.argmax()[None]
        tokens = torch.cat([tokens, drawn.to(tokens.device)])
    return tokens[len(prompt) :].tolist()


def mean_loss(model: nn.Module, tokens: Tensor, *, context: int) -> float | None:
    """The loss for each token after the first, read in windows. None if there is no such token."""
    if len(tokens) < 2:
        return None
    windows = zip(tokens[:-1].split(context), tokens[1:].split(context), strict=True)
    total = sum(
        F.cross_entropy(logits(model, window[None])[0].float(), targets, reduction="sum").item()
        for window, targets in windows
    )
    return total / (len(tokens) - 1)


def with_gaps(text: str, tokenizer: Tokenizer) -> list[int]:
    """The tokens of `text`, with the mask token for each [MASK]."""
    # A tokenizer with special tokens keeps the space before a word in that word's token.
    gap = (" ?" if any(tokenizer.frame) else "") + re.escape(GAP)
    tokens = []
    for part in re.split(gap, text):
        tokens += [*tokenizer.encode(part).tolist(), tokenizer.mask]
    return tokens[:-1]


def filled(model: nn.Module, tokens: Tensor, tokenizer: Tokenizer, *, context: int) -> list[int]:
    """`tokens` with the likeliest token in each gap."""
    before, after = map(tokens.new_tensor, tokenizer.frame)
    result: list[int] = []
    for window in tokens.split(context - len(before) - len(after)):
        scores = logits(model, torch.cat([before, window, after])[None])[0]
        guesses = scores[len(before) : len(before) + len(window)].argmax(-1)
        result += torch.where(window == tokenizer.mask, guesses, window).tolist()
    return result

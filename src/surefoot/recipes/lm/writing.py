"""Using a trained model: continuing text, filling its gaps, and scoring it."""

import re
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from surefoot.recipes.lm.models import logits
from surefoot.recipes.lm.tokens import Tokenizer
from surefoot.recipes.pretrained import by_length

GAP = "[MASK]"
TEMPERATURE = 0.7
_BATCH_TOKENS = 4096


def continuation(
    model: nn.Module,
    prompt: Tensor,
    count: int,
    *,
    context: int,
    temperature: float,
    seed: int,
    ends: Sequence[int] = (),
) -> list[int]:
    """`count` tokens drawn one at a time after `prompt`, or those before one of `ends`."""
    generator = torch.Generator().manual_seed(seed)
    tokens = prompt
    for _ in range(count):
        drawn = _draw(logits(model, tokens[None, -context:])[0, -1], temperature, generator)
        if drawn in ends:
            break
        tokens = torch.cat([tokens, tokens.new_tensor([drawn])])
    return tokens[len(prompt) :].tolist()


def continuations(
    model: Any,
    prompts: Sequence[Tensor],
    count: int,
    *,
    context: int,
    temperature: float,
    seed: int,
    ends: Sequence[int] = (),
) -> list[list[int]]:
    """`continuation` for each prompt. A transformers model does those that fit in batches."""
    options: dict[str, Any] = {"temperature": temperature, "seed": seed, "ends": ends}
    cached = count > 0 and hasattr(model, "generate")
    fitting = [prompt for prompt in prompts if cached and len(prompt) + count <= context]
    together = by_length(
        [len(prompt) + count for prompt in fitting],
        _BATCH_TOKENS,
        lambda chosen: _generated(model, [fitting[index] for index in chosen], count, **options),
    )
    return [
        next(together)
        if cached and len(prompt) + count <= context
        else continuation(model, prompt, count, context=context, **options)
        for prompt in prompts
    ]


def _generated(
    model: Any,
    prompts: list[Tensor],
    count: int,
    temperature: float,
    seed: int,
    ends: Sequence[int],
) -> list[list[int]]:
    """Each row draws from a generator of its own, so its batch makes no difference to it."""
    generators = [torch.Generator().manual_seed(seed) for _ in prompts]

    def choose(_: Tensor, scores: Tensor) -> Tensor:
        drawn = [
            [_draw(row, temperature, own)] for row, own in zip(scores, generators, strict=True)
        ]
        return torch.zeros_like(scores).scatter_(1, torch.tensor(drawn, device=scores.device), 1.0)

    tokens = pad_sequence(prompts, True, padding_side="left")
    mask = pad_sequence([*map(torch.ones_like, prompts)], True, padding_side="left")
    # Not the model's own, which may penalise repeats or stop at the end token.
    model.generation_config = type(model.generation_config)(
        max_new_tokens=count, eos_token_id=list(ends) or None, pad_token_id=0, use_cache=True
    )
    rows = model.generate(tokens, attention_mask=mask, logits_processor=[choose])
    new = rows[:, tokens.shape[1] :].tolist()
    return [list(takewhile(lambda token: token not in ends, row)) for row in new]


def _draw(scores: Tensor, temperature: float, generator: torch.Generator) -> int:
    """The likeliest token at temperature 0."""
    scores = scores.float().cpu()
    if temperature == 0:
        return int(scores.argmax())
    chances = ((scores - scores.max()) / temperature).softmax(-1)
    return int(torch.multinomial(chances, 1, generator=generator))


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

"""A pretrained transformer with a linear head, and the head alone for a linear probe."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from surefoot.errors import SurefootError
from surefoot.recipes import files
from surefoot.recipes.pretrained import Pretrained, pad, pool
from surefoot.recipes.weak_to_strong.presets import full_name
from surefoot.recipes.weak_to_strong.settings import Model

_TEXTS_AT_ONCE = 1024


class Classifier(nn.Module):
    """`score` on the pooled tokens. `transformer` and `score` are the original's names too."""

    def __init__(self, transformer: nn.Module, pooling: str, score: nn.Module) -> None:
        super().__init__()
        self.transformer, self.pooling, self.score = transformer, pooling, score

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        states = self.transformer(input_ids=tokens, attention_mask=mask).last_hidden_state
        # `load` may have asked for a backbone in half precision.
        dtype = next(self.score.parameters(), states).dtype
        return self.score(pool(states, mask, self.pooling).to(dtype)).float()


def zero_head(width: int, classes: int) -> nn.Linear:
    head = nn.Linear(width, classes)
    nn.init.zeros_(head.weight)
    nn.init.zeros_(head.bias)
    return head


class Probe(nn.Module):
    """A head on standardised features: a few of GPT-2's are far larger than the rest."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, features: Tensor, classes: int) -> None:
        super().__init__()
        self.register_buffer("mean", features.mean(0))
        self.register_buffer("deviation", features.std(0, correction=0).clamp(min=1e-4))
        self.score = zero_head(features.shape[1], classes)

    def forward(self, features: Tensor) -> Tensor:
        return self.score(((features - self.mean) / self.deviation).to(self.score.weight.dtype))

    @torch.no_grad()
    def folded(self) -> nn.Linear:
        """One layer that does the same, standardising included."""
        layer = copy.deepcopy(self.score)
        layer.weight.div_(self.deviation)
        layer.bias.sub_(layer.weight @ self.mean)
        return layer


def for_fine_tuning(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Any weights as they are, but a probe's as a head on features that are not standardised."""
    if weights.keys() != {"mean", "deviation", "score.weight", "score.bias"}:
        return weights
    probe = Probe(weights["mean"][None], len(weights["score.bias"]))
    probe.load_state_dict(weights)
    return probe.folded().state_dict(prefix="score.")


@dataclass(frozen=True)
class CollateTokens:
    padding: int

    def __call__(self, samples: Sequence[tuple[np.ndarray, np.ndarray]]) -> tuple[Any, Tensor]:
        tokens, labels = zip(*samples, strict=True)
        return pad(list(tokens), self.padding), torch.from_numpy(np.stack(labels))


def collate_features(samples: Sequence[tuple[np.ndarray, np.ndarray]]) -> tuple[Any, Tensor]:
    features, labels = (torch.from_numpy(np.stack(part)) for part in zip(*samples, strict=True))
    return {"features": features}, labels


class Backbone:
    """A pretrained model's tokenizer and limits. Its weights are loaded only on request."""

    def __init__(self, settings: Model, role: str, max_length: int) -> None:
        self.settings, self.role, self.max_length = settings, role, max_length
        self.source = Pretrained(
            full_name(settings.model),
            setting=f"{role}.model",
            extra="weak-to-strong",
            load=settings.load,
        )

    @cached_property
    def config(self) -> Any:
        config = self.source.config()
        if getattr(config, "is_encoder_decoder", False):
            raise SurefootError(
                f"{self.role}.model={self.settings.model} is an encoder-decoder. "
                "Choose a causal model, such as gpt2, or an encoder, such as BERT."
            )
        return config

    @cached_property
    def tokenizer(self) -> Any:
        return self.source.tokenizer()

    @property
    def is_encoder(self) -> bool:
        masked = (
            self.source.transformers.models.auto.modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
        )
        return self.config.model_type in masked and not getattr(self.config, "is_decoder", False)

    @property
    def padding(self) -> int:
        return self.tokenizer.pad_token_id or 0

    @property
    def limit(self) -> int:
        positions = getattr(self.config, "max_position_embeddings", None) or self.max_length
        # RoBERTa and its kin count positions from 2.
        spare = 2 if self.is_encoder and self.config.model_type != "bert" else 0
        return min(self.max_length, self.tokenizer.model_max_length, positions - spare)

    @cached_property
    def landmark(self) -> np.ndarray:
        """Tokens whose features tell this backbone from any other."""
        return np.array(
            self.tokenizer("a good film, and a bad one").input_ids[: self.limit], np.int32
        )

    def encode(self, texts: Sequence[str], where: str) -> list[np.ndarray]:
        limit, tokens, lengths = self.limit, [], []
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            part = list(texts[start : start + _TEXTS_AT_ONCE])
            for text, ids in zip(part, self.tokenizer(part, verbose=False).input_ids, strict=True):
                lengths.append(len(ids))
                if len(ids) > limit:  # The tokenizer knows which end tokens must stay.
                    ids = self.tokenizer(text, truncation=True, max_length=limit).input_ids
                tokens.append(np.array(ids or [self.padding], dtype=np.int32))
        files.report_truncation(lengths, limit, where=f"{where} ({self.role} model)")
        return tokens

    def classifier(self, classes: int | None) -> Classifier:
        """With a new head, or with None, one that gives the features themselves."""
        pooling: str = self.settings.pooling
        if pooling == "auto":
            pooling = "mean" if self.is_encoder else "last"
        transformer = self.source.backbone()
        transformer.config.use_cache = False
        if classes is None:
            return Classifier(transformer, pooling, nn.Identity())
        # A few families, such as OPT, project their last states to another width.
        width = getattr(self.config, "word_embed_proj_dim", None) or self.config.hidden_size
        return Classifier(transformer, pooling, zero_head(width, classes))

"""The model and the tokenizer that the settings name."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import surefoot
from surefoot.errors import need
from surefoot.recipes.lm.data import IGNORED
from surefoot.recipes.lm.settings import Settings
from surefoot.recipes.lm.tokens import Bytes, Pieces, Tokenizer
from surefoot.recipes.lm.transformer import Decoder, Encoder
from surefoot.recipes.pretrained import Pretrained


def build_tokenizer(settings: Settings) -> Tokenizer:
    if settings.model is None:
        return Bytes()
    source = _source(settings.model)
    _check(settings, source.config())
    return Pieces(source.tokenizer(), masked=settings.objective == "masked")


def build_model(settings: Settings) -> nn.Module:
    causal = settings.objective == "causal"
    if settings.model is None:
        return (Decoder if causal else Encoder)(settings, Bytes.size)
    kind = "AutoModelForCausalLM" if causal else "AutoModelForMaskedLM"
    source = _source(settings.model)
    with source.loading():
        model = getattr(source.transformers, kind).from_pretrained(
            source.name, dtype=torch.float32, **source.load
        )
    model.config.use_cache = False
    return model.train()


def logits(model: nn.Module, tokens: Tensor) -> Tensor:
    output = model(tokens)
    return output if isinstance(output, Tensor) else output.logits


def loss_fn(model: nn.Module, batch: tuple[Tensor, Tensor]) -> surefoot.Loss:
    tokens, targets = batch
    loss = F.cross_entropy(
        logits(model, tokens).flatten(0, 1).float(), targets.flatten(), ignore_index=IGNORED
    )
    return surefoot.Loss(loss, weight=(targets != IGNORED).sum())


def _source(name: str) -> Pretrained:
    return Pretrained(name, setting="model", extra="lm")


def _check(settings: Settings, config: Any) -> None:
    encoder = any("Masked" in name for name in config.architectures or ()) or (
        type(config) in need("transformers", "lm").MODEL_FOR_MASKED_LM_MAPPING
        and not getattr(config, "is_decoder", False)
    )
    # transformers would load an encoder as a causal model, and let it see the token to predict.
    if encoder != (settings.objective == "masked"):
        objective = "masked" if encoder else "causal"
        raise surefoot.SurefootError(
            f"{settings.model} is a {objective} language model. Give objective={objective}."
        )
    longest = getattr(config, "max_position_embeddings", None)
    if longest and "roberta" in config.model_type:
        longest -= config.pad_token_id + 1  # Its positions are counted from after the padding.
    if longest and settings.context > longest:
        raise surefoot.SurefootError(
            f"{settings.model} reads at most {longest} tokens. Give context={longest} or less."
        )

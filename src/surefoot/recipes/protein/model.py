"""An ESM encoder with a head on its pooled tokens."""

from collections import OrderedDict
from typing import Any, Self

import torch
from torch import nn

from surefoot.errors import SurefootError, need
from surefoot.recipes import lora
from surefoot.recipes.pretrained import Pretrained, pool
from surefoot.recipes.protein.settings import SCRATCH, Settings
from surefoot.recipes.protein.tokens import ESM_TOKENS, SAPROT_TOKENS, Vocabulary
from surefoot.recipes.settings import Lora
from surefoot.toolkit import without_code

# The start and end tokens, and the two rows of the position table that ESM never uses.
SPARE_POSITIONS = 4


class ProteinModel(nn.Module):
    """Its keys are those of `EsmForSequenceClassification`, in which SaProt saves its models.

    With no `pooling` it has an output for each token, and `EsmForTokenClassification`'s keys.
    """

    def __init__(
        self, esm: Any, outputs: int, *, pooling: str | None, frozen: bool = False
    ) -> None:
        super().__init__()
        width = esm.config.hidden_size
        self.esm = esm.requires_grad_(not frozen)
        self.classifier: nn.Module
        if pooling is None:
            self.classifier = nn.Linear(width, outputs)
        else:
            dense, last = nn.Linear(width, width), nn.Linear(width, outputs)
            self.classifier = nn.Sequential(OrderedDict(dense=dense, tanh=nn.Tanh(), out_proj=last))
        self.pooling, self.frozen = pooling, frozen

    def forward(self, tokens: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        states = self.esm(input_ids=tokens, attention_mask=mask).last_hidden_state
        return self.classifier(pool(states, mask, self.pooling) if self.pooling else states).float()

    def adapt(self, settings: Lora, *, new: bool = False) -> Self:
        """Give the encoder LoRA's updates. The head trains whole."""
        self.esm = lora.adapted(self.esm, settings, new=new)
        return self

    def merge(self) -> Self:
        self.esm = lora.merged(self.esm)
        return self

    @property
    def output_layer(self) -> nn.Module:
        return getattr(self.classifier, "out_proj", self.classifier)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        # A frozen backbone gives the head the same features in training as in use.
        self.esm.train(mode and not self.frozen)
        return self


def describe(settings: Settings) -> tuple[dict[str, Any], Vocabulary]:
    """The encoder's configuration and tokens: all that is needed to build it again offline."""
    if settings.model == SCRATCH:
        return _describe_scratch(settings)
    source = _source(settings)
    config = source.config()
    if config.model_type != "esm":
        raise SurefootError(
            f"model={settings.model} is a {config.model_type} model. "
            "Choose an ESM-2 or SaProt model, or model=scratch."
        )
    ids = source.tokenizer().get_vocab()
    return config.to_diff_dict(), Vocabulary(sorted(ids, key=ids.__getitem__))


def _describe_scratch(settings: Settings) -> tuple[dict[str, Any], Vocabulary]:
    size = settings.scratch
    vocabulary = Vocabulary(SAPROT_TOKENS if size.structure else ESM_TOKENS)
    config = {
        "vocab_size": len(vocabulary.tokens),
        "pad_token_id": vocabulary.pad,
        "mask_token_id": vocabulary.ids["<mask>"],
        "hidden_size": size.width,
        "intermediate_size": 2 * size.width,
        "num_hidden_layers": size.layers,
        "num_attention_heads": size.heads,
        "hidden_dropout_prob": size.dropout,
        "attention_probs_dropout_prob": size.dropout,
        # Variants of one protein differ by what stands where, which this shows directly.
        "position_embedding_type": "absolute",
        "max_position_embeddings": settings.max_length + SPARE_POSITIONS,
    }
    return config, vocabulary


def residue_limit(settings: Settings, config: dict[str, Any]) -> int:
    """Rotary positions have no end; a table of positions does."""
    if config.get("position_embedding_type") == "rotary":
        return settings.max_length
    return min(settings.max_length, config["max_position_embeddings"] - SPARE_POSITIONS)


def blank_encoder(config: dict[str, Any]) -> Any:
    transformers = need("transformers", "protein")
    esm = transformers.EsmModel(
        transformers.EsmConfig(**without_code(config)), add_pooling_layer=False
    )
    esm.contact_head = None
    return esm


def starting_encoder(settings: Settings, config: dict[str, Any]) -> Any:
    return blank_encoder(config) if settings.model == SCRATCH else _source(settings).backbone()


def _source(settings: Settings) -> Pretrained:
    return Pretrained(settings.model, setting="model", extra="protein")

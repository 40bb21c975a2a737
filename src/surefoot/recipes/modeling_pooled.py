"""A sequence classifier on the pooled tokens of any transformers backbone.

An export holds a copy of this file, so it imports only torch and transformers.
"""

from collections import OrderedDict
from typing import Any, ClassVar

from torch import Tensor, nn
from transformers import AutoConfig, AutoModel, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import SequenceClassifierOutput


class PooledConfig(PreTrainedConfig):
    # A type of its own, or transformers would open it as the backbone's, with a random head.
    model_type = "pooled-classifier"

    def __init__(
        self,
        body: dict[str, Any] | None = None,
        width: int = 0,
        pooling: str = "mean",
        **others: Any,
    ) -> None:
        super().__init__(**others)
        self.body, self.width, self.pooling = body, width, pooling


class PooledClassifier(PreTrainedModel):
    """ESM has its usual two-layer `classifier`. Any other backbone has a linear `score`."""

    config_class = PooledConfig
    _keys_to_ignore_on_load_unexpected: ClassVar[list[str]] = ["pooler", "contact_head"]

    def __init__(self, config: PooledConfig) -> None:
        super().__init__(config)
        body = AutoModel.from_config(AutoConfig.for_model(**(config.body or {})))
        for unused in ("pooler", "contact_head"):
            if hasattr(body, unused):
                setattr(body, unused, None)
        last = nn.Linear(config.width, config.num_labels)
        if body.config.model_type == "esm":
            dense = nn.Linear(config.width, config.width)
            self.esm = body
            self.classifier = nn.Sequential(OrderedDict(dense=dense, tanh=nn.Tanh(), out_proj=last))
        else:
            self.transformer, self.score = body, last
        self.post_init()

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, **_: Any
    ) -> SequenceClassifierOutput:
        body, head = self.children()
        mask = input_ids.new_ones(input_ids.shape) if attention_mask is None else attention_mask
        states = body(input_ids=input_ids, attention_mask=mask).last_hidden_state
        real = mask.bool().unsqueeze(-1)
        if self.config.pooling == "residues":  # not the start and end tokens
            place = mask.cumsum(1).unsqueeze(-1)
            real = real & (place > 1) & (place < place[:, -1:])
        if self.config.pooling == "max":
            pooled = states.masked_fill(~real, -float("inf")).amax(1)
        elif self.config.pooling in ("mean", "residues"):
            pooled = states.masked_fill(~real, 0).sum(1) / real.sum(1)
        else:
            counted = mask.cumsum(1) if self.config.pooling == "last" else mask
            pooled = states[range(len(states)), counted.argmax(1)]
        return SequenceClassifierOutput(logits=head(pooled.to(next(head.parameters()).dtype)))

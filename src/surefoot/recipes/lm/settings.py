"""Settings of the lm recipe."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from surefoot.recipes.settings import CommonSettings, Named, ScratchOrPretrained


class Settings(ScratchOrPretrained):
    """A causal or masked language model."""

    FROM_SCRATCH = ("width", "layers", "heads", "embedding_width", "dropout")

    MAY_CHANGE: ClassVar[frozenset[str]] = CommonSettings.MAY_CHANGE | {"prompt", "sample_tokens"}

    objective: Literal["causal", "masked"] = "causal"
    """Predict the next token, or hidden ones."""
    model: str | None = None
    """A Hugging Face name or folder to fine-tune. Without one, a model of bytes from scratch."""
    context: Annotated[int, Field(ge=4)] = 64
    """Tokens in one sample."""
    width: PositiveInt = 128
    """The hidden size."""
    layers: PositiveInt = 2
    """Transformer layers. In a masked model they share their weights."""
    heads: PositiveInt = 4
    """Attention heads."""
    embedding_width: PositiveInt = 64
    """The size of a masked model's token embeddings."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """Dropout after attention and after each feed-forward layer."""
    mask_share: Annotated[float, Field(gt=0, lt=1)] = 0.15
    """The share of tokens that a masked model predicts."""
    valid_tokens: Annotated[int, Field(ge=2)] = 32768
    """With no valid file, hold out this much of the text's end, or a tenth if that is less."""
    text_column: str | int | None = None
    """The column to read, when the data is a table or JSON."""
    prompt: str | None = None
    """Starts the closing sample; a masked model fills in each [MASK]. Default: held-out text."""
    sample_tokens: NonNegativeInt = 200
    """The length of a causal model's closing sample."""

    steps: PositiveInt | None = 700
    batch_size: PositiveInt = 16
    lr: PositiveFloat = 3e-3
    """The peak learning rate. With a pretrained model the default is 5e-5."""
    optimizer: Named = Field(default={"name": "AdamW", "betas": [0.9, 0.98], "weight_decay": 0.1})
    scheduler: Named | None = Field(default={"name": "cosine", "warmup": "5%", "floor": 0.1})
    clip_norm: PositiveFloat | None = 1.0
    eval_every: PositiveInt | Literal["epoch"] = 100

    @model_validator(mode="after")
    def _check(self) -> Self:
        # Rotary positions turn each head's numbers in pairs.
        if self.width % (2 * self.heads):
            raise ValueError(f"width={self.width} must be a multiple of twice heads={self.heads}.")
        return self

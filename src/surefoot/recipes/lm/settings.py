"""Settings of the lm recipe."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from surefoot.recipes.settings import CommonSettings, Lora, Named, ScratchOrPretrained


class Settings(ScratchOrPretrained):
    """A causal or masked language model."""

    FROM_SCRATCH = ("width", "layers", "heads", "embedding_width", "dropout")

    MAY_CHANGE: ClassVar[frozenset[str]] = CommonSettings.MAY_CHANGE | {"prompt", "sample_tokens"}

    objective: Literal["causal", "masked"] = "causal"
    """Predict the next token, or hidden ones."""
    model: str | None = None
    """A Hugging Face name or folder to fine-tune. Without one, a model from scratch."""
    architecture: Named | None = None
    """A transformers type or config to train from scratch: llama, architecture.hidden_size=256."""
    tokenizer: str | None = None
    """A Hugging Face name or folder. Default: the model's, the token folders', or else bytes."""
    lora: Lora = Lora()
    mix: Annotated[dict[str, PositiveFloat], Field(min_length=1)] | None = None
    """Weights for the token folders in --data: mix.web=0.7 mix.code=0.3. Default: all, by size."""
    context: Annotated[int, Field(ge=4)] = 64
    """Tokens in one sample. For conversations, by default as many as the longest needs."""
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
    """The column to read as running text, when the data is a table or JSON."""
    prompt_column: str | int | None = None
    """The column of prompts or questions, to fine-tune on their answers."""
    answer_column: str | int | None = None
    """The column of answers, on which the loss is."""
    form: Literal["auto", "text"] = "auto"
    """auto finds conversations, prompts with answers, and FASTA. text reads all as running text."""
    chat_template: bool = True
    """Lay conversations out by the tokenizer's chat template, if it has one."""
    prompt: str | None = None
    """Starts the closing sample; a masked model fills in each [MASK]. Default: held-out text."""
    sample_tokens: NonNegativeInt = 200
    """The length of a causal model's closing sample."""

    steps: PositiveInt | None = 700
    batch_size: PositiveInt = 16
    lr: PositiveFloat = 3e-3
    """The peak learning rate. With a pretrained model the default is 5e-5; with lora, 2e-4."""
    optimizer: Named = Field(default={"name": "AdamW", "betas": [0.9, 0.98], "weight_decay": 0.1})
    scheduler: Named | None = Field(default={"name": "cosine", "warmup": "5%", "floor": 0.1})
    clip_norm: PositiveFloat | None = 1.0
    eval_every: PositiveInt | Literal["epoch"] = 100

    @property
    def sharded(self) -> bool:
        """Whether the model is built without memory, and its weights loaded a part at a time."""
        return self.strategy.get("build") == "sharded"

    @model_validator(mode="before")
    @classmethod
    def _bolder_with_lora(cls, given: Any) -> Any:
        lora = given.get("lora") if isinstance(given, dict) else None
        return {"lr": 2e-4, **given} if isinstance(lora, dict) and lora.get("rank") else given

    @model_validator(mode="after")
    def _check(self) -> Self:
        # Rotary positions turn each head's numbers in pairs.
        if self.width % (2 * self.heads):
            raise ValueError(f"width={self.width} must be a multiple of twice heads={self.heads}.")
        if self.model and self.architecture:
            raise ValueError("model is fine-tuned, and architecture starts at random. Drop one.")
        for name in self.FROM_SCRATCH if self.architecture else ():
            if getattr(self, name) != type(self).model_fields[name].default:
                raise ValueError(
                    f"{name} sizes the built-in model. With architecture, use its config's own "
                    "names, such as architecture.hidden_size=256."
                )
        if self.lora.rank and not (self.model or self.init_from):
            raise ValueError("lora adapts a pretrained model. Give model=NAME.")
        as_text = self.text_column is not None or self.form == "text"
        if as_text and (self.prompt_column, self.answer_column) != (None, None):
            raise ValueError("prompt_column and answer_column do not go with running text.")
        if self.lora.rank and self.sharded:
            raise ValueError("lora cannot be built sharded. Drop it or strategy.build.")
        return self
